"""Fits with absorbed effects, against fixest."""

import re
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from sklearn_overdisp import NegBinRegressor, QuasiPoissonRegressor

from . import workloads
from .measure import allocated, alternate

FIXEST = """
if (!requireNamespace("fixest", quietly = TRUE)) quit()
library(fixest)
given <- commandArgs(TRUE)
data <- read.csv(given[2])
run <- function(rows, n) {
  formula <- as.formula(given[1])
  if (given[3] == "") return(fenegbin(formula, rows, offset = ~log(exposure), nthreads = n))
  fepois(formula, rows, offset = ~log(exposure), cluster = given[3], nthreads = n)
}
invisible(run(data[1:20000, ], 1))
times <- c()
for (n in 1:2) times[n] <- system.time(fit <- run(data, n))[["elapsed"]]
cat(min(times), coef(fit)[["x0"]])
"""


def fixest(model, data):
    """Return fixest's seconds and first slope, if it is installed. It is warmed up."""
    if not shutil.which("Rscript"):
        return np.nan, np.nan
    formula = re.sub(r"absorb\((\w+)\)", r"\1", model.formula.replace("+ absorb", "| absorb", 1))
    with tempfile.TemporaryDirectory() as folder:
        script, file = Path(folder, "fixest.R"), Path(folder, "data.csv")
        script.write_text(FIXEST)
        data.to_csv(file, index=False, float_format="%.8g")
        command = ["Rscript", script, formula, file, model.cluster or ""]
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return tuple(map(float, printed.split())) or (np.nan, np.nan)


def absorbed(rounds):
    """Time each workload, and compare the first slopes."""
    panel = "y ~ x0 + x1 + x2 + x3 + x4 + absorb(g) + absorb(h)"
    gravity = "y ~ x0 + x1 + absorb(g) + absorb(h) + absorb(k)"
    clustered = partial(QuasiPoissonRegressor, cov_type="CR1")
    cases = {
        "panel": (workloads.panel, clustered(formula=panel, cluster="g")),
        "gravity": (workloads.gravity, clustered(formula=gravity, cluster="k")),
        "panel, negative binomial": (workloads.panel, NegBinRegressor(formula=panel)),
    }
    rows = []
    for name, (make, model) in cases.items():
        X, y, exposure = make()
        fit = partial(model.fit, X, y, exposure=exposure)
        (ours,), _ = alternate([fit], rounds)
        theirs, slope = fixest(model, X.assign(y=y, exposure=exposure))
        gap = abs(slope - model.coef_[0]) / model.bse_[0]
        rows.append((name, ours, theirs, theirs / ours, gap, allocated(fit)))
    columns = [
        "workload",
        "ours (s)",
        "fixest (s)",
        "ratio",
        "slopes differ by (errors)",
        "ours (MB)",
    ]
    return pd.DataFrame(rows, columns=columns)
