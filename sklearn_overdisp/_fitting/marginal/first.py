"""The start of a marginal fit: the unpenalised terms, without the groups and the curves."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from ..._backends.rows import Rows
from ..._optimize.basis import Basis
from ..._optimize.convergence import Control
from ..._optimize.newton import Solution
from ..._optimize.objective import Objective
from ..._optimize.penalties import Regularisation
from ..._typing import Array
from ..maximum import find_maximum, set_up
from ..row_terms import narrowed
from ..specification import NO_TERMS, Specification
from ..support.support import Support
from ..theta.limits import steep_below
from ..theta.profile import climb_from


def set_up_parts(specification: Specification, rows: Rows) -> tuple[Objective, Support, Objective]:
    """Return the objective of the unpenalised terms, its support, and the one with every column."""
    effects = specification.effects
    terms = [
        each[~np.isin(each, effects.penalised(k))] for k, each in enumerate(specification.terms)
    ]
    fixed, support = set_up(replace(specification, terms=tuple(terms), effects=NO_TERMS), rows)
    mean, *others = fixed.model.bases
    bases = [replace(mean, slots=np.append(mean.slots, effects.penalised())), *others]
    if len(penalised := effects.penalised(1)):
        zero = bases[1]
        bases[1] = Basis(
            np.append(penalised, zero.slots), zero.replaced + len(penalised), zero.recipes
        )
    return fixed, support, replace(fixed, model=replace(fixed.model, bases=tuple(bases)))


def _with_every_column(
    objective: Objective, fixed: Objective, first: Solution, params: Array
) -> tuple[Objective, Array]:
    """Extend the fit of the unpenalised terms, and any weak penalty that it needed, by zeros."""
    bases, shrinkage = objective.model.bases, first.objective.shrinkage
    n_linear = objective.model.n_linear
    pairs = zip(bases[:n_linear], fixed.model.bases, strict=False)
    is_fixed = [np.isin(whole.slots, own.slots) for whole, own in pairs]
    if isinstance(shrinkage, Regularisation):
        spread = {k: np.eye(len(is_fixed[k]))[is_fixed[k]] for k in shrinkage.curvatures}
        curvatures: dict[int, Array] = {
            k: each.T @ shrinkage.curvatures[k] @ each for k, each in spread.items()
        }
        shrinkage = replace(shrinkage, curvatures=curvatures)
    extended = np.zeros(objective.model.spans[-1].stop)
    extended[np.concatenate([*is_fixed, np.ones(len(bases) - n_linear, bool)])] = params
    return replace(objective, shrinkage=shrinkage), extended


def first_log_theta(objective: Objective, theta: float) -> float:
    """Return a start, from a fit without the groups and curves, which take up some dispersion."""
    return min(math.log(max(1.5 * theta, 0.1)), steep_below(objective))


def _without_unused_columns(objective: Objective) -> Objective:
    """Take the smooths' columns out of the rows, whose products would cost most of the time."""
    (mean, *others), whole = objective.model.bases, objective.rows.layout
    used = np.sort(mean.slots[(mean.slots > 0) & (mean.slots <= whole.n_numeric)])
    if 2 * len(used) >= whole.n_numeric or objective.model.theta_has_terms or objective.monotone:
        return objective
    layout = replace(whole, n_numeric=len(used), single=(), precedence=())
    kept = np.concatenate([[0], used, np.arange(1 + whole.n_numeric, whole.n_slots)])
    bases = [
        Basis(np.searchsorted(kept, b.slots), b.replaced, b.recipes[kept]) for b in (mean, *others)
    ]
    rows = objective.rows.map(partial(narrowed, used - 1, layout), layout)
    rows.totals = objective.rows.totals
    return replace(objective, rows=rows, model=replace(objective.model, bases=tuple(bases)))


def _fit_fixed(fixed: Objective, support: Support, control: Control) -> tuple[Solution, Array]:
    """Fit the unpenalised terms roughly, and return parameters to start from."""
    model = fixed.model
    rough = replace(control, tol=1e-2, report=None, max_iter=100)
    if model.n_linear > 1:
        first = find_maximum(fixed, support.sample, replace(rough, tol=control.tol), None)
    else:
        some = replace(fixed, rows=support.sample or support.rows)
        narrow = _without_unused_columns(some)
        first = climb_from(narrow, narrow.origin, 1.0, rough)
    if not model.constant_theta:
        return first, first.coef
    return first, np.append(first.coef, first_log_theta(fixed, first.theta))


def first_params(
    objective: Objective, fixed: Objective, support: Support, control: Control
) -> tuple[Objective, Array]:
    """Return the objective with any weak penalty that the start needed, and the start."""
    return _with_every_column(objective, fixed, *_fit_fixed(fixed, support, control))
