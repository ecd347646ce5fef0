"""Random effects against glmmTMB, and smooths against mgcv."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from sklearn_overdisp import HurdleRegressor, NegBinRegressor, ZeroInflatedRegressor

from .. import grouped_cases
from ..support import KINDS, ROOT, errors, params

R = json.loads((ROOT / "tests" / "r" / "latent.json").read_text())


def data_of(case, request):
    if case["data"] == "study":
        return grouped_cases.study()
    data = pd.read_csv(request.getfixturevalue("shared") / "data" / f"{case['data']}.csv")
    return data.query("Diabetes_count <= POP_Total") if "county" in case["data"] else data


def estimator(family, formula, zero=None, theta=None):
    if family == "hurdle":
        return HurdleRegressor(formula=f"{formula} | {zero}")
    if zero is not None:
        return ZeroInflatedRegressor(formula=f"{formula} | {zero}", family=family)
    if family.startswith("negbin"):
        variance = "linear" if family == "negbin1" else "quadratic"
        return NegBinRegressor(formula=formula, variance=variance, theta=theta)
    return KINDS[family](formula=formula)


def name(case):
    return f"{case['family']} {case['formula']}"


@pytest.mark.parametrize("case", R["mixed"], ids=name)
def test_matches_glmmtmb(case, request):
    data = data_of(case, request)
    model = estimator(case["family"], case["formula"], case["zero"], case["theta"])
    model.fit(data, sample_weight="w" if case["weighted"] else None)
    assert model.loglike_ == pytest.approx(case["loglike"], abs=1e-4)
    assert model.aic_ == pytest.approx(2 * case["df"] - 2 * model.loglike_)
    assert np.abs((params(model) - case["coef"]) / case["bse"]).max() < 0.01
    assert_allclose(errors(model), case["bse"], 0.01)
    assert_allclose(np.sort(model.variance_components()["std_dev"]), case["std_dev"], 0.01)
    assert_allclose(model.predict(data[:5]), case["fitted"], 0.002)
    if case["zero"] is None and case["formula"].count("|") == 1:
        reach = np.log(model.predict_interval(data[:5])[:, 1] / model.predict(data[:5]))
        # glmmTMB's errors take in the variances' too, which ours leave out.
        assert_allclose(reach / 1.96, case["log_errors"], 0.1)


@pytest.mark.parametrize("family", ["poisson", "negbin", "negbin1"])
@pytest.mark.parametrize("case", R["hard"], ids=lambda case: f"{case['kind']} {case['seed']}")
@pytest.mark.slow
def test_reaches_glmmtmb_on_hard_cases(case, family):
    data, formula = grouped_cases.hard(case["kind"], case["seed"])
    model = estimator(family, formula).set_params(quadrature=1).fit(data)
    assert model.loglike_ >= max(case[each] or -np.inf for each in (family, "poisson")) - 1e-4
    assert np.isfinite(errors(model)).all()


@pytest.mark.parametrize("case", R["smooth"], ids=name)
def test_matches_mgcv(case, request):
    data = data_of(case, request)
    model = estimator(case["family"], case["formula"]).fit(data)
    assert_allclose(model.predict(data)[case["rows"]], case["fitted"], 0.01)
    assert_allclose(model.smooth_table()["edf"], case["edf"], atol=0.1)
    assert_allclose(errors(model), case["bse"], 0.05)
