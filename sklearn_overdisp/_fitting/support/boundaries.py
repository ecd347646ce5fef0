"""Find the terms that were on their way to infinity when a fit ended.

The data alone cannot always show that beforehand: a mixture may come to prefer certainty about a
row, such as that it is no excess zero. So the fit runs until nothing is left to gain. If the rows
that it is still unsure of do not determine every term, the others are tested for separation.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._backends.rows import Block, Rows, Span
from ..._families.family import Part
from ..._optimize.basis import Basis
from ..._optimize.model import Model
from ..._optimize.objective import Objective
from ..._typing import Array, Indices
from .rank import judge_rank
from .separation import FAR, find_cone


class Divergence(NamedTuple):
    """What diverges in one linear predictor."""

    separating_directions: Array
    """Columns of coefficients that change only the rows that the fit is certain of."""
    limits: Array
    """As in `Estimates`."""
    n_rows: int
    """The number of those rows."""
    side: int
    """The way that they all go, or 0 if they go both ways."""
    finite: Array
    """Columns of parameters that span the directions which the other rows determine."""
    params: Array
    """Finite stand-ins for the parameters, which do not depend on when the iterations stopped."""


def _certainty(model: Model, params: Array, k: int, block: Block) -> Any:
    return model.family.certainty(block.counts.y, model.load(block, params)[1], k)


def count_part_size(model: Model, params: Array, block: Block) -> Array:
    """Return how much further a logit has to go for the mean of a certain zero to vanish."""
    return np.asarray(np.maximum(model.load(block, params)[1][0], 0.0))


def find_divergence(
    objective: Objective, params: Array, k: int, smoothed: Any = ()
) -> Divergence | None:
    """Return what diverges in the k-th linear predictor, or None if nothing does.

    The ``smoothed`` slots have a prior, so they cannot diverge by themselves.
    """
    rows = objective.rows
    model = objective.model
    basis = objective.model.bases[k]
    part = model.family.parts[k]
    certainty = partial(_certainty, model, params, k)

    def tally(block: Block) -> tuple[int, int, Span] | None:
        if (found := certainty(block)) is None:
            return None
        bears, side = found
        relevant = block.counts.y > 0 if part.events_only else True
        return int((~bears & relevant).sum()), int(np.count_nonzero(side)), Span.of(side[bears])

    n_irrelevant, n_certain, sides = rows.sum(tally) or (0, 0, Span())
    if not n_irrelevant + n_certain:
        return None
    # A penalty keeps the slopes finite.
    penalised = k in objective.penalty.quadratics or objective.penalty.l1_weights is not None
    slots = basis.slots[basis.slots == 0] if penalised and part.name != "theta" else basis.slots
    if sides.low == sides.high != 0 and 0 in slots:
        return _everywhere(rows, basis, part, int(sides.low), n_irrelevant + n_certain, slots)

    def in_doubt(block: Block) -> Array:
        bears, side = certainty(block)
        return np.asarray(1.0 * (bears & (side == 0)))

    if len(smoothed) and not len(judge_rank(rows, np.setdiff1d(slots, smoothed), in_doubt).dropped):
        return None
    if len(slots) < len(basis) or not len((rank := judge_rank(rows, slots, in_doubt)).dropped):
        return None
    cone = find_cone(rows, rank.null, lambda block: certainty(block)[1])

    def informative(block: Block) -> Array:
        return np.asarray(1.0 * (certainty(block)[0] & (cone is None or cone.others(block))))

    rank = judge_rank(rows, slots, informative)
    if not len(rank.dropped):
        return None
    coef = basis.expand(params[model.spans[k]])
    limits: Array
    coef, limits, moved = coef - rank.null @ coef[rank.dropped], np.zeros(len(coef)), Span()
    if cone is not None:

        def beyond(block: Block) -> Array:
            return count_part_size(model, params, block) * (cone.sides(block) == part.zeros_go)

        coef = cone.stand_in(rows, coef, part, beyond if k and part.zeros_go else None)
        limits = cone.limits(rows)
        moved = rows.sum(lambda b: Span.of(cone.sides(b)[cone.separated(b)]))
        n_irrelevant += rows.sum(lambda block: int(cone.separated(block).sum()))
    finite = basis.reduce(rank.basis.expand(np.eye(len(rank.basis))))
    side = int(moved.low) if moved.low == moved.high else 0
    return Divergence(rank.null, limits, n_irrelevant, side, finite, basis.reduce(coef))


def _everywhere(
    rows: Rows, basis: Basis, part: Part, side: int, n_rows: int, open_slots: Indices
) -> Divergence:
    """Describe a predictor that goes one way in every row. Its intercept alone can do that."""
    offsets, n_slots = rows.totals.offsets, rows.layout.n_slots
    against = max(-side * offsets.low, -side * offsets.high, 0.0) * part.exposed
    coef = np.zeros(n_slots)
    limits = np.zeros(n_slots)
    separating_directions = np.zeros((n_slots, len(open_slots)))
    coef[0], limits[0] = side * (2 * FAR + against), side * np.inf
    separating_directions[open_slots, np.arange(len(open_slots))] = 1.0
    return Divergence(
        separating_directions, limits, n_rows, side, np.empty((len(basis), 0)), basis.reduce(coef)
    )
