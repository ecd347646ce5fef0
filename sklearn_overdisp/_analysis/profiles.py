"""Results that need refits: profile-likelihood intervals, and tests that drop a column."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.optimize import brentq

from .._fitting.driver import fit_model
from .._fitting.result import count_estimable
from .._fitting.specification import Specification
from .._fitting.support.rank import judge_rank
from .._inference.fitted import Fitted
from .._inference.tests.likelihood_ratio import likelihood_ratio_test
from .._inference.tests.reference import BOUND
from .._inference.tests.results import SELECTED, critical_value, noted
from .._optimize.convergence import Status
from .._optimize.directions import Step
from .._optimize.information import Constrained, DenseInformation
from .._optimize.newton import Solution, maximise
from .._optimize.objective import Objective, Point
from .._reporting.explain import SMALL_SAMPLE
from .._reporting.summary import criteria
from .._reporting.tables import covariance_name, wald_test
from .._typing import Array
from .study import Study

_COLUMNS = ["df", "deviance", "aic", "statistic", "p_value"]
_MOST_STRIDES = 300
# A stride is too long if it raises the root of the deviance by this many times the cutoff.
_STEEP = 3.0


class _Profile:
    """The likelihood along one coefficient, with the others refitted."""

    def __init__(self, study: Study, objective: Objective, params: Array, cutoff: float) -> None:
        self.objective, self.params, self.cutoff = objective, params, cutoff
        self.control, self.scale = study.control, study.fitted.ratio_scale
        point = objective(params)
        assert point.information is not None
        self.best, self.information = point.value, point.information.matrix
        self.n_coef = n = objective.model.n_coef
        self._at_estimates = DenseInformation(self.information[:n, :n])

    def root(self, value: float) -> float:
        """Return the square root of the rise in the scaled deviance."""
        return float(np.sqrt(np.maximum(2 * (self.best - value) / self.scale, 0.0)))

    def weights(self, slot: int) -> Array:
        """Return a slot's coefficient as a linear function of the parameters."""
        model = self.objective.model
        own = model.bases[0].pull(np.eye(1, self.objective.rows.layout.n_slots, slot)[0])
        return np.append(own, np.zeros(model.n_coef - len(own)))

    def refit(self, start: Array, held: Array, guess: Array, root: float) -> Solution | None:
        """Refit with one coefficient held, a stride away from a point that had some `root`.

        The result is None if the stride was too long: only a climb that reached its maximum can
        show that a value lies outside the interval.
        """
        objective = self.objective
        if not self.root(objective(start, second=False).value) < root + _STEEP * self.cutoff:
            return None
        fit = maximise(
            objective,
            start,
            self.control,
            guess=DenseInformation(guess),
            fixed=np.append(held, np.zeros(len(start) - len(held))),
            stop=self._theta_is_at_a_limit,
        )
        # A climb towards a boundary never ends, but comes to gain nothing.
        creeps = fit.status is Status.OUT_OF_STEPS and abs(fit.step.decrement) < 1e-5 * self.scale
        return fit if creeps or fit.status in (Status.CONVERGED, Status.STOPPED) else None

    def _theta_is_at_a_limit(self, point: Point, _: Step) -> bool:
        return self.objective.model.constant_theta and not -20 < point.params[-1] < 40

    def limit(self, slot: int, way: int, params: Array, information: Array, reach: float) -> float:
        """Walk one way from a point within the interval to its end, by bracketed Newton steps.

        The result is NaN if the likelihood cannot be followed that far.
        """
        held = self.weights(slot)
        n = self.n_coef
        origin = float(held @ params[:n])
        rest = np.zeros(len(params) - n)
        inside, outside, at, root = 0.0, np.inf, 0.0, self.cutoff
        tangent = Constrained(information[:n, :n], held).tangent()
        for _ in range(_MOST_STRIDES):
            start = params + way * (reach - at) * np.append(tangent, rest)
            if (fit := self.refit(start, held, information, root)) is None:
                reach = (at + reach) / 2
                continue
            params = fit.params
            information = fit.information.matrix
            at = reach
            root = self.root(fit.value)
            inside, outside = (at, outside) if root < self.cutoff else (inside, at)
            tangent = Constrained(information[:n, :n], held).tangent()
            slope = -way * float(fit.point.gradient[:n] @ tangent) / self.scale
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
        reach = self.cutoff * float(self.scale * held @ self._at_estimates.solve(held)) ** 0.5
        return [self.limit(slot, way, self.params, self.information, reach) for way in (-1, 1)]

    def retreat(self, direction: Array) -> tuple[Array, Array]:
        """Come back along a separating direction, until the deviance has begun to rise."""

        def excess(share: float) -> float:
            value = self.objective(self.params - share * direction, second=False).value
            return min(self.root(value), 1e3) - self.cutoff / 2 if np.isfinite(value) else 1e3

        far = 1.0
        while excess(far) < 0:
            far *= 2
        params = self.params - brentq(excess, 0, far, xtol=1e-15) * direction
        return params, self.objective.information(params).matrix


def profile_limits(study: Study, confidence: float) -> Array:
    """Return the count part's limits by slot, as R's ``confint`` defines them."""
    fitted = study.fitted
    part = study.fitted.parts[0]
    limits = np.full((len(part.coef), 2), np.nan)
    cutoff = critical_value(confidence, np.inf)
    if not fitted.scale > 0:
        return limits
    if fitted.is_small:
        cutoff = critical_value(confidence, fitted.test_df)
    objective, params = study.at_adjusted_theta()
    profile = _Profile(study, objective, params, cutoff)
    finite = part.terms[~part.undefined[part.terms]]
    for number, slot in enumerate(finite, 1):
        study.say(f"profiling {fitted.schema.slot_names[slot]} ({number} of {len(finite)})")
        limits[slot] = profile.both(slot)
    diverging = np.flatnonzero(np.isinf(part.limits)).tolist()
    if len(diverging) and fitted.family.has_deviance:
        basis = judge_rank(study.rows, part.terms).basis
        model = objective.model
        objective = Objective(study.rows, replace(model, bases=(basis, *model.bases[1:])))
        own, rest = np.split(params, [len(part.params)])
        coef = part.coef + part.basis.expand(own - part.params)
        profile = _Profile(study, objective, np.append(basis.reduce(coef), rest), cutoff)
        direction = np.append(basis.reduce(part.coef - part.basis.expand(part.params)), 0 * rest)
        params, information = profile.retreat(direction)
        there = DenseInformation(information[: profile.n_coef, : profile.n_coef])
        for slot in diverging:
            study.say(f"profiling {fitted.schema.slot_names[slot]} (one side)")
            way = -int(np.sign(part.limits[slot]))
            held = profile.weights(slot)
            reach = float(held @ there.solve(held)) ** 0.5
            reach = min(reach, abs(float(held @ direction[: len(held)])) / 30)
            end = profile.limit(slot, way, params, information, reach)
            limits[slot] = sorted([part.limits[slot], end])
    return limits


def _without(study: Study, slots: list[list[int]], holds_theta: bool = True) -> tuple[float, int]:
    """Refit without some terms; return the rise in the deviance and the fall in the rank."""
    fitted, full = study.fitted, study.specification
    terms = [each[~np.isin(each, gone)] for each, gone in zip(full.terms, slots, strict=False)]
    theta = fitted.theta if holds_theta and _holds_theta(fitted) else full.theta
    smaller = replace(Specification.of(full.family, *terms, theta=theta), effects=full.effects)
    fit = fit_model(smaller, study.rows, study.control)
    rise = 2 * (fitted.loglike - study.rows.totals.saturated - fit.loglike)
    rise += 2 * fitted.integration.gap_to(fit.integration)
    return max(rise, 0.0), count_estimable(fitted.linear_parts, fitted.boundaries) - fit.rank


def _free_rise(study: Study, slots: list[list[int]], rise: float) -> float:
    """Return the rise with theta estimated again, which a small sample's test allows for."""
    if not (study.fitted.small_sample and _holds_theta(study.fitted)):
        return rise
    return _without(study, slots, holds_theta=False)[0]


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
        f"Wald tests{f' of the {part}' * bool(part)}, since these likelihoods do not compare.",
        SELECTED * bool(fitted.selected),
        BOUND * fitted.binds,
    )


def drop1(study: Study, groups: dict[str, list[list[int]]]) -> pd.DataFrame:
    """Test each group of slots by leaving it out."""
    fitted = study.fitted
    robust = study.fitted.cov_type != "model"
    if fitted.penalty:
        raise ValueError(fitted.penalty.refusal)
    if fitted.is_reml or fitted.binds:
        return _wald_tests(fitted, groups)
    if robust:
        study.count_family("drop1 under a robust covariance", "use wald_test for the count part")
    results = {}
    method = ""
    reasons = []
    for number, (name, slots) in enumerate(groups.items(), 1):
        study.say(f"dropping {name} ({number} of {len(groups)})")
        rise = df = statistic = p_value = np.nan
        try:
            rise, df = _without(study, slots)
            if df and robust and not slots[0]:
                reasons.append(f"{name} has no test. See theta_table() for its robust errors.")
            elif df and robust:
                statistic, p_value = test = wald_test(fitted, fitted.schema.names_in(slots[0]))
                reasons += [f"{name} has no test. {test.note}"] if np.isnan(p_value) else []
            elif df and fitted.scale > 0:
                test = likelihood_ratio_test(fitted, _free_rise(study, slots, rise), df, slots[0])
                (statistic, p_value), method = test, test.method
            elif not df:
                reasons.append(f"{name} has no test. Other columns determine it.")
        except ValueError as error:
            reasons.append(f"{name} has no test. {error}")
        p_value = np.nan if fitted.reference(slots[0]).no_test else p_value
        aic = criteria(fitted)[1] + rise - 2 * df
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
        where = " in the deviance and the AIC" if fitted.small_sample else ""
        note += f" Theta is held at the full model's value{where}."
    return noted(
        table,
        note.strip(),
        *reasons,
        SELECTED * bool(fitted.selected),
        SMALL_SAMPLE if fitted.small_sample or (fitted.is_small and not robust) else "",
    )
