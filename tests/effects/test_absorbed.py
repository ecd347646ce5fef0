"""Absorbed effects, against the same model with a dummy for each level."""

import json
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog
from sklearn.model_selection import cross_val_score

from sklearn_overdisp import (
    DataWarning,
    NegBinRegressor,
    PoissonCountRegressor,
    QuasiPoissonRegressor,
    RankWarning,
    SeparationWarning,
    analyze,
    lr_test,
)

from ..support import ROOT


def panel(n_units=30, n_times=6, seed=0, rate=1.5):
    rng, n = np.random.default_rng(seed), n_units * n_times
    d = pd.DataFrame({"g": np.arange(n) // n_times, "h": np.arange(n) % n_times})
    unit = rng.normal(0, 0.5, n_units)[d["g"]]
    d = d.assign(x=rng.normal(size=n) + unit, f=rng.choice(list("abc"), n), e=rng.uniform(1, 2, n))
    mean = d["e"] * np.exp(rate + unit + 0.3 * d["x"] + 0.02 * d["h"])
    return d.assign(y=rng.poisson(mean * rng.gamma(2, 0.5, n)), w=rng.integers(1, 3, n))


def both(model, d, effects=("g", "h"), terms="x + f", **given):
    """Fit with the effects absorbed, and then as dummies."""
    formulas = (
        "y ~ " + " + ".join([terms, *(f"{kind}({e})" for e in effects)]) for kind in ("absorb", "C")
    )
    first = model.set_params(formula=next(formulas), exposure="e").fit(d, **given)
    theta = {"theta": first.theta_} if isinstance(model, NegBinRegressor) else {}
    settings = model.get_params() | theta | {"formula": next(formulas)}
    return first, type(model)(**settings).fit(d, **given)


def assert_same_slopes(absorbed, dummies):
    table = absorbed.irr_table()
    assert_allclose(table, dummies.irr_table().loc[table.index], 1e-5, 1e-8)
    assert absorbed.df_resid_ == dummies.df_resid_


@pytest.mark.parametrize("kind", [PoissonCountRegressor, QuasiPoissonRegressor, NegBinRegressor])
@pytest.mark.parametrize("cov_type", ["model", "HC0", "HC1", "HC2", "HC3", "CR1", "cluster"])
@pytest.mark.parametrize("weight_kind", ["prior", "frequency"])
def test_equals_dummies(kind, cov_type, weight_kind):
    d, cluster = panel(), "g" if cov_type in ("CR1", "cluster") else None
    model = kind(cov_type=cov_type, cluster=cluster, weight_kind=weight_kind)
    absorbed, dummies = both(model, d, sample_weight="w")
    assert_same_slopes(absorbed, dummies)
    assert_allclose(pickle.loads(pickle.dumps(absorbed)).predict(d), dummies.predict(d), 1e-6)
    for name in ("dispersion_", "deviance_", "null_deviance_", "loglike_"):
        assert_allclose(getattr(absorbed, name), getattr(dummies, name), 1e-6)


def test_a_gravity_model_equals_fepois():
    r = json.loads((ROOT / "tests" / "r" / "absorbed.json").read_text())
    formula = "y ~ x + z + absorb(origin:year) + absorb(to:year) + absorb(pair)"
    model = PoissonCountRegressor(formula=formula, cov_type="CR1", cluster="pair")
    model.fit(pd.DataFrame(r["data"]))
    assert_allclose(
        [*model.coef_, *model.bse_, model.deviance_], [*r["coef"], *r["error"], r["deviance"]], 1e-6
    )


def test_large_crossed_factors_equal_dummies():
    d = panel(450, 8)
    d["h"] = np.random.default_rng(1).permutation(len(d)) % 420
    assert_same_slopes(*both(QuasiPoissonRegressor(), d))


def test_redundant_effects_are_counted_and_unconnected_levels_warn():
    d = panel().assign(h=lambda d: d["h"] + 10 * (d["g"] % 2))
    with pytest.warns(RankWarning):
        absorbed, dummies = both(QuasiPoissonRegressor(), d)
    assert_same_slopes(absorbed, dummies)
    with pytest.warns(DataWarning, match="no rows connect"):
        absorbed.predict(d[:1].assign(h=10))


def test_effects_add_up_and_units_of_zeros_are_left_out_quietly():
    d = panel().assign(y=lambda d: d["y"] * (d["g"] > 1))
    model = QuasiPoissonRegressor(formula="y ~ x + absorb(g) + absorb(h)").fit(d)
    rest = QuasiPoissonRegressor(formula="y ~ x + C(g) + C(h)").fit(d[d["g"] > 1])
    assert_same_slopes(model, rest)
    assert "2 left out" in model.summary()
    log_rate = (
        sum(model.fixed_effects(k)[d[k]].to_numpy() for k in "gh") + model.coef_ * d["x"].to_numpy()
    )
    assert_allclose(model.predict(d), np.exp(log_rate), 1e-8, 1e-11)
    assert model.fixed_effects("h").iloc[0] == 0


def test_a_determined_term_is_named_and_has_no_effect():
    d = panel().assign(z=lambda d: np.sin(d["g"]) + d["h"])
    with pytest.warns(RankWarning, match="'z' left out"):
        model = QuasiPoissonRegressor(formula="y ~ z + x + absorb(g) + absorb(h)").fit(d)
    assert model.coef_[0] == 0
    assert np.isnan(analyze(model, d).marginal_effects("z", ratio=True).iloc[0, 0])
    assert np.isfinite(model.predict(d)).all()
    with pytest.warns(DataWarning, match="do not determine"):
        model.predict(d.assign(z=0.5))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(25))
def test_separation_agrees_with_a_linear_programme(seed):
    rng, n = np.random.default_rng(seed), 24
    d = pd.DataFrame(rng.integers([5, 5, 3, 3, 2], size=(n, 5)), columns=[*"ghkxz"])
    d["y"] = rng.poisson(2, n) * (rng.random(n) < 0.5)
    X = pd.get_dummies(d.drop(columns="y"), columns=[*"ghk"]).to_numpy(float)
    zeros, width = (d["y"] == 0).to_numpy(), X.shape[1]
    falls = np.eye(n)[:, zeros]
    found = linprog(
        -1.0 * (np.arange(width + zeros.sum()) >= width),
        np.hstack([X, falls])[zeros],
        np.zeros(zeros.sum()),
        np.hstack([X, falls])[~zeros],
        np.zeros(n - zeros.sum()),
        [(None, None)] * width + [(0, 1)] * zeros.sum(),
    )
    model = PoissonCountRegressor(formula="y ~ x + z + absorb(g) + absorb(h) + absorb(k)").fit(d)
    assert model.converged_
    assert_allclose(model.predict(d) < 1e-10, falls @ found.x[width:] > 0.5)


def test_a_separated_slope_is_infinite():
    d = panel().assign(z=lambda d: 1.0 * (d.index % 7 == 0), y=lambda d: d["y"] * (1 - d["z"]))
    with pytest.warns(SeparationWarning, match="'z'"):
        absorbed, dummies = both(QuasiPoissonRegressor(), d, terms="x + z")
    assert_same_slopes(absorbed, dummies)


def test_questions_agree_with_dummies():
    d = panel()
    fits = both(NegBinRegressor(), d)
    ours, theirs = (analyze(model, d) for model in fits)
    assert_allclose(*(a.marginal_effects("f", ratio=True) for a in (ours, theirs)), 1e-5)
    assert_allclose(ours.influence(), theirs.influence(), 1e-5)
    assert_allclose(ours.drop1()["statistic"], theirs.drop1()["statistic"][["x", "f"]], 1e-5)
    assert_allclose(ours.dispersion_test().statistic, theirs.dispersion_test().statistic, 1e-5)
    means = ours.adjusted_predictions("f")
    assert_allclose(means.iloc[:, 0], theirs.adjusted_predictions("f").iloc[:, 0], 1e-6)
    assert means["ci_lower"].isna().all()
    assert "no covariance" in means.attrs["note"]
    small = NegBinRegressor(formula="y ~ x + absorb(g) + absorb(h)", exposure="e")
    assert lr_test(small.fit(d), fits[0]).p_value == pytest.approx(
        fits[1].wald_test("f").p_value, 1e-5
    )
    held = small.set_params(theta=fits[0].theta_).fit(d)
    assert lr_test(held, fits[0]).p_value == pytest.approx(theirs.drop1()["p_value"]["f"], 1e-5)


def test_an_unseen_unit_follows_handle_unknown():
    d = panel()
    absorbed, dummies = both(PoissonCountRegressor(), d, effects="g")
    with pytest.warns(DataWarning, match="not seen in fit"):
        assert_allclose(absorbed.predict(d.assign(g=99)), dummies.predict(d.assign(g=99)), 1e-6)
    with pytest.raises(ValueError, match="99"):
        absorbed.set_params(handle_unknown="error").fit(d).predict(d.assign(g=99))
    scores = [
        cross_val_score(m.set_params(handle_unknown="average"), d, d["y"])
        for m in (absorbed, dummies)
    ]
    assert_allclose(*scores, 1e-5)


@pytest.mark.parametrize("n_times", [3, 10])
def test_theta_is_not_overstated(n_times):
    model = NegBinRegressor(formula="y ~ x + absorb(g) + absorb(h)", exposure="e")
    assert model.fit(panel(30_000 // n_times, n_times)).theta_ == pytest.approx(2, 0.06)


def test_tiny_counts_beside_a_level_with_no_events_are_still_the_training_data():
    X = pd.DataFrame({"x": np.arange(12.0) % 5, "g": np.arange(12) // 4})
    y = np.array([0, 0, 0, 0, 3, 1, 4, 1, 5, 9, 2, 6])
    model = QuasiPoissonRegressor(formula="x + absorb(g)")
    large, tiny = (analyze(model.fit(X, y * c), X, y * c).drop1()["p_value"] for c in (1, 1e-7))
    assert_allclose(tiny, large, 1e-4)


@pytest.mark.parametrize("far", [1e7, -1e7, 1e8])
@pytest.mark.parametrize("kind", [PoissonCountRegressor, QuasiPoissonRegressor])
def test_a_far_value_in_a_zero_row_is_no_separation(kind, far, study):
    study.loc[study["y"].idxmin(), "x"] = far
    got, want = (kind(formula=f"y ~ x + z + {g}").fit(study) for g in ("absorb(g)", "C(g)"))
    assert_allclose(got.coef_, want.coef_[:2], 1e-4)
    assert_allclose(got.bse_, want.bse_[:2], 1e-3)


def test_a_far_value_does_not_hide_a_true_separation(study):
    zeros = study.index[study["y"] == 0]
    study.loc[zeros[0], "x"] = 1e8
    study["rare"] = 1.0 * study.index.isin(zeros[1:4])
    with pytest.warns(SeparationWarning, match="3 rows"):
        got = PoissonCountRegressor(formula="y ~ x + z + rare + absorb(g)").fit(study)
    want = PoissonCountRegressor(formula="y ~ x + z + C(g)").fit(study.drop(zeros[1:4]))
    assert_allclose(got.coef_[:2], want.coef_[:2], 1e-4)


@pytest.mark.parametrize("years", ["", " + {}(t)"])
def test_firms_in_a_chain_give_the_slope_of_dummies(years):
    rng, worker = np.random.default_rng(0), np.arange(3_600) // 8
    d = pd.DataFrame({"x": rng.normal(size=3_600), "worker": worker, "t": np.arange(3_600) % 3})
    d["firm"] = worker + rng.integers(2, size=len(d))
    d["y"] = rng.poisson(np.exp(3 + 0.2 * d["x"] + rng.normal(0, 0.5, 451)[d["firm"]]))
    formula = "y ~ x + {}(worker) + {}(firm)" + years
    got = PoissonCountRegressor(formula=formula.replace("{}", "absorb")).fit(d)
    with warnings.catch_warnings(action="ignore", category=RankWarning):
        want = PoissonCountRegressor(formula=formula.replace("{}", "C")).fit(d)
    assert_allclose([got.coef_[0], got.bse_[0]], [want.coef_[0], want.bse_[0]], 1e-6)


@pytest.mark.parametrize("values", [[1, 2, 2_000], [5, 40, 300, 2_500, 12_000]])
def test_rows_that_fall_at_very_different_rates_are_all_separated(values, study):
    zeros = study.index[study["y"] == 0][: len(values)]
    study["rare"] = pd.Series(values, zeros).reindex(study.index, fill_value=0)
    with pytest.warns(SeparationWarning, match=f"{len(values)} rows"):
        got = PoissonCountRegressor(formula="y ~ x + rare + absorb(g)").fit(study)
    want = PoissonCountRegressor(formula="y ~ x + C(g)").fit(study.drop(zeros))
    assert_allclose([got.coef_[0], got.bse_[0]], [want.coef_[0], want.bse_[0]], 1e-6)
