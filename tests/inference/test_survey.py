"""Sampling weights, strata and sampling units, against R's survey package."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from sklearn_overdisp import (
    HurdleRegressor,
    NegBinRegressor,
    QuasiPoissonRegressor,
    analyze,
    lr_test,
    qaic,
)

from ..support import ROOT, errors, params

R = json.loads((ROOT / "tests" / "r" / "levels.json").read_text())
SAMPLE = pd.DataFrame(R["sample"])
DESIGNS = {
    "rows": {},
    "strata": {"strata": "stratum"},
    "CR1": {"strata": "stratum", "cluster": "unit", "cov_type": "CR1"},
    "cluster": {"strata": "stratum", "cluster": "unit", "cov_type": "cluster"},
}


def fit(design, kind=QuasiPoissonRegressor, formula="y ~ x + f", data=SAMPLE):
    return kind(formula=formula, weight_kind="survey", **DESIGNS[design]).fit(data, None, "w")


@pytest.mark.parametrize("design", DESIGNS)
def test_it_is_svyglms(design):
    model, want = fit(design), R["survey"][design]
    assert_allclose(params(model), want["coef"], 1e-7)
    assert_allclose(errors(model), want["bse"], 1e-6)
    table = model.irr_table()
    assert_allclose(table["p_value"], 2 * stats.t.sf(table["statistic"].abs(), want["df"]))


@pytest.mark.parametrize("kind", [NegBinRegressor, HurdleRegressor])
@pytest.mark.parametrize("design", DESIGNS)
def test_no_result_has_the_unit_of_the_weights(design, kind):
    found = []
    for data in (SAMPLE, SAMPLE.assign(w=SAMPLE["w"] / 7e4)):
        model = fit(design, kind, data=data)
        analysis = analyze(model, data, sample_weight="w")
        tables = analysis.rate_table(), analysis.marginal_effects(), analysis.fit_statistics()
        scalars = model.theta_bse_, model.dispersion_, model.aic_
        found.append(np.concatenate([errors(model), scalars, *map(np.ravel, tables)]))
    assert_allclose(*found, 1e-5)


def test_what_needs_a_likelihood_is_design_based_or_refused():
    small, large = (fit("CR1", NegBinRegressor, each) for each in ("y ~ x", "y ~ x + f"))
    analysis = analyze(large, SAMPLE, sample_weight="w")
    want = large.wald_test("f").p_value
    assert_allclose([lr_test(small, large).p_value, analysis.drop1()["p_value"]["f"]], want)
    assert analysis.fit_statistics()[["loglike", "aic", "nagelkerke_r2"]].isna().all()
    for call in (analysis.dispersion_test, analysis.zero_test, lambda: qaic(fit("rows"))):
        with pytest.raises(ValueError, match="design-based"):
            call()


def test_refusals():
    with pytest.raises(ValueError, match="design-based"):
        fit("rows", NegBinRegressor, "y ~ (1 | stratum)")
    for settings in ({}, {"strata": "stratum"}):
        with pytest.raises(ValueError, match="weight_kind='survey'"):
            NegBinRegressor(formula="y ~ x", **settings).fit(SAMPLE, sample_weight="w")


@pytest.mark.parametrize("design", ["CR1", "cluster"])
def test_a_stratum_with_one_unit_is_centred_on_the_overall_mean(design):
    model = fit(design, data=SAMPLE[(SAMPLE["stratum"] > 2) | (SAMPLE["unit"] == 1)])
    want = json.loads((ROOT / "tests" / "r" / "lonely.json").read_text())[design]
    assert_allclose(errors(model), want, 1e-6)
    assert "2 with one sampling unit" in model.summary()


@pytest.mark.parametrize("policy", ["error", "drop", "indicate"])
def test_rows_outside_a_subpopulation_may_have_gaps(policy):
    inside = (SAMPLE["unit"] != 2) & (SAMPLE["f"] != "c")
    whole = SAMPLE.assign(w=SAMPLE["w"] * inside)
    gaps = whole.assign(**{name: whole[name].where(inside) for name in ("x", "f", "y")})
    model = fit("CR1", data=whole).set_params(handle_missing=policy)
    want = errors(model)
    assert_allclose(errors(model.fit(gaps, sample_weight="w")), want)
    assert "incomplete" not in model.summary()
    assert np.isfinite(model.score(gaps, sample_weight="w"))
    assert analyze(model, gaps, sample_weight="w").residuals().count() == (gaps["w"] > 0).sum()


def test_some_stratum_must_have_two_units():
    is_first = SAMPLE["unit"] == 1
    whole = SAMPLE.assign(unit=10 * SAMPLE["stratum"] + SAMPLE["unit"])
    for data in (whole[is_first], whole.assign(w=whole["w"] * is_first)):
        with pytest.raises(ValueError, match="No stratum has more than one sampling unit"):
            fit("CR1", data=data)
