"""Cholesky factors, also of matrices that are singular or indefinite."""

import math

import numpy as np
from scipy.linalg import lapack, solve_triangular

from .._typing import Array, Indices

# Beyond this size, an eigendecomposition costs too much.
_LARGE = 150


def cholesky(matrix: Array) -> Array | None:
    """Return the lower factor of a symmetric matrix, or None if it is not positive definite."""
    if not len(matrix):
        return matrix
    factor, failed = lapack.dpotrf(matrix.T, lower=True)
    return None if failed or not math.isfinite(sum(factor.diagonal().tolist())) else factor


def damped_cholesky(matrix: Array) -> Array:
    """Factor a positive definite matrix that is near a symmetric one which is not.

    A singular matrix gets a trace more on its diagonal. An indefinite one has the signs of its
    negative eigenvalues turned, so that a Newton step goes uphill. If it is large, its diagonal is
    made positive and raised instead, which costs far less.
    """
    if not np.isfinite(matrix).all():
        raise ValueError("X or y has values so large that their squares overflow. Rescale them.")
    size = np.sqrt(np.abs(matrix.diagonal()))
    size[size == 0] = 1.0
    scaled = matrix / size
    dampings = [1e-13, 1e-10]
    scaled /= size[:, None]
    if len(size) > _LARGE:
        np.fill_diagonal(scaled, 1.0)
        dampings += list(10.0 ** np.arange(-4, 6))
    for damping in dampings:
        scaled.flat[:: len(size) + 1] += damping
        if (factor := cholesky(scaled)) is not None:
            return np.multiply(factor, size[:, None], out=factor)
    values, vectors = np.linalg.eigh(scaled)
    values = np.maximum(np.abs(values), 1e-12 * np.abs(values).max())
    return np.linalg.cholesky((vectors * values) @ vectors.T) * size[:, None]


def has_weak_pivot(factor: Array, matrix: Array, share: float) -> bool:
    """Tell whether earlier columns leave no more than a share of some column's squared length."""
    pairs = zip(factor.diagonal().tolist(), matrix.diagonal().tolist(), strict=True)
    return any(root * root <= share * length for root, length in pairs)


def solve(factor: Array, right: Array) -> Array:
    """Solve a system, given its lower Cholesky factor."""
    solved: Array = lapack.dpotrs(factor, right, lower=True)[0] if len(factor) else right
    return solved


def ordered_cholesky(matrix: Array, floor: Array) -> tuple[Array, Array]:
    """Factor a Gram matrix in column order, passing over each pivot that is not above its floor.

    Returns the lower factor, in which a column that was passed over is zero, and all the pivots.
    A pivot is the squared length of what the earlier columns leave of a column.
    """
    if (matrix.diagonal() <= floor).all():
        return np.zeros_like(matrix), matrix.diagonal().copy()
    factor = cholesky(matrix)
    if factor is not None and (factor.diagonal() ** 2 > floor).all():
        return factor, factor.diagonal() ** 2
    if len(matrix) == 1:
        return np.zeros((1, 1)), matrix[0].copy()
    half = len(matrix) // 2
    factor = np.zeros_like(matrix)
    factor[:half, :half], first = ordered_cholesky(matrix[:half, :half], floor[:half])
    used = np.flatnonzero(factor.diagonal())
    below = np.zeros((len(matrix) - half, 0))
    if len(used):
        below = solve_triangular(factor[np.ix_(used, used)], matrix[used, half:], lower=True).T
    factor[half:, used] = below
    rest = matrix[half:, half:] - below @ below.T
    factor[half:, half:], second = ordered_cholesky(rest, floor[half:])
    return factor, np.concatenate([first, second])


def regress_on_earlier(factor: Array, columns: Indices) -> Array:
    """Regress some columns on the earlier ones that `ordered_cholesky` used."""
    used = np.flatnonzero(factor.diagonal())
    coef = np.zeros((len(factor), len(columns)))
    if len(used) and len(columns):
        right = factor[np.ix_(columns, used)].T * (used[:, None] < columns)
        coef[used] = solve_triangular(factor[np.ix_(used, used)], right, lower=True, trans="T")
    return coef


def square_root(matrix: Array) -> Array:
    """Return R with ``R @ R.T`` equal to a positive semidefinite matrix, and no column to spare."""
    size = np.sqrt(matrix.diagonal())
    factor = cholesky(matrix)
    if factor is not None and (factor.diagonal() > 1e-6 * size).all():
        return factor
    size[size == 0] = 1.0
    values, vectors = np.linalg.eigh(matrix / size / size[:, None])
    kept = values > 1e-13
    return vectors[:, kept] * np.sqrt(values[kept]) * size[:, None]
