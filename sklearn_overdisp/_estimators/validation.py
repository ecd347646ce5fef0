"""Convert a booster's validation set as `ExposureRegressor` converts its training rows."""

from collections.abc import Callable
from typing import Any

from sklearn.utils.validation import has_fit_parameter

from .._data.rates import as_rates, checked_vectors
from .._typing import Array, Data

# What LightGBM and XGBoost call the weights of their eval_set.
_EVAL_WEIGHTS = "eval_sample_weight", "sample_weight_eval_set"
VALIDATION_WEIGHTS = "sample_weight_val", *_EVAL_WEIGHTS
_VALIDATION_SETS = "X_val", "eval_set", "eval_X", "validation_data"

Converter = Callable[[Data], tuple[Data, dict[str, Data]]]
"""Takes rows like those of X, and returns the last step's input and their exposure."""


def _as_rates(convert: Converter, X: Data, y: Data, weight: Data) -> tuple[Data, Array, Array]:
    inner, vectors = convert(X)
    rates, exposure = as_rates(y, vectors, inner.shape[0])
    weights = checked_vectors({"sample_weight": weight}, len(rates))
    return inner, rates, exposure * weights.get("sample_weight", 1.0)


def with_validation_as_rates(
    regressor: Any, metadata: dict[str, Any], convert: Converter
) -> dict[str, Any]:
    """Return a regressor's metadata, with any validation set as rates weighted by exposure."""
    given = [
        key
        for key, value in metadata.items()
        if key.split("__")[-1] in _VALIDATION_SETS and value is not None
    ]
    if not given:
        return metadata
    if given == ["X_val"] and has_fit_parameter(regressor, "sample_weight_val"):
        if metadata.get("y_val") is None:
            raise ValueError("X_val needs its counts, as y_val.")
        keys = "X_val", "y_val", "sample_weight_val"
        return metadata | dict(zip(keys, _as_rates(convert, *map(metadata.get, keys)), strict=True))
    name = next((name for name in _EVAL_WEIGHTS if has_fit_parameter(regressor, name)), None)
    if given == ["eval_set"] and name is not None:
        pairs = metadata["eval_set"]
        pairs = [pairs] if isinstance(pairs, tuple) else pairs
        weights = metadata.get(name) or [None] * len(pairs)
        sets = [_as_rates(convert, X, y, w) for (X, y), w in zip(pairs, weights, strict=True)]
        return metadata | {
            "eval_set": [each[:2] for each in sets],
            name: [each[2] for each in sets],
        }
    raise ValueError(
        f"ExposureRegressor cannot give {type(regressor).__name__} the validation set in "
        f"{given[0]} as rates, which is what it is fitted to. Leave that out, or make the booster "
        "itself the last step and pass X_val and y_val, or eval_set."
    )
