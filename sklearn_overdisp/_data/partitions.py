"""Read Dask collections, partition by partition."""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import pandas as pd

from .._backends.dask import DaskRows, Opaque, Signature, total
from .._backends.design import Layout
from .._backends.rows import MemoryRows, Rows
from .._typing import Data
from .columns import is_dask, read_table
from .headers import find_roles
from .scan import Chunk
from .sources import Amend, Encode

_BLOCK_ROWS = 16_000
_ALIGN = "Keep it as a column of the same Dask DataFrame, or give it the same partitions as X."
CHANGED = (
    "The rows changed between two passes. Dask computes them again for each pass, and "
    "an unseeded sample or a shuffle can come out differently, as can an X and a y that were cut "
    "from one shuffled frame. Call .persist() on the frame, and name its columns: "
    "fit(frame, 'counts'), with exposure='column' on the estimator."
)


class Partitions:
    """The partitions of X, each with the matching part of every vector."""

    def __init__(self, X: Data, given: dict[str, Data]) -> None:
        self.is_frame = hasattr(type(X), "columns")
        if getattr(X, "ndim", None) != 2:
            raise ValueError("X must be a Dask DataFrame or a Dask Array with two dimensions.")
        if not self.is_frame and X.numblocks[1] > 1:
            X = X.rechunk({1: -1})
        self.X, self.given = X, given
        lazy = {
            role: self._aligned(values, role)
            for role, values in given.items()
            if values is not None and not isinstance(values, str)
        }
        self.lazy = lazy
        self.roles = list(lazy)
        # Optimised apart, the collections would each read the files, and fuse other partitions.
        parts = (each.to_delayed(optimize_graph=not lazy) for each in (X, *lazy.values()))
        pieces = [np.ravel(np.array(each, object)) for each in parts]
        self.pieces = list(zip(*pieces, strict=True))

    def _aligned(self, values: Data, role: str) -> Data:
        """Return a vector as a collection with as many partitions as X."""
        import dask.array as da

        X = self.X
        if np.isscalar(values):
            raise ValueError(f"{role} must have one value for each row. {_ALIGN}")
        sized = not self.is_frame and not np.isnan(X.shape[0])
        if sized and not is_dask(values):
            values = da.from_array(np.asarray(values))
        if not is_dask(values):
            raise ValueError(
                f"{role} is in memory, but X's partitions have unknown sizes. {_ALIGN}"
            )
        if sized and isinstance(values, da.Array) and not np.isnan(values.shape[0]):
            if values.shape[0] != X.shape[0]:
                raise ValueError(
                    f"{role} has {values.shape[0]:,} values but X has {X.shape[0]:,} rows. Their "
                    "lengths must be equal."
                )
            return values.rechunk({0: X.chunks[0]})
        if values.npartitions != X.npartitions:
            raise ValueError(
                f"{role} has {values.npartitions} partitions but X has {X.npartitions}, so their "
                f"rows do not line up. {_ALIGN}"
            )
        return values

    def empty(self) -> tuple[Data, dict[str, Data]]:
        """Return a partition without data, for its columns."""
        X = self.X
        part = (
            pd.DataFrame(columns=X.columns, dtype=float)
            if self.is_frame
            else np.ones((1, X.shape[1]))
        )
        return part, self.given | dict.fromkeys(self.roles, np.ones(len(part)))

    def applying(self, function: Callable[[Data, dict[str, Data]], Any]) -> Callable[..., Any]:
        """Wrap a function so that it takes a partition and its vectors, or gives None if empty."""
        fixed = {role: None if role in self.roles else v for role, v in self.given.items()}
        return partial(_on_partition, function, fixed, self.roles)

    def tasks(self, function: Callable[[Data, dict[str, Data]], Any]) -> list[Any]:
        """Apply a function to each partition and its vectors, lazily."""
        from dask import delayed

        task = delayed(Opaque(self.applying(function)), pure=False)
        return [task(*piece) for piece in self.pieces]


def _on_partition(
    function: Callable[..., Any], fixed: dict[str, Data], roles: list[str], X: Data, *vectors: Data
) -> Any:
    for role, values in zip(roles, vectors, strict=True):
        indexed = hasattr(X, "iloc") and hasattr(values, "iloc")
        if values.shape[0] != X.shape[0] or (indexed and not values.index.equals(X.index)):
            raise ValueError(
                f"The partitions of {role} do not line up with those of X: their "
                f"{'indexes' if values.shape[0] == X.shape[0] else 'lengths'} differ. {_ALIGN}"
            )
    return function(X, fixed | dict(zip(roles, vectors, strict=True))) if X.shape[0] else None


class DaskSource:
    """Training data in Dask collections."""

    most_gathered = 250_000.0

    def __init__(
        self,
        X: Data,
        keys: dict[str, Any],
        given: dict[str, Data],
        amend: Amend,
        say: Callable[[str], None],
    ) -> None:
        self._partitions = Partitions(X, given)
        self._say = say
        self._passes = count(1)
        self._amend = amend
        part, vectors = self._partitions.empty()
        table = read_table(part)
        self.head = amend(Chunk.read(table, find_roles(keys, table.names, table.named), vectors))

    def _announce(self) -> None:
        self._say(f"pass {next(self._passes)} over {len(self._partitions.pieces)} partitions")

    def _tasks(self, then: Callable[[Chunk], Any]) -> list[Any]:
        roles, amend = self.head.roles, self._amend
        return self._partitions.tasks(
            lambda X, given: then(amend(Chunk.read(read_table(X), roles, given)))
        )

    def sum(self, function: Callable[[Chunk], Any]) -> Any:
        """Apply a function to every partition and `add` the results."""
        self._announce()
        return total(self._tasks(function))

    def rows(self, encoder: Encode, layout: Layout, n_rows: int) -> Rows:
        """Return the rows in blocks."""
        first: list[Any] = []

        def tasks(then: Callable[[MemoryRows], Any]) -> list[Any]:
            self._announce()
            return self._tasks(partial(_signed, encoder, then))

        def compute(tasks: list[Any]) -> Any:
            result, signature = total(tasks) or (None, None)
            if not first:
                first.append(signature)
            if not (signature and signature.n_rows == n_rows and signature.matches(first[0])):
                raise ValueError(CHANGED)
            return result

        return DaskRows(layout, n_rows, tasks, compute)


def _signed(encoder: Encode, then: Callable[[MemoryRows], Any], chunk: Chunk) -> tuple[Any, Any]:
    rows = encoder(chunk, _BLOCK_ROWS)
    return then(rows), rows.sum(Signature.of)
