"""Newey and West's covariance for rows in their order."""

import math
from functools import partial, reduce

import numpy as np

from ..._backends.design import add
from ..._backends.rows import Block, Rows
from ..._fitting.row_terms import Position
from ..._records import record
from ..._typing import Array


def choose_lags(n_rows: int, lags: int | None) -> tuple[int, float]:
    """Return the number of lags, and the degrees of freedom of the t tests that go with it.

    The default is the rule of Lazarus, Lewis, Stock and Watson (2018): a window of 1.3 √n rows,
    with critical values that allow for the noise of so wide a window. Given lags have R's tests.
    """
    if lags is None:
        window = min(math.ceil(1.3 * math.sqrt(n_rows)), max(n_rows // 2, 1))
        # This t distribution matches Kiefer and Vogelsang's limit to within a few percent.
        return window - 1, max(0.9 * n_rows / window, 1.0)
    if lags >= n_rows:
        raise ValueError(f"lags must be below the number of rows, {n_rows:,}, not {lags:,}.")
    return lags, np.inf


def window_sums(rows: Array, lags: int) -> Array:
    """Return the sum within each place of a sliding window of ``lags + 1`` rows."""
    sums = np.cumsum(np.pad(rows, ((lags + 1, lags), (0, 0))), axis=0)
    return np.asarray(sums[lags + 1 :] - sums[: -lags - 1])


def _windows(rows: Array, lags: int) -> Array:
    """Return the sum of ``(1 - |s - t| / (lags + 1)) rows[s] rows[t]ᵀ`` over pairs within the lags.

    That is how often the two rows share a sliding window, so it is a sum of squares of windows.
    """
    windows = window_sums(rows, lags)
    return np.asarray(windows.T @ windows / (lags + 1))


@record
class Lagged:
    """Bartlett-weighted products of consecutive rows' scores. Adding two joins them, in order."""

    total: Array
    head: Array
    """The first rows, as many as there are lags."""
    tail: Array
    lags: int

    @staticmethod
    def of(scores: Array, lags: int) -> "Lagged":
        """Sum over some rows."""
        return Lagged(
            _windows(scores, lags), scores[:lags], scores[max(len(scores) - lags, 0) :], lags
        )

    def __add__(self, later: "Lagged") -> "Lagged":
        lags = self.lags
        seam = np.vstack([self.tail, later.head])
        across = _windows(seam, lags) - _windows(self.tail, lags) - _windows(later.head, lags)
        head, tail = np.vstack([self.head, later.head]), np.vstack([self.tail, later.tail])
        return Lagged(
            self.total + later.total + across, head[:lags], tail[max(len(tail) - lags, 0) :], lags
        )


def _lagged_scores(position: Position, lags: int, block: Block) -> Lagged:
    rows = position.terms(block).score_matrix()
    step = max(2_000_000 // max(rows.shape[1], 1), lags)
    starts = range(0, rows.shape[0], step)
    return reduce(add, (Lagged.of(rows[k : k + step].toarray(), lags) for k in starts))


def lagged_meat(rows: Rows, position: Position, lags: int) -> Array:
    """Return the meat of all the training rows."""
    return np.asarray(rows.sum(partial(_lagged_scores, position, lags)).total)
