"""Expressions: columns, and the few functions of them that a formula may use."""

import re
from collections.abc import Iterator
from dataclasses import field, replace
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import pandas as pd

from .._data.columns import Table
from .._data.labels import Labels, as_factor, identity
from .._data.series import Coded, as_days, as_numbers
from .._records import cached_property, record
from .._typing import Array, Mask
from .._warnings import counted
from .bases import Learnt
from .syntax import BINDING, COMPARISONS, PREFIX_BINDING
from .transforms import TRANSFORMS

_PLAIN_NAME = re.compile(r"[^\W\d]\w*")
FUNCTIONS: dict[str, Any] = {
    name: getattr(np, name)
    for name in ("log", "log1p", "log2", "log10", "exp", "sqrt", "abs", "floor", "sin", "cos")
}
ARITHMETIC: dict[str, Any] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "^": np.power,
}
LOGIC: dict[str, Any] = {
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
    "&": np.logical_and,
    "|": np.logical_or,
    "!": np.logical_not,
}


@record
class Expression:
    """A column, a constant, or an operator or function with its arguments."""

    op: str
    """"column", "number" or "text"; or else the operator, or the function's name."""
    text: str
    """How the user wrote it."""
    value: Any = None
    """The column's name, or the constant."""
    args: tuple["Expression", ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    """A transform's constant arguments, such as a spline's ``df``."""
    learnt: Learnt | None = None
    """What a transform took from the training rows, such as a spline's knots."""

    @staticmethod
    @lru_cache(maxsize=1_024)
    def of_column(name: str) -> "Expression":
        """Return a column as it stands."""
        return Expression("column", name, name)

    def walk(self) -> Iterator["Expression"]:
        """Yield the parts, each before whatever uses it."""
        for each in self.args:
            yield from each.walk()
        yield self

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """The names of the columns that it uses."""
        return tuple(dict.fromkeys(part.value for part in self.walk() if part.op == "column"))

    @property
    def transforms(self) -> list["Expression"]:
        """The parts that learn from the training rows."""
        return [part for part in self.walk() if part.op in TRANSFORMS]

    @property
    def has_step(self) -> bool:
        """Whether it makes a comparison, and so can jump."""
        return any(
            part.op in (*LOGIC, "%in%", "cut", "floor", "C", "interaction") for part in self.walk()
        )

    @property
    def is_smooth(self) -> bool:
        """Whether it is the basis of a smooth."""
        return self.op in TRANSFORMS and TRANSFORMS[self.op].penalties is not None

    @cached_property
    def identity(self) -> str:
        """Formula text that is the same for one expression, however it was spelt."""
        if self.op == "column":
            return self.value if _PLAIN_NAME.fullmatch(self.value) else f"`{self.value}`"
        if self.op in ("number", "text"):
            return _written(self.value)
        if self.op == "%in%":
            return f"({self.args[0].identity}) %in% {_written(self.options['values'])}"
        if self.op not in BINDING | PREFIX_BINDING:
            options = [f"{key}={_written(value)}" for key, value in sorted(self.options.items())]
            return f"{self.op}({', '.join([each.identity for each in self.args] + options)})"
        if len(self.args) == 1:
            return self.op + self.args[0]._as_operand(self._binding)
        # Operators group from the left, except for powers. Comparisons do not group at all.
        left = self.args[0]._as_operand(self._binding + (self.op in ("^", *COMPARISONS)))
        right = self.args[1]._as_operand(self._binding + (self.op != "^"))
        return f"{left} {self.op} {right}"

    @property
    def _binding(self) -> float:
        return (PREFIX_BINDING if len(self.args) == 1 and self.op != "%in%" else BINDING).get(
            self.op, np.inf
        )

    def _as_operand(self, least_binding: float) -> str:
        return self.identity if self._binding >= least_binding else f"({self.identity})"

    def learning_from(self, table: Table, repeats: Array | None) -> "Expression":
        """Return a copy whose transforms have learnt from some rows, each with its repeats."""
        args = tuple(each.learning_from(table, repeats) for each in self.args)
        if self.op not in TRANSFORMS:
            return replace(self, args=args)
        gap = table.gap_in(self.columns)
        present = slice(None) if gap is None else ~gap
        values = _together([checked(each, table, None) for each in args])[present]
        try:
            if not len(values):
                raise ValueError("every value is missing.")
            learnt = TRANSFORMS[self.op].learn(
                values, None if repeats is None else repeats[present], **self.options
            )
        except ValueError as error:
            raise ValueError(f"In the formula's {self.text}, {error}") from None
        return replace(self, args=args, learnt=learnt)

    def knowing(self, learnt: Iterator[Learnt]) -> "Expression":
        """Return a copy whose `transforms` have what they learnt before, in their order."""
        args = tuple(each.knowing(learnt) for each in self.args)
        return replace(self, args=args, learnt=next(learnt) if self.op in TRANSFORMS else None)


def _written(constant: Any) -> str:
    if isinstance(constant, list):
        return f"c({', '.join(map(_written, constant))})"
    if isinstance(constant, str):
        return f"'{constant}'" if '"' in constant else f'"{constant}"'
    return repr(constant).replace("inf", "1e999")


def evaluate(expression: Expression, table: Table) -> Any:
    """Return a column of numbers, a matrix of them, or a `Coded` factor."""
    op, args = expression.op, expression.args
    if op == "column":
        return table.column(table.positions[expression.value])
    if op == "number":
        return np.full(table.n_rows, expression.value)
    if op == "text":
        return Coded(np.zeros(table.n_rows, np.intp), [expression.value], "text")
    if op == "I":
        return evaluate(args[0], table)
    if op in _OF_LABELS:
        return _OF_LABELS[op](expression, table)
    if op in COMPARISONS and any(each.op == "text" for each in args):
        return _compare_text(expression, table)
    values = [numbers(each, table) for each in args]
    with np.errstate(all="ignore"):
        if op in LOGIC:
            unknown = np.isnan(values).any(axis=0)
            return Coded(np.where(unknown, -1, LOGIC[op](*values)), [False, True], "boolean")
        if op in ARITHMETIC:
            return ARITHMETIC[op](*values) if len(values) == 2 else ARITHMETIC[op](0.0, values[0])
        if op in ("pmin", "pmax"):
            return reduce(np.minimum if op == "pmin" else np.maximum, values)
        if op in FUNCTIONS:
            return FUNCTIONS[op](values[0])
        x = _together(values)
        return TRANSFORMS[op].apply(np.where(np.isinf(x), np.nan, x), **(expression.learnt or {}))


def _together(columns: list[Array]) -> Array:
    return columns[0] if len(columns) == 1 else np.column_stack(columns)


def _is_among(column: Coded, wanted: list[Any], chosen: bool = True) -> Coded:
    keys = set(map(identity, wanted))
    if column.kind == "boolean":  # R writes these as TRUE and FALSE.
        keys = {{"1": "True", "0": "False"}.get(key, key.capitalize()) for key in keys}
    same = np.array([identity(level) in keys for level in column.levels], bool)
    return Coded(np.append(same == chosen, -1)[column.codes], [False, True], "boolean")


def _compare_text(expression: Expression, table: Table) -> Coded:
    """Compare labels with some text, or dates with a date that is written as text."""
    op = expression.op
    (other, text) = sorted(expression.args, key=lambda each: each.op == "text")
    column = evaluate(other, table)
    if op in ("==", "!="):
        return _is_among(as_factor(column), [text.value], op == "==")
    if getattr(column, "kind", "") != "date":
        raise ValueError(f"In the formula's {expression.text}, text has no order. Use == or %in%.")
    day = Expression("number", text.text, as_days([text.value], f"The formula's {text.text}")[0])
    args = tuple(day if each is text else each for each in expression.args)
    return evaluate(replace(expression, args=args), table)


def _member(expression: Expression, table: Table) -> Coded:
    return _is_among(as_factor(evaluate(expression.args[0], table)), expression.options["values"])


def _factor(expression: Expression, table: Table) -> Coded:
    column = as_factor(evaluate(expression.args[0], table))
    if "levels" not in expression.options:
        return column
    listed = as_factor(np.array(expression.options["levels"], object, ndmin=1)).levels
    codes = Labels(listed).codes(column).astype(np.intp)
    return Coded(
        np.where((codes == len(listed)) | (column.codes < 0), -1, codes), listed, "category"
    )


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
    gap = table.gap_in(expression.columns)
    codes = np.zeros(table.n_rows, np.int8) if gap is None else gap.astype(np.int8)
    return Coded(codes, [False, True], "boolean")


_OF_LABELS = {
    "C": _factor,
    "%in%": _member,
    "interaction": _interaction,
    "ifelse": _choice,
    "is.na": _is_missing,
}


def numbers(expression: Expression, table: Table) -> Array:
    """Evaluate an expression that has to be numeric."""
    label = f"In the formula, {expression.text}"
    return np.asarray(as_numbers(evaluate(expression, table), label, dates=True), dtype=np.float64)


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
    return column.with_gaps(table.gap_in(expression.columns))


def refuse_undefined(expression: Expression, table: Table, needed: Mask | None) -> None:
    """Raise for the innermost part of an expression that has no finite value in a needed row."""

    def undefined(part: Expression) -> Mask:
        values = evaluate(part, table)
        bad = values.codes < 0 if isinstance(values, Coded) else ~np.isfinite(values.astype(float))
        return np.asarray(bad.reshape(table.n_rows, -1).any(axis=1))

    matters = undefined(expression) & (True if needed is None else needed)
    if (gap := table.gap_in(expression.columns)) is not None:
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
