"""What a paper needs: ratios along curves, least-squares means, subgroups and rating tables."""

import json
import re

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.signal import find_peaks

from sklearn_overdisp import (
    HurdleRegressor,
    NegBinRegressor,
    PoissonCountRegressor,
    QuasiPoissonRegressor,
    RankWarning,
    analyze,
    plots,
)

from ..support import ROOT

R = json.loads((ROOT / "tests" / "r" / "effects.json").read_text())
TRIAL = pd.DataFrame(R["data"])


def fitted(terms="arm * site + stage + smoker + ns(age, 3)", data=TRIAL):
    model = QuasiPoissonRegressor(formula=f"y ~ {terms}", exposure="years").fit(data)
    return model, analyze(model, data)


def assert_as_in_r(table, want, per=1):
    estimate = table.iloc[:, 0]
    assert_allclose(np.log(estimate / per), want["estimate"], 1e-6)
    assert_allclose(table["std_err"] / estimate, want["error"], 1e-6)


def report(analysis, tmp_path):
    return analysis.to_html(tmp_path / "report.html", figures=False).read_text("utf-8")


def test_balanced_averages_are_emmeans():
    analysis, balanced = fitted()[1], {"average": "balanced"}
    assert_as_in_r(analysis.adjusted_predictions("arm", per=100, **balanced), R["arms"], 100)
    cells = analysis.adjusted_predictions("arm", at={"site": list("abc")}, **balanced)
    assert_as_in_r(cells, R["cells"])
    assert_as_in_r(analysis.marginal_effects("arm", ratio=True, **balanced), R["drug"])


@pytest.mark.parametrize("average", ["rows", "balanced"])
def test_ratios_between_values_of_a_curve(average):
    analysis = fitted()[1]
    table = analysis.marginal_effects("age", [30, 75, 50], versus=50, ratio=True, average=average)
    assert_as_in_r(table.iloc[:2], R["ages"])
    assert list(table.loc[50, ["effect", "ci_lower", "ci_upper"]]) == [1, 1, 1]
    assert analysis.marginal_effects("age", versus=50).index[[0, -1]].tolist() == [20, 80]
    with pytest.raises(ValueError, match="versus="):
        analysis.marginal_effects("age", [30])


@pytest.mark.parametrize("terms", ["ns(age, 3) * stage + arm", "ns(age, 3) * arm + stage"])
def test_by_keeps_each_subgroups_own_rows(terms):
    model, analysis = fitted(terms)
    table = analysis.adjusted_predictions("age", [30, 50, 70], by="stage", rate=True)
    for (stage, age), row in table.iterrows():
        own = TRIAL[TRIAL["stage"] == stage]
        want = model.predict(own.assign(age=age)).sum() / own["years"].sum()
        alone = analysis.adjusted_predictions("age", [age], by="stage", rate=True).loc[stage, age]
        assert_allclose([row["prediction"], row["std_err"]], [want, alone["std_err"]])


def test_the_table_of_subgroups():
    model, analysis = fitted("arm * site + stage")
    table = analysis.marginal_effects("arm", by=["site", "stage"], ratio=True)
    sites, stages = (table.xs(name, level="subgroup") for name in ("site", "stage"))
    assert_allclose(sites[["n", "events"]], TRIAL.groupby("site")["y"].agg(["size", "sum"]))
    assert_allclose(sites["p_interaction"], model.wald_test("arm:site").p_value)
    assert stages["p_interaction"].isna().all()
    assert "no interaction of arm with stage" in table.attrs["note"]
    axes = plots.irr_forest(table)
    assert "late" in axes.get_yticklabels()[-1].get_text()
    assert 1 in axes.get_xticks()
    with pytest.raises(ValueError, match="ratio=True"):
        plots.irr_forest(analysis.marginal_effects("arm"))
    plt.close("all")


@pytest.mark.parametrize(
    "terms",
    ["f + x", "f + s(z, k=4)", "f * x + flag + I(z > 0.5)", "f + (x | g)", "(1 | f / g) + log(z)"],
)
def test_a_rating_table_multiplies_out_to_the_rate(study, terms):
    model, rows = NegBinRegressor(formula=f"y ~ {terms}", exposure="e").fit(study), study[:5]
    numbers = {name: rows[name] for name in "xz" if re.search(rf"\b{name}\b", terms)}
    table = model.rating_table(numbers)["relativity"]
    rates = np.full(5, table.iloc[0])
    for term in table.index.unique("term")[1:]:
        own = {value: relativity for (t, value), relativity in table.items() if t == term}
        keys = rows[term.split(":")].itertuples(index=False, name=None)
        rates *= [own[key if len(key) > 1 else key[0]] for key in keys]
    assert_allclose(rates, model.predict_rate(rows))


def test_a_rating_tables_values_and_intervals():
    model = fitted("site + smoker + ns(age, 3) + arm")[0]
    table = model.rating_table()
    assert list(table.index.unique("term")) == ["Base", "site", "smoker", "age", "arm"]
    assert list(table.loc["age"].index) == list(range(20, 81, 5))
    assert list(table.loc["smoker"].index) == [0, 1]
    assert_allclose(
        table.loc["site"][1:], model.irr_table().filter(like="site", axis=0).iloc[:, :3]
    )
    with pytest.raises(ValueError, match="zero part"):
        HurdleRegressor(formula="y ~ arm").fit(TRIAL).rating_table()


@pytest.mark.parametrize("terms", ["treated * post + C(unit)", "region + treated:post + C(unit)"])
def test_a_factor_keeps_its_levels(study, terms):
    data = study.assign(unit=study["g"], treated=study["g"] % 2, post=study["flag"] * 1)
    data["region"] = np.array(list("nsw"))[data["unit"] % 3]
    tables = []
    for rows in (data, data.assign(unit=-data["unit"])):
        with pytest.warns(RankWarning, match=r"'(treated|region\[s\])'.* part of .*C\(unit\)"):
            tables.append(QuasiPoissonRegressor(formula=f"y ~ {terms}").fit(rows).irr_table())
        assert tables[-1].filter(like="unit", axis=0)["p_value"].notna().all()
    assert_allclose(*(table.filter(regex="treated|region", axis=0) for table in tables))


def test_a_long_curve_is_drawn_in_full():
    data = pd.DataFrame({"day": np.arange(3_650.0)})
    data["y"] = np.random.default_rng(0).poisson(99 * np.exp(np.sin(data["day"] / 58.1) / 5))
    for term in ("ns(day, 70)", "harmonic(day, 365)"):
        model = PoissonCountRegressor(formula=f"y ~ {term}").fit(data)
        drawn = plots.effect_curves(analyze(model, data), "day").lines[0].get_ydata()
        assert len(find_peaks(drawn, prominence=5)[0]) == 10
        assert len(model.summary().splitlines()) < 20
    plt.close("all")


def test_the_report_claims_only_what_a_test_shows(tmp_path):
    twice = pd.concat([TRIAL.assign(sex="f"), TRIAL.assign(sex="m")])
    model, analysis = fitted("arm * sex + log(age) + C(smoker)", twice)
    page = report(analysis, tmp_path)
    assert "no clear sign that the effect of arm differs with sex (p = 1.00)" in page
    assert f"elasticity is {model.irr_table()['coef']['log(age)']:.2f}" in page
    assert "Where smoker is 1" in page
    assert "proportional to the exposure" not in page
    even = TRIAL.assign(y=np.random.default_rng(0).binomial(10, 0.7, 300), years=1.0)
    assert "underdispersed" in report(fitted("arm", even)[1], tmp_path)
