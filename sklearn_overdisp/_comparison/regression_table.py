"""The table of ratios for a paper."""

from collections.abc import Iterator, Mapping
from itertools import product
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from .._estimators.base import check_number
from .._estimators.inside import fit_of, name_models
from .._inference.fitted import Fitted
from .._inference.tests.results import critical_value, noted
from .._reporting.explain import problems
from .._reporting.latent_tables import variance_components
from .._reporting.prose import figure, label_text, p_statement
from .._reporting.summary import criteria
from .._reporting.tables import (
    baselines,
    covariance_name,
    part_terms,
    ratio_table,
    smooths_test,
    units,
    wald_note,
)
from .._reporting.text_frame import TextFrame
from .._reporting.wide_terms import has_basis, joint_p_value
from .._terms.factor import FactorTerm
from .._terms.term import INTERCEPT, Term
from .._terms.variables import Factor

Cell = tuple[tuple[str, str], str]
"""A row's term and level, and one model's text in it."""

_MODEL = "Model"
_AFTER_THE_PARTS = 3
_FACTS = "Family", "Rows", "Events", "Absorbed", "Theta", "Dispersion", "AIC", "Standard errors"


def _number(value: float, digits: int) -> str:
    """Round to some decimals, unless that would leave nothing, or far too much."""
    if not np.isfinite(value):
        return "\u221e"
    is_extreme = 0 < value < 0.5 * 10.0**-digits or value >= 1e6
    return f"{value:.{max(digits, 1)}g}" if is_extreme else f"{value:.{digits}f}"


def _estimate(value: float, low: float, high: float, digits: int) -> str:
    if np.isnan(value):
        return "not estimable"
    if np.isnan(low):
        return f"{_number(value, digits)} (no interval)"
    return "{} ({}, {})".format(*(_number(each, digits) for each in (value, low, high)))


def _test(fitted: Fitted, term: Term, k: int) -> str:
    """Return the test that a whole term has no effect."""
    curves = [n for n, c in enumerate(fitted.schema.curves) if c.part == k and c.term is term]
    if curves:
        p_value = smooths_test(fitted, curves, term.slots).p_value
    else:
        p_value = joint_p_value(fitted, term.slots, k)[2]
    return "no test" if np.isnan(p_value) else p_statement(p_value)


def _name(term: Term, order: list[int]) -> str:
    """Name a term, with ``year`` for ``C(year)``."""
    names = [getattr(each, "column", None) or each.expression.text for each in term.variables]
    return term.label if term.is_smooth else ":".join(names[k] for k in order)


def _levels(term: Term, order: list[int]) -> list[str]:
    """Name the cell of each of a term's coefficients."""
    labels = [
        [label_text(each.levels[n]) for n in term.kept_levels(k)]
        if isinstance(each, Factor)
        else [None]
        for k, each in enumerate(term.variables)
    ]
    cells = (cell[::-1] for cell in product(*reversed(labels)))
    return [":".join(text for k in order if (text := cell[k]) is not None) for cell in cells]


def _part_cells(
    fitted: Fitted,
    k: int,
    table: pd.DataFrame,
    per: Mapping[Any, float],
    digits: int,
    spellings: dict[frozenset[str], list[str]],
) -> Iterator[Cell]:
    """Yield the cells of one part. The first model with a term sets its ``spellings``."""
    prefix = f"{fitted.specified.parts[k].name}: " if k else ""
    if k == 1 and fitted.specified.parts[0].events_only:  # A hurdle's odds are of an event.
        prefix = "nonzero: "
    sizes = units(fitted, per)[0]
    rates = baselines(fitted, k)
    rows = dict(zip(table.index, table.to_numpy()[:, :3].tolist(), strict=True))
    for term in part_terms(fitted, k):
        keys = [each.expression.identity for each in term.variables]
        order = list(map(keys.index, spellings.setdefault(term.identity, keys)))
        name = prefix + _name(term, order)
        if term.is_smooth or has_basis(term):
            yield (name, ""), _test(fitted, term, k)
            continue
        slots, levels = term.slots, _levels(term, order)
        if isinstance(term, FactorTerm):
            slots, levels = list(term.level_slots), list(map(label_text, term.factor.levels))
        for slot, level in zip(slots, levels, strict=True):
            unit = f"per {sizes[slot]:,.10g}" if sizes[slot] != 1 else ""
            value, low, high = rows[label := fitted.schema.slot_names[slot]]
            text = "baseline " * (slot in rates) + _estimate(value, low, high, digits)
            if label in table.attrs["references"]:
                text = f"{_number(1.0, digits)} (reference)"
            yield (name, ", ".join(filter(None, (level, unit)))), text


def _spread_cells(fitted: Fitted, confidence: float, digits: int) -> Iterator[Cell]:
    table = variance_components(fitted, confidence)
    for (group, term), (value, low, high, *_) in zip(table.index, table.to_numpy(), strict=True):
        level = group if term == INTERCEPT else f"{group}, {term}"
        yield ("Standard deviation", level), _estimate(value, low, high, digits)


def _facts(fitted: Fitted) -> dict[str, str]:
    facts = {"Rows": f"{fitted.n_obs:,.10g}", "Standard errors": covariance_name(fitted)}
    facts["Family"] = fitted.specified.title
    if not np.isnan(events := fitted.n_events):
        facts["Events"] = f"{round(events, 2):,.15g}"
    if fitted.schema.absorbed:
        facts["Absorbed"] = ", ".join(term.grouping.name for term in fitted.schema.absorbed)
    if fitted.specified.has_theta:
        facts["Theta"] = figure(fitted.theta)
    elif not fitted.specified.has_zero_part:
        facts["Dispersion"] = figure(fitted.dispersion)
    if fitted.has_likelihood:
        facts["AIC"] = f"{criteria(fitted)[1]:,.1f}"
    if fitted.penalty:
        facts["Standard errors"] = "none (penalised)"
    return facts


def _shared_out(per: Any, fits: list[Fitted]) -> list[Any]:
    """Give each model the units of its own lines. One that no model has goes to all, to raise."""
    if not isinstance(per, Mapping):
        return [per] * len(fits)

    def has(fitted: Fitted, key: Any) -> bool:
        return any(term.is_proportional_to(key) for term in fitted.schema.every_term)

    stray = [key for key in per if not any(has(fitted, key) for fitted in fits)]
    return [{key: per[key] for key in per if key in stray or has(each, key)} for each in fits]


def _in_order(keys: list[tuple[str, str]], parts: dict[str, int]) -> list[tuple[str, str]]:
    """Keep each term's rows together, and each part's terms."""
    places = {name: (part, n) for n, (name, part) in enumerate(parts.items())}
    return sorted(dict.fromkeys(keys), key=lambda key: places[key[0]])


def regression_table(
    models: Any,
    confidence: float = 0.95,
    per: Mapping[Any, float] | None = None,
    digits: int = 2,
) -> pd.DataFrame:
    """Tabulate the rate ratios of one model or several, as a paper shows them.

    A spline or a smooth is one row, with the test that it has no effect. A zero part's odds ratios
    follow the rate ratios. The intercept is left out.

    Parameters
    ----------
    models : fitted estimator, or a list or dict of them
        However they are wrapped. Their rows, terms and outcomes may differ. A dict names them.
    confidence : float, default=0.95
        The coverage of the intervals, which are those of ``irr_table``.
    per : dict, default=None
        The number of units that a numeric column's effect is for, as in ``{"age": 10}``.
    digits : int, default=2
        The number of decimals.

    Returns
    -------
    DataFrame
        Text, indexed by term and level, with a column for each model. Its ``to_latex``,
        ``to_markdown``, ``to_html`` and ``to_excel`` keep labels as they were typed.

    Examples
    --------
    >>> from sklearn_overdisp import NegBinRegressor, regression_table
    >>> from sklearn_overdisp.datasets import make_count_data
    >>> X, y = make_count_data()
    >>> model = NegBinRegressor(exposure="exposure").fit(X, y)
    >>> regression_table({"All": model}).loc[("smoker", "False"), "All"]
    '1.00 (reference)'
    """
    critical_value(confidence, np.inf)
    check_number("digits", digits, 0, 15, Integral)
    fits = {name: fit_of(model) for name, model in name_models((models,)).items()}
    columns: dict[str, dict[tuple[str, str], str]] = {name: {} for name in fits}
    parts: dict[str, int] = {}
    notes: dict[str, list[str]] = {}
    spellings: dict[frozenset[str], list[str]] = {}
    for (name, fitted), own in zip(fits.items(), _shared_out(per, [*fits.values()]), strict=True):
        said = [] if fitted.penalty else [wald_note(fitted)]
        said += [message for message, _ in problems(fitted)]
        said += ["y is 0 or 1, so without an exposure these are risk ratios."] * fitted.is_binary
        by_part = []
        for k in range(len(fitted.linear_parts)):
            table = ratio_table(fitted, confidence, own, True, k)
            by_part.append((k, _part_cells(fitted, k, table, own, digits, spellings)))
            said += table.attrs.get("note", "").splitlines()
        by_part += (
            [(_AFTER_THE_PARTS, _spread_cells(fitted, confidence, digits))] if fitted.groups else []
        )
        for k, cells in by_part:
            for key, text in cells:
                columns[name][key] = text
                parts.setdefault(key[0], k)
        for note in dict.fromkeys(said):
            notes.setdefault(note, []).append(name)
    keys = _in_order([key for cells in columns.values() for key in cells], parts)
    for name, fitted in fits.items():
        columns[name] |= {(_MODEL, fact): text for fact, text in _facts(fitted).items()}
    keys += [(_MODEL, f) for f in _FACTS if any((_MODEL, f) in own for own in columns.values())]
    index = pd.MultiIndex.from_tuples(keys, names=["term", "level"])
    texts = {name: [own.get(key, "") for key in keys] for name, own in columns.items()}
    table = noted(
        pd.DataFrame(texts, index),
        f"Rate ratios, with {100 * confidence:g}% intervals.",
        *(
            f"{', '.join(names)}: " * (len(names) < len(fits)) + note
            for note, names in notes.items()
        ),
    )
    result = TextFrame(table)
    result.attrs = table.attrs
    return result
