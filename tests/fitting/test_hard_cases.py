"""The true maximum on hard data, and a likelihood that keeps its digits."""

import json

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning

from sklearn_overdisp import NegBinRegressor, PoissonCountRegressor, QuasiPoissonRegressor, analyze

from ..hard_cases import corpus, oracle
from ..support import ROOT, assert_same_fit, errors, params

CASES = {case.name: case for case in corpus.cases(0)}
ANSWERS = json.loads((ROOT / "tests" / "hard_cases" / "answers.json").read_text())


@pytest.mark.parametrize("name", CASES)
def test_reaches_the_oracle(name):
    case, answer = CASES[name], ANSWERS[name]
    model = NegBinRegressor().fit(case.X, case.y, offset=case.offset)
    mu = model.predict(case.X, offset=case.offset)
    assert model.loglike_ == pytest.approx(answer["loglike"], abs=1e-4)
    assert oracle.loglike(case.y, mu, model.theta_).sum() == pytest.approx(model.loglike_, abs=1e-5)
    assert np.isinf(model.theta_) == (answer["theta"] is None)
    assert np.isfinite(errors(model)).all()
    quasi = QuasiPoissonRegressor().fit(case.X, case.y, offset=case.offset)
    assert np.isfinite(errors(quasi)).all()


@pytest.mark.parametrize("name", [f"leverage-{k}" for k in range(10, 20)])
def test_second_peak_is_found_in_large_data(name):
    case, copies = CASES[name], 40_000 // len(CASES[name].y) + 1
    X, y, offset = (np.repeat(each, copies, axis=0) for each in (case.X, case.y, case.offset))
    model = NegBinRegressor().fit(X, y, offset=offset)
    assert model.loglike_ / copies == pytest.approx(ANSWERS[name]["loglike"], abs=1e-6)


def exact_loglike(y, mu, theta):
    with mpmath.workdps(80):
        total, theta = 0, mpmath.mpf(theta)
        for k, m in zip(map(mpmath.mpf, y), map(mpmath.mpf, mu), strict=True):
            total += mpmath.loggamma(k + theta) - mpmath.loggamma(theta) - mpmath.loggamma(k + 1)
            total += k * mpmath.log(m / (m + theta)) - theta * mpmath.log1p(m / theta)
        return float(total)


@pytest.mark.parametrize("mean", [0.7, 30.0, 5e3, 2e4, 1e9])
@pytest.mark.parametrize(
    "theta", [1e-9, 1e-6, 1e-3, 1.0, 11.999, 12.001, 1e3, 1e6, 1e9, 1e12, 6e16, 1e30]
)
def test_loglike_against_high_precision(theta, mean):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30, 1))
    y = rng.poisson(mean * np.exp(0.2 * X[:, 0])).astype(float)
    model = NegBinRegressor(theta=theta).fit(X, y)
    assert model.loglike_ == pytest.approx(exact_loglike(y, model.predict(X), theta), rel=1e-11)


def test_calendar_cubic_equals_the_centred_cubic():
    rng = np.random.default_rng(0)
    year = rng.integers(2010, 2025, 400).astype(float)
    y = rng.negative_binomial(3, 3 / (3 + np.exp(1 + 0.01 * (year - 2017) ** 2)))
    raw, centred = (np.vander(t, 4, increasing=True)[:, 1:] for t in (year, year - 2017))
    first, second = NegBinRegressor().fit(raw, y), NegBinRegressor().fit(centred, y)
    assert_allclose([first.coef_[2], first.bse_[2]], [second.coef_[2], second.bse_[2]], 1e-6)
    assert_allclose(first.predict_interval(raw), second.predict_interval(centred), 1e-6)
    assert_allclose(
        first.wald_test(["x0", "x1", "x2"]).statistic,
        second.wald_test(["x0", "x1", "x2"]).statistic,
        1e-5,
    )
    one, two = analyze(first, raw, y), analyze(second, centred, y)
    assert_allclose(one.influence(), two.influence(), 1e-5, 1e-7)
    assert_allclose(one.irr_table().loc["x2"], two.irr_table().loc["x2"], 1e-5)


@pytest.mark.parametrize("factor", [1e-15, 1e15])
def test_tiny_and_huge_responses(data, factor):
    X, y = data
    base, scaled = (QuasiPoissonRegressor(exposure="exposure").fit(X, y * f) for f in (1, factor))
    assert_allclose(scaled.coef_, base.coef_, 1e-7)
    assert_allclose(scaled.bse_, base.bse_, 1e-7)


def test_levels_of_very_different_size_match_the_closed_form():
    X, y = np.repeat([[0.0], [1.0]], 4, axis=0), np.array([1, 0, 2, 1, 3e13, 2e13, 4e13, 3e13])
    model = PoissonCountRegressor().fit(X, y)
    assert_allclose(params(model), [0, np.log(3e13)], atol=1e-9)
    assert_allclose(errors(model), np.sqrt([1 / 4, 1 / 4 + 1 / 12e13]), 1e-8)


def test_a_wild_row_outside_the_subsample():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40_000, 2))
    y = rng.poisson(np.exp(X[:, 0] / 2)).astype(float)
    X[[7, 20_001, 39_000], 0], y[[7, 20_001, 39_000]] = [1e5, 3e4, 2e5], [3, 0, 8]
    model = PoissonCountRegressor().fit(X, y)
    scores = np.column_stack([np.ones(len(y)), X]).T @ (y - model.predict(X))
    assert np.abs(scores * errors(model)).max() < 1e-6


def test_no_overdispersion_gives_the_poisson_fit():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(200, 2)), rng.binomial(6, 0.5, 200)
    assert_same_fit(NegBinRegressor().fit(X, y), PoissonCountRegressor().fit(X, y))


def test_a_peak_that_rests_on_a_few_large_counts():
    rng = np.random.default_rng(4)
    x, e = rng.normal(size=(150_000, 1)), np.ones(150_000)
    y, few = (
        rng.poisson(0.01 * rng.gamma(0.7, 1 / 0.7, len(e))),
        rng.choice(len(e), 8, replace=False),
    )
    e[few], y[few], x[few] = 1e8, rng.poisson(1e6, 8), 0
    poisson = PoissonCountRegressor().fit(x, y, exposure=e)
    assert NegBinRegressor().fit(x, y, exposure=e).loglike_ >= poisson.loglike_ - 1e-6


def test_a_mean_that_overflows_is_named_as_the_cause():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(8_000, 1))
    y = rng.poisson(np.exp(1 + X[:, 0]) * rng.gamma(2, 0.5, len(X)))
    X[0] = 999
    with pytest.warns(ConvergenceWarning, match="extreme value in X"):
        model = NegBinRegressor(max_iter=30).fit(X, y)
    with np.errstate(all="ignore"), pytest.raises(ValueError, match="need a fit that converged"):
        analyze(model, X, y).irr_table()
