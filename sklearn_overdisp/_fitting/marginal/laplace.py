"""Laplace's approximation to a likelihood with random effects and smooths, and its gradient.

The mean's predictor is ``X b + Z Λ u``, where u is standard normal and Λ has a triangular factor
for each random term. A smooth's penalised coefficients are scaled standard normal ones too: each
penalty S adds ``S / deviation²`` to their precision. The *inner* values are integrated out about
their mode::

    L = loglike(mode) - |mode|² / 2 - log det(H) / 2

Without smooths they are u alone, which is maximum likelihood as in glmmTMB. With smooths or a free
dispersion they take in all of b, with a flat prior where it has no other, which is REML as in mgcv.
The *outer* parameters are the model's others, then the entries of each Λ, then each penalty's
standard deviation.
"""

import math
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ..._backends.design import Design, add, sum_by
from ..._backends.factored import Factored
from ..._backends.rows import Block, MemoryRows, for_each
from ..._backends.tabulated import TabulatedDesign
from ..._families.family import Derivatives
from ..._families.response import Counts
from ..._optimize.grouped import GroupedInformation, Pattern
from ..._optimize.information import BorderedInformation
from ..._optimize.line_search import line_search
from ..._optimize.model import Model
from ..._optimize.objective import Objective
from ..._typing import Array, Indices
from ..specification import Latent
from .integrals import NUDGE

# The decrement at which a mode is found. What is left of the step is allowed for to first order.
_MODE_TOL = 1e-7
_LEAST_DEVIATION = 1e-30
_MOST_STEPS = 100
UNWEIGHTED = Counts(np.empty(0))
_LONGEST_STEP = 5.0
# A zero that may be an excess one can cancel the normal's curvature of 1. The approximation rises
# without bound as that happens, and the likelihood does not, so a mode this flat is refused.
_LEAST_CURVATURE = 0.15
# Blocks with fewer entries than this in all are loaded once, at the cost of a copy.
_KEEP_LOADED = 12_000_000
# With fewer than this, factored columns are written out once too.
_KEEP_WRITTEN = 2_000_000
# From this many rows, XᵀWX is dear enough to serve for several steps.
_MANY_ROWS = 20_000


class WhitenedTerm(NamedTuple):
    """One term's groups, and its covariates made orthonormal so that their units do not matter."""

    codes: Indices
    n_groups: int
    covariates: Array | None
    """None for an intercept alone."""
    whitening: Array
    """What the user's covariates were multiplied by."""

    @property
    def entries(self) -> tuple[Indices, Indices]:
        """The rows and columns of Λ's parameters."""
        rows, columns = np.tril_indices(len(self.whitening))
        return rows, columns

    def column(self, k: int) -> Any:
        """Return one covariate."""
        return 1.0 if self.covariates is None else self.covariates[:, k]


def _whitened(rows: MemoryRows, k: int, n_groups: int) -> WhitenedTerm:
    """Gather the k-th random term from the blocks."""
    codes, covariates = rows.groups(k)
    if covariates.shape[1] == 1 and (covariates == 1).all():
        return WhitenedTerm(codes.astype(np.intp), n_groups, None, np.eye(1))
    triangle = np.linalg.qr(covariates, mode="r") / np.sqrt(len(codes))
    if (
        len(triangle) < triangle.shape[1]
        or (np.abs(triangle.diagonal()) <= 1e-9 * np.linalg.norm(triangle, axis=0)).any()
    ):
        raise ValueError(
            "A random term has a covariate that its others determine, or that is always 0."
        )
    whitening = np.linalg.inv(triangle)
    return WhitenedTerm(
        codes.astype(np.intp), n_groups, np.asfortranarray(covariates @ whitening), whitening
    )


def _loaded(by_row: bool, is_small: bool, block: Block) -> Block:
    """Load a block, perhaps row by row, which is the order that sums within groups read it in."""
    design = block.design.written() if is_small else TabulatedDesign.of(block.design.load())
    if by_row and isinstance(design.numeric, np.ndarray):
        design = replace(design, numeric=np.ascontiguousarray(design.numeric))
    return replace(block, design=design)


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
    weight: Array
    information: Any = None
    step: Any = None
    """The Newton step that is left."""
    integral: Any = None
    """Under quadrature, its `Integral`. The value then includes that."""


class Laplace:
    """The approximation, as a function of the outer parameters."""

    n_nodes = 1

    def __init__(self, objective: Objective, latent: Latent, repeated: bool) -> None:
        rows, model = objective.rows, objective.model
        assert isinstance(rows, MemoryRows)
        is_factored = isinstance(rows.blocks[0].design.numeric, Factored)
        n_entries = rows.n_rows * rows.layout.n_numeric
        if is_factored or n_entries < _KEEP_LOADED:
            load = partial(_loaded, len(latent.n_groups) > 1, n_entries < _KEEP_WRITTEN)
            rows = rows.map(load, rows.layout)
            rows.totals = objective.rows.totals
        self.rows = rows
        self.objective = replace(objective, rows=rows)
        self.spans = rows.spans
        self.terms = [_whitened(rows, k, size) for k, size in enumerate(latent.n_groups)]
        owners = [term for term in self.terms for _ in term.whitening]
        self.pattern = Pattern([term.codes for term in owners], [term.n_groups for term in owners])
        edges = list(accumulate((len(term.whitening) for term in self.terms), initial=0))
        self.effects = list(map(range, edges, edges[1:]))
        """The effects of each random term."""
        slots = model.bases[0].slots
        self.n_inner_coef = len(slots) if latent.curves or model.family.has_free_dispersion else 0
        self.penalties = np.zeros((0, self.n_inner_coef))
        """The diagonal of each penalty matrix, over the mean's parameters."""
        for curve in latent.curves:
            by_slot = np.zeros((len(curve.penalties), rows.layout.n_slots))
            by_slot[:, curve.slots] = curve.penalties
            self.penalties = np.vstack([self.penalties, by_slot[:, slots]])
        self.prior = self.penalties.any(axis=0).astype(float)
        """The precision of each inner coefficient: 1 if it is penalised, and else 0."""
        self.n_obs = rows.totals.weight if repeated else rows.n_rows

    @property
    def model(self) -> Model:
        """The family and the fixed terms."""
        return self.objective.model

    @property
    def n_fixed(self) -> int:
        """The number of the model's parameters among the outer ones."""
        return int(self.model.spans[-1].stop) - self.n_inner_coef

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
        at = self.n_fixed
        for term, factor in zip(self.terms, factors, strict=True):
            size = len(term.entries[0])
            factor[term.entries] = outer[at : at + size]
            at += size
        return factors

    def unpack(self, outer: Array) -> tuple[list[Array], list[Any], Array]:
        """Return the ``factors``, ``values`` and ``scale`` of a `Mode`."""
        factors = self.factors(outer)
        values: list[Any] = []
        for term, factor in zip(self.terms, factors, strict=True):
            values += (
                [factor[0, 0]] if term.covariates is None else list(factor.T @ term.covariates.T)
            )
        precision = self._deviations(outer) ** -2 @ self.penalties
        return factors, values, np.where(self.prior, precision, 1.0) ** -0.5

    def _deviations(self, outer: Array) -> Array:
        """Return the penalties' standard deviations, of which none is quite 0."""
        own = outer[len(outer) - len(self.penalties) :]
        return np.where(np.abs(own) < _LEAST_DEVIATION, _LEAST_DEVIATION, own)

    def shares(self, mode: Mode) -> Array:
        """Return each penalty's share of each inner coefficient's precision."""
        ratios = mode.scale / self._deviations(mode.outer)[:, None]
        return np.asarray(self.penalties * np.where(self.penalties, ratios, 0.0) ** 2)

    def scale_slopes(self, mode: Mode) -> Array:
        """Return the derivative of each coefficient's scale in each penalty's deviation."""
        return np.asarray(self.shares(mode) * mode.scale / self._deviations(mode.outer)[:, None])

    def mean_dot(self, coef: Array) -> Array:
        """Return X times some values of the mean's parameters."""
        model = self.model
        wide = np.zeros(sum(self.model.recipes.shape))
        wide[model.indices[0]] = coef
        return np.concatenate(
            self.each(lambda _, block, __: block.design.load(model.recipes).dot(wide))
        )

    def inner_dot(self, mode: Mode, inner: Array) -> Any:
        """Return what some inner values add to the mean's predictor."""
        effects, coef = np.split(inner, [self.pattern.size])
        result = self.pattern.dot(mode.values, effects)
        return result + self.mean_dot(mode.scale * coef) if len(coef) else result

    def mean_tdot(self, rows: Array) -> Array:
        """Return Xᵀ times some values of the rows, if the coefficients are inner ones."""
        if not self.n_inner_coef:
            return np.empty(0)
        model = self.model
        sums: Any = sum(
            self.each(lambda _, block, span: block.design.load(model.recipes).tdot(rows[span]))
        )
        return np.asarray(sums[model.indices[0]])

    def cross(self, values: list[Any], weight: Array, k: int) -> Array:
        """Return AᵀWX for the k-th predictor's columns."""
        model, p = self.model, self.pattern
        result = np.zeros((p.size, len(model.bases[k])))

        def sums(e: int, _: int, block: Block, span: slice) -> Array:
            rows = weight[span] * (values[e][span] if np.ndim(values[e]) else values[e])
            if k == model.n_linear:  # A constant theta.
                return sum_by(p.codes[e][span], p.sizes[e], rows)[:, None]
            design = block.design.load(model.recipes)
            return design.sums_by(p.codes[e][span], p.sizes[e], rows)[:, model.indices[k]]

        for e, span in enumerate(p.spans):
            if p.sizes[e] * len(self.spans) < self.rows.n_rows:
                result[span] = np.sum(self.each(partial(sums, e)), axis=0)
                continue
            for number, block in enumerate(self.rows.blocks):  # The blocks' sums would not all fit.
                result[span] += sums(e, number, block, self.spans[number])
        return result

    def products(self, values: list[Any], weight: Array) -> tuple[Array, Array]:
        """Return XᵀWX and AᵀWX, for the inner coefficients."""
        model = self.model
        if not self.n_inner_coef:
            return np.empty((0, 0)), np.empty((self.pattern.size, 0))
        pieces = self.each(
            lambda _, block, span: block.design.load(model.recipes).gram(weight[span])
        )
        gram = self.rows.layout.assemble(reduce(add, pieces))
        return gram[np.ix_(model.indices[0], model.indices[0])], self.cross(values, weight, 0)

    def information(
        self, mode: Mode, weight: Array, products: tuple[Array, Array] | None = None
    ) -> InnerInformation | None:
        """Return H for some row weights, or None if it is not positive definite."""
        grouped = GroupedInformation(self.pattern, mode.values, weight, added=1.0)
        if not grouped.is_definite:
            return None
        gram, cross = products or self.products(mode.values, weight)
        sensitivity = grouped.solve(cross) if cross.size else cross
        gram = gram - cross.T @ sensitivity
        result = InnerInformation(grouped, sensitivity, gram, mode.scale, self.prior)
        return result if result.is_definite else None

    def _moved(self, mode: Mode, inner: Array, change: Any) -> Mode:
        """Evaluate the rows at other inner values, which add ``change`` to the mean's predictor."""
        score, weight = np.empty((2, self.rows.n_rows))

        def work(k: int, block: Block, span: slice) -> tuple[float, list[Any]]:
            etas = [
                mode.etas[k][0] + (change[span] if np.ndim(change) else change),
                *mode.etas[k][1:],
            ]
            found = self.model.family.derivatives(block.counts, etas, False, True)
            score[span], weight[span] = map(
                block.counts.weigh, (found.scores[0], found.curvatures[0, 0])
            )
            return found.loglike, etas

        loglikes, etas = zip(*self.each(work), strict=True)
        effects, coef = np.split(inner, [self.pattern.size])
        penalised = float(sum(loglikes) - (effects @ effects + self.prior @ coef**2) / 2)
        params = np.append(mode.scale * coef, mode.outer[: self.n_fixed])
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

    def _along(self, mode: Mode, step: Array, change: Array, share: float) -> Mode:
        return self._moved(mode, mode.inner + share * step, share * change)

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
        factors, values, scale = self.unpack(outer)
        if isinstance(last, Mode):
            inner = self._carried(last, factors, scale)
        else:
            inner = np.append(np.zeros(self.pattern.size), last[: self.n_inner_coef] / scale)
        params = np.append(scale * inner[self.pattern.size :], outer[: self.n_fixed])
        etas = self.each(lambda _, block, __: self.model.load(block, params)[1])
        mode = Mode(outer, factors, values, scale, inner, params, etas, np.nan, inner, inner)
        return self._moved(mode, inner, self.pattern.dot(values, inner))

    def inner_gradient(self, mode: Mode, score: Array) -> Array:
        """Return the gradient in the inner values, given each row's in the mean's predictor."""
        rows = np.append(self.pattern.tdot(mode.values, score), mode.scale * self.mean_tdot(score))
        return rows - np.append(np.ones(self.pattern.size), self.prior) * mode.inner

    def find_mode(self, outer: Array, last: Mode | Array) -> Mode | None:
        """Climb to the mode from the last, or from the mean's parameters. None if that fails."""
        mode = self.start(outer, last)
        unit = self.rows.totals.unit
        n_reused = (
            0  # The first steps can use the last XᵀWX, if that is dear and has hardly changed.
        )
        if isinstance(last, Mode) and self.n_inner_coef:
            pairs = zip(mode.factors, last.factors, strict=True)
            is_near = all(np.allclose(new, old, rtol=0.1, atol=0) for new, old in pairs)
            n_reused = is_near * (1 + 2 * (self.rows.n_rows > _MANY_ROWS))
        for number in range(_MOST_STEPS):
            if not np.isfinite(mode.value + mode.weight.sum()):
                return None
            if number < n_reused and isinstance(last, Mode):
                exact, old = None, last.information
                information = InnerInformation(
                    old.grouped, old.mode_sensitivity, old.gram, mode.scale, self.prior
                )
            else:
                exact = self.information(mode, mode.weight)
                information = exact or self.information(mode, np.abs(mode.weight))  # type: ignore[assignment]
            if information is None:
                return None
            gradient = self.inner_gradient(mode, mode.score)
            step = information.solve(gradient)
            decrement = float(gradient @ step)
            noise = self.noise(mode.value)
            if exact and decrement <= max(_MODE_TOL * unit * (1 if number else 1e-6), 1e-3 * noise):
                if exact.grouped.least_pivot < _LEAST_CURVATURE:
                    return None
                mode.information, mode.step = exact, step
                mode.value += decrement / 2
                return mode
            if decrement < _MODE_TOL * unit / 100:
                n_reused = 0
            if (trial := self.advance(mode, step, decrement)) is None:
                return None
            mode = trial
        return None

    def advance(self, mode: Mode, step: Array, decrement: float) -> Mode | None:
        """Take as much of a step in the inner values as gains."""
        change = self.inner_dot(mode, step)
        share = min(1.0, _LONGEST_STEP / (np.abs(change).max() + 1e-300))
        least = mode.value - self.noise(mode.value)
        return line_search(partial(self._along, mode, step, change), least, decrement, share)

    def restated(self, mode: Mode, outer: Array) -> Mode:
        """Evaluate the same predictor under other outer parameters, if each Λ is one number."""
        factors, values, scale = self.unpack(outer)
        inner = mode.inner.copy()
        for span, old, new in zip(self.pattern.spans, mode.factors, factors, strict=True):
            inner[span] *= old.item() / new.item()
        inner[self.pattern.size :] *= mode.scale / scale
        etas = [[own[0], *(outer[: self.n_fixed].tolist() or own[1:])] for own in mode.etas]
        moved = replace(mode, outer=outer, factors=factors, values=values, scale=scale, etas=etas)
        return self._moved(moved, inner, 0.0)

    def noise(self, value: float) -> float:
        """Return how far rounding may have moved a log-likelihood."""
        return 1e-13 * (abs(value) + 30 * self.rows.totals.rounding)

    def dispersion(self, mode: Mode) -> float:
        """Return REML's estimate of a quasi-likelihood's dispersion, and otherwise 1."""
        return (
            max(-2 * mode.value, 1e-300) / self._n_contrasts
            if self.model.family.has_free_dispersion
            else 1.0
        )

    @property
    def _n_contrasts(self) -> float:
        return max(self.n_obs - self.n_inner_coef + self.prior.sum(), 1.0)

    def curvatures(self, mode: Mode, shift: float = 0.0) -> tuple[list[Derivatives], list[Array]]:
        """Return each block's derivatives, and the rows' curvatures in the mean and each predictor.

        ``shift`` is added to the mean's predictor.
        """
        model = self.model
        rows = np.zeros((len(model.bases), self.rows.n_rows))

        def work(k: int, block: Block, span: slice) -> Derivatives:
            etas = [mode.etas[k][0] + shift, *mode.etas[k][1:]]
            found = model.family.derivatives(block.counts, etas, model.free_theta, True)
            for b, row in enumerate(rows):
                row[span] = block.counts.weigh(found.curvatures.get((0, b), 0.0))
            return found._replace(curvatures={}, scores=[]) if shift else found

        return self.each(work), list(rows)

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

    def leverages(self, mode: Mode, information: InnerInformation) -> tuple[Array, list[Array]]:
        """Return ``aᵀH⁻¹a`` for each row a, and for each effect the row's own entry of H⁻¹a."""
        entries = information.grouped.inverse_times_rows()
        model = self.model
        p = self.pattern
        total = np.zeros(self.rows.n_rows)
        for own, each in zip(mode.values, entries, strict=True):
            total += own * each
        if not self.n_inner_coef:
            return total, entries
        inverse = information.complement.inverse() * mode.scale * mode.scale[:, None]
        form = np.zeros((sum(model.recipes.shape),) * 2)
        form[np.ix_(model.indices[0], model.indices[0])] = inverse

        # With M the modes' sensitivity, a row's x moves the predictor as x - Mᵀa does.
        sensitivity = information.mode_sensitivity
        pulled = np.zeros((p.size, len(form)))
        pulled[:, model.indices[0]] = sensitivity @ inverse

        direct = [np.empty(len(total)) for _ in p.spans]

        def work(_: int, block: Block, span: slice) -> None:
            design = block.design.load(model.recipes)
            total[span] += design.quadratic(form)
            for e, own in enumerate(p.spans):
                direct[e][span] = design.dot_by(p.codes[e][span], pulled[own])

        self.each(work)
        left = pulled[:, model.indices[0]]
        for e, own in enumerate(p.spans):
            through = sum(
                mode.values[f] * p.paired_dots(e, f, left[own], sensitivity[other])
                for f, other in enumerate(p.spans)
            )
            centred = direct[e] - through
            total -= mode.values[e] * (direct[e] + centred)
            entries[e] -= centred
        return total, entries

    def in_factors(self, by_effect: list[Array]) -> list[float]:
        """Return a gradient in the entries of the Λs, from those in each row's entries of ZΛ."""
        return [
            (term.column(a) * by_effect[effects[b]]).sum()
            for term, effects in zip(self.terms, self.effects, strict=True)
            for a, b in zip(*term.entries, strict=True)
        ]

    def in_deviations(self, mode: Mode, information: InnerInformation, in_scales: Array) -> Array:
        """Return a gradient in the penalties' deviations, with that of ``-log det(H) / 2``."""
        traces = (information.complement.inverse() * mode.scale * information.gram).sum(axis=1)
        return np.asarray(self.scale_slopes(mode) @ (in_scales - traces))

    def value_and_gradient(self, mode: Mode) -> tuple[float, Array]:
        """Return L and its gradient.

        The determinant moves with each row's predictors, through W, and so also with the mode. One
        solve with H, the adjoint, gives that second part for all the parameters at once.
        """
        model = self.model
        information = mode.information
        p = self.pattern
        dispersion = self.dispersion(mode)
        found, curvatures = self.curvatures(mode)
        leverage, entries = self.leverages(mode, information)
        # What each predictor does to -log det(H) / 2, by row: -leverage * (dW / d eta) / 2.
        pulls = [
            (c - n) * (leverage / (2 * NUDGE))
            for c, n in zip(curvatures, self.curvatures(mode, NUDGE)[1], strict=True)
        ]
        pull = np.append(p.tdot(mode.values, pulls[0]), mode.scale * self.mean_tdot(pulls[0]))
        adjoint = mode.information.solve(pull) + mode.step / dispersion
        moved = self.inner_dot(mode, adjoint)
        for own, curvature in zip(pulls, curvatures, strict=True):
            own -= curvature * moved

        def work(k: int, block: Block, span: slice) -> Array:
            design = block.design.load(model.recipes)
            rows = [own[span] for own in pulls]
            own = model.products(design, block.counts, found[k].scores) / dispersion
            return own + model.products(design, UNWEIGHTED, rows)

        in_params = sum(self.each(work))
        assert isinstance(in_params, np.ndarray)
        penalty = self.objective.penalty.apply(model, mode.params, in_params, None)
        total = pulls[0] + mode.score / dispersion
        by_effect = [
            total * mode.inner[span].take(codes)
            + mode.score * adjoint[span].take(codes)
            - mode.weight * own
            for span, codes, own in zip(p.spans, p.codes, entries, strict=True)
        ]
        in_scales = in_params[: self.n_inner_coef] * mode.inner[p.size :]
        in_scales += self.mean_tdot(mode.score) * adjoint[p.size :]
        gradient = (
            in_params[self.n_inner_coef :],
            self.in_factors(by_effect),
            self.in_deviations(mode, information, in_scales),
        )
        fit = mode.value
        if self.model.family.has_free_dispersion:
            fit = -self._n_contrasts * math.log(dispersion) / 2
        return fit - information.logdet / 2 + pull @ mode.step - penalty, np.concatenate(gradient)
