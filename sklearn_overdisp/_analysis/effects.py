"""What the model predicts when the user's columns change, through any steps of a pipeline."""

from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._inference.fitted import Fitted
from .._inference.prediction.delta import compared, errors_of
from .._inference.tests.reference import BOUND, Reference, criticals, t_tests
from .._inference.tests.results import check_at, check_choice, critical_value, noted
from .._reporting.explain import cautions
from .._typing import Array
from .averages import Averager, RowAverager
from .balanced import BalancedAverager
from .inputs import Changes, Inputs

_POPULATION = "These are for the population: averages over all groups, not for a given one."
_BALANCED = (
    "These are least-squares means at an exposure of 1: numbers are at their means, and the levels "
    "of other factors count alike on the log scale."
)
_NOT_DETERMINED = (
    "A value or an interval is NaN if it rests on a term that is separated or dropped."
)
_RATIOS = (
    "Each effect is a ratio of average predictions: to the reference level, or for one unit more."
)


class Averaging(NamedTuple):
    """How predictions are averaged, and how the result is stated."""

    confidence: float
    rate: bool = False
    average: str = "rows"
    per: float = 1.0

    def averager(self, inputs: Inputs, by: int | None, for_ratios: bool = False) -> Averager:
        """Check these settings, and return what averages within each subgroup."""
        critical_value(self.confidence, np.inf)
        check_choice("average", self.average, ("rows", "balanced"))
        if not (isinstance(self.per, Real) and 0 < self.per < np.inf):
            raise ValueError(f"per must be a positive number, not {self.per!r}.")
        if self.average == "balanced":
            return BalancedAverager(inputs, by, for_ratios)
        if self.per != 1 and not self.rate:
            raise ValueError("per is the exposure that a rate is stated for. Set rate=True too.")
        return RowAverager(inputs, by, self.rate)

    def notes(self, fitted: Fitted, results: Array, ratio: bool = False) -> list[str]:
        """Return what a reader has to know of some averages, or of their ratios."""
        notes = [fitted.penalty.refusal]
        if self.average == "balanced":
            notes.append(_BALANCED + " They are for a typical group." * bool(fitted.groups))
        elif fitted.groups is not None:
            notes.append(_POPULATION)
        notes.append("" if ratio else fitted.effects.note)
        if self.per != 1:
            notes.append(f"Rates are per {self.per:,.10g} units of exposure.")
        return [*notes, _NOT_DETERMINED * bool(np.isnan(results).any()), *cautions(fitted)]


def _index(keys: list[tuple[Any, ...]], names: list[str]) -> pd.Index:
    if len(names) == 1:
        return pd.Index([key[0] for key in keys], name=names[0])
    return pd.MultiIndex.from_tuples(keys, names=names)


class Comparison(NamedTuple):
    """What an effect compares. By default: each level with the reference, or one unit more."""

    ratio: bool
    values: Any = None
    versus: Any = None

    @property
    def is_chosen(self) -> bool:
        """Whether the user has chosen the values."""
        return self.values is not None or self.versus is not None

    def effects(self, average: Averager, changes: Changes, j: int) -> dict[Any, Array]:
        """Return one column's effects: by value if those were chosen, and otherwise by name."""
        inputs = average.inputs
        name = average.inputs.names[j]
        if j in inputs.tied:
            raise ValueError(inputs.tied[j])
        if self.is_chosen or not inputs.is_continuous(j):
            return self._against_one_value(average, changes, j)
        if inputs.is_indicator(j):
            low, high = average.with_limits(changes, j, inputs.settings(j, [0, 1]))
            return {name: compared(high, low, self.ratio)}
        if j not in changes:  # A gap has no unit to add, and would count as no effect.
            average = average.among(inputs.has_value(j))
        if self.ratio:
            return {name: compared(average(changes, (j, 1.0)), average(changes), True)}
        return {name: _slope(average, changes, j)}

    def _against_one_value(self, average: Averager, changes: Changes, j: int) -> dict[Any, Array]:
        inputs = average.inputs
        name = average.inputs.names[j]
        versus = self.versus
        if versus is None and inputs.is_continuous(j):
            raise ValueError(f"Say which value of {name!r} to compare with, as versus=.")
        if versus is None:
            levels = inputs.levels(j)[0]
            versus = levels[inputs.reference(j, levels)]
        if pd.api.types.is_list_like(versus):
            raise ValueError(f"versus must be one value of {name!r}, not {versus!r}.")
        (base,), settings = inputs.settings(j, [versus]), inputs.settings(j, self.values)
        if self.values is None and not inputs.is_continuous(j):
            settings = [each for each in settings if each != base]
        first, *others = average.with_limits(changes, j, [base, *settings])
        return {
            setting.value if self.is_chosen else f"{name}[{setting.value}]": compared(
                first if setting == base else each, first, self.ratio
            )
            for setting, each in zip(settings, others, strict=True)
        }


def _slope(average: Averager, changes: Changes, j: int) -> Array:
    name = average.inputs.names[j]
    if not average.fitted.schema.has_slope(name):
        raise ValueError(
            f"The formula jumps as {name!r} changes, so it has no slope. Use ratio=True for the "
            "effect of one unit more, or adjusted_predictions."
        )
    try:
        return average.slope(changes, j)
    except ValueError as error:
        raise ValueError(
            f"{name!r} has no slope at the edge of its range, as with the root of 0. Use "
            "ratio=True for the effect of one unit more."
        ) from error


def _interaction_p_value(fitted: Fitted, log_ratios: Array, reference: Reference) -> float:
    """Return the p-value of Wald's test that some subgroups' ratios are all the same."""
    differences = log_ratios[1:] - log_ratios[0]
    if (
        reference.no_test
        or not len(differences)
        or np.isnan(errors_of(fitted, differences)[0]).any()
    ):
        return np.nan
    gradients = differences[:, 1:]
    values, vectors = np.linalg.eigh(gradients @ fitted.covariance.matrix @ gradients.T)
    kept = values > 1e-9 * values.max()
    statistic = ((differences[:, 0] @ vectors[:, kept]) ** 2 / values[kept]).sum()
    return reference.wald_test(statistic, int(kept.sum())).p_value if kept.any() else np.nan


class _Effect(NamedTuple):
    """One effect in every subgroup."""

    column: int
    at: tuple[Any, ...]
    results: Array
    rows: Any
    """Those that it is averaged over, or True for all."""


def _find_effects(
    average: Averager, comparison: Comparison, columns: Any, at: Any
) -> tuple[dict[Any, list[_Effect]], list[str]]:
    """Return the effects by name, and notes on them. A column that is named may raise."""
    inputs = average.inputs
    fixed, grid = inputs.grid(at)
    # A number has an effect at each of its own values, but a level has none.
    stuck = [
        j
        for j in fixed
        if comparison.is_chosen or not inputs.is_continuous(j) or inputs.is_indicator(j)
    ]
    keys = [columns] if isinstance(columns, str | int | np.integer) else columns
    if comparison.is_chosen and len(keys or ()) != 1:
        raise ValueError("values and versus belong to one column. Name it.")
    chosen = [j for j in inputs.main if j not in stuck]
    if keys is not None:
        chosen = [inputs.find(key, "columns") for key in keys]
    if twice := [inputs.names[j] for j in fixed if j == average.by or (j in stuck and j in chosen)]:
        raise ValueError(f"at holds {twice[0]!r} fixed, so it cannot also be varied or grouped by.")
    found: dict[Any, list[_Effect]] = {}
    notes = []
    for j, changes in ((j, each) for j in chosen for each in grid):
        name = inputs.names[j]
        inputs.study.say(f"marginal effect of {name}")
        rows: Any = True
        try:
            effects = comparison.effects(average, changes, j)
            if name in effects and inputs.is_indicator(j):
                kind = "ratio" if comparison.ratio else "difference"
                notes.append(f"The effect of {name} is the {kind} between 1 and 0.")
            elif name in effects and j not in changes and not inputs.has_value(j).all():
                rows = inputs.has_value(j)
                notes.append(f"The effect of {name} is for the rows that have it, if any do.")
        except ValueError as refusal:
            if keys is not None:
                raise
            effects = {name: average.unknown()}
            notes.append(str(refusal))
        values = tuple(setting.value for setting in changes.values())
        for term, results in effects.items():
            found.setdefault(term, []).append(_Effect(j, values, results, rows))
    if not found:
        raise ValueError("There is no effect to state: no column has two values to compare.")
    return found, notes


def _subgroup_columns(
    average: Averager, effects: list[_Effect]
) -> tuple[dict[str, Any], list[str]]:
    """Return each subgroup's size and events, and the test that the ratios differ."""
    inputs, study, by = average.inputs, average.study, average.by
    assert by is not None
    p_values, notes = [], []
    for effect in effects:
        shared = np.intersect1d(inputs.slots[effect.column], inputs.slots.get(by, [])).astype(int)
        if len(shared) and effect.column != by:
            reference = average.fitted.reference(shared)
            p_values.append(_interaction_p_value(average.fitted, effect.results, reference))
            continue
        p_values.append(np.nan)
        if effect.column != by:
            notes.append(
                f"The model has no interaction of {inputs.names[effect.column]} with "
                f"{inputs.names[by]}, so it cannot show whether those ratios differ. Add one."
            )
    members = np.array(list(average.members.values()))
    repeats = study.repeats if average.fitted.weight_kind == "frequency" else np.ones(len(study.y))
    counted = [members & each.rows for each in effects]
    columns = {
        "n": np.concatenate([each @ repeats for each in counted]),
        "events": np.concatenate([each @ (repeats * study.y) for each in counted]),
        "p_interaction": np.repeat(p_values, len(members)),
    }
    return columns, notes


def marginal_effects(
    inputs: Inputs, columns: Any, by: Any, at: Any, comparison: Comparison, averaging: Averaging
) -> pd.DataFrame:
    """Average each column's effect on the expected count, over all rows or within subgroups."""
    if isinstance(by, list | tuple):
        return _by_several(inputs, columns, by, at, comparison, averaging)
    fitted, ratio = inputs.study.fitted, comparison.ratio
    by = None if by is None else inputs.find(by, "by", varied=False)
    average = averaging.averager(inputs, by, ratio)
    found, notes = _find_effects(average, comparison, columns, at)
    effects = [each for own in found.values() for each in own]
    results = np.vstack([each.results for each in effects]) * (1.0 if ratio else averaging.per)
    # A difference scales with the overall level, which only the groups inform.
    used = [inputs.slots[each.column] + [0] * (not ratio) for each in effects]
    references = [each for each in map(fitted.reference, used) for _ in average.members]
    reach = criticals(references, averaging.confidence)
    effect = results[:, 0]
    is_bound = [each.no_interval == BOUND for each in references]
    (error, textbook) = np.where(is_bound, np.nan, errors_of(fitted, results))
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        back = np.exp if ratio else np.asarray
        table = {
            "effect": back(effect),
            "ci_lower": back(effect - reach * error),
            "ci_upper": back(effect + reach * error),
            "std_err": textbook * np.exp(effect) if ratio else textbook,
        }
    table |= t_tests(references, effect, (error, textbook))
    if ratio and by is not None:
        more, remarks = _subgroup_columns(average, effects)
        table |= more
        notes += remarks
    name = inputs.names[effects[0].column]
    if comparison.is_chosen:
        other = "its reference level" if comparison.versus is None else comparison.versus
        notes.append(f"Each is a {'ratio' if ratio else 'difference'} against {name} at {other}.")
    elif ratio:
        notes.append(_RATIOS)
    subgroups = [()] if by is None else [(level,) for level in average.members]
    keys = [(t, *each.at, *g) for t, own in found.items() for each in own for g in subgroups]
    others = [inputs.names[j] for j in (*inputs.grid(at)[0], by) if j is not None]
    index = _index(keys, [name if comparison.is_chosen else "term", *others])
    result = noted(pd.DataFrame(table, index), *averaging.notes(fitted, results, ratio), *notes)
    result.attrs["ratio"] = bool(ratio)
    return result


def _by_several(inputs: Inputs, columns: Any, by: Any, at: Any, *settings: Any) -> pd.DataFrame:
    """Stack the subgroups of several columns, each in turn."""
    tables = [marginal_effects(inputs, columns, key, at, *settings) for key in by]
    if not tables:
        raise ValueError("by needs at least one column.")
    keys = [(*key[:-1], t.index.names[-1], key[-1]) for t in tables for key in t.index]
    names = [*tables[0].index.names[:-1], "subgroup", "level"]
    index = pd.MultiIndex.from_frame(pd.DataFrame(keys, columns=names, dtype=object))
    notes = (table.attrs.get("note", "") for table in tables)
    result = noted(pd.DataFrame(np.vstack(tables), index, tables[0].columns), *notes)
    result.attrs["ratio"] = tables[0].attrs["ratio"]
    return result


def adjusted_predictions(
    inputs: Inputs, column: Any, values: Any, by: Any, at: Any, averaging: Averaging
) -> pd.DataFrame:
    """Average the expected count with some columns set to each value, within any subgroups."""
    fitted = inputs.study.fitted
    fixed, grid = inputs.grid(check_at(at))
    by = None if by is None else inputs.find(by, "by", varied=False)
    j = None if column is None else inputs.find(column, "column")
    shown = [each for each in (*fixed, by, j) if each is not None]
    if len(set(shown)) < len(shown):
        raise ValueError("column, by and at must each name another column than the others.")
    average = averaging.averager(inputs, by)
    keys, blocks = [], []
    for changes in grid:
        if j is None:
            steps = [changes]
            block = np.array([average.or_limit(changes, average(changes))])
        else:
            settings = inputs.settings(j, values)
            steps = [changes | {j: setting} for setting in settings]
            block = np.array(average.with_limits(changes, j, settings))
        if not np.isnan(block).any() and (values is not None or fixed):
            for k in {block[:, 0, 0].argmin(), block[:, 0, 0].argmax()}:
                average.check_range(steps[k])
        blocks.append(block.swapaxes(0, 1).reshape(-1, block.shape[2]))
        held = [setting.value for setting in changes.values()]
        for level in average.members:
            subgroup = [] if by is None else [level]
            keys += [(*held, *subgroup, *([] if j is None else [s[j].value])) for s in steps]
    results = np.vstack(blocks) * averaging.per
    mean = results[:, 0]
    (error, textbook) = errors_of(fitted, results)
    reach = fitted.reference(slice(None)).critical(averaging.confidence)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        factor = np.exp(reach * error / mean)
    table = {
        "prediction": mean,
        "ci_lower": mean / factor,
        "ci_upper": mean * factor,
        "std_err": textbook,
    }
    index = _index(keys, [inputs.names[k] for k in shown]) if shown else pd.Index(["all rows"])
    return noted(pd.DataFrame(table, index), *averaging.notes(fitted, results))
