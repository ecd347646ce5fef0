"""A wrapper that carries the exposure past the steps of a pipeline."""

from typing import Any, Self

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, MetaEstimatorMixin, RegressorMixin, clone
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted, validate_data

from .._data.columns import Labelled, is_frame
from .._data.frames import any_names, as_matrix, column_names, take_out
from .._data.survey import find_roles
from .._inference.fitted import Fitted
from .._typing import Array, Data
from .base import CountModel, forget_fit
from .reporting import ReportingMixin
from .saved import SavedMixin


def _split(estimator: Any) -> tuple[list[Any], CountModel]:
    """Return the transformers of a pipeline, which may be nested, and its last step."""
    steps = []
    while isinstance(estimator, Pipeline):
        steps += transformers(estimator)
        estimator = estimator[-1]
    if not isinstance(estimator, CountModel):
        raise ValueError(
            "Expected one of this package's regressors, or a Pipeline that ends in one, but found "
            f"a {type(estimator).__name__}. A search goes around an ExposureRegressor, not inside."
        )
    return steps, estimator


def transformers(pipeline: Any) -> list[Any]:
    """Return the steps before a pipeline's last that do something."""
    return [step for _, step in pipeline.steps[:-1] if not isinstance(step, str | None)]


def output_names(steps: list[Any], names: Any, width: int) -> list[str] | None:
    """Return the names that fitted transformers give their columns, if they all give any."""
    try:
        for step in steps:
            names = step.get_feature_names_out(names)
    except (AttributeError, ValueError):
        return None
    return [str(name) for name in names] if names is not None and len(names) == width else None


class ExposureRegressor(
    SavedMixin,
    ReportingMixin,
    MetaEstimatorMixin,  # type: ignore[misc]
    RegressorMixin,  # type: ignore[misc]
    BaseEstimator,  # type: ignore[misc]
):
    """Take the exposure out of X before a pipeline's steps, and hand it to the last one.

    The exposure then survives every splitter and scorer, and no scaler can change it. This works
    with metadata routing on or off.

    Parameters
    ----------
    estimator : estimator
        One of this package's regressors, or a Pipeline that ends in one. It sees X without the
        exposure's column.
    exposure : str or int, default=None
        The column of X that holds the exposure, by name or position.
    offset : str or int, default=None
        Likewise, on the log scale.

    Attributes
    ----------
    estimator_ : estimator
        The fitted copy of ``estimator``. The fitted attributes of its last step, such as
        ``coef_`` and ``theta_``, can be read from this object too, under the pipeline's names.
    n_features_in_ : int
        The number of columns of X.
    feature_names_in_ : ndarray of shape (n_features_in_,)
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

    def __init__(
        self, estimator: Any, *, exposure: str | int | None = None, offset: str | int | None = None
    ) -> None:
        self.estimator = estimator
        self.exposure = exposure
        self.offset = offset

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = get_tags(self.estimator).input_tags.sparse
        tags.target_tags.positive_only = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return "estimator_" in vars(self)

    def __getattr__(self, name: str) -> Any:
        forwarded = name.endswith("_") and not name.startswith("_") and name != "feature_names_in_"
        if self.__sklearn_is_fitted__() and (forwarded or name == "odds_ratio_table"):
            return getattr(_split(self.estimator_)[1], name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _fitted(self) -> Fitted:
        check_is_fitted(self)
        return _split(self.estimator_)[1]._fitted()

    def fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Fit a copy of the pipeline.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The pipeline's input, and the exposure's column.
        y : array-like of shape (n_samples,)
            The counts.
        sample_weight : array-like of shape (n_samples,), default=None
            Weights for the last step, and with metadata routing for any step that requests them.

        Returns
        -------
        self
            The fitted estimator.
        """
        forget_fit(self)
        if self.exposure is None and self.offset is None:
            raise ValueError("ExposureRegressor needs exposure= or offset= to name a column of X.")
        _refuse_names(y, sample_weight)
        X, estimator = as_matrix(X), clone(self.estimator)
        last, names = _split(estimator)[1], column_names(X)
        if last.exposure is not None or last.offset is not None:
            raise ValueError(
                "The exposure is given twice: to ExposureRegressor and to the last step. Keep only "
                "ExposureRegressor's."
            )
        keys = {"exposure": self.exposure, "offset": self.offset}
        roles = find_roles(keys, any_names(X), names is not None)
        inner, vectors = take_out(X, roles)
        inner_names, step = column_names(inner), estimator
        while isinstance(step, Pipeline):
            inner, step = _fit_head(step, inner, y, sample_weight), step[-1]
        if not is_frame(inner):
            labels = output_names(_split(estimator)[0], inner_names, np.shape(inner)[1])
            inner = inner if labels is None else Labelled(inner, labels)
        last.fit(inner, y, sample_weight, **vectors)
        validate_data(self, X, skip_check_array=True)
        self._roles, self.estimator_ = roles, estimator
        return self

    def _inner(self, X: Data, per_unit: bool = False) -> tuple[CountModel, Data, dict[str, Data]]:
        """Return the last step, its input, and the exposure's keyword."""
        check_is_fitted(self)
        X, roles, (steps, last) = as_matrix(X), self._roles, _split(self.estimator_)
        names, known = column_names(X), list(getattr(self, "feature_names_in_", ()))
        if names is not None and known:
            spare = {last.cluster, *(known[j] for j in roles.values() if per_unit)}
            if names != [name for name in known if name in names or name not in spare]:
                validate_data(self, X, reset=False, skip_check_array=True)
            roles = {role: names.index(known[j]) for role, j in roles.items() if known[j] in names}
        elif per_unit and X.shape[1] == self.n_features_in_ - len(roles):
            roles = {}
        else:
            validate_data(self, X, reset=False, skip_check_array=True)
        X, vectors = take_out(X, roles)
        for step in steps:
            X = step.transform(X)
        return last, X, vectors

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
        return np.asarray(self._call("predict", X))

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
        return np.asarray(last.predict_rate(inner))

    def score(self, X: Data, y: Data, sample_weight: Data = None) -> float:
        """Return D² on the Poisson deviance, against the exposure times the pooled rate.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`.

        Returns
        -------
        float
            1 for a perfect fit, 0 for the baseline, and less for worse.
        """
        _refuse_names(y, sample_weight)
        return float(self._call("score", X, y, sample_weight))

    def predict_interval(self, X: Data, kind: str = "mean", confidence: float = 0.95) -> Array:
        """Call the last step's `NegBinRegressor.predict_interval`, with the exposure from X."""
        return np.asarray(self._call("predict_interval", X, kind, confidence))

    def predict_distribution(self, X: Data) -> Any:
        """Call the last step's `NegBinRegressor.predict_distribution`, with the exposure from X."""
        return self._call("predict_distribution", X)

    def predict_zero_probability(self, X: Data) -> Array:
        """Call the last step's `HurdleRegressor.predict_zero_probability`, likewise."""
        return np.asarray(self._call("predict_zero_probability", X))

    def sample(self, X: Data, n_samples: int | None = None, random_state: Any = None) -> Any:
        """Call the last step's `NegBinRegressor.sample`, with the exposure from X."""
        return self._call("sample", X, n_samples, random_state)

    def _call(self, method: str, X: Data, *args: Any) -> Any:
        last, inner, vectors = self._inner(X)
        return getattr(last, method)(inner, *args, **vectors)


def _refuse_names(y: Data, sample_weight: Data) -> None:
    if isinstance(y, str) or isinstance(sample_weight, str):
        raise ValueError(
            "ExposureRegressor takes y and sample_weight as values, not as names of columns, since "
            "the pipeline's steps would transform those columns."
        )


def _fit_head(pipeline: Any, X: Data, y: Data, sample_weight: Data) -> Data:
    """Fit all but the last step of a pipeline in place, and return their output."""
    if len(pipeline) == 1:
        return X
    head, params = pipeline[:-1], {}
    routed = sample_weight is not None and get_config()["enable_metadata_routing"]
    if routed and head.get_metadata_routing().consumes("fit_transform", ["sample_weight"]):
        params["sample_weight"] = sample_weight
    X = head.fit_transform(X, y, **params)
    pipeline.steps[:-1] = head.steps  # A pipeline with a memory fits copies of its steps.
    return X
