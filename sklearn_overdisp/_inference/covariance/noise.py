"""How much the counts vary, and how long their shocks linger, as a sandwich by rows shows it.

A total of new counts needs that, since robust errors say that the family's variance is in doubt.
The covariance at lag k is taken to be ``first * decay ** (k - 1)``, which it is for counts whose
rate has autoregressive shocks. All are multiples of the family's variance.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy.linalg import solve_banded

from ..._backends.rows import Block, Rows
from ..._fitting.result import Fit
from ..._fitting.row_terms import Position
from ..._optimize.information import DenseInformation
from ..._typing import Array, Indices
from .covariance import Sampling
from .serial import Lagged


def _sums(position: Position, block: Block) -> tuple[float, float, Lagged]:
    terms = position.terms(block)
    scores = terms.scores()[0]
    return terms.working_weights().sum(), float(scores @ scores), Lagged.of(scores[:, None], 1)


def _weighted_columns(position: Position, block: Block) -> Array:
    terms = position.terms(block)
    return terms.design.tdot(terms.working_weights())[position.model.indices[0]]


def _level(fit: Fit, rows: Rows) -> Array:
    """Return the parameters that come nearest to raising every row's log mean by 1."""
    level, mean = np.zeros(len(fit.params)), fit.objective.model.spans[0]
    level[mean] = fit.parts[0].slots == 0
    if not level.any():
        sums = rows.sum(partial(_weighted_columns, fit.position))
        level[mean] = DenseInformation(fit.information.matrix[mean, mean]).solve(sums)
    return level


def count_noise(
    fit: Fit, rows: Rows, matrix: Array, lags: int, sampling: Sampling
) -> tuple[float, ...]:
    """Return `Covariance.noise`.

    The covariances add up, over all lags, to the sandwich's variance of the overall level
    over the model's.
    """
    level = _level(fit, rows)
    gradient = fit.information.matrix @ level
    if not (gradient @ level > 0 and sampling.df_resid > 0):
        return ()
    long_run = float(gradient @ matrix @ gradient / (gradient @ level))
    if not lags:
        return long_run, 0.0, 0.0
    expected, squares, paired = rows.sum(partial(_sums, fit.position))
    variance = float(squares / expected * sampling.n_obs / sampling.df_resid)
    first = float((paired.total.item() - squares) / expected)
    later = (long_run - variance) / 2
    decay = float(np.clip(1 - first / later, 0, lags / (lags + 1))) if later > 0 else 0.0
    return variance, later * (1 - decay), decay


def lagged_products(noise: Sequence[float], deviations: Array, codes: Indices, size: int) -> Array:
    """Return what the covariances of consecutive rows add to the variance of each code's total."""
    _, first, decay = noise
    order = np.argsort(codes, kind="stable")
    values = deviations[order]
    is_same = np.diff(codes[order]) == 0
    links = is_same * decay ** (np.maximum(np.diff(order), 1) - 1.0)
    # Each row's sum over the earlier ones follows from the last row's, which is a banded system.
    bands = [np.ones(len(order)), np.append(-decay * links, 0.0)]
    earlier = solve_banded((1, 0), bands, np.append(0.0, links * values[:-1]), check_finite=False)
    return 2 * first * np.bincount(codes[order], values * earlier, size)
