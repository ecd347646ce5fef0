"""A fitted model's summary, as text and as HTML."""

import math
import textwrap
from html import escape

import numpy as np
import pandas as pd

from .._inference.fitted import Fitted
from .._inference.tests.results import AS_TYPED, df_text
from .._warnings import counted, rounded
from .explain import cautions, problems, remarks
from .latent_tables import latent_tables
from .tables import covariance_name, ratio_table
from .wide_terms import split_wide

_WEIGHTS = {
    "prior": "prior weights (R's weights=)",
    "frequency": "frequency weights (repeated rows)",
    "exposure": "the exposure (y is a rate)",
    "survey": "sampling weights",
}


class Summary(str):
    """Text that shows as itself at a prompt, and as tables in a notebook."""

    html: str

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.html


def title(fitted: Fitted) -> str:
    """Name the model."""
    return fitted.specified.title


def criteria(fitted: Fitted) -> tuple[float, float, float]:
    """Return the log-likelihood, AIC and BIC, or NaN where there is no likelihood."""
    loglike = fitted.loglike if fitted.has_likelihood else np.nan
    n_params, misfit = float(fitted.n_params), float(-2 * loglike)
    return loglike, misfit + 2 * n_params, misfit + math.log(fitted.n_obs) * n_params


def _method(fitted: Fitted) -> str:
    criterion = "REML" if fitted.mean_is_reml else "maximum likelihood"
    n_nodes, error = fitted.integration
    if n_nodes > 1:
        return f"{criterion}, by adaptive quadrature with {n_nodes} nodes"
    if fitted.groups is None:
        return criterion
    return f"{criterion}, by Laplace's approximation" + " (likelihood by quadrature)" * (error == 0)


def facts(fitted: Fitted, digits: int = 6) -> dict[str, str]:
    """Describe the data and the fit, in a few lines."""
    given = fitted.given
    places = digits // 3
    found = {"Observations": f"{fitted.n_obs:,.10g} ({df_text(fitted.df_resid)} residual df)"}
    if n_left_out := fitted.left_out[0]:
        columns = ", ".join(f"{name} in {n:,}" for name, n in fitted.left_out[1].items())
        found["Left out"] = f"{counted(n_left_out, 'incomplete row')} (missing {columns})"
    for role in ("exposure", "offset"):
        if role in given:
            found[role.title()] = f"column {given[role]}" if given[role] else "passed to fit"
    weighted = "sample_weight" in given
    found["Weights"] = f"read as {_WEIGHTS[fitted.weight_kind]}" if weighted else "none"
    if n_lonely := fitted.covariance.n_lonely:
        found["Strata"] = f"{n_lonely:,} with one sampling unit, centred on the overall mean"
    if fitted.penalty:
        found["Penalty"] = f"alpha {fitted.penalty.alpha:g}, l1_ratio {fitted.penalty.l1_ratio:g}"
    use = "scales the errors" if fitted.is_quasi and fitted.cov_type == "model" else "not applied"
    kind = "Pearson" if fitted.own_dispersion is None else "by moments"
    found["Dispersion"] = f"{rounded(fitted.dispersion, digits)} ({kind}; {use})"
    if fitted.theta_estimated:
        error = f" (standard error {fitted.theta_bse:.3g})" if np.isfinite(fitted.theta_bse) else ""
        found["Theta"] = f"{rounded(fitted.theta, digits)}{error}"
        found["Theta"] += ", by Cox and Reid's adjustment" * bool(fitted.absorbed)
    elif fitted.specified.has_theta:
        found["Theta"] = f"{fitted.theta:.6g} (given)"
    if fitted.family.has_deviance:
        found["Deviance"] = (
            f"{fitted.deviance:,.{places}f} (null {fitted.null_deviance:,.{places}f})"
        )
    if fitted.has_likelihood:
        found["Log-likelihood"] = "{} (AIC {}, BIC {})".format(
            *(f"{each:,.{places}f}" for each in criteria(fitted))
        )
    if fitted.groups is not None:
        sizes = {term.grouping.name: len(term.grouping) for term in fitted.schema.random}
        found["Groups"] = ", ".join(f"{size:,} of {name}" for name, size in sizes.items())
    if fitted.absorbed is not None:
        pairs = zip(fitted.schema.absorbed, fitted.absorbed.is_empty, strict=True)
        found["Absorbed"] = ", ".join(
            f"{len(empty):,} of {term.grouping.name}"
            + f" ({empty.sum():,} left out, with only zeros)" * bool(empty.any())
            for term, empty in pairs
        )
    if fitted.is_latent:
        found["Method"] = _method(fitted)
    tests = (
        "t"
        if np.isfinite(fitted.test_df)
        else "z"
        if fitted.covariance.slot_df is None
        else "z and t"
    )
    found["Standard errors"] = f"{covariance_name(fitted)}, with {tests} tests"
    if fitted.penalty:
        found["Standard errors"] = "none" if fitted.penalty.lasso else covariance_name(fitted)
    return found


def number(value: float) -> str:
    """Format a number to four significant digits, or a whole one in full."""
    if np.isnan(value):
        return "NaN"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"


def formatted(table: pd.DataFrame) -> pd.DataFrame:
    """Format a table's numbers for reading. Ratios near 1 get the digits that tell them from it."""

    def cell(name: str, value: object) -> str:
        if not isinstance(value, float):
            return str(value)
        if name in ("df", "edf") and not np.isnan(value):
            return df_text(value)
        if name == "p_value" and value < 1e-16:
            return "<1e-16"
        if name in ("irr", "odds_ratio", "ci_lower", "ci_upper") and 0 < abs(value - 1) < 0.1:
            return f"{value:.{min(max(4, 2 - int(np.log10(abs(value - 1)))), 12)}f}"
        return number(value)

    cells = {name: [cell(str(name), value) for value in table[name]] for name in table}
    return pd.DataFrame(cells, index=table.index)


def html_table(table: pd.DataFrame) -> str:
    """Render a table, with all its text escaped."""
    with pd.option_context("display.max_colwidth", None):
        return formatted(table).to_html(border=0, index_names=False)


def html_facts(fitted: Fitted, digits: int = 6) -> str:
    """Render `facts` as a table."""
    cell = '<{0} style="text-align:left">{1}</{0}>'.format
    rows = (
        f"<tr>{cell('th', k)}{cell('td', escape(v))}</tr>" for k, v in facts(fitted, digits).items()
    )
    return f"<table>{''.join(rows)}</table>"


def explanations(fitted: Fitted) -> list[str]:
    """Return all that has to be said about the fit in words."""
    return remarks(fitted) + cautions(fitted) + [message for message, _ in problems(fitted)]


def new_notes(table: pd.DataFrame, said: list[str]) -> list[str]:
    """Return those of a table's notes that have not been said yet, and count them as said."""
    notes = table.attrs.get("note", "").splitlines()
    notes = [note for note in notes if not any(each.endswith(note) for each in said)]
    said += notes
    return notes


def summarise(fitted: Fitted, confidence: float) -> Summary:
    """Build the summary."""
    heading = f"{title(fitted)} regression"
    lines = [heading, *(f"  {name + ':':<17}{value}" for name, value in facts(fitted).items())]
    html = [f"<h4>{heading}</h4>", html_facts(fitted)]

    said = explanations(fitted)  # Those come once, at the end.

    def say(text: str) -> None:
        lines.extend(textwrap.wrap(text, 100, break_on_hyphens=False))
        html.append(f"<p>{escape(text)}</p>")

    def show(table: pd.DataFrame, heading: str = "") -> None:
        if len(table):
            with pd.option_context("display.max_colwidth", None):
                lines.extend(
                    ["", *[heading] * bool(heading), formatted(table).to_string(index_names=False)]
                )
            html.extend([f"<h5>{heading}</h5>" * bool(heading), html_table(table)])
        for note in new_notes(table, said):
            say(note)

    for k in range(len(fitted.linear_parts)):
        table, tests = split_wide(fitted, ratio_table(fitted, confidence, None, False, k), k)
        show(table.drop(columns="pct_change"))
        show(tests, "Joint tests of splines and large factors")
    for heading, table in latent_tables(fitted, confidence).items():
        show(table, heading)
    if not fitted.penalty:
        say(f"Intervals are {100 * confidence:g}% Wald intervals.")
    for text in explanations(fitted):
        say(text)
    summary = Summary("\n".join(lines))
    summary.html = AS_TYPED.format("".join(html))
    return summary
