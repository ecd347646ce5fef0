"""Newton's method for slopes beside fixed effects, and for Cox and Reid's theta."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from ..._backends.rows import Block
from ..._backends.threads import together
from ..._families.family import CountFamily, Derivatives
from ..._families.poisson import Poisson
from ..._families.special import TINY
from ..._optimize.absorbed import AbsorbedInformation
from ..._optimize.convergence import Control, Status
from ..._optimize.information import DenseInformation
from ..._optimize.mode import Move, advance, find_mode
from ..._optimize.objective import Objective
from ..._typing import Array, Mask
from ..support.separation import FAR
from ..theta.limits import looks_poisson
from .within import Within, level_sums

# The rounds of the start. Two leave two or three of Newton's steps.
_RAKINGS = 2
# The first steps are solved roughly. A climb that takes longer may be separated, which needs
# digits.
_ROUGH = 1e-3
_FINE = 1e-10
_ROUGH_STEPS = 6
# A step shows separation if it lowers some zeros, and moves nothing else by more than this share.
_STILL = 1e-6
# The longest step in log theta.
_THETA_STEP = 1.5
# Poisson steps give the negative binomial its start, once no log mean moves by more than this.
_NEAR = 1.0


class _Point(NamedTuple):
    vector: Array
    """For the columns within the levels."""
    eta: Array
    found: Derivatives

    @property
    def value(self) -> float:
        return float(self.found.loglike)


class Climb:
    """A climb in ``eta = X @ coef + D @ effects + offset``."""

    def __init__(
        self, within: Within, block: Block, objective: Objective, control: Control
    ) -> None:
        """Take the rows, and the objective whose family and theta are wanted."""
        self.within = within
        self.counts = block.counts
        self.objective = objective
        self.control = control
        self.family: CountFamily = Poisson()
        self.log_theta = math.inf
        self.theta_information = 0.0
        self.n_iter = 0
        self.separated: Mask | None = None
        """The rows that the last step shows to have a mean of 0, if any."""
        self.cleared: Mask = np.zeros(len(block.offset), bool)
        """Rows that only seemed to, since they have a value far from the rest of its column."""
        self.step: Array = np.empty(0)
        self._events = np.maximum(self.counts.weighted @ within.dummies.matrix, TINY)
        self.point = self._first_point(block.offset)

    def _first_point(self, offset: Array) -> _Point:
        """Move the effects and the slopes in turn, at a third of the cost of Newton's steps."""
        dummies, n_slots = self.within.dummies, self.within.design.layout.n_slots
        vector = np.zeros(n_slots + dummies.size)
        vector[n_slots : n_slots + dummies.n_largest] = -offset.max()
        point = self._raked(vector, offset - offset.max())
        for _ in range(_RAKINGS if self.within.free.any() else 0):
            point = self._with_slopes_moved(point)
            point = self._raked(point.vector, point.eta)
        return point

    def _raked(self, vector: Array, eta: Array) -> _Point:
        """Scale each factor's levels in turn to their events, which is exact for that factor."""
        dummies = self.within.dummies
        coef, effects = np.split(vector.copy(), [len(vector) - dummies.size])
        for k in np.argsort(dummies.sizes, kind="stable"):
            codes, span = dummies.codes[k], dummies.spans[k]
            means = np.bincount(codes, self.counts.weigh(np.exp(eta)), dummies.sizes[k])
            move = np.log(self._events[span] / np.maximum(means, TINY))
            effects[span] += move
            eta = eta + move.take(codes)
        return self._at(np.append(coef, effects), eta)

    def _with_slopes_moved(self, point: _Point) -> _Point:
        """Take Newton's step in the slopes alone."""
        design, slots = self.within.design, self.within.slots[self.within.free]
        gram = self.within.gram(self.counts.weigh(point.found.curvatures[0, 0]), slots)
        gradient = design.tdot(self.counts.weigh(point.found.scores[0]))[slots]
        step = np.zeros(len(point.vector))
        step[slots] = DenseInformation(gram).solve(gradient)
        change = design.dot(step[: design.layout.n_slots])
        move = Move(point, step, change, float(gradient @ step[slots]))
        return advance(move, self._along) or point

    def _at(self, vector: Array, eta: Array, in_theta: bool = False) -> _Point:
        etas = [eta, np.float64(self.log_theta)] if self.family.has_theta else [eta]
        return _Point(vector, eta, self.family.derivatives(self.counts, etas, in_theta, True))

    def _along(self, move: Move, share: float) -> _Point:
        return self._at(move.point.vector + share * move.step, move.point.eta + share * move.change)

    def _newton_step(self, score: Array, weight: Array) -> tuple[Array, bool]:
        """Return the step as a vector, and whether it is accurate."""
        design, dummies = self.within.design, self.within.dummies
        slots = self.within.slots[self.within.free]
        tolerance = _ROUGH if self.n_iter <= _ROUGH_STEPS else _FINE
        by_level = score @ dummies.matrix
        mixed, gram = together(
            partial(level_sums, design, dummies, weight, slots),
            partial(self.within.gram, weight, slots),
        )
        of_effects = AbsorbedInformation(dummies, weight, tolerance)
        solved = of_effects.solve(np.column_stack([mixed, by_level]))
        sensitivity, effects = solved[:, :-1], solved[:, -1]
        complement = DenseInformation(gram - mixed.T @ sensitivity)
        coef = np.zeros(design.layout.n_slots)
        coef[slots] = complement.solve(design.tdot(score)[slots] - by_level @ sensitivity)
        return np.append(coef, effects - sensitivity @ coef[slots]), of_effects.is_accurate

    def _move_theta(self, point: _Point) -> float:
        """Take a step up ``loglike - log det(information) / 2``, and return its length.

        The determinant's slope is the sum of each row's leverage times the slope of its log weight.
        A row's leverage is taken to follow its shares of its levels' weights, which is exact for
        one factor, and the leverages add up to the number of coefficients.
        """
        dummies, counts = self.within.dummies, self.counts
        found = self._at(point.vector, point.eta, True).found
        share = found.mean / (found.mean + math.exp(self.log_theta))
        weight = counts.weigh(share)
        leverage = weight * (dummies.matrix @ (1 / np.maximum(weight @ dummies.matrix, TINY)))
        leverage *= (dummies.rank + self.within.free.sum()) / leverage.sum()
        # The bias that this removes is in the unit of the row's weight, unless that repeats it.
        if counts.weight is not None:
            leverage *= np.minimum(counts.weight, 1.0) if self.control.repeated else counts.weight
        slope = found.scores[1] - leverage @ share / 2
        # The largest factor's effects follow theta, which flattens its profile.
        mixed, own = (
            np.bincount(dummies.columns[:, 0], counts.weigh(found.curvatures[0, k])) for k in (1, 0)
        )
        curvature = found.curvatures[1, 1] - mixed @ (mixed / np.maximum(own, TINY))
        curvature -= leverage @ (share * (1 - share)) / 2
        self.theta_information = float(curvature)
        is_regular = abs(slope) < _THETA_STEP * curvature
        move = slope / curvature if is_regular else math.copysign(_THETA_STEP, slope)
        self.log_theta += move
        if move > 0 and looks_poisson(self.objective, math.exp(self.log_theta)):
            self.family, self.log_theta, self.theta_information = Poisson(), math.inf, 0.0
        return float(abs(move))

    def _shows_separation(self, change: Array) -> bool:
        """Tell whether a step suggests that some zeros can fall without end, and mark them."""
        change = np.where(self.cleared, 0.0, change) if self.cleared.any() else change
        fall = -change.min()
        if fall < 0.5 or change.max() > _STILL * fall:
            return False
        if change[self.counts.at_events].min() < -_STILL * fall:
            return False
        self.separated = change < -1e-3 * fall
        return True

    def _run(self, enough: float) -> Status:
        """Climb until no log mean moves by more than ``enough``."""
        counts = self.counts
        size = counts.weighted.sum() + abs(counts.y_log_y)

        def newton(point: _Point, _: int) -> Move:
            self.n_iter += 1
            theta_move = 0.0
            if self.family.has_theta and self.objective.model.free_theta:
                theta_move = self._move_theta(point)
                point = self._at(point.vector, point.eta)
            score = counts.weigh(point.found.scores[0])
            weight = counts.weigh(point.found.curvatures[0, 0])
            self.step, is_accurate = self._newton_step(score, weight)
            change = self.within.times(self.step, self.within.design)
            longest = max(change.max(), -change.min())
            progress = f"loss {-point.value:.10g}, longest move {longest:.2g}"
            self.control.say(f"step {self.n_iter}: {progress}")
            end = Status.STOPPED if self._shows_separation(change) else None
            if end is None and max(longest, 10 * theta_move) <= enough:
                point = point._replace(vector=point.vector + self.step, eta=point.eta + change)
                end = Status.CONVERGED if is_accurate else Status.STALLED
            noise = 1e-12 * (abs(point.value) + size)
            # A far value can sink a row's mean so low that a long way back is harmless.
            room = np.maximum(-FAR - point.eta, 0.0) if longest > _NEAR else 0.0
            return Move(point, self.step, change, float(score @ change), noise, end, room)

        most_steps = self.control.max_iter - self.n_iter
        self.point, status = find_mode(self.point, newton, self._along, most_steps)
        return status

    def run(self) -> Status:
        """Climb to the maximum, or until a step shows that some rows are separated."""
        model = self.objective.model
        enough = max(self.control.tol, 1e-14) ** 0.5
        self.separated = None
        if self.family.has_theta:  # It goes on from an earlier run.
            return self._run(enough)
        status = self._run(_NEAR if model.family.has_theta else enough)
        if not model.family.has_theta or status is Status.STOPPED:
            return status
        self.family = model.family.count
        self.log_theta = model.held[0] if model.held else math.log(2.0)
        self.point = self._at(self.point.vector, self.point.eta)
        return self._run(enough)
