"""The whole model as a base rate times relativities."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from .._backends.design import Design
from .._data.columns import read_table
from .._data.dates import NUMBERS, check_clocks, from_days, from_text
from .._data.series import MISSING, as_numbers
from .._inference.fitted import Fitted, NewRows
from .._inference.prediction.delta import log_mean_error
from .._inference.tests.results import check_at, noted
from .._terms.schema import Schema
from .._typing import Array
from .._warnings import listing
from .explain import cautions

_MOST_ROWS = 500_000
_MOST_ROUND_VALUES = 20
_FEW_STEPS = 5


def _sets_of_columns(schema: Schema) -> list[list[str]]:
    """Join the columns of terms that share any, in the order of the terms."""
    sets: list[list[str]] = []
    for sources in [t.sources for t in schema.terms()] + [t.sources for t in schema.grouped]:
        touched = [k for k, own in enumerate(sets) if set(own) & set(sources)]
        joined = list(dict.fromkeys([*(name for k in touched for name in sets[k]), *sources]))
        sets = [own for k, own in enumerate(sets) if k not in touched]
        sets.insert(min(touched, default=len(sets)), joined)
    return [own for own in sets if own]


def _round_values(low: float, high: float, bends: bool) -> list[float]:
    """Return multiples of 1, 2 or 5 times a power of ten.

    They are whole if both limits are, unless that leaves too few to follow a curve.
    """
    if low == high:
        return [low]
    is_whole = not (low % 1 or high % 1 or (bends and high - low < _FEW_STEPS))
    least = max((high - low) / _MOST_ROUND_VALUES, float(is_whole))
    power = math.floor(math.log10(least))
    step = next(each * 10.0**power for each in (1, 2, 5, 10) if each * 10.0**power >= least)
    multiples = np.arange(math.ceil(low / step), math.floor(high / step) + 1)
    return list(np.round(multiples * step, max(-power, 0)).tolist())


def _known_values(fitted: Fitted, name: str) -> list[Any]:
    if name in fitted.schema.known_labels:
        return fitted.schema.known_labels[name].known
    if labelled := fitted.schema.labelled_values(name):
        return labelled
    if name not in fitted.ranges:
        raise ValueError(f"The model does not know the values of {name!r}. List them in values=.")
    numbers = (each for term in fitted.schema.terms() for each in term.numbers)
    bends = any(name in n.expression.columns and n.expression.op != "column" for n in numbers)
    values: list[Any] = _round_values(*fitted.ranges[name], bends)
    if (clock := fitted.schema.clocks.get(name, NUMBERS)) != NUMBERS:
        values = [from_days(days, clock) for days in values]
    return values + [np.nan] * (name in fitted.schema.gapped)


def _as_data(schema: Schema, frame: pd.DataFrame) -> pd.DataFrame:
    """Replace text by what it stands for: the level for gaps by a gap, and a date by that date."""
    parts = (part for each in schema.expressions for part in each.walk())
    tested = {name for part in parts if part.op == "is.na" for name in part.columns}

    def read(name: str, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if value == MISSING and (schema.handle_missing == "indicate" or name in tested):
            return None
        clock = schema.clocks.get(name, NUMBERS)
        return value if clock == NUMBERS else from_text(value, clock, f"In the values of {name!r},")

    frame = frame.copy()
    for name in frame.select_dtypes(exclude=["number", "bool"]).columns:
        frame[name] = [read(name, value) for value in frame[name].tolist()]
    return frame


def _base_value(fitted: Fitted, name: str, values: list[Any]) -> Any:
    """Return a factor's reference level, or the value that is nearest the middle of the range."""
    if (factor := fitted.schema.factor_of(name)) is not None:
        return factor.levels[factor.reference]
    if name not in fitted.schema.quantities or name not in fitted.ranges:
        return values[0]
    column = read_table(_as_data(fitted.schema, pd.DataFrame({name: values}))).column(0)
    numbers = as_numbers(column, f"values for {name!r}", True)
    return values[int(np.argsort(np.abs(numbers - np.mean(fitted.ranges[name])))[0])]


def _combinations(
    fitted: Fitted, values: dict[str, list[Any]], listed: Mapping[str, Any]
) -> pd.DataFrame:
    """Cross some columns' values. Of nested groups, only the combinations that exist are kept."""
    groupings = [term.grouping for term in fitted.schema.grouped if term.sources[0] in values]
    frames = []
    if nested := [each for each in groupings if len(each.factors) > 1]:
        frame = max(nested, key=len).labels().to_frame(index=False)
        frames = [frame] * (set(frame) <= values.keys() - listed.keys())
    frames += [pd.DataFrame({k: v}) for k, v in values.items() if not (frames and k in frames[0])]
    if (size := math.prod(map(len, frames))) > _MOST_ROWS:
        raise ValueError(
            f"Terms join {listing(values)} into a table of {size:,} rows. List fewer values."
        )
    result = frames[0]
    for frame in frames[1:]:
        result = result.merge(frame, how="cross")
    return result[list(values)]


def _estimates(fitted: Fitted, design: Design, confidence: float) -> Array:
    """Return the exponential of each row's log mean, with its limits."""
    rows = NewRows(design, None)
    slots = np.unique(design.to_sparse().nonzero()[1])
    reach = fitted.reference(slots).critical(confidence) * log_mean_error(fitted, rows)
    if fitted.effects.has_constant and any(each.covariates.any() for each in design.groups):
        reach = reach + np.nan
    with np.errstate(over="ignore"):
        return np.exp(
            fitted.log_mean(rows)[:, None] + np.column_stack([np.zeros(len(reach)), -reach, reach])
        )


def rating_table(fitted: Fitted, values: Any, confidence: float) -> pd.DataFrame:
    """Return the base rate, and then a relativity for each value of each set of columns."""
    schema = fitted.schema
    if fitted.specified.has_zero_part:
        raise ValueError(
            "The rate of a model with a zero part is no product of relativities. Fit "
            "NegBinRegressor or QuasiPoissonRegressor for a rating table."
        )
    listed = {
        schema.predictor(key, "values"): own for key, own in check_at(values, "values").items()
    }
    sets = _sets_of_columns(schema)
    known = {name: listed.get(name) or _known_values(fitted, name) for own in sets for name in own}
    base = {name: _base_value(fitted, name, own) for name, own in known.items()}
    # Only the mean's terms are encoded, since theta's may use other columns.
    mean_only = {
        name: _known_values(fitted, name)[0] for name in schema.predictors if name not in base
    }

    def encode(frame: pd.DataFrame) -> Design:
        held = {name: value for name, value in (mean_only | base).items() if name not in frame}
        frame = pd.concat([frame, pd.DataFrame(held, frame.index)], axis=1)
        table = schema.respelt(read_table(_as_data(schema, frame)))
        check_clocks(table, schema.clocks)
        return schema.encode_new(schema.missing().mark(table), None).load()

    def with_groups_of(columns: list[str], design: Design, rows: Any) -> Design:
        groups = tuple(
            each._replace(covariates=each.covariates * (term.sources[0] in columns))
            for term, each in zip(schema.grouped, design.groups, strict=True)
        )
        return replace(Design.of_rows(schema.layout, sparse.csr_array(rows)), groups=groups)

    at_base = encode(pd.DataFrame(index=[0]))
    base_row = at_base.to_sparse()
    keys: list[tuple[str, Any]] = [("Base", "")]
    blocks = [_estimates(fitted, with_groups_of([], at_base, base_row), confidence)]
    for columns in sets:
        frame = _combinations(fitted, {name: known[name] for name in columns}, listed)
        design = encode(frame)
        change = design.to_sparse() - base_row[np.zeros(len(frame), int)]
        blocks.append(_estimates(fitted, with_groups_of(columns, design, change), confidence))
        rows = zip(*(frame[name].tolist() for name in columns), strict=True)
        keys += [(":".join(columns), row if len(row) > 1 else row[0]) for row in rows]
    # Coding the values by hand keeps True apart from 1, and 1 from 1.0.
    typed = {(type(value), value): value for _, value in keys}
    places = {key: k for k, key in enumerate(typed)}
    codes, terms = pd.factorize(pd.Index([term for term, _ in keys]))
    levels: Any = [terms, pd.Index(list(typed.values()), dtype=object, tupleize_cols=False)]
    index = pd.MultiIndex(
        levels,
        [codes.tolist(), [places[type(value), value] for _, value in keys]],
        names=["term", "value"],
        verify_integrity=False,
    )
    return noted(
        pd.DataFrame(np.vstack(blocks), index, ["relativity", "ci_lower", "ci_upper"]),
        "A row's rate is the base rate times its relativity in every term. An interval is for the "
        "ratio to the base value, or to a typical group.",
        fitted.penalty.refusal,
        fitted.effects.note,
        *cautions(fitted),
    )
