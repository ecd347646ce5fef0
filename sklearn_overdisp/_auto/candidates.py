"""The columns that ``auto`` may use, and how their terms are written in a formula."""

import math
from typing import Any

import numpy as np
import pandas as pd

from .._data.scan import Chunk
from .._data.series import Coded
from .._formula.evaluation import evaluate, labelled, numbers
from .._formula.expressions import Expression
from .._records import cached_property
from .._typing import Array
from .screening import Cells

# A factor with more levels than this is a random effect, since shrinking them then gains.
_FEW_LEVELS = 12
# So is one with a level of fewer events, whose own estimate could be far off. Gaps follow suit.
_FEW_EVENTS = 10
# A column with no more values than this, such as an hour or a month, can have a knot at each.
FEW_VALUES = 32
# Cells with fewer rows than this on average could follow single rows.
LEAST_ROWS_A_CELL = 3
# Beyond this rank correlation, one number follows another closely.
_COLLINEAR = 0.9
# A curve starts with mgcv's default. With fewer rows than this, six knots find as much.
_FIRST_KNOTS, _FEW_ROWS = 10, 500
# Beyond this skewness or excess kurtosis, a few values would span most of a curve.
_SKEWED = 1.0
_HEAVY_TAILED = 3.0
# A curve can follow fewer bands than this.
_FEWEST_BANDS = 20
# A clock's rows are spread over its range as evenly as this, by Kolmogorov's distance.
_EVEN = 0.1


def _is_skewed(values: Array, sizes: Any) -> bool:
    centred = (values - np.average(values, weights=sizes)) / np.ptp(values)
    second, third, fourth = (np.average(centred**power, weights=sizes) for power in (2, 3, 4))
    return bool(abs(third) / second**1.5 > _SKEWED or fourth / second**2 - 3 > _HEAVY_TAILED)


class Candidate:
    """One column, in the rows that are kept. A number with two values counts as a factor."""

    def __init__(
        self, expression: Expression, chunk: Chunk, y: Array, repeats: Array, is_monotone: bool
    ) -> None:
        (name,), table = expression.columns, chunk.table
        column = evaluate(expression, table)
        gap = table.gap_in([name])
        self.name = name
        self.is_monotone = is_monotone
        """Whether it is constrained, and so may have only one fixed term of its own."""
        self.text = expression.identity
        self.is_text = isinstance(column, Coded) and column.kind != "date"
        self._is_date = isinstance(column, Coded) and column.kind == "date"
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
        is_whole = not (self._is_date or (distinct % 1).any())
        self.is_unique = self.n_values == repeats.sum() > FEW_VALUES and is_whole
        """Whether every row has a whole number of its own."""
        self.is_response = not self.is_text and np.array_equal(chunk.of_kept(values), y)
        self.is_only_gaps = not self.is_text and known.sum() == 1
        """Whether its rows differ only in whether they have its one value."""
        self.is_indicator = not self.is_text and distinct.tolist() == [0, 1]
        events = np.bincount(self.codes, repeats * (y > 0))
        self.has_events = events.min() >= _FEW_EVENTS
        self.has_gaps = bool(self.is_number and not known.all())
        self.has_rare_gaps = self.has_gaps and bool(events[-1] < _FEW_EVENTS)
        # A few gaps with no events cannot tell chance from a rate near 0.
        self._gaps_tell = bool(events[-1] or self.sizes[-1] >= _FEW_EVENTS)
        self.is_stiff = False
        """Whether it is a clock whose wiggles go to bands, and so not into a forecast."""
        self.is_shrunk = False
        """Whether its term must be, since other columns determine a part of it."""
        self.is_skewed = self.is_number and _is_skewed(distinct[known], self.sizes[known])
        self.n_knots = min(self.n_values, _FIRST_KNOTS if repeats.sum() >= _FEW_ROWS else 6)

    @cached_property
    def _known(self) -> Array:
        return np.asarray(self.distinct[np.isfinite(self.distinct)])

    @cached_property
    def is_clock(self) -> bool:
        """Whether it may be a time, which new rows go beyond: a date, or many even steps."""
        if not self.is_number or self.n_values <= FEW_VALUES:
            return False
        steps, sizes = np.diff(self._known), self.sizes[: len(self._known)]
        is_regular = np.mean(steps < 1.2 * steps.min()) > 0.5
        unevenness = sizes.cumsum() / sizes.sum() - (self._known - self._known[0]) / steps.sum()
        return self._is_date or bool(is_regular and abs(unevenness).max() < _EVEN)

    @property
    def has_many_levels(self) -> bool:
        """Whether it is a factor that can only be a random effect."""
        return not (self.is_number or self.is_monotone) and self.n_values > _FEW_LEVELS

    @property
    def is_mostly_single(self) -> bool:
        """Whether it is a factor with under two rows a level, and few rows in larger ones."""
        n_rows = self.sizes.sum()
        in_large = self.sizes[self.sizes >= LEAST_ROWS_A_CELL].sum()
        return self.has_many_levels and 2 * self.n_values > n_rows > 3 * in_large

    @property
    def is_nearly_constant(self) -> bool:
        """Whether it is a number whose curve would rest on a few rows."""
        most = self.sizes.max()
        return self.is_number and bool(self.sizes.sum() - most <= LEAST_ROWS_A_CELL < most)

    def duplicates(self, other: "Candidate") -> bool:
        """Tell whether another column has the same order, or sets the same rows apart."""
        if self.n_values != other.n_values or self.is_number != other.is_number:
            return False
        if self.is_number:
            orders = other.codes, self.n_values - 1 - other.codes
            return any(np.array_equal(self.codes, each) for each in orders)
        return len(pd.unique(self.codes * self.n_values + other.codes)) == self.n_values

    def explains(self, other: "Candidate") -> float:
        """Return the share of the variance of another's ranks that its values account for."""
        sums = np.bincount(self.codes, other._ranks * np.sqrt(self._repeats))
        return float((sums**2 / self.sizes).sum())

    def sorts(self, y: Array) -> bool:
        """Tell whether the counts are mostly in its order, as in a file that was sorted by them."""
        falls, ties, rises = np.bincount(
            1 + np.sign(np.diff(y[np.argsort(self.codes)])).astype(int), minlength=3
        )
        return bool(ties > falls + rises > 4 * min(falls, rises))

    def cells(self, count: int) -> Cells:
        """Return a factor's levels, or about so many bands of equal size."""
        if not self.is_number or self.n_values <= count:
            return Cells(self.codes, self.n_values, self.has_gaps)
        sizes = self.sizes[: len(self._known)]
        bands = (count * (sizes.cumsum() - sizes / 2) / sizes.sum()).astype(np.intp)
        return Cells(np.append(bands, count)[self.codes], count + self.has_gaps, self.has_gaps)

    def _bands_of(self, width: str) -> tuple[str, Cells]:
        bands, kinds = pd.factorize(np.floor(self.distinct / float(width)), use_na_sentinel=False)
        text = self.text if width == "1" else f"{self.text} / {width}"
        return f"floor({text})", Cells(bands[self.codes], len(kinds))

    def bands(self) -> list[tuple[str, Cells]]:
        """Cut a number into bands of each round width. Return the formula's text for them too."""
        extent = np.ptp(self._known)
        most = min(self.n_values / 2, self.sizes.sum() / LEAST_ROWS_A_CELL)
        power = math.floor(math.log10(extent))
        widths = (digit * 10.0**each for each in range(power - 5, power) for digit in (1, 2, 5))
        return [self._bands_of(f"{w:g}") for w in widths if _FEWEST_BANDS <= extent / w <= most]

    @cached_property
    def labels(self) -> tuple[str, Cells]:
        """Its values as groups. A number's are narrow bands, as a label must match every digit."""
        if not self.is_number:
            return self.text, self.cells(0)
        if not (self._known % 1).any():
            return self._bands_of("1")
        # An odd share of the spacing keeps values off the bands' edges.
        return self._bands_of(f"{np.median(np.diff(self._known)) / np.pi:.3g}")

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
        text = self.text
        if self.has_rare_gaps:  # Filled, they get no term of their own but the one that is shrunk.
            middle = self._known[np.searchsorted(self.sizes.cumsum(), self.sizes[:-1].sum() / 2)]
            number = f"as.numeric({text})" if self._is_date else text
            text = f"ifelse(is.na({text}), {float(middle)!r}, {number})"
        return f"{'rank' if self.is_skewed else 'clip'}({text})"

    def term(self, is_clear: bool, adjusts: bool = False) -> str:
        """Return its own term. A factor is left unshrunk only where that is safe.

        If it ``adjusts`` another term's effect, its line or its few levels are not shrunk, since
        what is taken from a confounder goes to that effect.
        """
        if self.is_number:
            held = f"rank({self.departure})" if self.departure else self.held
            select = "" if adjusts and not self.is_shrunk else ", select=TRUE"
            has_effect = self.has_rare_gaps and self._gaps_tell and not self.is_monotone
            gaps = f" + (1 | is.na({self.text}))" if has_effect else ""
            if adjusts and self.is_clock and self.n_knots > _FIRST_KNOTS and not self.is_shrunk:
                # A penalty would leave some of the seasons to the user's terms (Peng et al., 2006).
                return f"ns({held}, {self.n_knots - 1}){gaps}"
            return f"s({held}, k={self.n_knots}{select}){gaps}"
        is_small = self.n_values == 2 or ((is_clear or adjusts) and self.n_values <= _FEW_LEVELS)
        is_fixed = self.is_monotone or (is_small and self.has_events and not self.is_shrunk)
        text = f"is.na({self.text})" if self.is_only_gaps else self.text
        if not is_fixed:
            return f"(1 | {text})"
        return text if self.is_text or self.is_indicator or self.is_only_gaps else f"clip({text})"
