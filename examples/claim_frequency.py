"""
Claim frequency
===============

A negative binomial with smooth terms, written and chosen, beside gradient boosting.

The policies are simulated. Young and old drivers claim more, and so do young ones in strong cars.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor

from sklearn_overdisp import (
    ExposureRegressor,
    NegBinRegressor,
    analyze,
    cross_compare,
    evaluate,
    plots,
)

rng, n = np.random.default_rng(0), 40_000
X = pd.DataFrame(
    {
        "age": rng.integers(18, 86, n),
        "power": rng.uniform(50, 200, n).round(),
        "area": pd.Categorical(rng.choice(["city", "rural", "town"], n)),
        "years": rng.uniform(0.1, 1, n),
    }
)
young, old = np.exp(-(X["age"] - 18) / 7), np.clip(X["age"] - 65, 0, None) / 40
area = X["area"].map({"city": 0.3, "rural": -0.3, "town": 0.0}).astype(float)
rate = 0.12 * np.exp(young + old + area + (0.003 + 0.004 * young) * (X["power"] - 100))
claims = rng.poisson(X["years"] * rate * rng.gamma(1.5, 1 / 1.5, n))

booster = HistGradientBoostingRegressor(loss="poisson", max_depth=3, random_state=0)
models = {
    "Straight lines": NegBinRegressor(exposure="years"),
    "Smooths": NegBinRegressor(formula="s(age) + s(power) + area", exposure="years"),
    "Chosen terms": NegBinRegressor(formula="auto(.)", exposure="years"),
    "Boosting": ExposureRegressor(booster, exposure="years"),
}
table = cross_compare(models, X, claims, cv=3)
print(table[["deviance", "d2_rate", "deviance_diff", "deviance_diff_se"]].round(4))

half = n // 2
for name in list(models)[1:]:
    found = evaluate(models[name].fit(X[:half], claims[:half]), X[half:], claims[half:])
    print(f"\n{name}: Gini {found.scores()['gini']:.3f}")
    print(found.calibration_table("age", n_bins=5).round(2).to_string())

print("\nThe chosen terms:", models["Chosen terms"].formula_)

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 3.8), layout="constrained")
analysis = analyze(models["Smooths"], X[:half], claims[:half])
plots.effect_curves(analysis, "age", by="area", rate=True, ax=left)
plots.comparison(table, ax=right)
plt.show()
