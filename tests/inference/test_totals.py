import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sklearn_overdisp import (
    ExposureRegressor,
    NegBinRegressor,
    PoissonCountRegressor,
    QuasiPoissonRegressor,
    SeparationWarning,
    analyze,
)
from sklearn_overdisp._estimators import totals as totals_module
from sklearn_overdisp._inference.covariance.noise import lagged_products

from ..support import MAIN, TWO_PART, dummies
from .totals import STUDIES, coverage

LIMITS = ["ci_lower", "ci_upper"]


@pytest.mark.parametrize("unit", [1, 1e6])
def test_the_reserve_is_england_and_verralls(shared, unit):
    paid = pd.read_csv(shared / "data" / "claims_triangle.csv")
    model = QuasiPoissonRegressor(formula="C(origin) + C(development)")
    model.fit(paid, paid["paid"] / unit)
    cells = [(i, j) for i in range(1, 11) for j in range(1, 11) if i + j > 11]
    future = pd.DataFrame(cells, columns=["origin", "development"])
    total, low, high, error = model.predict_total(future, "count").iloc[0] * unit
    assert (round(total), round(error)) == (18_680_856, 2_945_646)
    spread = error * stats.t.ppf(0.975, 36) / stats.norm.ppf(0.975)
    assert_allclose(
        [low, high],
        stats.gamma.ppf([0.025, 0.975], (total / spread) ** 2, 0, spread**2 / total),
        5e-3,
    )
    by_year = model.predict_total(future, "count", by="origin") * unit
    assert_allclose(by_year["std_err"][[2, 10]], [110_099, 1_980_091], atol=1)


def test_they_follow_the_delta_method(study):
    X, w = study[["x", "f"]], study["z"].to_numpy()
    model = NegBinRegressor(cov_type="asymptotic").fit(X, study["y"])
    other = X.assign(x=X["x"] / 2 - 1)
    means = [w * model.predict(each) for each in (X, other)]
    (a, b), (f, g) = (
        map(np.sum, means),
        (m @ dummies(e) for m, e in zip(means, (X, other), strict=True)),
    )
    own = w @ (model.predict(X) + model.predict(X) ** 2 / model.theta_)
    for settings, value, gradient, more in [
        ({}, a, f, 0),
        ({"kind": "count"}, a, f, own),
        ({"versus": other}, a - b, f - g, 0),
        ({"versus": other, "ratio": True}, a / b, a / b * (f / a - g / b), 0),
    ]:
        found = model.predict_total(X, sample_weight=w, **settings).iloc[0]
        error = np.sqrt(gradient @ model.covariance_ @ gradient + more)
        assert_allclose(found[["total", "std_err"]], [value, error], 1e-7)


@pytest.mark.parametrize("estimator", MAIN + TWO_PART)
@pytest.mark.parametrize("kind", ["mean", "count"])
def test_weights_repeat_rows_and_subgroups_stand_alone(study, estimator, kind):
    model = estimator(formula="y ~ x + f + (1 | g)", exposure="e").fit(study)
    new = study[:60].assign(g=study["g"] + 10, n=np.arange(60) % 3)
    found = model.predict_total(new, kind, by=["f", "flag"], sample_weight="n")
    repeated = new.loc[new.index.repeat(new["n"])]
    for key, rows in repeated.groupby(["f", "flag"]):
        assert_allclose(found.loc[key], model.predict_total(rows, kind).iloc[0], 1e-8)


def test_many_totals_are_taken_in_batches(study, monkeypatch):
    model = NegBinRegressor(formula="y ~ x + f + (1 | g)").fit(study)
    new = pd.concat([study] * 6, ignore_index=True)
    settings = {"by": np.arange(len(new))[::-1], "versus": new.assign(x=0.0)}
    want = model.predict_total(new, **settings)
    monkeypatch.setattr(totals_module, "_MOST_ENTRIES", 1)
    assert_allclose(model.predict_total(new, **settings), want, 1e-10)


def test_new_groups_have_the_lognormal_covariance(study):
    d = study.assign(h=np.arange(400) // 20)
    d["y"] *= 1 + d["h"] % 3
    model = PoissonCountRegressor(formula="y ~ x + (1 | g) + (1 | h)", cov_type="asymptotic").fit(d)
    new = d[:50].assign(g=100 + np.arange(50) % 4, h=100 + np.arange(50) % 3)
    variances = model.variance_components()["std_dev"].to_numpy() ** 2
    shared = sum(
        v * np.equal.outer(*[new[k].to_numpy()] * 2) for k, v in zip("gh", variances, strict=True)
    )
    mean = model.predict(new)
    errors = [model.predict_total(new, kind)["std_err"].item() for kind in ("count", "mean")]
    assert errors[0] ** 2 - errors[1] ** 2 == pytest.approx(
        mean.sum() + mean @ np.expm1(shared) @ mean
    )


def test_rare_events_in_many_known_groups_add_up():
    rng = np.random.default_rng(0)
    d = pd.DataFrame({"g": np.repeat(np.arange(3_000), 3)})
    d["y"] = rng.poisson(np.exp(rng.normal(-2, 1, 3_000))[d["g"]])
    model = PoissonCountRegressor(formula="y ~ (1 | g)").fit(d)
    found = model.predict_total(d)
    # At the maximum, the expected events given the data are the observed ones.
    assert found["total"].item() == pytest.approx(d["y"].sum(), rel=3e-3)
    assert model.predict(d).sum() < 0.9 * d["y"].sum()
    assert "not the sum of predict" in found.attrs["note"]
    assert model.predict_total(d, by=d["g"] % 500)["total"].sum() == pytest.approx(
        found["total"].item()
    )


def test_lagged_products_are_the_sum_over_pairs():
    rng = np.random.default_rng(0)
    deviations, codes = rng.uniform(1, 2, 40), rng.integers(0, 3, 40)
    lags = np.abs(np.subtract.outer(np.arange(40), np.arange(40)))
    for decay in (0.0, 0.7):
        covariance = 0.3 * (lags > 0) * decay ** np.maximum(lags - 1, 0)
        want = [(own := deviations * (codes == k)) @ covariance @ own for k in range(3)]
        assert_allclose(lagged_products((1.0, 0.3, decay), deviations, codes, 3), want)


def test_a_ratio_under_absorb_is_that_under_dummies(study):
    d = study.assign(x=study["x"] + study["g"] / 5)
    absorbed, plain = (
        QuasiPoissonRegressor(formula=f"y ~ x + f + {g}", cov_type="asymptotic").fit(d)
        for g in ("absorb(g)", "C(g)")
    )
    absorbed = pickle.loads(pickle.dumps(absorbed))
    settings = {"versus": d.assign(x=d["x"].clip(upper=1)), "ratio": True, "by": "flag"}
    assert_allclose(absorbed.predict_total(d, **settings), plain.predict_total(d, **settings), 1e-6)
    between = absorbed.predict_total(d[d["g"] == 0], versus=d[d["g"] == 1], ratio=True)
    for table in (between, absorbed.predict_total(d), absorbed.predict_total(d, versus=d[:9])):
        assert table.isna().iloc[0].tolist() == [False, True, True, True]
        assert "absorbed effects" in table.attrs["note"]


def test_a_ratio_of_all_the_rows_is_the_averaged_effect(study):
    model = NegBinRegressor(formula="y ~ flag * x", exposure="e").fit(study)
    found = model.predict_total(
        study.assign(flag=True), versus=study.assign(flag=False), ratio=True
    )
    assert_allclose(found, analyze(model, study).marginal_effects("flag", ratio=True).iloc[:, :4])


def test_what_has_no_interval_says_why(study):
    with pytest.warns(SeparationWarning):
        separated = NegBinRegressor(formula="x + f").fit(study, study["y"] * (study["f"] != "c"))
    table = separated.predict_total(study, by="f")
    assert table["ci_lower"].isna().tolist() == [False, False, True]
    assert (
        separated.predict_total(study, versus=study.assign(x=0), ratio=True).notna().all(axis=None)
    )
    clustered = NegBinRegressor(formula="y ~ x", cov_type="cluster", cluster="g").fit(study)
    for words, table in {
        "only zeros": separated.predict_total(study),
        "Clustered": clustered.predict_total(study, "count"),
        "Penalised": NegBinRegressor(formula="y ~ x", alpha=0.1).fit(study).predict_total(study),
    }.items():
        assert table.isna().iloc[0].tolist() == [False, True, True, True]
        assert words in table.attrs["note"]
    dropping = NegBinRegressor(formula="y ~ x", handle_missing="drop").fit(study)
    table = dropping.predict_total(study.assign(x=study["x"].mask(study.index == 3)), by="g")
    assert table.index[table["total"].isna()].tolist() == [3]


def test_the_wrapper_and_plain_columns_take_any_column_as_by(study):
    X = study[["x", "z", "e"]]
    steps = make_pipeline(
        make_column_transformer((StandardScaler(), ["x", "z"])), NegBinRegressor()
    )
    models = ExposureRegressor(steps, exposure="e"), NegBinRegressor(exposure="e")
    new = X.assign(f=study["f"], n=study["g"])
    settings = {
        "by": "f",
        "sample_weight": "n",
        "versus": new.assign(e=1.0).sample(frac=1, random_state=0),
    }
    first, second = (each.fit(X, study["y"]).predict_total(new, **settings) for each in models)
    pd.testing.assert_frame_equal(first, second, rtol=1e-6)
    means = study["g"] * models[1].predict_rate(X) * (X["e"] - 1)
    assert_allclose(first["total"], means.groupby(study["f"]).sum())


def test_a_changed_column_divides_both_sides_as_it_does_x(study):
    model = NegBinRegressor(formula="y ~ f").fit(study)
    ratios = model.predict_total(study, by="f", versus=study.assign(f="a"), ratio=True)
    assert_allclose(ratios["total"], [1, *np.exp(model.coef_)])
    model = NegBinRegressor(formula="y ~ flag + x + z").fit(study)
    some = study.assign(flag=study["flag"] & (study["g"] > 9))
    assert model.predict_total(study, by="flag", versus=some).loc[False, "total"] == 0
    with pytest.raises(ValueError, match="pass the labels"):
        model.predict_total(study, by="flag", versus=some.assign(x=0.0))
    with pytest.raises(ValueError, match="Only one of them has 'a'"):
        model.predict_total(study[:50], by="f", versus=study[study["f"] != "a"][-50:])
    assert model.predict_total(study[:0], by="f").shape == (0, 4)


def test_a_subgroup_does_not_depend_on_the_others(study):
    model = PoissonCountRegressor(formula="y ~ x + (1 | g)").fit(study[study["g"] < 5])
    both = model.predict_total(study, by="g").loc[0]
    assert_allclose(model.predict_total(study[study["g"] == 0]).iloc[0], both)


@pytest.mark.parametrize("cov_type", ["HC1", "HAC"])
def test_the_counts_noise_does_not_depend_on_the_spelling(study, cov_type):
    first, second = (
        PoissonCountRegressor(formula=f"y ~ {terms}", cov_type=cov_type).fit(study)
        for terms in ("f * flag + x", "0 + f:flag + I(1000 * x)")
    )
    errors = [each.predict_total(study, "count")["std_err"].item() for each in (first, second)]
    assert errors[0] == pytest.approx(errors[1])
    own = [
        np.diff(
            [
                first.predict_total(study, k, sample_weight=np.full(400, w))["std_err"].item() ** 2
                for k in ("mean", "count")
            ]
        )
        for w in (1, 10)
    ]
    assert_allclose(own[1], 10 * own[0])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"kind": "sum"}, "kind must be"),
        ({"ratio": True}, "versus="),
        ({"kind": "count", "versus": slice(None)}, "kind='mean'"),
        ({"versus": slice(None), "exposure": np.ones(400)}, "its own exposure"),
        ({"versus": slice(9), "sample_weight": np.ones(400)}, "name a column"),
        ({"versus": slice(9), "by": "g"}, "Only one of them has"),
        ({"by": np.ones(3)}, "by has 3 values"),
        ({"by": "nothing"}, "not a column"),
        ({"sample_weight": -np.ones(400)}, "cannot be negative"),
    ],
)
def test_bad_arguments(study, settings, words):
    settings = {k: study[v] if isinstance(v, slice) else v for k, v in settings.items()}
    with pytest.raises(ValueError, match=words):
        NegBinRegressor(formula="y ~ x").fit(study).predict_total(study, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("name", STUDIES)
def test_they_cover(name):
    # 87% is over four errors of the simulation below 95%.
    assert (coverage(name, 150) > 0.87).all()
