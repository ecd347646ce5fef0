"""The information A about effects that have no slots, factored as ``L D Lᵀ``.

A *chain* of groupings is eliminated exactly, and what that leaves of the crossed ones is dense.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from .._typing import Array, Indices, Sparse

_BATCH_ITEMS = 2_000_000
MOST_CROSSED = 5_000


def effect_columns(
    codes: list[Indices], values: list[Array], starts: list[int], size: int
) -> Sparse:
    """Return Z: each effect's value, in the column of the row's group. A new group has none."""
    groups = np.column_stack(codes)
    entries = np.where(groups >= 0, np.column_stack(values), 0.0)
    columns = np.maximum(groups, 0) + np.array(starts)
    ends = np.arange(len(groups) + 1) * len(codes)
    result = sparse.csr_array((entries.ravel(), columns.ravel(), ends), (len(groups), size))
    result.eliminate_zeros()
    return result


class Elimination(NamedTuple):
    """The factors, as plain arrays that serve for any rows."""

    starts: list[int]
    """Where each effect's groups begin."""
    pivots: Array
    """D, along the chain."""
    rows: Indices
    columns: Indices
    values: Array
    """The entries of Lᵀ, off its diagonal, in the chain's rows."""
    crossed: Array
    """The inverse of what the crossed effects are left with."""

    def _chained(self, Z: Sparse) -> tuple[Sparse, Sparse]:
        """Return the chain's entries of ``L⁻¹z``, and what each takes from the crossed effects."""
        n_chained = len(self.pivots)
        upper = sparse.csr_array((self.values, (self.rows, self.columns)), (n_chained, Z.shape[1]))
        to_chain = upper[:, :n_chained]
        # Each pass hands an effect's share on to the coarser groups, until none is coarser.
        chained = handed_on = Z[:, :n_chained]
        while (handed_on := -(handed_on @ to_chain)).nnz:
            chained = chained + handed_on
        return chained, upper[:, n_chained:]

    def split(self, Z: Sparse) -> tuple[Sparse, Sparse]:
        """Return ``L⁻¹z`` for each row z: its entries in the chain, and those that are crossed."""
        chained, to_crossed = self._chained(Z)
        return chained, Z[:, len(self.pivots) :] - chained @ to_crossed

    def variances(self, Z: Sparse) -> Array:
        """Return ``zᵀA⁻¹z`` for each row z."""
        crossed, n_chained = self.crossed, len(self.pivots)
        solved, to_crossed = self._chained(Z)
        total: Array = solved.power(2) @ (1 / self.pivots)
        if not len(crossed):
            return total
        # Rows of one group share most of the work, so they go into the same batch.
        order = np.argsort(solved.astype(bool) @ np.arange(n_chained), kind="stable")
        for batch in np.array_split(order, len(order) * len(crossed) // _BATCH_ITEMS + 1):
            own, chained = Z[batch][:, n_chained:], solved[batch]
            groups = np.unique(chained.indices)
            chained, carried = chained[:, groups], to_crossed[groups]
            left = own - chained @ carried
            total[batch] += left.multiply(own @ crossed - chained @ (carried @ crossed)).sum(axis=1)
        return total
