"""Effects and tables for dates, gaps, nested factors, surveys and times."""

import re

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter

from sklearn_overdisp import PoissonCountRegressor, QuasiPoissonRegressor, analyze, evaluate, plots

pytestmark = pytest.mark.filterwarnings("ignore::sklearn_overdisp.RankWarning")


def analysed(formula, d, **settings):
    model = QuasiPoissonRegressor(formula=f"y ~ {formula}", **settings).fit(d)
    return model, analyze(model, d)


@pytest.mark.parametrize("zone", [None, "Europe/Paris"])
@pytest.mark.parametrize("container", [pd.DataFrame, pl.from_pandas])
@pytest.mark.parametrize("terms", ["day + {}", "day * {}", "{}"])
def test_a_date_that_is_compared(study, zone, container, terms):
    d = study.assign(day=pd.date_range("2020-01-01", periods=400, tz=zone))
    model, analysis = analysed(terms.format('I(day >= "2020-05-01")'), container(d))
    days = d["day"][[120, 121]].tolist()
    want = [model.predict(d.assign(day=day)).mean() for day in days]
    for average in ("rows", "balanced"):
        assert_allclose(
            analysis.adjusted_predictions("day", days, average=average)["prediction"], want
        )
    later = model.predict(d.assign(day=d["day"] + pd.DateOffset(1))).sum() / model.predict(d).sum()
    assert_allclose(analysis.marginal_effects("day", ratio=True)["effect"], later)


def test_a_numbers_effect_is_for_the_rows_that_have_it(study):
    d = study.assign(x=study["x"].mask(study["flag"]))
    model, analysis = analysed("x + f", d, handle_missing="indicate")
    assert_allclose(
        analysis.marginal_effects("x", ratio=True).iloc[0, :3], model.irr_table().loc["x"][:3]
    )
    slope = model.coef_[0] * model.predict(d[~study["flag"]]).mean()
    assert_allclose(analysis.marginal_effects("x")["effect"], slope, 1e-6)


@pytest.mark.parametrize("terms", ["side / plot", "side + plot", "side / within"])
def test_nested_levels_count_alike_within_the_outer_ones(study, terms):
    k = study["g"] % 6
    d = study.assign(plot="p" + k.astype(str), side=np.where(k < 2, "near", "far"))
    d["within"] = "w" + (k - 2 * (k >= 2)).astype(str)
    model, analysis = analysed(f"{terms} + f", d)
    cells = d.drop_duplicates(["plot", "f"])
    cells = cells.assign(eta=np.log(model.predict(cells)))
    want = cells.groupby(["side", "f"])["eta"].mean()
    for name in ("f", "side"):
        found = analysis.adjusted_predictions(name, average="balanced")
        assert_allclose(np.log(found["prediction"]), want.groupby(name).mean())
        assert found.notna().all(axis=None)


def test_an_empty_cell_leaves_another_factors_balanced_ratio(study):
    d = study[~(study["flag"] & (study["g"] % 3 == 0))].assign(h=study["g"] % 3)
    model, analysis = analysed("C(h) * flag + f", d)
    ratios = analysis.marginal_effects(ratio=True, average="balanced").iloc[:, :3]
    assert_allclose(
        ratios.loc[["f[b]", "f[c]"]], model.irr_table().loc[["f[b]", "f[c]"]].iloc[:, :3]
    )
    assert ratios.loc["flag[True]"].isna().all()


@pytest.mark.filterwarnings("ignore::sklearn_overdisp.SeparationWarning")
@pytest.mark.parametrize("average", ["rows", "balanced"])
def test_a_difference_from_a_level_with_only_zeros(study, average):
    d = study.assign(y=study["y"] * (study["f"] != "a"))
    found = analysed("f", d)[1].marginal_effects("f", average=average)
    assert_allclose(found["effect"], d.groupby("f")["y"].mean()[1:], 1e-6)
    assert found["ci_lower"].isna().all()


def test_a_surveys_rate_table(study):
    model = QuasiPoissonRegressor(formula="y ~ f", exposure="e", weight_kind="survey")
    w = 1e3 * study["z"]
    table = analyze(model.fit(study, None, w), study, None, w).rate_table("f", per=1)
    assert_allclose(table[["events", "exposure"]], study.groupby("f")[["y", "e"]].sum())
    weighted = study[["y", "e"]].mul(w, axis=0).groupby(study["f"]).sum()
    assert_allclose(table["rate"], weighted["y"] / weighted["e"])


def test_calibration_by_several_columns_and_by_own_bands(study):
    d = study.assign(x=study["x"].mask(study.index < 5))
    model = PoissonCountRegressor(formula="y ~ x", handle_missing="drop").fit(d)
    found, bands = evaluate(model, d, d["y"]), pd.cut(d["z"], [0, 0.2, 1])
    for by in (["f", "flag"], bands, d["g"].to_numpy(), ["f", bands], d["f"].tolist()):
        want = (
            d["y"]
            .mask(d["x"].isna())
            .groupby(
                [d[k] if isinstance(k, str) else k for k in by] if len(by) == 2 else by,
                observed=True,
            )
            .sum()
        )
        assert_allclose(found.calibration_table(by)["actual"], want)
    labels = plots.calibration(found, ["f", "flag"]).get_xticklabels()
    assert labels[0].get_text() == "a, False"
    plt.close("all")


def test_an_event_study_runs_across_with_its_reference(study):
    model, analysis = analysed(
        "C(t) + absorb(g)", study.assign(t=study.index // 80 - 2), reference={"t": -1}
    )
    x, y = plots.effect_curves(analysis, "t", ratio=True).lines[0].get_data()
    assert_allclose(x, [-2, -1, 0, 1, 2])
    assert_allclose(y, np.insert(np.exp(model.coef_), 1, 1))
    plt.close("all")


def test_the_report_says_only_what_a_reader_can_use(study, tmp_path):
    def page(formula, d):
        return (
            analysed(formula, d)[1].to_html(tmp_path / "r.html", figures=False).read_text("utf-8")
        )

    assert "Adjusted rate" not in page("te(x, z, k=3)", study)
    panel = page("ns(x, 3) + absorb(g)", study)
    assert not re.search("Adjusted rate|R²|autocorrelat", panel)
    assert "a ratio against x at" in panel
    rng = np.random.default_rng(0)
    y = rng.poisson(np.exp(4 + lfilter([1], [1, -0.7], rng.normal(0, 0.1, 400))))
    series = page("s(day)", study.assign(y=y, day=pd.date_range("2020-01-01", periods=400)))
    assert "The residuals are autocorrelated" in series
    assert not re.search(r"\d\.\d\d+ residual df", series)
