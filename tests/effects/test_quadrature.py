"""Adaptive quadrature, for groups that say little."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit, logsumexp

from sklearn_overdisp import (
    HurdleRegressor,
    NegBinRegressor,
    PoissonCountRegressor,
    ZeroInflatedRegressor,
    lr_test,
)

from ..support import ROOT, errors, jacobian, params

R = json.loads((ROOT / "tests" / "r" / "levels.json").read_text())
RARE = pd.DataFrame(R["rare"])
GRID = np.linspace(-7, 7, 141)


def deviations(model):
    return model.variance_components()["std_dev"].to_numpy()


@pytest.mark.parametrize(("quadrature", "nodes"), [(3, "3"), (25, "25"), ("auto", "25")])
def test_it_is_glmers(quadrature, nodes):
    model = PoissonCountRegressor(formula="y ~ x + (1 | g)", quadrature=quadrature).fit(RARE)
    want = R["quadrature"][nodes]
    assert_allclose([*params(model), *deviations(model)], [*want["coef"], want["std_dev"]], 1e-4)
    assert_allclose(errors(model), want["bse"], 1e-3)
    assert f"quadrature with {nodes} nodes" in model.summary()


def log_probability(kind, y, mu, theta, logit):
    counts = stats.nbinom(theta, theta / (theta + mu))
    if kind is ZeroInflatedRegressor:
        return np.log(expit(-logit) * counts.pmf(y) + expit(logit) * (y == 0))
    if kind is HurdleRegressor:
        return np.log(np.where(y, expit(logit) * counts.pmf(y) / counts.sf(0), expit(-logit)))
    return counts.logpmf(y)


@pytest.mark.parametrize("kind", [NegBinRegressor, ZeroInflatedRegressor, HurdleRegressor])
def test_it_maximises_the_integral_on_a_fine_grid(kind):
    rng, g = np.random.default_rng(2), np.arange(450) // 3
    y = rng.negative_binomial(2, 2 / (2 + np.exp(0.7 + rng.normal(size=150)[g])))
    y *= rng.random(450) < (1 if kind is NegBinRegressor else 0.75)
    model = kind(formula="(1 | g)" + " | 1" * (kind is HurdleRegressor), quadrature=25).fit(
        pd.DataFrame({"g": g}), y
    )

    def loglike(p):
        rows = log_probability(kind, y[:, None], np.exp(p[0] + p[1] * GRID), np.exp(p[2]), p[3])
        groups = rows.reshape(150, 3, -1).sum(axis=1) + stats.norm.logpdf(GRID)
        return logsumexp(groups, axis=1, b=0.1).sum()

    logit = getattr(model, "zero_intercept_", 0.0)
    at = np.array([model.intercept_, *deviations(model), np.log(model.theta_), logit])
    assert model.loglike_ == pytest.approx(loglike(at), abs=1e-3)
    assert_allclose(jacobian(loglike, at), 0, atol=5e-3)


def test_two_effects_in_each_group():
    rng, g = np.random.default_rng(1), np.arange(450) // 3
    x, effects = rng.normal(size=450), rng.normal(0, [1.0, 0.6], (150, 2))[g]
    y = rng.poisson(np.exp(-0.5 + effects[:, 0] + effects[:, 1] * x))
    X = pd.DataFrame({"g": g, "x": x})
    model = PoissonCountRegressor(formula="(1 | g) + (0 + x | g)", quadrature=13).fit(X, y)
    u, v = (each.ravel() for each in np.meshgrid(GRID[::2], GRID[::2]))

    def loglike(p):
        rows = stats.poisson.logpmf(y[:, None], np.exp(p[0] + p[1] * u + p[2] * np.outer(x, v)))
        groups = rows.reshape(150, 3, -1).sum(axis=1) + stats.norm.logpdf([u, v]).sum(axis=0)
        return logsumexp(groups, axis=1, b=0.04).sum()

    at = np.array([model.intercept_, *deviations(model)])
    assert model.loglike_ == pytest.approx(loglike(at), abs=0.01)
    assert_allclose(jacobian(loglike, at), 0, atol=0.05)


@pytest.mark.parametrize("terms", ["x + (1 | town)", "s(x)"])
def test_it_works_beside_terms_that_laplace_serves(terms):
    data = RARE.assign(town=RARE["g"] % 2)
    model = PoissonCountRegressor(formula=f"y ~ {terms} + (1 | g)").fit(data)
    want = R["quadrature"]["25"]
    assert deviations(model).max() == pytest.approx(want["std_dev"], 0.02)
    assert "Laplace" not in model.summary()


def test_likelihoods_compare_whichever_was_used():
    rng, g = np.random.default_rng(0), np.arange(6_000) // 6
    data = pd.DataFrame({"g": g, "x": rng.normal(size=6_000)})
    data["y"] = rng.poisson(np.exp(rng.normal(0, 0.7, 1_000)[g]))
    small, large, rough = (
        PoissonCountRegressor(formula=f"y ~ {terms} + (1 | g)", quadrature=quadrature).fit(data)
        for terms, quadrature in (("1", 25), ("x", "auto"), ("x", 1))
    )
    exact = PoissonCountRegressor(formula="y ~ x + (1 | g)", quadrature=25).fit(data)
    assert_allclose(large.coef_, rough.coef_)
    assert abs(rough.loglike_ - exact.loglike_) > 0.5
    assert large.loglike_ == pytest.approx(exact.loglike_, abs=0.05)
    assert lr_test(small, large).statistic == pytest.approx(
        lr_test(small, exact).statistic, abs=0.1
    )
    with pytest.raises(ValueError, match="same quadrature"):
        lr_test(small, rough)


@pytest.mark.parametrize(
    ("terms", "quadrature"), [("(x + I(x^2) | g)", 5), ("(1 | g)", 0), ("(1 | g)", "many")]
)
def test_refusals(terms, quadrature):
    with pytest.raises(ValueError, match="quadrature"):
        PoissonCountRegressor(formula=f"y ~ {terms}", quadrature=quadrature).fit(RARE)


def test_a_start_with_few_nodes_does_not_leave_theta_at_infinity():
    """Seven nodes find no overdispersion here. Direct integration shows that there is some."""
    rng, g = np.random.default_rng(51), np.arange(3_300) // 2
    x = rng.normal(size=len(g))
    y = rng.negative_binomial(20, 20 / (20 + np.exp(-3 + 0.3 * x + rng.normal(0, 2, len(g))[g])))
    data = pd.DataFrame({"x": x, "g": g, "y": y})
    grid = np.linspace(-7, 7, 1_401)[:, None]

    def loglike(model):
        mean = np.exp(model.intercept_ + model.coef_[0] * x + deviations(model)[0] * grid)
        theta = min(model.theta_, 1e7)
        rows = stats.nbinom.logpmf(y, theta, theta / (theta + mean))
        return logsumexp(rows[:, ::2] + rows[:, 1::2] + stats.norm.logpdf(grid), axis=0).sum()

    kinds = NegBinRegressor, PoissonCountRegressor
    negbin, poisson = (kind(formula="y ~ x + (1 | g)").fit(data) for kind in kinds)
    assert loglike(negbin) > loglike(poisson) + 0.005


def test_an_effect_for_each_row_does_not_trap_theta():
    rng, n = np.random.default_rng(0), 3_300
    data = pd.DataFrame({"g": np.arange(n), "x": rng.normal(size=n)})
    mean = 0.5 * np.exp(0.3 * data["x"] + rng.normal(0, 2, n))
    data["y"] = rng.poisson(mean * rng.gamma(10, 0.1, n))
    kinds = NegBinRegressor, PoissonCountRegressor
    negbin, poisson = (kind(formula="y ~ x + (1 | g)").fit(data) for kind in kinds)
    assert negbin.loglike_ > poisson.loglike_
    assert deviations(negbin)[0] == pytest.approx(2, abs=0.15)
