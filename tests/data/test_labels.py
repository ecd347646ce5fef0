"""Factors and groups know their labels in any container, and refuse mere look-alikes."""

import datetime
import io
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

from sklearn_overdisp import DataWarning, PoissonCountRegressor, analyze

CODES = np.arange(240) % 12
Y = np.random.default_rng(0).poisson(np.exp(1 + np.sin(CODES)))
NUMBERS = pd.Series(CODES)
DAYS = pd.Timestamp("2024-03-01") + pd.to_timedelta(NUMBERS, "D")
MONTHS = pd.Series(pd.period_range("2024-01", periods=12, freq="M")[CODES])
TERMS = pytest.mark.parametrize("term", ["C(g)", "(1 | g)", "(1 | g:half)"])


def frame(labels):
    return pd.DataFrame({"g": labels, "half": np.arange(len(labels)) // 120})


def fitted(term, labels, **settings):
    labels = labels.astype("category") if term == "C(g)" and labels.dtype.kind in "MmO" else labels
    return PoissonCountRegressor(formula=term, **settings).fit(frame(labels), Y)


SAME = {
    "date": (DAYS, DAYS.dt.date),
    "midnight": (DAYS.dt.date, DAYS),
    "unit": (DAYS, DAYS.astype("datetime64[s]")),
    "ISO text": (DAYS, DAYS.dt.strftime("%Y-%m-%dT%H:%M:%S")),
    "zone": (DAYS.dt.tz_localize("UTC"), DAYS.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")),
    "duration": (pd.to_timedelta(NUMBERS, "D"), NUMBERS.map(datetime.timedelta).astype(object)),
    "to float32": (NUMBERS / 10, (NUMBERS / 10).astype("float32")),
    "from float32": ((NUMBERS / 10).astype("float32"), NUMBERS / 10),
    "float": (NUMBERS, NUMBERS.astype(float)),
    "text": (NUMBERS, NUMBERS.astype(str)),
    "long": (NUMBERS + 10**9, NUMBERS + 1e9),
}
ALIKE = {
    "leading zero lost": (NUMBERS.map("{:02}".format), NUMBERS),
    "leading zero gained": (NUMBERS, NUMBERS.map("{:02}".format)),
    "rounded": (NUMBERS / 7, (NUMBERS / 7).astype("float32")),
    "unrounded": ((NUMBERS / 7).astype("float32"), NUMBERS / 7),
    "summed": (NUMBERS / 10, NUMBERS * 0.1),
    "long in float32": (NUMBERS * 64 + 10**9 + 1, (NUMBERS * 64 + 10**9 + 1).astype("float32")),
    "long from float32": ((NUMBERS * 64 + 10**9 + 1).astype("float32"), NUMBERS * 64 + 10**9 + 1),
    "longer in float64": (NUMBERS + 2**60, (NUMBERS + 2**60).astype(float)),
    "zone lost": (DAYS.dt.tz_localize("Asia/Tokyo"), DAYS),
    "zone converted": (DAYS.dt.tz_localize("Asia/Tokyo"), DAYS - pd.Timedelta(hours=9)),
    "months": (MONTHS, MONTHS.dt.to_timestamp()),
    "months as numbers": (MONTHS, MONTHS.map(lambda month: month.ordinal)),
    "as Excel writes them": (
        DAYS.dt.strftime("%d/%m/%Y"),
        NUMBERS.map(lambda k: f"{k + 1}/3/2024"),
    ),
    "as SAS writes them": (DAYS, DAYS.dt.strftime("%d%b%Y")),
    "day first": (DAYS, DAYS.dt.strftime("%d/%m/%Y")),
    "date as a number": (DAYS, DAYS.dt.strftime("%Y%m%d").astype(int)),
}


@TERMS
@pytest.mark.parametrize("case", SAME)
def test_one_value_is_one_label(term, case):
    before, after = SAME[case]
    model = fitted(term, before, handle_unknown="error")
    assert_allclose(model.predict(frame(after)), model.predict(frame(before)))


@TERMS
@pytest.mark.parametrize("case", ALIKE)
def test_a_look_alike_is_refused(term, case):
    before, after = ALIKE[case]
    with pytest.raises(ValueError, match=r"Column '(g|C\(g\))' has the l"):
        fitted(term, before).predict(frame(after))


@TERMS
def test_codes_that_went_through_a_file(term):
    codes = NUMBERS.map("{:03}".format)
    model, text = fitted(term, codes, handle_unknown="average"), frame(codes).to_csv()
    with pytest.raises(ValueError, match="dtype=str"):
        model.predict(pd.read_csv(io.StringIO(text)))
    reread = pd.read_csv(io.StringIO(text), dtype={"g": str})
    assert_allclose(model.predict(reread), model.predict(frame(codes)))


def test_dates_between_polars_and_pandas():
    days = pl.DataFrame({"g": list(DAYS.dt.date)})
    model = PoissonCountRegressor(formula="(1 | g)", handle_unknown="error").fit(days, Y)
    assert_allclose(model.predict(days.to_pandas()), model.predict(days))


@pytest.mark.parametrize(
    ("known", "new"),
    [
        (NUMBERS, "new"),
        (NUMBERS + 10**9 + 1, 10**9),
        (NUMBERS * 64 + 10**9, 10**9 + 1),
        (NUMBERS.map("1.{}0".format), "1.1"),
        (NUMBERS.map("6e8727{}".format), "66e95726"),
        (DAYS, "new"),
        (NUMBERS / 7, 2.5),
        (DAYS, pd.Timestamp("2025-01-01")),
        (DAYS, pd.Timestamp("2024-03-01 12:00")),
    ],
)
def test_a_truly_new_group_is_quiet_unless_it_is_refused(known, new):
    model, row = fitted("(1 | g)", known), frame(pd.Series([new]))
    deviation = model.variance_components()["std_dev"].iloc[0]
    assert_allclose(model.predict(row), np.exp(model.intercept_ + deviation**2 / 2))
    with pytest.raises(ValueError, match="handle_unknown='warn'"):
        fitted("(1 | g)", known, handle_unknown="error").predict(row)


def test_a_new_pair_of_known_labels_is_a_new_group():
    X = pd.DataFrame({"a": CODES // 4, "b": CODES})
    model = PoissonCountRegressor(formula="(1 | a:b)", handle_unknown="error").fit(X, Y)
    with pytest.raises(ValueError, match="the group 0:11"):
        model.predict(pd.DataFrame({"a": [0], "b": [11]}))


def test_a_factor_without_a_formula_matches_in_the_same_way():
    model = PoissonCountRegressor().fit(frame(NUMBERS.map("{:02}".format).astype("category")), Y)
    with pytest.raises(ValueError, match="another way"):
        model.predict(frame(NUMBERS))
    with pytest.warns(DataWarning, match="not seen"):
        model.predict(frame(pd.Series([99])))


RAW = pd.DataFrame(
    {
        "f": np.array(["a", "b", "c"])[CODES % 3],
        "h": np.array(["a", "b", "c"])[CODES // 4],
        "o": pd.Categorical.from_codes(CODES % 3, ["low", "mid", "high"], ordered=True),
        "x": np.cos(np.arange(240)),
    }
)


def mistyped(rows):
    """Return the rows with other case and spaces in every second one."""
    is_kept = rows.index % 2 == 1
    texts = {name: rows[name].astype(str) for name in "fho"}
    return rows.assign(**{k: v.where(is_kept, v.str.upper() + " ") for k, v in texts.items()})


@pytest.mark.parametrize(
    "formula",
    [
        "f + x:I(f == 'a')",
        "I(f == 'a')",
        "ifelse(f == 'a', x, 0)",
        "I(f %in% c('a', 'c'))",
        "I(f == h)",
        "factor(f, levels=c('c', 'b', 'a'))",
        "factor(f, labels=c('one', 'two', 'three'))",
        "I(o >= 'mid')",
        "as.numeric(o)",
        "interaction(f, h)",
        "(1 | f:h) + I(f == 'a')",
        "x + offset(ifelse(f == 'a', 1, 0))",
    ],
)
def test_a_mistyped_label_is_the_known_one_in_every_term(formula):
    model = pickle.loads(pickle.dumps(PoissonCountRegressor(formula=formula).fit(RAW, Y)))
    with pytest.warns(DataWarning, match="are read as those") as caught:
        assert_allclose(model.predict(mistyped(RAW)), model.predict(RAW))
    assert len({str(each.message) for each in caught}) == len(caught)


def test_a_mistyped_label_decides_whether_a_gap_counts():
    rows = RAW.assign(x=RAW["x"].mask(RAW["f"] == "a"))
    model = PoissonCountRegressor(formula="ifelse(f == 'a', 0, x)").fit(rows, Y)
    with pytest.warns(DataWarning, match="are read as those"):
        assert_allclose(model.predict(mistyped(rows)), model.predict(rows))


def test_a_comparison_refuses_the_look_alikes_that_a_factor_does():
    def model(rows=RAW, **settings):
        return PoissonCountRegressor(formula="I(f == 'a')", **settings).fit(rows, Y)

    others = Y[RAW["f"] != "a"].mean()
    assert_allclose(model(handle_unknown="error").predict(RAW.assign(f="new")), others)
    assert_allclose(model(handle_unknown="average").predict(RAW.assign(f="A ")), others)
    with pytest.raises(ValueError, match="differs only by case"):
        model(handle_unknown="error").predict(RAW.assign(f="A "))
    both = model(RAW.replace({"f": {"b": "A"}}))
    assert_allclose(both.predict(RAW.assign(f="A")), others)
    with pytest.raises(ValueError, match="differs only by case"):
        both.predict(RAW.assign(f="A "))


def test_a_mistyped_label_is_quiet_in_a_row_without_exposure():
    rows = RAW.assign(e=1.0 * (RAW.index % 2))
    model = PoissonCountRegressor(formula="f", exposure="e").fit(rows.assign(e=1.0), Y)
    assert_allclose(model.predict(mistyped(rows)), model.predict(rows))


@pytest.mark.parametrize(
    ("known", "typed"),
    [
        ("id7", "ID 7"),
        ("Jos\u00e9", "JOSE\u0301\u200b"),
        ("\u03bf\u03b4\u03cc\u03c2", "\u039f\u0394\u038c\u03a3"),
        ("12", " 12"),
        ("(0.0, 1.0]", "(0,1]"),
        ("nul\0l", "NUL\0L"),
    ],
)
def test_look_alikes_are_found_among_many_identifiers(known, typed):
    ids = pd.Series([known, *(f"unit{k}" for k in range(11_999))], dtype=object).repeat(2)
    X, y = pd.DataFrame({"g": ids}), 1 + np.arange(len(ids)) % 5
    model = PoissonCountRegressor(formula="absorb(g)").fit(X, y)
    with pytest.warns(DataWarning, match="are read as those"):
        assert_allclose(model.predict(pd.DataFrame({"g": [typed, "UNIT0"]})), [1.5, 3.5])
    X.iloc[0, 0] = typed
    with pytest.warns(DataWarning, match="fitted as separate groups"):
        model.fit(X, y)


@pytest.mark.parametrize("formula", [None, "g"])
def test_effects_take_a_mistyped_label_as_the_known_one(formula):
    X = pd.DataFrame({"g": np.array(["a", "b", "c"])[CODES % 3]})
    model = PoissonCountRegressor(formula=formula, reference={"g": "b"}).fit(X, Y)
    means = pd.Series(Y).groupby(X["g"]).mean()
    X.loc[:2, "g"] = ["A", "b ", "C"]
    effects = analyze(model, X, Y).marginal_effects()["effect"]
    assert list(effects.index) == ["g[a]", "g[c]"]
    assert_allclose(effects, means[["a", "c"]] - means["b"])
