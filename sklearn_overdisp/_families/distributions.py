"""SciPy distributions for counts, stated by their mean.

SciPy's own negative binomial takes ``theta / (theta + mu)``, which rounds to 1 and so loses a mean
that is small beside theta. Here every row is computed on its own, from its mean.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import stats
from scipy.special import betainc, betaincc, gammainc, gammaincc

from .._typing import Array, Mask
from .special import log_probability

# Beyond this ratio of theta to the count and the mean, the Poisson tail is the more exact.
_AS_POISSON = 1e12
LARGEST_DRAW = 2.0**62
TOO_LARGE = (
    "Some counts would be too large to hold as integers. Their rows lie far outside the data that "
    "the model was fitted to."
)


def negbin_cumulants(mu: Array, theta: Any) -> tuple[Array, Array, Array]:
    """Return the negative binomial's variance, and its third and fourth cumulants."""
    excess = mu / theta
    second = mu * (1 + excess)
    return second, second * (1 + 2 * excess), second * (1 + 6 * excess * (1 + excess))


def _beta_above(a: Array, b: Array, x: Array) -> Array:
    """Return ``betaincc``, which is slow, by a subtraction wherever that keeps 13 digits."""
    result: Array = 1 - betainc(a, b, x)
    small = result < 0.01
    result[small] = betaincc(a[small], b[small], x[small])
    return result


def _tail(k: Array, mu: Array, theta: Array, upper: bool) -> Array:
    """Return the negative binomial's chance of a count above k, or of one up to k."""
    k, mu, theta = np.broadcast_arrays(np.floor(k), mu, theta)
    result = np.empty(k.shape)
    poisson = theta > _AS_POISSON * (1 + k + mu)
    result[poisson] = (gammainc if upper else gammaincc)(k[poisson] + 1, mu[poisson])
    # The incomplete beta function is given whichever of its two mirrored arguments is below 1/2.
    at = ~poisson & (mu <= theta)
    result[at] = (betainc if upper else _beta_above)(
        k[at] + 1, theta[at], mu[at] / (mu + theta)[at]
    )
    at = ~poisson & (mu > theta)
    result[at] = (_beta_above if upper else betainc)(
        theta[at], k[at] + 1, theta[at] / (mu + theta)[at]
    )
    return result


def _log_pmf(k: Array, mu: Array, theta: Array) -> Array:
    k, mu, theta = np.broadcast_arrays(np.asarray(k, float), mu, theta)
    with np.errstate(divide="ignore"):
        return log_probability(k.ravel(), np.log(mu).ravel(), theta.ravel()).reshape(k.shape)


def _whole(draws: Array) -> Array:
    if not (draws < LARGEST_DRAW).all():
        raise ValueError(TOO_LARGE)
    return draws


class CountDistribution(stats.rv_discrete):  # type: ignore[misc]
    """A distribution whose quantiles are found from its tails."""

    def _pmf(self, k: Array, *shapes: Array) -> Array:
        return np.asarray(np.exp(self._logpmf(k, *shapes)))

    def _ppf(self, q: Array, *shapes: Array) -> Array:
        return self._least(lambda k, q, *rest: self._cdf(k, *rest) >= q, q, *shapes)

    def _isf(self, q: Array, *shapes: Array) -> Array:
        return self._least(lambda k, q, *rest: self._sf(k, *rest) <= q, q, *shapes)

    def _least(self, enough: Callable[..., Mask], *arguments: Array) -> Array:
        """Find the least count that is enough, by doubling and then bisection."""
        arrays = np.broadcast_arrays(*arguments)
        low, high = np.full(arrays[0].shape, -1.0), np.zeros(arrays[0].shape)
        short = np.ones(low.shape, bool)
        while short.any():
            short[short] = ~enough(high[short], *(each[short] for each in arrays))
            low[short], high[short] = high[short], 2 * high[short] + 1
            short &= high < 1e300
        while (wide := high - low > np.maximum(1.0, 1e-15 * high)).any():
            middle = np.floor((low[wide] + high[wide]) / 2)
            reached = enough(middle, *(each[wide] for each in arrays))
            low[wide] = np.where(reached, low[wide], middle)
            high[wide] = np.where(reached, middle, high[wide])
        return high


class _NegativeBinomial(CountDistribution):
    """The variance is ``mu + mu**2 / theta``."""

    def _argcheck(self, mu: Array, theta: Array) -> Any:
        return (mu >= 0) & (mu < np.inf) & (theta > 0)

    def _logpmf(self, k: Array, mu: Array, theta: Array) -> Array:
        return _log_pmf(k, mu, theta)

    def _sf(self, k: Array, mu: Array, theta: Array) -> Array:
        return _tail(k, mu, theta, upper=True)

    def _cdf(self, k: Array, mu: Array, theta: Array) -> Array:
        return _tail(k, mu, theta, upper=False)

    def _rvs(self, mu: Array, theta: Array, size: Any = None, random_state: Any = None) -> Array:
        shape = np.minimum(theta, LARGEST_DRAW)
        return np.asarray(
            random_state.poisson(_whole(mu * random_state.gamma(shape, 1 / shape, size)))
        )

    def _stats(self, mu: Array, theta: Array) -> tuple[Any, ...]:
        second, third, fourth = negbin_cumulants(mu, theta)
        with np.errstate(divide="ignore", invalid="ignore"):
            return mu, second, third / second**1.5, fourth / second**2


class _ZeroModified(CountDistribution):
    """A negative binomial whose chance of a positive count is changed to ``positive``."""

    def _argcheck(self, positive: Array, mu: Array, theta: Array) -> Any:
        return (positive >= 0) & (positive <= 1) & (mu > 0) & (theta > 0)

    def _lift(self, positive: Array, mu: Array, theta: Array) -> Array:
        return np.asarray(positive / _tail(np.zeros(1), mu, theta, upper=True))

    def _logpmf(self, k: Array, positive: Array, mu: Array, theta: Array) -> Array:
        with np.errstate(divide="ignore"):
            events = _log_pmf(k, mu, theta) + np.log(self._lift(positive, mu, theta))
            return np.where(k > 0, events, np.log1p(-positive))

    def _sf(self, k: Array, positive: Array, mu: Array, theta: Array) -> Array:
        return self._lift(positive, mu, theta) * _tail(k, mu, theta, upper=True)

    def _cdf(self, k: Array, positive: Array, mu: Array, theta: Array) -> Array:
        return 1 - self._sf(k, positive, mu, theta)

    def _rvs(self, *shapes: Array, size: Any = None, random_state: Any = None) -> Array:
        return _whole(self._ppf(random_state.uniform(size=size), *shapes))

    def _stats(self, positive: Array, mu: Array, theta: Array) -> tuple[Any, ...]:
        mean = self._lift(positive, mu, theta) * mu
        return mean, np.maximum(mean * (1 + mu + mu / theta - mean), 0.0), None, None


negative_binomial = _NegativeBinomial(name="negative_binomial", shapes="mu, theta")
zero_modified = _ZeroModified(name="zero_modified_nbinom", shapes="positive, mu, theta")
