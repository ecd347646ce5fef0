"""Incomplete rows are left out or get coefficients, in every container and through every call."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import get_tags

from sklearn_overdisp import (
    DataWarning,
    ExposureRegressor,
    HurdleRegressor,
    NegBinRegressor,
    PenaltySearchCV,
    PoissonCountRegressor,
    analyze,
    cross_compare,
    evaluate,
    lr_test,
    metrics,
)

from ..support import assert_same_fit


@pytest.fixture
def gaps(study):
    rows = study.index
    holes = {
        "x": rows % 10 == 0,
        "f": rows % 17 == 1,
        "e": rows == 5,
        "y": rows == 7,
        "flag": rows == 0,
    }
    return study.assign(**{name: study[name].mask(hole) for name, hole in holes.items()})


def model(formula, policy, kind=NegBinRegressor, **settings):
    return kind(formula=f"y ~ {formula}", exposure="e", handle_missing=policy, **settings)


@pytest.mark.parametrize("kind", [NegBinRegressor, HurdleRegressor])
@pytest.mark.parametrize("formula", ["f * ns(x, 2)", "f + s(x, k=4) + (1 | g)"])
def test_drop_is_the_fit_of_the_complete_rows(gaps, formula, kind):
    complete = gaps.dropna(subset=["x", "f", "e", "y"])
    ours, want = model(formula, "drop", kind).fit(gaps), model(formula, "error", kind).fit(complete)
    assert_same_fit(ours, want, 1e-5)
    assert f"{400 - len(complete)} incomplete rows" in ours.summary()
    assert "x in 40" in ours.summary()
    absent = gaps[["x", "f", "e"]].isna().any(axis=1)
    with pytest.warns(DataWarning, match="indicate"):
        assert_array_equal(np.isnan(ours.predict(gaps)), absent)
    rows = (
        ours.predict_interval(gaps, "count"),
        ours.predict_quantile(gaps, [0.5]),
        ours.sample(gaps, 2),
    )
    for result in rows:
        assert_array_equal(np.isnan(result[:, 0]), absent)
    assert list(analyze(ours, gaps).residuals().dropna().index) == list(complete.index)
    for score in (
        kind.score,
        metrics.log_score,
        lambda *args: evaluate(*args).scores()["deviance"],
    ):
        assert score(ours, gaps, gaps["y"]) == pytest.approx(score(want, complete, complete["y"]))


def test_comparisons_use_the_same_rows(gaps):
    models = {"small": model("f", "drop"), "large": model("f + x", "drop")}
    with pytest.raises(ValueError, match="different rows"):
        lr_test(*(each.fit(gaps) for each in models.values()))
    everything, complete = np.arange(400), gaps.dropna(subset=["x", "f", "e", "y"])
    table = cross_compare(models, gaps, gaps["y"], cv=[(everything, everything)])
    for name, each in models.items():
        assert table["deviance"][name] == pytest.approx(
            evaluate(each, complete, complete["y"]).scores()["deviance"]
        )
    search = PenaltySearchCV(models["large"], alphas=3, scoring="neg_mean_poisson_deviance")
    assert np.isfinite(search.fit(gaps).best_score_)


def test_indicate_is_the_hand_made_model(gaps):
    known = gaps.dropna(subset=["e", "y"])
    made = known.assign(gone=known["x"].isna(), x=known["x"].fillna(9), f=known["f"].fillna("none"))
    ours, want = model("f * x", "indicate").fit(gaps), model("f * (x + gone)", "error").fit(made)
    assert_allclose(ours.predict(known), want.predict(made), 1e-6)
    assert {"f[(missing)]", "is.na(x)[True]"} <= set(ours.coef_names_)
    effects = analyze(ours, gaps).marginal_effects(ratio=True)
    assert effects["effect"].notna().all()
    assert "f[(missing)]" in effects.index
    assert len(ours.rating_table({"x": [0, np.nan]})) == 1 + 4 * 2


def test_a_curve_is_learnt_from_the_rows_that_have_it(gaps):
    known = gaps.dropna(subset=["x", "e", "y"])
    for term in ("ns(x, 3)", "s(x)", "cut(x, 3)"):
        ours = model(term, "indicate", PoissonCountRegressor).fit(gaps)
        want = model(term, "error", PoissonCountRegressor).fit(known)
        assert_allclose(ours.predict(known), want.predict(known), 1e-4)


def test_a_new_gap_is_an_unseen_level(study):
    fitted, row = model("x + f", "indicate").fit(study), study[:1]
    with pytest.warns(DataWarning, match="'x' has missing values, and had none"):
        found = fitted.predict(row.assign(x=np.nan))
    assert_allclose(found, fitted.predict(row.assign(x=study["x"].mean())))
    with pytest.warns(DataWarning, match="not seen"):
        assert_allclose(fitted.predict(row.assign(f=None)), fitted.predict(row.assign(f="new")))
    with pytest.raises(ValueError, match="had none"):
        model("x", "indicate", handle_unknown="error").fit(study).predict(row.assign(x=np.nan))


def test_columns_that_are_missing_together_give_no_warning(gaps):
    data = gaps.assign(
        f=gaps["f"].fillna("a").mask(gaps["x"].isna()), z=gaps["z"].mask(gaps["x"].isna())
    )
    assert np.isfinite(model("x + z + f", "indicate").fit(data).predict(data[10:])).all()


@pytest.mark.parametrize("policy", ["drop", "indicate"])
def test_every_container_and_the_wrapper(gaps, policy):
    X, y = gaps[["x", "z", "e"]], gaps["y"]
    plain = NegBinRegressor(exposure=2, handle_missing=policy)
    want = NegBinRegressor(exposure=2, handle_missing=policy).fit(X, y)
    for each in (X.to_numpy(), sparse.csr_array(X.to_numpy())):
        assert_same_fit(plain.fit(each, y), want)
    assert_same_fit(plain.fit(dd.from_pandas(X, 3), dd.from_pandas(y, 3)), want, 1e-6)
    steps = make_pipeline(StandardScaler(), NegBinRegressor(handle_missing=policy))
    wrapper = ExposureRegressor(steps, exposure="e").fit(X, y)
    assert wrapper.score(X, y) == pytest.approx(want.score(X, y))
    assert get_tags(wrapper).input_tags.allow_nan
    with pytest.raises(ValueError, match="infinite"):
        plain.fit(X.replace(np.nan, np.inf), y)


def test_the_error_offers_both_choices(gaps):
    with pytest.raises(ValueError, match=r"handle_missing='drop'.*'indicate'"):
        model("x", "error").fit(gaps)
    with pytest.raises(ValueError, match="No row is complete"):
        model("x", "drop").fit(pd.DataFrame({"x": [np.nan] * 2, "e": 1, "y": 1}))
