"""Fits with absorbed effects, against fixest."""

import re
from functools import partial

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


def fixest(model, data):
    """Return fixest's seconds and first slope, if it is installed. It is warmed up."""
    formula = re.sub(r"absorb\((\w+)\)", r"\1", model.formula.replace("+ absorb", "| absorb", 1))
    return in_r(FIXEST, formula, data, model.cluster or "")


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
