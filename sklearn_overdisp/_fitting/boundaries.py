"""Find the terms of a two-part model that were on their way to infinity when its fit ended.

The data alone cannot show that beforehand, since a mixture may come to prefer certainty about a
row. So the fit runs until nothing is left to gain, and the rows that it is then certain of are
tested for separation.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from .._backends.rows import Block
from .._families.counts import zero_surprise
from .._families.two_part import Hurdle
from .._optimize.objective import Model, Objective
from .._typing import Array, Mask
from .rank import judge_rank
from .separation import find_cone

_CERTAIN = 1e-5


class Settled(NamedTuple):
    """What diverges in one part."""

    flat: Array
    limits: Array
    n_rows: int
    finite: Array
    """Columns of parameters that span the directions which the other rows determine."""
    params: Array
    """The part's parameters, at a place on their way that does not depend on the iterations."""


def _standing(model: Model, params: Array, k: int, block: Block) -> tuple[Mask, Array]:
    """Return the rows that bear on a part, and the side of each that the fit is certain of."""
    eta, logit = model.predictors(block.design.load(model.recipes), block.offset, params)
    y, theta = block.counts.y, model.theta_at(params)
    mu, high, low = np.exp(np.minimum(eta, 300)), expit(-logit) < _CERTAIN, expit(logit) < _CERTAIN
    if isinstance(model.family, Hurdle):
        if k:
            return y >= 0, 1.0 * (high & (y > 0)) - (low & (y == 0))
        return y > 0, -1.0 * ((y == 1) & (mu * (1 + 1 / theta) < _CERTAIN))
    vanished = (y == 0) & (mu < _CERTAIN)
    if k:
        unneeded = (y > 0) | (expit(logit + zero_surprise(mu, theta)) < _CERTAIN)
        return ~vanished, 1.0 * (high & (y == 0)) - (low & unneeded & ~vanished)
    return ~(high & (y == 0)), -1.0 * (vanished & ~high)


def settle(objective: Objective, params: Array, k: int) -> Settled | None:
    """Return what diverges in one part, or None if nothing does."""
    rows, model, basis = objective.rows, objective.model, objective.model.bases[k]
    standing = partial(_standing, model, params, k)

    def in_doubt(block: Block) -> Array:
        bears, side = standing(block)
        return (bears & (side == 0)).astype(float)

    rank = judge_rank(rows, basis.slots, in_doubt)
    if not len(rank.dropped):
        return None
    cone = find_cone(rows, rank.null, lambda block: standing(block)[1])

    def informative(block: Block) -> Array:
        return 1.0 * (standing(block)[0] & (True if cone is None else cone.others(block)))

    rank = judge_rank(rows, basis.slots, informative)
    if not len(rank.dropped):
        return None
    limits = np.zeros(rows.layout.n_slots) if cone is None else cone.limits(rows)
    n_rows = rows.sum(lambda block: int((informative(block) == 0).sum()))
    if isinstance(objective.model.family, Hurdle) and not k:
        n_rows -= rows.sum(lambda block: int((block.counts.y == 0).sum()))
    finite = basis.reduce(rank.basis.expand(np.eye(len(rank.basis))))
    coef = basis.expand(params[objective.model.spans[k]])
    coef = coef - rank.null @ coef[rank.dropped]

    def count_size(block: Block) -> Array:
        """Return how much surer an excess zero has to be for its mean to vanish all the same."""
        eta = model.predictors(block.design.load(model.recipes), block.offset, params)[0]
        return np.maximum(eta, 0.0) * (standing(block)[1] > 0)

    if cone is not None:
        exposed = model.family.exposed[k]
        coef = cone.push(rows, coef, exposed, None if exposed else count_size)
    return Settled(rank.null, limits, n_rows, finite, basis.reduce(coef))
