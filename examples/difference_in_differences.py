"""
Difference in differences
=========================

In a simulated panel of 2,000 towns over eight years, half lower their speed limit in the fifth
year, which cuts crashes by a fifth. The towns that do so were the more dangerous ones, so a plain
comparison finds harm. Fixed effects compare each town with itself, and each year with itself.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from sklearn_overdisp import QuasiPoissonRegressor, analyze, plots

rng = np.random.default_rng(1)
town, year = np.divmod(np.arange(16_000), 8)
danger = rng.normal(0, 0.6, 2_000)
lowers = (danger + rng.normal(0, 0.6, 2_000) > 0)[town]
data = pd.DataFrame({"town": town, "year": year, "lowered": lowers & (year >= 4)})
rate = np.exp(1 + danger[town] - 0.03 * year) * np.where(data["lowered"], 0.8, 1.0)
data["crashes"] = rng.poisson(rate * rng.gamma(10, 1 / 10, len(data)))

model = QuasiPoissonRegressor(cov_type="cluster", cluster="town")
for terms in ("lowered", "lowered + absorb(town) + absorb(year)"):
    table = model.set_params(formula=f"crashes ~ {terms}").fit(data).irr_table()
    print("{}: {:.2f} ({:.2f} to {:.2f})".format(terms, *table.iloc[-1, :3]))

# %%
# An event study gives each year its own ratio, against the last year before the change. Those of
# the earlier years are near 1, as parallel trends require.

data["since"] = np.where(lowers, year - 4, -1)
model.set_params(
    formula="crashes ~ C(since) + absorb(town) + absorb(year)", reference={"since": -1}
)
plots.effect_curves(analyze(model.fit(data), data), "since", ratio=True)
plt.show()
