"""The far upper tail of the studentised range, which SciPy finds only as one less the rest."""

import numpy as np
from scipy import stats
from scipy.interpolate import CubicSpline
from scipy.special import log_ndtr, logsumexp

from ..._typing import Array

_MOST_NODES = 600


def _log_normal_tail(w: Array, k: int) -> Array:
    """Return the log of the chance that the range of k standard normals exceeds each w.

    Given the largest, z, that is the chance that not all the others lie within w of it.
    """
    step = 0.1
    z = w[:, None] / 2 + np.arange(-10, 10, step)
    below = log_ndtr(z)
    log_outside = np.minimum(log_ndtr(z - w[:, None]) - below, 0.0)
    with np.errstate(divide="ignore"):
        some = np.log(-np.expm1((k - 1) * np.log1p(-np.exp(log_outside))))
    some = np.where(log_outside < -40, np.log(k - 1) + log_outside, some)
    density = np.log(k * step) + stats.norm.logpdf(z) + (k - 1) * below
    return np.asarray(logsumexp(density + some, axis=1))


def _log_tail(q: Array, k: int, df: float) -> Array:
    """Average the normal tail over the estimated standard deviation, on a grid of its logarithm."""
    if np.isinf(df):
        return _log_normal_tail(q, k)
    grid = np.arange(0, 80, 0.04)  # Beyond this the tail is below the least float.
    normal = CubicSpline(grid, _log_normal_tail(grid, k))
    reach = 10 / np.sqrt(2 * df)
    lowest = -np.log1p(q**2 / (2 * df)) / 2 - reach - 30 / df
    u, step = np.linspace(lowest, reach, 1_500, retstep=True)
    density = stats.chi2.logpdf(df * np.exp(2 * u), df) + np.log(2 * df * step) + 2 * u
    return np.asarray(logsumexp(density + normal(np.minimum(q * np.exp(u), grid[-1])), axis=0))


def range_tail(q: Array, k: int, df: float) -> Array:
    """Return the chance that the studentised range of k means exceeds each q, however small."""
    result = np.where(q == np.inf, 0.0, np.nan)
    known = np.isfinite(q)
    values = q[known].clip(max=1e6 if np.isfinite(df) else 80)
    if len(values) <= _MOST_NODES:
        logs = _log_tail(values, k, df)
    else:
        nodes = np.linspace(0, np.arcsinh(values.max()) + 0.01, _MOST_NODES)
        logs = CubicSpline(nodes, _log_tail(np.sinh(nodes), k, df))(np.arcsinh(values))
    result[known] = np.exp(np.minimum(logs, 0.0))
    return result
