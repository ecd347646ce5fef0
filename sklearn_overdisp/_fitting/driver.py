"""Fit any specification: find its support, its maximum and its boundaries, and describe them."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from .._backends.rows import Block, Rows
from .._families.response import Counts
from .._optimize.cholesky import has_weak_pivot
from .._optimize.convergence import Control, Status, prediction_held
from .._optimize.newton import Solution, maximise
from .absorbed.fit import fit_absorbed
from .marginal.fit import fit_marginal
from .maximum import find_maximum, set_up
from .path.working_set import fit_working_sets, is_wide
from .result import Fit, describe
from .row_terms import working_weights
from .specification import Specification, WarmStart
from .support.rank import judge_rank

# A pivot below this share of its diagonal entry has lost too many digits.
_WEAK_PIVOT = 1e-9


def fit_model(
    specification: Specification, rows: Rows, control: Control, earlier: WarmStart | None = None
) -> Fit:
    """Fit a model, from an earlier fit if there is one."""
    if specification.effects.curves and (unit := _unit_of_weights(specification, rows, control)):
        return _with_theta_apart(specification, rows, control, unit)
    if specification.effects.n_levels:
        return fit_absorbed(specification, rows, control)
    if specification.effects.has_variances:
        return fit_marginal(specification, rows, control, earlier)
    if is_wide(specification, rows):
        return fit_working_sets(specification, rows, control, earlier).described(
            specification, rows
        )
    objective, support = set_up(specification, rows)
    start = earlier.restated(objective.model) if earlier and support.rows is rows else None
    solution = find_maximum(objective, support.sample, control, start)
    fit = describe(specification, rows, support, solution)
    if (again := _if_inexact(fit, solution, control)) is not None:
        fit = describe(specification, rows, support, again)
    return fit


def _unit_of_weights(specification: Specification, rows: Rows, control: Control) -> float | None:
    """Return the mean prior weight, if REML's theta would go wrong by it.

    REML adjusts theta for each coefficient, whatever the weights. Small ones leave the likelihood
    too weak to stand against that, and large ones undo what absorbed effects need of it.
    """
    is_apart = specification.family.is_glm and not specification.theta_has_terms
    if control.repeated or not (specification.estimates_theta and is_apart):
        return None
    unit = rows.totals.weight / rows.n_rows
    goes_wrong = unit < 1 or specification.effects.n_levels
    return unit if goes_wrong and not math.isclose(unit, 1.0) else None


def _with_theta_apart(
    specification: Specification, rows: Rows, control: Control, unit: float
) -> Fit:
    """Estimate theta under weights that average 1, and all else under the weights as they are."""

    def rescaled(block: Block) -> Block:
        weight = block.counts.weigh(np.full(len(block.offset), 1 / unit))
        return replace(block, counts=Counts(block.counts.y, weight))

    first = fit_model(specification, rows.map(rescaled, rows.layout), control)
    held = Specification.of(
        specification.family,
        specification.terms[0],
        theta=first.theta,
        effects=specification.effects,
    )
    fit = fit_model(held, rows, control)
    assert first.marginal is not None
    assert fit.marginal is not None
    marginal = fit.marginal._replace(theta_error=first.marginal.theta_error / math.sqrt(unit))
    status = fit.status if first.status is Status.CONVERGED else first.status
    return replace(fit, specification=specification, marginal=marginal, status=status)


def _if_inexact(fit: Fit, solution: Solution, control: Control) -> Solution | None:
    """Climb on from a solution that the last pass shows to be inexact."""
    objective, model, params = solution.objective, solution.objective.model, solution.params
    if (
        not solution.converged
        or objective.penalty.l1_weights is not None
        or model.family.has_zero_part
    ):
        return None
    rows = objective.rows
    basis = model.bases[0]
    information = fit.information
    own = slice(len(basis))
    if has_weak_pivot(information.factor[own, own], fit.sums.information[own, own], _WEAK_PIVOT):
        # The weights or the means are so uneven that the basis is ill-conditioned after all.
        coef = basis.expand(params[: len(basis)])
        ridge = fit.specification.penalty.ridge * rows.totals.weight * (np.arange(len(coef)) > 0)
        weights = partial(working_weights, model, params)
        basis = judge_rank(rows, basis.slots, weights, ridge).basis
        objective = replace(objective, model=replace(model, bases=(basis, *model.bases[1:])))
        params = np.append(basis.reduce(coef), params[len(basis) :])
    elif not solution.predicted_convergence or prediction_held(
        objective, control, fit.sums.gradient.dot(information.solve(fit.sums.gradient))
    ):
        return None
    again = maximise(objective, params, replace(control, reuse=False))
    return again._replace(n_iter=solution.n_iter + again.n_iter)
