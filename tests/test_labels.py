"""Factors and groups know their labels in any container, and refuse mere look-alikes."""

import datetime
import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

from sklearn_overdisp import DataWarning, PoissonCountRegressor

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
