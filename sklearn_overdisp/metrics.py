"""Scorers that judge a model's whole distribution. Pass one as ``scoring=``; greater is better."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.utils.metadata_routing import MetadataRequest

from ._comparison.held_out import Forecaster, complete_rows
from ._data.columns import Labelled
from ._data.frames import as_matrix, column_of, header_of
from ._data.headers import find_column
from ._estimators.base import CountModel
from ._estimators.wrapping import unwrap
from ._families.crps import crps
from ._typing import Array, Data

__all__ = ["log_score", "neg_crps"]

_DOC = """{}

It works on this package's regressors, alone or inside pipelines, searches and `ExposureRegressor`.
Quasi-Poisson has no distribution. With metadata routing it requests ``sample_weight``, unless
``set_score_request`` says otherwise.

Parameters
----------
estimator : estimator
    The fitted model.
X, y, sample_weight
    As in the estimator's ``score``.

Returns
-------
float
    The weighted mean over the rows.
"""


class _Scorer:
    def __init__(self, name: str, by_row: Callable[[Any, Array], Array], summary: str) -> None:
        self.__name__ = name
        self._by_row = by_row
        self.__doc__ = _DOC.format(summary)
        self._alias: bool | str | None = True

    def __repr__(self) -> str:
        return self.__name__

    def __call__(
        self, estimator: Any, X: Data, y: Data = None, sample_weight: Data = None
    ) -> float:
        X = as_matrix(X.X if isinstance(X, Labelled) else X)
        model = unwrap(estimator).model
        if (
            y is None
            and isinstance(model, CountModel)
            and (name := model._fitted().schema.response)
        ):
            y = column_of(X, find_column(name, *header_of(X), "The formula"))
        X, y, weight, _ = complete_rows(estimator, X, y, sample_weight)
        forecaster = Forecaster.of(estimator, X)
        if forecaster.weight_kind == "exposure" and sample_weight is not None:
            # The model was fitted to rates, with the exposure as their weight.
            forecaster = forecaster._replace(keywords={"exposure": weight})
            y = y * weight
            y = np.where(np.isclose(y, np.round(y)), np.round(y), y)
            weight = 1.0 * (weight > 0)
        distribution = forecaster.distribution()
        if (y % 1).any():
            raise ValueError(f"{self} needs whole counts, and y has fractions.")
        return float(
            np.average(self._by_row(distribution, y)[weight > 0], weights=weight[weight > 0])
        )

    def _accept_sample_weight(self) -> bool:
        """Without routing, a search asks this of every scorer in a dict, and fails if it cannot."""
        return True

    def set_score_request(self, *, sample_weight: bool | str | None) -> Self:
        """Say whether, or under what name, the scorer requests weights. It changes in place."""
        self._alias = sample_weight
        return self

    def get_metadata_routing(self) -> Any:
        """Return the request for weights, for scikit-learn's use."""
        request = MetadataRequest(owner=self.__name__)
        request.score.add_request(param="sample_weight", alias=self._alias)
        return request


def _log_probabilities(distribution: Any, y: Array) -> Array:
    return np.asarray(distribution.logpmf(y))


def _negative_crps(distribution: Any, y: Array) -> Array:
    return -crps(distribution, y)


log_score = _Scorer("log_score", _log_probabilities, "Score by the log-probability of the counts.")
neg_crps = _Scorer(
    "neg_crps", _negative_crps, "Score by minus the continuous ranked probability score, in counts."
)
