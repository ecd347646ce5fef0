"""The operators and functions of numbers. A function's signature is the one that a formula uses."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from .._typing import Array

ARITHMETIC: dict[str, Any] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "^": np.power,
    "%%": np.mod,
    "%/%": np.floor_divide,
}
LOGIC: dict[str, Any] = {
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
    "&": np.logical_and,
    "|": np.logical_or,
    "!": np.logical_not,
}


def _of_one(function: np.ufunc) -> Callable[[Array], Array]:
    return lambda x: function(x)


def _log(x: Array, base: Array | None = None) -> Array:
    if base is None:
        return np.log(x)
    return np.select([base == 10, base == 2], [np.log10(x), np.log2(x)], np.log(x) / np.log(base))


def _round(x: Array, digits: Array | float = 0.0) -> Array:
    """As in R, take the nearer of the two candidates, or in a tie the even one."""
    digits = np.floor(digits + 0.5)
    scale = 10.0**digits
    low, high = np.floor(x * scale), np.ceil(x * scale)
    below, above = x - low / scale, high / scale - x
    nearer = np.where((below < above) | ((below == above) & (low % 2 == 0)), low, high) / scale
    has_no_more_digits = digits + (np.frexp(x)[1] - 0.5) * np.log10(2) > 15
    return np.where(digits == 0, np.round(x), np.where(has_no_more_digits, x, nearer))


def _pmin(x: Array, y: Array, *more: Array) -> Array:
    return reduce(np.minimum, (x, y, *more))


def _pmax(x: Array, y: Array, *more: Array) -> Array:
    return reduce(np.maximum, (x, y, *more))


FUNCTIONS: dict[str, Callable[..., Array]] = {
    "log": _log,
    **{
        name: _of_one(getattr(np, name))
        for name in ("log1p", "log2", "log10", "exp", "sqrt", "abs", "floor", "sin", "cos")
    },
    "round": _round,
    "pmin": _pmin,
    "pmax": _pmax,
}
