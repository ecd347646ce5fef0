"""Find the variances nearly, and cheaply, as a start for the climb on Laplace's approximation.

With the row weights held, the model is a linear one: the *working model*. Its variances then cost
no pass over the rows, and follow from the update of Wood and Fasiolo (2017)::

    variance ← variance * (its effects' sum of squares) / (their effective degrees of freedom)

That leaves out how the weights move with the variances, which the climb then makes good.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..._optimize.grouped import Products
from ..._optimize.model import total_of
from ..._typing import Array
from ..theta.limits import ceiling
from .dispersion import moment_dispersion
from .laplace import InnerInformation, Laplace, Mode

_MOST_ROUNDS = 12
_MOST_UPDATES = 20
# The weights are renewed once the predictor has moved by this much, as a weighted mean.
_STALE = 0.1
# A round that gains less than this, as a decrement, is the last.
_SETTLED = 0.5
# The updates end when none would gain about this much, and no variance is growing fast.
_SMALL_GAIN = 5e-4
_SLOW_GROWTH = 0.05
# No update changes a logarithm by more than this.
_LONGEST = 1.5
# An update is lengthened by up to the first factor, which grows by up to the second each time.
_MOST_BOOST = 30.0
_BOOST_GROWTH = 3.0
# A deviation of 0 has no gradient, so none goes below this.
_LEAST_DEVIATION = 1e-4
# The mean leverage is no guide to a dispersion if the fit leaves less than this share of the rows.
_LEAST_LEFT = 0.5


def has_working_model(laplace: Laplace) -> bool:
    """Tell whether the mean is the only predictor, REML is used, and each variance is alone."""
    is_scalar = all(len(term.entries) == 1 for term in laplace.terms)
    model = laplace.model
    return model.n_linear == 1 and 0 < laplace.n_inner_coef == len(model.bases[0]) and is_scalar


class _WorkingModel(NamedTuple):
    """Some row weights, and the design's products under them when every Λ is 1."""

    laplace: Laplace
    weight: Array
    units: list[Array | float]
    gram: Array
    cross: Array
    among: Products

    @staticmethod
    def at(laplace: Laplace, mode: Mode) -> "_WorkingModel":
        weight = np.abs(mode.weight)
        units = [term.column(a) for term in laplace.terms for a in range(len(term.whitening))]
        units += [1.0] * len(laplace.flat.codes)
        return _WorkingModel(
            laplace,
            weight,
            units,
            *laplace.products(units, weight),
            Products.of(laplace.pattern, units, weight),
        )

    def _sizes(self, mode: Mode) -> Array:
        """Return what each inner value is multiplied by."""
        p = self.laplace.pattern
        sizes = np.append(np.ones(p.size), mode.scale)
        for effects, factor in zip(self.laplace.effects, mode.factors, strict=True):
            for e in effects:
                sizes[p.spans[e]] = factor[0, 0]
        return sizes

    def information(self, mode: Mode) -> InnerInformation | None:
        """Return H at a mode's variances."""
        sizes = self._sizes(mode)[: len(self.cross)]
        products = self.gram, self.cross * sizes[:, None]
        among = self.among.scaled(self.laplace.pattern, sizes)
        return self.laplace.information(mode, self.weight, products, among)

    def solve(self, mode: Mode, predictor: Array) -> tuple[Array, Array] | None:
        """Return the best outer parameters with theta held, and the inner values under them."""
        laplace, p = self.laplace, self.laplace.pattern
        response = mode.score + self.weight[0] * predictor
        right = np.append(p.tdot(self.units, response), laplace.coef_tdot(response))
        outer = mode.outer
        last = np.zeros(len(outer) - laplace.n_fixed)
        boost: Array = np.ones(len(last))
        for _ in range(_MOST_UPDATES):
            factors, values, scale = laplace.unpack(outer)
            mode = replace(mode, outer=outer, factors=factors, values=values, scale=scale)
            if (information := self.information(mode)) is None:
                return None
            inner = information.solve(self._sizes(mode) * right)
            parts = np.array([inner**2, 1 - information.inverse_diagonal()])
            by_term = [
                sum(parts[:, p.spans[e]].sum(axis=1) for e in own) for own in laplace.effects
            ]
            by_penalty = laplace.penalties.shares(outer) @ parts[:, p.size :].T
            squares, edf = np.maximum(np.vstack([*by_term, by_penalty]), 1e-12).T
            update = np.log(squares / edf) / 2
            if ((squares - edf) ** 2 / edf).max() < _SMALL_GAIN and update.max() < _SLOW_GROWTH:
                break
            boost = _boost(boost, update, last)
            last = update
            growth = np.exp(np.clip(boost * update, -_LONGEST, _LONGEST))
            deviations = np.maximum(outer[laplace.n_fixed :] * growth, _LEAST_DEVIATION)
            outer = np.append(outer[: laplace.n_fixed], deviations)
        return mode.outer, inner


def _boost(boost: Array, update: Array, last: Array) -> Array:
    """Return how many times its length each update should be, by the secant method.

    Where the criterion is flat, an update is nearly as long as the last one, and far too short.
    """
    share_left = np.divide(update, last, out=np.zeros(len(last)), where=last != 0)
    return np.clip(boost / np.maximum(1 - share_left, 1 / _BOOST_GROWTH), 1.0, _MOST_BOOST)


def _theta_step(laplace: Laplace, mode: Mode) -> tuple[float, float]:
    """Return Newton's step in log theta with the means held, and its decrement."""
    score = curvature = 0.0
    for block, found in zip(laplace.rows.blocks, laplace.curvatures(mode)[0], strict=True):
        score += total_of(block.counts, found.scores[-1])
        curvature += total_of(block.counts, found.curvatures[1, 1])
    step = float(np.clip(score / max(curvature, 1e-300), -_LONGEST, _LONGEST))
    step = min(step, ceiling(laplace.objective) - mode.outer[0])
    return step, abs(step * score)


def _with_rough_dispersion(working: _WorkingModel, mode: Mode, repeated: bool) -> _WorkingModel:
    """Renew a quasi-likelihood's dispersion, as if every row had the mean leverage."""
    laplace, totals = working.laplace, working.laplace.rows.totals
    if (information := working.information(mode)) is None:
        return working
    edf = len(laplace.prior) - laplace.prior @ information.inverse_diagonal()
    left = 1 - edf / totals.n_obs(repeated)
    if left < _LEAST_LEFT:
        return working
    dispersion = moment_dispersion(laplace, mode, 0.0, repeated) / left
    ratio = laplace.dispersion / dispersion
    return working._replace(
        laplace=laplace.with_dispersion(dispersion),
        weight=working.weight * ratio,
        gram=working.gram * ratio,
        cross=working.cross * ratio,
        among=working.among.scaled(laplace.pattern, np.full(laplace.pattern.size, ratio**0.5)),
    )


def working_start(
    laplace: Laplace, outer: Array, params: Array, repeated: bool
) -> tuple[Laplace, Mode] | None:
    """Alternate between the working model and the weights. None if that fails."""
    mode = laplace.start(outer, params)
    offset = np.concatenate([block.offset for block in laplace.rows.blocks])
    weighed_at = np.inf
    for _ in range(_MOST_ROUNDS):
        if not np.isfinite(mode.value + mode.weight.sum()):
            return None
        predictor = np.concatenate([etas[0] for etas in mode.etas]) - offset
        if (
            not np.average(np.abs(predictor - weighed_at), weights=np.abs(mode.weight[0, 0]))
            < _STALE
        ):
            working, weighed_at = _WorkingModel.at(laplace, mode), predictor
        if (solved := working.solve(mode, predictor)) is None:
            return None
        mode = laplace.restated(mode, solved[0])
        step = solved[1] - mode.inner
        decrement = float(laplace.inner_gradient(mode, mode.score) @ step)
        mode = laplace.advance(mode, step, decrement) or mode
        if laplace.model.constant_theta:
            change, gain = _theta_step(laplace, mode)
            mode = laplace.restated(mode, mode.outer + change * np.eye(1, len(outer))[0])
            decrement += gain
        if laplace.model.family.has_free_dispersion:
            working = _with_rough_dispersion(working, mode, repeated)
            change = np.log(working.laplace.dispersion / laplace.dispersion)
            laplace = working.laplace
            mode = laplace.restated(mode, mode.outer)
            decrement += (change / _STALE) ** 2
        if decrement < _SETTLED:
            break
    mode.information = working.information(mode)
    return (laplace, mode) if mode.information else None
