"""
A forecast with quantiles
=========================

Simulated daily demand grows at first and then levels off. Three things keep its forecast sane: lags
on the log scale, since raw ones make the mean explode; a trend that is held at its last value; and
quantiles, which say how far a day may stray.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.signal import lfilter

from sklearn_overdisp import NegBinRegressor

rng, day = np.random.default_rng(0), np.arange(900)
level = 3 + 1.5 * np.minimum(day / 700, 1) + 0.3 * np.sin(2 * np.pi * day / 365.25)
data = pd.DataFrame({"date": pd.date_range("2022-01-01", periods=len(day))})
data["weekday"] = data["date"].dt.day_name()
rate = np.exp(
    level
    - 0.3 * (data["date"].dt.day_of_week > 4)
    + lfilter([0.1], [1, -0.7], rng.normal(size=900))
)
data["orders"] = rng.poisson(rate * rng.gamma(40, 1 / 40, len(day)))
data = data.assign(yesterday=data["orders"].shift(1), last_week=data["orders"].shift(7))
past, future = data[:700], data[700:]

# %%
# The first week has no lags, so its rows are dropped.

terms = "log1p(yesterday) + log1p(last_week) + weekday + harmonic(date, 365.25)"
for trend in ("date", "clip(date)"):
    model = NegBinRegressor(formula=f"orders ~ {terms} + {trend}", handle_missing="drop").fit(past)
    print(f"With {trend}, D² one day ahead is {model.score(future):.2f}")

# %%
# Each day's quantiles come from its predicted distribution.

low, median, high = model.predict_quantile(future, [0.1, 0.5, 0.9]).T
print(f"The 80% band holds {future['orders'].between(low, high).mean():.0%} of the days")
ax = plt.subplots(figsize=(9, 4), layout="constrained")[1]
ax.plot(data["date"][600:], data["orders"][600:], ".", color="0.3", label="orders")
ax.fill_between(future["date"], low, high, alpha=0.3, label="80% band")
ax.plot(future["date"], median, label="median")
ax.legend()
plt.show()
