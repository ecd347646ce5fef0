"""Learn knots and levels from the training rows, and turn a formula into typed terms."""

import math
from collections import Counter
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._data.columns import read_table
from .._data.dates import NUMBERS, clock_of
from .._data.headers import Header
from .._data.missing import Missing
from .._data.scan import MAX_COEFFICIENTS, Chunk, Scan
from .._data.series import Coded
from .._data.sources import Source
from .._formula.algebra import Expanded
from .._formula.evaluation import checked, evaluate, gap_in, gaps_by_column, learning_from
from .._formula.expressions import Expression
from .._formula.formula import Formula
from .._formula.indicators import indicator, with_indicators
from .._formula.transforms import FIELD
from .._typing import Array
from .._warnings import listing
from .absorbed import AbsorbedTerm
from .factor import FactorTerm
from .factor_levels import (
    find_inner_labels,
    find_levels,
    learn_factor,
    set_references,
    with_stated_levels,
)
from .field import FieldTerm, learn_field
from .interaction import InteractionTerm
from .numeric import NumericTerm
from .random import Grouping, RandomTerm
from .schema import Predictor, Schema
from .smooth import SmoothTerm
from .term import Term
from .variables import Factor, Number, Variable

# The time of a fit grows with the cube of the number of variances that it estimates.
_MOST_RANDOM_COEFFICIENTS = 12
_MOST_CURVES = 60


class Settings(NamedTuple):
    """The estimator's parameters that bear on its terms."""

    reference: dict[Any, Any] | str | None
    handle_unknown: str
    handle_missing: str
    directions: dict[str, int] = {}  # noqa: RUF012
    neighbors: Any = None


def learn_schema(
    formula: Formula,
    source: Source,
    scan: Scan,
    repeated: bool,
    settings: Settings,
) -> Schema:
    """Learn the variables, and code the terms. Under ``repeated``, a weight counts rows."""
    single = [source.head.table.names[j] for j in sorted(scan.single)]
    is_plain = not (
        formula.is_written or isinstance(settings.reference, dict) or any(scan.levels or ())
    )
    if is_plain and len(formula.parts) == 1 and settings.handle_missing != "indicate":
        (names, named), intercept = formula.header, formula.parts["mean"].intercept
        roles = tuple(formula.roles.items())
        return _numeric_schema(tuple(names), named, roles, intercept, settings[1:3], tuple(single))
    if formula.is_written:
        state = partial(with_stated_levels, source=source, scan=scan)
        parts = {k: p.rewritten(state) for k, p in formula.parts.items()}
        formula = formula._replace(parts=parts, offsets=formula.offsets.rewritten(state))
    written = [each for part in formula.parts.values() for each in part.variables()]
    # Where one variable is spelt in two ways, the first spelling names it.
    expressions = {each.identity: each for each in reversed(written)}
    maps = {key: expressions.pop(key) for key, e in list(expressions.items()) if e.op == FIELD}
    expressions = _learn_transforms(expressions, source, scan, repeated)
    levels = find_levels(expressions, source, scan)
    if formula.is_written:  # A formula reads dates as numbers.
        levels = {key: found for key, found in levels.items() if found.kind != "date"}
    if scan.gaps and settings.handle_missing == "indicate":
        numbers = {key: each for key, each in expressions.items() if key not in levels}
        indicators = _indicators(numbers, source, scan)
        parts = {k: with_indicators(p, indicators) for k, p in formula.parts.items()}
        formula = formula._replace(parts=parts)
        added = {each.identity: each for own in indicators.values() for each in own}
        added = {key: each for key, each in added.items() if key not in expressions}
        expressions |= added
        levels |= find_levels(added, source, scan)
    numbers = {key: each for key, each in expressions.items() if key not in levels}
    fills = _means(numbers, source, repeated) if settings.handle_missing == "indicate" else {}
    variables: dict[str, Variable] = {
        key: Number(e, fills.get(key)) for key, e in expressions.items()
    }
    for key, found in levels.items():
        variables[key] = learn_factor(expressions[key], found, repeated, source, scan)
    set_references(variables, levels, settings.reference, formula)
    fields = {k: learn_field(e, settings.neighbors, source.head, repeated) for k, e in maps.items()}
    # So that each of a full set of dummies keeps one coefficient, a boolean column is not given
    # both its levels in place of the intercept. A formula follows R, which does so.
    dummies = {key for key in levels if levels[key].kind == "boolean" and not formula.is_written}
    dummies |= {key for key in levels if expressions[key].op == "is.na"}
    ordered = {key for key in levels if levels[key].is_ordered and expressions[key].op == "column"}
    coder = _Coder(variables, fields, dummies, ordered, formula)
    predictors = {name: coder.predictor(part) for name, part in formula.parts.items()}
    random = [
        RandomTerm(
            Grouping.learn(columns, source.head),
            *coder.predictor(covariates),
            refuses_new=settings.handle_unknown == "error",
            part=k,
        )
        for k, part in enumerate(formula.parts.values())
        for covariates, columns in part.random
    ]
    random = _without_fixed_levels(random, list(predictors.values()))
    _check_random(random)
    for part in formula.parts.values():
        _refuse_measurements(part.as_smooths, source.head)
    absorbed = [
        AbsorbedTerm(Grouping.learn(own, source.head)) for own in formula.parts["mean"].absorbed
    ]
    clocks = _clocks(formula, source, scan) if formula.is_written else {}
    labels = find_inner_labels(formula, source, scan)
    return _checked_schema(formula, predictors, random, settings, single, absorbed, clocks, labels)


@lru_cache(maxsize=8)
def _numeric_schema(
    names: tuple[str, ...],
    named: bool,
    roles: tuple[tuple[str, str], ...],
    intercept: bool,
    handling: tuple[str, str],
    single: tuple[str, ...],
) -> Schema:
    """Return a schema that learns nothing. A search's fits share it, and so take a fifth less."""
    formula = Formula(Header(list(names), named), dict(roles), {})
    columns = (Expression.of_column(name) for name in names if name not in formula.roles.values())
    terms: list[Term] = [NumericTerm([Number(each)], [False]) for each in columns]
    parts = {"mean": Predictor(intercept, terms)}
    return _checked_schema(formula, parts, [], Settings(None, *handling), list(single))


def _checked_schema(
    formula: Formula,
    parts: dict[str, Predictor],
    random: list[RandomTerm],
    settings: Settings,
    single: list[str],
    absorbed: Sequence[AbsorbedTerm] = (),
    clocks: dict[str, str] | None = None,
    inner_labels: dict[str, list[Any]] | None = None,
) -> Schema:
    for part in parts.values():
        if not (part.intercept or absorbed or any(map(_size, part.terms))):
            raise ValueError("The model, or a part of it, has no terms and no intercept.")
        _check_size(part)
    schema = Schema(
        formula.header,
        formula.is_written,
        formula.roles,
        formula.response,
        parts,
        random,
        formula.offsets,
        settings.handle_unknown,
        single,
        settings.handle_missing,
        absorbed,
        clocks or {},
        inner_labels or {},
    )
    for name in parts:
        _refuse_repeats(schema.names_in(schema.slots(name).tolist()))
    return schema


def _learn_transforms(
    expressions: dict[str, Expression], source: Source, scan: Scan, repeated: bool
) -> dict[str, Expression]:
    learners = {key: e for key, e in expressions.items() if e.op != "column" and e.transforms}
    if not learners:
        return expressions
    for smooth in (each for each in learners.values() if each.is_smooth or each.op == "s.fs"):
        _refuse_labels(smooth, source, scan)
    arguments = [a for each in learners.values() for part in each.transforms for a in part.args]
    stride = max(math.ceil(scan.n_kept / source.most_gathered), 1)
    frame = pd.concat(source.sum(partial(_draw, arguments, stride)))
    table = Missing("indicate", frame.columns).mark(read_table(frame))
    repeats = frame.index.to_numpy() if repeated else None
    return expressions | {key: learning_from(e, table, repeats) for key, e in learners.items()}


def _refuse_labels(smooth: Expression, source: Source, scan: Scan) -> None:
    """Raise if a smooth is over a column of words, which are unlikely to be mistyped numbers."""
    for name in (each.value for each in smooth.args if each.op == "column"):
        found = (scan.levels or ())[source.head.table.positions[name]]
        if found and all(isinstance(each, str) and each.isalpha() for each in found.rows):
            raise ValueError(
                f"In the formula's {smooth.text}, {name} must hold numbers, but holds labels. For "
                f"a curve for each level, write {name} + s(x, by={name}). For a random effect, "
                f'write (1 | {name}). For a random curve, write s(x, {name}, bs="fs").'
            )


def _draw(arguments: list[Expression], stride: int, chunk: Chunk) -> list[pd.DataFrame]:
    """Return one kept row in ``stride``, and each column's extremes, with the weights as index."""
    table = chunk.table
    for each in arguments:  # Only here are the rows still numbered as the user knows them.
        if not each.transforms:
            checked(each, table, chunk.kept)
    names = dict.fromkeys(name for each in arguments for name in each.columns)
    weights = chunk.of_kept(chunk.vectors.get("sample_weight", np.ones(table.n_rows)))
    frame = pd.DataFrame({name: chunk.labels(table.positions[name]) for name in names}, weights)
    for name in names.keys() & (table.gaps or {}).keys():
        frame[name] = frame[name].mask(chunk.of_kept(table.gap_in([name])))
    if stride == 1 or not len(frame):
        return [frame]
    drawn = np.random.default_rng(len(frame)).random(len(frame)) < 1 / stride
    for _, column in frame.select_dtypes(["number", "datetime"]).dropna(axis=1, how="all").items():
        drawn[[column.argmin(), column.argmax()]] = True
    return [frame[drawn]]


def _indicators(
    numbers: dict[str, Expression], source: Source, scan: Scan
) -> dict[str, list[Expression]]:
    """Return the indicator of each number that is missing in some of the kept rows."""
    fillers = {key: each for key, each in numbers.items() if each.fills_gaps}

    def gapped(chunk: Chunk) -> tuple[list[str], ...]:
        gaps = (gaps_by_column(each, chunk.table) for each in fillers.values())
        return tuple([name for name in own if chunk.of_kept(own[name]).any()] for own in gaps)

    own = dict(zip(fillers, source.sum(gapped) if fillers else (), strict=True))
    return {key: indicator(each, own.get(key, scan.gaps or ())) for key, each in numbers.items()}


def _clocks(formula: Formula, source: Source, scan: Scan) -> dict[str, str]:
    """Say what each column holds that a formula may read as days, and not only as a label."""
    labels = ("column", "C", "interaction", "is.na")
    variables = [each for part in formula.parts.values() for each in part.variables()]
    names = [each.value for each in variables if each.op == "column"]
    for expression in (*formula.expressions, *formula.offsets.expressions):
        users = (part for part in expression.walk() if part.op not in labels)
        names += [each.value for part in users for each in part.args if each.op == "column"]
    found = {name: (scan.levels or ())[source.head.table.positions[name]] for name in names}
    return {
        name: NUMBERS if levels is None else clock_of(next(iter(levels.rows)))
        for name, levels in found.items()
        if name not in formula.roles.values() and (levels is None or levels.kind == "date")
    }


def _means(numbers: dict[str, Expression], source: Source, repeated: bool) -> dict[str, Array]:
    """Return the mean of each of some variables' columns, over the rows that have them."""

    def sums(chunk: Chunk) -> tuple[Any, ...]:
        table = chunk.table
        found = []
        weight = chunk.vectors.get("sample_weight" if repeated else "", np.ones(table.n_rows))
        weight = weight if chunk.kept is None else weight * chunk.kept
        for each in numbers.values():
            own = weight if (gap := gap_in(each, table)) is None else weight * ~gap
            found.append((own @ checked(each, table, chunk.kept), own.sum()))
        return tuple(found)

    found = zip(numbers, source.sum(sums) if numbers else (), strict=True)
    return {key: np.atleast_1d(total / (weight or 1.0)) for key, (total, weight) in found}


class _Coder:
    """Chooses each term's kind, and R's contrasts for its factors."""

    def __init__(
        self,
        variables: dict[str, Variable],
        fields: dict[str, FieldTerm],
        dummies: set[str],
        ordered: set[str],
        formula: Formula,
    ) -> None:
        self._variables = variables
        self._fields = fields
        self._dummies = dummies
        self._ordered = ordered
        self._levelled: set[str] = set()
        terms = [term for part in formula.parts.values() for term in part.products + part.smooths]
        self._interacting = {each.identity for term in terms if len(term) > 1 for each in term}

    def predictor(self, part: Expanded) -> Predictor:
        """Give a factor contrasts if an earlier term spans the term without it, else all levels.

        Without an intercept, the first factor gets all its levels in any case.
        """
        terms: list[Term] = []
        earlier = {frozenset[str]()}
        lacks_constant = not (part.intercept or part.absorbed)
        for product in part.products:
            keys = [each.identity for each in product]
            in_full = [False] * len(keys)
            for k, key in enumerate(keys):
                if isinstance(self._variables[key], Factor):
                    rest = frozenset(keys) - {key}
                    in_full[k] = rest not in earlier and not any(rest <= each for each in earlier)
                    if lacks_constant and key not in self._dummies:
                        in_full[k], lacks_constant = True, False
            terms.append(self._term([self._variables[key] for key in keys], in_full))
            earlier.add(frozenset(keys))
        self._levelled = set()
        terms += [self._smooth(part, *each) for each in part.smooths]
        return Predictor(part.intercept and not part.absorbed, terms)

    def _term(self, variables: list[Variable], in_full: list[bool]) -> Term:
        if len(variables) > 1:
            return InteractionTerm(variables, in_full)
        if isinstance(variables[0], Number):
            return NumericTerm(variables, in_full)
        return FactorTerm(variables, in_full, variables[0].expression.identity in self._interacting)

    def _smooth(self, part: Expanded, call: Expression, by: Expression | None = None) -> Term:
        if call.op == FIELD:
            return copy(self._fields[call.identity])
        variable = self._variables[call.identity]
        assert isinstance(variable, Number)
        basis = replace(variable, expression=replace(variable.expression, text=call.text))
        if by is None:
            return SmoothTerm([basis], [False])
        other = self._variables[by.identity]
        if isinstance(other, Factor):
            # An ordered factor's levels differ from a curve that they share, if there is one.
            margins = {each.identity for each in call.args}
            shared = ({a.identity for a in each[0].args} for each in part.smooths if len(each) == 1)
            has_differences = by.identity in self._ordered and margins in shared
            return SmoothTerm([basis, other], [False, not has_differences])
        if len(other.suffixes) > 1:
            raise ValueError(f"In {call.text}, by must be a factor or one number.")
        # A coefficient that varies has a level too, unless another term has given it one.
        others = [[each.identity for each in term if each.op != "is.na"] for term in part.products]
        has_level = [by.identity] in others
        if not (has_level or call.op == "ti" or by.identity in self._levelled):
            self._levelled.add(by.identity)
            basis = _uncentred(basis)
        return SmoothTerm([basis, other], [False, False])


def _uncentred(basis: Number) -> Number:
    expression = basis.expression
    learnt = dict(basis.expression.learnt or {}, constant=True)
    if "penalties" in learnt:
        learnt["penalties"] = np.pad(learnt["penalties"], ((0, 0), (0, 1)))
    expression = replace(expression, options=expression.options | {"constant": 1.0}, learnt=learnt)
    return Number(expression, None if basis.fill is None else np.append(basis.fill, 1.0))


def _size(term: Term) -> int:
    return math.prod(len(term.suffixes(k)) for k in range(len(term.variables)))


def _check_size(part: Predictor) -> None:
    sizes = list(map(_size, part.terms))
    if sum(sizes) > MAX_COEFFICIENTS:
        widest = part.terms[sizes.index(max(sizes))]
        cause = f"The model has {sum(sizes):,}, and its largest term is {widest.label}. Use fewer."
        if isinstance(widest, FactorTerm) and (n := len(widest.factor.levels)) > 2:
            many = f"over {MAX_COEFFICIENTS:,}" if n > MAX_COEFFICIENTS + 1 else f"{n:,}"
            cause = (
                f"Column {widest.label!r} has {many} levels. If it is an identifier, drop it or "
                "use it as cluster=; otherwise merge its rare levels. For a fixed effect of each, "
                f"write absorb({widest.label}) in a formula."
            )
        raise ValueError(f"The limit is {MAX_COEFFICIENTS:,} coefficients. {cause}")
    smooths = [term for term in part.terms if term.is_smooth]
    if (n_curves := sum(len(term.curves()) for term in smooths)) > _MOST_CURVES:
        raise ValueError(
            f"The limit is {_MOST_CURVES} smooth curves, and the model has {n_curves:,}. Each "
            f"level of by= has its own, as in {max(smooths, key=_size).label}. For many groups, "
            "use one curve and random ones around it, as in s(x) + s(x, g, bs='fs')."
        )


def _without_fixed_levels(terms: list[RandomTerm], parts: list[Predictor]) -> list[RandomTerm]:
    """Leave out the random levels of groups' curves, where the groups have fixed ones."""
    curves = {(each.part, each.label) for each in terms if each.is_curve}

    def is_fixed(term: RandomTerm) -> bool:
        factors = (each.factor for each in parts[term.part].terms if isinstance(each, FactorTerm))
        return any(each.column == term.grouping.name for each in factors)

    return [t for t in terms if t.covariates or (t.part, t.label) not in curves or not is_fixed(t)]


def _check_random(terms: list[RandomTerm]) -> None:
    for term in terms:
        if len(term.grouping) < 2:
            name = term.grouping.name
            raise ValueError(f"{name!r} has one group, and a random term needs at least two.")
        size = term.intercept + sum(map(_size, term.covariates))
        if size > _MOST_RANDOM_COEFFICIENTS and not term.is_curve:
            raise ValueError(
                f"The limit is {_MOST_RANDOM_COEFFICIENTS} correlated coefficients in a random "
                f"term, and that of {term.grouping.name} has {size:,}. For a factor's levels "
                "within groups, write (1 | g) + (1 | g:factor)."
            )
    effects = [
        (t.part, t.grouping.identity, each) for t in terms for each in t.coefficient_identities()
    ]
    if len(set(effects)) < len(effects):
        raise ValueError(
            "One grouping has the same random coefficient twice. For a slope alone, write "
            "(0 + x | g)."
        )


def _refuse_measurements(groups: list[Expression], chunk: Chunk) -> None:
    """Raise if a smooth's groups are numbers with fractions, which in mgcv are no groups."""
    for each in groups:
        name, values = each.text, evaluate(each, chunk.table)
        if not isinstance(values, Coded) and (chunk.of_kept(values) % 1 > 0).any():
            raise ValueError(
                f"s() would make a group of each value of {name!r}, which looks like a "
                f"measurement. For a slope, write {name}. For groups, write (1 | {name}). With "
                'bs="fs", the groups come second.'
            )


def _refuse_repeats(names: list[str]) -> None:
    if len(set(names)) < len(names):
        repeated = listing(name for name, count in Counter(names).items() if count > 1)
        raise ValueError(
            f"Two terms would be named {repeated}. Rename the column, or drop it if it is a "
            "constant: the model has its own intercept unless fit_intercept is False."
        )
