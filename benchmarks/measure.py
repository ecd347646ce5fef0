"""Timing, memory and likelihood, measured in the same way for every library."""

import multiprocessing
import pickle
import shutil
import subprocess
import tempfile
import time
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import psutil
from scipy import stats


def alternate(calls, rounds):
    """Run the calls in turn, round after round; return each one's median time and last result.

    No round starts after the first 20 seconds.
    """
    times, results = [[] for _ in calls], [None] * len(calls)
    for _ in range(rounds):
        if sum(map(sum, times)) > 20:
            break
        for k, call in enumerate(calls):
            if rounds < 50:
                time.sleep(0.3)  # After large calls, let their threads stop spinning.
            start = time.perf_counter()
            results[k] = call()
            times[k].append(time.perf_counter() - start)
    return [float(np.median(each)) for each in times], results


def loglike(y, mean, theta):
    """Return the log-likelihood by SciPy, which none of the contenders' own figures enter."""
    if np.isinf(theta):
        return float(stats.poisson.logpmf(y, mean).sum())
    return float(stats.nbinom.logpmf(y, theta, theta / (theta + mean)).sum())


def allocated(call):
    """Return the peak of what Python and NumPy allocate during a call, in MB."""
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def _fit_once(contender, path, pipe):
    warnings.simplefilter("ignore")
    with open(path, "rb") as file:
        fit = contender(*pickle.load(file))[0]
    pipe.send("ready")
    pipe.recv()
    fit()
    pipe.send("done")
    pipe.recv()


def peak_memory(contender, arguments):
    """Return how far a fresh process's resident memory rises during one fit, in MB."""
    context = multiprocessing.get_context("spawn")
    with tempfile.NamedTemporaryFile() as file:
        pickle.dump(arguments, file, protocol=5)
        file.flush()
        ours, theirs = context.Pipe()
        child = context.Process(target=_fit_once, args=(contender, file.name, theirs))
        child.start()
        theirs.close()
        ours.recv()
        process = psutil.Process(child.pid)
        peak = before = process.memory_info().rss
        ours.send("go")
        while not ours.poll(0.002):
            peak = max(peak, process.memory_info().rss)
        ours.send("stop")
        child.join()
    return (peak - before) / 1e6


def in_r(script, formula, data, *more):
    """Run a script on a formula and a frame. Return the two numbers that it prints, or else NaN."""
    if not shutil.which("Rscript"):
        return np.nan, np.nan
    with tempfile.TemporaryDirectory() as folder:
        program, file = Path(folder, "peer.R"), Path(folder, "data.csv")
        program.write_text(script)
        data.to_csv(file, index=False)
        command = ["Rscript", program, formula, file, *more]
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return tuple(map(float, printed.split())) or (np.nan, np.nan)
