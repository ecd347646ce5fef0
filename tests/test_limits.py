"""The manual's lists of limits and of formula syntax are those of the code."""

import ast
import importlib
import inspect
import re
from itertools import combinations

import dask.dataframe as dd
import pytest

from sklearn_overdisp import (
    Analysis,
    HurdleRegressor,
    NegBinRegressor,
    PoissonCountRegressor,
    QuasiPoissonRegressor,
    ZeroInflatedRegressor,
    add_lags,
    analyze,
)
from sklearn_overdisp._formula import checker, spellings, syntax

from .support import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LIMITS = (ROOT / "docs" / "limits.md").read_text("utf-8")
SYNTAX = (ROOT / "docs" / "syntax.md").read_text("utf-8").replace("\\|", "|")
# By its name in the manual: what each feature adds to the formula, and the parameters that it sets.
FEATURES = {
    "smooths": ("s(z, k=4)", {}),
    "random effects": ("(1 | g)", {}),
    "auto()": ("auto(z)", {}),
    "absorb()": ("absorb(f)", {}),
    "lagged()": ("lagged(e, 1)", {}),
    "quasi-poisson": ("", {"kinds": [QuasiPoissonRegressor], "theta": None, "variance": None}),
    "a zero part": ("", {"kinds": [ZeroInflatedRegressor, HurdleRegressor], "variance": None}),
    "nb1": ("", {"variance": "linear"}),
    "terms for theta": ("", {"theta": "~ flag"}),
    "ridge": ("", {"alpha": 0.01}),
    "the lasso": ("", {"alpha": 0.01, "l1_ratio": 1}),
    "hc0 and hc1": ("", {"cov_type": "HC1"}),
    "hc2 and hc3": ("", {"cov_type": "HC3"}),
    "clustered errors": ("", {"cov_type": "cluster", "cluster": "g"}),
    "two-way clusters": ("", {"cov_type": "cluster", "cluster": ["g", "pair"]}),
    "hac": ("", {"cov_type": "HAC"}),
    "a survey": ("", {"weight_kind": "survey"}),
    "frequency weights": ("", {"weight_kind": "frequency"}),
    "monotonic_cst": ("", {"monotonic_cst": {"x": 1}}),
    "dask": ("", {"on_dask": True}),
}
# Two values of one parameter are no pair.
PAIRS = [(a, b) for a, b in combinations(FEATURES, 2) if not FEATURES[a][1].keys() & FEATURES[b][1]]
WEIGHTS = {"sample_weight": "w"}
REFUSAL = (
    r"cannot be (combined|fitted on Dask)|no (robust|design-based)|is not (for|available)|biased"
    r"|needs (leverages|its rows in memory|each row)|come from its design|argument 'theta'"
)


def table_under(heading):
    """Return the list in each row's second cell, by the first words of its first."""
    section = LIMITS.split(f"## {heading}")[1].split("\n## ")[0].lower().replace("`", "")
    rows = re.findall(r"^\| (.*) \| (.*) \|$", section, re.M)[2:]
    return {name.split(",")[0]: set(listed.split(", ")) for name, listed in rows}


def fits(features, data):
    """Yield a call that fits each estimator which has some features."""
    formula = " + ".join(filter(None, ["y ~ x + flag", *(FEATURES[each][0] for each in features)]))
    settings = {k: v for each in features for k, v in FEATURES[each][1].items() if v is not None}
    data = dd.from_pandas(data, 2) if settings.pop("on_dask", False) else data
    given = WEIGHTS if "weight_kind" in settings else {}
    for kind in settings.pop("kinds", [NegBinRegressor]):
        yield lambda kind=kind: kind(formula=formula, exposure="years", **settings).fit(
            data, **given
        )


@pytest.fixture
def rows(study):
    return add_lags(
        study.assign(w=1 + study.index % 2, pair=study["g"] // 2, years=study["e"] + study["z"]),
        "e",
        1,
    )[1:]


@pytest.mark.parametrize(("a", "b"), PAIRS)
def test_two_features_are_refused_just_where_the_table_says(a, b, rows):
    table = table_under("What goes with what")
    says = {other in table[own] for own, other in ((a, b), (b, a)) if own in table}
    assert len(says) < 2
    for fit in fits((a, b), rows):
        if True not in says:
            assert fit().converged_
            continue
        with pytest.raises((ValueError, TypeError), match=REFUSAL):
            fit()


def test_the_table_names_only_features():
    table = table_under("What goes with what")
    assert set(table).union(*table.values()) <= FEATURES.keys()


def refused_calls(model, data):
    """Name the methods that raise, of all that need no more than the rows."""
    analysis = analyze(model, data, **(WEIGHTS if model.weight_kind != "auto" else {}))
    refused = set()
    calls = [(model, name, [data]) for name in dir(model) if name.startswith(("predict", "sample"))]
    calls = [(*call[:2], [data, 0.5]) if "quantile" in call[1] else call for call in calls]
    calls += [(model, name, []) for name in ("irr_table", "rating_table", "summary")]
    for name, method in inspect.getmembers(Analysis, inspect.isfunction):
        _, *arguments = inspect.signature(method).parameters.values()
        if name[0] != "_" and all(each.default is not each.empty for each in arguments):
            calls.append((analysis, name, []))
    for owner, name, arguments in calls:
        try:
            getattr(owner, name)(*arguments)
        except ValueError:
            refused.add(name)
    return refused


@pytest.mark.parametrize("feature", [each for each in FEATURES if each != "dask"])
def test_a_model_refuses_just_the_calls_that_the_table_says(feature, rows):
    for fit in fits([feature], rows):
        listed = table_under("Calls that some models refuse").get(feature, set())
        assert refused_calls(fit(), rows) == listed


def enforced_limits():
    """Yield each constant named like a limit that an error's condition or a check is given."""
    for path in (ROOT / "sklearn_overdisp").rglob("*.py"):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            raises = isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise)
            checks = isinstance(node, ast.Call) and ast.unparse(node.func).endswith("_number")
            if raises or checks or getattr(node, "name", "") == "check_size":
                text = ast.unparse(node.test if raises else node)
                for constant in re.findall(r"\b_?(?:MOST_\w+|MAX_\w+|LONGEST|DEEPEST)\b", text):
                    yield getattr(importlib.import_module(name), constant)


def test_the_limits_on_size_are_those_that_the_code_enforces():
    found = re.findall(r"(?<![\w,])(\d[\d,]*)( million)?(?! GB)", LIMITS.split("## Size")[1])
    stated = {int(digits.replace(",", "")) * (10**6 if unit else 1) for digits, unit in found}
    assert stated == set(enforced_limits())


def refusal(formula, data):
    with pytest.raises(ValueError, match="formula") as caught:
        PoissonCountRegressor(formula=formula).fit(data)
    return str(caught.value)


def test_the_syntax_page_has_every_function_and_argument_and_no_other(study):
    functions = re.search(r"They are (.*)\.\n", refusal("y ~ nope(x)", study))[1].split(", ")
    tables = "\n".join(re.findall(r"^\|.*", SYNTAX, re.M))
    code = " ".join(re.findall(r"`(.*?)`", tables))
    helpers = {"c", "seq", "Treatment", "Q"}
    assert set(re.findall(r"([\w.]+)\(", code)) <= {*functions, *spellings._NAMES, *helpers}
    assert {*functions, *spellings._NAMES, *checker._CONSTANTS, *helpers} <= set(
        re.findall(r"[\w.]+", code)
    )
    for name in set(functions) - {"absorb", "auto"}:
        takes = re.search(r"takes (.*?):", refusal(f"y ~ {name}(x, nope=1)", study))[1]
        written = " ".join(re.findall(rf"(?<![\w.]){re.escape(name)}\(.*?\)", code))
        options = set(takes.split(", ")) - {"x", "y", "z", "a", "b", "..."}
        assert options <= set(re.findall(r"[\w.]+", written.replace("_", "."))), name


def test_the_syntax_page_has_every_operator():
    code = " ".join(re.findall(r"`(.*?)`", SYNTAX))
    written = set(re.findall(r"%[\w/]*%|[<>=!]=|\|\||\S", code))
    assert {*syntax.BINDING, *syntax.PREFIX_BINDING} <= written
