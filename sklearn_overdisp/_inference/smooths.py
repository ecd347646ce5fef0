"""The degrees of freedom of each smooth, its test, and whether its basis is large enough."""

import math
from typing import Any

import numpy as np
from scipy import stats

from .._backends.rows import Block, MemoryRows
from .._fitting.result import Fit
from .._optimize.information import DenseInformation
from .._optimize.model import linear_predictors
from .._terms.smooth import SmoothTerm
from .._terms.term import Curve
from .._terms.training import Training
from .._terms.variables import Values
from .._typing import Array
from .covariance import Covariance
from .groups import GroupEffects

# The residuals are summed in this many bands for each column of the basis.
_BANDS = 3


def _test(coef: Array, covariance: Array, moments: Array, rank: float) -> tuple[float, int]:
    """Return Wood's (2013) statistic: Wald's for the fitted values, in their leading directions."""
    root = DenseInformation(moments).factor
    values, vectors = np.linalg.eigh(root.T @ covariance @ root)
    kept = np.argsort(-values)[: max(math.ceil(rank - 0.05), 1)]
    kept = kept[values[kept] > 1e-12 * values.max(initial=0.0)]
    return float(((coef @ root @ vectors[:, kept]) ** 2 / values[kept]).sum()), len(kept)


def _lack_of_fit(values: Values, smooth: Curve, scores: Array, edf: float) -> float:
    """Return the p-value of any pattern that is left in the scores, along a smooth's column."""
    assert isinstance(smooth.term, SmoothTerm)
    kept = slice(None) if values.needed is None else values.needed
    x = smooth.term.abscissa(values)[kept]
    if smooth.level is not None:
        own = values.codes(smooth.term.factors[0])[kept] == smooth.level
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


def _scores(fit: Fit, training: Training) -> Array:
    """Return each training row's score in the mean's predictor."""
    assert isinstance(training.rows, MemoryRows)
    model = fit.objective.model
    groups = (
        GroupEffects(**fit.integrated.groups) if fit.integrated and fit.integrated.groups else None
    )

    def block_scores(block: Block) -> Array:
        design, coefs = block.design.load(), [part.coef for part in fit.parts[: model.n_linear]]
        etas = linear_predictors(
            model.family, design, coefs, block.offset, block.zero_offset, fit.theta
        )
        if groups is not None:
            etas[0] += groups.known(design)
        with np.errstate(all="ignore"):
            found = model.family.derivatives(block.counts, etas, False, False)
        return block.counts.weigh(found.scores[0])

    return np.concatenate(training.rows.each(block_scores))


def describe_smooths(fit: Fit, training: Training, covariance: Covariance) -> list[dict[str, Any]]:
    """Return, for each smooth, its ``edf``, its ``statistic`` on ``df``, and ``k_too_small``."""
    if fit.integrated is None or not (smooths := training.schema.curves):
        return []
    part, found = fit.parts[0], []
    values = Values(training.head.table, training.head.kept)
    scores = _scores(fit, training)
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
            p_value = _lack_of_fit(values, smooth, scores, edf.sum())
            small = p_value < 0.001 or (p_value < 0.05 and edf.sum() > 0.8 * len(smooth.slots))
            row |= {"statistic": statistic, "df": max(df, 1), "k_too_small": bool(small)}
        found.append(row)
    return found
