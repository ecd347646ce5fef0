"""Learn each factor's levels and its reference from the training rows."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from .._data.headers import find_column
from .._data.labels import Labels, identity
from .._data.levels import choose_levels
from .._data.scan import Chunk, Levels, Scan
from .._data.series import MISSING, PLAIN_NUMBER
from .._data.sources import Source
from .._formula.evaluation import evaluate, labelled
from .._formula.expressions import Expression
from .._formula.formula import Formula
from .._formula.orders import ORDERINGS, in_order, stated, unwrapped
from .._warnings import listing
from .variables import Factor, Variable, own_column

# These read text as a quantity, or do not read it at all.
_NOT_OF_LABELS = "as.numeric", "as.Date", "is.na"


def find_levels(
    expressions: dict[str, Expression], source: Source, scan: Scan
) -> dict[str, Levels]:
    """Return the levels of the variables that are factors. The scan has those of plain columns."""
    head = source.head
    found = {}
    unknown = {}
    for key, each in expressions.items():
        if each.op == "column" and head.table.positions[each.value] not in head.roles.values():
            found[key] = (scan.levels or ())[head.table.positions[each.value]]
        elif each.learnt is None or each.op == "cut":
            unknown[key] = each

    def count(chunk: Chunk) -> tuple[Levels | None, ...]:
        return tuple(
            Levels.of(labelled(each, chunk.table, chunk.kept), chunk)
            if getattr(evaluate(each, chunk.table), "kind", "date") != "date"
            else None
            for each in unknown.values()
        )

    found |= zip(unknown, source.sum(count) if unknown else (), strict=True)
    return {key: levels for key, levels in found.items() if levels is not None}


def find_inner_labels(formula: Formula, source: Source, scan: Scan) -> dict[str, list[Any]]:
    """Return the labels of each column that expressions read, and that is no factor itself."""
    expressions = [*formula.expressions, *formula.offsets.expressions]
    parts = [part for each in expressions for part in each.walk() if part.op not in _NOT_OF_LABELS]
    columns = {each.value: each for part in parts for each in part.args if each.op == "column"}
    factors = {own_column(each) for each in formula.expressions}
    seen = {name: _declared(e, source, scan) for name, e in columns.items() if name not in factors}
    found = {name: own for name, own in seen.items() if own and own.kind != "date"}

    def present(chunk: Chunk) -> tuple[list[Any], ...]:
        """List every label that has rows, which the scan does not do for identifiers."""
        coded = (labelled(columns[name], chunk.table, chunk.kept) for name in found)
        return tuple([c.levels[k] for k in np.unique(chunk.of_kept(c.codes))] for c in coded)

    sums = source.sum(present) if found else ()
    return {name: _arranged(set(own), found[name]) for name, own in zip(found, sums, strict=True)}


def _arranged(labels: set[Any], declared: Levels) -> list[Any]:
    """Return some labels in their declared order, or else sorted, with any gap last."""
    places = {level: k for k, level in enumerate(declared.rows) if declared.kind == "category"}
    return sorted(
        labels,
        key=lambda each: (each == MISSING, places.get(each, np.inf), isinstance(each, str), each),
    )


def _levels_of(expression: Expression, source: Source, scan: Scan) -> Levels:
    return find_levels({"": Expression("C", expression.text, args=(expression,))}, source, scan)[""]


def with_stated_levels(expression: Expression, source: Source, scan: Scan) -> Expression:
    """Write out the order of a factor's levels wherever a value depends on it.

    New rows then keep the fit's order, whatever their own categories are.
    """
    if not expression.args:
        return expression
    args = [with_stated_levels(each, source, scan) for each in expression.args]
    options = expression.options
    if expression.op == "C" and "labels" in options and "levels" not in options:
        if expression.transforms:
            raise ValueError(f"In the formula's {expression.text}, labels= needs levels= too.")
        _refuse_rival_orders(args[0], source, scan)
        levels = choose_levels(_levels_of(args[0], source, scan), expression.text)
        options = options | {"levels": [each for each in levels if each != MISSING]}
    elif expression.op == "as.numeric":
        args = [_numbered(args[0], source, scan)]
    elif expression.op in ORDERINGS:
        args = [_in_order(each, source, scan) for each in args]
    return replace(expression, args=tuple(args), options=options)


def _declared(expression: Expression, source: Source, scan: Scan) -> Levels | None:
    if expression.op != "column":
        return None
    return (scan.levels or ())[source.head.table.positions[expression.value]]


def _refuse_rival_orders(expression: Expression, source: Source, scan: Scan) -> None:
    """Raise if an expression is an ordered column on whose levels the partitions disagree."""
    column = unwrapped(expression)
    found = _declared(column, source, scan)
    if found is not None and found.is_ordered and found.kind == "unordered":
        raise ValueError(
            f"The partitions declare different categories for {column.value!r}, whose order the "
            "formula needs. Give them one pandas.CategoricalDtype, or state the order, as in "
            f'factor({column.text}, levels=c("low", "high")).'
        )


def _in_order(expression: Expression, source: Source, scan: Scan) -> Expression:
    _refuse_rival_orders(expression, source, scan)
    found = _declared(unwrapped(expression), source, scan)
    if found is None or not found.is_ordered:
        return expression
    return in_order(expression, list(found.rows))


def _numbered(expression: Expression, source: Source, scan: Scan) -> Expression:
    """Return the argument of ``as.numeric``, which gives a factor's levels their positions."""
    _refuse_rival_orders(expression, source, scan)
    found = _declared(expression, source, scan)
    if expression.op == "C" and "levels" not in expression.options and not expression.transforms:
        levels = choose_levels(_levels_of(expression.args[0], source, scan), expression.text)
        if "reference" in expression.options:
            levels.insert(
                0, levels.pop(Labels(levels).find(expression.options["reference"], expression.text))
            )
    elif found is not None and found.kind == "category":
        levels = list(found.rows)
    else:
        return expression
    values = [identity(each) for each in levels if each != MISSING]
    positions = [str(k + 1) for k in range(len(values))]
    if values != positions and all(map(PLAIN_NUMBER.fullmatch, values)):
        raise ValueError(
            f"In the formula, as.numeric({expression.text}) is ambiguous: R gives levels "
            f"their positions, but these are the numbers {listing(levels, 3)}. For the values, "
            "make the column numeric. For the positions, write as.numeric(factor(x, levels=...))."
        )
    return stated(expression, levels)


def _named_reference(expression: Expression, labels: Labels) -> int:
    """Return the position of the reference that a formula gives a factor, or else of the first."""
    reference = expression.options.get("reference", labels.known[0])
    if expression.value == "relevel":
        at_position = labels.known[int(reference) - 1 : int(reference)] if reference >= 1 else []
        if list(map(identity, at_position)) != [identity(reference)]:
            same = [each for each in labels.known if identity(each) == identity(reference)]
            raise ValueError(
                f"In the formula's {expression.text}, R takes {reference:g} as a position among "
                f"the levels, which are {listing(labels.known)}. Put the level that you mean "
                f'between quotes, as in ref="{(same or at_position or labels.known)[0]}".'
            )
    return labels.find(reference, expression.text)


def has_reference(expression: Expression) -> bool:
    """Tell whether the formula names the reference of a factor, or of one that it combines."""
    inner = expression.args if expression.op in ("interaction", "I") else ()
    return "reference" in expression.options or any(map(has_reference, inner))


def _reference_label(expression: Expression, source: Source, scan: Scan) -> str:
    """Return the label of a factor's reference, which for an interaction joins its factors'."""
    if expression.op in ("interaction", "I"):
        return ".".join(_reference_label(each, source, scan) for each in expression.args)
    found = _levels_of(expression, source, scan)
    with warnings.catch_warnings(action="ignore"):  # The interaction's own levels have warned.
        levels = choose_levels(found, expression.text)
    return str(levels[_named_reference(expression, Labels(levels, found.precision))])


def learn_factor(
    expression: Expression, found: Levels, repeated: bool, source: Source, scan: Scan
) -> Factor:
    """Choose a factor's levels. Under ``repeated``, a weight counts rows."""
    levels = choose_levels(found, expression.text)
    rows = np.array([(found.weights if repeated else found.rows).get(level, 0) for level in levels])
    labels = Labels(levels, found.precision)
    reference = 0
    if "reference" in expression.options:
        reference = _named_reference(expression, labels)
    elif has_reference(expression):
        reference = labels.find(_reference_label(expression, source, scan), expression.text)
    return Factor(expression, labels, reference, rows / rows.sum())


def set_references(
    variables: dict[str, Variable], levels: dict[str, Levels], reference: Any, formula: Formula
) -> None:
    """Give the factors the references that the estimator's parameter asks for."""
    factors = {key: each for key, each in variables.items() if isinstance(each, Factor)}

    def choose(key: str, level: Any, name: str) -> None:
        factor = factors[key]
        sizes = levels[key].exposures
        if (
            isinstance(level, str)
            and level == "largest"
            and (not name or level not in factor.levels)
        ):
            level = max(factor.levels, key=lambda each: (each != MISSING, sizes.get(each, 0)))
        variables[key] = replace(factor, reference=factor.labels.find(level, name))

    if reference == "largest":
        for key, factor in factors.items():
            if factor.expression.op != "is.na" and not has_reference(factor.expression):
                choose(key, reference, "")
        return
    for name, level in (reference or {}).items():
        if not (formula.is_written and isinstance(name, str)):
            name = formula.header.names[find_column(name, *formula.header, "reference")]
        named = {key: f for key, f in factors.items() if name in (f.column, f.expression.text)}
        if not named and formula.is_written:
            known = listing(each.expression.text for each in reversed(factors.values())) or "none"
            raise ValueError(
                f"reference names {name!r}, which is not a factor of the formula. Its factors are "
                f"{known}."
            )
        if not named:
            raise ValueError(
                f"reference names {name!r}, which is not a factor. To make it one, give it a "
                "categorical dtype."
            )
        for key in named:
            choose(key, level, name)
