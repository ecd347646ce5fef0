"""Sandwich covariances, and the covariance and degrees of freedom of a count model."""

from functools import partial
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .._blocks.design import indicator
from .._blocks.rows import Block
from .._families.counts import working_weight
from .._fitting.counts import Fit
from .._fitting.linalg import damped_cholesky, inverse, solve
from .._fitting.objective import Model, Objective
from .._typing import Array, Sparse
from .._warnings import DataWarning, counted, warn

COV_TYPES = ("model", "HC0", "HC1", "HC2", "HC3", "cluster")
FULL_LEVERAGE = 1 - 1e-9


class Sampling(NamedTuple):
    """How the rows were sampled, as far as a covariance is concerned."""

    cov_type: str
    repeated: bool
    """Whether a weight counts repeated rows."""
    n_obs: float
    n_clusters: int


def _row_scores(model: Model, params: Array, block: Block) -> tuple[Any, list[Array], list[Array]]:
    design = block.design.load(model.recipes)
    etas = model.predictors(design, block.offset, params)
    terms = model.family.terms(
        block.counts, etas, model.theta_at(params), model.theta is None, False
    )
    scores = list(terms.scores)
    if terms.theta_score is not None:
        scores.append(terms.theta_score + block.counts.saturated_slope(model.theta_at(params)))
    return design, etas, scores


def _row_meat(
    model: Model, params: Array, sampling: Sampling, bread: Array | None, block: Block
) -> tuple[Any, ...]:
    design, etas, scores = _row_scores(model, params, block)
    counts, n_exact = block.counts, 0
    scale = counts.weigh(np.ones(design.n_rows))
    scale = scale if sampling.repeated else scale**2
    if bread is not None:
        weight = working_weight(np.exp(etas[0]), model.theta_at(params))
        leverage = design.quadratic(bread) * (weight if sampling.repeated else counts.weigh(weight))
        exact, power = leverage > FULL_LEVERAGE, 1 if sampling.cov_type == "HC2" else 2
        scale, n_exact = np.where(exact, 0.0, scale / (1 - leverage) ** power), int(exact.sum())
    linear = scores[: len(etas)]
    pairs = combinations_with_replacement(linear, 2)
    grams, in_theta = tuple(design.gram(scale * a * b) for a, b in pairs), None
    if model.theta is None:
        last = scale * scores[-1]
        in_theta = tuple(design.tdot(last * score) for score in linear), float(last @ scores[-1])
    return grams, in_theta, n_exact


def _cluster_scores(model: Model, params: Array, n_clusters: int, block: Block) -> Sparse:
    design, _, scores = _row_scores(model, params, block)
    assert block.clusters is not None
    matrix = design.to_sparse()
    columns = [matrix[:, index] for index in model.indices]
    columns.append(sparse.csr_array(np.ones((design.n_rows, 1))))
    sums = [
        indicator(block.clusters, n_clusters, block.counts.weigh(score)).T.tocsr() @ part
        for score, part in zip(scores, columns, strict=False)
    ]
    return sparse.hstack(sums, format="csr")


def sandwich(
    objective: Objective, params: Array, bread: Array, sampling: Sampling, df_resid: float
) -> Array:
    """Return a robust covariance, as R's ``vcovHC`` and ``vcovCL`` give it for a GLM."""
    rows, model, kind = objective.rows, objective.model, sampling.cov_type
    if df_resid <= 0:
        return np.full_like(bread, np.nan)
    if kind == "cluster":
        sums = rows.sum(partial(_cluster_scores, model, params, sampling.n_clusters))
        n_clusters = sampling.n_clusters
        meat = (sums.T @ sums).toarray() * n_clusters / (n_clusters - 1)
    else:
        by_slot = None
        if kind in ("HC2", "HC3"):
            by_slot = model.bases[0].scatter(model.bases[0].scatter(bread).T)
        grams, in_theta, n_exact = rows.sum(partial(_row_meat, model, params, sampling, by_slot))
        meat = model.matrix(rows.layout, grams, in_theta)
        meat *= sampling.n_obs / df_resid if kind == "HC1" else 1.0
        if n_exact:
            warn(
                f"The model fits {counted(n_exact, 'row')} exactly (leverage 1), such as the only "
                f"row of a level. Such rows add nothing to the {kind} covariance, so the errors of "
                "the terms that rest on them are too small.",
                DataWarning,
            )
    return _between(bread, meat)


def _between(bread: Array, meat: Array) -> Array:
    result = bread @ meat @ bread
    np.fill_diagonal(result, np.maximum(result.diagonal(), 0.0))  # A zero may round below zero.
    return result


def effective_parameters(fit: Fit) -> float:
    """Return the number of coefficients, each counted by how little the penalty holds it."""
    objective, estimates = fit.objective, fit.estimates
    if not objective.alpha:
        return len(estimates.params)
    at = np.flatnonzero((estimates.params != 0) | (estimates.slots == 0) | (not objective.l1_ratio))
    if objective.ridge is None:
        return len(at)
    information = fit.sums.information[np.ix_(at, at)]
    factor = fit.factor
    if factor is None:
        factor = damped_cholesky(
            information + estimates.basis.restate(objective.ridge)[np.ix_(at, at)]
        )
    return float(np.trace(solve(factor, information)))


def count_covariance(fit: Fit, sampling: Sampling, df_resid: float, scale: float) -> Array:
    """Return the covariance in the fit's basis. ``scale`` applies to the model's own."""
    if fit.factor is None:
        return np.full_like(fit.sums.information, np.nan)
    bread = inverse(fit.factor)
    if sampling.cov_type != "model":
        return sandwich(fit.objective, fit.estimates.params, bread, sampling, df_resid)
    if fit.objective.ridge is not None:
        bread = _between(bread, fit.sums.information)
    bread *= scale
    return bread
