"""The values that a rating table lists for one column."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..._data.dates import NUMBERS, from_days, from_text
from ..._data.series import MISSING
from ..._inference.fitted import Fitted
from ..._terms.schema import Schema
from ..._terms.variables import Factor, Variable
from .bands import Band, find_bands

_MOST_ROUND_VALUES = 20
_MOST_WHOLE_LABELS = 200
_FEW_STEPS = 5
# A positive number whose largest value is over so many times its least gets logarithmic steps.
_WIDE = 100


class Entry(NamedTuple):
    """One value of a column."""

    shown: Any
    """A label, a number, a date or a band."""
    priced: Any
    """What the column holds in a row that has it."""
    kind: str = "value"
    """Or "gap", or "unseen" for a band or for any level that the fit did not see."""


GAP = Entry(np.nan, None, "gap")


def is_wide(low: float, high: float) -> bool:
    """Tell whether a range is best followed on the log scale."""
    return 0 < _WIDE * low < high


def _round_values(low: float, high: float, bends: bool) -> list[float]:
    """Return multiples of 1, 2 or 5 times a power of ten.

    They are whole if both limits are, unless that leaves too few to follow a curve.
    """
    if low == high:
        return [low]
    is_whole = not (low % 1 or high % 1 or (bends and high - low < _FEW_STEPS))
    least = max((high - low) / _MOST_ROUND_VALUES, float(is_whole))
    power = math.floor(math.log10(least))
    step = next(each * 10.0**power for each in (1, 2, 5, 10) if each * 10.0**power >= least)
    multiples = np.arange(math.ceil(low / step), math.floor(high / step) + 1)
    return list(np.round(multiples * step, max(-power, 0)).tolist())


def _logarithmic_values(low: float, high: float) -> list[float]:
    """Return 1, 2 and 5 times each power of ten, down to a millionth of the largest."""
    low = max(low, high * 1e-6)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    values = (float(f"{digit}e{power}") for power in powers for digit in (1, 2, 5))
    return [each for each in values if low <= each <= high]


def entry_of(schema: Schema, name: str, value: Any) -> Entry:
    """Read a label, or a value that the user lists. Text may stand for a gap or for a date."""
    parts = (part for each in schema.expressions for part in each.walk())
    is_tested = any(part.op == "is.na" and name in part.columns for part in parts)
    if isinstance(value, str) and value == MISSING:
        is_gap = is_tested or schema.handle_missing == "indicate"
        return Entry(value, None, "gap") if is_gap else Entry(value, value)
    if isinstance(value, str) and (clock := schema.clocks.get(name, NUMBERS)) != NUMBERS:
        return Entry(value, from_text(value, clock, f"In the values of {name!r},"))
    return Entry(value, None, "gap") if pd.isna(value) else Entry(value, value)


def _bands(fitted: Fitted, name: str, variables: Sequence[Variable]) -> list[Band]:
    """Return the bands within which some variables of a number stay as they are."""
    if not variables:
        return []
    clock = fitted.schema.clocks.get(name, NUMBERS)
    bands = find_bands(variables, name, clock, *fitted.ranges[name]) or []

    def is_wanted(band: Band) -> bool:
        """Leave out the stretches between the levels of a factor of whole numbers."""
        left, right = band.edges.left, band.edges.right
        is_between = clock == NUMBERS and left % 1 == 0 and right == left + 1
        return not (is_between and band.edges.closed == "neither")

    prices_unseen = fitted.schema.handle_unknown != "error"
    return [each for each in bands if each.is_known or (prices_unseen and is_wanted(each))]


def _of_number(fitted: Fitted, name: str, variables: Sequence[Variable]) -> list[Entry]:
    """Return a number's bands if they say all, or else round values, with one in each band."""
    low, high = fitted.ranges[name]
    clock = fitted.schema.clocks.get(name, NUMBERS)

    def typed(value: float) -> Any:
        return value if clock == NUMBERS else from_days(value, clock)

    own = [each for each in variables if each.expression.op != "is.na"]
    alone = [each for each in own if each.expression.columns == (name,)]
    steps = [each for each in alone if isinstance(each, Factor) or each.expression.has_step]
    if len(steps) == len(own) and (bands := _bands(fitted, name, own)):
        return [Entry(b.edges, typed(b.inside), "value" if b.is_known else "unseen") for b in bands]
    bands = _bands(fitted, name, [each for each in alone if isinstance(each, Factor)])
    is_label = any(each.expression.op == "interaction" for each in own)
    if is_label and not (low % 1 or high % 1) and high - low <= _MOST_WHOLE_LABELS:
        return [Entry(each, each) for each in map(typed, range(int(low), int(high) + 1))]
    values = _round_values(low, high, any(each.expression.op != "column" for each in own))
    if clock == NUMBERS and is_wide(low, high):  # The last step may be far short of the end.
        rungs = _logarithmic_values(low, high)
        values = rungs + [each for each in values[-1:] if each > rungs[-1]]
    missed = (b for b in bands if b.is_known and not any(typed(v) in b.edges for v in values))
    return [Entry(v, v) for v in map(typed, sorted([*values, *(b.inside for b in missed)]))]


def known_entries(fitted: Fitted, name: str, variables: Sequence[Variable]) -> list[Entry]:
    """Return what the fit saw of a column, which some variables use."""
    schema = fitted.schema
    if name in schema.known_labels:
        return [entry_of(schema, name, each) for each in schema.known_labels[name].known]
    if labelled := schema.labelled_values(name):
        return [entry_of(schema, name, each) for each in labelled]
    has_text = any(part.op == "text" for each in variables for part in each.expression.walk())
    if name not in fitted.ranges or (has_text and name not in schema.clocks):
        raise ValueError(
            f"The model does not know the values of {name!r}, as one from an earlier release may "
            "not. Fit it again, or list them in rating_table's values=."
        )
    return _of_number(fitted, name, variables) + [GAP] * (name in schema.gapped)


def further_entries(schema: Schema, name: str, known: list[Entry]) -> list[Entry]:
    """Return those for a gap and for a level that the fit did not see, if the model prices them."""
    is_absorbed = any(name in term.sources for term in schema.absorbed)
    # An unseen level among several absorbed factors gets a rate that depends on the others'.
    if schema.handle_unknown == "error" or (is_absorbed and len(schema.absorbed) > 1):
        return []
    has_gap = any(each.kind == "gap" for each in known)
    may_lack = schema.handle_missing == "indicate" and name not in schema.offsets.sources
    found = [GAP] * (may_lack and not has_gap)
    is_mapped = any(term.kind == "field" and name in term.sources for term in schema.terms())
    if name not in schema.known_labels or schema.labelled_values(name) or is_mapped:
        return found
    labels = [each for each in schema.known_labels[name].known if each != MISSING]
    if all(isinstance(each, bool) for each in labels):
        return found
    new: Any = "(unseen)"
    if all(isinstance(each, Real) for each in labels):
        new = 2 * max(map(abs, labels)) + 1
    elif isinstance(last := known[0].priced, pd.Timestamp):
        new = last - pd.Timedelta(days=36_500)
    return [*found, Entry(None, new, "unseen")]
