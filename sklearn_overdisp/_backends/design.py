"""Products with the model matrix, for dense, sparse and categorical columns.

The columns are numbered by *slot*: 0 is the constant, then come the numeric columns, then every
level of each factor. Factors stay integer codes, unless the whole matrix is tiny. An interaction is
a factor whose levels are cells, and a *scaled* factor has a number, not 1, in each row's level.
"""

from collections.abc import Iterable, Iterator
from dataclasses import field, replace
from functools import reduce
from itertools import accumulate, combinations, pairwise, starmap
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .._records import cached_property, record
from .._typing import Array, Indices, Mask, Sparse
from .factored import Factored

_CACHE_ITEMS = 163_840
# Factored columns are written out in stretches of about this many entries.
_WRITTEN_ITEMS = 600_000


def add(first: Any, second: Any) -> Any:
    """Add two blocks' results: tuples entry by entry, and None as nothing."""
    if first is None or second is None:
        return second if first is None else first
    if isinstance(first, tuple):
        return tuple(map(add, first, second))
    return first + second


@record
class Layout:
    """The number of numeric columns, and of slots for each factor."""

    n_numeric: int
    sizes: tuple[int, ...] = ()
    single: tuple[int, ...] = ()
    """The slots of the columns that came in single precision."""
    scaled: tuple[int, ...] = ()
    """The positions of the scaled factors."""
    main_effects: tuple[int, ...] = ()
    """The positions of the factors that are no interactions."""
    precedence: tuple[tuple[int, ...], ...] = ()
    """The slots of each term that has a coefficient for a reference level, with those last."""

    def by_precedence(self, slots: Indices) -> Indices:
        """Reorder some slots within their terms, so that a reference is the first to be dropped."""
        slots = slots.copy()
        for own in map(np.array, self.precedence):
            slots[np.isin(slots, own)] = own[np.isin(own, slots)]
        return slots

    @cached_property
    def indicators(self) -> Mask:
        """For each slot, whether it is a level whose column is zeros and ones."""
        marks = np.arange(self.n_slots) > self.n_numeric
        for k in self.scaled:
            marks[self.factors[k]] = False
        return marks

    @cached_property
    def numeric(self) -> slice:
        """The slots of the numeric columns."""
        return slice(1, 1 + self.n_numeric)

    @cached_property
    def factors(self) -> list[slice]:
        """The slots of each factor."""
        edges = accumulate(self.sizes, initial=1 + self.n_numeric)
        return [slice(start, stop) for start, stop in pairwise(edges)]

    @cached_property
    def n_slots(self) -> int:
        """The number of slots."""
        return 1 + self.n_numeric + sum(self.sizes)

    def assemble(self, pieces: tuple[Any, ...]) -> Array:
        """Build the matrix XᵀWX from the summed results of `Design.gram`."""
        whole, parts = pieces
        if parts is None:
            return np.asarray(whole)
        margin, squares, numeric, mixed, tables, extra = parts
        n = self.n_slots
        gram = np.zeros((n if extra is None else extra.shape[1],) * 2)
        gram[0, :n] = gram[:n, 0] = margin
        gram[self.numeric, self.numeric] = numeric
        for slots, own, table in zip(self.factors, squares, mixed, strict=True):
            np.fill_diagonal(gram[slots, slots], margin[slots] if own is None else own)
            gram[slots, self.numeric], gram[self.numeric, slots] = table, table.T
        for (first, second), table in zip(combinations(self.factors, 2), tables, strict=True):
            gram[first, second], gram[second, first] = table, table.T
        if extra is not None:
            gram[n:], gram[:, n:] = extra, extra.T
        return gram if whole is None else gram + whole


class Groups(NamedTuple):
    """Some rows' part in one random term."""

    codes: Indices
    """Each row's group. It is negative for a group that the fit did not see."""
    covariates: Array

    @staticmethod
    def join(pieces: Iterable["Groups"]) -> "Groups":
        """Join consecutive rows."""
        return Groups(*map(np.concatenate, zip(*pieces, strict=True)))


@record
class Design:
    """Some rows of the model matrix.

    ``numeric`` is a float matrix, dense or CSR, or a tuple of views of the caller's columns that
    `load` joins, so that a large X is never copied whole. With smooths of many rows it is
    `Factored`. ``extra`` holds computed columns, which follow the slots.
    """

    layout: Layout
    n_rows: int
    numeric: Any
    codes: tuple[Indices, ...] = ()
    extra: Array | None = None
    scales: dict[int, Array] = field(default_factory=dict)
    """Each row's number, for each scaled factor."""
    mixture: Sparse | None = None
    """What new rows with unseen levels have besides, by slot. Training rows have none."""
    groups: tuple[Groups, ...] = ()
    """The rows' part in each random term, which has no slots."""

    @staticmethod
    def of_rows(layout: Layout, rows: Sparse, groups: tuple[Groups, ...] = ()) -> "Design":
        """Return a design whose rows are any numbers by slot, such as averages or differences."""
        n_rows = rows.shape[0]
        codes = (np.zeros(n_rows, np.intp),) * len(layout.sizes)
        scales = dict.fromkeys(layout.scaled, np.zeros(n_rows))
        blank = Design(layout, n_rows, np.zeros((n_rows, layout.n_numeric)), codes, None, scales)
        return replace(blank, mixture=sparse.csr_array(rows - blank.to_sparse()), groups=groups)

    def _scaled(self, k: int, values: Array) -> Array:
        """Multiply values, with a row for each row, by a factor's numbers if it has any."""
        return (values.T * self.scales[k]).T if k in self.scales else values

    def take(self, rows: slice | Indices | Mask) -> "Design":
        """Select rows."""
        if isinstance(self.numeric, tuple):
            numeric = tuple(piece[rows] for piece in self.numeric)
            n_rows = len(numeric[0])
        else:
            numeric = _take_rows(self.numeric, rows)
            n_rows = numeric.shape[0]
        codes = tuple(c[rows] for c in self.codes)
        scales = {k: s[rows] for k, s in self.scales.items()}
        mixture = None if self.mixture is None else self.mixture[rows]
        return Design(
            self.layout,
            n_rows,
            numeric,
            codes,
            None,
            scales,
            mixture,
            tuple(Groups(each.codes[rows], each.covariates[rows]) for each in self.groups),
        )

    def with_column(self, values: Array, layout: Layout) -> "Design":
        """Add a last numeric column, for which ``layout`` has a slot."""
        design = self.written()
        if sparse.issparse(design.numeric):
            numeric = sparse.hstack([design.numeric, sparse.csr_array(values[:, None])], "csr")
        else:
            numeric = np.column_stack([design.numeric, values])
        return TinyDesign.of(
            Design(layout, self.n_rows, numeric, design.codes, None, design.scales)
        )

    def load(self, recipes: Array | None = None) -> "Design":
        """Make the rows ready for products, with the extra columns ``X @ recipes``."""
        design = self
        if isinstance(self.numeric, tuple) or self.codes:
            codes = tuple(codes.astype(np.intp, copy=False) for codes in self.codes)
            design = replace(self, numeric=self._joined(), codes=codes)
        if recipes is not None and recipes.shape[1]:
            design = replace(design, extra=design.dot(recipes))
        return design

    def written(self) -> "Design":
        """Load the rows, with the numeric columns as one matrix."""
        design = self.load()
        if isinstance(design.numeric, Factored):
            return replace(design, numeric=design.numeric.toarray())
        return design

    def _numeric_parts(self) -> Iterator[tuple[slice, Any]]:
        """Yield the numeric columns as matrices: whole, or in stretches if they are factored."""
        if not isinstance(self.numeric, Factored):
            yield slice(None), self.numeric
            return
        for rows in stretches(self.n_rows or 1, self.layout.n_numeric, _WRITTEN_ITEMS):
            yield rows, self.numeric[rows].toarray()

    @property
    def gram_cost(self) -> float:
        """About how many passes without XᵀWX take as long as one with it, from timings."""
        width = self.layout.n_numeric
        factors = len(self.codes)
        if sparse.issparse(self.numeric):
            entries = self.numeric.nnz / max(self.n_rows, 1)
            return 1 + float(14 * entries**2 / (25 + 4 * entries))
        gram = 4.5 * width + width**2 / 30 + factors * (8 + 2 * width + 3 * factors)
        return 1 + gram / (25 + width + 4 * factors)

    @property
    def least_share(self) -> float:
        """About what share of the rows the rarest column bears on: 0 if it may be very few."""
        if self.codes or sparse.issparse(self.numeric):
            return 0.0
        some = self.take(slice(None, None, self.n_rows // 200 + 1)).written().numeric
        return float((some != 0).mean(axis=0).min(initial=1.0))

    def _joined(self) -> Any:
        if not isinstance(self.numeric, tuple):
            return self.numeric
        shape = (self.n_rows, self.layout.n_numeric)
        by_column = self.numeric[0].strides[0] <= self.numeric[0].strides[1]
        out = np.empty(shape, order="F" if by_column else "C")
        return np.concatenate(self.numeric, axis=1, out=out, casting="unsafe")

    def dot(self, coef: Array) -> Array:
        """Return ``X @ coef``, for a vector or a matrix."""
        result: Array = self.numeric @ coef[self.layout.numeric]
        result += coef[0]
        for k, slots in enumerate(self.layout.factors):
            result += self._scaled(k, coef[slots].take(self.codes[k], axis=0, mode="clip"))
        if self.mixture is not None:
            result += self.mixture @ coef[: self.layout.n_slots]
        if self.extra is not None:
            result += self.extra @ coef[self.layout.n_slots :]
        return result

    def squared(self) -> "Design":
        """Return the design with every entry squared."""
        scales = {k: each**2 for k, each in self.scales.items()}
        numeric = _written(self.numeric)
        return Design(self.layout, self.n_rows, numeric * numeric, self.codes, None, scales)

    def tdot(self, values: Array) -> Array:
        """Return ``Xᵀ values``."""
        return self._complete(values, self.numeric_tdot(values))

    def _complete(self, values: Array, numeric: Array) -> Array:
        """Return `tdot`, given its entries for the numeric columns."""
        parts: list[Any] = [[values.sum()], numeric]
        for k, size in enumerate(self.layout.sizes):
            parts.append(np.bincount(self.codes[k], self._scaled(k, values), size))
        if self.mixture is not None:
            parts = [np.concatenate(parts) + values @ self.mixture]
        if self.extra is not None:
            parts.append(np.dot(values, self.extra))
        return np.concatenate(parts)

    def sums_by(self, codes: Indices, size: int, values: Array) -> Array:
        """Return the sum of ``values`` times the rows within each code."""
        numeric = (sum_by(codes[rows], size, values[rows], X) for rows, X in self._numeric_parts())
        parts = [sum_by(codes, size, values)[:, None], reduce(add, numeric)]
        for k, n_levels in enumerate(self.layout.sizes):
            cells = sum_by(
                codes * n_levels + self.codes[k], size * n_levels, self._scaled(k, values)
            )
            parts.append(cells.reshape(size, n_levels))
        return np.hstack(
            parts + ([] if self.extra is None else [sum_by(codes, size, values, self.extra)])
        )

    def dot_by(self, codes: Indices, coefs: Array) -> Array:
        """Return each row times the row of ``coefs`` that its code picks."""
        result: Array = coefs[:, 0].take(codes)
        for rows, X in self._numeric_parts():
            result[rows] += _row_dots(X, coefs[:, self.layout.numeric].take(codes[rows], axis=0))
        starts = codes * coefs.shape[1]
        for k, slots in enumerate(self.layout.factors):
            result += self._scaled(k, coefs.take(starts + slots.start + self.codes[k]))
        if self.extra is not None:
            result += (self.extra * coefs[:, self.layout.n_slots :].take(codes, axis=0)).sum(axis=1)
        return result

    def level_sums(self, values: Array) -> Array:
        """Return the sums over all rows and over each level, with zeros for numeric columns."""
        sums = np.zeros(self.layout.n_slots)
        sums[0] = values.sum()
        for slots, codes in zip(self.layout.factors, self.codes, strict=True):
            sums[slots] = np.bincount(codes, values, slots.stop - slots.start)
        return sums

    def numeric_tdot(self, values: Array) -> Array:
        """Return the entries of `tdot` that belong to the numeric columns."""
        if isinstance(self.numeric, tuple):
            return np.concatenate([_left_product(values, piece) for piece in self.numeric])
        return _left_product(values, self.numeric)

    def gram(self, weight: Array) -> tuple[Any, ...]:
        """Return the pieces of XᵀWX. They add up over blocks; `Layout.assemble` joins them."""
        sizes = self.layout.sizes
        codes = self.codes
        factors = range(len(self.codes))
        weights = [self._scaled(k, weight) for k in factors]

        def of_numeric(rows: slice, X: Any) -> tuple[Any, ...]:
            dense = isinstance(X, np.ndarray)
            by_row = np.ascontiguousarray(X) if factors and dense else X
            mixed = tuple(
                sum_by(codes[k][rows], sizes[k], weights[k][rows], by_row) for k in factors
            )
            return *(_dense_gram if dense else _sparse_gram)(X, weight[rows]), mixed

        sums, numeric, mixed = reduce(add, starmap(of_numeric, self._numeric_parts()))
        squares = tuple(
            np.bincount(codes[k], self._scaled(k, weights[k]), sizes[k])
            if k in self.scales
            else None
            for k in factors
        )
        tables = tuple(
            np.bincount(
                codes[a] * sizes[b] + codes[b], self._scaled(b, weights[a]), sizes[a] * sizes[b]
            ).reshape(sizes[a], sizes[b])
            for a, b in combinations(factors, 2)
        )
        extra = None
        if self.extra is not None:
            extra = np.array([self.tdot(weight * column) for column in self.extra.T])
        return None, (
            self._complete(weight, sums)[: self.layout.n_slots],
            squares,
            numeric,
            mixed,
            tables,
            extra,
        )

    def quadratic(self, matrix: Array) -> Array:
        """Return ``xᵀ matrix x`` for each row x; the matrix is symmetric."""
        numeric, n = self.layout.numeric, self.layout.n_slots
        if self.mixture is not None:
            whole = self.to_sparse()
            parts = (whole[rows] for rows in stretches(self.n_rows, len(matrix)))
            return np.concatenate([part.multiply(part @ matrix).sum(axis=1) for part in parts])
        result = 2 * self.dot(matrix[0]) - matrix[0, 0]
        n_items = _WRITTEN_ITEMS if isinstance(self.numeric, Factored) else _CACHE_ITEMS
        width = self.layout.n_numeric
        for rows in stretches(self.n_rows, width, n_items) if width else ():
            X = _written(self.numeric[rows])
            product = X @ matrix[numeric, numeric]
            for k, slots in enumerate(self.layout.factors):
                own = (2 * matrix[slots, numeric]).take(self.codes[k][rows], axis=0)
                product += own * self.scales[k][rows, None] if k in self.scales else own
            result[rows] += _row_dots(X, product)
        for a, first in enumerate(self.layout.factors):
            own = self._scaled(a, matrix.diagonal()[first].take(self.codes[a]))
            for b, second in enumerate(self.layout.factors[:a]):
                cells = self.codes[a] * self.layout.sizes[b] + self.codes[b]
                own += self._scaled(b, (2 * matrix[first, second]).take(cells))
            result += self._scaled(a, own)
        if self.extra is not None:
            weights = 2 * matrix[:, n:]
            weights[0] = 0.0
            weights[n:] = matrix[n:, n:]
            result += (self.extra * self.dot(weights)).sum(axis=1)
        return result

    def columns(self, index: Indices) -> Any:
        """Return some columns of a loaded design as one matrix, which is dense if X's are."""
        if self.codes or sparse.issparse(self.numeric) or self.mixture is not None:
            return self.to_sparse()[:, index]
        extra = [] if self.extra is None else [self.extra]
        whole = np.column_stack([np.ones(self.n_rows), _written(self.numeric), *extra])
        return whole if np.array_equal(index, np.arange(whole.shape[1])) else whole[:, index]

    def to_sparse(self) -> Sparse:
        """Return the rows as a CSR matrix."""
        ones = np.ones(self.n_rows)
        parts = [sparse.csr_array(ones[:, None]), sparse.csr_array(_written(self.numeric))]
        for k, size in enumerate(self.layout.sizes):
            parts.append(indicator(self.codes[k], size, self._scaled(k, ones)))
        if self.mixture is not None:
            parts = [sparse.hstack(parts, format="csr") + self.mixture]
        if self.extra is not None:
            parts.append(sparse.csr_array(self.extra))
        return sparse.hstack(parts, format="csr")


@record
class TinyDesign(Design):
    """A design that is written out whole, since its products cost less than the calls to them."""

    whole: Any = None

    @staticmethod
    def of(design: Design) -> Design:
        """Write a loaded design out, if it is tiny and not sparse."""
        layout, n_rows = design.layout, design.n_rows
        tiny = n_rows * max(layout.n_slots**2, 32) <= 1_000_000
        if not tiny or not isinstance(design.numeric, np.ndarray):
            return design
        whole = np.zeros((n_rows, layout.n_slots), order="F")
        whole[:, 0], whole[:, layout.numeric] = 1.0, design.numeric
        for k, slots in enumerate(layout.factors):
            whole[np.arange(n_rows), slots.start + design.codes[k]] = design.scales.get(k, 1.0)
        return TinyDesign(**vars(design), whole=whole)

    def load(self, recipes: Array | None = None) -> Design:
        """Add the extra columns ``X @ recipes``."""
        if recipes is None or not recipes.shape[1]:
            return self
        extra = self.whole @ recipes
        return replace(self, extra=extra, whole=np.hstack([self.whole, extra]))

    def dot(self, coef: Array) -> Array:
        """Return ``X @ coef``, for a vector or a matrix."""
        return self.whole.dot(coef)

    def tdot(self, values: Array) -> Array:
        """Return ``Xᵀ values``."""
        return values.dot(self.whole)

    def gram(self, weight: Array) -> tuple[Any, ...]:
        """Return XᵀWX, as a single piece."""
        return (self.whole.T * weight).dot(self.whole), None

    def columns(self, index: Indices) -> Any:
        """Return some columns as one matrix."""
        return self.whole[:, index]


def sum_by(codes: Indices, size: int, values: Array, matrix: Any = None) -> Array:
    """Sum values within each code; or the rows of a matrix, weighted by the values."""
    if matrix is not None and matrix.shape[1:] == (0,):
        return np.empty((size, 0))
    if matrix is None or matrix.ndim == 1:
        return np.bincount(codes, values if matrix is None else values * matrix, size).astype(
            float, copy=False
        )
    sums = indicator(codes, size, values).T @ matrix
    return np.asarray(sums.toarray() if sparse.issparse(sums) else sums)


def indicator(codes: Indices, size: int, values: Array) -> Sparse:
    """Return the CSR matrix that has each row's value in the column of its code."""
    return sparse.csr_array((values, codes, np.arange(len(codes) + 1)), shape=(len(codes), size))


def stretches(n_rows: int, width: int, n_items: int = _CACHE_ITEMS) -> Iterator[slice]:
    """Cut rows into runs that fit the processor's cache, yet are long enough for BLAS."""
    length = max(n_items // max(width, 1), 1024)
    return (slice(start, start + length) for start in range(0, n_rows, length))


def _written(X: Any) -> Any:
    return X.toarray() if isinstance(X, Factored) else X


def _row_dots(X: Any, other: Array) -> Any:
    return np.einsum("ij,ij->i", X, other) if isinstance(X, np.ndarray) else (X * other).sum(axis=1)


def _take_rows(X: Any, rows: slice | Indices | Mask) -> Any:
    if not isinstance(rows, slice):
        # For positions in a C-ordered array, take is twice as fast as indexing.
        direct = isinstance(X, np.ndarray) and X.flags.c_contiguous and rows.dtype != bool
        return X.take(rows, axis=0) if direct else X[rows]
    if not sparse.issparse(X):
        return X[rows]
    start, stop, _ = rows.indices(X.shape[0])
    ends = X.indptr[start : stop + 1]
    entries = slice(ends[0], ends[-1])
    parts = X.data[entries], X.indices[entries], ends - ends[0]
    return sparse.csr_array(parts, shape=(len(ends) - 1, X.shape[1]))


def _left_product(values: Array, X: Any) -> Array:
    # The operator @ keeps Python's lock when its result is small, and np.dot copies a strided X.
    if not isinstance(X, np.ndarray):
        return values @ X
    return np.dot(values, X) if X.flags.forc else np.einsum("i,ij->j", values, X)


def _dense_gram(X: Array, weight: Array) -> tuple[Array, Array]:
    """Return Xᵀw and XᵀWX, from one read of X."""
    sums, gram = np.zeros(X.shape[1]), np.zeros((X.shape[1],) * 2)
    # A matrix times its own transpose costs BLAS half as much, but needs a real square root.
    root = np.sqrt(weight) if X.size > 10_000 and weight.min() >= 0 else None
    for rows in stretches(*X.shape):
        part = X[rows].T
        scaled = part * (weight if root is None else root)[rows]
        sums += scaled.dot(np.ones(part.shape[1]) if root is None else root[rows])
        gram += scaled.dot(X[rows] if root is None else scaled.T)
    return sums, gram


def _sparse_gram(X: Sparse, weight: Array) -> tuple[Array, Array]:
    """Return Xᵀw and XᵀWX.

    It adds up the products of each row's pairs of entries, taking rows of one length together.
    That is half the work of SciPy's product, which does not use the symmetry.
    """
    width = X.shape[1]
    lengths = np.diff(X.indptr)
    upper = np.zeros(width * width)
    for length in np.unique(lengths):
        rows = np.flatnonzero(lengths == length)
        entries = X.indptr[rows] + np.arange(length)[:, None]
        columns = X.indices[entries].astype(np.intp)
        values = X.data[entries]
        starts, weighted = columns * width, values * weight[rows]
        for k in range(length):
            np.add.at(upper, (starts[k] + columns[k:]).ravel(), (weighted[k] * values[k:]).ravel())
    gram = upper.reshape(width, width)
    gram.flat[:: width + 1] /= 2
    return weight @ X, gram + gram.T
