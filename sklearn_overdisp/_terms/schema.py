"""The schema: a model's terms, where their coefficients lie, and how new rows are read."""

from collections.abc import Sequence
from dataclasses import field, replace
from functools import reduce
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .._backends.design import Design, Layout, add
from .._backends.factored import Factored, Tensor
from .._data.columns import Labelled, Table, read_table, with_more_columns
from .._data.dates import clipped
from .._data.frames import as_columns, header_of, named_columns
from .._data.headers import Header, check_header, find_column
from .._data.labels import Labels, as_factor
from .._data.missing import Missing
from .._data.respelling import refuse_look_alikes, respelt, warn_of_respelling
from .._data.scan import LABEL_ROLES
from .._data.series import MISSING
from .._formula.checker import from_plain, to_plain
from .._formula.expressions import Expression
from .._formula.indicators import missing_under
from .._formula.lags import refuse_stale_lags
from .._formula.offsets import Offsets
from .._records import cached_property, record
from .._typing import Array, Data, Indices, Mask
from .._warnings import listing
from .absorbed import AbsorbedTerm
from .factor import FactorTerm
from .numeric import NumericTerm
from .random import Grouping, RandomTerm
from .term import INTERCEPT, ZERO_PART, Curve, Term
from .variables import Factor, Number, Values, Variable


class Predictor(NamedTuple):
    """The terms of one linear predictor, in R's order."""

    intercept: bool
    terms: list[Term]


def _with_terms(numeric: Any, columns: list[Any]) -> Any:
    """Add the terms' columns to those of X that are used as they stand."""
    if not any(isinstance(each, Tensor) for each in columns):
        return with_more_columns(numeric, columns)
    plain = numeric if isinstance(numeric, tuple) else [numeric]
    runs = [each.toarray() if sparse.issparse(each) else each for each in plain if each.shape[1]]
    for is_tensor, group in groupby(columns, lambda each: isinstance(each, Tensor)):
        run = list(group)
        runs += run if is_tensor else [np.column_stack(run)]
    return Factored(runs)


@record
class Schema:
    """All that a model knows of X. Slot 0 is the constant, and the terms have the others."""

    header: Header
    """The columns that the fit was given."""
    by_name: bool
    """Whether a later X may have other columns too, in any order, as it may under a formula."""
    roles: dict[str, str]
    """The columns that held y, the weights, the exposure, the offset and the clusters."""
    response: str | None
    """The column that stands for a y that is not given."""
    parts: dict[str, Predictor]
    """The "mean", and any "zero" part or "theta" with terms."""
    random: list[RandomTerm]
    offsets: Offsets
    handle_unknown: str
    single: list[str]
    """The columns that came in single precision."""
    handle_missing: str = "error"
    absorbed: Sequence[AbsorbedTerm] = ()
    clocks: dict[str, str] = field(default_factory=dict)
    """For each column that a formula reads as a quantity: numbers, or dates in which zone."""
    inner_labels: dict[str, list[Any]] = field(default_factory=dict)
    """The labels of each column that is read only within expressions, as in ``I(f == "a")``."""
    limits: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The range of each column whose effect stays level beyond it."""

    def __post_init__(self) -> None:
        """Give each term its slots: first those with numeric columns, and then those with codes."""
        terms = self.parts["mean"].terms
        if len(self.parts) > 1:  # A term that is in several parts is encoded once.
            terms = list({term.storage: term for term in self.every_term}.values())
        self.numeric_terms: list[Term]
        self.coded_terms: list[Term]
        self.layout: Layout
        numeric = [term for term in terms if not term.shape.block_sizes]
        coded = [term for term in terms if term.shape.block_sizes]
        slot = 1
        for term in numeric + coded:
            term.start = slot
            slot += term.shape.n_columns + sum(term.shape.block_sizes)
        if len(self.parts) > 1:
            starts = {term.storage: term.start for term in terms}
            for term in self.every_term:
                term.start = starts[term.storage]
        blocks = [(size, term.shape.scaled) for term in coded for size in term.shape.block_sizes]
        owners = [term for term in coded for _ in term.shape.block_sizes]
        single = set(self.single)
        layout = Layout(
            sum(term.shape.n_columns for term in numeric),
            tuple(size for size, _ in blocks),
            tuple(slot for t in numeric if single and single & set(t.sources) for slot in t.slots),
            tuple(k for k, (_, scaled) in enumerate(blocks) if scaled),
            tuple(k for k, term in enumerate(owners) if isinstance(term, FactorTerm)),
            tuple(tuple(t.slots_by_precedence()) for t in self.every_term if self._yields(t)),
        )
        vars(self).update(numeric_terms=numeric, coded_terms=coded, layout=layout)

    def _yields(self, term: Term) -> bool:
        """Tell whether a term has a coefficient for a reference, which should be the first to go.

        With no other factor, ``a:b`` has a coefficient for each cell, and loses its last, as in R.
        """
        if term.is_smooth or not any(term.in_full):
            return False
        is_bare = all(term.in_full) and not any(each.reference for each in term.factors)
        is_alone = all(each.identity == term.identity for each in self.every_term if each.factors)
        return bool(self.absorbed) or not (is_bare and is_alone)

    # What it holds.

    def terms(self, part: str = "mean") -> list[Term]:
        """Return the terms of one linear predictor."""
        return self.parts[part].terms if part in self.parts else []

    @property
    def every_term(self) -> list[Term]:
        """The terms of all the linear predictors."""
        return [term for part in self.parts.values() for term in part.terms]

    def slots(self, part: str = "mean") -> Indices:
        """Return the slots of one linear predictor's intercept and coefficients."""
        return self._slots[part]

    @cached_property
    def _slots(self) -> dict[str, Indices]:
        return {
            name: np.array([0] * part.intercept + [s for t in part.terms for s in t.slots], np.intp)
            for name, part in self.parts.items()
        }

    @cached_property
    def slot_names(self) -> list[str]:
        """The name of the coefficient in each slot, and of each reference level."""
        names = [INTERCEPT] + [""] * (self.layout.n_slots - 1)
        for term in self.numeric_terms + self.coded_terms:
            if isinstance(term, FactorTerm):
                names[term.start : term.level_slots.stop] = term.level_names()
            else:
                for slot, name in zip(term.slots, term.names(), strict=True):
                    names[slot] = name
        return names

    def coefficient_identities(self, part: str = "mean") -> dict[int, frozenset[str]]:
        """Return, by slot, what is the same for a coefficient however its term was written."""
        found = {0: frozenset[str]()}
        for term in self.terms(part):
            found.update(zip(term.slots, term.coefficient_identities(), strict=True))
        return found

    def names_in(self, slots: Any) -> list[str]:
        """Return the names of the coefficients in some slots."""
        names = self.slot_names
        return [names[slot] for slot in slots]

    @cached_property
    def curves(self) -> list[Curve]:
        """The penalised coefficients, curve by curve. The mean's come first."""
        return [
            curve._replace(label=ZERO_PART * k + curve.label, part=k)
            for k, part in enumerate(self.parts.values())
            for term in part.terms
            if term.is_smooth
            for curve in term.curves()
        ]

    @property
    def grouped(self) -> list[RandomTerm | AbsorbedTerm]:
        """The terms that a design has `Groups` for. A model has only one of the two kinds."""
        return [*self.random, *self.absorbed]

    @property
    def is_latent(self) -> bool:
        """Whether it has random effects or smooths, whose variances the fit estimates."""
        return bool(self.random or self.curves)

    @cached_property
    def variables(self) -> list[Variable]:
        """What the terms and the random terms' covariates multiply, with repeats."""
        terms = self.every_term + [each for term in self.random for each in term.covariates]
        return [each for term in terms for each in term.variables]

    @cached_property
    def factors(self) -> list[Factor]:
        """Those of them that are labels, each once."""
        factors = (each for each in self.variables if isinstance(each, Factor))
        return list({each.expression.identity: each for each in factors}.values())

    @cached_property
    def expressions(self) -> list[Expression]:
        """All that the terms use, with repeats."""
        labels = [factor for term in self.grouped for factor in term.grouping.factors]
        return [each.expression for each in (*self.variables, *labels)]

    @cached_property
    def known_labels(self) -> dict[str, Labels]:
        """The labels that the fit saw, for each column of X that it read as labels."""
        groups = [factor for term in self.grouped for factor in term.grouping.factors]
        own = {f.column: f.labels for f in (*groups, *self.factors) if f.column is not None}
        return own | {name: Labels(levels) for name, levels in self.inner_labels.items()}

    @cached_property
    def predictors(self) -> list[str]:
        """The columns of X that have terms."""
        used = {name for each in self.expressions for name in each.columns}
        return [name for name in self.header.names if name in used]

    @cached_property
    def lagged(self) -> dict[str, tuple[str, ...]]:
        """The columns whose lags have terms, each with the names of those lags."""
        found = (item for each in self.expressions for item in each.lagged.items())
        return dict(sorted(found, key=lambda item: len(item[1])))

    @cached_property
    def quantities(self) -> set[str]:
        """The columns of X that some term reads as a number, and not as a label."""
        return {n for v in self.variables if isinstance(v, Number) for n in v.expression.columns}

    @cached_property
    def gapped(self) -> set[str]:
        """The numbers that had gaps in the fit, and so have indicators."""
        return {
            name
            for f in self.factors
            if f.expression.op == "is.na"
            for name in f.expression.columns
        }

    @cached_property
    def gap_slots(self) -> list[int]:
        """The slots of the coefficients for missing values."""
        slots = []
        for term in self.every_term if self.handle_missing == "indicate" else ():
            pairs = zip(term.slots, term.coefficient_identities(), strict=True)
            gaps = {f"{each.expression.identity}[{MISSING}]" for each in term.factors}
            slots += [slot for slot, pieces in pairs if term.is_for_gaps or pieces & gaps]
        return slots

    def missing(self, exposed: bool = False, labelled: bool = False) -> Missing:
        """Say which gaps matter in rows that may need their offsets, and their clusters too."""
        labels = (self.roles[role] for role in LABEL_ROLES if labelled and role in self.roles)
        required = [*self.offsets.expressions * exposed, *map(Expression.of_column, labels)]
        terms = self.expressions if self.by_name else ()
        return missing_under(self.handle_missing, self.predictors, terms, required)

    def predictor(self, key: Any, purpose: str) -> str:
        """Return the predictor that the user names, or gives the position of."""
        name = self.header.names[find_column(key, *self.header, purpose)]
        if name not in self.predictors:
            raise ValueError(f"{purpose} names {name!r}, which is not a predictor.")
        return name

    def main_effects(self, part: str = "mean") -> dict[str, FactorTerm]:
        """Return the factors' own terms, by the name of their column if they have just one."""
        terms = (term for term in self.terms(part) if isinstance(term, FactorTerm))
        return {term.factor.column or term.label: term for term in terms}

    def factor_of(self, column: str) -> Factor | None:
        """Return the factor whose levels are a column's own values, if there is one."""
        return next((each for each in self.factors if each.column == column), None)

    def labelled_values(self, column: str) -> list[Any]:
        """Return the values of a column whose levels the formula lists, to name or number them."""
        for each in (part for own in self.variables for part in own.expression.walk()):
            if each.op == "C" and "levels" in each.options and each.args[0].value == column:
                return as_factor(np.array(each.options["levels"], object, ndmin=1)).levels
        return []

    def has_slope(self, column: str) -> bool:
        """Tell whether the terms change without a jump as a numeric column does."""
        using = [
            v
            for v in self.variables
            if column in v.expression.columns and v.expression.op != "is.na"
        ]
        return not any(isinstance(each, Factor) or each.expression.has_step for each in using)

    def averaged(self) -> list[slice]:
        """Return the slots of each factor whose unseen levels get the average rate."""
        terms = (t for t in self.coded_terms if isinstance(t, FactorTerm) and not t.interacts)
        return [slice(term.start, term.level_slots.stop + 1) for term in terms]

    # New rows.

    def select(self, X: Data, given: dict[str, Data]) -> Data:
        """Return a frame without the columns that neither a formula nor ``given`` names."""
        if not (self.by_name and header_of(as_columns(X)).named):
            return X
        return named_columns(X, self._wanted(given))

    def _wanted(self, given: dict[str, Data]) -> set[str]:
        roles = [name for role, name in self.roles.items() if role not in ("y", "sample_weight")]
        named = [each for each in given.values() if isinstance(each, str)]
        return {*self.predictors, *self.offsets.sources, *self.lagged, *roles, *named}

    def read(self, X: Data, given: dict[str, Data], estimator: Any = None) -> Table:
        """Read X's columns under the fit's names. Those that are no predictors may be absent.

        With the ``estimator``, a mismatch gets scikit-learn's own errors and warnings.
        """
        X = X.X if isinstance(X, Labelled) else X
        if not self.by_name:
            table = read_table(X)
            names = self._names_by_position(X, Header(table.names, table.named), estimator)
            return self.respelt(table if names == table.names else replace(table, names=names))
        X = as_columns(X)
        if (header := header_of(X)).is_positional:
            X = Labelled(X, self._names_by_position(X, header, estimator))
        table = read_table(named_columns(X, self._wanted(given)))
        if absent := [name for name in self.predictors if name not in table.positions]:
            raise ValueError(f"X lacks {listing(absent)}, which the formula uses.")
        return self.respelt(table)

    def respelt(self, table: Table) -> Table:
        """Read misspelt labels as the known ones, if ``handle_unknown`` allows that."""
        return respelt(table, self.known_labels) if self.handle_unknown == "warn" else table

    def names_of(self, X: Data) -> list[str]:
        """Return the fit's name for each of X's columns."""
        header = header_of(as_columns(X))
        if self.by_name and not header.is_positional:
            return header.names
        return self._names_by_position(X, header, None)

    def _names_by_position(self, X: Data, header: Header, estimator: Any) -> list[str]:
        names = self.header.names
        roles = self.roles | ({"y": self.response} if self.response in names else {})
        optional = {role: names.index(n) for role, n in roles.items() if n not in self.predictors}
        return [names[j] for j in check_header(estimator, X, self.header, header, optional)]

    @cached_property
    def _plain_columns(self) -> list[str]:
        """The columns of X that the first numeric slots are, as they stand."""
        names = []
        for term in self.numeric_terms:
            if not isinstance(term, NumericTerm) or term.column is None:
                break
            names.append(term.column)
        return names

    @cached_property
    def _fills(self) -> dict[str, float]:
        """What stands in for the gaps of each column that is a term as it stands."""
        numbers = (each for each in self.variables if isinstance(each, Number))
        columns = (each for each in numbers if each.expression.op == "column")
        return {each.expression.value: each.fill[0] for each in columns if each.fill is not None}

    @property
    def is_plain(self) -> bool:
        """Whether the design is just some of X's columns, as they stand."""
        return len(self._plain_columns) + 1 == self.layout.n_slots and not self.grouped

    def encode(self, table: Table, needed: Mask | None = None) -> Design:
        """Build the design. Only the rows that are ``needed`` have to be sound."""
        return self.design(Values(table, needed))

    def design(self, values: Values) -> Design:
        """Build the design, from the variables of some rows."""
        for name, (low, high) in self.limits.items():
            values = Values(clipped(values.table, name, low, high), values.needed)
        table, plain = values.table, self._plain_columns
        filled = table.filled(
            {name: fill for name, fill in self._fills.items() if name in table.gaps}
            if table.gaps
            else {}
        )
        columns: list[Array | Tensor] = []
        blocks: list[tuple[Indices, Array | None]] = []
        mixtures = []
        for term in self.numeric_terms[len(plain) :] + self.coded_terms:
            if table.is_sparse and isinstance(term, NumericTerm) and term.column is not None:
                columns.append(filled.by_column[:, [table.positions[term.column]]])
                continue
            own = term.encode(values)
            columns += own.columns
            blocks += own.blocks
            if own.mixture is not None:
                mixtures.append(
                    own.mixture
                    @ sparse.eye_array(own.mixture.shape[1], self.layout.n_slots, k=term.start)
                )
        numeric = filled.numeric([table.positions[name] for name in plain], self.by_name)
        numeric = _with_terms(numeric, columns)
        return Design(
            self.layout,
            table.n_rows,
            numeric,
            tuple(codes for codes, _ in blocks),
            scales={k: scale for k, (_, scale) in enumerate(blocks) if scale is not None},
            mixture=sparse.csr_array(reduce(add, mixtures)) if mixtures else None,
            groups=tuple(term.encode(values) for term in self.grouped),
        )

    def encode_new(self, table: Table, needed: Mask | None) -> Design:
        """Build the design, and report the levels and groups that the fit did not see."""
        if table.as_typed:
            warn_of_respelling(table, self.known_labels, needed)
        for name in self.inner_labels if self.handle_unknown != "average" else ():
            if name in table.positions:  # A rate needs no offset.
                refuse_look_alikes(table, name, self.known_labels[name], needed)
        for name, lags in self.lagged.items():
            refuse_stale_lags(table, name, lags, needed)
        values = Values(table, needed)
        design = self.design(values)
        for each in self.numeric_terms:
            each.check_new(values)
        for factor in self.factors:
            values.check_levels(factor, self.handle_unknown)
        numbers = (each for each in self.variables if table.gaps and isinstance(each, Number))
        for name in sorted({n for e in numbers for n in values.gapped_columns(e)} - self.gapped):
            values.check_gaps(name, self.handle_unknown)
        for term, groups in zip(self.grouped, design.groups, strict=True):
            term.check_groups(values, groups.codes, self.handle_unknown)
        return design

    # Other forms.

    def renamed(self, names: list[str]) -> "Schema":
        """Give an array's columns the names that a pipeline has for them, unless a formula has."""
        if any(each.expression.op != "column" for each in self.variables) or self.by_name:
            return self
        new = dict(zip(self.header.names, names, strict=True))

        def renamed_term(term: Term) -> Term:
            columns = [Expression.of_column(new[each.expression.value]) for each in term.variables]
            pairs = zip(term.variables, columns, strict=True)
            variables = [replace(each, expression=column).plain() for each, column in pairs]
            return Term.from_plain(term.plain() | {"variables": variables})

        return replace(
            self,
            header=Header(names, True),
            roles={role: new[name] for role, name in self.roles.items()},
            parts={
                k: Predictor(p.intercept, list(map(renamed_term, p.terms)))
                for k, p in self.parts.items()
            },
            single=[new[name] for name in self.single],
        )

    def plain(self) -> dict[str, Any]:
        """Return the saved form."""
        return {
            "header": list(self.header),
            "by_name": self.by_name,
            "roles": self.roles,
            "response": self.response,
            "parts": {
                k: [p.intercept, [t.plain() for t in p.terms]] for k, p in self.parts.items()
            },
            "random": [term.plain() for term in self.random],
            "offsets": [list(map(to_plain, part)) for part in self.offsets],
            "handle_unknown": self.handle_unknown,
            "single": self.single,
            "clocks": self.clocks,
            "inner_labels": self.inner_labels,
            "limits": self.limits,
            "handle_missing": self.handle_missing,
            "absorbed": [term.grouping.plain() for term in self.absorbed],
        }

    @staticmethod
    def from_plain(plain: dict[str, Any]) -> "Schema":
        """Rebuild a schema from its saved form."""
        parts = plain["parts"].items()
        rebuilt: dict[str, Any] = {
            "header": Header(*plain["header"]),
            "parts": {k: Predictor(own[0], list(map(Term.from_plain, own[1]))) for k, own in parts},
            "random": list(map(RandomTerm.from_plain, plain["random"])),
            "absorbed": [AbsorbedTerm(Grouping.from_plain(e)) for e in plain.get("absorbed", ())],
            "offsets": Offsets(*(list(map(from_plain, part)) for part in plain["offsets"])),
        }
        return Schema(**plain | rebuilt)
