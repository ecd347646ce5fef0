"""What the model predicts when the user's columns change, through any steps of a pipeline."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from .._inference.delta import diverging_rows, is_determined, moved_beyond_the_data, weighted_mean
from .._inference.fitted import Fitted, NewRows
from .._inference.predictions import check_range
from .._inference.results import check_at, critical_value, noted
from .._reporting.explain import cautions
from .._typing import Array, Data
from .inputs import Inputs

# An average keeps its robust error if less than this share of its variance is unknown.
_NEGLIGIBLE = 0.01
_POPULATION = "These are for the population: averages over all groups, not for a given one."
_NOT_DETERMINED = "A value is NaN if it rests on a term that is separated or dropped."
_RATIOS = (
    "Each effect is a ratio of average predictions: to the reference level, or for one unit more."
)


class Averager:
    """Averages of the expected count over the training rows, each with its gradient.

    There is one for each group of the column ``by``. A rate is the events over the exposure.
    """

    def __init__(self, inputs: Inputs, rate: bool, by: int | None = None) -> None:
        self.study = study = inputs.study
        weights = {None: study.weight}
        if by is not None:
            levels, codes = inputs.levels(by)
            weights = {level: study.weight * (codes == k) for k, level in enumerate(levels)}
        self.shares = {group: weight / weight.sum() for group, weight in weights.items()}
        self._rate = rate
        self._training = study.design(study.X)

    def __call__(self, rows: NewRows, factor: Any = 1.0) -> Array:
        """Return a row for each group: the average over altered rows, and then its gradient."""
        fitted = self.study.fitted
        with np.errstate(over="ignore", invalid="ignore"):
            size = np.exp(rows.offset) if self._rate and rows.offset is not None else None
            beyond = moved_beyond_the_data(fitted, self._training, rows)
            return np.array(
                [
                    weighted_mean(
                        fitted, rows, factor * share / (1.0 if size is None else share @ size)
                    )
                    + (np.nan if share[beyond].any() else 0)
                    for share in self.shares.values()
                ]
            )

    def limit(self, rows: NewRows) -> Array:
        """Return the averages where the separated rows' means are 0. They have no gradient."""
        fitted = self.study.fitted
        finite = ~diverging_rows(fitted, rows.design.load(), 0)
        means = np.exp(fitted.log_mean(rows)) * finite
        size = (
            np.exp(rows.offset) if self._rate and rows.offset is not None else np.ones(len(means))
        )
        return np.array([share @ means / (share @ size) for share in self.shares.values()])

    def unknown(self) -> Array:
        """Return the result for a column that has no effect to state."""
        return np.full((len(self.shares), 1 + len(self.study.fitted.covariance.matrix)), np.nan)


def _estimates(
    fitted: Fitted, results: list[Array], confidence: float, df: Any
) -> tuple[Array, Array, Array, Any]:
    """Return an `Averager`'s values, errors and textbook errors, and the intervals' multiplier."""
    stacked = np.reshape(results, (-1, 1 + len(fitted.covariance.matrix)))
    critical_value(confidence, np.inf)
    reach = stats.t.isf((1 - confidence) / 2, df) + fitted.penalty.blank
    error, textbook = (
        f.covariance.errors(stacked[:, 1:], _NEGLIGIBLE) for f in (fitted, fitted.textbook)
    )
    return stacked[:, 0], error, textbook, reach


def _notes(fitted: Fitted, undetermined: bool) -> list[str]:
    return [
        fitted.penalty.refusal,
        _POPULATION * (fitted.groups is not None),
        _NOT_DETERMINED * undetermined,
        *cautions(fitted),
    ]


def _compared(new: Array, base: Array, ratio: bool) -> Array:
    """Return the difference of two averages, or the log of their ratio, with its gradient."""
    if not ratio:
        return new - base
    with np.errstate(divide="ignore", invalid="ignore"):
        result = new / new[:, :1] - base / base[:, :1]
        result[:, 0] = np.log(new[:, 0] / base[:, 0])
    return np.asarray(result)


def _effects_of(
    inputs: Inputs, j: int, average: Averager, X: Data, ratio: bool
) -> dict[str, Array]:
    """Return one column's effects, by name."""
    study, name = inputs.study, inputs.names[j]
    if j in inputs.tied:
        raise ValueError(inputs.tied[j])
    if not inputs.is_continuous(j):
        at = {level: average(study.encode(Z)) for level, Z in inputs.settings(X, j)}
        base = at.pop(list(at)[inputs.reference(j, list(at))])
        return {f"{name}[{level}]": _compared(each, base, ratio) for level, each in at.items()}
    if inputs.is_indicator(j):
        low, high = (average(study.encode(Z)) for _, Z in inputs.settings(X, j, [0, 1]))
    elif ratio:
        low, high = (average(inputs.shifted(X, j, step)) for step in (0.0, 1.0))
    else:
        return {name: np.sum([average(*each) for each in inputs.slope(X, j)], 0)}
    return {name: _compared(high, low, ratio)}


def _index(keys: list[tuple[Any, ...]], names: list[str]) -> pd.Index:
    if len(names) == 1:
        return pd.Index([key[0] for key in keys], name=names[0])
    return pd.MultiIndex.from_tuples(keys, names=names)


def marginal_effects(
    inputs: Inputs, columns: Any, by: Any, confidence: float, rate: bool, ratio: bool, at: Any
) -> pd.DataFrame:
    """Average each column's effect on the expected count, over all rows or within groups."""
    study, fitted, (fixed, grid) = inputs.study, inputs.study.fitted, inputs.grid(at)
    keys = [columns] if isinstance(columns, str | int | np.integer) else columns
    # A number has an effect at each of its own values, but a level has none.
    stuck = [j for j in fixed if not inputs.is_continuous(j) or inputs.is_indicator(j)]
    chosen = [j for j in inputs.slots if j not in stuck]
    if keys is not None:
        chosen = [inputs.find(key, "columns") for key in keys]
    by = None if by is None else inputs.find(by, "by", varied=False)
    if twice := [inputs.names[j] for j in fixed if j == by or (j in stuck and j in chosen)]:
        raise ValueError(f"at holds {twice[0]!r} fixed, so it cannot also be varied or grouped by.")
    average, notes, undetermined = Averager(inputs, rate, by), [], False
    found: dict[str, list[tuple[tuple[Any, ...], Array]]] = {}
    dfs: dict[str, float] = {}
    for j, (values, X) in ((j, each) for j in chosen for each in grid()):
        name = inputs.names[j]
        study.say(f"marginal effect of {name}")
        try:
            effects = _effects_of(inputs, j, average, X, ratio)
            undetermined |= any(np.isnan(each[:, 0]).any() for each in effects.values())
            if name in effects and inputs.is_indicator(j):
                notes.append(
                    f"The effect of {name} is the {'ratio' if ratio else 'difference'} between 1 "
                    "and 0."
                )
        except ValueError as refusal:
            if keys is not None:
                raise
            effects = {name: average.unknown()}
            notes.append(str(refusal))
        for term, each in effects.items():
            found.setdefault(term, []).append((values, each))
            # A difference scales with the overall level, which only the groups inform.
            dfs[term] = fitted.df_of(inputs.slots[j] + [0] * (not ratio))
    results = [each for rows in found.values() for _, each in rows]
    df = np.repeat([dfs[term] for term, rows in found.items() for _ in rows], len(average.shares))
    effect, error, textbook, reach = _estimates(fitted, results, confidence, df)
    groups = [()] if by is None else [(group,) for group in average.shares]
    index = _index(
        [
            (term, *values, *group)
            for term, rows in found.items()
            for values, _ in rows
            for group in groups
        ],
        ["term", *(inputs.names[j] for j in [*fixed, by] if j is not None)],
    )
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        statistic, back = effect / error + 0 * reach, np.exp if ratio else np.asarray
        table = {
            "effect": back(effect),
            "ci_lower": back(effect - reach * error),
            "ci_upper": back(effect + reach * error),
            "std_err": textbook * np.exp(effect) if ratio else textbook,
            "statistic": effect / textbook + 0 * reach,
            "p_value": 2 * stats.t.sf(np.abs(statistic), df),
        }
    notes += [_RATIOS] * ratio
    return noted(pd.DataFrame(table, index), *_notes(fitted, undetermined), *dict.fromkeys(notes))


def adjusted_predictions(
    inputs: Inputs, column: Any, values: Any, by: Any, confidence: float, rate: bool, at: Any
) -> pd.DataFrame:
    """Average the expected count over all rows, with some columns set to each value."""
    study, fitted, average = inputs.study, inputs.study.fitted, Averager(inputs, rate)
    column, by = (by, None) if column is None else (column, by)
    settings = dict(check_at(at))
    varied = [inputs.find(key, "at") for key in settings]
    for purpose, key in (("by", by), ("column", column)):
        if key is not None:
            if (j := inputs.find(key, purpose)) in varied:
                raise ValueError(f"{purpose} must be another column than the others that vary.")
            varied.append(j)
            own = inputs.levels(j)[0] if purpose == "by" else values
            settings[key] = inputs.default_values(j) if own is None else own
    keys, results = [], []
    for key, X in inputs.grid(settings)[1]():
        keys.append(key)
        rows = study.encode(X)
        results.append(average(rows))
        if not np.isnan(results[-1][0, 0]):
            check_range(fitted, study.table(X), rows)
        elif is_determined(fitted, rows.design.load()):
            results[-1][:, 0] = average.limit(rows)
    index = _index(keys, [inputs.names[j] for j in varied]) if varied else pd.Index(["all rows"])
    mean, error, textbook, reach = _estimates(
        fitted, results, confidence, fitted.df_of(slice(None))
    )
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        factor = np.exp(reach * error / mean)
    table = {
        "prediction": mean,
        "ci_lower": mean / factor,
        "ci_upper": mean * factor,
        "std_err": textbook,
    }
    return noted(pd.DataFrame(table, index), *_notes(fitted, bool(np.isnan(results).any())))
