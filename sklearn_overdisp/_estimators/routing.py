"""Fit the estimators inside an `ExposureRegressor` to rates, and route their weights to them."""

from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.base import is_regressor
from sklearn.feature_selection import RFECV
from sklearn.metrics import get_scorer
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import MetadataRouter, get_routing_for_object
from sklearn.utils.validation import has_fit_parameter

from .._backends.rows import Span
from .._data.columns import read_table
from .._data.rates import checked_vectors
from .._data.series import Coded
from .._data.weights import refuse_twice
from .._typing import Array, Data
from .._warnings import DataWarning, warn
from .base import CountModel
from .requests import WEIGHT, requested, requested_name, routing_is_on
from .search import PenaltySearchCV
from .validation import VALIDATION_WEIGHTS
from .wrapping import nested, transformers, unwrap

# The name under which a scaler gets the user's weights, while regressors get the exposure.
_ROW_WEIGHT = "row_weight"
_SMALL_RATE = 0.01


def regressors_in(estimator: Any) -> list[Any]:
    """Return the regressors that take weights, among an estimator and those inside it."""
    return [
        each
        for each in nested(estimator)
        if has_fit_parameter(each, WEIGHT)
        and (is_regressor(each) if hasattr(each, "__sklearn_tags__") else hasattr(each, "predict"))
    ]


def fit_transformers(
    pipeline: Any,
    X: Data,
    rates: Array,
    exposure: Array,
    metadata: dict[str, Any],
    stop: int | None = -1,
) -> Data:
    """Fit a pipeline's steps in place, by default all but the last, and return their output."""
    for k, (name, step) in enumerate(pipeline.steps[:stop]):
        if isinstance(step, Pipeline):
            X = fit_transformers(step, X, rates, exposure, metadata, None)
        elif regressors_in(step):
            X = fit_to_rates(step, X, rates, exposure, metadata, last=False)
        elif not isinstance(step, str | None):
            # In a pipeline of its own, the step is cached and routed to as in the user's.
            alone = Pipeline([(name, step), (name + "_end", "passthrough")], memory=pipeline.memory)
            wanted = requested(alone, "fit_transform", metadata)
            with config_context(enable_metadata_routing=bool(wanted)):
                X = alone.fit_transform(X, rates, **wanted)
            pipeline.steps[k] = alone.steps[0]  # A pipeline with a memory fits a copy.
    return X


def fit_to_rates(
    estimator: Any, X: Data, rates: Array, exposure: Array, metadata: dict[str, Any], last: bool
) -> Any:
    """Fit a regressor, or something around regressors, with the exposure as their weight.

    Returns the transformed X, unless this is the ``last`` step.
    """
    regressors = regressors_in(estimator)
    names = {requested_name(each, "fit", metadata, default=last) for each in regressors}
    own = [each for each in regressors if isinstance(each, CountModel)]
    if len(names) > 1 or (own and names != {None}):
        raise ValueError(
            f"sample_weight cannot be used here. Inside {type(estimator).__name__}, the weights "
            "have to carry the exposure, and its product with other weights would be another "
            "model, with another theta. Put a search around ExposureRegressor, not inside it, and "
            "make a selector a step of a pipeline that ends in the regressor."
        )
    for each in regressors:
        if hasattr(each, "n_estimators") and any(isinstance(m, CountModel) for m in nested(each)):
            raise ValueError(
                f"{type(each).__name__} resamples rows by their weights, so this package's "
                "regressors cannot get the exposure inside it. Use one of scikit-learn's there, "
                "such as PoissonRegressor."
            )
    _refuse_misread_coefficients(estimator, X)
    for each in own:
        each.set_params(weight_kind="exposure")
    if (name := names.pop()) is not None:
        weight = checked_vectors({WEIGHT: metadata[name]}, len(rates))[WEIGHT]
        kept = (weight > 0) & (exposure > 0)
        refuse_twice(Span.of(np.log(weight[kept])), Span.of(np.log(weight[kept] / exposure[kept])))
        exposure = exposure * weight
    others = {key: value for key, value in metadata.items() if key not in (WEIGHT, name)}
    if routing_is_on() or not last:
        own_weights = {k: others[k] for k in VALIDATION_WEIGHTS if last and k in others}
        others = requested(estimator, "fit", others) | own_weights
    routed = not has_fit_parameter(estimator, WEIGHT) and _supports_routing(estimator)
    if routed:
        others |= _set_requests(estimator, regressors, metadata)
    with config_context(enable_metadata_routing=routed):
        fit = estimator.fit if last else estimator.fit_transform
        result = fit(X, rates, **others, sample_weight=exposure)
    rate = np.average(rates, weights=exposure)
    if rate < _SMALL_RATE and np.array_equal(getattr(unwrap(estimator).model, "n_iter_", 1), 0):
        warn(
            f"{type(estimator).__name__} took no step, since rates of about {rate:.1g} are within "
            "its tolerance from the start. Lower its tol, or state the exposure in a larger unit.",
            DataWarning,
        )
    return result


def _factors_reaching(estimator: Any, X: Data) -> list[tuple[str, Coded]]:
    """Return X's factors, unless a pipeline within the estimator may encode them first."""
    if any(isinstance(each, Pipeline) for each in nested(estimator)):
        return []
    table = read_table(X)
    columns = zip(table.names, table.columns or (), strict=False)
    return [(n, c) for n, c in columns if isinstance(c, Coded) and c.kind != "boolean"]


def _refuse_misread_coefficients(estimator: Any, X: Data) -> None:
    """Raise if a selector would wrongly take ``coef_`` to have one entry for each column."""
    for selector in nested(estimator):
        if getattr(selector, "importance_getter", None) not in ("auto", "coef_"):
            continue
        model = selector.estimator
        model = model.estimator if isinstance(model, PenaltySearchCV) else model
        if not isinstance(model, CountModel):
            continue
        cause = ""
        for name, column in _factors_reaching(estimator, X):
            if len(np.unique(column.codes)) != 2 or not model.fit_intercept:
                cause = f"{name!r} is a factor"
        if model.formula is not None or model._cluster_keys():
            cause = f"{type(model).__name__} has a formula or a cluster column"
        if cause:
            raise ValueError(
                f"{type(selector).__name__} matches coef_ with the columns by position, but "
                f"{cause}, so it would keep the wrong ones. Give it plain numbers, from an earlier "
                "step such as OneHotEncoder, or select with a lasso in PenaltySearchCV."
            )


def _supports_routing(estimator: Any) -> bool:
    try:
        return isinstance(get_routing_for_object(estimator), MetadataRouter)
    except NotImplementedError:  # As for AdaBoost.
        return False


def _set_requests(
    estimator: Any, regressors: list[Any], metadata: dict[str, Any]
) -> dict[str, Any]:
    """Have regressors and scorers alone request sample_weight; return what the others asked for."""
    parts = list(nested(estimator))
    wanted: dict[Any, Any] = {}
    for part in parts:
        # scikit-learn routes nothing to a selector that is fitted as a transformer.
        branches = [getattr(part, name, None) for name in ("transformers", "transformer_list")]
        if regressors_in(transformers(part) if isinstance(part, Pipeline) else branches):
            raise ValueError(
                f"The exposure cannot reach a selector that is inside {type(estimator).__name__}. "
                "Make it a step of the pipeline that ExposureRegressor wraps, and put any search "
                "around ExposureRegressor."
            )
    names = [
        requested_name(part, "fit", metadata, default=False)
        if has_fit_parameter(part, WEIGHT)
        else None
        for part in parts
    ]
    with config_context(enable_metadata_routing=True):
        for part, name in zip(parts, names, strict=True):
            if any(part is each for each in regressors):
                part.set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
            elif has_fit_parameter(part, WEIGHT):
                alias = _ROW_WEIGHT if name == WEIGHT else name
                part.set_fit_request(sample_weight=alias or False)
                wanted |= {} if name is None else {alias: metadata[name]}
            elif isinstance(part, Pipeline) and hasattr(part, "set_score_request"):
                part.set_score_request(sample_weight=True)
            elif isinstance(part, RFECV):  # Its default scorer requests nothing.
                part.scoring = _weighted(part.scoring or "r2")
            elif getattr(part, "scoring", None) is not None:
                part.scoring = _weighted(part.scoring)
    return wanted


def _weighted(scoring: Any) -> Any:
    """Return the ``scoring`` of a search, with each of its scorers requesting the weights."""
    if isinstance(scoring, list | tuple | set):
        scoring = {name: name for name in scoring}
    if isinstance(scoring, dict):
        return {name: _weighted(each) for name, each in scoring.items()}
    scorer = get_scorer(scoring)
    return (
        scorer.set_score_request(sample_weight=True)
        if hasattr(scorer, "set_score_request")
        else scorer
    )
