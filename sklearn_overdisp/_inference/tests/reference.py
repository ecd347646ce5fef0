"""The distribution that a statistic is referred to, or the reason why there is none."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from ..._typing import Array
from .results import HypothesisTest, chi2_or_f, critical_value

WITHHELD = (
    "Your own terms have no intervals either: auto() left out columns of weak effect, which may "
    "confound them. Give it at most 20 columns."
)
BOUND = (
    "A term whose monotonic constraint binds has no intervals or tests. The other terms, means and "
    "totals hold those constraints fixed."
)
LIKE_GROUPS = (
    "A smooth has no test if it can give each group any effect, as a field can its areas, and the "
    "groups have effects of their own too. Compare the AIC with and without it."
)
TOO_WIDE = (
    "There is no test of more terms than the covariance has degrees of freedom, and little power "
    "near that number. It takes more clusters, a longer series, or fewer terms or knots."
)


class Reference(NamedTuple):
    """Student's t, for some coefficients."""

    df: float
    """Infinite for the normal distribution."""
    no_interval: str = ""
    """Why they have no interval, and no statistic; empty if they have."""
    no_test: str = ""
    """Why they have no p-value; empty if they have."""
    is_hotelling: bool = False
    """Whether the whole covariance, and not only its scale, has just those degrees of freedom."""

    def critical(self, confidence: float) -> float:
        """Return how many errors an interval reaches."""
        critical = critical_value(confidence, self.df)
        return np.nan if self.no_interval else critical

    def wald_test(self, chi2: float, rank: float, method: str = "Wald") -> HypothesisTest:
        """Test that several of them are zero."""
        if self.no_test:
            return HypothesisTest(
                statistic=np.nan, p_value=np.nan, method="Wald test", note=self.no_test
            )
        if not (self.is_hotelling and self.df < np.inf):
            return chi2_or_f(chi2, rank, self.df, method)
        if (left := self.df - rank + 1) <= 0:
            return HypothesisTest(
                statistic=np.nan, p_value=np.nan, method=f"{method} test", note=TOO_WIDE
            )
        return chi2_or_f(chi2 * left / self.df, rank, left, method)


def criticals(references: Sequence[Reference], confidence: float) -> Array:
    """Return each one's critical value."""
    found = {each: each.critical(confidence) for each in {*references, Reference(np.inf)}}
    return np.array([found[each] for each in references])


def t_tests(
    references: Sequence[Reference], values: Array, errors: Sequence[Array]
) -> dict[str, Any]:
    """Return a table's statistics and p-values, from the errors for tests and the textbook's."""
    with np.errstate(all="ignore"):
        t, statistics = values / np.array(errors)
    p_values = 2 * stats.t.sf(np.abs(t), [each.df for each in references])
    return {
        "statistic": np.where([bool(each.no_interval) for each in references], np.nan, statistics),
        "p_value": np.where([bool(each.no_test) for each in references], np.nan, p_values),
    }
