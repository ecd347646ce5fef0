"""A curve whose smoothness is estimated, or one for each level of a factor."""

import numpy as np

from .._typing import Array
from .bases import TRANSFORMS
from .expressions import checked
from .interaction import InteractionTerm
from .term import Curve, Term
from .variables import Values


class SmoothTerm(InteractionTerm):
    """Its first variable is the basis, and any second is the factor ``by``, with all its levels."""

    kind = "smooth"
    is_smooth = True

    @property
    def label(self) -> str:
        """The call, which names any ``by`` itself."""
        return self.variables[0].expression.text

    def contains(self, other: Term) -> bool:
        """Return False: its curves are centred, so a factor's own effect is no part of them."""
        return False

    def curves(self) -> list[Curve]:
        """Return a curve for each level, each with the basis's penalties."""
        basis = self.variables[0].expression
        penalties = TRANSFORMS[basis.op].penalties(basis.learnt)
        slots = np.reshape(self.slots, (self.n_cells, self.width))
        if not self.factors:
            return [Curve(self.label, slots[0], penalties, self)]
        return [
            Curve(self.label + suffix, slots[level], penalties, self, level)
            for level, suffix in enumerate(self.suffixes(1))
        ]

    def abscissa(self, values: Values) -> Array:
        """Return where each row lies along the curve."""
        basis = self.variables[0].expression
        x = checked(basis.args[0], values.table, values.needed)
        return x % basis.options["period"] if "period" in basis.options else x
