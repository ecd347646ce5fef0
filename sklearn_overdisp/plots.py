"""Figures. Each draws a public table, takes ``ax=`` and returns the axes.

They need matplotlib, which the ``plot`` extra installs.
"""

import textwrap
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ._estimators.chain import Chain, name_models
from ._reporting.summary import number
from ._reporting.tables import ratio_table

try:
    from matplotlib.axes import Axes
    from matplotlib.colors import LinearSegmentedColormap
    from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter
except ImportError as error:
    raise ImportError(
        "Figures need matplotlib. Install it with 'pip install matplotlib', or install "
        "sklearn-overdisp with its 'plot' extra. to_html(path, figures=False) works without it."
    ) from error

__all__ = [
    "autocorrelation",
    "coefficient_path",
    "effect_curves",
    "influence",
    "irr_forest",
    "qq",
    "residuals_vs_fitted",
    "rootogram",
    "squared_residuals",
    "variance_vs_mean",
]

_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"]
_DENSITY = LinearSegmentedColormap.from_list("density", ["#8DBFDD", "#03304D"])
_GUIDE: dict[str, Any] = {"color": "0.45", "linewidth": 1, "linestyle": "--"}
_MOST_POINTS = 20_000
_WIDE = 30


def _axes(ax: Axes | None, x: str, y: str, size: tuple[float, float] = (6.4, 4.4)) -> Axes:
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(figsize=size, layout="constrained")[1]
    ax.set_xlabel(_wrapped(x, 70), parse_math=False)
    ax.set_ylabel(y, parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _wrapped(label: object, width: int = 38) -> str:
    return textwrap.fill(str(label), width, break_on_hyphens=False)


def _colour(k: int) -> str:
    return _COLOURS[k % len(_COLOURS)]


def _legend(ax: Axes, handles: Sequence[Any], labels: Sequence[Any], title: Any = None) -> None:
    """Put a legend beside the axes. Its labels go in afterwards, so that they appear as typed."""
    legend = ax.legend(
        handles, ["x"] * len(handles), frameon=False, loc="upper left", bbox_to_anchor=(1, 1)
    )
    if title is not None:
        legend.set_title(_wrapped(title, 24))
        legend.get_title().set_parse_math(False)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=_wrapped(label, 24), parse_math=False, fontsize="small")


def _log_axis(ax: Axes, which: str) -> None:
    """Make an axis logarithmic, with plain numbers that suit its range."""
    ax.set(**{f"{which}scale": "log"})
    axis = ax.xaxis if which == "x" else ax.yaxis
    low, high = axis.get_view_interval()
    decades = np.log10(high / low)
    if decades < 0.8:
        axis.set_major_locator(MaxNLocator(6))
    else:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if decades < 2.7 else (1,), numticks=8))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.7g}"))
    axis.set_minor_formatter(NullFormatter())


def _cloud(ax: Axes, x: Any, y: Any, log_x: bool = True) -> None:
    """Draw points, or their density where they are too many to see."""
    if len(x) > _MOST_POINTS:
        scale: Any = "log" if log_x and x.min() < x.max() else "linear"
        ax.hexbin(
            x, y, gridsize=80, bins="log", xscale=scale, mincnt=1, cmap=_DENSITY, rasterized=True
        )
    else:
        alpha = float(np.clip(15 / np.sqrt(max(len(x), 1)), 0.2, 0.8))
        ax.scatter(
            x, y, s=12, alpha=alpha, linewidths=0, color=_colour(0), rasterized=len(x) > 1_000
        )
    if log_x:
        _log_axis(ax, "x")


def _with_smoother(ax: Axes, table: pd.DataFrame, points: str, smooth: str) -> Any:
    table = table.dropna().sort_values("fitted")
    _cloud(ax, table["fitted"], table[points])
    line = table.iloc[np.unique(np.linspace(0, len(table) - 1, 400).astype(int))]
    return ax.plot(line["fitted"], line[smooth], color=_colour(1), linewidth=2)[0]


def _ratio_tables(
    models: Any, confidence: float, per: Any, references: bool
) -> dict[str, pd.DataFrame]:
    def table(model: Any) -> pd.DataFrame:
        if isinstance(model, pd.DataFrame):
            return model
        if hasattr(model, "irr_table"):
            return model.irr_table(confidence, per, references)
        return ratio_table(Chain.of(model).fitted, confidence, per, references)

    if isinstance(models, list | tuple):
        estimators = all(hasattr(model, "fit") for model in models)
        models = (
            name_models((models,))
            if estimators
            else {f"Model {k}": m for k, m in enumerate(models, 1)}
        )
    return {
        name: table(m)
        for name, m in (models if isinstance(models, Mapping) else {"": models}).items()
    }


def irr_forest(
    models: Any,
    *,
    confidence: float = 0.95,
    per: Mapping[Any, float] | None = None,
    reference_rows: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Draw rate ratios and their intervals on a log axis, without the intercept.

    Parameters
    ----------
    models : fitted estimator, Analysis or DataFrame, or a list or dict of them
        Whatever has or is an ``irr_table()``. An Analysis gives profile intervals.
    confidence, per, reference_rows
        As in ``irr_table``.
    ax : matplotlib Axes, default=None
        Where to draw; a new figure by default.

    Returns
    -------
    matplotlib Axes
        The axes. A ratio of 0 or infinity is an arrow at the edge.
    """
    tables = {
        name: table.drop(index="Intercept", errors="ignore")
        for name, table in _ratio_tables(models, confidence, per, reference_rows).items()
    }
    terms = list(dict.fromkeys(term for table in tables.values() for term in table.index))
    if not terms:
        raise ValueError("There is no rate ratio to draw: the model has only an intercept.")
    labels = [
        _wrapped(f"{term} (per {per[term]:g})" if per and term in per else term) for term in terms
    ]
    lines = max(label.count("\n") + 1 for label in labels)
    height = 1.2 + len(terms) * max(0.1 + 0.17 * lines, 0.12 + 0.11 * len(tables))
    ratio = next(iter(tables.values())).columns[0]
    ratio = ratio if ratio in ("odds_ratio", "theta_ratio") else "irr"
    name = "Incidence rate ratio" if ratio == "irr" else ratio.replace("_", " ").capitalize()
    parts = {key: table.attrs.get("part") for key, table in tables.items()}
    if len(set(parts.values())) == 1 and (part := next(iter(parts.values()))):
        name, parts = f"{name} of the {part}", {}
    ax = _axes(ax, f"{name} (log scale)", "", (7.5 if len(tables) == 1 else 8.5, max(height, 2.2)))
    values = np.concatenate(
        [t[[ratio, "ci_lower", "ci_upper"]].to_numpy().ravel() for t in tables.values()]
    )
    logs = np.log(np.append(values[(values > 0) & np.isfinite(values)], 1.0)).clip(-40, 40)
    margin = 0.08 * (np.ptp(logs) or 1.0)
    low, high = np.exp([logs.min() - margin, logs.max() + margin])
    handles = []
    for k, table in enumerate(tables.values()):
        y = pd.Index(terms).get_indexer(table.index) + 0.7 * ((k + 0.5) / len(tables) - 0.5)
        x = table[ratio].to_numpy()
        style: dict[str, Any] = {"color": _colour(k), "linestyle": "none"}
        ends = table[["ci_lower", "ci_upper"]].clip(low, high).to_numpy().T
        ax.hlines(y, *ends, color=_colour(k), linewidth=1.6)
        is_reference = table.index.isin(table.attrs.get("references", []))
        if is_reference.any():
            ax.plot(
                x[is_reference],
                y[is_reference],
                marker="o",
                markersize=5,
                fillstyle="none",
                **style,
            )
        for position in y[is_reference] if not k else []:
            ax.annotate(
                "reference",
                (1, position),
                (6, 0),
                textcoords="offset points",
                va="center",
                fontsize="small",
                color="0.35",
            )
        inside = (x > low) & (x < high) & ~is_reference
        handles += ax.plot(x[inside], y[inside], marker="osD^v"[k % 5], markersize=5, **style)
        for edge, marker, at in ((low, "<", x <= low), (high, ">", x >= high)):
            if at.any():
                ax.plot(np.full(at.sum(), edge), y[at], marker=marker, clip_on=False, **style)
        for position in y[np.isnan(x)]:
            ax.text(1, position, " not estimable", va="center", fontsize="small", color=_colour(k))
    ax.axvline(1, **_GUIDE)
    ax.set(xlim=(low, high), ylim=(len(terms) - 0.5, -0.5))
    ax.set_yticks(range(len(terms)), labels, parse_math=False, fontsize="small")
    ax.grid(axis="y", color="0.93")
    ax.set_axisbelow(True)
    _log_axis(ax, "x")
    if len(tables) > 1:
        _legend(ax, handles, [f"{key} ({parts[key]})" if parts.get(key) else key for key in tables])
    return ax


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
    ax = _axes(ax, "Fitted mean (log scale)", f"{kind.title()} residual")
    _with_smoother(ax, table, "residual", "smooth")
    ax.axhline(0, **_GUIDE)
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
    ax = _axes(ax, "Fitted mean (log scale)", "Squared Pearson residual (root scale)")
    roots = table.assign(
        points=table["squared_pearson"] ** 0.5, line=table["squared_smooth"] ** 0.5
    )
    handles = [_with_smoother(ax, roots, "points", "line"), ax.axhline(1, **_GUIDE)]
    ax.yaxis.set_major_locator(MaxNLocator(7, integer=True))
    ax.yaxis.set_major_formatter(FuncFormatter(lambda root, _: f"{root**2:,.7g}"))
    ax.set_ylim(bottom=0)
    _legend(ax, handles, ["Local mean", "1"])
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
    ax = _axes(ax, "Normal quantile", f"{table.attrs['kind'].title()} residual")
    x, y = table["theoretical"].to_numpy(), table["residual"].to_numpy()
    shown = np.unique(np.searchsorted(x, np.linspace(x[0], x[-1], 2_000)))
    shown = shown if len(x) > 2_000 else np.arange(len(x))
    ax.scatter(x[shown], y[shown], s=12, linewidths=0, color=_colour(0))
    ax.axline((0, 0), slope=1, **_GUIDE)
    inset = ax.inset_axes((0.06, 0.68, 0.3, 0.3))
    reach = float(np.quantile(np.abs(y), 0.99).clip(3.5))
    inset.hist(
        y.clip(-reach, reach), 30, range=(-reach, reach), density=True, color=_colour(0), alpha=0.6
    )
    grid = np.linspace(-reach, reach, 200)
    inset.plot(grid, np.exp(-(grid**2) / 2) / np.sqrt(2 * np.pi), color=_colour(1))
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
    ax = _axes(ax, "Fitted mean (log scale)", "Variance (log scale)")
    curves = {"poisson": "Poisson", "quasi_poisson": "Quasi-Poisson", "negbin": "Negative binomial"}
    curves |= {"model": "This model"} if "model" in table else {}
    handles = ax.plot(table["mean"], table["variance"], "o", color="black", markersize=5, zorder=3)
    for k, column in enumerate(curves):
        handles += ax.plot(
            table["mean"], table[column], (":", "--", "-", "-.")[k], color=_colour(k)
        )
    if len(table):
        _log_axis(ax, "x")
        _log_axis(ax, "y")
    _legend(ax, handles, ["Observed", *curves.values()])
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
    counts, width = table.index.to_numpy(), table.index[1]
    x, expected, observed = (
        counts + (width - 1) / 2,
        table["expected"] ** 0.5,
        table["observed"] ** 0.5,
    )
    ax = _axes(ax, f"Count (the last bar is {counts[-1]:,} or more)", "Square root of frequency")
    bars = ax.bar(x, observed, 0.85 * width, expected - observed, color="#A9CDE5")
    (line,) = ax.plot(x[:-1], expected[:-1], "o-", color=_colour(1), markersize=3)
    ax.plot(x[-1], expected.iloc[-1], "o", color=_colour(1), markersize=3)
    ax.axhline(0, color="black", linewidth=1)
    ax.use_sticky_edges = False
    ax.xaxis.set_major_locator(MaxNLocator(7, integer=True))
    _legend(ax, [bars, line], ["Observed", "Expected"])
    return ax


def effect_curves(
    analysis: Any,
    column: str | int,
    values: Any = None,
    *,
    by: str | int | None = None,
    confidence: float = 0.95,
    rate: bool = False,
    ratio: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Draw ``analysis.adjusted_predictions()``: curves with bands, or points for a factor.

    Parameters
    ----------
    analysis : Analysis
        From `analyze`.
    column, values, by, confidence, rate
        As in ``Analysis.adjusted_predictions``.
    ratio : bool, default=False
        Whether to draw ``marginal_effects(ratio=True)`` instead: the ratio for ``by`` at each value
        of the column or, without ``by``, the column's own. A number's is for one unit more.
    ax : matplotlib Axes, default=None
        Where to draw; a new figure by default.

    Returns
    -------
    matplotlib Axes
        The axes. They are logarithmic for ratios, and for curves that span a factor of 30.
    """
    table = analysis.adjusted_predictions(
        column, values, by=None if ratio else by, confidence=confidence, rate=rate
    )
    what, split = "Expected rate" if rate else "Expected count", by is not None
    if ratio:
        numeric = table.index.dtype.kind == "f"
        grid = {column: list(table.index)} if split or numeric else None
        effects = partial(analysis.marginal_effects, confidence=confidence, rate=rate, ratio=True)
        table = effects(by if split else column, at=grid).rename(columns={"effect": "prediction"})
        what, split = (
            "Rate ratio" if split or not numeric else "Rate ratio for one unit more",
            grid is not None,
        )
    groups = (
        {g: t.droplevel(0) for g, t in table.groupby(level=0, sort=False)}
        if split
        else {None: table}
    )
    at, means = next(iter(groups.values())).index, table["prediction"][table["prediction"] > 0]
    curve, handles = at.dtype.kind == "f", []
    logarithmic = ratio or means.max() > _WIDE * means.min()
    what += " (log scale)" * bool(logarithmic)
    if curve:
        ax = _axes(ax, str(at.name), what)
    else:
        labels = [_wrapped(level) for level in at]
        row = max(
            0.1 + 0.17 * max(label.count("\n") + 1 for label in labels), 0.12 + 0.1 * len(groups)
        )
        ax = _axes(
            ax,
            what if at.name == "term" else f"{what}, by {at.name}",
            "",
            (7.5, max(2.5, 1.2 + len(at) * row)),
        )
        ax.set_yticks(range(len(at)), labels, parse_math=False, fontsize="small")
        ax.set_ylim(len(at) - 0.5, -0.5)
    for k, part in enumerate(groups.values()):
        ends = part["ci_lower"], part["ci_upper"]
        if curve:
            ax.fill_between(at, *ends, color=_colour(k), alpha=0.18, linewidth=0)
            style = ("-", "--", ":")[k // len(_COLOURS) % 3]
            handles += ax.plot(at, part["prediction"], style, color=_colour(k))
        else:
            y = np.arange(len(at)) + 0.7 * ((k + 0.5) / len(groups) - 0.5)
            ax.hlines(y, *ends, color=_colour(k))
            handles += ax.plot(part["prediction"], y, "o", color=_colour(k), markersize=5)
    if logarithmic and len(means):
        _log_axis(ax, "y" if curve else "x")
    if ratio:
        (ax.axhline if curve else ax.axvline)(1, **_GUIDE)
    if by is not None:
        _legend(ax, handles, list(groups), None if ratio else table.index.names[0])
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
    ax = _axes(ax, "Leverage", "Standardised deviance residual")
    _cloud(ax, table["leverage"], table["std_residual"], log_x=False)
    ax.axhline(0, **_GUIDE)
    ax.xaxis.set_major_locator(MaxNLocator(5))
    top, handles = table.nlargest(n_labels, "cooks_distance"), []
    for k, row in enumerate(top.itertuples()):
        marker = "osD^v"[k % 5]
        handles += ax.plot(
            row.leverage, row.std_residual, marker, color=_colour(k + 1), markersize=8
        )
    if handles:
        labels = [f"{name}: {number(value)}" for name, value in top["cooks_distance"].items()]
        _legend(ax, handles, labels, "Cook's distance")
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
    ax = _axes(ax, "Lag, in rows", "Autocorrelation of Pearson residuals")
    ax.bar(table.index, table["autocorrelation"], 0.4, color=_colour(0))
    ax.axhline(0, color="black", linewidth=1)
    for sign in (-1, 1):
        ax.axhline(sign * table["limit"].iloc[0], **_GUIDE)
    ax.xaxis.set_major_locator(MaxNLocator(7, integer=True))
    return ax


def coefficient_path(path: Any, n_labels: int = 8, *, ax: Axes | None = None) -> Axes:
    """Draw ``path.table()``: each coefficient against alpha.

    Parameters
    ----------
    path : RegularizationPath
        From `regularization_path`.
    n_labels : int, default=8
        How many terms to colour and name, in the order in which they enter.
    ax : matplotlib Axes, default=None
        Where to draw; a new figure by default.

    Returns
    -------
    matplotlib Axes
        The axes.
    """
    table = path.table()
    ax = _axes(ax, "alpha (log scale)", "Coefficient", (7.5, 4.4))
    order = np.lexsort((-table.abs().max().to_numpy(), (table == 0).sum().to_numpy()))
    named, handles = table.columns[order[:n_labels]], []
    if len(order) > n_labels:
        ax.plot(table.index, table.iloc[:, order[n_labels:]], color="0.8", linewidth=0.8)
    for k, term in enumerate(named):
        handles += ax.plot(table.index, table[term], color=_colour(k))
    ax.axhline(0, **_GUIDE)
    _log_axis(ax, "x")
    _legend(ax, handles, list(named))
    return ax
