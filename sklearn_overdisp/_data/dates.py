"""Dates that are written as text, and the clock by which a column's times are read."""

import contextlib
import datetime
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from .._typing import Array
from .columns import Table
from .series import Coded, as_days

NUMBERS = "numbers"
DURATIONS = "durations"
_DATES = "dates"
_ZONED = "dates in the time zone "
_SECONDS_IN_A_DAY = 86_400
_DATEUTIL_FILE = re.compile(r"tzfile\('(?:.*zoneinfo/)?(.*)'\)")
# Without the year in front or the month's name, nothing tells the day from the month.
_UNAMBIGUOUS = re.compile(r"\s*\d{4}|.*[A-Za-z]{3}.*\d{4}")


def holds_moments(column: Any) -> bool:
    """Tell whether a column holds days or moments, and not periods or durations."""
    is_date = isinstance(column, Coded) and column.kind == "date"
    return is_date and isinstance(column.levels[0], datetime.date | np.datetime64)


def _moment(text: str, label: str) -> pd.Timestamp:
    try:
        if _UNAMBIGUOUS.match(text):
            return pd.Timestamp(text)
    except ValueError:
        pass
    raise ValueError(f'{label} {text!r} is not a date with its year first, such as "2020-03-01".')


def written_days(texts: Iterable[str], label: str, like: Coded | None = None) -> Array:
    """Return the days since 1970 of some text, by the clock of the column ``like``."""
    zone = like and getattr(like.levels[0], "tzinfo", None)
    moments = (_moment(text, label) for text in texts)
    return as_days([m.tz_convert(zone) if m.tz and zone else m for m in moments], label)


def day_as_text(days: float) -> str:
    """Write some days since 1970 as a date, with its time of day if it has one."""
    if np.isinf(days):
        return str(days).replace("inf", "Inf")
    return str(pd.to_datetime(days, unit="D").round("s")).removesuffix(" 00:00:00")


def read_dates(column: Any, label: str) -> Coded:
    """Return the day of each moment by its own clock, or the day that each text names."""
    if not isinstance(column, Coded):
        if np.isnan(column).all():  # Nothing shows what an empty column would have held.
            return Coded(np.full(len(column), -1), [datetime.date(1970, 1, 1)], "date")
        raise ValueError(f"{label} the argument must be dates or text, not numbers.")
    is_date = column.kind == "date"
    days = (
        as_days(column.levels, label) if is_date else written_days(map(str, column.levels), label)
    )
    recode, distinct = pd.factorize(np.floor(days))
    levels = distinct.astype("datetime64[D]").tolist()
    return Coded(np.append(recode, -1)[column.codes], levels, "date")


def clock_of(value: Any) -> str:
    """Say what kind of time a value is, in words that differ wherever its days would."""
    if isinstance(value, datetime.timedelta):
        return DURATIONS
    zone = getattr(value, "tzinfo", None)
    if zone is None:
        return _DATES
    if (fixed := zone.utcoffset(None)) is not None:  # UTC has many names.
        zone = datetime.timezone(fixed)
    return _ZONED + _DATEUTIL_FILE.sub(r"\1", str(zone))


def _in_zone(moment: pd.Timestamp, clock: str) -> pd.Timestamp:
    """Put a moment on a fit's clock. One without a zone keeps its time of day."""
    zone = clock.removeprefix(_ZONED)
    if zone != clock:
        with contextlib.suppress(KeyError, ValueError):  # Not every zone can be found by its name.
            if moment.tz:
                return moment.tz_convert(zone)
            return moment.tz_localize(zone, ambiguous=False, nonexistent="shift_forward")
    return moment


def from_days(days: float, clock: str) -> pd.Timestamp | pd.Timedelta:
    """Return the moment, or the duration, that a fit read as a number of days."""
    duration = pd.Timedelta(np.timedelta64(round(days * _SECONDS_IN_A_DAY), "s"))
    if clock == DURATIONS:
        return duration
    return _in_zone(pd.Timestamp(0).as_unit("s") + duration, clock)


def from_text(text: str, clock: str, label: str) -> pd.Timestamp | pd.Timedelta:
    """Return the moment, or the duration, that some text names."""
    return pd.Timedelta(text) if clock == DURATIONS else _in_zone(_moment(text, label), clock)


def check_clock(name: str, fitted: str, given: str) -> None:
    """Raise if a column's new values would be read on another scale than the fit's were."""
    are_dates = given.startswith(_DATES) and fitted.startswith(_DATES)
    if given == fitted or (are_dates and _DATES in (given, fitted)):  # No zone means any clock.
        return
    remedy = "Give it the type that it had. pandas.to_datetime makes dates."
    if fitted.startswith(_ZONED) and given.startswith(_ZONED):
        remedy = (
            f"Use .dt.tz_convert({fitted.removeprefix(_ZONED)!r}) for the same moments, or "
            ".dt.tz_localize(None) for each row's own clock."
        )
    raise ValueError(f"Column {name!r} holds {given}, but in fit it held {fitted}. {remedy}")


def refuse_mixed_zones(columns: Iterable[Any], label: str) -> None:
    """Raise if some columns' clocks differ, so that their days do not compare."""
    clocks = {clock_of(each.levels[0]) for each in columns if holds_moments(each)} - {_DATES}
    if len(clocks) > 1:
        raise ValueError(
            f"{label} there are {' and '.join(sorted(clocks))}. Give them one zone with "
            ".dt.tz_convert, or use .dt.tz_localize(None) for each column's own clock."
        )


def check_clocks(table: Table, clocks: dict[str, str]) -> None:
    """Do as `check_clock` does, for the columns of some new rows."""
    for name in clocks.keys() & table.positions.keys():
        if table.columns is None and clocks[name] == NUMBERS:
            continue
        column = table.column(table.positions[name])
        if isinstance(column, Coded):
            if column.kind == "date":
                check_clock(name, clocks[name], clock_of(column.levels[0]))
        elif clocks[name] != NUMBERS and not pd.isna(column).all():
            check_clock(name, clocks[name], NUMBERS)


def clipped(table: Table, name: str, low: float, high: float) -> Table:
    """Hold a column of numbers or dates within a range, which for dates is in days."""
    column = table.column(j := table.positions[name])
    if not isinstance(column, Coded):
        is_within = not ((column < low) | (column > high)).any()
        return (
            table if is_within else table.with_column(j, np.clip(column.astype(float), low, high))
        )
    if column.kind != "date":
        return table
    days, clock = as_days(column.levels, name), clock_of(column.levels[0])
    levels: Any = [from_days(each, clock) for each in days.clip(low, high)]
    return (
        table
        if low <= days.min() and days.max() <= high
        else table.with_column(j, column._replace(levels=levels))
    )
