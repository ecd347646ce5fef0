"""Simulate the coverage of each default interval and the size of each default test.

Every trial draws data from a true model, and returns whether each 95% interval missed the truth
and whether each test rejected at 5%.
"""

import argparse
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

SIZES = 60, 1_000
SLOPE, THETA = 0.3, 2.0
NEW_ROW = pd.DataFrame({"x": [1.0], "g": ["a"], "years": [1.0]})


def draw_rows(rng, n, rate=2.0):
    """Return X and the means. The factor g has no effect."""
    X = pd.DataFrame(
        {"x": rng.normal(size=n), "g": np.resize(list("abcd"), n), "years": rng.uniform(0.5, 2, n)}
    )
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


def common(estimator, rng, n, draw):
    """Fit one of the three main models, and try what they all have."""
    X, mu = draw_rows(rng, n)
    y, new = draw(mu), 2.0 * np.exp([SLOPE])
    model = estimator(exposure="years").fit(X, y)
    analysis = analyze(model, X, y)
    found = {
        "Wald interval": covers(model.irr_table().loc["x"], np.exp(SLOPE)),
        "Profile interval": covers(analysis.irr_table().loc["x"], np.exp(SLOPE)),
        "Interval for a mean": covers(model.predict_interval(NEW_ROW)[0], new[0]),
        "Interval for a count": covers(model.predict_interval(NEW_ROW, "count")[0], draw(new)[0]),
        "Marginal effect": covers(analysis.marginal_effects("x").iloc[0], SLOPE * mu.mean()),
        "Adjusted prediction": covers(
            analysis.adjusted_predictions("x", [1], rate=True).iloc[0], new[0]
        ),
        "`wald_test`": rejects(model.wald_test("g").p_value),
        "`drop1`": rejects(analysis.drop1()["p_value"]["g"]),
        "Any of Tukey's pairs": rejects(model.pairwise("g", "tukey")["p_value"].min()),
        "`exposure_test`": rejects(analysis.exposure_test().p_value),
    }
    if estimator is not QuasiPoissonRegressor:
        found["`goodness_of_fit`"] = rejects(analysis.goodness_of_fit().p_value)
        found["`zero_test`"] = rejects(analysis.zero_test().p_value)
    found["`autocorrelation_test`"] = rejects(analysis.autocorrelation_test().p_value)
    if estimator is PoissonCountRegressor:
        larger = NegBinRegressor(exposure="years").fit(X, y)
        found["`dispersion_test`"] = rejects(analysis.dispersion_test().p_value)
        found["`lr_test` against negative binomial"] = rejects(lr_test(model, larger).p_value)
    return found


def sparse_table(rng, n):
    """Test the fit of a Poisson model whose means are mostly far below 1."""
    X, mu = draw_rows(rng, n, rate=0.15)
    y = rng.poisson(mu * np.exp(X["x"]))
    model = PoissonCountRegressor(exposure="years").fit(X, y)
    return {"`goodness_of_fit`": rejects(analyze(model, X, y).goodness_of_fit().p_value)}


def clustered(rng, n):
    """Estimate the effect of a covariate that is constant within 6 clusters, or within 100."""
    clusters = np.arange(n) // 10
    x, frailty = rng.normal(size=n // 10)[clusters], rng.gamma(5, 1 / 5, n // 10)[clusters]
    X, y = pd.DataFrame({"x": x, "id": clusters}), rng.poisson(2 * np.exp(SLOPE * x) * frailty)
    model = PoissonCountRegressor(cov_type="cluster", cluster="id").fit(X, y)
    return {"Wald interval": covers(model.irr_table().loc["x"], np.exp(SLOPE))}


def two_part(estimator, rng, n):
    """Fit a model whose zero part is a constant."""
    X, mu = draw_rows(rng, n, rate=4.0)
    y, chance = negbin(rng, mu), 0.7
    if estimator is HurdleRegressor:
        while not y.all():
            y = np.where(y > 0, y, negbin(rng, mu))
        odds = 1.5 * X["years"].to_numpy()
        chance = odds / (1 + odds)
    y = y * (rng.random(n) < chance)
    model = estimator(exposure="years", zero_features=[]).fit(X, y)
    return {
        "Wald interval": covers(model.irr_table().loc["x"], np.exp(SLOPE)),
        "`wald_test`": rejects(model.wald_test("g").p_value),
        "`goodness_of_fit`": rejects(analyze(model, X, y).goodness_of_fit().p_value),
    }


def time_series(rng, n):
    """Fit a series whose covariate and noise both have an autocorrelation of 0.6."""
    x, noise = (
        np.convolve(each, 0.6 ** np.arange(21), "valid") for each in rng.normal(size=(2, n + 20))
    )
    y = rng.poisson(np.exp(3 + SLOPE * x + noise / 4))
    model = PoissonCountRegressor(cov_type="HAC").fit(x[:, None], y)
    return {"Wald interval": covers(model.irr_table().loc["x0"], np.exp(SLOPE))}


def mixed(rng, n):
    """Estimate the effect of a covariate that is constant within 10 groups, or within 100."""
    groups = np.arange(n) % min(n // 6, 100)
    X = pd.DataFrame({"x": rng.normal(size=n)[groups], "id": groups})
    mu = 4 * np.exp(SLOPE * X["x"].to_numpy())
    model = NegBinRegressor(formula="x + (1 | id)").fit(
        X, negbin(rng, mu * rng.lognormal(0, 0.6, n)[groups])
    )
    y = negbin(rng, mu)
    models = (NegBinRegressor(formula=terms).fit(X, y) for terms in ("x", "x + (1 | id)"))
    return {
        "Wald interval": covers(model.irr_table().loc["x"], np.exp(SLOPE)),
        "Interval for a standard deviation": covers(model.variance_components().iloc[0], 0.6),
        "`lr_test` of a variance": rejects(lr_test(*models).p_value),
    }


def smooth(rng, n):
    """Fit a wave beside a smooth that is truly flat."""
    X = pd.DataFrame({"x": rng.uniform(size=n), "z": rng.uniform(size=n)})
    mu = 4 * np.exp(np.sin(5 * X["x"].to_numpy()))
    model = NegBinRegressor(formula="s(x) + s(z)").fit(X, negbin(rng, mu))
    low, high = model.predict_interval(X).T
    return {
        "Interval for a mean": np.mean((low < mu) & (mu < high)),
        "`smooth_table`": rejects(model.smooth_table()["p_value"]["s(z)"]),
    }


TRIALS = {
    "Poisson": lambda rng, n: common(PoissonCountRegressor, rng, n, rng.poisson),
    "Quasi-Poisson": lambda rng, n: common(
        QuasiPoissonRegressor, rng, n, lambda mu: negbin(rng, mu, mu / 2)
    ),
    "Negative binomial": lambda rng, n: common(NegBinRegressor, rng, n, lambda mu: negbin(rng, mu)),
    "NB1": lambda rng, n: common(
        partial(NegBinRegressor, variance="linear"), rng, n, lambda mu: negbin(rng, mu, mu / 2)
    ),
    "Zero-inflated": lambda rng, n: two_part(ZeroInflatedRegressor, rng, n),
    "Hurdle": lambda rng, n: two_part(HurdleRegressor, rng, n),
    "Poisson, sparse": sparse_table,
    "Poisson, clustered": clustered,
    "Poisson, HAC": time_series,
    "Random intercept": mixed,
    "Smooths": smooth,
}


def simulate(name, n, seed):
    """Run one trial."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return TRIALS[name](np.random.default_rng([seed, n]), n)


def main():
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(TRIALS), help="by default all")
    parser.add_argument("--runs", type=int, default=400, help="the trials behind each figure")
    options = parser.parse_args()
    cells = {}
    for name in options.models:
        small, large = (
            pd.DataFrame(
                Parallel(n_jobs=-1)(delayed(simulate)(name, n, k) for k in range(options.runs))
            ).mean()
            for n in SIZES
        )
        cells[name] = small.combine(large, lambda a, b: f"{100 * a:.1f} / {100 * b:.1f}")
    print(markdown(pd.concat(cells, axis=1, sort=False).reset_index(names="")))


if __name__ == "__main__":
    main()
