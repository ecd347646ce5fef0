"""A factor on its own: its main effect."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from .term import Encoded, Shape, Term
from .variables import Factor, Values, Variable


class FactorTerm(Term):
    """It has a slot for every level, the reference included, and a last one for unseen levels.

    That last slot gets the levels' average rate. But if the factor ``interacts``, an unseen level
    is a mixture of the known ones in every term, and so here too.
    """

    kind = "factor"

    def __init__(
        self, variables: Sequence[Variable], in_full: Sequence[bool], interacts: bool = False
    ) -> None:
        super().__init__(variables, in_full)
        self.factor: Factor = self.factors[0]
        self.interacts = interacts

    @property
    def shape(self) -> Shape:
        """The room that it takes."""
        return Shape(block_sizes=(len(self.factor.levels) + 1,))

    @property
    def storage(self) -> Any:
        """The factor alone, since its slots are the same whichever levels have coefficients."""
        return self.factor.expression.identity

    @property
    def level_slots(self) -> range:
        """The slots of the known levels."""
        return range(self.start, self.start + len(self.factor.levels))

    @property
    def slots(self) -> list[int]:
        """The slots of the levels that have coefficients."""
        return [self.start + level for level in self.kept_levels(0)]

    def level_names(self) -> list[str]:
        """Return a name for each of `level_slots`."""
        return [f"{self.label}[{level}]" for level in self.factor.levels]

    def encode(self, values: Values) -> Encoded:
        """Return each row's level."""
        mixture = None
        if self.interacts and (unseen := values.is_unseen(self.factor)).any():
            shares = sparse.csr_array(np.append(self.factor.shares, 0.0)[None])  # type: ignore[arg-type]
            mixture = sparse.csr_array(unseen[:, None].astype(float)) @ shares
        return Encoded(blocks=[(values.codes(self.factor), None)], mixture=mixture)

    def plain(self) -> dict[str, Any]:
        """Return the saved form."""
        return super().plain() | {"interacts": self.interacts}
