"""All that needs a model's training rows."""

from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .._backends.threads import all_cores
from .._estimators.base import check_number
from .._inference.covariance.covariance import CLUSTERED
from .._inference.tests.results import HypothesisTest
from .._records import cached_property
from .._reporting import report, tables
from .._reporting.summary import title
from .._typing import Array, Data
from . import autocorrelation, diagnostics, effects, plot_tables, profiles, rate_table
from .diagnostics import GoodnessOfFit, ZeroTest
from .figures import draw_figures
from .inputs import Inputs
from .study import Study
from .varying import has_time, varying_effects


class Analysis:
    """A fitted model with its training data. Create one with `analyze`.

    Row-wise results have X's index, with NaN for rows that had no weight or no exposure. Under
    frequency weights they describe one of a row's repeats.
    """

    def __init__(self, study: Study) -> None:
        self._study = study
        self._limits: dict[float, Array] = {}

    def __repr__(self) -> str:
        return f"<Analysis: {title(self._study.fitted)} model, {self._study.fitted.n_rows:,} rows>"

    @cached_property
    def _inputs(self) -> Inputs:
        return Inputs(self._study)

    def _numbers(self, columns: Sequence[str | int]) -> Array:
        """Return some numeric columns in the training rows that have them all, for a figure."""
        inputs = self._inputs
        positions = [inputs.find(key, "columns") for key in columns]
        if levels := [inputs.names[j] for j in positions if not inputs.is_continuous(j)]:
            raise ValueError(
                f"{levels[0]!r} is no number. For a factor's levels, use effect_curves."
            )
        values = np.column_stack([inputs.table.column(j) for j in positions]).astype(float)
        return values[~np.isnan(values).any(axis=1)]

    def _timeline(self, column: Any) -> tuple[list[Any], Any] | None:
        """Return `Inputs.timeline`, for a figure."""
        return self._inputs.timeline(self._inputs.find(column, "column", varied=False))

    def _lags(self, column: str) -> tuple[str, ...]:
        """Return the names of a column's lags, for a figure."""
        lagged = self._study.fitted.schema.lagged
        if column not in lagged:
            raise ValueError(f"The formula has no lagged({column}, ...).")
        return lagged[column]

    def irr_table(
        self,
        confidence: float = 0.95,
        per: Mapping[Any, float] | None = None,
        reference_rows: bool = False,
    ) -> pd.DataFrame:
        """Tabulate the rate ratios with profile-likelihood intervals, as R's ``confint``.

        A separated term gets a one-sided interval. Under a robust covariance, with smooths, with
        random or absorbed effects, and where a constraint binds, the intervals are Wald's. Each
        limit takes a few refits.

        Parameters
        ----------
        confidence, per, reference_rows
            As in the estimator's ``irr_table``.

        Returns
        -------
        DataFrame
            With the same columns as the estimator's. The statistics and p-values are Wald's.
        """
        fitted = self._study.fitted
        wald = tables.ratio_table(fitted, confidence, per, reference_rows)
        if (
            fitted.is_latent
            or fitted.absorbed
            or fitted.binds
            or fitted.penalty
            or fitted.cov_type != "model"
            or any(p.regularised for p in fitted.parts)
            or (fitted.small_sample and fitted.model.theta_has_terms)
        ):
            return wald
        if not fitted.converged:
            raise ValueError("Profile intervals need a fit that converged.")
        if confidence not in self._limits:
            with all_cores(self._study.large), np.errstate(all="ignore"):
                self._limits[confidence] = profiles.profile_limits(self._study, confidence)
        return tables.ratio_table(
            fitted, confidence, per, reference_rows, 0, self._limits[confidence]
        )

    def residuals(self, kind: str = "pearson", random_state: Any = 0) -> "pd.Series[float]":
        """Return the residuals.

        Parameters
        ----------
        kind : {"response", "pearson", "deviance", "quantile"}, default="pearson"
            The first three are R's, and not scaled by a dispersion. Randomised quantile residuals
            are standard normal under the model; quasi-Poisson has none.
        random_state : int, RandomState, Generator or None, default=0
            The seed for quantile residuals.

        Returns
        -------
        Series
            A residual for each row.
        """
        return self._study.by_row({kind: diagnostics.residuals(self._study, kind, random_state)})[
            kind
        ]

    def influence(self, top: int | None = None) -> pd.DataFrame:
        """Measure how much each row moves the fit.

        Parameters
        ----------
        top : int, default=None
            Return only this many rows, the largest Cook's distance first. By default all rows
            are returned, in X's order.

        Returns
        -------
        DataFrame
            With ``leverage``, ``cooks_distance`` and ``std_residual``: R's ``hatvalues``,
            ``cooks.distance`` and ``rstandard``. The last two are NaN at a leverage of 1.
        """
        with all_cores(self._study.large):
            table = diagnostics.influence(self._study)
        if top is None:
            return table
        check_number("top", top, 1, np.inf, Integral)
        return table.nlargest(top, "cooks_distance")

    def dispersion_test(self, kind: str = "linear") -> HypothesisTest:
        """Test for overdispersion by Cameron and Trivedi's regression, as ``AER::dispersiontest``.

        The test is always of the Poisson fit of the model's terms. Where those take up enough of
        the spread to move the estimate by 5%, it has Dean and Lawless's correction for leverage. A
        mixed model's p-value comes from seeded simulations.

        Parameters
        ----------
        kind : {"linear", "quadratic"}, default="linear"
            The alternative: a variance of ``estimate * mu``, or ``mu + estimate * mu**2``.

        Returns
        -------
        HypothesisTest
            A one-sided z test.
        """
        return diagnostics.dispersion_test(self._study, kind)

    def exposure_test(self) -> HypothesisTest:
        """Test that the counts are proportional to the exposure, as an offset assumes.

        The logarithm of the exposure joins the model's terms, with no penalty and no zero part.
        Its coefficient is the exponent: 1 for proportion, and 0 if y does not depend on it.

        Returns
        -------
        HypothesisTest
            A two-sided t test, whose error allows for overdispersion of any form. Its
            ``estimate`` is the exponent.
        """
        with all_cores(self._study.large):
            return diagnostics.exposure_test(self._study)

    def zero_test(self) -> ZeroTest:
        """Test whether y has as many zeros as a Poisson or negative binomial model expects.

        Returns
        -------
        ZeroTest
            A two-sided z test, whose variance allows for the estimates. With fewer than 10
            expected zeros the p-value comes from the Poisson distribution. A mixed model's
            comes from seeded simulations.
        """
        return diagnostics.zero_test(self._study)

    def goodness_of_fit(self) -> GoodnessOfFit:
        """Test the fit by Pearson's statistic, with the deviance test beside it.

        The statistic has Farrington's correction, which holds its size where means are small.

        Returns
        -------
        GoodnessOfFit
            For quasi-Poisson neither test means anything, and the p-values are NaN.
        """
        return diagnostics.goodness_of_fit(self._study)

    def drop1(self) -> pd.DataFrame:
        """Test each term by refitting without it. A factor or a spline is one term.

        As in R, a term that is in an interaction is not tested.

        The tests are likelihood-ratio tests, with theta held as in R for the quadratic negative
        binomial. They are F tests for quasi-Poisson, in a small sample, and between few groups.
        Under a robust covariance they are Wald tests.

        Returns
        -------
        DataFrame
            For each term: ``df``, the ``deviance`` and ``aic`` without it, ``statistic`` and
            ``p_value``.
        """
        with all_cores(self._study.large):
            return profiles.drop1(self._study, self._inputs.droppable())

    def marginal_effects(
        self,
        columns: str | int | Sequence[str | int] | None = None,
        values: Any = None,
        *,
        versus: Any = None,
        by: str | int | Sequence[str | int] | None = None,
        confidence: float = 0.95,
        rate: bool = False,
        ratio: bool = False,
        at: Mapping[Any, Any] | None = None,
        average: str = "rows",
        per: float = 1.0,
    ) -> pd.DataFrame:
        """Average each column's effect on the expected count, over the training rows.

        The effect of a number is the slope, or the difference if it is only ever 0 or 1. That of a
        level is its difference from the reference level. The columns are those of X, before any
        step of a pipeline. One that cannot be varied alone, such as ``age`` beside a hand-made
        square of it, is NaN in a table of all columns, and raises if it is named.

        Parameters
        ----------
        columns : str, int or list of them, default=None
            The columns; all predictors by default.
        values : array-like, default=None
            Values of one column, to compare with ``versus``. By default, its whole range.
        versus : default=None
            The value of that column that the others are compared with, such as 70 degrees.
        by : str, int or list of them, default=None
            A column of subgroups, to average over each one's own rows; or several, in turn.
        confidence : float, default=0.95
            The coverage of the delta-method intervals.
        rate : bool, default=False
            Whether to divide the expected events by the total exposure, instead of by the number
            of rows. That weighs each row's rate by its exposure, as direct standardisation does.
        ratio : bool, default=False
            Whether the effect is the ratio of the average predictions: an IRR, against the
            reference level or for one unit more. Its interval and test are on the log scale.
        at : dict, default=None
            ``{column: values}``. Every row is set to each combination in turn, in the order given.
        average, per
            As in `adjusted_predictions`.

        Returns
        -------
        DataFrame
            With ``effect``, ``ci_lower``, ``ci_upper``, ``std_err``, ``statistic`` and ``p_value``.
            Ratios by subgroup also have its ``n`` and ``events``, and ``p_interaction``, which
            tests that the subgroups' ratios are the same.
        """
        comparison = effects.Comparison(ratio, values, versus)
        averaging = effects.Averaging(confidence, rate, average, per)
        return effects.marginal_effects(self._inputs, columns, by, at, comparison, averaging)

    def adjusted_predictions(
        self,
        column: str | int | None = None,
        values: Any = None,
        *,
        by: str | int | None = None,
        confidence: float = 0.95,
        rate: bool = False,
        at: Mapping[Any, Any] | None = None,
        average: str = "rows",
        per: float = 1.0,
    ) -> pd.DataFrame:
        """Average the expected count over the training rows, with a column set to each value.

        Parameters
        ----------
        column : str or int, default=None
            The column of X to vary. Without one, the rows are taken as they are.
        values : array-like, default=None
            Its values: by default every level, or enough numbers across its range to draw its
            curve.
        by : str or int, default=None
            A column of subgroups, to average over each one's own rows. To set a column, use ``at``.
        confidence : float, default=0.95
            The coverage of the delta-method intervals, which are symmetric on the log scale.
        rate : bool, default=False
            Whether to divide the expected events by the total exposure, instead of by the number
            of rows. That weighs each row's rate by its exposure, as direct standardisation does.
        at : dict, default=None
            ``{column: values}``. Every row is set to each combination in turn, in the order given.
        average : {"rows", "balanced"}, default="rows"
            "balanced" gives emmeans' least-squares means: rates with numbers at their means, and
            the levels of other factors weighted alike on the log scale.
        per : float, default=1.0
            The exposure that a rate is stated for.

        Returns
        -------
        DataFrame
            With ``prediction``, ``ci_lower``, ``ci_upper`` and ``std_err``.
        """
        averaging = effects.Averaging(confidence, rate, average, per)
        return effects.adjusted_predictions(self._inputs, column, values, by, at, averaging)

    def rate_table(
        self,
        columns: str | int | Sequence[str | int] | None = None,
        *,
        per: float = 100_000,
        confidence: float = 0.95,
    ) -> pd.DataFrame:
        """Tabulate each level's events, exposure and rate, with crude and adjusted rate ratios.

        Parameters
        ----------
        columns : str, int or list of them, default=None
            The factors; all of the model's by default.
        per : float, default=100000
            The exposure that a rate is stated for.
        confidence : float, default=0.95
            The coverage of the intervals.

        Returns
        -------
        DataFrame
            Indexed by column and level, with ``events``, ``exposure``, ``rate``, ``crude_irr`` and
            ``adjusted_irr``, and limits such as ``crude_ci_lower``. A crude ratio is that of the
            rates. Its interval is from a Poisson fit of the factor alone, with the model's kind of
            errors, or with HC3's where the model has a theta or a zero part.
        """
        check_number("per", per, 1e-300, 1e300)
        return rate_table.rate_table(self._inputs, columns, per, confidence)

    def autocorrelation_test(self, lags: int | None = None) -> HypothesisTest:
        """Test whether the Pearson residuals are correlated in row order, by Ljung and Box's test.

        Groups and flexible trends make the residuals of independent counts correlated. Where that
        matters, the test allows for it.

        Parameters
        ----------
        lags : int, default=None
            The number of lags: by default 10, or a fifth of the rows if that is fewer.

        Returns
        -------
        HypothesisTest
            A chi-squared test. Its ``estimate`` is the autocorrelation at lag 1.
        """
        return autocorrelation.autocorrelation_test(self._study, lags)

    def autocorrelation_table(self, lags: int | None = None) -> pd.DataFrame:
        """Tabulate the autocorrelations of the Pearson residuals, in row order.

        Parameters
        ----------
        lags : int, default=None
            The number of lags: by default 10 log10 of the number of rows, as in R's ``acf``.

        Returns
        -------
        DataFrame
            Indexed by lag, with ``autocorrelation`` and the ``limit`` that independent rows exceed
            one time in twenty. Where it matters, both allow for the fitted terms.
        """
        n = len(self._study.y)
        lags = max(min(int(10 * np.log10(n)), n - 2), 1) if lags is None else lags
        return autocorrelation.autocorrelations(self._study, lags)

    def fit_statistics(self) -> "pd.Series[float]":
        """Return measures of fit on the training rows.

        Returns
        -------
        Series
            ``loglike``, ``aic``, ``aicc``, ``bic``, ``mcfadden_r2``, ``nagelkerke_r2``,
            ``d2_rate``, ``rmse`` and ``log_score``, the mean log-probability of the counts. Those
            that need a likelihood are NaN for quasi-Poisson. ``d2_rate`` is the share of the
            Poisson deviance that is explained beyond the exposure times the pooled rate.
        """
        return diagnostics.fit_statistics(self._study)

    def residual_table(self, kind: str = "pearson", random_state: Any = 0) -> pd.DataFrame:
        """Tabulate the residuals against the fitted means, with local linear smoothers.

        Parameters
        ----------
        kind, random_state
            As in `residuals`.

        Returns
        -------
        DataFrame
            With ``observed``, ``fitted``, ``residual``, ``smooth``, ``squared_pearson`` and
            ``squared_smooth``.
        """
        return plot_tables.residual_table(self._study, kind, random_state)

    def qq_table(self, kind: str | None = None, random_state: Any = 0) -> pd.DataFrame:
        """Tabulate the sorted residuals against normal quantiles.

        Parameters
        ----------
        kind : str, default=None
            As in `residuals`: by default "quantile" where that exists, and otherwise "deviance".
            A quasi-Poisson model's are scaled by its dispersion.
        random_state : int, RandomState, Generator or None, default=0
            The seed for quantile residuals.

        Returns
        -------
        DataFrame
            With ``theoretical`` and ``residual``; ``attrs["kind"]`` has the kind.
        """
        kind = kind or plot_tables.default_residual(self._study)
        table = plot_tables.qq_table(self._study, kind, random_state)
        table.attrs["kind"] = kind
        return table

    def variance_table(self, n_bins: int | None = None) -> pd.DataFrame:
        """Tabulate the variance in bins of the fitted mean, beside what three models expect.

        Parameters
        ----------
        n_bins : int, default=None
            The number of bins, which hold about equally many rows: by default up to 20.

        Returns
        -------
        DataFrame
            With ``n``, ``mean``, ``variance``, ``poisson``, ``quasi_poisson`` and ``negbin``. The
            dispersion and theta come from fits of the same terms.
        """
        if n_bins is not None:
            check_number("n_bins", n_bins, 1, np.inf, Integral)
        return plot_tables.variance_table(self._study, n_bins)

    def rootogram_table(self, max_count: int | None = None) -> pd.DataFrame:
        """Tabulate the observed and the expected frequency of each count.

        Parameters
        ----------
        max_count : int, default=None
            The last count with a row of its own. By default it is the 99th percentile, and large
            counts are put in bands.

        Returns
        -------
        DataFrame
            Indexed by count, with ``up_to`` (the end of the band), ``observed`` and ``expected``.
            The last row holds all larger counts.
        """
        if max_count is not None:
            check_number("max_count", max_count, 0, 10_000, Integral)
        return plot_tables.rootogram_table(self._study, max_count)

    def to_html(
        self,
        path: str | PathLike[str],
        *,
        confidence: float = 0.95,
        per: Mapping[Any, float] | None = None,
        figures: bool = True,
        autocorrelation: bool | None = None,
    ) -> Path:
        """Write a self-contained report: the model, its effects in words, tests and figures.

        Parameters
        ----------
        path : str or path-like
            The file to write.
        confidence, per
            As in `irr_table`. The intervals are Wald's beyond 50 coefficients, or 5 million
            rows times coefficients.
        figures : bool, default=True
            Whether to include the figures, which need the ``plot`` extra.
        autocorrelation : bool, default=None
            Whether to test and draw the residuals in row order. By default that is done under HAC
            errors, and where a predictor runs with unclustered rows as time does.

        Returns
        -------
        Path
            The file.
        """
        study, inputs = self._study, self._inputs
        serial = autocorrelation
        if serial is None:
            cov_type = study.fitted.cov_type
            serial = cov_type == "HAC" or (cov_type not in CLUSTERED and has_time(inputs))
        varying = varying_effects(inputs, confidence)
        bases = (curve.term.variables[0].expression for curve in study.fitted.schema.curves)
        surfaces = list(dict.fromkeys(each.columns for each in bases if len(each.columns) == 2))
        subject = report.Subject(
            study.fitted,
            binary=bool(np.isin(study.y, (0, 1)).all()),
            exposed=bool(np.ptp(study.offset)),
            serial=serial,
            tied={slot: inputs.tied[j] for j in inputs.tied for slot in inputs.slots[j]},
            varying=varying,
            figures=partial(draw_figures, self, per, varying, surfaces, serial)
            if figures
            else None,
        )
        page = report.render(self, subject, confidence, per)
        Path(path).write_text(page, encoding="utf-8")
        return Path(path)


def analyze(
    model: Any,
    X: Data,
    y: Data = None,
    sample_weight: Data = None,
    *,
    exposure: Data = None,
    offset: Data = None,
) -> Analysis:
    """Bind a fitted model to its training data, for the results that need the rows.

    Parameters
    ----------
    model : estimator
        A fitted regressor of this package, or a fitted Pipeline, `ExposureRegressor` or search
        that ends in one.
    X, y, sample_weight, exposure, offset
        What ``fit`` was given, in any order of rows. Other data is refused, since it would give
        wrong intervals.

    Returns
    -------
    Analysis
        Profile intervals, residuals, tests, effects and the report.

    Examples
    --------
    >>> from sklearn_overdisp import PoissonCountRegressor, analyze
    >>> from sklearn_overdisp.datasets import make_count_data
    >>> X, y = make_count_data()
    >>> model = PoissonCountRegressor(exposure="exposure").fit(X, y)
    >>> analyze(model, X, y).dispersion_test().p_value < 0.001
    True
    """
    given = {"y": y, "sample_weight": sample_weight, "exposure": exposure, "offset": offset}
    return Analysis(Study(model, X, given))
