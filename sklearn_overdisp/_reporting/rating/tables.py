"""The rating table: as one frame to read, or as plain frames for a database."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from ..._backends.design import Design
from ..._data.headers import find_column
from ..._formula.evaluation import checked
from ..._inference.fitted import Fitted, NewRows
from ..._inference.prediction.delta import log_mean_error
from ..._inference.tests.results import check_at, noted
from ..._terms.variables import Values
from ..._typing import Array, Indices
from ..._warnings import DataWarning, listing, warn
from ..explain import cautions, separation
from .entries import Entry, further_entries
from .tariff import BASE, Rater, Tariff

_MOST_ROWS = 500_000
_ESTIMATES = "relativity", "ci_lower", "ci_upper"


class _Grid(NamedTuple):
    """Combinations of some columns' entries."""

    entries: dict[str, list[Entry]]
    codes: dict[str, Indices]

    def column(self, name: str, field: str) -> list[Any]:
        """Return one field of a column's entry in each combination."""
        values = [getattr(each, field) for each in self.entries[name]]
        return [values[code] for code in self.codes[name]]

    @property
    def priced(self) -> dict[str, list[Any]]:
        """What the columns hold."""
        return {name: self.column(name, "priced") for name in self.entries}


def _nested_cells(tariff: Tariff, rater: Rater, entries: dict[str, list[Entry]]) -> pd.DataFrame:
    """Return the codes of the combinations of labels that a grouping has, if there is one."""
    groupings = [tariff.schema.grouped[k].grouping for k in rater.groups]
    nested = [each for each in groupings if len(each.factors) > 1]
    names = [each.column or "" for each in max(nested, key=len).factors] if nested else [""]
    if not all(names) or any(name in tariff.listed for name in names):
        return pd.DataFrame(index=[0])
    labels = max(nested, key=len).labels().to_frame(index=False).set_axis(names, axis=1)
    places = {name: {each.shown: k for k, each in enumerate(entries[name])} for name in names}
    cells = pd.DataFrame({name: labels[name].map(places[name]) for name in names})
    for name in places:  # Each may be missing or unseen, beside any values of the others.
        others = [k for k, each in enumerate(entries[name]) if each.kind != "value"]
        cells = pd.concat([cells, *(cells.assign(**{name: k}) for k in others)]).drop_duplicates()
    return cells


def _crossed(entries: dict[str, list[Entry]], cells: pd.DataFrame) -> _Grid:
    """Cross some cells with the entries of the columns that they lack."""
    others = {name: len(own) for name, own in entries.items() if name not in cells}
    if (size := len(cells) * math.prod(others.values())) > _MOST_ROWS:
        raise ValueError(
            f"A term joins {listing(entries)} into a table of {size:,} rows. List fewer values."
        )
    first, *rest = np.indices((len(cells), *others.values())).reshape(1 + len(others), -1)
    codes = {str(name): own.to_numpy()[first] for name, own in cells.items()}
    return _Grid(entries, codes | dict(zip(others, rest, strict=True)))


def _estimates(
    tariff: Tariff, rater: Rater, design: Design, change: Any, confidence: float
) -> Array:
    """Return the exponentials of some changes in the log mean, with their limits."""
    fitted = tariff.fitted
    changed = Design.of_rows(fitted.schema.layout, sparse.csr_array(change))
    rows = NewRows(replace(changed, groups=rater.with_own_groups(design).groups), None)
    slots = np.unique(change.nonzero()[1])
    # The base rate is a mean, and so keeps its interval beside a constraint that binds.
    slots = slots if rater.columns else np.setdiff1d(slots, fitted.parts[0].bound).astype(int)
    reach = fitted.reference(slots).critical(confidence) * log_mean_error(fitted, rows)
    if fitted.effects.has_constant and rater.groups:
        reach = reach + np.nan
    values = change @ fitted.parts[0].coef + rater.of_groups(fitted.effects, design)
    with np.errstate(over="ignore"):
        return np.exp(values + np.array([np.zeros(len(reach)), -reach, reach])).T


def _check_levels(tariff: Tariff, rater: Rater, grid: _Grid) -> None:
    """Raise if a factor of a number has a level that no row of the table leads to."""
    for factor in (each for term in rater.terms for each in term.factors if each.column is None):
        name, *others = factor.expression.columns
        if others or name in tariff.listed:
            continue
        codes = Values(tariff.read({name: [e.priced for e in grid.entries[name]]})).codes(factor)
        if len(lacking := np.setdiff1d(np.arange(len(factor.levels)), codes)):
            raise ValueError(
                f"The table cannot tell which values of {name!r} give {factor.expression.text} the "
                f"level {factor.levels[lacking[0]]!r}. List the values in values=."
            )


def _blocks(tariff: Tariff, confidence: float, every: bool) -> Iterator[tuple[str, _Grid, Array]]:
    """Yield each term's name, rows and estimates. ``every`` adds gaps and unseen levels."""
    schema, base_row = tariff.schema, sparse.csr_array(tariff.base_row[None])
    yield (
        BASE,
        _Grid({}, {}),
        _estimates(tariff, Rater([]), tariff.encode({}), base_row, confidence),
    )
    for rater in tariff.raters:
        entries = {name: tariff.entries(name) for name in rater.columns}
        for name in entries.keys() & tariff.listed.keys():  # The user's values may be wrong.
            tariff.encode({name: [each.priced for each in entries[name]]}, checks=True)
        if every:
            entries = {n: own + further_entries(schema, n, own) for n, own in entries.items()}
        grid = _crossed(entries, _nested_cells(tariff, rater, entries))
        _check_levels(tariff, rater, grid)
        design = tariff.encode(grid.priced)
        change = design.to_sparse() - base_row[np.zeros(design.n_rows, int)]
        change = change @ sparse.diags_array(rater.marks(change.shape[1]))
        yield rater.name, grid, _estimates(tariff, rater, design, change, confidence)
    for name, offset in tariff.fixed.items():
        if _is_tabulated(tariff, name):
            entries = {each: tariff.entries(each, offset) for each in offset.columns}
            grid = _crossed(entries, pd.DataFrame(index=[0]))
            with np.errstate(over="ignore"):
                values = np.exp(checked(offset, tariff.read(grid.priced), None))
            yield name, grid, np.tile(values, (3, 1)).T


def _is_tabulated(tariff: Tariff, name: str) -> bool:
    """Tell whether an offset's values are known, which in a saved model they may not be."""
    known = {*tariff.listed, *tariff.fitted.ranges, *tariff.schema.known_labels}
    return (
        name in tariff.fixed
        and bool(columns := set(tariff.fixed[name].columns))
        and columns <= known
    )


def _separation(fitted: Fitted) -> list[str]:
    return [separation(fitted, 0)] if fitted.parts[0].separating_directions.size else []


def _notes(tariff: Tariff) -> list[str]:
    fitted = tariff.fitted
    offsets = [f"offset({each.text})" for each in tariff.schema.offsets.mean]
    notes = [
        f"{name} is a fixed relativity, which predict has and predict_rate leaves out."
        if _is_tabulated(tariff, name)
        else f"The table leaves out {name}, so multiply a rate by its exponential."
        for name in offsets
    ]
    if not offsets and "offset" in fitted.given:
        notes.append("The table leaves out the offset, so multiply a rate by its exponential.")
    return [
        "A row's rate is the base rate times its relativity in every term. An interval is for the "
        "ratio to the base value, or to a typical group.",
        *notes,
        fitted.penalty.refusal,
        fitted.effects.note,
        *_separation(fitted),
        *cautions(fitted),
    ]


def _as_one(blocks: list[tuple[str, _Grid, Array]]) -> pd.DataFrame:
    keys: list[tuple[str, Any]] = [(BASE, "")]
    for name, grid, _ in blocks[1:]:
        rows = zip(*(grid.column(each, "shown") for each in grid.entries), strict=True)
        keys += [(name, row if len(row) > 1 else row[0]) for row in rows]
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
    return pd.DataFrame(np.vstack([each for *_, each in blocks]), index, list(_ESTIMATES))


def _typed(values: list[Any], codes: Indices) -> "pd.Series[Any]":
    """Return a column in the type of its values. Whole numbers and booleans keep it beside gaps."""
    series = pd.Series(values)
    if None in values and {type(each) for each in values} - {type(None)} in ({int}, {bool}):
        series = pd.Series(pd.array(values))
    return series.take(codes).reset_index(drop=True)


def _as_plain(grid: _Grid, estimates: Array) -> pd.DataFrame:
    columns: dict[str, Any] = {}
    for name, entries in grid.entries.items():
        if any(isinstance(each.shown, pd.Interval) for each in entries):
            for suffix, end in (("from", "left"), ("to", "right"), ("closed", "closed")):
                ends = [getattr(each.shown, end, None) for each in entries]
                columns[f"{name}_{suffix}"] = _typed(ends, grid.codes[name])
        else:
            values = [each.priced if each.kind == "value" else None for each in entries]
            columns[name] = _typed(values, grid.codes[name])
    own: dict[str, Any] = dict(zip(_ESTIMATES, estimates.T, strict=True))
    if grid.entries:
        kinds = zip(*(grid.column(name, "kind") for name in grid.entries), strict=True)
        own["kind"] = list(map(":".join, kinds))
    return pd.DataFrame(columns | {name + "_" * (name in columns): v for name, v in own.items()})


def rating_table(fitted: Fitted, values: Any, confidence: float, split: bool) -> Any:
    """Return the base rate, and then a relativity for each value of each set of columns."""
    schema, listed = fitted.schema, {}
    for key, own in check_at(values, "values").items():
        name = schema.header.names[find_column(key, *schema.header, "values")]
        listed[name if name in schema.offsets.sources else schema.predictor(key, "values")] = own
    tariff = Tariff(fitted, listed)
    blocks = list(_blocks(tariff, confidence, split))
    if split:  # Its frames have no notes.
        lacking = [name for name in tariff.fixed if not _is_tabulated(tariff, name)]
        for name in lacking + ["the offset"] * tariff.has_fixed_column:
            warn(
                f"The tables leave out {name}, so multiply a rate by its exponential.", DataWarning
            )
        return {name: _as_plain(grid, estimates) for name, grid, estimates in blocks}
    return noted(_as_one(blocks), *_notes(tariff))
