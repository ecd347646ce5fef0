"""Figures of ratios and coefficients."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from .._estimators.inside import fit_of, name_models
from .._inference.tests.results import check_choice, critical_value
from .._reporting.latent_tables import random_effects
from .._reporting.prose import p_value, row_labels
from .._reporting.tables import ratio_table
from .style import GUIDE, colour, log_axis, new_axes, side_legend, wrapped

_RATIOS = "irr", "odds_ratio", "theta_ratio", "effect", "relativity"


def _as_ratios(table: pd.DataFrame) -> pd.DataFrame:
    """Return any table of ratios with one label for each row, and the ratio as its first column."""
    table = table.rename(columns=lambda name: str(name).removeprefix("adjusted_"))
    ratio = next((name for name in _RATIOS if name in table), None)
    if ratio is None or not table.attrs.get("ratio", True) or "ci_lower" not in table:
        raise ValueError(
            "irr_forest draws ratios with intervals, and this table has none. For effects, set "
            "ratio=True."
        )
    if ratio == "relativity":
        table = table.loc[table.index.get_level_values(0) != "Base"]
    table = table[[ratio, "ci_lower", "ci_upper", *table.filter(["n", "events", "p_interaction"])]]
    name = ratio if ratio.endswith("_ratio") else "irr"
    return table.rename(columns={ratio: name}).set_axis(row_labels(table.index))


def _describe_subgroups(ax: Axes, table: pd.DataFrame) -> None:
    """Write each subgroup's events and rows beside the axes, and each interaction's p-value."""
    p_values = table["p_interaction"].where(table["p_interaction"].diff() != 0)
    texts = [
        f"{events:,.0f} / {n:,.0f}" + ("" if np.isnan(p) else f"   interaction p {p_value(p)}")
        for events, n, p in zip(table["events"], table["n"], p_values, strict=True)
    ]
    side = ax.secondary_yaxis("right")
    side.set_ticks(range(len(texts)), texts, fontsize="small")
    side.tick_params(length=0)
    side.spines["right"].set_visible(False)
    ax.annotate("Events / rows", (1, 1), (4, 2), "axes fraction", "offset points", fontsize="small")


def _ratio_tables(
    models: Any, confidence: float, per: Any, references: bool
) -> dict[str, pd.DataFrame]:
    def table(model: Any) -> pd.DataFrame:
        if isinstance(model, pd.DataFrame):
            return _as_ratios(model)
        if hasattr(model, "irr_table"):
            return model.irr_table(confidence, per, references)
        return ratio_table(fit_of(model), confidence, per, references)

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
        Whatever has an ``irr_table()``, or any table of ratios, such as that of
        ``marginal_effects(ratio=True)``. An Analysis gives profile intervals.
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
        wrapped(f"{term} (per {per[term]:g})" if per and term in per else term) for term in terms
    ]
    lines = max(label.count("\n") + 1 for label in labels)
    height = 1.2 + len(terms) * max(0.1 + 0.17 * lines, 0.12 + 0.11 * len(tables))
    ratio = next(iter(tables.values())).columns[0]
    ratio = ratio if ratio in ("odds_ratio", "theta_ratio") else "irr"
    name = "Incidence rate ratio" if ratio == "irr" else ratio.replace("_", " ").capitalize()
    parts = {key: table.attrs.get("part") for key, table in tables.items()}
    if len(set(parts.values())) == 1 and (part := next(iter(parts.values()))):
        name = f"{name} of the {part}"
        parts = {}
    ax = new_axes(
        ax, f"{name} (log scale)", "", (7.5 if len(tables) == 1 else 8.5, max(height, 2.2))
    )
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
        style: dict[str, Any] = {"color": colour(k), "linestyle": "none"}
        ends = table[["ci_lower", "ci_upper"]].clip(low, high).to_numpy().T
        ax.hlines(y, *ends, color=colour(k), linewidth=1.6)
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
            ax.text(1, position, " not estimable", va="center", fontsize="small", color=colour(k))
    ax.axvline(1, **GUIDE)
    ax.set(xlim=(low, high), ylim=(len(terms) - 0.5, -0.5))
    ax.set_yticks(range(len(terms)), labels, parse_math=False, fontsize="small")
    ax.grid(axis="y", color="0.93")
    ax.set_axisbelow(True)
    log_axis(ax, "x", with_one=True)
    if len(tables) == 1 and "p_interaction" in table:
        _describe_subgroups(ax, table)
    if len(tables) > 1:
        side_legend(
            ax, handles, [f"{key} ({parts[key]})" if parts.get(key) else key for key in tables]
        )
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
    ax = new_axes(ax, "alpha (log scale)", "Coefficient", (7.5, 4.4))
    order = np.lexsort((-table.abs().max().to_numpy(), (table == 0).sum().to_numpy()))
    named = table.columns[order[:n_labels]]
    handles = []
    if len(order) > n_labels:
        ax.plot(table.index, table.iloc[:, order[n_labels:]], color="0.8", linewidth=0.8)
    for k, term in enumerate(named):
        handles += ax.plot(table.index, table[term], color=colour(k))
    ax.axhline(0, **GUIDE)
    log_axis(ax, "x")
    side_legend(ax, handles, list(named))
    return ax


def caterpillar(
    model: Any,
    grouping: str | None = None,
    term: str | None = None,
    *,
    confidence: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Draw ``model.random_effects(grouping)``: each group's rate ratio, in order.

    Parameters
    ----------
    model : fitted estimator
        A model with random effects, however it is wrapped.
    grouping : str, default=None
        As in ``random_effects``.
    term : str, default=None
        The coefficient to draw; the first by default.
    confidence : float, default=0.95
        The coverage of the intervals.
    ax : matplotlib Axes, default=None
        Where to draw; a new figure by default.

    Returns
    -------
    matplotlib Axes
        The axes. Up to 60 groups are named. Of over 2,000, evenly spaced ranks are drawn.
    """
    table = random_effects(fit_of(model), grouping)
    terms = tuple(table.columns[: len(table.columns) // 2])
    term = terms[0] if term is None else term
    check_choice("term", term, terms)
    table, name = table.sort_values(term), ":".join(map(str, table.index.names))
    y = np.unique(np.linspace(0, len(table) - 1, 2_000).round().astype(int))
    named = len(table) <= 60
    table = table.iloc[y]
    what = table.attrs["ratio"].capitalize() if term == "Intercept" else f"Ratio for {term}"
    height = max(1.2 + 0.18 * len(y), 2.5) if named else 4.4
    ax = new_axes(
        ax,
        f"{what} against the typical group (log scale)",
        name + ", by rank" * (not named),
        (6.4, height),
    )
    reach = critical_value(confidence, np.inf) * table[f"std_err[{term}]"]
    ax.hlines(
        y,
        np.exp(table[term] - reach),
        np.exp(table[term] + reach),
        color=colour(0),
        alpha=1 if named else 0.2,
    )
    ax.plot(np.exp(table[term]), y, "o", color=colour(0), markersize=4 if named else 1.5)
    ax.axvline(1, **GUIDE)
    if named:
        labels = [
            ":".join(map(str, each)) if isinstance(each, tuple) else each for each in table.index
        ]
        ax.set_yticks(y, list(map(wrapped, labels)), parse_math=False, fontsize="small")
    log_axis(ax, "x")
    return ax
