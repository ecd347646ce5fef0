"""Fits on Dask collections, on threads and on worker processes that these tests start."""

import os
import pickle
import subprocess
import sys
import warnings
from itertools import pairwise

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose

from sklearn_overdisp import (
    ExposureRegressor,
    HurdleRegressor,
    NegBinRegressor,
    PoissonCountRegressor,
    QuasiPoissonRegressor,
    RankWarning,
    SeparationWarning,
    analyze,
)
from sklearn_overdisp.datasets import make_count_data

from ..support import assert_same_fit


@pytest.fixture(scope="module")
def cluster():
    settings = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, silence_logs=50, **settings) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        client.wait_for_workers(2)
        yield client


def uneven(frame):
    """Cut a frame into unequal partitions, some of them empty."""
    edges = (np.array([0, 0, 0.01, 0.3, 0.3, 0.45, 1]) * len(frame)).astype(int)
    parts = [frame.iloc[a:b] for a, b in pairwise(edges)]
    return dd.from_map(lambda part: part, parts, meta=frame.iloc[:0], enforce_metadata=False)


def frames(n=2_000):
    X, y = make_count_data(n)
    frame = X.assign(y=y, w=1 + np.arange(n) % 3, id=np.arange(n) % 41).sort_values(["region", "y"])
    return frame, list(X.columns)


def assert_same_model(lazy, local):
    assert_same_fit(lazy, local)
    pd.testing.assert_frame_equal(
        lazy.irr_table().drop(columns="p_value"),
        local.irr_table().drop(columns="p_value"),
        rtol=1e-7,
    )


@pytest.mark.parametrize("n", [pytest.param(2_000, marks=pytest.mark.slow), 50_000])
@pytest.mark.parametrize(
    "model",
    [
        PoissonCountRegressor(cov_type="HC3"),
        QuasiPoissonRegressor(alpha=0.1, weight_kind="frequency"),
        NegBinRegressor(handle_unknown="average"),
        NegBinRegressor(alpha=0.02, l1_ratio=0.7),
        NegBinRegressor(cov_type="cluster", cluster="id"),
    ],
    ids=repr,
)
def test_equals_the_fit_in_memory(client, model, n):
    frame, columns = frames(n)
    columns, lazy = columns + ["id"] * bool(model.cluster), uneven(frame)
    settings = model.get_params() | {"exposure": "exposure"}
    first = type(model)(**settings).fit(lazy[columns], lazy["y"], lazy["w"])
    second = type(model)(**settings).fit(frame[columns], frame["y"], frame["w"])
    assert_same_model(first, second)
    score = first.score(lazy[columns], lazy["y"], lazy["w"])
    assert score == pytest.approx(second.score(frame[columns], frame["y"], frame["w"]), rel=1e-7)


def test_routes_and_lazy_predictions():
    frame, columns = frames()
    lazy, rest = uneven(frame), columns[:-1]
    local = NegBinRegressor(exposure="exposure").fit(frame[columns], frame["y"])
    by_name = NegBinRegressor(exposure="exposure").fit(lazy[[*columns, "y"]], "y")
    by_keyword = NegBinRegressor().fit(lazy[rest], lazy["y"], exposure=lazy["exposure"])
    by_weight = NegBinRegressor().fit(lazy[rest], lazy["y"] / lazy["exposure"], lazy["exposure"])
    for model in (by_name, by_keyword, by_weight):
        assert_same_model(model, local)
    want = pd.Series(local.predict(frame[columns]), frame.index)
    for result in (
        by_name.predict(lazy[columns]),
        by_keyword.predict(lazy[rest], exposure=lazy["exposure"]),
    ):
        assert isinstance(result, dd.Series)
        pd.testing.assert_series_equal(result.compute(), want)
    assert_allclose(by_name.predict_rate(lazy[rest]).compute(), local.predict_rate(frame[rest]))
    with pytest.raises(ValueError, match="needs exposure="):
        by_keyword.predict(lazy[rest])


@pytest.mark.slow
def test_arrays_are_aligned(client):
    frame, _ = frames()
    X, y = frame[["age", "exposure", "income"]].to_numpy(), frame["y"].to_numpy()
    local, lazy = NegBinRegressor(exposure=1).fit(X, y), da.from_array(X, ((700, 0, 1300), (1, 2)))
    for counts in (da.from_array(y, 333), y):
        model = NegBinRegressor(exposure=1).fit(lazy, counts)
        assert_same_model(model, local)
    assert isinstance(model.predict(lazy), da.Array)
    assert_allclose(model.predict(lazy).compute(), local.predict(X))
    parts = uneven(frame)
    unknown = parts[["age", "exposure", "income"]].to_dask_array()
    assert_same_model(NegBinRegressor(exposure=1).fit(unknown, parts["y"].to_dask_array()), local)


def test_categories_known_and_unknown(tmp_path):
    frame, columns = frames()
    order = pd.CategoricalDtype(["west", "none", "south", "north", "east"])
    uneven(frame).to_parquet(tmp_path)
    read = dd.read_parquet(tmp_path)
    for lazy, local in [
        (read, frame),
        (read.astype({"region": "category"}), frame),
        (read.astype({"region": order}), frame.astype({"region": order})),
    ]:
        model = NegBinRegressor(exposure="exposure").fit(lazy[columns], lazy["y"])
        assert_same_model(
            model, NegBinRegressor(exposure="exposure").fit(local[columns], local["y"])
        )


def test_partitions_that_do_not_line_up_are_refused():
    frame, columns = frames()
    X, y = dd.from_pandas(frame[columns], 4, sort=False), frame["y"]
    for other in (
        dd.from_pandas(y, 3, sort=False),
        dd.from_pandas(y[::-1], 4, sort=False),
        dd.from_pandas(y[:-1], 4, sort=False),
        y,
    ):
        with pytest.raises(ValueError, match="same partitions"):
            NegBinRegressor().fit(X, other)


def outcome(X, y):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            model = NegBinRegressor(exposure="exposure").fit(X, y)
        except ValueError as error:
            return None, [str(error)]
    return model, [(each.category, str(each.message)) for each in caught]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda f: f.assign(y=f["y"].where(f["region"] != "east", 0), copy=f["age"]),
        lambda f: f.assign(age=f["age"].where(f["region"] != "south")),
        lambda f: f.assign(region=f["region"].where(f["age"] != 50, "North")),
        lambda f: f.assign(income=f["income"].astype(str).where(f["y"] != 3, "n/a")),
        lambda f: f.assign(exposure=f["exposure"].where(f["y"] != 7, 0)),
        lambda f: f.assign(day=pd.Timestamp("2020-01-01")),
        lambda f: f.assign(key=[f"k{k}" for k in range(len(f))]),
        lambda f: f.assign(y=0),
    ],
)
@pytest.mark.slow
def test_same_warnings_and_errors(client, spoil):
    frame = spoil(frames(40_000)[0].drop(columns=["w", "id"]))
    lazy = uneven(frame)
    first, said = outcome(lazy.drop(columns="y"), lazy["y"])
    second, want = outcome(frame.drop(columns="y"), frame["y"])
    assert said == want
    assert said
    if second is not None:
        assert_same_model(first, second)
    if "copy" in frame:
        assert {category for category, _ in said} == {RankWarning, SeparationWarning}


def test_what_cannot_run_says_so():
    frame, columns = frames()
    lazy, model = uneven(frame), NegBinRegressor().fit(frame[columns], frame["y"])
    X, y = lazy[columns], lazy["y"]
    for call in (
        lambda: HurdleRegressor().fit(X, y),
        lambda: HurdleRegressor().fit(frame[columns], frame["y"]).predict(X),
        lambda: ExposureRegressor(model, exposure="exposure").fit(X, y),
        lambda: analyze(model, X, y),
        lambda: model.predict_interval(X),
        lambda: model.sample(X),
        lambda: NegBinRegressor().fit(frame[columns], y),
    ):
        with pytest.raises(ValueError, match="is a Dask collection"):
            call()


def test_passes_are_few_and_shown(capsys):
    frame, columns = frames(100_000)
    reads = []

    def read(k):
        reads.append(k)
        return frame.iloc[k::4]

    lazy = dd.from_map(read, range(4), meta=frame.iloc[:0])
    NegBinRegressor(exposure="exposure", verbose=1).fit(lazy[columns], lazy["y"])
    assert reads.count(0) == capsys.readouterr().out.count("] pass ") <= 10


def test_losing_a_worker_changes_nothing(client, tmp_path):
    frame, columns = frames(50_000)
    parent = os.getpid()

    def read(part, k):
        # The first partition's fourth reading, in the middle of the iterations, ends its worker.
        if k == 0:
            with open(tmp_path / "reads", "a") as file:
                file.write("x")
            if (tmp_path / "reads").read_text() == "xxxx" and os.getpid() != parent:
                os._exit(1)
        return part

    before = set(client.run(os.getpid).values())
    parts = [frame.iloc[k::4][[*columns, "y"]] for k in range(4)]
    lazy = dd.from_map(read, parts, range(4), meta=parts[0].iloc[:0])
    model = NegBinRegressor(exposure="exposure").fit(lazy, "y")
    assert set(client.run(os.getpid).values()) != before
    assert_same_model(model, NegBinRegressor(exposure="exposure").fit(frame[columns], frame["y"]))


def test_the_model_is_an_ordinary_one_and_nothing_imports_dask(tmp_path):
    frame, columns = frames()
    lazy = uneven(frame)
    model = NegBinRegressor(exposure="exposure").fit(lazy[columns], lazy["y"])
    (tmp_path / "model").write_bytes(pickle.dumps(model))
    script = """
import pickle, sys
from sklearn_overdisp.datasets import make_count_data
X, y = make_count_data()
model = pickle.load(open(sys.argv[1], "rb"))
print(model.predict(X).sum())
model.fit(X, y)
assert not {"dask", "distributed", "matplotlib", "statsmodels"} & set(sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "model"], text=True)
    assert float(output) == pytest.approx(model.predict(frame[columns]).sum())


@pytest.mark.parametrize("keyword", [False, True])
def test_predictions_stay_with_their_rows(tmp_path, keyword):
    frame, columns = frames()
    for k in range(4):  # Every file's index starts at 0.
        frame[k::4].to_parquet(tmp_path / f"{k}.parquet", index=False)
    columns, lazy = columns[:-1] if keyword else columns, dd.read_parquet(tmp_path)
    model = NegBinRegressor(exposure=None if keyword else "exposure")

    def exposure(data):
        return {"exposure": data["exposure"]} if keyword else {}

    model.fit(lazy[columns], lazy["y"], **exposure(lazy))
    result = lazy.assign(p=model.predict(lazy[columns], **exposure(lazy))).compute()
    assert_allclose(result["p"], model.predict(result[columns], **exposure(result)))
    assert model.predict(lazy[columns], **exposure(lazy)).sum().compute() == pytest.approx(
        result["p"].sum()
    )


def changing(frame, change):
    """Return partitions that are altered afresh every time that they are read."""
    rng = np.random.default_rng(0)
    return dd.from_map(lambda k: change(frame.iloc[k::2], rng), range(2), meta=frame.iloc[:0])


@pytest.mark.parametrize("n", [2_000, 50_000])
@pytest.mark.parametrize(
    "change",
    [
        lambda part, rng: part.sample(frac=0.5, random_state=rng),
        lambda part, rng: part[rng.random(len(part)) < 0.5],
        lambda part, rng: part.assign(y=rng.permutation(part["y"])),
        lambda part, rng: part.assign(income=1e-9 * rng.normal(size=len(part))),
        lambda part, rng: part.assign(region=rng.permutation(part["region"].to_numpy())),
    ],
)
def test_rows_that_change_between_passes_are_refused(change, n):
    frame, columns = frames(n)
    with pytest.raises(ValueError, match=r"rows changed.*persist.*name its columns"):
        NegBinRegressor(exposure="exposure").fit(changing(frame[[*columns, "y"]], change), "y")


@pytest.mark.parametrize("n", [2_000, 50_000])
def test_rows_may_change_their_order_between_passes(n):
    frame, columns = frames(n)
    frame = frame[[*columns, "y"]].assign(income=lambda f: f["income"] - f["income"].mean())
    lazy = changing(frame, lambda part, rng: part.sample(frac=1, random_state=rng))
    assert_same_model(*(NegBinRegressor(exposure="exposure").fit(X, "y") for X in (lazy, frame)))


def test_a_score_refuses_counts_that_drift_from_their_rows():
    frame, columns = frames()
    X, y = (
        changing(
            frame, lambda part, rng, k=k: part.sample(frac=1, random_state=rng.integers(99) + k)
        )
        for k in (0, 1)
    )
    model = NegBinRegressor().fit(frame[["age"]].to_numpy(), frame["y"])
    with pytest.raises(ValueError, match="rows changed"):
        model.score(X[columns[:1]].to_dask_array(), y["y"].to_dask_array())


@pytest.mark.parametrize("first", [["high", "mid", "low"], ["low", "high"]])
@pytest.mark.parametrize(
    "term",
    [
        'I({} >= "high")',
        'offset(0.5 * ({} >= "high"))',
        "as.numeric(factor({}))",
        'factor({}, labels=c("a", "b", "c"))',
    ],
)
def test_an_order_on_which_partitions_differ_must_be_stated(term, first):
    parts = [
        pd.DataFrame({"g": pd.Categorical(order * 4, order, ordered=True)})
        for order in (first, ["low", "mid", "high"])
    ]
    parts = [part.assign(y=np.arange(len(part)) % 5) for part in parts]
    lazy = dd.from_map(lambda part: part, parts, meta=parts[0].iloc[:0], enforce_metadata=False)
    with pytest.raises(ValueError, match="partitions declare different categories for 'g'"):
        PoissonCountRegressor(formula="y ~ " + term.format("g")).fit(lazy)
    local = pd.concat([part.astype({"g": str}) for part in parts]).astype(parts[1].dtypes)
    stated = term.format('factor(g, levels=c("low", "mid", "high"))')
    assert_allclose(
        PoissonCountRegressor(formula="y ~ " + stated).fit(lazy).predict(local),
        PoissonCountRegressor(formula="y ~ " + term.format("g")).fit(local).predict(local),
    )
