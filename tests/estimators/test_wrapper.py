"""ExposureRegressor around pipelines, selectors, searches and other libraries' regressors."""

import inspect
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import clone, config_context
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    AdaBoostRegressor,
    BaggingRegressor,
    HistGradientBoostingRegressor,
    StackingRegressor,
    VotingRegressor,
)
from sklearn.exceptions import NotFittedError
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.feature_selection import RFE, RFECV, SelectFromModel, SequentialFeatureSelector
from sklearn.frozen import FrozenEstimator
from sklearn.impute import IterativeImputer
from sklearn.linear_model import LinearRegression, PoissonRegressor
from sklearn.metrics import d2_tweedie_score, get_scorer, mean_poisson_deviance
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_validate
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, TargetEncoder
from sklearn.utils.validation import check_is_fitted

from sklearn_overdisp import (
    DataWarning,
    ExposureRegressor,
    HurdleRegressor,
    NegBinRegressor,
    PoissonCountRegressor,
    analyze,
)

from ..support import assert_same_fit


@pytest.fixture(params=[False, True], ids=["unrouted", "routed"], autouse=True)
def routing(request):
    with config_context(enable_metadata_routing=request.param):
        yield request.param


@pytest.fixture
def fleets():
    """Size goes with the exposure, and only risk with the rate."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"size": rng.normal(size=600), "risk": rng.normal(size=600)})
    X["years"] = np.exp(2 + X["size"] + 0.3 * rng.normal(size=600))
    return X, rng.poisson(0.3 * X["years"] * np.exp(0.4 * X["risk"]) * rng.gamma(4, 1 / 4, 600))


def wrap(*steps):
    return ExposureRegressor(make_pipeline(*steps) if steps[1:] else steps[0], exposure="years")


def test_steps_see_rates_and_scalers_no_weights(fleets):
    X, y = fleets
    X = X.assign(trade=pd.qcut(X["size"], 4, labels=False))
    prepare = make_column_transformer(
        (TargetEncoder(smooth=0.0), ["trade"]), (StandardScaler(), ["size"])
    )
    encoder, scaler = wrap(prepare, NegBinRegressor()).fit(X, y).estimator_[0].transformers_[:2]
    assert_allclose(encoder[1].encodings_[0], (y / X["years"]).groupby(X["trade"]).mean())
    assert_allclose(scaler[1].mean_, X["size"].mean())


@pytest.mark.parametrize(
    "selector",
    [
        SelectFromModel(NegBinRegressor(), max_features=1),
        RFE(NegBinRegressor(), n_features_to_select=1),
        SequentialFeatureSelector(NegBinRegressor(), n_features_to_select=1, cv=2),
        make_pipeline(StandardScaler(), SelectFromModel(PoissonRegressor(), max_features=1)),
    ],
    ids=lambda each: type(each).__name__,
)
def test_selectors_choose_by_the_rate(fleets, selector):
    X, y = fleets
    model = wrap(StandardScaler(), selector, NegBinRegressor()).fit(X, y)
    assert list(model.coef_names_) == ["risk"]
    if isinstance(selector, SelectFromModel):
        want = NegBinRegressor(exposure="years").fit(X, y)
        assert model.estimator_[1].estimator_.theta_ == pytest.approx(want.theta_)


@pytest.mark.parametrize(
    "around",
    [
        lambda model: RFE(model, n_features_to_select=2),
        lambda model: RFECV(model, min_features_to_select=2, scoring="neg_mean_poisson_deviance"),
        lambda model: RFECV(model, min_features_to_select=2),
        lambda model: GridSearchCV(model, {"alpha": [0, 100]}),
        lambda model: GridSearchCV(make_pipeline(StandardScaler(), model), {}),
        lambda model: GridSearchCV(
            make_pipeline(model), {make_pipeline(model).steps[0][0]: [model]}
        ),
    ],
)
@pytest.mark.parametrize("whole", [False, True])
def test_our_regressor_inside_a_meta_estimator_is_the_same_model(fleets, around, whole):
    X, y = fleets
    if whole:  # Whole rates and whole exposures would otherwise pass for prior weights.
        X = X.assign(years=1 + np.arange(600) % 2)
        y = y * X["years"]
    model, want = wrap(around(NegBinRegressor())), NegBinRegressor(exposure="years").fit(X, y)
    assert_allclose(pickle.loads(pickle.dumps(model.fit(X, y))).predict(X), want.predict(X), 1e-6)
    assert_allclose(model.predict_rate(X), want.predict_rate(X), 1e-6)
    assert_allclose(
        analyze(model, X, y).fit_statistics(), analyze(want, X, y).fit_statistics(), 1e-6
    )
    with pytest.raises(ValueError, match=r"sample_weight cannot be used.*another theta"):
        model.fit(X, y, np.linspace(1, 2, 600))


def test_a_hurdle_inside_a_search_predicts_with_the_exposure(fleets):
    X, y = fleets
    want = HurdleRegressor(exposure="years").fit(X, y).predict(X)
    assert_allclose(
        wrap(GridSearchCV(HurdleRegressor(), {}, cv=2)).fit(X, y).predict(X), want, 1e-6
    )


@pytest.mark.parametrize("scoring", [None, "neg_mean_poisson_deviance"])
def test_a_search_inside_scores_by_exposure_and_takes_groups(fleets, scoring):
    X, y = fleets
    rest, years, groups, want = X[["size", "risk"]], X["years"], np.arange(600) % 7, []
    for train, test in GroupKFold(3).split(X, y, groups):
        fit = NegBinRegressor(exposure="years").fit(X.iloc[train], y[train])
        pair, weight = ((y / years)[test], fit.predict_rate(rest.iloc[test])), years[test]
        d2 = d2_tweedie_score(*pair, sample_weight=weight, power=1)
        want.append(-mean_poisson_deviance(*pair, sample_weight=weight) if scoring else d2)
    steps = make_pipeline(StandardScaler(), NegBinRegressor())
    model = wrap(GridSearchCV(steps, {}, cv=GroupKFold(3), scoring=scoring))
    assert model.fit(X, y, groups=groups).best_score_ == pytest.approx(np.mean(want))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "regressor",
    [
        HistGradientBoostingRegressor(loss="poisson", max_iter=10),
        PoissonRegressor(),
        AdaBoostRegressor(n_estimators=3, random_state=0),
        VotingRegressor([("a", PoissonRegressor()), ("b", PoissonRegressor(alpha=0.1))]),
        StackingRegressor([("a", PoissonRegressor())], PoissonRegressor()),
    ],
    ids=lambda each: type(each).__name__,
)
def test_any_regressor_is_fitted_to_rates(fleets, regressor, weighted):
    X, y = fleets
    rest, years, weight = X[["size", "risk"]], X["years"], np.linspace(1, 3, 600) ** weighted
    model = wrap(regressor).fit(X, y, weight if weighted else None)
    with config_context(enable_metadata_routing=False):
        rates = clone(regressor).fit(rest, y / years, sample_weight=years * weight).predict(rest)
    assert_allclose([model.predict_rate(rest), model.predict(X) / years], [rates, rates], 1e-6)
    assert model.score(X, y) == pytest.approx(d2_tweedie_score(y, rates * years, power=1))
    logged = X.assign(years=np.log(years))
    model = ExposureRegressor(regressor, offset="years").fit(logged, y, weight)
    assert model.predict(logged).sum() == pytest.approx(years @ rates, 0.05)


def test_rows_without_exposure_and_bad_input(fleets):
    X, y = fleets
    model, idle = wrap(PoissonRegressor(tol=1e-10)), X.assign(years=X["years"] * (y > 0))
    want = clone(model).fit(X[y > 0], y[y > 0]).predict(X) * (y > 0)
    assert_allclose(model.fit(idle, y).predict(idle), want, 1e-6)
    for call, message in [
        (lambda: model.predict(X.assign(years=-1)), "'years' has negative values"),
        (lambda: model.predict(X[["size", "risk"]]), "lacks the exposure column 'years'"),
        (lambda: model.fit(idle, y + 1), "events without exposure"),
        (lambda: model.fit(X, y, X["years"]), "given twice"),
        (lambda: wrap(KNeighborsRegressor()).fit(X, y), "takes sample_weight.*KNeighbors"),
        (lambda: wrap(LinearRegression()).fit(X, y).score(X.assign(risk=-99), y), "negative"),
        (lambda: wrap(RFE(NegBinRegressor())).fit(X, y / X["years"]), "a rate already"),
        (lambda: wrap(AdaBoostRegressor(NegBinRegressor())).fit(X, y), "resamples"),
        (lambda: wrap(BaggingRegressor(NegBinRegressor())).fit(X, y), "resamples"),
        (lambda: wrap(NegBinRegressor()).fit(X, y, offset=X["risk"]), "column of X only"),
        (lambda: wrap(RFE(NegBinRegressor(exposure=0))).fit(X, y), "given twice"),
        (lambda: RFE(NegBinRegressor(exposure="years")).fit(X, y), "RFE.*ExposureRegressor"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_selector_out_of_reach_is_refused_and_an_imputer_is_left_alone(fleets):
    X, y = fleets
    hidden = make_column_transformer((SelectFromModel(PoissonRegressor()), ["size", "risk"]))
    with pytest.raises(ValueError, match="cannot reach a selector"):
        wrap(hidden, NegBinRegressor()).fit(X, y)
    holes = X.assign(size=X["size"].where(X.index % 9 > 0))
    imputer = IterativeImputer(LinearRegression())
    want = NegBinRegressor().fit(imputer.fit_transform(holes.iloc[:, :2]), y, exposure=X["years"])
    assert_same_fit(wrap(imputer, NegBinRegressor()).fit(holes, y), want)


def test_only_the_methods_of_the_wrapped_estimator_are_offered(fleets):
    ours = {"irr_table", "summary", "contrast", "pairwise", "wald_test", "sample"}
    ours |= {"predict_interval", "predict_distribution"}
    every = ours | {"odds_ratio_table", "predict_zero_probability"}
    for last, want in (
        (PoissonRegressor(), set()),
        (NegBinRegressor(), ours),
        (HurdleRegressor(), every),
    ):
        model = wrap(StandardScaler(), last)
        for each in (model, clone(model).fit(*fleets)):
            assert {name for name in every if hasattr(each, name)} == want
    assert list(inspect.signature(each.predict_interval).parameters) == ["X", "kind", "confidence"]
    with pytest.raises(NotFittedError):
        model.irr_table()


@pytest.mark.parametrize("last", [NegBinRegressor(), PoissonRegressor()], ids=str)
def test_it_counts_as_fitted(fleets, last):
    X, y = fleets
    model = wrap(StandardScaler(), last)
    with pytest.raises(NotFittedError):
        check_is_fitted(model)
    check_is_fitted(model.fit(X, y))
    check_is_fitted(model.estimator_)
    for frozen in (FrozenEstimator(model), wrap(FrozenEstimator(model.estimator_))):
        assert_allclose(clone(frozen).fit(X[:9], y[:9]).predict(X), model.predict(X))
    if isinstance(last, NegBinRegressor):
        assert_allclose(*(analyze(m, X, y).drop1() for m in (model, FrozenEstimator(model))))


@pytest.mark.parametrize("routing", [True], indirect=True)
def test_requests_are_followed(fleets):
    X, y = fleets
    weight = 1.0 + 9 * (X["risk"] > 0)
    for request, metadata in [(False, {"sample_weight": weight}), ("w", {"w": weight})]:
        scaler = StandardScaler().set_fit_request(sample_weight=request or True)
        last = PoissonCountRegressor().set_fit_request(sample_weight=request)
        model = wrap(scaler, last.set_score_request(sample_weight=request)).fit(X, y, **metadata)
        used = weight if request else None
        want = PoissonCountRegressor(exposure="years").fit(X, y, used)
        assert_allclose(model.predict(X), want.predict(X))
        assert_allclose(model.estimator_[0].mean_[1], np.average(X["risk"], weights=weight))
        assert model.score(X, y, **metadata) == pytest.approx(want.score(X, y, used))
    for call in (model.score, model.fit):
        with pytest.raises(TypeError, match="'v', which no step requests"):
            call(X, y, v=weight)

    plain = PoissonCountRegressor(exposure="years")
    inner, outer = PoissonCountRegressor(), wrap(PoissonCountRegressor())
    for each in (plain, inner, outer):
        each.set_fit_request(sample_weight="w")
    scores = [
        cross_validate(each, X, y, params=metadata, scoring=get_scorer("r2"))["test_score"]
        for each in (plain, wrap(inner), outer)
    ]
    assert_allclose(scores[1:], [scores[0]] * 2)


def test_a_regressor_that_takes_tiny_rates_for_converged_warns(fleets):
    X, y = fleets
    with pytest.warns(DataWarning, match="took no step.*larger unit"):
        wrap(PoissonRegressor()).fit(X.assign(years=1e6 * X["years"]), y)
