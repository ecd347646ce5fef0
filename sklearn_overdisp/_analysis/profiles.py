"""Results that need refits: profile-likelihood intervals, and tests that drop a column."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.optimize import brentq

from .._fitting.driver import fit_model
from .._fitting.rank import judge_rank
from .._fitting.specification import Specification
from .._inference.fitted import Fitted
from .._inference.results import chi2_or_f, critical_value, noted
from .._optimize.objective import Objective
from .._optimize.solver import maximise, theta_outside
from .._optimize.steps import Curvature
from .._reporting.tables import covariance_name, wald_test
from .._typing import Array
from .binding import Bound

_COLUMNS = ["df", "deviance", "aic", "statistic", "p_value"]


class _Profile:
    """The likelihood along one coefficient, with the others refitted."""

    def __init__(self, bound: Bound, objective: Objective, params: Array, cutoff: float) -> None:
        self.objective, self.params, self.cutoff = objective, params, cutoff
        self.control, self.scale = bound.control, bound.fitted.scale
        point = objective(params)
        assert point.information is not None
        self.best, self.curvature = (
            point.value,
            Curvature(point.information, objective.model.n_coef),
        )

    def root(self, value: float) -> float:
        """Return the square root of the rise in the scaled deviance."""
        return float(np.sqrt(max(2 * (self.best - value) / self.scale, 0.0)))

    def weights(self, slot: int) -> Array:
        """Return a slot's coefficient as a linear function of the parameters."""
        model = self.objective.model
        own = model.bases[0].pull(np.eye(1, self.objective.rows.layout.n_slots, slot)[0])
        return np.append(own, np.zeros(model.n_coef - len(own)))

    def limit(
        self, slot: int, way: int, params: Array, curvature: Curvature, reach: float
    ) -> float:
        """Walk one way from a point within the interval to its end, by bracketed Newton steps."""
        objective, held = self.objective, self.weights(slot)
        n, origin = len(held), float(held @ params[: len(held)])
        inside, outside, at = 0.0, np.inf, 0.0
        for _ in range(100):
            tangent = curvature.solve(held)
            tangent = np.append(tangent / (held @ tangent), np.zeros(len(params) - n))
            start = params + way * (reach - at) * tangent
            if not np.isfinite(objective(start, second=False).value):
                reach = (at + reach) / 2
                continue
            fit = maximise(
                objective,
                start,
                self.control,
                guess=curvature.information,
                fixed=np.append(held, np.zeros(len(params) - n)),
                stop=theta_outside(-20, 40) if objective.model.constant_theta else None,
            )
            params, curvature, at, root = (
                fit.params,
                Curvature(fit.information, n),
                reach,
                self.root(fit.value),
            )
            inside, outside = (at, outside) if root < self.cutoff else (inside, at)
            tangent = curvature.solve(held)
            slope = -way * float(fit.point.gradient[:n] @ tangent / (held @ tangent)) / self.scale
            reach = at + (self.cutoff - root) * root / slope if slope > 0 and root else np.inf
            if abs(root - self.cutoff) < 1e-5 and np.isfinite(reach):
                return float(origin + way * reach)
            if outside - inside < 1e-10 * inside:
                return float(origin + way * inside)
            if not inside < reach < min(outside, 3 * at):
                reach = min((inside + outside) / 2, 3 * at)
            if np.isinf(outside) and at > 1e6 * (1 + abs(origin)):
                return way * np.inf
        return np.nan

    def both(self, slot: int) -> list[float]:
        """Return the two limits of a finite estimate."""
        held = self.weights(slot)
        reach = self.cutoff * float(self.scale * held @ self.curvature.solve(held)) ** 0.5
        return [self.limit(slot, way, self.params, self.curvature, reach) for way in (-1, 1)]

    def retreat(self, direction: Array) -> tuple[Array, Curvature]:
        """Come back along a separating direction, until the deviance has begun to rise."""

        def excess(share: float) -> float:
            value = self.objective(self.params - share * direction, second=False).value
            return min(self.root(value), 1e3) - self.cutoff / 2 if np.isfinite(value) else 1e3

        far = 1.0
        while excess(far) < 0:
            far *= 2
        params = self.params - brentq(excess, 0, far, xtol=1e-15) * direction
        information = self.objective(params).information
        assert information is not None
        return params, Curvature(information, self.objective.model.n_coef)


def profile_limits(bound: Bound, confidence: float) -> Array:
    """Return the count part's limits by slot, as R's ``confint`` defines them."""
    fitted, part = bound.fitted, bound.fitted.parts[0]
    limits, cutoff = np.full((len(part.coef), 2), np.nan), critical_value(confidence, np.inf)
    if not fitted.scale > 0:
        return limits
    profile = _Profile(bound, bound.objective, bound.fitted.params, cutoff)
    finite = part.terms[~part.undefined[part.terms]]
    for number, slot in enumerate(finite, 1):
        bound.say(f"profiling {fitted.schema.slot_names[slot]} ({number} of {len(finite)})")
        limits[slot] = profile.both(slot)
    diverging = np.flatnonzero(np.isinf(part.limits)).tolist()
    if len(diverging) and fitted.family.has_deviance:
        basis = judge_rank(bound.rows, part.terms).basis
        objective = Objective(
            bound.rows, replace(fitted.model, bases=(basis, *fitted.model.bases[1:]))
        )
        rest = fitted.params[len(part.params) :]
        profile = _Profile(bound, objective, np.append(basis.reduce(part.coef), rest), cutoff)
        direction = np.append(basis.reduce(part.coef - part.basis.expand(part.params)), 0 * rest)
        params, curvature = profile.retreat(direction)
        for slot in diverging:
            bound.say(f"profiling {fitted.schema.slot_names[slot]} (one side)")
            way, held = -int(np.sign(part.limits[slot])), profile.weights(slot)
            reach = float(held @ curvature.solve(held)) ** 0.5
            reach = min(reach, abs(float(held @ direction[: len(held)])) / 30)
            end = profile.limit(slot, way, params, curvature, reach)
            limits[slot] = sorted([part.limits[slot], end])
    return limits


def _without(bound: Bound, slots: list[list[int]]) -> tuple[float, int]:
    """Refit without some terms; return the rise in the deviance and the fall in the rank."""
    fitted, full = bound.fitted, bound.specification
    terms = [each[~np.isin(each, gone)] for each, gone in zip(full.terms, slots, strict=False)]
    theta = fitted.theta if _holds_theta(fitted) else full.theta
    smaller = replace(Specification.of(full.family, *terms, theta=theta), latent=full.latent)
    fit = fit_model(smaller, bound.rows, bound.control)
    rise = 2 * (fitted.loglike - bound.rows.totals.saturated - (fit.integrated or fit.sums).loglike)
    return max(rise, 0.0), sum(part.rank for part in fitted.linear_parts) - fit.rank


def _holds_theta(fitted: Fitted) -> bool:
    """Tell whether refits keep the full model's theta, as R's do for a generalised linear model."""
    return (
        fitted.specified.is_glm
        and fitted.specified.has_theta
        and fitted.model.is_glm
        and not fitted.is_latent
    )


def _wald_tests(fitted: Fitted, groups: dict[str, list[list[int]]]) -> pd.DataFrame:
    """Test the count part's terms without refits, since REML's likelihoods do not compare."""
    tests = {
        name: wald_test(fitted, name)
        for name, slots in groups.items()
        if np.isin(slots[0], fitted.parts[0].slots).any()
    }
    rows = {
        name: (np.ravel(t.df or np.nan)[0], np.nan, np.nan, t.statistic, t.p_value)
        for name, t in tests.items()
    }
    table = pd.DataFrame.from_dict(rows, orient="index", columns=_COLUMNS).rename_axis("term")
    part = fitted.specified.parts[0].label
    return noted(
        table,
        f"Wald tests{f' of the {part}' * bool(part)}, since the smooths would change in a refit.",
    )


def drop1(bound: Bound, groups: dict[str, list[list[int]]]) -> pd.DataFrame:
    """Test each group of slots by leaving it out."""
    fitted, robust = bound.fitted, bound.fitted.cov_type != "model"
    if fitted.penalty:
        raise ValueError(fitted.penalty.refusal)
    if fitted.smooths:
        return _wald_tests(fitted, groups)
    if robust:
        bound.count_family("drop1 under a robust covariance", "use wald_test for the count part")
    results, method, reasons = {}, "", []
    for number, (name, slots) in enumerate(groups.items(), 1):
        bound.say(f"dropping {name} ({number} of {len(groups)})")
        rise = df = statistic = p_value = np.nan
        try:
            rise, df = _without(bound, slots)
            if df and robust and not slots[0]:
                reasons.append(f"{name} has no test. See theta_table() for its robust errors.")
            elif df and robust:
                statistic, p_value = test = wald_test(fitted, fitted.schema.named_terms(slots[0]))
                reasons += [f"{name} has no test. {test.note}"] if np.isnan(p_value) else []
            elif df and fitted.scale > 0:
                test = chi2_or_f(rise / fitted.scale, df, fitted.test_df, "Likelihood-ratio")
                (statistic, p_value), method = test, test.method
            elif not df:
                reasons.append(f"{name} has no test. Other columns determine it.")
        except ValueError as error:
            reasons.append(f"{name} has no test. {error}")
        aic = np.nan if fitted.is_quasi else rise - 2 * fitted.loglike + 2 * (fitted.n_params - df)
        deviance = np.nan if fitted.is_latent else fitted.deviance + rise
        results[name] = df, deviance, aic, statistic, p_value
    table = pd.DataFrame.from_dict(results, orient="index", columns=_COLUMNS).rename_axis("term")
    note = (
        f"Wald tests, from {covariance_name(fitted)} standard errors."
        if robust
        else method and f"{method}s."
    )
    if not fitted.family.has_deviance:
        note += " Each term leaves both parts."
    elif _holds_theta(fitted) and np.isfinite(fitted.theta):
        note += " Theta is held at the full model's value."
    return noted(table, note.strip(), *reasons)
