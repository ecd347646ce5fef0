"""A model knows its own structure, whatever its columns are called and however it is spelt."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from sklearn_overdisp import (
    HurdleRegressor,
    NegBinRegressor,
    PoissonCountRegressor,
    RankWarning,
    analyze,
    compare_models,
    lr_test,
)

from ..support import assert_same_fit


def poisson(formula, data, **given):
    return PoissonCountRegressor(formula=f"y ~ {formula}", weight_kind="frequency").fit(
        data, **given
    )


@pytest.mark.parametrize("settings", [{"fit_intercept": False}, {"reference": {1: "b"}}])
def test_terms_for_theta_leave_the_mean_alone(study, settings):
    X = study[["x", "f", "flag"]]
    plain, constant = (NegBinRegressor(theta=t, **settings).fit(X, study.y) for t in (None, "~ 1"))
    assert list(constant.coef_names_) == list(plain.coef_names_)
    assert_same_fit(constant, plain)


@pytest.mark.parametrize("name", ["C(stage)", "a:b", "s(x)", "np.log(z)"])
def test_a_name_is_never_read_as_a_formula(study, name):
    plain, odd = (
        NegBinRegressor(reference={each: "b"}).fit(
            study[["x", "f"]].rename(columns={"f": each}), study.y
        )
        for each in ("f", name)
    )
    assert_allclose(odd.pairwise(name), plain.pairwise("f"))
    assert odd.wald_test(name).statistic == plain.wald_test("f").statistic


def test_terms_are_compared_by_meaning(study):
    small, large = poisson("np.log(z) + x:f", study), poisson("log(z) + f:x + flag", study)
    assert lr_test(small, large).df == 1
    table = compare_models({"small": small, "large": large}).loc["coef"]
    assert list(table.index[table.isna().any(axis=1)]) == ["flag[True]"]


def test_thetas_terms_are_accounted_for(study):
    with pytest.warns(RankWarning, match="theta model: 'one'"):
        NegBinRegressor(formula="y ~ x", theta="~ one").fit(study.assign(one=1.0))
    assert np.isnan(NegBinRegressor(formula="y ~ x", theta="~ 0 + f").fit(study).theta_)


@pytest.mark.parametrize(("terms", "theta"), [("(x | g)", None), ("s(z)", None), ("z", "~ z")])
def test_a_warm_start_begins_at_the_answer(study, terms, theta):
    model = NegBinRegressor(formula=f"y ~ x + {terms}", theta=theta, warm_start=True)
    cold = model.fit(study).n_iter_, model.loglike_
    assert model.fit(study).n_iter_ < cold[0]
    assert model.loglike_ == pytest.approx(cold[1], 1e-6)


def test_mcfaddens_null_model_has_the_given_theta(study):
    model = NegBinRegressor(formula="y ~ x + (1 | g)", theta=20.0).fit(study)
    null = stats.nbinom.logpmf(study.y, 20, 20 / (20 + study.y.mean())).sum()
    found = analyze(model, study).fit_statistics()["mcfadden_r2"]
    assert found == pytest.approx(1 - model.loglike_ / null)


def test_a_hurdle_without_zeros_is_the_truncated_model(study):
    positive = study[study.y > 0]
    model = HurdleRegressor(formula="y ~ x + f").fit(positive)
    assert list(analyze(model, positive).drop1()["df"]) == [1, 2]
    assert model.aic_ == pytest.approx(-2 * model.loglike_ + 2 * 5)


@pytest.mark.parametrize("term", ["ns(z, 4)", "bs(z, 5)", "poly(z, 2)", "scale(z)", "s(z)"])
def test_frequency_weights_teach_a_basis_what_repeated_rows_do(study, term):
    repeats = np.where(study.z < 0.3, 7, 1)
    repeated = poisson(term, study.loc[study.index.repeat(repeats)])
    weighted = poisson(term, study, sample_weight=repeats)
    assert_allclose(weighted.coef_, repeated.coef_, 1e-4)
    assert_allclose(weighted.predict(study), repeated.predict(study), 1e-4)


@pytest.mark.parametrize(
    ("formula", "same"),
    [
        ("x + offset(log(e)) + offset(log(e))", "x + offset(log(e))"),
        ('I(flag == "TRUE")', "flag"),
        ("x + -x + z", "x + z"),
    ],
)
def test_odd_formulas_mean_what_they_do_in_r(study, formula, same):
    assert_same_fit(poisson(formula, study), poisson(same, study))


def test_no_intercept_adds_no_needless_columns(study):
    assert len(poisson("0 + f:x + f:flag:x", study).coef_) == 6  # As R's model.matrix has.


@pytest.mark.parametrize(
    ("formula", "words"),
    [
        ("I(0.2 < z < 0.8)", "&"),
        ("(town | g)", "limit is 12 correlated"),
        ("(ns(x, 200) | g)", "limit is 12 correlated"),
        ("s(x, by=town)", "limit is 60 smooth"),
        ("*".join(f"I(x + {k})" for k in range(13)) + "-z" * 8_000, "limit|1,000"),
    ],
    ids=lambda each: each[:20],
)
def test_what_would_mislead_or_never_end_is_refused(study, formula, words):
    towns = pd.Categorical(np.arange(len(study)) % 100)
    with warnings.catch_warnings(action="error"), pytest.raises(ValueError, match=words):
        poisson(formula, study.assign(town=towns))
