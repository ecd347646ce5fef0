"""Turn the parser's nodes into expressions, or say what is wrong and where."""

import inspect
from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from .._data.columns import Table
from .._data.labels import suggestion
from .._data.scan import MAX_COEFFICIENTS
from .expressions import ARITHMETIC, FUNCTIONS, LOGIC, Expression, numbers
from .spellings import respelt
from .syntax import Node, parse_expression, syntax_error
from .transforms import TRANSFORMS

_CONSTANTS = dict.fromkeys(["TRUE", "True", "T"], 1.0) | dict.fromkeys(["FALSE", "False", "F"], 0.0)
_CONSTANTS |= {"pi": np.pi, "np.pi": np.pi, "Inf": np.inf, "np.inf": np.inf}
# The functions that take several expressions, with the fewest and the most.
_SEVERAL = {
    "pmin": (2, 99),
    "pmax": (2, 99),
    "ifelse": (3, 3),
    "interaction": (2, 99),
    "is.na": (1, 99),
}
_KNOWN = [*FUNCTIONS, "I", "C", *_SEVERAL, *TRANSFORMS, "offset", "absorb", "auto"]
_SPELT_ELSEWHERE = {"cr": "ns", "ln": "log", "min": "pmin", "max": "pmax", "standardize": "scale"}
# These give several columns, which can only be centred or scaled.
_BASES = "poly", "bs", "ns", "harmonic"
# These are whole terms, which not even an interaction may hold.
_TERMS = "offset", "absorb", "auto", "s", "te", "ti"
_DEEPEST = 200


class Checker:
    """Checks the nodes of one formula against the columns of X, or against any if that is None."""

    def __init__(self, text: str, names: Collection[str] | None) -> None:
        self.text = text
        self._names = None if names is None else dict.fromkeys(names)

    def error(self, node: Node, problem: str) -> ValueError:
        """Return an error that points at a node."""
        return syntax_error(self.text, node.span[0], problem)

    def source(self, node: Node) -> str:
        """Return a node as it was typed."""
        return " ".join(self.text[slice(*node.span)].split())

    def column(self, node: Node) -> str:
        """Return the column that a name stands for."""
        name = str(node.value)
        if self._names is not None and name not in self._names:
            raise self.error(node, f"{name!r} is not a column of X{suggestion(name, self._names)}.")
        return name

    def expression(self, node: Node, depth: int = 0) -> Expression:
        """Check a node that lies within some others."""
        if depth > _DEEPEST:
            raise self.error(node, "it is nested too deeply.")
        node = respelt(node, self.error)
        if node.op == "name":
            is_column = self._names is None or node.value in self._names
            if node.value in _CONSTANTS and not is_column:
                return Expression("number", node.value, _CONSTANTS[node.value])
            return Expression.of_column(self.column(node))
        if node.op == "call":
            if node.value in _TERMS or (depth and node.value in _BASES):
                problem = f"{node.value}() cannot be used inside another function or term."
                raise self.error(node, problem)
            return self.call(node, depth)
        if node.op == "%in%":
            values = self._constant(node.args[1], text=True)
            options = {"values": values if isinstance(values, list) else [values]}
            args = (self.expression(node.args[0], depth + 1),)
            return Expression(node.op, self.source(node), args=args, options=options)
        if node.op not in (*ARITHMETIC, *LOGIC, "(", "number", "text"):
            raise self.error(node, f"{self.source(node)} is not arithmetic or a comparison.")
        parts = tuple(self.expression(each, depth + 1) for each in node.args)
        return (
            parts[0]
            if node.op == "("
            else Expression(node.op, self.source(node), node.value, parts)
        )

    def call(self, node: Node, depth: int = 0) -> Expression:
        """Check a call of a function."""
        name = node.value
        if name not in _KNOWN:
            raise self.error(
                node,
                f"{self.source(node).partition('(')[0].strip()!r} is not a function that a "
                f"formula may use{suggestion(_SPELT_ELSEWHERE.get(name, name), _KNOWN)}. They are "
                f"{', '.join(_KNOWN)}.",
            )
        fewest, most = _SEVERAL.get(name, (1, 1))
        args = node.args[:1] if name in TRANSFORMS else node.args
        if name in ("te", "ti"):  # All that comes before their keywords is a margin.
            args = node.args
            most = len(node.args)
            node = replace(node, args=node.args[:1])
        keywords = node.keywords.keys() - ({"reference", "levels"} if name == "C" else set())
        if not fewest <= len(args) <= most or (keywords and name not in TRANSFORMS):
            number = "one column or expression" if most == 1 else f"{fewest} columns or expressions"
            hint = " Choose its reference level with reference=." if name == "C" else ""
            raise self.error(node, f"{name}() takes {number}.{hint}")
        may_hold_basis = name in ("center", "scale") and not depth
        parts = tuple(self.expression(each, 0 if may_hold_basis else depth + 1) for each in args)
        options = {
            key: self._constant(v, text=True) for key, v in node.keywords.items() if name == "C"
        }
        options = self._options(node) if name in TRANSFORMS else options
        return Expression(name, self.source(node), args=parts, options=options)

    def _options(self, node: Node) -> dict[str, Any]:
        """Match the constant arguments of a transform with those that it learns by."""
        x, _, *options = inspect.signature(TRANSFORMS[node.value].learn).parameters.values()
        signature = inspect.Signature(options)
        keywords = {
            key.replace(".", "_"): self._constant(v, key == "labels")
            for key, v in node.keywords.items()
        }
        try:
            return signature.bind(*map(self._constant, node.args[1:]), **keywords).arguments
        except TypeError as error:
            known = ", ".join([x.name, *signature.parameters]).replace("_", ".")
            raise self.error(node, f"{node.value}() takes {known}: {error}.") from None

    def _constant(self, node: Node, text: bool = False) -> Any:
        """Return a number or a list of them, or with ``text`` perhaps labels."""
        if node.op == "list" or (node.op, node.value) == ("call", "c"):
            parts = [self._constant(each, text) for each in node.args]
            return [each for part in parts for each in (part if isinstance(part, list) else [part])]
        if node.op == ":":
            low, high = (np.ravel(self._constant(each))[0] for each in node.args)
            if not 0 <= high - low <= MAX_COEFFICIENTS:
                raise self.error(node, f"a sequence rises, by at most {MAX_COEFFICIENTS:,}.")
            return np.arange(low, high + 1e-9).tolist()
        if node.op == "text" and text:
            return node.value
        expression = self.expression(node, 1)
        has_text = any(part.op == "text" for part in expression.walk())
        if expression.columns or expression.transforms or has_text:
            raise self.error(node, f"expected a number, but found {self.source(node)}.")
        return float(numbers(expression, Table([], True, 1, columns=[]))[0])


def to_plain(expression: Expression) -> str | dict[str, Any]:
    """Return an expression as a column's name, or else as formula text with what it learnt."""
    if expression.op == "column":
        return str(expression.value)
    learnt = [part.learnt for part in expression.transforms]
    return {"formula": expression.identity, "label": expression.text, "learnt": learnt}


def from_plain(plain: str | dict[str, Any]) -> Expression:
    """Rebuild an expression from the result of `to_plain`."""
    if isinstance(plain, str):
        return Expression.of_column(plain)
    return replace(_reread(plain["formula"]).knowing(iter(plain["learnt"])), text=plain["label"])


@lru_cache(maxsize=256)
def _reread(text: str) -> Expression:
    checker = Checker(text, None)
    node = parse_expression(text)
    return checker.call(node) if node.op == "call" else checker.expression(node)
