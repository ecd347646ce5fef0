"""The one-step cluster jackknife, and the directions that a single cluster determines.

Leaving out cluster g moves the estimates by about ``d = (H - H_g)⁺ s_g``, where H is the
information, and H_g and s_g are the cluster's information and score. For a linear model this is
MacKinnon, Nielsen and Webb's CV3. Here ``H d`` is found instead of d: it is the score corrected for
the cluster's leverage, and like the score it is zero outside the columns that the cluster touches.
"""

from typing import Any, NamedTuple

import numpy as np

from ..._optimize.cholesky import square_root
from ..._typing import Array, Indices, Mask, Sparse

# An eigenvalue of H⁻¹ H_g this near to 1 means that the other clusters say nothing.
SOLE = 1e-7
# A direction with less than this share of its squared length in the wanted parameters has none.
_NOISE = 1e-12
_BATCH_ITEMS = 1_000_000


class ClusterSums(NamedTuple):
    """What a pass over the clusters finds."""

    n_clusters: int
    plain: Array
    """The sum of the outer products of the scores."""
    corrected: Array
    """The same for the corrected scores."""
    sole: list[Array]
    """Directions in the parameters that one cluster alone determines, each one error long."""
    n_indefinite: int
    """The number of clusters without which the information is not positive semidefinite."""


class ClusterRows(NamedTuple):
    """Some whole clusters, with a row for each predictor of each observation.

    A cluster's information is ``design.T @ weighted`` and its score ``design.T @ scores``.
    """

    design: Sparse
    weighted: Sparse
    scores: Array
    clusters: Indices
    counts: Mask
    """The rows that could have a residual. A cluster with no more of them than it has parameters
    to itself is fitted exactly, and does not count."""


def cluster_sums(bread: Array, rows: ClusterRows, n_wanted: int | None = None) -> tuple[Any, ...]:
    """Return the fields of `ClusterSums`, for the first parameters if the rest are orthogonal."""
    n_wanted = len(bread) if n_wanted is None else n_wanted
    order = np.argsort(rows.clusters, kind="stable")
    _, starts, sizes = np.unique(rows.clusters[order], return_index=True, return_counts=True)
    plain, corrected = np.zeros((2, n_wanted, n_wanted))
    is_free = bread.diagonal() > 0
    sole = []
    n_clusters = n_indefinite = 0
    for size in np.unique(sizes):  # Clusters of one size are worked through as one array.
        members = order[starts[sizes == size, None] + np.arange(size)]
        step = max(_BATCH_ITEMS // (size * max(len(bread), 1)), 1)
        for batch in (members[k : k + step] for k in range(0, len(members), step)):
            left, right = rows.design[batch.ravel()], rows.weighted[batch.ravel()]
            touched = np.flatnonzero(np.bincount(np.append(left.indices, right.indices)))
            touched = touched[is_free[touched]]
            root = square_root(bread[np.ix_(touched, touched)])
            found = _leave_out(root, left[:, touched], right[:, touched], rows.scores[batch])
            wanted = touched[touched < n_wanted]
            for total, scores in ((plain, found.score), (corrected, found.corrected)):
                own = scores[:, : len(wanted)]
                total[np.ix_(wanted, wanted)] += own.T @ own
            pulls = found.sole[:, : len(wanted)]
            moves = pulls @ bread[wanted, :n_wanted]
            sole += list(moves[(moves[:, wanted] * pulls).sum(axis=1) > _NOISE])
            n_clusters += int((rows.counts[batch].sum(axis=1) > found.n_sole).sum())
            n_indefinite += found.n_indefinite
    return n_clusters, plain, corrected, sole, n_indefinite


class _LeftOut(NamedTuple):
    score: Array
    corrected: Array
    sole: Array
    """H times each direction that a cluster alone determines."""
    n_sole: Indices
    """How many each cluster has."""
    n_indefinite: int


def _leave_out(root: Array, design: Sparse, weighted: Sparse, scores: Array) -> _LeftOut:
    """Leave out each of some clusters of one size. The corrected score is ``s + H_g d``.

    ``root @ root.T`` is H⁻¹. In the coordinates that it gives, H is the identity.
    """
    (count, size) = scores.shape
    width = design.shape[1]
    if count == 1 and size >= width and design.nnz < 0.1 * size * width:
        score = scores @ design
        own = (design.T @ weighted).toarray()[None]
        frame = root[None]
        pull = own @ root
    else:
        X, WX = (each.toarray().reshape(count, size, width) for each in (design, weighted))
        score = np.einsum("gi,gij->gj", scores, X)
        if size < root.shape[1]:  # A small cluster moves the estimates in few directions.
            spanned = np.linalg.qr(_transposed(_times(X, root)))[0]
            frame = _transposed(_times(_transposed(spanned), root.T))
            pull = _transposed(X) @ (WX @ frame)
        else:
            frame = root[None]
            pull = _times(_transposed(X) @ WX, root)
    leverage, pushed = _transposed(frame) @ pull, _transposed(frame) @ score[..., None]
    # No eigenvalue exceeds the Frobenius norm, so most clusters need only a solve.
    near = (leverage**2).sum(axis=(1, 2)) > 0.99
    move = np.empty_like(pushed)
    move[~near] = np.linalg.solve(np.eye(leverage.shape[1]) - leverage[~near], pushed[~near])
    values, vectors = np.linalg.eigh(leverage[near])
    alone = np.abs(values - 1) < SOLE
    gains = 1 / np.where(alone, np.inf, 1 - values)
    move[near] = vectors @ (gains[..., None] * (_transposed(vectors) @ pushed[near]))
    sole = _transposed(pull[near] @ vectors)[alone]
    n_sole = np.zeros(count, np.intp)
    n_sole[near] = alone.sum(axis=1)
    n_indefinite = int((values > 1 + SOLE).any(axis=1).sum())
    return _LeftOut(score, score + (pull @ move)[..., 0], sole, n_sole, n_indefinite)


def _transposed(stack: Array) -> Array:
    return stack.swapaxes(1, 2)


def _times(stack: Array, matrix: Array) -> Array:
    """Multiply every matrix of a stack by one matrix, in a single call to BLAS."""
    count, size, width = stack.shape
    return (stack.reshape(count * size, width) @ matrix).reshape(count, size, matrix.shape[1])
