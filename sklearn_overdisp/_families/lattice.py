"""Tails of counts in new groups, from one table that all the rows share.

The chance of a count above k is a normal average of the same chance at a known log mean. The
trapezoid rule can take its nodes from one lattice of log means for every row. The family's tails
are then needed only at those, and each row only has weights of its own.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .._typing import Array, Indices
from .family import LOG_LIMIT, Family

# The nodes reach this many standard deviations. Their spacing is this share of the integrand's
# width, and at most the last figure. That keeps the error below 1e-11.
_REACH = 7.5
_SHARE = 0.8
_WIDEST = 0.35
# A row may use this many nodes for each count that it meets, and the table may have the second.
_MOST_NODES = 1_000
_MOST_ENTRIES = 10_000_000
# Row by row, an integral takes about this many of the family's tails.
_OTHERWISE = 50
_BATCH_ITEMS = 100_000


class Lattice(NamedTuple):
    """The table, and where each row lies on it. Lengths are in units of the spacing."""

    table: Array
    """The chance of exceeding each count, at each node."""
    centres: Array
    deviations: Array
    n_nodes: int
    """How many consecutive nodes a row uses."""
    lift: Array
    """The factor by which each row's zero part moves its tails from the table's."""

    @staticmethod
    def of(
        family: Family, counts: Array, etas: list[Array], crossed: bool = False
    ) -> "Lattice | None":
        """Return a lattice if it saves time. With ``crossed``, each row is to meet every count."""
        mean, *others, variance = etas
        if not len(mean) or not variance.min() > 0 or not np.abs(mean).max() < LOG_LIMIT / 2:
            return None
        theta = [others[-1][0]] if family.has_theta else []
        if theta and (others[-1] != theta[0]).any():
            return None
        events = np.array([counts.max() + 0.5])
        curvature = family.count.working_weight([np.log(events), *theta], events).item()
        spacing = min(_SHARE / np.sqrt(1 / variance.min() + curvature), _WIDEST)
        reach = int(_REACH * np.sqrt(variance.max()) / spacing) + 1
        size = int(np.ptp(mean) / spacing) + 2 * reach + 3
        n_tails = len(mean) * (len(counts) if crossed else 1)
        is_too_wide = 2 * reach * len(mean) > _MOST_NODES * n_tails
        if is_too_wide or size * len(counts) > min(_OTHERWISE * n_tails / 2, _MOST_ENTRIES):
            return None
        nodes = mean.min() + spacing * (np.arange(size) - reach)
        lift, zero = np.ones(len(mean)), []
        if family.has_zero_part:  # It multiplies every tail by one factor, whatever the mean.
            even = np.zeros(len(mean))
            own, usual = (family.log_positive([even, each, *theta]) for each in (others[0], even))
            lift, zero = np.exp(own - usual), [np.zeros(size)]
        table = family.distribution([nodes, *zero, *theta]).sf(counts[:, None])
        centres = (mean - nodes[0]) / spacing
        return Lattice(table, centres, np.sqrt(variance) / spacing, 2 * reach + 1, lift)

    def _weights(self) -> Iterator[tuple[slice, Indices, Array]]:
        """Yield some rows, the first node of each, and its weights from there."""
        length = _BATCH_ITEMS // self.n_nodes + 1
        for start in range(0, len(self.centres), length):
            rows = slice(start, start + length)
            first = np.round(self.centres[rows]).astype(np.intp) - self.n_nodes // 2
            weights = np.arange(self.n_nodes) + (first - self.centres[rows])[:, None]
            weights *= weights
            weights *= -0.5 / self.deviations[rows, None] ** 2
            np.exp(weights, out=weights)
            weights *= (self.lift[rows] / (np.sqrt(2 * np.pi) * self.deviations[rows]))[:, None]
            yield rows, first, weights

    def tails_at(self, which: Indices) -> Array:
        """Return each row's chance of exceeding one of the counts."""
        windows = sliding_window_view(self.table, self.n_nodes, axis=1)
        pieces = [
            np.einsum("ij,ij->i", windows[which[rows], first], weights)
            for rows, first, weights in self._weights()
        ]
        return np.minimum(np.concatenate(pieces), 1.0)

    def tails(self) -> Array:
        """Return each row's chance of exceeding each count."""
        result = np.empty((len(self.centres), len(self.table)))
        for rows, first, weights in self._weights():
            low, high = first.min(), first.max() + self.n_nodes
            wide = np.zeros((len(first), high - low))
            np.put_along_axis(wide, (first - low)[:, None] + np.arange(self.n_nodes), weights, 1)
            result[rows] = wide @ self.table[:, low:high].T
        return result
