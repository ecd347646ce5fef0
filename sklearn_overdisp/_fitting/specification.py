"""What is to be fitted, and an earlier fit to start from."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._data.scan import MAX_COEFFICIENTS
from .._families.family import Family
from .._optimize.basis import Basis
from .._optimize.model import Model
from .._optimize.penalties import ElasticNet
from .._records import record
from .._terms.monotone import Monotone
from .._terms.schema import Schema
from .._terms.term import Curve
from .._typing import Array, Indices

INTERCEPT_ONLY: Indices = np.zeros(1, np.intp)
_NO_PENALTY = ElasticNet()
_MOST_ROBUST = 8_000
_MOST_LATENT = 5_000
# A fit holds several matrices of groups by coefficients.
_MOST_GROUP_ENTRIES = 50_000_000
_MOST_ABSORBED_ENTRIES = 200_000_000


class RandomShape(NamedTuple):
    """What a fit has to know of a random term."""

    position: int
    """Among a design's groups."""
    n_groups: int
    part: int
    is_curve: bool


class EffectTerms(NamedTuple):
    """The terms whose coefficients are integrated out or eliminated. The mean's come first."""

    random: tuple[RandomShape, ...] = ()
    curves: Sequence[Curve] = ()
    n_levels: tuple[int, ...] = ()
    """For each absorbed term."""
    n_nodes: int | None = None
    """For quadrature. With None, Laplace's approximation is used unless its error matters."""

    @staticmethod
    def of(schema: Schema, quadrature: int | str) -> "EffectTerms":
        """Return those of a schema."""
        random = tuple(
            RandomShape(k, len(t.grouping), t.part, t.is_curve) for k, t in enumerate(schema.random)
        )
        n_nodes = None if isinstance(quadrature, str) else quadrature
        n_levels = tuple(len(term.grouping) for term in schema.absorbed)
        return EffectTerms(random, schema.curves, n_levels, n_nodes)

    @property
    def has_variances(self) -> bool:
        """Whether any prior has parameters to estimate."""
        return bool(self.random or self.curves)

    @property
    def n_parts(self) -> int:
        """The number of linear predictors that they act through: 2 if the zero part has any."""
        return 1 + max(
            [0, *(each.part for each in self.random), *(each.part for each in self.curves)]
        )

    def of_part(self, k: int) -> "EffectTerms":
        """Return one part's, for a model in which that comes first."""
        random = tuple(each._replace(part=0) for each in self.random if each.part == k)
        curves = [each._replace(part=0) for each in self.curves if each.part == k]
        return self._replace(random=random, curves=curves)

    def penalised(self, k: int = 0) -> Indices:
        """Return the slots of a part's coefficients that a smooth's penalty holds."""
        curves = (each for each in self.curves if each.part == k)
        return np.array(
            [s for each in curves for s in each.slots[each.penalties.any(axis=0)]], np.intp
        )


NO_TERMS = EffectTerms()


@record
class Specification:
    """A family, the terms of each of its parameters, and the penalty on them."""

    family: Family
    terms: tuple[Indices, ...]
    """The slots of each parameter's terms. Theta has none if it is given."""
    theta: float | None = None
    """The value of theta, if it is given."""
    penalty: ElasticNet = _NO_PENALTY
    effects: EffectTerms = NO_TERMS
    monotone: Sequence[Monotone] = ()

    @staticmethod
    def of(
        family: Family,
        *terms: Indices,
        theta: float | None = None,
        penalty: ElasticNet = _NO_PENALTY,
        effects: EffectTerms = NO_TERMS,
    ) -> "Specification":
        """Specify a model whose theta, unless it is given or has terms, is a constant."""
        if theta == np.inf:
            family, theta = family.limit, None
        wanted = len(family.parts) - (theta is not None)
        return Specification(family, (*terms, INTERCEPT_ONLY)[:wanted], theta, penalty, effects)

    @property
    def estimates_theta(self) -> bool:
        """Whether there is a theta to estimate."""
        return self.family.has_theta and self.theta is None

    @property
    def theta_has_terms(self) -> bool:
        """Whether theta has a linear predictor that is more than a constant."""
        return self.estimates_theta and self.terms[-1].tolist() != [0]

    @property
    def n_linear(self) -> int:
        """The number of parameters other than a constant theta."""
        return len(self.terms) - (self.estimates_theta and not self.theta_has_terms)

    def check_size(self, robust: bool) -> None:
        """Refuse a model whose fit could need more than 8 GB for its matrices."""
        sizes = [int(np.count_nonzero(each)) for each in self.terms]
        limit, which = MAX_COEFFICIENTS, " in all the parts together"
        if robust:
            limit, which = _MOST_ROBUST, " with a robust covariance"
        if self.effects.has_variances:
            n_groups = sum(each.n_groups for each in self.effects.random) + sum(
                self.effects.n_levels
            )
            limit = min(_MOST_LATENT, _MOST_GROUP_ENTRIES // max(n_groups, 1))
            which = " with smooths or this many groups"
        elif sum(self.effects.n_levels) * limit > _MOST_ABSORBED_ENTRIES:
            limit = _MOST_ABSORBED_ENTRIES // sum(self.effects.n_levels)
            which = " beside this many absorbed effects"
        if sum(sizes) > limit:
            raise ValueError(
                f"The limit is {limit:,} coefficients{which}, and this model has {sum(sizes):,}. "
                "Use fewer terms, merge rare levels, or write a large factor as absorb(g)."
            )

    def model(self, bases: Sequence[Basis]) -> Model:
        """Return the model that has a basis for each of those."""
        if len(bases) < len(self.terms):
            bases = [*bases, Basis.plain(INTERCEPT_ONLY, len(bases[0].recipes))]
        held = () if self.theta is None else (math.log(self.theta),)
        return Model(self.family, tuple(bases), held, self.theta_has_terms)


class WarmStart(NamedTuple):
    """The estimates of an earlier fit."""

    coefs: Sequence[Array]
    """Each linear predictor's, by slot."""
    theta: float
    loadings: Sequence[Array] = ()
    """For each random term, a square root of the covariance of its coefficients."""
    smoothing: Sequence[float] = ()
    """The standard deviation that goes with each penalty of each curve."""

    def restated(self, model: Model) -> tuple[Array, float]:
        """Return the coefficients as a model's parameters, and theta."""
        pairs = zip(model.bases[: model.n_linear], self.coefs, strict=False)
        return np.concatenate([basis.reduce(coef) for basis, coef in pairs]), self.theta


def integrates_mean(family: Family, curves: Sequence[Curve]) -> bool:
    """Tell whether a marginal likelihood is REML's for the mean. A hurdle's parts are apart."""
    is_apart = family.parts[0].events_only
    return family.has_free_dispersion or any(not (is_apart and each.part) for each in curves)
