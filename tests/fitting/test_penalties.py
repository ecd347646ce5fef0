"""Ridge, the elastic net and the path."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, stats
from sklearn.linear_model import PoissonRegressor

from sklearn_overdisp import (
    HurdleRegressor,
    NegBinRegressor,
    PoissonCountRegressor,
    QuasiPoissonRegressor,
    ZeroInflatedRegressor,
    analyze,
    regularization_path,
)
from sklearn_overdisp.datasets import make_count_data

from ..support import MAIN, dummies, jacobian, params


def problem(n, p, seed=0):
    rng = np.random.default_rng(seed)
    X, e = rng.normal(size=(n, p)) * (rng.random((n, p)) < 0.5), rng.uniform(0.5, 2, n)
    return X, rng.poisson(e * np.exp(1 + X[:, :3] @ [0.5, -0.4, 0.3]) * rng.gamma(2, 0.5, n)), e


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("shape", [(200, 6), (30, 50)])
def test_ridge_matches_scikit_learn(shape, intercept):
    X, y, e = problem(*shape)
    ours = PoissonCountRegressor(alpha=0.3, fit_intercept=intercept)
    theirs = PoissonRegressor(
        alpha=0.3, fit_intercept=intercept, solver="newton-cholesky", tol=1e-12
    )
    assert_allclose(params(ours.fit(X, y)), params(theirs.fit(X, y)), atol=1e-9)
    theirs.set_params(alpha=0.3 * len(y) / e.sum()).fit(X, y / e, e)
    assert_allclose(params(ours.fit(X, y, exposure=e)), params(theirs), atol=1e-9)
    theirs.set_params(alpha=0.3).fit(X, y, e)
    assert_allclose(
        params(ours.set_params(weight_kind="prior").fit(X, y, e)), params(theirs), atol=1e-9
    )


@pytest.mark.parametrize("shift", [0, 1e4])
@pytest.mark.parametrize("estimator", MAIN)
def test_ridge_covariance_and_degrees_of_freedom(estimator, shift):
    X, y, e = problem(200, 4)
    model = estimator(alpha=0.2).fit(X + shift, y, exposure=e)
    A, mu = np.column_stack([np.ones(200), X]), model.predict(X + shift, exposure=e)
    information = A.T * (mu / (1 + mu / model.theta_)) @ A
    inverse = np.linalg.inv(information + np.diag([0, 40, 40, 40, 40]))
    assert model.df_resid_ == pytest.approx(200 - np.trace(inverse @ information))
    scale = model.dispersion_ if estimator is QuasiPoissonRegressor else 1
    assert_allclose(
        model.covariance_[1:, 1:], (scale * inverse @ information @ inverse)[1:, 1:], 1e-7
    )
    table = model.irr_table()
    assert table[["ci_lower", "ci_upper", "statistic", "p_value"]].isna().all(axis=None)
    assert "alpha=0" in repr(table)
    assert "alpha=0" in model.summary()
    leverage = analyze(model, X + shift, y, exposure=e).influence()["leverage"]
    assert leverage.sum() == pytest.approx(200 - model.df_resid_)


@pytest.mark.parametrize("l1_ratio", [0.4, 1.0])
@pytest.mark.parametrize("form", ["dense", "sparse", "wide", "large", "categorical"])
def test_elastic_net_matches_glum(form, l1_ratio):
    glum = pytest.importorskip("glum")
    X, y, e = problem(*{"wide": (40, 120), "large": (40_000, 30)}.get(form, (300, 12)))
    matrix, X = X, sparse.csr_array(X) if form == "sparse" else X
    if form == "categorical":
        X, y = make_count_data(300)
        e, X = X["exposure"], X.drop(columns="exposure")
        matrix = dummies(X)[:, 1:]
    model = PoissonCountRegressor(alpha=0.15, l1_ratio=l1_ratio).fit(X, y, exposure=e)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        peer = glum.GeneralizedLinearRegressor(
            family="poisson", alpha=0.15, l1_ratio=l1_ratio, gradient_tol=1e-11, max_iter=1000
        ).fit(matrix, y, offset=np.log(e))
    assert_allclose(params(model), params(peer), atol=1e-6)
    assert list(model.coef_ == 0) == list(peer.coef_ == 0)
    assert (model.coef_ == 0).any()
    assert np.isnan(model.bse_).all()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
@pytest.mark.parametrize(
    ("n", "p", "alpha"), [(300, 10, 0.05), (60, 150, 0.15), (40, 150, 1e-3), (40_000, 20, 0.01)]
)
def test_negative_binomial_optimality(n, p, alpha, l1_ratio, seed):
    X, y, e = problem(n, p, seed)
    X = np.column_stack([X, X[:, 0], np.ones(n), np.zeros(n)])
    model = NegBinRegressor(alpha=alpha, l1_ratio=l1_ratio).fit(X, y, exposure=e)
    mu, coef, theta = model.predict(X, exposure=e), model.coef_, model.theta_
    scores = (y - mu) / (1 + mu / theta)
    pull = X.T @ scores / n - alpha * (1 - l1_ratio) * coef
    assert abs(scores.mean()) < 1e-7
    assert_allclose(pull[coef != 0], alpha * l1_ratio * np.sign(coef[coef != 0]), atol=1e-7)
    assert (np.abs(pull[coef == 0]) <= alpha * l1_ratio + 1e-7).all()
    if np.isinf(theta):
        assert np.sum((y - mu) ** 2 - y) <= 0
    else:
        slope = jacobian(
            lambda t: stats.nbinom.logpmf(y, t, t / (t + mu)).mean(), np.array([theta])
        )
        assert abs(slope[0] * theta) < 1e-6


def test_lasso_with_timestamps():
    X, y, _ = problem(300, 3)
    near, far = (
        PoissonCountRegressor(alpha=0.05, l1_ratio=1).fit(X + s * np.eye(3)[0], y)
        for s in (0, 1.7e9)
    )
    assert_allclose(far.coef_, near.coef_, 1e-5)


@pytest.mark.parametrize("n", [400, 40_000])
@pytest.mark.parametrize("l1_ratio", [0.5, 1])
@pytest.mark.parametrize("estimator", [PoissonCountRegressor, NegBinRegressor])
def test_path_equals_separate_fits(estimator, l1_ratio, n):
    X, y = make_count_data(n)
    model = estimator(exposure="exposure", l1_ratio=l1_ratio)
    path = regularization_path(model, X, y, alphas=12, eps=1e-4)
    assert not hasattr(model, "coef_")
    assert not path.coefs[0].any()
    assert model.set_params(alpha=path.alphas[0] * 0.9999).fit(X, y).coef_.any()
    assert list(path.table().columns) == list(model.coef_names_)
    for k in (0, 3, 8, 11):
        model.set_params(alpha=path.alphas[k]).fit(X, y)
        assert_allclose([path.intercepts[k], *path.coefs[k]], params(model), atol=1e-7)
        assert_allclose(path.thetas[k], model.theta_, 1e-6)


def test_path_with_listed_alphas_and_its_refusals(data):
    path = regularization_path(PoissonCountRegressor(), *data, alphas=[0.1, 1])
    assert_allclose(path.coefs[1], PoissonCountRegressor(alpha=0.1).fit(*data).coef_, 1e-7)
    with pytest.raises(ValueError, match="l1_ratio=0"):
        regularization_path(PoissonCountRegressor(), *data)
    with pytest.raises(ValueError, match="not a HurdleRegressor"):
        regularization_path(HurdleRegressor(), *data)


def test_path_starts_beyond_a_second_peak():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 20))
    y = rng.negative_binomial(1, 1 / (1 + np.exp(1.5 + X[:, 0])))
    path = regularization_path(NegBinRegressor(l1_ratio=1), X, y, alphas=2)
    assert not path.coefs[0].any()
    assert NegBinRegressor(l1_ratio=1, alpha=path.alphas[0] * 0.9999).fit(X, y).coef_.any()


@pytest.mark.parametrize("seed", [0, 3, 8])
def test_a_ridge_variance_is_never_negative(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(60, 2)) * [1, 0.2]
    y = rng.negative_binomial(2, 2 / (2 + np.exp(1 + 5 * X[:, 1])))
    model, robust = (
        ZeroInflatedRegressor(alpha=1, cov_type=kind).fit(X, y) for kind in ("model", "HC0")
    )
    assert (model.bse_ > 0).all()
    assert_allclose(model.covariance_, robust.covariance_)
    assert "HC0" in str(model.summary())
