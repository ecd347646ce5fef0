"""Correct Newey and West's covariance for what the fit takes out of the residuals.

Trends and steps absorb the slow part of the noise, so the residuals understate it. As Bell and
McCaffrey (2002) do for clusters, the estimate is made unbiased under a working model, and gets
Satterthwaite's degrees of freedom. Here that model is an AR(1), fitted to the Pearson residuals.

Z is the weighted design, made orthonormal. The noise has the covariance R, and so the residuals
have ``S = (I - ZZᵀ) R (I - ZZᵀ)``.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import brentq
from scipy.signal import lfilter

from ..._typing import Array

_MOST_CORRELATION = 0.97
# Neighbouring windows overlap so much that one in this share of their length stands for them all.
_STRIDE = 0.25
# A direction whose residuals keep less than this share of its variance has no robust error at all.
_NOTHING_LEFT = 1e-8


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


def _degrees_of_freedom(model: _Residuals, weights: Array, lags: int) -> Array:
    """Return Satterthwaite's for each column of row weights, from the covariance of its windows."""
    n_rows = len(weights)
    starts = np.arange(-lags, n_rows, max(round(_STRIDE * (lags + 1)), 1))
    rows = starts[:, None] + np.arange(lags + 1)
    window, place = np.nonzero((rows >= 0) & (rows < n_rows))
    rows = rows[window, place]
    result = []
    for column in weights.T:
        sums = sparse.csr_array((column[rows], (window, rows)), (len(starts), n_rows))
        taken = (sums @ model.Z) @ (sums @ model.V).T
        covariance = sums @ _correlated(model.rho, sums.toarray().T) - taken - taken.T
        result.append(np.trace(covariance) ** 2 / max((covariance**2).sum(), 1e-300))
    return np.maximum(result, 1.0)


def serial_correction(
    design: Array, residuals: Array, lags: int, wanted: Array
) -> tuple[Array, Array]:
    """Return the matrix A for which ``A @ covariance @ Aᵀ`` is unbiased, and degrees of freedom.

    ``design`` is weighted, and ``wanted`` has a linear function of its parameters in each row.
    """
    Z, triangle = np.linalg.qr(design)
    model = _Residuals.of(_working_correlation(Z, residuals), Z)
    # The meat's expectation is Zᵀ (K ∘ S) Z, where K holds Bartlett's weights.
    smoothed = model.band(0)[:, None] * Z / 2
    for lag in range(1, lags + 1):
        smoothed[:-lag] += ((1 - lag / (lags + 1)) * model.band(lag))[:, None] * Z[lag:]
    expected = Z.T @ smoothed + smoothed.T @ Z
    # The symmetric solution of A E A = T does not depend on how the terms are coded.
    root = _power(model.truth, 0.5)
    stretch = root @ _power(root @ expected @ root, -0.5) @ root
    inverse = np.linalg.pinv(triangle)
    df = _degrees_of_freedom(model, Z @ (stretch @ (wanted @ inverse).T), lags)
    return inverse @ stretch @ triangle, df
