"""Describe a solution: its boundaries, its estimates, and the sums that inference needs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from .._backends.rows import Rows
from .._effects.eliminated import Eliminated
from .._optimize.convergence import Status
from .._optimize.inequalities import Inequalities
from .._optimize.information import DenseInformation
from .._optimize.newton import Solution
from .._optimize.objective import Objective
from .._optimize.penalties import Regularisation
from .._records import record
from .._typing import Array
from .estimates import Estimates
from .marginal.smoothing_error import SmoothDf
from .row_terms import Position
from .specification import EffectTerms, Specification
from .sums import Sums, final_sums
from .support.boundaries import Divergence, count_part_size, find_divergence
from .support.support import PartSupport, Support, with_separation
from .theta.limits import LEAST_LOG_THETA


def count_estimable(parts: Sequence[Estimates], boundaries: list[str]) -> int:
    """Count the terms that earlier ones do not determine. With no zeros, a zero part has none."""
    return sum(part.rank for part in (parts[:1] if "no zeros" in boundaries else parts))


class Integration(NamedTuple):
    """How the random effects were integrated out."""

    n_nodes: int = 1
    """One for Laplace's approximation."""
    error: float = np.nan
    """What quadrature would add to the log-likelihood, if that is known."""

    def gap_to(self, other: "Integration") -> float:
        """Return what makes this log-likelihood less another's a difference of like with like."""
        return (
            float(np.nan_to_num(self.error - other.error))
            if 0 in (self.error, other.error)
            else 0.0
        )


class Marginal(NamedTuple):
    """What a fit has besides, if random effects or smooths were integrated out."""

    loglike: float
    """Marginal over the groups, and less that of the saturated Poisson model."""
    covariance: Array
    """Of the objective's parameters, and then of the entries of each random term's factor."""
    theta_error: float
    """Of log theta, where the objective holds that."""
    df: SmoothDf
    smoothing: Array
    """The standard deviation that goes with each penalty of each curve."""
    integration: Integration
    dispersion: float | None
    """A quasi-likelihood's, if it has random effects. Pearson's is then too small."""
    row_scores: Callable[[list[Array]], tuple[list[Array], list[Array]]] | None
    """See `Laplace.row_scores`. Under REML it is None: the coefficients are at a joint mode."""
    smoothness_variance: Callable[[], Array]
    """What the first coefficients' covariance gains if the curves' smoothness is not known."""


@record
class Fit:
    """The result of a fit."""

    specification: Specification
    parts: tuple[Estimates, ...]
    """The estimates of each of the objective's predictors."""
    objective: Objective
    """The likelihood that errors come from, on the rows that are not separated.

    It holds theta if that is on a boundary, or independent of the coefficients.
    """
    theta: float
    sums: Sums
    information: DenseInformation
    """With the quadratic penalty and the smooths' priors, less what the effects take."""
    finite: Array | None
    """Columns of parameters that span the directions which do not diverge, if any others do."""
    boundaries: list[str]
    n_iter: int
    status: Status
    last_step: list[Array]
    """How each part's coefficients moved after the sums were taken."""
    precision: Array | float = 0.0
    """What the smooths' priors add to the information about each of the first parameters."""
    eliminated: Eliminated | None = None
    marginal: Marginal | None = None

    @property
    def loglike(self) -> float:
        """The log-likelihood, less that of the saturated Poisson model."""
        return (self.marginal or self.sums).loglike

    @property
    def n_shrunk(self) -> float:
        """The degrees of freedom that the smooths' priors and binding constraints take."""
        if self.marginal is None:
            return float(len(self.parts[0].binding))
        counted = self.parts[: 1 if "no zeros" in self.boundaries else None]
        size = sum(len(part.params) for part in counted)
        return float((1 - self.marginal.df.edf[:size]).sum())

    @property
    def integration(self) -> Integration:
        """How any random effects were integrated out."""
        return self.marginal.integration if self.marginal else Integration()

    @property
    def params(self) -> Array:
        """The estimates, as parameters of the objective."""
        return np.concatenate([part.params for part in self.parts])

    @property
    def position(self) -> Position:
        """The estimates, for any training rows."""
        model = self.objective.model
        coefs = [part.coef for part in self.parts[: model.n_linear]]
        return Position(model, coefs, self.theta, self.parts[0].effects)

    @property
    def rank(self) -> int:
        """See `count_estimable`."""
        return count_estimable(self.parts[: self.objective.model.n_linear], self.boundaries)

    def with_precision(self, precision: Array) -> "Fit":
        """Add the smooths' priors to the information."""
        matrix = self.information.matrix.copy()
        mean = np.arange(len(precision))
        matrix[mean, mean] += precision
        return replace(self, information=DenseInformation(matrix), precision=precision)

    def with_effects(self, eliminated: Eliminated) -> "Fit":
        """Allow for effects that the objective has in its offset."""
        parts = replace(self.parts[0], effects=eliminated.effects), *self.parts[1:]
        information = DenseInformation(self.information.matrix - eliminated.taken)
        return replace(self, parts=parts, information=information, eliminated=eliminated)

    def bread(self) -> Array:
        """Return the inverse of the information, with whatever diverges or binds held."""
        if self.finite is None:
            return self.parts[0].holding(self.information.inverse())
        inner = DenseInformation(self.finite.T @ self.information.matrix @ self.finite)
        return self.parts[0].holding(self.finite @ inner.inverse() @ self.finite.T)


def _at_boundaries(solution: Solution, effects: EffectTerms) -> tuple[Array, dict[int, Divergence]]:
    """Return the estimates with stand-ins for those that diverge, and what does in each part."""
    objective = solution.objective
    params = solution.params
    found = {}
    for k in range(0 if objective.model.is_glm else objective.model.n_linear):
        divergence = find_divergence(objective, solution.params, k, effects.penalised(k))
        if divergence is not None:
            found[k] = divergence
            moved = params.copy()
            moved[objective.model.spans[k]] = divergence.params
            # The stand-ins are kept unless they disturb rows that another part is certain of.
            floor = objective(params, second=False).value - objective.noise(solution.point)
            params = moved if objective(moved, second=False).value >= floor else params
    return params, found


def describe(specification: Specification, rows: Rows, support: Support, solution: Solution) -> Fit:
    """Find the boundaries that a solution has reached, and make the last pass."""
    objective = solution.objective
    theta = solution.theta
    boundaries = []
    params, diverging = _at_boundaries(solution, specification.effects)
    model, family = objective.model, objective.model.family
    if model.constant_theta and family.has_zero_part and params[-1] <= LEAST_LOG_THETA + 4:
        boundaries.append("theta zero")
    apart = model.constant_theta and model.is_glm
    if apart or boundaries:
        objective = objective.with_theta(theta)
        params = params[:-1]
        model = objective.model
    sums, information = _last_pass(objective, params, apart)
    step: Array = np.zeros(len(params))
    if solution.predicted_convergence and objective.penalty.l1_weights is None:
        step = information.solve(sums.gradient)  # A climb on an old matrix ends with an exact step.
    params = params + step

    parts = []
    n_separated = rows.totals.n_rows - support.rows.totals.n_rows
    supports = [*support.parts, PartSupport(model.bases[-1])]
    for k, (basis, span) in enumerate(zip(model.bases, model.spans, strict=True)):
        part, own = family.parts[k], supports[k]
        estimates = Estimates.of(basis, params[span], specification.terms[k], own.aliased)
        beyond = partial(count_part_size, model, params) if k and part.zeros_go else None
        estimates = with_separation(estimates, own, part, n_separated, beyond)
        if (found := diverging.get(k)) is not None:
            estimates = estimates.diverging(found.separating_directions, found.limits, found.n_rows)
            if part.name == "zero" and rows.totals.event_weight >= rows.totals.weight * (1 - 1e-14):
                boundaries.append("no zeros")
            elif own.cone is None and (
                name := family.boundary(k, found.side, not found.finite.size)
            ):
                boundaries.append(name)
        if isinstance(objective.shrinkage, Regularisation) and k in objective.shrinkage.curvatures:
            estimates = replace(estimates, regularised=True)
        parts.append(estimates)
    if objective.monotone:
        parts[0] = _with_binding(parts[0], objective, information)
    if "theta zero" in boundaries and 0 in specification.terms[0]:
        parts[0].limits[0] = -np.inf
    finite = None
    if diverging:
        finite = block_diag(
            *(
                diverging[k].finite if k in diverging else np.eye(len(b))
                for k, b in enumerate(model.bases)
            )
        )
    theta = theta if specification.theta is None else specification.theta
    return Fit(
        specification,
        tuple(parts),
        objective,
        theta,
        sums,
        information,
        finite,
        boundaries,
        solution.n_iter,
        solution.status,
        [basis.expand(step[span]) for basis, span in zip(model.bases, model.spans, strict=True)],
    )


def _with_binding(
    part: Estimates, objective: Objective, information: DenseInformation
) -> Estimates:
    """Add to the mean's estimates which constraints bind."""
    own = objective.model.spans[0]
    solve = DenseInformation(information.matrix[own, own]).solve
    binding, bound = [], []
    for constraint in objective.monotone:
        if len(rows := Inequalities.of([constraint], part.basis).binding(part.params, solve)):
            binding += list(rows)
            bound += constraint.slots.tolist()
    return replace(part, binding=binding, bound=bound)


def _last_pass(objective: Objective, params: Array, apart: bool) -> tuple[Sums, DenseInformation]:
    """Return the sums, and the information. The gradient in the sums gets the penalty too."""
    sums = final_sums(objective, params, apart)
    matrix = sums.information.copy() if objective.penalty.quadratics else sums.information
    objective.penalty.apply(objective.model, params, sums.gradient, matrix)
    return sums, DenseInformation(matrix)
