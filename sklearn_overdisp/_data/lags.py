"""Make a time series' lags into columns, so that its rows stay independent."""

import re
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import narwhals.stable.v1 as nw
import numpy as np
import pandas as pd

from .._typing import Array, Data, Indices
from .columns import in_memory, is_frame
from .frames import header_of, read_column
from .headers import find_column
from .series import Coded, as_days, as_numbers
from .subgroups import read_subgroups, subgroup_codes

MOST_LAGS = 1_000
_SECONDS_IN_A_DAY = 86_400


def lag_name(column: str, lag: int) -> str:
    """Return the name of one of a column's lags."""
    return f"{column}_lag{lag}"


def without_lag(name: str) -> str:
    """Return the column that a name is a lag of, or else the name itself."""
    return re.sub(r"_lag\d+$", "", name)


def lags_among(names: Iterable[str], column: str) -> list[str]:
    """Return those names that are a column's lags."""
    return [each for each in names if each != column == without_lag(each)]


def _ticks(moments: list[Any], label: str) -> Indices:
    """Return some dates as whole numbers: of months if they are so spaced, or else of seconds."""
    days = as_days(moments, label)
    clock = pd.to_datetime(days, unit="D").round("s")
    if np.ptp(days % 1) > 0.1 / _SECONDS_IN_A_DAY:
        if getattr(moments[0], "tzinfo", None):  # A change of the clocks repeats or skips an hour.
            days = as_days(pd.to_datetime(moments, utc=True), label)
    elif clock.day.nunique() == 1 or clock.is_month_end.all():
        return np.asarray(12 * clock.year + clock.month, np.int64)
    return np.round(days * _SECONDS_IN_A_DAY).astype(np.int64)


def _periods(X: Data, time: Any, series: Indices) -> Indices:
    """Return each row's period, counted from the first of its series."""
    if time is None:
        return pd.Series(series).groupby(series).cumcount().to_numpy()
    column = read_column(X, find_column(time, *header_of(X), "time"))
    label = f"The time column {time!r}"
    is_date = isinstance(column, Coded) and column.kind == "date"
    times: Any = column.codes if is_date else as_numbers(column, label)
    if (times < 0).any() if is_date else not np.isfinite(times).all():
        raise ValueError(f"{label} has missing values. Drop those rows.")
    times = pd.Series(_ticks(column.levels, label)[times] if is_date else times)
    since = (times - times.groupby(series).transform("min")).to_numpy()
    step = 1
    if is_date and since.any():
        gaps = np.diff(since[np.lexsort((since, series))])
        step = gaps[gaps > 0].min()
    periods = np.round(since / step)
    if np.abs(since / step - periods).max(initial=0.0) > 1e-9:
        raise ValueError(f"{label} must hold whole numbers, or dates at a regular step.")
    return np.asarray(periods, np.int64)


def _with_columns(X: Data, columns: dict[str, Array], dropped: list[str]) -> Data:
    if isinstance(X, pd.DataFrame):
        kept = X.drop(columns=dropped)
        return pd.concat([kept, pd.DataFrame(columns, X.index)], axis=1)
    frame = nw.from_native(X, eager_only=True).drop(dropped)
    made = (nw.new_series(k, v, backend=frame.implementation) for k, v in columns.items())
    gaps = (nw.when(~nw.col(name).is_nan()).then(nw.col(name)).alias(name) for name in columns)
    return frame.with_columns(*made).with_columns(*gaps).to_native()


def add_lags(
    X: Data,
    columns: str | Sequence[str],
    max_lag: int,
    *,
    time: str | None = None,
    by: str | Sequence[str] | None = None,
) -> Data:
    """Add a column for each lag of some others, for a formula's ``lagged()``.

    Parameters
    ----------
    X : data frame
        The series. It is not changed.
    columns : str or list of str
        The numeric columns to take the lags of.
    max_lag : int
        The longest lag, in periods.
    time : str, default=None
        The column of times: whole numbers, or dates at a regular step. The rows may then be in any
        order, and a time that is absent gives a gap. By default the rows are consecutive.
    by : str or list of str, default=None
        The columns that tell separate series apart, such as cities.

    Returns
    -------
    data frame
        A copy with ``x_lag0`` to ``x_lag{max_lag}`` for each x, in place of any that it had. Each
        series starts with gaps, so fit it with ``handle_missing="drop"``.

    Examples
    --------
    >>> import pandas as pd
    >>> from sklearn_overdisp import add_lags
    >>> X = pd.DataFrame({"day": [1, 2, 4], "heat": [20, 25, 30]})
    >>> add_lags(X, "heat", 1, time="day")["heat_lag1"].tolist()
    [nan, 20.0, nan]
    """
    if not is_frame(X := in_memory(X)):
        raise ValueError("add_lags needs a data frame, since it names the columns that it adds.")
    if (
        isinstance(max_lag, bool)
        or not isinstance(max_lag, Integral)
        or not 0 <= max_lag <= MOST_LAGS
    ):
        raise ValueError(
            f"max_lag must be a whole number from 0 to {MOST_LAGS:,}, not {max_lag!r}."
        )
    header = header_of(X)
    series = (
        np.zeros(X.shape[0], np.intp) if by is None else subgroup_codes(read_subgroups(X, by))[0]
    )
    periods = _periods(X, time, series)
    keys = pd.Index(series * (periods.max(initial=0) + max_lag + 1) + periods)
    if keys.has_duplicates:
        raise ValueError(
            f"The time column {time!r} repeats a time, first in row {keys.duplicated().argmax()} "
            "(counting from 0). If there are several series, name them with by=."
        )
    sources = [keys.get_indexer(keys - lag) for lag in range(max_lag + 1)]
    made, former = {}, []
    for key in [columns] if isinstance(columns, str | Integral) else columns:
        name = header.names[j := find_column(key, *header, "columns")]
        values = np.append(as_numbers(read_column(X, j), f"Column {name!r}"), np.nan)
        made |= {lag_name(name, lag): values[rows] for lag, rows in enumerate(sources)}
        former += lags_among(header.names, name)
    return _with_columns(X, made, former)
