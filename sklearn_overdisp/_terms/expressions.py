"""Check and evaluate the variables of a formula: columns, and a few functions of them."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._data.columns import Table
from .._data.labels import as_factor, identity, nearest_level
from .._data.series import Coded, as_numbers
from .._typing import Array, Mask
from .._warnings import counted
from .bases import TRANSFORMS
from .syntax import Node, syntax_error

Expression = dict[str, Any]
"""A checked `Node`. It has its ``text``, and a transform has its ``options``, then ``learnt``."""

_FUNCTIONS: dict[str, Any] = {
    name: getattr(np, name) for name in ("log", "log1p", "log2", "log10", "exp", "sqrt", "abs")
}
_ARITHMETIC: dict[str, Any] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "^": np.power,
}
_LOGIC: dict[str, Any] = {
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
    "&": np.logical_and,
    "|": np.logical_or,
    "!": np.logical_not,
}
_TRUTHS = {"TRUE": 1.0, "True": 1.0, "T": 1.0, "F": 0.0, "FALSE": 0.0, "False": 0.0}
_KNOWN = [*_FUNCTIONS, "I", "C", *TRANSFORMS, "offset"]
_SPELT_ELSEWHERE = {"factor": "C", "as.factor": "C", "cr": "ns", "ln": "log"}
_DEEPEST = 200


class Checker:
    """Turns the nodes of one formula into expressions, or says what is wrong and where."""

    def __init__(self, text: str, names: list[str]) -> None:
        self.text, self.names, self._known = text, names, set(names)

    def error(self, node: Node, problem: str) -> ValueError:
        """Return an error that points at a node."""
        return syntax_error(self.text, node["span"][0], problem)

    def source(self, node: Node) -> str:
        """Return a node as it was typed."""
        return " ".join(self.text[slice(*node["span"])].split())

    def column(self, node: Node) -> str:
        """Return the column that a name stands for."""
        if (name := str(node["value"])) not in self._known:
            nearest = f"; the nearest is {nearest_level(name, self.names)!r}" if self.names else ""
            raise self.error(node, f"{name!r} is not a column of X{nearest}.")
        return name

    def expression(self, node: Node, depth: int = 0) -> Expression:
        """Check a node."""
        op, text = node["op"], self.source(node)
        if depth > _DEEPEST:
            raise self.error(node, "it is nested too deeply.")
        if op == "name" and node["value"] in _TRUTHS and node["value"] not in self._known:
            return {"op": "number", "args": [], "value": _TRUTHS[node["value"]], "text": text}
        if op == "name":
            return {"op": op, "args": [], "value": self.column(node), "text": node["value"]}
        if op == "call":
            return self._call(node, depth) | {"text": text}
        if op not in (*_ARITHMETIC, *_LOGIC, "(", "number", "text"):
            raise self.error(node, f"{text} is not arithmetic or a comparison.")
        args = [self.expression(each, depth + 1) for each in node["args"]]
        return (
            args[0]
            if op == "("
            else {"op": op, "args": args, "value": node.get("value"), "text": text}
        )

    def smooth(self, node: Node) -> tuple[Expression, Expression | None]:
        """Check a call of ``s``, which has to be a term of its own. Return it, and its ``by``."""
        keywords = dict(node["keywords"])
        by = keywords.pop("by", None)
        if len(node["args"]) > 1 and node["args"][1]["op"] == "name":
            raise self.error(node, "a smooth has one column. For one in each level, use by=.")
        expression = self._call(node | {"keywords": keywords}, -1) | {"text": self.source(node)}
        if by is None:
            return expression, None
        factor = self.expression(by)
        return expression | {"by": factor["text"]}, factor

    def _call(self, node: Node, depth: int) -> Expression:
        name, args = node["value"], node["args"]
        if name.removeprefix("np.") in _FUNCTIONS:
            name = name.removeprefix("np.")
        if (
            name == "offset"
            or (name == "s" and depth != -1)
            or (depth > 0 and name in ("C", "poly", "bs", "ns", "harmonic"))
        ):
            raise self.error(node, f"{name}() cannot be used inside another function or term.")
        if name not in _KNOWN:
            nearest = _SPELT_ELSEWHERE.get(name) or nearest_level(name, _KNOWN)
            problem = (
                f"{name!r} is not a function that a formula may use; the nearest is {nearest!r}."
            )
            raise self.error(node, f"{problem} They are {', '.join(_KNOWN)}.")
        if not args or (name not in TRANSFORMS and (len(args) > 1 or node["keywords"])):
            hint = " Choose its reference level with reference=." * (name == "C")
            raise self.error(node, f"{name}() takes one column or expression.{hint}")
        result = {
            "op": "call",
            "args": [self.expression(args[0], max(depth, 0) + 1)],
            "value": name,
        }
        if name in TRANSFORMS:
            result["options"] = self.options(node, TRANSFORMS[name].learn)
        return result

    def options(self, node: Node, function: Callable[..., Any]) -> dict[str, Any]:
        """Match the constant arguments of a call, after its first, with a function's."""
        signature = inspect.signature(function)
        keywords = {key.replace(".", "_"): self._constant(v) for key, v in node["keywords"].items()}
        try:
            bound = signature.bind(None, *map(self._constant, node["args"][1:]), **keywords)
        except TypeError as error:
            known = ", ".join(signature.parameters).replace("_", ".")
            raise self.error(node, f"{node['value']}() takes {known}: {error}.") from None
        return dict(list(bound.arguments.items())[1:])

    def _constant(self, node: Node) -> Any:
        if node["op"] == "list" or (node["op"], node.get("value")) == ("call", "c"):
            return np.ravel([self._constant(each) for each in node["args"]]).tolist()
        expression = self.expression(node, 1)
        if any(each["op"] in ("name", "text") or "options" in each for each in walk(expression)):
            raise self.error(node, f"expected a number, but found {self.source(node)}.")
        return float(numbers(expression, Table([], True, 1, columns=[]))[0])


def walk(expression: Expression) -> Iterator[Expression]:
    """Yield an expression's parts, each before whatever uses it."""
    for each in expression["args"]:
        yield from walk(each)
    yield expression


def columns_in(*expressions: Expression) -> list[str]:
    """Return the names of the columns that some expressions use."""
    parts = (part for each in expressions for part in walk(each))
    return list(dict.fromkeys(part["value"] for part in parts if part["op"] == "name"))


def identity_of(expression: Expression) -> str:
    """Return text that is the same for one expression, however it is spelt."""
    return repr(
        [
            (p["op"], len(p["args"]), p["value"], sorted(p.get("options", {}).items()), p.get("by"))
            for p in walk(expression)
        ]
    )


def has_step(expression: Expression) -> bool:
    """Tell whether an expression makes a comparison, and so can jump."""
    return any(part["op"] in _LOGIC for part in walk(expression))


def learn(expression: Expression, table: Table) -> None:
    """Let every transform in an expression learn from some rows, in place."""
    for part in (each for each in walk(expression) if "options" in each):
        values = checked(part["args"][0], table, None)
        try:
            part["learnt"] = TRANSFORMS[part["value"]].learn(values, **part["options"])
        except ValueError as error:
            raise ValueError(f"In the formula's {part['text']}, {error}") from None


def value_of(expression: Expression, table: Table) -> Any:
    """Return a variable: a column of numbers, a matrix of them, or a `Coded` factor."""
    op, args, value = expression["op"], expression["args"], expression["value"]
    if op == "name":
        return table.column(table.names.index(value))
    if op == "number":
        return np.full(table.n_rows, value)
    if op == "text":
        return Coded(np.zeros(table.n_rows, np.intp), [value], "text")
    if (op, value) == ("call", "I"):
        return value_of(args[0], table)
    if (op, value) == ("call", "C"):
        return as_factor(value_of(args[0], table))
    if op in ("==", "!=") and any(each["op"] == "text" for each in args):
        return _compare_text(expression, table)
    values = [numbers(each, table) for each in args]
    with np.errstate(all="ignore"):
        if op in _LOGIC:
            unknown = np.isnan(values).any(axis=0)
            return Coded(np.where(unknown, -1, _LOGIC[op](*values)), [False, True], "boolean")
        if op != "call":
            return _ARITHMETIC[op](*[0.0, *values][-2:])
        if value in _FUNCTIONS:
            return _FUNCTIONS[value](values[0])
        return TRANSFORMS[value].apply(
            np.where(np.isinf(values[0]), np.nan, values[0]), **expression["learnt"]
        )


def _compare_text(expression: Expression, table: Table) -> Coded:
    other, text = sorted(expression["args"], key=lambda each: each["op"] == "text")
    column = as_factor(value_of(other, table))
    same = np.array([identity(level) == identity(text["value"]) for level in column.levels], bool)
    results = np.append(same == (expression["op"] == "=="), -1)
    return Coded(results[column.codes], [False, True], "boolean")


def numbers(expression: Expression, table: Table) -> Array:
    """Evaluate an expression that has to be numeric."""
    label = f"In the formula, {expression['text']}"
    return np.asarray(as_numbers(value_of(expression, table), label), dtype=np.float64)


def checked(expression: Expression, table: Table, needed: Mask | None) -> Array:
    """Evaluate a numeric expression, and raise if it is not finite in a row that is needed."""
    values = numbers(expression, table)
    if np.isfinite(values.sum()):
        return values
    refuse_undefined(expression, table, needed)
    return np.nan_to_num(values, posinf=0.0, neginf=0.0)


def refuse_undefined(expression: Expression, table: Table, needed: Mask | None) -> None:
    """Raise for the innermost part of an expression that has no finite value in a needed row."""

    def undefined(part: Expression) -> Mask:
        values = value_of(part, table)
        bad = values.codes < 0 if isinstance(values, Coded) else ~np.isfinite(values.astype(float))
        return np.asarray(
            bad.reshape(table.n_rows, -1).any(axis=1) & (True if needed is None else needed)
        )

    matters = undefined(expression)
    for part in walk(expression):
        if (rows := undefined(part) & matters).any():
            remedy = "Drop or correct those rows."
            if part["op"] == "call" and part["value"].startswith("log"):
                remedy = (
                    "The log of 0 or of a negative number does not exist. For zeros, use log1p."
                )
            raise ValueError(
                f"In the formula, {part['text']} is not finite in "
                f"{counted(int(rows.sum()), 'row')}; "
                f"the first is row {rows.argmax()} (counting from 0). {remedy}"
            )
