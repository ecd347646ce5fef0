"""The global maximum of the negative binomial likelihood over theta.

With theta held the likelihood is concave, so the only search that is needed is along theta's
profile. That can have several peaks, and one may lie at infinity.
"""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from .._backends.rows import Block
from .._optimize.objective import Model, Objective
from .._optimize.solver import Control, Solution, maximise
from .._typing import Array

_RUNG = 1.0


class _Rung(NamedTuple):
    """The profile at one theta."""

    params: Array
    value: float
    slope: float
    information: Array


def _top(objective: Objective) -> float:
    """Return the log theta beyond which the profile is, in effect, a parabola in 1 / theta."""
    return math.log(30 * max(objective.rows.totals.counts.high, 1.0))


def _excess(model: Model, coef: Array, block: Block) -> tuple[float, float]:
    mu = np.exp(model.predictors(block.design.load(model.recipes), block.offset, coef)[0])
    counts = block.counts
    return counts.total((counts.y - mu) ** 2 - counts.y), counts.total(mu * mu)


def from_poisson(objective: Objective, coef: Array, control: Control) -> Solution:
    """Fit the Poisson model, and climb from it if its likelihood rises with 1 / theta."""
    poisson, unit = objective.with_theta(np.inf), objective.rows.totals.unit
    # A rough fit settles the matter for most overdispersed data.
    for tol in (max(float(len(coef)), control.tol), control.tol):
        fit = maximise(poisson, coef, replace(control, tol=tol))
        coef = fit.params
        excess, squares = objective.rows.sum(partial(_excess, poisson.model, coef))
        gain = excess / unit * abs(excess / squares) / 4
        if gain > (10.0 if tol > control.tol else 1e-12):
            return maximise(objective, np.append(coef, np.log(squares / excess)), control)
    return fit


def climb(
    objective: Objective, coef: Array, theta: float, control: Control, guess: Array | None = None
) -> Solution:
    """Climb to the nearest peak, which may be at infinity."""
    top = _top(objective)
    if np.log(theta) < top:
        start = np.append(coef, np.log(theta))
        fit = maximise(objective, start, control, guess=guess, log_theta_limits=(-np.inf, top))
        if fit.converged or fit.params[-1] < top:
            return fit
        coef = fit.coef
    return from_poisson(objective, coef, control)


def find_peaks(
    objective: Objective, first: Solution, control: Control, slack: float = 0.0
) -> list[Solution]:
    """Return the peaks that come within ``slack`` of the highest, highest first.

    The profile is followed both ways from a known peak until nothing further can be high enough.
    The bounds rest on three facts: the saturated likelihood rises with theta, ever more slowly in
    log theta, and the least deviance is a rising, concave function of theta.
    """
    if not first.converged:
        return [first]
    peaks, top = [first], _top(objective)
    rough = Control(max(1e-2, control.tol), control.max_iter)
    level = min(float(np.log(first.theta)), top)
    for way in (-1, 1) if level < top else (-1,):
        last = _Rung(np.append(first.coef, level), first.value, 0.0, first.information)
        for _ in range(200):
            highest = max(peak.value for peak in peaks)
            bar = highest - slack
            start = np.concatenate([last.params[:-1], [last.params[-1] + way * _RUNG]])
            guess = None
            if objective.rows.gram_cost > 3 and len(last.information) == len(start):
                guess = last.information * np.exp(
                    way * distance(objective, *np.exp([start[-1], last.params[-1]]))
                )
            fit = maximise(objective, start, rough, guess=guess, hold_theta=True, rival=highest)
            rung = _Rung(fit.params, fit.value, way * fit.step.theta_slope, fit.information)
            # Between two rungs lies a peak if the profile turns down, or gains while falling.
            turns = last.slope > 0 and (rung.slope <= 0 or rung.value < last.value)
            if turns or (rung.slope <= 0 and rung.value > last.value + 0.01 * _unit(objective)):
                best = max(last, rung, key=lambda each: each.value).params
                peaks.append(climb(objective, best[:-1], float(np.exp(best[-1])), control))
            saturated = fit.point.saturated
            misfit = saturated[0] - fit.value
            if way < 0 and (saturated[0] < bar or (saturated[1] >= misfit and rung.slope < 0)):
                break
            if way > 0 and -misfit - fit.step.decrement < bar:
                break
            if way > 0 and rung.params[-1] >= top:
                if rung.slope > 0:
                    peaks.append(from_poisson(objective, fit.coef, control))
                break
            last = rung
    return _distinct(objective, peaks, slack)


def _unit(objective: Objective) -> float:
    return objective.rows.totals.unit


def _distinct(objective: Objective, peaks: list[Solution], slack: float) -> list[Solution]:
    kept: list[Solution] = []
    for peak in peaks:
        if all(distance(objective, peak.theta, other.theta) > 0.01 for other in kept):
            kept.append(peak)
    kept.sort(key=lambda peak: -peak.value)
    return [peak for peak in kept if peak.value >= kept[0].value - slack]


def distance(objective: Objective, first: float, second: float) -> float:
    """Return the log ratio of the variances that two thetas give the count of a typical event."""
    typical = objective.rows.totals.squares / objective.rows.totals.events
    return float(abs(np.log1p(typical / first) - np.log1p(typical / second)))
