"""Give each number that has gaps an indicator of them, wherever the number is."""

from collections.abc import Collection
from dataclasses import replace
from itertools import product

from .algebra import Expanded
from .expressions import Expression


def _indicator(number: Expression, gapped: Collection[str]) -> list[Expression]:
    names = [name for name in number.columns if name in gapped]
    columns = tuple(map(Expression.of_column, names))
    return [Expression("is.na", f"is.na({', '.join(names)})", args=columns)] if names else []


def with_indicators(part: Expanded, gapped: Collection[str], factors: Collection[str]) -> Expanded:
    """Add each term again with indicators for its numbers, so that the fill does not matter.

    ``factors`` has the identities of the variables whose gaps are a level instead.
    """
    slopes = [(each,) for covariates, _ in part.random for each in covariates.variables()]
    found = {frozenset(each.identity for each in term): term for term in part.products}
    for term in (*part.products, *part.smooths, *slopes):
        choices = [[e, *([] if e.identity in factors else _indicator(e, gapped))] for e in term]
        for variables in list(product(*choices))[1:]:
            distinct = {each.identity: each for each in variables}
            if not any(each.is_smooth for each in variables):
                found.setdefault(frozenset(distinct), tuple(distinct.values()))
    return replace(part, products=sorted(found.values(), key=len))
