"""Kinds of term, covariances and awkward designs, crossed, with no true effect.

A 5% test fails here if it rejects clearly over 10% of the time. A NaN is no rejection.
"""

import numpy as np
import pytest
from scipy import stats

from sklearn_overdisp import NegBinRegressor, QuasiPoissonRegressor, ZeroInflatedRegressor, analyze

from .. import designs

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
N_DRAWS = 100
CLUSTERED = {"cov_type": "cluster", "cluster": "state"}
COVARIANCES = {
    "model": {},
    "HC3": {"cov_type": "HC3"},
    "cluster": CLUSTERED,
    "CR1": CLUSTERED | {"cov_type": "CR1"},
    "survey": CLUSTERED | {"weight_kind": "survey"},
}
# The terms, with the covariances that each takes.
TERMS = {
    "C(unit) + C(year)": list(COVARIANCES),
    "absorb(unit) + absorb(year)": ["model", "HC3", "cluster", "CR1"],
    "absorb(unit) + s(year, k=4)": ["model", "cluster"],
    "s(z) + year": ["cluster", "survey"],
    "year + (1 | unit)": ["model", "cluster"],
}
DESIGNS = ["panel", "one_treated_state", "singletons", "rare_events"]


def assert_holds_its_level(p_value):
    """Draw some p-values, and fail if a level of 10% could hardly give so many small ones."""
    rng = np.random.default_rng(0)
    n_rejected = sum(p_value(rng) < 0.05 for _ in range(N_DRAWS))
    assert stats.binom.sf(n_rejected - 1, N_DRAWS, 0.1) > 0.03, n_rejected


def fitted(model, d):
    is_survey = model.weight_kind == "survey"
    return model.fit(d, sample_weight=d["w"] if is_survey else None)


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize(("terms", "covariance"), [(t, c) for t in TERMS for c in TERMS[t]])
def test_a_policy_that_does_nothing(terms, covariance, design):
    model = NegBinRegressor(formula=f"y ~ policy + x + {terms}", **COVARIANCES[covariance])

    def p_value(rng):
        d = getattr(designs, design)(rng, n_units=30, n_states=30)
        noise = designs.state_shocks(rng, d) if model.cluster else 0.0
        d = designs.with_counts(rng, d, noise)
        return fitted(model, d).irr_table().loc["policy", "p_value"]

    assert_holds_its_level(p_value)


@pytest.mark.parametrize("covariance", ["model", "cluster"])
@pytest.mark.parametrize("estimator", [NegBinRegressor, QuasiPoissonRegressor])
def test_a_term_that_is_constant_in_groups(estimator, covariance):
    model = estimator(formula="y ~ policy + x + (1 | unit)", **COVARIANCES[covariance])

    def p_value(rng):
        d = designs.treated_for_good(rng)
        noise = designs.state_shocks(rng, d, 0.6) if model.cluster else 0.0
        return model.fit(designs.with_counts(rng, d, noise)).irr_table().loc["policy", "p_value"]

    assert_holds_its_level(p_value)


@pytest.mark.parametrize("covariance", ["HC3", "cluster", "CR1", "survey"])
@pytest.mark.parametrize("smooth", ["s(z)", "s(z, period=4)", "te(z, x, k=3)"])
@pytest.mark.parametrize("by_state", [False, True])
def test_a_curve_that_is_flat(smooth, covariance, by_state):
    model = QuasiPoissonRegressor(formula=f"y ~ {smooth}", **COVARIANCES[covariance])

    def p_value(rng):
        d = designs.panel(rng, n_units=60, n_states=30)
        d = d.assign(level=2.0, z=rng.uniform(-2, 2, 30)[d["state"]] if by_state else d["z"])
        noise = (
            designs.state_shocks(rng, d)
            if model.cluster
            else rng.normal(0, abs(d["z"]) / 4) - d["z"] ** 2 / 32
        )
        return fitted(model, designs.with_counts(rng, d, noise)).smooth_table()["p_value"].iloc[0]

    assert_holds_its_level(p_value)


@pytest.mark.parametrize("covariance", ["cluster", "survey"])
def test_a_curves_band_covers_it(covariance):
    model = QuasiPoissonRegressor(formula="y ~ s(z)", **COVARIANCES[covariance])
    rng, covered = np.random.default_rng(0), []
    for _ in range(N_DRAWS):
        d = designs.panel(rng, n_units=120, n_states=40)
        d["z"] = rng.uniform(-2, 2, 40)[d["state"]] + rng.normal(0, 0.1, len(d))
        d["level"] = 2 + 0.5 * np.sin(1.5 * d["z"])
        d = designs.with_counts(rng, d, rng.normal(-0.045, 0.3, 40)[d["state"]])
        low, high = np.log(fitted(model, d).predict_interval(d)).T
        covered.append(((low < d["level"]) & (d["level"] < high)).mean())
    assert np.mean(covered) > 0.9


@pytest.mark.parametrize("trend", ["ns(day, 6)", "ns(day, 24)", "s(day)", "s(day, k=25)"])
@pytest.mark.parametrize("term", ["policy", "z", "s(z)"])
def test_a_series_with_a_flexible_trend(trend, term):
    model = QuasiPoissonRegressor(formula=f"y ~ {term} + x + {trend}", cov_type="HAC")

    def p_value(rng):
        d = designs.series(rng)
        return (
            model.fit(designs.with_counts(rng, d, designs.wander(rng, d))).wald_test(term).p_value
        )

    assert_holds_its_level(p_value)


@pytest.mark.parametrize("n_years", [2, 6])
@pytest.mark.parametrize(
    "terms",
    ["absorb(unit) + absorb(year)", "C(unit)", "(1 | unit)", "(1 | unit) + (1 | year) + s(z)"],
)
def test_an_independent_panel_shows_no_autocorrelation(terms, n_years):
    model = NegBinRegressor(formula=f"y ~ x + {terms}")

    def p_value(rng):
        d = designs.with_counts(rng, designs.panel(rng, n_units=50, n_years=n_years))
        return analyze(model.fit(d), d).autocorrelation_test().p_value

    assert_holds_its_level(p_value)


@pytest.mark.parametrize("trend", ["ns(day, 30)", "s(day, k=30)"])
@pytest.mark.parametrize("estimator", [QuasiPoissonRegressor, ZeroInflatedRegressor])
def test_an_independent_series_shows_no_autocorrelation(estimator, trend):
    has_zeros = estimator is ZeroInflatedRegressor
    model = estimator(formula=f"y ~ x + {trend}" + " | 1" * has_zeros)

    def p_value(rng):
        d = designs.with_counts(rng, designs.series(rng))
        d["y"] *= rng.random(len(d)) > 0.2 * has_zeros
        return analyze(model.fit(d), d).autocorrelation_test().p_value

    assert_holds_its_level(p_value)
