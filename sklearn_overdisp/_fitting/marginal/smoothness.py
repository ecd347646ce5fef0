"""Try every curve at every smoothness: for a better peak, and for what not knowing it adds.

With the rows' weights held, a curve with the information G, the scores r and the prior deviations s
adds to the criterion::

    (s r)ᵀ A⁻¹ (s r) / 2 - log det(A) / 2,    where A = I + s G s

That costs no pass over the rows, so the whole range can be tried.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import softmax

from ..._optimize.information import DenseInformation
from ..._typing import Array, Indices, Mask
from .laplace import InnerInformation, Laplace, Mode

_DEVIATIONS = 10.0 ** np.arange(-7, 4.1, 0.25)
# Another peak is worth a climb if it promises to be this much higher.
_PROMISE = 0.2
# A model whose AIC is this much larger has essentially no support (Burnham and Anderson, 2004).
_DECISIVE = 10.0


class _Trials(NamedTuple):
    """A curve's fits along a line of deviations, one a row: the present one, and then the range."""

    criteria: Array
    aic: Array
    coef: Array
    axes: Array
    """Columns along which every fit's coefficients are independent."""
    variances: Array
    """Along those."""


class _Curve(NamedTuple):
    """A curve's penalised coefficients, with all others eliminated under their own priors."""

    own: Indices
    """The positions of its penalties."""
    deviations: Array
    diagonals: Array
    information: Array
    scores: Array
    """At coefficients of 0."""
    followers: Array
    """How all the inner coefficients move with each of its own."""

    def along(self, moved: Indices) -> _Trials:
        """Give some penalties each deviation in turn. One decomposition serves them all."""
        precisions = np.append(self.deviations[moved[0]], _DEVIATIONS)[:, None] ** -2
        own = self.diagonals[moved].sum(axis=0)
        rest = np.delete(self.deviations**-2, moved) @ np.delete(self.diagonals, moved, axis=0)
        scale = (own + rest) ** -0.5
        at_one = DenseInformation(np.eye(len(own)) + scale[:, None] * self.information * scale)
        root = solve_triangular(at_one.factor, np.diag(scale), lower=True, check_finite=False)
        vectors, values, _ = np.linalg.svd(np.nan_to_num(root * np.sqrt(own)))
        axes = root.T @ vectors
        # The penalty's share of each axis is 1 where the rows say nothing, and more only by error.
        shares = np.minimum(values**2, 1.0)
        variances = 1 / (1 - shares + precisions * shares)
        priors = rest + precisions * own
        coef = (variances * (self.scores @ axes) * (shares < 1 - 1e-9)) @ axes.T
        fits = coef @ self.scores
        logdets = at_one.logdet - np.log(variances * priors * scale**2).sum(axis=1)
        edf = len(own) - (priors * (variances @ axes.T**2)).sum(axis=1)
        aic = 2 * edf - fits - (priors * coef**2).sum(axis=1)
        return _Trials((fits - logdets) / 2, aic, coef, axes, variances)


def _curves(laplace: Laplace, mode: Mode, inner: InnerInformation) -> Iterator[_Curve]:
    penalties = laplace.penalties
    scores = laplace.coef_tdot(mode.score)
    for own in penalties.curves:
        diagonals = penalties.diagonals[own]
        if not (at := diagonals.any(axis=0)).any():
            continue
        mixed = mode.scale[~at, None] * inner.gram[np.ix_(~at, at)]
        falls = DenseInformation(inner.complement.matrix[np.ix_(~at, ~at)]).solve(mixed)
        information = inner.gram[np.ix_(at, at)] - mixed.T @ falls
        followers = np.eye(len(scores))[:, at]
        followers[~at] = -mode.scale[~at, None] * falls
        yield _Curve(
            np.arange(len(penalties))[own],
            np.abs(penalties.deviations(mode.outer)[own]),
            diagonals[:, at],
            information,
            information @ mode.params[: laplace.n_inner_coef][at] + scores[at],
            followers,
        )


def _best_peak(gains: Array, aic: Array) -> tuple[np.intp, ...] | None:
    """Choose along some lines of trials, given their differences from the present peak.

    The highest peak is not always the best. Where x is very skewed, the true curve bends far more
    in one place than the prior expects, and a peak that follows it is lower than one that misses
    it. So AIC overrules the criterion when it is decisive.
    """
    beside = np.pad(gains, ((0, 0), (1, 1)), constant_values=-np.inf)
    is_peak = (gains > beside[:, :-2]) & (gains >= beside[:, 2:])
    wanted = is_peak & (aic < -_DECISIVE)
    if not wanted.any():
        wanted = is_peak & (gains > _PROMISE) & (aic < _DECISIVE)
    best = np.where(wanted, gains, -np.inf).argmax()
    return np.unravel_index(best, gains.shape) if wanted.any() else None


def other_smoothness(laplace: Laplace, mode: Mode, free: Mask) -> tuple[Array, float] | None:
    """Return outer parameters near a better peak, if there is one, and what that would gain.

    A curve may fit well both nearly straight and wiggly, with a dip between. Uneven knots put those
    peaks many powers of ten apart.
    """
    outer, promise = mode.outer.copy(), 0.0
    first = len(outer) - len(laplace.penalties)
    for curve in _curves(laplace, mode, mode.information):
        if not free[first + curve.own].all():
            continue
        # A surface's deviations are tried all alike, and then each alone.
        every = np.arange(len(curve.own))
        lines = [every, *(every[:, None] if len(every) > 1 else [])]
        found = np.array([curve.along(moved)[:2] for moved in lines])
        gains, aic = (found[..., 1:] - found[-1, :, :1]).swapaxes(0, 1)
        if best := _best_peak(gains, aic):
            outer[first + curve.own[lines[best[0]]]] = _DEVIATIONS[best[1]]
            promise += gains[best]
    return None if np.array_equal(outer, mode.outer) else (outer, promise)


def smoothness_variance(laplace: Laplace, mode: Mode, inner: InnerInformation) -> Array:
    """Return what the inner coefficients' covariance gains by averaging over each smoothness.

    Each deviation has a flat prior (Gelman, 2006). Unlike a correction by derivatives, the average
    also widens a curve that was estimated as a straight line.
    """
    total = np.zeros_like(inner.gram)
    for curve in _curves(laplace, mode, inner):
        for k in range(len(curve.own)):
            trials = curve.along(np.array([k]))
            weights = softmax(trials.criteria[1:] + np.log(_DEVIATIONS))
            shifts = trials.coef[1:] - trials.coef[0]
            rises = weights @ trials.variances[1:] - trials.variances[0]
            more = (trials.axes * rises) @ trials.axes.T
            values, vectors = np.linalg.eigh(more + (shifts.T * weights) @ shifts)
            root = curve.followers @ vectors * np.sqrt(np.maximum(values, 0.0))
            total += root @ root.T
    return total
