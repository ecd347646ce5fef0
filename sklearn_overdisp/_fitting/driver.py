"""Fit any specification: find its support, its maximum and its boundaries, and describe them."""

from dataclasses import replace
from functools import partial

import numpy as np

from .._backends.rows import Rows
from .._optimize.cholesky import has_weak_pivot
from .._optimize.convergence import Control, prediction_held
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
