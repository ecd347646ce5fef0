"""Scorers, cross-validated comparisons, evaluations and the search for a penalty."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn import clone, config_context
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression, PoissonRegressor
from sklearn.metrics import d2_tweedie_score, mean_poisson_deviance
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    TimeSeriesSplit,
    cross_val_predict,
    cross_val_score,
    cross_validate,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sklearn_overdisp import (
    ExposureRegressor,
    HurdleRegressor,
    NegBinRegressor,
    PenaltySearchCV,
    PoissonCountRegressor,
    QuasiPoissonRegressor,
    ZeroInflatedRegressor,
    analyze,
    cross_compare,
    evaluate,
    plots,
)
from sklearn_overdisp.metrics import log_score, neg_crps

NUMBERS = ["age", "dose", "years"]
WITH_DISTRIBUTION = [
    PoissonCountRegressor(),
    NegBinRegressor(),
    NegBinRegressor(variance="linear"),
    ZeroInflatedRegressor(),
    HurdleRegressor(family="negbin1"),
]


def summed_crps(distribution, y, support):
    return ((distribution.cdf(support[:, None]) - (support[:, None] >= np.asarray(y))) ** 2).sum(
        axis=0
    )


@pytest.mark.parametrize("model", WITH_DISTRIBUTION, ids=repr)
def test_scorers_against_sums(visits, model):
    X, y, weight = visits[NUMBERS], visits["y_zeros"], visits["w"]
    model = clone(model).set_params(exposure="years").fit(X, y)
    counts = model.predict_distribution(X)
    assert log_score(model, X, y) == pytest.approx(model.loglike_ / 300)
    want = np.average(summed_crps(counts, y, np.arange(1_000)), weights=weight)
    assert neg_crps(model, X, y, sample_weight=weight) == pytest.approx(-want, rel=1e-8)
    wrapped = ExposureRegressor(
        make_pipeline(StandardScaler(), clone(model).set_params(exposure=None)), exposure="years"
    )
    search = GridSearchCV(wrapped, {}, cv=2, scoring=log_score).fit(X, y)
    assert neg_crps(search, X, y, weight) == pytest.approx(-want, rel=1e-6)


def test_crps_of_huge_counts_and_of_a_logarithmic_series():
    rng, X = np.random.default_rng(0), np.zeros((3, 0))
    y = np.array([1e9, 1e9 + 4e4, 1e9 - 4e4])
    model = PoissonCountRegressor(formula="1").fit(pd.DataFrame(X), y)
    want = summed_crps(stats.poisson(1e9), y, np.arange(1e9 - 3e5, 1e9 + 3e5)).mean()
    assert neg_crps(model, pd.DataFrame(X), y) == pytest.approx(-want, rel=1e-6)
    X, y = (
        pd.DataFrame(index=range(400)),
        np.minimum(rng.zipf(2.2, 400), 300) * (rng.random(400) < 0.6),
    )
    model = HurdleRegressor(formula="1").fit(X, y)
    assert model.theta_ < 1e-6
    want = summed_crps(model.predict_distribution(X), y, np.arange(500)).mean()
    assert neg_crps(model, X, y) == pytest.approx(-want, rel=1e-7)


def test_scorers_on_every_route(visits):
    X, y, weight = visits[NUMBERS], visits["y"], visits["w"].to_numpy()
    model, years = NegBinRegressor(exposure="years"), X["years"]
    want = log_score(model.fit(X, y), X, y)
    rates = NegBinRegressor().fit(X[NUMBERS[:2]], y / years, years)
    assert log_score(rates, X[NUMBERS[:2]], y / years, years) == pytest.approx(want)
    assert log_score(
        clone(model).set_params(formula="y ~ age + dose").fit(visits), visits
    ) == pytest.approx(want)
    want = [
        log_score(model.fit(X.iloc[a], y[a], weight[a]), X.iloc[b], y[b], weight[b])
        for a, b in KFold(2).split(X)
    ]
    scoring = {"log": log_score, "crps": pickle.loads(pickle.dumps(neg_crps))}
    with config_context(enable_metadata_routing=True):
        routed = clone(model).set_fit_request(sample_weight=True)
        found = cross_validate(
            routed, X, y, cv=2, scoring=scoring, params={"sample_weight": weight}
        )
    assert_allclose(found["test_log"], want)
    assert (
        GridSearchCV(model, {}, cv=2, scoring=scoring, refit="log")
        .fit(X, y, sample_weight=weight)
        .best_score_
        < 0
    )
    with pytest.raises(ValueError, match="NB1"):
        log_score(QuasiPoissonRegressor().fit(X, y), X, y)
    with pytest.raises(ValueError, match="whole counts"):
        neg_crps(model, X, y + 0.5)


def contenders():
    return {
        "negbin": NegBinRegressor(formula="age + dose + offset(log(years))"),
        "quasi": QuasiPoissonRegressor(exposure="years"),
        "sklearn": ExposureRegressor(
            make_pipeline(StandardScaler(), PoissonRegressor()), exposure="years"
        ),
    }


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
def test_cross_compare_by_hand(visits, convert):
    X, y, groups = visits[NUMBERS], visits["y"].to_numpy(), visits["clinic"].to_numpy()
    table = cross_compare(contenders(), convert(X), y, cv=3, groups=groups)
    folds, years, losses = list(GroupKFold(3).split(X, y, groups)), X["years"].to_numpy(), {}
    means = {name: cross_val_predict(model, X, y, cv=folds) for name, model in contenders().items()}
    means["Pooled rate"], logs, covered = np.empty(300), [], []
    for a, b in folds:
        means["Pooled rate"][b] = years[b] * y[a].sum() / years[a].sum()
        model = contenders()["negbin"].fit(X.iloc[a], y[a])
        mu, theta, ends = (
            model.predict(X.iloc[b]),
            model.theta_,
            model.predict_interval(X.iloc[b], "count"),
        )
        logs += list(stats.nbinom.logpmf(y[b], theta, theta / (theta + mu)))
        covered += list((ends[:, 0] <= y[b]) & (y[b] <= ends[:, 1]))
    for name, mean in means.items():
        want = [
            np.sqrt(np.mean((y - mean) ** 2)),
            np.abs(y - mean).mean(),
            mean_poisson_deviance(y, mean),
            d2_tweedie_score(y, mean, power=1),
            d2_tweedie_score(y / years, mean / years, sample_weight=years, power=1),
        ]
        assert_allclose(table.loc[name].iloc[:5], want)
        losses[name] = 2 * (stats.poisson.logpmf(y, y) - stats.poisson.logpmf(y, mean))
    assert_allclose(
        table.loc["negbin", ["log_score", "coverage"]], [np.mean(logs), np.mean(covered)]
    )
    assert table[["log_score", "crps", "coverage"]][1:].isna().all().all()
    gap = pd.Series(losses["Pooled rate"] - losses[table["deviance"].idxmin()])
    sums = (gap - gap.mean()).groupby(groups).sum()
    assert_allclose(table.iloc[-1, -2:], [gap.mean(), np.sqrt(25 / 24 * sums @ sums) / 300])


def test_cross_compare_with_time_weights_and_failures(visits, capsys):
    X, y, weight = visits[NUMBERS], visits["y"], visits["w"]
    models = {"line": make_pipeline(StandardScaler(), LinearRegression()), **contenders()}
    table = cross_compare(models, X, y, cv=TimeSeriesSplit(2), sample_weight=weight, verbose=1)
    parts = [
        models["negbin"].fit(X[:k], y[:k], weight[:k]).predict(X[k : k + 100]) for k in (100, 200)
    ]
    assert table["deviance"]["negbin"] == pytest.approx(
        mean_poisson_deviance(y[100:], np.concatenate(parts), sample_weight=weight[100:])
    )
    assert "line: fold 2 of 2" in capsys.readouterr().out
    assert "'line' is infinite" in table.attrs["note"]
    assert len(plots.comparison(table).texts) == 1
    with pytest.raises(ValueError, match="not a column") as caught:
        cross_compare({"bad": NegBinRegressor(formula="nothing")}, X, y)
    assert "'bad', in fold 1" in caught.value.__notes__[0]
    with pytest.raises(ValueError, match="one exposure"):
        cross_compare({"a": models["quasi"], "b": PoissonCountRegressor(exposure="age")}, X, y)
    plt.close("all")


def test_evaluation_by_hand(visits):
    train, test = visits[:150], visits[150:]
    model = NegBinRegressor(formula="y ~ site", exposure="years").fit(train)
    found, test = evaluate(model, test, test["y"]), test.assign(mean=model.predict(test))
    assert found.scores()["crps"] == pytest.approx(-neg_crps(model, test))
    sums = test.groupby("site")[["years", "y", "mean"]].sum()
    assert_allclose(found.calibration_table("site")[["exposure", "actual", "expected"]], sums)
    ordered = sums.iloc[np.argsort(sums["mean"] / sums["years"])]
    assert_allclose(found.calibration_table()["actual"], ordered["y"])
    assert_allclose(found.lorenz_table()[1:], (ordered.cumsum() / ordered.sum())[["years", "y"]])
    share, events = (ordered[name].to_numpy() / ordered[name].sum() for name in ("years", "y"))
    gini = np.triu(np.outer(share, events) - np.outer(events, share)).sum()
    assert found.scores()["gini"] == pytest.approx(gini)
    counts, draws = model.predict_distribution(test), np.random.RandomState(0).uniform(size=150)
    pit = (1 - draws) * counts.cdf(test["y"] - 1) + draws * counts.cdf(test["y"])
    assert_allclose(found.pit_table(5)["density"], np.histogram(pit, 5, (0, 1))[0] / 30)
    assert found.calibration_table("age", 4)["n"].sum() == 150
    both = {
        "$a$": found,
        "b": evaluate(
            PoissonCountRegressor(formula="y ~ age").fit(train), test, test["y"], exposure="years"
        ),
    }
    for draw in (plots.calibration, plots.lorenz, plots.pit):
        assert draw(both).get_legend().get_texts()[0].get_text().startswith("$a$")
    assert len(plots.calibration(both, "urban").get_xticks()) == len(
        plots.comparison(both).get_yticks()
    )
    plt.close("all")


def test_calibration_intervals_cover_under_overdispersion():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"band": pd.Categorical(np.arange(100_000) % 500)})
    y = rng.negative_binomial(0.5, 0.2, len(X))
    table = evaluate(PoissonCountRegressor(formula="1").fit(X, y), X, y).calibration_table("band")
    assert 0.92 < ((table["ci_lower"] < 1) & (table["ci_upper"] > 1)).mean() < 0.98


@pytest.mark.parametrize("scoring", [None, log_score])
@pytest.mark.parametrize("estimator", [PoissonCountRegressor, NegBinRegressor, HurdleRegressor])
def test_penalty_search_equals_a_grid_search(visits, estimator, scoring):
    X, y, alphas = visits[[*NUMBERS, "site", "w"]], visits["y"], [0.3, 0.03, 0.003]
    model = estimator(exposure="years")
    search = PenaltySearchCV(model, alphas=alphas, l1_ratios=[0, 1], cv=3, scoring=scoring).fit(
        X, y
    )
    grid = [{"l1_ratio": [each], "alpha": alphas} for each in (0, 1)]
    want = GridSearchCV(model, grid, cv=3, scoring=scoring or "neg_mean_poisson_deviance").fit(X, y)
    assert_allclose(
        search.cv_results_["mean_test_score"], want.cv_results_["mean_test_score"], 1e-6
    )
    assert {"alpha": search.alpha_, "l1_ratio": search.l1_ratio_} == want.best_params_
    assert_allclose(search.predict(X), want.predict(X))


@pytest.mark.parametrize("scoring", [None, "neg_mean_absolute_error", neg_crps])
def test_penalty_search_nests(visits, scoring):
    X, y = visits[[*NUMBERS, "w"]], visits["y"]
    search = PenaltySearchCV(
        NegBinRegressor(l1_ratio=1), alphas=8, cv=3, scoring=scoring, rule="1se"
    )
    direct = clone(search).set_params(estimator__exposure="years").fit(X, y)
    steps = make_column_transformer(
        ("passthrough", ["age", "dose", "w"]), verbose_feature_names_out=False
    )
    wrapped = ExposureRegressor(make_pipeline(steps, search), exposure="years").fit(X, y)
    assert wrapped.alpha_ == pytest.approx(direct.alpha_)
    pd.testing.assert_frame_equal(wrapped.irr_table(), direct.irr_table())
    assert_allclose(
        pickle.loads(pickle.dumps(wrapped)).predict_interval(X, "count"),
        direct.predict_interval(X, "count"),
    )
    assert len(analyze(wrapped, X, y).marginal_effects()) == 3
    assert np.isfinite(cross_val_score(wrapped, X, y, cv=2, scoring=log_score)).all()
    scores = np.array([direct.cv_results_[f"split{k}_test_score"] for k in range(3)])
    best = scores.mean(axis=0).argmax()
    near = scores.mean(axis=0) >= scores[:, best].mean() - stats.sem(scores[:, best])
    assert direct.alpha_ == direct.cv_results_["param_alpha"][near].max()
    assert plots.penalty_search(wrapped).get_xscale() == "log"
    plt.close("all")


def test_groups_reach_a_nested_search_and_dates_are_banded():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=90), "years": rng.uniform(1, 2, 90)})
    y, groups = rng.poisson(3 * X["years"]), np.arange(90) % 9
    search = PenaltySearchCV(PoissonCountRegressor(), alphas=2, cv=GroupKFold(2))
    model = ExposureRegressor(make_pipeline(StandardScaler(), search), exposure="years")
    table = cross_compare({"search": model}, X, y, groups=groups, cv=3)
    assert table.loc["search", "deviance"] == pytest.approx(table["deviance"].iloc[-1], rel=0.1)
    X = X.assign(day=pd.date_range("2020-01-01", periods=90))
    bands = evaluate(PoissonCountRegressor(formula="~ x").fit(X, y), X, y).calibration_table(
        "day", 3
    )
    assert bands["n"].tolist() == [30] * 3
    assert bands.index[0] == "2020-01-01 to 2020-01-30"


@pytest.mark.parametrize("exposure", [None, "e"])
def test_cross_compare_allows_gaps_in_rows_with_no_weight(study, exposure):
    is_used = (study.index >= 100) & (study["g"] != 3)  # The first fold has no weight at all.
    X = study[["x", "f", "e", "g"]].apply(lambda column: column.where(is_used))
    folds = list(KFold(4).split(X))
    model = PoissonCountRegressor(formula="f", exposure="e")
    table = cross_compare(
        {"model": model, "with x": PoissonCountRegressor(formula="f + x", exposure="e")},
        X,
        study["y"].where(is_used),
        cv=folds,
        groups="g",
        exposure=exposure,
        sample_weight=1.0 * is_used,
    )
    errors = []
    for train, test in folds[1:]:
        seen, held = (study.iloc[rows][is_used[rows]] for rows in (train, test))
        sums = seen.groupby("f")[["y", "e"]].sum()
        errors += list(held["y"] - held["e"] * held["f"].map(sums["y"] / sums["e"]))
    assert table.loc["model", "mae"] == pytest.approx(np.abs(errors).mean())
    assert np.isfinite(table["deviance_diff_se"]).all()
    assert "incomplete" not in str(table)


def test_cross_compare_takes_y_from_the_formulas(study):
    models = {"one": NegBinRegressor(formula="y ~ x"), "dot": NegBinRegressor(formula="y ~ . - g")}
    pd.testing.assert_frame_equal(
        cross_compare(models, study), cross_compare(models, study, study["y"])
    )
    for other in (
        {"other": NegBinRegressor(formula="g ~ x")},
        dict.fromkeys(models, NegBinRegressor()),
    ):
        with pytest.raises(ValueError, match="y is needed"):
            cross_compare(models | other, study)
