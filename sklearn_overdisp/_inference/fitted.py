"""A fitted model, and its linear predictors for new rows."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._backends.design import Design
from .._backends.factored import Factored
from .._backends.rows import cut, for_each
from .._backends.threads import all_cores
from .._effects.absorbed import FixedEffects
from .._effects.effects import Effects
from .._effects.random import GroupEffects
from .._families.family import Family
from .._families.logit_normal import Outcome
from .._fitting.estimates import Estimates
from .._fitting.result import Integration
from .._fitting.specification import Specification, WarmStart, integrates_mean
from .._optimize.convergence import Status
from .._optimize.model import Model, linear_predictors
from .._optimize.penalties import ElasticNet
from .._records import cached_property, record
from .._terms.schema import Schema
from .._typing import Array, Indices, Mask
from .covariance.covariance import Covariance
from .covariance.small_sample import MATTERS, SmallSample, t_over_z
from .tests.reference import BOUND, LIKE_GROUPS, WITHHELD, Reference
from .tests.results import SELECTED


class NewRows(NamedTuple):
    """Rows to predict for."""

    design: Design
    offset: Array | None
    """The log of the whole exposure; None for an exposure of 1."""
    zero_offset: Array | None = None
    incomplete: Mask | None = None
    """The rows that have only stand-ins for some missing values."""

    def blanked(self, values: Any) -> Any:
        """Put NaN into the incomplete rows of a result."""
        if self.incomplete is None or not np.ndim(values):
            return values
        return np.where(self.incomplete, np.nan, values.T).T


@record
class Fitted:
    """All that an estimator keeps of its fit. It holds no rows."""

    specified: Family
    """The family that was asked for. See `family`."""
    schema: Schema
    parts: tuple[Estimates, ...]
    """One for each of the family's parameters, but none for a theta that the covariance holds."""
    covariance: Covariance
    """Of each part's parameters in its own basis."""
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
    penalty: ElasticNet
    weight_kind: str
    given: dict[str, str | None]
    """Those of sample_weight, exposure and offset that the fit had, with their columns' names."""
    round_counts: bool
    fingerprint: Array
    """Sums over the counts and the exposure, by which the training rows can be recognised."""
    event_moments: Array
    n_iter: int
    status: Status
    last_step: list[Array] | None
    """How each part's coefficients moved after the sums above were taken, if that is known."""
    boundaries: list[str]
    """Which limits of the parameter space the estimates of a two-part model reached."""
    log_rates: tuple[float, float] | None
    """The logarithms of the lowest and the highest fitted rate, if they were kept."""
    ranges: dict[str, tuple[float, float]]
    """The least and the greatest value of each numeric predictor."""
    left_out: tuple[int, dict[str, int]]
    """The number of rows that were left out as incomplete, in all and by column."""
    formula: str | None = None
    """As it was fitted, with any dot and ``auto()`` written out."""
    selected: dict[str, Any] | None = None
    """The ``slots`` that ``auto()`` leaves untested, its reason for each column that it
    ``left_out``, and the slots of the user's own terms whose intervals are ``withheld``."""
    is_asymptotic: bool = False
    """Whether the textbook's large-sample intervals and tests were asked for."""
    small_sample: SmallSample | None = None
    smooths: Sequence[dict[str, Any]] = ()
    """What `describe_smooths` found."""
    integration: Integration = Integration()
    smoothing: Sequence[float] = ()
    """The standard deviation that goes with each penalty of each curve, if it was kept."""
    own_dispersion: float | None = None
    """The one that quasi-Poisson's random effects were estimated under."""
    has_fractions: bool = False
    """Whether y was an amount, such as a payment, rather than a count."""
    pooled: dict[str, list[list[Any]]] | None = None
    """For each column whose constraint binds: the runs of levels that share a rate, if any."""
    sum_of_y: float = np.nan
    """Without the weights. A saved model may lack it."""

    @cached_property
    def effects(self) -> Effects:
        """What the model has besides its slots."""
        return self.parts[0].effects

    @property
    def groups(self) -> GroupEffects | None:
        """The random effects, if there are any."""
        return self.effects if isinstance(self.effects, GroupEffects) else None

    @property
    def absorbed(self) -> FixedEffects | None:
        """The absorbed effects, if the mean has any."""
        return self.effects if isinstance(self.effects, FixedEffects) else None

    @property
    def is_latent(self) -> bool:
        """Whether the model has random effects or smooths."""
        return self.schema.is_latent

    @property
    def is_quasi(self) -> bool:
        """Whether the model has a variance but no likelihood."""
        return self.specified.has_free_dispersion

    @property
    def is_reml(self) -> bool:
        """Whether the coefficients were integrated out too, so that likelihoods do not compare."""
        return bool(self.smooths) or (self.is_quasi and self.groups is not None)

    @property
    def mean_is_reml(self) -> bool:
        """Whether the mean's unpenalised coefficients were among those."""
        return self.is_reml and integrates_mean(self.specified, self.schema.curves)

    @property
    def converged(self) -> bool:
        """Whether the estimates are a maximum."""
        return self.status is Status.CONVERGED

    @property
    def has_events(self) -> bool:
        """Whether any training count was positive."""
        return bool(self.fingerprint[1])

    @property
    def n_events(self) -> float:
        """The events that were observed. Only repeats and exposures multiply them."""
        is_multiplied = self.weight_kind in ("frequency", "exposure")
        is_weighted = "sample_weight" in self.given and not is_multiplied
        return self.sum_of_y if is_weighted else float(self.fingerprint[1])

    @property
    def is_binary(self) -> bool:
        """Whether no count was above 1. The saturated log-likelihood of a 1 is -1."""
        return bool(np.isclose(self.fingerprint[2], -self.fingerprint[1], rtol=1e-12, atol=0))

    @cached_property
    def outcome(self) -> Outcome:
        """What turns the result of `etas` into predictions."""
        return self.effects.outcome(self.family)

    def shown(self, k: int = 0) -> Indices:
        """Return the slots of a part that its table shows: all but those of smooths."""
        terms = self.parts[k].terms
        if not self.smooths:
            return terms
        return terms[~np.isin(terms, np.concatenate([each.slots for each in self.schema.curves]))]

    def reference(self, slots: Any = None, k: int = 0) -> Reference:
        """Return the reference for a function of some of a part's coefficients."""
        covariance, df = self.covariance, self.test_df
        no_interval = no_test = self.penalty.refusal
        slots = [] if slots is None else slots
        n_slots = self.schema.layout.n_slots
        if (slot_df := covariance.slot_df_of(k, n_slots)) is not None:
            least = float(slot_df[slots].min(initial=np.inf))
            df = least if self.cov_type == "HAC" and least < np.inf else min(least, df)
        if self.selected is not None and not k:
            used = np.arange(n_slots)[slots]
            no_test = SELECTED if np.isin(used, self.selected["slots"]).any() else ""
            no_interval = WITHHELD if np.isin(used, self.selected["withheld"]).any() else ""
        bound = self.parts[0].bound  # Means, which are of every slot, hold the constraints fixed.
        may_be_bound = len(bound) and not (k or isinstance(slots, slice))
        if may_be_bound and np.isin(np.arange(n_slots)[slots], bound).any():
            no_interval = no_test = no_test or BOUND
        is_hotelling = bool(covariance.n_strata) or self.cov_type == "HAC"
        return Reference(df, no_interval, no_test, is_hotelling)

    @property
    def binds(self) -> bool:
        """Whether a monotonic constraint does."""
        return bool(self.pooled)

    def smooth_reference(self, chosen: list[int]) -> Reference:
        """Return the reference for the test of some curves."""
        slots = np.concatenate([self.schema.curves[k].slots for k in chosen])
        df = min(self.smooths[k].get("covariance_df", np.inf) for k in chosen)
        between = min(self.smooths[k].get("between_df", np.inf) for k in chosen)
        reference = self.reference(slots)
        return reference._replace(
            df=min(df if df < np.inf else self.test_df, max(between, 1.0)),
            no_test=reference.no_test or LIKE_GROUPS * (between < 1 - 1e-6),
            is_hotelling=df < np.inf,
        )

    @cached_property
    def textbook(self) -> "Fitted":
        """The fit with its large-sample covariance, which standard errors come from."""
        if self.small_sample is None:
            return self
        covariance = replace(self.covariance, matrix=self.small_sample.textbook, df=np.inf)
        return replace(self, covariance=covariance, small_sample=None)

    def at_adjusted_theta(self, etas: list[Any]) -> tuple[Outcome, list[Any]]:
        """Return `outcome` and some linear predictors, at the theta of a small sample's errors."""
        if not self.small_sample or np.isnan(theta := self.small_sample.theta):
            return self.outcome, etas
        slopes = etas[-1] - self.parts[-1].coef[0] if self.model.theta_has_terms else 0.0
        return self.specified, [*etas[: len(self.specified.parts) - 1], np.log(theta) + slopes]

    @property
    def has_likelihood(self) -> bool:
        """Whether the log-likelihood is that of the data, which it is not for a survey."""
        return not self.is_quasi and self.weight_kind != "survey"

    @property
    def family(self) -> Family:
        """The family of the estimates: the specified one, or its limit if theta is infinite."""
        return self.model.family

    @property
    def dispersion(self) -> float:
        """The fit's own, or else Pearson's statistic over its degrees of freedom."""
        if self.own_dispersion is not None:
            return self.own_dispersion
        return self.pearson_chi2 / self.df_resid if self.df_resid > 0 else np.nan

    @property
    def scale(self) -> float:
        """The factor on the family's variance."""
        return self.dispersion if self.is_quasi else 1.0

    @property
    def is_small(self) -> bool:
        """Whether likelihood ratios allow for a small sample, as they do wherever t matters."""
        is_wider = t_over_z(self.test_df) > MATTERS and not self.is_asymptotic
        return self.small_sample is not None or is_wider

    @property
    def ratio_scale(self) -> float:
        """The dispersion that a likelihood ratio is divided by."""
        if not (self.is_quasi and self.is_small and self.df_resid > 0):
            return self.scale
        # A zero adds twice as much to a deviance as to Pearson's statistic, and few rows do not
        # average that out.
        inflation = self.small_sample.inflation if self.small_sample else 1.0
        return max(self.scale * inflation, self.deviance / self.df_resid)

    @property
    def test_df(self) -> float:
        """The degrees of freedom of a coefficient's t statistic; infinite for z."""
        if np.isfinite(self.covariance.df):
            return self.covariance.df
        return self.df_resid if self.is_quasi else np.inf

    @property
    def cov_type(self) -> str:
        """The kind of covariance."""
        return self.covariance.kind

    @cached_property
    def model(self) -> Model:
        """The linear predictors, with theta free if the covariance includes it."""
        bases = tuple(part.basis for part in self.parts)
        if len(bases) == len(self.specified.parts):
            theta_has_terms = self.specified.has_theta and self.parts[-1].terms.tolist() != [0]
            return Model(self.specified, bases, theta_has_terms=theta_has_terms)
        return Model.holding(self.specified, bases, self.theta)

    @property
    def linear_parts(self) -> tuple[Estimates, ...]:
        """The parts other than a constant theta: those that have a table."""
        return self.parts[: self.model.n_linear]

    @property
    def params(self) -> Array:
        """The estimates, as parameters of `model`."""
        return np.concatenate([part.params for part in self.parts])

    def as_start(self, schema: Schema, specification: Specification) -> WarmStart | None:
        """Return the estimates as a start for a fit, if they are finite and of the same terms."""
        parts = self.linear_parts
        random = [[term.names() for term in each.random] for each in (self.schema, schema)]
        is_alike = (
            self.schema.slot_names == schema.slot_names
            and random[0] == random[1]
            and len(parts) == specification.n_linear
            and len(self.smoothing) == sum(len(curve.penalties) for curve in schema.curves)
        )
        if not is_alike or any(part.separating_directions.size for part in parts):
            return None
        loadings = list(map(self.groups.loadings, range(len(schema.random)))) if self.groups else []
        return WarmStart([part.coef for part in parts], self.theta, loadings, self.smoothing)

    def part_covariance(self, k: int) -> Covariance:
        """Return the covariance of one part's parameters."""
        return self.covariance.part(self.model.spans[k])

    def predictors(
        self, design: Design, offset: Array | None, zero_offset: Array | None
    ) -> list[Any]:
        """Return the linear predictors on a loaded design."""
        coefs = [part.coef for part in self.linear_parts]
        etas = linear_predictors(self.family, design, coefs, offset, zero_offset, self.theta)
        for k in range(self.effects.n_parts) if self.effects else ():
            etas[k] += self.effects.known(design, k)
        return etas

    def with_variance(self, design: Design, etas: list[Any]) -> list[Any]:
        """Add to the linear predictors what `outcome` needs besides: the variance of new groups."""
        return [*etas, *self.effects.spreads(design)]

    def by_block(self, rows: NewRows, function: Callable[[Design, list[Any]], Any]) -> list[Any]:
        """Apply a function to the loaded design and the linear predictors of each block."""
        is_whole = not isinstance(rows.design.numeric, tuple | Factored)
        spans = [slice(None)] if is_whole else cut(rows.design)

        def work(span: slice) -> Any:
            design = (rows.design if len(spans) == 1 else rows.design.take(span)).load()
            offsets = (
                None if each is None else each[span] for each in (rows.offset, rows.zero_offset)
            )
            return function(design, self.with_variance(design, self.predictors(design, *offsets)))

        with all_cores(len(spans) > 1):
            return for_each(work, spans)

    def etas(self, rows: NewRows) -> list[Any]:
        """Return the linear predictors."""
        return join_predictors(self.by_block(rows, lambda _, etas: etas))

    def log_mean(self, rows: NewRows) -> Array:
        """Return the log of each row's expected count."""
        return self.outcome.log_mean(self.etas(rows))


def join_predictors(blocks: list[list[Any]]) -> list[Any]:
    """Join the linear predictors of consecutive blocks."""
    if len(blocks) == 1:
        return blocks[0]
    return [
        np.concatenate(each) if np.ndim(each[0]) else each[0] for each in zip(*blocks, strict=True)
    ]
