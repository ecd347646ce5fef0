"""Fit Poisson and negative binomial models: starts, rank, separation and the final sums."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._backends.design import Design, Layout, TinyDesign
from .._backends.rows import Block, Rows
from .._families.counts import NegativeBinomial, variance, working_weight
from .._families.special import saturated_change
from .._optimize.basis import Basis
from .._optimize.information import damped_cholesky, solve
from .._optimize.objective import Model, Objective
from .._optimize.solver import Control, Solution, maximise
from .._typing import Array, Indices
from .estimates import Estimates
from .rank import Rank, centred_basis, has_events, judge_rank
from .separation import ILL_CONDITIONED, Cone, find_cone, zeros_go_down
from .theta import climb, distance, find_peaks

FAMILY = NegativeBinomial()
_NO_COLUMNS = Layout(0)


class Start(NamedTuple):
    """An earlier fit to start from."""

    coef: Array
    theta: float


class Support(NamedTuple):
    """The rows and terms that have finite estimates."""

    rows: Rows
    basis: Basis
    sample: Rows | None = None
    """A subsample, if it has finite estimates too."""
    aliased: Rank | None = None
    cone: Cone | None = None
    flat: Array | None = None


class Sums(NamedTuple):
    """What one last pass finds at the estimates."""

    half_deviance: float
    saturated: float
    """What theta adds to the saturated log-likelihood."""
    pearson: float
    theta_information: float
    """Minus the second derivative in log theta."""
    gradient: Array
    information: Array
    """The expected information, without the penalty."""
    event_moments: Array
    """The sum of each numeric column over the events, by which the rows can be recognised."""


@dataclass(frozen=True)
class Fit:
    """The result of a fit."""

    estimates: Estimates
    objective: Objective
    """On the rows that are not separated, with theta held."""
    theta: float
    sums: Sums
    factor: Array | None
    """The Cholesky factor of the expected information with the penalty; None under L1."""
    n_iter: int
    converged: bool


def _if_sound(sample: Rows | None, slots: Indices) -> Support | None:
    """Return the support of a subsample whose rows with events determine every term."""
    if sample is None or not sample.totals.events:
        return None
    rank = judge_rank(sample, slots, has_events)
    return None if len(rank.dropped) else Support(sample, rank.basis, sample)


def find_support(rows: Rows, terms: Indices, alpha: float = 0.0, l1_ratio: float = 0.0) -> Support:
    """Set aside the terms that others determine, and the rows that are separated."""
    if alpha:
        sample = rows.sample if rows.sample is not None and rows.sample.totals.events else None
        some = sample or rows
        if l1_ratio:
            return Support(rows, centred_basis(some, terms), sample)
        ridge = alpha * some.totals.n_rows * (np.arange(rows.layout.n_slots) > 0)
        return Support(rows, judge_rank(some, terms, ridge=ridge).basis, sample)
    # If the rows with events determine every term there is nothing to find, and a few of those
    # rows are proof enough.
    if (found := _if_sound(rows.sample, terms)) is not None:
        return found._replace(rows=rows)
    events = judge_rank(rows, terms, has_events)
    if not len(events.dropped):
        return Support(rows, events.basis)
    whole = judge_rank(rows, terms)
    support = Support(rows, whole.basis, None, whole)
    if len(events.dropped) > len(whole.dropped):
        if len(whole.dropped):
            events = judge_rank(rows, whole.basis.slots, has_events)
        if (cone := find_cone(rows, events.null, zeros_go_down)) is not None:
            rest = rows.where(cone.others)
            kept = judge_rank(rest, whole.basis.slots)
            support = Support(rest, kept.basis, None, whole, cone, kept.null)
    if _if_sound(support.rows.sample, support.basis.slots) is None:
        return support
    return support._replace(sample=support.rows.sample)


def _nearest_peak(
    objective: Objective, coef: Array, theta: float, control: Control, guess: Array | None = None
) -> Solution:
    if objective.model.theta is None:
        return climb(objective, coef, theta, control, guess)
    return maximise(objective, coef, control, guess=guess)


def optimise(
    objective: Objective, sample: Rows | None, control: Control, start: Start | None = None
) -> Solution:
    """Find the global maximum. A subsample gives a start, and a view of theta's profile."""
    free, coef, theta = objective.model.theta is None, objective.origin, np.inf
    if start is not None:
        coef, theta = objective.model.bases[0].reduce(start.coef), start.theta
    if sample is None:
        fit = _nearest_peak(objective, coef, theta, control)
        return find_peaks(objective, fit, control)[0] if free else fit

    control.say(f"starting from a subsample of {sample.totals.n_rows:,} rows")
    thetas, found, guess = _explore(objective, sample, coef, theta)
    if start is None and found is not None:
        coef, theta = found, thetas[0]
    guess = guess if np.isfinite(theta) == np.isfinite(thetas[0]) else None
    fit = _nearest_peak(objective, coef, theta, control, guess)
    # A few large counts that the subsample lacks can make a peak of their own.
    whole, part = (each.totals.squares / each.totals.weight for each in (objective.rows, sample))
    doubtful = len(thetas) > 1 or not 0.5 < whole / part < 2
    if free and (doubtful or distance(objective, fit.theta, thetas[0]) > 0.3):
        return find_peaks(objective, fit, control)[0]
    return fit


def _explore(
    objective: Objective, sample: Rows, coef: Array, theta: float
) -> tuple[list[float], Array | None, Array | None]:
    """Return theta at each of a subsample's peaks, and the best one's estimates and information."""
    small, rough = replace(objective, rows=sample), Control(0.02 * len(coef))
    peaks = [_nearest_peak(small, coef, theta, rough)]
    if objective.model.theta is None:
        doubt = 5 * sample.totals.weight / np.sqrt(sample.totals.n_rows)
        peaks = find_peaks(small, peaks[0], rough, doubt)
    thetas, scale = (
        [peak.theta for peak in peaks],
        objective.rows.totals.weight / sample.totals.weight,
    )
    return (
        (thetas, peaks[0].coef, peaks[0].information * scale)
        if peaks[0].converged
        else (thetas, None, None)
    )


def _block_sums(model: Model, coef: Array, theta: float, block: Block) -> tuple[Any, ...]:
    design, counts = block.design.load(model.recipes), block.counts
    etas = model.predictors(design, block.offset, coef)
    terms = FAMILY.terms(counts, etas, theta, model.theta is None, model.theta is None)
    saturated, in_theta = np.zeros(3), 0.0
    if np.isfinite(theta):
        saturated = saturated_change(counts.values, theta) @ counts.shares
    if terms.theta_curvatures:
        in_theta = counts.total(terms.theta_curvatures[-1]) - saturated[2]
    mu = terms.mean
    spread = np.maximum(variance(mu, theta), np.finfo(float).tiny)
    return (
        terms.misfit,
        saturated[0],
        counts.total((counts.y - mu) ** 2 / spread),
        in_theta,
        design.tdot(counts.weigh(terms.scores[0])),
        design.gram(counts.weigh(working_weight(mu, theta))),
        design.numeric_tdot(counts.weighted),
    )


def _final_sums(fit: Solution) -> tuple[Sums, Array | None]:
    """Return the sums at a solution, and the factor of the information with the penalty."""
    objective, model = fit.objective, fit.objective.model
    *scalars, products, gram, moments = objective.rows.sum(
        partial(_block_sums, model, fit.coef, fit.theta)
    )
    gradient, information = model.vector([products]), model.matrix(objective.rows.layout, [gram])
    sums = Sums._make([*map(float, scalars), gradient, information, moments])
    if objective.lasso is not None:
        return sums, None
    if objective.ridge is not None:
        basis = model.bases[0]
        gradient -= basis.pull(objective.ridge * basis.expand(fit.coef))
        information = information + basis.restate(objective.ridge)
    return sums, damped_cholesky(information)


def _information_weights(coef: Array, theta: float, block: Block) -> Array:
    mu = np.exp(block.design.load().dot(coef) + block.offset)
    return block.counts.weigh(working_weight(mu, theta))


def _confirm(fit: Solution, control: Control) -> tuple[Solution, Sums, Array | None]:
    """Take the final sums, and go on from a solution that they show to be inexact."""
    sums, factor = _final_sums(fit)
    if factor is None or not fit.converged:
        return fit, sums, factor
    objective, params = fit.objective, fit.params.copy()
    basis, n_coef = objective.model.bases[0], len(factor)
    if (factor.diagonal() ** 2 < 1e-9 * sums.information.diagonal()).any():
        # The weights or the means are so uneven that the basis is ill-conditioned after all.
        coef, slots = basis.expand(fit.coef), basis.slots
        ridge = np.zeros(len(coef)) if objective.ridge is None else objective.ridge
        weights = partial(_information_weights, coef, fit.theta)
        basis = judge_rank(objective.rows, slots, weights, ridge).basis
        objective = replace(objective, model=replace(objective.model, bases=(basis,)))
        params[:n_coef] = basis.reduce(coef)
    elif fit.point.information is None:
        move = solve(factor, sums.gradient)
        params[:n_coef] += move
        if move @ sums.gradient <= 1e-2 * control.tol * objective.rows.totals.unit:
            return fit._replace(params=params), sums, factor
    else:
        return fit, sums, factor
    again = maximise(objective, params, control, exact=True)
    return again._replace(n_iter=fit.n_iter + again.n_iter), *_final_sums(again)


def with_separation(estimates: Estimates, rows: Rows, support: Support) -> Estimates:
    """Add to the estimates what the separated rows do to them."""
    cone, flat = support.cone, support.flat
    if cone is None or flat is None:
        return estimates
    n_separated = rows.totals.n_rows - support.rows.totals.n_rows
    coef = cone.push(rows, estimates.coef, exposed=True)

    def astray(block: Block) -> int:
        design = block.design.load()
        after = design.dot(coef)
        still = np.abs(after - design.dot(estimates.coef)) < 1e-4
        return int((~np.where(cone.separated(block), after + block.offset < -20, still)).sum())

    if rows.sum(astray):
        raise ValueError(ILL_CONDITIONED)
    return replace(estimates, coef=coef).diverging(flat, cone.limits(rows), n_separated)


def fit_counts(
    rows: Rows,
    terms: Indices,
    theta: float | None,
    control: Control,
    alpha: float = 0.0,
    l1_ratio: float = 0.0,
    start: Start | None = None,
) -> Fit:
    """Fit a negative binomial model: with theta estimated if it is None, Poisson if infinite."""
    support = find_support(rows, terms, alpha, l1_ratio)
    objective = Objective(support.rows, Model(FAMILY, (support.basis,), theta), alpha, l1_ratio)
    start = start if support.cone is None else None
    fit, sums, factor = _confirm(optimise(objective, support.sample, control, start), control)
    estimates = Estimates.of(fit.objective.model.bases[0], fit.coef, terms, support.aliased)
    estimates = with_separation(estimates, rows, support)
    held = fit.objective.with_theta(fit.theta)
    return Fit(estimates, held, fit.theta, sums, factor, fit.n_iter, fit.converged)


def _without_columns(block: Block) -> Block:
    n_rows = block.design.n_rows
    return replace(block, design=TinyDesign.of(Design(_NO_COLUMNS, n_rows, np.empty((n_rows, 0)))))


def null_deviance(rows: Rows, theta: float, intercept: bool, deviance: float) -> float:
    """Return the deviance of the model with the exposure and the intercept alone; theta is held."""
    totals = rows.totals
    if intercept and np.isinf(theta):
        terms = totals.y_log_y, -totals.event_offsets, -totals.events * totals.log_rate
        if sum(terms) > 1e-5 * sum(map(abs, terms)):  # The closed form has not lost its digits.
            return 2 * sum(terms)
    model = Model(FAMILY, (Basis.plain(np.arange(int(intercept)), 1),), theta)
    # The last Newton step is not evaluated, but its gain is known well enough to stop early.
    control = Control(max(1e-7 * deviance / totals.unit, 1e-8))
    objective = Objective(rows.map(_without_columns, _NO_COLUMNS), model)
    objective.rows.totals = totals
    start = objective.origin
    if np.isfinite(theta) and rows.sample is not None and rows.sample.totals.events:
        sample = rows.sample.map(_without_columns, _NO_COLUMNS)
        start = maximise(Objective(sample, model), start, control).params
    return -2 * maximise(objective, start, control).value
