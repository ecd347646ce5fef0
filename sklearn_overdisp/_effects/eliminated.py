"""Effects as a fit's other parameters see them, once they are eliminated.

With Z for the effects' columns and A for their information, the effects fall by ``M = A⁻¹ZᵀWX`` as
the other parameters rise. Those then act through ``X - Z M``, the columns *within* the groups.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from .._backends.design import Design, stretches, sum_by
from .._backends.rows import MemoryRows, for_each
from .._optimize.elimination import Elimination, effect_columns
from .._optimize.model import Model
from .._records import cached_property, record
from .._typing import Array, Sparse
from .effects import Effects

_STRETCH_ITEMS = 600_000


def cross(
    rows: MemoryRows, model: Model, pattern: Any, values: Sequence[Any], weight: Array, k: int = 0
) -> Array:
    """Return ZᵀWX for the k-th predictor's columns.

    ``pattern`` is a `Pattern` or `Dummies`. ``weight`` has the rows' curvatures in that predictor
    and each one that has effects.
    """
    result = np.zeros((pattern.size, len(model.bases[k])))

    def sums(e: int, number: int) -> Array:
        span = rows.spans[number]
        codes, size = pattern.codes[e][span], pattern.sizes[e]
        weights = weight[pattern.parts[e], span] * (
            values[e][span] if np.ndim(values[e]) else values[e]
        )
        if k == model.n_linear:  # A constant theta.
            return sum_by(codes, size, weights)[:, None]
        design = rows.blocks[number].design.load(model.recipes)
        return design.sums_by(codes, size, weights)[:, model.indices[k]]

    numbers = range(len(rows.blocks))
    for e, own in enumerate(pattern.spans):
        # With many groups, the sums of all the blocks would not fit into memory at once.
        each: Any = for_each if pattern.sizes[e] * len(numbers) < rows.n_rows else map
        for piece in each(partial(sums, e), numbers):
            result[own] += piece
    return result


@record
class Eliminated:
    """Some effects, under the weights of the training rows."""

    effects: Effects
    information: Any
    """A, as a `GroupedInformation` or an `AbsorbedInformation`."""
    sensitivity: Array
    """M: how far the effects fall as each other parameter rises."""
    taken: Array
    """``XᵀWZ M``: what the effects take from the information about the other parameters."""

    @staticmethod
    def of(effects: Effects, rows: MemoryRows, model: Model, weights: Array) -> "Eliminated":
        """Eliminate, given the rows' curvatures in each predictor with effects and in every one."""
        by_block = [effects.by_effect(block.design) for block in rows.blocks]
        codes, values = (
            [np.concatenate(pieces) for pieces in zip(*each, strict=True)]
            for each in zip(*by_block, strict=True)
        )
        information = effects.information(codes, values, weights[:, : len(weights)])
        mixed = [
            cross(rows, model, information.pattern, values, weights[:, k], k)
            for k in range(weights.shape[1])
        ]
        return Eliminated.given(effects, information, np.hstack(mixed))

    @staticmethod
    def given(effects: Effects, information: Any, mixed: Array) -> "Eliminated":
        """Eliminate, given A and ZᵀWX."""
        sensitivity = information.solve(mixed) if mixed.size else mixed
        return Eliminated(effects, information, sensitivity, mixed.T @ sensitivity)

    @cached_property
    def elimination(self) -> Elimination:
        """The factors of A."""
        return self.information.elimination()

    def columns(self, design: Design) -> Sparse:
        """Return Z."""
        pattern = self.information.pattern
        starts = [span.start for span in pattern.spans]
        return effect_columns(*self.effects.by_effect(design), starts, pattern.size)

    def within(self, design: Design, model: Model) -> Iterator[tuple[slice, Array]]:
        """Yield the mean's columns within the groups, a stretch of rows at a time."""
        for span in stretches(design.n_rows, len(model.bases[0]), _STRETCH_ITEMS):
            some = design.take(span).load(model.recipes)
            X = some.columns(model.indices[0])
            falls = self.columns(some) @ self.sensitivity[:, model.spans[0]]
            yield span, (X.toarray() if sparse.issparse(X) else X) - falls

    def gram(self, design: Design, model: Model, weight: Array) -> Array:
        """Return the weighted products of those columns."""
        return np.asarray(sum((X.T * weight[span]) @ X for span, X in self.within(design, model)))

    def prior_gram(self) -> Array:
        """Return what the prior adds to that, in the information about the other parameters."""
        return np.asarray((self.sensitivity.T * self.information.added) @ self.sensitivity)

    def edf(self, inverse: Array) -> float:
        """Return the degrees of freedom that the effects add to those of the coefficients.

        ``inverse`` is the covariance of those. Where they can stand in for an effect, as a term
        that is constant in groups can, the prior leaves that effect no freedom of its own.
        """
        if not np.any(self.information.added):
            return float(self.information.edf)
        shared = self.prior_gram()[: len(inverse), : len(inverse)] * inverse
        return float(self.information.edf - shared.sum())
