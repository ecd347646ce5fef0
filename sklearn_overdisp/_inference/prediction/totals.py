"""Totals of new rows' counts, and the differences and ratios of their expected values."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, stats

from ..._backends.design import sum_by
from ..._families.gamma_poisson import gamma_quantiles, matched_quantiles
from ..._families.lognormal import Lognormal
from ..._families.negbin import NegativeBinomial
from ..._typing import Array, Indices, Mask, Sparse
from ..covariance.covariance import CLUSTERED
from ..covariance.noise import lagged_products
from ..fitted import Fitted, NewRows
from ..tests.reference import Reference, criticals
from ..tests.results import critical_value
from .delta import Totals, compared, errors_of, sums_by, weighted_totals

_ABSORBED = (
    "The absorbed effects have no covariance, so totals and their differences have no intervals. "
    "A ratio has one if it compares the same absorbed levels, with ratio=True."
)
_BETWEEN_LEVELS = (
    "A ratio has no interval where it rests on the absorbed effects, as one between their levels "
    "does. Write them with C() for that."
)
_CLUSTERED = (
    "Clustered errors do not say how new counts are correlated, so a total of counts has no "
    "interval. kind='mean' has one. For counts, model the clusters, as with (1 | cluster)."
)
_INCOMPLETE = "A total is NaN if any of its rows lacks a value that it needs. Drop those rows."
_OPEN = (
    "A total has no interval if any of its rows rests on a term that is separated or dropped, such "
    "as a level with only zeros. Leave those rows out, or merge that level with another."
)
_SAVED = "This model was saved without what this interval needs. Fit it again."
_SHORT = (
    "predict gives each known group its most likely effect, and over so many small groups those "
    "add up to too little. So a total averages over the effects, and is not the sum of predict."
)
_UNCORRECTED = (
    "This model was saved without the means of its groups' effects, so a total over many small "
    "known groups may be too low. Fit it again."
)
# A variance of a log ratio that is mere rounding.
_NO_VARIANCE = 1e-12


class Summands(NamedTuple):
    """Some rows, and how often each counts in which total."""

    rows: NewRows
    repeats: Array
    codes: Indices

    def within(self, span: range) -> "Summands":
        """Return the rows of some totals, which are then numbered from 0."""
        at = np.flatnonzero((self.codes >= span.start) & (self.codes < span.stop))
        if len(at) == len(self.codes):
            return self._replace(codes=self.codes - span.start)
        vectors: Any = (None if each is None else each[at] for each in self.rows[1:])
        rows = NewRows(self.rows.design.take(at), *vectors)
        return Summands(rows, self.repeats[at], self.codes[at] - span.start)

    def n_marked(self, marks: Any, size: int) -> Array:
        """Count the marked rows that have exposure, in each total."""
        is_exposed = True if self.rows.offset is None else self.rows.offset > -np.inf
        return sum_by(self.codes, size, self.repeats * (marks & is_exposed))


class _Side(NamedTuple):
    """The expected totals of one set of rows."""

    totals: Totals
    centre: Array
    """Their expectations given the data, which known groups set apart from their values."""
    n_open: Array
    """The number of rows in each whose mean the data do not determine."""
    is_open: Mask
    """Whether those rows are more than rounding in it."""

    @staticmethod
    def of(fitted: Fitted, summands: Summands, size: int) -> "_Side":
        """Add the rows up."""
        effects = fitted.effects
        totals = weighted_totals(fitted, *summands, size)
        marks = effects.undetermined(design := summands.rows.design.load())
        marks |= effects.in_empty_level(design) | totals.is_undetermined
        totals = totals._replace(is_undetermined=marks)
        values = totals.results[:, 0]
        centre = values * np.exp(effects.shortfall(totals.design, _over(totals.members, values)))
        return _Side(totals, centre, summands.n_marked(marks, size), totals.is_open)

    @property
    def growth(self) -> Array:
        """The expectations over the values. Errors grow by as much."""
        return np.nan_to_num(self.centre / self.totals.results[:, 0], nan=1.0)

    def errors(self, fitted: Fitted) -> list[Array]:
        """Return `errors_of` the expected totals."""
        of_effects = fitted.effects.variances(self.totals.by_effect)
        return [self.growth * each for each in _errors(fitted, self.totals.results, of_effects)]


class Estimate(NamedTuple):
    """Totals with their intervals."""

    table: Array
    """A row for each: its value, its limits and its standard error."""
    reasons: list[str]

    def without(self, rows: Any, reason: str, first: int = 1) -> "Estimate":
        """Blank the intervals of some totals, or from column 0 their values too, and say why."""
        if not (reason and np.any(rows)):
            return self
        table = self.table.copy()
        table[np.broadcast_to(rows, len(table)), first:] = np.nan
        return Estimate(table, [*self.reasons, reason])


def _over(matrix: Sparse, sizes: Array) -> Sparse:
    """Divide each row by its size."""
    return sparse.diags_array(1 / np.where(sizes > 0, sizes, np.inf)) @ matrix


def _errors(fitted: Fitted, results: Array, of_effects: Array) -> list[Array]:
    """Return `errors_of`, with what the effects add."""
    return [np.sqrt(each**2 + of_effects) for each in errors_of(fitted, results)]


def _tabulated(fitted: Fitted, values: Array, centre: Array, *columns: Array) -> Estimate:
    """Join the totals to their limits and errors."""
    groups = fitted.groups
    is_short = bool(groups and groups.is_short and (centre != values).any())
    reasons = [_SHORT] * is_short + [_UNCORRECTED] * bool(groups and groups.shortfalls is None)
    return Estimate(np.column_stack([centre if is_short else values, *columns]), reasons)


def _criticals(fitted: Fitted, totals: Totals, confidence: float) -> Array:
    """Return each total's. The level of new groups is known only from the groups."""
    is_new = np.sum(fitted.effects.spreads(totals.design), axis=0) + np.zeros(totals.design.n_rows)
    known, new = (fitted.reference(each).critical(confidence) for each in (None, slice(None)))
    return np.where(totals.members @ is_new > 0, new, known)


def _own_variances(fitted: Fitted, summands: Summands, totals: Totals) -> Array:
    """Return the variance of the counts about their means, summed."""
    size, noise = len(totals.results), fitted.covariance.noise
    outcome, etas = fitted.at_adjusted_theta(totals.etas)
    variances = np.nan_to_num(outcome.variance(etas, np.exp(outcome.log_mean(etas))), posinf=np.inf)
    # Robust errors do not trust the family's variance, so nor does a total.
    scale = fitted.scale
    if fitted.cov_type != "model":
        scale = noise[0] if len(noise) else fitted.dispersion
    result = scale * np.bincount(summands.codes, summands.repeats * variances, size)
    if fitted.cov_type == "HAC" and len(noise):
        deviations = np.sqrt(summands.repeats * variances)
        result += lagged_products(noise, deviations, summands.codes, size)
    return np.asarray(result)


def _count_limits(fitted: Fitted, tails: Array, mean: Array, own: Array, shared: Array) -> Array:
    """Return quantiles of counts whose mean is lognormal, with the variance ``shared``."""
    if fitted.has_fractions and fitted.weight_kind != "exposure":
        limits = np.where(mean > 0, gamma_quantiles(tails, mean, own + shared), 0.0)
    else:
        limits = matched_quantiles(tails, mean, own + shared)
    if (new := (shared > 0) & np.isfinite(own + shared)).any():
        mean, own, ratio = mean[new], own[new], 1 + shared[new] / mean[new] ** 2
        # Amounts are taken in the unit in which they vary as Poisson counts do.
        unit = own / mean if fitted.has_fractions and fitted.weight_kind != "exposure" else 1.0
        size = ratio * mean**2 / np.maximum(own - unit * mean, 1e-9 * mean**2)
        etas = [np.log(mean / unit / np.sqrt(ratio)), np.log(size), np.log(ratio)]
        limits[:, new] = unit * Lognormal(NegativeBinomial()).distribution(etas).ppf(tails)
    return limits


def _with_excess_zeros(
    fitted: Fitted, summands: Summands, etas: list[Any], tail: float, table: Array
) -> Array:
    """Return lower limits that allow for the zeros of a few rows, which skew a total to the left.

    They are those of the gamma distribution with three of its moments, or 0 if that is likely.
    """
    mean, lower, _, error = table.T
    size = len(mean)
    _, third, _ = fitted.family.cumulants(etas[: len(fitted.family.parts)])
    skew = np.bincount(summands.codes, summands.repeats * np.nan_to_num(third), size) / error**3
    skewed = np.ceil(stats.pearson3.ppf(tail, np.minimum(skew, 0.0), mean, error) - 0.5)
    log_zeros = np.log(-np.expm1(fitted.outcome.log_positive(etas))).clip(-1e3)
    is_likely = np.bincount(summands.codes, summands.repeats * log_zeros, size) >= np.log(tail)
    return np.where(is_likely, 0 * lower, np.where(skew < 0, skewed.clip(0, lower), lower))


def _of_counts(fitted: Fitted, summands: Summands, side: _Side, confidence: float) -> Estimate:
    totals, effects = side.totals, fitted.effects
    values = totals.results[:, 0]
    error, textbook = side.errors(fitted)
    own = side.growth * _own_variances(fitted, summands, totals)
    shared = effects.new_variance(totals.design, totals.members)
    plain = _own_variances(fitted.textbook, summands, totals) if fitted.small_sample else own
    # Where a variance is estimated, it grows by as much as t does over z.
    z = critical_value(confidence, np.inf)
    widening = (_criticals(fitted, totals, confidence) / z) ** 2
    own = own * (critical_value(confidence, fitted.test_df) / z) ** 2 + widening * error**2
    tails = np.array([[1 - confidence], [1 + confidence]]) / 2
    limits = _count_limits(fitted, tails, side.centre, own, widening * shared)
    limits[:, np.isnan(own)] = np.nan
    found = _tabulated(fitted, values, side.centre, *limits, np.sqrt(plain + shared + textbook**2))
    if fitted.specified.has_zero_part:
        found.table[:, 1] = _with_excess_zeros(
            fitted, summands, totals.etas, tails[0, 0], found.table
        )
    lacks_noise = fitted.cov_type == "HAC" and not (len(fitted.covariance.noise) or fitted.penalty)
    return found.without(fitted.cov_type in CLUSTERED, _CLUSTERED).without(lacks_noise, _SAVED)


def _of_means(fitted: Fitted, side: _Side, confidence: float) -> Estimate:
    totals = side.totals
    values = totals.results[:, 0]
    error, textbook = side.errors(fitted)
    reach = _criticals(fitted, totals, confidence) * error / np.where(values, side.centre, 1.0)
    return _tabulated(fitted, values, side.centre, *side.centre * np.exp([-reach, reach]), textbook)


def estimate_totals(
    fitted: Fitted, summands: Summands, size: int, of_counts: bool, confidence: float
) -> Estimate:
    """Return totals, with intervals for their expected values or for the counts themselves."""
    side = _Side.of(fitted, summands, size)
    if of_counts:
        found = _of_counts(fitted, summands, side, confidence)
    else:
        found = _of_means(fitted, side, confidence)
    found = found.without(side.n_open > 0, _OPEN).without(fitted.effects.has_constant, _ABSORBED)
    return _with_refusals(fitted, found, [summands], side.totals.by_effect)


def compare_totals(
    fitted: Fitted, sides: list[Summands], size: int, ratio: bool, confidence: float
) -> Estimate:
    """Return the differences of two sets of expected totals, or their ratios."""
    new, base = (_Side.of(fitted, each, size) for each in sides)
    results = compared(new.totals.results, base.totals.results, ratio)
    centre = compared(new.centre[:, None], base.centre[:, None], ratio)[:, 0]
    first, second = (
        _over(each.by_effect, each.results[:, 0]) if ratio else each.by_effect
        for each in (new.totals, base.totals)
    )
    of_effects = fitted.effects.variances(by_effect := sparse.csr_array(first - second))
    if fitted.effects.has_constant:  # Absorbed effects do not know the dispersion.
        of_effects *= fitted.scale if fitted.cov_type == "model" else fitted.dispersion
    error, textbook = _errors(fitted, results, of_effects)
    references = _references(fitted, sides, size, ratio)
    reach = criticals(references, confidence) * error
    found = _tabulated(fitted, results[:, 0], centre, centre - reach, centre + reach, textbook)
    is_open = new.n_open + base.n_open > 0
    if ratio:
        found.table[:, :3] = np.exp(found.table[:, :3])
        found.table[:, 3] *= found.table[:, 0]
        # Rows whose mean is 0 on both sides have no part in a ratio.
        is_open = new.is_open | base.is_open | ~np.isclose(new.n_open, base.n_open)
    found = found.without(is_open, _OPEN)
    for reason in {each.no_interval for each in references}:
        found = found.without([each.no_interval == reason for each in references], reason)
    if fitted.effects.has_constant:
        has_other_levels = abs(first.sign() - second.sign()).sum(axis=1) > 0
        rests_on_them = has_other_levels | (of_effects > error**2 / 2 + _NO_VARIANCE)
        reason = _BETWEEN_LEVELS if fitted.absorbed and fitted.absorbed.precisions else _SAVED
        found = found.without(ratio & rests_on_them, reason).without(not ratio, _ABSORBED)
    return _with_refusals(fitted, found, sides, by_effect)


def _references(fitted: Fitted, sides: list[Summands], size: int, ratio: bool) -> list[Reference]:
    """Return each comparison's, by the slots that differ. A difference has the level's too."""
    sums = (sums_by(e.rows.design.load(), e.codes, size, e.repeats) for e in sides)
    first, second = (each / each[:, :1] for each in sums)
    differs = ~np.isclose(first, second, 1e-9, 1e-12)
    differs[:, 0] = not ratio
    keys = [row.tobytes() for row in np.packbits(differs, axis=1)]
    found = {
        key: fitted.reference(row) for key, row in dict(zip(keys, differs, strict=True)).items()
    }
    return [found[key] for key in keys]


def _with_refusals(
    fitted: Fitted, found: Estimate, sides: list[Summands], by_effect: Sparse
) -> Estimate:
    """Blank what no total of this fit has, and the totals that have incomplete rows."""
    if fitted.groups and fitted.groups.elimination is None and fitted.has_events:
        found = found.without(np.isnan(fitted.groups.variances(by_effect)), _SAVED)
    found = found.without(True, fitted.penalty.refusal)
    for each in (each for each in sides if each.rows.incomplete is not None):
        found = found.without(
            each.n_marked(each.rows.incomplete, len(found.table)) > 0, _INCOMPLETE, 0
        )
    return found
