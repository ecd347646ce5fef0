"""Degrees of freedom, dispersion and leverages beside effects, against mgcv."""

import json

import pandas as pd
import pytest
from numpy.testing import assert_allclose

from sklearn_overdisp import analyze

from ..support import KINDS, ROOT

R = json.loads((ROOT / "tests" / "r" / "leverages.json").read_text())
DATA = pd.DataFrame(R["data"])


@pytest.mark.parametrize(
    "settings", [{}, {"cov_type": "asymptotic"}, {"cov_type": "cluster", "cluster": "g"}], ids=str
)
@pytest.mark.parametrize("want", R["cases"], ids=lambda each: f"{each['family']} {each['formula']}")
@pytest.mark.filterwarnings("ignore:The Pearson dispersion is")
def test_they_are_mgcvs_under_any_covariance(want, settings):
    model = KINDS[want["family"]](formula=want["formula"], **settings)
    if "cluster" in settings and "(1 | h)" in want["formula"]:
        with pytest.raises(ValueError, match="groups of h have rows in several clusters"):
            model.fit(DATA)
        return
    if want["family"] != "quasi_poisson":
        model.set_params(quadrature=1)
    leverages = analyze(model.fit(DATA), DATA).influence()["leverage"]
    assert_allclose(leverages, want["leverages"], 2e-3)
    assert_allclose(
        [model.df_resid_, model.dispersion_], [want["df_resid"], want["dispersion"]], 1e-3
    )
    assert leverages.sum() == pytest.approx(len(DATA) - model.df_resid_)
