"""Expressions: columns, constants, and operators or functions with their arguments."""

import re
from collections.abc import Iterator
from dataclasses import field, replace
from functools import lru_cache
from typing import Any

import numpy as np

from .._data.lags import without_lag
from .._records import cached_property, record
from .bases import Learnt
from .functions import LOGIC
from .syntax import BINDING, COMPARISONS, PREFIX_BINDING
from .transforms import TRANSFORMS, is_smooth

_PLAIN_NAME = re.compile(r"[^\W\d]\w*")
_STEPS = *LOGIC, "%in%", "%%", "%/%", "cut", "floor", "round", "as.Date", "C", "interaction"
# These can have a value where one of their arguments has none.
_GAP_FILLERS = "is.na", "ifelse", "&", "|"


@record
class Expression:
    """A column, a constant, or an operator or function with its arguments."""

    op: str
    """"column", "number" or "text"; or else the operator, or the function's name."""
    text: str
    """How the user wrote it."""
    value: Any = None
    """The column's name or the constant; for a factor, "relevel" if it was written so."""
    args: tuple["Expression", ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    """A transform's constant arguments, such as a spline's ``df``."""
    learnt: Learnt | None = None
    """What a transform took from the training rows, such as a spline's knots."""
    is_literal: bool = False
    """Whether it means what it did in a model of format 3 or before.

    There any gap in a column is a gap in it, ``==`` compares a date as text, and ``<`` compares
    numbers by value whatever their stated order.
    """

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
    def lagged(self) -> dict[str, tuple[str, ...]]:
        """The columns that it takes the lags of, each with the names of those lags."""
        calls = (part.columns for part in self.walk() if part.op == "lagged")
        return {without_lag(own[0]): own for own in calls}

    @property
    def has_step(self) -> bool:
        """Whether it makes a comparison, and so can jump."""
        return any(part.op in _STEPS for part in self.walk())

    @cached_property
    def fills_gaps(self) -> bool:
        """Whether it can have a value in a row where one of its columns has none."""
        return not self.is_literal and any(part.op in _GAP_FILLERS for part in self.walk())

    @property
    def is_smooth(self) -> bool:
        """Whether it is the basis of a smooth."""
        return is_smooth(self.op)

    @cached_property
    def identity(self) -> str:
        """Formula text that is the same for one expression, however it was spelt."""
        if self.op == "column":
            return self.value if _PLAIN_NAME.fullmatch(self.value) else _quoted(self.value, "`")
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

    def knowing(self, learnt: Iterator[Learnt | None], is_literal: bool) -> "Expression":
        """Return a copy whose `transforms` have what they learnt before, in their order."""
        args = tuple(each.knowing(learnt, is_literal) for each in self.args)
        own = next(learnt) if self.op in TRANSFORMS else None
        return replace(self, args=args, learnt=own, is_literal=is_literal)


def _quoted(text: str, mark: str) -> str:
    return mark + text.replace(mark, 2 * mark) + mark


def _written(constant: Any) -> str:
    if isinstance(constant, list):
        return f"c({', '.join(map(_written, constant))})"
    if isinstance(constant, str):
        return _quoted(constant, "'" if '"' in constant else '"')
    if isinstance(constant, bool):  # A saved formula would read True as the name of a column.
        return repr(float(constant))
    return repr(constant).replace("inf", "1e999")
