"""The degrees of freedom of terms that only the groups inform."""

from typing import Any, NamedTuple

import numpy as np

from ..._backends.rows import MemoryRows, Rows
from ..._fitting.support.rank import column_moments
from ..._terms.schema import Schema
from ..._typing import Array, Indices, Mask


def _between(rows: MemoryRows, codes: Indices, covariate: Array, lengths: Array) -> Mask:
    """Mark the columns that are a multiple of a covariate within every group.

    They alone are orthogonal to a random vector that is orthogonal to the covariate in each group.
    """
    probe = np.random.default_rng(0).uniform(1, 2, len(codes))
    slopes = np.bincount(codes, probe * covariate) / np.maximum(
        np.bincount(codes, covariate**2), 1e-300
    )
    probe -= slopes[codes] * covariate
    pairs = zip(rows.blocks, rows.spans, strict=True)
    sums = sum(block.design.load().tdot(probe[span]) for block, span in pairs)
    return np.asarray(np.abs(sums) <= 1e-11 * lengths)


class Between(NamedTuple):
    """For each slot, how much the groups say of its coefficient, if only they inform it."""

    df: Array
    inflation: Array
    """The number of groups over those degrees of freedom."""


def between_groups(rows: Rows, schema: Schema, slots: Indices, edf: Array, part: int) -> Between:
    """Return the degrees of freedom of a part's tests, which are t if only groups inform them.

    Terms that are constant within groups have the groups' number, less their own ``edf``. So do a
    term with a random slope and its products with those, which compare the groups' slopes.
    """
    assert isinstance(rows, MemoryRows)
    found = Between(np.full(rows.layout.n_slots, np.inf), np.ones(rows.layout.n_slots))
    lengths = np.sqrt(rows.sum(column_moments)[1])

    def limit(own: Any, n_groups: int, used: float) -> None:
        df = max(n_groups - used, 1)
        found.df[own] = np.minimum(found.df[own], df)
        found.inflation[own] = np.maximum(found.inflation[own], n_groups / df)

    for k, term in enumerate(schema.random):
        if term.part != part:
            continue
        codes, covariates = rows.groups(k)
        n_groups = int(np.count_nonzero(np.bincount(codes)))
        columns = list(covariates.T)
        if not term.intercept and len(columns) > 1:  # A factor's levels add up to an intercept.
            columns.append(np.ones(len(codes)))
        for covariate in columns:
            own = _between(rows, codes, covariate, lengths)[slots]
            limit(slots[own], n_groups, edf[own].sum())
        slopes = set(term.coefficient_identities()) - {frozenset()}
        scaled = (v.expression for each in term.covariates for v in each.variables)
        slopes |= {frozenset([e.args[0].identity]) for e in scaled if e.op in ("scale", "center")}
        identities = schema.coefficient_identities(list(schema.parts)[part])
        limit([slot for slot in identities if identities[slot] in slopes], n_groups, 1)
    return found
