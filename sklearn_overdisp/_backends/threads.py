"""Work through blocks on several cores, within the limits that the user has set."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, TypeVar

import joblib
import numpy as np
from threadpoolctl import ThreadpoolController

T = TypeVar("T")
R = TypeVar("R")

# BLAS's thread count belongs to the process, so one caller at a time may change it. The others
# work on their own thread, which is also what keeps a threaded search from oversubscribing.
_cores = threading.Lock()
_local = threading.local()


def _after_fork() -> None:
    """Start afresh in a child, which inherits the lock and the pool but none of their threads."""
    global _cores
    _cores = threading.Lock()
    _local.team = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@cache
def _libraries() -> Any:
    return ThreadpoolController()


def all_cores(wanted: bool = True) -> AbstractContextManager[None]:
    """Move the cores that BLAS may use from BLAS to `spread`, for the duration."""
    return _take_cores() if wanted else nullcontext()


@contextmanager
def _take_cores() -> Iterator[None]:
    cores = _cores
    if not cores.acquire(blocking=False):
        yield
        return
    try:
        limits = [library["num_threads"] for library in _libraries().info()]
        count = min([joblib.cpu_count(), *filter(None, limits)])
        with _libraries().limit(limits=1, user_api="blas"), ThreadPoolExecutor(count) as pool:
            _local.team = pool, count
            yield
    finally:
        _local.team = None
        cores.release()


def spread(work: Callable[[Sequence[T]], R], items: Sequence[T]) -> list[R]:
    """Give each thread a run of consecutive items, and return the results in order."""
    pool, count = getattr(_local, "team", None) or (None, 1)
    count = min(count, len(items))
    if pool is None or count < 2:
        return [work(items)]
    edges = [len(items) * k // count for k in range(count + 1)]
    errors: Any = np.geterr()

    def work_alike(run: Sequence[T]) -> R:
        with np.errstate(**errors):  # Each thread has its own setting.
            return work(run)

    futures = [pool.submit(work_alike, items[edges[k] : edges[k + 1]]) for k in range(1, count)]
    return [work(items[: edges[1]]), *(future.result() for future in futures)]


def together(first: Callable[[], T], second: Callable[[], R]) -> tuple[T, R]:
    """Make two calls that do not depend on each other, at once if there is a core to spare."""
    calls: list[Callable[[], Any]] = [first, second]
    runs = spread(lambda run: [call() for call in run], calls)
    one, other = (result for run in runs for result in run)
    return one, other
