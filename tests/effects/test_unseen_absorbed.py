"""New rows whose absorbed levels the fit did not see, or did not see together."""

from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from sklearn_overdisp import PoissonCountRegressor

from .. import designs

TERMS = ["o:year", "k:year", "o:k"]


@pytest.fixture
def trade():
    rng = np.random.default_rng(0)
    d = pd.MultiIndex.from_product([range(6), range(6), range(4)], names=["o", "k", "year"])
    d = d.to_frame(index=False)
    return d.assign(y=rng.poisson(np.exp(4 + rng.normal(size=(6, 6))[d["o"], d["k"]])))


def gravity(terms, rows):
    formula = "y ~ " + " + ".join(f"absorb({each})" for each in terms)
    return PoissonCountRegressor(formula=formula, handle_unknown="average", tol=1e-14).fit(rows)


def test_a_pair_in_a_new_year_keeps_its_level(trade):
    new = trade[trade["year"] == 0].assign(year=9)
    first, *others = (gravity(terms, trade).predict(new) for terms in permutations(TERMS))
    assert_allclose(first, trade.groupby(["o", "k"])["y"].mean(), 0.02)
    assert_allclose(others, np.broadcast_to(first, (5, len(new))), 1e-6)


def test_a_new_pair_has_the_level_of_its_countries(trade):
    mean = 1000 * (1 + trade["o"]) * (1 + trade["k"]) * 1.1 ** trade["year"]
    is_new = (trade["o"] == 0) & (trade["k"] == 0)
    model = gravity(TERMS, trade.assign(y=mean)[~is_new])
    assert_allclose(model.predict(trade[is_new]), mean[is_new], 1e-6)


def test_a_new_unit_has_the_level_of_its_state():
    d = designs.panel(np.random.default_rng(0))
    d["y"] = 10 * (1 + d["state"]) * (1 + d["year"])
    model = gravity(["unit", "year", "state"], d)
    assert_allclose(model.predict(d.assign(unit=-1)), d["y"], 1e-6)


def test_error_refuses_levels_that_no_row_joins():
    rng = np.random.default_rng(0)
    d = designs.panel(rng)
    d["y"] = rng.poisson(np.exp(d["level"]))
    joined = (d["unit"] < 12) == (d["year"] < 3)
    model = PoissonCountRegressor(
        formula="y ~ x + absorb(unit) + absorb(year)", handle_unknown="error"
    )
    with pytest.raises(ValueError, match="no rows connect its absorbed levels"):
        model.fit(d[joined]).predict(d[~joined])


def test_a_new_unit_has_its_states_mean_rate_with_zeros_and_all():
    d = pd.DataFrame({"state": [0] * 4 + [1] * 4, "unit": range(8), "y": [10] * 4 + [0, 1, 2, 397]})
    new = pd.DataFrame({"state": [0, 1], "unit": 99})
    assert_allclose(gravity(["state", "unit"], pd.concat([d, d])).predict(new), [10, 100], 1e-6)


def test_states_with_no_events_do_not_lower_the_others_forecasts():
    d = designs.panel(np.random.default_rng(0))
    d["y"] = 10 * (d["state"] < 5)
    forecast = gravity(["unit", "state:year"], d).predict(d.assign(year=99))
    assert_allclose(forecast, d["y"], 1e-6, 1e-9)
