"""The tables that the diagnostic plots draw."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from .._families.poisson import Poisson
from .._inference.prediction.new_counts import distribution
from .._inference.tests.results import noted
from .._typing import Array, Indices
from .diagnostics import residuals
from .study import Study

# A rootogram joins rows whose linear predictors agree this closely, unless they are this few.
_CELL_WIDTH = 0.02
_FEW_ROWS = 1_000


def _equal_bins(x: Array, count: int) -> Indices:
    """Return each row's quantile bin. Equal values share a bin, and none is empty."""
    edges = np.quantile(x, np.arange(1, count) / count)
    return np.unique(np.searchsorted(edges, x), return_inverse=True)[1]


def _bin_means(bins: Indices, values: Array, weight: Array) -> Array:
    return np.bincount(bins, values * weight) / np.bincount(bins, weight)


def _smooth(x: Array, y: Array, weight: Array) -> Array:
    """Fit local lines with tricube weights, to 200 bin means. More rows allow narrower spans."""
    bins = _equal_bins(x, 200)
    at = _bin_means(bins, x, weight)
    means = _bin_means(bins, y, weight)
    mass = np.bincount(bins, weight)
    span = np.clip(2 * len(x) ** -0.25, 0.08, 0.5) if len(at) > 50 else min(1.0, 25 / len(at))
    gaps = at - at[:, None]
    width = np.quantile(np.abs(gaps), span, axis=1)[:, None] * 1.001 + 1e-12
    kernel = mass * np.clip(1 - np.abs(gaps / width) ** 3, 0, None) ** 3
    kernel /= kernel.sum(axis=1, keepdims=True)
    centre = (kernel * gaps).sum(axis=1, keepdims=True)
    slope = (
        (kernel * (gaps - centre)) @ means / ((kernel * (gaps - centre) ** 2).sum(axis=1) + 1e-18)
    )
    return np.interp(x, at, kernel @ means - slope * centre[:, 0])


def residual_table(study: Study, kind: str, random_state: Any) -> pd.DataFrame:
    """Return residuals and squared Pearson residuals, each with a smoother over the log mean."""
    values = residuals(study, kind, random_state)
    squares = residuals(study, "pearson") ** 2
    at = study.finite & (study.mean > 1e-10 * study.mean.mean())
    smooths = np.full((2, len(at)), np.nan)
    for row, each in zip(smooths, (values, squares), strict=True):
        row[at] = _smooth(np.log(study.mean[at]), each[at], study.repeats[at])
    columns = {
        "observed": study.y,
        "fitted": study.mean,
        "residual": values,
        "smooth": smooths[0],
        "squared_pearson": squares,
        "squared_smooth": np.maximum(smooths[1], 0.0),
    }
    return study.by_row(columns)


def default_residual(study: Study) -> str:
    """Return the kind of residual that is nearest to normal under the model."""
    return "deviance" if study.fitted.is_quasi or (study.y % 1).any() else "quantile"


def qq_table(study: Study, kind: str, random_state: Any) -> pd.DataFrame:
    """Return the sorted residuals beside the normal quantiles."""
    values = residuals(study, kind, random_state)[study.finite]
    if kind != "response" and study.fitted.scale > 0:
        values = values / np.sqrt(study.fitted.scale)
    order = np.argsort(values)
    repeats = study.repeats[study.finite][order]
    expected = ndtri((np.cumsum(repeats) - repeats / 2) / repeats.sum())
    index = (study.index if study.kept is None else study.index[study.kept])[study.finite][order]
    return pd.DataFrame({"theoretical": expected, "residual": values[order]}, index)


def variance_table(study: Study, n_bins: int | None) -> pd.DataFrame:
    """Return the mean squared residual in bins of the fitted mean, and what three models expect."""
    fitted, at = study.fitted, study.finite
    mu, repeats = study.mean[at], study.repeats[at]
    bins = _equal_bins(mu, n_bins or int(np.clip(len(mu) // 25, 3, 20)))
    dispersion, theta = fitted.dispersion, study.quadratic_theta
    if not isinstance(fitted.specified, Poisson):
        fit = study.refit(Poisson())
        df_resid = fitted.df_resid if fitted.model.is_glm else fitted.n_obs - fit.rank
        dispersion = fit.sums.pearson / df_resid if df_resid > 0 else np.nan
    values = {
        "mean": mu,
        "variance": (study.precision * (study.y - study.mean) ** 2)[at],
        "poisson": mu,
        "quasi_poisson": dispersion * mu,
        "negbin": mu * (1 + mu / theta),
    }
    if not fitted.model.is_glm:
        values["model"] = study.variance[at]
    means = {name: _bin_means(bins, each, repeats) for name, each in values.items()}
    table = pd.DataFrame({"n": np.bincount(bins, repeats), **means}).rename_axis("bin")
    return noted(table, f"The dispersion is {dispersion:.4g} and theta is {theta:.4g}.")


def _condensed(etas: Array, weight: Array) -> tuple[list[Array], Array]:
    """Let two rows stand for many whose linear predictors nearly agree, if that leaves far fewer.

    They lie a standard deviation either side of the mean's predictor, so its variance is kept.
    """
    cells = np.zeros(len(weight), np.intp)
    for eta in etas:
        codes, distinct = pd.factorize(np.round(eta / _CELL_WIDTH))
        cells = pd.factorize(cells * len(distinct) + codes)[0]
    if 4 * cells.max() > len(weight) or len(weight) < _FEW_ROWS:
        return list(etas), weight
    mean, *others = (_bin_means(cells, eta, weight) for eta in etas)
    spread = np.sqrt(_bin_means(cells, (etas[0] - mean[cells]) ** 2, weight))
    pairs = [np.append(mean - spread, mean + spread), *(np.tile(each, 2) for each in others)]
    return pairs, np.tile(np.bincount(cells, weight), 2) / 2


def rootogram_table(study: Study, max_count: int | None) -> pd.DataFrame:
    """Return the observed and the expected frequency of each count, or of bands of counts."""
    study.need_distribution("A rootogram")
    top = max(int(np.quantile(study.y, 0.99)), 5) if max_count is None else max_count
    width = top // 60 + 1 if max_count is None else 1
    lower = np.arange(0, top + width + 1, width)
    upper = np.append(lower[1:] - 1.0, np.inf)
    observed = np.bincount(np.searchsorted(upper, study.y), study.weight, len(upper))
    etas, weight = _condensed(np.array(np.broadcast_arrays(*study.etas)), study.weight)
    counts = distribution(study.fitted, etas)
    above = np.array([weight.sum(), *(weight @ counts.sf(k) for k in upper[:-1]), 0.0])
    table = {"up_to": upper, "observed": observed, "expected": np.maximum(-np.diff(above), 0.0)}
    return pd.DataFrame(table, pd.Index(lower, name="count"))
