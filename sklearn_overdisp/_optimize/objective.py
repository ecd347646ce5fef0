"""The penalised log-likelihood and its derivatives, from one pass over the rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, combinations_with_replacement, pairwise
from typing import Any, NamedTuple

import numpy as np

from .._backends.design import Design, Layout
from .._backends.rows import Block, Rows, Span
from .._caching import cached_property
from .._families.counts import Family
from .._families.special import saturated_change
from .._typing import Array, Indices
from .basis import Basis


@dataclass(frozen=True)
class Model:
    """A family and its linear predictors. It holds no rows, so it can travel to them.

    A parameter vector lists each predictor's parameters, then log theta if that is free.
    """

    family: Family
    bases: tuple[Basis, ...]
    theta: float | None
    """None if theta is free."""

    @cached_property
    def spans(self) -> list[slice]:
        """Where each predictor's parameters are."""
        edges = accumulate(map(len, self.bases), initial=0)
        return [slice(start, stop) for start, stop in pairwise(edges)]

    @property
    def n_coef(self) -> int:
        """The number of parameters other than theta."""
        return int(self.spans[-1].stop)

    @cached_property
    def recipes(self) -> Array:
        """The recipes with which a design serves every predictor."""
        return np.concatenate([basis.recipes for basis in self.bases], axis=1)

    @cached_property
    def indices(self) -> list[Indices]:
        """Where each predictor's columns are in that design."""
        if len(self.bases) == 1:
            return [self.bases[0].index]
        shifts = accumulate((len(basis.replaced) for basis in self.bases), initial=0)
        return [
            np.where(basis.index < len(basis.recipes), basis.index, basis.index + shift)
            for basis, shift in zip(self.bases, shifts, strict=False)
        ]

    def theta_at(self, params: Array) -> float:
        """Return the value of theta."""
        return math.exp(params[-1]) if self.theta is None else self.theta

    def predictors(self, design: Design, offset: Array, params: Array) -> list[Array]:
        """Return the linear predictors on a design that was loaded with the recipes."""
        etas = []
        for span, index, exposed in zip(self.spans, self.indices, self.family.exposed, strict=True):
            coef = np.zeros(sum(self.recipes.shape))
            coef[index] = params[span]
            etas.append(design.dot(coef))
            if exposed:
                etas[-1] += offset
        return etas

    def vector(self, products: Sequence[Array], *last: float) -> Array:
        """Join each predictor's summed `Design.tdot` into a vector over the parameters."""
        pairs = zip(products, self.indices, strict=True)
        return np.concatenate([*(product[index] for product, index in pairs), last])

    def matrix(self, layout: Layout, grams: Sequence[Any], in_theta: Any = None) -> Array:
        """Join the summed `Design.gram` of each pair of predictors into a symmetric matrix."""
        if len(grams) == 1 and in_theta is None:
            return layout.assemble(grams[0]).take(self.indices[0], 0).take(self.indices[0], 1)
        matrix = np.zeros((self.n_coef + (in_theta is not None),) * 2)
        pairs = combinations_with_replacement(zip(self.spans, self.indices, strict=True), 2)
        for ((rows, row_index), (columns, column_index)), pieces in zip(pairs, grams, strict=True):
            if pieces is not None:
                matrix[rows, columns] = (
                    layout.assemble(pieces).take(row_index, 0).take(column_index, 1)
                )
                if rows != columns:
                    matrix[columns, rows] = matrix[rows, columns].T
        if in_theta is not None:
            matrix[-1] = matrix[:, -1] = self.vector(*in_theta)
        return matrix


class Point(NamedTuple):
    """The objective at some parameters. ``value`` is ``saturated - misfit``."""

    params: Array
    misfit: float
    """Half the deviance, plus the penalty."""
    saturated: Array
    """What a free theta adds to the saturated log-likelihood, and two derivatives."""
    gradient: Array
    """Without the L1 penalty."""
    information: Array | None
    reach: tuple[Span, ...]
    """The span of each linear predictor."""

    @property
    def value(self) -> float:
        """The penalised log-likelihood, up to a constant."""
        return float(self.saturated[0]) - self.misfit


@dataclass(frozen=True)
class Objective:
    """What a solver maximises. The penalty applies to the first predictor's coefficients."""

    rows: Rows
    model: Model
    alpha: float = 0.0
    l1_ratio: float = 0.0

    def with_theta(self, theta: float | None) -> "Objective":
        """Hold theta at a value, or free it."""
        return replace(self, model=replace(self.model, theta=theta))

    @cached_property
    def ridge(self) -> Array | None:
        """The curvature of the penalty in each slot, on the scale of the summed likelihood."""
        if not self.alpha or self.l1_ratio == 1:
            return None
        strength = self.alpha * (1 - self.l1_ratio) * self.rows.totals.weight
        return strength * (np.arange(self.rows.layout.n_slots) > 0)

    @cached_property
    def lasso(self) -> Array | None:
        """The slope of the L1 penalty in each parameter but theta."""
        if not self.alpha or not self.l1_ratio:
            return None
        return (
            self.alpha * self.l1_ratio * self.rows.totals.weight * (self.model.bases[0].slots > 0)
        )

    @cached_property
    def origin(self) -> Array:
        """The coefficients of the pooled rate, as nearly as the first predictor has them."""
        basis, params = self.model.bases[0], np.zeros(self.model.n_coef)
        if len(basis) and basis.slots[0] == 0:
            params[0] = self.rows.totals.log_rate
            return params
        for span in self.rows.layout.factors:  # Without an intercept, one may have all its levels.
            if np.isin(np.arange(span.start, span.stop - 1), basis.slots).all():
                coef = np.zeros(self.rows.layout.n_slots)
                coef[span] = self.rows.totals.log_rate
                params[: len(basis)] = basis.reduce(coef)
                break
        return params

    def noise(self, point: Point) -> float:
        """Return how far rounding may have moved a point's value."""
        largest = max(-point.reach[0].low, point.reach[0].high)
        sums = abs(point.misfit) + abs(point.saturated[0])
        return 1e-13 * float(sums + (1 + min(largest, 30.0)) * self.rows.totals.rounding)

    def __call__(self, params: Array, second: bool = True) -> Point:
        """Evaluate, with the observed information if ``second``."""
        model = self.model
        sums = self.rows.sum(partial(_evaluate, model, params, second))
        misfit, reach, products, grams, theta_score, in_theta, saturated = sums
        information = model.matrix(self.rows.layout, grams, in_theta) if second else None
        if model.theta is None:
            gradient = model.vector(products, theta_score + saturated[1])
            if information is not None:
                information[-1, -1] -= saturated[2]
        else:
            gradient, saturated = model.vector(products), np.zeros(3)
        basis, span = model.bases[0], model.spans[0]
        if self.ridge is not None:
            coef = basis.expand(params[span])
            misfit += float(self.ridge @ coef**2) / 2
            gradient[span] -= basis.pull(self.ridge * coef)
            if information is not None:
                information[span, span] += basis.restate(self.ridge)
        if self.lasso is not None:
            misfit += float(self.lasso @ np.abs(params[span]))
        return Point(params, misfit, saturated, gradient, information, reach)


def _evaluate(model: Model, params: Array, second: bool, block: Block) -> tuple[Any, ...]:
    design, counts, theta = block.design.load(model.recipes), block.counts, model.theta_at(params)
    etas = model.predictors(design, block.offset, params)
    terms = model.family.terms(counts, etas, theta, model.theta is None, second)
    products = tuple(design.tdot(counts.weigh(score)) for score in terms.scores)
    grams = None
    if second:
        grams = tuple(None if w is None else design.gram(counts.weigh(w)) for w in terms.curvatures)
    theta_score = in_theta = saturated = None
    if terms.theta_score is not None:
        theta_score = counts.total(terms.theta_score)
        saturated = saturated_change(counts.values, theta) @ counts.shares
        if second:
            *mixed, own = terms.theta_curvatures
            in_theta = tuple(design.tdot(counts.weigh(each)) for each in mixed), counts.total(own)
    return (
        terms.misfit,
        tuple(map(Span.of, etas)),
        products,
        grams,
        theta_score,
        in_theta,
        saturated,
    )
