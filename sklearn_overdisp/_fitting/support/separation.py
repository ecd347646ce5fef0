"""Find the rows that a model can predict exactly, by sending coefficients to infinity.

Such a direction changes no row that has to stay put, and moves the others only the way that they
gain from: down, for a zero count. The directions form a cone inside the null space of the rows
that stay put. Linear programmes find it from a working set of the other rows, which grows until
no row contradicts the answer, so that the rows are never gathered in one place.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from scipy import sparse
from scipy.linalg import null_space
from scipy.optimize import linprog

from ..._backends.rows import Block, Rows, Span
from ..._families.family import Part
from ..._records import record
from ..._terms.monotone import Monotone
from ..._typing import Array, Mask, Sparse

Sides = Callable[[Block], Array]
"""For each row, the way that its linear predictor may go without end: -1, +1, or 0 for neither."""

_ROUNDING = 1e-9
ILL_CONDITIONED = (
    "The rows with events are too few to determine every term, and the columns are so nearly "
    "dependent that rounding hides which estimates exist. Centre columns such as calendar years "
    "before taking powers, use fewer terms, or set alpha above 0."
)
_BATCH = 2_000
# A linear predictor this far out stands in for infinity.
FAR = -np.log(1e-12)


def _product(left: Sparse, right: Sparse) -> Sparse:
    """Multiply sparse matrices, with an exact zero where the terms cancel to rounding."""
    product = left @ right
    result = sparse.csr_array(product.multiply(abs(product) > _ROUNDING * (abs(left) @ abs(right))))
    result.eliminate_zeros()
    return result


def _gains(sides: Sides, null: Sparse, block: Block) -> tuple[np.ndarray, Sparse]:
    """Return the rows that the null vectors move, and how far each moves them their own way."""
    side = sides(block)
    at = np.flatnonzero(side)
    moves = _product(block.design.take(at).load().to_sparse(), null)
    moved = np.diff(moves.indptr) > 0
    return at[moved], sparse.diags_array(side[at[moved]]) @ moves[moved]


def _unit_rows(matrix: Sparse) -> Sparse:
    """Scale rows to a largest entry of 1, and keep one of each."""
    matrix = sparse.diags_array(1 / abs(matrix).max(axis=1).toarray().ravel()) @ matrix
    rng = np.random.default_rng(0)
    marks = sparse.csr_array(
        (np.log(np.abs(matrix.data)), matrix.indices, matrix.indptr), matrix.shape
    )
    keys = marks.astype(float) @ rng.random(matrix.shape[1])
    keys = keys + matrix.sign() @ rng.random(matrix.shape[1])
    return matrix[np.sort(np.unique(np.round(keys, 11), return_index=True)[1])]


def _objections(sides: Sides, null: Sparse, direction: Array, block: Block) -> list[Sparse]:
    """Return a batch of the rows that the null vectors move, but a direction does not help."""
    gains = _gains(sides, null, block)[1]
    gains = gains[gains @ direction <= 1e-7 * (abs(gains) @ np.abs(direction))]
    if not gains.shape[0]:
        return []
    gains = _unit_rows(gains)
    return [gains[np.argsort(gains @ direction, kind="stable")[:_BATCH]]]


def _solve(cost: Array, matrix: Sparse, limits: Array, bounds: object) -> Array:
    result = linprog(cost, A_ub=matrix, b_ub=limits, bounds=bounds, method="highs")
    if not result.success:
        raise ValueError(ILL_CONDITIONED)
    return np.asarray(result.x)


def _can_gain(gains: Sparse) -> Mask:
    """Mark the rows that some direction helps while it harms none."""
    m, k = gains.shape
    matrix = sparse.hstack([-gains, sparse.eye_array(m)], format="csr")
    bounds = [(None, None)] * k + [(0, 1)] * m
    return _solve(np.append(np.zeros(k), -np.ones(m)), matrix, np.zeros(m), bounds)[k:] > 0.5


def _largest_gains(sides: Sides, null: Sparse, block: Block) -> list[Array]:
    gains = _gains(sides, null, block)[1]
    return [abs(gains).max(axis=0).toarray().ravel()] if gains.shape[0] else []


def _leaving_still(gains: Sparse) -> Sparse:
    """Return a basis of the directions that move none of some rows."""
    touched = np.diff(gains.tocsc().indptr) > 0
    inner = null_space(np.linalg.qr(gains[:, touched].toarray(), mode="r"), rcond=_ROUNDING)
    inner[np.abs(inner) < 1e-12] = 0.0
    identity = sparse.eye_array(len(touched), format="csc")
    return sparse.hstack([identity[:, ~touched], identity[:, touched] @ sparse.csr_array(inner)])


@record
class Cone:
    """The directions in which the likelihood rises without end."""

    sides: Sides
    null: Sparse
    """Columns of coefficients that span the cone, and change only the separated rows."""
    inside: Array
    """A combination of those columns that helps every separated row."""
    edges: Sparse
    """The gains of the separated rows that were needed to find it."""

    @property
    def direction(self) -> Array:
        """The coefficients of the combination ``inside``."""
        return np.asarray(
            _product(self.null, sparse.csr_array(self.inside[:, None])).toarray()[:, 0]
        )

    def separated(self, block: Block) -> Mask:
        """Mark the separated rows."""
        marked = np.zeros(block.design.n_rows, bool)
        marked[_gains(self.sides, self.null, block)[0]] = True
        return marked

    def others(self, block: Block) -> Mask:
        """Mark the rows that are not separated."""
        return ~self.separated(block)

    def finite_part(self, constraint: Monotone) -> Monotone:
        """Leave out the steps that become infinite, and so hold in any case."""
        moves = _product(
            sparse.csr_array(constraint.rises), sparse.csr_array(self.null)[constraint.slots]
        )
        return constraint._replace(rises=constraint.rises * (np.diff(moves.indptr) == 0)[:, None])

    def stand_in(self, rows: Rows, coef: Array, part: Part, beyond: Sides | None = None) -> Array:
        """Return finite coefficients that put every separated row within 1e-12 of its limit.

        That holds at the row's own exposure, and at an exposure of 1. ``beyond`` gives each row a
        further distance to go.
        """
        direction = self.direction

        def distances(block: Block) -> Span:
            at = self.separated(block)
            side = self.sides(block)[at]
            design = block.design.take(at).load()
            offset = np.broadcast_to(block.offset_of(part), len(at))[at]
            gone = side * design.dot(coef) + np.minimum(side * offset, 0)
            gone -= 0.0 if beyond is None else beyond(block)[at]
            return Span.of(np.maximum(FAR - gone, 1.0) / (side * design.dot(direction)))

        return coef + rows.sum(distances).high * direction

    def limits(self, rows: Rows) -> Array:
        """Return each slot's limit: infinite, NaN if the cone has both signs, 0 if it is finite."""
        direction = self.direction
        null = sparse.csr_array(self.null)
        edges = self.edges
        limits = np.zeros(len(direction))
        # A row that one null vector alone moves fixes that vector's sign, which settles most terms.
        alone = edges[np.diff(edges.indptr) == 1]
        fixed = np.zeros(null.shape[1])
        fixed[alone.indices] = np.sign(alone.data)
        for slot in np.flatnonzero(np.diff(null.indptr)):
            if np.isnan(limits[slot]):
                continue
            weights = np.sign(direction[slot]) * null[[slot]].toarray()[0]
            sure = weights.any() and (weights * fixed > 0)[weights != 0].all()
            while weights.any() and not sure:
                cost = weights / np.abs(weights).max()
                against = _solve(cost, -edges, np.zeros(edges.shape[0]), (-1, 1))
                sure = cost @ against > -1e-7
                # Step a little inside the cone, so that only rows that are harmed object.
                nudge = 1e-5 * self.inside / np.abs(self.inside).max()
                ask = partial(_objections, self.sides, self.null, against + nudge)
                if sure:
                    break
                known = edges.shape[0]
                if found := rows.sum(ask):
                    edges = _unit_rows(sparse.vstack([edges, *found], "csr"))
                if edges.shape[0] <= known:  # It is in the cone, so it speaks for every slot.
                    sizes = abs(null).max(axis=1).toarray().ravel()
                    limits[np.sign(direction) * (null @ against) < -1e-3 * sizes] = np.nan
                    break
            limits[slot] = np.sign(direction[slot]) * np.inf if sure else np.nan
        return limits


def find_cone(
    rows: Rows, null_vectors: Array, sides: Sides, monotone: Sequence[Monotone] = ()
) -> Cone | None:
    """Find the separation, if any, given the null space of the rows that have to stay put.

    A step of a monotone column is one more row that may only gain.
    """
    null = sparse.csr_array(null_vectors)
    if not (found := rows.sum(partial(_largest_gains, sides, null))):
        return None
    # Scale each vector to move some row by 1, so that the columns' units do not matter.
    largest = np.max(found, axis=0)
    null = sparse.csr_array(null_vectors / np.where(largest > 0, largest, 1.0))
    inside = np.zeros(null.shape[1])
    edges = sparse.csr_array((0, null.shape[1]))
    steps = [_product(sparse.csr_array(each.rises), null[each.slots]) for each in monotone]
    steps = [each[np.diff(each.indptr) > 0] for each in steps if each.nnz]
    for _ in range(100 + null.shape[1]):
        found = rows.sum(partial(_objections, sides, null, inside)) if null.shape[1] else []
        if not found:
            return Cone(sides, null, inside, edges) if edges.shape[0] else None
        edges = _unit_rows(sparse.vstack([edges, *found, *steps], format="csr"))
        steps = []
        helped = _can_gain(edges)
        if not helped.all():
            still = sparse.csr_array(_leaving_still(edges[~helped]))
            null, edges = _product(null, still), _product(edges[helped], still)
            edges = edges[np.diff(edges.indptr) > 0]
            edges = _unit_rows(edges) if edges.shape[0] else edges
        inside = np.zeros(null.shape[1])
        if edges.shape[0]:
            cost = np.asarray(edges.sum(axis=0))
            inside = _solve(cost, -edges, -np.ones(edges.shape[0]), (None, None))
    raise ValueError(ILL_CONDITIONED)
