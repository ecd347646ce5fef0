"""Read one column, from any library, as numbers or as coded levels."""

import datetime
import re
from collections.abc import Callable, Iterable
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import narwhals.stable.v1 as nw
import numpy as np
import pandas as pd

from .._typing import Array, Indices, Mask

_NUMBERS = {"floating", "integer", "mixed-integer-float", "decimal", "empty"}
_DATES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, pd.Period)
PLAIN_NUMBER = re.compile(r"\s*[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?\s*")
WRITTEN_NUMBER = re.compile(
    r"""\(? [-+\u2212]? \s? [$€£¥]? \s? [-+\u2212]?
    [.,]? \d+ (?: [.,'\u2019] \d+ | \s \d{3} )* [.,]? (?: [eE] [-+]? \d+ )?
    \s? [%$€£¥]? \)?""",
    re.VERBOSE,
)
WRITTEN_DATE = re.compile(
    r"""(?: \d{4} ([-/.]) \d{1,2} \1 \d{1,2}
    | \d{1,2} ([-/.]) \d{1,2} \2 (?: \d{4} | \d{2} )
    | \d{1,2} [-\s] MONTH [-\s] \d{2,4}
    | MONTH \s \d{1,2} ,? \s \d{4}
    ) (?: [T\s] \d{1,2} : \d{2} .* )?""".replace(
        "MONTH", r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
    ),
    re.VERBOSE | re.IGNORECASE,
)
MISSING = "(missing)"


class Coded(NamedTuple):
    """A column of levels. A code of -1 is a missing value."""

    codes: Indices
    levels: list[Any]
    kind: str
    """'text', 'boolean', 'date', 'category', or 'unordered' for categories that have no order."""
    precision: str | None = None
    """The floating-point type that the levels came in, if they did."""
    is_ordered: bool = False

    def with_gaps(self, gap: Mask | None) -> "Coded":
        """Add a last level for missing values, and put some rows in it."""
        levels = self.levels if MISSING in self.levels[-1:] else [*self.levels, MISSING]
        codes = (
            self.codes
            if gap is None
            else np.where(gap, len(levels) - 1, self.codes.astype(np.intp))
        )
        return self._replace(codes=codes, levels=levels)


def _categories(codes: Indices, levels: list[Any], kind: str, is_ordered: bool) -> Coded:
    blank = [k for k, level in enumerate(levels) if isinstance(level, str) and not level.strip()]
    return Coded(
        np.where(np.isin(codes, blank), -1, codes) if blank else codes,
        levels,
        kind,
        None,
        is_ordered,
    )


def _exact(numbers: Array, values: Callable[[], list[Any]]) -> Any:
    """Return numbers that were read as floats, or their exact values if they are long integers.

    Beyond 2**53 a float cannot tell one identifier from the next.
    """
    if not (np.isfinite(numbers).all() and np.abs(numbers).max(initial=0.0) >= 2.0**53):
        return numbers
    exact = values()
    if any(isinstance(value, float) or value != int(value) for value in exact):
        return numbers
    return np.array(list(map(int, exact)), np.int64 if np.abs(numbers).max() < 2.0**63 else object)


def widened(values: Any) -> Any:
    """Return half precision as single, since pandas and SciPy cannot work with it."""
    return values.astype(np.float32) if values.dtype == np.float16 else values


def read_pandas(series: Any, label: str) -> Any:
    """Read a pandas Series: as an array if it holds numbers, and otherwise as `Coded`."""
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "fiu":
        return widened(series.to_numpy())
    if isinstance(dtype, pd.CategoricalDtype):
        levels = [_plain(level) for level in dtype.categories.tolist()]
        return _categories(series.array.codes, levels, "category", bool(dtype.ordered))
    if isinstance(dtype, pd.ArrowDtype):
        import pyarrow as pa

        if pa.types.is_dictionary(dtype.pyarrow_dtype) or dtype.pyarrow_dtype == "string_view":
            return read_arrow(pa.chunked_array(pa.array(series.array)), label)
    if dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {label} holds complex numbers.")
    content = pd.api.types.infer_dtype(series) if dtype == np.dtype(object) else None
    if dtype.kind in "fiu" or content in _NUMBERS:
        single = getattr(dtype, "numpy_dtype", None) in (np.float16, np.float32)
        numbers = series.to_numpy(dtype=np.float32 if single else np.float64, na_value=np.nan)
        return numbers if dtype.kind == "f" else _exact(numbers, series.tolist)
    if dtype.kind == "b" or content == "boolean":
        return Coded(
            series.astype("boolean").to_numpy(np.int8, na_value=-1), [False, True], "boolean"
        )
    try:
        codes, uniques = pd.factorize(series)
    except TypeError as error:
        raise _type_error(label) from error
    return _read_objects(codes, uniques.tolist(), label)


def read_arrow(column: Any, label: str, declared: bool = False) -> Any:
    """Read an Arrow ChunkedArray.

    A dictionary is a factor. Its order counts if it is marked as ordered, or was ``declared`` by
    a pandas categorical. Otherwise the order is an accident of the encoding.
    """
    import pyarrow as pa

    if column.type == "string_view":
        column = column.cast(pa.large_string())
    if pa.types.is_float16(column.type):
        return widened(column.to_numpy())
    if not pa.types.is_dictionary(column.type):
        return read_narwhals(nw.from_native(column, series_only=True), label)
    levels: dict[Any, int] = {}
    codes = [np.empty(0, np.intp)]
    for chunk in column.chunks:  # Each may have its own dictionary, with repeats and nulls in it.
        values = chunk.dictionary.to_pandas(integer_object_nulls=True).tolist()
        recode = [-1 if pd.isna(v) else levels.setdefault(_plain(v), len(levels)) for v in values]
        indices = chunk.indices.cast(pa.int64()).fill_null(-1).to_numpy()
        codes.append(np.array([*recode, -1])[indices])
    kind = "category" if declared or column.type.ordered else "unordered"
    return _categories(np.concatenate(codes), list(levels), kind, column.type.ordered)


def _type_error(label: str) -> TypeError:
    return TypeError(f"{label}: each value in this argument must be a string or a number.")


def _read_objects(codes: Indices, values: list[Any], label: str) -> Any:
    """Decide from the distinct values of a column whether it is numbers or text."""
    kinds = set(map(type, values))
    if any(issubclass(kind, _DATES) for kind in kinds):
        return Coded(codes, values, "date")
    if all(issubclass(kind, Real | Decimal) for kind in kinds):
        numbers = np.array([*values, np.nan], dtype=np.float64)[codes]
        return _exact(numbers, lambda: [values[code] for code in codes])
    if any(issubclass(kind, list | dict | np.ndarray) for kind in kinds):
        raise _type_error(label)
    if kinds == {str} and all(map(str.strip, values)):  # There is nothing to merge or to blank.
        return Coded(codes.astype(np.min_scalar_type(-len(values) - 1)), values, "text")
    texts = [value.decode() if isinstance(value, bytes) else str(value) for value in values]
    # A blank cell is a missing value; the number 1 and the text "1" are one level.
    recode, levels = pd.factorize(np.array([t if t.strip() else None for t in texts], object))
    recode = np.append(recode, -1).astype(np.min_scalar_type(-len(levels) - 1))
    return Coded(recode[codes], levels.tolist(), "text")


def read_narwhals(series: Any, label: str) -> Any:
    """Read a narwhals Series, as `read_pandas` does."""
    dtype = series.dtype
    if dtype.is_numeric():
        narrow = dtype.is_integer() and dtype not in (nw.Int128, nw.UInt128)
        if dtype.is_float() or (narrow and not series.null_count()):
            return widened(series.to_numpy())
        return _exact(series.cast(nw.Float64).to_numpy(), series.to_list)
    if dtype == nw.Boolean:
        return Coded(series.cast(nw.Int8).fill_null(-1).to_numpy(), [False, True], "boolean")
    if dtype not in (nw.String, nw.Categorical, nw.Enum):
        # As objects, the two moments of an hour that the clocks repeat would count as one.
        kind = None if getattr(dtype, "time_zone", None) else object
        return read_pandas(pd.Series(series.to_list(), dtype=kind), label)
    text = series.cast(nw.String)
    declared = (
        series.to_native().dtype.categories if dtype == nw.Enum else text.drop_nulls().unique()
    )
    levels = declared.to_list()
    codes = np.full(len(text), -1)
    if levels:
        numbers = text.replace_strict(levels, range(len(levels)), return_dtype=nw.Int32)
        codes = numbers.fill_null(-1).to_numpy()
    if dtype == nw.String:
        return _read_objects(codes, levels, label)
    return _categories(
        codes, levels, "category" if dtype == nw.Enum else "unordered", dtype == nw.Enum
    )


def _plain(level: Any) -> Any:
    """Keep a level as a built-in value, so that a saved model needs no other class."""
    level = level.item() if isinstance(level, np.generic) else level
    return level if type(level) in (str, int, float, bool) else str(level)


def date_error(label: str) -> ValueError:
    """Return the error for a column of dates."""
    return ValueError(
        f"{label} holds dates, times or durations. Turn it into a number, such as years since "
        "the start, or into a factor, such as the month's name. A formula reads a column from "
        "pandas.to_datetime as its days since 1970."
    )


def as_days(dates: Any, label: str) -> Array:
    """Return dates as days since 1970, by their own clock, and durations as days."""
    values = pd.Index(list(dates))
    try:
        if isinstance(values, pd.PeriodIndex):
            values = values.to_timestamp()
        if not isinstance(values, pd.TimedeltaIndex):
            values = pd.DatetimeIndex(values).tz_localize(None) - pd.Timestamp(0).as_unit("s")
    except (TypeError, ValueError):
        raise date_error(label) from None
    return np.asarray(values / pd.Timedelta(days=1), np.float64)


def as_numbers(column: Any, label: str, dates: bool = False) -> Any:
    """Return a column that has to be numeric, with NaN where a value is missing."""
    if not isinstance(column, Coded):
        return column.astype(np.float64) if column.dtype == object else column
    if column.kind == "date" and dates:
        return np.append(as_days(column.levels, label), np.nan)[column.codes]
    if column.kind == "date":
        raise date_error(label)
    text = [level for level in column.levels if isinstance(level, str)]
    if text:
        example = next((t for t in text if not PLAIN_NUMBER.fullmatch(t)), text[0])
        raise ValueError(
            f"{label} must hold numbers, but holds text such as {example!r}. {conversion(text)}"
        )
    return np.array([*column.levels, np.nan], dtype=np.float64)[column.codes]


def conversion(texts: Iterable[str]) -> str:
    """Say how to turn some text into numbers."""
    odd = [text.strip() for text in texts if not PLAIN_NUMBER.fullmatch(text)]
    marked = [text for text in odd if re.search(r"\d", text)]
    if not odd:
        return "Convert it with pandas.to_numeric(column)."
    if any(not WRITTEN_NUMBER.fullmatch(text) or "(" in text for text in marked):
        return "Replace such text by the number that it stands for, then use pandas.to_numeric."
    if not marked:
        return "pandas.to_numeric(column, errors='coerce') turns such text into missing values."
    call = "pandas.to_numeric(column.astype(str){}, errors='coerce')".format
    signs = ".str.replace('\u2212', '-')" if any("\u2212" in text for text in marked) else ""
    point = call(signs + ".str.replace('[^0-9.eE-]', '', regex=True)")
    comma = call(signs + ".str.replace('[^0-9,eE-]', '', regex=True).str.replace(',', '.')")
    if not any("," in text or text.count(".") > 1 for text in marked):
        return f"Convert it with {point}."
    return (
        f"If commas separate thousands, convert it with {point}. If the decimal mark is a comma, "
        f"use {comma}. Or read the file with thousands= and decimal=."
    )
