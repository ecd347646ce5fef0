"""The covariance of the estimates: the model's own, or a robust one."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .._backends.rows import Block
from .._families.counts import working_weight
from .._fitting.counts import Fit
from .._fitting.estimates import Estimates
from .._optimize.information import cholesky, damped_cholesky, inverse, solve, square_root
from .._optimize.objective import Model, Objective
from .._typing import Array
from .jackknife import ClusterSums, cluster_sums

CLUSTERED = ("cluster", "CR1")
COV_TYPES = ("model", "HC0", "HC1", "HC2", "HC3", *CLUSTERED)
FULL_LEVERAGE = 1 - 1e-9
# A share of a variance that is too small to be anything but rounding.
ROUNDING = 1e-10


@dataclass(frozen=True)
class Covariance:
    """The covariance of some parameters, and the directions in which it is not known."""

    matrix: Array
    unknown: Array
    """Columns that span those directions, each about as long as a model-based error."""
    kind: str = "model"
    n_clusters: int = 0
    fell_back: bool = False
    """Whether CR1's matrix stands in for the jackknife's."""

    def part(self, span: slice) -> "Covariance":
        """Return the covariance of some of the parameters."""
        return replace(self, matrix=self.matrix[span, span], unknown=self.unknown[span])

    def errors(self, gradients: Array, share: float = ROUNDING) -> Array:
        """Return the errors of linear functions, one a row; NaN where over ``share`` is unknown."""
        with np.errstate(over="ignore", invalid="ignore"):
            variances = ((gradients @ self.matrix) * gradients).sum(axis=1)
            return known_errors(variances, gradients @ self.unknown, share)


def known_errors(variances: Array, unknown: Array, share: float = ROUNDING) -> Array:
    """Return the roots of variances, with NaN where a row of ``unknown`` is not negligible."""
    variances = np.maximum(variances, 0.0)
    return np.where((unknown**2).sum(axis=1) > share * variances, np.nan, np.sqrt(variances))


class Sampling(NamedTuple):
    """How the rows were sampled, as far as a covariance is concerned."""

    cov_type: str
    repeated: bool
    """Whether a weight counts repeated rows."""
    n_obs: float
    df_resid: float
    pearson: float

    @property
    def dispersion(self) -> float:
        """Pearson's statistic over its degrees of freedom."""
        return self.pearson / self.df_resid if self.df_resid > 0 else np.nan


def _row_scores(model: Model, params: Array, block: Block) -> tuple[Any, list[Array], list[Array]]:
    design = block.design.load(model.recipes)
    etas = model.predictors(design, block.offset, params)
    terms = model.family.terms(
        block.counts, etas, model.theta_at(params), model.theta is None, False
    )
    scores = list(terms.scores)
    if terms.theta_score is not None:
        scores.append(
            terms.theta_score + block.counts.saturated_derivatives(model.theta_at(params))[0]
        )
    return design, etas, scores


def _row_meat(
    model: Model, params: Array, sampling: Sampling, bread: Array | None, block: Block
) -> tuple[Any, ...]:
    design, etas, scores = _row_scores(model, params, block)
    counts = block.counts
    scale = counts.weigh(np.ones(design.n_rows))
    scale = scale if sampling.repeated else scale**2
    if bread is not None:
        weight = working_weight(np.exp(etas[0]), model.theta_at(params))
        leverage = design.quadratic(bread) * (weight if sampling.repeated else counts.weigh(weight))
        exact, power = leverage > FULL_LEVERAGE, 1 if sampling.cov_type == "HC2" else 2
        scale = np.where(exact, 0.0, scale / (1 - leverage) ** power)
    linear = scores[: len(etas)]
    pairs = combinations_with_replacement(linear, 2)
    grams, in_theta = tuple(design.gram(scale * a * b) for a, b in pairs), None
    if model.theta is None:
        last = scale * scores[-1]
        in_theta = tuple(design.tdot(last * score) for score in linear), float(last @ scores[-1])
    return grams, in_theta


def _by_cluster(model: Model, params: Array, bread: Array, block: Block) -> tuple[Any, ...]:
    design, etas, scores = _row_scores(model, params, block)
    counts, theta, n_rows = block.counts, model.theta_at(params), design.n_rows
    curvatures = np.zeros((len(scores), len(scores), n_rows))
    if len(scores) == 1:
        curvatures[0, 0] = working_weight(np.exp(etas[0]), theta)
    else:
        terms = model.family.terms(counts, etas, theta, model.theta is None, True)
        pairs = combinations_with_replacement(range(len(etas)), 2)
        for (a, b), each in zip(pairs, terms.curvatures, strict=True):
            curvatures[a, b] = curvatures[b, a] = 0.0 if each is None else each
        if model.theta is None:
            curvatures[-1] = curvatures[:, -1] = terms.theta_curvatures
            curvatures[-1, -1] -= counts.saturated_derivatives(theta)[1]
    matrix = design.to_sparse()
    columns = [matrix[:, index] for index in model.indices] + [np.ones((n_rows, 1))]
    stacked = sparse.csr_array(sparse.block_diag(columns[: len(scores)], "csr"))
    weights = [[sparse.diags_array(counts.weigh(each)) for each in row] for row in curvatures]
    weighted = sparse.block_array(weights, format="csr") @ stacked
    assert block.clusters is not None
    clusters = np.tile(block.clusters, len(scores))
    return cluster_sums(
        bread, stacked, weighted, np.concatenate(list(map(counts.weigh, scores))), clusters
    )


def sandwich(objective: Objective, params: Array, bread: Array, sampling: Sampling) -> Covariance:
    """Return a robust covariance. The HC kinds and CR1 are R's ``vcovHC`` and ``vcovCL``."""
    rows, model, kind = objective.rows, objective.model, sampling.cov_type
    n_clusters, fell_back = 0, False
    unknown: Array
    meat: Array
    if kind in CLUSTERED:
        sums = ClusterSums(*rows.sum_by_cluster(partial(_by_cluster, model, params, bread)))
        n_clusters, fell_back = sums.n_clusters, kind == "cluster" and sums.n_indefinite > 0
        unknown = np.reshape(sums.sole, (len(sums.sole), len(bread))).T
        if kind == "CR1" or fell_back:
            meat = sums.plain * n_clusters / max(n_clusters - 1, 1)
        else:
            meat = sums.corrected * (n_clusters - 1) / n_clusters
    else:
        by_slot = None
        if kind in ("HC2", "HC3"):
            by_slot = model.bases[0].scatter(model.bases[0].scatter(bread).T)
        pieces = rows.sum(partial(_row_meat, model, params, sampling, by_slot))
        meat = model.matrix(rows.layout, *pieces)
        unknown = (
            bread[:, :0] if objective.alpha else _without_residuals(bread, meat, rows.totals.unit)
        )
        meat *= sampling.n_obs / (sampling.df_resid or np.nan) if kind == "HC1" else 1.0
    if sampling.df_resid <= 0:
        meat *= np.nan
    if np.isfinite(sampling.dispersion):
        unknown = unknown * np.sqrt(max(sampling.dispersion, ROUNDING * rows.totals.unit))
    return Covariance(_between(bread, meat), unknown, kind, n_clusters, fell_back)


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


def count_covariance(fit: Fit, sampling: Sampling, scale: float) -> Covariance:
    """Return the covariance in the fit's basis. ``scale`` applies to the model's own."""
    information = fit.sums.information
    if fit.factor is None:
        return Covariance(np.full_like(information, np.nan), information[:, :0], sampling.cov_type)
    bread = inverse(fit.factor)
    if sampling.cov_type != "model":
        return sandwich(fit.objective, fit.estimates.params, bread, sampling)
    if fit.objective.ridge is not None:
        bread = _between(bread, information)
    bread *= scale
    return Covariance(bread, np.empty((len(bread), 0)))


def term_covariance(part: Estimates, covariance: Covariance) -> Array:
    """Restate a part's covariance for its terms, with NaN for those that have no error."""
    expand, terms = part.basis.expand, part.terms
    if len(part.replaced) or not np.array_equal(part.slots, terms):
        result = expand(expand(covariance.matrix)[terms].T)[terms]
        np.fill_diagonal(result, np.maximum(result.diagonal(), 0.0))
    else:
        result = covariance.matrix.copy()
    blank = part.undefined[terms]
    if covariance.unknown.size:
        blank |= np.isnan(known_errors(result.diagonal(), expand(covariance.unknown)[terms]))
    if blank.any():
        result[blank] = result[:, blank] = np.nan
    return result


def combine(part: Estimates, weights: Array, covariance: Covariance) -> tuple[Array, Array]:
    """Return linear functions of a part's coefficients, one a row, and their standard errors.

    A function that diverges gets its limit, or NaN where that is not known, and no error.
    """
    values, errors = weights @ part.coef, covariance.errors(part.basis.pull(weights))
    drift = np.abs(weights @ part.flat) > 1e-8 * (np.abs(weights) @ np.abs(part.flat))
    for k in np.flatnonzero(drift.any(axis=1)):
        used = weights[k] != 0
        with np.errstate(invalid="ignore"):
            values[k], errors[k] = (weights[k, used] * part.limits[used]).sum(), np.nan
    dropped = (weights[:, part.aliased] != 0).any(axis=1)
    values[dropped] = errors[dropped] = np.nan
    return values, errors
