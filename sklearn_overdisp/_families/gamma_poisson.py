"""What the negative binomials share with the Poisson distribution, which is their limit."""

from typing import Any

import numpy as np
from scipy import stats

from .._records import record
from .._typing import Array
from . import special
from .distributions import negative_binomial, negbin_cumulants
from .family import CountFamily, Etas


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
            size = np.where(spread > mu, mu**2 / (spread - mu), np.inf)
            result = negative_binomial.ppf(chances, mu, size)
            if not scale >= 1:  # No negative binomial has a variance below its mean.
                narrow = np.round(stats.gamma.ppf(chances, mu**2 / spread, scale=spread / mu))
                result = np.where(spread >= mu, result, narrow)
            return np.where(mu > 0, result, 0.0)
