"""Sentences about a fit: for its warnings, and again for its summary."""

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from .._inference.covariance.covariance import CLUSTERED
from .._inference.fitted import Fitted
from .._inference.tests.reference import BOUND, WITHHELD
from .._inference.tests.results import SELECTED
from .._optimize.convergence import Status
from .._terms.term import INTERCEPT
from .._warnings import DataWarning, RankWarning, SeparationWarning, counted, listing, rounded
from .latent_tables import boundary_remarks

BOUNDARIES = {
    "no excess zeros": (
        "There are no excess zeros: the count part alone explains the zeros, so the chance of an "
        "excess zero is 0 and the zero part has no finite estimates."
    ),
    "no excess zeros in some rows": (
        "Some rows, such as those of one level, have no excess zeros: the count part alone "
        "explains their zeros. Terms of the zero part that set them apart have no finite estimates."
    ),
    "no zeros": "y has no zeros, so the zero part is certain and has no finite estimates.",
    "no overdispersion": "The counts show no overdispersion: theta is infinite in every row.",
    "no overdispersion in some rows": (
        "Some rows, such as those of one level, show no overdispersion: their theta is infinite. "
        "The terms of theta that set them apart have no finite estimates."
    ),
    "theta zero": (
        "Theta tends to 0: the positive counts follow a logarithmic series, the limit of the "
        "truncated negative binomial. theta_ and the count part's intercept stand in for that "
        "limit and have no standard errors. The other estimates and the predictions hold."
    ),
}
_MANY_LEVELS = 10
SMALL_SAMPLE = (
    "The sample is small for this model, so intervals and p-values allow for that, and are wider "
    "than the standard errors suggest. cov_type='asymptotic' gives the textbook's."
)
# What the names of the boundaries that need no warning contain, for each part.
_QUIET = {"zero": " zeros", "theta": "overdispersion"}


def problems(fitted: Fitted) -> list[tuple[str, type[Warning]]]:
    """Return what a user must be warned of."""
    found: list[tuple[str, type[Warning]]] = []
    schema = fitted.schema
    if not fitted.has_events:
        message = "Separation: y is all zeros, so no estimate is finite and every prediction is 0."
        return [(message, SeparationWarning)]
    if not fitted.converged:
        remedy = "Raise max_iter."
        if fitted.status is Status.OVERFLOWED:
            remedy = (
                "Some row's mean overflows. Look for an extreme value in X, such as 999 standing "
                "for a missing one."
            )
        elif fitted.absorbed and fitted.theta_estimated:
            remedy = (
                "The events may be too few to estimate theta. Use QuasiPoissonRegressor, or raise "
                "max_iter if that was reached."
            )
        elif fitted.is_latent:
            remedy = (
                "The errors are NaN. The data may have too few events for these random effects or "
                "smooths, too few rows in each group, or a value far from the rest of its column. "
                "Simplify the model, or raise max_iter if that was reached."
            )
        elif fitted.status is Status.STALLED:
            remedy = "No step gained anything. Centre and scale the columns, or use fewer terms."
        message = (
            f"The fit stopped after {counted(fitted.n_iter, 'iteration')} without converging, so "
            f"its estimates are not the maximum. {remedy}"
        )
        found.append((message, ConvergenceWarning))
    constant = [term.label for term in schema.main_effects().values() if not term.slots]
    if constant and not fitted.penalty:
        found.append(
            (f"Only one level has rows in {listing(constant)}: it is left out.", RankWarning)
        )
    for k, part in enumerate(fitted.linear_parts):
        role = fitted.specified.parts[k]
        where = f"In the {role.label}: " if role.label else ""
        if part.regularised:
            message = (
                f"The data do not determine the {role.label}: its likelihood is highest where it "
                "predicts absurdly at the edge of the data. It was regularised by a weak "
                "penalty, so its coefficients are shrunk and have no errors. Use fewer terms "
                "there, or set alpha."
            )
            found.append((message, SeparationWarning))
        # Columns that are missing together share one coefficient, which is no fault.
        if len(part.aliased) and not np.isin(part.aliased, schema.gap_slots).all():
            found.append((where + aliasing(fitted, k), RankWarning))
        quiet = _QUIET.get(role.name, "?")
        is_separated = part.separating_directions.size or (fitted.absorbed and part.n_separated)
        if is_separated and not any(quiet in name for name in fitted.boundaries):
            found.append((where + separation(fitted, k), SeparationWarning))
    if fitted.is_quasi and fitted.pearson_chi2 == np.inf:
        message = (
            "Some rows with events are fitted a mean so small that Pearson's statistic overflows, "
            "so the dispersion and the errors are infinite. Look for an outlier in y."
        )
        found.append((message, DataWarning))
    if fitted.df_resid <= 0 and (fitted.is_quasi or not fitted.penalty):
        message = (
            "There are no residual degrees of freedom: the model has as many terms as "
            "observations. The dispersion, and all that depends on it, is NaN."
        )
        found.append((message, DataWarning))
    return found


def aliasing(fitted: Fitted, k: int) -> str:
    """Name the coefficients that were left out, and the terms that took in their effects."""
    part = fitted.parts[k]
    role = fitted.specified.parts[k]
    schema = fitted.schema
    moved = np.asarray(part.alias_directions.any(axis=1))
    moved[part.aliased] = False
    changed = [INTERCEPT] * int(moved[0])
    changed += [term.label for term in schema.terms(role.name) if moved[term.slots].any()]
    among = ", among the rows with events," if role.events_only else ""
    among += " or the absorbed effects" * bool(fitted.absorbed)
    message = (
        f"{listing(schema.names_in(part.aliased))} left out: other columns{among} determine each "
        "one, as with a constant, a duplicate, a full set of dummies, or a column that is constant "
        "within a factor's levels. The coefficient is 0 and its error NaN."
    )
    if any(t.is_smooth and np.isin(t.slots, part.aliased).any() for t in schema.terms(role.name)):
        has_surface = any(len(c.term.variables[0].expression.args) > 1 for c in schema.curves)
        if has_surface and len(schema.curves) > 1:
            message += " Beside s(x) and s(z), write a surface as ti(x, z)."
    if changed:
        message += f" Its effect is now part of {listing(changed)}, whose meaning has changed."
    return message


def separation(fitted: Fitted, k: int) -> str:
    """Say which of a part's estimates diverge, and what to do about it."""
    part = fitted.parts[k]
    schema = fitted.schema
    role = fitted.specified.parts[k]
    terms = schema.names_in(part.terms[part.separating_directions[part.terms].any(axis=1)])
    terms = terms or ["some absorbed effects"]
    rows = counted(part.n_separated, "row")
    how = f"the model predicts {rows} with certainty"
    if not role.label:
        how = f"the model can send the mean of {rows} with no events to 0"
    message = (
        f"Separation: {how}, so there is no finite estimate of {listing(terms, 20)}. The table "
        "shows their limits. The other estimates are those of the fit without these rows."
    )
    for name, term in schema.main_effects().items():
        if not k and len(term.slots) >= _MANY_LEVELS and part.limits[term.slots].any():
            message += (
                f" {name!r} has many levels, and a small one can lack events by chance. Write "
                f"(1 | {name}) in a formula, which shrinks each towards the average."
            )
        slots = term.slots
        reference = term.factor.levels[term.factor.reference]
        # The reference has only zeros if the intercept falls while all other levels make up for it.
        alone = np.zeros(len(part.coef))
        alone[0] = 1.0
        alone[slots] = -1.0
        alone[part.aliased] = 0.0
        if k or term.in_full[0] or not slots or not part.separating_directions[0].any():
            continue
        directions = part.separating_directions / np.abs(part.separating_directions).max(axis=0)
        if np.allclose(
            directions @ np.linalg.lstsq(directions, alone, rcond=None)[0], alone, atol=1e-7
        ):
            what = "no count above 1" if role.events_only else "only zeros"
            message += (
                f" The reference level {reference!r} of {name!r} has {what}, "
                "which makes every ratio to it infinite. Choose another with "
                f"reference={{{name!r}: ...}}, or with reference='largest'."
            )
    return message


def remarks(fitted: Fitted) -> list[str]:
    """Return the explanations of estimates that lie on a boundary, which need no warning."""
    if not fitted.has_events:
        return []
    found = [BOUNDARIES[name] for name in fitted.boundaries] + boundary_remarks(fitted)
    found += dict.fromkeys(term.remark for term in fitted.schema.every_term if term.remark)
    for name, runs in (fitted.pooled or {}).items():
        which = "; ".join(listing(run, len(run)) for run in runs)
        found.append(
            f"The monotonic constraint on {name!r} binds"
            + (
                f", and pools these levels: {which}."
                if runs
                else ", so its effect is flat in places."
            )
        )
    reasons: dict[str, list[str]] = {}
    for name, reason in fitted.selected["left_out"].items() if fitted.selected else ():
        reasons.setdefault(reason, []).append(name)
    found += [f"auto() left out {listing(names)}: {reason}." for reason, names in reasons.items()]
    if fitted.theta_estimated and np.isinf(fitted.theta):
        found.append(
            "The counts show no overdispersion: theta is infinite, and this is the Poisson fit."
            + " So many terms may have taken it up." * (fitted.n_params > fitted.n_obs / 5)
        )
    return found


def cautions(fitted: Fitted) -> list[str]:
    """Return what a reader of any error, interval or test of this fit has to know."""
    found = []
    covariance = fitted.covariance
    if fitted.wrong_variance:
        found.append(_wrong_variance(fitted))
    if fitted.specified.parts[0].events_only and (names := _only_in_count_part(fitted)):
        found.append(
            f"The zero part has no term for {listing(names)}, so a hurdle's mean follows only part "
            "of its effect. Give it one after a bar, as in s(x) | s(x)."
        )
    if fitted.selected is not None:
        found.append(SELECTED)
    if fitted.selected and fitted.selected["withheld"]:
        found.append(WITHHELD)
    if fitted.binds:
        found.append(BOUND)
    if fitted.small_sample:
        found.append(SMALL_SAMPLE)
    if covariance.unknown.size:
        source = "one row, or from rows that are fitted exactly"
        if fitted.cov_type in CLUSTERED:
            source = "one cluster, as an effect of the cluster itself does"
        found.append(
            f"An estimate has no robust error if part of it comes from {source}. Its error, "
            "interval and test are NaN."
        )
    if any(part.regularised for part in fitted.parts):
        found.append(
            "One part was regularised by a weak penalty, so errors and tests are approximate."
        )
    if covariance.one_way_stands_in:
        found.append(
            "Two-way clustering gave a negative variance, so the larger one-way covariance "
            "stands in."
        )
    if covariance.fell_back:
        found.append(
            "Without some cluster the likelihood has no peak nearby, so CR1's errors stand in for "
            "the jackknife's. With few clusters they are too small."
        )
    return found


def _only_in_count_part(fitted: Fitted) -> list[str]:
    """Return the columns that have a smooth, and no term in the zero part."""
    schema = fitted.schema
    in_zero_part = {name for term in schema.terms("zero") for name in term.sources}
    smoothed = dict.fromkeys(name for curve in schema.curves for name in curve.term.sources)
    return [name for name in smoothed if name not in in_zero_part]


def _wrong_variance(fitted: Fitted) -> str:
    dispersion = rounded(fitted.dispersion, 3)
    start = f"The Pearson dispersion is {dispersion}, not the 1 that is assumed, so"
    is_mixed = bool(fitted.schema.random)  # These have no errors that are robust row by row.
    if fitted.dispersion < 1:
        remedy = "QuasiPoissonRegressor" if is_mixed else "cov_type='HC1'"
        return f"{start} the intervals are too wide. For errors that fit, use {remedy}."
    other = "NegBinRegressor, QuasiPoissonRegressor"
    if fitted.theta_estimated or np.isfinite(fitted.theta):
        other = "a term that is missing"
    elif not fitted.family.has_deviance:
        other = "family='negbin'"
    look = "influence(top=5)" if fitted.family.has_deviance else "residuals()"
    return (
        f"{start} the intervals are too narrow and the p-values too small. Look for impossible "
        f"rows with analyze(...).{look}. If there are none, try {other} or a robust cov_type."
    )
