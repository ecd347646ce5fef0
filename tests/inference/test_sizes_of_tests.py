"""How often each test rejects a true model at the 5% level, by seeded simulation."""

import numpy as np
import pandas as pd
import pytest

from sklearn_overdisp import (
    NegBinRegressor,
    PoissonCountRegressor,
    QuasiPoissonRegressor,
    analyze,
    lr_test,
)

pytestmark = pytest.mark.slow

RUNS = 300
# Three binomial standard errors either side of 5%.
LOW, HIGH = 0.012, 0.088


def rejections(trial, mean):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=400), "g": rng.choice(list("abc"), 400)})
    mu = mean * np.exp(0.2 * X["x"].to_numpy())
    return (pd.DataFrame([trial(rng, X, mu) for _ in range(RUNS)]) < 0.05).mean()


def common(model, X, y):
    analysis = analyze(model, X, y)
    return analysis, {
        "wald": model.wald_test("g").p_value,
        "drop1": analysis.drop1()["p_value"]["g"],
    }


@pytest.mark.parametrize("mean", [1.5, 20])
def test_poisson(mean):
    def trial(rng, X, mu):
        y = rng.poisson(mu)
        model = PoissonCountRegressor().fit(X, y)
        analysis, found = common(model, X, y)
        return found | {
            "linear": analysis.dispersion_test().p_value,
            "quadratic": analysis.dispersion_test("quadratic").p_value,
            "pearson": analysis.goodness_of_fit().p_value,
            "boundary": lr_test(model, NegBinRegressor().fit(X, y)).p_value,
            "deviance": analysis.goodness_of_fit().deviance_p_value,
            "zeros": analysis.zero_test().p_value,
        }

    rates = rejections(trial, mean)
    if mean < 5:
        assert rates.pop("deviance") > 0.5
    else:
        assert rates.pop("zeros") == 0
    # These three are conservative, since the fit takes up some of the variance that they look for.
    for name in ("linear", "quadratic", "boundary"):
        assert 0 < rates.pop(name) <= HIGH, name
    assert rates.between(LOW, HIGH).all(), rates


@pytest.mark.parametrize("mean", [1.5, 20])
def test_negative_binomial(mean):
    def trial(rng, X, mu):
        y = rng.negative_binomial(1, 1 / (1 + mu))
        analysis, found = common(NegBinRegressor().fit(X, y), X, y)
        return found | {
            "zeros": analysis.zero_test().p_value,
            "pearson": analysis.goodness_of_fit().p_value,
        }

    rates = rejections(trial, mean)
    assert rates.between(LOW, HIGH).all(), rates


@pytest.mark.parametrize("mean", [0.5, 20])
def test_quasi_poisson_and_robust(mean):
    def trial(rng, X, mu):
        y = rng.negative_binomial(mu / 2, 1 / 3)
        robust = PoissonCountRegressor(cov_type="HC3").fit(X, y).wald_test("g").p_value
        return common(QuasiPoissonRegressor().fit(X, y), X, y)[1] | {"robust": robust}

    rates = rejections(trial, mean)
    assert rates.between(LOW, HIGH).all(), rates


def test_goodness_of_fit_with_many_levels():
    rng, levels = np.random.default_rng(0), np.arange(1_500) % 150
    X, mu = pd.DataFrame({"g": pd.Categorical(levels)}), rng.lognormal(1, 0.4, 150)[levels]
    counts = rng.negative_binomial(2, 2 / (2 + mu), (100, len(mu)))
    found = [analyze(NegBinRegressor().fit(X, y), X, y).goodness_of_fit().p_value for y in counts]
    assert np.mean(np.array(found) < 0.05) < HIGH
