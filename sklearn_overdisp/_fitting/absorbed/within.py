"""What absorbed effects leave of the columns, and which slopes that determines."""

from dataclasses import replace
from functools import reduce

import numpy as np

from ..._backends.design import Design, add
from ..._backends.rows import cut, for_each
from ..._effects.absorbed import TOLERANCE
from ..._optimize.absorbed import AbsorbedInformation, Dummies
from ..._optimize.cholesky import ordered_cholesky, regress_on_earlier, solve
from ..._typing import Array, Indices, Mask
from ..specification import EffectTerms

# A column is determined if this share of its squared length is left: of its length within the
# levels, where other columns take part, and of its length about its mean.
_LEFT_WITHIN = 1e-11
_LEFT_IN_ALL = 1e-14


def level_sums(design: Design, dummies: Dummies, weight: Array, slots: Indices) -> Array:
    """Return DᵀWX, for the columns in some slots."""
    sums = np.empty((dummies.size, len(slots)))
    for codes, size, span in zip(dummies.codes, dummies.sizes, dummies.spans, strict=True):
        sums[span] = design.sums_by(codes, size, weight)[:, slots]
    return sums


class Within:
    """Some rows' columns beside the effects, with every row weighted alike.

    Dense columns are replaced by what the effects leave of them, which keeps the digits of one that
    varies little within the levels. Factors and smooths stay as they are held. A *vector* lists the
    coefficients by slot, and then the effects.
    """

    def __init__(
        self, design: Design, terms: EffectTerms, slots: Indices, floor: Array | float = 0.0
    ) -> None:
        """Take a loaded design. A column is dropped if no more than ``floor`` of it is left."""
        self.original = design
        self.slots = slots
        self.dummies = dummies = Dummies([each.codes for each in design.groups], terms.n_levels)
        ones = np.ones(design.n_rows)
        self.information = AbsorbedInformation(dummies, ones, TOLERANCE)
        self.means = np.zeros((dummies.size, len(slots)))
        """Each column's regression on the effects."""
        is_dense = isinstance(design.numeric, np.ndarray)
        is_smooth = np.isin(slots, [slot for curve in terms.curves for slot in curve.slots])
        self.is_replaced: Mask = is_dense & (slots <= design.layout.n_numeric) & ~is_smooth
        self.design, lengths = self._replace_columns() if is_dense else (design, 0.0)
        gram = self.gram(ones, slots)
        self.lengths: Array = np.maximum(lengths, gram.diagonal())
        """Each column's squared length, about its mean if it was replaced."""
        floor = np.maximum(floor, _LEFT_WITHIN * gram.diagonal())
        if len(held := np.flatnonzero(~self.is_replaced)):
            sums = level_sums(design, dummies, ones, slots[held])
            self.means[:, held] = self.information.solve(sums)
            gram[np.ix_(held, held)] -= sums.T @ self.means[:, held]
        self.factor = ordered_cholesky(gram, np.maximum(floor, _LEFT_IN_ALL * self.lengths))[0]
        self.free: Mask = self.factor.diagonal() > 0
        """Which of the slots have slopes that the rows determine."""

    def _replace_columns(self) -> tuple[Design, Array]:
        """Return the design with its dense columns replaced, and their centred lengths."""
        design, at = self.original, self.slots[self.is_replaced] - 1
        columns = design.numeric.take(at, axis=1).astype(float, copy=False)
        centres = np.ones(len(columns)) @ columns / len(columns)
        columns -= centres
        means, left = self.information.take_out(columns)
        means[: self.dummies.n_largest] += centres
        self.means[:, self.is_replaced] = means
        lengths = np.zeros(len(self.slots))
        lengths[self.is_replaced] = np.einsum("ij,ij->j", columns, columns)
        if at.tolist() != list(range(design.layout.n_numeric)):
            left, some = design.numeric.astype(float), left
            left[:, at] = some
        return replace(design, numeric=left), lengths

    def gram(self, weight: Array, slots: Indices) -> Array:
        """Return XᵀWX, for the columns in some slots."""
        design = self.design
        pieces = for_each(lambda span: design.take(span).gram(weight[span]), cut(design))
        return design.layout.assemble(reduce(add, pieces))[np.ix_(slots, slots)]

    def times(self, vector: Array, design: Design | None = None) -> Array:
        """Return what a vector adds to each row, with the original columns or those of a design."""
        coef, effects = np.split(vector, [self.design.layout.n_slots])
        return np.asarray((design or self.original).dot(coef) + self.dummies.matrix @ effects)

    def restated(self, vector: Array) -> Array:
        """Restate a vector for the original columns."""
        coef, effects = np.split(vector, [self.design.layout.n_slots])
        return np.append(coef, effects - self.means @ (coef[self.slots] * self.is_replaced))

    def regress(self, values: Array) -> Array:
        """Return a vector that comes closest to some values of the rows."""
        means, left = self.information.take_out(values[:, None])
        free = self.slots[self.free]
        coef = np.zeros(self.design.layout.n_slots)
        right = self.design.tdot(left[:, 0])[free]
        coef[free] = solve(self.factor[np.ix_(self.free, self.free)], right)
        return np.append(coef, means[:, 0] - self.means @ coef[self.slots])

    def null_part(self, vector: Array) -> Array:
        """Take from a vector whatever changes any of these rows."""
        return vector - self.regress(self.times(vector))

    def null_slopes(self) -> Array:
        """Return a column by slot for each determined term: slopes that the effects make up for."""
        dropped = np.flatnonzero(~self.free)
        lengths = np.sqrt(self.lengths)
        null = -regress_on_earlier(self.factor, dropped)
        null[np.abs(null) * lengths[:, None] <= 1e-7 * lengths[dropped]] = 0.0
        null[dropped, np.arange(len(dropped))] = 1.0
        by_slot = np.zeros((self.design.layout.n_slots, len(dropped)))
        by_slot[self.slots] = null
        return by_slot
