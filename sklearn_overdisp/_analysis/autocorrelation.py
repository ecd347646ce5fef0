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
# Ljung and Box's test rejects one time in ten where that factor is this.
_UNEVEN = 1.15
_MOST_ENTRIES = 400_000_000
_BATCH_ENTRIES = 1_000_000


class _Null(NamedTuple):
    """The mean and the covariance of the autocorrelations of independent counts."""

    mean: Array
    covariance: Array


def _hat_factors(study: Study) -> tuple[Sparse, Any, Array]:
    """Return U, J and a root of G, for ``H = UUᵀ + J G Jᵀ``. A separated row is fitted exactly."""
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


def _inner_products(left: Sparse, rights: list[Sparse]) -> Array:
    """Return the sum of the products of the entries, for each two of the ``left @ right``."""
    total = np.zeros((len(rights),) * 2)
    n_entries = len(rights) * left.nnz * max(each.nnz for each in rights) / left.shape[1]
    for rows in np.array_split(np.arange(left.shape[0]), int(n_entries / _BATCH_ENTRIES) + 1):
        some = left[rows]
        products = [sparse.coo_array(some @ each) for each in rights]
        keys = [each.row * np.int64(each.shape[1]) + each.col for each in products]
        places, distinct = pd.factorize(np.concatenate(keys))
        values = np.concatenate([each.data for each in products])
        ends = np.cumsum([0, *map(len, keys)])
        packed = sparse.csr_array((values, places, ends), (len(rights), len(distinct)))
        total += _written(packed @ packed.T)
    return total


def _null(study: Study, lags: int) -> _Null:
    """Work it out from ``tr(A_k H)`` and ``tr(A_j H A_k H)``.

    With ``H = F Fᵀ``, the second is the inner product of ``Fᵀ A_j F`` and ``Fᵀ A_k F``. Those have
    a sparse block for U, a dense one for J, and two between them.
    """
    U, J, root = _hat_factors(study)
    n, width = len(study.y), root.shape[1]
    if lags * width * (width + U.shape[1]) > _MOST_ENTRIES:
        raise ValueError(
            f"Allowing for this many terms and effects at {lags} lags would take too much memory. "
            "Ask for fewer lags."
        )
    if not sparse.issparse(J):
        J, root = J @ root, np.eye(width)
    middle, U_t = root @ root.T, U.T.tocsr()
    traces = np.zeros(2 * lags + 1)
    paired, dense_blocks = [], np.empty((lags + 1, width * (width + U.shape[1])))
    for lag in range(2 * lags + 1):
        earlier = np.roll(np.arange(n), lag)
        U_k, J_k = U[earlier], J[earlier]
        of_J = _written(J.T @ J_k)
        traces[lag] = U.multiply(U_k).sum() + (of_J * middle).sum()
        if lag <= lags:
            paired.append((U_k + U[np.roll(np.arange(n), -lag)]) / 2)
            between = _written(U_t @ J_k + U_k.T @ J) @ root / 2
            dense_blocks[lag] = np.append(root.T @ (of_J + of_J.T) @ root / 2, np.sqrt(2) * between)
    products = dense_blocks @ dense_blocks.T
    if U.shape[1]:
        products += _inner_products(U_t, paired)
    of_identity = n * (np.arange(2 * lags + 1) % n == 0)
    j, k = np.ogrid[: lags + 1, : lags + 1]
    linear = of_identity - 2 * traces  # tr(A_k (I - 2H))
    covariance = linear[j + k] + linear[abs(j - k)] + 2 * products
    mean = (of_identity - traces)[: lags + 1]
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


def _unevenness(values: Array, lags: int) -> tuple[float, float]:
    """Return how far stretches of unequal variance widen the autocorrelations', with its error."""
    squares = values**2 / np.mean(values**2)
    factor = np.mean([squares @ np.roll(squares, k) for k in range(1, lags + 1)]) / len(values)
    return max(float(factor), 1.0), float(squares.var() / np.sqrt(len(values) * lags))


def _null_if_it_matters(study: Study, values: Array, lags: int) -> _Null | None:
    """Return the null distribution, unless Ljung and Box's statistic is near enough to theirs."""
    n, left = len(study.y), study.fitted.df_resid
    if left < 1 or not values.any():
        return None
    unevenness, error = _unevenness(values, lags)
    is_uneven = unevenness > _UNEVEN + 3 * error
    # No mean exceeds this, so a long series with few terms is spared the work.
    most = (n - left) / left
    if 2 * lags < n and n * most**2 + (n / left) ** 2 * (1 + 2 * most**2) <= MATTERS:
        return _Null(np.zeros(lags), np.eye(lags) * unevenness / n) if is_uneven else None
    null = _null(study, lags)
    expected = n * (null.mean @ null.mean + np.trace(null.covariance))
    if not (is_uneven or expected > MATTERS * lags):
        return None
    return null._replace(covariance=null.covariance * unevenness)


def autocorrelations(study: Study, lags: int | None) -> pd.DataFrame:
    """Return the autocorrelations, less what the fit gives them, and their 95% limits."""
    values, found = _observed(study, lags)
    errors: Any = len(study.y) ** -0.5
    if null := _null_if_it_matters(study, values, len(found)):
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
    if null := _null_if_it_matters(study, values, df):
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
