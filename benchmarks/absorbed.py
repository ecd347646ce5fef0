"""Fits with absorbed effects, against fixest and fereg."""

import re
from functools import partial

import numpy as np
import pandas as pd

from sklearn_overdisp import NegBinRegressor, QuasiPoissonRegressor

from . import workloads
from .measure import allocated, alternate, in_r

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


def _with_bar(model):
    return re.sub(r"absorb\((\w+)\)", r"\1", model.formula.replace("+ absorb", "| absorb", 1))


def fixest(model, data):
    """Return fixest's seconds and first slope, if it is installed. It is warmed up."""
    return in_r(FIXEST, _with_bar(model), data, model.cluster or "")


def fereg(model, data):
    """Return a call of fereg's Poisson fit, at its leanest."""
    from fereg import fepois

    settings = {"offset": "offset", "copy_data": False, "store_data": False, "lean": True}
    data = data.assign(offset=np.log(data["exposure"]))
    return partial(fepois, _with_bar(model), data, {"CRV1": model.cluster}, **settings)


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
        data = X.assign(y=y, exposure=exposure)
        (ours, *others), _ = alternate(
            [fit, fereg(model, data)] if model.cluster else [fit], rounds
        )
        in_python = others[0] if others else np.nan
        theirs, slope = fixest(model, data)
        gap = abs(slope - model.coef_[0]) / model.bse_[0]
        ratio = np.fmin(theirs, in_python) / ours
        rows.append((name, ours, theirs, in_python, ratio, gap, allocated(fit)))
    columns = [
        "workload",
        "ours (s)",
        "fixest (s)",
        "fereg (s)",
        "ratio",
        "slopes differ by (errors)",
        "ours (MB)",
    ]
    return pd.DataFrame(rows, columns=columns)
