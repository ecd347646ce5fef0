"""A family whose zero part has a normal random effect too, which is integrated out.

A count's chances are linear in the zero part's, and the two parts' effects are independent. So a
new group's count has the distribution that the logit of the mean chance gives. The last linear
predictor is that effect's variance in each row, and the one before it the count part's.
"""

from typing import Any

import numpy as np
from scipy.special import expit

from .._records import record
from .._typing import Array
from .family import LOG_LIMIT, Etas, Family
from .lognormal import Lognormal

# The trapezoid rule is good to ten digits at this spacing, both in the logit and in the normal.
_SPACING = 0.6
_REACH = 8.0
# Scaling a larger deviation down to this changes a chance by under 0.1%.
_WIDEST = 30.0


def _averaged(logit: Array, variance: Array) -> tuple[Array, Array, Array]:
    """Return the logit of the mean chance, and its slopes in the logit and in the variance."""
    result, slope = np.array(logit, float), np.ones(len(logit))
    bend = np.zeros(len(logit))
    if (new := (variance > 0) & np.isfinite(logit)).any():
        # The smaller of the two chances keeps its digits.
        side = np.where(logit[new] > 0, -1.0, 1.0)
        centre, deviation = np.maximum(side * logit[new], -LOG_LIMIT), np.sqrt(variance[new])
        # Far beyond the logit's own spread, the mean chance depends on their ratio alone.
        shrunk = np.minimum(_WIDEST / deviation, 1.0)
        centre, deviation = centre * shrunk, deviation * shrunk
        spacing = _SPACING / max(deviation.max(), 1.0)
        nodes = np.arange(-_REACH, _REACH + deviation.max(), spacing)
        mean, first, second = np.zeros((3, len(centre)))
        for node, weight in zip(
            nodes, spacing * np.exp(-(nodes**2) / 2) / np.sqrt(2 * np.pi), strict=True
        ):
            chance = expit(centre + node * deviation)
            density = weight * chance * (1 - chance)
            mean += weight * chance
            first += density
            second += density * (1 - 2 * chance)
        result[new] = side * (np.log(mean) - np.log1p(-mean))
        slope[new] = shrunk * first / (mean * (1 - mean))
        bend[new] = side * shrunk**2 * second / (2 * mean * (1 - mean))
    return result, slope, bend


@record
class LogitNormal:
    """The predictions of a family, averaged over new groups in both of its parts."""

    counts: Lognormal

    @staticmethod
    def _without_effect(etas: Etas) -> list[Any]:
        return [etas[0], _averaged(etas[1], etas[-1])[0], *etas[2:-1]]

    def log_mean(self, etas: Etas) -> Array:
        """Return the log of the expected count."""
        return self.counts.log_mean(self._without_effect(etas))

    def log_mean_slopes(self, etas: Etas) -> list[Array]:
        """Return the derivatives of `log_mean` in each linear predictor, and in the variances."""
        logit, slope, bend = _averaged(etas[1], etas[-1])
        mean, zero, *others = self.counts.log_mean_slopes([etas[0], logit, *etas[2:-1]])
        return [mean, zero * slope, *others, zero * bend]

    def log_positive(self, etas: Etas) -> Array:
        """Return the log of the chance of a positive count."""
        return self.counts.log_positive(self._without_effect(etas))

    def variance(self, etas: Etas, mean: Array) -> Array:
        """Return the variance of a count, but for what the count part's effect adds."""
        return self.counts.variance(self._without_effect(etas), mean)

    def distribution(self, etas: Etas) -> Any:
        """Return the frozen SciPy distribution of each row's count."""
        return self.counts.distribution(self._without_effect(etas))

    def count_quantiles(self, etas: Etas, chances: Array, error: Array, scale: float) -> Array:
        """Return quantiles of new counts."""
        return self.counts.count_quantiles(self._without_effect(etas), chances, error, scale)


Outcome = Family | Lognormal | LogitNormal
"""What turns linear predictors, and then the variances that new groups add, into predictions."""
