"""Compare models that were fitted to the same rows."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from .._estimators.base import check_number
from .._estimators.inside import fit_of, name_models
from .._estimators.wrapping import unwrap
from .._families.poisson import Poisson
from .._inference.conclude import same_moments
from .._inference.fitted import Fitted
from .._inference.tests.likelihood_ratio import likelihood_ratio_test
from .._inference.tests.results import HypothesisTest, noted
from .._reporting.latent_tables import smooth_table, variance_components
from .._reporting.summary import criteria, title
from .._reporting.tables import covariance_name, joint_test, part_terms, ratio_table
from .._terms.numeric import NumericTerm
from .._terms.term import Term
from .._terms.variables import spans
from .._warnings import DataWarning, listing, warn


def _event_moments(model: Any, fitted: Fitted) -> dict[str, float]:
    """Return the sum over the events of each of the user's named, numeric columns."""
    if unwrap(model).transforms or not fitted.schema.header.named:
        return {}
    numeric = [term for term in fitted.schema.terms() if isinstance(term, NumericTerm)]
    return {term.column: fitted.event_moments[term.start - 1] for term in numeric if term.column}


def _on_same_rows(models: tuple[Any, ...]) -> dict[str, Fitted]:
    named = name_models(models)
    fits = {name: fit_of(model) for name, model in named.items()}
    first_name, first = next(iter(fits.items()))
    moments: dict[str, float] = {}
    for name, fitted in fits.items():
        cause = ""
        if not np.allclose(fitted.fingerprint[:3], first.fingerprint[:3], rtol=1e-9, atol=0):
            cause = "their counts or weights differ"
            if first.n_obs != fitted.n_obs:
                cause = f"they have {first.n_obs:,.10g} and {fitted.n_obs:,.10g} observations"
        for column, moment in _event_moments(named[name], fitted).items():
            earlier = moments.setdefault(column, moment)
            if not (cause or same_moments(moment, earlier, first.fingerprint[1])):
                cause = f"the column {column!r} differs, or is matched with other counts"
        if cause:
            raise ValueError(
                f"{first_name!r} and {name!r} were fitted to different rows: {cause}. Refit them "
                "to the same data."
            )
    return fits


def _qaic(fits: Mapping[str, Fitted], dispersion: float | None) -> "pd.Series[float]":
    if dispersion is None:
        dispersion = max(fits.values(), key=lambda fit: (fit.n_params, fit.loglike)).dispersion
    scale = dispersion or np.nan
    values = {name: -2 * fit.loglike / scale + 2 * (fit.n_params + 1) for name, fit in fits.items()}
    result = pd.Series(values, name="qaic")
    result.attrs["dispersion"] = dispersion
    return result


def qaic(*models: Any, dispersion: float | None = None) -> "pd.Series[float]":
    """Return the quasi-AIC of Poisson or quasi-Poisson models, on one common dispersion.

    It is ``-2 * loglike / dispersion + 2 * (k + 1)``: the dispersion counts as a parameter.

    Parameters
    ----------
    *models : fitted estimators, or one list or dict of them
        The models, fitted to the same rows.
    dispersion : float, default=None
        By default, that of the model with the most parameters.

    Returns
    -------
    Series
        A value for each model; lower is better. ``attrs["dispersion"]`` has the dispersion.
    """
    fits = _on_same_rows(models)
    if dispersion is not None:
        check_number("dispersion", dispersion, 1e-300, 1e300)
    if any(fit.weight_kind == "survey" for fit in fits.values()):
        raise ValueError("QAIC has no design-based form. Compare a survey's models with lr_test.")
    if others := [name for name, fit in fits.items() if not isinstance(fit.specified, Poisson)]:
        raise ValueError(
            f"QAIC is for Poisson and quasi-Poisson models, not {listing(others)}. Compare models "
            "that have a likelihood by AIC, and the two kinds by cross-validation."
        )
    return _qaic(fits, dispersion)


def compare_models(*models: Any) -> pd.DataFrame:
    """Set the coefficients, errors and fit statistics of several models side by side.

    Parameters
    ----------
    *models : fitted estimators, or one list or dict of them
        The models, fitted to the same rows. A dict gives their names.

    Returns
    -------
    DataFrame
        A column for each model. The first level of the index is "coef", "std_err" or "fit", and
        "zero_coef" and "zero_std_err" for a zero part, "std_dev" for random effects and "edf" for
        smooths. Quasi-Poisson models have a QAIC and no AIC, and the others the reverse.

    Examples
    --------
    >>> from sklearn_overdisp import NegBinRegressor, PoissonCountRegressor, compare_models
    >>> from sklearn_overdisp.datasets import make_count_data
    >>> X, y = make_count_data()
    >>> kinds = PoissonCountRegressor, NegBinRegressor
    >>> models = [kind(exposure="exposure").fit(X, y) for kind in kinds]
    >>> compare_models(models).loc["fit", "aic"].idxmin()
    'Negative binomial'
    """
    fits = _on_same_rows(models)
    quasi = {name: f for name, f in fits.items() if f.is_quasi and f.weight_kind != "survey"}
    sections: dict[str, dict[str, Any]] = {}
    spellings: dict[frozenset[str], str] = {}  # The first model to have a coefficient names it.
    for name, fit in fits.items():
        for k, part in enumerate(fit.specified.parts[: len(fit.linear_parts)]):
            prefix = f"{part.name}_" if k else ""
            table = ratio_table(fit, 0.95, None, False, k)
            identities = fit.schema.coefficient_identities(part.name)
            rows = zip(fit.shown(k), table.index, strict=True)
            labels = [spellings.setdefault(identities[slot], label) for slot, label in rows]
            table = table.set_axis(pd.Index(labels, name=table.index.name))
            for column in ("coef", "std_err"):
                sections.setdefault(prefix + column, {})[name] = table[column]
    for name, fit in fits.items():
        if fit.groups is not None:
            table = variance_components(fit, 0.95)
            sections.setdefault("std_dev", {})[name] = table["std_dev"].set_axis(
                [f"{t} | {g}" for g, t in table.index]
            )
        if fit.smooths:
            sections.setdefault("edf", {})[name] = smooth_table(fit)["edf"]
    sections["fit"] = {
        name: pd.Series(
            {
                "n_obs": fit.n_obs,
                "n_params": fit.n_params,
                "df_resid": fit.df_resid,
                "deviance": fit.deviance,
                "dispersion": fit.dispersion,
                "theta": fit.theta,
                **dict(zip(("loglike", "aic", "bic"), criteria(fit), strict=True)),
                **({"qaic": _qaic(quasi, None).get(name, np.nan)} if quasi else {}),
            }
        )
        for name, fit in fits.items()
    }
    table = pd.concat({key: pd.concat(each, axis=1, sort=False) for key, each in sections.items()})
    return noted(
        table[list(fits)],
        "QAIC compares quasi-Poisson models with each other only, never with an AIC."
        if quasi
        else "",
        *{
            fit.specified.parts[0].note.replace("rate ratios", "coefficients")
            for fit in fits.values()
        },
    )


def _lacking(small: Fitted, large: Fitted, k: int) -> list[str]:
    """Return the smaller model's terms in one part that no term of the larger plainly spans."""

    def is_spanned(term: Term, other: Term) -> bool:
        return all(any(spans(theirs, own) for theirs in other.variables) for own in term.variables)

    terms, others = part_terms(small, k), part_terms(large, k)
    return [t.label for t in terms if t.slots and not any(is_spanned(t, o) for o in others)]


def _covariances(fitted: Fitted) -> set[tuple[Any, ...]]:
    """Return the pairs of random coefficients that have a covariance, each after its grouping."""
    return {
        ((term.part, term.grouping.identity), *pair)
        for term in fitted.schema.random
        for pair in product(term.coefficient_identities()[: 1 if term.is_curve else None], repeat=2)
        if not (term.part and "no zeros" in fitted.boundaries)
    }


def _has_adjusted_theta(fitted: Fitted) -> bool:
    """Tell whether theta is Cox and Reid's, and so does not maximise the likelihood."""
    return bool(fitted.absorbed) and fitted.theta_estimated


def _check_absorbed(small: Fitted, large: Fitted) -> None:
    own, others = ([t.grouping.identity for t in f.schema.absorbed] for f in (small, large))
    if not all(any(each <= other for other in others) for each in own):
        raise ValueError(
            "The models are not nested: the smaller absorbs effects that the larger lacks."
        )
    if _has_adjusted_theta(large) and (
        set(own) != set(others) or small.specified != large.specified
    ):
        raise ValueError(
            "With absorb(), theta does not maximise the likelihood, so this test can only compare "
            "slopes. To test a factor, write it as C(f). For overdispersion, use dispersion_test."
        )


def _check_nested(small: Fitted, large: Fitted) -> None:
    if not small.has_events:
        raise ValueError("y was all zeros, so the models have no estimates to test.")
    if small.penalty or large.penalty:
        raise ValueError("A likelihood-ratio test needs unpenalised fits. Refit with alpha=0.")
    if small.selected or large.selected:
        raise ValueError("auto() chose its terms on these same rows, so no test of them holds.")
    if small.binds or large.binds:
        raise ValueError(
            "A monotonic constraint binds, so the likelihood ratio is not chi-squared. Test the "
            "other terms with wald_test."
        )
    if small.is_reml or large.is_reml:
        raise ValueError(
            "Smooths are penalised, and quasi-Poisson's random effects are fitted by REML, so this "
            "test does not apply. Use wald_test, AIC, or smooth_table()."
        )
    if not _covariances(small) <= _covariances(large):
        raise ValueError(
            "The models are not nested: the smaller has random effects, or correlations of them, "
            "that the larger lacks."
        )
    if any(part.regularised for part in (*small.parts, *large.parts)):
        raise ValueError(
            "A likelihood-ratio test needs maxima, and one of these fits was regularised."
        )
    if not (small.converged and large.converged):
        raise ValueError("A likelihood-ratio test needs fits that converged.")
    related = (
        small.specified in (large.specified, large.specified.limit)
        or small.specified.limit == large.specified
    )
    if not related:
        quasi = small.is_quasi or large.is_quasi
        remedy = "cross-validation" if quasi else "AIC, with compare_models"
        raise ValueError(
            f"{title(small)} and {title(large)} models are not nested in a way that this test "
            f"covers. Compare them by {remedy}."
        )
    same_theta = not small.theta_estimated and small.theta == large.theta
    more_terms = large.n_params - large.theta_estimated - small.n_params + small.theta_estimated
    if (
        small.n_params == large.n_params
        or more_terms < 0
        or not (large.theta_estimated or same_theta)
    ):
        raise ValueError("The models are not nested: neither is a special case of the other.")
    errors = [each.integration.error for each in (small, large) if each.groups is not None]
    if 0 in errors and np.isnan(errors).any():
        raise ValueError(
            "Only one likelihood is by quadrature. Give both fits the same quadrature=."
        )
    _check_absorbed(small, large)
    slack = 1e-9 * abs(large.loglike) + np.nansum(np.abs(errors))
    if small.loglike > large.loglike + slack and not _has_adjusted_theta(large):
        raise ValueError("The models are not nested: the one with more parameters fits worse.")
    exposed = [
        "exposure" in f.given or "offset" in f.given or f.weight_kind == "exposure"
        for f in (small, large)
    ]
    doubts = []
    if abs(small.fingerprint[3] - large.fingerprint[3]) > 1e-7:
        if all(exposed):
            raise ValueError("The models were fitted to different rows: their exposures differ.")
        doubts.append("only one has an exposure")
    if small.schema.header.named and large.schema.header.named:
        for k in range(min(len(small.linear_parts), len(large.linear_parts))):
            if missing := _lacking(small, large, k):
                where = f" {large.specified.parts[k].label}" if k else ""
                doubts.append(f"the larger{where} lacks {listing(missing)}")
    zero_offsets = [{each.identity for each in f.schema.offsets.zero} for f in (small, large)]
    if zero_offsets[0] != zero_offsets[1]:
        doubts.append("their zero parts have different offsets")
    if doubts:
        warn(
            f"The test holds only if the models are nested, but {' and '.join(doubts)}.",
            DataWarning,
        )


def _added_slots(small: Fitted, large: Fitted, k: int) -> list[int]:
    """Return the slots of the coefficients in one part that only the larger model has."""

    def identities(fitted: Fitted) -> dict[int, Any]:
        if k >= len(fitted.linear_parts):
            return {0: frozenset()}
        known: dict[int, Any] = fitted.schema.coefficient_identities(fitted.specified.parts[k].name)
        if not fitted.schema.header.named:  # An array's columns are known only by their values.
            known |= {j: float(f"{each:.7g}") for j, each in enumerate(fitted.event_moments, 1)}
        return {slot: known[slot] for slot in fitted.parts[k].slots.tolist()}

    old = set(identities(small).values())
    return [slot for slot, identity in identities(large).items() if identity not in old]


def _added_weights(small: Fitted, large: Fitted) -> dict[int, Any]:
    """Return, by part, rows that pick out those coefficients."""
    added = {k: _added_slots(small, large, k) for k in range(len(large.linear_parts))}
    every = np.arange(large.schema.layout.n_slots)
    return {k: np.equal.outer(slots, every) * 1.0 for k, slots in added.items() if slots}


def _robust_test(small: Fitted, large: Fitted) -> HypothesisTest:
    """Return Wald's test of the added coefficients, since a likelihood ratio trusts the model."""
    weights = _added_weights(small, large)
    if large.cov_type == "model":
        reason = "The smaller model has a robust covariance. Give the larger one the same."
    elif (
        small.specified != large.specified
        or sum(map(len, weights.values())) != large.n_params - small.n_params
    ):
        reason = (
            "Under a robust covariance the test is Wald's, so the smaller model has to be the "
            "larger with some coefficients left out. Write it so, or use wald_test."
        )
    else:
        test = joint_test(large, weights)
        return replace(test, note=test.note or f"It uses {covariance_name(large)} standard errors.")
    warn(reason, DataWarning)
    return HypothesisTest(statistic=np.nan, p_value=np.nan, method="Wald test", note=reason)


def lr_test(first: Any, second: Any) -> HypothesisTest:
    """Test a model against a larger one that contains it.

    Poisson lies on the boundary of the negative binomial, as a variance of 0 does for a random
    effect. The statistic is then referred to a mixture of chi-squared distributions. Quasi-Poisson
    models get an F test on the larger one's dispersion, as in R's ``anova(test = "F")``. So do
    small samples, and terms that only a few groups inform. Under a robust covariance or a survey's
    design, the test is Wald's.

    Parameters
    ----------
    first, second : fitted estimators
        The two models, in either order, fitted to the same rows.

    Returns
    -------
    HypothesisTest
        The test.
    """
    small, large = sorted(_on_same_rows((first, second)).values(), key=lambda fit: fit.n_params)
    _check_nested(small, large)
    # Theta's reciprocal and each new variance are on their boundary, 0, in the smaller model.
    theta = large.theta_estimated and not small.theta_estimated and np.isinf(small.theta)
    n_bounded = int(theta) + sum(a == b for _, a, b in _covariances(large) - _covariances(small))
    df = large.n_params - small.n_params
    if small.cov_type != "model" or large.cov_type != "model":
        return _robust_test(small, large)
    if _has_adjusted_theta(large):
        if small.theta != large.theta:  # Only Wald's test holds the larger one's without the rows.
            return joint_test(large, _added_weights(small, large))
        df = df - 1 + small.theta_estimated
        n_bounded = 0
    gain = large.loglike - small.loglike + large.integration.gap_to(small.integration)
    statistic = max(2 * gain, 0.0)
    if not n_bounded:
        return likelihood_ratio_test(large, statistic, df, _added_slots(small, large, 0))
    if statistic < 1e-6 or (theta and np.isinf(large.theta) and df == 1):
        statistic = 0.0
    dfs = df - np.arange(n_bounded + 1)
    tails = [stats.chi2.sf(statistic, each) if each else statistic == 0 for each in dfs]
    what = "Poisson is a boundary" if n_bounded == theta else "A variance of 0 is a boundary"
    mixed = (
        f"on {df - 1:g} and {df:g} df equally"
        if n_bounded == 1
        else f"on {dfs[-1]:g} to {df:g} df binomially"
    )
    return HypothesisTest(
        statistic=statistic,
        p_value=sum(math.comb(n_bounded, k) * float(each) for k, each in enumerate(tails))
        / 2**n_bounded,
        df=df,
        method="Likelihood-ratio test",
        note=f"{what}, so p mixes chi-squared {mixed}.",
    )
