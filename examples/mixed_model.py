"""
Patients in clinics
===================

Repeated counts from patients in clinics: a negative binomial mixed model.

The data are simulated. The treatment, which is given by clinic, lowers the rate by 30%.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from sklearn_overdisp import NegBinRegressor, cross_compare, lr_test, plots

rng, patient = np.random.default_rng(0), np.repeat(np.arange(240), 5)
data = pd.DataFrame({"clinic": patient // 10, "patient": patient, "visit": np.tile(range(5), 240)})
data["treated"] = data["clinic"] % 2 == 1
effects = rng.normal(0, 0.3, 24)[data["clinic"]] + rng.normal(0, 0.5, 240)[patient]
mean = np.exp(1.2 - 0.05 * data["visit"] + effects) * np.where(data["treated"], 0.7, 1)
data["attacks"] = rng.negative_binomial(5, 5 / (5 + mean))

terms = "attacks ~ treated + visit"
plain = NegBinRegressor(formula=terms).fit(data)
mixed = NegBinRegressor(formula=f"{terms} + (1 | clinic / patient)").fit(data)
print(mixed.summary())
print(f"\n{lr_test(plain, mixed)}")
print(
    f"\nWithout the groups, the treatment's error would be {plain.bse_[0]:.3f}, not "
    f"{mixed.bse_[0]:.3f}."
)

models = {"Plain": plain, "Mixed": mixed}
table = cross_compare(models, data, data["attacks"], groups="visit")
print(f"\nPredicting one more visit of each patient\n{table[['d2', 'log_score']].round(3)}")

plots.caterpillar(mixed, "clinic")
plt.show()
