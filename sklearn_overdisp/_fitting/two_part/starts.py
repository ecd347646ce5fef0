"""Climb from many starts, for likelihoods with a zero part, which can have several peaks."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..._backends.rows import Block, Rows
from ..._families.poisson import Poisson
from ..._families.zero_modified import Hurdle
from ..._optimize.basis import Basis
from ..._optimize.convergence import Control
from ..._optimize.information import DenseInformation
from ..._optimize.model import Model
from ..._optimize.newton import maximise
from ..._optimize.objective import Objective
from ..._typing import Array

ROUGH = Control(1e-3, 60, reuse=False)
# The fewer the rows, the more steep peaks there are, and the less each start costs.
_FEW_ROWS = 500
# With more terms than this, a random direction has no chance of finding a real threshold.
_MOST_STEEP = 50


def second_moments(rows: Rows, basis: Basis) -> Array:
    """Return the weighted means of the products of a basis's columns."""
    model = Model(Poisson(), (basis,))

    def grams(block: Block) -> tuple[Any, ...]:
        ones = np.ones(len(block.offset))
        return model.grams(block.design.load(model.recipes), block.counts, {(0, 0): ones})

    return model.matrix(rows.layout, rows.sum(grams)) / rows.totals.weight


def starting_points(objective: Objective) -> Iterator[tuple[Array, float]]:
    """Yield the family's starts; then, if the zero part is fragile, some that are steep."""
    rows, model, family = objective.rows, objective.model, objective.model.family
    count, zero = model.bases[:2]
    mean_offset = rows.totals.log_exposure.value - np.log(rows.totals.weight)
    constant = np.eye(1, len(zero))[0] * (zero.slots[0] == 0) if len(zero) else np.empty(0)
    plain = Objective(rows, Model(Poisson(), (count,)), objective.shrinkage)
    pooled = from_events = plain.origin
    logit = -mean_offset * constant
    if not family.parts[0].events_only:
        pooled = maximise(plain, plain.origin, ROUGH).params
        hurdle = replace(plain, model=Model(Hurdle(Poisson()), (count, zero)))
        both = maximise(hurdle, hurdle.origin, replace(ROUGH, tol=0.1, max_iter=15)).params
        from_events = both[: len(count)]
        logit = logit - both[len(count) :]
    base = -mean_offset * constant * family.parts[1].exposed
    starts = [
        (
            np.append(
                from_events if start.from_events else pooled,
                (logit if start.follows_zeros else base) + start.logit * constant,
            ),
            start.theta,
        )
        for start in family.starts
    ]
    for k, (coef, theta) in enumerate(starts):
        if model.constant_theta or not any(np.array_equal(coef, old) for old, _ in starts[:k]):
            yield coef, theta
    if family.parts[1].fragile and 1 < len(zero) <= _MOST_STEEP:
        for steep in _steep_zero_parts(rows, zero, constant):
            yield np.append(pooled, steep), 1.0


def _steep_zero_parts(rows: Rows, basis: Basis, constant: Array) -> Iterator[Array]:
    """Yield zero parts that single out the rows at one edge of the data."""
    model = Model(Poisson(), (basis,))
    moments = DenseInformation(second_moments(rows, basis))
    zeros = rows.sum(
        lambda b: model.products(b.design.load(model.recipes), b.counts, [1.0 * (b.counts.y == 0)])
    )
    n_draws = 6 if rows.n_rows <= _FEW_ROWS and len(basis) > 2 else 2
    draws = np.random.default_rng(0).standard_normal((n_draws, len(basis)))
    for direction in map(moments.solve, [zeros, *(draws @ moments.factor.T)]):
        direction = direction - constant * (constant @ moments.matrix @ direction)
        variance = direction @ moments.matrix @ direction
        for sign in (1, -1) if variance > 0 else ():
            yield sign * 3 * direction / np.sqrt(variance) - 6 * constant
