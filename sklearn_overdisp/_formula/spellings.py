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
    'bs is one of "cr", "cs", "cc", "tp", "ts", "re", "fs" and "mrf", and a surface\'s margins are '
    '"cr" or "cc". A cycle needs its period, as in s(x, bs="cc", period=12).'
)
_SHRINKING = {"cs": "cr", "ts": "tp"}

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
    if name == "s":
        return _with_basis(node, error)
    return _smooth(node, error) if is_smooth(name) and "bs" in keywords else node


def _with_basis(node: Node, error: Refusal) -> Node:
    """Turn ``s()`` into the call for its basis. Of several columns, that is a thin-plate spline."""
    keywords = dict(node.keywords)
    if ends_in_k := len(node.args) > 1 and node.args[-1].op == "number":
        keywords["k"] = node.args[-1]
    args = node.args[:-1] if ends_in_k else node.args
    basis = keywords.pop("bs") if "bs" in keywords else Node("text", node.span, value="")
    name = basis.value or ("tp" if len(args) > 1 else "cr")
    if name in _SHRINKING:
        name, keywords["select"] = _SHRINKING[name], Node("number", node.span, value=1.0)
    if name == "fs":
        if (margin := keywords.pop("xt", None)) and margin.value != (
            "cc" if "period" in keywords else "cr"
        ):
            raise error(
                margin, "a group's curve is a cubic spline, or with period= a cycle. Leave xt out."
            )
        if len(args) != 2:
            raise error(node, 'bs="fs" takes a number and then the groups, as in s(x, g, bs="fs").')
    elif name == "mrf" and "xt" in keywords:
        raise error(keywords["xt"], "give the neighbours to the estimator, as neighbors=.")
    elif name == "re" and len(args) > 1:
        raise error(node, "for a random slope write (0 + x | g), and for cells (1 | a:b).")
    elif name not in ("tp", "mrf") and len(args) > 1:
        raise error(node, "this basis has one column. For a surface write s(x, z) or te(x, z).")
    if name in ("tp", "fs", "mrf"):
        return replace(node, value=f"s.{name}", args=args, keywords=keywords)
    if basis.value and basis.value not in _SHRINKING:
        return _smooth(node, error)
    return replace(node, args=args, keywords=keywords)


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
