"""Predict and score on Dask collections."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ..._backends.dask import Opaque, total
from ..._data.faults import Faults
from ..._data.partitions import CHANGED, Partitions
from ..._typing import Data
from ..fitted import Fitted
from . import predictions
from .scores import Deviances, chunk_deviances


def _checked(estimator: Any, fitted: Fitted, X: Data, given: dict[str, Data]) -> Partitions:
    """Raise now, and not when the result is computed, for what the columns alone show."""
    partitions = Partitions(fitted.schema.select(X, given), given)
    part, vectors = partitions.empty()
    predictions.read_chunk(fitted, fitted.schema.read(part, vectors, estimator), vectors)
    return partitions


def _predict_part(fitted: Fitted, X: Data, given: dict[str, Data]) -> Data:
    chunk = predictions.read_chunk(fitted, fitted.schema.read(X, given), given)
    return predictions.predict(fitted, chunk, " of its partition")


def _indexed(function: Callable[..., Any], X: Data, *vectors: Data) -> Data:
    values = function(X, *vectors)
    values = np.empty(0) if values is None else values
    return pd.Series(values, X.index) if isinstance(X, pd.DataFrame) else values


def predict(estimator: Any, fitted: Fitted, X: Data, given: dict[str, Data]) -> Data:
    """Predict lazily: a Series for a DataFrame, and an Array for an Array."""
    import dask.array as da
    from dask import delayed

    partitions = _checked(estimator, fitted, X, given)
    function = Opaque(partial(_indexed, partitions.applying(partial(_predict_part, fitted))))
    if partitions.is_frame:
        import dask.dataframe as dd

        # Dask must know that the result is partitioned as X is, or it would align them by index.
        vectors = [
            dd.from_dask_array(each, index=X.index) if isinstance(each, da.Array) else each
            for each in partitions.lazy.values()
        ]
        meta = pd.Series([], pd.Index([], X.index.dtype, name=X.index.name), float)
        return partitions.X.map_partitions(function, *vectors, meta=meta, enforce_metadata=False)
    parts = [delayed(function, pure=False)(*piece) for piece in partitions.pieces]
    sizes = zip(parts, partitions.X.chunks[0], strict=True)
    return da.concatenate([da.from_delayed(part, (size,), float) for part, size in sizes])


def _score_part(fitted: Fitted, X: Data, given: dict[str, Data]) -> tuple[Any, ...]:
    chunk = predictions.read_chunk(fitted, fitted.schema.read(X, given), given)
    faults = predictions.find_faults(fitted, chunk)
    return faults, None if faults.found else chunk_deviances(fitted, chunk)


def score(estimator: Any, fitted: Fitted, X: Data, given: dict[str, Data]) -> float:
    """Return D². Collections apart from X take a second pass, to see that they stay in line."""
    partitions = _checked(estimator, fitted, X, given)
    found = []
    for _ in range(2 if partitions.lazy else 1):
        faults, sums = total(partitions.tasks(partial(_score_part, fitted))) or (Faults(0), None)
        faults.raise_first()
        found.append((sums or Deviances()).explained())
    if not np.isclose(found[0], found[-1], rtol=1e-9, atol=1e-9):
        raise ValueError(CHANGED)
    return float(found[0])
