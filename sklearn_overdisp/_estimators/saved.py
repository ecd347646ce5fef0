"""The saved form of a fit, which is arrays and plain values."""

import inspect
import sys
from functools import cache
from typing import Any

import numpy as np

from .._effects.effects import Effects
from .._families.names import SAVED_FAMILIES
from .._fitting.estimates import Estimates
from .._fitting.result import Integration
from .._inference.covariance.covariance import Covariance
from .._inference.covariance.small_sample import SmallSample
from .._inference.fitted import Fitted
from .._optimize.convergence import Status
from .._optimize.penalties import ElasticNet
from .._terms.schema import Schema
from .migrations import from_format_1, from_format_2, from_format_3

FORMAT = 4

# What the format stores under its own name. To change any of these is to change the format.
_SCALARS = """
theta theta_estimated theta_bse loglike deviance null_deviance pearson_chi2 wrong_variance
df_resid n_obs n_rows n_params weight_kind given round_counts fingerprint event_moments n_iter
boundaries last_step is_asymptotic smooths smoothing log_rates ranges
left_out own_dispersion has_fractions sum_of_y pooled
"""
_PART = """
coef terms slots replaced recipes params aliased alias_directions separating_directions limits
n_separated level_shares regularised binding bound
"""
_COVARIANCE = """
matrix unknown kind n_clusters fell_back ways one_way_stands_in lags df n_strata n_lonely
slot_df lacks_constant noise
"""
_FAMILY_NAMES = {family: name for name, family in SAVED_FAMILIES.items()}


def _stored(record: Any, keys: str) -> dict[str, Any]:
    return {key: getattr(record, key) for key in _split(keys)}


@cache
def _split(keys: str) -> tuple[str, ...]:
    return tuple(map(sys.intern, keys.split()))  # Python finds an interned attribute name faster.


def to_state(fitted: Fitted) -> dict[str, Any]:
    """Return a fit as arrays and plain values, so that no class of ours is pickled."""
    return _stored(fitted, _SCALARS) | {
        "family": _FAMILY_NAMES[fitted.specified],
        "status": fitted.status.value,
        "integration": fitted.integration._asdict(),
        "small_sample": fitted.small_sample and fitted.small_sample._asdict(),
        "penalty": _stored(fitted.penalty, "alpha l1_ratio"),
        "formula": fitted.formula,
        "selected": fitted.selected,
        "schema": fitted.schema.plain(),
        "parts": [
            _stored(part, _PART) | {"effects": part.effects.plain()} for part in fitted.parts
        ],
        "covariance": _stored(fitted.covariance, _COVARIANCE),
    }


def from_state(state: dict[str, Any]) -> Fitted:
    """Rebuild a fit from the result of `to_state`."""
    return Fitted(
        **{key: state[key] for key in _split(_SCALARS) if key in state},
        specified=SAVED_FAMILIES[state["family"]],
        formula=state.get("formula"),
        selected=state.get("selected"),
        status=Status(state["status"]),
        integration=Integration(**state["integration"]),
        small_sample=state["small_sample"] and SmallSample(**state["small_sample"]),
        penalty=ElasticNet(**state["penalty"]),
        schema=Schema.from_plain(state["schema"]),
        parts=tuple(
            Estimates(**part | {"effects": Effects.from_plain(part["effects"])})
            for part in state["parts"]
        ),
        covariance=Covariance(**state["covariance"]),
    )


class SavedMixin:
    """Marks a pickle with its format, and brings an older one up to date as it is opened."""

    def __getstate__(self) -> dict[str, Any]:
        saved: dict[str, Any] = {**super().__getstate__(), "_format": FORMAT}  # type: ignore[dict-item]
        if "_fit" in saved:
            saved["_state"] = to_state(saved.pop("_fit"))
        if isinstance(matrix := saved.get("covariance_"), np.ndarray) and not any(matrix.strides):
            saved["covariance_"] = len(matrix)  # A lasso's is one NaN, which pickle would repeat.
        return saved

    def __setstate__(self, saved: dict[str, Any]) -> None:
        saved = dict(saved)
        version = saved.pop("_format", 1)
        if version > FORMAT:
            raise ValueError("This model was saved by a later sklearn-overdisp. Upgrade to use it.")
        if version == 1:
            saved = from_format_1(saved)
        if version <= 2:
            saved = from_format_2(saved)
        if version <= 3:
            saved = from_format_3(saved)
        if "_state" in saved:
            saved["_fit"] = from_state(saved.pop("_state"))
            saved.setdefault("formula_", saved.get("formula"))
        if isinstance(size := saved.get("covariance_"), int):
            saved["covariance_"] = np.broadcast_to(np.nan, (size, size))
        # A parameter that is newer than the pickle takes its default, which changes nothing.
        parameters = inspect.signature(type(self)).parameters.values()
        defaults = {
            each.name: each.default for each in parameters if each.default is not each.empty
        }
        super().__setstate__(defaults | saved)  # type: ignore[misc]
