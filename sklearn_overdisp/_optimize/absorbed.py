"""The information about fixed effects, DᵀWD, where D has a column for every level of some factors.

The largest factor's block is diagonal, so it is eliminated exactly. What that leaves of the others
is solved densely if they have few levels, and otherwise by preconditioned conjugate gradients.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from scipy import sparse
from scipy.linalg import pinvh
from scipy.sparse.csgraph import connected_components

from .._families.special import TINY
from .._records import cached_property
from .._typing import Array, Indices, Sparse
from .information import DenseInformation

# Beyond this many levels outside the largest factor, conjugate gradients are the faster.
_FEW_LEVELS = 400
_MOST_ITERATIONS = 10_000
# The effects of two factors are redundant, and this share of the diagonal picks one solution.
_RIDGE = 1e-12
# Leverages need the dense inverse, and a matrix of the largest factor's levels by the others'.
_MOST_INVERTED = 2_000
_MOST_CELLS = 50_000_000


class Dummies:
    """The matrix D. A vector of effects lists each factor's in turn, the largest factor's first."""

    def __init__(self, codes: Sequence[Indices], sizes: Sequence[int]) -> None:
        order = sorted(range(len(sizes)), key=lambda k: -sizes[k])
        starts = list(accumulate((sizes[k] for k in order), initial=0))
        self.spans = [
            slice(starts[order.index(k)], starts[order.index(k) + 1]) for k in range(len(sizes))
        ]
        """Where each factor's effects are, in the order in which the factors were given."""
        self.codes = [codes[k] for k in order]
        self.sizes = [sizes[k] for k in order]
        self.n_rows = len(codes[0])
        self.n_effects = starts[-1]
        self.n_largest = starts[1]
        columns = np.empty((self.n_rows, len(order)), np.int32)
        for k, own in enumerate(self.codes):
            columns[:, k] = own + starts[k]
        self.columns = columns
        """Each row's effects."""

    @cached_property
    def matrix(self) -> Sparse:
        """D itself."""
        ends = np.arange(self.n_rows + 1, dtype=np.int32) * len(self.sizes)
        entries = np.ones(self.columns.size), self.columns.ravel(), ends
        return sparse.csr_array(entries, (self.n_rows, self.n_effects))

    def rank(self) -> int:
        """Count the effects that are not redundant: exactly for two factors, and else at most.

        Two factors have one redundant effect for each set of levels that rows connect.
        """
        present = [np.count_nonzero(np.bincount(own)) for own in self.codes]
        rank = sum(present)
        for k in range(1, len(self.codes)):
            sets = []
            for j in range(k):
                ends = self.columns[:, j], self.columns[:, k]
                links = sparse.coo_array((np.ones(self.n_rows, bool), ends), (self.n_effects,) * 2)
                unlinked = self.n_effects - present[j] - present[k]
                sets.append(connected_components(links, directed=False)[0] - unlinked)
            rank -= max(sets)
        return int(rank)


class AbsorbedInformation:
    """DᵀWD. It is singular, and `solve` returns one of the solutions, which all fit alike."""

    def __init__(self, dummies: Dummies, weight: Array, tolerance: float) -> None:
        self.dummies = dummies
        self.weight = weight
        self.tolerance = tolerance
        """The relative error at which conjugate gradients stop."""
        self.is_accurate = True
        """Whether they have always reached it."""
        self.diagonal = np.maximum(weight @ dummies.matrix, TINY)
        self._pivots, self._rest = np.split(self.diagonal, [dummies.n_largest])
        self._pivots = self._pivots[:, None]

    @cached_property
    def _crossed(self) -> Array | Sparse:
        """The block of the largest factor's levels by all the others."""
        dummies = self.dummies
        shape = dummies.n_largest, len(self._rest)
        rows = dummies.codes[0]
        others = dummies.columns[:, 1:] - dummies.n_largest
        if shape[0] * shape[1] <= 4 * dummies.n_rows:
            cells = (rows * np.intp(shape[1]) + own for own in others.T)
            sums = sum(np.bincount(own, self.weight, shape[0] * shape[1]) for own in cells)
            return np.reshape(sums, shape)
        ends = np.repeat(rows.astype(np.int32), others.shape[1]), others.ravel()
        return sparse.coo_array((np.repeat(self.weight, others.shape[1]), ends), shape)

    @cached_property
    def _among_others(self) -> Sparse:
        """The block of the other factors, above its diagonal."""
        others = self.dummies.columns[:, 1:] - self.dummies.n_largest
        first, second = np.triu_indices(others.shape[1], 1)
        ends = others[:, first].ravel(), others[:, second].ravel()
        return sparse.coo_array((np.repeat(self.weight, len(first)), ends), (len(self._rest),) * 2)

    def _complement(self) -> Array:
        """Write out what is left of that block once the largest factor is eliminated."""
        scaled = self._crossed * self._pivots**-0.5
        upper = self._among_others.toarray()
        return np.asarray(upper + upper.T + np.diag(self._rest) - scaled.T @ scaled)

    @cached_property
    def _factored(self) -> DenseInformation:
        return DenseInformation(self._complement() + _RIDGE * np.diag(self._rest))

    def _conjugate_gradients(self, right: Array, lengths: Array) -> Array:
        """Solve for all the columns side by side, with the diagonal as the preconditioner."""
        crossed = self._crossed
        upper = self._among_others
        rest = self._rest[:, None]
        crossed_back, lower = crossed.T, upper.T
        solution = np.zeros_like(right)
        residual = right.copy()
        direction = residual / rest
        left = (residual * direction).sum(axis=0)
        # Below the second bound, only rounding is left.
        goal = np.maximum(self.tolerance**2 * left, 1e-26 * lengths)
        for _ in range(_MOST_ITERATIONS):
            if not (is_open := left > goal).any():
                return solution
            product = upper @ direction + lower @ direction + (1 + _RIDGE) * rest * direction
            product -= crossed_back @ (crossed @ direction / self._pivots)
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
        first, last = np.split(right, [self.dummies.n_largest])
        first = first / self._pivots
        if not len(last):
            return first
        last = last - self._crossed.T @ first
        if len(last) <= _FEW_LEVELS:
            last = self._factored.solve(last)
        else:
            last = self._conjugate_gradients(last, (1 / self.diagonal) @ right**2)
        return np.vstack([first - self._crossed @ last / self._pivots, last])

    def regress(self, columns: Array) -> Array:
        """Regress some columns on D, by weighted least squares."""
        return self.solve(self.dummies.matrix.T @ (columns * self.weight[:, None]))

    def take_out(self, columns: Array) -> tuple[Array, Array]:
        """Return the result of `regress`, and what those effects leave of the columns."""
        means = self.regress(columns)
        left = self.dummies.matrix @ -means
        left += columns
        return means, left

    def variances(self) -> Array | None:
        """Return ``dᵀ(DᵀWD)⁻¹d`` for each row d of D, or None if that takes too much memory."""
        dummies = self.dummies
        n_rest = len(self._rest)
        if n_rest > _MOST_INVERTED or n_rest * dummies.n_largest > _MOST_CELLS:
            return None
        rows = dummies.codes[0]
        others = (dummies.columns[:, 1:] - dummies.n_largest).T
        result: Array = 1 / self._pivots[rows, 0]
        if not n_rest:
            return result
        scale = np.outer(self._rest**-0.5, self._rest**-0.5)
        inverse = pinvh(self._complement() * scale, atol=1e-10) * scale
        means = self._crossed * (1 / self._pivots)
        carried = means @ inverse
        result += (means * carried).sum(axis=1)[rows]
        for own in others:
            result += sum(inverse[own, other] for other in others) - 2 * carried[rows, own]
        return result
