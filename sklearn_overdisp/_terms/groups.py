"""The labels of a random term's groups."""

import math
from typing import Any

import numpy as np
import pandas as pd

from .._data.columns import Table
from .._data.levels import refuse_misspelt
from .._data.schema import level_codes
from .._data.series import Coded
from .._data.survey import Chunk
from .._typing import Indices
from .expressions import Expression, as_factor, refuse_undefined, value_of

Grouping = dict[str, Any]
"""The ``columns``, as expressions, whose combinations are the groups. ``levels`` has the labels in
each, and ``keys`` the combinations that have rows, as ascending numbers in a mixed radix."""


def _labelled(expression: Expression, table: Table) -> Coded:
    column = as_factor(value_of(expression, table))
    return (
        column._replace(levels=list(map(str, column.levels))) if column.kind == "date" else column
    )


def _keys(grouping: Grouping, table: Table) -> Indices:
    """Return each row's combination, or -1 if one of its labels is new."""
    keys, new = np.zeros(table.n_rows, np.int64), np.zeros(table.n_rows, bool)
    for expression, levels in zip(grouping["columns"], grouping["levels"], strict=True):
        codes = level_codes(_labelled(expression, table), levels)
        keys, new = keys * len(levels) + codes, new | (codes == len(levels))
    return np.where(new, -1, keys)


def learn_grouping(columns: list[Expression], chunk: Chunk) -> Grouping:
    """Find the groups that have rows."""
    grouping: Grouping = {"columns": columns, "levels": []}
    for expression in columns:
        column = _labelled(expression, chunk.table)
        if column.codes.min(initial=0) < 0:
            refuse_undefined(expression, chunk.table, None)
        levels = [
            column.levels[k] for k in np.flatnonzero(np.bincount(chunk.of_kept(column.codes)))
        ]
        if column.kind != "category":
            levels.sort(key=lambda level: (isinstance(level, str), level))
        grouping["levels"].append(levels)
    if math.prod(map(len, grouping["levels"])) >= 2**63:
        raise ValueError(
            f"{grouping_name(grouping)} has too many combinations. Make one column of it."
        )
    grouping["keys"] = np.sort(pd.unique(chunk.of_kept(_keys(grouping, chunk.table))))
    if len(grouping["keys"]) < 2:
        raise ValueError(
            f"{grouping_name(grouping)!r} has one group, and a random term needs at least two."
        )
    return grouping


def group_codes(grouping: Grouping, table: Table) -> Indices:
    """Return each row's group, or -1 for one that the fit did not see."""
    return pd.Index(grouping["keys"]).get_indexer(pd.Index(_keys(grouping, table))).astype(np.int32)


def check_spelling(grouping: Grouping, table: Table) -> None:
    """Raise if the label of a new group looks like a known one's, mistyped."""
    for expression, levels in zip(grouping["columns"], grouping["levels"], strict=True):
        column = _labelled(expression, table)
        new = pd.unique(column.codes[level_codes(column, levels) == len(levels)])
        if texts := [column.levels[k] for k in new if isinstance(column.levels[k], str)]:
            refuse_misspelt(texts, levels, expression["text"])


def grouping_name(grouping: Grouping) -> str:
    """Return the name of a grouping, such as ``clinic`` or ``clinic:ward``."""
    return ":".join(each["text"] for each in grouping["columns"])


def group_labels(grouping: Grouping) -> "pd.Index[Any]":
    """Return the label of each group."""
    levels, names = grouping["levels"], [each["text"] for each in grouping["columns"]]
    codes: Any = np.unravel_index(grouping["keys"], list(map(len, levels)))
    index = pd.MultiIndex(levels, list(codes), names=names)
    return index if len(levels) > 1 else index.get_level_values(0)
