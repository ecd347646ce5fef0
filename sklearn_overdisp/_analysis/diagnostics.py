"""Residuals, influence, and tests of whether a model fits."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from scipy.interpolate import PchipInterpolator
from scipy.special import ndtri
from sklearn.utils import check_random_state

from .._families.counts import Counts, NegativeBinomial, working_weight, zero_surprise
from .._families.special import half_deviance, log_probability
from .._fitting.two_part import fit_two_parts
from .._inference.conclude import with_free_theta
from .._inference.covariance import CLUSTERED, FULL_LEVERAGE
from .._inference.distributions import distribution
from .._inference.exponent import estimate_exponent, exposure_as_size
from .._inference.pearson import farrington
from .._inference.results import HypothesisTest, check_choice
from .._inference.scores import Deviances
from .._optimize.information import damped_cholesky, inverse, solve
from .._optimize.objective import Objective
from .._reporting.summary import criteria
from .._reporting.tables import PENALISED
from .._typing import Array
from .binding import Bound


@dataclass(frozen=True, kw_only=True)
class ZeroTest(HypothesisTest):
    """A `HypothesisTest` of the number of zeros; its ``estimate`` is observed over expected.

    Attributes
    ----------
    observed, expected : float
        The number of zeros in y, and the number that the model expects.
    """

    observed: float
    expected: float


@dataclass(frozen=True, kw_only=True)
class GoodnessOfFit(HypothesisTest):
    """The `HypothesisTest` of fit by Farrington's statistic, with the deviance test beside it.

    Attributes
    ----------
    deviance, deviance_p_value : float
        The deviance test.
    deviance_reliable : bool
        False if over a fifth of the fitted means are below 5, where it rejects true models.
    """

    deviance: float
    deviance_p_value: float
    deviance_reliable: bool


def residuals(bound: Bound, kind: str, random_state: Any = 0) -> Array:
    """Return one kind of residual."""
    check_choice("kind", kind, ("response", "pearson", "deviance", "quantile"))
    y, raw = bound.y, bound.y - bound.mean
    if kind == "response":
        return raw
    if kind == "pearson":
        return raw * np.sqrt(bound.precision / bound.variance)
    if kind == "deviance":
        bound.need_one_part("A deviance residual", "use 'pearson' or 'quantile'")
        half = half_deviance(y, bound.etas[0], bound.fitted.theta)
        return np.sign(raw) * np.sqrt(2 * bound.precision * half)
    bound.need_distribution("A quantile residual")
    if not isinstance(random_state, np.random.Generator):
        random_state = check_random_state(random_state)
    counts, share = distribution(bound.fitted, bound.etas), random_state.uniform(size=len(y))
    mass = counts.pmf(y)
    below = np.maximum(counts.cdf(y - 1) + share * mass, 1e-300)
    above = np.maximum(counts.sf(y) + (1 - share) * mass, 1e-300)
    # Work from the nearer tail, where the digits are.
    return np.where(below < above, 1, -1) * ndtri(np.minimum(np.minimum(below, above), 0.5))


def _by_block(bound: Bound, values: Array) -> dict[int, Array]:
    """Cut row-wise values as the rows are cut, keyed by each block's identity."""
    ends = np.cumsum([len(block.offset) for block in bound.rows.blocks])
    return dict(zip(map(id, bound.rows.blocks), np.split(values, ends[:-1]), strict=True))


def _gram(bound: Bound, weight: Array) -> Array:
    model, parts = bound.fitted.model, _by_block(bound, weight)
    pieces = bound.rows.sum(lambda b: b.design.load(model.recipes).gram(parts[id(b)]))
    return model.matrix(bound.rows.layout, [pieces])


def _tdot(bound: Bound, values: Array) -> Array:
    model, parts = bound.fitted.model, _by_block(bound, values)
    return model.vector([bound.rows.sum(lambda b: b.design.load(model.recipes).tdot(parts[id(b)]))])


def influence(bound: Bound) -> pd.DataFrame:
    """Return R's ``hatvalues``, ``cooks.distance`` and ``rstandard``."""
    bound.need_one_part("influence", "it has no hat matrix")
    fitted, basis = bound.fitted, bound.fitted.parts[0].basis
    working = working_weight(bound.mean, fitted.theta) * bound.finite
    information = _gram(bound, bound.weight * working)
    ridge = Objective(bound.rows, fitted.model, fitted.alpha, fitted.l1_ratio).ridge
    if ridge is not None:
        information += basis.restate(ridge)
    active = (
        (fitted.parts[0].params != 0) | (basis.slots == 0) | (not fitted.alpha * fitted.l1_ratio)
    )
    bread, at = np.zeros_like(information), np.ix_(active, active)
    bread[at] = inverse(damped_cholesky(information[at]))
    form = basis.scatter(basis.scatter(bread).T)
    spreads = bound.rows.each(lambda block: block.design.load(basis.recipes).quadratic(form))
    leverage = np.clip(np.concatenate(spreads) * working * bound.precision, 0.0, 1.0)
    rest = np.where(leverage > FULL_LEVERAGE, np.nan, 1 - leverage)
    scale, rank = fitted.scale or np.nan, leverage @ bound.repeats
    columns = {
        "leverage": leverage,
        "cooks_distance": (residuals(bound, "pearson") / rest) ** 2 * leverage / (scale * rank),
        "std_residual": residuals(bound, "deviance") / np.sqrt(scale * rest),
    }
    return bound.by_row(columns)


def dispersion_test(bound: Bound, kind: str) -> HypothesisTest:
    """Test the Poisson fit of the model's terms against a larger variance."""
    check_choice("kind", kind, ("linear", "quadratic"))
    bound.need_one_part("dispersion_test", "compare its two families with lr_test")
    is_poisson, at = np.isinf(bound.fitted.theta), bound.finite
    mu = (bound.mean if is_poisson else bound.mean_under(bound.refit(np.inf).estimates.coef))[at]
    y, repeats = bound.y[at], bound.repeats[at]
    excess = (bound.precision[at] * (y - mu) ** 2 - y) / np.maximum(mu, np.finfo(float).tiny)
    x = np.ones(len(y)) if kind == "linear" else mu
    slope = repeats @ (x * excess) / (repeats @ x**2)
    with np.errstate(divide="ignore", invalid="ignore"):
        spread = repeats @ (excess - slope * x) ** 2 / (repeats.sum() - 1)
        statistic = slope / np.sqrt(spread / (repeats @ x**2)) if bound.fitted.df_resid else np.nan
    form = "estimate * mu" if kind == "linear" else "mu + estimate * mu^2"
    note = f"It tests the Poisson fit of these terms, one-sided, against the variance {form}."
    if statistic < 1.645 and slope * np.average(x, weights=repeats) > 1:
        note += (
            " The estimate is large but uncertain, as when a few rows dominate: see influence()."
        )
    return HypothesisTest(
        statistic=float(statistic),
        p_value=float(stats.norm.sf(statistic)),
        estimate=float(slope + (kind == "linear")),
        method="Cameron and Trivedi's test for overdispersion",
        note=note,
    )


def exposure_test(bound: Bound) -> HypothesisTest:
    """Test that the counts are proportional to the exposure."""
    fitted, offsets = bound.fitted, bound.rows.totals.offsets
    if offsets.high == offsets.low:
        raise ValueError("exposure_test needs an exposure or an offset that differs between rows.")
    clustered = fitted.cov_type in CLUSTERED
    if clustered and bound.rows.blocks[0].clusters is None:
        raise ValueError("exposure_test needs the cluster column in X, as fit had it.")
    # Weighing rows as the negative binomial does keeps a few large exposures from deciding.
    theta = fitted.theta if fitted.kind == "negbin" else bound.refit(None).theta
    found = estimate_exponent(
        bound.rows, fitted.parts[0].terms, exposure_as_size, fitted.weight_kind, theta, clustered
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        statistic = float(np.divide(found.estimate - 1, found.error))
    reach = found.error * stats.t.isf(0.025, found.df)
    note = (
        "The estimate is the exponent of the counts on the exposure, which the model takes to be "
        f"1. Its 95% interval is {found.estimate - reach:.3g} to {found.estimate + reach:.3g}."
    )
    if np.isnan(statistic):
        note = "The model's terms determine the exposure, or leave too few rows to judge it by."
    return HypothesisTest(
        statistic=statistic,
        p_value=float(2 * stats.t.sf(abs(statistic), found.df)),
        df=None if np.isnan(found.df) else found.df,
        estimate=found.estimate,
        method="Test of proportion to the exposure",
        note=note,
    )


def _theta_information(mu: Array, theta: float) -> Array:
    """Return each row's expected information about log theta, interpolated over the means."""
    logs = np.log(np.maximum(mu, 1e-4))
    grid, values = np.arange(logs.min() - 0.25, logs.max() + 0.5, 0.25), []
    chances = theta / (theta + np.exp(grid))
    for eta, chance, top in zip(
        grid, chances, stats.nbinom.isf(1e-12, theta, chances), strict=True
    ):
        if top < 20_000:
            y = np.arange(top + 3)
            mass = np.exp(log_probability(y, np.full(len(y), eta), theta))
        else:  # Too many counts to list, so take equally likely ones.
            mass = np.full(2_000, 1 / 2_000)
            y = stats.nbinom.ppf(np.cumsum(mass) - mass / 2, theta, chance)
        counts = Counts(y)
        terms = NegativeBinomial().terms(counts, [np.full(len(y), eta)], theta, True, False)
        assert terms.theta_score is not None
        values.append(
            np.log(
                mass @ (terms.theta_score + counts.saturated_derivatives(theta)[0]) ** 2 + 1e-300
            )
        )
    return np.exp(PchipInterpolator(grid, values)(logs)) * (mu >= 1e-4)


def zero_test(bound: Bound) -> ZeroTest:
    """Compare the number of zeros with the model's, allowing for the estimation."""
    bound.need_one_part("zero_test", "that part is fitted to the zeros")
    bound.need_distribution("zero_test")
    fitted, mu, weight = bound.fitted, bound.mean, bound.weight
    if fitted.alpha:
        raise ValueError(PENALISED)
    surprise, working = (
        zero_surprise(mu, fitted.theta),
        working_weight(mu, fitted.theta) * bound.finite,
    )
    chance, squared = np.exp(-surprise), weight * bound.precision
    observed, expected = float(weight @ (bound.y == 0)), float(weight @ chance)
    # The fit takes up the part of the zeros' variance that the scores explain.
    spread = squared @ (chance * -np.expm1(-surprise))
    shift = solve(
        damped_cholesky(_gram(bound, weight * working)), _tdot(bound, weight * chance * working)
    )
    spread += shift @ (
        _gram(bound, squared * working) @ shift - 2 * _tdot(bound, squared * chance * working)
    )
    if fitted.theta_estimated and fitted.theta < 1e6 * mu.max():
        slope, information = chance * (surprise - working), _theta_information(mu, fitted.theta)
        share = weight @ slope / (weight @ information + 1e-300)
        spread += share * (share * squared @ information - 2 * squared @ slope)
    statistic = (observed - expected) / np.sqrt(spread) if spread > 0 else 0.0
    p_value = 2 * stats.norm.sf(abs(statistic))
    if (few := bound.repeats @ (chance * bound.finite)) < 10:  # Too few for the normal curve.
        seen, tails = bound.repeats @ ((bound.y == 0) & bound.finite), stats.poisson(few)
        p_value = min(1.0, 2 * tails.cdf(seen), 2 * tails.sf(seen - 1))
    return ZeroTest(
        statistic=float(statistic),
        p_value=float(p_value),
        estimate=observed / expected if expected else np.nan,
        observed=observed,
        expected=expected,
        method="Test of the number of zeros",
        note=f"There are {observed:,.10g} zeros, and the model expects {expected:,.1f}.",
    )


def goodness_of_fit(bound: Bound) -> GoodnessOfFit:
    """Test the fit by Farrington's form of Pearson's statistic, and by the deviance."""
    fitted, repeats = bound.fitted, bound.repeats * bound.finite
    estimated = fitted.theta_estimated and len(fitted.parts) == 1
    at = with_free_theta(bound.objective, bound.params, estimated)
    found = farrington(*at, fitted.weight_kind == "frequency", fitted.df_resid)
    p_value, deviance_p = found.tails()[1], stats.chi2.sf(fitted.deviance, fitted.df_resid)
    reliable = repeats @ (bound.mean < 5) <= repeats.sum() / 5
    note = f"The deviance is {fitted.deviance:.6g}, p = {deviance_p:.3g}."
    if fitted.is_quasi:
        p_value, deviance_p, reliable = np.nan, np.nan, False
        note = (
            "Neither test means anything for quasi-Poisson, whose dispersion is chosen to match "
            "Pearson's statistic."
        )
    elif len(fitted.parts) > 1:
        reliable, note = False, "A model with a zero part has no deviance test."
    elif not reliable:
        note = "The deviance test is unreliable here: over a fifth of the fitted means are below 5."
    return GoodnessOfFit(
        statistic=found.statistic,
        p_value=float(p_value),
        df=fitted.df_resid,
        deviance=fitted.deviance,
        deviance_p_value=float(deviance_p),
        deviance_reliable=bool(reliable),
        method="Pearson's test of fit, with Farrington's correction",
        note=note,
    )


def fit_statistics(bound: Bound) -> "pd.Series[float]":
    """Return information criteria, pseudo-R² and measures of error on the training rows."""
    fitted, n, k = bound.fitted, bound.fitted.n_obs, bound.fitted.n_params
    loglike, aic, bic = criteria(fitted)
    gain = fitted.null_deviance - fitted.deviance
    null = loglike - gain / 2
    if len(fitted.parts) > 1:
        terms, theta = np.zeros(1, np.intp), None if fitted.theta_estimated else np.inf
        fit = fit_two_parts(bound.rows, fitted.family, (terms, terms), theta, bound.control)
        null = bound.rows.totals.saturated + fit.value
    with np.errstate(divide="ignore", invalid="ignore"):
        nagelkerke = np.expm1(-gain / n) / np.expm1(-fitted.null_deviance / n)
    exposure = np.exp(bound.offset - bound.offset.max())
    values = {
        "loglike": loglike,
        "aic": aic,
        "aicc": aic + 2 * k * (k + 1) / (n - k - 1) if n > k + 1 else np.nan,
        "bic": bic,
        "mcfadden_r2": 1 - loglike / null,
        "nagelkerke_r2": nagelkerke
        if fitted.null_deviance > 1e-12 * bound.weight.sum()
        else np.nan,
        "d2_rate": Deviances.of(
            bound.y / exposure, bound.mean / exposure, bound.weight * exposure
        ).explained(),
        "rmse": np.sqrt(np.average((bound.y - bound.mean) ** 2, weights=bound.weight)),
        "log_score": loglike / bound.weight.sum(),
    }
    return pd.Series(values, dtype=float)
