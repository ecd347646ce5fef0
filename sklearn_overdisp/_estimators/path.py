"""Fit one model at a sequence of penalties."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning

from .._backends.threads import all_cores
from .._fitting.path.penalty_path import follow_path, strongest_penalty
from .._inference.tests.exponent import check_exponents
from .._typing import Array, Data
from .._warnings import counted, warn
from .base import check_number, is_large
from .counts import LogLinearModel
from .refusals import refuse_latent


@dataclass(frozen=True)
class RegularizationPath:
    """The estimates along a path, from the strongest penalty to the weakest.

    Attributes
    ----------
    alphas : ndarray of shape (n_alphas,)
        The penalties.
    coefs : ndarray of shape (n_alphas, n_coefficients)
        The coefficients at each.
    intercepts, thetas : ndarray of shape (n_alphas,)
        The intercept and theta at each.
    coef_names : ndarray of shape (n_coefficients,)
        The names of the terms.
    """

    alphas: Array
    coefs: Array
    intercepts: Array
    thetas: Array
    coef_names: Any

    def table(self) -> pd.DataFrame:
        """Return the coefficients, with a row for each alpha and a column for each term."""
        return pd.DataFrame(self.coefs, pd.Index(self.alphas, name="alpha"), self.coef_names)


def listed_alphas(alphas: Any) -> Array:
    """Check the penalties that a user lists, and put the strongest first."""
    values: Array = np.sort(np.asarray(alphas, dtype=float).ravel())[::-1]
    if not (values.size and values[-1] > 0 and np.isfinite(values[0])):
        raise ValueError("alphas must be positive and finite. For alpha=0, use fit.")
    return values


def regularization_path(
    estimator: LogLinearModel,
    X: Data,
    y: Data = None,
    sample_weight: Data = None,
    *,
    exposure: Data = None,
    offset: Data = None,
    alphas: Any = 100,
    eps: float = 1e-3,
) -> RegularizationPath:
    """Fit a sequence of penalties, each from the solution before it.

    Parameters
    ----------
    estimator : PoissonCountRegressor, QuasiPoissonRegressor or NegBinRegressor
        The model, with its ``l1_ratio``. Its ``alpha`` is not used, and it is not changed.
    X, y, sample_weight, exposure, offset
        As in the estimator's ``fit``.
    alphas : int or array-like, default=100
        The penalties, or their number. A number of them are spaced evenly on a log scale, down
        from the smallest at which every coefficient is zero. That needs ``l1_ratio > 0``.
    eps : float, default=1e-3
        The ratio of the last of those to the first.

    Returns
    -------
    RegularizationPath
        The estimates. ``plots.coefficient_path`` draws them.

    Examples
    --------
    >>> from sklearn_overdisp import NegBinRegressor, regularization_path
    >>> from sklearn_overdisp.datasets import make_count_data
    >>> X, y = make_count_data()
    >>> path = regularization_path(NegBinRegressor(l1_ratio=1, exposure="exposure"), X, y)
    >>> path.coefs.shape, bool(path.coefs[0].any())
    ((100, 6), False)
    """
    if not isinstance(estimator, LogLinearModel):
        raise ValueError(
            "regularization_path takes a PoissonCountRegressor, QuasiPoissonRegressor or "
            f"NegBinRegressor, not a {type(estimator).__name__}. Transform X first if need be."
        )
    estimator._check_parameters()
    l1_ratio = float(estimator.l1_ratio)
    control = estimator._control()
    if np.ndim(alphas) == 0:
        check_number("alphas", alphas, 1, np.inf, Integral)
        check_number("eps", eps, 1e-300, 1)
        if not l1_ratio:
            raise ValueError(
                "With l1_ratio=0 no alpha zeroes every coefficient, so the path has no start. Set "
                "l1_ratio above 0 on the estimator, or list the alphas."
            )
    else:
        alphas = listed_alphas(alphas)
    given = {"y": y, "sample_weight": sample_weight, "exposure": exposure, "offset": offset}
    with all_cores(is_large(X)):
        training = estimator._prepare(X, given)
        refuse_latent(training, bool(l1_ratio))
        if not training.has_events:
            raise ValueError("y is all zeros, so every penalty predicts 0 and there is no path.")
        specification = estimator._specification(training)
        terms = specification.terms[0]
        if np.ndim(alphas) == 0:
            strongest = strongest_penalty(specification, training.rows)
            alphas = strongest * np.geomspace(1, eps, int(alphas))
        found = []
        failed = 0
        for fit, _ in follow_path(specification, training.rows, alphas, control):
            basis = fit.objective.model.bases[0]
            found.append((basis.expand(fit.coef[: len(basis)]), fit.theta))
            failed += not fit.converged
        check_exponents(training, estimator.weight_kind, found[-1][0])
    if failed:
        warn(
            f"{counted(failed, 'fit')} on the path did not converge. Raise max_iter.",
            ConvergenceWarning,
        )
    coefs = np.array([coef for coef, _ in found])
    slots = terms[terms > 0]
    names = np.array(training.schema.names_in(slots), dtype=object)
    thetas = np.array([theta for _, theta in found])
    return RegularizationPath(alphas, coefs[:, slots], coefs[:, 0], thetas, names)
