"""What a model has besides its slots: coefficients by group, which a fit eliminates."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, ClassVar

import numpy as np
from scipy import sparse

from .._backends.design import Design
from .._families.family import Family
from .._families.logit_normal import Outcome
from .._records import record
from .._typing import Array, Indices, Mask, Sparse


@record
class Effects:
    """A model that has no effects. Each kind overrides what it changes.

    The fields of each are arrays and plain values, for saving.
    """

    kinds: ClassVar[dict[str, type["Effects"]]] = {}
    """Every kind, by the name that saved models know it by."""
    kind: ClassVar[str] = "none"
    note: ClassVar[str] = ""
    """What a reader of a predicted mean's interval has to know."""
    has_constant: ClassVar[bool] = False
    """Whether they stand in for the intercept, which then has no error."""

    def __init_subclass__(cls) -> None:
        Effects.kinds[cls.kind] = cls

    def __bool__(self) -> bool:
        return type(self) is not Effects

    @property
    def n_parts(self) -> int:
        """The number of linear predictors that they act through."""
        return 1

    def scaled(self, design: Design, slopes: Sequence[Any]) -> Design:
        """Return the rows with each effect's value multiplied by a slope in its own predictor."""
        groups = tuple(
            each._replace(covariates=(each.covariates.T * slopes[k]).T)
            for each, k in zip(design.groups, self.term_parts(design), strict=True)
        )
        return replace(design, groups=groups)

    def term_parts(self, design: Design) -> Sequence[int]:
        """Return the linear predictor of each term that has effects."""
        return [0] * len(design.groups)

    @property
    def n_params(self) -> int:
        """How many parameters an information criterion counts for them."""
        return 0

    def by_effect(self, design: Design) -> tuple[list[Indices], list[Array]]:
        """Return each effect's group, which is negative if it is new, and its value, by row."""
        return [], []

    def information(self, codes: list[Indices], values: list[Array], weight: Array) -> Any:
        """Return the information about the effects, given the rows' curvatures by pair of parts."""
        raise NotImplementedError

    def known(self, design: Design, part: int = 0) -> Any:
        """Return what the fitted effects add to each row's predictor."""
        return 0.0

    def columns(self, design: Design) -> Sparse:
        """Return Z, which has each row's value of each fitted effect."""
        return sparse.csr_array((design.n_rows, 0))

    def falls(self, Z: Sparse) -> Array:
        """Return how far sums of the effects, one a row, fall as the first parameters rise."""
        return np.empty((Z.shape[0], 0))

    def variances(self, Z: Sparse) -> Array:
        """Return the variances of such sums, given the other parameters."""
        return np.zeros(Z.shape[0])

    def shortfall(self, design: Design, shares: Sparse) -> Any:
        """Return how far the logs of totals lie below their expectations given the data.

        ``shares`` has a row for each total, with every row's share of it.
        """
        return 0.0

    def undetermined(self, design: Design) -> Mask:
        """Mark the rows whose mean the fitted rows leave open, if the slopes do not show that."""
        return np.zeros(design.n_rows, bool)

    def in_empty_level(self, design: Design) -> Mask:
        """Mark the rows that have an effect of minus infinity."""
        return np.zeros(design.n_rows, bool)

    def new_variance(self, design: Design, totals: Sparse) -> Array:
        """Return the variance that new groups give to totals. See `shortfall` for their form."""
        return np.zeros(totals.shape[0])

    def outcome(self, family: Family) -> Outcome:
        """Return what turns the linear predictors, and then `spreads`, into predictions."""
        return family

    def spreads(self, design: Design) -> list[Array]:
        """Return the variance that new groups add to each predictor, if the effects are random."""
        return []

    def spread_gradients(
        self, design: Design, slopes: Sequence[Array], totals: Sparse
    ) -> list[Array]:
        """Return the gradients of totals in the prior's parameters, from slopes in `spreads`."""
        return []

    def draw_new(self, design: Design, n_samples: int, random_state: Any) -> Array:
        """Draw what new groups add, by predictor, by row and by draw."""
        return np.zeros((1, design.n_rows, 1))

    def in_population(self, design: Design) -> Design:
        """Return the rows over which effects and predictions are averaged."""
        return design

    def plain(self) -> dict[str, Any]:
        """Return the saved form."""
        return {"kind": self.kind} | {each.name: getattr(self, each.name) for each in fields(self)}

    @staticmethod
    def from_plain(plain: dict[str, Any]) -> "Effects":
        """Rebuild effects from their saved form."""
        values = dict(plain)
        return Effects.kinds.get(values.pop("kind"), Effects)(**values)


NO_EFFECTS = Effects()
