"""Set up the objective of a specification, and find its maximum."""

from .._backends.rows import Rows
from .._optimize.convergence import Control
from .._optimize.newton import Solution
from .._optimize.objective import Objective
from .._typing import Array
from .specification import Specification
from .support.support import Support, find_support
from .theta.profile import search_theta, search_theta_terms
from .two_part.peaks import search_peaks


def set_up(specification: Specification, rows: Rows) -> tuple[Objective, Support]:
    """Return the objective on the rows and terms that have finite estimates."""
    support = find_support(specification, rows)
    model = specification.model([part.basis for part in support.parts])
    monotone = specification.monotone
    if (cone := support.parts[0].cone) is not None:
        monotone = [cone.finite_part(each) for each in monotone]
    return Objective(support.rows, model, specification.penalty, monotone), support


def find_maximum(
    objective: Objective, sample: Rows | None, control: Control, start: tuple[Array, float] | None
) -> Solution:
    """Find the maximum, in the way that the family calls for."""
    method = search_peaks if objective.model.family.has_zero_part else search_theta
    if objective.model.theta_has_terms:
        method = search_theta_terms
    return method(objective, sample, control, start)
