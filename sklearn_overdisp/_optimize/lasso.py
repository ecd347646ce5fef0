"""The step of a proximal Newton method: a quadratic with an L1 penalty, solved exactly."""

import numpy as np

from .._families.special import TINY
from .._typing import Array, Mask
from .information import DenseInformation


def lasso_step(curvature: Array, gradient: Array, start: Array, l1_weights: Array) -> Array:
    """Maximise ``gᵀd - dᵀHd / 2 - Σ l1_weights |start + d|`` over the step d, by active sets.

    Where a coefficient ends at zero, its step is exactly minus its start.
    """
    coef = start.copy()
    signs = np.sign(start)
    pull = gradient.copy()
    active = (coef != 0) | (l1_weights == 0)
    size = np.sqrt(np.maximum(curvature.diagonal(), TINY))
    for _ in range(100 + 20 * len(coef)):
        at = np.flatnonzero(active)
        part = curvature[at[:, None], at]
        # A trace of damping picks one answer where columns determine each other.
        part.flat[:: len(at) + 1] *= 1 + 1e-12
        net = pull[at] - l1_weights[at] * signs[at]
        move = DenseInformation(part).solve(net)
        crossing = (l1_weights[at] > 0) & ((coef[at] + move) * signs[at] < 0)
        leaving = crossing
        if crossing.any():
            move, leaving = _stop_at_zero(part, net, coef[at], move, crossing)
        coef[at] += move
        coef[at[leaving]], active[at[leaving]] = 0.0, False
        pull -= move @ curvature[at]
        if crossing.any():
            continue
        excess = np.where(active, 0.0, np.abs(pull) - l1_weights * (1 + 1e-10)) / size
        entering = np.argsort(-excess)[: max(10, len(at))]
        entering = entering[excess[entering] > 0]
        if not len(entering):
            break
        active[entering] = True
        signs[entering] = np.sign(pull[entering])
    return coef - start


def _stop_at_zero(
    curvature: Array, net: Array, coef: Array, move: Array, crossing: Mask
) -> tuple[Array, Mask]:
    """Shorten a move so that no sign changes; return it with the coefficients that reach zero."""
    shares = np.where(crossing, -coef / np.where(crossing, move, 1.0), np.inf)
    first = shares.min()
    options = [(move * first, shares <= first)]
    if first > 0:
        options.append((np.where(crossing, -coef, move), crossing))
    return max(options, key=lambda each: each[0] @ (net - curvature @ each[0] / 2))
