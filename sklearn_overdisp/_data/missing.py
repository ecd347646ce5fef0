"""Missing values: which rows are left out, and where the others have gaps.

Each gap is filled with a stand-in, so that no later step meets a NaN and every row keeps its
number.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from types import MappingProxyType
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


def _filled(table: Table, rows: dict[str, Mask], gaps: dict[str, Mask] | None = None) -> Table:
    """Put stand-ins into some rows of each column: by default, into all its gaps."""
    columns = {name: table.column(table.positions[name]) for name in rows}
    values = {name: _stand_in(column, (gaps or rows)[name]) for name, column in columns.items()}
    blank = frozenset(name for name, gap in (gaps or rows).items() if gap.all())
    return replace(table, gaps=rows, blank=blank).filled(values)


class Missing(NamedTuple):
    """A policy, and the columns that it applies to."""

    policy: str
    predictors: Collection[str]
    required: Collection[str] = ()
    """Columns without which a row is of no use under any policy."""
    needs: Mapping[str, Callable[[Table], Mask]] = MappingProxyType({})
    """For each column that some rows can do without, a function that marks the gaps that count."""

    def mark(self, table: Table) -> Table:
        """Fill and record the gaps that leave a row in use. The others stay, to be reported."""
        if self.policy != "indicate" and not self.needs:
            return table
        marked = self._marked(table)
        if self.policy == "indicate":
            return marked
        gaps, counting = marked.gaps or {}, self._counting(marked)
        return _filled(table, {name: gaps[name] & ~counting[name] for name in gaps}, gaps)

    def _marked(self, table: Table) -> Table:
        return _filled(table, _gaps(table, {*self.predictors, *self.required}))

    def _counting(self, marked: Table) -> dict[str, Mask]:
        gaps = (marked.gaps or {}).items()
        return {name: self.needs[name](marked) if name in self.needs else gap for name, gap in gaps}

    def apply(self, chunk: Chunk) -> Chunk:
        """Fill and record the gaps, and mark the rows that are left out.

        Under "error", only a row with no weight may be left out.
        """
        weightless = chunk.weightless
        if self.policy == "error" and not self.needs and weightless is None:
            return chunk
        table = self._marked(chunk.table)
        gaps, counting = table.gaps or {}, self._counting(table)
        may_go: Any = self.policy != "error" or (False if weightless is None else weightless)
        lost = {
            name: gap
            for name, gap in counting.items()
            if (self.policy != "indicate" or name in self.required) and gap.any()
        }
        if self.policy == "error" and any(
            (gap & ~np.asarray(may_go)).any() for gap in lost.values()
        ):
            excused = {name: gap & (may_go | ~counting[name]) for name, gap in gaps.items()}
            table, lost = _filled(chunk.table, excused, gaps), {}
        elif self.policy != "indicate":  # The other gaps have no part in any term.
            table = replace(table, gaps={n: gaps[n] for n in gaps if n in self.needs} or None)
        vectors = dict(chunk.vectors)
        for role, values in chunk.vectors.items():
            if (gap := np.isnan(values) & may_go).any():
                lost[chunk.columns.get(role, role)] = gap
                vectors[role] = np.where(gap, _NEUTRAL[role], values)
        chunk = replace(chunk, table=table, lost=lost)
        if lost and "y" in vectors:  # So that such a row's events need no exposure.
            vectors["y"] = np.where(chunk.incomplete & (vectors["y"] < np.inf), 0.0, vectors["y"])
        return replace(chunk, vectors=vectors)
