"""The degrees of freedom of smooths: for their tests, and for the AIC.

Everything is stated for the inner coefficients, whose prior precision is 1 or 0. V is their
covariance, and each penalty supplies a *share* of each one's precision.
"""

from typing import NamedTuple

import numpy as np

from ..._typing import Array

# Wood, Pya and Säfken steady the variance of a log smoothing parameter with this precision.
_WEAK_PRIOR = 0.1


class SmoothDf(NamedTuple):
    """The degrees of freedom that each coefficient uses."""

    edf: Array
    """The diagonal of the influence matrix F."""
    ranks: Array
    """That of 2F - F², which allows for the smoothing bias."""
    uncertainty: float
    """What not knowing the smoothness adds to their sum."""


def smooth_df(V: Array, shares: Array, coef: Array) -> SmoothDf:
    """Return them, with the correction of Wood, Pya and Säfken (2016) at fixed row weights."""
    prior = shares.sum(axis=0)
    edf = 1 - prior * V.diagonal()
    ranks = 1 - prior * (V**2 @ prior)
    # The curvature of REML's criterion in the logarithms of the smoothing parameters.
    pulls = shares * coef
    traces = shares @ V**2 @ shares.T
    own = pulls @ coef + shares @ V.diagonal() - shares.sum(axis=1)
    curvature = (np.diag(own) - traces + shares @ shares.T) / 2 - pulls @ V @ pulls.T
    values, vectors = np.linalg.eigh(curvature)
    # XᵀWX is V⁻¹ less the prior, so V XᵀWX V is this.
    weighted = V - (V * prior) @ V
    through_coef = np.einsum("jk,jl,lk->k", vectors, pulls @ weighted @ pulls.T, vectors)
    through_variance = (
        np.einsum("jk,jl,lk->k", vectors, shares @ (V * weighted) @ shares.T, vectors) / 4
    )
    is_peak = values > 1e-10
    added = (through_coef[is_peak] / values[is_peak]).sum()
    added += through_variance @ (1 / (np.maximum(values, 0.0) + _WEAK_PRIOR))
    return SmoothDf(edf, ranks, float(np.clip(added, 0.0, (ranks - edf).sum())))
