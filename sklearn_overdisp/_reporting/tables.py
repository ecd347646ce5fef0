"""Wald inference: tables of rate ratios, contrasts and joint tests."""

from collections.abc import Mapping
from itertools import combinations
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from .._data.levels import nearest_level
from .._fitting.estimates import Estimates
from .._inference.covariance import CLUSTERED, combine, term_covariance
from .._inference.fitted import Fitted
from .._inference.results import HypothesisTest, check_choice, chi2_or_f, critical_value, noted
from .._inference.tukey import range_tail
from .._typing import Array
from .._warnings import listing
from .explain import cautions


def covariance_name(fitted: Fitted) -> str:
    """Say where the standard errors come from."""
    if fitted.cov_type in CLUSTERED:
        method = "CR1" if fitted.cov_type == "CR1" or fitted.covariance.fell_back else "jackknife"
        return f"clustered ({method}, {fitted.covariance.n_clusters:,} clusters)"
    return "model-based" if fitted.cov_type == "model" else f"robust ({fitted.cov_type})"


def _notes(fitted: Fitted, k: int = 0) -> list[str]:
    notes = [fitted.penalty.refusal, fitted.specified.parts[k].note]
    if fitted.cov_type != "model" and not fitted.penalty:
        notes.append(f"Wald intervals, from {covariance_name(fitted)} standard errors.")
    return notes + cautions(fitted)


def _ratios(
    fitted: Fitted, index: pd.Index, coef: Array, error: Array, reach: Array
) -> pd.DataFrame:
    """Build a table; ``reach`` holds each row's distances from coef to its two limits."""
    with np.errstate(all="ignore"):
        blank = fitted.penalty.blank
        statistic, limits = coef / error + blank, np.exp(coef[:, None] + reach + blank)
        columns = {
            "irr": np.exp(coef),
            "ci_lower": limits[:, 0],
            "ci_upper": limits[:, 1],
            "pct_change": 100 * np.expm1(coef),
            "coef": coef,
            "std_err": error,
            "statistic": statistic,
            "p_value": 2 * stats.t.sf(np.abs(statistic), fitted.test_df),
        }
    return pd.DataFrame(columns, index=index)


def units(fitted: Fitted, per: Mapping[Any, float] | None) -> tuple[Array, str]:
    """Return the number of units that each slot's effect is stated for, and a note on them."""
    schema = fitted.schema
    sizes = np.ones(schema.layout.n_slots)
    said: list[str] = []
    if per is not None and not isinstance(per, Mapping):
        raise ValueError(f"per must map columns to units, as {{'age': 10}} does, not {per!r}.")
    for key, size in (per or {}).items():
        j = schema.predictor(key, "per")
        if j in schema.levels:
            raise ValueError(f"per names {schema.names[j]!r}, a factor, which has no units.")
        if not isinstance(size, Real) or not 0 < float(size) < np.inf:
            raise ValueError(f"per[{key!r}] must be a positive number, not {size!r}.")
        sizes[schema.column_slots[j]] = size
        said.append(f"{schema.names[j]} is per {size:,.10g} units")
    return sizes, "; ".join(said) + "." if said else ""


def ratio_table(
    fitted: Fitted,
    confidence: float,
    per: Mapping[Any, float] | None,
    reference_rows: bool,
    k: int = 0,
    limits: Array | None = None,
) -> pd.DataFrame:
    """Return one part's table. ``limits``, by slot, replace the Wald limits of the coefficients."""
    part, schema = fitted.parts[k], fitted.schema
    sizes, note = units(fitted, per)
    coef, error = np.where(part.limits != 0, part.limits, part.coef), np.full(len(sizes), np.nan)
    coef[part.aliased] = np.nan
    error[part.terms] = np.sqrt(term_covariance(part, fitted.part_covariance(k)).diagonal())
    slots = _with_references(fitted, part) if reference_rows else part.terms.tolist()
    coef, error = (coef * sizes)[slots], (error * sizes)[slots]
    reach = np.outer(error, [-1, 1]) * critical_value(confidence, fitted.test_df)
    table = _ratios(fitted, pd.Index(schema.named_terms(slots), name="term"), coef, error, reach)
    notes = [*_notes(fitted, k), note]
    if limits is not None:
        with np.errstate(over="ignore"):
            table[["ci_lower", "ci_upper"]] = np.exp(limits * sizes[:, None])[slots]
        notes.append("Profile-likelihood intervals.")
    return noted(table.rename(columns={"irr": fitted.specified.parts[k].ratio}), *notes)


def _with_references(fitted: Fitted, part: Estimates) -> list[int]:
    schema, present = fitted.schema, set(part.terms.tolist())
    slots = [0] if 0 in present else []
    for j, own in schema.column_slots.items():
        if present.intersection(own) or (not own and part is fitted.parts[0]):
            slots += schema.level_slots.get(j, own)
    return slots


def _slot(fitted: Fitted, name: Any) -> int:
    """Find a term by name. A reference level counts as a term that is 0."""
    names = fitted.schema.slot_names
    known = fitted.schema.named_terms(_with_references(fitted, fitted.parts[0]))
    if name not in known:
        raise ValueError(
            f"{name!r} is not a term of the model; the nearest is {nearest_level(name, known)!r}. "
            f"The terms are {listing(known)}."
        )
    return names.index(name, 0 if fitted.schema.intercept else 1)


def _weights(fitted: Fitted, spec: Any) -> tuple[Array, list[str]]:
    """Return rows of weights by slot, and a label for each."""
    terms, n_slots = fitted.parts[0].terms, fitted.schema.layout.n_slots
    if isinstance(spec, str):
        spec = {spec: 1.0}
    if isinstance(spec, Mapping | pd.Series):
        weights = np.zeros((1, n_slots))
        for name, weight in spec.items():
            weights[0, _slot(fitted, name)] = weight
    else:
        matrix, coefs = np.atleast_2d(np.asarray(spec, dtype=float)), terms[terms > 0]
        if matrix.ndim != 2 or matrix.shape[1] not in (len(terms), len(coefs)):
            raise ValueError(
                f"A contrast needs one weight for each of the {len(coefs)} entries of coef_, with "
                f"or without one for the intercept before them, but has the shape {matrix.shape}."
            )
        weights = np.zeros((len(matrix), n_slots))
        weights[:, terms if matrix.shape[1] == len(terms) else coefs] = matrix
    if not np.isfinite(weights).all() or not weights.any(axis=1).all():
        raise ValueError("A contrast's weights must be finite, and not all zero.")
    return weights, [_describe(fitted, row) for row in weights]


def _describe(fitted: Fitted, weights: Array) -> str:
    text = ""
    for slot in sorted(np.flatnonzero(weights), key=lambda slot: weights[slot] < 0):
        size = "" if abs(weights[slot]) == 1 else f"{abs(weights[slot]):g} * "
        text += f" {'-' if weights[slot] < 0 else '+'} {size}{fitted.schema.slot_names[slot]}"
    return text.removeprefix(" + ").strip()


def contrast(fitted: Fitted, spec: Any, versus: str | None, confidence: float) -> pd.DataFrame:
    """Return a table of linear combinations of the coefficients."""
    if versus is not None:
        if not isinstance(spec, str) or spec == versus:
            raise ValueError("With versus, name two different terms.")
        spec = {spec: 1.0, versus: -1.0}
    weights, labels = _weights(fitted, spec)
    coef, error = combine(fitted.parts[0], weights, fitted.part_covariance(0))
    reach = np.outer(error, [-1, 1]) * critical_value(confidence, fitted.test_df)
    table = _ratios(fitted, pd.Index(labels, name="contrast"), coef, error, reach)
    return noted(table, *_notes(fitted))


def pairwise(fitted: Fitted, column: Any, adjust: str | None, confidence: float) -> pd.DataFrame:
    """Return the ratio of each level of a factor to each earlier one."""
    check_choice("adjust", adjust, (None, "bonferroni", "holm", "tukey", "fdr"))
    schema, df = fitted.schema, fitted.test_df
    j = schema.predictor(column, "pairwise")
    levels, slots = schema.levels.get(j, []), schema.level_slots.get(j, range(0))
    if len(levels) < 2:
        raise ValueError(f"Column {schema.names[j]!r} is not a factor with two levels or more.")
    pairs, results = np.array(list(combinations(range(len(levels)), 2))), []
    for batch in np.array_split(pairs + slots.start, len(pairs) // 2_000 + 1):
        weights = np.zeros((len(batch), schema.layout.n_slots))
        np.put_along_axis(weights, batch, [-1.0, 1.0], axis=1)
        results.append(combine(fitted.parts[0], weights, fitted.part_covariance(0)))
    coef, error = np.concatenate(results, axis=1)
    n_tests, reach = max(int(np.isfinite(error).sum()), 1), critical_value(confidence, df)
    if adjust == "tukey":
        reach = stats.studentized_range.ppf(confidence, len(levels), df) / np.sqrt(2)
    elif adjust in ("bonferroni", "holm"):
        reach = critical_value(1 - (1 - confidence) / n_tests, df)
    index = pd.Index([f"{levels[b]} / {levels[a]}" for a, b in pairs], name=schema.names[j])
    table = _ratios(fitted, index, coef, error, np.outer(error, [-reach, reach]))
    if adjust == "tukey":
        ranges = np.sqrt(2) * table["statistic"].abs()
        table["p_value"] = range_tail(ranges.to_numpy(), len(levels), df)
    elif adjust is not None:
        table["p_value"] = _adjusted(table["p_value"].dropna(), adjust)
    intervals = {"tukey": "Tukey's", "fdr": "not adjusted"}.get(adjust or "", "Bonferroni's")
    note = f"p-values are adjusted ({adjust}); intervals are {intervals}." if adjust else ""
    return noted(table, *_notes(fitted), note)


def _adjusted(p_values: "pd.Series[float]", method: str) -> "pd.Series[float]":
    ordered, n = p_values.sort_values(), len(p_values)
    if method == "fdr":
        return pd.Series(stats.false_discovery_control(ordered), ordered.index)
    return (ordered * (n - np.arange(n) if method == "holm" else n)).cummax().clip(upper=1.0)


def wald_test(fitted: Fitted, terms: Any) -> HypothesisTest:
    """Test that several coefficients, or several contrasts, are all zero."""
    part, schema = fitted.parts[0], fitted.schema
    names = [terms] if isinstance(terms, str) else list(terms)
    if all(isinstance(name, str) for name in names):
        columns = {schema.names[j]: slots for j, slots in schema.column_slots.items()}
        wanted = [s for n in names for s in (columns[n] if n in columns else [_slot(fitted, n)])]
        slots = np.intersect1d(wanted, np.setdiff1d(part.terms, part.aliased)).astype(int)
        weights = (slots[:, None] == np.arange(schema.layout.n_slots)).astype(float)
    else:
        weights = _weights(fitted, terms)[0]
    if not len(weights):
        raise ValueError(f"There is no estimated coefficient to test in {terms!r}.")
    covariance = fitted.part_covariance(0)
    values, errors = combine(part, weights, covariance)
    if fitted.penalty or not np.isfinite(errors).all():
        note = "Some of these terms have no standard error. Use analyze(...).drop1() instead."
        if fitted.cov_type != "model":
            note = " ".join(["Some of these terms have no standard error.", *cautions(fitted)])
        note = fitted.penalty.refusal or note
        return HypothesisTest(statistic=np.nan, p_value=np.nan, method="Wald test", note=note)
    # Orthonormal restrictions, in units of each parameter's error, keep the digits.
    size = np.sqrt(covariance.matrix.diagonal() + (covariance.unknown**2).sum(axis=1))
    pulled = part.basis.pull(weights) * size
    length = np.linalg.norm(pulled, axis=1)
    left, singular, right = np.linalg.svd(pulled / length[:, None], full_matrices=False)
    rank = int((singular > 1e-14).sum())
    values = (left[:, :rank].T @ (values / length)) / singular[:rank]
    spread = right[:rank] @ (covariance.matrix / size / size[:, None]) @ right[:rank].T
    too_many = 0 < covariance.n_clusters <= rank
    if too_many or np.linalg.matrix_rank(spread, tol=1e-12, hermitian=True) < rank:
        raise ValueError(
            f"The covariance of these {rank} terms is singular, so they cannot be tested together. "
            "A clustered covariance needs more clusters than terms."
        )
    return chi2_or_f(values @ np.linalg.solve(spread, values), rank, fitted.test_df, "Wald")
