"""The HTML report."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from html import escape
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._inference.covariance.covariance import CLUSTERED
from .._inference.fitted import Fitted
from .._inference.tests.results import df_text
from . import prose
from .latent_tables import latent_tables
from .prose import row_labels
from .summary import explanations, html_facts, new_notes, title
from .tables import ratio_table
from .wide_terms import split_wide, wide_terms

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
# Refits are left out beyond this many rows times coefficients, and profiles beyond this many
# coefficients too, since each one has its own.
_PROFILE_LIMIT = 5_000_000
_MOST_PROFILED = 50
_LEVEL = 0.05
# A dispersion so large that is not significant can only come from a few rows.
_WILD = 5.0
_BINARY = (
    "y is only ever 0 or 1, so it varies less than a count would. Refit with robust errors, such "
    "as cov_type='HC1', for intervals of the right width: that is the modified Poisson regression."
)


def _paragraph(text: str, style: str = "note") -> str:
    return f'<p class="{style}">{escape(text)}</p>'


def _table(table: pd.DataFrame, notes: Iterable[str] = ()) -> str:
    """Render a table whose cells are text already."""
    with pd.option_context("display.max_colwidth", None):
        html = table.to_html(border=0, index_names=False)
    return f'<div class="scroll">{html}</div>{"".join(map(_paragraph, notes))}'


def _ratio_table(table: pd.DataFrame, name: str, confidence: float, said: list[str]) -> str:
    cells = pd.DataFrame(
        [(*prose.ratio_and_interval(*row[:3]), prose.p_value(row[-1])) for row in table.to_numpy()],
        table.index,
        [name, f"{100 * confidence:g}% interval", "p"],
    )
    return _table(cells.loc[:, (cells != prose.BLANK).any()], new_notes(table, said))


def _p(test: Any) -> str:
    return prose.p_statement(getattr(test, "p_value", test))


def _exposure(test: Any) -> tuple[str, str] | None:
    if not test.p_value < _LEVEL:
        return None
    return (
        "The counts are not proportional to the exposure.",
        f"They grow as its power {test.estimate:.2f}",
    )


def _autocorrelation(is_allowed_for: bool, test: Any) -> tuple[str, str]:
    claim = "There is no clear sign of autocorrelation."
    if test.p_value < _LEVEL:
        claim = "The residuals are autocorrelated."
        if test.estimate > 0 and not is_allowed_for:
            claim += " If the rows are times, the intervals are too narrow: use HAC or clusters."
    return claim, f"The correlation of neighbouring rows is {test.estimate:.2f}"


def _dispersion(test: Any) -> tuple[str, str]:
    claim = "There is no clear sign that the counts vary more than a Poisson model allows."
    if test.p_value < _LEVEL:
        claim = "The counts vary more than a Poisson model allows."
    elif test.estimate > _WILD:
        claim = "A few rows vary far more than the rest. Look for impossible ones."
    if test.estimate < 1 and test.p_value < _LEVEL:
        claim = "The counts are underdispersed: they vary less than a Poisson model assumes."
    return claim, f"Their variance is about {prose.figure(test.estimate)} times the mean"


def _zeros(test: Any) -> tuple[str, str] | None:
    if test.observed + test.expected < 0.5:
        return None
    claim = "There is no clear sign that the model misses the number of zeros."
    if test.p_value < _LEVEL:
        claim = "The model does not match the number of zeros."
    return claim, f"There are {test.observed:,.0f}, and it expects {test.expected:,.0f}"


def _lack_of_fit(test: Any) -> tuple[str, str]:
    claim = "There is no clear sign that the residuals are larger than this model allows."
    if test.p_value < _LEVEL:
        claim = "The residuals are larger than this model allows."
    return (
        claim,
        f"The dispersion, corrected for sparse counts, is {prose.figure(test.statistic / test.df)}",
    )


def _findings(analysis: Any, fitted: Fitted, binary: bool, serial: bool) -> Iterator[str]:
    """Run the tests that apply to this model, and claim no more than each shows."""

    def dispersion_test() -> Any:
        """Test the other tail too, and report that if it is the one that stands out."""
        test = analysis.dispersion_test()
        return (
            replace(test, p_value=2 * (1 - test.p_value)) if test.p_value > 1 - _LEVEL / 2 else test
        )

    checks: dict[Callable[[], Any], Callable[[Any], Any]] = {analysis.exposure_test: _exposure}
    is_correlated = fitted.cov_type in (*CLUSTERED, "HAC")
    if serial:
        checks[analysis.autocorrelation_test] = partial(_autocorrelation, is_correlated)
    # The others assume independent rows, and a y of 0 or 1 has no variance of its own to test.
    if not (is_correlated or binary):
        checks[dispersion_test] = _dispersion
        checks[analysis.zero_test] = _zeros
        checks[analysis.goodness_of_fit] = _lack_of_fit
    for run, describe in checks.items():
        try:
            test = run()
        except ValueError:
            continue
        if not np.isnan(test.p_value) and (found := describe(test)):
            yield f"<li><b>{found[0]}</b> {escape(f'{found[1]} ({_p(test)}).')}</li>"


def _term_tests(drops: pd.DataFrame, said: list[str]) -> str:
    cells = {
        "df": drops["df"].map(lambda df: prose.BLANK if np.isnan(df) else df_text(df)),
        "Statistic": drops["statistic"].map(prose.figure),
        "p": drops["p_value"].map(prose.p_value),
    }
    return _table(pd.DataFrame(cells), new_notes(drops, said))


def _fit(fitted: Fitted, statistics: "pd.Series[float]") -> str:
    """Say how much the terms explain. An R² from the likelihood is near 1 for any large counts."""
    text = f"The root mean squared error is {prose.figure(statistics['rmse'])}."
    # Effects for units explain nearly all of their sizes, which says nothing of the terms.
    if not fitted.effects and (share := statistics["d2_rate"]) > 0:
        text += f" The terms explain {share:.0%} of the Poisson deviance."
    return _paragraph(text, "")


def _latent_table(table: pd.DataFrame, said: list[str]) -> str:
    formats: dict[Any, Any] = {"p_value": prose.p_value, "df": df_text, "edf": df_text}
    cells = {
        name: column.map(formats.get(name, prose.figure if column.dtype.kind == "f" else str))
        for name, column in table.items()
    }
    return _table(pd.DataFrame(cells), new_notes(table, said))


class Varying(NamedTuple):
    """A column whose effect is not one number."""

    name: str
    slots: list[int]
    """The coefficients that it has a part in."""
    p_interaction: float
    """For the test of the terms in which it interacts; NaN if there is none."""
    table: pd.DataFrame
    """Adjusted rates for a curve that has them, and otherwise ratios."""
    drawn: dict[str, Any] | None = None
    """The arguments of `effect_curves`, if it has a figure of its own."""


def _varying(effect: Varying, measure: str, confidence: float, said: list[str]) -> str:
    table, name = effect.table, effect.name
    if table.empty:
        return "".join(map(_paragraph, new_notes(table, said)))
    others = " or ".join(str(each) for each in table.index.names if each not in ("term", name))
    lead, heading = f"These are the ratios for {name}.", f"{measure.title()} ratio"
    if not table.attrs.get("ratio"):
        lead, heading = f"These are the adjusted {measure}s along {name}.", f"Adjusted {measure}"
    if not np.isnan(p_value := effect.p_interaction):
        claim = f"There is no clear sign that the effect of {name} differs with"
        if p_value < _LEVEL:
            claim = f"The effect of {name} depends on"
        lead = f"{claim} {others or 'other columns'} ({_p(p_value)}). {lead}"
    cells = [prose.ratio_and_interval(*row[:3]) for row in table.to_numpy()]
    labels = row_labels(table.index)
    shown = pd.DataFrame(cells, labels, [heading, f"{100 * confidence:g}% interval"])
    shown = shown.loc[:, (shown != prose.BLANK).any()]
    return f"<h3>{escape(name)}</h3><p>{escape(lead)}</p>{_table(shown, new_notes(table, said))}"


class Subject(NamedTuple):
    """What the report needs to know beyond the public methods of an `Analysis`."""

    fitted: Fitted
    binary: bool
    """Whether y is only ever 0 or 1."""
    exposed: bool
    """Whether the exposure differs between rows."""
    serial: bool
    """Whether to look for autocorrelation."""
    tied: dict[int, str]
    """The slots whose columns cannot be varied alone, each with the reason."""
    varying: list[Varying]
    figures: Callable[[pd.DataFrame, str, bool], Iterable[str]] | None


def _with_subgroups(table: pd.DataFrame, varying: list[Varying]) -> pd.DataFrame:
    """Put the ratios that depend on other columns before those that do not, for the forest."""
    columns = ["irr", "ci_lower", "ci_upper"]
    own = [each.table for each in varying if each.drawn is None and not each.table.empty]
    tables = [pd.DataFrame(t.to_numpy()[:, :3], row_labels(t.index), columns) for t in own]
    result = pd.concat([*tables, pd.DataFrame(table[columns])])
    result.attrs = table.attrs
    return result


def render(
    analysis: Any, subject: Subject, confidence: float, per: Mapping[Any, float] | None
) -> str:
    """Return the page."""
    fitted, binary, exposed, serial, tied, varying, figures = subject
    quick = fitted.n_rows * len(fitted.parts[0].terms) <= _PROFILE_LIMIT and fitted.converged
    profiled = quick and len(fitted.parts[0].terms) <= _MOST_PROFILED
    table = (
        analysis.irr_table(confidence, per)
        if profiled
        else ratio_table(fitted, confidence, per, False)
    )
    named = fitted.schema.names_in
    table, joint = split_wide(fitted, table)
    tested = {*joint.index, *(curve.term.label for curve in fitted.schema.curves)}
    wide = {slot for term in wide_terms(fitted) for slot in term.slots}
    involved = {slot for each in varying for slot in each.slots}
    # With unequal exposures, an outcome of 0 or 1 still gives rates.
    measure = "risk" if binary and not exposed else "rate"
    ratio = f"{measure.title()} ratio"
    heading = f"{title(fitted)} regression"
    notices = explanations(fitted)
    if binary and fitted.cov_type == "model" and not fitted.penalty:
        notices.append(_BINARY)
    body = [f"<h1>{heading}</h1>", html_facts(fitted, digits=3)]
    body += [_paragraph(text, "notice") for text in notices]
    body += [
        f"<h2>{ratio}s</h2>",
        _ratio_table(table, ratio, confidence, notices) * bool(len(table)),
    ]
    if (
        (fitted.is_latent or fitted.absorbed or fitted.binds or not profiled)
        and fitted.cov_type == "model"
        and not fitted.penalty
    ):
        body.append(_paragraph("Wald intervals."))
    if fitted.schema.parts["mean"].intercept:
        body.append(_paragraph(f"The intercept is the {measure} where every other term is 0."))
    if len(joint):
        body += [
            "<p>Splines and large factors are tested as a whole.</p>",
            _term_tests(joint, notices),
        ]
    body.append(_paragraph("Each effect is an association, with the other terms held fixed."))
    sentences = prose.effects(fitted, table, confidence, per, measure, tied, involved | wide)
    body += ["<ul>", *(f"<li>{escape(text)}</li>" for text in dict.fromkeys(sentences)), "</ul>"]
    body += [_varying(each, measure, confidence, notices) for each in varying]
    for k, part in enumerate(fitted.specified.parts[1 : len(fitted.linear_parts)], 1):
        other = ratio_table(fitted, confidence, per, False, k)
        name = part.ratio.replace("_", " ")
        body.append(f"<h2>{part.label.capitalize()}</h2>")
        other, joint = split_wide(fitted, other, k)
        body.append(_ratio_table(other, name.capitalize(), confidence, notices))
        body += [_term_tests(joint, notices)] if len(joint) else []
    for name, other in latent_tables(fitted, confidence).items():
        body += [f"<h2>{name}</h2>", _latent_table(other, notices)]
    if findings := list(_findings(analysis, fitted, binary, serial)):
        body += ["<h2>Checks</h2><ul>", *findings, "</ul>"]
    testable = not fitted.penalty and (fitted.family.has_deviance or fitted.cov_type == "model")
    if (
        quick
        and testable
        and len(fitted.schema.terms()) <= _MOST_PROFILED
        and fitted.parts[0].terms.any()
    ):
        drops = analysis.drop1()
        if fitted.is_reml or fitted.cov_type != "model":  # Wald's tests are not said twice.
            drops = drops[[name not in tested for name in drops.index]]
        body += ["<h2>Leaving out each term</h2>", _term_tests(drops, notices)] * bool(len(drops))
    body += ["<h2>Fit</h2>", _fit(fitted, analysis.fit_statistics())]
    if figures:
        alone = table.drop(index=named({*tied, *involved}), errors="ignore")
        body += ["<h2>Figures</h2>", *figures(_with_subgroups(alone, varying), ratio, binary)]
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{heading}</title><style>{_STYLE}</style></head>\n<body>\n"
        + "\n".join(body)
        + "\n</body></html>\n"
    )
