"""Evaluate an expression in some rows, and find the rows in which it is missing."""

import datetime
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from .._data.columns import Table
from .._data.dates import holds_moments, read_dates, refuse_mixed_zones, written_days
from .._data.labels import Labels, as_factor, identity
from .._data.series import PLAIN_NUMBER, Coded, as_days, as_numbers
from .._typing import Array, Mask
from .._warnings import counted
from .expressions import Expression
from .functions import ARITHMETIC, FUNCTIONS, LOGIC
from .orders import ORDERINGS, are_rising_numbers, unwrapped
from .syntax import COMPARISONS
from .transforms import FIELD, TRANSFORMS

_JOINING_DATES = *COMPARISONS, "-", "pmin", "pmax", "ifelse"


def evaluate(expression: Expression, table: Table) -> Any:
    """Return a column of numbers, a matrix of them, or a `Coded` factor."""
    op, args = expression.op, expression.args
    if op == "column":
        return table.column(table.positions[expression.value])
    if op == "number":
        return np.full(table.n_rows, expression.value)
    if op == "text":
        return Coded(np.zeros(table.n_rows, np.intp), [expression.value], "text")
    if op in _JOINING_DATES and table.columns and not expression.is_literal:
        columns = (table.column(table.positions[name]) for name in expression.columns)
        refuse_mixed_zones(columns, f"In the formula's {expression.text},")
    if op in _OF_LABELS:
        return _OF_LABELS[op](expression, table)
    values = [numbers(each, table) for each in args]
    with np.errstate(all="ignore"):
        if op in LOGIC:
            return _logic(op, values)
        if op in ARITHMETIC:
            return ARITHMETIC[op](*values) if len(values) == 2 else ARITHMETIC[op](0.0, values[0])
        if op in FUNCTIONS:
            return FUNCTIONS[op](*values)
        if op == "lagged":
            return TRANSFORMS[op].apply(values, **(expression.learnt or {}))
        x = _together(values)
        return TRANSFORMS[op].apply(np.where(np.isinf(x), np.nan, x), **(expression.learnt or {}))


def _together(columns: list[Array]) -> Array:
    return columns[0] if len(columns) == 1 else np.column_stack(columns)


def _logic(op: str, values: list[Array]) -> Coded:
    """As in R, one false side settles ``&`` whatever the other is, and one true side ``|``."""
    unknown = np.isnan(values).any(axis=0)
    if op in ("&", "|"):
        unknown &= ~np.any([_settles(op, each) for each in values], axis=0)
    return Coded(np.where(unknown, -1, LOGIC[op](*values)), [False, True], "boolean")


def _settles(op: str, side: Array) -> Mask:
    return side == 0 if op == "&" else np.abs(side) > 0


def _is_among(column: Coded, wanted: list[Any], chosen: bool = True) -> Coded:
    keys = set(map(identity, wanted))
    if column.kind == "boolean":  # R writes these as TRUE and FALSE.
        keys = {{"1": "True", "0": "False"}.get(key, key.capitalize()) for key in keys}
    same = np.array([identity(level) in keys for level in column.levels], bool)
    return Coded(np.append(same == chosen, -1)[column.codes], [False, True], "boolean")


def _has_text(column: Any) -> bool:
    return isinstance(column, Coded) and any(isinstance(each, str) for each in column.levels)


def _is_blank(expression: Expression, table: Table) -> bool:
    """Tell whether no row has a value, so that nothing shows of which type it would be."""
    has_blank = not table.blank.isdisjoint(expression.columns)
    return not table.n_rows or (has_blank and not expression.fills_gaps)


def _comparison(expression: Expression, table: Table) -> Coded:
    """Compare numbers, dates or labels with others of their kind, or with some text."""
    op, args = expression.op, expression.args
    if any(_is_blank(each, table) for each in args):
        return Coded(np.zeros(table.n_rows, np.intp), [False, True], "boolean")
    sides = [evaluate(each, table) for each in args]
    label = f"In the formula's {expression.text},"
    if "text" in (args[0].op, args[1].op):
        at = int(args[1].op == "text")
        text, column = args[at].value, sides[1 - at]
        is_equality = op in ("==", "!=")
        if is_equality and (expression.is_literal or not holds_moments(column)):
            return _is_among(as_factor(column), [text], op == "==")
        if getattr(column, "kind", "") == "date":
            read = as_days if expression.is_literal else partial(written_days, like=column)
            sides[at] = np.full(table.n_rows, read([text], label)[0])
    if all(map(_has_text, sides)) or _goes_by_order(expression, sides):
        return _logic(op, _places(expression, list(map(as_factor, sides)), label))
    return _logic(op, [_as_numbers(side, each) for side, each in zip(sides, args, strict=True)])


def _goes_by_order(comparison: Expression, sides: list[Any]) -> bool:
    """Tell whether the formula gives one side's levels an order that their values do not have."""
    if comparison.op not in ORDERINGS or comparison.is_literal:
        return False
    pairs = zip(comparison.args, sides, strict=True)
    orders = (side.levels for each, side in pairs if "levels" in unwrapped(each).options)
    return not all(map(are_rising_numbers, orders))


def _places(comparison: Expression, sides: list[Coded], label: str) -> list[Array]:
    """Give the labels of two columns the same codes: in order, if the comparison needs one."""
    levels = [level for side in sides for level in side.levels]
    if comparison.op in ORDERINGS:
        orders = [side.levels for side in sides if side.is_ordered]
        if not orders or orders[0] != orders[-1]:
            raise ValueError(
                f"{label} text has no order, or two different ones. Use == or %in%, or state the "
                'order, as in factor(f, levels=c("low", "high")).'
            )
        levels = orders[0]
    known = Labels(list(dict.fromkeys(levels)))
    name = comparison.args[not sides[0].is_ordered].text
    places = [[known.find(level, name) for level in side.levels] for side in sides]
    return [np.append(own, np.nan)[side.codes] for own, side in zip(places, sides, strict=True)]


def _member(expression: Expression, table: Table) -> Coded:
    column = evaluate(expression.args[0], table)
    wanted = expression.options["values"]
    if expression.is_literal or not holds_moments(column):
        return _is_among(as_factor(column), wanted)
    label = f"In the formula's {expression.text},"
    days = [
        each if isinstance(each, float) else written_days([each], label, column)[0]
        for each in wanted
    ]
    same = np.isin(as_days(column.levels, label), days)
    return Coded(np.append(same, -1)[column.codes], [False, True], "boolean")


def _factor(expression: Expression, table: Table) -> Coded:
    column = as_factor(evaluate(expression.args[0], table))
    if "levels" not in expression.options:
        return column
    listed = as_factor(np.array(expression.options["levels"], object, ndmin=1)).levels
    labels = np.array(expression.options.get("labels", listed), object, ndmin=1)
    if len(labels) != len(listed):
        raise ValueError(
            f"In the formula's {expression.text}, labels must name all {len(listed)} levels."
        )
    named = as_factor(labels)  # Levels that get one label become one.
    codes = np.append(named.codes, -1)[Labels(listed).codes(column)]
    return Coded(np.where(column.codes < 0, -1, codes), named.levels, "category", is_ordered=True)


def _interaction(expression: Expression, table: Table) -> Coded:
    """Join labels with a dot. As in R, the first varies fastest in the order of the levels."""
    columns = [as_factor(evaluate(each, table)) for each in expression.args]
    cells, codes = np.unique([each.codes for each in columns], axis=1, return_inverse=True)

    def order(cell: int) -> list[Any]:
        pairs = zip(columns, cells[:, cell], strict=True)
        return [k if c.kind == "category" else c.levels[k] for c, k in pairs][::-1]

    known = sorted(np.flatnonzero((cells >= 0).all(axis=0)).tolist(), key=order)
    labels = [
        ".".join(str(c.levels[k]) for c, k in zip(columns, cells[:, n], strict=True)) for n in known
    ]
    if len(set(labels)) < len(labels):
        raise ValueError(f"In the formula's {expression.text}, two cells get one name. Write a:b.")
    places = np.full(cells.shape[1], -1)
    places[known] = np.arange(len(known))
    return Coded(places[codes.ravel()], labels, "category")


def _choice(expression: Expression, table: Table) -> Any:
    """Evaluate ``ifelse``, whose result is labels if either of its choices is text."""
    test = numbers(expression.args[0], table)
    choices = expression.args[1:]
    found = [evaluate(each, table) for each in choices]
    if all(getattr(each, "kind", "date") in ("date", "boolean") for each in found):
        return np.where(
            np.isnan(test), np.nan, np.where(test, *(numbers(e, table) for e in choices))
        )
    first, second = (np.array([*map(str, c.levels), None])[c.codes] for c in map(as_factor, found))
    codes, levels = pd.factorize(np.where(np.isnan(test), None, np.where(test, first, second)))  # type: ignore[call-overload]
    return Coded(codes, levels.tolist(), "unordered")


def _is_missing(expression: Expression, table: Table) -> Coded:
    found = [mask for each in expression.args for mask in gaps_by_column(each, table).values()]
    gap = np.any([np.zeros(table.n_rows, bool), *found], axis=0)
    return Coded(gap.astype(np.int8), [False, True], "boolean")


def _as_numeric(expression: Expression, table: Table) -> Array:
    """Return numbers as they are, the numbers that text spells, or the positions of levels."""
    argument = expression.args[0]
    column = evaluate(argument, table)
    if argument.op == "cut" or "levels" in argument.options:
        return np.where(column.codes < 0, np.nan, column.codes + 1.0)
    if _has_text(column) and all(PLAIN_NUMBER.fullmatch(str(each)) for each in column.levels):
        column = column._replace(levels=list(map(float, column.levels)))
    return _as_numbers(column, argument)


def _as_date(expression: Expression, table: Table) -> Coded:
    argument = expression.args[0]
    if _is_blank(argument, table):
        return Coded(np.zeros(table.n_rows, np.intp), [datetime.date(1970, 1, 1)], "date")
    return read_dates(evaluate(argument, table), f"In the formula's {expression.text},")


_OF_LABELS: dict[str, Callable[[Expression, Table], Any]] = {
    "I": lambda expression, table: evaluate(expression.args[0], table),
    "C": _factor,
    FIELD: _factor,
    "%in%": _member,
    "interaction": _interaction,
    "ifelse": _choice,
    "is.na": _is_missing,
    "as.numeric": _as_numeric,
    "as.Date": _as_date,
    **dict.fromkeys(COMPARISONS, _comparison),
}


def gaps_by_column(expression: Expression, table: Table) -> dict[str, Mask]:
    """Return, for each column, the rows in which its gap leaves an expression without a value."""
    gaps = {n: table.gaps[n] for n in expression.columns if n in table.gaps} if table.gaps else {}
    if not (gaps and expression.fills_gaps):
        return gaps
    op, args = expression.op, expression.args
    counts: list[Any] = [op != "is.na"] * len(args)
    if op == "ifelse":
        test = _without_stand_ins(args[0], table)
        counts = [True, np.abs(test) > 0, test == 0]
    elif op in ("&", "|"):
        counts = [~_settles(op, _without_stand_ins(other, table)) for other in args[::-1]]
    found: dict[str, Mask] = {}
    for argument, rows in zip(args, counts, strict=True):
        for name, gap in gaps_by_column(argument, table).items():
            found[name] = found.get(name, False) | (gap & rows)
    return {name: gap for name, gap in found.items() if gap.any()}


def gap_in(expression: Expression, table: Table) -> Mask | None:
    """Mark the rows in which an expression is missing; None if there are none."""
    gaps = gaps_by_column(expression, table)
    return np.logical_or.reduce(list(gaps.values())) if gaps else None


def _without_stand_ins(expression: Expression, table: Table) -> Array:
    values, gap = numbers(expression, table), gap_in(expression, table)
    return values if gap is None else np.where(gap, np.nan, values)


def _as_numbers(column: Any, expression: Expression) -> Array:
    label = f"In the formula, {expression.text}"
    return np.asarray(as_numbers(column, label, dates=True), dtype=np.float64)


def numbers(expression: Expression, table: Table) -> Array:
    """Evaluate an expression that has to be numeric."""
    return _as_numbers(evaluate(expression, table), expression)


def checked(expression: Expression, table: Table, needed: Mask | None) -> Array:
    """Evaluate a numeric expression, and raise if it is not finite in a row that is needed."""
    values = numbers(expression, table)
    if np.isfinite(values.sum()):
        return values
    refuse_undefined(expression, table, needed)
    return np.nan_to_num(values, posinf=0.0, neginf=0.0)


def labelled(expression: Expression, table: Table, needed: Mask | None) -> Coded:
    """Evaluate an expression as labels, and raise if it has none in a row that is needed."""
    column = as_factor(evaluate(expression, table))
    if expression.op != "column" and column.codes.min(initial=0) < 0:
        refuse_undefined(expression, table, needed)
    if table.gaps is None or expression.op == "is.na":
        return column
    return column.with_gaps(gap_in(expression, table))


def refuse_undefined(expression: Expression, table: Table, needed: Mask | None) -> None:
    """Raise for the innermost part of an expression that has no finite value in a needed row."""

    def undefined(part: Expression) -> Mask:
        values = evaluate(part, table)
        bad = values.codes < 0 if isinstance(values, Coded) else ~np.isfinite(values.astype(float))
        return np.asarray(bad.reshape(table.n_rows, -1).any(axis=1))

    matters = undefined(expression) & (True if needed is None else needed)
    if (gap := gap_in(expression, table)) is not None:
        matters &= ~gap
    for part in expression.walk():
        if (rows := undefined(part) & matters).any():
            remedy = "Drop or correct those rows."
            if part.op in ("cut", "C"):
                remedy = "Their values lie outside its breaks or its levels."
            if part.op.startswith("log"):
                remedy = (
                    "The log of 0 or of a negative number does not exist. For zeros, use log1p."
                )
            raise ValueError(
                f"In the formula, {part.text} is not finite in {counted(int(rows.sum()), 'row')}; "
                f"the first is row {rows.argmax()} (counting from 0). {remedy}"
            )


def learning_from(expression: Expression, table: Table, repeats: Array | None) -> Expression:
    """Return a copy whose transforms have learnt from some rows, each with its repeats."""
    is_lagged = expression.op == "lagged"
    args = tuple(
        learning_from(each, table, repeats) for each in expression.args[: 1 if is_lagged else None]
    )
    # Every lag goes through the basis that the first has learnt.
    shared = [part.learnt for part in args[0].transforms] if is_lagged else []
    later = (each.knowing(iter(shared), False) for each in expression.args[len(args) :])
    expression = replace(expression, args=(*args, *later))
    if expression.op not in TRANSFORMS:
        return expression
    gap = gap_in(args[0] if is_lagged else expression, table)
    present = slice(None) if gap is None else ~gap
    values = _together([checked(each, table, None) for each in args])[present]
    try:
        if not len(values):
            raise ValueError("every value is missing.")
        learnt = TRANSFORMS[expression.op].learn(
            values, None if repeats is None else repeats[present], **expression.options
        )
    except ValueError as error:
        raise ValueError(f"In the formula's {expression.text}, {error}") from None
    return replace(expression, learnt=learnt)
