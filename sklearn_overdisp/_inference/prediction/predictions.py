"""Read the rows that a fitted model is asked about, and predict their counts."""

from typing import Any

import numpy as np

from ..._backends.rows import cut, for_each
from ..._data.columns import Table
from ..._data.dates import check_clocks
from ..._data.faults import Faults
from ..._data.headers import absent_column, find_column
from ..._data.scan import Chunk, log_exposure
from ..._typing import Array, Data
from ..._warnings import DataWarning, counted, listing, warn
from ..fitted import Fitted, NewRows
from .extrapolation import check_estimable, log_rate_excess, warn_of_extrapolation

_INDICATE = " Or set handle_missing='indicate', which predicts despite gaps in the predictors."


def read_chunk(
    fitted: Fitted, table: Table, given: dict[str, Data], labelled: bool = False
) -> Chunk:
    """Gather the vectors. If ``given`` is empty, the rows are read at an exposure of 1.

    With ``labelled``, a row is incomplete without its cluster or stratum too, as it was in the fit.
    """
    schema = fitted.schema
    check_clocks(table, schema.clocks)
    roles = {}
    for role, values in given.items():
        if role in ("y", "sample_weight"):
            if isinstance(values, str):
                roles[role] = find_column(values, table.names, table.named, role)
        elif schema.roles.get(role) in table.positions:
            roles[role] = table.positions[schema.roles[role]]
    given = {role: None if role in roles and isinstance(v, str) else v for role, v in given.items()}
    chunk = schema.missing(bool(given), labelled).apply(Chunk.read(table, roles, given))
    if given:
        chunk = schema.offsets.add_to(chunk)
        _check_route(fitted, [role for role in ("exposure", "offset") if role in chunk.vectors])
    return chunk


def find_faults(fitted: Fitted, chunk: Chunk) -> Faults:
    """Look for bad values in what a prediction or a score will use."""
    return chunk.faults([chunk.table.positions[name] for name in fitted.schema.predictors])


def _check_route(fitted: Fitted, now: list[str]) -> None:
    schema = fitted.schema
    then = [role for role in ("exposure", "offset") if role in fitted.given]
    if len(now) == len(then) or (fitted.weight_kind == "exposure" and len(now) == 1):
        return
    if len(now) > len(then):
        if not fitted.has_events:  # Nothing showed whether its weights were an exposure.
            return
        if then or fitted.weight_kind == "exposure":
            raise ValueError("The exposure is given twice: as exposure and as offset. Keep one.")
        raise ValueError(
            f"An {now[0]} is given, but the model was fitted without one, so its predictions are "
            "not rates. Fit it with the exposure."
        )
    role = next(role for role in then if role not in now)
    if role in schema.roles:
        raise ValueError(absent_column(role, schema.roles[role]))
    raise ValueError(
        f"The model was fitted with {role}=, so this call needs {role}= too; predict_rate gives "
        "the rate per unit. Cross-validation and searches do not pass it on. For those, keep it "
        f"as a column of X and set {role}='<column>' on the estimator, or wrap the pipeline in "
        "ExposureRegressor."
    )


def new_rows(fitted: Fitted, chunk: Chunk, counts: bool = False) -> NewRows:
    """Encode rows for predicting means, or ``counts``. One without exposure may have any level."""
    design = fitted.schema.encode_new(chunk.table, chunk.kept)
    check_estimable(fitted, design, chunk.kept)
    exposed = "exposure" in chunk.vectors or "offset" in chunk.vectors
    if counts and not exposed and fitted.weight_kind == "exposure":
        raise ValueError(
            "The model was fitted to rates, with the exposure as sample_weight. A count "
            "depends on its exposure, so pass exposure=."
        )
    offset = log_exposure(chunk.vectors, slice(None), design.n_rows) if exposed else None
    rows = NewRows(design, offset, chunk.vectors.get("zero_offset"), chunk.incomplete)
    check_range(fitted, chunk.table, rows)
    return rows


def check_range(fitted: Fitted, table: Table, rows: NewRows) -> None:
    """Warn if a column outside its range makes the rates of some encoded rows absurd."""
    with np.errstate(all="ignore"):
        excess = log_rate_excess(fitted, fitted.log_mean(rows), rows.offset)
    if excess is not None:
        excess = np.nan_to_num(rows.blanked(excess))
        warn_of_extrapolation(fitted, table, excess)


def expected_counts(fitted: Fitted, chunk: Chunk, within: str = "") -> Array:
    """Check the rows and return their expected counts, reading a matrix only once."""
    table = chunk.table
    vectors = dict(chunk.vectors)
    # Unless a coefficient is zero, a bad value in a matrix shows in the linear predictor.
    numbers = table.columns is None and fitted.schema.is_plain
    shows = numbers and fitted.parts[0].coef[fitted.schema.layout.numeric].all()
    (chunk.faults([]) if shows else find_faults(fitted, chunk)).raise_first(within)
    design = fitted.schema.encode_new(table, chunk.kept)
    result = np.empty(table.n_rows)
    factor = vectors.pop("exposure", None) if fitted.model.is_glm else None
    spans = cut(design)
    excess = np.zeros(table.n_rows)
    overflow: Any = "warn" if fitted.log_rates is None else "ignore"  # Ours names the column.

    def work(span: slice) -> tuple[bool, bool]:
        """Predict a block. Tell whether it is finite, and whether any rate is absurd."""
        part = (design if len(spans) == 1 else design.take(span)).load()
        with np.errstate(invalid="ignore", over=overflow):
            offset = log_exposure(vectors, span, part.n_rows) if vectors else None
            zero_offset = vectors["zero_offset"][span] if "zero_offset" in vectors else None
            etas = fitted.with_variance(part, fitted.predictors(part, offset, zero_offset))
            log_mean = fitted.outcome.log_mean(etas)
            np.exp(log_mean, out=result[span])
            if factor is not None:
                result[span] *= factor[span]
            if (beyond := log_rate_excess(fitted, log_mean, offset)) is not None:
                excess[span] = beyond if factor is None else beyond * (factor[span] > 0)
            within_limits = beyond is None and fitted.log_rates is not None and fitted.model.is_glm
            return within_limits or bool(np.isfinite(etas[0].sum())), beyond is not None

    finite, absurd = zip(*for_each(work, spans), strict=True)
    if shows and not all(finite):
        find_faults(fitted, chunk).raise_first(within)
    check_estimable(fitted, design, chunk.kept, within, mean_only=True)
    if chunk.lost:
        result[chunk.incomplete], excess[chunk.incomplete] = np.nan, 0.0
    if any(absurd) and excess.any():
        warn_of_extrapolation(fitted, table, excess, within)
    return result


def predict(fitted: Fitted, chunk: Chunk, within: str = "") -> Array:
    """Return `expected_counts`, and warn of any NaN, which a scorer would not get past."""
    result = expected_counts(fitted, chunk, within)
    if chunk.lost:
        remedy = "" if fitted.schema.handle_missing == "indicate" else _INDICATE
        warn(
            f"The prediction is NaN in {counted(int(chunk.incomplete.sum()), 'row')}{within}, "
            f"where {listing(chunk.lost)} is missing. scikit-learn's scorers cannot take NaN, so a "
            "search with one of them would pick its first candidate. Drop those rows "
            f"first.{remedy}",
            DataWarning,
        )
    return result
