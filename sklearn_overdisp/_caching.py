"""A cached property that takes no lock."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class cached_property(Generic[T]):
    """Compute an attribute on first use, and keep it on the instance.

    On Python 3.11, ``functools.cached_property`` holds one lock for all instances while it
    computes. Some of ours make a pass over the rows, so a Dask worker that waited for that lock
    would never do the pass, and a child forked meanwhile would inherit it held. Without a lock,
    two threads may each compute the same value, which is harmless.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = instance.__dict__[self._compute.__name__] = self._compute(instance)
        return value
