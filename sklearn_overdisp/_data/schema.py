"""How the columns of X become the terms of a model."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from .._blocks.design import Design, Layout
from .._caching import cached_property
from .._typing import Indices, Mask
from .._warnings import listing
from .columns import Table
from .levels import choose_levels, find_level, nearest_level
from .series import Coded
from .survey import MAX_COEFFICIENTS, Chunk, Survey, find_column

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
    references: dict[int, int | None]
    """For each factor, the level that has no coefficient, if there is one."""
    intercept: bool
    average_unknown: bool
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
            slots[j] = [slot for k, slot in enumerate(span) if k != self.references[j]]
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

    def encode(self, table: Table, needed: Mask | None = None) -> Design:
        """Build the design. An unseen level is an error only in the rows that are ``needed``."""
        at = self.locate(table)
        numeric = table.numeric([at[j] for j in self.numeric])
        codes = tuple(self._codes(j, table.column(at[j]), needed) for j in self.levels)
        return Design(self.layout, table.n_rows, numeric, codes)

    def locate(self, table: Table) -> dict[int, int]:
        """Map the training columns to those of a table that may lack all but the predictors."""
        if len(table.names) == len(self.names):
            return dict(enumerate(range(len(self.names))))
        if self.named and table.named:
            at = {name: k for k, name in enumerate(table.names)}
            return {j: at[name] for j, name in enumerate(self.names) if name in at}
        exposures = [self.roles[role] for role in ("exposure", "offset") if role in self.roles]
        # Without names, either the last columns are absent or all but the predictors are.
        width, needed = len(table.names), self.predictors + exposures
        if len(needed) == width == max(needed, default=-1) + 1:
            return dict(enumerate(range(width)))
        return (
            {j: k for k, j in enumerate(self.predictors)} if len(self.predictors) == width else {}
        )

    def _codes(self, j: int, column: Any, needed: Mask | None) -> Indices:
        known = self.levels[j]
        if not isinstance(column, Coded):
            codes, values = pd.factorize(column)
            column = Coded(codes, values.tolist(), "category")
        if column.levels == known:
            return column.codes
        index = {str(level): k for k, level in enumerate(known)}
        index.update((level, k) for k, level in enumerate(known))
        unknown = len(known)
        recode = [index.get(level, index.get(str(level), unknown)) for level in column.levels]
        recoded: Indices = np.array(recode, np.min_scalar_type(unknown)).take(column.codes)
        if unknown in recode and not self.average_unknown:
            unseen = recoded == unknown if needed is None else (recoded == unknown) & needed
            if unseen.any():
                level = column.levels[column.codes[unseen.argmax()]]
                raise ValueError(
                    f"Column {self.names[j]!r} has the level {level!r}, which was not seen in fit; "
                    f"the nearest known level is {nearest_level(level, known)!r}. Correct it, or "
                    "set handle_unknown='average' to give unseen levels the average rate. That is "
                    "the choice for cross-validation, where a fold may lack a rare level."
                )
        return recoded


def build_schema(
    chunk: Chunk,
    survey: Survey,
    reference: dict[Any, Any] | None,
    intercept: bool,
    average_unknown: bool,
) -> Schema:
    """Choose the levels and the references. The chunk is read only for its names and roles."""
    names, named = chunk.table.names, chunk.table.named
    found = {j: each for j, each in enumerate(survey.levels or ()) if each is not None}
    levels = {j: choose_levels(each, names[j]) for j, each in found.items()}
    references: dict[int, int | None] = dict.fromkeys(levels, 0)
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
    if proper and not intercept:
        references[proper[0]] = None
    schema = Schema(
        names,
        named,
        chunk.roles,
        levels,
        references,
        intercept,
        average_unknown,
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
