"""A fitted model: what is saved of it, and what it says about new rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .._backends.design import Design
from .._backends.rows import cut, for_each
from .._backends.threads import all_cores
from .._caching import cached_property
from .._data.schema import Schema
from .._families.counts import Family, NegativeBinomial
from .._families.two_part import Hurdle, ZeroInflated
from .._fitting.estimates import Estimates, plain_fields
from .._optimize.objective import Model
from .._typing import Array, Mask, Sparse
from .covariance import Covariance, known_errors

# A part that moves the log of a row's mean by less than this has no bearing on it.
_NO_SLOPE = 1e-3
FAMILIES: dict[str, Family] = {
    "poisson": NegativeBinomial(),
    "quasi_poisson": NegativeBinomial(),
    "negbin": NegativeBinomial(),
    "zero_inflated": ZeroInflated(),
    "hurdle": Hurdle(),
}


class NewRows(NamedTuple):
    """Rows to predict for."""

    design: Design
    offset: Array | None
    """The log of the whole exposure; None for an exposure of 1."""


@dataclass(frozen=True)
class Fitted:
    """All that an estimator keeps of its fit. It holds no rows."""

    kind: str
    schema: Schema
    parts: tuple[Estimates, ...]
    """The count part, then the zero part if there is one."""
    covariance: Covariance
    """Of each part's parameters in its own basis; for two parts, of a free log theta too."""
    theta: float
    theta_estimated: bool
    theta_bse: float
    loglike: float
    """The Poisson log-likelihood for a quasi-Poisson model."""
    deviance: float
    null_deviance: float
    pearson_chi2: float
    wrong_variance: bool
    """Whether the dispersion is plainly not 1, although the errors assume that it is."""
    df_resid: float
    n_obs: float
    n_rows: int
    n_params: float
    """The number that information criteria count, theta included."""
    alpha: float
    l1_ratio: float
    weight_kind: str
    given: dict[str, str | None]
    """Those of sample_weight, exposure and offset that the fit had, with their columns' names."""
    round_counts: bool
    fingerprint: Array
    """Sums over the counts and the exposure, by which the training rows can be recognised."""
    event_moments: Array
    n_iter: int
    converged: bool
    boundaries: list[str]
    """Which limits of the parameter space the estimates of a two-part model reached."""

    def save(self) -> dict[str, Any]:
        """Return the model as arrays and plain values, so that no class of ours is pickled."""
        nested = {"schema": plain_fields(self.schema), "parts": list(map(plain_fields, self.parts))}
        return {**plain_fields(self), **nested, "covariance": plain_fields(self.covariance)}

    @staticmethod
    def load(state: dict[str, Any]) -> "Fitted":
        """Rebuild a model from the result of `save`."""
        fields = dict(state)
        fields["schema"] = Schema(**state["schema"])
        fields["parts"] = tuple(Estimates(**part) for part in state["parts"])
        fields["covariance"] = Covariance(**state["covariance"])
        return Fitted(**fields)

    @property
    def family(self) -> Family:
        """The row mathematics."""
        return FAMILIES[self.kind]

    @property
    def is_quasi(self) -> bool:
        """Whether the model has a variance but no likelihood."""
        return self.kind == "quasi_poisson"

    @property
    def dispersion(self) -> float:
        """Pearson's statistic over its degrees of freedom."""
        return self.pearson_chi2 / self.df_resid if self.df_resid > 0 else np.nan

    @property
    def scale(self) -> float:
        """The factor on the family's variance."""
        return self.dispersion if self.is_quasi else 1.0

    @property
    def test_df(self) -> float:
        """The degrees of freedom of a coefficient's t statistic; infinite for z."""
        if self.cov_type == "cluster":
            return self.covariance.n_clusters - 1
        return self.df_resid if self.is_quasi else np.inf

    @property
    def cov_type(self) -> str:
        """The kind of covariance."""
        return self.covariance.kind

    @cached_property
    def model(self) -> Model:
        """The linear predictors, with theta free if the covariance includes it."""
        bases = tuple(part.basis for part in self.parts)
        free = len(self.covariance.matrix) > sum(map(len, bases))
        return Model(self.family, bases, None if free else self.theta)

    def part_covariance(self, k: int) -> Covariance:
        """Return the covariance of one part's parameters."""
        return self.covariance.part(self.model.spans[k])

    def predictors(self, design: Design, offset: Array | None) -> list[Array]:
        """Return the linear predictors on a loaded design."""
        etas = [design.dot(part.coef) for part in self.parts]
        for eta, exposed in zip(etas, self.family.exposed, strict=True):
            if exposed and offset is not None:
                eta += offset
        return etas

    def by_block(self, rows: NewRows, function: Callable[[Design, list[Array]], Any]) -> list[Any]:
        """Apply a function to the loaded design and the linear predictors of each block."""
        spans = cut(rows.design) if isinstance(rows.design.numeric, tuple) else [slice(None)]

        def work(span: slice) -> Any:
            design = (rows.design if len(spans) == 1 else rows.design.take(span)).load()
            offset = None if rows.offset is None else rows.offset[span]
            return function(design, self.predictors(design, offset))

        with all_cores(len(spans) > 1):
            return for_each(work, spans)

    def etas(self, rows: NewRows) -> list[Array]:
        """Return the linear predictors."""
        blocks = self.by_block(rows, lambda _, etas: etas)
        return (
            blocks[0] if len(blocks) == 1 else list(map(np.concatenate, zip(*blocks, strict=True)))
        )

    def log_mean(self, rows: NewRows) -> Array:
        """Return the log of each row's expected count."""
        return self.family.log_mean(self.etas(rows), self.theta)

    def _with_unseen(self, part: Estimates, by_slot: Array) -> Array:
        """Fill in the rows for unseen levels, from the levels that they are the average of."""
        for span in self.schema.layout.factors if len(part.level_shares) else []:
            by_slot[span.stop - 1] = part.level_shares[span] @ by_slot[span]
        return by_slot

    def _by_column(self, k: int, matrix: Array) -> Array:
        """Restate rows that belong to a part's parameters for the columns of a loaded design."""
        result = np.zeros((sum(self.model.recipes.shape), *matrix.shape[1:]))
        result[self.model.indices[k]] = matrix[self.model.spans[k]]
        return self._with_unseen(self.parts[k], result)

    def _load(self, design: Design) -> Design:
        recipes = [self._with_unseen(part, part.recipes.copy()) for part in self.parts]
        return design.load(np.hstack(recipes))

    def _open_directions(self, k: int, ties: bool = True) -> Sparse:
        """Return columns of a part's coefficients along which the data fix nothing."""
        part = self.parts[k]
        directions = np.hstack([part.flat, part.ties[:, : None if ties else 0]])
        return sparse.csr_array(self._with_unseen(part, directions))

    def _along(self, rows: Sparse, directions: Sparse) -> Sparse:
        """Return how far each row lies along each direction, with no entry for mere rounding."""
        product, noise = abs(rows @ directions), 1e-5 if self.schema.single else 1e-8
        return product.multiply(product > noise * (abs(rows) @ abs(directions)))

    def diverging(self, design: Design, k: int = 0, ties: bool = False) -> Mask:
        """Mark the rows for which a part depends on a term that is separated, or else dropped."""
        if not self.parts[k].flat.size and not (ties and self.parts[k].ties.size):
            return np.zeros(design.n_rows, bool)
        along = self._along(design.to_sparse(), self._open_directions(k, ties))
        return np.asarray(along.sum(axis=1) > 0)

    def _undetermined(self, design: Design, slopes: Sequence[Array]) -> Mask:
        """Mark the rows whose mean moves with a term that is separated or dropped."""
        marks = [
            self.diverging(design, k, True) & (abs(slopes[k]) > _NO_SLOPE)
            for k in range(len(self.parts))
        ]
        return np.any(marks, axis=0)

    def moved_beyond_the_data(self, before: Design, after: NewRows) -> Mask:
        """Mark the rows whose change of mean rests on a term that is separated or dropped."""
        marked = np.zeros(before.n_rows, bool)
        if not any(part.flat.size or part.ties.size for part in self.parts):
            return marked
        old, new = before.load().to_sparse(), after.design.load().to_sparse()
        slopes = self.family.log_mean_slopes(self.etas(after), self.theta)
        for k in range(len(self.parts)):
            directions = self._open_directions(k)
            move = self._along(new - old, directions)
            # A row that is moved back among those with finite estimates is known again.
            away = (abs(new @ directions).multiply(move > 0) > 1e-3 * move).sum(axis=1) > 0
            marked |= away & (abs(slopes[k]) > _NO_SLOPE)
        return marked

    def log_mean_error(self, rows: NewRows) -> Array:
        """Return the standard error of each row's `log_mean`, by the delta method."""
        n_parts = len(self.parts)
        halves = [self._by_column(a, self.covariance.matrix) for a in range(n_parts)]
        forms = {
            (a, b): self._by_column(b, halves[a].T) for a in range(n_parts) for b in range(a + 1)
        }
        if n_parts > 1:
            forms[1, 0] = forms[1, 0] + forms[1, 0].T

        # A row moves with some unknown direction if it moves with a few random mixtures of them.
        mixtures = np.random.default_rng(0).normal(size=(self.covariance.unknown.shape[1], 3))
        probes = self.covariance.unknown @ mixtures[:, : len(mixtures)]
        unknown = [self._by_column(a, probes) for a in range(n_parts)]

        def errors(design: Design, etas: list[Array]) -> Array:
            slopes, wide = self.family.log_mean_slopes(etas, self.theta), self._load(design)
            total = sum(slopes[a] * slopes[b] * wide.quadratic(S) for (a, b), S in forms.items())
            if self.model.theta is None:
                mixed = sum(slopes[a] * wide.dot(halves[a][:, -1]) for a in range(n_parts))
                total += slopes[-1] * (2 * mixed + slopes[-1] * self.covariance.matrix[-1, -1])
            moves = sum(slopes[a] * wide.dot(unknown[a]).T for a in range(n_parts))
            if self.model.theta is None:
                moves = moves + np.outer(probes[-1], slopes[-1])
            errors = known_errors(np.asarray(total), np.transpose(moves))
            return np.where(self._undetermined(design, slopes), np.nan, errors)

        return np.concatenate(self.by_block(rows, errors))

    def weighted_mean(self, rows: NewRows, weights: Array) -> Array:
        """Return the weighted sum of the expected counts, followed by its gradient."""
        etas = self.etas(rows)
        mean = weights * np.exp(self.family.log_mean(etas, self.theta))
        slopes, design = self.family.log_mean_slopes(etas, self.theta), self._load(rows.design)
        pieces = [np.array([mean.sum()])]
        if (
            np.abs(mean) @ self._undetermined(rows.design.load(), slopes)
            > 1e-6 * np.abs(mean).sum()
        ):
            return np.full(1 + len(self.covariance.matrix), np.nan)
        for part, index, slope in zip(self.parts, self.model.indices, slopes, strict=False):
            products = design.tdot(mean * slope)
            for span in self.schema.layout.factors if len(part.level_shares) else []:
                products[span] += products[span.stop - 1] * part.level_shares[span]
            pieces.append(products[index])
        if self.model.theta is None:
            pieces.append(np.array([mean @ slopes[-1]]))
        return np.concatenate(pieces)
