"""Judge one fitted regressor on rows that it has not seen."""

from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.utils import check_random_state

from .._data.frames import as_matrix, header_of, read_column
from .._data.headers import find_column
from .._data.series import Coded
from .._estimators.base import check_number
from .._inference.results import critical_value, noted
from .._typing import Array, Data, Indices
from .._warnings import rounded
from .held_out import Predictor, named_exposure, pooled_scores, predict_rows, read_outcomes


def _bands(values: "pd.Series[Any]", mass: Array, count: int) -> tuple[Indices, list[str]]:
    """Cut numbers or dates into bands of about equal mass, keeping equal ones together."""
    which, distinct = pd.factorize(values, sort=True)
    shares = np.bincount(which, mass) / mass.sum()
    middles = np.minimum((np.cumsum(shares) - shares / 2) * count, count - 1).astype(int)
    _, firsts, bands = np.unique(middles, return_index=True, return_inverse=True)
    ends = distinct[np.column_stack([firsts, np.append(firsts[1:], len(distinct)) - 1]).ravel()]
    for digits in range(3, 18):
        texts = ends.astype(str) if ends.dtype.kind == "M" else [rounded(e, digits) for e in ends]
        labels = [" to ".join(dict.fromkeys(pair)) for pair in np.reshape(texts, (-1, 2))]
        if len(set(labels)) == len(labels):
            break
    return bands[which], labels


class Evaluation:
    """A model's predictions for held-out rows. Create one with `evaluate`.

    Rows without weight or exposure are left out of the tables.
    """

    def __init__(self, model: Any, X: Data, y: Array, weight: Array, exposure: Array) -> None:
        self._model, self._X, self._y, self._weight, self._exposure = model, X, y, weight, exposure
        self._rows, self._kept = predict_rows(model, X, y), (weight > 0) & (exposure > 0)
        self._rates = self._rows["mean"][self._kept] / exposure[self._kept]
        # Rounding must not put an order on rows whose rates are equal.
        fractions, powers = np.frexp(self._rates)
        self._rates = np.ldexp(fractions.round(11), powers)

    def __repr__(self) -> str:
        return f"<Evaluation: {type(self._model).__name__}, {len(self._y):,} rows>"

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
        self, by: str | int | None = None, n_bins: int = 10, *, confidence: float = 0.95
    ) -> pd.DataFrame:
        """Tabulate the actual against the expected events.

        Parameters
        ----------
        by : str or int, default=None
            A column of X. By default the rows are grouped by their predicted rate.
        n_bins : int, default=10
            The number of bands, of about equal exposure, for a number that has more values.
        confidence : float, default=0.95
            The coverage of the intervals.

        Returns
        -------
        DataFrame
            With ``n``, ``exposure``, ``actual``, ``expected``, and their ``ratio`` with
            ``ci_lower`` and ``ci_upper``. The interval is the exact Poisson one, widened by any
            overdispersion within the band. It takes the rows to be independent.
        """
        check_number("n_bins", n_bins, 1, np.inf, Integral)
        critical_value(confidence, np.inf)
        y, weight, mean, exposure = (
            each[self._kept] for each in (self._y, self._weight, self._rows["mean"], self._exposure)
        )
        name, values = "predicted rate", pd.Series(self._rates)
        if by is not None:
            j = find_column(by, *header_of(self._X), "by")
            name, column = (
                header_of(self._X).names[j],
                read_column(self._X, j),
            )
            if isinstance(column, Coded) and column.kind == "date":
                column = pd.to_datetime(pd.Index([*column.levels, None]))[column.codes]
            elif isinstance(column, Coded):
                coded = pd.Categorical.from_codes(column.codes, pd.Index(column.levels))
                column = (
                    coded
                    if column.kind == "category"
                    else coded.reorder_categories(sorted(column.levels, key=str))
                )
            values = pd.Series(column)[self._kept].reset_index(drop=True)
        if values.dtype.kind in "fiuM" and (by is None or values.nunique() > n_bins):
            known, codes = values.notna().to_numpy(), np.full(len(values), -1)
            codes[known], labels = _bands(values[known], (weight * exposure)[known], n_bins)
            values = pd.Series(pd.Categorical.from_codes(codes, pd.Index(labels)))
        bands, index = pd.factorize(values, sort=True, use_na_sentinel=False)
        n, size, actual, expected, squares = (
            np.bincount(bands, each)
            for each in (weight, weight * exposure, weight * y, weight * mean, weight**2 * mean)
        )
        with np.errstate(divide="ignore", invalid="ignore"):
            ratio, tail = actual / expected, (1 - confidence) / 2
            scatter = np.bincount(bands, (weight * (y - ratio[bands] * mean)) ** 2) / actual
            # The actual events vary as this multiple of a Poisson count.
            scale = np.fmax(scatter, squares / expected)
            lower = np.where(actual > 0, scale * stats.gamma.ppf(tail, actual / scale), 0.0)
            upper = scale * stats.gamma.isf(tail, actual / scale + 1)
            table = {
                "n": n,
                "exposure": size,
                "actual": actual,
                "expected": expected,
                "ratio": ratio,
            }
            table |= {"ci_lower": lower / expected, "ci_upper": upper / expected}
        return noted(pd.DataFrame(table, pd.Index(list(index), name=name)))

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
        distribution, y = Predictor.of(self._model, self._X).distribution(), self._y
        if (y % 1).any():
            raise ValueError("The PIT needs whole counts, and y has fractions.")
        if not isinstance(random_state, np.random.Generator):
            random_state = check_random_state(random_state)
        values = distribution.cdf(y - 1) + random_state.uniform(size=len(y)) * distribution.pmf(y)
        density, edges = np.histogram(
            values.clip(0, 1), n_bins, (0, 1), True, self._weight * self._kept
        )
        return pd.DataFrame({"lower": edges[:-1], "upper": edges[1:], "density": density})


def evaluate(
    model: Any, X: Data, y: Data, *, exposure: str | int | None = None, sample_weight: Data = None
) -> Evaluation:
    """Judge a fitted regressor on rows that it has not seen.

    Parameters
    ----------
    model : estimator
        Any fitted regressor of the counts.
    X, y, exposure, sample_weight
        As in `cross_compare`.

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
    X = as_matrix(X)
    y, weight = read_outcomes(X, y, sample_weight)
    sizes = Predictor.of(model, X).exposure() if exposure is None else named_exposure(X, exposure)
    return Evaluation(model, X, y, weight, np.ones(len(y)) if sizes is None else sizes)
