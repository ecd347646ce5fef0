"""Bind a formula to the columns of X, and learn its knots and levels from the training rows."""

import math
from functools import partial, reduce
from typing import Any

import numpy as np
import pandas as pd

from .._data.columns import Labelled, names_of, read_table
from .._data.frames import header_of
from .._data.headers import find_roles
from .._data.labels import find_level
from .._data.levels import choose_levels
from .._data.schema import refuse_repeats
from .._data.series import Coded
from .._data.survey import MAX_COEFFICIENTS, Chunk, Levels, Survey
from .._data.training import Source
from .._families.base import Family
from .._typing import Data
from .._warnings import listing
from .algebra import Expansion, members
from .bases import TRANSFORMS
from .coding import CodedTerm, Variable, choose_coding
from .expressions import (
    Checker,
    Expression,
    checked,
    columns_in,
    identity_of,
    learn,
    refuse_undefined,
    value_of,
    walk,
)
from .groups import learn_grouping
from .schema import FormulaSchema
from .syntax import chain, parse


class Formula:
    """The formulas of one model, checked against X's header."""

    def __init__(
        self,
        text: str,
        theta: str | None,
        family: Family,
        X: Data,
        keys: dict[str, Any],
        intercept: bool,
    ) -> None:
        """``keys`` names the columns that have roles, and maps y to None if y is not given."""
        names, named = header_of(X)
        positional = names_of(list(range(len(names))))
        self.labels = names if isinstance(X, Labelled) or set(names) <= set(positional) else []
        checker, (left, right) = Checker(text, names), parse(text)
        if left is not None and left["op"] != "name":
            raise checker.error(left, "the left side must be the name of the column of counts.")
        self.left_side = None if left is None else str(left["value"])
        if left is not None and "y" in keys and keys["y"] is None:
            keys = keys | {"y": checker.column(left)}
        self.keys = {role: names[j] for role, j in find_roles(keys, names, named).items()}
        dot = [name for name in names if name != self.left_side and name not in self.keys.values()]
        sides = [side for _, side in chain(right, "|")]
        zero = next((part for part in family.parts if part.name == "zero"), None)
        if len(sides) > 1 + (zero is not None):
            raise checker.error(
                sides[-1],
                "a bar comes only between the two parts of a zero-inflated or hurdle model.",
            )
        self.parts = {"mean": Expansion(sides[0], checker, dot, intercept)}
        self.offsets = {"mean": self.parts["mean"].offsets, "zero": [], "not zero": []}
        if zero is not None:
            self.parts["zero"] = Expansion(sides[-1], checker, dot, True)
            if len(sides) > 1:
                self.offsets["zero"] = self.parts["zero"].offsets
                self.offsets["not zero"] = self.offsets["mean"] if zero.exposed else []
        if theta is not None:
            self.parts["theta"] = _theta_terms(theta, names, dot)
        self.smooths, self.random = (
            list(self.parts["mean"].smooths.values()),
            self.parts["mean"].random,
        )
        for name in ["zero"] * (len(sides) > 1) + ["theta"] * (theta is not None):
            if self.parts[name].smooths or self.parts[name].random:
                raise ValueError(
                    f"Random effects and smooths belong to the mean, not to the {name} part. For "
                    "a curve there, use ns()."
                )
        labels = [each for _, columns in self.random for each in columns]
        used = columns_in(
            *self._expressions(), *labels, *self.offsets["mean"], *self.offsets["zero"]
        )
        for response in {self.left_side, self.keys.get("y")}.intersection(used):
            raise ValueError(
                f"{response!r} is the response, so it cannot be a term of the formula."
            )
        passed_on = [f"{step}__{self.left_side}" for step in ("remainder", "passthrough")]
        if renamed := [name for name in used if name in passed_on]:
            raise ValueError(
                f"A step of the pipeline has passed the response on as {renamed[0]!r}, where it "
                "would be a predictor. Drop it from X, since y is given apart."
            )
        self.columns = {*used, *self.keys.values()}

    def _expressions(self) -> list[Expression]:
        """Return the variables that are in some term, each once."""
        found: dict[str, Expression] = {}
        for part in (*self.parts.values(), *(covariates for covariates, _ in self.random)):
            for k in members(reduce(int.__or__, part.terms, 0)):
                found.setdefault(identity_of(part.variables[k]), part.variables[k])
        for each in (each for pair in self.smooths for each in pair if each is not None):
            found.setdefault(identity_of(each), each)
        return list(found.values())

    def build_schema(
        self, source: Source, survey: Survey, reference: dict[Any, Any] | None, handle_unknown: str
    ) -> FormulaSchema:
        """Learn from the rows, and code the terms."""
        expressions, head = self._expressions(), source.head
        transforms = [part for each in expressions for part in walk(each) if "options" in part]
        if transforms:
            stride = max(math.ceil(survey.n_kept / source.most_gathered), 1)
            pieces = source.sum(partial(_draw, [each["args"][0] for each in transforms], stride))
            table = read_table(pd.concat(pieces))
            for each in expressions:
                learn(each, table)
        kinds = source.sum(partial(_describe, expressions))
        variables = [_variable(*pair) for pair in zip(expressions, kinds, strict=True)]
        _set_references(variables, reference or {})
        positions = {identity_of(each): k for k, each in enumerate(expressions)}

        def coded(part: Expansion) -> dict[str, Any]:
            at = [positions.get(identity_of(each), -1) for each in part.variables]
            is_factor = [k >= 0 and "levels" in variables[k] for k in at]
            codings = choose_coding(part.terms, is_factor, part.intercept)
            return {
                "intercept": part.intercept,
                "terms": [tuple((at[k], full) for k, full in c) for c in codings],
            }

        parts = {name: coded(part) for name, part in self.parts.items()}
        for smooth, by in self.smooths:
            coding = [
                (positions[identity_of(each)], each is by)
                for each in (smooth, by)
                if each is not None
            ]
            if by is not None and "levels" not in variables[coding[1][0]]:
                raise ValueError(
                    f"In {smooth['text']}, by must be a factor. Write by=C({by['text']})."
                )
            parts["mean"]["terms"].append(tuple(coding))
        for part in parts.values():
            _check_size([CodedTerm(each, variables) for each in part["terms"]], part["intercept"])
        random = [
            coded(covariates) | learn_grouping(columns, head, handle_unknown == "error")
            for covariates, columns in self.random
        ]
        schema = FormulaSchema(
            head.table.names,
            True,
            head.roles,
            self.parts["mean"].intercept,
            handle_unknown,
            sorted(survey.single),
            variables,
            parts,
            self.offsets,
            self.left_side,
            self.labels,
            random,
        )
        for name in parts:
            refuse_repeats(schema.named_terms(schema.slots(name)))
        effects = [
            (frozenset(name.split(":")), each)
            for name, own in schema.random_terms()
            for each in own
        ]
        if len(set(effects)) < len(effects):
            raise ValueError(
                "One grouping has the same random coefficient twice. For a slope alone, write (0 "
                "+ x | g)."
            )
        return schema


def _theta_terms(text: str, names: list[str], dot: list[str]) -> Expansion:
    checker, (left, right) = Checker(text, names), parse(text)
    terms = Expansion(right, checker, dot, True)
    if left is not None or terms.offsets:
        raise ValueError(f"theta's formula has no left side and no offset, unlike {text!r}.")
    return terms


def _draw(arguments: list[Expression], stride: int, chunk: Chunk) -> list[pd.DataFrame]:
    """Return one kept row in ``stride`` of the columns that transforms use, and their extremes."""
    for each in arguments:  # Only here are the rows still numbered as the user knows them.
        if not any("options" in part for part in walk(each)):
            checked(each, chunk.table, chunk.kept)
    names = columns_in(*arguments)
    frame = pd.DataFrame({name: chunk.labels(chunk.table.names.index(name)) for name in names})
    if stride == 1 or not len(frame):
        return [frame]
    drawn = np.random.default_rng(len(frame)).random(len(frame)) < 1 / stride
    for _, column in frame.select_dtypes("number").items():
        drawn[[column.argmin(), column.argmax()]] = True
    return [frame[drawn]]


def _describe(expressions: list[Expression], chunk: Chunk) -> tuple[Any, ...]:
    """Return the `Levels` of each factor, and None for each number."""
    found = []
    for each in expressions:
        column = None if "options" in each else value_of(each, chunk.table)
        if isinstance(column, Coded) and column.codes.min(initial=0) < 0:
            refuse_undefined(each, chunk.table, chunk.kept)
        found.append(Levels.of(column, chunk) if isinstance(column, Coded) else None)
    return tuple(found)


def _variable(expression: Expression, found: Levels | None) -> Variable:
    if found is not None:
        levels = choose_levels(found, expression["text"])
        rows = np.array([found.rows[level] for level in levels])
        return {
            "expression": expression,
            "levels": levels,
            "reference": 0,
            "shares": rows / rows.sum(),
        }
    suffixes = [""]
    if "learnt" in expression:
        columns = TRANSFORMS[expression["value"]].apply(np.zeros(1), **expression["learnt"])
        if expression["value"] == "harmonic":
            suffixes = [f"[{('sin', 'cos')[n % 2]}{n // 2 + 1}]" for n in range(columns.shape[1])]
        elif columns.ndim == 2:
            suffixes = [f"[{n + 1}]" for n in range(columns.shape[1])]
    return {"expression": expression, "suffixes": suffixes}


def _set_references(variables: list[Variable], reference: dict[Any, Any]) -> None:
    factors = [each for each in variables if "levels" in each]
    for key, level in reference.items():
        named = [each for each in factors if each["expression"]["text"] in (key, f"C({key})")]
        if not named:
            known = listing(each["expression"]["text"] for each in factors) or "none"
            raise ValueError(
                f"reference names {key!r}, which is not a factor of the formula. Its factors are "
                f"{known}."
            )
        for each in named:
            each["reference"] = find_level(level, each["levels"], key)


def _check_size(terms: list[CodedTerm], intercept: bool) -> None:
    sizes = [term.n_cells * term.width for term in terms]
    if not (sum(sizes) or intercept):
        raise ValueError("A part of the formula has no terms, and no intercept.")
    if sum(sizes) > MAX_COEFFICIENTS:
        widest = terms[sizes.index(max(sizes))]
        raise ValueError(
            f"The limit is {MAX_COEFFICIENTS:,} coefficients, and the formula has at least "
            f"{sum(sizes):,}. Its largest term is {widest.label}."
        )
