"""What the negative binomials share with the Poisson distribution, which is their limit."""

from typing import Any

import numpy as np
from scipy import stats

from .._records import record
from .._typing import Array
from . import special
from .distributions import negative_binomial, negbin_cumulants
from .family import CountFamily, Etas


def gamma_quantiles(chances: Array, mean: Array, variance: Array) -> Array:
    """Return quantiles of the gamma distribution with a mean and a variance."""
    return np.asarray(stats.gamma.ppf(chances, mean**2 / variance, scale=variance / mean))


def matched_quantiles(chances: Array, mean: Array, variance: Array) -> Array:
    """Return quantiles of the negative binomial with a mean and a variance.

    None has a variance below its mean, so a rounded gamma distribution then stands in.
    """
    with np.errstate(all="ignore"):
        size = np.where(variance > mean, mean**2 / (variance - mean), np.inf)
        result = negative_binomial.ppf(chances, mean, size)
        if (is_narrow := variance < mean * (1 - 1e-12)).any():
            result = np.where(is_narrow, np.round(gamma_quantiles(chances, mean, variance)), result)
    return np.where(mean > 0, result, 0.0)


@record
class GammaPoisson(CountFamily):
    """A Poisson count whose mean has a gamma distribution, with the family's size as its shape."""

    def half_deviance(self, y: Array, etas: Etas) -> Array:
        """Return how far each row's log-probability is below the best that any mean gives it."""
        return special.half_deviance(y, etas[0], self.size(etas))

    def cumulants(self, etas: Etas) -> tuple[Array, Array, Array]:
        """Return the variance, and the third and fourth cumulants."""
        return negbin_cumulants(np.exp(etas[0]), self.size(etas))

    def distribution(self, etas: Etas) -> Any:
        """Return the frozen SciPy distribution of each row's count."""
        with np.errstate(over="ignore"):
            return negative_binomial(np.exp(etas[0]), self.size(etas))

    def count_quantiles(self, etas: Etas, chances: Array, error: Array, scale: float) -> Array:
        """Return quantiles of the negative binomial that adds the estimated mean's variance."""
        with np.errstate(all="ignore"):
            mu = np.exp(etas[0])
            spread = scale * self.variance(etas, mu) + (mu * error) ** 2 * (1 + 1 / self.size(etas))
        return matched_quantiles(chances, mu, spread)
