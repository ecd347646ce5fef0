"""The Poisson distribution, with a log link."""

from typing import Any

import numpy as np

from .._records import record
from .._typing import Array
from . import special
from .distributions import poisson
from .family import MEAN, Derivatives, Etas
from .gamma_poisson import GammaPoisson
from .response import Counts


@record
class Poisson(GammaPoisson):
    """The variance is the mean."""

    title = "Poisson"
    parts = (MEAN,)
    is_glm = True

    @property
    def limit(self) -> "Poisson":
        """Itself."""
        return self

    def size(self, etas: Etas) -> float:
        """Return infinity."""
        return np.inf

    def derivatives(self, counts: Counts, etas: Etas, in_theta: bool, second: bool) -> Derivatives:
        """Evaluate rows."""
        eta = etas[0]
        mu = np.exp(eta)
        score = counts.y - mu
        if counts.are_moderate(mu):
            loglike = float(counts.weighted.dot(eta)) - counts.y_log_y + counts.total(score)
        else:
            loglike = -counts.total(special.half_deviance(counts.y, eta, np.inf))
        return Derivatives(loglike, [score], {(0, 0): mu}, mu)

    def log_kernel(self, y: Array, etas: Etas) -> Array:
        """Return ``y log(mu) - mu``."""
        return np.asarray(y * etas[0] - np.exp(etas[0]))

    def log_zero(self, etas: Etas, in_theta: bool) -> Derivatives:
        """Return ``-mu``, with its derivatives."""
        mu = np.exp(etas[0])
        return Derivatives(-mu, [-mu], {(0, 0): mu})

    def fisher(self, etas: Etas) -> dict[tuple[int, int], Any]:
        """Return the mean."""
        return {(0, 0): np.exp(etas[0])}

    def working_weight(self, etas: Etas, mean: Array) -> Array:
        """Return the mean."""
        return mean

    def variance(self, etas: Etas, mean: Array) -> Array:
        """Return the mean."""
        return mean

    def distribution(self, etas: Etas) -> Any:
        """Return the frozen SciPy distribution of each row's count."""
        with np.errstate(over="ignore"):
            return poisson(np.exp(etas[0]))


@record
class QuasiPoisson(Poisson):
    """The variance is the mean times a free dispersion. The estimates are the Poisson ones."""

    title = "Quasi-Poisson"
    has_free_dispersion = True

    def distribution(self, etas: Etas) -> Any:
        """Raise, since there is none."""
        raise ValueError(
            "A quasi-Poisson model has no distribution: it states only a mean and a variance. "
            "NegBinRegressor(variance='linear'), which is NB1, has the same variance and a "
            "distribution. predict_interval gives an approximate range."
        )


@record
class ScaledPoisson(QuasiPoisson):
    """The quasi-likelihood at one dispersion, which the priors of effects are weighed against."""

    dispersion: float

    def derivatives(self, counts: Counts, etas: Etas, in_theta: bool, second: bool) -> Derivatives:
        """Evaluate rows."""
        loglike, (score,), _, mu = super().derivatives(counts, etas, in_theta, second)
        scale = 1 / self.dispersion
        return Derivatives(scale * loglike, [scale * score], {(0, 0): scale * mu}, mu)
