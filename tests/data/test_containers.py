"""Data in less common types gives the fit of the same values in a plain frame."""

import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from sklearn_overdisp import DataWarning, ExposureRegressor, QuasiPoissonRegressor, analyze

from ..support import assert_same_fit


def fit(formula, data, **settings):
    return QuasiPoissonRegressor(formula=f"y ~ {formula}", **settings).fit(data)


def test_arrow_booleans_with_gaps(study):
    plain = study.assign(flag=study["flag"].astype("boolean").mask(study["g"] == 0))
    found = fit("flag", plain.astype({"flag": "bool[pyarrow]"}), handle_missing="drop")
    assert_same_fit(found, fit("flag", plain.dropna()))


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.table, pa.record_batch, np.asarray])
def test_half_precision_and_batches(study, convert):
    half = study[["x", "z", "y"]].astype("float16").rename(columns={"x": "x0", "z": "x1"})
    formula, X = "ns(x0, 3) + s(x1, k=4)", half[["x0", "x1"]]
    model = QuasiPoissonRegressor(formula=formula).fit(convert(X), half["y"])
    want = fit(formula, half.astype(float))
    assert_allclose(model.predict(convert(X)), want.predict(X), 1e-6)
    assert len(analyze(model, convert(X), half["y"]).marginal_effects()) == 2


def test_the_wrapper_takes_a_batch_and_names_a_lazy_frame(study):
    model = ExposureRegressor(QuasiPoissonRegressor(formula="x + absorb(g)"), exposure="e")
    model.fit(pa.record_batch(study[["x", "g", "e"]]), study["y"])
    want = fit("x + absorb(g)", study, exposure="e")
    assert_allclose(model.fixed_effects("g"), want.fixed_effects("g"))
    with pytest.raises(ValueError, match="collect"):
        model.fit(pl.LazyFrame(study[["x", "g", "e"]].to_dict("list")), study["y"])


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize("terms", [".", "auto(.)"])
@pytest.mark.parametrize("name", ["", "driver`s age", "`", "a\\b"])
def test_any_name_of_a_column_can_be_written(study, convert, terms, name):
    d = convert({name: study["x"].tolist(), "y": study["y"].tolist(), "z": study["z"].tolist()})
    model = fit(terms, d)
    assert_allclose(model.predict(d), fit(terms, study[["x", "y", "z"]]).predict(study))
    again = QuasiPoissonRegressor(formula=model.formula_).fit(d)
    assert_allclose(again.predict(d), model.predict(d))


@pytest.mark.parametrize("formula", [".", "exp(x0) + . - x0", "s(x0, k=4) + . - x0"])
def test_a_formula_keeps_a_sparse_matrix_sparse(formula):
    rng, n, width = np.random.default_rng(0), 30_000, 150
    places = np.repeat(np.arange(n), 2), rng.integers(width, size=2 * n)
    X, y = sparse.csr_array((rng.normal(size=2 * n), places), (n, width)), rng.poisson(2, n)
    model = QuasiPoissonRegressor(formula=formula)
    tracemalloc.start()
    try:
        found = model.fit(X, y).predict(X)
        assert tracemalloc.get_traced_memory()[1] < 8 * n * width * 0.7
    finally:
        tracemalloc.stop()
    assert_allclose(found, model.fit(X.toarray(), y).predict(X.toarray()), 1e-4)


@pytest.fixture
def clinics(study):
    return study.assign(g="clinic " + study["g"].astype(str))


USES = {
    "factor": ("x + g", {}),
    "groups": ("x + (1 | g)", {}),
    "absorbed": ("x + absorb(g)", {}),
    "clusters": ("x", {"cov_type": "cluster", "cluster": "g"}),
    "strata": ("x", {"strata": "g"}),
}


@pytest.mark.parametrize("use", USES)
def test_labels_that_look_alike_warn_wherever_they_are_used(clinics, use):
    formula, settings = USES[use]
    clinics.loc[1, "g"] = "Clinic 1 "
    with pytest.warns(DataWarning, match="'Clinic 1 ' and 'clinic 1'"):
        fit(formula, clinics, **settings)


@pytest.mark.parametrize("use", list(USES)[:3])
def test_a_misspelt_label_is_read_as_the_only_one_like_it(clinics, use):
    formula, shouted = USES[use][0], clinics.assign(g=clinics["g"].str.upper())
    with pytest.warns(DataWarning, match="'CLINIC 0' as 'clinic 0'"):
        found = fit(formula, clinics).predict(shouted)
    assert_allclose(found, fit(formula, clinics).predict(clinics))
    with pytest.raises(ValueError, match="CLINIC 0"):
        fit(formula, clinics, handle_unknown="error").predict(shouted)
    with pytest.warns(DataWarning):
        model = fit(formula, clinics.replace({"clinic 1": "Clinic 0"}))
    with pytest.raises(ValueError, match="differs only by case"):
        model.predict(shouted[:1])
