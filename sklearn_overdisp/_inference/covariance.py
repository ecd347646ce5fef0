"""The covariance of the estimates: the model's own, or a robust one."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .._backends.rows import Block
from .._families.base import CountFamily, Etas
from .._fitting.driver import Fit
from .._fitting.estimates import Estimates
from .._fitting.separation import FAR
from .._optimize.information import Information, cholesky, square_root
from .._optimize.model import Model
from .._optimize.objective import Objective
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


def _by_row(model: Model, params: Array, block: Block, second: bool) -> tuple[Any, ...]:
    """Return the design, the predictors and the derivatives, with none summed over the rows."""
    design, etas = model.load(block, params)
    if model.constant_theta:
        etas[-1] = np.full(design.n_rows, etas[-1])
    return design, etas, model.family.derivatives(block.counts, etas, model.free_theta, second)


def _working_weights(model: Model, etas: Etas) -> Array:
    assert isinstance(model.family, CountFamily)
    return model.family.working_weight(etas, np.exp(etas[0]))


def hat_form(objective: Objective, params: Array) -> Array:
    """Return the matrix M for which a row's leverage is xᵀMx times its working weight."""
    model, size = objective.model, len(objective.model.bases[0])

    def gram(block: Block) -> tuple[Any, ...]:
        design, etas = model.load(block, params)
        return model.grams(design, block.counts, {(0, 0): _working_weights(model, etas)})

    matrix = model.matrix(objective.rows.layout, objective.rows.sum(gram))[:size, :size]
    matrix += objective.penalty.quadratics.get(0, 0.0)
    at = objective.penalty.active(params)
    at = at[at < size]
    form, columns = np.zeros((sum(model.recipes.shape),) * 2), model.indices[0][at]
    form[np.ix_(columns, columns)] = Information(matrix[np.ix_(at, at)]).inverse()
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


def _by_cluster(model: Model, params: Array, bread: Array, block: Block) -> tuple[Any, ...]:
    design, etas, found = _by_row(model, params, block, not model.is_glm)
    counts, size, matrix = block.counts, len(model.bases), design.to_sparse()
    curvatures = {(0, 0): _working_weights(model, etas)} if model.is_glm else found.curvatures
    weights = np.zeros((size, size, design.n_rows))
    for (a, b), each in curvatures.items():
        weights[a, b] = weights[b, a] = counts.weigh(each)
    stacked = sparse.csr_array(sparse.block_diag([matrix[:, at] for at in model.indices], "csr"))
    diagonals = [[sparse.diags_array(each) for each in row] for row in weights]
    weighted = sparse.block_array(diagonals, format="csr") @ stacked
    scores = np.concatenate([counts.weigh(each) for each in found.scores])
    assert block.clusters is not None
    # A cluster counts unless the fit is certain that all its rows are zeros.
    alive = (counts.y > 0) | (model.family.log_mean(etas) > -0.75 * FAR)
    sums = cluster_sums(bread, stacked, weighted, scores, np.tile(block.clusters, size))
    return len(np.unique(block.clusters[alive])), *sums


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
        form = hat_form(objective, params) if kind in ("HC2", "HC3") else None
        meat = model.matrix(
            rows.layout, rows.sum(partial(_row_meat, model, params, sampling, form))
        )
        unknown = bread[:, :0]
        if not objective.shrinkage:
            unknown = _without_residuals(bread, meat, rows.totals.unit)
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
    n_coef, penalty = fit.objective.model.n_coef, fit.objective.penalty
    if not fit.specification.penalty:
        return n_coef
    at = penalty.active(fit.params[:n_coef])
    if not penalty.quadratics:
        return len(at)
    information, square = fit.information, np.ix_(at, at)
    if len(at) < len(information.matrix):
        information = Information(information.matrix[square])
    return float(np.trace(information.solve(fit.sums.information[square])))


def estimate_covariance(fit: Fit, sampling: Sampling, scale: float) -> Covariance:
    """Return the covariance in the fit's bases. ``scale`` applies to the model's own."""
    information, penalty = fit.sums.information, fit.specification.penalty
    if penalty.lasso:
        return Covariance(np.full_like(information, np.nan), information[:, :0], sampling.cov_type)
    bread = fit.bread()
    if sampling.cov_type != "model":
        return sandwich(fit.objective, fit.params, bread, sampling)
    if penalty:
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
    blank = part.undefined[terms] | part.steadied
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
    return values, errors + (np.nan if part.steadied else 0.0)
