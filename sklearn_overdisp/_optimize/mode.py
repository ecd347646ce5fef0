"""The climb to the mode of some effects, which all act through the mean's predictor.

A step in them changes that predictor by a fixed vector, so a line search costs no product with the
design. Each kind of effect supplies its own Newton step, from its own `Information`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._typing import Array
from .convergence import Status
from .line_search import P, line_search

# No step raises the mean's predictor by more than this.
_LONGEST_STEP = 5.0


class Move(NamedTuple):
    """A Newton step, and the point that it starts from."""

    point: Any
    step: Array
    change: Any
    """What the step adds to each row's predictor."""
    decrement: float
    noise: float = 0.0
    """How far rounding may have moved the point's value."""
    end: Status | None = None
    """Why the climb should end at the point, if it should."""
    room: Any = 0.0
    """How far each row's predictor can rise before its mean counts for anything."""


def advance(move: Move, along: Callable[[Move, float], P]) -> P | None:
    """Take as much of a step as gains. ``along`` evaluates the rows at a share of it."""
    share = 1 / max(np.max(move.change / (_LONGEST_STEP + move.room)), 1.0)
    least = move.point.value - move.noise
    return line_search(partial(along, move), least, move.decrement, share)


def find_mode(
    start: P,
    newton: Callable[[P, int], Move | None],
    along: Callable[[Move, float], P],
    most_steps: int = 100,
) -> tuple[P, Status]:
    """Climb until a move ends it. ``newton`` takes a point and the number of steps so far."""
    point = start
    for number in range(most_steps):
        if (move := newton(point, number)) is None:
            return point, Status.STALLED
        if move.end is not None:
            return move.point, move.end
        if (reached := advance(move, along)) is None:
            return move.point, Status.STALLED
        point = reached
    return point, Status.OUT_OF_STEPS
