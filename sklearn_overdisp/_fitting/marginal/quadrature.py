"""Integrate out the sparsest grouping by quadrature, and leave the rest to Laplace's approximation.

The other inner values v go to the mode of the likelihood that the quadrature leaves::

    L = Σ log ∫ (each group) - |v|² / 2 - log det(S) / 2

S is what H leaves of v's block once that grouping's effects are eliminated. Its row weights are
averages over those effects. They are held during a climb, and renewed between climbs.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.special import logsumexp

from ..._families.response import UNWEIGHTED, Counts
from ..._optimize.convergence import Status
from ..._optimize.directions import Secants
from ..._optimize.mode import Move, find_mode
from ..._typing import Array
from .integrals import GroupIntegrals, Integral
from .laplace import InnerInformation, Laplace, Mode

# By a group's number of effects: the nodes along each for a fit, and for judging Laplace's error.
FIT_NODES = {1: 25, 2: 9}
TRIAL_NODES = {1: 7, 2: 4}
# Errors come from differences of the gradient, so the mode is found more closely than they are.
_MODE_TOL = 1e-11
_MOST_STEPS = 60
# A change in a standard deviation is judged against this, if it is smaller.
_SMALL_DEVIATION = 0.1
# Quadrature replaces Laplace's approximation if it would move a standard deviation by this share.
_MATTERS = 0.03
# Nor does a move matter that is within this share of a standard error.
_SLIGHT = 0.1
# Laplace's error in a group grows with the standard deviation by about this power.
_POWER = 2.0
# Log-likelihoods that differ by less than this, over all the groups, give the same estimates.
_SAME_INTEGRALS = 1e-5
# If Laplace's error in a group averages more than this, a trial's nodes are off too.
_FAR_FROM_NORMAL = 0.005
# So many nodes give a group's expected mean to a fraction of a percent.
_NODES_FOR_MEANS = 7


def sparsest_effects(laplace: Laplace) -> list[int]:
    """Return the effects of the grouping with the most groups, of those that have one or two."""
    pattern = laplace.pattern
    if laplace.n_parts > 1:
        return []
    for e in sorted(
        range(len(pattern.sizes) - len(laplace.flat.codes)), key=lambda e: -pattern.sizes[e]
    ):
        own = [
            f for f, codes in enumerate(pattern.codes) if np.array_equal(codes, pattern.codes[e])
        ]
        if len(own) in FIT_NODES:
            return own
    return []


class Quadrature(Laplace):
    """The likelihood, as a function of the same outer parameters as Laplace's approximation."""

    def __init__(self, laplace: Laplace, n_nodes: int, weight: Array) -> None:
        """Share the approximation's rows and priors, which are dear to set up."""
        vars(self).update(vars(laplace))
        self.n_nodes = n_nodes
        self.held_weight = np.maximum(weight, 0.0)
        self.own = sparsest_effects(laplace)
        blocks = [block.counts for block in self.rows.blocks]
        weights = [each.weight for each in blocks if each.weight is not None]
        y = np.concatenate([each.y for each in blocks])
        self._counts = Counts(y, np.concatenate(weights) if weights else None)

    @property
    def has_rest(self) -> bool:
        """Whether there are other groupings, or smooths."""
        return bool(self.n_inner_coef) or len(self.own) < len(self.pattern.sizes)

    def _loadings(self, mode: Mode) -> Array:
        return np.column_stack(
            [np.broadcast_to(mode.values[e], self.rows.n_rows) for e in self.own]
        )

    def groups_at(self, mode: Mode, **settings: float) -> GroupIntegrals:
        """Return the grouping's integrals, given the other inner values."""
        by_block = zip(*mode.etas, strict=True)
        etas = [np.concatenate(each) if np.ndim(each[0]) else each[0] for each in by_block]
        start = np.column_stack([mode.inner[self.pattern.spans[e]] for e in self.own])
        codes = self.pattern.codes[self.own[0]]
        return GroupIntegrals(
            self.model, self._counts, codes, etas, self._loadings(mode), start, **settings
        )

    def _moved(self, mode: Mode, inner: Array, change: Array) -> Mode:
        """Evaluate at other inner values, and then move the grouping's own to their modes."""
        mode = super()._moved(mode, inner, change)
        if not np.isfinite(mode.value + mode.weight.sum()):
            return mode
        groups = self.groups_at(mode)
        inner = inner.copy()
        for e, modes in zip(self.own, groups.modes.T, strict=True):
            inner[self.pattern.spans[e]] = modes
        mode = super()._moved(mode, inner, self.effects_dot(mode.values, inner - mode.inner))
        mode.integral = groups.integrate(self.n_nodes)
        mode.value += mode.integral.correction - groups.logdet / 2
        mode.weight = groups.weight[None, None]
        return mode

    def find_mode(self, outer: Array, last: Mode | Array) -> Mode | None:
        """Climb to the mode of the other inner values, by BFGS from S. None if that fails."""
        secants = Secants()
        held: InnerInformation | None = None
        before: tuple[Array, Array] | None = None

        def newton(mode: Mode, _: int) -> Move | None:
            nonlocal held, before
            if mode.integral is None or not np.isfinite(mode.value):
                return None
            if self.has_rest:
                if (held := held or self.information(mode, self.held_weight)) is None:
                    return None
                gradient = self._rest_gradient(mode)
                if before is not None:
                    secants.learn(mode.inner - before[0], before[1] - gradient)
                before = mode.inner, gradient
                solve = secants.solver(held)
                step = self.restrained(mode, solve(gradient), solve)
                if (decrement := float(gradient @ step)) > _MODE_TOL * self.rows.totals.unit:
                    return self._move(mode, step, decrement)
            return Move(mode, mode.inner, None, 0.0, end=Status.CONVERGED)

        start = self._allowed(self.start(outer, last))
        mode, status = find_mode(start, newton, self._along, _MOST_STEPS)
        if status is Status.CONVERGED:
            mode.information = self.information(mode, mode.weight)
        return mode if mode.information is not None else None

    def row_scores(self, mode: Mode, given: list[Array]) -> tuple[list[Array], list[Array]]:
        """Return the rows' scores in each predictor and in Λ, averaged over their effects."""
        # A family sums the derivatives in a predictor that is one number.
        etas = [[np.broadcast_to(eta, own[0].shape) for eta in own] for own in mode.etas]
        with np.errstate(all="ignore"):
            integral = self.groups_at(replace(mode, etas=etas)).integrate(self.n_nodes)
        held = self.information(mode, self.held_weight) if self.has_rest else None
        return integral.scores[: len(given)], self.factor_rows(
            self._in_entries(mode, integral, held)
        )

    def likely_moves(self, mode: Mode) -> Iterator[tuple[Any, Array]]:
        """Yield the nodes of the grouping's effects, with their weights given the data."""
        return self.groups_at(mode).likely_moves(min(self.n_nodes, _NODES_FOR_MEANS))

    def _in_entries(
        self, mode: Mode, integral: Integral, held: InnerInformation | None
    ) -> list[Array]:
        """Return the slope in each row's entry of ZΛ."""
        by_effect = [
            integral.scores[0] * mode.inner[span].take(codes)
            for span, codes in zip(self.pattern.spans, self.pattern.codes, strict=True)
        ]
        for e, rows in zip(self.own, integral.in_loadings.T, strict=True):
            by_effect[e] = rows
        if held is None:
            return by_effect
        entries = self.leverages(mode, held)[1][0]
        for e, rows in zip(self.own, self._own_block(mode)[1].T, strict=True):
            entries[e] = entries[e] - rows
        return [a - self.held_weight[0, 0] * b for a, b in zip(by_effect, entries, strict=True)]

    def _rest_gradient(self, mode: Mode) -> Array:
        gradient = self.inner_gradient(mode, mode.integral.scores[0][None])
        for e in self.own:
            gradient[self.pattern.spans[e]] = 0.0
        return gradient

    def _in_params(self, integral: Integral) -> Array:
        """Return the gradient of the integrals in the model's parameters."""

        def work(_: int, block: Any, span: slice) -> Array:
            rows = [each[span] if np.ndim(each) else 0.0 for each in integral.scores]
            return self.model.products(block.design.load(self.model.recipes), UNWEIGHTED, rows)

        gradient: Array = np.sum(self.each(work), axis=0)
        if not np.ndim(integral.scores[-1]):
            gradient[-1] = integral.scores[-1]
        return gradient

    def own_gradient(self, integral: Integral) -> Array:
        """Return the gradient of the integrals in the outer parameters, with v held."""
        by_effect: list[Any] = [np.zeros(1)] * len(self.pattern.sizes)
        for e, rows in zip(self.own, integral.in_loadings.T, strict=True):
            by_effect[e] = rows
        in_params = self._in_params(integral)[self.n_inner_coef :]
        return np.concatenate(
            [in_params, self.in_factors(by_effect), np.zeros(len(self.penalties))]
        )

    def value_and_gradient(self, mode: Mode) -> tuple[float, Array]:
        """Return L and its gradient. At the mode, v's own movement adds nothing to that."""
        pattern, integral = self.pattern, mode.integral
        in_params = self._in_params(integral)
        value = mode.value - self.objective.penalty.apply(self.model, mode.params, in_params, None)
        in_smoothing: Any = []
        held = self.information(mode, self.held_weight) if self.has_rest else None
        by_effect = self._in_entries(mode, integral, held)
        if held:
            value -= (held.logdet - self._own_block(mode)[0]) / 2
            in_scales = in_params[: self.n_inner_coef] * mode.inner[pattern.size :]
            in_smoothing = self.in_deviations(mode, held, in_scales)
        gradient = in_params[self.n_inner_coef :], self.in_factors(by_effect), in_smoothing
        return value, np.concatenate(gradient)

    def _own_block(self, mode: Mode) -> tuple[float, Array]:
        """Return the log determinant of the grouping's block of H, and its inverse times each a."""
        loadings = self._loadings(mode)
        codes = self.pattern.codes[self.own[0]]
        blocks = np.tile(np.eye(len(self.own)), (self.pattern.sizes[self.own[0]], 1, 1))
        np.add.at(
            blocks, codes, np.einsum("i,ia,ib->iab", self.held_weight[0, 0], loadings, loadings)
        )
        entries = np.einsum("iab,ib->ia", np.linalg.inv(blocks)[codes], loadings)
        return float(np.linalg.slogdet(blocks)[1].sum()), entries


def has_enough_nodes(laplace: Laplace, mode: Mode) -> bool:
    """Tell whether the nodes of a trial already give the integrals that those of a fit would."""
    quadrature = Quadrature(laplace, 1, mode.weight)
    with np.errstate(all="ignore"):
        groups = quadrature.groups_at(mode)
        few, many = (
            logsumexp(groups.log_terms(nodes[len(quadrature.own)]), axis=0)
            for nodes in (TRIAL_NODES, FIT_NODES)
        )
    return bool(np.abs(few - many).sum() < _SAME_INTEGRALS)


def laplace_error(laplace: Laplace, mode: Mode, covariance: Array) -> float | None:
    """Return what quadrature would add to the log-likelihood; None if it would move the estimates.

    That is predicted by one Newton step, from the ``covariance`` of the outer parameters. A move
    of under a tenth of a standard error does not count.
    """
    quadrature = Quadrature(laplace, 1, mode.weight)
    n_nodes = TRIAL_NODES[len(quadrature.own)]

    def deviations(outer: Array) -> Array:
        return np.concatenate([np.linalg.norm(each, axis=1) for each in laplace.factors(outer)])

    sizes = np.maximum(deviations(mode.outer), _SMALL_DEVIATION)
    with np.errstate(all="ignore"):
        groups_at = partial(quadrature.groups_at, mode, least_weight=-np.inf)  # As Laplace has it.
        near = groups_at(tol=1e-3)
        errors = logsumexp(near.log_terms(n_nodes), axis=0)
        if np.abs(errors).mean() > _FAR_FROM_NORMAL:
            errors = logsumexp(near.log_terms(FIT_NODES[len(quadrature.own)]), axis=0)
        variance = (deviations(covariance.diagonal() ** 0.5) / sizes)[quadrature.own].max() ** 2
        if _POWER * np.abs(errors).sum() * variance < _MATTERS:
            return float(errors.sum())
        groups = groups_at()
        exact, rough = (quadrature.own_gradient(groups.integrate(n)) for n in (n_nodes, 1))
    move = covariance @ (exact - rough)
    change = np.abs(deviations(mode.outer + move) - deviations(mode.outer)) / sizes
    decrement = float((exact - rough) @ move)
    is_harmless = change.max() <= _MATTERS or decrement < _SLIGHT**2
    return float(errors.sum() + decrement / 2) if is_harmless else None
