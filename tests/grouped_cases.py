"""Simulated grouped data: one ordinary set, and a corpus of hard ones.

``python -m tests.grouped_cases FOLDER`` writes them out for ``tests/r/make_latent.R``. NumPy's
legacy generator draws them, since its streams never change.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd


def study():
    """Return patients in wards in clinics, seen by doctors who work in all of them."""
    rng, n = np.random.RandomState(0), 900
    ward, doctor = rng.randint(60, size=n), rng.randint(15, size=n)
    data = pd.DataFrame(
        {"clinic": ward // 3, "ward": ward % 3, "doctor": doctor, "x": rng.normal(size=n)}
    )
    data = data.assign(
        arm=np.array(["a", "b"])[ward // 3 % 2],
        kind=rng.choice(list("uvw"), n),
        age=rng.uniform(20, 80, n).round(),
    )
    data = data.assign(
        day=rng.randint(365, size=n), years=rng.uniform(0.5, 2, n).round(2), w=rng.randint(1, 4, n)
    )
    effects = rng.multivariate_normal([0, 0], [[0.3, 0.08], [0.08, 0.1]], 20)[ward // 3]
    eta = 0.8 + (0.3 + effects[:, 1]) * data["x"] + effects[:, 0] + 0.4 * (data["arm"] == "b")
    eta += rng.normal(0, 0.3, 60)[ward] + rng.normal(0, 0.3, 15)[doctor]
    eta += 0.5 * np.sin(data["age"] / 10) * (data["kind"] != "u") + 0.3 * np.cos(
        2 * np.pi * data["day"] / 365
    )
    y = rng.poisson(data["years"] * np.exp(eta) * rng.gamma(3, 1 / 3, n))
    return data.assign(y=y, y_zeros=y * (rng.uniform(size=n) > 0.25))


def hard(kind, seed):
    """Return one hard data set, and its formula."""
    rng = np.random.RandomState([seed, KINDS.index(kind)])
    n_groups, size = {"three groups": (3, 30), "single rows": (120, 1), "rare": (40, 25)}.get(
        kind, (15, 8)
    )
    g = np.repeat(np.arange(n_groups), size)
    x, h = rng.normal(size=len(g)), rng.randint(6, size=len(g))
    deviation = {"huge variance": 3.5, "no variance": 0.0, "only zeros": 2.0}.get(kind, 0.6)
    effects = rng.normal(0, 1, (2, n_groups))[:, g]
    eta = {"rare": -4.0, "only zeros": -1.5}.get(kind, 0.7) + 0.3 * x + deviation * effects[0]
    eta += x * {"unscaled slope": 0.3 * effects[1], "one direction": 0.4 * effects[0]}.get(kind, 0)
    y = rng.poisson(np.exp(eta) * (rng.gamma(2, 0.5, len(g)) if seed % 2 else 1))
    x = 2000 + 10 * x if kind == "unscaled slope" else x
    random = "(1 + x | g)" if kind in ("unscaled slope", "one direction", "no slope") else "(1 | g)"
    return pd.DataFrame({"y": y, "x": x, "g": g, "h": h}), f"y ~ x + {random}" + " + (1 | h)" * (
        kind == "crossed"
    )


KINDS = [
    "three groups",
    "single rows",
    "only zeros",
    "huge variance",
    "no variance",
    "rare",
    "unscaled slope",
    "one direction",
    "no slope",
    "crossed",
]

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    study().to_csv(folder / "study.csv", index=False)
    listed = []
    for kind in KINDS:
        for seed in range(int(sys.argv[2]) if len(sys.argv) > 2 else 4):
            data, formula = hard(kind, seed)
            data.to_csv(folder / f"{kind} {seed}.csv", index=False)
            listed.append({"kind": kind, "seed": seed, "formula": formula})
    pd.DataFrame(listed).to_csv(folder / "hard.csv", index=False)
