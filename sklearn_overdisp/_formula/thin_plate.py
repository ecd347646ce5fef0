"""Wood's (2003) thin-plate regression spline, which is equally smooth in every direction.

A thin-plate spline is a polynomial plus ``Σ δ η(distance to a knot)``, with the penalty ``δᵀEδ``,
where E is η between the knots. Only the leading eigenvectors of E are kept.

The knots are the centres of a grid's occupied cells, and never the rows' own places, which a saved
model would give away. Each weighs as many places as it stands for.
"""

import math
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import null_space
from scipy.spatial.distance import cdist

from .._backends.factored import Margin, Tensor
from .._backends.rows import for_each
from .._typing import Array, Indices
from .._warnings import DataWarning, warn
from .bases import Learnt, whole_number

# mgcv's, by the number of columns: the default k, and the degree of the polynomial.
_DEFAULT_K = {1: 10, 2: 30, 3: 90}
_DEGREE = {1: 1, 2: 1, 3: 2}
_MOST_K = 400
# The grid is made finer until it has so many occupied cells, or so many for each column.
_CELLS, _CELLS_A_COLUMN = 150, 3
# But it stops once it has told this share of the places apart.
_APART = 0.8
# A cell is halved no more often than this, which leaves it a billionth of the map.
_MOST_HALVINGS = 30
_UNEVEN = 10.0
_STRETCH_ITEMS = 100_000


def _distinct(x: Array) -> tuple[Indices, Array]:
    """Return each row's place, and the places."""
    codes = np.zeros(len(x), np.intp)
    for column in x.T:
        own, values = pd.factorize(column, use_na_sentinel=False)
        codes = pd.factorize(codes * len(values) + own)[0]
    first = np.empty(codes.max(initial=-1) + 1, np.intp)
    first[codes] = np.arange(len(codes))
    return codes, x[first]


def _grid(places: Array, k: int) -> tuple[Indices, Array]:
    """Return each place's cell, and the cells' centres. The places lie within the unit cube.

    Only crowded cells are halved, so a lone place keeps a large cell, and a far one costs nothing.
    """
    n_places, n_columns = places.shape
    wanted = min(max(_CELLS, _CELLS_A_COLUMN * k), _APART * n_places)
    wanted = max(wanted, min(k, n_places))
    # A side that is no whole number of cells keeps the centres off a lattice of rows.
    sides = np.full((n_places, 1), wanted ** (1 / n_columns) / np.sqrt(1.1))
    for _ in range(_MOST_HALVINGS):
        cells, centres = _distinct((np.floor(places * sides) + 0.5) / sides)
        sizes = np.bincount(cells)
        if len(centres) >= wanted:
            break
        # Each split adds up to so many cells, and the fullest go first.
        n_split = math.ceil((wanted - len(centres)) / (2**n_columns - 1))
        least = max(np.sort(sizes)[-min(n_split, len(sizes))], sizes.max() / 4, 2)
        sides[sizes[cells] >= least] *= 2
    return cells, centres


def _radial(places: Array, knots: Array) -> Array:
    """Return η: r³ along a line, r² log r in a plane, and r³ again in space."""
    squares: Array = cdist(places, knots, "sqeuclidean")
    if knots.shape[1] != 2:
        return squares * np.sqrt(squares)
    squares += 1e-300
    return np.multiply(np.log(squares), squares, out=squares)


def _powers(places: Array) -> Array:
    """Return the polynomial's columns, without the constant."""
    every = range(places.shape[1])
    degrees = range(1, _DEGREE[places.shape[1]] + 1)
    products = (own for n in degrees for own in combinations_with_replacement(every, n))
    return np.column_stack([places[:, own].prod(axis=1) for own in products])


def _bends(knots: Array, weights: Array, k: int) -> Array:
    """Return columns of δ whose penalty is the identity, from the smoothest on."""
    E, roots = _radial(knots, knots), np.sqrt(weights)
    values, vectors = np.linalg.eigh(roots[:, None] * E * roots)
    leading = roots[:, None] * vectors[:, np.argsort(-abs(values))[:k]]
    deltas = leading @ null_space(
        np.column_stack([np.ones(len(knots)), _powers(knots)]).T @ leading
    )
    penalties, axes = np.linalg.eigh(deltas.T @ E @ deltas)
    kept = penalties > 1e-14 * penalties.max(initial=0.0)
    return np.asarray((deltas @ axes[:, kept] / np.sqrt(penalties[kept]))[:, ::-1])


def learn_plate(
    x: Array,
    repeats: Array | None,
    k: float | None = None,
    select: float = False,
    *,
    constant: float = False,
) -> Learnt:
    """Find a centred basis: its penalised columns, and then the polynomial's."""
    x = x.reshape(len(x), -1)
    if x.shape[1] not in _DEGREE:
        raise ValueError(f"a surface has up to {len(_DEGREE)} columns.")
    if not np.ptp(x, axis=0).all():
        raise ValueError("a column is constant, so it has no curve.")
    if (spreads := x.std(axis=0)).max() > _UNEVEN * spreads.min():
        warn(
            f"s() is equally smooth in every direction, but the spreads of its columns differ "
            f"{spreads.max() / spreads.min():,.0f}-fold. Unless they have one unit, use te().",
            DataWarning,
        )
    n_powers = _powers(x[:1]).shape[1]
    k = whole_number("k", _DEFAULT_K[x.shape[1]] if k is None else k, n_powers + 2, _MOST_K)
    origin, extent = x.min(axis=0), np.ptp(x, axis=0).max()
    codes, places = _distinct((x - origin) / extent)
    cells, knots = _grid(places, k)
    sizes = np.bincount(codes, repeats)
    shares = np.bincount(cells, sizes) / sizes.sum()
    deltas = _bends(knots, np.bincount(cells).astype(float), k)
    # The rows are taken at their cells' centres here, which changes only what is the intercept's.
    at_knots = np.hstack([_radial(knots, knots) @ deltas, _powers(knots)])
    means = shares @ at_knots
    variances = shares @ (at_knots - means) ** 2
    # Standard normal coefficients then bend it by about 1.
    variances[: deltas.shape[1]] = variances[: deltas.shape[1]].sum() / 4
    return {
        "origin": origin,
        "extent": extent,
        "knots": knots,
        "deltas": deltas,
        "means": means,
        "scales": 1 / np.sqrt(np.maximum(variances, 1e-12)),
        "select": bool(select),
        "constant": constant,
    }


def _columns(x: Array, learnt: Learnt) -> Array:
    places, knots = (x - learnt["origin"]) / learnt["extent"], learnt["knots"]
    result = np.empty((len(x), len(learnt["means"])))
    length = _STRETCH_ITEMS // len(knots) + 1

    def work(start: int) -> None:
        own = places[start : start + length]
        columns = np.hstack([_radial(own, knots) @ learnt["deltas"], _powers(own)])
        result[start : start + length] = (columns - learnt["means"]) * learnt["scales"]

    for_each(work, range(0, len(x) or 1, length))
    return result


def factored(x: Array, learnt: Learnt) -> Tensor | None:
    """Return the columns as a table of the places, if most rows repeat one."""
    codes, places = _distinct(x.reshape(len(x), -1))
    if len(places) > len(x) / 10:
        return None
    table = _columns(places, learnt)
    return Tensor((Margin(codes, table[:, None]),), np.zeros(table.shape[1]))


def written(x: Array, **learnt: Any) -> Array:
    """Evaluate the columns."""
    codes, places = _distinct(x.reshape(len(x), np.size(learnt["origin"])))
    columns = _columns(places, learnt)
    columns = columns if len(places) == len(x) else columns[codes]
    return np.column_stack([columns, np.ones(len(x))]) if learnt["constant"] else columns


def penalties(learnt: Learnt) -> Array:
    """Penalise the bends alike. ``select`` gives the polynomial a penalty of its own."""
    bends = 1.0 * (np.arange(len(learnt["means"])) < learnt["deltas"].shape[1])
    found = np.array([bends, 1 - bends] if learnt["select"] else [bends])
    return np.pad(found[found.any(axis=1)], ((0, 0), (0, int(learnt["constant"]))))
