"""The Poisson, quasi-Poisson and negative binomial estimators."""

from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from .._data.columns import is_dask
from .._data.partitions import DaskSource
from .._data.sources import Amend, Source
from .._families.family import Family
from .._families.names import COUNT_FAMILIES
from .._families.poisson import QuasiPoisson
from .._inference.prediction import dask as dask_predictions
from .._inference.tests.results import check_choice
from .._reporting.tables import ratio_table
from .._typing import Data
from .base import CountModel, check_number
from .docs import shared_docs

_VARIANCES = {"quadratic": "negbin", "linear": "negbin1"}


class LogLinearModel(CountModel):
    """A count model with one linear predictor."""

    def __init__(
        self,
        *,
        formula: str | None = None,
        alpha: float = 0.0,
        l1_ratio: float = 0.0,
        exposure: str | int | None = None,
        offset: str | int | None = None,
        weight_kind: str = "auto",
        reference: dict[Any, Any] | str | None = None,
        monotonic_cst: Any = None,
        neighbors: Mapping[Any, Sequence[Any]] | None = None,
        handle_unknown: str = "warn",
        handle_missing: str = "error",
        cov_type: str = "model",
        cluster: str | int | Sequence[str | int] | None = None,
        lags: int | None = None,
        strata: str | int | None = None,
        quadrature: int | str = "auto",
        fit_intercept: bool = True,
        max_iter: int = 100,
        tol: float = 1e-8,
        warm_start: bool = False,
        verbose: int = 0,
    ) -> None:
        self.formula = formula
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.exposure = exposure
        self.offset = offset
        self.weight_kind = weight_kind
        self.reference = reference
        self.monotonic_cst = monotonic_cst
        self.neighbors = neighbors
        self.handle_unknown = handle_unknown
        self.handle_missing = handle_missing
        self.cov_type = cov_type
        self.cluster = cluster
        self.lags = lags
        self.strata = strata
        self.quadrature = quadrature
        self.fit_intercept = fit_intercept
        self.max_iter = max_iter
        self.tol = tol
        self.warm_start = warm_start
        self.verbose = verbose

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.lags is not None:
            check_number("lags", self.lags, 0, np.inf, Integral)
            if self.cov_type != "HAC":
                raise ValueError("lags belongs to cov_type='HAC'. Set that too, or leave it out.")

    def _source(
        self, X: Data, keys: dict[str, Any], given: dict[str, Data], amend: Amend
    ) -> Source:
        if is_dask(X):
            return DaskSource(X, keys, given, amend, self._control().say)
        return super()._source(X, keys, given, amend)

    def _family(self) -> Family:
        return COUNT_FAMILIES["poisson"]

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


@shared_docs
class PoissonCountRegressor(LogLinearModel):
    """Poisson regression with a log link: R's ``glm(family = poisson)``.

    The variance is the mean, and tests are z tests.

    Parameters
    ----------
    $formula
    $penalty
    $lags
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
    $formula
    $penalty
    $lags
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

    def _family(self) -> Family:
        return QuasiPoisson()


@shared_docs
class NegBinRegressor(LogLinearModel):
    """Negative binomial regression with a log link: R's ``MASS::glm.nb``.

    Tests are z tests, unless the sample is small. Counts that show no overdispersion give an
    infinite theta and the Poisson fit.

    Parameters
    ----------
    theta : float or str, default=None
        R's theta, the reciprocal of statsmodels' alpha. By default it is estimated by maximum
        likelihood, and never penalised. A formula such as ``"~ sex"`` gives log theta terms of its
        own, as glmmTMB's ``dispformula`` does. ``theta_`` is then exp of their intercept, and
        errors come from the observed information of all parameters.
    variance : {"quadratic", "linear"}, default="quadratic"
        "quadratic" is ``mu + mu**2 / theta``, with errors from the expected information with theta
        held. "linear" is NB1, ``mu + mu / theta``: quasi-Poisson's variance with a likelihood. Its
        errors come from the observed information of all parameters, as for glmmTMB's ``nbinom1``,
        which reports ``1 / theta``.
    $formula
    $penalty
    $lags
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
        formula: str | None = None,
        theta: float | str | None = None,
        variance: str = "quadratic",
        alpha: float = 0.0,
        l1_ratio: float = 0.0,
        exposure: str | int | None = None,
        offset: str | int | None = None,
        weight_kind: str = "auto",
        reference: dict[Any, Any] | str | None = None,
        monotonic_cst: Any = None,
        neighbors: Mapping[Any, Sequence[Any]] | None = None,
        handle_unknown: str = "warn",
        handle_missing: str = "error",
        cov_type: str = "model",
        cluster: str | int | Sequence[str | int] | None = None,
        lags: int | None = None,
        strata: str | int | None = None,
        quadrature: int | str = "auto",
        fit_intercept: bool = True,
        max_iter: int = 100,
        tol: float = 1e-8,
        warm_start: bool = False,
        verbose: int = 0,
    ) -> None:
        super().__init__(
            formula=formula,
            alpha=alpha,
            l1_ratio=l1_ratio,
            exposure=exposure,
            offset=offset,
            weight_kind=weight_kind,
            reference=reference,
            monotonic_cst=monotonic_cst,
            neighbors=neighbors,
            handle_unknown=handle_unknown,
            handle_missing=handle_missing,
            cov_type=cov_type,
            cluster=cluster,
            lags=lags,
            strata=strata,
            quadrature=quadrature,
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
        is_formula = isinstance(self.theta, str) and "~" in self.theta
        if not (
            self.theta is None or is_formula or (isinstance(self.theta, Real) and self.theta > 0)
        ):
            raise ValueError(
                "theta must be a positive number, None or a formula such as '~ sex', not "
                f"{self.theta!r}."
            )

    def _family(self) -> Family:
        return COUNT_FAMILIES[_VARIANCES[self.variance]]

    def _theta_formula(self) -> str | None:
        return self.theta if isinstance(self.theta, str) else None

    def _given_theta(self) -> float | None:
        return None if isinstance(self.theta, str | None) else float(self.theta)

    def theta_table(self, confidence: float = 0.95) -> pd.DataFrame:
        """Tabulate the terms of a theta that has a formula, with Wald intervals.

        Parameters
        ----------
        confidence : float, default=0.95
            The coverage of the intervals.

        Returns
        -------
        DataFrame
            As `irr_table`, with ``theta_ratio`` for ``irr``. ``coef`` is on the scale of log theta,
            so a positive one means less overdispersion.
        """
        fitted = self._fitted()
        if len(fitted.linear_parts) < 2:
            raise ValueError("theta has no terms here. See theta_, or fit with theta='~ terms'.")
        return ratio_table(fitted, confidence, None, False, 1)
