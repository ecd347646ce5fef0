"""Predictions that the training rows give no ground for, and input that has two readings."""

import pickle
import warnings

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.ensemble import BaggingRegressor

from sklearn_overdisp import (
    DataWarning,
    ExposureRegressor,
    HurdleRegressor,
    NegBinRegressor,
    PenaltySearchCV,
    PoissonCountRegressor,
    RankWarning,
    SeparationWarning,
    analyze,
)

from ..support import MAIN, TWO_PART


@pytest.fixture
def d():
    rng, n = np.random.default_rng(0), 400
    d = pd.DataFrame({"x": rng.normal(size=n), "dose": rng.uniform(0, 4, n)})
    d = d.assign(f=rng.choice(list("abc"), n), g=rng.integers(20, size=n), e=rng.uniform(1, 2, n))
    mean = d["e"] * np.exp(0.3 * d["x"] + 0.15 * d["dose"] ** 2 + rng.normal(0, 0.3, 20)[d["g"]])
    return d.assign(y=rng.negative_binomial(5, 5 / (5 + mean)))


@pytest.mark.parametrize(
    "formula", ["x + dose", "x + f * dose", "x + bs(dose, 4)", "x + s(dose) + (1 | g)"]
)
@pytest.mark.parametrize("estimator", [NegBinRegressor, HurdleRegressor])
def test_an_absurd_rate_names_its_column(d, estimator, formula):
    formula = f"y ~ {formula}" + " | 1" * (estimator is HurdleRegressor)
    model = pickle.loads(pickle.dumps(estimator(formula=formula, exposure="e").fit(d)))
    model.predict(d.assign(e=d["e"] * 1e9, dose=d["dose"] * 1.1, g=99))
    new = d[:3].assign(dose=[1, 99, 1], x=d["x"].max() + 0.1)
    for call in (model.predict, model.predict_rate, model.predict_distribution, model.score):
        with pytest.warns(DataWarning, match=r"extrapolate in 'dose'\. In row 1 .* is 99 "):
            call(new)
    model.predict(new.assign(e=[1, 0, 1]))


@pytest.mark.parametrize("container", [np.asarray, np.asfortranarray, sparse.csr_array])
@pytest.mark.parametrize("copies", [1, 300])
def test_extrapolation_in_a_matrix(d, container, copies):
    X = np.tile(d[["x", "dose"]].to_numpy(), (copies, 1))
    model = PoissonCountRegressor().fit(container(X), np.tile(d["y"], copies))
    limits = f"saw {d['dose'].min():.4g} to {d['dose'].max():.4g}"
    for value in (-99, 1e4):
        with pytest.warns(DataWarning, match=f"extrapolate in 'x1'.*{limits}"):
            model.predict(container(np.vstack([X, [[0, value]]])))


def test_extrapolation_starts_at_a_hundred_times_the_highest_rate(d):
    model = PoissonCountRegressor(formula="y ~ dose", exposure="e").fit(d)
    edge = d["dose"].max() + np.log(100) / model.coef_[0]
    model.predict(d.assign(dose=edge - 0.01))
    with pytest.warns(DataWarning, match="'dose'"):
        model.predict(d.assign(dose=edge + 0.01))
    with pytest.warns(DataWarning, match="'dose'"):
        analyze(model, d).adjusted_predictions("dose", [99])
    on_dask = PoissonCountRegressor(formula="y ~ dose").fit(dd.from_pandas(d, 3))
    with pytest.warns(DataWarning, match=f"saw {d['dose'].min():.4g} to"):
        on_dask.predict(d.assign(dose=99))


def test_a_separated_level_is_no_extrapolation(d):
    d["y"] *= d["f"] != "c"
    with pytest.warns(SeparationWarning):
        model = PoissonCountRegressor(formula="y ~ f + dose").fit(d)
    assert model.predict(d.assign(f="c", dose=-0.1)).max() < 1e-9


@pytest.mark.parametrize("formula", ["f * h", "f * h + (1 | g)", "f * h | f * h", "f / h"])
def test_only_a_cell_that_the_fit_never_saw_is_reported(d, formula):
    d["h"] = np.where((d["x"] > 0) & (d["f"] != "a"), "v", "u")
    estimator = HurdleRegressor if "h |" in formula else PoissonCountRegressor
    with pytest.warns(RankWarning):
        warning, strict, quiet = (
            estimator(formula=f"y ~ {formula}", handle_unknown=each).fit(d)
            for each in ("warn", "error", "average")
        )
    assert_allclose(warning.predict(d), strict.predict(d))
    new = d[:3].assign(f=list("bac"), h="v")
    with pytest.warns(DataWarning, match="in 1 row; the first is row 1"):
        assert_allclose(warning.predict(new), quiet.predict(new))
    with pytest.warns(DataWarning, match="in 1 row"):
        warning.sample(new)
    with pytest.raises(ValueError, match="never saw"):
        strict.predict(new)


def test_a_copied_column_is_reported_only_where_it_is_no_copy(d):
    X = d[["x", "dose"]].assign(months=12 * d["dose"])
    with pytest.warns(RankWarning):
        model = NegBinRegressor().fit(X, d["y"])
    model.predict(X * 1.1)
    with pytest.warns(DataWarning, match="'months'"):
        model.predict(X.assign(months=1.0))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"fit_intercept": False},
        {"alpha": 0.1, "l1_ratio": 0.5},
        {"cov_type": "cluster", "cluster": "g"},
        {"formula": "f * x + s(dose)"},
        {"formula": "x + (x | g) + (1 | f)"},
    ],
    ids=str,
)
@pytest.mark.parametrize("estimator", MAIN + TWO_PART)
def test_only_zeros_predict_zero(d, estimator, settings):
    if estimator is MAIN[1] and "|" in settings.get("formula", ""):
        estimator = NegBinRegressor
    X, y = d.drop(columns="y"), 0 * d["y"]
    with pytest.warns(SeparationWarning, match="all zeros") as caught:
        model = estimator(exposure="e", **settings).fit(X, y, sample_weight=1000 * d["e"])
    assert len(caught) == 1
    model = pickle.loads(pickle.dumps(model))
    assert model.predict(X.assign(g=X["g"] + 10, dose=999)).max() < 1e-11
    assert np.isnan(model.predict_interval(X)).all()
    assert np.isnan(model.bse_).all()
    assert model.irr_table()["p_value"].isna().all()
    assert "all zeros" in model.summary()
    assert model.score(X, y) == 0
    if estimator is not MAIN[1]:
        assert not model.sample(X, 3, 0).any()
        assert not model.predict_quantile(X, 0.99).any()
    with pytest.raises(ValueError, match="all zeros"):
        analyze(model, X, y)


def test_only_zeros_on_every_route_and_in_a_search(d):
    X, y, years = d[["x", "dose"]], 0 * d["y"], d["e"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SeparationWarning)
        predictions = [
            NegBinRegressor().fit(X, y / years, years).predict(X, exposure=years),
            NegBinRegressor(theta="~ x").fit(X, y).predict(X),
            NegBinRegressor(theta=2).fit(dd.from_pandas(X.assign(y=y), 2), "y").predict(X),
            PenaltySearchCV(NegBinRegressor(l1_ratio=1), alphas=3).fit(X, y).predict(X),
            ExposureRegressor(NegBinRegressor(), exposure="dose").fit(X, y).predict(X),
        ]
    assert np.max(predictions) < 1e-11
    early = d["y"].where(d.index < 80, 0)  # One fold is left with no events to fit.
    search = PenaltySearchCV(PoissonCountRegressor(), alphas=3).fit(X, early)
    assert np.isfinite(search.cv_results_["mean_test_score"]).all()


@pytest.mark.parametrize("settings", [{"formula": "x1 + x2"}, {"theta": "~ x1"}])
def test_an_array_must_have_the_columns_of_the_fit(d, settings):
    X = d[["e", "x", "dose"]].to_numpy()
    model = NegBinRegressor(exposure=0, **settings).fit(X, d["y"])
    for wider in (np.column_stack([X[:, 0], X]), pd.DataFrame(np.column_stack([X[:, 0], X]))):
        with pytest.raises(ValueError, match="X has 4 features"):
            model.predict(wider)
    assert_allclose(model.predict_rate(X[:, 1:]), model.predict(X) / d["e"])
    with pytest.raises(ValueError, match="lacks the exposure"):
        model.predict(X[:, 1:])


def test_an_array_cannot_stand_for_columns_in_another_order(d):
    X = d[["x", "dose"]].set_axis(["x1", "x0"], axis=1)
    model = NegBinRegressor(formula="x0 + x1").fit(X, d["y"])
    with pytest.warns(UserWarning, match="valid feature names"):
        assert_allclose(model.predict(X.to_numpy()), model.predict(X))


def test_large_weights_need_a_reading(d):
    X, years = d[["f"]][:12], np.geomspace(1_000, 50_000, 12)
    with pytest.raises(ValueError, match=r"(?s)exposure=weights.*'frequency'.*'prior'"):
        PoissonCountRegressor().fit(X, d["y"][:12], sample_weight=years)
    weights = np.where(d["x"] > 0, 15.0, 6.0) * 10 / np.where(d["x"] > 0, 15.0, 6.0).mean()
    model = NegBinRegressor(formula="y ~ x + dose", exposure="e")
    with pytest.raises(ValueError, match="averages 10"):
        model.fit(d, sample_weight=weights * 1.001)
    assert model.fit(d, sample_weight=weights * 0.999).weight_kind_ == "prior"
    assert model.set_params(weight_kind="prior").fit(d, sample_weight=100 * weights).converged_


def test_recency_weights_are_offered_their_own_reading():
    weights = np.geomspace(0.02, 1, 300)
    y = np.random.default_rng(0).poisson(200 * weights)
    with pytest.raises(ValueError, match=r"two things.*exposure=weights.*weight_kind='prior'"):
        NegBinRegressor().fit(np.arange(300)[:, None] % 2, y, weights)


def test_a_bootstrap_needs_no_warning(d):
    X, counts = d[["x", "dose"]], np.bincount(np.random.default_rng(0).integers(400, size=400))
    counts = np.pad(counts, (0, 400 - len(counts)))
    weighted = NegBinRegressor().fit(X, d["y"], counts)
    repeated = NegBinRegressor().fit(X.loc[X.index.repeat(counts)], d["y"].repeat(counts))
    assert_allclose(weighted.coef_, repeated.coef_, 1e-6)
    BaggingRegressor(NegBinRegressor(), 3, random_state=0).fit(X, d["y"])


@pytest.mark.parametrize("offsets", ["offset(log(e))", "offset(log(12 * e)) + offset(x)"])
def test_a_hurdle_refuses_its_exposure_twice_in_the_zero_part(d, offsets):
    formula = f"x | x + {offsets}"
    for model, y, given in [
        (HurdleRegressor(formula=formula, exposure="e"), d["y"], {}),
        (HurdleRegressor(formula=formula), d["y"], {"offset": np.log(d["e"])}),
        (HurdleRegressor(formula=formula), d["y"] / d["e"], {"sample_weight": d["e"]}),
        (NegBinRegressor(formula=f"dose + {offsets}", exposure="e"), d["y"], {}),
    ]:
        with pytest.raises(ValueError, match="twice"):
            model.fit(d, y, **given)
    both = HurdleRegressor(formula="y ~ x + offset(log(e)) | x + offset(log(e))").fit(d)
    assert_allclose(both.loglike_, HurdleRegressor(formula="y ~ x", exposure="e").fit(d).loglike_)
