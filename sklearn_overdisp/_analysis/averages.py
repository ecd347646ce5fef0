"""Averages of the expected count when some columns are changed, each with its gradient."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from .._backends.design import Design, Groups
from .._data.frames import read_column, with_column
from .._data.series import Coded
from .._inference.fitted import NewRows
from .._inference.prediction.delta import (
    diverging_rows,
    is_determined,
    moved_beyond_the_data,
    weighted_mean,
)
from .._inference.prediction.predictions import check_range
from .._typing import Array, Data, Indices
from .inputs import Changes, Inputs, Setting

_MOST_CELLS = 200_000


class Averager(ABC):
    """Its results have a row for each subgroup: the average, and then its gradient."""

    def __init__(self, inputs: Inputs, by: int | None) -> None:
        self.inputs = inputs
        self.study = inputs.study
        self.fitted = inputs.study.fitted
        self.by = by
        levels, codes = ([None], np.zeros(len(self.study.y))) if by is None else inputs.levels(by)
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

    def limit(self, changes: Changes) -> Array:
        """Return averages that have no gradient, if separated rows with a mean of 0 are why."""
        return np.full(len(self.members), np.nan)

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
        weights = [self.study.weight * members for members in self.members.values()]
        self._shares = [weight / weight.sum() for weight in weights]
        self._rate = rate
        self._training = self.study.design(self.study.X)

    def _rows(self, changes: Changes, shift: tuple[int, Any] | None = None) -> NewRows:
        X = self.inputs.changed(changes)
        return self.study.encode(X) if shift is None else self.inputs.shifted(X, *shift)

    def _weights(self, rows: NewRows) -> list[Array]:
        if not self._rate or rows.offset is None:
            return self._shares
        exposure = np.exp(rows.offset)
        return [share / (share @ exposure) for share in self._shares]

    def _average(self, rows: NewRows, factor: Any = 1.0) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            beyond = moved_beyond_the_data(self.fitted, self._training, rows)
            results = [weighted_mean(self.fitted, rows, factor * w) for w in self._weights(rows)]
        is_open = [(members & beyond).any() for members in self.members.values()]
        return np.where(np.array(is_open)[:, None], np.nan, results)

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
            or inputs.names[j] in elsewhere
            or (elsewhere and (self.study.wrapping.transforms or not inputs.table.named))
            or part.separating_directions[own].any()
            or part.alias_directions[own].any()
        ):
            return None
        cells = np.zeros(len(self.study.y), np.intp)
        for k, slots in inputs.slots.items():
            if k not in (j, *changes) and np.isin(slots, own).any():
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
            return super().limit(changes)
        means = np.exp(self.fitted.log_mean(rows)) * ~diverging_rows(self.fitted, design, 0)
        return np.asarray(np.array(self._weights(rows)) @ means)


class BalancedAverager(Averager):
    """Least-squares means: numbers at their means, and levels weighted alike on the log scale."""

    def _grid(self, members: Any, changes: Changes) -> dict[int, list[Setting]]:
        """Return the settings of each column. As in emmeans, two numbers count as two levels."""
        grid = {}
        repeats = self.study.repeats * members
        for j in self.inputs.slots:
            if j in changes:
                grid[j] = [changes[j]]
            elif self.inputs.is_continuous(j) and len(np.unique(self.inputs.table.column(j))) > 2:
                column = self.inputs.table.column(j)
                known = members & ~np.isnan(column)
                mean = np.average(column[known], weights=repeats[known])
                grid[j] = [Setting(float(mean))]
            else:
                codes = self.inputs.levels(j)[1]
                first = np.unique(codes[members], return_index=True)[1]
                grid[j] = [Setting(None, int(row)) for row in np.flatnonzero(members)[first]]
        return grid

    def _crossed(self, columns: list[int]) -> list[list[int]]:
        """Split some columns into sets that share no term, whose averages therefore add."""
        slots = [set(self.inputs.slots[j]) for j in columns]
        shared = np.reshape([bool(a & b) for a in slots for b in slots], (len(slots),) * 2)
        n_sets, labels = connected_components(shared)
        return [[j for j, k in zip(columns, labels, strict=True) if k == n] for n in range(n_sets)]

    def _average_row(self, members: Any, changes: Changes, shift: tuple[int, Any] | None) -> Design:
        grid = self._grid(members, changes)
        cells, weights = [{j: settings[0] for j, settings in grid.items()}], [1.0]
        for crossed in self._crossed([j for j in grid if len(grid[j]) > 1]):
            if (size := math.prod(len(grid[j]) for j in crossed)) > _MOST_CELLS:
                raise ValueError(
                    f"A balanced average would need {size:,} cells. Use average='rows'."
                )
            for settings in product(*(grid[j] for j in crossed)):
                cells.append(cells[0] | dict(zip(crossed, settings, strict=True)))
            weights += [1 / size] * size
            weights[0] -= 1
        X: Data = self.inputs.frame(int(members.argmax()), {j: [c[j] for c in cells] for j in grid})
        if shift is not None:
            X = with_column(X, shift[0], read_column(X, shift[0]).astype(float) + shift[1])
        design = self.study.checked_design(X).load()
        row = np.array(weights) @ design.to_sparse()
        typical: Indices = np.zeros(1, np.intp)  # With no covariates, a group adds nothing.
        groups = tuple(Groups(typical, 0 * each.covariates[:1]) for each in design.groups)
        return Design.of_rows(design.layout, sparse.csr_array(row[None]), groups)

    def __call__(self, changes: Changes, shift: tuple[int, Any] | None = None) -> Array:
        """Return the averages with some columns set, and perhaps an amount added to one."""
        rows = (NewRows(self._average_row(m, changes, shift), None) for m in self.members.values())
        return np.array([weighted_mean(self.fitted, each, np.ones(1)) for each in rows])

    def slope(self, changes: Changes, j: int) -> Array:
        """Return their derivatives in a column, by a central difference."""
        step = float(self.inputs.step(j).mean())
        return (self(changes, (j, step)) - self(changes, (j, -step))) / (2 * step)
