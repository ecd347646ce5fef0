"""For the report: effects that no single coefficient states, at representative values."""

import math
from typing import Any

import numpy as np
import pandas as pd

from .._inference.results import noted
from .._reporting.report import Varying
from .._reporting.tables import part_terms
from .effects import adjusted_predictions, marginal_effects
from .inputs import Inputs

_MOST_ROWS = 60


def _representative(inputs: Inputs, j: int, chances: list[float]) -> list[Any]:
    """Return a column's levels, or some of its own values, rounded."""
    if not inputs.is_smooth(j):
        return inputs.levels(j)[0]
    column = inputs.table.column(j).astype(float)
    if len(distinct := np.unique(column)) <= max(len(chances), 5):
        return list(distinct.tolist())
    values = np.quantile(column, chances, method="nearest")
    rounded_ = np.round(values, 2 - int(np.floor(np.log10(np.ptp(column)))))
    return list(
        np.unique(np.where(np.sign(rounded_) == np.sign(values), rounded_, values)).tolist()
    )


def varying_effects(inputs: Inputs, confidence: float) -> list[Varying]:
    """Describe each column that is in an interaction, or has a curve."""
    fitted, found = inputs.bound.fitted, []
    terms, names = part_terms(fitted), fitted.schema.names
    for k in dict.fromkeys(k for term in terms for k in term.columns):
        own = [term for term in terms if k in term.columns]
        if (
            len(own) == 1
            and len(own[0].variables) == 1
            and (own[0].factor or len(own[0].slots) == 1)
        ):
            continue
        name, slots = names[k], [slot for term in own for slot in term.slots]
        others = list(dict.fromkeys(names[j] for term in own for j in term.columns if j != k))
        is_curve = not fitted.schema.levels_of(k) and any(k not in term.linear for term in own)
        bases = [
            s
            for term in own
            if is_curve and k not in term.linear and len(term.slots) > 1 and not term.factor
            for s in term.slots
        ]
        try:
            j = inputs.find(name, "columns")
            at = {
                each: _representative(inputs, inputs.find(each, "at"), [0.1, 0.5, 0.9])
                for each in others
            }
            values = _representative(inputs, j, [0.05, 0.25, 0.5, 0.75, 0.95])
            while at and math.prod(map(len, [values, *at.values()])) > _MOST_ROWS:
                del at[max(at, key=lambda each: len(at[each]))]  # It is averaged over instead.
            if is_curve:
                table = adjusted_predictions(inputs, name, values, None, confidence, True, at)
            else:
                table = marginal_effects(inputs, [name], None, confidence, True, True, at)
        except ValueError as refusal:
            found.append(
                Varying(name, slots, bases, False, None, noted(pd.DataFrame(), str(refusal)))
            )
            continue
        by = next((each for each in at if not inputs.is_smooth(inputs.find(each, "at"))), None)
        found.append(Varying(name, slots, bases, is_curve, by, table))
    return found
