"""The package's warnings, and the wording that its messages share."""

import sys
import warnings
from collections.abc import Iterable
from pathlib import Path


class DataWarning(UserWarning):
    """The data can be read in more than one way, or cannot support every result."""


class RankWarning(UserWarning):
    """Other columns determine a column, which is therefore left out of the fit."""


class SeparationWarning(UserWarning):
    """Some estimates are infinite, because the model can predict some rows exactly."""


def warn(message: str, category: type[Warning]) -> None:
    """Warn, pointing at the first caller outside this package."""
    package = str(Path(__file__).parent)
    frame = sys._getframe()
    level = 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(package):
        frame = frame.f_back
        level = level + 1
    warnings.warn(message, category, stacklevel=level)


def listing(items: Iterable[object], most: int = 10) -> str:
    """Quote the first few items and count the rest."""
    quoted = [repr(item) for item in items]
    rest = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def counted(number: int, noun: str) -> str:
    """Return, for example, '1 row' or '2,500 rows'."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def rounded(value: float, digits: int) -> str:
    """Format a number to some significant digits, or a large one as a whole number."""
    return f"{value:,.0f}" if 10**digits / 10 <= abs(value) < 1e9 else f"{value:.{digits}g}"
