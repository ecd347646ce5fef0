"""Fit a model with absorbed fixed effects.

At the estimates, the columns are replaced by what the effects leave of them, and the effects join
the offset. An ordinary fit of those *within* rows has the same slopes, information and scores.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ..._backends.design import Design, Layout
from ..._backends.rows import Block, MemoryRows, Rows, Span, cut, gather
from ..._effects.absorbed import FixedEffects
from ..._families.poisson import Poisson
from ..._families.special import TINY
from ..._optimize.absorbed import AbsorbedInformation, Dummies
from ..._optimize.basis import Basis
from ..._optimize.cholesky import ordered_cholesky, regress_on_earlier
from ..._optimize.convergence import Control, Status
from ..._optimize.information import DenseInformation
from ..._optimize.model import Model
from ..._optimize.objective import Objective
from ..._typing import Array, Indices, Mask
from ..estimates import Estimates
from ..result import Absorbed, Fit
from ..specification import Specification
from ..sums import final_sums
from ..support.separation import FAR
from .climb import Climb

_TOLERANCE = 1e-9
# A column is determined if this share of its squared length is left: of its length within the
# levels, where other columns take part, and of its length about its mean.
_LEFT_WITHIN = 1e-11
_LEFT_IN_ALL = 1e-14
# Poisson steps give the negative binomial its start, once no log mean moves by more than this.
_NEAR = 1.0


class _Panel(NamedTuple):
    """Rows with dense, centred columns. A vector lists the slopes, and then the effects."""

    X: Array
    dummies: Dummies
    block: Block

    def take(self, kept: Mask) -> "_Panel":
        rows = np.flatnonzero(kept)
        block = self.block.take(rows)
        sizes = [span.stop - span.start for span in self.dummies.spans]
        dummies = Dummies([each.codes for each in block.design.groups], sizes)
        return _Panel(self.X.take(rows, axis=0), dummies, block)

    def times(self, vector: Array) -> Array:
        slopes, effects = np.split(vector, [self.X.shape[1]])
        return np.asarray(self.X @ slopes + self.dummies.matrix @ effects)


class _Within:
    """What the effects leave of the columns, and the columns that this determines."""

    def __init__(self, panel: _Panel) -> None:
        self.panel = panel
        self.information = AbsorbedInformation(panel.dummies, np.ones(len(panel.X)), _TOLERANCE)
        self.means, left = self.information.take_out(panel.X)
        gram = left.T @ left
        lengths = np.einsum("ij,ij->j", panel.X, panel.X)
        floor = np.maximum(_LEFT_WITHIN * gram.diagonal(), _LEFT_IN_ALL * lengths)
        self.factor = ordered_cholesky(gram, floor)[0]
        self.free: Mask = self.factor.diagonal() > 0
        self.X = left if self.free.all() else left[:, self.free]
        self._lengths = np.sqrt(lengths)

    def vector(self, coef: Array, effects: Array) -> Array:
        """Restate slopes of the free within columns, and effects, for the panel's columns."""
        slopes = np.zeros(len(self.free))
        slopes[self.free] = coef
        return np.concatenate([slopes, effects - self.means @ slopes])

    def null_slopes(self) -> Array:
        """Return a column for each determined term: slopes that the effects can make up for."""
        dropped = np.flatnonzero(~self.free)
        null = -regress_on_earlier(self.factor, dropped)
        null[np.abs(null) * self._lengths[:, None] <= 1e-7 * self._lengths[dropped]] = 0.0
        null[dropped, np.arange(len(dropped))] = 1.0
        return null

    def null_part(self, vector: Array) -> Array:
        """Take from a vector whatever changes any of these rows."""
        values = self.panel.times(vector)
        coef = DenseInformation(self.X.T @ self.X).solve(values @ self.X)
        return vector - self.vector(coef, self.information.regress(values[:, None])[:, 0])


def _by_level(rows: MemoryRows, sizes: tuple[int, ...], values: Array) -> list[Any]:
    """Sum some values within each level of each factor."""
    return [np.bincount(rows.groups(k).codes, values, size) for k, size in enumerate(sizes)]


def _panel(rows: MemoryRows, slots: Indices, is_empty: list[Mask]) -> tuple[_Panel, Array, Mask]:
    """Gather the rows outside the empty levels. Return their columns' means, and a mask of them."""
    picks, masks = [], []
    for block in rows.blocks:
        groups = block.design.groups
        masks.append(~np.any([e.take(g.codes) for e, g in zip(is_empty, groups, strict=True)], 0))
        no_columns = np.empty((block.design.n_rows, 0))
        groups = tuple(each._replace(covariates=no_columns) for each in groups)
        design = Design(Layout(0), len(no_columns), no_columns, groups=groups)
        picks.append((replace(block, design=design), np.flatnonzero(masks[-1])))
    joined = gather(picks)
    X, start = np.empty((joined.design.n_rows, len(slots))), 0
    for block, (_, at) in zip(rows.blocks, picks, strict=True):
        own = block.design.load().columns(slots)[at]
        X[start : start + len(at)] = own.toarray() if sparse.issparse(own) else own
        start += len(at)
    centres = np.ones(len(X)) @ X / len(X)
    X -= centres
    dummies = Dummies([each.codes for each in joined.design.groups], list(map(len, is_empty)))
    return _Panel(X, dummies, joined), centres, np.concatenate(masks)


def _climb(
    within: _Within, specification: Specification, control: Control, rank: int
) -> tuple[Climb, Status]:
    family, block = specification.family.count, within.panel.block
    climb = Climb(within.X, within.panel.dummies, block.counts, block.offset)
    enough = max(control.tol, 1e-14) ** 0.5
    status = climb.run(Poisson(), control, _NEAR if family.has_theta else enough)
    if family.has_theta and status is not Status.STOPPED:
        n_coef = rank + within.X.shape[1]
        climb.log_theta = math.log(specification.theta or 2.0)
        status = climb.run(family, control, enough, n_coef * specification.estimates_theta)
    return climb, status


def _within_rows(
    climb: Climb, block: Block, information: AbsorbedInformation, slots: Indices, n_slots: int
) -> MemoryRows:
    """Return the rows whose columns are orthogonal to the effects under the final weights."""
    columns = information.take_out(climb.X)[1]
    offset = climb.eta - columns @ climb.coef
    layout = Layout(n_slots - 1)
    if slots.tolist() != list(range(1, n_slots)):  # The slots keep their numbers.
        columns, own = np.zeros((len(offset), n_slots - 1)), columns
        columns[:, slots - 1] = own
    design = Design(layout, len(offset), columns, groups=block.design.groups)
    whole = replace(block, design=design, offset=offset)
    return MemoryRows(layout, [whole.take(span) for span in cut(design)])  # type: ignore[arg-type]


def _to_their_limits(whole: _Panel, vector: Array, falls: list[tuple[Mask, Array]]) -> Array:
    """Go along each separating direction until its rows have means of 1e-12 at most.

    A later direction may raise the rows of an earlier one, so the earliest comes last.
    """
    for rows, direction in reversed(falls):
        height = (whole.times(vector) + np.maximum(whole.block.offset, 0.0))[rows]
        slope = np.maximum(-whole.times(direction)[rows], TINY)
        vector = vector + (np.maximum(height + FAR, 0.0) / slope).max() * direction
    return vector


def _sink_empty_levels(
    rows: MemoryRows, coef: Array, effects: list[Array], is_empty: list[Mask]
) -> None:
    """Lower the effects of the levels with no events until their means are 1e-12 at most."""

    def heights(block: Block) -> Span:
        design = block.design.load()
        added = sum(own.take(each.codes) for own, each in zip(effects, design.groups, strict=True))
        return Span.of(design.dot(coef) + added + np.maximum(block.offset, 0.0))

    depth = FAR + max(rows.sum(heights).high, 0.0)
    for own, empty in zip(effects, is_empty, strict=True):
        own[empty] -= depth


def _probe(within: _Within) -> Array:
    """Return a random direction that no row moves with. New rows are determined if they do not."""
    panel = within.panel
    lengths = np.sqrt(np.einsum("ij,ij->j", panel.X, panel.X) / len(panel.X))
    scales = np.append(
        1 / np.where(lengths > 1e-12, lengths, 1.0), np.ones(panel.dummies.n_effects)
    )
    return within.null_part(scales * np.random.default_rng(0).uniform(1, 2, len(scales)))


def _by_slot(values: Array, slots: Indices, n_slots: int) -> Array:
    result = np.zeros((n_slots, *values.shape[1:]))
    result[slots] = values
    return result


def fit_absorbed(specification: Specification, rows: Rows, control: Control) -> Fit:
    """Fit the model. Rows whose mean tends to 0 are set aside as they are found."""
    assert isinstance(rows, MemoryRows)
    slots = rows.layout.by_precedence(specification.terms[0])
    n_slots = rows.layout.n_slots
    sizes = specification.latent.n_levels
    is_empty = [
        own == 0
        for own in _by_level(rows, sizes, np.concatenate([b.counts.y for b in rows.blocks]))
    ]
    whole, centres, is_kept = _panel(rows, slots, is_empty)
    kept = np.ones(len(whole.X), bool)
    first = within = _Within(whole)
    falls: list[tuple[Mask, Array]] = []
    while True:
        rank = within.panel.dummies.rank()
        with np.errstate(all="ignore"):
            climb, status = _climb(within, specification, control, rank)
        if climb.separated is None:
            break
        separated = np.zeros(len(kept), bool)
        separated[kept] = climb.separated
        falls.append((separated, within.vector(*climb.step)))
        kept = kept & ~separated
        within = _Within(whole.take(kept))
    falls = [(own, within.null_part(direction)) for own, direction in falls]
    vector = _to_their_limits(whole, within.vector(climb.coef, climb.effects), falls)
    probe = _probe(within)
    slopes = vector[: len(slots)]
    coef, probe_slopes = (_by_slot(each[: len(slots)], slots, n_slots) for each in (vector, probe))
    for each in (coef, probe_slopes):
        each[0] = -centres @ each[slots]
    effects, probe_effects = (
        [each[len(slots) :][span] for span in whole.dummies.spans] for each in (vector, probe)
    )
    _sink_empty_levels(rows, coef, effects, is_empty)
    largest = rows.totals.offsets.high
    exposure = np.concatenate([b.counts.weigh(np.exp(b.offset - largest)) for b in rows.blocks])
    found, level = FixedEffects.of(
        probe_slopes, effects, is_empty, probe_effects, _by_level(rows, sizes, exposure)
    )
    coef[0] += level
    is_kept[is_kept] = kept

    theta = specification.theta or math.exp(climb.log_theta)
    basis = Basis.plain(slots[within.free], n_slots)
    model = Model.holding(specification.family, (basis,), theta)
    block = within.panel.block
    weight = block.counts.weigh(1 / (np.exp(-climb.eta) + 1 / theta))
    information = AbsorbedInformation(climb.dummies, weight, _TOLERANCE)
    objective = Objective(_within_rows(climb, block, information, basis.slots, n_slots), model)
    sums = final_sums(objective, climb.coef, False)._replace(
        theta_information=climb.theta_information * math.isfinite(theta),
        log_rates=Span.of(climb.eta - block.offset),
        event_moments=rows.sum(lambda b: b.design.numeric_tdot(b.counts.weighted)),
    )
    estimates = replace(
        Estimates.of(basis, climb.coef, specification.terms[0], None),
        coef=coef,
        aliased=slots[~first.free],
        alias_directions=_by_slot(first.null_slopes(), slots, n_slots),
    )
    if falls:
        open_slopes = within.null_slopes()[:, first.free[~within.free]]
        # The steps give one way out of many, so only a single one shows the signs of the limits.
        signs = np.sign(slopes) * open_slopes.any(axis=1) * (open_slopes.shape[1] == 1)
        limits = np.where(signs == 0, 0.0, np.copysign(np.inf, signs))
        estimates = estimates.diverging(
            _by_slot(open_slopes, slots, n_slots),
            _by_slot(limits, slots, n_slots),
            sum(int(own.sum()) for own, _ in falls),
        )
    absorbed = Absorbed(found, rank, is_kept, information)
    return Fit(
        specification,
        (estimates,),
        objective,
        theta,
        sums,
        DenseInformation(sums.information),
        None,
        [],
        climb.n_iter,
        status,
        [np.zeros(n_slots)],
        absorbed=absorbed,
    )
