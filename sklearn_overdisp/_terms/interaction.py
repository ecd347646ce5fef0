"""A product of variables.

Each combination of the factors' kept levels is a *cell*. Every column of the product of the numbers
has a coefficient in every cell.
"""

import math
from functools import reduce
from itertools import product

import numpy as np
from scipy import sparse

from .._backends.factored import row_products
from .._records import cached_property
from .._typing import Array, Indices, Sparse
from .term import Encoded, Shape, Term
from .variables import Factor, Values

# An interaction with no more cells than this is quicker as columns than as codes.
_FEW_CELLS = 2


class InteractionTerm(Term):
    """Its slots hold all the cells for the first column of numbers, then those for the next."""

    kind = "interaction"

    @cached_property
    def _factor_positions(self) -> list[int]:
        return [k for k, each in enumerate(self.variables) if isinstance(each, Factor)]

    @cached_property
    def n_cells(self) -> int:
        """The number of cells."""
        return math.prod(len(self.kept_levels(k)) for k in self._factor_positions)

    @cached_property
    def width(self) -> int:
        """The number of columns in the product of the numbers."""
        return math.prod(len(each.suffixes) for each in self.numbers)

    @property
    def shape(self) -> Shape:
        """The room that it takes."""
        if self.n_cells <= _FEW_CELLS:
            return Shape(self.width * self.n_cells)
        return Shape(0, (self.n_cells + 1,) * self.width, scaled=bool(self.numbers))

    @property
    def _stride(self) -> int:
        """The number of slots for each column of numbers."""
        return self.n_cells + (self.n_cells > _FEW_CELLS)

    @property
    def slots(self) -> list[int]:
        """The slots of its coefficients."""
        every = range(len(self.variables))
        order = self._factor_positions + [k for k in every if k not in self._factor_positions]
        grid = self.start + np.add.outer(
            np.arange(self.n_cells), self._stride * np.arange(self.width)
        )
        grid = grid.reshape([len(self.suffixes(k)) for k in order], order="F")
        return list(grid.transpose(np.argsort(order)).ravel("F").tolist())

    def _products(self, values: Values) -> list[Array] | list[None]:
        """Return the columns of the product of the numbers; a lone None if there are none."""
        if not self.numbers:
            return [None]
        columns = [list(values.numbers(each).T) for each in reversed(self.numbers)]
        return [reduce(np.multiply, each) for each in product(*columns)]

    def _cells(self, values: Values) -> Indices:
        """Return each row's cell, or ``n_cells`` if it has a reference or an unseen level."""
        cells = np.zeros(1, np.int32)
        stride = 1
        for k, factor in zip(self._factor_positions, self.factors, strict=True):
            kept = self.kept_levels(k)
            steps = np.full(len(factor.levels) + 1, self.n_cells, np.int32)
            steps[kept] = stride * np.arange(len(kept))
            cells = cells + steps.take(values.codes(factor))
            stride *= len(kept)
        return np.minimum(cells, self.n_cells).astype(np.min_scalar_type(self.n_cells))

    def _mixture(self, values: Values, products: list[Array] | list[None]) -> Sparse | None:
        """Spread the rows with unseen levels over the cells, in the known levels' shares."""
        rows = np.flatnonzero(np.any([values.is_unseen(each) for each in self.factors], axis=0))
        if not (len(rows) and self.n_cells):
            return None
        codes = [values.codes(each)[rows] for each in self.factors]
        distinct, which = np.unique(codes, axis=1, return_inverse=True)
        weights: Array = np.ones((distinct.shape[1], 1))
        for k, own in zip(self._factor_positions, distinct, strict=True):
            weights = row_products(self.level_weights(k, own), weights)
        at, cells, shares = sparse.find(sparse.csr_array(weights)[which.ravel()])
        rows = rows[at]
        shape = (values.table.n_rows, self._stride)
        entries = [shares if column is None else shares * column[rows] for column in products]
        return sparse.hstack([sparse.csr_array((each, (rows, cells)), shape) for each in entries])

    def encode(self, values: Values) -> Encoded:
        """Return each row's cell and numbers, or columns where the cells are few."""
        products = self._products(values)
        if not self.factors:
            return Encoded([column for column in products if column is not None])
        cells = self._cells(values)
        mixture = self._mixture(values, products)
        if self.n_cells > _FEW_CELLS:
            return Encoded(blocks=[(cells, column) for column in products], mixture=mixture)
        columns = [
            (cells == cell) * (1.0 if column is None else column)
            for column in products
            for cell in range(self.n_cells)
        ]
        return Encoded(columns, mixture=mixture)
