"""Read text that is one known label but for case or spaces as that label.

The column itself is changed, before anything reads it, so that all the terms and offsets agree.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from .._typing import Mask
from .._warnings import DataWarning, warn
from .columns import Table
from .labels import CLEAN, Labels, as_factor, told_apart
from .series import Coded


def respelt(table: Table, known: Mapping[str, Labels]) -> Table:
    """Replace the misspelt labels of some columns by the known ones."""
    columns = list(table.columns or ())
    as_typed = {}
    for j, column in enumerate(columns):
        name = table.names[j]
        if name not in known or not isinstance(column, Coded):
            continue
        if meant := known[name].misspelt(column.levels):
            places: dict[object, int] = {}
            recode = [places.setdefault(meant.get(e, e), len(places)) for e in column.levels]
            codes = np.append(recode, -1)[column.codes]
            columns[j] = column._replace(codes=codes, levels=list(places))
            as_typed[name] = column
    return replace(table, columns=columns, as_typed=as_typed) if as_typed else table


def warn_of_respelling(table: Table, known: Mapping[str, Labels], needed: Mask | None) -> None:
    """Say which labels `respelt` has replaced in the rows that are needed."""
    for name, column in (table.as_typed or {}).items():
        codes = np.unique(column.codes if needed is None else column.codes[needed])
        meant = known[name].misspelt([column.levels[code] for code in codes if code >= 0])
        if not meant:
            continue
        examples = (" as ".join(told_apart(list(pair))) for pair in list(meant.items())[:5])
        warn(
            f"Column {name!r} has labels that differ only by case, space or Unicode form from the "
            f"fit's, and are read as those: {'; '.join(examples)}. If they mean the same, {CLEAN} "
            "If not, set handle_unknown='average'.",
            DataWarning,
        )


def refuse_look_alikes(table: Table, name: str, known: Labels, needed: Mask | None) -> None:
    """Raise if a column has a label that only looks like a known one, in a row that is needed."""
    column = as_factor(table.column(table.positions[name]))
    rows = column.codes >= 0
    if needed is not None:
        rows &= needed
    if (gap := table.gap_in([name])) is not None:
        rows &= ~gap
    if rows.any():
        known.unseen(column, rows & (known.codes(column) == len(known)), name, trusts_text=False)
