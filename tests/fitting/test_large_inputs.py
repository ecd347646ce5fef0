"""What only large input does: subsamples, threads and stale information. Nothing here is timed."""

import threading
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from joblib import Parallel, delayed
from numpy.testing import assert_allclose
from scipy import sparse, special
from threadpoolctl import threadpool_info, threadpool_limits

from benchmarks import workloads
from sklearn_overdisp import NegBinRegressor, QuasiPoissonRegressor, analyze

from ..support import assert_same_fit, errors


def assert_at_the_maximum(model, X, y, e):
    """Check the score equations and the errors against plain matrix algebra."""
    matrix = pd.get_dummies(X, drop_first=True, dtype=float) if isinstance(X, pd.DataFrame) else X
    A = sparse.hstack([np.ones((len(y), 1)), sparse.csr_array(matrix)], format="csr")
    mu, theta = model.predict(X, exposure=e), model.theta_
    covariance = np.linalg.inv((A.T @ A.multiply((mu / (1 + mu / theta))[:, None])).toarray())
    score = A.T @ ((y - mu) / (1 + mu / theta))
    assert score @ covariance @ score < 1e-12
    scale = model.dispersion_ if isinstance(model, QuasiPoissonRegressor) else 1
    assert_allclose(errors(model), np.sqrt(scale * np.diag(covariance)), 1e-7)
    if np.isfinite(theta):
        slopes = special.digamma(y + theta) - special.digamma(theta) - np.log1p(mu / theta)
        assert abs((slopes + (mu - y) / (mu + theta)).sum() * model.theta_bse_) < 1e-5


@pytest.mark.parametrize("estimator", [QuasiPoissonRegressor, NegBinRegressor])
@pytest.mark.parametrize("order", ["drawn", "sorted"])
@pytest.mark.parametrize("name", ["dense", "wide", "categorical", "rare levels", "sparse"])
@pytest.mark.slow
def test_the_subsample_is_only_a_start(name, order, estimator):
    if name in ("categorical", "rare levels"):
        X, y, e = workloads.categorical(80_000)
        X = X.drop(columns="f500")
        if name == "rare levels":
            rare = np.zeros(len(y), int)
            rare[np.flatnonzero(y)[:10]] = np.arange(10) // 2 + 1
            X = X.assign(rare=pd.Categorical(rare))
    elif name == "sparse":
        rng = np.random.default_rng(0)
        X, (_, y, e) = (
            sparse.random(70_000, 100, 0.08, "csr", random_state=rng),
            workloads.dense(70_000, 2),
        )
    else:
        X, y, e = workloads.dense(*{"dense": (70_000, 8), "wide": (35_000, 60)}[name])
    if order == "sorted":
        rows = np.argsort(y)
        X, y, e = X.iloc[rows] if isinstance(X, pd.DataFrame) else X[rows], y[rows], e[rows]
    assert_at_the_maximum(estimator().fit(X, y, exposure=e), X, y, e)


@pytest.mark.parametrize("seed", range(6))
def test_poisson_counts_fall_on_the_right_side_of_the_boundary(seed):
    rng = np.random.default_rng(seed)
    X, e = rng.normal(size=(50_000, 10)), np.ones(50_000)
    y = rng.poisson(np.exp(1 + X[:, 0] / 3))
    model, mu = (
        NegBinRegressor().fit(X, y, exposure=e),
        QuasiPoissonRegressor().fit(X, y).predict(X),
    )
    assert np.isinf(model.theta_) == (np.sum((y - mu) ** 2 - y) <= 0)
    assert model.converged_


def threads_during(call):
    seen = set()
    threading.setprofile(lambda *_: seen.add(threading.get_ident()))
    try:
        return call(), len(seen)
    finally:
        threading.setprofile(None)


def test_threads_respect_limits_and_change_nothing():
    X, y, e = workloads.dense(140_000, 5)
    before = [each["num_threads"] for each in threadpool_info()]

    def fit(n=None):
        return NegBinRegressor().fit(X[:n], y[:n], exposure=e[:n])

    with threadpool_limits(1):
        alone, extra = threads_during(fit)
    assert extra == 0
    assert threads_during(lambda: fit(2_000))[1] == 0
    for model in (fit(), *Parallel(3, backend="threading")(delayed(fit)() for _ in range(3))):
        assert_same_fit(model, alone, 1e-10)
    assert [each["num_threads"] for each in threadpool_info()] == before


@pytest.mark.parametrize("convert", [np.asarray, np.asfortranarray, pd.DataFrame])
@pytest.mark.parametrize("in_x", [False, True])
@pytest.mark.slow
def test_x_is_not_copied(convert, in_x):
    X, y, e = workloads.dense(1_000_000)
    size, X = X.nbytes, convert(np.insert(X, 7, e, axis=1) if in_x else X)
    with threadpool_limits(2):
        tracemalloc.start()
        NegBinRegressor(exposure=7 if in_x else None).fit(X, y, exposure=None if in_x else e)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < size / 2


@pytest.mark.parametrize("seed", [41, 196, 254, 283, 331])
def test_a_rare_column_converges_although_the_others_do_so_sooner(seed):
    rng, n = np.random.default_rng(seed), 4_000
    X = np.c_[rng.normal(size=n), np.arange(n) < 3]
    y = rng.poisson(np.exp(1 + 0.1 * X[:, 0]))
    y[0] = max(y[0], 1)
    assert_at_the_maximum(QuasiPoissonRegressor().fit(X, y, exposure=np.ones(n)), X, y, np.ones(n))


@pytest.mark.parametrize(("formula", "held"), [("x", False), ("s(x)", True), ("x * g", True)])
def test_blas_is_held_to_one_thread_where_the_terms_make_a_fit_large(formula, held, monkeypatch):
    rng, seen = np.random.default_rng(0), set()
    X = pd.DataFrame({"x": rng.normal(size=2_000), "g": pd.Categorical(np.arange(2_000) % 100)})

    def note_threads(*_, **__):
        seen.update(each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas")

    monkeypatch.setattr("builtins.print", note_threads)
    with threadpool_limits(2):
        NegBinRegressor(formula=formula, verbose=1).fit(X, rng.poisson(5, len(X)))
    assert seen == {1 if held else 2}


@pytest.mark.parametrize("estimator", [QuasiPoissonRegressor, NegBinRegressor])
@pytest.mark.parametrize("tol", [1e-8, 1e-3])
@pytest.mark.parametrize("shape", [(500, 3), (5_000, 25), (40_000, 30)])
def test_analyze_knows_the_training_rows_wherever_a_fit_stops(shape, tol, estimator):
    for seed in range(4):
        X, y, e = workloads.dense(*shape, seed)
        model = estimator(tol=tol).fit(X, y, exposure=e)
        pearson = (analyze(model, X, y, exposure=e).residuals() ** 2).sum()
        assert pearson == pytest.approx(model.pearson_chi2_, rel=1e-12 if len(y) == 500 else 1e-3)
        with pytest.raises(ValueError, match="not the training data"):
            analyze(model, X[::-1], y, exposure=e)
