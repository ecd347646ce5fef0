"""The saved form of a fit, which is arrays and plain values, and migrations from older ones."""

import inspect
import sys
from functools import cache
from typing import Any

import numpy as np

from .._data.schema import ColumnSchema, Schema
from .._families.names import FAMILIES
from .._fitting.estimates import Estimates
from .._fitting.specification import INTERCEPT_ONLY
from .._inference.covariance import Covariance
from .._inference.fitted import Fitted
from .._inference.groups import GroupEffects
from .._optimize.basis import Basis
from .._optimize.convergence import Status
from .._optimize.penalties import ElasticNet
from .._terms.schema import FormulaSchema

FORMAT = 3

# What the format stores under its own name. To change any of these is to change the format.
_SCALARS = """
is_quasi theta theta_estimated theta_bse loglike deviance null_deviance pearson_chi2 wrong_variance
df_resid n_obs n_rows n_params weight_kind given round_counts fingerprint event_moments n_iter
boundaries last_step between_df smooths log_rates ranges
"""
_SCHEMAS: dict[str, tuple[type[Schema], str]] = {
    "columns": (ColumnSchema, "levels references in_full"),
    "formula": (FormulaSchema, "variables parts offsets left_side labels random"),
}
_SCHEMA = "names named roles intercept handle_unknown single"
_PART = """
coef terms slots replaced recipes params aliased ties flat limits n_separated level_shares steadied
"""
_COVARIANCE = "matrix unknown kind n_clusters fell_back ways one_way_stands_in lags df"
_GROUPS = "whitenings factors modes mode_sensitivity covariances elimination"
_FAMILY_NAMES = {family: name for name, family in FAMILIES.items()}
_KINDS = {cls: (kind, f"{_SCHEMA} {own}") for kind, (cls, own) in _SCHEMAS.items()}


def _stored(record: Any, keys: str) -> dict[str, Any]:
    return {key: getattr(record, key) for key in _split(keys)}


@cache
def _split(keys: str) -> tuple[str, ...]:
    return tuple(map(sys.intern, keys.split()))  # Python finds an interned attribute name faster.


def to_state(fitted: Fitted) -> dict[str, Any]:
    """Return a fit as arrays and plain values, so that no class of ours is pickled."""
    kind, schema_keys = _KINDS[type(fitted.schema)]
    return _stored(fitted, _SCALARS) | {
        "family": _FAMILY_NAMES[fitted.specified],
        "status": fitted.status.value,
        "penalty": _stored(fitted.penalty, "alpha l1_ratio"),
        "groups": fitted.groups and _stored(fitted.groups, _GROUPS),
        "terms_from": kind,
        "schema": _stored(fitted.schema, schema_keys),
        "parts": [_stored(part, _PART) for part in fitted.parts],
        "covariance": _stored(fitted.covariance, _COVARIANCE),
    }


def from_state(state: dict[str, Any]) -> Fitted:
    """Rebuild a fit from the result of `to_state`."""
    return Fitted(
        **{key: state[key] for key in _split(_SCALARS)},
        specified=FAMILIES[state["family"]],
        groups=state["groups"] and GroupEffects(**state["groups"]),
        status=Status(state["status"]),
        penalty=ElasticNet(**state["penalty"]),
        schema=_SCHEMAS[state["terms_from"]][0](**state["schema"]),
        parts=tuple(Estimates(**part) for part in state["parts"]),
        covariance=Covariance(**state["covariance"]),
    )


class SavedMixin:
    """Marks a pickle with its format, and brings an older one up to date as it is opened."""

    def __getstate__(self) -> dict[str, Any]:
        saved: dict[str, Any] = {**super().__getstate__(), "_format": FORMAT}  # type: ignore[dict-item]
        if isinstance(matrix := saved.get("covariance_"), np.ndarray) and not any(matrix.strides):
            saved["covariance_"] = len(matrix)  # A lasso's is one NaN, which pickle would repeat.
        return saved

    def __setstate__(self, saved: dict[str, Any]) -> None:
        saved = dict(saved)
        version = saved.pop("_format", 1)
        if version > FORMAT:
            raise ValueError("This model was saved by a later sklearn-overdisp. Upgrade to use it.")
        if version == 1:
            saved = _from_format_1(saved)
        if version <= 2:
            saved = _from_format_2(saved)
        if isinstance(size := saved.get("covariance_"), int):
            saved["covariance_"] = np.broadcast_to(np.nan, (size, size))
        # A parameter that is newer than the pickle takes its default, which changes nothing.
        parameters = inspect.signature(type(self)).parameters.values()
        defaults = {
            each.name: each.default for each in parameters if each.default is not each.empty
        }
        super().__setstate__(defaults | saved)  # type: ignore[misc]


def _from_format_1(saved: dict[str, Any]) -> dict[str, Any]:
    """Restate the attributes of an estimator, fitted or not, that release 0.1.0 saved."""
    if saved.get("cov_type") == "cluster":
        saved = saved | {"cov_type": "CR1"}
    if "_roles" in saved:  # A fitted ExposureRegressor.
        positions = [f"x{j}" for j in range(saved["n_features_in_"])]
        return saved | {"_names": list(saved.get("feature_names_in_", positions))}
    if "_state" not in saved:
        return saved
    state = dict(saved["_state"])
    del state["format"]
    state |= {"terms_from": "columns", "groups": None, "between_df": None, "smooths": []}
    schema = state["schema"] = dict(state["schema"])
    schema["handle_unknown"] = "average" if schema.pop("average_unknown") else "error"
    # The factor that stood in for the intercept had no reference. A zero part used its first level.
    references = schema["references"]
    schema["in_full"] = next((j for j in references if references[j] is None), None)
    schema["references"] = {j: level or 0 for j, level in references.items()}
    # The rows are gone, so only a dispersion that chance could hardly give counts as wrong.
    checked = (
        state["kind"] != "quasi_poisson" and state["cov_type"] == "model" and not state["alpha"]
    )
    state["wrong_variance"] = bool(checked and state["pearson_chi2"] > 2 * state["df_resid"] + 30)
    # The relations that dropped terms were not kept. `analyze` finds them again from the rows.
    state["parts"] = [part | {"ties": part["flat"][:, :0]} for part in state["parts"]]
    kind, matrix = state.pop("cov_type"), state["covariance"]
    if len(matrix) > sum(len(part["slots"]) for part in state["parts"]):  # It includes log theta.
        constant = Basis.plain(INTERCEPT_ONLY, len(state["parts"][0]["coef"]))
        theta = Estimates.of(constant, np.log([state["theta"]]), INTERCEPT_ONLY, None)
        state["parts"].append(_stored(theta, _PART))
    model = state.pop("kind")
    count = "negbin" if state["theta_estimated"] or np.isfinite(state["theta"]) else "poisson"
    state["family"] = f"{model} {count}" if model in ("zero_inflated", "hurdle") else count
    state["is_quasi"] = model == "quasi_poisson"
    state["penalty"] = {key: state.pop(key) for key in ("alpha", "l1_ratio")}
    state["covariance"] = {
        "matrix": matrix,
        "unknown": np.empty((len(matrix), 0)),
        "kind": "CR1" if kind == "cluster" else kind,
        "n_clusters": state.pop("n_clusters"),
        "fell_back": False,
    }
    return saved | {"_state": state, "covariance_": saved["covariance_"].copy()}


def _from_format_2(saved: dict[str, Any]) -> dict[str, Any]:
    """Restate the attributes of an estimator, fitted or not, that release 0.2.0 saved."""
    if "_roles" in saved:  # A fitted ExposureRegressor, whose steps were given every other column.
        return saved | {"_hidden": []}
    if "cv_results_" in saved:  # A fitted PenaltySearchCV.
        results = saved["cv_results_"]
        chosen = {"alpha": saved["alpha_"], "l1_ratio": saved["l1_ratio_"]}
        return saved | {
            "best_params_": chosen,
            "best_index_": results["params"].index(chosen),
            "n_splits_": sum(key.startswith("split") for key in results),
        }
    if "_state" not in saved:
        return saved
    state = dict(saved["_state"])
    state |= {"log_rates": None, "ranges": {}}
    if state["groups"]:
        state["groups"] = state["groups"] | {"elimination": None}
        state["groups"]["mode_sensitivity"] = state["groups"].pop("follow")
    overflowed = np.isnan(state["pearson_chi2"])
    state["status"] = (
        "converged" if state.pop("converged") else "overflowed" if overflowed else "out of steps"
    )
    state["last_step"] = None
    schema = state["schema"] = dict(state["schema"])
    if state["terms_from"] == "formula":
        schema["random"] = [term | {"refuses_new": False} for term in schema["random"]]
        if not schema["labels"] and "feature_names_in_" not in saved:
            positional = [f"x{j}" for j in range(saved["n_features_in_"])]
            schema["labels"] = positional if set(schema["names"]) <= set(positional) else []
    return saved | {"_state": state}
