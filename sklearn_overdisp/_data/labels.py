"""Match the labels of new rows with a fit's, for factors and for groups alike.

One value is one label in any container: 7, 7.0 and "7", or a date and its midnight. A label that
only looks like a known one, such as 7 beside "07", is an error, since nothing shows which is meant.
"""

import contextlib
import re
import unicodedata
from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any

import numpy as np
import pandas as pd

from .._typing import Indices, Mask
from .._warnings import DataWarning, listing, warn
from .series import PLAIN_NUMBER, WRITTEN_DATE, Coded

CLEAN = "clean the column, for example with .str.normalize('NFKC').str.strip(' .,;').str.lower()."
_BAND = re.compile(r"([(\[])([^,]+), ([^,]+)([)\]])")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::[\d.]+)?(?:Z|[-+]\d\d:?\d\d)?)?")
_DURATION = re.compile(r"(?:-?\d+ days?,? \+?)?\d+:\d\d:\d\d(?:\.\d+)?")
# Single precision holds every whole number up to this one.
_EXACT_IN_SINGLE = 2**24


def as_factor(column: Any) -> Coded:
    """Read any column as labels."""
    if isinstance(column, Coded):
        if column.kind == "date":
            return column._replace(levels=list(map(str, column.levels)))
        return column._replace(kind="unordered") if column.kind == "text" else column
    codes, values = pd.factorize(column)
    levels = values.tolist()
    if values.dtype.kind not in "iu":
        levels = [int(v) if isinstance(v, float) and v.is_integer() else v for v in levels]
    return Coded(codes, levels, "unordered", values.dtype if values.dtype.kind == "f" else None)


def _in_single(number: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(number))


def identity(label: Any) -> str:
    """Return text that is the same for one value in any container."""
    if isinstance(label, int):
        return str(label)
    if isinstance(label, float):
        if label.is_integer():
            return str(int(label))
        # Single precision turns 0.1 into 0.10000000149, which it still writes as 0.1.
        return str(np.float32(label) if _in_single(label) == label else label)
    text = str(label)
    if band := _BAND.fullmatch(text):  # pandas.cut writes (0, 1] or (0.0, 1.0], as its edges came.
        return f"{band[1]}{band[2].removesuffix('.0')}, {band[3].removesuffix('.0')}{band[4]}"
    if _ISO_DATE.fullmatch(text):
        with contextlib.suppress(ValueError):  # A code such as 2024-13-45 is just text.
            moment = pd.Timestamp(text)
            return str(moment.tz_convert("UTC") if moment.tz else moment).removesuffix(" 00:00:00")
    if _DURATION.fullmatch(text):
        return str(pd.Timedelta(text))
    return text.removesuffix(".0") if text.removesuffix(".0").lstrip("-").isdigit() else text


def spelling(label: Any) -> str:
    """Return what is left of a label without its case, spaces and Unicode form."""
    text = identity(label)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKD", text).casefold())
        text = "".join(letter for letter in text if unicodedata.category(letter) != "Cf")
    return "".join(text.lower().split())


def told_apart(labels: list[Any]) -> list[str]:
    """Quote labels, with escapes where they would otherwise look the same."""
    shown = {unicodedata.normalize("NFKC", repr(label)) for label in labels}
    return list(map(repr if len(shown) == len(labels) else ascii, labels))


def nearest_level(level: Any, known: list[Any]) -> Any:
    """Return the known level that is most like an unknown one."""
    if not any(isinstance(each, str) for each in (level, *known)):
        return min(known, key=lambda each: abs(each - level))
    by_text = {str(each).strip().casefold(): each for each in known}
    return by_text[get_close_matches(str(level).strip().casefold(), by_text, 1, 0.0)[0]]


def _positions(labels: list[Any], known: list[Any]) -> list[int]:
    """Return each label's position among the known ones, or their number if it is not one."""
    exact = {label: k for k, label in enumerate(known)}
    if all(label in exact for label in labels):
        return [exact[label] for label in labels]
    same = {identity(label): k for k, label in enumerate(known)}
    return [
        exact[label] if label in exact else same.get(identity(label), len(known))
        for label in labels
    ]


def find_level(level: Any, known: list[Any], name: str) -> int:
    """Return the position of a level that the user names."""
    position = _positions([level], known)[0] if pd.api.types.is_hashable(level) else len(known)
    if position == len(known):
        raise ValueError(
            f"Column {name!r} has no rows with the level {level!r}. Its levels are "
            f"{listing(known)}."
        )
    return position


def level_codes(column: Any, known: list[Any]) -> Indices:
    """Return each row's position among the known labels. An unseen label comes after them."""
    column = as_factor(column)
    if column.levels == known:
        return column.codes
    recode = np.array(_positions(column.levels, known), np.min_scalar_type(len(known)))
    return np.asarray(recode.take(column.codes))


def _other_forms(label: Any) -> Iterator[Any]:
    """Yield a label as a file or a change of type may have left it."""
    if isinstance(label, str):
        if _ISO_DATE.fullmatch(label):
            yield label[:19].removesuffix(" 00:00:00")  # Without its time zone.
            yield int(label[:10].replace("-", ""))
            return
        if not PLAIN_NUMBER.fullmatch(label):
            return
        label = int(label) if label.strip().isdigit() else float(label)
    yield label
    if isinstance(label, float):
        yield float(f"{label:.12g}")
        yield _in_single(label)


def _look_alikes(unseen: list[Any], known: list[Any], as_typed: bool) -> Iterator[tuple[Any, Any]]:
    """Yield unseen labels, each with a known one that it resembles.

    Under ``as_typed``, two pieces of text that differ are simply different.
    """
    types = set(map(type, [*unseen, *known]))
    if types == {int} or (types == {str} and as_typed):
        return
    resemblances = {spelling(form): old for old in known for form in (*_other_forms(old), old)}
    for new in unseen:
        for form in (new, *_other_forms(new)):
            old = resemblances.get(spelling(form))
            if old is not None and _may_be_one(new, old, as_typed):
                yield new, old
    # Dates in two formats cannot be compared at all, since 01/03 may be in January or in March.
    new, old = unseen[0], known[0]
    written = all(WRITTEN_DATE.fullmatch(str(each)) for each in (new, old))
    if written and bool(_ISO_DATE.fullmatch(new)) != bool(_ISO_DATE.fullmatch(old)):
        yield new, old


def _may_be_one(new: Any, old: Any, as_typed: bool) -> bool:
    """Tell whether two labels that share a form may be one. Two times of a day share their date."""
    if isinstance(new, str) and isinstance(old, str):
        if _ISO_DATE.fullmatch(new) and _ISO_DATE.fullmatch(old):
            return identity(new[:19]) == identity(old[:19])
        return not as_typed
    return not (isinstance(new, int) and isinstance(old, int))


def _rounded_identifiers(column: Coded, known: list[Any]) -> Iterator[tuple[Any, Any]]:
    """Yield pairs of long identifiers, a new and a known one, that a float would run together."""
    new, old = (
        [each for each in labels if isinstance(each, int) and abs(each) >= _EXACT_IN_SINGLE]
        for labels in (column.levels, known)
    )
    if not (new and old):
        return
    if column.precision is not None:
        rounded = dict(zip(old, map(int, np.array(old, column.precision)), strict=True))
        present = set(new)
        yield from (
            (near, each) for each, near in rounded.items() if near != each and near in present
        )
        return
    for precision in (np.float32, np.float64):
        if all(int(precision(each)) == each for each in old):  # The fit's came as floats.
            present = set(old)
            rounded = {each: int(precision(each)) for each in new if each not in present}
            yield from ((each, near) for each, near in rounded.items() if near in present)


def unseen_labels(
    column: Any, known: list[Any], needed: Mask | None, name: str, as_typed: bool
) -> list[Any]:
    """Return the labels of the needed rows that the fit did not see, and raise for look-alikes."""
    column = as_factor(column)
    if column.levels == known:
        return []
    rows = level_codes(column, known) == len(known)
    if needed is not None:
        rows &= needed
    unseen = [column.levels[code] for code in pd.unique(column.codes[rows])]
    for new, old in _rounded_identifiers(column, known):
        raise ValueError(
            f"Column {name!r} has the label {new}, and the fit had {old}. Floating-point numbers "
            "cannot tell such long identifiers apart. Keep the column as integers or as text."
        )
    for new, old in _look_alikes(unseen, known, as_typed) if unseen else ():
        start = "Column {!r} has the level {}, which was not seen in fit and".format
        quoted_new, quoted_old = told_apart([new, old])
        if spelling(new) == spelling(old):
            raise ValueError(
                f"{start(name, quoted_new)} differs only by case, space or Unicode form from "
                f"{quoted_old}. If they mean the same, {CLEAN} If not, set "
                "handle_unknown='average'."
            )
        raise ValueError(
            f"{start(name, quoted_new)} is written another way than the known {quoted_old}. Give "
            "the column the type and format that it had in fit: read codes with dtype=str, and "
            "dates with pandas.to_datetime. If both are text and truly differ, set "
            "handle_unknown='average'."
        )
    return unseen


def check_levels(
    column: Any, known: list[Any], needed: Mask | None, name: str, handle_unknown: str
) -> None:
    """Raise or warn, as ``handle_unknown`` says, for a factor's levels that the fit did not see."""
    unseen = unseen_labels(column, known, needed, name, as_typed=handle_unknown != "warn")
    if unseen and handle_unknown == "error":
        raise ValueError(
            f"Column {name!r} has the level {unseen[0]!r}, which was not seen in fit; the nearest "
            f"known level is {nearest_level(unseen[0], known)!r}. Correct it, or set "
            "handle_unknown to 'warn' or 'average' to give unseen levels the average rate. That is "
            "the choice for cross-validation, where a fold may lack a rare level."
        )
    if unseen and handle_unknown == "warn":
        warn(
            f"Column {name!r} has levels that were not seen in fit: {listing(unseen)}. They get "
            f"the average rate of the known levels, which are {listing(known)}. Set handle_unknown "
            "to 'average' to accept that quietly, or to 'error' to refuse them.",
            DataWarning,
        )
