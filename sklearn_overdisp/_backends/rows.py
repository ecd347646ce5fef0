"""Training rows, cut into blocks. All that a fit learns of them is a sum over the blocks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .._families.family import Part
from .._families.response import MODERATE, Counts
from .._families.special import poisson_saturated
from .._records import cached_property, record
from .._typing import Array, Indices, Mask
from .design import Design, Groups, Layout, TinyDesign, add
from .factored import Factored
from .threads import spread

BLOCK_ROWS = 65_536
_BLOCK_ITEMS = 600_000
_FACTORED_ITEMS = 8_000_000
_LEAST_BLOCK = 2_048
# XᵀWX is worth sharing between two threads if it takes this many multiplications.
_SHARED_PRODUCTS = 100_000_000


@record
class Block:
    """Consecutive training rows. Every weight is positive and every offset finite."""

    design: Design
    counts: Counts
    offset: Array
    clusters: Indices | None = None
    """Each row's cluster, or a column of them for each of two ways."""
    zero_offset: Array | None = None
    """What a formula adds to the zero part's offset."""

    def take(self, rows: Indices | Mask) -> "Block":
        """Select rows."""
        rest = (None if each is None else each[rows] for each in (self.clusters, self.zero_offset))
        return Block(self.design.take(rows), self.counts.take(rows), self.offset[rows], *rest)  # type: ignore[arg-type]

    def offset_of(self, part: Part) -> Any:
        """Return the offset of one linear predictor."""
        own = self.offset if part.exposed else 0.0
        return (
            own + self.zero_offset if part.name == "zero" and self.zero_offset is not None else own
        )


@record
class Span:
    """The least and the greatest of some numbers. Adding spans joins them."""

    low: float = np.inf
    high: float = -np.inf

    @staticmethod
    def of(values: Array) -> "Span":
        """Return the span of an array, which is NaN if any value is."""
        if not values.size:
            return Span()
        # On short arrays this takes a quarter of the time of min and max.
        return Span(values.item(values.argmin()), values.item(values.argmax()))

    def __add__(self, other: "Span") -> "Span":
        return Span(min(self.low, other.low), max(self.high, other.high))


@record
class LogSum:
    """The logarithm of a sum that might overflow. Adding two adds the sums."""

    value: float

    def __add__(self, other: "LogSum") -> "LogSum":
        return LogSum(float(np.logaddexp(self.value, other.value)))


class Totals(NamedTuple):
    """What the response, the weights and the offsets say without any model."""

    n_rows: int
    weight: float
    events: float
    event_weight: float
    """The weight of the rows with a positive count."""
    squares: float
    """The weighted sum of squared counts."""
    saturated: float
    """The log-likelihood of the saturated Poisson model."""
    rounding: float
    """The size of the sums whose rounding errors reach the log-likelihood."""
    y_log_y: float
    event_offsets: float
    """The sum of the offsets over the events."""
    counts: Span
    """The span of the positive counts."""
    weights: Span
    offsets: Span
    log_exposure: LogSum
    fractions: int
    """Positive if any count is not whole."""
    unweighted_events: float

    @property
    def log_rate(self) -> float:
        """The logarithm of the pooled rate."""
        return float(np.log(self.events)) - self.log_exposure.value

    def n_obs(self, repeated: bool) -> float:
        """Return the number of observations, given whether a weight counts repeated rows."""
        return self.weight if repeated else self.n_rows

    @property
    def unit(self) -> float:
        """The log-likelihood that the least event stands for: 1 for unweighted whole counts."""
        least = self.weights.low * min(self.counts.low, 1.0)
        return max(least, 1e-14 * min(self.events, self.event_weight))


def block_totals(block: Block) -> tuple[Any, ...]:
    """Return one block's share of the `Totals`."""
    counts = block.counts
    offsets = Span.of(block.offset)
    values, shares = counts.values, counts.shares
    exposure = counts.total(np.exp(block.offset - offsets.high))
    events = float(shares.dot(values))
    return (
        len(counts.y),
        float(len(counts.y) if counts.weight is None else counts.weight.sum()),
        events,
        float(shares.sum()),
        float(shares.dot(values * values)),
        float(shares.dot(poisson_saturated(values))),
        events if counts.largest <= MODERATE else float(shares.dot(np.minimum(values, MODERATE))),
        counts.y_log_y,
        float(counts.weighted.dot(block.offset)),
        Span.of(values),
        Span(1.0, 1.0) if counts.weight is None else Span.of(counts.weight),
        offsets,
        LogSum(math.log(exposure) + offsets.high),
        int(not counts.are_whole),
        events if counts.weight is None else float(counts.y.sum()),
    )


def _select(keep: Callable[[Block], Mask], block: Block) -> Block:
    kept = keep(block)
    if kept.all():
        return block
    some = block.take(kept)
    is_tiny = isinstance(block.design, TinyDesign)
    return replace(some, design=TinyDesign.of(some.design)) if is_tiny else some


def _sum_over(function: Callable[[Block], Any], blocks: Sequence[Block]) -> Any:
    total = None
    # A trial step may overflow. The solver sees that in the result, and steps back.
    with np.errstate(all="ignore"):
        for block in blocks:
            total = add(total, function(block))
    return total


class Rows(ABC):
    """Blocks of training rows, wherever they are kept."""

    layout: Layout
    n_rows: int
    """The number of rows, or a bound on it; `totals` has it exactly."""
    gram_cost: float = 1.0
    """How many passes without XᵀWX take as long as one with it."""
    least_share: float = 0.0
    """About what share of the rows the rarest column bears on."""

    @abstractmethod
    def sum(self, function: Callable[[Block], Any]) -> Any:
        """Apply a pure function to every block and `add` the results; None if there are none."""

    @abstractmethod
    def map(self, function: Callable[[Block], Block], layout: Layout) -> "Rows":
        """Change every block with a pure function."""

    @abstractmethod
    def thin(self, stride: int) -> "Rows":
        """Draw about one row in ``stride``, from all over the data and the same every time."""

    @abstractmethod
    def sum_by_cluster(self, function: Callable[[Block], Any]) -> Any:
        """Do as `sum` does, on blocks that are regrouped so that no cluster is in two."""

    def where(self, keep: Callable[[Block], Mask]) -> "Rows":
        """Select the rows that a pure function marks."""
        return self.map(partial(_select, keep), self.layout)

    @cached_property
    def totals(self) -> Totals:
        """What the rows say without any model."""
        return Totals(*self.sum(block_totals))

    @cached_property
    def sample(self) -> "Rows | None":
        """A subsample on which a fit gives a good start, or None where the rows are few."""
        n_rows, layout = self.n_rows, self.layout
        # Levels want more rows than numeric columns do, since the rare ones get few.
        ample = min(200 * sum(layout.sizes), n_rows // 8)
        size = max(8_192, 30 * layout.n_slots, ample, min(n_rows // 32, 250_000))
        return self.thin(n_rows // size) if n_rows >= 4 * size else None


class MemoryRows(Rows):
    """Blocks in this process's memory."""

    def __init__(self, layout: Layout, blocks: Sequence[Block]) -> None:
        self.layout = layout
        self.blocks = [block for block in blocks if block.design.n_rows]
        self.n_rows = sum(block.design.n_rows for block in self.blocks)
        if self.n_rows * layout.n_slots > 100_000:
            design = self.blocks[0].design
            self.gram_cost, self.least_share = design.gram_cost, design.least_share

    @cached_property
    def spans(self) -> list[slice]:
        """Where each block is among all the rows."""
        ends = accumulate((block.design.n_rows for block in self.blocks), initial=0)
        return [slice(start, stop) for start, stop in pairwise(ends)]

    def groups(self, k: int) -> Groups:
        """Return all the rows' part in the k-th random term."""
        return Groups.join(block.design.groups[k] for block in self.blocks)

    def whole(self) -> Block:
        """Return the rows as one block."""
        return gather([(block, slice(None)) for block in self.blocks])

    def each(self, function: Callable[[Block], Any]) -> list[Any]:
        """Apply a function to every block, and list the results."""
        return for_each(function, self.blocks)

    def sum(self, function: Callable[[Block], Any]) -> Any:
        """Apply a pure function to every block and `add` the results."""
        if len(self.blocks) < 2:
            return _sum_over(function, self.blocks)
        return reduce(add, spread(partial(_sum_over, function), self.blocks))

    def map(self, function: Callable[[Block], Block], layout: Layout) -> "MemoryRows":
        """Change every block with a pure function."""
        return MemoryRows(layout, self.each(function))

    def sum_by_cluster(self, function: Callable[[Block], Any]) -> Any:
        """Do as `sum` does, on blocks that are regrouped so that no cluster is in two."""
        shuffled = self.each(partial(shuffle_by_cluster, len(self.blocks)))

        def work(targets: Sequence[int]) -> Any:
            picks = (
                [(b, each[k]) for b, each in zip(self.blocks, shuffled, strict=True) if k in each]
                for k in targets
            )
            return reduce(add, (function(gather(each)) for each in picks if each), None)

        return reduce(add, spread(work, range(len(self.blocks))))

    def thin(self, stride: int, seed: int = 0) -> "MemoryRows":
        """Draw one row from each run of ``stride``, at random so that no period can hide rows."""
        rng = np.random.default_rng(seed)
        picks = []
        for block in self.blocks:
            starts = np.arange(0, block.design.n_rows, stride)
            rows = starts + rng.integers(stride, size=len(starts))
            picks.append((block, rows[rows < block.design.n_rows]))
        # Each new block gathers from many old ones, so that it is of the usual size.
        parts = min(len(picks), 2 * -(-len(picks) // (2 * stride)))
        groups = [picks[k::parts] for k in range(parts)]
        return MemoryRows(self.layout, for_each(gather, groups))


def shuffle_by_cluster(n_targets: int, block: Block) -> dict[int, Indices]:
    """Send each cluster to one of some new blocks, and return the rows that go to each."""
    assert block.clusters is not None
    targets = block.clusters % n_targets
    order = np.argsort(targets, kind="stable")
    present, starts = np.unique(targets[order], return_index=True)
    return dict(zip(present.tolist(), np.split(order, starts[1:]), strict=True))


def gather(picks: Sequence[tuple[Block, Indices | slice]]) -> Block:
    """Join some rows of each of several blocks."""
    designs = [block.design.take(rows).written() for block, rows in picks]
    stack = sparse.vstack if sparse.issparse(designs[0].numeric) else np.concatenate
    numeric = stack([design.numeric for design in designs])
    codes = tuple(map(np.concatenate, zip(*(design.codes for design in designs), strict=True)))
    scales = {k: np.concatenate([each.scales[k] for each in designs]) for k in designs[0].scales}
    groups = tuple(map(Groups.join, zip(*(design.groups for design in designs), strict=True)))

    def joined(name: str) -> Any:
        arrays = [(attrgetter(name)(block), rows) for block, rows in picks]
        return None if arrays[0][0] is None else np.concatenate([a[rows] for a, rows in arrays])

    return Block(
        Design(designs[0].layout, numeric.shape[0], numeric, codes, None, scales, None, groups),
        Counts(joined("counts.y"), joined("counts.weight")),
        *map(joined, ("offset", "clusters", "zero_offset")),
    )


def for_each(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """Apply a function to every item, on all the cores that are on offer."""
    if len(items) == 1:
        return [function(items[0])]
    runs = spread(lambda run: [function(item) for item in run], items)
    return [result for run in runs for result in run]


def cut(design: Design, most_rows: int = BLOCK_ROWS) -> list[slice]:
    """Cut rows into blocks that stay in the cache, but outweigh their pieces of XᵀWX."""
    layout, n_rows = design.layout, design.n_rows
    if n_rows <= _LEAST_BLOCK:
        return [slice(0, n_rows)]
    if sparse.issparse(design.numeric):
        length = max(most_rows, layout.n_numeric**2 // 8)
    else:
        n_items = _FACTORED_ITEMS if isinstance(design.numeric, Factored) else _BLOCK_ITEMS
        length = max(min(most_rows, n_items // max(layout.n_numeric, 1)), _LEAST_BLOCK)
    tables = sum(layout.sizes) ** 2 - sum(size**2 for size in layout.sizes)
    count = max(1, -(-n_rows // max(length, tables // 4)))
    is_dear = n_rows * layout.n_numeric**2 > _SHARED_PRODUCTS and not sparse.issparse(
        design.numeric
    )
    count += count % 2 if count > 1 or is_dear else 0
    return [slice(n_rows * k // count, n_rows * (k + 1) // count) for k in range(count)]
