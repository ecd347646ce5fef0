"""Information matrices: minus the second derivatives of a log-likelihood.

Whatever climbs or integrates sees one only through `Information`, so each kind is free to store it
in the way that its structure allows.
"""

from abc import ABC, abstractmethod

import numpy as np
from scipy.linalg import lapack

from .._records import cached_property
from .._typing import Array
from .cholesky import cholesky, damped_cholesky, solve


class Information(ABC):
    """A symmetric matrix H, as far as Newton's method and Laplace's approximation need it."""

    @property
    @abstractmethod
    def is_definite(self) -> bool:
        """Whether H is positive definite."""

    @property
    @abstractmethod
    def logdet(self) -> float:
        """The logarithm of the determinant."""

    @abstractmethod
    def solve(self, right: Array) -> Array:
        """Multiply a vector or a matrix by the inverse."""

    @abstractmethod
    def inverse_diagonal(self) -> Array:
        """Return the diagonal of the inverse."""


class DenseInformation(Information):
    """A matrix that is written out, and factored when that is first needed.

    If it is not positive definite, one that is and lies near it stands in.
    """

    def __init__(self, matrix: Array) -> None:
        self.matrix = matrix

    @cached_property
    def _own_factor(self) -> Array | None:
        return cholesky(self.matrix)

    @cached_property
    def factor(self) -> Array:
        """The lower Cholesky factor."""
        return damped_cholesky(self.matrix) if self._own_factor is None else self._own_factor

    @property
    def is_definite(self) -> bool:
        """Whether the matrix itself is positive definite."""
        return self._own_factor is not None

    @property
    def logdet(self) -> float:
        """The logarithm of the determinant."""
        return 2 * float(np.log(self.factor.diagonal()).sum())

    def solve(self, right: Array) -> Array:
        """Multiply by the inverse."""
        return solve(self.factor, right)

    def inverse(self) -> Array:
        """Return the inverse."""
        if not len(self.matrix):
            return self.matrix
        lower: Array = lapack.dpotri(self.factor, lower=True)[0]
        inverse = np.add(lower.T, lower, order="C")
        inverse.ravel()[:: len(lower) + 1] = lower.diagonal()
        return inverse

    def inverse_diagonal(self) -> Array:
        """Return the diagonal of the inverse."""
        return self.inverse().diagonal()


class BorderedInformation(Information):
    """The matrix ``[[A, B], [Bᵀ, C]]``, where A is of any kind and the border is narrow.

    A is eliminated first, which leaves the dense Schur complement ``C - BᵀA⁻¹B``.
    """

    def __init__(self, leading: Information, sensitivity: Array, complement: Array) -> None:
        self.leading = leading
        self.sensitivity = sensitivity
        """``A⁻¹B``: how far the best leading parameters fall as each of the others rises."""
        self.complement = DenseInformation(complement)

    @property
    def is_definite(self) -> bool:
        """Whether the whole matrix is positive definite."""
        return self.leading.is_definite and self.complement.is_definite

    @property
    def logdet(self) -> float:
        """The logarithm of the determinant."""
        return self.leading.logdet + self.complement.logdet

    def solve(self, right: Array) -> Array:
        """Multiply by the inverse."""
        first, last = np.split(right, [len(self.sensitivity)])
        last = self.complement.solve(last - self.sensitivity.T @ first)
        return np.concatenate([self.leading.solve(first) - self.sensitivity @ last, last])

    def inverse_diagonal(self) -> Array:
        """Return the diagonal of the inverse."""
        inverse = self.complement.inverse()
        carried = ((self.sensitivity @ inverse) * self.sensitivity).sum(axis=1)
        return np.append(self.leading.inverse_diagonal() + carried, inverse.diagonal())


class Constrained:
    """Information for the moves that keep a linear function of the parameters as it is.

    One parameter follows from the others and is eliminated. Projecting a free move instead would
    fail where the likelihood is flat in that function, since the free move is then vast.
    """

    def __init__(self, matrix: Array, held: Array) -> None:
        self.matrix, self.held = matrix, held
        spread = 1 / np.sqrt(np.maximum(np.abs(matrix.diagonal()), 1e-200))
        self.pivot = k = int(np.argmax(np.abs(held) * spread))
        self.free = free = np.delete(np.arange(len(held)), k)
        self.ratios = ratios = held[free] / held[k]
        reduced = matrix.take(free, 0).take(free, 1)
        mixed = matrix[free, k]
        if ratios.any():
            reduced -= np.outer(ratios, mixed) + np.outer(mixed - matrix[k, k] * ratios, ratios)
        self.reduced = DenseInformation(reduced)

    def solve(self, right: Array) -> Array:
        """Return the best such move for a gradient."""
        move = np.empty(len(right))
        move[self.free] = own = self.reduced.solve(
            right[self.free] - self.ratios * right[self.pivot]
        )
        move[self.pivot] = -self.ratios.dot(own)
        return move

    def tangent(self) -> Array:
        """Return the move that raises the function by 1 and loses the least."""
        move = -self.solve(self.matrix[:, self.pivot])
        move[self.pivot] += 1.0
        return move / float(self.held[self.pivot])
