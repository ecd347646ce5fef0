"""Figures of residuals."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator

from .._reporting.summary import number
from .style import GUIDE, cloud, colour, log_axis, new_axes, side_legend


def _with_smoother(ax: Axes, table: pd.DataFrame, points: str, smooth: str) -> Any:
    table = table.dropna().sort_values("fitted")
    cloud(ax, table["fitted"], table[points])
    line = table.iloc[np.unique(np.linspace(0, len(table) - 1, 400).astype(int))]
    return ax.plot(line["fitted"], line[smooth], color=colour(1), linewidth=2)[0]


def residuals_vs_fitted(
    analysis: Any, kind: str = "pearson", *, random_state: Any = 0, ax: Axes | None = None
) -> Axes:
    """Draw ``analysis.residual_table(kind)``: residuals against fitted means, with a smoother.

    Parameters
    ----------
    analysis : Analysis
        From `analyze`.
    kind, random_state
        As in ``Analysis.residuals``.
    ax : matplotlib Axes, default=None
        Where to draw; a new figure by default.

    Returns
    -------
    matplotlib Axes
        The axes. Over 20,000 rows are drawn as a density.
    """
    table = analysis.residual_table(kind, random_state)
    ax = new_axes(ax, "Fitted mean (log scale)", f"{kind.title()} residual")
    _with_smoother(ax, table, "residual", "smooth")
    ax.axhline(0, **GUIDE)
    return ax


def squared_residuals(analysis: Any, *, ax: Axes | None = None) -> Axes:
    """Draw the squared Pearson residuals of ``analysis.residual_table()``, with a smoother.

    Parameters
    ----------
    analysis : Analysis
        From `analyze`.
    ax : matplotlib Axes, default=None
        Where to draw; a new figure by default.

    Returns
    -------
    matplotlib Axes
        The axes. Under the model, the smoother is level: at 1, or at a quasi-Poisson dispersion.
    """
    table = analysis.residual_table()
    ax = new_axes(ax, "Fitted mean (log scale)", "Squared Pearson residual (root scale)")
    roots = table.assign(
        points=table["squared_pearson"] ** 0.5, line=table["squared_smooth"] ** 0.5
    )
    handles = [_with_smoother(ax, roots, "points", "line"), ax.axhline(1, **GUIDE)]
    ax.yaxis.set_major_locator(MaxNLocator(7, integer=True))
    ax.yaxis.set_major_formatter(FuncFormatter(lambda root, _: f"{root**2:,.7g}"))
    ax.set_ylim(bottom=0)
    side_legend(ax, handles, ["Local mean", "1"])
    return ax


def qq(
    analysis: Any, kind: str | None = None, *, random_state: Any = 0, ax: Axes | None = None
) -> Axes:
    """Draw ``analysis.qq_table(kind)``: a normal Q-Q plot, with a histogram as an inset.

    Parameters
    ----------
    analysis : Analysis
        From `analyze`.
    kind, random_state
        As in ``Analysis.qq_table``.
    ax : matplotlib Axes, default=None
        Where to draw; a new figure by default.

    Returns
    -------
    matplotlib Axes
        The axes of the Q-Q plot.
    """
    table = analysis.qq_table(kind, random_state)
    ax = new_axes(ax, "Normal quantile", f"{table.attrs['kind'].title()} residual")
    x, y = table["theoretical"].to_numpy(), table["residual"].to_numpy()
    shown = np.unique(np.searchsorted(x, np.linspace(x[0], x[-1], 2_000)))
    shown = shown if len(x) > 2_000 else np.arange(len(x))
    ax.scatter(x[shown], y[shown], s=12, linewidths=0, color=colour(0))
    ax.axline((0, 0), slope=1, **GUIDE)
    inset = ax.inset_axes((0.06, 0.68, 0.3, 0.3))
    reach = float(np.quantile(np.abs(y), 0.99).clip(3.5))
    inset.hist(
        y.clip(-reach, reach), 30, range=(-reach, reach), density=True, color=colour(0), alpha=0.6
    )
    grid = np.linspace(-reach, reach, 200)
    inset.plot(grid, np.exp(-(grid**2) / 2) / np.sqrt(2 * np.pi), color=colour(1))
    inset.spines[["top", "right", "left"]].set_visible(False)
    inset.set(yticks=[], facecolor="none")
    inset.tick_params(labelsize="x-small")
    return ax


def variance_vs_mean(analysis: Any, n_bins: int | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw ``analysis.variance_table()``: binned variances, and the curves of three models.

    Parameters
    ----------
    analysis : Analysis
        From `analyze`.
    n_bins : int, default=None
        As in ``Analysis.variance_table``.
    ax : matplotlib Axes, default=None
        Where to draw; a new figure by default.

    Returns
    -------
    matplotlib Axes
        The axes.
    """
    table = analysis.variance_table(n_bins)
    table = table[table["variance"] > 1e-9 * table["mean"].mean()]
    ax = new_axes(ax, "Fitted mean (log scale)", "Variance (log scale)")
    curves = {"poisson": "Poisson", "quasi_poisson": "Quasi-Poisson", "negbin": "Negative binomial"}
    curves |= {"model": "This model"} if "model" in table else {}
    handles = ax.plot(table["mean"], table["variance"], "o", color="black", markersize=5, zorder=3)
    for k, column in enumerate(curves):
        handles += ax.plot(table["mean"], table[column], (":", "--", "-", "-.")[k], color=colour(k))
    if len(table):
        log_axis(ax, "x")
        log_axis(ax, "y")
    side_legend(ax, handles, ["Observed", *curves.values()])
    return ax


def rootogram(analysis: Any, max_count: int | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw ``analysis.rootogram_table()``: observed frequencies, hung from the expected ones.

    Parameters
    ----------
    analysis : Analysis
        From `analyze`.
    max_count : int, default=None
        As in ``Analysis.rootogram_table``.
    ax : matplotlib Axes, default=None
        Where to draw; a new figure by default.

    Returns
    -------
    matplotlib Axes
        The axes. A bar that ends below zero is a count that occurs more often than expected.
    """
    table = analysis.rootogram_table(max_count)
    counts = table.index.to_numpy()
    width = table.index[1]
    x = counts + (width - 1) / 2
    expected = table["expected"] ** 0.5
    observed = table["observed"] ** 0.5
    ax = new_axes(ax, f"Count (the last bar is {counts[-1]:,} or more)", "Square root of frequency")
    bars = ax.bar(x, observed, 0.85 * width, expected - observed, color="#A9CDE5")
    (line,) = ax.plot(x[:-1], expected[:-1], "o-", color=colour(1), markersize=3)
    ax.plot(x[-1], expected.iloc[-1], "o", color=colour(1), markersize=3)
    ax.axhline(0, color="black", linewidth=1)
    ax.use_sticky_edges = False
    ax.xaxis.set_major_locator(MaxNLocator(7, integer=True))
    side_legend(ax, [bars, line], ["Observed", "Expected"])
    return ax


def influence(analysis: Any, n_labels: int = 3, *, ax: Axes | None = None) -> Axes:
    """Draw ``analysis.influence()``: residuals against leverage, naming the most influential rows.

    Parameters
    ----------
    analysis : Analysis
        From `analyze`.
    n_labels : int, default=3
        How many rows to name, by X's index and in order of Cook's distance.
    ax : matplotlib Axes, default=None
        Where to draw; a new figure by default.

    Returns
    -------
    matplotlib Axes
        The axes.
    """
    table = analysis.influence().dropna()
    ax = new_axes(ax, "Leverage", "Standardised deviance residual")
    cloud(ax, table["leverage"], table["std_residual"], log_x=False)
    ax.axhline(0, **GUIDE)
    ax.xaxis.set_major_locator(MaxNLocator(5))
    top = table.nlargest(n_labels, "cooks_distance")
    handles = []
    for k, row in enumerate(top.itertuples()):
        marker = "osD^v"[k % 5]
        handles += ax.plot(
            row.leverage, row.std_residual, marker, color=colour(k + 1), markersize=8
        )
    if handles:
        labels = [f"{name}: {number(value)}" for name, value in top["cooks_distance"].items()]
        side_legend(ax, handles, labels, "Cook's distance")
    return ax


def autocorrelation(analysis: Any, lags: int | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw ``analysis.autocorrelation_table()``: the residuals' autocorrelation at each lag.

    Parameters
    ----------
    analysis : Analysis
        From `analyze`.
    lags : int, default=None
        As in ``Analysis.autocorrelation_table``.
    ax : matplotlib Axes, default=None
        Where to draw; a new figure by default.

    Returns
    -------
    matplotlib Axes
        The axes. Independent rows leave the dashed lines one time in twenty.
    """
    table = analysis.autocorrelation_table(lags)
    ax = new_axes(ax, "Lag, in rows", "Autocorrelation of Pearson residuals")
    ax.bar(table.index, table["autocorrelation"], 0.4, color=colour(0))
    ax.axhline(0, color="black", linewidth=1)
    for sign in (-1, 1):
        ax.stairs(sign * table["limit"], np.arange(len(table) + 1) + 0.5, baseline=None, **GUIDE)
    ax.xaxis.set_major_locator(MaxNLocator(7, integer=True))
    return ax
