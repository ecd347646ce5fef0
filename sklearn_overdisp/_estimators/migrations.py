"""Restate what earlier releases saved. Each function takes an estimator's attributes one format on.

What an old format did not keep is left empty, and the code that reads it says what then stands in.
"""

from typing import Any

import numpy as np

from .._formula.checker import to_plain
from .._formula.expressions import Expression

Saved = dict[str, Any]
_RENAMED = {"flat": "separating_directions", "ties": "alias_directions", "steadied": "regularised"}


def _positional(saved: Saved) -> list[str]:
    return [f"x{j}" for j in range(saved["n_features_in_"])]


def from_format_1(saved: Saved) -> Saved:
    """Restate an estimator, fitted or not, that release 0.1.0 saved."""
    if saved.get("cov_type") == "cluster":
        saved = saved | {"cov_type": "CR1"}
    if "_roles" in saved:  # A fitted ExposureRegressor.
        return saved | {"_names": list(saved.get("feature_names_in_", _positional(saved)))}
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
    model, cov_type = state.pop("kind"), state.pop("cov_type")
    # The rows are gone, so only a dispersion that chance could hardly give counts as wrong.
    checked = model != "quasi_poisson" and cov_type == "model" and not state["alpha"]
    state["wrong_variance"] = bool(checked and state["pearson_chi2"] > 2 * state["df_resid"] + 30)
    # The relations that dropped terms were not kept. `analyze` finds them again from the rows.
    state["parts"] = [part | {"ties": part["flat"][:, :0]} for part in state["parts"]]
    matrix = state["covariance"]
    if len(matrix) > sum(len(part["slots"]) for part in state["parts"]):  # It includes log theta.
        state["parts"].append(_constant_part(np.log(state["theta"]), state["parts"][0]))
    count = "negbin" if state["theta_estimated"] or np.isfinite(state["theta"]) else "poisson"
    state["family"] = f"{model} {count}" if model in ("zero_inflated", "hurdle") else count
    state["is_quasi"] = model == "quasi_poisson"
    state["penalty"] = {key: state.pop(key) for key in ("alpha", "l1_ratio")}
    state["covariance"] = {
        "matrix": matrix,
        "unknown": np.empty((len(matrix), 0)),
        "kind": "CR1" if cov_type == "cluster" else cov_type,
        "n_clusters": state.pop("n_clusters"),
        "fell_back": False,
    }
    return saved | {"_state": state, "covariance_": saved["covariance_"].copy()}


def _constant_part(value: float, like: Saved) -> Saved:
    """Return a part of format 2 that has only an intercept."""
    n_slots = len(like["coef"])
    intercept = np.zeros(1, np.intp)
    return {
        "coef": value * np.eye(1, n_slots)[0],
        "terms": intercept,
        "slots": intercept,
        "replaced": intercept[:0],
        "recipes": np.empty((n_slots, 0)),
        "params": np.array([value]),
        "aliased": intercept[:0],
        "ties": np.empty((n_slots, 0)),
        "flat": np.empty((n_slots, 0)),
        "limits": np.zeros(n_slots),
        "n_separated": 0,
        "level_shares": np.empty(0),
        "steadied": False,
    }


def from_format_2(saved: Saved) -> Saved:
    """Restate an estimator, fitted or not, that release 0.2.0 saved."""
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
    if "cov_type" in saved:  # A regressor, which goes on giving the answers that it gave.
        cov_type = "asymptotic" if saved["cov_type"] == "model" else saved["cov_type"]
        saved = saved | {"cov_type": cov_type, "quadrature": 1}
    if "_state" not in saved:
        return saved
    state = dict(saved["_state"])
    state |= {"integration": {}, "small_sample": None, "is_asymptotic": True, "left_out": (0, {})}
    state["covariance"] = state["covariance"] | {"n_strata": 0}
    state["slot_df"] = state.pop("between_df")
    state |= {"log_rates": None, "ranges": {}, "last_step": None, "smoothing": []}
    if state.pop("is_quasi"):
        state["family"] = "quasi_poisson"
    state["parts"] = [
        {_RENAMED.get(key, key): part[key] for key in part} for part in state["parts"]
    ]
    if state["groups"]:
        state["groups"] = state["groups"] | {"elimination": None}
        state["groups"]["mode_sensitivity"] = state["groups"].pop("follow")
    failure = "overflowed" if np.isnan(state["pearson_chi2"]) else "out of steps"
    state["status"] = "converged" if state.pop("converged") else failure
    old, names = state["schema"], state["schema"]["names"]
    shared = {
        "roles": {role: names[j] for role, j in old["roles"].items()},
        "handle_unknown": old["handle_unknown"],
        "single": [names[j] for j in old["single"]],
    }
    has_formula = state.pop("terms_from") == "formula"
    state["schema"] = shared | (_formula_schema(saved) if has_formula else _column_schema(state))
    return saved | {"_state": state}


def _column_schema(state: Saved) -> Saved:
    """Make a term of each column. Only the zero part's slots showed which columns it had."""
    old = state["schema"]
    names, levels = old["names"], old["levels"]
    predictors = [j for j in range(len(names)) if j not in old["roles"].values()]

    def term(j: int, in_full: bool) -> Saved:
        if j not in levels:
            return {"kind": "numeric", "variables": [{"number": names[j]}], "in_full": [False]}
        factor = _factor(names[j], levels[j], old["references"][j], None)
        return {"kind": "factor", "variables": [factor], "in_full": [in_full], "interacts": False}

    parts = {"mean": [old["intercept"], [term(j, j == old["in_full"]) for j in predictors]]}
    if state["family"].startswith(("zero_inflated", "hurdle")):
        owners = [None, *(j for j in predictors if j not in levels)]
        owners += [j for j in levels for _ in range(len(levels[j]) + 1)]
        used = {owners[slot] for slot in state["parts"][1]["terms"]}
        parts["zero"] = [True, [term(j, False) for j in predictors if j in used]]
    return {
        "header": [names, old["named"]],
        "by_name": False,
        "response": None,
        "parts": parts,
        "random": [],
        "offsets": [[], [], []],
    }


def _formula_schema(saved: Saved) -> Saved:
    """Restate terms that were positions in a list of variables, which held syntax trees."""
    old = saved["_state"]["schema"]
    variables = [
        _factor(_plain(each["expression"]), each["levels"], each["reference"], each["shares"])
        if "levels" in each
        else {"number": _plain(each["expression"])}
        for each in old["variables"]
    ]
    codings = [coding for part in old["parts"].values() for coding in part["terms"]]
    interacting = {k for coding in codings if len(coding) > 1 for k, _ in coding}

    def term(coding: Any) -> Saved:
        own = {
            "variables": [variables[k] for k, _ in coding],
            "in_full": [in_full for _, in_full in coding],
        }
        first = coding[0][0]
        tree = old["variables"][first]["expression"]
        if (tree["op"], tree["value"]) == ("call", "s"):
            return own | {"kind": "smooth"}
        if len(coding) > 1:
            return own | {"kind": "interaction"}
        if "factor" in variables[first]:
            return own | {"kind": "factor", "interacts": first in interacting}
        return own | {"kind": "numeric"}

    def random(old_term: Saved) -> Saved:
        columns = zip(old_term["columns"], old_term["levels"], strict=True)
        factors = [_factor(_plain(tree), levels, 0, None) for tree, levels in columns]
        return {
            "grouping": {"factors": factors, "keys": old_term["keys"]},
            "intercept": old_term["intercept"],
            "covariates": list(map(term, old_term["terms"])),
            "refuses_new": False,
        }

    # The schema listed only the columns that the formula used.
    names = list(saved.get("feature_names_in_", old["labels"] or _positional(saved)))
    return {
        "header": [names if set(old["names"]) <= set(names) else old["names"], old["named"]],
        "by_name": True,
        "response": old["left_side"],
        "parts": {
            k: [p["intercept"], list(map(term, p["terms"]))] for k, p in old["parts"].items()
        },
        "random": list(map(random, old["random"])),
        "offsets": [list(map(_plain, old["offsets"][k])) for k in ("mean", "zero", "not zero")],
    }


def _factor(expression: Any, levels: list[Any], reference: int, shares: Any) -> Saved:
    return {
        "factor": expression,
        "levels": levels,
        "precision": None,
        "reference": reference,
        "shares": shares,
    }


def _plain(tree: Saved) -> Any:
    return to_plain(_expression(tree))


def _expression(tree: Saved) -> Expression:
    op: Any = {"name": "column", "call": tree["value"]}.get(tree["op"], tree["op"])
    args = tuple(map(_expression, tree["args"]))
    value = None if args else tree["value"]
    return Expression(op, tree["text"], value, args, tree.get("options", {}), tree.get("learnt"))


def from_format_3(saved: Saved) -> Saved:
    """Restate an estimator, fitted or not, that release 0.3.0 saved."""
    if "_state" not in saved:
        return saved
    state = dict(saved["_state"])
    is_weighted = "sample_weight" in state["given"]
    state["has_fractions"] = bool(state["fingerprint"][1] % 1) and not is_weighted
    state["schema"] = _as_literal(state["schema"]) | {"clocks": {}}
    covariance = state["covariance"] = state["covariance"] | {"n_lonely": 0}
    slot_df = covariance["slot_df"] = state.pop("slot_df")
    if state.get("selected"):  # NaN marked the slots whose intervals were withheld.
        withheld = [] if slot_df is None else np.flatnonzero(np.isnan(slot_df)).tolist()
        state["selected"] = state["selected"] | {"withheld": withheld}
        covariance["slot_df"] = (
            np.nan_to_num(slot_df, nan=np.inf, posinf=np.inf) if withheld else slot_df
        )
    effects: Saved = {"kind": "none"}
    if groups := state.pop("groups"):
        effects = groups | {"kind": "random"}
        if state["family"] == "quasi_poisson" and state["df_resid"]:
            # REML's dispersion was not kept, and Pearson's is near it.
            effects["dispersion"] = state["pearson_chi2"] / state["df_resid"]
    if absorbed := state.pop("absorbed", None):
        effects = absorbed | {"kind": "absorbed", "shares": [], "links": []}
        # The first unknown direction stood for the constant.
        covariance |= {"unknown": covariance["unknown"][:, 1:], "lacks_constant": True}
    first, *others = state["parts"]
    state["parts"] = [
        first | {"effects": effects},
        *(p | {"effects": {"kind": "none"}} for p in others),
    ]
    return saved | {"_state": state}


def _as_literal(plain: Any) -> Any:
    """Mark every expression as one in which any gap counts, and ``==`` compares dates as text."""
    if isinstance(plain, list):
        return list(map(_as_literal, plain))
    if not isinstance(plain, dict):
        return plain
    if "formula" in plain and "learnt" in plain:
        return plain | {"is_literal": True}
    return {key: _as_literal(value) for key, value in plain.items()}
