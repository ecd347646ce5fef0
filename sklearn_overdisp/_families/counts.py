"""The counts and weights of some rows."""

import numpy as np

from .._caching import cached_property
from .._typing import Array, Indices, Mask
from .special import saturated_change

# Up to this count and mean, the short form of the deviance is good to 1e-11 a row.
MODERATE = 1e4


class Counts:
    """The response and the weights of some rows, with what depends on nothing else."""

    def __init__(self, y: Array, weight: Array | None = None) -> None:
        self.y, self.weight = y, weight
        self.weighted = self.weigh(y)
        self.largest = float(y.max(initial=0.0))
        whole = y.astype(np.intp) if self.largest <= MODERATE else None
        if whole is not None and (whole == y).all():
            totals = np.bincount(whole, weight)
            values = np.arange(float(len(totals)))
        else:
            values, rows = np.unique(y, return_inverse=True)
            totals = np.bincount(rows, weight)
        present = (values > 0) & (totals > 0)
        # The distinct positive counts, and the total weight of each.
        self.values, self.shares = values[present], totals[present].astype(float)
        self.y_log_y = float(self.shares @ (self.values * np.log(self.values)))
        self._saturated: tuple[float, Array] = np.inf, np.zeros(3)

    def weigh(self, values: Array) -> Array:
        """Multiply each row's value by its weight."""
        return values if self.weight is None else values * self.weight

    def total(self, values: Array) -> float:
        """Return the weighted sum of the rows' values."""
        return float(values.sum() if self.weight is None else values.dot(self.weight))

    def are_moderate(self, mean: Array) -> bool:
        """Tell whether the counts and their means allow the short form of the deviance."""
        return self.largest <= MODERATE and (not len(mean) or mean[mean.argmax()] <= MODERATE)

    def saturated(self, theta: float) -> Array:
        """Return the weighted total of `saturated_change`. The last result is kept for reuse."""
        last = self._saturated
        if last[0] != theta:
            last = self._saturated = theta, saturated_change(self.values, theta) @ self.shares
        return last[1]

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
