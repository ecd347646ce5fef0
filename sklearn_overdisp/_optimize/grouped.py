"""The information about group effects, ``AᵀWA`` plus a diagonal, without forming it whole.

A has an *effect* for each coefficient of each random term: a column for every group, of which a row
touches one. The effects of the largest grouping, and of those that it is nested in, form a chain.
Eliminating them in turn fills nothing in, so it takes linear time. What the crossed groupings are
left with is factored densely. The entries of the inverse that rows touch follow by Takahashi's
recurrence, backwards along the chain.
"""

from functools import reduce
from itertools import accumulate, combinations, combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .._backends.design import sum_by
from .._records import cached_property
from .._typing import Array, Indices, Sparse
from .elimination import MOST_CROSSED, Elimination
from .information import DenseInformation, Information

# Where more than this share of the cells have rows, a dense product is the faster.
_FULL = 0.05
_BATCH_ITEMS = 2_000_000
# A matrix product gives this many entries in the time that it takes to gather the factors of one.
_CELLS_A_ROW = 20


def parents_of(fine: Indices, size: int, coarse: Indices) -> Indices | None:
    """Return the coarse group of each fine one, or None unless the fine are nested in them."""
    parents = np.zeros(size, np.intp)
    parents[fine] = coarse
    return parents if np.array_equal(parents[fine], coarse) else None


class Cells(NamedTuple):
    """The pairs of a chained group and a crossed column that share a row, in the order of CSR."""

    groups: Indices
    columns: Indices
    of_rows: list[Indices]
    """Each row's pair, for each crossed effect."""


class Pattern:
    """Which entries of the information are not zero. It is worked out once for a fit."""

    def __init__(
        self, codes: list[Indices], sizes: list[int], parts: list[int] | None = None
    ) -> None:
        """Take each effect's group in every row, its number of groups, and its linear predictor."""
        self.parts = parts or [0] * len(codes)
        self.codes = codes
        self.sizes = sizes
        self.chain = list[int]()
        self.crossed = list[int]()
        for e in sorted(range(len(codes)), key=lambda e: -sizes[e]):
            last = self.chain[-1] if self.chain else e
            nested = last == e or parents_of(codes[last], sizes[last], codes[e]) is not None
            (self.chain if nested else self.crossed).append(e)
        self.n_crossed = sum(sizes[e] for e in self.crossed)
        if self.n_crossed > MOST_CROSSED:
            raise ValueError(
                f"The limit is {MOST_CROSSED:,} random effects in groupings that are crossed with "
                f"the largest, and this model has {self.n_crossed:,}. Nested ones do not count."
            )
        order = self.chain + self.crossed
        edges = list(accumulate((sizes[e] for e in order), initial=0))
        spans = dict(zip(order, map(slice, edges, edges[1:]), strict=True))
        self.spans = [spans[e] for e in range(len(codes))]
        self.size = edges[-1]
        self.rest = slice(self.size - self.n_crossed, self.size)
        self.parents: dict[tuple[int, int], Any] = {
            (e, f): parents_of(codes[e], sizes[e], codes[f])
            for e, f in combinations_with_replacement(self.chain, 2)
        }
        self.columns = [codes[c] + spans[c].start - self.rest.start for c in self.crossed]
        self.cells = {e: self._cells(e) for e in self.chain} if self.crossed else {}
        self.parent_cells = {}
        for e, f in combinations(self.cells, 2):
            self.parent_cells[e, f] = np.empty(len(self.cells[e].groups), np.intp)
            for own, other in zip(self.cells[e].of_rows, self.cells[f].of_rows, strict=True):
                self.parent_cells[e, f][own] = other

    def _cells(self, e: int) -> Cells:
        keys = np.concatenate([self.codes[e] * self.n_crossed + each for each in self.columns])
        distinct, which = np.unique(keys, return_inverse=True)
        groups, columns = np.divmod(distinct, self.n_crossed)
        return Cells(groups, columns, np.split(which, len(self.crossed)))

    def later(self, e: int) -> list[int]:
        """Return the effects that follow one in the chain."""
        return self.chain[self.chain.index(e) + 1 :]

    def dot(self, values: list[Any], effects: Array, part: int = 0) -> Any:
        """Return ``A @ effects`` in one predictor, given each effect's entry in every row."""
        terms = [
            values[e] * effects[span].take(self.codes[e])
            for e, span in enumerate(self.spans)
            if self.parts[e] == part
        ]
        return reduce(np.add, terms) if terms else 0.0

    def tdot(self, values: list[Any], rows: Array) -> Array:
        """Return ``Aᵀ rows``, given one value for each row, or those for each predictor."""
        result = np.empty(self.size)
        for e, span in enumerate(self.spans):
            own = rows if rows.ndim == 1 else rows[self.parts[e]]
            result[span] = self.sums(self.codes[e], self.sizes[e], own, values[e])
        return result

    def paired_dots(self, e: int, f: int, first: Array, second: Array) -> Array:
        """Return, for each row, its e-th group's row of one matrix times its f-th's of another."""
        own, other = self.codes[e], self.codes[f]
        if (e, f) in self.parents:
            return np.einsum("ij,ij->i", first, second[self.parents[e, f]]).take(own)
        if (f, e) in self.parents:
            return self.paired_dots(f, e, second, first)
        if len(first) * len(second) <= _CELLS_A_ROW * len(own):
            return np.asarray((first @ second.T)[own, other])
        n_batches = len(own) * first.shape[1] // _BATCH_ITEMS + 1
        batches = zip(np.array_split(own, n_batches), np.array_split(other, n_batches), strict=True)
        return np.concatenate([np.einsum("ij,ij->i", first[a], second[b]) for a, b in batches])

    @staticmethod
    def sums(codes: Indices, size: int, rows: Array, factor: Any) -> Array:
        """Sum ``rows * factor`` within each code. A factor that is one number costs nothing."""
        return (
            sum_by(codes, size, rows * factor)
            if np.ndim(factor)
            else factor * sum_by(codes, size, rows)
        )


class Products(NamedTuple):
    """The entries of ``AᵀWA``: within the chain, in its cells, and among the crossed effects."""

    within: dict[tuple[int, int], Array]
    mixed: dict[int, Any]
    rest: Array

    @staticmethod
    def of(p: Pattern, values: list[Any], weight: Array) -> "Products":
        """Sum over the rows. ``values`` has each effect's entry of A in every row.

        Where effects act through several predictors, ``weight`` has the rows' curvatures in each
        pair of those.
        """

        def sums(e: int, f: int, codes: Indices, size: int) -> Array:
            rows = weight if weight.ndim == 1 else weight[p.parts[e], p.parts[f]]
            return p.sums(codes, size, rows, values[e] * values[f])

        within = {(e, f): sums(e, f, p.codes[e], p.sizes[e]) for e, f in p.parents}
        mixed = {
            e: sum(
                sums(e, c, at, len(cells.groups))
                for c, at in zip(p.crossed, cells.of_rows, strict=True)
            )
            for e, cells in p.cells.items()
        }
        rest = np.empty((p.n_crossed,) * 2)
        spans = {
            c: slice(p.spans[c].start - p.rest.start, p.spans[c].stop - p.rest.start)
            for c in p.crossed
        }
        for a, b in combinations_with_replacement(p.crossed, 2):
            pairs = p.codes[a].astype(np.intp, copy=False) * p.sizes[b] + p.codes[b]
            block = sums(a, b, pairs, p.sizes[a] * p.sizes[b]).reshape(p.sizes[a], p.sizes[b])
            rest[spans[a], spans[b]], rest[spans[b], spans[a]] = block, block.T
        return Products(within, mixed, rest)

    def scaled(self, p: Pattern, sizes: Array) -> "Products":
        """Return those of ``A diag(sizes)``, where all of an effect's groups have one size."""
        own, rest = [sizes[span.start] for span in p.spans], sizes[p.rest]
        return Products(
            {(e, f): each * (own[e] * own[f]) for (e, f), each in self.within.items()},
            {e: each * own[e] * rest[p.cells[e].columns] for e, each in self.mixed.items()},
            self.rest * rest * rest[:, None],
        )


class GroupedInformation(Information):
    """The factors L D Lᵀ of ``AᵀWA + diag(added)``. They mean nothing unless ``is_definite``.

    ``added`` is 1 for standard normal random effects and 0 for fixed ones, or else has a number for
    each column of A. The factors are made in the place of the products.
    """

    @staticmethod
    def of(pattern: Pattern, values: list[Any], weight: Array, added: Any) -> "GroupedInformation":
        """Sum the `Products`, and factor them."""
        return GroupedInformation(pattern, Products.of(pattern, values, weight), added)

    def __init__(self, pattern: Pattern, products: Products, added: Any) -> None:
        self.pattern = p = pattern
        self.added = added = np.broadcast_to(added, p.size)
        (entries, mixed, rest), m = products, p.n_crossed
        for e in p.chain:
            entries[e, e] += added[p.spans[e]]
        rest[np.diag_indices(m)] += added[p.rest]
        self.pivots: dict[int, Array] = {}
        self.lower: dict[tuple[int, int], Array] = {}
        self.lower_cells: dict[int, Sparse] = {}
        self.rest = DenseInformation(rest)
        """What the crossed effects are left with, once the chain is eliminated."""
        for e in p.chain:
            pivots = self.pivots[e] = entries[e, e]
            if not pivots.min() > 0:
                return
            self.lower |= {(e, f): entries[e, f] / pivots for f in p.later(e)}
            for f, g in combinations_with_replacement(p.later(e), 2):
                entries[f, g] -= sum_by(
                    p.parents[e, f], p.sizes[f], self.lower[e, f], entries[e, g]
                )
            if p.crossed:
                cells = p.cells[e]
                for f in p.later(e):
                    mixed[f] -= sum_by(
                        p.parent_cells[e, f],
                        len(p.cells[f].groups),
                        mixed[e],
                        self.lower[e, f][cells.groups],
                    )
                ends = np.searchsorted(cells.groups, np.arange(p.sizes[e] + 1))
                own, self.lower_cells[e] = (
                    sparse.csr_array((data, cells.columns, ends), (p.sizes[e], m))
                    for data in (mixed[e], mixed[e] / pivots[cells.groups])
                )
                if len(cells.groups) > _FULL * p.sizes[e] * m:
                    rest -= own.toarray().T @ self.lower_cells[e].toarray()
                else:
                    rest -= (own.T @ self.lower_cells[e]).toarray()

    @property
    def is_definite(self) -> bool:
        """Whether every pivot is positive."""
        return all(each.min() > 0 for each in self.pivots.values()) and self.rest.is_definite

    @property
    def logdet(self) -> float:
        """The logarithm of the determinant."""
        return sum(float(np.log(each).sum()) for each in self.pivots.values()) + self.rest.logdet

    @property
    def least_pivot(self) -> float:
        """The least entry of D, which exceeds what was added unless some weights are negative."""
        pivots = [*self.pivots.values(), self.rest.factor.diagonal() ** 2]
        return float(min(each.min(initial=np.inf) for each in pivots))

    def solve(self, right: Array) -> Array:
        """Multiply a vector or a matrix by the inverse."""
        p = self.pattern
        result = right.copy()
        for e in p.chain:
            own = result[p.spans[e]]
            for f in p.later(e):
                result[p.spans[f]] -= sum_by(p.parents[e, f], p.sizes[f], self.lower[e, f], own)
            if p.crossed:
                result[p.rest] -= self.lower_cells[e].T @ own
        result[p.rest] = self.rest.solve(result[p.rest])
        for e in reversed(p.chain):
            own = result[p.spans[e]].T
            own /= self.pivots[e]
            for f in p.later(e):
                own -= self.lower[e, f] * result[p.spans[f]][p.parents[e, f]].T
            if p.crossed:
                own -= (self.lower_cells[e] @ result[p.rest]).T
        return result

    @cached_property
    def _inverse(self) -> tuple[dict[tuple[int, int], Array], dict[int, Array], Array]:
        """The inverse's entries within the chain, in its cells, and among the crossed effects."""
        p = self.pattern
        rest = self.rest.inverse()
        within: dict[tuple[int, int], Array] = {}
        mixed: dict[int, Array] = {}

        def known(e: int, f: int, g: int) -> Array:  # The entry of f and g, for each group of e.
            first, second = (f, g) if (f, g) in within else (g, f)
            return within[first, second][p.parents[e, first]]

        for e in reversed(p.chain):
            later = p.later(e)
            for f in later:
                within[e, f] = -sum(self.lower[e, g] * known(e, g, f) for g in later)  # type: ignore[assignment]
            own = 1 / self.pivots[e]
            if p.crossed:
                cells, lower = p.cells[e], self.lower_cells[e]
                mixed[e] = -_product_at(lower, rest, cells)
                for f in later:
                    theirs = mixed[f][p.parent_cells[e, f]]
                    mixed[e] -= self.lower[e, f][cells.groups] * theirs
                    within[e, f] -= sum_by(cells.groups, p.sizes[e], lower.data, theirs)
                own -= sum_by(cells.groups, p.sizes[e], lower.data, mixed[e])
            within[e, e] = own - sum(self.lower[e, f] * within[e, f] for f in later)
        return within, mixed, rest

    def inverse_diagonal(self) -> Array:
        """Return the diagonal of the inverse."""
        within, _, rest = self._inverse
        return np.concatenate([*(within[e, e] for e in self.pattern.chain), rest.diagonal()])

    def inverse_times_rows(self, values: list[Any]) -> list[Array]:
        """Return, for each effect, every row a's entry of ``inverse @ a`` in its own group."""
        (within, mixed, rest), p = self._inverse, self.pattern
        result: list[Any] = [0.0] * len(values)

        def add_pair(e: int, f: int, entries: Array) -> None:
            result[e] = result[e] + entries * values[f]
            if e != f:
                result[f] = result[f] + entries * values[e]

        for (e, f), entries in within.items():
            add_pair(e, f, entries.take(p.codes[e]))
        for e, cells in p.cells.items():
            for c, at in zip(p.crossed, cells.of_rows, strict=True):
                add_pair(e, c, mixed[e].take(at))
        for (a, first), (b, second) in combinations_with_replacement(
            zip(p.crossed, p.columns, strict=True), 2
        ):
            add_pair(a, b, rest[first, second])
        return result

    @property
    def edf(self) -> float:
        """The degrees of freedom that the effects use, with all else held."""
        return float((1 - self.added * self.inverse_diagonal()).sum())

    def elimination(self) -> Elimination:
        """Return the factors."""
        p, n_chained = self.pattern, self.pattern.rest.start
        rows: list[Indices] = []
        columns, values = [], []
        for (e, f), each in self.lower.items():
            rows.append(np.arange(p.spans[e].start, p.spans[e].stop))
            columns.append(p.spans[f].start + p.parents[e, f])
            values.append(each)
        for e, each in self.lower_cells.items():
            rows.append(p.spans[e].start + p.cells[e].groups)
            columns.append(n_chained + p.cells[e].columns)
            values.append(each.data)
        return Elimination(
            [span.start for span in p.spans],
            np.concatenate([self.pivots[e] for e in p.chain]),
            np.concatenate([np.empty(0, np.int32), *rows], dtype=np.int32),
            np.concatenate([np.empty(0, np.int32), *columns], dtype=np.int32),
            np.concatenate([np.empty(0), *values]),
            self._inverse[2],
        )

    def covariances(self) -> dict[tuple[int, int], Array]:
        """Return the inverse's entries for pairs of effects that are nested or share a grouping.

        Each array has an entry for every group of the first.
        """
        (within, _, rest), p = self._inverse, self.pattern
        found = dict(within)
        for a, b in combinations_with_replacement(p.crossed, 2):
            if (parents := parents_of(p.codes[a], p.sizes[a], p.codes[b])) is not None:
                rows = np.arange(p.spans[a].start, p.spans[a].stop) - p.rest.start
                found[a, b] = rest[rows, parents + p.spans[b].start - p.rest.start]
        return found


def _product_at(lower: Sparse, dense: Array, cells: Cells) -> Array:
    """Return the entries of ``lower @ dense`` in some cells, a batch of rows at a time."""
    step = max(_BATCH_ITEMS // len(dense), 1)
    pieces = []
    for start in range(0, lower.shape[0], step):
        stop = min(start + step, lower.shape[0])
        at = slice(lower.indptr[start], lower.indptr[stop])
        pieces.append((lower[start:stop] @ dense)[cells.groups[at] - start, cells.columns[at]])
    return np.concatenate(pieces)
