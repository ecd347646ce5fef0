"""Fit zero-inflated and hurdle models, whose likelihoods can have several peaks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from .._backends.rows import Block, Rows
from .._families.counts import Family
from .._families.two_part import Hurdle
from .._optimize.information import damped_cholesky, inverse, solve
from .._optimize.objective import Model, Objective
from .._optimize.solver import Control, Solution, maximise
from .._typing import Array, Indices
from .boundaries import settle
from .counts import FAMILY, Support, find_support, with_separation
from .estimates import Estimates
from .rank import has_events, judge_rank

_LEAST_LOG_THETA = -18.0
_ROUGH = Control(1e-3, 60)


@dataclass(frozen=True)
class ZeroFit:
    """The result of a fit."""

    parts: tuple[Estimates, ...]
    objective: Objective
    """With theta free if it is interior, and on the rows that the count part does not separate."""
    params: Array
    value: float
    """The log-likelihood, less that of the saturated Poisson model."""
    bread: Array
    """The inverse information, with the parameters that diverge held."""
    boundaries: list[str]
    n_iter: int
    converged: bool


def _climb(objective: Objective, coef: Array, theta: float, control: Control) -> Solution:
    """Climb to the nearest peak. A free theta stops at a floor, and turns infinite at a ceiling."""
    if objective.model.theta is None and np.isfinite(theta):
        limits = _LEAST_LOG_THETA, np.log(1e5 * objective.rows.totals.counts.high)
        start = np.append(coef, np.log(theta))
        fit = maximise(objective, start, control, exact=True, log_theta_limits=limits)
        if fit.params[-1] <= limits[0]:
            return maximise(objective, fit.params, control, exact=True, hold_theta=True)
        if fit.params[-1] < limits[1]:
            return fit
        coef = fit.coef
    return maximise(objective.with_theta(np.inf), coef, control, exact=True)


def _moments(model: Model, block: Block) -> tuple[object, ...]:
    design = block.design.load(model.recipes)
    return design.gram(np.ones(design.n_rows)), design.tdot((block.counts.y == 0).astype(float))


def _inflated_starts(objective: Objective) -> Iterator[tuple[Array, float]]:
    """Yield starts that differ in which zeros they take to be excess ones."""
    rows, model, free = objective.rows, objective.model, objective.model.theta is None
    plain = Objective(rows, Model(FAMILY, model.bases[:1], np.inf))
    count = maximise(plain, plain.origin, _ROUGH).params
    zero = Model(FAMILY, model.bases[1:], np.inf)
    gram, zeros = rows.sum(partial(_moments, zero))
    gram = zero.matrix(rows.layout, [gram]) / rows.totals.n_rows
    factor, constant = damped_cholesky(gram), np.eye(len(gram))[0]

    # The zeros' own logistic regression, turned around, with either model's count part.
    two_part = replace(objective, model=replace(model, family=Hurdle(), theta=np.inf))
    hurdle = maximise(two_part, two_part.origin, Control(1e-1, 15), exact=True).params
    logit = -hurdle[len(count) :]
    logit[0] -= rows.totals.log_exposure.value - np.log(rows.totals.weight)
    yield np.append(count, logit), 1.0
    yield np.append(hurdle[: len(count)], logit - constant), 3.0
    yield np.append(count, -2.5 * constant), 1.0
    yield np.append(hurdle[: len(count)], -constant), 10.0
    if free:
        yield np.append(count, logit), np.inf

    # Steep zero parts, which single out the rows at one edge of the data.
    leaning = solve(factor, zero.vector([zeros]))
    rng = np.random.default_rng(0)
    # The fewer the rows, the more such peaks there are, and the less each start costs.
    draws = rng.standard_normal((6 if rows.n_rows <= 500 and len(gram) > 2 else 2, len(gram)))
    scattered = [solve(factor, factor @ draw) for draw in draws]
    for direction in [leaning, *scattered] if len(gram) > 1 else []:
        direction = direction - constant * (gram[0] @ direction)
        spread = np.sqrt(direction @ gram @ direction)
        for sign in (1, -1) if spread > 0 else ():
            yield np.append(count, sign * 3 * direction / spread - 6 * constant), 1.0


def _starts(objective: Objective) -> Iterator[tuple[Array, float]]:
    if not isinstance(objective.model.family, Hurdle):
        yield from _inflated_starts(objective)
        return
    start, totals = objective.origin.copy(), objective.rows.totals
    start[objective.model.spans[1].start] = np.log(totals.weight) - totals.log_exposure.value
    for theta in (1.0, np.inf, 30.0) if objective.model.theta is None else (np.inf,):
        yield start, theta


def _optimise(
    objective: Objective, sample: Rows | None, control: Control, earlier: tuple[Array, float] | None
) -> Solution:
    """Climb from every start, on a subsample if there is one, and then finish the best."""
    small = objective if sample is None else replace(objective, rows=sample)
    rough = replace(_ROUGH, max_iter=min(_ROUGH.max_iter, control.max_iter))
    peaks = []
    for number, (coef, theta) in enumerate([*([earlier] if earlier else []), *_starts(small)], 1):
        peaks.append(_climb(small, coef, theta, rough))
        control.say(f"start {number}: loss {-peaks[-1].value:.8g}")
    weight = small.rows.totals.weight / small.rows.totals.n_rows
    peaks.sort(key=lambda peak: -peak.value)
    margin, fits, seen = weight * (1.0 if sample is None else 15.0), [], np.inf
    for peak in peaks:
        if peak.value >= peaks[0].value - margin and peak.value < seen - 0.01 * weight:
            fits.append(_climb(objective, peak.coef, peak.theta, control))
            seen = peak.value
    if sample is not None and np.abs(peaks[0].point.reach[1].low) > 10:
        # A zero part that is certain on a subsample is a poor start for all the rows.
        fits += [
            _climb(objective, *start, control)
            for _, start in zip(range(3), _starts(small), strict=False)
        ]
    best = max(fits, key=lambda fit: fit.value)
    if objective.model.theta is None and best.converged:
        # Try the other side of the boundary at infinity, and prefer the boundary in a tie.
        bounded = np.isinf(best.theta)
        theta = 10 * objective.rows.totals.counts.high if bounded else np.inf
        if bounded or best.theta > objective.rows.totals.counts.high:
            other = _climb(objective, best.coef, theta, control)
            edge = 1e-7 * objective.rows.totals.unit * (1 if bounded else -1)
            best = other if other.value > best.value + edge else best
    return best


def _supports(
    rows: Rows, hurdle: bool, terms: Indices, zero_terms: Indices
) -> tuple[Support, Support]:
    """Return the supports of the count part and of the zero part."""
    if hurdle:
        rank = judge_rank(rows, terms, has_events)
        count = Support(rows, rank.basis, rows.sample, rank)
    else:
        count = find_support(rows, terms)
    whole = judge_rank(rows, zero_terms)
    kept = whole if count.cone is None else judge_rank(count.rows, whole.basis.slots)
    flat = None if kept is whole else kept.null
    return count, Support(count.rows, kept.basis, None, whole, None, flat)


def fit_two_parts(
    rows: Rows,
    family: Family,
    terms: tuple[Indices, Indices],
    theta: float | None,
    control: Control,
    earlier: tuple[list[Array], float] | None = None,
) -> ZeroFit:
    """Fit a model with a count part and a zero part. Theta is None to estimate it, or infinite."""
    hurdle = isinstance(family, Hurdle)
    supports = count, zero = _supports(rows, hurdle, *terms)
    objective = Objective(count.rows, Model(family, (count.basis, zero.basis), theta))
    sample, start = count.sample, None
    if hurdle and sample is not None:
        sound = sample.totals.events and not len(
            judge_rank(sample, count.basis.slots, has_events).dropped
        )
        sample = sample if sound else None
    if earlier is not None:
        pairs = zip(supports, earlier[0], strict=True)
        start = np.concatenate([support.basis.reduce(coef) for support, coef in pairs]), earlier[1]
    fit = _optimise(objective, sample, control, start)

    return _describe(rows, fit, supports, terms)


def _describe(
    rows: Rows, fit: Solution, supports: tuple[Support, Support], terms: tuple[Indices, Indices]
) -> ZeroFit:
    """Find what diverges at a solution, and invert the information about the rest."""
    boundaries, objective, params = [], fit.objective, fit.params
    point = objective(params)
    assert point.information is not None
    found, value = [], point.value
    for k, span in enumerate(objective.model.spans):
        found.append(settled := settle(objective, params, k))
        if settled is not None:
            moved = params.copy()
            moved[span] = settled.params
            # The tidier parameters are kept unless they disturb rows that the other part settles.
            if (new := objective(moved, second=False).value) >= value - objective.noise(point):
                params, value = moved, new
    if np.log(fit.theta) <= _LEAST_LOG_THETA + 4:
        boundaries.append("theta zero")
        objective, params = objective.with_theta(fit.theta), params[:-1]
    parts: list[Estimates] = []
    columns, identity = [], np.eye(len(params))
    for k, (support, span) in enumerate(zip(supports, objective.model.spans, strict=True)):
        part = Estimates.of(support.basis, params[span], terms[k], support.aliased)
        part = with_separation(part, rows, support)
        if k and support.flat is not None and support.flat.size:
            # Only the rows that the count part separates could have told of these terms.
            part = part.diverging(
                support.flat, np.zeros(len(part.coef)), rows.n_rows - support.rows.n_rows
            )
        columns.append(identity[:, span])
        if (settled := found[k]) is not None:
            part = part.diverging(settled.flat, settled.limits, settled.n_rows)
            columns[k] = columns[k] @ settled.finite
        parts.append(part)
    if "theta zero" in boundaries and terms[0][0] == 0:
        parts[0].limits[0] = -np.inf
    if not rows.sum(lambda block: int((block.counts.y == 0).sum())):
        boundaries.append("no zeros")
    elif not columns[1].size and point.reach[1].high < 0:
        boundaries.append("no excess zeros")
    finite = np.hstack([*columns, identity[:, objective.model.n_coef :]])
    information = finite.T @ point.information[: len(params), : len(params)] @ finite
    bread = finite @ inverse(damped_cholesky(information)) @ finite.T
    return ZeroFit(
        tuple(parts), objective, params, value, bread, boundaries, fit.n_iter, fit.converged
    )
