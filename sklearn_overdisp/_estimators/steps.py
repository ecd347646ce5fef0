"""Look inside pipelines, searches and other meta-estimators."""

from collections.abc import Iterator, Mapping
from typing import Any

from sklearn.feature_selection import RFE
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from .._terms.syntax import parse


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


def last_step(estimator: Any) -> Any:
    """Return the last step of a pipeline, which may be nested or frozen; else the estimator."""
    while isinstance(estimator, Pipeline | FrozenEstimator):
        estimator = estimator[-1] if isinstance(estimator, Pipeline) else estimator.estimator
    return estimator


def unwrap(estimator: Any) -> tuple[list[Any], Any]:
    """Return the transformers and the regressor that make a fitted estimator's predictions."""
    steps = []
    while True:
        if isinstance(estimator, Pipeline):
            steps += transformers(estimator)
            estimator = estimator[-1]
        elif isinstance(estimator, FrozenEstimator):
            estimator = estimator.estimator
        elif isinstance(estimator, RFE) and hasattr(estimator, "estimator_"):
            steps.append(estimator)
            estimator = estimator.estimator_
        elif "best_estimator_" in getattr(estimator, "__dict__", ()):
            estimator = estimator.best_estimator_
        else:
            return steps, estimator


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


def responses(estimator: Any) -> list[str]:
    """Return the left sides of the formulas in an estimator, and in a search's candidates."""
    formulas = []
    for each in (*nested(estimator), last_step(estimator)):
        formulas.append(getattr(each, "formula", None))
        grids = getattr(each, "param_grid", None) or getattr(each, "param_distributions", [])
        for grid in [grids] if isinstance(grids, Mapping) else grids:
            formulas += [text for key in grid if key.endswith("formula") for text in grid[key]]
    sides = (parse(text)[0] for text in formulas if isinstance(text, str) and "~" in text)
    return list(dict.fromkeys(side["value"] for side in sides if side and side["op"] == "name"))
