"""Negative binomial fits with random effects or smooths, errors included, against the peers.

A peer takes a formula and the data, and returns its seconds and its theta.
"""

import re
from functools import partial

import numpy as np
import pandas as pd

from sklearn_overdisp import NegBinRegressor

from . import workloads
from .measure import allocated, alternate, in_r

BAM = """
if (!requireNamespace("mgcv", quietly = TRUE)) quit()
library(mgcv)
given <- commandArgs(TRUE)
data <- read.csv(given[2])
labels <- c("cover", "coverage", "fuel", "g", "hr", "weekday", "weathersit")
for (name in intersect(names(data), labels)) data[[name]] <- factor(data[[name]])
# A field's areas are the cells of a square board.
side <- sqrt(nlevels(data$g))
if (grepl("mrf", given[1])) {
  cells <- expand.grid(1:side, 1:side)
  board <- setNames(apply(as.matrix(dist(cells)) == 1, 1, which), levels(data$g))
}
run <- function(rows, n) bam(as.formula(given[1]), nb(), rows, discrete = TRUE, nthreads = n)
invisible(run(data[sample(nrow(data), min(nrow(data), 20000)), ], 1))
times <- c()
for (n in 1:2) times[n] <- system.time(fit <- run(data, n))[["elapsed"]]
cat(min(times), fit$family$getTheta(TRUE))
"""


def gpboost(formula, X, y, exposure):
    """Fit random intercepts."""
    from gpboost import GPModel

    matrix, groups = X.filter(like="x").assign(one=1.0), X.filter(["g", "h"]).to_numpy()

    def fit():
        model = GPModel(likelihood="negative_binomial", group_data=groups)
        model.fit(y, matrix, offset=np.log(exposure))
        model.get_coef(std_err=True)
        return np.ravel(model.get_aux_pars())[0]

    (seconds,), (theta,) = alternate([fit], 1)
    return seconds, theta


def glmm(formula, X, y, exposure):
    """Fit any random terms."""
    from glmm import fit

    data = X.assign(y=y, g=X["g"].astype(str))
    call = partial(fit, data, formula, "negativebinomial", offset=np.log(exposure))
    (seconds,), (result,) = alternate([call], 1)
    return seconds, result.dispersion


def bam(formula, X, y, exposure):
    """Fit smooths in R, if that and mgcv are installed. It is warmed up, on its best threads."""
    formula = re.sub(r"\bs\((\w+)(?=\)|, k)", r's(\1, bs="cr"', formula)
    formula = formula.replace("(1 | g)", 's(g, bs="re")').replace('"fs"', '"fs", xt="cr"')
    formula = formula.replace('"mrf"', '"mrf", xt=list(nb=board)')
    return in_r(BAM, f"{formula} + offset(log(exposure))", X.assign(y=y, exposure=exposure))


def latent(rounds):
    """Time each workload against its fastest peer, and check that both find one theta."""
    five, ten = (" + ".join(f"x{j}" for j in range(p)) for p in (5, 10))
    cases = {
        "grouped": (workloads.grouped, f"{ten} + (1 | g)", gpboost),
        "crossed": (workloads.crossed, f"{ten} + (1 | g) + (1 | h)", gpboost),
        "slopes": (workloads.slopes, f"{five} + (1 + x0 | g)", glmm),
        "smooth": (workloads.smooth, "s(x0) + s(x1) + s(x2) + s(x3)", bam),
        "portfolio": (
            workloads.portfolio,
            "s(x0) + s(x1) + s(x2) + s(x3) + s(x4) + cover + fuel + (1 | g)",
            bam,
        ),
        "surface": (workloads.surface, "te(x0, x1, k=10) + s(x2)", bam),
        "thin plate": (workloads.surface, "s(x0, x1, k=60) + s(x2)", bam),
        "field": (workloads.areas, 'x0 + s(g, bs="mrf")', bam),
        "group curves": (workloads.curves, 's(x0) + s(x0, g, bs="fs", k=6)', bam),
        "grouped, 2 million rows": (
            partial(workloads.grouped, 2_000_000),
            f"{ten} + (1 | g)",
            None,
        ),
    }
    rows = []
    for name, (make, terms, peer) in cases.items():
        X, y, exposure = make()
        neighbors = workloads.board(20) if name == "field" else None
        fit = partial(
            NegBinRegressor(formula=terms, neighbors=neighbors).fit, X, y, exposure=exposure
        )
        (ours,), (model,) = alternate([fit], rounds)
        theirs, theta = peer(f"y ~ {terms}", X, y, exposure) if peer else (np.nan, np.nan)
        # bam estimates theta as if the means were known, which overstates it where events are rare
        # or the coefficients are many.
        if abs(theta / model.theta_ - 1) > (
            0.05 if name in ("portfolio", "group curves") else 0.01
        ):
            raise RuntimeError(f"{name}: the thetas differ: {model.theta_} and {theta}")
        rows.append((name, peer and peer.__name__, ours, theirs, theirs / ours, allocated(fit)))
    columns = ["workload", "peer", "ours (s)", "peer (s)", "ratio", "ours (MB)"]
    return pd.DataFrame(rows, columns=columns)
