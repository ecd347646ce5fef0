"""The bands of a number within which a model's factors keep their levels.

They are found from the factors' own values, so ``cut(log(x), 5)`` and ``I(x >= 65)`` have them too.
"""

from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..._data.columns import Table
from ..._data.dates import NUMBERS, from_days, from_text
from ..._data.labels import as_factor
from ..._data.series import Coded, as_days
from ..._formula.evaluation import evaluate
from ..._terms.variables import Factor
from ..._typing import Array

_MOST_BANDS = 2_000
# A band that reaches so many times the range beyond it has no end.
_FAR = 1e6
# Dates go only so many days from 1970, and to the second.
_LAST_DAY, _SECOND = 100_000.0, 1 / 86_400
_CLOSED: Any = [["neither", "right"], ["left", "both"]]


class Band(NamedTuple):
    """A band, and a number within it. For dates that is in days."""

    edges: "pd.Interval[Any]"
    inside: float
    is_known: bool
    """Whether the fit saw its levels."""


def _levels(factors: list[Factor], name: str, clock: str, x: Array) -> Array:
    """Return each factor's level at some values, a row for each; -1 where it has none."""
    column: Any = x
    if clock != NUMBERS:
        column = Coded(np.arange(len(x)), [from_days(days, clock) for days in x], "date")
    table = Table([name], True, len(x), columns=[column])
    found = [as_factor(evaluate(each.expression, table)) for each in factors]
    pairs = zip(factors, found, strict=True)
    codes = [np.where(own.codes < 0, -1, f.labels.codes(own).astype(int)) for f, own in pairs]
    return np.transpose(codes)


def _first_places(factors: list[Factor], clock: str, low: float, high: float) -> Array:
    """Return places to look at: across the range, far beyond it, and at the formula's numbers."""
    parts = [part for each in factors for part in each.expression.walk()]
    is_date = clock != NUMBERS
    written = [part.value for part in parts if part.op in ("number", "text")]
    written += [each for part in parts if part.op == "%in%" for each in part.options["values"]]
    marks = [0.0, *(each for each in written if not isinstance(each, str))]
    for text in (each for each in written if is_date and isinstance(each, str)):
        with suppress(ValueError):  # It may be a label that ifelse gives.
            marks += as_days([from_text(text, clock, "")], "").tolist()
    marks += [e for part in parts if part.op == "cut" for e in (part.learnt or {})["edges"]]
    far = _LAST_DAY if is_date else _FAR * max(abs(low), abs(high), 1.0)
    own = np.clip(marks, -far, far)
    beside = np.nextafter(own, [[-np.inf], [np.inf]]).ravel().clip(-far, far)
    return np.unique([-far, far, *own, *beside, *np.linspace(low, high, 200)])


def _plainest(below: float, above: float, is_date: bool) -> float:
    """Return the edge that lies between two numbers which are all but the same."""
    if is_date:
        return round(below / _SECOND) * _SECOND
    return min(float(below), float(above), key=lambda each: len(repr(each)))


def find_bands(
    factors: list[Factor], name: str, clock: str, low: float, high: float
) -> list[Band] | None:
    """Return the bands of a column that has a range, or None if there is no end to them."""
    is_date = clock != NUMBERS
    x = _first_places(factors, clock, low, high)
    levels = _levels(factors, name, clock, x)
    # Halve each stretch in which a level changes, until no number lies within it.
    while len(steps := np.flatnonzero(np.diff(levels, axis=0).any(axis=1))) <= _MOST_BANDS:
        middles = (x[steps] + x[steps + 1]) / 2
        is_wide = np.minimum(middles - x[steps], x[steps + 1] - middles) > is_date * _SECOND / 100
        if not is_wide.any():
            break
        at, middles = steps[is_wide] + 1, middles[is_wide]
        levels = np.insert(levels, at, _levels(factors, name, clock, middles), axis=0)
        x = np.insert(x, at, middles)
    else:
        return None
    edges = np.array([x[0], *(_plainest(x[k], x[k + 1], is_date) for k in steps), x[-1]])
    at_edges = _levels(factors, name, clock, edges)
    shown: Any = (
        [from_days(e, clock) for e in edges] if is_date else [-np.inf, *edges[1:-1], np.inf]
    )
    n_levels = [len(each.levels) for each in factors]
    bands = []
    for k, (first, last) in enumerate(pairwise([0, *(steps + 1), len(x)])):
        own = levels[first]
        has_left = k > 0 and (at_edges[k] == own).all()
        has_right = last < len(x) and (at_edges[k + 1] == own).all()
        if own.min() >= 0:
            interval = pd.Interval(shown[k], shown[k + 1], _CLOSED[int(has_left)][int(has_right)])
            inside = np.clip([low, high], x[first], x[last - 1]).mean()
            bands.append(Band(interval, float(inside), bool((own < n_levels).all())))
    return bands
