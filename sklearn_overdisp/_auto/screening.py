"""Screen columns, and pairs of them, for patterns in the residuals of a fit.

Each is cut into cells, and the Poisson scores are summed within those. A cell's variance is the
larger of the model's and what its own rows show, so that a few wild rows are no evidence.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy import special

from .._families.special import TINY
from .._typing import Array, Indices

Key = TypeVar("Key")
# A cell's sum is too far from normal unless it expects this many events.
_LEAST_EVENTS = 2.0
# Counts that are fitted exactly leave only rounding errors, which are no evidence.
_LEAST_DISPERSION = 1e-8
# Pearson residuals are held within this, so that a few rows cannot decide.
_WILD = 3.0
# Only this many of the first round's best are screened again after each choice.
_SHORTLIST = 40
# A periodogram has at most so many times, and so many frequencies for each, to place a peak well.
_MOST_STEPS, _FINER = 50_000, 32
# Fewer cells are safer and quicker, so they win if they explain this much of what more would.
_NEARLY = 0.9


class Cells(NamedTuple):
    """A column, cut into levels or bands."""

    codes: Indices
    size: int
    has_gaps: bool = False
    """Whether the last is a number's gaps."""


class Evidence(NamedTuple):
    """What some cells show."""

    share: float
    """About what share of the residuals' variance they could explain, beyond chance."""
    p_value: float
    cut: "Cut"
    followed: Array
    """How much of each cell's departure a term would follow."""


class Cut(NamedTuple):
    """The cells of a column or of a pair, and the term that would follow them."""

    cells: tuple[Cells, ...]
    term: Any = None
    is_random: bool = False
    """Whether each cell would get a random effect."""
    priority: float = 1.0
    """What its share is multiplied by, when candidates are put in order."""

    @property
    def codes(self) -> Indices:
        """Each row's cell."""
        first, *second = self.cells
        codes = first.codes.astype(np.intp)
        return codes * second[0].size + second[0].codes if second else codes


def _damping(y: Array, mean: Array, weight: Array, repeats: Array) -> Array:
    """Return weights that keep the largest means from deciding, where they vary the most.

    The variance is taken to be a power of the mean, between Poisson's 1 and the gamma's 2.
    """
    logs = np.log(np.maximum(mean, 1.0))
    is_high = logs > np.average(logs, weights=repeats)
    if is_high.all() or not is_high.any():
        return np.ones(len(y))
    pearson = weight * (y - mean) ** 2 / np.maximum(mean, 1e-3)
    sizes = np.bincount(is_high, repeats)
    rise = np.diff(np.log(np.bincount(is_high, pearson) / sizes + TINY))
    run = np.diff(np.bincount(is_high, repeats * logs) / sizes)
    return np.asarray(np.exp(-np.clip(rise / run, 0.0, 1.0) * logs))


class Screen:
    """Counts and their means. ``repeats`` is the part of each weight that counts rows."""

    def __init__(self, y: Array, mean: Array, weight: Array, repeats: Array) -> None:
        weight = weight * _damping(y, mean, weight, repeats)
        self._events = weight * y
        self._repeats, self._n_rows = repeats, repeats.sum()
        self._set_means(weight * mean)

    def _set_means(self, expected: Array) -> None:
        self._expected = expected
        self._scores = self._events - expected
        self._squares = self._scores**2 / self._repeats
        pearson = (self._scores**2 / np.maximum(expected, TINY)).sum() / self._n_rows
        self._dispersion = max(
            min(pearson, self._squares.sum() / expected.sum()), _LEAST_DISPERSION
        )
        self._powers: list[Array] | None = None

    def evidence(self, cut: Cut) -> Evidence:
        """Test one column's cells, or what a pair's show beyond their margins."""
        if cut.is_random:
            return self._likeness(cut)
        codes, cells = cut.codes, cut.cells
        shape = [each.size for each in cells]
        followed = np.ones(shape)
        for k in (k for k, each in enumerate(cells) if each.has_gaps and len(cells) > 1):
            followed.swapaxes(0, k)[-1] = 0.0  # An interaction's curve does not reach the gaps.
        sums, squares, expected = (
            np.bincount(codes, each, np.prod(shape)).reshape(shape) * followed
            for each in (self._scores, self._squares, self._expected)
        )
        counted = expected > _LEAST_EVENTS * self._dispersion
        df = (
            counted.sum()
            - sum(counted.any(axis=k).sum() for k in range(len(cells)))
            + len(cells)
            - 1
        )
        if df < 1:
            return Evidence(0.0, 1.0, cut, followed.ravel())
        variances = np.maximum(squares, self._dispersion * expected)[counted]
        for k in [*range(len(cells))] * 3:
            totals = np.maximum(expected.sum(k, keepdims=True), TINY)
            sums -= expected * sums.sum(k, keepdims=True) / totals
        statistic = max((sums[counted] ** 2 / variances).sum(), df)
        gain = (sums[counted] ** 2 / expected[counted]).sum() * (1 - df / statistic)
        share = gain / (self._dispersion * self._n_rows)
        return Evidence(float(share), float(special.chdtrc(df, statistic)), cut, followed.ravel())

    def _likeness(self, cut: Cut) -> Evidence:
        """Test the correlation of residuals that share a cell, which needs few rows in each.

        Of the share r of the variance that the cells hold, n rows reveal n r / (1 + (n - 1) r).
        """
        if self._powers is None:
            scale = np.sqrt(self._dispersion * np.maximum(self._expected, TINY) * self._repeats)
            residuals = np.clip(self._scores / scale, -_WILD, _WILD)
            residuals -= np.average(residuals, weights=self._repeats)
            self._powers = [self._repeats * residuals**power for power in (0, 1, 2, 4)]
        codes = cut.codes
        counts, sums, squares, fourths = (np.bincount(codes, each) for each in self._powers)
        sizes = np.maximum(counts, 1.0)
        products = ((sums**2 - squares) / sizes).sum()
        variance = 2 * ((squares**2 - fourths) / sizes**2).sum()
        most = (squares * (sizes - 1) / sizes).sum()
        r = min(max(products / max(most, TINY), 0.0), 0.99)
        # A row is predicted from the others of its cell.
        revealed = (sizes - 1) * r / (1 + (sizes - 2) * r)
        share = r * (counts @ revealed) / self._n_rows
        p_value = special.ndtr(-products / np.sqrt(max(variance, TINY)))
        return Evidence(float(share), float(p_value), cut, sizes * r / (1 + (sizes - 1) * r))

    def period(self, times: Array, level: float) -> tuple[float, float] | None:
        """Return the peak of the scores' periodogram if it is significant: in steps, and the step.

        With no cycle, each independent frequency's power is exponential (Fisher, 1929).
        """
        step = float(np.maximum(np.diff(np.unique(times)).min(), np.ptp(times) / _MOST_STEPS))
        sums = np.bincount(np.round((times - times.min()) / step).astype(np.intp), self._scores)
        power = abs(np.fft.rfft(sums, _FINER * len(sums))) ** 2 / max(float(sums @ sums), TINY)
        frequencies = np.fft.rfftfreq(_FINER * len(sums))
        # A curve follows the first few cycles, and the last frequency has no sine.
        power[(frequencies < 3 / len(sums)) | (frequencies > 0.45)] = 0.0
        if power.max() < np.log(len(sums) / level):
            return None
        period = float(1 / frequencies[power.argmax()])
        # A whole number of steps wins if it is within the peak's 99% interval.
        is_whole = np.interp(1 / round(period), frequencies, power) > power.max() - 3.3
        return round(period) if is_whole else period, step

    def take_up(self, found: Evidence) -> None:
        """Move the means towards the events of each cell, so that a pattern is found only once."""
        codes, prior = found.cut.codes, self._dispersion
        events, expected = np.bincount(codes, self._events), np.bincount(codes, self._expected)
        ratios = 1 + found.followed[: len(events)] * ((events + prior) / (expected + prior) - 1)
        self._set_means(self._expected * ratios[codes])

    def choose(
        self, candidates: Mapping[Key, list[Cut]], level: float, least_share: float = 0.0
    ) -> Iterator[tuple[Key, Evidence]]:
        """Yield candidates from the best on, each by the best of its cuts that is significant.

        Each must explain some share of the residuals' variance. The caller takes up those it keeps.
        """
        keys = list(candidates)
        while True:
            found = {}
            for key in keys:
                tested = map(self.evidence, candidates[key])
                if clear := [e for e in tested if e.p_value < level and e.share >= least_share]:
                    enough = _NEARLY * max(each.share for each in clear)
                    good = (each for each in clear if each.share >= enough)
                    found[key] = min(good, key=lambda each: len(each.followed))
            if not found:
                return
            ranked = sorted(found, key=lambda key: -found[key].share * found[key].cut.priority)
            best, *keys = ranked[:_SHORTLIST]
            yield best, found[best]
