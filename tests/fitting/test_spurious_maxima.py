"""Two-part models do not return peaks that only chance has made high."""

import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import mean_poisson_deviance
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import SplineTransformer

from sklearn_overdisp import (
    HurdleRegressor,
    NegBinRegressor,
    SeparationWarning,
    ZeroInflatedRegressor,
)


def negbin(rng, mean, theta=2.0):
    return rng.negative_binomial(theta, theta / (theta + mean))


@pytest.mark.filterwarnings("ignore::sklearn_overdisp.SeparationWarning")
@pytest.mark.filterwarnings("ignore:Some predictions are absurd")
@pytest.mark.slow
def test_without_excess_zeros_it_predicts_as_the_negative_binomial_does():
    rng, ratios = np.random.default_rng(0), []
    for _ in range(30):
        X = rng.normal(size=(1_100, 3))
        y = negbin(rng, np.exp(0.5 + 0.4 * X[:, 0]))
        models = [kind().fit(X[:100], y[:100]) for kind in (ZeroInflatedRegressor, NegBinRegressor)]
        assert models[0].loglike_ >= models[1].loglike_ - 1e-6
        ratios.append(
            np.divide(*(mean_poisson_deviance(y[100:], m.predict(X[100:])) for m in models))
        )
    assert np.median(ratios) < 1.02
    assert max(ratios) < 2


def test_a_true_threshold_diverges():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2_000, 2))
    with pytest.warns(SeparationWarning, match="Separation"):
        model = ZeroInflatedRegressor().fit(X, negbin(rng, np.full(2_000, 5.0)) * (X[:, 0] < 1))
    above, below = model.predict_zero_probability([[1.1, 0], [0.9, 0]])
    assert above > 0.999
    assert below == pytest.approx((2 / 7) ** 2, abs=0.02)


def test_a_small_level_of_zeros_diverges_in_the_zero_part_alone():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"closed": np.arange(300) < 4})
    y = negbin(rng, np.full(300, 3.0)) * (rng.random(300) < 0.7) * ~X["closed"]
    with pytest.warns(SeparationWarning, match="closed"):
        assert ZeroInflatedRegressor().fit(X, y).predict(X)[:4].max() < 1e-10


def test_a_hurdle_with_few_counts_above_1_is_regularised():
    rng, regularised = np.random.default_rng(0), 0
    for _ in range(5):
        X = np.column_stack([rng.uniform(18, 85, 6_000), 50 + rng.gamma(1, 15, 6_000)])
        y = negbin(rng, 0.08 * np.exp(0.012 * (X[:, 1] - 60)), 1.5)
        steps = make_pipeline(SplineTransformer(n_knots=4, include_bias=False), HurdleRegressor())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert steps.fit(X, y).predict(X).max() < 10 * y.max()
        if any("weak penalty" in str(each.message) for each in caught):
            regularised += 1
            assert np.isnan(steps[-1].bse_).all()
            assert np.isfinite(steps[-1].zero_bse_).all()
    assert regularised


def splines(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(200, 2))
    return SplineTransformer(include_bias=False).fit_transform(x), negbin(
        rng, np.exp(-1.5 + 0.4 * x[:, 0]), 1
    )


@pytest.mark.filterwarnings("ignore::sklearn_overdisp.SeparationWarning")
@pytest.mark.filterwarnings("ignore::sklearn_overdisp.RankWarning")
@pytest.mark.parametrize(
    ("estimator", "seed"),
    [(ZeroInflatedRegressor, seed) for seed in (33, 39, 69, 117)]
    + [(HurdleRegressor, seed) for seed in (31, 75)],
)
def test_many_terms_and_few_events_give_sane_means(estimator, seed):
    X, y = splines(seed)
    assert estimator().fit(X, y).predict(X).max() < 10 * y.max()


@pytest.mark.filterwarnings("ignore::sklearn_overdisp.SeparationWarning")
@pytest.mark.parametrize("seed", [4, 15, 18, 40])
def test_nb1_hurdle_near_the_logarithmic_series(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(3_000, 1))
    y = rng.negative_binomial(0.3 * np.exp(-3 + 0.3 * X[:, 0]), 0.3 / 1.3)
    model = HurdleRegressor(family="negbin1").fit(X, y)
    assert model.predict(X).max() < 10 * y.max()
    assert not model.intercept_bse_ > 1_000


def test_the_scale_of_prior_weights_is_no_evidence():
    rng = np.random.default_rng(4)
    X = rng.normal(size=(2_100, 3))
    X, y = X[:100], negbin(rng, np.exp(0.5 + 0.5 * X[:, 0]), 1)[:100]
    one, many = (
        ZeroInflatedRegressor(weight_kind="prior").fit(X, y, np.full(100, w)) for w in (1, 100)
    )
    assert many.predict(X) == pytest.approx(one.predict(X), rel=1e-5)
