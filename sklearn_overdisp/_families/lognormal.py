"""A family whose log mean has a normal random effect, which is integrated out.

Its last linear predictor is that effect's variance in each row: 0 where every group is known.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from scipy.interpolate import CubicSpline
from scipy.special import logsumexp, softmax

from .._records import record
from .._typing import Array, Mask
from .distributions import CountDistribution
from .family import LOG_LIMIT, Etas, Family
from .lattice import Lattice
from .negbin1 import LinearNegativeBinomial

# The trapezoid rule for a standard normal. It reaches further up, where large means weigh in.
_NODES = np.arange(-8.0, 12.01, 0.25)
_LOG_WEIGHTS = -(_NODES**2) / 2 - logsumexp(-(_NODES**2) / 2)
# One node in so many gives a variance to seven digits.
_COARSE = 4
# The spacing of the nodes for a probability, on the scale of arcsinh.
_SPACING = 0.15
_RUN_NODES = 128
# A lattice's error is absolute, so smaller chances are found row by row.
_LATTICE_FLOOR = 1e-4
_BATCH_ITEMS = 500_000


@record
class Lognormal:
    """The predictions of a family, averaged over new groups."""

    family: Family

    def _at_nodes(self, etas: Etas, rows: Mask) -> Iterator[list[Any]]:
        mean, *others, variance = (each[rows] if np.ndim(each) else each for each in etas)
        return ([mean + node * np.sqrt(variance), *others] for node in _NODES)

    def _average(self, function: Callable[[Etas], Array], etas: Etas) -> Array:
        """Return the log of the mean of the exponential of a function."""
        result = np.array(function(etas[:-1]))
        new = etas[-1] > 0
        if new.any():
            values = np.array([function(each) for each in self._at_nodes(etas, new)])
            result[new] = logsumexp(values + _LOG_WEIGHTS[:, None], axis=0)
        return result

    def log_mean(self, etas: Etas) -> Array:
        """Return the log of the expected count."""
        if self.family.parts[0].events_only:  # A truncated mean is not proportional to exp(eta).
            return self._average(self.family.log_mean, etas)
        return np.asarray(self.family.log_mean(etas[:-1]) + etas[-1] / 2)

    def log_mean_slopes(self, etas: Etas) -> list[Array]:
        """Return the derivatives of `log_mean` in each linear predictor, and in the variance."""
        slopes = [*self.family.log_mean_slopes(etas[:-1]), np.full(len(etas[0]), 0.5)]
        new = etas[-1] > 0
        if self.family.parts[0].events_only and new.any():
            nodes = list(self._at_nodes(etas, new))
            shares = softmax(
                np.array(list(map(self.family.log_mean, nodes))) + _LOG_WEIGHTS[:, None], axis=0
            )
            each = np.array(list(map(self.family.log_mean_slopes, nodes))) * shares[:, None]
            in_variance = _NODES @ each[:, 0] / (2 * np.sqrt(etas[-1][new]))
            for slope, own in zip(slopes, [*each.sum(axis=0), in_variance], strict=True):
                slope[new] = own
        return slopes

    def log_positive(self, etas: Etas) -> Array:
        """Return the log of the chance of a positive count."""
        return self._average(self.family.log_positive, etas)

    def variance(self, etas: Etas, mean: Array) -> Array:
        """Return the variance of a count within its group, averaged over new groups."""
        result = np.array(self.family.variance(etas[:-1], mean))
        if (new := etas[-1] > 0).any():
            result[new] = 0.0
            nodes = islice(self._at_nodes(etas, new), None, None, _COARSE)
            for own, weight in zip(nodes, softmax(_LOG_WEIGHTS[::_COARSE]), strict=True):
                result[new] += weight * self.family.variance(own, np.exp(self.family.log_mean(own)))
        return result

    def distribution(self, etas: Etas) -> Any:
        """Return the frozen SciPy distribution of each row's count."""
        if not etas[-1].any() or self.family.has_free_dispersion:  # The latter refuses.
            return self.family.distribution(etas[:-1])
        shapes = ", ".join(part.name for part in self.family.parts)
        mixture = Mixture(name="lognormal_mixture", shapes=f"{shapes}, variance")
        frozen = mixture(*etas)
        frozen.dist.family = self.family
        return frozen

    def count_quantiles(self, etas: Etas, chances: Array, error: Array, scale: float) -> Array:
        """Return quantiles of new counts. In a new group, the error adds to the spread."""
        result = self.family.count_quantiles(etas[:-1], chances, error, scale)
        new = etas[-1] > 0
        if new.any():
            own = [each[new] if np.ndim(each) else each for each in etas]
            own[-1] = own[-1] + np.nan_to_num(error[new]) ** 2
            outcome = self
            if (
                self.family.has_free_dispersion
            ):  # NB1 has its variance, if that is not below Poisson's.
                outcome = Lognormal(LinearNegativeBinomial())
                own.insert(1, -np.log(max(scale - 1, 1e-6)))
            result[:, new] = outcome.distribution(own).ppf(chances)
        return result


class Mixture(CountDistribution):
    """The distribution of a count in a new group."""

    family: Family

    def _argcheck(self, *etas: Array) -> Any:
        return (etas[-1] >= 0) & ~np.isnan(etas[0])

    def _mixed(self, method: str, k: Array, *etas: Array) -> Array:
        """Integrate a method of the family's distribution over the random effect.

        A count pins its log mean down far more tightly than the normal does, so the nodes crowd
        about the place where the mean is the count, and thin out from there as sinh does.
        """
        k, mean, *others, variance = (each.ravel() for each in np.broadcast_arrays(k, *etas))
        deviation = np.sqrt(np.maximum(variance, 1e-30))
        events = np.maximum(k, 0) + 0.5
        theta = others[-1:] if self.family.has_theta else []
        curvature = self.family.count.working_weight([np.log(events), *theta], events)
        width = 1 / np.sqrt(1 + curvature * variance)
        centre = np.clip((np.log(events) - mean) * deviation * curvature * width**2, -40, 40)
        if method != "logpmf":
            centre = np.clip(centre, -9, 9)
        low, high = (
            np.arcsinh((end - centre) / width)
            for end in (np.minimum(centre, 0) - 9, np.maximum(centre, 0) + 9)
        )
        shares = np.linspace(0, 1, int((high - low).max(initial=1.0) / _SPACING) + 12)[:, None]
        result = np.empty(len(k))
        for at in np.array_split(np.arange(len(k)), len(k) * len(shares) // _BATCH_ITEMS + 1):
            places = low[at] + shares * (high - low)[at]
            nodes = centre[at] + width[at] * np.sinh(places)
            weights = np.log(np.cosh(places)) - nodes**2 / 2
            moved = np.minimum(mean[at] + nodes * deviation[at], LOG_LIMIT)
            rest = (np.broadcast_to(each[at], moved.shape).ravel() for each in (k, *others))
            with np.errstate(all="ignore"):
                counts = next(rest)
                values = getattr(self.family.distribution([moved.ravel(), *rest]), method)(counts)
                values = (values if method == "logpmf" else np.log(values)).reshape(moved.shape)
                result[at] = logsumexp(weights + values, axis=0) - logsumexp(weights, axis=0)
        return result

    def _logpmf(self, k: Array, *etas: Array) -> Array:
        return self._mixed("logpmf", k, *etas).reshape(np.broadcast(k, *etas).shape)

    def _pmf_of_runs(self, k: Array, *etas: Array) -> Array:
        """Interpolate within a long run, since each probability is an integral."""
        if k.shape[1] <= _RUN_NODES:
            return super()._pmf_of_runs(k, *etas)
        nodes = np.linspace(0, k.shape[1] - 1, _RUN_NODES).round().astype(int)
        logs = np.nan_to_num(self.logpmf(k[:, nodes], *etas), neginf=-1e3, nan=-1e3)
        return np.asarray(np.exp(CubicSpline(nodes, logs, axis=1)(np.arange(k.shape[1]))))

    def _tail(self, method: str, k: Array, *etas: Array) -> Array:
        """Return "sf" or "cdf": from a lattice where rows can share one, and else row by row."""
        shape = np.broadcast(k, *etas).shape
        k, *flat = (each.ravel() for each in np.broadcast_arrays(np.floor(k), *etas))
        result = np.zeros(len(k))
        known = flat[-1] == 0
        if known.any():
            counts = self.family.distribution([each[known] for each in flat[:-1]])
            result[known] = getattr(counts, method)(k[known])
        new = np.flatnonzero(~known)
        which, distinct = pd.factorize(k[new])
        if lattice := Lattice.of(self.family, distinct, [each[new] for each in flat]):
            above = lattice.tails_at(which)
            result[new] = above if method == "sf" else 1 - above
            new = new[result[new] < _LATTICE_FLOOR]
        if len(new):
            result[new] = np.exp(self._mixed(method, k[new], *(each[new] for each in flat)))
        return result.reshape(shape)

    def tails(self, counts: Array, *etas: Array) -> Array:
        """Return each row's chance of exceeding each of some counts, a column for each."""
        lattice = Lattice.of(self.family, counts, list(etas), crossed=True)
        return lattice.tails() if lattice else super().tails(counts, *etas)

    def _cdf(self, k: Array, *etas: Array) -> Array:
        return self._tail("cdf", k, *etas)

    def _sf(self, k: Array, *etas: Array) -> Array:
        return self._tail("sf", k, *etas)

    def _guess(self, z: Array, *etas: Array) -> Array:
        """Split the normal score between the effect and the count, by their variances."""
        shape = np.broadcast(z, *etas).shape
        z, mean, *others, variance = (each.ravel() for each in np.broadcast_arrays(z, *etas))
        theta = others[-1:] if self.family.has_theta else []
        with np.errstate(all="ignore"):
            ratio = variance * self.family.count.working_weight([mean, *theta], np.exp(mean))
            moved = mean + z * np.sqrt(variance * ratio / (1 + ratio))
            counts = self.family.count.distribution([moved, *theta])
            guess = CountDistribution._guess(counts.dist, z / np.sqrt(1 + ratio), *counts.args)
        return guess.reshape(shape)

    def _rvs(self, *etas: Array, size: Any = None, random_state: Any = None) -> Array:
        mean, *others, variance = (np.broadcast_to(each, size).ravel() for each in etas)
        moved = mean + np.sqrt(variance) * random_state.standard_normal(len(mean))
        counts = self.family.distribution([moved, *others])
        return np.reshape(counts.rvs(size=len(mean), random_state=random_state), size)

    def _stats(self, *etas: Array) -> tuple[Any, ...]:
        mean, *others, variance = (each.ravel() for each in np.broadcast_arrays(*etas))
        first, second = np.zeros((2, len(mean)))
        # The trapezoid rule is all but exact at a spacing of 0.35 in the effect, or 0.75 in nodes.
        stride = int(np.clip(1.4 / np.sqrt(variance.max(initial=0.0) + 1e-30), 1, 3))
        for node, weight in zip(_NODES[::stride], softmax(_LOG_WEIGHTS[::stride]), strict=True):
            own = [mean + node * np.sqrt(variance), *others]
            expected = np.exp(self.family.log_mean(own))
            first += weight * expected
            second += weight * (self.family.variance(own, expected) + expected**2)
        shape = np.broadcast(*etas).shape
        return first.reshape(shape), (second - first**2).reshape(shape), None, None

    def _munp(self, order: int, *etas: Array) -> Array:
        mean, *others, variance = (each.ravel() for each in np.broadcast_arrays(*etas))
        # The moment grows as exp(order * effect), which moves the integrand's peak up that far.
        deviation = np.sqrt(variance)
        nodes = np.arange(-8.0, 8.0 + order * deviation.max(initial=0.0), 0.25)
        total = np.zeros(len(mean))
        for node in nodes:
            counts = self.family.distribution([mean + node * deviation, *others])
            total += 0.25 * stats.norm.pdf(node) * counts.moment(order)
        return total.reshape(np.broadcast(*etas).shape)
