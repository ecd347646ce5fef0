"""Expand the operators of a formula into products of variables, as R does."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import reduce

from .._data.scan import MAX_COEFFICIENTS
from .checker import Checker
from .expressions import Expression
from .spellings import respelt
from .syntax import Node, chain
from .transforms import FIELD, is_smooth

# A product is a set of variables, held as the bits of an integer. A dict keeps their order.
Products = dict[int, None]
_TOO_MANY = (
    f"The limit is {MAX_COEFFICIENTS:,} coefficients, and this formula has more terms than that."
)
_MOST_CROSSINGS = 2_000_000
_MOST_REMOVALS = 1_000


@dataclass
class Expanded:
    """One linear predictor as it was written, before anything is learnt from the rows."""

    intercept: bool
    products: list[tuple[Expression, ...]] = field(default_factory=list)
    """The variables of each ordinary term."""
    smooths: list[tuple[Expression, ...]] = field(default_factory=list)
    """The basis of each smooth, and any ``by``."""
    random: list[tuple["Expanded", list[Expression]]] = field(default_factory=list)
    """Each random term's covariates, and the columns whose combinations are its groups."""
    offsets: list[Expression] = field(default_factory=list)
    absorbed: list[list[Expression]] = field(default_factory=list)
    """The columns whose combinations are each absorbed term's levels."""
    auto: list[str] | None = None
    """The columns whose terms the fit is to choose, if it is asked to."""
    as_smooths: list[Expression] = field(default_factory=list)
    """The groups that were written as ``s(g, bs="re")``."""

    @property
    def is_ordinary(self) -> bool:
        """Whether it has nothing but products."""
        return self.auto is None and not (
            self.offsets or self.smooths or self.random or self.absorbed
        )

    def expressions(self) -> list[Expression]:
        """Return all that its terms use, with repeats."""
        labels = [each for _, own in self.random for each in own]
        labels += [each for own in self.absorbed for each in own]
        return self.variables() + labels + list(map(Expression.of_column, self.auto or ()))

    def columns(self) -> set[str]:
        """Return the columns that its own terms and its offsets use."""
        used = (*replace(self, auto=None).expressions(), *self.offsets)
        return {name for each in used for name in each.columns}

    def lagged(self) -> set[str]:
        """Return the columns that its terms take the lags of."""
        return {name for each in self.variables() for name in each.lagged}

    def rewritten(self, change: Callable[[Expression], Expression]) -> "Expanded":
        """Return a copy in which each expression of a term is changed."""
        return replace(
            self,
            products=[tuple(map(change, each)) for each in self.products],
            smooths=[tuple(map(change, each)) for each in self.smooths],
            random=[(own.rewritten(change), list(map(change, g))) for own, g in self.random],
            absorbed=[list(map(change, each)) for each in self.absorbed],
            as_smooths=list(map(change, self.as_smooths)),
        )

    def variables(self) -> list[Expression]:
        """Return all that its terms multiply, with repeats."""
        own = [each for term in (*self.products, *self.smooths) for each in term]
        return own + [each for covariates, _ in self.random for each in covariates.variables()]


def expand(node: Node, checker: Checker, dot: list[str], intercept: bool) -> Expanded:
    """Expand one side of a formula. ``dot`` has the columns that a dot stands for."""
    return _Expander(checker, dot, intercept).expand(node)


def _members(product: int) -> list[int]:
    """Return the positions of a product's variables."""
    found = []
    while product:
        found.append((product & -product).bit_length() - 1)
        product &= product - 1
    return found


def _crossed(left: Products, right: Products) -> Products:
    result: Products = {}
    for first in left:
        result.update(dict.fromkeys(first | second for second in right))
        if len(result) > MAX_COEFFICIENTS or len(left) * len(right) > _MOST_CROSSINGS:
            raise ValueError(_TOO_MANY)
    return result


class _Expander:
    """Each method handles one level of the grammar, from sums down to single variables."""

    def __init__(self, checker: Checker, dot: list[str], intercept: bool) -> None:
        self._checker = checker
        self._dot = dot
        self._result = Expanded(intercept)
        self._variables: list[Expression] = []
        self._positions: dict[str, int] = {}
        self._n_removals = 0
        self._with_levels: list[list[Expression]] = []

    def expand(self, node: Node) -> Expanded:
        products = sorted(self._sum(node, outermost=True), key=int.bit_count)
        if len(products) > MAX_COEFFICIENTS:
            raise ValueError(_TOO_MANY)
        self._result.products = [tuple(self._variables[k] for k in _members(p)) for p in products]
        for grouping in self._with_levels:  # Unless the formula gives them a random intercept.
            keys = [
                {e.identity for e in own} for each, own in self._result.random if each.intercept
            ]
            if {each.identity for each in grouping} not in keys:
                self._result.random.insert(0, (Expanded(True), grouping))
        return self._result

    def _variable(self, expression: Expression) -> int:
        position = self._positions.setdefault(expression.identity, len(self._variables))
        if position == len(self._variables):
            self._variables.append(expression)
        return 1 << position

    def _sum(self, node: Node, outermost: bool = False) -> Products:
        products: Products = {}
        for op, operand in chain(node, "+-"):
            n_negations = 0
            while operand.op in ("+", "-") and len(operand.args) == 1:
                n_negations += operand.op == "-"
                operand = operand.args[0]
            if operand.op == "number" and operand.value in (0, 1) and outermost:
                is_added = (n_negations + (op == "-")) % 2 == 0
                self._result.intercept = is_added == bool(operand.value)
            elif n_negations:  # R reads -x as nothing less x, so x + -x keeps x.
                self._product(operand)
            elif op == "-":
                self._n_removals += 1
                if self._n_removals > _MOST_REMOVALS:
                    raise ValueError(f"The limit is {_MOST_REMOVALS:,} removals in a formula.")
                for product in self._product(operand):
                    products.pop(product, None)
                    if self._result.auto and product.bit_count() == 1:
                        name = self._variables[product.bit_length() - 1].value
                        self._result.auto = [each for each in self._result.auto if each != name]
            elif not (outermost and self._sets_apart(operand)):
                products |= self._product(operand, outermost)
        return products

    def _sets_apart(self, node: Node) -> bool:
        """Keep a node if it is no ordinary term, and tell whether it is."""
        node = respelt(node, self._checker.error)
        if node.op == "(" and node.args[0].op in ("|", "||"):
            self._random_term(node, *node.args[0].args)
        elif (node.op, node.value) == ("call", "s.fs"):
            self._group_curves(node)
        elif node.op == "call" and is_smooth(node.value):
            self._smooth(node)
        elif (node.op, node.value) == ("call", "offset"):
            self._offset(node)
        elif (node.op, node.value) == ("call", "absorb"):
            self._absorb(node)
        elif (node.op, node.value) == ("call", "auto"):
            self._auto(node)
        else:
            return False
        return True

    def _offset(self, node: Node) -> None:
        offset = self._checker.call(node).args[0]
        if offset.transforms:
            raise self._checker.error(node, "an offset cannot be centred or scaled by the data.")
        if all(offset.identity != each.identity for each in self._result.offsets):
            self._result.offsets.append(offset)

    def _auto(self, node: Node) -> None:
        sides = [expand(each, self._checker, self._dot, True) for each in node.args]
        products = [each for side in sides for each in side.products]
        are_columns = all(len(each) == 1 and each[0].op == "column" for each in products)
        is_plain = are_columns and all(side.is_ordinary for side in sides) and not node.keywords
        if not (sides and is_plain) or self._result.auto is not None:
            problem = (
                "auto() comes once, and takes columns, as in auto(.), auto(. - id) or auto(a, b)."
            )
            raise self._checker.error(node, problem)
        self._result.auto = list(dict.fromkeys(each[0].value for each in products))

    def _absorb(self, node: Node) -> None:
        sides = [expand(each, self._checker, [], True) for each in node.args]
        products = [list(each) for side in sides for each in side.products]
        others = not all(side.is_ordinary for side in sides)
        if (
            others
            or node.keywords
            or not products
            or any(e.transforms for p in products for e in p)
        ):
            raise self._checker.error(
                node, "absorb() takes labels, as in absorb(g) or absorb(a:b)."
            )
        for product in products:
            known = [{each.identity for each in other} for other in self._result.absorbed]
            if {each.identity for each in product} not in known:
                self._result.absorbed.append(product)

    def _smooth(self, node: Node) -> None:
        keywords = dict(node.keywords)
        by = [self._checker.expression(keywords.pop("by"))] if "by" in keywords else []
        smooth = self._checker.call(replace(node, keywords=keywords)), *by
        if by and node.value == FIELD:
            raise self._checker.error(node, "a smooth over areas takes no by.")
        known = [[each.identity for each in other] for other in self._result.smooths]
        if [each.identity for each in smooth] not in known:
            self._result.smooths.append(smooth)

    def _group_curves(self, node: Node) -> None:
        """Give each group a level, a slope and some bends, with one variance for each of those."""
        x, right = node.args
        bends = self._checker.call(replace(node, args=(x,)))
        groups = expand(right, self._checker, [], True)
        if len(groups.products) != 1 or any(each.transforms for each in groups.variables()):
            raise self._checker.error(right, 'the groups are labels, as in s(x, g, bs="fs").')
        line = Expression("scale", f"scale({bends.args[0].text})", args=bends.args)
        for each in [bends] if "period" in bends.options else [line, bends]:
            self._result.random.append((Expanded(False, [(each,)]), list(groups.products[0])))
        self._result.as_smooths += groups.products[0]
        self._with_levels.append(list(groups.products[0]))

    def _random_term(self, node: Node, left: Node, right: Node) -> None:
        error = self._checker.error
        covariates, groups = (expand(side, self._checker, [], True) for side in (left, right))
        if not (covariates.is_ordinary and groups.is_ordinary):
            raise error(node, "a random term cannot hold an offset, a smooth or another.")
        if not groups.products or not (covariates.products or covariates.intercept):
            raise error(node, "a random term needs covariates and groups, as in (1 | g).")
        if any(each.transforms for each in groups.variables()):
            raise error(right, "groups are labels, so they cannot be transformed.")
        if node.spelling == "re":
            self._result.as_smooths += groups.variables()
        blocks = [covariates]
        if node.args[0].op == "||":  # Each term varies independently of the others.
            blocks = [Expanded(True)] * covariates.intercept
            blocks += [Expanded(False, [each]) for each in covariates.products]
        self._result.random += [(each, list(g)) for g in groups.products for each in blocks]

    def _product(self, node: Node, outermost: bool = False) -> Products:
        (_, first), *rest = chain(node, "*/")
        products = self._interaction(first, outermost and not rest)
        for op, operand in rest:
            right = self._interaction(operand)
            if op == "*":
                products = products | right | _crossed(products, right)
            else:  # a / b nests b in all of a's variables together.
                products = products | _crossed({reduce(int.__or__, products, 0): None}, right)
        return products

    def _interaction(self, node: Node, outermost: bool = False) -> Products:
        operands = [part for _, side in chain(node, ["%in%"]) for _, part in chain(side, [":"])]
        outermost = outermost and len(operands) == 1
        return reduce(_crossed, (self._operand(each, outermost) for each in operands))

    def _operand(self, node: Node, outermost: bool = False) -> Products:
        checker = self._checker
        if node.op == "(":
            return self._sum(node.args[0], outermost)
        if node.op == "^":
            return self._power(node, *node.args)
        if node.op == "name" and checker.source(node) == ".":
            return dict.fromkeys(self._variable(Expression.of_column(name)) for name in self._dot)
        if node.op in ("name", "call"):
            return {self._variable(checker.expression(node)): None}
        if node.op in ("|", "||"):
            problem = "a random term is added to the others, in its own parentheses."
        else:
            problem = (
                f"{checker.source(node)} is not a term. Put arithmetic and comparisons inside I()."
            )
        raise checker.error(node, problem)

    def _power(self, node: Node, operand: Node, exponent: Node) -> Products:
        order = exponent.value if exponent.op == "number" else 0
        if order < 1 or order % 1:
            raise self._checker.error(exponent, "the order of interactions must be a whole number.")
        products = base = self._operand(operand)
        if operand.op != "(" and len(base) == 1:
            square = f"I({self._checker.source(node)})"
            raise self._checker.error(node, f"^ crosses terms here. For a power, write {square}.")
        for _ in range(int(min(order, len(base))) - 1):
            products = _crossed(base, products)
        return products
