"""Data as people bring it, and bad input."""

import copy
import datetime
import io
import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from sklearn_overdisp import DataWarning, NegBinRegressor, PoissonCountRegressor

from .support import MAIN, assert_same_fit, jacobian, params


def fit(X, y, **settings):
    return NegBinRegressor(exposure="exposure", **settings).fit(X, y)


REGIONS = ["unused", "east", "north", "south", "west", "zero rows"]
FORMS = {
    "nullable": lambda X: X.convert_dtypes(),
    "arrow dtypes": lambda X: X.convert_dtypes(dtype_backend="pyarrow"),
    "arrow dictionary": lambda X: X.astype({"region": pd.ArrowDtype(pa.string())}).astype(
        {"region": pd.ArrowDtype(pa.dictionary(pa.int32(), pa.string()))}
    ),
    "arrow table": pa.Table.from_pandas,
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
        NegBinRegressor(exposure="exposure").fit(*a) for a in ((both, "y", "w"), (X, y, weight))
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
        fit(X, y).predict(new)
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
    with pytest.raises(ValueError, match="y is all zeros"):
        fit(X, 0 * y)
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
