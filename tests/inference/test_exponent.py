"""Mistaken exposures and weights, which the exponent of y on them gives away."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, stats

from sklearn_overdisp import (
    DataWarning,
    ExposureRegressor,
    NegBinRegressor,
    PoissonCountRegressor,
    QuasiPoissonRegressor,
    ZeroInflatedRegressor,
    analyze,
    regularization_path,
)

from ..support import MAIN


def towns(n=800, exponent=1.0, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"a": rng.normal(size=n), "b": rng.normal(size=n)})
    X["coast"] = rng.choice(["east", "west"], n)
    people = np.round(np.exp(9 + 0.7 * X["b"] + rng.normal(size=n)))
    mean = 50 * (people / 8_000) ** exponent * np.exp(0.3 * X["a"])
    return X, pd.Series(rng.poisson(mean * rng.gamma(8, 1 / 8, n))), people


@pytest.mark.parametrize("n", [100, 40_000])
@pytest.mark.parametrize(
    "settings", [{}, {"alpha": 0.1, "l1_ratio": 0.5}, {"fit_intercept": False}]
)
@pytest.mark.parametrize("estimator", MAIN)
def test_each_mistake(estimator, settings, n):
    X, y, people = towns(n)
    for kind in ("auto", "exposure"):
        for counts in (y, y / 3):
            with pytest.raises(ValueError, match=r"in step with.*fit\(X, y, exposure=weights\)"):
                estimator(weight_kind=kind, **settings).fit(X, counts, people / 7)
    for rates in (y / people, (1e5 * y / people).round(1)):
        for given in ({"exposure": people}, {"offset": np.log(people)}):
            with pytest.raises(ValueError, match="a rate already"):
                estimator(**settings).fit(X, rates, **given)
    with pytest.warns(DataWarning, match="faster than the exposure column 'people'.*offset="):
        estimator(exposure="people", **settings).fit(X.assign(people=np.log(people)), y)
    for weight in (people, people / people.mean()):
        with pytest.raises(ValueError, match="given twice"):
            estimator(**settings).fit(X, y, weight, exposure=people)


def test_every_way_of_fitting_is_checked():
    X, y, people = towns()
    frame, numbers = X.assign(people=people), sparse.csr_array(X[["a", "b"]].to_numpy())
    lazy = dd.from_pandas(frame.assign(y=y), 3)
    for call in (
        lambda: NegBinRegressor().fit(lazy, "y", "people"),
        lambda: NegBinRegressor().fit(numbers, y, people),
        lambda: ZeroInflatedRegressor(zero_features=[]).fit(X, y, people),
        lambda: regularization_path(PoissonCountRegressor(l1_ratio=1), X, y, people, alphas=3),
    ):
        with pytest.raises(ValueError, match="in step with"):
            call()
    with pytest.raises(ValueError, match=r"a rate already.*'people'"):
        ExposureRegressor(NegBinRegressor(), exposure="people").fit(frame, y / people)


def test_a_logged_exposure_is_seen_where_age_hides_it():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"age": np.tile(np.arange(50.0, 100), 8)})
    people = 9e4 * np.exp(-(X["age"] - 50) / 12 + 0.4 * rng.normal(size=400))
    y = rng.poisson(people * np.exp(-13 + 0.11 * X["age"]))
    assert np.corrcoef(y, people)[0, 1] < 0
    with pytest.warns(DataWarning, match="faster than the exposure"):
        PoissonCountRegressor().fit(X, y, exposure=np.log(people))
    with pytest.raises(ValueError, match="in step with"):
        PoissonCountRegressor().fit(X, y, np.round(people))


@pytest.mark.parametrize("n", [15, 40, 800])
def test_sound_input_raises_no_alarm(n):
    for seed in range(15):
        X, y, people = towns(n, seed=seed)
        model, level = QuasiPoissonRegressor(), towns(n, 0, seed)[1]
        model.fit(X, y / 3, exposure=people).fit(X, y / people, people)
        model.fit(X, towns(n, 0.6, seed)[1] / 3, exposure=people)
        model.fit(X, level, exposure=people)
        for kind in ("prior", "frequency"):
            QuasiPoissonRegressor(weight_kind=kind).fit(X, y, people, exposure=people)
            QuasiPoissonRegressor(weight_kind=kind).fit(X, y, people)
        QuasiPoissonRegressor(weight_kind="exposure").fit(X, level, people)
        with pytest.warns(DataWarning, match="read as prior"):
            model.fit(X, level, people / people.mean())


def test_exposure_test_is_the_coefficient_of_the_logarithm(tmp_path):
    X, y, people = towns(exponent=0.8)
    model = NegBinRegressor().fit(X, y, exposure=people)
    analysis = analyze(model, X, y, exposure=people)
    free = NegBinRegressor(theta=model.theta_, cov_type="HC3").fit(X.assign(z=np.log(people)), y)
    scaled = NegBinRegressor(theta=model.theta_).fit(X.assign(z=np.log(people)), y)
    error = max(free.bse_[-1], scaled.bse_[-1] * scaled.dispersion_**0.5)
    result, t = analysis.exposure_test(), (free.coef_[-1] - 1) / error
    assert_allclose([result.estimate, *result], [free.coef_[-1], t, 2 * stats.t.sf(-t, 795)], 1e-4)
    assert abs(result.estimate - 0.8) < 3 * error
    page = analysis.to_html(tmp_path / "report.html", figures=False).read_text("utf-8")
    assert "not proportional to the exposure" in page


def test_exposure_test_says_when_it_cannot_judge():
    X, y, people = towns()
    with pytest.raises(ValueError, match="needs an exposure"):
        analyze(NegBinRegressor().fit(X, y), X, y).exposure_test()
    X = X.assign(size=np.log(people), people=people)
    result = analyze(NegBinRegressor(exposure="people").fit(X, y), X, y).exposure_test()
    assert np.isnan(result.p_value)
    assert "determine the exposure" in result.note


@pytest.mark.parametrize("n", [50, 500])
@pytest.mark.slow
def test_size_of_exposure_test(n):
    def p_value(seed):
        X, y, people = towns(n, seed=seed)
        model = PoissonCountRegressor().fit(X, y, exposure=people)
        return analyze(model, X, y, exposure=people).exposure_test().p_value

    assert 0.012 < np.mean([p_value(seed) < 0.05 for seed in range(300)]) < 0.088


@pytest.mark.parametrize("closeness", [0.9, 0.98])
@pytest.mark.parametrize("kind", ["auto", "exposure"])
def test_a_predictor_that_follows_the_population_hides_nothing(closeness, kind):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(2_000, 2))
        people = np.exp(9 + 1.6 * (X @ [closeness, (1 - closeness**2) ** 0.5]))
        y = rng.poisson(people / 200 * rng.gamma(2, 1 / 2, 2_000))
        with pytest.raises(ValueError, match="in step with"):
            PoissonCountRegressor(weight_kind=kind).fit(X[:, :1], y, people)
