"""The columns of the user's X: which terms each one reaches, and how it can be varied."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from .._data.columns import Table, read_table, read_vector
from .._data.dates import DURATIONS, NUMBERS, check_clock, clock_of
from .._data.frames import header_of, read_column, select, with_column, with_rows_of
from .._data.headers import find_column
from .._data.labels import Labels
from .._data.lags import lags_among
from .._data.series import MISSING, Coded, as_days, as_numbers
from .._inference.fitted import NewRows
from .._inference.tests.results import check_at
from .._records import cached_property
from .._reporting.tables import part_terms
from .._typing import Array, Data, Indices, Mask
from .derived import derived_columns
from .study import Study

_MOST_VALUES = 50
_MICROSECONDS_IN_A_DAY = 86_400e6
# The fewest and the most points along a number, and how many each column of its basis calls for.
_POINTS = 25, 2_000
_FOR_EACH_COLUMN = 8


class Setting(NamedTuple):
    """A value for a column. A level comes with a training row that has it, in its own type."""

    value: Any
    row: int | None = None

    @property
    def number(self) -> float:
        """The value of a quantity, which for a date is its days since 1970."""
        return self.value if isinstance(self.value, float) else float(as_days([self.value], "")[0])


Changes = dict[int, Setting]


class _ReadOnDemand(list[Any]):
    """The columns of X, each read when it is first asked for. Others may be unreadable."""

    def __init__(self, n_columns: int, read: Callable[[int], Any]) -> None:
        super().__init__([None] * n_columns)
        self._read = read

    def __getitem__(self, j: Any) -> Any:
        if super().__getitem__(j) is None:
            self[j] = self._read(j)
        return super().__getitem__(j)


class Inputs:
    """The columns of the user's X, and the terms that each one reaches."""

    def __init__(self, study: Study) -> None:
        self.study = study
        X, schema = study.X, study.fitted.schema
        self._has_formula = schema.by_name or study.fitted.model.theta_has_terms
        names, named = header_of(X)
        lagged = {name: lags for name, lags in schema.lagged.items() if set(lags) <= set(names)}
        names = names + [name for name in lagged if name not in names]
        every = {
            name: dict.fromkeys([*own, *lags_among(names, name)]) for name, own in lagged.items()
        }
        self.lags = {names.index(name): list(map(names.index, own)) for name, own in every.items()}
        """The positions of the lags that each such column stands for. X need not have it itself."""
        self.table = Table(names, named, X.shape[0], columns=_ReadOnDemand(len(names), self._read))
        if (isinstance(X, np.ndarray) and X.dtype.kind == "f") or sparse.issparse(X):
            self.table = read_table(X)
        self.names = self.table.names
        self._dates: dict[int, str] = {}
        """The type of each column of dates or durations that has been read as days."""

    def _read(self, j: int) -> Any:
        """Read a column as the model does: its dates perhaps as days, and its gaps as a level."""
        column = read_column(self.study.X, self.lags.get(j, [j])[0])
        schema = self.study.fitted.schema
        if not isinstance(column, Coded):
            return column
        name = self.names[j]
        is_quantity = name in schema.quantities or name in schema.clocks
        if column.kind == "date" and is_quantity and not schema.factor_of(name):
            self._dates[j] = "m8[us]" if clock_of(column.levels[0]) == DURATIONS else "M8[us]"
            return as_numbers(column, name, dates=True)
        if not self.study.wrapping.transforms:
            alone = Table([name], True, len(column.codes), columns=[column])
            column = schema.respelt(alone).column(0)
        gap = column.codes < 0
        return column.with_gaps(gap) if self._gap_is_a_level(j, gap) else column

    def _gap_is_a_level(self, j: int, gap: Mask) -> bool:
        """Tell whether every row could have a gap in a column, and still have a prediction."""
        study, name = self.study, self.names[j]
        schema = study.fitted.schema
        if schema.handle_missing == "indicate":
            return True
        if not gap.any() or name not in schema.missing().needs:
            return False
        table = study.table(with_rows_of(study.X, j, np.full(len(gap), gap.argmax())))
        return table.gaps is not None and name in table.gaps and bool(table.gaps[name].all())

    def moved_by(self, j: int) -> list[int]:
        """Return the columns of X that change when one is varied."""
        twins = [k for k, lags in self.lags.items() if lags[0] == j]  # A column is its own lag 0.
        return [k for k in (*self.lags.get(j, ()), j, *twins) if k < self.study.X.shape[1]]

    def _wholes_first(self, columns: Iterable[int]) -> list[int]:
        """Order some columns so that a change to one lag outlasts a change to them all."""
        return sorted(columns, key=lambda j: j not in self.lags)

    @property
    def main(self) -> list[int]:
        """The columns that have slots, with a lagged one in place of its lags."""
        lags = {k for own in self.lags.values() for k in own}
        return [j for j in self.slots if j not in lags]

    @cached_property
    def slots(self) -> dict[int, list[int]]:
        """The slots that depend on each column, for the columns that have any."""
        found = self._own_slots()
        for j in (*(lags[0] for lags in self.lags.values()), *self.lags):
            found[j] = sorted({slot for k in self.moved_by(j) for slot in found.get(k, ())})
        return dict(sorted(found.items()))

    def _own_slots(self) -> dict[int, list[int]]:
        study, schema = self.study, self.study.fitted.schema
        if not study.wrapping.transforms:
            found: dict[int, list[int]] = {}
            for term in schema.every_term:
                for name in term.sources if term.slots else ():
                    found.setdefault(self._position(name), []).extend(term.slots)
            return {j: sorted(set(found[j])) for j in sorted(found)}
        every = dict.fromkeys(slot for part in study.fitted.parts for slot in part.terms.tolist())
        # Steps do not say which columns they use, but shuffling a column shows it.
        rng = np.random.default_rng(0)
        found = {}
        probe = rng.uniform(1, 2, len(study.y))
        order = rng.permutation(len(study.y))
        rolled = np.empty_like(order)
        rolled[order] = np.roll(order, 1)
        before = study.encode(study.X).design.load().tdot(probe)
        for j in range(study.X.shape[1]):
            after = study.encode(with_rows_of(study.X, j, rolled)).design.load().tdot(probe)
            moved = ~np.isclose(after, before, rtol=1e-13, atol=0)
            if slots := [slot for slot in every if moved[slot]]:
                found[j] = slots
        return found

    def _position(self, name: str) -> int:
        """Return where a column of the model is in X, which may have an exposure besides."""
        if self.table.named and self.study.fitted.schema.header.named:
            return self.names.index(name)
        taken = [
            j for step in self.study.wrapping.steps for j in (*step._roles.values(), *step._hidden)
        ]
        others = [j for j in range(len(self.names)) if j not in taken]
        inner = self.study.wrapping.inner(self.study.X)[0]
        return others[self.study.fitted.schema.names_of(inner).index(name)]

    def _droppable_terms(self) -> dict[str, list[list[int]]]:
        """Return each term that no other contains, as its slots in each linear predictor."""
        fitted = self.study.fitted
        parts = range(len(fitted.linear_parts))
        found: dict[Any, tuple[str, list[list[int]]]] = {}
        contained = set()
        for k in parts:
            terms = [term for term in part_terms(fitted, k) if term.slots]
            higher = [term for term in terms if len(term.variables) > 1]
            prefix = "theta: " if fitted.specified.parts[k].name == "theta" else ""
            for term in terms:
                key = prefix, term.identity
                found.setdefault(key, (prefix + term.label, [[] for _ in parts]))[1][k] = term.slots
                if any(other.contains(term) for other in higher):
                    contained.add(key)
        return dict(each for key, each in found.items() if key not in contained)

    def droppable(self) -> dict[str, list[list[int]]]:
        """Return what can be tested by leaving it out, as its slots in each linear predictor.

        That is each term of a formula that no other contains. Otherwise it is each column of X,
        but where steps mix columns it is each of the columns that they make.
        """
        fitted = self.study.fitted
        parts = range(len(fitted.linear_parts))
        if self._has_formula:
            return self._droppable_terms()
        uses = Counter(slot for slots in self.slots.values() for slot in slots)
        groups = {
            self.names[j]: s for j, s in self.slots.items() if max(map(uses.__getitem__, s)) == 1
        }
        alone = {slot for slots in groups.values() for slot in slots}
        for term in fitted.schema.terms():
            if any(uses[slot] and slot not in alone for slot in term.slots):
                groups[term.label] = term.slots
        ordered = sorted(groups.items(), key=lambda item: item[0] not in self.names)
        return {name: [slots] * len(parts) for name, slots in ordered}

    def find(self, key: Any, purpose: str, varied: bool = True) -> int:
        """Return the position of a column that the user names, to be varied or to group by."""
        j = find_column(key, self.names, self.table.named, purpose)
        absorbed = (name for term in self.study.fitted.schema.absorbed for name in term.sources)
        if varied and j not in self.slots and self.names[j] in absorbed:
            raise ValueError(
                f"{self.names[j]!r} is absorbed. To vary it, write it as C({self.names[j]})."
            )
        random = [t for t in self.study.fitted.schema.random if self.names[j] in t.sources]
        if not varied and any(t.is_curve and t.sources[0] == self.names[j] for t in random):
            raise ValueError(
                f"Effects are for the population, so every group of {self.names[j]!r} would get "
                "the same curve. For a group's own, use predict and predict_interval."
            )
        if varied and j not in self.slots and any(t.sources[0] != self.names[j] for t in random):
            raise ValueError(
                f"{self.names[j]!r} has only random effects. Give it a term of its own too."
            )
        if varied and j not in self.slots:
            raise ValueError(f"{purpose} names {self.names[j]!r}, which is not a predictor.")
        if varied and j in self.tied:
            raise ValueError(self.tied[j])
        return j

    def step(self, j: int) -> Array:
        """Return a small change for each row: smaller near zero, if a step may take logs."""
        column = self.table.column(j).astype(float)
        size = np.full(len(column), np.nanstd(column) or 1.0)
        if (self.study.wrapping.transforms or self._has_formula) and np.nanmin(
            column
        ) >= 0 < np.nanmax(column):
            size = np.fmin(size, np.maximum(column, column[column > 0].min()))
        return 1e-5 * size

    def _with_numbers(self, X: Data, j: int, values: Array) -> Data:
        """Return X with other values of a quantity. Days become dates again, for comparisons."""
        self.table.column(j)  # Reading it shows whether it holds dates.
        if j not in self._dates:
            return reduce(lambda X, k: with_column(X, k, values), self.moved_by(j), X)
        return with_column(X, j, np.round(values * _MICROSECONDS_IN_A_DAY).astype(self._dates[j]))

    def added_to(self, X: Data, j: int, amount: Any) -> Data:
        """Return a copy of X with something added to one column."""
        if self.moved_by(j) != [j]:
            for k in self.moved_by(j):
                X = with_column(X, k, as_numbers(read_column(X, k), "").astype(float) + amount)
            return X
        values = as_numbers(read_column(X, j), "", dates=True).astype(float)
        return self._with_numbers(X, j, values + amount)

    def shifted(self, X: Data, j: int, amount: Any) -> NewRows:
        """Encode such a copy."""
        return self.study.encode(self.added_to(X, j, amount))

    def has_value(self, j: int) -> Mask:
        """Mark the rows in which a quantity is not missing."""
        return np.asarray(~pd.isna(self.table.column(j)))

    @cached_property
    def tied(self) -> dict[int, str]:
        """The columns that cannot be varied on their own, each with the reason."""
        found = derived_columns(self.table, self.main)
        if self.study.wrapping.transforms:
            unstable = self._unstable_slots()
            for j in (j for j, slots in self.slots.items() if unstable[slots].any()):
                found[j] = (
                    f"A step of the pipeline transforms {self.names[j]!r} by the other rows that "
                    "it is given with, so changing the column changes the step. Use a transformer "
                    "that learns in fit, such as StandardScaler."
                )
        return found

    def _unstable_slots(self) -> Mask:
        """Mark the slots whose value in a row depends on which rows are transformed with it."""
        study = self.study
        rng = np.random.default_rng(0)
        whole = study.design(study.X)
        n_rows = len(study.y)
        unstable = np.zeros(whole.layout.n_slots, bool)
        for size in (1, 2, 3, min(n_rows // 2, 2_000)):
            rows = np.sort(rng.permutation(n_rows)[: max(size, 1)])
            try:
                with np.errstate(all="ignore"):
                    alone = study.design(select(study.X, rows)).load().to_sparse()
            except (ValueError, KeyError, IndexError):  # The step cannot work on so few rows.
                continue
            within = whole.take(rows).load().to_sparse()
            unstable |= ~(abs(alone - within).sum(axis=0) <= 1e-5 * abs(within).sum(axis=0) + 1e-12)
        return unstable

    def is_indicator(self, j: int) -> bool:
        """Tell whether a column is numeric, and has only zeros and ones."""
        column = self.table.column(j)
        return not isinstance(column, Coded) and set(pd.unique(column[~pd.isna(column)])) == {0, 1}

    def is_continuous(self, j: int) -> bool:
        """Tell whether a column is a quantity, rather than levels or numbers that a step bins."""
        if isinstance(self.table.column(j), Coded):
            return False
        if j in self.lags or not self.study.wrapping.transforms:
            return not (self._has_formula and self._known_levels(j))
        probe = np.random.default_rng(0).uniform(1, 2, self.study.rows.layout.n_slots)
        probe[np.setdiff1d(np.arange(len(probe)), self.slots[j])] = 0.0
        try:
            a, b, c = (
                self.shifted(self.study.X, j, k * self.step(j)).design.load().dot(probe)
                for k in range(3)
            )
        except ValueError:  # An encoder that knows only the training values.
            return False
        return bool(np.abs(a - 2 * b + c).sum() < 0.1 * np.abs(b - a).sum())

    def is_binned(self, j: int) -> bool:
        """Tell whether a column that is not continuous has too many numbers to be levels."""
        column = self.table.column(j)
        most = max(_MOST_VALUES, len(self._known_levels(j)))
        return not isinstance(column, Coded) and len(pd.unique(column[~pd.isna(column)])) > most

    def _known_levels(self, j: int) -> list[Any]:
        """Return the model's levels for the column of the same name, if it has any."""
        factor = self.study.fitted.schema.factor_of(self.names[j])
        return (
            self.study.fitted.schema.labelled_values(self.names[j])
            if factor is None
            else factor.levels
        )

    def levels(self, j: int) -> tuple[list[Any], Indices]:
        """Return a column's distinct values in order, and each row's position among them."""
        column = self.table.column(j)
        own = self._known_levels(j)
        if not isinstance(column, Coded):
            codes, values = pd.factorize(column, sort=True)
            if (codes < 0).any() and self._gap_is_a_level(j, codes < 0):
                codes = np.where(codes < 0, len(values), codes)
                values = np.array([*values, MISSING], object)
            if len(values) > max(_MOST_VALUES, len(own)):
                raise ValueError(
                    f"Column {self.names[j]!r} would be used as groups here, but has "
                    f"{len(values):,} different numbers. Cut it into a few bands first."
                )
            return own if own == values.tolist() else values.tolist(), codes
        present = np.unique(column.codes[column.codes >= 0]).tolist()
        if column.kind != "category":
            present.sort(key=lambda code: (column.levels[code] == MISSING, column.levels[code]))
        if set(own) == {column.levels[code] for code in present}:
            present.sort(key=lambda code: own.index(column.levels[code]))
        recode = np.full(len(column.levels) + 1, -1)
        recode[present] = np.arange(len(present))
        return [column.levels[code] for code in present], recode[column.codes]

    def reference(self, j: int, levels: list[Any]) -> int:
        """Return the position of the level that the others are compared with."""
        factor = self.study.fitted.schema.factor_of(self.names[j])
        return factor.reference if factor is not None and factor.levels == levels else 0

    def timeline(self, j: int) -> tuple[list[Any], Any] | None:
        """Return a factor's levels and its reference, if they are in an order, as times are."""
        if j not in self.slots or self.is_continuous(j):
            return None
        column = self.table.column(j)
        every = self.levels(j)[0]
        levels = [each for each in every if each != MISSING]
        is_ordered = not isinstance(column, Coded) or column.is_ordered or column.kind == "date"
        is_ordered |= all(type(level) in (int, float) for level in levels)
        return (levels, every[self.reference(j, every)]) if is_ordered and len(levels) > 2 else None

    def _n_points(self, j: int, extent: float) -> int:
        """Return enough points to draw the most winding curve that a column's terms can make."""
        n_columns = len(self.slots[j]) if self.study.wrapping.transforms else 1.0
        for number in (n for term in self.study.fitted.schema.every_term for n in term.numbers):
            if self.names[j] in number.expression.columns:
                cycles = extent / number.expression.options.get("period", np.inf)
                n_columns = max(n_columns, len(number.suffixes) * max(cycles, 1.0))
        return int(np.clip(_FOR_EACH_COLUMN * n_columns, *_POINTS))

    def default_values(self, j: int) -> Any:
        """Return a column's levels, or some numbers across its range."""
        if not self.is_continuous(j):
            return self.levels(j)[0]
        values = np.unique(self.table.column(j))
        values = values[~np.isnan(values)]
        if len(values) <= 10:
            return values
        return np.linspace(values[0], values[-1], self._n_points(j, float(np.ptp(values))))

    def settings(self, j: int, values: Any = None) -> list[Setting]:
        """Return some values of a column, as settings."""
        column = self.table.column(j)
        values = self.default_values(j) if values is None else values
        as_levels = isinstance(column, Coded) or (self._has_formula and self._known_levels(j))
        # A step that bins numbers may still be given others, but an encoder needs its own type.
        if not as_levels and (self.is_continuous(j) or not np.isin(values, column).all()):
            label = f"A value of {self.names[j]!r}"
            if j in self._dates:
                days = np.ravel(values)
                self._check_dates(j, days)
                days = days if days.dtype.kind in "fiu" else as_days(days, label)
                return [Setting(day) for day in pd.to_datetime(days, unit="D").round("s")]
            return [
                Setting(v) for v in read_vector(np.ravel(values), label, np.size(values)).tolist()
            ]
        levels, codes = self.levels(j)
        wanted = values if pd.api.types.is_list_like(values) else [values]
        known = Labels(levels)
        positions = (known.find(level, self.names[j]) for level in wanted)
        return [Setting(levels[k], int(np.argmax(codes == k))) for k in positions]

    def _check_dates(self, j: int, values: Any) -> None:
        """Raise for values in another zone than a column's, or for years in place of its dates."""
        name, days = self.names[j], self.table.column(j)
        if (clock := self.study.fitted.schema.clocks.get(name)) is None:
            return
        if getattr(values[0], "tzinfo", None) is not None:
            check_clock(name, clock, clock_of(values[0]))
        if values.dtype.kind in "fiu" and clock != DURATIONS:
            is_outside = (values < np.nanmin(days)) | (values > np.nanmax(days))
            if is_outside.any():  # Within its range, a number is the days since 1970.
                check_clock(name, clock, NUMBERS)

    def grid(self, at: Any) -> tuple[list[int], list[Changes]]:
        """Return the columns in ``at=``, and each combination of their settings."""
        fixed = {self.find(key, "at"): values for key, values in check_at(at).items()}
        settings = [self.settings(j, values) for j, values in fixed.items()]
        return list(fixed), [dict(zip(fixed, each, strict=True)) for each in product(*settings)]

    def changed(self, changes: Changes) -> Data:
        """Return the training rows, with some columns set to one value in all of them."""
        X = self.study.X
        n_rows = len(self.study.y)
        for j in self._wholes_first(changes):
            setting = changes[j]
            if setting.row is None:
                X = self._with_numbers(X, j, np.full(n_rows, setting.number))
            else:
                X = with_rows_of(X, j, np.full(n_rows, setting.row))
        return X

    def frame(self, row: int, columns: Mapping[int, Sequence[Setting]]) -> Data:
        """Return copies of a training row, in which some columns take one setting after another."""
        n_rows = max(map(len, columns.values()), default=1)
        sources = sorted({s.row for each in columns.values() for s in each if s.row is not None})
        X = select(self.study.X, np.array([row] * n_rows + sources))
        for j in self._wholes_first(columns):
            settings = columns[j]
            padded = [*settings, *[settings[0]] * len(sources)]
            if settings[0].row is None:
                X = self._with_numbers(X, j, np.array([each.number for each in padded]))
            else:
                X = with_rows_of(
                    X, j, n_rows + np.searchsorted(sources, [s.row or 0 for s in padded])
                )
        return select(X, np.arange(n_rows))
