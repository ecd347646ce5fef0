"""The priors of effects. Each owns its parameters, and the precision that they give."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._backends.design import Groups
from .._optimize.basis import Basis
from .._terms.term import Curve
from .._typing import Array, Indices, Mask

_LEAST_DEVIATION = 1e-30


Entries = list[list[tuple[int, int]]]
"""For each parameter of a Λ, the rows and columns at which it stands."""


def entries_of(size: int, are_alike: bool) -> Entries:
    """Return those of a triangular Λ, or of a multiple of the identity."""
    if are_alike:
        return [[(a, a) for a in range(size)]]
    return [[(a, b)] for a in range(size) for b in range(a + 1)]


class GroupPrior(NamedTuple):
    """A random term's: its effects are Λ times a standard normal u, and Λ is triangular.

    The covariates are made orthonormal, so that their units do not matter.
    """

    codes: Indices
    n_groups: int
    covariates: Array | None
    """None for an intercept alone."""
    whitening: Array
    """What the user's covariates were multiplied by."""
    part: int
    entries: Entries

    @staticmethod
    def of(groups: Groups, n_groups: int, part: int, is_curve: bool) -> "GroupPrior":
        """Return the prior of a term, from its part in the training rows."""
        codes, covariates = groups.codes.astype(np.intp), groups.covariates
        entries = entries_of(covariates.shape[1], is_curve)
        if covariates.shape[1] == 1 and (covariates == 1).all():
            return GroupPrior(codes, n_groups, None, np.eye(1), part, entries)
        if is_curve:  # Its penalty has scaled its columns already.
            columns = np.asfortranarray(covariates)
            return GroupPrior(codes, n_groups, columns, np.eye(columns.shape[1]), part, entries)
        triangle = np.linalg.qr(covariates, mode="r") / np.sqrt(len(codes))
        if (
            len(triangle) < triangle.shape[1]
            or (np.abs(triangle.diagonal()) <= 1e-9 * np.linalg.norm(triangle, axis=0)).any()
        ):
            raise ValueError(
                "A random term has a covariate that its others determine, or that is always 0."
            )
        whitening = np.linalg.inv(triangle)
        return GroupPrior(
            codes, n_groups, np.asfortranarray(covariates @ whitening), whitening, part, entries
        )

    @property
    def is_deviation(self) -> list[bool]:
        """Which of Λ's parameters lie on its diagonal."""
        return [own[0][0] == own[0][1] for own in self.entries]

    def column(self, k: int) -> Any:
        """Return one covariate."""
        return 1.0 if self.covariates is None else self.covariates[:, k]

    def values(self, factor: Array) -> list[Any]:
        """Return each effect's entry of ZΛ in every row."""
        return [factor[0, 0]] if self.covariates is None else list(factor.T @ self.covariates.T)


class Penalties:
    """The smooths': each penalty S adds ``S / deviation²`` to its coefficients' precision.

    A coefficient is its *scale* times a standard normal one. One with no penalty has a flat prior,
    and a scale of 1.
    """

    def __init__(self, curves: Sequence[Curve], bases: Sequence[Basis], size: int) -> None:
        """State the penalties for the first so many parameters of some parts' bases."""
        ends = np.cumsum([0, *map(len, bases)])
        self.diagonals = np.zeros((0, size))
        """The diagonal of each S."""
        self.curves: list[slice] = []
        """Which of those are each curve's."""
        self.parts: list[int] = []
        for curve in curves:
            basis = bases[curve.part]
            by_slot = np.zeros((len(curve.penalties), len(basis.recipes)))
            by_slot[:, curve.slots] = curve.penalties
            diagonals = np.zeros((len(by_slot), ends[-1]))
            diagonals[:, ends[curve.part] : ends[curve.part + 1]] = by_slot[:, basis.slots]
            self.curves.append(slice(len(self), len(self) + len(by_slot)))
            self.parts += [curve.part] * len(by_slot)
            self.diagonals = np.vstack([self.diagonals, diagonals[:, :size]])
        self.is_penalised = self.diagonals.any(axis=0).astype(float)

    def __len__(self) -> int:
        return len(self.diagonals)

    def deviations(self, parameters: Array) -> Array:
        """Return the last of some parameters, which are the deviations. None is quite 0."""
        own = parameters[len(parameters) - len(self) :]
        return np.where(np.abs(own) < _LEAST_DEVIATION, _LEAST_DEVIATION, own)

    def precision(self, parameters: Array) -> Array:
        """Return each coefficient's precision."""
        return np.asarray(self.deviations(parameters) ** -2 @ self.diagonals)

    def scale(self, parameters: Array) -> Array:
        """Return each coefficient's scale."""
        return np.asarray(np.where(self.is_penalised, self.precision(parameters), 1.0) ** -0.5)

    def shares(self, parameters: Array) -> Array:
        """Return each penalty's share of each coefficient's precision."""
        ratios = self.scale(parameters) / self.deviations(parameters)[:, None]
        return np.asarray(self.diagonals * np.where(self.diagonals, ratios, 0.0) ** 2)

    def scale_slopes(self, parameters: Array) -> Array:
        """Return the derivative of each coefficient's scale in each deviation."""
        ratios = self.scale(parameters) / self.deviations(parameters)[:, None]
        return np.asarray(self.shares(parameters) * ratios)


class FlatPrior(NamedTuple):
    """Absorbed factors': it has no parameters, and no precision but to hold redundant effects."""

    codes: Sequence[Indices] = ()
    redundant: Sequence[Mask] = ()
    """For each factor, the levels whose effects are redundant."""
