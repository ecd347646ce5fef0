"""Fits on worker processes, which this module starts on the loopback address."""

import contextlib
import io
import multiprocessing
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

from sklearn_overdisp import NegBinRegressor

from .measure import alternate

WORKER_LIMIT = 700e6
PARTITION_ROWS = 250_000


def _partition(seed):
    """Return rows like the dense workload's, with the same coefficients in every partition."""
    coef, rng = np.random.default_rng(0).normal(0, 0.13, 20), np.random.default_rng([1, seed])
    X = rng.standard_normal((PARTITION_ROWS, 20)) + 0.5 * rng.standard_normal((PARTITION_ROWS, 1))
    exposure = rng.uniform(0.1, 2.0, len(X))
    y = rng.poisson(exposure * np.exp(0.5 + X @ coef) * rng.gamma(2.0, 0.5, len(X)))
    return pd.DataFrame(X).add_prefix("x").assign(exposure=exposure, y=y)


@contextlib.contextmanager
def _client(n_workers, memory_limit):
    from dask import config
    from distributed import Client, LocalCluster

    settings = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        config.set({"distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": 2**26}),
        LocalCluster(
            n_workers=n_workers, memory_limit=memory_limit, silence_logs=40, **settings
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def _fit(frame):
    """Fit, and count the passes from the progress report."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        model = NegBinRegressor(exposure="exposure", verbose=1).fit(frame, "y")
    return model, output.getvalue().count("] pass ")


def _from_parquet(folder, n_workers):
    import dask.dataframe as dd

    process, peaks, done = psutil.Process(), [], threading.Event()

    def watch():
        while not done.wait(0.05):
            peaks.append(process.memory_info().rss)

    with _client(n_workers, WORKER_LIMIT):
        threading.Thread(target=watch, daemon=True).start()
        start = time.perf_counter()
        model, passes = _fit(dd.read_parquet(folder))
        done.set()
        return time.perf_counter() - start, passes, max(peaks) / 1e6, model.theta_


def _persisted(rounds):
    import dask.dataframe as dd
    from distributed import wait

    frame = pd.concat(map(_partition, range(40)), ignore_index=True)
    with _client(2, None):
        spread = dd.from_map(_partition, range(40), meta=frame[:0]).persist()
        wait(spread)
        times, (local, remote) = alternate([lambda: _fit(frame), lambda: _fit(spread)], rounds)
    np.testing.assert_allclose(remote[0].coef_, local[0].coef_, rtol=1e-7)
    return [
        ("10 million rows in memory, without Dask", None, times[0], None, None, local[0].theta_),
        ("the same rows, persisted", 2, times[1], remote[1], None, remote[0].theta_),
    ]


def dask(rounds):
    """Fit Parquet files that hold three times the workers' memory, and then persisted rows."""
    rows, context = [], multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        size = count = 0
        while size < 3 * 2 * WORKER_LIMIT:
            path = Path(folder, f"{count:04}.parquet")
            _partition(count).to_parquet(path, use_dictionary=False)
            size, count = size + path.stat().st_size, count + 1
        name = f"{count * PARTITION_ROWS / 1e6:g} million rows, {size / 1e9:.1f} GB of Parquet"
        for n_workers in (1, 2):
            # A fresh process is the client, so that its memory is its own.
            with ProcessPoolExecutor(1, context) as pool:
                rows.append(
                    (name, n_workers, *pool.submit(_from_parquet, folder, n_workers).result())
                )
    columns = ["data", "workers", "time (s)", "passes", "client (MB)", "theta"]
    return pd.DataFrame(rows + _persisted(rounds), columns=columns)
