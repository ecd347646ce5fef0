"""Figures draw their tables, and the report is whole and safe."""

import base64
import io
import re
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose

from sklearn_overdisp import (
    NegBinRegressor,
    PoissonCountRegressor,
    SeparationWarning,
    analyze,
    plots,
    regularization_path,
)
from sklearn_overdisp.datasets import make_count_data

from ..support import MAIN, TWO_PART

LABELS = {"north": "$50,001 to $60,000", "south": r"_$\bad{$", "west": "<script>x</script>"}


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture
def labelled():
    X, y = make_count_data(400, zero_inflation=0.2)
    X["region"] = X["region"].replace(LABELS | {"east": "!"})
    return X.rename(columns={"age": "$age$"}).set_axis([f"${k}$" for k in X.index]), y


@pytest.fixture
def analysis(labelled):
    return analyze(NegBinRegressor(exposure="exposure").fit(*labelled), *labelled)


def texts(svg):
    return ["".join(each.itertext()) for each in ElementTree.fromstring(svg).findall(".//{*}text")]


def shown(ax):
    image = io.BytesIO()
    with plt.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(image, format="svg")
    return texts(image.getvalue())


def test_labels_appear_as_typed(analysis, labelled):
    terms = {f"region[{label}]" for label in LABELS.values()}
    assert terms | {"$a$", "_b"} <= set(shown(plots.irr_forest({"$a$": analysis, "_b": analysis})))
    assert {*LABELS.values(), "$age$"} <= set(
        shown(plots.effect_curves(analysis, "$age$", by="region"))
    )
    assert set(LABELS.values()) <= set(shown(plots.effect_curves(analysis, "region", by="smoker")))
    assert any(
        text.startswith(analysis.influence(top=1).index[0])
        for text in shown(plots.influence(analysis))
    )
    path = regularization_path(PoissonCountRegressor(l1_ratio=1), *labelled, alphas=5)
    assert "$age$" in shown(plots.coefficient_path(path))


def test_figures_draw_their_tables(analysis):
    ax = plt.subplots()[1]
    assert plots.irr_forest(analysis, ax=ax) is ax
    assert ax.get_xscale() == "log"
    assert_allclose(ax.lines[0].get_xdata(), analysis.irr_table()["irr"][1:])

    rows = analysis.residual_table().sort_values("fitted")
    for draw, table in [
        (plots.residuals_vs_fitted, rows[["fitted", "residual"]]),
        (plots.squared_residuals, rows[["fitted"]].assign(root=rows["residual"].abs())),
        (plots.qq, analysis.qq_table()),
        (plots.influence, analysis.influence()[["leverage", "std_residual"]]),
    ]:
        assert_allclose(draw(analysis).collections[0].get_offsets(), table)
    table = analysis.variance_table()
    assert_allclose(
        [line.get_ydata() for line in plots.variance_vs_mean(analysis).lines], table.iloc[:, 2:].T
    )
    heights = [bar.get_height() ** 2 for bar in plots.rootogram(analysis).patches]
    assert_allclose(heights, analysis.rootogram_table()["observed"], atol=1e-9)
    curve = plots.effect_curves(analysis, "income").lines[0].get_ydata()
    assert_allclose(curve, analysis.adjusted_predictions("income")["prediction"])


def test_many_rows_become_a_density_and_the_smoother_finds_a_bend():
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (60_000, 1))
    mu = np.exp(2 + X[:, 0] + 0.5 * X[:, 0] ** 2)
    y = rng.poisson(mu)
    model = PoissonCountRegressor().fit(X, y)
    analysis, fitted = analyze(model, X, y), model.predict(X)
    assert len(plots.residuals_vs_fitted(analysis).collections[0].get_offsets()) < 10_000
    assert_allclose(analysis.residual_table()["smooth"], (mu - fitted) / np.sqrt(fitted), atol=0.15)
    want = model.predict_distribution(X).pmf(np.arange(6)[:, None]).sum(axis=1)
    assert_allclose(analysis.rootogram_table()["expected"][:6], want, 1e-3)


@pytest.mark.parametrize("estimator", MAIN + TWO_PART)
def test_report(labelled, estimator, tmp_path):
    settings = {"zero_features": []} if estimator in TWO_PART else {}
    model = estimator(exposure="exposure", **settings).fit(*labelled)
    page = (
        analyze(model, *labelled)
        .to_html(tmp_path / "report.html", per={"income": 10})
        .read_text("utf-8")
    )
    assert "<script" not in page
    assert "Where region is &lt;script&gt;x&lt;/script&gt;" in page
    assert "For each additional 10 units of income" in page
    assert f"{100 * np.expm1(model.coef_[2]):.0f}% higher than where it is False" in page
    assert "The deviance is" not in page
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(sources) >= 6
    assert all(source.startswith("data:image/svg+xml;base64,") for source in sources)
    assert "region[$50,001 to $60,000]" in texts(base64.b64decode(sources[0].split(",")[1]))


@pytest.mark.slow
def test_report_on_awkward_fits(data, tmp_path):
    X, y = data
    zeros = y.where(X["region"] != "east", 0)
    with pytest.warns(SeparationWarning):
        separated = NegBinRegressor(exposure="exposure").fit(X, zeros)
    only, lasso = X[["exposure"]], NegBinRegressor(exposure="exposure", alpha=0.1, l1_ratio=1)
    for model, rows, counts, phrase in [
        (separated, X, zeros, "without limit higher"),
        (lasso.fit(X, y), X, y, "alpha=0"),
        (
            PoissonCountRegressor(exposure="exposure").fit(only, y / 3),
            only,
            y / 3,
            "The intercept is the rate",
        ),
        (
            PoissonCountRegressor(fit_intercept=False).fit(X[["region"]], y),
            X[["region"]],
            y,
            "at baseline",
        ),
    ]:
        assert phrase in analyze(model, rows, counts).to_html(tmp_path / "r.html").read_text(
            "utf-8"
        )


def test_without_matplotlib(tmp_path):
    script = """
import sys
sys.modules["matplotlib"] = None
from sklearn_overdisp import PoissonCountRegressor, analyze
X, y = [[0], [1], [2], [3]], [1, 3, 2, 7]
analysis = analyze(PoissonCountRegressor().fit(X, y), X, y)
analysis.to_html(sys.argv[1], figures=False)
analysis.to_html(sys.argv[1])
"""
    result = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "r.html"], capture_output=True, text=True
    )
    assert "ImportError: Figures need matplotlib" in result.stderr
    assert "Rate ratios" in (tmp_path / "r.html").read_text("utf-8")
