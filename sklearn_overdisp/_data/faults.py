"""Find bad values, and report how many there are and where the first one is."""

import math
from dataclasses import dataclass, field

import numpy as np
from scipy import sparse

from .._backends.rows import Span, for_each
from .._typing import Array, Data, Mask
from .._warnings import counted
from .columns import Table
from .series import Coded

SCALER = (
    "If a scaler or another step of a pipeline changed the column, wrap the pipeline in "
    "ExposureRegressor, which takes the column out first."
)
_MISSING = (
    "missing values (NaN, None or blank)",
    "Drop those rows or fill them in. Or set handle_missing='drop' to leave them out, or "
    "'indicate' to give a predictor's gaps a coefficient of their own.",
)
_INFINITE = ("infinite values", "Drop those rows or correct them.")


@dataclass
class Faults:
    """The bad values in consecutive rows. Adding two joins them, in the order of their rows."""

    n_rows: int
    found: dict[tuple[str, str, str], tuple[int, int]] = field(default_factory=dict)

    def __add__(self, later: "Faults") -> "Faults":
        found = dict(self.found)
        for key, (count, first) in later.found.items():
            before, first = found.get(key, (0, first + self.n_rows))
            found[key] = before + count, first
        return Faults(self.n_rows + later.n_rows, found)

    def note(self, rows: Mask, label: str, problem: str, remedy: str) -> None:
        """Record the rows that have a problem, if any do."""
        if rows.any():
            self.found[label, problem, remedy] = int(rows.sum()), int(rows.argmax())

    def raise_first(self, within: str = "") -> None:
        """Raise a ValueError if anything was found."""
        if not self.found:
            return
        missing_first = sorted(self.found.items(), key=lambda item: item[0][1:] != _MISSING)
        for (label, problem, remedy), (count, first) in missing_first:
            others = [
                f"{other[0].lower()}{other[1:]} ({counted(rows, 'row')})"
                for (other, its_problem, _), (rows, _) in self.found.items()
                if its_problem == problem and other != label
            ]
            also = f"The same goes for {', '.join(others)}. " if others else ""
            raise ValueError(
                f"{label} has {problem} in {counted(count, 'row')}; the first is row "
                f"{first}{within} (counting from 0). {also}{remedy}"
            )

    def check_finite(self, values: Array, label: str) -> None:
        """Look for missing and infinite values."""
        self.note(np.isnan(values), label, *_MISSING)
        self.note(np.isinf(values), label, *_INFINITE)

    def check_amounts(self, values: Array, span: Span, label: str, remedy: str) -> None:
        """Look for anything but finite numbers that are not negative."""
        if not (span.low >= 0 and span.high < np.inf):
            self.check_finite(values, label)
            self.note(values < 0, label, "negative values", remedy)

    def check_offset(self, values: Array, span: Span, label: str) -> None:
        """Check an offset. Minus infinity is an exposure of zero."""
        if not span.high < np.inf:
            self.check_finite(np.maximum(values, 0.0), label)

    def check_columns(self, table: Table, positions: list[int]) -> None:
        """Look for missing and infinite values in columns of X."""
        if table.columns is None and positions:
            if looks_finite(table.matrix):
                return
            if sparse.issparse(table.matrix):
                bad = set(table.matrix.indices[~np.isfinite(table.matrix.data)].tolist())
                positions = [j for j in positions if j in bad]
        for j in positions:
            column = table.column(j)
            label = f"Column {table.names[j]!r}"
            if isinstance(column, Coded):
                self.note(column.codes < 0, label, *_MISSING)
            elif not looks_finite(column):
                self.check_finite(column, label)


def looks_finite(values: Data) -> bool:
    """Clear an array in one read and with no copy. An overflow gives a harmless false alarm."""
    if values.dtype.kind != "f":
        return True
    values = values.data if sparse.issparse(values) else values
    values = values.T if values.flags.f_contiguous else values

    def is_finite(part: Array) -> bool:
        with np.errstate(all="ignore"):
            flat = part.reshape(-1) if part.flags.c_contiguous else None
            return math.isfinite(part.sum() if flat is None else flat.dot(flat))

    if values.size < 1_000_000:
        return is_finite(values)
    return all(for_each(is_finite, np.array_split(values, 8)))
