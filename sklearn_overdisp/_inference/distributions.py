"""The distribution of a new count, and intervals for counts and means."""

from typing import Any

import numpy as np
from scipy import stats

from .._families.counts import variance, zero_surprise
from .._families.special import log_probability
from .._typing import Array
from .fitted import Fitted, NewRows
from .results import critical_value

# Once theta is this many times the mean, SciPy's negative binomial has lost as many digits as
# the Poisson distribution differs from it by.
_AS_POISSON = 1e8


def _base(method: str, x: Array, mu: Array, theta: Array) -> Array:
    """Call a method of the negative binomial, or of the Poisson where that is the more exact."""
    x, mu, theta = np.broadcast_arrays(x, mu, theta)
    result, near = np.empty(x.shape), theta > _AS_POISSON * np.maximum(mu, 1.0)
    result[near] = getattr(stats.poisson, method)(x[near], mu[near])
    x, mu, theta = x[~near], mu[~near], theta[~near]
    result[~near] = getattr(stats.nbinom, method)(x, theta, theta / (theta + mu))
    return result


class _ZeroModified(stats.rv_discrete):  # type: ignore[misc]
    """A negative binomial whose chance of a positive count is changed to ``positive``."""

    def _argcheck(self, positive: Array, mu: Array, theta: Array) -> Any:
        return (positive >= 0) & (positive <= 1) & (mu > 0) & (theta > 0)

    def _lift(self, positive: Array, mu: Array, theta: Array) -> Array:
        return np.asarray(
            positive / -np.expm1(-zero_surprise(mu, float(np.max(theta, initial=0.0))))
        )

    def _pmf(self, k: Array, positive: Array, mu: Array, theta: Array) -> Array:
        return np.exp(self._logpmf(k, positive, mu, theta))

    def _logpmf(self, k: Array, positive: Array, mu: Array, theta: Array) -> Array:
        k, eta = np.broadcast_arrays(np.asarray(k, float), np.log(mu))
        base = log_probability(k.ravel(), eta.ravel(), float(np.max(theta))).reshape(k.shape)
        with np.errstate(divide="ignore"):
            return np.where(
                k > 0, base + np.log(self._lift(positive, mu, theta)), np.log1p(-positive)
            )

    def _sf(self, k: Array, positive: Array, mu: Array, theta: Array) -> Array:
        return positive * self._tail(k, mu, theta)

    def _tail(self, k: Array, mu: Array, theta: Array) -> Array:
        """Return the chance that a positive count is above k."""
        above, any_at_all = _base("sf", k, mu, theta), _base("sf", np.zeros(1), mu, theta)
        sure_one = np.broadcast_to(k < 1, above.shape).astype(float)
        return np.divide(above, any_at_all, out=sure_one, where=any_at_all > 0)

    def _cdf(self, k: Array, positive: Array, mu: Array, theta: Array) -> Array:
        return 1 - self._sf(k, positive, mu, theta)

    def _ppf(self, q: Array, positive: Array, mu: Array, theta: Array) -> Array:
        """Find the least count whose cdf reaches q, by doubling and then bisection."""
        q, positive, mu, theta = np.broadcast_arrays(q, positive, mu, theta)
        low, high = np.full(q.shape, -1.0), np.zeros(q.shape)
        short = np.ones(q.shape, bool)
        while short.any():
            short[short] = (
                self._cdf(high[short], positive[short], mu[short], theta[short]) < q[short]
            )
            low[short], high[short] = high[short], 2 * high[short] + 1
        while (wide := high - low > np.maximum(1.0, 1e-15 * high)).any():
            middle = np.floor((low[wide] + high[wide]) / 2)
            enough = self._cdf(middle, positive[wide], mu[wide], theta[wide]) >= q[wide]
            low[wide] = np.where(enough, low[wide], middle)
            high[wide] = np.where(enough, middle, high[wide])
        return high

    def _stats(self, positive: Array, mu: Array, theta: Array) -> tuple[Any, ...]:
        mean = self._lift(positive, mu, theta) * mu
        return mean, np.maximum(mean * (1 + mu + mu / theta - mean), 0.0), None, None


_zero_modified = _ZeroModified(name="zero_modified_nbinom", shapes="positive, mu, theta")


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
        return _zero_modified(positive, np.exp(np.clip(etas[0], -300, 300)), theta)
    mu = np.exp(etas[0])
    if theta > _AS_POISSON * mu.max(initial=0.0):
        return stats.poisson(mu)
    return stats.nbinom(theta, theta / (theta + mu))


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
    if len(etas) > 1:
        return np.asarray(distribution(fitted, etas).ppf(tails).T)
    mu = np.exp(etas[0])
    doubt = 0.0 if fitted.alpha else np.nan_to_num(fitted.log_mean_error(rows)) ** 2
    spread = fitted.scale * variance(mu, fitted.theta) + mu**2 * doubt * (1 + 1 / fitted.theta)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        theta = np.where(spread > mu, mu**2 / (spread - mu), np.inf)
        result = _base("ppf", tails, mu, theta)
        if not fitted.scale >= 1:  # No negative binomial has a variance below its mean.
            narrow = np.round(stats.gamma.ppf(tails, mu**2 / spread, scale=spread / mu))
            result = np.where(spread >= mu, result, narrow)
    return np.where(mu > 0, result, 0.0).T
