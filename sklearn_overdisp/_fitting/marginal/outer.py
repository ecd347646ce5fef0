"""Maximise Laplace's approximation over its outer parameters, and find its information."""

import math
from collections.abc import Callable
from functools import partial, reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from ..._backends.design import add, sum_by
from ..._backends.rows import Block
from ..._families.response import UNWEIGHTED
from ..._optimize.convergence import Control, Status
from ..._optimize.directions import Secants, Step
from ..._optimize.information import DenseInformation
from ..._optimize.line_search import line_search
from ..._typing import Array, Indices, Mask
from ..two_part.starts import second_moments
from .laplace import Laplace, Mode

# Up to this many rows times parameters, the information is found wholly by differences.
_FEW = 1_000_000
# From this many rows, smoothness is by default found to a thirtieth of its standard error.
_MANY_ROWS = 20_000
# The step of those differences, in standard errors.
_DIFFERENCE = 0.005
# No step moves log theta or a zero part by more than about this.
_LONGEST = 2.0
# Quasi-Newton steps get this many tries before the exact information is formed again.
_PATIENCE = 12
# With more penalties than this, exact information is too dear.
MANY_PENALTIES = 8
# A climb then ends at this decrement, which is a seventh of a standard error from the peak.
_ROUGH = 0.02
# Above this decrement the approximate information is formed afresh, not updated.
_FAR = 30.0
# A quasi-likelihood rises without end as curves close in on a few events. Most log means then sink
# below this.
_SUNK = -100.0
# A deviation that the rows say nothing about gets this much, so that its steps stay short.
_LEAST_INFORMATION = 0.01
# If no step gains, a decrement below this is the error of a gradient that comes from differences.
_LOST_IN_DIFFERENCES = 1e-5


class Outer(NamedTuple):
    """The approximation at some outer parameters."""

    mode: Mode
    value: float
    gradient: Array


def outer_point(laplace: Laplace, outer: Array, last: Mode | Array) -> Outer | None:
    """Evaluate the approximation, or return None where it does not exist."""
    with np.errstate(all="ignore"):
        if (mode := laplace.find_mode(outer, last)) is None:
            return None
        value, gradient = laplace.value_and_gradient(mode)
    return Outer(mode, value, gradient) if np.isfinite(value + gradient.sum()) else None


def profiled_information(laplace: Laplace, mode: Mode) -> Array:
    """Return the information about the model's parameters and the Λs, with u profiled out.

    Each entry of a Λ counts as the coefficient of the column that it adds to the predictor. That is
    the idea of Gilmour, Thompson and Cullis's average information. It leaves out the determinant's
    curvature.
    """
    model, p = laplace.model, laplace.pattern
    # Finding the mode may have given the block of the mean's coefficients.
    known = mode.information
    n = laplace.n_inner_coef if laplace.n_inner_coef == len(model.bases[0]) else 0
    found, curvatures = laplace.curvatures(mode)
    by_effect = [mode.inner[span].take(codes) for span, codes in zip(p.spans, p.codes, strict=True)]
    parts = [term.part for term in laplace.terms for _ in term.entries]
    columns = list(zip(parts, laplace.factor_rows(by_effect), strict=True))

    def work(k: int, block: Block, span: slice) -> tuple[Any, ...]:
        design = block.design.load(model.recipes)
        mixed = [
            model.products(design, UNWEIGHTED, list(curvatures[part, :, span] * each[span]))
            for part, each in columns
        ]
        pairs = {at: each for at, each in found[k].curvatures.items() if at != (0, 0) or not n}
        return model.grams(design, block.counts, pairs), np.reshape(
            mixed, (len(columns), len(mode.params))
        )

    grams, mixed = reduce(add, laplace.each(work))
    own = model.matrix(laplace.rows.layout, grams) if len(grams) > 1 or not n else np.zeros((n, n))
    laplace.objective.penalty.apply(model, mode.params, np.zeros(len(own)), own)
    among = np.reshape(
        [[a @ (mode.weight[j, k] * b) for j, a in columns] for k, b in columns], (len(columns),) * 2
    )
    matrix = np.block([[own, mixed.T], [mixed, among]])
    if n:
        matrix[:n, :n] += known.gram
    if p.size and len(matrix) > n:
        cross = [
            laplace.cross(mode.values, curvatures[:, k], k)
            for k in range(bool(n), len(model.bases))
        ]
        cross += [p.tdot(mode.values, mode.weight[:, k] * each) for k, each in columns]
        joined = np.column_stack(cross)
        matrix[n:, n:] -= joined.T @ known.grouped.solve(joined)
        if n:
            matrix[:n, n:] -= known.mode_sensitivity.T @ joined
            matrix[n:, :n] = matrix[:n, n:].T
    return np.asarray(matrix)


def approximate_information(laplace: Laplace, point: Outer) -> Array:
    """Return a positive definite stand-in for the information about the outer parameters."""
    mode, n = point.mode, laplace.n_inner_coef
    matrix = profiled_information(laplace, mode)
    if n:  # A smooth's standard deviation multiplies its own columns, and b is profiled out.
        directions = np.zeros((len(matrix), len(laplace.penalties)))
        directions[:n] = (
            laplace.penalties.scale_slopes(mode.outer) * mode.inner[laplace.pattern.size :]
        ).T
        directions = np.hstack([np.eye(len(matrix))[:, n:], directions])
        cross = mode.scale[:, None] * (matrix[:n] @ directions)
        matrix = directions.T @ matrix @ directions - cross.T @ mode.information.complement.solve(
            cross
        )
    # A standard deviation has twice the information that it would have as a coefficient. And L
    # depends on its square, which bends L as it heads for 0.
    own = deviations(laplace)
    matrix[own] *= math.sqrt(2)
    matrix[:, own] *= math.sqrt(2)
    with np.errstate(all="ignore"):
        matrix[own, own] += np.fmax(
            np.nan_to_num(-point.gradient[own] / mode.outer[own], posinf=0), 0
        )
    matrix[own, own] += _LEAST_INFORMATION
    if len(laplace.penalties) > MANY_PENALTIES:  # One flat direction must not cut every step short.
        matrix[own, own] += np.abs(point.gradient[own]) / (0.1 + np.abs(mode.outer[own]))
    return matrix


def deviations(laplace: Laplace) -> Indices:
    """Return the positions of the diagonals of the Λs and of the smooths' standard deviations."""
    marks = [False] * laplace.n_fixed + [each for t in laplace.terms for each in t.is_deviation]
    return np.flatnonzero(marks + [True] * len(laplace.penalties))


def _determinant_curvature(laplace: Laplace, mode: Mode) -> Array:
    """Return the second derivatives of ``log det(H) / 2`` in the mean's coefficients.

    It is exact for one grouping. With more, it leaves out how their covariances multiply.
    """
    model, p, grouped = laplace.model, laplace.pattern, mode.information.grouped
    leverage = laplace.leverages(mode, mode.information)[0][0, 0]
    step = 1e-3
    above, below = (laplace.curvatures(mode, shift)[1][0, 0] for shift in (step, -step))
    slope = (above - below) / (2 * step)
    weight = leverage * (above + below - 2 * mode.weight[0, 0]) / (2 * step**2)
    weight -= slope * p.dot(mode.values, grouped.solve(p.tdot(mode.values, leverage * slope / 2)))
    mode_sensitivity = grouped.solve(laplace.cross(mode.values, mode.weight[0], 0))
    covariances = {
        (e, f): each
        for (e, f), each in grouped.covariances().items()
        if np.array_equal(p.codes[e], p.codes[f])
    }
    result = np.zeros((mode_sensitivity.shape[1],) * 2)
    changes = {(e, f): np.zeros((p.sizes[e], len(result))) for e, f in covariances}
    for block, whole in zip(laplace.rows.blocks, laplace.spans, strict=True):
        length = max(2_000_000 // len(result), 1)
        for start in range(0, block.design.n_rows, length):
            design = block.design.take(slice(start, start + length)).load(model.recipes)
            span = slice(whole.start + start, whole.start + start + design.n_rows)
            X = laplace.centred_columns(mode, mode_sensitivity, span, design)
            result += (X.T * weight[span]) @ X
            values = [own[span] if np.ndim(own) else own for own in mode.values]
            for e, f in changes:
                changes[e, f] += sum_by(
                    p.codes[e][span], p.sizes[e], slope[span] * values[e] * values[f], X
                )
    covariances |= {(f, e): each for (e, f), each in covariances.items()}
    changes |= {(f, e): each for (e, f), each in changes.items()}
    for (e, f), (g, h) in product(changes, repeat=2):  # The trace of H⁻¹ dH H⁻¹ dH.
        if (f, g) in covariances:
            result -= (changes[e, f].T * covariances[f, g] * covariances[h, e]) @ changes[g, h] / 2
    return result


def exact_information(laplace: Laplace, point: Outer, free: Mask) -> Array:
    """Return the information about the outer parameters, by differences of the gradient.

    On large data, the block of the mean's coefficients comes from its formula instead.
    """
    mode = point.mode
    matrix = approximate_information(laplace, point)
    differenced = free.copy()
    size = np.sqrt(np.abs(matrix.diagonal()))
    has_formula = (
        laplace.n_nodes == laplace.n_parts == 1 and laplace.terms and not laplace.n_inner_coef
    )
    if has_formula and laplace.rows.n_rows * len(free) > _FEW:
        mean = laplace.model.spans[0]
        matrix[mean, mean] += _determinant_curvature(laplace, mode)
        differenced[mean] = False
    # A parameter that is on its way to infinity has an endless standard error.
    steps = _DIFFERENCE / np.maximum(size, 0.1 / _spreads(laplace))
    columns = matrix.copy()
    for k in np.flatnonzero(differenced).tolist():
        ways = (1, -1) if laplace.rows.n_rows * len(free) <= _FEW / 10 else (1,)
        moved = [
            outer_point(laplace, mode.outer + way * steps[k] * np.eye(1, len(free), k)[0], mode)
            for way in ways
        ]
        slopes = [
            way * (point.gradient - each.gradient)
            for way, each in zip(ways, moved, strict=True)
            if each
        ]
        columns[:, k] = np.mean(slopes, axis=0) / steps[k] if slopes else columns[:, k]
    columns[np.ix_(differenced, ~differenced)] = columns[np.ix_(~differenced, differenced)].T
    return (columns + columns.T) / 2


def _spreads(laplace: Laplace) -> Array:
    """Return the change in each outer parameter that moves a linear predictor by about 1."""
    moments, model, n_inner = [], laplace.model, laplace.n_inner_coef
    for basis, span in zip(model.bases, model.spans, strict=True):
        if span.stop > max(n_inner, span.start):
            is_constant = basis.slots.tolist() == [0]
            own = np.ones(1) if is_constant else second_moments(laplace.rows, basis).diagonal()
            moments.append(own[max(n_inner - span.start, 0) :])
    n_variances = sum(len(term.entries) for term in laplace.terms) + len(laplace.penalties)
    return np.asarray(1 / np.sqrt(np.concatenate([*moments, np.ones(n_variances)])))


class OuterSolution(NamedTuple):
    """Where a climb over the outer parameters ended, and why."""

    laplace: Laplace
    point: Outer
    free: Mask
    n_iter: int
    status: Status
    is_rough: bool = False

    @property
    def value(self) -> float:
        """The approximation there."""
        return self.point.value

    @property
    def theta(self) -> float:
        """Theta, whether held or free."""
        return self.laplace.model.theta_at(self.point.mode.params)


def _longest_share(laplace: Laplace, point: Outer, move: Array, spreads: Array) -> float:
    """Return the share of a move that keeps theta, a zero part and the variances within reach."""
    reach = np.abs(move) / (_LONGEST * spreads)
    own = deviations(laplace)
    reach[own] /= 1 + np.abs(point.mode.outer[own])
    if not laplace.n_inner_coef:  # The likelihood is nearly quadratic in the mean's coefficients.
        reach[laplace.model.spans[0]] = 0.0
    return float(1 / max(reach.max(initial=0.0), 1.0))


def _along(laplace: Laplace, point: Outer, move: Array, share: float) -> Outer | None:
    return outer_point(laplace, point.mode.outer + share * move, point.mode)


def climb_outer(
    laplace: Laplace,
    point: Outer,
    free: Mask,
    control: Control,
    stop: Callable[[Outer, Step], bool] | None = None,
) -> OuterSolution:
    """Climb by Newton steps on the approximate information, and then by BFGS.

    The exact information takes over if that is slow, as it is towards a boundary.
    """
    tol = control.tol * min(laplace.unit, 1.0)
    if laplace.n_inner_coef:  # The curves hardly move with the last digits of their smoothness.
        tol *= 100 if laplace.rows.n_rows < _MANY_ROWS else 1e5
    patience = _PATIENCE
    if len(laplace.penalties) > MANY_PENALTIES:
        # Exact information now costs dozens of steps, and some smoothness is always barely known.
        tol = max(tol, _ROUGH)
        patience = 2 * len(free)
    tol = max(tol, 1.0) if control.is_rough else tol
    spreads = _spreads(laplace)
    matrix: Array | None = approximate_information(laplace, point)
    is_exact = False
    for n_iter in range(1, control.max_iter + 1):
        if matrix is not None:
            information = DenseInformation(matrix[np.ix_(free, free)])
            secants = Secants()
            age = 0
            matrix = None
        solve = secants.solver(information)
        best = solve(point.gradient[free])
        if (inequalities := laplace.objective.inequalities) and not laplace.n_inner_coef:
            best = inequalities.restrain(point.mode.outer[free], best, solve)
        step = Step(best, float(point.gradient[free] @ best))
        control.say(
            f"outer step {n_iter}: loss {-point.value:.10g}, decrement {step.decrement:.2g}"
        )
        noise = laplace.noise(point.value)
        if step.decrement <= max(tol, noise / 100):
            return OuterSolution(laplace, point, free, n_iter, Status.CONVERGED, control.is_rough)
        if stop is not None and stop(point, step):
            return OuterSolution(laplace, point, free, n_iter, Status.STOPPED)
        if laplace.model.family.has_free_dispersion and np.median(point.mode.etas[0][0]) < _SUNK:
            return OuterSolution(laplace, point, free, n_iter, Status.STALLED)
        move = np.zeros(len(free))
        move[free] = step.move
        share = _longest_share(laplace, point, move, spreads)
        along = partial(_along, laplace, point, move)
        trial = line_search(along, point.value - noise, step.decrement, share, shrink=1 / 3)
        if trial is None and is_exact and not age:
            is_maximum = step.decrement < _LOST_IN_DIFFERENCES + 1e3 * noise
            # Far values leave a determinant only a few digits, and a curve needs no more.
            is_maximum |= len(laplace.penalties) > 0 and step.decrement < _ROUGH
            status = Status.CONVERGED if is_maximum else Status.STALLED
            return OuterSolution(laplace, point, free, n_iter, status)
        before = point
        point = trial or point
        if laplace.is_nearly_flat(before.mode) and laplace.is_nearly_flat(point.mode):
            return OuterSolution(laplace, point, free, n_iter, Status.STALLED)
        age += 1
        if trial is None or age > (2 if is_exact else patience):
            matrix = exact_information(laplace, point, free)
            is_exact = True
        elif step.decrement > _FAR and not is_exact and n_iter < _PATIENCE:
            matrix = approximate_information(laplace, point)
        else:
            moved = point.mode.outer - before.mode.outer
            secants.learn(moved[free], (before.gradient - point.gradient)[free])
    return OuterSolution(laplace, point, free, control.max_iter, Status.OUT_OF_STEPS)
