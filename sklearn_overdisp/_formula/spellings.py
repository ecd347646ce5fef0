"""Other spellings of a formula's functions, from R, mgcv and patsy."""

from collections.abc import Callable
from dataclasses import replace

from .syntax import Node
from .transforms import is_smooth

_NAMES = {
    "factor": "C",
    "as.factor": "C",
    "relevel": "C",
    "np.minimum": "pmin",
    "np.maximum": "pmax",
    "np.where": "ifelse",
    "as.double": "as.numeric",
}
_KEYWORDS = {"ref": "reference"}
_BASES = (
    'the basis is a cubic regression spline, so leave bs out or write bs="cr". For a cycle, write '
    's(x, bs="cc", period=12), and for a random effect (1 | g).'
)

Refusal = Callable[[Node, str], ValueError]


def respelt(node: Node, error: Refusal) -> Node:
    """Return a call in the one spelling that the rest of the code knows."""
    if node.op != "call":
        return node
    name = node.value.rpartition("::")[2]
    name = _NAMES.get(name, name.removeprefix("np."))
    keywords = {_KEYWORDS.get(key, key): value for key, value in node.keywords.items()}
    node = replace(node, value=name, keywords=keywords, spelling=node.spelling or node.value)
    if name == "Q" and [each.op for each in node.args] == ["text"]:
        return replace(node.args[0], op="name")
    if name == "C":
        return _factor(node, error)
    return _smooth(node, error) if is_smooth(name) and "bs" in keywords else node


def _factor(node: Node, error: Refusal) -> Node:
    """Gather a factor's reference and levels as keywords of one call."""
    args = list(node.args)
    keywords = dict(node.keywords)
    if len(args) == 3:
        keywords["labels"] = args.pop()
    if len(args) == 2:
        second = args.pop()
        if (second.op, second.value) == ("call", "Treatment"):
            keywords |= zip(["reference"], (*second.args, *second.keywords.values()), strict=False)
        elif (second.op, second.value) != ("name", "Treatment"):
            keywords["reference" if second.op in ("text", "number") else "levels"] = second
    if args and ((inner := respelt(args[0], error)).op, inner.value) == ("call", "C"):
        if "labels" in inner.keywords and keywords.keys() & {"levels", "labels"}:
            return replace(node, args=tuple(args), keywords=keywords)  # These name the labels.
        args = list(inner.args)
        if "reference" not in keywords and "reference" in inner.keywords:
            node = replace(node, spelling=inner.spelling)
        keywords = inner.keywords | keywords
    return replace(node, args=tuple(args), keywords=keywords)


def _smooth(node: Node, error: Refusal) -> Node:
    """Take out mgcv's name for the basis, which may make the term a random one."""
    keywords = dict(node.keywords)
    basis = keywords.pop("bs")
    names = {each.value for each in (basis.args or [basis])}
    if names == {"re"} and len(node.args) == 1 and not keywords:
        intercept = Node("number", node.span, value=1.0)
        return Node(
            "(", node.span, (Node("|", node.span, (intercept, node.args[0])),), spelling="re"
        )
    if not names <= {"cr", "cc"} or ("cc" in names) != ("period" in keywords):
        raise error(basis, _BASES)
    if len(basis.args) > 1 and "cc" in names and not (period := keywords["period"]).args:
        none = Node("number", basis.span, value=0.0)
        periods = tuple(period if each.value == "cc" else none for each in basis.args)
        keywords["period"] = Node("list", period.span, periods)
    return replace(node, keywords=keywords)
