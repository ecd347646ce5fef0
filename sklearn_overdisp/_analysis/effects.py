"""What the model predicts when the user's columns change, through any steps of a pipeline."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from .._caching import cached_property
from .._data.columns import read_table
from .._data.frames import with_column, with_rows_of
from .._data.headers import find_column
from .._data.levels import find_level
from .._data.series import Coded
from .._fitting.rank import judge_rank
from .._inference.fitted import NewRows
from .._inference.results import critical_value, noted
from .._inference.tables import PENALISED
from .._typing import Array, Data, Indices
from .binding import Bound

_MOST_VALUES = 50


class Inputs:
    """The columns of the user's X, and the terms that each one reaches."""

    def __init__(self, bound: Bound) -> None:
        self.bound, self.table = bound, read_table(bound.X)
        self.names = self.table.names

    @cached_property
    def slots(self) -> dict[int, list[int]]:
        """The slots that depend on each column, for the columns that have any."""
        bound, schema = self.bound, self.bound.fitted.schema
        if not bound.chain.stages:
            at = schema.locate(self.table)
            return {at[j]: slots for j, slots in schema.column_slots.items() if slots}
        # Steps do not say which columns they use, but shuffling a column shows it.
        rng, found = np.random.default_rng(0), {}
        probe, order = rng.uniform(1, 2, len(bound.y)), rng.permutation(len(bound.y))
        rolled = np.empty_like(order)
        rolled[order] = np.roll(order, 1)
        before = bound.encode(bound.X).design.load().tdot(probe)
        for j in range(len(self.names)):
            after = bound.encode(with_rows_of(bound.X, j, rolled)).design.load().tdot(probe)
            moved = ~np.isclose(after, before, rtol=1e-13, atol=0)
            if slots := [slot for slot in schema.terms() if moved[slot]]:
                found[j] = slots
        return found

    def groups(self) -> dict[str, list[int]]:
        """Return the slots of each column; or of each of the model's own, if steps mix them."""
        listed = [slot for slots in self.slots.values() for slot in slots]
        if len(set(listed)) == len(listed):
            return {self.names[j]: slots for j, slots in self.slots.items()}
        schema = self.bound.fitted.schema
        return {schema.names[j]: slots for j, slots in schema.column_slots.items() if slots}

    def find(self, key: Any, purpose: str, predictor: bool = True) -> int:
        """Return the position of a column that the user names."""
        j = find_column(key, self.names, self.table.named, purpose)
        if predictor and j not in self.slots:
            raise ValueError(f"{purpose} names {self.names[j]!r}, which is not a predictor.")
        return j

    def _step(self, j: int) -> Array:
        """Return a small change for each row: smaller near zero, if a step may take logs."""
        column = self.table.column(j).astype(float)
        size = np.full(len(column), np.nanstd(column) or 1.0)
        if self.bound.chain.transforms and np.nanmin(column) >= 0 < np.nanmax(column):
            size = np.fmin(size, np.maximum(column, column[column > 0].min()))
        return 1e-5 * size

    def _shifted(self, j: int, by: Array) -> NewRows:
        values = self.table.column(j).astype(float) + by
        return self.bound.encode(with_column(self.bound.X, j, values))

    @cached_property
    def _ties(self) -> Array:
        """The relations among the columns that left some terms out, on a common scale."""
        bound, part = self.bound, self.bound.fitted.parts[0]
        null = judge_rank(bound.rows, part.terms).null if len(part.aliased) else part.flat[:, :0]
        if not null.size:
            return null
        sizes = abs(bound.encode(bound.X).design.load().to_sparse()).mean(axis=0) @ np.abs(null)
        return null / np.where(sizes > 0, sizes, 1.0)

    def average(self, rows: NewRows, weight: Array, rate: bool, columns: list[int]) -> Array:
        """Return a weighted sum of the means, its gradient, and how far the rows break each tie.

        A tie counts only if it left out a term of the columns that were changed.
        """
        fitted = self.bound.fitted
        with np.errstate(over="ignore", invalid="ignore"):
            result = fitted.weighted_mean(rows._replace(offset=None) if rate else rows, weight)
        changed = [slot for j in columns for slot in self.slots[j]]
        if not np.isin(changed, fitted.parts[0].aliased).any():
            return np.append(result, np.zeros(self._ties.shape[1]))
        return np.append(result, rows.design.load().tdot(weight) @ self._ties)

    def is_smooth(self, j: int) -> bool:
        """Tell whether a column is a quantity, rather than levels or numbers that a step bins."""
        if isinstance(self.table.column(j), Coded):
            return False
        if not self.bound.chain.transforms:
            return True
        probe = np.random.default_rng(0).uniform(1, 2, self.bound.rows.layout.n_slots)
        probe[np.setdiff1d(np.arange(len(probe)), self.slots[j])] = 0.0
        try:
            a, b, c = (
                self._shifted(j, k * self._step(j)).design.load().dot(probe) for k in range(3)
            )
        except ValueError:  # An encoder that knows only the training values.
            return False
        return bool(np.abs(a - 2 * b + c).sum() < 0.1 * np.abs(b - a).sum())

    def levels(self, j: int) -> tuple[list[Any], Indices]:
        """Return a column's distinct values in order, and each row's position among them."""
        column, schema = self.table.column(j), self.bound.fitted.schema
        if not isinstance(column, Coded):
            codes, values = pd.factorize(column, sort=True)
            if len(values) > _MOST_VALUES:
                raise ValueError(
                    f"Column {self.names[j]!r} would be used as groups here, but has "
                    f"{len(values):,} different numbers. Cut it into a few bands first."
                )
            return values.tolist(), codes
        present = np.unique(column.codes[column.codes >= 0]).tolist()
        if column.kind != "category":
            present.sort(key=lambda code: column.levels[code])
        own = {schema.names[k]: levels for k, levels in schema.levels.items()}.get(
            self.names[j], []
        )
        if set(own) == {column.levels[code] for code in present}:
            present.sort(key=lambda code: own.index(column.levels[code]))
        recode = np.full(len(column.levels) + 1, -1)
        recode[present] = np.arange(len(present))
        return [column.levels[code] for code in present], recode[column.codes]

    def reference(self, j: int, levels: list[Any]) -> int:
        """Return the position of the level that the others are compared with."""
        schema = self.bound.fitted.schema
        for k, known in schema.levels.items():
            if schema.names[k] == self.names[j] and known == levels:
                return schema.references[k]
        return 0

    def settings(self, X: Data, j: int, values: Any = None) -> Iterator[tuple[Any, Data]]:
        """Yield values of a column, each with a copy of X that has it in every row."""
        column, n_rows = self.table.column(j), len(self.bound.y)
        if not isinstance(column, Coded) and (values is not None or self.is_smooth(j)):
            if values is None:
                values = np.unique(column[~np.isnan(column)])
                values = values if len(values) <= 10 else np.linspace(values[0], values[-1], 25)
            for value in np.asarray(values, dtype=float).ravel():
                yield float(value), with_column(X, j, np.full(n_rows, value))
            return
        levels, codes = self.levels(j)
        wanted = levels if values is None else [values] if isinstance(values, str) else values
        for k in (find_level(level, levels, self.names[j]) for level in wanted):
            yield levels[k], with_rows_of(X, j, np.full(n_rows, np.argmax(codes == k)))

    def slope(self, j: int) -> list[tuple[NewRows, Array]]:
        """Return the rows and the factors of a central difference in a column."""
        step = self._step(j)
        return [(self._shifted(j, way * step), way / (2 * step)) for way in (1, -1)]


def _errors(bound: Bound, results: list[Array]) -> tuple[Array, Array]:
    """Return the values and delta-method errors in results of `Inputs.average`."""
    if not results:
        return np.empty(0), np.empty(0)
    covariance = bound.fitted.covariance
    values, gradients, ties = np.split(np.array(results), [1, 1 + len(covariance.matrix)], axis=1)
    errors = covariance.errors(gradients, 0.01)
    unknown = np.where((np.abs(ties) > 1e-7).any(axis=1), np.nan, 0.0)
    return values[:, 0] + unknown, errors + unknown


def marginal_effects(
    inputs: Inputs, columns: Any, by: Any, confidence: float, rate: bool
) -> pd.DataFrame:
    """Average each column's effect on the expected count, over all rows or within groups."""
    bound, fitted = inputs.bound, inputs.bound.fitted
    reach = critical_value(confidence, fitted.test_df) + (np.nan if fitted.alpha else 0.0)
    keys = [columns] if isinstance(columns, str | int | np.integer) else columns
    chosen = list(inputs.slots) if keys is None else [inputs.find(key, "columns") for key in keys]
    groups: dict[Any, Array] = {None: bound.weight}
    if by is not None:
        by = inputs.find(by, "by", predictor=False)
        levels, codes = inputs.levels(by)
        groups = {level: bound.weight * (codes == k) for k, level in enumerate(levels)}

    def averages(j: int, rows: NewRows, factor: Any = 1.0) -> Array:
        shares = (factor * weight / weight.sum() for weight in groups.values())
        return np.array([inputs.average(rows, share, rate, [j]) for share in shares])

    found: dict[str, Array] = {}
    for j in chosen:
        name = inputs.names[j]
        bound.say(f"marginal effect of {name}")
        if inputs.is_smooth(j):
            found[name] = np.sum([averages(j, *each) for each in inputs.slope(j)], 0)
            if np.isin(inputs.slots[j], fitted.parts[0].aliased).all():
                found[name] *= np.nan
            continue
        at = {level: averages(j, bound.encode(X)) for level, X in inputs.settings(bound.X, j)}
        base = at.pop(list(at)[inputs.reference(j, list(at))])
        found |= {f"{name}[{level}]": each - base for level, each in at.items()}
    effect, error = _errors(bound, [row for each in found.values() for row in each])
    index = pd.Index(list(found), name="term")
    if by is not None:
        index = pd.MultiIndex.from_product([index, list(groups)], names=["term", inputs.names[by]])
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
    return noted(pd.DataFrame(table, index), PENALISED if fitted.alpha else "")


def adjusted_predictions(
    inputs: Inputs, column: Any, values: Any, by: Any, confidence: float, rate: bool
) -> pd.DataFrame:
    """Average the expected count over all rows, with one or two columns set to each value."""
    bound, fitted = inputs.bound, inputs.bound.fitted
    reach = critical_value(confidence, fitted.test_df) + (np.nan if fitted.alpha else 0.0)
    column, by = (by, None) if column is None else (column, by)

    changed = [
        inputs.find(key, name) for name, key in (("column", column), ("by", by)) if key is not None
    ]

    def average(X: Data) -> Array:
        return inputs.average(bound.encode(X), bound.weight / bound.weight.sum(), rate, changed)

    if column is None:
        results, index = [average(bound.X)], pd.Index(["all rows"])
    else:
        j, k = changed[0], None if by is None else changed[1]
        if j == k:
            raise ValueError("by must be another column than the one that varies.")
        groups = (
            [(None, bound.X)] if k is None else inputs.settings(bound.X, k, inputs.levels(k)[0])
        )
        found = {(g, v): average(Z) for g, X in groups for v, Z in inputs.settings(X, j, values)}
        results, index = list(found.values()), pd.Index([v for _, v in found], name=inputs.names[j])
        if k is not None:
            index = pd.MultiIndex.from_tuples(list(found), names=[inputs.names[k], index.name])
    mean, error = _errors(bound, results)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        factor = np.exp(reach * error / mean)
    table = {
        "prediction": mean,
        "ci_lower": mean / factor,
        "ci_upper": mean * factor,
        "std_err": error,
    }
    return noted(pd.DataFrame(table, index), PENALISED if fitted.alpha else "")
