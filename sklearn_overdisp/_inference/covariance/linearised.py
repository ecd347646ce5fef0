"""A fit as every sandwich sees it: the bread, and the scores by row and by cluster."""

from functools import partial
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from ..._backends.rows import Block, MemoryRows, Rows
from ..._families.response import UNWEIGHTED
from ..._fitting.result import Fit
from ..._fitting.row_terms import RowTerms
from ..._fitting.support.separation import FAR
from ..._optimize.cholesky import cholesky, square_root
from ..._optimize.convergence import Status
from ..._optimize.information import DenseInformation
from ..._optimize.model import Model, Pairs
from ..._typing import Array, Indices
from .covariance import FULL_LEVERAGE, ROUNDING, Sampling
from .hat import Hat
from .jackknife import ClusterRows, ClusterSums, cluster_sums


def degrees_of_freedom(fit: Fit) -> float:
    """Return the number of coefficients and effects, each counted by how little its prior holds it.

    In a generalised linear model, that is the sum of the leverages.
    """
    n_coef, penalty = fit.objective.model.n_coef, fit.objective.penalty
    if fit.specification.penalty:
        if len(fit.parts[0].binding):
            return float(
                np.vdot(fit.bread()[:n_coef, :n_coef], fit.sums.information[:n_coef, :n_coef])
            )
        at = penalty.active(fit.params[:n_coef])
        if not penalty.quadratics:
            return len(at)
        square = np.ix_(at, at)
        information = fit.information
        if len(at) < len(information.matrix):
            information = DenseInformation(information.matrix[square])
        return float(np.trace(information.solve(fit.sums.information[square])))
    total = n_coef - fit.n_shrunk
    if "no zeros" in fit.boundaries:
        total -= len(fit.parts[1].params)
    if fit.eliminated is None:
        return total
    size = fit.objective.model.spans[fit.eliminated.effects.n_parts - 1].stop
    inverse = DenseInformation(fit.information.matrix[:size, :size]).inverse()
    return total + fit.eliminated.edf(fit.parts[0].holding(inverse))


def score_products(terms: RowTerms, block: Block, sampling: Sampling, hat: Hat | None) -> Pairs:
    """Return the products of each row's scores, which HC2 and HC3 inflate by its leverage."""
    weight = block.counts.weight
    repeats = weight if sampling.repeated and weight is not None else 1.0
    scale: Any = 1 / repeats
    if hat is not None:
        leverage = hat.leverages(block) / repeats
        rest = np.where(leverage > FULL_LEVERAGE, np.inf, 1 - leverage)
        scale = scale / (rest if sampling.cov_type == "HC2" else rest**2)
    scores = terms.scores()
    pairs = combinations_with_replacement(range(len(scores)), 2)
    return {(a, b): scale * scores[a] * scores[b] for a, b in pairs}


def _row_meat(
    model: Model, params: Array, sampling: Sampling, hat: Hat | None, block: Block
) -> tuple[Any, ...]:
    terms = RowTerms.of(model, params, block)
    return model.grams(terms.design, UNWEIGHTED, score_products(terms, block, sampling, hat))


def _cluster_rows(model: Model, params: Array, block: Block) -> ClusterRows:
    assert block.clusters is not None
    terms = RowTerms.of(model, params, block)
    X, W = terms.stacked()
    # A row has something to tell unless the fit is certain that it is a zero.
    is_live = (block.counts.y > 0) | (model.family.log_mean(terms.etas) > -0.75 * FAR)
    counts = np.concatenate([is_live & (k < model.n_linear) for k in range(len(model.bases))])
    clusters = np.tile(block.clusters, len(model.bases))
    return ClusterRows(X, W @ X, np.concatenate(terms.scores()), clusters, counts)


def _by_cluster(model: Model, params: Array, bread: Array, block: Block) -> tuple[Any, ...]:
    return cluster_sums(bread, _cluster_rows(model, params, block))


class Linearised:
    """A fit whose coefficients all have slots. A smooth's prior is in its bread."""

    def __init__(self, fit: Fit, scale: float) -> None:
        """Take a fit, and the dispersion that its priors are stated in."""
        self.fit = fit
        self.rows = fit.objective.rows
        self.model = fit.objective.model
        self.params = fit.params
        self.bread = self.outer_bread = fit.bread()
        """Leverages come from the first. The second turns scores into errors of the estimates."""
        self.prior = np.zeros(len(self.params))
        """What the smooths' priors add to a meat's diagonal. It allows for the smoothing bias."""
        if np.any(fit.precision):
            self.prior[: np.size(fit.precision)] = scale * fit.precision

    def between(self, meat: Array, change: Array | None = None) -> Array:
        """Return the sandwich of a meat. ``change`` corrects the errors that the scores cause."""
        bread = self.outer_bread if change is None else change @ self.outer_bread
        result: Array = bread @ meat @ bread.T
        if self.prior.any():
            result += (self.bread * self.prior) @ self.bread
        return result

    def row_meat(self, sampling: Sampling) -> Array:
        """Return the meat of the HC kinds."""
        hat = (
            Hat.of(self.fit.objective, self.params, self.fit.precision).holding(self.fit.parts[0])
            if sampling.needs_hat
            else None
        )
        pieces = self.rows.sum(partial(_row_meat, self.model, self.params, sampling, hat))
        return self.model.matrix(self.rows.layout, pieces)

    def without_residuals(self, meat: Array) -> Array:
        """Return the directions that move only rows which are fitted exactly, as singletons are.

        The sandwich's variance along them is zero by construction, whatever the truth.
        """
        root = square_root(self.bread)
        ratios = root.T @ (meat + np.diag(self.prior)) @ root
        floor = ROUNDING * max(np.trace(ratios) / max(len(ratios), 1), 1e-4 * self.rows.totals.unit)
        if not np.isfinite(floor) or cholesky(ratios - floor * np.eye(len(ratios))) is not None:
            return root[:, :0]
        values, vectors = np.linalg.eigh(ratios)
        return root @ vectors[:, values <= floor]

    def cluster_sums(self, rows: Rows, kind: str) -> ClusterSums:
        """Sum over the clusters of the objective's rows, which have one label each."""
        task = partial(_by_cluster, self.model, self.params, self.bread)
        return ClusterSums(*rows.sum_by_cluster(task))


class MixedLinearised(Linearised):
    """A fit with random effects. A cluster that holds whole groups has a marginal likelihood."""

    def __init__(self, fit: Fit, scale: float) -> None:
        super().__init__(fit, scale)
        assert fit.marginal is not None
        self.marginal = fit.marginal
        self.is_by_likelihood = bool(fit.marginal.row_scores) and fit.status is Status.CONVERGED
        """Whether the coefficients maximise the marginal likelihood, and so have its scores."""
        if self.is_by_likelihood:
            self.outer_bread = fit.marginal.covariance[: len(self.bread), : len(self.bread)]

    def _with_marginal_scores(self, rows: ClusterRows, labels: Indices) -> ClusterRows:
        """Put in the marginal likelihood's scores, and add those of the variances.

        Those move the coefficients as scores along ``V⁻¹ C`` would, where V is the coefficients'
        covariance and C that with the variances. They join as rows that have no information.
        """
        assert self.marginal.row_scores is not None
        scores, of_variances = self.marginal.row_scores(
            np.split(rows.scores, len(self.model.bases))
        )
        size = len(self.bread)
        along = DenseInformation(self.outer_bread).solve(self.marginal.covariance[:size, size:])
        codes, clusters = pd.factorize(labels)
        more = sparse.csr_array(np.repeat(along.T, len(clusters), axis=0))
        return ClusterRows(
            sparse.vstack([rows.design, more], "csr"),
            sparse.vstack([rows.weighted, sparse.csr_array(more.shape)], "csr"),
            np.concatenate([*scores, *(np.bincount(codes, each) for each in of_variances)]),
            np.append(rows.clusters, np.tile(clusters, len(of_variances))),
            np.append(rows.counts, np.zeros(more.shape[0], bool)),
        )

    def cluster_sums(self, rows: Rows, kind: str) -> ClusterSums:
        """Sum over the clusters, with the information that the effects leave."""
        eliminated = self.fit.eliminated
        assert eliminated is not None
        assert isinstance(rows, MemoryRows)
        block = rows.whole()
        assert block.clusters is not None
        stacked = _cluster_rows(self.model, self.params, block)
        weights = RowTerms.of(self.model, self.params, block).weights()
        WZ = [eliminated.columns(eliminated.effects.scaled(block.design, each)) for each in weights]
        taken = sparse.csr_array(sparse.vstack(WZ) @ eliminated.sensitivity)
        stacked = stacked._replace(weighted=stacked.weighted - taken)
        if self.is_by_likelihood:
            stacked = self._with_marginal_scores(stacked, block.clusters)
        return ClusterSums(*cluster_sums(self.bread, stacked))
