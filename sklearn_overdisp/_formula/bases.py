"""Functions that learn from the training rows, or give several columns.

Each has a ``learn``, which takes the column, how often each row is repeated, and the call's
arguments, and returns plain values. Its ``apply`` takes a column and those values.
"""

from itertools import pairwise
from typing import Any

import numpy as np
from scipy.interpolate import BSpline

from .._data.scan import MAX_COEFFICIENTS
from .._data.series import Coded
from .._typing import Array

Learnt = dict[str, Any]
_RANK_KNOTS = 41


def whole_number(name: str, value: Any, least: int, most: int = MAX_COEFFICIENTS) -> int:
    """Return an argument that counts coefficients, or raise."""
    if isinstance(value, list) or not least <= value <= most or value % 1:
        why = ", which is the limit on coefficients" * (most == MAX_COEFFICIENTS)
        given = value if isinstance(value, list) else f"{value:g}"
        raise ValueError(
            f"{name} must be a whole number from {least} to {most:,}{why}, not {given}."
        )
    return int(value)


def check_period(period: Any) -> float:
    """Return a period, or raise."""
    if isinstance(period, list) or not 0 < period < np.inf:
        raise ValueError(f"period must be a positive number, not {period}.")
    return float(period)


def mean(x: Array, repeats: Array | None) -> float:
    """Return the mean of the repeated rows."""
    return float(np.average(x, weights=repeats))


def _quantiles(x: Array, repeats: Array | None, chances: Array) -> Array:
    """Return R's default quantiles of the values, each repeated so many times."""
    if repeats is None:
        return np.quantile(x, chances)
    order = np.argsort(x)
    ends = np.cumsum(repeats[order] / min(repeats.min(), 1.0))
    ranks = (ends[-1] - 1) * chances
    below, above = (
        x[order][np.minimum(np.searchsorted(ends, np.floor(ranks) + step, "right"), len(x) - 1)]
        for step in (0, 1)
    )
    return np.asarray(below + (above - below) * (ranks % 1))


def learn_center(x: Array, repeats: Array | None) -> Learnt:
    """Find the mean."""
    return learn_scale(x, repeats, scale=False)


def learn_scale(
    x: Array, repeats: Array | None, center: float = True, scale: float = True
) -> Learnt:
    """Find the mean and the standard deviation of a column, or of each column of a basis."""
    if center not in (0, 1) or scale not in (0, 1):
        raise ValueError(
            "center and scale must be TRUE or FALSE. For numbers, write I((x - a) / b)."
        )
    if scale and not np.all(np.ptp(x, axis=0)):
        raise ValueError("it is constant, so it cannot be scaled.")
    centre = np.average(x, 0, repeats) * center
    n = len(x) if repeats is None else max(repeats.sum(), 2.0)
    spread = np.sqrt(np.average((x - centre) ** 2, 0, repeats) * n / (n - 1)) if scale else 1.0
    return {"centre": centre, "scale": spread}


def standardise(x: Array, centre: Any, scale: Any) -> Array:
    """Centre and scale."""
    return np.asarray((x - centre) / scale)


def learn_clip(
    x: Array, repeats: Array | None, low: float | None = None, high: float | None = None
) -> Learnt:
    """Find the bounds, which by default are the training range."""
    if isinstance(low, list) or isinstance(high, list):
        raise ValueError("low and high are one number each.")
    limits = {"low": x.min() if low is None else low, "high": x.max() if high is None else high}
    if limits["low"] > limits["high"]:
        raise ValueError(f"low, {limits['low']:g}, is above high, {limits['high']:g}.")
    return limits


def clip(x: Array, low: float, high: float) -> Array:
    """Hold values within bounds."""
    return np.clip(x, low, high)


def learn_rank(x: Array, repeats: Array | None) -> Learnt:
    """Find some values, each with the share of the rows below it. Ties count half."""
    values, which = np.unique(x, return_inverse=True)
    shares = np.bincount(which, repeats)
    shares = shares / shares.sum()
    ranks = shares.cumsum() - shares / 2
    # Straight lines between a few of them keep the chance gaps in the values out of a curve.
    at = np.unique(np.searchsorted(ranks, np.linspace(ranks[0], ranks[-1], _RANK_KNOTS)))
    return {"values": values[at], "ranks": ranks[at]}


def rank(x: Array, values: Array, ranks: Array) -> Array:
    """Interpolate the ranks, which stay level beyond the training range."""
    return np.interp(x, values, ranks)


def learn_cut(
    x: Array,
    repeats: Array | None,
    breaks: Any,
    labels: Any = None,
    include_lowest: float = False,
    right: float = True,
) -> Learnt:
    """Find R's bands, and their names. A number of them span a little more than the range."""
    if isinstance(breaks, list):
        edges = np.sort(breaks)
    else:
        edges = np.linspace(x.min(), x.max(), whole_number("breaks", breaks, 2) + 1)
        edges[[0, -1]] += np.ptp(x) / 1_000 * np.array([-1, 1])
    if len(edges) < 2 or not (np.diff(edges) > 0).all():
        raise ValueError("it needs at least two breaks, and all of them different.")
    if labels is None:
        spellings = (
            [f"{edge:.{n}g}".replace("inf", "Inf") for edge in edges] for n in range(3, 18)
        )
        names = next(each for each in spellings if len(set(each)) == len(each))
        labels = [f"({a},{b}]" if right else f"[{a},{b})" for a, b in pairwise(names)]
        if include_lowest:
            k = 0 if right else -1
            labels[k] = f"[{labels[k][1:-1]}]"
    if not isinstance(labels, list) or len(set(labels)) != len(edges) - 1:
        raise ValueError(f"labels must name each of the {len(edges) - 1} bands differently.")
    return {"edges": edges, "labels": labels, "closed": bool(include_lowest), "right": bool(right)}


def cut(x: Array, edges: Array, labels: list[Any], closed: bool, right: bool) -> Any:
    """Return each value's band."""
    codes = np.searchsorted(edges, x, "left" if right else "right") - 1
    if closed:
        codes[x == edges[0]] = 0
        codes[x == edges[-1]] = len(labels) - 1
    return Coded(np.where(codes < len(labels), codes, -1), labels, "category", is_ordered=True)


def learn_poly(x: Array, repeats: Array | None, degree: float = 1, raw: float = False) -> Learnt:
    """Find the three-term recurrence of the polynomials that are orthonormal over the rows."""
    degree = whole_number("degree", degree, 1)
    if raw:
        return {"centres": np.zeros(degree), "norms": None}
    if len(np.unique(x)) <= degree:
        raise ValueError(
            f"degree must be below the number of distinct values, {len(np.unique(x))}."
        )
    weight = np.ones(len(x)) if repeats is None else repeats
    centres, norms = [], [np.sqrt(weight.sum())]
    before = np.zeros(len(x))
    last = np.full(len(x), 1 / norms[0])
    for _ in range(degree):
        centres.append(weight @ (x * last**2))
        step = (x - centres[-1]) * last - norms[-1] * before
        norms.append(np.sqrt(weight @ step**2))
        before = last
        last = step / norms[-1]
    return {"centres": np.array(centres), "norms": np.array(norms)}


def poly(x: Array, centres: Array, norms: Array | None) -> Array:
    """Evaluate the polynomials by their recurrence."""
    if norms is None:
        return np.vander(x, len(centres) + 1, increasing=True)[:, 1:]
    columns = [np.zeros(len(x)), np.full(len(x), 1 / norms[0])]
    for k, centre in enumerate(centres):
        columns.append(((x - centre) * columns[-1] - norms[k] * columns[-2]) / norms[k + 1])
    return np.column_stack(columns[2:])


def _knots(
    x: Array, repeats: Array | None, n_inner: int, knots: Any, boundary: Any, order: int
) -> Array:
    """Return the whole knot sequence. By default the inner knots are at quantiles, as in R."""
    ends = np.sort(np.ravel([x.min(), x.max()] if boundary is None else boundary))
    if len(ends) != 2 or not ends[0] < ends[1]:
        raise ValueError("it needs two different boundary knots, so the column must vary.")
    low, high = ends
    if knots is None:
        inside = (x >= low) & (x <= high)
        chances = np.arange(1, n_inner + 1) / (n_inner + 1)
        inner = np.quantile(ends, chances)
        if inside.any():
            inner = _quantiles(x[inside], None if repeats is None else repeats[inside], chances)
        # Ties can put a quantile on the boundary. It moves an eighth of the way to the next knot.
        inner[inner == low] += (inner[inner > low].min(initial=high) - low) / 8
        inner[inner == high] -= (high - inner[inner < high].max(initial=low)) / 8
    else:
        inner = np.sort(np.ravel(knots))
        if not ((inner > low) & (inner < high)).all():
            raise ValueError(
                f"its knots must lie between the boundary knots, {low:g} and {high:g}."
            )
    return np.concatenate([np.full(order, low), inner, np.full(order, high)])


def learn_bs(
    x: Array,
    repeats: Array | None,
    df: float | None = None,
    knots: Any = None,
    degree: float = 3,
    Boundary_knots: Any = None,
) -> Learnt:
    """Find the knots of B-splines."""
    degree = whole_number("degree", degree, 1)
    n_inner = 0 if df is None else whole_number("df", df, degree) - degree
    sequence = _knots(x, repeats, n_inner, knots, Boundary_knots, degree + 1)
    return {"knots": sequence, "degree": degree, "coef": np.eye(len(sequence) - degree - 1)[:, 1:]}


def bs(x: Array, knots: Array, degree: int, coef: Array) -> Array:
    """Evaluate B-splines."""
    return np.asarray(BSpline(knots, coef, degree)(x))


def learn_ns(
    x: Array,
    repeats: Array | None,
    df: float | None = None,
    knots: Any = None,
    Boundary_knots: Any = None,
) -> Learnt:
    """Find the cubic splines whose second derivative is 0 at both boundary knots."""
    n_inner = 0 if df is None else whole_number("df", df, 1) - 1
    sequence = _knots(x, repeats, n_inner, knots, Boundary_knots, 4)
    return {"knots": sequence, "coef": natural_splines(sequence, 1)}


def natural_splines(knots: Array, first: int) -> Array:
    """Return them as combinations of the B-splines, from the first that is used."""
    every = np.eye(len(knots) - 4)[:, first:]
    bends = BSpline(knots, every, 3)(knots[[0, -1]], nu=2)
    return np.asarray(every @ np.linalg.qr(bends.T, mode="complete")[0][:, 2:])


def with_straight_ends(spline: Any, x: Array, knots: Array) -> Array:
    """Evaluate splines, which go on as lines beyond their boundary knots."""
    inside = np.clip(x, knots[0], knots[-1])
    result = spline(inside)
    beyond = np.flatnonzero(inside != x)
    result[beyond] += (x - inside)[beyond, None] * spline(inside[beyond], nu=1)
    return np.asarray(result)


def ns(x: Array, knots: Array, coef: Array) -> Array:
    """Evaluate natural splines."""
    return with_straight_ends(BSpline(knots, coef, 3), x, knots)


def learn_harmonic(x: Array, repeats: Array | None, period: float, k: float = 1) -> Learnt:
    """Check the period and the number of waves."""
    return {"period": check_period(period), "k": whole_number("k", k, 1)}


def harmonic(x: Array, period: float, k: int) -> Array:
    """Return each wave's sine and cosine."""
    angles = 2 * np.pi * np.outer(x % period / period, np.arange(1, k + 1))
    waves = np.stack([np.sin(angles), np.cos(angles)], axis=2).reshape(len(x), 2 * k)
    # The sine at half the period is 0 in every row, and must not be left as rounding noise.
    return np.where(np.abs(waves) < 1e-12, 0.0, waves)
