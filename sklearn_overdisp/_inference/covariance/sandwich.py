"""Estimate the covariance: the model's own, or a sandwich. The HC kinds and CR1 are R's."""

from dataclasses import replace
from functools import partial, reduce
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag

from ..._backends.design import Design, add
from ..._backends.rows import Block, MemoryRows, Rows, gather
from ..._families.family import CountFamily, Derivatives, Etas
from ..._families.response import Counts
from ..._fitting.result import Fit
from ..._fitting.support.separation import FAR
from ..._optimize.cholesky import cholesky, square_root
from ..._optimize.information import DenseInformation
from ..._optimize.model import Model, linear_predictors
from ..._optimize.objective import Objective
from ..._typing import Array, Sparse
from .covariance import CLUSTERED, FULL_LEVERAGE, ROUNDING, Covariance, Sampling
from .jackknife import ClusterSums, cluster_sums
from .serial import Lagged, choose_lags
from .serial_bias import serial_correction
from .survey import linearised_meat, stratified_jackknife

# A prime beyond any number of clusters, so that a pair of codes makes one.
_PAIRING = 2**31 - 1
# Rows times lags times coefficients. The correction of a HAC covariance takes about a second here.
_MOST_SERIAL_WORK = 5e7


def _by_row(model: Model, params: Array, block: Block, second: bool) -> tuple[Any, ...]:
    """Return the design, the predictors and the derivatives, with none summed over the rows."""
    design, etas = model.load(block, params)
    if model.constant_theta:
        etas[-1] = np.full(design.n_rows, etas[-1])
    return design, etas, model.family.derivatives(block.counts, etas, model.free_theta, second)


class _Estimates(NamedTuple):
    """As much of a fit as has to travel to the rows."""

    coefs: list[Array]
    theta: float

    @staticmethod
    def of(fit: Fit) -> "_Estimates":
        return _Estimates([p.coef for p in fit.parts[: fit.objective.model.n_linear]], fit.theta)


def _in_order(model: Model, at: _Estimates, block: Block, second: bool) -> tuple[Any, ...]:
    """Do as `_by_row` does, for any training rows. Those that are separated have no score."""
    etas = linear_predictors(
        model.family, block.design.load(), at.coefs, block.offset, block.zero_offset, at.theta
    )
    etas = [np.broadcast_to(eta, len(block.offset)) for eta in etas]
    found = model.family.derivatives(block.counts, etas, model.free_theta, second)
    return block.design.load(model.recipes), etas, found


def _block_scores(model: Model, at: _Estimates, block: Block) -> Sparse:
    design, _, found = _in_order(model, at, block, False)
    matrix = design.to_sparse()
    pairs = zip(found.scores, model.indices, strict=True)
    return sparse.hstack(
        [sparse.diags_array(block.counts.weigh(s)) @ matrix[:, own] for s, own in pairs], "csr"
    )


def row_scores(model: Model, fit: Fit, rows: Rows) -> Sparse:
    """Return each training row's weighted score, in a model's parameters."""
    return sparse.vstack(
        rows.sum(lambda block: [_block_scores(model, _Estimates.of(fit), block)]), "csr"
    )


def _working_weights(model: Model, etas: Etas) -> Array:
    assert isinstance(model.family, CountFamily)
    return model.family.working_weight(etas, np.exp(etas[0]))


def hat_form(objective: Objective, params: Array) -> Array:
    """Return the matrix M for which a row's leverage is xᵀMx times its working weight."""
    model = objective.model
    size = len(objective.model.bases[0])

    def gram(block: Block) -> tuple[Any, ...]:
        design, etas = model.load(block, params)
        return model.grams(design, block.counts, {(0, 0): _working_weights(model, etas)})

    matrix = model.matrix(objective.rows.layout, objective.rows.sum(gram))[:size, :size]
    matrix += objective.penalty.quadratics.get(0, 0.0)
    at = objective.penalty.active(params)
    at = at[at < size]
    form = np.zeros((sum(model.recipes.shape),) * 2)
    columns = model.indices[0][at]
    form[np.ix_(columns, columns)] = DenseInformation(matrix[np.ix_(at, at)]).inverse()
    return form


def _row_meat(
    model: Model, params: Array, sampling: Sampling, form: Array | None, block: Block
) -> tuple[Any, ...]:
    design, etas, found = _by_row(model, params, block, False)
    scale = (
        np.ones(design.n_rows) if sampling.repeated else block.counts.weigh(np.ones(design.n_rows))
    )
    if form is not None:
        leverage = design.quadratic(form) * _working_weights(model, etas) * scale
        power = 1 if sampling.cov_type == "HC2" else 2
        scale = np.where(leverage > FULL_LEVERAGE, 0.0, scale / (1 - leverage) ** power)
    pairs = combinations_with_replacement(range(len(model.bases)), 2)
    products = {(a, b): scale * found.scores[a] * found.scores[b] for a, b in pairs}
    return model.grams(design, block.counts, products)


def _stacked(
    model: Model, counts: Counts, design: Design, etas: Etas, found: Derivatives
) -> tuple[Sparse, Sparse]:
    """Return X and WX, with a row for each predictor of each observation."""
    size = len(model.bases)
    matrix = design.to_sparse()
    curvatures = {(0, 0): _working_weights(model, etas)} if model.is_glm else found.curvatures
    weights = np.zeros((size, size, design.n_rows))
    for (a, b), each in curvatures.items():
        weights[a, b] = weights[b, a] = counts.weigh(each)
    stacked = sparse.csr_array(sparse.block_diag([matrix[:, at] for at in model.indices], "csr"))
    diagonals = [[sparse.diags_array(each) for each in row] for row in weights]
    return stacked, sparse.block_array(diagonals, format="csr") @ stacked


def _by_cluster(model: Model, params: Array, bread: Array, block: Block) -> tuple[Any, ...]:
    design, etas, found = _by_row(model, params, block, not model.is_glm)
    counts = block.counts
    size = len(model.bases)
    stacked, weighted = _stacked(model, counts, design, etas, found)
    scores = np.concatenate([counts.weigh(each) for each in found.scores])
    assert block.clusters is not None
    # A cluster counts unless the fit is certain that all its rows are zeros.
    alive = (counts.y > 0) | (model.family.log_mean(etas) > -0.75 * FAR)
    sums = cluster_sums(bread, stacked, weighted, scores, np.tile(block.clusters, size))
    return len(np.unique(block.clusters[alive])), *sums


def _one_way(columns: list[int], block: Block) -> Block:
    """Cluster rows by one column of labels, or by the pairs in two."""
    assert block.clusters is not None
    codes = block.clusters[:, columns[0]]
    return replace(
        block, clusters=codes if len(columns) == 1 else codes * _PAIRING + block.clusters[:, 1]
    )


def _clustered(fit: Fit, bread: Array, kind: str, ways: int) -> Covariance:
    """Cluster one way, or two by inclusion and exclusion (Cameron, Gelbach and Miller, 2011)."""
    rows = fit.objective.rows
    task = partial(_by_cluster, fit.objective.model, fit.params, bread)
    found = [
        ClusterSums(*rows.map(partial(_one_way, columns), rows.layout).sum_by_cluster(task))
        for columns in ([[0]] if ways == 1 else [[0], [1], [0, 1]])
    ]
    fell_back = kind == "cluster" and any(sums.n_indefinite for sums in found)
    if kind == "CR1" or fell_back:
        meats = [sums.plain * sums.n_clusters / max(sums.n_clusters - 1, 1) for sums in found]
    else:
        meats = [sums.corrected * (sums.n_clusters - 1) / sums.n_clusters for sums in found]
    sole = [direction for sums in found[:2] for direction in sums.sole]
    unknown = np.reshape(sole, (len(sole), len(bread))).T
    n_clusters = min(s.n_clusters for s in found)
    df = n_clusters - 1 if kind == "cluster" else np.inf
    result = Covariance(
        _between(bread, meats[0]), unknown, kind, n_clusters, fell_back, ways, df=df
    )
    if ways == 1:
        return result
    both = replace(result, matrix=bread @ (meats[0] + meats[1] - meats[2]) @ bread)
    to_terms = block_diag(
        *(part.basis.expand(np.eye(len(part.params)))[part.slots] for part in fit.parts)
    )

    def variances(matrix: Array) -> Array:
        return np.asarray(((to_terms @ matrix) * to_terms).sum(axis=1))

    known = ((to_terms @ unknown) ** 2).sum(axis=1) <= ROUNDING * variances(bread)
    if (variances(both.matrix)[known] >= 0).all():
        return both
    each = [_between(bread, meat) for meat in meats[:2]]
    larger = max(each, key=lambda matrix: (variances(matrix) / variances(bread))[known].sum())
    return replace(result, matrix=larger, one_way_stands_in=True)


def _lagged_scores(model: Model, at: _Estimates, lags: int, block: Block) -> Lagged:
    rows = _block_scores(model, at, block)
    step = max(2_000_000 // rows.shape[1], lags)
    starts = range(0, rows.shape[0], step)
    return reduce(add, (Lagged.of(rows[k : k + step].toarray(), lags) for k in starts))


def _weighted_rows(model: Model, at: _Estimates, block: Block) -> list[Array]:
    """Return the mean's columns times the roots of their weights, then Pearson's residuals."""
    design, etas, found = _in_order(model, at, block, False)
    root = np.sqrt(block.counts.weigh(_working_weights(model, etas)))
    columns = design.to_sparse()[:, model.indices[0]].toarray() * root[:, None]
    return [np.column_stack([columns, block.counts.weigh(found.scores[0]) / (root + 1e-150)])]


def _corrected_for_fit(fit: Fit, rows: Rows, covariance: Covariance) -> Covariance:
    """Apply `serial_correction`, unless the series is so long that it hardly matters."""
    model = fit.objective.model
    part = fit.parts[0]
    if rows.totals.n_rows * covariance.lags * len(part.params) > _MOST_SERIAL_WORK or not len(
        part.params
    ):
        return covariance
    weighted = np.vstack(rows.sum(partial(_weighted_rows, model, _Estimates.of(fit))))
    wanted = part.basis.expand(np.eye(len(part.params)))[part.slots]
    change = np.eye(len(covariance.matrix))
    slot_df = np.full(rows.layout.n_slots, np.inf)
    change[model.spans[0], model.spans[0]], slot_df[part.slots] = serial_correction(
        weighted[:, :-1], weighted[:, -1], covariance.lags, wanted
    )
    matrix = change @ covariance.matrix @ change.T
    df = float(np.median(slot_df[part.slots]))
    return replace(covariance, matrix=matrix, df=df, slot_df=slot_df)


def _design_based(fit: Fit, rows: Rows, bread: Array, sampling: Sampling) -> Covariance:
    """Return a survey's covariance: the jackknife's, or else by linearisation."""
    model, design = fit.objective.model, sampling.design
    assert design is not None
    assert isinstance(rows, MemoryRows)
    scores = row_scores(model, fit, rows)
    meat = linearised_meat(design, scores)
    matrix = _between(bread, meat)
    if sampling.cov_type == "cluster":
        block = gather([(block, slice(None)) for block in rows.blocks])
        stacked = _stacked(model, block.counts, *_in_order(model, _Estimates.of(fit), block, True))
        matrix = stratified_jackknife(design, scores, *stacked, bread)
    if sampling.cov_type in CLUSTERED:
        blocks = zip(rows.blocks, rows.spans, strict=True)
        units = [replace(block, clusters=design.units[span, None]) for block, span in blocks]
        in_units = replace(fit.objective, rows=MemoryRows(rows.layout, units))
        unknown = _clustered(replace(fit, objective=in_units), bread, "CR1", 1).unknown
    else:
        unknown = _without_residuals(bread, (scores.T @ scores).toarray(), rows.totals.unit)
    n_units, n_strata = design.n_units, design.n_strata
    return Covariance(
        matrix,
        unknown,
        sampling.cov_type,
        n_units,
        df=max(n_units - n_strata, 1),
        n_strata=n_strata,
        n_lonely=design.n_lonely,
    )


def sandwich(fit: Fit, rows: Rows, bread: Array, sampling: Sampling) -> Covariance:
    """Return a robust covariance. ``rows`` are all the training rows, separated ones too."""
    objective, kind, unit = fit.objective, sampling.cov_type, fit.objective.rows.totals.unit
    model = objective.model
    if sampling.design is not None and kind in ("survey", *CLUSTERED):
        result = _design_based(fit, rows, bread, sampling)
    elif kind in CLUSTERED:
        result = _clustered(fit, bread, kind, sampling.ways)
    else:
        lags, df = 0, np.inf
        if kind == "HAC":
            lags, df = choose_lags(rows.totals.n_rows, sampling.lags)
            meat = rows.sum(partial(_lagged_scores, model, _Estimates.of(fit), lags)).total
        else:
            form = hat_form(objective, fit.params) if kind in ("HC2", "HC3") else None
            pieces = objective.rows.sum(partial(_row_meat, model, fit.params, sampling, form))
            meat = model.matrix(rows.layout, pieces)
        unknown = bread[:, :0] if objective.shrinkage else _without_residuals(bread, meat, unit)
        meat *= sampling.n_obs / (sampling.df_resid or np.nan) if kind == "HC1" else 1.0
        result = Covariance(_between(bread, meat), unknown, kind, lags=lags, df=df)
        if (
            kind == "HAC"
            and sampling.lags is None
            and sampling.df_resid > 1
            and not objective.shrinkage
        ):
            result = _corrected_for_fit(fit, rows, result)
    if sampling.df_resid <= 0:
        return replace(result, matrix=result.matrix * np.nan)
    if np.isfinite(sampling.dispersion):
        return replace(
            result, unknown=result.unknown * np.sqrt(max(sampling.dispersion, ROUNDING * unit))
        )
    return result


def _without_residuals(bread: Array, meat: Array, unit: float) -> Array:
    """Return the directions that move only rows which are fitted exactly, as a level's only row is.

    The sandwich's variance along them is zero by construction, whatever the truth.
    """
    root = square_root(bread)
    ratios = root.T @ meat @ root
    floor = ROUNDING * max(np.trace(ratios) / max(len(ratios), 1), 1e-4 * unit)
    if not np.isfinite(floor) or cholesky(ratios - floor * np.eye(len(ratios))) is not None:
        return root[:, :0]
    values, vectors = np.linalg.eigh(ratios)
    return root @ vectors[:, values <= floor]


def _between(bread: Array, meat: Array) -> Array:
    result = bread @ meat @ bread
    np.fill_diagonal(result, np.maximum(result.diagonal(), 0.0))  # A zero may round below zero.
    return result


def _is_indefinite(covariance: Array, sizes: Array) -> bool:
    """Tell whether some variance is negative, beyond the rounding of variances of some sizes."""
    lifted = covariance.copy()
    np.fill_diagonal(lifted, covariance.diagonal() + ROUNDING * sizes + 1e-200)
    return cholesky(lifted) is None


def effective_parameters(fit: Fit) -> float:
    """Return the number of coefficients, each counted by how little the penalty holds it."""
    n_coef, penalty = fit.objective.model.n_coef, fit.objective.penalty
    if not fit.specification.penalty:
        return n_coef
    at = penalty.active(fit.params[:n_coef])
    if not penalty.quadratics:
        return len(at)
    information = fit.information
    square = np.ix_(at, at)
    if len(at) < len(information.matrix):
        information = DenseInformation(information.matrix[square])
    return float(np.trace(information.solve(fit.sums.information[square])))


def estimate_covariance(fit: Fit, rows: Rows, sampling: Sampling, scale: float) -> Covariance:
    """Return the covariance in the fit's bases. ``scale`` applies to the model's own."""
    information, penalty = fit.sums.information, fit.specification.penalty
    if fit.integrated is not None:
        matrix = fit.integrated.covariance
        return Covariance(scale * matrix, matrix[:, :0])
    if penalty.lasso:
        return Covariance(np.full_like(information, np.nan), information[:, :0], sampling.cov_type)
    bread = fit.bread()
    if sampling.cov_type != "model":
        return sandwich(fit, rows, bread, sampling)
    if penalty:
        shrunk = _between(bread, information)
        # Away from its own peak, a likelihood that is not a GLM's may curve the wrong way. Its
        # information is then no variance of the scores, and the rows' own scores stand in.
        if not fit.objective.model.is_glm and _is_indefinite(shrunk, bread.diagonal()):
            return sandwich(fit, rows, bread, sampling._replace(cov_type="HC0"))
        bread = shrunk
    bread *= scale
    return Covariance(bread, np.empty((len(bread), 0)))
