"""A fitted model, however it is wrapped, together with the rows that it was fitted to."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from .._backends.design import Design
from .._backends.rows import Block, MemoryRows
from .._backends.threads import all_cores
from .._data.columns import Table
from .._data.faults import Faults
from .._data.frames import as_matrix, column_of, header_of, select
from .._data.rates import as_rates
from .._data.sample_design import SampleDesign
from .._data.scan import LABEL_ROLES, Chunk, log_exposure
from .._effects.priors import Penalties
from .._estimators.base import is_large, is_large_model
from .._estimators.inside import fit_of
from .._estimators.wrapping import unwrap
from .._families.family import CountFamily, Family
from .._families.negbin import NegativeBinomial
from .._families.poisson import Poisson
from .._families.special import TINY
from .._fitting.driver import fit_model
from .._fitting.estimates import Estimates
from .._fitting.result import Fit
from .._fitting.row_terms import with_added
from .._fitting.specification import EffectTerms, Specification
from .._fitting.support.rank import has_events, judge_rank
from .._fitting.support.separation import FAR
from .._inference.conclude import fingerprint, same_moments, with_constant
from .._inference.covariance.hat import Hat
from .._inference.fitted import Fitted, NewRows, join_predictors
from .._inference.prediction.delta import diverging_rows
from .._inference.prediction.predictions import find_faults, read_chunk
from .._optimize.convergence import Control
from .._optimize.model import Model
from .._optimize.newton import maximise
from .._optimize.objective import Objective
from .._records import cached_property
from .._terms.monotone import Monotone, constraints_of, read_directions
from .._terms.training import Encoder
from .._terms.variables import Values
from .._typing import Array, Data, Indices, Mask


class Study:
    """A fit and its training rows. The arrays leave out rows with no weight or no exposure."""

    def __init__(self, model: Any, X: Data, given: dict[str, Data]) -> None:
        self.fitted = fitted = fit_of(model)
        self.wrapping = wrapping = unwrap(model)
        if not fitted.has_events:
            raise ValueError("y was all zeros, so the fit has no estimates to analyse.")
        X = as_matrix(X)
        inner, vectors = wrapping.inner(X)
        if any(given[role] is not None for role in ("exposure", "offset")) and vectors:
            raise ValueError("The exposure is given twice: ExposureRegressor takes it from X.")
        own = wrapping.model._fitted()
        given = given | {"y": own.schema.response if given["y"] is None else given["y"]}
        header = header_of(X)
        if wrapping.steps and isinstance(given["y"], str) and given["y"] in header.names:
            given["y"] = column_of(X, header.names.index(given["y"]))  # The steps do not pass it.
        if given["y"] is None:
            raise ValueError("analyze needs y, as it was passed to fit.")
        if vectors and own.weight_kind == "exposure":  # The wrapper fitted it to rates.
            rates, exposure = as_rates(given["y"], vectors, X.shape[0], own.schema.handle_missing)
            given = given | {"y": rates, "sample_weight": exposure}
            vectors = {}
        chunk = read_chunk(
            own, own.schema.read(inner, given, wrapping.model), given | vectors, labelled=True
        )
        find_faults(own, chunk).raise_first()
        if "sample_weight" in fitted.given and "sample_weight" not in chunk.vectors:
            raise ValueError("These are not the training data: the fit had sample_weight too.")
        self.large = is_large(inner) or is_large_model(own.schema, chunk.table.n_rows)
        at, roles = chunk.table.positions, own.schema.roles
        found = {role: at[roles[role]] for role in LABEL_ROLES if roles.get(role) in at}
        chunk = replace(chunk, roles=chunk.roles | found)
        chunk.faults(list(found.values())).raise_first()
        clusters = [labels.unique() for labels in chunk.cluster_labels()]
        with all_cores(self.large):
            encoder = Encoder(own.schema, own.weight_kind, own.round_counts, clusters)
            self.rows: MemoryRows = encoder(chunk)
        self.index = X.index if isinstance(X, pd.DataFrame) else pd.RangeIndex(X.shape[0])
        self.kept = chunk.kept
        self._chunk = chunk
        self.X = X if chunk.kept is None else select(X, np.flatnonzero(chunk.kept))
        self._verify_counts()
        blocks = self.rows.blocks
        self.y: Array = np.concatenate([block.counts.y for block in blocks])
        self.weight: Array = np.concatenate(
            [b.counts.weigh(np.ones(len(b.offset))) for b in blocks]
        )
        self.offset: Array = np.concatenate([block.offset for block in blocks])
        with all_cores(self.large), np.errstate(all="ignore"):
            self.etas = self.etas_under(fitted)
            self.mean: Array = np.exp(fitted.family.log_mean(self.etas))
            self._verify_residuals()
        self.fitted = replace(
            fitted, parts=tuple(map(self._with_aliases, range(len(fitted.parts))))
        )
        self._refits: dict[Family, Fit] = {}

    def etas_under(self, fitted: Fitted) -> list[Any]:
        """Return the rows' linear predictors."""
        return join_predictors(
            self.rows.each(lambda b: fitted.predictors(b.design.load(), b.offset, b.zero_offset))
        )

    def _with_aliases(self, k: int) -> Estimates:
        """Return a part's estimates with its alias directions, if they were not saved."""
        part = self.fitted.parts[k]
        if part.alias_directions.shape[1] == len(part.aliased):
            return part
        among = has_events if self.fitted.specified.parts[k].events_only else None
        return replace(part, alias_directions=judge_rank(self.rows, part.terms, among).null)

    def _verify_counts(self) -> None:
        fitted, n_rows = self.fitted, self.rows.n_rows
        if n_rows != fitted.n_rows:
            raise _not_training(f"the fit had {fitted.n_rows:,} rows, and these are {n_rows:,}")
        if not np.allclose(fingerprint(self.rows), fitted.fingerprint, rtol=1e-9, atol=1e-9):
            raise _not_training("y, the weights or the exposure differ from the fit's")

    def _verify_residuals(self) -> None:
        fitted = self.fitted
        # The fit's sums date from before its last step.
        steps = fitted.last_step or [np.zeros(len(part.coef)) for part in fitted.parts]
        pairs = zip(fitted.parts, steps, strict=True)
        before = replace(fitted, parts=tuple(replace(p, coef=p.coef - step) for p, step in pairs))
        etas = self.etas_under(before)
        mean = np.exp(fitted.family.log_mean(etas))
        variance = np.maximum(fitted.family.variance(etas, mean), TINY)
        pearson = self.weight @ ((self.y - mean) ** 2 / variance)
        moments = self.rows.sum(lambda b: b.design.load().numeric_tdot(b.counts.weighted))
        # A separated row has a mean of up to 1e-12 here, and none in the fit's sums.
        slack = 1e-6 * self.rows.totals.unit + 1e-12 * self.rows.totals.weight
        error = 1e-7 if fitted.last_step else max(self.wrapping.model.tol, 1e-8) ** 0.5
        same = np.isclose(pearson, fitted.pearson_chi2, rtol=error, atol=slack, equal_nan=True)
        if not same or not same_moments(moments, fitted.event_moments, self.rows.totals.events):
            cause = "X differs from the fit's, or its rows do not match those of y"
            if self.wrapping.transforms:
                cause += ", or a step transforms them otherwise than in fit, as TargetEncoder does"
            raise _not_training(cause)

    @cached_property
    def variance(self) -> Array:
        """Each row's variance under the model, without a quasi-Poisson dispersion."""
        return np.maximum(self.fitted.family.variance(self.etas, self.mean), TINY)

    @cached_property
    def precision(self) -> Array:
        """The prior weights: those that divide a row's variance, rather than repeat the row."""
        return np.ones(len(self.y)) if self.fitted.weight_kind == "frequency" else self.weight

    @cached_property
    def repeats(self) -> Array:
        """The number of observations that each row stands for."""
        return self.weight / self.precision

    def _vanished(self, block: Block, parts: Sequence[int]) -> Mask:
        """Mark the rows with no events whose mean some parts send to zero."""
        fitted = self.fitted
        design = block.design.load()
        gone = np.zeros(design.n_rows, bool)
        for k in parts:
            gone |= diverging_rows(fitted, design, k)
        if not gone.any():
            return gone
        log_mean = fitted.family.log_mean(
            fitted.predictors(design, block.offset, block.zero_offset)
        )
        return gone & (block.counts.y == 0) & (log_mean < -15)

    @cached_property
    def finite(self) -> Mask:
        """Which rows are not separated."""
        if (absorbed := self.fitted.absorbed) is not None:
            is_empty = np.concatenate(self.rows.each(lambda b: absorbed.in_empty_level(b.design)))
            has_sunk = (self.y == 0) & (self.etas[0] < 1 - FAR)
            return ~(is_empty | (has_sunk & bool(self.fitted.parts[0].n_separated)))
        parts = range(len(self.fitted.parts))
        return ~np.concatenate(self.rows.each(lambda block: self._vanished(block, parts)))

    @cached_property
    def objective(self) -> Objective:
        """The likelihood that the fit maximised, on the rows that were not set aside."""
        fitted = self.fitted
        parts = [k for k, part in enumerate(fitted.specified.parts) if part.zeros_go]
        rows = self.rows.where(lambda block: ~self._vanished(block, parts))
        return Objective(rows, fitted.model, fitted.penalty)

    @property
    def specification(self) -> Specification:
        """The model that was fitted."""
        fitted = self.fitted
        theta = fitted.theta if fitted.specified.has_theta and not fitted.theta_estimated else None
        terms = (part.terms for part in fitted.parts)
        return Specification.of(
            fitted.specified,
            *terms,
            theta=theta,
            penalty=fitted.penalty,
            effects=self._effect_terms,
        )

    @cached_property
    def monotone(self) -> list[Monotone]:
        """The constraints, which a refit obeys too."""
        model = self.wrapping.model
        schema = model._fitted().schema
        directions = read_directions(model.monotonic_cst, schema.header)
        return constraints_of(schema, self._chunk, directions)

    @property
    def _effect_terms(self) -> EffectTerms:
        return EffectTerms.of(self.fitted.schema, self.wrapping.model.quadrature)

    @property
    def control(self) -> Control:
        """Settings for a refit; it reports through `say`, not step by step."""
        return Control(
            max_iter=max(self.wrapping.model.max_iter, 100),
            repeated=self.fitted.weight_kind == "frequency",
        )

    def say(self, message: str) -> None:
        """Report progress, if the estimator is verbose."""
        self.wrapping.model._control().say(message)

    def refit(self, family: Family) -> Fit:
        """Fit the count part's terms alone, under the same penalty, with another family."""
        if family not in self._refits:
            fitted = self.fitted
            specification = Specification.of(family, fitted.parts[0].terms, penalty=fitted.penalty)
            specification = replace(
                specification, effects=self._effect_terms.of_part(0), monotone=self.monotone
            )
            with all_cores(self.large):
                self._refits[family] = fit_model(specification, self.rows, self.control)
        return self._refits[family]

    @property
    def quadratic_theta(self) -> float:
        """Theta in a quadratic negative binomial of the count part's terms."""
        fitted = self.fitted
        family = NegativeBinomial()
        own = fitted.specified == family and fitted.model.is_glm
        return fitted.theta if own else self.refit(family).theta

    def as_poisson(self) -> Fitted:
        """Return the fit with the estimates of a Poisson model of the count part's terms."""
        fitted = self.fitted
        if np.isinf(fitted.theta) and not (fitted.model.theta_has_terms or fitted.absorbed):
            return fitted
        fit = self.refit(Poisson())
        smoothing = fit.marginal.smoothing.tolist() if fit.marginal else []
        parts = (with_constant(fit.parts[0]),)
        return replace(fitted, specified=Poisson(), theta=np.inf, parts=parts, smoothing=smoothing)

    def hat_of(self, fitted: Fitted) -> tuple[Hat, MemoryRows]:
        """Return a fit's hat matrix, and the rows that it is for: those that are `finite`."""
        effects, curves, layout = fitted.effects, fitted.schema.curves, self.rows.layout
        blocks = []
        for block, span in zip(self.rows.blocks, self.rows.spans, strict=True):
            block = block if self.finite[span].all() else block.take(self.finite[span])
            if effects and block.design.n_rows:
                block = with_added(
                    block,
                    [effects.known(block.design, k) for k in range(effects.n_parts)],
                    fitted.family,
                )
            blocks.append(block)
        objective = Objective(rows := MemoryRows(layout, blocks), fitted.model, fitted.penalty)
        if curves and not len(fitted.smoothing):  # A saved model may lack it, but has this.
            hat = Hat.of(objective, fitted.params, 0.0, effects)
            own = slice(0, len(hat.inverse))
            return replace(hat, inverse=fitted.covariance.part(own).matrix / fitted.scale), rows
        size = fitted.model.spans[max([0, *(each.part for each in curves)])].stop
        penalties = Penalties(curves, fitted.model.bases, size)
        precision = penalties.precision(np.array(fitted.smoothing))
        return Hat.of(objective, fitted.params, precision, effects).holding(fitted.parts[0]), rows

    def leverages(self, fitted: Fitted) -> Array:
        """Return the leverage of each observation that a row stands for."""
        hat, rows = self.hat_of(fitted)
        leverages = np.zeros(len(self.y))
        leverages[self.finite] = np.concatenate(rows.each(hat.leverages))
        return np.clip(leverages / self.repeats, 0.0, 1.0)

    def mean_under(self, coef: Array) -> Array:
        """Return the means that other coefficients give."""
        etas = self.rows.each(lambda block: block.design.load().dot(coef) + block.offset)
        return np.exp(np.concatenate(etas))

    def table(self, X: Data) -> Table:
        """Read the columns that reach the regressor, from rows like those of ``X``."""
        schema = self.fitted.schema
        table = schema.read(self.wrapping.inner(X)[0], {})
        return schema.missing().mark(table)

    def design(self, X: Data) -> Design:
        """Encode some rows like those of ``X``, without checking their values."""
        return self.fitted.schema.encode(self.table(X))

    def _column_offsets(self, table: Table) -> dict[str, Array]:
        """Return the offsets that come from a formula, or from columns that have terms too."""
        schema = self.fitted.schema
        roles = {
            role: table.positions[name]
            for role, name in schema.roles.items()
            if role in ("exposure", "offset") and name in schema.predictors
        }
        chunk = schema.offsets.add_to(Chunk.read(table, roles, dict.fromkeys(roles)))
        chunk.faults([]).raise_first()
        return chunk.vectors | {"offset": log_exposure(chunk.vectors, slice(None), table.n_rows)}

    @cached_property
    def _given_offset(self) -> Array:
        """The rest of the offset, which no change of a predictor moves."""
        return self.offset - self._column_offsets(self.table(self.X))["offset"]

    def _checked(self, table: Table) -> Design:
        schema = self.fitted.schema
        faults = Faults(table.n_rows)
        faults.check_columns(table, [table.positions[name] for name in schema.predictors])
        faults.raise_first()
        values = Values(table)
        design = schema.design(values)
        for factor in schema.factors if schema.handle_unknown != "average" else ():
            values.check_levels(factor, "error")
        return design

    def checked_design(self, X: Data) -> Design:
        """Encode any number of rows like those of ``X``, and raise for bad values."""
        return self._checked(self.table(X))

    def encode(self, X: Data) -> NewRows:
        """Encode an altered copy of ``X``, with the training exposure, and in new groups."""
        table = self.table(X)
        design = self._checked(table)
        own = self._column_offsets(table)
        offset = self._given_offset + own["offset"] if own["offset"].any() else self._given_offset
        return NewRows(self.fitted.effects.in_population(design), offset, own.get("zero_offset"))

    def by_row(self, columns: dict[str, Array]) -> pd.DataFrame:
        """Put row-wise results under X's index, with NaN for the rows that were left out."""
        at: Indices | slice = slice(None) if self.kept is None else np.flatnonzero(self.kept)
        values = np.full((len(columns), len(self.index)), np.nan)
        values[:, at] = list(columns.values())
        return pd.DataFrame(values.T, self.index, list(columns))

    @cached_property
    def sample_design(self) -> SampleDesign | None:
        """How the rows were drawn, if they are a survey's."""
        if self.fitted.weight_kind != "survey":
            return None
        if (
            absent := (self.fitted.schema.roles.keys() & set(LABEL_ROLES))
            - self._chunk.roles.keys()
        ):
            raise ValueError(f"This needs the {min(absent)} column in X, as fit had it.")
        return SampleDesign.of(self._chunk)

    def refuse_survey(self, what: str) -> None:
        """Raise if a test would take a survey's rows for independent draws from the model."""
        if self.fitted.weight_kind == "survey":
            raise ValueError(
                f"{what} has no design-based form. A survey's errors do not rest on the model's "
                "variance, so they need no such check."
            )

    def need_distribution(self, what: str) -> None:
        """Raise unless each count has a probability."""
        if self.fitted.is_quasi:
            raise ValueError(
                f"{what} needs a distribution, and a quasi-Poisson model has only a mean and a "
                "variance. NegBinRegressor(variance='linear'), which is NB1, has both."
            )
        if (self.y % 1).any():
            raise ValueError(f"{what} needs whole counts, and y has fractions.")

    def at_adjusted_theta(self) -> tuple[Objective, Array]:
        """Return the likelihood and its maximum, at the theta of a small sample's errors if any."""
        fitted = self.fitted
        if not fitted.small_sample or np.isnan(theta := fitted.small_sample.theta):
            return self.objective, fitted.params
        bases = fitted.model.bases[: len(fitted.specified.parts) - 1]
        objective = replace(self.objective, model=Model.holding(fitted.specified, bases, theta))
        start = fitted.params[: objective.model.n_coef]
        return objective, maximise(objective, start, self.control).params

    def count_family(self, what: str, reason: str) -> CountFamily:
        """Return the family, or raise for a zero-inflated or hurdle model."""
        if not isinstance(self.fitted.family, CountFamily):
            raise ValueError(f"{what} does not apply to a model with a zero part: {reason}.")
        return self.fitted.family


def _not_training(cause: str) -> ValueError:
    return ValueError(
        f"These are not the training data: {cause}. Other rows would give wrong intervals and "
        "tests, so pass exactly what fit was given."
    )
