"""Well-conditioned coordinates for a model's terms."""

import numpy as np

from .._records import cached_property, record
from .._typing import Array, Indices, Mask


@record
class Basis:
    """The columns that the solver sees: one for each estimated term.

    Most are columns of X as they stand. One that earlier columns nearly determine, such as a
    timestamp or the square of a year, is replaced by what they leave of it, ``X @ recipe``.
    """

    slots: Indices
    replaced: Indices
    """Positions in ``slots``, ascending."""
    recipes: Array
    """A column for each replaced term, with 1 in its own slot and 0 in those of later terms."""

    @staticmethod
    def plain(slots: Indices, n_slots: int) -> "Basis":
        """Use columns as they stand."""
        return Basis(slots, np.empty(0, np.intp), np.empty((n_slots, 0)))

    def __len__(self) -> int:
        return len(self.slots)

    @cached_property
    def index(self) -> Indices:
        """The position of each column in a design that was loaded with the recipes."""
        if not len(self.replaced):
            return self.slots
        index = self.slots.copy()
        index[self.replaced] = len(self.recipes) + np.arange(len(self.replaced))
        return index

    def scatter(self, params: Array) -> Array:
        """Return parameters as the coefficients of a design that was loaded with the recipes."""
        coef = np.zeros((sum(self.recipes.shape), *params.shape[1:]))
        coef[self.index] = params
        return coef

    def expand(self, params: Array) -> Array:
        """Return the coefficients, by slot, that a vector or columns of parameters stand for."""
        coef = self.scatter(params)
        n_slots = len(self.recipes)
        return coef[:n_slots] + self.recipes @ coef[n_slots:] if len(self.replaced) else coef

    def reduce(self, coef: Array) -> Array:
        """Return the parameters that stand for coefficients: the inverse of `expand`."""
        params = coef[self.slots]
        for position, recipe in zip(self.replaced[::-1], self.recipes.T[::-1], strict=True):
            params[:position] -= np.multiply.outer(recipe[self.slots[:position]], params[position])
        return params

    def pull(self, weights: Array) -> Array:
        """Restate linear functions of the coefficients, one a row, for the parameters."""
        return np.concatenate([weights, weights @ self.recipes], axis=-1)[..., self.index]

    def restate(self, diagonal: Array) -> Array:
        """Restate a quadratic form that is diagonal in the coefficients."""
        matrix = np.diag(diagonal[self.slots])
        if len(self.replaced):
            rows = self.pull(self.recipes.T * diagonal)
            matrix[self.replaced], matrix[:, self.replaced] = rows, rows.T
        return matrix

    def subtract(self, positions: Indices, params: Array) -> "Basis":
        """Take from the columns at ``positions`` the combinations in the columns of ``params``."""
        replaced = np.union1d(self.replaced, positions)
        combinations = np.zeros((len(self), len(replaced)))
        combinations[replaced, np.arange(len(replaced))] = 1.0
        combinations[:, np.searchsorted(replaced, positions)] -= params
        return Basis(self.slots, replaced, self.expand(combinations))

    def select(self, kept: Mask) -> "Basis":
        """Keep some terms. No recipe of theirs may use the others."""
        stays = kept[self.replaced]
        replaced = (np.cumsum(kept) - 1)[self.replaced[stays]]
        return Basis(self.slots[kept], replaced, self.recipes[:, stays])
