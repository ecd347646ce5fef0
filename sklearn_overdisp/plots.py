"""Figures. Each draws a public table, takes ``ax=`` and returns the axes.

They need matplotlib, which the ``plot`` extra installs.
"""

from ._figures.checks import (
    autocorrelation,
    influence,
    qq,
    residuals_vs_fitted,
    rootogram,
    squared_residuals,
    variance_vs_mean,
)
from ._figures.comparison import calibration, comparison, lorenz, penalty_search, pit
from ._figures.curves import effect_curves, lag_response
from ._figures.ratios import caterpillar, coefficient_path, irr_forest
from ._figures.surface import effect_surface

__all__ = [
    "autocorrelation",
    "calibration",
    "caterpillar",
    "coefficient_path",
    "comparison",
    "effect_curves",
    "effect_surface",
    "influence",
    "irr_forest",
    "lag_response",
    "lorenz",
    "penalty_search",
    "pit",
    "qq",
    "residuals_vs_fitted",
    "rootogram",
    "squared_residuals",
    "variance_vs_mean",
]
