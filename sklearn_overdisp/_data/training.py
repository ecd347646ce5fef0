"""Turn what ``fit`` was given into blocks of rows."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import pandas as pd

from .._backends.design import TinyDesign
from .._backends.rows import BLOCK_ROWS, Block, MemoryRows, Rows, cut, for_each
from .._families.counts import Counts
from .._records import record
from .._typing import Data
from .columns import read_table
from .faults import Faults
from .headers import find_roles
from .schema import Schema
from .survey import CLUSTER_ROLES, Chunk, Survey, log_exposure
from .weights import WeightClues, read_weights, refuse_twice


@record
class Encoder:
    """Turns chunks into blocks, all in the same way."""

    schema: Schema
    weights_are_exposure: bool
    round_counts: bool
    clusters: Sequence[Any] = ()
    """An index of the clusters' labels, for each way of clustering."""

    def __call__(self, chunk: Chunk, most_rows: int = BLOCK_ROWS) -> MemoryRows:
        """Encode the rows that have weight and exposure."""
        design = self.schema.encode(chunk.table, chunk.kept)
        clusters = None
        if self.clusters:
            clusters = np.zeros((design.n_rows, len(self.clusters)), np.intp)
            at = slice(None) if chunk.kept is None else chunk.kept
            for k, labels in enumerate(chunk.cluster_labels()):
                clusters[at, k] = self.clusters[k].get_indexer(labels)
        spans, zero_offset = cut(design, most_rows), chunk.vectors.get("zero_offset")

        def block(span: slice) -> Block:
            rows: Any = span
            if chunk.kept is not None and not chunk.kept[span].all():
                rows = span.start + np.flatnonzero(chunk.kept[span])
            y = chunk.vectors["y"][rows]
            part = design if len(y) == design.n_rows else design.take(rows)
            offset = log_exposure(chunk.vectors, rows, len(y))
            weight = (
                chunk.vectors["sample_weight"][rows] if "sample_weight" in chunk.vectors else None
            )
            if weight is not None and self.weights_are_exposure:
                y, offset, weight = y * weight, np.log(weight), None
                y = np.round(y) if self.round_counts else y
            part = TinyDesign.of(part.load()) if len(spans) == 1 else part
            counts = Counts(np.ascontiguousarray(y), weight)
            return Block(
                part,
                counts,
                offset,
                None if clusters is None else clusters[rows],
                None if zero_offset is None else zero_offset[rows],
            )

        return MemoryRows(design.layout, for_each(block, spans))


Amend = Callable[[Chunk], Chunk]
"""Adds the offsets of a formula."""


class Source(Protocol):
    """Training data that can be read more than once."""

    head: Chunk
    """Some rows or none, for the names and roles of the columns."""

    most_gathered: float
    """How many rows may be brought together in one place."""

    def sum(self, function: Callable[[Chunk], Any]) -> Any:
        """Apply a function to every chunk and `add` the results; None if there are none."""

    def rows(self, encoder: Encoder, n_rows: int) -> Rows:
        """Return the rows in blocks."""


class MemorySource:
    """Training data in memory."""

    most_gathered = np.inf

    def __init__(self, X: Data, keys: dict[str, Any], given: dict[str, Data], amend: Amend) -> None:
        table = read_table(X)
        self.head = amend(Chunk.read(table, find_roles(keys, table.names, table.named), given))

    def sum(self, function: Callable[[Chunk], Any]) -> Any:
        """Apply a function to the only chunk."""
        return function(self.head)

    def rows(self, encoder: Encoder, n_rows: int) -> Rows:
        """Return the rows in blocks."""
        return encoder(self.head)


@record
class Training:
    """Checked training data, and how it was read."""

    rows: Rows
    schema: Schema
    weight_kind: str
    given: dict[str, str | None]
    """Those of sample_weight, exposure and offset that were given, with their columns' names."""
    round_counts: bool
    clues: WeightClues | None
    doubt: str
    """A warning about the reading of the weights, if one is due."""
    ranges: dict[int, tuple[float, float]]
    """The least and the greatest value of each column that the terms read as a number."""

    @property
    def n_obs(self) -> float:
        """The number of observations, for degrees of freedom."""
        return observations(self.rows, self.weight_kind)


def observations(rows: Rows, weight_kind: str) -> float:
    """Return the number of observations that some rows stand for."""
    return rows.totals.weight if weight_kind == "frequency" else rows.totals.n_rows


def prepare(
    source: Source, weight_kind: str, build: Callable[[Source, Survey], Schema]
) -> Training:
    """Check the data, settle how to read it, and cut it into blocks."""
    head, survey = source.head, source.sum(Survey.of) or Survey(Faults(0))
    survey.check(head.columns)
    given = {
        role: head.columns.get(role) for role in head.vectors if role not in ("y", "zero_offset")
    }
    assert survey.y is not None
    assert survey.ranges is not None
    if weight_kind == "auto" and not survey.y.high:  # Zeros are fitted alike under any reading.
        weight_kind = "prior"
    if weight_kind == "auto" and survey.log_weight and survey.log_weight_less_offset:
        refuse_twice(survey.log_weight, survey.log_weight_less_offset)
    exposed = "exposure" in given or "offset" in given
    weight_kind, doubt = read_weights(weight_kind, survey.clues, exposed)
    schema, clusters = build(source, survey), []
    for role, labels in zip(CLUSTER_ROLES, survey.clusters, strict=False):
        if len(labels) == 1:
            name = schema.names[schema.roles[role]]
            raise ValueError(f"The cluster column {name!r} has one value, and needs at least two.")
        clusters.append(pd.Index(sorted(labels, key=str)))
    whole = survey.clues is not None and survey.clues.whole_products
    rows = source.rows(Encoder(schema, weight_kind == "exposure", whole, clusters), survey.n_kept)
    low, high = survey.ranges.low.tolist(), survey.ranges.high.tolist()
    ranges = {j: (low[j], high[j]) for j in schema.quantities() if low[j] <= high[j]}
    return Training(rows, schema, weight_kind, given, whole, survey.clues, doubt, ranges)
