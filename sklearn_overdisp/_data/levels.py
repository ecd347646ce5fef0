"""Decide which levels a factor has, and catch text that was not meant as a factor."""

import re
from collections import defaultdict
from difflib import get_close_matches
from typing import Any

from .._warnings import DataWarning, listing, warn
from .series import date_error
from .survey import Levels

_NUMBER = re.compile(
    r"""\(? [-+\u2212]? \s? [$€£¥]? \s? [-+\u2212]?
    [.,]? \d+ (?: [.,'\u2019] \d+ | \s \d{3} )* [.,]? (?: [eE] [-+]? \d+ )?
    \s? [%$€£¥]? \)?""",
    re.VERBOSE,
)
_DATE = re.compile(
    r"""(?: \d{4} ([-/.]) \d{1,2} \1 \d{1,2}
    | \d{1,2} ([-/.]) \d{1,2} \2 (?: \d{4} | \d{2} )
    | \d{1,2} [-\s] MONTH [-\s] \d{2,4}
    | MONTH \s \d{1,2} ,? \s \d{4}
    ) (?: [T\s] \d{1,2} : \d{2} .* )?""".replace(
        "MONTH", r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
    ),
    re.VERBOSE | re.IGNORECASE,
)


def choose_levels(found: Levels, name: str) -> list[Any]:
    """Return the levels that have rows: in their declared order, or else sorted."""
    if found.kind == "boolean":
        return [False, True]
    rows = {level: count for level, count in found.rows.items() if count}
    if found.kind == "text":
        _refuse_disguised(rows, name)
    spellings = defaultdict(list)
    for level in rows:
        spellings[str(level).strip().casefold()].append(level)
    alike = [" and ".join(map(repr, sorted(s, key=str))) for s in spellings.values() if len(s) > 1]
    if alike:
        warn(
            f"Column {name!r} has levels that differ only by case or surrounding space: "
            f"{'; '.join(alike[:5])}. They are fitted as separate levels. If they mean the same, "
            "clean the column, for example with .str.strip().str.lower().",
            DataWarning,
        )
    if found.kind == "category":
        return list(rows)
    return sorted(rows, key=lambda level: (isinstance(level, str), level))


def _refuse_disguised(rows: dict[str, int], name: str) -> None:
    """Refuse text that is mostly dates or numbers, counted by rows or by distinct values."""

    def mostly(pattern: re.Pattern[str]) -> set[str]:
        hits = {level for level in rows if pattern.fullmatch(level.strip())}
        by_rows = 2 * sum(rows[level] for level in hits) > sum(rows.values())
        return hits if by_rows or 2 * len(hits) > len(rows) else set()

    remedy = "If it is a factor, say so with a categorical dtype: .astype('category')."
    if mostly(_DATE):
        raise ValueError(f"{date_error(f'Column {name!r}')} {remedy}")
    if numbers := mostly(_NUMBER):
        odd = [level for level in rows if level not in numbers]
        odd += [level for level in rows if not re.fullmatch(r"-?\d*\.?\d+", level)]
        raise ValueError(
            f"Column {name!r} is text, but mostly numbers, with values such as "
            f"{listing(list(dict.fromkeys(odd or rows))[:3])}. Convert it to numbers, for example "
            "with pandas.to_numeric, or with na_values=, decimal= and thousands= when reading the "
            f"file. {remedy}"
        )


def nearest_level(level: Any, known: list[Any]) -> Any:
    """Return the known level that is most like an unknown one."""
    if not any(isinstance(each, str) for each in (level, *known)):
        return min(known, key=lambda each: abs(each - level))
    by_text = {str(each).strip().casefold(): each for each in known}
    return by_text[get_close_matches(str(level).strip().casefold(), by_text, 1, 0.0)[0]]


def find_level(level: Any, known: list[Any], name: str) -> int:
    """Return the position of a level that the user names."""
    if level in known:
        return known.index(level)
    texts = [str(each) for each in known]
    if str(level) in texts:
        return texts.index(str(level))
    raise ValueError(
        f"Column {name!r} has no rows with the level {level!r}. Its levels are {listing(known)}."
    )
