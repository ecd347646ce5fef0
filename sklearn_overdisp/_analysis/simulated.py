"""Tests for mixed models, whose statistics are referred to data simulated from the fit.

The groups' effects are fitted to the same rows as a statistic is taken from, so it has no textbook
distribution. Each simulation draws new effects and counts, and finds the effects' modes again.
Estimating the other parameters would take a refit each time. Instead, the statistic is regressed
on their scores, and judged at the scores that the data have.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._effects.random import GroupEffects
from .._families.family import Derivatives, Family
from .._families.response import Counts
from .._optimize.convergence import Status
from .._optimize.grouped import GroupedInformation, Pattern
from .._optimize.mode import Move, find_mode
from .._typing import Array
from .study import Study

# There are as many simulations as hold this many rows in all, within these limits.
_ROWS = 1_000_000
_SIMULATIONS = 40, 200
# Scores get a part in the regression while there are this many simulations for each.
_FOR_EACH_SCORE = 8
_CLOSE = 1e-3

Statistic = Callable[[Array, list[Any]], float]
"""A function of the counts, and of the linear predictors at the modes."""


class Simulated(NamedTuple):
    """A statistic beside what the simulations lead one to expect."""

    observed: float
    expected: float
    error: float
    df: int


class _Point(NamedTuple):
    modes: Array
    etas: list[Any]
    found: Derivatives

    @property
    def value(self) -> float:
        return float(self.found.loglike - self.modes @ self.modes / 2)


def _at_modes(
    family: Family, y: Array, etas: list[Any], pattern: Pattern, values: list[Array]
) -> tuple[list[Any], Array]:
    """Return the linear predictors with the effects at their modes, and those modes."""
    counts = Counts(y)

    def at(modes: Array, eta: Array) -> _Point:
        moved = [eta, *etas[1:]]
        return _Point(modes, moved, family.derivatives(counts, moved, False, True))

    def along(move: Move, share: float) -> _Point:
        return at(move.point.modes + share * move.step, move.point.etas[0] + share * move.change)

    def newton(point: _Point, _: int) -> Move:
        information = GroupedInformation.of(
            pattern, values, point.found.curvatures[0, 0].clip(0), 1.0
        )
        gradient = pattern.tdot(values, point.found.scores[0]) - point.modes
        step = information.solve(gradient)
        change = pattern.dot(values, step)
        if np.abs(change).max() > _CLOSE:
            return Move(point, step, change, float(gradient @ step))
        last = point._replace(modes=point.modes + step, etas=[point.etas[0] + change, *etas[1:]])
        return Move(last, step, change, 0.0, end=Status.CONVERGED)

    with np.errstate(all="ignore"):
        point = find_mode(at(np.zeros(pattern.size), etas[0]), newton, along)[0]
    return point.etas, point.modes


def simulate(
    study: Study, family: Family, etas: list[Any], groups: GroupEffects, statistic: Statistic
) -> Simulated:
    """Judge a statistic under a fit whose linear predictors, without the effects, are ``etas``."""
    rows = np.repeat(np.arange(len(study.y)), study.repeats.astype(int))
    design = study.design(study.X).take(rows).load()
    codes, values = groups.by_effect(design)
    pattern = Pattern([each.astype(np.intp) for each in codes], list(map(len, groups.modes)))
    etas = [eta[rows] if np.ndim(eta) else eta for eta in etas]
    n_simulations = int(np.clip(_ROWS / len(rows), *_SIMULATIONS))
    part = study.fitted.parts[0]  # Where a constraint binds, the data's scores are not near 0.
    slots = part.slots[~np.isin(part.slots, part.bound)][: n_simulations // _FOR_EACH_SCORE]

    def summarise(y: Array) -> list[float]:
        moved, modes = _at_modes(family, y, etas, pattern, values)
        scores = family.derivatives(Counts(y), moved, family.has_theta, False).scores
        of_variances = [float(modes[span] @ modes[span]) for span in pattern.spans]
        of_theta = [np.sum(each) for each in scores[1:] if study.fitted.theta_estimated]
        return [statistic(y, moved), *design.tdot(scores[0])[slots], *of_variances, *of_theta]

    def draw(rng: np.random.Generator) -> Array:
        mean = etas[0] + pattern.dot(values, rng.standard_normal(pattern.size))
        counts = family.distribution([mean, *etas[1:]]).rvs(size=len(rows), random_state=rng)
        return np.asarray(counts, float)

    rng = np.random.default_rng(0)
    observed = np.array(summarise(study.y[rows]))
    draws = np.array([summarise(draw(rng)) for _ in range(n_simulations)])
    # With the scores measured from the data's, the intercept is the prediction for the data.
    scores = (draws[:, 1:] - observed[1:]) / (draws[:, 1:].std(axis=0) + 1e-300)
    X = np.column_stack([np.ones(n_simulations), scores])
    weights = np.linalg.pinv(X, 1e-8)
    df = n_simulations - X.shape[1]
    coef = weights @ draws[:, 0]
    variance = ((draws[:, 0] - X @ coef) ** 2).sum() / df * (1 + weights[0] @ weights[0])
    return Simulated(observed[0], coef[0], float(np.sqrt(variance)), df)
