"""The covariance of the estimates, and the errors that it gives."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..._data.sample_design import SampleDesign
from ..._fitting.estimates import Estimates
from ..._records import record
from ..._typing import Array

CLUSTERED = ("cluster", "CR1")
COV_TYPES = ("model", "asymptotic", "HC0", "HC1", "HC2", "HC3", *CLUSTERED, "HAC")
FULL_LEVERAGE = 1 - 1e-9
# A share of a variance that is too small to be anything but rounding.
ROUNDING = 1e-10
# An error of a log rate so large that no share of it passes for negligible.
_VAST_ERROR = 100.0


@record
class Covariance:
    """The covariance of some parameters, and the directions in which it is not known."""

    matrix: Array
    unknown: Array
    """Columns that span those directions, each about as long as a model-based error."""
    kind: str = "model"
    n_clusters: int = 0
    fell_back: bool = False
    """Whether CR1's matrix stands in for the jackknife's."""
    ways: int = 1
    """The number of ways in which the rows were to be clustered."""
    one_way_stands_in: bool = False
    lags: int = 0
    df: float = np.inf
    """The degrees of freedom of t tests, where the kind of covariance has its own."""
    n_strata: int = 0
    """For a survey, which has at least one."""
    n_lonely: int = 0
    """The strata with one sampling unit."""
    slot_df: Array | None = None
    """Each slot's own degrees of freedom, where they differ: with groups, or under HAC.

    Those of a zero part with groups follow the mean's.
    """
    lacks_constant: bool = False
    """Whether the first parameter is a constant that has no error, as beside absorbed effects."""
    noise: Sequence[float] = ()
    """What a sandwich by rows found of the counts' variation, as multiples of the family's.

    That is their variance, their covariance at lag 1, and its decay with each further lag.
    """

    def with_constant(self) -> "Covariance":
        """Put such a constant before the parameters."""
        matrix, unknown = np.pad(self.matrix, (1, 0)), np.pad(self.unknown, ((1, 0), (0, 0)))
        return replace(self, matrix=matrix, unknown=unknown, lacks_constant=True)

    @property
    def open_directions(self) -> Array:
        """The unknown directions, and that of a constant with no error."""
        if not self.lacks_constant:
            return self.unknown
        return np.hstack([_VAST_ERROR * np.eye(len(self.matrix), 1), self.unknown])

    def part(self, span: slice) -> "Covariance":
        """Return the covariance of some of the parameters."""
        if span.stop - span.start == len(self.matrix):
            return self
        return replace(self, matrix=self.matrix[span, span], unknown=self.unknown[span])

    def slot_df_of(self, k: int, n_slots: int) -> Array | None:
        """Return the k-th part's share of `slot_df`, if it has one."""
        if self.slot_df is None or len(self.slot_df) <= k * n_slots:
            return None
        return self.slot_df[k * n_slots : (k + 1) * n_slots]

    def errors(self, gradients: Array, share: float = ROUNDING) -> Array:
        """Return the errors of linear functions, one a row; NaN where over ``share`` is unknown."""
        with np.errstate(over="ignore", invalid="ignore"):
            variances = ((gradients @ self.matrix) * gradients).sum(axis=1)
            return known_errors(variances, gradients @ self.open_directions, share)


def known_errors(variances: Array, unknown: Array, share: float = ROUNDING) -> Array:
    """Return the roots of variances, with NaN where a row of ``unknown`` is not negligible."""
    # Two-way clustering can make a variance negative, which is no more known than a missing one.
    missing = (unknown**2).sum(axis=1) > share * variances
    return np.where(missing, np.nan, np.sqrt(np.maximum(variances, 0.0)))


class Sampling(NamedTuple):
    """How the rows were sampled, as far as a covariance is concerned."""

    cov_type: str
    repeated: bool
    """Whether a weight counts repeated rows."""
    n_obs: float
    df_resid: float
    pearson: float
    ways: int = 1
    lags: int | None = None
    design: SampleDesign | None = None

    @property
    def needs_hat(self) -> bool:
        """Whether the covariance allows for each row's leverage."""
        return self.cov_type in ("HC2", "HC3")

    @property
    def dispersion(self) -> float:
        """Pearson's statistic over its degrees of freedom."""
        return self.pearson / self.df_resid if self.df_resid > 0 else np.nan


def term_covariance(part: Estimates, covariance: Covariance) -> Array:
    """Restate a part's covariance for its terms, with NaN for those that have no error."""
    terms = part.terms
    variances = covariance.matrix.diagonal().tolist()
    if variances and all(map(math.isnan, variances)):
        return np.broadcast_to(np.nan, (len(terms),) * 2)  # It takes no memory.
    if len(part.replaced) or part.slots.tolist() != terms.tolist():
        result = part.basis.expand(part.basis.expand(covariance.matrix)[terms].T)[terms]
    else:
        result = covariance.matrix.copy()
    if any(variance < 0 for variance in result.diagonal().tolist()):
        np.fill_diagonal(result, np.maximum(result.diagonal(), 0.0))
    blank = part.undefined[terms] | part.regularised
    if len(part.bound):
        blank |= np.isin(terms, part.bound)
    if covariance.unknown.size:
        unknown = part.basis.expand(covariance.unknown)[terms]
        blank |= np.isnan(known_errors(result.diagonal(), unknown))
    if np.count_nonzero(blank):
        result[blank] = result[:, blank] = np.nan
    return result


def combine(part: Estimates, weights: Array, covariance: Covariance) -> tuple[Array, Array]:
    """Return linear functions of a part's coefficients, one a row, and their standard errors.

    A function that diverges gets its limit, or NaN where that is not known, and no error.
    """
    values = weights @ part.coef
    errors = covariance.errors(part.basis.pull(weights))
    drift = np.abs(weights @ part.separating_directions) > 1e-8 * (
        np.abs(weights) @ np.abs(part.separating_directions)
    )
    for k in np.flatnonzero(drift.any(axis=1)):
        used = weights[k] != 0
        with np.errstate(invalid="ignore"):
            values[k] = (weights[k, used] * part.limits[used]).sum()
            errors[k] = np.nan
    dropped = (weights[:, part.aliased] != 0).any(axis=1)
    if (
        part.alias_directions.size
    ):  # A dropped term does no harm to a function that all the solutions agree on.
        dropped &= (
            np.abs(weights @ part.alias_directions)
            > 1e-8 * (np.abs(weights) @ np.abs(part.alias_directions))
        ).any(axis=1)
    values[dropped] = errors[dropped] = np.nan
    errors[weights[:, list(part.bound)].any(axis=1)] = np.nan
    return values, errors + (np.nan if part.regularised else 0.0)
