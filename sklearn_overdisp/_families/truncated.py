"""A count that cannot be zero, around any count family."""

from typing import Any

import numpy as np

from .._records import record
from .._typing import Array
from .family import CountFamily, Derivatives, Etas
from .response import Counts


def chain_rule(zero: Derivatives, slope: Array, bend: Array) -> Derivatives:
    """Return the derivatives of ``f(log P(0))``, where ``slope`` is f' and ``bend`` is f'' / f'."""
    scores = [slope * score for score in zero.scores]
    curvatures = {
        (a, b): slope * own - scores[a] * (bend * zero.scores[b])
        for (a, b), own in zero.curvatures.items()
    }
    return Derivatives(None, scores, curvatures)


@record
class Truncated:
    """A positive count has the chance ``P(y) / (1 - P(0))``, where P is the family's."""

    count: CountFamily

    def derivatives(self, counts: Counts, etas: Etas, in_theta: bool, second: bool) -> Derivatives:
        """Evaluate rows whose counts are all positive."""
        own = self.count.derivatives(counts, etas, in_theta, second)
        zero = self.count.log_zero(etas, in_theta)
        positive = -np.expm1(zero.loglike)
        more = chain_rule(zero, np.exp(zero.loglike) / positive, 1 / positive)

        def plus(first: Any, rows: Array) -> Any:  # A constant theta's may be a weighted total.
            return first + (rows if np.ndim(first) else counts.total(rows))

        return Derivatives(
            own.loglike - counts.total(np.log(positive)),
            list(map(plus, own.scores, more.scores)),
            {pair: plus(each, more.curvatures[pair]) for pair, each in own.curvatures.items()},
        )

    def log_mean(self, etas: Etas) -> Array:
        """Return the log of the expected count."""
        return np.asarray(etas[0] - self.count.log_positive(etas))

    def log_mean_slopes(self, etas: Etas) -> list[Array]:
        """Return the derivatives of `log_mean` in each linear predictor."""
        zero = self.count.log_zero(etas, len(etas) > 1)
        odds = np.exp(zero.loglike) / -np.expm1(zero.loglike)
        mean, *theta = (odds * score for score in zero.scores)
        return [1 + mean, *theta]
