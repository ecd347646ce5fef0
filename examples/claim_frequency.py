"""
Claim frequency, from the policies to the database
==================================================

Explore with smooths, turn what they show into a tariff that can be charged, see what that costs
beside gradient boosting, and price new policies in SQL.

The policies are simulated. Young drivers claim more, and so do strong cars and higher risk classes.
"""

import sqlite3

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor

from sklearn_overdisp import ExposureRegressor, NegBinRegressor, analyze, cross_compare, plots

rng, n = np.random.default_rng(0), 40_000
X = pd.DataFrame(
    {
        "age": rng.integers(18, 86, n),
        "power": rng.uniform(50, 200, n).round(),
        "risk": rng.choice([1, 2, 3, 4, 5, 6], n, p=[0.6, 0.2, 0.1, 0.05, 0.03, 0.02]),
        "area": pd.Categorical(rng.choice(["city", "rural", "town"], n)),
        "years": rng.uniform(0.1, 1, n),
    }
)
area = X["area"].map({"city": 0.3, "rural": -0.3, "town": 0.0}).astype(float)
rate = 0.08 * np.exp(np.exp(-(X["age"] - 18) / 7) + area + 0.003 * X["power"] + 0.06 * X["risk"])
claims = rng.poisson(X["years"] * rate * rng.gamma(1.5, 1 / 1.5, n))

# %%
# The smooths show where the bands should be narrow. The small risk classes are out of order by
# chance, so the tariff constrains them.

smooths = NegBinRegressor(formula="s(age) + s(power) + C(risk) + area", exposure="years")
bands = "cut(age, c(17, 20, 24, 30, 40, Inf)) + cut(power, c(0, 100, 150, Inf))"
tariff = NegBinRegressor(
    formula=f"{bands} + C(risk) + area",
    exposure="years",
    reference="largest",
    handle_unknown="average",
    monotonic_cst={"age": -1, "power": 1, "risk": 1},
)
figure, axes = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
for name, model in {"Smooths": smooths, "Tariff": tariff}.items():
    classes = model.fit(X, claims).rating_table().loc["risk", "relativity"]
    axes[1].plot(classes.index.astype(int), classes, "o-", label=name)
axes[1].set(xlabel="risk", ylabel="Relativity")
axes[1].legend(frameon=False)
plots.effect_curves(analyze(smooths, X, claims), "age", rate=True, ax=axes[0])
print(tariff.rating_table().round(2))

# %%
# What do the bands and the constraints cost on policies that the fit has not seen?

booster = HistGradientBoostingRegressor(loss="poisson", max_depth=3, random_state=0)
models = {
    "Smooths": smooths,
    "Tariff": tariff,
    "Boosting": ExposureRegressor(booster, exposure="years"),
}
table = cross_compare(models, X, claims, cv=3)
print(table[["deviance", "deviance_diff", "deviance_diff_se"]].round(4))

# %%
# Load the tables into a database, and price some new policies there. One has a new area.

new = pd.DataFrame({"age": [19, 52], "power": [160, 70], "risk": [4, 1], "area": ["city", "coast"]})
database = sqlite3.connect(":memory:")
for name, frame in (tariff.rating_table(split=True) | {"policy": new}).items():
    frame.to_sql(name, database, index=False)
query = """
SELECT Base.relativity * age.relativity * power.relativity * risk.relativity * area.relativity
FROM policy, Base
JOIN age ON policy.age > age_from AND policy.age <= age_to
JOIN power ON policy.power > power_from AND policy.power <= power_to
JOIN risk ON policy.risk = risk.risk
JOIN area ON policy.area = area.area OR area.kind = 'unseen'
    AND NOT EXISTS (SELECT 1 FROM area AS known WHERE known.area = policy.area)
ORDER BY policy.rowid
"""
print("Rates from SQL:", np.ravel(database.execute(query).fetchall()).round(4))
print("From the model:", tariff.predict_rate(new).round(4))
database.close()

# %%
# Why does the first policy cost what it does? And how many claims should the portfolio expect?

print(np.exp(tariff.predict_terms(new[:1])).round(2))
print(tariff.predict_total(X, "count").round())
plt.show()
