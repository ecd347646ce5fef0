"""Where features meet: every pair of choices, and every public call on each.

A call either refuses in words that name the cause, or obeys what must always hold. A new term,
option or wrapper joins `CHOICES`, and a new call joins `RESULTS` or `OTHER_CALLS`.
"""

import itertools
import pickle
import re
from functools import cache
from operator import attrgetter
from typing import NamedTuple

import dask.dataframe as dd
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from sklearn_overdisp import (
    Analysis,
    Evaluation,
    ExposureRegressor,
    HurdleRegressor,
    NegBinRegressor,
    PenaltySearchCV,
    PoissonCountRegressor,
    QuasiPoissonRegressor,
    ZeroInflatedRegressor,
    add_lags,
    analyze,
    compare_models,
    evaluate,
    metrics,
    plots,
    regression_table,
)

N_ROWS = 160
FAMILIES = {
    "poisson": PoissonCountRegressor(),
    "quasi": QuasiPoissonRegressor(),
    "negbin": NegBinRegressor(),
    "negbin1": NegBinRegressor(variance="linear"),
    "theta terms": NegBinRegressor(theta="~ x"),
    "zero-inflated": ZeroInflatedRegressor(family="poisson"),
    "hurdle": HurdleRegressor(),
}
TERMS = {
    "columns": None,
    "interaction": "f * x",
    "basis": "f + poly(clip(x), 2) + ns(log(z), 2) + factor(k)",
    "functions": "f + x + ifelse(is.na(z), 0, log(z, 2)) + factor(k) + I(z^2 %% 10)",
    "smooth": "f + s(x, k=5)",
    "surface": "f + te(x, z, k=3) + s(x, by=k, k=3)",
    "thin plate": "f + s(x, z, k=8)",
    "field": 'f + x + s(g, bs="mrf")',
    "group curves": 'f + x + s(x, g, bs="fs", k=4)',
    "lags": "f + x + lagged(z, 2, df=2)",
    "auto": "f + s(x, k=4) + auto(z)",
    "monotone": "f + ns(x, 3) + factor(k) + cut(z, c(0, 1.5, 2, 4))",
    "monotone smooth": "f + s(x, k=5) + z",
    "groups": "f + x + (1 | g)",
    "crossed": "f + x + (1 | g) + (1 | k)",
    "slopes": "f + x + (x | g)",
    "absorbed": "f + x + absorb(g) + absorb(k)",
    "absorbed smooth": "f + s(x, k=5) + absorb(g)",
}
ZERO_TERMS = {"smooth": "s(z, k=4)", "groups": "(1 | g)"}
CHOICES = {
    "family": list(FAMILIES),
    "terms": list(TERMS),
    "weights": ["none", "prior", "frequency", "survey"],
    "route": ["column", "keyword", "offset", "formula", "rates"],
    "container": ["pandas", "polars", "arrow", "array", "dask"],
    "wrapper": ["none", "pipeline", "exposure", "grid", "search"],
    "missing": ["error", "drop", "indicate"],
    "cov_type": ["model", "asymptotic", "HC1", "cluster"],
}
MONOTONE = ("monotone", "monotone smooth")
SMOOTH = ("monotone smooth", "smooth", "surface", "thin plate", "field", "auto", "absorbed smooth")
GROUPED = ("groups", "crossed", "slopes", "group curves")
ABSORBED = ("absorbed", "absorbed smooth")
LATENT = SMOOTH + GROUPED
TWO_PART = ("zero-inflated", "hurdle")


class Case(NamedTuple):
    family: str
    terms: str
    weights: str
    route: str
    container: str
    wrapper: str
    missing: str
    cov_type: str

    def __str__(self):
        return "-".join(self)


def can_be_written(case):
    """Some choices exclude each other before any call is made."""
    return not (
        (case.route == "rates" and case.weights != "none")
        or (case.terms == "lags" and case.container == "array")
        or (case.route == "formula" and case.terms == "columns")
        or (case.wrapper == "exposure" and case.route not in ("column", "offset"))
        or (case.wrapper == "grid" and case.route == "keyword")
        or (case.container == "dask" and (case.wrapper != "none" or case.route == "keyword"))
    )


def refusal(case):
    """Return the words in which a fit refuses, if it does, and the case that follows the advice."""
    if case.container == "dask" and case.weights == "survey":
        return r"\.compute\(\)", case._replace(container="pandas")
    if case.terms in MONOTONE and case.family in TWO_PART and case.container != "dask":
        return "zero part", case._replace(family="negbin")
    if case.terms == "monotone" and case.container == "dask":
        return r"\.compute\(\)", case._replace(container="pandas")
    if case.terms == "auto" and case.family in TWO_PART:
        return "zero part", case._replace(family="negbin")
    if case.terms in ABSORBED:
        if case.container == "dask":
            return r"\.compute\(\)", case._replace(container="pandas")
        if case.family in (*TWO_PART, "theta terms") or case.weights == "survey":
            return r"Use C\(g\)", case._replace(terms="interaction")
        if case.family == "negbin1":
            return "QuasiPoissonRegressor", case._replace(family="quasi")
        if case.wrapper == "search":
            return r"Use C\(g\)", case._replace(terms="interaction")
    if case.container == "dask" and (case.terms in LATENT or case.family in TWO_PART):
        return r"\.compute\(\)", case._replace(container="pandas")
    if case.terms in (*GROUPED, "auto") and case.weights == "survey":
        return "design-based", case._replace(weights="prior")
    is_robust = case.cov_type not in ("model", "asymptotic")
    if (case.terms == "auto" and is_robust) or (case.terms in GROUPED and case.cov_type == "HC1"):
        return "no robust covariance", case._replace(cov_type="model")
    if case.terms in LATENT and case.wrapper == "search":
        return "their own penalty", case._replace(wrapper="none")
    if case.terms == "crossed" and is_robust:
        return "within one cluster", case._replace(cov_type="model")
    return None


@cache
def pairwise_cases():
    """Pick cases greedily until every pair of choices is in one: in one that fits, if any does."""

    def pairs(case):
        return set(itertools.combinations(enumerate(case), 2))

    rng = np.random.default_rng(0)  # So many draws hold every pair many times over.
    every = map(Case, *(rng.choice(own, 20_000).tolist() for own in CHOICES.values()))
    every, chosen, met = list(filter(can_be_written, every)), [], set()
    for refused in (False, True):
        pool = {case: pairs(case) for case in every if bool(refusal(case)) == refused}
        while pool := {case: own - met for case, own in pool.items() if not own <= met}:
            chosen.append(max(pool, key=lambda case: len(pool[case])))
            met |= pool[chosen[-1]]
    return chosen


@cache
def rows():
    rng, n = np.random.default_rng(1), N_ROWS
    d = pd.DataFrame({"x": rng.uniform(-1.5, 1.5, n), "z": rng.uniform(1, 3, n)})
    d = d.assign(f=rng.choice(list("abc"), n), g=np.arange(n) % 10, k=np.arange(n) // 10 % 4)
    d = add_lags(d, "z", 2).fillna(2.0)
    d = d.assign(e=rng.uniform(1, 3, n), w=rng.integers(1, 3, n).astype(float))
    effects = rng.normal(0, 0.5, (3, 10))
    eta = 1 + np.sin(1.5 * d["x"]) / 2 + 0.3 * (d["f"] == "b") + effects[0, d["k"]]
    eta += effects[1, d["g"]] + effects[2, d["g"]] * d["x"] * 0.6
    y = rng.negative_binomial(4, 4 / (4 + d["e"] * np.exp(eta)))
    return d.assign(y=y * (rng.random(n) > 0.2))


def with_gaps(case):
    """The first rows stay whole, since they are predicted."""
    d = rows()
    if case.missing == "error":
        return d
    return d.assign(x=d["x"].mask((d.index % 9 == 0) & (d.index > 9)), f=d["f"].mask(d.index > 147))


class Study:
    """One case, written out as a user would write it."""

    def __init__(self, case, d, reference=None):
        self.case, self.d = case, d
        self.columns = ["x", "f"] if case.terms == "columns" else ["x", "f", "z", "g", "k"]
        self.columns += ["g"] * (case.cov_type == "cluster" and case.terms == "columns")
        self.columns += ["z_lag0", "z_lag1", "z_lag2"] * (case.terms == "lags")
        self.columns += ["e"] * (case.route in ("column", "offset", "formula"))
        self.model = self._wrapped(self._regressor(reference))

    def name(self, text):
        """An array's columns are known by position, which the wrapper counts without ``e``."""
        if self.case.container != "array":
            return text
        return re.sub(r"\b[xfzgke]\b(?!=)", lambda m: f"x{self.columns.index(m[0])}", text)

    def _regressor(self, reference):
        case, settings = (
            self.case,
            {"cov_type": self.case.cov_type, "handle_missing": self.case.missing},
        )
        if formula := TERMS[case.terms]:
            offset = " + offset(log(e))" * (case.route == "formula")
            zero = ZERO_TERMS.get(case.terms, "1") + offset * (case.family == "hurdle")
            zero = f" | {zero}" if case.family in TWO_PART else ""
            settings["formula"] = self.name(formula + offset + zero)
        elif case.family in TWO_PART:
            settings["zero_features"] = []
        if case.family == "theta terms":
            settings["theta"] = self.name("~ x")
        if case.cov_type == "cluster":
            settings["cluster"] = self.name("g")
        if case.terms == "field":  # A chain under either labelling, and an area with no rows.
            order = sorted(self.d["g"].unique().tolist(), key=lambda g: min(g, 1000 - g))
            areas = [*order, 500]
            settings["neighbors"] = {b: [a] for a, b in itertools.pairwise(areas)}
        if case.terms in MONOTONE:
            settings["monotonic_cst"] = {self.name("z"): 1, self.name("k"): -1}
        if case.weights != "none":
            settings["weight_kind"] = case.weights
        is_joint = (case.family, case.terms) == ("zero-inflated", "groups")
        if (
            case.terms in ("groups", "crossed", "slopes")
            and case.route == "offset"
            and case.family != "quasi"
            and not is_joint
        ):
            settings["quadrature"] = 7
        if reference is not None:
            settings["reference"] = {self.name("f"): reference}
        return clone(FAMILIES[case.family]).set_params(**settings)

    def _wrapped(self, model):
        role = {"column": "exposure", "offset": "offset"}.get(self.case.route)
        exposed = {role: self.name("e")} if role else {}
        if self.case.wrapper == "exposure":
            return ExposureRegressor(make_pipeline(FunctionTransformer(), model), **exposed)
        model.set_params(**exposed)
        everything = [(np.arange(len(self.d)),) * 2]
        return {
            "none": model,
            "pipeline": make_pipeline(FunctionTransformer(), model),
            "grid": GridSearchCV(model, {"tol": [1e-8]}, cv=everything, error_score="raise"),
            "search": PenaltySearchCV(model, alphas=[1e-10], cv=everything),
        }[self.case.wrapper]

    def X(self, d, lazy=False):
        X = d.assign(e=np.log(d["e"])) if self.case.route == "offset" else d
        X, container = X[self.columns].reset_index(drop=True), self.case.container
        if container == "dask":
            return dd.from_pandas(X, 2) if lazy else X
        if container == "array":
            return X.to_numpy(object)
        columns = {name: [None if pd.isna(v) else v for v in X[name]] for name in X}
        return {"pandas": X, "polars": pl.DataFrame(columns), "arrow": pa.table(columns)}[container]

    @property
    def y(self):
        return (self.d["y"] / (self.d["e"] if self.case.route == "rates" else 1)).to_numpy()

    @property
    def given(self):
        given = {"exposure": self.d["e"].to_numpy()} if self.case.route == "keyword" else {}
        if self.case.route == "rates" or self.case.weights != "none":
            given["sample_weight"] = self.d["e" if self.case.route == "rates" else "w"].to_numpy()
        return given

    def fit(self):
        y, given = self.y, self.given
        if self.case.container == "dask":
            y, given = (
                dd.from_pandas(pd.Series(y), 2),
                {key: dd.from_pandas(pd.Series(each), 2) for key, each in given.items()},
            )
        if self.case.wrapper == "pipeline":
            given = {f"{self.model.steps[-1][0]}__{key}": each for key, each in given.items()}
        self.model.fit(self.X(self.d, lazy=True), y, **given)
        return self

    @property
    def regressor(self):
        """Whatever has the regressor's own methods, which pipelines and grid searches lack."""
        wrapper = self.case.wrapper
        if wrapper == "pipeline":
            return self.model[-1]
        return self.model.best_estimator_ if wrapper == "grid" else self.model

    def call(self, method, d, *args, **settings):
        by_keyword = self.case.route in ("keyword", "rates") and method not in (
            "predict_rate",
            "predict_terms",
        )
        keywords = {"exposure": d["e"].to_numpy()} if by_keyword else {}
        return getattr(self.regressor, method)(self.X(d), *args, **keywords, **settings)

    def analysis(self):
        return analyze(self.model, self.X(self.d), self.y, **self.given)


def new_rows(d):
    """Some training rows, and some in a group that the fit did not see."""
    return pd.concat([d[:6], d[6:9].assign(g=500)])


# The calls whose numbers must be the same however the model is written.
RESULTS = {
    "predict": lambda s, new: s.call("predict", new),
    "predict_rate": lambda s, new: s.call("predict_rate", new),
    "predict_terms": lambda s, new: s.call("predict_terms", new).sum(axis=1),
    "predict_interval": lambda s, new: s.call("predict_interval", new),
    "predict_total": lambda s, new: s.call("predict_total", new, by=np.arange(len(new)) // 5),
    "predict_zero_probability": lambda s, new: s.call("predict_zero_probability", new),
    "predict_distribution": lambda s, new: s.call("predict_distribution", new).pmf(2),
    "fit_statistics": lambda s, new: s.analysis().fit_statistics()[["aic", "d2_rate"]],
    "marginal_effects": lambda s, new: s.analysis().marginal_effects(s.name("x"), rate=True),
    "adjusted_predictions": lambda s, new: s.analysis().adjusted_predictions(s.name("x"), [0, 1]),
    "balanced": lambda s, new: s.analysis().marginal_effects(
        s.name("x"), [0.5, 1], versus=0, average="balanced"
    ),
}
# The other calls that need arguments.
OTHER_CALLS = {
    "contrast": lambda s: (s.name("f") + "[b]",),
    "pairwise": lambda s: (s.name("f"),),
    "wald_test": lambda s: (s.name("f"),),
    "rate_table": lambda s: (s.name("f"),),
}
CHECKED_APART = {"fit", "score", "sample", "predict_quantile", "to_html"}
# Each refusal names its cause in these words, and may come only where that cause is present.
CAUSES = {
    "quasi-Poisson": lambda c: c.family == "quasi",
    "zero part": lambda c: c.family in TWO_PART,
    "no random effects": lambda c: c.terms not in GROUPED,
    "no smooths": lambda c: c.terms not in (*SMOOTH, "group curves"),
    "is not a grouping": lambda c: c.terms in ("crossed", "absorbed"),
    "no absorbed effects": lambda c: c.terms not in ABSORBED,
    "theta has no terms": lambda c: c.family != "theta terms",
    "Penalised estimates": lambda c: c.wrapper == "search",
    "no design-based form": lambda c: c.weights == "survey",
    "not frequency weights": lambda c: c.weights == "frequency",
    "with which it interacts": lambda c: c.terms == "interaction",
    "needs exposure= too": lambda c: c.route == "keyword",
    "whole counts|so pass exposure=": lambda c: c.route == "rates",
}


def attempt(case, call, *args):
    """Return a call's result, or None if it is refused for a cause that the case has."""
    try:
        return call(*args)
    except ValueError as error:
        if any(re.search(words, str(error)) and has(case) for words, has in CAUSES.items()):
            return None
        raise


def results(study, new):
    names = [name for name in RESULTS if hasattr(study.regressor, name) or hasattr(Analysis, name)]
    names.append("balanced")
    return {name: attempt(study.case, RESULTS[name], study, new) for name in names}


def assert_same(found, want, rtol):
    assert found.keys() == want.keys()
    for name in want:
        assert (found[name] is None) == (want[name] is None), name
        if want[name] is not None:
            assert_allclose(found[name], want[name], rtol, 1e-6, err_msg=name)


def public_methods(instance):
    own = (name for name in dir(instance) if not re.match(r"_|[gs]et_|.*_$", name))
    return [name for name in own if callable(getattr(instance, name, None)) and name != "estimator"]


def check_another_spelling(study, found):
    """Fit the plainest spelling, to shuffled and relabelled rows, with another reference level."""
    case, d = study.case, study.d
    plain = case._replace(route="column", container="pandas")
    if case.wrapper != "search":
        plain = plain._replace(wrapper="none")
    if case.terms in GROUPED and case.route == "offset":  # It has its own quadrature.
        plain = plain._replace(route="offset")
    if case.weights == "frequency":
        plain, d = plain._replace(weights="none"), d.loc[d.index.repeat(d["w"])]

    def relabelled(d):
        return d.assign(f=d["f"].map({"a": "z", "b": "y", "c": "x"}), g=1000 - d["g"])

    other = Study(plain, relabelled(d.sample(frac=1, random_state=0)), reference="y").fit()
    # A mixed model's errors come from differences, and a smooth's variance is found to 3 digits.
    rtol = 5e-3 if case.terms in LATENT else 1e-5
    assert_same(found, results(other, relabelled(new_rows(study.d))), rtol)


def check_totals(study, found):
    case, new = study.case, new_rows(study.d)
    means = found["predict_total"]
    assert_allclose(means["total"], np.bincount(np.arange(len(new)) // 5, found["predict"]))
    by_row = study.call("predict_total", new[:6], by=np.arange(6))
    assert_allclose(by_row[["ci_lower", "ci_upper"]], found["predict_interval"][:6], 1e-6)
    counts = study.call("predict_total", new, "count", by=np.arange(len(new)) // 5)
    if case.terms in ABSORBED or case.wrapper == "search" or case.cov_type == "cluster":
        assert counts["ci_lower"].isna().all()
        assert re.search("no interval", counts.attrs["note"])
    else:
        assert (counts["std_err"] > means["std_err"]).all()
        assert counts["total"].between(counts["ci_lower"], counts["ci_upper"]).all()
    if case.route not in ("keyword", "rates"):
        other = new[:6].assign(x=0.0)
        ratio = study.call("predict_total", new[:6], versus=study.X(other), ratio=True)
        assert_allclose(
            ratio["total"], found["predict"][:6].sum() / study.call("predict", other).sum()
        )


def check_predictions_agree(study, found):
    case, new = study.case, new_rows(study.d)
    mean, interval = found["predict"], found["predict_interval"]
    assert np.isfinite(mean).all()
    if case.family != "hurdle":
        assert_allclose(found["predict_rate"] * new["e"], mean)
    if case.terms in ABSORBED:
        assert np.isnan(interval).all()
    elif case.wrapper != "search":
        assert ((interval[:, 0] < mean) & (mean < interval[:, 1])).all()
    check_totals(study, found)
    if case.family not in TWO_PART:
        assert_allclose(np.exp(found["predict_terms"]) * new["e"].to_numpy(), mean)
    if case.container == "dask":
        lazy = study.model.predict(study.X(new, lazy=True)).compute()
        assert_allclose(lazy, found["predict_rate" if case.route == "rates" else "predict"])
    low, high = study.call("predict_interval", new, "count").T
    if case.terms in ABSORBED:
        low, high = 0, np.inf
    assert ((low <= mean) & (mean <= high)).all()
    if (counts := attempt(case, study.call, "predict_distribution", new)) is None:
        return
    assert_allclose(counts.mean(), mean, 1e-6)
    quartiles = study.call("predict_quantile", new, [0.25, 0.75])
    assert_array_equal(quartiles.T, counts.ppf([[0.25], [0.75]]))
    assert ((low <= quartiles[:, 0]) & (quartiles[:, 1] <= high)).all()
    draws = study.call("sample", new, 1_000, 0)
    assert (np.abs(draws.mean(axis=1) - mean) < 5 * counts.std() / np.sqrt(1_000)).all()
    assert_allclose((draws <= quartiles[:, 1:]).mean(axis=1), counts.cdf(quartiles[:, 1]), 0, 0.07)
    if "predict_zero_probability" in found:
        assert_allclose(found["predict_zero_probability"], counts.pmf(0), 1e-6)


def check_every_other_call(study):
    case, X, y = study.case, study.X(study.d), study.y
    weights = {key: each for key, each in study.given.items() if key == "sample_weight"}
    evaluation = attempt(case, lambda: evaluate(study.model, X, y, **weights))
    assert isinstance(evaluation, Evaluation) or case.route == "keyword"
    for instance in filter(None, (study.regressor, study.analysis(), evaluation)):
        for name in sorted(set(public_methods(instance)) - RESULTS.keys() - CHECKED_APART):
            arguments = OTHER_CALLS.get(name, lambda s: ())(study)
            attempt(case, getattr(instance, name), *arguments)
    if case.wrapper == "exposure":
        assert set(public_methods(study.model.estimator_[-1])) <= set(public_methods(study.model))
    assert np.isfinite(study.regressor.score(X, y, **study.given))
    assert compare_models(study.model).shape[1] == 1
    assert (regression_table(study.model) != "").all(axis=None)
    for scorer in (metrics.log_score, metrics.neg_crps):
        score = attempt(case, lambda scorer=scorer: scorer(study.model, X, y, **weights))
        assert score is None or score < 0


@pytest.mark.filterwarnings("ignore:The absorbed effects have no", r"ignore:absorb\(.*\) has 1")
@pytest.mark.parametrize("case", pairwise_cases(), ids=str)
def test_features_meet(case):
    if (case.container, case.wrapper) == ("arrow", "grid") and sklearn.__version__[:4] == "1.6.":
        pytest.skip("scikit-learn 1.6 cannot split an Arrow table into folds")
    if refusal(case):
        while refused := refusal(case):
            with pytest.raises(ValueError, match=refused[0]):
                Study(case, rows()).fit()
            case = refused[1]
        assert np.isfinite(Study(case, rows()).fit().call("predict", rows())).all()
        return
    study = Study(case, with_gaps(case)).fit()
    found = results(study, new_rows(study.d))
    check_another_spelling(study, found)
    check_predictions_agree(study, found)
    study.model = pickle.loads(pickle.dumps(study.model))
    assert_same(results(study, new_rows(study.d)), found, 1e-12)
    check_every_other_call(study)


def one_for_each(*choices):
    """Keep the first case that fits, for each combination of some choices."""
    cases = [case for case in reversed(pairwise_cases()) if not refusal(case)]
    return list({attrgetter(*choices)(case): case for case in cases}.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", sorted({*one_for_each("terms"), *one_for_each("family", "weights")}), ids=str
)
def test_every_report_and_figure(case, tmp_path):
    study = Study(case, rows()).fit()
    analysis = study.analysis()
    assert "<figure>" in analysis.to_html(tmp_path / "report.html").read_text("utf-8")
    attempt(case, plots.irr_forest, study.model)
    attempt(case, plots.caterpillar, study.model)
    attempt(case, plots.effect_curves, analysis, study.name("x"))
    plt.close("all")
