"""Figures that compare predictions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from .._inference.tests.results import check_choice
from .style import GUIDE, colour, log_axis, new_axes, side_legend, wrapped


def _named(evaluations: Any) -> dict[str, Any]:
    if isinstance(evaluations, Mapping):
        return dict(evaluations)
    if isinstance(evaluations, list | tuple):
        return {f"Model {k}": each for k, each in enumerate(evaluations, 1)}
    return {"Model": evaluations}


def comparison(results: Any, score: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw one score of several models.

    Parameters
    ----------
    results : DataFrame, or a list or dict of Evaluation
        From `cross_compare` or `evaluate`.
    score : str, default=None
        The column to draw. By default it is ``deviance_diff``, with two standard errors each way,
        or ``deviance`` for evaluations.
    ax : matplotlib Axes, default=None
        Where to draw; a new figure by default.

    Returns
    -------
    matplotlib Axes
        The axes.
    """
    table = results
    if not isinstance(results, pd.DataFrame):
        table = pd.DataFrame({name: each.scores() for name, each in _named(results).items()}).T
    score = score or ("deviance_diff" if "deviance_diff" in table else "deviance")
    check_choice("score", score, tuple(table.columns))
    paired = score == "deviance_diff"
    values = table[score].to_numpy(float)
    y = np.arange(len(table))
    label = "Mean deviance above the best model's (± 2 standard errors)" if paired else score
    ax = new_axes(ax, label, "", (7.0, max(1.2 + 0.4 * len(table), 2.2)))
    if paired:
        reach = 2 * table["deviance_diff_se"]
        ax.hlines(y, values - reach, values + reach, color=colour(0))
        ax.axvline(0, **GUIDE)
    ax.plot(values, y, "o", color=colour(0))
    for at in y[~np.isfinite(values)]:
        text = " none" if np.isnan(values[at]) else " infinite"
        ax.text(0, at, text, transform=ax.get_yaxis_transform(), va="center", fontsize="small")
    ax.set_yticks(y, list(map(wrapped, table.index)), parse_math=False)
    ax.set_ylim(len(table) - 0.5, -0.5)
    ax.locator_params("x", nbins=5)
    return ax


def calibration(
    evaluations: Any,
    by: Any = None,
    n_bins: int = 10,
    *,
    confidence: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Draw ``evaluation.calibration_table()``: actual over expected events, with intervals.

    Parameters
    ----------
    evaluations : Evaluation, or a list or dict of them
        From `evaluate`. A dict gives their names.
    by, n_bins, confidence
        As in ``Evaluation.calibration_table``.
    ax : matplotlib Axes, default=None
        Where to draw; a new figure by default.

    Returns
    -------
    matplotlib Axes
        The axes. A calibrated model stays at 1.
    """
    tables = {
        name: each.calibration_table(by, n_bins, confidence=confidence)
        for name, each in _named(evaluations).items()
    }
    first = next(iter(tables.values()))
    if first.index.nlevels > 1:
        tables = {
            k: t.set_axis([", ".join(map(str, b)) for b in t.index]) for k, t in tables.items()
        }
    handles = []
    label = (
        "Predicted rate (log scale)" if by is None else ", ".join(filter(None, first.index.names))
    )
    ax = new_axes(ax, label, "Actual / expected events", (7.5, 4.4))
    bands = pd.Index(list(dict.fromkeys(band for table in tables.values() for band in table.index)))
    for k, table in enumerate(tables.values()):
        x = table["expected"] / table["exposure"]
        if by is not None:
            x = bands.get_indexer(table.index) + 0.6 * ((k + 0.5) / len(tables) - 0.5)
        ax.vlines(x, table["ci_lower"], table["ci_upper"], color=colour(k), alpha=0.6)
        handles += ax.plot(x, table["ratio"], "osD^v"[k % 5], color=colour(k), markersize=5)
    ax.axhline(1, **GUIDE)
    if by is None:
        log_axis(ax, "x")
    else:
        labels = [wrapped(band, 20) for band in bands]
        ax.set_xticks(
            range(len(bands)), labels, parse_math=False, fontsize="small", rotation=35, ha="right"
        )
    if len(tables) > 1:
        side_legend(ax, handles, list(tables))
    return ax


def lorenz(evaluations: Any, *, ax: Axes | None = None) -> Axes:
    """Draw ``evaluation.lorenz_table()``: the share of the events in the lowest predicted rates.

    Parameters
    ----------
    evaluations : Evaluation, or a list or dict of them
        From `evaluate`. A dict gives their names.
    ax : matplotlib Axes, default=None
        Where to draw; a new figure by default.

    Returns
    -------
    matplotlib Axes
        The axes. The further a curve sags, the better its model ranks the rows.
    """
    ax = new_axes(
        ax, "Share of exposure, from the lowest predicted rate", "Share of events", (7.0, 4.4)
    )
    handles, labels = [], []
    for k, (name, each) in enumerate(_named(evaluations).items()):
        table = each.lorenz_table()
        shown = table.iloc[np.unique(np.linspace(0, len(table) - 1, 2_000).astype(int))]
        handles += ax.plot(shown["exposure"], shown["events"], color=colour(k))
        labels.append(f"{name} (Gini {table.attrs['gini']:.3f})")
    ax.plot([0, 1], [0, 1], **GUIDE)
    side_legend(ax, handles, labels)
    return ax


def pit(
    evaluations: Any, n_bins: int = 10, *, random_state: Any = 0, ax: Axes | None = None
) -> Axes:
    """Draw ``evaluation.pit_table()``: the histogram of the randomised PIT.

    Parameters
    ----------
    evaluations : Evaluation, or a list or dict of them
        From `evaluate`. A dict gives their names.
    n_bins, random_state
        As in ``Evaluation.pit_table``.
    ax : matplotlib Axes, default=None
        Where to draw; a new figure by default.

    Returns
    -------
    matplotlib Axes
        The axes. It is flat under the right distribution, and U-shaped under too narrow a one.
    """
    named = _named(evaluations)
    handles = []
    tables = [each.pit_table(n_bins, random_state) for each in named.values()]
    ax = new_axes(ax, "Randomised probability integral transform", "Density", (7.0, 4.4))
    for k, table in enumerate(tables):
        handles.append(
            ax.stairs(
                table["density"],
                np.linspace(0, 1, n_bins + 1),
                baseline=None,
                color=colour(k),
                linewidth=2,
            )
        )
    ax.axhline(1, **GUIDE)
    ax.set_ylim(bottom=0)
    if len(named) > 1:
        side_legend(ax, handles, list(named))
    return ax


def penalty_search(search: Any, *, ax: Axes | None = None) -> Axes:
    """Draw ``search.cv_results_``: the score against alpha, with one standard error each way.

    Parameters
    ----------
    search : PenaltySearchCV
        A fitted search, or an `ExposureRegressor` around one.
    ax : matplotlib Axes, default=None
        Where to draw; a new figure by default.

    Returns
    -------
    matplotlib Axes
        The axes. The dashed line is the alpha that was chosen.
    """
    results = pd.DataFrame(search.cv_results_)
    handles = []
    labels = []
    ax = new_axes(ax, "alpha (log scale)", "Cross-validated score", (7.0, 4.4))
    for k, (l1_ratio, table) in enumerate(results.groupby("param_l1_ratio", sort=False)):
        x, mean, error = (
            table[name] for name in ("param_alpha", "mean_test_score", "sem_test_score")
        )
        ax.fill_between(x, mean - error, mean + error, color=colour(k), alpha=0.18, linewidth=0)
        handles += ax.plot(x, mean, color=colour(k))
        labels.append(f"{l1_ratio:g}")
    ax.axvline(search.alpha_, **GUIDE)
    log_axis(ax, "x")
    side_legend(ax, handles, labels, "l1_ratio")
    return ax
