"""Numbers rounded as a paper would round them, and effects put into words."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from .._inference.fitted import Fitted
from .._terms.factor import FactorTerm
from .._warnings import listing
from .tables import part_terms, units

BLANK = "\u2013"
# The natural logarithm of each base.
_LOG_BASES = {"log": 1.0, "log2": np.log(2), "log10": np.log(10)}


def label_text(label: Any) -> str:
    """Write a label: a number briefly, and a day without its midnight."""
    if isinstance(label, pd.Timestamp) and label == label.normalize():
        return str(label.date())
    return f"{label:.12g}" if isinstance(label, float) else str(label)


def row_labels(index: "pd.Index[Any]") -> list[str]:
    """Name each row of a table by its term, and by the value of each column in its index."""

    def piece(name: Any, value: Any) -> str:
        text = f"{value:g}" if isinstance(value, float) else label_text(value)
        return (
            text
            if name in (None, "term", "value", "column", "subgroup", "level")
            else f"{name} {text}"
        )

    rows = index if isinstance(index, pd.MultiIndex) else zip(index)
    return [", ".join(filter(None, map(piece, index.names, row))) for row in rows]


def figure(value: float) -> str:
    """Round to three significant digits, or to a whole number from 100 up."""
    if not np.isfinite(value):
        return BLANK if np.isnan(value) else "\u221e"
    if abs(value) >= 100:
        return f"{value:,.0f}" if abs(value) < 1e9 else f"{value:.2e}"
    return f"{value:.2f}" if abs(value) >= 0.1 or not value else f"{value:.2g}"


def p_value(value: float) -> str:
    """Round a p-value to two decimals, or to three if it is near or below 0.05."""
    if np.isnan(value):
        return BLANK
    return "< 0.001" if value < 0.001 else f"{value:.3f}" if value < 0.1 else f"{value:.2f}"


def p_statement(value: float) -> str:
    """Write a p-value as in "p = 0.12" or "p < 0.001"."""
    p = p_value(value)
    return f"p {p if p[0] in '<>' else '= ' + p}"


def ratio_and_interval(ratio: float, low: float, high: float) -> tuple[str, str]:
    """Round a ratio and its limits alike: to two decimals, or more if they are all near 1."""
    values = np.array([ratio, low, high])
    reach = np.abs(values[np.isfinite(values)] - 1).max(initial=0.0)
    texts = list(map(figure, values))
    if 0 < reach < 0.1:
        decimals = min(2 - int(np.log10(reach)), 12)
        texts = [f"{v:.{decimals}f}" if np.isfinite(v) else figure(v) for v in values]
    elif texts[1] == texts[2] and 100 <= low < high < 1e9:
        texts = [f"{value:,.1f}" for value in values]
    return texts[0], BLANK if np.isnan(values[1:]).all() else f"{texts[1]} to {texts[2]}"


def _percent(change: float) -> str:
    size = abs(change)
    return (
        f"{size:,.0f}%"
        if 10 <= size < 1e9 and not 99 < -change < 100
        else f"{size:.{4 if size > 99 else 2}g}%"
    )


def effects(
    fitted: Fitted,
    table: pd.DataFrame,
    confidence: float,
    per: Any,
    measure: str,
    tied: dict[int, str],
    skipped: set[int],
) -> Iterator[str]:
    """Put each of the count part's effects into words, or give the reason in ``tied`` instead."""
    schema = fitted.schema
    sizes = units(fitted, per)[0]
    rows = table.to_dict("index")
    label = fitted.specified.parts[0].label
    subject = f"the {label}'s {measure}" if label else f"the {measure}"
    slots = fitted.parts[0].terms
    if fitted.penalty.lasso and len(zeros := slots[fitted.parts[0].coef[slots] == 0]):
        skipped = skipped | set(zeros.tolist())
        yield f"The lasso sets these to 0: {listing(schema.names_in(zeros))}."
    for term in (each for each in part_terms(fitted) if not each.is_smooth):
        for slot in (each for each in term.slots if each not in skipped):
            row = rows[schema.slot_names[slot]]
            size = "unit" if sizes[slot] == 1 else f"{sizes[slot]:,.10g} units"
            start = f"For each additional {size} of {term.label}"
            than = ""
            elasticity = ""
            if isinstance(term, FactorTerm):
                factor = term.factor
                start = f"Where {factor.column or term.label} is {factor.levels[slot - term.start]}"
                than = f" than where it is {factor.levels[factor.reference]}"
            elif (
                len(term.variables) == 1
                and (logged := term.variables[0].expression).op in _LOG_BASES
            ):
                start = f"For each 10% rise in {logged.args[0].text}"
                power = 1 / _LOG_BASES[logged.op]
                elasticity = f" The elasticity is {figure(power * row['coef'])}."
                row = row | {
                    key: row[key] ** (power * np.log(1.1))
                    for key in ("irr", "ci_lower", "ci_upper")
                }
            change = 100 * (row["irr"] - 1)
            way = "higher" if change > 0 else "lower"
            ratio, interval = ratio_and_interval(row["irr"], row["ci_lower"], row["ci_upper"])
            detail = "" if interval == BLANK else f"{100 * confidence:g}% interval {interval}"
            if slot in tied:
                yield tied[slot]
            elif np.isnan(change) or fitted.parts[0].alias_directions[slot].any():
                yield f"{start}, the data do not determine {subject}."
            elif isinstance(term, FactorTerm) and term.in_full[0]:
                yield f"{start}, {subject} at baseline is {ratio}{detail and f' ({detail})'}."
            else:
                effect = f"{_percent(change)} {way}{than}" if change else "unchanged"
                effect = f"without limit {way}{than}" if np.isinf(row["coef"]) else effect
                detail += ", which includes no effect" * bool(row["ci_lower"] < 1 < row["ci_upper"])
                yield (
                    f"{start}, {subject} is {effect} (ratio {ratio}{detail and '; ' + detail})."
                    + elasticity
                )
