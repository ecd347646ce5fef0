"""The four routes for an exposure, and the readings of sample_weight."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import d2_tweedie_score, mean_poisson_deviance
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sklearn_overdisp import (
    DataWarning,
    ExposureRegressor,
    NegBinRegressor,
    PoissonCountRegressor,
    QuasiPoissonRegressor,
    analyze,
)
from sklearn_overdisp.datasets import make_count_data

from ..support import MAIN, TWO_PART, assert_same_fit, errors, params

SETTINGS = [{}, {"alpha": 0.1}, {"alpha": 0.02, "l1_ratio": 0.5}]


@pytest.mark.parametrize(
    ("estimator", "settings"),
    [(e, s) for e in MAIN for s in SETTINGS] + [(e, {"zero_features": []}) for e in TWO_PART],
)
def test_all_routes_give_one_model(data, estimator, settings):
    X, y = data
    y = y * (np.arange(len(y)) % 5 > 0)
    e, rest, logged = (
        X["exposure"],
        X.drop(columns="exposure"),
        X.assign(exposure=np.log(X["exposure"])),
    )
    first = estimator(exposure="exposure", **settings).fit(X, y)
    routes = [
        (estimator(exposure=-1, **settings).fit(X, y), X, {}),
        (estimator(offset="exposure", **settings).fit(logged, y), logged, {}),
        (ExposureRegressor(estimator(**settings), exposure="exposure").fit(X, y), X, {}),
        (ExposureRegressor(estimator(**settings), offset=4).fit(logged, y), logged, {}),
        (estimator(**settings).fit(rest, y, exposure=e), rest, {"exposure": e}),
        (estimator(**settings).fit(rest, y, offset=np.log(e)), rest, {"offset": np.log(e)}),
        (estimator(**settings).fit(rest, y / e, e), rest, {"exposure": e}),
    ]
    for model, rows, keywords in routes:
        assert_same_fit(model, first)
        assert_allclose(model.predict(rows, **keywords), first.predict(X), 1e-7)
        assert_allclose(model.predict_rate(rest), first.predict_rate(X), 1e-7)
        assert_allclose(model.score(rows, y, **keywords), first.score(X, y), 1e-7)
    assert_allclose(model.predict(rest), first.predict_rate(X), 1e-7)
    want = d2_tweedie_score(y / e, first.predict_rate(X), sample_weight=e, power=1)
    assert_allclose(model.score(rest, y / e, e), want, 1e-7)


@pytest.mark.parametrize("estimator", MAIN + TWO_PART)
def test_score_is_scikit_learns_poisson_d2(estimator):
    X, y = make_count_data(1_000, zero_inflation=0.3)
    model, weight = estimator(exposure="exposure"), np.linspace(0, 2, len(y))
    for each in (model, ExposureRegressor(estimator(), exposure="exposure")):
        each.fit(X, y)
        for w in (None, weight):
            want = d2_tweedie_score(y, each.predict(X), sample_weight=w, power=1)
            assert each.score(X, y, w) == pytest.approx(want)
    rest, e = X.drop(columns="exposure"), X["exposure"]
    assert model.score(X, y) > PoissonCountRegressor().fit(rest, y).score(rest, y)
    pooled = mean_poisson_deviance(y, e * y.sum() / e.sum())
    assert analyze(model, X, y).fit_statistics()["d2_rate"] == pytest.approx(
        1 - mean_poisson_deviance(y, model.predict(X)) / pooled
    )


def test_rows_without_exposure_count_in_the_baseline_of_the_score(data):
    X, y = data[0].assign(exposure=data[0]["exposure"] * (data[1] > 0)), data[1]
    model = NegBinRegressor(exposure="exposure").fit(*data)
    assert model.score(X, y) == pytest.approx(
        d2_tweedie_score(y, np.maximum(model.predict(X), 1e-300), power=1)
    )


def test_a_forgotten_exposure_raises(data):
    X, y = data
    e, rest = X["exposure"], X.drop(columns="exposure")
    model = NegBinRegressor().fit(rest, y, exposure=e)
    for call in (model.predict, model.predict_interval, model.sample, lambda X: model.score(X, y)):
        with pytest.raises(ValueError, match=r"needs exposure=.*column of X.*ExposureRegressor"):
            call(rest)
    with pytest.raises(ValueError, match="lacks the exposure column 'exposure'"):
        NegBinRegressor(exposure="exposure").fit(X, y).predict(rest)
    with pytest.raises(ValueError, match="fitted without one"):
        NegBinRegressor().fit(rest, y).predict(rest, exposure=e)
    with pytest.raises(ValueError, match="sample_weight is missing"):
        NegBinRegressor(weight_kind="exposure").fit(rest, y / e)
    with pytest.raises(ValueError, match="pass exposure="):
        NegBinRegressor().fit(rest, y / e, e).sample(rest)
    with pytest.raises(ValueError, match="needs exposure= or offset="):
        ExposureRegressor(NegBinRegressor()).fit(X, y)


def test_an_exposure_given_twice_raises(data):
    X, y = data
    e, column = X["exposure"], NegBinRegressor(exposure="exposure")
    for call in (
        lambda: column.fit(X, y).predict(X, exposure=e),
        lambda: column.fit(X, y).predict(X, offset=np.log(e)),
        lambda: column.fit(X, y, exposure=e),
        lambda: column.fit(X, y, offset=np.log(e / 1000)),
        lambda: NegBinRegressor(exposure="exposure", offset=4).fit(X, y),
        lambda: NegBinRegressor(exposure="exposure", weight_kind="exposure").fit(X, y, e),
        lambda: ExposureRegressor(column, exposure="exposure").fit(X, y),
    ):
        with pytest.raises(ValueError, match="twice"):
            call()


def test_an_exposure_and_another_offset_add_up(data):
    X, y = data
    extra, rest = X["income"] / 100, X.drop(columns="exposure")
    both = NegBinRegressor(exposure="exposure").fit(X, y, offset=extra)
    assert_same_fit(both, NegBinRegressor().fit(rest, y, exposure=X["exposure"] * np.exp(extra)))


@pytest.mark.parametrize("role", ["exposure", "offset"])
def test_a_scaled_column_points_to_the_wrapper(data, role):
    X, y = data
    scaler = StandardScaler().set_output(transform="pandas")
    with pytest.raises(ValueError, match=rf"{role} column 'exposure'.*ExposureRegressor"):
        make_pipeline(scaler, NegBinRegressor(**{role: "exposure"})).fit(X[["age", "exposure"]], y)


@pytest.mark.parametrize("cov_type", ["model", "HC1", "HC3", "cluster"])
@pytest.mark.parametrize("alpha", [0, 0.1])
@pytest.mark.parametrize("estimator", MAIN)
def test_frequency_weights_are_repeated_rows(data, estimator, alpha, cov_type):
    X, y = data
    weight, cluster = np.arange(len(y)) % 4, "id" if cov_type == "cluster" else None
    X = X.assign(id=np.arange(len(y)) % 31) if cluster else X
    settings = {"exposure": "exposure", "alpha": alpha, "cov_type": cov_type, "cluster": cluster}
    rows = np.repeat(np.arange(len(y)), weight)
    weighted = estimator(weight_kind="frequency", **settings).fit(X, y, weight)
    repeated = estimator(**settings).fit(X.iloc[rows], y.iloc[rows])
    assert_same_fit(weighted, repeated)
    assert_allclose(weighted.bic_, repeated.bic_)
    assert "frequency weights" in weighted.summary()


@pytest.mark.parametrize("factor", [1e-170, 1e-12, 1e12])
def test_very_small_and_large_weights(data, factor):
    X, y = data
    weight = np.linspace(0.5, 2, len(y))
    for estimator, scale in ((QuasiPoissonRegressor, 1), (NegBinRegressor, factor**-0.5)):
        base, scaled = (
            estimator(exposure="exposure", weight_kind="prior").fit(X, y, weight * f)
            for f in (1, factor)
        )
        assert_allclose(params(scaled), params(base), 1e-7)
        assert_allclose(errors(scaled), errors(base) * scale, 1e-7)
        assert_allclose(scaled.theta_, base.theta_, 1e-7)
    with pytest.warns(DataWarning, match="read as prior"):
        NegBinRegressor().fit(X, y, weight * min(factor, 1))


def test_each_case_of_auto(data):
    X, y = data
    e, X, ones = X["exposure"], X.drop(columns="exposure"), np.ones(len(y))
    model = QuasiPoissonRegressor()
    assert model.fit(X, y / 3, ones).weight_kind_ == "prior"
    assert model.fit(X, y / e, e, exposure=ones).weight_kind_ == "prior"
    assert "prior weights" in model.summary()
    assert model.fit(X, y / e, e).weight_kind_ == "exposure"
    assert "read as the exposure" in model.summary()
    assert model.fit(X, (y / e).astype("float32"), e.astype("float32")).weight_kind_ == "exposure"
    assert model.fit(X, 2 * y, ones / 2).weight_kind_ == "exposure"
    with pytest.raises(ValueError, match="rate per 100"):
        model.fit(X, 1e5 * y / e, e)
    with pytest.warns(DataWarning, match="read as an exposure.*weight_kind='prior'"):
        assert model.fit(X, (y / e).round(2), e).weight_kind_ == "exposure"
    for weight in (e[::-1], np.ceil(e)[::-1]):
        with pytest.warns(DataWarning, match="read as prior weights.*exposure="):
            assert model.fit(X, y, weight).weight_kind_ == "prior"
    assert model.set_params(weight_kind="prior").fit(X, y, e).weight_kind_ == "prior"


@pytest.mark.parametrize("estimator", MAIN)
def test_rows_without_weight_or_exposure_are_left_out(data, estimator):
    X, y = data
    out = np.arange(len(y)) < 30
    X, y = X.assign(region=X["region"].where(~out, "abroad")), y.where(~out, 0)
    want = estimator(exposure="exposure").fit(X[~out], y[~out])
    e, rest = X["exposure"].where(~out, 0), X.drop(columns="exposure")
    assert_same_fit(estimator(exposure="exposure").fit(X, y + 5 * out, 1.0 * ~out), want)
    assert_same_fit(estimator().fit(rest, y / e, e), want)
    model = estimator().fit(rest, y, exposure=e)
    assert_same_fit(model, want)
    assert not model.predict(rest, exposure=e)[out].any()
    with pytest.raises(ValueError, match="events without exposure in 30 rows"):
        estimator().fit(rest, (y + 1) / e, e)


def test_rounded_rates_per_100_000_are_refused(data):
    rng = np.random.default_rng(0)
    people = rng.integers(1_000, 90_000, 400)
    rates = 1e5 * rng.poisson(people / 1e3) / people
    for y in (rates.astype("float32"), rates.round(6)):
        with pytest.raises(ValueError, match="rate per 100"):
            NegBinRegressor().fit(data[0], y, people)


def test_columns_that_cannot_be_the_exposure(data):
    X, y = data
    with pytest.raises(ValueError, match=r"log scale.*exposure="):
        NegBinRegressor(offset="exposure").fit(X.assign(exposure=X["exposure"] * 1e4), y)
    numbered = X[["age", "exposure", "income"]].set_axis([0, 2, 3], axis=1)
    for model in (NegBinRegressor(exposure=2), ExposureRegressor(NegBinRegressor(), exposure=2)):
        with pytest.raises(ValueError, match="ambiguous"):
            model.fit(numbered, y)
    matrix = np.column_stack([np.arange(400) % 20, X["age"], X["exposure"]])
    with pytest.raises(ValueError, match="expecting 3 features"):
        NegBinRegressor(exposure=2, cov_type="cluster", cluster=0).fit(matrix, y).predict(
            matrix[:, :2]
        )
    with pytest.raises(ValueError, match="not as names"):
        ExposureRegressor(NegBinRegressor(), exposure="exposure").fit(X.assign(y=y), "y")


def test_wrapper_with_only_an_exposure_or_without_the_cluster(data):
    X, y = data
    only = X[["exposure"]].to_numpy()
    model = ExposureRegressor(PoissonCountRegressor(), exposure=0).fit(only, y)
    assert_allclose(model.predict(only), only[:, 0] * y.sum() / only.sum())
    model = ExposureRegressor(
        NegBinRegressor(cov_type="cluster", cluster="id"), exposure="exposure"
    )
    model.fit(X.assign(id=np.arange(400) % 20)[["id", *X]], y)
    assert_allclose(model.predict(X), NegBinRegressor(exposure="exposure").fit(X, y).predict(X))
