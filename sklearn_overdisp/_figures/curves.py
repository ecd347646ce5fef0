"""Figures of predictions or effects along one column, or along its lags."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from .._reporting.prose import label_text
from .style import COLOURS, GUIDE, colour, log_axis, new_axes, side_legend, wrapped

# A curve that spans this factor gets a log axis.
_WIDE = 30
_MOST_TICKS = 16

Curves = dict[str, pd.DataFrame]


def _split_curves(table: pd.DataFrame, along: int) -> tuple[Curves, str | None]:
    """Split a table into curves along one level of its index. Return the legend's title too."""
    levels = table.index.to_frame(index=False)
    others = levels.iloc[:, [k for k in range(levels.shape[1]) if k != along]]
    table = table.set_axis(table.index.get_level_values(along))
    if others.columns.empty:
        return {"": table}, None
    texts = others.map(label_text)
    labels = texts.agg(", ".join, axis=1)
    title = ", ".join(str(name) for name in others if name != "term")
    return {label: table[(labels == label).to_numpy()] for label in labels.unique()}, title


def _level_to_draw(analysis: Any, index: "pd.Index[Any]") -> int:
    """Return the level of an index to draw along: for a term, any number or time that varies."""
    for k, name in list(enumerate(index.names))[1:] if index.names[0] == "term" else ():
        if index.get_level_values(k).dtype.kind in "fM" or analysis._timeline(name):
            return k
    return index.nlevels - 1


def _dodged(k: int, n_curves: int) -> float:
    """Return how far one curve's points lie beside their place, in units of the places' spacing."""
    return (k + 0.5) / n_curves - 0.5


def _bands(ax: Axes, curves: Curves) -> list[Any]:
    handles = []
    for k, part in enumerate(curves.values()):
        ends = part["ci_lower"], part["ci_upper"]
        ax.fill_between(part.index, *ends, color=colour(k), alpha=0.18, linewidth=0)
        style = ("-", "--", ":")[k // len(COLOURS) % 3]
        handles += ax.plot(part.index, part["prediction"], style, color=colour(k))
    return handles


def _periods(ax: Axes, curves: Curves, places: "pd.Index[Any]", reference: Any) -> list[Any]:
    """Draw points with time running across. Numbers keep their distances."""
    is_number = all(isinstance(place, Real) for place in places)
    x = places.to_numpy(float) if is_number else np.arange(len(places), dtype=float)
    spacing = np.diff(np.sort(x)).min() if len(x) > 1 else 1.0
    step = -(-len(x) // _MOST_TICKS)
    labels = list(map(label_text, places[::step]))
    slant: dict[str, Any] = {"rotation": 35, "ha": "right"} if sum(map(len, labels)) > 45 else {}
    ax.set_xticks(x[::step], [wrapped(e, 20) for e in labels], parse_math=False, **slant)
    is_reference = np.array([place == reference for place in places])
    handles = []
    for k, part in enumerate(curves.values()):
        own, y = x + 0.3 * spacing * _dodged(k, len(curves)), part["prediction"].to_numpy()
        ax.vlines(own, part["ci_lower"], part["ci_upper"], color=colour(k))
        handles += ax.plot(own, y, "o-", color=colour(k), markersize=5, linewidth=0.8)
        if is_reference.any():
            ax.plot(own[is_reference], y[is_reference], "o", color=colour(k), mfc="white", zorder=3)
    return handles


def _levels(ax: Axes, curves: Curves, labels: list[str]) -> list[Any]:
    ax.set_yticks(range(len(labels)), labels, parse_math=False, fontsize="small")
    ax.set_ylim(len(labels) - 0.5, -0.5)
    handles = []
    for k, part in enumerate(curves.values()):
        y = np.arange(len(labels)) + 0.7 * _dodged(k, len(curves))
        ax.hlines(y, part["ci_lower"], part["ci_upper"], color=colour(k))
        handles += ax.plot(part["prediction"], y, "o", color=colour(k), markersize=5)
    return handles


def effect_curves(
    analysis: Any,
    column: str | int,
    values: Any = None,
    *,
    versus: Any = None,
    by: str | int | None = None,
    confidence: float = 0.95,
    rate: bool = False,
    ratio: bool = False,
    at: Mapping[Any, Any] | None = None,
    average: str = "rows",
    per: float = 1.0,
    ax: Axes | None = None,
) -> Axes:
    """Draw predictions or effects: curves with bands for a number, and points for a factor.

    A factor of numbers, of dates or of ordered levels runs across, as time does in an event study
    or a trial's visits. Its ratios have the reference period among them, as an open circle.

    Parameters
    ----------
    analysis : Analysis
        From `analyze`.
    column, values, by, confidence, rate, at, average, per
        As in ``Analysis.adjusted_predictions``, whose table is drawn.
    versus, ratio
        With either, the table of ``Analysis.marginal_effects`` is drawn instead.
    ax : matplotlib Axes, default=None
        Where to draw; a new figure by default.

    Returns
    -------
    matplotlib Axes
        The axes. They are logarithmic for ratios, and for curves that span a factor of 30.
    """
    settings = {"by": by, "confidence": confidence, "rate": rate, "at": at, "average": average}
    what = "rate" if rate or average == "balanced" else "count"
    what += f" per {per:,.10g}" * (per != 1)
    if is_effect := ratio or versus is not None:
        if timeline := analysis._timeline(column):
            versus = timeline[1] if versus is None else versus
            values = timeline[0] if values is None else values
        table = analysis.marginal_effects(
            column, values, versus=versus, ratio=ratio, per=per, **settings
        )
        what = "Rate ratio" if ratio else f"Difference in {what}"
        what += f" against {label_text(versus)}" * (versus is not None)
    else:
        table = analysis.adjusted_predictions(column, values, per=per, **settings)
        what = f"Expected {what}"
    table = table.rename(columns={"effect": "prediction"})
    along = 0 if versus is not None else _level_to_draw(analysis, table.index)
    curves, legend = _split_curves(table, along)
    places = next(iter(curves.values())).index
    means = table["prediction"][table["prediction"] > 0]
    logarithmic = ratio or (not is_effect and means.max() > _WIDE * means.min())
    what += " (log scale)" * bool(logarithmic)
    is_periods = places.name != "term" and analysis._timeline(places.name)
    if is_across := is_periods or places.dtype.kind in "fM":
        ax = new_axes(ax, str(places.name), what)
        handles = _periods(ax, curves, places, versus) if is_periods else _bands(ax, curves)
    else:
        labels = [wrapped(level) for level in places]
        lines = max(label.count("\n") + 1 for label in labels)
        height = 1.2 + len(places) * max(0.1 + 0.17 * lines, 0.12 + 0.1 * len(curves))
        title = what if places.name == "term" else f"{what}, by {places.name}"
        ax = new_axes(ax, title, "", (7.5, max(2.5, height)))
        handles = _levels(ax, curves, labels)
    if logarithmic and len(means):
        log_axis(ax, "y" if is_across else "x", with_one=ratio)
    if is_effect:
        (ax.axhline if is_across else ax.axvline)(int(ratio), **GUIDE)
    if legend is not None:
        side_legend(ax, handles, list(curves), legend or None)
    return ax


def lag_response(
    analysis: Any,
    column: str,
    values: Any = None,
    *,
    versus: Any = None,
    confidence: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Draw the rate ratio at each lag of a column in ``lagged()``.

    Each is that of ``analysis.marginal_effects("x_lag3", values, versus=versus, ratio=True)``.

    Parameters
    ----------
    analysis : Analysis
        From `analyze`.
    column : str
        The column whose lags the model has.
    values : float or array-like, default=None
        The values to compare with ``versus``, each with a curve of its own. Without either, the
        ratio is for one unit more.
    versus : float, default=None
        The value that they are compared with.
    confidence : float, default=0.95
        The coverage of the intervals.
    ax : matplotlib Axes, default=None
        Where to draw; a new figure by default.

    Returns
    -------
    matplotlib Axes
        The axes.
    """
    if (values is None) != (versus is None):
        raise ValueError(
            "values and versus go together, as in lag_response(a, 'heat', 30, versus=20)."
        )
    tables = [
        analysis.marginal_effects(lag, values, versus=versus, ratio=True, confidence=confidence)
        for lag in analysis._lags(column)
    ]
    table = pd.concat(tables, keys=range(len(tables))).rename(columns={"effect": "prediction"})
    curves = {"": table.droplevel(1)} if values is None else _split_curves(table, 0)[0]
    what = "for one unit more" if versus is None else f"against {label_text(versus)}"
    ax = new_axes(ax, f"Lag of {column}", f"Rate ratio {what} (log scale)")
    handles = _bands(ax, curves)
    ax.axhline(1, **GUIDE)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    log_axis(ax, "y", with_one=True)
    if values is not None:
        side_legend(ax, handles, list(curves), column)
    return ax
