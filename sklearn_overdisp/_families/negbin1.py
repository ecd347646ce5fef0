"""The negative binomial whose variance is linear in the mean: NB1, glmmTMB's ``nbinom1``.

It is the quadratic one with the size ``mu * theta``, so its derivatives follow by the chain rule.
"""

from typing import Any

import numpy as np

from .._records import record
from .._typing import Array
from . import special
from .family import LOG_LIMIT, Derivatives, Etas
from .gamma_poisson import GammaPoisson
from .negbin import NegativeBinomial
from .poisson import Poisson
from .response import Counts

_QUADRATIC = NegativeBinomial()


def _with_size(etas: Etas) -> list[Array]:
    """Return the log mean and the log size."""
    eta = np.maximum(etas[0], -LOG_LIMIT)
    return [eta, eta + etas[1]]


def _chained(curvatures: dict[tuple[int, int], Any], in_theta: bool) -> dict[tuple[int, int], Any]:
    """Restate second derivatives that involve the log size for log theta."""
    if not curvatures:
        return {}
    mixed = curvatures.get((0, 1), 0.0)
    size = curvatures[1, 1]
    result = {(0, 0): curvatures[0, 0] + 2 * mixed + size}
    return result | {(0, 1): mixed + size, (1, 1): size} if in_theta else result


def _restated(found: Derivatives, in_theta: bool) -> Derivatives:
    mean, size = found.scores
    scores = [mean + size, size] if in_theta else [mean + size]
    return found._replace(scores=scores, curvatures=_chained(found.curvatures, in_theta))


def _best_log_means(y: Array, log_theta: Any) -> Array:
    """Return the log mean at which each positive count is likeliest, which is not quite log y.

    The size there solves ``sum(1 / (size + j) for j < y) = log(1 + 1 / theta)``. Each term lies
    between ``1 / size`` and ``1 / (size + y)``, which brackets it for bisection.
    """
    theta = np.exp(log_theta)
    rate = np.log1p(1 / theta)
    low = -np.log(rate) + np.zeros(len(y))
    high = np.log(y / rate)
    low, high = np.minimum(low, high) - 1, np.maximum(low, high) + 1
    for _ in range(45):
        middle = (low + high) / 2
        size = np.exp(middle)
        # The score in the log size, from the pieces that lose no digits.
        slope = special.saturated_change(y, size)[1] + size * (np.log1p(y / size) - rate)
        low, high = np.where(slope > 0, middle, low), np.where(slope > 0, high, middle)
    return np.asarray((low + high) / 2 - log_theta)


@record
class LinearNegativeBinomial(GammaPoisson):
    """The variance is ``mu + mu / theta``."""

    title = "Negative binomial (NB1)"
    limit = Poisson()

    def size(self, etas: Etas) -> Any:
        """Return the mean times theta."""
        return np.exp(_with_size(etas)[1])

    def derivatives(self, counts: Counts, etas: Etas, in_theta: bool, second: bool) -> Derivatives:
        """Evaluate rows."""
        return _restated(_QUADRATIC.derivatives(counts, _with_size(etas), True, second), in_theta)

    def log_zero(self, etas: Etas, in_theta: bool) -> Derivatives:
        """Return ``-mu theta log(1 + 1 / theta)``, with its derivatives."""
        found = _restated(_QUADRATIC.log_zero(_with_size(etas), True), in_theta)
        return found._replace(loglike=np.where(np.isneginf(etas[0]), 0.0, found.loglike))

    def fisher(self, etas: Etas) -> dict[tuple[int, int], Any]:
        """Return the expected values of each row's curvatures."""
        return _chained(_QUADRATIC.fisher(_with_size(etas)), True)

    def _best(self, y: Array, log_theta: Any) -> Array:
        """Return each row's highest log-probability, less that of the saturated Poisson model."""
        result = np.zeros(len(y))
        at = y > 0
        if np.ndim(log_theta):
            values = y[at]
            rows = np.arange(at.sum())
            log_theta = log_theta[at]
        else:
            values, rows = np.unique(y[at], return_inverse=True)
        result[at] = self.log_kernel(values, [_best_log_means(values, log_theta), log_theta])[rows]
        return result

    def log_kernel(self, y: Array, etas: Etas) -> Array:
        """Return each row's log-probability, less that of the saturated Poisson model."""
        eta = _with_size(etas)[0]
        size = self.size(etas)
        return np.asarray(
            special.saturated_change(y, size)[0] - special.half_deviance(y, eta, size)
        )

    def half_deviance(self, y: Array, etas: Etas) -> Array:
        """Return how far each row's log-probability is below the best that any mean gives it."""
        return np.maximum(self._best(y, etas[1]) - self.log_kernel(y, etas), 0.0)

    def best_loglike(self, counts: Counts, etas: Etas) -> float:
        """Return the log-likelihood where every count has its likeliest mean."""
        if np.ndim(etas[1]):
            return counts.total(self._best(counts.y, etas[1]))
        return float(counts.shares @ self._best(counts.values, etas[1]))
