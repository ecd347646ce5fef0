"""Read the rows that a fitted model is asked about, and score its predictions."""

from typing import Any

import numpy as np
from sklearn.utils.validation import validate_data

from .._blocks.rows import LogSum, cut, for_each
from .._data.columns import Table, read_table
from .._data.faults import Faults
from .._data.survey import Chunk, find_column
from .._data.training import log_exposure
from .._families.special import half_deviance
from .._typing import Array, Data
from .._warnings import listing
from .fitted import Fitted, NewRows


def read_columns(estimator: Any, fitted: Fitted, X: Data) -> Table:
    """Read X, and check its columns against the fit's. Those with a role may be absent."""
    table, schema = read_table(X), fitted.schema
    framed, at = hasattr(estimator, "feature_names_in_"), schema.locate(table)
    in_order = not framed or [schema.names[j] for j in at] == table.names
    fits = len(at) == len(table.names)
    if not (table.named == framed and fits and in_order and at.keys() >= set(schema.predictors)):
        validate_data(estimator, X, reset=False, skip_check_array=True)
    return table


def read_chunk(fitted: Fitted, table: Table, given: dict[str, Data]) -> Chunk:
    """Gather the vectors. If ``given`` is empty, the rows are read at an exposure of 1."""
    schema = fitted.schema
    at, roles = schema.locate(table), {}
    for role, values in given.items():
        if role in ("y", "sample_weight"):
            if isinstance(values, str):
                roles[role] = find_column(values, table.names, table.named, role)
        elif schema.roles.get(role) in at:
            roles[role] = at[schema.roles[role]]
    given = {role: None if role in roles and isinstance(v, str) else v for role, v in given.items()}
    chunk = Chunk.read(table, roles, given)
    if given:
        _check_route(fitted, [role for role in ("exposure", "offset") if role in chunk.vectors])
    return chunk


def find_faults(fitted: Fitted, chunk: Chunk) -> Faults:
    """Look for bad values in what a prediction or a score will use."""
    at = fitted.schema.locate(chunk.table)
    return chunk.faults([at[j] for j in fitted.schema.predictors])


def _check_route(fitted: Fitted, now: list[str]) -> None:
    schema = fitted.schema
    then = [role for role in ("exposure", "offset") if role in fitted.given]
    if len(now) == len(then) or (fitted.weight_kind == "exposure" and len(now) == 1):
        return
    if len(now) > len(then):
        if then or fitted.weight_kind == "exposure":
            raise ValueError("The exposure is given twice: as exposure and as offset. Keep one.")
        raise ValueError(
            f"An {now[0]} is given, but the model was fitted without one, so its predictions are "
            "not rates. Fit it with the exposure."
        )
    role = next(role for role in then if role not in now)
    if role in schema.roles:
        raise ValueError(
            f"X lacks the {role} column {listing([schema.names[schema.roles[role]]])}. Include it, "
            "or use predict_rate for the rate per unit of exposure."
        )
    raise ValueError(
        f"The model was fitted with {role}=, so this call needs {role}= too; predict_rate gives "
        "the rate per unit. Cross-validation and searches do not pass it on. For those, keep it "
        f"as a column of X and set {role}='<column>' on the estimator, or wrap the pipeline in "
        "ExposureRegressor."
    )


def new_rows(fitted: Fitted, chunk: Chunk) -> NewRows:
    """Encode rows for prediction. A row without exposure may have any level."""
    design = fitted.schema.encode(chunk.table, chunk.kept)
    exposed = "exposure" in chunk.vectors or "offset" in chunk.vectors
    return NewRows(
        design, log_exposure(chunk.vectors, slice(None), design.n_rows) if exposed else None
    )


def expected_counts(fitted: Fitted, chunk: Chunk, within: str = "") -> Array:
    """Check the rows and return their expected counts, reading a matrix only once."""
    table, vectors = chunk.table, dict(chunk.vectors)
    # Unless a coefficient is zero, a bad value in a matrix shows in the linear predictor.
    numbers = table.columns is None and not fitted.schema.levels
    shows = numbers and fitted.parts[0].coef[fitted.schema.layout.numeric].all()
    (chunk.faults([]) if shows else find_faults(fitted, chunk)).raise_first(within)
    design, result = fitted.schema.encode(table, chunk.kept), np.empty(table.n_rows)
    factor = vectors.pop("exposure", None) if len(fitted.parts) == 1 else None
    spans = cut(design)

    def work(span: slice) -> bool:
        part = (design if len(spans) == 1 else design.take(span)).load()
        with np.errstate(invalid="ignore"):
            etas = fitted.predictors(
                part, log_exposure(vectors, span, part.n_rows) if vectors else None
            )
            np.exp(fitted.family.log_mean(etas, fitted.theta), out=result[span])
            if factor is not None:
                result[span] *= factor[span]
            return bool(np.isfinite(etas[0].sum()))

    if not all(for_each(work, spans)) and shows:
        find_faults(fitted, chunk).raise_first(within)
    return result


def score_sums(fitted: Fitted, chunk: Chunk) -> tuple[Any, ...] | None:
    """Return a chunk's share of the sums that `d2_score` needs."""
    rows, y = new_rows(fitted, chunk), chunk.of_kept(chunk.vectors["y"])
    if not len(y):
        return None
    ones = np.ones(rows.design.n_rows)
    weight = chunk.of_kept(chunk.vectors.get("sample_weight", ones))
    offset = chunk.of_kept(ones - 1 if rows.offset is None else rows.offset)
    if fitted.weight_kind == "exposure" and rows.offset is None and len(fitted.parts) > 1:
        # A hurdle model's mean is not proportional to the exposure, so score the counts.
        rows = rows._replace(
            offset=np.log(np.maximum(chunk.vectors.get("sample_weight", ones), 1e-300))
        )
        y, offset, weight = y * weight, np.log(weight), np.ones(len(y))
    with np.errstate(over="ignore", invalid="ignore"):
        misfit = half_deviance(y, chunk.of_kept(fitted.log_mean(rows)), np.inf)
    log_total = offset.max() + np.log(weight @ np.exp(offset - offset.max()))
    events = float(weight @ y)
    own_rate = np.log(events) - log_total if events else 0.0
    within = float(weight @ half_deviance(y, offset + own_rate, np.inf)) if events else 0.0
    misfit = np.where(np.isnan(misfit), np.inf, misfit)
    return float(weight @ misfit), within, [(events, own_rate)], LogSum(log_total)


def d2_score(sums: tuple[Any, ...] | None) -> float:
    """Return the share of the Poisson deviance that is explained, against the pooled rate."""
    if sums is None:
        raise ValueError("No row has both weight and exposure, so there is nothing to score.")
    misfit, within, chunks, log_total = sums
    events, rates = np.array(chunks).T
    if not events.any():
        return float(misfit == 0)
    # The deviance about the pooled rate is that within the chunks plus that between them.
    between: Array = events * (rates - (np.log(events.sum()) - log_total.value))
    baseline = within + between.sum()
    return float(1 - misfit / baseline if baseline > 1e-14 * events.sum() else misfit == 0)
