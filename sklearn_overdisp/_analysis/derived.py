"""Find columns that were made by hand from others: powers, and products of two."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np
from scipy import sparse

from .._data.columns import Table
from .._data.series import Coded
from .._families.special import TINY
from .._typing import Array, Indices, Sparse

_SAME = 1e-6  # Enough for single precision.
_MOST_LEVELS = 100
_MOST_COLUMNS = 3_000
_MOST_PAIRED = 40
# Dummies with fewer rows than this can be the product of two others by chance.
_LEAST_ROWS = 3


def derived_columns(table: Table, positions: list[int]) -> dict[int, str]:
    """Return every column that is, or goes into, a power or a product, with a message."""
    owners = []
    labels = []
    columns = []
    is_target = []
    for j in positions:
        column = table.column(j)
        name = table.names[j]
        if not isinstance(column, Coded):
            found = {repr(name): np.nan_to_num(column.astype(float))}
        elif column.kind == "boolean":
            found = {repr(name): column.codes == 1, f"not {name!r}": column.codes == 0}
        else:
            levels = column.levels if len(column.levels) <= _MOST_LEVELS else []
            found = {f"'{name}[{level}]'": column.codes == k for k, level in enumerate(levels)}
        for k, (label, values) in enumerate(found.items()):
            owners.append(j)
            labels.append(label)
            columns.append(sparse.csc_array(values[:, None], dtype=float))
            is_target.append(not isinstance(column, Coded) or (column.kind == "boolean" and not k))
    if not 1 < len(columns) <= _MOST_COLUMNS:
        return {}
    X = sparse.hstack(columns, format="csc")
    reasons: dict[int, str] = {}
    relations = [
        *_products(X, np.flatnonzero(is_target)),
        *_polynomials(X, np.flatnonzero(is_target)),
    ]
    for target, sources, words in relations:
        involved = [owners[target], *(owners[k] for k in sources)]
        if involved[0] in involved[1:] or (len(set(sources)) > len(set(involved[1:]))):
            continue
        made = f"{labels[target]} is {words.format(*(labels[k] for k in sources))}"
        for j in involved:
            reasons.setdefault(
                j,
                f"{table.names[j]!r} cannot be varied on its own, because {made}. Make such "
                "columns inside the model, with formula= or a step such as PolynomialFeatures.",
            )
    return reasons


def _products(X: Sparse, targets: Indices) -> Iterator[tuple[int, tuple[int, ...], str]]:
    """Yield the targets that are a cube, or a product of two columns.

    Equal columns have equal sums under random row weights, so sorting those sums finds the few
    candidates that are worth comparing row by row.
    """
    weight = np.random.default_rng(0).uniform(1, 2, X.shape[0])
    full = X.toarray() if X.nnz > 0.1 * np.prod(X.shape) else X
    with np.errstate(all="ignore"):
        pairs = full.T @ (sparse.diags_array(weight) @ full)
        first, second = np.triu_indices(X.shape[1])
        sums = np.append(pairs[first, second], weight @ X.power(3))
    order = np.argsort(sums)
    own = weight @ X
    sizes = weight @ abs(X)
    ordered = sums[order]
    for target in targets[np.diff(X.indptr)[targets] >= _LEAST_ROWS]:
        ends = np.searchsorted(ordered, own[target] + _SAME * sizes[target] * np.array([-1, 1]))
        for k in order[slice(*ends)]:
            sources = (first[k], second[k]) if k < len(first) else (k - len(first),) * 3
            if target in sources:
                continue
            values = X[:, [target, *sources]].toarray()
            if np.allclose(values[:, 1:].prod(axis=1), values[:, 0], _SAME, 0):
                if (values[:, 1:] == values[:, :1]).all(axis=0).any():
                    continue  # A copy of a dummy, which the rank check has dealt with.
                power = "the square of {}" if len(sources) == 2 else "the cube of {}"
                yield target, sources, power if sources[0] == sources[1] else "{} times {}"
                break


def _polynomials(X: Sparse, targets: Indices) -> Iterator[tuple[int, tuple[int, ...], str]]:
    """Yield the targets that are a power or a product after centring or scaling."""
    rows = np.random.default_rng(0).permutation(X.shape[0])[:300]
    values = X[:, targets].tocsr()[rows].toarray()
    distinct = np.array([len(np.unique(column)) for column in values.T])
    values -= values.mean(axis=0)
    values /= np.maximum(np.abs(values).max(axis=0, initial=0.0), TINY)

    def spanned(terms: Array, n_linear: int) -> Indices:
        """Return the targets that some terms give exactly, and the linear ones alone do not."""
        basis, triangle = np.linalg.qr(terms)
        if (
            len(np.unique(terms, axis=0)) <= terms.shape[1]
            or abs(triangle.diagonal()).min() < _SAME
        ):
            return targets[:0]  # On so few different rows, these terms would give any column.
        fitted = basis.T @ values
        exact = np.abs(values - basis @ fitted).max(axis=0) < _SAME
        curved = np.abs(fitted[n_linear:]).max(axis=0) > 100 * _SAME
        return targets[exact & curved & (distinct > 2)]

    for k in np.flatnonzero(distinct > 3):
        powers = np.vander(values[:, k], 4 if distinct[k] > 6 else 3, increasing=True)
        for target in spanned(powers, 2):
            yield target, (targets[k],), "a polynomial in {}"
    for a, b in combinations(range(len(targets) if len(targets) <= _MOST_PAIRED else 0), 2):
        first, second = values[:, a], values[:, b]
        terms = np.column_stack([np.ones(len(rows)), first, second, first * second])
        for target in spanned(terms, 3):
            yield target, (targets[a], targets[b]), "a product of {} and {}"
