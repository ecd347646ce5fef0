"""``monotonic_cst``, as linear inequalities on the coefficients of each column's terms.

Each says that the log rate does not fall from one value of the column to the next. A curve has so
many values that it could dip between two of them only by about a billionth.
"""

from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._data.columns import Table
from .._data.dates import clock_of, from_days
from .._data.headers import Header, find_column
from .._data.labels import Labels
from .._data.scan import Chunk
from .._data.series import Coded, as_numbers
from .._formula.evaluation import evaluate
from .._typing import Array, Indices
from .schema import Schema
from .term import Term
from .variables import Number, Values

# The range is cut into so many even pieces, and again at so many quantiles, and each piece again.
_PIECES = 64
# A step in a curve's slope is looked for this far from its place, as a share of the range.
_BESIDE = 1e-7
# Beyond the training range, these could turn round.
_TURNING = "poly", "bs", "harmonic", "sin", "cos", "abs", "ifelse", "^", "/", "%%"


class Monotone(NamedTuple):
    """The constraint on one column."""

    column: str
    slots: Indices
    rises: Array
    """A row for each step along the column. Its product with the coefficients is at least 0."""
    levels: list[Any]
    """If each step leads to the next level of a factor: those levels. Otherwise empty."""


def read_directions(constraints: Any, header: Header) -> dict[str, int]:
    """Return the direction of each column that is constrained."""
    if constraints is None:
        return {}
    if isinstance(constraints, pd.Series):
        constraints = constraints.to_dict()
    if isinstance(constraints, Mapping):
        names = [header.names[find_column(key, *header, "monotonic_cst")] for key in constraints]
        signs = list(constraints.values())
    elif np.shape(constraints) == (len(header.names),):
        names, signs = header.names, list(constraints)
    else:
        raise ValueError(
            "monotonic_cst must be a dict by column, such as {'age': 1}, or have an entry for "
            f"each of the {len(header.names)} columns of X, not {constraints!r}."
        )
    for name, sign in zip(names, signs, strict=True):
        if not isinstance(sign, Real) or isinstance(sign, bool) or sign not in (-1, 0, 1):
            raise ValueError(f"monotonic_cst for {name!r} must be 1, -1 or 0, not {sign!r}.")
    return {name: int(sign) for name, sign in zip(names, signs, strict=True) if sign}


def _own_terms(schema: Schema, name: str) -> list[Term]:
    """Return a column's terms, and raise unless they alone make its effect."""
    terms = [term for term in schema.terms() if name in term.sources and not term.is_for_gaps]
    shared = [term.label for term in terms if len(term.sources) > 1]
    shared += [f"the random effects of {t.label}" for t in schema.random if name in t.sources]
    if name in schema.lagged:
        raise ValueError(f"monotonic_cst cannot hold for {name!r}, whose terms are of its lags.")
    if shared:
        raise ValueError(
            f"monotonic_cst cannot hold for {name!r}, which is in an interaction: {shared[0]}. "
            "Give it terms of its own only."
        )
    if terms and name in schema.offsets.sources:
        raise ValueError(
            f"monotonic_cst cannot hold for {name!r}, whose offset would move the price too. "
            "Give it either terms or an offset."
        )
    if not terms and name in (*schema.roles.values(), *schema.offsets.sources):
        raise ValueError(f"monotonic_cst names {name!r}, which is not a predictor.")
    return [term for term in terms if term.slots]


def _in_order(column: Coded, present: Indices, name: str, terms: list[Term]) -> Indices:
    """Return the codes of a factor's levels, from the lowest to the highest."""
    levels = [column.levels[code] for code in present]
    has_own_order = column.kind == "date" or all(isinstance(each, Real) for each in levels)
    if has_own_order and not column.is_ordered:
        return present[np.argsort(np.array(levels, object))]
    parts = (part for term in terms for each in term.variables for part in each.expression.walk())
    for part in parts:
        if part.op == "C" and "levels" in part.options and part.args[0].op == "column":
            stated = Labels(list(np.array(part.options["levels"], object, ndmin=1)))
            return present[np.argsort(stated.codes(column._replace(codes=present)))]
    if column.is_ordered:
        return present
    raise ValueError(
        f"monotonic_cst needs an order, and the levels of {name!r} have none. Make it an ordered "
        f'categorical, or write factor({name}, levels=c("low", "high")) in the formula.'
    )


def _places(x: Array, terms: list[Term]) -> Array:
    """Return numbers across a column's range, which crowd where its terms can bend or jump."""
    low, high = float(x.min()), float(x.max())
    parts = [part for term in terms for each in term.variables for part in each.expression.walk()]
    if all(part.op == "column" for part in parts) or low == high:
        return np.array([low, high])
    shares = np.linspace(0, 1, _PIECES + 1)
    distinct = np.sort(pd.unique(x)).astype(float)
    corners = np.union1d(np.quantile(distinct, shares), low + (high - low) * shares[1:-1])
    even = corners[:-1, None] + np.outer(np.diff(corners), shares[:-1])
    marks = [low, high, *(part.value for part in parts if part.op == "number")]
    marks += [edge for part in parts if part.op == "cut" for edge in (part.learnt or {})["edges"]]
    beside = np.add.outer(marks, (high - low) * _BESIDE * np.array([-1, 0, 1]))
    few = distinct if len(distinct) <= _PIECES**2 else distinct[:0]
    places = np.concatenate([beside.ravel(), few, even.ravel()])
    places = np.unique(places[(places >= low) & (places <= high)])
    # Two that differ only by rounding would give a step of no direction.
    return places[np.diff(places, prepend=-np.inf) > (high - low) * _BESIDE / 2]


def _along(schema: Schema, head: Chunk, name: str, terms: list[Term]) -> Any:
    """Return a column whose values rise through all that the fit saw."""
    table = head.table
    column = table.column(table.positions[name])
    gap = table.gap_in([name])
    rows = head.of_kept(np.arange(table.n_rows))
    rows = rows if gap is None else rows[~gap[rows]]
    is_factor = schema.factor_of(name) or schema.labelled_values(name)
    if not isinstance(column, Coded):
        return np.unique(column[rows]) if is_factor else _places(column[rows], terms)
    if column.kind == "date" and not is_factor:
        clock = clock_of(column.levels[0])
        days = _places(as_numbers(column, name, dates=True)[rows], terms)
        return Coded(np.arange(len(days)), [from_days(each, clock) for each in days], "date")
    present = np.flatnonzero(np.bincount(column.codes[rows]))
    return column._replace(codes=_in_order(column, present, name, terms))


def _constraint(schema: Schema, head: Chunk, name: str, terms: list[Term], sign: int) -> Monotone:
    column = _along(schema, head, name, terms)
    size = len(column.codes if isinstance(column, Coded) else column)
    table = Table([name], True, size, columns=[column])
    factors = [factor for term in terms for factor in term.factors]
    # A band with no rows has no coefficient to constrain.
    is_known = np.ones(size, bool)
    for factor in factors:
        found = evaluate(factor.expression, table)
        is_known &= found.codes >= 0 if isinstance(found, Coded) else True
        is_known &= Values(table, is_known).codes(factor) < len(factor.levels)
    values = Values(table.take(np.flatnonzero(is_known)))
    matrix = np.hstack([term.matrix(values) for term in terms])
    rises = sign * np.diff(matrix, axis=0)
    is_step = np.abs(rises).max(axis=1, initial=0.0) > 0
    levels = []
    if len(factors) == len(terms) == len(terms[0].variables) == 1:
        codes = values.codes(factors[0])[np.append(True, is_step)]
        levels = [factors[0].levels[code] for code in codes]
    slots = np.array([slot for term in terms for slot in term.slots])
    return Monotone(name, slots, rises[is_step], levels)


def constraints_of(schema: Schema, head: Chunk, directions: dict[str, int]) -> list[Monotone]:
    """Return the inequalities. A column that has no terms has no effect, and needs none."""
    own = {name: _own_terms(schema, name) for name in directions}
    found = (_constraint(schema, head, n, own[n], directions[n]) for n in directions if own[n])
    return [each for each in found if len(each.rises)]


def could_turn(schema: Schema, name: str) -> bool:
    """Tell whether a column's effect could turn beyond its range, where no constraint holds."""
    own = [each for each in schema.variables if each.expression.op != "is.na"]
    own = [each for each in own if name in each.expression.columns]
    parts = [part for each in own for part in each.expression.walk()]
    is_a_sum = sum(part.op == "column" for part in parts) > 1
    has_number = any(isinstance(each, Number) for each in own)
    can_turn = is_a_sum or any(part.op in _TURNING for part in parts)
    return can_turn and has_number and not schema.factor_of(name)
