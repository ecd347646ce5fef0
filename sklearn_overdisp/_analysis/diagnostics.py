"""Residuals, influence, and tests of whether a model fits."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import ndtri
from sklearn.utils import check_random_state

from .._backends.rows import Block
from .._effects.random import GroupEffects
from .._families.family import CountFamily
from .._families.poisson import Poisson
from .._families.response import Counts
from .._families.special import TINY
from .._fitting.driver import fit_model
from .._fitting.specification import INTERCEPT_ONLY, Specification
from .._fitting.theta.limits import looks_poisson
from .._inference.covariance.covariance import CLUSTERED, FULL_LEVERAGE
from .._inference.covariance.linearised import degrees_of_freedom
from .._inference.covariance.small_sample import MATTERS
from .._inference.prediction.new_counts import distribution
from .._inference.prediction.scores import Deviances
from .._inference.tests.exponent import estimate_exponent, exposure_as_size
from .._inference.tests.pearson import farrington, with_free_theta
from .._inference.tests.results import HypothesisTest, check_choice
from .._optimize.information import DenseInformation
from .._optimize.model import Model
from .._reporting.summary import criteria
from .._typing import Array
from .simulated import simulate
from .study import Study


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


_GROUPED = (
    "There is no p-value: the groups' effects are fitted to these same rows, so the usual "
    "reference distribution does not hold. Compare models with lr_test or cross_compare instead."
)
_NOT_SIMULATED = "There is no p-value: only whole counts without prior weights can be simulated."
_VARIANCES = {"linear": "estimate * mu", "quadratic": "mu + estimate * mu^2"}
_ALTERNATIVE = "It tests the Poisson fit of these terms, one-sided, against the variance {}."


def _untested(method: str, **fields: Any) -> dict[str, Any]:
    """Return the fields of a test that does not hold with random effects."""
    return {"statistic": np.nan, "p_value": np.nan, "method": method, "note": _GROUPED, **fields}


def residuals(study: Study, kind: str, random_state: Any = 0) -> Array:
    """Return one kind of residual."""
    check_choice("kind", kind, ("response", "pearson", "deviance", "quantile"))
    y = study.y
    raw = study.y - study.mean
    if kind == "response":
        return raw
    if kind == "pearson":
        return raw * np.sqrt(study.precision / study.variance)
    if kind == "deviance":
        family = study.count_family("A deviance residual", "use 'pearson' or 'quantile'")
        # The score says on which side the count's likeliest mean lies.
        side = np.sign(family.derivatives(Counts(y), study.etas, False, False).scores[0])
        return np.asarray(side * np.sqrt(2 * study.precision * family.half_deviance(y, study.etas)))
    study.need_distribution("A quantile residual")
    if not isinstance(random_state, np.random.Generator):
        random_state = check_random_state(random_state)
    counts = distribution(study.fitted, study.etas)
    share = random_state.uniform(size=len(y))
    mass = counts.pmf(y)
    tail = counts.cdf(y - 1) + share * mass
    # Near 1 that has lost its digits, so there the upper tail takes its place.
    far = tail > 0.999
    own = (np.broadcast_to(each, y.shape)[far] for each in counts.args)
    tail[far] = counts.dist.sf(y[far], *own) + (1 - share[far]) * mass[far]
    return np.where(far, -1, 1) * ndtri(np.maximum(tail, 1e-300))


def influence(study: Study) -> pd.DataFrame:
    """Return R's ``hatvalues``, ``cooks.distance`` and ``rstandard``."""
    study.count_family("influence", "it has no hat matrix")
    fitted = study.fitted
    leverage = study.leverages(fitted)
    rest = np.where(leverage > FULL_LEVERAGE, np.nan, 1 - leverage)
    scale = fitted.scale or np.nan
    rank = leverage @ study.repeats
    columns = {
        "leverage": leverage,
        "cooks_distance": (residuals(study, "pearson") / rest) ** 2 * leverage / (scale * rank),
        "std_residual": residuals(study, "deviance") / np.sqrt(scale * rest),
    }
    return study.by_row(columns)


def _can_simulate(study: Study) -> bool:
    return bool(
        (study.precision == 1).all() and not (study.repeats % 1).any() and not (study.y % 1).any()
    )


def _mixed_dispersion_test(study: Study, kind: str) -> HypothesisTest:
    """Test the Poisson mixed model of the same terms, by simulation."""
    method = "Simulated test for overdispersion"
    if not _can_simulate(study):
        return HypothesisTest(**_untested(method, note=_NOT_SIMULATED))
    if any(len(each.grouping) == study.fitted.n_obs for each in study.fitted.schema.random):
        note = "Each row has a random effect of its own, whose variance is the overdispersion."
        return HypothesisTest(**_untested(method, note=note))
    fit = study.refit(Poisson())
    groups = fit.parts[0].effects
    assert isinstance(groups, GroupEffects)
    etas = [np.log(study.mean_under(fit.parts[0].coef) + TINY)]

    def excess(y: Array, etas: list[Any]) -> float:
        mu = np.maximum(np.exp(etas[0]), TINY)
        spread = (y - mu) ** 2 - y
        return float(np.mean(spread / mu) if kind == "linear" else spread.sum() / (mu @ mu))

    found = simulate(study, Poisson(), etas, groups, excess)
    # The simulations do not estimate the coefficients again, so they keep what those take up.
    assert fit.eliminated is not None
    used, n_obs = degrees_of_freedom(fit), study.fitted.n_obs
    taken_up = (used - fit.eliminated.information.edf) / n_obs
    if kind != "linear":  # That statistic is over the mean square of the means.
        squares = study.repeats @ (study.y * (study.y - 1)), study.repeats @ np.exp(2 * etas[0])
        taken_up *= study.repeats @ study.y / max(squares)
    gap = found.observed - found.expected + taken_up
    statistic = gap / found.error
    left = max(1 - used / n_obs, 0.1)
    return HypothesisTest(
        statistic=statistic,
        p_value=float(stats.t.sf(statistic, found.df)),
        estimate=gap / left + (kind == "linear"),
        method=method,
        note=_ALTERNATIVE.format(_VARIANCES[kind]),
    )


def dispersion_test(study: Study, kind: str) -> HypothesisTest:
    """Test the Poisson fit of the model's terms against a larger variance."""
    check_choice("kind", kind, tuple(_VARIANCES))
    study.count_family("dispersion_test", "compare its two families with lr_test")
    study.refuse_survey("dispersion_test")
    fitted, at = study.fitted, study.finite
    if fitted.groups is not None:
        return _mixed_dispersion_test(study, kind)
    poisson = study.as_poisson()
    mu = np.exp(study.etas_under(poisson)[0])[at]
    y, repeats = study.y[at], study.repeats[at]
    excess = (study.precision[at] * (y - mu) ** 2 - y) / np.maximum(mu, TINY)
    x = np.ones(len(y)) if kind == "linear" else mu

    def regress(excess: Array, x: Array) -> tuple[float, float]:
        slope = float(repeats @ (x * excess) / (repeats @ x**2))
        spread = repeats @ (excess - slope * x) ** 2 / (repeats.sum() - 1)
        return slope, slope / np.sqrt(spread / (repeats @ x**2)) if fitted.df_resid else np.nan

    method = "Cameron and Trivedi's test for overdispersion"
    mean_x = np.average(x, weights=repeats)
    with np.errstate(divide="ignore", invalid="ignore"):
        slope, statistic = regress(excess, x)
        if not (fitted.is_asymptotic or fitted.penalty) and fitted.df_resid:
            # A squared residual has only 1 - h of its row's variance (Dean and Lawless, 1989).
            leverage = study.leverages(poisson)[at]
            adjusted = regress(excess + leverage, x * (1 - leverage))
            if 1 + adjusted[0] * mean_x > MATTERS * (1 + slope * mean_x):
                (slope, statistic), method = adjusted, "Dean and Lawless's test for overdispersion"
    note = _ALTERNATIVE.format(_VARIANCES[kind])
    if statistic < 1.645 and slope * mean_x > 1:
        note += (
            " The estimate is large but uncertain, as when a few rows dominate: see influence()."
        )
    return HypothesisTest(
        statistic=float(statistic),
        p_value=float(stats.norm.sf(statistic)),
        estimate=float(slope + (kind == "linear")),
        method=method,
        note=note,
    )


def exposure_test(study: Study) -> HypothesisTest:
    """Test that the counts are proportional to the exposure."""
    fitted, offsets = study.fitted, study.rows.totals.offsets
    if offsets.high == offsets.low:
        raise ValueError("exposure_test needs an exposure or an offset that differs between rows.")
    if fitted.schema.grouped:
        note = "With these effects, add the log of the exposure to the formula, and test that term."
        return HypothesisTest(**_untested("Test of proportion to the exposure", note=note))
    clustered = fitted.cov_type in CLUSTERED
    if clustered and study.rows.blocks[0].clusters is None:
        raise ValueError("exposure_test needs the cluster column in X, as fit had it.")
    # Weighing rows as the negative binomial does keeps a few large exposures from deciding.
    theta = study.quadratic_theta
    found = estimate_exponent(
        study.rows,
        fitted.parts[0].terms,
        exposure_as_size,
        fitted.weight_kind,
        theta,
        clustered,
        study.monotone,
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


def _zero_moments(model: Model, params: Array, repeated: bool, block: Block) -> tuple[Any, ...]:
    """Return the variance of the number of zeros, its covariance with the scores, and theirs.

    The last two come twice: under the weights, and under what the weights do to a variance.
    """
    (design, etas) = model.load(block, params)
    counts = block.counts
    family = model.family
    assert isinstance(family, CountFamily)
    zero = family.log_zero(etas, model.free_theta)
    fisher = family.fisher(etas)
    chance = np.exp(zero.loglike)
    extra = 1.0 if repeated else counts.weigh(np.ones(design.n_rows))
    return (
        counts.total(extra * chance * -np.expm1(zero.loglike)),
        *(
            model.products(design, counts, [w * chance * s for s in zero.scores])
            for w in (1, extra)
        ),
        *(model.grams(design, counts, {k: w * v for k, v in fisher.items()}) for w in (1, extra)),
    )


def _mixed_zero_test(study: Study, observed: float, expected: float) -> ZeroTest:
    """Compare the number of zeros with the model's, by simulation."""
    fitted, method = study.fitted, "Simulated test of the number of zeros"
    family, groups = fitted.family.count, fitted.groups
    if groups is None or not _can_simulate(study):
        return ZeroTest(
            **_untested(method, note=_NOT_SIMULATED, observed=observed, expected=expected)
        )

    def excess(y: Array, etas: list[Any]) -> float:
        return float((y == 0).sum() - np.exp(family.log_zero(etas, False).loglike).sum())

    etas = [np.log(study.mean_under(fitted.parts[0].coef) + TINY), *study.etas[1:]]
    found = simulate(study, family, etas, groups, excess)
    # An error of under one zero would let a single one decide.
    statistic = (found.observed - found.expected) / max(found.error, 1.0)
    expected = max(expected + found.expected, 0.0)
    return ZeroTest(
        statistic=statistic,
        p_value=float(2 * stats.t.sf(abs(statistic), found.df)),
        estimate=observed / expected if expected else np.nan,
        observed=observed,
        expected=expected,
        method=method,
        note=f"There are {observed:,.10g} zeros, and the model expects {expected:,.1f}.",
    )


def zero_test(study: Study) -> ZeroTest:
    """Compare the number of zeros with the model's, allowing for the estimation."""
    family = study.count_family("zero_test", "that part is fitted to the zeros")
    fitted = study.fitted
    study.need_distribution("zero_test")
    study.refuse_survey("zero_test")
    if fitted.penalty:
        raise ValueError(fitted.penalty.refusal)
    chance = np.exp(family.log_zero(study.etas, False).loglike)
    observed, expected = float(study.weight @ (study.y == 0)), float(study.weight @ chance)
    if fitted.groups is not None:
        return _mixed_zero_test(study, observed, expected)
    if fitted.absorbed:
        return ZeroTest(
            **_untested("Test of the number of zeros", observed=observed, expected=expected)
        )
    estimated = fitted.theta_estimated and not looks_poisson(study.objective, fitted.theta)
    objective, params = with_free_theta(study.objective, fitted.params, estimated)
    rows = objective.rows
    model = objective.model
    repeated = fitted.weight_kind == "frequency"
    spread, slopes, covariance, *grams = rows.sum(partial(_zero_moments, model, params, repeated))
    information, meat = (model.matrix(rows.layout, each) for each in grams)
    # The fit takes up the part of the zeros' variance that the scores explain.
    shift = fitted.parts[0].holding(DenseInformation(information).inverse()) @ slopes
    spread += shift @ (meat @ shift - 2 * covariance)
    statistic = (observed - expected) / np.sqrt(spread) if spread > 0 else 0.0
    p_value = 2 * stats.norm.sf(abs(statistic))
    if (few := study.repeats @ (chance * study.finite)) < 10:  # Too few for the normal curve.
        seen = study.repeats @ ((study.y == 0) & study.finite)
        tails = stats.poisson(few)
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


def goodness_of_fit(study: Study) -> GoodnessOfFit:
    """Test the fit by Farrington's form of Pearson's statistic, and by the deviance."""
    study.refuse_survey("goodness_of_fit")
    fitted = study.fitted
    repeats = study.repeats * study.finite
    if fitted.schema.grouped:
        deviance = {
            "deviance": fitted.deviance,
            "deviance_p_value": np.nan,
            "deviance_reliable": False,
        }
        return GoodnessOfFit(
            **_untested(
                "Pearson's test of fit",
                statistic=fitted.pearson_chi2,
                df=fitted.df_resid,
                **deviance,
            )
        )
    at = with_free_theta(study.objective, fitted.params, fitted.theta_estimated)
    found = farrington(*at, fitted.parts[0], fitted.weight_kind == "frequency", fitted.df_resid)
    p_value = found.tails()[1]
    if fitted.small_sample and np.isinf(fitted.theta) and not fitted.model.theta_has_terms:
        # Few rows often put theta at infinity, where nothing above allows for its bias.
        at = study.at_adjusted_theta()
        p_value = farrington(
            *at, fitted.parts[0], fitted.weight_kind == "frequency", fitted.df_resid
        ).tails()[1]
    deviance_p = stats.chi2.sf(fitted.deviance, fitted.df_resid)
    reliable = repeats @ (study.mean < 5) <= repeats.sum() / 5
    note = f"The deviance is {fitted.deviance:.6g}, p = {deviance_p:.3g}."
    if fitted.is_quasi:
        p_value, deviance_p, reliable = np.nan, np.nan, False
        note = (
            "Neither test means anything for quasi-Poisson, whose dispersion is chosen to match "
            "Pearson's statistic."
        )
    elif not fitted.family.has_deviance:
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


def fit_statistics(study: Study) -> "pd.Series[float]":
    """Return information criteria, pseudo-R² and measures of error on the training rows."""
    fitted, n, k = study.fitted, study.fitted.n_obs, study.fitted.n_params
    loglike, aic, bic = criteria(fitted)
    gain = fitted.null_deviance - fitted.deviance
    null = loglike - gain / 2
    if not fitted.family.has_deviance or fitted.groups is not None:
        intercepts = [INTERCEPT_ONLY] * len(fitted.specified.parts)
        bare = Specification.of(fitted.specified, *intercepts, theta=study.specification.theta)
        null = study.rows.totals.saturated + fit_model(bare, study.rows, study.control).sums.loglike
    with np.errstate(divide="ignore", invalid="ignore"):
        nagelkerke = np.expm1(-gain / n) / np.expm1(-fitted.null_deviance / n)
    exposure = np.exp(study.offset - study.offset.max())
    values = {
        "loglike": loglike,
        "aic": aic,
        "aicc": aic + 2 * k * (k + 1) / (n - k - 1) if n > k + 1 else np.nan,
        "bic": bic,
        "mcfadden_r2": 1 - loglike / null,
        "nagelkerke_r2": nagelkerke
        if fitted.null_deviance > 1e-12 * study.weight.sum() and fitted.weight_kind != "survey"
        else np.nan,
        "d2_rate": Deviances.of(
            study.y / exposure, study.mean / exposure, study.weight * exposure
        ).explained(),
        "rmse": np.sqrt(np.average((study.y - study.mean) ** 2, weights=study.weight)),
        "log_score": loglike / study.weight.sum(),
    }
    return pd.Series(values, dtype=float)
