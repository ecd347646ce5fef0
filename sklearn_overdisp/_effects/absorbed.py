"""The estimates of absorbed effects, and what they add to new rows."""

import numpy as np

from .._backends.design import Design
from .._optimize.absorbed import AbsorbedInformation, Dummies
from .._records import record
from .._typing import Array, Indices, Mask
from .effects import Effects

# A row lies along the probe, whose entries are near 1, if their product is more than this.
_ROUNDING = 1e-4
TOLERANCE = 1e-9
"""The relative error to which the effects are taken out of a column."""


@record
class FixedEffects(Effects):
    """Lists have an entry for each factor."""

    kind = "absorbed"
    has_constant = True
    note = (
        "The absorbed effects have no covariance, so means, rates and their differences have no "
        "intervals. Ratios do, as from marginal_effects(ratio=True)."
    )

    effects: list[Array]
    """Each level's, about their mean, which the constant has. Last comes an unseen level's."""
    is_empty: list[Mask]
    """The levels with no events, whose effects stand in for minus infinity."""
    probe_slopes: Array
    probe_effects: list[Array]
    """With the slopes, a random direction in which no fitted mean changes."""
    averages: list[Array]
    """What all the effects together add in each level's rows. A saved model may lack them."""
    rank: int = 0
    """The number of effects that the rows determine."""

    @property
    def n_params(self) -> int:
        """The number of effects, with those that are minus infinity."""
        return self.rank + sum(int(each.sum()) for each in self.is_empty)

    def by_effect(self, design: Design) -> tuple[list[Indices], list[Array]]:
        """Return each row's level of each factor, and a value of 1."""
        groups = design.groups
        return [each.codes for each in groups], [np.ones(design.n_rows)] * len(groups)

    def information(
        self, codes: list[Indices], values: list[Array], weight: Array
    ) -> AbsorbedInformation:
        """Return DᵀWD."""
        return AbsorbedInformation(Dummies(codes, list(map(len, self.is_empty))), weight, TOLERANCE)

    def known(self, design: Design) -> Array:
        """Return what the effects add to each row's log mean.

        An unseen level has the average of its factor, unless that depends on how the effects were
        shared out among the factors. Then a row with one known level has that level's average,
        and any other has NaN.
        """
        total = np.zeros(design.n_rows)
        for own, (codes, covariates) in zip(self.effects, design.groups, strict=True):
            total += covariates[:, 0] * own.take(np.maximum(codes, -1))
        if len(rows := self._open_to_averages(design)):
            codes = np.array([each.codes[rows] for each in design.groups])
            pairs = zip(self.averages, codes, strict=True)
            averages = sum(np.where(at >= 0, own.take(at, mode="clip"), 0.0) for own, at in pairs)
            n_known = (codes >= 0).sum(axis=0)
            overall = self.averages[0][-1]
            total[rows] = np.select([n_known == 0, n_known == 1], [overall, averages], np.nan)
        return total

    def _moves(self, design: Design) -> Array:
        """Return what the probe's effects add to each row. An unseen level has their mean."""
        total = np.zeros(design.n_rows)
        for own, empty, groups in zip(
            self.probe_effects, self.is_empty, design.groups, strict=True
        ):
            total += np.append(own, own[~empty].mean()).take(np.maximum(groups.codes, -1))
        return total

    def _open_to_averages(self, design: Design) -> Indices:
        """Return the rows that have an unseen level, and no determined mean with its average."""
        rows = np.flatnonzero(np.min([each.codes for each in design.groups], axis=0) < 0)
        if not (len(rows) and self.averages) or len(self.effects) == 1:
            return rows[:0]
        some = design.take(rows)
        is_open = np.abs(self._moves(some) + some.load().dot(self.probe_slopes)) > _ROUNDING
        # A table of relativities leaves a factor out by giving it a value of 0.
        is_whole = np.all([each.covariates[:, 0] for each in some.groups], axis=0)
        return rows[is_open & is_whole & ~self.in_empty_level(some)]

    def without_forecast(self, design: Design) -> Indices:
        """Return the rows to which `known` gives NaN."""
        rows = self._open_to_averages(design)
        return rows[np.sum([each.codes[rows] >= 0 for each in design.groups], axis=0) > 1]

    def in_empty_level(self, design: Design) -> Mask:
        """Mark the rows that have a level with no events."""
        pairs = zip(self.is_empty, design.groups, strict=True)
        return np.any([own.take(g.codes, mode="clip") & (g.codes >= 0) for own, g in pairs], axis=0)

    def undetermined(self, design: Design) -> Mask:
        """Mark the rows of known levels with events whose mean the fitted rows leave open."""
        is_known = np.all([each.codes >= 0 for each in design.groups], axis=0)
        moves = self._moves(design) + design.dot(self.probe_slopes)
        return np.asarray(is_known & ~self.in_empty_level(design) & (np.abs(moves) > _ROUNDING))
