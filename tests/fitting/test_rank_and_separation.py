"""Estimates that do not exist."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, stats
from scipy.optimize import brentq, linprog

from sklearn_overdisp import (
    DataWarning,
    NegBinRegressor,
    PoissonCountRegressor,
    QuasiPoissonRegressor,
    RankWarning,
    SeparationWarning,
    analyze,
)
from sklearn_overdisp.datasets import make_count_data

from ..support import MAIN, errors, params


def fit_quietly(model, *args, **keywords):
    with warnings.catch_warnings(record=True) as caught:
        for category in (RankWarning, SeparationWarning, DataWarning):
            warnings.simplefilter("always", category)
        model.fit(*args, **keywords)
    return model, {each.category: str(each.message) for each in caught}


@pytest.mark.parametrize("estimator", MAIN)
@pytest.mark.parametrize("number", range(1, 19))
def test_published_separation_sets(shared, number, estimator):
    data = pd.read_csv(shared / "data" / "separation" / f"{number:02}.csv")
    X, y, gone = data.drop(columns=["y", "separated"]), data["y"], data["separated"] == 1
    X = X.astype({name: "category" for name in X if name.startswith("id")})
    model, said = fit_quietly(estimator(), X, y)
    assert (SeparationWarning in said) == gone.any()
    assert np.isfinite(params(model)).all()
    if gone.any():
        assert f" {gone.sum()} row" in said[SeparationWarning]
        assert model.predict(X)[gone].max() < 1e-8
    rest = fit_quietly(estimator(), X[~gone], y[~gone])[0]
    assert_allclose(model.predict(X)[~gone], rest.predict(X[~gone]), 1e-6, 1e-300)
    assert_allclose(model.dispersion_, rest.dispersion_, 1e-6, 1e-12)


def lp_answer(A, y):
    """Find the separated rows and each term's limit, with linear programmes over all rows."""
    zero, p = y == 0, A.shape[1]
    limits = {
        "A_ub": A[zero],
        "b_ub": np.zeros(zero.sum()),
        "A_eq": A[~zero],
        "b_eq": np.zeros((~zero).sum()),
    }

    def can_fall(cost):
        return linprog(cost, bounds=(-1, 1), **limits).fun < -1e-7

    gone = np.array([bool(z) and can_fall(row) for row, z in zip(A, zero, strict=True)])
    ways = [(can_fall(unit), can_fall(-unit)) for unit in np.eye(p)]
    return gone, np.array([{(0, 0): 1, (1, 0): 0, (0, 1): np.inf, (1, 1): np.nan}[w] for w in ways])


@pytest.mark.parametrize("seed", [*range(40), 63, 92, 104, 146, 194, 218])
def test_random_designs_against_linear_programmes(seed):
    rng = np.random.default_rng(seed)
    p = rng.integers(2, 6 if seed < 40 else 9)
    X = rng.integers(-1, 3, (14, p)) * (rng.random((14, p)) < 0.6)
    y = np.append(rng.integers(1, 6, 3), np.zeros(11))
    A = np.column_stack([np.ones(14), X])
    assert np.linalg.matrix_rank(A) == p + 1
    gone, limits = lp_answer(A, y)
    scale = 10.0 ** rng.integers(-6, 7, p)
    model = fit_quietly(PoissonCountRegressor(), X * scale, y)[0]
    assert ((model.predict(X * scale) < 1e-10) == gone).all()
    assert_allclose(
        model.predict(X * scale), np.exp(model.intercept_ + (X * scale) @ model.coef_), 1e-6
    )
    rest = fit_quietly(PoissonCountRegressor(), X[~gone], y[~gone])[0]
    assert_allclose(model.predict(X * scale)[~gone], rest.predict(X[~gone]), 1e-6)
    table = model.irr_table()
    assert (table["std_err"].notna() == (limits == 1)).all()
    assert_allclose(table["irr"][limits != 1], limits[limits != 1])


@pytest.mark.parametrize("n", [400, 40_000])
@pytest.mark.parametrize("cov_type", ["model", "HC1"])
@pytest.mark.parametrize("estimator", MAIN)
def test_a_level_with_only_zeros(estimator, cov_type, n):
    X, y = make_count_data(n)
    gone = X["region"] == "south"
    y = y.where(~gone, 0)
    with pytest.warns(SeparationWarning, match=rf"{gone.sum():,} rows.*'region\[south\]'"):
        model = estimator(exposure="exposure", cov_type=cov_type).fit(X, y)
    rest = estimator(exposure="exposure", cov_type=cov_type).fit(X[~gone], y[~gone])
    table = model.irr_table()
    assert_allclose(table.drop(index="region[south]"), rest.irr_table(), 1e-6, 1e-30)
    assert table.loc["region[south]", "irr"] == 0
    assert table.loc["region[south]", ["std_err", "p_value", "ci_upper"]].isna().all()
    assert_allclose(model.predict_interval(X[~gone]), rest.predict_interval(X[~gone]), 1e-7)
    assert model.predict(X[gone]).max() < 1e-8


def test_a_reference_level_with_only_zeros(data):
    X, y = data
    gone = X["region"] == "east"
    y = y.where(~gone, 0)
    with pytest.warns(
        SeparationWarning, match="reference level 'east' of 'region' has only zeros.*reference="
    ):
        model = NegBinRegressor(exposure="exposure").fit(X, y)
    rest = NegBinRegressor(exposure="exposure").fit(X[~gone], y[~gone])
    assert list(model.irr_table()["irr"].iloc[[0, 4, 5, 6]]) == [0, np.inf, np.inf, np.inf]
    assert np.isnan(model.intercept_bse_)
    want = rest.irr_table().loc["region[west]"]
    assert_allclose(model.contrast("region[west]", "region[north]").iloc[0], want, 1e-7)
    assert_allclose(model.pairwise("region").loc["west / north"], want, 1e-7)
    assert model.pairwise("region").loc["west / east", "irr"] == np.inf
    profile = analyze(model, X, y).irr_table()
    assert_allclose(
        profile.loc["age"], analyze(rest, X[~gone], y[~gone]).irr_table().loc["age"], 1e-6
    )
    assert profile.loc["region[west]", "ci_upper"] == np.inf


@pytest.mark.parametrize("reference", ["a", "b"])
def test_one_sided_profile_limit_matches_the_closed_form(reference):
    X, y = pd.DataFrame({"g": list("aaaabbbccc")}), np.array([3, 5, 4, 8, 0, 0, 0, 1, 2, 3])
    model = fit_quietly(PoissonCountRegressor(reference={"g": reference}), X, y)[0]
    table, cutoff = analyze(model, X, y).irr_table(), stats.chi2.ppf(0.95, 1)
    # With the ratio b / a held at k, the deviance rises by 2 * 20 * log(1 + 3 k / 4).
    ratio = brentq(lambda k: 40 * np.log1p(0.75 * k) - cutoff, 0, 10)
    if reference == "a":
        assert_allclose(table.loc["g[b]", ["ci_lower", "ci_upper"]], [0, ratio], 1e-6)
    else:
        assert_allclose(table.loc["g[a]", ["ci_lower", "ci_upper"]], [1 / ratio, np.inf], 1e-6)
        assert_allclose(table.loc["Intercept", ["ci_lower", "ci_upper"]], [0, cutoff / 6], 1e-6)


def test_many_rows_and_many_empty_levels():
    rng = np.random.default_rng(0)
    codes, x = rng.integers(0, 300, 50_000), rng.normal(size=(50_000, 2))
    y = rng.poisson(1.0, 50_000) * (codes % 3 != 1)
    x[y > 0] = 0  # These two columns pull the zeros both ways, so they separate nothing.
    X = pd.DataFrame({"u": x[:, 0], "v": x[:, 1], "g": pd.Categorical(codes)})
    with pytest.warns(SeparationWarning, match=f"{(codes % 3 == 1).sum():,} rows"):
        table = QuasiPoissonRegressor().fit(X, y).irr_table()
    assert list(table.index[table["irr"] == 0]) == [f"g[{k}]" for k in range(1, 300, 3)]
    assert table["std_err"].isna().sum() == 100


def test_separation_beside_a_calendar_cubic():
    rng = np.random.default_rng(0)
    year, group = rng.integers(2005, 2025, 300).astype(float), rng.choice(list("abc"), 300)
    X = pd.DataFrame({"t": year, "t2": year**2, "g": group, "t3": year**3})
    y = rng.poisson(3, 300) * (group != "a")
    model, said = fit_quietly(PoissonCountRegressor(), X, y)
    assert list(said) == [SeparationWarning]
    assert list(np.isnan(errors(model))) == [True, False, False, True, True, False]


@pytest.mark.parametrize("n", [400, 40_000])
@pytest.mark.parametrize("estimator", MAIN)
@pytest.mark.parametrize(
    "extra",
    [
        lambda X: X["age"],
        lambda X: 0.1 + 0 * X["age"],
        lambda X: 0 * X["age"],
        lambda X: 1.7e9 + 0.3 * X["age"] - X["income"] / 7,
        lambda X: 1.0 * (X["region"] == "east"),
    ],
)
def test_a_column_that_earlier_ones_determine(estimator, extra, n):
    X, y = make_count_data(n)
    with pytest.warns(RankWarning, match="'extra' left out"):
        model = estimator(exposure="exposure").fit(X.assign(extra=extra(X)), y)
    want, table = estimator(exposure="exposure").fit(X, y), model.irr_table()
    assert model.coef_[-1] == 0
    assert np.isnan(model.bse_[-1])
    assert table.loc["extra"].isna().all()
    assert_allclose(table[:-1], want.irr_table(), 1e-6, 1e-30)
    assert_allclose([model.df_resid_, model.aic_], [want.df_resid_, want.aic_])


def test_the_later_column_goes_in_every_storage(data):
    X, y = data
    full = pd.get_dummies(X[["region"]])
    for each in (full, full.to_numpy(), sparse.csr_array(full.to_numpy(float))):
        model = fit_quietly(PoissonCountRegressor(), each, y)[0]
        assert list(np.isnan(model.bse_)) == [False, False, False, True]
    nested = X.assign(half=X["region"].isin(["north", "west"]).map({True: "nw", False: "se"}))
    for columns, gone in ((["half", "region"], "half[se]"), (["region", "half"], "half[se]")):
        assert (
            f"'{gone}' left out"
            in fit_quietly(NegBinRegressor(), nested[columns], y)[1][RankWarning]
        )
    with pytest.warns(RankWarning, match="Only one level has rows in 'one'"):
        NegBinRegressor().fit(X.assign(one="same"), y)
    means = PoissonCountRegressor(fit_intercept=False).fit(full, y).coef_
    assert_allclose(np.exp(means), y.groupby(X["region"]).mean())


def test_rank_is_judged_without_rows_of_zero_weight(data):
    X, y = data
    out = np.arange(len(y)) < 10
    with pytest.warns(RankWarning, match="'flag' left out"):
        NegBinRegressor(exposure="exposure").fit(X.assign(flag=1.0 * out), y, 1.0 * ~out)


@pytest.mark.parametrize("estimator", MAIN)
def test_no_residual_degrees_of_freedom(estimator):
    with pytest.warns(DataWarning, match="no residual degrees of freedom"):
        model = estimator().fit([[0], [1]], [2, 8])
    assert_allclose(params(model), np.log([2, 4]))
    assert np.isnan(model.dispersion_)
    assert_allclose(model.bse_, np.nan if estimator is QuasiPoissonRegressor else np.sqrt(5 / 8))
    assert "degrees of freedom" in model.summary()


def test_a_penalised_fit_keeps_every_column_and_row(data):
    X, y = data
    y = y.where(X["region"] != "south", 0)
    model = NegBinRegressor(exposure="exposure", alpha=0.1).fit(X.assign(copy=X["age"]), y)
    assert model.coef_[0] == pytest.approx(model.coef_[-1])
    assert np.isfinite(model.bse_).all()


@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame, sparse.csr_array])
def test_shares_in_single_precision_are_dependent(data, convert):
    shares, y = np.random.default_rng(1).dirichlet([2, 2, 2], 400), data[1]
    with pytest.warns(RankWarning, match="'x2' left out"):
        model = PoissonCountRegressor().fit(convert(shares.astype("float32")), y)
    assert_allclose(model.coef_[:2], PoissonCountRegressor().fit(shares[:, :2], y).coef_, 1e-5)


@pytest.mark.parametrize("seed", [5, 19, 21])
def test_separation_in_a_raw_cubic_is_right_or_refused(seed):
    rng = np.random.default_rng(seed)
    n = int(rng.choice([25, 40, 100]))
    group, year = rng.choice(list("abcde"), n), rng.integers(2000, 2021, n) * 1.0
    y = rng.poisson(4 / n, n)
    raw, centred = (
        pd.DataFrame({"g": group, "t": t, "t2": t**2, "t3": t**3}) for t in (year, year - 2010)
    )
    want = fit_quietly(PoissonCountRegressor(), centred, y)[0].predict(centred)
    try:
        got = fit_quietly(PoissonCountRegressor(), raw, y)[0].predict(raw)
    except ValueError as error:
        got = want if "Centre columns" in str(error) else np.nan
    assert_allclose(got, want, 1e-3, 1e-8)


def test_effects_of_terms_that_were_left_out(data):
    X, y = data
    X = X.assign(double=2 * X["age"], west=X["region"] == "west")[["west", *X, "double"]]
    analysis = analyze(fit_quietly(PoissonCountRegressor(exposure="exposure"), X, y)[0], X, y)
    effects = analysis.marginal_effects()["effect"]
    assert list(effects.index[effects.notna()]) == ["income", "smoker[True]"]
    assert analysis.adjusted_predictions("double", [0, 1]).isna().all(axis=None)


@pytest.mark.parametrize(("origin", "unit"), [(1.7e9, 3600), (2_460_000, 30)])
def test_a_column_is_dropped_after_itself_as_a_timestamp(origin, unit):
    rng = np.random.default_rng(0)
    x = rng.uniform(size=300)
    X, y = np.column_stack([origin + unit * x, x]), rng.poisson(np.exp(1 + x))
    with pytest.warns(RankWarning):
        model = PoissonCountRegressor().fit(X, y)
    alone = PoissonCountRegressor().fit(X[:, 1:], y)
    assert_allclose(model.predict(X), alone.predict(X[:, 1:]), rtol=1e-8)
