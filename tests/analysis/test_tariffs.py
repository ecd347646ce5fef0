"""Rating tables, as a database would use them, and `predict_terms`."""

import io
import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from sklearn_overdisp import ExposureRegressor, NegBinRegressor, QuasiPoissonRegressor


@pytest.fixture(scope="module")
def policies():
    rng, n = np.random.default_rng(0), 3_000
    d = pd.DataFrame({"age": rng.integers(18, 80, n), "value": np.exp(rng.uniform(7, 13, n))})
    d = d.assign(area=rng.choice(list("abc"), n), fuel=rng.choice(["diesel", "petrol"], n))
    d = d.assign(
        fleet=rng.random(n) < 0.3, zone=rng.integers(1, 30, n), bonus=rng.integers(0, 50, n)
    )
    d = d.assign(day=pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 700, n), "D"))
    d["e"] = rng.uniform(0.2, 1, n)
    rate = np.exp(np.exp(-(d["age"] - 18) / 8) + rng.normal(0, 0.3, 30)[d["zone"]])
    return d.assign(y=rng.poisson(d["e"] * rate))


def fit(formula, d, **settings):
    return QuasiPoissonRegressor(formula=f"y ~ {formula}", exposure="e", **settings).fit(d)


def join(name, table):
    """Join one frame: by band or value, and else to its row for a gap or an unseen level."""
    tests, kinds = [], []
    for x in name.split(":"):
        if f"{x}_from" in table:
            same = (
                f"(p.{x} > t.{x}_from OR p.{x} = t.{x}_from AND t.{x}_closed IN ('left', 'both'))"
                f" AND (p.{x} < t.{x}_to OR p.{x} = t.{x}_to AND t.{x}_closed IN ('right', 'both'))"
            )
            tests.append(f"({same} OR t.{x}_from IS NULL)")
            is_known = "t.kind NOT LIKE '%unseen%'" if name == x else "1"
        else:
            tests.append(f"(p.{x} = t.{x} OR t.{x} IS NULL)")
            is_known = f'p.{x} IN (SELECT {x} FROM "{name}")'
        kinds.append(
            f"CASE WHEN p.{x} IS NULL THEN 'gap' WHEN {is_known} THEN 'value' ELSE 'unseen' END"
        )
    on = " AND ".join([*tests, "t.kind = " + " || ':' || ".join(kinds)])
    return f'SELECT relativity FROM policies p JOIN "{name}" t ON {on} ORDER BY p.rowid'


@pytest.mark.filterwarnings(
    "ignore::sklearn_overdisp.DataWarning", "ignore::sklearn_overdisp.RankWarning"
)
@pytest.mark.parametrize(
    "formula",
    [
        "cut(age, c(17, 19, 21, 25, 40, Inf)) + area * fuel + area * fleet + (1 | zone)",
        "cut(age, c(18, 25, 40, 90), right=FALSE) * fleet + I(age >= 65) + C(zone)",
        "cut(log(value), c(0, 8, 10, 20)) + interaction(area, fleet) + I(fuel == 'diesel')",
        "cut(clip(age), 4) + I(day >= '2021-03-01') + I(bonus == 7) + absorb(zone)",
        "factor(pmin(bonus, 10)) + ifelse(age < 25, 1, 0) + I((value > 5000) * 2)",
        "factor(log(bonus + 1)) + I(age / 3 == 10) + cut(value, c(0, 1, 5000, Inf))",
    ],
)
def test_sql_prices_every_new_policy(policies, formula):
    def with_gaps(d, names):
        rng = np.random.default_rng(1)
        return d.assign(**{x: d[x].mask(rng.random(len(d)) < 0.1) for x in names})

    model = fit(formula, with_gaps(policies, ["age", "area"]), handle_missing="indicate")
    new = with_gaps(policies[:900], ["fuel", "area", "age", "zone"])
    new.loc[::7, "area"], new.loc[::5, "zone"], new.loc[::11, "fuel"] = "d", 99, "electric"
    tables = model.rating_table(split=True)
    with closing(sqlite3.connect(":memory:")) as database:
        new.to_sql("policies", database)
        rates = tables.pop("Base")["relativity"].item()
        for name, table in tables.items():
            table.to_sql(name, database)
            assert pd.read_parquet(io.BytesIO(table.to_parquet())).shape == table.shape
            rates = rates * pd.read_sql(join(name, table), database)["relativity"].to_numpy()
    assert_allclose(rates, model.predict_rate(new))


def test_bands_have_their_edges_and_the_base_is_the_reference(policies):
    call = "cut(age, c(18, 21, 40, Inf), include.lowest=TRUE)"
    model = fit(f"{call} + C(zone) + log(value)", policies, reference={call: "(21,40]", "zone": 4})
    tables = model.rating_table(split=True)
    want = [[18, 21, "both"], [21, 40, "right"], [40, np.inf, "neither"]]
    assert tables["age"].iloc[:, :3].to_numpy().tolist() == want
    assert_allclose(tables["age"]["relativity"], np.insert(np.exp(model.coef_[:2]), 1, 1))
    assert tables["zone"].dtypes["zone"] == "Int64"
    assert tables["zone"].set_index("zone").loc[4, "relativity"] == 1
    assert tables["value"]["value"].tolist() == [2e3, 5e3, 1e4, 2e4, 5e4, 1e5, 2e5, 4e5]


def test_a_band_beside_a_line_has_a_row(policies):
    ages = (
        fit("age + cut(age, c(17, 19, 21, 23, 25, Inf))", policies).rating_table().loc["age"].index
    )
    assert pd.cut(ages.astype(float), [17, 19, 21, 23, 25, np.inf]).value_counts().all()


def test_pairs_that_share_a_column_stay_apart(policies):
    table = fit("area * fuel + fuel * fleet", policies).rating_table()
    assert table.index.unique(0).tolist() == ["Base", "area:fuel", "fuel:fleet"]
    assert table.loc["fuel:fleet", "relativity"].to_dict()["petrol", False] == 1


@pytest.mark.parametrize("exposure", ["e", None])
def test_a_fixed_relativity_is_listed_and_an_exposure_is_not(policies, exposure):
    formula = "y ~ area + offset(log(1 + bonus / 100))" + " + offset(log(e))" * (not exposure)
    model = NegBinRegressor(formula=formula, exposure=exposure).fit(policies)
    table = model.rating_table({"bonus": [0, 30]})
    assert table.index.unique(0).tolist() == ["Base", "area", "offset(log(1 + bonus / 100))"]
    assert_allclose(table["relativity"][-2:], [1, 1.3])
    assert_allclose(
        np.exp(model.predict_terms(policies).sum(axis=1)) * policies["e"], model.predict(policies)
    )


@pytest.mark.filterwarnings("ignore::sklearn_overdisp.DataWarning")
@pytest.mark.parametrize("others", ["(1 | zone)", "absorb(zone) + absorb(bonus)", "(fleet | zone)"])
def test_terms_are_the_logs_of_the_relativities(policies, others):
    model = fit(f"area * fuel + ns(age, 3) + {others}", policies)
    new = policies[100:200].assign(age=30, zone=np.arange(100) + 1)
    terms, table = model.predict_terms(new), model.rating_table()["relativity"]
    assert terms.index.equals(new.index)
    assert terms.columns.tolist() == table.index.unique(0).tolist()
    assert_allclose(np.exp(terms.sum(axis=1)), model.predict_rate(new))
    pairs = table["area:fuel"].to_dict()
    assert_allclose(
        np.exp(terms["area:fuel"]),
        [pairs[each] for each in zip(new["area"], new["fuel"], strict=True)],
    )
    assert_allclose(
        np.exp(terms[["Base", "age"]].iloc[0]), [table.iloc[0], table["age"].to_dict()[30]]
    )


def test_a_column_of_offsets_beside_an_exposure_is_a_term(policies):
    X = policies[["area", "e"]].assign(fixed=np.log1p(policies["bonus"] / 100))
    roles = {"exposure": "e", "offset": "fixed"}
    for model in (NegBinRegressor(**roles), ExposureRegressor(NegBinRegressor(), **roles)):
        terms = model.fit(X, policies["y"]).predict_terms(X)
        assert_allclose(np.exp(terms.sum(axis=1)) * X["e"], model.predict(X))
        assert "leaves out the offset" in model.rating_table().attrs["note"]


def test_a_level_that_no_row_leads_to_is_an_error(policies):
    model = fit("factor(third * 2)", policies.assign(third=policies["zone"] % 7 / 3 + 0.01))
    with pytest.raises(ValueError, match="List the values in values="):
        model.rating_table()
    assert len(model.rating_table({"third": [0.01, 1.01]})) == 3


def test_an_empty_band_is_marked(policies):
    table = fit("cut(age, c(0, 10, 40, 90))", policies).rating_table(split=True)["age"]
    assert table["kind"].tolist() == ["unseen", "value", "value"]


@pytest.mark.parametrize(
    ("offsets", "shown"),
    [
        ("offset(bonus / 99) + offset(log(e))", ["offset(bonus / 99)"]),
        ("offset(log(e)) + offset(log(zone))", ["offset(log(e))", "offset(log(zone))"]),
    ],
)
def test_the_exposure_is_not_guessed_from_the_order(policies, offsets, shown):
    model = QuasiPoissonRegressor(formula=f"y ~ age + {offsets}").fit(policies)
    assert list(model.rating_table(split=True)) == ["Base", "age", *shown]


def test_what_the_table_cannot_say_is_said(policies):
    model = fit("age", policies.assign(o=policies["bonus"] / 99), offset="o")
    with pytest.warns(UserWarning, match="leave out the offset"):
        model.rating_table(split=True)
    with pytest.warns(UserWarning, match="Separation"):
        model = fit("area", policies.assign(y=policies["y"] * (policies["area"] != "a")))
    assert "reference=" in model.rating_table().attrs["note"]
