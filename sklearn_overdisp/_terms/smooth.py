"""A curve whose smoothness is estimated, or one for each level of a factor."""

import numpy as np

from .._formula.evaluation import checked, gap_in
from .._formula.transforms import TRANSFORMS
from .._typing import Array
from .interaction import InteractionTerm
from .term import Curve, Encoded, Term
from .variables import Values

# A basis with no more entries than this is quicker written out.
_FEW_ENTRIES = 100_000


class SmoothTerm(InteractionTerm):
    """Its first variable is the basis, and any second is ``by``.

    A number multiplies the basis. A factor has a curve for each level, or if it is ordered and
    the levels share a curve too, for each level's difference from that.
    """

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
            Curve(self.label + suffix, own, penalties, self, level)
            for own, suffix, level in zip(slots, self.suffixes(1), self.kept_levels(1), strict=True)
        ]

    def encode(self, values: Values) -> Encoded:
        """Return its part of a design, which is factored if that is large."""
        basis, table = self.variables[0].expression, values.table
        is_small = table.n_rows * self.width <= _FEW_ENTRIES
        factored = TRANSFORMS[basis.op].factored
        if (
            not factored
            or is_small
            or self.factors
            or table.is_sparse
            or gap_in(basis, table) is not None
        ):
            return super().encode(values)
        assert basis.learnt is not None
        x = np.column_stack([checked(each, table, values.needed) for each in basis.args])
        by = [values.numbers(each)[:, 0] for each in self.numbers[1:]]
        if (tensor := factored(x, basis.learnt)) is None:
            return super().encode(values)
        tensor = tensor._replace(scale=by[0] if by else None)
        return Encoded([tensor, *(by if basis.learnt.get("constant") else ())])

    def abscissas(self, values: Values) -> list[Array]:
        """Return where each row lies along each of the curve's columns."""
        basis = self.variables[0].expression
        columns = [checked(each, values.table, values.needed) for each in basis.args]
        periods = np.broadcast_to(basis.options.get("period", 0), len(columns))
        return [x % period if period else x for x, period in zip(columns, periods, strict=True)]
