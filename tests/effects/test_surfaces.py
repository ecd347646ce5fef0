"""Surfaces, varying coefficients and quasi-Poisson's random effects, against mgcv."""

import json
import tracemalloc

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from sklearn_overdisp import HurdleRegressor, NegBinRegressor, PoissonCountRegressor, analyze, plots

from ..support import KINDS, ROOT

R = json.loads((ROOT / "tests" / "r" / "surfaces.json").read_text())
DATA = pd.DataFrame(R["data"]).assign(o=lambda d: pd.Categorical(d["f"], ordered=True))


@pytest.mark.parametrize("case", R["fits"], ids=lambda case: case["terms"])
def test_matches_mgcv(case):
    terms = (
        case["terms"]
        .replace('"cc"))', '"cc"), period=12)')
        .replace('= "cc")', '= "cc", period=12)')
    )
    model = KINDS[case["family"]](formula=f"y ~ {terms}", cov_type="asymptotic").fit(DATA)
    gap = (np.log(model.predict(DATA[:40])) - case["fit"]) / case["error"]
    assert np.abs(gap).max() < 0.1
    low, high = np.log(model.predict_interval(DATA[:40])).T
    assert_allclose((high - low) / 2 / 1.96, case["error"], 0.03)
    if '"re"' in terms:
        assert model.variance_components()["std_dev"].iloc[0] == pytest.approx(
            case["std_dev"], 1e-3
        )
        return
    table = model.smooth_table()
    assert_allclose(table["edf"], case["edf"], 0.03)
    # For a cycle, mgcv prints the size of the basis, which its test does not use.
    has_rank = ~table.index.str.startswith("s(z") | ("cc" not in terms)
    assert_allclose(table["df"][has_rank], np.atleast_1d(case["rank"])[has_rank], 0.03)
    assert_allclose(table["p_value"], case["p_value"], 0.25, 1e-4)
    # Part of mgcv's correction depends on how the basis is written, which shows with three margins.
    if "x, z, w" not in terms:
        assert model.aic_ / 2 + model.loglike_ == pytest.approx(case["df"], abs=0.5)


def test_few_distinct_values_give_the_fit_of_their_table():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.integers(12, size=(24_000, 3)), columns=["a", "b", "g"])
    data["y"] = rng.poisson(np.exp(np.sin(data["a"] / 2) + rng.normal(0, 0.3, 12)[data["g"]]))
    cells = data.value_counts().reset_index()
    model = PoissonCountRegressor(
        formula="y ~ s(a, k=6) + s(b, k=4) + (1 | g)", weight_kind="frequency"
    )
    want = model.fit(cells, sample_weight="count").predict_interval(data[:50])
    assert_allclose(model.fit(data).predict_interval(data[:50]), want, 1e-3)


@pytest.mark.parametrize("n_values", [9, 1_500])
@pytest.mark.parametrize("family", ["quasi_poisson", "negbin"])
def test_repeating_rows_is_weighting_them(family, n_values):
    """The few rows have their bases written out, and the many have them factored."""
    rng = np.random.default_rng(0)
    few = pd.DataFrame(rng.integers(n_values, size=(1_500, 4)) / n_values, columns=list("abcz"))
    few = few.assign(g=np.arange(1_500) % 30, year=2_000 + rng.random(1_500) / 100)
    eta = np.sin(4 * few["a"] * few["b"]) + few["z"] * few["c"] ** 2 + np.sin(few["g"]) / 3
    few["y"] = rng.negative_binomial(3, 3 / (3 + np.exp(eta)))
    terms = "y ~ year + te(a, b, k=4) + s(c, by=z, k=6) + s(c, period=1, k=7) + (1 | g)"
    model = KINDS[family](formula=terms, weight_kind="frequency", cov_type="asymptotic")
    many = few.loc[few.index.repeat(24)]
    want = model.fit(few, sample_weight=np.full(1_500, 24)).predict_interval(few)
    assert_allclose(model.fit(many).predict_interval(many)[::24], want, 2e-3)


def test_no_basis_is_held_for_all_the_rows():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.random((150_000, 2)), columns=["a", "b"])
    y = rng.poisson(np.exp(np.sin(5 * X["a"] * X["b"])))
    tracemalloc.start()
    PoissonCountRegressor(formula="te(a, b, k=12)").fit(X, y).predict(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(X) * 143 * 8 / 2


def test_a_surface_is_reported_and_drawn_near_its_data(tmp_path):
    data = DATA[DATA["x"] + DATA["z"] / 12 < 1]
    model = NegBinRegressor(formula="y ~ te(x, z)").fit(data)
    analysis = analyze(model, data)
    assert list(model.rating_table().index.unique("term")) == ["Base", "x:z"]
    paths = plots.effect_surface(analysis, ["x", "z"]).collections[0].get_paths()
    assert max((p.vertices @ [1, 1 / 12]).max(initial=0) for p in paths) < 1.15
    assert "surface over x and z" in analysis.to_html(tmp_path / "report.html").read_text("utf-8")
    plt.close("all")
    with pytest.warns(UserWarning, match=r"12-fold.*use te\(\)"):
        NegBinRegressor(formula="y ~ s(x, z)").fit(data)


def test_k_is_judged_where_there_are_events_to_judge_by():
    rng, X = np.random.default_rng(0), pd.DataFrame({"x": np.linspace(-1, 1, 300)})

    def is_flagged(k, y):
        return (
            PoissonCountRegressor(formula=f"s(x, k={k})")
            .fit(X, y)
            .smooth_table()["k_too_small"]
            .iloc[0]
        )

    assert sum(is_flagged(25, rng.poisson(np.exp(4 - 25 * X["x"] ** 2))) for _ in range(10)) <= 1
    assert is_flagged(6, rng.poisson(np.exp(3 + np.sin(12 * X["x"]))))


@pytest.mark.slow
def test_a_cycles_test_holds_its_level_and_finds_a_faint_wave():
    rng, X = np.random.default_rng(0), pd.DataFrame({"x": np.linspace(0, 12, 200)})

    def rejected(height):
        counts = rng.poisson(np.exp(1 + height * np.sin(X["x"] * np.pi / 6)), (100, 200))
        fits = (PoissonCountRegressor(formula="s(x, period=12)").fit(X, y) for y in counts)
        return np.mean([model.smooth_table()["p_value"].iloc[0] < 0.05 for model in fits])

    assert rejected(0.0) <= 0.1
    assert rejected(0.12) > 0.3  # mgcv rejects 43%.


def test_a_quasi_count_in_a_new_group_has_the_spread_of_the_groups():
    rng, g = np.random.default_rng(0), np.arange(6_000) // 20
    y = 3 * rng.poisson(np.exp(rng.normal(2, 0.5, 300)[g]))
    model = KINDS["quasi_poisson"](formula="(1 | g)").fit(pd.DataFrame({"g": g}), y)
    limits = model.predict_interval(pd.DataFrame({"g": [-1]}), "count", 0.8)[0]
    assert_allclose(limits, np.quantile(y, [0.1, 0.9]), atol=3)


def test_values_that_differ_by_rounding_share_a_knot():
    steps = (DATA["z"] // 3).to_numpy()
    data = DATA.assign(z=np.where(DATA.index % 2, steps * 0.1, steps / 10))
    fits = (
        NegBinRegressor(formula="y ~ te(x, z, k=c(3, 8))").fit(d) for d in (data, data.round(9))
    )
    assert_allclose(*(model.predict(data) for model in fits), 1e-3)


def test_a_surface_over_labels_offers_by():
    with pytest.raises(ValueError, match=r"f \+ s\(x, by=f\)"):
        NegBinRegressor(formula="y ~ te(x, f)").fit(DATA)


def test_a_rating_table_follows_a_curve_between_0_and_1():
    X = pd.DataFrame({"x": np.linspace(0, 1, 2_000)})
    y = np.random.default_rng(0).poisson(np.exp(2 + np.sin(np.pi * X["x"])))
    table = PoissonCountRegressor(formula="s(x)").fit(X, y).rating_table().loc["x"]
    assert_allclose(table["relativity"], np.exp(np.sin(np.linspace(0, np.pi, 21)) - 1), 0.1)


def test_a_hurdle_says_that_its_zero_part_lacks_a_smooth():
    data = DATA.assign(y=DATA["y"] // 5)
    for terms, says in {"s(x) | 1": True, "s(x)": False, "s(x) | ns(x, 3)": False}.items():
        summary = HurdleRegressor(formula=f"y ~ {terms}").fit(data).summary()
        assert ("zero part has no term for 'x'" in " ".join(summary.split())) == says


def test_a_quasi_curve_does_not_close_in_on_three_events():
    X = pd.DataFrame(np.random.default_rng(0).random((1_200, 2)), columns=["a", "b"])
    model = KINDS["quasi_poisson"](formula="s(a) + s(b)").fit(X, 1.0 * (X.index < 3))
    assert model.smooth_table()["edf"].sum() < 5
