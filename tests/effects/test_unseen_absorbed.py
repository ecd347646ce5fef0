"""New rows whose absorbed levels the fit did not see, or did not see together."""

from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from sklearn_overdisp import DataWarning, PoissonCountRegressor

from .. import designs


@pytest.fixture
def trade():
    rng = np.random.default_rng(0)
    d = pd.MultiIndex.from_product([range(6), range(6), range(4)], names=["o", "k", "year"])
    d = d.to_frame(index=False)
    return d.assign(y=rng.poisson(np.exp(4 + rng.normal(size=(6, 6))[d["o"], d["k"]])))


@pytest.mark.parametrize("terms", list(permutations(["o:year", "k:year", "o:k"])), ids=str)
def test_a_pair_in_a_new_year_has_its_own_average(trade, terms):
    formula = "y ~ " + " + ".join(f"absorb({each})" for each in terms)
    model = PoissonCountRegressor(formula=formula, handle_unknown="average").fit(trade)
    forecast = model.predict(trade[trade["year"] == 0].assign(year=9))
    assert_allclose(forecast, trade.groupby(["o", "k"])["y"].mean(), 1e-6)


def test_a_new_pair_has_no_forecast(trade):
    is_new = (trade["o"] == 0) & (trade["k"] == 0)
    formula = "y ~ absorb(o:year) + absorb(k:year) + absorb(o:k)"
    model = PoissonCountRegressor(formula=formula, handle_unknown="average").fit(trade[~is_new])
    with pytest.warns(DataWarning, match="in 4 rows.* It is NaN"):
        assert np.array_equal(np.isnan(model.predict(trade)), is_new)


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
