"""The methods that read results off a fitted estimator, without any rows."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from .._inference.fitted import Fitted
from .._inference.tests.results import HypothesisTest
from .._reporting import tables
from .._reporting.latent_tables import (
    fixed_effects,
    random_effects,
    smooth_table,
    variance_components,
)
from .._reporting.pairwise import pairwise_table
from .._reporting.rating.tables import rating_table
from .._reporting.summary import Summary, summarise


class ReportingMixin:
    """Tables, contrasts and tests. Those of a two-part model are the count part's."""

    def _fitted(self) -> Fitted:
        raise NotImplementedError

    def irr_table(
        self,
        confidence: float = 0.95,
        per: Mapping[Any, float] | None = None,
        reference_rows: bool = False,
    ) -> pd.DataFrame:
        """Tabulate the incidence rate ratios, with Wald intervals.

        Parameters
        ----------
        confidence : float, default=0.95
            The coverage of the intervals.
        per : dict, default=None
            The number of units that a numeric column's effect is for, as in ``{"age": 10}``.
        reference_rows : bool, default=False
            Whether each reference level gets a row, with an IRR of 1.

        Returns
        -------
        DataFrame
            Indexed by term, with the columns ``irr``, ``ci_lower``, ``ci_upper``, ``pct_change``,
            ``coef``, ``std_err``, ``statistic`` and ``p_value``. The intercept's "ratio" is the
            baseline rate, which has no ``pct_change``. Any remarks are in ``attrs["note"]``, and
            print below the table.
        """
        return tables.ratio_table(self._fitted(), confidence, per, reference_rows)

    def rating_table(
        self,
        values: Mapping[Any, Any] | None = None,
        *,
        confidence: float = 0.95,
        split: bool = False,
    ) -> Any:
        """Tabulate the whole model as a base rate times relativities, for a spreadsheet or SQL.

        An interaction has a name such as ``age:sex``, and takes in its columns' own terms. Those
        that two interactions hold enter only the first. A model with a zero part has no such table.

        Parameters
        ----------
        values : dict, default=None
            ``{column: values}``. By default every level, group and band, and round numbers across
            a number's range.
        confidence : float, default=0.95
            The coverage of the intervals.
        split : bool, default=False
            Whether to return a plain frame for each term, which a database can take.

        Returns
        -------
        DataFrame or dict of DataFrame
            With ``relativity``, ``ci_lower`` and ``ci_upper``. The first term is "Base". The
            product of a row's relativities is `predict_rate`, times any fixed relativity that an
            ``offset()`` states. One frame is indexed by term and value. Split frames have the
            term's columns instead, with ``x_from``, ``x_to`` and ``x_closed`` for a band of x.
            Their ``kind`` is "value", "gap" or "unseen", joined by colons for several columns.
        """
        return rating_table(self._fitted(), values, confidence, split)

    def summary(self, confidence: float = 0.95) -> Summary:
        """Describe the model, how its data were read, and its estimates.

        Parameters
        ----------
        confidence : float, default=0.95
            The coverage of the intervals.

        Returns
        -------
        str
            Text for a terminal, which a notebook shows as tables.
        """
        return summarise(self._fitted(), confidence)

    def contrast(
        self, terms: Any, versus: str | None = None, *, confidence: float = 0.95
    ) -> pd.DataFrame:
        """Estimate a linear combination of the coefficients, as a rate ratio.

        Parameters
        ----------
        terms : str, dict or array-like
            A term's name; a dict of names and weights; or a vector of weights for ``coef_``,
            optionally with the intercept's first. A matrix gives one contrast for each row.
            Reference levels may be named too.
        versus : str, default=None
            A second term, to subtract from the first.
        confidence : float, default=0.95
            The coverage of the interval.

        Returns
        -------
        DataFrame
            A row for each contrast, with the columns of `irr_table`.
        """
        return tables.contrast(self._fitted(), terms, versus, confidence)

    def pairwise(
        self,
        column: str | int,
        adjust: str | None = None,
        *,
        confidence: float = 0.95,
        at: Mapping[Any, Any] | None = None,
    ) -> pd.DataFrame:
        """Compare every two levels of a factor.

        Parameters
        ----------
        column : str or int
            The factor.
        adjust : {"bonferroni", "holm", "tukey", "fdr"}, default=None
            The adjustment of the p-values for multiplicity. "tukey" adjusts the intervals too;
            "bonferroni" and "holm" give Bonferroni's intervals.
        confidence : float, default=0.95
            The coverage of the intervals.
        at : dict, default=None
            The value, or a list of them, of each column that the factor interacts with. p-values
            are adjusted within each combination.

        Returns
        -------
        DataFrame
            A row named ``"later / earlier"`` for each pair, with the columns of `irr_table`.
        """
        return pairwise_table(self._fitted(), column, adjust, confidence, at)

    def wald_test(self, terms: Any) -> HypothesisTest:
        """Test that several coefficients are all zero.

        Parameters
        ----------
        terms : str, list of str or array-like
            Names of coefficients or of whole terms, such as a factor, a spline or ``"a:b"``; or a
            matrix with one contrast in each row. A column that is no term stands for all that use
            it.

        Returns
        -------
        HypothesisTest
            A chi-squared test, or an F test for quasi-Poisson.
        """
        return tables.wald_test(self._fitted(), terms)

    def variance_components(self, confidence: float = 0.95) -> pd.DataFrame:
        """Tabulate the standard deviations and correlations of the random effects.

        Parameters
        ----------
        confidence : float, default=0.95
            The coverage of the intervals, which are Wald's on the log scale.

        Returns
        -------
        DataFrame
            Indexed by grouping and coefficient, with ``std_dev``, ``ci_lower``, ``ci_upper`` and
            ``n_groups``. Correlations are in columns such as ``corr[Intercept]``.
        """
        return variance_components(self._fitted(), confidence)

    def random_effects(self, grouping: str | None = None) -> pd.DataFrame:
        """Tabulate each group's effects: their conditional modes, on the log scale.

        Parameters
        ----------
        grouping : str, default=None
            Its name, such as "clinic" or "clinic:ward". It may be left out if there is only one.
            For the effects of a zero part, write "zero: clinic".

        Returns
        -------
        DataFrame
            A row for each group. Each coefficient has a column, and its conditional standard
            deviation another, such as ``std_err[Intercept]``.
        """
        return random_effects(self._fitted(), grouping)

    def fixed_effects(self, grouping: str | None = None) -> "pd.Series[float]":
        """List the effects of an absorbed term, on the log scale.

        A row's log rate is the sum of its effects and of its columns times ``coef_``. The first
        term holds the intercept, and each other's first level has an effect of 0.

        Parameters
        ----------
        grouping : str, default=None
            Its name, such as "firm" or "origin:year". It may be left out if there is only one.

        Returns
        -------
        Series
            A value for each level, which is minus infinity if the level has only zeros.
        """
        return fixed_effects(self._fitted(), grouping)

    def smooth_table(self) -> pd.DataFrame:
        """Tabulate the smooths, with Wood's (2013) approximate test that each is flat.

        Returns
        -------
        DataFrame
            With the effective degrees of freedom ``edf``, their most ``max_edf``, the test's
            ``df``, ``statistic`` and ``p_value``, and ``k_too_small``, which says that the
            residuals still have a pattern along the column.
        """
        return smooth_table(self._fitted())
