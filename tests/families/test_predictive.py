"""Distributions, samples, quantiles and intervals of new rows."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.linalg import block_diag

from sklearn_overdisp import (
    HurdleRegressor,
    NegBinRegressor,
    PoissonCountRegressor,
    QuasiPoissonRegressor,
    ZeroInflatedRegressor,
)

WITH_DISTRIBUTION = [PoissonCountRegressor, NegBinRegressor, ZeroInflatedRegressor, HurdleRegressor]


def grouped(mean, seed=0, n=600):
    rng = np.random.default_rng(seed)
    d = pd.DataFrame({"x": rng.normal(size=n), "g": rng.integers(20, size=n)})
    d = d.assign(h=rng.integers(8, size=n), top=d["g"] // 4)
    eta = 0.2 * d["x"] + sum(rng.normal(0, 0.4, 20)[d[name]] for name in ("g", "h", "top"))
    eta += d["x"] * rng.normal(0, 0.3, 20)[d["g"]]
    return d.assign(y=rng.poisson(mean * np.exp(eta)))


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ x + (1 | top)"])
@pytest.mark.parametrize("estimator", WITH_DISTRIBUTION)
def test_expectations_sum_over_all_counts(estimator, formula):
    rng = np.random.default_rng(0)
    d = pd.DataFrame({"x": rng.normal(size=600), "top": np.arange(600) % 10})
    mean = 1500 * np.exp(rng.normal(0, 0.2, 10))[d["top"]]
    d["y"] = rng.negative_binomial(40, 40 / (40 + mean))
    d["y"] *= rng.random(600) < (0.4 if estimator in WITH_DISTRIBUTION[2:] else 1)
    found = estimator(formula=formula).fit(d).predict_distribution(d[:2].assign(top=[0, 99]))
    k = np.arange(15_000.0)
    p = found.pmf(k[:, None]).T
    assert_allclose(found.expect(), p @ k, 1e-7)
    assert_allclose(found.expect(np.sqrt), p @ np.sqrt(k), 1e-6)
    assert_allclose(found.expect(lambda k: k > 2000), found.sf(2000), 1e-4, 1e-20)
    assert_allclose(found.expect(lb=3, ub=1500), p[:, 3:1501] @ k[3:1501], 1e-7)
    assert_allclose(found.expect(lb=1, conditional=True), p @ k / (1 - p[:, 0]), 1e-6)
    assert_allclose(found.expect(lambda k: k % 3 == 1), p[:, 1::3].sum(axis=1), 1e-7)
    for order in (3, 4, 6):
        assert_allclose(found.moment(order), p @ k**order, 1e-6)
    assert_allclose(found.entropy(), stats.entropy(p, axis=1), 1e-6)
    skew = (p * (k - (p @ k)[:, None]) ** 3).sum(axis=1) / found.std() ** 3
    assert_allclose(found.stats("s"), skew, 1e-4)


def test_expectations_of_huge_counts_and_of_none():
    X = pd.DataFrame({"years": [1e7, 0.0]})
    model = NegBinRegressor(theta=1, exposure="years").fit(X[:1].loc[[0, 0]], [0.5e7, 1.5e7])
    found = model.predict_distribution(X)  # At a theta of 1, the counts are geometric.
    assert_allclose(found.entropy(), [stats.geom(1 / (1 + 1e7)).entropy(), 0], 1e-7)
    assert_allclose(found.expect(np.square), [2e14 + 1e7, 0], 1e-7)
    assert found.moment(3)[1] == 0


def test_quantiles(data):
    X, y = data
    model = NegBinRegressor(exposure="exposure").fit(X, y)
    chance = model.theta_ / (model.theta_ + model.predict(X)[:, None])
    want = stats.nbinom(model.theta_, chance).ppf([0.9, 0.1, 0.5])
    assert_array_equal(model.predict_quantile(X, [0.9, 0.1, 0.5]), want)
    assert_array_equal(model.predict_quantile(X, 0.9), want[:, 0])
    assert model.predict_quantile(X[:1], [0.5]).shape == (1, 1)
    for wrong in (90, [0.0], [], "median", [np.nan]):
        with pytest.raises(ValueError, match="between 0 and 1"):
            model.predict_quantile(X, wrong)
    with pytest.raises(ValueError, match="no distribution"):
        QuasiPoissonRegressor().fit(X, y).predict_quantile(X, 0.5)


@pytest.mark.parametrize("terms", ["(1 | g)", "(1 | top / g)", "(1 | g) + (1 | h)", "(1 + x | g)"])
def test_rows_of_a_new_group_share_its_effects(terms):
    model = PoissonCountRegressor(formula=f"y ~ x + {terms}").fit(grouped(50))
    new = pd.DataFrame({"x": [0.0, 1, 0, 0, 0], "g": [90, 90, 91, 92, 0], "h": [90, 91, 90, 0, 0]})
    new["top"] = [90, 90, 90, 91, 0]
    covariance = np.zeros((5, 5))
    for name, table in model.variance_components().groupby("group"):
        labels = new[name.split(":")].to_numpy()
        shared = (labels[:, None] == labels).all(axis=2) & (labels.max(axis=1) >= 90)
        Z = np.column_stack([np.ones(5), new["x"]])[:, : len(table)] * table["std_dev"].to_numpy()
        correlation = table.filter(like="corr").to_numpy() if len(table) > 1 else np.eye(1)
        covariance += shared * (Z @ correlation @ Z.T)
    mean, draws = model.predict(new), model.sample(new, 100_000, 0)
    assert_allclose(draws.mean(axis=1), mean, 0.01)
    want = np.expm1(covariance) + np.diag(1 / mean)
    assert_allclose(np.cov(draws) / np.outer(mean, mean), want, 0.06, 0.008)


@pytest.mark.parametrize(
    "terms", ["(1 | g) + (1 | h)", "(1 | g) + (1 | top) + (1 | h)", "(1 + x | g) + (1 | h)"]
)
def test_intervals_for_known_groups_come_from_their_joint_information(terms):
    d = grouped(100)
    d = d[(d["g"] != 0) | (d["h"] != 0)]
    model = PoissonCountRegressor(formula=f"y ~ x + {terms}").fit(d)
    tables = dict(iter(model.variance_components().groupby("group")))

    def columns(rows):
        X = np.column_stack([np.ones(len(rows)), rows["x"]])
        blocks = [
            np.eye(d[name].max() + 1)[rows[name]][:, :, None] * X[:, None, : len(table)]
            for name, table in tables.items()
        ]
        return np.hstack([X, *(block.reshape(len(rows), -1) for block in blocks)])

    priors = [np.zeros((2, 2))]
    for name, table in tables.items():
        deviations = table["std_dev"].to_numpy()
        correlation = table.filter(like="corr").to_numpy() if len(table) > 1 else 1.0
        precision = np.linalg.inv(np.outer(deviations, deviations) * correlation)
        priors += [precision] * (d[name].max() + 1)
    A = columns(d)
    information = (A.T * model.predict(d)) @ A + block_diag(*priors)
    # The last rows pair groups that never met, and move a group to another parent.
    new = pd.concat([d[:30], d[:1].assign(g=0, h=0, top=0), d[:1].assign(g=1, top=3)])
    A = columns(new)
    want = np.sqrt(np.einsum("ij,ji->i", A, np.linalg.solve(information, A.T)))
    assert_allclose(np.diff(np.log(model.predict_interval(new)))[:, 0] / (2 * 1.96), want, 0.02)
