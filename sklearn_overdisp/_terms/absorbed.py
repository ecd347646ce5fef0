"""An absorbed term: a fixed effect for each level, which the fit eliminates."""

import numpy as np

from .._backends.design import Groups
from .._records import record
from .._typing import Indices
from .._warnings import DataWarning, counted, warn
from .random import Grouping
from .variables import Values


@record
class AbsorbedTerm:
    """``absorb(grouping)``. Its effects take no slots."""

    grouping: Grouping

    @property
    def sources(self) -> list[str]:
        """The columns of X that it uses."""
        return [name for each in self.grouping.factors for name in each.expression.columns]

    def encode(self, values: Values) -> Groups:
        """Return each row's level."""
        return Groups(self.grouping.codes(values), np.broadcast_to(1.0, (values.table.n_rows, 1)))

    def check_groups(self, values: Values, codes: Indices, handle_unknown: str) -> None:
        """Raise or warn, as ``handle_unknown`` says, for levels that the fit did not see."""
        for factor in self.grouping.factors:
            values.unseen(factor, trusts_text=handle_unknown == "average")
        new = codes < 0 if values.needed is None else (codes < 0) & values.needed
        if handle_unknown == "average" or not new.any():
            return
        start = (
            f"absorb({self.grouping.name}) has {counted(len(np.unique(codes[new])), 'level')} not "
            f"seen in fit, such as {self.grouping.label_of(values, int(new.argmax()))}."
        )
        if handle_unknown == "error":
            raise ValueError(f"{start} Correct it, or set handle_unknown to 'warn' or 'average'.")
        warn(
            f"{start} They get the average rate of the known levels. Set handle_unknown to "
            "'average' to accept that quietly, or to 'error' to refuse them.",
            DataWarning,
        )
