"""Before a fit, set aside the terms that others determine and the rows that are separated."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..._backends.rows import Block, Rows, Span
from ..._families.family import Part
from ..._optimize.basis import Basis
from ..._typing import Array, Indices
from ..estimates import Estimates
from ..specification import Specification
from .rank import Rank, centred_basis, has_events, judge_rank, levels_first
from .separation import ILL_CONDITIONED, Cone, Sides, find_cone


class PartSupport(NamedTuple):
    """The terms of one linear predictor that have finite estimates, and an account of the rest."""

    basis: Basis
    aliased: Rank | None = None
    cone: Cone | None = None
    cone_rows: Rows | None = None
    """The rows among which the cone was found."""
    separating_directions: Array | None = None
    """Columns of coefficients that change only separated rows."""


class Support(NamedTuple):
    """The rows and terms that have finite estimates."""

    rows: Rows
    parts: list[PartSupport]
    sample: Rows | None = None
    """A subsample, if it has finite estimates too."""


def _sound_bases(rows: Rows | None, terms: Sequence[Indices]) -> list[Basis] | None:
    """Return a basis for each predictor, if the rows with events determine every term."""
    if rows is None or not rows.totals.events:
        return None
    ranks = _each(lambda slots: judge_rank(rows, slots, has_events), terms)
    return None if any(len(rank.dropped) for rank in ranks) else [rank.basis for rank in ranks]


def _each(judge: Callable[[Indices], Rank], terms: Sequence[Indices]) -> list[Rank]:
    """Judge each predictor's terms, but only once where they are the first one's again."""
    ranks = [judge(terms[0])]
    for slots in terms[1:]:
        ranks.append(ranks[0] if np.array_equal(slots, terms[0]) else judge(slots))
    return ranks


def _penalised(specification: Specification, rows: Rows, terms: Sequence[Indices]) -> Support:
    """Keep every row and term, since the penalty makes the estimates finite and unique."""
    sample = rows.sample if rows.sample is not None and rows.sample.totals.events else None
    some = sample or rows
    parts = []
    ridge = specification.penalty.alpha * some.totals.n_rows * (np.arange(rows.layout.n_slots) > 0)
    for part, slots in zip(specification.family.parts, terms, strict=False):
        if part.name == "theta":
            rank = judge_rank(rows, slots)
            parts.append(PartSupport(rank.basis, rank))
        elif specification.penalty.lasso:
            parts.append(PartSupport(centred_basis(some, slots)))
        else:
            parts.append(PartSupport(judge_rank(some, slots, ridge=ridge).basis))
    return Support(rows, parts, sample)


def _zeros_go(way: int, block: Block) -> Array:
    return way * (block.counts.y == 0).astype(np.float64)


def _singles_out_levels(cone: Cone, rows: Rows) -> bool:
    """Tell whether a cone moves all its rows about equally, as it does the rows of some levels.

    In a zero part, any other separation is left to the search, which judges the evidence for it.
    """
    direction = cone.direction
    moves = rows.sum(lambda b: Span.of(np.abs(b.design.load().dot(direction)[cone.separated(b)])))
    return bool(moves.high < 10 * moves.low)


def find_support(specification: Specification, rows: Rows) -> Support:
    """Find the support of each linear predictor."""
    terms = specification.terms[: specification.n_linear]
    if specification.penalty:
        return _penalised(specification, rows, terms)
    # If the rows with events determine every term there is nothing to find, and a few of those
    # rows are proof enough.
    if (bases := _sound_bases(rows.sample, terms)) is not None:
        return Support(rows, [PartSupport(basis) for basis in bases], rows.sample)
    among_events = _each(lambda slots: judge_rank(rows, slots, has_events), terms)
    if not any(len(rank.dropped) for rank in among_events):
        return Support(rows, [PartSupport(rank.basis) for rank in among_events])
    ordered = [levels_first(rows, rows.layout.by_precedence(slots)) for slots in terms]
    if not all(map(np.array_equal, terms, ordered)):
        terms = tuple(ordered)
        among_events = _each(lambda slots: judge_rank(rows, slots, has_events), terms)
    kept = rows
    parts = list[PartSupport]()
    for part, slots, events in zip(specification.family.parts, terms, among_events, strict=False):
        whole = events if part.events_only or not len(events.dropped) else judge_rank(rows, slots)
        cone = None
        if part.zeros_go and len(events.dropped) > len(whole.dropped):
            if len(whole.dropped):
                events = judge_rank(rows, whole.basis.slots, has_events)
            cone = find_cone(
                kept, events.null, partial(_zeros_go, part.zeros_go), specification.monotone
            )
            if parts and cone is not None and not _singles_out_levels(cone, kept):
                cone = None
        parts.append(PartSupport(whole.basis, whole, cone, kept))
        kept = kept if cone is None else kept.where(cone.others)
    if kept is not rows:
        pairs = zip(parts, specification.family.parts, strict=False)
        ranks = [
            judge_rank(kept, p.basis.slots, has_events if role.events_only else None)
            for p, role in pairs
        ]
        parts = [
            p._replace(basis=r.basis, separating_directions=r.null)
            for p, r in zip(parts, ranks, strict=True)
        ]
    sound = _sound_bases(kept.sample, [part.basis.slots for part in parts])
    return Support(kept, parts, kept.sample if sound else None)


def with_separation(
    estimates: Estimates, support: PartSupport, part: Part, n_separated: int, beyond: Sides | None
) -> Estimates:
    """Add to a part's estimates what the separated rows do to them. See `Cone.stand_in`."""
    cone = support.cone
    rows = support.cone_rows
    separating_directions = support.separating_directions
    if separating_directions is None or not separating_directions.size:
        return estimates
    if cone is None or rows is None:  # Only rows that another part separates bear on these terms.
        return estimates.diverging(
            separating_directions, np.zeros(len(separating_directions)), n_separated
        )
    coef = cone.stand_in(rows, estimates.coef, part, beyond)

    def count_misplaced(block: Block) -> int:
        """Count separated rows that are short of their limit, and other rows that moved."""
        design = block.design.load()
        after = design.dot(coef)
        still = np.abs(after - design.dot(estimates.coef)) < 1e-4
        arrived = part.zeros_go * (after + block.offset_of(part)) > 20
        return int((~np.where(cone.separated(block), arrived, still)).sum())

    if rows.sum(count_misplaced):
        raise ValueError(ILL_CONDITIONED)
    return replace(estimates, coef=coef).diverging(
        separating_directions, cone.limits(rows), n_separated
    )
