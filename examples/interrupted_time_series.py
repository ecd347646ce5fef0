"""
An interrupted time series
==========================

Estimate a step change in monthly admissions, beside a trend and seasons.

The data are simulated. From month 60 the rate is 15% lower, and each month's shock lingers.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.signal import lfilter

from sklearn_overdisp import QuasiPoissonRegressor, analyze

rng = np.random.default_rng(0)
month = np.arange(120)
data = pd.DataFrame({"month": month, "after": month >= 60, "people": 400_000 + 500 * month})
shocks = lfilter([1], [1, -0.5], rng.normal(0, 0.05, len(month)))
season = 0.2 * np.cos(2 * np.pi * month / 12)
rate = 0.002 * np.exp(0.001 * month + season + shocks) * np.where(data["after"], 0.85, 1)
data["admissions"] = rng.poisson(data["people"] * rate)

formula = "admissions ~ month + after + harmonic(month, 12, 2)"
for cov_type in ("model", "HAC"):
    model = QuasiPoissonRegressor(formula=formula, exposure="people", cov_type=cov_type).fit(data)
    step = model.irr_table().loc["after[True]"]
    print(
        f"{cov_type:>5} errors: ratio {step.irr:.3f} ({step.ci_lower:.3f} to {step.ci_upper:.3f})"
    )

print(f"\n{analyze(model, data).autocorrelation_test()}")
later = data[data["after"]]
print(f"\nAdmissions averted in {len(later)} months:")
print(model.predict_total(later.assign(after=False), versus=later).round())

ax = data.plot.scatter("month", "admissions", s=12, color="grey")
ax.plot(month, model.predict(data), label="Fitted")
ax.plot(later["month"], model.predict(later.assign(after=False)), "--", label="Without the change")
ax.legend(frameon=False)
plt.show()
