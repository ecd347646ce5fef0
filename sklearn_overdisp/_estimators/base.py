"""What every estimator does: read the data, keep the fit, predict and score."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from .._auto.selection import Selection
from .._backends.threads import all_cores
from .._data.columns import Labelled, in_memory, is_dask
from .._data.frames import as_columns, header_of, named_columns
from .._data.headers import Header
from .._data.missing import POLICIES
from .._data.scan import CLUSTER_ROLES, Chunk
from .._data.sources import Amend, MemorySource, Source
from .._data.weights import WEIGHT_KINDS
from .._families.family import Family
from .._fitting.driver import fit_model
from .._fitting.result import Fit
from .._fitting.specification import EffectTerms, Specification
from .._formula.formula import Amendment, formula_of_columns, read_formula
from .._formula.offsets import Offsets
from .._inference.conclude import conclude
from .._inference.covariance.covariance import CLUSTERED, COV_TYPES, term_covariance
from .._inference.fitted import Fitted, NewRows
from .._inference.no_events import fit_without_events
from .._inference.prediction import new_counts, predictions
from .._inference.prediction.scores import chunk_deviances
from .._inference.prediction.totals import Summands
from .._inference.tests.exponent import check_exponents
from .._inference.tests.results import check_choice
from .._optimize.convergence import Control
from .._optimize.penalties import ElasticNet
from .._reporting.explain import problems
from .._reporting.rating.tariff import Tariff
from .._reporting.summary import criteria
from .._terms.learning import Settings
from .._terms.monotone import read_directions
from .._terms.schema import Schema
from .._terms.training import Training, prepare
from .._typing import Array, Data
from .._warnings import DataWarning, warn
from .positional import lines_up, refuse_misreading
from .refusals import Request, check_nested, refuse_combinations, refuse_with_monotone
from .reporting import ReportingMixin
from .saved import SavedMixin
from .totals import total_table

_BOOLEANS = bool, np.bool_
_MANY_ENTRIES = 20_000
_MOST_NODES = 100
_MODEL_BASED = "model", "asymptotic"


def check_number(name: str, value: Any, low: float, high: float, kind: type = Real) -> None:
    """Raise a ValueError unless a parameter is a number in a closed range."""
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:  # type: ignore[operator]
        what = "an integer" if kind is Integral else "a number"
        span = f"from {low:g} to {high:g}" if high < 1e300 else f"of at least {low:g}"
        raise ValueError(f"{name} must be {what} {span}, not {value!r}.")


def forget_fit(estimator: Any) -> None:
    """Remove everything that a fit left on an estimator."""
    for name in list(vars(estimator)):
        if name == "_fit" or (name.endswith("_") and not name.startswith("_")):
            del vars(estimator)[name]


def is_large(X: Data) -> bool:
    """Tell whether X is worth taking the cores from BLAS for.

    That pays well before there are blocks to share out: NumPy and SciPy each have their own BLAS,
    whose waiting threads slow the other's several times over.
    """
    if is_dask(X):
        return True
    shape: Any = getattr(X.X if isinstance(X, Labelled) else X, "shape", ())
    return len(shape) == 2 and shape[0] * shape[1] > _MANY_ENTRIES


def is_large_model(schema: Schema, n_rows: int) -> bool:
    """Tell whether the terms make a fit worth that, however small X is."""
    layout = schema.layout
    width = layout.n_numeric + sum(layout.sizes) / 10  # A level costs far less than a column.
    return n_rows * width > _MANY_ENTRIES or schema.is_latent


class CountModel(SavedMixin, ReportingMixin, RegressorMixin, BaseEstimator, ABC):  # type: ignore[misc]
    """The base of all five regressors."""

    formula: str | None
    alpha: float
    l1_ratio: float
    exposure: str | int | None
    offset: str | int | None
    weight_kind: str
    reference: dict[Any, Any] | str | None
    monotonic_cst: Any
    neighbors: Any
    handle_missing: str
    handle_unknown: str
    cov_type: str
    cluster: Any
    strata: str | int | None
    quadrature: int | str
    fit_intercept: bool
    max_iter: int
    tol: float
    warm_start: bool
    verbose: int

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.handle_missing != "error"
        tags.target_tags.positive_only = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return "_fit" in vars(self)

    def _fitted(self) -> Fitted:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        return self._fit

    @property
    def coef_(self) -> Array:
        """The coefficients, which `coef_names_` names."""
        schema = self._fitted().schema
        refuse_misreading(partial(lines_up, schema))
        return vars(self)["coef_"]

    @coef_.setter
    def coef_(self, value: Array) -> None:
        self.__dict__["coef_"] = value

    def _check_parameters(self) -> None:
        check_choice("weight_kind", self.weight_kind, WEIGHT_KINDS)
        check_choice("handle_unknown", self.handle_unknown, ("warn", "average", "error"))
        check_choice("handle_missing", self.handle_missing, POLICIES)
        check_choice("cov_type", self.cov_type, COV_TYPES)
        check_number("alpha", self.alpha, 0, 1e300)
        check_number("l1_ratio", self.l1_ratio, 0, 1)
        check_number("max_iter", self.max_iter, 1, np.inf, Integral)
        if not (isinstance(self.quadrature, str) and self.quadrature == "auto"):
            check_number("quadrature, if not 'auto',", self.quadrature, 1, _MOST_NODES, Integral)
        check_number("tol", self.tol, 0, 1e300)
        for name in ("fit_intercept", "warm_start"):
            if not isinstance(getattr(self, name), _BOOLEANS):
                raise ValueError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        if not isinstance(self.formula, str | None):
            raise ValueError(f"formula must be text, such as 'y ~ a * b', not {self.formula!r}.")
        if not (isinstance(self.reference, dict | None) or str(self.reference) == "largest"):
            raise ValueError(
                f"reference must be a dict of column: level, or 'largest', not {self.reference!r}."
            )
        if (self.cov_type in CLUSTERED) != (self.cluster is not None):
            raise ValueError(
                "cov_type='cluster' (or 'CR1') and cluster= go together: the first asks for "
                "clustered errors, and the second names the column of X that holds the clusters."
            )

    def _source(
        self, X: Data, keys: dict[str, Any], given: dict[str, Data], amend: Amend
    ) -> Source:
        return MemorySource(X, keys, given, amend)

    def _cluster_keys(self) -> dict[str, Any]:
        keys = self.cluster if isinstance(self.cluster, list | tuple) else [self.cluster]
        if not 0 < len(keys) <= len(CLUSTER_ROLES):
            raise ValueError(f"cluster names one column, or two in a list, not {self.cluster!r}.")
        roles = dict(zip(CLUSTER_ROLES, keys, strict=False)) | {"strata": self.strata}
        return {role: key for role, key in roles.items() if key is not None}

    @property
    def _is_survey(self) -> bool:
        return self.weight_kind == "survey" or self.strata is not None

    def _check_survey(self, on_dask: bool, is_weighted: bool) -> None:
        if self.weight_kind != "survey" and (is_weighted or self.weight_kind != "auto"):
            raise ValueError("strata belong to a survey. Set weight_kind='survey' too.")
        if on_dask:
            raise ValueError("A survey cannot be fitted on Dask. Call .compute() first.")
        is_by_row = self.cov_type.startswith("HC") and self.strata is None
        if (
            not (self.cov_type in (*_MODEL_BASED, *CLUSTERED) or is_by_row)
            or "second cluster" in self._cluster_keys()
        ):
            raise ValueError(
                "A survey's errors come from its design. Leave cov_type at 'model', or name one "
                "column of sampling units as cluster=, with cov_type='cluster' or 'CR1'."
            )

    def _theta_formula(self) -> str | None:
        return None

    def _prepare(self, X: Data, given: dict[str, Data], text: str | None = None) -> Training:
        keys = {"exposure": self.exposure, "offset": self.offset, **self._cluster_keys()}
        for role in ("y", "sample_weight"):
            if isinstance(given[role], str) or (role == "y" and given[role] is None):
                keys[role] = given[role]
                given = {**given, role: None}
        family = self._family()
        intercept = bool(self.fit_intercept)
        if self._is_survey:
            self._check_survey(
                is_dask(X), given["sample_weight"] is not None or "sample_weight" in keys
            )
        weight_kind = "survey" if self._is_survey else self.weight_kind
        formula = None
        if self.formula is not None:
            X = as_columns(X)
            formula = read_formula(
                text or self.formula, header_of(X), keys, intercept, family, self._theta_formula()
            )
            is_integrated = self.quadrature not in ("auto", 1)
            request = Request(
                family, self.cov_type, bool(self.alpha), self._is_survey, is_dask(X), is_integrated
            )
            refuse_combinations(formula, request)
            X = named_columns(X, {*formula.sources, *formula.roles.values()})
            keys = formula.roles
        if given["y"] is None and keys.get("y") is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        offsets = Offsets() if formula is None else formula.offsets
        terms = () if formula is None else formula.expressions
        source = self._source(X, keys, given, Amendment(self.handle_missing, offsets, terms))
        if formula is None:
            header = Header(source.head.table.names, source.head.table.named)
            roles = {role: header.names[j] for role, j in source.head.roles.items()}
            zero_features = getattr(self, "zero_features", None)
            formula = formula_of_columns(
                header, roles, intercept, family, zero_features, self._theta_formula()
            )
        directions = read_directions(self.monotonic_cst, formula.header)
        if directions:
            refuse_with_monotone(formula, family, bool(self.alpha and self.l1_ratio), is_dask(X))
        training = prepare(
            source,
            formula,
            weight_kind,
            Settings(
                self.reference, self.handle_unknown, self.handle_missing, directions, self.neighbors
            ),
        )
        if any(offsets):
            zero_is_exposed = any(part.exposed for part in family.parts[1:])
            offsets.refuse_repeats(source, zero_is_exposed, training.weight_kind)
        return training

    def _control(self, weight_kind: str = "prior") -> Control:
        def report(message: str) -> None:
            print(f"[{type(self).__name__}] {message}", flush=True)

        repeated = weight_kind == "frequency"
        return Control(self.tol, self.max_iter, report if self.verbose else None, repeated=repeated)

    @abstractmethod
    def _family(self) -> Family:
        """Return the family that the parameters ask for."""

    def _given_theta(self) -> float | None:
        return None

    def _specification(self, training: Training) -> Specification:
        """Say what the parameters ask for, in terms of the schema's slots."""
        schema = training.schema
        specification = Specification.of(
            self._family(),
            *map(schema.slots, schema.parts),
            theta=self._given_theta(),
            penalty=ElasticNet(float(self.alpha), float(self.l1_ratio)),
            effects=EffectTerms.of(schema, self.quadrature),
        )
        return (
            replace(specification, monotone=training.monotone)
            if training.directions
            else specification
        )

    def _solve(self, training: Training, earlier: Fitted | None) -> Fitted:
        """Fit the model, from an earlier fit if that can serve as a start."""
        specification = self._specification(training)
        specification.check_size(robust=self.cov_type not in _MODEL_BASED or self._is_survey)
        if self.cov_type in CLUSTERED:
            check_nested(training)
        if not training.has_events:
            return fit_without_events(training, specification)
        start = None
        if earlier and not training.directions:  # A start would have to obey the constraints.
            start = earlier.as_start(training.schema, specification)
        fit = fit_model(specification, training.rows, self._control(training.weight_kind), start)
        return self._conclude(training, fit)

    def _conclude(self, training: Training, fit: Fit) -> Fitted:
        return conclude(training, fit, self.cov_type, getattr(self, "lags", None))

    def fit(
        self,
        X: Data,
        y: Data = None,
        sample_weight: Data = None,
        *,
        exposure: Data = None,
        offset: Data = None,
    ) -> Self:
        """Fit the model by maximum likelihood.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The predictors, and the columns that ``exposure``, ``offset`` and ``cluster`` name.
            Text, categorical and boolean columns are factors.
        y : array-like of shape (n_samples,) or str, default=None
            The counts, or the name of the column of X that holds them. By default, the left side
            of the formula.
        sample_weight : array-like of shape (n_samples,) or str, default=None
            Weights, read as ``weight_kind`` says, or the name of their column.
        exposure, offset : array-like of shape (n_samples,), default=None
            Each row's exposure, or its logarithm. `predict` will then need it too, so for
            cross-validation name a column of X instead.

        Returns
        -------
        self
            The fitted estimator. If the fit raises, the estimator is left unfitted.
        """
        warm = isinstance(self.warm_start, _BOOLEANS) and self.warm_start
        earlier = self._fitted() if warm and self.__sklearn_is_fitted__() else None
        forget_fit(self)
        self._check_parameters()
        given = {"y": y, "sample_weight": sample_weight, "exposure": exposure, "offset": offset}
        with all_cores(is_large(X)):
            training = self._prepare(X, given)
            is_auto = training.formula.parts["mean"].auto is not None
            with all_cores(is_auto or is_large_model(training.schema, training.rows.n_rows)):
                if is_auto:
                    control = self._control(training.weight_kind)
                    selection = Selection(training, partial(self._prepare, X, given), control)
                    training = selection.choose()
                fitted = self._solve(training, earlier)
                fitted = selection.marked(fitted) if is_auto else fitted
                check_exponents(training, self.weight_kind, fitted.parts[0].coef)
        for message, category in problems(fitted):
            warn(message, category)
        return self._keep(fitted, X)

    def _keep(self, fitted: Fitted, X: Data) -> Self:
        attributes = self._attributes(fitted)
        names, named = fitted.schema.header
        attributes["n_features_in_"] = len(names)
        if named and not isinstance(X, Labelled):
            attributes["feature_names_in_"] = np.array(names, dtype=object)
        self.__dict__.update(attributes)
        self._fit = fitted
        return self

    def _attributes(self, fitted: Fitted) -> dict[str, Any]:
        loglike, aic, bic = criteria(fitted)
        return {
            **part_attributes(fitted, 0),
            "dispersion_": fitted.dispersion,
            "theta_": fitted.theta,
            "theta_bse_": fitted.theta_bse,
            "deviance_": fitted.deviance,
            "null_deviance_": fitted.null_deviance,
            "pearson_chi2_": fitted.pearson_chi2,
            "df_resid_": fitted.df_resid,
            "loglike_": loglike,
            "aic_": aic,
            "bic_": bic,
            "n_iter_": fitted.n_iter,
            "converged_": fitted.converged,
            "weight_kind_": fitted.weight_kind,
            "formula_": fitted.formula,
        }

    def _chunk(self, X: Data, given: dict[str, Data]) -> tuple[Fitted, Chunk]:
        fitted = self._fitted()
        table = fitted.schema.read(X, given, self)
        return fitted, predictions.read_chunk(fitted, table, given)

    def _read(self, X: Data, given: dict[str, Data]) -> tuple[Fitted, Chunk]:
        fitted, chunk = self._chunk(X, given)
        predictions.find_faults(fitted, chunk).raise_first()
        return fitted, chunk

    def _rows(
        self, X: Data, given: dict[str, Data], counts: bool = False
    ) -> tuple[Fitted, NewRows]:
        fitted, chunk = self._read(X, given)
        return fitted, predictions.new_rows(fitted, chunk, counts)

    def _summands(
        self, given: dict[str, Data], counts: bool, X: Data, weight: Data
    ) -> tuple[Fitted, Summands]:
        fitted, chunk = self._read(X, given | {"sample_weight": weight})
        rows = predictions.new_rows(fitted, chunk, counts)
        repeats = chunk.vectors.get("sample_weight", np.ones(chunk.table.n_rows))
        return fitted, Summands(rows, repeats, np.zeros(len(repeats), np.intp))

    def _mean(self, X: Data, given: dict[str, Data]) -> Data:
        with all_cores(is_large(X)):
            return predictions.predict(*self._chunk(X, given))

    def _score(self, X: Data, given: dict[str, Data]) -> float:
        return chunk_deviances(*self._read(X, given)).explained()

    def predict(self, X: Data, *, exposure: Data = None, offset: Data = None) -> Data:
        """Predict the expected counts.

        It warns where a column outside its training range makes a rate absurd, and where the
        training rows do not determine a prediction.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The same columns as in `fit`.
        exposure, offset : array-like of shape (n_samples,), default=None
            Needed if `fit` was given one. After a fit with the exposure as ``sample_weight``,
            the predictions are counts with one and rates without.

        Returns
        -------
        ndarray of shape (n_samples,)
            The expected counts; a lazy collection if X is Dask's.
        """
        return self._mean(X, {"exposure": exposure, "offset": offset})

    def predict_rate(self, X: Data) -> Data:
        """Predict the expected counts at an exposure of 1 and an offset of 0.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The same columns as in `fit`, with or without the exposure's.

        Returns
        -------
        ndarray of shape (n_samples,)
            The rates; a lazy collection if X is Dask's.
        """
        return self._mean(X, {})

    def predict_terms(self, X: Data) -> pd.DataFrame:
        """Split each row's log rate by term, to say why it has its rate.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            As in `predict_rate`.

        Returns
        -------
        DataFrame
            The logarithms of the row's relativities, with the names of `rating_table`'s terms. They
            add up to the log of `predict` over the exposure. A model with a zero part has none.
        """
        return self._terms(X, X, {})

    def _terms(self, given: Data, X: Data, vectors: dict[str, Data]) -> pd.DataFrame:
        """Return `predict_terms`, given a wrapper's X, its steps' output and its offset."""
        tariff = Tariff(self._fitted(), {})
        fitted, chunk = self._read(in_memory(X), {})
        table = chunk.table
        rows = predictions.new_rows(fitted, chunk)
        shares = tariff.by_rater(table, rows)
        if tariff.has_fixed_column:
            name = fitted.schema.roles.get("offset")
            at = {"offset": table.positions[name]} if name in table.positions else {}
            own = Chunk.read(table, at, {"offset": vectors.get("offset")}).vectors
            shares |= {f"offset({fitted.given['offset']})": each for each in own.values()}
        values = rows.blanked(np.column_stack(list(shares.values())))
        return pd.DataFrame(
            values, given.index if isinstance(given, pd.DataFrame) else None, list(shares)
        )

    def score(
        self,
        X: Data,
        y: Data = None,
        sample_weight: Data = None,
        *,
        exposure: Data = None,
        offset: Data = None,
    ) -> float:
        """Return D², the share of the Poisson deviance that the model explains.

        It is scikit-learn's ``d2_tweedie_score(y, predict(X), power=1)``, so any two models of one
        y compare. Its baseline is the mean of y, which knows nothing of the exposure: where
        exposures differ widely, every model that has them scores near 1. Scores of counts do not
        compare with scores of rates.

        Parameters
        ----------
        X, y, sample_weight, exposure, offset
            As in `fit`.

        Returns
        -------
        float
            1 for a perfect fit, 0 for the baseline, and less for worse. It is 0 too where the
            baseline itself is perfect, as for a single row.
        """
        y = self._fitted().schema.response if y is None else y
        if y is None:
            raise ValueError("score requires y to be passed, but the target y is None.")
        given = {"y": y, "sample_weight": sample_weight, "exposure": exposure, "offset": offset}
        return self._score(X, given)

    def predict_interval(
        self,
        X: Data,
        kind: str = "mean",
        confidence: float = 0.95,
        *,
        exposure: Data = None,
        offset: Data = None,
    ) -> Array:
        """Predict intervals for the expected counts, or for new counts.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            As in `predict`.
        kind : {"mean", "count"}, default="mean"
            "mean" gives Wald intervals on the log scale, which are NaN under a penalty. "count"
            gives quantiles of a negative binomial whose variance is the model's plus that of the
            estimated mean. For quasi-Poisson that is an approximation, and a rounded gamma
            distribution stands in if the variance is below the mean. Zero-inflated and hurdle
            models use their own distribution at the estimates. Both kinds are NaN where the
            estimated mean has no standard error, as for a separated level.
        confidence : float, default=0.95
            The coverage. Counts are whole, so their intervals cover at least about this much.
        exposure, offset : array-like of shape (n_samples,), default=None
            As in `predict`.

        Returns
        -------
        ndarray of shape (n_samples, 2)
            The lower and upper limits.
        """
        check_choice("kind", kind, ("mean", "count"))
        fitted, rows = self._rows(X, {"exposure": exposure, "offset": offset}, kind == "count")
        if fitted.effects.note:
            warn(fitted.effects.note, DataWarning)
        interval = new_counts.count_interval if kind == "count" else new_counts.mean_interval
        return rows.blanked(interval(fitted, rows, confidence))

    def predict_total(
        self,
        X: Data,
        kind: str = "mean",
        confidence: float = 0.95,
        *,
        by: Any = None,
        versus: Data = None,
        ratio: bool = False,
        sample_weight: Data = None,
        exposure: Data = None,
        offset: Data = None,
    ) -> pd.DataFrame:
        """Predict the sum of some rows' counts, such as a year's deaths, with an interval.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            As in `predict`. Under HAC errors, its rows are consecutive times.
        kind : {"mean", "count"}, default="mean"
            "mean" is for the expected total, and allows for the error in the estimates, which the
            rows share. "count" is for the total that will be observed. It adds the counts' own
            variation, and the effect that the rows of each new group share.
        confidence : float, default=0.95
            The coverage of the intervals.
        by : str, int, array-like or list of them, default=None
            A column of X, or a label for each row, for a total in each subgroup.
        versus : array-like, sparse matrix or data frame, default=None
            Other rows, such as ``X.assign(treated=False)``, whose expected total is subtracted.
            They fall into subgroups by their own values, unless they are X with nothing changed
            but the column ``by``, or ``by`` has labels. Then they are divided as X is.
        ratio : bool, default=False
            Whether to divide by that total instead.
        sample_weight : array-like of shape (n_samples,) or str, default=None
            How often each row counts, or the name of that column.
        exposure, offset : array-like of shape (n_samples,), default=None
            As in `predict`. With ``versus``, they have to be columns.

        Returns
        -------
        DataFrame
            With ``total``, ``ci_lower``, ``ci_upper`` and ``std_err``, and a row for each subgroup.
            Where an interval is NaN, ``attrs["note"]`` says why.
        """
        if versus is not None and not (exposure is None and offset is None):
            raise ValueError(
                "With versus, each set of rows needs its own exposure. Keep it as a column of X, "
                "and set exposure='<column>' on the estimator."
            )
        read = partial(self._summands, {"exposure": exposure, "offset": offset}, kind == "count")
        columns = self._fitted().schema.header.names
        return total_table(read, columns, X, kind, confidence, by, versus, ratio, sample_weight)

    def predict_distribution(self, X: Data, *, exposure: Data = None, offset: Data = None) -> Any:
        """Predict the distribution of each row's count. Quasi-Poisson has none, and raises.

        Parameters
        ----------
        X, exposure, offset
            As in `predict`.

        Returns
        -------
        frozen scipy.stats distribution
            With one set of parameters for each row, and ``pmf``, ``cdf``, ``ppf`` and so on.
        """
        fitted, rows = self._rows(X, {"exposure": exposure, "offset": offset}, True)
        return new_counts.distribution(fitted, [rows.blanked(eta) for eta in fitted.etas(rows)])

    def predict_quantile(
        self, X: Data, quantiles: Any, *, exposure: Data = None, offset: Data = None
    ) -> Array:
        """Predict quantiles of each row's count, from `predict_distribution`.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            As in `predict`.
        quantiles : float or array-like of shape (n_quantiles,)
            Probabilities between 0 and 1, such as ``[0.1, 0.5, 0.9]``.
        exposure, offset : array-like of shape (n_samples,), default=None
            As in `predict`.

        Returns
        -------
        ndarray of shape (n_samples, n_quantiles), or (n_samples,) for a float
            The least counts at which the distribution function reaches those probabilities.
        """
        chances = np.asarray(quantiles)
        numbers = chances.dtype.kind in "fiu" and chances.ndim < 2 and chances.size
        if not (numbers and ((chances > 0) & (chances < 1)).all()):
            raise ValueError(
                f"quantiles must lie between 0 and 1, as [0.1, 0.9] do, not {quantiles!r}."
            )
        fitted, rows = self._rows(X, {"exposure": exposure, "offset": offset}, True)
        return new_counts.quantiles(fitted, list(map(rows.blanked, fitted.etas(rows))), chances)

    def sample(
        self,
        X: Data,
        n_samples: int | None = None,
        random_state: Any = None,
        *,
        exposure: Data = None,
        offset: Data = None,
    ) -> Any:
        """Draw counts from `predict_distribution`.

        In each draw, the rows of a group that the fit did not see share one random effect.
        The draws hold the estimates fixed, so their sums vary too little. For an interval of a sum,
        use `predict_total`.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_rows, n_features)
            As in `predict`.
        n_samples : int, default=None
            The number of draws for each row; None for one.
        random_state : int, RandomState or Generator, default=None
            The seed.
        exposure, offset : array-like of shape (n_rows,), default=None
            As in `predict`.

        Returns
        -------
        ndarray of shape (n_rows,) or (n_rows, n_samples)
            The counts.
        """
        if n_samples is not None:
            check_number("n_samples", n_samples, 1, np.inf, Integral)
        if not isinstance(random_state, np.random.Generator):
            random_state = check_random_state(random_state)
        fitted, rows = self._rows(X, {"exposure": exposure, "offset": offset}, True)
        draws = rows.blanked(new_counts.sample(fitted, rows, n_samples or 1, random_state))
        return draws[:, 0] if n_samples is None else draws


def part_attributes(fitted: Fitted, k: int) -> dict[str, Any]:
    """Return the public attributes that describe one linear predictor."""
    part = fitted.parts[k]
    covariance = term_covariance(part, fitted.textbook.part_covariance(k))
    terms = fitted.shown(k)
    if len(terms) < len(part.terms):
        covariance = covariance[: len(terms), : len(terms)]  # Smooths come last.
    errors = np.sqrt(covariance.diagonal())
    first = int(terms[:1].tolist() == [0])
    return {
        "coef_": part.coef[terms[first:]],
        "bse_": errors[first:],
        "coef_names_": np.array(fitted.schema.names_in(terms[first:].tolist()), dtype=object),
        "intercept_": 0.0 if part.effects.has_constant else float(part.coef[0]),
        "intercept_bse_": float(errors[0]) if first else np.nan,
        "covariance_": covariance,
    }
