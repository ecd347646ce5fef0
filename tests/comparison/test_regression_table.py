import io

import openpyxl
import pytest
from scipy import stats

from sklearn_overdisp import (
    HurdleRegressor,
    NegBinRegressor,
    PoissonCountRegressor,
    QuasiPoissonRegressor,
    regression_table,
)


def test_a_factor_alone_has_the_ratios_of_its_means(study):
    men, women = study[study["flag"]], study[~study["flag"]]
    models = {
        "Men": PoissonCountRegressor(formula="y ~ f", cov_type="HC0").fit(men),
        "Women": NegBinRegressor(formula="y ~ x + f", reference={"f": "b"}).fit(women),
    }
    table = regression_table(models, 0.9, per={"x": 10}, digits=3)
    y = men.groupby("f")["y"]
    ratio = y.mean()["b"] / y.mean()["a"]
    error = (y.var(ddof=0) / y.size() / y.mean() ** 2)[["a", "b"]].sum() ** 0.5
    low, high = stats.lognorm.interval(0.9, error, scale=ratio)
    assert table.loc[("f", "b")].tolist() == [
        f"{ratio:.3f} ({low:.3f}, {high:.3f})",
        "1.000 (reference)",
    ]
    assert table.loc[("x", "per 10"), "Men"] == ""
    assert table.loc[("Model", "Events")].tolist() == [f"{e['y'].sum():,}" for e in (men, women)]
    assert "Men: Wald intervals, from robust (HC0)" in table.attrs["note"]
    assert "Women: Wald intervals, from model-based" in table.attrs["note"]
    with pytest.raises(ValueError, match="per names 'z'"):
        regression_table(models, per={"z": 10})


def test_curves_are_one_row_and_both_parts_are_there(study):
    model = HurdleRegressor(formula="y ~ flag + s(x, by=f) + (1 | g) | flag + ns(z, 3)").fit(study)
    cells = regression_table(model).iloc[:, 0]
    assert cells.index.get_level_values(0).unique().tolist() == [
        "flag",
        "s(x, by=f)",
        "nonzero: flag",
        "nonzero: ns(z, 3)",
        "Standard deviation",
        "Model",
    ]
    assert cells["s(x, by=f)"].str.startswith("p ").tolist() == [True]
    assert cells["nonzero: flag", "True"].startswith(f"{model.odds_ratio_table().iloc[1, 0]:.2f} (")


def test_a_surveys_events_are_the_samples(study):
    model = QuasiPoissonRegressor(formula="y ~ x", weight_kind="survey")
    table = regression_table(model.fit(study, sample_weight=1e3 * study["z"]))
    assert table.loc[("Model", "Events")].item() == f"{study['y'].sum():,}"


def test_labels_stay_text(study):
    d = study.assign(f=study["f"].map({"a": "=1+1", "b": "<b>5% | $2_a", "c": "007"}))
    table = regression_table({"A & B": NegBinRegressor(formula="y ~ f").fit(d)})
    assert r"\textless{}b\textgreater{}5\% \textbar{} \$2\_a" in table.to_latex()
    assert r"A \& B" in table.to_latex()
    assert r"| \<b>5% \| \$2\_a" in table.to_markdown()
    assert "| 007 " in table.to_markdown()
    assert "&lt;b&gt;5%" in table.to_html()
    table.to_excel(file := io.BytesIO())
    cells = [cell for row in openpyxl.load_workbook(file).active for cell in row if cell.value]
    assert {cell.data_type for cell in cells} == {"s"}
    assert {"=1+1", "007"} <= {cell.value.strip() for cell in cells}


def test_one_interaction_has_one_row_and_a_rate_is_no_ratio(study):
    models = [
        NegBinRegressor(formula=f"y ~ {each}").fit(study)
        for each in ("f * flag", "0 + f + flag + flag:f", "flag * f")
    ]
    table = regression_table(models)
    assert table.loc[("f:flag", "b:True")].nunique() == 1
    assert table.loc["f"].iloc[:, 1].str.startswith("baseline").all()
