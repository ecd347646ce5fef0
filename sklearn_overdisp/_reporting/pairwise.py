"""Compare every two levels of a factor."""

from collections.abc import Mapping
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from .._data.columns import read_table
from .._inference.covariance.covariance import combine, known_errors
from .._inference.fitted import Fitted
from .._inference.tests.reference import BOUND
from .._inference.tests.results import check_at, check_choice, noted
from .._inference.tests.tukey import range_tail
from .._terms.variables import Values
from .._typing import Array, Indices
from .._warnings import listing
from .tables import part_terms, ratio_frame, table_notes


def _level_rows(fitted: Fitted, column: Any, at: Mapping[Any, Any]) -> tuple[str, list[Any], Array]:
    """Return a factor's name and levels, and for each the weights of its coefficients, by slot."""
    schema = fitted.schema
    every = part_terms(fitted)
    main_effects = schema.main_effects()
    n_slots = schema.layout.n_slots
    for made in main_effects.values():  # A factor that the formula makes, such as I(age > 65).
        is_alone = not any(other.contains(made) for other in every)
        if made.label == column and column not in schema.header.names and is_alone:
            levels = made.factor.levels
            return made.label, levels, np.eye(len(levels), n_slots, made.start)
    name = schema.predictor(column, "pairwise")
    terms = [term for term in every if name in term.sources]
    others = dict.fromkeys(other for term in terms for other in term.sources if other != name)
    factor = schema.factor_of(name)
    levels = [] if factor is None else factor.levels
    if len(levels) < 2:
        raise ValueError(f"Column {name!r} is not a factor with two levels or more.")
    if not terms:
        raise ValueError(
            f"{name!r} has no terms in the mean's own part. Use "
            "analyze(...).marginal_effects(ratio=True)."
        )
    settings = {
        key if isinstance(key, str) else schema.predictor(key, "at"): v for key, v in at.items()
    }
    if idle := [key for key in settings if key not in others]:
        raise ValueError(
            f"at names {listing(idle)}, with which {name!r} does not interact. Leave that out."
        )
    if name in main_effects and len(terms) == 1:
        return name, levels, np.eye(len(levels), n_slots, main_effects[name].start)
    if missing := [other for other in others if other not in settings]:
        raise ValueError(
            f"The ratios between the levels of {name!r} depend on {listing(missing)}, with which "
            f"it interacts. Say where to compare them: at={{{missing[0]!r}: value}}."
        )
    frame = pd.DataFrame({name: pd.Categorical(levels, levels), **{k: settings[k] for k in others}})
    values = Values(read_table(frame))
    rows = np.zeros((len(levels), n_slots))
    for term in terms:
        for each in term.factors:
            values.check_levels(each, "error")
        rows[:, term.slots] = term.matrix(values)
    return name, levels, rows


def _differences(
    fitted: Fitted, rows: Array, first: Indices, second: Indices
) -> tuple[Array, Array]:
    """Return ``rows[second] - rows[first]`` times the coefficients, with standard errors."""
    part = fitted.parts[0]
    covariance = fitted.part_covariance(0)
    rows = rows - rows[0]
    pulled = part.basis.pull(rows)
    values = rows @ part.coef
    products, unknown = pulled @ covariance.matrix @ pulled.T, pulled @ covariance.unknown
    variances = products[first, first] + products[second, second] - 2 * products[first, second]
    coef = values[second] - values[first]
    error = np.empty(len(first))
    # Only pairs whose levels differ in what the data leave open need a closer look.
    open_ = np.hstack([rows @ part.separating_directions, rows[:, part.aliased]])
    kinds = np.unique(open_, axis=0, return_inverse=True)[1].ravel() if open_.size else 0 * values
    for at in np.array_split(np.arange(len(first)), len(first) // 2_000 + 1):
        error[at] = known_errors(variances[at], unknown[second[at]] - unknown[first[at]])
        at = at[kinds[first[at]] != kinds[second[at]]]
        if len(at):
            coef[at], error[at] = combine(part, rows[second[at]] - rows[first[at]], covariance)
    return coef, error + (np.nan if part.regularised else 0.0)


def pairwise_table(
    fitted: Fitted, column: Any, adjust: str | None, confidence: float, at: Mapping[Any, Any] | None
) -> pd.DataFrame:
    """Return the ratio of each level of a factor to each earlier one."""
    check_choice("adjust", adjust, (None, "bonferroni", "holm", "tukey", "fdr"))
    at = check_at(at)
    if any(len(values) > 1 for values in at.values()):
        tables = {
            values: pairwise_table(
                fitted, column, adjust, confidence, dict(zip(at, values, strict=True))
            )
            for values in product(*at.values())
        }
        notes = next(iter(tables.values())).attrs.get("note", "").splitlines()
        return noted(
            pd.concat(tables, names=list(at)), *(n for n in notes if not n.startswith("Where "))
        )
    name, levels, rows = _level_rows(fitted, column, {key: values[0] for key, values in at.items()})
    used = (rows != rows[0]).any(axis=0) & np.isin(np.arange(rows.shape[1]), fitted.parts[0].terms)
    reference = fitted.reference(used)
    first, second = np.triu_indices(len(levels), 1)
    coef, error = _differences(fitted, rows, first, second)
    textbook = (
        _differences(fitted.textbook, rows, first, second)[1] if fitted.small_sample else error
    )
    if reference.no_interval == BOUND:
        error[:] = textbook[:] = np.nan
    if at:  # An empty cell can leave a comparison open without being one of its coefficients.
        aliases = rows @ fitted.parts[0].alias_directions
        open_ = ~np.isclose(aliases[first], aliases[second], atol=1e-8).all(axis=1)
        coef[open_] = error[open_] = textbook[open_] = np.nan
    n_tests = max(int(np.isfinite(error).sum()), 1)
    reach = reference.critical(confidence)
    if adjust == "tukey" and not reference.no_interval:
        reach = stats.studentized_range.ppf(confidence, len(levels), reference.df) / np.sqrt(2)
    elif adjust in ("bonferroni", "holm"):
        reach = reference.critical(1 - (1 - confidence) / n_tests)
    index = pd.Index(
        [
            f"{levels[b]} / {levels[a]}"
            for a, b in zip(first.tolist(), second.tolist(), strict=True)
        ],
        name=name,
    )
    table = ratio_frame(index, coef, (error, textbook), reach, [reference])
    if adjust == "tukey" and not reference.no_test:
        with np.errstate(all="ignore"):
            ranges = np.sqrt(2) * np.abs(coef / error)
        table["p_value"] = range_tail(ranges, len(levels), reference.df)
    elif adjust is not None and not reference.no_test:
        table["p_value"] = _adjusted(table["p_value"].dropna(), adjust)
    intervals = {"tukey": "Tukey's", "fdr": "not adjusted"}.get(adjust or "", "Bonferroni's")
    note = f"p-values are adjusted ({adjust}); intervals are {intervals}." if adjust else ""
    where = " and ".join(f"{key} is {values[0]}" for key, values in at.items())
    note += " A comparison with an empty or separated cell is NaN." * bool(
        at and np.isnan(coef).any()
    )
    return noted(table, where and f"Where {where}.", *table_notes(fitted), note)


def _adjusted(p_values: "pd.Series[float]", method: str) -> "pd.Series[float]":
    ordered = p_values.sort_values()
    n = len(p_values)
    if method == "fdr":
        return pd.Series(stats.false_discovery_control(ordered), ordered.index)
    return (ordered * (n - np.arange(n) if method == "holm" else n)).cummax().clip(upper=1.0)
