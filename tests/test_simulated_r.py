"""R's results on the simulated data in tests/r, which every clone has."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from sklearn_overdisp import (
    HurdleRegressor,
    NegBinRegressor,
    QuasiPoissonRegressor,
    RankWarning,
    SeparationWarning,
    ZeroInflatedRegressor,
    analyze,
    lr_test,
)

from .support import KINDS, ROOT, VISITS, errors, params


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("case", ["plain", "weighted", "no_intercept"])
def test_fit(r, visits, case, kind):
    want, X, y = r[case][kind], visits[VISITS], visits["y"]
    weight = visits["w"] if case == "weighted" else None
    model = KINDS[kind](exposure="years", fit_intercept=case != "no_intercept").fit(X, y, weight)
    table = model.irr_table()
    assert_allclose(table["coef"], want["coef"], 1e-6)
    assert_allclose(table["std_err"], want["bse"], 1e-6)
    assert_allclose(table["p_value"], want["p_value"], 1e-3)
    assert_allclose(model.theta_, want["theta"] or np.inf, 1e-5)
    assert_allclose(model.theta_bse_, want["theta_se"] or np.nan, 1e-3)
    for field in ("deviance", "null_deviance", "df_resid", "pearson_chi2", "aic", "bic"):
        assert_allclose(getattr(model, field + "_"), want[field] or np.nan, 1e-6, err_msg=field)

    analysis = analyze(model, X, y, weight)
    rows = analysis.influence().assign(
        **{k: analysis.residuals(k) for k in ("pearson", "deviance")}
    )
    for column, values in want["first_rows"].items():
        assert_allclose(rows[column][:5], values, 1e-6, err_msg=column)

    for cov_type, bse in want["bse_robust"].items():
        cluster = "clinic" if cov_type == "cluster" else None
        model.set_params(cov_type="CR1" if cluster else cov_type, cluster=cluster)
        model.fit(visits[[*VISITS, "clinic"]] if cluster else X, y, weight)
        assert_allclose(model.irr_table()["std_err"], bse, 1e-6, err_msg=cov_type)


def test_given_theta(r, visits):
    model = NegBinRegressor(theta=0.7, exposure="years").fit(visits[VISITS], visits["y"])
    assert_allclose(params(model), r["given_theta"]["coef"], 1e-6)
    assert_allclose(errors(model), r["given_theta"]["bse"], 1e-6)
    assert_allclose(model.aic_, r["given_theta"]["aic"], 1e-6)
    assert model.theta_ == 0.7
    assert np.isnan(model.theta_bse_)


def test_nested_quasi_poisson_f(r, visits):
    X, y = visits[VISITS], visits["y"]
    large = QuasiPoissonRegressor(exposure="years").fit(X, y)
    small = QuasiPoissonRegressor(exposure="years").fit(X.drop(columns="site"), y)
    want = [r["nested_f"]["statistic"], r["nested_f"]["p_value"]]
    assert_allclose(list(lr_test(large, small)), want, 1e-6)
    assert_allclose(analyze(large, X, y).drop1().loc["site", ["statistic", "p_value"]], want, 1e-6)


@pytest.mark.parametrize("family", ["poisson", "negbin"])
@pytest.mark.parametrize(
    ("name", "estimator"), [("zero_inflated", ZeroInflatedRegressor), ("hurdle", HurdleRegressor)]
)
def test_two_parts_with_exposure(r, visits, name, estimator, family):
    want, X, y = r["two_parts"][f"{name}_{family}"], visits[VISITS], visits["y_zeros"]
    X = X.assign(age=X["age"] / 100)
    model = estimator(family=family, zero_features=["urban", "dose"], exposure="years").fit(X, y)

    def both(column):
        return [*model.irr_table()[column], *model.odds_ratio_table()[column]]

    assert list(model.zero_coef_names_) == ["dose", "urban[True]"]
    assert_allclose(both("coef"), want["coef"], 1e-3)
    assert_allclose(both("std_err"), want["bse"], 1e-3)
    assert_allclose(model.theta_, want["theta"] or np.inf, 1e-3)
    assert_allclose(model.loglike_, want["loglike"], 1e-8)
    assert_allclose(model.pearson_chi2_, want["pearson_chi2"], 1e-3)
    assert_allclose(model.predict(X[:5]), want["fitted"], 1e-3)
    assert_allclose(model.predict_zero_probability(X[:5]), want["zero_probability"], 1e-3)
    if family == "poisson":  # R's sandwich leaves out theta's score, and ours does not.
        model.set_params(cov_type="HC0").fit(X, y)
        assert_allclose(both("std_err"), want["bse_hc0"], 1e-3)


@pytest.mark.parametrize("family", ["poisson", "negbin"])
@pytest.mark.parametrize(
    ("name", "estimator"), [("zeroinfl", ZeroInflatedRegressor), ("hurdle", HurdleRegressor)]
)
@pytest.mark.slow
def test_at_least_as_high_as_a_regular_pscl(r, name, estimator, family):
    problems = pd.read_csv(ROOT / "tests" / "r" / "zero_problems.csv").groupby("problem")
    results = zip(problems, r["peaks"][f"{name}_{family}"], r["steepest"][family], strict=True)
    for (number, rows), theirs, steepest in results:
        X = rows[["x1", "x2"]]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SeparationWarning)
            warnings.simplefilter("ignore", RankWarning)
            model = estimator(family=family).fit(X, rows["y"])
        if name == "hurdle" or (steepest or 0) < 10:
            assert model.loglike_ >= (theirs or -np.inf) - 1e-5, number
        assert np.isfinite(model.predict(X)).all()
        own = model.predict_distribution(X).logpmf(rows["y"]).sum()
        assert own == pytest.approx(model.loglike_, abs=1e-6), number
