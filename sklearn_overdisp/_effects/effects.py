"""What a model has besides its slots: coefficients by group, which a fit eliminates."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, ClassVar

import numpy as np

from .._backends.design import Design
from .._families.family import Family
from .._families.logit_normal import Outcome
from .._records import record
from .._typing import Array, Indices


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

    def outcome(self, family: Family) -> Outcome:
        """Return what turns the linear predictors, and then `spreads`, into predictions."""
        return family

    def spreads(self, design: Design) -> list[Array]:
        """Return the variance that new groups add to each predictor, if the effects are random."""
        return []

    def spread_gradient(self, design: Design, weights: Sequence[Array]) -> Array:
        """Return the gradient of a weighted sum of those, in the prior's parameters."""
        return np.empty(0)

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
