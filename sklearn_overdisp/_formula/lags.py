"""``lagged()``: a column's lags, each through one basis, with coefficients smooth over the lags.

That is the cross-basis of Gasparrini, Armstrong and Kenward (2010).
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.interpolate import BSpline

from .._data.columns import Table
from .._data.lags import lag_name
from .._data.series import as_numbers
from .._typing import Array, Mask
from .bases import Learnt, natural_splines, whole_number
from .syntax import Node


def at_lag(node: Node, lag: int, column: str) -> Node:
    """Return a node in which a column is replaced by one of its lags."""
    if node.op == "name" and node.value == column:
        return replace(node, value=lag_name(node.value, lag))
    return replace(node, args=tuple(at_lag(each, lag, column) for each in node.args))


def learn_lags(x: Array, repeats: Array | None, max_lag: float, df: float | None = None) -> Learnt:
    """Find the basis over the lags: a natural spline, whose knots are dlnm's ``logknots``."""
    lags = np.arange(max_lag + 1)
    basis = np.eye(len(lags))
    if df == 1:
        basis = np.ones((len(lags), 1))
    elif df is not None and (df := whole_number("df", df, 1, len(lags))) < len(lags):
        inner = np.exp((1 + np.log(max_lag)) * np.arange(1, df - 1) / (df - 1) - 1)
        knots = np.concatenate([np.zeros(4), inner, np.full(4, max_lag)])
        basis = BSpline(knots, natural_splines(knots, 0), 3)(lags)
    return {"basis": basis, "width": x.size // len(x), "is_free": basis.shape[1] == len(lags)}


def crossed(by_lag: Iterable[Array], basis: Array, width: int, **_: Any) -> Array:
    """Sum each lag's columns, times its row of the basis. That row varies fastest."""
    stacked = np.array([each.reshape(len(each), width).T for each in by_lag])
    products: Array = np.tensordot(stacked, basis, (0, 0))
    return products.transpose(1, 0, 2).reshape(stacked.shape[2], width * basis.shape[1])


def suffixes(learnt: Learnt) -> list[str]:
    """Name the columns as dlnm does, or after their lags if each is free."""
    n_columns = learnt["basis"].shape[1]
    lags = [f"lag{n}" if learnt["is_free"] else f"l{n + 1}" for n in range(n_columns)]
    values = [f"v{n + 1}." for n in range(learnt["width"])] if learnt["width"] > 1 else [""]
    return [f"[{value}{lag}]" for value in values for lag in lags]


def refuse_stale_lags(table: Table, name: str, lags: Sequence[str], needed: Mask | None) -> None:
    """Raise if a column was changed after its lags were made, which would change nothing."""
    if name not in table.positions:
        return
    x, first = (
        as_numbers(table.column(table.positions[each]), f"Column {each!r}", dates=True)
        for each in (name, lags[0])
    )
    differs = np.abs(x - first) > 1e-6 * np.abs(first)
    if (gap := table.gap_in([name, lags[0]])) is not None:
        differs &= ~gap
    if (differs if needed is None else differs & needed).any():
        raise ValueError(
            f"{name!r} differs from {lags[0]!r}, and the model reads only the lags. After a change "
            f"to {name!r}, make them again with add_lags(X, {name!r}, {len(lags) - 1})."
        )
