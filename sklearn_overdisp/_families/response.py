"""The counts and weights of some rows."""

import numpy as np

from .._records import cached_property
from .._typing import Array, Indices, Mask
from .special import PLAIN_THETA, saturated_change

# Up to this count and mean, the short form of the deviance is good to 1e-11 a row.
MODERATE = 1e4
# Below this count, a sum over every whole number is quicker than the gamma functions.
_SHORT_TABLE = 200
_ONES = np.ones(2_048)


class Counts:
    """The response and the weights of some rows, with what depends on nothing else."""

    def __init__(self, y: Array, weight: Array | None = None) -> None:
        self.y, self.weight = y, weight
        self.weighted = self.weigh(y)
        self.largest = float(y[y.argmax()]) if len(y) else 0.0
        whole = y.astype(np.intp) if self.largest <= MODERATE else None
        self._table = None  # The weight of the counts 0, 1, 2 ..., if all are whole and moderate.
        if whole is not None and not np.count_nonzero(whole != y):
            totals = self._table = np.bincount(whole, weight, 1).astype(float)
            values = np.arange(float(len(totals)))
        else:
            values, rows = np.unique(y, return_inverse=True)
            totals = np.bincount(rows, weight).astype(float)
        present = np.minimum(values, totals) > 0
        # The distinct positive counts, and the total weight of each.
        self.values, self.shares = values[present], totals[present]
        self.y_log_y = float(self.shares.dot(self.values * np.log(self.values)))
        self._saturated: tuple[float, tuple[float, ...]] = np.inf, (0.0, 0.0, 0.0)

    def weigh(self, values: Array) -> Array:
        """Multiply each row's value by its weight."""
        return values if self.weight is None else values * self.weight

    def total(self, values: Array) -> float:
        """Return the weighted sum of the rows' values."""
        if self.weight is not None:
            return float(values.dot(self.weight))
        # Over few rows, a product with ones takes a third of the time of a sum.
        n = len(values)
        return float(values.dot(_ONES[:n]) if n <= len(_ONES) else values.sum())

    @property
    def are_whole(self) -> bool:
        """Whether no count has a fraction."""
        return self._table is not None or not (self.values % 1).any()

    def are_moderate(self, mean: Array) -> bool:
        """Tell whether the counts and their means allow the short form of the deviance."""
        return self.largest <= MODERATE and (not len(mean) or mean[mean.argmax()] <= MODERATE)

    def saturated(self, theta: float) -> tuple[float, ...]:
        """Return the weighted total of `saturated_change`. The last result is kept for reuse."""
        last = self._saturated
        if last[0] != theta:
            if self._table is not None and self.largest < _SHORT_TABLE and theta < PLAIN_THETA:
                total = self._tally.saturated_change(theta)
            else:
                total = tuple(saturated_change(self.values, theta).dot(self.shares))
            last = self._saturated = theta, total
        return last[1]

    @cached_property
    def _tally(self) -> "_Tally":
        assert self._table is not None
        return _Tally(self._table)

    def take(self, rows: Indices | Mask) -> "Counts":
        """Select rows."""
        return Counts(self.y[rows], None if self.weight is None else self.weight[rows])

    @cached_property
    def at_events(self) -> Indices:
        """The positions of the positive counts."""
        return np.flatnonzero(self.y)

    @cached_property
    def at_zeros(self) -> Indices:
        """The positions of the zeros."""
        return np.flatnonzero(self.y == 0)

    @cached_property
    def events(self) -> "Counts":
        """The rows with a positive count."""
        return self.take(self.at_events)


class _Tally:
    """Whole counts, for which Γ(y + θ) / Γ(θ) is the product of θ + k over every k below y.

    So a count's `special.saturated_change` is Σ log(θ + k) - (y + θ) log(y + θ) + θ log θ + y.
    """

    def __init__(self, table: Array) -> None:
        self.k = np.arange(float(len(table)))
        self.above = np.zeros(len(table))  # The weight of the counts that exceed each k.
        self.above[:-1] = table[:0:-1].cumsum()[::-1]
        self.net = table.copy()  # The weight of each count, with the terms θ log θ put at k = 0.
        self.net[0] = -self.above[0]
        self.events = table.dot(self.k)

    def saturated_change(self, theta: float) -> tuple[float, ...]:
        """Return the weighted total of `special.saturated_change`."""
        above = self.above
        net = self.net
        at = self.k + theta
        logs = np.log(at)
        share = theta / at
        value = above.dot(logs) - net.dot(at * logs) + self.events
        slope = above.dot(share) - theta * net.dot(logs)
        return value, slope, slope - above.dot(share * share) - theta * net.dot(share)


UNWEIGHTED = Counts(np.empty(0))
"""For sums of values that have their weights in them already."""
