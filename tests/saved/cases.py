"""The models that are saved in each format, and the data that they are fitted to."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sklearn_overdisp import (
    ExposureRegressor,
    HurdleRegressor,
    NegBinRegressor,
    PoissonCountRegressor,
    QuasiPoissonRegressor,
    ZeroInflatedRegressor,
)

from ..support import KINDS, ROOT, VISITS


class Case(NamedTuple):
    model: object
    X: object
    y: object
    given: dict = {}  # noqa: RUF012


def cases():
    data = pd.read_csv(ROOT / "tests" / "r" / "visits.csv")
    X, y, zeros, years = data[VISITS], data["y"], data["y_zeros"], data["years"]
    rest, clinics = X.drop(columns="years"), data[[*VISITS, "clinic"]]
    numbers, hundreds = data[["age", "dose", "years"]], X.assign(age=X["age"] / 100)
    year = 1990.0 + np.arange(len(y)) % 30
    exposed = {"exposure": "years"}
    two_part = {"zero_features": ["dose", "urban"], **exposed}
    clustered = {"cov_type": "cluster", "cluster": "clinic"}
    return {
        **{kind: Case(estimator(**exposed), X, y) for kind, estimator in KINDS.items()},
        "wrapper": Case(ExposureRegressor(NegBinRegressor(), **exposed), X, y),
        "zero_inflated": Case(ZeroInflatedRegressor(**two_part), hundreds, zeros),
        "hurdle": Case(HurdleRegressor(**two_part), hundreds, zeros),
        "ridge": Case(QuasiPoissonRegressor(alpha=0.1, **exposed), X, y),
        "lasso": Case(NegBinRegressor(alpha=0.03, l1_ratio=1, **exposed), X, y),
        "given theta": Case(NegBinRegressor(theta=0.7, **exposed), X, y),
        "separated": Case(NegBinRegressor(**exposed), X, y.where(X["site"] != "c", 0)),
        "separated hurdle": Case(
            HurdleRegressor(family="poisson", zero_features=["site"], **exposed),
            X,
            zeros.where(X["site"] != "c", zeros + 1),
        ),
        "no excess zeros": Case(ZeroInflatedRegressor(zero_features=[]), rest, y.clip(upper=2)),
        "dropped column": Case(PoissonCountRegressor(**exposed), X.assign(months=12 * X["age"]), y),
        "year cubic": Case(
            NegBinRegressor(**exposed), X.assign(year=year, year2=year**2, year3=year**3), y
        ),
        "HC3": Case(PoissonCountRegressor(cov_type="HC3", **exposed), X, y),
        "clusters": Case(QuasiPoissonRegressor(**clustered, **exposed), clinics, y),
        "clustered hurdle": Case(HurdleRegressor(**clustered, **two_part), clinics, zeros),
        "clustered wrapper": Case(
            ExposureRegressor(NegBinRegressor(**clustered), **exposed), clinics, y
        ),
        "averaged levels": Case(NegBinRegressor(handle_unknown="average", **exposed), X, y),
        "no intercept": Case(
            ZeroInflatedRegressor(fit_intercept=False, zero_features=["site"], **exposed), X, zeros
        ),
        "reference": Case(PoissonCountRegressor(reference={"site": "c"}, **exposed), X, y),
        "rates": Case(NegBinRegressor(), rest, y / years, {"sample_weight": years}),
        "prior weights": Case(NegBinRegressor(**exposed), X, y, {"sample_weight": data["w"]}),
        "frequencies": Case(
            NegBinRegressor(weight_kind="frequency", **exposed),
            X,
            y,
            {"sample_weight": np.ceil(data["w"])},
        ),
        "keyword": Case(NegBinRegressor(), rest, y, {"offset": np.log(years)}),
        "array": Case(NegBinRegressor(exposure=2), numbers.to_numpy("float32"), y),
        "sparse": Case(NegBinRegressor(exposure=2), sparse.csr_array(numbers.to_numpy()), y),
        "pipeline": Case(
            ExposureRegressor(make_pipeline(StandardScaler(), NegBinRegressor()), **exposed),
            numbers,
            y,
        ),
    }


def format_2_cases():
    """The kinds of model that format 1 could not hold."""
    data = pd.read_csv(ROOT / "tests" / "r" / "visits.csv")
    X, y, zeros, exposed = (
        data[[*VISITS, "clinic"]],
        data["y"],
        data["y_zeros"],
        {"exposure": "years"},
    )
    curves = "site * ns(age, 2) + poly(dose, 2) + offset(log(years))"
    two_way = {"cov_type": "cluster", "cluster": ["clinic", "site"]}
    return {
        "formula": Case(NegBinRegressor(formula=curves), X, y),
        "NB1": Case(NegBinRegressor(variance="linear", **exposed), X, y),
        "theta terms": Case(NegBinRegressor(theta="~ urban", **exposed), X, y),
        "HAC": Case(QuasiPoissonRegressor(cov_type="HAC", **exposed), X, y),
        "two-way": Case(PoissonCountRegressor(**two_way, **exposed), X, y),
        "mixed": Case(NegBinRegressor(formula="dose + (1 | clinic)", **exposed), X, y),
        "slopes": Case(PoissonCountRegressor(formula="dose + (dose | clinic)", **exposed), X, y),
        "smooth": Case(QuasiPoissonRegressor(formula="site + s(age)", **exposed), X, y),
        "hurdle formula": Case(HurdleRegressor(formula="s(age) | dose", **exposed), X, zeros),
    }
