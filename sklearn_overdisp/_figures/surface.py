"""The figure of a surface."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy.spatial import KDTree

from .style import new_axes

_GRID = 40


def effect_surface(
    analysis: Any,
    columns: Sequence[str | int],
    *,
    rate: bool = False,
    too_far: float = 0.1,
    ax: Axes | None = None,
) -> Axes:
    """Draw the contours of ``analysis.adjusted_predictions()`` over two numbers.

    Parameters
    ----------
    analysis : Analysis
        From `analyze`.
    columns : pair of str or int
        The columns of X along the horizontal and the vertical axis.
    rate : bool, default=False
        As in ``Analysis.adjusted_predictions``.
    too_far : float, default=0.1
        Places further than this from every training row are left blank. It is a share of the
        columns' ranges, as in mgcv.
    ax : matplotlib Axes, default=None
        Where to draw; a new figure by default.

    Returns
    -------
    matplotlib Axes
        The axes, with a colour bar beside them.
    """
    if isinstance(columns, str) or len(columns) != 2:
        raise ValueError(f"A surface needs two columns, as in ['long', 'lat'], not {columns!r}.")
    points = analysis._numbers(columns)
    low = points.min(axis=0)
    extent = np.ptp(points, axis=0)
    unit = np.linspace(0, 1, _GRID)
    x, y = low[:, None] + extent[:, None] * unit
    table = analysis.adjusted_predictions(columns[0], x, at={columns[1]: y}, rate=rate)
    distances = KDTree((points - low) / extent).query(np.dstack(np.meshgrid(unit, unit)))[0]
    heights = np.ma.masked_where(
        distances > too_far, table["prediction"].to_numpy().reshape(_GRID, _GRID)
    )
    ax = new_axes(ax, str(table.index.names[1]), str(table.index.names[0]), (6.8, 5.0))
    filled = ax.contourf(x, y, heights, levels=12, cmap="viridis")
    ax.contour(x, y, heights, filled.levels, colors="white", linewidths=0.4)
    ax.figure.colorbar(filled, ax=ax, label="Expected rate" if rate else "Expected count")
    return ax
