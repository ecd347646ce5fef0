"""Turn what ``fit`` was given into a schema and blocks of rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .._backends.design import TinyDesign
from .._backends.rows import BLOCK_ROWS, Block, MemoryRows, Rows, cut, for_each
from .._data.faults import Faults
from .._data.levels import warn_of_look_alikes
from .._data.sample_design import SampleDesign
from .._data.scan import CLUSTER_ROLES, Chunk, Scan, log_exposure
from .._data.sources import Source
from .._data.weights import WeightClues, read_weights, refuse_twice
from .._families.response import Counts
from .._formula.formula import Formula
from .._records import cached_property, record
from .learning import Settings, learn_schema
from .monotone import Monotone, constraints_of, could_turn
from .schema import Schema


@record
class Encoder:
    """Turns chunks into blocks, all in the same way."""

    schema: Schema
    weight_kind: str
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
        spans = cut(design, most_rows)
        zero_offset = chunk.vectors.get("zero_offset")

        weights = chunk.vectors.get("sample_weight")
        if weights is not None and self.weight_kind == "survey":  # No result is to have their unit.
            weights = weights / chunk.of_kept(weights).mean()

        def block(span: slice) -> Block:
            rows: Any = span
            if chunk.kept is not None and not chunk.kept[span].all():
                rows = span.start + np.flatnonzero(chunk.kept[span])
            y = chunk.vectors["y"][rows]
            part = design if len(y) == design.n_rows else design.take(rows)
            offset = log_exposure(chunk.vectors, rows, len(y))
            weight = None if weights is None else weights[rows]
            if weight is not None and self.weight_kind == "exposure":
                y = y * weight
                offset = np.log(weight)
                weight = None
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
    ranges: dict[str, tuple[float, float]]
    """The least and the greatest value of each numeric predictor."""
    has_events: bool
    left_out: tuple[int, dict[str, int]]
    """The number of incomplete rows, in all and by column."""
    head: Chunk
    """The rows as they were given, if they are in memory."""
    formula: Formula
    directions: dict[str, int]
    """The way in which the rate must go along each column that is constrained."""

    @cached_property
    def monotone(self) -> list[Monotone]:
        """The inequalities that say so."""
        return constraints_of(self.schema, self.head, self.directions)

    @cached_property
    def design(self) -> SampleDesign | None:
        """How the rows were drawn, if they are a survey's."""
        return SampleDesign.of(self.head) if self.weight_kind == "survey" else None

    @property
    def n_obs(self) -> float:
        """The number of observations, for degrees of freedom."""
        return observations(self.rows, self.weight_kind)


def observations(rows: Rows, weight_kind: str) -> float:
    """Return the number of observations that some rows stand for."""
    return rows.totals.n_obs(weight_kind == "frequency")


def prepare(source: Source, formula: Formula, weight_kind: str, settings: Settings) -> Training:
    """Check the data, settle how to read it, learn the terms, and cut the rows into blocks."""
    head = source.head
    scan: Any = source.sum(Scan.of) or Scan(Faults(0))
    scan.check(head.columns)
    given = {
        role: head.columns.get(role) for role in head.vectors if role not in ("y", "zero_offset")
    }
    if weight_kind == "auto" and not scan.y.high:  # Zeros are fitted alike under any reading.
        weight_kind = "prior"
    if weight_kind == "auto" and scan.log_weight and scan.log_weight_less_offset:
        refuse_twice(scan.log_weight, scan.log_weight_less_offset)
    weight_kind, doubt = read_weights(
        weight_kind, scan.clues, "exposure" in given or "offset" in given
    )
    schema = learn_schema(formula, source, scan, weight_kind == "frequency", settings)
    for role, labels in zip(CLUSTER_ROLES, scan.clusters, strict=False):
        if len(labels) == 1:
            name = schema.roles[role]
            raise ValueError(f"The cluster column {name!r} has one value, and needs at least two.")
        if schema.roles[role] not in schema.predictors:  # Otherwise its term has warned.
            warn_of_look_alikes(labels, schema.roles[role], "clusters")
    whole = scan.clues is not None and scan.clues.whole_products
    encoder = Encoder(schema, weight_kind, whole, scan.clusters)
    rows = source.rows(encoder, schema.layout, scan.n_kept)
    predictors = {*schema.predictors, *schema.offsets.sources}
    limits = zip(head.table.names, scan.ranges.low.tolist(), scan.ranges.high.tolist(), strict=True)
    ranges = {name: (low, high) for name, low, high in limits if name in predictors and low <= high}
    if turning := [name for name in settings.directions if could_turn(schema, name)]:
        schema = replace(schema, limits={name: ranges[name] for name in turning})
    left_out = scan.n_incomplete, dict(scan.lost or {})
    return Training(
        rows,
        schema,
        weight_kind,
        given,
        whole,
        scan.clues,
        doubt,
        ranges,
        scan.y.high > 0,
        left_out,
        head,
        formula,
        settings.directions,
    )
