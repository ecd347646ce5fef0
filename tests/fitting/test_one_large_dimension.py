"""Problems that are large in one direction give the right answer, without a dense detour."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.signal import lfilter

from benchmarks.measure import allocated
from sklearn_overdisp import (
    HurdleRegressor,
    NegBinRegressor,
    PenaltySearchCV,
    PoissonCountRegressor,
    RankWarning,
    analyze,
    regularization_path,
)


def correlated(n_columns, slopes):
    rng = np.random.default_rng(0)
    X = lfilter([0.75**0.5], [1, -0.5], rng.normal(size=(200, n_columns)), axis=1)
    return X, rng.poisson(np.exp(X[:, :3] @ slopes))


@pytest.mark.parametrize(
    ("model", "slopes"),
    [
        (PoissonCountRegressor(alpha=1, l1_ratio=1), [5, 3, -2]),
        (NegBinRegressor(alpha=0.2, l1_ratio=0.6), [1, 0.6, -0.4]),
    ],
)
def test_a_wide_lasso_meets_its_conditions(model, slopes):
    X, y = correlated(5_000, slopes)
    assert allocated(lambda: model.fit(X, y)) < 50
    mu, strength = model.predict(X), model.alpha * model.l1_ratio
    pull = X.T @ ((y - mu) / (1 + mu / model.theta_)) / 200 - (model.alpha - strength) * model.coef_
    want = np.where(model.coef_, strength * np.sign(model.coef_), pull.clip(-strength, strength))
    assert_allclose(pull, want, atol=1e-6)
    saved = pickle.dumps(model)
    assert len(saved) < 2e6
    assert pickle.loads(saved).covariance_.shape == (5_001, 5_001)
    assert analyze(model, X, y).residuals("response").sum() == pytest.approx(
        (y - mu).sum(), abs=1e-5
    )


def test_wide_paths_and_searches_equal_single_fits():
    X, y = correlated(300, [1, 0.6, -0.4])
    X = pd.DataFrame(X).add_prefix("x").assign(f=list("abcd") * 50)
    model = NegBinRegressor(l1_ratio=1, variance="linear")
    path = regularization_path(model, X, y, alphas=4, eps=0.1)
    assert not path.coefs[0].any()
    assert_allclose(
        path.coefs[-1], model.set_params(alpha=path.alphas[-1]).fit(X, y).coef_, atol=1e-6
    )
    assert PenaltySearchCV(model, alphas=path.alphas, cv=2).fit(X, y).coef_[0] > 0.5


def test_sparse_duplicates_stay_sparse():
    rng = np.random.default_rng(0)
    X = sparse.random_array((40_000, 200), density=0.02, format="csr", random_state=rng)
    y, model = rng.poisson(2, 40_000), PoissonCountRegressor()
    with pytest.warns(RankWarning):
        assert allocated(lambda: model.fit(sparse.hstack([X, 3 * X], "csr"), y)) < 50
    assert_allclose(model.bse_[:200], PoissonCountRegressor().fit(X, y).bse_)


def test_limits_are_refused_at_once():
    X = pd.DataFrame({"f": pd.Categorical(np.arange(9_000))})
    for model, limit in (HurdleRegressor(), "10,000"), (NegBinRegressor(cov_type="HC1"), "8,000"):
        with pytest.raises(ValueError, match=f"limit is {limit}"):
            model.fit(X, np.ones(9_000))


def test_a_wide_lasso_finds_the_peak_that_needs_more_columns():
    rng = np.random.default_rng(3)
    X = rng.normal(size=(60, 250))
    y = rng.poisson(np.exp(3 + 0.4 * X[:, 5:9].sum(axis=1)) * rng.gamma(2, 0.5, 60))
    free, poisson = (
        kind(alpha=0.4, l1_ratio=1).fit(X, y) for kind in (NegBinRegressor, PoissonCountRegressor)
    )
    assert free.theta_ == np.inf
    assert_allclose(free.coef_, poisson.coef_, atol=1e-6)
    X, y = X[:, :190], rng.poisson(np.exp(3 + 0.4 * X[:, 5]) * rng.gamma(2, 0.5, (8, 60)))
    thetas = np.array([NegBinRegressor(alpha=0.15, l1_ratio=1).fit(X, each).theta_ for each in y])
    assert not (np.isfinite(thetas) & (thetas > 1e9)).any()
