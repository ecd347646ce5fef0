"""The columns that ``auto`` may use, and how their terms are written in a formula."""

from typing import Any

import numpy as np
import pandas as pd

from .._data.scan import Chunk
from .._data.series import Coded
from .._formula.evaluation import labelled, numbers
from .._formula.expressions import Expression
from .._records import cached_property
from .._typing import Array
from .screening import Cells

# A factor with more levels than this is a random effect, as is one with a level of fewer events.
_FEW_LEVELS = 12
_FEW_EVENTS = 10
# A column with no more values than this, such as an hour or a month, can be crossed value by value.
FEW_VALUES = 32
_MOST_CURVES_BY_LEVEL = 4
# Values or cells get random effects if they have this many rows each. With fewer, the effects could
# follow single rows. A number's bands then have the second count.
_LEAST_ROWS_A_VALUE = 4
_ROWS_A_BAND = 10
_MOST_BANDS = 1_500
# Beyond this rank correlation, one number follows another closely.
_COLLINEAR = 0.9
# With fewer rows than this, a curve starts with fewer knots.
_FEW_ROWS = 500
# Beyond this skewness or excess kurtosis, a few values would span most of a curve.
_SKEWED = 1.0
_HEAVY_TAILED = 3.0


def _is_skewed(values: Array, sizes: Any) -> bool:
    centred = (values - np.average(values, weights=sizes)) / np.ptp(values)
    second, third, fourth = (np.average(centred**power, weights=sizes) for power in (2, 3, 4))
    return bool(abs(third) / second**1.5 > _SKEWED or fourth / second**2 - 3 > _HEAVY_TAILED)


class Candidate:
    """One column, in the rows that are kept. A number with two values counts as a factor."""

    def __init__(
        self, name: str, chunk: Chunk, y: Array, repeats: Array, is_monotone: bool
    ) -> None:
        expression = Expression.of_column(name)
        table = chunk.table
        column = table.column(table.positions[name])
        gap = table.gap_in([name])
        self.name = name
        self.is_monotone = is_monotone
        """Whether it is constrained, and so may have only one fixed term of its own."""
        self.text = expression.identity
        self.is_text = isinstance(column, Coded) and column.kind != "date"
        values: Any
        if self.is_text:
            values = labelled(expression, table, chunk.kept).codes
        else:
            values = np.where(False if gap is None else gap, np.nan, numbers(expression, table))
        self.codes, distinct = pd.factorize(chunk.of_kept(values), sort=True, use_na_sentinel=False)
        self.distinct = distinct
        self._repeats = repeats
        self.departure: str | None = None
        """What its own curve is over, if that is not the column itself."""
        self.n_values = len(distinct)
        self.sizes: Any = np.bincount(self.codes, repeats)
        known = np.isfinite(distinct)
        self.is_number = not self.is_text and known.sum() > 2
        self.is_unique = self.n_values == repeats.sum() > FEW_VALUES and not (distinct % 1).any()
        """Whether every row has a whole number of its own."""
        self.is_response = not self.is_text and np.array_equal(chunk.of_kept(values), y)
        self.is_only_gaps = not self.is_text and known.sum() == 1
        """Whether its rows differ only in whether they have its one value."""
        self.is_indicator = distinct.tolist() == [0, 1]
        self.has_events = np.bincount(self.codes, repeats * (y > 0)).min() >= _FEW_EVENTS
        self.is_skewed = self.is_number and _is_skewed(distinct[known], self.sizes[known])
        self.n_knots = min(self.n_values, 10 if repeats.sum() >= _FEW_ROWS else 6)

    @property
    def has_many_levels(self) -> bool:
        """Whether it is a factor that can only be a random effect."""
        return not (self.is_number or self.is_monotone) and self.n_values > _FEW_LEVELS

    @property
    def is_mostly_single(self) -> bool:
        """Whether it is a factor with under two rows a level, and few rows in larger ones."""
        n_rows = self.sizes.sum()
        in_large = self.sizes[self.sizes >= _LEAST_ROWS_A_VALUE].sum()
        return self.has_many_levels and 2 * self.n_values > n_rows > 3 * in_large

    def duplicates(self, other: "Candidate") -> bool:
        """Tell whether another column has the same order, or sets the same rows apart."""
        if self.n_values != other.n_values or self.is_number != other.is_number:
            return False
        if self.is_number:
            orders = other.codes, self.n_values - 1 - other.codes
            return any(np.array_equal(self.codes, each) for each in orders)
        return len(pd.unique(self.codes * self.n_values + other.codes)) == self.n_values

    def sorts(self, y: Array) -> bool:
        """Tell whether the counts are mostly in its order, as in a file that was sorted by them."""
        falls, ties, rises = np.bincount(
            1 + np.sign(np.diff(y[np.argsort(self.codes)])).astype(int), minlength=3
        )
        return bool(ties > falls + rises > 4 * min(falls, rises))

    def cells(self, count: int) -> Cells:
        """Return a factor's levels, or about so many bands of equal size."""
        if not self.is_number or self.n_values <= count:
            return Cells(self.codes, self.n_values)
        bands = (count * (self.sizes.cumsum() - self.sizes / 2) / self.sizes.sum()).astype(np.int16)
        return Cells(bands[self.codes], count)

    def narrow_bands(self) -> tuple[str, Cells]:
        """Group a number's rows a few at a time. Return the formula's text for that too.

        Even single values are written as bands, since a label has to match to its last digit.
        """
        n_rows = self.sizes.sum()
        known = self.distinct[np.isfinite(self.distinct)]
        if self.n_values > min(n_rows / _LEAST_ROWS_A_VALUE, _MOST_BANDS):
            width = f"{np.ptp(known) / min(n_rows / _ROWS_A_BAND, _MOST_BANDS):.2g}"
        elif (known % 1).any():  # An odd share of the spacing keeps values off the bands' edges.
            width = f"{np.median(np.diff(known)) / np.pi:.3g}"
        else:
            width = "1"
        bands, kinds = pd.factorize(np.floor(self.distinct / float(width)), use_na_sentinel=False)
        text = self.text if width == "1" else f"{self.text} / {width}"
        return f"floor({text})", Cells(bands[self.codes], len(kinds))

    @cached_property
    def _ranks(self) -> Array:
        """Each row's rank, scaled so that the product of two columns' is their correlation."""
        ranks = self.sizes.cumsum() - self.sizes / 2 - self.sizes.sum() / 2
        return np.asarray(ranks[self.codes] * np.sqrt(self._repeats / (self.sizes @ ranks**2)))

    @property
    def _spread(self) -> float:
        """The range of the middle 80% of the rows."""
        ends = np.searchsorted(self.sizes.cumsum(), self.sizes.sum() * np.array([0.1, 0.9]))
        return float(np.ptp(self.distinct[ends]))

    def departure_from(self, other: "Candidate") -> str | None:
        """Return text for how a number departs from another, if it follows that one closely."""
        for each in (self, other):
            if each.is_monotone or not (
                each.is_number and np.isfinite(each.distinct).all() and each._spread
            ):
                return None
        if abs(correlation := self._ranks @ other._ranks) < _COLLINEAR:
            return None
        if other.is_skewed and min(correlation, self.distinct[0], other.distinct[0]) > 0:
            return f"{self.text} / clip({other.text})"
        slope = f"{self._spread / other._spread:.3g}"
        scaled = other.text if slope == "1" else f"{slope} * {other.text}"
        return f"{self.text} {'-' if correlation > 0 else '+'} {scaled}"

    @property
    def held(self) -> str:
        """A number as curves see it, which never leaves its training range."""
        return f"{'rank' if self.is_skewed else 'clip'}({self.text})"

    def term(self, is_clear: bool, adjusts: bool = False) -> str:
        """Return its own term. A factor is left unshrunk only where that is safe.

        If it ``adjusts`` another term's effect, its line or its few levels are not shrunk, since
        what is taken from a confounder goes to that effect.
        """
        if self.is_number:
            held = f"rank({self.departure})" if self.departure else self.held
            return f"s({held}, k={self.n_knots}{'' if adjusts else ', select=TRUE'})"
        if self.is_only_gaps:
            return f"is.na({self.text})"
        is_small = self.n_values == 2 or ((is_clear or adjusts) and self.n_values <= _FEW_LEVELS)
        if not (self.is_monotone or (is_small and self.has_events)):
            return f"(1 | {self.text})"
        return self.text if self.is_text or self.is_indicator else f"clip({self.text})"


def interaction(first: Candidate, second: Candidate, n_bands: int) -> str | None:
    """Return any term for a pair of columns, whose pattern showed best in so many bands."""
    first, second = sorted((first, second), key=lambda each: not each.is_number)
    if second.is_number:
        knots = (min(each.n_values, 5 if n_bands <= 4 else 8) for each in (first, second))
        return f"ti({first.held}, {second.held}, k=c({', '.join(map(str, knots))}))"
    if (
        first.is_number
        and second.has_events
        and second.n_values == 2
        and not (second.is_text or second.is_only_gaps)
    ):
        return f"s({first.held}, by={second.term(False)}, k={min(first.n_knots, FEW_VALUES)})"
    if first.is_number and second.n_values <= _MOST_CURVES_BY_LEVEL:
        n_knots = min(first.n_knots, FEW_VALUES if second.n_values == 2 else 5)
        return f"s({first.held}, by=C({second.text}), k={n_knots}, select=TRUE)"
    n_cells = len(pd.unique(first.codes * second.n_values + second.codes))
    if first.n_values <= FEW_VALUES and _LEAST_ROWS_A_VALUE * n_cells <= first.sizes.sum():
        return f"(1 | {first.text}:{second.text})"
    return f"(0 + scale({first.held}) | {second.text})" if first.is_number else None
