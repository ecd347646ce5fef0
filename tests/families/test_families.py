"""Every family's derivatives, moments and distribution agree with its likelihood."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import gammaln

from sklearn_overdisp._families.names import COUNT_FAMILIES, FAMILIES
from sklearn_overdisp._families.response import Counts
from sklearn_overdisp._families.special import poisson_saturated

from ..support import jacobian

Y = np.array([0.0, 0, 0, 1, 1, 2, 5, 17])
WEIGHT = np.linspace(0.5, 2, len(Y))
SUPPORT = np.arange(3_000.0)[:, None]


def predictors(family):
    return np.random.default_rng(0).uniform(-1, 1.5, (len(family.parts), len(Y)))


def log_probability(family, etas, y=Y):
    return family.distribution(list(etas)).logpmf(y)


def matrix(pairs, size):
    return [[pairs.get((min(a, b), max(a, b)), 0 * Y) for b in range(size)] for a in range(size)]


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
class TestEveryFamily:
    def test_derivatives(self, family):
        etas, counts = predictors(family), Counts(Y, WEIGHT)
        zero, found = np.zeros(len(etas)), family.derivatives(counts, etas, family.has_theta, True)

        def scores(shift):
            return family.derivatives(counts, etas + shift[:, None], family.has_theta, False).scores

        saturated = counts.shares @ poisson_saturated(counts.values)
        assert found.loglike + saturated == pytest.approx(WEIGHT @ log_probability(family, etas))
        want = jacobian(lambda shift: log_probability(family, etas + shift[:, None]), zero)
        assert_allclose(found.scores, want.T, atol=1e-7)
        want = -jacobian(scores, zero).swapaxes(1, 2)
        assert_allclose(matrix(found.curvatures, len(etas)), want, atol=1e-7)
        want = jacobian(lambda shift: family.log_mean(etas + shift[:, None]), zero)
        assert_allclose(family.log_mean_slopes(etas), want.T, atol=1e-7)

    def test_a_constant_theta_gives_the_same_totals(self, family):
        if not family.has_theta:
            pytest.skip("it has no theta")
        etas, counts, last = predictors(family), Counts(Y, WEIGHT), len(family.parts) - 1
        slow, quick = (
            family.derivatives(counts, [*etas[:-1], theta], True, True)
            for theta in (np.full(len(Y), 0.4), 0.4)
        )
        assert quick.loglike == pytest.approx(slow.loglike)
        for pair in (
            (quick.scores[-1], slow.scores[-1]),
            (quick[2][last, last], slow[2][last, last]),
        ):
            assert (WEIGHT @ pair[0] if np.ndim(pair[0]) else pair[0]) == pytest.approx(
                WEIGHT @ pair[1]
            )

    def test_moments(self, family):
        etas = predictors(family)
        mass = np.exp(log_probability(family, etas, SUPPORT))
        mean = (SUPPORT * mass).sum(axis=0)
        second, third, fourth = (((SUPPORT - mean) ** k * mass).sum(axis=0) for k in (2, 3, 4))
        assert_allclose([mass.sum(axis=0), np.exp(family.log_mean(etas))], [1 + 0 * Y, mean])
        assert_allclose(np.exp(family.log_positive(etas)), 1 - mass[0])
        assert_allclose(family.variance(etas, mean), second)
        assert_allclose(family.cumulants(etas), [second, third, fourth - 3 * second**2])


@pytest.mark.parametrize("family", COUNT_FAMILIES.values(), ids=COUNT_FAMILIES)
def test_expected_information_and_deviance(family):
    etas = predictors(family)
    scores = jacobian(
        lambda shift: log_probability(family, etas + shift[:, None], SUPPORT), np.zeros(len(etas))
    )
    mass = np.exp(log_probability(family, etas, SUPPORT))
    want = np.einsum("ki,kia,kib->abi", mass, scores, scores)
    assert_allclose(matrix(family.fisher(etas), len(etas)), want, atol=1e-7)
    means = np.linspace(-1, 4, 20_001)[:, None] + 0 * Y
    best = np.where(Y, log_probability(family, [means, *etas[1:]]).max(axis=0), 0)
    assert_allclose(family.half_deviance(Y, etas), best - log_probability(family, etas), atol=1e-6)


@pytest.mark.parametrize("theta", [1e-9, 0.03, 1.0, 99.0, 101.0, 1e4])
@pytest.mark.parametrize("y", [Y, Y + 0.5 * (Y > 1), 11 * Y, 100 * Y, 0 * Y])
def test_the_saturated_total_is_that_of_the_gamma_functions(y, theta):
    def total(log_theta):
        size = np.exp(log_theta[0])
        own = gammaln(y + size) - gammaln(size) - size * np.log1p(y / size) - y * np.log(y + size)
        return WEIGHT @ (own + y)

    counts, at = Counts(y, WEIGHT), np.log([theta])
    value, slope, bend = counts.saturated(theta)
    assert value == pytest.approx(total(at), abs=1e-9)
    assert slope == pytest.approx((total(at + 1e-3) - total(at - 1e-3)) / 2e-3, abs=1e-6)
    assert bend == pytest.approx(
        jacobian(lambda t: counts.saturated(np.exp(t[0]))[1], at), abs=1e-6
    )


@pytest.mark.parametrize("theta", [0.2, 150.0, np.inf])
def test_many_rows_with_one_theta_have_scipys_probabilities(theta):
    rng = np.random.default_rng(0)
    mu = rng.lognormal(1, 1, 1_000)
    y = rng.poisson(mu)
    want = stats.poisson(mu) if np.isinf(theta) else stats.nbinom(theta, theta / (theta + mu))
    found = COUNT_FAMILIES["negbin"].distribution([np.log(mu), np.log(theta)])
    assert_allclose(found.logpmf(y), want.logpmf(y), rtol=1e-10)
    assert_allclose(found.logpmf(0 * y), want.logpmf(0 * y), rtol=1e-10)
