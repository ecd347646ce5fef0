"""Expressions: columns, and the few functions of them that a formula may use."""

import re
from collections.abc import Iterator
from dataclasses import field, replace
from functools import lru_cache
from typing import Any

import numpy as np

from .._data.columns import Table
from .._data.labels import as_factor, identity
from .._data.series import Coded, as_numbers
from .._records import cached_property, record
from .._typing import Array, Mask
from .._warnings import counted
from .bases import TRANSFORMS, Learnt
from .syntax import BINDING, COMPARISONS, PREFIX_BINDING

_PLAIN_NAME = re.compile(r"[^\W\d]\w*")
FUNCTIONS: dict[str, Any] = {
    name: getattr(np, name) for name in ("log", "log1p", "log2", "log10", "exp", "sqrt", "abs")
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
        return any(part.op in LOGIC for part in self.walk())

    @cached_property
    def identity(self) -> str:
        """Formula text that is the same for one expression, however it was spelt."""
        if self.op == "column":
            return self.value if _PLAIN_NAME.fullmatch(self.value) else f"`{self.value}`"
        if self.op in ("number", "text"):
            return _written(self.value)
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
        return (PREFIX_BINDING if len(self.args) == 1 else BINDING).get(self.op, np.inf)

    def _as_operand(self, least_binding: float) -> str:
        return self.identity if self._binding >= least_binding else f"({self.identity})"

    def learning_from(self, table: Table, repeats: Array | None) -> "Expression":
        """Return a copy whose transforms have learnt from some rows, each with its repeats."""
        args = tuple(each.learning_from(table, repeats) for each in self.args)
        if self.op not in TRANSFORMS:
            return replace(self, args=args)
        values = checked(args[0], table, None)
        try:
            learnt = TRANSFORMS[self.op].learn(values, repeats, **self.options)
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
    if op == "C":
        return as_factor(evaluate(args[0], table))
    if op in ("==", "!=") and any(each.op == "text" for each in args):
        return _compare_text(expression, table)
    values = [numbers(each, table) for each in args]
    with np.errstate(all="ignore"):
        if op in LOGIC:
            unknown = np.isnan(values).any(axis=0)
            return Coded(np.where(unknown, -1, LOGIC[op](*values)), [False, True], "boolean")
        if op in ARITHMETIC:
            return ARITHMETIC[op](*values) if len(values) == 2 else ARITHMETIC[op](0.0, values[0])
        if op in FUNCTIONS:
            return FUNCTIONS[op](values[0])
        finite = np.where(np.isinf(values[0]), np.nan, values[0])
        return TRANSFORMS[op].apply(finite, **(expression.learnt or {}))


def _compare_text(expression: Expression, table: Table) -> Coded:
    other, text = sorted(expression.args, key=lambda each: each.op == "text")
    column = as_factor(evaluate(other, table))
    wanted = identity(text.value)
    if column.kind == "boolean":  # R writes these as TRUE and FALSE.
        wanted = wanted.capitalize()
    same = np.array([identity(level) == wanted for level in column.levels], bool)
    results = np.append(same == (expression.op == "=="), -1)
    return Coded(results[column.codes], [False, True], "boolean")


def numbers(expression: Expression, table: Table) -> Array:
    """Evaluate an expression that has to be numeric."""
    label = f"In the formula, {expression.text}"
    return np.asarray(as_numbers(evaluate(expression, table), label), dtype=np.float64)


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
    return column


def refuse_undefined(expression: Expression, table: Table, needed: Mask | None) -> None:
    """Raise for the innermost part of an expression that has no finite value in a needed row."""

    def undefined(part: Expression) -> Mask:
        values = evaluate(part, table)
        bad = values.codes < 0 if isinstance(values, Coded) else ~np.isfinite(values.astype(float))
        return np.asarray(bad.reshape(table.n_rows, -1).any(axis=1))

    matters = undefined(expression) & (True if needed is None else needed)
    for part in expression.walk():
        if (rows := undefined(part) & matters).any():
            remedy = "Drop or correct those rows."
            if part.op.startswith("log"):
                remedy = (
                    "The log of 0 or of a negative number does not exist. For zeros, use log1p."
                )
            raise ValueError(
                f"In the formula, {part.text} is not finite in {counted(int(rows.sum()), 'row')}; "
                f"the first is row {rows.argmax()} (counting from 0). {remedy}"
            )
