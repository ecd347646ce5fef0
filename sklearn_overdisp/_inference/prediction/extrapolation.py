"""Warn of predictions that the training rows give no ground for."""

import math
from typing import Any

import numpy as np

from ..._backends.design import Design
from ..._data.columns import Table
from ..._data.series import as_numbers
from ..._fitting.support.separation import FAR
from ..._typing import Array, Indices, Mask
from ..._warnings import DataWarning, counted, listing, rounded, warn
from ..fitted import Fitted, NewRows
from .delta import along_aliases

# A rate is absurd if it lies this factor beyond the highest or the lowest that was fitted.
_ABSURD = math.log(100)
# A column is to blame if bringing it back into its range moves the rate by this factor.
_TO_BLAME = math.log(2)
# The blame is judged on this many of the worst rows, among this many of their furthest columns.
_MOST_ROWS = 200
_MOST_COLUMNS = 30
# A log rate this far below the lowest fitted one is a separated row's, whatever else it has.
_VANISHED = 15.0


def log_rate_excess(fitted: Fitted, log_mean: Array, offset: Array | None) -> Array | None:
    """Return how far each row's log rate lies beyond the absurd, or None if no row's does."""
    if fitted.log_rates is None:
        return None
    low, high = fitted.log_rates[0] - _ABSURD, fitted.log_rates[1] + _ABSURD
    with np.errstate(invalid="ignore"):  # A row without exposure has no rate.
        rate = log_mean if offset is None else log_mean - offset
    if not len(rate) or (rate[rate.argmin()] >= low and rate[rate.argmax()] <= high):
        return None
    return np.asarray(np.fmax(np.fmax(rate - high, low - rate), 0.0))


def _log_rates(fitted: Fitted, table: Table) -> Array:
    with np.errstate(all="ignore"):
        return fitted.log_mean(NewRows(fitted.schema.encode(table), None))


def _beyond_range(fitted: Fitted, table: Table) -> dict[str, Array]:
    """Return, for the numeric columns that leave their range, how many ranges away each row is."""
    found = {}
    for name in (name for name in fitted.ranges if name in fitted.schema.quantities):
        low, high = fitted.ranges[name]
        values = as_numbers(table.column(table.positions[name]), f"Column {name!r}", True)
        distance = np.maximum(np.maximum(values - high, low - values), 0.0)
        if distance.any():
            found[name] = distance / (high - low or 1.0)
    return found


def warn_of_extrapolation(fitted: Fitted, table: Table, excess: Array, within: str = "") -> None:
    """Name the columns that lie outside their range, where that is why a rate is absurd."""
    assert fitted.log_rates is not None
    rows: Indices = np.flatnonzero(excess)
    distances = _beyond_range(fitted, table.take(rows)) if len(rows) else {}
    if not distances:
        return
    rows = rows[sum(distances.values()) > 0]
    worst = rows[np.argsort(-excess[rows], kind="stable")[:_MOST_ROWS]]
    table = table.take(worst)
    at = table.positions
    suspects = sorted(distances, key=lambda name: -distances[name].max())[:_MOST_COLUMNS]
    rates = _log_rates(fitted, table)
    shifts = []
    way = np.where(rates > np.mean(fitted.log_rates), 1.0, -1.0)
    for name in suspects:
        held = np.clip(
            as_numbers(table.column(at[name]), "", True).astype(float), *fitted.ranges[name]
        )
        try:
            shifts.append(way * (rates - _log_rates(fitted, table.with_column(at[name], held))))
        except ValueError:  # As where the formula has log(a - b), and a is now below b.
            shifts.append(np.zeros(len(rates)))
    moves = np.nan_to_num(shifts, nan=np.inf)
    blamed = np.flatnonzero(np.maximum(moves, 0.0).sum(axis=0) > _TO_BLAME)
    if not len(blamed):
        return
    columns = [suspects[k] for k in moves.argmax(axis=0)[blamed]]
    row, name = blamed[0], columns[0]
    names = list(dict.fromkeys(columns))
    with np.errstate(over="ignore"):
        rate, least, most = (rounded(each, 3) for each in np.exp([rates[row], *fitted.log_rates]))
    value, low, high = (
        rounded(v, 4)
        for v in (as_numbers(table.column(at[name]), "", True)[row], *fitted.ranges[name])
    )
    warn(
        f"Some predictions are absurd, because they extrapolate in {listing(names)}. In row "
        f"{worst[row]}{within} (counting from 0), {names[0]!r} is {value} and the rate {rate}. The "
        f"fit saw {low} to {high}, and rates of {least} to {most}. Look for a code such as 999 "
        "that stands for a missing value, or hold the column within its range: in a formula, with "
        f"clip({names[0]}).",
        DataWarning,
    )


def _involves_a_factor(fitted: Fitted, slots: Any) -> bool:
    return any(t.factors and np.isin(t.slots, slots).any() for t in fitted.schema.every_term)


def _matters(fitted: Fitted, design: Design, rows: Indices, needed: Mask | None) -> Mask:
    """Mark those of some rows that are needed, and are not separated."""
    with np.errstate(all="ignore"):
        log_rates = fitted.log_mean(NewRows(design.take(rows), None))
    matters = log_rates > (fitted.log_rates or [0.0])[0] - _VANISHED
    return matters if needed is None else matters & needed[rows]


def _start(rows: Indices, within: str) -> str:
    return (
        f"The training rows do not determine the prediction in {counted(len(rows), 'row')}; the "
        f"first is row {rows[0]}{within} (counting from 0)."
    )


def _check_absorbed(fitted: Fitted, design: Design, needed: Mask | None, within: str) -> None:
    """Report rows whose levels no training rows connect."""
    effects, handle_unknown = fitted.absorbed, fitted.schema.handle_unknown
    assert effects is not None
    rows = np.flatnonzero(effects.undetermined(design.load()))
    if len(rows) and fitted.parts[0].n_separated:
        rows = rows[fitted.log_mean(NewRows(design.take(rows), None)) > 1 - FAR]
    if len(rows) and (matters := _matters(fitted, design, rows, needed)).any():
        message = (
            f"{_start(rows[matters], within)} Either no rows connect its absorbed levels, or it "
            "has a new value of a term that they determine. Set handle_unknown='average' to "
            "accept that."
        )
        if handle_unknown == "error":
            raise ValueError(message)
        warn(message, DataWarning)


def check_estimable(
    fitted: Fitted, design: Design, needed: Mask | None, within: str = "", mean_only: bool = False
) -> None:
    """Report rows whose prediction depends on which terms the fit left out as redundant."""
    handle_unknown = fitted.schema.handle_unknown
    if handle_unknown == "average":
        return
    if fitted.effects.has_constant:
        _check_absorbed(fitted, design, needed, within)
        return
    for k, part in enumerate(fitted.linear_parts):
        # What only the positive counts leave open has nothing to do with new combinations.
        role = fitted.specified.parts[k]
        is_skipped = role.events_only or (mean_only and role.name == "theta")
        if is_skipped or not part.alias_directions.size:
            continue
        rows, aliases = along_aliases(fitted, design, k)
        if not len(rows):
            continue
        matters = _matters(fitted, design, rows, needed)
        if not matters.any():
            continue
        slots = part.aliased[np.unique(aliases[matters].indices)]
        if np.isin(slots, fitted.schema.gap_slots).all():  # Gaps that the fit saw only together.
            continue
        message = (
            f"{_start(rows[matters], within)} The fit never saw such a combination of values, and "
            f"so left out {listing(fitted.schema.names_in(slots))}. Another reference level or "
            "order of columns would predict another number. Merge levels or drop the term, or set "
            "handle_unknown='average' to accept that."
        )
        if handle_unknown == "error" and _involves_a_factor(fitted, slots):
            raise ValueError(message)
        warn(message, DataWarning)
        return
