"""
Quickstart
==========

Fit a negative binomial model with an exposure, and compare three models by cross-validation.
"""

from importlib.util import find_spec

from sklearn_overdisp import NegBinRegressor, PoissonCountRegressor, cross_compare
from sklearn_overdisp.datasets import make_count_data

X, y = make_count_data()  # X has a text column, and the years of follow-up in "exposure"
model = NegBinRegressor(exposure="exposure").fit(X, y)
print(model.irr_table(per={"age": 10}).round(3).to_string())
print(f"\nAge is per 10 years. Theta is {model.theta_:.2f}; the data were drawn with 2.\n")

models = {
    "Poisson": PoissonCountRegressor(exposure="exposure"),
    "Negative binomial": model,
    "NB1": NegBinRegressor(exposure="exposure", variance="linear"),
}
print(cross_compare(models, X, y)[["d2_rate", "log_score", "coverage"]].round(3))

if find_spec("matplotlib"):  # The plot extra installs it.
    import matplotlib.pyplot as plt

    from sklearn_overdisp import plots

    plots.irr_forest(model, per={"age": 10, "income": 10})
    plt.show()
