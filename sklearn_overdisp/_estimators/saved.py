"""Open estimators that an earlier release saved."""

import inspect
from typing import Any

import numpy as np

FORMAT = 2


class SavedMixin:
    """Marks a pickle with its format, and brings an older one up to date as it is opened."""

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_format": FORMAT}  # type: ignore[dict-item]

    def __setstate__(self, saved: dict[str, Any]) -> None:
        saved = dict(saved)
        version = saved.pop("_format", 1)
        if version > FORMAT:
            raise ValueError("This model was saved by a later sklearn-overdisp. Upgrade to use it.")
        if version == 1:
            saved = _from_format_1(saved)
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
    state["covariance"] = {
        "matrix": matrix,
        "unknown": np.empty((len(matrix), 0)),
        "kind": "CR1" if kind == "cluster" else kind,
        "n_clusters": state.pop("n_clusters"),
        "fell_back": False,
    }
    return saved | {"_state": state, "covariance_": saved["covariance_"].copy()}
