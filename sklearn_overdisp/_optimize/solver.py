"""Damped Newton and proximal Newton iterations. They see only the objective."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._typing import Array
from .information import damped_cholesky, solve
from .lasso import lasso_step
from .objective import Objective, Point

_THETA_STEP = 2.0
_PREDICTOR_STEP = 5.0


@dataclass(frozen=True)
class Control:
    """When to stop, and where to report progress."""

    tol: float = 1e-8
    max_iter: int = 100
    report: Callable[[str], None] | None = None

    def say(self, message: str) -> None:
        """Report progress, if anyone listens."""
        if self.report is not None:
            self.report(message)


class Step(NamedTuple):
    """A move, and its Newton decrement: about twice the gain that it promises."""

    move: Array
    decrement: float
    regular: bool
    """Whether theta's profile is concave here, and its move was not cut short."""
    theta_slope: float
    """The slope in log theta, once the coefficients have moved."""


class Curvature:
    """An information matrix, factored on demand. Secants keep it useful at nearby points."""

    def __init__(self, information: Array, n_coef: int) -> None:
        self.information, self.n_coef = information, n_coef
        self._factor: Array | None = None
        self._secants: list[tuple[Array, Array]] = []

    def solve(self, right: Array, held: Array | None = None) -> Array:
        """Solve for a move of the coefficients; one that is orthogonal to ``held``, if given."""
        if self._factor is None:
            self._factor = damped_cholesky(self.information[: self.n_coef, : self.n_coef])
        move = solve(self._factor, right)
        if held is not None:
            across = solve(self._factor, held)
            move = move - across * (held @ move) / (held @ across)
        return move

    def learn(self, before: Point, after: Point) -> None:
        """Take in how the gradient changed over a step."""
        move, change = after.params - before.params, before.gradient - after.gradient
        if move @ change > 0:
            scale = np.sqrt(move @ change)
            self._secants.append((move / scale, change / scale))

    def newton(self, point: Point, hold_theta: bool, held: Array | None) -> Step:
        """Return the Newton step, or the limited-memory BFGS step once there are secants."""
        gradient, shares = point.gradient, []
        for move, change in reversed(self._secants):
            shares.append(move @ gradient)
            gradient = gradient - shares[-1] * change
        result, slope, regular = self.solve(gradient[: self.n_coef], held), 0.0, True
        if len(gradient) > self.n_coef:
            mixed = self.information[-1, :-1]
            slope, shift = float(gradient[-1] - mixed @ result), 0.0
            if not hold_theta:
                follow = self.solve(mixed, held)
                shift, regular = _theta_step(slope, self.information[-1, -1] - mixed @ follow)
                result = result - shift * follow
            result = np.concatenate([result, [shift]])
        for (move, change), share in zip(self._secants, reversed(shares), strict=True):
            result = result + (share - change @ result) * move
        return Step(result, float(point.gradient @ result), regular, slope)

    def proximal(self, point: Point, hold_theta: bool, slopes: Array) -> Step:
        """Return the step that is best under an L1 penalty."""
        n = self.n_coef
        curvature, gradient, coef = self.information[:n, :n], point.gradient[:n], point.params[:n]
        move, slope, regular = lasso_step(curvature, gradient, coef, slopes), 0.0, True
        if len(point.params) > n:
            mixed = self.information[-1, :-1]
            slope, shift = float(point.gradient[-1] - mixed @ move), 0.0
            if not hold_theta:
                at = np.flatnonzero((coef + move != 0) | (slopes == 0))
                follow = solve(damped_cholesky(curvature[at[:, None], at]), mixed[at])
                shift, regular = _theta_step(slope, self.information[-1, -1] - mixed[at] @ follow)
                joint = lasso_step(curvature, gradient - shift * mixed, coef, slopes)
                if _promise(point, np.append(joint, shift), slopes) > 0:
                    move = joint
                else:  # The active set changed under it, so leave the two moves apart.
                    shift, regular = _theta_step(point.gradient[-1], self.information[-1, -1])
            move = np.append(move, shift)
        return Step(move, _promise(point, move, slopes), regular, slope)


def _promise(point: Point, move: Array, slopes: Array) -> float:
    coef, n = point.params[: len(slopes)], len(slopes)
    return float(point.gradient @ move - slopes @ (np.abs(coef + move[:n]) - np.abs(coef)))


def _theta_step(slope: float, curvature: float) -> tuple[float, bool]:
    """Return a move of log theta that goes uphill, and whether it is Newton's."""
    if abs(slope) < _THETA_STEP * abs(curvature):
        return slope / abs(curvature), bool(curvature > 0)
    return _THETA_STEP * float(np.sign(slope)), False


class Solution(NamedTuple):
    """Where the iterations ended. The last step was taken, but not evaluated."""

    objective: Objective
    params: Array
    point: Point
    step: Step
    information: Array
    """The last that was formed, or else the guess."""
    n_iter: int
    converged: bool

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
        """The parameters other than theta."""
        return self.params[: self.objective.model.n_coef]


def maximise(
    objective: Objective,
    start: Array,
    control: Control,
    *,
    guess: Array | None = None,
    exact: bool = False,
    hold_theta: bool = False,
    held: Array | None = None,
    log_theta_limits: tuple[float, float] = (-np.inf, np.inf),
    rival: float = -np.inf,
) -> Solution:
    """Climb to a local maximum.

    Where the information is dear and ``exact`` is not set, one matrix serves for as long as the
    steps shrink quickly; ``guess`` can be the first. ``held`` is a linear function of the
    coefficients that keeps its value. The climb ends, not converged, once log theta leaves its
    limits, and early once it is plain that it cannot reach the value ``rival``.
    """
    model, tol = objective.model, control.tol * objective.rows.totals.unit
    cost = 1.0 if exact else objective.rows.gram_cost
    reuse = cost > 1.5
    free, lasso = model.theta is None and not hold_theta, objective.lasso
    point = objective(start, second=guess is None or not reuse)
    if not point.reach[0].high < math.log(objective.rows.totals.counts.high) + 20 and held is None:
        # The start came from other rows, and extrapolates wildly on these.
        other = objective(np.append(objective.origin, start[model.n_coef :]))
        point = point if point.value > other.value else other
    curvature = Curvature(guess, model.n_coef) if guess is not None else None
    previous, n_iter = np.inf, 0
    while True:
        fresh = point.information is not None
        if point.information is not None:
            curvature = Curvature(point.information, model.n_coef)
        assert curvature is not None
        if lasso is None:
            step = curvature.newton(point, hold_theta, held)
        else:
            step = curvature.proximal(point, hold_theta, lasso)
        size, noise, n_iter = abs(step.decrement), objective.noise(point), n_iter + 1
        rate = size / previous if previous else 1.0
        if control.report is not None:
            theta = f", theta {model.theta_at(point.params):.6g}" if free else ""
            control.say(f"step {n_iter}: loss {-point.value:.10g}, decrement {size:.2g}{theta}")
        if fresh:
            # The error after a Newton step is about the decrement before it, in standard errors.
            settled = size <= tol or (size <= noise and rate > 0.5)
            done = settled and (not free or (step.regular and abs(step.move[-1]) < 0.1))
            done = done or size <= min(tol, noise) * 1e-3
        else:
            done = (
                n_iter > 1 and size <= 100 * tol and size * rate <= tol * min(control.tol**0.5, 0.1)
            )
        if done or size <= 0.02 * (rival - point.value):
            return Solution(
                objective,
                point.params + step.move,
                point,
                step,
                curvature.information,
                n_iter,
                True,
            )
        second = not reuse or not step.regular
        if not second:
            second = _worth_forming(objective, point, size, rate if n_iter > 1 else None, tol)
        trial = _search(objective, point, step, second)
        if trial is None and not fresh:
            trial = objective(point.params)
        if trial is None:
            return Solution(
                objective,
                point.params,
                point,
                step,
                curvature.information,
                n_iter,
                size < 1e3 * noise,
            )
        if trial.information is None:
            curvature.learn(point, trial)
        point, previous = trial, size
        escaped = free and not log_theta_limits[0] < point.params[-1] < log_theta_limits[1]
        if escaped or n_iter >= control.max_iter:
            return Solution(
                objective, point.params, point, step, curvature.information, n_iter, False
            )


def _worth_forming(
    objective: Objective, point: Point, decrement: float, rate: float | None, tol: float
) -> bool:
    """Tell whether new information would cost less than the steps that it saves."""
    cost, share = objective.rows.gram_cost, decrement / (abs(point.misfit) + tol + 1e-300)
    if share > 0.05 * cost or point.information is not None:
        return share > 0.05 * cost
    rate = 2 * share if rate is None else rate
    steps = np.log1p(1e3 * decrement / (tol + 1e-300)) / max(-np.log(rate + 1e-300), 1e-3)
    # Form it near the maximum, where it will last, unless the steps have all but stalled.
    near = decrement * rate < 0.2 * objective.model.n_coef * objective.rows.totals.unit
    return bool(steps > cost + 1.5 and (near or rate > 0.3))


def _search(objective: Objective, point: Point, step: Step, second: bool) -> Point | None:
    """Shorten a step until it gains, and until no linear predictor leaps out of its range."""
    share, floor = 1.0, point.value - objective.noise(point)
    if not math.isfinite(step.decrement):
        return None
    for _ in range(60):
        trial = objective(point.params + share * step.move, second)
        leap = max(
            max(new.high - old.high, old.low - new.low) / max(_PREDICTOR_STEP, old.high - old.low)
            for old, new in zip(point.reach, trial.reach, strict=True)
        )
        gains = trial.value >= floor + 1e-4 * share * step.decrement
        if leap <= 1 and gains and math.isfinite(trial.gradient.sum()):
            return trial
        share *= min(0.5, 0.99 / leap) if 1 < leap < np.inf else 0.5
    return None
