"""Distributed lags."""

import json
import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import cross_val_score

from sklearn_overdisp import (
    HurdleRegressor,
    PoissonCountRegressor,
    QuasiPoissonRegressor,
    add_lags,
    analyze,
    lr_test,
    plots,
)

from ..support import ROOT, params

R = json.loads((ROOT / "tests" / "r" / "lags.json").read_text())


@pytest.mark.parametrize("terms", R)
def test_matches_dlnm(shared, terms):
    want = R[terms]
    d = pd.read_csv(shared / "data" / "chicago.csv")
    d = d.assign(day=d["time"] - d["time"].min(), month=lambda d: d["day"] // 30)
    d = add_lags(d, "tmpd", len(want["by_lag"]) - 1, time="day")
    errors = {"cov_type": "HAC", "lags": 7} if "df=5" in terms else {"cov_type": "asymptotic"}
    model = QuasiPoissonRegressor(formula=f"death ~ {terms}", handle_missing="drop", **errors)
    analysis = analyze(model.fit(d), d)

    def log_ratios(column, values):
        table = analysis.marginal_effects(column, values, versus=65, ratio=True)
        return np.column_stack([np.log(table["effect"]), table["std_err"] / table["effect"]])

    assert_allclose(log_ratios("tmpd", [20, 85]), want["overall"], 1e-5)
    by_lag = np.vstack([log_ratios(f"tmpd_lag{k}", [85]) for k in range(len(want["by_lag"]))])
    assert_allclose(by_lag.T, [want["by_lag"], want["by_lag_error"]], 1e-5)


@pytest.fixture(scope="module")
def d():
    rng, n = np.random.default_rng(0), 500
    d = pd.DataFrame({"day": np.arange(n), "x": rng.normal(size=n), "z": rng.normal(size=n)})
    eta = 2 + np.convolve(d["x"], [0.2, 0.1, 0.05])[:n] + 0.1 * d["z"]
    return add_lags(d.assign(y=rng.poisson(np.exp(eta))), "x", 4).dropna()


def fit(terms, d, **settings):
    return PoissonCountRegressor(formula=f"y ~ {terms}", **settings).fit(d)


@pytest.mark.parametrize(
    "times",
    [
        np.arange(8) - 2.5,
        pd.date_range("2020-03-26", periods=8, tz="Europe/London"),
        pd.date_range("2020-10-24 22:00", periods=8, freq="h", tz="Europe/London"),
        pd.date_range("2020-01-01", periods=8, freq="MS"),
        pd.date_range("2020-01-01", periods=8, freq="ME"),
        pd.date_range("2020-01-01", periods=8, freq="W"),
    ],
)
def test_lags_follow_the_time_within_each_series(times):
    whole = pd.DataFrame({"t": times, "x": np.arange(8.0)})
    both = pd.concat([whole.assign(city="a"), whole.assign(city="b", x=whole["x"] + 100)])
    X = both[both["x"] != 4].sample(frac=1, random_state=0)
    want = (X["x"] - 2).where(~X["x"].isin([0, 1, 6, 100, 101]))
    assert_array_equal(add_lags(X, "x", 2, time="t", by="city")["x_lag2"], want)
    assert_array_equal(add_lags(pl.from_pandas(X), ["x"], 2, time="t", by="city")["x_lag2"], want)
    with pytest.raises(ValueError, match="name them with by="):
        add_lags(X, "x", 2, time="t")


def test_free_lags_are_the_columns_and_one_df_is_their_sum(d):
    assert_allclose(params(fit("lagged(x, 2)", d)), params(fit("x_lag0 + x_lag1 + x_lag2", d)))
    assert_allclose(params(fit("lagged(x, 2, df=1)", d)), params(fit("I(x + x_lag1 + x_lag2)", d)))


def test_a_dot_does_not_count_the_lags_again(d):
    assert_allclose(params(fit("lagged(x, 2) + .", d)), params(fit("lagged(x, 2) + day + z", d)))


def test_a_change_to_the_column_needs_new_lags(d):
    model = fit("lagged(x, 4, df=3) + z", d)
    with pytest.raises(ValueError, match=r"add_lags\(X, 'x', 4\)"):
        model.predict_total(d, versus=d.assign(x=0))
    other = add_lags(d.assign(x=1.0), "x", 4)[4:]
    ratio = model.predict_total(other, versus=add_lags(d.assign(x=0.0), "x", 4)[4:], ratio=True)
    overall = analyze(model, d).marginal_effects("x", [1], versus=0, ratio=True)
    assert_allclose(ratio.iloc[0, :3], overall.iloc[0, :3], 1e-6)


def test_they_are_at_home_everywhere(d, tmp_path):
    model = pickle.loads(pickle.dumps(fit("lagged(ns(x, 2), 4, df=3) + s(day, k=4)", d)))
    assert_allclose(np.exp(model.predict_terms(d).sum(axis=1)), model.predict(d))
    assert "x_lag4" in model.rating_table(split=True)
    assert cross_val_score(model, d, d["y"], cv=2).min() > -5
    analysis = analyze(model, d)
    want = analysis.marginal_effects("x_lag1", [1], versus=0, ratio=True)["effect"].item()
    lines = plots.lag_response(analysis, "x", 1, versus=0).lines
    assert any(np.isclose(each.get_ydata()[1], want) for each in lines)
    assert "<figure>" in analysis.to_html(tmp_path / "report.html").read_text("utf-8")
    plt.close("all")
    hurdle = HurdleRegressor(formula="y ~ lagged(x, 2) | lagged(x, 1)")
    hurdle.fit(d := d.assign(y=(d["y"] - 6).clip(0)))
    assert analyze(hurdle, d).marginal_effects("x", ratio=True)["ci_lower"].item() > 1


def test_a_year_of_lags_can_be_saved():
    rng = np.random.default_rng(0)
    name = "the_mean_temperature_of_the_day_in_degrees"
    d = pd.DataFrame({name: rng.uniform(1, 2, 900), "y": rng.poisson(3, 900)})
    d = add_lags(d, name, 365).dropna()
    model = fit(f"lagged(ns(log({name}), 2), 365, df=3)", d)
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(d), model.predict(d))


@pytest.mark.parametrize(
    ("terms", "words"),
    [
        ("lagged(x, 5)", r"lacks 'x_lag5'.*add_lags\(X, 'x', 5\)"),
        ("lagged(x * z, 2)", "one column"),
        ("lagged(cut(x, c(-9, 0, Inf)), 2)", "numbers or a basis"),
        ("lagged(x, 2.5)", "whole number"),
        ("lagged(x, 2, df=9)", "df"),
    ],
)
def test_refusals(d, terms, words):
    with pytest.raises(ValueError, match=words):
        fit(terms, d)


def test_shorter_lags_leave_no_stale_ones(d):
    assert list(add_lags(d.assign(x=0.0), "x", 1).filter(like="lag")) == ["x_lag0", "x_lag1"]


@pytest.mark.parametrize("others", ["x_lag4", "I(x^2)", "(0 + lagged(x, 1, df=1) | g)", "x_lag3:z"])
def test_a_column_moves_with_every_term_of_its_lags(d, others):
    d = d.assign(g=d["day"] % 9)
    model = fit(f"lagged(x, 2) + {others}", d)
    analysis, every = analyze(model, d), d.filter(like="x").columns

    def mean(value, **held):
        return model.predict(d.assign(g=-1, **dict.fromkeys(every, value) | held)).mean()

    values = np.linspace(0, 2, 30)
    found = analysis.adjusted_predictions("x", values)["prediction"]
    assert_allclose(found, list(map(mean, values)))
    found = analysis.adjusted_predictions("x", values, at={"x_lag1": [-1]})["prediction"]
    assert_allclose(found, [mean(each, x_lag1=-1) for each in values])
    found = analysis.adjusted_predictions("x_lag0", [2])["prediction"]
    assert_allclose(found, model.predict(d.assign(g=-1, x=2.0, x_lag0=2.0)).mean())


def test_lr_test_knows_which_lags_are_nested(d):
    def p_value(small, large, **settings):
        return lr_test(fit(small, d, **settings), fit(large, d, **settings)).p_value

    plain = "x_lag0 + x_lag1", "x_lag0 + x_lag1 + x_lag2"
    for settings in ({}, {"cov_type": "HC0"}):
        want = p_value(*plain, **settings)
        assert p_value("lagged(x, 1)", "lagged(x, 2)", **settings) == pytest.approx(want)
    assert p_value("lagged(x, 4, df=1)", "lagged(ns(x, 2), 4, df=3)") < 0.01
    with pytest.warns(UserWarning, match="only if the models are nested"):
        p_value("x_lag0", "z + lagged(x, 3, df=1)")


def test_gaps_in_lags_take_no_indicator_and_unequal_rows_get_a_note(study):
    data = add_lags(study, "x", 3)
    model = PoissonCountRegressor(formula="y ~ lagged(x, 3)", handle_missing="indicate")
    with pytest.raises(ValueError, match="would hide a row's other lags"):
        model.fit(data)
    table = model.fit(data[3:]).predict_total(data[3:], versus=data[10:])
    with pytest.raises(ValueError, match="would hide a row's other lags"):
        model.predict(data)
    assert "X has 397 rows, and versus has 390." in table.attrs["note"]
