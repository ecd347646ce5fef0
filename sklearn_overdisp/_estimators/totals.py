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


def _is_unchanged(X: Data, versus: Data, name: str) -> bool | None:
    """Tell whether both have a column alike, row by row. None if that says nothing of the rows."""
    if not all(name in header_of(each).names for each in (X, versus)):
        return None
    own, other = (read_subgroups(each, name)[0] for each in (X, versus))
    (codes, labels), (others, their_labels) = subgroup_codes([own]), subgroup_codes([other])
    if not (labels.equals(their_labels) and np.array_equal(codes, others)):
        return False
    return True if len(labels) > 1 else None


def _matched(
    X: Data, versus: Data, columns: list[str], by: Any, codes: Indices, index: "pd.Index[Any]"
) -> Indices:
    """Return the totals that the other rows belong to.

    A copy of X in which only the columns of ``by`` are changed is divided as X is.
    """
    is_as_long = versus.shape[0] == X.shape[0]
    keys = listed(by, X)
    names = header_of(versus).names
    if any(pd.api.types.is_list_like(k) or (isinstance(k, str) and k not in names) for k in keys):
        if is_as_long:
            return codes
        raise ValueError("versus has other rows than X, so by has to name columns of both.")
    own, labels = subgroup_codes(read_subgroups(versus, by))
    found = index.get_indexer(labels)[own]
    if is_as_long:
        others = (name for name in columns if name not in index.names)
        signs = {_is_unchanged(X, versus, name) for name in others} - {None}
        if False not in signs or np.array_equal(found, codes):
            return codes
        if True in signs:
            raise ValueError(
                "versus differs from X in the column of by, and in some others but not all. To "
                "divide both as X is divided, pass the labels, as in by=X['column']. To divide "
                "each by its own values, shuffle the rows of versus."
            )
    if len(labels) == len(index) and (found >= 0).all():
        return found
    raise ValueError(
        "With by, versus needs the same subgroups as X. Only one of them has "
        f"{listing(index.symmetric_difference(labels, sort=False).tolist())}."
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
        try:
            other = _read(read, columns, versus, by, weight)[1]
        except ValueError as error:
            raise ValueError(f"In versus: {error}") from error
        if by is not None:
            other = other._replace(codes=_matched(X, versus, columns, by, codes, index))
        sides.append(other)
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
    table = np.vstack([np.empty((0, 4)), *(each.table for each in found)])
    notes = [*(reason for each in found for reason in each.reasons), *cautions(fitted)]
    if versus is not None and versus.shape[0] != X.shape[0]:
        notes.append(f"X has {X.shape[0]:,} rows, and versus has {versus.shape[0]:,}.")
    names = ["total", "ci_lower", "ci_upper", "std_err"]
    return noted(pd.DataFrame(table, index, names), *notes)
