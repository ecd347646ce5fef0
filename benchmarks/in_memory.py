"""The sections that run in one process. Each returns a table."""

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import expit
from sklearn import config_context
from sklearn.linear_model import PoissonRegressor
from sklearn.metrics import make_scorer, mean_poisson_deviance
from sklearn.model_selection import GridSearchCV

from sklearn_overdisp import (
    NegBinRegressor,
    PenaltySearchCV,
    PoissonCountRegressor,
    QuasiPoissonRegressor,
    ZeroInflatedRegressor,
    regularization_path,
)

from . import contenders as c
from . import workloads
from .measure import allocated, alternate, loglike, peak_memory

# For each workload: the fastest peer for quasi-Poisson, then for the negative binomial.
PEERS = {
    "tiny": (c.newton_cholesky, c.statsmodels_negbin),
    "small": (c.newton_cholesky, c.statsmodels_negbin),
    "dense": (c.newton_cholesky, c.rustystats_negbin),
    "wide": (c.newton_cholesky, c.rustystats_negbin),
    "categorical": (c.newton_cholesky, c.glum_negbin),
    "sparse_rows": (c.glum_poisson, c.glum_negbin),
}
NAMES = {
    c.quasi_poisson: "quasi-Poisson",
    c.negbin: "negative binomial",
    c.newton_cholesky: "scikit-learn",
    c.statsmodels_negbin: "statsmodels",
    c.rustystats_negbin: "rustystats",
    c.glum_poisson: "glum",
    c.glum_negbin: "glum, given theta",
}


def _floor(X):
    """Return a call that reads X twice and forms one Gram matrix, in X's own storage."""
    if isinstance(X, pd.DataFrame):
        import tabmat

        matrix, ones = tabmat.from_pandas(X, drop_first=True), np.ones(len(X))
        coef = np.ones(matrix.shape[1])
        return lambda: (matrix.transpose_matvec(matrix.matvec(coef)), matrix.sandwich(ones))
    coef = np.ones(X.shape[1])
    return lambda: (X.T @ (X @ coef), X.T @ X)


def _race(name, ours, peer, arguments, rounds):
    X, y, exposure, theta = arguments
    pairs = ours(*arguments), peer(*arguments)
    times, results = alternate([*(fit for fit, _ in pairs), _floor(X)], rounds)
    if peer is c.glum_negbin:  # Compare the likelihoods at the theta that glum was given.
        results[0] = NegBinRegressor(theta=theta).fit(X, y, exposure=exposure)
    reached = [loglike(y, *read(r)) for (_, read), r in zip(pairs, results, strict=False)]
    if abs(reached[0] - reached[1]) > 1e-4:
        raise RuntimeError(f"{name}: the likelihoods differ: {reached}")
    return {
        "workload": name,
        "model": NAMES[ours],
        "peer": NAMES[peer],
        "ours (s)": times[0],
        "peer (s)": times[1],
        "ratio": times[1] / times[0],
        "ours / floor": times[0] / times[2],
        "ours (MB)": peak_memory(ours, arguments),
        "peer (MB)": peak_memory(peer, arguments),
    }


def fits(rounds):
    """Time a default fit against each peer, and check that both reach one likelihood."""
    rows = []
    for name, (first, second) in PEERS.items():
        X, y, exposure = data = getattr(workloads, name)()
        theta = NegBinRegressor().fit(X, y, exposure=exposure).theta_
        count = rounds * (100 if name in ("tiny", "small") else 1)
        rows.append(_race(name, c.quasi_poisson, first, (*data, np.inf), count))
        rows.append(_race(name, c.negbin, second, (*data, theta), count))
    return pd.DataFrame(rows)


def default_solver(rounds):
    """Time scikit-learn's default lbfgs, and see how far short of the maximum it stops."""
    rows = []
    for name in list(PEERS)[2:]:
        arguments = *getattr(workloads, name)(), None
        pairs = c.quasi_poisson(*arguments), c.lbfgs(*arguments)
        times, results = alternate([fit for fit, _ in pairs], rounds)
        ours, theirs = (
            loglike(arguments[1], *read(r)) for (_, read), r in zip(pairs, results, strict=True)
        )
        rows.append((name, *times, times[1] / times[0], ours - theirs))
    return pd.DataFrame(
        rows, columns=["workload", "ours (s)", "lbfgs (s)", "ratio", "likelihood short by"]
    )


def _many_levels():
    rng = np.random.default_rng(0)
    X, y, exposure = workloads.dense(2_000_000, 3)
    return (
        pd.DataFrame(X)
        .assign(f=pd.Categorical(rng.integers(0, 5_000, len(y))))
        .rename(columns=str),
        y,
        exposure,
    )


def growth(rounds):
    """Measure our negative binomial fit's time and memory as the data grows or changes form."""
    X, y, exposure = workloads.dense()
    cases = {
        "dense, 100,000 rows": lambda: workloads.dense(100_000),
        "dense, 1 million rows (X is 160 MB)": lambda: (X, y, exposure),
        "the same in Fortran order": lambda: (np.asfortranarray(X), y, exposure),
        "the same as a frame": lambda: (pd.DataFrame(X), y, exposure),
        "dense, 10 million rows": lambda: workloads.dense(10_000_000),
        "categorical, 100,000 rows": lambda: workloads.categorical(100_000),
        "categorical, 1 million rows": workloads.categorical,
        "2 million rows, 5,000 levels": _many_levels,
    }
    rows = []
    for name, make in cases.items():
        fit = c.negbin(*make(), None)[0]
        rows.append((name, alternate([fit], rounds)[0][0], allocated(fit)))
    return pd.DataFrame(rows, columns=["data", "time (s)", "peak allocation (MB)"])


def _prediction(X, y, exposure, rows, rounds):
    ours = QuasiPoissonRegressor().fit(X, y, exposure=exposure)
    theirs, X, exposure = c.newton_cholesky(X, y, exposure, None)[0](), X[rows], exposure[rows]
    calls = lambda: ours.predict(X, exposure=exposure), lambda: theirs.predict(X) * exposure
    return alternate(calls, rounds)[0]


def _search(n_rows, rounds):
    """Search over one set of ridge models: scikit-learn's alpha is per unit of exposure."""
    X, y, exposure = workloads.dense(n_rows)
    alphas, both = np.geomspace(1e-4, 1, 5), np.column_stack([X, exposure])
    ours = GridSearchCV(
        QuasiPoissonRegressor(exposure=-1), {"alpha": alphas}, scoring="neg_mean_poisson_deviance"
    )
    with config_context(enable_metadata_routing=True):
        model = PoissonRegressor(solver="newton-cholesky", tol=1e-8).set_fit_request(
            sample_weight=True
        )
        scorer = make_scorer(mean_poisson_deviance, greater_is_better=False).set_score_request(
            sample_weight=True
        )
        theirs = GridSearchCV(model, {"alpha": alphas / exposure.mean()}, scoring=scorer)
        calls = (
            lambda: ours.fit(both, y),
            lambda: theirs.fit(X, y / exposure, sample_weight=exposure),
        )
        return alternate(calls, rounds)[0]


def _penalty_search(estimator):
    X, y, _ = workloads.dense(20_000, 50)
    ours = PenaltySearchCV(estimator(l1_ratio=1), alphas=50)
    grid = {"alpha": ours.fit(X, y).cv_results_["param_alpha"]}
    plain = GridSearchCV(ours.estimator, grid, scoring="neg_mean_poisson_deviance")
    times = alternate([lambda: ours.fit(X, y), lambda: plain.fit(X, y)], 1)[0]
    np.testing.assert_allclose(ours.alpha_, plain.best_params_["alpha"])
    return times


def _zero_inflated(rounds):
    import statsmodels.api as sm

    X, y, exposure = workloads.dense(100_000, 10)
    y = y * (np.random.default_rng(1).random(len(y)) > expit(-1 + 0.6 * X[:, 0] - 0.4 * X[:, 1]))
    matrix = sm.add_constant(X)
    calls = (
        lambda: ZeroInflatedRegressor().fit(X, y, exposure=exposure),
        lambda: sm.ZeroInflatedNegativeBinomialP(y, matrix, matrix, exposure=exposure).fit(
            disp=0, maxiter=500
        ),
    )
    times, (ours, theirs) = alternate(calls, rounds)
    if not -1e-6 < ours.loglike_ - theirs.llf < 0.1:
        raise RuntimeError(f"The likelihoods differ: {ours.loglike_} and {theirs.llf}")
    return times


def _path(X, y, exposure, rounds):
    import glum

    model = PoissonCountRegressor(l1_ratio=1.0)
    alphas = regularization_path(model, X, y, exposure=exposure).alphas
    peer = glum.GeneralizedLinearRegressor(
        family="poisson",
        l1_ratio=1.0,
        alpha_search=True,
        alpha=list(alphas),
        gradient_tol=1e-8,
        drop_first=True,
    )
    best = X.tocsc() if sparse.issparse(X) else X
    calls = (
        lambda: regularization_path(model, X, y, exposure=exposure),
        lambda: peer.fit(best, y, offset=np.log(exposure)),
    )
    times, (ours, theirs) = alternate(calls, rounds)
    np.testing.assert_allclose(ours.coefs, theirs.coef_path_, atol=1e-5)
    return times


def tasks(rounds):
    """Time prediction, searches, a zero-inflated fit and lasso paths."""
    dense, everything = workloads.dense(), slice(None)
    measured = {
        ("predict, dense", "scikit-learn"): _prediction(*dense, everything, 5 * rounds),
        ("predict, wide", "scikit-learn"): _prediction(*workloads.wide(), everything, 5 * rounds),
        ("predict, categorical", "scikit-learn"): _prediction(
            *workloads.categorical(), everything, rounds
        ),
        ("predict, one row", "scikit-learn"): _prediction(*dense, slice(1), 1_000),
        ("5-fold search of 5 alphas, 500 x 20", "scikit-learn"): _search(500, 3 * rounds),
        ("5-fold search of 5 alphas, 200,000 x 20", "scikit-learn"): _search(200_000, rounds),
        ("50 lassos, Poisson, 20,000 x 50", "GridSearchCV"): _penalty_search(PoissonCountRegressor),
        ("the same, negative binomial", "GridSearchCV"): _penalty_search(NegBinRegressor),
        ("zero-inflated fit, 100,000 x 10", "statsmodels"): _zero_inflated(rounds),
        ("lasso path of 100, small", "glum"): _path(*workloads.small(), 3 * rounds),
        ("lasso path of 100, 100,000 x 50", "glum"): _path(*workloads.dense(100_000, 50), 1),
    }
    rows = [(*key, ours, theirs, theirs / ours) for key, (ours, theirs) in measured.items()]
    return pd.DataFrame(rows, columns=["task", "peer", "ours (s)", "peer (s)", "ratio"])
