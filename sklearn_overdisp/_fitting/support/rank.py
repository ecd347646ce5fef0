"""Judge which terms the rows determine, and find a well-conditioned basis for them.

XᵀX holds only half of X's digits. So a column that earlier ones nearly determine is replaced by
what they leave of it, computed from the rows, and XᵀX is formed again. An ordinary design needs
one round and a cubic in the calendar year about three.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ..._backends.design import Design
from ..._backends.rows import Block, Rows
from ..._optimize.basis import Basis
from ..._optimize.cholesky import (
    cholesky,
    has_weak_pivot,
    ordered_cholesky,
    regress_on_earlier,
    solve,
)
from ..._typing import Array, Indices

RowWeights = Callable[[Block], Array]

# Each is a ratio of squared lengths: what earlier columns leave of a column, over the column.
_SOUND = 1e-5
_SOUND_FOR_RANK = 1e-8
_READABLE = 1e-10
_DETERMINED = 1e-22  # The tolerance of R's glm, 1e-11, squared.
_DETERMINED_IN_SINGLE = 1e-13  # A few roundings of a float32, squared.
# What is left of a column is rounding if it is this small beside the columns that were taken off.
_ROUNDING = 4e-15
# More columns than this that seem determined are checked before any is replaced.
_FEW_SUSPECTS = 3


class Rank(NamedTuple):
    """A basis for the terms that some rows determine, and an account of the others."""

    basis: Basis
    dropped: Indices
    """The slots of the terms that earlier ones determine."""
    null: Array
    """For each of those, a column of coefficients that changes none of the rows."""


def _gram(recipes: Array, weights: RowWeights | None, block: Block) -> tuple[Any, ...]:
    design: Design = block.design.load(recipes)
    return design.gram(np.ones(design.n_rows) if weights is None else weights(block))


def _pass(rows: Rows, basis: Basis, weights: RowWeights | None) -> Array:
    return rows.layout.assemble(rows.sum(partial(_gram, basis.recipes, weights)))


def _lengths(rows: Rows, recipes: Array, sizes: Array, weights: RowWeights | None) -> Array:
    """Return the squared lengths of ``X @ recipes``, without making those columns dense.

    A duplicate's recipe has only two entries that are not rounding errors.
    """
    shares = np.abs(recipes) * sizes[:, None]
    recipes = sparse.csr_array(np.where(shares > 1e-10 * shares.max(axis=0), recipes, 0.0))

    def squares(block: Block) -> Array:
        design = block.design.load()
        left = design.columns(np.arange(len(sizes))) @ recipes
        return np.asarray(
            (np.ones(design.n_rows) if weights is None else weights(block)) @ (left * left)
        )

    return np.asarray(rows.sum(squares))


def _noise(basis: Basis, sizes: Array) -> Array:
    """Return the squared length of the rounding errors in each column that has been replaced."""
    noise = np.zeros(len(basis))
    noise[basis.replaced] = (_ROUNDING * (sizes @ np.abs(basis.recipes))) ** 2
    return noise


def _is_sound(gram: Array) -> bool:
    """Tell whether earlier columns come nowhere near determining any column."""
    factor = cholesky(gram)
    return factor is not None and not has_weak_pivot(factor, gram, _SOUND)


def has_events(block: Block) -> Array:
    """Weigh the rows with a positive count by 1, and the others by 0."""
    return (block.counts.y > 0).astype(np.float64)


def judge_rank(
    rows: Rows, slots: Indices, weights: RowWeights | None = None, ridge: Array | None = None
) -> Rank:
    """Go through the terms in order, and drop each one that earlier ones determine.

    Under a ridge penalty nothing is dropped, and only the conditioning is mended.
    """
    layout = rows.layout
    basis = Basis.plain(slots, layout.n_slots)
    dropped: Indices = np.empty(0, np.intp)
    full = _pass(rows, basis, weights)
    if ridge is None and _is_sound(full.take(slots, 0).take(slots, 1)):
        return Rank(basis, dropped, np.empty((layout.n_slots, 0)))
    tolerance = np.full(layout.n_slots, _DETERMINED)
    tolerance[list(layout.single)] = _DETERMINED_IN_SINGLE
    for remaining in range(12, -1, -1):
        if not np.isfinite(full.diagonal()).all():
            raise ValueError("X has values so large that their squares overflow. Rescale them.")
        gram, original = full[basis.index[:, None], basis.index], full.diagonal()[basis.slots]
        if ridge is not None:
            gram += basis.restate(ridge)
        length = gram.diagonal()
        floor = _READABLE * length
        gone = np.zeros(len(basis), bool)
        if ridge is None:
            sizes = np.sqrt(full.diagonal()[: layout.n_slots])
            gone = length <= np.maximum(tolerance[basis.slots] * original, _noise(basis, sizes))
            floor[gone] = np.inf
        factor, pivots = ordered_cholesky(gram, floor)
        weak = gone | (pivots <= _SOUND * length)
        if not weak.any():
            break
        # A level's column is zeros and ones, whose products have no rounding error to remove.
        level = basis.slots > layout.n_numeric
        if ridge is None:
            gone |= layout.indicators[basis.slots] & (pivots <= floor)
            if weights in (None, has_events):  # As many sound columns as rows determine all others.
                n_rows = full[0, 0]
                gone |= ((pivots > _SOUND_FOR_RANK * length).cumsum() >= n_rows) & (pivots <= floor)
            suspects = np.flatnonzero(~gone & (pivots <= floor))
            if len(suspects) > _FEW_SUSPECTS:
                trial = basis.subtract(suspects, regress_on_earlier(factor, suspects))
                recipes = trial.recipes[:, np.searchsorted(trial.replaced, suspects)]
                left = _lengths(rows, recipes, sizes, weights)
                gone[suspects] = left <= (tolerance[basis.slots] * original)[suspects]
        weak &= ~gone & ~(level & (pivots > 1e-8 * length))
        dropped = np.append(dropped, basis.slots[gone])
        if not weak.any() or not remaining:
            break
        positions = np.flatnonzero(weak)
        basis = basis.subtract(positions, regress_on_earlier(factor, positions)).select(~gone)
        full = _pass(rows, basis, weights)
    if not len(dropped):
        return Rank(basis, dropped, np.empty((layout.n_slots, 0)))
    dropped = slots[np.isin(slots, dropped)]
    kept = basis.select(~gone)
    products = full[basis.index[~gone, None], dropped]
    lower = factor[np.ix_(~gone, ~gone)]
    null = _null_vectors(kept, lower, products, dropped, np.sqrt(full.diagonal()[dropped]))
    return Rank(kept, dropped, null)


def levels_first(rows: Rows, slots: Indices) -> Indices:
    """Move the columns that a factor's levels determine to the end, so that they are dropped.

    Dropping one of the levels instead would leave them a meaning that depends on the levels' names.
    """
    layout = rows.layout
    if not layout.main_effects:
        return slots
    gram = _pass(rows, Basis.plain(slots, layout.n_slots), None)
    spans = [layout.factors[k] for k in layout.main_effects]
    last = np.zeros(layout.n_slots, bool)
    for span in sorted(spans, key=lambda span: span.start - span.stop):
        own = np.flatnonzero((slots >= span.start) & (slots < span.stop))
        if not len(own) or last[span].any():
            continue
        counts = np.maximum(gram.diagonal()[span], 1.0)
        within = gram.diagonal() - (gram[span] ** 2 / counts[:, None]).sum(axis=0)
        is_determined = within <= _READABLE * gram.diagonal()
        is_determined[0] = is_determined[span] = False
        for other in spans:  # Another factor gives way only as a whole.
            is_determined[other] &= is_determined[other].all()
        last[slots[: own[0]]] |= is_determined[slots[: own[0]]]
    return slots[np.argsort(last[slots], kind="stable")]


def _null_vectors(
    basis: Basis, factor: Array, products: Array, dropped: Indices, lengths: Array
) -> Array:
    """Express each dropped column in the basis, with exact zeros where rounding left traces."""
    params = solve(factor, products)
    params[np.abs(params) * np.linalg.norm(factor, axis=1)[:, None] <= 1e-9 * lengths] = 0.0
    null = basis.expand(-params)
    if len(basis.replaced):
        sizes = Basis(basis.slots, basis.replaced, np.abs(basis.recipes)).expand(np.abs(params))
        null[np.abs(null) <= 1e-10 * sizes] = 0.0
    null[dropped, np.arange(len(dropped))] = 1.0
    return null


def column_moments(block: Block) -> tuple[Array, Array]:
    """Return the sum of each column, and that of its squares."""
    design = block.design.load()
    ones = np.ones(block.design.n_rows)
    return design.tdot(ones), design.squared().tdot(ones)


def centred_basis(rows: Rows, slots: Indices) -> Basis:
    """Centre the columns that are far from zero: all the mending that an L1 penalty allows."""
    basis = Basis.plain(slots, rows.layout.n_slots)
    if slots[0] != 0:
        return basis
    sums, sums_of_squares = rows.sum(column_moments)
    means, squares = sums[slots] / sums[0], sums_of_squares[slots] / sums[0]
    positions = np.flatnonzero((means**2 > 0.999 * squares) & (slots > 0))
    params = np.zeros((len(slots), len(positions)))
    params[0] = means[positions]
    return basis.subtract(positions, params)
