"""Fits of formulas against R's, and robust errors for time series and panels."""

import json
import warnings

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from sklearn_overdisp import (
    HurdleRegressor,
    NegBinRegressor,
    PoissonCountRegressor,
    RankWarning,
    ZeroInflatedRegressor,
    analyze,
    lr_test,
)

from ..support import KINDS, ROOT, errors, params

R = json.loads((ROOT / "tests" / "r" / "formulas.json").read_text())
ESTIMATORS = KINDS | {"zero_inflated": ZeroInflatedRegressor, "hurdle": HurdleRegressor}
SLOPES = "y ~ site * dose + urban + offset(log(years))"


@pytest.mark.parametrize("case", R["cases"], ids=lambda case: case["formula"])
def test_matches_r(case, request, visits):
    data = visits
    if case["data"] != "visits":
        data = pd.read_csv(request.getfixturevalue("shared") / "data" / f"{case['data']}.csv")
    if case["without"] != "FALSE":
        data = data[~data.eval(case["without"])]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore" if None in case["coef"] else "error", RankWarning)
        model = ESTIMATORS[case["kind"]](formula=case["formula"], cov_type="asymptotic").fit(data)
    glm, table = case["kind"] in KINDS, model.irr_table()
    tolerance = 1e-5 if glm else 2e-3  # pscl stops early, and its Hessian is numerical.
    table = table if glm else pd.concat([table, model.odds_ratio_table()])
    assert_allclose(table["coef"], np.array(case["coef"], float), tolerance, tolerance / 10)
    assert_allclose(table["std_err"], np.array(case["bse"], float), tolerance)
    assert_allclose(model.loglike_, np.array(case["loglike"], float), 1e-8)
    new = data[:6].assign(**{case["stretch"]: case["values"]} if case["stretch"] else {})
    assert_allclose(model.predict(new[new.columns[::-1]]), case["predictions"], tolerance)
    if glm:
        critical = stats.t.ppf(
            0.975, model.df_resid_ if case["kind"] == "quasi_poisson" else np.inf
        )
        reach = np.log(model.predict_interval(new)[:, 1] / model.predict(new))
        assert_allclose(reach / critical, case["log_errors"], tolerance)
    if "drop1" in case:
        assert_allclose(
            analyze(model, data).drop1()["statistic"], list(case["drop1"].values()), 1e-5
        )


@pytest.mark.parametrize(("variance", "sign"), [("quadratic", 1), ("linear", -1)])
def test_modelled_theta_matches_glmmtmb(visits, variance, sign):
    want, settings = R["theta"][variance], {"variance": variance, "exposure": "years"}
    model = NegBinRegressor(formula="y ~ site + dose", theta="~ urban + dose", **settings).fit(
        visits
    )
    table = model.theta_table()
    assert_allclose([*params(model), *sign * table["coef"]], want["coef"], atol=1e-4)
    assert_allclose([*errors(model), *table["std_err"]], want["bse"], 1e-4)
    assert model.aic_ == pytest.approx(want["aic"])
    assert model.theta_ == pytest.approx(table["theta_ratio"]["Intercept"])
    assert model.predict_distribution(visits).logpmf(visits["y"]).sum() == pytest.approx(
        model.loglike_
    )
    smaller = NegBinRegressor(formula="y ~ site + dose", theta="~ dose", **settings).fit(visits)
    test = lr_test(smaller, model)
    assert test.df == 1
    assert analyze(model, visits).drop1()["statistic"]["theta: urban"] == pytest.approx(
        test.statistic
    )


def test_a_level_without_overdispersion_is_a_quiet_boundary(tmp_path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"wild": np.arange(400) % 2 == 0})
    y = np.where(X["wild"], rng.negative_binomial(1, 0.2, 400), rng.binomial(6, 0.5, 400))
    model = NegBinRegressor(theta="~ wild").fit(X, y)
    parts = (NegBinRegressor(formula="1").fit(X[at], y[at]) for at in (X["wild"], ~X["wild"]))
    assert model.loglike_ == pytest.approx(sum(part.loglike_ for part in parts))
    assert "show no overdispersion" in model.summary()
    assert np.isfinite(errors(model)).all()
    assert "Theta model" in analyze(model, X, y).to_html(tmp_path / "report.html").read_text(
        "utf-8"
    )


@pytest.mark.parametrize("partitions", [0, 3, 100])
def test_newey_west(visits, partitions):
    data = dd.from_pandas(visits, npartitions=partitions) if partitions else visits
    model = PoissonCountRegressor(formula=SLOPES, cov_type="HAC", lags=5).fit(data)
    assert_allclose(errors(model), R["robust"]["hac"], 1e-6)
    assert analyze(model, visits).autocorrelation_test().statistic == pytest.approx(
        R["robust"]["ljung_box"]
    )


@pytest.mark.slow
def test_default_newey_west_intervals_cover():
    rng, covered = np.random.default_rng(0), []
    for _ in range(300):
        shocks = rng.normal(size=(2, 220))
        x, noise = (np.convolve(each, 0.6 ** np.arange(21), "valid") for each in shocks)
        model = PoissonCountRegressor(cov_type="HAC").fit(
            x[:, None], rng.poisson(np.exp(3 + noise / 4))
        )
        covered.append(model.irr_table()["p_value"]["x0"] > 0.05)
    assert 0.9 < np.mean(covered) < 0.98


def test_two_way_clustering(visits):
    data = visits.assign(
        block=np.arange(1, 301) % 17, both=lambda d: 100 * d["clinic"] + d["block"]
    )

    def fit(kind, cluster, X=data):
        return PoissonCountRegressor(formula=SLOPES, cov_type=kind, cluster=cluster).fit(X)

    assert_allclose(errors(fit("CR1", ["clinic", "block"])), R["robust"]["two_way"], 1e-6)
    model, (a, b, both) = (
        fit("cluster", ["clinic", "block"]),
        (fit("cluster", c) for c in ("clinic", "block", "both")),
    )
    assert_allclose(model.covariance_, a.covariance_ + b.covariance_ - both.covariance_, atol=1e-12)
    assert model.wald_test("dose").df == (1, 16)
    assert_allclose(fit("cluster", ["clinic", "block"], dd.from_pandas(data, 3)).bse_, model.bse_)
    assert np.isfinite(analyze(model, data).rate_table()["crude_ci_upper"]["site", "b"])


def test_one_way_stands_in_for_a_negative_variance():
    X = pd.DataFrame({"a": np.arange(64) // 8, "b": np.arange(64) % 8})
    y = 5 + 3 * ((X["a"] + X["b"]) % 2) + (X["a"] == 0)  # A chessboard cancels in rows and columns.
    two, one = (
        PoissonCountRegressor(formula="1", cov_type="CR1", cluster=c).fit(X, y)
        for c in (["b", "a"], "a")
    )
    assert two.intercept_bse_ == pytest.approx(one.intercept_bse_)
    assert "one-way covariance stands in" in two.summary()


def test_pairwise_matches_emmeans(visits):
    model, want = PoissonCountRegressor(formula=SLOPES).fit(visits), R["robust"]["pairs"]
    with pytest.raises(ValueError, match="Say where to compare"):
        model.pairwise("site")
    table = model.pairwise("site", at={"dose": 1.5})
    assert_allclose([-table["coef"], table["std_err"]], [want["estimate"], want["SE"]], 1e-6)
    assert_allclose(model.pairwise("site", at={"dose": [0, 1.5]}).loc[1.5], table)
    effects = analyze(model, visits).marginal_effects("site", ratio=True, at={"dose": [1.5]})
    columns = ["ci_lower", "ci_upper", "p_value"]
    assert_allclose(effects[["effect", *columns]], table[["irr", *columns]][:3], 1e-6)
