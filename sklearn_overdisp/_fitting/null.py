"""The null model, which has only the exposure and the intercept."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from .._backends.rows import Block, Rows
from .._optimize.basis import Basis
from .._optimize.convergence import Control
from .._optimize.model import Model
from .._optimize.newton import maximise
from .._optimize.objective import Objective

_MOST_STEPS = 200


def null_loglike(rows: Rows, model: Model, intercept: bool, deviance: float) -> float:
    """Fit the null model with a model's family and held theta, to eight digits of a deviance."""
    totals = rows.totals
    if intercept and not model.family.has_theta:
        terms = totals.y_log_y, -totals.event_offsets, -totals.events * totals.log_rate
        if sum(terms) > 1e-5 * sum(map(abs, terms)):  # The closed form has not lost its digits.
            return -sum(terms)
    if model.held and isinstance(model.held[0], np.ndarray):  # Theta's terms need the columns.
        basis = Basis.plain(np.arange(int(intercept)), rows.layout.n_slots)
        objective = Objective(rows, replace(model, bases=(basis,)))
        return maximise(objective, objective.origin, Control()).value
    if not intercept:
        return float(rows.sum(partial(_sums, model, 0.0))[0])
    start, sample = totals.log_rate, rows.sample
    if model.held and sample is not None and sample.totals.events:
        # A subsample shows how far the intercept is from the pooled rate, which is known.
        pooled = sample.totals.log_rate
        start += _best_intercept(sample, model, pooled, 0.01 * sample.totals.unit)[0] - pooled
    return _best_intercept(rows, model, start, 1e-8 * deviance)[1]


def _sums(model: Model, intercept: float, block: Block) -> tuple[float, float, float]:
    counts = block.counts
    found = model.family.derivatives(counts, [block.offset + intercept, *model.held], False, True)
    return found.loglike, counts.total(found.scores[0]), counts.total(found.curvatures[0, 0])


def _best_intercept(rows: Rows, model: Model, start: float, error: float) -> tuple[float, float]:
    """Return the best intercept, and its log-likelihood to within an error.

    The score changes sign once. Where Newton's step is too long to trust, the steps double until
    that root is bracketed, and a step that would leave the bracket halves it instead.
    """
    intercept = start
    low = -math.inf
    high = math.inf
    reach = 1.0
    for _ in range(_MOST_STEPS):
        value, score, curvature = rows.sum(partial(_sums, model, intercept))
        if abs(score) < reach * curvature:
            move = score / curvature
            # A parabola misses the gain by less than the gain times the move.
            if abs(move) < 1e-8 or (abs(move) < 0.1 and abs(score) * move**2 < error):
                return intercept + move, value + score * move / 2
        else:
            move = reach if score > 0 else -reach
            reach *= 2
        low, high = (intercept, high) if score > 0 else (low, intercept)
        if high - low < 1e-10:  # Rounding hides the score, but the root is here.
            return intercept, value
        intercept = intercept + move if low < intercept + move < high else (low + high) / 2
    return math.nan, math.nan
