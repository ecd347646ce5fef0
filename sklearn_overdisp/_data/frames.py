"""Take apart and alter X in its own type, for the steps of a pipeline. X itself never changes."""

from collections.abc import Collection
from typing import Any

import narwhals.stable.v1 as nw
import numpy as np
import pandas as pd
from scipy import sparse

from .._typing import Array, Data, Indices
from .columns import Labelled, in_memory, is_dask, is_frame, names_of, read_table
from .headers import Header


def as_matrix(X: Data) -> Data:
    """Return X in a form that has a shape and can be indexed by column."""
    X = in_memory(X)
    if is_frame(X):
        return X
    if sparse.issparse(X):
        X = X.tocsr()
    elif not isinstance(X, np.ndarray):
        X = np.asarray(X, dtype=None if np.asarray(X).dtype.kind in "fiub" else object)
    if X.ndim != 2:
        raise ValueError(f"X must have two dimensions, not the shape {X.shape}. Reshape your data.")
    return X


def header_of(X: Data) -> Header:
    """Return the names that messages and terms use for X's columns."""
    labels: list[Any]
    if isinstance(X, Labelled):
        labels = X.names
    elif isinstance(X, pd.DataFrame) or (is_dask(X) and hasattr(type(X), "columns")):
        labels = list(X.columns)
    else:
        labels = nw.from_native(X).columns if is_frame(X) else list(range(X.shape[1]))
    return Header(names_of(labels), any(isinstance(label, str) for label in labels))


def read_column(X: Data, j: int) -> Any:
    """Read one column as `Table.column` gives it, and leave the others unread."""
    return read_table(select(X, slice(None), [j])).column(0)


def column_of(X: Data, j: int) -> Data:
    """Return one column, in its own library's type."""
    if isinstance(X, pd.DataFrame):
        return X.iloc[:, j]
    if is_frame(X):
        return nw.from_native(X, eager_only=True)[:, j]
    return X[:, [j]].toarray().ravel() if sparse.issparse(X) else X[:, j]


def select(X: Data, rows: Indices | slice, columns: list[int] | slice = slice(None)) -> Data:
    """Select rows or columns by position."""
    if isinstance(X, pd.DataFrame):
        return X.iloc[rows, columns]
    if is_frame(X):
        frame = nw.from_native(X, eager_only=True)
        if isinstance(columns, list):  # By position, Polars would rename a column that has no name.
            frame = frame.select([frame.columns[j] for j in columns])
            columns = slice(None)
        return frame[rows, columns].to_native()
    return X[rows, columns]


def take_out(
    X: Data, roles: dict[str, int], dropped: Collection[int] = ()
) -> tuple[Data, dict[str, Data]]:
    """Split the columns that have roles off X, and drop some others."""
    names = header_of(X).names
    gone = {*roles.values(), *dropped}
    others = [j for j in range(X.shape[1]) if j not in gone]
    rest = select(X, slice(None), others) if others else pd.DataFrame(index=range(X.shape[0]))
    return rest, {role: Labelled(column_of(X, j), [names[j]]) for role, j in roles.items()}


def with_column(X: Data, j: int, values: Array | Data) -> Data:
    """Return X with new values in one column."""
    if isinstance(X, pd.DataFrame):
        X = X.copy(deep=False)
        X.isetitem(j, values)
        return X
    if is_frame(X):
        frame = nw.from_native(X, eager_only=True)
        if isinstance(values, np.ndarray):
            values = nw.new_series(frame.columns[j], values, backend=frame.implementation)
        return frame.with_columns(values).to_native()
    if sparse.issparse(X):
        return sparse.hstack([X[:, :j], sparse.csr_array(values[:, None]), X[:, j + 1 :]], "csr")
    X = X.astype(np.result_type(X, values))
    X[:, j] = values
    return X


def with_rows_of(X: Data, j: int, rows: Indices) -> Data:
    """Return X with one column's values taken from other rows, which keeps their type."""
    column = column_of(X, j)
    return with_column(
        X, j, column.array.take(rows) if isinstance(column, pd.Series) else column[rows]
    )


def as_columns(X: Data) -> Data:
    """Return X in a form that `header_of` and `named_columns` take."""
    if is_dask(X) and not hasattr(type(X), "columns"):
        raise ValueError("A formula needs a Dask DataFrame, not a Dask Array.")
    return X if is_dask(X) or isinstance(X, Labelled) else as_matrix(X)


def named_columns(X: Data, wanted: Collection[str]) -> Data:
    """Return a frame of those of the wanted columns that X has, and never read the others."""
    X = as_columns(X)
    names = header_of(X).names
    at = [j for j, name in enumerate(names) if name in wanted]
    X = as_matrix(X.X) if isinstance(X, Labelled) else X
    kept = [names[j] for j in at]
    if is_dask(X):
        return X[[X.columns[j] for j in at]]
    if not at:
        return pd.DataFrame(index=range(X.shape[0]))
    if isinstance(X, pd.DataFrame):
        return X.iloc[:, at].set_axis(kept, axis=1)
    if is_frame(X):
        return select(X, slice(None), at)
    return Labelled(X[:, at], kept) if sparse.issparse(X) else pd.DataFrame(X[:, at], columns=kept)
