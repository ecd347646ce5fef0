"""Parse a formula, with R's grammar. The result is plain data, and nothing in it is ever run."""

import re
from collections.abc import Collection
from dataclasses import field
from typing import Any

from .._records import record

_LONGEST = 20_000
_DEEPEST = 40


@record
class Node:
    """A piece of a formula as it was typed."""

    op: str
    """An operator, or "name", "number", "text", "call", "list" or "("."""
    span: tuple[int, int]
    """Its place in the text."""
    args: tuple["Node", ...] = ()
    value: Any = None
    """A name, a constant, or the function that is called."""
    keywords: dict[str, "Node"] = field(default_factory=dict)
    spelling: str = ""
    """The function that the user wrote, if this is what it stands for."""


_TOKEN = re.compile(
    r"""\s* (?: (?P<number> (?: \d+ \.? \d* | \. \d+ ) (?: [eE] [-+]? \d+ )? (?! [\w.] ) )
    | (?P<name> [\w.]+ (?: :: [\w.]+ )? | ` (?: [^`] | `` )* ` )
    | (?P<text> " (?: [^"] | "" )* " | ' (?: [^'] | '' )* ' )
    | (?P<op> \*\* | %in% | %/?% | [<>=!]= | \|\| | [-+*/:^~|&<>=(),\[\]!] ) | (?P<other> \S ) )""",
    re.VERBOSE,
)
# How tightly each operator binds. In front of an operand, minus binds between ":" and "^".
BINDING = {
    "~": 1,
    "|": 2,
    "||": 2,
    "&": 3,
    "+": 6,
    "-": 6,
    "*": 7,
    "/": 7,
    "%in%": 8,
    "%%": 8,
    "%/%": 8,
    ":": 9,
    "^": 11,
}
COMPARISONS = "<", "<=", ">", ">=", "==", "!="
BINDING |= dict.fromkeys(COMPARISONS, 5)
PREFIX_BINDING = {"!": 4, "+": 10, "-": 10}


def syntax_error(text: str, position: int, problem: str) -> ValueError:
    """Return an error that quotes a place in a formula."""
    start = max(position - 30, 0)
    shown = re.sub(r"\s", " ", text[start : position + 30])
    pointer = " " * (position - start) + "^"
    return ValueError(
        f"In the formula, at character {position + 1}: {problem}\n  {shown}\n  {pointer}"
    )


class _Parser:
    """Precedence climbing over the tokens."""

    def __init__(self, text: str) -> None:
        self.text, self.at, self.depth = text, 0, 0
        found = [(str(m.lastgroup), m) for m in _TOKEN.finditer(text)]
        self.tokens = [
            (kind, m[kind].replace("**", "^") if kind == "op" else m[kind], *m.span(kind))
            for kind, m in found
        ]
        self.tokens.append(("end", "", len(text.rstrip()), len(text)))

    def peek(self, ahead: int = 0) -> str:
        kind, value, *_ = self.tokens[min(self.at + ahead, len(self.tokens) - 1)]
        return value if kind == "op" else kind

    def fail(self, expected: str) -> ValueError:
        kind, value, start, _ = self.tokens[self.at]
        problem = f"expected {expected}, but found {'the end' if kind == 'end' else repr(value)}."
        if kind in ("name", "other") and self.at and self.tokens[self.at - 1][0] == "name":
            problem += " Put a name that has spaces or symbols between backticks."
        return syntax_error(self.text, start, problem)

    def accept(self, op: str) -> bool:
        found = self.peek() == op
        self.at += found
        return found

    def node(self, op: str, start: int, *args: Node, **more: Any) -> Node:
        return Node(op, (start, self.tokens[self.at - 1][3]), args, **more)

    def expression(self, least: int = 1) -> Node:
        start = self.tokens[self.at][2]
        self.depth = self.depth + 1
        if self.depth > _DEEPEST:
            raise syntax_error(self.text, start, "it is nested too deeply.")
        left = self.operand()
        while (binding := BINDING.get(op := self.peek(), 0)) >= least:
            if op in COMPARISONS and left.op in COMPARISONS:
                problem = "comparisons cannot be chained. Join them with &, as in 0 < x & x < 1."
                raise syntax_error(self.text, self.tokens[self.at][2], problem)
            self.at += 1
            right = self.expression(binding + (op != "^"))
            left = self.node(op, start, left, right)
        self.depth -= 1
        return left

    def operand(self) -> Node:
        (kind, value, start, _) = self.tokens[self.at]
        op = self.peek()
        if op not in (*PREFIX_BINDING, "(", "[", "name", "number", "text"):
            raise self.fail("a name or a number")
        self.at += 1
        if op in PREFIX_BINDING:
            return self.node(op, start, self.expression(PREFIX_BINDING[op]))
        if op == "(":
            inner = self.expression(2)
            if not self.accept(")"):
                raise self.fail("an operator or ')'")
            return self.node("(", start, inner)
        if op == "[":
            return self.node("list", start, *self.arguments("]")[0])
        if kind == "name" and value[0] != "`" and self.accept("("):
            args, keywords = self.arguments(")")
            return self.node("call", start, *args, value=value, keywords=keywords)
        if kind == "number":
            return self.node(kind, start, value=float(value))
        if (mark := value[0]) in "`'\"":  # Within marks, a doubled mark stands for one.
            value = value[1:-1].replace(2 * mark, mark)
        return self.node(kind, start, value=value)

    def arguments(self, closing: str) -> tuple[list[Node], dict[str, Node]]:
        args: list[Node] = []
        keywords: dict[str, Node] = {}
        while not self.accept(closing):
            if (args or keywords) and not self.accept(","):
                raise self.fail(f"an operator, ',' or {closing!r}")
            if (self.peek(), self.peek(1), closing) == ("name", "=", ")"):
                name = self.tokens[self.at][1]
                self.at = self.at + 2
                keywords[name] = self.expression(2)
            else:
                args.append(self.expression(2))
        return args, keywords


def parse(text: str) -> tuple[Node | None, Node]:
    """Return the two sides of a formula. The left side and the tilde are optional."""
    if len(text) > _LONGEST:
        raise ValueError(
            f"The formula is too long: it has {len(text):,} characters, and the limit is "
            f"{_LONGEST:,}. A dot stands for all the columns."
        )
    parser = _Parser(text)
    left = None
    has_tilde = parser.accept("~")
    right = parser.expression(2)
    if not has_tilde and parser.accept("~"):
        left = right
        right = parser.expression(2)
    if parser.peek() != "end":
        raise parser.fail("an operator such as '+'")
    return left, right


def parse_expression(text: str) -> Node:
    """Parse text that is known to be one expression."""
    return _Parser(text).expression()


def chain(node: Node, ops: Collection[str]) -> list[tuple[str, Node]]:
    """Unroll ``a + b - c`` into its operands, each with the operator before it."""
    found = []
    while node.op in ops and len(node.args) == 2:
        found.append((node.op, node.args[1]))
        node = node.args[0]
    return [("", node), *reversed(found)]
