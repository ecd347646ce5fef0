"""
A grid search
=============

Search over a pipeline inside an ExposureRegressor, and compare the winners out of sample.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.metrics import root_mean_squared_error
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from sklearn_overdisp import (
    ExposureRegressor,
    HurdleRegressor,
    NegBinRegressor,
    PoissonCountRegressor,
    ZeroInflatedRegressor,
)
from sklearn_overdisp.datasets import make_count_data

X, y = make_count_data(3_000, zero_inflation=0.2)
noise = np.random.default_rng(1).normal(size=(20, len(X)))
X = X.assign(**{f"noise{k}": column for k, column in enumerate(noise)})
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)

# The steps never see the exposure, so the scaler cannot spoil it.
prepare = make_column_transformer(
    (StandardScaler(), make_column_selector(dtype_include="number")),
    (OneHotEncoder(drop="first"), ["smoker", "region"]),
    verbose_feature_names_out=False,
)
pipeline = Pipeline([("prepare", prepare), ("model", NegBinRegressor())])
wrapped = ExposureRegressor(pipeline, exposure="exposure")

penalties = {
    "estimator__model__alpha": [0.003, 0.03, 0.3],
    "estimator__model__l1_ratio": [0, 0.5, 1],
}
families = {"estimator__model__family": ["poisson", "negbin"]}
grids = [
    {"estimator__model": [PoissonCountRegressor()], **penalties},
    {"estimator__model": [NegBinRegressor()], **penalties},
    {"estimator__model": [ZeroInflatedRegressor(zero_features=[])], **families},
    {"estimator__model": [HurdleRegressor()], **families},
]
# Every model's score is D² on the Poisson deviance, so one search can rank them all.
search = GridSearchCV(wrapped, grids, cv=3).fit(X_train, y_train)

winners = {}
for k in np.argsort(search.cv_results_["rank_test_score"]):
    settings = search.cv_results_["params"][k]
    winners.setdefault(type(settings["estimator__model"]), settings)

print("The best of each kind, on the test rows\n    D2   RMSE  log score")
for settings in winners.values():
    model = wrapped.set_params(**settings).fit(X_train, y_train)
    rmse = root_mean_squared_error(y_test, model.predict(X_test))
    log_score = model.predict_distribution(X_test).logpmf(y_test).mean()
    print(
        f"{model.score(X_test, y_test):6.3f} {rmse:6.3f} {log_score:10.3f}  {model.estimator_[-1]}"
    )

table = search.best_estimator_.irr_table()
print("\nThe overall winner's largest effects, per standard deviation or level")
print(table.loc[table["coef"][1:].abs().nlargest(5).index, ["irr"]].round(3))

# %%
# The lasso's score at each strength, for each of the two penalised models.

results = pd.DataFrame(search.cv_results_).rename(columns=lambda name: name.split("__")[-1])
lassos = results[results["l1_ratio"] == 1].assign(model=lambda rows: rows["model"].map(type))
ax = plt.subplots(figsize=(6, 3.6), layout="constrained")[1]
for kind, rows in lassos.groupby("model", sort=False):
    ax.semilogx(rows["alpha"], rows["mean_test_score"], "o-", label=kind.__name__)
ax.set(xlabel="alpha", ylabel="Cross-validated D²")
ax.legend(frameon=False)
plt.show()
