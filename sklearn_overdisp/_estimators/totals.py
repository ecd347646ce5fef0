"""`predict_total`, for the regressors and for the wrapper."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from .._backends.design import stretches
from .._backends.threads import all_cores
from .._data.frames import as_matrix, column_of, header_of, take_out
from .._data.headers import find_column
from .._data.subgroups import listed, read_subgroups, subgroup_codes
from .._inference.fitted import Fitted
from .._inference.prediction.totals import Summands, compare_totals, estimate_totals
from .._inference.tests.results import check_choice, critical_value, noted
from .._reporting.explain import cautions
from .._typing import Data, Indices
from .._warnings import listing

Reader = Callable[[Data, Data], tuple[Fitted, Summands]]
"""Reads some rows and their weights, as the summands of one total."""

# So many entries of the totals' gradients are held at once.
_MOST_ENTRIES = 5_000_000


def _read(
    read: Reader, columns: list[str], X: Data, by: Any, weight: Data
) -> tuple[Fitted, Summands]:
    """Read the rows, without any column that X has only for ``by`` or for the weights."""
    header = header_of(X)
    keys = [*listed(by, X), weight] if header.named else []
    extra = [k for k in keys if isinstance(k, str) and k in header.names and k not in columns]
    if isinstance(weight, str):
        weight = column_of(X, find_column(weight, *header, "sample_weight"))
    return read(take_out(X, {}, list(map(header.names.index, extra)))[0] if extra else X, weight)


def _matched(versus: Data, by: Any, codes: Indices, index: "pd.Index[Any]") -> Indices:
    """Return the totals that the other rows belong to: by their own labels, or else by position."""
    is_named = not any(map(pd.api.types.is_list_like, listed(by, versus)))
    names = header_of(versus).names
    labels = index[:0]
    if is_named and all(key in names or not isinstance(key, str) for key in listed(by, versus)):
        own, labels = subgroup_codes(read_subgroups(versus, by))
        if len(labels) == len(index) and ((places := index.get_indexer(labels)) >= 0).all():
            return places[own]
    if versus.shape[0] == len(codes):
        return codes
    raise ValueError(
        "With by, versus needs the same values of that column as X, or a row for each of X's. Only "
        f"one of them has {listing(index.symmetric_difference(labels, sort=False).tolist())}."
    )


def total_table(
    read: Reader,
    columns: list[str],
    X: Data,
    kind: str,
    confidence: float,
    by: Any,
    versus: Data,
    ratio: bool,
    weight: Data,
) -> pd.DataFrame:
    """Return the table of totals. ``columns`` are those that the fit was given."""
    check_choice("kind", kind, ("mean", "count"))
    critical_value(confidence, np.inf)
    if ratio and versus is None:
        raise ValueError("A ratio needs other rows to compare with. Pass them as versus=.")
    if versus is not None and kind != "mean":
        raise ValueError(
            "versus compares expected totals, so it needs kind='mean'. For an excess, subtract the "
            "limits of kind='count' from the observed total."
        )
    X = as_matrix(X)
    fitted, summands = _read(read, columns, X, by, weight)
    index: pd.Index[Any] = pd.Index(["all rows"])
    if by is not None:
        codes, index = subgroup_codes(read_subgroups(X, by))
        summands = summands._replace(codes=codes)
    sides = [summands]
    if versus is not None:
        versus = as_matrix(versus)
        if not isinstance(weight, str | None) and versus.shape[0] != X.shape[0]:
            raise ValueError("versus has other rows than X, so name a column as sample_weight.")
        other = _read(read, columns, versus, by, weight)[1]
        sides.append(
            other if by is None else other._replace(codes=_matched(versus, by, codes, index))
        )
    found = []
    with all_cores(True), np.errstate(all="ignore"):
        for stretch in stretches(len(index), fitted.schema.layout.n_slots, _MOST_ENTRIES):
            span = range(len(index))[stretch]
            some = [each.within(span) for each in sides]
            if versus is None:
                found.append(
                    estimate_totals(fitted, some[0], len(span), kind == "count", confidence)
                )
            else:
                found.append(compare_totals(fitted, some, len(span), bool(ratio), confidence))
    table = np.vstack([each.table for each in found])
    notes = [*(reason for each in found for reason in each.reasons), *cautions(fitted)]
    names = ["total", "ci_lower", "ci_upper", "std_err"]
    return noted(pd.DataFrame(table, index, names), *notes)
