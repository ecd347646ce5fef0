"""Allow for a small sample, in which maximum likelihood understates every variance.

Theta comes out too large, since the coefficients have taken up some of the spread. Cox and Reid's
(1987) adjusted likelihood, ``loglike - log det(XᵀWX) / 2``, corrects that as REML does. Errors are
taken at its theta, with t on the residual degrees of freedom. The variance between a few groups
is too small for the same reason, by the share of them that the coefficients use.
Pearson's dispersion is too small where events are few, and a curve's smoothness is barely known.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import null_space
from scipy.optimize import minimize_scalar
from scipy.special import ndtri, stdtrit

from ..._backends.rows import Block, Span
from ..._fitting.result import Fit
from ..._fitting.row_terms import working_information
from ..._fitting.specification import integrates_mean
from ..._fitting.theta.limits import ceiling, size_at
from ..._optimize.convergence import Control
from ..._optimize.information import DenseInformation
from ..._optimize.model import Model
from ..._optimize.newton import Solution, maximise
from ..._optimize.objective import Objective
from ..._typing import Array, Sparse
from ..tests.between import Between
from .covariance import Covariance, Sampling

# The textbook's intervals stand unless one of those that hold their level is this much wider.
MATTERS = 1.05
# The adjusted log theta is sought this far below the estimate, or below theta's ceiling.
_REACH = 8.0
# Nor is it sought beyond this multiple of the most that a parabola would let it fall.
_MARGIN = 3.0
# It is found to within this.
_PRECISION = 0.01
# After so many parabolas, a bracketing search takes over.
_MOST_STEPS = 5
# A single parabola may do if log theta falls by less than this.
_NEAR = 0.2
# Up to this many groups for each degree of freedom, t alone covers about 93% or more.
_FEW_GROUPS = 1.3
# An inflation of less than this share is not worth working out.
_LEAST_SHARE = 0.01
# The bias of a dispersion is known to first order, which is no guide beyond this factor.
_MOST_INFLATION = 3.0
_ROUGHLY = Control(tol=1e-7, max_iter=30, reuse=False)


class SmallSample(NamedTuple):
    """What a fit keeps besides, if its covariance allows for a small sample."""

    textbook: Array
    """The large-sample covariance, which standard errors still come from."""
    theta: float
    """The adjusted theta, or the exponential of its intercept; NaN if it was not adjusted."""
    n_obs: float
    """The size of a normal sample whose variance would need the same correction."""
    inflation: float = 1.0
    """The factor on quasi-Poisson's dispersion."""


def t_over_z(df: float) -> float:
    """Return how much wider a 95% interval is by t than by the normal distribution."""
    return float(stdtrit(df, 0.975) / ndtri(0.975)) if df < math.inf else 1.0


def _most_fall(fit: Fit, n_coef: int) -> float:
    """Bound the fall in log theta, so that a large fit need not work it out.

    The adjustment's slope in log theta is at most half the number of coefficients, and a variance
    rises by no more than theta falls.
    """
    model, totals = fit.objective.model, fit.objective.rows.totals
    if np.isinf(fit.theta):  # Each count then bears on theta as the square of its mean.
        return math.log1p(n_coef * totals.weight * (totals.counts.high / totals.events) ** 2)
    information = fit.sums.theta_information
    if model.free_theta:
        span = model.spans[-1]
        information = 1 / fit.information.inverse_diagonal()[span].min(initial=np.inf)
    return n_coef / (2 * information) if information > 0 else math.inf


def _within(directions: Sparse | None, matrix: Array) -> Array:
    """Restate a symmetric matrix for some directions, if there are any."""
    return matrix if directions is None else np.asarray(directions.T @ (directions.T @ matrix).T)


def _lowest(
    loss: Callable[[float], float], low: float, high: float, guess: float, curvature: float
) -> float:
    """Minimise a loss that is nearly a parabola, or else search between some bounds."""
    tried = [high]
    for _ in range(_MOST_STEPS if low < guess < high else 0):
        tried.append(guess)
        *earlier, a, b = tried
        slope = (loss(b) - loss(a)) / (b - a)
        if earlier:
            first = earlier[-1]
            curvature = 2 * (slope - (loss(a) - loss(first)) / (a - first)) / (b - first)
        guess = (a + b) / 2 - slope / curvature
        if not (curvature > 0 and low < guess < high) or guess == a:
            break
        # The first curvature is that at the upper bound, which serves only near it.
        if abs(guess - b) < _PRECISION / 2 and (earlier or high - b < _NEAR):
            return b
    return float(minimize_scalar(loss, bounds=(low, high), options={"xatol": _PRECISION}).x)


def _interpolated(known: dict[float, Array], at: float) -> Array:
    """Read coefficients off the line through the nearest two that are known, unless far beyond."""
    near, *others = sorted(known, key=lambda each: abs(each - at))
    share = (at - near) / (others[0] - near) if others else math.inf
    if abs(share) > 1:
        return known[near]
    return known[near] + share * (known[others[0]] - known[near])


def _adjusted_theta(fit: Fit, most_fall: float) -> tuple[float, Array] | None:
    """Return Cox and Reid's theta, and what it adds to the covariance of the coefficients."""
    model, family = fit.objective.model, fit.specification.family
    rows = fit.objective.rows
    n_mean = len(model.bases[0])
    bases = model.bases[: len(family.parts) - 1]
    n_coef = sum(map(len, bases))
    coef = fit.params[:n_coef]
    # What diverges is held, but a likelihood is flat there and would not move it anyway.
    directions = None if fit.finite is None else fit.finite[:n_coef]
    if len(fit.parts[0].binding):
        directions = null_space(fit.parts[0].binding)
    finite = in_mean = None
    if directions is not None:
        finite = sparse.csr_array(directions[:, directions.any(axis=0)])
        in_mean = sparse.csr_array(directions[:n_mean, directions[:n_mean].any(axis=0)])
    has_terms = fit.specification.theta_has_terms and model.free_theta
    if has_terms and 0 not in fit.parts[-1].terms:
        return None

    top = ceiling(Objective(rows, Model(family, bases, (0.0,))))
    estimate = math.log(fit.theta) if has_terms else min(math.log(fit.theta), top)
    starts = {estimate: coef}

    @cache
    def refit(log_theta: float) -> Solution:
        held: Array | float = log_theta
        if has_terms:
            held = np.append(log_theta, fit.parts[-1].coef[1:])
            held = np.append(held, np.zeros(sum(b.recipes.shape[1] for b in bases)))
        objective = replace(fit.objective, model=Model(family, bases, (held,)))
        found = maximise(objective, _interpolated(starts, log_theta), _ROUGHLY)
        if found.converged:
            starts[log_theta] = found.params
        return found

    def information(log_theta: float, is_working: bool) -> Array:
        found = refit(log_theta)
        if not is_working:
            return found.information.matrix
        return working_information(found.objective, found.params)

    # NB1's likelihood learns of the mean from the spread too, which few rows cannot be trusted for.
    # So it takes the information of its working weights, as a GLM's errors always do.
    is_linear = not (family.is_glm or family.has_zero_part)

    @cache
    def loss(log_theta: float) -> float:
        matrix = _within(in_mean, information(log_theta, is_linear)[:n_mean, :n_mean])
        return DenseInformation(matrix).logdet / 2 - refit(log_theta).value

    def covariance(log_theta: float, is_working: bool) -> Array:
        return DenseInformation(_within(finite, information(log_theta, is_working))).inverse()

    reach = 1.5 * _REACH if estimate == top else min(_REACH, _MARGIN * most_fall)
    # The determinant's slope is about this share of its bound.
    mean = rows.totals.events / rows.totals.weight
    share = mean / (mean + fit.theta * size_at(fit.objective, mean))
    guess, curvature = estimate - share * most_fall, n_mean / (2 * most_fall)
    with np.errstate(all="ignore"):
        best = _lowest(loss, estimate - reach, estimate, guess, curvature)
        if not loss(best) < loss(estimate):
            return None
        more = covariance(best, not family.has_zero_part) - covariance(estimate, family.is_glm)
        if not DenseInformation(more).is_definite:
            values, vectors = np.linalg.eigh(more)
            more = (vectors * np.maximum(values, 0.0)) @ vectors.T
    return math.exp(best), _within(None if finite is None else finite.T, more)


def _for_theta(fit: Fit, covariance: Covariance, sampling: Sampling) -> tuple[Array, float, float]:
    """Return the covariance at the adjusted theta, that theta, and the degrees of freedom."""
    part = fit.parts[0]
    df = sampling.df_resid
    matrix, theta = covariance.matrix, np.nan
    if fit.specification.family.has_zero_part:  # Only the positive counts bear on theta.
        totals = fit.objective.rows.totals
        df = max(totals.event_weight / totals.weight * sampling.n_obs - len(part.params), 1.0)
    most_fall = _most_fall(fit, len(part.params))
    may_matter = t_over_z(df) * math.exp(min(most_fall, 1.0) / 2) > MATTERS
    if fit.marginal is None and may_matter and (found := _adjusted_theta(fit, most_fall)):
        theta, more = found
        matrix = matrix.copy()
        matrix[: len(more), : len(more)] += more
    return matrix, theta, df


def _least_count(repeated: bool, block: Block) -> Span:
    counts = block.counts
    sizes = counts.y if repeated else counts.weigh(counts.y)
    return Span.of(sizes[sizes > 0])


def _for_dispersion(fit: Fit, sampling: Sampling) -> float:
    """Return the factor by which Pearson's dispersion is too small.

    A large count raises its own fitted variance. If events come in clumps, as NB1's do, and each
    coefficient has m of them, the factor is ``1 + (dispersion - 1) / m``. The smallest count stands
    in for the 1, so that the unit of y does not matter.
    """
    if not fit.specification.family.has_free_dispersion or not sampling.df_resid > 0:
        return 1.0
    if fit.marginal and fit.marginal.dispersion:  # That estimate has no such bias.
        return 1.0
    rows = fit.objective.rows
    events = rows.totals.events / max(sampling.n_obs - sampling.df_resid, 1.0)
    if not sampling.dispersion > _LEAST_SHARE * events > 0:
        return 1.0
    least = rows.sum(partial(_least_count, sampling.repeated)).low
    return min(1 + max(sampling.dispersion - least, 0.0) / events, _MOST_INFLATION)


def _for_groups(fit: Fit, matrix: Array, between: Between, k: int) -> Array:
    """Inflate the variance of the coefficients that only a few groups inform, given the rest."""
    part, span = fit.parts[k], fit.objective.model.spans[k]
    inflation = between.inflation[part.slots]
    levels = np.unique(inflation[inflation > _FEW_GROUPS])
    if not len(levels) or not np.isfinite(matrix).all():
        return matrix
    information = DenseInformation(matrix[span, span]).inverse()
    result = matrix.copy()
    for level, rise in zip(levels, np.diff(levels, prepend=1.0), strict=True):
        slots = part.slots[inflation >= level]
        own = np.column_stack([part.basis.reduce(np.eye(1, len(part.coef), s)[0]) for s in slots])
        result[span, span] += rise * own @ DenseInformation(own.T @ information @ own).solve(own.T)
    return result


def _for_smoothness(fit: Fit, matrix: Array, sampling: Sampling) -> tuple[Array, float]:
    """Return the covariance with a share of the smoothness's, and its mean inflation of a row's.

    With many rows a Bayesian band needs none of it (Nychka, 1988), and with as many rows as columns
    it needs all. In between, their ratio holds the level in simulations.
    """
    share = min(len(fit.params) / sampling.n_obs, 1.0)
    if fit.marginal is None or not fit.specification.effects.curves or share < _LEAST_SHARE:
        return matrix, 1.0
    with np.errstate(all="ignore"):
        more = fit.marginal.smoothness_variance()
    result = matrix.copy()
    result[: len(more), : len(more)] += share * more
    information = fit.sums.information
    own = slice(len(information))
    new, old = (np.vdot(each[own, own], information) for each in (result, matrix))
    return result, float(new / old) if old > 0 else 1.0


def _largest_inflation(fit: Fit, old: Array, new: Array, n_parts: int) -> float:
    """Return the largest ratio of a coefficient's variances under two covariances."""
    rises = []
    for part, span in zip(fit.parts[:n_parts], fit.objective.model.spans, strict=False):
        is_known = ~part.undefined
        is_known[list(part.bound)] = False
        known = part.terms[is_known[part.terms]]
        before, after = (part.basis.expand(part.basis.expand(m[span, span]).T) for m in (old, new))
        rises.append(after.diagonal()[known] / before.diagonal()[known])
    return float(np.fmax.reduce(np.concatenate(rises), initial=1.0))


def allow_for_size(
    fit: Fit, covariance: Covariance, sampling: Sampling, between: list[Between]
) -> tuple[Covariance, SmallSample | None]:
    """Return the covariance that intervals and tests use, and what the textbook's would be."""
    matrix, theta, df = covariance.matrix, np.nan, np.inf
    is_regular = (
        not any(part.regularised for part in fit.parts) and "theta zero" not in fit.boundaries
    )
    # With absorbed effects, theta itself is already the adjusted one.
    is_biased = fit.specification.estimates_theta and not fit.specification.effects.n_levels
    if is_biased and sampling.df_resid > 0 and is_regular:
        matrix, theta, df = _for_theta(fit, covariance, sampling)
    is_reml = integrates_mean(fit.specification.family, fit.specification.effects.curves)
    for k, each in enumerate(between):
        if k or not is_reml:  # REML has allowed for the mean's.
            matrix = _for_groups(fit, matrix, each, k)
    inflation = 1.0
    if matrix is not covariance.matrix:
        inflation = _largest_inflation(fit, covariance.matrix, matrix, max(len(between), 1))
    matrix, of_curves = _for_smoothness(fit, matrix, sampling)
    of_dispersion = _for_dispersion(fit, sampling)
    if t_over_z(df) * (max(inflation, of_curves) * of_dispersion) ** 0.5 <= MATTERS:
        return covariance, None
    # A normal sample of n has the inflation n / (n - p).
    n_mean = len(fit.parts[0].params)
    n_obs = df + n_mean
    if inflation > 1 and not np.isnan(theta):
        n_obs = min(n_obs, n_mean * inflation / (inflation - 1))
    small = SmallSample(covariance.matrix, theta, n_obs, of_dispersion)
    return replace(covariance, matrix=matrix * of_dispersion, df=df), small
