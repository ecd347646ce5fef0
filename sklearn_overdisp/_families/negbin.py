"""The negative binomial whose variance is quadratic in the mean: NB2, as in ``MASS::glm.nb``."""

from typing import Any

import numpy as np

from .._records import record
from .._typing import Array
from . import special
from .family import Derivatives, Etas
from .gamma_poisson import GammaPoisson
from .poisson import Poisson
from .response import Counts

# Below this theta the short form of the deviance loses its digits.
_SMALL_THETA = 1e-6
# Below this theta a plain logarithm, which is the faster, loses at most two digits to log1p.
_LARGE_THETA = 100.0


@record
class NegativeBinomial(GammaPoisson):
    """The variance is ``mu + mu**2 / theta``."""

    title = "Negative binomial"
    limit = Poisson()
    is_glm = True

    def size(self, etas: Etas) -> Any:
        """Return theta."""
        return np.exp(etas[1])

    def derivatives(self, counts: Counts, etas: Etas, in_theta: bool, second: bool) -> Derivatives:
        """Evaluate rows, as the saturated log-likelihood less half the deviance."""
        y = counts.y
        eta = etas[0]
        theta = np.exp(etas[1])
        mu = np.exp(eta)
        constant = not theta.ndim
        spread, lifted = mu + theta, y + theta
        gap, ratio = y - mu, lifted / spread
        gap /= spread
        if constant and theta > _SMALL_THETA and counts.are_moderate(mu):
            log_ratio = np.log(ratio) if theta < _LARGE_THETA else np.log1p(gap)
            loglike = float(counts.weighted.dot(eta)) - counts.y_log_y
            loglike += float(counts.weigh(lifted).dot(log_ratio))
        else:
            log_ratio = special.log_ratio(y, mu, theta)
            loglike = -counts.total(special.half_deviance(y, eta, theta))
        saturated = _saturated(counts, theta)
        loglike += float(saturated[0]) if constant else counts.total(saturated[0])
        own = counts.total if constant else np.asarray
        score = gap * theta
        scores = [score]
        curvatures = {}
        if in_theta:
            log_ratio -= gap
            slope = theta * own(log_ratio)
            scores.append(slope + saturated[1])
        if second:
            share = np.divide(mu, spread, out=spread)
            curvatures[0, 0] = ratio * theta * share
            if in_theta:
                curvatures[0, 1] = -score * share
                curvatures[1, 1] = -slope - own(score * score / lifted) - saturated[2]
        return Derivatives(loglike, scores, curvatures, mu)

    def best_loglike(self, counts: Counts, etas: Etas) -> float:
        """Return the log-likelihood where every mean is its count."""
        best = _saturated(counts, np.exp(etas[1]))[0]
        return counts.total(best) if isinstance(best, np.ndarray) else float(best)

    def log_kernel(self, y: Array, etas: Etas) -> Array:
        """Return ``y log(mu) - (y + theta) log(1 + mu / theta)``."""
        return np.asarray(y * etas[0] - (y + np.exp(etas[1])) * np.log1p(np.exp(etas[0] - etas[1])))

    def log_zero(self, etas: Etas, in_theta: bool) -> Derivatives:
        """Return ``-theta log(1 + mu / theta)``, with its derivatives."""
        mu, theta = np.exp(etas[0]), np.exp(etas[1])
        value, share = -theta * np.log1p(mu / theta), mu / (mu + theta)
        weight = theta * share
        scores = [-weight]
        curvatures = {(0, 0): weight * (theta / (mu + theta))}
        if in_theta:
            scores.append(value + weight)
            curvatures |= {(0, 1): weight * share, (1, 1): -scores[1] - weight * share}
        return Derivatives(value, scores, curvatures)

    def fisher(self, etas: Etas) -> dict[tuple[int, int], Any]:
        """Return the information about the mean and about theta, which are orthogonal."""
        mu, theta = np.exp(etas[0]), np.exp(etas[1])
        return {(0, 0): mu / (1 + mu / theta), (1, 1): special.size_information(mu, theta)}


def _saturated(counts: Counts, theta: Any) -> Any:
    """Return `saturated_change` for each row, or its weighted total if theta is constant."""
    if not theta.ndim:
        return counts.saturated(float(theta))
    result = np.zeros((3, len(theta)))
    at = counts.at_events
    result[:, at] = special.saturated_change(counts.y[at], theta[at])
    return result
