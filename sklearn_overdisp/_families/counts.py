"""Row mathematics: the log-likelihood and its derivatives in the linear predictors."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from .._typing import Array, Indices, Mask
from .special import half_deviance, log_ratio, saturated_change

# Up to this count and mean, the short form of the deviance is good to 1e-11 a row.
MODERATE = 1e4


class Counts:
    """The response and the weights of some rows, with what depends on nothing else."""

    def __init__(self, y: Array, weight: Array | None = None) -> None:
        self.y, self.weight = y, weight
        self.weighted = self.weigh(y)
        self.largest = float(y.max(initial=0.0))
        whole = y.astype(np.intp) if self.largest <= MODERATE else None
        if whole is not None and (whole == y).all():
            totals = np.bincount(whole, weight)
            values = np.arange(float(len(totals)))
        else:
            values, rows = np.unique(y, return_inverse=True)
            totals = np.bincount(rows, weight)
        present = (values > 0) & (totals > 0)
        # The distinct positive counts, and the total weight of each.
        self.values, self.shares = values[present], totals[present].astype(float)
        self.y_log_y = float(self.shares @ (self.values * np.log(self.values)))

    def weigh(self, values: Array) -> Array:
        """Multiply each row's value by its weight."""
        return values if self.weight is None else values * self.weight

    def total(self, values: Array) -> float:
        """Return the weighted sum of the rows' values."""
        return float(values.sum() if self.weight is None else np.dot(values, self.weight))

    def saturated_derivatives(self, theta: float) -> Array:
        """Return each row's two derivatives, in log theta, of the saturated log-likelihood."""
        table = np.column_stack([np.zeros(2), saturated_change(self.values, theta)[1:]])
        return table[:, np.searchsorted(self.values, self.y, side="right")]

    def take(self, rows: Indices | Mask) -> "Counts":
        """Select rows."""
        return Counts(self.y[rows], None if self.weight is None else self.weight[rows])


class Terms(NamedTuple):
    """A family's account of some rows. The arrays are per row and carry no weights.

    The log-likelihood is the saturated negative binomial's, less ``misfit``. Derivatives are
    those of minus the misfit, and those "in theta" are in its logarithm.
    """

    misfit: float
    scores: Sequence[Array]
    """First derivatives, one for each linear predictor."""
    curvatures: Sequence[Any] = ()
    """Minus the second derivatives, for the predictors (0, 0), (0, 1), (1, 1); None is 0."""
    theta_score: Array | None = None
    theta_curvatures: Sequence[Array] = ()
    """Minus the second derivatives in theta and each predictor, then in theta twice."""
    mean: Any = None
    """The negative binomial's mean, to save computing it again."""


class Family(Protocol):
    """A distribution of counts, given theta and one or more linear predictors."""

    exposed: tuple[bool, ...]
    """For each linear predictor, whether the offset enters it."""

    def terms(
        self, counts: Counts, etas: Sequence[Array], theta: float, free: bool, second: bool
    ) -> Terms:
        """Evaluate rows; with derivatives in theta if ``free``, second ones if ``second``."""

    def log_mean(self, etas: Sequence[Array], theta: float) -> Array:
        """Return the log of the expected count."""

    def log_mean_slopes(self, etas: Sequence[Array], theta: float) -> Sequence[Array]:
        """Return the derivatives of `log_mean` in each predictor, then in log theta."""

    def log_positive(self, etas: Sequence[Array], theta: float) -> Array:
        """Return the log of the chance of a positive count."""

    def cumulants(self, etas: Sequence[Array], theta: float) -> tuple[Array, Array, Array]:
        """Return the variance, and the third and fourth cumulants."""


def negbin_cumulants(mu: Array, theta: Any) -> tuple[Array, Array, Array]:
    """Return the negative binomial's variance, and its third and fourth cumulants."""
    excess = mu / theta
    second = mu * (1 + excess)
    return second, second * (1 + 2 * excess), second * (1 + 6 * excess * (1 + excess))


def zero_surprise(mu: Array, theta: float) -> Array:
    """Return minus the log of the negative binomial's chance of a zero."""
    return mu if theta == np.inf else theta * np.log1p(mu / theta)


class NegativeBinomial:
    """Variance ``mu + mu**2 / theta`` with a log link. An infinite theta is Poisson."""

    exposed: tuple[bool, ...] = (True,)

    def terms(
        self, counts: Counts, etas: Sequence[Array], theta: float, free: bool, second: bool
    ) -> Terms:
        """Evaluate rows; with derivatives in theta if ``free``, second ones if ``second``."""
        y, eta = counts.y, etas[0]
        mu = np.exp(eta)
        moderate = counts.largest <= MODERATE and mu[mu.argmax()] <= MODERATE and theta > 1e-6
        if moderate:
            misfit = counts.y_log_y - float(np.dot(counts.weighted, eta))
        else:
            misfit = counts.total(half_deviance(y, eta, theta))
        score = y - mu
        if theta == np.inf:
            misfit -= counts.total(score) if moderate else 0.0
            return Terms(misfit, [score], [mu], mean=mu)

        spread, lifted = mu + theta, y + theta
        gap = np.divide(score, spread, out=score)
        ratio = lifted / spread
        if moderate:
            # The plain logarithm is the faster, and loses only as many digits as theta has.
            lift = np.log(ratio) if theta < 100 else np.log1p(gap)
            misfit -= float(np.dot(counts.weigh(lifted), lift))
        else:
            lift = log_ratio(y, mu, theta)
        score = gap * theta
        theta_score = None
        if free:
            lift -= gap
            theta_score = np.multiply(lift, theta, out=lift)
        if not second:
            return Terms(misfit, [score], (), theta_score, mean=mu)
        share = np.divide(mu, spread, out=spread)
        curvature = ratio * theta * share
        if theta_score is None:
            return Terms(misfit, [score], [curvature], mean=mu)
        in_theta = [-score * share, -theta_score - score * score / lifted]
        return Terms(misfit, [score], [curvature], theta_score, in_theta, mu)

    def log_mean(self, etas: Sequence[Array], theta: float) -> Array:
        """Return the log of the expected count."""
        return etas[0]

    def log_mean_slopes(self, etas: Sequence[Array], theta: float) -> Sequence[Array]:
        """Return the derivatives of `log_mean` in the predictor, then in log theta."""
        return np.ones_like(etas[0]), np.zeros_like(etas[0])

    def log_positive(self, etas: Sequence[Array], theta: float) -> Array:
        """Return the log of the chance of a positive count."""
        with np.errstate(divide="ignore"):
            return np.log(-np.expm1(-zero_surprise(np.exp(etas[0]), theta)))

    def cumulants(self, etas: Sequence[Array], theta: float) -> tuple[Array, Array, Array]:
        """Return the variance, and the third and fourth cumulants."""
        return negbin_cumulants(np.exp(etas[0]), theta)


def variance(mu: Array, theta: float) -> Array:
    """Return the negative binomial variance."""
    return mu if theta == np.inf else mu * (1 + mu / theta)


def working_weight(mu: Array, theta: float) -> Array:
    """Return each row's expected information about its linear predictor."""
    return mu if theta == np.inf else mu / (1 + mu / theta)
