"""A threshold on size may change the time, never the answer. Each is forced both ways."""

import importlib
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import clone

from sklearn_overdisp import NegBinRegressor, QuasiPoissonRegressor, ZeroInflatedRegressor, analyze

from . import designs

pytestmark = pytest.mark.filterwarnings("ignore:The absorbed effects have no")
TWO_WAY = "y ~ policy + x + absorb(unit) + absorb(year)"
MODELS = {
    "plain": NegBinRegressor(formula="y ~ x + z + f + f:x"),
    "few rows": NegBinRegressor(formula="y ~ x + C(unit) + C(year)"),
    "lasso": QuasiPoissonRegressor(formula="y ~ x + z + C(unit)", alpha=0.02, l1_ratio=1),
    "two parts": ZeroInflatedRegressor(formula="y ~ x + f | 1"),
    "clusters": QuasiPoissonRegressor(
        formula="y ~ policy + f", cov_type="cluster", cluster="state"
    ),
    "HAC": QuasiPoissonRegressor(formula="y ~ policy + ns(z, 3)", cov_type="HAC"),
    "smooth": NegBinRegressor(formula="y ~ x + s(z) + s(year, k=4)"),
    "quasi smooth": QuasiPoissonRegressor(formula="y ~ f + te(x, z, k=3)", cov_type="HC3"),
    "crossed": NegBinRegressor(formula="y ~ x + (1 | unit) + (1 | year)", quadrature=1),
    "smooth groups": QuasiPoissonRegressor(formula="y ~ s(z) + (1 | unit) + (1 | year)"),
    "absorbed": NegBinRegressor(formula=TWO_WAY, cov_type="HC3"),
    "absorbed CR1": QuasiPoissonRegressor(formula=TWO_WAY, cov_type="CR1", cluster="state"),
    "absorbed jackknife": QuasiPoissonRegressor(
        formula=TWO_WAY, cov_type="cluster", cluster="state"
    ),
    "three absorbed": QuasiPoissonRegressor(formula=f"{TWO_WAY} + absorb(f:year)"),
    "tied absorbed": QuasiPoissonRegressor(formula=f"{TWO_WAY} + absorb(I(unit + year))"),
}
ABSORBED = [name for name in MODELS if "absorbed" in name]
SMOOTH = ["smooth", "quasi smooth", "smooth groups"]
MARGINAL = [*SMOOTH, "crossed"]
# Each threshold, with the models that meet it.
THRESHOLDS = {
    "_analysis.autocorrelation._BATCH_ENTRIES": ["crossed", "absorbed"],
    "_analysis.autocorrelation._DENSE": ["plain", "crossed", "absorbed"],
    "_backends.design._WRITTEN_ITEMS": SMOOTH,
    "_backends.rows._LEAST_BLOCK": list(MODELS),
    "_backends.rows._SHARED_PRODUCTS": ["smooth"],
    "_backends.tabulated._MOST_GROUPS": ["smooth groups"],
    "_backends.tabulated._MOST_VALUES": SMOOTH,
    "_effects.eliminated._STRETCH_ITEMS": ["crossed", "absorbed", "absorbed jackknife"],
    "_estimators.base._MANY_ENTRIES": ["plain"],
    "_families.special._MANY_ROWS": ["plain", "two parts"],
    "_fitting.marginal.fit._DEAR_PRODUCTS": SMOOTH,
    "_fitting.marginal.fit._FEW_ROWS": MARGINAL,
    "_fitting.marginal.laplace._KEEP_LOADED": MARGINAL,
    "_fitting.marginal.laplace._KEEP_WRITTEN": SMOOTH,
    "_fitting.marginal.laplace._MANY_ROWS": SMOOTH,
    "_fitting.marginal.outer._FEW": MARGINAL,
    "_fitting.marginal.outer._MANY_ROWS": MARGINAL,
    "_fitting.path.working_set._MANY_COLUMNS": ["lasso"],
    "_fitting.two_part.starts._FEW_ROWS": ["two parts"],
    "_formula.smoothers._PROBE": SMOOTH,
    "_inference.covariance.absorbed._EFFECTS_A_SLOPE": ["absorbed CR1"],
    "_inference.covariance.absorbed._FEW_ROWS": ["absorbed CR1"],
    "_inference.covariance.jackknife._BATCH_ITEMS": ["clusters", "absorbed jackknife"],
    "_inference.covariance.small_sample._MOST_STEPS": ["few rows"],
    "_inference.covariance.serial_bias._LAGS_A_PAIR": ["HAC"],
    "_inference.prediction.new_counts._STRETCH": ["plain"],
    "_optimize.absorbed._FEW_LEVELS": ABSORBED,
    "_optimize.absorbed._PATIENCE": ABSORBED,
    "_optimize.cholesky._LARGE": ["two parts"],
    "_optimize.elimination._BATCH_ITEMS": ["crossed", "absorbed"],
    "_optimize.grouped._BATCH_ITEMS": ["crossed", "smooth groups"],
    "_optimize.grouped._CELLS_A_ROW": ["smooth groups"],
    "_optimize.grouped._FULL": ["crossed", "smooth groups"],
    "_optimize.newton._DEAR": ["plain", "two parts"],
    "_terms.smooth._FEW_ENTRIES": SMOOTH,
}
# The least that a threshold can be, where that is not 0.
LEAST = {"_LEAST_BLOCK": 40, "_PROBE": 30, "_BATCH_ITEMS": 50, "_STRETCH": 7, "_PATIENCE": 1}
LEAST["_BATCH_ENTRIES"] = 1_000
# Others that must be low too, for a threshold to be met at all.
WITH = {
    "_optimize.absorbed._PATIENCE": ["_optimize.absorbed._FEW_LEVELS"],
    "_backends.rows._LEAST_BLOCK": [
        "_backends.rows._BLOCK_ITEMS",
        "_backends.rows._FACTORED_ITEMS",
    ],
}
FACTORED = ["_terms.smooth._FEW_ENTRIES", "_fitting.marginal.laplace._KEEP_WRITTEN"]
WITH |= {name: FACTORED for name in THRESHOLDS if "tabulated" in name or "design" in name}


@cache
def rows():
    rng = np.random.default_rng(0)
    d = designs.one_treated_state(rng, n_units=30, n_years=8)
    d = designs.with_counts(rng, d, 0.5 * np.sin(2 * d["z"]) + 0.3 * np.cos(d["year"]))
    return d.assign(y=d["y"] * (rng.random(len(d)) > 0.05))


def answers(name):
    d = rows()
    model = clone(MODELS[name]).fit(d)
    analysis = analyze(model, d)
    found = {
        "table": model.irr_table()[["coef", "std_err", "ci_lower"]],
        "df": model.df_resid_,
        "theta": model.theta_,
        "predictions": model.predict(d),
        "intervals": model.predict_interval(d),
        "counts": model.predict_interval(d, "count").mean(),
        "autocorrelation": analysis.autocorrelation_test().statistic,
    }
    return found | ({} if name == "two parts" else {"leverage": analysis.influence()["leverage"]})


def force(monkeypatch, threshold, value):
    module, name = threshold.rsplit(".", 1)
    monkeypatch.setattr(importlib.import_module(f"sklearn_overdisp.{module}"), name, value)


@pytest.mark.parametrize(
    ("threshold", "name"), [(each, name) for each in THRESHOLDS for name in THRESHOLDS[each]]
)
def test_both_sides_give_one_answer(monkeypatch, threshold, name):
    for other in WITH.get(threshold, []):
        force(monkeypatch, other, 0)
    force(monkeypatch, threshold, 10**9)
    want = answers(name)
    force(monkeypatch, threshold, LEAST.get(threshold.rsplit(".", 1)[1], 0))
    # In many rows a smoothness is found to a thirtieth of its error, which moves the rest by less.
    rtol = 1e-2 if name in MARGINAL else 1e-5
    if name == "few rows":  # The small-sample rule's search for theta stops near the peak.
        rtol = 1e-3
    for key, found in answers(name).items():
        assert_allclose(found, want[key], rtol, 1e-7, err_msg=key)
