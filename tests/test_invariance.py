"""Seeded properties: each change to the data moves only what it should."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sklearn_overdisp.datasets import make_count_data

from .support import MAIN, assert_same_fit


@pytest.fixture(
    params=[(e, seed) for e in MAIN for seed in range(4)], ids=lambda p: f"{p[0].__name__}-{p[1]}"
)
def case(request):
    estimator, seed = request.param
    rng = np.random.default_rng(seed)
    X, y = make_count_data(int(rng.integers(60, 300)), theta=rng.uniform(0.3, 5), random_state=rng)

    def fit(X=X, y=y, **settings):
        return estimator(exposure="exposure", **settings).fit(X, y)

    return fit, X, y, rng


def assert_same_predictions(first, X, second, other):
    assert_allclose(first.predict_interval(X), second.predict_interval(other), 1e-7)
    assert_allclose([first.theta_, first.deviance_], [second.theta_, second.deviance_], 1e-7)


def test_rescaling_and_shifting_a_column(case):
    fit, X, _, rng = case
    factor = 10 ** rng.uniform(-9, 9)
    other = X.assign(age=factor * (X["age"] + 1e5))
    base, scaled, scale = fit(), fit(other), [factor, 1, 1, 1, 1, 1]
    assert_allclose(scaled.coef_ * scale, base.coef_, 1e-7)
    assert_allclose(scaled.bse_ * scale, base.bse_, 1e-7)
    assert_same_predictions(base, X, scaled, other)


def test_reordering_rows(case):
    fit, X, y, rng = case
    order = rng.permutation(len(y))
    assert_same_fit(fit(X.iloc[order], y.iloc[order]), fit(), 1e-9)


def test_changing_the_reference(case):
    fit, X, *_ = case
    base, other = fit(), fit(reference={"region": "north"})
    assert_allclose(other.coef_[3:], np.append(0, base.coef_[4:]) - base.coef_[3], 1e-7)
    assert_allclose(other.bse_[:4], base.bse_[:4], 1e-7)
    assert_same_predictions(base, X, other, X)


@pytest.mark.parametrize("alpha", [0, 0.3])
def test_changing_the_unit_of_exposure(case, alpha):
    fit, X, _, rng = case
    factor = 10 ** rng.uniform(-9, 9)
    base, scaled = fit(alpha=alpha), fit(X.assign(exposure=X["exposure"] * factor), alpha=alpha)
    assert scaled.intercept_ + np.log(factor) == pytest.approx(base.intercept_, abs=1e-8)
    scaled.intercept_ = base.intercept_
    assert_same_fit(scaled, base)
