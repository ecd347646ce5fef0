"""Turn counts and their exposure into rates."""

import numpy as np

from .._typing import Array, Data
from .columns import Table
from .missing import Missing
from .scan import Chunk


def checked_chunk(given: dict[str, Data], n_rows: int, handle_missing: str = "error") -> Chunk:
    """Read and check any of y, sample_weight, exposure and offset, apart from an X."""
    no_columns = Table(names=[], named=False, n_rows=n_rows, columns=[])
    chunk = Missing(handle_missing, ()).apply(Chunk.read(no_columns, {}, given))
    chunk.faults([]).raise_first()
    return chunk


def checked_vectors(given: dict[str, Data], n_rows: int) -> dict[str, Array]:
    """Return the vectors of `checked_chunk`."""
    return checked_chunk(given, n_rows).vectors


def _total(vectors: dict[str, Array]) -> Array:
    with np.errstate(over="ignore"):
        total: Array = vectors.get("exposure", 1.0) * np.exp(vectors.get("offset", 0.0))
    if np.isinf(total).any():
        raise ValueError(
            f"The offset reaches {vectors['offset'].max():g}, which cannot be meant: an offset is "
            "on the log scale. For a population or a time, use exposure= instead."
        )
    return total


def total_exposure(given: dict[str, Data], n_rows: int, handle_missing: str = "error") -> Array:
    """Return the exposure times the exponential of the offset."""
    chunk = checked_chunk(given, n_rows, handle_missing)
    return (
        np.where(chunk.incomplete, np.nan, _total(chunk.vectors))
        if chunk.lost
        else _total(chunk.vectors)
    )


def as_rates(
    y: Data, given: dict[str, Data], n_rows: int, handle_missing: str = "error"
) -> tuple[Array, Array]:
    """Return the rates and the `total_exposure`.

    A row without exposure has no rate. It gets the pooled rate, which misleads least any step
    that cannot weigh it by 0.
    """
    chunk = checked_chunk({"y": y, **given}, n_rows, handle_missing)
    counts = chunk.vectors["y"]
    exposure = _total(chunk.vectors)
    exposure = exposure * ~chunk.incomplete if chunk.lost else exposure
    pooled = np.full(n_rows, counts.sum() / exposure.sum() if exposure.any() else 0.0)
    return np.divide(counts, exposure, out=pooled, where=exposure > 0), exposure
