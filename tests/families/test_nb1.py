"""The negative binomial with a linear variance."""

import json

import dask.dataframe as dd
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

from sklearn_overdisp import (
    HurdleRegressor,
    NegBinRegressor,
    PoissonCountRegressor,
    SeparationWarning,
    ZeroInflatedRegressor,
    analyze,
    lr_test,
    regularization_path,
)

from ..hard_cases import corpus
from ..support import ROOT, VISITS, assert_same_fit, dummies, errors, jacobian, params

CASES = {case.name: case for case in corpus.cases(0)}
ANSWERS = json.loads((ROOT / "tests" / "hard_cases" / "linear_answers.json").read_text())


def linear(**settings):
    return NegBinRegressor(variance="linear", **settings)


def by_hand(X, y):
    """Return each row's log-probability, given the coefficients and then log theta."""
    matrix, years = dummies(X.drop(columns="years")), X["years"].to_numpy()

    def evaluate(at):
        theta = np.exp(at[-1])
        return stats.nbinom.logpmf(y, years * np.exp(matrix @ at[:-1]) * theta, theta / (1 + theta))

    return evaluate


@pytest.mark.parametrize("case", ["plain", "weighted"])
def test_matches_glmmtmb(r, visits, case):
    want, weight = r["nb1"][case], visits["w"] if case == "weighted" else None
    model = linear(exposure="years").fit(visits[VISITS], visits["y"], weight)
    assert_allclose([*params(model), -np.log(model.theta_)], want["coef"], atol=1e-5)
    assert_allclose([*errors(model), model.theta_bse_ / model.theta_], want["bse"], 1e-5)
    assert_allclose([model.loglike_, model.aic_], [want["loglike"], want["aic"]], 1e-9)


@pytest.mark.parametrize(
    ("name", "estimator", "sign"),
    [("zero_inflated", ZeroInflatedRegressor, 1), ("hurdle", HurdleRegressor, -1)],
)
def test_two_parts_match_glmmtmb(r, visits, name, estimator, sign):
    want, X = r["nb1"][name], visits[["dose", "urban", "years"]]
    model = estimator(family="negbin1", exposure="years").fit(X, visits["y_zeros"])
    zero = sign * np.append(model.zero_intercept_, model.zero_coef_)
    assert_allclose([*params(model), *zero, -np.log(model.theta_)], want["coef"], atol=1e-4)
    assert_allclose(errors(model), want["bse"][:3], 1e-3)
    assert model.loglike_ == pytest.approx(want["loglike"], rel=1e-9)


@pytest.mark.parametrize("name", CASES)
def test_reaches_the_oracle(name):
    case = CASES[name]
    model = linear().fit(case.X, case.y, offset=case.offset)
    assert model.loglike_ == pytest.approx(ANSWERS[name], abs=1e-4)
    assert np.isfinite(errors(model)).all()


def test_no_overdispersion_gives_the_poisson_fit():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(200, 2)), rng.binomial(6, 0.5, 200)
    assert_same_fit(linear().fit(X, y), PoissonCountRegressor().fit(X, y))


def test_inference_by_hand(visits):
    X, y = visits[["dose", "years", "site"]], visits["y"]
    model, evaluate = linear(exposure="years").fit(X, y), by_hand(X, y)
    analysis, at = analyze(model, X, y), np.append(params(model), np.log(model.theta_))
    upper = np.log(analysis.irr_table()["ci_upper"]["dose"])
    held = optimize.minimize(lambda b: -evaluate(np.insert(b, 1, upper)).sum(), np.delete(at, 1))
    assert 2 * (model.loglike_ + held.fun) == pytest.approx(stats.chi2.ppf(0.95, 1), rel=1e-5)
    smaller = linear(exposure="years").fit(X.drop(columns="site"), y)
    assert analysis.drop1()["statistic"]["site"] == pytest.approx(lr_test(smaller, model).statistic)
    null = optimize.minimize_scalar(lambda b: -evaluate(np.r_[b, 0, 0, 0, 0, at[-1]]).sum())
    assert model.null_deviance_ - model.deviance_ == pytest.approx(2 * (model.loglike_ + null.fun))
    assert (analysis.residuals("deviance") ** 2).sum() == pytest.approx(model.deviance_)
    assert analysis.influence()["leverage"].sum() == pytest.approx(5)
    scores = jacobian(evaluate, at)
    bread = np.linalg.inv(jacobian(lambda a: jacobian(evaluate, a, 1e-4).sum(axis=0), at, 1e-4))
    want = np.sqrt(np.diag(bread @ scores.T @ scores @ bread))[:-1]
    assert_allclose(errors(model.set_params(cov_type="HC0").fit(X, y)), want, 1e-5)
    assert (errors(model.set_params(cov_type="HC3").fit(X, y)) > want).all()


def test_it_is_tested_against_poisson_but_not_against_the_quadratic(visits):
    X, y = visits[VISITS], visits["y"]
    model, poisson = linear(exposure="years").fit(X, y), PoissonCountRegressor(exposure="years")
    assert "boundary" in lr_test(poisson.fit(X, y), model).note
    with pytest.raises(ValueError, match="not nested"):
        lr_test(NegBinRegressor(exposure="years").fit(X.drop(columns="age"), y), model)


def test_paths_dask_separation_and_the_report(visits, tmp_path):
    X, y = visits[VISITS], visits["y"]
    lasso = linear(exposure="years", l1_ratio=1)
    path = regularization_path(lasso, X, y, alphas=5)
    assert not path.coefs[0].any()
    assert_allclose(
        path.coefs[3], lasso.set_params(alpha=path.alphas[3]).fit(X, y).coef_, atol=1e-7
    )
    lazy = linear(exposure="years").fit(dd.from_pandas(X.assign(y=y), npartitions=2), "y")
    assert_same_fit(lazy, linear(exposure="years").fit(X, y))
    kept, y = X["site"] != "c", y.where(X["site"] != "c", 0)
    with pytest.warns(SeparationWarning):
        model = linear(exposure="years").fit(X, y)
    assert model.theta_ == pytest.approx(linear(exposure="years").fit(X[kept], y[kept]).theta_)
    assert not model.sample(X.assign(years=0)).any()
    assert 0 < analyze(model, X, y).irr_table()["ci_upper"]["site[c]"] < 0.1
    assert "NB1" in analyze(model, X, y).to_html(tmp_path / "report.html").read_text("utf-8")
