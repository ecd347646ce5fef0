"""The columns of the user's X: which terms each one reaches, and how it can be varied."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from .._caching import cached_property
from .._data.columns import read_table
from .._data.frames import select, with_column, with_rows_of
from .._data.headers import find_column
from .._data.levels import find_level
from .._data.series import Coded
from .._inference.fitted import NewRows
from .._typing import Array, Data, Indices, Mask
from .binding import Bound
from .derived import derived_columns

_MOST_VALUES = 50


class Inputs:
    """The columns of the user's X, and the terms that each one reaches."""

    def __init__(self, bound: Bound) -> None:
        self.bound, self.table = bound, read_table(bound.X)
        self.names = self.table.names

    @cached_property
    def slots(self) -> dict[int, list[int]]:
        """The slots that depend on each column, for the columns that have any."""
        bound, schema = self.bound, self.bound.fitted.schema
        if not bound.chain.stages:
            at = schema.locate(self.table)
            return {at[j]: slots for j, slots in schema.column_slots.items() if slots}
        # Steps do not say which columns they use, but shuffling a column shows it.
        rng, found = np.random.default_rng(0), {}
        probe, order = rng.uniform(1, 2, len(bound.y)), rng.permutation(len(bound.y))
        rolled = np.empty_like(order)
        rolled[order] = np.roll(order, 1)
        before = bound.encode(bound.X).design.load().tdot(probe)
        for j in range(len(self.names)):
            after = bound.encode(with_rows_of(bound.X, j, rolled)).design.load().tdot(probe)
            moved = ~np.isclose(after, before, rtol=1e-13, atol=0)
            if slots := [slot for slot in schema.terms() if moved[slot]]:
                found[j] = slots
        return found

    def groups(self) -> dict[str, list[int]]:
        """Return the slots of each column; or of each of the model's own, if steps mix them."""
        listed = [slot for slots in self.slots.values() for slot in slots]
        if len(set(listed)) == len(listed):
            return {self.names[j]: slots for j, slots in self.slots.items()}
        schema = self.bound.fitted.schema
        return {schema.names[j]: slots for j, slots in schema.column_slots.items() if slots}

    def find(self, key: Any, purpose: str, varied: bool = True) -> int:
        """Return the position of a column that the user names, to be varied or to group by."""
        j = find_column(key, self.names, self.table.named, purpose)
        if varied and j not in self.slots:
            raise ValueError(f"{purpose} names {self.names[j]!r}, which is not a predictor.")
        if varied and j in self.tied:
            raise ValueError(self.tied[j])
        return j

    def _step(self, j: int) -> Array:
        """Return a small change for each row: smaller near zero, if a step may take logs."""
        column = self.table.column(j).astype(float)
        size = np.full(len(column), np.nanstd(column) or 1.0)
        if self.bound.chain.transforms and np.nanmin(column) >= 0 < np.nanmax(column):
            size = np.fmin(size, np.maximum(column, column[column > 0].min()))
        return 1e-5 * size

    def _shifted(self, j: int, by: Array) -> NewRows:
        values = self.table.column(j).astype(float) + by
        return self.bound.encode(with_column(self.bound.X, j, values))

    @cached_property
    def tied(self) -> dict[int, str]:
        """The columns that cannot be varied on their own, each with the reason."""
        found = derived_columns(self.table, list(self.slots))
        if self.bound.chain.transforms:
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
        bound, rng = self.bound, np.random.default_rng(0)
        whole, n_rows = bound.design(bound.X), len(bound.y)
        unstable = np.zeros(whole.layout.n_slots, bool)
        for size in (1, 2, 3, min(n_rows // 2, 2_000)):
            rows = np.sort(rng.permutation(n_rows)[: max(size, 1)])
            try:
                with np.errstate(all="ignore"):
                    alone = bound.design(select(bound.X, rows)).load().to_sparse()
            except (ValueError, KeyError, IndexError):  # The step cannot work on so few rows.
                continue
            within = whole.take(rows).load().to_sparse()
            unstable |= ~(abs(alone - within).sum(axis=0) <= 1e-5 * abs(within).sum(axis=0) + 1e-12)
        return unstable

    def is_indicator(self, j: int) -> bool:
        """Tell whether a column is numeric, and has only zeros and ones."""
        column = self.table.column(j)
        return not isinstance(column, Coded) and set(pd.unique(column[~pd.isna(column)])) == {0, 1}

    def is_smooth(self, j: int) -> bool:
        """Tell whether a column is a quantity, rather than levels or numbers that a step bins."""
        if isinstance(self.table.column(j), Coded):
            return False
        if not self.bound.chain.transforms:
            return True
        probe = np.random.default_rng(0).uniform(1, 2, self.bound.rows.layout.n_slots)
        probe[np.setdiff1d(np.arange(len(probe)), self.slots[j])] = 0.0
        try:
            a, b, c = (
                self._shifted(j, k * self._step(j)).design.load().dot(probe) for k in range(3)
            )
        except ValueError:  # An encoder that knows only the training values.
            return False
        return bool(np.abs(a - 2 * b + c).sum() < 0.1 * np.abs(b - a).sum())

    def levels(self, j: int) -> tuple[list[Any], Indices]:
        """Return a column's distinct values in order, and each row's position among them."""
        column, schema = self.table.column(j), self.bound.fitted.schema
        if not isinstance(column, Coded):
            codes, values = pd.factorize(column, sort=True)
            if len(values) > _MOST_VALUES:
                raise ValueError(
                    f"Column {self.names[j]!r} would be used as groups here, but has "
                    f"{len(values):,} different numbers. Cut it into a few bands first."
                )
            return values.tolist(), codes
        present = np.unique(column.codes[column.codes >= 0]).tolist()
        if column.kind != "category":
            present.sort(key=lambda code: column.levels[code])
        own = {schema.names[k]: levels for k, levels in schema.levels.items()}.get(
            self.names[j], []
        )
        if set(own) == {column.levels[code] for code in present}:
            present.sort(key=lambda code: own.index(column.levels[code]))
        recode = np.full(len(column.levels) + 1, -1)
        recode[present] = np.arange(len(present))
        return [column.levels[code] for code in present], recode[column.codes]

    def reference(self, j: int, levels: list[Any]) -> int:
        """Return the position of the level that the others are compared with."""
        schema = self.bound.fitted.schema
        for k, known in schema.levels.items():
            if schema.names[k] == self.names[j] and known == levels:
                return schema.references[k]
        return 0

    def settings(self, X: Data, j: int, values: Any = None) -> Iterator[tuple[Any, Data]]:
        """Yield values of a column, each with a copy of X that has it in every row."""
        column, n_rows = self.table.column(j), len(self.bound.y)
        if not isinstance(column, Coded) and (values is not None or self.is_smooth(j)):
            if values is None:
                values = np.unique(column[~np.isnan(column)])
                values = values if len(values) <= 10 else np.linspace(values[0], values[-1], 25)
            for value in np.asarray(values, dtype=float).ravel():
                yield float(value), with_column(X, j, np.full(n_rows, value))
            return
        levels, codes = self.levels(j)
        wanted = levels if values is None else [values] if isinstance(values, str) else values
        for k in (find_level(level, levels, self.names[j]) for level in wanted):
            yield levels[k], with_rows_of(X, j, np.full(n_rows, np.argmax(codes == k)))

    def slope(self, j: int) -> list[tuple[NewRows, Array]]:
        """Return the rows and the factors of a central difference in a column."""
        step = self._step(j)
        return [(self._shifted(j, way * step), way / (2 * step)) for way in (1, -1)]
