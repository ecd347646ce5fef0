"""The estimates of one linear predictor, and what may be said of them."""

from collections.abc import Sequence
from dataclasses import field, replace

import numpy as np

from .._effects.effects import NO_EFFECTS, Effects
from .._optimize.basis import Basis
from .._optimize.inequalities import holding
from .._records import cached_property, record
from .._typing import Array, Indices, Mask
from .support.rank import Rank


@record
class Estimates:
    """Coefficients by slot. The fields are arrays and plain values, for saving."""

    coef: Array
    terms: Indices
    """The slots of the intercept and the coefficients, in the order in which users see them."""
    slots: Indices
    replaced: Indices
    recipes: Array
    params: Array
    """The estimates in the basis that the last three fields define."""
    aliased: Indices
    """The slots of the terms that earlier ones determine."""
    alias_directions: Array
    """For each of those, a column of coefficients that changes none of the training rows."""
    separating_directions: Array
    """Columns of coefficients that change only the separated rows."""
    limits: Array
    """For each slot: infinite or NaN if its coefficient diverges, and otherwise 0."""
    n_separated: int = 0
    level_shares: Array = field(default_factory=lambda: np.empty(0))
    """If unseen levels are averaged: each level's share of that average, by slot."""
    regularised: bool = False
    """Whether a weak penalty was added, because the data do not determine these terms."""
    binding: Sequence[Array] = ()
    """The functions of the parameters that binding constraints hold at 0."""
    bound: Sequence[int] = ()
    """The slots of the terms that those belong to."""
    effects: Effects = NO_EFFECTS
    """The first part has those of all the parts, since their estimates depend on each other."""

    @staticmethod
    def of(basis: Basis, params: Array, terms: Indices, dropped: Rank | None) -> "Estimates":
        """Describe a fit in which nothing diverges."""
        coef = basis.expand(params)
        state = basis.slots, basis.replaced, basis.recipes, params
        none = np.empty((len(coef), 0))
        aliased, alias_directions = (
            (terms[:0], none) if dropped is None else (dropped.dropped, dropped.null)
        )
        return Estimates(coef, terms, *state, aliased, alias_directions, none, np.zeros(len(coef)))

    @cached_property
    def basis(self) -> Basis:
        """The basis that the covariance is stated in."""
        return Basis(self.slots, self.replaced, self.recipes)

    @cached_property
    def undefined(self) -> Mask:
        """For each slot, whether its term has no finite estimate."""
        undefined: Mask = self.limits != 0
        undefined[self.aliased] = True
        return undefined

    @property
    def rank(self) -> int:
        """The number of terms that earlier ones do not determine."""
        return len(self.terms) - len(self.aliased)

    def holding(self, covariance: Array) -> Array:
        """Restate a covariance that begins with these parameters', with the constraints held."""
        return holding(covariance, np.array(self.binding)) if len(self.binding) else covariance

    def diverging(self, separating_directions: Array, limits: Array, n_rows: int) -> "Estimates":
        """Add some directions that the data do not fix, with the limits that are known."""
        limits = np.where(separating_directions.any(axis=1) & (limits == 0), np.nan, limits)
        return replace(
            self,
            separating_directions=np.hstack([self.separating_directions, separating_directions]),
            limits=np.where(self.limits != 0, self.limits, limits),
            n_separated=self.n_separated + n_rows,
        )
