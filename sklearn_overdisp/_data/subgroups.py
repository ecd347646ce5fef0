"""The subgroups that ``by=`` names: columns of X, or a label for each row."""

from typing import Any

import numpy as np
import pandas as pd

from .._typing import Data, Indices
from .columns import read_series
from .frames import header_of, read_column
from .headers import find_column
from .series import Coded


def _as_series(column: Any, name: Any) -> "pd.Series[Any]":
    """Return a column as numbers, as dates, or as categories in the order of a table."""
    if not isinstance(column, Coded):
        return pd.Series(column, name=name)
    if column.kind == "date":
        values = pd.Index([*column.levels, None])
        is_days = values.inferred_type in ("date", "mixed")
        return pd.Series((pd.to_datetime(values) if is_days else values)[column.codes], name=name)
    coded = pd.Categorical.from_codes(column.codes, pd.Index(column.levels))
    if column.kind != "category":
        coded = coded.reorder_categories(sorted(column.levels, key=str))
    return pd.Series(coded, name=name)


def listed(by: Any, X: Data) -> list[Any]:
    """Return each way of dividing the rows. A list is of columns, unless it labels every row."""
    if not isinstance(by, list | tuple):
        return [by]
    if not by:
        raise ValueError("by needs at least one column.")
    names = header_of(X).names
    is_labels = len(by) == X.shape[0] and not any(map(pd.api.types.is_list_like, by))
    is_columns = len(by) <= len(names) and all(isinstance(e, str) and e in names for e in by)
    return [by] if is_labels and not is_columns else list(by)


def read_subgroups(X: Data, by: Any) -> list["pd.Series[Any]"]:
    """Read a column, a label for each row, or a list of either. Rows match by position."""
    found = []
    for each in listed(by, X):
        if not pd.api.types.is_list_like(each):
            header = header_of(X)
            j = find_column(each, *header, "by")
            found.append(_as_series(read_column(X, j), header.names[j]))
            continue
        if len(each) != X.shape[0]:
            raise ValueError(
                f"by has {len(each):,} values but X has {X.shape[0]:,} rows. Give a label for each "
                "row, or name columns of X in a list."
            )
        name = getattr(each, "name", None)
        is_pandas = isinstance(each, pd.Categorical | pd.Index | list | tuple)
        column = read_series(pd.Series(each) if is_pandas else each, "by", X.shape[0])
        found.append(_as_series(column, name if isinstance(name, str) and name else None))
    return found


def subgroup_codes(columns: list["pd.Series[Any]"]) -> tuple[Indices, "pd.Index[Any]"]:
    """Return each row's subgroup, and the subgroups that have rows, in order. A gap is one too."""
    factorized = [pd.factorize(each, sort=True, use_na_sentinel=False) for each in columns]
    codes = factorized[0][0]
    for own, labels in factorized[1:]:
        codes = pd.factorize(codes * len(labels) + own, sort=True)[0]
    first = np.empty(codes.max(initial=-1) + 1, np.intp)
    first[codes] = np.arange(len(codes))
    levels = [
        pd.Index(list(labels) if each.dtype == "category" else labels, name=each.name)[own[first]]
        for each, (own, labels) in zip(columns, factorized, strict=True)
    ]
    return codes, levels[0] if len(levels) == 1 else pd.MultiIndex.from_arrays(levels)
