"""Look over training data once, part by part, for what has to be known before encoding it."""

from collections import Counter
from dataclasses import field, fields
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from .._backends.design import add
from .._backends.rows import Span
from .._records import cached_property, record
from .._typing import Array, Data, Mask
from .columns import Labelled, Table, read_vector
from .faults import SCALER, Faults
from .ranges import Ranges
from .series import MISSING, Coded, as_numbers
from .weights import WeightClues

MAX_COEFFICIENTS = 10_000
CLUSTER_ROLES = "cluster", "second cluster"
LABEL_ROLES = *CLUSTER_ROLES, "strata"
# A row counts only if it is above these.
_FLOORS = {"sample_weight": 0.0, "exposure": 0.0, "offset": -np.inf}
_NOT_NEGATIVE = {
    "sample_weight": "A weight cannot be negative.",
    "exposure": f"An exposure cannot be negative. {SCALER}",
}


@record
class Chunk:
    """Consecutive rows as the user gave them: all of X, or one of its partitions."""

    table: Table
    roles: dict[str, int]
    vectors: dict[str, Array]
    """Those of y, sample_weight, exposure and offset that were given."""
    columns: dict[str, str]
    """The names of the columns that any of them came from."""
    lost: dict[str, Mask] = field(default_factory=dict)
    """By column, the rows that are left out because it is missing."""

    @staticmethod
    def read(table: Table, roles: dict[str, int], given: dict[str, Data]) -> "Chunk":
        """Gather the vectors from X's columns and from the arguments."""
        vectors, columns = {}, {}
        for role, values in given.items():
            if role in roles and values is not None:
                raise ValueError(
                    f"The {role} is given twice: as the column {table.names[roles[role]]!r} of X "
                    "and as an argument. Keep one."
                )
            if role in roles:
                columns[role] = table.names[roles[role]]
                values = as_numbers(table.column(roles[role]), _label(role, columns))
            elif isinstance(values, Labelled):
                values, (columns[role],) = values
            if values is not None:
                vectors[role] = read_vector(values, _label(role, columns), table.n_rows)
        return Chunk(table, roles, vectors, columns)

    @cached_property
    def spans(self) -> dict[str, Span]:
        """The span of each vector."""
        return {role: Span.of(values) for role, values in self.vectors.items()}

    @cached_property
    def incomplete(self) -> Any:
        """A mask of the rows that are left out for missing values, or None if there are none."""
        return np.logical_or.reduce(list(self.lost.values())) if self.lost else None

    @cached_property
    def weightless(self) -> Mask | None:
        """The rows whose weight is 0, or None if there are none."""
        if "sample_weight" not in self.vectors or self.spans["sample_weight"].low > 0:
            return None
        return self.vectors["sample_weight"] == 0

    @cached_property
    def kept(self) -> Mask | None:
        """The rows that are complete and have both weight and exposure, or None if all are."""
        tests = [
            self.vectors[role] > floor
            for role, floor in _FLOORS.items()
            if role in self.spans and not self.spans[role].low > floor
        ]
        tests += [~self.incomplete] if self.lost else []
        return np.logical_and.reduce(tests) if tests else None

    @cached_property
    def sizes(self) -> Array | None:
        """Each row's whole exposure times its weight, or None if it has neither."""
        factors = [
            self.vectors[role] for role in ("exposure", "sample_weight") if role in self.vectors
        ]
        if "offset" in self.vectors:
            factors.append(np.exp(np.minimum(self.vectors["offset"], 500)))
        return reduce(np.multiply, factors) if factors else None

    def of_kept(self, values: Any) -> Any:
        """Select the kept rows of an array."""
        return values if self.kept is None else values[self.kept]

    def faults(self, columns: list[int]) -> Faults:
        """Look for missing, infinite and impossible values, in the vectors and some columns."""
        faults = Faults(self.table.n_rows)
        vectors = self.vectors
        label = {role: _label(role, self.columns) for role in vectors}
        for role, remedy in _NOT_NEGATIVE.items():
            if role in vectors:
                faults.check_amounts(vectors[role], self.spans[role], label[role], remedy)
        if "offset" in vectors:
            faults.check_offset(vectors["offset"], self.spans["offset"], label["offset"])
        if "zero_offset" in vectors:
            faults.check_finite(self.of_kept(vectors["zero_offset"]), "The zero part's offset")
        if "y" in vectors:
            self._check_events(faults, label)
        faults.check_columns(self.table, columns)
        return faults

    def _check_events(self, faults: Faults, label: dict[str, str]) -> None:
        y = self.vectors["y"]
        weight = self.vectors.get("sample_weight")
        span = self.spans["y"]
        lost = "events without exposure"
        if self.kept is not None and weight is not None:
            # A rate over an exposure of zero is NaN without events, and infinite with them.
            remedy = "The rate is infinite and sample_weight is 0. Correct or drop those rows."
            faults.note((weight == 0) & (y == np.inf), label["y"], lost, remedy)
            y = np.where((weight == 0) & ~(y < 0), 0.0, y)
        faults.check_amounts(y, span, label["y"], "Counts cannot be negative.")
        for role, nothing in (("exposure", 0.0), ("offset", -np.inf)):
            if self.kept is not None and role in self.vectors:
                remedy = f"Events need a positive exposure. Correct or drop those rows. {SCALER}"
                faults.note((self.vectors[role] == nothing) & (y > 0), label[role], lost, remedy)

    def labels(self, position: int) -> "pd.Index[Any]":
        """Return a column's value in each kept row."""
        column = self.table.column(position)
        if isinstance(column, Coded):
            return pd.Index(column.levels).take(self.of_kept(column.codes))
        return pd.Index(self.of_kept(column))

    def cluster_labels(self) -> list["pd.Index[Any]"]:
        """Return the cluster of each kept row, for each way of clustering."""
        return [self.labels(self.roles[role]) for role in CLUSTER_ROLES if role in self.roles]


def log_exposure(vectors: dict[str, Array], rows: Any, n_rows: int) -> Array:
    """Return the whole offset of some rows: the log of the exposure, plus the offset."""
    offset = vectors["offset"][rows] if "offset" in vectors else None
    if "exposure" not in vectors:
        return np.zeros(n_rows) if offset is None else offset
    with np.errstate(divide="ignore"):
        logged = np.log(vectors["exposure"][rows])
    return logged if offset is None else logged + offset


def _label(role: str, columns: dict[str, str]) -> str:
    return f"The {role} column {columns[role]!r}" if role in columns else role


@record
class Levels:
    """The levels of a column, in the order in which they are declared, with their row counts."""

    kind: str
    rows: dict[Any, float]
    weights: dict[Any, float]
    exposures: dict[Any, float]
    precision: str | None
    is_ordered: bool

    @staticmethod
    def of(column: Coded, chunk: Chunk) -> "Levels":
        """Count the kept rows of each level. An ID column is counted only as far as the limit."""
        counts = np.bincount(chunk.of_kept(column.codes), minlength=len(column.levels))
        listed = np.arange(len(counts))
        if len(counts) > MAX_COEFFICIENTS:
            listed = np.flatnonzero(counts)[: MAX_COEFFICIENTS + 2]

        def totals(values: Array | None) -> dict[Any, float]:
            sums: Any = counts
            if values is not None:
                sums = np.bincount(chunk.of_kept(column.codes), chunk.of_kept(values), len(counts))
            return {column.levels[k]: float(sums[k]) for k in listed}

        weights = totals(chunk.vectors.get("sample_weight"))
        return Levels(
            column.kind,
            totals(None),
            weights,
            totals(chunk.sizes),
            column.precision,
            column.is_ordered,
        )

    def __add__(self, other: "Levels") -> "Levels":
        if sum(map(bool, self.rows.values())) > MAX_COEFFICIENTS + 1:
            return self
        pairs = (
            (self.rows, other.rows),
            (self.weights, other.weights),
            (self.exposures, other.exposures),
        )
        rows, weights, exposures = ({k: a.get(k, 0) + b.get(k, 0) for k in a | b} for a, b in pairs)
        mine, theirs = ([k for k in each.rows if k != MISSING] for each in (self, other))
        agree = self.kind == other.kind and mine == theirs
        # Partitions that declare different categories give them no common order.
        unordered = "unordered" in (self.kind, other.kind) or (
            self.kind == "category" and not agree
        )
        return Levels(
            "unordered" if unordered else self.kind,
            rows,
            weights,
            exposures,
            self.precision,
            self.is_ordered,
        )


@record
class Scan:
    """What some training rows hold. Adding two scans joins their rows, in order."""

    faults: Faults
    n_kept: int = 0
    levels: tuple[Levels | None, ...] | None = None
    """An entry for each column of X: None unless it is a factor."""
    ranges: Ranges | None = None
    clues: WeightClues | None = None
    y: Span | None = None
    offset_moments: Array | None = None
    log_exposure: Span | None = None
    offset_less_exposure: Span | None = None
    offset: Span | None = None
    log_weight: Span | None = None
    log_weight_less_offset: Span | None = None
    """Against the whole offset, if there is an exposure or an offset."""
    clusters: tuple["pd.Index[Any]", ...] = ()
    """The distinct labels, for each way of clustering."""
    single: frozenset[int] = frozenset()
    n_incomplete: int = 0
    lost: Counter[str] | None = None
    """By column, the number of rows that are left out because it is missing."""
    gaps: Counter[str] | None = None
    """By column, the number of kept rows in which it is missing."""

    @staticmethod
    def of(chunk: Chunk) -> "Scan":
        """Scan one chunk."""
        table = chunk.table
        vectors = {j for role, j in chunk.roles.items() if role not in LABEL_ROLES}
        ranges = Ranges.of(table, chunk.kept)
        # Finite limits clear a column without a second read.
        cleared = ranges.are_finite.tolist() if chunk.kept is None else [False] * len(table.names)
        faults = chunk.faults([j for j, ok in enumerate(cleared) if not (ok or j in vectors)])
        if faults.found or not table.n_rows:
            return Scan(faults)
        levels: list[Levels | None] = [None] * len(table.names)
        for j, column in enumerate(table.columns or []):
            if isinstance(column, Coded) and j not in chunk.roles.values():
                gap = table.gap_in([table.names[j]])
                levels[j] = Levels.of(
                    column if table.gaps is None else column.with_gaps(gap), chunk
                )
        kept = {role: chunk.of_kept(values) for role, values in chunk.vectors.items()}
        y = kept["y"]
        offset = kept.get("offset")
        found: dict[str, Any] = {"single": table.single, "ranges": ranges}
        found["y"] = chunk.spans["y"] if chunk.kept is None else Span.of(y)
        if chunk.lost:
            weighted = True if chunk.weightless is None else ~chunk.weightless
            found["n_incomplete"] = int((chunk.incomplete & weighted).sum())
            found["lost"] = +Counter({k: int((v & weighted).sum()) for k, v in chunk.lost.items()})
        if table.gaps:
            found["gaps"] = +Counter(
                {k: int(chunk.of_kept(v).sum()) for k, v in table.gaps.items()}
            )
        if offset is not None:
            found["offset"] = Span.of(offset)
        if "sample_weight" in kept:
            found["clues"] = WeightClues.of(
                y, kept["sample_weight"], chunk.vectors["sample_weight"]
            )
            if offset is not None or "exposure" in kept:
                logged = np.log(kept["sample_weight"])
                found["log_weight"] = Span.of(logged)
                found["log_weight_less_offset"] = Span.of(
                    logged - log_exposure(kept, slice(None), len(y))
                )
        if "offset" in chunk.columns and np.isfinite(chunk.vectors["offset"]).all():
            column = chunk.vectors["offset"]
            found["offset_moments"] = np.array([column.sum(), column @ column])
        if offset is not None and "exposure" in kept:
            found["log_exposure"] = Span.of(np.log(kept["exposure"]))
            found["offset_less_exposure"] = Span.of(offset - np.log(kept["exposure"]))
        if "cluster" in chunk.roles:
            found["clusters"] = tuple(each.unique() for each in chunk.cluster_labels())
        return Scan(faults, len(y), tuple(levels), **found)

    def __add__(self, later: "Scan") -> "Scan":
        names = [item.name for item in fields(self) if item.name not in ("clusters", "single")]
        joined = {name: add(getattr(self, name), getattr(later, name)) for name in names}
        clusters = self.clusters or later.clusters
        if self.clusters and later.clusters:
            pairs = zip(self.clusters, later.clusters, strict=True)
            clusters = tuple(first.append(second).unique() for first, second in pairs)
        return Scan(**joined, clusters=clusters, single=self.single | later.single)

    def check(self, columns: dict[str, str]) -> None:
        """Raise a ValueError if no model can be fitted to these rows."""
        self.faults.raise_first()
        n = self.faults.n_rows
        if not n:
            raise ValueError("X has 0 samples (rows), and a fit needs at least one.")
        if self.lost and not self.n_kept:
            raise ValueError(
                f"No row is complete, and most lack {self.lost.most_common(1)[0][0]!r}. Leave that "
                "column out, or set handle_missing='indicate'."
            )
        if self.y is None or not self.n_kept:
            raise ValueError("Every row has zero sample_weight or zero exposure: none is left.")
        if self.offset_moments is not None:
            total, squares = self.offset_moments
            if abs(total) < 1e-5 * n and min(abs(squares - n), abs(squares - n + 1)) < 1e-5 * n:
                raise ValueError(
                    f"The offset column {columns['offset']!r} has mean 0 and standard "
                    f"deviation 1, so it is no longer the log of an exposure. {SCALER}"
                )
        if self.offset is not None and self.offset.high - self.offset.low > 500:
            raise ValueError(
                f"{_label('offset', columns)} runs from {self.offset.low:g} to "
                f"{self.offset.high:g}, which cannot be meant: an offset is on the log scale. For "
                "a population or a time, use exposure= instead."
            )
        gap, exposure = self.offset_less_exposure, self.log_exposure
        if gap is not None and exposure is not None and is_repeat(exposure, gap):
            raise ValueError("The exposure is given twice: the offset is its logarithm. Keep one.")


def is_repeat(log_exposure: Span, gap: Span) -> bool:
    """Tell whether an offset, which differs from the log exposure by ``gap``, says it again."""
    if not gap.high - gap.low < 1e-5:
        return False
    varies = log_exposure.high - log_exposure.low > 1e-3
    return varies or (abs(gap.high) < 1e-5 and log_exposure.high != 0)
