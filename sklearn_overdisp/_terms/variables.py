"""Variables, which are what terms multiply, and their values in some rows."""

from typing import Any

import numpy as np

from .._data.columns import Table
from .._data.labels import Labels, nearest_level
from .._data.series import Coded
from .._formula.checker import from_plain, to_plain
from .._formula.evaluation import checked, gap_in, gaps_by_column, labelled
from .._formula.expressions import Expression
from .._formula.transforms import FIELD, TRANSFORMS
from .._records import record
from .._typing import Array, Indices, Mask
from .._warnings import DataWarning, listing, warn

_LINES = "column", "center", "scale"


def own_column(expression: Expression) -> str | None:
    """Return the column whose values an expression gives unchanged, if there is one."""
    is_itself = expression.op in ("C", FIELD) and "labels" not in expression.options
    inner = expression.args[0] if is_itself else expression
    return inner.value if inner.op == "column" else None


@record
class Number:
    """A quantity: one column, or the several of a basis such as a spline."""

    expression: Expression
    fill: Array | None = None
    """Each column's mean, which stands in where a value is missing."""

    @property
    def suffixes(self) -> list[str]:
        """What tells its columns apart in their names."""
        learnt = self.expression.learnt
        return [""] if learnt is None else TRANSFORMS[self.expression.op].suffixes(learnt)

    def plain(self) -> Any:
        """Return the saved form."""
        return {"number": to_plain(self.expression), "fill": self.fill}


@record
class Factor:
    """A variable whose values are labels."""

    expression: Expression
    labels: Labels
    reference: int = 0
    """The position of the level that the others are compared with."""
    shares: Array | None = None
    """Each level's share of the training rows."""

    @property
    def levels(self) -> list[Any]:
        """The labels that the fit saw."""
        return self.labels.known

    @property
    def column(self) -> str | None:
        """The column whose own values are the levels, as in ``site`` or ``C(year)``."""
        return own_column(self.expression)

    def plain(self) -> Any:
        """Return the saved form."""
        return {
            "factor": to_plain(self.expression),
            "levels": self.levels,
            "precision": self.labels.precision,
            "reference": self.reference,
            "shares": self.shares,
        }


Variable = Number | Factor


def variable_from_plain(plain: dict[str, Any]) -> Any:
    """Rebuild a variable from its saved form."""
    if "number" in plain:
        return Number(from_plain(plain["number"]), plain.get("fill"))
    labels = Labels(plain["levels"], plain["precision"])
    return Factor(from_plain(plain["factor"]), labels, plain["reference"], plain["shares"])


def _spans_lags(outer: Expression, inner: Expression) -> bool:
    """Tell whether a cross-basis spans another, or a function of one lag."""
    lags = inner.args if inner.op == "lagged" else (inner,)
    own = (inner.learnt or {})["basis"] if inner.op == "lagged" else np.ones((1, 1))
    places = np.array([[spans(Number(a), Number(b)) for b in lags] for a in outer.args])
    basis, wanted = (outer.learnt or {})["basis"], places @ own
    fitted = basis @ np.linalg.lstsq(basis, wanted, rcond=None)[0]
    return bool(places.any(axis=0).all() and np.allclose(fitted, wanted))


def spans(large: Variable, small: Variable) -> bool:
    """Tell whether one variable is known to span another, as a spline spans a line."""
    outer, inner = large.expression, small.expression
    if outer.identity == inner.identity:
        return True
    if isinstance(large, Factor):  # A level for each value spans every function of the column.
        return inner.columns == (large.column,)
    if "lagged" in (outer.op, inner.op):
        return outer.op == "lagged" and _spans_lags(outer, inner)
    argument = outer.args[0] if outer.op in TRANSFORMS else outer
    if argument.identity != (inner.args[0] if inner.op in TRANSFORMS else inner).identity:
        return False
    if outer.op in ("clip", "rank", "cut"):
        return False
    if inner.op == "poly" == outer.op:
        return bool(outer.options.get("degree", 1) >= inner.options.get("degree", 1))
    return (inner.op in _LINES or inner.op not in TRANSFORMS) and outer.op != "harmonic"


class Values:
    """The variables of some rows, each evaluated once. Only the ``needed`` rows must be sound."""

    def __init__(self, table: Table, needed: Mask | None = None) -> None:
        self.table = table
        self.needed = needed
        self._numbers: dict[str, Array] = {}
        self._labels: dict[str, tuple[Coded, Indices]] = {}

    def numbers(self, number: Number) -> Array:
        """Return a matrix, with a column for each of the variable's."""
        key = number.expression.identity
        if key not in self._numbers:
            values = checked(number.expression, self.table, self.needed)
            values = values[:, None] if values.ndim == 1 else values
            gap = None if number.fill is None else gap_in(number.expression, self.table)
            if gap is not None and number.expression.op == "lagged" and self.gapped_columns(number):
                raise ValueError(
                    f"{number.expression.text} has gaps, and under handle_missing='indicate' one "
                    "gap would hide a row's other lags. Use 'drop', or fill in the column before "
                    "add_lags and drop the first rows."
                )
            self._numbers[key] = (
                values if gap is None else np.where(gap[:, None], np.asarray(number.fill), values)
            )
        return self._numbers[key]

    def labels(self, factor: Factor) -> tuple[Coded, Indices]:
        """Return the rows' own labels, and the result of `codes`."""
        key = factor.expression.identity
        if key not in self._labels:
            column = labelled(factor.expression, self.table, self.needed)
            self._labels[key] = column, factor.labels.codes(column)
        return self._labels[key]

    def codes(self, factor: Factor) -> Indices:
        """Return each row's level. One that the fit did not see comes after the others."""
        return self.labels(factor)[1]

    def is_unseen(self, factor: Factor) -> Mask:
        """Mark the needed rows whose level the fit did not see."""
        unseen = self.codes(factor) == len(factor.levels)
        return unseen if self.needed is None else unseen & self.needed

    def unseen(self, factor: Factor, trusts_text: bool) -> list[Any]:
        """Return the levels of those rows, and raise if one only looks like a known level."""
        column = self.labels(factor)[0]
        name = factor.expression.text
        return factor.labels.unseen(column, self.is_unseen(factor), name, trusts_text)

    def gapped_columns(self, number: Number) -> set[str]:
        """Return the columns whose gaps leave a number without a value in a needed row."""
        needed = True if self.needed is None else self.needed
        gaps = gaps_by_column(number.expression, self.table)
        return {name for name, gap in gaps.items() if (gap & needed).any()}

    def check_gaps(self, name: str, handle_unknown: str) -> None:
        """Do as `check_levels` does, for gaps in a number that had none in the fit."""
        start = f"Column {name!r} has missing values, and had none in fit."
        if handle_unknown == "error":
            raise ValueError(f"{start} Fill them in, or set handle_unknown to 'warn' or 'average'.")
        if handle_unknown == "warn":
            warn(
                f"{start} They get the column's average effect. Set handle_unknown to 'average' to "
                "accept that quietly, or to 'error' to refuse them.",
                DataWarning,
            )

    def check_levels(self, factor: Factor, handle_unknown: str) -> None:
        """Raise or warn, as ``handle_unknown`` says, for levels that the fit did not see."""
        # "error" refuses a misspelt level in its own words, and "average" accepts it.
        unseen = self.unseen(factor, trusts_text=handle_unknown != "warn")
        name, known = factor.expression.text, factor.levels
        if unseen and handle_unknown == "error":
            raise ValueError(
                f"Column {name!r} has the level {unseen[0]!r}, which was not seen in fit; the "
                f"nearest known level is {nearest_level(unseen[0], known)!r}. Correct it, or set "
                "handle_unknown to 'warn' or 'average' to give unseen levels the average rate. "
                "That is the choice for cross-validation, where a fold may lack a rare level."
            )
        if unseen and handle_unknown == "warn":
            warn(
                f"Column {name!r} has levels that were not seen in fit: {listing(unseen)}. They "
                f"get the average rate of the known levels, which are {listing(known)}. Set "
                "handle_unknown to 'average' to accept that quietly, or to 'error' to refuse them.",
                DataWarning,
            )
