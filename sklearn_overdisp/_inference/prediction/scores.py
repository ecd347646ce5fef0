"""D²: the share of the Poisson deviance that predictions explain."""

import numpy as np

from ..._data.scan import Chunk
from ..._families.special import half_deviance
from ..._records import record
from ..._typing import Array
from ..fitted import Fitted
from .predictions import expected_counts

# A deviance below this share of the events is what rounding leaves of zero.
_ROUNDING = 1e-14


@record
class Deviances:
    """Half the Poisson deviance of some rows. Adding two joins their rows."""

    predicted: float = 0.0
    """About the predictions."""
    pooled: float = 0.0
    """About the weighted mean of y."""
    weight: float = 0.0
    events: float = 0.0

    @staticmethod
    def of(y: Array, predictions: Array, weight: Array | None = None) -> "Deviances":
        """Judge predictions, in the rows that have weight."""
        weight = np.ones(len(y)) if weight is None else weight
        y, predictions, weight = (each[weight > 0] for each in (y, predictions, weight))
        if not len(y):
            return Deviances()
        if (predictions < 0).any():
            raise ValueError(
                "Some predictions are negative, so they have no Poisson deviance. Use a regressor "
                "with a Poisson loss, or another scoring."
            )
        total, events = float(weight.sum()), float(weight @ y)
        mean = np.full(len(y), events / total)
        return Deviances(_half(y, predictions, weight), _half(y, mean, weight), total, events)

    def __add__(self, other: "Deviances") -> "Deviances":
        if not (self.weight and other.weight):
            return self if self.weight else other
        weights, events = np.array([[self.weight, other.weight], [self.events, other.events]])
        # The deviance about the joint mean is that within the two sets plus that between them.
        between = _half(events / weights, np.full(2, events.sum() / weights.sum()), weights)
        pooled = self.pooled + other.pooled + between
        return Deviances(self.predicted + other.predicted, pooled, weights.sum(), events.sum())

    def explained(self) -> float:
        """Return D². Where y is constant it is 1 for exact predictions, and otherwise 0."""
        if not self.weight:
            raise ValueError("No row has any weight, so there is nothing to score.")
        if self.pooled <= _ROUNDING * self.events:
            return float(self.predicted == 0)
        return float(1 - self.predicted / self.pooled)


def unit_deviances(y: Array, mean: Array) -> Array:
    """Return each row's Poisson deviance, which is infinite if its mean is impossible."""
    with np.errstate(all="ignore"):
        halves = half_deviance(y, np.log(mean), np.inf)
    return np.where((mean < 0) | np.isinf(mean), np.inf, 2 * halves)


def _half(y: Array, mean: Array, weight: Array) -> float:
    return float(weight @ unit_deviances(y, mean)) / 2


def chunk_deviances(fitted: Fitted, chunk: Chunk) -> Deviances:
    """Judge a model's predictions for rows that have been checked."""
    predictions = expected_counts(fitted, chunk)
    rows = ~chunk.incomplete if chunk.lost else slice(None)
    weight = chunk.vectors.get("sample_weight")
    return Deviances.of(
        chunk.vectors["y"][rows], predictions[rows], None if weight is None else weight[rows]
    )
