"""How the columns of X become the terms of a model."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from .._backends.design import Design, Layout
from .._caching import cached_property
from .._typing import Indices, Mask
from .._warnings import listing
from .columns import Table
from .headers import Header, find_column, match_columns
from .levels import choose_levels, find_level, match_levels, report_unseen
from .series import Coded
from .survey import MAX_COEFFICIENTS, Chunk, Survey

INTERCEPT = "Intercept"


@dataclass(frozen=True)
class Schema:
    """The columns that a model was fitted to. Its fields are plain values, for saving.

    Columns are identified by their position in the training X. Each factor has a slot for every
    level, the reference included, and a last one for levels that the fit never saw.
    """

    names: list[str]
    named: bool
    roles: dict[str, int]
    levels: dict[int, list[Any]]
    references: dict[int, int]
    """For each factor, the position of the level that the others are compared with."""
    in_full: int | None
    """The factor, if any, whose reference has a coefficient too, in place of the intercept."""
    intercept: bool
    handle_unknown: str
    single: list[int]
    """The columns that came in single precision."""

    @cached_property
    def predictors(self) -> list[int]:
        """The columns that have terms."""
        taken = set(self.roles.values())
        return [j for j in range(len(self.names)) if j not in taken]

    @cached_property
    def numeric(self) -> list[int]:
        """The numeric predictors."""
        return [j for j in self.predictors if j not in self.levels]

    @cached_property
    def layout(self) -> Layout:
        """The slots."""
        sizes, single = tuple(len(each) + 1 for each in self.levels.values()), set(self.single)
        slots = tuple(k for k, j in enumerate(self.numeric, 1) if j in single)
        return Layout(len(self.numeric), sizes, slots)

    @cached_property
    def level_slots(self) -> dict[int, range]:
        """The slots of each factor's known levels."""
        spans = zip(self.levels, self.layout.factors, strict=True)
        return {j: range(span.start, span.stop - 1) for j, span in spans}

    @cached_property
    def column_slots(self) -> dict[int, list[int]]:
        """The slots that have a coefficient, for each predictor in X's order."""
        slots = {j: [k] for k, j in enumerate(self.numeric, 1)}
        for j, span in self.level_slots.items():
            slots[j] = [
                s for k, s in enumerate(span) if k != self.references[j] or j == self.in_full
            ]
        return {j: slots[j] for j in self.predictors}

    @cached_property
    def slot_names(self) -> list[str]:
        """The name of the term in each slot."""
        names = [INTERCEPT, *(self.names[j] for j in self.numeric)]
        for j, levels in self.levels.items():
            names += [*(f"{self.names[j]}[{level}]" for level in levels), ""]
        return names

    def terms(self, columns: list[int] | None = None, intercept: bool | None = None) -> Indices:
        """Return the slots of the intercept and of some predictors, by default all."""
        columns = self.predictors if columns is None else columns
        first = [0] if (self.intercept if intercept is None else intercept) else []
        return np.array(first + [slot for j in columns for slot in self.column_slots[j]], np.intp)

    def named_terms(self, slots: Any) -> list[str]:
        """Return the names of the terms in some slots."""
        return [self.slot_names[slot] for slot in slots]

    def predictor(self, key: Any, purpose: str) -> int:
        """Return the position of the predictor that the user names."""
        j = find_column(key, self.names, self.named, purpose)
        if j not in self.column_slots:
            raise ValueError(f"{purpose} names {self.names[j]!r}, which is not a predictor.")
        return j

    def encode(self, table: Table) -> Design:
        """Build the design from a table whose columns `locate` accepts."""
        at = self.locate(table)
        numeric = table.numeric([at[j] for j in self.numeric])
        codes = tuple(_codes(table.column(at[j]), known) for j, known in self.levels.items())
        return Design(self.layout, table.n_rows, numeric, codes)

    def check_levels(self, table: Table, design: Design, needed: Mask | None = None) -> None:
        """Report the levels that the fit did not see, in the rows that are ``needed``."""
        if self.handle_unknown == "average":
            return
        for (j, known), codes in zip(self.levels.items(), design.codes, strict=True):
            if codes.max(initial=0) < len(known):
                continue
            column = _coded(table.column(self.locate(table)[j]))
            rows = (codes == len(known)) & (True if needed is None else needed)
            if unseen := [column.levels[code] for code in pd.unique(column.codes[rows])]:
                report_unseen(unseen, known, self.names[j], self.handle_unknown)

    def locate(self, table: Table) -> dict[int, int]:
        """Map the training columns to those of a table that may lack any but the predictors."""
        return match_columns(
            Header(self.names, self.named), Header(table.names, table.named), self.roles
        )


def _coded(column: Any) -> Coded:
    if isinstance(column, Coded):
        return column
    codes, values = pd.factorize(column)
    return Coded(codes, values.tolist(), "category")


def _codes(column: Any, known: list[Any]) -> Indices:
    """Return each row's position among the known levels; an unseen level comes after them."""
    column = _coded(column)
    if column.levels == known:
        return column.codes
    recode = np.array(match_levels(column.levels, known), np.min_scalar_type(len(known)))
    return np.asarray(recode.take(column.codes))


def build_schema(
    chunk: Chunk,
    survey: Survey,
    reference: dict[Any, Any] | None,
    intercept: bool,
    handle_unknown: str,
) -> Schema:
    """Choose the levels and the references. The chunk is read only for its names and roles."""
    names, named = chunk.table.names, chunk.table.named
    found = {j: each for j, each in enumerate(survey.levels or ()) if each is not None}
    levels = {j: choose_levels(each, names[j]) for j, each in found.items()}
    references = dict.fromkeys(levels, 0)
    for key, level in (reference or {}).items():
        j = find_column(key, names, named, "reference")
        if j not in levels:
            raise ValueError(
                f"reference names {names[j]!r}, which is not a factor. To make it one, give it a "
                "categorical dtype."
            )
        references[j] = find_level(level, levels[j], names[j])
    # As in R, the first factor takes the place of a missing intercept. A boolean does not, so
    # that each of a full set of dummies keeps one coefficient.
    proper = [j for j in levels if found[j].kind != "boolean"]
    schema = Schema(
        names,
        named,
        chunk.roles,
        levels,
        references,
        proper[0] if proper and not intercept else None,
        intercept,
        handle_unknown,
        sorted(survey.single),
    )
    _check_terms(schema)
    return schema


def _check_terms(schema: Schema) -> None:
    terms = schema.named_terms(schema.terms())
    if not terms:
        raise ValueError("The model has no terms: X has no predictors and fit_intercept is False.")
    if len(terms) - schema.intercept > MAX_COEFFICIENTS:
        widest = max(schema.column_slots, key=lambda j: len(schema.column_slots[j]))
        size = len(schema.levels.get(widest, ()))
        cause = f"X has {len(schema.predictors):,} columns. Select fewer."
        if size > 2:
            many = f"over {MAX_COEFFICIENTS:,}" if size > MAX_COEFFICIENTS + 1 else f"{size:,}"
            cause = (
                f"Column {schema.names[widest]!r} has {many} levels. If it is an identifier, drop "
                "it or use it as cluster=; otherwise merge its rare levels."
            )
        raise ValueError(f"The limit is {MAX_COEFFICIENTS:,} coefficients. {cause}")
    if len(set(terms)) < len(terms):
        repeated = listing(term for term, count in Counter(terms).items() if count > 1)
        raise ValueError(
            f"Two terms would be named {repeated}. Rename the column, or drop it if it is a "
            "constant: the model has its own intercept unless fit_intercept is False."
        )
