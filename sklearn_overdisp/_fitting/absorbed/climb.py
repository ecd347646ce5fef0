"""Newton's method for slopes beside fixed effects, and for Cox and Reid's theta."""

import math
from typing import NamedTuple

import numpy as np

from ..._families.family import CountFamily, Derivatives
from ..._families.response import Counts
from ..._families.special import TINY
from ..._optimize.absorbed import AbsorbedInformation, Dummies
from ..._optimize.convergence import Control, Status
from ..._optimize.information import DenseInformation
from ..._optimize.line_search import line_search
from ..._typing import Array, Mask

# The first steps are solved roughly. A climb that takes longer may be separated, which needs
# digits.
_ROUGH = 1e-3
_FINE = 1e-10
_ROUGH_STEPS = 6
# A step shows separation if it lowers some zeros, and moves nothing else by more than this share.
_STILL = 1e-6
# The longest steps in a log mean, and in log theta.
_MEAN_STEP = 8.0
_THETA_STEP = 1.5
# Counts are Poisson if theta exceeds every mean by this factor, and still rises.
_LOOKS_POISSON = 1e3


class _Point(NamedTuple):
    eta: Array
    found: Derivatives

    @property
    def value(self) -> float:
        return float(self.found.loglike)


class Climb:
    """The state of a climb in ``eta = X @ coef + D @ effects + offset``."""

    def __init__(self, X: Array, dummies: Dummies, counts: Counts, offset: Array) -> None:
        self.X = X
        self.dummies = dummies
        self.counts = counts
        self.coef = np.zeros(X.shape[1])
        self.effects = np.zeros(dummies.n_effects)
        self.eta = offset - offset.max()
        self.effects[: dummies.n_largest] = -offset.max()
        self.log_theta = math.inf
        self.theta_information = 0.0
        self.n_iter = 0
        self.separated: Mask | None = None
        """The rows that the last step shows to have a mean of 0, if any."""
        self.step: list[Array] = [self.coef, self.effects]
        self._match_totals()

    def _match_totals(self) -> None:
        """Start by scaling each factor's levels in turn to their events, as in raking."""
        dummies, counts = self.dummies, self.counts
        for columns in dummies.columns.T[::-1]:
            events, means = (
                np.maximum(np.bincount(columns, each, dummies.n_effects), TINY)
                for each in (counts.weighted, counts.weigh(np.exp(self.eta)))
            )
            self.effects += (move := np.log(events / means))
            self.eta += move.take(columns)

    def _at(self, family: CountFamily, eta: Array, in_theta: bool = False) -> _Point:
        etas = [eta, np.float64(self.log_theta)] if family.has_theta else [eta]
        return _Point(eta, family.derivatives(self.counts, etas, in_theta, True))

    def _newton_step(self, point: _Point) -> tuple[Array, Array, bool]:
        """Return the moves of the slopes and of the effects, and whether they are accurate."""
        X, D = self.X, self.dummies.matrix
        score = self.counts.weigh(point.found.scores[0])
        weight = self.counts.weigh(point.found.curvatures[0, 0])
        weighted = X * weight[:, None]
        right = np.column_stack([D.T @ weighted, score @ D])
        tolerance = _ROUGH if self.n_iter <= _ROUGH_STEPS else _FINE
        information = AbsorbedInformation(self.dummies, weight, tolerance)
        solved = information.solve(right)
        mixed, sensitivity = right[:, :-1], solved[:, :-1]
        complement = DenseInformation(X.T @ weighted - mixed.T @ sensitivity)
        slopes = complement.solve(score @ X - right[:, -1] @ sensitivity)
        return slopes, solved[:, -1] - sensitivity @ slopes, information.is_accurate

    def _move_theta(self, family: CountFamily, n_coef: int) -> float:
        """Take a step up ``loglike - log det(information) / 2``, and return its length.

        The determinant's slope is the sum of each row's leverage times the slope of its log weight.
        A row's leverage is taken to follow its shares of its levels' weights, which is exact for
        one factor, and the leverages add up to the number of coefficients.
        """
        dummies, counts = self.dummies, self.counts
        found = self._at(family, self.eta, True).found
        share = found.mean / (found.mean + math.exp(self.log_theta))
        weight = counts.weigh(share)
        totals = np.maximum(weight @ dummies.matrix, TINY)
        leverage = weight * (dummies.matrix @ (1 / totals))
        adjustment = n_coef / 2 * (leverage @ share) / leverage.sum()
        slope = found.scores[1] - adjustment
        # The largest factor's effects follow theta, which flattens its profile.
        mixed, own = (
            np.bincount(dummies.codes[0], counts.weigh(found.curvatures[0, k])) for k in (1, 0)
        )
        curvature = found.curvatures[1, 1] - mixed @ (mixed / np.maximum(own, TINY))
        curvature -= n_coef / 2 * (leverage @ (share * (1 - share))) / leverage.sum()
        self.theta_information = float(curvature)
        is_regular = abs(slope) < _THETA_STEP * curvature
        move = slope / curvature if is_regular else math.copysign(_THETA_STEP, slope)
        self.log_theta += move
        if move > 0 and self.log_theta > math.log(_LOOKS_POISSON * found.mean.max()):
            self.log_theta = math.inf
        return abs(move)

    def _shows_separation(self, move: Array) -> bool:
        """Tell whether a step proves that some zeros can fall without end, and mark them."""
        fall = -move.min()
        if fall < 0.5 or move.max() > _STILL * fall:
            return False
        if move[self.counts.at_events].min() < -_STILL * fall:
            return False
        self.separated = move < -1e-3 * fall
        return True

    def run(self, family: CountFamily, control: Control, enough: float, n_coef: int = 0) -> Status:
        """Climb until no log mean moves by more than ``enough``.

        With ``n_coef``, the number of slopes and effects, theta is estimated too.
        """
        point, theta_move = None, 0.0
        while self.n_iter < control.max_iter:
            self.n_iter += 1
            if n_coef:
                point = None
                theta_move = self._move_theta(family, n_coef)
                if self.log_theta == math.inf:
                    return self.run(family.limit.count, control, enough)
            point = point or self._at(family, self.eta)
            *self.step, is_accurate = self._newton_step(point)
            move = self.X @ self.step[0] + self.dummies.matrix @ self.step[1]
            longest = max(move.max(), -move.min())
            control.say(f"step {self.n_iter}: loss {-point.value:.10g}, longest move {longest:.2g}")
            if self._shows_separation(move):
                return Status.STOPPED
            if max(longest, 10 * theta_move) <= enough:
                self._take(1.0, self.eta + move)
                return Status.CONVERGED if is_accurate else Status.STALLED
            if (point := self._search(family, point, move)) is None:
                return Status.STALLED
        return Status.OUT_OF_STEPS

    def _search(self, family: CountFamily, point: _Point, move: Array) -> _Point | None:
        """Go as far along a step as gains."""
        shares = []

        def evaluate(share: float) -> _Point:
            shares.append(share)
            return self._at(family, self.eta + share * move)

        noise = 1e-12 * (abs(point.value) + self.counts.weighted.sum() + abs(self.counts.y_log_y))
        decrement = self.counts.total(point.found.scores[0] * move)
        first = min(1.0, _MEAN_STEP / max(move.max(), TINY))
        found = line_search(evaluate, point.value - noise, decrement, first)
        if found is not None:
            self._take(shares[-1], found.eta)
        return found

    def _take(self, share: float, eta: Array) -> None:
        self.coef = self.coef + share * self.step[0]
        self.effects = self.effects + share * self.step[1]
        self.eta = eta
