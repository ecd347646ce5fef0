"""Describe where a climb on a marginal likelihood ended: its effects, and its covariance."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.linalg import block_diag

from ..._backends.rows import MemoryRows, Rows, Span
from ..._effects.random import GroupEffects
from ..._families.family import CountFamily
from ..._families.poisson import QuasiPoisson
from ..._optimize.convergence import Status
from ..._optimize.information import DenseInformation
from ..._optimize.newton import Solution, solution_at
from ..._typing import Array
from ..result import Fit, Integration, Marginal, describe
from ..row_terms import eliminate, with_added
from ..specification import Specification
from ..support.support import Support
from .laplace import InnerInformation, Laplace, Mode
from .outer import OuterSolution, profiled_information
from .quadrature import Quadrature
from .smoothing_error import SmoothDf, smooth_df

# Quadrature corrects a log-likelihood that is off by this much, which is 1 in the AIC.
_OFF = 0.5


def conditional(climb: OuterSolution) -> Solution:
    """Return the estimates as a solution of the model whose offset has the groups' effects."""
    laplace, mode = climb.laplace, climb.point.mode
    objective, rows = laplace.objective, laplace.given_rows
    if laplace.pattern.size:
        effects = laplace.pattern.dot(mode.values, mode.inner)
        pairs = zip(rows.blocks, rows.spans, strict=True)
        blocks = [with_added(block, effects[span], laplace.model.family) for block, span in pairs]
        rows = MemoryRows(rows.layout, blocks)
    objective = replace(objective, rows=rows)
    if objective.model.family.has_free_dispersion:
        objective = replace(objective, model=replace(objective.model, family=QuasiPoisson()))
    return solution_at(objective, mode.params, climb.n_iter, climb.status)


def _invert(matrix: Array, fit: Fit, n_params: int) -> Array:
    """Invert an information whose first parameters are a model's, holding whatever diverges."""
    kept = len(fit.params)
    own = np.eye(kept) if fit.finite is None else fit.finite
    theta = np.eye(n_params - kept)[:, : 0 if "theta zero" in fit.boundaries else None]
    finite = block_diag(own, theta, np.eye(len(matrix) - n_params))
    return np.asarray(finite @ DenseInformation(finite.T @ matrix @ finite).inverse() @ finite.T)


def _working_information(laplace: Laplace, mode: Mode, fit: Fit) -> InnerInformation:
    """Return H with the expected information, as mgcv does, where the model is a GLM."""
    model = laplace.model
    if laplace.n_inner_coef and isinstance(laplace, Quadrature):
        return laplace.information(mode, laplace.held_weight) or mode.information
    family = model.family
    # A Poisson model's observed information is the expected one.
    if not (laplace.n_inner_coef and model.is_glm and family.has_theta):
        return mode.information
    assert isinstance(family, CountFamily)
    weights = laplace.each(
        lambda k, b, _: b.counts.weigh(family.working_weight(mode.etas[k], np.exp(mode.etas[k][0])))
    )
    weight = np.concatenate(weights)
    products = fit.sums.information / laplace.dispersion, laplace.cross(mode.values, weight, 0)
    return laplace.information(mode, weight, products) or mode.information


def _covariance(climb: OuterSolution, fit: Fit, inner: InnerInformation, outer: Array) -> Array:
    """Return the covariance of the model's parameters and the Λs, given the outer information."""
    laplace, mode, n = climb.laplace, climb.point.mode, climb.laplace.n_inner_coef
    n_params = len(mode.params)
    if not n:
        return _invert(outer, fit, n_params)
    # Under REML the coefficients have their Bayesian covariance, given the variances.
    matrix = profiled_information(laplace, mode)[:n_params, :n_params]
    if laplace.model.is_glm:
        matrix[:n], matrix[:, :n] = 0.0, 0.0
        matrix[:n, :n] = inner.gram
    scale = np.append(mode.scale, np.ones(n_params - n))
    matrix = matrix * scale * scale[:, None] + np.diag(
        np.append(inner.prior, np.zeros(n_params - n))
    )
    covariance = _invert(matrix, fit, n_params) * scale * scale[:, None]
    if not laplace.terms:
        return covariance
    entries = slice(laplace.n_fixed, len(climb.free) - len(laplace.penalties))
    return np.asarray(block_diag(covariance, DenseInformation(outer).inverse()[entries, entries]))


def _group_effects(climb: OuterSolution, inner: InnerInformation) -> GroupEffects:
    laplace, mode, spans = climb.laplace, climb.point.mode, climb.laplace.pattern.spans
    sensitivity = inner.mode_sensitivity
    if not laplace.n_inner_coef:
        sensitivity = inner.grouped.solve(laplace.cross(mode.values, mode.weight, 0))
    return GroupEffects(
        whitenings=[term.whitening for term in laplace.terms],
        factors=mode.factors,
        modes=[mode.inner[span] for span in spans],
        mode_sensitivity=[sensitivity[span] for span in spans],
        covariances=[[e, f, each] for (e, f), each in inner.grouped.covariances().items()],
        elimination=inner.grouped.elimination()._asdict(),
        dispersion=laplace.dispersion,
    )


def _loglike(climb: OuterSolution, fit: Fit) -> float:
    """Return the log-likelihood at the coefficients, with only the random effects integrated."""
    laplace, mode = climb.laplace, climb.point.mode
    if not laplace.terms:
        return fit.sums.loglike
    if not laplace.n_inner_coef and not laplace.objective.shrinkage:
        return climb.point.value
    effects = mode.inner[: laplace.pattern.size]
    loglike = (
        fit.sums.loglike
        - (laplace.dispersion * effects @ effects + mode.information.grouped.logdet) / 2
    )
    return float(loglike + (mode.integral.correction if mode.integral else 0.0))


def _smooth_df(climb: OuterSolution, inner: InnerInformation, n_coef: int) -> SmoothDf:
    laplace, mode = climb.laplace, climb.point.mode
    if not len(laplace.penalties):
        return SmoothDf(np.ones(n_coef), np.ones(n_coef), 0.0)
    shares, coef = laplace.penalties.shares(mode.outer), mode.inner[laplace.pattern.size :]
    return smooth_df(inner.complement.inverse(), shares, coef)


def describe_climb(
    specification: Specification,
    rows: Rows,
    support: Support,
    climb: OuterSolution,
    outer: Array,
    error: float,
) -> Fit:
    """Describe a climb's end, given its outer information and the error in its log-likelihood."""
    laplace, mode = climb.laplace, climb.point.mode
    fit = describe(specification, rows, support, conditional(climb))
    inner = _working_information(laplace, mode, fit)
    # The covariance and the priors are kept for the log-likelihood as it was given.
    covariance = _covariance(climb, fit, inner, outer) / laplace.dispersion
    if climb.status is not Status.CONVERGED:
        covariance = np.full_like(covariance, np.nan)
    held = np.arange(len(fit.params), len(mode.params))  # A theta that the objective holds.
    loglike = _loglike(climb, fit)
    integration = Integration(laplace.n_nodes, 0.0 if mode.integral else error)
    if abs(error) > _OFF:
        loglike, integration = loglike + error, Integration(1, 0.0)
    marginal = Marginal(
        loglike,
        np.delete(np.delete(covariance, held, 0), held, 1),
        float(np.sqrt(covariance[held, held].sum())) or np.nan,
        _smooth_df(climb, inner, len(fit.parts[0].params)),
        mode.outer[len(mode.outer) - len(laplace.penalties) :] / math.sqrt(laplace.dispersion),
        integration,
        laplace.dispersion if laplace.terms and laplace.model.family.has_free_dispersion else None,
        None if laplace.n_inner_coef else partial(laplace.row_scores, mode),
    )
    # The conditional fit has the groups' effects in its offsets, but they belong to the rates.
    spans = laplace.each(
        lambda k, block, _: Span.of(laplace.model.family.log_mean(mode.etas[k]) - block.offset)
    )
    fit = replace(fit, sums=fit.sums._replace(log_rates=sum(spans, Span())), marginal=marginal)
    if laplace.terms:
        fit = fit.with_effects(eliminate(_group_effects(climb, inner), fit.objective, fit.params))
    if len(laplace.penalties):
        fit = fit.with_precision(laplace.penalties.precision(mode.outer) * laplace.dispersion)
    return fit
