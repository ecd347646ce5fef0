"""The HTML report. It reads an analysis through its public methods."""

import base64
import io
import warnings
from collections.abc import Callable, Iterator, Mapping
from html import escape
from typing import Any

import numpy as np
import pandas as pd

from .._inference.fitted import Fitted
from .._inference.results import HypothesisTest
from .._inference.summary import explanations, formatted, html_facts, html_table, number, title
from .._inference.tables import ratio_table, units

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2833; background: white;
  max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word; }
h2 { margin-top: 2.2rem; border-bottom: 1px solid #d5dbe0; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: 0.92rem; }
th, td { padding: 0.25rem 0.7rem; text-align: right; border-bottom: 1px solid #e8ecef; }
tbody th { text-align: left; font-weight: 600; }
.dataframe td { white-space: nowrap; }
.notice { background: #fff6e0; border-left: 4px solid #e69f00; padding: 0.5rem 0.8rem; }
.note, figcaption { color: #52606d; font-size: 0.9rem; }
figure { margin: 1.5rem 0; } img { max-width: 100%; }
.grid { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(26rem, 100%), 1fr));
  column-gap: 1.5rem; }
"""
_PROFILE_LIMIT = 5_000_000
_MOST_DRAWN = 60


def _paragraph(text: str, style: str = "note") -> str:
    return f'<p class="{style}">{escape(text)}</p>'


def _table(table: pd.DataFrame) -> str:
    notes = map(_paragraph, table.attrs.get("note", "").splitlines())
    return f'<div class="scroll">{html_table(table)}</div>{"".join(notes)}'


def _sentences(fitted: Fitted, table: pd.DataFrame, confidence: float, per: Any) -> Iterator[str]:
    """Put each of the count part's effects into words."""
    schema, sizes = fitted.schema, units(fitted, per)[0]
    values, shown = table.to_dict("index"), formatted(table).to_dict("index")
    rate = "the rate" if len(fitted.parts) == 1 else "the count part's rate"
    for j, slots in schema.column_slots.items():
        name, reference = schema.names[j], None if j == schema.in_full else schema.references.get(j)
        for slot in slots:
            row, text = values[schema.slot_names[slot]], shown[schema.slot_names[slot]]
            size = "unit" if sizes[slot] == 1 else f"{sizes[slot]:,.10g} units"
            start, than = f"For each additional {size} of {name}", ""
            if j in schema.levels:
                start = f"Where {name} is {schema.levels[j][slot - schema.level_slots[j].start]}"
                than = (
                    "" if reference is None else f" than where it is {schema.levels[j][reference]}"
                )
            change = float(row["pct_change"])
            if np.isnan(change):
                yield f"{start}, the data do not determine {rate}."
                continue
            effect = f"is {number(abs(change))}% {'higher' if change > 0 else 'lower'}{than}"
            if np.isinf(row["coef"]):
                effect = f"is without limit {'higher' if change > 0 else 'lower'}{than}"
            elif j in schema.levels and reference is None:
                effect = f"at baseline is {text['irr']}"
            elif change == 0:
                effect = "is unchanged"
            interval = ""
            if not np.isnan(row["ci_lower"]):
                span = f"{100 * confidence:g}% interval {text['ci_lower']} to {text['ci_upper']}"
                unsure = row["ci_lower"] < 1 < row["ci_upper"]
                interval = f"; {span}{', which includes no effect' if unsure else ''}"
            yield f"{start}, {rate} {effect} (ratio {text['irr']}{interval})."


def _finding(test: Callable[[], HypothesisTest], yes: str, no: str) -> str:
    """Run a test, and say what it found or why it does not apply."""
    try:
        result = test()
    except ValueError as refusal:
        return f'<li class="note">{escape(str(refusal))}</li>'
    if np.isnan(result.p_value):
        return (
            f'<li class="note">{escape(result.method)}: not available. {escape(result.note)}</li>'
        )
    return f"<li><b>{yes if result.p_value < 0.05 else no}</b> {escape(str(result))}</li>"


def _figure(draw: Callable[..., Any], caption: str, size: tuple[float, float] = (6.0, 4.0)) -> str:
    import matplotlib
    from matplotlib.figure import Figure

    figure, image = Figure(size, layout="constrained"), io.BytesIO()
    try:
        draw(ax=figure.subplots())
    except ValueError as refusal:
        return _paragraph(str(refusal))
    # The text stays text, so the browser draws letters that matplotlib's font lacks.
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(image, format="svg", dpi=150, metadata={"Date": None})
    source = "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
    text = escape(caption)
    return f'<figure><img src="{source}" alt="{text}"><figcaption>{text}</figcaption></figure>'


def _figures(analysis: Any, table: pd.DataFrame, per: Any) -> Iterator[str]:
    from .. import plots

    terms = table.drop(index="Intercept", errors="ignore").iloc[:_MOST_DRAWN]
    if len(terms):
        lines = max(len(term) // 34 + 1 for term in terms.index)
        size = 8.0, 1.2 + len(terms) * (0.1 + 0.17 * lines)
        which = "The" if len(table) <= _MOST_DRAWN + 1 else f"The first {_MOST_DRAWN}"
        caption = f"{which} rate ratios, with their intervals."
        yield _figure(lambda ax: plots.irr_forest(terms, per=per, ax=ax), caption, size)
    yield '<div class="grid">'
    captions: dict[Any, str] = {
        plots.residuals_vs_fitted: "Residuals. The smoother should stay near 0.",
        plots.squared_residuals: "Squared residuals. A trend means the variance has another form.",
        plots.qq: "Residuals against the normal distribution. They should follow the line.",
        plots.variance_vs_mean: "The variance in bins of the mean, and what each model expects.",
        plots.rootogram: "Each count's frequency, hung from the expected. Bars should end at 0.",
        plots.influence: "Leverage and residuals, with the rows that move the fit most.",
    }
    for draw, caption in captions.items():
        yield _figure(lambda ax, draw=draw: draw(analysis, ax=ax), caption)
    yield "</div>"


def render(
    analysis: Any, fitted: Fitted, confidence: float, per: Mapping[Any, float] | None, figures: bool
) -> str:
    """Return the page."""
    quick = fitted.n_rows * len(fitted.parts[0].terms) <= _PROFILE_LIMIT and fitted.converged
    table = (
        analysis.irr_table(confidence, per)
        if quick
        else ratio_table(fitted, confidence, per, False)
    )
    heading = f"{title(fitted)} regression"
    body = [f"<h1>{heading}</h1>", html_facts(fitted)]
    body += [_paragraph(text, "notice") for text in explanations(fitted)]
    body += ["<h2>Rate ratios</h2>", _table(table)]
    if not quick:
        body.append(_paragraph("Wald intervals."))
    body.append("<p>Each effect is an association, with the other terms held fixed.</p><ul>")
    body += [f"<li>{escape(text)}</li>" for text in _sentences(fitted, table, confidence, per)]
    body.append("</ul>")
    if len(fitted.parts) > 1:
        body += ["<h2>Zero part</h2>", _table(ratio_table(fitted, confidence, per, False, 1))]
    body += [
        "<h2>Tests</h2><ul>",
        _finding(
            analysis.dispersion_test,
            "The counts vary more than a Poisson model allows.",
            "This test does not establish overdispersion.",
        ),
        _finding(
            analysis.exposure_test,
            "The counts are not proportional to the exposure.",
            "The counts may well be proportional to the exposure.",
        ),
        _finding(
            analysis.zero_test,
            "The model does not match the number of zeros.",
            "The number of zeros agrees with the model.",
        ),
        _finding(
            analysis.goodness_of_fit,
            "The residuals are larger than this model allows.",
            "The residuals are no larger than this model allows.",
        ),
        "</ul>",
    ]
    if quick and not fitted.alpha and (len(fitted.parts) == 1 or fitted.cov_type == "model"):
        body += [
            "<h3>Leaving out each column</h3>",
            _table(analysis.drop1().dropna(axis=1, how="all")),
        ]
    statistics = analysis.fit_statistics().dropna().to_frame("value").T
    body += ["<h2>Fit</h2>", _table(statistics.set_axis([""]))]
    if figures:
        body += ["<h2>Figures</h2>", *_figures(analysis, table, per)]
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{heading}</title><style>{_STYLE}</style></head>\n<body>\n"
        + "\n".join(body)
        + "\n</body></html>\n"
    )
