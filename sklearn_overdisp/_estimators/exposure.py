"""A wrapper that carries the exposure past the steps of a pipeline, to any regressor."""

import warnings
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, MetaEstimatorMixin, RegressorMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from .._data.columns import Labelled, is_frame
from .._data.frames import as_matrix, column_of, header_of, select, take_out
from .._data.headers import (
    Header,
    absent_column,
    check_header,
    find_column,
    find_roles,
)
from .._data.rates import as_rates, checked_chunk, total_exposure
from .._inference.prediction.scores import Deviances
from .._typing import Array, Data
from .._warnings import listing
from .base import CountModel, forget_fit
from .forwarding import ForwardingMixin, forwarded, offers
from .positional import refuse_misreading
from .requests import WEIGHT, requested, requested_name, routing_is_on
from .routing import (
    fit_to_rates,
    fit_transformers,
    regressors_in,
)
from .saved import SavedMixin
from .search import PenaltySearchCV
from .totals import total_table
from .two_part import TwoPartModel
from .validation import with_validation_as_rates
from .wrapping import (
    TakesExposure,
    Unwrapped,
    missing_policy,
    nested,
    output_names,
    responses,
    unwrap,
)


class ExposureRegressor(
    SavedMixin,
    ForwardingMixin,
    TakesExposure,
    MetaEstimatorMixin,  # type: ignore[misc]
    RegressorMixin,  # type: ignore[misc]
    BaseEstimator,  # type: ignore[misc]
):
    """Take the exposure out of X, and fit a pipeline or any regressor with it.

    The exposure then survives every splitter and scorer, and no scaler can change it. Steps see
    the rates as their y. This package's regressors get the counts and the exposure if they are
    the last step. Any other regressor, and any that is inside a selector or a search, is fitted
    to the rates with the exposure as its weight.

    Parameters
    ----------
    estimator : estimator
        A regressor that takes ``sample_weight``, a meta-estimator around one, or a Pipeline that
        ends in either. It sees X without the exposure's column, and without the column that a
        formula names as the response.
    exposure : str or int, default=None
        The column of X that holds the exposure, by name or position.
    offset : str or int, default=None
        Likewise, on the log scale.

    Attributes
    ----------
    estimator_ : estimator
        The fitted copy of ``estimator``. The fitted attributes of its last step, such as
        ``coef_`` and ``theta_``, can be read from this object too, under the pipeline's names.
        So can its tables, intervals and distributions, if it is one of this package's regressors.
    n_features_in_ : int
        The number of columns of X.
    feature_names_in_ : ndarray of str
        Their names, if X had any.

    Examples
    --------
    >>> from sklearn.pipeline import make_pipeline
    >>> from sklearn.preprocessing import StandardScaler
    >>> from sklearn_overdisp import ExposureRegressor, NegBinRegressor
    >>> from sklearn_overdisp.datasets import make_count_data
    >>> X, y = make_count_data()
    >>> pipeline = make_pipeline(StandardScaler(), NegBinRegressor())
    >>> model = ExposureRegressor(pipeline, exposure="exposure")
    >>> list(model.fit(X[["age", "exposure"]], y).irr_table().index)
    ['Intercept', 'age']
    """

    _own_attributes = ("feature_names_in_",)

    def __init__(
        self, estimator: Any, *, exposure: str | int | None = None, offset: str | int | None = None
    ) -> None:
        self.estimator = estimator
        self.exposure = exposure
        self.offset = offset

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = get_tags(self.estimator).input_tags.sparse
        tags.input_tags.allow_nan = missing_policy(self.estimator) != "error"
        tags.target_tags.positive_only = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return "estimator_" in vars(self)

    @property
    def coef_(self) -> Array:
        """The last step's coefficients. The exposure's column has none."""
        coef = self.__getattr__("coef_")
        refuse_misreading()
        return coef

    def _wrapped(self) -> Any:
        return unwrap(vars(self).get("estimator_", self.estimator), into_fits=False).model

    def get_metadata_routing(self) -> Any:
        """Pass on the wrapped estimator's requests, unless this one has been given its own.

        Returns
        -------
        MetadataRouter or MetadataRequest
            The routing, for scikit-learn's use.
        """
        own = super().get_metadata_routing()
        if any(each.requests.get(WEIGHT) is not None for each in (own.fit, own.score)):
            return own
        mapping = (
            MethodMapping().add(caller="fit", callee="fit").add(caller="score", callee="score")
        )
        router = MetadataRouter(owner=type(self).__name__)
        return router.add(estimator=self.estimator, method_mapping=mapping)

    def fit(self, X: Data, y: Data = None, sample_weight: Data = None, **params: Any) -> Self:
        """Fit a copy of the estimator.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The estimator's input, and the exposure's column.
        y : array-like of shape (n_samples,)
            The counts. By default, the left side of the last step's formula.
        sample_weight : array-like of shape (n_samples,), default=None
            Weights for the last step. With metadata routing, they go to the steps that request
            them, and to the last step unless it declines them.
        **params
            Other metadata, such as ``groups`` for a search: for the last step, or with metadata
            routing for the steps that request it. A booster's validation set, as ``X_val`` and
            ``y_val`` or as ``eval_set``, has the columns of X and counts, and is converted.

        Returns
        -------
        self
            The fitted estimator.
        """
        forget_fit(self)
        if self.exposure is None and self.offset is None:
            raise ValueError("ExposureRegressor needs exposure= or offset= to name a column of X.")
        y = self._counts(X, y, sample_weight)
        X = as_matrix(X)
        estimator = clone(self.estimator)
        _check_wrapped(estimator)
        if twice := params.keys() & {"exposure", "offset"}:
            raise ValueError(f"ExposureRegressor takes the {min(twice)} as a column of X only.")
        if routing_is_on():
            self._refuse_stray("fit", params)
        header = header_of(X)
        roles = find_roles({"exposure": self.exposure, "offset": self.offset}, *header)
        left_sides = responses(estimator)
        hidden = [j for j, name in enumerate(header.names) if name in left_sides]
        inner, vectors = take_out(X, roles, hidden)
        rates, exposure = as_rates(
            y, vectors | {WEIGHT: sample_weight}, X.shape[0], missing_policy(estimator)
        )
        metadata = params if sample_weight is None else params | {WEIGHT: sample_weight}
        columns = _Columns(header, roles, hidden)
        inner_names = columns.inner_names()
        last = estimator
        while isinstance(last, Pipeline):
            inner = fit_transformers(last, inner, rates, exposure, metadata)
            last = last[-1]
        inside = unwrap(estimator)

        def as_training(X: Data) -> tuple[Data, dict[str, Data]]:
            X, vectors = columns.split(X, inside)
            return inside.inner(X)[0], vectors

        if isinstance(last, CountModel | PenaltySearchCV):
            if not is_frame(inner):
                labels = output_names(inside.steps, inner_names, np.shape(inner)[1])
                inner = inner if labels is None else Labelled(inner, labels)
            name = requested_name(last, "fit", metadata)
            others = requested(last, "fit", params) if routing_is_on() else params
            others = {key: value for key, value in others.items() if key != name}
            last.fit(inner, y, None if name is None else metadata[name], **vectors, **others)
        elif not isinstance(last, FrozenEstimator):
            metadata = with_validation_as_rates(last, metadata, as_training)
            fit_to_rates(last, inner, rates, exposure, metadata, last=True)
        if header.named:
            self.feature_names_in_ = np.array(header.names, dtype=object)
        self.n_features_in_ = len(header.names)
        self._names = header.names
        self._roles, self._hidden, self.estimator_ = roles, hidden, estimator
        return self

    def _counts(self, X: Data, y: Data, sample_weight: Data) -> Data:
        """Return y, or the column that a formula names in its place."""
        if y is None and len(left_sides := responses(self.estimator)) == 1:
            X = as_matrix(X)
            return column_of(X, find_column(left_sides[0], *header_of(X), "The formula"))
        if y is None:
            raise ValueError("ExposureRegressor requires y to be passed, but the target y is None.")
        if isinstance(y, str) or isinstance(sample_weight, str):
            raise ValueError(
                "ExposureRegressor takes y and sample_weight as values, not as names of columns, "
                "since the pipeline's steps would transform those columns."
            )
        return y

    def _refuse_stray(self, method: str, params: dict[str, Any]) -> None:
        if stray := params.keys() - requested(self.estimator, method, params):
            raise TypeError(f"{method} got {listing(stray)}, which no step requests.")

    def _split(self, X: Data, per_unit: bool = False) -> tuple[Data, dict[str, Data]]:
        """Check X's columns; return the wrapped estimator's input, and the exposure's keywords."""
        check_is_fitted(self)
        header = Header(self._names, "feature_names_in_" in vars(self))
        columns = _Columns(header, self._roles, self._hidden)
        return columns.split(X, unwrap(self.estimator_), self, per_unit)

    def _inner(self, X: Data, per_unit: bool = False) -> tuple[Any, Data, dict[str, Data]]:
        """Return the regressor, its input, and the exposure's keywords."""
        X, vectors = self._split(X, per_unit)
        inside = unwrap(self.estimator_)
        return inside.model, inside.inner(X)[0], vectors

    def predict(self, X: Data) -> Array:
        """Predict the expected counts.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The same columns as in `fit`.

        Returns
        -------
        ndarray of shape (n_samples,)
            The expected counts.
        """
        last, inner, vectors = self._inner(X)
        if isinstance(last, CountModel) and last.weight_kind_ != "exposure":
            return np.asarray(last.predict(inner, **vectors))
        exposure = total_exposure(vectors, np.shape(X)[0], missing_policy(last))
        if isinstance(last, CountModel):  # A hurdle's mean is not proportional to the exposure.
            return np.asarray(last.predict(inner, exposure=exposure))
        return np.asarray(exposure * last.predict(inner))

    def predict_rate(self, X: Data) -> Array:
        """Predict the expected counts at an exposure of 1.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The same columns as in `fit`, with or without the exposure's.

        Returns
        -------
        ndarray of shape (n_samples,)
            The rates.
        """
        last, inner, _ = self._inner(X, per_unit=True)
        return np.asarray(
            last.predict_rate(inner) if isinstance(last, CountModel) else last.predict(inner)
        )

    def score(self, X: Data, y: Data = None, sample_weight: Data = None, **params: Any) -> float:
        """Return scikit-learn's Poisson D² of the counts and their predictions.

        Parameters
        ----------
        X, y, sample_weight, **params
            As in `fit`. Only weights are used.

        Returns
        -------
        float
            1 for a perfect fit, 0 for the mean of y, and less for worse.
        """
        y = self._counts(X, y, sample_weight)
        self._refuse_stray("score", params)
        metadata = params if sample_weight is None else params | {WEIGHT: sample_weight}
        # The fitted copy's requests have been set to carry the exposure, so ask the original.
        last = unwrap(self.estimator, into_fits=False).model
        name = requested_name(next(iter(regressors_in(last)), last), "score", metadata)
        given = {"y": y, WEIGHT: None if name is None else metadata[name]}
        policy = missing_policy(self.estimator)
        X = as_matrix(X)
        chunk = checked_chunk(given, X.shape[0], policy)
        rows = np.ones(X.shape[0], bool) if chunk.kept is None else chunk.kept
        if not rows.any():
            raise ValueError("No row is complete and has weight, so there is nothing to score.")
        predictions = np.zeros(len(rows))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The prediction is NaN")
            predictions[rows] = self.predict(X if rows.all() else select(X, np.flatnonzero(rows)))
        rows = rows & (~np.isnan(predictions) | (policy == "error"))
        vectors = {role: values[rows] for role, values in chunk.vectors.items()}
        return Deviances.of(vectors["y"], predictions[rows], vectors.get(WEIGHT)).explained()

    @available_if(offers("predict_terms"))  # type: ignore[untyped-decorator]
    def predict_terms(self, X: Data) -> pd.DataFrame:
        """Call the last step's ``predict_terms``. The terms are of the columns that it is given.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            As in `predict_rate`.

        Returns
        -------
        DataFrame
            Each row's log rate, split by term.
        """
        last, inner, vectors = self._inner(X, per_unit=True)
        return last._terms(X, inner, vectors)

    @available_if(offers("predict_total"))  # type: ignore[untyped-decorator]
    def predict_total(
        self,
        X: Data,
        kind: str = "mean",
        confidence: float = 0.95,
        *,
        by: Any = None,
        versus: Data = None,
        ratio: bool = False,
        sample_weight: Data = None,
    ) -> pd.DataFrame:
        """Call the last step's ``predict_total``, with the exposure from X.

        Parameters
        ----------
        X, kind, confidence, by, versus, ratio, sample_weight
            As for the regressors. Columns are those of X, before any step.

        Returns
        -------
        DataFrame
            The totals, with their intervals.
        """

        def read(X: Data, weight: Data) -> Any:
            last, inner, vectors = self._inner(X)
            return last._summands(vectors, kind == "count", inner, weight)

        check_is_fitted(self)
        return total_table(read, self._names, X, kind, confidence, by, versus, ratio, sample_weight)

    predict_interval = forwarded(CountModel.predict_interval, through_steps=True)
    predict_distribution = forwarded(CountModel.predict_distribution, through_steps=True)
    predict_zero_probability = forwarded(TwoPartModel.predict_zero_probability, through_steps=True)
    predict_quantile = forwarded(CountModel.predict_quantile, through_steps=True)
    sample = forwarded(CountModel.sample, through_steps=True)
    variance_components = forwarded(CountModel.variance_components)
    random_effects = forwarded(CountModel.random_effects)
    fixed_effects = forwarded(CountModel.fixed_effects)
    smooth_table = forwarded(CountModel.smooth_table)


class _Columns(NamedTuple):
    """The columns of the fit's X, and the positions of those that the steps do not get."""

    header: Header
    roles: dict[str, int]
    responses: list[int]

    def inner_names(self) -> list[str] | None:
        """Name the columns that the steps get. An array's are counted without the exposure's."""
        (names, named), roles, responses = self
        others = [j for j in range(len(names)) if j not in roles.values()]
        if not named and responses and max(responses) > min(roles.values()):
            raise ValueError(
                f"The formula's response, {names[max(responses)]}, is ambiguous: X has no column "
                "names, and the steps count its columns without the exposure's. Use a data frame."
            )
        kept = [names[j] if named else f"x{k}" for k, j in enumerate(others) if j not in responses]
        return kept if named or responses else None

    def clusters(self, inside: Unwrapped) -> dict[str, int]:
        """Locate the regressor's cluster columns, which a later X need not have."""
        if not isinstance(inside.model, CountModel):
            return {}
        names = self.header.names
        taken = {*self.roles.values(), *self.responses}
        others = [j for j in range(len(names)) if j not in taken]
        found = {}
        for role, key in inside.model._cluster_keys().items():
            if key in names:
                found[role] = names.index(key)
            elif not inside.steps and not isinstance(key, str):
                found[role] = others[key]
        return found

    def split(
        self, X: Data, inside: Unwrapped, wrapper: Any = None, per_unit: bool = False
    ) -> tuple[Data, dict[str, Data]]:
        """Check X against these, and take out the exposure and any response."""
        X = as_matrix(X)
        names = self.header.names
        responses = {f"response {names[j]}": j for j in self.responses}
        optional = self.roles | self.clusters(inside) | responses
        at = check_header(wrapper, X, self.header, header_of(X), optional)
        for role, j in self.roles.items():
            if j not in at and not per_unit:
                raise ValueError(absent_column(role, names[j]))
        present = {role: at[j] for role, j in self.roles.items() if j in at}
        return take_out(X, present, [at[j] for j in self.responses if j in at])


def _check_wrapped(estimator: Any) -> None:
    last = estimator
    while isinstance(last, Pipeline):
        last = last[-1]
    if not (regressors_in(last) or isinstance(last, FrozenEstimator)):
        raise ValueError(
            "ExposureRegressor needs a regressor that takes sample_weight, to weigh each rate by "
            f"its exposure. {type(last).__name__} is not one, and has none inside."
        )
    for each in nested(estimator):
        ours = isinstance(each, CountModel | ExposureRegressor)
        if ours and (each.exposure is not None or each.offset is not None):
            raise ValueError(
                f"The exposure is given twice: to ExposureRegressor and to the "
                f"{type(each).__name__} inside it. Keep only the outer one."
            )
