"""Match the labels of new rows with a fit's, for factors and for groups alike.

One value is one label in any container: 7, 7.0 and "7", or a date and its midnight. A label that
only looks like a known one, such as 7 beside "07", is an error, since nothing shows which is meant.
"""

import contextlib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from itertools import filterfalse
from typing import Any

import numpy as np
import pandas as pd

from .._records import cached_property, record
from .._typing import Indices, Mask
from .._warnings import listing
from .series import PLAIN_NUMBER, WRITTEN_DATE, Coded

CLEAN = "clean the column, for example with .str.normalize('NFKC').str.strip(' .,;').str.lower()."
_BAND = re.compile(r"([(\[])([^,]+), ([^,]+)([)\]])")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::[\d.]+)?(?P<zone>Z|[-+]\d\d:?\d\d)?)?")
_PERIOD = re.compile(r"\d{4}(?:-(?:0[1-9]|1[0-2])|Q[1-4]|-\d\d-\d\d/\d{4}-\d\d-\d\d)")
_DURATION = re.compile(r"(?:-?\d+ days?,? \+?)?\d+:\d\d:\d\d(?:\.\d+)?")
# Text that has none of these is no band, time or whole number that could be written another way.
_MAY_VARY = re.compile(r"[)\]]|:\d\d|\.0")
# Single precision holds every whole number up to this one.
_EXACT_IN_SINGLE = 2**24


def as_factor(column: Any) -> Coded:
    """Read any column as labels."""
    if isinstance(column, Coded):
        if column.kind == "date":
            return column._replace(levels=list(map(str, column.levels)), kind="unordered")
        return column._replace(kind="unordered") if column.kind == "text" else column
    codes, values = pd.factorize(column)
    levels = values.tolist()
    if values.dtype.kind not in "iu":
        levels = [int(v) if isinstance(v, float) and v.is_integer() else v for v in levels]
    return Coded(
        codes, levels, "unordered", values.dtype.name if values.dtype.kind == "f" else None
    )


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
    if not _MAY_VARY.search(text):
        return text
    if band := _BAND.fullmatch(text):  # pandas.cut writes (0, 1] or (0.0, 1.0], as its edges came.
        return f"{band[1]}{band[2].removesuffix('.0')}, {band[3].removesuffix('.0')}{band[4]}"
    if _ISO_DATE.fullmatch(text):
        with contextlib.suppress(ValueError):  # A code such as 2024-13-45 is just text.
            moment = pd.Timestamp(text)
            return str(moment.tz_convert("UTC") if moment.tz else moment).removesuffix(" 00:00:00")
    if _DURATION.fullmatch(text):
        return str(pd.Timedelta(text))
    return text.removesuffix(".0") if text.removesuffix(".0").lstrip("-").isdigit() else text


def _folded(text: str) -> str:
    if not text.isascii():
        text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKD", text).casefold())
        for invisible in [each for each in set(text) if unicodedata.category(each) == "Cf"]:
            text = text.replace(invisible, "")
    return "".join(text.lower().split())


def spelling(label: Any) -> str:
    """Return what is left of a label without its case, spaces and Unicode form."""
    return _folded(identity(label))


def spellings(labels: list[Any]) -> list[str]:
    """Return each label's `spelling`. Identifiers can be many, so they are folded as one text."""
    is_text = set(map(type, labels)) == {str}
    if not is_text or _MAY_VARY.search(joined := "\0".join(labels)):
        joined = "\0".join(map(identity, labels))
    found = _folded(joined).split("\0")
    return found if len(found) == len(labels) else list(map(spelling, labels))


def told_apart(labels: list[Any]) -> list[str]:
    """Quote labels, with escapes where they would otherwise look the same."""
    shown = {unicodedata.normalize("NFKC", repr(label)) for label in labels}
    return list(map(repr if len(shown) == len(labels) else ascii, labels))


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a clause that offers a known name, if one is near a mistyped name."""
    by_text = {each.casefold(): each for each in known}
    near = get_close_matches(name.casefold(), by_text, 1, 0.65)
    return f"; the nearest is {by_text[near[0]]!r}" if near else ""


def nearest_level(level: Any, known: list[Any]) -> Any:
    """Return the known level that is most like an unknown one."""
    if not any(isinstance(each, str) for each in (level, *known)):
        return min(known, key=lambda each: abs(each - level))
    by_text = {str(each).strip().casefold(): each for each in known}
    return by_text[get_close_matches(str(level).strip().casefold(), by_text, 1, 0.0)[0]]


def _date_form(label: Any) -> str:
    """Name the way in which a label writes a date, or else return "number" or "text"."""
    if not isinstance(label, str):
        return "number"
    if found := _ISO_DATE.fullmatch(label):
        return "moment" if found["zone"] else "local time"
    if _PERIOD.fullmatch(label):
        return "period"
    return "written date" if WRITTEN_DATE.fullmatch(label) else "text"


def _resemblances(label: Any) -> Iterator[tuple[str, Any]]:
    """Yield what a label has in common with its look-alikes, each under the name of the change."""
    yield "spelling", spelling(label)
    number = label
    if isinstance(label, str):
        if label.isdigit() or _date_form(label) == "written date":
            yield "leading zeros", re.sub(r"\b0+(?=\d)", "", label)
        if not PLAIN_NUMBER.fullmatch(label):
            return
        number = int(label) if label.isdecimal() else float(label)
    yield "number", number
    if isinstance(number, float) and 1e-30 < abs(number) < 1e30:
        yield "number", float(f"{number:.12g}")
        yield "number", _in_single(number)


@record
class Labels:
    """The labels that a fit saw in one column, in order."""

    known: list[Any]
    precision: str | None = None
    """The floating-point type that they came in, if they did."""

    def __len__(self) -> int:
        return len(self.known)

    @cached_property
    def _exact(self) -> dict[Any, int]:
        return {label: k for k, label in enumerate(self.known)}

    @cached_property
    def _same(self) -> dict[str, int]:
        return {identity(label): k for k, label in enumerate(self.known)}

    @cached_property
    def _alike(self) -> dict[tuple[str, Any], Any]:
        return {key: label for label in self.known for key in _resemblances(label)}

    @cached_property
    def _forms(self) -> set[str]:
        return set(map(_date_form, self.known))

    def _position(self, label: Any) -> int:
        position = self._exact.get(label)
        return self._same.get(identity(label), len(self)) if position is None else position

    def find(self, level: Any, name: str) -> int:
        """Return the position of a level that the user names."""
        position = self._position(level) if pd.api.types.is_hashable(level) else len(self)
        if position == len(self):
            raise ValueError(
                f"Column {name!r} has no rows with the level {level!r}. Its levels are "
                f"{listing(self.known)}."
            )
        return position

    def codes(self, column: Coded) -> Indices:
        """Return each row's position among the known labels. An unseen label comes after them."""
        if column.levels == self.known:
            return column.codes
        positions = list(map(self._exact.get, column.levels))
        if None in positions:
            pairs = zip(positions, column.levels, strict=True)
            positions = [
                self._same.get(identity(e), len(self.known)) if k is None else k for k, e in pairs
            ]
        recode = np.array(positions, np.min_scalar_type(len(self)))
        return np.asarray(recode.take(column.codes))

    @cached_property
    def _by_spelling(self) -> dict[str, str]:
        """The known texts that have a spelling to themselves."""
        texts = [each for each in self.known if isinstance(each, str)]
        keys = spellings(texts)
        found = dict(zip(keys, texts, strict=True))
        if len(found) == len(keys):
            return found
        return {key: found[key] for key, count in Counter(keys).items() if count == 1}

    def misspelt(self, labels: list[Any]) -> dict[str, str]:
        """Return the known label for each new text that is just one, but for case or spaces."""
        texts = [e for e in filterfalse(self._exact.__contains__, labels) if isinstance(e, str)]
        return {
            text: self._by_spelling[key]
            for text, key in zip(texts, spellings(texts), strict=True)
            if key in self._by_spelling and self._position(text) == len(self)
        }

    def _look_alike(self, new: Any, trusts_text: bool) -> Any:
        """Return a known label that an unseen one may stand for, or None."""
        for change, key in _resemblances(new):
            old = self._alike.get((change, key))
            if isinstance(new, str) and isinstance(old, str):
                if change != "number" and not trusts_text:  # "1.10" and "1.1" are two codes.
                    return old
            elif old is not None and not (isinstance(new, int) and isinstance(old, int)):
                return old
        # Dates in two forms cannot be compared at all, since 01/03 may be in January or in March.
        forms = {_date_form(new), *self._forms}
        if (
            len(self._forms) > 1
            or len(forms) == 1
            or not forms & {"moment", "local time", "period"}
        ):
            return None
        if forms == {"period", "text"}:  # As for the codes 2011-12 and 2011-13.
            return None
        have_years = all(re.search(r"\d{3}", str(each)) for each in (new, self.known[0]))
        return self.known[0] if have_years else None

    def _rounded_pair(self, column: Coded) -> tuple[Any, Any] | None:
        """Return a new and a known identifier that differ, and that a float has run together."""
        precision = column.precision or self.precision
        if precision is None or column.precision == self.precision:
            return None
        exact, floats = (
            (self.known, column.levels) if column.precision else (column.levels, self.known)
        )
        long = [each for each in exact if isinstance(each, int) and abs(each) >= _EXACT_IN_SINGLE]
        present = set(floats) if long else set()
        for label, near in zip(long, map(int, np.array(long, precision)), strict=True):
            if near != label and near in present:
                return (near, label) if column.precision else (label, near)
        return None

    def unseen(self, column: Coded, rows: Mask, name: str, trusts_text: bool) -> list[Any]:
        """Return the labels of some rows that have unseen ones, and raise for look-alikes.

        Under ``trusts_text``, two pieces of text that differ are simply different.
        """
        if (pair := self._rounded_pair(column)) is not None:
            raise ValueError(
                f"Column {name!r} has the label {pair[0]}, and the fit had {pair[1]}. "
                "Floating-point numbers cannot tell such long identifiers apart. Keep the column "
                "as integers or as text, in fit too."
            )
        unseen = [column.levels[code] for code in pd.unique(column.codes[rows])]
        for new in unseen:
            if (old := self._look_alike(new, trusts_text)) is None:
                continue
            quoted_new, quoted_old = told_apart([new, old])
            start = f"Column {name!r} has the level {quoted_new}, which was not seen in fit and"
            if spelling(new) == spelling(old):
                raise ValueError(
                    f"{start} differs only by case, space or Unicode form from {quoted_old}. If "
                    f"they mean the same, {CLEAN} If not, set handle_unknown='average'."
                )
            raise ValueError(
                f"{start} is written another way than the known {quoted_old}. Give the column the "
                "type and format that it had in fit: read codes with dtype=str, and dates with "
                "pandas.to_datetime."
            )
        return unseen
