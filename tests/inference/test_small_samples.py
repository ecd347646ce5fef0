"""Intervals and tests hold their level in small samples, few groups and short series."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from scipy.linalg import sqrtm, toeplitz
from scipy.signal import lfilter

from sklearn_overdisp import (
    HurdleRegressor,
    NegBinRegressor,
    PoissonCountRegressor,
    QuasiPoissonRegressor,
    analyze,
    lr_test,
)

from ..support import errors


def negbin(rng, mean, theta=2.0):
    return rng.negative_binomial(theta, theta / (theta + mean))


def few_rows(seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(24, 3)), columns=list("abc")).assign(f=list("uvw") * 8)
    return X, negbin(rng, 15 * np.exp(0.3 * X["a"]))


def test_intervals_are_at_cox_and_reids_theta():
    X, y = few_rows(0)
    design = np.column_stack([np.ones(24), pd.get_dummies(X, drop_first=True, dtype=float)])

    def loss(log_theta):
        theta = np.exp(log_theta)
        held = NegBinRegressor(theta=theta).fit(X, y)
        weight = 1 / (1 / held.predict(X) + 1 / theta)
        return np.linalg.slogdet(design.T * weight @ design)[1] / 2 - held.loglike_

    held = NegBinRegressor(theta=np.exp(optimize.minimize_scalar(loss, (0, 1)).x)).fit(X, y)
    table = NegBinRegressor().fit(X, y).irr_table()
    assert_allclose(
        np.log(table["ci_upper"] / table["irr"]), stats.t.isf(0.025, 18) * errors(held), 5e-3
    )
    assert "cov_type='asymptotic'" in table.attrs["note"]


@pytest.mark.parametrize("settings", [{}, {"variance": "linear"}, {"theta": "~ b"}])
def test_one_decision_serves_the_whole_fit(settings):
    X, y = few_rows(1)
    ours, textbook = (
        NegBinRegressor(cov_type=c, **settings).fit(X, y) for c in ("model", "asymptotic")
    )
    for name in ("coef_", "bse_", "covariance_", "theta_", "theta_bse_", "aic_"):
        assert_allclose(getattr(ours, name), getattr(textbook, name))
    calls = [
        lambda m: m.irr_table(),
        lambda m: m.contrast("f[v]", "f[w]"),
        lambda m: m.pairwise("f", "tukey"),
        lambda m: analyze(m, X, y).irr_table(),
        lambda m: analyze(m, X, y).marginal_effects(ratio=True),
        lambda m: analyze(m, X, y).adjusted_predictions("f"),
    ]
    for call in calls:
        new, old = call(ours), call(textbook)
        assert_allclose(new.filter(["std_err", "statistic"]), old.filter(["std_err", "statistic"]))
        assert (new["ci_upper"] / new["ci_lower"] > old["ci_upper"] / old["ci_lower"]).all()
    p_value = ours.irr_table()["p_value"]
    assert_allclose(
        [ours.wald_test("a").p_value, ours.pairwise("f")["p_value"].iloc[0]], p_value[["a", "f[v]"]]
    )
    small = NegBinRegressor(**settings).fit(X.drop(columns="f"), y)
    if not settings.get("theta"):
        assert lr_test(small, ours).p_value == pytest.approx(
            analyze(ours, X, y).drop1()["p_value"]["f"], 1e-4
        )


def test_a_large_sample_is_the_textbooks_to_the_digit(study):
    ours, textbook = (
        NegBinRegressor(formula="y ~ x + f", cov_type=c) for c in ("model", "asymptotic")
    )
    pd.testing.assert_frame_equal(ours.fit(study).irr_table(), textbook.fit(study).irr_table())


def test_a_small_sample_covers():
    tables = (NegBinRegressor().fit(*few_rows(seed)).irr_table() for seed in range(150))
    covered = [(t["ci_lower"] < 1) & (t["ci_upper"] > 1) for t in tables]
    assert 0.925 < pd.DataFrame(covered)[["b", "c", "f[v]", "f[w]"]].mean(axis=None) < 0.98


def test_quasi_poissons_dispersion_allows_for_clumped_events():
    rng, X = np.random.default_rng(0), pd.DataFrame({"f": pd.Categorical(np.arange(900) // 3)})
    X["x"] = rng.normal(size=900)
    y = negbin(rng, np.full(900, 3.0), 1.0)  # The dispersion is 4, and Pearson's expects 3.
    model = QuasiPoissonRegressor(formula="x + absorb(f)")
    row = model.fit(X, y).irr_table().loc["x"]
    error = np.log(row["ci_upper"] / row["irr"]) / stats.t.isf(0.025, model.df_resid_)
    assert model.dispersion_ == pytest.approx(3, 0.1)
    assert model.dispersion_ * (error / row["std_err"]) ** 2 == pytest.approx(4, 0.12)
    assert_allclose(model.fit(X, y / 50).irr_table().loc["x"], row, 1e-5)


def test_quasi_poissons_likelihood_ratios_in_few_rows():
    X = pd.DataFrame({"f": list("aaaabbbb")})
    y = np.array([0, 14, 11, 17, 30, 21, 26, 35]) * 10
    analysis = analyze(model := QuasiPoissonRegressor().fit(X, y), X, y)
    assert model.deviance_ > 1.3 * model.pearson_chi2_

    def deviance(log_ratio):
        mean = np.exp(log_ratio * (X["f"] == "b").to_numpy())
        return 2 * special.xlogy(y, y / (mean * y.sum() / mean.sum())).sum()

    def f_statistic(log_ratio):
        return (deviance(log_ratio) - model.deviance_) / (model.deviance_ / 6)

    assert analysis.drop1()["p_value"]["f"] == pytest.approx(stats.f.sf(f_statistic(0), 1, 6))
    for limit in analysis.irr_table().loc["f[b]", ["ci_lower", "ci_upper"]]:
        assert f_statistic(np.log(limit)) == pytest.approx(stats.f.isf(0.05, 1, 6), 1e-4)


def many_terms(seed, size):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(60, 18))).add_prefix("x")
    return X, negbin(rng, np.full(60, 2.5), size)


def test_the_checks_hold_where_few_rows_put_theta_at_infinity():
    rejected = []
    for seed in range(60):
        X, y = many_terms(seed, 3.0)
        if np.isinf((model := NegBinRegressor().fit(X, y)).theta_):
            analysis = analyze(model, X, y)
            rejected.append(analysis.goodness_of_fit().p_value < 0.05)
            poisson = analyze(PoissonCountRegressor().fit(X, y), X, y)
            assert analysis.zero_test().p_value == pytest.approx(poisson.zero_test().p_value, 1e-4)
    assert len(rejected) > 10
    assert np.mean(rejected) < 0.1


@pytest.mark.slow
def test_nb1s_wald_test_beside_many_terms():
    models = (NegBinRegressor(variance="linear").fit(*many_terms(s, 1.25)) for s in range(300))
    rejected = [each.wald_test(["x0", "x1", "x2"]).p_value < 0.05 for each in models]
    assert 0.015 < np.mean(rejected) < 0.08


@pytest.mark.slow
@pytest.mark.parametrize("n", [20, 60])
def test_smooths_of_few_rows_hold_their_level(n):
    rng, covered, rejected = np.random.default_rng(n), [], []
    for _ in range(300):
        X = pd.DataFrame(rng.uniform(size=(n, 2)), columns=["x", "z"])
        mean = 4 * np.exp(np.sin(5 * X["x"]))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model = NegBinRegressor(formula="s(x) + s(z)").fit(X, negbin(rng, mean))
        low, high = model.predict_interval(X).T
        covered.append(np.mean((low < mean) & (mean < high)))
        rejected.append(model.smooth_table()["p_value"]["s(z)"] < 0.05)
    assert 0.935 < np.mean(covered) < 0.975
    assert np.mean(rejected) < 0.08


def test_a_term_between_few_groups_is_tested_as_their_means_would_be():
    rng, g = np.random.default_rng(0), np.arange(60) // 10
    logs = rng.normal(12, 0.5, 6)  # The counts are so large that they show each group's log mean.
    data = pd.DataFrame({"g": g, "t": g % 2, "y": rng.poisson(np.exp(logs[g]))})
    small, large = (PoissonCountRegressor(formula=f"y ~ {t} + (1 | g)").fit(data) for t in "1t")
    want = stats.ttest_ind(logs[::2], logs[1::2]).pvalue
    assert large.irr_table()["p_value"]["t"] == pytest.approx(want, 0.01)
    assert lr_test(small, large).df == (1, 4)
    assert analyze(large, data).drop1()["p_value"]["t"] == pytest.approx(
        lr_test(small, large).p_value
    )
    squares = 3 * (logs[::2].var() + logs[1::2].var())
    limits = large.variance_components()[["ci_lower", "ci_upper"]].iloc[0]
    assert_allclose(limits, np.sqrt(squares / stats.chi2.ppf([0.975, 0.025], 4)), 0.01)


@pytest.mark.parametrize("kind", [NegBinRegressor, HurdleRegressor])
def test_lr_test_of_clustered_fits_is_walds(study, kind):
    small, large, other = (
        kind(formula=f"y ~ {terms}", cov_type="cluster", cluster="g").fit(study)
        for terms in ("x", "x + f", "ns(x, 3)")
    )
    test = lr_test(small, large)
    assert test.df == (2 if kind is NegBinRegressor else 4, 19)
    if kind is NegBinRegressor:
        assert test.p_value == pytest.approx(large.wald_test("f").p_value)
    with pytest.warns(UserWarning, match="coefficients left out"):
        assert np.isnan(lr_test(small, other).p_value)


def series(rng, rho, n=60):
    t = np.arange(n)
    noise = lfilter([1], [1, -rho], rng.normal(0, 0.1, n + 50))[50:]
    return np.column_stack([t / n, t >= n // 2]), rng.poisson(5_000 * np.exp(noise))


def test_hacs_correction_with_whole_matrices():
    X, y = series(np.random.default_rng(0), 0.5)
    model = QuasiPoissonRegressor(cov_type="HAC").fit(X, y)
    mu, lag = model.predict(X), np.abs(np.subtract.outer(np.arange(60), np.arange(60)))
    Z, triangle = np.linalg.qr(np.column_stack([np.ones(60), X]) * np.sqrt(mu)[:, None])
    e, rest, kernel = (y - mu) / np.sqrt(mu), np.eye(60) - Z @ Z.T, np.maximum(1 - lag / 11, 0)

    def left(rho):
        return rest @ toeplitz(rho ** np.arange(60)) @ rest

    observed = e[1:] @ e[:-1] / (e @ e) * (1 + 2 / 60)
    rho = optimize.brentq(lambda r: np.trace(left(r), 1) / np.trace(left(r)) - observed, 0, 0.97)
    root = sqrtm(Z.T @ toeplitz(rho ** np.arange(60)) @ Z)
    stretch = root @ np.linalg.inv(sqrtm(root @ Z.T @ (kernel * left(rho)) @ Z @ root)) @ root
    weights = np.linalg.solve(triangle, stretch @ Z.T)
    assert_allclose(model.covariance_, weights * e @ kernel @ (weights * e).T, 1e-6)
    form = np.outer(weights[2], weights[2]) * kernel @ left(rho)
    df = np.trace(form) ** 2 / np.trace(form @ form)
    assert model.wald_test("x1").df[1] == pytest.approx(df, 0.1)


@pytest.mark.parametrize("rho", [0.0, 0.6])
def test_hac_finds_no_step_where_there_is_none(rho):
    rng, model = np.random.default_rng(1), QuasiPoissonRegressor(cov_type="HAC")
    rejected = [model.fit(*series(rng, rho)).wald_test("x1").p_value < 0.05 for _ in range(300)]
    assert 0.015 < np.mean(rejected) < 0.085


def test_dispersion_is_found_beside_many_strata():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"stratum": pd.Categorical(np.arange(1_200) // 4)})
    mean = np.exp(rng.normal(4, 0.2, 300))[X["stratum"]]
    y = negbin(rng, mean, 2 * mean)
    ours, textbook = (
        analyze(PoissonCountRegressor(cov_type=each).fit(X, y), X, y).dispersion_test()
        for each in ("model", "asymptotic")
    )
    assert ours.estimate == pytest.approx(1.5, 0.1)
    assert textbook.estimate == pytest.approx(1.5 * 3 / 4, 0.1)


def test_mixed_models_test_their_dispersion_and_zeros(study):
    rng = np.random.default_rng(0)
    plain = rng.poisson(np.exp(1 + rng.normal(0, 0.5, 20)[study["g"]]))
    for y, is_wrong in ((plain, False), (plain * (rng.random(400) < 0.8), True)):
        analysis = analyze(PoissonCountRegressor(formula="x + (1 | g)").fit(study, y), study, y)
        for test in (analysis.dispersion_test, analysis.zero_test):
            assert (test().p_value < 0.01) == is_wrong
    assert analysis.zero_test() == analysis.zero_test()


def test_separated_levels():
    X = pd.DataFrame({"f": list("aaaabbbb")})
    with pytest.warns(UserWarning, match="Separation"):
        hurdle = HurdleRegressor(formula="f | 1", family="poisson").fit(X, [1, 2, 3, 2, 1, 1, 1, 1])
    assert list(np.isnan(hurdle.predict_interval(X)[[0, -1], 1])) == [False, True]
    for y, means in (([1, 2, 3, 2, 0, 0, 0, 0], [2, 0]), ([0, 0, 0, 0, 1, 2, 3, 2], [0, 2])):
        with pytest.warns(UserWarning, match="Separation"):
            model = PoissonCountRegressor().fit(X, y)
        assert_allclose(analyze(model, X, y).adjusted_predictions("f")["prediction"], means)
