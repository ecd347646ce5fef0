"""The least and the greatest value of each numeric column."""

import contextlib
from functools import reduce
from typing import Any

import numpy as np
from scipy import sparse

from .._backends.rows import for_each
from .._records import record
from .._typing import Array, Mask
from .columns import Table
from .series import Coded, as_numbers

# A stretch of this many entries stays in the processor's cache between its minimum and maximum.
_STRETCH = 100_000
# NumPy reduces narrow rows slowly, so this many are laid end to end first.
_FOLD = 64


@record
class Ranges:
    """The limits of each column of X. Adding two joins their rows.

    Both limits are NaN for a column of levels, and for one with a missing value.
    """

    low: Array
    high: Array

    def __add__(self, other: "Ranges") -> "Ranges":
        return Ranges(np.minimum(self.low, other.low), np.maximum(self.high, other.high))

    @property
    def are_finite(self) -> Mask:
        """For each column, whether it holds finite numbers only."""
        return np.isfinite(self.low) & np.isfinite(self.high)

    @staticmethod
    def of(table: Table, rows: Mask | None = None) -> "Ranges":
        """Find the limits over some rows, or over all."""
        if table.columns is not None:
            limits = [_of_column(column, rows) for column in table.columns]
            return Ranges(*np.reshape(limits, (-1, 2)).T)
        matrix = table.matrix if rows is None else table.matrix[rows]
        if sparse.issparse(matrix):
            return _of_sparse(matrix)
        if matrix.size <= _STRETCH:
            return _of_dense(np.asfortranarray(matrix))
        length = _FOLD * max(_STRETCH // (_FOLD * matrix.shape[1]), 1)
        length = max(length, 4_096) if matrix.flags.f_contiguous else length
        parts = [matrix[start : start + length] for start in range(0, len(matrix), length)]
        return reduce(Ranges.__add__, for_each(_of_dense, parts))


def _of_column(column: Any, rows: Mask | None) -> tuple[float, float]:
    if isinstance(column, Coded) and column.kind == "date":
        with contextlib.suppress(ValueError):  # A time of day is no number.
            column = as_numbers(column, "", dates=True)
    if isinstance(column, Coded):
        return np.nan, np.nan
    values = column if rows is None else column[rows]
    return (float(values.min()), float(values.max())) if len(values) else (np.inf, -np.inf)


def _of_dense(matrix: Array) -> Ranges:
    width = matrix.shape[1]
    if not len(matrix):
        return Ranges(np.full(width, np.inf), np.full(width, -np.inf))
    if not matrix.flags.c_contiguous or len(matrix) % _FOLD:
        return Ranges(matrix.min(axis=0).astype(float), matrix.max(axis=0).astype(float))
    folded = matrix.reshape(-1, _FOLD * width)
    low, high = folded.min(axis=0).reshape(-1, width), folded.max(axis=0).reshape(-1, width)
    return Ranges(low.min(axis=0).astype(float), high.max(axis=0).astype(float))


def _of_sparse(matrix: Any) -> Ranges:
    has_zeros = np.bincount(matrix.indices, minlength=matrix.shape[1]) < matrix.shape[0]
    low, high = np.where(has_zeros, 0.0, np.inf), np.where(has_zeros, 0.0, -np.inf)
    with np.errstate(invalid="ignore"):
        np.minimum.at(low, matrix.indices, matrix.data)
        np.maximum.at(high, matrix.indices, matrix.data)
    return Ranges(low, high)
