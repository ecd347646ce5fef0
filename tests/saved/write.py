"""Save one model of each class in the current format: python -m tests.saved.write."""

import pickle

import pandas as pd

from sklearn_overdisp import ExposureRegressor, HurdleRegressor, ZeroInflatedRegressor
from sklearn_overdisp._inference.fitted import FORMAT

from ..support import KINDS, ROOT, VISITS

if __name__ == "__main__":
    data = pd.read_csv(ROOT / "tests" / "r" / "visits.csv")
    X, y = data[VISITS], data["y"]
    models = {kind: estimator(exposure="years").fit(X, y) for kind, estimator in KINDS.items()}
    models["wrapper"] = ExposureRegressor(KINDS["negbin"](), exposure="years").fit(X, y)
    for kind, estimator in ("zero_inflated", ZeroInflatedRegressor), ("hurdle", HurdleRegressor):
        model = estimator(exposure="years", zero_features=["dose", "urban"])
        models[kind] = model.fit(X.assign(age=X["age"] / 100), data["y_zeros"])
    with open(ROOT / "tests" / "saved" / f"format-{FORMAT}.pickle", "xb") as file:
        pickle.dump(models, file, protocol=4)
