"""With theta given, absorb(g) and C(g) are one model: in every number, and in every NaN."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sklearn_overdisp import HurdleRegressor, NegBinRegressor, QuasiPoissonRegressor, analyze

from .. import designs

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn_overdisp.SeparationWarning", "ignore::sklearn_overdisp.RankWarning"
)
DESIGNS = ["panel", "one_treated_state", "one_treated_row", "singletons", "movers", "rare_events"]
COVARIANCES = {
    **{kind: {"cov_type": kind} for kind in ("model", "asymptotic", "HC0", "HC1", "HC2", "HC3")},
    "cluster": {"cov_type": "cluster", "cluster": "state"},
    "CR1": {"cov_type": "CR1", "cluster": "state"},
    "two ways": {"cov_type": "cluster", "cluster": ["state", "year"]},
    "CR1 two ways": {"cov_type": "CR1", "cluster": ["state", "year"]},
}
FACTORS = {"one": ["unit"], "two": ["unit", "year"]}
MODELS = [QuasiPoissonRegressor(tol=1e-13), NegBinRegressor(theta=5.0, tol=1e-13)]


def both(model, terms, factors, d, weights=None, **settings):
    """Fit the two spellings."""
    for spelling in ("absorb", "C"):
        formula = " + ".join([f"y ~ {terms}", *(f"{spelling}({each})" for each in factors)])
        fresh = type(model)(**model.get_params() | settings | {"formula": formula})
        yield fresh.fit(d, sample_weight=weights)


def assert_same_tables(absorbed, dummies, rtol=1e-5):
    table = absorbed.irr_table()
    assert_allclose(table, dummies.irr_table().loc[table.index], rtol, 1e-9)
    assert_allclose(absorbed.df_resid_, dummies.df_resid_, rtol)
    assert_allclose(absorbed.dispersion_, dummies.dispersion_, rtol)


@pytest.mark.parametrize("factors", FACTORS)
@pytest.mark.parametrize("covariance", COVARIANCES)
@pytest.mark.parametrize("design", DESIGNS)
def test_slopes_errors_and_degrees_of_freedom(design, covariance, factors):
    rng = np.random.default_rng(DESIGNS.index(design))
    d = designs.with_counts(rng, getattr(designs, design)(rng))
    model = MODELS[(DESIGNS.index(design) + len(FACTORS[factors])) % 2]
    assert_same_tables(
        *both(model, "policy + x + f", FACTORS[factors], d, **COVARIANCES[covariance])
    )


@pytest.mark.parametrize("covariance", ["model", "HC3", "cluster", "CR1"])
@pytest.mark.parametrize("weight_kind", ["prior", "frequency"])
def test_under_weights(weight_kind, covariance):
    rng = np.random.default_rng(0)
    d = designs.with_counts(rng, designs.movers(rng))
    settings = COVARIANCES[covariance] | {"weight_kind": weight_kind}
    assert_same_tables(*both(MODELS[1], "policy + x", FACTORS["two"], d, d["w"], **settings))


@pytest.mark.parametrize("covariance", ["model", "HC3", "cluster", "CR1"])
@pytest.mark.parametrize("design", ["movers", "one_treated_state"])
@pytest.mark.parametrize("model", MODELS, ids=["quasi", "negbin"])
def test_beside_a_smooth(model, design, covariance):
    rng = np.random.default_rng(0)
    d = getattr(designs, design)(rng)
    d = designs.with_counts(rng, d, 0.5 * np.sin(2 * d["z"]))
    absorbed, dummies = both(
        model, "policy + x + s(z)", FACTORS["two"], d, **COVARIANCES[covariance]
    )
    # A smooth's variance is found to three digits.
    assert_same_tables(absorbed, dummies, 5e-3)
    columns = ["edf", "df", "statistic"]
    assert_allclose(absorbed.smooth_table()[columns], dummies.smooth_table()[columns], 5e-3)
    assert_allclose(absorbed.predict(d), dummies.predict(d), 1e-3)


@pytest.mark.parametrize("terms", ["x", "x + s(z)", "I(x + 1e8)"])
@pytest.mark.parametrize("design", ["movers", "singletons", "rare_events"])
def test_leverages_and_autocorrelation(design, terms):
    rng = np.random.default_rng(0)
    d = designs.with_counts(rng, getattr(designs, design)(rng))
    absorbed, dummies = (analyze(each, d) for each in both(MODELS[0], terms, FACTORS["two"], d))
    assert_allclose(absorbed.influence(), dummies.influence(), 1e-3, 1e-6)
    assert_allclose(*(list(each.autocorrelation_test()) for each in (absorbed, dummies)), 1e-3)


@pytest.mark.parametrize("unit", [0.1, 30.0])
@pytest.mark.parametrize("terms", ["x", "x + s(z)"])
def test_theta_is_free_of_the_unit_of_the_weights(terms, unit):
    rng = np.random.default_rng(0)
    d = designs.with_counts(rng, designs.panel(rng))
    model = NegBinRegressor(
        formula=f"y ~ {terms} + absorb(unit)", weight_kind="prior", cov_type="HC1"
    )
    want = model.fit(d, sample_weight=d["w"]).theta_
    assert model.fit(d, sample_weight=unit * d["w"]).theta_ == pytest.approx(want, rel=1e-4)


@pytest.mark.parametrize(
    "model",
    [NegBinRegressor(variance="linear"), NegBinRegressor(theta="~ x"), HurdleRegressor()],
    ids=repr,
)
def test_small_weights_beside_a_smooth_change_only_the_errors(model):
    rng = np.random.default_rng(0)
    d = designs.with_counts(rng, designs.panel(rng), -1.0)
    zero = " | 1" * isinstance(model, HurdleRegressor)
    model.set_params(formula=f"y ~ x + s(z) + C(state){zero}", weight_kind="prior")
    theta, errors = model.fit(d).theta_, model.bse_
    assert model.fit(d, sample_weight=np.full(len(d), 0.25)).theta_ == pytest.approx(
        theta, rel=1e-3
    )
    assert_allclose(model.bse_, 2 * errors, 1e-3)


def test_small_weights_beside_a_smooth_leave_theta_as_it_is():
    rng = np.random.default_rng(0)
    d = designs.with_counts(rng, designs.panel(rng))
    want = NegBinRegressor(formula="y ~ s(z) + C(unit)").fit(d).theta_
    settings = {"weight_kind": "prior", "cov_type": "HC1"}
    for model in both(NegBinRegressor(), "s(z)", ["unit"], d, np.full(len(d), 0.05), **settings):
        assert model.theta_ == pytest.approx(want, rel=1e-3)
