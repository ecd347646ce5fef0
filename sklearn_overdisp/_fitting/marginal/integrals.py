"""Adaptive Gauss-Hermite quadrature over each group's effects, with its exact gradient.

A group's effects u are standard normal, and add ``a @ u`` to the mean's predictor in each row. Let
f(u) be the group's log-likelihood less |u|² / 2, m its mode, and H minus its curvature there. The
nodes are ``m + R z``, where ``R Rᵀ = H⁻¹`` and z runs over the rule for a standard normal (Liu and
Pierce, 1994). One node gives Laplace's approximation.
"""

from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from ..._backends.design import sum_by
from ..._families.family import Derivatives
from ..._families.response import Counts
from ..._optimize.model import Model
from ..._records import cached_property
from ..._typing import Array, Indices

# The step in the mean's predictor for third derivatives, by a forward difference.
NUDGE = 1e-6
# No step towards a mode moves a predictor by more than this, so none needs a line search.
_LONGEST_STEP = 1.5
_MODE_TOL = 1e-8
_MOST_STEPS = 100
# A node with less than this share of a group's integral is not visited for the gradient.
_NO_SHARE = 1e-15


@cache
def _rule(n_nodes: int, n_effects: int) -> tuple[Array, Array]:
    """Return the nodes, and the logarithm of each one's weight over the normal's kernel."""
    points, weights = np.polynomial.hermite_e.hermegauss(n_nodes)
    logs = np.log(weights / weights.sum()) + points**2 / 2
    at = np.array(list(product(range(n_nodes), repeat=n_effects)))
    return points[at], logs[at].sum(axis=1)


def _times(matrices: Array, vectors: Array) -> Array:
    return np.asarray(np.einsum("gab,gb->ga", matrices, vectors))


class Integral(NamedTuple):
    """The logarithms of the groups' integrals, summed, and their derivatives."""

    correction: float
    """What the nodes add to Laplace's approximation."""
    scores: list[Any]
    """The weighted derivative in each predictor, by row. A constant theta's is a total."""
    in_loadings: Array
    """The derivative in each row's a."""
    weight: Array
    """Each row's curvature in the mean's predictor, averaged over its group's effects."""


class GroupIntegrals:
    """The groups of some rows, with their effects moved to the modes.

    ``etas`` are the rows' predictors at the effects ``start``, and ``loadings`` has each row's a.
    """

    def __init__(
        self,
        model: Model,
        counts: Counts,
        codes: Indices,
        etas: list[Any],
        loadings: Array,
        start: Array,
        tol: float = _MODE_TOL,
        least_weight: float = 0.0,
    ) -> None:
        self.model = model
        self.counts = counts
        self.codes = codes
        self.etas = etas
        self.loadings = loadings
        self.modes = start
        self.least_weight = least_weight
        for _ in range(_MOST_STEPS):
            step = self._newton_step()
            change = self._dot(step)
            if not np.abs(change).max() > tol:
                break
            longest = np.full(len(step), _LONGEST_STEP)
            np.maximum.at(longest, codes, np.abs(change))
            step *= _LONGEST_STEP / longest[:, None]
            self.modes = self.modes + step
            self.etas = self._shifted(self._dot(step))

    def _dot(self, effects: Array) -> Array:
        return np.asarray(np.einsum("ia,ia->i", self.loadings, effects.take(self.codes, axis=0)))

    def _sums(self, rows: Array) -> Array:
        """Return the sum of ``rows * a`` in each group."""
        return sum_by(self.codes, len(self.modes), rows, self.loadings)

    def _shifted(self, shift: Any) -> list[Any]:
        return [self.etas[0] + shift, *self.etas[1:]]

    def _derivatives(self, counts: Counts, shift: Any) -> Derivatives:
        etas = self._shifted(shift)
        return self.model.family.derivatives(counts, etas, self.model.free_theta, True)

    def _newton_step(self) -> Array:
        self.found = self._derivatives(self.counts, 0.0)
        self.score = self.counts.weigh(self.found.scores[0])
        # A zero that may be an excess one bends the likelihood the other way. Leaving that out
        # keeps the nodes as close together as the normal's own, which is ample.
        self.weight = np.maximum(self.counts.weigh(self.found.curvatures[0, 0]), self.least_weight)
        sums = [self._sums(self.weight * column) for column in self.loadings.T]
        curvature = np.stack(sums, axis=1) + np.eye(len(sums))
        self.roots = np.linalg.inv(np.linalg.cholesky(np.nan_to_num(curvature))).swapaxes(1, 2)
        self.variances = self.roots @ self.roots.swapaxes(1, 2)
        return _times(self.variances, self._sums(self.score) - self.modes)

    @property
    def logdet(self) -> float:
        """The sum of the logarithms of the determinants of H."""
        return -2 * float(np.log(self.roots.diagonal(axis1=1, axis2=2)).sum())

    @cached_property
    def _spread(self) -> Array:
        """What a unit of each entry of z adds to each row's predictor."""
        return np.asarray(
            np.einsum("ia,iab->ib", self.loadings, self.roots.take(self.codes, axis=0))
        )

    def log_terms(self, n_nodes: int) -> Array:
        """Return the log of each node's term over Laplace's approximation, in a column by group."""
        family, y = self.model.family, self.counts.y
        nodes, log_weights = _rule(n_nodes, self.modes.shape[1])
        at_mode = family.log_kernel(y, self.etas)
        rises = np.empty((len(nodes), len(self.modes)))
        for node, rise in zip(nodes, rises, strict=True):
            rows = family.log_kernel(y, self._shifted(self._spread @ node)) - at_mode
            move = self.roots @ node
            rise[:] = sum_by(self.codes, len(rise), self.counts.weigh(rows))
            rise -= (move * (self.modes + move / 2)).sum(axis=1)
        return np.nan_to_num(rises, nan=-np.inf) + log_weights[:, None]

    def likely_moves(self, n_nodes: int) -> Iterator[tuple[Array, Array]]:
        """Yield each node's share of each row's group, and what it adds to the row's predictor."""
        shares = softmax(self.log_terms(n_nodes), axis=0)
        for node, share in zip(_rule(n_nodes, self.modes.shape[1])[0], shares, strict=True):
            yield share[self.codes], self._spread @ node

    def integrate(self, n_nodes: int) -> Integral:
        """Integrate, with so many nodes along each effect."""
        counts, codes = self.counts, self.codes
        nodes = _rule(n_nodes, self.modes.shape[1])[0]
        spread = self._spread
        logs = self.log_terms(n_nodes)
        corrections = logsumexp(logs, axis=0)
        shares = np.exp(logs - corrections)

        # With the nodes held, each derivative is an average over them.
        scores: list[Any] = [0.0] * len(self.found.scores)
        weight = np.zeros(len(codes))
        score_by_node = np.zeros(spread.shape)
        for node, share in zip(nodes, shares[:, codes], strict=True):
            own = Counts(counts.y, counts.weigh(share))
            found = self._derivatives(own, (spread @ node) * (share > _NO_SHARE))
            weighted = [own.weigh(each) if np.ndim(each) else each for each in found.scores]
            scores = [total + each for total, each in zip(scores, weighted, strict=True)]
            weight += own.weigh(found.curvatures[0, 0])
            score_by_node += np.outer(weighted[0], node)
        in_loadings = scores[0][:, None] * self.modes[codes]
        in_loadings += _times(self.roots[codes], score_by_node)

        # The derivatives in m and R are averages of f'(u) and f'(u) zᵀ, plus that of log det R.
        mean_node = shares.T @ nodes
        in_mode = self._sums(scores[0]) - self.modes - _times(self.roots, mean_node)
        in_root = np.stack([self._sums(each) for each in score_by_node.T], axis=2)
        in_root -= self.modes[:, :, None] * mean_node[:, None, :]
        in_root -= self.roots @ np.einsum("kg,ka,kb->gab", shares, nodes, nodes)
        more_scores, more_loadings = self._through_nodes(in_mode, in_root)
        for k, each in enumerate(more_scores):
            scores[k] = scores[k] + (each if np.ndim(scores[k]) else each.sum())
        return Integral(float(corrections.sum()), scores, in_loadings + more_loadings, weight)

    def _through_nodes(self, in_mode: Array, in_root: Array) -> tuple[list[Array], Array]:
        """Carry the derivatives in m and R back to the predictors and the loadings."""
        roots = self.roots
        identity = np.eye(self.modes.shape[1])
        # The derivative of a Cholesky factor, as in Murray (2016).
        lower = np.tril(in_root.swapaxes(1, 2) @ roots + identity) * (1 - identity / 2)
        in_curvature = -roots @ (lower + lower.swapaxes(1, 2)) @ roots.swapaxes(1, 2) / 2
        pulled = _times(in_curvature[self.codes], self.loadings)
        in_weight = (pulled * self.loadings).sum(axis=1) * (self.weight > self.least_weight)
        at_mode, nudged = (
            [self.counts.weigh(found.curvatures.get((0, k), 0.0)) for k in range(len(found.scores))]
            for found in (self.found, self._derivatives(self.counts, NUDGE))
        )
        pulls = [in_weight * (new - old) / NUDGE for new, old in zip(nudged, at_mode, strict=True)]
        adjoint = _times(self.variances, in_mode + self._sums(pulls[0]))
        moved = self._dot(adjoint)
        scores = [pull - each * moved for pull, each in zip(pulls, at_mode, strict=True)]
        in_loadings = (
            scores[0][:, None] * self.modes[self.codes]
            + self.score[:, None] * adjoint[self.codes]
            + 2 * self.weight[:, None] * pulled
        )
        return scores, in_loadings
