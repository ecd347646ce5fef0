"""When a climb has gone far enough, and when new information is worth its cost.

Everything here is stated in the Newton decrement, gᵀH⁻¹g. That is about twice the log-likelihood
that is left to gain, and so the squared distance from the maximum, in standard errors.
"""

import math
from collections.abc import Callable
from enum import Enum

from .._families.special import TINY
from .._records import record
from .objective import Objective

# With a reused matrix, a prediction is trusted within these multiples of tol and of `close_enough`.
_NEAR_TOL = 100.0
_NEAR_ENOUGH = 1e3
# A climb is far from its maximum while this share of the objective is left to gain, for each pass
# that new information costs.
_FAR = 0.05
# Steps on an old matrix have all but stalled if each leaves this share of the last decrement.
_SLOW = 0.3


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
    is_rough: bool = False
    """Whether variances need only come within about an error of their estimates."""

    def say(self, message: str) -> None:
        """Report progress, if anyone listens."""
        if self.report is not None:
            self.report(message)


class Status(Enum):
    """Why a climb ended."""

    CONVERGED = "converged"
    STOPPED = "stopped by its caller's rule"
    STALLED = "stalled"
    OVERFLOWED = "overflowed"
    OUT_OF_STEPS = "out of steps"


def tolerance(objective: Objective, control: Control) -> float:
    """Return ``tol`` in the objective's units, which depend on the weights and the counts."""
    return control.tol * objective.rows.totals.unit


def close_enough(objective: Objective, control: Control) -> float:
    """Return the decrement at which a climb on an old matrix may hand over to one exact step.

    That step mends the estimates, but sums such as the information stay those from before it. Their
    relative error is about the square root of the decrement over the events of the rarest column.
    """
    rows, totals = objective.rows, objective.rows.totals
    events = rows.least_share * totals.n_rows * totals.event_weight / totals.weight
    if objective.penalty.l1_weights is not None:  # No such step follows.
        events = 0.0
    # At the default tol, the floor holds even a level with one event to seven digits.
    return tolerance(objective, control) * min(max(control.tol**0.75, 1e-5 * events), 10.0)


def next_is_negligible(
    objective: Objective, control: Control, decrement: float, rate: float
) -> bool:
    """Predict whether, on an old matrix, the step after this one would be `close_enough`.

    ``rate`` is this decrement over the last, and an old matrix keeps to about that rate.
    """
    enough = close_enough(objective, control)
    is_near = decrement <= max(_NEAR_TOL * tolerance(objective, control), _NEAR_ENOUGH * enough)
    return is_near and decrement * rate <= enough


def prediction_held(objective: Objective, control: Control, decrement: float) -> bool:
    """Tell whether the decrement that the last pass finds bears out `next_is_negligible`."""
    return decrement <= _NEAR_TOL * close_enough(objective, control)


def worth_forming(
    objective: Objective, control: Control, value: float, decrement: float, rate: float | None
) -> bool:
    """Tell whether new information would cost less than the steps that it saves.

    ``rate`` is how fast the decrement falls on the old matrix, or None if the matrix is new.
    """
    goal = close_enough(objective, control) + TINY
    cost = objective.rows.gram_cost
    share_left = decrement / (abs(value) + goal)
    if share_left > _FAR * cost:
        return True
    if rate is None:
        return False
    rate = rate or 2 * share_left  # Before a second step, guess from the distance.
    steps_left = math.log1p(decrement / goal) / max(-math.log(rate + TINY), 1e-3)
    # Within a standard error or so of the maximum, new information will last to the end.
    will_last = decrement * rate < 0.2 * objective.model.n_coef * objective.rows.totals.unit
    return steps_left > cost + 1.5 and (will_last or rate > _SLOW)
