"""Choose among the peaks of a two-part likelihood the highest that is not a freak.

Some plane always cuts a few zeros off the edge of the data, and a zero part that calls them certain
gains likelihood by chance alone. Likewise a hurdle's count part can rest on a handful of counts
above 1. Such peaks predict absurdly, so they are kept only on overwhelming evidence.
"""

from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
from scipy.special import chdtri, expit

from .._backends.rows import Block, Rows, Span
from .._families.base import Edge
from .._optimize.model import Model
from .._optimize.objective import Objective
from .._optimize.penalties import ElasticNet, Steadying
from .._optimize.solver import Control, Solution, Status
from .._optimize.steps import Step
from .._typing import Array
from .separation import FAR
from .starts import ROUGH, across_infinity, climb, second_moments, starting_points
from .theta import search_theta

# How many of the highest linear predictors make up the tail.
_TAIL_ROWS = 10
# A fit that overreaches by this much is on its way to infinity.
_DIVERGING = 5.0
# A steadied fit is to overreach by no more than this.
_CALM = 0.6
# The precisions of the priors that are tried, on the spread of a linear predictor.
_STRENGTHS = 0.04 * 4.0 ** np.arange(8)


def _fragile_part(model: Model) -> int:
    return next(k for k, part in enumerate(model.family.parts) if part.fragile)


def _extremes(model: Model, params: Array, block: Block) -> tuple[list[float], Span, float]:
    k, etas = _fragile_part(model), model.load(block, params)[1]
    own = np.sort(etas[k] - block.offset * model.family.parts[k].exposed)
    return (
        own[-_TAIL_ROWS:].tolist(),
        Span.of(model.family.log_mean(etas)),
        4 * expit(own) @ expit(-own),
    )


def _overreach(fit: Solution) -> float:
    """Return the family's measure of how wildly a fit would predict; above 1 is too wildly."""
    rows, model = fit.objective.rows, fit.objective.model
    highest, means, near = rows.sum(partial(_extremes, model, fit.params))
    highest = sorted(highest)[-min(_TAIL_ROWS, rows.n_rows // 4 + 1) :]
    excess = means.high - np.log(rows.totals.counts.high)
    overlap = near / max(len(model.bases[_fragile_part(model)]), 1)
    return model.family.overreach(Edge(highest[-1], highest[-1] - highest[0], excess, overlap))


def _kind(fit: Solution) -> int:
    """Return 0 for a regular peak, 1 for a steep one, and 2 for one that diverges."""
    return int(np.digitize(_overreach(fit), [1, _DIVERGING]))


def _evidence(objective: Objective) -> tuple[float, float]:
    """Return the gains in log-likelihood that are significant, and far beyond chance.

    On data with no excess zeros, the best plane gains about as much as 3 df for each slope would.
    """
    totals, model = objective.rows.totals, objective.model
    df, scale = len(model.bases[_fragile_part(model)]), min(totals.weight / totals.n_rows, 1.0)
    return scale * chdtri(max(df, 1), 0.01) / 2, scale * chdtri(max(3 * df - 3, 1), 1e-3) / 2


def _without_zero_part(
    objective: Objective, sample: Rows | None, control: Control
) -> list[Solution]:
    """Return the fit on the boundary where the zero part vanishes, if the family has one."""
    model, family = objective.model, objective.model.family.without_zero_part
    if family is None or 0 not in model.bases[1].slots:
        return []
    alone = replace(objective, model=replace(model, family=family, bases=model.bases[::2]))
    fit = search_theta(alone, sample, replace(control, reuse=True), None)
    zero = -2 * FAR * np.eye(1, len(model.bases[1]))[0]
    if np.isinf(fit.theta):
        objective = objective.with_theta(np.inf)
    point = objective(np.insert(fit.params, model.spans[0].stop, zero))
    assert point.information is not None
    step = Step(np.zeros(len(point.params)), 0.0, True, 0.0)
    return [Solution(objective, point, step, point.information, fit.n_iter, fit.status)]


def _peaks(
    objective: Objective, sample: Rows | None, control: Control, start: tuple[Array, float] | None
) -> list[Solution]:
    """Climb roughly from every start, on a subsample if there is one, and finish the promising."""
    small = objective if sample is None else replace(objective, rows=sample)
    quick, rough = replace(ROUGH, max_iter=min(ROUGH.max_iter, control.max_iter)), []
    for number, each in enumerate([*([start] if start else []), *starting_points(small)], 1):
        rough.append(climb(small, *each, quick))
        control.say(f"start {number}: loss {-rough[-1].value:.8g}")
    rough.sort(key=lambda peak: -peak.value)
    weight = small.rows.totals.weight / small.rows.totals.n_rows
    margin = weight * (1.0 if sample is None else 15.0)
    peaks, seen, bar, kinds = _without_zero_part(objective, sample, control), np.inf, -np.inf, set()
    for peak in rough:
        if peak.value < bar:
            break
        if peak.value > seen - 0.01 * weight:
            continue
        seen, kind = peak.value, _kind(peak)
        if kind and kind in kinds:  # Of the irregular peaks, only the highest can be chosen.
            continue
        kinds.add(kind)
        peaks.append(climb(objective, peak.coef, peak.theta, control))
        if bar == -np.inf and not _kind(peaks[-1]):
            bar = peak.value - margin
    if sample is not None and rough[0].point.ranges[1].low < -10:
        # A zero part that is certain on a subsample is a poor start for all the rows.
        peaks += [climb(objective, *each, control) for each in islice(starting_points(small), 3)]
    return peaks


def _steadied(objective: Objective, control: Control, floor: float) -> Solution | None:
    """Penalise the fragile part's variance over the rows, as weakly as will calm the fit.

    Returns None if that would take the likelihood below ``floor``.
    """
    rows, k, base = objective.rows, _fragile_part(objective.model), objective.shrinkage
    assert isinstance(base, ElasticNet)
    basis = objective.model.bases[k]
    spread = second_moments(rows, basis)
    if 0 in basis.slots:
        spread -= np.outer(spread[0], spread[0])
    starts, found = list(islice(starting_points(objective), 3)), None
    for strength in _STRENGTHS / max(rows.totals.weight, rows.totals.n_rows):
        held = replace(objective, shrinkage=Steadying(base, {k: strength * spread}))
        fit = max((climb(held, *each, control) for each in starts), key=lambda each: each.value)
        fit = across_infinity(held, fit, control)
        value = replace(fit.objective, shrinkage=base)(fit.params, second=False).value
        if value < floor:
            break
        starts, overreach = [(fit.coef, min(max(fit.theta, 0.01), 1e3))], _overreach(fit)
        found = fit if overreach <= 1 else found
        if overreach <= _CALM:
            break
    return found


def search_peaks(
    objective: Objective, sample: Rows | None, control: Control, start: tuple[Array, float] | None
) -> Solution:
    """Return the highest regular peak or boundary, a steadied fit, or a well-attested freak."""
    control, tie = replace(control, reuse=False), 1e-6 * objective.rows.totals.unit
    best: dict[int, Solution] = {}  # The highest of each kind.
    for peak in _peaks(objective, sample, control, start):
        kind = _kind(peak)
        if kind not in best or peak.value > best[kind].value + tie:
            best[kind] = peak
    significant, overwhelming = _evidence(objective)
    kind, highest = min(best), max(peak.value for peak in best.values())
    for other in sorted(best):
        kind = other if best[other].value > best[kind].value + overwhelming else kind
    chosen = best[kind]
    if kind == 0:
        # Where the boundary is the best regular fit, a freak may hide real excess zeros.
        hidden = chosen.point.ranges[1].high < -FAR and highest > chosen.value + significant
        floor = chosen.value + significant if hidden else None
    else:
        floor = None if kind == 1 and 0 in best else chosen.value - overwhelming / 2
    if floor is not None and chosen.status is not Status.OUT_OF_STEPS:
        chosen = _steadied(objective, control, floor) or chosen
    if isinstance(chosen.objective.shrinkage, Steadying):
        return chosen
    across = across_infinity(objective, chosen, control)
    return across if across is chosen or _kind(across) <= kind else chosen
