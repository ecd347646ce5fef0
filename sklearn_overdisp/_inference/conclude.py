"""Turn the result of a fit into the record that an estimator keeps."""

from dataclasses import replace
from typing import Any

import numpy as np

from .._backends.rows import Block, Rows
from .._data.training import Training, observations
from .._families.two_part import two_part_variance
from .._fitting.counts import Fit, null_deviance
from .._fitting.estimates import Estimates
from .._fitting.rank import judge_rank
from .._fitting.two_part import ZeroFit
from .._optimize.objective import Objective
from .._typing import Array
from .covariance import Covariance, Sampling, count_covariance, effective_parameters, sandwich
from .fitted import Fitted
from .pearson import variance_is_wrong


def fingerprint(rows: Rows) -> Array:
    """Return three sums over the counts and one over the exposure, in any unit and order."""
    totals = rows.totals
    spread = totals.event_offsets / totals.events - totals.log_exposure.value
    return np.array([totals.weight, totals.events, totals.saturated, spread])


def same_moments(first: Any, second: Any, events: float) -> bool:
    """Tell whether two sets of column sums over the events agree, to rounding."""
    return bool(np.allclose(first, second, rtol=1e-6, atol=1e-9 * events))


def _about_data(training: Training) -> dict[str, Any]:
    """Return the fields of a `Fitted` that describe the data."""
    return {
        "schema": training.schema,
        "n_obs": training.n_obs,
        "n_rows": training.rows.totals.n_rows,
        "weight_kind": training.weight_kind,
        "given": training.given,
        "round_counts": training.round_counts,
        "fingerprint": fingerprint(training.rows),
    }


def sampling_of(
    rows: Rows, weight_kind: str, cov_type: str, n_params: float, pearson: float
) -> Sampling:
    """Describe the rows that a covariance rests on."""
    n_obs = observations(rows, weight_kind)
    return Sampling(cov_type, weight_kind == "frequency", n_obs, max(n_obs - n_params, 0), pearson)


def _with_averages(training: Training, *parts: Estimates) -> tuple[Estimates, ...]:
    """Give each factor's unseen level the exposure-weighted mean of the levels' ratios."""
    rows = training.rows
    if training.schema.handle_unknown == "error" or not rows.layout.sizes:
        return parts
    largest = rows.totals.offsets.high

    def by_level(block: Block) -> Array:
        return block.design.level_sums(block.counts.weigh(np.exp(block.offset - largest)))

    exposure, results = rows.sum(by_level), []
    for part in parts:
        coef, shares = part.coef.copy(), np.zeros(len(part.coef))
        for span in rows.layout.factors:
            top = coef[span][:-1].max()
            ratios = exposure[span] * np.exp(np.minimum(coef[span] - top, 0.0))
            coef[span.stop - 1] = top + np.log(ratios.sum() / exposure[0])
            shares[span] = ratios / ratios.sum()
        results.append(replace(part, coef=coef, level_shares=shares))
    return tuple(results)


def with_free_theta(
    objective: Objective, params: Array, estimated: bool
) -> tuple[Objective, Array]:
    """Make a held theta a parameter again, if it was estimated and is finite."""
    theta = objective.model.theta
    if theta is None or not estimated or np.isinf(theta):
        return objective, params
    return objective.with_theta(None), np.append(params, np.log(theta))


def _has_constant(training: Training) -> bool:
    """Tell whether there is an intercept, or X's own columns make one.

    A factor that has a term for every level does not count, as in R.
    """
    schema, rows = training.schema, training.rows
    if schema.intercept:
        return True
    slots = np.append(schema.terms([j for j in schema.predictors if j != schema.in_full]), 0)
    return all(0 in judge_rank(each, slots).dropped for each in (rows.sample, rows) if each)


def conclude(kind: str, training: Training, fit: Fit, cov_type: str, estimated: bool) -> Fitted:
    """Record a Poisson, quasi-Poisson or negative binomial fit."""
    sums, objective = fit.sums, fit.objective
    n_coef, deviance = effective_parameters(fit), max(2 * sums.half_deviance, 0.0)
    sampling = sampling_of(objective.rows, training.weight_kind, cov_type, n_coef, sums.pearson)
    df_resid, scale = sampling.df_resid, sampling.dispersion if kind == "quasi_poisson" else 1.0
    trusted = kind != "quasi_poisson" and cov_type == "model" and not objective.alpha
    curved = estimated and sums.theta_information > 0
    return Fitted(
        **_about_data(training),
        kind=kind,
        parts=_with_averages(training, fit.estimates),
        covariance=count_covariance(fit, sampling, scale),
        theta=fit.theta,
        theta_estimated=estimated,
        theta_bse=fit.theta / sums.theta_information**0.5 if curved else np.nan,
        loglike=training.rows.totals.saturated + sums.saturated - sums.half_deviance,
        deviance=deviance,
        null_deviance=null_deviance(training.rows, fit.theta, _has_constant(training), deviance),
        pearson_chi2=sums.pearson,
        wrong_variance=trusted
        and variance_is_wrong(
            *with_free_theta(objective, fit.estimates.params, estimated), sampling
        ),
        df_resid=df_resid,
        n_params=(n_coef if objective.alpha else fit.estimates.rank) + estimated,
        alpha=objective.alpha,
        l1_ratio=objective.l1_ratio,
        event_moments=sums.event_moments,
        n_iter=fit.n_iter,
        converged=bool(fit.converged),
        boundaries=[],
    )


def conclude_two_parts(
    kind: str, training: Training, fit: ZeroFit, cov_type: str, estimated: bool
) -> Fitted:
    """Record a zero-inflated or hurdle fit."""
    rows, model = fit.objective.rows, fit.objective.model
    theta = model.theta_at(fit.params)

    def block_sums(block: Block) -> tuple[float, Array]:
        design, counts = block.design.load(model.recipes), block.counts
        etas = model.predictors(design, block.offset, fit.params)
        squares = (counts.y - np.exp(model.family.log_mean(etas, theta))) ** 2
        pearson = counts.total(squares / two_part_variance(model.family, etas, theta))
        return pearson, design.numeric_tdot(counts.weighted)

    pearson, event_moments = rows.sum(block_sums)
    sampling = sampling_of(rows, training.weight_kind, cov_type, model.n_coef + estimated, pearson)
    df_resid, covariance = sampling.df_resid, Covariance(fit.bread, np.empty((len(fit.bread), 0)))
    if cov_type != "model":
        covariance = sandwich(fit.objective, fit.params, fit.bread, sampling)
    last = np.eye(1, len(fit.bread), len(fit.bread) - 1)
    return Fitted(
        **_about_data(training),
        kind=kind,
        parts=_with_averages(training, *fit.parts),
        covariance=covariance,
        theta=theta,
        theta_estimated=estimated,
        theta_bse=theta * float(covariance.errors(last)[0]) if model.theta is None else np.nan,
        loglike=training.rows.totals.saturated + fit.value,
        deviance=np.nan,
        null_deviance=np.nan,
        pearson_chi2=pearson,
        wrong_variance=cov_type == "model"
        and variance_is_wrong(fit.objective, fit.params, sampling),
        df_resid=df_resid,
        n_params=sum(part.rank for part in fit.parts) + estimated,
        alpha=0.0,
        l1_ratio=0.0,
        event_moments=event_moments,
        n_iter=fit.n_iter,
        converged=bool(fit.converged),
        boundaries=fit.boundaries,
    )
