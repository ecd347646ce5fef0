"""Expand the operators of a formula into its terms, as R does."""

from functools import reduce

from .._data.survey import MAX_COEFFICIENTS
from .expressions import Checker, Expression, identity_of, walk
from .syntax import Node, chain

# A term is a set of variables, held as the bits of an integer. The intercept is the empty set.
Terms = dict[int, None]
_TOO_MANY = (
    f"The limit is {MAX_COEFFICIENTS:,} coefficients, and this formula has more terms than that."
)
_MOST_PRODUCTS = 2_000_000


def members(term: int) -> list[int]:
    """Return the positions of a term's variables."""
    found = []
    while term:
        found.append((term & -term).bit_length() - 1)
        term &= term - 1
    return found


def _crossed(left: Terms, right: Terms) -> Terms:
    result: Terms = {}
    for first in left:
        result.update(dict.fromkeys(first | second for second in right))
        if len(result) > MAX_COEFFICIENTS or len(left) * len(right) > _MOST_PRODUCTS:
            raise ValueError(_TOO_MANY)
    return result


class Expansion:
    """The terms, intercept and offsets of one linear predictor."""

    def __init__(self, node: Node, checker: Checker, dot: list[str], intercept: bool) -> None:
        self._checker, self._dot, self._positions = checker, dot, dict[str, int]()
        self.variables: list[Expression] = []
        """In the order of their first appearance."""
        self.offsets: list[Expression] = []
        self.smooths: dict[str, tuple[Expression, Expression | None]] = {}
        self.random: list[tuple[Expansion, list[Expression]]] = []
        """Each random term's covariates, and the columns whose combinations are its groups."""
        self.intercept = intercept
        self.terms = sorted(self._sum(node, outermost=True), key=int.bit_count)
        if len(self.terms) > MAX_COEFFICIENTS:
            raise ValueError(_TOO_MANY)

    def _variable(self, expression: Expression) -> int:
        position = self._positions.setdefault(identity_of(expression), len(self.variables))
        if position == len(self.variables):
            self.variables.append(expression)
        return 1 << position

    def _sum(self, node: Node, outermost: bool = False) -> Terms:
        terms: Terms = {}
        for op, operand in chain(node, "+-"):
            adding = op != "-"
            while operand["op"] in ("+", "-") and len(operand["args"]) == 1:
                adding, operand = adding == (operand["op"] == "+"), operand["args"][0]
            if operand["op"] == "number" and operand["value"] in (0, 1) and outermost:
                self.intercept = adding == bool(operand["value"])
            elif adding and outermost and self._takes_apart(operand):
                continue
            elif adding:
                terms |= self._product(operand, outermost)
            else:
                removed = self._product(operand)
                terms = {term: None for term in terms if term not in removed}
        return terms

    def _takes_apart(self, node: Node) -> bool:
        """Keep a node if it is added to the predictor as no ordinary term, and tell if it is."""
        if node["op"] == "(" and node["args"][0]["op"] == "|":
            self._random_term(node, *node["args"][0]["args"])
            return True
        if (node["op"], node.get("value")) == ("call", "s"):
            smooth = self._checker.smooth(node)
            self.smooths.setdefault(identity_of(smooth[0]), smooth)
            return True
        if (node["op"], node.get("value")) != ("call", "offset"):
            return False
        if len(node["args"]) != 1 or node["keywords"]:
            raise self._checker.error(node, "offset() takes one column or expression.")
        self.offsets.append(self._checker.expression(node["args"][0], 1))
        if any("options" in part for part in walk(self.offsets[-1])):
            raise self._checker.error(node, "an offset cannot be centred or scaled by the data.")
        return True

    def _random_term(self, node: Node, left: Node, right: Node) -> None:
        covariates, groups = (Expansion(side, self._checker, [], True) for side in (left, right))
        if any(each.offsets or each.smooths or each.random for each in (covariates, groups)):
            raise self._checker.error(
                node, "a random term cannot hold an offset, a smooth or another."
            )
        if not groups.terms or not (covariates.terms or covariates.intercept):
            raise self._checker.error(
                node, "a random term needs covariates and groups, as in (1 | g)."
            )
        if any("options" in part for each in groups.variables for part in walk(each)):
            raise self._checker.error(right, "groups are labels, so they cannot be transformed.")
        for term in groups.terms:
            self.random.append((covariates, [groups.variables[k] for k in members(term)]))

    def _product(self, node: Node, outermost: bool = False) -> Terms:
        (_, first), *rest = chain(node, "*/")
        terms = self._interaction(first, outermost and not rest)
        for op, operand in rest:
            right = self._interaction(operand)
            if op == "*":
                terms = terms | right | _crossed(terms, right)
            else:
                terms = terms | _crossed({reduce(int.__or__, terms, 0): None}, right)
        return terms

    def _interaction(self, node: Node, outermost: bool = False) -> Terms:
        operands = [operand for _, operand in chain(node, ":")]
        return reduce(
            _crossed, (self._operand(each, outermost and len(operands) == 1) for each in operands)
        )

    def _operand(self, node: Node, outermost: bool = False) -> Terms:
        op, args, checker = node["op"], node["args"], self._checker
        if op == "(":
            return self._sum(args[0], outermost)
        if op == "^":
            order = args[1].get("value") if args[1]["op"] == "number" else 0
            if order < 1 or order % 1:
                raise checker.error(args[1], "the order of interactions must be a whole number.")
            terms = base = self._operand(args[0])
            if args[0]["op"] != "(" and len(base) == 1:
                square = f"I({checker.source(node)})"
                raise checker.error(node, f"^ crosses terms here. For a power, write {square}.")
            for _ in range(int(min(order, len(base))) - 1):
                terms = _crossed(base, terms)
            return terms
        if op == "name" and checker.source(node) == ".":
            columns = ({"op": op, "args": [], "value": name, "text": name} for name in self._dot)
            return dict.fromkeys(map(self._variable, columns))
        if op in ("name", "call"):
            return {self._variable(checker.expression(node)): None}
        if op == "|":
            raise checker.error(
                node, "a random term is added to the others, in its own parentheses."
            )
        raise checker.error(
            node,
            f"{checker.source(node)} is not a term. Put arithmetic and comparisons inside I().",
        )
