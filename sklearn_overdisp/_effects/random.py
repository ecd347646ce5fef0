"""The fitted random effects, and what they add to new rows."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import exprel

from .._backends.design import Design, indicator
from .._families.family import Family
from .._families.logit_normal import LogitNormal, Outcome
from .._families.lognormal import Lognormal
from .._optimize.elimination import Elimination, effect_columns
from .._optimize.grouped import GroupedInformation, Pattern
from .._records import record
from .._typing import Array, Indices, Sparse
from .._warnings import DataWarning, warn
from .effects import Effects
from .priors import Entries, entries_of


def finest(factors: list[Array], modes: list[Array]) -> int:
    """Return the term with the most groups, given each term's Λ and each effect's modes."""
    firsts = accumulate(map(len, factors[:-1]), initial=0)
    return int(np.argmax([len(modes[e]) for e in firsts]))


@record
class GroupEffects(Effects):
    """The groups' effects, as a factor times a standard normal u that has a mode in each group.

    An *effect* is one entry of a term's u. Lists by effect run through each term's in turn.
    """

    kind = "random"

    whitenings: list[Array]
    factors: list[Array]
    """For each term, the triangular Λ of its covariates times their whitening."""
    modes: list[Array]
    mode_sensitivity: list[Array]
    """For each effect, how far each group's mode falls as each of the first parameters rises."""
    covariances: list[list[Any]]
    """Pairs of effects, each with their covariance given the data, by the first one's group."""
    elimination: dict[str, Any] | None
    """The fields of their `Elimination`. A saved model may lack it."""
    dispersion: float = 1.0
    """A quasi-likelihood's, by which the rows' weights are divided."""
    parts: Sequence[int] = ()
    """Each term's linear predictor, unless all are the mean's."""
    tied: Sequence[int] = ()
    """The terms whose Λ is a multiple of the identity."""
    shortfalls: Array | None = None
    """By group of the `finest` term: the log of its expected mean over the mean at the modes."""
    is_short: bool = False
    """Whether the training rows' means at the modes add up to clearly too little."""

    @property
    def n_parts(self) -> int:
        """The number of linear predictors that they act through."""
        return 1 + max(self.parts, default=0)

    def term_parts(self, design: Design) -> Sequence[int]:
        """Return each term's linear predictor."""
        return self.parts or [0] * len(self.factors)

    @property
    def _effect_parts(self) -> list[int]:
        parts = self.parts or [0] * len(self.factors)
        return [k for k, factor in zip(parts, self.factors, strict=True) for _ in factor]

    @property
    def n_params(self) -> int:
        """The number of variances and correlations."""
        return sum(len(self.entries(k)) for k in range(len(self.factors)))

    def entries(self, k: int) -> Entries:
        """Return where the parameters of a term's Λ stand."""
        return entries_of(len(self.factors[k]), k in self.tied)

    def loadings(self, k: int) -> Array:
        """Return the matrix that turns a term's u into its coefficients."""
        return self.whitenings[k] @ self.factors[k]

    def effects_of(self, k: int) -> range:
        """Return the effects of one term."""
        start = sum(map(len, self.factors[:k]))
        return range(start, start + len(self.factors[k]))

    def by_effect(self, design: Design) -> tuple[list[Indices], list[Array]]:
        """Return each effect's group, which is negative if it is new, and its value, by row."""
        codes, values = [], []
        for k, factor in enumerate(self.factors):
            codes += [design.groups[k].codes] * len(factor)
            values += list((design.groups[k].covariates @ self.loadings(k)).T)
        return codes, values

    def information(
        self, codes: list[Indices], values: list[Array], weight: Array
    ) -> GroupedInformation:
        """Return the information about u. Weights that would make it indefinite are left out."""
        pattern = Pattern(
            [each.astype(np.intp) for each in codes], list(map(len, self.modes)), self._effect_parts
        )
        information = GroupedInformation.of(pattern, values, weight, self.dispersion)
        if information.is_definite:
            return information
        return GroupedInformation.of(
            pattern, values, weight.clip(0) * np.eye(len(weight))[..., None], self.dispersion
        )

    def outcome(self, family: Family) -> Outcome:
        """Return the family, averaged over new groups."""
        return LogitNormal(Lognormal(family)) if self.n_parts > 1 else Lognormal(family)

    def spreads(self, design: Design) -> list[Array]:
        """Return the variance that new groups add to each predictor."""
        spreads = np.zeros((self.n_parts, design.n_rows))
        for k, codes, values in zip(self._effect_parts, *self.by_effect(design), strict=True):
            spreads[k] += (codes < 0) * values**2
        return list(spreads)

    def in_population(self, design: Design) -> Design:
        """Return the rows as members of groups that the fit did not see."""
        groups = tuple(each._replace(codes=np.full(design.n_rows, -1)) for each in design.groups)
        return replace(design, groups=groups)

    def known(self, design: Design, part: int = 0) -> Array:
        """Return what the groups that the fit saw add to one predictor."""
        total = np.zeros(design.n_rows)
        for k, codes, values, modes in zip(
            self._effect_parts, *self.by_effect(design), self.modes, strict=True
        ):
            if k == part:
                total += (codes >= 0) * values * modes.take(codes, mode="clip")
        return total

    def variance(self, design: Design) -> Array:
        """Return the variance that new groups add to the log mean, for rows that are `scaled`."""
        return np.asarray(np.sum(self.spreads(design), axis=0))

    def spread_gradients(
        self, design: Design, slopes: Sequence[Array], totals: Sparse
    ) -> list[Array]:
        """Return the gradients of totals in the entries of each Λ, from slopes in `spreads`."""
        columns = []
        for k, part in enumerate(self.term_parts(design)):
            covariates = design.groups[k].covariates @ self.whitenings[k]
            values = (covariates @ self.factors[k]).T * (
                slopes[part] * (design.groups[k].codes < 0)
            )
            for own in self.entries(k):
                columns.append(
                    2 * (totals @ sum(covariates[:, a] * values[b] for a, b in own))[:, None]
                )
        return columns

    def draw_new(self, design: Design, n_samples: int, random_state: Any) -> Array:
        """Draw what new groups add, by predictor and by row. A group's rows share its effects."""
        total = np.zeros((self.n_parts, design.n_rows, n_samples))
        for k, codes, values in zip(self._effect_parts, *self.by_effect(design), strict=True):
            if (new := codes < 0).any():
                effects = random_state.standard_normal((-codes.min(), n_samples))
                total[k, new] += values[new, None] * effects[-1 - codes[new]]
        return total

    def columns(self, design: Design) -> Sparse:
        """Return the rows' entries for the known groups' effects, in the elimination's order."""
        return effect_columns(*self.by_effect(design), self._starts, sum(map(len, self.modes)))

    @property
    def _starts(self) -> list[int]:
        if self.elimination is not None:
            return list(self.elimination["starts"])
        return list(accumulate(map(len, self.modes[:-1]), initial=0))

    def falls(self, Z: Sparse) -> Array:
        """Return how far sums of the modes, one a row, fall as the first parameters rise."""
        pairs = zip(self._starts, self.mode_sensitivity, strict=True)
        return np.asarray(sum(Z[:, start : start + len(each)] @ each for start, each in pairs))

    def variances(self, Z: Sparse) -> Array:
        """Return the variances of such sums, given the data and the other parameters."""
        if self.elimination is not None:
            return Elimination(**self.elimination).variances(Z)
        if len(self.modes) == 1:
            return np.asarray(Z.power(2) @ self.covariances[0][2])
        return np.where(abs(Z).sum(axis=1) > 0, np.nan, 0.0)

    def shortfall(self, design: Design, shares: Sparse) -> Any:
        """Return how far the logs of totals lie below their expectations given the data.

        The effects' errors average out over many groups, and leave the bias of their modes. In
        one group that bias is small beside the error, so a total within one gets none, unless the
        totals themselves are to be corrected and so have to add up.
        """
        if self.shortfalls is None:
            return 0.0
        codes = design.groups[finest(self.factors, self.modes)].codes
        known = indicator(np.maximum(codes, 0), len(self.shortfalls), 1.0 * (codes >= 0))
        by_group = shares @ known
        if not self.is_short:
            by_group = by_group - by_group.power(2)
        return np.log1p(by_group @ np.expm1(self.shortfalls))

    def _conditional_variance(self, design: Design) -> Array:
        """Return the variance of what known groups add to the log mean, given the coefficients."""
        if self.elimination is not None:
            return self.variances(self.columns(design))
        codes, values = self.by_effect(design)
        if len(self.covariances) < len(codes) * (len(codes) + 1) // 2:
            warn(
                "This model was saved without the covariance of its crossed groupings, so "
                "intervals for known groups are too wide. Fit it again.",
                DataWarning,
            )
        values = [own * (groups >= 0) for groups, own in zip(codes, values, strict=True)]
        return np.sum(
            [
                (1 + (e != f)) * values[e] * values[f] * each.take(codes[e], mode="clip")
                for e, f, each in self.covariances
            ],
            axis=0,
        )

    def error_variance(self, design: Design, covariances: Array, covariance: Array) -> Array:
        """Return what not knowing the known groups' effects adds to the log mean's variance.

        The rows are `scaled`. The first parameters have a ``covariance``, and ``covariances`` with
        each row's log mean as it would be if the modes were held.
        """
        falls = self.falls(self.columns(design))
        through_coefficients = np.einsum("ij,ij->i", falls, falls @ covariance - 2 * covariances)
        return self._conditional_variance(design) + through_coefficients

    def new_variance(self, design: Design, totals: Sparse) -> Array:
        """Return the variance that new groups give to totals of the means of `scaled` rows.

        Two lognormal means have the covariance ``exp(s) - 1``, where their logarithms have s. For
        two terms that is ``a + b + a b``, with a and b for what each would give alone.
        """
        codes, values = self.by_effect(design)
        alone = []
        for k in range(len(self.factors)):
            own = [values[e] * (codes[e] < 0) for e in self.effects_of(k)]
            stretch = np.sqrt(exprel(np.square(own).sum(axis=0)))
            groups = np.maximum(-design.groups[k].codes, 0).astype(np.int64)
            alone.append([(groups, each * stretch) for each in own if each.any()])
        shared = [effect for term in alone for effect in term]
        for first, second in combinations(alone, 2):
            shared += [
                (pd.factorize(f * (g.max() + 1) + g)[0], a * b) for f, a in first for g, b in second
            ]
        result = np.zeros(totals.shape[0])
        for groups, sizes in shared:
            result += (totals @ indicator(groups, groups.max() + 1, sizes)).power(2).sum(axis=1)
        return result
