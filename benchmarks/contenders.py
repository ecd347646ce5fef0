"""Each library's fit, on the form of input that suits it best.

A contender takes ``(X, y, exposure, theta)`` and returns two functions. The first fits, and is
what is timed. The second turns its result into the fitted means and theta.
"""

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.linear_model import PoissonRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from sklearn_overdisp import NegBinRegressor, QuasiPoissonRegressor


def _ours(estimator, X, y, exposure):
    return (
        lambda: estimator().fit(X, y, exposure=exposure),
        lambda model: (model.predict(X, exposure=exposure), model.theta_),
    )


def quasi_poisson(X, y, exposure, theta):
    """Return our quasi-Poisson fit."""
    return _ours(QuasiPoissonRegressor, X, y, exposure)


def negbin(X, y, exposure, theta):
    """Return our negative binomial fit, which estimates theta."""
    return _ours(NegBinRegressor, X, y, exposure)


def _scikit_learn(model, X, y, exposure):
    steps, rates = [], y / exposure
    if isinstance(X, pd.DataFrame):
        factors = OneHotEncoder(drop="first"), list(X.select_dtypes("category"))
        steps = [make_column_transformer(factors, remainder="passthrough")]
    pipeline = make_pipeline(*steps, model)
    if steps:
        return (
            lambda: pipeline.fit(X, rates, poissonregressor__sample_weight=exposure),
            lambda fitted: (fitted.predict(X) * exposure, np.inf),
        )
    return (
        lambda: model.fit(X, rates, sample_weight=exposure),
        lambda fitted: (fitted.predict(X) * exposure, np.inf),
    )


def newton_cholesky(X, y, exposure, theta):
    """Return scikit-learn's Poisson fit by Newton's method."""
    model = PoissonRegressor(alpha=0, solver="newton-cholesky", tol=1e-8)
    return _scikit_learn(model, X, y, exposure)


def lbfgs(X, y, exposure, theta):
    """Return scikit-learn's Poisson fit with its default solver and tolerance."""
    return _scikit_learn(PoissonRegressor(alpha=0), X, y, exposure)


def glum_poisson(X, y, exposure, theta):
    """Return glum's Poisson fit."""
    return glum_negbin(X, y, exposure, np.inf)


def glum_negbin(X, y, exposure, theta):
    """Return glum's negative binomial fit, with theta given."""
    import glum

    family = "poisson" if np.isinf(theta) else glum.NegativeBinomialDistribution(1 / theta)
    model = glum.GeneralizedLinearRegressor(
        family=family, alpha=0, gradient_tol=1e-8, drop_first=True
    )
    X, offset = X.tocsc() if sparse.issparse(X) else X, np.log(exposure)
    return (
        lambda: model.fit(X, y, offset=offset),
        lambda fitted: (fitted.predict(X, offset=offset), theta),
    )


def statsmodels_negbin(X, y, exposure, theta):
    """Return statsmodels' negative binomial fit, which estimates theta."""
    import statsmodels.api as sm

    matrix = sm.add_constant(X)
    return (
        lambda: sm.NegativeBinomial(y, matrix, exposure=exposure).fit(disp=0),
        lambda result: (result.predict(), 1 / result.params[-1]),
    )


def rustystats_negbin(X, y, exposure, theta):
    """Return rustystats' negative binomial fit, which estimates theta."""
    import polars as pl
    import rustystats

    frame = pl.DataFrame(X)
    terms = {name: {"type": "linear"} for name in frame.columns}
    frame = frame.with_columns(y=y, exposure=exposure)
    settings = {"family": "negbinomial", "exposure": "exposure", "theta": "estimate"}
    return (
        lambda: rustystats.glm_dict(response="y", terms=terms, data=frame, **settings).fit(),
        lambda result: (np.asarray(result.fittedvalues), result.theta),
    )
