"""Fit a model with absorbed effects.

Its objective has the effects in its offset, and the dense columns replaced by what the effects
leave of them. Smooths join once the other terms are fitted, and the effects are then one more block
of Laplace's approximation.
"""

import math
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from ..._backends.rows import Block, MemoryRows, Rows, Span, cut
from ..._backends.threads import together
from ..._effects.absorbed import TOLERANCE, FixedEffects
from ..._effects.effects import NO_EFFECTS
from ..._effects.eliminated import Eliminated
from ..._effects.priors import FlatPrior
from ..._families.special import TINY
from ..._optimize.absorbed import AbsorbedInformation
from ..._optimize.basis import Basis
from ..._optimize.convergence import Control, Status
from ..._optimize.information import DenseInformation
from ..._optimize.model import Model
from ..._optimize.objective import Objective
from ..._typing import Array, Indices, Mask
from ..estimates import Estimates
from ..marginal.describe import Integrated, describe_climb
from ..marginal.first import first_log_theta
from ..marginal.fit import find_variances
from ..marginal.laplace import Laplace
from ..result import Fit
from ..row_terms import working_weights
from ..specification import EffectTerms, Specification
from ..sums import final_sums
from ..support.separation import FAR
from ..support.support import PartSupport, Support
from .climb import Climb
from .within import Within, level_sums


class _Unpenalised(NamedTuple):
    """The fit of the effects and of the terms that have no penalty."""

    all_rows: Within
    """The columns before any rows were found to be separated."""
    block: Block
    """The rows that are not separated."""
    climb: Climb
    status: Status
    separations: list[tuple[Mask, Array]]
    """Each set of separated rows, with a vector along which their means fall."""


def _still_fall(within: Within, block: Block, terms: EffectTerms, direction: Array) -> Mask:
    """Mark the rows that a direction lowers, once it is rid of all that moves rows which must stay.

    A row with a far value may fall a million times as fast as the others move, and yet not alone.
    """
    change = within.times(direction)
    staying = np.flatnonzero((block.counts.y > 0) | (change >= 0))
    rest = Within(block.design.take(staying), terms, within.slots)
    return np.asarray(within.times(rest.null_part(direction)) < change / 2)


def _climb(
    whole: Block, objective: Objective, terms: EffectTerms, slots: Indices, control: Control
) -> _Unpenalised:
    """Climb, and start again without any rows whose mean tends to 0."""
    block, kept = whole, np.ones(len(whole.offset), bool)
    first = within = Within(whole.design, terms, slots)
    falls: list[tuple[Mask, Array]] = []
    climb = None
    while True:
        with np.errstate(all="ignore"):
            climb = climb or Climb(within, block, objective, control)
            status = climb.run()
        if climb.separated is None:
            falls = [(rows, within.null_part(direction)) for rows, direction in falls]
            return _Unpenalised(first, block, climb, status, falls)
        direction = within.restated(climb.step)
        if (mistaken := climb.separated & ~_still_fall(within, block, terms, direction)).any():
            climb.cleared |= mistaken
            continue
        separated = np.zeros(len(kept), bool)
        separated[kept] = climb.separated
        falls.append((separated, direction))
        kept = kept & ~separated
        block = whole.take(np.flatnonzero(kept))
        within, climb = Within(block.design, terms, slots), None


def _objective(specification: Specification, found: _Unpenalised) -> tuple[Objective, Array]:
    """Return the objective with theta held, and its parameters."""
    climb, within = found.climb, found.climb.within
    layout = within.design.layout
    coef, effects = np.split(climb.point.vector, [layout.n_slots])
    offset = found.block.offset + within.dummies.matrix @ effects
    whole = replace(found.block, design=within.design, offset=offset)
    rows = MemoryRows(layout, [whole.take(span) for span in cut(within.design)])  # type: ignore[arg-type]
    slots = np.append(within.slots[within.free], specification.effects.penalised())
    bases = (Basis.plain(slots, layout.n_slots),)
    theta = specification.theta or math.exp(climb.log_theta)
    return Objective(rows, Model.holding(specification.family, bases, theta)), coef[slots]


def _without_smooths(specification: Specification, found: _Unpenalised) -> tuple[Fit, Array]:
    """Describe a fit that has no smooths, and return its vector too."""
    objective, params = _objective(specification, found)
    climb, basis = found.climb, objective.model.bases[0]
    sums = final_sums(objective, params, False)._replace(theta_information=climb.theta_information)
    fit = Fit(
        specification,
        (Estimates.of(basis, params, specification.terms[0], None),),
        objective,
        specification.theta or math.exp(climb.log_theta),
        sums,
        DenseInformation(sums.information),
        None,
        [],
        climb.n_iter,
        found.status,
        [np.zeros(len(basis.recipes))],
    )
    return fit, climb.point.vector


def _with_smooths(
    specification: Specification, found: _Unpenalised, control: Control
) -> tuple[Fit, Array]:
    """Fit the smooths, with the effects as further inner values. Return the vector too."""
    held, params = _objective(specification, found)
    objective = replace(held, model=specification.model(held.model.bases))
    if specification.estimates_theta:
        params = np.append(params, first_log_theta(objective, math.exp(found.climb.log_theta)))
    dummies = found.climb.within.dummies
    codes = [each.astype(np.intp) for each in dummies.codes]
    flat = FlatPrior(codes, [dummies.redundant[span] for span in dummies.spans])
    laplace = Laplace(objective, specification.effects, control.repeated, flat)
    climb = find_variances(laplace, params, control)
    support = Support(objective.rows, [PartSupport(objective.model.bases[0])])
    fit = describe_climb(specification, objective.rows, support, climb, [Integrated(climb)])
    effects = found.climb.point.vector[-dummies.size :].copy()
    for own, span in zip(dummies.spans, laplace.pattern.spans, strict=True):
        effects[own] += climb.point.mode.inner[span]
    return fit, np.append(fit.parts[0].coef, effects)


def _sink_separated_rows(found: _Unpenalised, offset: Array, vector: Array) -> Array:
    """Go along each separating direction until its rows have means of 1e-12 at most.

    A later direction may raise the rows of an earlier one, so the earliest comes last.
    """
    for rows, direction in reversed(found.separations):
        height = (found.all_rows.times(vector) + np.maximum(offset, 0.0))[rows]
        slope = np.maximum(-found.all_rows.times(direction)[rows], TINY)
        vector = vector + (np.maximum(height + FAR, 0.0) / slope).max() * direction
    return vector


def _probe(within: Within) -> Array:
    """Return a random direction that no row moves with. New rows are determined if they do not."""
    lengths = np.sqrt(within.lengths / within.design.n_rows)
    scales = np.append(np.zeros(within.design.layout.n_slots), np.ones(within.dummies.size))
    scales[within.slots] = 1 / np.where(lengths > 1e-12, lengths, 1.0)
    return within.null_part(scales * np.random.default_rng(0).uniform(1, 2, len(scales)))


def _with_empty_levels(
    links: list[list[Indices]], codes: list[Indices], is_empty: list[Mask]
) -> list[list[Indices]]:
    """Put each level with no events into the set of one that has some, and shares a row with it."""
    links = [[labels.copy() for labels in each] for each in links]
    for j, k in combinations(range(len(codes)), 2) if any(map(np.any, is_empty)) else ():
        ends = np.array([codes[k], len(is_empty[k]) + codes[j]])
        marks = np.array([is_empty[k][codes[k]], is_empty[j][codes[j]]])
        for side in (0, 1):
            rows = marks[side] & ~marks[1 - side]
            links[k][j][ends[side, rows]] = links[k][j][ends[1 - side, rows]]
    return links


def _fixed_effects(
    whole: Block, within: Within, vector: Array, is_empty: list[Mask]
) -> tuple[Array, FixedEffects]:
    """Return the coefficients, whose constant has the effects' means, and the effects."""
    design, spans = whole.design, within.dummies.spans
    coef, every_effect = np.split(vector, [design.layout.n_slots])
    codes = [each.codes for each in design.groups]
    effects = [every_effect[span] for span in spans]
    added = sum(own.take(at) for own, at in zip(effects, codes, strict=True))
    # A level with no events sinks until its means are 1e-12 at most.
    depth = FAR + max((design.dot(coef) + added + np.maximum(whole.offset, 0.0)).max(), 0.0)
    exposure = whole.counts.weigh(np.exp(whole.offset - whole.offset.max()))
    centred, shares = [], []
    for own, empty, at in zip(effects, is_empty, codes, strict=True):
        coef[0] += (mean := own[~empty].mean())
        own = own - mean - depth * empty
        shares.append(np.bincount(at, exposure, len(own)) / exposure.sum())
        centred.append(np.append(own, logsumexp(own, b=shares[-1])))
    slopes, probe = np.split(_probe(within), [len(coef)])
    probes = [probe[span] for span in spans]
    dummies = within.dummies
    links = _with_empty_levels(dummies.links, codes, is_empty)
    return coef, FixedEffects(centred, is_empty, slopes, probes, shares, links, dummies.rank)


def _estimates(part: Estimates, found: _Unpenalised, coef: Array) -> Estimates:
    """Add to the estimates the terms that were dropped, and those that diverge."""
    first, within = found.all_rows, found.climb.within
    aliased = first.slots[~first.free]
    part = replace(part, coef=coef, aliased=aliased, alias_directions=first.null_slopes())
    if not found.separations:
        return part
    open_slopes = within.null_slopes()[:, first.free[~within.free]]
    # The steps give one way out of many, so only a single one shows the signs of the limits.
    signs = np.sign(coef) * open_slopes.any(axis=1) * (open_slopes.shape[1] == 1)
    limits = np.where(signs == 0, 0.0, np.copysign(np.inf, signs))
    return part.diverging(
        open_slopes, limits, sum(int(rows.sum()) for rows, _ in found.separations)
    )


def _eliminate(fit: Fit, within: Within) -> Eliminated:
    """Eliminate under the final weights. The effects' own values are not needed for that."""
    rows, model = fit.objective.rows, fit.objective.model
    assert isinstance(rows, MemoryRows)
    weight = np.concatenate(rows.each(partial(working_weights, model, fit.params)))
    information = AbsorbedInformation(within.dummies, weight, TOLERANCE)
    mixed = level_sums(within.design, within.dummies, weight, model.bases[0].slots)
    return Eliminated.given(NO_EFFECTS, information, mixed)


def _with_errors(
    effects: FixedEffects, fit: Fit, within: Within, eliminated: Eliminated
) -> FixedEffects:
    """Add to the effects what the errors of predictions need."""
    # The fit's dense columns are what the levels' means leave of them, but new rows' are whole.
    means = np.zeros((within.dummies.size, within.design.layout.n_slots))
    means[:, within.slots] = within.means * within.is_replaced
    sensitivity = eliminated.sensitivity + means[:, fit.objective.model.bases[0].slots]
    return replace(
        effects,
        sensitivities=[sensitivity[span] for span in within.dummies.spans],
        precisions=[eliminated.information.diagonal[span] for span in within.dummies.spans],
    )


def fit_absorbed(specification: Specification, rows: Rows, control: Control) -> Fit:
    """Fit the model. Levels with no events, and other separated rows, are set aside."""
    assert isinstance(rows, MemoryRows)
    terms, sizes = specification.effects, specification.effects.n_levels
    slots = rows.layout.by_precedence(specification.terms[0])
    slots = slots[~np.isin(slots, terms.penalised())]
    whole = rows.whole()
    codes = [each.codes for each in whole.design.groups]
    is_empty = [np.bincount(at, whole.counts.y, n) == 0 for at, n in zip(codes, sizes, strict=True)]
    is_out = np.any([empty.take(at) for empty, at in zip(is_empty, codes, strict=True)], axis=0)
    block = whole.take(np.flatnonzero(~is_out)) if is_out.any() else whole

    wanted = Objective(rows, specification.model([Basis.plain(slots, rows.layout.n_slots)]))
    found = _climb(block, wanted, terms, slots, control)
    within = found.climb.within
    if terms.curves:
        fit, vector = _with_smooths(specification, found, control)
    else:
        fit, vector = _without_smooths(specification, found)
    sums = fit.sums._replace(
        log_rates=Span.of(within.times(vector, within.design)),
        event_moments=whole.design.numeric_tdot(whole.counts.weighted),
    )
    vector = _sink_separated_rows(found, block.offset, within.restated(vector))
    eliminated, split = together(
        partial(_eliminate, fit, within),
        partial(_fixed_effects, whole, within, vector, is_empty),
    )
    coef, effects = split
    effects = _with_errors(effects, fit, within, eliminated)
    fit = replace(fit, parts=(_estimates(fit.parts[0], found, coef),), sums=sums)
    return fit.with_effects(replace(eliminated, effects=effects))
