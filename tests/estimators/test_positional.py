"""Tools that match coef_ with the columns by position get the right answer, or an error."""

import numpy as np
import pandas as pd
import pytest
import shap
from numpy.testing import assert_allclose
from sklearn.feature_selection import RFE, SelectFromModel

from sklearn_overdisp import ExposureRegressor, NegBinRegressor, PenaltySearchCV


@pytest.fixture
def rows():
    """Only x matters."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"years": rng.uniform(1, 3, 500), "noise": rng.normal(size=500)})
    X = X.assign(x=rng.uniform(1, 3, 500), flag=rng.random(500) < 0.5)
    return X, rng.poisson(X["years"] * np.exp(0.8 * X["x"]))


MISALIGNED = {
    "exposure": NegBinRegressor(exposure=0),
    "order": NegBinRegressor(formula="x + noise + years + flag"),
    "search": PenaltySearchCV(NegBinRegressor(exposure=0), alphas=[0.1], cv=2),
    "wrapper": ExposureRegressor(NegBinRegressor(), exposure=0),
}


@pytest.mark.parametrize("name", MISALIGNED)
def test_they_are_refused_where_coefficients_do_not_line_up(rows, name):
    X, y = rows
    model = MISALIGNED[name]
    with pytest.raises(ValueError, match=r"by position.*ExposureRegressor"):
        SelectFromModel(model).fit(X, y).get_support()
    with pytest.raises(ValueError, match=r"by position.*ExposureRegressor|not a column of X"):
        RFE(model, n_features_to_select=3).fit(X, y)
    with pytest.raises(ValueError, match=r"SHAP.*predict_rate"):
        shap.Explainer(model.fit(X, y), X[:20])
    assert len(model.coef_) == len(model.coef_names_)


@pytest.mark.parametrize("formula", [None, "noise + x + flag"])
def test_they_work_where_coefficients_line_up(rows, formula):
    X, y = rows[0].drop(columns="years"), rows[1]
    model = NegBinRegressor(formula=formula)
    assert list(SelectFromModel(model).fit(X, y).get_feature_names_out()) == ["x"]
    numbers = X[:20].astype(float)
    found = shap.Explainer(model.fit(X, y), numbers)(numbers)
    assert_allclose(found.values.sum(axis=1) + found.base_values, np.log(model.predict(X[:20])))


def test_shap_alone_needs_each_term_to_be_a_line(rows):
    X, y = rows[0][["noise", "x"]], rows[1]
    model = NegBinRegressor(formula="noise + log(x)")
    assert list(SelectFromModel(model).fit(X, y).get_feature_names_out()) == ["x"]
    with pytest.raises(ValueError, match="SHAP"):
        shap.Explainer(model.fit(X, y), X[:20])
