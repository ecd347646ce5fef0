"""Simulate the coverage of each default interval and the size of each default test.

Every trial draws data from a true model, and returns whether each 95% interval missed the truth
and whether each test rejected at 5%.
"""

import argparse
import sys
import warnings
from functools import partial

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

from sklearn_overdisp import (
    HurdleRegressor,
    NegBinRegressor,
    PoissonCountRegressor,
    QuasiPoissonRegressor,
    ZeroInflatedRegressor,
    analyze,
    lr_test,
)

from .__main__ import markdown

# The rows of each design, and its columns of noise.
DESIGNS = {"20 rows": (20, 0), "60 rows and 15 more terms": (60, 15), "1,000 rows": (1_000, 0)}
SLOPE, THETA = 0.3, 2.0
NEW_ROW = pd.DataFrame({"x": [1.0], "g": ["a"], "years": [1.0]})


def draw_rows(rng, size, rate=2.0):
    """Return X and the means. The factor g has no effect, and nor has the noise."""
    n, n_noise = size
    X = pd.DataFrame(
        {"x": rng.normal(size=n), "g": np.resize(list("abcd"), n), "years": rng.uniform(0.5, 2, n)}
    )
    X = X.assign(**{f"noise{j}": rng.normal(size=n) for j in range(n_noise)})
    return X, (rate * X["years"] * np.exp(SLOPE * X["x"])).to_numpy()


def negbin(rng, mu, theta=THETA):
    """Draw negative binomial counts."""
    return rng.poisson(mu * rng.gamma(theta, 1 / theta, np.shape(mu)))


def covers(limits, truth):
    """Return 1 if an interval, or a table's row, holds the truth; NaN if there is no interval."""
    low, high = limits[["ci_lower", "ci_upper"]] if isinstance(limits, pd.Series) else limits
    return np.nan if np.isnan(low) else float(low <= truth <= high)


def rejects(p_value):
    """Return 1 for a p-value below 5%, and NaN for none."""
    return np.nan if np.isnan(p_value) else float(p_value < 0.05)


def common(estimator, rng, size, draw):
    """Fit one of the three main models, and try what they all have."""
    X, mu = draw_rows(rng, size)
    y, new = draw(mu), 2.0 * np.exp([SLOPE])
    model = estimator(exposure="years").fit(X, y)
    analysis = analyze(model, X, y)
    row = NEW_ROW.reindex(columns=X.columns, fill_value=0.0)
    smaller = estimator(exposure="years").fit(X.drop(columns="g"), y)
    found = {
        "Wald interval": covers(model.irr_table().loc["x"], np.exp(SLOPE)),
        "Interval for a mean": covers(model.predict_interval(row)[0], new[0]),
        "Interval for a count": covers(model.predict_interval(row, "count")[0], draw(new)[0]),
        "Marginal effect": covers(analysis.marginal_effects("x").iloc[0], SLOPE * mu.mean()),
        "`wald_test`": rejects(model.wald_test("g").p_value),
        "`lr_test`": rejects(lr_test(smaller, model).p_value),
        "`exposure_test`": rejects(analysis.exposure_test().p_value),
    }
    if len(X) < 50:  # These refit many times, and differ from the others only in small samples.
        found["Profile interval"] = covers(analysis.irr_table().loc["x"], np.exp(SLOPE))
        found["`drop1`"] = rejects(analysis.drop1()["p_value"]["g"])
    if estimator is not QuasiPoissonRegressor:
        found["`goodness_of_fit`"] = rejects(analysis.goodness_of_fit().p_value)
        found["`zero_test`"] = rejects(analysis.zero_test().p_value)
    found["`autocorrelation_test`"] = rejects(analysis.autocorrelation_test().p_value)
    if estimator is PoissonCountRegressor:
        larger = NegBinRegressor(exposure="years").fit(X, y)
        found["`dispersion_test`"] = rejects(analysis.dispersion_test().p_value)
        found["`lr_test` against negative binomial"] = rejects(lr_test(model, larger).p_value)
    return found


def sparse_table(rng, size):
    """Test the fit of a Poisson model whose means are mostly far below 1."""
    X, mu = draw_rows(rng, size, rate=0.15)
    y = rng.poisson(mu * np.exp(X["x"]))
    model = PoissonCountRegressor(exposure="years").fit(X, y)
    return {"`goodness_of_fit`": rejects(analyze(model, X, y).goodness_of_fit().p_value)}


def draw_groups(size):
    """Return 6, 15 or 100 groups of ten rows."""
    return np.arange(10 * {20: 6, 60: 15, 1_000: 100}[size[0]]) // 10


def clustered(rng, size):
    """Estimate the effect of a covariate that is constant within clusters."""
    clusters = draw_groups(size)
    x, frailty = rng.normal(size=100)[clusters], rng.gamma(5, 1 / 5, 100)[clusters]
    X, y = pd.DataFrame({"x": x, "id": clusters}), rng.poisson(2 * np.exp(SLOPE * x) * frailty)
    model = PoissonCountRegressor(cov_type="cluster", cluster="id").fit(X, y)
    return {"Wald interval": covers(model.irr_table().loc["x"], np.exp(SLOPE))}


def two_part(estimator, rng, size):
    """Fit a model whose zero part is a constant."""
    X, mu = draw_rows(rng, size, rate=4.0)
    y, chance = negbin(rng, mu), 0.7
    if estimator is HurdleRegressor:
        while not y.all():
            y = np.where(y > 0, y, negbin(rng, mu))
        odds = 1.5 * X["years"].to_numpy()
        chance = odds / (1 + odds)
    y = y * (rng.random(len(y)) < chance)
    model = estimator(exposure="years", zero_features=[]).fit(X, y)
    return {
        "Wald interval": covers(model.irr_table().loc["x"], np.exp(SLOPE)),
        "`wald_test`": rejects(model.wald_test("g").p_value),
    }


def time_series(rng, size):
    """Fit a series whose covariate and noise both have an autocorrelation of 0.6."""
    x, noise = (
        np.convolve(each, 0.6 ** np.arange(21), "valid")
        for each in rng.normal(size=(2, size[0] + 20))
    )
    y = rng.poisson(np.exp(3 + SLOPE * x + noise / 4))
    model = PoissonCountRegressor(cov_type="HAC").fit(x[:, None], y)
    return {"Wald interval": covers(model.irr_table().loc["x0"], np.exp(SLOPE))}


def mixed(rng, size):
    """Estimate the effect of a covariate that is constant within groups."""
    groups = draw_groups(size)
    n = len(groups)
    X = pd.DataFrame({"x": rng.normal(size=n)[groups], "id": groups})
    mu = 4 * np.exp(SLOPE * X["x"].to_numpy())
    model = NegBinRegressor(formula="x + (1 | id)").fit(
        X, negbin(rng, mu * rng.lognormal(0, 0.6, n)[groups])
    )
    return {
        "Wald interval": covers(model.irr_table().loc["x"], np.exp(SLOPE)),
        "Interval for a standard deviation": covers(model.variance_components().iloc[0], 0.6),
    }


def rare_events(rng, size):
    """Fit rare events in groups of one to five rows, with a group for each of the design's rows."""
    if size[0] < 1_000:
        return {}
    groups = np.repeat(np.arange(size[0]), rng.integers(1, 6, size[0]))
    y = rng.poisson(np.exp(rng.normal(-2.5, 1, size[0])[groups]))
    model = PoissonCountRegressor(formula="(1 | id)").fit(pd.DataFrame({"id": groups}), y)
    return {
        "Wald interval": covers(model.irr_table().iloc[0], np.exp(-2.5)),
        "Interval for a standard deviation": covers(model.variance_components().iloc[0], 1.0),
    }


def panel(estimator, rng, size):
    """Absorb 100 units of 3, 10 or 50 rows, whose levels x follows."""
    units = np.repeat(np.arange(100), {20: 3, 60: 10, 1_000: 50}[size[0]])
    level = rng.normal(0.7, 0.5, 100)[units]
    X = pd.DataFrame({"x": rng.normal(level), "id": units})
    mu = np.exp(level + SLOPE * X["x"].to_numpy())
    y = negbin(rng, mu, THETA if estimator is NegBinRegressor else mu / 2)
    found = {}
    for kind in ("model", "HC1", "CR1"):
        model = estimator(
            formula="x + absorb(id)", cov_type=kind, cluster="id" if kind == "CR1" else None
        )
        name = "Wald interval" + f", {kind}" * (kind != "model")
        found[name] = covers(model.fit(X, y).irr_table().loc["x"], np.exp(SLOPE))
    return found


def chosen(rng, size):
    """Estimate a treatment's effect beside ``auto``, where a weak confounder could shrink away."""
    X = pd.DataFrame(rng.uniform(-1, 1, (max(size[0], 100), 3)), columns=["a", "b", "c"])
    X["t"] = 1.0 * (rng.normal(X["a"], 0.7) > 0)
    y = negbin(rng, np.exp(1 + SLOPE * X["t"] + 0.15 * X["a"] + X["b"] ** 2).to_numpy())
    model = NegBinRegressor(formula="t + auto(.)").fit(X, y)
    return {"Wald interval": covers(model.irr_table().loc["t"], np.exp(SLOPE))}


def smooth(rng, size):
    """Fit a wave beside a smooth that is truly flat."""
    X = pd.DataFrame({"x": rng.uniform(size=size[0]), "z": rng.uniform(size=size[0])})
    mu = 4 * np.exp(np.sin(5 * X["x"].to_numpy()))
    model = NegBinRegressor(formula="s(x) + s(z)").fit(X, negbin(rng, mu))
    low, high = model.predict_interval(X).T
    return {
        "Interval for a mean": np.mean((low < mu) & (mu < high)),
        "`smooth_table`": rejects(model.smooth_table()["p_value"]["s(z)"]),
    }


TRIALS = {
    "Poisson": lambda rng, size: common(PoissonCountRegressor, rng, size, rng.poisson),
    "Quasi-Poisson": lambda rng, size: common(
        QuasiPoissonRegressor, rng, size, lambda mu: negbin(rng, mu, mu / 2)
    ),
    "Negative binomial": lambda rng, size: common(
        NegBinRegressor, rng, size, lambda mu: negbin(rng, mu)
    ),
    "NB1": lambda rng, size: common(
        partial(NegBinRegressor, variance="linear"), rng, size, lambda mu: negbin(rng, mu, mu / 2)
    ),
    "Zero-inflated": lambda rng, size: two_part(ZeroInflatedRegressor, rng, size),
    "Hurdle": lambda rng, size: two_part(HurdleRegressor, rng, size),
    "Poisson, sparse": sparse_table,
    "Poisson, clustered": clustered,
    "Poisson, HAC": time_series,
    "Random intercept": mixed,
    "Rare events": rare_events,
    "Smooths": smooth,
    "Beside auto": chosen,
    "Absorbed, quasi-Poisson": partial(panel, QuasiPoissonRegressor),
    "Absorbed, negative binomial": partial(panel, NegBinRegressor),
}


def simulate(name, size, seed):
    """Run one trial."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return TRIALS[name](np.random.default_rng([seed, *size]), size)
        except ValueError:  # A refusal counts as no answer.
            return {}


def cell(results):
    """Return a percentage and, in brackets, that of the fits which gave no answer."""
    missing = results.isna().mean()
    return f"{100 * results.mean():.1f}" + f" ({100 * missing:.0f})" * bool(missing > 0.005)


def main():
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(TRIALS), help="by default all")
    parser.add_argument("--runs", type=int, default=1_000, help="the trials behind each figure")
    options = parser.parse_args()
    for heading, size in DESIGNS.items():
        columns = {}
        for name in options.models:
            runs = (delayed(simulate)(name, size, seed) for seed in range(options.runs))
            columns[name] = pd.DataFrame(Parallel(n_jobs=-1)(runs)).apply(cell)
            print(heading, name, dict(columns[name]), file=sys.stderr, flush=True)
        table = pd.concat({k: v for k, v in columns.items() if len(v)}, axis=1, sort=False)
        print(f"## {heading}\n\n{markdown(table.reset_index(names=''))}\n", flush=True)


if __name__ == "__main__":
    main()
