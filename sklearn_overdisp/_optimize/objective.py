"""The penalised log-likelihood and its derivatives, from one pass over the rows."""

from collections.abc import Sequence
from dataclasses import field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._backends.rows import Block, Rows, Span
from .._records import cached_property, record
from .._terms.monotone import Monotone
from .._typing import Array
from .inequalities import Inequalities
from .information import DenseInformation
from .model import Model
from .penalties import ElasticNet, Penalty, Regularisation

# A sum of many terms is good to about this share of their sizes.
_ROUNDING = 1e-13


class Point(NamedTuple):
    """The objective at some parameters."""

    params: Array
    value: float
    """The log-likelihood, less the penalty and the saturated Poisson model's."""
    gradient: Array
    """Without the L1 penalty."""
    information: DenseInformation | None
    ranges: tuple[Span, ...]
    """The range of each linear predictor."""


@record
class Objective:
    """What a solver maximises."""

    rows: Rows
    model: Model
    shrinkage: ElasticNet | Regularisation = field(default_factory=ElasticNet)
    monotone: Sequence[Monotone] = ()

    def with_theta(self, theta: float) -> "Objective":
        """Hold theta at a value."""
        return Objective(self.rows, self.model.with_theta(theta), self.shrinkage, self.monotone)

    @cached_property
    def penalty(self) -> Penalty:
        """The penalty, on the scale of the summed likelihood."""
        return self.shrinkage.on(self.model, self.rows.totals.weight)

    @cached_property
    def inequalities(self) -> Inequalities | None:
        """The constraints on the mean's parameters, which `origin` obeys."""
        return Inequalities.of(self.monotone, self.model.bases[0]) if self.monotone else None

    @cached_property
    def origin(self) -> Array:
        """The coefficients of the pooled rate, as nearly as the first predictor has them."""
        basis = self.model.bases[0]
        params = np.zeros(self.model.n_coef)
        if len(basis) and basis.slots[0] == 0:
            params[0] = self.rows.totals.log_rate
            return params
        for span in self.rows.layout.factors:  # Without an intercept, one may have all its levels.
            levels = np.arange(span.start, span.stop - 1)
            if self.rows.layout.indicators[span.start] and np.isin(levels, basis.slots).all():
                coef = np.zeros(self.rows.layout.n_slots)
                coef[span] = self.rows.totals.log_rate
                params[: len(basis)] = basis.reduce(coef)
                break
        return params

    def noise(self, point: Point) -> float:
        """Return how far rounding may have moved a point's value."""
        largest = min(max(-point.ranges[0].low, point.ranges[0].high), 30.0)
        return _ROUNDING * (abs(point.value) + (1 + largest) * self.rows.totals.rounding)

    def __call__(self, params: Array, second: bool = True) -> Point:
        """Evaluate, with the observed information if ``second``."""
        model = self.model
        value, ranges, gradient, grams = self.rows.sum(partial(_evaluate, model, params, second))
        information = model.matrix(self.rows.layout, grams) if second else None
        if self.shrinkage:
            value -= self.penalty.apply(model, params, gradient, information)
        if information is None:
            return Point(params, value, gradient, None, ranges)
        return Point(params, value, gradient, DenseInformation(information), ranges)

    def information(self, params: Array) -> DenseInformation:
        """Return the observed information."""
        information = self(params).information
        assert information is not None
        return information


def _evaluate(model: Model, params: Array, second: bool, block: Block) -> tuple[Any, ...]:
    design, etas = model.load(block, params)
    found = model.family.derivatives(block.counts, etas, model.free_theta, second)
    return (
        found.loglike,
        tuple(map(Span.of, etas[: model.n_linear])),
        model.products(design, block.counts, found.scores),
        model.grams(design, block.counts, found.curvatures) if second else None,
    )
