"""Fit one specification at a sequence of penalties, each from the solution before it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ..._backends.rows import Rows
from ..._optimize.basis import Basis
from ..._optimize.convergence import Control
from ..._optimize.newton import Solution
from ..._optimize.objective import Objective
from ..._optimize.penalties import ElasticNet
from ..._typing import Array
from ..maximum import find_maximum, set_up
from ..result import Fit, describe
from ..specification import Specification
from ..theta.profile import climb_from, find_peaks
from .working_set import fit_working_sets, is_wide

# On this many rows, a peak in theta that has no near rival is trusted while log theta stays nearby.
_MANY_ROWS = 2_000
_NEARBY = 0.2


def strongest_penalty(specification: Specification, rows: Rows) -> float:
    """Return the smallest alpha at which every slope is zero."""
    l1_ratio = specification.penalty.l1_ratio
    objective, support = set_up(replace(specification, penalty=ElasticNet(1.0, 1.0)), rows)
    model, l1_weights = objective.model, objective.penalty.l1_weights
    assert l1_weights is not None
    n_penalised = len(model.bases) - model.free_theta
    bare = [
        Basis.plain(b.slots[b.slots == 0], rows.layout.n_slots) for b in model.bases[:n_penalised]
    ]
    alone = replace(model, bases=(*bare, *model.bases[n_penalised:]))
    null = find_maximum(Objective(rows, alone), None, Control(1e-12), None)
    params = np.zeros(model.n_coef)
    params[np.flatnonzero(l1_weights == 0)[: len(null.coef)]] = null.coef
    if model.constant_theta or np.isinf(null.theta):
        model = model.with_theta(null.theta)
    scores = Objective(rows, model)(params[: model.n_coef], second=False).gradient
    at = np.flatnonzero(l1_weights)
    if not np.abs(scores[at]).max(initial=0.0) > 0:
        raise ValueError("No column is related to y at all, so there is no path to follow.")
    # The margin keeps rounding from letting the first coefficient in.
    low = high = float(np.abs(scores[at] / l1_weights[at]).max() * (1 + 1e-9) / l1_ratio)

    def zeroes(alpha: float) -> bool:
        own = replace(specification, penalty=ElasticNet(alpha, l1_ratio))
        if is_wide(own, rows):
            found = fit_working_sets(own, rows, Control(), None).solution
            return not found.coef[found.objective.model.bases[0].slots > 0].any()
        penalised = replace(objective, shrinkage=ElasticNet(alpha, l1_ratio))
        return not find_maximum(penalised, support.sample, Control(), None).coef[at].any()

    # That alpha makes zero a local maximum. With theta free, a higher one may lie elsewhere.
    while specification.estimates_theta and not zeroes(high):
        low = high
        high = 1.25 * high
    while high > low * (1 + 1e-5):
        middle = (low + high) / 2
        low, high = (low, middle) if zeroes(middle) else (middle, high)
    return high


def follow_path(
    specification: Specification, rows: Rows, alphas: Array, control: Control
) -> Iterator[tuple[Solution, Callable[[], Fit]]]:
    """Yield the solution at each of some falling penalties, and a way to describe it in full."""
    weakest = replace(specification.penalty, alpha=float(alphas[-1]))
    if is_wide(replace(specification, penalty=weakest), rows):
        yield from _wide_path(specification, rows, alphas, control)
        return
    objective, support = set_up(replace(specification, penalty=weakest), rows)
    quiet = replace(control, report=None)
    fit = None
    lone_peak = np.nan
    for number, alpha in enumerate(alphas, 1):
        control.say(f"alpha {alpha:.4g} ({number} of {len(alphas)})")
        objective = replace(objective, shrinkage=replace(weakest, alpha=float(alpha)))
        if fit is None or objective.model.family.has_zero_part:
            fit = find_maximum(objective, support.sample, quiet, fit and (fit.coef, fit.theta))
        else:
            guess = None if weakest.ridge else fit.information
            fit = climb_from(objective, fit.coef, fit.theta, quiet, guess)
            if support.sample is None and not abs(np.log(fit.theta) - lone_peak) < _NEARBY:
                slack = 0.0 if rows.n_rows < _MANY_ROWS else rows.totals.weight / 50
                fit, *rivals = find_peaks(objective, fit, quiet, slack)
                lone_peak = (
                    np.log(fit.theta) if slack and not rivals and fit.theta < np.inf else np.nan
                )
        own = replace(specification, penalty=replace(weakest, alpha=float(alpha)))
        yield fit, partial(describe, own, rows, support, fit)


def _wide_path(
    specification: Specification, rows: Rows, alphas: Array, control: Control
) -> Iterator[tuple[Solution, Callable[[], Fit]]]:
    earlier, limit = None, None
    for number, alpha in enumerate(alphas, 1):
        control.say(f"alpha {alpha:.4g} ({number} of {len(alphas)})")
        own = replace(specification, penalty=replace(specification.penalty, alpha=float(alpha)))
        fit = fit_working_sets(own, rows, replace(control, report=None), earlier, limit)
        earlier = fit.as_start(rows)
        limit = fit.limit
        yield fit.on(rows), partial(fit.described, own, rows)
