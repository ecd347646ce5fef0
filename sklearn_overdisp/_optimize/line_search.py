"""Backtracking along a direction that goes uphill."""

import math
from collections.abc import Callable
from typing import Protocol, TypeVar

# A step has to gain this share of what it promises: Armijo's rule.
_SUFFICIENT = 1e-4
_MOST_TRIALS = 50


class Valued(Protocol):
    """An objective at some parameters."""

    @property
    def value(self) -> float:
        """The objective's value."""


P = TypeVar("P", bound=Valued)


def line_search(
    evaluate: Callable[[float], P | None],
    least: float,
    decrement: float,
    share: float = 1.0,
    shrink: float = 0.5,
    excess: Callable[[P], float] = lambda trial: 0.0,
) -> P | None:
    """Shorten a step until it gains, and return the point that it reaches; None if none does.

    ``evaluate`` takes the share of the step, and returns None where the objective does not exist.
    ``least`` is the present value less its rounding error, and ``decrement`` the slope along the
    whole step. ``excess`` says how many times too long a step was, by some other measure.
    """
    if not math.isfinite(decrement):
        return None
    for _ in range(_MOST_TRIALS):
        trial = evaluate(share)
        too_long = math.inf if trial is None else excess(trial)
        if trial and too_long <= 1 and trial.value >= least + _SUFFICIENT * share * decrement:
            return trial
        share *= min(shrink, 0.99 / too_long) if 1 < too_long < math.inf else shrink
    return None
