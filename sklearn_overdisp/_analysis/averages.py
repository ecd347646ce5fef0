"""Averages of the expected count when some columns are changed, each with its gradient."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from typing import Any, Self

import numpy as np
import pandas as pd

from .._backends.design import sum_by
from .._data.series import Coded
from .._inference.fitted import NewRows
from .._inference.prediction.delta import (
    diverging_rows,
    is_determined,
    moved_beyond_the_data,
    weighted_totals,
)
from .._inference.prediction.predictions import check_range
from .._typing import Array, Indices, Mask
from .inputs import Changes, Inputs, Setting


class Averager(ABC):
    """Its results have a row for each subgroup: the average, and then its gradient."""

    def __init__(self, inputs: Inputs, by: int | None) -> None:
        self.inputs = inputs
        self.study = inputs.study
        self.fitted = inputs.study.fitted
        self.by = by
        levels, codes = ([None], np.zeros(len(self.study.y))) if by is None else inputs.levels(by)
        self.codes = codes.astype(np.intp).clip(0)
        self.members = {level: codes == k for k, level in enumerate(levels)}

    @abstractmethod
    def __call__(self, changes: Changes, shift: tuple[int, Any] | None = None) -> Array:
        """Return the averages with some columns set, and perhaps an amount added to one."""

    @abstractmethod
    def slope(self, changes: Changes, j: int) -> Array:
        """Return their derivatives in a column."""

    def along(self, changes: Changes, j: int, settings: Sequence[Setting]) -> list[Array]:
        """Return the averages at each setting of a column."""
        return [self(changes | {j: setting}) for setting in settings]

    @abstractmethod
    def limit(self, changes: Changes) -> Array:
        """Return averages that have no gradient, if separated rows with a mean of 0 are why."""

    def with_limits(self, changes: Changes, j: int, settings: Sequence[Setting]) -> list[Array]:
        """Return `along`, with any `limit` in place of an average that is NaN."""
        found = self.along(changes, j, settings)
        return [
            self.or_limit(changes | {j: s}, each) for s, each in zip(settings, found, strict=True)
        ]

    def or_limit(self, changes: Changes, results: Array) -> Array:
        """Put any `limit` in place of an average that is NaN. Its gradient stays NaN."""
        if (is_open := np.isnan(results[:, 0])).any():
            results[is_open, 0] = self.limit(changes)[is_open]
        return results

    def among(self, rows: Mask) -> Self:
        """Return what averages over some rows only."""
        return self

    def check_range(self, changes: Changes) -> None:
        """Warn if a setting outside a column's range makes the rates absurd."""
        X = self.inputs.changed(changes)
        check_range(self.fitted, self.study.table(X), self.study.encode(X))

    def unknown(self) -> Array:
        """Return the result for a column that has no effect to state."""
        return np.full((len(self.members), 1 + len(self.fitted.covariance.matrix)), np.nan)


class RowAverager(Averager):
    """Averages over the training rows. A rate is the events over the exposure."""

    def __init__(self, inputs: Inputs, by: int | None, rate: bool) -> None:
        super().__init__(inputs, by)
        self._weight = self.study.weight * np.any(list(self.members.values()), axis=0)
        self._rate = rate
        self._training = self.study.design(self.study.X)

    def among(self, rows: Mask) -> Self:
        """Return what averages over some rows only."""
        other = copy(self)
        other._weight = self._weight * rows
        return other

    def _rows(self, changes: Changes, shift: tuple[int, Any] | None = None) -> NewRows:
        X = self.inputs.changed(changes)
        return self.study.encode(X) if shift is None else self.inputs.shifted(X, *shift)

    def _weights(self, rows: NewRows) -> Array:
        """Return each row's weight over its subgroup's, or over its subgroup's exposure."""
        exposure = np.exp(rows.offset) if self._rate and rows.offset is not None else 1.0
        return self._weight / np.bincount(self.codes, self._weight * exposure)[self.codes]

    def _average(self, rows: NewRows, factor: Any = 1.0) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            beyond = moved_beyond_the_data(self.fitted, self._training, rows)
            weights = factor * self._weights(rows)
            totals = weighted_totals(self.fitted, rows, weights, self.codes, len(self.members))
        is_open = [(members & beyond).any() for members in self.members.values()]
        return np.where(np.array(is_open)[:, None], np.nan, totals.known())

    def __call__(self, changes: Changes, shift: tuple[int, Any] | None = None) -> Array:
        """Return the averages with some columns set, and perhaps an amount added to one."""
        return self._average(self._rows(changes, shift))

    def slope(self, changes: Changes, j: int) -> Array:
        """Return their derivatives in a column, by a central difference in every row."""
        step = self.inputs.step(j)
        ends = [self._average(self._rows(changes, (j, way * step)), 0.5 / step) for way in (1, -1)]
        return ends[0] - ends[1]

    def _scaled_together(self, changes: Changes, j: int) -> Indices | None:
        """Return cells of rows whose means a column multiplies by one factor, if there are such.

        They are the combinations of the columns that it shares a term with.
        """
        inputs = self.inputs
        schema = self.fitted.schema
        part = self.fitted.parts[0]
        own = inputs.slots[j]
        elsewhere = [*schema.offsets.sources, *schema.roles.values()]
        elsewhere += [name for term in schema.absorbed for name in term.sources]
        # The rows are put in new groups, so only the random slopes matter, and not the labels.
        elsewhere += [name for t in schema.random for each in t.covariates for name in each.sources]
        if (
            self.fitted.specified.has_zero_part
            or any(inputs.names[k] in elsewhere for k in inputs.moved_by(j))
            or (elsewhere and (self.study.wrapping.transforms or not inputs.table.named))
            or part.separating_directions[own].any()
            or part.alias_directions[own].any()
        ):
            return None
        cells = np.zeros(len(self.study.y), np.intp)
        together = {k for each in (j, *changes) for k in (each, *inputs.moved_by(each))}
        for k, slots in inputs.slots.items():
            if k not in together and np.isin(slots, own).any():
                column = inputs.table.column(k)
                values = column.codes if isinstance(column, Coded) else column
                codes, distinct = pd.factorize(values, use_na_sentinel=False)
                cells = pd.factorize(cells * len(distinct) + codes)[0]
        return cells

    def along(self, changes: Changes, j: int, settings: Sequence[Setting]) -> list[Array]:
        """Return the averages at each setting, from one pass for each cell if they are few."""
        cells = self._scaled_together(changes, j) if len(settings) > 2 else None
        if cells is None or cells.max() + 1 >= len(settings):
            return super().along(changes, j, settings)
        part = self.fitted.parts[0]
        rows = self._rows(changes | {j: settings[0]})
        columns = {other: [each] * len(settings) for other, each in changes.items()}
        results: Any = 0.0
        for cell in range(cells.max() + 1):
            X = self.inputs.frame(int((cells == cell).argmax()), columns | {j: settings})
            design = self.study.checked_design(X).load().to_sparse().toarray()
            change = design - design[0]
            own = np.tile(self._average(rows, cells == cell), (len(settings), 1, 1))
            with np.errstate(over="ignore", invalid="ignore"):
                own[:, :, 1 : 1 + len(part.params)] += (
                    own[:, :, :1] * part.basis.pull(change)[:, None]
                )
                results += own * np.exp(change @ part.coef)[:, None, None]
        # A first setting at which the means over- or underflow is no base for the others.
        return list(results) if np.isfinite(results).all() else super().along(changes, j, settings)

    def limit(self, changes: Changes) -> Array:
        """Return averages that have no gradient, if separated rows with a mean of 0 are why."""
        rows = self._rows(changes)
        design = rows.design.load()
        if not is_determined(self.fitted, design):
            return np.full(len(self.members), np.nan)
        means = np.exp(self.fitted.log_mean(rows)) * ~diverging_rows(self.fitted, design, 0)
        return sum_by(self.codes, len(self.members), self._weights(rows) * means)
