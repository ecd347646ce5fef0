"""Formulas as input: their syntax, their errors, and what they do to effects and reports."""

import pickle
import re

import dask.dataframe as dd
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GridSearchCV, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, PolynomialFeatures, StandardScaler

from sklearn_overdisp import (
    DataWarning,
    ExposureRegressor,
    HurdleRegressor,
    NegBinRegressor,
    PoissonCountRegressor,
    QuasiPoissonRegressor,
    RankWarning,
    ZeroInflatedRegressor,
    analyze,
    lr_test,
    plots,
)

from ..support import MAIN, TWO_PART, assert_same_fit, jacobian, params

CURVES = "y ~ site * dose + ns(age, df=3) * urban"


@pytest.mark.parametrize("estimator", MAIN + TWO_PART)
def test_a_dot_is_every_column_without_a_role(estimator, visits):
    data = visits[["dose", "site", "years", "y_zeros"]]
    plain = estimator(exposure="years").fit(data, "y_zeros")
    model = estimator(formula="y_zeros ~ .", exposure="years").fit(data)
    assert_same_fit(model, plain)
    assert list(model.coef_names_) == list(plain.coef_names_)
    assert model.score(data) == pytest.approx(plain.score(data, "y_zeros"))
    with pytest.warns(DataWarning, match="not seen"):
        assert_allclose(*(each.predict(data.assign(site="new")) for each in (model, plain)))


@pytest.mark.parametrize(
    "convert", [pl.from_pandas, pa.Table.from_pandas, lambda d: dd.from_pandas(d, 3)]
)
def test_every_frame_gives_one_fit(visits, convert):
    model = NegBinRegressor(formula=f"{CURVES} + offset(log(years))")
    want = NegBinRegressor(formula=CURVES, exposure="years").fit(visits)
    assert_same_fit(model.fit(convert(visits)), want, 1e-6)
    assert_allclose(np.asarray(model.predict(convert(visits))), want.predict(visits), 1e-6)
    assert model.score(convert(visits)) == pytest.approx(want.score(visits))
    assert_allclose(
        model.predict_rate(visits.drop(columns="years")), want.predict_rate(visits), 1e-6
    )
    with pytest.raises(ValueError, match="lacks the offset column 'years'"):
        model.predict(visits.drop(columns="years"))


def test_large_data_equal_hand_made_columns():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=70_000), "f": rng.choice(list("abcde"), 70_000)})
    X["g"], y = rng.choice(list("uvw"), len(X)), rng.poisson(np.exp(X["x"] / 4))
    f, g = (pd.get_dummies(X[name], dtype=float) for name in "fg")
    made = [
        f.iloc[:, 1:],
        g.iloc[:, 1:],
        *(f.iloc[:, 1:].mul(g[k], axis=0) for k in "vw"),
        f.mul(X["x"], axis=0),
    ]
    want = QuasiPoissonRegressor(cov_type="HC3").fit(np.hstack(made), y)
    assert_same_fit(QuasiPoissonRegressor(formula="f * g + x:f", cov_type="HC3").fit(X, y), want)


def test_names_and_unused_columns(visits):
    data = visits.rename(columns={"dose": "my dose", "age": "age.years"})
    data = data.assign(notes=[[1]] * 300, gaps=np.nan, when=pd.Timestamp(0))
    formula = "y ~ `my dose`:urban + ns(age.years, df=2) + np.log(age.years) + C(clinic > 9)"
    model = PoissonCountRegressor(formula=formula).fit(data)
    assert list(model.coef_names_) == [
        "ns(age.years, df=2)[1]",
        "ns(age.years, df=2)[2]",
        "np.log(age.years)",
        "C(clinic > 9)[True]",
        "my dose:urban[False]",
        "my dose:urban[True]",
    ]
    assert list(model.feature_names_in_) == list(data.columns)
    assert model.wald_test("urban : `my dose`").df == 2
    assert model.wald_test("age.years").df == 3
    assert len(analyze(model, data).marginal_effects("my dose", by="site")) == 4
    assert_same_fit(
        PoissonCountRegressor(formula=formula).fit(data.drop(columns="y"), data["y"]), model
    )
    assert b"_terms" not in pickle.dumps(model).replace(b"terms_", b"")


def test_a_role_can_be_a_term_and_have_a_reference(visits):
    settings = {"cov_type": "cluster", "cluster": "clinic", "reference": {"clinic": 3}}
    model = PoissonCountRegressor(
        formula="y ~ dose + C(clinic) + log(years)", exposure="years", **settings
    )
    assert "C(clinic)[1]" in model.fit(visits).coef_names_
    assert "C(clinic)[3]" not in model.coef_names_
    assert np.isfinite(model.bse_[0])
    assert len(analyze(model, visits).marginal_effects("clinic")) == 24


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ dose + agee", "character 12: 'agee' is not a column of X; the nearest is 'age'"),
        ("yy ~ dose", "nearest is 'y'"),
        ("y ~ lgo(age)", "'lgo' is not a function .* nearest is 'log'"),
        ("y ~ ln(age)", "nearest is 'log'"),
        ("y ~ I(__import__('os'))", "'__import__' is not a function"),
        ("y ~ np.load('f')", "'np.load' is not a function"),
        ("y ~ age.real", "'age.real' is not a column"),
        ("y ~ age +", "character 10: expected a name or a number, but found the end"),
        ("y ~ (age + dose", "expected an operator or '\\)'"),
        ("y ~ my dose", "backticks"),
        ("y ~ age^2", "write I\\(age\\^2\\)"),
        ("y ~ age > 3", "inside I"),
        ("y ~ age | dose", "a bar comes only"),
        ("y ~ y + age", "is the response"),
        ("log(y) ~ age", "left side"),
        ("y ~ 0", "no terms"),
        ("y ~ log(y_zeros)", r"log\(y_zeros\) is not finite in \d+ rows.*log1p"),
        ("y ~ ns(log(y_zeros), 3)", r"log\(y_zeros\) is not finite"),
        ("y ~ log(site)", "site must hold numbers"),
        ("y ~ ns(age, fd=3)", "takes x, df, knots"),
        ("y ~ ns(age, df=dose)", "expected a number"),
        ("y ~ ns(age, df=1e9)", "10,000"),
        ("y ~ poly(clinic, 25)", "distinct values"),
        ("y ~ C(dose):C(w):C(age)", "limit is 10,000"),
        pytest.param(
            "y ~ " + "*".join(f"I(age + {k})" for k in range(40)), "limit is 10,000", id="wide"
        ),
        pytest.param("y ~ " + "(" * 5_000 + "age", "too deeply", id="deep"),
        pytest.param("y ~ I(" + "age + " * 2_000 + "1)", "too deeply", id="chain"),
        pytest.param("y ~ " + "age + " * 100_000, "too long", id="long"),
    ],
)
def test_errors(visits, formula, message):
    with pytest.raises(ValueError, match=re.compile(message, re.DOTALL)):
        PoissonCountRegressor(formula=formula).fit(visits)


def test_knots_are_learnt_in_each_fold_and_formulas_are_searched(visits):
    model, halves = NegBinRegressor(formula=CURVES, exposure="years"), (visits[150:], visits[:150])
    want = [model.fit(train).predict(test) for train, test in (halves, halves[::-1])]
    assert_allclose(cross_val_predict(model, visits, cv=2), np.concatenate(want))
    search = GridSearchCV(model, {"formula": ["y ~ 1", "y ~ age + dose"]}, cv=3).fit(visits)
    assert search.best_params_ == {"formula": "y ~ age + dose"}
    wrapped = ExposureRegressor(NegBinRegressor(formula=CURVES), exposure="years").fit(
        visits, visits["y"]
    )
    assert_allclose(analyze(wrapped, visits).drop1(), analyze(model.fit(visits), visits).drop1())


@pytest.mark.parametrize(
    "formula", ["y ~ site * urban * I(dose + 2000)", "y ~ site:dose + urban / site"]
)
def test_an_unseen_level_in_an_interaction_is_the_mixture_of_the_known(visits, formula):
    model = PoissonCountRegressor(formula=formula, handle_unknown="average").fit(visits)
    shares, new = visits["site"].value_counts(normalize=True), visits[:9]
    want = sum(share * np.log(model.predict(new.assign(site=k))) for k, share in shares.items())
    assert_allclose(np.log(model.predict(new.assign(site="z"))), want, 1e-7)
    widths = [np.diff(np.log(model.predict_interval(new.assign(site=k)))) for k in "abcdz"]
    assert (widths[-1] < np.max(widths[:-1], axis=0)).all()


def test_ratios_by_hand(visits):
    model = PoissonCountRegressor(formula="y ~ urban * poly(age, 2, raw=TRUE)", exposure="years")
    analysis, ages = analyze(model.fit(visits), visits), [70, 30, 50]

    def log_mean(b, urban, age):
        return np.log(
            np.mean(
                visits["years"]
                * np.exp(
                    b[0]
                    + b[1] * urban
                    + (b[2] + b[4] * urban) * age
                    + (b[3] + b[5] * urban) * age**2
                )
            )
        )

    def check(table, contrast):
        step = 1e-8
        slopes = jacobian(contrast, params(model), step)
        assert_allclose(np.log(table["effect"]), contrast(params(model)))
        assert_allclose(
            table["std_err"] / table["effect"],
            np.sqrt(np.diag(slopes @ model.covariance_ @ slopes.T)),
            1e-4,
        )

    table = analysis.marginal_effects("urban", ratio=True, at={"age": ages})
    assert list(table.index.get_level_values("age")) == ages
    check(table, lambda b: np.array([log_mean(b, 1, age) - log_mean(b, 0, age) for age in ages]))
    urban = visits["urban"].to_numpy()
    table = analysis.marginal_effects("age", ratio=True, at={"age": ages})
    check(
        table, lambda b: np.array([log_mean(b, urban, a + 1) - log_mean(b, urban, a) for a in ages])
    )
    table = analysis.adjusted_predictions("urban", at={"age": ages})
    assert np.log(table["prediction"][30, True]) == pytest.approx(log_mean(params(model), 1, 30))


@pytest.mark.parametrize("estimator", [ZeroInflatedRegressor, HurdleRegressor])
def test_overall_ratio_of_a_column_in_the_zero_part_alone(visits, estimator):
    model = estimator(formula="y_zeros ~ age + offset(log(years)) | urban + dose").fit(visits)
    analysis = analyze(model, visits)
    want = np.divide(*(model.predict(visits.assign(urban=k)).mean() for k in (True, False)))
    assert analysis.marginal_effects("urban", ratio=True)["effect"].iloc[0] == pytest.approx(want)
    assert list(analysis.drop1().index) == ["age", "urban", "dose"]
    assert "count part" in plots.irr_forest(model).get_xlabel()
    plt.close("all")


def test_mixed_columns_leave_the_others_whole(visits):
    steps = make_column_transformer(
        (PolynomialFeatures(include_bias=False), ["age", "dose"]),
        (OneHotEncoder(drop="first"), ["site"]),
    )
    X, y = visits[["age", "dose", "site"]], visits["y"]
    table = analyze(make_pipeline(steps, NegBinRegressor()).fit(X, y), X, y).drop1()
    assert table["df"]["site"] == 3


def test_rate_table(visits):
    model = PoissonCountRegressor(
        formula="y ~ site + urban * age", exposure="years", reference={"site": "b"}
    )
    table = analyze(model.fit(visits), visits).rate_table(per=1_000)
    sums = visits.groupby("site")[["y", "years"]].sum()
    rates, site = sums["y"] / sums["years"], table.loc["site"]
    assert_allclose(site[["events", "exposure", "rate"]], np.column_stack([sums, 1_000 * rates]))
    assert_allclose(site["crude_irr"], rates / rates["b"])
    reach = 1.959963985 * np.sqrt(1 / sums["y"]["a"] + 1 / sums["y"]["b"])
    assert site["crude_ci_upper"]["a"] == pytest.approx(site["crude_irr"]["a"] * np.exp(reach))
    assert site["adjusted_ci_lower"]["c"] == pytest.approx(model.irr_table()["ci_lower"]["site[c]"])
    want = np.divide(*(model.predict(visits.assign(urban=k)).sum() for k in (True, False)))
    assert table["adjusted_irr"].iloc[-1] == pytest.approx(want)


def test_a_main_effect_under_an_interaction_is_not_stated_as_the_effect(visits, tmp_path):
    model = QuasiPoissonRegressor(formula=CURVES, exposure="years", cov_type="HAC").fit(visits)
    assert "site is in an interaction, so its own ratio holds only where dose is 0" in repr(
        model.irr_table()
    )
    analysis = analyze(model, visits)
    page = analysis.to_html(tmp_path / "report.html").read_text("utf-8")
    assert "Where site is" not in page
    assert "ns(age, df=3)[1]" not in page
    for phrase in ("the effect of site differs with dose", "adjusted curve in age", "autocorrelat"):
        assert phrase in page
    axes = plots.effect_curves(analysis, "site", ratio=True, at={"dose": [0, 1]})
    assert axes.get_yscale() == "log"
    assert axes.lines[0].get_ydata()[0] == pytest.approx(model.irr_table()["irr"]["site[b]"])
    assert "reference" in [
        text.get_text() for text in plots.irr_forest(model, reference_rows=True).texts
    ]
    plt.close("all")


def test_a_formula_names_the_columns_that_a_pipeline_makes(visits):
    X, y = visits[["age", "dose", "years"]], visits["y"]
    steps = make_pipeline(StandardScaler(), NegBinRegressor(formula="dose * ns(age, 2)"))
    model = ExposureRegressor(steps, exposure="years").fit(X, y)
    want = NegBinRegressor(formula="dose * ns(age, 2)", exposure="years").fit(X, y)
    assert_allclose(model.predict(X), want.predict(X))
    assert_allclose(*(analyze(each, X, y).marginal_effects() for each in (model, want)), 1e-5)


def test_an_exposure_that_is_a_term_is_varied_as_both(visits):
    named = PoissonCountRegressor(formula="y ~ log(years)", exposure="years").fit(visits)
    table = analyze(named, visits).adjusted_predictions("years", [1, 10], rate=True)
    assert_allclose(table["prediction"], named.predict_rate(pd.DataFrame({"years": [1, 10]})))


def test_an_empty_cell_costs_only_its_own_comparisons(visits):
    data = visits[~((visits["site"] == "a") & visits["urban"])]
    with pytest.warns(RankWarning):
        model = PoissonCountRegressor(formula="y ~ site * urban").fit(data)
    means = data.groupby(["site", "urban"])["y"].mean()
    table = model.pairwise("urban", at={"site": ["a", "d"]})
    assert_allclose(table["irr"], [np.nan, means["d", True] / means["d", False]])


def test_lr_test_doubts_terms_that_are_not_nested(visits):
    def fit(terms):
        return PoissonCountRegressor(formula=f"y ~ {terms}").fit(visits)

    assert lr_test(fit("age + urban"), fit("urban * ns(age, df=3)")).df == 5
    with pytest.warns(DataWarning, match="lacks 'urban:dose'"):
        lr_test(fit("urban * dose + site"), fit("urban + dose * site"))


def test_report_behind_a_renaming_step_and_of_a_step_change(visits, tmp_path):
    X, y = visits[["age", "urban"]], visits["y"]
    steps = make_column_transformer((StandardScaler(), ["age"]), remainder="passthrough")
    model = NegBinRegressor(formula="standardscaler__age * remainder__urban")
    model = make_pipeline(steps.set_output(transform="pandas"), model).fit(X, y)
    page = analyze(model, X, y).to_html(tmp_path / "a.html", figures=False).read_text("utf-8")
    assert "the effect of urban differs with age" in page
    model = ExposureRegressor(
        NegBinRegressor(formula="y ~ age + I(age >= 50)"), exposure="years"
    ).fit(visits)
    page = analyze(model, visits).to_html(tmp_path / "b.html", figures=False).read_text("utf-8")
    assert "Where I(age &gt;= 50) is True" in page
    assert len(model.pairwise("I(age >= 50)")) == 1
