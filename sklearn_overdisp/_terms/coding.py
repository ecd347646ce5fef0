"""Code the terms of a formula as columns and cells, with R's choice of contrasts."""

import math
from copy import copy
from functools import reduce
from itertools import product
from typing import Any

import numpy as np
from scipy import sparse

from .._typing import Array, Indices, Sparse
from .algebra import members

# An interaction with no more cells than this is quicker as columns than as codes.
_FEW_CELLS = 2

Variable = dict[str, Any]
"""An ``expression``. A number has ``suffixes``, one for each of its columns. A factor has
``levels``, a ``reference``, and each level's ``shares`` of the rows."""

Coding = tuple[tuple[int, bool], ...]
"""A term's variables, by position, each with whether it is a factor that keeps every level."""


def is_smooth(variable: Variable) -> bool:
    """Tell whether a variable is a call of ``s``."""
    return (variable["expression"]["op"], variable["expression"]["value"]) == ("call", "s")


def choose_coding(terms: list[int], is_factor: list[bool], intercept: bool) -> list[Coding]:
    """Give a factor contrasts if an earlier term spans the term without it, and else all levels.

    Without an intercept, the first factor that would have contrasts gets all its levels too.
    """
    codings, earlier, short = [], {0}, not intercept
    for term in terms:
        coding = []
        for k in members(term):
            rest = term & ~(1 << k)
            full = is_factor[k] and rest not in earlier and all(rest & ~each for each in earlier)
            if is_factor[k] and short and not full:
                full, short = True, False
            coding.append((k, full))
        codings.append(tuple(coding))
        earlier.add(term)
    return codings


class CodedTerm:
    """One term, and where its coefficients are. Its first variable varies fastest, as in R."""

    def __init__(self, coding: Coding, variables: list[Variable]) -> None:
        self.variables = {k: variables[k] for k, _ in coding}
        self.kept = {
            k: [n for n in range(len(each["levels"])) if full or n != each["reference"]]
            for k, full in coding
            if "levels" in (each := variables[k])
        }
        """For each factor, the levels that have a column."""
        self.numbers = [k for k in self.variables if k not in self.kept]
        self.n_cells = math.prod(map(len, self.kept.values()))
        self.width = math.prod(len(variables[k]["suffixes"]) for k in self.numbers)
        self.is_main_effect = len(coding) == len(self.kept) == 1
        self.is_smooth = is_smooth(variables[coding[0][0]])
        self.is_dense = not self.is_main_effect and self.n_cells <= _FEW_CELLS
        self.starts: list[int] = []
        """The first slot of the cells, for each column of the product of the numbers."""

    @property
    def label(self) -> str:
        """The name of the whole term."""
        texts = [each["expression"]["text"] for each in self.variables.values()]
        return ":".join(texts[:1] if self.is_smooth else texts)

    def in_full(self) -> "CodedTerm":
        """Return a main effect with all its levels, which have slots whatever its coding."""
        whole = copy(self)
        if self.is_main_effect:
            whole.kept = {k: list(range(len(each["levels"]))) for k, each in self.variables.items()}
            whole.n_cells = math.prod(map(len, whole.kept.values()))
        return whole

    def _shape(self, k: int) -> int:
        return len(self.kept[k] if k in self.kept else self.variables[k]["suffixes"])

    def slots(self) -> list[int]:
        """Return the slots of the coefficients."""
        if self.is_main_effect:
            return [self.starts[0] + level for kept in self.kept.values() for level in kept]
        order = [*self.kept, *self.numbers]
        grid = np.add.outer(np.arange(self.n_cells), self.starts)
        grid = grid.reshape([self._shape(k) for k in order], order="F")
        return list(grid.transpose([order.index(k) for k in self.variables]).ravel("F").tolist())

    def names(self) -> list[str]:
        """Return their names."""
        pieces = []
        for k, each in reversed(self.variables.items()):
            suffixes = (
                [f"[{each['levels'][n]}]" for n in self.kept[k]]
                if k in self.kept
                else each["suffixes"]
            )
            pieces.append([each["expression"]["text"] + suffix for suffix in suffixes])
        return [":".join(reversed(each)) for each in product(*pieces)]

    def number_columns(self, values: dict[int, Any]) -> list[Array] | list[None]:
        """Return the columns of the product of the numbers; a lone None if there are none."""
        if not self.numbers:
            return [None]
        columns = [list(np.atleast_2d(values[k].T)) for k in reversed(self.numbers)]
        return [reduce(np.multiply, each) for each in product(*columns)]

    def dense(self, values: dict[int, Any], n_rows: int) -> Array:
        """Return all its columns, with an unseen level as the mixture of the known."""
        result = np.ones((n_rows, 1))
        for k in self.variables:
            if k in self.kept:
                shares = self.variables[k]["shares"]
                own = np.vstack([np.eye(len(shares)), shares])[:, self.kept[k]][values[k]]
            else:
                own = values[k].reshape(n_rows, -1)
            result = (own[:, :, None] * result[:, None, :]).reshape(n_rows, -1)
        return result

    def cells(self, codes: dict[int, Indices]) -> Indices:
        """Return each row's cell, or ``n_cells`` for a reference or an unseen level."""
        cells, stride = np.zeros(1, np.int32), 1
        for k, kept in self.kept.items():
            steps = np.full(len(self.variables[k]["levels"]) + 1, self.n_cells, np.int32)
            steps[kept] = stride * np.arange(len(kept))
            cells, stride = cells + steps.take(codes[k]), stride * len(kept)
        return np.minimum(cells, self.n_cells).astype(np.min_scalar_type(self.n_cells))

    def mixed_cells(self, codes: dict[int, Indices], rows: Indices) -> Sparse:
        """Spread some rows over the cells, with an unseen level as the mixture of the known."""
        distinct, which = np.unique(
            [codes[k][rows] for k in self.kept], axis=1, return_inverse=True
        )
        weights = np.ones((distinct.shape[1], 1))
        for own, (k, kept) in zip(distinct, self.kept.items(), strict=True):
            shares = self.variables[k]["shares"]
            each = np.where(own[:, None] == len(shares), shares[kept], own[:, None] == kept)
            weights = (each[:, :, None] * weights[:, None, :]).reshape(len(own), -1)
        return sparse.csr_array(weights)[which.ravel()]
