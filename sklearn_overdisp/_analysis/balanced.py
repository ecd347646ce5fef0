"""Least-squares means, as R's emmeans has them."""

import math
from collections.abc import Sequence
from itertools import permutations, product
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from .._backends.design import Design, Groups
from .._inference.fitted import NewRows
from .._inference.prediction.delta import (
    differ_along_open,
    diverging_rows,
    is_determined,
    weighted_totals,
)
from .._records import cached_property
from .._typing import Array, Data, Indices, Mask
from .averages import Averager
from .inputs import Changes, Inputs, Setting

_MOST_CELLS = 200_000


class BalancedAverager(Averager):
    """Numbers are at their means, and levels are weighted alike on the log scale.

    A nested factor's levels are weighted alike within each level of those that it is nested in.
    """

    def __init__(self, inputs: Inputs, by: int | None, for_ratios: bool) -> None:
        super().__init__(inputs, by)
        # What the data leave open of a mean, such as an empty cell, may cancel in a ratio.
        self._is_relative = for_ratios and not self.fitted.specified.has_zero_part

    @cached_property
    def _codes(self) -> dict[int, Indices]:
        """Each row's level of each factor. As in emmeans, two numbers count as two levels."""
        return {j: self.inputs.levels(j)[1] for j in self.inputs.slots if not self._is_number(j)}

    def _is_number(self, j: int) -> bool:
        if self.inputs.is_continuous(j):
            return len(np.unique(self.inputs.table.column(j))) > 2
        return self.inputs.is_binned(j)

    def _is_nested(self, inner: int, outer: int) -> bool:
        """Tell whether a factor's levels determine another's, or have terms only within them."""
        slots, codes = self.inputs.slots, self._codes
        n_inner, n_outer = (len(pd.unique(codes[j])) for j in (inner, outer))
        n_cells = len(pd.unique(codes[inner] * (n_outer + 1) + codes[outer]))
        is_determining = n_cells == n_inner and (n_inner, inner) > (n_outer, outer)
        return is_determining or set(slots[inner]) < set(slots[outer])

    @cached_property
    def _outer(self) -> dict[int, list[int]]:
        """The factors that each nested one lies within."""
        found: dict[int, list[int]] = {}
        for inner, outer in permutations(self._codes, 2):
            if self._is_nested(inner, outer):
                found.setdefault(inner, []).append(outer)
        return found

    def _grid(self, members: Mask, changes: Changes) -> dict[int, list[Setting]]:
        """Return the settings of each column."""
        grid = {}
        lags = self.inputs.lags
        for j in self.inputs.slots:
            # Either a lagged column is set, with all its lags, or else each of those is.
            if j not in changes and (j in lags or any(j in lags.get(k, ()) for k in changes)):
                continue
            if j in changes:
                grid[j] = [changes[j]]
            elif j in self._codes:
                first = np.unique(self._codes[j][members], return_index=True)[1]
                grid[j] = [Setting(None, int(row)) for row in np.flatnonzero(members)[first]]
            else:
                known = members & self.inputs.has_value(j)
                mean = np.average(
                    self.inputs.table.column(j)[known], weights=self.study.repeats[known]
                )
                grid[j] = [Setting(float(mean))]
        return grid

    def _crossed(self, columns: list[int]) -> list[list[int]]:
        """Split some columns into sets that share no term or nesting, whose averages then add."""
        slots = self.inputs.slots
        shared = [
            not set(slots[a]).isdisjoint(slots[b]) or b in self._outer.get(a, ())
            for a, b in product(columns, columns)
        ]
        n_sets, labels = connected_components(np.reshape(shared, (len(columns),) * 2))
        return [[j for j, k in zip(columns, labels, strict=True) if k == n] for n in range(n_sets)]

    def _level(self, j: int, setting: Setting) -> int:
        if setting.row is not None:
            return int(self._codes[j][setting.row])
        return int(self._codes[j][np.argmax(self.inputs.table.column(j) == setting.value)])

    def _shares(self, columns: list[int], cells: list[Changes]) -> Array:
        """Weigh the cells of one set of columns. Those that no nesting has get nothing."""
        shares = np.ones(len(cells))
        for inner, outer in self._outer.items():
            if set(involved := [*outer, inner]).isdisjoint(columns):
                continue
            seen = pd.DataFrame({j: self._codes[j] for j in involved}).drop_duplicates()
            seen["share"] = 1 / seen.groupby(outer)[inner].transform("size")
            own = pd.DataFrame({j: [self._level(j, cell[j]) for cell in cells] for j in involved})
            shares *= own.merge(seen, how="left")["share"].fillna(0.0).to_numpy()
        return shares / shares.sum() if shares.any() else np.full(len(cells), 1 / len(cells))

    def _average_row(
        self, members: Mask, changes: Changes, shift: tuple[int, Any] | None
    ) -> Design:
        grid = self._grid(members, changes)
        cells, weights = [{j: settings[0] for j, settings in grid.items()}], [1.0]
        for crossed in self._crossed([j for j in grid if len(grid[j]) > 1]):
            if (size := math.prod(len(grid[j]) for j in crossed)) > _MOST_CELLS:
                raise ValueError(
                    f"A balanced average would need {size:,} cells. Use average='rows'."
                )
            every = product(*(grid[j] for j in crossed))
            own = [cells[0] | dict(zip(crossed, settings, strict=True)) for settings in every]
            cells += own
            weights += self._shares(crossed, own).tolist()
            weights[0] -= 1
        X: Data = self.inputs.frame(int(members.argmax()), {j: [c[j] for c in cells] for j in grid})
        design = self.study.checked_design(self.inputs.added_to(X, *shift) if shift else X).load()
        matrix = design.to_sparse()
        row = np.array(weights) @ matrix
        row[np.abs(row) < 1e-12 * (np.abs(weights) @ abs(matrix))] = 0.0
        typical: Indices = np.zeros(1, np.intp)  # With no covariates, a group adds nothing.
        groups = tuple(Groups(typical, 0 * each.covariates[:1]) for each in design.groups)
        return Design.of_rows(design.layout, sparse.csr_array(row[None]), groups)

    def _averages(self, changes: Changes, shift: tuple[int, Any] | None, base: Changes) -> Array:
        """Return the averages. For ratios, they need only be known against those at a base."""
        results = []
        for members in self.members.values():
            rows = NewRows(self._average_row(members, changes, shift), None)
            totals = weighted_totals(self.fitted, rows, np.ones(1), np.zeros(1, np.intp), 1)
            is_known = self._is_relative and bool(totals.is_open.any())
            if is_known:
                before = self._average_row(members, base, None)
                is_known = not differ_along_open(self.fitted, before, rows.design).any()
            results.append(totals.results if is_known else totals.known())
        return np.vstack(results)

    def __call__(self, changes: Changes, shift: tuple[int, Any] | None = None) -> Array:
        """Return the averages with some columns set, and perhaps an amount added to one."""
        return self._averages(changes, shift, changes)

    def along(self, changes: Changes, j: int, settings: Sequence[Setting]) -> list[Array]:
        """Return the averages at each setting of a column."""
        base = changes | {j: settings[0]}
        return [self._averages(changes | {j: each}, None, base) for each in settings]

    def slope(self, changes: Changes, j: int) -> Array:
        """Return their derivatives in a column, by a central difference."""
        step = float(self.inputs.step(j).mean())
        return (self(changes, (j, step)) - self(changes, (j, -step))) / (2 * step)

    def limit(self, changes: Changes) -> Array:
        """Return 0 where a column is set to a level with only zeros."""
        own = [slot for j in changes for slot in self.inputs.slots[j]]
        limits = np.full(len(self.members), np.nan)
        if self._is_relative or not self.fitted.parts[0].separating_directions[own].any():
            return limits
        for k, members in enumerate(self.members.values()):
            design = self._average_row(members, changes, None).load()
            if diverging_rows(self.fitted, design, 0).all() and is_determined(self.fitted, design):
                limits[k] = 0.0
        return limits
