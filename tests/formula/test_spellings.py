"""Formulas as people type them, dates, clipped columns and the largest reference level."""

import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

from sklearn_overdisp import PoissonCountRegressor, SeparationWarning, analyze

from ..support import ROOT, params

R = json.loads((ROOT / "tests" / "r" / "effects.json").read_text())
DATA = pd.DataFrame(R["data"]).assign(day=pd.date_range("2020-01-04", periods=300, freq="3D"))


def fit(terms, data=DATA, **settings):
    return PoissonCountRegressor(formula=f"y ~ {terms}", **settings).fit(data)


@pytest.mark.parametrize("terms", R["formulas"])
def test_rs_spellings_have_rs_meaning(terms):
    model = fit(terms)
    assert_allclose(params(model), R["formulas"][terms], 1e-6)
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(DATA[:3]), model.predict(DATA)[:3])


def test_bands_have_rs_names():
    assert list(fit("cut(age, 3)").coef_names_) == [f"cut(age, 3)[{b}]" for b in R["bands"][1:]]


@pytest.mark.parametrize(
    ("terms", "same"),
    [
        ('C(site, Treatment("b"))', 'relevel(site, "b")'),
        ('C(site, Treatment(reference="b"))', 'relevel(site, "b")'),
        (
            'Q("age") + np.minimum(age, 50) + np.maximum(years, 1)',
            "age + pmin(age, 50) + pmax(years, 1)",
        ),
        ("clip(age, 30, 60)", "pmin(pmax(age, 30), 60)"),
        ('s(age, bs="cr")', "s(age)"),
        ('s(age, bs="cc", period=30)', "s(age, period=30)"),
        ('s(site, bs="re")', "(1 | site)"),
        ("(years || site)", "(1 | site) + (0 + years | site)"),
    ],
)
def test_other_spellings(terms, same):
    assert_allclose(params(fit(terms)), params(fit(same)))
    assert fit(terms).aic_ == pytest.approx(fit(same).aic_)


@pytest.mark.parametrize(
    ("terms", "words"),
    [
        ('s(age, bs="gp")', 'bs is one of "cr"'),
        ('s(age, bs="cc")', "period=12"),
        ("tan(age)", "may use. They"),
        ("sqr(age)", "nearest is 'sqrt'"),
        ("weight", "of X.\n"),
        ("cut(age, c(30, 60))", "outside its breaks"),
    ],
)
def test_hints_do_not_lead_astray(terms, words):
    with pytest.raises(ValueError, match=words):
        fit(terms)


def test_a_date_is_its_days_in_any_dtype():
    days = DATA.assign(day=18_265.0 + 3 * np.arange(300))
    terms, day = "s(day, k=4) + harmonic(day, 365.25)", DATA["day"]
    model, want = fit(terms), fit(terms, days).predict(days)
    forms = [
        day.dt.as_unit("s"),
        day.dt.date,
        day.dt.tz_localize("Asia/Tokyo"),
        day.dt.to_period("D"),
    ]
    for X in (
        *(DATA.assign(day=each) for each in forms),
        pl.DataFrame({"day": day.dt.date.tolist()}),
    ):
        assert_allclose(model.predict(X), want, 1e-6)
    table = analyze(model, DATA).marginal_effects(
        "day", ["2021-01-01"], versus="2020-06-01", ratio=True
    )
    low, high = model.predict(pd.DataFrame({"day": pd.to_datetime(["2020-06-01", "2021-01-01"])}))
    assert table["effect"]["2021-01-01"] == pytest.approx(high / low)
    assert len(fit("C(day)", DATA.assign(day=day[np.arange(300) % 3].to_numpy())).coef_) == 2
    with pytest.raises(ValueError, match="dates"):
        PoissonCountRegressor().fit(DATA[["day"]], DATA["y"])


def test_clip_holds_a_trend_and_the_warning_offers_it():
    far, edge = pd.DataFrame({"age": [900]}), pd.DataFrame({"age": [80]})
    with pytest.warns(UserWarning, match=r"clip\(age\)"):
        fit("age").predict(far)
    assert_allclose(fit("clip(age)").predict(far), fit("age").predict(edge))


def test_the_largest_level_is_by_exposure():
    data = DATA.assign(years=np.where(DATA["site"] == "c", 50.0, 1.0), y=1)
    assert list(fit("site + stage", reference="largest").coef_names_) == [
        "site[b]",
        "site[c]",
        "stage[late]",
    ]
    assert (
        "site[c]"
        not in fit("site", data, reference={"site": "largest"}, exposure="years").coef_names_
    )
    named = data.replace({"site": {"b": "largest"}})
    assert "site[largest]" not in fit("site", named, reference={"site": "largest"}).coef_names_


def test_many_small_levels_are_offered_a_random_effect():
    with pytest.warns(SeparationWarning, match=r"\(1 \| town\)"):
        fit(
            "C(town)",
            DATA.assign(town=np.arange(300) % 30, y=DATA["y"] * (np.arange(300) % 30 != 7)),
        )


@pytest.mark.parametrize("name", ["TRUE", "T"])
def test_an_option_is_a_constant_even_if_a_column_has_its_name(name, study):
    renamed = study.rename(columns={"x": name})
    got = PoissonCountRegressor(formula=f"y ~ poly({name}, 2, raw={name})").fit(renamed)
    want = PoissonCountRegressor(formula="y ~ x + I(x^2)").fit(study)
    assert_allclose(params(got), params(want), 1e-8)
    chosen = PoissonCountRegressor(formula="y ~ auto(x, f)").fit(study)
    got = PoissonCountRegressor(formula=f"y ~ auto({name}, f)").fit(renamed)
    assert_allclose(pickle.loads(pickle.dumps(got)).predict(renamed), chosen.predict(study), 1e-8)
