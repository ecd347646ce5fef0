"""Smooths of columns whose values are very unevenly spread, against mgcv."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from sklearn_overdisp import HurdleRegressor, PoissonCountRegressor

MGCV = json.loads((Path(__file__).parents[1] / "r" / "far_values.json").read_text())
# mgcv does not converge on this one. The far row's mean vanishes at either distance.
MGCV["very far with no events"] = MGCV["far with no events"]


def rows(case):
    i = np.arange(1, 401)
    u, z = i * 0.6180339887 % 1, i * 0.7548776662 % 1
    y = stats.poisson.ppf(i**2 * 0.4142135624 % 1, np.exp(1 + 0.7 * np.sin(6 * u)))
    x = {"lognormal": np.exp(2 * stats.norm.ppf(u)), "clumps": u + 1000 * (u > 0.5)}.get(case, u)
    if "far" in case:
        x[0] = 9_999 if case == "far with no events" else 9_999_999
        y[0] = 3 if case == "far" else 0
    return pd.DataFrame({"x": x, "z": z}), y


@pytest.mark.parametrize(
    ("case", "term"),
    [(case, term) for case in MGCV for term in MGCV[case] if term == "s(x)" or "no ev" not in case],
)
def test_the_curve_bends_as_mgcvs_does(case, term):
    model = PoissonCountRegressor(formula=term).fit(*rows(case))
    assert model.deviance_ == pytest.approx(MGCV[case][term]["deviance"], abs=1.5)
    assert model.smooth_table()["edf"].iloc[0] == pytest.approx(MGCV[case][term]["edf"], abs=1)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("case", ["far with no events", "very far with no events"])
def test_a_surface_with_a_far_zero_is_no_worse_than_mgcvs(case):
    """It has a second, better peak. Rounding decides whether a climb gets to the top of either."""
    model = PoissonCountRegressor(formula="te(x, z)").fit(*rows(case))
    assert model.deviance_ < MGCV[case]["te(x, z)"]["deviance"] + 1.5
    assert model.smooth_table()["edf"].iloc[0] < MGCV[case]["te(x, z)"]["edf"] + 2


@pytest.mark.parametrize(("far", "count"), [(999, 0), (9_999_999, 3)])
def test_a_hurdles_curves_survive_a_far_row(far, count):
    X, y = rows("even")
    y = y * (X["z"] < 0.6 + 0.3 * np.sin(6 * X["x"])).to_numpy()
    near = HurdleRegressor(formula="s(x)").fit(X[1:], y[1:])
    X.loc[0, "x"], y[0] = far, count
    model = HurdleRegressor(formula="s(x)").fit(X, y)
    assert np.abs(np.log(model.predict(X[1:]) / near.predict(X[1:]))).mean() < 0.05
    assert (model.smooth_table()["p_value"] < 1e-6).all()
