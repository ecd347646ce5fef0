"""Choose among the peaks of a two-part likelihood the highest that is not spurious.

Some plane always cuts a few zeros off the edge of the data, and a zero part that calls them certain
gains likelihood by chance alone. Likewise a hurdle's count part can rest on a handful of counts
above 1. Such peaks predict absurdly, so they are kept only on overwhelming evidence.
"""

from dataclasses import replace
from enum import IntEnum
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from scipy.special import chdtri, expit

from ..._backends.rows import Block, Rows, Span
from ..._families.family import Edge
from ..._optimize.basis import Basis
from ..._optimize.convergence import Control, Status
from ..._optimize.information import DenseInformation
from ..._optimize.model import Model
from ..._optimize.newton import Solution, solution_at
from ..._optimize.objective import Objective
from ..._optimize.penalties import ElasticNet, Regularisation
from ..._typing import Array
from ..support.separation import FAR
from ..theta.limits import nearest_peak
from ..theta.profile import search_theta
from .starts import ROUGH, second_moments, starting_points

# How many of the highest linear predictors make up the tail.
_TAIL_ROWS = 10
# A fit whose extrapolation scores this much is on its way to infinity.
_DIVERGING = 5.0
# So is a climb that takes this many steps.
_ENDLESS = 300
# A zero part below this is certain of some rows.
_CERTAIN = -10.0
# A mean this far above the largest count, on the log scale, is absurd.
_TOO_HIGH = float(np.log(10))
# A regularised fit's extrapolation is to score no more than this.
_CALM = 0.6
# The precisions of the priors that are tried, on the spread of a linear predictor.
_STRENGTHS = 0.04 * 4.0 ** np.arange(8)


def _fragile_part(model: Model) -> int:
    return next(k for k, part in enumerate(model.family.parts) if part.fragile)


def _extremes(model: Model, params: Array, repeated: bool, block: Block) -> tuple[Any, ...]:
    k = _fragile_part(model)
    etas = model.load(block, params)[1]
    counts = block.counts
    own = etas[k] - block.offset_of(model.family.parts[k])
    repeats = counts.weigh(np.ones(len(own))) if repeated else np.ones(len(own))
    top = np.argsort(own)[-_TAIL_ROWS:]
    highest = np.repeat(own[top], np.ceil(np.minimum(repeats[top], _TAIL_ROWS)).astype(int))
    near_zero = 4 * repeats @ (expit(own) * expit(-own))
    return highest.tolist(), Span.of(model.family.log_mean(etas)), near_zero


def _extrapolation(fit: Solution, control: Control) -> tuple[float, float]:
    """Say how wildly a fit predicts, for new rows and for its own. Above 1 is too wildly."""
    rows, model = fit.objective.rows, fit.objective.model
    highest, means, near_zero = rows.sum(partial(_extremes, model, fit.params, control.repeated))
    n_obs = rows.totals.n_obs(control.repeated)
    highest = sorted(highest)[-min(_TAIL_ROWS, int(n_obs // 4) + 1) :]
    overlap = near_zero / max(len(model.bases[_fragile_part(model)]), 1)
    edge = Edge(highest[-1], highest[-1] - highest[0], overlap)
    return model.family.extrapolation(edge), (
        means.high - np.log(rows.totals.counts.high)
    ) / _TOO_HIGH


class PeakKind(IntEnum):
    """How far a peak can be trusted, from most to least."""

    REGULAR = 0
    STEEP = 1
    """It would predict wildly for new rows at the edge of the data."""
    ABSURD = 2
    """It diverges, or predicts wildly even for its own rows."""


def peak_kind(fit: Solution, control: Control) -> PeakKind:
    """Judge a peak by its predictions."""
    new, own = _extrapolation(fit, control)
    if own > 1 or new > _DIVERGING or fit.n_iter >= _ENDLESS:
        return PeakKind.ABSURD
    return PeakKind.STEEP if new > 1 else PeakKind.REGULAR


def _row_worth(rows: Rows, control: Control) -> float:
    """Return the weight of one observation."""
    return 1.0 if control.repeated else rows.totals.weight / rows.totals.n_rows


def evidence(objective: Objective, control: Control) -> tuple[float, float]:
    """Return the gains in log-likelihood that are significant, and far beyond chance.

    On data with no excess zeros, the best plane gains about as much as 3 df for each slope would.
    """
    df = len(objective.model.bases[_fragile_part(objective.model)])
    scale = _row_worth(objective.rows, control) / 2
    return scale * chdtri(max(df, 1), 0.01), scale * chdtri(max(3 * df - 3, 1), 1e-3)


def _light(fit: Solution) -> Solution:
    """Let go of a candidate's information matrix, since there are many candidates."""
    empty = DenseInformation(np.empty((0, 0)))
    return fit._replace(information=empty, point=fit.point._replace(information=empty))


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
    params = np.insert(fit.params, model.spans[0].stop, zero)
    return [_light(solution_at(objective, params, fit.n_iter, fit.status))]


def _peaks(
    objective: Objective, sample: Rows | None, control: Control, start: tuple[Array, float] | None
) -> list[Solution]:
    """Climb roughly from every start, on a subsample if there is one, and finish the promising."""
    small = objective if sample is None else replace(objective, rows=sample)
    quick = replace(ROUGH, max_iter=min(ROUGH.max_iter, control.max_iter))
    rough = []
    for number, each in enumerate([*([start] if start else []), *starting_points(small)], 1):
        rough.append(_light(nearest_peak(small, *each, quick)))
        control.say(f"start {number}: loss {-rough[-1].value:.8g}")
    rough.sort(key=lambda peak: -peak.value)
    weight = small.rows.totals.weight / small.rows.totals.n_rows
    margin = weight * (1.0 if sample is None else 15.0)
    peaks = _without_zero_part(objective, sample, control)
    seen = np.inf
    bar = -np.inf
    kinds = set()
    # A zero part that is certain on a subsample is a poor start for all the rows.
    is_doubtful = sample is not None and rough[0].point.ranges[1].low < _CERTAIN
    boundary = max((peak.value for peak in peaks), default=-np.inf)
    for peak in rough:
        if peak.value < bar:
            break
        if peak.value > seen - 0.01 * weight:
            continue
        seen = peak.value
        kind = peak_kind(peak, control)
        if kind and kind in kinds:  # Of the irregular peaks, only the highest can be chosen.
            continue
        if is_doubtful and _value_on(objective, peak) < boundary:
            continue
        kinds.add(kind)
        peaks.append(_light(nearest_peak(objective, peak.coef, peak.theta, control)))
        if bar == -np.inf and not peak_kind(peaks[-1], control):
            bar = peak.value - margin
    return peaks + (_from_plain_starts(objective, small, control) if is_doubtful else [])


def _value_on(objective: Objective, peak: Solution) -> float:
    """Return what a subsample's peak is worth on all the rows."""
    return replace(peak.objective, rows=objective.rows)(peak.params, second=False).value


def _from_plain_starts(objective: Objective, small: Objective, control: Control) -> list[Solution]:
    """Climb on all the rows from the first few starts, until two of them end at one peak."""
    peaks: list[Solution] = []
    for each in islice(starting_points(small), 3):
        peaks.append(_light(nearest_peak(objective, *each, control)))
        if (
            len(peaks) > 1
            and abs(peaks[-1].value - peaks[-2].value) < 1e-4 * objective.rows.totals.unit
        ):
            break
    return peaks


def _variance_form(rows: Rows, basis: Basis) -> Array:
    """Return the quadratic form that gives a linear predictor's variance over the rows."""
    moments = second_moments(rows, basis)
    return moments - np.outer(moments[0], moments[0]) if 0 in basis.slots else moments


def _regularised(objective: Objective, control: Control, floor: float) -> Solution | None:
    """Penalise the fragile part's variance over the rows, as weakly as will calm the fit.

    The count part joins it if the means stay absurd. Returns None if no fit is calm enough while
    its likelihood is above ``floor``.
    """
    rows, bases, base = objective.rows, objective.model.bases, objective.shrinkage
    assert isinstance(base, ElasticNet)
    forms = {k: _variance_form(rows, bases[k]) for k in [_fragile_part(objective.model)]}
    first = list(islice(starting_points(objective), 3))
    found = None
    starts = first
    for strength in _STRENGTHS * _row_worth(rows, control) / rows.totals.weight:
        held = replace(
            objective, shrinkage=Regularisation(base, {k: strength * forms[k] for k in forms})
        )
        fit = max(
            (nearest_peak(held, *each, control) for each in starts), key=lambda each: each.value
        )
        if replace(fit.objective, shrinkage=base)(fit.params, second=False).value < floor:
            break
        starts = [(fit.coef, min(max(fit.theta, 0.01), 1e3))]
        (new, own) = _extrapolation(fit, control)
        found = fit if max(new, own) <= 1 and fit.converged else found
        if found is fit and max(new, own) <= _CALM:
            break
        if (own > _CALM or not fit.converged) and 0 not in forms:
            forms[0] = _variance_form(rows, bases[0])
            starts = first
    return found


def search_peaks(
    objective: Objective, sample: Rows | None, control: Control, start: tuple[Array, float] | None
) -> Solution:
    """Return the highest regular peak or boundary, unless another has overwhelming evidence."""
    control = replace(control, reuse=False)
    tie = 1e-6 * objective.rows.totals.unit
    best: dict[PeakKind, Solution] = {}  # The highest of each kind.
    for peak in _peaks(objective, sample, control, start):
        kind = peak_kind(peak, control)
        if kind not in best or peak.value > best[kind].value + tie:
            best[kind] = peak
    significant, overwhelming = evidence(objective, control)
    kind = min(best)
    highest = max(peak.value for peak in best.values())
    for other in sorted(best):
        kind = other if best[other].value > best[kind].value + overwhelming else kind
    chosen = best[kind]
    if kind is PeakKind.REGULAR:
        # Where the boundary is the best regular fit, a spurious maximum may hide real excess zeros.
        hidden = chosen.point.ranges[1].high < -FAR and highest > chosen.value + significant
        floor = chosen.value + significant if hidden else None
    elif _extrapolation(chosen, control)[1] > 1:
        floor = chosen.value - 2 * overwhelming
    else:
        is_attested = kind is PeakKind.STEEP and PeakKind.REGULAR in best
        floor = None if is_attested else chosen.value - overwhelming / 2
    if floor is not None and (
        chosen.status is not Status.OUT_OF_STEPS or control.max_iter >= ROUGH.max_iter
    ):
        chosen = _regularised(objective, control, floor) or chosen
    return chosen
