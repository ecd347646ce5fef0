import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from sklearn.base import clone
from sklearn.isotonic import isotonic_regression

from sklearn_overdisp import (
    HurdleRegressor,
    NegBinRegressor,
    PenaltySearchCV,
    PoissonCountRegressor,
    QuasiPoissonRegressor,
    analyze,
    lr_test,
)

from ..support import params

FAMILIES = {
    "poisson": PoissonCountRegressor,
    "quasi": QuasiPoissonRegressor,
    "negbin": NegBinRegressor,
    "negbin1": lambda **settings: NegBinRegressor(variance="linear", **settings),
}


def simulate(seed=0, n=600):
    """The rate rises with x but for a dip, and with the class but for its third level."""
    rng = np.random.default_rng(seed)
    d = pd.DataFrame({"x": rng.uniform(0, 10, n), "z": rng.normal(size=n), "k": np.arange(n) % 5})
    d = d.assign(g=rng.integers(0, 20, n), e=rng.uniform(0.5, 2, n))
    eta = (
        0.1 * d["x"]
        + 0.5 * np.sin(d["x"])
        + 0.3 * d["z"]
        + np.array([0, 0.6, 0.1, 0.8, 1.2])[d["k"]]
    )
    eta += rng.normal(0, 0.3, 20)[d["g"]]
    return d.assign(y=rng.poisson(d["e"] * np.exp(eta) * rng.gamma(5, 0.2, n)))


@pytest.fixture(scope="module")
def d():
    return simulate()


def log_rates(model, d, x):
    return np.log(model.predict_rate(d.iloc[[0] * len(x)].assign(x=x)))


@pytest.mark.filterwarnings("ignore::sklearn_overdisp.SeparationWarning")
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("seed", range(25))
def test_one_factor_is_the_isotonic_regression(seed, sign):
    rng = np.random.default_rng(seed)
    d = pd.DataFrame({"k": np.arange(40) % 8, "e": rng.uniform(0.5, 2, 40)})
    d["y"] = rng.poisson(d["e"] * rng.choice([0, 0.3, 1, 3], 8)[d["k"]])
    labels = list("hgfedcba")
    d["k"] = pd.Categorical.from_codes(d["k"], labels, ordered=True)
    model = PoissonCountRegressor(exposure="e", monotonic_cst=[sign, 0], reference={"k": "e"})
    model.fit(d[["k", "e"]], d["y"])
    sums = d.groupby("k", observed=True).sum()
    want = isotonic_regression(sums["y"] / sums["e"], sample_weight=sums["e"], increasing=sign > 0)
    assert_allclose(model.predict_rate(d[["k"]][:8]), want, 1e-7, 1e-9)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("others", ["z", "z + (1 | g)", "s(z)", "s(z) + (1 | g)"])
@pytest.mark.parametrize(
    "term",
    [
        "poly(x, 6)",
        "bs(x, 9)",
        "ns(log1p(x), 7)",
        "s(x)",
        "cut(x, 12)",
        "x + I(x > 4) + pmax(x - 7, 0)",
    ],
)
def test_it_holds_everywhere(d, family, others, term):
    model = FAMILIES[family](formula=f"y ~ {term} + C(k) + {others}", exposure="e")
    model.set_params(monotonic_cst={"x": 1, "k": 1}).fit(d)
    assert model.converged_
    curve = log_rates(model, d, np.linspace(d["x"].min(), d["x"].max(), 20_011))
    assert (np.maximum.accumulate(curve) - curve).max() < 1e-8
    assert curve[-1] - curve[0] > 0.5
    assert "pools these levels: 1, 2" in " ".join(model.summary().split())


@pytest.mark.parametrize("term", ["poly(x, 3)", "bs(x, 5)", "x + I(x^2)"])
def test_a_polynomial_stays_level_beyond_its_range(d, term):
    model = PoissonCountRegressor(formula=f"y ~ {term}", monotonic_cst={"x": 1}).fit(d)
    model = pickle.loads(pickle.dumps(model))
    ends = log_rates(model, d, d["x"].agg(["min", "max"]).to_numpy())
    assert_allclose(log_rates(model, d, [-50, 50]), ends)


@pytest.mark.parametrize(
    ("family", "alpha"), [("poisson", 0), ("poisson", 0.05), ("negbin", 0), ("negbin1", 0)]
)
def test_it_is_a_general_solvers(d, family, alpha):
    def powers(x):
        return np.vander(x / 5 - 1, 7, increasing=True)

    def loss(p):
        mu = d["e"] * np.exp(powers(d["x"]) @ p[:7])
        size = np.exp(p[7]) * (mu if family == "negbin1" else 1)
        counts = (
            stats.poisson(mu) if family == "poisson" else stats.nbinom(size, size / (size + mu))
        )
        return alpha * p[1:7] @ p[1:7] / 2 - counts.logpmf(d["y"]).mean()

    formula = "y ~ poly(x / 5 - 1, 6, raw=TRUE)"
    model = FAMILIES[family](formula=formula, exposure="e", alpha=alpha, monotonic_cst={"x": 1})
    model.fit(d)
    slopes = powers(np.linspace(d["x"].min(), d["x"].max(), 1_500))[:, :-1] * np.arange(1, 7)
    constraint = optimize.LinearConstraint(np.pad(slopes, ((0, 0), (1, 1))), 0)
    best = optimize.minimize(
        loss,
        np.zeros(8),
        method="SLSQP",
        constraints=constraint,
        tol=1e-13,
        options={"maxiter": 500},
    )
    ours = loss(np.append(params(model), np.log(min(model.theta_, 1e9))))
    assert ours == pytest.approx(best.fun, abs=1e-6)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("terms", ["x + z", "x + z + (1 | g)", "s(z, k=4) + x", "ns(x, 2) + z"])
def test_one_that_does_not_bind_changes_nothing(d, family, terms):
    d = d.assign(y=d["y"] + (2 * d["x"]).round())
    free, bound = (
        FAMILIES[family](formula=f"y ~ {terms}", monotonic_cst=each).fit(d)
        for each in (None, {"x": 1, "z": 1})
    )
    assert_allclose(bound.irr_table(), free.irr_table(), 1e-4, 1e-9)
    assert_allclose([bound.aic_, bound.df_resid_], [free.aic_, free.df_resid_], 1e-7)


CASES = [("z", each) for each in ("model", "HC1", "HC3", "cluster", "CR1")]
CASES += [("z + (1 | g)", "model"), ("z + (1 | g)", "CR1")]
# Quasi-Poisson's REML adjusts for every level, pooled or not, so it has no merged twin.
CASES = [(f, *each) for f in FAMILIES for each in CASES if f != "quasi" or "|" not in each[0]]


@pytest.mark.parametrize(("family", "others", "cov_type"), CASES)
@pytest.mark.parametrize("n", [45, 600])
def test_pooled_levels_are_merged_levels(family, others, cov_type, n):
    d = simulate(n=n)
    d = d.assign(g=d["g"] % 6 if n < 100 else d["g"], y=d["y"] * np.where(d["k"] == 1, 2, 1))
    settings = {"cov_type": cov_type, "cluster": "g" if cov_type in ("cluster", "CR1") else None}
    bound = FAMILIES[family](
        formula=f"y ~ C(k) + {others}", monotonic_cst={"k": 1}, **settings
    ).fit(d)
    rates = bound.predict_rate(d[:5].assign(z=0, g=0))
    merged_data = d.assign(k=pd.factorize(np.log(rates).round(7))[0][d["k"]])
    assert merged_data["k"].nunique() < 5
    merged = FAMILIES[family](formula=f"y ~ C(k) + {others}", **settings).fit(merged_data)
    rtol = 2e-3
    assert_allclose(bound.irr_table().loc["z"][:3], merged.irr_table().loc["z"][:3], rtol)
    assert_allclose(bound.predict_interval(d), merged.predict_interval(merged_data), rtol)
    assert_allclose(bound.predict_total(d), merged.predict_total(merged_data), rtol)
    assert_allclose([bound.aic_, bound.df_resid_], [merged.aic_, merged.df_resid_], rtol / 10)
    hats = (analyze(m, e).influence()["leverage"] for m, e in ((bound, d), (merged, merged_data)))
    assert_allclose(*hats, 2 * rtol)


def test_a_bound_term_has_no_intervals_or_tests(d):
    model = NegBinRegressor(formula="y ~ C(k) + s(x) + z", monotonic_cst={"k": 1, "x": 1}).fit(d)
    analysis = analyze(model, d)
    for table in (
        model.irr_table(),
        analysis.irr_table(),
        analysis.marginal_effects(),
        analysis.drop1(),
    ):
        assert table.index[table["p_value"].notna()].drop(
            "Intercept", errors="ignore"
        ).tolist() == ["z"]
        assert "constraint binds" in table.attrs["note"]
    assert np.isnan(model.bse_[:4]).all()
    assert model.pairwise("k")[["ci_lower", "std_err"]].isna().all(axis=None)
    assert analysis.marginal_effects("x")["std_err"].isna().all()
    assert model.smooth_table()["p_value"].isna().all()
    assert "constraint binds" in model.wald_test("k").note
    assert model.predict_total(d, versus=d.assign(k=0))["ci_lower"].isna().all()
    assert model.predict_total(d, versus=d.assign(z=0)).notna().all(axis=None)
    assert analysis.adjusted_predictions("k").notna().all(axis=None)
    small, large = (
        NegBinRegressor(formula=f, monotonic_cst={"k": 1}).fit(d)
        for f in ("y ~ C(k)", "y ~ C(k) + z")
    )
    with pytest.raises(ValueError, match="constraint binds"):
        lr_test(small, large)


def test_auto_and_searches_obey_it(d):
    d = d.assign(y=d["y"] * np.where((d["x"] > 5) & (d["z"] > 0), 3, 1))
    auto = QuasiPoissonRegressor(formula="y ~ auto(.)", exposure="e", monotonic_cst={"x": 1})
    ridge = QuasiPoissonRegressor(formula="y ~ ns(x, 8)", monotonic_cst={"x": 1})
    for model in (auto, PenaltySearchCV(ridge, alphas=4, cv=2)):
        assert np.diff(log_rates(model.fit(d), d, np.linspace(-1, 11, 999))).min() > -1e-9


def test_dates_gaps_and_stated_orders(d):
    day = pd.Timestamp("2020-01-01") + pd.to_timedelta((d["x"] * 30).round(), "D")
    d = d.assign(day=day.mask(d.index % 9 == 0), f=d["k"].map(dict(enumerate("edcba"))))
    formula = 'y ~ poly(day, 5) + factor(f, levels=c("e", "d", "c", "b", "a"))'
    model = NegBinRegressor(
        formula=formula, handle_missing="indicate", monotonic_cst={"day": 1, "f": 1}
    ).fit(d)
    days = pd.DataFrame({"day": pd.date_range("2019-06-01", "2021-06-01"), "f": "a"})
    for new in (days, pd.DataFrame({"day": day[0], "f": list("edcba")})):
        assert np.diff(np.log(model.predict(new))).min() > -1e-9


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"formula": "y ~ x * z"}, "in an interaction: x:z"),
        ({"formula": "y ~ s(z, by=x)"}, "in an interaction"),
        ({"formula": "y ~ x + (x | g)"}, "random effects of g"),
        ({"formula": "y ~ f", "monotonic_cst": {"f": 1}}, "have none"),
        ({"formula": "y ~ x + absorb(g)"}, "absorb"),
        ({"alpha": 0.1, "l1_ratio": 0.5}, "the lasso"),
        ({"monotonic_cst": {"x": 2}}, "must be 1, -1 or 0"),
        ({"monotonic_cst": {"age": 1}}, "not a column"),
        ({"monotonic_cst": {"e": 1}, "exposure": "e"}, "not a predictor"),
        ({"monotonic_cst": [1]}, "an entry for each"),
    ],
)
def test_refusals(d, settings, words):
    model = NegBinRegressor(**{"formula": "y ~ x", "monotonic_cst": {"x": 1}} | settings)
    with pytest.raises(ValueError, match=words):
        model.fit(d.assign(f=d["k"].map(dict(enumerate("abcde")))))


def test_two_parts_and_dask_refuse(d):
    settings = {"formula": "y ~ x", "monotonic_cst": {"x": 1}}
    with pytest.raises(ValueError, match="a zero part"):
        HurdleRegressor(**settings).fit(d)
    with pytest.raises(ValueError, match="compute"):
        NegBinRegressor(**settings).fit(dd.from_pandas(d, 2))


@pytest.mark.slow
@pytest.mark.parametrize("term", ["C(k)", "s(x)"])
def test_other_terms_and_totals_cover(term):
    rng, covered = np.random.default_rng(0), []
    for _ in range(300):
        d = pd.DataFrame({"x": rng.uniform(0, 10, 300)})
        d = d.assign(k=d["x"] // 2, z=0.1 * d["x"] + rng.normal(size=300))
        level = d["k"] if term == "C(k)" else d["x"] / 2
        mean = np.exp(0.3 * d["z"] + 0.3 * np.maximum(level - 2, 0))
        d["y"] = rng.poisson(mean * rng.gamma(3, 1 / 3, 300))
        model = NegBinRegressor(formula=f"y ~ {term} + z", monotonic_cst={"x": 1, "k": 1}).fit(d)
        ends = [
            model.irr_table().loc["z"][1:3],
            model.predict_total(d).iloc[0, 1:3],
            *model.predict_interval(d),
        ]
        truths = [np.exp(0.3), mean.sum(), *mean]
        hits = [low <= truth <= high for (low, high), truth in zip(ends, truths, strict=True)]
        covered.append([*hits[:2], np.mean(hits[2:])])
    assert (np.mean(covered, axis=0) > 0.9).all()


@pytest.fixture(scope="module")
def zigzag():
    """Pooling these levels leaves overdispersion, which the free model does not have."""
    d = simulate(n=1_500)
    eta = np.array([0, 1.5, 0, 1.5, 0])[d["k"]] + 0.4 * np.sin(2 * d["z"])
    return d.assign(y=np.random.default_rng(1).poisson(d["e"] * np.exp(eta)))


def with_merged_twin(d, others):
    model = NegBinRegressor(formula=f"y ~ C(k) + {others}", exposure="e")
    merged = d.assign(k=d["k"] > 0)
    return clone(model).set_params(monotonic_cst={"k": 1}).fit(d), model.fit(merged), merged


def test_theta_beside_a_smooth_is_the_constrained_models(zigzag):
    bound, twin, merged = with_merged_twin(zigzag, "s(z)")
    assert bound.theta_ == pytest.approx(twin.theta_, 0.02)
    assert_allclose(bound.predict_total(zigzag), twin.predict_total(merged), 0.01)


@pytest.mark.parametrize(
    "test", ["dispersion_test", "goodness_of_fit", "exposure_test", "zero_test"]
)
def test_diagnostics_hold_the_constraint(zigzag, test):
    bound, twin, merged = with_merged_twin(zigzag, "ns(z, 5)")
    ours, theirs = (getattr(analyze(*each), test)() for each in ((bound, zigzag), (twin, merged)))
    assert_allclose([ours.statistic, ours.p_value], [theirs.statistic, theirs.p_value], 0.02, 1e-12)


@pytest.mark.parametrize("family", ["poisson", "quasi", "negbin"])
@pytest.mark.parametrize(("seed", "n"), [(31, 100), (35, 100), (280, 30), (2, 1_000)])
def test_a_curve_obeys_where_the_free_one_is_wild(family, seed, n):
    family = "poisson" if (family, n) == ("negbin", 30) else family  # Two events give no theta.
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"x": np.sort(rng.uniform(0, 10, n))})
    y = rng.poisson(np.where(abs(X["x"] - rng.uniform(0, 10)) < 1, 1.5, 0))
    means = FAMILIES[family](formula="s(x)", monotonic_cst={"x": -1}).fit(X, y).predict(X)
    assert np.diff(means).max() < 1e-7
    assert means.sum() == pytest.approx(y.sum(), 0.1)


def test_a_series_is_read_by_label_and_numbers_keep_their_order(d):
    signs = pd.Series({"z": -1, "x": 0})
    coef = PoissonCountRegressor(monotonic_cst=signs).fit(d[["x", "z"]], d["y"]).coef_
    assert coef[0] > 0.05
    assert coef[1] == pytest.approx(0, abs=1e-9)
    model = PoissonCountRegressor(
        formula="y ~ C(k, levels=c(4, 3, 2, 1, 0))", monotonic_cst={"k": 1}
    )
    rates = [model.fit(each).predict(each[:5]) for each in (d, d.astype({"k": "category"}))]
    assert_allclose(*rates)
    assert rates[0][4] > 2 * rates[0][0]


@pytest.mark.parametrize("terms", ["x + I(x * x)", "log(x) + x", "x + sin(x)"])
def test_no_spelling_turns_beyond_the_range(d, terms):
    model = PoissonCountRegressor(formula=f"y ~ {terms}", monotonic_cst={"x": 1})
    model.fit(d.assign(y=(5 * np.sqrt(d["x"].clip(upper=5))).round()))
    assert np.diff(log_rates(model, d, np.linspace(1, 90, 99))).min() > -1e-9


def test_an_offset_of_the_same_column_is_refused(d):
    with pytest.raises(ValueError, match="offset would move the price"):
        PoissonCountRegressor(formula="y ~ C(k) + offset(-k)", monotonic_cst={"k": 1}).fit(d)
