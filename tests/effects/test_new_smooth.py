"""The manual's recipe for a smooth, followed for one that is no spline: a random walk."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar

from sklearn_overdisp import PoissonCountRegressor, analyze
from sklearn_overdisp._formula.transforms import TRANSFORMS, Transform

N_TIMES = 12


def learn_walk(x, repeats):
    """Give each step from one value to the next a column, so that the penalty is diagonal."""
    times = np.unique(x)[1:]
    return {"times": times, "means": np.average(x[:, None] >= times, 0, repeats)}


def walk(x, times, means):
    return (x[:, None] >= times) - means


@pytest.fixture(autouse=True)
def with_walks(monkeypatch):
    def suffixes(learnt):
        return [f"[{each:g}]" for each in learnt["times"]]

    def penalties(learnt):
        return np.ones((1, len(learnt["times"])))

    monkeypatch.setitem(TRANSFORMS, "walk", Transform(learn_walk, walk, suffixes, penalties))


def rows(n_rows):
    rng = np.random.default_rng(3)
    d = pd.DataFrame({"t": np.arange(n_rows) % N_TIMES, "g": rng.integers(20, size=n_rows)})
    path = rng.normal(0, 0.2, N_TIMES).cumsum()
    return d.assign(y=rng.poisson(np.exp(1 + path[d["t"]])))


def by_hand(d):
    """Return each time's log mean under REML, with a penalty on the first differences."""
    events, sizes = np.bincount(d["t"], d["y"]), np.bincount(d["t"])
    differences = np.diff(np.eye(N_TIMES), axis=0)

    def fit(log_precision):
        S, eta = np.exp(log_precision) * differences.T @ differences, np.log(events / sizes)
        for _ in range(20):
            information = np.diag(sizes * np.exp(eta)) + S
            eta = eta + np.linalg.solve(information, events - sizes * np.exp(eta) - S @ eta)
        value = events @ eta - sizes @ np.exp(eta) - eta @ S @ eta / 2
        return value + ((N_TIMES - 1) * log_precision - np.linalg.slogdet(information)[1]) / 2, eta

    return fit(minimize_scalar(lambda each: -fit(each)[0], bounds=(-3, 10)).x)[1]


@pytest.mark.parametrize("n_rows", [120, 24_000])
def test_its_penalty_is_estimated(n_rows):
    d = rows(n_rows)
    model = PoissonCountRegressor(formula="y ~ walk(t)").fit(d)
    assert_allclose(np.log(model.predict(d[:N_TIMES])), by_hand(d), atol=1e-3)


@pytest.mark.parametrize("beside", ["1", "(1 | g)", "absorb(g)"])
def test_it_works_wherever_a_spline_does(beside):
    d = rows(600)
    model = PoissonCountRegressor(
        formula=f"y ~ walk(t) + {beside}", cov_type="cluster", cluster="g"
    )
    table = model.fit(d).smooth_table()
    assert 1 < table.loc["walk(t)", "edf"] < N_TIMES - 1
    assert table.loc["walk(t)", "p_value"] < 0.01
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(d), model.predict(d))
    assert analyze(model, d).influence()["leverage"].sum() == pytest.approx(600 - model.df_resid_)
