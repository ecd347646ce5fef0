"""How a survey's rows were drawn: in sampling units, within strata."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from .._typing import Indices
from .levels import warn_of_look_alikes
from .scan import Chunk


class SampleDesign(NamedTuple):
    """A unit whose rows all lack weight was still drawn, as in the analysis of a subpopulation."""

    units: Indices
    """The sampling unit of each row that is kept."""
    strata: Indices
    """The stratum of each unit."""

    @staticmethod
    def of(chunk: Chunk) -> "SampleDesign":
        """Read the design. Without clusters, each row is a unit."""
        columns = {
            chunk.table.names[j] for role, j in chunk.roles.items() if role in ("strata", "cluster")
        }
        unlabelled = {name: gap for name, gap in chunk.lost.items() if name in columns}
        every_row = replace(chunk, vectors={}, lost=unlabelled)
        is_kept = np.ones(chunk.table.n_rows, bool) if chunk.kept is None else chunk.kept
        is_kept = every_row.of_kept(is_kept)
        n_rows = len(is_kept)
        strata = np.zeros(n_rows, np.intp)
        if "strata" in chunk.roles:
            strata, names = every_row.labels(chunk.roles["strata"]).factorize()
            warn_of_look_alikes(names, chunk.table.names[chunk.roles["strata"]], "strata")
        units = np.arange(n_rows)
        if "cluster" in chunk.roles:  # Each stratum may number its units afresh.
            labels = every_row.labels(chunk.roles["cluster"]).factorize()[0]
            units = pd.factorize(strata * n_rows + labels)[0]
        strata_of_units = np.empty(units.max() + 1, np.intp)
        strata_of_units[units] = strata
        if len(strata_of_units) < 2:
            raise ValueError("A survey needs two sampling units to show its variance.")
        design = SampleDesign(units[is_kept], strata_of_units)
        if design.n_units == design.n_strata:
            raise ValueError(
                "No stratum has more than one sampling unit with weight, which leaves no degrees "
                "of freedom. Merge strata, or check that strata= is coarser than the units."
            )
        return design

    @property
    def n_units(self) -> int:
        """The number of units that have rows."""
        return len(np.unique(self.units))

    @property
    def n_strata(self) -> int:
        """The number of strata that have rows."""
        return len(np.unique(self.strata[self.units]))

    @property
    def n_lonely(self) -> int:
        """The number of those in which only one unit was drawn."""
        return int((np.bincount(self.strata)[np.unique(self.strata[self.units])] == 1).sum())
