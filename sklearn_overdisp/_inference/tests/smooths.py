"""The degrees of freedom of each smooth, its test, and whether its basis is large enough."""

import math
from typing import Any

import numpy as np
from scipy import stats

from ..._backends.rows import Block, MemoryRows
from ..._fitting.result import Fit
from ..._formula.evaluation import gap_in
from ..._optimize.information import DenseInformation
from ..._terms.schema import Schema
from ..._terms.smooth import SmoothTerm
from ..._terms.term import Curve
from ..._terms.training import Training
from ..._terms.variables import Values
from ..._typing import Array, Indices
from ..covariance.covariance import CLUSTERED, Covariance, Sampling, known_errors

# The residuals are summed in this many bands for each column of the basis.
_BANDS = 3
# A band's sum is too far from normal unless it has the information of this many events.
_LEAST_INFORMATION = 2.0
# Absorbed effects determine a curve if they leave it only this share of its information.
_NOTHING_LEFT = 1e-8


def _test(coef: Array, covariance: Array, moments: Array, rank: float) -> tuple[float, float]:
    """Return Wood's (2013) statistic, Wald's for the fit's leading directions, and its rank.

    A fraction of a rank weights the last two directions so that the statistic keeps the mean and
    the variance of chi-squared. The sign between them is arbitrary, so both p-values are averaged.
    """
    root = DenseInformation(moments).factor
    values, vectors = np.linalg.eigh(root.T @ covariance @ root)
    kept = np.flatnonzero(values > 1e-14 * values.max(initial=0.0))[::-1]
    z = coef @ root @ vectors[:, kept] / np.sqrt(values[kept])
    rank = min(max(rank, 1.0), len(z))
    whole = int(rank)
    fraction = rank % 1
    statistic = float(z[:whole] @ z[:whole])
    if not fraction:
        return statistic, rank
    statistic += fraction * z[whole] ** 2
    cross = math.sqrt(2 * fraction * (1 - fraction)) * z[whole - 1] * z[whole]
    p_value = stats.chi2.sf([statistic + cross, statistic - cross], rank).mean()
    return float(stats.chi2.isf(p_value, rank)) if 1e-300 < p_value < 1 else statistic, rank


def _variance_test(coef: Array, covariance: Array, edf: Array) -> tuple[float, float]:
    """Return the test of a curve that can shrink to nothing, such as a cycle, and its df.

    Such a curve is a random effect, and this is Wood's (2013b) test of those. Wald's statistic is
    a sum of chi-squares, weighted by the eigenvalues of the curve's influence matrix. Pearson's
    approximation matches three moments of that sum.
    """
    errors = np.sqrt(covariance.diagonal())
    correlation, z = covariance / np.outer(errors, errors), coef / errors
    shrunk = np.sqrt(np.maximum(1 - edf, 0.0))
    weights = 1 - np.linalg.eigvalsh(shrunk[:, None] * correlation * shrunk)
    first, second, third = ((np.maximum(weights, 1e-14) ** power).sum() for power in (1, 2, 3))
    df = second**3 / third**2
    wald = z @ np.linalg.solve(correlation, z)
    return max(float(df + (wald - first) * np.sqrt(df / second)), 0.0), float(df)


def _bands(columns: list[Array], count: int) -> Indices:
    """Return each row's cell, of about ``count`` that cut each column at its quantiles."""
    each = max(round(count ** (1 / len(columns))), 2)
    cells = np.zeros(len(columns[0]), np.intp)
    for x in columns:
        edges = np.unique(np.quantile(x[:: len(x) // 20_000 + 1], np.arange(1, each) / each))
        cells = cells * each + np.searchsorted(edges, x)
    return cells


def _lack_of_fit(values: Values, smooth: Curve, rows: Array, edf: float) -> float:
    """Return the p-value of any pattern that is left in the scores, along a smooth's columns.

    ``rows`` has each row's score, and its variance under the model.
    """
    assert isinstance(smooth.term, SmoothTerm)
    at = np.ones(values.table.n_rows, bool) if values.needed is None else values.needed
    own = np.ones(len(at), bool)
    if smooth.level is not None:
        own = values.codes(smooth.term.factors[0]) == smooth.level
    for variable in smooth.term.variables:
        if (gap := gap_in(variable.expression, values.table)) is not None:
            own &= ~gap
    scores, variances = rows if own.all() else rows[:, own[at]]
    for by in smooth.term.numbers[1:]:
        scores, variances = scores * (z := values.numbers(by)[own & at, 0]), variances * z**2
    if (count := min(_BANDS * len(smooth.slots), len(scores) // 5)) < 2:
        return np.nan
    bands = _bands([x[own & at] for x in smooth.term.abscissas(values)], count)
    sums, squares, expected = (np.bincount(bands, each) for each in (scores, scores**2, variances))
    counted = expected > _LEAST_INFORMATION
    # The rows may vary more than the model says, or less.
    dispersion = max(squares[counted].sum() / max(expected[counted].sum(), 1e-300), 1e-300)
    spread = np.maximum(squares, dispersion * expected)
    df = counted.sum() - edf - 1
    statistic = (sums[counted] ** 2 / spread[counted]).sum()
    return float(stats.chi2.sf(statistic, df)) if df >= 1 else np.nan


def _is_used_up(edf: float, n_columns: int) -> bool:
    """Tell whether a curve is hardly penalised, whatever is left in the residuals.

    Many rows fill a small basis even where it is enough, so the unused share that is allowed
    rises from 2% at the default size to 10% from 45 columns.
    """
    return n_columns >= 9 and 1 - edf / n_columns < min(n_columns / 450, 0.1)


def _scores(fit: Fit, training: Training, k: int) -> Array:
    """Return each training row's score in one predictor, and that score's variance."""
    assert isinstance(training.rows, MemoryRows)
    position = fit.position

    def block_scores(block: Block) -> Array:
        with np.errstate(all="ignore"):
            terms = position.terms(block)
            variance = terms.weights()[k, k].clip(0) if k else terms.working_weights()
            return np.nan_to_num([terms.scores()[k], variance])

    return np.hstack(training.rows.each(block_scores))


def careful_sampling(fit: Fit, sampling: Sampling) -> Sampling:
    """Return the kind of covariance that a smooth's test uses: the most careful of its family.

    The others are too small where a term has leverage, which a test of many directions magnifies.
    """
    if sampling.cov_type in CLUSTERED:
        return sampling._replace(cov_type="cluster")
    if sampling.cov_type in ("model", "HAC") or fit.specification.family.has_zero_part:
        return sampling._replace(lags=None)
    return sampling._replace(cov_type="HC3")


def _between_df(
    fit: Fit, schema: Schema, smooth: Curve, at: Indices, for_tests: Covariance
) -> float:
    """Return the degrees of freedom on which a curve can be told from the groups' effects.

    If it is constant within groups, only the patterns that its basis cannot make show how much the
    groups vary. If the groups have curves of their own, it is an average of theirs.
    """
    assert fit.marginal is not None
    if schema.absorbed and fit.eliminated is not None:
        whole, taken = (each[at, at].sum() for each in (fit.sums.information, fit.eliminated.taken))
        return 0.0 if whole - taken <= _NOTHING_LEFT * whole else np.inf
    slot_df = for_tests.slot_df_of(smooth.part, schema.layout.n_slots)
    if slot_df is None or not schema.random:
        return np.inf
    unspent = len(at) - fit.marginal.df.edf[at].sum()
    averaged = (
        len(term.grouping) - 1
        for term in schema.random
        if term.is_curve
        and term.part == smooth.part
        and {each.sources[0] for each in term.covariates} == set(smooth.term.sources)
    )
    return float(min([slot_df[smooth.slots].max() - unspent, *averaged]))


def describe_smooths(
    fit: Fit, training: Training, covariance: Covariance, for_tests: Covariance
) -> list[dict[str, Any]]:
    """Return, for each smooth, its ``edf``, its ``statistic`` on ``df``, and ``k_too_small``.

    Where the covariance has degrees of freedom of its own, they are its ``covariance_df``, and any
    that groups leave it are its ``between_df``. ``for_tests`` allows for a small sample.
    """
    if fit.marginal is None or not (smooths := training.schema.curves):
        return []
    df = fit.marginal.df
    found = []
    values = Values(training.head.table, training.head.kept)
    scores = {k: _scores(fit, training, k) for k in {each.part for each in smooths}}
    is_modelled = covariance.kind == "model"
    # Rows that are not independent leave patterns in the residuals, whatever the basis.
    is_independent = is_modelled or covariance.kind.startswith("HC")
    for smooth in smooths:
        part = fit.parts[smooth.part]
        at = (
            np.flatnonzero(np.isin(part.slots, smooth.slots))
            + fit.objective.model.spans[smooth.part].start
        )
        edf, square = df.edf[at], np.ix_(at, at)
        coef, matrix = fit.params[at], covariance.matrix[square]
        row = {"edf": float(edf.sum()), "statistic": np.nan, "df": np.nan, "k_too_small": False}
        errors = known_errors(matrix.diagonal(), covariance.unknown[at])
        is_free = not (part.limits[smooth.slots].any() or np.isin(smooth.slots, part.bound).any())
        if len(at) and is_free and np.isfinite(errors).all():
            is_whole = is_modelled and smooth.penalties.any(axis=0).all()
            # With one variance, its test holds as it is, and a wider covariance would void it.
            if is_modelled and not (is_whole and len(smooth.penalties) == 1):
                matrix = for_tests.matrix[square]
            if is_whole and (errors > 0).all():
                statistic, rank = _variance_test(coef, matrix, edf)
            else:
                moments = fit.sums.information[square]
                statistic, rank = _test(coef, matrix, moments, float(df.ranks[at].sum()))
            has_knots = isinstance(smooth.term, SmoothTerm)
            p_value = 1.0
            if is_independent and has_knots:
                p_value = _lack_of_fit(values, smooth, scores[smooth.part], edf.sum())
            small = p_value < 0.001 or (p_value < 0.05 and edf.sum() > 0.8 * len(smooth.slots))
            is_reduced = has_knots or bool(smooth.term.remark)
            small |= is_reduced and _is_used_up(edf.sum(), len(smooth.slots))
            row |= {"statistic": statistic, "df": max(rank, 1), "k_too_small": bool(small)}
        if len(at) and np.isfinite(covariance.df):
            by_slot = covariance.slot_df
            row["covariance_df"] = (
                covariance.df if by_slot is None else float(np.median(by_slot[smooth.slots]))
            )
        if len(at) and (left := _between_df(fit, training.schema, smooth, at, for_tests)) < np.inf:
            row["between_df"] = left
        found.append(row)
    return found
