"""What a family of distributions has to supply."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._records import record
from .._typing import Array, Mask
from .response import Counts

Etas = Sequence[Any]
"""The linear predictor of each parameter: an array, or one number for a constant theta."""

# A log mean is held within this range where it could otherwise over- or underflow.
LOG_LIMIT = 300.0
# A chance this small is taken to be on its way to 0.
CERTAIN = 1e-5


class Derivatives(NamedTuple):
    """A log-likelihood, with its derivatives in each row's linear predictors.

    The arrays carry no weights. A constant theta's own score and curvature may come as weighted
    totals instead, which are far quicker to find.
    """

    loglike: Any
    """The weighted total, less that of the saturated Poisson model."""
    scores: list[Any]
    curvatures: dict[tuple[int, int], Any]
    """Minus the second derivatives, for pairs in ascending order. A pair that is absent is 0."""
    mean: Any = None
    """The expected counts, if they were found on the way."""


class Start(NamedTuple):
    """Where a climb begins, for a likelihood that can have several peaks."""

    theta: float
    logit: float = 0.0
    """What is added to the zero part's intercept."""
    follows_zeros: bool = False
    """Whether the zero part begins as a logistic regression of the zeros, or else as a constant."""
    from_events: bool = False
    """Whether the count part begins as the fit of the positive counts alone."""


class Edge(NamedTuple):
    """How a fit behaves at the edge of the data, in its fragile part."""

    top: float
    """The highest linear predictor, without its offset."""
    tail: float
    """How far the highest few spread. New rows reach about that far beyond the top."""
    overlap: float
    """The number of rows, for each coefficient, whose linear predictor is near 0."""


class Part(NamedTuple):
    """One parameter of a family, and how its linear predictor meets the data."""

    name: str
    exposed: bool = False
    """Whether the log of the exposure is its offset."""
    events_only: bool = False
    """Whether only the rows with a positive count bear on it."""
    zeros_go: int = 0
    """The way, -1 or +1, in which it makes a zero certain whatever the other parts do."""
    fragile: bool = False
    """Whether a few rows at the edge of the data can send it to extremes."""
    label: str = ""
    """What messages call it, if there are others to tell it from."""
    ratio: str = "irr"
    """What its table calls the exponential of a coefficient."""
    note: str = ""
    """What a reader of its table has to know."""


MEAN = Part("mean", exposed=True, zeros_go=-1)
THETA = Part(
    "theta",
    label="theta model",
    ratio="theta_ratio",
    note="Ratios of theta. Above 1 means less overdispersion.",
)


@record
class Family(ABC):
    """A distribution of counts. Each parameter has a linear predictor; theta's, if any, is last."""

    if TYPE_CHECKING:

        @property
        def count(self) -> "CountFamily":
            """The distribution of the count part."""

    @property
    @abstractmethod
    def title(self) -> str:
        """The name that users read."""

    @property
    @abstractmethod
    def parts(self) -> tuple[Part, ...]:
        """The parameters, beginning with the mean."""

    @property
    @abstractmethod
    def limit(self) -> "Family":
        """The family that this one becomes at an infinite theta."""

    @property
    def has_theta(self) -> bool:
        """Whether the last parameter is theta."""
        return self.parts[-1].name == "theta"

    @property
    def has_zero_part(self) -> bool:
        """Whether the zeros have a linear predictor of their own, which is then the second."""
        return False

    @property
    def has_free_dispersion(self) -> bool:
        """Whether Pearson's statistic scales the variance, so that there is no likelihood."""
        return False

    @property
    def is_glm(self) -> bool:
        """Whether holding theta gives a generalised linear model.

        The likelihood is then concave in the coefficients, and their estimates are uncorrelated
        with theta's.
        """
        return False

    @property
    def has_deviance(self) -> bool:
        """Whether the mean is the only link to the data, so that deviances and leverages exist."""
        return False

    @property
    def starts(self) -> tuple[Start, ...]:
        """Where to climb from, if there is a zero part. Otherwise theta's profile is searched."""
        return ()

    @property
    def without_zero_part(self) -> "Family | None":
        """The family that is left where the zero part vanishes, if it can."""
        return None

    @abstractmethod
    def derivatives(self, counts: Counts, etas: Etas, in_theta: bool, second: bool) -> Derivatives:
        """Evaluate rows: with theta's derivatives if ``in_theta``, second ones if ``second``."""

    @abstractmethod
    def log_kernel(self, y: Array, etas: Etas) -> Array:
        """Return each row's log-probability, up to terms that the mean's predictor is not in."""

    @abstractmethod
    def log_mean(self, etas: Etas) -> Array:
        """Return the log of the expected count."""

    @abstractmethod
    def log_mean_slopes(self, etas: Etas) -> list[Array]:
        """Return the derivatives of `log_mean` in each linear predictor."""

    @abstractmethod
    def log_positive(self, etas: Etas) -> Array:
        """Return the log of the chance of a positive count."""

    @abstractmethod
    def cumulants(self, etas: Etas) -> tuple[Array, Array, Array]:
        """Return the variance, and the third and fourth cumulants."""

    @abstractmethod
    def variance(self, etas: Etas, mean: Array) -> Array:
        """Return the variance, given the expected count too."""

    @abstractmethod
    def distribution(self, etas: Etas) -> Any:
        """Return the frozen SciPy distribution of each row's count."""

    def count_quantiles(self, etas: Etas, chances: Array, error: Array, scale: float) -> Array:
        """Return quantiles of new counts, given the error of `log_mean` and a quasi dispersion."""
        return np.asarray(self.distribution(etas).ppf(chances))

    def certainty(self, y: Array, etas: Etas, k: int) -> tuple[Mask, Array] | None:
        """Return the rows that bear on part k, and the side of each that the fit is certain of.

        The side is -1 or +1 if the row's predictor has in effect reached infinity, and else 0.
        The result is None if the data alone show where the part diverges.
        """
        return None

    def boundary(self, k: int, side: int, everywhere: bool) -> str:
        """Name the boundary, if it is an ordinary one, where part k is certain of one side."""
        return ""

    def extrapolation(self, edge: Edge) -> float:
        """Say how wildly a fit would predict for new rows, on a scale where 1 is too wildly."""
        return 0.0


@record
class CountFamily(Family):
    """A distribution with a mean and, unless it is Poisson's, a theta that narrows it to that."""

    @property
    def parts(self) -> tuple[Part, ...]:
        """The mean and theta."""
        return MEAN, THETA

    @property
    def count(self) -> "CountFamily":
        """Itself."""
        return self

    @property
    def has_deviance(self) -> bool:
        """True: each row has a best mean."""
        return True

    @abstractmethod
    def size(self, etas: Etas) -> Any:
        """Return what makes the variance ``mu + mu**2 / size``: infinity for a Poisson count."""

    @abstractmethod
    def log_zero(self, etas: Etas, in_theta: bool) -> Derivatives:
        """Return the log of each row's chance of a zero, with both its derivatives."""

    @abstractmethod
    def fisher(self, etas: Etas) -> dict[tuple[int, int], Any]:
        """Return the expected values of each row's curvatures."""

    @abstractmethod
    def half_deviance(self, y: Array, etas: Etas) -> Array:
        """Return how far each row's log-probability is below the best that any mean gives it."""

    def log_kernel(self, y: Array, etas: Etas) -> Array:
        """Return minus half the deviance."""
        return -self.half_deviance(y, etas)

    def best_loglike(self, counts: Counts, etas: Etas) -> float:
        """Return the most that `derivatives` could give as the log-likelihood, at this theta."""
        return 0.0

    def working_weight(self, etas: Etas, mean: Array) -> Array:
        """Return each row's squared mean over its variance: its weight in the hat matrix."""
        return np.asarray(mean / (1 + mean / self.size(etas)))

    def log_mean(self, etas: Etas) -> Array:
        """Return the log of the expected count."""
        return np.asarray(etas[0])

    def log_mean_slopes(self, etas: Etas) -> list[Array]:
        """Return the derivatives of `log_mean` in each linear predictor."""
        return [np.full(len(etas[0]), float(not k)) for k in range(len(etas))]

    def log_positive(self, etas: Etas) -> Array:
        """Return the log of the chance of a positive count."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.asarray(np.log(-np.expm1(self.log_zero(etas, False).loglike)))

    def variance(self, etas: Etas, mean: Array) -> Array:
        """Return the variance, given the expected count too."""
        return np.asarray(mean * (1 + mean / self.size(etas)))

    def certainty(self, y: Array, etas: Etas, k: int) -> tuple[Mask, Array] | None:
        """Mark the rows whose modelled theta is in effect infinite, or 0 for a sure zero."""
        if not k:
            return None
        mu = np.exp(etas[0])
        size = self.size(etas)
        sure_zero = (y == 0) & (-self.log_zero(etas, False).loglike < CERTAIN * np.minimum(mu, 1.0))
        return y >= 0, 1.0 * (np.maximum(y, mu) < CERTAIN * size) - sure_zero

    def boundary(self, k: int, side: int, everywhere: bool) -> str:
        """Name the boundary where all rows, or those of some levels, have no overdispersion."""
        if side < 1:
            return ""
        return "no overdispersion" if everywhere else "no overdispersion in some rows"
