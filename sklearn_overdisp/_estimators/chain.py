"""Find the fitted regressor inside pipelines, searches and exposure wrappers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sklearn.utils.validation import check_is_fitted

from .._inference.fitted import Fitted
from .._records import record
from .._reporting.summary import title
from .._typing import Data
from .base import CountModel
from .exposure import ExposureRegressor
from .steps import output_names, unwrap


@record
class Chain:
    """A fitted regressor, and the transformers and `ExposureRegressor` that come before it."""

    stages: list[Any]
    last: CountModel
    fitted: Fitted
    """The regressor's fit, under the names that the stages give its columns."""

    @staticmethod
    def of(model: Any) -> "Chain":
        """Look inside pipelines, searches and exposure wrappers."""
        stages, model = unwrap(model)
        if isinstance(model, ExposureRegressor):
            check_is_fitted(model)
            inside, last = unwrap(model.estimator_)
            stages, model = [*stages, model, *inside], last
        if not isinstance(model, CountModel):
            raise ValueError(
                "Expected a fitted regressor of this package, alone or in a Pipeline, an "
                f"ExposureRegressor or a refitted search, but found a {type(model).__name__}."
            )
        fitted = model._fitted()
        schema, steps = fitted.schema, [s for s in stages if not isinstance(s, ExposureRegressor)]
        if not schema.named and (names := output_names(steps, None, len(schema.names))):
            fitted = replace(fitted, schema=replace(schema, names=names, named=True))
        return Chain(stages, model, fitted)

    @property
    def transforms(self) -> bool:
        """Whether the regressor sees other columns than the user's."""
        return not all(isinstance(stage, ExposureRegressor) for stage in self.stages)

    def inner(self, X: Data) -> tuple[Data, dict[str, Data]]:
        """Return the regressor's input, and the exposure that was taken out on the way."""
        vectors: dict[str, Data] = {}
        for stage in self.stages:
            if isinstance(stage, ExposureRegressor):
                X, vectors = stage._split(X)
            else:
                X = stage.transform(X)
        return X, vectors


def name_models(models: tuple[Any, ...]) -> dict[str, Any]:
    """Take models one by one, as a list or as a dict, and name those that have no name."""
    if len(models) == 1 and isinstance(models[0], Mapping):
        named = {str(name): model for name, model in models[0].items()}
    else:
        if len(models) == 1 and isinstance(models[0], list | tuple):
            models = tuple(models[0])
        titles = [title(Chain.of(model).fitted) for model in models]
        names = [t if titles.count(t) == 1 else f"{t} {k}" for k, t in enumerate(titles, 1)]
        named = dict(zip(names, models, strict=True))
    if not named:
        raise ValueError("At least one model is needed.")
    return named
