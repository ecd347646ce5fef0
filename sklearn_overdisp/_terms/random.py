"""A random term: coefficients that vary between groups, with a normal distribution."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from .._backends.design import Groups
from .._data.labels import Labels
from .._data.levels import warn_of_look_alikes
from .._data.scan import Chunk
from .._data.series import MISSING
from .._formula.evaluation import labelled
from .._formula.expressions import Expression
from .._records import cached_property, record
from .._typing import Indices
from .term import INTERCEPT, ZERO_PART, Term
from .variables import Factor, Values, variable_from_plain


@record
class Grouping:
    """The combinations of one or more columns' labels that have rows."""

    factors: tuple[Factor, ...]
    keys: Indices
    """The combinations, as ascending numbers whose digits are the factors' levels."""

    @staticmethod
    def learn(expressions: list[Expression], chunk: Chunk) -> "Grouping":
        """Find the groups of the rows that are kept."""
        factors = []
        for expression in expressions:
            column = labelled(expression, chunk.table, chunk.kept)
            present = np.flatnonzero(np.bincount(chunk.of_kept(column.codes)))
            levels = [column.levels[code] for code in present]
            is_uniform = set(map(type, levels)) in ({int}, {str}) and MISSING not in levels
            if column.kind != "category" and is_uniform:
                levels.sort()  # Identifiers can be many, and a key takes five times as long.
            elif column.kind != "category":
                levels.sort(key=lambda level: (level == MISSING, isinstance(level, str), level))
            warn_of_look_alikes(levels, expression.text, "groups")
            factors.append(Factor(expression, Labels(levels, column.precision)))
        if len(factors) == 1:  # Each of its levels has rows.
            return Grouping(tuple(factors), np.arange(len(factors[0].levels), dtype=np.int64))
        grouping = Grouping(tuple(factors), np.empty(0, np.int64))
        if math.prod(len(each.levels) for each in factors) >= 2**63:
            raise ValueError(f"{grouping.name} has too many combinations. Make one column of it.")
        keys = np.sort(pd.unique(chunk.of_kept(grouping._keys_of(Values(chunk.table)))))
        return replace(grouping, keys=keys)

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def name(self) -> str:
        """Its name for the reader, such as ``clinic`` or ``clinic:ward``."""
        return ":".join(each.expression.text for each in self.factors)

    @property
    def identity(self) -> frozenset[str]:
        """What is the same for one grouping, in whatever order it was written."""
        return frozenset(each.expression.identity for each in self.factors)

    @cached_property
    def _index(self) -> "pd.Index[int]":
        return pd.Index(self.keys)

    def labels(self) -> "pd.Index[Any]":
        """Return the label of each group."""
        levels = [each.levels for each in self.factors]
        codes: Any = np.unravel_index(self.keys, list(map(len, levels)))
        index = pd.MultiIndex(levels, list(codes), names=[f.expression.text for f in self.factors])
        return index if len(levels) > 1 else index.get_level_values(0)

    def _keys_of(self, values: Values) -> Indices:
        """Return each row's combination, or -1 if one of its labels is new."""
        keys = np.zeros(values.table.n_rows, np.int64)
        new = np.zeros(len(keys), bool)
        for factor in self.factors:
            keys = keys * len(factor.levels) + values.codes(factor)
            new |= values.codes(factor) == len(factor.levels)
        return np.where(new, -1, keys)

    def codes(self, values: Values) -> Indices:
        """Return each row's group. Those that the fit did not see are numbered -1, -2 and so on."""
        codes = self._keys_of(values)
        if len(self.factors) > 1:
            codes = self._index.get_indexer(pd.Index(codes))
        if (new := codes < 0).any():
            numbers = np.zeros(new.sum(), np.int64)
            for factor in self.factors:
                column = values.labels(factor)[0]
                numbers = pd.factorize(numbers * len(column.levels) + column.codes[new])[0]
            codes[new] = -1 - numbers
        return codes.astype(np.int32)

    def label_of(self, values: Values, row: int) -> str:
        """Quote one row's labels."""
        columns = [values.labels(factor)[0] for factor in self.factors]
        return ":".join(repr(each.levels[each.codes[row]]) for each in columns)

    def plain(self) -> dict[str, Any]:
        """Return the saved form."""
        return {"factors": [each.plain() for each in self.factors], "keys": self.keys}

    @staticmethod
    def from_plain(plain: dict[str, Any]) -> "Grouping":
        """Rebuild a grouping from its saved form."""
        return Grouping(tuple(map(variable_from_plain, plain["factors"])), plain["keys"])


@record
class RandomTerm:
    """``(covariates | grouping)``. Its effects take no slots, since the fit integrates them out."""

    grouping: Grouping
    intercept: bool
    covariates: list[Term]
    refuses_new: bool
    """Whether a group that the fit did not see is an error."""
    part: int = 0
    """The position of its linear predictor: 1 for a zero part."""

    @property
    def label(self) -> str:
        """The grouping's name, which says so if it is the zero part's."""
        return ZERO_PART * self.part + self.grouping.name

    @property
    def is_curve(self) -> bool:
        """Whether its coefficients are a curve's bends, which are independent and vary alike."""
        return any(v.expression.op == "s.fs" for each in self.covariates for v in each.variables)

    @property
    def sources(self) -> list[str]:
        """The columns of X that it uses, beginning with the grouping's."""
        labels = [name for each in self.grouping.factors for name in each.expression.columns]
        return labels + [name for each in self.covariates for name in each.sources]

    def names(self) -> list[str]:
        """Return the names of the coefficients that each group has."""
        return [INTERCEPT] * self.intercept + [n for each in self.covariates for n in each.names()]

    def coefficient_identities(self) -> list[frozenset[str]]:
        """Return what is the same for each of those, however it was written."""
        slopes = [n for each in self.covariates for n in each.coefficient_identities()]
        return [frozenset[str]()] * self.intercept + slopes

    def encode(self, values: Values) -> Groups:
        """Return each row's group and covariates."""
        constant = np.ones((values.table.n_rows, int(self.intercept)))
        covariates = np.hstack([constant, *(each.matrix(values) for each in self.covariates)])
        return Groups(self.grouping.codes(values), covariates)

    def check_groups(self, values: Values, codes: Indices, handle_unknown: str) -> None:
        """Raise for a label that only looks like a known one, and perhaps for any new group."""
        for factor in self.grouping.factors:
            values.unseen(factor, trusts_text=handle_unknown == "average")
        new = codes < 0 if values.needed is None else (codes < 0) & values.needed
        if self.refuses_new and new.any():
            label = self.grouping.label_of(values, int(new.argmax()))
            raise ValueError(
                f"{self.grouping.name!r} has the group {label}, which was not seen in fit. Correct "
                "it, or set handle_unknown='warn', which quietly gives a new group the "
                "population's prediction."
            )

    def plain(self) -> dict[str, Any]:
        """Return the saved form."""
        covariates = [each.plain() for each in self.covariates]
        return vars(self) | {"grouping": self.grouping.plain(), "covariates": covariates}

    @staticmethod
    def from_plain(plain: dict[str, Any]) -> "RandomTerm":
        """Rebuild a term from its saved form."""
        grouping = Grouping.from_plain(plain["grouping"])
        covariates = list(map(Term.from_plain, plain["covariates"]))
        rebuilt: dict[str, Any] = {"grouping": grouping, "covariates": covariates}
        return RandomTerm(**plain | rebuilt)
