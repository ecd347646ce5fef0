"""Newton, quasi-Newton and proximal Newton steps."""

from typing import NamedTuple

import numpy as np

from .._typing import Array
from .information import Constrained, Information
from .lasso import lasso_step
from .objective import Point

# The longest step in log theta, whose profile is far from a parabola.
_THETA_STEP = 2.0


class Step(NamedTuple):
    """A move, and its Newton decrement: about twice the gain that it promises."""

    move: Array
    decrement: float
    regular: bool
    """Whether theta's profile is concave here, and its move was not cut short."""
    theta_slope: float
    """The slope in log theta, once the coefficients have moved."""


class Curvature:
    """An information matrix, factored on demand. Secants keep it useful at nearby points.

    ``fixed`` is a linear function that the steps keep as it is, as in `maximise`.
    """

    def __init__(self, information: Array, n_coef: int, fixed: Array | None = None) -> None:
        self.information, self.n_coef = information, n_coef
        self._holds_theta = fixed is not None and len(fixed) > n_coef and fixed[-1] != 0
        own = information[:n_coef, :n_coef]
        self._coef = Information(own)
        self._moves: Information | Constrained = self._coef
        if fixed is not None and not self._holds_theta:
            self._moves = Constrained(own, fixed[:n_coef])
        self._secants: list[tuple[Array, Array]] = []

    def learn(self, before: Point, after: Point) -> None:
        """Take in how the gradient changed over a step."""
        move, change = after.params - before.params, before.gradient - after.gradient
        if move @ change > 0:
            scale = np.sqrt(move @ change)
            self._secants.append((move / scale, change / scale))

    def newton(self, point: Point) -> Step:
        """Return the Newton step, or the limited-memory BFGS step once there are secants."""
        gradient, shares = point.gradient, []
        for move, change in reversed(self._secants):
            shares.append((move.dot(gradient), move, change))
            gradient = gradient - shares[-1][0] * change
        if len(gradient) == self.n_coef:
            result, slope, regular = self._moves.solve(gradient), 0.0, True
        else:
            result, mixed, regular = np.zeros(len(gradient)), self.information[-1, :-1], True
            result[:-1] = own = self._moves.solve(gradient[:-1])
            slope = float(gradient[-1] - mixed.dot(own))
            if not self._holds_theta:
                follow = self._moves.solve(mixed)
                curvature = float(self.information[-1, -1] - mixed.dot(follow))
                shift, regular = _theta_step(slope, curvature)
                result[:-1], result[-1] = own - shift * follow, shift
        for share, move, change in reversed(shares):
            result = result + (share - change.dot(result)) * move
        return Step(result, float(point.gradient.dot(result)), regular, slope)

    def proximal(self, point: Point, slopes: Array, concave: bool) -> Step:
        """Return the step that is best under an L1 penalty."""
        n = self.n_coef
        curvature, gradient, coef = self.information[:n, :n], point.gradient[:n], point.params[:n]
        if not concave:
            curvature = self._coef.factor @ self._coef.factor.T
        move, slope, regular = lasso_step(curvature, gradient, coef, slopes), 0.0, True
        if len(point.params) > n:
            mixed = self.information[-1, :-1]
            slope, shift = float(point.gradient[-1] - mixed @ move), 0.0
            if not self._holds_theta:
                at = np.flatnonzero((coef + move != 0) | (slopes == 0))
                follow = Information(curvature[at[:, None], at]).solve(mixed[at])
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
