"""The parts of their docstrings that the estimators share."""

import re
from typing import TypeVar

T = TypeVar("T", bound=type)

_SHARED = {
    "formula": """formula : str, default=None
    The terms, in R's syntax, such as ``"visits ~ arm * sex + ns(age, df=4)"``. In a two-part
    model, a bar comes before the zero part's terms. By default every column is a term.""",
    "lags": """lags : int, default=None
    The number of lags under ``cov_type="HAC"``: by default about 1.3 times the root of the number
    of rows, with a correction for the fitted terms, and t tests.
    Given lags have R's errors and tests.""",
    "penalty": """alpha : float, default=0.0
    The strength of the penalty, which is added to the mean negative log-likelihood. Unlike in
    scikit-learn, the default is none. It applies to every slope, and to no intercept. The mean
    is over rows on every route. ``PoissonRegressor`` on rates weighted by their exposure averages
    over the exposure instead, so its alpha is this one divided by the mean exposure.
l1_ratio : float, default=0.0
    The penalty is ``l1_ratio * |coef|_1 + (1 - l1_ratio) * |coef|_2^2 / 2``: ridge at 0 and
    the lasso at 1. A factor's levels shrink one by one towards its reference level.""",
    "zero_parameters": """family : {"negbin", "negbin1", "poisson"}, default="negbin"
    The distribution of the count part. "negbin1" has the variance ``mu + mu / theta``.
zero_features : list of str or int, default=None
    The columns of X in the zero part: all predictors by default, and ``[]`` for a constant.""",
    "parameters": """exposure : str or int, default=None
    The column of X, by name or position, that holds each row's exposure. It is not a predictor.
offset : str or int, default=None
    Likewise, on the log scale.
weight_kind : {"auto", "prior", "frequency", "exposure", "survey"}, default="auto"
    What ``sample_weight`` is: R's ``weights=``, a number of repeated rows, the exposure of
    a y that is a rate, or sampling weights, which give design-based errors. "auto" decides from the
    data, and warns where it is in doubt.
reference : dict or "largest", default=None
    ``{column: level}``. "largest", for all factors or as one's level, is the level with the most
    exposure, or else rows. Otherwise a factor's reference is its first level that has rows, in a
    categorical dtype's order or else in sorted order.
monotonic_cst : dict or array-like of int, default=None
    By column, or for each column of X: 1 if the rate may never fall along it, -1 if it may never
    rise, and 0 for no constraint. A factor needs an order. Models with a zero part refuse it.
neighbors : dict, default=None
    For ``s(area, bs="mrf")``: from each area's label to a list of its neighbours' labels.
handle_unknown : {"warn", "average", "error"}, default="warn"
    "average" gives a level that the fit did not see the exposure-weighted mean of the levels'
    rate ratios. "warn" does so with a warning, but raises if the level only looks like a known
    one. Both quietly give a new group the population's prediction, and "error" refuses it too.
handle_missing : {"error", "drop", "indicate"}, default="error"
    "drop" leaves incomplete rows out, and gives NaN for them. "indicate" makes a missing level a
    level, and gives a missing number an indicator. Either leaves out a row that has no y, exposure
    or weight.
cov_type : str, default="model"
    The covariance behind every standard error, test and interval. "model" is the model's own, with
    intervals and tests that allow for a small sample. "asymptotic" gives the textbook's, as R does.
    "HC0" to "HC3" are robust to a wrong variance. "cluster" is the cluster jackknife, with t tests.
    "CR1" is R's ``vcovCL``, which is too narrow with few clusters.
    "HAC" is Newey and West's, for rows in the order of time.
cluster : str, int or list of two, default=None
    The column of X that holds the clusters, or two for two-way clustering. It is not a predictor,
    nor needed in `predict`, unless a formula uses it.
strata : str or int, default=None
    The column of a survey's strata, within which ``cluster`` names the sampling units.
quadrature : int or "auto", default="auto"
    The number of adaptive Gauss-Hermite nodes for random effects, as lme4's ``nAGQ``. 1 is
    Laplace's approximation, as in glmmTMB, and "auto" uses that unless its error matters.
fit_intercept : bool, default=True
    Whether there is an intercept. If not, the first factor has a coefficient for every level.
max_iter : int
    The most Newton steps in one climb.
tol : float, default=1e-8
    The Newton decrement at which a last step is taken. That leaves the estimates within about
    ``tol`` standard errors of the maximum.
warm_start : bool, default=False
    Whether to start from the previous fit, if it had the same terms.
verbose : int, default=0
    Whether to print progress.""",
    "attributes": """coef_, bse_, coef_names_ : ndarray of shape (n_coefficients,)
    The coefficients, their standard errors and their names, in X's column order. A level is
    named as in ``city[Horsens]``.
intercept_, intercept_bse_ : float
    The intercept and its standard error; 0 and NaN if there is none.
covariance_ : ndarray
    The covariance of the intercept, if there is one, and the coefficients.
dispersion_ : float
    ``pearson_chi2_ / df_resid_``. Only quasi-Poisson scales its errors by it.
    With random effects, its own is an estimate by moments, which is less biased.
theta_, theta_bse_ : float
    R's theta and its standard error. Theta is infinite for a Poisson variance.
deviance_, null_deviance_, pearson_chi2_, df_resid_ : float
    As R's. The null model keeps the exposure and theta.
loglike_, aic_, bic_ : float
    As R's; NaN for quasi-Poisson.
n_iter_ : int
    The number of Newton steps in the last climb.
converged_ : bool
    Whether the fit reached the maximum.
formula_ : str or None
    The formula that was fitted, with any dot and ``auto()`` written out.
weight_kind_ : str
    How ``sample_weight`` was read.
n_features_in_ : int
    The number of columns of X.
feature_names_in_ : ndarray of str
    Their names, if X had any.""",
    "zero_attributes": """zero_coef_, zero_bse_, zero_coef_names_ : ndarray
    The zero part's coefficients, on the logit scale, with their errors and names.
zero_intercept_, zero_intercept_bse_ : float
    The zero part's intercept and its standard error.
zero_covariance_ : ndarray
    The covariance of the zero part's intercept and coefficients.""",
}


def shared_docs(cls: T) -> T:
    """Replace each line of the form ``$name`` in a class's docstring."""

    def fill(match: re.Match[str]) -> str:
        return "\n".join(match[1] + line for line in _SHARED[match[2]].splitlines())

    cls.__doc__ = re.sub(r"^( *)\$(\w+)$", fill, cls.__doc__ or "", flags=re.MULTILINE)
    return cls
