"""Random effects and smooths in a zero part: against R, and against sums over a grid."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit

from sklearn_overdisp import (
    HurdleRegressor,
    NegBinRegressor,
    ZeroInflatedRegressor,
    analyze,
    lr_test,
)

from ..support import ROOT, errors, params

R = json.loads((ROOT / "tests" / "r" / "zero_parts.json").read_text())
DATA = pd.DataFrame(R["data"])
KINDS = {"inflated": ZeroInflatedRegressor, "hurdle": HurdleRegressor}
BOTH = "y ~ x + (1 | g) | x + (1 | g)"
pytestmark = pytest.mark.filterwarnings("ignore:The Pearson dispersion is")


def zero_params(model):
    return np.append(model.zero_intercept_, model.zero_coef_)


def zero_errors(model):
    return np.append(model.zero_intercept_bse_, model.zero_bse_)


@pytest.mark.parametrize(
    "want", R["cases"], ids=lambda c: f"{c['kind']} {c['family']} {c['formula']}"
)
def test_it_is_glmmtmbs(want):
    settings = {
        "family": want["family"],
        "exposure": "e",
        "quadrature": 1,
        "cov_type": "asymptotic",
    }
    model = KINDS[want["kind"]](formula=f"y ~ {want['formula']}", **settings).fit(DATA)
    sign = -1 if want["kind"] == "hurdle" else 1
    assert model.loglike_ == pytest.approx(want["loglike"], abs=1e-3)
    assert model.aic_ / 2 + model.loglike_ == pytest.approx(want["df"])
    assert_allclose(
        [params(model), sign * zero_params(model)], [want["coef"], want["zero_coef"]], 0, 1e-3
    )
    assert_allclose([errors(model), zero_errors(model)], [want["bse"], want["zero_bse"]], 5e-3)
    assert_allclose(model.variance_components()["std_dev"], want["std_dev"], 2e-3)
    assert_allclose(
        sign * model.random_effects("zero: g")["Intercept"], want["zero_effects"], 0, 2e-3
    )
    assert_allclose(model.predict(DATA[:8]), want["fitted"], 1e-3)
    low, high = np.log(model.predict_interval(DATA[:8])).T
    assert_allclose((high - low) / 2 / 1.96, want["log_errors"], 0.03)


def test_a_hurdles_rare_events_get_quadrature():
    model, want = HurdleRegressor(formula="rare ~ 1 | x + (1 | pair)", family="poisson"), R["rare"]
    model.fit(DATA)
    assert_allclose([zero_params(model), zero_errors(model)], [want["coef"], want["bse"]], 5e-3)
    assert model.variance_components()["std_dev"].iloc[0] == pytest.approx(want["std_dev"], 2e-3)
    y, mean = DATA["rare"][DATA["rare"] > 0], np.exp(model.intercept_)
    counts = (stats.poisson.logpmf(y, mean) - np.log(-np.expm1(-mean))).sum()
    assert model.loglike_ == pytest.approx(want["loglike"] + counts, abs=1e-3)
    assert "quadrature" in model.summary()


def test_a_hurdles_curve_is_near_mgcvs():
    model = HurdleRegressor(formula="y ~ x + s(z)").fit(DATA)
    table = model.smooth_table()
    assert list(table.index) == ["s(z)", "zero: s(z)"]
    assert table["edf"].iloc[1] == pytest.approx(R["curve"]["edf"], abs=0.1)
    assert_allclose(1 - model.predict_zero_probability(DATA[:40]), R["curve"]["fitted"], 0, 2e-3)
    assert table["p_value"].iloc[0] > 0.01
    assert table["p_value"].iloc[1] < 1e-6
    assert list(model.zero_coef_names_) == ["x"]


def test_an_inflated_curve_is_near_glmmtmbs():
    model = ZeroInflatedRegressor(formula="y ~ x + (1 | g) | x + s(z)").fit(DATA)
    assert_allclose(model.predict(DATA[:40]), R["joint"]["fitted"], 0.02)


def test_without_a_bar_only_a_hurdle_has_them_in_both_parts():
    groups = {
        name: list(kind(formula="y ~ x + (1 | g)").fit(DATA).variance_components().index.levels[0])
        for name, kind in KINDS.items()
    }
    assert groups == {"inflated": ["g"], "hurdle": ["g", "zero: g"]}


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_group_is_the_average_over_both_effects(kind):
    model = pickle.loads(pickle.dumps(KINDS[kind](formula=BOTH).fit(DATA)))
    new, k, nodes = DATA[:1].assign(g=-1), np.arange(400), np.linspace(-7, 7, 141)
    of_counts, of_zeros = model.variance_components()["std_dev"]
    x, weights = [1, new["x"].iloc[0]], stats.norm.pdf(nodes) / stats.norm.pdf(nodes).sum()
    means = np.exp(params(model) @ x + of_counts * nodes)[:, None]
    counts = stats.nbinom.pmf(k, model.theta_, model.theta_ / (model.theta_ + means))
    chances = expit(zero_params(model) @ x + of_zeros * nodes)
    if kind == "hurdle":
        counts, chances = (k > 0) * counts / (1 - counts[:, :1]), 1 - chances
    chance = weights @ chances
    mass = chance * (k == 0) + (1 - chance) * weights @ counts
    assert_allclose(model.predict_distribution(new).pmf(k[:30]), mass[:30], 1e-5)
    assert_allclose(
        [model.predict(new), model.predict_zero_probability(new)], [[mass @ k], mass[:1]], 1e-5
    )
    # Two rows of one new group share its chance of a zero.
    first, second = model.sample(pd.concat([new, new]), 40_000, 0) == 0
    assert first.mean() == pytest.approx(mass[0], abs=0.01)
    zeros = chances[:, None] + np.outer(1 - chances, counts[:, 0])
    assert (first & second).mean() == pytest.approx(weights @ zeros**2 @ weights, abs=0.006)


@pytest.mark.parametrize("kind", KINDS)
def test_a_zero_parts_variance_has_a_test(kind):
    small, large = (
        KINDS[kind](formula=f, quadrature=1).fit(DATA) for f in ("y ~ x + (1 | g) | x", BOTH)
    )
    test = lr_test(small, large)
    assert test.df == 1
    assert test.p_value == pytest.approx(
        stats.chi2.sf(2 * (large.loglike_ - small.loglike_), 1) / 2
    )


@pytest.mark.parametrize("formula", ["s(z) + (1 | g) | s(z) + (1 | g)", "x + (1 | g) | (1 | g)"])
@pytest.mark.parametrize("kind", KINDS)
def test_with_no_zeros_the_zero_part_has_no_effects(kind, formula):
    rows = DATA[DATA["y"] > 0]
    both, one = (
        KINDS[kind](formula=f"y ~ {each}", quadrature=1).fit(rows)
        for each in (formula, formula.rsplit(") |", 1)[0] + ") | 1")
    )
    assert both.variance_components()["std_dev"].iloc[1] == 0
    assert_allclose(both.predict(rows), one.predict(rows), 1e-3)
    assert_allclose(both.predict_interval(rows), one.predict_interval(rows), 1e-3)
    assert both.df_resid_ == pytest.approx(one.df_resid_, abs=1e-2) or kind == "inflated"


@pytest.mark.parametrize("kind", KINDS)
def test_the_error_of_an_average_over_new_groups_follows_its_gradient(kind):
    """The jackknife over the groups estimates the same error by other means."""
    model = KINDS[kind](formula=BOTH, quadrature=1, cov_type="asymptotic")
    new = DATA.assign(g=-1)
    left_out = [model.fit(DATA[DATA["g"] != g]).predict(new).mean() for g in range(1, 41)]
    found = analyze(model.fit(DATA), DATA).adjusted_predictions()
    assert found["std_err"].iloc[0] == pytest.approx(np.std(left_out) * np.sqrt(39), rel=0.15)


def in_groups(seed, n_groups=12):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"x": rng.uniform(size=240), "g": np.arange(240) % n_groups})
    effects = rng.normal(0, 0.6, (2, n_groups))[:, X["g"]]
    counts = 1 + rng.poisson(np.exp(1 + effects[0]))
    return X, counts, rng.random(240) < 1 / (1 + np.exp(-2 * effects[1]))


@pytest.mark.filterwarnings("ignore::sklearn_overdisp.SeparationWarning")
def test_with_no_zeros_the_zero_parts_variance_is_no_parameter():
    X, y, _ = in_groups(0)
    both, one = (HurdleRegressor(formula="x + (1 | g)" + bar).fit(X, y) for bar in ("", " | x"))
    assert both.aic_ == pytest.approx(one.aic_)


@pytest.mark.parametrize("seed", range(3))
def test_counts_of_only_1_leave_the_count_part_no_variance(seed):
    X, _, is_positive = in_groups(seed)
    with pytest.warns(UserWarning, match="Separation"):
        model = HurdleRegressor(formula="s(x) + (1 | g)").fit(X, 1 * is_positive)
    assert model.variance_components()["std_dev"]["g"].item() == 0
    assert np.isinf(model.theta_)


def test_a_hurdles_parts_do_not_change_each_others_intervals():
    X, y, is_positive = in_groups(1, n_groups=6)
    tables = [
        HurdleRegressor(formula=f"{counts} | x + (1 | g)").fit(X, y * is_positive)
        for counts in ("x", "s(x)", "(1 | g)")
    ]
    first, *others = (each.variance_components().loc["zero: g"] for each in tables)
    for other in others:
        assert_allclose(other, first, 1e-3)
    assert "REML" not in HurdleRegressor(formula="(1 | g) | s(x)").fit(X, y * is_positive).summary()


def test_groups_that_separate_the_zeros():
    X, y, _ = in_groups(2)
    model = HurdleRegressor(formula="(1 | g)").fit(X, y * (X["g"] % 2))
    assert "all but separate the zeros" in model.summary()
    # Half of the groups have only zeros, so a new one has half of the others' mean.
    new = model.predict(pd.DataFrame({"x": [0.5], "g": [99]}))
    assert new.item() == pytest.approx(y[X["g"] % 2 == 1].mean() / 2, 0.15)


@pytest.mark.parametrize("seed", range(8))
def test_groups_in_a_zero_part_converge_where_there_are_no_excess_zeros(seed):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.normal(size=500), "g": np.arange(500) % 12})
    mean = np.exp(1 + 0.3 * data["x"] + rng.normal(0, 0.3, 12)[data["g"]])
    data["y"] = rng.negative_binomial(3, 3 / (3 + mean))
    model = ZeroInflatedRegressor(formula="y ~ x | (1 | g)").fit(data)
    plain = NegBinRegressor(formula="y ~ x").fit(data)
    assert model.converged_
    assert model.loglike_ > plain.loglike_ - 1e-6
    assert_allclose(model.coef_, plain.coef_, atol=plain.bse_[0])
