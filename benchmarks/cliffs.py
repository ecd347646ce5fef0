"""Look for sizes and settings at which a fit costs far more than its neighbours do."""

from functools import partial

import numpy as np
import pandas as pd
from sklearn.base import clone

from sklearn_overdisp import NegBinRegressor, QuasiPoissonRegressor

from . import workloads
from .calls import MODELS, data, seconds

SIZES = [30, *(round(1_000_000 / 3**k) for k in range(8, -1, -1))]
# A step to three times the rows may cost this many times as much.
STEEP = 5
# Timings differ by this factor by chance.
NOISE = 1.15


def _fit(model, X, y, **given):
    return partial(clone(model).fit, X, y, **given)


def sweep(rounds, kinds=MODELS):
    """Time each kind of model at each size, and name the steps that are too steep, or that fall."""
    rows = []
    for kind in kinds:
        times = []
        for n_rows in SIZES:
            X, y = data(n_rows, 0.2 * (kind in ("zero-inflated", "hurdle")))
            times.append(seconds(_fit(MODELS[kind], X, y, exposure=X.pop("exposure")), rounds))
        steps = np.divide(times[1:], times[:-1])
        odd = [
            f"{step:.1f} times, to {n_rows:,} rows"
            for step, n_rows in zip(steps, SIZES[1:], strict=True)
            if step > STEEP or step < 1 / NOISE
        ]
        rows.append((kind, times[0], times[5], times[-1], steps.max(), "; ".join(odd)))
    columns = ["model", "30 rows (s)", f"{SIZES[5]:,} (s)", "a million (s)", "steepest", "cliffs"]
    return pd.DataFrame(rows, columns=columns)


def _small_sample(X, y, exposure):
    models = NegBinRegressor(), NegBinRegressor(cov_type="asymptotic")
    return [_fit(each, X, y, exposure=exposure) for each in models]


def _quadrature():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=50_000), "g": np.arange(50_000) // 50})
    y = rng.poisson(0.03 * np.exp(0.3 * X["x"] + rng.normal(0, 0.1, 1_000)[X["g"]]))
    return [_fit(NegBinRegressor(formula="x + (1 | g)", quadrature=k), X, y) for k in ("auto", 1)]


def _chain(n_rows):
    """Each worker is at two neighbouring firms, so the firms are linked in one long line."""
    rng, worker = np.random.default_rng(0), np.arange(n_rows) // 8
    X = pd.DataFrame({"x": rng.normal(size=n_rows), "worker": worker})
    X["firm"] = worker // 4 + rng.integers(2, size=n_rows)
    y = rng.poisson(np.exp(2 + 0.2 * X["x"] + rng.normal(0, 0.3, n_rows)[X["firm"]]))
    return _fit(QuasiPoissonRegressor(formula="x + absorb(worker) + absorb(firm)"), X, y)


def _smooths(terms, share_missing=0.0):
    X, y, exposure = workloads.smooth()
    rng = np.random.default_rng(0)
    X["f"] = rng.choice(list("abcd"), len(X))
    X["x0"] = X["x0"].mask(rng.random(len(X)) < share_missing)
    return _fit(NegBinRegressor(formula=terms, handle_missing="indicate"), X, y, exposure=exposure)


def cliffs(rounds):
    """Time some awkward cases, each over its nearest ordinary one."""
    four = "s(x0) + s(x1) + s(x2) + s(x3)"
    cases = {
        "The small-sample rule, on 100 rows": lambda: _small_sample(*workloads.tiny()),
        "The same, on 30,000 categorical rows": lambda: _small_sample(
            *workloads.categorical(30_000)
        ),
        "Automatic quadrature, with rare events": _quadrature,
        "Four times the rows, of factors in a chain": lambda: [_chain(200_000), _chain(50_000)],
        "A smooth by four levels, over four smooths": lambda: [
            _smooths("f + s(x0, by=f)"),
            _smooths(f"f + {four}"),
        ],
        "Four smooths, one with gaps": lambda: [_smooths(four, 0.1), _smooths(four)],
    }
    rows = [
        (name, *(seconds(each, 50 * rounds) for each in make())) for name, make in cases.items()
    ]
    table = pd.DataFrame(rows, columns=["case", "seconds", "ordinary (s)"])
    return table.assign(ratio=table["seconds"] / table["ordinary (s)"])
