"""The continuous ranked probability score of a count, in a time that does not depend on its size.

For independent draws X and X', the score of y is ``y - 2 E min(X, y) + E min(X, X')``. The first
expectation comes from the distribution function, and the second from the characteristic function.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.interpolate import CubicSpline, make_interp_spline

from .._typing import Array
from .distributions import CountDistribution, ZeroModifiedDistribution, negative_binomial, poisson
from .lognormal import Mixture
from .special import TINY

# The spacing, in log tan(t / 2), of the trapezoid rule, and how far it reaches beyond the bulk.
_STEP = 0.2
_REACH = 22.0
# Beyond this factor on the positive counts, E min(X, X') is found without a subtraction.
_LARGE_LIFT = 10.0
_AS_POISSON = 1e100
# A sum takes this many counts one by one, and leaves out a tail this small.
_TERMS = 30
_TAIL = 1e-6
# Beyond those, knots are at most this far apart in log count. Rows share them if their means are
# within the second figure times the spacing.
_WIDEST_SPACING = 0.125
_BAND = 32
_SPARE_KNOTS = 8
_BATCH_ITEMS = 2_000_000
# A function of the mean alone is interpolated from this many values to each unit of its logarithm.
_DENSITY = 40


def _integral(integrand: Callable[[float], Array], spread: Array) -> Array:
    """Integrate ``integrand(u) / u²`` over u = tan(t / 2) from 0 to infinity, and divide by 2π."""
    lowest = -_REACH - float(np.log1p(spread.max(initial=0.0)))
    total = np.zeros(len(spread))
    for u in np.exp(np.arange(lowest, _REACH, _STEP)):
        total += integrand(u) / u
    return total * _STEP / (2 * np.pi)


def _mean_minimum(mu: Array, size: Array) -> Array:
    """Return E min(X, X'): the mean less half the mean distance between two draws."""
    logs = np.log(np.maximum(mu, 1e-30))
    n_nodes = _DENSITY * np.ptp(logs) + 10
    if len(mu) > 2 * n_nodes and not np.ptp(size):
        nodes = np.linspace(logs.min() - 0.1, logs.max() + 0.1, int(n_nodes))
        distances = _half_distance(np.exp(nodes), size[0])
        return mu - np.exp(make_interp_spline(nodes, np.log(distances), 5)(logs))
    return mu - _half_distance(mu, size)


def _half_distance(mu: Array, size: Any) -> Array:
    variance = mu * (1 + mu / size)

    def integrand(u: float) -> Array:  # 1 - |φ|²
        return -np.expm1(-size * np.log1p(variance / size * (4 * u * u / (1 + u * u))))

    return _integral(integrand, np.sqrt(variance) + mu / size)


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


def _knots(low: float, top: float, spacing: float) -> tuple[Array, Callable[[Array], Array]]:
    """Return some counts, and a function that gives their weights in a sum over all below a limit.

    The first counts are added one by one. The terms are level from there up to ``low``, and a
    spline in the logarithm of the count follows them up to ``top``.
    """
    low = max(low, _TERMS)
    top = max(top, low) + _TERMS
    first = low - 4  # A spline is least exact at its ends.
    n_knots = int(np.log(top / first) / spacing) + _SPARE_KNOTS
    far = np.unique(np.geomspace(first, top, n_knots).round())
    area = CubicSpline(np.log(far), np.diag(far)).antiderivative()

    def weights(limits: Array) -> Array:
        near = 1.0 * (np.arange(_TERMS) < limits[:, None])
        near[:, -1] += np.clip(limits, _TERMS, low) - _TERMS
        beyond = area(np.log(np.clip(limits, low, top) - 0.5)) - area(np.log(low - 0.5))
        return np.hstack([near, beyond])

    return np.append(np.arange(_TERMS), far), weights


def _by_summing(dist: Any, shapes: list[Array], y: Array) -> Array:
    """Sum ``(F(k) - [k >= y])²`` over k, at counts that similar rows share.

    The sum is y, less twice that of the tails below y, plus that of all the squared tails.
    """
    tails = getattr(dist, "tails", partial(CountDistribution.tails, dist))
    positive = np.maximum(tails(np.zeros(1), *shapes)[:, 0], TINY)
    mean, variance = dist.stats(*shapes)
    # The mean of the positive counts, and their relative spread, say where knots are needed.
    centre = np.maximum(mean / positive, 1.0)
    spread = np.sqrt(np.maximum((variance + mean**2) / positive / centre**2 - 1, 0) + 1 / centre)
    spacing = 2 ** np.floor(np.log2(np.minimum(spread / 4, _WIDEST_SPACING)))
    kinds = pd.DataFrame({"spacing": spacing, "band": np.log(centre) // (_BAND * spacing)})
    sets = list(kinds.groupby(list(kinds)).indices.values())
    # A set's knots span the quantiles of the two rows that reach furthest, by four spreads.
    reach = (1 + spread) ** 4
    lowest = [rows[(centre[rows] / reach[rows]).argmin()] for rows in sets]
    highest = [rows[(centre[rows] * reach[rows]).argmax()] for rows in sets]
    lows = dist.isf(positive[lowest] * (1 - _TAIL), *(each[lowest] for each in shapes))
    tops = dist.isf(positive[highest] * _TAIL, *(each[highest] for each in shapes))
    result = np.full(len(y), np.nan)
    for own, low, top in zip(sets, lows, tops, strict=True):
        counts, weights = _knots(low, top, spacing[own[0]])
        whole = weights(np.array([np.inf]))[0]
        for rows in np.array_split(own, len(own) * len(counts) // _BATCH_ITEMS + 1):
            above = tails(counts, *(each[rows] for each in shapes))
            which, limits = pd.factorize(y[rows])
            capped = np.einsum("ij,ij->i", above, weights(limits)[which])
            result[rows] = y[rows] - 2 * capped + above**2 @ whole
    return np.maximum(result, 0.0)


def crps(distribution: Any, y: Array) -> Array:
    """Score each count under a frozen distribution from `Family.distribution`."""
    dist = distribution.dist
    shapes = list(np.broadcast_arrays(*distribution.args))
    if isinstance(dist, Mixture):
        result = np.empty(len(y))
        new = shapes[-1] > 0
        if new.any():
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
