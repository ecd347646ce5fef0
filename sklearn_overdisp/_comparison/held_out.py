"""What any fitted regressor predicts for rows that it has not seen, and the scores of that."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._data.frames import as_matrix, column_of, header_of, select, take_out
from .._data.headers import find_column
from .._data.rates import checked_chunk, total_exposure
from .._estimators.base import CountModel
from .._estimators.search import WithExposure
from .._estimators.wrapping import missing_policy, unwrap
from .._families.crps import crps
from .._inference.prediction.scores import unit_deviances
from .._typing import Array, Data, Mask
from .._warnings import counted

COVERAGE = 0.95


class Forecaster(NamedTuple):
    """The model inside whatever wraps it, with the input and keywords that reach it."""

    model: Any
    X: Data
    keywords: dict[str, Data]

    @staticmethod
    def of(model: Any, X: Data) -> "Forecaster":
        """Pass X through the pipelines, searches and exposure wrappers around a model."""
        found = unwrap(model)
        inner, vectors = found.inner(X)
        knows_offsets = (
            isinstance(found.model, CountModel)
            and vectors
            and found.model.weight_kind_ != "exposure"
        )
        if vectors and not knows_offsets:
            vectors = {
                "exposure": total_exposure(vectors, np.shape(X)[0], missing_policy(found.model))
            }
        return Forecaster(found.model, inner, vectors)

    @property
    def has_distribution(self) -> bool:
        """Whether the model gives each count a probability."""
        is_ours = isinstance(self.model, CountModel | WithExposure)
        return is_ours and not self.model._fitted().is_quasi

    @property
    def weight_kind(self) -> str:
        """What the weights of held-out rows stand for, which is what they did in the fit."""
        kind = getattr(self.model, "weight_kind_", "prior")
        return "prior" if kind == "exposure" and self.keywords else kind

    def distribution(self) -> Any:
        """Return the frozen distribution of each row's count, or raise if there is none."""
        if not isinstance(self.model, CountModel | WithExposure):
            raise ValueError(
                f"{type(self.model).__name__} predicts only a mean, so it has no distribution to "
                "judge. Score it by its Poisson deviance."
            )
        return self.model.predict_distribution(self.X, **self.keywords)

    def incomplete(self) -> Any:
        """Mark the rows that the model has no prediction for, or return False if there are none."""
        if not isinstance(self.model, CountModel) or self.model.handle_missing == "error":
            return False
        chunk = self.model._chunk(self.X, {"exposure": None, "offset": None} | self.keywords)[1]
        return chunk.incomplete if chunk.lost else False

    def exposure(self) -> Array | None:
        """Return the exposure that the model takes from X, if it takes any."""
        vectors = self.keywords
        if isinstance(self.model, CountModel) and not vectors:
            vectors = self.model._chunk(self.X, {"exposure": None, "offset": None})[1].vectors
        own: dict[str, Data] = {
            role: vectors[role] for role in ("exposure", "offset") if role in vectors
        }
        return (
            total_exposure(own, as_matrix(self.X).shape[0], missing_policy(self.model))
            if own
            else None
        )


def complete_rows(
    model: Any, X: Data, y: Data, sample_weight: Data
) -> tuple[Data, Array, Array, Any]:
    """Return X, the counts and the weights in the rows that a model can be scored on; and those."""
    policy = missing_policy(model)
    counts, weight, rows = read_outcomes(X, y, sample_weight, policy)
    rows &= weight > 0  # A row with no weight may have gaps.
    if policy != "error":
        rows &= np.logical_not(Forecaster.of(model, X).incomplete())
    if not weight[rows].any():
        raise ValueError("No row is complete, so there is nothing to score.")
    return X if rows.all() else select(X, np.flatnonzero(rows)), counts[rows], weight[rows], rows


def read_outcomes(X: Data, y: Data, sample_weight: Data, policy: str) -> tuple[Array, Array, Mask]:
    """Return the counts and the weights, checked, and a mask of the rows that have both."""
    if y is None:
        raise ValueError("y is needed here, even for a model whose formula names it.")
    if isinstance(y, str) or isinstance(sample_weight, str):
        raise ValueError("y and sample_weight are needed here as values, not as names of columns.")
    chunk = checked_chunk({"y": y, "sample_weight": sample_weight}, X.shape[0], policy)
    vectors = chunk.vectors
    rows = ~chunk.incomplete if chunk.lost else np.ones(X.shape[0], bool)
    weight = vectors.get("sample_weight", np.ones(X.shape[0]))
    if not weight.any():
        raise ValueError("No row has any weight, so there is nothing to score.")
    return np.where(weight > 0, vectors["y"], 0.0), weight, rows


def read_groups(X: Data, groups: Data) -> Any:
    """Return each row's group, from an array or from the column of X that is named."""
    if isinstance(groups, str):
        groups = column_of(X, find_column(groups, *header_of(X), "groups"))
    groups = np.asarray(groups)
    if groups.shape != (X.shape[0],) or pd.isna(groups).any():
        raise ValueError("groups must have one label for each row, and none missing.")
    return groups


def named_exposure(X: Data, key: Any, policy: str = "error") -> Array:
    """Return the column of X that ``exposure=`` names."""
    j = find_column(key, *header_of(X), "exposure")
    return total_exposure(take_out(X, {"exposure": j})[1], X.shape[0], policy)


def predict_mean(model: Any, X: Data, n_rows: int) -> Array:
    """Return each row's prediction, and raise if any is NaN."""
    mean = np.asarray(model.predict(X), dtype=float).reshape(n_rows)
    if np.isnan(mean).any():
        raise ValueError(
            f"{type(model).__name__} predicted NaN for {counted(int(np.isnan(mean).sum()), 'row')}."
        )
    return mean


def predict_rows(forecaster: Forecaster, mean: Array, y: Array) -> dict[str, Array]:
    """Return each row's mean; and with a distribution, what its count scores under that."""
    rows = dict.fromkeys(["log_score", "crps", "coverage"], np.full(len(y), np.nan)) | {
        "mean": mean
    }
    if forecaster.has_distribution and not (y % 1).any():
        distribution = forecaster.distribution()
        ends = forecaster.model.predict_interval(
            forecaster.X, "count", COVERAGE, **forecaster.keywords
        ).T
        if np.isnan(ends).any():  # Where the mean has no error, the estimates stand as they are.
            ends = np.where(np.isnan(ends), distribution.interval(COVERAGE), ends)
        rows["log_score"] = distribution.logpmf(y)
        rows["crps"] = crps(distribution, y)
        rows["coverage"] = 1.0 * ((ends[0] <= y) & (y <= ends[1]))
    return rows


def pooled_scores(
    rows: dict[str, Array], y: Array, weight: Array, exposure: Array
) -> dict[str, float]:
    """Average the scores of some rows."""

    def average(values: Array) -> float:
        return float(np.average(values[weight > 0], weights=weight[weight > 0]))

    def explained(baseline: Array) -> float:
        null = average(unit_deviances(y, baseline))
        return 1 - deviance / null if null > 1e-14 * average(y) else float(deviance == 0)

    deviance = average(unit_deviances(y, rows["mean"]))
    return {
        "rmse": average((y - rows["mean"]) ** 2) ** 0.5,
        "mae": average(np.abs(y - rows["mean"])),
        "deviance": deviance,
        "d2": explained(np.full(len(y), average(y))),
        "d2_rate": explained(exposure * average(y) / average(exposure)),
        **{name: average(rows[name]) for name in ("log_score", "crps", "coverage")},
    }
