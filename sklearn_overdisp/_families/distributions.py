"""SciPy distributions for counts, stated by their mean.

SciPy's own negative binomial takes ``theta / (theta + mu)``, which rounds to 1 and so loses a mean
that is small beside theta. Here every row is computed on its own, from its mean.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import stats
from scipy.special import betainc, betaincc, entr, gammainc, gammaincc, ndtri, stirling2

from .._typing import Array, Mask
from .special import TINY, log_probability

# Beyond this ratio of theta to the count and the mean, the Poisson tail is the more exact.
_AS_POISSON = 1e12
LARGEST_DRAW = 2.0**62
# A sum stops once its last terms, and the chance of any larger count, are below this share.
_NEGLIGIBLE = 1e-14
# Beyond this many counts, each term of a sum stands for a narrow band of its neighbours.
_EXACT_TERMS = 2**20
_BATCH_ITEMS = 200_000
TOO_LARGE = (
    "Some counts would be too large to hold as integers. Their rows lie far outside the data that "
    "the model was fitted to."
)


def negbin_cumulants(mu: Array, theta: Any) -> tuple[Array, Array, Array]:
    """Return the negative binomial's variance, and its third and fourth cumulants."""
    excess = mu / theta
    second = mu * (1 + excess)
    return second, second * (1 + 2 * excess), second * (1 + 6 * excess * (1 + excess))


def _beta_above(a: Array, b: Array, x: Array) -> Array:
    """Return ``betaincc``, which is slow, by a subtraction wherever that keeps 13 digits."""
    result: Array = 1 - betainc(a, b, x)
    small = result < 0.01
    result[small] = betaincc(a[small], b[small], x[small])
    return result


def _tail(k: Array, mu: Array, theta: Array, upper: bool) -> Array:
    """Return the negative binomial's chance of a count above k, or of one up to k."""
    k, mu, theta = np.broadcast_arrays(np.floor(k), mu, theta)
    result = np.empty(k.shape)
    limit = theta > _AS_POISSON * (1 + k + mu)
    result[limit] = (gammainc if upper else gammaincc)(k[limit] + 1, mu[limit])
    # The incomplete beta function is given whichever of its two mirrored arguments is below 1/2.
    at = ~limit & (mu <= theta)
    result[at] = (betainc if upper else _beta_above)(
        k[at] + 1, theta[at], mu[at] / (mu + theta)[at]
    )
    at = ~limit & (mu > theta)
    result[at] = (_beta_above if upper else betainc)(
        theta[at], k[at] + 1, theta[at] / (mu + theta)[at]
    )
    return result


def _log_pmf(k: Array, mu: Array, theta: Array) -> Array:
    k, mu, theta = np.broadcast_arrays(np.asarray(k, float), mu, theta)
    with np.errstate(divide="ignore"):
        return log_probability(k.ravel(), np.log(mu).ravel(), theta.ravel()).reshape(k.shape)


def _whole(draws: Array) -> Array:
    if not (draws < LARGEST_DRAW).all():
        raise ValueError(TOO_LARGE)
    return draws


def _negbin_moment(order: int, mu: Array, theta: Any) -> Array:
    """Return ``E[y ** order]``, from the factorial moments ``mu**r * Π (1 + j / theta)``."""
    total = np.zeros(np.shape(mu))
    factorial_moment = 1.0
    for r in range(1, order + 1):
        factorial_moment = factorial_moment * mu * (1 + (r - 1) / theta)
        total = total + float(stirling2(order, r, exact=True)) * factorial_moment
    return total


class CountDistribution(stats.rv_discrete):  # type: ignore[misc]
    """A distribution whose quantiles and expectations are found from its tails.

    SciPy's own sums stop at the first run of small terms, or after 1,000 of them.
    """

    def expect(
        self,
        func: Callable[[Array], Any] | None = None,
        args: tuple[Any, ...] = (),
        loc: Any = 0,
        lb: Any = None,
        ub: Any = None,
        conditional: bool = False,
        **_: Any,
    ) -> Any:
        """Return each row's expectation of a function, over the counts from ``lb`` to ``ub``."""
        if func is None and lb is None and ub is None:
            return self.mean(*args, loc=loc)
        first = 0.0 if lb is None else np.maximum(np.ceil(lb - loc), 0.0)
        last = np.inf if ub is None else np.floor(ub - loc)
        function = func or np.asarray
        total = self._sum(lambda k, chance: function(k + loc) * chance, args, first, last)
        if conditional:
            return total / self._sum(lambda k, chance: chance, args, first, last)
        return total

    def entropy(self, *args: Any) -> Any:
        """Return each row's entropy."""
        return self._sum(lambda k, chance: entr(chance), args, 0.0, np.inf)

    def _pmf_of_runs(self, k: Array, *shapes: Array) -> Array:
        """Return the probabilities of evenly spaced counts, a run of them in each row."""
        return np.asarray(self.pmf(k, *shapes))

    def _sum(
        self, term: Callable[[Array, Array], Array], args: tuple[Any, ...], first: Any, last: Any
    ) -> Any:
        """Sum a function of the counts and their probabilities, until the rest is negligible."""
        shape = np.broadcast(first, last, *args).shape
        first, last, *shapes = (np.broadcast_to(a, shape).ravel() for a in (first, last, *args))
        # Counts far below the bulk add nothing, unless the bounds leave the bulk out.
        reached = self.cdf(last, *shapes)
        start = np.maximum(first, self.ppf(np.maximum(_NEGLIGIBLE**2 * reached, TINY), *shapes))
        start = np.minimum(start, np.maximum(last, first))
        total, size = np.zeros((2, len(start)))
        rows = np.arange(len(start))
        done = 0.0
        while len(rows):
            n_terms = int(min(max(done, 64), _EXACT_TERMS / 4, _BATCH_ITEMS / len(rows) + 8))
            width = 2 * (done // _EXACT_TERMS) + 1
            k = start[rows, None] + done + width * np.arange(n_terms) + width // 2
            own = [each[rows, None] for each in shapes]
            chance = np.where(k <= last[rows, None], self._pmf_of_runs(k, *own), 0.0)
            with np.errstate(all="ignore"):
                terms = width * np.reshape(term(k.ravel(), chance.ravel()), k.shape)
            terms[chance == 0] = 0.0
            total[rows] += terms.sum(axis=1)
            size[rows] += np.abs(terms).sum(axis=1)
            done += width * n_terms
            # A sum that is still 0 may be waiting for the far tail, as that of k > 1000 is.
            tail = self.sf(k[:, -1:], *own)[:, 0]
            matters = np.abs(terms).sum(axis=1) > _NEGLIGIBLE * size[rows]
            matters |= tail > np.where(size[rows] > 0, _NEGLIGIBLE, _NEGLIGIBLE**2)
            rows = rows[matters & (k[:, -1] < np.minimum(last[rows], LARGEST_DRAW))]
        return total.reshape(shape)[()]

    def _pmf(self, k: Array, *shapes: Array) -> Array:
        return np.asarray(np.exp(self._logpmf(k, *shapes)))

    def tails(self, counts: Array, *shapes: Array) -> Array:
        """Return each row's chance of exceeding each of some counts, a column for each."""
        return np.asarray(self.sf(counts, *(each[:, None] for each in shapes)))

    def _ppf(self, q: Array, *shapes: Array) -> Array:
        guess = self._guess(ndtri(q), *shapes)
        return self._least(lambda k, q, *rest: self._cdf(k, *rest) >= q, guess, q, *shapes)

    def _isf(self, q: Array, *shapes: Array) -> Array:
        guess = self._guess(-ndtri(q), *shapes)
        return self._least(lambda k, q, *rest: self._sf(k, *rest) <= q, guess, q, *shapes)

    def _guess(self, z: Array, *shapes: Array) -> Array:
        """Return about the quantile at a normal score, by Wilson and Hilferty's cube root."""
        with np.errstate(all="ignore"):
            mean, variance = self._stats(*shapes)[:2]
            spread = variance / (9 * mean**2)
            guess = np.round(mean * (1 - spread + z * np.sqrt(spread)) ** 3)
        return np.asarray(np.clip(np.nan_to_num(guess), 0.0, LARGEST_DRAW))

    def _least(self, enough: Callable[..., Mask], guess: Array, *arguments: Array) -> Array:
        """Find the least count that is enough: by doubling steps from a guess, then bisection."""
        guess, *arrays = np.broadcast_arrays(guess, *arguments)
        low = np.full(guess.shape, -1.0)
        high = np.full(guess.shape, np.inf)
        trial = guess.copy()
        step = np.maximum(1.0, np.floor(1e-6 * guess))
        is_open = np.ones(guess.shape, bool)
        while is_open.any():
            reached = np.zeros(guess.shape, bool)
            reached[is_open] = enough(trial[is_open], *(each[is_open] for each in arrays))
            high = np.where(reached, trial, high)
            low = np.where(is_open & ~reached, trial, low)
            trial = np.where(reached, trial - step, trial + step)
            is_open &= (low < trial) & (trial < np.minimum(high, 1e300))
            step = 2 * step
        while (wide := high - low > np.maximum(1.0, 1e-15 * high)).any():
            middle = np.floor((low[wide] + high[wide]) / 2)
            reached = enough(middle, *(each[wide] for each in arrays))
            low[wide] = np.where(reached, low[wide], middle)
            high[wide] = np.where(reached, middle, high[wide])
        return high


class _NegativeBinomial(CountDistribution):
    """The variance is ``mu + mu**2 / theta``."""

    def _argcheck(self, mu: Array, theta: Array) -> Any:
        return (mu >= 0) & (mu < np.inf) & (theta > 0)

    def _logpmf(self, k: Array, mu: Array, theta: Array) -> Array:
        return _log_pmf(k, mu, theta)

    def _sf(self, k: Array, mu: Array, theta: Array) -> Array:
        return _tail(k, mu, theta, upper=True)

    def _cdf(self, k: Array, mu: Array, theta: Array) -> Array:
        return _tail(k, mu, theta, upper=False)

    def _rvs(self, mu: Array, theta: Array, size: Any = None, random_state: Any = None) -> Array:
        shape = np.minimum(theta, LARGEST_DRAW)
        return np.asarray(
            random_state.poisson(_whole(mu * random_state.gamma(shape, 1 / shape, size)))
        )

    def _stats(self, mu: Array, theta: Array) -> tuple[Any, ...]:
        second, third, fourth = negbin_cumulants(mu, theta)
        spread = np.maximum(second, 1e-100)  # A row without exposure is surely 0.
        return mu, second, third / spread**1.5, fourth / spread**2

    def _munp(self, order: int, mu: Array, theta: Array) -> Array:
        return _negbin_moment(int(order), mu, theta)


class _Poisson(CountDistribution):
    """The variance is ``mu``."""

    def _argcheck(self, mu: Array) -> Any:
        return mu >= 0

    def _logpmf(self, k: Array, mu: Array) -> Array:
        return _log_pmf(k, mu, np.array(np.inf))

    def _sf(self, k: Array, mu: Array) -> Array:
        return np.asarray(gammainc(np.floor(k) + 1, mu))

    def _cdf(self, k: Array, mu: Array) -> Array:
        return np.asarray(gammaincc(np.floor(k) + 1, mu))

    def _rvs(self, mu: Array, size: Any = None, random_state: Any = None) -> Array:
        return np.asarray(random_state.poisson(_whole(mu), size))

    def _stats(self, mu: Array) -> tuple[Any, ...]:
        spread = np.maximum(mu, 1e-100)
        return mu, mu, mu / spread**1.5, mu / spread**2

    def _munp(self, order: int, mu: Array) -> Array:
        return _negbin_moment(int(order), mu, np.inf)


class ZeroModifiedDistribution(CountDistribution):
    """Another distribution, whose chance of a positive count is changed to ``positive``."""

    count: Any
    """That distribution. Its shapes follow ``positive``."""

    def _argcheck(self, positive: Array, *shapes: Array) -> Any:
        return (positive >= 0) & (positive <= 1) & np.isfinite(shapes[0])

    def lift(self, positive: Array, *shapes: Array) -> Array:
        """Return the factor on the chances of the positive counts."""
        positive, *broadcast = np.broadcast_arrays(positive, *shapes)
        return np.asarray(positive / self.count._sf(np.zeros(positive.shape), *broadcast))

    def _logpmf(self, k: Array, positive: Array, *shapes: Array) -> Array:
        with np.errstate(divide="ignore"):
            events = self.count._logpmf(k, *shapes) + np.log(self.lift(positive, *shapes))
            return np.where(k > 0, events, np.log1p(-positive))

    def _sf(self, k: Array, positive: Array, *shapes: Array) -> Array:
        return np.asarray(self.lift(positive, *shapes) * self.count._sf(k, *shapes))

    def _cdf(self, k: Array, *shapes: Array) -> Array:
        return 1 - self._sf(k, *shapes)

    def _rvs(self, *shapes: Array, size: Any = None, random_state: Any = None) -> Array:
        return _whole(self._ppf(random_state.uniform(size=size), *shapes))

    def _stats(self, positive: Array, *shapes: Array) -> tuple[Any, ...]:
        mu, variance = self.count._stats(*shapes)[:2]
        mean = self.lift(positive, *shapes) * mu
        return mean, np.maximum(mean * (variance / mu + mu - mean), 0.0), None, None

    def _munp(self, order: int, positive: Array, *shapes: Array) -> Array:
        return np.asarray(self.lift(positive, *shapes) * self.count._munp(order, *shapes))


def zero_modified(positive: Array, count: Any) -> Any:
    """Return a frozen distribution with other chances of a positive count."""
    name, shapes = f"zero_modified_{count.dist.name}", f"positive, {count.dist.shapes}"
    frozen = ZeroModifiedDistribution(name=name, shapes=shapes)(positive, *count.args)
    frozen.dist.count = count.dist
    return frozen


poisson = _Poisson(name="poisson", shapes="mu")
negative_binomial = _NegativeBinomial(name="negative_binomial", shapes="mu, theta")
