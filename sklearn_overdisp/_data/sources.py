"""Training data as the user gave it, which can be read more than once."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from .._backends.design import Layout
from .._backends.rows import MemoryRows, Rows
from .._typing import Data
from .columns import read_table
from .headers import find_roles
from .scan import Chunk

Encode = Callable[..., MemoryRows]
"""Turns a chunk into blocks, of at most so many rows."""
Amend = Callable[[Chunk], Chunk]
"""Marks missing values, and adds the offsets of a formula."""


class Source(Protocol):
    """Rows in one chunk or in many."""

    head: Chunk
    """Some rows or none, for the names and roles of the columns."""

    most_gathered: float
    """How many rows may be brought together in one place."""

    def sum(self, function: Callable[[Chunk], Any]) -> Any:
        """Apply a function to every chunk and `add` the results; None if there are none."""

    def rows(self, encoder: Encode, layout: Layout, n_rows: int) -> Rows:
        """Return the rows in blocks."""


class MemorySource:
    """Training data in memory."""

    most_gathered = np.inf

    def __init__(self, X: Data, keys: dict[str, Any], given: dict[str, Data], amend: Amend) -> None:
        table = read_table(X)
        self.head = amend(Chunk.read(table, find_roles(keys, table.names, table.named), given))

    def sum(self, function: Callable[[Chunk], Any]) -> Any:
        """Apply a function to the only chunk."""
        return function(self.head)

    def rows(self, encoder: Encode, layout: Layout, n_rows: int) -> Rows:
        """Return the rows in blocks."""
        return encoder(self.head)
