"""The distribution of a new count, and intervals for counts and means."""

from typing import Any

import numpy as np
from scipy import stats

from .._families.counts import variance
from .._families.distributions import negative_binomial, zero_modified
from .._typing import Array
from .fitted import Fitted, NewRows
from .results import critical_value


def distribution(fitted: Fitted, etas: list[Array]) -> Any:
    """Return the frozen distribution of each row's count, at the estimates."""
    if fitted.is_quasi:
        raise ValueError(
            "A quasi-Poisson model has no distribution: it states only a mean and a variance. "
            "Use NegBinRegressor, or predict_interval for an approximate range."
        )
    theta = fitted.theta
    if len(etas) > 1:
        positive = np.exp(fitted.family.log_positive(etas, theta))
        return zero_modified(positive, np.exp(np.clip(etas[0], -300, 300)), theta)
    with np.errstate(over="ignore"):
        mu = np.exp(etas[0])
    return stats.poisson(mu) if np.isinf(theta) else negative_binomial(mu, theta)


def mean_interval(fitted: Fitted, rows: NewRows, confidence: float) -> Array:
    """Return Wald intervals for the expected counts, symmetric on the log scale."""
    reach = critical_value(confidence, fitted.test_df) * fitted.log_mean_error(rows)
    reach = reach + (np.nan if fitted.alpha else 0.0)
    with np.errstate(over="ignore"):
        return np.exp(fitted.log_mean(rows)[:, None] + np.outer(reach, [-1, 1]))


def count_interval(fitted: Fitted, rows: NewRows, confidence: float) -> Array:
    """Return equal-tailed intervals for new counts."""
    critical_value(confidence, np.inf)
    tails, etas = np.array([[1 - confidence], [1 + confidence]]) / 2, fitted.etas(rows)
    error = np.zeros(len(etas[0])) if fitted.alpha else fitted.log_mean_error(rows)
    if len(etas) > 1:
        result = distribution(fitted, etas).ppf(tails)
    else:
        with np.errstate(all="ignore"):
            mu = np.exp(etas[0])
            spread = fitted.scale * variance(mu, fitted.theta) + (mu * error) ** 2 * (
                1 + 1 / fitted.theta
            )
            result = negative_binomial.ppf(
                tails, mu, np.where(spread > mu, mu**2 / (spread - mu), np.inf)
            )
            if not fitted.scale >= 1:  # No negative binomial has a variance below its mean.
                narrow = np.round(stats.gamma.ppf(tails, mu**2 / spread, scale=spread / mu))
                result = np.where(spread >= mu, result, narrow)
            result = np.where(mu > 0, result, 0.0)
    result = np.where(np.isnan(error), np.nan, result)
    return (result if rows.offset is None else np.where(np.isneginf(rows.offset), 0.0, result)).T
