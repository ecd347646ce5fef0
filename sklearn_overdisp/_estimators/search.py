"""Choose a penalty by cross-validation along warm-started paths."""

import inspect
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse, stats
from sklearn import config_context
from sklearn.base import BaseEstimator, MetaEstimatorMixin, RegressorMixin, clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import check_scoring, get_scorer
from sklearn.model_selection import check_cv
from sklearn.utils import get_tags
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping
from sklearn.utils.validation import check_is_fitted

from .._backends.threads import all_cores
from .._data.columns import Labelled, is_frame
from .._data.frames import as_matrix, column_of, header_of, select
from .._data.headers import find_column
from .._fitting.estimates import Estimates
from .._fitting.path.penalty_path import follow_path, strongest_penalty
from .._inference.conclude import with_averages
from .._inference.prediction.predictions import new_rows
from .._inference.prediction.scores import Deviances
from .._inference.tests.results import check_choice
from .._optimize.model import linear_predictors
from .._optimize.newton import Solution
from .._optimize.penalties import ElasticNet
from .._terms.training import Training
from .._typing import Array, Data, Indices
from .._warnings import DataWarning, counted, listing, warn
from .base import CountModel, check_number, forget_fit, is_large
from .forwarding import ForwardingMixin, forwarded
from .path import listed_alphas
from .refusals import refuse_latent
from .requests import WEIGHT, requested, routed
from .saved import SavedMixin
from .two_part import TwoPartModel

# The first and last alpha, as shares of the one at which a lasso of that l1_ratio keeps nothing.
_LASSO_RANGE = 1.0, 1e-3
_RIDGE_RANGE = 1e2, 1e-4


class WithExposure(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """A fitted model with the exposure of some held-out rows, which a scorer cannot pass on."""

    def __init__(self, model: Any, vectors: dict[str, Data]) -> None:
        self.model, self.vectors = model, vectors

    def __getattr__(self, name: str) -> Any:
        if name != "model" and not name.startswith("__"):
            return getattr(self.model, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def score(self, X: Data, y: Data, sample_weight: Data = None) -> float:
        """Return the Poisson D²."""
        return float(self.model.score(X, y, sample_weight, **self.vectors))

    def predict(self, X: Data) -> Any:
        """Predict the expected counts."""
        return self.model.predict(X, **self.vectors)

    def predict_distribution(self, X: Data) -> Any:
        """Predict their distribution."""
        return self.model.predict_distribution(X, **self.vectors)


def _rows_of(values: Data, rows: Indices) -> Data:
    """Select rows of X or of a vector. A column's name, or None, stays as it is."""
    if isinstance(values, Labelled):
        return values._replace(X=_rows_of(values.X, rows))
    if values is None or np.isscalar(values):
        return values
    return (
        select(as_matrix(values), rows)
        if is_frame(values) or np.ndim(values) == 2 or sparse.issparse(values)
        else values.iloc[rows]
        if isinstance(values, pd.Series)
        else np.asarray(values)[rows]
    )


class PenaltySearchCV(
    SavedMixin,
    ForwardingMixin,
    MetaEstimatorMixin,  # type: ignore[misc]
    RegressorMixin,  # type: ignore[misc]
    BaseEstimator,  # type: ignore[misc]
):
    """Choose ``alpha`` and ``l1_ratio`` by cross-validation, as R's ``cv.glmnet`` does.

    Each fold follows a path from the strongest penalty to the weakest, which is much quicker than a
    grid search. The estimator is then refitted to all the rows. Its predictions, tables and fitted
    attributes can be read from this object.

    Parameters
    ----------
    estimator : estimator
        One of this package's five regressors. Its ``alpha`` is not used.
    alphas : int or array-like, default=100
        The penalties, or their number. A number of them are spaced evenly on a log scale, over
        three powers of ten down from the smallest that zeroes every coefficient. For ridge, which
        has no such alpha, they span six, from 100 times the lasso's.
    l1_ratios : list of float, default=None
        The values of ``l1_ratio`` to try. By default, the estimator's.
    cv : int, splitter or iterable, default=5
        As in scikit-learn.
    scoring : str or callable, default=None
        As in scikit-learn. By default, minus the mean Poisson deviance.
    rule : {"best", "1se"}, default="best"
        "1se" takes the strongest penalty whose score is within a standard error of the best.

    Attributes
    ----------
    alpha_, l1_ratio_, best_score_ : float
        The penalty that was chosen, and its mean score.
    best_params_ : dict
        That penalty, as ``alpha`` and ``l1_ratio``.
    best_index_ : int
        Its place in ``cv_results_``.
    n_splits_ : int
        The number of folds.
    best_estimator_ : estimator
        The estimator with that penalty, fitted to all the rows.
    cv_results_ : dict of ndarray
        As ``GridSearchCV``'s, without times, and with the standard errors in ``sem_test_score``.

    Examples
    --------
    >>> from sklearn_overdisp import NegBinRegressor, PenaltySearchCV
    >>> from sklearn_overdisp.datasets import make_count_data
    >>> lasso = NegBinRegressor(exposure="exposure", l1_ratio=1)
    >>> search = PenaltySearchCV(lasso, alphas=10).fit(*make_count_data())
    >>> search.alpha_ == search.best_estimator_.alpha
    True
    """

    def __init__(
        self,
        estimator: Any,
        *,
        alphas: Any = 100,
        l1_ratios: Any = None,
        cv: Any = 5,
        scoring: Any = None,
        rule: str = "best",
    ) -> None:
        self.estimator = estimator
        self.alphas = alphas
        self.l1_ratios = l1_ratios
        self.cv = cv
        self.scoring = scoring
        self.rule = rule

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        inner = get_tags(self.estimator)
        tags.input_tags, tags.target_tags = inner.input_tags, inner.target_tags
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return "best_estimator_" in vars(self)

    def _wrapped(self) -> Any:
        return vars(self).get("best_estimator_", self.estimator)

    @property
    def scorer_(self) -> Any:
        """What `score` calls: the scorer of ``scoring``, or else the estimator's own."""
        check_is_fitted(self)
        return check_scoring(self.estimator, self.scoring)

    def fit(
        self,
        X: Data,
        y: Data = None,
        sample_weight: Data = None,
        *,
        groups: Data = None,
        exposure: Data = None,
        offset: Data = None,
        **params: Any,
    ) -> Self:
        """Score every penalty in every fold, and refit with the one that the rule picks.

        Parameters
        ----------
        X, y, sample_weight, exposure, offset
            As in the estimator's ``fit``. The weights apply to the scores too.
        groups : array-like of shape (n_samples,), default=None
            For the splitter.
        **params
            With metadata routing, any of those under the names that the estimator, the scorer and
            the splitter request.

        Returns
        -------
        self
            The fitted search.
        """
        forget_fit(self)
        if not isinstance(self.estimator, CountModel):
            raise ValueError(
                f"PenaltySearchCV takes one of this package's five regressors, not a "
                f"{type(self.estimator).__name__}. Make it the last step of a pipeline, inside "
                "ExposureRegressor."
            )
        check_choice("rule", self.rule, ("best", "1se"))
        if isinstance(self.scoring, list | tuple | set | dict):
            raise ValueError("scoring must be one scorer, or its name.")
        listed = np.ravel([self.estimator.l1_ratio] if self.l1_ratios is None else self.l1_ratios)
        models = [clone(self.estimator).set_params(l1_ratio=each) for each in listed.tolist()]
        if not models:
            raise ValueError("l1_ratios must have at least one value.")
        for model in models:
            model._check_parameters()
        scorer = check_scoring(self.estimator, self.scoring)
        splitter = check_cv(self.cv)
        named = {WEIGHT: sample_weight, "groups": groups, "exposure": exposure, "offset": offset}
        metadata = self._metadata("fit", named, params)
        given = {"y": y} | {
            role: routed(self.estimator, "fit", metadata, role)
            for role in (WEIGHT, "exposure", "offset")
        }
        score_weight = routed(scorer, "score", metadata, WEIGHT)
        matrix = as_matrix(X.X if isinstance(X, Labelled) else X)
        with all_cores(is_large(X)):
            whole = models[0]._prepare(X, given)
            refuse_latent(whole, bool(listed.any()))
            grids = [self._grid(model, whole) for model in models]
            # Every fold reads the weights as the whole data does.
            models = [clone(model).set_params(weight_kind=whole.weight_kind) for model in models]
            counts = whole.schema.response if y is None else y
            if isinstance(counts, str):
                counts = column_of(matrix, find_column(counts, *header_of(X), "y"))
            splits = splitter.split(matrix, counts, routed(splitter, "split", metadata, "groups"))
            rows = np.arange(matrix.shape[0])  # A fold may also be a mask.
            folds = [(rows[np.asarray(train)], rows[np.asarray(test)]) for train, test in splits]
            if not folds:
                raise ValueError("cv has no splits.")
            scores = np.array(
                [
                    self._score_fold(models, grids, X, given, score_weight, k, fold)
                    for k, fold in enumerate(folds)
                ]
            )
        alphas = np.concatenate(grids)
        ratios = np.repeat(listed, list(map(len, grids)))
        mean = scores.mean(axis=0)
        if not np.isfinite(mean).any():
            raise ValueError("No penalty has a finite score in every fold.")
        with np.errstate(invalid="ignore"):
            deviation = scores.std(axis=0)
        error = deviation / np.sqrt(max(len(folds) - 1, 1))
        best = int(np.nanargmax(mean))
        if self.rule == "1se":
            best = int(np.argmax((mean >= mean[best] - error[best]) & (ratios == ratios[best])))
        results = {
            "param_alpha": alphas,
            "param_l1_ratio": ratios,
            "params": [
                {"alpha": a, "l1_ratio": r}
                for a, r in zip(alphas.tolist(), ratios.tolist(), strict=True)
            ],
            **{f"split{k}_test_score": each for k, each in enumerate(scores)},
            "mean_test_score": mean,
            "std_test_score": deviation,
            "sem_test_score": error,
            "rank_test_score": stats.rankdata(-np.nan_to_num(mean, nan=-np.inf), "min"),
        }
        chosen = clone(self.estimator).set_params(**results["params"][best])
        self.best_estimator_ = chosen.fit(X, **given)
        self.best_params_ = results["params"][best]
        self.best_index_ = best
        self.n_splits_ = len(folds)
        self.alpha_, self.l1_ratio_ = chosen.alpha, chosen.l1_ratio
        self.best_score_ = float(mean[best])
        self.cv_results_ = results
        return self

    def _metadata(
        self, method: str, named: dict[str, Any], params: dict[str, Any]
    ) -> dict[str, Any]:
        """Return all that a method was given besides X and y, and raise for what nothing takes."""
        if stray := params.keys() - requested(self, method, params):
            raise TypeError(f"{method} got {listing(stray)}, which nothing in the search requests.")
        return params | {name: values for name, values in named.items() if values is not None}

    def get_metadata_routing(self) -> Any:
        """Pass on the requests of the estimator, the scorer and the splitter.

        Requests that were set on the search itself take their place.

        Returns
        -------
        MetadataRouter or MetadataRequest
            The routing, for scikit-learn's use.
        """
        own = super().get_metadata_routing()
        if any(
            each is not None for method in (own.fit, own.score) for each in method.requests.values()
        ):
            return own
        router = MetadataRouter(owner=type(self).__name__)
        to_estimator = MethodMapping().add(caller="fit", callee="fit")
        router.add(estimator=self.estimator, method_mapping=to_estimator)
        to_scorer = (
            MethodMapping().add(caller="fit", callee="score").add(caller="score", callee="score")
        )
        router.add(scorer=check_scoring(self.estimator, self.scoring), method_mapping=to_scorer)
        to_splitter = MethodMapping().add(caller="fit", callee="split")
        return router.add(splitter=self.cv, method_mapping=to_splitter)

    def score(
        self,
        X: Data,
        y: Data = None,
        sample_weight: Data = None,
        *,
        exposure: Data = None,
        offset: Data = None,
        **params: Any,
    ) -> float:
        """Score the best estimator by ``scoring`` or, without one, by its own Poisson D².

        Parameters
        ----------
        X, y, sample_weight, exposure, offset, **params
            As in `fit`.

        Returns
        -------
        float
            The score; greater is better.
        """
        check_is_fitted(self)
        model = self.best_estimator_
        named = {WEIGHT: sample_weight, "exposure": exposure, "offset": offset}
        metadata = self._metadata("score", named, params)
        exposure, offset = (
            routed(model, "score", metadata, role) for role in ("exposure", "offset")
        )
        weight = routed(self.scorer_, "score", metadata, WEIGHT)
        if self.scoring is None:
            return float(model.score(X, y, weight, exposure=exposure, offset=offset))
        y = model._fitted().schema.response if y is None else y
        if y is None:
            raise ValueError("score requires y to be passed, but the target y is None.")
        given = {"y": y, WEIGHT: weight, "exposure": exposure, "offset": offset}
        return _HeldOut(model, X, given).score(model, self.scorer_)

    def _grid(self, model: CountModel, training: Training) -> Array:
        if np.ndim(self.alphas):
            return listed_alphas(self.alphas)
        check_number("alphas", self.alphas, 1, np.inf, Integral)
        penalty = ElasticNet(0.0, model.l1_ratio or 1.0)
        specification = replace(model._specification(training), penalty=penalty, monotone=())
        shares = np.geomspace(*(_LASSO_RANGE if model.l1_ratio else _RIDGE_RANGE), self.alphas)
        if not training.has_events:  # Every penalty predicts 0.
            return shares
        return np.asarray(strongest_penalty(specification, training.rows) * shares)

    def _score_fold(
        self,
        models: list[CountModel],
        grids: list[Array],
        X: Data,
        given: dict[str, Data],
        score_weight: Data,
        number: int,
        fold: tuple[Indices, Indices],
    ) -> list[float]:
        (X_train, train), (X_test, test) = (
            (_rows_of(X, rows), {role: _rows_of(each, rows) for role, each in given.items()})
            for rows in fold
        )
        training = models[0]._prepare(X_train, train)
        scores = []
        failed = 0
        test["y"] = training.schema.response if test["y"] is None else test["y"]
        test[WEIGHT] = _rows_of(score_weight, fold[1])
        scorer = check_scoring(self.estimator, self.scoring)
        if not training.has_events:  # Every penalty predicts 0.
            model = models[0]._keep(models[0]._solve(training, None), X_train)
            held_out = _HeldOut(model, X_test, test)
            scorer = scorer if self.scoring is not None else get_scorer("neg_mean_poisson_deviance")
            return [held_out.score(model, scorer)] * sum(map(len, grids))
        judge = None
        for model, alphas in zip(models, grids, strict=True):
            control = model._control(training.weight_kind)
            control.say(f"fold {number + 1}, l1_ratio {model.l1_ratio:g}")
            path = follow_path(
                model._specification(training),
                training.rows,
                alphas,
                replace(control, report=None),
            )
            for alpha, (solution, in_full) in zip(alphas.tolist(), path, strict=True):
                failed += not solution.converged
                if judge is None or self.scoring is not None:
                    model.set_params(alpha=alpha)
                    model._keep(model._conclude(training, in_full()), X_train)
                judge = judge or _HeldOut(model, X_test, test)
                scores.append(
                    judge.deviance(training, solution)
                    if self.scoring is None
                    else judge.score(model, scorer)
                )
        if failed:
            warn(
                f"{counted(failed, 'fit')} in fold {number + 1} did not converge. Raise max_iter.",
                ConvergenceWarning,
            )
        return scores

    predict = forwarded(CountModel.predict)
    predict_rate = forwarded(CountModel.predict_rate)
    predict_interval = forwarded(CountModel.predict_interval)
    predict_terms = forwarded(CountModel.predict_terms)
    predict_total = forwarded(CountModel.predict_total)
    predict_distribution = forwarded(CountModel.predict_distribution)
    predict_quantile = forwarded(CountModel.predict_quantile)
    predict_zero_probability = forwarded(TwoPartModel.predict_zero_probability)
    sample = forwarded(CountModel.sample)


class _HeldOut:
    """A fold's test rows, read once for all the penalties."""

    def __init__(self, model: CountModel, X: Data, given: dict[str, Data]) -> None:
        fitted, chunk = model._read(X, given)
        if chunk.lost:
            rows = np.flatnonzero(~chunk.incomplete)
            X = _rows_of(X, rows)
            given = {role: _rows_of(v, rows) for role, v in given.items()}
            chunk = model._read(X, given)[1]
        self._X = X
        self._given_y = given["y"]
        self._rows = new_rows(fitted, chunk)
        self._y = chunk.vectors["y"]
        self._design = self._rows.design.load()
        self._weight = chunk.vectors.get("sample_weight")
        self._vectors = {
            role: given[role] for role in ("exposure", "offset") if given[role] is not None
        }

    def deviance(self, training: Training, solution: Solution) -> float:
        """Return minus the mean Poisson deviance."""
        model = solution.objective.model
        y = self._y
        weight = self._weight
        offset = self._rows.offset
        if training.weight_kind == "exposure" and weight is not None:
            with np.errstate(divide="ignore", invalid="ignore"):
                y = np.where(weight > 0, y * weight, 0.0)
                offset = np.log(weight)
                weight = None
        bases = zip(model.bases[: model.n_linear], model.spans, strict=False)
        parts = [
            Estimates.of(basis, solution.params[span], basis.slots, None) for basis, span in bases
        ]
        coefs = [part.coef for part in with_averages(training, *parts)]
        zero_offset = self._rows.zero_offset
        etas = linear_predictors(
            model.family, self._design, coefs, offset, zero_offset, solution.theta
        )
        with np.errstate(over="ignore"):
            found = Deviances.of(y, np.exp(model.family.log_mean(etas)), weight)
        return -2 * found.predicted / (found.weight if self._weight is None else self._weight.sum())

    def score(self, model: CountModel, scorer: Any) -> float:
        """Return what a scorer gives a fitted model, with the weights if it takes any."""
        judged = WithExposure(model, self._vectors) if self._vectors else model
        parameters = inspect.signature(scorer).parameters.values()
        takes_weights = any(p.name == WEIGHT or p.kind == p.VAR_KEYWORD for p in parameters)
        weights = {WEIGHT: self._weight} if takes_weights and self._weight is not None else {}
        with config_context(enable_metadata_routing=False):
            y = self._y if isinstance(self._given_y, str) else self._given_y
            try:
                return float(scorer(judged, self._X, y, **weights))
            except TypeError as error:  # Nothing public says whether a scorer's metric takes them.
                if not (weights and WEIGHT in str(error)):
                    raise
            warn(f"{scorer} takes no sample_weight, so its scores are unweighted.", DataWarning)
            return float(scorer(judged, self._X, y))
