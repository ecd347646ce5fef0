"""Turn what ``fit`` was given into blocks of rows."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pandas as pd

from .._backends.design import TinyDesign
from .._backends.rows import BLOCK_ROWS, Block, MemoryRows, Rows, cut, for_each
from .._families.counts import Counts
from .._typing import Data
from .columns import read_table
from .headers import find_roles
from .schema import Schema, build_schema
from .survey import Chunk, Survey, log_exposure
from .weights import WeightClues, read_weights, refuse_twice


@dataclass(frozen=True)
class Encoder:
    """Turns chunks into blocks, all in the same way."""

    schema: Schema
    weights_are_exposure: bool
    round_counts: bool
    clusters: Any = None
    """An index of the clusters' labels."""

    def __call__(self, chunk: Chunk, most_rows: int = BLOCK_ROWS) -> MemoryRows:
        """Encode the rows that have weight and exposure."""
        design = self.schema.encode(chunk.table)
        clusters = None
        if self.clusters is not None:
            clusters = np.zeros(design.n_rows, np.intp)
            at = slice(None) if chunk.kept is None else chunk.kept
            clusters[at] = self.clusters.get_indexer(chunk.cluster_labels())
        spans = cut(design, most_rows)

        def block(span: slice) -> Block:
            rows: Any = span
            if chunk.kept is not None and not chunk.kept[span].all():
                rows = span.start + np.flatnonzero(chunk.kept[span])
            part, y = design.take(rows), chunk.vectors["y"][rows]
            offset = log_exposure(chunk.vectors, rows, len(y))
            weight = (
                chunk.vectors["sample_weight"][rows] if "sample_weight" in chunk.vectors else None
            )
            if weight is not None and self.weights_are_exposure:
                y, offset, weight = y * weight, np.log(weight), None
                y = np.round(y) if self.round_counts else y
            part = TinyDesign.of(part.load()) if len(spans) == 1 else part
            counts = Counts(np.ascontiguousarray(y), weight)
            return Block(part, counts, offset, None if clusters is None else clusters[rows])

        return MemoryRows(design.layout, for_each(block, spans))


class Source(Protocol):
    """Training data that can be read more than once."""

    head: Chunk
    """Some rows or none, for the names and roles of the columns."""

    def survey(self) -> Survey:
        """Survey every row."""

    def rows(self, encoder: Encoder, n_rows: int) -> Rows:
        """Return the rows in blocks."""


class MemorySource:
    """Training data in memory."""

    def __init__(self, X: Data, keys: dict[str, Any], given: dict[str, Data]) -> None:
        table = read_table(X)
        self.head = Chunk.read(table, find_roles(keys, table.names, table.named), given)

    def survey(self) -> Survey:
        """Survey every row."""
        return Survey.of(self.head)

    def rows(self, encoder: Encoder, n_rows: int) -> Rows:
        """Return the rows in blocks."""
        return encoder(self.head)


@dataclass(frozen=True)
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

    @property
    def n_obs(self) -> float:
        """The number of observations, for degrees of freedom."""
        return observations(self.rows, self.weight_kind)


def observations(rows: Rows, weight_kind: str) -> float:
    """Return the number of observations that some rows stand for."""
    return rows.totals.weight if weight_kind == "frequency" else rows.totals.n_rows


def prepare(
    source: Source,
    weight_kind: str,
    reference: dict[Any, Any] | None,
    intercept: bool,
    handle_unknown: str,
) -> Training:
    """Check the data, settle how to read it, and cut it into blocks."""
    head, survey = source.head, source.survey()
    survey.check(head.columns)
    given = {role: head.columns.get(role) for role in head.vectors if role != "y"}
    if weight_kind == "auto" and survey.log_weight and survey.log_weight_less_offset:
        refuse_twice(survey.log_weight, survey.log_weight_less_offset)
    exposed = "exposure" in given or "offset" in given
    weight_kind, doubt = read_weights(weight_kind, survey.clues, exposed)
    schema = build_schema(head, survey, reference, intercept, handle_unknown)
    if len(survey.clusters) == 1:
        name = schema.names[schema.roles["cluster"]]
        raise ValueError(f"The cluster column {name!r} has one value, and needs at least two.")
    clusters = pd.Index(sorted(survey.clusters, key=str)) if survey.clusters else None
    whole = survey.clues is not None and survey.clues.whole_products
    rows = source.rows(Encoder(schema, weight_kind == "exposure", whole, clusters), survey.n_kept)
    return Training(rows, schema, weight_kind, given, whole, survey.clues, doubt)
