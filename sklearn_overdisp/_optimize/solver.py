"""Damped Newton and proximal Newton iterations. They see only the objective."""

import math
from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

import numpy as np

from .._backends.rows import Span
from .._records import record
from .._typing import Array
from .objective import Objective, Point
from .steps import Curvature, Step

# No step moves a linear predictor further beyond its range than this, or than the range's width.
_PREDICTOR_STEP = 5.0
# Theta has settled only if its last step, on the log scale, is as small as this.
_THETA_SETTLED = 0.1
# A step has to gain this share of what it promises: Armijo's rule.
_SUFFICIENT = 1e-4
_MOST_HALVINGS = 60
# The estimate of a step's overshoot is of the second order, and means nothing beyond this.
_MOST_BEND = 2.0
# The information is reused only if a pass that forms it costs this many that do not.
_DEAR = 1.5
# A start is wild if some mean exceeds the largest count by this much, on the log scale.
_WILD = 20.0


@record
class Control:
    """When to stop, and where to report progress."""

    tol: float = 1e-8
    max_iter: int = 100
    report: Callable[[str], None] | None = None
    reuse: bool = True
    """Whether one information matrix may serve for as long as the steps shrink quickly."""
    repeated: bool = False
    """Whether a weight counts repeated rows, and so adds to the evidence for a peak."""

    def say(self, message: str) -> None:
        """Report progress, if anyone listens."""
        if self.report is not None:
            self.report(message)


class Status(Enum):
    """Why a climb ended."""

    CONVERGED = "it reached a maximum"
    STOPPED = "its stopping rule said so"
    STALLED = "no step gained anything"
    OUT_OF_STEPS = "it took max_iter steps"


class Solution(NamedTuple):
    """Where a climb ended."""

    objective: Objective
    point: Point
    """The last that was evaluated."""
    step: Step
    """The step from there. If the climb converged, it counts as taken."""
    information: Array
    """The last that was formed, or else the guess."""
    n_iter: int
    status: Status
    foretold: bool = False
    """Whether it converged on a forecast of the next step, which a last pass should then check."""

    @property
    def converged(self) -> bool:
        """Whether this is a maximum."""
        return self.status is Status.CONVERGED

    @property
    def params(self) -> Array:
        """The estimates."""
        return self.point.params + self.step.move if self.converged else self.point.params

    @property
    def value(self) -> float:
        """The objective at ``params``."""
        return self.point.value + (self.step.decrement / 2 if self.converged else 0.0)

    @property
    def theta(self) -> float:
        """Theta, whether held or free."""
        return self.objective.model.theta_at(self.params)

    @property
    def coef(self) -> Array:
        """The parameters other than a constant theta."""
        return self.params[: self.objective.model.n_coef]


def solution_at(objective: Objective, params: Array, n_iter: int, status: Status) -> Solution:
    """Present estimates that another climb found as a solution of an objective."""
    point = objective(params)
    assert point.information is not None
    return Solution(
        objective,
        point,
        Step(np.zeros(len(params)), 0.0, True, 0.0),
        point.information,
        n_iter,
        status,
    )


StoppingRule = Callable[[Point, Step], bool]
"""Tells from a point, and the step that would follow, whether to give up a climb."""


def theta_outside(low: float, high: float) -> StoppingRule:
    """Give up once the last parameter, a constant log theta, has left a range."""
    return lambda point, _: not low < point.params[-1] < high


def maximise(
    objective: Objective,
    start: Array,
    control: Control,
    *,
    guess: Array | None = None,
    fixed: Array | None = None,
    stop: StoppingRule | None = None,
) -> Solution:
    """Climb to a local maximum.

    ``guess`` is an information matrix to begin with. ``fixed`` is a linear function that keeps its
    value: either of the coefficients, or of a constant theta alone.
    """
    model, slopes = objective.model, objective.penalty.slopes
    tol = control.tol * objective.rows.totals.unit
    reuse = control.reuse and objective.rows.gram_cost > _DEAR
    moves_theta = model.constant_theta and (fixed is None or not fixed[-1])
    point = objective(start, second=guess is None or not reuse)
    wild = not point.ranges[0].high < math.log(objective.rows.totals.counts.high) + _WILD
    if wild and (fixed is None or not fixed[: model.n_coef].any()):  # It came from other rows.
        other = objective(np.append(objective.origin, start[model.n_coef :]))
        point = point if point.value > other.value else other
    curvature = None if guess is None else Curvature(guess, model.n_coef, fixed)
    previous, n_iter = np.inf, 0
    while True:
        fresh = point.information is not None
        if point.information is not None:
            curvature = Curvature(point.information, model.n_coef, fixed)
        assert curvature is not None
        if slopes is None:
            step = curvature.newton(point)
        else:
            step = curvature.proximal(point, slopes, model.is_glm)
        size, noise, n_iter = abs(step.decrement), objective.noise(point), n_iter + 1
        rate = size / previous if previous else 1.0
        if control.report is not None:
            theta = f", theta {model.theta_at(point.params):.6g}" if moves_theta else ""
            control.say(f"step {n_iter}: loss {-point.value:.10g}, decrement {size:.2g}{theta}")
        done = foretold = False
        if not fresh:
            # With an old matrix the decrements fall by a steady rate, which foretells the next.
            enough = close_enough(objective, control)
            foretold = n_iter > 1 and size <= max(100 * tol, 1e3 * enough) and size * rate <= enough
        elif moves_theta and not (step.regular and abs(step.move[-1]) < _THETA_SETTLED):
            done = size <= min(tol, noise) * 1e-3
        else:
            # The error after a Newton step is about the decrement before it, in standard errors.
            done = size <= tol or (size <= noise and rate > 0.5)
            # Each step squares the rate, so one may be seen to leave nothing for the next.
            if not done and model.is_glm and slopes is None and size <= 1e4 * tol:
                foretold = 0 < size * rate**2 <= 1e-5 * tol
        done = done or foretold
        trial, status = None, Status.CONVERGED
        if stop is not None and stop(point, step):
            status = Status.STOPPED
        elif not done and n_iter > control.max_iter:
            status, n_iter = Status.OUT_OF_STEPS, control.max_iter
        elif not done:
            second = not reuse or not step.regular
            second = second or _worth_forming(objective, point, size, rate * (n_iter > 1), control)
            trial = _search(objective, point, step, noise, second)
            if trial is None and not fresh:
                trial = objective(point.params)
            if trial is None:  # Either rounding hides the little that is left to gain, or not.
                step = step._replace(move=np.zeros(len(start)), decrement=0.0)
                status = Status.CONVERGED if size < 1e3 * noise else Status.STALLED
        if trial is None:
            return Solution(objective, point, step, curvature.information, n_iter, status, foretold)
        if trial.information is None:
            curvature.learn(point, trial)
        point, previous = trial, size


def close_enough(objective: Objective, control: Control) -> float:
    """Return the decrement at which a climb may hand over to one exact Newton step.

    That step mends the estimates, but sums such as the information stay those from before it. Their
    relative error is about the square root of the decrement over the events of the rarest column.
    """
    rows, totals = objective.rows, objective.rows.totals
    events = rows.least_share * totals.n_rows * totals.event_weight / totals.weight
    if objective.penalty.slopes is not None:  # No such step follows.
        events = 0.0
    # At the default tol, the floor holds even a level with one event to seven digits.
    return control.tol * totals.unit * min(max(control.tol**0.75, 1e-5 * events), 10.0)


def _worth_forming(
    objective: Objective, point: Point, decrement: float, rate: float, control: Control
) -> bool:
    """Tell whether new information would cost less than the steps that it saves."""
    tol = close_enough(objective, control)
    cost, share = objective.rows.gram_cost, decrement / (abs(point.value) + tol + 1e-300)
    if share > 0.05 * cost or point.information is not None:
        return share > 0.05 * cost
    rate = rate or 2 * share
    steps = np.log1p(decrement / (tol + 1e-300)) / max(-np.log(rate + 1e-300), 1e-3)
    # Form it near the maximum, where it will last, unless the steps have all but stalled.
    near = decrement * rate < 0.2 * objective.model.n_coef * objective.rows.totals.unit
    return bool(steps > cost + 1.5 and (near or rate > 0.3))


def _search(
    objective: Objective, point: Point, step: Step, noise: float, second: bool
) -> Point | None:
    """Shorten a step until it gains, and until no linear predictor leaps out of its range.

    The path is a parabola, which ends with the intercept lowered by ``bend``.
    """
    if not math.isfinite(step.decrement):
        return None
    share = 1.0
    for _ in range(_MOST_HALVINGS):
        params = point.params + share * step.move
        trial = objective(params, second)
        leap = max(map(_leap, point.ranges, trial.ranges))
        gains = trial.value >= point.value - noise + _SUFFICIENT * share * step.decrement
        if leap <= 1 and gains and math.isfinite(sum(trial.gradient.tolist())):
            return trial
        share *= min(0.5, 0.99 / leap) if 1 < leap < np.inf else 0.5
    return None


def _leap(old: Span, new: Span) -> float:
    """Return how far a linear predictor has left its range, as a share of what a step may do."""
    return max(new.high - old.high, old.low - new.low) / max(_PREDICTOR_STEP, old.high - old.low)
