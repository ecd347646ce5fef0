"""The continuous ranked probability score of a count, in a time that does not depend on its size.

For independent draws X and X', the score of y is ``y - 2 E min(X, y) + E min(X, X')``. The first
expectation comes from the distribution function, and the second from the characteristic function.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.interpolate import CubicSpline

from .._typing import Array
from .distributions import ZeroModifiedDistribution, negative_binomial, poisson
from .lognormal import Mixture

# The spacing, in log tan(t / 2), of the trapezoid rule, and how far it reaches beyond the bulk.
_STEP = 0.2
_REACH = 22.0
# Beyond this factor on the positive counts, E min(X, X') is found without a subtraction.
_LARGE_LIFT = 10.0
_AS_POISSON = 1e100
# A sum takes this many counts one by one, and leaves out a tail this small.
_TERMS = 30
_TAIL = 1e-6


def _integral(integrand: Callable[[float], Array], spread: Array) -> Array:
    """Integrate ``integrand(u) / u²`` over u = tan(t / 2) from 0 to infinity, and divide by 2π."""
    lowest = -_REACH - float(np.log1p(spread.max(initial=0.0)))
    total = np.zeros(len(spread))
    for u in np.exp(np.arange(lowest, _REACH, _STEP)):
        total += integrand(u) / u
    return total * _STEP / (2 * np.pi)


def _mean_minimum(mu: Array, size: Array) -> Array:
    """Return E min(X, X'): the mean less half the mean distance between two draws."""
    variance = mu * (1 + mu / size)

    def integrand(u: float) -> Array:  # 1 - |φ|²
        return -np.expm1(-size * np.log1p(variance / size * (4 * u * u / (1 + u * u))))

    return mu - _integral(integrand, np.sqrt(variance) + mu / size)


def _small_mean_minimum(mu: Array, size: Array) -> Array:
    """Return the same by Parseval's identity, which keeps its digits if nearly all draws are 0."""

    def integrand(u: float) -> Array:  # |1 - φ|²
        real, imaginary = (mu / size * 2 * each / (1 + u * u) for each in (u * u, u))
        length = -size * np.log1p(real * (2 + real) + imaginary**2) / 2
        angle = size * np.arctan2(imaginary, 1 + real)
        return np.asarray(np.expm1(length) ** 2 + 4 * np.exp(length) * np.sin(angle / 2) ** 2)

    return _integral(integrand, mu + mu / size)


def negbin_crps(y: Array, mu: Array, size: Any, lift: Any = 1.0) -> Array:
    """Score a negative binomial whose chances of the positive counts are multiplied by ``lift``."""
    y, mu, size, lift = np.broadcast_arrays(y, mu, np.minimum(size, _AS_POISSON), lift)
    # Counts weighted by their size follow the negative binomial with one more in its size.
    below = negative_binomial.cdf(y - 1, mu * (1 + 1 / size), size + 1)
    capped = mu * below + y * negative_binomial.sf(y, mu, size)
    least = np.empty(len(y))
    small = lift > _LARGE_LIFT
    for at, method in ((small, _small_mean_minimum), (~small, _mean_minimum)):
        if at.any():
            least[at] = method(mu[at], size[at])
    return np.maximum(y - 2 * lift * capped + lift**2 * least, 0.0)


def _by_summing(dist: Any, shapes: list[Array], y: Array) -> Array:
    """Sum ``(F(k) - [k >= y])²`` over k: term by term at first, and by a spline in log k beyond.

    The sum is y, less twice that of the tails below y, plus that of all the squared tails.
    """
    near = np.array([dist.sf(k, *shapes) for k in range(_TERMS)])
    capped = (near * (np.arange(_TERMS)[:, None] < y)).sum(axis=0)
    squares = (near**2).sum(axis=0)
    rows = np.flatnonzero(near[-1] > _TAIL)
    if len(rows):
        # The tail is flat up to `low`, and each row's knots span the counts over which it falls.
        shapes = [each[rows] for each in shapes]
        level = near[-1, rows]
        low = np.maximum(dist.isf(level * (1 - _TAIL), *shapes), _TERMS)
        top = np.maximum(dist.isf(_TAIL, *shapes), low) + _TERMS
        knots = np.geomspace(low - 4, top, int(8 * np.log(top / low).max()) + _TERMS).round()
        above = np.array([dist.sf(each, *shapes) for each in knots])
        capped[rows] += level * (np.clip(y[rows], _TERMS, low) - _TERMS)
        squares[rows] += level**2 * (low - _TERMS)
        for k, row in enumerate(rows):
            counts, at = np.unique(knots[:, k], return_index=True)
            tails = above[at, k, None] ** [1, 2]
            area = CubicSpline(np.log(counts), counts[:, None] * tails).antiderivative()
            start, middle, end = area(np.log(np.clip([0, y[row], np.inf], low[k], top[k]) - 0.5))
            capped[row] += middle[0] - start[0]
            squares[row] += end[1] - start[1]
    return np.maximum(y - 2 * capped + squares, 0.0)


def crps(distribution: Any, y: Array) -> Array:
    """Score each count under a frozen distribution from `Family.distribution`."""
    dist = distribution.dist
    shapes = list(np.broadcast_arrays(*distribution.args))
    if isinstance(dist, Mixture):
        result = np.empty(len(y))
        new = shapes[-1] > 0
        result[new] = _by_summing(dist, [each[new] for each in shapes], y[new])
        if not new.all():
            known = dist.family.distribution([each[~new] for each in shapes[:-1]])
            result[~new] = crps(known, y[~new])
        return result
    count, own = dist, shapes
    lift: Any = 1.0
    if isinstance(dist, ZeroModifiedDistribution):
        count = dist.count
        own = shapes[1:]
        lift = dist.lift(*shapes)
    if isinstance(count, type(poisson)):
        return negbin_crps(y, own[0], np.inf, lift)
    if isinstance(count, type(negative_binomial)):
        return negbin_crps(y, own[0], own[1], lift)
    return _by_summing(dist, shapes, y)
