"""Decide which levels a factor has, and catch text that was not meant as a factor."""

import re
import unicodedata
from collections import defaultdict
from difflib import get_close_matches
from typing import Any

from .._warnings import DataWarning, listing, warn
from .series import WRITTEN_NUMBER, conversion, date_error
from .survey import Levels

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
_CLEAN = "clean the column, for example with .str.normalize('NFKC').str.strip(' .,;').str.lower()."
_BAND = re.compile(r"([(\[])([^,]+), ([^,]+)([)\]])")


def identity(level: Any) -> str:
    """Return text that is the same for one value in any container: for 7, 7.0 and "7", say."""
    if isinstance(level, float) and level.is_integer():
        return str(int(level))
    text = str(level)
    if band := _BAND.fullmatch(text):  # pandas.cut writes (0, 1] or (0.0, 1.0], as its edges came.
        return f"{band[1]}{band[2].removesuffix('.0')}, {band[3].removesuffix('.0')}{band[4]}"
    return text.removesuffix(".0") if text.removesuffix(".0").lstrip("-").isdigit() else text


def spelling(level: Any) -> str:
    """Return what is left of a level without its case, spaces and Unicode form."""
    text = identity(level)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKD", text).casefold())
        text = "".join(letter for letter in text if unicodedata.category(letter) != "Cf")
    return "".join(text.lower().split())


def choose_levels(found: Levels, name: str) -> list[Any]:
    """Return the levels that have rows: in their declared order, or else sorted."""
    if found.kind == "date":
        raise date_error(f"Column {name!r}")
    if found.kind == "boolean":
        return [False, True]
    rows = {level: count for level, count in found.rows.items() if count}
    if found.kind == "text":
        _refuse_disguised(rows, name)
    spellings = defaultdict(list)
    for level in rows:
        spellings[spelling(level).rstrip(".,;:!?\u3001\u3002") or level].append(level)
    alike = [
        " and ".join(_told_apart(sorted(s, key=str))) for s in spellings.values() if len(s) > 1
    ]
    if alike:
        warn(
            f"Column {name!r} has levels that differ only by case, space, Unicode form or a last "
            f"punctuation mark: {'; '.join(alike[:5])}. They are fitted as separate levels. If "
            f"they mean the same, {_CLEAN}",
            DataWarning,
        )
    if found.kind == "category":
        return list(rows)
    return sorted(rows, key=lambda level: (isinstance(level, str), level))


def _told_apart(levels: list[Any]) -> list[str]:
    """Quote levels, with escapes where they would otherwise look the same."""
    shown = {unicodedata.normalize("NFKC", repr(level)) for level in levels}
    return list(map(repr if len(shown) == len(levels) else ascii, levels))


def _refuse_disguised(rows: dict[str, int], name: str) -> None:
    """Refuse text that is mostly dates or numbers, counted by rows or by distinct values."""

    def mostly(pattern: re.Pattern[str]) -> set[str]:
        hits = {level for level in rows if pattern.fullmatch(level.strip())}
        by_rows = 2 * sum(rows[level] for level in hits) > sum(rows.values())
        return hits if by_rows or 2 * len(hits) > len(rows) else set()

    remedy = "If it is a factor, say so with a categorical dtype: .astype('category')."
    if mostly(_DATE):
        raise ValueError(f"{date_error(f'Column {name!r}')} {remedy}")
    if numbers := mostly(WRITTEN_NUMBER):
        odd = [level for level in rows if level not in numbers]
        odd += [level for level in rows if not re.fullmatch(r"-?\d*\.?\d+", level)]
        raise ValueError(
            f"Column {name!r} is text, but mostly numbers, with values such as "
            f"{listing(list(dict.fromkeys(odd or rows))[:3])}. {conversion(rows)} {remedy}"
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
    texts = list(map(identity, known))
    if identity(level) in texts:
        return texts.index(identity(level))
    raise ValueError(
        f"Column {name!r} has no rows with the level {level!r}. Its levels are {listing(known)}."
    )


def match_levels(levels: list[Any], known: list[Any]) -> list[int]:
    """Return each level's position among the known ones, or their number if it is not one."""
    exact, unknown = {level: k for k, level in enumerate(known)}, len(known)
    if all(level in exact for level in levels):
        return [exact[level] for level in levels]
    same = {identity(level): k for k, level in enumerate(known)}
    return [exact.get(level, same.get(identity(level), unknown)) for level in levels]


def refuse_misspelt(unseen: list[Any], known: list[Any], name: str) -> None:
    """Raise if a level that the fit did not see is a known one, typed another way."""
    spellings = {spelling(level): level for level in known}
    for level in unseen:
        if spelling(level) in spellings:
            new, old = _told_apart([level, spellings[spelling(level)]])
            raise ValueError(
                f"Column {name!r} has the level {new}, which was not seen in fit and differs only "
                f"by case, space or Unicode form from {old}. If they mean the same, {_CLEAN} If "
                "not, set handle_unknown='average'."
            )


def report_unseen(unseen: list[Any], known: list[Any], name: str, handle_unknown: str) -> None:
    """Raise or warn, as ``handle_unknown`` says, for levels that the fit did not see."""
    if handle_unknown == "error":
        raise ValueError(
            f"Column {name!r} has the level {unseen[0]!r}, which was not seen in fit; the nearest "
            f"known level is {nearest_level(unseen[0], known)!r}. Correct it, or set "
            "handle_unknown to 'warn' or 'average' to give unseen levels the average rate. That is "
            "the choice for cross-validation, where a fold may lack a rare level."
        )
    refuse_misspelt(unseen, known, name)
    warn(
        f"Column {name!r} has levels that were not seen in fit: {listing(unseen)}. They get the "
        f"average rate of the known levels, which are {listing(known)}. Set handle_unknown to "
        "'average' to accept that quietly, or to 'error' to refuse them.",
        DataWarning,
    )
