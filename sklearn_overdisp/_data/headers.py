"""Find columns by name or position, in the X of a fit and in a later one."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils.validation import validate_data

from .._typing import Data
from .._warnings import listing
from .columns import names_of

_KEEP_APART = (
    "If a pipeline or a selector such as RFE passed X on, name the column on an ExposureRegressor "
    "around the whole, and not here: steps drop, move and rescale columns, so a position would "
    "come to mean another one."
)


class Header(NamedTuple):
    """The names of some columns."""

    names: list[str]
    named: bool
    """Whether the names are the user's, rather than x0, x1 and so on."""

    @property
    def is_positional(self) -> bool:
        """Whether nothing but their order tells the columns apart, as in an array."""
        return not self.named and self.names == names_of(list(range(len(self.names))))


def find_column(key: Any, names: list[str], named: bool, purpose: str) -> int:
    """Return the position of the column that a parameter names."""
    exposure = purpose in ("exposure", "offset")
    if isinstance(key, str):
        if key in names:
            return names.index(key)
        if named:
            raise ValueError(
                f"{purpose} names {key!r}, which is not a column of X. Its columns are "
                f"{listing(names, 20)}."
            )
        raise ValueError(
            f"{purpose} names the column {key!r}, but X has no column names. "
            + (f"Pass a data frame. {_KEEP_APART}" if exposure else "Give its position.")
        )
    if not isinstance(key, int | np.integer) or isinstance(key, bool):
        raise ValueError(
            f"{purpose} must be the name or position of a column of X, not a "
            f"{type(key).__name__}.{' Values for each row are passed to fit.' * exposure}"
        )
    if not named and f"x{key}" in names and names.index(f"x{key}") != key:
        raise ValueError(
            f"{purpose}={key} is ambiguous: a number is a position, but the column labelled {key} "
            "is at another position. Give X's columns text names."
        )
    if not -len(names) <= key < len(names):
        advice = _KEEP_APART if exposure else ""
        raise ValueError(
            f"{purpose} is column {key}, but X has only {len(names)} columns. {advice}"
        )
    return int(key) % len(names)


def find_roles(keys: dict[str, Any], names: list[str], named: bool) -> dict[str, int]:
    """Locate the columns of X that are not predictors."""
    roles = {
        role: find_column(key, names, named, role) for role, key in keys.items() if key is not None
    }
    positions = list(roles.values())
    for position in positions:
        if positions.count(position) > 1:
            uses = " and as ".join(role for role in roles if roles[role] == position)
            raise ValueError(f"Column {names[position]!r} is given twice: as {uses}. Keep one.")
    return roles


def match_columns(fitted: Header, given: Header, optional: Mapping[str, int]) -> dict[int, int]:
    """Map the positions of a fit's columns to those in a later X, or raise if that needs a guess.

    ``optional`` holds the columns that may be absent, by role. Without names they must be all
    there or all absent, since nothing else shows which is which.
    """
    width = len(fitted.names)
    spare = set(optional.values())
    if given.names == fitted.names:
        return dict(enumerate(range(width)))
    # A frame's whole-number labels identify its columns too, unless they are just positions.
    numbered = (
        not given.is_positional and not fitted.named and set(given.names) <= set(fitted.names)
    )
    if (fitted.named and given.named) or numbered:
        at = {name: k for k, name in enumerate(given.names)}
        wanted = [name for j, name in enumerate(fitted.names) if name in at or j not in spare]
        if wanted != given.names:
            raise ValueError(_name_mismatch(wanted, given.names))
        return {j: at[name] for j, name in enumerate(fitted.names) if name in at}
    if len(given.names) == width:
        return dict(enumerate(range(width)))
    if len(given.names) == width - len(spare):
        return {j: k for k, j in enumerate(j for j in range(width) if j not in spare)}
    message = f"X has {len(given.names)} features, but the model is expecting {width} features."
    if len(spare) > 1 and width - len(spare) < len(given.names) < width:
        message += (
            f" Without names, nothing shows which of the {' and '.join(optional)} columns is "
            "absent. Pass them all, or use a data frame with named columns."
        )
    raise ValueError(message)


def _name_mismatch(wanted: list[str], given: list[str]) -> str:
    faults = []
    if absent := [name for name in wanted if name not in given]:
        faults.append(f"it lacks {listing(absent)}")
    if unseen := [name for name in given if name not in wanted]:
        faults.append(f"the fit did not have {listing(unseen)}")
    cause = " and ".join(faults) or f"they must be in the same order: {listing(wanted, 20)}"
    return f"X's columns are not those that were passed to fit: {cause}."


def absent_column(role: str, name: str) -> str:
    """Word the error for an X that lacks the exposure or the offset."""
    return (
        f"X lacks the {role} column {name!r}. Include it, or use predict_rate for the rate per "
        "unit of exposure."
    )


def check_header(
    estimator: Any, X: Data, fitted: Header, given: Header, optional: Mapping[str, int]
) -> dict[int, int]:
    """Match columns, with scikit-learn's own errors and warnings where it has any.

    It does not recognise every frame's names, so its silence proves nothing.
    """
    if estimator is None:
        return match_columns(fitted, given, optional)
    framed = hasattr(estimator, "feature_names_in_")
    try:
        at = match_columns(fitted, given, optional)
    except ValueError:
        if given.named or not optional:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "X (does not have valid|has) feature names")
                validate_data(estimator, X, reset=False, skip_check_array=True)
        raise
    if given.named != framed:
        validate_data(estimator, X, reset=False, skip_check_array=True)
    return at
