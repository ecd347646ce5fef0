"""The lasso on more columns than the rows could use, without a matrix of all of them.

The fit is of a working set of the numeric columns. One pass then gives every column's score, and
those that break the optimality conditions join the set, until none does.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..._backends.design import Layout
from ..._backends.rows import Block, Rows
from ..._optimize.basis import Basis
from ..._optimize.convergence import Control
from ..._optimize.newton import Solution
from ..._optimize.objective import Objective
from ..._typing import Array, Indices
from ..estimates import Estimates
from ..maximum import find_maximum, set_up
from ..result import Fit, describe
from ..row_terms import narrowed
from ..specification import Specification, WarmStart
from ..support.support import Support

_MANY_COLUMNS = 200
_FEW_ROWS_A_COLUMN = 5
_FIRST_COLUMNS = 20
# From a strong penalty to a weak one, each round weakens it by at most this factor.
_WEAKENING = 0.2


def is_wide(specification: Specification, rows: Rows) -> bool:
    """Tell whether a fit is better done on working sets."""
    width, lasso = rows.layout.n_numeric, specification.penalty.lasso
    alone = specification.n_linear == 1 and not specification.family.has_zero_part
    return bool(
        lasso and alone and width > _MANY_COLUMNS and rows.n_rows < _FEW_ROWS_A_COLUMN * width
    )


class WorkingFit(NamedTuple):
    """A solution on some of the columns."""

    specification: Specification
    rows: Rows
    support: Support
    solution: Solution
    slots: Indices
    """The slot, among all the columns, of each of its own."""
    limit: WarmStart | None = None
    """The Poisson fit that it was compared with, if any."""

    def as_start(self, rows: Rows) -> WarmStart:
        """Return the coefficients of all the columns, and theta."""
        basis = self._widened(self.solution.objective.model.bases[0], rows.layout.n_slots)
        return WarmStart([basis.expand(self.solution.coef)], self.solution.theta)

    def _widened(self, basis: Basis, n_slots: int) -> Basis:
        recipes = np.zeros((n_slots, len(basis.replaced)))
        recipes[self.slots] = basis.recipes
        return Basis(self.slots[basis.slots], basis.replaced, recipes)

    def on(self, rows: Rows) -> Solution:
        """Restate the solution for all the columns."""
        objective = self.solution.objective
        bases = tuple(self._widened(basis, rows.layout.n_slots) for basis in objective.model.bases)
        wide = Objective(rows, replace(objective.model, bases=bases), objective.shrinkage)
        return self.solution._replace(objective=wide)

    def described(self, specification: Specification, rows: Rows) -> Fit:
        """Describe the fit, with a coefficient of 0 for every column outside the set."""
        fit = describe(self.specification, self.rows, self.support, self.solution)
        n_slots = rows.layout.n_slots
        pairs = zip(fit.parts, specification.terms, strict=False)
        parts = tuple(
            Estimates.of(self._widened(part.basis, n_slots), part.params, terms, None)
            for part, terms in pairs
        )
        moments = rows.sum(lambda block: block.design.numeric_tdot(block.counts.weighted))
        return replace(
            fit,
            specification=specification,
            parts=parts,
            last_step=[np.zeros(n_slots) for _ in parts],
            sums=fit.sums._replace(event_moments=moments),
        )


def _fit_on(
    columns: Indices,
    specification: Specification,
    rows: Rows,
    control: Control,
    earlier: WarmStart | None,
) -> WorkingFit:
    whole = rows.layout
    layout = Layout(len(columns), whole.sizes, (), whole.scaled)
    slots = np.concatenate([[0], 1 + columns, np.arange(1 + whole.n_numeric, whole.n_slots)])
    narrow = rows.map(partial(narrowed, columns, layout), layout)
    narrow.totals = rows.totals
    terms = tuple(
        np.searchsorted(slots, each[np.isin(each, slots)]) for each in specification.terms
    )
    specification = replace(specification, terms=terms)
    objective, support = set_up(specification, narrow)
    start = earlier and WarmStart([earlier.coefs[0][slots]], earlier.theta).restated(
        objective.model
    )
    return WorkingFit(
        specification,
        narrow,
        support,
        find_maximum(objective, support.sample, control, start),
        slots,
    )


def _scores(solution: Solution, block: Block) -> Array:
    model = solution.objective.model
    design, etas = model.load(block, solution.params)
    score = model.family.derivatives(block.counts, etas, False, False).scores[0]
    return design.numeric_tdot(block.counts.weigh(score))


def _grow(
    specification: Specification, rows: Rows, control: Control, earlier: WarmStart | None
) -> WorkingFit:
    """Grow the working set, and weaken the penalty to its target, until the conditions hold."""
    target, numeric = specification.penalty, rows.layout.numeric
    allowed = np.isin(np.arange(numeric.start, numeric.stop), specification.terms[0])
    columns = np.empty(0, np.intp) if earlier is None else np.flatnonzero(earlier.coefs[0][numeric])
    columns = columns if len(columns) else np.flatnonzero(allowed)[:1]
    penalty = target if earlier is not None else None
    while True:
        # With no earlier fit, the first round has a penalty that keeps every slope at 0.
        own = replace(
            specification, penalty=penalty if penalty is not None else replace(target, alpha=1e100)
        )
        fit = _fit_on(columns, own, rows, control, earlier)
        solution = fit.on(rows)
        earlier = fit.as_start(rows)
        # The alpha below which each column would leave 0.
        needs = (
            allowed
            * np.abs(rows.sum(partial(_scores, solution)))
            / (rows.totals.weight * target.l1_ratio)
        )
        alpha = penalty.alpha if penalty is not None else needs.max()
        needs[columns] = 0.0
        settled = needs.max() <= alpha * (1 + 1e-9)
        if penalty == target and (settled or not solution.converged):
            return fit
        if settled or not solution.converged:
            alpha = max(alpha * _WEAKENING, target.alpha)
            columns = np.flatnonzero(earlier.coefs[0][numeric])
        entering = np.argsort(-needs)[: max(_FIRST_COLUMNS, len(columns))]
        columns = np.union1d(
            columns if len(columns) else fit.slots[1:2] - 1, entering[needs[entering] > alpha]
        )
        penalty = replace(target, alpha=float(alpha))


def fit_working_sets(
    specification: Specification,
    rows: Rows,
    control: Control,
    earlier: WarmStart | None,
    limit: WarmStart | None = None,
) -> WorkingFit:
    """Fit a lasso. ``limit`` is a start for the Poisson fit, which a free theta is compared with.

    Theta's profile can have a second peak, where many more columns take up the overdispersion. A
    search within the first peak's working set cannot see that one.
    """
    fit = _grow(specification, rows, control, earlier)
    if not specification.estimates_theta or np.isinf(fit.solution.theta):
        return fit
    poisson = replace(
        specification, family=specification.family.limit, terms=specification.terms[:1]
    )
    limit = _grow(poisson, rows, control, limit).as_start(rows)
    rival = _grow(specification, rows, control, limit)
    gain = rival.solution.value - fit.solution.value
    better = rival.solution.converged and gain > 1e-6 * rows.totals.unit
    return (rival if better else fit)._replace(limit=limit)
