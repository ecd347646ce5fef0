"""Compare ``formula="auto(.)"`` with tuned boosting, by held-out Poisson deviance."""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import mean_poisson_deviance
from sklearn.model_selection import KFold

from sklearn_overdisp import NegBinRegressor, QuasiPoissonRegressor

from .__main__ import markdown

# Each file's counts, exposure, numbers that are labels, and columns that are not predictors.
FILES = {
    "biochemists.csv": ("article", None, [], ["has_kids"]),
    "county_data_2016_2020.csv": (
        "Diabetes_count",
        "POP_Total",
        [],
        ["FIPS", "County", "Diabetes_per", "PCP_rate"],
    ),
    "bike_hours.csv.gz": ("cnt", None, ["weekday", "weathersit"], []),
    "motor_claims.csv.gz": ("nclaims", "expo", ["postcode"], []),
}
TRUTHS = {
    "no signal": lambda X: 0 * X["x0"],
    "lines": lambda X: 0.4 * X["x0"] - 0.3 * X["x1"] + 0.2 * X["x2"],
    "steps": lambda X: 0.8 * (X["x0"] > 0.3) - 0.6 * (X["x1"] > -1) * (X["x2"] > 0),
    "outliers": lambda X: 0.5 * np.tanh(X["x0"]) + 0.3 * np.sin(2 * X["x1"]),
}


def read(path):
    """Return X, y and the name of the exposure."""
    response, exposure, labels, unused = FILES[path.name]
    data = pd.read_csv(path).drop(columns=unused)
    if exposure == "POP_Total":
        data = data[data[response] <= data[exposure]]
    labels = [*labels, *data.select_dtypes(exclude="number")]
    X = data.drop(columns=response).astype(dict.fromkeys(labels, "category"))
    return X, data[response].to_numpy(), exposure


def simulate(name):
    """Draw 4,000 rows of six numbers. Outliers are in both X and y."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(4_000, 6))).add_prefix("x")
    wild = (name == "outliers") * (rng.random((4_000, 7)) < 0.005)
    X *= 1 + 200 * wild[:, 1:]
    mean = np.exp(1 + TRUTHS[name](X)) * (1 + 20 * wild[:, 0])
    return X, rng.poisson(mean * rng.gamma(4, 1 / 4, len(X))), None


def _apart(X, exposure):
    """Return the predictors, and the exposure."""
    sizes = X[exposure].to_numpy(float) if exposure else np.ones(len(X))
    return X.drop(columns=exposure or []), sizes


def boosting(X, y, new, exposure):
    """Tune LightGBM's tree size and rounds by three inner folds, and predict."""
    import lightgbm

    (X, sizes), (new, new_sizes) = _apart(X, exposure), _apart(new, exposure)
    rows = lightgbm.Dataset(X, y / sizes, weight=sizes, free_raw_data=False)
    tried = []
    for n_leaves in (4, 16, 64):
        settings = {"objective": "poisson", "num_leaves": n_leaves, "verbose": -1}
        stop = [lightgbm.early_stopping(30, verbose=False)]
        losses = lightgbm.cv(settings, rows, 1_500, nfold=3, stratified=False, callbacks=stop)
        tried.append((losses["valid poisson-mean"], settings))
    losses, settings = min(tried, key=lambda each: each[0][-1])
    return lightgbm.train(settings, rows, len(losses)).predict(new) * new_sizes


def explainable_boosting(X, y, new, exposure):
    """Fit interpret's EBM with two bags, and predict."""
    from interpret.glassbox import ExplainableBoostingRegressor

    (X, sizes), (new, new_sizes) = _apart(X, exposure), _apart(new, exposure)
    model = ExplainableBoostingRegressor(objective="poisson_deviance", outer_bags=2, random_state=0)
    return model.fit(X, y / sizes, sample_weight=sizes).predict(new) * new_sizes


def auto(estimator):
    """Return a function like `boosting`."""
    return lambda X, y, new, exposure: (
        estimator(formula="auto(.)", exposure=exposure).fit(X, y).predict(new)
    )


def compare(X, y, exposure):
    """Return each model's deviance and seconds: over five folds."""
    folds = list(KFold(5, shuffle=True, random_state=0).split(X))
    models = {
        "LightGBM": boosting,
        "EBM": explainable_boosting,
        "quasi-Poisson": auto(QuasiPoissonRegressor),
        "negative binomial": auto(NegBinRegressor),
    }
    found = {}
    for name, model in models.items():
        start = time.perf_counter()
        losses = [
            mean_poisson_deviance(y[b], model(X.iloc[a], y[a], X.iloc[b], exposure))
            for a, b in folds
        ]
        found[name] = np.mean(losses), (time.perf_counter() - start) / len(folds)
    ratios = {name: loss / found["LightGBM"][0] for name, (loss, _) in list(found.items())[1:]}
    return ratios | {f"{name} (s)": seconds for name, (_, seconds) in found.items()}


def main():
    """Print each deviance over LightGBM's."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "files", nargs="*", type=Path, help=f"any of {', '.join(FILES)}; by default simulated data"
    )
    files = parser.parse_args().files
    warnings.simplefilter("ignore")
    tasks = {path.name: read(path) for path in files} or {name: simulate(name) for name in TRUTHS}
    print(markdown(pd.DataFrame([{"data": name} | compare(*task) for name, task in tasks.items()])))


if __name__ == "__main__":
    main()
