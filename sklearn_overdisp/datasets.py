"""Simulated data for examples and tests."""

import numpy as np
import pandas as pd

__all__ = ["make_count_data"]

_REGIONS = {"east": 1.0, "north": 1.5, "south": 0.7, "west": 1.1}


def make_count_data(
    n_samples: int = 2_000,
    *,
    theta: float = 2.0,
    zero_inflation: float = 0.0,
    random_state: int | np.random.Generator | None = 0,
) -> tuple[pd.DataFrame, "pd.Series[int]"]:
    """Simulate clinic visits: negative binomial counts with an exposure and a text column.

    The rate is 0.5 visits a year, times 1.02 for each year of age, times 1.6 for a smoker, times
    1, 1.5, 0.7 or 1.1 in the east, north, south or west. Income has no effect.

    Parameters
    ----------
    n_samples : int, default=2000
        The number of rows.
    theta : float, default=2.0
        The variance is ``mu + mu**2 / theta``. Infinity gives Poisson counts.
    zero_inflation : float, default=0.0
        The chance that a count is replaced by zero.
    random_state : int, Generator or None, default=0
        The seed.

    Returns
    -------
    X : DataFrame
        The columns ``age``, ``income`` (in thousands), ``smoker`` (boolean), ``region`` (text)
        and ``exposure`` (years of follow-up).
    y : Series
        The number of visits.

    Examples
    --------
    >>> X, y = make_count_data(100)
    >>> X.shape
    (100, 5)
    """
    if not theta > 0:
        raise ValueError(f"theta must be positive, not {theta!r}.")
    if not 0 <= zero_inflation < 1:
        raise ValueError(f"zero_inflation must be at least 0 and below 1, not {zero_inflation!r}.")
    rng = np.random.default_rng(random_state)
    X = pd.DataFrame(
        {
            "age": rng.uniform(18, 80, n_samples).round(),
            "income": rng.lognormal(3.7, 0.4, n_samples).round(1),
            "smoker": rng.random(n_samples) < 0.3,
            "region": rng.choice(list(_REGIONS), n_samples),
            "exposure": rng.uniform(0.25, 5, n_samples).round(2),
        }
    )
    rate = 0.5 * 1.02 ** X["age"] * np.where(X["smoker"], 1.6, 1.0) * X["region"].map(_REGIONS)
    frailty = 1.0 if np.isinf(theta) else rng.gamma(theta, 1 / theta, n_samples)
    counts = rng.poisson(rate * X["exposure"] * frailty)
    return X, pd.Series(counts * (rng.random(n_samples) >= zero_inflation), name="visits")
