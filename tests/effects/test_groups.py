"""Using a model with random effects: new groups, boundaries, tests and refusals."""

import pickle

import dask.dataframe as dd
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.model_selection import GroupKFold, cross_val_score

from sklearn_overdisp import (
    DataWarning,
    HurdleRegressor,
    NegBinRegressor,
    PenaltySearchCV,
    PoissonCountRegressor,
    QuasiPoissonRegressor,
    RankWarning,
    SeparationWarning,
    ZeroInflatedRegressor,
    analyze,
    compare_models,
    lr_test,
    plots,
)
from sklearn_overdisp.metrics import log_score, neg_crps

from .. import grouped_cases
from ..support import assert_same_fit, errors, params

FORMULA = "y ~ x + arm + (1 | clinic)"
NODES = np.linspace(-9, 12, 601)
MASSES = stats.norm.pdf(NODES) / stats.norm.pdf(NODES).sum()


@pytest.fixture(scope="module")
def study():
    return grouped_cases.study()


@pytest.mark.parametrize(
    "model",
    [
        PoissonCountRegressor(formula=FORMULA),
        NegBinRegressor(formula=FORMULA, variance="linear"),
        ZeroInflatedRegressor(formula="y_zeros ~ x + arm + (1 | clinic) | 1"),
        HurdleRegressor(formula="y_zeros ~ x + arm + (1 | clinic) | 1"),
    ],
    ids=repr,
)
@pytest.mark.filterwarnings("ignore:Some predictions are absurd")
def test_a_new_group_is_the_average_over_groups(study, model):
    model, new = model.fit(study), study[:3].assign(clinic=[-1, -2, -3], arm="a")
    deviation, mode = (
        model.variance_components()["std_dev"].iloc[0],
        model.random_effects()["Intercept"][0],
    )
    # A known group stands in for any other, once x has made up the difference in their effects.
    shifts = (deviation * NODES - mode) / model.coef_[0]
    counts, k = model.predict_distribution(new), np.arange(300)[:, None]
    for row in range(3):
        others = pd.DataFrame({"x": new["x"].iloc[row] + shifts, "arm": "a", "clinic": 0})
        mass = model.predict_distribution(others).pmf(k) @ MASSES
        assert model.predict(new)[row] == pytest.approx(model.predict(others) @ MASSES)
        assert_allclose(counts.pmf(k[:60])[:, row], mass[:60], 1e-5, 1e-12)
        assert_allclose(counts.cdf(k[:60])[:, row], mass.cumsum()[:60], atol=1e-6)
        for y in (3, 45):
            want = ((mass.cumsum() - (k[:, 0] >= y)) ** 2).sum()
            assert neg_crps(model, new[row : row + 1], [y]) == pytest.approx(-want, rel=1e-3)
    assert_allclose(counts.mean(), model.predict(new))
    draws = model.sample(new, 4_000, random_state=0)
    assert np.abs((draws.mean(axis=1) - counts.mean()) / counts.std()).max() < 4 / np.sqrt(4_000)
    for kind in ("mean", "count"):
        widths = (
            np.diff(model.predict_interval(new.assign(clinic=c), kind))
            / model.predict(new.assign(clinic=c))[:, None]
            for c in (-1, 0)
        )
        assert (next(widths) > next(widths)).all()


def test_a_large_count_in_a_new_group(study):
    model = PoissonCountRegressor(formula=FORMULA, exposure="years").fit(study)
    new = study[:1].assign(clinic=-1, years=1e6)
    deviation, mean = model.variance_components()["std_dev"].iloc[0], model.predict(new)[0]
    want = stats.lognorm(deviation, scale=mean * np.exp(-(deviation**2) / 2))
    counts, k = model.predict_distribution(new), np.round(mean * np.array([[0.2], [1], [9]]))
    assert_allclose(counts.logpmf(k), want.logpdf(k), 1e-4)
    assert_allclose(counts.cdf(k), want.cdf(k), atol=1e-4)


def test_labels_of_any_kind_and_held_out_groups(study):
    model = NegBinRegressor(formula="y ~ x + (1 + x | clinic)")
    want = NegBinRegressor(**model.get_params()).fit(study)
    for labels in (
        study["clinic"].astype(str),
        pd.to_datetime(study["clinic"], unit="D"),
        study["clinic"] + 2**60,
    ):
        for data in (study.assign(clinic=labels), pl.from_pandas(study.assign(clinic=labels))):
            assert_same_fit(model.fit(data), want, 1e-4)
            assert_allclose(
                pickle.loads(pickle.dumps(model)).predict(data), want.predict(study), 1e-4
            )
    scores = cross_val_score(
        model, study, groups=study["clinic"], cv=GroupKFold(2), scoring=log_score
    )
    assert (scores < want.loglike_ / len(study)).all()
    assert np.isfinite(scores).all()


def test_the_units_of_a_slope_do_not_matter(study):
    one, two = (
        NegBinRegressor(formula=f"y ~ x + (1 + {x} | clinic)").fit(study)
        for x in ("x", "I(2000 + x / 100)")
    )
    assert_same_fit(one, two, 1e-4)


def test_large_data_have_the_errors_that_differences_give(study, monkeypatch):
    model = NegBinRegressor(
        formula="y ~ x + arm + age + (1 + x | clinic) + (1 | clinic:ward) + (1 | doctor)"
    )
    want = errors(model.fit(study.assign(y=study["y"] // 5)))
    monkeypatch.setattr("sklearn_overdisp._fitting.marginal.outer._FEW", 0)
    assert_allclose(errors(model.fit(study.assign(y=study["y"] // 5))), want, 0.005)


def test_boundaries_are_explained():
    data = pd.DataFrame({"y": np.tile([2, 3, 4, 3], 10), "g": np.arange(40) // 4})
    model, plain = (
        NegBinRegressor(formula="y ~ (1 | g)").fit(data),
        PoissonCountRegressor(formula="y ~ 1").fit(data),
    )
    assert_allclose([params(model), errors(model)], [params(plain), errors(plain)], 1e-4)
    assert model.variance_components()["std_dev"].iloc[0] == 0
    assert "g is 0" in model.summary()
    assert "theta is infinite" in model.summary()
    assert lr_test(plain, model).p_value == 1
    data, formula = grouped_cases.hard("one direction", 0)
    model = PoissonCountRegressor(formula=formula).fit(data)
    assert abs(model.variance_components()["corr[x]"].iloc[0]) == pytest.approx(1)
    assert "perfectly correlated" in model.summary()


def test_rank_and_separation_among_the_fixed_terms(study):
    data = study.assign(y=study["y"].where(study["kind"] != "v", 0), twice=2 * study["x"])
    with pytest.warns(SeparationWarning, match="kind"), pytest.warns(RankWarning, match="twice"):
        model = NegBinRegressor(formula="y ~ x + twice + kind + (1 | clinic)").fit(data)
    rest = NegBinRegressor(formula="y ~ x + kind + (1 | clinic)").fit(data[data["kind"] != "v"])
    assert_allclose(model.irr_table().dropna(subset="std_err"), rest.irr_table(), 1e-3)
    assert analyze(model, data).residuals()[data["kind"] == "v"].abs().max() < 1e-4


def test_tests_effects_and_the_report(study, tmp_path):
    fixed, model = (
        NegBinRegressor(formula=f, exposure="years").fit(study) for f in ("y ~ x + arm", FORMULA)
    )
    test = lr_test(fixed, model)
    assert test.p_value == pytest.approx(
        stats.chi2.sf(2 * (model.loglike_ - fixed.loglike_), 1) / 2
    )
    table = model.irr_table()
    assert_allclose(table["p_value"], 2 * stats.t.sf(table["statistic"].abs(), [18, np.inf, 18]))
    assert model.wald_test("arm").p_value == pytest.approx(table["p_value"]["arm[b]"])
    assert_allclose(model.pairwise("arm"), table[2:])
    analysis = analyze(model, study)
    effects = analysis.marginal_effects(ratio=True)
    assert_allclose(effects[["effect", "ci_upper"]], table[["irr", "ci_upper"]][1:])
    assert "population" in effects.attrs["note"]
    assert analysis.adjusted_predictions()["prediction"].iloc[0] == pytest.approx(
        model.predict(study.assign(clinic=-1)).mean()
    )
    smaller = NegBinRegressor(formula="y ~ x + (1 | clinic)", exposure="years").fit(study)
    assert analysis.drop1()["statistic"]["arm"] == pytest.approx(
        lr_test(smaller, model).statistic, abs=1e-5
    )
    assert np.isnan(analysis.goodness_of_fit().p_value)
    assert analysis.influence()["leverage"].sum() == pytest.approx(900 - model.df_resid_, rel=0.1)
    assert np.isfinite(analysis.rate_table()["crude_ci_upper"].iloc[1])
    assert compare_models(fixed, model).loc["std_dev"].iloc[0, 1] > 0
    assert "within a given group" in analysis.to_html(tmp_path / "report.html").read_text("utf-8")
    assert len(plots.caterpillar(model).get_yticks()) == 20
    plt.close("all")


@pytest.mark.slow
def test_ten_groups_cover():
    rng, covered = np.random.default_rng(0), []
    data = pd.DataFrame({"g": np.arange(100) // 10, "arm": np.arange(100) >= 50})
    for _ in range(200):
        y = rng.poisson(np.exp(1.5 + rng.normal(0, 0.5, 10)[data["g"]]))
        model = PoissonCountRegressor(formula="arm + (1 | g)").fit(data, y)
        covered.append(model.irr_table()["p_value"].iloc[1] > 0.05)
    assert 0.9 <= np.mean(covered) < 0.98


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (QuasiPoissonRegressor(formula=FORMULA, quadrature=7), "NB1"),
        (NegBinRegressor(formula=FORMULA, alpha=0.1), "elastic net"),
        (PenaltySearchCV(NegBinRegressor(formula="y ~ s(age)")), "elastic net"),
        (NegBinRegressor(formula=FORMULA, cov_type="HC1"), "no robust covariance"),
        (HurdleRegressor(formula="y ~ x | absorb(clinic)"), "belong to the mean"),
        (NegBinRegressor(formula="y ~ x", theta="~ (1 | clinic)"), "belong to the mean"),
        (ZeroInflatedRegressor(formula="y ~ x | (1 | clinic)", quadrature=5), "Set quadrature=1"),
        (NegBinRegressor(formula="y ~ x:(1 | clinic)"), "its own parentheses"),
        (NegBinRegressor(formula="y ~ (1 | clinic) + (x | clinic)"), "twice"),
        (NegBinRegressor(formula="y ~ (1 | I(0 * x))"), "one group"),
        (NegBinRegressor(formula="y ~ s(age):arm"), "cannot be used inside"),
        (
            NegBinRegressor(formula="y ~ s(age, by=poly(x, 2))"),
            "factor or one number|inside another",
        ),
        (NegBinRegressor(formula='y ~ s(age, x, bs="cr")'), "one column"),
    ],
)
def test_refusals(study, model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(study)


def test_dask_and_too_many_crossed_groups_are_refused(study):
    with pytest.raises(ValueError, match="Dask"):
        NegBinRegressor(formula=FORMULA).fit(dd.from_pandas(study, npartitions=2))
    data = pd.DataFrame({"y": 1, "a": np.arange(24_000) % 12_000, "b": np.arange(24_000) // 4})
    with pytest.raises(ValueError, match="limit is 5,000"):
        PoissonCountRegressor(formula="y ~ (1 | a) + (1 | b)").fit(data)


def ten_groups(rows=300):
    rng, g = np.random.default_rng(0), np.repeat(np.arange(10), rows)
    data = pd.DataFrame({"g": g, "arm": g % 2, "dose": g * 1e5, "x": rng.normal(size=len(g))})
    level, slope = rng.normal(0, 0.4, (2, 10))[:, g]
    return data.assign(y=rng.poisson(np.exp(1 + level + slope * data["x"])))


def t_degrees(model):
    """Recover each term's degrees of freedom from its interval."""
    table, grid = model.irr_table(), np.append(np.arange(1, 30, 0.01), np.inf)
    critical = np.log(table["ci_upper"] / table["irr"]) / table["std_err"]
    return critical.map(lambda value: grid[np.abs(stats.t.isf(0.025, grid) - value).argmin()])


def test_degrees_of_freedom_count_what_only_the_groups_inform():
    data = ten_groups()
    for rows in (data, data[::-1]):
        model = PoissonCountRegressor(formula="y ~ dose + x + (1 | g)").fit(rows)
        assert_allclose(t_degrees(model)[["dose", "x"]], [8, np.inf])
    model = PoissonCountRegressor(formula="y ~ arm * x + (1 + x | g)").fit(data)
    assert_allclose(t_degrees(model)[["arm", "x", "arm:x"]], 8)
    model = PoissonCountRegressor(formula="y ~ arm + s(dose) + (1 | g)").fit(data)
    assert t_degrees(model)["arm"] == pytest.approx(8 - model.smooth_table()["edf"].sum(), abs=0.01)


def test_a_correlation_is_not_nested_in_a_model_without_it():
    small, large = (
        PoissonCountRegressor(formula=formula).fit(ten_groups(30))
        for formula in ("y ~ x + (1 + x | g)", "y ~ x + arm + dose + (1 | g) + (0 + x | g)")
    )
    with pytest.raises(ValueError, match="correlations"):
        lr_test(small, large)


def test_a_mistyped_label_is_not_a_new_group():
    data = ten_groups(5).assign(g=lambda d: "c" + d["g"].astype(str))
    model = PoissonCountRegressor(formula="y ~ (1 | g)").fit(data)
    for label in ("C1", "c1 "):
        with pytest.warns(DataWarning, match="differ only by case"):
            found = model.predict(data.assign(g=label))
        assert_allclose(found, model.predict(data.assign(g="c1")))
    assert np.isfinite(model.predict(data.assign(g="c10"))).all()


@pytest.mark.parametrize("deviation", [0.01, 0.3])
def test_crps_of_large_counts_in_known_and_new_groups(deviation):
    rng, g = np.random.default_rng(0), np.repeat(np.arange(20), 10)
    data = pd.DataFrame({"g": g, "y": rng.poisson(np.exp(8 + rng.normal(0, deviation, 20)[g]))})
    model = PoissonCountRegressor(formula="y ~ (1 | g)").fit(data)
    rows, k = data[:2].assign(g=[0, 99]), np.arange(15_000)
    sigma, nodes = model.variance_components()["std_dev"].iloc[0], np.linspace(-6, 6, 401)
    masses = stats.norm.pdf(nodes) / stats.norm.pdf(nodes).sum()
    new = stats.poisson.cdf(k[:, None], np.exp(model.intercept_ + sigma * nodes)) @ masses
    for row, cdf in enumerate([stats.poisson.cdf(k, model.predict(rows)[0]), new]):
        want = ((cdf - (k >= rows["y"][row])) ** 2).sum()
        assert neg_crps(model, rows, rows["y"], np.eye(2)[row]) == pytest.approx(-want, rel=2e-3)


def test_excess_zeros_do_not_lead_up_a_false_spike():
    rng, n = np.random.default_rng(0), 120
    data = pd.DataFrame({"x": rng.normal(size=n), "g": rng.integers(40, size=n)})
    mean = np.exp(1 + 0.3 * data["x"] + rng.normal(0, 0.5, 40)[data["g"]])
    data["y"] = rng.poisson(mean * rng.gamma(0.4, 2.5, n)) * (rng.random(n) > 0.2)
    model = ZeroInflatedRegressor(formula="y ~ x + (1 | g) | 1", family="poisson").fit(data)
    sigma, lower, upper = model.variance_components().iloc[0, :3]
    assert upper / lower > 1.3
    means = np.exp(model.intercept_ + model.coef_[0] * data[["x"]].to_numpy() + sigma * NODES)
    excess, y = stats.logistic.cdf(model.zero_intercept_), data[["y"]].to_numpy()
    chances = pd.DataFrame(excess * (y == 0) + (1 - excess) * stats.poisson.pmf(y, means))
    exact = np.log(chances.groupby(data["g"]).prod() @ MASSES).sum()
    assert model.loglike_ == pytest.approx(exact, abs=3)


def test_a_correlated_slope_has_one_variance_on_its_boundary():
    small, large = (
        PoissonCountRegressor(formula=f"y ~ x + ({terms} | g)").fit(ten_groups(10))
        for terms in ("1", "1 + x")
    )
    statistic = 2 * (large.loglike_ - small.loglike_)
    assert_allclose(lr_test(small, large).p_value, stats.chi2.sf(statistic, [1, 2]).mean())
