"""The autocorrelation of the residuals, beside what the fit alone would give them.

Independent counts leave Pearson residuals with the covariance ``R = I - H``, for the hat matrix H.
So a group's effect or a flexible trend makes neighbouring residuals negatively correlated. With
``A_k`` for the symmetric matrix that pairs rows k apart, the sum ``c_k = rᵀ A_k r`` has the mean
``tr(A_k R)``, and two have the covariance ``2 tr(A_j R A_k R)``. The last rows are paired with the
first, which makes ``A_j A_k`` the average of ``A_(j+k)`` and ``A_(j-k)``.
"""

from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse, stats
from scipy.special import ndtri

from .._backends.design import indicator
from .._estimators.base import check_number
from .._inference.covariance.small_sample import MATTERS
from .._inference.tests.results import HypothesisTest
from .._optimize.cholesky import square_root
from .._typing import Array, Sparse
from .diagnostics import residuals
from .study import Study

# Columns with more than this share of entries are multiplied as a dense matrix.
_DENSE = 0.1
# A direction in which the autocorrelations have less than this share of their usual variance is
# fixed by the terms, as lag 1 is in a panel of two periods.
_FIXED = 0.01


class _Null(NamedTuple):
    """The mean and the covariance of the autocorrelations of independent counts."""

    mean: Array
    covariance: Array


def _hat_factors(study: Study) -> tuple[Sparse, Any, Array]:
    """Return U, J and G, for which H is ``UUᵀ + J G Gᵀ Jᵀ``. A separated row is fitted exactly."""
    hat, rows = study.hat_of(study.fitted)
    U, J = (sparse.vstack(each, "csr") for each in zip(*rows.each(hat.factors), strict=True))
    n_rows = len(study.y)
    kept, gone = (
        indicator(np.flatnonzero(at), n_rows, np.ones(at.sum())).T.tocsr()
        for at in (study.finite, ~study.finite)
    )
    U, J = sparse.hstack([kept @ U, gone], "csr"), kept @ J
    return (
        U,
        J.toarray() if J.nnz > _DENSE * J.shape[0] * J.shape[1] else J,
        square_root(hat.middle),
    )


def _written(matrix: Any) -> Array:
    return np.asarray(matrix.toarray() if sparse.issparse(matrix) else matrix)


def _inner_products(matrices: list[Sparse]) -> Array:
    """Return the sum of the products of the entries, for each pair of matrices of one shape."""
    flat = sparse.vstack([each.reshape(1, -1) for each in matrices], "coo")
    places = pd.factorize(flat.col)[0]
    packed = sparse.csr_array((flat.data, (flat.row, places)), (len(matrices), len(places)))
    return _written(packed @ packed.T)


def _null(study: Study, lags: int) -> _Null:
    U, J, G = _hat_factors(study)
    n = len(study.y)
    if not sparse.issparse(J):
        J, G = J @ G, np.eye(G.shape[1])
    middle, U_t = G @ G.T, U.T.tocsr()
    traces = np.zeros(2 * lags + 1)
    of_effects, others = [], []
    for k in range(2 * lags + 1):
        later = np.roll(np.arange(n), k)
        U_k, J_k = U[later], J[later]
        paired, own = U_t @ U_k, _written(J.T @ J_k)
        traces[k] = paired.trace() + (own * middle).sum()
        if k <= lags:  # The blocks of the factors' product with A_k.
            of_effects.append((paired + paired.T) / 2)
            mixed = _written(U_t @ J_k + U_k.T @ J) @ G / np.sqrt(2)
            others.append(np.append(G.T @ (own + own.T) @ G / 2, mixed))
    products = np.array(others) @ np.transpose(others)
    if U.shape[1]:
        products += _inner_products(of_effects)
    unit = n * (np.arange(2 * lags + 1) % n == 0)
    first, second = np.indices((lags + 1, lags + 1))
    twice = unit - 2 * traces
    covariance = twice[first + second] + twice[abs(first - second)] + 2 * products
    mean = (unit - traces)[: lags + 1]
    # The delta method, for the ratios to c_0.
    slopes = np.column_stack([-mean[1:] / mean[0], np.eye(lags)]) / mean[0]
    return _Null(mean[1:] / mean[0], slopes @ covariance @ slopes.T)


def _observed(study: Study, lags: int | None) -> tuple[Array, Array]:
    """Return the Pearson residuals, and their autocorrelations as R's ``acf`` has them."""
    study.refuse_survey("Autocorrelation")
    n = len(study.y)
    lags = max(min(10, n // 5), 1) if lags is None else lags
    check_number("lags", lags, 1, max(n - 2, 1), Integral)
    if (study.repeats != 1).any():
        raise ValueError("Autocorrelation needs each row to be one time, so not frequency weights.")
    values = residuals(study, "pearson")
    centred = values - values.mean()
    with np.errstate(invalid="ignore"):
        found = [centred[k:] @ centred[:-k] / (centred @ centred) for k in range(1, lags + 1)]
    return values, np.array(found)


def _null_if_it_matters(study: Study, lags: int) -> _Null | None:
    """Return the null distribution, unless Ljung and Box's statistic is near enough to theirs."""
    n, left = len(study.y), study.fitted.df_resid
    if left < 1:
        return None
    # No mean exceeds this, so a long series with few terms is spared the work.
    most = (n - left) / left
    if 2 * lags < n and n * most**2 + (n / left) ** 2 * (1 + 2 * most**2) <= MATTERS:
        return None
    null = _null(study, lags)
    expected = n * (null.mean @ null.mean + np.trace(null.covariance))
    return null if expected > MATTERS * lags else None


def autocorrelations(study: Study, lags: int | None) -> pd.DataFrame:
    """Return the autocorrelations, less what the fit gives them, and their 95% limits."""
    found = _observed(study, lags)[1]
    errors: Any = len(study.y) ** -0.5
    if null := _null_if_it_matters(study, len(found)):
        found, errors = found - null.mean, np.sqrt(null.covariance.diagonal().clip(0))
    table = {"autocorrelation": found, "limit": ndtri(0.975) * errors}
    return pd.DataFrame(table, pd.RangeIndex(1, len(found) + 1, name="lag"))


def autocorrelation_test(study: Study, lags: int | None) -> HypothesisTest:
    """Return Ljung and Box's test of the Pearson residuals, allowing for the fitted terms."""
    values, found = _observed(study, lags)
    n, df = len(values), len(found)
    statistic = float(n * (n + 2) * (found**2 / (n - np.arange(1, df + 1))).sum())
    estimate, method = found[0], "Ljung-Box test for autocorrelation"
    note = "The rows are taken in their order. The estimate is the autocorrelation at lag 1"
    if null := _null_if_it_matters(study, df):
        around = [values @ np.roll(values, k) / (values @ values) for k in range(1, df + 1)]
        variances, directions = np.linalg.eigh(null.covariance)
        is_free = n * variances > _FIXED
        z = (around - null.mean) @ directions[:, is_free] / np.sqrt(variances[is_free])
        statistic, df, estimate = float(z @ z), len(z), found[0] - null.mean[0]
        method = "Portmanteau test for autocorrelation, allowing for the fitted terms"
        note += f", less the {null.mean[0]:.2g} that the fit alone would give"
    return HypothesisTest(
        statistic=statistic,
        p_value=float(stats.chi2.sf(statistic, df)),
        df=df,
        estimate=float(estimate),
        method=method,
        note=f"{note}.",
    )
