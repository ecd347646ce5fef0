"""A slow, sure maximum-likelihood reference for NB1, whose variance is ``mu + mu / theta``.

The likelihood need not be concave even with theta held. So the profile is swept over a fine grid in
both directions, by SciPy's trust-region method, and every peak on it is refined.
"""

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import digamma, polygamma

from . import oracle


def loglike(y, mu, theta):
    """Return the total log-probability."""
    if np.isinf(theta):
        return oracle.loglike(y, mu, theta).sum()
    size = np.maximum(mu * theta, 1e-300)
    with np.errstate(all="ignore"):
        z = np.where(y > 0, y, 1.0)
        ratio = np.log1p(z / size) - np.log1p(1 / theta)
        events = -z * oracle._log_gap((mu - z) / (1 + 1 / theta) / z, ratio + np.log(mu / z))
        events -= size * oracle._log_gap((z - mu) / (size + mu), ratio)
        events += oracle._stirling(z + size) - oracle._stirling(size) - oracle._stirling(z)
        events -= (np.log(2 * np.pi * z) + np.log1p(z / size)) / 2
    return np.where(y > 0, events, -size * np.log1p(1 / theta)).sum()


def solve(X, y, offset, step=0.5):
    """Return the highest log-likelihood, and its theta."""
    y, offset = np.asarray(y, float), np.broadcast_to(offset, len(y))
    Q = np.linalg.qr(np.column_stack([np.ones(len(y)), X - X.mean(axis=0)]))[0]

    def profile(log_theta, start):
        theta, events = np.exp(log_theta), y > 0

        def mean(gamma):
            return np.exp(np.clip(offset + Q @ gamma, -300, 100))

        def scores(gamma):
            size = mean(gamma) * theta
            rise = events * (digamma(np.maximum(y, 1) + size) - digamma(size + 1) + 1 / size)
            return size, size * (rise - np.log1p(1 / theta))

        def hessian(gamma):
            size, score = scores(gamma)
            bend = size**2 * (polygamma(1, np.maximum(y, 1) + size) - polygamma(1, size + 1)) - 1
            return -(Q.T * (score + events * bend)) @ Q

        found = minimize(
            lambda gamma: -loglike(y, mean(gamma), theta),
            start,
            jac=lambda gamma: -Q.T @ scores(gamma)[1],
            hess=hessian,
            method="trust-exact",
            options={"gtol": 1e-6},
        )
        return -found.fun, found.x

    flat = Q.T @ (np.log(y + y.mean()) - offset)
    value, poisson = oracle._newton(Q, y, offset, np.inf, flat)
    best = value, np.inf
    grid = np.arange(np.log(1e-3 / y.max()), np.log(1e4), step)
    for order, start in ((grid, flat), (grid[::-1], poisson)):
        fits = []
        for log_theta in order:
            fits.append(profile(log_theta, fits[-1][1] if fits else start))
        for k in range(1, len(order) - 1):
            if fits[k - 1][0] < fits[k][0] >= fits[k + 1][0]:
                peak = minimize_scalar(
                    lambda at, start=fits[k][1]: -profile(at, start)[0],
                    bounds=(order[k] - step, order[k] + step),
                    options={"xatol": 1e-6},
                )
                best = max(best, (-peak.fun, np.exp(peak.x)))
    return best
