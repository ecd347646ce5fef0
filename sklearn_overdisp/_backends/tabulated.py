"""A design whose smooths are sums over the few distinct values of their columns.

A smooth of a column with d distinct values is a factor of d levels, times a small table. So the
design is ``F T``, where F has that factor in place of the smooth's columns. Nothing is
approximated.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from .._records import record
from .._typing import Array, Indices
from .design import Design, Layout

# Each pair of factors has a table of its cells, which has to be small beside the rows.
_MOST_VALUES = 400
_ROWS_FOR_EACH_VALUE = 20


@record
class TabulatedDesign(Design):
    """Its products go through F and T. Its other methods read the columns as they were."""

    factors: Any = None
    table: Any = None

    @staticmethod
    def of(design: Design, smooths: Sequence[Indices]) -> Design:
        """Tabulate those of some sets of slots that are numeric columns with few distinct rows."""
        layout = design.layout
        most = min(_MOST_VALUES, design.n_rows // _ROWS_FOR_EACH_VALUE)
        found = []
        for slots in (each for each in smooths if each.max() <= layout.n_numeric):
            columns = design.numeric[:, slots[0] - 1 : slots[-1]]
            if columns.shape[1] != len(slots) or len(pd.unique(columns[: 20 * most, 0])) > most:
                continue
            codes, values = pd.factorize(np.einsum("ij,j->i", columns, np.sqrt(slots + np.pi)))
            rows = np.empty(len(values), np.intp)
            rows[codes] = np.arange(len(codes))
            if len(values) <= most:
                found.append((slots, codes, columns[rows]))
        if not found:
            return design
        tabulated = np.concatenate([slots for slots, _, _ in found])
        numeric = np.setdiff1d(np.arange(1, layout.n_numeric + 1), tabulated)
        identity = np.eye(layout.n_slots)
        pieces = [identity[:1], identity[numeric], identity[layout.n_numeric + 1 :]]
        pieces += [values @ identity[slots] for slots, _, values in found]
        sizes = layout.sizes + tuple(len(values) for _, _, values in found)
        factors = replace(
            design,
            layout=Layout(len(numeric), sizes, scaled=layout.scaled),
            numeric=np.ascontiguousarray(design.numeric[:, numeric - 1]),
            codes=design.codes + tuple(codes for _, codes, _ in found),
        )
        return TabulatedDesign(**vars(design), factors=factors, table=np.vstack(pieces))

    def load(self, recipes: Array | None = None) -> Design:
        """Return itself, unless there are extra columns to compute."""
        if recipes is None or not recipes.shape[1]:
            return self
        return self.take(slice(None)).load(recipes)

    def dot(self, coef: Array) -> Array:
        """Return ``X @ coef``, for a vector or a matrix."""
        return np.asarray(self.factors.dot(self.table @ coef))

    def tdot(self, values: Array) -> Array:
        """Return ``Xᵀ values``."""
        return np.asarray(self.factors.tdot(values) @ self.table)

    def gram(self, weight: Array) -> tuple[Any, ...]:
        """Return XᵀWX, as a single piece."""
        return self.table.T @ self.factors.layout.assemble(
            self.factors.gram(weight)
        ) @ self.table, None

    def quadratic(self, matrix: Array) -> Array:
        """Return ``xᵀ matrix x`` for each row x."""
        return np.asarray(self.factors.quadratic(self.table @ matrix @ self.table.T))

    def sums_by(self, codes: Indices, size: int, values: Array) -> Array:
        """Return the sum of ``values`` times the rows within each code."""
        if size > 10 * _MOST_VALUES:
            return super().sums_by(codes, size, values)
        return np.asarray(self.factors.sums_by(codes, size, values) @ self.table)

    def dot_by(self, codes: Indices, coefs: Array) -> Array:
        """Return each row times the row of ``coefs`` that its code picks."""
        if len(coefs) > 10 * _MOST_VALUES:
            return super().dot_by(codes, coefs)
        return np.asarray(self.factors.dot_by(codes, coefs @ self.table.T))
