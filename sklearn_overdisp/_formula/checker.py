"""Turn the parser's nodes into expressions, or say what is wrong and where."""

import inspect
import keyword
from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from .._data.columns import Table
from .._data.dates import day_as_text, written_days
from .._data.labels import suggestion
from .._data.lags import MOST_LAGS, lag_name, without_lag
from .._data.scan import MAX_COEFFICIENTS
from .._data.series import WRITTEN_DATE
from .evaluation import numbers
from .expressions import Expression
from .functions import ARITHMETIC, FUNCTIONS, LOGIC
from .lags import at_lag
from .spellings import respelt
from .syntax import Node, parse_expression, syntax_error
from .transforms import FIELD, TRANSFORMS, is_smooth

_CONSTANTS = dict.fromkeys(["TRUE", "True", "T"], 1.0) | dict.fromkeys(["FALSE", "False", "F"], 0.0)
_CONSTANTS |= {"pi": np.pi, "np.pi": np.pi, "Inf": np.inf, "np.inf": np.inf}
# The arguments of the functions that do not learn. Those after a star are constants.
_CALLS: dict[str, Any] = {
    **FUNCTIONS,
    **dict.fromkeys(["I", "as.numeric", "as.Date", "offset"], lambda x: None),
    "C": lambda x, *, levels=None, labels=None, reference=None: None,
    "ifelse": lambda test, yes, no: None,
    "interaction": lambda a, b, *more: None,
    "is.na": lambda x, *more: None,
    FIELD: lambda area, *, k=None: None,
}
_SIGNATURES = {name: inspect.signature(function) for name, function in _CALLS.items()}
_SEQUENCE = inspect.signature(lambda from_=1.0, to=None, by=None, length_out=None: None)
_LAGGED = inspect.signature(lambda x, max_lag, df=None: None)
_SPELT_ELSEWHERE = {"cr": "ns", "ln": "log", "min": "pmin", "max": "pmax", "standardize": "scale"}
# These give several columns, which can only be centred or scaled.
_BASES = "poly", "bs", "ns", "harmonic", "lagged"
# These are whole terms, which not even an interaction may hold.
_TERMS = "offset", "absorb", "auto", "s.fs"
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
            if node.value in _TERMS or is_smooth(node.value) or (depth and node.value in _BASES):
                name = node.spelling or node.value
                raise self.error(node, f"{name}() cannot be used inside another function or term.")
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
        known = [*_SIGNATURES, *TRANSFORMS, "absorb", "auto"]
        if name not in known:
            known = [each for each in known if not each.startswith("s.")]
            raise self.error(
                node,
                f"{self.source(node).partition('(')[0].strip()!r} is not a function that a "
                f"formula may use{suggestion(_SPELT_ELSEWHERE.get(name, name), known)}. They are "
                f"{', '.join(known)}.",
            )
        if name == "lagged" and self._names is not None:
            node = self._with_every_lag(node)
        if name in TRANSFORMS:
            return self._transform(node, depth)
        signature = _SIGNATURES[name]
        bound = self._bound(node, signature, node.args, node.keywords)
        parts = tuple(self.expression(each, depth + 1) for each in bound.args)
        options = {key: self._constant(each, text=True) for key, each in bound.kwargs.items()}
        is_position = isinstance(options.get("reference"), float) and node.spelling == "relevel"
        return Expression(
            name, self.source(node), "relevel" if is_position else None, parts, options
        )

    def _with_every_lag(self, node: Node) -> Node:
        """Write the first argument of ``lagged`` out for each lag, as a saved formula has it."""
        given = self._bound(node, _LAGGED, node.args, node.keywords).arguments
        inner = given.pop("x")
        max_lag = self._constant(given["max_lag"])
        if isinstance(max_lag, list) or max_lag % 1 or not 0 <= max_lag <= MOST_LAGS:
            raise self.error(node, f"max_lag must be a whole number from 0 to {MOST_LAGS:,}.")
        assert self._names is not None
        sources = map(without_lag, self._names)
        function = Checker(self.text, [*self._names, *sources]).expression(inner)
        if len(names := set(function.columns)) != 1 or function.op in ("cut", "C"):
            raise self.error(node, "lagged() takes one column, or numbers or a basis made of one.")
        (name,), lags = names, range(int(max_lag) + 1)
        if absent := [k for k in lags if lag_name(name, k) not in self._names]:
            raise self.error(
                node,
                f"X lacks {lag_name(name, absent[0])!r}. Make the lags first, with "
                f"add_lags(X, {name!r}, {lags[-1]}).",
            )
        args = tuple(at_lag(inner, k, name) for k in lags)
        return replace(node, args=args, keywords=given)

    def _bound(
        self, node: Node, signature: inspect.Signature, args: Any, keywords: Any, known: str = ""
    ) -> inspect.BoundArguments:
        """Match a call's arguments with a signature, or raise an error that lists them."""
        names = {key.replace(".", "_"): each for key, each in keywords.items()}
        names = {key + "_" * keyword.iskeyword(key): each for key, each in names.items()}
        try:
            return signature.bind(*args, **names)
        except TypeError as error:
            problem = (
                f"{node.spelling or node.value}() takes {known or _listed(signature)}: {error}."
            )
            raise self.error(node, problem) from None

    def _transform(self, node: Node, depth: int) -> Expression:
        """Check a function that learns. Its columns come first, and then its constants."""
        transform = TRANSFORMS[node.value]
        n_columns = max(len(node.args), 1) if transform.has_margins else 1
        _, _, *options = inspect.signature(transform.learn).parameters.values()
        if self._names is not None:  # Only a saved formula has those that the fit itself sets.
            options = [each for each in options if each.kind != each.KEYWORD_ONLY]
        signature = inspect.Signature(options)
        known = ["x, z, ..." if transform.has_margins else "x", _listed(signature)]
        listed = ", ".join(filter(None, known + ["by", "bs"] * bool(transform.penalties)))
        if not node.args:
            raise self.error(
                node, f"{node.spelling or node.value}() takes {listed}, and x is missing."
            )
        bound = self._bound(node, signature, node.args[n_columns:], node.keywords, listed)
        constants = {key: self._constant(v, key == "labels") for key, v in bound.arguments.items()}
        if node.value == "cut" and _has_text(bound.arguments["breaks"]):
            # R's bands of dates hold their first day, and are named after it.
            starts = np.sort(np.ravel(constants["breaks"]))[:-1]
            constants = {"right": 0.0, "labels": list(map(day_as_text, starts))} | constants
        may_hold_basis = node.value in ("center", "scale", "lagged") and not depth
        inner = 0 if may_hold_basis else depth + 1
        parts = tuple(self.expression(each, inner) for each in node.args[:n_columns])
        return Expression(node.value, self.source(node), args=parts, options=constants)

    def _constant(self, node: Node, text: bool = False) -> Any:
        """Return a number or a list of them, or with ``text`` perhaps labels."""
        call = node.value if node.op == "call" else None
        if node.op == "list" or call == "c":
            parts = [self._constant(each, text) for each in node.args]
            return [each for part in parts for each in (part if isinstance(part, list) else [part])]
        if node.op == ":" or call == "seq":
            return self._sequence(node)
        if call == "as.Date" and len(node.args) == 1 and not node.keywords:
            return self._constant(node.args[0], text)
        if node.op == "name" and node.value in _CONSTANTS:  # Even if a column has that name.
            return _CONSTANTS[node.value]
        if node.op == "text" and text:
            return node.value
        if node.op == "text" and WRITTEN_DATE.fullmatch(node.value):
            return float(written_days([node.value], "In the formula,")[0])
        expression = self.expression(node, 1)
        if expression.columns or expression.transforms or node.op == "text":
            raise self.error(node, f"expected a number, but found {self.source(node)}.")
        return float(numbers(expression, Table([], True, 1, columns=[]))[0])

    def _sequence(self, node: Node) -> list[float]:
        """Return the numbers of ``a:b``, or of R's ``seq``."""
        given = self._bound(node, _SEQUENCE, node.args, node.keywords).arguments
        named = {key: self._constant(each) for key, each in given.items()}
        if any(isinstance(each, list) for each in named.values()):
            raise self.error(node, "each argument of a sequence is one number.")
        if named.keys() == {"from_"}:
            named = {"to": named["from_"]}
        start, step = named.get("from_", 1.0), named.get("by", 1.0)
        count = np.ceil(named.get("length_out", np.nan))
        if {"to", "length_out"} <= named.keys() and "from_" not in named:
            start = named["to"] - (count - 1) * step
        elif {"to", "length_out"} <= named.keys() and "by" not in named:
            step = (named["to"] - start) / max(count - 1, 1)
        elif "to" in named and step > 0:
            count = np.floor((named["to"] - start) / step + 1e-9) + 1
        if len(named) > 3 or not (1 <= count <= MAX_COEFFICIENTS + 1 and 0 <= step < np.inf):
            problem = f"a sequence rises to its end, in at most {MAX_COEFFICIENTS:,} steps."
            raise self.error(node, problem)
        # Rounding leaves 0.3, and not 0.30000000000000004, as the edge of a band.
        return [float(f"{start + k * step:.15g}") for k in range(int(count))]


def _has_text(node: Node) -> bool:
    return node.op == "text" or any(map(_has_text, (*node.args, *node.keywords.values())))


def _listed(signature: inspect.Signature) -> str:
    """List some arguments as a formula spells them."""
    return ", ".join(
        "..." if each.kind == each.VAR_POSITIONAL else each.name.strip("_").replace("_", ".")
        for each in signature.parameters.values()
    )


def to_plain(expression: Expression) -> str | dict[str, Any]:
    """Return an expression as a column's name, or else as formula text with what it learnt."""
    if expression.op == "column":
        return str(expression.value)
    learnt = [part.learnt for part in expression.transforms]
    plain = {"formula": expression.identity, "label": expression.text, "learnt": learnt}
    return plain | {"is_literal": expression.is_literal}


def from_plain(plain: str | dict[str, Any]) -> Expression:
    """Rebuild an expression from the result of `to_plain`."""
    if isinstance(plain, str):
        return Expression.of_column(plain)
    expression = _reread(plain["formula"]).knowing(iter(plain["learnt"]), plain["is_literal"])
    return replace(expression, text=plain["label"])


@lru_cache(maxsize=256)
def _reread(text: str) -> Expression:
    checker = Checker(text, None)
    node = parse_expression(text)
    return checker.call(node) if node.op == "call" else checker.expression(node)
