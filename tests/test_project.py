"""The manual, the examples, the layers and saved models."""

import ast
import os
import re
import runpy
import subprocess
import sys

import matplotlib.pyplot as plt
import pandas as pd
import pytest

import sklearn_overdisp
from sklearn_overdisp import datasets, metrics, plots

from .support import ROOT

PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text("utf-8")
]
LAYERS = """
_typing _records _warnings _families _backends _data _formula _terms _optimize _effects _fitting
_inference _auto _reporting _estimators _figures plots _analysis _comparison metrics datasets
__init__
"""


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_manual(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names, printed = {}, ""
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        if language == "python":
            exec(block, names)
            printed = capsys.readouterr().out
        elif language == "text":
            shown = block
            if pd.__version__.startswith("2."):  # There a gap in a column of text prints as None.
                printed, shown = printed.replace("None", "NaN"), block.replace("None", "NaN")
            assert printed.split() == shown.split()
    plt.close("all")
    assert "X" in names


def test_every_figure_of_the_manual_is_shown():
    pages = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    shown = set(re.findall(r"\(figures/(.*?)\)", pages))
    assert shown == {path.name for path in ROOT.glob("docs/figures/*")}


def test_the_reference_lists_every_public_name():
    public = set(sklearn_overdisp.__all__)
    for module in (datasets, metrics, plots):
        public |= {f"{module.__name__.split('.')[-1]}.{name}" for name in module.__all__}
    listed = re.findall(r"^   ([\w.]+)$", (ROOT / "docs" / "reference.rst").read_text(), re.M)
    assert set(listed) == public


def run(example, *arguments, folder):
    command = [sys.executable, ROOT / "examples" / example, *arguments]
    return subprocess.run(
        command, capture_output=True, text=True, cwd=folder, env=os.environ | {"MPLBACKEND": "Agg"}
    )


@pytest.mark.parametrize(
    ("example", "phrase"),
    [
        ("quickstart.py", "region[north]"),
        ("grid_search.py", "HurdleRegressor()"),
        ("analysis.py", "report.html"),
        ("interrupted_time_series.py", "HAC errors"),
        ("claim_frequency.py", "Rates from SQL"),
        ("excess_deaths.py", "at least"),
        ("heat_and_deaths.py", "attributable to heat"),
        ("trial.py", "least-squares means"),
        ("forecast.py", "80% band"),
        ("difference_in_differences.py", "absorb(year): 0."),
        ("survey_map.py", "s(east, north"),
        ("mixed_model.py", "240 of clinic:patient"),
        ("dask_parquet.py", "pass 3 over"),
    ],
)
@pytest.mark.slow
def test_examples(example, phrase, tmp_path):
    result = run(example, folder=tmp_path)
    assert result.returncode == 0, result.stderr
    assert phrase in result.stdout


@pytest.mark.slow
def test_diabetes_example(shared, tmp_path):
    source = shared / "data" / "county_data_2016_2020.csv"
    output = run("diabetes.py", source, "--output", "out", folder=tmp_path).stdout
    assert re.search(r"13\.34734\s.*13\.34734\s.*23\.25059\s.*1\.57", output, re.DOTALL)
    page = (ROOT / "docs" / "diabetes.md").read_text("utf-8")
    for block in re.findall(r"```text\n(.*?)```", page, re.DOTALL):
        assert all(line in output for line in block.splitlines()), block
    assert all("from 8.12 to 52.2" in each for each in (output, page))
    assert "dispersion is 44" in output
    deviance = float(re.search(r"auto(?: +\S+){2} +(\S+)", output)[1])
    assert deviance == pytest.approx(int(re.search(r"deviance is about (\d+)", page)[1]), abs=1)
    assert len(list((tmp_path / "out").iterdir())) == 3
    assert "Cannot use missing.csv" in run("diabetes.py", "missing.csv", folder=tmp_path).stderr


def test_diabetes_example_asks_for_matplotlib_before_it_reads(monkeypatch, capsys, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.setattr(sys, "argv", ["diabetes.py", "missing.csv", "--output", str(tmp_path)])
    with pytest.raises(SystemExit):
        runpy.run_path(str(ROOT / "examples" / "diabetes.py"), run_name="__main__")
    assert "pip install '.[plot]'" in capsys.readouterr().err


def imported_layers(path, depth):
    """Yield the top-level modules of the package that a file imports, in whichever way."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level in (0, depth):
            start = ["sklearn_overdisp"] * bool(node.level) + [node.module] * bool(node.module)
            names = [".".join([*start, alias.name]) for alias in node.names]
        for package, *inside in (name.split(".") for name in names):
            if package == "sklearn_overdisp":
                yield inside[0] if inside and inside[0] in LAYERS.split() else "__init__"


def test_imports_go_one_way():
    package, order = ROOT / "sklearn_overdisp", LAYERS.split()
    for path in package.rglob("*.py"):
        parts = path.relative_to(package).with_suffix("").parts
        for layer in imported_layers(path, len(parts)):
            assert order.index(layer) <= order.index(parts[0]), (path, layer)
