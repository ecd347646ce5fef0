"""The figures of the report, as HTML."""

import base64
import io
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from html import escape
from types import SimpleNamespace
from typing import Any

import pandas as pd

from .._reporting.report import Varying

_MOST_DRAWN = 60


def _figure(draw: Callable[..., Any], caption: str, size: tuple[float, float] = (6.0, 4.0)) -> str:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(size, layout="constrained")
    image = io.BytesIO()
    try:
        draw(ax=figure.subplots())
    except ValueError:  # The figure does not apply to this model.
        return ""
    # The text stays text, so the browser draws letters that matplotlib's font lacks.
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(image, format="svg", dpi=150, metadata={"Date": None})
    source = "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
    text = escape(caption)
    return f'<figure><img src="{source}" alt="{text}"><figcaption>{text}</figcaption></figure>'


def _influence(analysis: Any, ax: Any) -> None:
    """Draw the influence plot with row numbers, since X's index may hold people's names."""
    from .. import plots

    table = analysis.influence().reset_index(drop=True).rename(index="Row {}".format)
    plots.influence(SimpleNamespace(influence=lambda: table), ax=ax)


def draw_figures(
    analysis: Any,
    per: Any,
    varying: list[Varying],
    surfaces: list[tuple[str, str]],
    serial: bool,
    table: pd.DataFrame,
    ratio: str,
    binary: bool,
) -> Iterator[str]:
    """Yield the forest plot of a table, and the diagnostic plots that apply."""
    from .. import plots

    terms = table.drop(index="Intercept", errors="ignore").iloc[:_MOST_DRAWN]
    if len(terms):
        lines = max(len(term) // 34 + 1 for term in terms.index)
        size = 8.0, 1.2 + len(terms) * (0.1 + 0.17 * lines)
        which = "The" if len(table) <= _MOST_DRAWN + 1 else f"The first {_MOST_DRAWN}"
        part = f" of the {table.attrs['part']}" if "part" in table.attrs else ""
        caption = f"{which} {ratio.lower()}s, with their intervals."
        label = f"{ratio}{part} (log scale)"
        yield _figure(
            lambda ax: plots.irr_forest(terms, per=per, ax=ax).set_xlabel(label), caption, size
        )
    yield '<div class="grid">'
    for name, drawn in ((each.name, each.drawn) for each in varying if each.drawn is not None):
        curve = partial(plots.effect_curves, analysis, name, rate=True, **drawn)
        what = "The ratios for" if drawn.get("ratio") else "The adjusted curve in"
        yield _figure(curve, f"{what} {name}, with intervals.")
    for pair in surfaces:
        draw = partial(plots.effect_surface, analysis, pair, rate=True)
        yield _figure(draw, f"The adjusted surface over {pair[0]} and {pair[1]}.")
    if serial:
        caption = "Autocorrelation of the residuals. Independent rows stay mostly within the lines."
        yield _figure(partial(plots.autocorrelation, analysis), caption)
    captions: dict[Any, str] = {
        plots.residuals_vs_fitted: "Residuals. The smoother should stay near 0.",
        plots.squared_residuals: "Squared residuals. A trend means the variance has another form.",
        plots.qq: "Residuals against the normal distribution. They should follow the line.",
        plots.variance_vs_mean: "The variance in bins of the mean, and what each model expects.",
        plots.rootogram: "Each count's frequency, hung from the expected. Bars should end at 0.",
        _influence: "Leverage and residuals. The rows that move the fit most are counted from 0.",
    }
    if binary:  # The others judge a distribution of counts.
        captions = {draw: captions[draw] for draw in (plots.residuals_vs_fitted, _influence)}
    for plot, caption in captions.items():
        yield _figure(partial(plot, analysis), caption)
    yield "</div>"
