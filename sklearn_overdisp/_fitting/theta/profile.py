"""The global maximum over theta, for a family with one linear predictor.

With theta held the likelihood has one peak, so the only search that is needed is along theta's
profile. That can have several peaks, and one may lie at infinity.
"""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..._backends.rows import Block, Rows
from ..._families.family import CountFamily
from ..._families.poisson import Poisson
from ..._optimize.basis import Basis
from ..._optimize.convergence import Control, Status
from ..._optimize.directions import Step
from ..._optimize.information import DenseInformation
from ..._optimize.model import Model
from ..._optimize.newton import Solution, maximise
from ..._optimize.objective import Objective, Point
from ..._typing import Array
from ..specification import INTERCEPT_ONLY
from ..two_part.starts import second_moments
from .limits import ceiling, nearest_peak, size_at

# The spacing, in log theta, of the points at which the profile is found.
_SPACING = 1.0
# Where no bound says that the profile stays low, it is followed until it has fallen this far.
_FALL = 30.0
# Thetas whose variances differ by less than this log ratio are one peak.
_SAME_PEAK = 0.01
# The subsample misleads if its variance and the whole data's differ by this log ratio.
_DISAGREEMENT = 0.3
# A point of the profile is known well enough once its next step is this share of its depth.
_ROUGH_SHARE = 0.05
_LEAST_START = 1e-6


class _ProfilePoint(NamedTuple):
    params: Array
    value: float
    slope: float
    information: DenseInformation


def _distance(objective: Objective, first: float, second: float) -> float:
    """Return the log ratio of the variances that two thetas give the count of a typical event."""
    typical = objective.rows.totals.squares / objective.rows.totals.events
    excess = typical / size_at(objective, typical)
    return abs(math.log1p(excess / first) - math.log1p(excess / second))


def _excess(family: CountFamily, poisson: Model, coef: Array, block: Block) -> tuple[float, float]:
    """Return twice the score and twice the information of 1 / theta, at the Poisson fit."""
    eta = poisson.load(block, coef)[1][0]
    counts = block.counts
    mu = np.exp(eta)
    size = family.size([eta, 0.0])
    return counts.total(((counts.y - mu) ** 2 - counts.y) / size), counts.total((mu / size) ** 2)


def climb_from(
    objective: Objective,
    coef: Array,
    theta: float,
    control: Control,
    guess: DenseInformation | None = None,
) -> Solution:
    """Climb to the nearest peak. In place of an infinite theta, start from its moment estimate."""
    if objective.model.constant_theta and math.log(theta) >= ceiling(objective):
        poisson = objective.with_theta(np.inf)
        coef = maximise(poisson, coef, replace(control, tol=max(len(coef), control.tol))).params
        moments = partial(_excess, objective.model.family.count, poisson.model, coef)
        score, information = objective.rows.sum(moments)
        theta = max(information / score, _LEAST_START) if score > 0 else np.inf
        guess = None
    return nearest_peak(objective, coef, theta, control, guess)


def _nothing_beyond(fit: Solution, at: _ProfilePoint, way: int, bar: float) -> bool:
    """Tell whether no peak above ``bar`` lies further on, in one direction.

    The bounds of a generalised linear model rest on three facts: the saturated likelihood rises
    with theta, ever more slowly in log theta, and the least deviance is a rising, concave function
    of theta.
    """
    rows = fit.objective.rows
    if not fit.objective.model.is_glm:
        return at.slope < 0 and at.value + fit.step.decrement < bar - _FALL * rows.totals.unit
    theta = float(np.exp(at.params[-1]))
    saturated, slope, _ = rows.sum(lambda block: block.counts.saturated(theta))
    half_deviance = saturated - at.value
    if way > 0:
        return bool(-half_deviance - fit.step.decrement < bar)
    # With log theta lower by t, the profile is at most saturated - slope t - half_deviance exp(-t).
    # That is greatest at t = log(half_deviance / slope), or at 0 if that is negative.
    if slope >= half_deviance:
        return bool(saturated < bar or at.slope < 0)
    fall = slope * (1 + math.log(half_deviance / slope)) if slope > 0 else 0.0
    return bool(saturated - fall + abs(fit.step.decrement) < bar)


def find_peaks(
    objective: Objective, first: Solution, control: Control, slack: float = 0.0
) -> list[Solution]:
    """Follow the profile both ways from a peak, and return those within ``slack`` of the best."""
    if not (first.converged and objective.model.constant_theta):
        return [first]
    peaks = [first]
    top = ceiling(objective)
    unit = objective.rows.totals.unit
    rough = Control(max(1e-2, control.tol), control.max_iter)
    level = min(math.log(first.theta), top)
    summit = _ProfilePoint(np.append(first.coef, level), first.value, 0.0, first.information)
    only_theta = np.zeros(len(summit.params))
    only_theta[-1] = 1.0

    def is_hopeless(point: Point, step: Step) -> bool:
        depth = max(peak.value for peak in peaks) - point.value
        return abs(step.decrement) <= _ROUGH_SHARE * depth

    for way in (-1, 1) if level < top else (-1,):
        last = summit
        for _ in range(200):
            bar = max(peak.value for peak in peaks) - slack
            start = last.params + way * _SPACING * only_theta
            guess = None
            if objective.rows.gram_cost > 3 and len(last.information.matrix) == len(start):
                change = _distance(objective, *np.exp([start[-1], last.params[-1]]))
                guess = DenseInformation(last.information.matrix * np.exp(way * change))
            fit = maximise(objective, start, rough, guess=guess, fixed=only_theta, stop=is_hopeless)
            if fit.status is Status.STOPPED:  # Its next step predicts the profile well enough.
                fit = fit._replace(status=Status.CONVERGED)
            at = _ProfilePoint(fit.params, fit.value, way * fit.step.theta_slope, fit.information)
            # Between two points lies a peak if the profile turns down, or gains while falling.
            turns = last.slope > 0 and (at.slope <= 0 or at.value < last.value)
            if turns or (at.slope <= 0 and at.value > last.value + 0.01 * unit):
                best = max(last, at, key=lambda each: each.value).params
                peaks.append(nearest_peak(objective, best[:-1], math.exp(best[-1]), control))
            if _nothing_beyond(fit, at, way, bar):
                break
            if way > 0 and at.params[-1] >= top:
                if at.slope > 0:
                    peaks.append(climb_from(objective, fit.coef, np.inf, control))
                break
            last = at
    if len(peaks) == 1:
        return peaks
    kept: list[Solution] = []
    for peak in peaks:
        if all(_distance(objective, peak.theta, other.theta) > _SAME_PEAK for other in kept):
            kept.append(peak)
    kept.sort(key=lambda peak: -peak.value)
    return [peak for peak in kept if peak.value >= kept[0].value - slack]


def search_theta(
    objective: Objective, sample: Rows | None, control: Control, start: tuple[Array, float] | None
) -> Solution:
    """Find the global maximum. A subsample gives a start, and a view of theta's profile."""
    coef, theta = start or (objective.origin, np.inf)
    if sample is None:
        return find_peaks(objective, climb_from(objective, coef, theta, control), control)[0]

    control.say(f"starting from a subsample of {sample.totals.n_rows:,} rows")
    small = replace(objective, rows=sample)
    rough = Control(0.02 * len(coef))
    guess = None
    doubt = 5 * sample.totals.weight / np.sqrt(sample.totals.n_rows)
    best, *others = find_peaks(small, climb_from(small, coef, theta, rough), rough, doubt)
    if best.converged and start is None:
        coef, theta = best.coef, best.theta
    free = objective.model.constant_theta
    if best.converged and (not free or np.isfinite(theta) == np.isfinite(best.theta)):
        guess = best.information
        if best.point.information is None:  # It dates from early in the climb.
            guess = best.objective.information(best.params)
        guess = DenseInformation(
            guess.matrix * (objective.rows.totals.weight / sample.totals.weight)
        )
    fit = climb_from(objective, coef, theta, control, guess)
    # A few large counts that the subsample lacks can make a peak of their own.
    whole, part = (each.totals.squares / each.totals.weight for each in (objective.rows, sample))
    doubtful = others or not 0.5 < whole / part < 2
    if free and (doubtful or _distance(objective, fit.theta, best.theta) > _DISAGREEMENT):
        return find_peaks(objective, fit, control)[0]
    return fit


def search_theta_terms(
    objective: Objective, sample: Rows | None, control: Control, start: tuple[Array, float] | None
) -> Solution:
    """Fit a theta that has terms, from the best constant theta and from a moderate one."""
    exact = replace(control, reuse=False)
    if start is not None:
        return maximise(objective, start[0], exact)
    model = objective.model
    basis = objective.model.bases[-1]
    constant = Model(
        model.family, (model.bases[0], Basis.plain(INTERCEPT_ONLY, len(basis.recipes)))
    )
    first = search_theta(replace(objective, model=constant), sample, control, None)
    # The least-squares fit of a constant, which needs no intercept among the terms.
    moments = second_moments(objective.rows, basis)
    own = Model(Poisson(), (basis,))
    means = objective.rows.sum(
        lambda b: own.products(b.design.load(own.recipes), b.counts, [np.ones(len(b.offset))])
    )
    one = DenseInformation(moments).solve(means / objective.rows.totals.weight)
    levels = [min(math.log(first.theta), ceiling(objective))]
    levels += [0.0] if levels[0] > math.log(10) else []
    fits = [maximise(objective, np.append(first.coef, level * one), exact) for level in levels]
    return max(fits, key=lambda fit: fit.value)
