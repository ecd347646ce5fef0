"""Damped Newton and proximal Newton iterations. They see only the objective."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._typing import Array
from .convergence import (
    Control,
    Status,
    next_is_negligible,
    tolerance,
    worth_forming,
)
from .directions import Curvature, Step
from .information import DenseInformation
from .line_search import line_search
from .objective import Objective, Point

# No step moves a linear predictor further beyond its range than this, or than the range's width.
_PREDICTOR_STEP = 5.0
# Theta has settled only if its last step, on the log scale, is as small as this.
_THETA_SETTLED = 0.1
# Until then, its profile may be merely flat, and only this share of tol counts as converged.
_UNSETTLED_SHARE = 1e-3
# If no step gains, a decrement within this multiple of the rounding error is still a maximum.
_LOST_IN_ROUNDING = 1e3
# The information is reused only if a pass that forms it costs this many that do not.
_DEAR = 1.5
# A start is wild if some mean exceeds the largest count by this much, on the log scale.
_WILD = 20.0
# Beyond this log mean, its square overflows.
_OVERFLOW = math.log(np.finfo(float).max) / 2
# Just beyond this, the mean itself does. A climb that is still gaining could only creep up to that.
_CEILING = 2 * _OVERFLOW - 50


class Solution(NamedTuple):
    """Where a climb ended, and why."""

    objective: Objective
    point: Point
    """The last that was evaluated."""
    step: Step
    """The step from there. If the climb converged, it counts as taken."""
    information: DenseInformation
    """The last that was formed, or else the guess."""
    n_iter: int
    status: Status
    predicted_convergence: bool = False
    """Whether it converged on a prediction, which a last, exact step has to bear out."""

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
    """Present estimates that another climb found as a solution of an objective.

    A generalised linear model has one peak, which nothing has to judge, so it gets no information.
    """
    point = objective(params, second=not objective.model.is_glm)
    no_step = Step(np.zeros(len(params)), 0.0)
    information = point.information or DenseInformation(np.empty((0, 0)))
    return Solution(objective, point, no_step, information, n_iter, status)


StoppingRule = Callable[[Point, Step], bool]
"""Tells from a point, and the step that would follow, whether to give up a climb."""


def maximise(
    objective: Objective,
    start: Array,
    control: Control,
    *,
    guess: DenseInformation | None = None,
    fixed: Array | None = None,
    stop: StoppingRule | None = None,
) -> Solution:
    """Climb to a local maximum.

    ``guess`` is an information matrix to begin with. ``fixed`` is a linear function that keeps its
    value: either of the coefficients, or of a constant theta alone.
    """
    newton = _Newton(objective, control, start, guess, fixed)
    while True:
        newton.choose_step()
        if stop is not None and stop(newton.point, newton.step):
            return newton.end(Status.STOPPED)
        if newton.has_converged():
            return newton.end(Status.CONVERGED)
        if newton.n_iter > control.max_iter:
            return newton.end(Status.OUT_OF_STEPS)
        if newton.point.ranges[0].high > _CEILING and newton.rate > 0.5:
            return newton.end(Status.STALLED)
        if not newton.take_step():
            return newton.end_without_gain()


class _Newton:
    """The state of one climb."""

    def __init__(
        self,
        objective: Objective,
        control: Control,
        start: Array,
        guess: DenseInformation | None,
        fixed: Array | None,
    ) -> None:
        self.objective = objective
        self.control = control
        self.fixed = fixed
        self.reuses = control.reuse and objective.rows.gram_cost > _DEAR and not objective.monotone
        self.moves_theta = objective.model.constant_theta and (fixed is None or not fixed[-1])
        self.point = self._first_point(start, second=guess is None or not self.reuses)
        self._use(self.point.information or guess)
        self.n_iter = 0
        self.decrement = math.inf

    def _first_point(self, start: Array, second: bool) -> Point:
        """Evaluate the start. One that came from other rows may be worse than the pooled rate."""
        objective, n_coef = self.objective, self.objective.model.n_coef
        point = objective(start, second)
        is_tame = point.ranges[0].high < math.log(objective.rows.totals.counts.high) + _WILD
        if is_tame or (self.fixed is not None and self.fixed[:n_coef].any()):
            return point
        pooled = objective(np.append(objective.origin, start[n_coef:]))
        return point if point.value > pooled.value else pooled

    def _use(self, information: DenseInformation | None) -> None:
        assert information is not None
        self.curvature = Curvature(information, self.objective.model.n_coef, self.fixed)

    @property
    def is_exact(self) -> bool:
        """Whether the information is that of the present point, and not an older one's."""
        return self.point.information is not None

    def choose_step(self) -> None:
        """Find the step that the quadratic approximation calls for."""
        model, l1_weights = self.objective.model, self.objective.penalty.l1_weights
        if self.objective.inequalities is not None:
            self.step = self.curvature.restrained(self.point, self.objective.inequalities)
        elif l1_weights is None:
            self.step = self.curvature.newton(self.point)
        else:
            self.step = self.curvature.proximal(self.point, l1_weights, model.is_glm)
        previous = self.decrement
        self.decrement = abs(self.step.decrement)
        self.rate = self.decrement / previous if previous else 1.0
        self.noise = self.objective.noise(self.point)
        self.n_iter += 1
        if self.control.report is not None:
            theta = f", theta {model.theta_at(self.point.params):.6g}" if self.moves_theta else ""
            progress = f"loss {-self.point.value:.10g}, decrement {self.decrement:.2g}"
            self.control.say(f"step {self.n_iter}: {progress}{theta}")

    def has_converged(self) -> bool:
        """Tell whether the step that was just chosen is the last that is needed."""
        if not self.is_exact:
            return self.n_iter > 1 and next_is_negligible(
                self.objective, self.control, self.decrement, self.rate
            )
        tol = tolerance(self.objective, self.control)
        if self.moves_theta and not (
            self.step.regular and abs(self.step.move[-1]) < _THETA_SETTLED
        ):
            return self.decrement <= _UNSETTLED_SHARE * min(tol, self.noise)
        # The error after a Newton step is about the decrement before it, in standard errors.
        only_rounding_is_left = self.decrement <= self.noise and self.rate > 0.5
        return self.decrement <= tol or only_rounding_is_left

    def take_step(self) -> bool:
        """Move along the step as far as it gains. Return False if even an exact step does not."""
        point, step = self.point, self.step
        second = not (self.reuses and step.regular) or worth_forming(
            self.objective,
            self.control,
            point.value,
            self.decrement,
            None if self.is_exact else self.rate,
        )
        trial = line_search(
            lambda share: self.objective(point.params + share * step.move, second),
            point.value - self.noise,
            step.decrement,
            excess=self._leap,
        )
        if trial is None and self.is_exact:
            return False
        self.point = trial or self.objective(point.params)
        if self.is_exact:
            self._use(self.point.information)
        else:
            move = self.point.params - point.params
            self.curvature.secants.learn(move, point.gradient - self.point.gradient)
        return True

    def _leap(self, trial: Point) -> float:
        """Return how far a linear predictor has left its range, as a share of what is allowed."""
        if not math.isfinite(sum(trial.gradient.tolist())) and math.isfinite(trial.value):
            return math.inf
        return max(
            max(new.high - old.high, old.low - new.low) / max(_PREDICTOR_STEP, old.high - old.low)
            for old, new in zip(self.point.ranges, trial.ranges, strict=True)
        )

    def end_without_gain(self) -> Solution:
        """End where no step gains, which is a maximum only if rounding hides the rest."""
        self.step = self.step._replace(move=np.zeros_like(self.step.move), decrement=0.0)
        is_maximum = self.decrement < _LOST_IN_ROUNDING * self.noise
        return self.end(Status.CONVERGED if is_maximum else Status.STALLED)

    def end(self, status: Status) -> Solution:
        """Return the solution. If a climb that failed has a mean that overflows, that is why."""
        n_iter = self.control.max_iter if status is Status.OUT_OF_STEPS else self.n_iter
        has_failed = status in (Status.STALLED, Status.OUT_OF_STEPS)
        if has_failed and not self.point.ranges[0].high < _OVERFLOW:
            status = Status.OVERFLOWED
        predicted = status is Status.CONVERGED and not self.is_exact
        information = self.curvature.information
        return Solution(
            self.objective, self.point, self.step, information, n_iter, status, predicted
        )
