"""
A map of abundance
==================

A simulated survey counts birds at sites along a curved coast, with more effort at some than at
others. A surface over the coordinates maps the birds per hour, and allows for the time of day.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from sklearn_overdisp import NegBinRegressor, analyze, plots

rng, n = np.random.default_rng(0), 1500
angle, radius = rng.uniform(0, np.pi, n), rng.uniform(25, 50, n)
sites = pd.DataFrame({"east": radius * np.cos(angle), "north": radius * np.sin(angle)})
sites = sites.assign(hour=rng.uniform(5, 12, n), effort=rng.uniform(0.5, 3, n))
from_colony = np.hypot(sites["east"] - 20, sites["north"] - 32)
rate = np.exp(1 + 1.5 * np.exp(-((from_colony / 15) ** 2)) - 0.1 * (sites["hour"] - 5))
sites["birds"] = rng.poisson(sites["effort"] * rate * rng.gamma(3, 1 / 3, n))

formula = "birds ~ s(east, north, k=50) + s(hour)"
model = NegBinRegressor(formula=formula, exposure="effort").fit(sites)
print(model.smooth_table().round(3))

# %%
# The map is blank far from the sites, where the surface would be a guess.

plots.effect_surface(analyze(model, sites), ["east", "north"], rate=True)
plt.show()
