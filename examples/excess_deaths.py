"""
Excess deaths
=============

Fit six ordinary years of weekly deaths, and ask how far the next two years lie above what they
predict.

The data are simulated. An epidemic adds 4,000 deaths in the spring of 2020, and 2021 is an ordinary
year. Each week's shock lingers, so the errors are Newey and West's.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy import signal, stats

from sklearn_overdisp import QuasiPoissonRegressor

rng = np.random.default_rng(2)
data = pd.DataFrame({"week": pd.date_range("2014-01-06", "2021-12-27", freq="7D")})
data = data.assign(year=data["week"].dt.year, people=5e6 + 400 * data.index)
shocks = signal.lfilter([1], [1, -0.6], rng.normal(0, 0.025, len(data)))
season = 0.14 * np.cos(2 * np.pi * (data["week"].dt.day_of_year - 20) / 365.25)
epidemic = 4_000 * stats.norm.pdf(data.index, 328, 3.5)
data["deaths"] = rng.poisson(data["people"] * 2e-4 * np.exp(season + shocks) + epidemic)

before, after = data[data["year"] < 2020], data[data["year"] >= 2020]
formula = "deaths ~ week + harmonic(week, 365.25, 2)"
model = QuasiPoissonRegressor(formula=formula, exposure="people", cov_type="HAC").fit(before)

# %%
# ``kind="count"`` gives the range of an ordinary year's total. The excess is the observed total
# less that, so the upper limit of the one gives the lower limit of the other.

expected = model.predict_total(after, "count", by="year")
observed = after.groupby("year")["deaths"].sum()
excess = expected[["total", "ci_upper", "ci_lower"]].rsub(observed, axis=0)
print(excess.set_axis(["excess", "at least", "at most"], axis=1).round())

# %%

weekly = model.predict_total(data, "count", by="week")
_, ax = plt.subplots(figsize=(8, 3.8), layout="constrained")
ax.fill_between(weekly.index, weekly["ci_lower"], weekly["ci_upper"], alpha=0.25, label="95% range")
ax.plot(weekly["total"], label="Expected")
ax.scatter(data["week"], data["deaths"], s=5, color="black", label="Observed")
ax.axvline(after["week"].iloc[0], color="grey", linestyle="--", label="End of the fit")
ax.set_ylabel("Deaths in a week")
ax.legend(frameon=False, loc="upper left", ncols=2)
plt.show()
