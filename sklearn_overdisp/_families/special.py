"""The negative binomial log-probability, in two pieces that lose no digits.

``log P(y) = saturated(y, theta) - half_deviance(y, mu, theta)``. The gamma functions are all in
the first piece, which does not involve the mean. An infinite theta is the Poisson distribution.
"""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import digamma, gammaln, zeta

from .._typing import Array

TINY = float(np.finfo(float).tiny)
_LOG_2PI = float(np.log(2 * np.pi))
# A finite theta that no arithmetic can tell from an infinite one.
_ENDLESS = 1e100
# Below these, the plain forms of the gamma functions are the quicker, and good to 1e-12.
_PLAIN_COUNT = 1_100
PLAIN_THETA = 100
_MANY_ROWS = 200
_SERIES_FROM = 12.0
_POWERS = np.arange(1.0, 15.0, 2.0)
_STIRLING = np.array([1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156])
_SERIES = np.array([_STIRLING, -_POWERS * _STIRLING, _POWERS * (_POWERS + 1) * _STIRLING])


def _remainder(x: Array) -> Array:
    """Return R, x R' and x² R'', where R(x) is log Γ(x) less Stirling's approximation."""
    inverse = 1 / np.maximum(x, _SERIES_FROM)
    result: Array = _SERIES @ np.vander(inverse * inverse, len(_POWERS), increasing=True).T
    result *= inverse
    small = x < _SERIES_FROM
    z = x[small]
    log_z = np.log(z)
    above = z + 1
    result[:, small] = (
        gammaln(z) - (z - 0.5) * log_z + z - _LOG_2PI / 2,
        z * (digamma(above) - log_z) - 0.5,
        z * (z * zeta(2.0, above) - 1) + 0.5,
    )
    return result


def poisson_saturated(y: Array) -> Array:
    """Return the Poisson log-probability of each positive ``y`` at the mean ``y``."""
    if not len(y) or y[y.argmax()] < _PLAIN_COUNT:
        return np.asarray(y * np.log(y) - y - gammaln(y + 1))
    return -_remainder(y)[0] - (_LOG_2PI + np.log(y)) / 2


def saturated_change(y: Array, theta: Any) -> Array:
    """Return what a finite theta adds to `poisson_saturated`, and two derivatives in log theta.

    Theta is one number, or one for each y.
    """
    at = np.concatenate([y + theta, np.atleast_1d(theta)])
    if at.max(initial=0.0) < _PLAIN_COUNT and at[len(y) :].max(initial=0.0) < PLAIN_THETA:
        size = theta if np.ndim(theta) == 0 else np.tile(theta, 2)
        above = at + 1
        logs = np.log(at)
        share = size / at
        value = gammaln(at) - at * logs + at
        slope = size * (digamma(above) - logs) - share
        bend = slope + size * size * zeta(2.0, above) + share * (share - size)
        result = np.array([value, slope, bend])
        return result[:, : len(y)] - result[:, len(y) :]
    both = _remainder(at)
    at_sum, at_theta = both[:, : len(y)], both[:, len(y) :]
    share = theta / (y + theta)
    rest = y / (y + theta) / 2
    slope = share * at_sum[1] - at_theta[1]
    return np.array(
        [
            at_sum[0] - at_theta[0] - np.log1p(y / theta) / 2,
            slope + rest,
            slope + share * (share * at_sum[2] - rest) - at_theta[2],
        ]
    )


def log_ratio(y: Array, mu: Array, theta: Any) -> Array:
    """Return ``log((theta + y) / (theta + mu))``, accurate near 1 and near 0."""
    return np.copysign(np.log1p(np.abs(y - mu) / (theta + np.minimum(y, mu))), y - mu)


def half_deviance(y: Array, eta: Array, theta: Any) -> Array:
    """Return half of each row's deviance at the mean ``exp(eta)``.

    It is a sum of two terms of the form ``d - log(1 + d)``. Neither is negative, so they cannot
    cancel, however large the count or theta.
    """
    mu = np.exp(eta)
    events = np.where(y > 0, y, 1.0)
    gap = (mu - events) / events
    if np.ndim(theta) == 0 and np.isinf(theta):
        lift: Array = np.zeros(1)
        tail, at_zero = lift, mu
    else:
        lift = log_ratio(y, mu, theta)
        tail, at_zero = theta * ((y - mu) / (theta + mu) - lift), -theta * lift
        gap *= theta / (theta + mu)
    log_gap = np.where(gap > -0.5, np.log1p(np.maximum(gap, -0.5)), eta - np.log(events) + lift)
    return np.where(y > 0, np.maximum(events * (gap - log_gap) + tail, 0.0), at_zero)


def _saturated(y: Array, theta: Any) -> Array:
    return np.asarray(poisson_saturated(y) + saturated_change(y, theta)[0])


def log_probability(y: Array, eta: Array, theta: Any) -> Array:
    """Return each row's log-probability at the mean ``exp(eta)``, with one theta or its own."""
    theta = np.minimum(np.broadcast_to(theta, y.shape), _ENDLESS)
    events = y > 0
    saturated = np.zeros(len(y))
    if len(y) > _MANY_ROWS and theta.min() == theta.max():  # Each distinct count is done once.
        rows, values = pd.factorize(y[events])
        saturated[events] = _saturated(values, theta[0])[rows]
    else:
        saturated[events] = _saturated(y[events], theta[events])
    return saturated - half_deviance(y, eta, theta)


def size_information(mu: Array, size: Any) -> Array:
    """Return a negative binomial's expected information about its log size, at a fixed mean.

    It is ``size**2 (E[trigamma(size) - trigamma(size + y)] - mu / (size (size + mu)))``. Writing
    the trigamma function as an integral turns the expectation into the generating function of y,
    and the trapezoid rule in log t is then exact to rounding.
    """
    size = np.broadcast_to(size, mu.shape)
    step = 0.3
    total = np.zeros(len(mu))
    depth = np.log1p(np.max((1 + mu) / size, initial=0.0))
    for u in np.exp(np.arange(-10 - min(depth, 40.0), 4.0, step)):
        t = u / size
        drop = -np.expm1(-t)
        some = -np.expm1(-size * np.log1p(mu / size * drop))
        total += u * np.exp(-u) * (t / drop * some + np.expm1(-mu * t))
    return np.maximum(step * size * total, 0.0)
