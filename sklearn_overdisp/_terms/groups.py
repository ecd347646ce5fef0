"""The labels of a random term's groups."""

import math
from typing import Any

import numpy as np
import pandas as pd

from .._data.columns import Table
from .._data.labels import as_factor, level_codes, unseen_labels
from .._data.series import Coded
from .._data.survey import Chunk
from .._typing import Indices, Mask
from .expressions import Expression, refuse_undefined, value_of

Grouping = dict[str, Any]
"""The ``columns``, as expressions, whose combinations are the groups. ``levels`` has the labels in
each, and ``keys`` the combinations that have rows, as ascending numbers in a mixed radix.
``refuses_new`` says whether any other group is an error."""


def _labelled(expression: Expression, table: Table) -> Coded:
    return as_factor(value_of(expression, table))


def _keys(grouping: Grouping, table: Table) -> Indices:
    """Return each row's combination, or -1 if one of its labels is new."""
    keys, new = np.zeros(table.n_rows, np.int64), np.zeros(table.n_rows, bool)
    for expression, levels in zip(grouping["columns"], grouping["levels"], strict=True):
        codes = level_codes(_labelled(expression, table), levels)
        keys, new = keys * len(levels) + codes, new | (codes == len(levels))
    return np.where(new, -1, keys)


def learn_grouping(columns: list[Expression], chunk: Chunk, refuses_new: bool) -> Grouping:
    """Find the groups that have rows."""
    grouping: Grouping = {"columns": columns, "levels": [], "refuses_new": refuses_new}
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
    """Return each row's group. Groups that the fit did not see are numbered -1, -2 and so on."""
    codes = pd.Index(grouping["keys"]).get_indexer(pd.Index(_keys(grouping, table)))
    if (new := codes < 0).any():
        numbers = np.zeros(new.sum(), np.int64)
        for expression in grouping["columns"]:
            column = _labelled(expression, table)
            numbers = pd.factorize(numbers * len(column.levels) + column.codes[new])[0]
        codes[new] = -1 - numbers
    return codes.astype(np.int32)


def check_groups(
    grouping: Grouping, table: Table, codes: Indices, needed: Mask | None, as_typed: bool
) -> None:
    """Raise for a label that only looks like a known one, and perhaps for a new group."""
    columns = [_labelled(expression, table) for expression in grouping["columns"]]
    for column, known, expression in zip(
        columns, grouping["levels"], grouping["columns"], strict=True
    ):
        unseen_labels(column, known, needed, expression["text"], as_typed)
    new = codes < 0 if needed is None else (codes < 0) & needed
    if grouping["refuses_new"] and new.any():
        label = ":".join(repr(column.levels[column.codes[new.argmax()]]) for column in columns)
        raise ValueError(
            f"{grouping_name(grouping)!r} has the group {label}, which was not seen in fit. "
            "Correct it, or set handle_unknown='warn', which quietly gives a new group the "
            "population's prediction."
        )


def grouping_name(grouping: Grouping) -> str:
    """Return the name of a grouping, such as ``clinic`` or ``clinic:ward``."""
    return ":".join(each["text"] for each in grouping["columns"])


def group_labels(grouping: Grouping) -> "pd.Index[Any]":
    """Return the label of each group."""
    levels, names = grouping["levels"], [each["text"] for each in grouping["columns"]]
    codes: Any = np.unravel_index(grouping["keys"], list(map(len, levels)))
    index = pd.MultiIndex(levels, list(codes), names=names)
    return index if len(levels) > 1 else index.get_level_values(0)
