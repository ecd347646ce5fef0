"""What analyze() and the comparisons give, against independent calculations."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse, special, stats
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from sklearn_overdisp import (
    DataWarning,
    ExposureRegressor,
    NegBinRegressor,
    PoissonCountRegressor,
    QuasiPoissonRegressor,
    ZeroInflatedRegressor,
    analyze,
    compare_models,
    lr_test,
    qaic,
)
from sklearn_overdisp.datasets import make_count_data

from ..support import MAIN, dummies, jacobian, params


def fit(estimator, X, y, **settings):
    return estimator(exposure="exposure", **settings).fit(X, y)


def test_other_rows_are_refused(data):
    X, y = data
    model, order = fit(NegBinRegressor, X, y), np.random.default_rng(0).permutation(len(y))
    first = np.arange(len(y)) == np.flatnonzero(y == 0)[0]
    for other in [
        (X[1:], y[1:]),
        (X, y + first),
        (X, y.iloc[order]),
        (X.assign(age=X["age"] + first), y),
        (X.assign(exposure=X["exposure"] * 2), y),
        (X.assign(region=X["region"].to_numpy()[order]), y),
        (X, y, 1 + first),
    ]:
        with pytest.raises(ValueError, match="not the training data"):
            analyze(model, *other)
    shuffled = analyze(model, X.iloc[order], y.iloc[order]).influence()
    assert_allclose(shuffled.sort_index(), analyze(model, X, y).influence())


def everything(analysis):
    return [
        analysis.irr_table(),
        analysis.drop1(),
        analysis.marginal_effects(),
        analysis.adjusted_predictions("age", by="smoker"),
        analysis.fit_statistics(),
        analysis.variance_table(1),
        analysis.rootogram_table(10),
        list(analysis.dispersion_test()),
        list(analysis.zero_test()),
        list(analysis.goodness_of_fit()),
    ]


def test_weights_routes_and_left_out_rows(data):
    X, y = data
    X = X.set_axis([f"row {k}" for k in range(len(y))])
    weight = np.arange(len(y)) % 3
    rows, e, rest = np.repeat(np.arange(len(y)), weight), X["exposure"], X.drop(columns="exposure")
    model = NegBinRegressor(exposure="exposure", weight_kind="frequency").fit(X, y, weight)
    weighted = analyze(model, X, y, weight)
    repeated = analyze(fit(NegBinRegressor, X.iloc[rows], y[rows]), X.iloc[rows], y[rows])
    rates = y.to_numpy() / e.to_numpy()
    by_weight = analyze(NegBinRegressor().fit(rest, rates, e), rest, rates, e)
    polars = analyze(fit(NegBinRegressor, pl.from_pandas(X), y), pl.from_pandas(X), y)
    for first, second in ((weighted, repeated), (by_weight, polars)):
        for got, want in zip(everything(first), everything(second), strict=True):
            assert_allclose(got, want, 1e-6, 1e-12)
    table = weighted.influence()
    assert table.index.equals(X.index)
    assert table[weight == 0].isna().all(axis=None)
    assert_allclose(table.iloc[rows], repeated.influence(), 1e-6)


@pytest.mark.parametrize("wrap", ["pipeline", "wrapper", "search"])
def test_pipelines_are_analysed_in_the_users_columns(data, wrap):
    X, y = data
    X = X.assign(band=np.arange(len(y)) % 3, note="unused")
    steps = make_column_transformer(
        (StandardScaler(), ["age", "income"]),
        (OneHotEncoder(drop="first"), ["smoker", "region", "band"]),
    )
    model, keywords = make_pipeline(steps, NegBinRegressor()), {}
    if wrap == "pipeline":
        keywords = {"exposure": X["exposure"]}
        model.fit(X, y, negbinregressor__exposure=X["exposure"])
    else:
        model = ExposureRegressor(model, exposure="exposure")
        model = (GridSearchCV(model, {}, cv=2) if wrap == "search" else model).fit(X, y)
    plain = X.drop(columns="note").astype({"band": "category"})
    got, want = analyze(model, X, y, **keywords), analyze(fit(NegBinRegressor, plain, y), plain, y)
    assert got.irr_table().index[1] == "standardscaler__age"
    assert_allclose(got.irr_table()[3:], want.irr_table()[3:], 1e-6)
    for table in ("drop1", "marginal_effects", "influence"):
        pd.testing.assert_frame_equal(getattr(got, table)(), getattr(want, table)(), rtol=1e-6)
    assert_allclose(
        got.adjusted_predictions("age", by="band"),
        want.adjusted_predictions("age", by="band"),
        1e-6,
    )


@pytest.mark.parametrize("estimator", MAIN)
def test_effects_by_the_delta_method(data, estimator):
    X, y = data
    model = fit(estimator, X, y, cov_type="HC1", reference={"smoker": False})
    analysis, A, e = (
        analyze(model, X, y),
        dummies(X.drop(columns="exposure")),
        X["exposure"].to_numpy(),
    )

    def mean(coef, changes, rows=slice(None), exposure=e):
        matrix = A.copy()
        matrix[:, list(changes)] = list(changes.values())
        return (exposure * np.exp(matrix @ coef))[rows].mean()

    def check(row, function):
        slopes = jacobian(function, params(model), 1e-6)
        assert_allclose(
            [row.iloc[0], row["std_err"]],
            [function(params(model)), np.sqrt(slopes @ model.covariance_ @ slopes)],
            1e-6,
        )

    effects, smokers = analysis.marginal_effects(), X["smoker"].to_numpy()
    check(effects.loc["age"], lambda b: b[1] * mean(b, {}))
    check(
        effects.loc["region[south]"],
        lambda b: mean(b, {4: 0, 5: 1, 6: 0}) - mean(b, {4: 0, 5: 0, 6: 0}),
    )
    check(
        analysis.marginal_effects("age", by="smoker").iloc[1], lambda b: b[1] * mean(b, {}, smokers)
    )
    check(analysis.adjusted_predictions().iloc[0], lambda b: mean(b, {}))
    table = analysis.adjusted_predictions("age", [30, 60], at={"smoker": [False, True]}, rate=True)
    assert list(table.index) == [(False, 30), (False, 60), (True, 30), (True, 60)]
    check(table.iloc[2], lambda b: mean(b, {1: 30, 3: 1}) / e.mean())


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_effects_through_a_transformation(data, convert):
    X, y = data[0][["age", "income"]].to_numpy(), data[1]
    square = FunctionTransformer(lambda X: X.multiply(X) if sparse.issparse(X) else X * X)
    model = make_pipeline(square, PoissonCountRegressor()).fit(convert(X), y)
    want = (2 * X * model[-1].coef_ * model.predict(X)[:, None]).mean(axis=0)
    assert_allclose(analyze(model, convert(X), y).marginal_effects()["effect"], want, 1e-6)


def test_robust_covariance_reaches_the_analysis(data):
    model = fit(PoissonCountRegressor, *data, cov_type="HC3")
    analysis = analyze(model, *data)
    pd.testing.assert_frame_equal(analysis.irr_table(), model.irr_table())
    assert "Wald" in repr(analysis.irr_table())
    assert analysis.drop1()["p_value"]["region"] == model.wald_test("region").p_value


def test_profile_on_large_data_matches_a_refit():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40_000, 12))
    y = rng.negative_binomial(2, 2 / (2 + np.exp(X[:, 0] / 3)))
    model = NegBinRegressor().fit(X, y)
    upper = np.log(analyze(model, X, y).irr_table()["ci_upper"]["x0"])
    held = NegBinRegressor(theta=model.theta_).fit(X[:, 1:], y, offset=upper * X[:, 0])
    assert held.deviance_ - model.deviance_ == pytest.approx(stats.chi2.ppf(0.95, 1), rel=1e-6)


def test_residuals_and_statistics(data):
    X, y = data
    model = fit(NegBinRegressor, X, y)
    analysis, mu, theta = analyze(model, X, y), model.predict(X), model.theta_
    counts = stats.nbinom(theta, theta / (theta + mu))
    assert_allclose(analysis.residuals("response"), y - mu)
    uniform = stats.norm.cdf(analysis.residuals("quantile", 3))
    assert ((counts.cdf(y - 1) <= uniform) & (uniform <= counts.cdf(y))).all()
    assert stats.kstest(uniform, "uniform").pvalue > 0.05
    assert analysis.residuals("quantile", 3).equals(analysis.residuals("quantile", 3))

    def null(log_rate):
        return -stats.nbinom.logpmf(
            y, theta, theta / (theta + X["exposure"] * np.exp(log_rate))
        ).sum()

    mcfadden = 1 + counts.logpmf(y).sum() / optimize.minimize_scalar(null).fun
    assert analysis.fit_statistics()["mcfadden_r2"] == pytest.approx(mcfadden)
    zeros = analysis.zero_test()
    assert_allclose([zeros.observed, zeros.expected], [(y == 0).sum(), counts.pmf(0).sum()])
    table = analysis.rootogram_table(6)
    assert_allclose(
        table["expected"], [*(counts.pmf(k).sum() for k in range(7)), counts.sf(6).sum()]
    )
    assert list(table["observed"]) == list(np.bincount(np.minimum(y, 7)))
    want = [
        400,
        mu.mean(),
        np.mean((y - mu) ** 2),
        mu.mean(),
        mu.mean() * fit(QuasiPoissonRegressor, X, y).dispersion_,
        counts.var().mean(),
    ]
    assert_allclose(analysis.variance_table(1).iloc[0], want)


def test_goodness_of_fit_says_when_it_means_nothing(data):
    X, y = data
    model = fit(NegBinRegressor, X, y)
    result = analyze(model, X, y).goodness_of_fit()
    mu, theta = model.predict(X), model.theta_
    correction = (y - mu) * (1 + 2 * mu / theta) / (mu + mu**2 / theta)
    assert result.statistic == pytest.approx(model.pearson_chi2_ - correction.sum())
    assert result.deviance_p_value == pytest.approx(stats.chi2.sf(model.deviance_, 393))
    assert not result.deviance_reliable
    assert "unreliable" in str(result)
    assert analyze(fit(NegBinRegressor, X, 50 * y), X, 50 * y).goodness_of_fit().deviance_reliable
    quasi = analyze(fit(QuasiPoissonRegressor, X, y), X, y)
    assert np.isnan(quasi.goodness_of_fit().p_value)
    assert "quasi-Poisson" in quasi.goodness_of_fit().note
    for call in (quasi.zero_test, quasi.rootogram_table, lambda: quasi.residuals("quantile")):
        with pytest.raises(ValueError, match="needs a distribution"):
            call()


def test_long_work_shows_progress(data, capsys):
    analysis = analyze(fit(NegBinRegressor, *data, verbose=1), *data)
    analysis.irr_table(), analysis.drop1()
    output = capsys.readouterr().out
    assert "profiling age (2 of 7)" in output
    assert "dropping region (4 of 4)" in output


def test_lr_test(data):
    X, y = make_count_data(150, theta=20, random_state=2)
    poisson, negbin = fit(PoissonCountRegressor, X, y), fit(NegBinRegressor, X, y)
    statistic = 2 * (negbin.loglike_ - poisson.loglike_)
    assert statistic > 0.5
    assert_allclose(list(lr_test(negbin, poisson)), [statistic, stats.chi2.sf(statistic, 1) / 2])
    smaller = fit(PoissonCountRegressor, X.drop(columns="income"), y)
    statistic = 2 * (negbin.loglike_ - smaller.loglike_)
    assert lr_test(smaller, negbin).p_value == pytest.approx(
        stats.chi2.sf(statistic, [1, 2]).mean()
    )
    assert lr_test(smaller, poisson).p_value == pytest.approx(
        stats.chi2.sf(smaller.deviance_ - poisson.deviance_, 1)
    )
    for other, message in [
        (fit(NegBinRegressor, X[1:], y[1:]), "different rows"),
        (fit(NegBinRegressor, *make_count_data(150)), "different rows"),
        (fit(NegBinRegressor, X, y[::-1]), "different rows"),
        (fit(NegBinRegressor, X.assign(exposure=X["exposure"] + 0.01), y), "different rows"),
        (fit(QuasiPoissonRegressor, X, y), "not nested"),
        (fit(ZeroInflatedRegressor, X, y, zero_features=[]), "not nested"),
        (fit(NegBinRegressor, X.drop(columns="region"), y), "not nested"),
        (fit(NegBinRegressor, X, y, alpha=0.1), "unpenalised"),
    ]:
        with pytest.raises(ValueError, match=message):
            lr_test(poisson, other)
    with pytest.warns(DataWarning, match="lacks 'income'"):
        lr_test(fit(PoissonCountRegressor, X[["income", "exposure"]], y), smaller)


def test_compare_models_and_qaic(data):
    X, y = data
    small = X.drop(columns="region")
    models = {
        "small": fit(QuasiPoissonRegressor, small, y),
        "large": fit(QuasiPoissonRegressor, X, y),
    }
    loglikes = [fit(PoissonCountRegressor, each, y).loglike_ for each in (small, X)]
    want = -2 * np.array(loglikes) / models["large"].dispersion_ + 2 * np.array([5, 8])
    assert_allclose(qaic(models), want)
    models["nb"] = fit(NegBinRegressor, X, y)
    table = compare_models(models)
    assert_allclose(table.loc["fit", "qaic"], [*want, np.nan])
    assert_allclose(table.loc["fit", "aic"], [np.nan, np.nan, models["nb"].aic_])
    assert_allclose(table.loc["coef"]["small"], [*params(models["small"]), np.nan, np.nan, np.nan])
    assert_allclose(table.loc["std_err"]["nb"][1:], models["nb"].bse_)
    with pytest.raises(ValueError, match="not 'nb'"):
        qaic(models)
    with pytest.raises(ValueError, match="different rows"):
        compare_models(models["nb"], fit(NegBinRegressor, X[5:], y[5:]))


def test_effect_of_a_skewed_column_behind_a_logarithm():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"people": np.exp(10 + 3 * rng.normal(size=3_000))})
    y = rng.poisson(X["people"] ** 0.3 / 5)
    model = make_pipeline(FunctionTransformer(np.log), PoissonCountRegressor()).fit(X, y)
    want = np.mean(model.predict(X) * model[-1].coef_ / X["people"])
    assert analyze(model, X, y).marginal_effects(np.int64(0))["effect"].iloc[0] == pytest.approx(
        want
    )


def test_a_quantile_residual_keeps_its_digits_in_both_tails():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(300, 1)), rng.poisson(100, 300)
    y[:2] = 5, 260
    model = NegBinRegressor(theta=1e3).fit(X, y)
    counts = stats.nbinom(1e3, 1e3 / (1e3 + model.predict(X)))
    found = np.asarray(analyze(model, X, y).residuals("quantile"))
    assert stats.norm.ppf(counts.cdf(y - 1))[0] < found[0] < stats.norm.ppf(counts.cdf(y))[0] < -10
    assert 10 < stats.norm.isf(counts.sf(y - 1))[1] < found[1] < stats.norm.isf(counts.sf(y))[1]


@pytest.mark.parametrize("seed", [63, 90, 100, 144, 150, 194, 217, 226])
def test_profile_limits_under_a_vast_dispersion(seed):
    rng, n = np.random.default_rng(seed), [30, 60, 200][seed % 3]
    x, group = rng.lognormal(0, 1, n).round(2), rng.choice(3, n, p=[0.6, 0.3, 0.1])
    exposure = rng.lognormal(0, 2, n).round(3) + 0.001
    y = rng.poisson(exposure ** (seed % 2) * rng.gamma(0.3, 10, n))
    X = np.c_[x, group == 1, group == 2]
    model = QuasiPoissonRegressor(cov_type="asymptotic").fit(X, y, exposure=exposure)
    table = analyze(model, X, y, exposure=exposure).irr_table()

    def loglike(j, value, slope):
        """Hold one coefficient, and give each group whose rate is then free its best one."""
        eta = np.log(exposure) + x * (value if j == 1 else slope)
        sets = [group == k for k in range(3)]
        if j == 0:
            eta, sets = eta + value, sets[1:]
        elif j > 1:
            eta, sets = eta + value * sets[j - 1], [sets[0] | sets[j - 1], sets[4 - j]]
        for rows in sets:
            eta[rows] += np.log(y[rows].sum()) - special.logsumexp(eta[rows])
        return y @ eta - np.exp(np.minimum(eta, 300)).sum()

    best = loglike(1, model.coef_[0], None)
    for j, limits in enumerate(table[["ci_lower", "ci_upper"]].to_numpy()):
        for limit in limits:
            value = np.log(max(limit, 1e-300))
            found = optimize.minimize_scalar(lambda b: -loglike(j, value, b), (-1, 0))  # noqa: B023
            root = np.sqrt(2 * (best + found.fun) / model.dispersion_)
            # A ratio of 0 says that the limit is below the least number there is.
            assert root == pytest.approx(1.959964, abs=1e-4) if limit else root < 1.96
