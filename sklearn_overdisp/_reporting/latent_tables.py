"""Tables of random effects and smooths."""

import re

import numpy as np
import pandas as pd
from scipy import stats

from .._effects.random import GroupEffects
from .._inference.fitted import Fitted
from .._inference.tests.reference import BOUND, LIKE_GROUPS, TOO_WIDE
from .._inference.tests.results import SELECTED, critical_value, noted
from .._terms.random import Grouping, RandomTerm
from .._terms.term import ZERO_PART
from .._typing import Array, Mask
from .._warnings import listing

# A standard deviation that moves the log mean by less than this is on its boundary.
_ZERO = 1e-4
# Beyond this, a new group's mean is some hundred times its median.
_HUGE = 3.0
# Beyond this in a zero part, most groups' chances are within 1% of 0 or 1.
_SEPARATING = 7.0
# A test whose denominator has fewer degrees of freedom than this has little power.
_FEW_DF = 4
_SMOOTH_COLUMNS = ["edf", "max_edf", "df", "statistic", "p_value", "k_too_small"]


def _groups(fitted: Fitted) -> GroupEffects:
    if fitted.groups is None:
        raise ValueError(
            "The model has no random effects. Add a term such as (1 | group) to its formula."
        )
    return fitted.groups


def _names(term: RandomTerm) -> list[str]:
    """Name the coefficients that have a variance of their own. A curve's bends share one."""
    return [term.covariates[0].label] if term.is_curve else term.names()


def _vanishes(groups: GroupEffects, k: int) -> Mask:
    """Mark the coefficients of a random term whose variance is 0."""
    sizes = np.linalg.norm(np.linalg.inv(groups.whitenings[k]), axis=0)
    return np.asarray(np.linalg.norm(groups.loadings(k), axis=1) * sizes < _ZERO)


def boundary_remarks(fitted: Fitted) -> list[str]:
    """Explain the variances that are 0 or huge, and the correlations that are perfect."""
    remarks = []
    for k, random in enumerate(fitted.schema.random):
        groups = _groups(fitted)
        name = random.label
        if random.part and "no zeros" in fitted.boundaries:
            continue
        zero = _vanishes(groups, k)
        for term in np.array(_names(random))[zero[: len(_names(random))]]:
            remarks.append(
                f"The variance of {term} between the groups of {name} is 0: they differ no more "
                "than chance would make them. The other estimates are those without that effect."
            )
        if random.part and not random.is_curve and (groups.factors[k] ** 2).sum() > _SEPARATING**2:
            remarks.append(
                f"The groups of {name} all but separate the zeros from the other counts, so their "
                "variance is barely known. Its estimate says only that it is large."
            )
        if (groups.factors[k] ** 2).sum() > _HUGE**2 and not (random.part or random.is_curve):
            remarks.append(
                f"The groups of {name} differ hugely, as when some have no events. The mean of a "
                "new group then rests on the normal distribution's far tail: do not rely on it."
            )
        if (np.linalg.svd(groups.factors[k], compute_uv=False) < _ZERO).sum() > zero.sum():
            remarks.append(
                f"The random effects of {name} are perfectly correlated: the data show no "
                "variation in one that the others do not account for. The estimates hold, and a "
                "simpler term may do."
            )
    return remarks


def _few_groups(
    fitted: Fitted, part: int, n_groups: int, errors: Array, confidence: float
) -> Array:
    """Return the limits of standard deviations, over their estimates, given their logs' errors.

    The groups' estimated effects vary by the variance plus their own noise. That total has a
    chi-squared interval, from which the noise is taken away again (Williams, 1962).
    """
    slot_df = fitted.covariance.slot_df_of(part, fitted.schema.layout.n_slots)
    assert slot_df is not None
    df = slot_df[slot_df < n_groups].max(initial=0.0) or n_groups - 1
    total = np.maximum(errors * np.sqrt(2 * n_groups), 1.0)
    # What the estimate divided its sum of squares by.
    used = df if fitted.mean_is_reml and not part else n_groups
    quantiles = stats.chi2.ppf([[(1 + confidence) / 2], [(1 - confidence) / 2]], df)
    return np.sqrt(np.maximum(total * used / quantiles - (total - 1), 0.0))


def variance_components(fitted: Fitted, confidence: float) -> pd.DataFrame:
    """Return a row for each grouping and coefficient."""
    groups = _groups(fitted)
    tables = []
    critical = critical_value(confidence, np.inf)
    at = len(fitted.params)
    for k, random in enumerate(fitted.schema.random):
        name = random.label
        terms = _names(random)
        loadings = groups.loadings(k)[: len(terms)]
        entries = np.transpose([own[0] for own in groups.entries(k)])
        span = slice(at, at + len(entries[0]))
        at = at + len(entries[0])
        deviations = np.where(
            _vanishes(groups, k)[: len(terms)], np.nan, np.linalg.norm(loadings, axis=1)
        )
        gradients = (
            groups.whitenings[k][: len(terms), entries[0]]
            * loadings[:, entries[1]]
            / deviations[:, None] ** 2
        )
        errors = fitted.covariance.part(span).errors(gradients)
        with np.errstate(over="ignore"):
            ratios = np.exp(critical * np.outer([-1, 1], errors))
        if fitted.small_sample:
            ratios = _few_groups(fitted, random.part, len(random.grouping), errors, confidence)
        table = {
            "std_dev": np.nan_to_num(deviations),
            "ci_lower": deviations * ratios[0],
            "ci_upper": deviations * ratios[1],
            "n_groups": len(random.grouping),
        }
        if len(terms) > 1:
            correlations = np.clip(loadings @ loadings.T / deviations / deviations[:, None], -1, 1)
            table |= {f"corr[{term}]": each for term, each in zip(terms, correlations, strict=True)}
        tables.append(
            pd.DataFrame(
                table, pd.MultiIndex.from_product([[name], terms], names=["group", "term"])
            )
        )
    return noted(pd.concat(tables), *boundary_remarks(fitted))


def _find_grouping(fitted: Fitted, name: str | None, part: int = 0) -> Grouping:
    """Return the grouping that the user names, with its columns in any order."""
    groupings = [t.grouping for t in fitted.schema.random if t.part == part]
    known = {each.name: each for each in groupings + [t.grouping for t in fitted.schema.absorbed]}
    if name is None and len(known) == 1:
        return next(iter(known.values()))
    if name in known:
        return known[name]
    wanted = sorted(re.split(r"\s*[:/]\s*", str(name)))
    columns = {key: [f.expression.text for f in each.factors] for key, each in known.items()}
    found = [key for key in known if sorted(columns[key]) == wanted]
    # The inner grouping of a / b may go by its own column's name.
    found += [key for key in known if columns[key][-1] == name]
    if not found:
        labels = (
            [*known] if fitted.schema.absorbed else [*{t.label: t for t in fitted.schema.random}]
        )
        raise ValueError(f"{name!r} is not a grouping of the model. Name one of {listing(labels)}.")
    return known[found[0]]


def fixed_effects(fitted: Fitted, name: str | None) -> "pd.Series[float]":
    """Return the effects of one absorbed term."""
    if not fitted.schema.absorbed:
        raise ValueError("The model has no absorbed effects. Write absorb(g) in its formula.")
    grouping = _find_grouping(fitted, name)
    absorbed = fitted.absorbed
    if absorbed is None:  # y was all zeros.
        return pd.Series(-np.inf, grouping.labels(), name="effect")
    k = [term.grouping.identity for term in fitted.schema.absorbed].index(grouping.identity)
    firsts = [
        own[empty.argmin()] for own, empty in zip(absorbed.effects, absorbed.is_empty, strict=True)
    ]
    shift = -firsts[k] if k else fitted.parts[0].coef[0] + sum(firsts[1:])
    effects = np.where(absorbed.is_empty[k], -np.inf, absorbed.effects[k][:-1] + shift)
    return pd.Series(effects, grouping.labels(), name="effect")


def random_effects(fitted: Fitted, name: str | None) -> pd.DataFrame:
    """Return a row for each group of one grouping."""
    groups = _groups(fitted)
    part = min(term.part for term in fitted.schema.random)
    if isinstance(name, str) and name.startswith(ZERO_PART) and groups.n_parts > 1:
        name, part = name.removeprefix(ZERO_PART), 1
    grouping = _find_grouping(fitted, name, part)
    modes: dict[str, Array] = {}
    errors: dict[str, Array] = {}
    for k, term in enumerate(fitted.schema.random):
        if (term.part, term.grouping.name) != (part, grouping.name):
            continue
        effects = groups.effects_of(k)
        loadings = groups.loadings(k)
        variances = np.zeros((len(effects), len(grouping)))
        for e, f, covariance in groups.covariances:
            if e in effects and f in effects:
                products = loadings[:, e - effects.start] * loadings[:, f - effects.start]
                variances += (1 + (e != f)) * np.outer(products, covariance)
        modes |= zip(term.names(), loadings @ [groups.modes[e] for e in effects], strict=True)
        headings = [f"std_err[{each}]" for each in term.names()]
        errors |= zip(headings, np.sqrt(np.maximum(variances, 0)), strict=True)
    note = "These are the zero part's effects, on the scale of its logit." if part else ""
    table = noted(pd.DataFrame(modes | errors, grouping.labels()), note)
    table.attrs["ratio"] = "odds ratio" if part else "rate ratio"
    return table


def _group_curves(fitted: Fitted) -> pd.DataFrame:
    """Return the degrees of freedom of each term's levels, slopes and bends."""
    rows = {}
    for curve in (term for term in fitted.schema.random if term.is_curve):
        groups = _groups(fitted)
        terms = [
            k
            for k, term in enumerate(fitted.schema.random)
            if term.label == curve.label and set(term.sources) <= set(curve.sources)
        ]
        effects = {e for k in terms for e in groups.effects_of(k)}
        variances = np.concatenate([v for e, f, v in groups.covariances if e == f and e in effects])
        name = ZERO_PART * curve.part + _names(curve)[0]
        rows[name] = (1 - variances).sum(), len(variances), np.nan, np.nan, np.nan, False
    return pd.DataFrame(rows.values(), pd.Index(rows, name="term"), _SMOOTH_COLUMNS)


def smooth_table(fitted: Fitted) -> pd.DataFrame:
    """Return a row for each smooth, and then for each term of random curves."""
    tables = [_fixed_smooths(fitted)] if fitted.smooths else []
    if len(curves := _group_curves(fitted)):
        tables.append(noted(curves, "Random curves have no test here. See variance_components()."))
    if not tables:
        raise ValueError("The model has no smooths. Add a term such as s(age) to its formula.")
    return noted(pd.concat(tables), *(each.attrs.get("note", "") for each in tables))


def _fixed_smooths(fitted: Fitted) -> pd.DataFrame:
    smooths = fitted.schema.curves
    found = pd.DataFrame(
        list(fitted.smooths), pd.Index([each.label for each in smooths], name="term")
    )
    references = [fitted.smooth_reference([k]) for k in range(len(smooths))]
    tests = [
        reference._replace(no_test="").wald_test(row["statistic"], row["df"])
        for reference, row in zip(references, fitted.smooths, strict=True)
    ]
    table = found.assign(
        max_edf=[len(each.slots) for each in smooths],
        statistic=[test.statistic for test in tests],
        p_value=[
            np.nan if r.no_test else t.p_value for r, t in zip(references, tests, strict=True)
        ],
    )
    is_weak = any(
        r.is_hotelling and r.df - df < _FEW_DF
        for r, df in zip(references, found["df"], strict=True)
    )
    is_open = fitted.covariance.unknown.size and found["statistic"].isna().any()
    small = list(table.index[table["k_too_small"]])
    return noted(
        table[_SMOOTH_COLUMNS],
        f"k looks too small for {listing(small)}: the curve uses nearly all of its knots, or the "
        "residuals still have a pattern there. Try twice the k." * bool(small),
        SELECTED * bool(fitted.selected),
        *(each.no_test for each in references if each.no_test in (BOUND, LIKE_GROUPS)),
        TOO_WIDE if is_weak else "",
        "A curve has no robust test if one row or cluster determines part of it."
        if is_open
        else "",
    )


def latent_tables(fitted: Fitted, confidence: float) -> dict[str, pd.DataFrame]:
    """Return those of the tables of smooths and of variances that the model has, by heading."""
    tables = {"Smooths": smooth_table(fitted).drop(columns="k_too_small")} if fitted.smooths else {}
    return tables | (
        {"Random effects": variance_components(fitted, confidence)} if fitted.groups else {}
    )
