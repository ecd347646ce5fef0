"""Turn the result of a fit into the record that an estimator keeps."""

from dataclasses import replace
from typing import Any

import numpy as np

from .._backends.rows import Block, MemoryRows, Rows
from .._data.scan import CLUSTER_ROLES
from .._effects.priors import entries_of
from .._fitting.estimates import Estimates
from .._fitting.null import null_loglike
from .._fitting.result import Fit
from .._fitting.support.rank import judge_rank
from .._optimize.convergence import Status
from .._terms.factor import FactorTerm
from .._terms.schema import Schema
from .._terms.training import Training, observations
from .._typing import Array
from .covariance.covariance import Covariance, Sampling, combine
from .covariance.linearised import degrees_of_freedom
from .covariance.sandwich import estimate_covariance
from .covariance.small_sample import SmallSample, allow_for_size
from .covariance.survey import linearised_meat
from .fitted import Fitted
from .tests.between import between_groups
from .tests.pearson import variance_is_wrong, with_free_theta
from .tests.smooths import careful_sampling, describe_smooths

# Log rates that differ by less than this were pooled.
_SAME_RATE = 1e-8


def fingerprint(rows: Rows) -> Array:
    """Return three sums over the counts and one over the exposure, in any unit and order."""
    totals = rows.totals
    spread = totals.event_offsets / (totals.events or 1.0) - totals.log_exposure.value
    return np.array([totals.weight, totals.events, totals.saturated, spread])


def same_moments(first: Any, second: Any, events: float) -> bool:
    """Tell whether two sets of column sums over the events agree, to rounding."""
    return bool(np.allclose(first, second, rtol=1e-6, atol=1e-9 * events))


def sampling_of(
    rows: Rows, weight_kind: str, cov_type: str, n_params: float, pearson: float
) -> Sampling:
    """Describe the rows that a covariance rests on."""
    n_obs = observations(rows, weight_kind)
    return Sampling(cov_type, weight_kind == "frequency", n_obs, max(n_obs - n_params, 0), pearson)


def with_averages(training: Training, *parts: Estimates) -> tuple[Estimates, ...]:
    """Give each factor's unseen level the exposure-weighted mean of the levels' ratios."""
    rows = training.rows
    if training.schema.handle_unknown == "error" or not training.schema.averaged():
        return parts
    largest = rows.totals.offsets.high

    def by_level(block: Block) -> Array:
        return block.design.level_sums(block.counts.weigh(np.exp(block.offset - largest)))

    exposure = rows.sum(by_level)
    results = []
    for part in parts:
        coef = part.coef.copy()
        shares = np.zeros(len(part.coef))
        for span in training.schema.averaged():
            top = coef[span][:-1].max()
            ratios = exposure[span] * np.exp(np.minimum(coef[span] - top, 0.0))
            coef[span.stop - 1] = top + np.log(ratios.sum() / exposure[0])
            shares[span] = ratios / ratios.sum()
        results.append(replace(part, coef=coef, level_shares=shares))
    return tuple(results)


def _has_constant(training: Training) -> bool:
    """Tell whether there is an intercept, or X's own columns make one.

    A factor that has a term for every level does not count, as in R.
    """
    schema, rows = training.schema, training.rows
    if schema.parts["mean"].intercept or schema.absorbed:
        return True
    whole = [t for t in schema.terms() if not (isinstance(t, FactorTerm) and t.in_full[0])]
    slots = np.array([slot for term in whole for slot in term.slots] + [0])
    return all(0 in judge_rank(each, slots).dropped for each in (rows.sample, rows) if each)


def _theta_error(fit: Fit, covariance: Covariance, training: Training) -> float:
    model = fit.objective.model
    if not model.free_theta:
        information = fit.sums.theta_information
        if training.design is None and fit.marginal:
            return fit.theta * fit.marginal.theta_error
        if not information > 0:
            return np.nan
        if training.design is None:
            return float(fit.theta / information**0.5)
        assert isinstance(training.rows, MemoryRows)
        position = fit.position._replace(
            model=with_free_theta(fit.objective, fit.params, True)[0].model
        )
        scores = position.terms(training.rows.whole()).score_matrix()[:, [-1]]
        return float(
            fit.theta * linearised_meat(training.design, scores)[0, 0] ** 0.5 / information
        )
    if 0 not in fit.parts[-1].terms:
        return np.nan
    intercept = np.eye(1, len(fit.parts[-1].coef))
    return fit.theta * float(
        combine(fit.parts[-1], intercept, covariance.part(model.spans[-1]))[1][0]
    )


def _null_deviance(training: Training, fit: Fit) -> float:
    """Return the deviance of the exposure and the intercept alone, with theta held."""
    model, sums = fit.objective.model, fit.sums
    if not model.family.has_deviance:
        return np.nan
    held = model.with_theta(fit.theta) if model.free_theta else model
    if model.n_linear > 1:
        held = replace(held, held=(fit.parts[-1].coef,))
    null = null_loglike(training.rows, held, _has_constant(training), sums.deviance)
    return 2 * (sums.best_loglike - null)


def with_constant(part: Estimates) -> Estimates:
    """Make the constant a parameter, though it is no term, if effects stand in for it."""
    if not part.effects.has_constant:
        return part
    return replace(
        part, slots=np.append(0, part.slots), params=np.append(part.coef[0], part.params)
    )


def _has_constant_theta(fit: Fit) -> bool:
    """Tell whether one theta was estimated for all the rows."""
    model = fit.objective.model
    return fit.specification.estimates_theta and (model.constant_theta or not model.free_theta)


def _n_params(fit: Fit, schema: Schema, n_coef: float) -> float:
    """Return the number of parameters that information criteria count."""
    total = n_coef if fit.specification.penalty else fit.rank - fit.n_shrunk
    total += fit.marginal.df.uncertainty if fit.marginal else 0
    if "no zeros" in fit.boundaries:  # The zero part's variances are held at 0.
        total -= sum(len(entries_of(len(t.names()), t.is_curve)) for t in schema.random if t.part)
    return total + fit.parts[0].effects.n_params + _has_constant_theta(fit)


def _sampling(
    training: Training, fit: Fit, n_coef: float, cov_type: str, lags: int | None
) -> Sampling:
    """Describe the rows, for the kind of covariance that the user asked for."""
    if cov_type in ("model", "asymptotic"):
        cov_type = "model" if training.design is None else "survey"
    # R's glm.nb leaves theta out of the residual degrees of freedom, and pscl does not.
    spent = n_coef + (_has_constant_theta(fit) and not fit.specification.family.has_deviance)
    sampling = sampling_of(
        fit.objective.rows, training.weight_kind, cov_type, spent, fit.sums.pearson
    )
    if fit.marginal and sampling.df_resid < 0.01:  # The curves go through every row.
        sampling = sampling._replace(df_resid=0.0)
    if cov_type == "HAC" and sampling.repeated:
        raise ValueError("cov_type='HAC' needs each row to be one time, so not frequency weights.")
    if cov_type == "model":
        return sampling
    ways = sum(role in training.schema.roles for role in CLUSTER_ROLES)
    return sampling._replace(ways=ways, lags=lags, design=training.design)


def _for_tests(
    training: Training, fit: Fit, covariance: Covariance, sampling: Sampling
) -> tuple[Covariance, SmallSample | None]:
    """Allow for a small sample, and for few groups."""
    between = []
    if fit.marginal and training.schema.random:
        for k, span in enumerate(fit.objective.model.spans[: fit.parts[0].effects.n_parts]):
            slots, edf = fit.parts[k].slots, fit.marginal.df.edf[span]
            between.append(between_groups(fit.objective.rows, training.schema, slots, edf, k))
        covariance = replace(covariance, slot_df=np.concatenate([each.df for each in between]))
    is_exempt = sampling.cov_type != "model" or fit.specification.penalty
    if is_exempt or fit.status is not Status.CONVERGED:
        return covariance, None
    return allow_for_size(fit, covariance, sampling, between)


def _has_wrong_variance(training: Training, fit: Fit, sampling: Sampling) -> bool:
    """Tell whether errors that assume a dispersion of 1 are plainly wrong."""
    specification = fit.specification
    if (
        specification.family.has_free_dispersion
        or sampling.cov_type != "model"
        or specification.penalty
    ):
        return False
    # The groups' effects absorb so much that only too large a dispersion says anything.
    if training.schema.random and sampling.dispersion < 1:
        return False
    return variance_is_wrong(fit, sampling)


def _pooled(fit: Fit) -> dict[str, list[list[Any]]]:
    """Return `Fitted.pooled`."""
    part, found = fit.parts[0], {}
    for column, slots, rises, levels in fit.specification.monotone:
        if slots[0] in part.bound:
            ends: Any = np.flatnonzero(rises @ part.coef[slots] > _SAME_RATE) + 1 if levels else []
            runs = np.split(np.array(levels, object), ends)
            found[column] = [run.tolist() for run in runs if len(run) > 1]
    return found


def conclude(training: Training, fit: Fit, cov_type: str, lags: int | None) -> Fitted:
    """Record a fit."""
    specification, sums = fit.specification, fit.sums
    n_coef = degrees_of_freedom(fit)
    sampling = _sampling(training, fit, n_coef, cov_type, lags)
    dispersion = fit.marginal.dispersion if fit.marginal and sampling.df_resid else None
    scale = (dispersion or sampling.dispersion) if specification.family.has_free_dispersion else 1.0
    covariance = estimate_covariance(fit, training.rows, sampling, scale)
    for_tests, small_sample = covariance, None
    if cov_type != "asymptotic":
        for_tests, small_sample = _for_tests(training, fit, covariance, sampling)
    smooths = []
    if training.schema.curves:
        for_smooths = covariance
        if (careful := careful_sampling(fit, sampling)) != sampling:
            for_smooths = estimate_covariance(fit, training.rows, careful, scale)
        smooths = describe_smooths(fit, training, for_smooths, for_tests)
    if fit.parts[0].effects.has_constant:
        for_tests = for_tests.with_constant()
        small_sample = small_sample and small_sample._replace(
            textbook=covariance.with_constant().matrix
        )
    has_theta = not fit.objective.model.theta_has_terms or 0 in fit.parts[-1].terms
    return Fitted(
        specified=specification.family,
        schema=training.schema,
        parts=with_averages(training, *map(with_constant, fit.parts)),
        covariance=for_tests,
        is_asymptotic=cov_type == "asymptotic",
        small_sample=small_sample,
        theta=fit.theta if has_theta else np.nan,
        theta_estimated=specification.estimates_theta,
        theta_bse=_theta_error(fit, covariance, training),
        loglike=training.rows.totals.saturated + fit.loglike,
        deviance=sums.deviance,
        null_deviance=_null_deviance(training, fit),
        pearson_chi2=sums.pearson,
        wrong_variance=_has_wrong_variance(training, fit, sampling),
        df_resid=sampling.df_resid,
        n_obs=training.n_obs,
        n_rows=training.rows.totals.n_rows,
        n_params=_n_params(fit, training.schema, n_coef),
        penalty=specification.penalty,
        weight_kind=training.weight_kind,
        given=training.given,
        round_counts=training.round_counts,
        fingerprint=fingerprint(training.rows),
        event_moments=sums.event_moments,
        n_iter=fit.n_iter,
        status=fit.status,
        last_step=fit.last_step,
        boundaries=fit.boundaries,
        log_rates=(sums.log_rates.low, sums.log_rates.high),
        ranges=training.ranges,
        left_out=training.left_out,
        formula=training.formula.text,
        smooths=smooths,
        integration=fit.integration,
        own_dispersion=dispersion,
        sum_of_y=training.rows.totals.unweighted_events,
        pooled=_pooled(fit) or None,
        has_fractions=bool(training.rows.totals.fractions),
        smoothing=fit.marginal.smoothing.tolist() if fit.marginal else [],
    )
