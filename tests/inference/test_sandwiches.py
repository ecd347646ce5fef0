"""Robust errors beside effects and in long series, against calculations in full."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.linalg import toeplitz
from scipy.special import gammaln

from sklearn_overdisp import (
    HurdleRegressor,
    NegBinRegressor,
    PoissonCountRegressor,
    QuasiPoissonRegressor,
    analyze,
)

from .. import designs
from ..support import errors, jacobian, params


@pytest.mark.parametrize("quadrature", [1, 15])
def test_a_mixed_models_scores_are_those_of_its_clusters_likelihoods(quadrature):
    rng = np.random.default_rng(1)
    d = designs.with_counts(rng, designs.panel(rng, n_units=60, n_states=30))
    model = PoissonCountRegressor(
        formula="y ~ x + policy + (1 | unit)",
        cov_type="CR1",
        cluster="state",
        quadrature=quadrature,
    ).fit(d)
    X, y = np.column_stack([np.ones(len(d)), d[["x", "policy"]]]), d[["y"]].to_numpy()
    nodes = np.linspace(-6, 6, 601)
    estimates = np.append(params(model), model.variance_components()["std_dev"])

    def by_state(values):
        eta = (X @ values[:-1])[:, None] + values[-1] * nodes
        by_unit = (y * eta - np.exp(eta) - gammaln(y + 1)).reshape(60, 6, -1).sum(axis=1)
        return np.log(np.exp(by_unit) @ stats.norm.pdf(nodes)).reshape(2, 30).sum(axis=0)

    scores = jacobian(by_state, estimates)
    information = -jacobian(lambda each: jacobian(by_state, each).sum(axis=0), estimates, 1e-3)
    influences = np.linalg.solve(information, scores.T)[:-1]
    # Laplace's approximation is this near to the integral.
    assert_allclose(errors(model), np.linalg.norm(influences, axis=1) * np.sqrt(30 / 29), 0.005)


@pytest.mark.parametrize("model", [NegBinRegressor(variance="linear"), HurdleRegressor()], ids=repr)
@pytest.mark.parametrize("terms", ["(1 | unit) + (1 | state)", "(x | state)"])
def test_quadrature_and_laplace_give_the_same_clustered_errors_for_large_counts(model, terms):
    rng = np.random.default_rng(1)
    d = designs.panel(rng, n_units=60, n_states=30)
    d = designs.with_counts(rng, d, 2 + rng.normal(0, 0.3, 30)[d["state"]] * (1 + d["x"]))
    model.set_params(formula=f"y ~ x + policy + {terms}", cov_type="cluster", cluster="state")
    laplace, nodes = (errors(model.set_params(quadrature=each).fit(d)) for each in (1, 7))
    assert_allclose(laplace, nodes, 0.02)


def test_asymptotic_tests_of_a_mixed_model_are_z_tests():
    rng = np.random.default_rng(1)
    d = designs.with_counts(rng, designs.treated_for_good(rng))
    model = NegBinRegressor(formula="y ~ x + policy + (1 | unit)", cov_type="asymptotic").fit(d)
    table = model.irr_table()
    assert_allclose(table["p_value"], 2 * stats.norm.sf(abs(table["statistic"])))
    assert "t tests" not in table.attrs["note"]


@pytest.mark.parametrize("spelling", ["absorb", "C"])
@pytest.mark.parametrize("cov_type", ["cluster", "CR1"])
def test_singletons_change_nothing(spelling, cov_type):
    rng = np.random.default_rng(1)
    d = designs.with_counts(rng, designs.singletons(rng)).query("y > 0")
    model = QuasiPoissonRegressor(
        formula=f"y ~ x + {spelling}(unit)", cov_type=cov_type, cluster="state"
    )
    with_them, without = (model.fit(rows).irr_table().loc["x"] for rows in (d, d[d["unit"] < 1000]))
    assert_allclose(with_them, without, 1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {"cov_type": "HC1"},
        {"cov_type": "CR1", "cluster": "state"},
        {"cov_type": "cluster", "cluster": "state"},
    ],
    ids=str,
)
def test_one_treated_row_or_cluster_gives_no_error_beside_many_effects(settings):
    rng = np.random.default_rng(1)
    design = designs.one_treated_state if "cluster" in settings else designs.one_treated_row
    d = designs.with_counts(rng, design(rng, n_units=700, n_states=20))
    model = QuasiPoissonRegressor(
        formula="y ~ policy + x + absorb(unit) + absorb(year)", **settings
    )
    table = model.fit(d).irr_table()
    assert table["p_value"].isna().tolist() == [True, False]
    assert "no robust error" in table.attrs["note"]


def test_a_short_event_in_a_long_series_has_a_fair_error():
    """Its residuals add up to 0 within one window, so the plain matrix is near 0."""
    rng = np.random.default_rng(1)
    d = designs.series(rng, 100_000)
    d = d.assign(policy=1.0 * d["day"].between(5_000, 5_029), y=rng.poisson(50, len(d)))
    model = PoissonCountRegressor(formula="y ~ policy + x", cov_type="HAC").fit(d)
    assert 0.4 < model.bse_[0] / (30 * 50) ** -0.5 < 2


def test_the_autocorrelation_test_allows_for_the_hat_matrix():
    rng = np.random.default_rng(1)
    d = designs.with_counts(rng, designs.panel(rng))
    model = QuasiPoissonRegressor(formula="y ~ x + absorb(unit)").fit(d)
    mean, n = model.predict(d), len(d)
    X = np.column_stack([d["x"], np.eye(24)[d["unit"]]]) * np.sqrt(mean)[:, None]
    R, residuals = np.eye(n) - X @ np.linalg.pinv(X), (d["y"].to_numpy() - mean) / np.sqrt(mean)
    pairs = [toeplitz(np.isin(np.arange(n), [k, n - k]) / 2) for k in (1, 2, 3)]
    forms = [A - np.trace(A @ R) / np.trace(R) * np.eye(n) for A in pairs]
    found = np.array([residuals @ B @ residuals for B in forms]) / (
        residuals @ residuals / np.trace(R)
    )
    covariance = [[2 * np.trace(A @ R @ B @ R) for A in forms] for B in forms]
    squares = residuals**2 / np.mean(residuals**2)
    covariance = np.multiply(covariance, max(squares @ sum(pairs) @ squares / (3 * n), 1))
    test = analyze(model, d).autocorrelation_test(3)
    assert test.statistic == pytest.approx(found @ np.linalg.solve(covariance, found), rel=1e-5)


def test_it_still_finds_autocorrelation_within_units():
    rng = np.random.default_rng(1)
    d = designs.panel(rng, n_units=60, n_years=12)
    d = designs.with_counts(rng, d, designs.wander(rng, d, 0.5))
    test = analyze(NegBinRegressor(formula="y ~ x + absorb(unit)").fit(d), d).autocorrelation_test()
    assert test.p_value < 1e-4
    assert test.estimate > 0.15


@pytest.mark.parametrize(("n_units", "n_years"), [(48, 20), (10, 300)])
def test_units_of_unequal_dispersion_show_no_autocorrelation(n_units, n_years):
    rng, n_rejected = np.random.default_rng(1), 0
    model = QuasiPoissonRegressor(formula="y ~ x + absorb(unit)")
    for _ in range(40):
        d = designs.panel(rng, n_units=n_units, n_years=n_years)
        d = designs.with_counts(rng, d, rng.normal(1, 1.5, n_units)[d["unit"]])
        n_rejected += analyze(model.fit(d), d).autocorrelation_test().p_value < 0.05
    assert n_rejected <= 6


def test_overdispersion_shows_beside_a_smooth_and_small_units():
    rng = np.random.default_rng(1)
    d = designs.with_counts(rng, designs.panel(rng, n_units=200, n_years=3))
    want, found = (
        analyze(QuasiPoissonRegressor(formula=f"y ~ x + {term} + absorb(unit)").fit(d), d)
        for term in ("z", "s(z)")
    )
    assert found.dispersion_test().estimate == pytest.approx(want.dispersion_test().estimate, 0.05)


def test_a_curve_wider_than_its_clusters_has_no_test():
    rng = np.random.default_rng(1)
    d = designs.panel(rng, n_units=100, n_states=4)
    d = designs.with_counts(rng, d, np.sin(3 * d["z"]))
    model = QuasiPoissonRegressor(formula="y ~ s(z)", cov_type="CR1", cluster="state").fit(d)
    assert np.isnan(model.smooth_table()["p_value"]).all()
    assert "It takes more clusters" in model.smooth_table().attrs["note"]
