"""Fit a model with random effects or smooths: its starts, and the boundaries of its variances."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import product

import numpy as np

from ..._backends.rows import Rows
from ..._optimize.convergence import Control, Status
from ..._optimize.directions import Step
from ..._optimize.information import DenseInformation
from ..._optimize.objective import Objective
from ..._records import record
from ..._typing import Array, Mask
from ..result import Fit
from ..specification import Specification, WarmStart
from ..support.separation import FAR
from ..theta.limits import ceiling, follow_theta
from ..two_part.peaks import evidence, peak_kind
from .describe import Integrated, conditional, describe_climb
from .dispersion import first_dispersion, settle_dispersion
from .first import first_params, set_up_parts
from .hurdle import join_parts, split_hurdle
from .laplace import Laplace
from .outer import (
    MANY_PENALTIES,
    Outer,
    OuterSolution,
    approximate_information,
    climb_outer,
    deviations,
    exact_information,
    outer_point,
)
from .quadrature import (
    FIT_NODES,
    TRIAL_NODES,
    Quadrature,
    has_enough_nodes,
    laplace_error,
    sparsest_effects,
)
from .smoothness import other_smoothness
from .working_model import has_working_model, working_start

# A standard deviation below this, on the scale of the linear predictor, may be a boundary.
_NEGLIGIBLE = 0.01
# Up to this many rows, a second start costs little, and a second peak is likeliest.
_FEW_ROWS = 3_000
_MOST_ROUNDS = 8
# With over this many groups for each row, most groups are one row.
_SINGLE = 2 / 3
# A start that is lower by less than this is soon made good.
_HARMLESS = 0.5
# XᵀWX is too dear for many outer steps if it takes this many multiplications.
_DEAR_PRODUCTS = 100_000_000
# A climb is given up if this many times the gain that it predicts would not be enough.
_OPTIMISM = 10.0
# A climb over many penalties ends roughly, and another peak this near in height is not worth one.
_SLIGHT = 2.0
# A free curve that closes in on a few events has no limit to its deviation. A constrained one
# has this limit.
_WILDEST = 30.0


def _resume(laplace: Laplace, earlier: WarmStart, control: Control) -> OuterSolution | None:
    """Climb from an earlier fit. A variance of 0 has no gradient, so it starts a little above."""
    params, theta = earlier.restated(laplace.model)
    if laplace.model.constant_theta:
        params = np.append(params, min(math.log(theta), ceiling(laplace.objective)))
    variances = []
    for term, loadings in zip(laplace.terms, earlier.loadings, strict=True):
        root = np.linalg.solve(term.whitening, loadings)
        factor = np.linalg.qr(root.T).R.T
        factor[np.diag_indices(len(factor))] += _NEGLIGIBLE * (abs(factor.diagonal()) < _NEGLIGIBLE)
        variances.append(
            [abs(factor[0, 0])]
            if len(term.entries) == 1
            else [factor[own[0]] for own in term.entries]
        )
    laplace = _at_first_dispersion(laplace, params, control)
    smoothing = np.maximum(np.abs(earlier.smoothing) * math.sqrt(laplace.dispersion), _NEGLIGIBLE)
    outer = np.concatenate([params[laplace.n_inner_coef :], *variances, smoothing])
    if (point := outer_point(laplace, outer, params)) is None:
        return None
    climb = _off_saddles(_climb(laplace, point, np.ones(len(outer), bool), control), control)
    climb = _settled(climb, control)
    return climb if climb.status is Status.CONVERGED else None


def _first_outer(laplace: Laplace, params: Array, deviation: float) -> Array:
    """Give each random term and each penalty one standard deviation, and no correlations."""
    entries = [deviation * each for term in laplace.terms for each in term.is_deviation]
    # A smooth's penalised columns are scaled so that a deviation of 1 bends it by about 1.
    smoothing = np.full(len(laplace.penalties), deviation)
    return np.concatenate([params[laplace.n_inner_coef :], entries, smoothing])


@record
class _OuterClimber:
    """The climbs that `follow_theta` asks for. Log theta is the last of the model's parameters."""

    laplace: Laplace
    point: Outer
    movable: Mask
    control: Control

    @property
    def objective(self) -> Objective:
        return self.laplace.objective

    @property
    def _at(self) -> int:
        return self.laplace.n_fixed - 1

    def _with_theta(self, limit: OuterSolution, log_theta: float) -> Outer | None:
        mode = limit.point.mode
        return outer_point(self.laplace, np.insert(mode.outer, self._at, log_theta), mode)

    def free(
        self, start: OuterSolution | None, log_theta: float, low: float, high: float
    ) -> OuterSolution:
        point = self.point if start is None else self._with_theta(start, log_theta) or self.point

        def has_left(point: Outer, _: Step) -> bool:
            return not low < point.mode.outer[self._at] < high

        return climb_outer(self.laplace, point, self.movable, self.control, has_left)

    def held(self, start: OuterSolution) -> OuterSolution:
        movable = self.movable & (np.arange(len(self.movable)) != self._at)
        return climb_outer(self.laplace, start.point, movable, self.control)

    def at_infinity(self, start: OuterSolution | None) -> OuterSolution:
        poisson = self.laplace.with_objective(self.objective.with_theta(np.inf))
        mode = (start or self).point.mode
        point = outer_point(poisson, np.delete(mode.outer, self._at), mode)
        if point is None:  # The limit has no mode nearby, so it is no candidate.
            return climb_outer(self.laplace, (start or self).point, self.movable, self.control)
        rival = start.value if start is not None and start.status is Status.CONVERGED else -np.inf

        def cannot_win(point: Outer, step: Step) -> bool:
            return point.value + _OPTIMISM * (1 + step.decrement) < rival

        movable = np.delete(self.movable, self._at)
        return climb_outer(poisson, point, movable, self.control, cannot_win)

    def slope(self, limit: OuterSolution, log_theta: float) -> float:
        point = self._with_theta(limit, log_theta) if np.isinf(limit.theta) else None
        return 0.0 if point is None else float(point.gradient[self._at])


def _climb(laplace: Laplace, point: Outer, free: Mask, control: Control) -> OuterSolution:
    """Climb, and follow a constant theta to either of its limits."""
    if not laplace.model.constant_theta:
        return climb_outer(laplace, point, free, control)
    theta = laplace.model.theta_at(point.mode.params)
    return follow_theta(_OuterClimber(laplace, point, free, control), theta)


def _off_saddles(climb: OuterSolution, control: Control) -> OuterSolution:
    """Put tiny variances at 0. Their gradient is 0 there in any case, so see that 0 is a peak."""
    for _ in range(3):
        laplace, point = climb.laplace, climb.point
        variances = np.zeros(len(climb.free), bool)
        variances[laplace.n_fixed : len(variances) - len(laplace.penalties)] = True
        variances &= climb.free
        tiny = np.flatnonzero(variances & (np.abs(point.mode.outer) < _NEGLIGIBLE))
        if not np.isin(tiny, deviations(laplace)).any() or climb.status is not Status.CONVERGED:
            return climb
        noise = 1e-7 + 1e-12 * abs(point.value)
        for at in [tiny, *tiny] if len(tiny) > 1 else tiny:
            outer = point.mode.outer.copy()
            outer[at] = 0.0
            if not np.array_equal(outer, point.mode.outer):
                trial = outer_point(laplace, outer, point.mode)
                point = trial if trial is not None and trial.value > point.value - noise else point
        climb = climb._replace(point=point)
        if laplace.rows.n_rows > _FEW_ROWS or control.is_rough:
            return climb
        matrix = exact_information(laplace, point, variances)[np.ix_(variances, variances)]
        values, vectors = np.linalg.eigh(matrix)
        outer = point.mode.outer.copy()
        outer[variances] += 0.1 * vectors[:, 0]
        if values[0] > -1e-3 or (trial := outer_point(laplace, outer, point.mode)) is None:
            return climb
        again = climb_outer(laplace, trial, climb.free, control)
        if not again.point.value > point.value + noise:
            return climb
        climb = again
    return climb


def _starts(laplace: Laplace, params: Array) -> list[tuple[Array, int | None]]:
    """Return parameters to climb from, each with the part that is held on its boundary, if any."""
    model, totals = laplace.model, laplace.rows.totals
    names = [part.name for part in model.family.parts]
    if model.family.parts[0].events_only and totals.counts.high <= 1:  # Every count is a sure 1.
        return [(params, 0)]
    if "zero" not in names or 0 not in model.bases[k := names.index("zero")].slots:
        return [(params, None)]
    if model.family.without_zero_part is None:
        return [(params, k if totals.event_weight >= totals.weight * (1 - 1e-14) else None)]
    constant = model.bases[k].slots == 0
    vanished, even = params.copy(), params.copy()
    vanished[model.spans[k]] = -2 * FAR * constant
    even[model.spans[k]] = -1.5 * constant
    is_inside = params[model.spans[k]] @ constant >= -FAR
    return [(vanished, k), *[(params, None)] * bool(is_inside), (even, None)]


def _search(laplace: Laplace, params: Array, control: Control) -> OuterSolution:
    """Climb from each start. A diverging zero part wins only by evidence far beyond chance."""
    starts = _starts(laplace, params)
    climbs = []
    first_deviations = [0.5]
    if laplace.terms and laplace.rows.n_rows <= _FEW_ROWS and len(starts) == 1:
        first_deviations.append(2.0)
    for (start, held), deviation in product(starts, first_deviations):
        outer = _first_outer(laplace, start, deviation)
        free = laplace.outer_parts != held
        outer[laplace.n_fixed :] *= free[
            laplace.n_fixed :
        ]  # A part that is certain has no effects.
        if (point := outer_point(laplace, outer, start)) is not None:
            climbs.append(_climb(laplace, point, free, control))
    if not climbs:
        raise ValueError(
            "The curves or random effects have no mode at the start. Look for a value that lies "
            "far from the rest of its column, such as a code for missing, and scale the columns."
        )
    best, *others = climbs
    for other in others:
        needed = 1e-6
        # The approximation has a spike where an effect has no curvature, and that is no peak.
        is_spike = laplace.is_nearly_flat(other.point.mode)
        if len(starts) > 1 and (is_spike or peak_kind(conditional(other), control)):
            needed = evidence(other.laplace.objective, control)[1]
        best = other if other.point.value > best.point.value + needed else best
    return _off_saddles(best, control)


def _renewed(climb: OuterSolution, n_nodes: int, control: Control) -> OuterSolution | None:
    """Climb on with so many nodes, and with the row weights of the present point."""
    mode = climb.point.mode
    quadrature = Quadrature(climb.laplace, n_nodes, mode.integral.weight[None, None])
    point = outer_point(quadrature, mode.outer, mode)
    return None if point is None else _climb(quadrature, point, climb.free, control)


def _by_quadrature(
    laplace: Laplace, asked: int | None, params: Array, weight: Array, control: Control
) -> OuterSolution:
    """Search, and then climb on with renewed row weights until they no longer matter."""
    n_effects = len(sparsest_effects(laplace))
    n_nodes, n_few = asked or FIT_NODES[n_effects], TRIAL_NODES[n_effects]
    control.say(f"adaptive quadrature, with up to {n_nodes} nodes")
    climb = None
    # On many rows, a few nodes come close at a fraction of the cost.
    if laplace.rows.n_rows > _FEW_ROWS and n_few < n_nodes:
        near = _search(Quadrature(laplace, n_few, weight), params, control)
        is_exact = has_enough_nodes(near.laplace, near.point.mode)
        if is_exact and not asked:
            climb, n_nodes = near, n_few
        elif is_exact or near.laplace.model.free_theta == laplace.model.free_theta:
            # Otherwise theta went to infinity, from where no climb could bring it back.
            climb = _renewed(near, n_nodes, control)
    quadrature = Quadrature(laplace, n_nodes, weight)
    climb = climb or _search(quadrature, params, control)
    for _ in range(_MOST_ROUNDS if quadrature.has_rest else 0):
        if (again := _renewed(climb, n_nodes, control)) is None:
            break
        climb = again
        if climb.n_iter == 1:
            break
    return climb


def _from_working_model(laplace: Laplace, params: Array, control: Control) -> OuterSolution | None:
    """Climb from the working model's variances."""
    with np.errstate(all="ignore"):
        start = working_start(laplace, _first_outer(laplace, params, 0.5), params, control.repeated)
    if start is None:
        return None
    laplace, mode = start
    if (point := outer_point(laplace, mode.outer, mode)) is None:
        return None
    if laplace.model.family.has_free_dispersion:  # The dispersion has yet to settle.
        control = replace(control, is_rough=True)
    climb = _climb(laplace, point, np.ones(len(mode.outer), bool), control)
    return _off_saddles(climb, control) if climb.status is Status.CONVERGED else None


def _at_first_dispersion(laplace: Laplace, params: Array, control: Control) -> Laplace:
    """Give a quasi-likelihood the dispersion of some parameters, with no group effects."""
    if not laplace.model.family.has_free_dispersion:
        return laplace
    mode = laplace.start(_first_outer(laplace, params, 0.5), params)
    return first_dispersion(laplace, mode, control.repeated)


def _settled(climb: OuterSolution, control: Control) -> OuterSolution:
    """Climb on until a quasi-likelihood's dispersion is that of its own residuals."""
    if not climb.laplace.model.family.has_free_dispersion:
        return climb

    def again(laplace: Laplace, point: Outer, control: Control) -> OuterSolution:
        own = deviations(laplace)
        outer = point.mode.outer.copy()
        is_tiny = (np.abs(outer[own]) < _NEGLIGIBLE) & (point.gradient[own] * outer[own] >= 0)
        if (is_tiny := is_tiny & climb.free[own]).any():  # They may be wanted now.
            outer[own] += _NEGLIGIBLE * is_tiny
            trial = outer_point(laplace, outer, point.mode)
            point = trial if trial and trial.value > point.value - _HARMLESS else point
        return _off_saddles(_climb(laplace, point, climb.free, control), control)

    return settle_dispersion(climb, again, control)


def _to_best_peak(climb: OuterSolution, control: Control) -> OuterSolution:
    """Climb from any other smoothness that promises a better peak, for as long as there is one."""
    for _ in range(_MOST_ROUNDS if len(climb.laplace.penalties) else 0):
        laplace, mode = climb.laplace, climb.point.mode
        with np.errstate(all="ignore"):
            other = other_smoothness(laplace, mode, climb.free)
        if other is None:
            break
        outer, promise = other
        if len(laplace.penalties) > MANY_PENALTIES and abs(promise) < _SLIGHT:
            break
        if (point := outer_point(laplace, outer, mode)) is None:
            break
        again = _climb(laplace, point, climb.free, control)
        gain = again.value - climb.value
        is_better = abs(gain) > 1e-3 and gain > min(2 * promise, 0.0)
        if again.status is not Status.CONVERGED:
            break
        if not is_better and climb.status is Status.CONVERGED:
            break
        climb = _settled(_off_saddles(again, control), control)
    return climb


def find_variances(laplace: Laplace, params: Array, control: Control) -> OuterSolution:
    """Maximise the approximation, from the model's parameters in a fit that has no priors."""
    laplace = _at_first_dispersion(laplace, params, control)
    n_rows = laplace.rows.n_rows
    is_dear = (
        n_rows > 2 * _FEW_ROWS
        or n_rows * laplace.n_inner_coef**2 > _DEAR_PRODUCTS
        or len(laplace.penalties) > MANY_PENALTIES
    )
    climb = None
    if (is_dear or control.is_rough) and has_working_model(laplace):
        climb = _from_working_model(laplace, params, control)
    climb = _settled(climb or _search(laplace, params, control), control)
    return climb if control.is_rough else _to_best_peak(climb, control)


def _outer_information(climb: OuterSolution) -> Array:
    laplace = climb.laplace
    if laplace.n_inner_coef and not laplace.terms:
        return np.empty((0, 0))
    if len(laplace.penalties) > MANY_PENALTIES:  # Each difference would cost a step of the climb.
        return approximate_information(laplace, climb.point)
    wanted = climb.free.copy()
    if (
        laplace.n_inner_coef and laplace.rows.n_rows > _FEW_ROWS
    ):  # Only the groups' errors are used.
        wanted[: laplace.n_fixed] = wanted[len(wanted) - len(laplace.penalties) :] = False
    return exact_information(laplace, climb.point, wanted)


def _error_of(climb: OuterSolution, information: Array) -> float | None:
    """Return the error in the log-likelihood, or None if the estimates themselves are off."""
    if climb.status is not Status.CONVERGED:
        return None
    covariance = np.zeros_like(information)
    free = np.ix_(climb.free, climb.free)
    covariance[free] = DenseInformation(information[free]).inverse()
    return laplace_error(climb.laplace, climb.point.mode, covariance)


def _integrate(
    start: Callable[[], tuple[Laplace, Array]],
    n_nodes: int | None,
    control: Control,
    climb: OuterSolution | None = None,
) -> Integrated:
    """Climb on Laplace's approximation, unless that is done, and then by quadrature if need be."""
    climb = climb or find_variances(*start(), control)
    laplace, information = climb.laplace, _outer_information(climb)
    effects = sparsest_effects(laplace)
    if laplace.terms and not effects and n_nodes not in (None, 1):
        raise ValueError(
            "Quadrature needs a grouping with one or two effects in each group, and every one here "
            "has more. Set quadrature=1."
        )
    if not effects or n_nodes == 1 or laplace.model.family.has_free_dispersion:
        return Integrated(climb, information)
    # In groups of one row, theta and the variance compete, and the approximation's error decides.
    n_groups = laplace.pattern.sizes[effects[0]]
    are_single = n_groups > _SINGLE * laplace.rows.n_rows and not laplace.model.family.has_zero_part
    are_rivals = are_single and start()[0].model.free_theta
    if n_nodes is None and not are_rivals and (error := _error_of(climb, information)) is not None:
        return Integrated(climb, information, error)
    laplace, params = start()
    weight = climb.point.mode.weight
    if laplace.model.constant_theta and math.isinf(climb.theta):  # It is likely to stay so.
        params = np.append(params[:-1], ceiling(laplace.objective))
    climb = _by_quadrature(laplace, n_nodes, params, weight, control)
    return Integrated(climb, _outer_information(climb))


def _constrained(
    climb: OuterSolution, objective: Objective, params: Array, control: Control
) -> OuterSolution | None:
    """Climb afresh under an objective's constraints, at the same smoothness. None if they hold."""
    laplace, mode = climb.laplace.with_objective(objective), climb.point.mode
    if not laplace.restrained(mode, 0 * mode.inner, mode.information.solve).any():
        return None
    laplace = _at_first_dispersion(laplace, params, control)
    outer = _first_outer(laplace, params, 0.5)
    free = np.arange(len(outer)) < len(outer) - len(laplace.penalties)
    outer[~free] = np.minimum(abs(laplace.penalties.deviations(mode.outer)), _WILDEST)
    if (point := outer_point(laplace, outer, params)) is None:
        raise ValueError(
            "The curves have no mode under monotonic_cst. Check each constraint's direction, or "
            "write a spline with few columns, such as ns(x, 4)."
        )
    return _settled(_off_saddles(_climb(laplace, point, free, control), control), control)


def fit_marginal(
    specification: Specification, rows: Rows, control: Control, earlier: WarmStart | None
) -> Fit:
    """Fit a model that has random effects or smooths."""
    fixed, support, objective = set_up_parts(specification, rows)
    terms = specification.effects
    laplace = Laplace(objective, terms, control.repeated)
    monotone = objective.monotone
    # The starts for REML's climb know no constraints, so those come afterwards.
    if laplace.n_inner_coef:
        fixed, objective = (replace(each, monotone=()) for each in (fixed, objective))

    @cache
    def start() -> tuple[Laplace, Array]:
        shrunk, params = first_params(objective, fixed, support, control)
        return laplace.with_objective(shrunk), params

    if terms.n_parts > 1 and specification.family.parts[0].events_only:
        halves = split_hurdle(*start(), terms)
        counts, logit = (
            _integrate(partial(halves.__getitem__, k), terms.n_nodes, control) for k in (0, 1)
        )
        return describe_climb(specification, rows, support, *join_parts(start()[0], counts, logit))
    climb = _resume(laplace, earlier, control) if earlier and support.rows is rows else None
    piece = _integrate(start, terms.n_nodes, control, climb)
    if monotone and laplace.n_inner_coef:
        first, params = start()
        obeying = replace(first.objective, monotone=monotone)
        if climb := _constrained(piece.climb, obeying, params, control):
            piece = Integrated(climb, _outer_information(climb), piece.error)
    return describe_climb(specification, rows, support, piece.climb, [piece])
