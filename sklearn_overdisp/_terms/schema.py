"""The schema of a model with a formula."""

from dataclasses import replace
from functools import reduce
from itertools import product
from typing import Any

import numpy as np
from scipy import sparse

from .._backends.design import Design, Layout
from .._backends.rows import Span, add
from .._data.columns import Labelled, Table, is_dask, is_frame, names_of, read_table
from .._data.frames import as_columns, header_of, named_columns
from .._data.headers import Header, absent_column, match_columns
from .._data.labels import check_levels, level_codes
from .._data.schema import INTERCEPT, Factor, Schema, Smooth, Term
from .._data.survey import Chunk, is_repeat
from .._data.training import Source
from .._records import cached_property, record
from .._typing import Array, Data, Indices, Mask
from .._warnings import listing
from .coding import CodedTerm, Coding, Variable, is_smooth
from .expressions import (
    Expression,
    checked,
    columns_in,
    has_step,
    numbers,
    refuse_undefined,
    value_of,
)
from .groups import check_groups, group_codes, grouping_name


def add_offsets(offsets: dict[str, list[Expression]], chunk: Chunk) -> Chunk:
    """Add a formula's offsets to some rows.

    The mean's is the offset of the whole model. A zero part has its own entries, which are added to
    whatever its family takes from that.
    """
    if not any(offsets.values()):
        return chunk
    if offsets["mean"] and "offset" in chunk.vectors:
        raise ValueError("The offset is given twice: in the formula and as offset=. Keep one.")
    table, vectors, columns = chunk.table, dict(chunk.vectors), dict(chunk.columns)
    for name in columns_in(*(each for part in offsets.values() for each in part)):
        if name not in table.names:
            raise ValueError(absent_column("offset", name))

    def total(part: str) -> Array:
        return np.sum([np.zeros(table.n_rows), *(numbers(e, table) for e in offsets[part])], axis=0)

    if offsets["mean"]:
        vectors["offset"] = total("mean")
        columns["offset"] = " + ".join(each["text"] for each in offsets["mean"])
    if offsets["zero"] or offsets["not zero"]:
        with np.errstate(invalid="ignore"):
            own = total("zero") - total("not zero")
        vectors["zero_offset"] = np.where(np.isneginf(total("mean")), 0.0, own)
    return replace(chunk, vectors=vectors, columns=columns)


def refuse_repeated_exposure(
    source: Source, offsets: dict[str, list[Expression]], zero_is_exposed: bool, weight_kind: str
) -> None:
    """Raise if one of a formula's offsets is the exposure that its part has already."""
    suspects = offsets["mean"] + (offsets["zero"] if zero_is_exposed else [])
    # Where the formula has offsets of the mean, the vector of offsets is their sum.
    roles = ["exposure", *["offset"] * (not offsets["mean"])]
    roles += ["sample_weight"] * (weight_kind == "exposure")
    roles = [role for role in roles if role in source.head.vectors]
    if not (suspects and roles):
        return

    def spans(chunk: Chunk) -> tuple[tuple[Span, Span], ...]:
        found = []
        for expression, role in product(suspects, roles):
            given = chunk.of_kept(chunk.vectors[role])
            logged = given if role == "offset" else np.log(given)
            own = chunk.of_kept(numbers(expression, chunk.table))
            found.append((Span.of(logged), Span.of(own - logged)))
        return tuple(found)

    for (expression, _), (logged, gap) in zip(
        product(suspects, roles), source.sum(spans), strict=True
    ):
        if is_repeat(logged, gap):
            raise ValueError(
                f"The exposure is given twice: offset({expression['text']}) is its logarithm, "
                "which that part of the model has already. Leave that offset out."
            )


@record
class FormulaSchema(Schema):
    """The terms are a formula's. ``names`` has only the columns that the model uses."""

    variables: list[Variable]
    parts: dict[str, dict[str, Any]]
    """For each linear predictor: its ``intercept``, and the `Coding` of its ``terms``."""
    offsets: dict[str, list[Expression]]
    """Of the "mean", of the "zero" part, and those of the mean that are "not zero" part's."""
    left_side: str | None
    labels: list[str]
    """The names of all X's columns, if it was an array: a pipeline's, or else x0, x1 and so on."""
    random: list[dict[str, Any]]
    """For each random term: its covariates, as a part has its terms, and its `Grouping`."""

    @cached_property
    def _coded(self) -> tuple[dict[Coding, CodedTerm], Layout, dict[int, int]]:
        """Every term with its slots; the layout; and which factor each main effect is there."""
        codings = (coding for part in self.parts.values() for coding in part["terms"])
        coded = {coding: CodedTerm(coding, self.variables) for coding in codings}
        slot, single = 1, list[int]()
        sizes: list[int] = []
        scaled, mains, starts = [], dict[int, int](), dict[int, int]()
        for term in (each for each in coded.values() if each.is_dense):
            term.starts = [slot + n * term.n_cells for n in range(term.width)]
            stop = slot + term.width * term.n_cells
            if self.single and set(self._columns(term)) & set(self.single):
                single += range(slot, stop)
            slot = stop
        n_numeric = slot - 1
        for term in (each for each in coded.values() if not each.is_dense):
            k = next(iter(term.kept))
            if term.is_main_effect and k in mains:  # Both codings of a factor share its slots.
                term.starts = [starts[k]]
                continue
            size = len(self.variables[k]["levels"]) if term.is_main_effect else term.n_cells
            if term.is_main_effect:
                mains[k], starts[k] = len(sizes), slot
            for _ in range(term.width):
                scaled += [len(sizes)] * bool(term.numbers)
                term.starts.append(slot)
                sizes.append(size + 1)
                slot += size + 1
        return coded, Layout(n_numeric, tuple(sizes), tuple(single), tuple(scaled)), mains

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {name: j for j, name in enumerate(self.names)}

    def _columns(self, term: CodedTerm) -> tuple[int, ...]:
        used = columns_in(*(each["expression"] for each in term.variables.values()))
        return tuple(self._positions[name] for name in used)

    @cached_property
    def _interacting(self) -> set[int]:
        """The factors that are in some interaction."""
        return {k for term in self._coded[0].values() if not term.is_main_effect for k in term.kept}

    @cached_property
    def layout(self) -> Layout:
        """The slots."""
        return self._coded[1]

    @cached_property
    def predictors(self) -> list[int]:
        """The columns that have terms."""
        labels = (each for term in self.random for each in term["columns"])
        used = columns_in(*(each["expression"] for each in self.variables), *labels)
        return sorted(self._positions[name] for name in used)

    def quantities(self) -> list[int]:
        """Return the columns that some term reads as a number, and not as a label."""
        used = columns_in(*(each["expression"] for each in self.variables if "levels" not in each))
        return [self._positions[name] for name in used]

    def _random_covariates(self, term: dict[str, Any]) -> list[CodedTerm]:
        return [CodedTerm(coding, self.variables) for coding in term["terms"]]

    def random_terms(self) -> list[tuple[str, list[str]]]:
        """Return the name of each random term's grouping, and those of its coefficients."""
        return [
            (
                grouping_name(term),
                [INTERCEPT] * term["intercept"]
                + [n for each in self._random_covariates(term) for n in each.names()],
            )
            for term in self.random
        ]

    def n_groups(self) -> tuple[int, ...]:
        """Return the number of groups in each random term."""
        return tuple(len(term["keys"]) for term in self.random)

    def smooths(self) -> list[Smooth]:
        """Return the smooths, with one for each level of a ``by``."""
        found = []
        for term in (self._coded[0][coding] for coding in self.parts["mean"]["terms"]):
            if term.is_smooth:
                k, *by = term.variables
                n_penalised = term.width - (not self.variables[k]["expression"]["learnt"]["cyclic"])
                levels = [f"[{level}]" for level in self.variables[by[0]]["levels"]] if by else [""]
                for level, slots in zip(
                    levels, np.reshape(term.slots(), (len(levels), -1)), strict=True
                ):
                    found.append(Smooth(term.label + level, slots, slots[:n_penalised], k))
        return found

    def _beside(
        self, table: Table, values: dict[int, Any], needed: Mask | None
    ) -> dict[tuple[str, int], Any]:
        """Return the rows' groups, their random terms' covariates, and the smooths' columns."""
        found: dict[tuple[str, int], Any] = {}
        for n, term in enumerate(self.random):
            columns: list[Array] = [np.ones((table.n_rows, 1))] * term["intercept"]
            columns += [each.dense(values, table.n_rows) for each in self._random_covariates(term)]
            found["group", n], found["covariates", n] = group_codes(term, table), np.hstack(columns)
        for k, each in enumerate(self.variables):
            if is_smooth(each):
                x, learnt = (
                    checked(each["expression"]["args"][0], table, needed),
                    each["expression"]["learnt"],
                )
                found["abscissa", k] = x % learnt["knots"][-1] if learnt["cyclic"] else x
        return found

    @cached_property
    def slot_names(self) -> list[str]:
        """The name of the coefficient in each slot."""
        names = [INTERCEPT] + [""] * (self.layout.n_slots - 1)
        for term in (each.in_full() for each in self._coded[0].values()):
            for slot, name in zip(term.slots(), term.names(), strict=True):
                names[slot] = name
        return names

    def terms(self, part: str = "mean") -> list[Term]:
        """Return the terms of one linear predictor, in R's order."""
        terms = []
        for coding in self.parts[part]["terms"] if part in self.parts else []:
            term, factor = self._coded[0][coding], None
            if term.is_main_effect:
                (k, full), start = coding[0], term.starts[0]
                levels, reference = self.variables[k]["levels"], self.variables[k]["reference"]
                factor = Factor(levels, reference, range(start, start + len(levels)), full)
            expressions = [each["expression"] for each in term.variables.values()]
            numbers_ = [self.variables[k]["expression"] for k in term.numbers]
            linear = tuple(self._positions[e["value"]] for e in numbers_ if e["op"] == "name")
            factors = tuple(self.variables[k]["expression"]["text"] for k in term.kept)
            labels = tuple(each["text"] for each in expressions)
            terms.append(
                Term(
                    term.label,
                    labels,
                    self._columns(term),
                    term.slots(),
                    factor,
                    linear,
                    factors,
                    term.is_smooth,
                )
            )
        return terms

    def slots(self, part: str = "mean") -> Indices:
        """Return the slots of one linear predictor's intercept and terms."""
        own = self.parts[part]
        slots = [slot for coding in own["terms"] for slot in self._coded[0][coding].slots()]
        return np.array([0] * own["intercept"] + slots, np.intp)

    def averaged(self) -> list[slice]:
        """Return the factors that are in no interaction. The others are mixed term by term."""
        return [
            self.layout.factors[n] for k, n in self._coded[2].items() if k not in self._interacting
        ]

    def response(self) -> str | None:
        """Return the left side."""
        return self.left_side

    def _labelled(self, X: Data) -> Data:
        """Name the columns of an array as the fit did. Only their number shows which is which."""
        header = header_of(X)
        if header.named or header.names != names_of(list(range(len(header.names)))) or is_dask(X):
            return X
        optional = {
            role: self.labels.index(self.names[j])
            for role, j in self.roles.items()
            if j not in self.predictors
        }
        if self.left_side in self.labels:
            optional["y"] = self.labels.index(self.left_side)
        positions = Header(names_of(list(range(len(self.labels)))), False)
        at = match_columns(positions, header, optional)
        names = [self.labels[j] for j in at]
        return X.set_axis(names, axis=1) if is_frame(X) else Labelled(X, names)

    def view(self, X: Data, given: dict[str, Data]) -> Data:
        """Return X without the columns that neither the model nor ``given`` names."""
        if self.labels and not isinstance(X, Labelled):
            X = self._labelled(as_columns(X))
        roles = {j for role, j in self.roles.items() if role in ("y", "sample_weight")}
        wanted = [
            name for j, name in enumerate(self.names) if j in self.predictors or j not in roles
        ]
        return named_columns(
            X, {*wanted, *(each for each in given.values() if isinstance(each, str))}
        )

    def read(self, estimator: Any, X: Data, given: dict[str, Data]) -> Table:
        """Read the columns that are needed, in whatever order X has them."""
        table = read_table(self.view(X, given))
        self.locate(table)
        return table

    def locate(self, table: Table) -> dict[int, int]:
        """Find the training columns by name."""
        at = {name: k for k, name in enumerate(table.names)}
        if absent := [self.names[j] for j in self.predictors if self.names[j] not in at]:
            raise ValueError(f"X lacks {listing(absent)}, which the formula uses.")
        return {j: at[name] for j, name in enumerate(self.names) if name in at}

    def with_offsets(self, chunk: Chunk) -> Chunk:
        """Add the formula's offsets to some rows."""
        return add_offsets(self.offsets, chunk)

    def check_levels(self, table: Table, design: Design, needed: Mask | None = None) -> None:
        """Report the levels that the fit did not see, in the rows that are ``needed``."""
        for each in self.variables:
            if "levels" in each:
                column, name = value_of(each["expression"], table), each["expression"]["text"]
                check_levels(column, each["levels"], needed, name, self.handle_unknown)
        for n, term in enumerate(self.random):
            check_groups(
                term, table, design.beside["group", n], needed, self.handle_unknown == "average"
            )

    def _values(self, table: Table, needed: Mask | None) -> dict[int, Any]:
        """Evaluate every variable: a factor as codes, with an unseen level after the known."""
        values: dict[int, Any] = {}
        for k, each in enumerate(self.variables):
            expression = each["expression"]
            if "levels" in each:
                column = value_of(expression, table)
                if (
                    expression["op"] != "name"
                    and getattr(column, "codes", np.zeros(0)).min(initial=0) < 0
                ):
                    refuse_undefined(expression, table, needed)
                values[k] = level_codes(column, each["levels"])
            else:
                values[k] = checked(expression, table, needed)
        return values

    def encode(self, table: Table, needed: Mask | None = None) -> Design:
        """Build the design. Only the rows that are ``needed`` have to be finite."""
        (coded, layout, _), values = self._coded, self._values(table, needed)
        unseen = {k: values[k] == len(self.variables[k]["levels"]) for k in self._interacting}
        numeric: list[Array] = []
        codes: dict[int, Indices] = {}
        scales, mixtures = dict[int, Array](), []
        position = {span.start: n for n, span in enumerate(layout.factors)}
        for term in (each.in_full() for each in coded.values()):
            if term.is_main_effect and position[term.starts[0]] in codes:
                continue
            cells = values[next(iter(term.kept))] if term.is_main_effect else term.cells(values)
            odd = np.flatnonzero(
                reduce(np.logical_or, [unseen.get(k, False) for k in term.kept], False)
            )
            if needed is not None:
                odd = odd[needed[odd]]
            mixed = term.mixed_cells(values, odd) if len(odd) else None
            for start, column in zip(term.starts, term.number_columns(values), strict=True):
                if not term.is_dense:
                    codes[position[start]] = cells
                    scales |= {} if column is None else {position[start]: column}
                elif not term.kept:
                    numeric.append(np.asarray(column))
                else:
                    numeric += [
                        (cells == n) * (1.0 if column is None else column)
                        for n in range(term.n_cells)
                    ]
                if mixed is not None:
                    rows, at, weights = sparse.find(mixed)
                    weights = weights if column is None else weights * column[odd[rows]]
                    shape = table.n_rows, layout.n_slots
                    mixtures.append(sparse.csr_array((weights, (odd[rows], start + at)), shape))
        columns = Table([""] * len(numeric), False, table.n_rows, columns=numeric)
        return Design(
            layout,
            table.n_rows,
            columns.numeric(list(range(len(numeric)))),
            tuple(codes[n] for n in range(len(codes))),
            scales=scales,
            mixture=reduce(add, mixtures, None),
            beside=self._beside(table, values, needed),
        )

    def _as_factor(self, j: int) -> Variable:
        """Return the variable that is a column's own levels, or one with no levels."""
        for each in self.variables:
            expression = each["expression"]
            inner = (
                expression["args"][0]
                if (expression["op"], expression["value"]) == ("call", "C")
                else expression
            )
            if "levels" in each and (inner["op"], inner["value"]) == ("name", self.names[j]):
                return each
        return {"levels": [], "reference": 0}

    def levels_of(self, j: int) -> list[Any]:
        """Return a column's levels, or none if it is not a factor."""
        return list(self._as_factor(j)["levels"])

    def reference_of(self, j: int) -> int:
        """Return the position of a factor's reference among its levels."""
        return int(self._as_factor(j)["reference"])

    def is_continuous(self, j: int) -> bool:
        """Tell whether the terms change without a jump as a numeric column does."""
        using = (each for each in self.variables if self.names[j] in columns_in(each["expression"]))
        return not any("levels" in each or has_step(each["expression"]) for each in using)

    def encode_terms(self, table: Table, labels: list[str]) -> Array:
        """Return dense rows, by slot, of some of the mean's terms, from just their columns."""
        coded, rows = self._coded[0], np.zeros((table.n_rows, self.layout.n_slots))
        for term in (coded[each] for each in self.parts["mean"]["terms"]):
            if term.label not in labels:
                continue
            values: dict[int, Any] = {}
            for k, each in term.variables.items():
                if k in term.kept:
                    column = value_of(each["expression"], table)
                    check_levels(column, each["levels"], None, each["expression"]["text"], "error")
                    values[k] = level_codes(column, each["levels"])
                else:
                    values[k] = checked(each["expression"], table, None)
            rows[:, term.in_full().slots()] = term.in_full().dense(values, table.n_rows)
        return rows
