"""The distribution of a new count, and intervals for counts and means."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..._backends.rows import for_each
from ..._backends.threads import all_cores
from ..._families.distributions import LARGEST_DRAW, TOO_LARGE
from ..._typing import Array, Mask
from ..fitted import Fitted, NewRows
from ..tests.results import critical_value
from .delta import log_mean_error

_STRETCH = 25_000


def distribution(fitted: Fitted, etas: list[Array]) -> Any:
    """Return the frozen distribution of each row's count, at the estimates."""
    # Training rows come without the variance of new groups.
    has_variance = len(etas) > len(fitted.family.parts)
    return (fitted.outcome if has_variance else fitted.family).distribution(etas)


def _in_stretches(function: Callable[..., Array], *columns: Any) -> Array:
    """Apply a function that gives a column for each row, a stretch at a time on all the cores."""
    n_rows = len(columns[0])

    def work(start: int) -> Array:
        rows = slice(start, start + _STRETCH)
        return function(*(each[rows] if np.ndim(each) else each for each in columns))

    with all_cores(n_rows > _STRETCH):
        return np.hstack(for_each(work, range(0, n_rows or 1, _STRETCH)))


def quantiles(fitted: Fitted, etas: list[Array], chances: Array) -> Array:
    """Return quantiles of each row's count at the estimates, with a row for each row."""
    return _in_stretches(
        lambda *own: distribution(fitted, list(own)).ppf(chances[..., None]), *etas
    ).T


def sample(fitted: Fitted, rows: NewRows, n_samples: int, random_state: Any) -> Array:
    """Draw counts, a column for each draw, in which the rows of a new group share its effect."""
    etas = fitted.etas(rows)
    shape = n_samples, len(etas[0])
    if not (distribution(fitted, etas).mean() < LARGEST_DRAW).all():
        raise ValueError(TOO_LARGE)
    etas = etas[: len(fitted.family.parts)]
    for k, drawn in enumerate(fitted.effects.draw_new(rows.design, n_samples, random_state)):
        etas[k] = etas[k] + drawn.T
    etas = [np.broadcast_to(eta, shape).ravel() for eta in etas]
    draws = fitted.family.distribution(etas).rvs(size=len(etas[0]), random_state=random_state)
    return np.reshape(draws, shape).T


def _own_mean_limits(
    fitted: Fitted, etas: list[Any], error: Array, reach: float
) -> tuple[Mask, Array]:
    """Mark the rows of new groups, whose own log means lie anywhere in the spread of the groups'.

    The limits lie where the log mean rises fastest from a typical group's, for so many deviations.
    """
    family = fitted.family
    typical, variances = etas[: len(family.parts)], np.array(etas[len(family.parts) :])
    is_new: Mask = variances.sum(axis=0) > 0
    variances[0] += error**2
    slopes = np.array(family.log_mean_slopes(typical)[: len(variances)])
    with np.errstate(invalid="ignore"):
        moves = reach * slopes * variances / np.sqrt((slopes**2 * variances).sum(axis=0))
    ends = [[*(typical[: len(moves)] + way * moves), *typical[len(moves) :]] for way in (-1, 1)]
    return is_new, np.transpose([family.log_mean(each) for each in ends])


def mean_interval(fitted: Fitted, rows: NewRows, confidence: float) -> Array:
    """Return Wald intervals for the expected counts, symmetric on the log scale."""
    error = log_mean_error(fitted, rows)
    reach = np.outer(fitted.reference().critical(confidence) * error, [-1, 1])
    limits = fitted.log_mean(rows)[:, None] + reach
    if fitted.groups:
        critical = fitted.reference(slice(None)).critical(confidence)
        is_new, ends = _own_mean_limits(fitted, fitted.etas(rows), error, critical)
        limits = np.where(is_new[:, None], ends, limits)
    with np.errstate(over="ignore"):
        return np.exp(limits)


def count_interval(fitted: Fitted, rows: NewRows, confidence: float) -> Array:
    """Return equal-tailed intervals for new counts."""
    critical_value(confidence, np.inf)
    tails = np.array([[1 - confidence], [1 + confidence]]) / 2
    etas = fitted.etas(rows)
    error = np.zeros(len(etas[0])) if fitted.penalty else log_mean_error(fitted, rows)
    outcome, etas = fitted.at_adjusted_theta(etas)

    def limits(error: Array, *etas: Any) -> Array:
        return outcome.count_quantiles(etas, tails, error, fitted.scale)

    result = _in_stretches(limits, error, *etas)
    result = np.where(np.isnan(error), np.nan, result)
    return (result if rows.offset is None else np.where(np.isneginf(rows.offset), 0.0, result)).T
