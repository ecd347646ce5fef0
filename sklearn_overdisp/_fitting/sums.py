"""What one last pass finds at the estimates."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._backends.rows import Block, Span
from .._families.family import CountFamily
from .._families.special import TINY
from .._optimize.model import Model
from .._optimize.objective import Objective
from .._typing import Array


class Sums(NamedTuple):
    """Sums over the rows, none of which includes a penalty."""

    loglike: float
    """Less that of the saturated Poisson model."""
    best_loglike: float
    """The most that any means could give with this theta; NaN if the family has no deviance."""
    pearson: float
    theta_information: float
    """Minus the second derivative in a constant log theta, where the covariance holds that."""
    log_rates: Span
    """The span of the fitted log means, less their offsets."""
    event_moments: Array
    """The sum of each numeric column over the events, by which the rows can be recognised."""
    gradient: Array
    information: Array
    """Expected in a generalised linear model, and otherwise observed."""

    @property
    def deviance(self) -> float:
        """Twice the log-likelihood that better means could gain."""
        return max(2 * (self.best_loglike - self.loglike), 0.0)


def _block_sums(model: Model, params: Array, in_theta: bool, block: Block) -> tuple[Any, ...]:
    (design, etas) = model.load(block, params)
    counts = block.counts
    family = model.family
    in_theta = in_theta or model.free_theta
    found = family.derivatives(counts, etas, in_theta, in_theta or not model.is_glm)
    mean = np.exp(family.log_mean(etas)) if found.mean is None else found.mean
    variance = np.maximum(family.variance(etas, mean), TINY)
    curvatures, best, theta_information = found.curvatures, np.nan, 0.0
    if isinstance(family, CountFamily):
        best = family.best_loglike(counts, etas)
        if model.is_glm:
            theta_information = curvatures.get((1, 1), 0.0)
            curvatures = {(0, 0): family.working_weight(etas, mean)}
    return (
        found.loglike,
        best,
        counts.total((counts.y - mean) ** 2 / variance),
        theta_information,
        Span.of(family.log_mean(etas) - block.offset),
        design.numeric_tdot(counts.weighted),
        model.products(design, counts, found.scores),
        model.grams(design, counts, curvatures),
    )


def final_sums(objective: Objective, params: Array, in_theta: bool) -> Sums:
    """Make the pass. With ``in_theta`` it finds the information about a theta that is held."""
    rows, model = objective.rows, objective.model
    *scalars, log_rates, moments, gradient, grams = rows.sum(
        partial(_block_sums, model, params, in_theta)
    )
    information = model.matrix(rows.layout, grams)
    return Sums._make([*map(float, scalars), log_rates, moments, gradient, information])
