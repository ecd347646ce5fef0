"""What gaps do to a formula: which of them count, and the indicators that numbers get for them."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from .._data.columns import Table
from .._data.missing import Missing
from .._typing import Mask
from .algebra import Expanded
from .evaluation import gaps_by_column
from .expressions import Expression
from .transforms import TRANSFORMS


def _gaps_that_count(name: str, users: list[Expression], table: Table) -> Mask:
    none = np.zeros(table.n_rows, bool)
    return np.any([none, *(gaps_by_column(each, table).get(name, none) for each in users)], axis=0)


def missing_under(
    policy: str,
    columns: Collection[str],
    terms: Iterable[Expression],
    required: Sequence[Expression],
) -> Missing:
    """Say which gaps matter, given what the terms use and what no row can do without."""
    users = [*required] if policy == "indicate" else [*required, *terms]
    needs: dict[str, Callable[[Table], Mask]] = {
        name: partial(_gaps_that_count, name, [each for each in users if name in each.columns])
        for filler in users
        if filler.fills_gaps
        for name in filler.columns
    }
    return Missing(policy, columns, [name for each in required for name in each.columns], needs)


def indicator(number: Expression, gapped: Collection[str]) -> list[Expression]:
    """Return the indicator of a number's gaps, if any of the columns that have some are its own."""
    parts = tuple(Expression.of_column(name) for name in number.columns if name in gapped)
    if parts and number.fills_gaps:
        parts = number.args if number.op in TRANSFORMS else (number,)
    text = ", ".join(each.text for each in parts)
    return [Expression("is.na", f"is.na({text})", args=parts)] if parts else []


def with_indicators(part: Expanded, indicators: dict[str, list[Expression]]) -> Expanded:
    """Add each term again with indicators for its numbers, so that the fill does not matter.

    ``indicators`` has those of the numbers that have gaps, by their identities.
    """
    slopes = [(each,) for covariates, _ in part.random for each in covariates.variables()]
    found = {frozenset(each.identity for each in term): term for term in part.products}
    for term in (*part.products, *part.smooths, *slopes):
        choices = [[each, *indicators.get(each.identity, ())] for each in term]
        for variables in list(product(*choices))[1:]:
            distinct = {each.identity: each for each in variables}
            if not any(each.is_smooth for each in variables):
                found.setdefault(frozenset(distinct), tuple(distinct.values()))
    return replace(part, products=sorted(found.values(), key=len))
