"""Newton, quasi-Newton and proximal Newton steps."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from .._typing import Array
from .inequalities import Inequalities, Solve, holding
from .information import Constrained, DenseInformation, Information
from .lasso import lasso_step
from .objective import Point

# The longest step in log theta, whose profile is far from a parabola.
_THETA_STEP = 2.0


class Step(NamedTuple):
    """A move, and its Newton decrement: about twice the gain that it promises."""

    move: Array
    decrement: float
    regular: bool = True
    """Whether theta's profile is concave here, and its move was not cut short."""
    theta_slope: float = 0.0
    """The slope in log theta, once the coefficients have moved."""


def newton_step(information: Information, gradient: Array) -> Step:
    """Return Newton's step."""
    move = information.solve(gradient)
    return Step(move, float(gradient @ move))


class Secants:
    """How the gradient changed over past steps, which corrects an old information matrix.

    This is BFGS, by Nocedal's (1980) two loops, so it works around any way of solving.
    """

    def __init__(self) -> None:
        self._pairs: list[tuple[Array, Array]] = []

    def learn(self, move: Array, fall_of_gradient: Array) -> None:
        """Take in one step, unless the objective was not concave along it."""
        if (curvature := move @ fall_of_gradient) > 0:
            scale = np.sqrt(curvature)
            self._pairs.append((move / scale, fall_of_gradient / scale))

    def solver(self, information: Information) -> Solve:
        """Return what multiplies a vector by the inverse of a corrected information matrix."""
        return lambda vector: self.step(vector, partial(newton_step, information)).move

    def step(self, gradient: Array, old_step: Callable[[Array], Step]) -> Step:
        """Return the corrected step, given the step that the old matrix takes for any gradient."""
        if not self._pairs:
            return old_step(gradient)
        left = gradient
        shares = []
        for move, change in reversed(self._pairs):
            shares.append(move.dot(left))
            left = left - shares[-1] * change
        step = old_step(left)
        result = step.move
        for (move, change), share in zip(self._pairs, reversed(shares), strict=True):
            result = result + (share - change.dot(result)) * move
        return step._replace(move=result, decrement=float(gradient.dot(result)))


class Curvature:
    """The steps that one information matrix gives. Its last parameter may be log theta.

    ``fixed`` is a linear function that the steps keep as it is, as in `maximise`.
    """

    def __init__(self, information: DenseInformation, n_coef: int, fixed: Array | None) -> None:
        self.information = information
        self.secants = Secants()
        matrix = information.matrix
        self._has_theta = len(matrix) > n_coef
        self._holds_theta = self._has_theta and fixed is not None and fixed[-1] != 0
        self._coef = DenseInformation(matrix[:-1, :-1]) if self._has_theta else information
        self._free: DenseInformation | Constrained = self._coef
        if fixed is not None and not self._holds_theta:
            self._free = Constrained(self._coef.matrix, fixed[:n_coef])

    def newton(self, point: Point) -> Step:
        """Return the Newton step, or the BFGS step once there are secants."""
        return self.secants.step(point.gradient, self._solve)

    def _solve(self, gradient: Array) -> Step:
        """Move the coefficients to their best at this theta, and theta along its profile."""
        if not self._has_theta:
            move = self._free.solve(gradient)
            return Step(move, float(gradient.dot(move)))
        mixed = self.information.matrix[-1, :-1]
        move = np.zeros(len(gradient))
        move[:-1] = self._free.solve(gradient[:-1])
        slope = float(gradient[-1] - mixed.dot(move[:-1]))
        regular = True
        if not self._holds_theta:
            sensitivity = self._free.solve(mixed)
            curvature = float(self.information.matrix[-1, -1] - mixed.dot(sensitivity))
            move[-1], regular = _theta_step(slope, curvature)
            move[:-1] -= move[-1] * sensitivity
        return Step(move, float(gradient.dot(move)), regular, slope)

    def restrained(self, point: Point, inequalities: Inequalities) -> Step:
        """Return the step that is best among those that obey some inequalities."""
        coef, solve = point.params[: len(self._coef.matrix)], self._coef.solve

        def best(gradient: Array) -> Array:
            return inequalities.restrain(coef, solve(gradient), solve)

        def taken(mixed: Array, move: Array) -> float:
            held = inequalities.binding(coef + move, solve)
            return float(mixed @ holding(self._coef.inverse(), held) @ mixed)

        return self._with_theta(point, best, taken, lambda move: float(point.gradient @ move))

    def proximal(self, point: Point, l1_weights: Array, concave: bool) -> Step:
        """Return the step that is best under an L1 penalty."""
        coef = point.params[: len(l1_weights)]
        curvature = self._coef.matrix if concave else self._coef.factor @ self._coef.factor.T

        def best(gradient: Array) -> Array:
            return lasso_step(curvature, gradient, coef, l1_weights)

        def taken(mixed: Array, move: Array) -> float:
            active = np.flatnonzero((coef + move != 0) | (l1_weights == 0))
            sensitivity = DenseInformation(curvature[np.ix_(active, active)]).solve(mixed[active])
            return float(mixed[active] @ sensitivity)

        return self._with_theta(point, best, taken, partial(_promise, point, l1_weights))

    def _with_theta(
        self,
        point: Point,
        best: Callable[[Array], Array],
        taken: Callable[[Array, Array], float],
        promise: Callable[[Array], float],
    ) -> Step:
        """Add theta's move to a step in which some of the coefficients are held.

        ``best`` gives their move for a gradient, ``taken`` what those that are then free take from
        theta's curvature, and ``promise`` the gain of a whole move to first order.
        """
        gradient = point.gradient[: len(self._coef.matrix)]
        move = best(gradient)
        if not self._has_theta:
            return Step(move, promise(move))
        mixed, own = self.information.matrix[-1, :-1], self.information.matrix[-1, -1]
        slope = float(point.gradient[-1] - mixed @ move)
        shift, regular = 0.0, True
        if not self._holds_theta:
            shift, regular = _theta_step(slope, own - taken(mixed, move))
            joint = best(gradient - shift * mixed)
            if promise(np.append(joint, shift)) > 0:
                move = joint
            else:  # The active set changed under it, so leave the two moves apart.
                shift, regular = _theta_step(point.gradient[-1], own)
        move = np.append(move, shift)
        return Step(move, promise(move), regular, slope)


def _promise(point: Point, l1_weights: Array, move: Array) -> float:
    """Return the gain of a move to first order, less what it adds to the L1 penalty."""
    n_coef = len(l1_weights)
    before = point.params[:n_coef]
    after = before + move[:n_coef]
    return float(point.gradient @ move - l1_weights @ (np.abs(after) - np.abs(before)))


def _theta_step(slope: float, curvature: float) -> tuple[float, bool]:
    """Return a move of log theta that goes uphill, and whether it is Newton's."""
    if abs(slope) < _THETA_STEP * abs(curvature):
        return slope / abs(curvature), bool(curvature > 0)
    return _THETA_STEP * float(np.sign(slope)), False
