"""Calibration's intervals under weights and within groups."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from sklearn_overdisp import NegBinRegressor, PoissonCountRegressor, cross_compare, evaluate

LIMITS = ["actual", "expected", "ci_lower", "ci_upper"]


def test_frequency_weights_equal_repeated_rows():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"f": rng.choice(list("ab"), 20_000), "y": rng.geometric(0.4, 20_000) - 1})
    cells = rows.value_counts().rename("n").reset_index()
    model = NegBinRegressor(formula="y ~ f", weight_kind="frequency").fit(cells, sample_weight="n")
    weighted = evaluate(model, cells, cells["y"], sample_weight=cells["n"])
    repeated = evaluate(model, rows, rows["y"])
    assert_allclose(weighted.calibration_table("f"), repeated.calibration_table("f"))
    assert_allclose(weighted.pit_table(), repeated.pit_table(), atol=0.06)
    both = pd.concat([cells, cells], ignore_index=True)
    halves = [(np.arange(len(cells)), len(cells) + np.arange(len(cells)))]
    found = cross_compare({"nb": model}, both, both["y"], cv=halves, sample_weight=both["n"])
    everything = [(np.arange(len(rows)),) * 2]
    want = cross_compare({"nb": model}, rows, rows["y"], cv=everything)
    assert_allclose(found["deviance_diff_se"], want["deviance_diff_se"], 1e-6)


def test_rates_weighted_by_their_exposure_equal_counts(data):
    X, y = data
    rest, years = X.drop(columns="exposure"), X["exposure"]
    of_rates = PoissonCountRegressor().fit(rest, y / years, years)
    of_counts = PoissonCountRegressor(exposure="exposure").fit(X, y)
    found = evaluate(of_rates, rest, y / years, sample_weight=years).calibration_table("region")
    assert_allclose(found, evaluate(of_counts, X, y).calibration_table("region"), 1e-6)


def coverage(tables):
    return np.mean([(table["ci_lower"] < 1) & (table["ci_upper"] > 1) for table in tables])


@pytest.mark.parametrize(("n_groups", "size"), [(8, 50), (40, 20), (400, 1)])
@pytest.mark.parametrize("formula", ["(1 | g)", "1"])
@pytest.mark.slow
def test_intervals_cover_in_new_groups(formula, n_groups, size):
    rng = np.random.default_rng(0)

    def counts(g):
        return rng.poisson(np.exp(1 + rng.normal(0, 0.5, g.max() + 1)[g]))

    g = np.repeat(np.arange(5_000), 4)
    model = PoissonCountRegressor(formula=formula).fit(pd.DataFrame({"g": g}), counts(g))
    g = np.repeat(np.arange(n_groups), size)
    X = pd.DataFrame({"g": g + 10**6, "site": np.where(g % 2, "a", "b")})
    groups = "g" if formula == "1" else None
    tables = [
        evaluate(model, X, counts(g), groups=groups).calibration_table("site") for _ in range(200)
    ]
    assert 0.92 < coverage(tables) < 0.995


def test_intervals_cover_in_known_groups():
    rng, tables = np.random.default_rng(0), []
    X = pd.DataFrame({"g": pd.Categorical(np.repeat(np.arange(100), 5))})
    for _ in range(4):
        mean = np.exp(2 + rng.normal(0, 0.5, 100))[X["g"]]
        model = PoissonCountRegressor(formula="(1 | g)").fit(X, rng.poisson(mean))
        tables.append(evaluate(model, X, rng.poisson(mean)).calibration_table("g"))
    assert 0.93 < coverage(tables) < 0.99


def test_one_group_has_no_interval(data):
    X, y = data
    found = evaluate(NegBinRegressor(exposure="exposure").fit(X, y), X, y, groups=X["region"])
    table = found.calibration_table("region")
    assert table[LIMITS[2:]].isna().all(axis=None)
    assert "only one group" in table.attrs["note"]
    assert found.calibration_table("smoker")[LIMITS].notna().all(axis=None)
