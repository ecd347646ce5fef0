"""Terms that the fit chooses, and the spellings that they use."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import rankdata
from sklearn.model_selection import TimeSeriesSplit

from sklearn_overdisp import (
    HurdleRegressor,
    NegBinRegressor,
    PoissonCountRegressor,
    QuasiPoissonRegressor,
    analyze,
)


def draw(truth, n=1_500, seed=0):
    rng = np.random.default_rng(seed)
    d = pd.DataFrame(rng.uniform(-1, 1, (n, 3)), columns=["a", "b", "c d"])
    d = d.assign(
        f=rng.choice(list("pqr"), n), h=rng.choice(list("uv"), n), t=rng.integers(2, size=n)
    )
    mean = np.exp(1 + truth(d)).to_numpy()
    return d.assign(y=rng.poisson(mean * rng.gamma(8, 1 / 8, n))), mean


def error(model, truth):
    new, mean = draw(truth, seed=1)
    return np.sqrt(np.mean(np.log(model.predict(new) / mean) ** 2))


@pytest.mark.parametrize(
    "model",
    [
        PoissonCountRegressor(),
        QuasiPoissonRegressor(),
        NegBinRegressor(),
        NegBinRegressor(variance="linear"),
    ],
)
def test_formula_gives_the_same_fit_and_only_own_terms_are_tested(model):
    def truth(d):
        return 0.3 * d["t"] + np.sin(3 * d["a"]) + 0.4 * (d["f"] == "q")

    d = draw(truth)[0]
    model = pickle.loads(pickle.dumps(model.set_params(formula="y ~ t + auto(.)").fit(d)))
    assert error(model, truth) < 0.1
    assert model.irr_table()["p_value"].dropna().index.tolist() == ["Intercept", "t"]
    assert model.smooth_table()["p_value"].isna().all()
    analysis = analyze(model, d)
    for table in (
        model.pairwise("f", "holm"),
        model.contrast("f[q]"),
        analysis.marginal_effects("a"),
    ):
        assert table["p_value"].isna().all()
    assert analysis.drop1()["p_value"].dropna().index.tolist() == ["t"]
    assert "formula_" in model.summary()
    want = model.predict(d)
    assert_allclose(model.set_params(formula=model.formula_).fit(d).predict(d), want, 1e-10)


@pytest.mark.parametrize(
    ("truth", "term"),
    [
        (lambda d: np.sin(2 * d["a"]) * d["b"], "ti(clip(a), clip(b)"),
        (lambda d: np.sin(3 * d["a"]) * (d["h"] == "u"), "s(clip(a), by=C(h)"),
        (lambda d: np.sin(3 * d["a"]) * d["t"], "s(clip(a), by=t"),
        (lambda d: 0.8 * (d["f"] == "p") * (d["h"] == "u"), "(1 | f:h)"),
    ],
)
def test_a_clear_interaction_enters(truth, term):
    model = QuasiPoissonRegressor(formula="y ~ auto(.)").fit(draw(truth)[0])
    assert term in model.formula_
    assert error(model, truth) < 0.12


def test_noise_costs_almost_nothing_and_useless_columns_are_named():
    d = draw(lambda d: 0 * d["a"])[0]
    d = d.assign(one=1, twin=np.exp(-d["a"]), row=d.index, name=d.index.map(str), other=1 - d["t"])
    model = QuasiPoissonRegressor(formula="y ~ auto(.)").fit(d)
    assert error(model, lambda d: 0 * d["a"]) < 0.05
    assert not any(each in model.formula_ for each in ("ti(", "by=", ":"))
    summary = " ".join(model.summary().split())
    for line in (
        "'one': constant",
        "'twin': a duplicate of a",
        "'row'",
        "'name'",
        "'other': a dup",
    ):
        assert line in summary


def test_many_columns_are_screened():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1_000, 200))
    model = QuasiPoissonRegressor(formula="auto(.)").fit(
        X, rng.poisson(np.exp(X[:, 7] / 2 - X[:, 150] / 3))
    )
    assert all(each in model.formula_ for each in ("(x7)", "(x150)"))
    assert model.formula_.count("s(") < 10
    table = model.set_params(formula="x7 + auto(.)").fit(X, model.predict(X).round()).irr_table()
    assert table.loc["x7", ["ci_lower", "p_value"]].isna().all()
    assert "may confound" in " ".join(model.summary().split())


def test_frequency_weights_choose_as_repeated_rows_do_and_gaps_follow_handle_missing():
    d = draw(lambda d: d["a"] * d["b"], 600)[0]
    d = d.assign(a=d["a"].mask(d.index % 10 == 0), w=1 + d.index % 2)
    model = QuasiPoissonRegressor(
        formula="y ~ auto(a, b, f)", weight_kind="frequency", handle_missing="indicate"
    )
    want = model.fit(d.loc[d.index.repeat(d["w"])]).predict(d)
    assert_allclose(model.fit(d, sample_weight="w").predict(d), want, 1e-2)


@pytest.mark.slow
def test_the_interval_of_an_own_term_covers_despite_confounding():
    rng, covered = np.random.default_rng(0), []
    for _ in range(40):
        d = pd.DataFrame(rng.uniform(-1, 1, (200, 2)), columns=["a", "b"])
        d["t"] = 1.0 * (d["a"] + rng.normal(0, 0.7, 200) > 0)
        d["y"] = rng.poisson(np.exp(1 + 0.2 * d["t"] + 0.15 * d["a"] + d["b"] ** 2))
        row = PoissonCountRegressor(formula="y ~ t + auto(.)").fit(d).irr_table().loc["t"]
        covered.append(row["ci_lower"] < np.exp(0.2) < row["ci_upper"])
    assert np.mean(covered) >= 0.85


def test_rank_is_the_share_of_rows_below_and_stays_in_range():
    d = draw(lambda d: d["a"])[0].assign(a=lambda d: np.exp(5 * d["a"].round(1)))
    model = PoissonCountRegressor(formula="y ~ rank(a)").fit(d)
    by_hand = PoissonCountRegressor().fit((rankdata(d["a"])[:, None] - 0.5) / len(d), d["y"])
    assert_allclose(model.coef_, by_hand.coef_, 1e-8)
    assert_allclose(*model.predict(pd.DataFrame({"a": [d["a"].max(), 1e9]})))


def test_a_dot_is_written_out():
    d = draw(lambda d: d["a"])[0][["y", "a", "c d"]]
    for given, want in {"y ~ .": "y ~ a + `c d`", "y ~ .^2": "y ~ (a + `c d`)^2"}.items():
        assert PoissonCountRegressor(formula=given).fit(d).formula_ == want


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (HurdleRegressor(formula="y ~ auto(.)"), "zero part"),
        (NegBinRegressor(formula="y ~ auto(log(a))"), "takes columns"),
        (NegBinRegressor(formula="y ~ t:auto(a)"), "inside another"),
        (NegBinRegressor(formula="y ~ auto(a, y)"), "response"),
    ],
)
def test_refusals(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(draw(lambda d: d["a"])[0])


def test_nothing_leaks_from_a_sorted_file_a_copy_of_y_or_a_removed_column():
    d = draw(lambda d: d["a"] + d["b"])[0].sort_values("y", ignore_index=True)
    model = QuasiPoissonRegressor(formula="auto(.) - b").fit(d.assign(row=d.index), d["y"])
    assert model.rating_table().index.unique("term").intersection(["row", "y", "b"]).empty


def test_a_column_that_is_left_out_drops_no_rows_from_the_choice():
    d = draw(lambda d: d["a"] * d["b"])[0]
    model = QuasiPoissonRegressor(formula="y ~ auto(.)", handle_missing="drop")
    want = model.fit(d).formula_
    assert model.fit(d.assign(flag=np.where(d.index % 30, np.nan, 1.0))).formula_ == want


def test_odd_columns_keep_their_effects_and_own_terms_stay():
    d = draw(lambda d: d["t"])[0].assign(
        flag=lambda d: d["t"].where(d["t"] > 0), twin=lambda d: 1 - d["t"]
    )
    means = d.groupby("t")["y"].transform("mean")
    model = QuasiPoissonRegressor(formula="y ~ auto(flag)", handle_missing="indicate")
    assert_allclose(model.fit(d).predict(d), means, 1e-6)
    assert model.set_params(formula="y ~ auto(twin) + t").fit(d).irr_table()["p_value"]["t"] < 1e-6


def test_constant_counts_are_predicted():
    d = draw(lambda d: d["a"], 300)[0].assign(y=2)
    assert_allclose(QuasiPoissonRegressor(formula="y ~ auto(a, f)").fit(d).predict(d), 2, 1e-6)


def test_a_row_in_which_collinear_columns_part_gets_a_sane_rate():
    rng = np.random.default_rng(0)
    distance = rng.lognormal(3, 0.8, 1_000)
    d = pd.DataFrame({"here": distance, "there": distance * rng.lognormal(0, 0.1, 1_000)})
    d["y"] = rng.poisson((d["there"] / d["here"]) ** 6)
    model = NegBinRegressor(formula="y ~ auto(.)").fit(d)
    assert " / clip(" in model.formula_
    parted = pd.DataFrame({"here": [5.0, 0.0], "there": [80.0, 80.0]})
    assert model.predict(parted).max() < 2 * d["y"].max()


@pytest.mark.parametrize(
    ("per_value", "term"), [(1, "(1 | floor(t / 20))"), (20, "(1 | floor(t / 0.318))")]
)
def test_what_single_days_share_becomes_a_random_effect(per_value, term):
    rng, hour = np.random.default_rng(0), np.arange(4_000)
    mean = np.exp(2 + rng.normal(0, 0.4, 200)[hour // 20])
    X = pd.DataFrame({"t": hour // per_value + 0.5})
    model = QuasiPoissonRegressor(formula="auto(.)").fit(X, rng.poisson(mean))
    assert term in model.formula_
    assert np.log(model.predict(X) / mean).std() < 0.15
    assert_allclose(model.predict(pd.DataFrame({"t": [5_000.25]})), mean.mean(), 0.3)
    assert len(model.rating_table()) > 1
    assert_allclose(model.predict(X + 1e-7), model.predict(X), 1e-5)


@pytest.mark.parametrize("n_levels", [800, 200])
def test_a_useless_factor_of_many_levels_costs_nothing_where_counts_are_low(n_levels):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"g": rng.integers(n_levels, size=600).astype(str)})
    y = rng.negative_binomial(0.5, 0.7, 600)
    assert_allclose(QuasiPoissonRegressor(formula="auto(.)").fit(X, y).predict(X), y.mean(), 1e-6)


@pytest.mark.parametrize("terms", ["t + auto(.)", "auto(.)"])
def test_a_grouping_with_many_single_rows_is_kept_for_its_large_groups(terms):
    rng = np.random.default_rng(0)
    g = np.append(np.arange(500) // 10, 50 + np.arange(500))
    X = pd.DataFrame({"g": g.astype(str), "t": rng.integers(2, size=1_000)})
    y = rng.poisson(np.exp(rng.normal(1, 0.7, 550)[g]))
    assert "(1 | g)" in NegBinRegressor(formula=terms).fit(X, y).formula_


def test_a_number_that_is_a_label_gets_a_random_effect():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"shop": rng.integers(150, size=2_500)})
    mean = np.exp(rng.normal(1, 0.5, 150)[X["shop"]])
    model = QuasiPoissonRegressor(formula="auto(.)").fit(X, rng.poisson(mean))
    assert np.log(model.predict(X) / mean).std() < 0.2


def fitted(terms, d, **settings):
    return QuasiPoissonRegressor(formula=f"y ~ {terms}", **settings).fit(d)


def test_the_clinics_of_a_cluster_trial_stay():
    rng, clinic = np.random.default_rng(0), np.repeat(np.arange(12), 60)
    d = pd.DataFrame({"treated": clinic % 2, "clinic": pd.Categorical(clinic)})
    d["y"] = rng.poisson(np.exp(1 + rng.normal(0, 0.4, 12)[clinic]))
    tables = (fitted(f"treated + {each}", d).irr_table() for each in ("auto(.)", "(1 | clinic)"))
    assert_allclose(*(each.loc["treated"] for each in tables))


def test_two_factors_that_share_a_level_both_stay():
    rng = np.random.default_rng(0)
    has_plan = rng.random(2_000) < 0.7
    d = pd.DataFrame({k: np.where(has_plan, rng.choice(["x", "z"], 2_000), "none") for k in "ab"})
    mean = np.exp(1 + 0.7 * (d["a"] == "x") + 0.7 * (d["b"] == "x"))
    assert_allclose(fitted("auto(.)", d.assign(y=rng.poisson(mean))).predict(d), mean, 0.1)


@pytest.mark.parametrize(("n_gaps", "low", "high"), [(1, 0.2, 0.4), (200, 1e-6, 0.05)])
def test_gaps_with_no_events_are_shrunk(n_gaps, low, high):
    rng = np.random.default_rng(0)
    d = pd.DataFrame({"x": rng.normal(size=2_000)})
    d["y"] = rng.poisson(0.3 * np.exp(0.5 * d["x"]))
    d.loc[d.index[d["y"] == 0][:n_gaps], "x"] = np.nan
    model = fitted("auto(.)", d, handle_missing="indicate")
    assert low < model.predict(d.assign(x=np.nan))[0] < high


def test_too_many_crossed_levels_are_left_out_by_name():
    rng = np.random.default_rng(0)
    shop, item = rng.integers(2_500, size=(2, 20_000))
    y = rng.poisson(np.exp(1 + rng.normal(0, 0.6, 2_500)[shop] + rng.normal(0, 0.3, 2_500)[item]))
    model = fitted(
        "auto(.)", pd.DataFrame({"shop": shop.astype(str), "item": item.astype(str), "y": y})
    )
    assert "left out 'item': too many levels" in " ".join(str(model.summary()).split())


@pytest.mark.parametrize("as_dates", [False, True])
def test_a_forecast_does_not_stay_at_the_last_season(as_dates):
    day = np.arange(3_000)
    mean = np.exp(4 + 0.2 * np.cos(2 * np.pi * day / 365))
    d = pd.DataFrame({"y": np.random.default_rng(0).poisson(mean)})
    d["day"] = pd.to_datetime(day, unit="D") if as_dates else day
    for past, future in TimeSeriesSplit(4, test_size=365).split(d):
        assert_allclose(
            fitted("auto(.)", d.iloc[past]).predict(d.iloc[future[50:]]), mean.mean(), 0.07
        )


def test_pairs_find_days_groups_curves_and_gaps():
    rng, n = np.random.default_rng(0), 8_000
    d = pd.DataFrame({"month": rng.integers(12, size=n), "day": rng.integers(28, size=n)})
    d = d.assign(x=rng.random(n), z=rng.random(n), g=rng.integers(20, size=n))
    d["w"] = np.where(rng.random(n) < 0.5, np.nan, rng.random(n))
    eta = 2 + rng.normal(0, 0.3, (12, 28))[d["month"], d["day"]] + d["w"].isna() * (d["z"] - 0.5)
    eta += rng.normal(0, 0.4, 20)[d["g"]] * np.sin(6 * d["x"])
    d = d.assign(g=d["g"].astype(str), y=rng.poisson(np.exp(eta)))
    model = fitted("auto(.)", d, handle_missing="indicate")
    for term in ("(1 | floor(month):floor(day))", 'g, bs="fs"', "by=C(is.na(w))"):
        assert term in model.formula_
    assert np.std(np.log(model.predict(d)) - eta) < 0.12


@pytest.mark.parametrize(("between", "is_kept"), [(0.0, True), (0.8, False)])
def test_a_factor_goes_if_it_would_mislead_about_new_levels(between, is_kept):
    """The rate falls with x within a person, and may rise with it between people."""
    rng, person = np.random.default_rng(0), np.arange(4_000) // 10
    own = rng.normal(size=(2, 400))[:, person]
    x = own[0] + rng.normal(0, 0.5, 4_000)
    y = rng.poisson(np.exp(2 - 0.2 * x + between * own[0] + 0.15 * own[1]))
    model = fitted("auto(.)", pd.DataFrame({"person": person.astype(str), "x": x, "y": y}))
    assert ("(1 | person)" in model.formula_) == is_kept


def confounded(name, rng):
    """Return a design in which ``t`` does nothing, and the log means."""
    n = np.arange(1_095)
    if name in ("seasons", "weekdays"):
        season = np.sin(2 * np.pi * n / (100 if name == "seasons" else 7))
        return {"t": season + rng.normal(0, 0.5, len(n)), "day": n}, 3 + 0.3 * season
    if name == "step":
        return {"t": n[:400] > 250, "day": n[:400]}, 3 + 0.3 * np.sin(n[:400] / 20)
    if name == "gaps":
        z = np.where(n[:300] < 8, np.nan, rng.normal(size=300))
        return {"t": n[:300] < 150, "z": z}, 1.0 + (n[:300] < 8)
    clinic = n[:360] // 30
    return {"t": clinic % 2 + (n[:360] == 0), "clinic": clinic}, 1 + rng.normal(0, 0.4, 12)[clinic]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["seasons", "weekdays", "step", "gaps", "clinics"])
def test_an_own_term_with_no_effect_is_seldom_significant(name):
    rng, n_rejected = np.random.default_rng(0), 0
    for _ in range(40):
        columns, eta = confounded(name, rng)
        d = pd.DataFrame(columns | {"y": rng.poisson(np.exp(eta))}).astype({"t": float})
        table = fitted("t + auto(.)", d, handle_missing="indicate").irr_table()
        n_rejected += table.loc["t", "p_value"] < 0.05
    assert n_rejected <= 6


def test_a_rare_gap_is_filled_with_every_digit():
    rng = np.random.default_rng(0)
    z = rng.normal(size=1_000)
    d = pd.DataFrame({"x": 1.7e9 + 4321 + np.round(4 * z), "y": rng.poisson(np.exp(1 + z / 2))})
    d.loc[d.index[d["y"] == 0][:2], "x"] = np.nan
    assert 1 < fitted("auto(.)", d, handle_missing="indicate").predict(d[d["x"].isna()])[0] < 4
