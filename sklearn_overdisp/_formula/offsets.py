"""The offsets that a formula states."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from .._backends.rows import Span
from .._data.headers import absent_column
from .._data.scan import Chunk, is_repeat
from .._data.sources import Source
from .._typing import Array
from .evaluation import numbers
from .expressions import Expression
from .orders import in_order_of


class Offsets(NamedTuple):
    """The mean's offsets are those of the whole model, as an exposure is."""

    mean: Sequence[Expression] = ()
    zero: Sequence[Expression] = ()
    """What a zero part adds to whatever its family takes from the whole model's."""
    not_zero: Sequence[Expression] = ()
    """Those of the mean that the zero part would take, but was not given."""

    @property
    def expressions(self) -> list[Expression]:
        """All of them."""
        return [each for part in self for each in part]

    @property
    def sources(self) -> list[str]:
        """The columns of X that they use."""
        return [name for each in self.expressions for name in each.columns]

    def rewritten(self, change: Callable[[Expression], Expression]) -> "Offsets":
        """Return a copy in which each expression is changed."""
        return Offsets(*(list(map(change, part)) for part in self))

    def add_to(self, chunk: Chunk) -> Chunk:
        """Return some rows with these offsets among their vectors."""
        if not any(self):
            return chunk
        if self.mean and "offset" in chunk.vectors:
            raise ValueError("The offset is given twice: in the formula and as offset=. Keep one.")
        table = chunk.table
        if absent := [name for name in self.sources if name not in table.positions]:
            raise ValueError(absent_column("offset", absent[0]))

        def total(part: Sequence[Expression]) -> Array:
            values = sum((numbers(each, table) for each in part), np.zeros(table.n_rows))
            return np.where(chunk.incomplete, 0.0, values) if chunk.lost else values

        vectors, columns = dict(chunk.vectors), dict(chunk.columns)
        if self.mean:
            vectors["offset"] = total(self.mean)
            columns["offset"] = " + ".join(each.text for each in self.mean)
        if self.zero or self.not_zero:
            with np.errstate(invalid="ignore"):
                own = total(self.zero) - total(self.not_zero)
            vectors["zero_offset"] = np.where(np.isneginf(total(self.mean)), 0.0, own)
        return replace(chunk, vectors=vectors, columns=columns)

    def refuse_repeats(self, source: Source, zero_is_exposed: bool, weight_kind: str) -> None:
        """Raise if one of them is the exposure that its part has already."""
        suspects = [*self.mean, *(self.zero if zero_is_exposed else ())]
        # Where the formula has offsets of the mean, the vector of offsets is just their sum.
        roles = {
            "exposure": True,
            "offset": not self.mean,
            "sample_weight": weight_kind == "exposure",
        }
        pairs = list(product(suspects, [role for role in source.head.vectors if roles.get(role)]))

        def spans(chunk: Chunk) -> tuple[tuple[Span, Span], ...]:
            found = []
            for expression, role in pairs:
                given = chunk.of_kept(chunk.vectors[role])
                logged = given if role == "offset" else np.log(given)
                own = chunk.of_kept(numbers(in_order_of(chunk.table, expression), chunk.table))
                found.append((Span.of(logged), Span.of(own - logged)))
            return tuple(found)

        for (expression, _), found in zip(pairs, source.sum(spans) if pairs else (), strict=True):
            if is_repeat(*found):
                raise ValueError(
                    f"The exposure is given twice: offset({expression.text}) is its logarithm, "
                    "which that part of the model has already. Leave that offset out."
                )
