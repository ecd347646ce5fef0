"""Pearson's statistic, with Farrington's correction for sparse counts.

Where a mean is tiny, one event adds a huge term to Pearson's statistic, which is then far from
chi-squared. Farrington (1996) takes from each squared residual its regression on the residual:
``((y - m)² - (y - m) k3 / V) / V``, for the mean m, the variance V and the third cumulant k3. For
Poisson counts that has mean 1 and variance 2, however small m is.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from ..._backends.rows import Block, Span
from ..._fitting.estimates import Estimates
from ..._fitting.result import Fit
from ..._fitting.specification import INTERCEPT_ONLY
from ..._optimize.basis import Basis
from ..._optimize.model import Model
from ..._optimize.objective import Objective
from ..._typing import Array
from ..covariance.covariance import Sampling

# Pearson dispersions that move the standard errors by less than about an eighth.
_HARMLESS = 0.75, 1.3
_PLAIN = 0.001


class Farrington(NamedTuple):
    """The corrected statistic, with its mean and variance under the model."""

    statistic: float
    df: float
    variance: float
    half_step: float
    """Half of what a second event adds in a sparse row: a correction for continuity."""

    def tails(self) -> tuple[float, float]:
        """Return the chances of a smaller and a larger value, from a scaled chi-squared."""
        if not self.df > 0:
            return np.nan, np.nan
        # Never narrower than chi-squared, since the estimates shift the mean by up to their number.
        scale = max(self.variance / (2 * self.df), 1.0)
        low, high = (self.statistic + np.array([-1, 1]) * self.half_step) / scale
        return float(stats.chi2.cdf(high, self.df / scale)), float(
            stats.chi2.sf(low, self.df / scale)
        )


def _sums(model: Model, params: Array, repeated: bool, block: Block) -> tuple[Any, ...]:
    (design, etas) = model.load(block, params)
    counts = block.counts
    family = model.family
    mean = np.exp(family.log_mean(etas))
    (second, third, fourth) = family.cumulants(etas)
    # A count that the model is sure of says nothing of its variance.
    second = np.where(second > 1e-9 * np.minimum(mean, 1.0) + 1e-100, second, np.inf)
    slope = third / second
    total = counts.total if repeated else np.sum
    residual = counts.y - mean
    statistic = counts.total(residual**2 / second) - total(residual * slope / second)
    variance = total(2 + (fourth / second - slope**2) / second)

    def covariance(k: int) -> Array:
        """Return each row's covariance with its score, which is the slope of its expectation."""
        ends = []
        for step in (1e-4, -1e-4):
            moved = [eta + step * (a == k) for a, eta in enumerate(etas)]
            ends.append(family.cumulants(moved)[0] - slope * np.exp(family.log_mean(moved)))
        return np.asarray((ends[0] - ends[1]) / 2e-4 / second)

    products = model.products(design, counts, [covariance(k) for k in range(len(model.bases))])
    return statistic, variance, Span.of(1 / second[(counts.y >= 2) & (mean < 1)]), products


def with_free_theta(
    objective: Objective, params: Array, estimated: bool
) -> tuple[Objective, Array]:
    """Make theta a parameter again, where a generalised linear model held its estimate."""
    model = objective.model
    if not (estimated and model.is_glm and model.held):
        return objective, params
    constant = Basis.plain(INTERCEPT_ONLY, objective.rows.layout.n_slots)
    model = Model(model.family, (*model.bases, constant))
    return replace(objective, model=model), np.append(params, objective.model.held)


def farrington(
    objective: Objective, params: Array, mean: Estimates, repeated: bool, df: float
) -> Farrington:
    """Return the statistic at a fit, less the variance that estimating the parameters takes up."""
    model = objective.model
    statistic, variance, steps, gradient = objective.rows.sum(
        partial(_sums, model, params, repeated)
    )
    totals, shift = objective.rows.totals, 0.0
    n_obs = totals.n_obs(repeated)
    left, excess = df / n_obs, variance - 2 * n_obs
    if model.free_theta or not model.is_glm:  # Otherwise it is independent of the scores.
        explained = gradient * (mean.holding(objective.information(params).inverse()) @ gradient)
        variance -= explained.sum()
        if model.free_theta:
            # Maximum likelihood makes theta too large, which raises the statistic: the bias of its
            # score is Cox and Reid's (1987), with every row at the mean leverage. Against that, a
            # large count raises its own fitted variance, which lowers the statistic.
            gain = explained[model.spans[-1]].sum() - excess * model.is_glm
            shift = (1 - left) * max(float(gain), 0.0) / 2
    return Farrington(float(statistic), df + shift, float(variance * left), max(steps.high, 0.0))


def variance_is_wrong(fit: Fit, sampling: Sampling) -> bool:
    """Tell whether the dispersion is far enough from 1 to matter, and plainly not by chance."""
    low, high = _HARMLESS
    if not (sampling.dispersion < low or sampling.dispersion > high):
        return False
    if np.isinf(sampling.dispersion):
        return True
    at = with_free_theta(fit.objective, fit.params, fit.specification.estimates_theta)
    found = farrington(*at, fit.parts[0], sampling.repeated, sampling.df_resid)
    below, above = found.tails()
    if sampling.dispersion < low:
        return bool(found.statistic < low * found.df and below < _PLAIN)
    return bool(found.statistic > high * found.df and above < _PLAIN)
