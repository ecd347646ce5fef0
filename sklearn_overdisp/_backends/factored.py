"""Numeric columns that are kept as a few numbers a row, and written out only in stretches.

A spline's basis is a small table, and each row's place in it. A surface's basis is the row-wise
product of two or three of those. Products with a vector never write the basis out. Nothing is
approximated.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from .._typing import Array, Indices


class Margin(NamedTuple):
    """Columns that are polynomials in pieces. Each distinct value may be a piece, of degree 0."""

    pieces: Indices
    """The piece that each row lies in."""
    table: Array
    """The coefficients, by piece, then by power from the lowest, then by column."""
    within: Any = None
    """How far along its piece each row is. None for degree 0."""

    def take(self, rows: Any) -> "Margin":
        """Select rows."""
        within = None if self.within is None else self.within[rows]
        return Margin(self.pieces[rows], self.table, within)

    def times(self, coef: Array | None = None) -> Array:
        """Return the columns, or their product with a vector or a matrix."""
        table = self.table if coef is None else self.table @ coef
        if self.within is None:
            return table[:, 0].take(self.pieces, axis=0)
        if table.ndim == 3:
            return np.asarray(self._powers() @ table.reshape(-1, table.shape[2]))
        result: Array = table[:, -1].take(self.pieces)
        for lower in table.T[-2::-1]:  # Horner's rule.
            result *= self.within
            result += lower.take(self.pieces)
        return result

    def sums(self, values: Array) -> Array:
        """Return ``valuesᵀ X``, for a vector or a matrix of values."""
        table = self.table.reshape(-1, self.table.shape[2])
        if values.ndim == 2:
            return np.asarray((self._powers().T @ values).T @ table)
        moments = [np.bincount(self.pieces, values, len(self.table))]
        for _ in range(1, self.table.shape[1]):
            values = values * self.within
            moments.append(np.bincount(self.pieces, values, len(self.table)))
        return np.ravel(moments, "F") @ table

    def _powers(self) -> Any:
        """Return the sparse matrix that has each row's powers in the columns of its piece."""
        n_pieces, n_powers, _ = self.table.shape
        powers = np.ones((len(self.pieces), n_powers))
        columns = np.empty(powers.shape, np.int32)
        columns[:, 0] = n_powers * self.pieces
        for k in range(1, n_powers):
            powers[:, k] = powers[:, k - 1] * self.within
            columns[:, k] = columns[:, 0] + k
        ends = np.arange(0, powers.size + 1, n_powers, dtype=np.int32)
        shape = len(powers), n_pieces * n_powers
        return sparse.csr_array((powers.ravel(), columns.ravel(), ends), shape)


def row_products(first: Array, second: Array) -> Array:
    """Multiply each column of one matrix by each of another, which varies fastest."""
    return np.einsum("ij,ik->ijk", first, second).reshape(
        len(first), first.shape[1] * second.shape[1]
    )


class Tensor(NamedTuple):
    """The last columns of the row-wise product of some margins, less their means."""

    margins: tuple[Margin, ...]
    means: Array
    scale: Array | None = None
    """A number that multiplies each row."""

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns."""
        return len(self.margins[0].pieces), len(self.means)

    def take(self, rows: Any) -> "Tensor":
        """Select rows."""
        scale = None if self.scale is None else self.scale[rows]
        return Tensor(tuple(each.take(rows) for each in self.margins), self.means, scale)

    def tabulated(self, most: int) -> tuple[Indices, Array] | None:
        """Return each row's code and the distinct rows, unscaled, if there are at most so many."""
        if any(each.within is not None for each in self.margins):
            return None
        cells = self.margins[0].pieces
        for each in self.margins[1:]:
            cells = cells * len(each.table) + each.pieces
        codes, distinct = pd.factorize(cells)
        if len(distinct) > most:
            return None
        rows = np.empty(len(distinct), np.intp)
        rows[codes] = np.arange(len(codes))
        return codes, self.take(rows)._replace(scale=None).toarray()

    def toarray(self) -> Array:
        """Write the columns out."""
        columns = reduce(row_products, (each.times() for each in self.margins))
        columns = columns[:, columns.shape[1] - len(self.means) :]
        if self.means.any():
            columns -= self.means
        return columns if self.scale is None else columns * self.scale[:, None]

    def dot(self, coef: Array) -> Array:
        """Return ``X @ coef``, for a vector."""
        *others, last = self.margins
        if others:
            rest = reduce(row_products, (each.times() for each in others))
            grid = np.zeros((rest.shape[1], last.table.shape[2]))
            grid.ravel()[grid.size - len(coef) :] = coef
            result = np.einsum("ij,ij->i", rest, last.times(grid.T))
        else:
            result = last.times(np.append(np.zeros(last.table.shape[2] - len(coef)), coef))
        result -= self.means @ coef
        return np.asarray(result if self.scale is None else result * self.scale)

    def tdot(self, values: Array) -> Array:
        """Return ``Xᵀ values``, for a vector."""
        *others, last = self.margins
        values = values if self.scale is None else values * self.scale
        if others:
            rest = reduce(row_products, (each.times() for each in others))
            rest *= values[:, None]
        sums = last.sums(rest if others else values).ravel()
        return np.asarray(sums[len(sums) - len(self.means) :] - self.means * values.sum())


class Factored:
    """A matrix whose runs of columns are arrays or tensors."""

    __array_ufunc__ = None  # So NumPy leaves ``values @ self`` to this class.

    def __init__(self, runs: Sequence[Array | Tensor]) -> None:
        self.runs = runs
        edges = list(accumulate((run.shape[1] for run in runs), initial=0))
        self.spans = [slice(start, stop) for start, stop in pairwise(edges)]
        self.shape = runs[0].shape[0], edges[-1]

    def _with_spans(self) -> Iterator[tuple[Array | Tensor, slice]]:
        return zip(self.runs, self.spans, strict=True)

    def __getitem__(self, rows: Any) -> "Factored":
        return Factored([r.take(rows) if isinstance(r, Tensor) else r[rows] for r in self.runs])

    def __matmul__(self, coef: Array) -> Array:
        result = np.zeros((self.shape[0], *coef.shape[1:]))
        for run, span in self._with_spans():
            is_written = isinstance(run, Tensor) and coef.ndim > 1
            result += (run.toarray() if is_written else run).dot(coef[span])  # type: ignore[union-attr]
        return result

    def __rmatmul__(self, values: Array) -> Array:
        return np.concatenate(
            [r.tdot(values) if isinstance(r, Tensor) else np.dot(values, r) for r in self.runs]
        )

    def toarray(self) -> Array:
        """Write the matrix out, row by row."""
        if len(self.runs) == 1 and isinstance(self.runs[0], Tensor):
            return self.runs[0].toarray()
        result = np.empty(self.shape)
        for run, span in self._with_spans():
            result[:, span] = run.toarray() if isinstance(run, Tensor) else run
        return result
