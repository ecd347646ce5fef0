"""Decide what ``sample_weight`` stands for."""

from dataclasses import astuple

import numpy as np

from .._backends.rows import Span
from .._records import record
from .._typing import Array
from .._warnings import rounded

WEIGHT_KINDS = ("auto", "prior", "frequency", "exposure", "survey")
# Prior weights multiply the evidence, so weights that average this much are unlikely to be meant.
_LARGE_MEAN = 10.0
# The draws of a bootstrap average 1, or a little more where whole clusters are drawn.
_BOOTSTRAP_MEAN = 1.5


@record
class WeightClues:
    """Facts about y and the weights. Adding two joins their rows."""

    all_ones: bool
    whole_y: bool
    whole_where_events: bool
    whole_products: bool
    products_in_hundreds: bool
    whole_weights: bool
    total: float
    n_positive: int
    n_zero: int

    @staticmethod
    def of(y: Array, weight: Array, every_weight: Array) -> "WeightClues":
        """Read the clues from the rows that are kept, and count the zeros among all weights."""
        products = y * weight
        nearest = np.round(products)
        # Allow for rates held in single precision, but never so much that any number would pass.
        slack = np.minimum(1e-6 * products, 0.02)
        whole = bool(((np.abs(products - nearest) <= slack) & (products < 1e12)).all())
        hundreds = np.abs(products - 100 * np.round(products / 100)) <= np.minimum(
            1e-6 * products, 2
        )
        whole_y = bool((y == np.round(y)).all())
        return WeightClues(
            bool((weight == 1).all()),
            whole_y,
            whole_y and bool(((weight == np.round(weight)) | (y == 0)).all()),
            whole,
            bool((hundreds & (products < 1e14)).all()),
            bool((weight == np.round(weight)).all()),
            float(weight.sum()),
            len(weight),
            int(np.count_nonzero(every_weight == 0)),
        )

    def __add__(self, other: "WeightClues") -> "WeightClues":
        pairs = zip(astuple(self), astuple(other), strict=True)
        return WeightClues(*(a and b if isinstance(a, bool) else a + b for a, b in pairs))

    @property
    def are_bootstrap(self) -> bool:
        """Whether the weights count how often each row was drawn, as bagging's do."""
        mean = self.total / (self.n_positive + self.n_zero)
        return self.whole_weights and self.n_zero > 0 and mean <= _BOOTSTRAP_MEAN


def refuse_twice(log_weights: Span, log_ratios: Span) -> None:
    """Raise if weights vary, and are a multiple of the exposure: their ratios to it are equal."""
    if log_weights.high - log_weights.low > 1e-3 and log_ratios.high - log_ratios.low < 1e-5:
        raise ValueError(
            "The exposure is given twice: sample_weight is the exposure again, or a multiple of "
            "it. The model allows for the exposure already, so leave sample_weight out. If those "
            "weights are meant, set weight_kind='prior' on one of this package's regressors."
        )


def _refuse_large(clues: WeightClues, exposed: bool) -> None:
    """Raise if weights that would be read as prior are too large to be meant so."""
    mean = clues.total / clues.n_positive
    if mean < _LARGE_MEAN:
        return
    as_exposure = (
        "- Part of the exposure: multiply the exposure by them, and leave sample_weight out.\n"
        if exposed
        else "- An exposure such as person-years, so that counts grow in step with sample_weight: "
        "fit(X, y, exposure=weights), or name its column with exposure= on the estimator. If y is "
        "a rate already, set weight_kind='exposure'.\n"
    )
    raise ValueError(
        f"sample_weight averages {rounded(mean, 3)}. Read as prior weights, that would count each "
        "row as that many, and shrink every error. Say what the weights are:\n"
        f"{as_exposure}"
        "- The number of repeated rows: set weight_kind='frequency'.\n"
        "- Sampling weights of a survey: set weight_kind='survey'.\n"
        "- Precisions, as R's weights= are: set weight_kind='prior'."
    )


def read_weights(kind: str, clues: WeightClues | None, exposed: bool) -> tuple[str, str]:
    """Return the kind of the weights, and a warning if that reading is in doubt.

    There are no clues if there are no weights.
    """
    if kind == "exposure" and exposed:
        raise ValueError(
            "The exposure is given twice: as sample_weight (weight_kind='exposure') and as an "
            "exposure or offset. Keep one."
        )
    if kind == "exposure" and clues is None:
        raise ValueError("weight_kind='exposure' needs the exposure, but sample_weight is missing.")
    if kind != "auto":
        return kind, ""
    if clues is None or clues.all_ones:
        return "prior", ""
    if exposed:
        _refuse_large(clues, exposed)
        return "prior", ""
    if clues.products_in_hundreds and not clues.whole_where_events:
        raise ValueError(
            "y times sample_weight is a multiple of 100 in every row, so y looks like a rate per "
            "100, 1,000 or 100,000. Divide y by that number to make it a rate per unit of "
            "exposure, or set weight_kind to say how the weights are meant."
        )
    if clues.whole_products and not clues.whole_where_events:
        return "exposure", ""
    if clues.whole_y or clues.are_bootstrap:
        _refuse_large(clues, exposed)
    if clues.are_bootstrap:
        return "prior", ""
    if clues.whole_y:
        return "prior", (
            "sample_weight was read as prior weights (R's weights=), since y holds whole counts. "
            "It is not an exposure. If it is a population or a time at risk, pass it as exposure= "
            "instead, or fit y / exposure with weight_kind='exposure'. To keep this reading, set "
            "weight_kind='prior', or 'frequency' if each row stands for repeated rows."
        )
    return "exposure", (
        "sample_weight was read as an exposure and y as a rate, since y has fractions, although "
        "y times sample_weight is not whole. If y is a rate per 100 or 100,000, divide it by that "
        "first. To keep this reading, set weight_kind='exposure'. "
        "For R's weights= set weight_kind='prior', and for repeated rows 'frequency'."
    )
