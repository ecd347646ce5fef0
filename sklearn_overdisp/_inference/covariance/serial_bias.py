"""Correct Newey and West's covariance for what the fit takes out of the residuals.

Trends and steps absorb the slow part of the noise, so the residuals understate it. As Bell and
McCaffrey (2002) do for clusters, the estimate is made unbiased under a working model, and gets
Satterthwaite's degrees of freedom. Here that model is an AR(1), fitted to the Pearson residuals.

Z is the weighted design, scaled so that ``ZZᵀ`` is the hat matrix. The noise has the covariance R,
and so the residuals have ``S = (I - ZZᵀ) R (I - ZZᵀ)``.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import brentq
from scipy.signal import lfilter, oaconvolve

from ..._backends.rows import Block, Rows
from ..._fitting.result import Fit
from ..._fitting.row_terms import Position
from ..._typing import Array
from .serial import window_sums

_MOST_CORRELATION = 0.97
# Neighbouring windows overlap so much that one in this share of their length stands for them all.
_STRIDE = 0.25
# A direction whose residuals keep less than this share of its variance has no robust error at all.
_NOTHING_LEFT = 1e-8
# Rows whose correlation is below this count as independent.
_FADED = 1e-12
# Rows times coefficients. The correction holds several such matrices in one process.
_MOST_ENTRIES = 100_000_000
# A sliding window takes as long for each pair of columns as a matrix product does for so many lags.
_LAGS_A_PAIR = 4.0


def _correlated(rho: float, columns: Array) -> Array:
    """Return R times some columns."""
    forward = lfilter([1.0], [1.0, -rho], columns, axis=0)
    backward = lfilter([1.0], [1.0, -rho], columns[::-1], axis=0)[::-1]
    return np.asarray(forward + backward - columns)


class _Residuals(NamedTuple):
    """The covariance of the residuals, as ``S = R - Z Vᵀ - V Zᵀ``."""

    rho: float
    Z: Array
    V: Array
    truth: Array
    """``ZᵀRZ``, which is what the meat estimates."""

    @staticmethod
    def of(rho: float, Z: Array) -> "_Residuals":
        RZ = _correlated(rho, Z)
        truth = Z.T @ RZ
        return _Residuals(rho, Z, RZ - Z @ truth / 2, truth)

    def band(self, lag: int) -> Array:
        """Return the covariance of each residual with a later one."""
        n = len(self.Z) - lag
        Z = self.Z
        V = self.V
        taken = np.einsum("ij,ij->i", Z[:n], V[lag:]) + np.einsum("ij,ij->i", V[:n], Z[lag:])
        return np.asarray(self.rho**lag - taken)


def _working_correlation(Z: Array, residuals: Array) -> float:
    """Return the rho at which the residuals would be expected to have their autocorrelation."""
    observed = residuals[1:] @ residuals[:-1] / (residuals @ residuals)
    observed *= 1 + 2 / len(residuals)  # The bias of a ratio (Marriott and Pope, 1954).

    def excess(rho: float) -> float:
        model = _Residuals.of(rho, Z)
        return float(model.band(1).sum() / model.band(0).sum() - observed)

    if not excess(-_MOST_CORRELATION) < 0:
        return -_MOST_CORRELATION if np.isfinite(observed) else 0.0
    if not excess(_MOST_CORRELATION) > 0:
        return _MOST_CORRELATION
    return float(brentq(excess, -_MOST_CORRELATION, _MOST_CORRELATION, xtol=1e-9))


def _power(matrix: Array, exponent: float) -> Array:
    values, vectors = np.linalg.eigh(matrix)
    return np.asarray(
        (vectors * np.where(values > _NOTHING_LEFT, values, 1.0) ** exponent) @ vectors.T
    )


def _taken_by_windows(Z: Array, V: Array, lags: int) -> Array:
    """Return ``Zᵀ (K ∘ ZVᵀ) Z``, where K has Bartlett's weights, from sliding windows."""
    pairs = zip(Z.T, V.T, strict=True)
    windows = ((window_sums(Z * each[:, None], lags) for each in pair) for pair in pairs)
    return np.asarray(sum(first.T @ second for first, second in windows)) / (lags + 1)


def _taken_by_blocks(Z: Array, V: Array, lags: int) -> Array:
    """Return the same from the blocks of ``ZVᵀ`` along its diagonal, which suits many columns."""
    size = 128
    gaps = np.arange(-lags, size + lags) - np.arange(size)[:, None]
    weights = np.maximum(1 - np.abs(gaps) / (lags + 1), 0.0)
    left, right = (np.pad(each, ((lags, lags + size), (0, 0))) for each in (Z, V))
    total = np.zeros((Z.shape[1],) * 2)
    for start in range(0, len(Z), size):
        own, near = left[lags + start :][:size], slice(start, start + size + 2 * lags)
        total += own.T @ ((weights * (own @ right[near].T)) @ left[near])
    return total


def _expected_meat(model: _Residuals, lags: int) -> Array:
    """Return ``Zᵀ (K ∘ S) Z``."""
    gaps = np.abs(np.arange(-lags, lags + 1))
    kernel = (1 - gaps / (lags + 1)) * model.rho**gaps
    smoothed = oaconvolve(model.Z, kernel[:, None], axes=0)[lags : lags + len(model.Z)]
    is_narrow = _LAGS_A_PAIR * model.Z.shape[1] ** 2 < lags
    taken = (_taken_by_windows if is_narrow else _taken_by_blocks)(model.Z, model.V, lags)
    return np.asarray(model.Z.T @ smoothed - taken - taken.T)


def _satterthwaite_df(model: _Residuals, weights: Array, lags: int) -> Array:
    """Return the df for each column of row weights, from the covariance of its windows' sums.

    That is ``C - ABᵀ - BAᵀ``, where C comes from R and is banded. Windows that are too far apart to
    meet in it share a *class*, and one pass of the filter serves a whole class.
    """
    n_rows, stride = len(weights), max(round(_STRIDE * (lags + 1)), 1)
    starts = np.arange(-lags, n_rows, stride)
    rows = starts[:, None] + np.arange(lags + 1)
    window, place = np.nonzero((rows >= 0) & (rows < n_rows))
    rows = rows[window, place]
    memory = math.log(_FADED) / math.log(max(abs(model.rho), _FADED))
    reach = min(int((lags + memory) // stride), len(starts))
    n_classes = 2 * reach + 1
    own = np.arange(len(starts))[:, None]
    # For each window and each class, the one window of that class which is within its reach.
    partners = (own - reach + (np.arange(n_classes) - own + reach) % n_classes).clip(
        0, len(starts) - 1
    )
    ends = np.searchsorted(window, np.arange(len(starts) + 1))
    by_class = np.zeros((n_classes, n_rows))
    result = []
    for column in weights.T:
        sums = sparse.csr_array((column[rows], rows, ends), (len(starts), n_rows))
        by_class[window % n_classes, rows] = sums.data
        C = sums @ _correlated(model.rho, by_class.T)
        A, B = sums @ model.Z, sums @ model.V
        trace = C[own, own % n_classes].sum() - 2 * (A * B).sum()
        squares = (C**2).sum() - 4 * np.einsum("wc,wj,wcj->", C, A, B[partners])
        squares += 2 * ((A.T @ A) * (B.T @ B) + (A.T @ B) * (B.T @ A)).sum()
        result.append(trace**2 / squares if squares > 1e-14 * (C**2).sum() else 1.0)
    return np.maximum(result, 1.0)


def _weighted_rows(position: Position, block: Block) -> list[Array]:
    """Return the mean's columns times the roots of their weights, then Pearson's residuals."""
    terms = position.terms(block)
    root = np.sqrt(terms.working_weights())
    columns = terms.design.to_sparse()[:, position.model.indices[0]].toarray() * root[:, None]
    return [np.column_stack([columns, terms.scores()[0] / (root + 1e-150)])]


def serial_correction(fit: Fit, rows: Rows, lags: int) -> tuple[Array, Array]:
    """Return the A for which ``A @ covariance @ Aᵀ`` is unbiased, and each slot's df."""
    part, n_rows = fit.parts[0], rows.totals.n_rows
    size = len(part.params)
    if n_rows * size > _MOST_ENTRIES:
        raise ValueError(
            f"cov_type='HAC' corrects for the fit in up to {_MOST_ENTRIES:,} rows times "
            f"coefficients, and this model has {n_rows * size:,}. Give lags= for Newey and "
            "West's uncorrected errors, which are too small for steps and flexible trends."
        )
    weighted = np.vstack(rows.sum(partial(_weighted_rows, fit.position)))
    # A smooth's prior acts as further rows. Columns of one length keep the triangle's digits.
    design = np.vstack([weighted[:, :-1], np.sqrt(fit.precision) * np.eye(size)])
    lengths = np.maximum(np.linalg.norm(design, axis=0), 1e-150)
    Z, triangle = np.linalg.qr(design / lengths)
    Z = Z[:n_rows]
    inverse = np.linalg.pinv(triangle) / lengths[:, None]
    model = _Residuals.of(_working_correlation(Z, weighted[:, -1]), Z)
    # The symmetric solution of A E A = T does not depend on how the terms are coded.
    root = _power(model.truth, 0.5)
    stretch = root @ _power(root @ _expected_meat(model, lags) @ root, -0.5) @ root
    wanted = part.basis.expand(inverse)[part.slots]
    slot_df = np.full(rows.layout.n_slots, np.inf)
    slot_df[part.slots] = _satterthwaite_df(model, Z @ (stretch @ wanted.T), lags)
    change = np.eye(len(fit.params))
    change[:size, :size] = inverse @ stretch @ (triangle * lengths)
    return change, slot_df
