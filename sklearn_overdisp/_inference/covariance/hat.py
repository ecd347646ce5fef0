"""The hat matrix H, whose diagonal has the leverages, and whose trace the degrees of freedom.

With effects it has two pieces: that of the columns within the groups, and that of the effects.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag

from ..._backends.rows import Block, MemoryRows
from ..._effects.effects import NO_EFFECTS, Effects
from ..._effects.eliminated import Eliminated
from ..._families.special import TINY
from ..._fitting.estimates import Estimates
from ..._fitting.row_terms import RowTerms, eliminate, working_information, working_weights
from ..._optimize.information import DenseInformation
from ..._optimize.model import Model
from ..._optimize.objective import Objective
from ..._records import record
from ..._typing import Array, Sparse


def _information(
    objective: Objective, params: Array, effects: Effects
) -> tuple[Array, Eliminated | None]:
    """Return the expected information about the mean; with a zero part, the observed about all."""
    model, rows = objective.model, objective.rows
    if model.family.has_zero_part:
        eliminated = eliminate(effects, objective, params) if effects else None
        taken = eliminated.taken if eliminated else 0.0
        return objective.information(params).matrix - taken, eliminated
    if not effects:
        matrix = working_information(objective, params)
        mean = model.spans[0]
        return matrix[mean, mean] + objective.penalty.quadratics.get(0, 0.0), None
    assert isinstance(rows, MemoryRows)
    weights = rows.each(partial(working_weights, model, params))
    found = Eliminated.of(effects, rows, model, np.concatenate(weights)[None, None])
    # Subtracting what the effects take would lose the digits of a column that is far from 0.
    grams = (found.gram(b.design, model, w) for b, w in zip(rows.blocks, weights, strict=True))
    return sum(grams, found.prior_gram()), found


@record
class Hat:
    """H, for rows that have the effects in their offsets."""

    model: Model
    params: Array
    inverse: Array
    """Of the information about the first parameters, with their priors' and less the effects'."""
    eliminated: Eliminated | None

    @staticmethod
    def of(
        objective: Objective,
        params: Array,
        precision: Array | float = 0.0,
        effects: Effects = NO_EFFECTS,
    ) -> "Hat":
        """Find H, given what the smooths' priors add for each of the first parameters."""
        model = objective.model
        matrix, eliminated = _information(objective, params, effects)
        first = np.arange(np.size(precision) if np.ndim(precision) else 0)
        matrix[first, first] += precision
        free = objective.penalty.active(params)
        free = free[free < len(matrix)]
        if effects.has_constant:
            free = free[model.bases[0].slots[free] > 0]
        inverse = np.zeros_like(matrix)
        inverse[np.ix_(free, free)] = DenseInformation(matrix[np.ix_(free, free)]).inverse()
        return Hat(model, params, inverse, eliminated)

    def holding(self, mean: Estimates) -> "Hat":
        """Return H with the constraints that bind in some estimates held."""
        return replace(self, inverse=mean.holding(self.inverse))

    def leverages(self, block: Block) -> Array:
        """Return the diagonal, for a model with no zero part."""
        model, eliminated = self.model, self.eliminated
        terms = RowTerms.of(model, self.params, block)
        if eliminated is None:
            form = np.zeros((sum(model.recipes.shape),) * 2)
            form[np.ix_(model.indices[0], model.indices[0])] = self.inverse
            return terms.working_weights() * terms.design.quadratic(form)
        variances = eliminated.elimination.variances(eliminated.columns(block.design))
        for span, X in eliminated.within(block.design, model):
            variances[span] += np.einsum("ij,ij->i", X @ self.inverse, X)
        return terms.working_weights() * variances

    def _slopes(self, terms: RowTerms) -> list[Array]:
        """Return how each row's Pearson residual falls as each predictor rises."""
        family = self.model.family
        if not family.has_zero_part:
            return [np.sqrt(terms.working_weights())]
        mean = np.exp(family.log_mean(terms.etas))
        variance = np.maximum(family.variance(terms.etas, mean), TINY)
        ratio = np.sqrt(terms.counts.weigh(mean**2 / variance))
        return [ratio * slope for slope in family.log_mean_slopes(terms.etas)]

    def factors(self, block: Block) -> tuple[Sparse, Sparse]:
        """Return U and J, for which H is ``UUᵀ + J G Jᵀ`` with `middle` for G."""
        terms = RowTerms.of(self.model, self.params, block)
        slopes = self._slopes(terms)
        matrix = terms.design.to_sparse()
        pairs = zip(slopes, self.model.indices, strict=False)
        columns = sparse.hstack(
            [sparse.diags_array(slope) @ matrix[:, at] for slope, at in pairs], "csr"
        )
        if (eliminated := self.eliminated) is None:
            return columns[:, :0], columns
        Z = eliminated.columns(eliminated.effects.scaled(block.design, slopes))
        chained, crossed = eliminated.elimination.split(Z)
        within = sparse.csr_array(columns - Z @ eliminated.sensitivity)
        scales = sparse.diags_array(eliminated.elimination.pivots**-0.5)
        return chained @ scales, sparse.hstack([within, crossed], "csr")

    @property
    def middle(self) -> Array:
        """See `factors`."""
        crossed = [self.eliminated.elimination.crossed] if self.eliminated else []
        return np.asarray(block_diag(self.inverse, *crossed))
