"""Awkward designs in which ``policy`` does nothing, for the tests that every feature joins."""

import numpy as np
import pandas as pd
from scipy.signal import lfilter


def panel(rng, n_units=24, n_years=6, n_states=12):
    """Return units in states, by year. Half the states have the policy in the later years."""
    unit, year = np.divmod(np.arange(n_units * n_years), n_years)
    d = pd.DataFrame({"unit": unit, "year": year, "state": unit % n_states})
    d["x"] = rng.normal(size=len(d))
    d["z"] = rng.uniform(-2, 2, len(d))
    d["f"] = rng.choice(list("abc"), len(d))
    d["w"] = rng.integers(1, 4, len(d)).astype(float)
    d["policy"] = 1.0 * ((d["state"] % 2 == 0) & (year >= n_years / 2))
    return d.assign(level=2 + 0.2 * d["x"] + rng.normal(0, 0.4, n_units)[unit])


def one_treated_state(rng, **sizes):
    d = panel(rng, **sizes)
    return d.assign(policy=d["policy"] * (d["state"] == 0))


def one_treated_row(rng, **sizes):
    d = panel(rng, **sizes)
    return d.assign(policy=1.0 * (d.index == 3))


def singletons(rng, **sizes):
    """Add sixty units of one row, each in a state of its own."""
    d = panel(rng, **sizes)
    alone = d.sample(60, random_state=rng).assign(unit=1000 + np.arange(60))
    return pd.concat([d, alone.assign(state=alone["unit"])], ignore_index=True)


def movers(rng, **sizes):
    """Put some rows into other states than their units', and leave others out."""
    d = panel(rng, **sizes).sample(frac=0.85, random_state=rng).sort_index()
    moved = rng.permutation(d["state"].to_numpy())
    return d.assign(state=d["state"].where(rng.random(len(d)) < 0.7, moved))


def rare_events(rng, **sizes):
    d = panel(rng, **sizes)
    return d.assign(level=d["level"] - 2.7)


def treated_for_good(rng, **sizes):
    """Give the policy to whole states."""
    d = panel(rng, **sizes)
    return d.assign(policy=1.0 * (d["state"] % 2))


def series(rng, n_days=400):
    """Return days with a season, and a step halfway."""
    day = np.arange(n_days)
    d = pd.DataFrame({"day": day, "x": rng.normal(size=n_days), "policy": 1.0 * (day > n_days / 2)})
    d["z"] = lfilter([0.5], [1, -0.8], rng.normal(size=n_days))
    return d.assign(level=3.5 + 0.1 * d["x"] + 0.3 * np.sin(day / 60))


def with_counts(rng, d, noise=0.0):
    """Draw negative binomial counts, whose log means have some more noise."""
    mean = np.exp(d["level"] + noise)
    return d.assign(y=rng.negative_binomial(8, 8 / (8 + mean)))


def state_shocks(rng, d, deviation=0.3):
    """Return noise that a state's rows share, and that drifts over the years."""
    states = pd.factorize(d["state"])[0]
    steps = rng.normal(0, deviation / 2, (states.max() + 1, d["year"].max() + 1))
    return steps.cumsum(axis=1)[states, d["year"]]


def wander(rng, d, deviation=0.3):
    """Return noise that neighbouring rows share."""
    return lfilter([deviation], [1, -0.5], rng.normal(size=len(d)))
