"""Tables, contrasts, tests and intervals on a fitted estimator."""

import contextlib

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import minimize_scalar
from scipy.special import betaln

from sklearn_overdisp import (
    HurdleRegressor,
    NegBinRegressor,
    PoissonCountRegressor,
    QuasiPoissonRegressor,
)
from sklearn_overdisp.datasets import make_count_data

from ..support import MAIN, TWO_PART, dummies, errors, params


@pytest.fixture(params=[(e, c) for e in MAIN for c in ("model", "HC3")], ids=str)
def model(request, data):
    return request.param[0](exposure="exposure", cov_type=request.param[1]).fit(*data)


def curve(model):
    return stats.t(model.df_resid_) if isinstance(model, QuasiPoissonRegressor) else stats.norm


def test_irr_table(model):
    table = model.irr_table(0.9, per={"age": 10})
    size = np.array([1, 10, 1, 1, 1, 1, 1])
    coef, error, reach = params(model) * size, errors(model) * size, curve(model).ppf(0.95)
    want = {
        "irr": np.exp(coef),
        "ci_lower": np.exp(coef - reach * error),
        "ci_upper": np.exp(coef + reach * error),
        "pct_change": np.append(np.nan, 100 * (np.exp(coef[1:]) - 1)),
        "coef": coef,
        "std_err": error,
        "statistic": coef / error,
        "p_value": 2 * curve(model).sf(np.abs(coef / error)),
    }
    index = pd.Index(["Intercept", *model.coef_names_], name="term")
    pd.testing.assert_frame_equal(table, pd.DataFrame(want, index), rtol=1e-10)
    assert_allclose(np.sqrt(np.diag(model.covariance_)), errors(model))
    assert "age is per 10 units" in repr(table.round(2))


def test_contrast(model):
    weights = np.array([0, 0, 0, 0, 1, -1, 0])
    want = [weights @ params(model), np.sqrt(weights @ model.covariance_ @ weights)]
    names = {"region[north]": 1, "region[south]": -1}
    for table in (model.contrast(*names), *map(model.contrast, (names, weights, weights[1:]))):
        assert list(table.index) == ["region[north] - region[south]"]
        assert_allclose(table[["coef", "std_err"]].iloc[0], want)
    assert_allclose(
        model.contrast("region[west]", "region[east]").iloc[0], model.irr_table().iloc[-1]
    )


def test_pairwise(model):
    plain = model.pairwise("region")
    assert len(plain) == 6
    assert_allclose(
        plain.loc["south / north"], model.contrast("region[south]", "region[north]").iloc[0]
    )
    p = plain["p_value"].to_numpy()
    ranks = stats.rankdata(p)
    holm = [min(1, ((7 - ranks) * p)[p <= each].max()) for each in p]
    fdr = [(6 * p / ranks)[p >= each].min() for each in p]
    for adjust, want in (("bonferroni", np.minimum(6 * p, 1)), ("holm", holm), ("fdr", fdr)):
        assert_allclose(model.pairwise("region", adjust)["p_value"], want)
    wide = np.exp(plain["coef"] + curve(model).isf(0.025 / 6) * plain["std_err"])
    assert_allclose(model.pairwise("region", "bonferroni")["ci_upper"], wide)


def test_tukey_limits_and_p_values(data):
    table = PoissonCountRegressor(exposure="exposure").fit(*data).pairwise("region", "tukey")
    reach = (np.log(table["ci_upper"]) - table["coef"]) / table["std_err"]
    assert_allclose(reach * np.sqrt(2), 3.63316, 1e-6)  # R: qtukey(0.95, 4, Inf)
    ranges = np.ptp(np.random.default_rng(0).normal(size=(200_000, 4)), axis=1)
    simulated = [(ranges > np.sqrt(2) * abs(z)).mean() for z in table["statistic"]]
    assert_allclose(table["p_value"], simulated, atol=0.004)


def test_wald_test(model):
    coef = model.coef_[3:]
    chi2, quasi = (
        coef @ np.linalg.solve(model.covariance_[4:, 4:], coef),
        isinstance(model, QuasiPoissonRegressor),
    )
    want = (
        (chi2 / 3, stats.f.sf(chi2 / 3, 3, model.df_resid_))
        if quasi
        else (chi2, stats.chi2.sf(chi2, 3))
    )
    for terms in ("region", model.coef_names_[3:], np.eye(6)[[3, 4, 5, 5]]):
        assert_allclose(list(model.wald_test(terms)), want)
    assert model.wald_test("income").p_value == pytest.approx(
        model.irr_table()["p_value"]["income"]
    )


def test_mean_interval(model, data):
    X = data[0]
    A = dummies(X.drop(columns="exposure"))
    reach = curve(model).ppf(0.9) * np.sqrt(np.diag(A @ model.covariance_ @ A.T))
    want = model.predict(X)[:, None] * np.exp(np.outer(reach, [-1, 1]))
    assert_allclose(model.predict_interval(X, confidence=0.8), want)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.irr_table(95), "between 0 and 1"),
        (lambda m: m.irr_table(per={"region": 2}), "a factor"),
        (lambda m: m.irr_table(per={"height": 2}), "not a column"),
        (lambda m: m.irr_table(per={"age": 0}), "positive"),
        (lambda m: m.contrast("region[North]"), r"nearest is 'region\[north\]'"),
        (lambda m: m.contrast([1, 2]), "one weight for each"),
        (lambda m: m.pairwise("age"), "not a factor"),
        (lambda m: m.pairwise("region", "sidak"), "adjust must be"),
        (lambda m: m.wald_test("exposure"), "not a term"),
    ],
)
def test_bad_requests(data, call, message):
    with pytest.raises(ValueError, match=message):
        call(NegBinRegressor(exposure="exposure").fit(*data))


def test_clusters_may_be_any_kind_of_column(visits):
    X, y, clinic = visits[["age", "dose"]], visits["y"], visits["clinic"]
    model = NegBinRegressor(cov_type="cluster", cluster="id")
    want = model.fit(X.assign(id=clinic), y).bse_
    for ids in (clinic.astype(str), clinic.astype("category"), pd.to_datetime(clinic, unit="D")):
        assert_allclose(model.fit(X.assign(id=ids), y).bse_, want)
    assert_allclose(model.predict(X), NegBinRegressor().fit(X, y).predict(X))
    with pytest.raises(ValueError, match="at least two"):
        model.fit(X.assign(id=1), y)
    with pytest.raises(ValueError, match="singular"):
        model.fit(X.assign(id=clinic % 2), y).wald_test(["age", "dose"])


def test_distribution_and_sample(data):
    X, y = data
    model = NegBinRegressor(exposure="exposure").fit(X, y)
    counts, mu = model.predict_distribution(X), model.predict(X)
    assert_allclose([counts.mean(), counts.var()], [mu, mu + mu**2 / model.theta_])
    assert counts.logpmf(y).sum() == pytest.approx(model.loglike_)
    draws = model.sample(X, 500, random_state=0)
    assert (draws == model.sample(X, 500, random_state=0)).all()
    assert model.sample(X[:1]).shape == (1,)
    assert abs(((draws.mean(axis=1) - mu) / counts.std() * np.sqrt(500)).std() - 1) < 0.1
    huge = NegBinRegressor(exposure="exposure", theta=6e16).fit(X, y)
    assert_allclose(huge.predict_distribution(X).var(), huge.predict(X))
    quasi = QuasiPoissonRegressor(exposure="exposure").fit(X, y)
    for call in (quasi.predict_distribution, quasi.sample):
        with pytest.raises(ValueError, match="no distribution"):
            call(X)


@pytest.mark.parametrize("world", ["poisson", "negbin", "over", "under"])
@pytest.mark.slow
def test_coverage(world):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(80, 2))
    mu = 60 * np.exp(X @ [0.3, -0.2])
    estimator, draw = {
        "poisson": (PoissonCountRegressor, lambda: rng.poisson(mu)),
        "negbin": (NegBinRegressor, lambda: rng.negative_binomial(4, 4 / (4 + mu))),
        "over": (QuasiPoissonRegressor, lambda: rng.negative_binomial(mu / 4, 1 / 5)),
        "under": (QuasiPoissonRegressor, lambda: rng.poisson(2 * mu) / 2),
    }[world]
    hits = []
    for _ in range(250):
        model, new = estimator().fit(X, draw()), draw()
        means, counts = model.predict_interval(X).T, model.predict_interval(X, "count").T
        hits.append(
            [
                np.mean((means[0] <= mu) & (mu <= means[1])),
                np.mean((counts[0] <= new) & (new <= counts[1])),
            ]
        )
    assert_allclose(np.mean(hits, axis=0), 0.95, atol=0.02)


def test_users_text_stays_text():
    X, y = make_count_data(200)
    label = "<script>alert(1)</script> $5 & $6"
    X = X.replace({"region": {"east": "!", "west": label}}).rename(columns={"exposure": "<b>"})
    model = NegBinRegressor(exposure="<b>").fit(X, y)
    assert label in repr(model.summary())
    for html in (model.summary()._repr_html_(), model.irr_table()._repr_html_()):
        assert "&lt;script&gt;alert(1)&lt;/script&gt; $5 &amp; $6" in html
        assert "<script>" not in html
        assert "<b>" not in html
        assert "mathjax_ignore" in html


@pytest.mark.parametrize("estimator", [PoissonCountRegressor, QuasiPoissonRegressor])
@pytest.mark.parametrize("n", [3, 200])
def test_tukey_p_values_far_in_the_tail(estimator, n):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"g": np.repeat(list("abcde"), n)})
    y = rng.poisson(np.repeat([10, 11, 14, 20, 26], n) * 200 / n)
    model, two = estimator().fit(X, y), X["g"].isin(["a", "e"])
    plain, tukey = (model.pairwise("g", adjust)["p_value"] for adjust in (None, "tukey"))
    assert plain.min() < 1e-9
    assert ((plain < tukey) & (tukey <= 10 * plain * (1 + 1e-6))).all()
    ranges = np.sqrt(2) * model.pairwise("g")["statistic"].abs()
    df = model.df_resid_ if estimator is QuasiPoissonRegressor else np.inf
    assert_allclose(tukey, stats.studentized_range.sf(ranges, 5, df), 1e-5, 1e-10)
    if np.isinf(df):  # Far out, two pairs are hardly ever extreme at once.
        assert_allclose(tukey[plain < 1e-60], 10 * plain[plain < 1e-60], 1e-5)
    model.fit(X[two], y[two])
    assert_allclose(*(model.pairwise("g", adjust)["p_value"] for adjust in (None, "tukey")), 1e-6)


def test_tukey_p_values_of_many_pairs():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"g": pd.Categorical(np.arange(400) % 40)})
    model = QuasiPoissonRegressor().fit(X, rng.poisson(20 + np.arange(400) % 40))
    table = model.pairwise("g", "tukey")[::60]
    want = stats.studentized_range.sf(np.sqrt(2) * table["statistic"].abs(), 40, 360)
    assert_allclose(table["p_value"], want, 1e-5, 1e-10)


@pytest.mark.parametrize("estimator", [PoissonCountRegressor, NegBinRegressor, *TWO_PART])
@pytest.mark.filterwarnings("ignore:Some predictions are absurd")
def test_a_row_does_not_depend_on_its_batch(visits, estimator):
    model = estimator().fit(visits[["dose"]].to_numpy(), visits["y_zeros"])
    rows = np.array([[-150.0], [0], [25]])
    together = model.predict_distribution(rows)
    for k in range(3):
        alone = model.predict_distribution(rows[[k]])
        for method, at in (("logpmf", 1), ("sf", 0), ("cdf", 3), ("ppf", 0.9)):
            assert_allclose(getattr(alone, method)(at), getattr(together, method)(at)[k], 1e-12)
    if estimator is not HurdleRegressor:  # At a tiny mean, the chance of a 1 is that mean.
        assert_allclose(together.logpmf(1)[0], np.log(model.predict(rows)[0]))
        for far in (300, 3_000):
            with contextlib.suppress(ValueError), np.errstate(all="ignore"):
                assert (model.sample([[far]], 50, random_state=0) >= 0).all()


@pytest.mark.filterwarnings("ignore:Some predictions are absurd")
def test_counts_beyond_integers_are_refused(visits):
    model = NegBinRegressor().fit(visits[["dose"]].to_numpy(), visits["y"])
    with pytest.raises(ValueError, match="too large to hold"):
        model.sample([[300.0]])


def test_the_negative_binomial_is_scipys(data):
    model = NegBinRegressor(exposure="exposure").fit(*data)
    X, k = data[0][:30], np.arange(60)[:, None]
    got, want = (
        model.predict_distribution(X),
        stats.nbinom(model.theta_, 1 / (1 + model.predict(X) / model.theta_)),
    )
    for method, at in (
        ("pmf", k),
        ("cdf", k),
        ("sf", k),
        ("ppf", k / 60),
        ("isf", k / 60),
        ("stats", "mvsk"),
    ):
        assert_allclose(getattr(got, method)(at), getattr(want, method)(at), 1e-9)


@pytest.mark.parametrize("variance", ["quadratic", "linear"])
@pytest.mark.parametrize(("n", "spread"), [(60, 0.5), (60, 12.0), (40_000, 0.5), (40_000, 6.0)])
def test_null_deviance_where_the_pooled_rate_is_far_from_the_best(variance, n, spread):
    rng = np.random.default_rng(0)
    offset = rng.normal(0, spread, n)
    x = -offset + rng.normal(0, 0.5, n)  # It undoes the offset, which the null model cannot.
    y = rng.negative_binomial(2, 2 / (2 + np.exp(1 + x + offset)))
    model = NegBinRegressor(variance=variance).fit(x[:, None], y, offset=offset)

    def loss(intercept):
        mu = np.exp(intercept + offset)
        size = model.theta_ * (mu if variance == "linear" else 1)
        chance = -size * np.log1p(mu / size) - y * np.log1p(size / mu)
        return -(chance - betaln(size, y + 1) - np.log(size + y)).sum()

    least = minimize_scalar(loss, bounds=(-60, 60), options={"xatol": 1e-9}).fun
    gain = model.null_deviance_ - model.deviance_
    assert gain == pytest.approx(2 * (model.loglike_ + least), rel=1e-7)
