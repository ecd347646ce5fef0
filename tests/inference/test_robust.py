"""The cluster jackknife, and estimates that have no robust error."""

import tracemalloc

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, stats

from sklearn_overdisp import (
    HurdleRegressor,
    NegBinRegressor,
    PoissonCountRegressor,
    QuasiPoissonRegressor,
    SeparationWarning,
    ZeroInflatedRegressor,
    analyze,
)
from sklearn_overdisp.datasets import make_count_data

from ..support import MAIN, TWO_PART, dummies, errors

JACKKNIFE = {"cov_type": "cluster", "cluster": "id"}


def jackknife(A, y, mu, theta, ids, weight=1.0):
    """Follow the definition, one cluster at a time."""
    working = np.asarray(weight * mu / (1 + mu / theta))
    score, moves = np.asarray(weight * (y - mu) / (1 + mu / theta)), []
    whole = A.T * working @ A
    for rows in pd.Series(np.arange(len(A))).groupby(np.asarray(ids)).indices.values():
        rest = whole - A[rows].T * working[rows] @ A[rows]
        moves.append(np.linalg.pinv(rest, 1e-11, hermitian=True) @ (score[rows] @ A[rows]))
    return np.transpose(moves) @ moves * (len(moves) - 1) / len(moves)


@pytest.mark.parametrize("n_clusters", [3, 40, 300])
@pytest.mark.parametrize("estimator", MAIN)
def test_jackknife_by_hand(data, estimator, n_clusters):
    X, y = data
    rng = np.random.default_rng(0)
    ids, weight = rng.integers(n_clusters, size=400), rng.uniform(0.5, 2, 400)
    model = estimator(exposure="exposure", **JACKKNIFE).fit(X.assign(id=ids), y, weight)
    A, df = dummies(X.drop(columns="exposure")), len(set(ids)) - 1
    want = jackknife(A, y, model.predict(X), model.theta_, ids, weight)
    assert_allclose(model.covariance_, want, 1e-6)
    row, error = model.irr_table().loc["age"], want[1, 1] ** 0.5
    assert_allclose(np.log(row["ci_upper"] / row["irr"]), error * stats.t.ppf(0.975, df), 1e-6)
    assert_allclose(row["p_value"], 2 * stats.t.sf(row["coef"] / error, df), 1e-5)
    test = model.wald_test(["age", "income"])
    f = model.coef_[:2] @ np.linalg.solve(want[1:3, 1:3], model.coef_[:2]) / 2
    assert_allclose([*test, *test.df], [f, stats.f.sf(f, 2, df), 2, df], 1e-5)
    assert f"clustered (jackknife, {df + 1} clusters), with t tests" in model.summary()


def test_clusters_of_one_row_give_hc3(r, visits):
    X = visits[["age", "dose", "site", "urban", "years"]].assign(id=np.arange(300))
    model = NegBinRegressor(exposure="years", **JACKKNIFE).fit(X, visits["y"])
    assert_allclose(
        errors(model) * np.sqrt(300 / 299), r["plain"]["negbin"]["bse_robust"]["HC3"], 1e-6
    )


@pytest.mark.parametrize("n_clusters", [4, 9_000])
def test_clusters_that_span_blocks_and_partitions(n_clusters):
    X, y = make_count_data(300_000)
    X = X.assign(id=np.random.default_rng(0).integers(n_clusters, size=len(y)))
    A, lazy = dummies(X.iloc[:, :4]), dd.from_pandas(X.assign(y=y), 3)
    model = PoissonCountRegressor(exposure="exposure", **JACKKNIFE).fit(X, y)
    want = jackknife(A, y, model.predict(X), np.inf, X["id"])
    assert_allclose(model.covariance_, want, 1e-6)
    assert_allclose(model.fit(lazy, "y").covariance_, want, 1e-6)


@pytest.mark.parametrize("size", [2, 20_000])
def test_sparse_columns_and_memory(size):
    rng = np.random.default_rng(0)
    X, ids = sparse.random(80_000, 60, 0.03, "csr", random_state=rng), np.arange(80_000) // size
    y, both = rng.poisson(2, 80_000), sparse.hstack([X, ids[:, None]], "csr")
    tracemalloc.start()
    model = PoissonCountRegressor(cov_type="cluster", cluster=60).fit(both, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 150e6
    if size > 2:
        A = np.column_stack([np.ones(len(y)), X.toarray()])
        assert_allclose(
            model.covariance_, jackknife(A, y, model.predict(X), np.inf, ids), 1e-6, 1e-12
        )


@pytest.mark.parametrize("n_clusters", [6, 10, 20])
@pytest.mark.slow
def test_coverage_with_few_clusters(n_clusters):
    rng, site, covered = np.random.default_rng(0), np.repeat(np.arange(n_clusters), 20), []
    for _ in range(400):
        X = pd.DataFrame({"x": rng.normal(size=n_clusters)[site], "id": site})
        y = rng.poisson(np.exp(1 + 0.3 * X["x"] + rng.normal(0, 0.4, n_clusters)[site]))
        model = QuasiPoissonRegressor(**JACKKNIFE).fit(X, y)
        covered.append(
            abs(model.coef_[0] - 0.3) < model.bse_[0] * stats.t.ppf(0.975, n_clusters - 1)
        )
    assert 0.915 < np.mean(covered) < 0.985


@pytest.mark.parametrize("cov_type", ["cluster", "CR1"])
def test_separated_clusters_do_not_count(data, cov_type):
    X, y = data
    X = X.assign(id=X["region"] + (X.index % 3).astype(str))
    rest, model = X["region"] != "south", NegBinRegressor(cov_type=cov_type, cluster="id")
    want = model.fit(X[rest], y[rest]).irr_table()
    with pytest.warns(SeparationWarning):
        model.fit(X, y.where(rest, 0))
    assert_allclose(model.irr_table().drop(index="region[south]"), want, 1e-6)
    assert "9 clusters" in model.summary()


@pytest.fixture
def panel():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"tax": rng.normal(size=480), "state": np.repeat(list("abcdefghijkl"), 40)})
    y = rng.negative_binomial(3, 0.3, 480) * (rng.random(480) > 0.3)
    return X.assign(id=X["state"]), y


@pytest.mark.parametrize("cov_type", ["cluster", "CR1"])
@pytest.mark.parametrize("estimator", MAIN + TWO_PART)
@pytest.mark.slow
def test_state_effects_clustered_by_state(panel, estimator, cov_type, tmp_path):
    X, y = panel
    model = estimator(cov_type=cov_type, cluster="id").fit(X, y)
    table, analysis = model.irr_table(), analyze(model, X, y)
    assert list(table.index[table["p_value"].notna()]) == ["tax"]
    assert table["irr"].notna().all()
    assert "one cluster" in table.attrs["note"]
    assert model.summary().count("no robust error") == 1
    assert np.isnan([*model.bse_[1:], *model.pairwise("state")["std_err"]]).all()
    assert np.isnan(model.predict_interval(X)).all()
    assert np.isnan(analysis.marginal_effects("state")["std_err"]).all()
    assert "one cluster" in model.wald_test("state").note
    analysis.to_html(tmp_path / "report.html")
    if estimator in MAIN:
        drops = analysis.drop1()
        assert_allclose(drops["p_value"], [table["p_value"]["tax"], np.nan])
        assert "state has no test" in drops.attrs["note"]
    if estimator in MAIN and cov_type == "cluster":
        want = jackknife(dummies(X.iloc[:, :2]), y, model.predict(X), model.theta_, X["id"])
        assert model.bse_[0] == pytest.approx(want[1, 1] ** 0.5)


def test_more_terms_than_clusters_cost_only_their_own_test(panel):
    X, y = panel[0].assign(id=np.arange(480) % 5), panel[1]
    drops = analyze(NegBinRegressor(**JACKKNIFE).fit(X, y), X, y).drop1()
    assert list(drops["p_value"].isna()) == [False, True]
    assert "more clusters than terms" in drops.attrs["note"]


@pytest.mark.parametrize("cov_type", ["HC0", "HC1", "HC2", "HC3"])
@pytest.mark.parametrize("alone", [[5], [5, 5]])
def test_a_level_that_is_fitted_exactly(cov_type, alone):
    X, y = pd.DataFrame({"g": [*"aaaabbbb", *"c" * len(alone)]}), [3, 5, 2, 8, 6, 1, 7, 3, *alone]
    model = PoissonCountRegressor(cov_type=cov_type).fit(X, y)
    assert list(np.isnan(errors(model))) == [False, False, True]
    assert list(np.isnan(model.predict_interval(X)[:, 0])) == list(X["g"] == "c")
    assert "one row" in model.irr_table().attrs["note"]
    model.set_params(reference={"g": "c"}).fit(X, y)
    assert np.isnan(errors(model)).all()
    if cov_type == "HC0":  # Each level's variance is its squared residuals over its squared total.
        want = np.sqrt(21 / 18**2 + 22.75 / 17**2)
        assert model.contrast("g[b]", "g[a]")["std_err"].iloc[0] == pytest.approx(want)


def test_one_exact_row_spares_averages_and_reaches_a_hurdles_count_part(visits):
    X, y = visits[["dose"]].assign(odd=visits.index == 0), visits["y_zeros"].copy()
    y[0] = 4
    for model in (
        NegBinRegressor(cov_type="HC1"),
        HurdleRegressor(cov_type="HC1", zero_features=[]),
    ):
        assert list(np.isnan(model.fit(X, y).bse_)) == [False, True]
        assert list(analyze(model, X, y).marginal_effects()["std_err"].isna()) == [False, True]


def test_a_two_part_model_falls_back_where_a_cluster_holds_up_its_peak(visits):
    X, y = visits[["dose"]].assign(id=visits["y_zeros"].clip(upper=2)), visits["y_zeros"]
    model, plain = (
        ZeroInflatedRegressor(cov_type=c, cluster="id").fit(X, y) for c in ("cluster", "CR1")
    )
    assert_allclose(model.covariance_, plain.covariance_)
    assert "CR1's errors stand in" in model.irr_table().attrs["note"]
