"""Time every public call, for each kind of model, as a multiple of its fit."""

import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.base import clone

from sklearn_overdisp import (
    HurdleRegressor,
    NegBinRegressor,
    QuasiPoissonRegressor,
    ZeroInflatedRegressor,
    analyze,
    compare_models,
    cross_compare,
    evaluate,
    metrics,
    regression_table,
)
from sklearn_overdisp.datasets import make_count_data

SIZES = 2_000, 20_000, 200_000
TERMS = "age + income + smoker + region"
MODELS = {
    "quasi-Poisson": QuasiPoissonRegressor(formula=TERMS),
    "negative binomial": NegBinRegressor(formula=TERMS),
    "NB1": NegBinRegressor(formula=TERMS, variance="linear"),
    "zero-inflated": ZeroInflatedRegressor(formula=TERMS),
    "hurdle": HurdleRegressor(formula=TERMS),
    "groups": NegBinRegressor(formula=f"{TERMS} + (1 | clinic)"),
    "smooths": NegBinRegressor(formula="s(age) + s(income) + smoker + region"),
    "map": NegBinRegressor(formula="s(age, income) + smoker + region"),
    "group curves": NegBinRegressor(formula=f'{TERMS} + s(age, clinic, bs="fs", k=5)'),
    "monotone": NegBinRegressor(formula="s(age) + income + region", monotonic_cst={"age": -1}),
    "absorbed": QuasiPoissonRegressor(formula=f"{TERMS} + absorb(clinic)"),
}
# These fit the model again, once or more for each term or fold.
REFITS = "drop1", "profile intervals", "to_html", "to_html with figures", "cross_compare"


def data(n_rows, zero_inflation):
    """Return simulated rows, in clinics of about 20."""
    X, y = make_count_data(n_rows, zero_inflation=zero_inflation)
    rng = np.random.default_rng(1)
    X["clinic"] = rng.integers(n_clinics := max(n_rows // 20, 3), size=n_rows)
    thinned = rng.binomial(y, rng.uniform(0.15, 1, n_clinics)[X["clinic"]])
    return X, thinned


def _calls(model, X, y, folder):
    """Return the calls by name. Each makes its own analysis, so that none profits from another."""
    new = X.assign(clinic=X["clinic"] + len(X) * ("(1 |" in model.formula))

    def analysed(name, *args, **settings):
        return lambda: getattr(analyze(model, X, y), name)(*args, **settings)

    def evaluated(name):
        return lambda: getattr(evaluate(model, new, y), name)()

    tables = "summary irr_table rating_table smooth_table random_effects variance_components"
    checks = (
        "autocorrelation_table autocorrelation_test dispersion_test drop1 exposure_test "
        "fit_statistics goodness_of_fit influence marginal_effects qq_table residual_table "
        "rootogram_table variance_table zero_test"
    )
    return {
        **{name: getattr(model, name) for name in (*tables.split(), "fixed_effects")},
        "contrast": lambda: model.contrast("region[north]"),
        "pairwise": lambda: model.pairwise("region"),
        "wald_test": lambda: model.wald_test("region"),
        "compare_models": lambda: compare_models(model),
        "predict": lambda: model.predict(new),
        "predict_terms": lambda: model.predict_terms(new),
        "mean totals": lambda: model.predict_total(new, by="region"),
        "count totals": lambda: model.predict_total(new, "count", by="region"),
        "regression_table": lambda: regression_table(model),
        "score": lambda: model.score(new, y),
        "mean intervals": lambda: model.predict_interval(new),
        "count intervals": lambda: model.predict_interval(new, "count"),
        "predict_quantile": lambda: model.predict_quantile(new, [0.1, 0.5, 0.9]),
        "sample": lambda: model.sample(new, random_state=0),
        "log_score": lambda: metrics.log_score(model, new, y),
        "neg_crps": lambda: metrics.neg_crps(model, new, y),
        "analyze": lambda: analyze(model, X, y),
        **{name: analysed(name) for name in checks.split()},
        "quantile residuals": analysed("residuals", "quantile"),
        "rate_table": analysed("rate_table", "region"),
        "adjusted_predictions": analysed("adjusted_predictions", "age", range(18, 81)),
        "profile intervals": analysed("irr_table"),
        "to_html": analysed("to_html", Path(folder, "report.html"), figures=False),
        "to_html with figures": analysed("to_html", Path(folder, "report.html")),
        **{name: evaluated(name) for name in ("scores", "calibration_table", "lorenz_table")},
        "pit_table": evaluated("pit_table"),
        "cross_compare": lambda: cross_compare({"model": model}, X, y, groups="clinic"),
    }


def seconds(call, rounds):
    """Return the least of some timings, or NaN if the model refuses the call."""
    times = []
    while len(times) < rounds and sum(times) < 0.3:
        start = time.perf_counter()
        try:
            call()
        except ValueError:
            return np.nan
        times.append(time.perf_counter() - start)
    return min(times)


def every_call(rounds, kinds=MODELS, sizes=SIZES, skipped=()):
    """Return each call's seconds and their multiple of the fit's."""
    rows = []
    for kind, n_rows in ((kind, n_rows) for kind in kinds for n_rows in sizes):
        X, y = data(n_rows, 0.2 * (kind in ("zero-inflated", "hurdle")))
        model = clone(MODELS[kind]).set_params(exposure="exposure").fit(X, y)
        fit = seconds(lambda model=model, X=X, y=y: model.fit(X, y), rounds)
        with tempfile.TemporaryDirectory() as folder:
            calls = _calls(model, X, y, folder).items()
            times = {name: seconds(call, rounds) for name, call in calls if name not in skipped}
        rows += [(name, kind, n_rows, each, each / fit) for name, each in times.items()]
    return pd.DataFrame(rows, columns=["call", "model", "rows", "seconds", "fits"]).dropna()


def calls(rounds):
    """Return, for each call and size, the most fits that it costs, and the model that does so."""
    table = every_call(rounds)
    worst = table.loc[table.groupby(["call", "rows"])["fits"].idxmax()]
    cells = worst["fits"].map("{:.1f}".format) + " (" + worst["model"] + ")"
    result = worst.assign(cell=cells).pivot(index="call", columns="rows", values="cell")
    order = worst.groupby("call")["fits"].max().sort_values(ascending=False).index
    result = result.loc[order].rename(columns="{:,} rows".format)
    return result.rename(index={name: f"{name} (refits)" for name in REFITS}).reset_index()
