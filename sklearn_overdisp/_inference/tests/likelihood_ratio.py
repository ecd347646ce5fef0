"""Refer a likelihood ratio to the distribution that suits the larger model."""

import math
from typing import Any

from ..covariance.small_sample import MATTERS, t_over_z
from ..fitted import Fitted
from .results import HypothesisTest, chi2_or_f


def likelihood_ratio_test(
    larger: Fitted, statistic: float, df: float, slots: Any
) -> HypothesisTest:
    """Test ``df`` coefficients, given twice the log of the ratio and those of them in the mean."""
    df_resid = larger.test_df
    between = math.inf if larger.is_asymptotic else larger.reference(slots).df
    if between < df_resid and t_over_z(between) > MATTERS:
        df_resid = between
    elif (small := larger.small_sample) and df_resid < math.inf and not larger.is_quasi:
        # In a normal sample of n, the statistic is n log(1 + df F / df_resid) exactly.
        left = max(small.n_obs - len(larger.parts[0].params), 1.0)
        statistic = left * math.expm1(min(statistic / small.n_obs, 500.0))
    return chi2_or_f(statistic / (larger.ratio_scale or math.nan), df, df_resid, "Likelihood-ratio")
