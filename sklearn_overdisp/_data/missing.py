"""Missing values: which rows are left out, and where the others have gaps.

Each gap is filled with a stand-in, so that no later step meets a NaN and every row keeps its
number.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .._typing import Mask
from .columns import Table
from .faults import looks_finite
from .scan import Chunk
from .series import Coded

POLICIES = "error", "drop", "indicate"
_NEUTRAL = {"y": 0.0, "sample_weight": 1.0, "exposure": 1.0, "offset": 0.0}


def _gaps(table: Table, names: Collection[str]) -> dict[str, Mask]:
    """Return the rows in which each of some columns is missing, for those that have any."""
    positions = [j for j, name in enumerate(table.names) if name in names]
    if table.columns is None and looks_finite(table.matrix):
        return {}
    if sparse.issparse(table.matrix):
        suspects = set(table.matrix.indices[np.isnan(table.matrix.data)].tolist())
        positions = [j for j in positions if j in suspects]
    found = {}
    for j in positions:
        column = table.column(j)
        gap = column.codes < 0 if isinstance(column, Coded) else np.asarray(column != column)
        if gap.any():
            found[table.names[j]] = gap
    return found


def _stand_in(column: Any, gap: Mask) -> Any:
    """Return a value, or a code, that the column has elsewhere."""
    values = column.codes if isinstance(column, Coded) else column
    return values[gap.argmin()] if not gap.all() else int(not isinstance(column, Coded))


class Missing(NamedTuple):
    """A policy, and the columns that it applies to."""

    policy: str
    predictors: Collection[str]
    required: Collection[str] = ()
    """Columns without which a row is of no use under any policy."""

    def mark(self, table: Table) -> Table:
        """Fill the gaps, and record them. Under "error" they stay, to be reported."""
        if self.policy == "error":
            return table
        gaps = _gaps(table, {*self.predictors, *self.required})
        columns = {name: table.column(table.positions[name]) for name in gaps}
        values = {name: _stand_in(columns[name], gap) for name, gap in gaps.items()}
        return replace(table, gaps=gaps).filled(values)

    def apply(self, chunk: Chunk) -> Chunk:
        """Do as `mark` does, and mark the rows that are left out."""
        if self.policy == "error":
            return chunk
        table = self.mark(chunk.table)
        gaps = table.gaps or {}
        lost = {n: gap for n, gap in gaps.items() if self.policy == "drop" or n in self.required}
        for role, values in chunk.vectors.items():
            if (gap := np.isnan(values)).any():
                lost[chunk.columns.get(role, role)] = gap
        if self.policy == "drop":
            table = replace(table, gaps=None)
        vectors = {k: np.where(np.isnan(v), _NEUTRAL[k], v) for k, v in chunk.vectors.items()}
        chunk = replace(chunk, table=table, lost=lost)
        if lost and "y" in vectors:  # So that such a row's events need no exposure.
            vectors["y"] = np.where(chunk.incomplete & (vectors["y"] < np.inf), 0.0, vectors["y"])
        return replace(chunk, vectors=vectors if lost else chunk.vectors)
