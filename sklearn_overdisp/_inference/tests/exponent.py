"""The exponent of y on its exposure or its weights, and the mistakes that it gives away.

In ``E[y] = size ** exponent * exp(x @ coef)``, a count has the exponent 1 on its exposure and a
rate has 0. It is estimated as the coefficient of ``log(size)`` beside the model's own terms.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from scipy import stats

from ..._backends.design import Layout
from ..._backends.rows import Block, Rows
from ..._families.negbin import NegativeBinomial
from ..._families.response import Counts
from ..._families.special import TINY
from ..._fitting.driver import fit_model
from ..._fitting.specification import Specification
from ..._optimize.convergence import Control, Status
from ..._terms.monotone import Monotone
from ..._terms.training import Training, observations
from ..._typing import Array, Indices
from ..._warnings import DataWarning, warn
from ..conclude import sampling_of
from ..covariance.covariance import combine
from ..covariance.sandwich import estimate_covariance

# How many standard errors make a finding plain. Chance gives that once in three million fits.
_PLAIN = 5.0
_LEAST_DF = 10
_FEW_TERMS = 100


class Exponent(NamedTuple):
    """An estimate, NaN where the terms determine the size or the rows are too few."""

    estimate: float = np.nan
    error: float = np.nan
    df: float = np.nan

    def exceeds(self, value: float) -> bool:
        """Tell whether the exponent is plainly above a value."""
        return bool(self.estimate - self._margin > value)

    def falls_below(self, value: float) -> bool:
        """Tell whether the exponent is plainly below a value."""
        return bool(self.estimate + self._margin < value)

    @property
    def _margin(self) -> float:
        if not self.df >= _LEAST_DF:
            return np.nan
        return float(stats.t.isf(stats.norm.sf(_PLAIN), self.df)) * self.error

    def __str__(self) -> str:
        return f"the exponent is {self.estimate:.2f}, with a standard error of {self.error:.2g}"


Size = Callable[[Block], tuple[Block, Array]]
"""Returns the rows without the size's present role, and its logarithm."""


def exposure_as_size(block: Block) -> tuple[Block, Array]:
    """Take the offset out of the model."""
    return replace(block, offset=np.zeros(len(block.offset))), block.offset


def _weight_as_size(block: Block) -> tuple[Block, Array]:
    assert block.counts.weight is not None
    return replace(block, counts=Counts(block.counts.y)), np.log(block.counts.weight)


def _weight_of_rates_as_size(block: Block) -> tuple[Block, Array]:
    """Undo the reading of the weights as an exposure, which multiplied y by them."""
    bare, logged = exposure_as_size(block)
    return replace(bare, counts=Counts(block.counts.y / np.exp(logged))), logged


def _with_size(size: Size, layout: Layout, block: Block) -> Block:
    block, logged = size(block)
    return replace(block, design=block.design.with_column(logged, layout))


def estimate_exponent(
    rows: Rows,
    terms: Indices,
    size: Size,
    weight_kind: str,
    theta: float | None,
    clustered: bool = False,
    monotone: Sequence[Monotone] = (),
) -> Exponent:
    """Estimate the exponent, with the larger of its quasi-likelihood and robust errors."""
    layout = replace(rows.layout, n_numeric=rows.layout.n_numeric + 1)
    rows = rows.map(partial(_with_size, size, layout), layout)
    slot = layout.n_numeric
    # The size comes last, so that it is the term to go if the others determine it.
    terms = np.append(np.union1d([0], terms + (terms >= slot)), slot)
    n_obs = observations(rows, weight_kind)
    if n_obs <= len(terms) or not rows.totals.events:
        return Exponent()
    specification = Specification.of(NegativeBinomial(), terms, theta=theta)
    monotone = [each._replace(slots=each.slots + (each.slots >= slot)) for each in monotone]
    fit = fit_model(replace(specification, monotone=monotone), rows, Control(1e-6))
    n_params = len(fit.parts[0].params) - len(fit.parts[0].binding)
    pearson = fit.sums.pearson
    sampling = sampling_of(fit.objective.rows, weight_kind, "model", n_params, pearson)
    if not sampling.df_resid or fit.status is not Status.CONVERGED or fit.parts[0].undefined[slot]:
        return Exponent()
    own = estimate_covariance(fit, rows, sampling, sampling.dispersion)
    robust = estimate_covariance(
        fit, rows, sampling._replace(cov_type="cluster" if clustered else "HC3"), 1
    )
    weights = np.eye(1, layout.n_slots, slot)
    error = np.max([combine(fit.parts[0], weights, each)[1] for each in (own, robust)])
    df = robust.n_clusters - 1 if clustered else sampling.df_resid
    return Exponent(float(fit.parts[0].coef[slot]), float(error), df)


def _trend_sums(coef: Array, on_weight: bool, block: Block) -> Array:
    """Return the weighted products of a constant, the fitted rate, the size and y over its mean."""
    eta = block.design.load().dot(coef)
    y = block.counts.y
    mu = np.exp(eta + block.offset) + TINY
    columns = np.empty((4, len(y)))
    columns[0] = 1.0
    columns[1] = eta
    columns[3] = y / mu
    columns[2] = _weight_as_size(block)[1] if on_weight else block.offset
    weighted = mu, eta * mu, columns[2] * mu, y  # Each column times the mean.
    return np.array([columns.dot(each) for each in weighted])


def _trend(rows: Rows, coef: Array, on_weight: bool) -> int:
    """Return the sign of any clear trend of y over its fitted mean in the size, or else 0.

    This is one weighted regression on three columns, and spares sound data the whole estimate.
    """
    sums = rows.sum(partial(_trend_sums, coef, on_weight)).tolist()
    total = sums[0][0]
    if not total + sums[1][1] + sums[2][2] + sums[3][3] < 1e100:  # The fit is wild.
        return 0
    level = sums[0][3] / total
    for k in (0, 1):  # Regress the later columns on the constant, and then on the fitted rate.
        if sums[k][k] > 1e-9 * total:
            for a, b in combinations_with_replacement(range(k + 1, 4), 2):
                sums[a][b] -= sums[k][a] * sums[k][b] / sums[k][k]
    spread = sums[2][2]
    product = sums[2][3]
    squares = sums[3][3]
    # The slope is at least 0.1, and twice its quasi-Poisson error.
    clear = abs(product) > 0.1 * level * spread and product**2 * rows.n_rows > 4 * spread * squares
    return (1 if product > 0 else -1) if clear and spread > 1e-9 * total else 0


def check_exponents(training: Training, asked: str, coef: Array) -> None:
    """Raise or warn if y does not go with its exposure or its weights as they were read.

    ``asked`` is the estimator's ``weight_kind``, and ``coef`` holds the fit's coefficients by slot.
    """
    whole, given, kind = training.rows, training.given, training.weight_kind
    if not whole.totals.events:
        return
    rows = whole.sample if whole.sample is not None and whole.sample.totals.events else whole

    def exponent(size: Size) -> Exponent:
        """Return the more precise of two: one outlier spoils NB's, and a few giants Poisson's."""
        try:
            both = [estimate_exponent(rows, terms, size, kind, theta) for theta in (np.inf, None)]
        except ValueError:  # Rounding hides the estimates, so nothing is plain.
            return Exponent()
        return min(both, key=lambda each: np.nan_to_num(each.error, nan=np.inf))

    offsets, weights, clues = whole.totals.offsets, whole.totals.weights, training.clues
    exposed = offsets.high > offsets.low
    terms = training.schema.slots()
    trend = _trend(rows, coef, False) if exposed else 0
    # A predictor that follows the size can hide a trend, so odd input is always looked into.
    cheap = len(terms) <= _FEW_TERMS
    surely_rate = clues is not None and clues.whole_products and not clues.whole_y
    if asked in ("auto", "exposure") and clues is not None and not surely_rate:
        if kind == "exposure" and exposed and (cheap or trend > 0):
            _refuse_counts(exponent(_weight_of_rates_as_size))
        elif weights.high > weights.low and (
            (cheap and not exposed) or _trend(rows, coef, True) > 0
        ):
            _refuse_counts(exponent(_weight_as_size))
    if exposed and whole.totals.fractions and (cheap or trend < 0):
        found = exponent(exposure_as_size)
        if found.estimate < min(0.25 + 2 * found.error, 0.5) and found.falls_below(1):
            counts = "y times the weight that carries its exposure" if kind == "exposure" else "y"
            raise ValueError(
                f"{counts} looks like a rate already: it has fractions, and does not grow with "
                f"{_name(given)} ({found}). Divide by the exposure only once: exposure= and "
                "ExposureRegressor take counts as y."
            )
    if trend > 0 and (found := exponent(exposure_as_size)).exceeds(2):
        warn(
            f"The counts grow far faster than {_name(given)}: {found}, where an exposure has 1. "
            "If it is a logarithm, pass the population or time itself as exposure=, or its natural "
            "logarithm as offset=.",
            DataWarning,
        )
    if training.doubt:
        warn(training.doubt, DataWarning)


def _name(given: dict[str, str | None]) -> str:
    roles = [role for role in given if role != "sample_weight"]
    names = [f"the {r} column {given[r]!r}" if given[r] else f"the {r}" for r in roles]
    return " and ".join(names) or "the exposure"


def _refuse_counts(found: Exponent) -> None:
    if abs(found.estimate - 1) < 0.5 and found.exceeds(0):
        raise ValueError(
            f"y grows in step with sample_weight ({found}), which can mean two things. If the "
            "weights are an exposure, such as a population or a time, weighting the counts would "
            "give a wrong model: call fit(X, y, exposure=weights), or name the column with "
            "exposure= on the estimator. If they are weights that happen to rise with y, as "
            "recency weights do in a growing series, set weight_kind='prior', or 'frequency' for "
            "repeated rows."
        )
