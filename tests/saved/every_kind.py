"""A model for each kind of term, family and covariance, and what its release said about it."""

import numpy as np
import pandas as pd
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
    add_lags,
)

from ..support import ROOT, VISITS
from .cases import Case, cases, format_2_cases

FORMULAS = {
    "functions": "log(age) + sqrt(abs(dose)) + I(age^2 / 100 - exp(-dose))",
    "comparisons": 'I(age > 50 & !urban) + I(site == "b") + I(-dose <= 0 | age < 30)',
    "centred": "center(age) + scale(log(years)) + I(scale(dose)^2)",
    "polynomials": "poly(age, 3) + poly(dose, 2, raw=TRUE)",
    "splines": "bs(age, df=5) + ns(dose, df=3)",
    "given knots": "ns(age, knots=c(40, 60)) + bs(dose, degree=1, df=2)",
    "harmonic": "harmonic(month, 12, k=2)",
    "numbers as levels": "C(ward) + C(tenth)",
    "cells": "site * C(ward) + site:urban",
    "slopes by level": "site / dose + C(ward):age + dose:age",
    "levels for the intercept": "0 + site + site:dose",
    "dot": "y ~ . - clinic - day - tenth",
    "cycle": "s(month, period=12, k=6) + s(age, k=5)",
    "curves by level": "site + s(age, by=site, k=5)",
    "curves by band": "band + s(dose, by=band, k=5)",
    "nested": "dose + (1 | clinic / urban)",
    "crossed": "dose + (1 | clinic) + (1 | ward)",
    "uncorrelated": "dose + (1 | clinic) + (0 + dose | clinic)",
    "levels within groups": "urban + (urban | clinic)",
    "days as groups": "dose + (1 | day)",
    "float32 groups": "dose + (1 | tenth)",
    "groups and a curve": "s(age, k=5) + (1 | clinic)",
}


FORMAT_3_FORMULAS = {
    "bounded": "clip(dose, -1, 1) + rank(age) + floor(years)",
    "bands": "cut(age, c(0, 40, Inf)) + relevel(site, 'b') + pmax(dose, 0)",
    "dates": "harmonic(day, 7) + I(day >= '2024-03-15')",
    "surface": "te(age, dose, k=4)",
    "split surface": "s(age, k=4) + s(dose, k=4, select=TRUE) + ti(age, dose, k=3)",
    "varying slope": "s(age, by=dose, k=4)",
    "differences by band": "band + s(dose, k=4) + s(dose, by=band, k=4)",
    "absorbed": "dose + absorb(clinic) + absorb(ward:urban)",
    "auto": "urban + auto(age, dose, site, clinic)",
}


def _rows():
    data = pd.read_csv(ROOT / "tests" / "r" / "visits.csv")
    rows, clinics = np.arange(len(data)), pd.factorize(data["clinic"])[0]
    X = data[[*VISITS, "clinic"]].assign(
        month=rows % 12,
        ward=rows % 5,
        tenth=(clinics % 7 / 10).astype("float32"),
        day=pd.Timestamp("2024-03-01") + pd.to_timedelta(clinics, "D"),
        band=pd.cut(data["age"], 2),
    )
    return X, data["y"] * (1 + rows % 5 // 3), data["y_zeros"]


def format_3_kinds():
    X, y, _ = _rows()
    gaps = X.assign(age=X["age"].mask(X.index % 7 == 3), site=X["site"].mask(X.index % 9 == 4))
    survey = {"weight_kind": "survey", "strata": "urban", "cluster": "clinic", "cov_type": "CR1"}
    found = {
        name: Case(NegBinRegressor(formula=formula, exposure="years"), X, y)
        for name, formula in FORMAT_3_FORMULAS.items()
    }
    for policy in ("drop", "indicate"):
        found[policy] = Case(
            NegBinRegressor(formula="site + s(age)", handle_missing=policy), gaps, y
        )
    return found | {
        "quasi groups": Case(QuasiPoissonRegressor(formula="dose + (1 | clinic)"), X, y),
        "quadrature": Case(NegBinRegressor(formula="dose + (1 | clinic)", quadrature=9), X, y),
        "small sample": Case(NegBinRegressor(formula="dose + site"), X[:25], y[:25]),
        "survey": Case(
            QuasiPoissonRegressor(formula="dose", **survey), X, y, {"sample_weight": X["years"]}
        ),
    }


def more_format_3_kinds():
    """Every covariance beside absorbed effects, and formulas that later releases read otherwise."""
    X, y, zeros = _rows()
    X = X.assign(
        start=X["dose"].mask(X.index % 7 == 3),
        zoned=X["day"].dt.tz_localize("Asia/Tokyo"),
        treated=1.0 * (pd.factorize(X["clinic"])[0] % 2),
    )
    absorbed = "dose + site + absorb(clinic) + absorb(ward)"
    found = {}
    for cov_type in ("asymptotic", "HC1", "HC3", "cluster", "CR1"):
        cluster = "clinic" if cov_type in ("cluster", "CR1") else None
        model = QuasiPoissonRegressor(formula=absorbed, cov_type=cov_type, cluster=cluster)
        found[f"absorbed {cov_type}"] = Case(model, X, y)
    for policy in ("drop", "indicate"):
        formula = "ifelse(is.na(start), 0, start) + I(start > 0 & age > 50)"
        found[f"ifelse {policy}"] = Case(
            NegBinRegressor(formula=formula, handle_missing=policy), X, y
        )
    for name, formula in {
        "zoned": "harmonic(zoned, 7) + I(zoned == '2024-03-05' | age > 50)",
        "ordered by": "band + s(dose, by=band, k=4)",
        "event study": "treated:C(ward, Treatment(2)) + absorb(clinic) + absorb(ward)",
        "releveled": "relevel(factor(ward), ref=2) + interaction(relevel(site, 'c'), urban)",
        "measurement as groups": "dose + s(tenth, bs='re')",
        "aliased by levels": "dose + treated + absorb(clinic)",
        "slopes and a surface": "te(age, dose, k=3) + (dose | clinic)",
    }.items():
        found[name] = Case(PoissonCountRegressor(formula=formula), X, y)
    survey = {"weight_kind": "survey", "strata": "urban", "cluster": "clinic"}
    return found | {
        "empty level": Case(NegBinRegressor(formula=absorbed), X, y * (X["ward"] != 2)),
        "default lags": Case(QuasiPoissonRegressor(formula="dose", cov_type="HAC"), X, y),
        "quasi curve": Case(QuasiPoissonRegressor(formula="s(age, k=5) + (1 | clinic)"), X, y),
        "NB1 curve": Case(NegBinRegressor(formula="s(age, k=5)", variance="linear"), X, y),
        "hurdle curve": Case(HurdleRegressor(formula="dose + s(age, k=5)"), X, zeros),
        "survey jackknife": Case(
            QuasiPoissonRegressor(formula="dose", cov_type="cluster", **survey),
            X,
            y,
            {"sample_weight": X["years"]},
        ),
    }


def format_4_kinds():
    X, y, zeros = _rows()
    X = add_lags(X, "dose", 3).fillna({f"dose_lag{k}": 0.0 for k in range(4)})
    chain = {"neighbors": {k: [k + 1] for k in range(12)}}
    clustered = {"cov_type": "cluster", "cluster": "clinic"}
    rising = {"monotonic_cst": {"age": -1, "ward": 1}}
    kinds = {
        "thin plate": ("s(I(age / 15), dose, k=12)", {}),
        "field": ('dose + s(month, bs="mrf") + (1 | month)', chain),
        "group curves": ('s(age, k=4) + s(age, clinic, bs="fs", k=4)', {}),
        "lags": ("lagged(ns(dose, 2), 3, df=3)", {}),
        "monotone": ("ns(age, 3) + factor(ward)", rising),
        "monotone smooth": ("s(age, k=5) + ward", rising),
        "absorbed smooth": ("s(age, k=5) + dose + absorb(clinic)", {}),
        "clustered smooth": ("s(age, k=5) + dose", clustered),
        "clustered groups": ("dose + (1 | clinic)", clustered),
        "HAC smooth": ("s(age, k=5) + dose", {"cov_type": "HAC"}),
        "new functions": ('I(month %% 3) + round(dose) + as.numeric(site == "b")', {}),
    }
    found = {
        name: Case(NegBinRegressor(formula=formula, exposure="years", **settings), X, y)
        for name, (formula, settings) in kinds.items()
    }
    for estimator in (ZeroInflatedRegressor, HurdleRegressor):
        model = estimator(formula="dose + (1 | clinic) | s(age, k=4) + (1 | clinic)")
        found[f"{estimator.__name__} zero effects"] = Case(model, X, zeros)
    return found


def every_kind():
    X, y, zeros = _rows()
    plain, numbers = X[VISITS], X[["age", "dose", "years"]]
    exposed = {"exposure": "years"}
    found = {
        name: Case(NegBinRegressor(formula=formula, **exposed), X, y)
        for name, formula in FORMULAS.items()
    }
    for estimator in (ZeroInflatedRegressor, HurdleRegressor):
        for family in ("poisson", "negbin", "negbin1"):
            model = estimator(formula="site + dose | dose", family=family, **exposed)
            found[f"{estimator.__name__} {family}"] = Case(model, X, zeros)
        for name, formula in {
            "offsets": "dose + offset(log(years)) | urban + offset(dose / 10)",
            "groups": "dose + offset(log(years)) + (1 | clinic) | 1",
            "no bar": "urban + dose + offset(log(years))",
        }.items():
            found[f"{estimator.__name__} {name}"] = Case(estimator(formula=formula), X, zeros)
    for cov_type in ("HC0", "HC1", "HC2"):
        found[cov_type] = Case(NegBinRegressor(cov_type=cov_type, **exposed), plain, y)
    for cov_type in ("cluster", "CR1"):
        model = NegBinRegressor(formula="dose", cov_type=cov_type, cluster="clinic", **exposed)
        found[cov_type] = Case(model, X, y)
    scaled = make_pipeline(StandardScaler(), NegBinRegressor(formula="age * dose"))
    strict = {"handle_unknown": "error", "reference": {"site": "c"}}
    return found | {
        "given lags": Case(PoissonCountRegressor(cov_type="HAC", lags=3, **exposed), plain, y),
        "quasi formula": Case(QuasiPoissonRegressor(formula="site * dose", **exposed), X, y),
        "NB1 theta terms": Case(
            NegBinRegressor(formula="dose", theta="~ site", variance="linear", **exposed), X, y
        ),
        "strict groups": Case(NegBinRegressor(formula="site + (1 | clinic)", **strict), X, y),
        "empty cell": Case(
            PoissonCountRegressor(formula="site * urban"),
            X.assign(urban=X["urban"].where(X["site"] != "c", X["urban"].min())),
            y,
        ),
        "array formula": Case(
            NegBinRegressor(formula="x0 + ns(x1, 2)", exposure=2), numbers.to_numpy(), y
        ),
        "scaled formula": Case(ExposureRegressor(scaled, **exposed), numbers, y),
        "response in X": Case(
            ExposureRegressor(NegBinRegressor(formula="y ~ site + dose"), **exposed),
            plain.assign(y=y),
            y,
        ),
        "search": Case(PenaltySearchCV(NegBinRegressor(l1_ratio=1, **exposed), alphas=4), plain, y),
    }


def current_kinds():
    """All that can be fitted today, and whose predictions need no more than X."""
    kinds = cases() | format_2_cases() | every_kind() | format_3_kinds() | more_format_3_kinds()
    others = "keyword", "releveled", "measurement as groups"
    return {name: each for name, each in (kinds | format_4_kinds()).items() if name not in others}


def answers(model, X):
    """What a user of a stored model asks it, as plain values."""
    table = model.irr_table()
    return {
        "terms": list(table.index),
        "table": table.to_numpy(),
        "predictions": model.predict(X[:12]),
        "intervals": model.predict_interval(X[:12]),
    }
