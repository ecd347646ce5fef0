"""
Heat and deaths
===============

Heat kills within days, and cold over weeks. A distributed lag follows both, and ends with the
deaths that the heat caused.

The data are simulated: ten years of daily deaths in a city, with some days missing. The risk is
least at 20 degrees.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.signal import lfilter

from sklearn_overdisp import QuasiPoissonRegressor, add_lags, analyze, plots

rng = np.random.default_rng(0)
days = pd.DataFrame({"date": pd.date_range("2010-01-01", "2019-12-31")})
summer = -np.cos(2 * np.pi * (days["date"].dt.day_of_year - 15) / 365.25)
days["temp"] = 13 + 10 * summer + lfilter([1], [1, -0.7], rng.normal(0, 2.5, len(days)))
heat = lfilter([0.45, 0.3, 0.15, 0.07, 0.03], 1, (days["temp"] - 20).clip(0) ** 2 / 400)
cold = lfilter(np.hanning(15) / 7, 1, (20 - days["temp"]).clip(0) ** 2 / 2_000)
days["deaths"] = rng.poisson(120 * np.exp(heat + cold - 0.05 * summer))
days = days.drop(rng.choice(len(days), 15, replace=False))

data = add_lags(days, "temp", 14, time="date")
formula = "deaths ~ lagged(ns(temp, 5), 14, df=4) + ns(date, 10) + harmonic(date, 365.25, 2)"
model = QuasiPoissonRegressor(formula=formula, handle_missing="drop").fit(data)
analysis = analyze(model, data)

# %%
# "temp" stands for all its lags at once, so these are the ratios summed over two weeks.

print(analysis.marginal_effects("temp", [0, 30], versus=20, ratio=True).round(3))
plots.lag_response(analysis, "temp", [0, 30], versus=20)
plt.show()

# %%
# The attributable deaths are those expected as the weather was, less those expected had no day been
# above 20 degrees. The lags are made again from that weather.

mild = add_lags(days.assign(temp=days["temp"].clip(upper=20)), "temp", 14, time="date")
print("Deaths attributable to heat")
print(model.predict_total(data.dropna(), versus=mild.dropna()).round())
