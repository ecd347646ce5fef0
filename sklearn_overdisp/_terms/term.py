"""What every kind of term with coefficients supplies.

A term's coefficients lie in consecutive *slots* of the design, from its ``start``. The schema asks
each term how many it needs, and tells it where they are.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import product
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from .._backends.factored import Tensor, row_products
from .._typing import Array, Indices, Sparse
from .variables import Factor, Number, Values, Variable, variable_from_plain

INTERCEPT = "Intercept"
ZERO_PART = "zero: "
"""What a table puts before the name of a zero part's smooth or grouping."""


class Shape(NamedTuple):
    """The room that a term takes in a design: numeric columns, or else blocks of codes."""

    n_columns: int = 0
    block_sizes: tuple[int, ...] = ()
    """The slots of each block. The last is for rows that are in none of its cells."""
    scaled: bool = False
    """Whether each row has a number in its cell, rather than 1."""


class Encoded(NamedTuple):
    """A term's part of the design of some rows."""

    columns: Sequence[Array | Tensor] = ()
    """Each is one column, or a run of them that is factored."""
    blocks: Sequence[tuple[Indices, Array | None]] = ()
    """Each block's codes, and its numbers if it is scaled."""
    mixture: Sparse | None = None
    """What rows with unseen levels have besides, with a column for each of the term's slots."""


class Curve(NamedTuple):
    """Coefficients that are shrunk together, by an amount that the fit estimates."""

    label: str
    slots: Indices
    penalties: Array
    """The diagonal of a penalty matrix in each row, each with a smoothness of its own.

    They may overlap. A term chooses its basis to make them all diagonal.
    """
    term: "Term"
    level: int | None = None
    """The level of ``by`` whose rows it is for."""
    part: int = 0
    """The position of its linear predictor: 1 for a zero part."""


class Term(ABC):
    """Coefficients that belong together: a number, a factor, an interaction or a smooth."""

    kinds: ClassVar[dict[str, type["Term"]]] = {}
    """Every kind, by the name that saved models know it by."""
    kind: ClassVar[str]
    is_smooth = False

    def __init_subclass__(cls) -> None:
        Term.kinds[cls.kind] = cls

    def __init__(self, variables: Sequence[Variable], in_full: Sequence[bool]) -> None:
        self.variables = tuple(variables)
        self.in_full = tuple(in_full)
        """For each variable, whether it is a factor whose reference has a coefficient too."""
        self.start = 0

    @property
    @abstractmethod
    def shape(self) -> Shape:
        """The room that it takes."""

    @property
    @abstractmethod
    def slots(self) -> list[int]:
        """The slots of its coefficients. The first variable varies fastest, as in R."""

    @abstractmethod
    def encode(self, values: Values) -> Encoded:
        """Return its part of a design."""

    def curves(self) -> list[Curve]:
        """Return its penalised coefficients."""
        return []

    @property
    def label(self) -> str:
        """The name of the whole term, for the reader only."""
        return ":".join(each.expression.text for each in self.variables)

    @property
    def remark(self) -> str:
        """What a summary has to say of it."""
        return ""

    @property
    def identity(self) -> frozenset[str]:
        """What is the same for one term, in whatever order and spelling it was written."""
        return frozenset(each.expression.identity for each in self.variables)

    @property
    def storage(self) -> Any:
        """What is the same for terms that can share their slots, in two parts of a model."""
        return tuple(each.expression.identity for each in self.variables), self.in_full

    @property
    def sources(self) -> list[str]:
        """The columns of X that it uses."""
        return list(dict.fromkeys(n for each in self.variables for n in each.expression.columns))

    @property
    def factors(self) -> list[Factor]:
        """Those of its variables that are labels."""
        return [each for each in self.variables if isinstance(each, Factor)]

    @property
    def numbers(self) -> list[Number]:
        """Those that are quantities."""
        return [each for each in self.variables if isinstance(each, Number)]

    @property
    def is_for_gaps(self) -> bool:
        """Whether it holds an indicator of missing values."""
        return any(each.expression.op == "is.na" for each in self.variables)

    def is_proportional_to(self, column: str) -> bool:
        """Tell whether a column as it stands is one of the numbers that it multiplies."""
        return any(
            (n.expression.op, n.expression.value) == ("column", column) for n in self.numbers
        )

    def contains(self, other: "Term") -> bool:
        """Tell whether it is an interaction of another term with something more."""
        return self.identity > other.identity

    def kept_levels(self, k: int) -> list[int]:
        """Return the levels of the k-th variable that have coefficients."""
        factor = self.variables[k]
        assert isinstance(factor, Factor)
        return [n for n in range(len(factor.levels)) if self.in_full[k] or n != factor.reference]

    def slots_by_precedence(self) -> list[int]:
        """Return its slots, with those of reference levels last: they go first, if any must."""
        is_reference = [
            [level == each.reference for level in self.kept_levels(k)]
            if isinstance(each, Factor)
            else [False] * len(each.suffixes)
            for k, each in enumerate(self.variables)
        ]
        n_references = list(map(sum, product(*reversed(is_reference))))
        slots = self.slots
        return [slots[k] for k in np.argsort(n_references, kind="stable")]

    def suffixes(self, k: int) -> list[str]:
        """Return what tells the k-th variable's columns apart in their names."""
        variable = self.variables[k]
        if isinstance(variable, Number):
            return variable.suffixes
        return [f"[{variable.levels[n]}]" for n in self.kept_levels(k)]

    def _coefficients(self, attribute: str) -> list[tuple[str, ...]]:
        pieces = [
            [getattr(each.expression, attribute) + suffix for suffix in self.suffixes(k)]
            for k, each in enumerate(self.variables)
        ]
        return [each[::-1] for each in product(*reversed(pieces))]

    def names(self) -> list[str]:
        """Return the names of its coefficients."""
        return [":".join(pieces) for pieces in self._coefficients("text")]

    def coefficient_identities(self) -> list[frozenset[str]]:
        """Return what is the same for each coefficient, however the term was written."""
        lags = self.variables[0].expression
        if len(self.variables) == 1 and (lags.learnt or {}).get("is_free"):
            # Each free lag has the coefficients that it would have as a term of its own.
            width = len(self.suffixes(0)) // len(lags.args)
            suffixes = [f"[{n + 1}]" for n in range(width)] if width > 1 else [""]
            return [frozenset([lag.identity + each]) for each in suffixes for lag in lags.args]
        return [frozenset(pieces) for pieces in self._coefficients("identity")]

    def check_new(self, values: Values) -> None:  # noqa: B027
        """Raise if it has no value for some new rows, whatever ``handle_unknown`` says."""

    def matrix(self, values: Values) -> Array:
        """Write out a column for each coefficient. An unseen level is a mixture of the known."""
        result: Array = np.ones((values.table.n_rows, 1))
        for k, each in enumerate(self.variables):
            if isinstance(each, Number):
                own = values.numbers(each)
            else:
                own = self.level_weights(k, values.codes(each))
            result = row_products(own, result)
        return result

    def level_weights(self, k: int, codes: Indices) -> Array:
        """Return each row's weight on the kept levels of the k-th variable."""
        factor = self.variables[k]
        kept = self.kept_levels(k)
        assert isinstance(factor, Factor)
        weights = (codes[:, None] == kept).astype(float)
        if factor.shares is not None:
            weights[codes == len(factor.levels)] = factor.shares[kept]
        return weights

    def plain(self) -> dict[str, Any]:
        """Return the saved form."""
        variables = [each.plain() for each in self.variables]
        return {"kind": self.kind, "variables": variables, "in_full": list(self.in_full)}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Self:
        """Rebuild a term of any kind. What a kind has besides is an argument of its own."""
        own = {key: value for key, value in plain.items() if key != "kind"}
        own["variables"] = list(map(variable_from_plain, plain["variables"]))
        return cls.kinds[plain["kind"]](**own)  # type: ignore[return-value]
