"""R's functions of numbers, dates and factors mean what they do in R, or are refused."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from dateutil.tz import tzutc
from numpy.testing import assert_allclose

from sklearn_overdisp import QuasiPoissonRegressor, RankWarning, analyze

from ..support import assert_same_fit

START = pd.Timestamp("2020-02-20")


def fit(formula, data, **settings):
    return QuasiPoissonRegressor(formula=f"y ~ {formula}", **settings).fit(data)


@pytest.fixture
def rows(study):
    grade = pd.Categorical.from_codes(study.index % 3, ["low", "mid", "high"], ordered=True)
    day = START + pd.to_timedelta(study["g"], "D")
    return study.assign(
        grade=grade,
        other=np.roll(study["f"], 1),
        dose=study["g"] % 4,
        day=day,
        zoned=day.dt.tz_localize("Asia/Tokyo"),
        utc=day.dt.tz_localize("UTC"),
        written=day.dt.strftime("%Y-%m-%d"),
        digits=study["g"].astype(str),
    )


SAME = {
    "I((g - 5) %% 7)": lambda d: (d["g"] - 5) % 7,
    "I(2 * g %/% 7)": lambda d: 2 * (d["g"] // 7),
    "round(g / 2)": lambda d: (d["g"] / 2).round(),
    "round(x, digits=1)": lambda d: d["x"].round(1),
    "log(z, 2)": lambda d: np.log2(d["z"]),
    "log(z, base=10)": lambda d: np.log10(d["z"]),
    "as.numeric(x > 0)": lambda d: d["x"] > 0,
    "as.numeric(digits)": lambda d: d["g"],
    "as.numeric(grade)": lambda d: d["grade"].cat.codes + 1,
    "as.numeric(factor(f))": lambda d: d["f"].map({"a": 1, "b": 2, "c": 3}),
    "as.numeric(cut(z, c(0, 0.5, 1)))": lambda d: 1 + (d["z"] > 0.5),
    "cut(z, seq(0, 1, 0.25))": lambda d: pd.cut(d["z"], [0, 0.25, 0.5, 0.75, 1]),
    "cut(z, seq(from=0, to=1, length.out=3))": lambda d: d["z"] > 0.5,
    "factor(dose, labels=c('b', 'a', 'c', 'c'))": lambda d: d["dose"].clip(0, 2).astype("category"),
    "factor(flag, c(TRUE, FALSE), c('yes', 'no'))": lambda d: ~d["flag"],
    "I(f == other)": lambda d: d["f"] == d["other"],
    "I(grade >= 'mid')": lambda d: d["grade"] >= "mid",
    "I('mid' > grade)": lambda d: d["grade"] < "mid",
    "pmax(day - as.Date('2020-03-01'), 0)": lambda d: (d["g"] - 10).clip(0),
    "I(as.Date(written) > '2020-03-01')": lambda d: d["g"] > 10,
    "I(zoned == '2020-03-01')": lambda d: d["g"] == 10,
    "I(zoned == '2020-02-29T15:00Z')": lambda d: d["g"] == 10,
    "I(day != '2020/03/01')": lambda d: d["g"] != 10,
    "I(zoned %in% c('2020-03-01', '2020-03-02'))": lambda d: d["g"].isin([10, 11]),
    "I(day %in% as.Date(c('2020-03-01', '2020-03-02')))": lambda d: d["g"].isin([10, 11]),
    "floor(log(10^dose, 10))": lambda d: d["dose"],
    "I(log(2^(g + 20), 2) == g + 20 & flag)": lambda d: d["flag"],
    "I(g %in% seq(to=10, by=2, length.out=6))": lambda d: d["g"].isin([0, 2, 4, 6, 8, 10]),
    "I(g %in% seq(to=10, length.out=3.5))": lambda d: d["g"].between(7, 10),
    "I(g %in% seq(9))": lambda d: d["g"].between(1, 9),
    "factor(factor(dose, labels=c('A', 'B', 'C', 'D')), levels=c('D', 'C', 'B', 'A'))": lambda d: (
        pd.Categorical(d["dose"], [3, 2, 1, 0])
    ),
    "relevel(factor(dose + 1), ref=2)": lambda d: pd.Categorical(d["dose"], [1, 0, 2, 3]),
    "relevel(factor(dose), ref='2')": lambda d: pd.Categorical(d["dose"], [2, 0, 1, 3]),
}


@pytest.mark.parametrize("formula", SAME)
def test_a_function_equals_the_column_made_by_hand(rows, formula):
    by_hand = rows.assign(v=SAME[formula](rows))
    model, want = pickle.loads(pickle.dumps(fit(formula, rows))), fit("v", by_hand)
    assert_same_fit(model, want)
    # A row's own categories play no part.
    new = rows[2:3].astype({"grade": str})
    assert_allclose(model.predict(new), want.predict(by_hand[2:3]))


@pytest.mark.parametrize(
    "knots",
    [
        "c('2020-02-25', '2020-03-01')",
        "as.Date(c('2020-02-25', '2020-03-01'))",
        "seq(as.Date('2020-02-25'), as.Date('2020-03-04'), by=5)",
    ],
)
def test_dates_as_knots(rows, knots):
    assert_same_fit(fit(f"ns(day, knots={knots})", rows), fit("ns(g, knots=c(5, 10))", rows))


@pytest.mark.parametrize(
    ("formula", "words"),
    [
        ("relevel(factor(dose), ref=2)", 'position.*ref="2"'),
        ("factor(relevel(f, 2))", 'position.*ref="b"'),
        ("as.numeric(factor(dose))", "ambiguous"),
        ("as.numeric(f)", "must hold numbers"),
        ("I(f < 'b')", "no order"),
        ("I(grade < 'top')", "'top'"),
        ("I(day < '01/03/2020')", "year first"),
        ("factor(f, labels=c('one', 'two'))", "all 3 levels"),
        ("s(x, bs='re')", "measurement"),
        ("s(x, k=2)", "from 3 to 200,"),
        ("s(x, id=1)", "takes x, k, period, select, by, bs:"),
        ("s(x, constant=1)", "takes x, k, period, select, by, bs:"),
        ("te(x, z, d=1)", "takes x, z, ..., k, period, by, bs:"),
        ("pmin(x)", "takes x, y, ...:"),
        ("factor(f, exclude='a')", "factor.. takes x, levels, labels, reference:"),
        ("ns(x, knots=seq(c(4, 5)))", "one number"),
        ("s(log(z), bs='re')", "measurement"),
        ("I(zoned + 1 >= utc)", "Asia/Tokyo and .* UTC.*tz_convert"),
        ("I(zoned - utc)", "tz_convert"),
        ("ns(x, knots=seq(1, 0, 0.5))", "sequence rises"),
    ],
)
def test_refusals(rows, formula, words):
    with pytest.raises(ValueError, match=words):
        fit(formula, rows)


def test_a_labelled_factor_has_effects_and_a_tariff(rows):
    model = fit("factor(dose, labels=c('none', 'low', 'mid', 'high'))", rows)
    means = rows.groupby("dose")["y"].mean()
    assert model.coef_names_[0].endswith("[low]")
    assert_allclose(analyze(model, rows).adjusted_predictions("dose").iloc[:, 0], means)
    assert_allclose(model.rating_table()["relativity"][1:], means / means[0])


def test_a_reference_within_an_interaction(rows):
    model = fit("interaction(relevel(f, 'c'), flag)", rows)
    base = rows["y"][(rows["f"] == "c") & ~rows["flag"]].mean()
    assert np.exp(model.intercept_) == pytest.approx(base)


def test_new_times_must_be_on_the_fits_clock(rows):
    model, times = fit("harmonic(zoned, 7)", rows), rows["zoned"].dt
    assert_allclose(model.predict(rows.assign(zoned=times.tz_localize(None))), model.predict(rows))
    with pytest.raises(ValueError, match=r"tz_convert\('Asia/Tokyo'\).*tz_localize\(None\)"):
        model.predict(rows.assign(zoned=times.tz_convert("UTC")))
    with pytest.raises(ValueError, match="holds numbers, but in fit it held dates"):
        model.predict(rows.assign(zoned=times.year))
    with pytest.raises(ValueError, match="holds numbers, but in fit it held dates"):
        analyze(model, rows).adjusted_predictions("zoned", [2020])
    with pytest.raises(ValueError, match="holds dates, but in fit it held numbers"):
        fit("g", rows).predict(rows.assign(g=rows["day"]))


def test_an_ordered_by_gives_differences_only_beside_a_shared_curve(rows):
    want = fit("grade + s(x, by=C(grade), k=4)", rows)
    enum = pl.Series(rows["grade"].tolist(), dtype=pl.Enum(["low", "mid", "high"]))
    for data in (rows, pl.DataFrame({"x": rows["x"], "y": rows["y"], "grade": enum})):
        assert_allclose(fit("grade + s(x, by=grade, k=4)", data).predict(data), want.predict(rows))
        assert len(fit("grade + s(x, k=4) + s(x, by=grade, k=4)", data).smooth_table()) == 3


@pytest.mark.parametrize("effects", ["absorb(unit) + absorb(period)", "C(unit) + C(period)"])
@pytest.mark.parametrize("kind", [bool, float])
@pytest.mark.parametrize("reference", [0, 2])
def test_an_event_study_compares_with_the_reference_period(study, effects, kind, reference):
    d = study.assign(unit=study.index // 5, period=study.index % 5)
    d["treated"] = (d["unit"] % 2).astype(kind)
    sums = d.groupby(["treated", "period"])["y"].sum().to_numpy().reshape(2, 5)
    with pytest.warns(RankWarning):
        model = fit(f"treated:C(period, Treatment({reference})) + {effects}", d)
    ratios = model.irr_table()["irr"].filter(like="treated").dropna()
    want = sums[1] / sums[0] / (sums[1] / sums[0])[reference]
    assert_allclose(ratios, np.delete(want, reference), 1e-6)


def test_rounding_gives_the_values_of_r():
    x = np.array([0.15, 0.25, 0.35, 0.45, 0.55, 0.65, -0.15, 2.675, 25, 1.26])
    d = pd.DataFrame({"x": x, "digits": [1] * 7 + [2, -1, 0.5], "y": 1})
    model = fit("offset(round(x, digits))", d)
    want = [0.1, 0.2, 0.3, 0.4, 0.6, 0.7, -0.1, 2.67, 20, 1.3]
    assert_allclose(np.log(model.predict(d)) - model.intercept_, want)


def test_curves_beside_a_shared_one_lose_the_last_levels_line(rows):
    with pytest.warns(RankWarning, match=r"f\[c\]' left out"):
        fit("f + s(x, k=4) + s(x, by=f, k=4)", rows)


@pytest.mark.parametrize(
    ("zone", "other"),
    [("UTC", "Etc/UTC"), ("UTC", tzutc()), ("Asia/Tokyo", "dateutil/Asia/Tokyo")],
)
def test_a_zone_may_have_another_name(rows, zone, other):
    before, after = (rows.assign(day=rows["day"].dt.tz_localize(each)) for each in (zone, other))
    assert_allclose(fit("day", before).predict(after), fit("g", rows).predict(rows))


@pytest.mark.parametrize(("option", "first"), [("", 10), (", right=TRUE", 11)])
def test_bands_of_dates_are_those_of_r(rows, option, first):
    model = fit(f"cut(day, c('2019-12-01', '2020-03-01', '2021-01-01'){option})", rows)
    assert model.coef_names_[0].endswith("[2020-03-01]")
    want = rows.groupby(rows["g"] >= first)["y"].transform("mean")
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(rows), want)


# R's results for q <- ordered(c(1, 2, 3), levels=c(3, 1, 2)) and k <- c(3, 1, 1).
IN_ORDER = {
    "q >= 2": [False, True, False],
    "q > 1": [False, True, False],
    "1 >= q": [True, False, True],
    "q >= '1'": [True, True, False],
    "q >= k": [True, True, False],
    "factor(q) >= 1": [True, True, False],
    "I(q) >= 1": [True, True, False],
    "grade >= 'mid'": [False, True, True],
    "factor(grade) >= 'mid'": [False, True, True],
    "as.numeric(grade) > 1": [False, True, True],
}


@pytest.mark.parametrize("term", ["I({})", "offset(log(1 + ({})))", "ifelse({}, w, 0)"])
@pytest.mark.parametrize("test", IN_ORDER)
def test_a_comparison_follows_the_stated_order(rows, test, term):
    at = rows.index % 3
    v = np.array(IN_ORDER[test])[at]
    d = rows.assign(
        q=pd.Categorical(at + 1, [3, 1, 2], ordered=True),
        k=np.array([3, 1, 1])[at],
        v=v,
        w=rows["x"].where(v),
    )
    want = fit(term.format("v"), d, exposure="e")
    model = pickle.loads(pickle.dumps(fit(term.format(test), d, exposure="e")))
    assert_same_fit(model, want)
    backwards = {n: d[n].cat.reorder_categories(d[n].cat.categories[::-1]) for n in ("q", "grade")}
    for new in (d.astype({"q": int, "grade": str}), d.assign(**backwards)):
        assert_allclose(model.predict(new), want.predict(d))
    lazy = fit(term.format(test), dd.from_pandas(d, 2), exposure="e")
    assert_allclose(lazy.predict(d), want.predict(d))


def test_numbers_in_rising_order_compare_with_any_number(rows):
    d = rows.assign(q=pd.Categorical(rows["dose"], ordered=True))
    assert_same_fit(fit("I(q > 1.5)", d), fit("I(dose > 1)", d))
    with pytest.raises(ValueError, match=r"level 1\.5"):
        fit("I(q > 1.5)", d.assign(q=d["q"].cat.reorder_categories([3, 2, 1, 0])))


def test_a_labelled_boolean_can_be_saved(rows):
    model = pickle.loads(pickle.dumps(fit("factor(flag, labels=c('no', 'yes'))", rows)))
    assert_allclose(model.predict(rows), rows.groupby("flag")["y"].transform("mean"))


def test_an_offset_does_not_ignore_labels(rows):
    with pytest.raises(ValueError, match="labels= needs levels="):
        fit("offset(factor(f, labels=c('b', 'a', 'c')) == 'a')", rows)


@pytest.mark.parametrize(
    ("formula", "column"),
    [
        ("day", "day"),
        ("zoned", "zoned"),
        ("wait", "wait"),
        ("as.Date(zoned)", "zoned"),
        ("pmax(day - as.Date('2020-03-01'), 0)", "day"),
        ("I(day >= '2020-03-01')", "day"),
        ("I(day == '2020-03-01')", "day"),
        ("I(zoned >= '2020-02-29T20:00Z')", "zoned"),
        ("(1 | zoned) + zoned", "zoned"),
        ("as.numeric(grade)", "grade"),
        ("I(grade >= 'mid')", "grade"),
        ("I(f == 'a')", "f"),
        ("I(!flag)", "flag"),
        ("as.numeric(factor(g^2 > 9))", "g"),
        ("as.numeric(factor(far, levels=c(0, 1, 16, 81)))", "far"),
        ("is.na(gappy) + I(!is.na(gappy) & gappy == 'a')", "gappy"),
    ],
)
def test_a_rating_table_has_each_rows_rate_under_its_own_value(rows, formula, column):
    d = rows.assign(wait=rows["day"] - START, far=rows["dose"] ** 4)
    d["gappy"] = d["f"].mask(d["f"] == "c")
    model = pickle.loads(pickle.dumps(fit(formula, d)))
    table = model.rating_table()["relativity"]
    rates = (table[column] * table.iloc[0]).to_dict()
    values = d[column].fillna("(missing)") if column == "gappy" else d[column]
    values = values.astype(str) if "|" in formula else values  # A group's label is text.
    if isinstance(next(iter(rates)), pd.Interval):
        rates = {value: rate for band, rate in rates.items() for value in values if value in band}
    assert_allclose([rates[value] for value in values], model.predict(d))


def test_a_rating_table_reads_the_gap_level_as_a_gap_in_every_term(rows):
    d = rows.assign(f=rows["f"].mask(rows["g"] < 4))
    model = fit("f + x:I(f == 'a')", d, handle_missing="indicate")
    table = model.rating_table({"x": [1.0]})["relativity"]
    rate = table.iloc[0] * table["f:x"].to_dict()["(missing)", 1.0]
    assert_allclose(rate, model.predict(d[:1].assign(x=1.0)))


def test_a_rating_table_has_a_label_that_is_only_named_like_a_gap(rows):
    d = rows.replace({"f": {"c": "(missing)"}})
    table = fit("f", d).rating_table()["relativity"]
    assert table.iloc[0] * table["f"]["(missing)"] == pytest.approx(d["y"][rows["f"] == "c"].mean())


def test_a_rating_table_takes_dates_where_the_fit_did(rows):
    model = fit("I(zoned >= '2020-03-01')", rows)
    means = rows.groupby(rows["g"] >= 10)["y"].mean()
    texts = ["2020-02-29", "2020-03-01"]
    days = pd.to_datetime(texts)
    for values in (texts, days, days.date, days.as_unit("ns").values, rows["zoned"][9:11]):
        table = model.rating_table({"zoned": values})
        assert_allclose(table["relativity"][1:], means / means[False])
    with pytest.raises(ValueError, match="holds numbers, but in fit it held dates"):
        model.rating_table({"zoned": [2020, 2021]})
    with pytest.raises(ValueError, match="tz_convert"):
        model.rating_table({"zoned": rows["utc"][:2]})
    with pytest.raises(ValueError, match="holds dates, but in fit it held numbers"):
        fit("g", rows).rating_table({"g": days})
    table = fit("I(as.Date(written) >= '2020-03-01')", rows).rating_table({"written": texts})
    assert_allclose(table["relativity"][1:], means / means[False])


def test_a_comparison_with_no_level_names_the_ordered_column(rows):
    with pytest.raises(ValueError, match=r"^Column 'grade' has no rows with the level 'top'"):
        fit('I("top" > grade)', rows)
