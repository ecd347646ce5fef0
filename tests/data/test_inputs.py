"""Data as people bring it, and bad input."""

import copy
import datetime
import io
import re
import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.model_selection import cross_val_score

from sklearn_overdisp import DataWarning, ExposureRegressor, NegBinRegressor, PoissonCountRegressor

from ..support import MAIN, TWO_PART, assert_same_fit, jacobian, params


def fit(X, y, **settings):
    return NegBinRegressor(exposure="exposure", **settings).fit(X, y)


def arrow(X, encode):
    return pa.Table.from_pandas(X).set_column(3, "region", encode(pa.array(list(X["region"]))))


REGIONS = ["unused", "east", "north", "south", "west", "zero rows"]
FORMS = {
    "nullable": lambda X: X.convert_dtypes(),
    "arrow dtypes": lambda X: X.convert_dtypes(dtype_backend="pyarrow"),
    "arrow dictionary": lambda X: X.astype({"region": pd.ArrowDtype(pa.string())}).astype(
        {"region": pd.ArrowDtype(pa.dictionary(pa.int32(), pa.string()))}
    ),
    "arrow table": pa.Table.from_pandas,
    "arrow encoded": lambda X: arrow(X, lambda text: text.dictionary_encode()),
    "arrow chunks": lambda X: arrow(
        X,
        lambda text: pa.chunked_array([part.dictionary_encode() for part in (text[:3], text[3:])]),
    ),
    "arrow views": lambda X: arrow(X, lambda text: text.cast(pa.string_view())),
    "arrow view dtype": lambda X: X.assign(
        region=pd.arrays.ArrowExtensionArray(pa.array(list(X["region"]), pa.string_view()))
    ),
    "polars": pl.from_pandas,
    "polars categorical": lambda X: pl.from_pandas(X).cast({"region": pl.Categorical}),
    "polars enum": lambda X: pl.from_pandas(X).cast({"region": pl.Enum(REGIONS), "age": pl.UInt8}),
    "object": lambda X: X.astype(object),
    "decimal": lambda X: X.assign(income=[Decimal(str(value)) for value in X["income"]]),
    "small types": lambda X: X.astype({"age": "int8"}),
    "float32": lambda X: X.astype({"age": "float32"}),
    "sparse column": lambda X: X.astype({"age": "Sparse[float]"}),
    "odd index": lambda X: X.set_axis(np.arange(len(X))[::-1] // 2),
    "unused levels": lambda X: X.astype({"region": pd.CategoricalDtype(REGIONS)}),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_x(data, form):
    X, y = data
    model, clean = fit(FORMS[form](X), y), fit(X, y)
    assert list(model.coef_names_) == list(clean.coef_names_)
    assert_same_fit(model, clean, 1e-12)
    assert_allclose(model.predict(X), clean.predict(FORMS[form](X)), 1e-12)


@pytest.mark.parametrize(
    "convert",
    [
        list,
        pl.from_pandas,
        *(lambda y, t=t: y.astype(t) for t in ("uint8", "Int64", "float32", object)),
    ],
)
def test_forms_of_y(data, convert):
    X, y = data
    assert_same_fit(fit(X, convert(y)), fit(X, y), 1e-12)


def test_y_and_weights_as_columns(data):
    X, y = data
    both, weight = X.assign(y=y, w=X["age"]), X["age"]
    model, want = (
        NegBinRegressor(exposure="exposure", weight_kind="prior").fit(*a)
        for a in ((both, "y", "w"), (X, y, weight))
    )
    assert_same_fit(model, want, 1e-12)
    assert_allclose(model.predict(X), want.predict(X))
    assert model.score(both, "y", "w") == pytest.approx(want.score(X, y, weight))


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        lambda X: X.astype("int16"),
        lambda X: X.astype("float32"),
        lambda X: X.astype(object),
        lambda X: np.repeat(X, 2, axis=1)[:, ::2],
        np.ndarray.tolist,
        pd.DataFrame,
        sparse.csr_array,
        sparse.csc_matrix,
        sparse.coo_array,
    ],
)
@pytest.mark.parametrize("position", [0, 1])
def test_forms_of_array(data, convert, position):
    X, y = data[0][["age", "income", "exposure"]].to_numpy().round() + 1, data[1]
    model = NegBinRegressor(exposure=position).fit(convert(X), y)
    want = NegBinRegressor().fit(np.delete(X, position, axis=1), y, exposure=X[:, position])
    assert_same_fit(model, want, 1e-9)
    assert_allclose(
        model.predict(convert(X)), want.predict_rate(np.delete(X, position, 1)) * X[:, position]
    )


def test_sparse_x_is_never_made_dense():
    rng = np.random.default_rng(0)
    X, y = sparse.random(60_000, 400, 0.005, "csr", random_state=rng), rng.poisson(2, 60_000)
    tracemalloc.start()
    NegBinRegressor(cov_type="HC3").fit(X, y).predict(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60_000 * 400 * 8 / 4


def test_levels_and_references(data):
    X, y = data
    order = pd.CategoricalDtype(["none", "west", "south", "north", "east"])
    model = fit(X.astype({"region": order}), y)
    assert list(model.coef_names_[3:]) == ["region[south]", "region[north]", "region[east]"]
    assert_allclose(model.predict(X.astype({"region": "category"})), fit(X, y).predict(X), 1e-8)
    table = fit(X, y, reference={"region": "south", "smoker": True}).irr_table(reference_rows=True)
    assert list(table.index[3:7]) == [
        "smoker[False]",
        "smoker[True]",
        "region[east]",
        "region[north]",
    ]
    assert list(table.index[table["irr"] == 1]) == ["smoker[True]", "region[south]"]
    coded = X.assign(region=pd.Categorical(X["region"].factorize()[0] * 10))
    assert_allclose(fit(coded, y).predict(coded.astype({"region": float})), model.predict(X), 1e-8)


def test_unseen_level(data):
    X, y = data
    new = X[:3].assign(region="North ")
    with pytest.raises(
        ValueError, match=r"'region'.*'North '.*nearest known level is 'north'.*'average'"
    ):
        fit(X, y, handle_unknown="error").predict(new)
    model, shares = fit(X, y, handle_unknown="average"), X.groupby("region")["exposure"].sum()

    def average(coef):
        ratio = np.average(np.exp([0, *coef[4:]]), weights=shares)
        return (
            np.log(ratio * new["exposure"]) + coef[0] + new.iloc[:, :3].to_numpy(float) @ coef[1:4]
        )

    slopes = jacobian(average, params(model))
    reach = 1.959963985 * np.sqrt(np.diag(slopes @ model.covariance_ @ slopes.T))
    assert_allclose(model.predict(new), np.exp(average(params(model))))
    assert_allclose(model.predict_interval(new)[:, 1], model.predict(new) * np.exp(reach), 1e-7)


def change(column, value, rows=(5, 9)):
    def apply(X):
        values = X[column].astype(object if isinstance(value, str | None) else float)
        return X.assign(**{column: values.where(~X.index.isin(rows), value)})

    return apply


WHERE = r" in 2 rows; the first is row 5"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (change("age", np.nan), "'age' has missing values.*" + WHERE),
        (lambda X: change("age", np.nan)(X).convert_dtypes(), "'age' has missing.*" + WHERE),
        (lambda X: pl.from_pandas(change("age", np.nan)(X)), "'age' has missing.*" + WHERE),
        (lambda X: pl.from_pandas(change("region", None)(X)), "'region' has missing.*" + WHERE),
        (change("region", None), "'region' has missing.*" + WHERE),
        (change("region", " "), "'region' has missing.*" + WHERE),
        (lambda X: change("region", "")(X).astype({"region": "category"}), "'region' has missing"),
        (change("smoker", None), "'smoker' has missing.*" + WHERE),
        (change("income", -np.inf), "'income' has infinite values" + WHERE),
        (change("exposure", np.nan), "'exposure' has missing"),
        (change("exposure", -1), "'exposure' has negative values" + WHERE + ".*ExposureRegressor"),
        (lambda X: X.assign(exposure=0), "'exposure' has events without exposure"),
        (change("exposure", "n/a"), "'exposure' must hold numbers.*'n/a'"),
        (change("income", "n/a"), "'income' is text, but mostly numbers.*'n/a'.*categorical"),
        (change("income", "-", range(300)), "'income' is text, but mostly numbers"),
        (
            lambda X: X.assign(income=X["income"].astype(str).str.replace(".", ",")),
            "mostly numbers",
        ),
        (lambda X: X.assign(income=(X["age"] * 100).map("{:,.0f}".format)), "mostly numbers"),
        (lambda X: X.assign(income=X["age"].map("${:.2f}".format)), "mostly numbers"),
        (lambda X: X.assign(income=X["age"].map("{:.0f} %".format)), "mostly numbers"),
        (lambda X: X.assign(day=pd.Timestamp("2020-01-01")), "'day' holds dates"),
        (lambda X: X.assign(day=pd.Timedelta(days=2)), "'day' holds dates"),
        (lambda X: X.assign(day=pd.Period("2020-01")), "'day' holds dates"),
        (lambda X: X.assign(day=datetime.date(2020, 1, 1)), "'day' holds dates"),
        (lambda X: X.assign(day="2020-01-31"), "'day' holds dates"),
        (lambda X: X.assign(day="31/1/2020 10:00"), "'day' holds dates"),
        (lambda X: pl.from_pandas(X.assign(day=pd.Timestamp("2020-01-01"))), "'day' holds dates"),
        (lambda X: X.rename(columns={"exposure": "years"}), "'exposure', which is not a column"),
        (lambda X: X.rename(columns={"income": "age"}), "more than one column named 'age'"),
        (lambda X: X[["age", "exposure"]].to_numpy(), "X has no column names"),
        (lambda X: X[:-1], "y has 400 values but X has 399 rows"),
        (lambda X: X.assign(age=X["age"] * 1e200), "overflow"),
    ],
)
def test_bad_x(data, spoil, message):
    with pytest.raises(ValueError, match=message):
        fit(spoil(data[0]), data[1])


@pytest.mark.parametrize(
    ("value", "message"),
    [(-1, "negative values"), (np.nan, "missing values"), (np.inf, "infinite"), ("<5", "'<5'")],
)
def test_bad_y_and_weights(data, value, message):
    X, y = data
    bad = change("v", value)(pd.DataFrame({"v": y}))["v"]
    with pytest.raises(ValueError, match=f"^y .*{message}"):
        fit(X, bad)
    with pytest.raises(ValueError, match=f"^sample_weight .*{message}"):
        NegBinRegressor().fit(X, y, bad)


def test_bad_values_at_predict_and_in_arrays(data):
    X, y = data
    with pytest.raises(ValueError, match="'region' has missing"):
        fit(X, y).predict(change("region", None)(X))
    with pytest.raises(ValueError, match="'age' must hold numbers"):
        fit(X, y).predict(change("age", "old")(X))
    matrix = change("income", np.nan)(X)[["age", "income"]].to_numpy()
    for convert in (np.asarray, sparse.csr_array, np.ma.masked_invalid):
        with pytest.raises(ValueError, match="'x1' has missing values.*" + WHERE):
            NegBinRegressor().fit(convert(matrix), y)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"alpha": -1}, "alpha must be"),
        ({"l1_ratio": 2}, "l1_ratio must be"),
        ({"theta": 0}, "theta must be"),
        ({"max_iter": 0.5}, "max_iter must be"),
        ({"weight_kind": "freq"}, "weight_kind must be"),
        ({"cov_type": "cluster"}, "go together"),
        ({"cluster": "region"}, "go together"),
        ({"reference": {"region": "mars"}}, "no rows with the level 'mars'"),
        ({"reference": {"age": 1}}, "not a factor"),
        ({"offset": np.ones(400)}, "name or position"),
        ({"offset": 9}, "only 5 columns"),
    ],
)
def test_bad_parameters(data, settings, message):
    with pytest.raises(ValueError, match=message):
        fit(*data, **settings)


def test_labels_with_digits_are_levels():
    bands = ["40-54", "55-59", "75+", "<18", "$1 to $5", "1st"]
    model = PoissonCountRegressor().fit(pd.DataFrame({"age": bands * 2}), np.arange(12) + 1)
    assert list(model.coef_names_) == [f"age[{band}]" for band in sorted(bands)[1:]]


def test_levels_that_differ_by_case_or_space_warn(data):
    X, y = data
    with pytest.warns(DataWarning, match="'region'.*'North ' and 'north'"):
        fit(change("region", "North ", range(40))(X), y)


def test_an_id_column_is_refused_before_any_large_allocation():
    X = pd.DataFrame({"x": np.arange(30_000.0), "id": [f"p{k}" for k in range(30_000)]})
    tracemalloc.start()
    with pytest.raises(ValueError, match=r"10,000 coefficients.*'id'"):
        NegBinRegressor().fit(X, np.ones(len(X)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6


@pytest.mark.parametrize("estimator", MAIN)
def test_the_callers_data_is_unchanged(data, estimator):
    X, y = data
    matrix, counts, e = (
        X[["age", "income"]].to_numpy().copy(),
        y.to_numpy(float),
        X["exposure"].to_numpy(),
    )
    for array in (matrix, counts):
        array.flags.writeable = False
    unsorted = sparse.csr_array(
        (matrix[:, ::-1].ravel(), np.tile([1, 0], 400), np.arange(0, 801, 2))
    )
    before = copy.deepcopy((X, unsorted))
    for each in (X, matrix, unsorted):
        estimator().fit(each, counts, e, offset=e).predict(each, offset=e)
    pd.testing.assert_frame_equal(X, before[0])
    assert (unsorted.indices == before[1].indices).all()


def test_a_csv_round_trip_gives_the_same_fit(data):
    X, y = data
    for read in (pd.read_csv, pl.read_csv):
        assert_same_fit(fit(read(io.StringIO(X.to_csv(index=False))), y), fit(X, y), 1e-12)


def test_an_unseen_level_warns_by_default_and_spoils_no_score(data):
    X, y = data
    new = X[:3].assign(region=["moon", "east", "mars"])
    with pytest.warns(DataWarning, match="'region'.*not seen in fit: 'moon', 'mars'"):
        got = fit(X, y).predict(new)
    assert_allclose(got, fit(X, y, handle_unknown="average").predict(new))
    X.loc[np.flatnonzero(y)[0], "region"] = "island"
    with pytest.warns(DataWarning, match="'island'"):
        assert np.isfinite(cross_val_score(NegBinRegressor(exposure="exposure"), X, y)).all()


ALIKE = [
    ("north", "NORTH"),
    ("north", " north\u200b"),
    ("New York", "New\u00a0 York"),
    ("caf\u00e9", "cafe\u0301"),
    ("A1", "\uff21\uff11"),
]


@pytest.mark.parametrize(("known", "typed"), ALIKE)
def test_a_misspelt_level_is_not_averaged(data, known, typed):
    X, y = data[0].replace({"region": {"north": known}}), data[1]
    with pytest.warns(DataWarning, match="differ only by case, space or Unicode form"):
        found = fit(X, y).predict(X.assign(region=typed))
    assert_allclose(found, fit(X, y).predict(X.assign(region=known)))


@pytest.mark.parametrize(("known", "typed"), [*ALIKE, ("north", "north."), ("north", "north ;")])
def test_levels_that_look_alike_warn(data, known, typed):
    with pytest.warns(DataWarning, match="fitted as separate levels"):
        fit(data[0].replace({"region": {"north": known, "west": typed}}), data[1])


def test_signs_tell_levels_apart(data):
    grades = {"east": "A", "north": "A+", "south": "A-", "west": "A*"}
    assert len(fit(data[0].replace({"region": grades}), data[1]).coef_) == 6


def numpy_labels(X):
    return X.set_axis(pd.Index(list(np.array(list(X.columns))), dtype=object), axis=1)


@pytest.mark.parametrize("wrap", [False, True])
@pytest.mark.parametrize("convert", [numpy_labels, pl.from_pandas, pa.Table.from_pandas])
def test_named_columns_are_never_read_by_position(data, convert, wrap):
    X, y = data[0][["age", "income", "exposure"]], data[1]
    model = NegBinRegressor(exposure="exposure")
    model = ExposureRegressor(NegBinRegressor(), exposure="exposure") if wrap else model
    assert_allclose(model.fit(convert(X), y).predict(convert(X)), fit(X, y).predict(X))
    assert list(model.feature_names_in_) == list(X.columns)
    for other in (X[["income", "age", "exposure"]], X.rename(columns={"age": "height"})):
        for call in (model.predict, model.predict_rate):
            with pytest.raises(ValueError, match=r"passed (to|during) fit"):
                call(convert(other))


@pytest.mark.parametrize("wrap", [False, True])
def test_unnamed_columns_are_never_guessed(data, wrap):
    X, y = data
    A = np.column_stack([X["exposure"], X["age"], X["income"], np.arange(400) // 4])
    model = NegBinRegressor(exposure=None if wrap else 0, cov_type="cluster", cluster=-1)
    model = (ExposureRegressor(model, exposure=0) if wrap else model).fit(A, y)
    want = np.exp(model.intercept_ + A[:, 1:3] @ model.coef_)
    assert_allclose([model.predict_rate(A), model.predict_rate(A[:, 1:3])], [want, want])
    for columns in (A[:, 1:], A[:, :3]):
        for call in (model.predict, model.predict_rate):
            with pytest.raises(ValueError, match="nothing shows which"):
                call(columns)
    for labels in ([0, 2, 1, 3], [2, 1], [2, 3]):
        with pytest.raises(ValueError, match="not those that were passed to fit"):
            model.predict_rate(pd.DataFrame(A)[labels])


@pytest.mark.parametrize(
    "convert",
    [
        *(
            lambda X, t=t: X.astype({"id": t})
            for t in ("Int64", "UInt64", "int64[pyarrow]", object)
        ),
        lambda X: X.assign(id=[Decimal(each) for each in X["id"]]),
        lambda X: X.assign(id=[10**30 + each for each in X["id"]]),
        lambda X: pl.from_pandas(X).cast({"id": pl.Decimal(20, 0)}),
        pa.Table.from_pandas,
    ],
)
def test_long_identifiers_stay_apart(data, convert):
    X, y, settings = *data, {"cov_type": "cluster", "cluster": "id"}
    ids = np.arange(400) // 4
    want = fit(X.assign(id=ids), y, **settings)
    assert_same_fit(fit(convert(X.assign(id=10**17 + ids)), y, **settings), want)


def test_long_identifiers_as_levels(data):
    X, y = data[0].assign(region=10**17 + np.arange(400) % 3), data[1]
    model = fit(X.astype({"region": "category"}), y)
    assert_allclose(model.predict(X.astype({"region": "Int64"})), model.predict(X))


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize(
    "levels", [["west", "east"], [10, 7], [0.5, 2.0], [True, False], pd.interval_range(8, 12, 2)]
)
def test_arrow_keeps_the_order_and_type_of_levels(data, levels, ordered):
    X, y = data
    X = X.assign(region=pd.Categorical.from_codes(np.arange(400) % 2, levels, ordered))
    want, table = fit(X, y), pa.Table.from_pandas(X)
    for form in (table, *[table.replace_schema_metadata()] * ordered):
        model = fit(form, y)
        assert list(model.coef_names_) == list(want.coef_names_)
        assert_allclose([model.predict(X), want.predict(form)], [want.predict(X)] * 2)


def test_bands_with_whole_or_real_edges_are_the_same(data):
    X, y = data
    whole, real = (X.assign(age=pd.cut(X["age"], np.array([0, 40, 99], t))) for t in (int, float))
    for first, second in ((whole, real), (real, whole)):
        model = fit(first, y, reference={"age": second["age"].cat.categories[1]})
        assert_allclose(model.predict(second), model.predict(first))


def test_every_column_with_missing_values_is_listed(data):
    X = change("region", None, [7])(change("age", np.nan)(change("exposure", -1)(data[0])))
    with pytest.raises(
        ValueError, match=r"'age' has missing.*'smoker' \(3 rows\).*'region' \(1 row"
    ):
        fit(change("smoker", None, [1, 2, 3])(X), data[1])


@pytest.mark.parametrize(
    ("write", "advice"),
    [
        ("{:,.0f}".format, 0),
        ("${:,.2f}".format, 0),
        (lambda value: f"{value:,.0f}".replace(",", "\u00a0"), 0),
        (lambda value: f"{value:,.1f}".translate(str.maketrans(",.", ".,")), 1),
        ("{:.0f}".format, 0),
    ],
)
def test_the_advice_for_numbers_as_text_works(data, write, advice):
    X, y = data[0], 499 * data[1]
    for call in (lambda: fit(X, y.map(write)), lambda: fit(X.assign(age=y.map(write)), y)):
        with pytest.raises(ValueError, match="to_numeric") as caught:
            call()
        code = re.findall(r"pandas\.to_numeric\(.*?\)(?=\.(?: |$))", str(caught.value))[advice]
        assert_allclose(eval(code, {"pandas": pd, "column": y.map(write)}), y)


@pytest.mark.parametrize("estimator", TWO_PART)
def test_the_zero_part_keeps_the_reference_without_an_intercept(visits, estimator):
    X, y, reference = visits[["site"]], visits["y_zeros"], {"site": "c"}
    model, want = (estimator(reference=reference, fit_intercept=b).fit(X, y) for b in (False, True))
    assert list(model.zero_coef_names_) == ["site[a]", "site[b]", "site[d]"]
    assert_allclose(model.zero_coef_, want.zero_coef_, 1e-5)


@pytest.mark.parametrize("estimator", MAIN + TWO_PART)
def test_attributes_share_no_memory_with_the_fit(visits, estimator):
    X, y = visits[["dose", "age"]], visits["y_zeros"]
    model = estimator().fit(X, y)
    before = model.summary(), model.predict_interval(X)
    for value in vars(model).values():
        if isinstance(value, np.ndarray) and value.dtype == float:
            value *= 4
    assert model.summary() == before[0]
    assert_allclose(model.predict_interval(X), before[1])


@pytest.mark.parametrize("other", [[1, 2], ["1", "2"], ["1.0", "2.0"]])
def test_a_number_and_its_text_are_one_level(data, other):
    X, y = data
    first, second = (
        X.assign(region=pd.Categorical.from_codes(np.arange(400) % 2, levels))
        for levels in ([1.0, 2.0], other)
    )
    assert_allclose(fit(first, y).predict(second), fit(second, y).predict(first))
