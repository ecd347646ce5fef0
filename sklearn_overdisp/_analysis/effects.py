"""What the model predicts when the user's columns change, through any steps of a pipeline."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from .._inference.delta import moved_beyond_the_data, weighted_mean
from .._inference.fitted import Fitted, NewRows
from .._inference.results import critical_value, noted
from .._reporting.explain import cautions
from .._typing import Array
from .inputs import Inputs

# An average keeps its robust error if less than this share of its variance is unknown.
_NEGLIGIBLE = 0.01
_NOT_DETERMINED = "A value is NaN if it rests on a term that is separated or dropped."


class Averager:
    """Averages of the expected count over the training rows, each with its gradient.

    There is one for each group of the column ``by``. A rate is the events over the exposure.
    """

    def __init__(self, inputs: Inputs, rate: bool, by: int | None = None) -> None:
        self.bound = bound = inputs.bound
        weights = {None: bound.weight}
        if by is not None:
            levels, codes = inputs.levels(by)
            weights = {level: bound.weight * (codes == k) for k, level in enumerate(levels)}
        size = np.exp(bound.offset) if rate else np.ones(len(bound.y))
        self.shares = {group: weight / (weight @ size) for group, weight in weights.items()}
        self._training = bound.design(bound.X)

    def __call__(self, rows: NewRows, factor: Any = 1.0) -> Array:
        """Return a row for each group: the average over altered rows, and then its gradient."""
        fitted = self.bound.fitted
        with np.errstate(over="ignore", invalid="ignore"):
            beyond = moved_beyond_the_data(fitted, self._training, rows)
            return np.array(
                [
                    weighted_mean(fitted, rows, factor * share)
                    + (np.nan if share[beyond].any() else 0)
                    for share in self.shares.values()
                ]
            )

    def unknown(self) -> Array:
        """Return the result for a column that has no effect to state."""
        return np.full((len(self.shares), 1 + len(self.bound.fitted.covariance.matrix)), np.nan)


def _estimates(
    fitted: Fitted, results: list[Array], confidence: float
) -> tuple[Array, Array, float]:
    """Return the values and errors in results of an `Averager`, and the intervals' multiplier."""
    stacked = np.reshape(results, (-1, 1 + len(fitted.covariance.matrix)))
    reach = critical_value(confidence, fitted.test_df) + fitted.penalty.blank
    return stacked[:, 0], fitted.covariance.errors(stacked[:, 1:], _NEGLIGIBLE), reach


def _notes(fitted: Fitted, undetermined: bool) -> list[str]:
    return [fitted.penalty.refusal, _NOT_DETERMINED * undetermined, *cautions(fitted)]


def _effects_of(inputs: Inputs, j: int, average: Averager) -> dict[str, Array]:
    """Return one column's effects, by name."""
    bound, name = inputs.bound, inputs.names[j]
    if j in inputs.tied:
        raise ValueError(inputs.tied[j])
    if inputs.is_smooth(j):
        if not inputs.is_indicator(j):
            return {name: np.sum([average(*each) for each in inputs.slope(j)], 0)}
        low, high = (average(bound.encode(X)) for _, X in inputs.settings(bound.X, j, [0, 1]))
        return {name: high - low}
    at = {level: average(bound.encode(X)) for level, X in inputs.settings(bound.X, j)}
    base = at.pop(list(at)[inputs.reference(j, list(at))])
    return {f"{name}[{level}]": each - base for level, each in at.items()}


def marginal_effects(
    inputs: Inputs, columns: Any, by: Any, confidence: float, rate: bool
) -> pd.DataFrame:
    """Average each column's effect on the expected count, over all rows or within groups."""
    bound, fitted = inputs.bound, inputs.bound.fitted
    keys = [columns] if isinstance(columns, str | int | np.integer) else columns
    chosen = list(inputs.slots) if keys is None else [inputs.find(key, "columns") for key in keys]
    by = None if by is None else inputs.find(by, "by", varied=False)
    average, notes, undetermined = Averager(inputs, rate, by), [], False
    found: dict[str, Array] = {}
    for j in chosen:
        name = inputs.names[j]
        bound.say(f"marginal effect of {name}")
        try:
            effects = _effects_of(inputs, j, average)
        except ValueError as refusal:
            if keys is not None:
                raise
            found[name] = average.unknown()
            notes.append(str(refusal))
            continue
        found |= effects
        undetermined |= any(np.isnan(each[:, 0]).any() for each in effects.values())
        if name in effects and inputs.is_indicator(j):
            notes.append(f"The effect of {name} is the difference between 1 and 0.")
    effect, error, reach = _estimates(fitted, list(found.values()), confidence)
    index = pd.Index(list(found), name="term")
    if by is not None:
        groups = list(average.shares)
        index = pd.MultiIndex.from_product([index, groups], names=["term", inputs.names[by]])
    with np.errstate(divide="ignore", invalid="ignore"):
        statistic = effect / error + 0 * reach
    table = {
        "effect": effect,
        "ci_lower": effect - reach * error,
        "ci_upper": effect + reach * error,
        "std_err": error,
        "statistic": statistic,
        "p_value": 2 * stats.t.sf(np.abs(statistic), fitted.test_df),
    }
    return noted(pd.DataFrame(table, index), *_notes(fitted, undetermined), *notes)


def adjusted_predictions(
    inputs: Inputs, column: Any, values: Any, by: Any, confidence: float, rate: bool
) -> pd.DataFrame:
    """Average the expected count over all rows, with one or two columns set to each value."""
    bound, fitted, average = inputs.bound, inputs.bound.fitted, Averager(inputs, rate)
    column, by = (by, None) if column is None else (column, by)
    if column is None:
        results, index = [average(bound.encode(bound.X))], pd.Index(["all rows"])
    else:
        j, k = inputs.find(column, "column"), None if by is None else inputs.find(by, "by")
        if j == k:
            raise ValueError("by must be another column than the one that varies.")
        groups = (
            [(None, bound.X)] if k is None else inputs.settings(bound.X, k, inputs.levels(k)[0])
        )
        found = {
            (group, value): average(bound.encode(Z))
            for group, X in groups
            for value, Z in inputs.settings(X, j, values)
        }
        results, index = list(found.values()), pd.Index([v for _, v in found], name=inputs.names[j])
        if k is not None:
            index = pd.MultiIndex.from_tuples(list(found), names=[inputs.names[k], index.name])
    mean, error, reach = _estimates(fitted, results, confidence)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        factor = np.exp(reach * error / mean)
    table = {
        "prediction": mean,
        "ci_lower": mean / factor,
        "ci_upper": mean * factor,
        "std_err": error,
    }
    return noted(pd.DataFrame(table, index), *_notes(fitted, bool(np.isnan(mean).any())))
