"""The estimators inside scikit-learn."""

import io
import pickle
import re
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import clone, config_context
from sklearn.compose import make_column_transformer
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.inspection import partial_dependence, permutation_importance
from sklearn.metrics import root_mean_squared_error
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict, cross_val_score
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.utils import estimator_checks

from sklearn_overdisp import (
    DataWarning,
    ExposureRegressor,
    NegBinRegressor,
    RankWarning,
    SeparationWarning,
)
from sklearn_overdisp.datasets import make_count_data

from ..support import MAIN, ROOT, TWO_PART, assert_same_fit


def failed_checks(estimator):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        results = estimator_checks.check_estimator(estimator, on_fail=None)
    assert len(results) > 50
    return {each["check_name"]: each["exception"] for each in results if each["status"] == "failed"}


@pytest.mark.parametrize("settings", [{}, {"alpha": 0.01}, {"alpha": 0.01, "l1_ratio": 0.5}])
@pytest.mark.parametrize("estimator", MAIN)
def test_estimator_checks(estimator, settings):
    assert failed_checks(estimator(**settings)) == {}


@pytest.mark.parametrize("estimator", TWO_PART)
@pytest.mark.slow
def test_two_part_checks_fail_only_for_fractional_counts(estimator):
    failed = failed_checks(estimator())
    documented = re.findall(r"`(check_\w+)`", (ROOT / "docs" / "development.md").read_text("utf-8"))
    assert set(failed) == set(documented)
    for name, error in failed.items():
        assert "needs whole counts" in f"{error} {error.__cause__}", name


@pytest.mark.parametrize("estimator", MAIN)
def test_column_names_are_checked(estimator):
    with warnings.catch_warnings():
        for category in (RankWarning, SeparationWarning, DataWarning):
            warnings.simplefilter("ignore", category)
        assert estimator_checks.check_dataframe_column_names_consistency("", estimator()) is None


def preprocessing(**settings):
    return make_column_transformer(
        (StandardScaler(), ["age", "income"]),
        (OneHotEncoder(drop="first"), ["region", "smoker"]),
        verbose_feature_names_out=False,
        **settings,
    )


@pytest.fixture(params=[False, True], ids=["unrouted", "routed"])
def routing(request):
    with config_context(enable_metadata_routing=request.param):
        yield request.param


@pytest.fixture(params=["column", "pipeline", "wrapper"])
def model(request, routing):
    column = NegBinRegressor(exposure="exposure")
    if request.param == "wrapper":
        pipeline = Pipeline([("prepare", preprocessing()), ("model", NegBinRegressor())])
        return ExposureRegressor(pipeline, exposure="exposure")
    scale = make_column_transformer(
        (StandardScaler(), ["age"]), remainder="passthrough", verbose_feature_names_out=False
    )
    pipeline = Pipeline([("prepare", scale.set_output(transform="pandas")), ("model", column)])
    return column if request.param == "column" else pipeline


def by_hand(X, y, **settings):
    """Cross-validate with the exposure passed explicitly."""
    e, rest, predicted, scores = X["exposure"], X.drop(columns="exposure"), np.empty(len(y)), []
    for train, test in KFold(4).split(X):
        fit = NegBinRegressor(**settings).fit(rest.iloc[train], y[train], exposure=e[train])
        predicted[test] = fit.predict(rest.iloc[test], exposure=e[test])
        d2 = fit.score(rest.iloc[test], y[test], exposure=e[test])
        scores.append((-root_mean_squared_error(y[test], predicted[test]), d2))
    return predicted, *np.transpose(scores)


def test_cross_validation_matches_a_loop(data, model):
    X, y = data
    predicted, rmse, d2 = by_hand(X, y)
    assert_allclose(cross_val_predict(model, X, y, cv=4), predicted, 1e-7)
    assert_allclose(cross_val_score(model, X, y, cv=4), d2, 1e-7)
    scores = cross_val_score(model, X, y, cv=4, scoring="neg_root_mean_squared_error")
    assert_allclose(scores, rmse, 1e-7)


def test_parallel_search_matches_a_loop(data, model):
    X, y = data
    key = next(name for name in model.get_params() if name.endswith("theta"))
    search = GridSearchCV(model, {key: [0.2, None]}, cv=4, n_jobs=2).fit(X, y)
    want = [by_hand(X, y, theta=theta)[2].mean() for theta in (0.2, None)]
    assert_allclose(search.cv_results_["mean_test_score"], want, 1e-7)


def test_inspection_clone_and_pickle(data, model):
    X, y = data
    model = pickle.loads(pickle.dumps(clone(model).fit(X, y)))
    importance = permutation_importance(model, X, y, random_state=0).importances_mean
    assert importance[0] > 0.05 > abs(importance[1])
    curve = partial_dependence(model, X, ["age"], grid_resolution=3)
    plain = NegBinRegressor(exposure="exposure").fit(X, y)
    want = [plain.predict(X.assign(age=age)).mean() for age in curve["grid_values"][0]]
    assert_allclose(curve["average"][0], want, 1e-7)


def test_search_with_a_level_that_has_one_row(data, routing):
    X, y = data
    X.loc[np.flatnonzero(y)[0], "region"] = "island"
    model = NegBinRegressor(exposure="exposure", handle_unknown="average")
    search = GridSearchCV(model, {"alpha": [0, 0.1]}, cv=4).fit(X, y)
    want = [by_hand(X, y, alpha=alpha, handle_unknown="average")[2].mean() for alpha in (0, 0.1)]
    assert_allclose(search.cv_results_["mean_test_score"], want, 1e-7)


@pytest.mark.parametrize("threshold", [0, 1])
def test_wrapper_forwards_the_fit_under_the_pipelines_names(data, routing, threshold, tmp_path):
    X, y = data
    steps, weight = preprocessing(sparse_threshold=threshold), np.linspace(1, 2, len(y))
    if routing:  # From scikit-learn 1.10, a scaler asks for the weights unless it is told not to.
        steps.transformers[0][1].set_fit_request(sample_weight=False)
    pipeline = make_pipeline(
        steps, "passthrough", make_pipeline(NegBinRegressor()), memory=str(tmp_path)
    )
    model = ExposureRegressor(pipeline, exposure="exposure").fit(X, y, weight)
    want = NegBinRegressor().fit(steps.fit_transform(X), y, weight, exposure=X["exposure"])
    assert_same_fit(model, want)
    assert list(model.irr_table().index) == ["Intercept", *steps.get_feature_names_out()]
    assert list(model.feature_names_in_) == list(X.columns)
    assert model.predict_interval(X).shape == (len(y), 2)
    assert not hasattr(clone(model), "coef_")


def test_wrapper_routes_weights_to_steps_that_ask(data):
    X, y = data[0][["age", "exposure"]], data[1]
    with config_context(enable_metadata_routing=True):
        scaler = StandardScaler().set_fit_request(sample_weight=True)
        model = ExposureRegressor(make_pipeline(scaler, NegBinRegressor()), exposure="exposure")
        model.fit(X, y, X["age"] / 50)
    assert_allclose(model.estimator_[0].mean_, np.average(X["age"], weights=X["age"]))


@pytest.mark.parametrize(
    "convert", [np.asarray, sparse.csr_matrix, pl.from_pandas, lambda X: X.to_numpy().tolist()]
)
def test_wrapper_takes_every_kind_of_x(data, convert):
    X, y = data[0][["age", "exposure", "income"]], data[1]
    model = ExposureRegressor(make_pipeline(FunctionTransformer(), NegBinRegressor()), exposure=1)
    want = NegBinRegressor(exposure=1).fit(X, y)
    assert_allclose(model.fit(convert(X), y).predict(convert(X)), want.predict(X), 1e-7)


def test_stopping_short_warns(data):
    for estimator in MAIN + TWO_PART:
        with pytest.warns(ConvergenceWarning, match="max_iter"):
            model = estimator(exposure="exposure", max_iter=1).fit(*data)
        assert not model.converged_
        assert model.n_iter_ == 1


@pytest.mark.parametrize("estimator", MAIN)
def test_warm_start_saves_steps_and_changes_nothing(data, estimator):
    X, y = data
    cold = estimator(exposure="exposure").fit(X, y)
    warm = estimator(exposure="exposure", warm_start=np.True_).fit(X, y).fit(X, y)
    assert warm.n_iter_ == 1 < cold.n_iter_
    assert_same_fit(warm, cold)
    for other in (
        X.assign(age=X["age"] * 1e6),
        X.assign(age=-X["age"] * 1e3),
        X.drop(columns="age"),
    ):
        assert_same_fit(warm.fit(X, y).fit(other, y), cold.fit(other, y))


def test_verbose(data, capsys):
    NegBinRegressor().fit(*data)
    assert capsys.readouterr().out == ""
    NegBinRegressor(verbose=1).fit(*data)
    assert "step 1: loss" in capsys.readouterr().out


def test_a_refit_or_failed_fit_leaves_nothing_behind(data):
    X, y = data
    array = X[["age"]].to_numpy()
    model = NegBinRegressor().fit(X, y, exposure=X["exposure"]).fit(array, y)
    assert pickle.dumps(model) == pickle.dumps(NegBinRegressor().fit(array, y))
    with pytest.raises(ValueError, match="negative"):
        model.fit(X, -y)
    assert vars(model) == vars(NegBinRegressor())
    with pytest.raises(NotFittedError):
        model.predict(X)


@pytest.mark.parametrize("estimator", MAIN + TWO_PART)
def test_pickle_is_small_and_plain(estimator):
    sizes, classes = [], set()

    class Spy(pickle.Unpickler):
        def find_class(self, module, name):
            classes.add((module.split(".")[0], name))
            return super().find_class(module, name)

    for n in (500, 5_000):
        X, y = make_count_data(n, zero_inflation=0.3)
        X = X.assign(id=[f"person {k}" for k in range(n)], band=pd.cut(X["age"], [0, 50, 99]))
        model = estimator(exposure="exposure", cov_type="cluster", cluster="id").fit(X, y)
        saved = pickle.dumps(model)
        assert_allclose(Spy(io.BytesIO(saved)).load().predict(X), model.predict(X), 0)
        assert b"person" not in saved
        sizes.append(len(saved))
    assert sizes[1] <= sizes[0] + 16
    assert {name for module, name in classes if module != "numpy"} == {estimator.__name__}


def test_estimator_checks_with_linear_variance():
    assert failed_checks(NegBinRegressor(variance="linear")) == {}
