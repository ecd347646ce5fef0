"""Counts in many new groups, against a sum over a fine grid of effects by SciPy alone."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from sklearn_overdisp import (
    HurdleRegressor,
    NegBinRegressor,
    PoissonCountRegressor,
    ZeroInflatedRegressor,
    analyze,
    metrics,
)

TERMS = "y ~ x + (1 | g)"


def draw(level, deviation, theta=5.0, zeros=0.0):
    rng = np.random.default_rng(0)
    d = pd.DataFrame({"x": rng.uniform(-1, 1, 1_200), "g": np.arange(1_200) % 40})
    mean = np.exp(level + d["x"] + rng.normal(0, deviation, 40)[d["g"]])
    y = rng.poisson(mean * rng.gamma(theta, 1 / theta, 1_200))
    return d.assign(y=y * (rng.random(1_200) > zeros * (1 + d["x"])))


def tails(model, x, counts):
    """Return the chances of exceeding some counts, a row for each x."""
    nodes = np.linspace(-8, 8, 401)
    effects = model.variance_components()["std_dev"].iloc[0] * nodes
    mu = np.exp(model.intercept_ + model.coef_[0] * x[:, None, None] + effects)
    theta = model.theta_ * (mu if getattr(model, "variance", "") == "linear" else 1)
    given = (
        stats.poisson(mu) if np.isinf(model.theta_) else stats.nbinom(theta, theta / (theta + mu))
    )
    above = given.sf(counts[:, None])
    if isinstance(model, HurdleRegressor):
        above /= given.sf(0)
    if hasattr(model, "zero_coef_"):
        sign = 1 if isinstance(model, HurdleRegressor) else -1
        above *= stats.logistic.cdf(sign * (model.zero_intercept_ + model.zero_coef_[0] * x))[
            :, None, None
        ]
    return above @ stats.norm.pdf(nodes) * 0.04


@pytest.mark.parametrize(
    ("model", "d", "top"),
    [
        (NegBinRegressor(formula=TERMS), draw(1, 0.5), 700),
        (NegBinRegressor(formula=TERMS, variance="linear"), draw(1, 0.5), 700),
        (PoissonCountRegressor(formula=TERMS), draw(5, 0.03, 1e9), 700),
        (ZeroInflatedRegressor(formula=f"{TERMS} | x"), draw(2, 0.3, zeros=0.2), 700),
        (HurdleRegressor(formula=f"{TERMS} | x"), draw(1, 0.4, zeros=0.2), 700),
    ],
    ids=["negbin", "negbin1", "narrow", "zero-inflated", "hurdle"],
)
def test_tails_quantiles_and_the_crps(model, d, top):
    model.fit(d)
    x, counts = np.array([-0.9, 0.1, 0.95]), np.arange(top)
    new = pd.DataFrame({"x": np.tile(x, 200), "g": -1})
    y = np.tile([d["y"].min(), d["y"].median().round(), d["y"].max()], 200)
    want = tails(model, x, counts)
    found = model.predict_distribution(new).sf(y)
    assert_allclose(found[:3], want[range(3), y[:3].astype(int)], 1e-6, 1e-10)
    chances = np.array([0.02, 0.5, 0.99])
    quantiles = (want[:, :, None] > 1 - chances).sum(axis=1)
    assert_array_equal(model.predict_quantile(new, chances)[:3], quantiles)
    score = ((want - (counts < y[:3, None])) ** 2).sum(axis=1).mean()
    assert -metrics.neg_crps(model, new, y) == pytest.approx(score, 2e-4)


def test_many_rows_get_the_crps_and_the_rootogram_of_their_own_distributions():
    d = draw(1, 0.0)
    model = NegBinRegressor(formula="y ~ x").fit(d)
    counts = np.arange(400)
    below = stats.nbinom.cdf(
        counts[:, None], model.theta_, 1 / (1 + model.predict(d) / model.theta_)
    )
    score = ((below - (counts[:, None] >= d["y"].to_numpy())) ** 2).sum(axis=0).mean()
    assert -metrics.neg_crps(model, d, d["y"]) == pytest.approx(score, 1e-9)
    expected = analyze(model, d).rootogram_table(10)["expected"]
    assert_allclose(expected[:11], np.diff(below.sum(axis=1), prepend=0)[:11], 1e-6)


@pytest.mark.parametrize("terms", ["x + (1 | g)", "te(x, g, k=3)"])
def test_no_rows_get_no_quantiles(terms):
    d = draw(1, 0.3)
    model = NegBinRegressor(formula=f"y ~ {terms}").fit(d)
    assert model.predict_quantile(d[:0], [0.1, 0.9]).shape == (0, 2)
    assert model.predict_interval(d[:0], "count").shape == (0, 2)


@pytest.mark.filterwarnings("ignore::sklearn_overdisp.DataWarning")
@pytest.mark.parametrize("first", [-3_000, -0.5, 3_000])
def test_adjusted_predictions_do_not_depend_on_the_other_values_asked_for(first):
    d = draw(1, 0.3).assign(f=lambda d: d["g"] % 2 == 0)
    analysis = analyze(NegBinRegressor(formula="y ~ x * f + g").fit(d), d)
    want = [analysis.adjusted_predictions("x", [x]).iloc[0] for x in (0, 0.5, 1)]
    assert_allclose(analysis.adjusted_predictions("x", [first, 0, 0.5, 1]).iloc[1:], want, 1e-9)
