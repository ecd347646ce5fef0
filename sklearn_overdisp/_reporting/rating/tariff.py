"""Split a model's log rate into a base, and a share for each set of columns."""

import math
from collections.abc import Mapping
from dataclasses import field, replace
from itertools import chain, product
from typing import Any

import numpy as np
import pandas as pd

from ..._backends.design import Design
from ..._data.columns import Table, read_table
from ..._data.dates import check_clocks
from ..._data.headers import absent_column
from ..._data.series import as_numbers
from ..._effects.effects import Effects
from ..._formula.evaluation import numbers
from ..._formula.expressions import Expression
from ..._inference.fitted import Fitted, NewRows
from ..._records import cached_property, record
from ..._terms.schema import Schema
from ..._terms.term import Term
from ..._terms.variables import Number, Values, Variable
from ..._typing import Array
from .entries import Entry, entry_of, is_wide, known_entries

BASE = "Base"


@record
class Rater:
    """Some columns, and the terms that are tabulated under them."""

    columns: list[str]
    terms: list[Term] = field(default_factory=list)
    groups: list[int] = field(default_factory=list)
    """Its random or absorbed terms, as positions among the schema's."""
    is_lag: bool = False
    """Whether its terms are sums over several lags, of which it has one."""

    @property
    def name(self) -> str:
        """The columns, joined."""
        name = ":".join(self.columns)
        return f"`{name}`" if name == BASE else name

    def marks(self, n_slots: int) -> Array:
        """Return 1 for each slot of its terms, and 0 for the others."""
        marks = np.zeros(n_slots)
        for term in self.terms:
            marks[term.start :][: term.shape.n_columns + sum(term.shape.block_sizes)] = 1.0
        return marks

    def with_own_groups(self, design: Design) -> Design:
        """Return some rows, in which only its own groups have effects."""
        groups = (
            each._replace(covariates=each.covariates * (k in self.groups))
            for k, each in enumerate(design.groups)
        )
        return replace(design, groups=tuple(groups))

    def of_groups(self, effects: Effects, design: Design) -> Any:
        """Return what its groups add to each row's log rate. A new group adds half its variance."""
        own = self.with_own_groups(design)
        return effects.known(own) + sum(effects.spreads(own)) / 2 if self.groups else 0.0


def _raters(schema: Schema) -> list[Rater]:
    """Put each term under the first set of columns that holds its own, and that no other holds."""
    terms = [term for term in schema.terms() if term.sources]
    sources = [list(dict.fromkeys(each.sources)) for each in (*terms, *schema.grouped)]
    places = {name: k for k, name in enumerate(dict.fromkeys(chain(*sources)))}
    wide = [set(each) for each in sources if len(each) > 1]
    raters: dict[frozenset[str], Rater] = {}
    for k, own in enumerate(sources):
        holders = [each for each in wide if each >= set(own)] or [set(own)]
        key = frozenset(next(h for h in holders if not any(h < other for other in holders)))
        if key not in raters:
            raters[key] = Rater(sorted(key, key=places.__getitem__))
        if k < len(terms):
            raters[key].terms.append(terms[k])
        else:
            raters[key].groups.append(k - len(terms))
    found = []
    for rater in raters.values():
        terms = rater.terms
        is_sum = not rater.groups and all(
            v.expression.op == "lagged" for t in terms for v in t.variables
        )
        if is_sum and all(len(term.variables) == 1 for term in terms):
            found += [Rater([name], terms, is_lag=True) for name in rater.columns]
        else:
            found.append(rater)
    return found


def _is_a_product(expression: Expression) -> bool:
    return all(part.op in ("column", "number", "*", "/", "I") for part in expression.walk())


def _exposure_among(offsets: list[Expression]) -> Expression | None:
    """Return the only one that is written as ``log(years)`` is, or else the only bare column."""
    logs = [each for each in offsets if each.op == "log" and _is_a_product(each.args[0])]
    sizes = logs or list(filter(_is_a_product, offsets))
    return sizes[0] if len(sizes) == 1 else None


class Tariff:
    """A model's raters, and the value of each column at which its relativity is 1."""

    def __init__(self, fitted: Fitted, listed: Mapping[str, list[Any]]) -> None:
        if fitted.specified.has_zero_part:
            raise ValueError(
                "The rate of a model with a zero part is no product of relativities. Fit "
                "NegBinRegressor or QuasiPoissonRegressor for those."
            )
        if not fitted.has_events:
            raise ValueError("y was all zeros, so every rate is 0 and there are no relativities.")
        self.fitted, self.schema = fitted, fitted.schema
        self.listed = listed
        self.raters = _raters(fitted.schema)
        self._entries: dict[str, list[Entry]] = {}

    @cached_property
    def fixed(self) -> dict[str, Expression]:
        """The formula's offsets by name, but for one that is the exposure."""
        offsets = list(self.schema.offsets.mean)
        has_exposure = "exposure" in self.fitted.given or self.fitted.weight_kind == "exposure"
        exposure = None if has_exposure else _exposure_among(offsets)
        return {f"offset({each.text})": each for each in offsets if each is not exposure}

    @property
    def has_fixed_column(self) -> bool:
        """Whether ``offset`` was given beside an exposure, and so is a fixed relativity."""
        return self.fitted.given.keys() >= {"exposure", "offset"} and not self.schema.offsets.mean

    @cached_property
    def _users(self) -> dict[str, list[Variable]]:
        """The variables that use each column."""
        groupings = [each for term in self.schema.grouped for each in term.grouping.factors]
        users: dict[str, list[Variable]] = {}
        for each in (*self.schema.variables, *groupings):
            for name in each.expression.columns:
                users.setdefault(name, []).append(each)
        return users

    def entries(self, name: str, offset: Expression | None = None) -> list[Entry]:
        """Return the values to list for a column: in the terms, or in an offset."""
        if name in self.listed:
            return [entry_of(self.schema, name, each) for each in self.listed[name]]
        if offset is not None:
            return known_entries(self.fitted, name, [Number(offset)])
        if name not in self._entries:
            self._entries[name] = known_entries(self.fitted, name, self._users[name])
        return self._entries[name]

    def read(self, columns: Mapping[str, Any]) -> Table:
        """Read some columns' values, as new rows are read."""
        table = self.schema.respelt(read_table(pd.DataFrame(columns)))
        check_clocks(table, self.schema.clocks)
        return self.schema.missing().mark(table)

    def _candidates(self, name: str) -> list[Any]:
        """Return the values that a column's base is among, the most central first."""
        if (factor := self.schema.factor_of(name)) is not None:
            return [entry_of(self.schema, name, factor.levels[factor.reference]).priced]
        entries = self.entries(name)
        values = [each.priced for each in entries if each.kind == "value"] or [entries[0].priced]
        if name not in self.fitted.ranges or name in self.schema.known_labels:
            is_inner = name in self.schema.inner_labels or self.schema.labelled_values(name)
            return values if is_inner else values[:1]
        x = as_numbers(self.read({name: values}).column(0), f"values for {name!r}", True)
        low, high = self.fitted.ranges[name]
        if is_wide(low, high) and x.min() > 0:
            x, low, high = np.log(x), math.log(low), math.log(high)
        return [values[k] for k in np.argsort(np.abs(x - (low + high) / 2), kind="stable")]

    @cached_property
    def base(self) -> dict[str, Any]:
        """The most central value of each column, among those that leave factors at reference."""
        choices = {name: self._candidates(name) for name in self.schema.predictors}
        for factor in (each for each in self.schema.factors if each.column is None):
            names = factor.expression.columns
            rows = list(product(*(choices[name] for name in names)))
            values = Values(self.read(dict(zip(names, zip(*rows, strict=True), strict=True))))
            if len(at := np.flatnonzero(values.codes(factor) == factor.reference)):
                at = at if len(names) == 1 else at[:1]
                choices |= {name: [rows[k][j] for k in at] for j, name in enumerate(names)}
        return {name: own[0] for name, own in choices.items()}

    def encode(self, columns: Mapping[str, Any], checks: bool = False) -> Design:
        """Encode some columns' values, with the other columns at their base."""
        size = max(map(len, columns.values()), default=1)
        held = {name: [value] * size for name, value in self.base.items()}
        if not held:
            return self.schema.encode(Table([], True, 1, columns=[])).load()
        table = self.read({**held, **columns})
        return (self.schema.encode_new(table, None) if checks else self.schema.encode(table)).load()

    @cached_property
    def base_row(self) -> Array:
        """The design at the base, by slot."""
        return np.asarray(self.encode({}).to_sparse().toarray()[0])

    def by_rater(self, table: Table, rows: NewRows) -> dict[str, Array]:
        """Return each share of some rows' log rates, with any fixed relativities."""
        fitted, effects = self.fitted, self.fitted.effects
        coef, design = fitted.parts[0].coef, rows.design.load()
        shares = {BASE: np.full(table.n_rows, self.base_row @ coef)}
        for rater in self.raters:
            own = coef * rater.marks(len(coef))
            if rater.is_lag:
                values, which = np.unique(
                    table.column(table.positions[rater.name]), return_inverse=True
                )
                shares[rater.name] = self.encode({rater.name: values}).dot(own)[which]
            else:
                shares[rater.name] = design.dot(own)
            shares[rater.name] -= self.base_row @ own
            shares[rater.name] += rater.of_groups(effects, design)
        # Beside an unseen level, absorbed effects do not add up. That level gets what is left.
        left = fitted.log_mean(rows) - sum(shares.values()) if effects.has_constant else None
        for rater in self.raters if left is not None else ():
            is_new = np.any([design.groups[k].codes < 0 for k in rater.groups], axis=0)
            shares[rater.name] += left * is_new
            left = left * ~is_new
        if absent := [
            n for e in self.fixed.values() for n in e.columns if n not in table.positions
        ]:
            raise ValueError(absent_column("offset", absent[0]))
        return shares | {name: numbers(each, table) for name, each in self.fixed.items()}
