"""The bases of smooths: cubic regression splines, and their tensor products.

Each is rotated so that its penalties are diagonal, and scaled so that standard normal coefficients
bend it by about 1. With ``constant``, a last column of ones makes up for the centring.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.interpolate import CubicSpline
from scipy.linalg import null_space

from .._backends.factored import Margin, Tensor
from .._typing import Array
from .bases import Learnt, check_period, mean, whole_number

_MOST_KNOTS = 200
_MOST_GROUP_KNOTS = 40
_MOST_MARGINS = 3
# A column is tabulated by value if this many of its rows have under half as many values.
_PROBE = 2_000
# The cube of a greater distance beyond the knots would overflow.
_FARTHEST = 1e100


def _cardinal_values(n_knots: int, is_cyclic: bool) -> Array:
    values = np.eye(n_knots)
    return np.vstack([values[:-1, :-1], values[0, :-1]]) if is_cyclic else values


def _cardinal(knots: Array, is_cyclic: bool) -> CubicSpline:
    values = _cardinal_values(len(knots), is_cyclic)
    return CubicSpline(knots, values, bc_type="periodic" if is_cyclic else "natural")


def _penalty_root(knots: Array, is_cyclic: bool) -> Array:
    """Return R, for which RᵀR is the matrix of ∫f''². Simpson's rule is exact for that."""
    bends = _cardinal(knots, is_cyclic)(knots, 2)
    weights = np.sqrt(np.diff(knots) / 6)[:, None]
    return np.vstack([weights * each for each in (bends[:-1] + bends[1:], bends[:-1], bends[1:])])


class _Spline(NamedTuple):
    """The splines that are 1 at one knot and 0 at the others. A cycle's last knot is its first."""

    knots: Array
    values: Array
    is_cyclic: bool
    means: Array
    """The mean of each over the rows."""

    @staticmethod
    def of(x: Array, repeats: Array | None, k: float, period: float | None) -> "_Spline":
        if period is not None:
            x = x % check_period(period)
        if np.ptp(x) <= 4 * np.spacing(np.abs(x).max()):
            where = "" if period is None else " within its period"
            raise ValueError(f"the column is constant{where}, so it has no curve.")
        distinct = np.sort(pd.unique(x if period is None else np.append(x, [0, period])))
        # Values that differ only by rounding must not become two knots.
        distinct = distinct[np.diff(distinct, prepend=-np.inf) > 4 * np.spacing(np.abs(distinct))]
        if not isinstance(k, list) and k > _MOST_KNOTS >= len(distinct):
            k = _MOST_KNOTS  # There cannot be more knots than values in any case.
        n_knots = min(whole_number("k", k, 3, _MOST_KNOTS), len(distinct))
        knots = np.interp(
            np.linspace(0, len(distinct) - 1, n_knots), np.arange(len(distinct)), distinct
        )
        spline = _cardinal((knots - knots[0]) / np.ptp(knots), period is not None)
        # The means come from the powers of x within each piece.
        piece = np.clip(np.searchsorted(knots, x, side="right") - 1, 0, n_knots - 2)
        within = (x - knots[piece]) / np.ptp(knots)
        powers = [np.full(len(x), 1 / len(x)) if repeats is None else repeats / repeats.sum()]
        for _ in range(3):
            powers.insert(0, powers[0] * within)
        moments = [np.bincount(piece, each, n_knots - 1) for each in powers]
        means = np.einsum("pi,pij->j", moments, spline.c)
        return _Spline(
            knots, _cardinal_values(n_knots, period is not None), period is not None, means
        )

    def bends(self, flat: list[Array]) -> tuple[Array, Array]:
        """Return the eigenvectors of ∫f''² that are orthogonal to some others, and their penalties.

        Evenly spaced knots give the smoothest a penalty of 1, and other knots are scaled to match
        in the median. A far value makes one direction all but free, and so leaves the rest alone.
        """
        rest = null_space(flat)
        unit = (self.knots - self.knots[0]) / np.ptp(self.knots)
        # The penalties can span twenty orders, which only their roots keep the digits of.
        _, roots, vectors = np.linalg.svd(_penalty_root(unit, self.is_cyclic) @ rest, False)
        if not len(roots):
            return rest, roots
        even = np.linalg.svd(
            _penalty_root(np.linspace(0, 1, len(unit)), self.is_cyclic), compute_uv=False
        )
        even = even[: len(roots)] / even[len(roots) - 1]
        return (rest @ vectors.T)[:, ::-1], ((roots / np.median(roots / even)) ** 2)[::-1]


def learn_curve(
    x: Array,
    repeats: Array | None,
    k: float = 10,
    period: float | None = None,
    select: float = False,
    *,
    constant: float = False,
) -> Learnt:
    """Find a centred spline: its penalised columns and then, unless it is cyclic, a line."""
    spline = _Spline.of(x, repeats, k, period)
    flat: list[Array] = [np.ones(len(spline.means))]
    if period is None:
        flat.append((spline.knots - spline.knots[0]) / np.ptp(spline.knots))
    vectors, penalties = spline.bends(flat)
    coef = vectors * np.sqrt(len(spline.knots) / penalties)
    if period is None:
        centre = mean(x, repeats)
        line = (spline.knots - centre) / mean((x - centre) ** 2, repeats) ** 0.5
        coef = np.column_stack([coef, line])
    values = spline.values @ (coef - spline.means @ coef)
    return {
        "knots": spline.knots,
        "values": values,
        "cyclic": period is not None,
        "constant": constant,
        "select": bool(select),
    }


def learn_bends(
    x: Array, repeats: Array | None, k: float = 10, period: float | None = None
) -> Learnt:
    """Find the penalised columns of a group's curve, which are orthogonal to its line."""
    learnt = learn_curve(x, repeats, whole_number("k", k, 3, _MOST_GROUP_KNOTS), period)
    if period is not None:
        return learnt
    if learnt["values"].shape[1] < 2:
        raise ValueError("the column has only two values, so it has no curve. Write (x | g).")
    line = (x - mean(x, repeats)) / mean((x - mean(x, repeats)) ** 2, repeats) ** 0.5
    shares = np.full(len(x), 1 / len(x)) if repeats is None else repeats / repeats.sum()
    values, slopes = learnt["values"], factored(x, learnt).tdot(shares * line)
    return learnt | {"values": (values - np.outer(values[:, -1], slopes))[:, :-1]}


def _with_constant(columns: Array, constant: float, value: float = 1.0) -> Array:
    return np.column_stack([columns, np.full(len(columns), value)]) if constant else columns


def _pieces(x: Array, knots: Array, values: Array, cyclic: bool) -> Margin:
    """Place rows on the splines that take some values at the knots."""
    if len(x) > _PROBE and len(pd.unique(x[:: len(x) // _PROBE])) < _PROBE / 2:
        codes, distinct = pd.factorize(x, use_na_sentinel=False)
        if len(distinct) < _PROBE:
            return Margin(codes, _pieces(distinct, knots, values, cyclic).times()[:, None])
    spline = CubicSpline(knots, values, bc_type="periodic" if cyclic else "natural")
    if cyclic:
        x = knots[0] + (x - knots[0]) % np.ptp(knots)
    # Beyond each end there is one more piece, which is a straight line.
    table = np.zeros((len(knots) + 1, 4, values.shape[1]))
    table[1:-1] = spline.c[::-1].transpose(1, 0, 2)
    table[[0, -1], 0] = values[[0, -1]]
    table[[0, -1], 1] = spline(knots[[0, -1]], nu=1)
    pieces = np.searchsorted(knots, x, side="right")
    within = x - np.append(knots[0], knots).take(pieces)
    return Margin(pieces, table, within.clip(-_FARTHEST, _FARTHEST))


def factored(x: Array, learnt: Learnt) -> Tensor:
    """Return the columns of a curve or a surface in factored form, less any constant."""
    margins = learnt.get("margins", [learnt])
    columns = x.reshape(len(x), len(margins)).T
    found = [
        _pieces(own, margin["knots"], margin["values"], margin["cyclic"])
        for own, margin in zip(columns, margins, strict=True)
    ]
    return Tensor(tuple(found), learnt.get("means", np.zeros(found[0].table.shape[2])))


def written(x: Array, **learnt: Any) -> Array:
    """Evaluate the columns of a curve or a surface."""
    return _with_constant(factored(x, learnt).toarray(), learnt.get("constant", False))


def curve_penalties(learnt: Learnt) -> Array:
    """Penalise every column alike, but for the line, which ``select`` gives its own penalty."""
    penalties = np.ones((1, learnt["values"].shape[1]))
    penalties[0, -1] = float(learnt["cyclic"])
    if learnt.get("select") and not learnt["cyclic"]:
        penalties = np.vstack([penalties[penalties.any(axis=1)], 1 - penalties])
    return _with_constant(penalties, learnt.get("constant", False), 0.0)


def _margin(
    x: Array, repeats: Array | None, k: float, period: float, centred: bool
) -> tuple[Learnt, Array]:
    """Return one margin, rotated to make its penalty diagonal, and that diagonal.

    The constant comes first, unless the margin is ``centred``.
    """
    spline = _Spline.of(x, repeats, k, period or None)
    size = len(spline.means)
    flat = [spline.means if centred else np.ones(size)]
    if not period:
        line = (spline.knots - spline.knots[0]) / np.ptp(spline.knots)
        line -= line @ flat[0] / flat[0].sum()
        flat.append(line / np.linalg.norm(line))
    vectors, sizes = spline.bends(flat)
    coef = np.sqrt(size) * np.column_stack([*flat[1:], vectors])
    sizes = np.append(np.zeros(len(flat) - 1), sizes)
    if not centred:
        coef = np.column_stack([np.ones(size), coef])
        sizes = np.append(0.0, sizes)
    return {"knots": spline.knots, "values": spline.values @ coef, "cyclic": bool(period)}, sizes


def _learn_tensor(
    x: Array, repeats: Array | None, k: Any, period: Any, constant: float, centred: bool
) -> Learnt:
    """Find a tensor product, with a penalty for each margin as in mgcv."""
    x = x.reshape(len(x), -1)
    n_margins = x.shape[1]
    periods = [0] * n_margins if period is None else np.ravel(period).tolist()
    if n_margins > _MOST_MARGINS:
        raise ValueError(f"a surface has up to {_MOST_MARGINS} columns.")
    if np.size(k) not in (1, n_margins) or len(periods) != n_margins:
        raise ValueError(
            "k is one number or one for each column, and "
            "period has one for each, such as c(0, 365), where 0 means no cycle."
        )
    settings = zip(x.T, np.broadcast_to(k, n_margins).tolist(), periods, strict=True)
    found = [_margin(own, repeats, n_knots, cycle, centred) for own, n_knots, cycle in settings]
    margins = [margin for margin, _ in found]
    whole_number("the number of its columns", np.prod([len(sizes) for _, sizes in found]), 1)
    grids = np.meshgrid(*(sizes for _, sizes in found), indexing="ij")
    penalties = np.reshape(grids, (n_margins, -1))
    means: Array = np.zeros(grids[0].size)
    if not centred:
        shares = np.full(len(x), 1 / len(x)) if repeats is None else repeats / repeats.sum()
        means = factored(x, {"margins": margins, "means": means[1:]}).tdot(shares)
        penalties = penalties[:, 1:]
    penalties = _with_constant(penalties[penalties.any(axis=1)], constant, 0.0)
    return {"margins": margins, "means": means, "penalties": penalties, "constant": constant}


def learn_surface(
    x: Array, repeats: Array | None, k: Any = 5, period: Any = None, *, constant: float = False
) -> Learnt:
    """Find the basis of ``te``, which is centred as a whole."""
    return _learn_tensor(x, repeats, k, period, constant, centred=False)


def learn_interaction(
    x: Array, repeats: Array | None, k: Any = 5, period: Any = None, *, constant: float = False
) -> Learnt:
    """Find the basis of ``ti``. Its margins are centred, which leaves out their main effects."""
    return _learn_tensor(x, repeats, k, period, False, centred=True)
