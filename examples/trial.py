"""
A trial, from the rates by arm to the subgroup forest
=====================================================

A simulated trial of a drug that prevents attacks. Patients were followed for different times, and
the drug works better in severe disease.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from sklearn_overdisp import NegBinRegressor, analyze, plots

rng, n = np.random.default_rng(0), 1_200
trial = pd.DataFrame(
    {
        "arm": rng.choice(["control", "drug"], n),
        "sex": rng.choice(["female", "male"], n),
        "stage": rng.choice(["mild", "severe"], n, p=[0.7, 0.3]),
        "age": rng.uniform(30, 80, n).round(),
        "years": rng.uniform(0.5, 1.5, n),
    }
)
drug, severe = trial["arm"] == "drug", trial["stage"] == "severe"
rate = np.exp(0.01 * trial["age"] + 0.6 * severe - drug * (0.2 + 0.35 * severe))
trial["attacks"] = rng.poisson(trial["years"] * rate * rng.gamma(3, 1 / 3, n))

# %%
# The primary analysis: each arm's crude rate, and the rate ratio adjusted for the baseline.

model = NegBinRegressor(formula="attacks ~ arm + sex + stage + age", exposure="years").fit(trial)
analysis = analyze(model, trial)
print(analysis.rate_table("arm", per=100).round(2).T)

# %%
# The least-squares means that an analysis plan prescribes, per 100 patient-years.

print(analysis.adjusted_predictions("arm", average="balanced", per=100).round(1))

# %%
# Subgroups can differ only if the model has their interactions with the arm.

model.set_params(formula="attacks ~ arm * (sex + stage) + age").fit(trial)
subgroups = analyze(model, trial).marginal_effects("arm", by=["sex", "stage"], ratio=True)
print(subgroups[["n", "events", "effect", "ci_lower", "ci_upper", "p_interaction"]].round(3))
plots.irr_forest(subgroups)
plt.show()
