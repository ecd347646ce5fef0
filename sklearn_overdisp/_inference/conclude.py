"""Turn the result of a fit into the record that an estimator keeps."""

from dataclasses import replace
from typing import Any

import numpy as np

from .._backends.rows import Block, Rows
from .._data.scan import CLUSTER_ROLES
from .._effects.random import GroupEffects
from .._fitting.estimates import Estimates
from .._fitting.null import null_loglike
from .._fitting.result import Fit, Integration
from .._fitting.support.rank import judge_rank
from .._optimize.convergence import Status
from .._terms.factor import FactorTerm
from .._terms.training import Training, observations
from .._typing import Array
from .covariance.absorbed import absorbed_covariance, with_constant
from .covariance.covariance import Covariance, Sampling, combine
from .covariance.sandwich import effective_parameters, estimate_covariance, row_scores
from .covariance.small_sample import allow_for_size
from .covariance.survey import linearised_meat
from .fitted import Fitted
from .tests.between import between_groups
from .tests.pearson import variance_is_wrong, with_free_theta
from .tests.smooths import describe_smooths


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
    if not model.free_theta and fit.integrated is not None:
        return fit.theta * fit.integrated.theta_error
    if not model.free_theta:
        information = fit.sums.theta_information
        if not information > 0:
            return np.nan
        if training.design is None:
            return float(fit.theta / information**0.5)
        scores = row_scores(
            with_free_theta(fit.objective, fit.params, True)[0].model, fit, training.rows
        )
        return float(
            fit.theta * linearised_meat(training.design, scores[:, [-1]])[0, 0] ** 0.5 / information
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


def conclude(training: Training, fit: Fit, cov_type: str, lags: int | None) -> Fitted:
    """Record a fit."""
    is_asymptotic = cov_type == "asymptotic"
    if cov_type in ("model", "asymptotic"):
        cov_type = "model" if training.design is None else "survey"
    specification, objective, sums = fit.specification, fit.objective, fit.sums
    estimated, penalty = specification.estimates_theta, specification.penalty
    n_coef = effective_parameters(fit)
    integrated = fit.integrated
    if "no zeros" in fit.boundaries and not penalty:
        n_coef -= len(fit.parts[1].params)
    n_params = n_coef if penalty else fit.rank
    if integrated is not None:
        shrunk = float((1 - integrated.df.edf).sum())
        n_params += len(integrated.covariance) - len(fit.params) - shrunk
        n_params += integrated.df.uncertainty
        n_coef += integrated.group_edf - shrunk
    if (absorbed := fit.absorbed) is not None:
        n_coef += absorbed.rank
        n_params += absorbed.rank + sum(int(own.sum()) for own in absorbed.effects.is_empty)
    constant = estimated and not (objective.model.free_theta and not objective.model.constant_theta)
    # R's glm.nb leaves theta out of the residual degrees of freedom, and pscl does not.
    spent = n_coef + (constant and not specification.family.has_deviance)
    sampling = sampling_of(objective.rows, training.weight_kind, cov_type, spent, sums.pearson)
    if integrated is not None and sampling.df_resid < 0.01:  # The curves go through every row.
        sampling = sampling._replace(df_resid=0.0)
    if cov_type != "model":
        ways = sum(role in training.schema.roles for role in CLUSTER_ROLES)
        sampling = sampling._replace(ways=ways, lags=lags, design=training.design)
    if cov_type == "HAC" and sampling.repeated:
        raise ValueError("cov_type='HAC' needs each row to be one time, so not frequency weights.")
    quasi = specification.family.has_free_dispersion
    scale = sampling.dispersion if quasi else 1.0
    parts = fit.parts
    if absorbed is None:
        covariance = estimate_covariance(fit, training.rows, sampling, scale)
    else:
        covariance = absorbed_covariance(fit, sampling, scale)
        parts = (with_constant(parts[0]),)
    trusted = not quasi and cov_type == "model" and not penalty
    groups = (
        GroupEffects(**integrated.groups) if integrated is not None and integrated.groups else None
    )
    # The groups' effects absorb so much that only too large a dispersion says anything.
    trusted = trusted and not (groups and sampling.dispersion < 1)
    between = None
    if groups and integrated:
        between = between_groups(
            objective.rows, training.schema, fit.parts[0].slots, integrated.df.edf
        )
    for_tests, small_sample = covariance, None
    # With absorbed effects, theta itself is already the adjusted one.
    if (
        cov_type == "model"
        and not (is_asymptotic or penalty or absorbed)
        and fit.status is Status.CONVERGED
    ):
        for_tests, small_sample = allow_for_size(fit, covariance, sampling, between)
    return Fitted(
        specified=specification.family,
        schema=training.schema,
        parts=with_averages(training, *parts),
        covariance=for_tests,
        is_asymptotic=is_asymptotic,
        small_sample=small_sample,
        theta=np.nan
        if objective.model.theta_has_terms and 0 not in fit.parts[-1].terms
        else fit.theta,
        theta_estimated=estimated,
        theta_bse=_theta_error(fit, covariance, training),
        loglike=training.rows.totals.saturated
        + (sums if integrated is None else integrated).loglike,
        deviance=sums.deviance,
        null_deviance=_null_deviance(training, fit),
        pearson_chi2=sums.pearson,
        wrong_variance=trusted and variance_is_wrong(fit, sampling),
        df_resid=sampling.df_resid,
        n_obs=training.n_obs,
        n_rows=training.rows.totals.n_rows,
        n_params=n_params + constant,
        penalty=penalty,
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
        groups=groups,
        absorbed=None if absorbed is None else absorbed.effects,
        slot_df=covariance.slot_df if between is None else between.df,
        smooths=describe_smooths(fit, training, covariance),
        integration=Integration() if integrated is None else integrated.integration,
        smoothing=[] if integrated is None else integrated.smoothing.tolist(),
    )
