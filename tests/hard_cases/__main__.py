"""Compare with the oracle on the seeds that the command line lists."""

import sys
import warnings

import numpy as np

from sklearn_overdisp import NegBinRegressor

from . import corpus, linear_oracle, oracle

misses = 0
for seed in map(int, sys.argv[1:]):
    for case in corpus.cases(seed):
        answers = {
            "quadratic": oracle.solve(case.X, case.y, case.offset).loglike,
            "linear": linear_oracle.solve(case.X, case.y, case.offset)[0],
        }
        for variance, best in answers.items():
            with warnings.catch_warnings(action="error"):
                model = NegBinRegressor(variance=variance).fit(case.X, case.y, offset=case.offset)
            if abs(model.loglike_ - best) > 1e-4 or not np.isfinite(model.bse_).all():
                misses += 1
                print(f"seed {seed}, {case.name}, {variance}: {model.loglike_} against {best}")
sys.exit(f"{misses} misses" if misses else 0)
