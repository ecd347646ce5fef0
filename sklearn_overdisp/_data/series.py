"""Read one column, from any library, as numbers or as coded levels."""

import datetime
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import narwhals.stable.v1 as nw
import numpy as np
import pandas as pd

from .._typing import Indices

_NUMBERS = {"floating", "integer", "mixed-integer-float", "decimal", "empty"}
_DATES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, pd.Period)


class Coded(NamedTuple):
    """A column of levels. A code of -1 is a missing value."""

    codes: Indices
    levels: list[Any]
    kind: str
    """'text', 'boolean', 'date', 'category', or 'unordered' for categories that have no order."""


def _categories(codes: Indices, levels: list[Any], kind: str) -> Coded:
    blank = [k for k, level in enumerate(levels) if isinstance(level, str) and not level.strip()]
    return Coded(np.where(np.isin(codes, blank), -1, codes) if blank else codes, levels, kind)


def read_pandas(series: Any, label: str) -> Any:
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "fiu":
        return series.to_numpy()
    if isinstance(dtype, pd.CategoricalDtype):
        levels = [_plain(level) for level in dtype.categories.tolist()]
        return _categories(series.array.codes, levels, "category")
    if dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {label} holds complex numbers.")
    content = pd.api.types.infer_dtype(series) if dtype == np.dtype(object) else None
    if dtype.kind in "fiu" or content in _NUMBERS:
        single = getattr(dtype, "numpy_dtype", None) == np.float32
        return series.to_numpy(dtype=np.float32 if single else np.float64, na_value=np.nan)
    if dtype.kind == "b" or content == "boolean":
        return Coded(series.to_numpy(dtype=np.int8, na_value=-1), [False, True], "boolean")
    if isinstance(dtype, pd.ArrowDtype) and hasattr(dtype.pyarrow_dtype, "index_type"):
        return read_narwhals(nw.from_native(series, series_only=True), label)
    try:
        codes, uniques = pd.factorize(series)
    except TypeError as error:
        raise _type_error(label) from error
    return _read_objects(codes, uniques.tolist(), label)


def _type_error(label: str) -> TypeError:
    return TypeError(f"{label}: each value in this argument must be a string or a number.")


def _read_objects(codes: Indices, values: list[Any], label: str) -> Any:
    """Decide from the distinct values of a column whether it is numbers or text."""
    kinds = set(map(type, values))
    if any(issubclass(kind, _DATES) for kind in kinds):
        return Coded(codes, values, "date")
    if all(issubclass(kind, Real | Decimal) for kind in kinds):
        return np.array([*values, np.nan], dtype=np.float64)[codes]
    if any(issubclass(kind, list | dict | np.ndarray) for kind in kinds):
        raise _type_error(label)
    texts = [value.decode() if isinstance(value, bytes) else str(value) for value in values]
    # A blank cell is a missing value; the number 1 and the text "1" are one level.
    recode, levels = pd.factorize(np.array([t if t.strip() else None for t in texts], object))
    recode = np.append(recode, -1).astype(np.min_scalar_type(-len(levels) - 1))
    return Coded(recode[codes], levels.tolist(), "text")


def read_narwhals(series: Any, label: str) -> Any:
    dtype = series.dtype
    if dtype.is_numeric():
        native = dtype.is_float() or (dtype.is_integer() and not series.null_count())
        return (series if native else series.cast(nw.Float64)).to_numpy()
    if dtype == nw.Boolean:
        return Coded(series.cast(nw.Int8).fill_null(-1).to_numpy(), [False, True], "boolean")
    if dtype not in (nw.String, nw.Categorical, nw.Enum):
        return read_pandas(pd.Series(series.to_list(), dtype=object), label)
    text = series.cast(nw.String)
    declared = series.cat.get_categories() if dtype == nw.Enum else text.drop_nulls().unique()
    levels = declared.to_list()
    codes = np.full(len(text), -1)
    if levels:
        numbers = text.replace_strict(levels, range(len(levels)), return_dtype=nw.Int32)
        codes = numbers.fill_null(-1).to_numpy()
    if dtype == nw.String:
        return _read_objects(codes, levels, label)
    return _categories(codes, levels, "category" if dtype == nw.Enum else "unordered")


def _plain(level: Any) -> Any:
    """Keep a level as a built-in value, so that a saved model needs no other class."""
    level = level.item() if isinstance(level, np.generic) else level
    return level if type(level) in (str, int, float, bool) else str(level)


def date_error(label: str) -> ValueError:
    """Return the error for a column of dates."""
    return ValueError(
        f"{label} holds dates, times or durations. Turn it into a number, such as years since "
        "the start, or into a factor, such as the month's name."
    )


def as_numbers(column: Any, label: str) -> Any:
    """Return a column that has to be numeric, with NaN where a value is missing."""
    if not isinstance(column, Coded):
        return column
    if column.kind == "date":
        raise date_error(label)
    text = [level for level in column.levels if isinstance(level, str)]
    if text:
        example = next((t for t in text if not t.replace(".", "", 1).isdigit()), text[0])
        raise ValueError(
            f"{label} must hold numbers, but holds text such as {example!r}. Convert it, for "
            "example with pandas.to_numeric."
        )
    return np.array([*column.levels, np.nan], dtype=np.float64)[column.codes]
