"""Actual against expected events in bands of rows, and how far chance alone moves their ratio."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse, stats

from .._data.subgroups import subgroup_codes
from .._effects.random import GroupEffects
from .._inference.tests.results import critical_value, noted
from .._typing import Array, Indices
from .._warnings import rounded


class HeldOutRows(NamedTuple):
    """The rows that have weight and exposure."""

    y: Array
    mean: Array
    exposure: Array
    weight: Array
    repeated: bool
    """Whether a weight counts repeated rows, and so adds to the evidence."""
    clusters: Indices | None
    """The groups that the user names, within which rows may be correlated in any way."""
    random_effects: tuple[GroupEffects, Any] | None
    """A mixed model's effects, and the design that holds the rows' groups."""


def in_bands(values: "pd.Series[Any]", mass: Array, count: int) -> "pd.Series[Any]":
    """Cut numbers or dates into bands of about equal mass, keeping equal ones together."""
    known = values.notna().to_numpy()
    which, distinct = pd.factorize(values[known], sort=True)
    shares = np.bincount(which, mass[known]) / mass[known].sum()
    middles = np.minimum((np.cumsum(shares) - shares / 2) * count, count - 1).astype(int)
    _, firsts, bands = np.unique(middles, return_index=True, return_inverse=True)
    ends = distinct[np.column_stack([firsts, np.append(firsts[1:], len(distinct)) - 1]).ravel()]
    for digits in range(3, 18):
        texts = ends.astype(str) if ends.dtype.kind == "M" else [rounded(e, digits) for e in ends]
        labels = [" to ".join(dict.fromkeys(pair)) for pair in np.reshape(texts, (-1, 2))]
        if len(set(labels)) == len(labels):
            break
    codes = np.full(len(values), -1)
    codes[known] = bands[which]
    return pd.Series(pd.Categorical.from_codes(codes, pd.Index(labels)), name=values.name)


def _by_band(bands: Indices, columns: Indices, values: Array) -> Any:
    """Sum values into a sparse matrix that has a row for each band."""
    return sparse.csr_array((values, (bands, columns)))


def _between_clusters(rows: HeldOutRows, bands: Indices, residuals: Array) -> tuple[Array, Array]:
    """Return the variance of each band's events from its clusters' sums, and its effective df.

    A cluster's residual is too small by its own share of the band, as in Bell and McCaffrey's CR2.
    """
    assert rows.clusters is not None
    cells, which = np.unique(np.column_stack([bands, rows.clusters]), axis=0, return_inverse=True)
    band = cells[:, 0]
    which = which.ravel()
    expected = np.bincount(which, rows.weight * rows.mean)
    share = expected / np.bincount(band, expected)[band]
    sums = np.bincount(which, rows.weight * residuals)
    variance = np.bincount(band, np.where(share < 1, sums**2 / (1 - share), 0.0))
    n_clusters = np.bincount(band)
    df = np.maximum(1 / np.bincount(band, share**2) - 1, 1.0)
    return variance.astype(float), np.where(n_clusters > 1, df, np.nan)


def _dispersions(rows: HeldOutRows, bands: Indices, confidence: float) -> Array:
    """Return, for each band, the multiple of a Poisson count's variance that its events have."""
    actual, expected = (np.bincount(bands, rows.weight * each) for each in (rows.y, rows.mean))
    residuals = rows.y - (actual / expected)[bands] * rows.mean
    squared_weight = rows.weight if rows.repeated else rows.weight**2
    least = np.bincount(bands, squared_weight * rows.mean) / expected
    observed = np.bincount(bands, squared_weight * residuals**2) / actual
    if rows.random_effects is not None:
        effects, design = rows.random_effects
        totals = _by_band(bands, np.arange(len(bands)), rows.weight * rows.mean)
        per_event = np.where(actual > 0, actual, expected) / expected**2
        of_known = np.nan_to_num(effects.variances(totals @ effects.columns(design)))
        shared = (effects.new_variance(design, totals) + of_known) * per_event
        # The rows' own scatter already holds what a new group adds to each row by itself.
        alone = np.bincount(
            bands, squared_weight * rows.mean**2 * np.expm1(effects.variance(design))
        )
        least += shared
        observed += np.maximum(shared - alone * per_event, 0.0)
    result = np.fmax(observed, least)
    if rows.clusters is None:
        return result
    variance, df = _between_clusters(rows, bands, residuals)
    widening = (stats.t.isf((1 - confidence) / 2, df) / critical_value(confidence, np.inf)) ** 2
    result = np.fmax(result, widening * variance / actual)
    return np.where(np.isnan(df) & (rows.random_effects is None), np.nan, result)


def calibration_table(
    rows: HeldOutRows, labels: list["pd.Series[Any]"], confidence: float
) -> pd.DataFrame:
    """Return a row for each band. The interval is the exact Poisson one, for scaled counts."""
    bands, index = subgroup_codes(labels)
    n, exposure, actual, expected = (
        np.bincount(bands, rows.weight * each) for each in (1, rows.exposure, rows.y, rows.mean)
    )
    tail = (1 - confidence) / 2
    with np.errstate(divide="ignore", invalid="ignore"):
        scale = _dispersions(rows, bands, confidence)
        lower = scale * np.where(actual > 0, stats.gamma.ppf(tail, actual / scale), 0.0)
        upper = scale * stats.gamma.isf(tail, actual / scale + 1)
        table = {
            "n": n,
            "exposure": exposure,
            "actual": actual,
            "expected": expected,
            "ratio": actual / expected,
            "ci_lower": lower / expected,
            "ci_upper": upper / expected,
        }
    lone = rows.clusters is not None and np.isnan(scale[expected > 0]).any()
    note = "A band that holds only one group has no interval." if lone else ""
    return noted(pd.DataFrame(table, index), note)
