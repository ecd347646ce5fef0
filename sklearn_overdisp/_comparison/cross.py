"""Compare any regressors on the same folds."""

import re
import warnings
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.model_selection import GroupKFold, check_cv
from sklearn.pipeline import Pipeline
from sklearn.utils.parallel import Parallel, delayed

from .._data.frames import as_matrix, column_of, header_of, select, with_column
from .._data.headers import find_column
from .._estimators.requests import routing_is_on
from .._estimators.wrapping import missing_policy, nested, responses, unwrap
from .._inference.prediction.scores import unit_deviances
from .._inference.tests.results import noted
from .._typing import Array, Data, Indices, Mask
from .._warnings import RankWarning, counted, listing
from .held_out import (
    Forecaster,
    named_exposure,
    pooled_scores,
    predict_mean,
    predict_rows,
    read_groups,
    read_outcomes,
)

BASELINE = "Pooled rate"


def _keyword(model: Any, name: str) -> str:
    """Return the keyword under which ``fit`` takes an argument for the last step."""
    if isinstance(model, Pipeline) and not routing_is_on():
        step, last = model.steps[-1]
        return f"{step}__{_keyword(last, name)}"
    inner = hasattr(model, "refit") and name != "groups"  # A search keeps the groups for itself.
    return _keyword(model.estimator, name) if inner else name


def _splits_by_group(model: Any) -> bool:
    last = model, unwrap(model).model, unwrap(getattr(model, "estimator", model)).model
    return any("Group" in type(getattr(each, "cv", None)).__name__ for each in last)


def _some_rows(X: Data, rows: Indices) -> Data:
    return X if len(rows) == X.shape[0] else select(X, rows)


def _groups_of(X: Data, groups: Data, has_weight: Mask) -> Any:
    """Return each row's group. A row with no weight may lack one, and then joins another's."""
    if isinstance(groups, str):
        groups = column_of(X, find_column(groups, *header_of(X), "groups"))
    groups = np.array(groups)
    if groups.shape == has_weight.shape:
        groups[pd.isna(groups) & ~has_weight] = groups[has_weight.argmax()]
    return read_groups(X, groups)


def _one_fold(
    name: Any,
    model: Any,
    X: Data,
    y: Array,
    weight: Array | None,
    number: int,
    fold: tuple[Indices, Indices],
    groups: Any,
    hidden: list[str],
    weighted: Indices,
) -> tuple[dict[str, Array], Array | None]:
    """Return the held-out rows' results and, from the first fold, the weighted rows' exposure."""
    train, test = fold
    try:
        given = {} if weight is None else {_keyword(model, "sample_weight"): weight[train]}
        if groups is not None and _splits_by_group(model):
            given[_keyword(model, "groups")] = groups[train]
        with warnings.catch_warnings():
            for response in hidden:
                warnings.filterwarnings("ignore", re.escape(f"{response!r} left out"), RankWarning)
            model = clone(model).fit(select(X, train), y[train], **given)
        X_test = select(X, test)
        known = np.flatnonzero(
            ~np.broadcast_to(Forecaster.of(model, X_test).incomplete(), len(test))
        )
        X_test = X_test if len(known) == len(test) else select(X_test, known)
        mean = predict_mean(model, X_test, len(known))
        rows = {}
        for key, values in predict_rows(Forecaster.of(model, X_test), mean, y[test][known]).items():
            rows[key] = np.full(len(test), np.nan)
            rows[key][known] = values
        return rows, None if number else Forecaster.of(model, _some_rows(X, weighted)).exposure()
    except Exception as error:
        error.add_note(f"This happened to the model {name!r}, in fold {number + 1}.")
        raise


def _shared_exposure(found: dict[Any, Array | None], n_rows: int) -> Array:
    exposed = {name: each for name, each in found.items() if each is not None}
    first = next(iter(exposed.values()), np.ones(n_rows))
    if not all(
        np.allclose(each, first, rtol=1e-6, atol=0, equal_nan=True) for each in exposed.values()
    ):
        raise ValueError(
            f"The models {listing(exposed)} do not all have one exposure. Name the one for rates "
            "and the baseline with exposure=."
        )
    return first


def _paired(differences: Array, weight: Array, units: Indices | None) -> tuple[float, float]:
    """Return a weighted mean and its standard error, where only different units are independent.

    Without units, a weight counts repeated rows, and each repeat is a unit.
    """
    if not np.isfinite(differences).all():
        return np.inf, np.nan
    mean = np.average(differences, weights=weight)
    if units is None:
        n_units = weight.sum()
        squares = weight @ (differences - mean) ** 2
    else:
        sums: Array = np.bincount(units, weight * (differences - mean)).astype(float)
        n_units = len(np.unique(units))
        squares = sums @ sums
    variance = n_units / (n_units - 1) * squares if n_units > 1 else np.nan
    return float(mean), float(np.sqrt(variance) / weight.sum())


def cross_compare(
    models: Mapping[Any, Any],
    X: Data,
    y: Data = None,
    *,
    cv: Any = 5,
    groups: Data = None,
    exposure: str | int | None = None,
    sample_weight: Data = None,
    n_jobs: int | None = None,
    verbose: int = 0,
) -> pd.DataFrame:
    """Cross-validate several regressors on the same folds, and pool their held-out rows.

    Parameters
    ----------
    models : dict
        Any scikit-learn regressors of the counts, by name. One that fails in a fold raises.
    X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
        What every model is given, the exposure's column included.
    y : array-like of shape (n_samples,), default=None
        The counts. By default, the column that the models' formulas have on their left side.
    cv : int, splitter or iterable, default=5
        As in scikit-learn. A number means ``KFold``, unshuffled, or ``GroupKFold`` with groups.
    groups : array-like of shape (n_samples,) or str, default=None
        Each row's group, or its column, for the splitter and the standard errors.
    exposure : str or int, default=None
        The column for the baseline and for rates. By default, the one that the models use.
    sample_weight : array-like of shape (n_samples,), default=None
        Weights for the fits and the scores. A row whose weight is 0 may have gaps.
    n_jobs : int, default=None
        The number of fits to run at once.
    verbose : int, default=0
        Whether to print progress.

    Returns
    -------
    DataFrame
        A row for each model, and last the baseline "Pooled rate". ``rmse``, ``mae``, ``deviance``
        (Poisson), ``log_score`` and ``crps`` are means over the held-out rows. ``d2`` is the share
        of the deviance explained beyond their mean, and ``d2_rate`` beyond their pooled rate.
        ``coverage`` is that of 95% intervals for counts. ``deviance_diff`` is the deviance less the
        lowest, and ``deviance_diff_se`` its paired standard error. Scores that need a distribution
        are NaN for a model without one.

    Examples
    --------
    >>> from sklearn_overdisp import NegBinRegressor, PoissonCountRegressor, cross_compare
    >>> from sklearn_overdisp.datasets import make_count_data
    >>> kinds = {"Poisson": PoissonCountRegressor, "NB": NegBinRegressor}
    >>> models = {name: kind(exposure="exposure") for name, kind in kinds.items()}
    >>> cross_compare(models, *make_count_data())["log_score"].idxmax()
    'NB'
    """
    if not isinstance(models, Mapping) or not models or BASELINE in models:
        raise ValueError(f"models must be a dict of regressors, by any names but {BASELINE!r}.")
    X = as_matrix(X)
    policy, left_sides = missing_policy(models), responses(models)
    if y is None and len(left_sides) != 1:
        raise ValueError("y is needed, unless the models' formulas name one column of counts.")
    if y is None:
        y = column_of(X, find_column(left_sides[0], *header_of(X), "The formula"))
    y, weight, usable = read_outcomes(X, y, sample_weight, policy)
    # A row with no weight may have gaps, so it is passed to fit but never read here.
    has_weight = weight > 0
    weighted = np.flatnonzero(has_weight)
    named = None if exposure is None else named_exposure(_some_rows(X, weighted), exposure, policy)
    # Where one model's formula names the column of the counts, no other may predict from it.
    for j, name in enumerate(header_of(X).names):
        if name in left_sides:
            X = with_column(X, j, np.zeros(len(y)))
    repeated = any(getattr(each, "weight_kind", "") == "frequency" for each in nested(models))
    units: Any = None if repeated else np.arange(len(y))
    if groups is not None:
        groups = _groups_of(X, groups, has_weight)
        units = pd.factorize(groups)[0]
    splitter = GroupKFold(cv) if groups is not None and isinstance(cv, Integral) else check_cv(cv)
    with warnings.catch_warnings():  # The standard errors use the groups even if the splits do not.
        warnings.filterwarnings("ignore", "The groups parameter is ignored")
        folds = [
            (np.arange(len(y))[a], np.arange(len(y))[b]) for a, b in splitter.split(X, y, groups)
        ]
    scored = usable & has_weight
    folds = [(a[usable[a]], b[scored[b]]) for a, b in folds if scored[b].any()]
    if not folds:
        raise ValueError("cv has no splits, or none with a row to score.")
    tasks = [(name, number) for name in models for number in range(len(folds))]
    fitted_weight = None if sample_weight is None else weight
    results = Parallel(n_jobs, return_as="generator")(
        delayed(_one_fold)(
            name, models[name], X, y, fitted_weight, k, folds[k], groups, left_sides, weighted
        )
        for name, k in tasks
    )
    pieces: dict[Any, list[dict[str, Array]]] = {name: [] for name in models}
    exposures: dict[Any, Array | None] = {}
    for (name, number), (rows, own) in zip(tasks, results, strict=True):
        pieces[name].append(rows)
        exposures.setdefault(name, own)
        if verbose:
            print(f"[cross_compare] {name}: fold {number + 1} of {len(folds)}", flush=True)
    sizes = np.ones(len(y))
    sizes[weighted] = _shared_exposure(exposures, len(weighted)) if named is None else named
    held = np.concatenate([test for _, test in folds])
    pooled = {
        name: {key: np.concatenate([p[key] for p in each]) for key in each[0]}
        for name, each in pieces.items()
    }
    # A row counts only if every model has a prediction for it.
    unscored = np.isnan([rows["mean"] for rows in pooled.values()]).any(axis=0)
    weight = np.where(np.isnan(sizes), 0.0, weight)
    sizes = np.nan_to_num(sizes, nan=1.0)
    baseline = [sizes[b] * (weight[a] @ y[a]) / (weight[a] @ sizes[a]) for a, b in folds]
    pooled[BASELINE] = dict.fromkeys(next(iter(pooled.values())), np.full(len(held), np.nan))
    pooled[BASELINE]["mean"] = np.concatenate(baseline)
    weight[held[unscored]] = 0.0
    table = pd.DataFrame.from_dict(
        {
            name: pooled_scores(rows, y[held], weight[held], sizes[held])
            for name, rows in pooled.items()
        },
        orient="index",
    ).rename_axis("model")
    kept = weight[held] > 0
    deviances = {name: unit_deviances(y[held], rows["mean"])[kept] for name, rows in pooled.items()}
    with np.errstate(invalid="ignore"):
        gaps = [each - deviances[table["deviance"].idxmin()] for each in deviances.values()]
    table[["deviance_diff", "deviance_diff_se"]] = [
        _paired(gap, weight[held][kept], None if units is None else units[held][kept])
        for gap in gaps
    ]
    notes = []
    if not np.ptp(sizes[weighted]):
        notes.append("There is no exposure, so the pooled rate is the mean of y.")
    if n_left_out := int((has_weight & ~usable).sum() + unscored.sum()):
        notes.append(
            f"Every model's score leaves out the same {counted(n_left_out, 'incomplete row')}."
        )
    if impossible := list(table.index[np.isinf(table["deviance"])]):
        notes.append(
            f"The deviance of {listing(impossible)} is infinite: some prediction is negative, or "
            "is 0 for a row with events."
        )
    return noted(table, *notes)
