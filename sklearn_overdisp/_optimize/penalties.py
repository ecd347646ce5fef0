"""Penalties on the coefficients, and the inference that each allows."""

from typing import NamedTuple

import numpy as np

from .._records import record
from .._typing import Array, Indices
from .model import Model

BIASED = (
    "Penalised estimates are biased, so they have no intervals, statistics or p-values. "
    "Refit with alpha=0 for those."
)


@record
class ElasticNet:
    """``alpha (l1_ratio |b|₁ + (1 - l1_ratio) |b|² / 2)`` on the slopes, for each unit of weight.

    It is false where alpha is 0. Theta and its terms are never penalised.
    """

    alpha: float = 0.0
    l1_ratio: float = 0.0

    def __bool__(self) -> bool:
        return self.alpha > 0

    @property
    def ridge(self) -> float:
        """The curvature of the quadratic part."""
        return self.alpha * (1 - self.l1_ratio)

    @property
    def lasso(self) -> float:
        """The slope of the absolute part. A fit that has one has no standard errors."""
        return self.alpha * self.l1_ratio

    @property
    def refusal(self) -> str:
        """Why the fit has no intervals or tests; empty if it has them."""
        return BIASED if self else ""

    def on(self, model: Model, weight: float) -> "Penalty":
        """State the penalty for a model's parameters, and rows of some total weight."""
        bases = model.bases[: len(model.bases) - model.free_theta]
        quadratics = {}
        l1_weights = None
        if self.ridge:
            ridge = self.ridge * weight * (np.arange(len(bases[0].recipes)) > 0)
            quadratics = {k: basis.restate(ridge) for k, basis in enumerate(bases)}
        if self.lasso:
            l1_weights = np.zeros(model.n_coef)
            for span, basis in zip(model.spans, bases, strict=False):
                l1_weights[span] = self.lasso * weight * (basis.slots > 0)
        return Penalty(quadratics, l1_weights)


@record
class Regularisation:
    """A weak quadratic penalty on some parts, which the data alone do not determine."""

    base: ElasticNet
    curvatures: dict[int, Array]
    """For each of those parts, in its parameters and for each unit of weight."""

    def on(self, model: Model, weight: float) -> "Penalty":
        """State the penalty for a model's parameters, and rows of some total weight."""
        own, l1_weights = self.base.on(model, weight)
        more = {k: weight * each + own.get(k, 0.0) for k, each in self.curvatures.items()}
        return Penalty(own | more, l1_weights)


class Penalty(NamedTuple):
    """What is taken from a log-likelihood: ``Σ bᵀPb / 2 + slopesᵀ|b|``."""

    quadratics: dict[int, Array]
    """P, for each predictor that has one."""
    l1_weights: Array | None
    """For each parameter but a constant theta."""

    def apply(
        self, model: Model, params: Array, gradient: Array, information: Array | None
    ) -> float:
        """Take the quadratic part into derivatives, in place, and return the whole value."""
        value = (
            0.0
            if self.l1_weights is None
            else float(self.l1_weights @ np.abs(params[: model.n_coef]))
        )
        for k, matrix in self.quadratics.items():
            span = model.spans[k]
            pull = matrix @ params[span]
            value += float(pull @ params[span]) / 2
            gradient[span] -= pull
            if information is not None:
                information[span, span] += matrix
        return value

    def active(self, params: Array) -> Indices:
        """Return the positions of the parameters that the L1 part does not hold at zero."""
        held = np.zeros(len(params), bool)
        if self.l1_weights is not None:
            held[: len(self.l1_weights)] = (self.l1_weights > 0) & (
                params[: len(self.l1_weights)] == 0
            )
        return np.flatnonzero(~held)
