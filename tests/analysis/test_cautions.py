"""Effects, tests and reports claim no more than the data show."""

import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, stats
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, PolynomialFeatures, StandardScaler

from sklearn_overdisp import (
    DataWarning,
    HurdleRegressor,
    NegBinRegressor,
    PoissonCountRegressor,
    QuasiPoissonRegressor,
    RankWarning,
    SeparationWarning,
    ZeroInflatedRegressor,
    analyze,
)

from ..support import MAIN, TWO_PART

rng = np.random.default_rng


def analysed(model, X, y, *weights):
    return analyze(model.fit(X, y, *weights), X, y, *weights)


def report(analysis, folder):
    page = analysis.to_html(folder / "report.html", figures=False).read_text("utf-8")
    return page.replace("&#x27;", "'").partition("<body>")[2]


def test_rates_agree_between_grouped_and_individual_rows(data):
    X, y = data[0][["region", "smoker", "exposure"]], data[1]
    X = X.assign(exposure=X["exposure"] * np.where(X["smoker"], 0.1, 1))
    cells = X.assign(y=y).groupby(["region", "smoker"], as_index=False).sum()
    people = analysed(PoissonCountRegressor(exposure="exposure"), X, y)
    model = PoissonCountRegressor(exposure="exposure")
    table = analysed(model, cells.drop(columns="y"), cells["y"])
    for call in (
        lambda a: a.adjusted_predictions("region", rate=True),
        lambda a: a.marginal_effects(rate=True),
        lambda a: a.marginal_effects("region", by="smoker", rate=True),
    ):
        assert_allclose(call(people), call(table), 1e-6, 1e-12)
    want = model.predict(X.assign(region="north")).sum() / X["exposure"].sum()
    assert table.adjusted_predictions("region", rate=True)["prediction"]["north"] == pytest.approx(
        want
    )
    assert people.adjusted_predictions(rate=True).iloc[0, 0] == pytest.approx(
        y.sum() / X["exposure"].sum()
    )


@pytest.mark.parametrize("steps", [[], [StandardScaler()]])
@pytest.mark.parametrize("dtype", [int, float, "Int8"])
def test_a_column_of_zeros_and_ones_gets_a_difference(data, dtype, steps):
    X, y = data[0][["smoker"]].astype(dtype), data[1]
    model = make_pipeline(*steps, NegBinRegressor()).fit(X, y)
    effects, means = analyze(model, X, y).marginal_effects(), y.groupby(X["smoker"]).mean()
    assert effects["effect"]["smoker"] == pytest.approx(means[1] - means[0])
    assert "difference between 1 and 0" in effects.attrs["note"]


def test_the_effect_of_a_separating_number():
    X, y = pd.DataFrame({"x": [1, 4, 1, 4, 0]}), [0, 2, 0, 9, 0]
    with pytest.warns(SeparationWarning):
        analysis = analysed(PoissonCountRegressor(), X, y)
    assert analysis.marginal_effects().isna().all(axis=None)
    assert "separated" in analysis.marginal_effects().attrs["note"]
    assert_allclose(
        analysis.adjusted_predictions("x", [2, 4, 5])["prediction"], [np.nan, 5.5, np.nan]
    )


@pytest.mark.filterwarnings("ignore::sklearn_overdisp.RankWarning")
@pytest.mark.parametrize("estimator", MAIN + TWO_PART)
def test_a_separated_level_has_no_effect_and_no_count_interval(visits, estimator):
    X, gone = visits[["dose", "site", "years"]], visits["site"] == "c"
    y, model = visits["y_zeros"].where(~gone, 0), estimator(exposure="years")
    want = analysed(model, X[~gone], y[~gone]).marginal_effects("dose")["effect"] * (~gone).mean()
    with pytest.warns(SeparationWarning):
        effects = analysed(model, X, y).marginal_effects()
    at_reference = model.predict(X.assign(site="a")).mean()
    assert effects["effect"]["site[c]"] == pytest.approx(-at_reference)
    assert list(effects.index[effects["std_err"].isna()]) == ["site[c]"]
    assert effects["effect"]["dose"] == pytest.approx(want["dose"], 1e-4)
    assert (np.isnan(model.predict_interval(X, "count")).all(axis=1) == gone).all()
    assert not model.predict_interval(X.assign(years=0), "count").any()


def test_whatever_breaks_a_tie_between_columns_is_unknown(data):
    X, y = data[0][["age", "smoker", "region"]], data[1]
    X = X.assign(both=X["region"] + X["smoker"].astype(str))
    with pytest.warns(RankWarning):
        analysis = analysed(model := NegBinRegressor(), X, y)
    assert list(analysis.marginal_effects()["effect"].dropna().index) == ["age"]
    assert analysis.adjusted_predictions("smoker").isna().all(axis=None)
    assert np.isfinite(model.predict_interval(X)).all()
    with pytest.warns(DataWarning, match="do not determine"):
        broken = model.predict_interval(X.assign(smoker=~X["smoker"]))
    assert np.isnan(broken).all()


MADE = {
    "square": (lambda X: X["age"] ** 2, ["age"]),
    "single precision": (lambda X: (X["income"] ** 2).astype("float32"), ["income"]),
    "cube": (lambda X: X["age"] ** 3, ["age"]),
    "centred": (lambda X: (X["age"] - 50) ** 2 / 100, ["age"]),
    "few values": (lambda X: X["band"] ** 2, ["band"]),
    "product": (lambda X: X["age"] * X["income"], ["age", "income"]),
    "with a boolean": (lambda X: X["age"] * X["smoker"], ["age", "smoker"]),
    "with a level": (lambda X: X["age"] * (X["region"] == "east"), ["age", "region"]),
    "of dummies": (lambda X: X["smoker"] & (X["region"] == "west"), ["smoker", "region"]),
}


@pytest.mark.parametrize("name", MADE)
def test_columns_made_by_hand_cannot_be_varied(data, name, tmp_path):
    (make, sources), (X, y) = MADE[name], data
    X = X.assign(band=np.arange(400) % 4, made=make)
    analysis = analysed(NegBinRegressor(exposure="exposure"), X, y)
    effects = analysis.marginal_effects()
    assert set(effects.index[effects["effect"].isna()]) == {"made", *sources}
    assert "'made' is" in effects.attrs["note"]
    for column in ("made", *sources):
        for call in (analysis.marginal_effects, analysis.adjusted_predictions):
            with pytest.raises(ValueError, match=f"'{column}' cannot be varied.*'made' is"):
                call(column)
    page = report(analysis, tmp_path)
    assert f"'{sources[0]}' cannot be varied" in page
    assert not re.search(f"unit of {sources[0]}|Where {sources[0]} is", page)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array, lambda A: pl.DataFrame(A)])
def test_squares_are_found_in_every_container(data, convert):
    A, y = data[0][["age", "income"]].to_numpy(), data[1]
    effects = analysed(NegBinRegressor(), convert(np.c_[A, A[:, 0] ** 2]), y).marginal_effects()
    assert list(effects["effect"].isna()) == [True, False, True]


def test_ordinary_columns_and_squares_in_a_pipeline_are_free(data):
    X, y = data
    dummies = pd.get_dummies(X, drop_first=True, dtype=float).assign(
        old=X["age"] > 60, log=np.log(X["age"])
    )
    assert analysed(NegBinRegressor(), dummies, y).marginal_effects()["effect"].notna().all()
    steps = make_pipeline(PolynomialFeatures(include_bias=False), NegBinRegressor()).fit(
        X[["age"]], y
    )
    slope = steps.predict(X[["age"]]) * (steps[-1].coef_[0] + 2 * steps[-1].coef_[1] * X["age"])
    assert analyze(steps, X[["age"]], y).marginal_effects().iloc[0, 0] == pytest.approx(
        slope.mean()
    )


@pytest.mark.parametrize(
    "step",
    [
        lambda d: d - d.mean(),
        lambda d: d / d.std(),
        lambda d: d / d.max(),
        lambda d: d.rank(pct=True),
        lambda d: d.apply(pd.qcut, q=4, labels=False),
    ],
)
def test_a_step_that_depends_on_its_batch(data, step):
    X, y = data[0][["age", "income"]], data[1]
    prepare = make_column_transformer((FunctionTransformer(step), ["age"]), remainder="passthrough")
    analysis = analyze(make_pipeline(prepare, NegBinRegressor()).fit(X, y), X, y)
    assert list(analysis.marginal_effects()["effect"].isna()) == [True, False]
    with pytest.raises(ValueError, match="transforms 'age' by the other rows"):
        analysis.adjusted_predictions("age", [45, 85])


@pytest.mark.parametrize(("mean", "spread"), [(0.6, 2), (0.028, 0), (0.1, 0)])
@pytest.mark.slow
def test_goodness_of_fit_holds_its_size_on_sparse_tables(mean, spread):
    draw = rng(0)
    X = pd.DataFrame({"x": draw.normal(size=500), "t": np.exp(draw.normal(0, spread, 500))})
    mu, model = mean * X["t"] * np.exp(0.1 * X["x"]), PoissonCountRegressor(exposure="t")
    tests = [analysed(model, X, draw.poisson(mu)).goodness_of_fit() for _ in range(300)]
    assert np.mean([test.p_value < 0.05 for test in tests]) < 0.075
    y = draw.negative_binomial(0.02, 0.02 / (0.02 + mu))
    assert analysed(model, X, y).goodness_of_fit().p_value < 1e-3


def test_farringtons_statistic_by_hand(data):
    X, y = data[0], rng(0).poisson(20, 400)
    test, mu = analysed(model := PoissonCountRegressor(), X, y).goodness_of_fit(), model.predict(X)
    want = np.sum(((y - mu) ** 2 - (y - mu)) / mu)
    assert_allclose(list(test), [want, stats.chi2.sf(want, 392)])


@pytest.mark.parametrize("estimator", MAIN)
@pytest.mark.parametrize(
    "constant", [{"one": 2.5}, {"a": lambda X: X["smoker"] * 1.0, "b": lambda X: 1 - X["a"]}]
)
def test_the_null_model_when_x_holds_the_constant(data, estimator, constant):
    X, y = data
    own = X.assign(**constant).drop(columns=["region", "smoker"])
    first = analysed(a := estimator(exposure="exposure", fit_intercept=False), own, y)
    second = analysed(b := estimator(exposure="exposure"), own.iloc[:, :-1], y)
    assert a.null_deviance_ == pytest.approx(b.null_deviance_)
    assert_allclose(first.fit_statistics(), second.fit_statistics(), 1e-6)


@pytest.mark.parametrize(
    "model",
    [
        PoissonCountRegressor(),
        NegBinRegressor(),
        ZeroInflatedRegressor(zero_features=[]),
        HurdleRegressor(),
    ],
    ids=repr,
)
def test_a_variance_that_is_plainly_wrong(model, tmp_path):
    draw = rng(0)
    X = pd.DataFrame({"x": draw.normal(size=3_000)})
    y = draw.poisson(3 * np.exp(0.1 * X["x"]))
    assert "ispersion is" not in model.fit(X, y).irr_table().attrs.get("note", "")
    y[7] = 4_000
    analysis = analysed(model, X, y)
    for text in (repr(model.irr_table()), model.summary(), report(analysis, tmp_path)):
        assert " ".join(text.split()).count("too narrow and the p-values too small. Look for") == 1


def test_the_variance_is_not_remarked_on_where_the_errors_allow_for_it(data):
    for model in (
        QuasiPoissonRegressor(),
        PoissonCountRegressor(cov_type="HC1"),
        NegBinRegressor(),
    ):
        assert "not the 1" not in model.fit(*data).summary()
    narrow = PoissonCountRegressor().fit(data[0], rng(0).binomial(10, 0.7, 400))
    assert "too wide" in narrow.irr_table().attrs["note"]


def test_the_report_rounds_and_leaves_out_what_does_not_apply(data, tmp_path):
    page = report(analysed(QuasiPoissonRegressor(exposure="exposure"), *data), tmp_path)
    assert not re.search(r"NaN|nan|needs a|not available|number of zeros|\de-\d|_", page)
    row = QuasiPoissonRegressor(exposure="exposure").fit(*data).irr_table().loc["smoker[True]"]
    assert f"<td>{row['irr']:.2f}</td>" in page
    assert "<td>&lt; 0.001</td>" in page


def test_the_report_of_a_binary_outcome(data, tmp_path):
    X, y = data[0].drop(columns="exposure"), data[1] > 4
    for cov_type in ("model", "HC0"):
        page = report(analysed(PoissonCountRegressor(cov_type=cov_type), X, y), tmp_path)
        assert "Risk ratios" in page
        assert not re.search("the rate|Rate ratio|number of zeros|vary more", page)
        assert ("Refit with robust errors" in page) == (cov_type == "model")


@pytest.mark.parametrize(
    "made",
    [
        lambda X: X["age"] ** 2 / 100,
        lambda X: (X["age"] - 60) ** 2,
        lambda X: (X["age"] - 50) * (1 - X["male"]),
    ],
)
def test_centred_and_scaled_terms_of_age_bands_are_found(made):
    X = pd.DataFrame({"age": np.repeat([40, 50, 60, 70, 80], 8), "male": [0, 1] * 20})
    X, y = X.assign(other=made(X)), np.random.default_rng(0).poisson(5, 40)
    with pytest.raises(ValueError, match="cannot be varied"):
        analyze(PoissonCountRegressor().fit(X, y), X, y).adjusted_predictions("age")


def test_report_states_no_effect_that_depends_on_which_column_was_dropped(tmp_path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"age": rng.integers(20, 60, 200), "period": rng.integers(0, 20, 200)})
    X, y = X.assign(cohort=X["period"] - X["age"]), rng.poisson(3, 200)
    with pytest.warns(RankWarning):
        model = PoissonCountRegressor().fit(X, y)
    page = analyze(model, X, y).to_html(tmp_path / "report.html", figures=False).read_text("utf-8")
    assert page.count("the data do not determine") == 3
