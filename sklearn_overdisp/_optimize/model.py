"""A family with a linear predictor for each of its parameters."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, combinations_with_replacement
from typing import Any

import numpy as np

from .._backends.design import Design, Layout
from .._backends.rows import Block
from .._families.family import Family
from .._families.response import Counts
from .._typing import Array, Indices
from .basis import Basis

Pairs = dict[tuple[int, int], Any]
"""Row weights for pairs of predictors, as in `Derivatives.curvatures`."""


def linear_predictors(
    family: Family,
    design: Design,
    coefs: Sequence[Array] | Array,
    offset: Array | None,
    zero_offset: Array | None,
    theta: float | None = None,
) -> list[Any]:
    """Return each part's X times its coefficients, plus its offset; then any constant log theta."""
    etas: list[Any] = [design.dot(coef) for coef in coefs]
    for eta, part in zip(etas, family.parts, strict=False):
        if part.exposed and offset is not None:
            eta += offset
        if part.name == "zero" and zero_offset is not None:
            eta += zero_offset
    if theta is not None and len(etas) < len(family.parts):
        etas.append(math.log(theta))
    return etas


@dataclass
class Model:
    """A family and its linear predictors. It holds no rows, so it can travel to them.

    A parameter vector lists the parameters of each basis in turn. A theta that is held has none.
    The other attributes follow from the fields, so change a model only by ``replace``.
    """

    family: Family
    bases: tuple[Basis, ...]
    held: tuple[Any, ...] = ()
    """The logarithm of theta if that is held, or else its held coefficients by slot."""
    theta_has_terms: bool = False
    """Whether theta has a linear predictor, even if only its intercept could be estimated."""

    def __post_init__(self) -> None:
        # Whether theta has parameters; and whether only an intercept, which then comes last.
        self.free_theta = not self.held and self.family.has_theta
        self.constant_theta = self.free_theta and not self.theta_has_terms
        # Where each predictor's parameters are.
        self.spans: list[slice] = []
        stop = 0
        for basis in self.bases:
            start = stop
            stop = stop + len(basis.slots)
            self.spans.append(slice(start, stop))
        # The number of predictors other than a constant theta, and of their parameters.
        self.n_linear = len(self.bases) - self.constant_theta
        self.n_coef = stop - self.constant_theta
        # Whether this is a generalised linear model, once any constant theta is held.
        self.is_glm = self.family.is_glm and self.n_linear == 1
        # The recipes with which one design serves every predictor, and where its columns are.
        self.recipes, self.indices = _shared_design(self.bases, self.n_linear)

    def theta_at(self, params: Array) -> float:
        """Return theta, or the exponential of its intercept."""
        if self.constant_theta:
            return math.exp(params[-1])
        if self.free_theta:
            return math.exp(self.bases[-1].expand(params[self.spans[-1]])[0])
        return math.exp(np.ravel(self.held[0])[0]) if self.held else math.inf

    @staticmethod
    def holding(family: Family, bases: tuple[Basis, ...], theta: float) -> "Model":
        """Return a model whose theta is held. At infinity that gives the family's limit."""
        if theta == math.inf:
            return Model(family.limit, bases)
        return Model(family, bases, (math.log(theta),))

    def with_theta(self, theta: float) -> "Model":
        """Hold theta at one value."""
        return Model.holding(self.family, self.bases[: len(self.bases) - self.free_theta], theta)

    def load(self, block: Block, params: Array) -> tuple[Design, list[Any]]:
        """Return a block's design, loaded with the recipes, and the linear predictors."""
        design = block.design.load(self.recipes)
        coefs = np.zeros((self.n_linear, sum(self.recipes.shape)))
        for k in range(self.n_linear):
            coefs[k][self.indices[k]] = params[self.spans[k]]
        etas = linear_predictors(self.family, design, coefs, block.offset, block.zero_offset)
        if self.constant_theta:
            etas.append(params[-1])
        for each in self.held:
            etas.append(design.dot(each) if isinstance(each, np.ndarray) else each)
        return design, etas

    def products(self, design: Design, counts: Counts, values: Sequence[Any]) -> Array:
        """Return the weighted Xᵀv of each predictor, as one vector over the parameters."""
        products = np.empty(self.spans[-1].stop)
        for k in range(self.n_linear):
            products[self.spans[k]] = design.tdot(counts.weigh(values[k]))[self.indices[k]]
        if self.constant_theta:
            products[-1] = total_of(counts, values[-1])
        return products

    def grams(self, design: Design, counts: Counts, weights: Pairs) -> tuple[Any, ...]:
        """Return the weighted XᵀWX of each pair of predictors, in pieces that add over blocks."""
        pieces: list[Any] = []
        for a, b in _pairs(len(self.bases)):
            if (a, b) not in weights:
                pieces.append(None)
            elif b < self.n_linear:
                pieces.append(design.gram(counts.weigh(weights[a, b])))
            elif a < b:
                pieces.append(design.tdot(counts.weigh(weights[a, b]))[self.indices[a]][:, None])
            else:
                pieces.append(total_of(counts, weights[a, b]))
        return tuple(pieces)

    def matrix(self, layout: Layout, grams: Sequence[Any]) -> Array:
        """Join the sum of the blocks' `grams` into a symmetric matrix."""
        if len(grams) == 1:
            return layout.assemble(grams[0]).take(self.indices[0], 0).take(self.indices[0], 1)
        matrix = np.zeros((self.spans[-1].stop,) * 2)
        for (a, b), piece in zip(_pairs(len(self.bases)), grams, strict=True):
            if piece is None:
                continue
            if b < self.n_linear:
                piece = layout.assemble(piece).take(self.indices[a], 0).take(self.indices[b], 1)
            matrix[self.spans[a], self.spans[b]] = piece
            if a != b:
                matrix[self.spans[b], self.spans[a]] = piece.T
        return matrix


def _shared_design(bases: Sequence[Basis], n_linear: int) -> tuple[Array, list[Indices]]:
    """Join the recipes of some bases, and find each one's columns in a design that has them."""
    if n_linear == 1:
        return bases[0].recipes, [basis.index for basis in bases]
    shifts = accumulate((len(basis.replaced) for basis in bases), initial=0)
    indices = [
        np.where(basis.index < len(basis.recipes), basis.index, basis.index + shift)
        for basis, shift in zip(bases, shifts, strict=False)
    ]
    return np.concatenate([basis.recipes for basis in bases], axis=1), indices


@cache
def _pairs(n: int) -> list[tuple[int, int]]:
    return list(combinations_with_replacement(range(n), 2))


def total_of(counts: Counts, values: Any) -> float:
    """Return the weighted sum of the rows' values, which a family may have summed already."""
    return counts.total(values) if isinstance(values, np.ndarray) else values
