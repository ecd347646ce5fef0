"""A design whose smooths are sums over the few distinct values of their columns.

A smooth of a column with d distinct values is a factor of d levels, times a small table. So the
design is ``F T``, where F has that factor in place of the smooth's columns. Nothing is
approximated.
"""

from typing import Any

import numpy as np
from scipy import sparse

from .._records import record
from .._typing import Array, Indices
from .design import Design, Layout
from .factored import Factored, Tensor

# Each pair of factors has a table of its cells, which has to be small beside the rows. These bound
# the values of all the smooths together, and the groups that they are crossed with.
_MOST_VALUES = 1_200
_ROWS_FOR_EACH_VALUE = 20
_MOST_GROUPS = 2_000


def _smallest_tables(numeric: Factored, room: int) -> dict[int, tuple[Indices, Array]]:
    """Return the codes and distinct rows of as many runs as have, together, so many values."""
    tables = {k: r.tabulated(room) for k, r in enumerate(numeric.runs) if isinstance(r, Tensor)}
    found = {k: each for k, each in tables.items() if each is not None}
    order = sorted(found, key=lambda k: len(found[k][1]))
    totals = np.cumsum([len(found[k][1]) for k in order])
    return {k: found[k] for k, total in zip(order, totals, strict=True) if total <= room}


@record
class TabulatedDesign(Design):
    """Its products go through F and T. Its other methods read the columns as they were."""

    factors: Any = None
    table: Any = None

    @staticmethod
    def of(design: Design) -> Design:
        """Tabulate those smooths of a loaded design that have the fewest distinct rows."""
        layout, numeric = design.layout, design.numeric
        if not isinstance(numeric, Factored):
            return design
        found = _smallest_tables(numeric, min(_MOST_VALUES, design.n_rows // _ROWS_FOR_EACH_VALUE))
        if not found:
            return design
        identity = sparse.eye_array(layout.n_slots, format="csr")
        of_run = [identity[span.start + 1 : span.stop + 1] for span in numeric.spans]
        codes, sizes, scales = design.codes, layout.sizes, dict(design.scales)
        pieces = [identity[layout.n_numeric + 1 :]]
        for k, (own, values) in found.items():
            if (scale := numeric.runs[k].scale) is not None:  # type: ignore[union-attr]
                scales[len(codes)] = scale
            codes, sizes = (*codes, own), (*sizes, len(values))
            pieces.append(sparse.csr_array(values) @ of_run[k])
        runs = {k: run for k, run in enumerate(numeric.runs) if k not in found}
        rest: Any = Factored([*runs.values()] or [np.empty((design.n_rows, 0))])
        if not any(isinstance(run, Tensor) for run in rest.runs):
            rest = rest.toarray()
        factors = Design(
            Layout(rest.shape[1], sizes, scaled=tuple(scales)),
            design.n_rows,
            rest,
            codes,
            None,
            scales,
        )
        table = sparse.vstack([identity[:1], *(of_run[k] for k in runs), *pieces]).toarray()
        return TabulatedDesign(**vars(design), factors=factors, table=table)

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
        if size > _MOST_GROUPS:
            return super().sums_by(codes, size, values)
        return np.asarray(self.factors.sums_by(codes, size, values) @ self.table)

    def dot_by(self, codes: Indices, coefs: Array) -> Array:
        """Return each row times the row of ``coefs`` that its code picks."""
        if len(coefs) > _MOST_GROUPS:
            return super().dot_by(codes, coefs)
        return np.asarray(self.factors.dot_by(codes, coefs @ self.table.T))
