"""The bands of a number within which a model's factors and steps stay as they are.

They are found from the factors' own values, so ``cut(log(x), 5)`` and ``I(x >= 65)`` have them too.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..._data.columns import Table
from ..._data.dates import NUMBERS, from_days, from_text
from ..._data.labels import as_factor
from ..._data.series import Coded, as_days
from ..._formula.evaluation import evaluate, numbers
from ..._terms.variables import Factor, Variable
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


def _level(variable: Variable, table: Table) -> Array:
    """Return a number's values or a factor's codes: -inf where it has none, and inf if unseen."""
    if not isinstance(variable, Factor):
        return np.nan_to_num(
            numbers(variable.expression, table), nan=-np.inf, posinf=-np.inf, neginf=-np.inf
        )
    own = as_factor(evaluate(variable.expression, table))
    codes = variable.labels.codes(own)
    return np.select([own.codes < 0, codes >= len(variable.levels)], [-np.inf, np.inf], codes)


def _levels(variables: Sequence[Variable], name: str, clock: str, x: Array) -> Array:
    """Return the variables' levels at some values, a row for each."""
    column: Any = x
    if clock != NUMBERS:
        column = Coded(np.arange(len(x)), [from_days(days, clock) for days in x], "date")
    table = Table([name], True, len(x), columns=[column])
    return np.column_stack([_level(each, table) for each in variables])


def _first_places(variables: Sequence[Variable], clock: str, low: float, high: float) -> Array:
    """Return places to look at: across the range, far beyond it, and at the formula's numbers."""
    parts = [part for each in variables for part in each.expression.walk()]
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
    whole = range(math.ceil(low), math.floor(high) + 1) if high - low < _MOST_BANDS else ()
    return np.unique([-far, far, *own, *whole, *beside, *np.linspace(low, high, 200)])


def _plainest(below: float, above: float, is_date: bool) -> float:
    """Return the edge that lies between two numbers which are all but the same."""
    if is_date:
        return round(below / _SECOND) * _SECOND
    return min(float(below), float(above), key=lambda each: len(repr(each)))


def find_bands(
    variables: Sequence[Variable], name: str, clock: str, low: float, high: float
) -> list[Band] | None:
    """Return the bands of a column that has a range, or None if there is no end to them."""
    is_date = clock != NUMBERS
    x = _first_places(variables, clock, low, high)
    levels = _levels(variables, name, clock, x)
    # Halve each stretch in which a level changes, until no number lies within it.
    while len(steps := np.flatnonzero((levels[1:] != levels[:-1]).any(axis=1))) <= _MOST_BANDS:
        middles = (x[steps] + x[steps + 1]) / 2
        is_wide = np.minimum(middles - x[steps], x[steps + 1] - middles) > is_date * _SECOND / 100
        if not is_wide.any():
            break
        at, middles = steps[is_wide] + 1, middles[is_wide]
        levels = np.insert(levels, at, _levels(variables, name, clock, middles), axis=0)
        x = np.insert(x, at, middles)
    else:
        return None
    edges = np.array([x[0], *(_plainest(x[k], x[k + 1], is_date) for k in steps), x[-1]])
    # A band of one value has the width of its rounding error, as with log(x + 1) at 0.
    for k, (before, after) in enumerate(pairwise(steps), 1):
        is_narrow = edges[k + 1] - edges[k] < 1e-12 * max(abs(edges[k]), 1)
        if is_narrow and x[before] < (plain := round(edges[k], 9) + 0.0) <= x[after]:
            edges[k : k + 2] = plain
    at_edges = _levels(variables, name, clock, edges)
    shown: Any = (
        [from_days(e, clock) for e in edges] if is_date else [-np.inf, *edges[1:-1], np.inf]
    )
    bands = []
    for k, (first, last) in enumerate(pairwise([0, *(steps + 1), len(x)])):
        own = levels[first]
        has_left = k > 0 and (at_edges[k] == own).all()
        has_right = last < len(x) and (at_edges[k + 1] == own).all()
        if own.min() > -np.inf:
            interval = pd.Interval(shown[k], shown[k + 1], _CLOSED[int(has_left)][int(has_right)])
            inside = np.clip([low, high], x[first], x[last - 1]).mean()
            bands.append(Band(interval, float(inside), bool(own.max() < np.inf)))
    return bands
