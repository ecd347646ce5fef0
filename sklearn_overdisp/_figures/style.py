"""What all the figures share."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.ticker import FixedLocator, FuncFormatter, LogLocator, MaxNLocator, NullFormatter

COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"]
_DENSITY = LinearSegmentedColormap.from_list("density", ["#8DBFDD", "#03304D"])
GUIDE: dict[str, Any] = {"color": "0.45", "linewidth": 1, "linestyle": "--"}
_MOST_POINTS = 20_000


def new_axes(ax: Axes | None, x: str, y: str, size: tuple[float, float] = (6.4, 4.4)) -> Axes:
    """Label some axes, or new ones."""
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(figsize=size, layout="constrained")[1]
    ax.set_xlabel(wrapped(x, 70), parse_math=False)
    ax.set_ylabel(y, parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def wrapped(label: object, width: int = 38) -> str:
    """Break a label into lines."""
    return textwrap.fill(str(label), width, break_on_hyphens=False)


def colour(k: int) -> str:
    """Return the k-th of some colours that the colour-blind can tell apart."""
    return COLOURS[k % len(COLOURS)]


def side_legend(ax: Axes, handles: Sequence[Any], labels: Sequence[Any], title: Any = None) -> None:
    """Put a legend beside the axes. Its labels go in afterwards, so that they appear as typed."""
    legend = ax.legend(
        handles, ["x"] * len(handles), frameon=False, loc="upper left", bbox_to_anchor=(1, 1)
    )
    if title is not None:
        legend.set_title(wrapped(title, 24))
        legend.get_title().set_parse_math(False)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=wrapped(label, 24), parse_math=False, fontsize="small")


def log_axis(ax: Axes, which: str, with_one: bool = False) -> None:
    """Make an axis logarithmic, with plain numbers that suit its range."""
    ax.set(**{f"{which}scale": "log"})
    axis = ax.xaxis if which == "x" else ax.yaxis
    low, high = axis.get_view_interval()
    decades = np.log10(high / low)
    if decades < 0.8:
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]))
    else:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if decades < 2.7 else (1,), numticks=8))
    if with_one and not np.isclose(ticks := axis.get_majorticklocs(), 1).any():
        # A tick that would crowd the one at 1 gives way.
        ticks = ticks[(ticks >= low) & (ticks <= high)]
        axis.set_major_locator(
            FixedLocator(sorted([1.0, *ticks[abs(np.log10(ticks)) > decades / 12]]))
        )
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.7g}"))
    axis.set_minor_formatter(NullFormatter())


def cloud(ax: Axes, x: Any, y: Any, log_x: bool = True) -> None:
    """Draw points, or their density where they are too many to see."""
    if len(x) > _MOST_POINTS:
        scale: Any = "log" if log_x and x.min() < x.max() else "linear"
        ax.hexbin(
            x, y, gridsize=80, bins="log", xscale=scale, mincnt=1, cmap=_DENSITY, rasterized=True
        )
    else:
        alpha = float(np.clip(15 / np.sqrt(max(len(x), 1)), 0.2, 0.8))
        ax.scatter(
            x, y, s=12, alpha=alpha, linewidths=0, color=colour(0), rasterized=len(x) > 1_000
        )
    if log_x:
        log_axis(ax, "x")
