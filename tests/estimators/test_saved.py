"""Models that each release saved still open, and mean what they did."""

import copy
import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import clone

from sklearn_overdisp import NegBinRegressor, analyze

from ..saved.cases import cases, format_2_cases
from ..saved.every_kind import (
    answers,
    current_kinds,
    every_kind,
    format_3_kinds,
    more_format_3_kinds,
)
from ..support import ROOT, VISITS, assert_same_fit, params

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.InconsistentVersionWarning",
    "ignore::sklearn_overdisp.SeparationWarning",
    "ignore::sklearn_overdisp.RankWarning",
    "ignore:This model was saved without the covariance",
)
FILES = ["format-1", "format-1-more", "format-2"]
CASES = cases() | format_2_cases()
HELD = [("format-1-more", name) for name in cases()] + [("format-2", name) for name in CASES]
# These keep their errors and degrees of freedom, and a refit has corrected ones.
HELD = [(file, name) for file, name in HELD if name not in ("HAC", "mixed", "slopes")]
EVERY_KIND = CASES | every_kind()
del EVERY_KIND["keyword"]  # Its predictions need an offset that X does not hold.
KINDS = {
    "format-2-every-kind": EVERY_KIND,
    "format-3": EVERY_KIND | format_3_kinds(),
    "format-3-more": more_format_3_kinds(),
    "format-4": current_kinds(),
}


@cache
def opened(file):
    return pickle.loads((ROOT / "tests" / "saved" / f"{file}.pickle").read_bytes())


@pytest.mark.parametrize("file", FILES)
def test_saved_models_give_r_results(file, visits, r):
    saved, X = opened(file), visits[VISITS]
    for kind in ("poisson", "quasi_poisson", "negbin"):
        assert_allclose(saved[kind].irr_table()["std_err"], r["plain"][kind]["bse"], 1e-6)
        assert_allclose(params(saved[kind]), r["plain"][kind]["coef"], 1e-6)
    for kind in ("zero_inflated", "hurdle"):
        want = r["two_parts"][f"{kind}_negbin"]["fitted"]
        assert_allclose(saved[kind].predict(X[:5].assign(age=X["age"] / 100)), want, 1e-3)
    assert_allclose(saved["wrapper"].predict_interval(X), saved["negbin"].predict_interval(X))
    assert all("Observations" in model.summary() for model in saved.values())


@pytest.mark.parametrize(("file", "name"), HELD)
def test_saved_models_clone_refit_and_are_analysed(file, name):
    model, (_, X, y, given) = opened(file)[name], CASES[name]
    assert type(model).__name__ in repr(model)
    assert model.get_params().keys() == CASES[name].model.get_params().keys()
    keywords = {key: value for key, value in given.items() if key != "sample_weight"}
    for fresh in (clone(model).fit(X, y, **given), copy.deepcopy(model).fit(X, y, **given)):
        assert_same_fit(model, fresh, 1e-5)
    again = pickle.loads(pickle.dumps(model))
    assert_allclose(again.predict(X, **keywords), fresh.predict(X, **keywords), 1e-5, 1e-9)
    assert_allclose(
        again.predict_interval(X, **keywords), fresh.predict_interval(X, **keywords), 1e-5
    )
    pd.testing.assert_frame_equal(again.irr_table(), fresh.irr_table(), rtol=1e-5)
    first, second = (analyze(each, X, y, **given) for each in (again, fresh))
    # A saved smooth's criteria lack the allowance for its estimated smoothness.
    changed = (
        ["aic", "aicc", "bic"]
        if "s(" in (getattr(model, "formula", "") or "").replace("ns(", "")
        else []
    )
    assert_allclose(*(each.fit_statistics().drop(changed) for each in (first, second)), 1e-5)
    assert_allclose(first.marginal_effects(), second.marginal_effects(), 1e-4, 1e-9)


def is_baseline(table):
    return np.isnan(table) & (np.arange(table.shape[1]) == 3)


@pytest.mark.filterwarnings("ignore:The absorbed effects have no", "ignore:The prediction is NaN")
@pytest.mark.parametrize(("file", "name"), [(f, name) for f in KINDS for name in KINDS[f]])
def test_every_kind_of_model_says_what_it_said_when_it_was_saved(file, name):
    model, said = opened(file)[name]
    _, X, y, given = KINDS[file][name]
    for each in (model, pickle.loads(pickle.dumps(model))):
        says = answers(each, X)
        assert says["terms"] == said["terms"]
        # A baseline rate had a pct_change, the fourth column, which meant nothing.
        said["table"] = np.where(is_baseline(says["table"]), np.nan, said["table"])
        for key in ("table", "predictions", "intervals"):
            assert_allclose(says[key], said[key], 1e-9, 1e-12, err_msg=key)
    assert "Observations" in model.summary()
    assert len(analyze(model, X, y, **given).residuals()) == len(y)


def test_a_pickle_may_lack_newer_parameters_but_not_be_newer_itself(data):
    model = NegBinRegressor(exposure="exposure").fit(*data)
    saved, older = model.__getstate__(), NegBinRegressor.__new__(NegBinRegressor)
    older.__setstate__({key: value for key, value in saved.items() if key != "verbose"})
    assert older.get_params() == model.get_params()
    with pytest.raises(ValueError, match="later sklearn-overdisp"):
        older.__setstate__(saved | {"_format": 99})


def test_format_1_clusters_become_cr1(r):
    saved = opened("format-1-more")
    wrapper = saved["clustered wrapper"]
    assert {
        each.cov_type for each in (saved["clusters"], wrapper.estimator, wrapper.estimator_)
    } == {"CR1"}
    want = r["plain"]["quasi_poisson"]["bse_robust"]["cluster"]
    assert_allclose(saved["clusters"].irr_table()["std_err"], want, 1e-6)
    assert saved["poisson"].handle_unknown == "error"
