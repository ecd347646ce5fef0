"""The degrees of freedom of each smooth, its test, and whether its basis is large enough."""

import math
from typing import Any

import numpy as np
from scipy import stats

from .._backends.rows import Block, MemoryRows
from .._data.schema import Schema, Smooth
from .._fitting.result import Fit
from .._optimize.information import DenseInformation
from .._typing import Array
from .covariance import Covariance

# The residuals are summed in this many bands for each column of the basis.
_BANDS = 3


def _test(coef: Array, covariance: Array, moments: Array, rank: float) -> tuple[float, int]:
    """Return Wood's (2013) statistic: Wald's for the fitted values, in their leading directions."""
    root = DenseInformation(moments).factor
    values, vectors = np.linalg.eigh(root.T @ covariance @ root)
    kept = np.argsort(-values)[: max(math.ceil(rank - 0.05), 1)]
    kept = kept[values[kept] > 1e-12 * values.max(initial=0.0)]
    return float(((coef @ root @ vectors[:, kept]) ** 2 / values[kept]).sum()), len(kept)


def _lack_of_fit(fit: Fit, smooth: Smooth, scores: Array, edf: float) -> float:
    """Return the p-value of any pattern that is left in the scores, along a smooth's column."""
    rows = fit.objective.rows
    assert isinstance(rows, MemoryRows)
    x = rows.beside("abscissa", smooth.variable)
    # One level's share of a smooth by a factor has slots that alternate with the other levels'.
    if not np.array_equal(np.diff(smooth.slots), np.ones(len(smooth.slots) - 1)):
        probe = np.isin(np.arange(rows.layout.n_slots), smooth.slots[0]).astype(float)
        own = np.concatenate(rows.each(lambda block: block.design.load().dot(probe))) != 0
        x, scores = x[own], scores[own]
    count = min(_BANDS * len(smooth.slots), len(x) // 5)
    if count < 2:
        return np.nan
    bands = np.searchsorted(
        np.unique(np.quantile(x[:: len(x) // 20_000 + 1], np.arange(1, count) / count)), x
    )
    sums, squares = np.bincount(bands, scores), np.bincount(bands, scores**2)
    df = np.count_nonzero(squares) - edf - 1
    return (
        float(stats.chi2.sf((sums[squares > 0] ** 2 / squares[squares > 0]).sum(), df))
        if df >= 1
        else np.nan
    )


def describe_smooths(fit: Fit, schema: Schema, covariance: Covariance) -> list[dict[str, Any]]:
    """Return, for each smooth, its ``edf``, its ``statistic`` on ``df``, and ``k_too_small``."""
    if fit.integrated is None or not (smooths := schema.smooths()):
        return []
    part, model, rows = fit.parts[0], fit.objective.model, fit.objective.rows
    assert isinstance(rows, MemoryRows)

    def block_scores(block: Block) -> Array:
        etas = model.load(block, fit.params)[1]
        return block.counts.weigh(
            model.family.derivatives(block.counts, etas, False, False).scores[0]
        )

    scores, found = np.concatenate(rows.each(block_scores)), []
    for smooth in smooths:
        at = np.flatnonzero(np.isin(part.slots, smooth.slots))
        edf, square = fit.integrated.edf[at], np.ix_(at, at)
        row = {"edf": float(edf.sum()), "statistic": np.nan, "df": np.nan, "k_too_small": False}
        if (
            len(at)
            and not part.limits[smooth.slots].any()
            and np.isfinite(covariance.matrix[square]).all()
        ):
            # Wood's rank allows for the smoothing bias: the trace of 2F - F², nearly.
            rank = float((2 * edf - edf**2).sum())
            statistic, df = _test(
                part.params[at], covariance.matrix[square], fit.sums.information[square], rank
            )
            p_value = _lack_of_fit(fit, smooth, scores, edf.sum())
            small = p_value < 0.001 or (p_value < 0.05 and edf.sum() > 0.8 * len(smooth.slots))
            row |= {"statistic": statistic, "df": max(df, 1), "k_too_small": bool(small)}
        found.append(row)
    return found
