"""What the wrapper shows its steps, and the conventions that the search shares with sklearn's."""

import copy
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.metrics import make_scorer, mean_absolute_error
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeRegressor
from sklearn.utils.validation import has_fit_parameter

from sklearn_overdisp import (
    ExposureRegressor,
    NegBinRegressor,
    PenaltySearchCV,
    PoissonCountRegressor,
    analyze,
    cross_compare,
)
from sklearn_overdisp.metrics import log_score

EXPOSED = {"exposure": "exposure"}


@pytest.fixture
def rows(data):
    X, y = data
    return X[["age", "income", "exposure"]].assign(visits=y)[
        ["visits", "age", "income", "exposure"]
    ]


def scaled(last):
    steps = make_column_transformer((StandardScaler(), ["age"]), remainder="passthrough")
    return make_pipeline(steps, last)


@pytest.mark.parametrize("y_given", [False, True])
@pytest.mark.parametrize(
    "last",
    [
        NegBinRegressor(formula="visits ~ ."),
        PenaltySearchCV(NegBinRegressor(formula="visits ~ ."), alphas=[1e-12], cv=2),
        GridSearchCV(NegBinRegressor(), {"formula": ["visits ~ ."]}, cv=2),
    ],
    ids=lambda last: type(last).__name__,
)
def test_no_step_sees_the_response(rows, last, y_given):
    y = rows["visits"] if y_given else None
    model = ExposureRegressor(scaled(last), **EXPOSED).fit(rows, y)
    plain = NegBinRegressor(formula="visits ~ .", **EXPOSED).fit(rows)
    for new in (rows, rows.drop(columns="visits"), rows.assign(visits=np.nan)):
        assert_allclose(model.predict(new), plain.predict(rows), 1e-6)
    assert_allclose(model.score(rows), plain.score(rows), 1e-6)
    if not isinstance(last, PenaltySearchCV):
        assert_allclose(analyze(model, rows).residuals(), analyze(plain, rows).residuals(), 0, 1e-6)


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [1, 0, 3, 2]])
def test_the_response_of_an_array_is_taken_out_too(rows, order):
    matrix = rows.to_numpy()[:, order]
    last = NegBinRegressor(formula=f"x{order.index(0)} ~ .")
    model = ExposureRegressor(last, exposure=order.index(3)).fit(matrix)
    plain = NegBinRegressor(formula="visits ~ .", **EXPOSED).fit(rows)
    assert_allclose(model.predict(matrix), plain.predict(rows), 1e-6)
    effects = (analyze(*pair).marginal_effects() for pair in ((model, matrix), (plain, rows)))
    assert_allclose(*effects, 1e-4)
    with pytest.raises(ValueError, match="ambiguous"):
        model.set_params(exposure=0, estimator__formula="x3 ~ .").fit(rows.to_numpy()[:, ::-1])


def test_a_plain_pipeline_cannot_pass_the_response_on(rows):
    pipeline = scaled(NegBinRegressor(formula="visits ~ .")).set_output(transform="pandas")
    with pytest.raises(ValueError, match="passed the response on"):
        pipeline.fit(rows, rows["visits"])


def test_no_rival_of_a_formula_sees_its_response(rows):
    models = {"tree": DecisionTreeRegressor(max_depth=3, random_state=0)}
    alone = cross_compare(models, rows.drop(columns="visits"), rows["visits"])
    models["formula"] = NegBinRegressor(formula="visits ~ age")
    assert_allclose(
        cross_compare(models, rows, rows["visits"])["rmse"]["tree"], alone["rmse"]["tree"]
    )


@pytest.mark.parametrize("selector", [SelectFromModel, RFE])
def test_a_selector_cannot_read_a_factors_coefficients_by_position(data, selector):
    X, y = data
    model = make_pipeline(selector(NegBinRegressor()), NegBinRegressor())
    with pytest.raises(ValueError, match="'region' is a factor"):
        ExposureRegressor(model, **EXPOSED).fit(X[["region", "age", "exposure"]], y)
    model = make_pipeline(selector(NegBinRegressor(formula="income + age")), NegBinRegressor())
    with pytest.raises(ValueError, match="has a formula"):
        ExposureRegressor(model, **EXPOSED).fit(X[["age", "income", "exposure"]], y)


def test_a_selector_may_follow_an_encoder_inside_a_search(data):
    encoder = make_column_transformer((OneHotEncoder(drop="first"), ["region"]), sparse_threshold=0)
    steps = make_pipeline(encoder, RFE(PoissonCountRegressor()))
    search = GridSearchCV(steps, {"rfe__n_features_to_select": [2]}, cv=2)
    model = ExposureRegressor(search, **EXPOSED).fit(*data)
    assert list(model.best_estimator_[-1].support_) == [True, True, False]  # West is as east is.


class Recorder(RegressorMixin, BaseEstimator):
    def fit(self, X, y, sample_weight=None, eval_set=None, eval_sample_weight=None, **others):
        self.seen_ = *eval_set[0], eval_sample_weight[0]
        return self


def test_an_eval_set_becomes_rates(rows):
    X, y = rows.drop(columns="visits"), rows["visits"]
    model = ExposureRegressor(make_pipeline(StandardScaler(), Recorder()), **EXPOSED)
    inner, rates, weights = model.fit(X[:300], y[:300], eval_set=[(X[300:], y[300:])]).seen_
    columns = X[["age", "income"]]
    assert_allclose(inner, StandardScaler().fit(columns[:300]).transform(columns[300:]))
    assert_allclose([rates, weights], [(y / X["exposure"])[300:], X["exposure"][300:]])
    with pytest.raises(ValueError, match="validation_data"):
        model.fit(X, y, validation_data=(X, y))


def test_a_validation_set_becomes_rates(rows):
    booster = HistGradientBoostingRegressor(loss="poisson", early_stopping=True, max_iter=20)
    if not has_fit_parameter(booster, "X_val"):
        pytest.skip("this scikit-learn's booster takes no validation set")
    X, y, years = rows[["age", "exposure"]], rows["visits"], rows["exposure"]
    model = ExposureRegressor(booster, **EXPOSED).fit(
        X[:300], y[:300], X_val=X[300:], y_val=y[300:]
    )
    with sklearn.config_context(enable_metadata_routing=True):
        requesting = sklearn.clone(booster).set_fit_request(X_val=True, y_val=True)
        routed = ExposureRegressor(requesting, **EXPOSED)
        routed.fit(X[:300], y[:300], X_val=X[300:], y_val=y[300:])
    assert_allclose(routed.validation_score_, model.validation_score_)
    X, rates = X[["age"]], y / years
    held = {"X_val": X[300:], "y_val": rates[300:], "sample_weight_val": years[300:]}
    booster.fit(X[:300], rates[:300], years[:300], **held)
    assert_allclose(model.validation_score_, booster.validation_score_)


def plain_callable(model, X, y):
    return -(y - model.predict(X)).abs().mean() - 1e-3 * model.alpha * np.abs(model.coef_).sum()


@pytest.mark.parametrize("scoring", [log_score, "neg_mean_absolute_error", plain_callable])
def test_the_search_agrees_with_a_grid_search(data, scoring):
    (X, y), alphas = data, [1.0, 0.1, 0.001]
    masks = [(np.arange(400) % 3 != k, np.arange(400) % 3 == k) for k in range(3)]
    model, settings = NegBinRegressor(**EXPOSED), {"cv": masks, "scoring": scoring}
    grid = GridSearchCV(model, {"alpha": alphas}, **settings).fit(X, y)
    polars = pl.DataFrame({name: X[name].tolist() for name in X})
    for frame in (X, polars):
        ours = PenaltySearchCV(model, alphas=alphas, **settings).fit(frame, y)
        ours = pickle.loads(pickle.dumps(ours))
        assert ours.best_params_ == grid.best_params_ | {"l1_ratio": 0.0}
        assert (ours.best_index_, ours.n_splits_) == (grid.best_index_, 3)
        assert_allclose(ours.best_score_, grid.best_score_, 1e-6)
        assert_allclose(ours.score(frame, y), grid.score(X, y), 1e-6)
        assert_allclose(ours.scorer_(ours.best_estimator_, frame, y), grid.score(X, y), 1e-6)


def test_a_plain_callable_beside_weights_and_a_keyword_exposure(data):
    X, y = data
    weights, search = 1 + np.arange(400) % 2, {"alphas": [0.1], "scoring": plain_callable}
    named = PenaltySearchCV(NegBinRegressor(weight_kind="prior", **EXPOSED), **search)
    keyword = PenaltySearchCV(NegBinRegressor(weight_kind="prior"), **search)
    rest, years = X.drop(columns="exposure"), X["exposure"]
    named.fit(X, y, weights), keyword.fit(rest, y, weights, exposure=years)
    assert_allclose(keyword.best_score_, named.best_score_)
    assert_allclose(
        keyword.score(rest, y, exposure=years), plain_callable(named.best_estimator_, X, y)
    )


@pytest.mark.skipif(
    sklearn.__version__.startswith("1.6."), reason="Its default scorer ignores routers."
)
@pytest.mark.parametrize(("to_fit", "to_score"), [(True, True), ("a", "b"), (True, False)])
def test_the_search_routes_metadata_as_a_grid_search_does(data, to_fit, to_score):
    (X, y), rng = data, np.random.default_rng(0)
    names = ["a", "b"] if to_fit == "a" else ["sample_weight"]
    params = {name: rng.uniform(0.2, 2, 400) for name in names} | {"groups": np.arange(400) % 7}
    with sklearn.config_context(enable_metadata_routing=True):
        model = PoissonCountRegressor(**EXPOSED).set_fit_request(sample_weight=to_fit)
        scorer = make_scorer(mean_absolute_error, greater_is_better=False)
        settings = {
            "cv": GroupKFold(2),
            "scoring": scorer.set_score_request(sample_weight=to_score),
        }
        ours, grid = (
            cross_validate(search, X, y, cv=GroupKFold(2), params=params, return_estimator=True)
            for search in (
                PenaltySearchCV(model, alphas=[0.1], **settings),
                GridSearchCV(model, {"alpha": [0.1]}, **settings),
            )
        )
    assert_allclose(ours["test_score"], grid["test_score"], 1e-6)
    assert_allclose(ours["estimator"][0].best_score_, grid["estimator"][0].best_score_, 1e-6)


def test_a_scorer_that_takes_no_weights_is_used_without_them(data):
    model = NegBinRegressor(weight_kind="prior", **EXPOSED)
    search = PenaltySearchCV(model, alphas=[0.1], scoring="neg_max_error")
    with pytest.warns(UserWarning, match="takes no sample_weight"):
        assert search.fit(*data, 1 + np.arange(400) % 2).best_score_ < 0


def test_the_search_refuses_metadata_that_nothing_requests(data):
    with pytest.raises(TypeError, match="'weights'"):
        PenaltySearchCV(NegBinRegressor(), alphas=[0.1]).fit(*data, weights=np.ones(400))


def test_a_scorers_request_changes_in_place():
    scorer = copy.copy(log_score)
    with sklearn.config_context(enable_metadata_routing=True):
        assert scorer.set_score_request(sample_weight="w") is scorer
        assert scorer.get_metadata_routing().score.requests == {"sample_weight": "w"}


def test_the_report_gives_row_numbers_and_no_labels(rows, tmp_path, monkeypatch):
    from matplotlib.text import Text

    drawn, draw = [], Text.draw
    monkeypatch.setattr(
        Text, "draw", lambda text, r: drawn.append(text.get_text()) or draw(text, r)
    )
    rows.index = pd.Index([f"Patient {k}" for k in range(400)])
    analysis = analyze(NegBinRegressor(formula="visits ~ age", **EXPOSED).fit(rows), rows)
    page = analysis.to_html(tmp_path / "report.html").read_text("utf-8")
    assert "Patient" not in page + " ".join(drawn)
    assert f"Row {analysis.influence()['cooks_distance'].argmax()}:" in " ".join(drawn)
