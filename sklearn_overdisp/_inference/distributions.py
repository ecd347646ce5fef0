"""The distribution of a new count, and intervals for counts and means."""

from typing import Any

import numpy as np

from .._typing import Array
from .delta import log_mean_error
from .fitted import Fitted, NewRows
from .results import critical_value


def distribution(fitted: Fitted, etas: list[Array]) -> Any:
    """Return the frozen distribution of each row's count, at the estimates."""
    if fitted.is_quasi:
        raise ValueError(
            "A quasi-Poisson model has no distribution: it states only a mean and a variance. "
            "NegBinRegressor(variance='linear'), which is NB1, has the same variance and a "
            "distribution. predict_interval gives an approximate range."
        )
    return fitted.family.distribution(etas)


def mean_interval(fitted: Fitted, rows: NewRows, confidence: float) -> Array:
    """Return Wald intervals for the expected counts, symmetric on the log scale."""
    reach = critical_value(confidence, fitted.test_df) * log_mean_error(fitted, rows)
    reach = reach + fitted.penalty.blank
    with np.errstate(over="ignore"):
        return np.exp(fitted.log_mean(rows)[:, None] + np.outer(reach, [-1, 1]))


def count_interval(fitted: Fitted, rows: NewRows, confidence: float) -> Array:
    """Return equal-tailed intervals for new counts."""
    critical_value(confidence, np.inf)
    tails, etas = np.array([[1 - confidence], [1 + confidence]]) / 2, fitted.etas(rows)
    error = np.zeros(len(etas[0])) if fitted.penalty else log_mean_error(fitted, rows)
    result = fitted.family.count_quantiles(etas, tails, error, fitted.scale)
    result = np.where(np.isnan(error), np.nan, result)
    return (result if rows.offset is None else np.where(np.isneginf(rows.offset), 0.0, result)).T
