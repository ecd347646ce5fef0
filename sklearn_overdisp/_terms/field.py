"""A Markov random field: an effect for each area, which is drawn towards its neighbours'.

The penalty is the sum of the squared differences between neighbours (Besag, York and Mollié, 1991).
Its eigenvectors are the basis, the smoothest first. It says nothing of the level of an island or of
a separate piece of the map, so each such level varies as a typical area does.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.linalg import eigh
from scipy.sparse.csgraph import connected_components, laplacian
from scipy.sparse.linalg import eigsh

from .._backends.factored import Margin, Tensor
from .._data.labels import Labels, identity
from .._data.scan import Chunk
from .._data.series import MISSING
from .._formula.bases import whole_number
from .._formula.evaluation import labelled
from .._formula.expressions import Expression
from .._typing import Array, Sparse
from .._warnings import DataWarning, listing, warn
from .term import Curve, Encoded, Shape, Term
from .variables import Factor, Values, Variable

_DEFAULT_K = 500
_MOST_K = 3_000
# Beyond so many areas for each pattern, Lanczos' method is the quicker way to the patterns.
_SPARSE = 8


class FieldTerm(Term):
    """Its variable has every area as a level, and it has a coefficient for each pattern."""

    kind = "field"
    is_smooth = True

    def __init__(
        self, variables: Sequence[Variable], in_full: Sequence[bool], patterns: Array
    ) -> None:
        super().__init__(variables, in_full)
        self.patterns = patterns
        """A row for each area, and a last one of zeros for any other."""

    @property
    def shape(self) -> Shape:
        """The room that it takes."""
        return Shape(self.patterns.shape[1])

    @property
    def slots(self) -> list[int]:
        """The slots of its coefficients."""
        return list(range(self.start, self.start + self.patterns.shape[1]))

    @property
    def remark(self) -> str:
        """Whether some patterns were left out."""
        n_areas = sum(each != MISSING for each in self.factors[0].levels)
        return (
            f"{self.label} keeps the {len(self.slots):,} smoothest patterns of its {n_areas:,} "
            "areas. For finer ones, raise k, or add a random effect for each area."
        ) * (len(self.slots) < n_areas - 1)

    def suffixes(self, k: int) -> list[str]:
        """Return the patterns' numbers."""
        return [f"[{n + 1}]" for n in range(self.patterns.shape[1])]

    def curves(self) -> list[Curve]:
        """Return one curve, whose coefficients are all penalised alike."""
        return [Curve(self.label, np.array(self.slots), np.ones((1, len(self.slots))), self)]

    def matrix(self, values: Values) -> Array:
        """Write out a column for each coefficient."""
        return self.patterns[values.codes(self.factors[0])]

    def encode(self, values: Values) -> Encoded:
        """Return each row's area, with the table of the patterns."""
        if values.table.is_sparse or values.table.n_rows < 2 * len(self.patterns):
            return Encoded(list(self.matrix(values).T))
        margin = Margin(values.codes(self.factors[0]).astype(np.intp), self.patterns[:, None])
        return Encoded([Tensor((margin,), np.zeros(self.patterns.shape[1]))])

    def check_new(self, values: Values) -> None:
        """Raise for an area that is not on the map, and so has no neighbours to go by."""
        areas = self.factors[0]
        column = values.labels(areas)[0]
        is_new = values.codes(areas) == len(areas.levels)
        codes = column.codes[is_new if values.needed is None else is_new & values.needed]
        if absent := [column.levels[k] for k in np.unique(codes) if column.levels[k] != MISSING]:
            raise ValueError(f"neighbors lacks the area {listing(absent)} of {self.label}.")

    def plain(self) -> dict[str, Any]:
        """Return the saved form."""
        return super().plain() | {"patterns": self.patterns}


def _read_map(neighbors: Any, label: str) -> tuple[list[Any], Sparse]:
    """Return the areas, and which are next to each other. One side's word is enough."""
    if not isinstance(neighbors, Mapping) or not all(
        np.iterable(each) and not isinstance(each, str | Mapping) for each in neighbors.values()
    ):
        raise ValueError(
            f"{label} needs neighbors=, a dict from each area to a list of its neighbours, such as "
            "{'a': ['b'], 'b': ['a', 'c']}."
        )
    pairs = [(area, other) for area, own in neighbors.items() for other in own]
    # A table of neighbours is padded with blanks.
    pairs = [(area, other) for area, other in pairs if not (pd.isna(other) is True or other == "")]
    every = (*neighbors, *(other for _, other in pairs))
    areas = {
        identity(each): each.item() if isinstance(each, np.generic) else each for each in every
    }
    places = {key: k for k, key in enumerate(areas)}
    ends = np.reshape([places[identity(each)] for pair in pairs for each in pair], (-1, 2)).T
    links = sparse.coo_array((ends[0] != ends[1], tuple(ends.astype(int))), (len(areas),) * 2)
    labels = [each if isinstance(each, str | int | float) else str(each) for each in areas.values()]
    return labels, sparse.csr_array((links + links.T).astype(float) > 0, dtype=float)


def _patterns(links: Sparse, k: int) -> Array:
    """Return the smoothest patterns, each times its standard deviation under the prior."""
    n_pieces, pieces = connected_components(links, directed=False)
    penalty, n_areas = laplacian(links), len(pieces)
    # Each piece's level takes up an eigenvector, and at least half of k is kept for patterns.
    n_wanted = min(max(k, n_pieces + k // 2), n_areas)
    if n_areas > _SPARSE * n_wanted:
        start = np.random.default_rng(0).uniform(1, 2, n_areas)
        values, vectors = eigsh(sparse.csc_array(penalty), n_wanted, sigma=-1e-3, v0=start)
    else:
        values, vectors = eigh(penalty.toarray(), subset_by_index=(0, n_wanted - 1))
    patterns = vectors[:, values > 1e-9] / np.sqrt(values[values > 1e-9])
    variances = (patterns**2).sum(axis=1)
    if patterns.size:  # A typical area then has a variance of 1.
        patterns /= np.exp(np.log(variances[variances > 1e-12]).mean() / 2)
    levels = pieces[:, None] == np.arange(n_pieces if n_pieces > 1 else 0)
    return np.hstack([levels, patterns])


def _as_factor(call: Expression, areas: list[Any], neighbors: Any, head: Chunk) -> Factor:
    """Return the factor of all the areas, and raise if a row has another."""
    column = labelled(call, head.table, head.kept)
    present = [column.levels[code] for code in np.unique(head.of_kept(column.codes))]
    own = {identity(each): each for each in present}  # The rows' own spelling names an area.
    described = {*own, *map(identity, neighbors)}
    if strays := [each for each in areas if identity(each) not in described]:
        warn(
            f"neighbors names {listing(strays)} only as a neighbour, and no row is there. Correct "
            "the spelling, or give such an area a list of its own.",
            DataWarning,
        )
    levels = [own.pop(identity(each), each) for each in areas]
    if absent := [each for each in own.values() if each != MISSING]:
        raise ValueError(
            f"neighbors lacks the area {listing(absent)} of {call.text}. Its areas are "
            f"{listing(areas)}. Give an island an empty list."
        )
    return Factor(call, Labels(levels + list(own.values()), column.precision))


def learn_field(call: Expression, neighbors: Any, head: Chunk, repeated: bool) -> FieldTerm:
    """Find the patterns, and centre them over the rows. A gap has none."""
    labels, links = _read_map(neighbors, call.text)
    areas = _as_factor(call, labels, neighbors, head)
    try:
        k = whole_number("k", call.options.get("k", _DEFAULT_K), 2, _MOST_K)
    except ValueError as error:
        raise ValueError(f"In the formula's {call.text}, {error}") from None
    patterns = _patterns(links, k)
    codes = head.of_kept(Values(head.table, head.kept).codes(areas))
    repeats = (
        head.of_kept(head.vectors["sample_weight"])
        if repeated and "sample_weight" in head.vectors
        else None
    )
    sizes = np.bincount(codes, repeats, len(patterns))[: len(patterns)]
    if np.count_nonzero(sizes) < 2:
        raise ValueError(f"{call.text} needs rows in at least two areas.")
    patterns -= sizes @ patterns / sizes.sum()
    return FieldTerm(
        [areas], [False], np.pad(patterns, ((0, len(areas.levels) + 1 - len(patterns)), (0, 0)))
    )
