"""Turn the parser's nodes into expressions, or say what is wrong and where."""

import inspect
from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from .._data.columns import Table
from .._data.labels import nearest_level
from .bases import TRANSFORMS
from .expressions import ARITHMETIC, FUNCTIONS, LOGIC, Expression, numbers
from .syntax import Node, parse_expression, syntax_error

_TRUTHS = {"TRUE": 1.0, "True": 1.0, "T": 1.0, "F": 0.0, "FALSE": 0.0, "False": 0.0}
_KNOWN = [*FUNCTIONS, "I", "C", *TRANSFORMS, "offset"]
_SPELT_ELSEWHERE = {"factor": "C", "as.factor": "C", "cr": "ns", "ln": "log"}
# These give levels or several columns, so nothing can be computed from them.
_OUTERMOST = "C", "poly", "bs", "ns", "harmonic"
# These are whole terms, which not even an interaction may hold.
_TERMS = "offset", "s"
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
            names = list(self._names)
            nearest = f"; the nearest is {nearest_level(name, names)!r}" if names else ""
            raise self.error(node, f"{name!r} is not a column of X{nearest}.")
        return name

    def expression(self, node: Node, depth: int = 0) -> Expression:
        """Check a node that lies within some others."""
        if depth > _DEEPEST:
            raise self.error(node, "it is nested too deeply.")
        if node.op == "name":
            is_column = self._names is None or node.value in self._names
            if node.value in _TRUTHS and not is_column:
                return Expression("number", node.value, _TRUTHS[node.value])
            return Expression.of_column(self.column(node))
        if node.op == "call":
            if node.value in _TERMS or (depth and node.value in _OUTERMOST):
                problem = f"{node.value}() cannot be used inside another function or term."
                raise self.error(node, problem)
            return self.call(node, depth)
        if node.op not in (*ARITHMETIC, *LOGIC, "(", "number", "text"):
            raise self.error(node, f"{self.source(node)} is not arithmetic or a comparison.")
        args = tuple(self.expression(each, depth + 1) for each in node.args)
        return (
            args[0] if node.op == "(" else Expression(node.op, self.source(node), node.value, args)
        )

    def call(self, node: Node, depth: int = 0) -> Expression:
        """Check a call of a function."""
        name = node.value
        if name.removeprefix("np.") in FUNCTIONS:
            name = name.removeprefix("np.")
        if name not in _KNOWN:
            nearest = _SPELT_ELSEWHERE.get(name) or nearest_level(name, _KNOWN)
            raise self.error(
                node,
                f"{name!r} is not a function that a formula may use; the nearest is {nearest!r}. "
                f"They are {', '.join(_KNOWN)}.",
            )
        if not node.args or (name not in TRANSFORMS and (len(node.args) > 1 or node.keywords)):
            hint = " Choose its reference level with reference=." if name == "C" else ""
            raise self.error(node, f"{name}() takes one column or expression.{hint}")
        argument = self.expression(node.args[0], depth + 1)
        options = self._options(node) if name in TRANSFORMS else {}
        return Expression(name, self.source(node), args=(argument,), options=options)

    def _options(self, node: Node) -> dict[str, Any]:
        """Match the constant arguments of a transform with those that it learns by."""
        x, _, *options = inspect.signature(TRANSFORMS[node.value].learn).parameters.values()
        signature = inspect.Signature(options)
        keywords = {key.replace(".", "_"): self._constant(v) for key, v in node.keywords.items()}
        try:
            return signature.bind(*map(self._constant, node.args[1:]), **keywords).arguments
        except TypeError as error:
            known = ", ".join([x.name, *signature.parameters]).replace("_", ".")
            raise self.error(node, f"{node.value}() takes {known}: {error}.") from None

    def _constant(self, node: Node) -> Any:
        if node.op == "list" or (node.op, node.value) == ("call", "c"):
            return np.ravel([self._constant(each) for each in node.args]).tolist()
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
    checker, node = Checker(text, None), parse_expression(text)
    return checker.call(node) if node.op == "call" else checker.expression(node)
