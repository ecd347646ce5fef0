"""Simulated studies, each of which says whether `predict_total` covered its truth."""

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from sklearn_overdisp import (
    HurdleRegressor,
    NegBinRegressor,
    PoissonCountRegressor,
    QuasiPoissonRegressor,
    ZeroInflatedRegressor,
)


def covers(table, truth):
    return (table["ci_lower"] <= truth).to_numpy() & (truth <= table["ci_upper"]).to_numpy()


def gamma_poisson(rng, mean, size):
    return rng.poisson(mean * rng.gamma(size, 1 / size, len(mean)))


def judged(model, new, mean, counts):
    """Judge the expected total of all the rows, their count, and the count of the first three."""
    return {
        "mean": covers(model.predict_total(new), mean.sum()),
        "count": covers(model.predict_total(new, "count"), counts.sum()),
        "few": covers(model.predict_total(new[:3], "count"), counts[:3].sum()),
    }


def independent(model, draw, level=1.0, n=300):
    def study(rng):
        d = pd.DataFrame({"x": rng.uniform(-1, 1, 2 * n)})
        mean = np.exp(level + 0.5 * d["x"]).to_numpy()
        y, share = draw(rng, mean)
        return judged(model.fit(d[:n], y[:n]), d[n:], (mean * share)[n:], y[n:])

    return study


def quadratic(rng, mean):
    return gamma_poisson(rng, mean, 2.0), 1.0


def linear(rng, mean):
    return gamma_poisson(rng, mean, mean / 3), 1.0


def excess_zeros(rng, mean):
    return rng.poisson(mean) * (rng.random(len(mean)) > 0.1), 0.9


def lingering(rho, **settings):
    def study(rng):
        d = pd.DataFrame({"week": np.arange(312.0)})
        mean = 900 * np.exp(0.15 * np.cos(2 * np.pi * d["week"] / 52) + 2e-4 * d["week"])
        shocks = lfilter([1], [1, -rho], rng.normal(0, 0.04 * np.sqrt(1 - rho**2), 412))[100:]
        y = rng.poisson(mean * np.exp(shocks - 0.04**2 / 2))
        model = QuasiPoissonRegressor(formula="week + harmonic(week, 52)", **settings)
        return judged(model.fit(d[:260], y[:260]), d[260:], mean[260:], y[260:])

    return study


def grouped(model, n_groups, size, deviation, level=0.0, n_new=0, theta=np.inf):
    """The new rows are the training groups' next period, or else those of some new groups."""

    def study(rng):
        effects = rng.normal(0, deviation, n_groups + n_new)

        def rows(groups):
            d = pd.DataFrame({"g": np.repeat(groups, size)})
            d["x"] = rng.normal(size=len(d))
            mean = np.exp(level + 0.3 * d["x"] + effects[d["g"]]).to_numpy()
            y = rng.poisson(mean) if np.isinf(theta) else gamma_poisson(rng, mean, theta)
            return d, mean, y

        d, _, y = rows(np.arange(n_groups))
        new, mean, counts = rows(n_groups + np.arange(n_new) if n_new else np.arange(n_groups))
        if n_new:
            mean = mean * np.exp(deviation**2 / 2 - effects[new["g"]])
        return judged(model.fit(d, y), new, mean, counts)

    return study


MIXED = "x + (1 | g)"
POISSON, NEGBIN = PoissonCountRegressor(formula=MIXED), NegBinRegressor(formula=MIXED)
STUDIES = {
    "negative binomial": independent(NegBinRegressor(), quadratic),
    "negative binomial, 25 rows": independent(NegBinRegressor(), quadratic, n=25),
    "quasi-Poisson": independent(QuasiPoissonRegressor(), linear),
    "quasi-Poisson, 25 rows": independent(QuasiPoissonRegressor(), linear, n=25),
    "Poisson with HC1": independent(PoissonCountRegressor(cov_type="HC1"), quadratic, 2.0),
    "smooth": independent(NegBinRegressor(formula="s(x)"), quadratic),
    "zero-inflated": independent(ZeroInflatedRegressor(family="poisson"), excess_zeros, 4.0),
    "hurdle": independent(HurdleRegressor(family="poisson"), excess_zeros, 2.0),
    "HAC": lingering(0.7, cov_type="HAC"),
    "HAC, independent": lingering(0.0, cov_type="HAC"),
    "known groups": grouped(POISSON, 30, 10, 0.7),
    "many small known groups": grouped(POISSON, 1_000, 2, 0.7),
    "rare events in known groups": grouped(POISSON, 1_500, 3, 1.0, -2.0),
    "small known groups, negative binomial": grouped(NEGBIN, 500, 3, 0.7, 1.5, theta=2.0),
    "small known groups, quasi-Poisson": grouped(QuasiPoissonRegressor(formula=MIXED), 500, 3, 0.7),
    "one new group": grouped(POISSON, 40, 10, 0.8, 1.0, 1),
    "new groups": grouped(NEGBIN, 30, 10, 0.6, 1.0, 20, 3.0),
}


def coverage(name, runs, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame([STUDIES[name](rng) for _ in range(runs)]).map(np.all).mean()
