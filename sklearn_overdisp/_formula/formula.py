"""What a model's parameters ask for, as formulas or as the plain columns of X."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from .._data.headers import Header, find_column, find_roles
from .._data.lags import without_lag
from .._data.scan import Chunk
from .._families.family import Family
from .._records import record
from .algebra import Expanded, expand
from .checker import Checker
from .expressions import Expression
from .indicators import missing_under
from .offsets import Offsets
from .orders import in_order_of
from .syntax import Node, chain, parse


class Formula(NamedTuple):
    """Each linear predictor, checked against the names of X's columns."""

    header: Header
    roles: dict[str, str]
    """The columns that hold y, the weights, the exposure, the offset and the clusters."""
    parts: dict[str, Expanded]
    is_written: bool = False
    """Whether the mean has a formula, so that the columns which it does not use are ignored."""
    response: str | None = None
    offsets: Offsets = Offsets()
    text: str | None = None
    """What the user wrote, with any dot outside ``auto`` written out."""

    @property
    def expressions(self) -> list[Expression]:
        """All that the terms use, with repeats."""
        return [each for part in self.parts.values() for each in part.expressions()]

    @property
    def sources(self) -> set[str]:
        """The columns that terms and offsets use."""
        used = {name for part in self.parts.values() for name in part.columns()}
        return used | set(self.offsets.sources) | set(self.parts["mean"].auto or ())


@record
class Amendment:
    """What is done to training rows as they are read."""

    handle_missing: str
    offsets: Offsets
    terms: Sequence[Expression] = ()
    """What a written formula's terms use."""

    def __call__(self, chunk: Chunk) -> Chunk:
        """Mark the gaps, in every column that was read, and add a formula's offsets."""
        names = chunk.table.names
        roles = [Expression.of_column(names[j]) for j in chunk.roles.values()]
        ordered = partial(in_order_of, chunk.table)
        offsets = self.offsets.rewritten(ordered)
        terms = [ordered(each) if each.fills_gaps else each for each in self.terms]
        missing = missing_under(self.handle_missing, names, terms, [*offsets.expressions, *roles])
        return offsets.add_to(missing.apply(chunk))


def _main_effects(names: Sequence[str], intercept: bool) -> Expanded:
    return Expanded(intercept, [(Expression.of_column(name),) for name in names])


def formula_of_columns(
    header: Header,
    roles: dict[str, str],
    intercept: bool,
    family: Family,
    zero_features: Any,
    theta: str | None,
) -> Formula:
    """Make a term of every column that has no role. A zero part always has an intercept."""
    predictors = [name for name in header.names if name not in roles.values()]
    formula = Formula(header, roles, {"mean": _main_effects(predictors, intercept)})
    if family.has_zero_part:
        chosen = predictors
        if zero_features is not None:
            keys = [zero_features] if isinstance(zero_features, str | int) else zero_features
            chosen = [header.names[find_column(key, *header, "zero_features")] for key in keys]
        if others := [name for name in chosen if name in roles.values()]:
            raise ValueError(f"zero_features names {others[0]!r}, which is not a predictor.")
        formula.parts["zero"] = _main_effects(sorted(set(chosen), key=predictors.index), True)
    if theta is not None:
        formula.parts["theta"] = _theta_part(theta, header, predictors)
        _refuse_response(formula)
    return formula


def read_formula(
    text: str,
    header: Header,
    keys: dict[str, Any],
    intercept: bool,
    family: Family,
    theta: str | None,
) -> Formula:
    """Read a formula. ``keys`` names the columns with roles, and has None for a y not given."""
    checker = Checker(text, header.names)
    left, right = parse(text)
    if left is not None and left.op != "name":
        raise checker.error(left, "the left side must be the name of the column of counts.")
    response = None if left is None else left.value
    if left is not None and keys.get("y", "given") is None:
        keys = keys | {"y": checker.column(left)}
    roles = {role: header.names[j] for role, j in find_roles(keys, *header).items()}
    dot = [name for name in header.names if name != response and name not in roles.values()]
    sides = [side for _, side in chain(right, "|")]
    if len(sides) > 1 + family.has_zero_part:
        problem = "a bar comes only between the two parts of a zero-inflated or hurdle model."
        problem += " For fixed effects write absorb(g), and for random ones (1 | g)."
        raise checker.error(sides[-1], problem)
    mean = expand(sides[0], checker, dot, intercept)
    taken = {own[0].text for own in mean.absorbed if len(own) == 1}
    taken = taken if mean.auto is None else mean.columns()
    lagged = mean.lagged().union(*(expand(each, checker, dot, True).lagged() for each in sides[1:]))
    if taken or lagged:
        dot = [name for name in dot if name not in taken and name not in lagged]
        dot = [name for name in dot if without_lag(name) not in lagged]
        mean = expand(sides[0], checker, dot, intercept)
    if mean.auto is not None and not mean.intercept:
        raise ValueError("auto() needs an intercept, since its curves and groups are centred.")
    parts = {"mean": mean}
    offsets = Offsets(mean.offsets)
    if len(sides) > 1:
        parts["zero"] = zero = expand(sides[1], checker, dot, True)
        if zero.absorbed or zero.auto is not None:
            raise ValueError("absorb() and auto() belong to the mean, not to the zero part.")
        offsets = Offsets(mean.offsets, zero.offsets, mean.offsets * family.parts[1].exposed)
    elif family.has_zero_part:
        zero = expand(right, checker, dot, True)
        parts["zero"] = Expanded(zero.intercept, zero.products)
        if family.parts[0].events_only:  # No curve or group of its count part bears on the zeros.
            parts["zero"] = replace(parts["zero"], smooths=zero.smooths, random=zero.random)
    _refuse_unplaced_labels(offsets)
    if theta is not None:
        parts["theta"] = _theta_part(theta, header, dot)
    formula = Formula(
        header, roles, parts, True, response, offsets, _without_dots(text, right, dot)
    )
    _refuse_response(formula)
    return formula


def _pieces(node: Node) -> list[Node]:
    """Return the calls and names that a side of a formula joins, from the last to the first."""
    found, waiting = [], [node]
    while waiting:
        node = waiting.pop()
        if node.op in ("call", "name"):
            found.append(node)
        else:
            waiting += node.args
    return found


def _without_dots(text: str, right: Node, dot: list[str]) -> str:
    for start, stop in (each.span for each in _pieces(right) if "." in text):
        if text[start:stop] == ".":
            names = " + ".join(Expression.of_column(name).identity for name in dot)
            is_alone = right.span == (start, stop)
            text = (
                text[:start] + ((names if is_alone else f"({names})") if dot else "1") + text[stop:]
            )
    return text


def with_terms(text: str, terms: list[str]) -> str:
    """Put some terms in the place of a formula's ``auto()``."""
    start, stop = next(
        e.span for e in _pieces(parse(text)[1]) if (e.op, e.value) == ("call", "auto")
    )
    if terms or not text[:start].rstrip().endswith("+"):
        return text[:start] + (" + ".join(terms) or "1") + text[stop:]
    return text[:start].rstrip()[:-1].rstrip() + text[stop:]


def _theta_part(text: str, header: Header, dot: list[str]) -> Expanded:
    left, right = parse(text)
    part = expand(right, Checker(text, header.names), dot, True)
    if left is not None or part.offsets:
        raise ValueError(f"theta's formula has no left side and no offset, unlike {text!r}.")
    if not part.is_ordinary:
        raise ValueError(
            "Random effects, smooths, absorb() and auto() belong to the mean, not to the theta "
            "part. For a curve there, use ns()."
        )
    return part


def _refuse_unplaced_labels(offsets: Offsets) -> None:
    """Raise for labels without levels in an offset, which is read before any level is learnt."""
    for part in (part for each in offsets.expressions for part in each.walk()):
        if part.op == "C" and "labels" in part.options and "levels" not in part.options:
            raise ValueError(f"In an offset's {part.text}, labels= needs levels= too.")


def _refuse_response(formula: Formula) -> None:
    """Raise if a term uses the counts, under their own name or one that a pipeline gave them."""
    response = formula.response
    for name in sorted(formula.sources):
        if name in (response, formula.roles.get("y")):
            raise ValueError(f"{name!r} is the response, so it cannot be a term of the formula.")
        was_renamed = name.endswith(f"__{response}") and response not in formula.header.names
        if response and (was_renamed or name.startswith(f"{response}^")):
            raise ValueError(
                f"A step of the pipeline has passed the response on as {name!r}, where it would be "
                "a predictor. Drop it from X, since y is given apart. If it is no such thing, "
                "leave the left side out of the formula."
            )
