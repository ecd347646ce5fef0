"""Fit, predict and score on Dask collections. Each pass over the blocks becomes a task graph.

Dask is imported only inside the functions here, which run only when X is one of its collections.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import count
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd

from .._blocks.design import Layout
from .._blocks.rows import Block, MemoryRows, Rows, Totals, add, block_totals, deal, gather
from .._data.columns import is_lazy, read_table
from .._data.faults import Faults
from .._data.headers import find_roles
from .._data.survey import Chunk, Survey
from .._data.training import Encoder
from .._fitting.solver import Control
from .._inference import predictions
from .._inference.fitted import Fitted
from .._inference.scores import Deviances, chunk_deviances
from .._typing import Array, Data

_FAN_IN = 16
# Dask's workers make the C allocator map every array of over 128 kB afresh, which doubles the time.
_BLOCK_ROWS = 16_000
_HAND_ROWS = 250_000
_ALIGN = "Keep it as a column of the same Dask DataFrame, or give it the same partitions as X."
_CHANGED = (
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
        self.lazy, self.roles = lazy, list(lazy)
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
        if sized and not is_lazy(values):
            values = da.from_array(np.asarray(values))
        if not is_lazy(values):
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

        task = delayed(_Opaque(self.applying(function)), pure=False)
        return [task(*piece) for piece in self.pieces]


class _Opaque:
    """A function that Dask passes on as it is, without searching its arguments for collections."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)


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


def _add_all(*results: Any) -> Any:
    return reduce(add, results)


def total(tasks: Sequence[Any]) -> Any:
    """Add up the tasks' results in order, in a tree, and compute that."""
    from dask import delayed

    while len(tasks) > 1:
        starts = range(0, len(tasks), _FAN_IN)
        tasks = [delayed(_add_all, pure=False)(*tasks[k : k + _FAN_IN]) for k in starts]
    return tasks[0].compute()


@dataclass(frozen=True)
class Signature:
    """Sums that tell whether a pass met the same rows as another, in whatever order."""

    n_rows: int
    sums: Array
    """Each column of the design, times a number that depends on the row's y, offset and weight."""
    sizes: Array
    """About how large those sums would be if nothing cancelled."""

    @staticmethod
    def of(block: Block) -> "Signature":
        """Sign one block."""
        design, factors = (
            block.design,
            block.counts.weigh(1 / (1 + block.counts.y + abs(block.offset))),
        )
        sums, numeric = design.level_sums(factors), design.layout.numeric
        sizes = sums.copy()
        sums[numeric] = design.numeric_tdot(factors)
        sizes[numeric] = sums[0] * abs(design.take(slice(0, 64)).load().numeric).mean(axis=0)
        return Signature(design.n_rows, sums, sizes + abs(sums))

    def __add__(self, other: "Signature") -> "Signature":
        return Signature(
            self.n_rows + other.n_rows, self.sums + other.sums, self.sizes + other.sizes
        )

    def matches(self, other: "Signature") -> bool:
        """Tell whether two signatures agree, but for the rounding of sums in another order."""
        return bool((abs(self.sums - other.sums) <= 1e-12 * (self.sizes + other.sizes)).all())


Tasks = Callable[[Callable[[MemoryRows], Any]], list[Any]]
"""Applies a function to each partition's blocks, lazily."""


class DaskRows(Rows):
    """Blocks that are made afresh from the partitions on every pass."""

    def __init__(
        self, layout: Layout, n_rows: int, tasks: Tasks, compute: Callable[[list[Any]], Any]
    ) -> None:
        """``compute`` runs the tasks, checks any signatures among them, and sums the results."""
        self.layout, self.n_rows, self._tasks, self._compute = layout, n_rows, tasks, compute

    def sum(self, function: Callable[[Block], Any]) -> Any:
        """Apply a pure function to every block and `add` the results."""
        return self._compute(self._tasks(partial(MemoryRows.sum, function=function)))

    def map(self, function: Callable[[Block], Block], layout: Layout) -> "DaskRows":
        """Change every block with a pure function."""

        def tasks(then: Callable[[MemoryRows], Any]) -> list[Any]:
            return self._tasks(lambda rows: then(rows.map(function, layout)))

        return DaskRows(layout, self.n_rows, tasks, self._compute)

    def sum_by_cluster(self, function: Callable[[Block], Any]) -> Any:
        """Do as `sum` does, after shuffling the rows among the workers by cluster."""
        from dask import bag, delayed

        n_hands = -(-self.n_rows // _HAND_ROWS)
        dealt = self._tasks(partial(_deal, n_hands))
        cards = bag.from_delayed([delayed(_cards, pure=False)(each) for each in dealt])
        hands = cards.groupby(itemgetter(0), shuffle="tasks").to_delayed()
        play = delayed(_Opaque(partial(_play, function)), pure=False)
        return self._compute([play(each) for each in hands])

    def thin(self, stride: int) -> "DaskRows":
        """Draw a subsample, which stays with the workers. The same pass finds the totals."""
        from dask import delayed, persist

        drawn = self._tasks(partial(_draw, stride))
        size = min(-(-len(drawn) // 2), _FAN_IN)
        groups = [drawn[k : k + size] for k in range(0, len(drawn), size)]
        kept = persist(*(delayed(_merge, pure=False)(self.layout, *group) for group in groups))
        self.totals = Totals(*self._compute([each[1] for each in kept]))

        def tasks(then: Callable[[MemoryRows], Any]) -> list[Any]:
            task = delayed(_Opaque(lambda pair: then(pair[0])), pure=False)
            return [task(each) for each in kept]

        return DaskRows(self.layout, self.n_rows // stride, tasks, total)


def _deal(n_hands: int, rows: MemoryRows) -> list[tuple[int, Any]]:
    return [(k, b.take(at)) for b in rows.blocks for k, at in deal(n_hands, b).items()]


def _cards(dealt: Any) -> list[tuple[int, Any]]:
    """List a partition's pieces by hand. Its signature travels with them, as a hand of its own."""
    pieces, signature = dealt or ([], None)
    return [*pieces, (-1, signature)]


def _play(function: Callable[[Block], Any], hands: Iterable[tuple[int, list[Any]]]) -> Any:
    result = signature = None
    for hand, cards in hands:
        if hand < 0:
            signature = _add_all(*(each for _, each in cards))
        else:
            result = add(result, function(gather([(block, slice(None)) for _, block in cards])))
    return result, signature


def _draw(stride: int, rows: MemoryRows) -> tuple[list[Block], Any]:
    return rows.thin(stride, seed=rows.n_rows).blocks if rows.n_rows else [], rows.sum(block_totals)


def _merge(layout: Layout, *drawn: Any) -> tuple[MemoryRows, Any]:
    (blocks, totals), signature = _add_all((([], None), None), *drawn)
    return MemoryRows(layout, blocks), (totals, signature)


class DaskSource:
    """Training data in Dask collections."""

    def __init__(
        self, X: Data, keys: dict[str, Any], given: dict[str, Data], control: Control
    ) -> None:
        self._partitions, self._control, self._passes = Partitions(X, given), control, count(1)
        part, vectors = self._partitions.empty()
        table = read_table(part)
        self.head = Chunk.read(table, find_roles(keys, table.names, table.named), vectors)

    def _announce(self) -> None:
        self._control.say(
            f"pass {next(self._passes)} over {len(self._partitions.pieces)} partitions"
        )

    def _tasks(self, then: Callable[[Chunk], Any]) -> list[Any]:
        roles = self.head.roles
        return self._partitions.tasks(
            lambda X, given: then(Chunk.read(read_table(X), roles, given))
        )

    def survey(self) -> Survey:
        """Survey every row."""
        self._announce()
        return total(self._tasks(Survey.of)) or Survey(Faults(0))

    def rows(self, encoder: Encoder, n_rows: int) -> Rows:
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
                raise ValueError(_CHANGED)
            return result

        return DaskRows(encoder.schema.layout, n_rows, tasks, compute)


def _signed(encoder: Encoder, then: Callable[[MemoryRows], Any], chunk: Chunk) -> tuple[Any, Any]:
    rows = encoder(chunk, _BLOCK_ROWS)
    return then(rows), rows.sum(Signature.of)


def _checked(estimator: Any, fitted: Fitted, X: Data, given: dict[str, Data]) -> Partitions:
    """Raise now, and not when the result is computed, for what the columns alone show."""
    partitions = Partitions(X, given)
    part, vectors = partitions.empty()
    predictions.read_chunk(fitted, predictions.read_columns(estimator, fitted, part), vectors)
    return partitions


def _predict_part(fitted: Fitted, X: Data, given: dict[str, Data]) -> Data:
    chunk = predictions.read_chunk(fitted, read_table(X), given)
    return predictions.expected_counts(fitted, chunk, " of its partition")


def _indexed(function: Callable[..., Any], X: Data, *vectors: Data) -> Data:
    values = function(X, *vectors)
    values = np.empty(0) if values is None else values
    return pd.Series(values, X.index) if isinstance(X, pd.DataFrame) else values


def predict(estimator: Any, fitted: Fitted, X: Data, given: dict[str, Data]) -> Data:
    """Predict lazily: a Series for a DataFrame, and an Array for an Array."""
    import dask.array as da
    from dask import delayed

    partitions = _checked(estimator, fitted, X, given)
    function = _Opaque(partial(_indexed, partitions.applying(partial(_predict_part, fitted))))
    if partitions.is_frame:
        import dask.dataframe as dd

        # Dask must know that the result is partitioned as X is, or it would align them by index.
        vectors = [
            dd.from_dask_array(each, index=X.index) if isinstance(each, da.Array) else each
            for each in partitions.lazy.values()
        ]
        meta = pd.Series([], pd.Index([], X.index.dtype, name=X.index.name), float)
        return X.map_partitions(function, *vectors, meta=meta, enforce_metadata=False)
    parts = [delayed(function, pure=False)(*piece) for piece in partitions.pieces]
    sizes = zip(parts, partitions.X.chunks[0], strict=True)
    return da.concatenate([da.from_delayed(part, (size,), float) for part, size in sizes])


def _score_part(fitted: Fitted, X: Data, given: dict[str, Data]) -> tuple[Any, ...]:
    chunk = predictions.read_chunk(fitted, read_table(X), given)
    faults = predictions.find_faults(fitted, chunk)
    return faults, None if faults.found else chunk_deviances(fitted, chunk)


def score(estimator: Any, fitted: Fitted, X: Data, given: dict[str, Data]) -> float:
    """Return D². Collections apart from X take a second pass, to see that they stay in line."""
    partitions, found = _checked(estimator, fitted, X, given), []
    for _ in range(2 if partitions.lazy else 1):
        faults, sums = total(partitions.tasks(partial(_score_part, fitted))) or (Faults(0), None)
        faults.raise_first()
        found.append((sums or Deviances()).explained())
    if not np.isclose(found[0], found[-1], rtol=1e-9, atol=1e-9):
        raise ValueError(_CHANGED)
    return float(found[0])
