"""
Diabetes in US counties
=======================

Reproduce a published analysis, then fit the sound model.

The data are from the CDC's US Diabetes Surveillance System, as compiled at the default address.
county_split.csv holds the published 70/30 split.
"""

# %%
# .. include:: ../diabetes.md
#    :parser: myst_parser.sphinx_
#    :start-after: follows `examples/diabetes.py`.
#    :end-before: ## The figures
#
# .. image:: /figures/diabetes-influence.png
#
# .. image:: /figures/diabetes-ratios.png

# sphinx_gallery_thumbnail_path = "figures/diabetes-ratios.png"
import argparse
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import root_mean_squared_error as rmse

from sklearn_overdisp import (
    NegBinRegressor,
    PoissonCountRegressor,
    QuasiPoissonRegressor,
    analyze,
    compare_models,
    cross_compare,
    lr_test,
)

URL = (
    "https://github.com/zia207/r-colab/raw/main/Data/Regression_analysis/county_data_2016_2020.csv"
)
NUMBERS = ["Obesity", "Physical_Inactivity", "Access_Excercise", "Food_Env_Index", "SVI"]
COLUMNS = [*NUMBERS, "Urban_Rural", "POP_Total"]
ESTIMATORS = {
    "Poisson": PoissonCountRegressor,
    "Quasi-Poisson": QuasiPoissonRegressor,
    "Negative binomial": NegBinRegressor,
}


def load(source):
    """Return the training and the test counties."""
    data = pd.read_csv(source, skipinitialspace=True).dropna(how="all").rename(columns=str.strip)
    figures = ["FIPS", *NUMBERS, "POP_Total", "Diabetes_per", "Diabetes_count"]
    if missing := [
        name for name in (*figures, "Urban_Rural", "County", "State") if name not in data
    ]:
        raise ValueError(
            f"the columns {missing} are missing. The file must be comma-separated, with the "
            "column names on its first line."
        )
    for name in figures:
        bad = pd.to_numeric(data[name], errors="coerce").isna()
        if bad.any():
            raise ValueError(
                f"{name} is not a number in {bad.sum()} rows, as with {data[name][bad].iloc[0]!r}."
            )
    split = pd.read_csv(Path(__file__).with_name("county_split.csv"))
    if len(data) != len(split) or set(data["FIPS"]) != set(split["FIPS"]):
        raise ValueError(
            f"its FIPS codes are not those of the published split's {len(split):,} counties."
        )
    data = data.merge(split)
    data.index = data["County"].map(str) + ", " + data["State"].map(str)
    if not data.index.is_unique:
        raise ValueError("County and State must name each county once.")
    data["Diabetes_int"] = np.trunc(data["Diabetes_per"])
    return data[data["train"] == 1], data[data["train"] == 0]


def possible(counties):
    """Mark the counties that have no more cases than people."""
    return counties["Diabetes_count"] <= counties["POP_Total"]


def fit_all(train, test, target):
    """Fit the three models, and print their tables and their errors on the test counties."""
    models = {}
    for name, estimator in ESTIMATORS.items():
        models[name] = estimator(exposure="POP_Total").fit(train[COLUMNS], train[target])
        print(f"\n{name}\n{models[name].irr_table().to_string(float_format='{:.4g}'.format)}")
    predictions = {name: model.predict(test[COLUMNS]) for name, model in models.items()}
    predictions["The training mean"] = np.full(len(test), train[target].mean())
    rate = train[target].sum() / train["POP_Total"].sum()
    predictions["The mean rate x population"] = rate * test["POP_Total"]
    print(f"\nTest RMSE for {target}")
    for name, predicted in predictions.items():
        print(f"  {name:<27}{rmse(test[target], predicted):>12.5f}")
    return models


def examine(models, train, target):
    """Test for overdispersion and compare the models."""
    X, y = train[COLUMNS], train[target]
    print(f"\n{compare_models(models).loc['fit'].round(2)}\n")
    print(analyze(models["Poisson"], X, y).dispersion_test())
    print(lr_test(models["Poisson"], models["Negative binomial"]))


def main():
    """Run both analyses."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default=URL, help="the CSV's path or URL")
    parser.add_argument(
        "--output", type=Path, help="a folder for figures and a report (plot extra)"
    )
    options = parser.parse_args()
    if options.output and not find_spec("matplotlib"):
        parser.exit(1, "--output needs matplotlib. Install it with: pip install '.[plot]'\n")
    try:
        train, test = load(options.source)
    except (OSError, ValueError) as error:
        parser.exit(1, f"Cannot use {options.source}: {error}\n")

    print("== The published analysis: a truncated percentage, with the population as exposure ==")
    examine(fit_all(train, test, "Diabetes_int"), train, "Diabetes_int")
    print(
        "\nA percentage does not grow with the population, so its own mean predicts it far better."
    )

    print("\n== The sound analysis: the number of cases, with the population as exposure ==")
    counties = pd.concat([train, test])
    X, y = counties[COLUMNS], counties["Diabetes_count"]
    model = NegBinRegressor(exposure="POP_Total").fit(X, y)
    analysis = analyze(model, X, y)
    worst = analysis.influence(top=3).assign(cases=y, people=X["POP_Total"])
    print(f"\nOn all counties, the negative binomial's dispersion is {model.dispersion_:.0f}.")
    print("The most influential counties", worst.round(3).to_string(), sep="\n")
    clean = NegBinRegressor(exposure="POP_Total").fit(X[possible(counties)], y[possible(counties)])
    print(
        "Without the rows that have more cases than people,",
        f"theta goes from {model.theta_:.2f} to {clean.theta_:.1f}. They are left out from here.",
    )
    train, test = train[possible(train)], test[possible(test)]
    examine(fit_all(train, test, "Diabetes_count"), train, "Diabetes_count")

    kept = possible(counties)
    if options.output:
        from sklearn_overdisp import plots

        options.output.mkdir(parents=True, exist_ok=True)
        plots.influence(analysis).figure.savefig(options.output / "influence.png")
        forest = plots.irr_forest({"All counties": model, "Without impossible rows": clean})
        forest.figure.savefig(options.output / "rate_ratios.png")
        analyze(clean, X[kept], y[kept]).to_html(options.output / "diabetes.html")
        print(f"\nThe figures and the report are in {options.output}.")

    print("\n== Five-fold cross-validation, on states that each fit has not seen ==")
    models = {name: estimator(exposure="POP_Total") for name, estimator in ESTIMATORS.items()}
    models["NB1"] = NegBinRegressor(exposure="POP_Total", variance="linear")
    models["Quasi-Poisson, auto"] = QuasiPoissonRegressor(formula="auto(.)", exposure="POP_Total")
    table = cross_compare(models, X[kept], y[kept], groups=counties["State"][kept])
    print(table.round(3).to_string())


if __name__ == "__main__":
    main()
