"""Judge one fitted regressor on rows that it has not seen."""

from copy import copy
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import check_random_state

from .._data.frames import as_matrix
from .._data.subgroups import listed, read_subgroups
from .._estimators.base import CountModel, check_number
from .._inference.fitted import NewRows
from .._inference.tests.results import critical_value
from .._records import cached_property
from .._typing import Array, Data, Indices
from .calibration import HeldOutRows, calibration_table, in_bands
from .held_out import (
    Forecaster,
    complete_rows,
    named_exposure,
    pooled_scores,
    predict_mean,
    predict_rows,
    read_groups,
)

# An array of numbers is taken for the user's own bands, unless it has more values than this.
_MOST_OWN_BANDS = 100


class Evaluation:
    """A model's predictions for held-out rows. Create one with `evaluate`.

    Rows without weight or exposure are left out of the tables.
    """

    def __init__(
        self,
        model: Any,
        X: Data,
        y: Array,
        weight: Array,
        exposure: Array,
        groups: Indices | None,
        given: tuple[Data, Indices],
    ) -> None:
        self._given, self._positions = given  # The user's X, and its rows that are complete.
        self._groups = groups
        # A copy, since the user may fit the model again before asking for a table.
        forecaster = Forecaster.of(model, X)
        self._forecaster = forecaster._replace(model=copy(forecaster.model))
        self._model, self._X, self._y, self._weight, self._exposure = model, X, y, weight, exposure
        self._mean = predict_mean(model, X, len(y))
        self._kept = (weight > 0) & (exposure > 0)
        self._rates = self._mean[self._kept] / exposure[self._kept]
        # Rounding must not put an order on rows whose rates are equal.
        fractions, powers = np.frexp(self._rates)
        self._rates = np.ldexp(fractions.round(11), powers)

    def __repr__(self) -> str:
        return f"<Evaluation: {type(self._model).__name__}, {len(self._y):,} rows>"

    @cached_property
    def _rows(self) -> dict[str, Array]:
        return predict_rows(self._forecaster, self._mean, self._y)

    def scores(self) -> "pd.Series[float]":
        """Return the scores of `cross_compare`, and the Gini index.

        Returns
        -------
        Series
            ``rmse``, ``mae``, ``deviance``, ``d2``, ``d2_rate``, ``log_score``, ``crps``,
            ``coverage`` and ``gini``.
        """
        scores = pooled_scores(self._rows, self._y, self._weight, self._exposure)
        return pd.Series(scores | {"gini": self.lorenz_table().attrs["gini"]})

    def calibration_table(
        self, by: Any = None, n_bins: int = 10, *, confidence: float = 0.95
    ) -> pd.DataFrame:
        """Tabulate the actual against the expected events.

        Parameters
        ----------
        by : str, int, array-like or list of them, default=None
            A column of X, or a label for each row, such as your own bands. Several give a row for
            each combination. By default the rows are grouped by their predicted rate.
        n_bins : int, default=10
            The number of bands, of about equal exposure, for a number that has more values.
        confidence : float, default=0.95
            The coverage of the intervals.

        Returns
        -------
        DataFrame
            With ``n``, ``exposure``, ``actual``, ``expected``, and their ``ratio`` with
            ``ci_lower`` and ``ci_upper``. The interval is the exact Poisson one, widened by any
            overdispersion within the band, by a mixed model's random effects, and by any
            correlation within ``groups``.
        """
        check_number("n_bins", n_bins, 1, np.inf, Integral)
        critical_value(confidence, np.inf)
        rows = self._held_out()
        columns = [pd.Series(self._rates, name="predicted rate")]
        if by is not None:
            columns = [
                each.iloc[self._positions[self._kept]].reset_index(drop=True)
                for each in read_subgroups(self._given, by)
            ]
        for k, values in enumerate(columns):
            is_given = by is not None and pd.api.types.is_list_like(listed(by, self._given)[k])
            most = max(n_bins, _MOST_OWN_BANDS) if is_given else n_bins
            if values.dtype.kind in "fiuM" and (by is None or values.nunique() > most):
                columns[k] = in_bands(values, rows.weight * rows.exposure, n_bins)
        return calibration_table(rows, columns, confidence)

    def _held_out(self) -> HeldOutRows:
        """Gather what calibration needs of the rows that have weight and exposure."""
        (model, X, _), kept = self._forecaster, self._kept
        y, mean, exposure, weight = (
            each[kept] for each in (self._y, self._mean, self._exposure, self._weight)
        )
        kind, random_effects = self._forecaster.weight_kind, None
        if kind == "exposure":  # y holds rates, and the events are what varies as a count does.
            y, mean, exposure, weight = y * weight, mean * weight, weight, np.ones(len(y))
        if isinstance(model, CountModel) and (effects := model._fitted().groups) is not None:
            fitted, chunk = model._chunk(X, {})
            design = fitted.schema.encode(chunk.table, kept).take(kept)
            if effects.n_parts > 1:  # The two parts' effects add up in the log mean.
                slopes = fitted.outcome.log_mean_slopes(
                    fitted.etas(NewRows(design, np.log(exposure)))
                )
                design = effects.scaled(design, slopes)
            random_effects = effects, design
        clusters = None if self._groups is None else self._groups[kept]
        return HeldOutRows(y, mean, exposure, weight, kind == "frequency", clusters, random_effects)

    def lorenz_table(self) -> pd.DataFrame:
        """Tabulate the Lorenz curve, with the rows in the order of their predicted rates.

        Returns
        -------
        DataFrame
            The cumulative shares of the ``exposure`` and the ``events``, from 0 to 1, with a row
            for each distinct rate. ``attrs["gini"]`` is twice the area between them and the
            diagonal.
        """
        which, weight = np.unique(self._rates, return_inverse=True)[1], self._weight[self._kept]
        sums = [
            np.bincount(which + 1, weight * each[self._kept]).cumsum()
            for each in (self._exposure, self._y)
        ]
        with np.errstate(invalid="ignore"):
            exposure, events = (each / each[-1] for each in sums)
        table = pd.DataFrame({"exposure": exposure, "events": events})
        table.attrs["gini"] = float(1 - np.diff(exposure) @ (events[1:] + events[:-1]))
        return table

    def pit_table(self, n_bins: int = 10, random_state: Any = 0) -> pd.DataFrame:
        """Tabulate the randomised probability integral transform, which should be uniform.

        Parameters
        ----------
        n_bins : int, default=10
            The number of bins between 0 and 1.
        random_state : int, RandomState, Generator or None, default=0
            The seed for the place of each count within its own probability.

        Returns
        -------
        DataFrame
            With each bin's ``lower`` and ``upper`` end, and its ``density``.
        """
        check_number("n_bins", n_bins, 1, np.inf, Integral)
        distribution = self._forecaster.distribution()
        y = self._y
        if (y % 1).any():
            raise ValueError("The PIT needs whole counts, and y has fractions.")
        if not isinstance(random_state, np.random.Generator):
            random_state = check_random_state(random_state)
        below = distribution.cdf(y - 1)
        own = distribution.pmf(y)
        weight = self._weight * self._kept
        edges = np.linspace(0, 1, n_bins + 1)
        if self._forecaster.weight_kind == "frequency":
            # A row's repeats spread evenly over its count's probability, not to one random place.
            inner = [
                weight @ np.clip((edge - below) / (own + 1e-300), 0, 1) for edge in edges[1:-1]
            ]
            density = n_bins * np.diff([0.0, *inner, weight.sum()]) / weight.sum()
        else:
            values = below + random_state.uniform(size=len(y)) * own
            density = np.histogram(values.clip(0, 1), edges, density=True, weights=weight)[0]
        return pd.DataFrame({"lower": edges[:-1], "upper": edges[1:], "density": density})


def evaluate(
    model: Any,
    X: Data,
    y: Data,
    *,
    exposure: str | int | None = None,
    sample_weight: Data = None,
    groups: Data = None,
) -> Evaluation:
    """Judge a fitted regressor on rows that it has not seen.

    Parameters
    ----------
    model : estimator
        Any fitted regressor of the counts.
    X, y, exposure, sample_weight
        As in `cross_compare`. This package's regressors read the weights as they did in ``fit``.
    groups : array-like of shape (n_samples,) or str, default=None
        Each row's group, or its column. Calibration's intervals then allow for any correlation
        within the groups. A mixed model's own groups are allowed for in any case.

    Returns
    -------
    Evaluation
        Scores, calibration, the Lorenz curve and the PIT. The `plots` module draws them.

    Examples
    --------
    >>> from sklearn_overdisp import NegBinRegressor, evaluate
    >>> from sklearn_overdisp.datasets import make_count_data
    >>> X, y = make_count_data()
    >>> model = NegBinRegressor(exposure="exposure").fit(X[:1000], y[:1000])
    >>> len(evaluate(model, X[1000:], y[1000:]).calibration_table("region"))
    4
    """
    X = given = as_matrix(X)
    labels = None if groups is None else read_groups(X, groups)
    X, y, weight, rows = complete_rows(model, X, y, sample_weight)
    sizes = Forecaster.of(model, X).exposure() if exposure is None else named_exposure(X, exposure)
    sizes = np.ones(len(y)) if sizes is None else sizes
    codes = None if labels is None else pd.factorize(labels[rows])[0]
    return Evaluation(model, X, y, weight, sizes, codes, (given, np.arange(given.shape[0])[rows]))
