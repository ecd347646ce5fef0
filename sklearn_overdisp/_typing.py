"""Type aliases that every layer shares."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[np.floating[Any]]
Indices: TypeAlias = NDArray[np.integer[Any]]
Mask: TypeAlias = NDArray[np.bool_]
Sparse: TypeAlias = Any
"""A SciPy sparse array."""
Data: TypeAlias = Any
"""What a user passes: an array, a sparse matrix, a frame, a series or a Dask collection."""
