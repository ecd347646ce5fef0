"""Fits to real data, against the peers. ``OVERDISP_REFERENCE`` names its folder."""

import os
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from sklearn_overdisp import NegBinRegressor

from . import contenders as c
from .in_memory import NAMES
from .latent import bam
from .measure import alternate

# Each file's counts, its exposure, the numbers that are labels, and a model with smooths.
FILES = {
    "motor_claims.csv.gz": (
        "nclaims",
        "expo",
        ["postcode"],
        "s(ageph) + s(bm) + s(power) + s(agec) + te(long, lat, k=7) + coverage + fuel",
    ),
    "bike_hours.csv.gz": (
        "cnt",
        None,
        ["hr", "weekday", "weathersit"],
        "s(temp) + s(hum) + s(windspeed) + hr + weekday + weathersit",
    ),
    "chicago.csv": ("death", None, [], "s(time, k=200) + s(pm10) + s(so2) + te(o3, tmpd, k=8)"),
}


def real(rounds):
    """Time plain columns against scikit-learn and glum, and smooths against bam."""
    folder = Path(os.environ.get("OVERDISP_REFERENCE", "../shared"), "data")
    rows = []
    for name, (response, exposed, labels, terms) in FILES.items():
        if not (folder / name).exists():
            continue
        X = pd.read_csv(folder / name)
        y = X.pop(response).to_numpy(float)
        exposure = X.pop(exposed).to_numpy() if exposed else np.ones(len(X))
        X = X.astype(dict.fromkeys(labels, str))
        X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))
        plain = X.drop(columns=["postcode", "workingday"], errors="ignore")  # Others imply these.
        theta = NegBinRegressor().fit(plain, y, exposure=exposure).theta_
        for pair in (c.quasi_poisson, c.newton_cholesky), (c.negbin, c.glum_negbin):
            calls = [each(plain, y, exposure, theta)[0] for each in pair]
            rows.append((name, *map(NAMES.get, pair), *alternate(calls, 3 * rounds)[0]))
        fit = partial(NegBinRegressor(formula=terms).fit, X, y, exposure=exposure)
        times = *alternate([fit], rounds)[0], bam(f"y ~ {terms}", X, y, exposure)[0]
        rows.append((name, "smooths", "bam", *times))
    table = pd.DataFrame(rows, columns=["data", "model", "peer", "ours (s)", "peer (s)"])
    return table.assign(ratio=table["peer (s)"] / table["ours (s)"])
