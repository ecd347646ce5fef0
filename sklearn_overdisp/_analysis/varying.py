"""For the report: effects that no single coefficient states, at representative values."""

import math
from typing import Any

import numpy as np
import pandas as pd

from .._data.series import Coded, as_numbers
from .._inference.tests.results import noted
from .._reporting.report import Varying
from .._reporting.tables import part_terms
from .._reporting.wide_terms import joint_p_value
from .._terms.factor import FactorTerm
from .effects import Averaging, Comparison, adjusted_predictions, marginal_effects
from .inputs import Inputs

_MOST_ROWS = 60
# In a panel of four periods, time rises in this share of the steps from row to row. Among so many
# rows in a random order, a column never does.
_MOSTLY, _SHORTEST = 0.75, 20


def _representative(inputs: Inputs, j: int, chances: list[float]) -> list[Any]:
    """Return a column's levels, or some of its own values, rounded."""
    if not inputs.is_continuous(j):
        return inputs.levels(j)[0]
    column = inputs.table.column(j).astype(float)
    column = column[~np.isnan(column)]
    if len(distinct := np.unique(column)) <= max(len(chances), 5):
        return list(distinct.tolist())
    values = np.quantile(column, chances, method="nearest")
    rounded_ = np.round(values, 2 - int(np.floor(np.log10(np.ptp(column)))))
    return list(
        np.unique(np.where(np.sign(rounded_) == np.sign(values), rounded_, values)).tolist()
    )


def _is_timeline(inputs: Inputs, j: int) -> bool:
    return inputs.timeline(j) is not None and len(inputs.levels(j)[0]) <= _MOST_ROWS


def varying_effects(inputs: Inputs, confidence: float) -> list[Varying]:
    """Describe each column that is in an interaction, has a curve, or is a factor of times.

    Maps are left out. A surface has a figure, and a table would be mostly of places with no rows.
    """
    fitted = inputs.study.fitted
    found = []
    terms = part_terms(fitted)
    surfaces = [
        t
        for t in terms
        if t.is_smooth and (len(t.variables[0].expression.args) > 1 or not t.numbers)
    ]
    done = set[int]()
    stems = {lag: name for name, lags in fitted.schema.lagged.items() for lag in lags}
    sources = {term: list(dict.fromkeys(stems.get(n, n) for n in term.sources)) for term in terms}
    for name in dict.fromkeys(name for term in terms for name in sources[term]):
        own = [t for t in terms if name in sources[t] and not (t.is_for_gaps or t in surfaces)]
        others = [term for term in own if not isinstance(term, FactorTerm)]
        slots = [slot for term in own for slot in term.slots]
        # Steps may have renamed the column, so it is known by the coefficients that it moves.
        reaching = [j for j in inputs.main if not set(inputs.slots[j]).isdisjoint(slots)]
        whole = [j for j in reaching if set(slots) <= set(inputs.slots[j])]
        named = [j for j in whole if inputs.names[j] == name]
        plain = all(len(term.variables) == 1 and not term.is_smooth for term in own)
        if plain and sum(len(term.slots) for term in others) <= 1:  # A line, steps, or both.
            if named and not others and _is_timeline(inputs, named[0]):
                found.append(Varying(name, slots, np.nan, pd.DataFrame(), {"ratio": True}))
            continue
        is_factor = fitted.schema.factor_of(name) is not None
        bent = [term for term in others if not (is_factor or term.is_proportional_to(name))]
        mixed = [slot for t in own if len(sources[t]) > 1 and not t.is_smooth for slot in t.slots]
        p_interaction = joint_p_value(fitted, mixed)[2]
        for j in named or [j for j in whole if j not in done][:1]:
            done.add(j)
            is_curve = inputs.is_continuous(j) and (bool(bent) or len(others) < len(own))
            partners = [other for other in reaching if other != j]
            try:
                described = _described(inputs, j, partners, is_curve, confidence)
            except ValueError as refusal:
                described = noted(pd.DataFrame(), str(refusal)), None
            found.append(Varying(inputs.names[j], slots, p_interaction, *described))
    return found


def _described(
    inputs: Inputs, j: int, others: list[int], is_curve: bool, confidence: float
) -> tuple[pd.DataFrame, dict[str, Any] | None]:
    """Return a table, and how to draw it if a forest will not do."""
    name = inputs.names[j]
    averaging = Averaging(confidence, rate=True)
    has_rates = not inputs.study.fitted.effects.has_constant  # Otherwise they have no intervals.
    at = {inputs.names[o]: _representative(inputs, o, [0.1, 0.5, 0.9]) for o in others}
    values = _representative(inputs, j, [0.05, 0.25, 0.5, 0.75, 0.95])
    while at and math.prod(map(len, [values, *at.values()])) > _MOST_ROWS:
        del at[max(at, key=lambda each: len(at[each]))]  # It is averaged over instead.
    factors = [o for o in others if inputs.names[o] in at and not inputs.is_continuous(o)]
    drawn: dict[str, Any] = {"at": {inputs.names[o]: at[inputs.names[o]] for o in factors[:1]}}
    if is_curve and has_rates:
        return adjusted_predictions(inputs, name, values, None, at, averaging), drawn
    if is_curve:
        middle = values.pop(len(values) // 2)
        table = marginal_effects(
            inputs, [name], None, at, Comparison(True, values, middle), averaging
        )
        return table, drawn | {"ratio": True, "versus": middle}
    table = marginal_effects(inputs, [name], None, at, Comparison(True), averaging)
    if len(at) == len(factors) == 1 and _is_timeline(inputs, j):
        return table, drawn | {"ratio": not has_rates}
    if len(at) == len(factors) == 1 and _is_timeline(inputs, factors[0]):
        return table, drawn | {"ratio": True}
    return table, None


def has_time(inputs: Inputs) -> bool:
    """Tell whether some predictor runs with the rows, as time does in a series or a panel."""
    for j in inputs.slots:
        if isinstance(column := inputs.table.column(j), Coded):
            if column.kind != "date":
                continue
            column = as_numbers(column, "", dates=True)
        steps = np.diff(column.astype(float))
        share = max((steps > 0).mean(), (steps < 0).mean()) if len(steps) >= _SHORTEST else 0.0
        if share >= _MOSTLY:
            return True
    return False
