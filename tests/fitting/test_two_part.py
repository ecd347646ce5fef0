"""Zero-inflated and hurdle models, beyond their agreement with pscl."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse, stats
from scipy.special import expit
from sklearn.model_selection import GridSearchCV

from sklearn_overdisp import (
    DataWarning,
    HurdleRegressor,
    NegBinRegressor,
    PoissonCountRegressor,
    RankWarning,
    SeparationWarning,
    ZeroInflatedRegressor,
    analyze,
    compare_models,
    lr_test,
)
from sklearn_overdisp.datasets import make_count_data

from ..support import TWO_PART, assert_same_fit, errors, jacobian, params

pytestmark = pytest.mark.parametrize("estimator", TWO_PART)


@pytest.fixture
def zeros():
    return make_count_data(600, zero_inflation=0.3)


def by_hand(estimator, X, y):
    """Return each row's log-probability and mean, for one column in each part and an exposure."""
    x, e = X["dose"].to_numpy(), X["years"].to_numpy()

    def evaluate(at):
        mu, logit, theta = e * np.exp(at[0] + at[1] * x), at[2] + at[3] * x, np.exp(at[4])
        counts = stats.nbinom(theta, theta / (theta + mu))
        if estimator is HurdleRegressor:
            lift = expit(logit + np.log(e)) / counts.sf(0)
        else:
            lift = expit(-logit)
        return np.log(np.where(y > 0, lift * counts.pmf(y), 1 - lift * counts.sf(0))), lift * mu

    return evaluate


@pytest.mark.parametrize("cov_type", ["model", "HC1", "CR1", "cluster"])
def test_covariance_and_intervals_by_hand(estimator, visits, cov_type):
    X, y, cluster = (
        visits[["dose", "years", "clinic"]],
        visits["y_zeros"],
        cov_type in ("CR1", "cluster"),
    )
    X = X if cluster else X.drop(columns="clinic")
    model = estimator(
        exposure="years", cov_type=cov_type, cluster="clinic" if cluster else None
    ).fit(X, y)
    at = np.array([*params(model), model.zero_intercept_, *model.zero_coef_, np.log(model.theta_)])
    evaluate = by_hand(estimator, X, y)
    scores = jacobian(lambda b: evaluate(b)[0], at)

    def information(rows):
        return -jacobian(
            lambda a: jacobian(lambda b: evaluate(b)[0][rows].sum(), a, 1e-4), at, 1e-4
        )

    want, critical = np.linalg.inv(information(y >= 0)), 1.959963985
    if cov_type == "cluster":
        others = [visits["clinic"] != clinic for clinic in range(1, 26)]
        moves = np.array([np.linalg.solve(information(o), scores[~o].sum(axis=0)) for o in others])
        want, critical = moves.T @ moves * 24 / 25, stats.t.ppf(0.975, 24)
    elif cov_type != "model":
        scores = (
            pd.DataFrame(scores).groupby(visits["clinic"]).sum().to_numpy() if cluster else scores
        )
        want = want @ scores.T @ scores @ want * (25 / 24 if cluster else 300 / 295)
    got = [
        *errors(model),
        model.zero_intercept_bse_,
        *model.zero_bse_,
        model.theta_bse_ / model.theta_,
    ]
    assert_allclose(got, np.sqrt(np.diag(want)), 1e-5)
    slopes = jacobian(lambda b: np.log(evaluate(b)[1]), at)
    reach = critical * np.sqrt(np.diag(slopes @ want @ slopes.T))
    assert_allclose(model.predict_interval(X)[:, 1], evaluate(at)[1] * np.exp(reach), 1e-5)
    slopes = jacobian(lambda b: evaluate(b)[1].mean(), at)
    error = analyze(model, X, y).adjusted_predictions()["std_err"].iloc[0]
    assert error == pytest.approx(np.sqrt(slopes @ want @ slopes), rel=1e-5)


def test_profile_limit_by_hand(estimator, visits):
    X, y = visits[["dose", "years"]], visits["y_zeros"]
    model, evaluate = estimator(exposure="years").fit(X, y), by_hand(estimator, X, y)
    upper = np.log(analyze(model, X, y).irr_table()["ci_upper"]["dose"])
    start = [model.intercept_, model.zero_intercept_, *model.zero_coef_, np.log(model.theta_)]
    held = optimize.minimize(lambda rest: -evaluate(np.insert(rest, 1, upper))[0].sum(), start)
    assert 2 * (model.loglike_ + held.fun) == pytest.approx(stats.chi2.ppf(0.95, 1), rel=1e-5)


@pytest.mark.parametrize("family", ["poisson", "negbin", "negbin1"])
def test_distribution(estimator, zeros, family):
    X, y = zeros
    model, X = (
        estimator(exposure="exposure", family=family, zero_features=["age"]).fit(X, y),
        X[:20],
    )
    counts, k = model.predict_distribution(X), np.arange(2_000)[:, None]
    mass = counts.pmf(k)
    assert_allclose(mass.sum(axis=0), 1)
    assert_allclose(mass[0], model.predict_zero_probability(X))
    assert_allclose([(k * mass).sum(axis=0), counts.mean()], [model.predict(X)] * 2)
    assert_allclose(counts.var(), (k**2 * mass).sum(axis=0) - model.predict(X) ** 2)
    assert_allclose(counts.cdf(k[:30]), mass.cumsum(axis=0)[:30])
    want = [(mass.cumsum(axis=0) < tail).sum(axis=0) for tail in (0.1, 0.9)]
    assert_allclose(model.predict_interval(X, "count", 0.8).T, want)
    draws = model.sample(X, 4_000, random_state=0)
    assert np.abs((draws.mean(axis=1) - counts.mean()) / counts.std()).max() < 4 / np.sqrt(4_000)


def test_predictions_vanish_with_the_exposure(estimator, zeros):
    X, y = zeros
    model = estimator(exposure="exposure").fit(X, y)
    assert model.predict(X.assign(exposure=1e-9)).max() < 1e-7
    assert not model.predict(X.assign(exposure=0)).any()
    assert not model.sample(X.assign(exposure=0)).any()
    assert (model.predict_zero_probability(X.assign(exposure=0)) == 1).all()
    assert_allclose(model.predict_rate(X), model.predict(X.assign(exposure=1)))


def test_weights_sparse_and_large_data(estimator, visits):
    X, y, weight = visits[["dose", "age"]].to_numpy(), visits["y_zeros"], 100 + np.arange(300) % 50
    weighted = estimator(weight_kind="frequency").fit(sparse.csr_array(X), y, weight)
    assert_same_fit(
        weighted, estimator().fit(np.repeat(X, weight, axis=0), np.repeat(y, weight)), 1e-6
    )


def test_in_searches_comparisons_and_analyses(estimator, zeros):
    X, y = zeros
    model = estimator(exposure="exposure", zero_features=["age"])
    search = GridSearchCV(model, {"family": ["poisson", "negbin"]}, cv=2).fit(X, y)
    poisson, negbin = (
        estimator(**model.get_params() | {"family": f}).fit(X, y) for f in ("poisson", "negbin")
    )
    assert lr_test(poisson, negbin).statistic == pytest.approx(
        2 * (negbin.loglike_ - poisson.loglike_)
    )
    table = compare_models(negbin, NegBinRegressor(exposure="exposure").fit(X, y), search)
    assert table.loc["zero_coef", "age"].iloc[0] == negbin.zero_coef_[0]
    assert "count part" in repr(negbin.irr_table())
    analysis = analyze(negbin, X, y)
    without = estimator(exposure="exposure", zero_features=[]).fit(X.drop(columns="age"), y)
    assert_allclose(
        analysis.drop1().loc["age", ["df", "statistic"]],
        [2, 2 * (negbin.loglike_ - without.loglike_)],
    )
    assert analysis.rootogram_table()["expected"][0] == pytest.approx(
        negbin.predict_zero_probability(X).sum()
    )
    for call in (
        analysis.influence,
        analysis.zero_test,
        analysis.dispersion_test,
        lambda: analysis.residuals("deviance"),
    ):
        with pytest.raises(ValueError, match="does not apply"):
            call()


def test_refusals(estimator, zeros):
    X, y = zeros
    for settings, counts, message in [
        ({}, y + 0.5, "needs whole counts"),
        ({"cov_type": "HC3"}, y, "needs leverages"),
        ({"family": "geometric"}, y, "family must be"),
        ({"zero_features": ["height"]}, y, "not a column"),
    ]:
        with pytest.raises(ValueError, match=message):
            estimator(**settings).fit(X, counts)


def assert_sound(model, X, y):
    assert model.converged_
    assert np.isfinite([model.predict(X), model.predict_zero_probability(X)]).all()
    unknown = np.isnan(model.predict_interval(X))
    assert (np.isfinite(model.predict_interval(X, "count")) == ~unknown).all()
    assert not unknown[np.asarray(y) > 0].any()
    assert model.predict_distribution(X).logpmf(y).sum() == pytest.approx(model.loglike_, abs=1e-5)


def test_no_zeros_at_all(estimator, zeros):
    X, y = zeros[0], zeros[1] + 20
    model = estimator().fit(X, y)
    assert_sound(model, X, y)
    assert "y has no zeros" in model.summary()
    assert np.isnan(model.zero_bse_).all()
    assert_allclose(
        model.irr_table()[["coef", "std_err"]],
        NegBinRegressor().fit(X, y).irr_table()[["coef", "std_err"]],
        0.05,
    )
    assert model.loglike_ == pytest.approx(NegBinRegressor().fit(X, y).loglike_, abs=1e-3)


def test_no_excess_zeros_and_infinite_theta(estimator):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(500, 1)), rng.binomial(4, 0.4, 500)
    model = estimator(zero_features=[]).fit(X, y)
    assert_sound(model, X, y)
    assert model.theta_ == np.inf
    assert "no overdispersion" in model.summary()
    if estimator is ZeroInflatedRegressor:
        poisson = PoissonCountRegressor().fit(X, y)
        assert_allclose([params(model), errors(model)], [params(poisson), errors(poisson)], 1e-6)
        assert model.odds_ratio_table()["odds_ratio"].iloc[0] == 0
        assert "no excess zeros" in model.summary()


def test_theta_tending_to_zero(estimator):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 1))
    y = np.minimum(rng.zipf(2.2, 400), 300) * (rng.random(400) < 0.6)
    model = estimator(zero_features=[]).fit(X, y)
    assert_sound(model, X, y)
    if estimator is HurdleRegressor:
        over = y > 0
        series = optimize.minimize(
            lambda b: -stats.logser.logpmf(y[over], expit(b[0] + b[1] * X[over, 0])).sum(), [1, 0]
        )
        assert model.theta_ < 1e-6
        assert model.coef_[0] == pytest.approx(series.x[1], abs=1e-5)
        assert model.loglike_ == pytest.approx(
            stats.bernoulli.logpmf(over, over.mean()).sum() - series.fun, abs=1e-4
        )
        assert np.isfinite(model.bse_[0])
        assert "Theta tends to 0" in model.summary()


@pytest.mark.filterwarnings("ignore::sklearn_overdisp.RankWarning")
@pytest.mark.parametrize("level", ["east", "south"])
@pytest.mark.parametrize("all_zeros", [True, False])
def test_separation_in_the_zero_part(estimator, zeros, level, all_zeros):
    X, y = zeros
    inside = X["region"] == level
    y = y.where(~inside, 0 if all_zeros else y + 1)
    quiet = estimator is ZeroInflatedRegressor and not all_zeros
    with nullcontext() if quiet else pytest.warns(SeparationWarning, match="region"):
        model = estimator(exposure="exposure", zero_features=["region"]).fit(X, y)
    assert ("have no excess zeros" in model.summary()) == quiet
    assert_sound(model, X, y)
    assert np.isnan(model.zero_bse_[1])
    if all_zeros:
        rest = estimator(exposure="exposure", zero_features=["region"]).fit(X[~inside], y[~inside])
        assert model.predict(X[inside]).max() < 1e-8
        assert_allclose(model.predict_interval(X[~inside]), rest.predict_interval(X[~inside]), 1e-5)
    else:
        fewer_zeros = np.inf if (estimator is HurdleRegressor) == (level == "south") else 0
        assert model.odds_ratio_table()["odds_ratio"]["region[south]"] == fewer_zeros


@pytest.mark.filterwarnings("ignore::sklearn_overdisp.SeparationWarning")
@pytest.mark.filterwarnings("ignore::sklearn_overdisp.RankWarning")
def test_analysis_of_separated_fits(estimator, zeros, tmp_path):
    X, y = zeros[0][:150], zeros[1][:150]
    counts = y.clip(upper=1).where(X["region"] != "south", 0)
    model = estimator(exposure="exposure", zero_features=["region"]).fit(X, counts)
    analysis = analyze(model, X, counts)
    assert analysis.variance_table()["n"].sum() == (X["region"] != "south").sum()
    assert list(analysis.adjusted_predictions("region")["std_err"].isna()) == [
        False,
        False,
        True,
        False,
    ]
    assert "Separation" in analysis.to_html(tmp_path / "report.html").read_text("utf-8")


def test_zero_parts_that_are_not_nested_warn(estimator, zeros):
    models = [
        estimator(exposure="exposure", zero_features=each).fit(*zeros)
        for each in (["income"], ["age", "region"])
    ]
    with pytest.warns(DataWarning, match="zero part lacks 'income'"):
        lr_test(*models)


@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
def test_penalised_fit_meets_its_optimality_conditions(estimator, visits, l1_ratio):
    X, y, alpha = visits[["dose", "years"]], visits["y_zeros"], 0.12
    model = estimator(exposure="years", alpha=alpha, l1_ratio=l1_ratio).fit(X, y)
    at = np.array([*params(model), model.zero_intercept_, *model.zero_coef_, np.log(model.theta_)])
    evaluate, slopes = by_hand(estimator, X, y), np.array([0, 1, 0, 1, 0])
    pull = jacobian(lambda b: evaluate(b)[0].mean(), at) - alpha * (1 - l1_ratio) * slopes * at
    bound = alpha * l1_ratio * slopes
    assert_allclose(pull, np.where(at, bound * np.sign(at), np.clip(pull, -bound, bound)), 0, 1e-7)
    assert model.loglike_ == pytest.approx(evaluate(at)[0].sum())
    assert model.odds_ratio_table()["p_value"].isna().all()
    assert not model.set_params(alpha=9, l1_ratio=1).fit(X, y).zero_coef_.any()


def test_clusters_of_sure_zeros_are_not_counted(estimator):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=900), "id": np.arange(900) % 30})
    X["g"], y = X["id"] >= 4, (X["id"] < 4) * rng.poisson(3, 900) * (rng.random(900) > 0.3)
    with pytest.warns((SeparationWarning, RankWarning)):
        model = estimator(family="poisson", cov_type="cluster", cluster="id").fit(X, y)
    assert "4 clusters" in model.summary()
