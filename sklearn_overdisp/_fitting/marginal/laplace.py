"""Laplace's approximation to a likelihood with random effects and smooths, and its gradient.

The mean's predictor is ``X b + Z Λ u``, where u is standard normal and Λ has a triangular factor
for each random term. A smooth's penalised coefficients are scaled standard normal ones too: each
penalty S adds ``S / deviation²`` to their precision. The *inner* values are integrated out about
their mode::

    L = loglike(mode) - |mode|² / 2 - log det(H) / 2

Without smooths they are u alone, which is maximum likelihood as in glmmTMB. With smooths or a free
dispersion they take in all of b, with a flat prior where it has no other, which is REML as in mgcv.
A zero part may have random effects and smooths too. Its unpenalised coefficients are never inner
ones, since they may diverge. Its penalised ones come first in its basis, so that the inner
coefficients are the first of the model's parameters. A row then has a matrix of weights W.

The *outer* parameters are the model's others, then the entries of each Λ, then each penalty's
standard deviation. Absorbed effects join u, with a flat prior and a Λ of 1.
"""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import accumulate, combinations_with_replacement, product
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ..._backends.design import Design, add
from ..._backends.factored import Factored
from ..._backends.rows import Block, MemoryRows, for_each
from ..._backends.tabulated import TabulatedDesign
from ..._effects.eliminated import cross
from ..._effects.priors import FlatPrior, GroupPrior, Penalties
from ..._families.family import Derivatives
from ..._families.poisson import ScaledPoisson
from ..._families.response import UNWEIGHTED, Counts
from ..._optimize.convergence import Status
from ..._optimize.grouped import GroupedInformation, Pattern, Products
from ..._optimize.inequalities import Inequalities, Solve
from ..._optimize.information import BorderedInformation
from ..._optimize.mode import Move, advance, find_mode
from ..._optimize.model import Model
from ..._optimize.objective import Objective
from ..._typing import Array, Indices
from ..specification import EffectTerms
from .integrals import NUDGE

# The decrement at which a mode is found. What is left of the step is allowed for to first order.
_MODE_TOL = 1e-7
# A zero that may be an excess one can cancel the normal's curvature of 1. The approximation rises
# without bound as that happens, and the likelihood does not, so a mode this flat is refused.
_LEAST_CURVATURE = 0.15
# Blocks with fewer entries than this in all are loaded once, at the cost of a copy.
_KEEP_LOADED = 12_000_000
# With fewer than this, factored columns are written out once too.
_KEEP_WRITTEN = 2_000_000
# From this many rows, XᵀWX is dear enough to serve for several steps.
_MANY_ROWS = 20_000
# A row whose log mean is below this has no weight.
_SUNK = -20.0
# A far value gives a surface directions that no row bears on. This share of the diagonal keeps
# their curvature above rounding.
_RIDGE = 1e-13
# They also put a floor under the decrement. After this many steps it may be this much higher.
_MANY_STEPS, _LOST_DIGITS = 15, 1e3
# A constrained log rate that dips by less than this in all has only rounding error.
_DIP = 1e-7
_NONE = FlatPrior()


def _loaded(by_row: bool, is_small: bool, block: Block) -> Block:
    """Load a block, perhaps row by row, which is the order that sums within groups read it in."""
    design = block.design.written() if is_small else TabulatedDesign.of(block.design.load())
    if by_row and isinstance(design.numeric, np.ndarray):
        design = replace(design, numeric=np.ascontiguousarray(design.numeric))
    return replace(block, design=design)


def _unit_of_weights(objective: Objective, terms: EffectTerms) -> float:
    """Return the mean prior weight if the climb needs weights that average 1, or else 1.

    REML adjusts theta for each coefficient, whatever the weights. Small ones leave the likelihood
    too weak to stand against that, and large ones undo what absorbed effects need of it. Random
    effects stay as the weights make them, which is as they would be without the smooths.
    """
    model, totals = objective.model, objective.rows.totals
    mean = totals.weight / totals.n_rows
    is_adjusted = terms.curves and len(model.bases) > 1 and not terms.random
    return mean if is_adjusted and (mean < 1 or terms.n_levels) else 1.0


def _reweighted(factor: float, block: Block) -> Block:
    weight = block.counts.weigh(np.full(len(block.offset), factor))
    return replace(block, counts=Counts(block.counts.y, weight))


def definite(weight: Array) -> Array:
    """Return stand-ins for the rows' weights, with no negative curvature in any direction."""
    return np.asarray(np.abs(weight) * np.eye(len(weight))[..., None])


class InnerInformation(BorderedInformation):
    """H, with the random effects eliminated first and any of b factored densely."""

    def __init__(
        self,
        grouped: GroupedInformation,
        mode_sensitivity: Array,
        gram: Array,
        scale: Array,
        prior: Array,
    ) -> None:
        """Restate the blocks of the coefficients for their inner values, b / ``scale``."""
        super().__init__(
            grouped, mode_sensitivity * scale, gram * scale * scale[:, None] + np.diag(prior)
        )
        self.grouped = grouped
        self.mode_sensitivity = mode_sensitivity
        """(I + AᵀWA)⁻¹AᵀWX, where A = ZΛ: how far the modes fall as each coefficient rises."""
        self.gram = gram
        """XᵀWX, less what the random effects take up."""
        self.prior = prior

    def rescaled(self, scale: Array) -> "InnerInformation":
        """Return H under other deviations of the smooths."""
        return InnerInformation(self.grouped, self.mode_sensitivity, self.gram, scale, self.prior)


@dataclass
class Mode:
    """The inner values at their mode, for some outer parameters."""

    outer: Array
    factors: list[Array]
    """Λ, for each random term."""
    values: list[Any]
    """Each effect's entry of ZΛ in every row."""
    scale: Array
    inner: Array
    params: Array
    """The model's parameters, whether inner or outer."""
    etas: list[list[Any]]
    """The linear predictors of each block."""
    value: float
    """The log-likelihood, less half the squared length of the normal inner values."""
    score: Array
    """By predictor that has inner values, and by row."""
    weight: Array
    """By pair of those, and by row."""
    information: Any = None
    step: Any = None
    """The Newton step that is left."""
    leverage: Any = None
    """``aᵀH⁻¹a`` for each row a, once the gradient has needed it."""
    drift: Any = None
    """How far each row's predictor has its mean above its mode, once the gradient has needed it."""
    integral: Any = None
    """Under quadrature, its `Integral`. The value then includes that."""


class _Determinant(NamedTuple):
    """The derivatives of ``-log det(H) / 2``, and what was found on the way."""

    found: list[Derivatives]
    """Each block's derivatives of the log-likelihood."""
    slopes: Array
    """In each predictor, by row."""
    entries: list[list[Array]]
    """See `Laplace.leverages`."""
    adjoint: Array
    in_last_step: float
    """What the Newton step that is left would add."""


class Laplace:
    """The approximation, as a function of the outer parameters."""

    n_nodes = 1

    def __init__(
        self, objective: Objective, terms: EffectTerms, repeated: bool, flat: FlatPrior = _NONE
    ) -> None:
        rows, model = objective.rows, objective.model
        assert isinstance(rows, MemoryRows)
        is_factored = isinstance(rows.blocks[0].design.numeric, Factored)
        n_entries = rows.n_rows * rows.layout.n_numeric
        if is_factored or n_entries < _KEEP_LOADED:
            load = partial(_loaded, len(terms.random) > 1, n_entries < _KEEP_WRITTEN)
            rows = rows.map(load, rows.layout)
            rows.totals = objective.rows.totals
        self.unit_of_weights = 1.0 if repeated else _unit_of_weights(objective, terms)
        self.given_rows = rows
        """With the weights as they were given."""
        if self.unit_of_weights != 1:
            rows = rows.map(partial(_reweighted, 1 / self.unit_of_weights), rows.layout)
        self.rows = rows
        self.objective = replace(objective, rows=rows)
        self.spans = rows.spans
        self.terms = [GroupPrior.of(rows.groups(each.position), *each[1:]) for each in terms.random]
        self.flat = flat
        self.n_parts = terms.n_parts
        owners = [term for term in self.terms for _ in term.whitening]
        self.pattern = Pattern(
            [term.codes for term in owners] + list(flat.codes),
            [term.n_groups for term in owners] + list(map(len, flat.redundant)),
            [term.part for term in owners] + [0] * len(flat.codes),
        )
        edges = list(accumulate((len(term.whitening) for term in self.terms), initial=0))
        self.effects = list(map(range, edges, edges[1:]))
        """The effects of each random term."""
        is_reml = bool(terms.curves) or model.family.has_free_dispersion
        self.columns = [
            model.indices[k][: None if is_reml and part.name == "mean" else len(terms.penalised(k))]
            for k, part in enumerate(model.family.parts[: self.n_parts])
        ]
        """The columns of the inner coefficients, in each predictor."""
        edges = list(accumulate(map(len, self.columns), initial=0))
        self.coef_spans = list(map(slice, edges, edges[1:]))
        self.n_inner_coef = edges[-1]
        self.penalties = Penalties(terms.curves, model.bases, self.n_inner_coef)
        self.prior = np.append(np.ones(self.pattern.size), self.penalties.is_penalised)
        """The precision of each inner value: 1 if it is standard normal, and 0 if it is flat."""
        for span, redundant in zip(self.pattern.spans[len(owners) :], flat.redundant, strict=True):
            self.prior[span] = redundant

    @property
    def model(self) -> Model:
        """The family and the fixed terms."""
        return self.objective.model

    @property
    def n_fixed(self) -> int:
        """The number of the model's parameters among the outer ones."""
        return int(self.model.spans[-1].stop) - self.n_inner_coef

    @property
    def outer_parts(self) -> Indices:
        """The linear predictor that each outer parameter belongs to."""
        of_params = [k for k, basis in enumerate(self.model.bases) for _ in basis.slots]
        of_factors = [term.part for term in self.terms for _ in term.entries]
        return np.array(of_params[self.n_inner_coef :] + of_factors + self.penalties.parts, np.intp)

    @property
    def dispersion(self) -> float:
        """What the log-likelihood is divided by: a dispersion, or the unit of the weights."""
        family = self.model.family
        return family.dispersion if isinstance(family, ScaledPoisson) else self.unit_of_weights

    @property
    def unit(self) -> float:
        """The log-likelihood that the least event stands for."""
        return 1.0 if self.model.family.has_free_dispersion else self.rows.totals.unit

    def with_dispersion(self, dispersion: float) -> "Laplace":
        """Divide a quasi-likelihood by another dispersion."""
        model = replace(self.model, family=ScaledPoisson(dispersion))
        return self.with_objective(replace(self.objective, model=model))

    def with_objective(self, objective: Objective) -> "Laplace":
        """Use another family or theta, with the same mean."""
        other = copy(self)
        other.objective = replace(objective, rows=self.rows)
        return other

    def each(self, function: Callable[[int, Block, slice], Any]) -> list[Any]:
        """Apply a function to every block, with its number and its place among the rows."""

        def work(k: int) -> Any:
            with np.errstate(all="ignore"):
                return function(k, self.rows.blocks[k], self.spans[k])

        return for_each(work, range(len(self.spans)))

    def factors(self, outer: Array) -> list[Array]:
        """Return each random term's Λ."""
        factors = [np.zeros_like(term.whitening) for term in self.terms]
        parameters = iter(outer[self.n_fixed :].tolist())
        for term, factor in zip(self.terms, factors, strict=True):
            for own, value in zip(term.entries, parameters, strict=False):
                factor[tuple(zip(*own, strict=True))] = value
        return factors

    def unpack(self, outer: Array) -> tuple[list[Array], list[Any], Array]:
        """Return the ``factors``, ``values`` and ``scale`` of a `Mode`."""
        factors = self.factors(outer)
        values = [
            v for t, factor in zip(self.terms, factors, strict=True) for v in t.values(factor)
        ]
        return factors, values + [1.0] * len(self.flat.codes), self.penalties.scale(outer)

    def _by_column(self, coef: Array, k: int) -> Array:
        """Restate values of the inner coefficients, one a row, for the k-th predictor's design."""
        wide = np.zeros((sum(self.model.recipes.shape), *coef.shape[1:]))
        wide[self.columns[k]] = coef[self.coef_spans[k]]
        return wide

    def effects_dot(self, values: list[Any], inner: Array) -> Array:
        """Return what the effects among some inner values add to each predictor."""
        result = np.empty((self.n_parts, self.rows.n_rows))
        for k in range(self.n_parts):
            result[k] = self.pattern.dot(values, inner, k)
        return result

    def inner_dot(self, mode: Mode, inner: Array) -> Array:
        """Return what some inner values add to each predictor."""
        result = self.effects_dot(mode.values, inner)
        coef = mode.scale * inner[self.pattern.size :]

        def work(_: int, block: Block, span: slice) -> None:
            design = block.design.load(self.model.recipes)
            for k in range(self.n_parts):
                result[k, span] += design.dot(self._by_column(coef, k))

        if len(coef):
            self.each(work)
        return result

    def coef_tdot(self, rows: Array) -> Array:
        """Return Xᵀ times each predictor's values of the rows, for the inner coefficients."""

        def work(_: int, block: Block, span: slice) -> Array:
            design = block.design.load(self.model.recipes)
            pairs = zip(rows, self.columns, strict=True)
            return np.concatenate([design.tdot(each[span])[columns] for each, columns in pairs])

        return np.asarray(sum(self.each(work))) if self.n_inner_coef else np.empty(0)

    def cross(self, values: list[Any], weight: Array, k: int) -> Array:
        """Return AᵀWX for the k-th predictor's columns, given its curvatures with the first few."""
        return cross(self.rows, self.model, self.pattern, values, weight, k)

    def products(self, values: list[Any], weight: Array) -> tuple[Array, Array]:
        """Return XᵀWX and AᵀWX, for the inner coefficients."""
        if not self.n_inner_coef:
            return np.empty((0, 0)), np.empty((self.pattern.size, 0))
        recipes, spans = self.model.recipes, self.coef_spans
        pairs = list(combinations_with_replacement(range(self.n_parts), 2))
        pieces = self.each(
            lambda _, block, span: tuple(
                block.design.load(recipes).gram(weight[a, b, span]) for a, b in pairs
            )
        )
        gram = np.empty((self.n_inner_coef,) * 2)
        for (a, b), piece in zip(pairs, reduce(add, pieces), strict=True):
            block = self.rows.layout.assemble(piece)[np.ix_(self.columns[a], self.columns[b])]
            gram[spans[a], spans[b]], gram[spans[b], spans[a]] = block, block.T
        mixed = [
            self.cross(values, weight[:, k], k)[:, : len(each)]
            for k, each in enumerate(self.columns)
        ]
        return gram, np.hstack(mixed)

    def information(
        self,
        mode: Mode,
        weight: Array,
        products: tuple[Array, Array] | None = None,
        among: Products | None = None,
    ) -> InnerInformation | None:
        """Return H for some row weights, or None if it is not positive definite."""
        of_effects, of_coef = np.split(self.prior, [self.pattern.size])
        among = among or Products.of(self.pattern, mode.values, weight)
        grouped = GroupedInformation(self.pattern, among, of_effects)
        if not grouped.is_definite:
            return None
        gram, mixed = products or self.products(mode.values, weight)
        sensitivity = grouped.solve(mixed) if mixed.size else mixed
        gram = gram - mixed.T @ sensitivity
        result = InnerInformation(grouped, sensitivity, gram, mode.scale, of_coef)
        if not result.is_definite and len(self.penalties):
            gram[np.diag_indices(len(gram))] *= 1 + _RIDGE
            result = result.rescaled(mode.scale)
        return result if result.is_definite else None

    def _moved(self, mode: Mode, inner: Array, change: Array) -> Mode:
        """Evaluate the rows at other inner values, which add ``change`` to their predictors."""
        parts = range(self.n_parts)
        score = np.empty((self.n_parts, self.rows.n_rows))
        weight = np.empty((self.n_parts, *score.shape))

        def work(number: int, block: Block, span: slice) -> tuple[float, list[Any]]:
            etas = list(mode.etas[number])
            etas[: self.n_parts] = (etas[k] + change[k, span] for k in parts)
            found = self.model.family.derivatives(block.counts, etas, False, True)
            for k in parts:
                score[k, span] = block.counts.weigh(found.scores[k])
            for a, b in product(parts, parts):
                weight[a, b, span] = block.counts.weigh(
                    found.curvatures.get((min(a, b), max(a, b)), 0.0)
                )
            return found.loglike, etas

        loglikes, etas = zip(*self.each(work), strict=True)
        penalised = float(sum(loglikes) - self.prior @ inner**2 / 2)
        params = np.append(mode.scale * inner[self.pattern.size :], mode.outer[: self.n_fixed])
        return Mode(
            mode.outer,
            mode.factors,
            mode.values,
            mode.scale,
            inner,
            params,
            list(etas),
            penalised,
            score,
            weight,
        )

    def _along(self, move: Move, share: float) -> Mode:
        return self._moved(move.point, move.point.inner + share * move.step, share * move.change)

    def _move(self, mode: Mode, step: Array, decrement: float) -> Move:
        move = Move(mode, step, self.inner_dot(mode, step), decrement, self.noise(mode.value))
        if not move.change.max() > -_SUNK:
            return move
        # A far row with no events can lie thousands below the rest, too deep for short steps.
        etas = np.hstack([own[: self.n_parts] for own in mode.etas])
        room = np.maximum(_SUNK - etas, 0.0)
        # A row that is high and has no weight is one that the part does not see, or is sure of.
        weights = np.einsum("aai->ai", mode.weight)
        return move._replace(room=np.where((etas > _SUNK) & (weights < 1e-9), np.inf, room))

    def _carried(self, last: Mode, factors: list[Array], scale: Array) -> Array:
        """Restate the last mode for new variances, so that the predictor changes little."""
        inner = last.inner.copy()
        p = self.pattern
        for effects, old, new in zip(self.effects, last.factors, factors, strict=True):
            change = np.linalg.pinv(new) @ old
            if np.linalg.norm(change, 2) < 3:  # A variance that collapses takes its effects along.
                for e, moved in zip(
                    effects, change @ [inner[p.spans[e]] for e in effects], strict=True
                ):
                    inner[p.spans[e]] = moved
        ratios = np.divide(
            last.scale, scale, out=np.ones(len(scale)), where=np.abs(last.scale) < 3 * np.abs(scale)
        )
        inner[p.size :] *= ratios
        return inner

    def start(self, outer: Array, last: Mode | Array) -> Mode:
        """Evaluate the rows where the last mode was, or at some parameters of the mean."""
        factors, _, scale = self.unpack(outer)
        if isinstance(last, Mode):
            return self.at(outer, self._carried(last, factors, scale))
        return self.at(
            outer, np.append(np.zeros(self.pattern.size), last[: self.n_inner_coef] / scale)
        )

    def at(self, outer: Array, inner: Array) -> Mode:
        """Evaluate the rows at some outer parameters and inner values."""
        factors, values, scale = self.unpack(outer)
        params = np.append(scale * inner[self.pattern.size :], outer[: self.n_fixed])
        etas = self.each(lambda _, block, __: self.model.load(block, params)[1])
        mode = Mode(outer, factors, values, scale, inner, params, etas, np.nan, inner, inner)
        return self._moved(mode, inner, self.effects_dot(values, inner))

    def _inner_tdot(self, mode: Mode, rows: Array) -> Array:
        return np.append(self.pattern.tdot(mode.values, rows), mode.scale * self.coef_tdot(rows))

    def inner_gradient(self, mode: Mode, score: Array) -> Array:
        """Return the gradient in the inner values, given each row's in their predictors."""
        return self._inner_tdot(mode, score) - self.prior * mode.inner

    def _inequalities(self, mode: Mode) -> Inequalities | None:
        """Return any constraints on the inner values."""
        if (inequalities := self.objective.inequalities) is None or not self.n_inner_coef:
            return None
        positions, matrix = inequalities
        return Inequalities(self.pattern.size + positions, matrix * mode.scale[positions])

    def restrained(self, mode: Mode, step: Array, solve: Solve) -> Array:
        """Cut a step of the inner values down to what any constraints on them allow."""
        own = self._inequalities(mode)
        return step if own is None else own.restrain(mode.inner, step, solve)

    def _allowed(self, mode: Mode) -> Mode:
        """Make the constrained terms flat if they break a constraint, since flat ones never do."""
        if (own := self._inequalities(mode)) is None or own.shortfall(mode.inner) < _DIP:
            return mode
        inner = mode.inner.copy()
        inner[own.positions] = 0.0
        # The intercept was fitted beside those terms, so the rows' mean log rate is restored.
        flat = self.at(mode.outer, inner)
        if (intercept := self.model.bases[0].slots[: self.n_inner_coef] == 0).any():
            expected = sum(self.each(lambda k, b, _: b.counts.total(np.exp(flat.etas[k][0]))))
            inner[self.pattern.size :] += intercept * np.log(self.rows.totals.events / expected)
        return self.at(mode.outer, inner)

    def _along_binding(self, mode: Mode, move: Array) -> Array:
        """Return how the mode moves while the constraints that bind hold, given how it would."""
        solve = mode.information.solve
        if (own := self._inequalities(mode)) is None:
            return move
        if not len(rows := own.binding(mode.inner, solve)):
            return move
        pulled = np.column_stack([solve(each) for each in rows])
        return np.asarray(
            move - pulled @ np.linalg.lstsq(rows @ pulled, rows @ move, rcond=None)[0]
        )

    def _n_reused(self, mode: Mode, last: Mode | Array) -> int:
        """Return how many steps may use the last mode's XᵀWX, which is dear to form."""
        if not (isinstance(last, Mode) and self.n_inner_coef):
            return 0
        pairs = zip(mode.factors, last.factors, strict=True)
        if not all(np.allclose(new, old, rtol=0.1, atol=0) for new, old in pairs):
            return 0
        return 3 if self.rows.n_rows > _MANY_ROWS else 1

    def find_mode(self, outer: Array, last: Any) -> Mode | None:
        """Climb to the mode from the last, or from the mean's parameters. None if that fails."""
        start = self._allowed(self.start(outer, last))
        tol = _MODE_TOL * self.unit
        n_reused = self._n_reused(start, last)

        def newton(mode: Mode, number: int) -> Move | None:
            nonlocal n_reused
            if not np.isfinite(mode.value + mode.weight.sum()):
                return None
            exact = None if number < n_reused else self.information(mode, mode.weight)
            if number < n_reused:
                information = last.information.rescaled(mode.scale)
            elif not (information := exact or self.information(mode, definite(mode.weight))):
                return None
            gradient = self.inner_gradient(mode, mode.score)
            step = self.restrained(mode, information.solve(gradient), information.solve)
            decrement = float(gradient @ step)
            enough = max(tol if number else 1e-6 * tol, 1e-3 * self.noise(mode.value))
            if number > _MANY_STEPS and len(self.penalties):
                enough *= _LOST_DIGITS
            if exact and decrement <= enough:
                found = replace(
                    mode, information=exact, step=step, value=mode.value + decrement / 2
                )
                return Move(found, step, None, decrement, end=Status.CONVERGED)
            if decrement < tol / 100:
                n_reused = 0
            return self._move(mode, step, decrement)

        mode, status = find_mode(start, newton, self._along)
        if status is not Status.CONVERGED:
            return None
        is_flat = self.terms and mode.information.grouped.least_pivot < _LEAST_CURVATURE
        return None if is_flat else mode

    def is_nearly_flat(self, mode: Mode) -> bool:
        """Tell whether some effect has almost too little curvature for the approximation."""
        return bool(self.terms) and mode.information.grouped.least_pivot < 1.05 * _LEAST_CURVATURE

    def advance(self, mode: Mode, step: Array, decrement: float) -> Mode | None:
        """Take as much of a step in the inner values as gains."""
        return advance(self._move(mode, step, decrement), self._along)

    def restated(self, mode: Mode, outer: Array) -> Mode:
        """Evaluate the same predictor under other outer parameters, if each Λ has one."""
        factors, values, scale = self.unpack(outer)
        inner = mode.inner.copy()
        for effects, old, new in zip(self.effects, mode.factors, factors, strict=True):
            for e in effects:
                inner[self.pattern.spans[e]] *= old[0, 0] / new[0, 0]
        inner[self.pattern.size :] *= mode.scale / scale
        etas = [[own[0], *(outer[: self.n_fixed].tolist() or own[1:])] for own in mode.etas]
        moved = replace(mode, outer=outer, factors=factors, values=values, scale=scale, etas=etas)
        return self._moved(moved, inner, np.zeros_like(mode.score))

    def noise(self, value: float) -> float:
        """Return how far rounding may have moved a log-likelihood."""
        return 1e-13 * (
            abs(value) + 30 * self.rows.totals.rounding * self.unit_of_weights / self.dispersion
        )

    def curvatures(
        self, mode: Mode, shift: float = 0.0, part: int = 0
    ) -> tuple[list[Derivatives], Array]:
        """Return each block's derivatives, and the rows' curvatures.

        Those are in each predictor that has inner values, and then in every one.
        ``shift`` is added to the predictor of one ``part``.
        """
        model = self.model
        rows = np.zeros((self.n_parts, len(model.bases), self.rows.n_rows))

        def work(k: int, block: Block, span: slice) -> Derivatives:
            etas = list(mode.etas[k])
            etas[part] = etas[part] + shift
            found = model.family.derivatives(block.counts, etas, model.free_theta, True)
            for a, b in np.ndindex(rows.shape[:2]):
                rows[a, b, span] = block.counts.weigh(
                    found.curvatures.get((min(a, b), max(a, b)), 0.0)
                )
            return found._replace(curvatures={}, scores=[]) if shift else found

        return self.each(work), rows

    def centred_columns(
        self, mode: Mode, mode_sensitivity: Array, span: slice, design: Design
    ) -> Array:
        """Return how the mean's predictor moves with each coefficient, once the modes have too."""
        X = design.columns(self.model.indices[0])
        p = self.pattern
        X = X.toarray() if sparse.issparse(X) else X.copy()
        for e, own in enumerate(mode.values):
            X -= (
                mode_sensitivity[p.spans[e]][p.codes[e][span]].T
                * (own[span] if np.ndim(own) else own)
            ).T
        return np.asarray(X)

    def leverages(
        self, mode: Mode, information: InnerInformation
    ) -> tuple[Array, list[list[Array]]]:
        """Return ``aᵀH⁻¹b``, for what the inner values add to each pair of a row's predictors.

        Then, for each predictor and each effect, comes the row's own entry of H⁻¹a.
        """
        p, parts = self.pattern, range(self.n_parts)
        by_part = [
            [v if own == k else 0.0 for v, own in zip(mode.values, p.parts, strict=True)]
            for k in parts
        ]
        entries = [information.grouped.inverse_times_rows(values) for values in by_part]
        total = np.zeros_like(mode.weight)
        for b, (e, a) in product(parts, enumerate(p.parts)):
            total[a, b] += mode.values[e] * entries[b][e]
        if not self.n_inner_coef:
            return total, entries
        inverse = information.complement.inverse() * mode.scale * mode.scale[:, None]
        # With M the modes' sensitivity, a row's x moves the predictor as x - Mᵀa does.
        sensitivity = information.mode_sensitivity
        pulled = sensitivity @ inverse
        wide = [np.ascontiguousarray(self._by_column(pulled.T, k).T) for k in parts]
        forms = {
            (a, b): self._by_column(self._by_column(inverse, a).T, b)
            for a, b in product(parts, parts)
        }
        direct = np.empty((self.n_parts, len(p.spans), self.rows.n_rows))

        def work(_: int, block: Block, span: slice) -> None:
            design = block.design.load(self.model.recipes)
            for (a, b), form in forms.items():
                total[a, b, span] += design.quadratic((form + form.T) / 2)
            for k, (e, own) in product(parts, enumerate(p.spans)):
                direct[k, e, span] = design.dot_by(p.codes[e][span], wide[k][own])

        self.each(work)
        for b, (e, a) in product(parts, enumerate(p.parts)):
            through = sum(
                mode.values[f] * p.paired_dots(e, f, pulled[p.spans[e]], sensitivity[other])
                for f, other in enumerate(p.spans)
                if p.parts[f] == b
            )
            centred = direct[b, e] - through
            total[a, b] -= mode.values[e] * centred
            total[b, a] -= mode.values[e] * direct[b, e]
            entries[b][e] -= centred
        return total, entries

    def factor_rows(self, by_effect: list[Array]) -> list[Array]:
        """Return each row's slope in each entry of the Λs, from those in its entries of ZΛ."""
        return [
            reduce(np.add, (term.column(a) * by_effect[effects[b]] for a, b in own))
            for term, effects in zip(self.terms, self.effects, strict=True)
            for own in term.entries
        ]

    def in_factors(self, by_effect: list[Array]) -> list[float]:
        """Return their sums."""
        return [each.sum() for each in self.factor_rows(by_effect)]

    def in_deviations(self, mode: Mode, information: InnerInformation, in_scales: Array) -> Array:
        """Return a gradient in the penalties' deviations, with that of ``-log det(H) / 2``."""
        traces = (information.complement.inverse() * mode.scale * information.gram).sum(axis=1)
        return np.asarray(self.penalties.scale_slopes(mode.outer) @ (in_scales - traces))

    def _determinant(self, mode: Mode) -> _Determinant:
        """Return how ``-log det(H) / 2`` moves with the rows' predictors.

        A predictor moves it directly, by ``-aᵀH⁻¹a (dW / d eta) / 2``. It also moves the mode, and
        so every other row's W. One solve with H, the adjoint, gives that part for all rows at once.
        """
        found, curvatures = self.curvatures(mode)
        leverage, entries = self.leverages(mode, mode.information)
        mode.leverage = leverage[0, 0]
        slopes = np.zeros_like(curvatures[0])
        for a in range(self.n_parts):
            # A third derivative is the same in any order, so this gives those in every predictor.
            falls = curvatures - self.curvatures(mode, NUDGE, a)[1]
            for own, fall in zip(leverage[a] / (2 * NUDGE), falls, strict=True):
                slopes += own * fall
        in_inner = self._inner_tdot(mode, slopes[: self.n_parts])
        adjoint = self._along_binding(mode, mode.information.solve(in_inner)) + mode.step
        moves = self.inner_dot(mode, adjoint)
        mode.drift = moves[0]
        for moved, own in zip(moves, curvatures, strict=True):
            slopes -= moved * own
        return _Determinant(found, slopes, entries, adjoint, float(in_inner @ mode.step))

    def likely_moves(self, mode: Mode) -> Iterator[tuple[Any, Array]]:
        """Yield a rule for averages over how far each row's predictor is from its mode.

        Each node is a weight and a move. To this order the move is normal, given the data, and the
        adjoint is its mean (Tierney and Kadane, 1986).
        """
        if mode.drift is None:
            mode = replace(mode, step=np.zeros(len(mode.inner)))
            self._determinant(mode)
        reach = np.sqrt(3 * np.maximum(mode.leverage, 0.0))
        for weight, way in ((1 / 6, -1), (2 / 3, 0), (1 / 6, 1)):
            yield weight, mode.drift + way * reach

    def _by_effect(self, mode: Mode, determinant: _Determinant) -> list[Array]:
        """Return the slope in each row's entry of ZΛ. See `value_and_gradient`."""
        total = determinant.slopes[: self.n_parts] + mode.score
        p = self.pattern
        return [
            total[k] * mode.inner[p.spans[e]].take(p.codes[e])
            + mode.score[k] * determinant.adjoint[p.spans[e]].take(p.codes[e])
            - sum(w * own[e] for w, own in zip(mode.weight[k], determinant.entries, strict=True))
            for e, k in enumerate(p.parts)
        ]

    def row_scores(self, mode: Mode, given: list[Array]) -> tuple[list[Array], list[Array]]:
        """Return the rows' shares of L's scores, in each predictor and in each entry of Λ.

        ``given`` are their scores with the effects held, to which the determinant adds.
        """
        with np.errstate(all="ignore"):
            determinant = self._determinant(mode)
        scores: list[Array] = [a + b for a, b in zip(given, determinant.slopes, strict=False)]
        return scores, self.factor_rows(self._by_effect(mode, determinant))

    def value_and_gradient(self, mode: Mode) -> tuple[float, Array]:
        """Return L and its gradient.

        With s for a row's score and d for the determinant's slope, the gradient in a parameter of
        the model is ``Σ (s + d) x``. That in a row's entry of ZΛ is ``(s + d) u + s v - W H⁻¹a``,
        where v is the adjoint.
        """
        model = self.model
        information = mode.information
        p = self.pattern
        determinant = self._determinant(mode)
        found, pulls, _, adjoint, in_last_step = determinant

        def work(k: int, block: Block, span: slice) -> Array:
            design = block.design.load(model.recipes)
            rows = [own[span] for own in pulls]
            own = model.products(design, block.counts, found[k].scores)
            return own + model.products(design, UNWEIGHTED, rows)

        in_params = sum(self.each(work))
        assert isinstance(in_params, np.ndarray)
        penalty = self.objective.penalty.apply(model, mode.params, in_params, None)
        in_scales = in_params[: self.n_inner_coef] * mode.inner[p.size :]
        in_scales += self.coef_tdot(mode.score) * adjoint[p.size :]
        gradient = (
            in_params[self.n_inner_coef :],
            self.in_factors(self._by_effect(mode, determinant)),
            self.in_deviations(mode, information, in_scales),
        )
        return mode.value - information.logdet / 2 + in_last_step - penalty, np.concatenate(
            gradient
        )
