"""The information about fixed effects, DᵀWD, where D has a column for every level of some factors.

The largest factor's block is diagonal, so it is eliminated exactly. What that leaves of the others
is solved densely if they have few levels, and otherwise by preconditioned conjugate gradients or,
where those are slow, as a band.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components, reverse_cuthill_mckee
from scipy.sparse.linalg import splu

from .._backends.threads import together
from .._families.special import TINY
from .._records import cached_property
from .._typing import Array, Indices, Mask, Sparse
from .cholesky import ordered_cholesky
from .elimination import MOST_CROSSED, Elimination
from .information import DenseInformation

# Beyond this many levels outside the largest factor, conjugate gradients are the faster.
_FEW_LEVELS = 400
# Up to this many, ties among three factors or more are counted.
_MOST_COUNTED = 1_000
_MOST_ITERATIONS = 10_000
# After this many iterations, a band is sought.
_PATIENCE = 60
# The multiplications for each row that factoring a band may take, and forming its sparse matrix.
_BAND_WORK, _SPARSE_WORK = 3_000, 60
# A level is in the border if it has this many times the usual number of neighbours.
_BORDER = 5
# The effects of two factors are redundant, and this share of the diagonal picks one solution.
_RIDGE = 1e-12
# A level is redundant if the earlier ones leave this share of its number of rows.
_REDUNDANT = 1e-9


def _links(codes: Sequence[Indices], sizes: Sequence[int]) -> list[list[Indices]]:
    """For each factor and each earlier one, label the sets of their levels that rows connect.

    The labels of the factor's own levels come first.
    """

    def components(k: int, j: int) -> Indices:
        ends = codes[k], sizes[k] + codes[j]
        graph = sparse.coo_array((np.ones(len(ends[0]), bool), ends), (sizes[k] + sizes[j],) * 2)
        return np.asarray(connected_components(graph, directed=False)[1])

    return [[components(k, j) for j in range(k)] for k in range(len(codes))]


def _count_effects(codes: Sequence[Indices], links: list[list[Indices]]) -> int:
    """Count the levels of some factors, less those that pairs of them make redundant.

    A factor shares with an earlier one an effect for each set of levels that rows connect. Those
    sets are factors over its own levels, so their rank is found in the same way.
    """
    total = 0
    for own, linked in zip(codes, links, strict=True):
        present = np.flatnonzero(np.bincount(own))
        shared = [labels[present] for labels in linked]
        sizes = [each.max() + 1 for each in shared]
        total += len(present) - _count_effects(shared, _links(shared, sizes))
    return total


class Dummies:
    """The matrix D. A vector of effects lists each factor's in turn, the largest factor's first."""

    def __init__(self, codes: Sequence[Indices], sizes: Sequence[int]) -> None:
        order = sorted(range(len(sizes)), key=lambda k: -sizes[k])
        starts = list(accumulate((sizes[k] for k in order), initial=0))
        self.spans = [
            slice(starts[order.index(k)], starts[order.index(k) + 1]) for k in range(len(sizes))
        ]
        """Where each factor's effects are, in the order in which the factors were given."""
        self.codes = codes
        self.sizes = sizes
        self.parts = [0] * len(codes)
        self.n_rows = len(codes[0])
        self.size = starts[-1]
        self.n_largest = starts[1]
        columns = np.empty((self.n_rows, len(order)), np.int32)
        for place, k in enumerate(order):
            columns[:, place] = codes[k] + starts[place]
        self.columns = columns
        """Each row's effects, from the largest factor's on."""
        self.has_sought_band = False
        self.band_order: Indices | None = None
        """What the first slow solve found in `AbsorbedInformation._band_order`, for later ones."""

    @cached_property
    def matrix(self) -> Sparse:
        """D itself."""
        ends = np.arange(self.n_rows + 1, dtype=np.int32) * len(self.sizes)
        entries = np.ones(self.columns.size), self.columns.ravel(), ends
        return sparse.csr_array(entries, (self.n_rows, self.size))

    @cached_property
    def _others(self) -> Indices:
        """The rows' effects outside the largest factor, numbered from 0, with a row a factor."""
        return np.ascontiguousarray(self.columns.T[1:]) - self.n_largest

    @cached_property
    def pairs_with_largest(self) -> tuple[Indices, Indices]:
        """Each row's effect of the largest factor beside each of those, factor after factor."""
        return np.tile(self.columns[:, 0], len(self._others)), self._others.ravel()

    @cached_property
    def pairs_among_others(self) -> tuple[Indices, Indices]:
        """The same for each two of the other factors."""
        first, second = np.triu_indices(len(self._others), 1)
        return self._others[first].ravel(), self._others[second].ravel()

    @cached_property
    def redundant(self) -> Mask:
        """Which effects have no rows, or are determined by earlier ones."""
        if self.size - self.n_largest > MOST_CROSSED:
            raise ValueError(
                f"The absorbed factors have {self.size - self.n_largest:,} effects outside the "
                f"largest. Smooths, leverages and the jackknife take up to {MOST_CROSSED:,}. Use "
                "ns() for a curve, and cov_type='CR1' or 'HC1' for robust errors."
            )
        information = AbsorbedInformation(self, np.ones(self.n_rows), 0.0)
        marks: Mask = information.diagonal < 1
        floor = _REDUNDANT * np.maximum(information.diagonal[self.n_largest :], 1.0)
        marks[self.n_largest :] = (
            ordered_cholesky(information.complement(), floor)[0].diagonal() == 0
        )
        return marks

    @cached_property
    def links(self) -> list[list[Indices]]:
        """See `_links`."""
        return _links(self.codes, self.sizes)

    @cached_property
    def rank(self) -> int:
        """The number of effects that are not redundant.

        Three factors may also be tied in a way that no pair is, as age, period and cohort are.
        That is counted only where they have few levels.
        """
        if len(self.sizes) > 2 and self.size - self.n_largest <= _MOST_COUNTED:
            return int((~self.redundant).sum())
        return _count_effects(self.codes, self.links)


class AbsorbedInformation:
    """DᵀWD. It is singular, and `solve` returns one of the solutions, which all fit alike."""

    added = 0.0
    """The precision of the prior, which is flat."""

    def __init__(self, dummies: Dummies, weight: Array, tolerance: float) -> None:
        self.pattern = dummies
        self.weight = weight
        self.tolerance = tolerance
        """The relative error at which conjugate gradients stop."""
        self.is_accurate = True
        """Whether they have always reached it."""
        self.diagonal = np.maximum(weight @ dummies.matrix, TINY)
        self._pivots, self._rest = np.split(self.diagonal, [dummies.n_largest])
        self._pivots = self._pivots[:, None]

    def _weighted(self, pairs: tuple[Indices, Indices], shape: tuple[int, ...]) -> Sparse:
        """Return the block that has each row's weight at each of its pairs of effects."""
        n_pairs = len(pairs[0]) // self.pattern.n_rows
        return sparse.coo_array((np.tile(self.weight, n_pairs), pairs), shape)

    @cached_property
    def _crossed(self) -> Array | Sparse:
        """The block of the largest factor's levels by all the others."""
        dummies = self.pattern
        shape = dummies.n_largest, len(self._rest)
        if not len(self._rest):
            return np.zeros(shape)
        block = self._weighted(dummies.pairs_with_largest, shape)
        return block.toarray() if shape[0] * shape[1] <= 4 * dummies.n_rows else block

    @cached_property
    def _among_others(self) -> Sparse:
        """The block of the other factors, above its diagonal."""
        return self._weighted(self.pattern.pairs_among_others, (len(self._rest),) * 2)

    def _sparse_complement(self) -> Sparse:
        scaled = sparse.diags_array(self._pivots[:, 0] ** -0.5) @ sparse.csr_array(self._crossed)
        own = sparse.diags_array((1 + _RIDGE) * self._rest)
        return sparse.csr_array(self._among_others + self._among_others.T + own - scaled.T @ scaled)

    def _band_order(self) -> Indices | None:
        """Return an order that makes the complement a narrow band, if there is one.

        Levels that meet very many others, as years do, come last and are a border to the band.
        """
        degrees = np.diff(sparse.csr_array(self._crossed).indptr).astype(float)
        if degrees @ degrees > _SPARSE_WORK * self.pattern.n_rows:
            return None
        matrix = self._sparse_complement()
        n_neighbours = np.diff(matrix.indptr)
        is_border = n_neighbours > _BORDER * np.median(n_neighbours)
        inside = np.flatnonzero(~is_border)
        order = inside[reverse_cuthill_mckee(matrix[inside][:, inside], symmetric_mode=True)]
        rows, columns = matrix[order][:, order].nonzero()
        width = float(np.max(rows - columns) + is_border.sum())
        if len(order) * width**2 > _BAND_WORK * self.pattern.n_rows:
            return None
        return np.append(order, np.flatnonzero(is_border))

    @cached_property
    def _banded(self) -> tuple[Indices | None, Any]:
        """That order, and the complement's factors in it, which fill only the band and border."""
        order = self.pattern.band_order
        matrix = sparse.csc_matrix(self._sparse_complement()[order][:, order])
        return order, splu(matrix, permc_spec="NATURAL", diag_pivot_thresh=0.0)

    def _solve_banded(self, right: Array) -> Array:
        (order, factors), solution = self._banded, np.empty_like(right)
        solution[order] = factors.solve(right[order])
        return solution

    def complement(self) -> Array:
        """Write out what is left of that block once the largest factor is eliminated."""
        scaled = self._crossed * self._pivots**-0.5
        upper = self._among_others.toarray()
        return np.asarray(upper + upper.T + np.diag(self._rest) - scaled.T @ scaled)

    @cached_property
    def _factored(self) -> DenseInformation:
        return DenseInformation(self.complement() + _RIDGE * np.diag(self._rest))

    def _conjugate_gradients(self, right: Array, lengths: Array) -> Array:
        """Solve for all the columns side by side, with the diagonal as the preconditioner."""
        crossed = self._crossed
        upper = self._among_others
        rest = self._rest[:, None]
        crossed_back, lower = crossed.T, upper.T

        def times(vectors: Array) -> Array:
            taken, own = together(
                lambda: crossed_back @ (crossed @ vectors / self._pivots),
                lambda: upper @ vectors + lower @ vectors + (1 + _RIDGE) * rest * vectors,
            )
            return np.asarray(own - taken)

        solution = np.zeros_like(right)
        residual = right.copy()
        direction = residual / rest
        left = (residual * direction).sum(axis=0)
        # Below the second bound, only rounding is left.
        goal = np.maximum(self.tolerance**2 * left, 1e-26 * lengths)
        for number in range(_MOST_ITERATIONS):
            if not (is_open := left > goal).any():
                return solution
            # Levels that are linked in a long chain need a step for each link, but make a band.
            if number == _PATIENCE and not self.pattern.has_sought_band:
                self.pattern.band_order, self.pattern.has_sought_band = self._band_order(), True
            if number in (0, _PATIENCE) and self.pattern.band_order is not None:
                return self._solve_banded(right)
            product = times(direction)
            share = is_open * left / np.maximum((direction * product).sum(axis=0), TINY)
            solution += share * direction
            residual -= share * product
            before = left
            left = (residual**2 / rest).sum(axis=0)
            direction = residual / rest + is_open * left / np.maximum(before, TINY) * direction
        self.is_accurate = False
        return solution

    def solve(self, right: Array) -> Array:
        """Multiply a matrix by a generalised inverse."""
        first, last = np.split(right, [self.pattern.n_largest])
        first = first / self._pivots
        if not len(last):
            return first
        last = last - self._crossed.T @ first
        if len(last) <= _FEW_LEVELS:
            last = self._factored.solve(last)
        else:
            last = self._conjugate_gradients(last, (1 / self.diagonal) @ right**2)
        return np.vstack([first - self._crossed @ last / self._pivots, last])

    def take_out(self, columns: Array) -> tuple[Array, Array]:
        """Regress some columns on D, and return the effects and what they leave."""
        matrix = self.pattern.matrix
        entries = np.repeat(self.weight, len(self.pattern.sizes)), matrix.indices, matrix.indptr
        means = self.solve(sparse.csr_array(entries, matrix.shape).T @ columns)
        left = matrix @ -means
        left += columns
        return means, left

    @property
    def edf(self) -> float:
        """The degrees of freedom that the effects use."""
        return self.pattern.rank

    def elimination(self) -> Elimination:
        """Return the factors, with the redundant effects held at 0."""
        n_largest = self.pattern.n_largest
        free = np.flatnonzero(~self.pattern.redundant[n_largest:])
        inverse = np.zeros((len(self._rest),) * 2)
        square = np.ix_(free, free)
        inverse[square] = DenseInformation(self.complement()[square]).inverse()
        means = sparse.coo_array(self._crossed * (1 / self._pivots))
        starts = [span.start for span in self.pattern.spans]
        entries = means.row, n_largest + means.col, means.data
        return Elimination(starts, self._pivots[:, 0], *entries, inverse)
