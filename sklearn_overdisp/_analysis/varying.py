"""For the report: effects that no single coefficient states, at representative values."""

import math
from typing import Any

import numpy as np
import pandas as pd

from .._inference.tests.results import noted
from .._reporting.report import Varying
from .._reporting.tables import part_terms
from .._reporting.wide_terms import joint_p_value
from .._terms.factor import FactorTerm
from .effects import Averaging, Comparison, adjusted_predictions, marginal_effects
from .inputs import Inputs

_MOST_ROWS = 60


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


def varying_effects(inputs: Inputs, confidence: float) -> list[Varying]:
    """Describe each column that is in an interaction, or has a curve."""
    fitted = inputs.study.fitted
    found = []
    terms = part_terms(fitted)
    done = set[int]()
    for name in dict.fromkeys(name for term in terms for name in term.sources):
        own = [term for term in terms if name in term.sources and not term.is_for_gaps]
        others = [term for term in own if not isinstance(term, FactorTerm)]
        plain = all(len(term.variables) == 1 and not term.is_smooth for term in own)
        if plain and sum(len(term.slots) for term in others) <= 1:  # A line, steps, or both.
            continue
        slots = [slot for term in own for slot in term.slots]
        is_factor = fitted.schema.factor_of(name) is not None
        bent = [term for term in others if not (is_factor or term.is_proportional_to(name))]
        mixed = [slot for t in own if len(t.sources) > 1 and not t.is_smooth for slot in t.slots]
        p_interaction = joint_p_value(fitted, mixed)[2]
        # Steps may have renamed the column, so it is known by the coefficients that it moves.
        reaching = [j for j, moved in inputs.slots.items() if not set(moved).isdisjoint(slots)]
        whole = [j for j in reaching if set(slots) <= set(inputs.slots[j])]
        named = [j for j in whole if inputs.names[j] == name]
        for j in named or [j for j in whole if j not in done][:1]:
            done.add(j)
            is_curve = inputs.is_continuous(j) and (bool(bent) or len(others) < len(own))
            found.append(
                Varying(
                    inputs.names[j],
                    slots,
                    p_interaction,
                    *_described(inputs, j, [o for o in reaching if o != j], is_curve, confidence),
                )
            )
    return found


def _described(
    inputs: Inputs, j: int, others: list[int], is_curve: bool, confidence: float
) -> tuple[bool, dict[str, Any], pd.DataFrame]:
    """Return whether there is a curve to draw, the levels to draw it at, and a table."""
    name = inputs.names[j]
    averaging = Averaging(confidence, rate=True)
    try:
        at = {inputs.names[o]: _representative(inputs, o, [0.1, 0.5, 0.9]) for o in others}
        values = _representative(inputs, j, [0.05, 0.25, 0.5, 0.75, 0.95])
        while at and math.prod(map(len, [values, *at.values()])) > _MOST_ROWS:
            del at[max(at, key=lambda each: len(at[each]))]  # It is averaged over instead.
        if not is_curve:
            return (
                False,
                {},
                marginal_effects(inputs, [name], None, at, Comparison(True), averaging),
            )
        table = adjusted_predictions(inputs, name, values, None, at, averaging)
    except ValueError as refusal:
        return False, {}, noted(pd.DataFrame(), str(refusal))
    by = (inputs.names[o] for o in others if inputs.names[o] in at and not inputs.is_continuous(o))
    return True, {each: at[each] for each in list(by)[:1]}, table
