"""The calls in the manual's phrase book give what R's do."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from sklearn_overdisp import (
    HurdleRegressor,
    NegBinRegressor,
    PoissonCountRegressor,
    QuasiPoissonRegressor,
    ZeroInflatedRegressor,
    analyze,
    lr_test,
)

from .support import ROOT, params

R = json.loads((ROOT / "tests" / "r" / "phrase_book.json").read_text())
D = pd.read_csv(ROOT / "tests" / "r" / "visits.csv").assign(ward=lambda d: d.index % 5)
LIMITS = ["ci_lower", "ci_upper"]
MIXED = "y ~ dose + (1 | clinic)"


def fit(kind=PoissonCountRegressor, formula="y ~ dose + site", weights=None, **settings):
    settings = {"cov_type": "asymptotic", "quadrature": 1} | settings
    return kind(formula=formula, **settings).fit(D, sample_weight=weights)


def analysis(formula="y ~ dose + site"):
    return analyze(fit(formula=formula), D)


def errors(model):
    return model.irr_table()["std_err"]


def both_parts(model):
    return params(model), model.zero_intercept_, model.zero_coef_


def inflated():
    return fit(ZeroInflatedRegressor, "y_zeros ~ dose | urban")


def mixed():
    model = fit(NegBinRegressor, MIXED)
    deviation = model.variance_components()["std_dev"]
    return params(model), deviation, model.random_effects("clinic").iloc[:5, 0]


def median_group():
    model = fit(NegBinRegressor, MIXED)
    variance = model.variance_components()["std_dev"].iloc[0] ** 2
    return model.predict(D[:5].assign(clinic=-1)) / np.exp(variance / 2)


def quasi_wald():
    table = fit(QuasiPoissonRegressor).irr_table()
    return [np.exp(table["coef"] + z * table["std_err"]) for z in (-1.959964, 1.959964)]


def pairs():
    table = fit().pairwise("site", adjust="tukey")
    return 1 / table["irr"], table["p_value"]


OFFSET = "dose + offset(log(years))"
HERE = {
    "poisson": lambda: params(fit()),
    "quasi": lambda: (errors(m := fit(QuasiPoissonRegressor)), m.dispersion_),
    "negbin": lambda: (params(m := fit(NegBinRegressor)), m.theta_, m.theta_bse_),
    "given_theta": lambda: params(fit(NegBinRegressor, theta=2)),
    "nb1": lambda: (params(m := fit(NegBinRegressor, variance="linear")), 1 / m.theta_),
    "theta_terms": lambda: fit(NegBinRegressor, theta="~ urban").theta_table().iloc[:, 0],
    "inflated": lambda: both_parts(inflated()),
    "zero_chance": lambda: inflated().predict_zero_probability(D[:5]),
    "hurdle": lambda: both_parts(fit(HurdleRegressor, "y_zeros ~ dose | 1", family="poisson")),
    "offset_without_bar": lambda: both_parts(
        fit(ZeroInflatedRegressor, f"y_zeros ~ {OFFSET} | {OFFSET}", family="poisson")
    ),
    "spline": lambda: fit(formula="y ~ urban * dose + ns(age, 4) + factor(ward)").predict(D[:5]),
    "exposure": lambda: params(fit(formula="y ~ dose", exposure="years")),
    "weights": lambda: params(fit(weights="w", weight_kind="prior")),
    "reference": lambda: params(fit(formula="y ~ site", reference={"site": "b"})),
    "mixed": mixed,
    "median_group": median_group,
    "quadrature": lambda: params(fit(formula=MIXED, quadrature=25)),
    "smooth": lambda: (
        (m := fit(NegBinRegressor, "y ~ s(age)")).predict(D[:5]),
        m.smooth_table()["edf"],
    ),
    "cycle": lambda: fit(formula="y ~ s(age, period=100)").predict(D[:5]),
    "random_smooth": lambda: fit(QuasiPoissonRegressor, MIXED).predict(D[:5]),
    "fepois": lambda: fit(formula="y ~ dose + absorb(clinic) + absorb(site:urban)").coef_,
    "gnm": lambda: fit(QuasiPoissonRegressor, "y ~ dose + absorb(clinic)").coef_,
    "survey": lambda: errors(
        fit(
            QuasiPoissonRegressor,
            "y ~ dose",
            "w",
            weight_kind="survey",
            strata="site",
            cluster="clinic",
            cov_type="CR1",
        )
    ),
    "wald": lambda: fit().irr_table()[LIMITS].T,
    "quasi_wald": quasi_wald,
    "profile": lambda: analysis().irr_table()[LIMITS].T,
    "hc3": lambda: errors(fit(cov_type="HC3")),
    "clustered": lambda: errors(fit(cov_type="CR1", cluster="clinic")),
    "two_way": lambda: errors(fit(cov_type="CR1", cluster=["clinic", "ward"])),
    "newey_west": lambda: errors(fit(cov_type="HAC", lags=4)),
    "ljung": lambda: analysis().autocorrelation_test().statistic,
    "influence": lambda: analysis().influence()[:5].T,
    "drop1": lambda: analysis().drop1()["statistic"].dropna(),
    "anova": lambda: lr_test(fit(formula="y ~ dose"), fit()).statistic,
    "dispersion": lambda: [
        analysis().dispersion_test(k).statistic for k in ("linear", "quadratic")
    ],
    "zeros": lambda: ((test := analysis().zero_test()).observed, round(test.expected)),
    "pairs": pairs,
    "pairs_at": lambda: 1 / fit(formula="y ~ dose * site").pairwise("site", at={"dose": 1})["irr"],
    "pairs_averaged": lambda: (
        1
        / analysis("y ~ dose + site * urban").marginal_effects(
            "site", ratio=True, average="balanced"
        )["effect"]
    ),
    "means": lambda: analysis().adjusted_predictions("site", average="balanced")["prediction"],
    "slopes": lambda: analysis().marginal_effects()["effect"],
    "ratios": lambda: analysis().marginal_effects(ratio=True)["effect"],
    "averages": lambda: analysis().adjusted_predictions("site")["prediction"],
    "glmnet": lambda: params(fit(formula="y ~ age + dose", l1_ratio=0.5, alpha=0.2)),
}


@pytest.mark.parametrize("name", R)
def test_gives_what_r_does(name):
    found = HERE[name]()
    pieces = found if isinstance(found, tuple | list) else [found]
    # R's optimisers, and its interpolated profiles, are good to about three digits.
    assert_allclose(np.concatenate([np.ravel(each) for each in pieces]), R[name], 2e-3, 1e-4)
