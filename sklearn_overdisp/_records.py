"""Records that are cheap to make, and a cached property that takes no lock."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record(cls: type[T]) -> type[T]:
    """Make a dataclass whose fields never change, and leave it to mypy to see to that.

    A frozen dataclass takes three times as long to make, and a small fit makes dozens.
    """
    return dataclass(cls, unsafe_hash=True)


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
