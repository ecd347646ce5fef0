"""A gap counts only where it leaves a term without a value."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from sklearn_overdisp import (
    DataWarning,
    ExposureRegressor,
    QuasiPoissonRegressor,
    analyze,
    evaluate,
)

from ..support import assert_same_fit

POLICIES = ["error", "drop", "indicate"]


def fit(formula, data, **settings):
    return QuasiPoissonRegressor(formula=f"y ~ {formula}", **settings).fit(data)


@pytest.fixture
def gaps(study):
    return study.assign(x=study["x"].mask(study["g"] < 4), f=study["f"].mask(study["g"] < 4))


FILLED = {
    "ifelse(is.na(x), 0, z >= x)": lambda d: 1.0 * (d["z"] >= d["x"]),
    "ifelse(g >= 4, x, 1)": lambda d: d["x"].fillna(1),
    "I(!is.na(x) & x > 0)": lambda d: d["x"] > 0,
    "I(g < 4 | f == 'a')": lambda d: d["f"].fillna("a") == "a",
    "ifelse(is.na(f), 'none', f)": lambda d: d["f"].fillna("none"),
    "is.na(x)": lambda d: d["x"].isna(),
    "ns(ifelse(is.na(x), 0, x), 3)": lambda d: d["x"].fillna(0),
    "s(ifelse(is.na(x), 0, x), k=4)": lambda d: d["x"].fillna(0),
    "z + offset(ifelse(is.na(x), 0, x))": lambda d: d["x"].fillna(0),
    "(1 | ifelse(is.na(f), 'none', f))": lambda d: d["f"].fillna("none"),
}
BY_HAND = {"ns": "ns(v, 3)", "s(": "s(v, k=4)", "z ": "z + offset(v)", "(1": "(1 | v)"}


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("formula", FILLED)
def test_a_formula_may_fill_gaps_itself(gaps, formula, policy):
    by_hand = gaps.assign(v=FILLED[formula](gaps))
    want = fit(BY_HAND.get(formula[:2], "v"), by_hand)
    model = pickle.loads(pickle.dumps(fit(formula, gaps, handle_missing=policy)))
    assert_same_fit(model, want)
    assert_allclose(model.predict_interval(gaps), want.predict_interval(by_hand))
    assert_allclose(analyze(model, gaps).residuals(), analyze(want, by_hand).residuals(), 0, 1e-9)


def test_the_other_gaps_of_such_a_column_still_count(gaps):
    formula, by_hand = "ifelse(g < 2, 0, x)", gaps.assign(v=gaps["x"].mask(gaps["g"] < 2, 0))
    with pytest.raises(
        ValueError, match=r"'x' has missing values.* in 40 rows; the first is row 2"
    ):
        fit(formula, gaps)
    for policy in ("drop", "indicate"):
        model = fit(formula, gaps, handle_missing=policy)
        assert_same_fit(model, fit("v", by_hand, handle_missing=policy))
    with pytest.warns(DataWarning, match="NaN in 40 rows"):
        fit(formula, gaps, handle_missing="drop").predict(gaps)
    assert fit("x + is.na(x):z + z", gaps, handle_missing="indicate").df_resid_ == 395
    with pytest.raises(ValueError, match="'x' has missing values"):
        fit("x + ifelse(is.na(x), 0, z)", gaps)


def test_effects_of_other_columns_keep_the_filled_rows(gaps):
    by_hand = gaps.assign(v=gaps["x"].fillna(0))
    found = analyze(fit("z + ifelse(is.na(x), 0, x)", gaps), gaps).marginal_effects("z")
    assert_allclose(found, analyze(fit("z + v", by_hand), by_hand).marginal_effects("z"))


def test_only_rows_with_no_weight_may_have_gaps(gaps):
    X, y, weight = gaps[["x", "f", "e"]], gaps["y"].mask(gaps["g"] == 0), 1.0 * (gaps["g"] >= 4)
    model = QuasiPoissonRegressor(exposure="e")
    want = QuasiPoissonRegressor(exposure="e").fit(X[weight > 0], y[weight > 0])
    assert_same_fit(model.fit(X, y, weight), want)
    wrapped = ExposureRegressor(QuasiPoissonRegressor(), exposure="e").fit(X, y, weight)
    assert_same_fit(wrapped, want)
    assert wrapped.score(X, y, weight) == pytest.approx(model.score(X, y, weight))
    assert_allclose(
        evaluate(model, X, y, sample_weight=weight).scores(),
        evaluate(want, X[weight > 0], y[weight > 0]).scores(),
    )
    with pytest.raises(ValueError, match="in 20 rows; the first is row 3"):
        model.fit(X, y, np.where(gaps["g"] >= 3, 1.0, 0.0))


@pytest.mark.parametrize(
    ("formula", "policy"),
    [
        ("ifelse(is.na(day), 0, day >= '2020-03-10')", "error"),
        ("ifelse(is.na(day), 0, as.Date(day) >= '2020-03-10')", "drop"),
        ("I(f == other)", "drop"),
        ("I(f == other)", "indicate"),
    ],
)
@pytest.mark.filterwarnings("ignore:The prediction is NaN")
def test_a_batch_may_have_only_gaps_in_a_column(gaps, formula, policy):
    d = gaps.sort_values("g", ignore_index=True)
    d["day"] = (pd.Timestamp("2020-03-01") + pd.to_timedelta(d["g"], "D")).mask(d["g"] < 4)
    d["other"] = np.where(d["flag"], "a", "b")
    cells = d["g"] >= 9 if "day" in formula else (d["f"] == d["other"]) + 2 * (d["g"] < 4)
    want = d.groupby(cells)["y"].transform("mean")
    want = want.mask((d["g"] < 4) & (policy == "drop" and "day" not in formula))
    partitions = dd.from_pandas(d, chunksize=80)  # The first has all the gaps.
    for data in (d, partitions):
        model = fit(formula, data, handle_missing=policy)
        assert_allclose(model.predict(d[:80]), want[:80])
        assert_allclose(model.predict(partitions).compute(), want)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("kind", ["str", "category"])
@pytest.mark.parametrize("formula", ["is.na(f)", "ifelse(is.na(f), 'none', f)"])
def test_a_gap_that_the_formula_fills_is_a_level_with_an_effect(gaps, formula, kind, policy):
    d = gaps.assign(f=gaps["f"].astype(kind).where(gaps["f"].notna()))
    effects = analyze(fit(formula, d, handle_missing=policy), d).marginal_effects()
    is_base = d["f"].notna() if formula == "is.na(f)" else d["f"] == "a"
    want = d["y"][d["f"].isna()].mean() - d["y"][is_base].mean()
    assert effects.loc["f[(missing)]"].iloc[0] == pytest.approx(want)


def test_a_gap_that_only_some_rows_may_have_is_no_level(gaps):
    effects = analyze(fit("ifelse(g < 4, 0, f == 'a')", gaps), gaps).marginal_effects("f")
    assert list(effects.index) == ["f[b]", "f[c]"]


def test_dates_with_gaps_get_an_indicator_as_numbers_do(study):
    d = study.assign(days=study["g"].mask(study["flag"]))
    d["day"] = pd.Timestamp("1970-01-01") + pd.to_timedelta(d["days"], "D")
    model, want = (fit(name, d, handle_missing="indicate") for name in ("day", "days"))
    assert_same_fit(model, want)
    assert_allclose(model.predict(d), want.predict(d))
    assert_allclose(model.rating_table(), want.rating_table())


def test_gaps_in_only_some_partitions_keep_the_order_of_levels():
    grade = pd.Categorical.from_codes([0, 1, 2] * 4 + [-1, -1], ["low", "mid", "high"], True)
    data = pd.DataFrame({"grade": grade, "y": [0, 1, 3, 2, 3, 5] * 2 + [0, 2]})
    formula = "y ~ ifelse(is.na(grade), 1, as.numeric(grade))"
    model = QuasiPoissonRegressor(formula=formula, handle_missing="drop")
    assert_allclose(model.fit(dd.from_pandas(data, 2)).coef_, [np.log(2)])
