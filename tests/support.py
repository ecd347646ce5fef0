from pathlib import Path

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

from sklearn_overdisp import (
    HurdleRegressor,
    NegBinRegressor,
    PoissonCountRegressor,
    QuasiPoissonRegressor,
    ZeroInflatedRegressor,
)

ROOT = Path(__file__).parent.parent
KINDS = {
    "poisson": PoissonCountRegressor,
    "quasi_poisson": QuasiPoissonRegressor,
    "negbin": NegBinRegressor,
}
MAIN = list(KINDS.values())
TWO_PART = [ZeroInflatedRegressor, HurdleRegressor]
VISITS = ["age", "dose", "site", "urban", "years"]


def params(model):
    return np.append(model.intercept_, model.coef_)


def errors(model):
    return np.append(model.intercept_bse_, model.bse_)


def dummies(X):
    """Build the model matrix with pandas, for frames whose text columns come last."""
    matrix = pd.get_dummies(X, drop_first=True, dtype=float).to_numpy(float)
    return np.column_stack([np.ones(len(X)), matrix])


def assert_same_fit(first, second, rtol=1e-7):
    assert_allclose(params(first), params(second), rtol, 1e-10)
    assert_allclose(errors(first), errors(second), rtol)
    for name in ("dispersion_", "theta_", "deviance_", "null_deviance_", "df_resid_", "loglike_"):
        assert_allclose(getattr(first, name), getattr(second, name), rtol, err_msg=name)


def jacobian(function, at, step=1e-5):
    """Differentiate numerically; the last axis is the parameter's."""
    moves = step * np.eye(len(at))
    slopes = [(np.asarray(function(at + m)) - function(at - m)) / (2 * step) for m in moves]
    return np.moveaxis(slopes, 0, -1)
