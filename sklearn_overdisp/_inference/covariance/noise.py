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
from ..._typing import Array, Indices
from .covariance import Sampling
from .serial import Lagged


def _sums(position: Position, block: Block) -> tuple[float, float, Lagged]:
    terms = position.terms(block)
    scores = terms.scores()[0]
    return terms.working_weights().sum(), float(scores @ scores), Lagged.of(scores[:, None], 1)


def _level(fit: Fit, rows: Rows) -> Array:
    """Return the parameters that raise every row's mean alike, or else all that there are."""
    slots, layout = fit.parts[0].slots, rows.layout
    first = layout.factors[layout.main_effects[0]] if layout.main_effects else slice(0, np.inf)
    is_level = slots == 0 if 0 in slots else (slots >= first.start) & (slots < first.stop)
    return np.pad(is_level, (0, len(fit.params) - len(slots))).astype(float)


def count_noise(
    fit: Fit, rows: Rows, matrix: Array, lags: int, sampling: Sampling
) -> tuple[float, ...]:
    """Return `Covariance.noise`.

    Their sum over all lags is the sandwich's variance of the overall level, over the model's.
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
