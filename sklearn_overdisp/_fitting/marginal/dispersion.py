"""The dispersion that a quasi-likelihood's variances and smoothness are estimated under.

mgcv takes it from the deviance, which is far from the variance where counts are low. Pearson's
statistic divides each residual by a mean that was fitted to it. Here it is a ratio of sums::

    Σ c (y - μ)² / Σ c μ (1 - h)

for the leverages h. The weight c of a row is near 1 / μ where counts are large, as Pearson's is,
and levels off where they are small. It rests on the mean that the other rows give the row.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..._optimize.convergence import Control, Status
from ..._typing import Array
from .laplace import Laplace, Mode
from .outer import MANY_PENALTIES, Outer, OuterSolution, outer_point

# The squared residual has a variance near μ (μ + so many dispersions), whose inverse is the best c.
_LEVELLING = 4.0
# A climb is repeated until the log of its dispersion is this near to that of its residuals.
_SETTLED = 1e-4
# Or this near, where the climb itself ends roughly. Errors are then within a quarter of a percent.
_ROUGHLY_SETTLED = 5e-3
# While the gap is wider than this, a rough climb will do.
_FAR = 0.03
_MOST_ROUNDS = 30
# No round moves that by more than this multiple of the gap.
_LONGEST = 5.0
# Residuals this small, beside the counts, are rounding.
_LEAST = 1e-14


def moment_dispersion(
    laplace: Laplace, mode: Mode, leverage: Array | float, repeated: bool
) -> float:
    """Return the ratio, given ``aᵀH⁻¹a`` for each row a."""
    counts = [block.counts for block in laplace.rows.blocks]
    y = np.concatenate([each.y for each in counts])
    weight = np.concatenate([each.weigh(np.ones(len(each.y))) for each in counts])
    repeats, precision = (weight, 1.0) if repeated else (1.0, weight)
    mean = np.exp(np.concatenate([etas[0] for etas in mode.etas]))
    left = np.maximum(1 - leverage * mode.weight[0, 0] / repeats, 1e-9)
    from_others = np.maximum(y - (y - mean) / left, 0.0)
    c = repeats / (from_others + _LEVELLING * laplace.dispersion / precision)
    ratio = c @ (precision * (y - mean) ** 2) / (c @ (mean * left))
    return max(float(ratio), _LEAST * float(np.mean(precision * y)))


def first_dispersion(laplace: Laplace, mode: Mode, repeated: bool) -> Laplace:
    """Return the approximation at the dispersion that some means leave."""
    totals = laplace.rows.totals
    laplace = laplace.with_dispersion(totals.events / totals.n_obs(repeated))
    for _ in range(2):  # The weights depend a little on the dispersion itself.
        laplace = laplace.with_dispersion(moment_dispersion(laplace, mode, 0.0, repeated))
    return laplace


def settle_dispersion(
    climb: OuterSolution,
    climb_again: Callable[[Laplace, Outer, Control], OuterSolution],
    control: Control,
) -> OuterSolution:
    """Climb again under each new dispersion, and lengthen the moves by the secant method."""
    before: tuple[float, float] | None = None
    has_many = len(climb.laplace.penalties) > MANY_PENALTIES
    tol = max(_ROUGHLY_SETTLED if has_many else _SETTLED, control.tol, _FAR * control.is_rough)
    for _ in range(_MOST_ROUNDS):
        laplace, mode = climb.laplace, climb.point.mode
        held = math.log(laplace.dispersion)
        gap = math.log(moment_dispersion(laplace, mode, mode.leverage, control.repeated)) - held
        is_settled = abs(gap) < tol and (control.is_rough or not climb.is_rough)
        if climb.status is not Status.CONVERGED or is_settled:
            return climb
        stretch = 1.0
        if before is not None and abs(gap) < 1 and gap != before[1]:
            stretch = float(np.clip((held - before[0]) / (before[1] - gap), 1 / _LONGEST, _LONGEST))
        before = held, gap
        laplace = laplace.with_dispersion(math.exp(held + stretch * gap))
        if (point := outer_point(laplace, mode.outer, mode)) is None:
            return climb._replace(status=Status.STALLED)
        climb = climb_again(
            laplace, point, replace(control, is_rough=control.is_rough or abs(gap) > _FAR)
        )
    return climb._replace(status=Status.OUT_OF_STEPS)
