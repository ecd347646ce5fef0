"""A fit with absorbed effects, as a sandwich sees it. Its errors are those of dummy variables.

The slopes act through the columns within the levels, which are orthogonal to the effects. So the
effects matter only where rows are left out, since they are then estimated again.
"""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.linalg import block_diag

from ..._backends.design import Design, indicator, sum_by
from ..._backends.rows import Block, MemoryRows, Rows, gather
from ..._backends.threads import together
from ..._fitting.absorbed.within import Within
from ..._fitting.result import Fit
from ..._fitting.row_terms import RowTerms
from ..._optimize.cholesky import square_root
from ..._optimize.grouped import parents_of
from ..._records import cached_property
from ..._typing import Array, Indices, Mask
from .covariance import ROUNDING, Sampling
from .hat import Hat
from .jackknife import ClusterRows, ClusterSums, cluster_sums
from .linearised import Linearised, score_products

# This many rows usually determine every slope, which spares a look at the others.
_FEW_ROWS = 10_000
# Some rows leave a slope open if they have no more than this share of its column's squared length.
_NOTHING_LEFT = 1e-12
# The jackknife's own search for sole directions serves CR1 too, unless the factors beside the
# largest have more than this many effects for each slope.
_EFFECTS_A_SLOPE = 1.0
# A residual below this may be that of a row which is fitted exactly.
_SMALL = 1e-6
# Not a seed that simulated data is likely to have, since a probe must differ from every column.
_SEED = 738_219_461


class AbsorbedLinearised(Linearised):
    """The slopes of a fit with absorbed effects."""

    rows: MemoryRows

    def __init__(self, fit: Fit, scale: float) -> None:
        super().__init__(fit, scale)
        assert fit.eliminated is not None
        self.eliminated = fit.eliminated
        self.dummies = fit.eliminated.information.pattern
        self.weight = fit.eliminated.information.weight

    def row_meat(self, sampling: Sampling) -> Array:
        """Return the meat of the HC kinds."""
        hat = (
            Hat(self.model, self.params, self.bread, self.eliminated)
            if sampling.needs_hat
            else None
        )

        def meat(block: Block) -> Array:
            terms = RowTerms.of(self.model, self.params, block)
            squares = score_products(terms, block, sampling, hat)[0, 0]
            return self.eliminated.gram(block.design, self.model, squares)

        return np.asarray(self.rows.sum(meat))

    def _design_of(self, rows: Mask) -> Design:
        pairs = zip(self.rows.blocks, self.rows.spans, strict=True)
        return gather([(block, np.flatnonzero(rows[span])) for block, span in pairs]).design

    @cached_property
    def _scores(self) -> Array:
        terms = partial(RowTerms.of, self.model, self.params)
        return np.concatenate(self.rows.each(lambda block: terms(block).scores()[0]))

    @cached_property
    def _floor(self) -> Array:
        def squares(block: Block) -> Array:
            return block.design.squared().tdot(np.ones(block.design.n_rows))

        return _NOTHING_LEFT * np.asarray(self.rows.sum(squares))

    def _open_slopes(self, rows: Mask) -> list[Array]:
        """Return the directions, each one error long, that some rows and the priors leave open."""
        slots = self.model.bases[0].slots
        flat = slots[np.broadcast_to(self.fit.precision, len(slots)) == 0]
        levels = self.dummies.columns[:, 0]
        few = rows & (levels < self.dummies.n_largest * _FEW_ROWS / max(rows.sum(), 1))
        null: Array = np.eye(self.rows.layout.n_slots)[:, flat]
        for some in (few, rows) if few.sum() < rows.sum() else (rows,):
            if some.any() and null.size:
                terms = self.fit.specification.effects
                null = Within(self._design_of(some), terms, flat, self._floor[flat]).null_slopes()
        null = null[slots]
        inverse = np.linalg.pinv(null.T @ self.fit.information.matrix @ null, 0.0, hermitian=True)
        return list((null @ square_root(inverse)).T)

    def _has_residual(self, share: float) -> Mask:
        """Mark the rows whose squared Pearson residual is over a share of the usual."""
        squares = self._scores**2 / self.weight
        return np.asarray(squares > share * max(squares.mean(), 1e-4 * self.rows.totals.unit))

    def without_residuals(self, meat: Array) -> Array:
        """Return the directions that only rows which are fitted exactly determine."""
        has_residual = self._has_residual(ROUNDING)
        found = [] if has_residual.all() else self._open_slopes(has_residual)
        return np.reshape(found, (len(found), len(self.bread))).T

    def _sole(self, clusters: Indices, suspects: Indices) -> list[Array]:
        """Find the directions that one of some clusters alone determines, by halving them."""
        found = []
        for half in filter(len, np.array_split(suspects, 2)):
            if directions := self._open_slopes(~np.isin(clusters, half)):
                found += directions if len(half) == 1 else self._sole(clusters, half)
        return found

    def _is_exact(self) -> Mask:
        """Mark the rows that would be fitted exactly whatever their counts, as singletons are."""
        probe = np.random.default_rng(_SEED).normal(size=(len(self.weight), 1))
        left = self.eliminated.information.take_out(probe)[1][:, 0]
        pairs = list(zip(self.rows.blocks, self.rows.spans, strict=True))
        slots = self.model.bases[0].slots
        products = sum(block.design.tdot((self.weight * left)[span]) for block, span in pairs)
        slopes = self.bread @ np.asarray(products)[slots]
        coef = self.model.bases[0].expand(slopes)
        left -= np.concatenate([block.design.dot(coef) for block in self.rows.blocks])
        left += self.dummies.matrix @ (self.eliminated.sensitivity @ slopes)
        return np.asarray(np.abs(left) < _SMALL)

    def _within_rows(self, block: Block) -> tuple[ClusterRows, Array]:
        """Return some clusters' rows in the slopes alone, and their weights."""
        assert block.clusters is not None
        terms = RowTerms.of(self.model, self.params, block)
        weight = terms.working_weights()
        X = sparse.csr_array(
            np.vstack([X for _, X in self.eliminated.within(block.design, self.model)])
        )
        weighted = sparse.diags_array(weight) @ X
        return ClusterRows(X, weighted, terms.scores()[0], block.clusters, weight > 0), weight

    def _nested_sums(self, block: Block) -> tuple[Any, ...]:
        """Sum over some clusters whose effects are all their own, and so are left out with them."""
        return cluster_sums(self.bread, self._within_rows(block)[0])

    def _crossed_sums(self, bread: Array, kind: str, block: Block) -> tuple[Any, ...]:
        """Sum over some clusters, without each of which the effects are estimated again.

        The smaller factors get columns, and the largest is eliminated. Where a cluster has the part
        t of a level's weight T, each of its rows there gains 1 / (T - t) times the sum over them.
        """
        rows, weight = self._within_rows(block)
        elimination = self.eliminated.elimination
        largest, others = elimination.split(self.eliminated.columns(block.design))
        X, W = sparse.hstack([rows.design, others], "csr"), sparse.diags_array(weight)
        n_levels = largest.shape[1]
        cell, keys = pd.factorize(pd.factorize(rows.clusters)[0] * n_levels + largest.indices)
        whole = elimination.pivots[keys % n_levels]
        outside = whole - np.bincount(cell, weight)
        gains = 1 / np.where(outside > ROUNDING * whole, outside, np.inf)
        cells = indicator(cell, len(keys), np.ones(len(cell)))
        spread = indicator(cell, len(keys), weight * gains[cell])
        rows = rows._replace(design=X, weighted=W @ X + spread @ (cells.T @ (W @ X)))
        if kind == "cluster":  # CR1 takes the scores as they are.
            rows = rows._replace(scores=rows.scores + spread @ (rows.scores @ cells))
        return cluster_sums(bread, rows, len(self.bread))

    def _left_out(self, rows: Rows, clusters: Indices, kind: str) -> ClusterSums:
        """Leave out each cluster in turn."""
        factors = zip(self.dummies.codes, self.dummies.sizes, strict=True)
        if all(parents_of(codes, size, clusters) is not None for codes, size in factors):
            return ClusterSums(*rows.sum_by_cluster(self._nested_sums))
        bread = block_diag(self.bread, self.eliminated.elimination.crossed)
        return ClusterSums(*rows.sum_by_cluster(partial(self._crossed_sums, bread, kind)))

    def _cluster_scores(self, clusters: Indices, n_clusters: int) -> Array:
        totals = np.zeros((n_clusters, len(self.bread)))
        for block, span in zip(self.rows.blocks, self.rows.spans, strict=True):
            for own, X in self.eliminated.within(block.design, self.model):
                totals += sum_by(clusters[span][own], n_clusters, self._scores[span][own], X)
        return totals

    def _summed(self, clusters: Indices, n_clusters: int) -> ClusterSums:
        """Add up each cluster's scores, which is all that CR1 needs but for the sole directions."""
        sole, totals = together(
            partial(self._sole, clusters, np.random.default_rng(0).permutation(n_clusters)),
            partial(self._cluster_scores, clusters, n_clusters),
        )
        return ClusterSums(n_clusters, totals.T @ totals, np.empty(0), sole, 0)

    def cluster_sums(self, rows: Rows, kind: str) -> ClusterSums:
        """Sum over the clusters. A singleton is none."""
        assert isinstance(rows, MemoryRows)
        clusters, labels = pd.factorize(np.concatenate(rows.each(lambda block: block.clusters)))
        n_others = self.dummies.size - self.dummies.n_largest
        if kind == "cluster" or n_others <= _EFFECTS_A_SLOPE * len(self.bread):
            found = self._left_out(rows, clusters, kind)
        else:
            found = self._summed(clusters, len(labels))
        counts = np.bincount(clusters, self._has_residual(_SMALL))
        if not counts.all():
            counts = np.bincount(clusters, ~self._is_exact())
        return found._replace(n_clusters=int(np.count_nonzero(counts)), n_indefinite=0)
