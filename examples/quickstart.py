"""Fit a negative binomial model with an exposure, and compare three models by cross-validation."""

from sklearn.model_selection import cross_val_score

from sklearn_overdisp import NegBinRegressor, PoissonCountRegressor, QuasiPoissonRegressor
from sklearn_overdisp.datasets import make_count_data


def log_score(model, X, y):
    """Return the mean log-probability of held-out counts, which rewards the right variance too."""
    return model.predict_distribution(X).logpmf(y).mean()


X, y = make_count_data()  # X has a text column, and the years of follow-up in "exposure"
model = NegBinRegressor(exposure="exposure").fit(X, y)
print(model.irr_table(per={"age": 10}).round(3).to_string())
print(f"\nAge is per 10 years. Theta is {model.theta_:.2f}; the data were drawn with 2.")

print("\n5-fold cross-validation      D2   log score")
for estimator in (PoissonCountRegressor, QuasiPoissonRegressor, NegBinRegressor):
    model = estimator(exposure="exposure")
    d2, logs = cross_val_score(model, X, y).mean(), "none"
    if estimator is not QuasiPoissonRegressor:  # It has no distribution.
        logs = f"{cross_val_score(model, X, y, scoring=log_score).mean():.3f}"
    print(f"{estimator.__name__:<25}{d2:6.3f}{logs:>12}")
