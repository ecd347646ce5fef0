"""Decide which levels a factor has, and catch text that was not meant as a factor."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from .._warnings import DataWarning, listing, warn
from .labels import CLEAN, spellings, told_apart
from .scan import Levels
from .series import MISSING, WRITTEN_DATE, WRITTEN_NUMBER, conversion, date_error


def choose_levels(found: Levels, name: str) -> list[Any]:
    """Return the levels that have rows: in their declared order, or else sorted."""
    rows = {level: count for level, count in found.rows.items() if count}
    last = [MISSING] if rows.pop(MISSING, 0) else []
    if found.kind == "date":
        raise date_error(f"Column {name!r}")
    if found.kind == "boolean":
        return [False, True, *last]
    if found.kind == "text":
        _refuse_disguised(rows, name)
    warn_of_look_alikes(rows, name, "levels")
    if found.kind == "category":
        return [*rows, *last]
    return sorted(rows, key=lambda level: (isinstance(level, str), level)) + last


def warn_of_look_alikes(labels: Iterable[Any], name: str, what: str) -> None:
    """Warn of labels that are probably one, typed in several ways."""
    labels = list(labels)
    if not any(issubclass(kind, str) for kind in set(map(type, labels))):
        return
    keys = [each.rstrip(".,;:!?\u3001\u3002") for each in spellings(labels)]
    if len(set(keys)) == len(keys):
        return
    groups = defaultdict(list)
    for key, label in zip(keys, labels, strict=True):
        groups[key or label].append(label)
    alike = [" and ".join(told_apart(sorted(s, key=str))) for s in groups.values() if len(s) > 1]
    if alike:
        warn(
            f"Column {name!r} has {what} that differ only by case, space, Unicode form or a last "
            f"punctuation mark: {'; '.join(alike[:5])}. They are fitted as separate {what}. If "
            f"they mean the same, {CLEAN}",
            DataWarning,
        )


def _refuse_disguised(rows: dict[str, float], name: str) -> None:
    """Refuse text that is mostly dates or numbers, counted by rows or by distinct values."""

    def mostly(pattern: re.Pattern[str]) -> set[str]:
        hits = {level for level in rows if pattern.fullmatch(level.strip())}
        by_rows = 2 * sum(rows[level] for level in hits) > sum(rows.values())
        return hits if by_rows or 2 * len(hits) > len(rows) else set()

    remedy = "If it is a factor, say so with a categorical dtype: .astype('category')."
    if mostly(WRITTEN_DATE):
        raise ValueError(f"{date_error(f'Column {name!r}')} {remedy}")
    if numbers := mostly(WRITTEN_NUMBER):
        odd = [level for level in rows if level not in numbers]
        odd += [level for level in rows if not re.fullmatch(r"-?\d*\.?\d+", level)]
        raise ValueError(
            f"Column {name!r} is text, but mostly numbers, with values such as "
            f"{listing(list(dict.fromkeys(odd or rows))[:3])}. {conversion(rows)} {remedy}"
        )
