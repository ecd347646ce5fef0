"""Read arrays, sparse matrices and frames as tables of columns."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache, partial
from numbers import Integral
from typing import Any, NamedTuple

import narwhals.stable.v1 as nw
import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import as_strided
from scipy import sparse
from sklearn.utils import check_array, column_or_1d

from .._records import cached_property, record
from .._typing import Array, Data, Indices, Mask
from .._warnings import listing
from .series import MISSING, Coded, as_numbers, read_arrow, read_narwhals, read_pandas, widened


class Labelled(NamedTuple):
    """A matrix or one column, with the names that it had or was given in a pipeline."""

    X: Data
    names: list[str]


@record
class Table:
    """The columns of X. They share its memory wherever they can, and are never written to."""

    names: list[str]
    named: bool
    """Whether the names are the user's, rather than x0, x1 and so on."""
    n_rows: int
    matrix: Any = None
    columns: list[Any] | None = None
    single: frozenset[int] = frozenset()
    """The columns that came in single precision."""
    gaps: dict[str, Mask] | None = None
    """Where a stand-in has replaced a missing value, if that bears on a term."""
    blank: frozenset[str] = frozenset()
    """The columns that have only gaps, so that their stand-ins may be of the wrong type."""
    as_typed: dict[str, Coded] | None = None
    """The columns in which misspelt labels were replaced, as they came."""

    @cached_property
    def positions(self) -> dict[str, int]:
        """Where each column is, by name."""
        return {name: j for j, name in enumerate(self.names)}

    @property
    def is_sparse(self) -> bool:
        """Whether X is a sparse matrix."""
        return bool(sparse.issparse(self.matrix))

    @cached_property
    def by_column(self) -> Any:
        """A sparse matrix in the form from which one column is quick to take."""
        return self.matrix.tocsc()

    def column(self, position: int) -> Any:
        """Return one column: a numeric array or a `Coded`."""
        if self.columns is not None:
            return self.columns[position]
        if sparse.issparse(self.matrix):
            return self.by_column[:, [position]].toarray().ravel()
        return self.matrix[:, position]

    def take(self, rows: Indices) -> "Table":
        """Select rows."""
        gaps = self.gaps and {name: gap[rows] for name, gap in self.gaps.items()}
        if self.columns is None:
            return replace(self, n_rows=len(rows), matrix=self.matrix[rows], gaps=gaps)
        columns = [
            each._replace(codes=each.codes[rows]) if isinstance(each, Coded) else each[rows]
            for each in self.columns
        ]
        return replace(self, n_rows=len(rows), columns=columns, gaps=gaps, as_typed=None)

    def gap_in(self, names: Iterable[str]) -> Mask | None:
        """Mark the rows in which any of some columns has a gap; None if there are none."""
        own = [self.gaps[name] for name in names if name in self.gaps] if self.gaps else []
        return np.logical_or.reduce(own) if own else None

    def filled(self, values: dict[str, Any]) -> "Table":
        """Put a value, or a level's code, into the gaps of each of some columns."""
        if not values:
            return self
        assert self.gaps is not None
        fills = {self.positions[name]: (self.gaps[name], value) for name, value in values.items()}
        if self.columns is not None:
            columns = list(self.columns)
            for j, (gap, value) in fills.items():
                own = columns[j]
                if isinstance(value, float):  # It is a mean, which for dates is in days.
                    own = as_numbers(own, f"Column {self.names[j]!r}", dates=True)
                if isinstance(own, Coded):
                    codes = np.where(gap, value, own.codes)
                    columns[j] = own._replace(codes=codes, levels=own.levels or [MISSING])
                else:
                    columns[j] = np.where(gap, value, own)
            return replace(self, columns=columns)
        matrix = self.matrix.copy()
        for j, (gap, value) in fills.items():
            matrix[np.flatnonzero(gap), j] = value
        return replace(self, matrix=matrix)

    def with_column(self, position: int, values: Any) -> "Table":
        """Replace one column. A sparse matrix becomes dense, so keep the rows few."""
        if self.columns is not None:
            columns = list(self.columns)
            columns[position] = values
            return replace(self, columns=columns)
        matrix = (
            self.matrix.toarray() if sparse.issparse(self.matrix) else self.matrix.astype(float)
        )
        matrix[:, position] = values
        return replace(self, matrix=matrix)

    def numeric(self, positions: list[int], dates: bool = False) -> Any:
        """Return some columns in a form that `Design` takes."""
        if not positions:
            return np.empty((self.n_rows, 0))
        if self.columns is not None:
            labels = (f"Column {self.names[j]!r}" for j in positions)
            pairs = zip(positions, labels, strict=True)
            return _as_design(
                _side_by_side([as_numbers(self.columns[j], text, dates) for j, text in pairs])
            )
        whole = positions == list(range(self.matrix.shape[1]))
        if sparse.issparse(self.matrix):
            return self.matrix if whole else self.matrix[:, positions]
        if whole:
            runs = [self.matrix]
        else:
            parts = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
            runs = [self.matrix[:, part[0] : part[-1] + 1] for part in parts]
        return _as_design(runs)


def with_more_columns(numeric: Any, columns: list[Array]) -> Any:
    """Add computed columns to the result of `Table.numeric`."""
    if not columns:
        return numeric
    if any(map(sparse.issparse, (numeric, *columns))):
        pieces = (each.reshape(numeric.shape[0], -1) for each in columns)
        return sparse.hstack(list(map(sparse.csc_array, (numeric, *pieces))), "csc").tocsr()
    runs = list(numeric) if isinstance(numeric, tuple) else [numeric] * bool(numeric.shape[1])
    return _as_design(runs + _side_by_side(columns))


def _as_design(runs: list[Any]) -> Any:
    ready = len(runs) == 1 and runs[0].dtype == np.float64 and 8 in runs[0].strides
    return runs[0] if ready else tuple(runs)


def _side_by_side(columns: list[Any]) -> list[Any]:
    """View columns as matrices, joining those that lie at even steps in one array."""
    runs = []
    first = 0
    places = [column.__array_interface__["data"][0] for column in columns]
    kinds = [(id(c if c.base is None else c.base), c.dtype, c.strides) for c in columns]
    for k in range(1, len(columns) + 1):
        step = places[first + 1] - places[first] if first + 1 < len(columns) else 0
        if k < len(columns) and kinds[k] == kinds[first] and places[k] - places[k - 1] == step > 0:
            continue
        column = columns[first]
        strides = column.strides[0], step if k > first + 1 else column.strides[0] * len(column)
        runs.append(as_strided(column, (len(column), k - first), strides, writeable=False))
        first = k
    return runs


def is_frame(X: Data) -> bool:
    """Tell whether X is a data frame in memory, of any library."""
    return not isinstance(X, np.ndarray) and nw.dependencies.is_into_dataframe(X)


def is_dask(data: Data) -> bool:
    """Tell whether something is a Dask collection, without importing Dask."""
    return hasattr(type(data), "__dask_graph__")


def refuse_dask(data: Data, label: str) -> None:
    """Refuse a Dask collection where only data in memory will do."""
    if is_dask(data):
        raise ValueError(
            f"{label} is a Dask collection, but this call needs its rows in memory. Dask works "
            "with fit, predict, predict_rate and score of the Poisson, quasi-Poisson and negative "
            "binomial estimators, when X is a Dask collection too. Otherwise call .compute() first."
        )


def in_memory(X: Data) -> Data:
    """Return a batch of Arrow's rows as a table, and refuse an X that has yet to be computed."""
    refuse_dask(X, "X")
    if nw.dependencies.is_polars_lazyframe(X):
        raise ValueError("X is a Polars LazyFrame. Call .collect() on it first.")
    arrow = nw.dependencies.get_pyarrow()
    return arrow.Table.from_batches([X]) if arrow and isinstance(X, arrow.RecordBatch) else X


def read_table(X: Data) -> Table:
    """Read X as columns."""
    names = None
    if isinstance(X, Labelled):
        X, names = X
    X = in_memory(X)
    if is_frame(X):
        return _read_frame(X)
    if isinstance(X, np.ma.MaskedArray):
        X = np.where(X.mask, np.nan, X.data)
    if isinstance(X, list | tuple) and np.asarray(X).dtype.kind == "U":
        X = np.array(X, dtype=object)  # NumPy would turn the numbers beside text into text.
    if not (type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind == "f"):
        X = check_array(X, accept_sparse="csr", dtype=None, ensure_all_finite=False)
    X = widened(X)
    named = names is not None
    names = names or list(_positional_names(X.shape[1]))
    single = frozenset(range(X.shape[1]) if X.dtype == np.float32 else ())
    if sparse.issparse(X):
        X = sparse.csr_array(X, dtype=np.float64)
        if not X.has_canonical_format:
            X = X.copy()
            X.sum_duplicates()
    elif X.dtype.kind not in "fiub":
        columns = [read_pandas(pd.Series(X[:, j]), f"Column {n!r}") for j, n in enumerate(names)]
        return Table(names, named, len(X), columns=columns)
    return Table(names, named, X.shape[0], matrix=X, single=single)


@lru_cache(maxsize=8)
def _positional_names(width: int) -> tuple[str, ...]:
    return tuple(f"x{j}" for j in range(width))


def _read_frame(X: Data) -> Table:
    readers: list[Callable[[str], Any]]
    if isinstance(X, pd.DataFrame):
        labels = list(X.columns)
        readers = [partial(read_pandas, each) for _, each in X.items()]
    elif nw.dependencies.is_pyarrow_table(X):
        from_pandas = (X.schema.pandas_metadata or {}).get("columns", [])
        # A categorical is recorded under the type of its codes.
        declared = {each["name"] for each in from_pandas if each["numpy_type"].startswith("int")}
        labels = X.column_names
        readers = [partial(read_arrow, X[j], declared=n in declared) for j, n in enumerate(labels)]
    else:
        X = nw.from_native(X, eager_only=True)
        labels = X.columns
        readers = [partial(read_narwhals, X[name]) for name in X.columns]
    named = any(isinstance(label, str) for label in labels)
    names = names_of(labels)
    if len(set(names)) < len(names):
        repeated = listing(sorted({name for name in names if names.count(name) > 1}))
        raise ValueError(f"X has more than one column named {repeated}. Rename or drop the copies.")
    columns = [read(f"Column {name!r}") for read, name in zip(readers, names, strict=True)]
    single = frozenset(j for j, c in enumerate(columns) if getattr(c, "dtype", None) == np.float32)
    return Table(names, named, len(X), columns=columns, single=single)


def names_of(labels: list[Any]) -> list[str]:
    """Name a frame's columns. Without text they are x0, x1 and so on, by label if that is whole."""
    if any(isinstance(label, str) for label in labels):
        return [str(label) for label in labels]
    whole = all(isinstance(label, Integral) for label in labels) and len(set(labels)) == len(labels)
    return [f"x{label}" for label in (labels if whole else range(len(labels)))]


def read_vector(values: Data, label: str, n_rows: int) -> Array:
    """Read one number for each row of X. Rows match by position, whatever their index."""
    if not (type(values) is np.ndarray and values.ndim == 1 and values.dtype.kind in "fiu"):
        values = as_numbers(read_series(values, label, n_rows), label)
    if len(values) != n_rows:
        raise ValueError(
            f"{label} has {len(values):,} values but X has {n_rows:,} rows. Their lengths must "
            "be equal."
        )
    return np.asarray(values, dtype=np.float64)


def read_series(values: Data, label: str, n_rows: int) -> Any:
    """Read a value for each row, as `Table.column` gives a column."""
    refuse_dask(values, label)
    if isinstance(values, str):
        raise ValueError(
            f"{label} takes one number for each row here, not the name {values!r}. To use a "
            "column of X, name it when you create the estimator."
        )
    if isinstance(values, pd.Series):
        return read_pandas(values, label)
    if nw.dependencies.is_pyarrow_chunked_array(values):
        return read_arrow(values, label)
    if nw.dependencies.is_into_series(values):
        return read_narwhals(nw.from_native(values, series_only=True), label)
    if isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(float), np.nan)
    array = np.asarray(values)
    if array.ndim == 0 and label != "y":
        array = np.full(n_rows, array)
    if array.ndim == 2 and array.shape[1] == 1:
        array = column_or_1d(array, warn=True) if label == "y" else array[:, 0]
    if array.ndim != 1:
        raise ValueError(f"{label} should be a 1d array, but has the shape {array.shape}.")
    return read_pandas(pd.Series(array), label)
