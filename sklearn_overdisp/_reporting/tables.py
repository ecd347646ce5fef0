"""Wald inference: tables of rate ratios, contrasts and joint tests."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from .._data.labels import nearest_level
from .._inference.covariance.covariance import CLUSTERED, combine, term_covariance
from .._inference.fitted import Fitted
from .._inference.tests.reference import Reference, criticals, t_tests
from .._inference.tests.results import HypothesisTest, noted
from .._terms.factor import FactorTerm
from .._terms.term import Term
from .._terms.variables import Factor, Variable
from .._typing import Array
from .._warnings import counted, listing
from .explain import aliasing, cautions

_MOST_NOTES = 8


def covariance_name(fitted: Fitted) -> str:
    """Say where the standard errors come from."""
    covariance = fitted.covariance
    if covariance.n_strata:
        method = "jackknife" if fitted.cov_type == "cluster" else "linearised"
        strata = f" in {covariance.n_strata:,} strata" if covariance.n_strata > 1 else ""
        return f"design-based ({method}, {covariance.n_clusters:,} units{strata})"
    if fitted.cov_type in CLUSTERED:
        method = "CR1" if fitted.cov_type == "CR1" or covariance.fell_back else "jackknife"
        ways, least = ("two-way ", "at least ") if covariance.ways > 1 else ("", "")
        return f"{ways}clustered ({method}, {least}{covariance.n_clusters:,} clusters)"
    if fitted.cov_type == "HAC":
        return f"Newey-West (HAC, {counted(covariance.lags, 'lag')})"
    return "model-based" if fitted.cov_type == "model" else f"robust ({fitted.cov_type})"


def wald_note(fitted: Fitted) -> str:
    """Say where a table's intervals come from."""
    return f"Wald intervals, from {covariance_name(fitted)} standard errors."


def part_terms(fitted: Fitted, k: int = 0) -> list[Term]:
    """Return the terms of one part. Only the first lists a factor that has a single level."""
    present = set(fitted.parts[k].terms.tolist())
    terms = fitted.schema.terms(fitted.specified.parts[k].name)
    return [term for term in terms if present.intersection(term.slots) or not (k or term.slots)]


def _baseline(term: Term, interactions: list[Term], main_effects: set[str]) -> str:
    """Say at which values of the variables that it interacts with a term's own ratio holds."""
    others: dict[str, Variable] = {
        each.expression.identity: each for other in interactions for each in other.variables
    }
    states = []
    for key, each in others.items():
        if key not in term.identity and not isinstance(each, Factor):
            states.append(f"{each.expression.text} is 0")
        elif key not in term.identity and key in main_effects and isinstance(each, Factor):
            states.append(f"{each.expression.text} is {each.levels[each.reference]}")
    return f"only where {' and '.join(states)}" if states else "only in some of its cells"


def _conditions(fitted: Fitted, k: int, slots: Any) -> list[str]:
    """Say where the coefficients in some slots hold, if their terms are in interactions."""
    terms = part_terms(fitted, k)
    shown = set(slots)
    main_effects = {t.factor.expression.identity for t in terms if isinstance(t, FactorTerm)}
    higher = [term for term in terms if len(term.variables) > 1]
    notes = []
    for term in terms if higher else []:
        above = [other for other in higher if other.contains(term)]
        if above and shown.intersection(term.slots):
            where = _baseline(term, above, main_effects)
            if any(np.isin(each.slots, fitted.parts[k].aliased).any() for each in above):
                where = "only in some of its cells, which depend on the terms that were left out"
            notes.append(f"{term.label} is in an interaction, so its own ratio holds {where}.")
        if len(notes) == _MOST_NOTES:
            notes.append("The same goes for every other term that is in an interaction.")
            break
    for term in (each for each in higher if each.is_smooth and shown):
        notes += [
            f"{by.expression.text} has a curve for each level in {term.label}, so its own ratio is "
            "an average over that."
            for by in term.factors
            if by.expression.identity in main_effects
        ]
    if notes and not k:
        notes.append(
            "For effects elsewhere, use analyze(...).marginal_effects(ratio=True, at=...)."
        )
    return notes


def table_notes(fitted: Fitted, k: int = 0, slots: Any = ()) -> list[str]:
    """Return what a reader has to know of a table of one part's coefficients in some slots."""
    notes = [fitted.penalty.refusal, fitted.specified.parts[k].note, *_conditions(fitted, k, slots)]
    if len(fitted.parts[k].aliased):
        notes.append(aliasing(fitted, k))
    if any(term.part == k for term in fitted.schema.random):
        between = " Terms that only the groups inform have t tests."
        notes.append(
            "These ratios hold within a given group."
            + between * (fitted.covariance.slot_df is not None)
        )
    if fitted.cov_type != "model" and not fitted.penalty:
        notes.append(wald_note(fitted))
    return notes + cautions(fitted)


def ratio_frame(
    index: pd.Index,
    coef: Array,
    errors: Sequence[Array],
    critical: Any,
    references: list[Reference],
) -> pd.DataFrame:
    """Build a table. ``errors`` are those that intervals and tests use, and then the textbook's."""
    with np.errstate(all="ignore"):
        limits = np.exp(coef[:, None] + np.outer(errors[0] * critical, [-1, 1]))
        columns = {
            "irr": np.exp(coef),
            "ci_lower": limits[:, 0],
            "ci_upper": limits[:, 1],
            "pct_change": 100 * np.expm1(coef),
            "coef": coef,
            "std_err": errors[1],
        }
    return pd.DataFrame(columns | t_tests(references, coef, errors), index=index)


def units(fitted: Fitted, per: Mapping[Any, float] | None) -> tuple[Array, str]:
    """Return the number of units that each slot's effect is stated for, and a note on them."""
    schema = fitted.schema
    sizes = np.ones(schema.layout.n_slots)
    said: list[str] = []
    if per is not None and not isinstance(per, Mapping):
        raise ValueError(f"per must map columns to units, as {{'age': 10}} does, not {per!r}.")
    for key, size in (per or {}).items():
        name = schema.predictor(key, "per")
        terms = [term for term in schema.every_term if term.is_proportional_to(name)]
        slots = list({slot for term in terms for slot in term.slots})
        if not slots:
            what = "a factor" if schema.factor_of(name) else "a transformed column"
            raise ValueError(f"per names {name!r}, {what}, which has no units.")
        if not isinstance(size, Real) or not 0 < float(size) < np.inf:
            raise ValueError(f"per[{key!r}] must be a positive number, not {size!r}.")
        sizes[slots] *= size
        said.append(f"{name} is per {size:,.10g} units")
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
    part = fitted.parts[k]
    schema = fitted.schema
    sizes, note = units(fitted, per)
    coef = np.where(part.limits != 0, part.limits, part.coef)
    coef[part.aliased] = np.nan
    errors = np.full((2, len(sizes)), np.nan)
    errors[:, part.terms] = np.sqrt(term_covariance(part, fitted.part_covariance(k)).diagonal())
    if fitted.small_sample:
        errors[1, part.terms] = np.sqrt(
            term_covariance(part, fitted.textbook.part_covariance(k)).diagonal()
        )
    slots = _with_references(fitted, k) if reference_rows else fitted.shown(k).tolist()
    coef, errors = (coef * sizes)[slots], (errors * sizes)[:, slots]
    references = [fitted.reference([slot], k) for slot in slots]
    index = pd.Index(schema.names_in(slots), name="term")
    table = ratio_frame(index, coef, list(errors), criticals(references, confidence), references)
    table.loc[np.isin(slots, baselines(fitted, k)), "pct_change"] = np.nan
    notes = [*table_notes(fitted, k, slots), note]
    if limits is not None:
        with np.errstate(over="ignore"):
            table[["ci_lower", "ci_upper"]] = np.exp(limits * sizes[:, None])[slots]
        notes.append("Profile-likelihood intervals.")
        if (np.isnan(limits[slots]).any(axis=1) & np.isfinite(errors[0])).any():
            notes.append("A limit is NaN where the refits failed before they reached it.")
    role = fitted.specified.parts[k]
    table = noted(table.rename(columns={"irr": role.ratio}), *notes)
    if role.label:
        table.attrs["part"] = role.label
    if reference_rows:
        table.attrs["references"] = schema.names_in(np.setdiff1d(slots, part.terms).astype(int))
    return table


def baselines(fitted: Fitted, k: int) -> list[int]:
    """Return the slots whose "ratios" are rates: the intercept, or levels that stand in for it."""
    full = (t for t in part_terms(fitted, k) if isinstance(t, FactorTerm) and t.in_full[0])
    return [0, *(slot for term in full if not fitted.effects.has_constant for slot in term.slots)]


def _with_references(fitted: Fitted, k: int) -> list[int]:
    slots = [0] if 0 in fitted.parts[k].terms else []
    for term in (each for each in part_terms(fitted, k) if not each.is_smooth):
        slots += term.level_slots if isinstance(term, FactorTerm) else term.slots
    return slots


def _spelling(name: str) -> tuple[str, ...]:
    """Return what is left of a term's name without spaces, backticks and the order of its parts."""
    return tuple(sorted(re.sub(r"[\s`]", "", name).replace("**", "^").split(":")))


def _slots(fitted: Fitted, names: Iterable[Any], whole_terms: bool = False) -> list[int]:
    """Find coefficients by name, and perhaps whole terms and columns. A reference level is 0."""
    schema = fitted.schema
    slots = _with_references(fitted, 0)
    known = {name: [slot] for name, slot in zip(schema.names_in(slots), slots, strict=True)}
    if whole_terms:
        columns: dict[str, list[int]] = {}
        for term in (terms := part_terms(fitted)):
            for name in (*term.sources, *(n for v in term.variables for n in v.expression.lagged)):
                columns.setdefault(name, []).extend(term.slots)
        known = columns | known | {term.label: term.slots for term in terms}
    found = []
    for name in names:
        alike = (
            [name] if name in known else [k for k in known if _spelling(k) == _spelling(str(name))]
        )
        if not known:
            raise ValueError(f"{name!r} is not a term with coefficients, and the model has none.")
        if len(alike) != 1:
            raise ValueError(
                f"{name!r} is not a term of the model; the nearest is "
                f"{nearest_level(name, list(known))!r}. The terms are {listing(known)}."
            )
        found += known[alike[0]]
    return found


def _weights(fitted: Fitted, spec: Any) -> tuple[Array, list[str]]:
    """Return rows of weights by slot, and a label for each."""
    terms = fitted.shown()
    n_slots = fitted.schema.layout.n_slots
    if isinstance(spec, str):
        spec = {spec: 1.0}
    if isinstance(spec, Mapping | pd.Series):
        weights = np.zeros((1, n_slots))
        weights[0, _slots(fitted, spec.keys())] = [weight for _, weight in spec.items()]
    else:
        matrix = np.atleast_2d(np.asarray(spec, dtype=float))
        coefs = terms[terms > 0]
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
    textbook = combine(fitted.parts[0], weights, fitted.textbook.part_covariance(0))[1]
    references = [fitted.reference(row != 0) for row in weights]
    index = pd.Index(labels, name="contrast")
    table = ratio_frame(
        index, coef, (error, textbook), criticals(references, confidence), references
    )
    table.loc[weights[:, baselines(fitted, 0)].sum(axis=1) != 0, "pct_change"] = np.nan
    return noted(table, *table_notes(fitted, 0, _unaware(fitted, weights)))


def _unaware(fitted: Fitted, weights: Array) -> set[int]:
    """Return the slots of some contrasts, or none if they take in interactions themselves."""
    used = set(np.flatnonzero(weights.any(axis=0)).tolist())
    aware = any(len(t.variables) > 1 and used.intersection(t.slots) for t in part_terms(fitted))
    return set() if aware else used


def smooths_test(fitted: Fitted, chosen: list[int], slots: list[int]) -> HypothesisTest:
    """Return the test of a smooth, or the sum of those of its levels, which share no rows."""
    smooths = fitted.schema.curves
    n_terms = len({smooths[k].term for k in chosen})
    if n_terms > 1 or len(set(slots)) > sum(len(smooths[k].slots) for k in chosen):
        raise ValueError("A smooth can be tested only on its own. See smooth_table().")
    statistic, df = (sum(fitted.smooths[k][key] for k in chosen) for key in ("statistic", "df"))
    return fitted.smooth_reference(chosen).wald_test(statistic, df, "Approximate Wald")


def wald_test(fitted: Fitted, terms: Any) -> HypothesisTest:
    """Test that several coefficients, or several contrasts, are all zero."""
    part = fitted.parts[0]
    schema = fitted.schema
    names = [terms] if isinstance(terms, str) else list(terms)
    if all(isinstance(name, str) for name in names):
        wanted = _slots(fitted, names, whole_terms=True)
        if fitted.selected and (reference := fitted.reference(wanted)).no_test:
            return reference.wald_test(np.nan, np.nan)
        if smooths := [
            k
            for k, each in enumerate(schema.curves)
            if not each.part and np.isin(each.slots, wanted).any()
        ]:
            return smooths_test(fitted, smooths, wanted)
        slots = np.intersect1d(wanted, np.setdiff1d(part.terms, part.aliased)).astype(int)
        weights = (slots[:, None] == np.arange(schema.layout.n_slots)).astype(float)
    else:
        weights = _weights(fitted, terms)[0]
    if not len(weights):
        raise ValueError(f"There is no estimated coefficient to test in {terms!r}.")
    test = joint_test(fitted, {0: weights})
    return replace(
        test, note=test.note or " ".join(_conditions(fitted, 0, _unaware(fitted, weights)))
    )


def joint_test(fitted: Fitted, weights: Mapping[int, Array]) -> HypothesisTest:
    """Test that linear functions of some parts' coefficients, with a row for each, are all zero."""
    references = [fitted.reference(own.any(axis=0), k) for k, own in weights.items()]
    reference = min(references, key=lambda each: (not each.no_test, each.df))
    if reference.no_test:
        return reference.wald_test(np.nan, np.nan)
    covariance = fitted.covariance
    pieces = []
    for k, own in weights.items():
        rows = np.zeros((len(own), len(covariance.matrix)))
        rows[:, fitted.model.spans[k]] = fitted.parts[k].basis.pull(own)
        pieces.append((rows, *combine(fitted.parts[k], own, fitted.part_covariance(k))))
    pulled, values, errors = map(np.concatenate, zip(*pieces, strict=True))
    if not np.isfinite(errors).all():
        note = "Some of these terms have no standard error. Use analyze(...).drop1() instead."
        if fitted.cov_type != "model":
            note = " ".join(["Some of these terms have no standard error.", *cautions(fitted)])
        return HypothesisTest(statistic=np.nan, p_value=np.nan, method="Wald test", note=note)
    # Orthonormal restrictions, in units of each parameter's error, keep the digits.
    size = np.sqrt(covariance.matrix.diagonal() + (covariance.open_directions**2).sum(axis=1))
    size = np.where(size > 0, size, 1.0)
    pulled = pulled * size
    length = np.linalg.norm(pulled, axis=1)
    left, singular, right = np.linalg.svd(pulled / length[:, None], full_matrices=False)
    rank = int((singular > 1e-14).sum())
    values = (left[:, :rank].T @ (values / length)) / singular[:rank]
    spread = right[:rank] @ np.nan_to_num(covariance.matrix / size / size[:, None]) @ right[:rank].T
    too_many = 0 < covariance.n_clusters <= rank
    if too_many or not np.linalg.eigvalsh(spread)[0] > 1e-12:
        raise ValueError(
            f"The covariance of these {rank} terms is singular, so they cannot be tested together. "
            "A clustered covariance needs more clusters than terms."
        )
    statistic = float(values @ np.linalg.solve(spread, values))
    return reference.wald_test(statistic, rank)
