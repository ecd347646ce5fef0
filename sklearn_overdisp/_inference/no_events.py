"""The fit of counts that are all zero. Every row is separated, and every prediction is 0."""

from dataclasses import replace

import numpy as np

from .._effects.effects import NO_EFFECTS, Effects
from .._effects.random import GroupEffects
from .._fitting.estimates import Estimates
from .._fitting.specification import Specification
from .._fitting.support.separation import FAR
from .._optimize.basis import Basis
from .._optimize.convergence import Status
from .._terms.training import Training
from .._typing import Indices
from .conclude import fingerprint
from .covariance.covariance import Covariance
from .fitted import Fitted


def _without_estimates(training: Training, terms: Indices, falls: bool) -> Estimates:
    """Return a part in which nothing is finite. Its constant stands in for minus infinity."""
    totals, n_slots = training.rows.totals, training.rows.layout.n_slots
    estimates = Estimates.of(Basis.plain(terms[:0], n_slots), np.empty(0), terms, None)
    limits = np.zeros(n_slots)
    if falls:
        estimates.coef[0] = -FAR - max(totals.offsets.high, 0.0)
        limits[0] = -np.inf
    slots = np.union1d(terms, [0])
    separating_directions = np.zeros((n_slots, len(slots)))
    separating_directions[slots, np.arange(len(slots))] = 1.0
    return estimates.diverging(separating_directions, limits, totals.n_rows)


def _without_variance(training: Training) -> Effects:
    """Return random effects that are all 0."""
    widths = [len(term.names()) for term in training.schema.random]
    if not widths:
        return NO_EFFECTS
    sizes = np.repeat([len(term.grouping) for term in training.schema.random], widths)
    return GroupEffects(
        whitenings=[np.eye(width) for width in widths],
        factors=[np.zeros((width, width)) for width in widths],
        modes=[np.zeros(size) for size in sizes],
        mode_sensitivity=[np.zeros((size, 0)) for size in sizes],
        covariances=[[e, e, np.ones(size)] for e, size in enumerate(sizes)],
        elimination=None,
        tied=[k for k, term in enumerate(training.schema.random) if term.is_curve],
        parts=[term.part for term in training.schema.random],
    )


def fit_without_events(training: Training, specification: Specification) -> Fitted:
    """Record the limit that every model reaches where y has only zeros."""
    roles = specification.family.parts
    parts = tuple(
        _without_estimates(training, terms, role.name == "mean" or role.zeros_go < 0)
        for role, terms in zip(roles, specification.terms[: specification.n_linear], strict=False)
    )
    parts = (replace(parts[0], effects=_without_variance(training)), *parts[1:])
    n_variances = parts[0].effects.n_params
    untested = {"edf": 0.0, "statistic": np.nan, "df": np.nan, "k_too_small": False}
    return Fitted(
        specified=specification.family,
        schema=training.schema,
        parts=parts,
        covariance=Covariance(np.full((n_variances,) * 2, np.nan), np.empty((n_variances, 0))),
        theta=specification.theta or np.inf,
        theta_estimated=specification.estimates_theta,
        theta_bse=np.nan,
        loglike=0.0,
        deviance=0.0,
        null_deviance=0.0,
        pearson_chi2=0.0,
        wrong_variance=False,
        df_resid=0.0,
        n_obs=training.n_obs,
        n_rows=training.rows.totals.n_rows,
        n_params=sum(map(len, specification.terms)) + n_variances,
        penalty=specification.penalty,
        weight_kind=training.weight_kind,
        given=training.given,
        round_counts=training.round_counts,
        fingerprint=fingerprint(training.rows),
        event_moments=np.zeros(training.rows.layout.n_numeric),
        n_iter=0,
        status=Status.CONVERGED,
        last_step=None,
        boundaries=[],
        log_rates=None,
        ranges={},
        left_out=training.left_out,
        formula=training.formula.text,
        smooths=[untested] * len(training.schema.curves),
    )
