"""Using a model with smooths."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from sklearn_overdisp import (
    HurdleRegressor,
    NegBinRegressor,
    PoissonCountRegressor,
    QuasiPoissonRegressor,
    ZeroInflatedRegressor,
    analyze,
    compare_models,
)

from .. import grouped_cases


def curve(function, n=2_000, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.uniform(size=n)})
    return data.assign(y=rng.poisson(np.exp(function(data["x"]))))


def test_a_line_gets_one_degree_of_freedom():
    data = pd.DataFrame({"x": np.linspace(0, 1, 200)}).assign(
        y=lambda d: np.round(np.exp(3 + d["x"]))
    )
    model, line = (PoissonCountRegressor(formula=f).fit(data) for f in ("y ~ s(x)", "y ~ x"))
    assert model.smooth_table()["edf"].iloc[0] == pytest.approx(1, abs=1e-3)
    assert_allclose(model.predict_interval(data), line.predict_interval(data), 1e-5)
    assert model.aic_ == pytest.approx(line.aic_, abs=1e-2)
    assert model.smooth_table()["statistic"].iloc[0] == pytest.approx(
        line.wald_test("x").statistic, rel=1e-3
    )
    assert list(model.irr_table().index) == ["Intercept"]
    assert model.coef_.shape == (0,)


@pytest.mark.filterwarnings("ignore:Some predictions are absurd")
def test_it_goes_on_as_a_line_or_a_cycle():
    data = curve(lambda x: 1 + np.sin(2 * np.pi * x))
    beyond = np.log(
        PoissonCountRegressor(formula="y ~ s(x)").fit(data).predict(pd.DataFrame({"x": [1, 2, 3]}))
    )
    assert np.diff(beyond, 2) == pytest.approx(0, abs=1e-9)
    cyclic = PoissonCountRegressor(formula="y ~ s(x, period=1)").fit(data)
    assert_allclose(cyclic.predict(data.assign(x=data["x"] - 3)), cyclic.predict(data))


@pytest.mark.parametrize("values", [2, 3, 5])
def test_few_values_lower_k(values):
    data = curve(lambda x: 1 + np.sin(6 * x)).assign(x=lambda d: np.floor(d["x"] * values))
    model = PoissonCountRegressor(formula="y ~ s(x)").fit(data)
    assert model.smooth_table()["max_edf"].iloc[0] == values - 1
    assert_allclose(model.predict(data), data.groupby("x")["y"].transform("mean"), 0.03)


def test_it_says_when_k_is_too_small():
    data = curve(lambda x: 1 + np.sin(25 * x))
    small, large = (QuasiPoissonRegressor(formula=f"y ~ s(x, k={k})").fit(data) for k in (5, 30))
    assert "k looks too small" in small.summary()
    assert not large.smooth_table()["k_too_small"].any()


def test_a_large_basis_that_is_nearly_used_up_is_too_small():
    data = curve(lambda x: 3 + 0.2 * np.sin(110 * x), n=1_000).assign(g=np.arange(1_000) // 5)
    model = PoissonCountRegressor(formula="y ~ s(x, k=50)", cov_type="CR1", cluster="g")
    row = model.fit(data).smooth_table().iloc[0]
    assert 45 < row["edf"] < 48
    assert row["k_too_small"]


def test_curves_by_a_factor_get_no_advice_about_surfaces():
    data = curve(lambda x: 1 + x, n=300).assign(f=list("abc") * 100)
    with pytest.warns(UserWarning, match="left out") as caught:
        PoissonCountRegressor(formula="y ~ f + s(x) + s(x, by=f)").fit(data)
    assert not any("surface" in str(each.message) for each in caught)


@pytest.mark.slow
def test_size_and_coverage():
    rejected, covered, grid = [], [], pd.DataFrame({"x": np.linspace(0.02, 0.98, 25)})
    for seed in range(150):
        flat, wave = (
            curve(f, 200, seed) for f in (lambda x: 1 + 0 * x, lambda x: 1 + np.sin(5 * x))
        )
        model = PoissonCountRegressor(formula="y ~ s(x)")
        rejected.append(model.fit(flat).smooth_table()["p_value"].iloc[0] < 0.05)
        low, high = (
            np.log(model.fit(wave).predict_interval(grid).T) - 1 - np.sin(5 * grid["x"].to_numpy())
        )
        covered.append((low < 0) & (high > 0))
    assert np.mean(rejected) < 0.1
    assert 0.92 < np.mean(covered) < 0.99


@pytest.mark.parametrize(
    "model",
    [
        QuasiPoissonRegressor(formula="y ~ kind + x + s(age, by=kind, k=6)"),
        NegBinRegressor(formula="y ~ kind + x + s(age) + (1 | clinic)", variance="linear"),
        NegBinRegressor(formula="y ~ kind + x + s(age)", theta="~ arm"),
        ZeroInflatedRegressor(formula="y_zeros ~ kind + x + s(age) | 1"),
        HurdleRegressor(formula="y_zeros ~ kind + x + s(age) + (1 | clinic)"),
    ],
    ids=repr,
)
@pytest.mark.slow
def test_every_family_finds_the_curve_and_reports_it(model, tmp_path):
    data, rng = grouped_cases.study(), np.random.default_rng(0)
    mean = data["years"] * np.exp(1.5 + np.sin(data["age"] / 10) + 0.3 * np.cos(data["clinic"]))
    data["y"] = rng.negative_binomial(4, 4 / (4 + mean))
    data["y_zeros"] = data["y"] * (rng.random(len(data)) > 0.25)
    analysis = analyze(model.set_params(exposure="years").fit(data), data)
    assert list(model.coef_names_) == ["kind[v]", "kind[w]", "x"]
    ages = np.array([30, 47, 60, 78])
    table = analysis.adjusted_predictions("age", ages, at={"kind": "w"})
    assert np.corrcoef(np.log(table["prediction"]), np.sin(ages / 10))[0, 1] > 0.9
    assert analysis.drop1()["p_value"].filter(like="s(age").iloc[0] < 1e-3
    assert np.isfinite(analysis.marginal_effects(ratio=True)["std_err"]).all()
    assert compare_models(model).loc["edf"].iloc[-1, 0] > 2
    assert "adjusted curve in age" in analysis.to_html(tmp_path / "report.html").read_text("utf-8")


def test_frequency_weights_give_the_smoothness_of_repeated_rows():
    data = curve(lambda x: 1 + np.sin(5 * x) / 2, 150).assign(w=np.arange(150) % 4 + 1)
    model = QuasiPoissonRegressor(formula="y ~ s(x)", weight_kind="frequency")
    edf = model.fit(data, sample_weight=data["w"]).smooth_table()["edf"]
    repeated = model.fit(data.loc[data.index.repeat(data["w"])])
    assert_allclose(edf, repeated.smooth_table()["edf"], rtol=1e-3)
