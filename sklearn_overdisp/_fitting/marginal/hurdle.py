"""Fit a hurdle's two parts apart, since its likelihood is their product.

Each part can then have its own quadrature, which a logit of rare events needs most of all.
"""

from dataclasses import replace

import numpy as np

from ..._families.special import TINY
from ..._families.zero_modified import HurdleZeroPart
from ..._optimize.basis import Basis
from ..._optimize.convergence import Status
from ..._optimize.model import Model
from ..._optimize.objective import Objective
from ..._typing import Array
from ..specification import EffectTerms
from .describe import Integrated
from .laplace import Laplace, definite
from .outer import Outer, OuterSolution


def split_hurdle(whole: Laplace, params: Array, terms: EffectTerms) -> list[tuple[Laplace, Array]]:
    """Return the count part's approximation and the zero part's, each with its parameters."""
    model, objective = whole.model, whole.objective
    mean, zero, *theta = model.bases
    none = Basis.plain(zero.slots[:0], len(zero.recipes))
    counts = replace(objective, model=replace(model, bases=(mean, none, *theta)))
    logit = Objective(whole.rows, Model(HurdleZeroPart(model.family.count), (zero,)))
    start = np.delete(params, model.spans[1])
    if counts.model.constant_theta and whole.rows.totals.counts.high <= 1:
        counts, start = counts.with_theta(np.inf), start[:-1]  # Sure 1s say nothing of theta.
    # The rows' weights are already those of the climb, as if they were repeats.
    return [
        (Laplace(counts, terms.of_part(0), True), start),
        (Laplace(logit, terms.of_part(1), True), params[model.spans[1]]),
    ]


def join_parts(
    whole: Laplace, counts: Integrated, logit: Integrated
) -> tuple[OuterSolution, list[Integrated]]:
    """Return the two climbs as one on the whole model, and each with its place in that."""
    climbs = counts.climb, logit.climb
    if not counts.climb.laplace.model.family.has_theta:
        whole = whole.with_objective(whole.objective.with_theta(np.inf))
    modes = [each.point.mode for each in climbs]
    zero = whole.model.spans[1]
    params = np.insert(modes[0].params, zero.start, modes[1].params)
    entries, deviations, effects = [], [], []
    for climb, mode in zip(climbs, modes, strict=True):
        n_penalties = len(climb.laplace.penalties)
        variances = mode.outer[climb.laplace.n_fixed :]
        entries.append(variances[: len(variances) - n_penalties])
        deviations.append(variances[len(variances) - n_penalties :])
        effects += [mode.inner[span] for span in climb.laplace.pattern.spans]
    outer = np.concatenate([params[whole.n_inner_coef :], *entries, *deviations])
    inner = np.empty(len(whole.prior))
    for span, own in zip(whole.pattern.spans, effects, strict=True):
        inner[span] = own
    inner[whole.pattern.size :] = params[: whole.n_inner_coef] / whole.penalties.scale(outer)
    with np.errstate(all="ignore"):
        joint = whole.at(outer, inner)
    for weight in (joint.weight, definite(joint.weight) + TINY):
        joint.information = joint.information or whole.information(joint, weight)
    failures = [each.status for each in climbs if each.status is not Status.CONVERGED]
    point = Outer(joint, sum(each.value for each in climbs), np.zeros(len(outer)))
    n_iter = sum(each.n_iter for each in climbs)
    climb = OuterSolution(
        whole, point, np.ones(len(outer), bool), n_iter, [*failures, Status.CONVERGED][0]
    )
    others = np.delete(np.arange(len(params)), zero)
    return climb, [counts._replace(positions=others), logit._replace(positions=zero)]
