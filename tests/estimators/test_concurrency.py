"""Fits that share a process. Each runs in a process of its own, with a time limit."""

import os
import subprocess
import sys

import pytest

SETUP = """
import os, threading
import dask.dataframe as dd
from sklearn_overdisp import NegBinRegressor
from sklearn_overdisp.datasets import make_count_data

X, y = make_count_data(500)
frame = X.assign(y=y)

def small_fit():
    return NegBinRegressor(exposure="exposure").fit(X, y).theta_

def lazy_fit(read):
    lazy = dd.from_map(read, range(2), meta=frame.iloc[:0])
    return NegBinRegressor(exposure="exposure").fit(lazy, "y").theta_
"""


def run(script):
    command = [sys.executable, "-W", "ignore", "-c", SETUP + script]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return [float(word) for word in result.stdout.split()]


def test_a_dask_fit_whose_workers_run_small_fits():
    lazy, small = run("""
def read(k):
    small_fit()
    return frame.iloc[k::2]

print(lazy_fit(read), small_fit())
""")
    assert lazy == pytest.approx(small)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
@pytest.mark.slow
def test_a_child_forked_during_any_pass_can_fit():
    codes = run("""
import signal

def read(k):
    if k == 0:
        child = os.fork()
        if not child:
            signal.alarm(20)
            os._exit(0 if small_fit() == want else 1)
        print(os.waitpid(child, 0)[1], flush=True)
    return frame.iloc[k::2]

want = small_fit()
import dask
with dask.config.set(num_workers=1):
    lazy_fit(read)
""")
    assert len(codes) > 3
    assert not any(codes)
