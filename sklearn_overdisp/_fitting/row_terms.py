"""Each row's scores and weights at the estimates, from which every covariance is made."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .._backends.design import Design, Layout, TinyDesign, add
from .._backends.rows import Block, MemoryRows
from .._effects.effects import Effects
from .._effects.eliminated import Eliminated
from .._families.family import Etas, Family
from .._families.response import UNWEIGHTED, Counts
from .._optimize.model import Model, linear_predictors
from .._optimize.objective import Objective
from .._typing import Array, Indices, Sparse


class RowTerms(NamedTuple):
    """Some rows, with their design loaded and their linear predictors."""

    model: Model
    design: Design
    counts: Counts
    etas: Etas

    @staticmethod
    def of(model: Model, params: Array, block: Block) -> "RowTerms":
        """Evaluate a block of an objective's rows."""
        design, etas = model.load(block, params)
        if model.constant_theta:  # A family would sum the derivatives in one number.
            etas[-1] = np.full(design.n_rows, etas[-1])
        return RowTerms(model, design, block.counts, etas)

    def scores(self) -> list[Array]:
        """Return the weighted score in each predictor."""
        found = self.model.family.derivatives(self.counts, self.etas, self.model.free_theta, False)
        return list(map(self.counts.weigh, found.scores))

    def working_weights(self) -> Array:
        """Return the expected information in the mean's predictor, weighted."""
        family = self.model.family
        etas = [self.etas[0], *self.etas[1 + family.has_zero_part :]]
        return self.counts.weigh(family.count.working_weight(etas, np.exp(etas[0])))

    def score_matrix(self) -> Sparse:
        """Return each row's weighted score in the parameters."""
        matrix = self.design.to_sparse()
        pairs = zip(self.scores(), self.model.indices, strict=True)
        return sparse.hstack([sparse.diags_array(s) @ matrix[:, at] for s, at in pairs], "csr")

    def weights(self) -> Array:
        """Return W by pair of predictors and by row: expected in a GLM, and otherwise observed."""
        model = self.model
        if model.is_glm:
            return self.working_weights()[None, None]
        found = model.family.derivatives(self.counts, self.etas, model.free_theta, True)
        weights = np.zeros((len(model.bases), len(model.bases), self.design.n_rows))
        for (a, b), each in found.curvatures.items():
            weights[a, b] = weights[b, a] = self.counts.weigh(each)
        return weights

    def stacked(self) -> tuple[Sparse, Sparse]:
        """Return X and W, with a row for each predictor of each observation."""
        matrix = self.design.to_sparse()
        X = sparse.csr_array(sparse.block_diag([matrix[:, at] for at in self.model.indices], "csr"))
        diagonals: Any = [list(map(sparse.diags_array, row)) for row in self.weights()]
        return X, sparse.block_array(diagonals, format="csr")


def working_weights(model: Model, params: Array, block: Block) -> Array:
    """Return `RowTerms.working_weights` for a block of an objective's rows."""
    return RowTerms.of(model, params, block).working_weights()


def _working_gram(model: Model, params: Array, block: Block) -> tuple[Any, ...]:
    terms = RowTerms.of(model, params, block)
    return model.grams(terms.design, UNWEIGHTED, {(0, 0): terms.working_weights()})


def working_information(objective: Objective, params: Array) -> Array:
    """Return XᵀWX for the working weights. Any other predictor's block is 0."""
    rows, model = objective.rows, objective.model
    return model.matrix(rows.layout, rows.sum(partial(_working_gram, model, params)))


class Position(NamedTuple):
    """Estimates by slot, which serve for any training rows. A separated row has no score."""

    model: Model
    coefs: Sequence[Array]
    theta: float
    effects: Effects

    def terms(self, block: Block) -> RowTerms:
        """Evaluate a block."""
        model, design = self.model, block.design.load()
        offsets = block.offset, block.zero_offset
        etas = linear_predictors(model.family, design, self.coefs, *offsets, self.theta)
        for k in range(self.effects.n_parts):
            etas[k] += self.effects.known(design, k)
        if model.constant_theta:
            etas[-1] = np.full(design.n_rows, etas[-1])
        return RowTerms(model, design.load(model.recipes), block.counts, etas)


def with_added(block: Block, added: Sequence[Any], family: Family) -> Block:
    """Put into a block's offsets what some effects add to the mean, and to any zero part."""
    is_shared = any(part.exposed for part in family.parts[1:])
    zero_offset = reduce(add, [-added[0] if is_shared else None, *added[1:]], block.zero_offset)
    return replace(block, offset=block.offset + added[0], zero_offset=zero_offset)


def eliminate(effects: Effects, objective: Objective, params: Array) -> Eliminated:
    """Eliminate some effects from an objective that has them in its offsets."""
    rows, model = objective.rows, objective.model
    assert isinstance(rows, MemoryRows)
    weights = rows.each(lambda b: RowTerms.of(model, params, b).weights()[: effects.n_parts])
    return Eliminated.of(effects, rows, model, np.concatenate(weights, axis=2))


def narrowed(columns: Indices, layout: Layout, block: Block) -> Block:
    """Keep some of a block's numeric columns, and all its factors."""
    design = block.design.written()
    narrow = Design(
        layout, design.n_rows, design.numeric[:, columns], design.codes, None, design.scales
    )
    return replace(block, design=TinyDesign.of(narrow))
