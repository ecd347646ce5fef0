"""How the columns of X become the terms of a model."""

from abc import ABC, abstractmethod
from collections import Counter
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._backends.design import Design, Layout
from .._records import cached_property, record
from .._typing import Data, Indices, Mask
from .._warnings import listing
from .columns import Labelled, Table, read_table
from .headers import Header, check_header, find_column, match_columns
from .labels import check_levels, find_level, level_codes
from .levels import choose_levels
from .survey import MAX_COEFFICIENTS, Chunk, Survey

INTERCEPT = "Intercept"


class Factor(NamedTuple):
    """A factor's main effect."""

    levels: list[Any]
    reference: int
    slots: range
    """A slot for every level, the reference included."""
    in_full: bool
    """Whether the reference has a coefficient too, in place of the intercept."""


class Term(NamedTuple):
    """Coefficients that belong together: a column, a factor, a spline or an interaction."""

    label: str
    variables: tuple[str, ...]
    """The labels of what it multiplies."""
    columns: tuple[int, ...]
    """The columns of X that it uses."""
    slots: list[int]
    factor: Factor | None = None
    linear: tuple[int, ...] = ()
    """The columns that it is proportional to."""
    factor_labels: tuple[str, ...] = ()
    """Those of its variables that are factors, in a formula."""
    is_smooth: bool = False


class Smooth(NamedTuple):
    """One curve whose smoothness is estimated."""

    label: str
    slots: Indices
    penalised: Indices
    """All of its slots but that of the straight line."""
    variable: int


@record
class Schema(ABC):
    """How a model reads X. Its fields are plain values, for saving.

    Columns are identified by their position in ``names``.
    """

    names: list[str]
    named: bool
    roles: dict[str, int]
    intercept: bool
    handle_unknown: str
    single: list[int]
    """The columns that came in single precision."""

    if TYPE_CHECKING:  # Each kind of schema caches these in its own way.

        @cached_property
        def predictors(self) -> list[int]:
            """The columns that have terms."""

        @cached_property
        def layout(self) -> Layout:
            """The slots."""

        @cached_property
        def slot_names(self) -> list[str]:
            """The name of the coefficient in each slot."""

    @abstractmethod
    def terms(self, part: str = "mean") -> list[Term]:
        """Return the terms that one linear predictor may have."""

    @abstractmethod
    def quantities(self) -> list[int]:
        """Return the columns that some term reads as a number, and not as a label."""

    @abstractmethod
    def slots(self, part: str = "mean") -> Indices:
        """Return the slots of its intercept and its terms."""

    @abstractmethod
    def encode(self, table: Table, needed: Mask | None = None) -> Design:
        """Build the design. Only the rows that are ``needed`` have to be sound."""

    @abstractmethod
    def check_levels(self, table: Table, design: Design, needed: Mask | None = None) -> None:
        """Report the levels that the fit did not see, in the rows that are ``needed``."""

    @abstractmethod
    def locate(self, table: Table) -> dict[int, int]:
        """Map the training columns to those of a table that may lack any but the predictors."""

    def read(self, estimator: Any, X: Data, given: dict[str, Data]) -> Table:
        """Read X, and check its columns against the fit's. Those with a role may be absent."""
        X = X.X if isinstance(X, Labelled) else X
        table = read_table(X)
        headers = Header(self.names, self.named), Header(table.names, table.named)
        check_header(estimator, X, *headers, self.roles)
        return table

    def view(self, X: Data, given: dict[str, Data]) -> Data:
        """Return X without the columns that neither the model nor ``given`` names."""
        return X

    def with_offsets(self, chunk: Chunk) -> Chunk:
        """Add to some rows the offsets that their columns give."""
        return chunk

    def response(self) -> str | None:
        """Return the column that stands for a y that is not given."""
        return None

    def averaged(self) -> list[slice]:
        """Return the factors whose last slot is to get the average rate, for unseen levels."""
        return self.layout.factors

    def named_terms(self, slots: Any) -> list[str]:
        """Return the names of the coefficients in some slots."""
        names = self.slot_names
        return [names[slot] for slot in slots]

    def predictor(self, key: Any, purpose: str) -> int:
        """Return the position of the predictor that the user names."""
        j = find_column(key, self.names, self.named, purpose)
        if j not in self.predictors:
            raise ValueError(f"{purpose} names {self.names[j]!r}, which is not a predictor.")
        return j

    def random_terms(self) -> list[tuple[str, list[str]]]:
        """Return the name of each random term's grouping, and those of its coefficients."""
        return []

    def n_groups(self) -> tuple[int, ...]:
        """Return the number of groups in each random term."""
        return ()

    def smooths(self) -> list[Smooth]:
        """Return the smooths, with one for each level of a ``by``."""
        return []

    def levels_of(self, j: int) -> list[Any]:
        """Return a column's levels, or none if it is not a factor."""
        factor = self.factors().get(self.names[j])
        return [] if factor is None else factor.levels

    def reference_of(self, j: int) -> int:
        """Return the position of a factor's reference among its levels."""
        return self.factors()[self.names[j]].reference

    def is_continuous(self, j: int) -> bool:
        """Tell whether the terms change without a jump as a numeric column does."""
        return True

    def constant_factors(self) -> list[str]:
        """Return the factors that have only one level, and so no coefficient."""
        return [term.label for term in self.terms() if term.factor and not term.slots]

    def factors(self, part: str = "mean") -> dict[str, Factor]:
        """Return the main effects of factors, by the name of their column if they have just one."""
        return {
            term.label[2:-1].strip("`") if term.label[:2] == "C(" else term.label: term.factor
            for term in self.terms(part)
            if term.factor is not None
        }


@record
class ColumnSchema(Schema):
    """Every column without a role is a term.

    Each factor has a slot for every level, and a last one for levels that the fit never saw.
    """

    levels: dict[int, list[Any]]
    references: dict[int, int]
    """For each factor, the position of the level that the others are compared with."""
    in_full: int | None
    """The factor, if any, whose reference has a coefficient too, in place of the intercept."""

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
        if not self.levels:
            return slots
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

    def terms(self, part: str = "mean") -> list[Term]:
        """Return a term for each predictor."""
        terms = []
        for j, slots in self.column_slots.items():
            name, factor = self.names[j], None
            if j in self.levels:
                factor = Factor(
                    self.levels[j], self.references[j], self.level_slots[j], j == self.in_full
                )
            terms.append(Term(name, (name,), (j,), slots, factor, () if factor else (j,)))
        return terms

    def slots(self, part: str = "mean") -> Indices:
        """Return the slots of the intercept and of every predictor."""
        return self._slots

    @cached_property
    def _slots(self) -> Indices:
        own = chain.from_iterable(self.column_slots.values())
        return np.array([0] * self.intercept + list(own), np.intp)

    def quantities(self) -> list[int]:
        """Return the numeric predictors."""
        return self.numeric

    def constant_factors(self) -> list[str]:
        """Return the factors that have only one level, and so no coefficient."""
        return [self.names[j] for j in self.levels if not self.column_slots[j]]

    def encode(self, table: Table, needed: Mask | None = None) -> Design:
        """Build the design from a table whose columns `locate` accepts."""
        at = self.locate(table)
        numeric = table.numeric([at[j] for j in self.numeric])
        codes = tuple(level_codes(table.column(at[j]), known) for j, known in self.levels.items())
        return Design(self.layout, table.n_rows, numeric, codes)

    def check_levels(self, table: Table, design: Design, needed: Mask | None = None) -> None:
        """Report the levels that the fit did not see, in the rows that are ``needed``."""
        for j, known in self.levels.items():
            column = table.column(self.locate(table)[j])
            check_levels(column, known, needed, self.names[j], self.handle_unknown)

    def locate(self, table: Table) -> dict[int, int]:
        """Map the training columns to those of a table that may lack any but the predictors."""
        return match_columns(
            Header(self.names, self.named), Header(table.names, table.named), self.roles
        )


def build_schema(
    source: Any,
    survey: Survey,
    reference: dict[Any, Any] | None,
    intercept: bool,
    handle_unknown: str,
) -> Schema:
    """Choose the levels and the references, for the columns of a `Source`."""
    chunk = source.head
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
    in_full = proper[0] if proper and not intercept else None
    schema = ColumnSchema(
        names,
        named,
        chunk.roles,
        intercept,
        handle_unknown,
        sorted(survey.single),
        levels,
        references,
        in_full,
    )
    _check_terms(schema)
    return schema


def _check_terms(schema: ColumnSchema) -> None:
    terms = schema.named_terms(schema.slots().tolist())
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
    refuse_repeats(terms)


def refuse_repeats(terms: list[str]) -> None:
    """Raise if two coefficients have one name."""
    if len(set(terms)) < len(terms):
        repeated = listing(term for term, count in Counter(terms).items() if count > 1)
        raise ValueError(
            f"Two terms would be named {repeated}. Rename the column, or drop it if it is a "
            "constant: the model has its own intercept unless fit_intercept is False."
        )
