"""Quasi-Poisson's variances and smoothness where counts are low, and in any unit."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from sklearn_overdisp import PoissonCountRegressor, QuasiPoissonRegressor

from .. import designs


@pytest.mark.parametrize(
    ("mean", "size", "deviation", "dispersion"),
    [(0.03, 50, 0.0, 1), (0.2, 5, 0.5, 1), (1, 2, 0.3, 3), (1, 2, 0.8, 3), (5, 3, 0.5, 0.5)],
)
def test_it_tells_groups_from_overdispersion(mean, size, deviation, dispersion):
    rng = np.random.default_rng(0)
    d = pd.DataFrame({"g": np.arange(30_000) // size, "x": rng.normal(size=30_000)})
    mu = mean * np.exp(0.5 * d["x"] + rng.normal(0, deviation, len(d))[d["g"]])
    # A multiple of a Poisson count has that multiple as its dispersion.
    model = QuasiPoissonRegressor(formula="x + (1 | g)")
    model.fit(d, dispersion * rng.poisson(mu / dispersion))
    tolerance = 0.08 if deviation else 0.25
    assert model.variance_components()["std_dev"].iloc[0] == pytest.approx(deviation, abs=tolerance)
    assert model.dispersion_ == pytest.approx(dispersion, rel=0.05)


def test_a_line_of_rare_events_is_as_smooth_as_poissons():
    rng, edf = np.random.default_rng(0), []
    for _ in range(8):
        X = pd.DataFrame({"x": rng.random(5_000)})
        y = rng.poisson(0.015 * np.exp(X["x"]))
        models = (kind(formula="s(x)") for kind in (QuasiPoissonRegressor, PoissonCountRegressor))
        edf.append([each.fit(X, y).smooth_table()["edf"].iloc[0] for each in models])
    assert_allclose(*np.transpose(edf), atol=0.1)


@pytest.mark.parametrize(
    "terms", ["x + (x | unit)", "x + s(z) + (1 | unit)", "x + s(z) + absorb(unit)"]
)
@pytest.mark.parametrize("unit", [1e-4, 0.37, 1e6])
def test_the_unit_of_the_counts_changes_nothing_else(terms, unit):
    rng = np.random.default_rng(0)
    d = designs.panel(rng)
    d = designs.with_counts(rng, d, np.sin(2 * d["z"]) / 2 - 1)
    want, found = (QuasiPoissonRegressor(formula=terms).fit(d, each * d["y"]) for each in (1, unit))
    assert_allclose([found.coef_, found.bse_], [want.coef_, want.bse_], 1e-4)
    assert_allclose(found.predict(d), unit * want.predict(d), 1e-3)
    assert found.dispersion_ == pytest.approx(unit * want.dispersion_, rel=1e-4)
