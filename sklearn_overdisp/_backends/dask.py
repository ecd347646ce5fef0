"""Rows on Dask. Each pass over the blocks becomes a task graph.

Dask is imported only inside the functions here, which run only when X is one of its collections.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from operator import itemgetter
from typing import Any

from .._records import record
from .._typing import Array
from .design import Layout, add
from .rows import Block, MemoryRows, Rows, Totals, block_totals, gather, shuffle_by_cluster

_FAN_IN = 16
_SHUFFLED_ROWS = 250_000


class Opaque:
    """A function that Dask passes on as it is, without searching its arguments for collections."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)


def _add_all(*results: Any) -> Any:
    return reduce(add, results)


def total(tasks: Sequence[Any]) -> Any:
    """Add up the tasks' results in order, in a tree, and compute that."""
    from dask import delayed

    while len(tasks) > 1:
        starts = range(0, len(tasks), _FAN_IN)
        tasks = [delayed(_add_all, pure=False)(*tasks[k : k + _FAN_IN]) for k in starts]
    return tasks[0].compute()


@record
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
        design = block.design
        factors = block.counts.weigh(1 / (1 + block.counts.y + abs(block.offset)))
        sums = design.level_sums(factors)
        numeric = design.layout.numeric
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

        n_targets = math.ceil(self.n_rows / _SHUFFLED_ROWS)
        split = self._tasks(partial(_split_by_cluster, n_targets))
        pieces = bag.from_delayed([delayed(_with_signature, pure=False)(each) for each in split])
        targets = pieces.groupby(itemgetter(0), shuffle="tasks").to_delayed()
        apply = delayed(Opaque(partial(_apply_to_targets, function)), pure=False)
        return self._compute([apply(each) for each in targets])

    def thin(self, stride: int) -> "DaskRows":
        """Draw a subsample, which stays with the workers. The same pass finds the totals."""
        from dask import delayed, persist

        drawn = self._tasks(partial(_draw, stride))
        size = min(-(-len(drawn) // 2), _FAN_IN)
        groups = [drawn[k : k + size] for k in range(0, len(drawn), size)]
        kept = persist(*(delayed(_merge, pure=False)(self.layout, *group) for group in groups))
        self.totals = Totals(*self._compute([each[1] for each in kept]))

        def tasks(then: Callable[[MemoryRows], Any]) -> list[Any]:
            task = delayed(Opaque(lambda pair: then(pair[0])), pure=False)
            return [task(each) for each in kept]

        return DaskRows(self.layout, self.n_rows // stride, tasks, total)


def _split_by_cluster(n_targets: int, rows: MemoryRows) -> list[tuple[int, Block]]:
    return [
        (target, block.take(at))
        for block in rows.blocks
        for target, at in shuffle_by_cluster(n_targets, block).items()
    ]


def _with_signature(split: Any) -> list[tuple[int, Any]]:
    """List a partition's pieces by target. Its signature travels with them, to a target of -1."""
    pieces, signature = split or ([], None)
    return [*pieces, (-1, signature)]


def _apply_to_targets(function: Callable[[Block], Any], targets: Iterable[Any]) -> Any:
    result = signature = None
    for target, pieces in targets:
        if target < 0:
            signature = _add_all(*(each for _, each in pieces))
        else:
            result = add(result, function(gather([(block, slice(None)) for _, block in pieces])))
    return result, signature


def _draw(stride: int, rows: MemoryRows) -> tuple[list[Block], Any]:
    return rows.thin(stride, seed=rows.n_rows).blocks if rows.n_rows else [], rows.sum(block_totals)


def _merge(layout: Layout, *drawn: Any) -> tuple[MemoryRows, Any]:
    (blocks, totals), signature = _add_all((([], None), None), *drawn)
    return MemoryRows(layout, blocks), (totals, signature)
