"""Terms whose coefficients mean little one by one, and so are reported by a joint test."""

import numpy as np
import pandas as pd

from .._inference.fitted import Fitted
from .._terms.term import Term
from .tables import joint_test, part_terms

# Twelve months still fit on a page.
_MOST_LISTED = 12


def has_basis(term: Term) -> bool:
    """Tell whether one of a term's numbers has several columns, as a spline has."""
    return any(len(number.suffixes) > 1 for number in term.numbers)


def wide_terms(fitted: Fitted, k: int = 0) -> list[Term]:
    """Return a part's bases, such as splines but not smooths, and its large factors."""
    terms = (term for term in part_terms(fitted, k) if not term.is_smooth)
    return [term for term in terms if len(term.slots) > _MOST_LISTED or has_basis(term)]


def joint_p_value(fitted: Fitted, slots: list[int], k: int = 0) -> tuple[int, float, float]:
    """Return the number, statistic and p-value of some coefficients, if they have estimates."""
    part = fitted.parts[k]
    own = np.intersect1d(slots, part.terms[~part.undefined[part.terms]]).astype(int)
    if not len(own):
        return 0, np.nan, np.nan
    weights = np.zeros((len(own), len(part.coef)))
    weights[np.arange(len(own)), own] = 1.0
    try:
        return len(own), *joint_test(fitted, {k: weights})  # type: ignore[return-value]
    except ValueError:  # There are fewer clusters than coefficients.
        return len(own), np.nan, np.nan


def split_wide(
    fitted: Fitted, table: pd.DataFrame, k: int = 0
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Take the wide terms out of a part's table of ratios, and test each of them."""
    terms = wide_terms(fitted, k)
    names = [name for term in terms for name in fitted.schema.names_in(term.slots)]
    tests = [joint_p_value(fitted, term.slots, k) for term in terms]
    index = pd.Index([term.label for term in terms])
    return table.drop(index=names), pd.DataFrame(tests, index, ["df", "statistic", "p_value"])
