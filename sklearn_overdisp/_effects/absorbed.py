"""The estimates of absorbed effects, and what they add to new rows."""

from collections.abc import Sequence
from itertools import combinations, product

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import lsqr
from scipy.special import logsumexp

from .._backends.design import Design, indicator
from .._optimize.absorbed import AbsorbedInformation, Dummies
from .._records import cached_property, record
from .._typing import Array, Indices, Mask, Sparse
from .effects import Effects

# A row lies along the probe, whose entries are near 1, if their product is more than this.
_ROUNDING = 1e-4
_MOST_SWEEPS = 200
# About the mean of a level with no events, whose share of a total is then still of no account.
_LEAST_PRECISION = 1e-9
TOLERANCE = 1e-9
"""The relative error to which the effects are taken out of a column."""


@record
class FixedEffects(Effects):
    """Lists have an entry for each factor."""

    kind = "absorbed"
    has_constant = True
    note = (
        "The absorbed effects have no covariance, so means, rates and their differences have no "
        "intervals. Ratios do, as from marginal_effects(ratio=True)."
    )

    effects: list[Array]
    """Each level's, about their mean, which the constant has. Last comes an unseen level's."""
    is_empty: list[Mask]
    """The levels with no events, whose effects stand in for minus infinity."""
    probe_slopes: Array
    probe_effects: list[Array]
    """With the slopes, a random direction in which no fitted mean changes."""
    shares: list[Array]
    """Each level's share of the exposure."""
    links: list[list[Indices]]
    """The sets of levels that rows connect, as `Dummies` has them. A saved model may lack them."""
    rank: int = 0
    """The number of effects that the rows determine."""
    sensitivities: Sequence[Array] = ()
    """How far each level's effect falls as each slope rises. A saved model may lack them."""
    precisions: Sequence[Array] = ()
    """The information about each level's effect, if the other factors' were known."""

    @property
    def n_params(self) -> int:
        """The number of effects, with those that are minus infinity."""
        return self.rank + sum(int(each.sum()) for each in self.is_empty)

    def by_effect(self, design: Design) -> tuple[list[Indices], list[Array]]:
        """Return each row's level of each factor, and its value: 1 unless it is `scaled`."""
        groups = design.groups
        return [each.codes for each in groups], [each.covariates[:, 0] for each in groups]

    def information(
        self, codes: list[Indices], values: list[Array], weight: Array
    ) -> AbsorbedInformation:
        """Return DᵀWD."""
        return AbsorbedInformation(
            Dummies(codes, list(map(len, self.is_empty))), weight[0, 0], TOLERANCE
        )

    def columns(self, design: Design) -> Sparse:
        """Return D. Each factor has a last column for the levels that the fit did not see."""
        pieces = [
            indicator(np.where(codes < 0, len(own), codes), len(own) + 1, values)
            for own, codes, values in zip(self.is_empty, *self.by_effect(design), strict=True)
        ]
        return sparse.hstack(pieces, "csr")

    @cached_property
    def _sensitivity(self) -> Array:
        """With the rows for unseen levels, which get the average, and a column for the constant."""
        pairs = zip(self.sensitivities, self.shares, strict=True)
        rows = np.vstack([each for own, shares in pairs for each in (own, shares @ own)])
        return np.pad(rows, ((0, 0), (1, 0)))

    def falls(self, Z: Sparse) -> Array:
        """Return how far sums of the effects, one a row, fall as each parameter rises."""
        return np.asarray(Z @ self._sensitivity) if self.sensitivities else super().falls(Z)

    def variances(self, Z: Sparse) -> Array:
        """Return the variances of such sums, given the slopes.

        They are exact for one factor. Of several, each is taken as if the others were known.
        """
        precisions = self.precisions or [np.zeros(len(each)) for each in self.is_empty]
        # An unseen level's effect could be anything.
        every = np.concatenate([np.append(each, 0.0) for each in precisions])
        return np.asarray(Z.power(2) @ (1 / np.maximum(every, _LEAST_PRECISION)))

    @cached_property
    def _by_unseen(self) -> dict[tuple[bool, ...], list[Array]]:
        return {}

    def _sets(self, k: int, j: int) -> tuple[Indices, Indices]:
        """Label the levels of two factors by the set that rows connect them in."""
        if k < j:
            return self._sets(j, k)[::-1]
        return self.links[k][j][: len(self.is_empty[k])], self.links[k][j][len(self.is_empty[k]) :]

    def _least_in(self, is_unseen: Mask) -> list[Array]:
        """Return the effects, with as little as possible in some factors.

        Raising one factor's levels and lowering another's changes no fitted mean, if they make up
        one set. An unseen level's average would change, so this picks one way among all those.
        """
        sizes = list(map(len, self.is_empty))
        starts = np.cumsum([0, *sizes])
        moves = []
        for j, k in combinations(range(len(sizes)), 2):
            levels = np.r_[starts[k] : starts[k + 1], starts[j] : starts[j + 1]]
            signs = np.repeat([1.0, -1.0], [sizes[k], sizes[j]])
            labels = self.links[k][j]
            moves.append(
                sparse.csr_array((signs, (levels, labels)), (starts[-1], labels.max() + 1))
            )
        free = sparse.hstack(moves, "csr")
        effects = np.concatenate([own[:-1] for own in self.effects])
        counts = np.repeat(is_unseen, sizes) & ~np.concatenate(self.is_empty)
        effects -= free @ lsqr(free[counts], effects[counts], atol=1e-14, btol=1e-14)[0]
        return np.split(effects, starts[1:-1])

    def _shared_out(self, is_unseen: Mask) -> list[Array]:
        """Return the effects for rows that lack some factors, each with an unseen level's last.

        The factors that they have take over the others' mean rate in each set, as in raking.
        """
        effects = self._least_in(is_unseen)
        pairs = list(product(*(np.flatnonzero(each).tolist() for each in (is_unseen, ~is_unseen))))
        if not pairs:
            return [
                np.append(e, logsumexp(e, b=s)) for e, s in zip(effects, self.shares, strict=True)
            ]
        for _ in range(_MOST_SWEEPS):
            longest = 0.0
            for k, j in pairs:
                own, other = self._sets(k, j)
                size = max(own.max(), other.max()) + 1
                rates, shares, n_live = (
                    np.bincount(own, each, size)
                    for each in (
                        self.shares[k] * np.exp(effects[k]),
                        self.shares[k],
                        ~self.is_empty[k],
                    )
                )
                move = np.log(np.divide(rates, shares, out=np.ones(size), where=n_live > 0))
                effects[k] -= move[own]
                effects[j] += move[other]
                longest = max(longest, np.abs(move).max())
            if longest < TOLERANCE:
                break
        return [np.append(each, 0.0) for each in effects]

    def known(self, design: Design, part: int = 0) -> Array:
        """Return what the effects add to each row's log mean. An unseen level has their average."""
        codes = np.maximum([each.codes for each in design.groups], -1)
        values = [each.covariates[:, 0] for each in design.groups]
        total = np.zeros(design.n_rows)
        for own, at, value in zip(self.effects, codes, values, strict=True):
            total += value * own.take(at)
        if len(self.links) < 2 or codes.min(initial=0) >= 0:
            return total
        # A table of relativities leaves a factor out by giving it a value of 0.
        rows = np.flatnonzero((codes < 0).any(axis=0) & np.all(values, axis=0))
        patterns = 2 ** np.arange(len(codes)) @ (codes[:, rows] < 0)
        for pattern in np.unique(patterns):
            alike = rows[patterns == pattern]
            is_unseen = codes[:, alike[0]] < 0
            if (key := tuple(is_unseen)) not in self._by_unseen:
                self._by_unseen[key] = self._shared_out(is_unseen)
            pairs = zip(self._by_unseen[key], codes[:, alike], strict=True)
            total[alike] = sum(own.take(at) for own, at in pairs)
        return total

    def in_empty_level(self, design: Design) -> Mask:
        """Mark the rows that have a level with no events."""
        pairs = zip(self.is_empty, design.groups, strict=True)
        return np.any([own.take(g.codes, mode="clip") & (g.codes >= 0) for own, g in pairs], axis=0)

    def undetermined(self, design: Design) -> Mask:
        """Mark the rows of known levels with events whose mean the fitted rows leave open."""
        is_known = np.all([each.codes >= 0 for each in design.groups], axis=0)
        moves = design.dot(self.probe_slopes)
        for own, groups in zip(self.probe_effects, design.groups, strict=True):
            moves += own.take(groups.codes, mode="clip")
        return np.asarray(is_known & ~self.in_empty_level(design) & (np.abs(moves) > _ROUNDING))
