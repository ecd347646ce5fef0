"""Linear inequalities ``A p >= 0`` on some parameters, and the Newton step that obeys them.

That step leads to the allowed point that is nearest to where the free step leads, by the distance
that the information gives. Its dual is a non-negative least-squares problem (Lawson and Hanson).
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import qr
from scipy.optimize import lsq_linear

from .._terms.monotone import Monotone
from .._typing import Array, Indices
from .basis import Basis
from .information import DenseInformation

Solve = Callable[[Array], Array]
"""Multiplies a vector by the inverse of the information."""

# These are in standard errors: the most that an inequality is broken by, and the least by which one
# that does not bind is met.
_BROKEN = 1e-11
_SLACK = 1e-6
# An inequality that differs from those that bind already by less than this angle adds nothing.
_PARALLEL = 0.01
_MOST_ROUNDS = 500


def holding(covariance: Array, held: Array) -> Array:
    """Return a covariance, given that some functions of the first parameters are fixed."""
    if not len(held):
        return covariance
    across = held @ covariance[: held.shape[1]]
    among = across[:, : held.shape[1]] @ held.T
    if not np.isfinite(among).all():
        return covariance
    sizes = np.sqrt(np.maximum(among.diagonal(), 1e-300))
    inverse = np.linalg.pinv(among / sizes / sizes[:, None], 1e-12, hermitian=True)
    result: Array = covariance - (across.T / sizes) @ inverse @ (across.T / sizes).T
    is_fixed = result.diagonal() < 1e-12 * covariance.diagonal()  # What is left is rounding.
    result[is_fixed] = result[:, is_fixed] = 0.0
    return result


def _nearest(rows: Array, point: Array) -> Array:
    """Project a point on a cone, by taking in the rows that it breaks until there are none."""
    nearest, working = point, np.empty(0, np.intp)
    tolerance = _BROKEN * max(float(np.linalg.norm(point)), 1.0)
    for _ in range(_MOST_ROUNDS):
        slack = rows @ nearest
        slack[working] = np.maximum(slack[working], 0.0)
        around = np.pad(slack, 1, constant_values=np.inf)
        worst = np.flatnonzero((slack < -tolerance) & (slack < around[:-2]) & (slack <= around[2:]))
        if not len(worst):
            break
        working = np.append(working, worst)
        # SciPy 1.13's nnls gives up on rows that are nearly parallel.
        weights = lsq_linear(rows[working].T, -point, (0, np.inf), "bvls", tol=1e-14).x
        nearest = point + weights @ rows[working]
        working = working[weights > 0]
    return nearest


class Inequalities(NamedTuple):
    """The columns of A that are not 0."""

    positions: Indices
    matrix: Array

    @staticmethod
    def of(constraints: Sequence[Monotone], basis: Basis) -> "Inequalities":
        """Restate constraints on the coefficients for the parameters."""
        every = np.arange(len(basis.recipes))
        pulled = [basis.pull(np.equal.outer(each.slots, every) * 1.0) for each in constraints]
        positions = np.flatnonzero(np.vstack(pulled).any(axis=0))
        pairs = zip(constraints, pulled, strict=True)
        matrix = np.vstack([each.rises @ own[:, positions] for each, own in pairs])
        return Inequalities(positions, matrix[matrix.any(axis=1)])

    def _whitened(self, size: int, solve: Solve) -> tuple[Array, Array, Array]:
        """Return the inverse's columns, a root of their own block, and the rows in its units."""
        columns = np.column_stack([solve(np.eye(1, size, k)[0]) for k in self.positions])
        root = DenseInformation(columns[self.positions]).factor
        rows = self.matrix @ root
        return columns, root, rows / np.maximum(np.linalg.norm(rows, axis=1), 1e-300)[:, None]

    def shortfall(self, params: Array) -> float:
        """Return the sum of what a point breaks them by."""
        return float(np.maximum(-self.matrix @ params[self.positions], 0.0).sum())

    def restrain(self, params: Array, move: Array, solve: Solve) -> Array:
        """Return the best move that obeys them, given the best of all."""
        if not self.shortfall(target := params + move) or not np.isfinite(target).all():
            return move
        columns, root, rows = self._whitened(len(params), solve)
        point = np.linalg.solve(root, target[self.positions])
        return np.asarray(move + columns @ np.linalg.solve(root.T, _nearest(rows, point) - point))

    def binding(self, params: Array, solve: Solve) -> Array:
        """Return independent rows of A that a point meets exactly, with a column for each entry."""
        if not len(self.matrix):
            return np.empty((0, len(params)))
        _, root, rows = self._whitened(len(params), solve)
        exact = np.flatnonzero(rows @ np.linalg.solve(root, params[self.positions]) < _SLACK)
        if len(exact):
            triangle, order = qr(rows[exact].T, mode="r", pivoting=True)
            exact = exact[order[: (abs(triangle.diagonal()) > _PARALLEL).sum()]]
        held = np.zeros((len(exact), len(params)))
        held[:, self.positions] = self.matrix[exact]
        return held
