"""Describe where a climb on a marginal likelihood ended: its effects, and its covariance."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from ..._backends.rows import MemoryRows, Rows, Span
from ..._effects.random import GroupEffects, finest
from ..._families.family import CountFamily
from ..._families.poisson import QuasiPoisson
from ..._optimize.convergence import Status
from ..._optimize.information import DenseInformation
from ..._optimize.newton import Solution, solution_at
from ..._typing import Array, Indices
from ..result import Fit, Integration, Marginal, describe
from ..row_terms import eliminate, with_added
from ..specification import Specification
from ..support.support import Support
from .laplace import InnerInformation, Laplace, Mode
from .outer import OuterSolution, profiled_information
from .quadrature import Quadrature
from .smoothing_error import SmoothDf, smooth_df
from .smoothness import smoothness_variance

# Quadrature corrects a log-likelihood that is off by this much, which is 1 in the AIC.
_OFF = 0.5
# The sum of the predictions stands for a total, unless it is so many errors from its expectation.
_FAR_SHORT = 1.9


class Integrated(NamedTuple):
    """The climb on a marginal likelihood, or on one of its factors."""

    climb: OuterSolution
    information: Array = np.empty((0, 0))
    """About its outer parameters, if the covariance needs that."""
    error: float = np.nan
    """What quadrature would add to its log-likelihood, if that is known."""
    positions: Indices | slice = slice(None)
    """Of its model's parameters, among the whole model's."""


def conditional(climb: OuterSolution) -> Solution:
    """Return the estimates as a solution of the model whose offset has the groups' effects."""
    laplace, mode = climb.laplace, climb.point.mode
    objective, rows = laplace.objective, laplace.given_rows
    if laplace.pattern.size:
        effects = laplace.effects_dot(mode.values, mode.inner)
        pairs = zip(rows.blocks, rows.spans, strict=True)
        blocks = [
            with_added(block, list(effects[:, span]), laplace.model.family) for block, span in pairs
        ]
        rows = MemoryRows(rows.layout, blocks)
    objective = replace(objective, rows=rows)
    if objective.model.family.has_free_dispersion:
        objective = replace(objective, model=replace(objective.model, family=QuasiPoisson()))
    return solution_at(objective, mode.params, climb.n_iter, climb.status)


def _finite_directions(fit: Fit, n_params: int) -> Array:
    """Return columns that span the parameters which do not diverge. A held theta comes last."""
    kept = len(fit.params)
    own = np.eye(kept) if fit.finite is None else fit.finite
    theta = np.eye(n_params - kept)[:, : 0 if "theta zero" in fit.boundaries else None]
    return np.asarray(block_diag(own, theta))


def _invert(matrix: Array, finite: Array) -> Array:
    """Invert an information whose first parameters are a model's, holding whatever diverges."""
    finite = block_diag(finite[:, finite.any(axis=0)], np.eye(len(matrix) - len(finite)))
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
    weight = np.concatenate(weights)[None, None]
    products = fit.sums.information / laplace.dispersion, laplace.cross(mode.values, weight[0], 0)
    return laplace.information(mode, weight, products) or mode.information


def _covariance(piece: Integrated, finite: Array, gram: Array) -> Array:
    """Return the covariance of a climb's parameters and its Λs. A GLM's rests on ``gram``."""
    laplace, mode = piece.climb.laplace, piece.climb.point.mode
    n, n_params = laplace.n_inner_coef, len(mode.params)
    if not n:
        return _invert(piece.information, finite)
    # Under REML the coefficients have their Bayesian covariance, given the variances.
    matrix = profiled_information(laplace, mode)[:n_params, :n_params]
    if laplace.model.is_glm:
        matrix[:n], matrix[:, :n] = 0.0, 0.0
        matrix[:n, :n] = gram
    scale = np.append(mode.scale, np.ones(n_params - n))
    matrix = matrix * scale * scale[:, None] + np.diag(
        np.append(laplace.penalties.is_penalised, np.zeros(n_params - n))
    )
    covariance = _invert(matrix, finite) * scale * scale[:, None]
    if not laplace.terms:
        return covariance
    entries = slice(laplace.n_fixed, len(piece.climb.free) - len(laplace.penalties))
    of_factors = DenseInformation(piece.information).inverse()[entries, entries]
    return np.asarray(block_diag(covariance, of_factors))


def _joint_covariance(
    climb: OuterSolution, pieces: list[Integrated], fit: Fit, gram: Array
) -> Array:
    """Return that of the whole model. The pieces are independent."""
    n_params = len(climb.point.mode.params)
    finite = _finite_directions(fit, n_params)
    blocks, order, n_placed = [], [], n_params
    for piece in pieces:
        blocks.append(_covariance(piece, finite[piece.positions], gram))
        positions = np.arange(n_params)[piece.positions]
        n_entries = len(blocks[-1]) - len(positions)
        order += [*positions, *range(n_placed, n_placed + n_entries)]
        n_placed += n_entries
    back = np.argsort(order)
    covariance: Array = block_diag(*blocks)[np.ix_(back, back)]
    return covariance if climb.status is Status.CONVERGED else covariance * np.nan


def _shortfalls(climb: OuterSolution, pieces: list[Integrated], k: int) -> tuple[Array, bool]:
    """Return `GroupEffects.shortfalls` by the groups of a term, and `GroupEffects.is_short`.

    A second piece is a hurdle's zero part, whose effects are independent of the first's.
    """
    family, codes = climb.laplace.model.family, climb.laplace.terms[k].codes
    by_block = zip(*climb.point.mode.etas, strict=True)
    etas = [np.concatenate(each) if np.ndim(each[0]) else each[0] for each in by_block]
    means = np.exp(family.log_mean(etas))
    weights = np.concatenate(
        [b.counts.weigh(np.ones(len(b.offset))) for b in climb.laplace.rows.blocks]
    )
    at_modes = np.bincount(codes, weights * means)
    result = np.zeros(len(at_modes))
    for part, (own, *_) in enumerate(pieces):
        expected = np.zeros(len(codes))
        for weight, move in own.laplace.likely_moves(own.point.mode) if own.laplace.terms else ():
            moved = [*etas[:part], etas[part] + move, *etas[part + 1 :]]
            expected += weight * np.exp(family.log_mean(moved))
        result += np.nan_to_num(
            np.log(np.bincount(codes, weights * expected) / at_modes), posinf=0, neginf=0
        )
    error = np.sqrt(climb.laplace.dispersion * weights @ family.variance(etas, means))
    return result, bool(abs(at_modes @ np.expm1(result)) > _FAR_SHORT * error)


def _group_effects(
    climb: OuterSolution, pieces: list[Integrated], inner: InnerInformation
) -> GroupEffects:
    laplace, mode, spans = climb.laplace, climb.point.mode, climb.laplace.pattern.spans
    sensitivity = inner.mode_sensitivity
    if not laplace.n_inner_coef or laplace.n_parts > 1:
        mixed = [laplace.cross(mode.values, mode.weight[:, k], k) for k in range(laplace.n_parts)]
        sensitivity = inner.grouped.solve(np.hstack(mixed))
    modes = [mode.inner[span] for span in spans]
    with np.errstate(all="ignore"):
        shortfalls, is_short = _shortfalls(climb, pieces, finest(mode.factors, modes))
    return GroupEffects(
        whitenings=[term.whitening for term in laplace.terms],
        factors=mode.factors,
        modes=modes,
        mode_sensitivity=[sensitivity[span] for span in spans],
        covariances=[[e, f, each] for (e, f), each in inner.grouped.covariances().items()],
        elimination=inner.grouped.elimination()._asdict(),
        dispersion=laplace.dispersion,
        parts=[term.part for term in laplace.terms],
        tied=[k for k, t in enumerate(laplace.terms) if len(t.entries) < len(t.whitening)],
        shortfalls=shortfalls,
        is_short=is_short,
    )


def _loglike(pieces: list[Integrated], fit: Fit) -> tuple[float, Integration]:
    """Return the log-likelihood at the coefficients, with only the random effects integrated."""
    loglike, error, n_nodes = fit.sums.loglike, 0.0, 1
    mixed = [piece for piece in pieces if piece.climb.laplace.terms]
    for piece in mixed:
        laplace, mode = piece.climb.laplace, piece.climb.point.mode
        effects = mode.inner[: laplace.pattern.size]
        loglike -= (laplace.dispersion * effects @ effects + mode.information.grouped.logdet) / 2
        loglike += mode.integral.correction if mode.integral else 0.0
        if len(pieces) == 1 and not (laplace.n_inner_coef or laplace.objective.shrinkage):
            loglike = piece.climb.point.value  # It allows for the last step to the mode.
        error += 0.0 if mode.integral else piece.error
        n_nodes = max(n_nodes, laplace.n_nodes)
    if abs(error) > _OFF or (n_nodes > 1 and np.isfinite(error)):
        return float(loglike + error), Integration(n_nodes, 0.0)
    return float(loglike), Integration(n_nodes, error if mixed else np.nan)


def _smooth_df(climb: OuterSolution, inner: InnerInformation, n_params: int) -> SmoothDf:
    laplace, mode = climb.laplace, climb.point.mode
    if not len(laplace.penalties):
        return SmoothDf(np.ones(n_params), np.ones(n_params), 0.0)
    shares, coef = laplace.penalties.shares(mode.outer), mode.inner[laplace.pattern.size :]
    edf, ranks, uncertainty = smooth_df(inner.complement.inverse(), shares, coef)
    others = np.ones(n_params - len(edf))
    return SmoothDf(np.append(edf, others), np.append(ranks, others), uncertainty)


def _row_scores(pieces: list[Integrated], given: list[Array]) -> tuple[list[Array], list[Array]]:
    """Join the pieces' `Laplace.row_scores`. A second piece is a hurdle's zero part."""
    first, *others = (piece.climb for piece in pieces)
    scores, of_factors = first.laplace.row_scores(first.point.mode, given)
    for climb in others:
        (scores[1],), more = climb.laplace.row_scores(climb.point.mode, given[1:2])
        of_factors += more
    return scores, of_factors


def describe_climb(
    specification: Specification,
    rows: Rows,
    support: Support,
    climb: OuterSolution,
    pieces: list[Integrated],
) -> Fit:
    """Describe the end of a climb, which may have been made in pieces."""
    laplace, mode = climb.laplace, climb.point.mode
    fit = describe(specification, rows, support, conditional(climb))
    inner = _working_information(laplace, mode, fit)
    # The covariance and the priors are kept for the log-likelihood as it was given.
    covariance = _joint_covariance(climb, pieces, fit, inner.gram) / laplace.dispersion
    held = np.arange(len(fit.params), len(mode.params))  # A theta that the objective holds.
    loglike, integration = _loglike(pieces, fit)
    df = _smooth_df(climb, inner, len(fit.params))
    precision = laplace.penalties.precision(mode.outer) * laplace.dispersion
    if len(fit.parts[0].binding) and climb.status is Status.CONVERGED:
        # The influence matrix is V XᵀWX, and XᵀWX is V⁻¹ less the prior.
        own = laplace.model.spans[0]
        free = covariance[own, own]
        covariance = fit.parts[0].holding(covariance)
        lost = free - covariance[own, own]
        df.edf[own] -= DenseInformation(free).solve(lost).diagonal()
        df.edf[: len(precision)] += lost.diagonal()[: len(precision)] * precision
    marginal = Marginal(
        loglike,
        np.delete(np.delete(covariance, held, 0), held, 1),
        float(np.sqrt(covariance[held, held].sum())) or np.nan,
        df,
        mode.outer[len(mode.outer) - len(laplace.penalties) :] / math.sqrt(laplace.dispersion),
        integration,
        laplace.dispersion if laplace.terms and laplace.model.family.has_free_dispersion else None,
        None if laplace.n_inner_coef else partial(_row_scores, pieces),
        partial(smoothness_variance, laplace, mode, inner),
    )
    # The conditional fit has the groups' effects in its offsets, but they belong to the rates.
    spans = laplace.each(
        lambda k, block, _: Span.of(laplace.model.family.log_mean(mode.etas[k]) - block.offset)
    )
    fit = replace(fit, sums=fit.sums._replace(log_rates=sum(spans, Span())), marginal=marginal)
    if laplace.terms:
        fit = fit.with_effects(
            eliminate(_group_effects(climb, pieces, inner), fit.objective, fit.params)
        )
    if len(laplace.penalties):
        fit = fit.with_precision(precision)
    return fit
