"""Look inside pipelines, searches and other meta-estimators."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from sklearn.feature_selection import RFE
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import validate_data

from .._data.columns import is_frame
from .._data.frames import select
from .._formula.syntax import parse
from .._typing import Data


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


class TakesExposure(ABC):
    """A wrapper that takes the exposure out of X before its estimator sees it."""

    estimator_: Any

    @abstractmethod
    def _split(self, X: Data, per_unit: bool = False) -> tuple[Data, dict[str, Data]]:
        """Return the wrapped estimator's input, and the exposure's keywords."""


class _Elimination(NamedTuple):
    """What RFE passes to its own estimator. From scikit-learn 1.10, a frame stays a frame."""

    selector: Any

    def transform(self, X: Data) -> Data:
        if not (is_frame(X) and hasattr(self.selector.estimator_, "feature_names_in_")):
            return self.selector.transform(X)
        validate_data(self.selector, X, reset=False, skip_check_array=True)
        return select(X, slice(None), self.selector.get_support(indices=True).tolist())

    def get_feature_names_out(self, names: Any) -> Any:
        return self.selector.get_feature_names_out(names)


class Unwrapped(NamedTuple):
    """The estimator that makes a model's predictions, and what X passes on its way there."""

    steps: list[Any]
    """Transformers, and any `ExposureRegressor`."""
    model: Any

    @property
    def transforms(self) -> list[Any]:
        """The steps that give the estimator other columns than the user's."""
        return [step for step in self.steps if not isinstance(step, TakesExposure)]

    def inner(self, X: Data) -> tuple[Data, dict[str, Data]]:
        """Return the estimator's input, and the exposure that was taken out on the way."""
        vectors: dict[str, Data] = {}
        for step in self.steps:
            if isinstance(step, TakesExposure):
                X, vectors = step._split(X)
            else:
                X = step.transform(X)
        return X, vectors


def unwrap(estimator: Any, into_fits: bool = True) -> Unwrapped:
    """Look inside pipelines and frozen estimators.

    With ``into_fits``, go on into the copy that a search, RFE or `ExposureRegressor` has fitted.
    """
    steps = []
    while True:
        fitted = getattr(estimator, "__dict__", {}) if into_fits else {}
        if isinstance(estimator, Pipeline):
            steps += transformers(estimator)
            estimator = estimator[-1]
        elif isinstance(estimator, FrozenEstimator):
            estimator = estimator.estimator
        elif isinstance(estimator, RFE | TakesExposure) and "estimator_" in fitted:
            steps.append(_Elimination(estimator) if isinstance(estimator, RFE) else estimator)
            estimator = estimator.estimator_
        elif "best_estimator_" in fitted:
            estimator = estimator.best_estimator_
        else:
            return Unwrapped(steps, estimator)


def nested(value: Any) -> Iterator[Any]:
    """Yield every estimator that may be fitted to y along with this one, and itself.

    That takes in a search's candidates. It leaves out what is frozen, and the regressor inside an
    imputer, which predicts columns of X.
    """
    if isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from nested(each)
    elif hasattr(value, "fit") and not isinstance(value, type | FrozenEstimator):
        yield value
        is_imputer = hasattr(value, "missing_values")
        if hasattr(value, "get_params") and not is_imputer:
            yield from nested(value.get_params(deep=False))


def missing_policy(estimator: Any) -> str:
    """Return "drop" if any regressor within some estimators leaves incomplete rows out."""
    inside = (*nested(estimator), unwrap(estimator).model)
    return (
        "drop"
        if any(
            getattr(e, "handle_missing", "") in ("drop", "indicate") and hasattr(e, "weight_kind")
            for e in inside
        )
        else "error"
    )


def responses(estimator: Any) -> list[str]:
    """Return the left sides of the formulas in an estimator, and in a search's candidates."""
    formulas = []
    for each in (*nested(estimator), unwrap(estimator, into_fits=False).model):
        formulas.append(getattr(each, "formula", None))
        grids = getattr(each, "param_grid", None) or getattr(each, "param_distributions", [])
        for grid in [grids] if isinstance(grids, Mapping) else grids:
            formulas += [text for key in grid if key.endswith("formula") for text in grid[key]]
    sides = (parse(text)[0] for text in formulas if isinstance(text, str) and "~" in text)
    return list(dict.fromkeys(side.value for side in sides if side and side.op == "name"))
