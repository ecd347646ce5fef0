"""The estimates of absorbed effects, and what they add to new rows."""

import numpy as np
from scipy.special import logsumexp

from .._backends.design import Design
from .._records import record
from .._typing import Array, Mask

# A row lies along the probe, whose entries are near 1, if their product is more than this.
_ROUNDING = 1e-4


@record
class FixedEffects:
    """Lists have an entry for each factor. The fields are arrays, for saving."""

    effects: list[Array]
    """Each level's, about their mean, which the constant has. Last comes an unseen level's."""
    is_empty: list[Mask]
    """The levels with no events, whose effects stand in for minus infinity."""
    probe_slopes: Array
    probe_effects: list[Array]
    """With the slopes, a random direction in which no fitted mean changes."""

    @staticmethod
    def of(
        probe_slopes: Array,
        effects: list[Array],
        is_empty: list[Mask],
        probe_effects: list[Array],
        exposures: list[Array],
    ) -> tuple["FixedEffects", float]:
        """Centre some effects, and return the sum of their means too."""
        centred: list[Array] = []
        level = 0.0
        for own, empty, exposure in zip(effects, is_empty, exposures, strict=True):
            unseen = logsumexp(own, b=exposure / exposure.sum())
            level += (mean := float(own[~empty].mean()))
            centred.append(np.append(own, unseen) - mean)
        return FixedEffects(centred, is_empty, probe_slopes, probe_effects), level

    def known(self, design: Design) -> Array:
        """Return what the effects add to each row's log mean."""
        total = np.zeros(design.n_rows)
        for own, (codes, covariates) in zip(self.effects, design.groups, strict=True):
            total += covariates[:, 0] * own.take(np.maximum(codes, -1))
        return total

    def in_empty_level(self, design: Design) -> Mask:
        """Mark the rows that have a level with no events."""
        pairs = zip(self.is_empty, design.groups, strict=True)
        return np.any([own.take(g.codes, mode="clip") & (g.codes >= 0) for own, g in pairs], axis=0)

    def undetermined(self, design: Design) -> Mask:
        """Mark the rows of known levels with events whose mean the fitted rows leave open."""
        moves = design.dot(self.probe_slopes)
        is_known = ~self.in_empty_level(design)
        for own, groups in zip(self.probe_effects, design.groups, strict=True):
            moves += own.take(groups.codes, mode="clip")
            is_known &= groups.codes >= 0
        return is_known & (np.abs(moves) > _ROUNDING)
