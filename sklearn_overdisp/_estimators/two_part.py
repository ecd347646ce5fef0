"""The zero-inflated and hurdle estimators."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from .._backends.rows import Block
from .._families.family import CountFamily, Family
from .._families.names import COUNT_FAMILIES
from .._families.zero_modified import Hurdle, ZeroInflated
from .._inference.fitted import Fitted
from .._inference.tests.results import check_choice
from .._reporting.tables import ratio_table
from .._terms.training import Training
from .._typing import Array, Data
from .base import CountModel, part_attributes
from .docs import shared_docs


def _fractions(block: Block) -> list[float]:
    return list(block.counts.values[block.counts.values % 1 != 0][:1])


class TwoPartModel(CountModel):
    """A model with a count part and a zero part."""

    _wrapper: Callable[[CountFamily], Family]

    def __init__(
        self,
        *,
        formula: str | None = None,
        family: str = "negbin",
        zero_features: Sequence[str | int] | None = None,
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
        strata: str | int | None = None,
        quadrature: int | str = "auto",
        fit_intercept: bool = True,
        max_iter: int = 500,
        tol: float = 1e-8,
        warm_start: bool = False,
        verbose: int = 0,
    ) -> None:
        self.formula = formula
        self.family = family
        self.zero_features = zero_features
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
        self.strata = strata
        self.quadrature = quadrature
        self.fit_intercept = fit_intercept
        self.max_iter = max_iter
        self.tol = tol
        self.warm_start = warm_start
        self.verbose = verbose

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_choice("family", self.family, tuple(COUNT_FAMILIES))
        if self.formula is not None and self.zero_features is not None:
            raise ValueError(
                "With a formula, zero_features is not used. Write the zero part's terms after a "
                "bar, as in 'y ~ a + b | z'."
            )
        if self.cov_type == "HAC":
            raise ValueError("cov_type='HAC' is not available for a model with two parts.")
        if self.cov_type in ("HC2", "HC3"):
            raise ValueError(
                f"cov_type={self.cov_type!r} needs leverages, which a model with two parts does "
                "not have. Use 'HC0', 'HC1', 'cluster' or 'CR1'."
            )

    def _prepare(self, X: Data, given: dict[str, Data], text: str | None = None) -> Training:
        training = super()._prepare(X, given, text)
        if training.rows.totals.fractions:
            fractions = training.rows.sum(_fractions)
            what = "y times sample_weight" if training.weight_kind == "exposure" else "y"
            raise ValueError(
                f"{type(self).__name__} needs whole counts, but {what} has fractions such as "
                f"{fractions[0]:.10g}. The chance of a zero means nothing for those: use "
                "QuasiPoissonRegressor or NegBinRegressor."
            )
        return training

    def _family(self) -> Family:
        return type(self)._wrapper(COUNT_FAMILIES[self.family])

    def _attributes(self, fitted: Fitted) -> dict[str, Any]:
        zero = {f"zero_{name}": value for name, value in part_attributes(fitted, 1).items()}
        return super()._attributes(fitted) | zero

    def predict_zero_probability(
        self, X: Data, *, exposure: Data = None, offset: Data = None
    ) -> Array:
        """Predict the chance that each row's count is zero, from whichever part.

        Parameters
        ----------
        X, exposure, offset
            As in `predict`.

        Returns
        -------
        ndarray of shape (n_samples,)
            The probabilities.
        """
        fitted, rows = self._rows(X, {"exposure": exposure, "offset": offset}, counts=True)
        return np.asarray(rows.blanked(-np.expm1(fitted.outcome.log_positive(fitted.etas(rows)))))

    def odds_ratio_table(
        self,
        confidence: float = 0.95,
        per: Mapping[Any, float] | None = None,
        reference_rows: bool = False,
    ) -> pd.DataFrame:
        """Tabulate the zero part's odds ratios, with Wald intervals.

        Parameters
        ----------
        confidence, per, reference_rows
            As in `irr_table`.

        Returns
        -------
        DataFrame
            As `irr_table`, with ``odds_ratio`` for ``irr``. Its note says which way they point.
        """
        return ratio_table(self._fitted(), confidence, per, reference_rows, 1)


@shared_docs
class ZeroInflatedRegressor(TwoPartModel):
    """Zero-inflated count regression: R's ``pscl::zeroinfl``.

    Each row is either an excess zero or a draw from the count part. The zero part is the logit of
    an excess zero, so a positive coefficient means more zeros. The exposure enters the count part
    only. ``coef_`` and `irr_table` are the count part's, and `predict` is the overall mean. There
    are no deviances, and no HC2 or HC3 covariance.

    Parameters
    ----------
    $formula
    $zero_parameters
    $penalty
    $parameters

    Attributes
    ----------
    $zero_attributes
    $attributes

    Examples
    --------
    >>> from sklearn_overdisp import ZeroInflatedRegressor
    >>> from sklearn_overdisp.datasets import make_count_data
    >>> X, y = make_count_data(5_000, zero_inflation=0.5)
    >>> model = ZeroInflatedRegressor(exposure="exposure", zero_features=[]).fit(X, y)
    >>> round(model.odds_ratio_table().odds_ratio["Intercept"])
    1
    """

    _wrapper = ZeroInflated


@shared_docs
class HurdleRegressor(TwoPartModel):
    """Hurdle count regression: R's ``pscl::hurdle``.

    The zero part is the logit of a positive count, so a positive coefficient means fewer zeros.
    Positive counts follow the count part, truncated at zero. The log of the exposure is an offset
    in both parts. ``coef_`` and `irr_table` are the count part's, and `predict` is the overall
    mean. There are no deviances, and no HC2 or HC3 covariance.

    Parameters
    ----------
    $formula
    $zero_parameters
    $penalty
    $parameters

    Attributes
    ----------
    $zero_attributes
    $attributes

    Examples
    --------
    >>> from sklearn_overdisp import HurdleRegressor
    >>> X, y = [[0]] * 4 + [[1]] * 4, [0, 0, 1, 3, 0, 2, 4, 6]
    >>> model = HurdleRegressor(family="poisson").fit(X, y)
    >>> model.predict_zero_probability([[0], [1]]).round(6)
    array([0.5 , 0.25])
    """

    _wrapper = Hurdle
