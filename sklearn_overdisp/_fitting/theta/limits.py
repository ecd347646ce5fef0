"""Follow a constant theta to its limits: infinity, which is the Poisson model, and 0.

A climb in log theta never arrives at either. So it stops at a ceiling or a floor, and the limit is
fitted as a model of its own. Fits do that here, through a `Climber`. One with absorbed effects
moves theta within its own steps, until that `looks_poisson`.
"""

import math
from typing import Protocol, TypeVar

import numpy as np

from ..._optimize.convergence import Control, Status
from ..._optimize.information import DenseInformation
from ..._optimize.newton import Solution, maximise
from ..._optimize.objective import Objective
from ..._records import record
from ..._typing import Array

# Theta stops here on its way to 0, where truncated counts follow a logarithmic series.
LEAST_LOG_THETA = -18.0
# At the ceiling, overdispersion adds one part in this many to the largest count's variance.
_CEILING = 30.0
# The slope of the profile at infinity is read off this far above the ceiling, in log theta.
_BEYOND = 4.0
# A finite theta has to gain this much log-likelihood over the Poisson limit.
_TIE = 1e-9


def size_at(objective: Objective, mean: float) -> float:
    """Return the negative binomial size that a theta of 1 gives a count of some mean."""
    return float(objective.model.family.count.size([math.log(mean), 0.0]))


def ceiling(objective: Objective) -> float:
    """Return the log theta beyond which the profile is, in effect, a parabola in 1 / theta."""
    totals = objective.rows.totals
    size = size_at(objective, totals.events / totals.weight)
    return math.log(_CEILING * max(totals.counts.high, 1.0) / size)


def steep_below(objective: Objective) -> float:
    """Return the log theta above which the profile is so flat that a climb may end by mistake."""
    return ceiling(objective) - math.log(_CEILING)


def looks_poisson(objective: Objective, theta: float) -> bool:
    """Tell whether a theta is too large to be told from infinity, if it is still rising."""
    return math.isinf(theta) or math.log(theta) > ceiling(objective) + _BEYOND


class Peak(Protocol):
    """Where a climb ended."""

    @property
    def value(self) -> float:
        """The objective there."""

    @property
    def theta(self) -> float:
        """Theta there."""

    @property
    def status(self) -> Status:
        """Why it ended."""


P = TypeVar("P", bound=Peak)


class Climber(Protocol[P]):
    """The climbs that a kind of fit offers. Each starts at an earlier peak, or else at its own."""

    @property
    def objective(self) -> Objective:
        """The likelihood in which theta is free."""

    def free(self, start: P | None, log_theta: float, low: float, high: float) -> P:
        """Climb from a log theta, and stop if that leaves a range."""

    def held(self, start: P) -> P:
        """Climb with theta held where it is."""

    def at_infinity(self, start: P | None) -> P:
        """Fit the family's Poisson limit."""

    def slope(self, limit: P, log_theta: float) -> float:
        """Return the slope in log theta, with all else as it is in the Poisson limit."""


def follow_theta(climber: Climber[P], theta: float) -> P:
    """Climb to the nearest peak, which may lie at either of theta's limits."""
    top = ceiling(climber.objective)
    floor = LEAST_LOG_THETA if climber.objective.model.family.has_zero_part else -math.inf
    finite = None
    if math.log(theta) < top:
        finite = climber.free(None, math.log(theta), floor, top)
        if math.log(finite.theta) <= floor:
            return climber.held(finite)
        is_low = math.log(finite.theta) < steep_below(climber.objective)
        if is_low or finite.status not in (Status.CONVERGED, Status.STOPPED):
            return finite
    limit = climber.at_infinity(finite)
    if finite is None or finite.status is Status.STOPPED:
        if not climber.slope(limit, top + _BEYOND) < 0:
            return limit
        finite = climber.free(limit, top, floor, top + 2 * _BEYOND)
        if math.log(finite.theta) <= floor:
            finite = climber.held(finite)
    gain = finite.value - limit.value
    is_peak = finite.status is not Status.STOPPED
    return finite if is_peak and gain > _TIE * climber.objective.rows.totals.unit else limit


@record
class _NewtonClimber:
    """The climbs of a model that has no random effects or smooths."""

    objective: Objective
    coef: Array
    control: Control
    guess: DenseInformation | None

    def free(self, start: Solution | None, log_theta: float, low: float, high: float) -> Solution:
        return maximise(
            self.objective,
            np.append(self.coef if start is None else start.coef, log_theta),
            self.control,
            guess=self.guess if start is None else None,
            stop=lambda point, _: not low < point.params[-1] < high,
        )

    def held(self, start: Solution) -> Solution:
        only_theta = np.append(np.zeros(len(self.coef)), 1.0)
        return maximise(self.objective, start.params, self.control, fixed=only_theta)

    def at_infinity(self, start: Solution | None) -> Solution:
        coef = self.coef if start is None else start.coef
        return maximise(self.objective.with_theta(math.inf), coef, self.control)

    def slope(self, limit: Solution, log_theta: float) -> float:
        return float(self.objective(np.append(limit.coef, log_theta), second=False).gradient[-1])


def nearest_peak(
    objective: Objective,
    coef: Array,
    theta: float,
    control: Control,
    guess: DenseInformation | None = None,
) -> Solution:
    """Climb from some coefficients, and from a theta if that is a free constant."""
    if not objective.model.constant_theta:
        return maximise(objective, coef, control, guess=guess)
    return follow_theta(_NewtonClimber(objective, coef, control, guess), theta)
