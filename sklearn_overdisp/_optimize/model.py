"""A family with a linear predictor for each of its parameters."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, combinations_with_replacement, pairwise
from typing import Any

import numpy as np

from .._backends.design import Design, Layout
from .._backends.rows import Block
from .._caching import cached_property
from .._families.base import Family
from .._families.counts import Counts
from .._typing import Array, Indices
from .basis import Basis

Pairs = dict[tuple[int, int], Any]
"""Row weights for pairs of predictors, as in `Derivatives.curvatures`."""


@dataclass(frozen=True)
class Model:
    """A family and its linear predictors. It holds no rows, so it can travel to them.

    A parameter vector lists the parameters of each basis in turn. A theta that is held has none.
    """

    family: Family
    bases: tuple[Basis, ...]
    held: tuple[Any, ...] = ()
    """The logarithm of theta if that is held, or else its held coefficients by slot."""

    @cached_property
    def spans(self) -> list[slice]:
        """Where each predictor's parameters are."""
        edges = accumulate(map(len, self.bases), initial=0)
        return [slice(start, stop) for start, stop in pairwise(edges)]

    @cached_property
    def free_theta(self) -> bool:
        """Whether theta has parameters."""
        return self.family.has_theta and not self.held

    @cached_property
    def constant_theta(self) -> bool:
        """Whether theta is free but has only an intercept, which is then the last parameter."""
        return self.free_theta and self.bases[-1].slots.tolist() == [0]

    @cached_property
    def n_linear(self) -> int:
        """The number of predictors other than a constant theta."""
        return len(self.bases) - self.constant_theta

    @cached_property
    def n_coef(self) -> int:
        """The number of their parameters."""
        return int(self.spans[self.n_linear - 1].stop)

    @property
    def is_glm(self) -> bool:
        """Whether this is a generalised linear model, once any constant theta is held."""
        return self.family.is_glm and self.n_linear == 1

    def theta_at(self, params: Array) -> float:
        """Return theta, or the exponential of its intercept."""
        if self.free_theta:
            return math.exp(self.bases[-1].expand(params[self.spans[-1]])[0])
        return math.exp(np.ravel(self.held[0])[0]) if self.held else math.inf

    def with_theta(self, theta: float) -> "Model":
        """Hold theta at one value. At infinity that gives the family's limit."""
        bases = self.bases[: len(self.bases) - self.free_theta]
        if theta == math.inf:
            return Model(self.family.limit, bases)
        return Model(self.family, bases, (math.log(theta),))

    @cached_property
    def recipes(self) -> Array:
        """The recipes with which a design serves every predictor."""
        return np.concatenate([basis.recipes for basis in self.bases], axis=1)

    @cached_property
    def indices(self) -> list[Indices]:
        """Where each predictor's columns are in that design."""
        if self.n_linear == 1:
            return [basis.index for basis in self.bases]
        shifts = accumulate((len(basis.replaced) for basis in self.bases), initial=0)
        return [
            np.where(basis.index < len(basis.recipes), basis.index, basis.index + shift)
            for basis, shift in zip(self.bases, shifts, strict=False)
        ]

    def load(self, block: Block, params: Array) -> tuple[Design, list[Any]]:
        """Return a block's design, loaded with the recipes, and the linear predictors."""
        design = block.design.load(self.recipes)
        etas: list[Any] = []
        for k in range(self.n_linear):
            coef = np.zeros(sum(self.recipes.shape))
            coef[self.indices[k]] = params[self.spans[k]]
            etas.append(design.dot(coef))
            etas[k] += block.offset_of(self.family.parts[k])
        held = (design.dot(each) if isinstance(each, np.ndarray) else each for each in self.held)
        return design, [*etas, params[-1]] if self.constant_theta else [*etas, *held]

    def products(self, design: Design, counts: Counts, values: Sequence[Any]) -> Array:
        """Return the weighted Xᵀv of each predictor, as one vector over the parameters."""
        parts = [
            design.tdot(counts.weigh(values[k]))[self.indices[k]] for k in range(self.n_linear)
        ]
        if self.constant_theta:
            parts.append(np.array([_total(counts, values[-1])]))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def grams(self, design: Design, counts: Counts, weights: Pairs) -> tuple[Any, ...]:
        """Return the weighted XᵀWX of each pair of predictors, in pieces that add over blocks."""
        pieces: list[Any] = []
        for a, b in self._pairs:
            if (a, b) not in weights:
                pieces.append(None)
            elif b < self.n_linear:
                pieces.append(design.gram(counts.weigh(weights[a, b])))
            elif a < b:
                pieces.append(design.tdot(counts.weigh(weights[a, b]))[self.indices[a], None])
            else:
                pieces.append(_total(counts, weights[a, b]))
        return tuple(pieces)

    def matrix(self, layout: Layout, grams: Sequence[Any]) -> Array:
        """Join the sum of the blocks' `grams` into a symmetric matrix."""
        if len(grams) == 1:
            return layout.assemble(grams[0]).take(self.indices[0], 0).take(self.indices[0], 1)
        matrix = np.zeros((self.spans[-1].stop,) * 2)
        for (a, b), piece in zip(self._pairs, grams, strict=True):
            if piece is None:
                continue
            if b < self.n_linear:
                piece = layout.assemble(piece).take(self.indices[a], 0).take(self.indices[b], 1)
            matrix[self.spans[a], self.spans[b]] = piece
            if a != b:
                matrix[self.spans[b], self.spans[a]] = piece.T
        return matrix

    @cached_property
    def _pairs(self) -> list[tuple[int, int]]:
        return list(combinations_with_replacement(range(len(self.bases)), 2))


def _total(counts: Counts, values: Any) -> float:
    return counts.total(values) if isinstance(values, np.ndarray) else values
