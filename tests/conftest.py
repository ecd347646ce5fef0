import json
import os
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest

from sklearn_overdisp.datasets import make_count_data

from .support import ROOT

matplotlib.use("Agg")


@pytest.fixture(scope="session")
def shared():
    """The folder with the public data sets (data/) and R's results on them (reference/)."""
    folder = Path(os.environ.get("OVERDISP_REFERENCE", ROOT.parent / "shared"))
    if not (folder / "data").is_dir():
        message = f"no reference data in {folder}; set OVERDISP_REFERENCE to its folder"
        (pytest.fail if "OVERDISP_REFERENCE" in os.environ else pytest.skip)(message)
    return folder


@pytest.fixture(scope="session")
def expected(shared):
    return json.loads((shared / "reference" / "expected.json").read_text())


@pytest.fixture(scope="session")
def county(shared):
    data = pd.read_csv(shared / "data" / "county_data_2016_2020.csv")
    data = data.merge(pd.read_csv(shared / "data" / "county_split.csv"))
    return data.assign(Diabetes_int=data["Diabetes_per"].astype(int))


@pytest.fixture(scope="session")
def load_case(shared, expected, county):
    """Return X, y and the estimator's parameters for one of R's reference cases."""

    def load(name):
        case = expected["cases"][name]
        if name == "diabetes":
            data = county[county["train"] == 1]
        else:
            data = pd.read_csv(shared / "data" / f"{name}.csv")
        roles = {role: case[role] for role in ("exposure", "offset") if case[role]}
        return data[case["x"] + list(roles.values())], data[case["y"]], roles

    return load


@pytest.fixture(scope="session")
def r():
    """R's results on the simulated data in tests/r."""
    return json.loads((ROOT / "tests" / "r" / "expected.json").read_text())


@pytest.fixture
def visits():
    return pd.read_csv(ROOT / "tests" / "r" / "visits.csv")


@pytest.fixture
def data():
    return make_count_data(400, random_state=1)


@pytest.fixture
def study():
    """Two numbers, a factor, a flag, 20 groups, an exposure and overdispersed counts."""
    rng, n = np.random.default_rng(5), 400
    columns = {
        "x": rng.normal(size=n),
        "z": rng.uniform(0.05, 1, n),
        "f": rng.choice(["a", "b", "c"], n),
        "flag": rng.random(n) < 0.4,
        "g": np.arange(n) % 20,
        "e": rng.uniform(1, 3, n),
    }
    eta = 0.3 * columns["x"] + rng.normal(0, 0.5, 20)[columns["g"]]
    return pd.DataFrame(columns).assign(y=rng.poisson(rng.gamma(2, columns["e"] * np.exp(eta) / 2)))
