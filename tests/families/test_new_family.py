"""The manual's recipe for a family, followed for one that is no negative binomial."""

from itertools import combinations_with_replacement

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import expit, gammaln, xlogy

from sklearn_overdisp import HurdleRegressor, NegBinRegressor, ZeroInflatedRegressor, metrics
from sklearn_overdisp._families.distributions import CountDistribution
from sklearn_overdisp._families.family import CountFamily, Derivatives
from sklearn_overdisp._families.poisson import Poisson
from sklearn_overdisp._families.zero_modified import Hurdle, ZeroInflated

COUNTS = np.arange(400.0)[:, None]


def log_pmf(y, mu, theta):
    """Consul's generalised Poisson distribution, whose variance is mu (1 + 1 / theta)**2."""
    spread = 1 / (1 + theta)
    rate = mu * (1 - spread)
    return np.log(rate) + (y - 1) * np.log(rate + spread * y) - rate - spread * y - gammaln(y + 1)


def differentiated(y, etas, in_theta):
    """Differentiate the log-probability by central differences, row by row."""
    moves = 1e-4 * np.eye(2)[: 1 + in_theta]

    def at(move):
        return log_pmf(y, np.exp(etas[0] + move[0]), np.exp(etas[1] + move[1]))

    scores = [(at(m) - at(-m)) / 2e-4 for m in moves]
    curvatures = {
        (j, k): (at(a - b) + at(b - a) - at(a + b) - at(-a - b)) / 4e-8
        for (j, a), (k, b) in combinations_with_replacement(enumerate(moves), 2)
    }
    return Derivatives(at([0, 0]), scores, curvatures)


class Consul(CountDistribution):
    def _logpmf(self, k, mu, theta):
        return log_pmf(k, mu, theta)

    def _sf(self, k, mu, theta):
        k, mu, theta = np.broadcast_arrays(k, mu, theta)
        mass = np.exp(log_pmf(COUNTS, mu.ravel(), theta.ravel()))
        return (mass * (k.ravel() < COUNTS)).sum(axis=0).reshape(k.shape)

    def _cdf(self, k, mu, theta):
        return 1 - self._sf(k, mu, theta)

    def _stats(self, mu, theta):
        return mu, mu * (1 + 1 / theta) ** 2, None, None


class GeneralisedPoisson(CountFamily):
    title = "Generalised Poisson"
    limit = Poisson()

    def size(self, etas):
        return np.exp(etas[0]) / np.expm1(2 * np.log1p(np.exp(-etas[1])))

    def derivatives(self, counts, etas, in_theta, second):
        found = differentiated(counts.y, etas, in_theta)
        saturated = xlogy(counts.y, counts.y) - counts.y - gammaln(counts.y + 1)
        return found._replace(loglike=counts.total(found.loglike - saturated))

    def log_zero(self, etas, in_theta):
        return differentiated(0.0, etas, in_theta)

    def fisher(self, etas):
        found = differentiated(COUNTS, etas, True)
        return {k: (np.exp(found.loglike) * v).sum(axis=0) for k, v in found.curvatures.items()}

    def half_deviance(self, y, etas):
        means = np.maximum(y, 1e-12) * np.geomspace(0.2, 5, 400)[:, None]
        theta = np.exp(etas[1])
        return log_pmf(y, means, theta).max(axis=0) - log_pmf(y, np.exp(etas[0]), theta)

    def cumulants(self, etas):
        mu, spread = np.exp(etas[0]), expit(-etas[1])
        second = mu / (1 - spread) ** 2
        third = second * (1 + 2 * spread) / (1 - spread) ** 2
        return second, third, second * (1 + 8 * spread + 6 * spread**2) / (1 - spread) ** 4

    def distribution(self, etas):
        return Consul(name="consul", shapes="mu, theta")(np.exp(etas[0]), np.exp(etas[1]))


FORMS = {
    "plain": (NegBinRegressor, GeneralisedPoisson()),
    "zero-inflated": (ZeroInflatedRegressor, ZeroInflated(GeneralisedPoisson())),
    "hurdle": (HurdleRegressor, Hurdle(GeneralisedPoisson())),
}


def probabilities(form, params, x, y):
    """Write out each form's probability from its definition."""
    mu, theta, chance = np.exp(params[0] + params[1] * x), np.exp(params[2]), expit(params[3])
    own, zero = (np.exp(log_pmf(each, mu, theta)) for each in (y, 0.0))
    if form == "zero-inflated":
        return (1 - chance) * own + chance * (y == 0)
    return own if form == "plain" else np.where(y == 0, 1 - chance, chance * own / (1 - zero))


@pytest.mark.parametrize("form", FORMS)
def test_its_fit_distribution_and_scores_are_its_own(form):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 300)
    truth = [1.5, 0.5, 0.3, -1.0 if form == "zero-inflated" else 1.0]
    y = (probabilities(form, truth, x, COUNTS).cumsum(axis=0) < rng.random(300)).sum(axis=0)
    kind, family = FORMS[form]
    formula = "x" if form == "plain" else "x | 1"
    X = pd.DataFrame({"x": x})
    model = type("Model", (kind,), {"_family": lambda self: family})(formula=formula).fit(X, y)

    best = minimize(lambda p: -np.log(probabilities(form, p, x, y)).sum(), truth, tol=1e-9)
    assert_allclose([model.intercept_, *model.coef_, np.log(model.theta_)], best.x[:3], 1e-4)
    assert model.loglike_ == pytest.approx(-best.fun)
    mass, counts = probabilities(form, best.x, x, COUNTS), model.predict_distribution(X)
    assert_allclose(counts.pmf(COUNTS[:20]), mass[:20], atol=1e-5)
    assert_allclose(counts.mean(), (COUNTS * mass).sum(axis=0), 1e-4)
    assert_allclose(counts.var(), ((COUNTS - counts.mean()) ** 2 * mass).sum(axis=0), 1e-4)
    crps = ((mass.cumsum(axis=0) - (y <= COUNTS)) ** 2).sum(axis=0).mean()
    assert metrics.neg_crps(model, X, y) == pytest.approx(-crps, 1e-4)
