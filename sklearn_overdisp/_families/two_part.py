"""Row mathematics of the zero-inflated and hurdle models.

The first linear predictor is the log mean of the count part, and the second a logit.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import expit, log_expit

from .._typing import Array
from .counts import (
    Counts,
    Family,
    NegativeBinomial,
    Terms,
    negbin_cumulants,
    working_weight,
    zero_surprise,
)
from .special import half_deviance

_BASE = NegativeBinomial()
# The count part's log mean is held within this range, where nothing over- or underflows.
_LIMIT = 300.0


def two_part_variance(family: Family, etas: Sequence[Array], theta: float) -> Array:
    """Return the variance under either model: both rescale the chances of the positive counts."""
    mean, mu = np.exp(family.log_mean(etas, theta)), np.exp(np.clip(etas[0], -_LIMIT, _LIMIT))
    return np.maximum(mean * (1 + mu + mu / theta - mean), np.finfo(float).tiny)


class _ZeroModified:
    """Either model: both rescale the chances of all the positive counts by one factor."""

    log_mean: Callable[[Sequence[Array], float], Array]

    def cumulants(self, etas: Sequence[Array], theta: float) -> tuple[Array, Array, Array]:
        """Return the variance, and the third and fourth cumulants."""
        mean, mu = np.exp(self.log_mean(etas, theta)), np.exp(np.clip(etas[0], -_LIMIT, _LIMIT))
        (k2, k3, k4), lift, d = negbin_cumulants(mu, theta), mean / mu, mu - mean
        # Moments about the mean: the count part's, times the factor, and the rest from a zero.
        second = lift * (k2 + d**2) + (1 - lift) * mean**2
        third = lift * (k3 + 3 * d * k2 + d**3) - (1 - lift) * mean**3
        fourth = lift * (k4 + 3 * k2**2 + 4 * d * k3 + 6 * d**2 * k2 + d**4) + (1 - lift) * mean**4
        return second, third, fourth - 3 * second**2


class ZeroInflated(_ZeroModified):
    """A mixture of a negative binomial and a sure zero. The logit is that of the sure zero."""

    exposed: tuple[bool, ...] = (True, False)

    def terms(
        self, counts: Counts, etas: Sequence[Array], theta: float, free: bool, second: bool
    ) -> Terms:
        """Evaluate rows; with derivatives in theta if ``free``, second ones if ``second``."""
        eta, logit, zero = np.minimum(etas[0], _LIMIT), etas[1], counts.y == 0
        base, half = (
            _BASE.terms(counts, [eta], theta, free, second),
            half_deviance(counts.y, eta, theta),
        )
        misfit = counts.total(np.where(zero, -np.logaddexp(logit, -half), half) - log_expit(-logit))
        # The chances, given its count, that a row came from each component.
        counted = np.where(zero, expit(-half - logit), 1.0)
        sure = np.where(zero, expit(half + logit), 0.0)
        chance, rest, score = expit(logit), expit(-logit), base.scores[0]
        scores = [counted * score, sure * rest - counted * chance]
        theta_score = None if base.theta_score is None else counted * base.theta_score
        if not second:
            return Terms(misfit, scores, (), theta_score)
        doubt = counted * sure
        mixed = doubt * score
        curvatures = [counted * base.curvatures[0] - mixed * score, mixed, chance * rest - doubt]
        if base.theta_score is None:
            return Terms(misfit, scores, curvatures)
        in_theta = [
            counted * base.theta_curvatures[0] - mixed * base.theta_score,
            doubt * base.theta_score,
            counted * base.theta_curvatures[1] - doubt * base.theta_score**2,
        ]
        return Terms(misfit, scores, curvatures, theta_score, in_theta)

    def log_mean(self, etas: Sequence[Array], theta: float) -> Array:
        """Return the log of the expected count."""
        return np.asarray(etas[0] + log_expit(-etas[1]))

    def log_mean_slopes(self, etas: Sequence[Array], theta: float) -> Sequence[Array]:
        """Return the derivatives of `log_mean` in each predictor, then in log theta."""
        return np.ones_like(etas[0]), -expit(etas[1]), np.zeros_like(etas[0])

    def log_positive(self, etas: Sequence[Array], theta: float) -> Array:
        """Return the log of the chance of a positive count."""
        return np.asarray(_BASE.log_positive(etas, theta) + log_expit(-etas[1]))


class _Truncation:
    """Minus the log chance of a zero under the count part, with its first derivatives."""

    def __init__(self, eta: Array, theta: float) -> None:
        self.eta = np.clip(eta, -_LIMIT, _LIMIT)
        self.mu = np.exp(self.eta)
        self.surprise = zero_surprise(self.mu, theta)
        self.in_eta = working_weight(self.mu, theta)
        self.in_theta = self.surprise - self.in_eta
        self.positive = -np.expm1(-self.surprise)
        self.odds = np.exp(-self.surprise) / self.positive


class Hurdle(_ZeroModified):
    """A logit for whether the count is positive, and a zero-truncated negative binomial if so."""

    exposed: tuple[bool, ...] = (True, True)

    def terms(
        self, counts: Counts, etas: Sequence[Array], theta: float, free: bool, second: bool
    ) -> Terms:
        """Evaluate rows; with derivatives in theta if ``free``, second ones if ``second``."""
        over, logit = counts.y > 0, etas[1]
        cut = _Truncation(np.where(over, etas[0], 0.0), theta)
        base = _BASE.terms(counts, [cut.eta], theta, free, second)
        truncated = half_deviance(counts.y, cut.eta, theta) + np.log(cut.positive)
        misfit = counts.total(np.where(over, truncated - log_expit(logit), -log_expit(-logit)))
        chance, rest = expit(logit), expit(-logit)
        by_eta, by_theta = cut.odds * cut.in_eta, cut.odds * cut.in_theta
        scores = [over * (base.scores[0] - by_eta), np.where(over, rest, -chance)]
        theta_score = None if base.theta_score is None else over * (base.theta_score - by_theta)
        if not second:
            return Terms(misfit, scores, (), theta_score)
        share, apart = cut.mu / (theta + cut.mu), np.zeros_like(logit)
        own = base.curvatures[0] + by_eta * (1 - share - cut.in_eta / cut.positive)
        curvatures = [over * own, None, chance * rest]
        if theta_score is None:
            return Terms(misfit, scores, curvatures)
        lifted = cut.in_theta / cut.positive
        in_theta = [
            over * (base.theta_curvatures[0] + by_eta * (share - lifted)),
            apart,
            over * (base.theta_curvatures[1] + by_theta * (1 - lifted) - by_eta * share),
        ]
        return Terms(misfit, scores, curvatures, theta_score, in_theta)

    def log_mean(self, etas: Sequence[Array], theta: float) -> Array:
        """Return the log of the expected count."""
        cut = _Truncation(etas[0], theta)
        return np.asarray(log_expit(etas[1]) + np.log(cut.mu / cut.positive))

    def log_mean_slopes(self, etas: Sequence[Array], theta: float) -> Sequence[Array]:
        """Return the derivatives of `log_mean` in each predictor, then in log theta."""
        cut = _Truncation(etas[0], theta)
        return 1 - cut.odds * cut.in_eta, expit(-etas[1]), -cut.odds * cut.in_theta

    def log_positive(self, etas: Sequence[Array], theta: float) -> Array:
        """Return the log of the chance of a positive count."""
        return np.asarray(log_expit(etas[1]))
