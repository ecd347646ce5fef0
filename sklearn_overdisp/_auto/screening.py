"""Screen columns, and pairs of them, for patterns in the residuals of a fit.

Each is cut into cells, and the Poisson scores are summed within those. A cell's variance is the
larger of the model's and what its own rows show, so that a few wild rows are no evidence.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from scipy import stats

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


class Cells(NamedTuple):
    """A column, cut into levels or bands."""

    codes: Indices
    size: int


class Evidence(NamedTuple):
    """What some cells show."""

    gain: float
    """About how far they could lower the deviance, beyond chance."""
    p_value: float
    cells: tuple[Cells, ...]


def _crossed(cells: Sequence[Cells]) -> Indices:
    codes = cells[0].codes.astype(np.intp)
    return codes * cells[1].size + cells[1].codes if len(cells) > 1 else codes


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
        self._repeats = repeats
        self._set_means(weight * mean)

    def _set_means(self, expected: Array) -> None:
        self._expected = expected
        self._scores = self._events - expected
        self._squares = self._scores**2 / self._repeats
        pearson = (self._scores**2 / np.maximum(expected, TINY)).sum() / self._repeats.sum()
        self._dispersion = max(
            min(pearson, self._squares.sum() / expected.sum()), _LEAST_DISPERSION
        )

    def evidence(self, cells: tuple[Cells, ...]) -> Evidence:
        """Test one column's cells, or what a pair's show beyond their margins."""
        codes = _crossed(cells)
        shape = [each.size for each in cells]
        sums, squares, expected = (
            np.bincount(codes, each, np.prod(shape)).reshape(shape)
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
            return Evidence(0.0, 1.0, cells)
        variances = np.maximum(squares, self._dispersion * expected)[counted]
        for k in [*range(len(cells))] * 3:
            totals = np.maximum(expected.sum(k, keepdims=True), TINY)
            sums -= expected * sums.sum(k, keepdims=True) / totals
        statistic = max((sums[counted] ** 2 / variances).sum(), df)
        gain = (sums[counted] ** 2 / expected[counted]).sum() * (1 - df / statistic)
        return Evidence(float(gain), float(stats.chi2.sf(statistic, df)), cells)

    def likeness(self, cells: Cells) -> tuple[float, float]:
        """Return the correlation of residuals that share a cell, and its z-score.

        Unlike `evidence`, this keeps its power where each cell has only a few rows.
        """
        scale = np.sqrt(self._dispersion * np.maximum(self._expected, TINY) * self._repeats)
        residuals = np.clip(self._scores / scale, -_WILD, _WILD)
        residuals -= np.average(residuals, weights=self._repeats)
        sizes, sums, squares, fourths = (
            np.bincount(cells.codes, self._repeats * residuals**power) for power in (0, 1, 2, 4)
        )
        sizes = np.maximum(sizes, 1.0)
        products = ((sums**2 - squares) / sizes).sum()
        variance = 2 * ((squares**2 - fourths) / sizes**2).sum()
        most = (squares * (sizes - 1) / sizes).sum()
        return float(products / max(most, TINY)), float(products / np.sqrt(max(variance, TINY)))

    def _take_up(self, cells: tuple[Cells, ...]) -> None:
        """Move the means towards the events of each cell, so that a pattern is found only once."""
        codes = _crossed(cells)
        prior = self._dispersion
        ratios = (np.bincount(codes, self._events) + prior) / (
            np.bincount(codes, self._expected) + prior
        )
        self._set_means(self._expected * ratios[codes])

    def choose(
        self, candidates: Mapping[Key, list[tuple[Cells, ...]]], level: float, most: int
    ) -> dict[Key, Evidence]:
        """Pick candidates one at a time, each by the best of its cuts that is significant."""
        chosen: dict[Key, Evidence] = {}
        keys = list(candidates)
        while len(chosen) < most:
            found = {}
            for key in keys:
                if clear := [e for e in map(self.evidence, candidates[key]) if e.p_value < level]:
                    found[key] = max(clear, key=lambda each: each.gain)
            if not found:
                break
            best, *keys = sorted(found, key=lambda key: -found[key].gain)[:_SHORTLIST]
            chosen[best] = found[best]
            self._take_up(found[best].cells)
        return chosen
