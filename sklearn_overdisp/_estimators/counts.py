"""The Poisson, quasi-Poisson and negative binomial estimators."""

from numbers import Real
from typing import Any

from .._data.columns import is_dask
from .._data.partitions import DaskSource
from .._data.schema import Schema
from .._data.training import Source
from .._families.names import COUNT_FAMILIES
from .._families.poisson import Poisson
from .._fitting.specification import Specification
from .._inference import dask_predictions
from .._inference.results import check_choice
from .._typing import Data
from .base import CountModel
from .docs import shared_docs

_VARIANCES = {"quadratic": "negbin", "linear": "negbin1"}


class LogLinearModel(CountModel):
    """A count model with one linear predictor."""

    def __init__(
        self,
        *,
        alpha: float = 0.0,
        l1_ratio: float = 0.0,
        exposure: str | int | None = None,
        offset: str | int | None = None,
        weight_kind: str = "auto",
        reference: dict[Any, Any] | None = None,
        handle_unknown: str = "warn",
        cov_type: str = "model",
        cluster: str | int | None = None,
        fit_intercept: bool = True,
        max_iter: int = 100,
        tol: float = 1e-8,
        warm_start: bool = False,
        verbose: int = 0,
    ) -> None:
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.exposure = exposure
        self.offset = offset
        self.weight_kind = weight_kind
        self.reference = reference
        self.handle_unknown = handle_unknown
        self.cov_type = cov_type
        self.cluster = cluster
        self.fit_intercept = fit_intercept
        self.max_iter = max_iter
        self.tol = tol
        self.warm_start = warm_start
        self.verbose = verbose

    def _source(self, X: Data, keys: dict[str, Any], given: dict[str, Data]) -> Source:
        return (
            DaskSource(X, keys, given, self._control().say)
            if is_dask(X)
            else super()._source(X, keys, given)
        )

    def _mean(self, X: Data, given: dict[str, Data]) -> Data:
        return (
            dask_predictions.predict(self, self._fitted(), X, given)
            if is_dask(X)
            else super()._mean(X, given)
        )

    def _score(self, X: Data, given: dict[str, Data]) -> float:
        return (
            dask_predictions.score(self, self._fitted(), X, given)
            if is_dask(X)
            else super()._score(X, given)
        )

    def _specification(self, schema: Schema) -> Specification:
        return Specification.of(Poisson(), schema.terms(), penalty=self._penalty())


@shared_docs
class PoissonCountRegressor(LogLinearModel):
    """Poisson regression with a log link: R's ``glm(family = poisson)``.

    The variance is the mean, and tests are z tests.

    Parameters
    ----------
    $penalty
    $parameters

    Attributes
    ----------
    $attributes

    Examples
    --------
    >>> from sklearn_overdisp import PoissonCountRegressor
    >>> model = PoissonCountRegressor().fit([[0], [0], [1], [1]], [1, 3, 5, 7])
    >>> model.predict([[0], [1]]).round(6)
    array([2., 6.])
    """


@shared_docs
class QuasiPoissonRegressor(LogLinearModel):
    """Quasi-Poisson regression with a log link: R's ``glm(family = quasipoisson)``.

    The variance is ``dispersion_`` times the mean. The coefficients are the Poisson model's, the
    errors are scaled by the root of the dispersion, and tests are t tests.

    Parameters
    ----------
    $penalty
    $parameters

    Attributes
    ----------
    $attributes

    Examples
    --------
    >>> from sklearn_overdisp import QuasiPoissonRegressor
    >>> model = QuasiPoissonRegressor().fit([[0], [0], [1], [1]], [0, 4, 0, 12])
    >>> round(model.dispersion_, 6)
    8.0
    """

    _quasi = True


@shared_docs
class NegBinRegressor(LogLinearModel):
    """Negative binomial regression with a log link: R's ``MASS::glm.nb``.

    Tests are z tests. Counts that show no overdispersion give an infinite theta and the Poisson
    fit.

    Parameters
    ----------
    theta : float, default=None
        R's theta, the reciprocal of statsmodels' alpha. By default it is estimated by maximum
        likelihood, and never penalised.
    variance : {"quadratic", "linear"}, default="quadratic"
        "quadratic" is ``mu + mu**2 / theta``, with errors from the expected information with theta
        held. "linear" is NB1, ``mu + mu / theta``: quasi-Poisson's variance with a likelihood. Its
        errors come from the observed information of all parameters, as for glmmTMB's ``nbinom1``,
        which reports ``1 / theta``.
    $penalty
    $parameters

    Attributes
    ----------
    $attributes

    Examples
    --------
    >>> from sklearn_overdisp import NegBinRegressor
    >>> from sklearn_overdisp.datasets import make_count_data
    >>> X, y = make_count_data(20_000, theta=2.0)
    >>> round(NegBinRegressor(exposure="exposure").fit(X, y).theta_)
    2
    """

    def __init__(
        self,
        *,
        theta: float | None = None,
        variance: str = "quadratic",
        alpha: float = 0.0,
        l1_ratio: float = 0.0,
        exposure: str | int | None = None,
        offset: str | int | None = None,
        weight_kind: str = "auto",
        reference: dict[Any, Any] | None = None,
        handle_unknown: str = "warn",
        cov_type: str = "model",
        cluster: str | int | None = None,
        fit_intercept: bool = True,
        max_iter: int = 100,
        tol: float = 1e-8,
        warm_start: bool = False,
        verbose: int = 0,
    ) -> None:
        super().__init__(
            alpha=alpha,
            l1_ratio=l1_ratio,
            exposure=exposure,
            offset=offset,
            weight_kind=weight_kind,
            reference=reference,
            handle_unknown=handle_unknown,
            cov_type=cov_type,
            cluster=cluster,
            fit_intercept=fit_intercept,
            max_iter=max_iter,
            tol=tol,
            warm_start=warm_start,
            verbose=verbose,
        )
        self.theta = theta
        self.variance = variance

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_choice("variance", self.variance, tuple(_VARIANCES))
        if self.theta is not None and not (isinstance(self.theta, Real) and self.theta > 0):
            raise ValueError(f"theta must be a positive number or None, not {self.theta!r}.")

    def _specification(self, schema: Schema) -> Specification:
        theta = None if self.theta is None else float(self.theta)
        family = COUNT_FAMILIES[_VARIANCES[self.variance]]
        return Specification.of(family, schema.terms(), theta=theta, penalty=self._penalty())
