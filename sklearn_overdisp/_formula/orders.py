"""Write the order of a column's levels into the expressions whose values depend on it."""

from dataclasses import replace
from typing import Any

from .._data.columns import Table
from .._data.series import MISSING, Coded
from .expressions import Expression

ORDERINGS = "<", "<=", ">", ">="


def stated(expression: Expression, levels: list[Any]) -> Expression:
    """Return an expression as a factor with these levels."""
    options = {"levels": [each for each in levels if each != MISSING]}
    return Expression("C", expression.text, args=(expression,), options=options)


def unwrapped(expression: Expression) -> Expression:
    """Look through ``I`` and a bare ``factor``, which keep their argument's order."""
    while expression.op in ("I", "C") and not expression.options:
        expression = expression.args[0]
    return expression


def are_rising_numbers(levels: list[Any]) -> bool:
    """Tell whether some levels compare by their order just as they do by their values."""
    levels = [each for each in levels if each != MISSING]
    return not any(isinstance(each, str) for each in levels) and levels == sorted(levels)


def in_order(side: Expression, levels: list[Any]) -> Expression:
    """Return one side of a comparison, given the levels of the ordered column that it is."""
    return side if are_rising_numbers(levels) else stated(side, levels)


def in_order_of(table: Table, expression: Expression) -> Expression:
    """State the orders that some training rows declare, for use before the fit has learnt them."""
    if not expression.args or table.columns is None:
        return expression
    args = [in_order_of(table, each) for each in expression.args]
    for k, inner in enumerate(map(unwrapped, args)):
        column = table.column(table.positions[inner.value]) if inner.op == "column" else None
        if not isinstance(column, Coded):
            continue
        if expression.op in ORDERINGS and column.is_ordered:
            args[k] = in_order(args[k], column.levels)
        elif expression.op == "as.numeric" and column.kind == "category" and inner is args[k]:
            args[k] = stated(inner, column.levels)
    return replace(expression, args=tuple(args))
