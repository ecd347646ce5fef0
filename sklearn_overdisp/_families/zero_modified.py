"""Families that give the zeros a part of their own, around any count family.

The linear predictors are the count part's log mean, a logit, and the count part's log theta.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import expit, log_expit

from .._records import cached_property, record
from .._typing import Array, Mask
from .distributions import zero_modified
from .family import (
    CERTAIN,
    LOG_LIMIT,
    MEAN,
    CountFamily,
    Derivatives,
    Edge,
    Etas,
    Family,
    Part,
    Start,
)
from .response import Counts
from .truncated import Truncated, chain_rule

# A logit this high rules out any event.
_STEEP_LOGIT = 12.0
# With this many rows in doubt for each coefficient, the data hold the zero part's slopes.
_AMPLE_OVERLAP = 2.0
# A count part is wild if it rises this much within the tail.
_STEEP_LOG_MEAN = 8.0
_COUNT_NOTE = "These are the count part's rate ratios, not those of the overall mean."
# Where the count family's mean and theta are among these predictors.
_PLACE = 0, 2


def _of_count(etas: Etas, rows: Any = slice(None)) -> list[Any]:
    """Return the count family's predictors in some rows."""
    mean = np.minimum(np.maximum(etas[0][rows], -LOG_LIMIT), LOG_LIMIT)
    return [mean, *(eta[rows] if np.ndim(eta) else eta for eta in etas[2:])]


def _by_row(counts: Counts, in_events: Any, in_zeros: Any = 0.0) -> Any:
    """Join the values of the positive counts, which may be a weighted total, and of the zeros."""
    is_total = in_events is not None and not np.ndim(in_events)
    if is_total and not np.ndim(in_zeros):
        return in_events
    if is_total:
        weight = counts.weight
        return in_events + float(
            in_zeros.sum() if weight is None else in_zeros @ weight[counts.at_zeros]
        )
    result = np.empty(len(counts.y))
    result[counts.at_zeros] = in_zeros
    result[counts.at_events] = 0.0 if in_events is None else in_events
    return result


def _logistic(counts: Counts, logit: Array) -> Derivatives:
    """Evaluate the regression of whether each count is positive."""
    side = np.where(counts.y > 0, 1.0, -1.0)
    had = side * logit  # The logit of the outcome that each row had.
    other = expit(-had)
    return Derivatives(counts.total(log_expit(had)), [side * other], {(0, 0): other * expit(had)})


@record
class ZeroModified(Family):
    """A family that rescales the chances of all the positive counts by one factor."""

    count: CountFamily
    has_zero_part = True

    @property
    def limit(self) -> Family:
        """The same model around the Poisson distribution."""
        assert isinstance(self.count.limit, CountFamily)
        return replace(self, count=self.count.limit)

    def _named(self, kind: str) -> str:
        return f"{kind} {self.count.title.replace('Negative', 'negative')}"

    def variance(self, etas: Etas, mean: Array) -> Array:
        """Return the variance, given the expected count too."""
        count = _of_count(etas)
        mu = np.exp(count[0])
        return np.asarray(mean * (1 + mu + mu / self.count.size(count) - mean))

    def cumulants(self, etas: Etas) -> tuple[Array, Array, Array]:
        """Return the variance, and the third and fourth cumulants."""
        count = _of_count(etas)
        mean, mu = np.exp(self.log_mean(etas)), np.exp(count[0])
        (k2, k3, k4) = self.count.cumulants(count)
        lift = mean / mu
        d = mu - mean
        # Moments about the mean: the count part's, times the factor, and the rest from a zero.
        second = lift * (k2 + d**2) + (1 - lift) * mean**2
        third = lift * (k3 + 3 * d * k2 + d**3) - (1 - lift) * mean**3
        fourth = lift * (k4 + 3 * k2**2 + 4 * d * k3 + 6 * d**2 * k2 + d**4) + (1 - lift) * mean**4
        return second, third, fourth - 3 * second**2

    def distribution(self, etas: Etas) -> Any:
        """Return the frozen SciPy distribution of each row's count."""
        count = _of_count(etas)
        positive = np.exp(self.log_positive(etas))
        return zero_modified(positive, self.count.distribution(count))


@record
class ZeroInflated(ZeroModified):
    """A mixture of a count and an excess zero. The logit is that of the excess zero."""

    starts = (
        Start(1.0, follows_zeros=True),
        Start(3.0, -1.0, follows_zeros=True, from_events=True),
        Start(1.0, -2.5),
        Start(10.0, -1.0, from_events=True),
        Start(np.inf, follows_zeros=True),
    )

    @property
    def title(self) -> str:
        """The name that users read."""
        return self._named("Zero-inflated")

    @property
    def without_zero_part(self) -> Family:
        """The count family."""
        return self.count

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        """The count part, the zero part, and the count part's theta."""
        note = "Zero part: odds ratios for being an excess zero. Above 1 means more zeros."
        zero = Part(
            "zero", zeros_go=1, fragile=True, label="zero part", ratio="odds_ratio", note=note
        )
        return MEAN._replace(label="count part", note=_COUNT_NOTE), zero, *self.count.parts[1:]

    def derivatives(self, counts: Counts, etas: Etas, in_theta: bool, second: bool) -> Derivatives:
        """Evaluate rows. A zero has the chance ``(exp(logit) + P(0)) / (1 + exp(logit))``."""
        logit = etas[1]
        at = counts.at_zeros
        events = self.count.derivatives(
            counts.events, _of_count(etas, counts.at_events), in_theta, second
        )
        zero = self.count.log_zero(_of_count(etas, at), in_theta)
        # The chances, given that a count is zero, that it came from each component.
        counted, excess = expit(zero.loglike - logit[at]), expit(logit[at] - zero.loglike)
        zeros = chain_rule(zero, counted, excess)
        scores = [_by_row(counts, *pair) for pair in zip(events.scores, zeros.scores, strict=True)]
        curvatures = {
            (_PLACE[a], _PLACE[b]): _by_row(counts, own, zeros.curvatures[a, b])
            for (a, b), own in events.curvatures.items()
        }
        chance = expit(logit)
        rest = expit(-logit)
        rows = log_expit(-logit)
        rows[at] += np.logaddexp(logit[at], zero.loglike)
        scores.insert(1, -chance)
        scores[1][at] = excess * rest[at] - counted * chance[at]
        if second:
            doubt = counted * excess
            curvatures[1, 1] = chance * rest - _by_row(counts, None, doubt)
            for pair, score in zip([(0, 1), (1, 2)], zero.scores, strict=False):
                curvatures[pair] = _by_row(counts, None, doubt * score)
        return Derivatives(events.loglike + counts.total(rows), scores, curvatures)

    def log_kernel(self, y: Array, etas: Etas) -> Array:
        """Return the count part's, or for a zero the log of ``exp(logit) + P(0)``."""
        count = _of_count(etas)
        zero = np.logaddexp(etas[1], self.count.log_zero(count, False).loglike)
        return np.where(y > 0, self.count.log_kernel(y, count), zero)

    def log_mean(self, etas: Etas) -> Array:
        """Return the log of the expected count."""
        return np.asarray(etas[0] + log_expit(-etas[1]))

    def log_mean_slopes(self, etas: Etas) -> list[Array]:
        """Return the derivatives of `log_mean` in each linear predictor."""
        mean, *theta = self.count.log_mean_slopes(_of_count(etas))
        return [mean, -expit(etas[1]), *theta]

    def log_positive(self, etas: Etas) -> Array:
        """Return the log of the chance of a positive count."""
        return np.asarray(self.count.log_positive([etas[0], *etas[2:]]) + log_expit(-etas[1]))

    def certainty(self, y: Array, etas: Etas, k: int) -> tuple[Mask, Array] | None:
        """Return the rows that bear on part k, and the side of each that the fit is certain of."""
        count = _of_count(etas)
        logit = etas[1]
        excess = (y == 0) & (expit(-logit) < CERTAIN)
        vanished = (y == 0) & (count[0] < np.log(CERTAIN))
        if k == 0:
            return ~excess, -1.0 * (vanished & ~excess)
        # A zero needs no excess if the count part is by far its likelier source.
        odds = np.where(y > 0, logit, logit - self.count.log_zero(count, False).loglike)
        return ~vanished, 1.0 * excess - ((expit(odds) < CERTAIN) & ~vanished)

    def boundary(self, k: int, side: int, everywhere: bool) -> str:
        """Name the boundary where all rows, or those of some levels, have no excess zeros."""
        if (k, side) != (1, -1):
            return ""
        return "no excess zeros" if everywhere else "no excess zeros in some rows"

    def extrapolation(self, edge: Edge) -> float:
        """Judge how surely new rows at the edge of the data would be called excess zeros."""
        # A skewed column gives high logits too, but then many rows in doubt hold the slope.
        allowance = min(max(edge.overlap / _AMPLE_OVERLAP, 1.0), 3.0)
        return (edge.top + edge.tail) / (_STEEP_LOGIT * allowance)


@record
class Hurdle(ZeroModified):
    """A logit for whether the count is positive, and a count that is truncated at zero if so."""

    starts = Start(1.0), Start(np.inf), Start(30.0)

    @property
    def title(self) -> str:
        """The name that users read."""
        return self._named("Hurdle")

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        """The count part, the zero part, and the count part's theta."""
        note = "Zero part: odds ratios for a positive count. Above 1 means fewer zeros."
        return (
            Part(
                "mean",
                exposed=True,
                events_only=True,
                fragile=True,
                label="count part",
                note=_COUNT_NOTE,
            ),
            Part(
                "zero", exposed=True, zeros_go=-1, label="zero part", ratio="odds_ratio", note=note
            ),
            *(part._replace(events_only=True) for part in self.count.parts[1:]),
        )

    def derivatives(self, counts: Counts, etas: Etas, in_theta: bool, second: bool) -> Derivatives:
        """Evaluate rows. A positive count has the chance ``expit(logit) P(y) / (1 - P(0))``."""
        count = _of_count(etas, counts.at_events)
        events = Truncated(self.count).derivatives(counts.events, count, in_theta, second)
        scores = [_by_row(counts, each) for each in events.scores]
        curvatures = {
            (_PLACE[a], _PLACE[b]): _by_row(counts, each)
            for (a, b), each in events.curvatures.items()
        }
        zero = _logistic(counts, etas[1])
        scores.insert(1, zero.scores[0])
        if second:
            curvatures[1, 1] = zero.curvatures[0, 0]
        return Derivatives(events.loglike + zero.loglike, scores, curvatures)

    def log_kernel(self, y: Array, etas: Etas) -> Array:
        """Return the truncated count's. The mean's predictor has no part in a zero."""
        count = _of_count(etas)
        return np.where(
            y > 0, self.count.log_kernel(y, count) - self.count.log_positive(count), 0.0
        )

    def log_mean(self, etas: Etas) -> Array:
        """Return the log of the expected count."""
        return np.asarray(log_expit(etas[1]) + Truncated(self.count).log_mean(_of_count(etas)))

    def log_mean_slopes(self, etas: Etas) -> list[Array]:
        """Return the derivatives of `log_mean` in each linear predictor."""
        mean, *theta = Truncated(self.count).log_mean_slopes(_of_count(etas))
        return [mean, expit(-etas[1]), *theta]

    def log_positive(self, etas: Etas) -> Array:
        """Return the log of the chance of a positive count."""
        return np.asarray(log_expit(etas[1]))

    def certainty(self, y: Array, etas: Etas, k: int) -> tuple[Mask, Array] | None:
        """Return the rows that bear on part k, and the side of each that the fit is certain of."""
        side = np.where(y > 0, 1.0, -1.0)
        if k == 1:
            return y >= 0, side * (expit(-side * etas[1]) < CERTAIN)
        # As its mean falls, a truncated count ends as a sure 1 or a logarithmic series.
        return y > 0, -1.0 * ((y > 0) & (self.log_mean_slopes(etas)[0] < CERTAIN))

    def extrapolation(self, edge: Edge) -> float:
        """Judge the count part, which the zeros do nothing to hold down."""
        return edge.tail / _STEEP_LOG_MEAN


@record
class HurdleZeroPart(Hurdle):
    """A hurdle's logit alone. Its likelihood is apart from the counts', and so can be its fit."""

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        """The zero part."""
        return Hurdle(self.count).parts[1:2]

    def derivatives(self, counts: Counts, etas: Etas, in_theta: bool, second: bool) -> Derivatives:
        """Evaluate rows."""
        return _logistic(counts, etas[0])

    def log_kernel(self, y: Array, etas: Etas) -> Array:
        """Return the log of the chance of what each row had."""
        return np.asarray(log_expit(np.where(y > 0, etas[0], -etas[0])))
