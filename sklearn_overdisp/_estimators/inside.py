"""Find the fitted regressor inside pipelines, searches and exposure wrappers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sklearn.utils.validation import check_is_fitted

from .._inference.fitted import Fitted
from .base import CountModel
from .wrapping import TakesExposure, output_names, unwrap


def fit_of(model: Any) -> Fitted:
    """Return the fit inside a model, under the names that any steps give its columns."""
    found = unwrap(model)
    if isinstance(found.model, TakesExposure):
        check_is_fitted(found.model)
    if not isinstance(found.model, CountModel):
        raise ValueError(
            "Expected a fitted regressor of this package, alone or in a Pipeline, an "
            f"ExposureRegressor or a refitted search, but found a {type(found.model).__name__}."
        )
    fitted = found.model._fitted()
    header = fitted.schema.header
    if not header.named and (names := output_names(found.transforms, None, len(header.names))):
        return replace(fitted, schema=fitted.schema.renamed(names))
    return fitted


def name_models(models: tuple[Any, ...]) -> dict[str, Any]:
    """Take models one by one, as a list or as a dict, and name those that have no name."""
    if len(models) == 1 and isinstance(models[0], Mapping):
        named = {str(name): model for name, model in models[0].items()}
    else:
        if len(models) == 1 and isinstance(models[0], list | tuple):
            models = tuple(models[0])
        titles = [fit_of(model).specified.title for model in models]
        names = [t if titles.count(t) == 1 else f"{t} {k}" for k, t in enumerate(titles, 1)]
        named = dict(zip(names, models, strict=True))
    if not named:
        raise ValueError("At least one model is needed.")
    return named
