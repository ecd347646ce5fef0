"""The one-step cluster jackknife, and the directions that a single cluster determines.

Leaving out cluster g moves the estimates by about ``d = (H - H_g)⁺ s_g``, where H is the
information, and H_g and s_g are the cluster's information and score. For a linear model this is
MacKinnon, Nielsen and Webb's CV3. Here ``H d`` is found instead of d: it is the score corrected for
the cluster's leverage, and like the score it is zero outside the columns that the cluster touches.
"""

from typing import Any, NamedTuple

import numpy as np

from ..._optimize.cholesky import square_root
from ..._typing import Array, Indices, Sparse

# An eigenvalue of H⁻¹ H_g this near to 1 means that the other clusters say nothing.
SOLE = 1e-7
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


def cluster_sums(
    bread: Array, design: Sparse, weighted: Sparse, scores: Array, clusters: Indices
) -> tuple[Any, ...]:
    """Return the `ClusterSums` of some whole clusters, but for their number.

    The design has a row for each predictor of each observation. A cluster's information is
    ``design.T @ weighted`` and its score ``design.T @ scores``, over its rows.
    """
    order = np.argsort(clusters, kind="stable")
    _, starts, sizes = np.unique(clusters[order], return_index=True, return_counts=True)
    plain, corrected = np.zeros((2, *bread.shape))
    sole = []
    n_indefinite = 0
    for size in np.unique(sizes):  # Clusters of one size are worked through as one array.
        rows = order[starts[sizes == size, None] + np.arange(size)]
        step = max(_BATCH_ITEMS // (size * max(len(bread), 1)), 1)
        for batch in (rows[k : k + step] for k in range(0, len(rows), step)):
            left, right = design[batch.ravel()], weighted[batch.ravel()]
            touched = np.flatnonzero(np.bincount(np.append(left.indices, right.indices)))
            square = np.ix_(touched, touched)
            score, extra, found, n_bad = _leave_out(
                square_root(bread[square]), left[:, touched], right[:, touched], scores[batch]
            )
            plain[square] += score.T @ score
            corrected[square] += (score + extra).T @ (score + extra)
            sole += list(found @ bread[touched]) if len(found) else []
            n_indefinite += n_bad
    return plain, corrected, sole, n_indefinite


def _leave_out(
    root: Array, design: Sparse, weighted: Sparse, scores: Array
) -> tuple[Array, Array, Array, int]:
    """Return each cluster's score s and its correction H_g d; then H times each sole direction.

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
    found = _transposed(pull[near] @ vectors)[alone]
    return score, (pull @ move)[..., 0], found, int((values > 1 + SOLE).any(axis=1).sum())


def _transposed(stack: Array) -> Array:
    return stack.swapaxes(1, 2)


def _times(stack: Array, matrix: Array) -> Array:
    """Multiply every matrix of a stack by one matrix, in a single call to BLAS."""
    count, size, width = stack.shape
    return (stack.reshape(count * size, width) @ matrix).reshape(count, size, matrix.shape[1])
