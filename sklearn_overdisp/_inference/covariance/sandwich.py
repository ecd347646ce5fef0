"""Estimate the covariance: the model's own, or a sandwich. The HC kinds and CR1 are R's."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.linalg import block_diag

from ..._backends.rows import Block, MemoryRows, Rows
from ..._fitting.result import Fit
from ..._optimize.cholesky import cholesky
from ..._typing import Array
from .absorbed import AbsorbedLinearised
from .covariance import CLUSTERED, ROUNDING, Covariance, Sampling
from .linearised import Linearised, MixedLinearised
from .noise import count_noise
from .serial import choose_lags, lagged_meat
from .serial_bias import serial_correction
from .survey import linearised_meat, stratified_jackknife

# A prime beyond any number of clusters, so that a pair of codes makes one.
_PAIRING = 2**31 - 1
_BY_EFFECTS = {"none": Linearised, "random": MixedLinearised, "absorbed": AbsorbedLinearised}


def _one_way(columns: list[int], block: Block) -> Block:
    """Cluster rows by one column of labels, or by the pairs in two."""
    assert block.clusters is not None
    codes = block.clusters[:, columns[0]]
    if len(columns) == 2:
        codes = codes * _PAIRING + block.clusters[:, 1]
    return replace(block, clusters=codes)


def _as_columns(directions: list[Array], size: int) -> Array:
    return np.reshape(directions, (len(directions), size)).T


def _clustered(linearised: Linearised, kind: str, ways: int) -> Covariance:
    """Cluster one way, or two by inclusion and exclusion (Cameron, Gelbach and Miller, 2011)."""
    rows, bread = linearised.rows, linearised.bread
    found = [
        linearised.cluster_sums(rows.map(partial(_one_way, columns), rows.layout), kind)
        for columns in ([[0]] if ways == 1 else [[0], [1], [0, 1]])
    ]
    sizes = [max(sums.n_clusters, 1) for sums in found]
    fell_back = kind == "cluster" and any(sums.n_indefinite for sums in found)
    if kind == "CR1" or fell_back:
        meats = [sums.plain * n / max(n - 1, 1) for sums, n in zip(found, sizes, strict=True)]
    else:
        meats = [sums.corrected * (n - 1) / n for sums, n in zip(found, sizes, strict=True)]
    unknown = _as_columns([each for sums in found[:2] for each in sums.sole], len(bread))
    df = min(sizes) - 1 if kind == "cluster" else np.inf
    matrices = [linearised.between(meat) for meat in meats[:2]]
    result = Covariance(matrices[0], unknown, kind, min(sizes), fell_back, ways, df=df)
    if ways == 1:
        return result
    both = replace(result, matrix=linearised.between(meats[0] + meats[1] - meats[2]))
    return _without_negatives(linearised, both, matrices)


def _without_negatives(
    linearised: Linearised, both: Covariance, each_way: list[Array]
) -> Covariance:
    """Let a one-way covariance stand in where two ways give a term a negative variance.

    For a level or the constant it does so alone, so that dummies change no other term's error.
    """
    parts = linearised.fit.parts
    to_terms = block_diag(*(p.basis.expand(np.eye(len(p.params)))[p.slots] for p in parts))
    modelled, two_way, *one_way = (
        ((to_terms @ matrix) * to_terms).sum(axis=1)
        for matrix in (linearised.bread, both.matrix, *each_way)
    )
    is_known = ((to_terms @ both.unknown) ** 2).sum(axis=1) <= ROUNDING * modelled
    if not (is_negative := is_known & (two_way < 0)).any():
        return both
    slots = np.concatenate([part.slots for part in parts])
    is_slope = is_known & (slots > 0) & ~linearised.rows.layout.indicators[slots]
    if (is_negative & is_slope).any():
        matrix = each_way[np.argmax([(each / modelled)[is_slope].sum() for each in one_way])]
    else:
        rises = (np.max(one_way, axis=0) - two_way) * is_negative
        to_params = np.linalg.inv(to_terms)
        matrix = both.matrix + (to_params * rises) @ to_params.T
    return replace(both, matrix=matrix, one_way_stands_in=True)


def _design_based(linearised: Linearised, rows: Rows, sampling: Sampling) -> Covariance:
    """Return a survey's covariance: the jackknife's, or else by linearisation."""
    design, kind = sampling.design, sampling.cov_type
    assert design is not None
    assert isinstance(rows, MemoryRows)
    terms = linearised.fit.position.terms(rows.whole())
    scores = terms.score_matrix()
    if kind == "cluster":
        X, W = terms.stacked()
        matrix = stratified_jackknife(design, scores, X, W @ X, linearised.bread)
        matrix += linearised.between(np.zeros_like(matrix))
    else:
        matrix = linearised.between(linearised_meat(design, scores))
    if kind in CLUSTERED:
        blocks = zip(rows.blocks, rows.spans, strict=True)
        units = [replace(block, clusters=design.units[span]) for block, span in blocks]
        sole = linearised.cluster_sums(MemoryRows(rows.layout, units), "CR1").sole
        unknown = _as_columns(sole, len(matrix))
    else:
        unknown = linearised.without_residuals((scores.T @ scores).toarray())
    df = max(design.n_units - design.n_strata, 1)
    return Covariance(
        matrix,
        unknown,
        kind,
        design.n_units,
        df=df,
        n_strata=design.n_strata,
        n_lonely=design.n_lonely,
    )


def _by_row(linearised: Linearised, rows: Rows, sampling: Sampling) -> Covariance:
    """Return one of the HC kinds, or HAC."""
    kind, fit = sampling.cov_type, linearised.fit
    lags, df, change, slot_df = 0, np.inf, None, None
    if kind == "HAC":
        lags, df = choose_lags(rows.totals.n_rows, sampling.lags)
        meat = lagged_meat(rows, fit.position, lags)
    else:
        meat = linearised.row_meat(sampling)
    is_shrunk = bool(fit.objective.shrinkage)
    unknown = meat[:, :0] if is_shrunk else linearised.without_residuals(meat)
    if kind == "HC1":
        meat *= sampling.n_obs / (sampling.df_resid or np.nan)
    is_corrected = kind == "HAC" and sampling.lags is None and sampling.df_resid > 1
    if is_corrected and not is_shrunk and len(fit.parts[0].params):
        change, slot_df = serial_correction(fit, rows, lags)
        df = float(np.median(slot_df[fit.parts[0].slots]))
    matrix = linearised.between(meat, change)
    is_plain = not (is_shrunk or fit.parts[0].effects or sampling.design)
    noise = count_noise(fit, rows, matrix, lags, sampling) if is_plain else ()
    return Covariance(matrix, unknown, kind, lags=lags, df=df, slot_df=slot_df, noise=noise)


def _beside_variances(robust: Covariance, modelled: Array) -> Covariance:
    """Add the groups' variances to a sandwich. They keep the model's errors."""
    size = len(robust.matrix)
    matrix = block_diag(robust.matrix, modelled[size:, size:])
    unknown = np.pad(robust.unknown, ((0, len(matrix) - size), (0, 0)))
    # A climb that did not converge has no covariance of any kind.
    return replace(robust, matrix=np.where(np.isnan(modelled), np.nan, matrix), unknown=unknown)


def _sandwich(fit: Fit, rows: Rows, sampling: Sampling, scale: float) -> Covariance:
    """Return a robust covariance. ``rows`` are all the training rows, separated ones too."""
    kind = sampling.cov_type
    linearised = _BY_EFFECTS[fit.parts[0].effects.kind](fit, scale)
    if sampling.design is not None and kind in ("survey", *CLUSTERED):
        found = _design_based(linearised, rows, sampling)
    elif kind in CLUSTERED:
        found = _clustered(linearised, kind, sampling.ways)
    else:
        found = _by_row(linearised, rows, sampling)
    if sampling.df_resid <= 0:
        found = replace(found, matrix=found.matrix * np.nan)
    elif np.isfinite(sampling.dispersion):
        least = ROUNDING * fit.objective.rows.totals.unit
        found = replace(found, unknown=found.unknown * np.sqrt(max(sampling.dispersion, least)))
    _clip_variances(found.matrix)
    return _beside_variances(found, scale * fit.marginal.covariance) if fit.marginal else found


def _clip_variances(matrix: Array) -> Array:
    """Restore, in place, any variance of zero that was rounded below it."""
    np.fill_diagonal(matrix, np.maximum(matrix.diagonal(), 0.0))
    return matrix


def _is_indefinite(covariance: Array, sizes: Array) -> bool:
    """Tell whether some variance is negative, beyond the rounding of variances of some sizes."""
    lifted = covariance.copy()
    np.fill_diagonal(lifted, covariance.diagonal() + ROUNDING * sizes + 1e-200)
    return cholesky(lifted) is None


def estimate_covariance(fit: Fit, rows: Rows, sampling: Sampling, scale: float) -> Covariance:
    """Return the covariance in the fit's bases. ``scale`` applies to the model's own."""
    information, penalty = fit.sums.information, fit.specification.penalty
    if penalty.lasso:
        return Covariance(np.full_like(information, np.nan), information[:, :0], sampling.cov_type)
    if sampling.cov_type != "model":
        return _sandwich(fit, rows, sampling, scale)
    matrix = bread = fit.marginal.covariance.copy() if fit.marginal else fit.bread()
    if penalty:
        matrix = _clip_variances(bread @ information @ bread)
        # Away from its own peak, a likelihood that is not a GLM's may curve the wrong way. Its
        # information is then no variance of the scores, and the rows' own scores stand in.
        if not fit.objective.model.is_glm and _is_indefinite(matrix, bread.diagonal()):
            return _sandwich(fit, rows, sampling._replace(cov_type="HC0"), scale)
    matrix *= scale
    return Covariance(matrix, np.empty((len(matrix), 0)))
