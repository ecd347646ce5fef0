"""
A whole analysis
================

Test, compare, check and report. It needs the plot extra.

The figures and the report go to the folder that the first argument names, by default "output".
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt

from sklearn_overdisp import (
    NegBinRegressor,
    PoissonCountRegressor,
    QuasiPoissonRegressor,
    analyze,
    compare_models,
    lr_test,
    plots,
)
from sklearn_overdisp.datasets import make_count_data

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "output")
folder.mkdir(parents=True, exist_ok=True)
X, y = make_count_data()

# Is a Poisson model enough?
poisson = PoissonCountRegressor(exposure="exposure").fit(X, y)
checks = analyze(poisson, X, y)
print(checks.dispersion_test(), checks.zero_test(), sep="\n", end="\n\n")

# Fit the alternatives, and compare them.
quasi = QuasiPoissonRegressor(exposure="exposure").fit(X, y)
negbin = NegBinRegressor(exposure="exposure").fit(X, y)
print(
    compare_models(poisson, quasi, negbin).round(3), lr_test(poisson, negbin), sep="\n", end="\n\n"
)

# Check the chosen model, and report its effects.
analysis = analyze(negbin, X, y)
print(analysis.zero_test(), analysis.goodness_of_fit(), sep="\n", end="\n\n")
for table in (
    analysis.influence(top=3),
    analysis.drop1(),
    analysis.irr_table(per={"age": 10}),
    negbin.pairwise("region", adjust="tukey"),
    analysis.marginal_effects(rate=True),
):
    print(table.round(3), end="\n\n")

figure, (left, right) = plt.subplots(1, 2, figsize=(11.5, 3.8), layout="constrained")
plots.variance_vs_mean(analysis, ax=left)
plots.irr_forest([poisson, negbin], per={"age": 10, "income": 10}, ax=right)
figure.savefig(folder / "overview.png", dpi=110)
plots.effect_curves(analysis, "age", by="region", rate=True).figure.savefig(folder / "age.png")
print(f"The report is {analysis.to_html(folder / 'report.html', per={'age': 10})}")
