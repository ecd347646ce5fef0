"""Thin-plate splines, Markov random fields and groups' curves."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.model_selection import cross_val_predict

from sklearn_overdisp import DataWarning, PoissonCountRegressor, analyze
from sklearn_overdisp._formula.thin_plate import learn_plate

from ..support import KINDS, ROOT

R = json.loads((ROOT / "tests" / "r" / "maps.json").read_text())
DATA, MAP = pd.DataFrame(R["data"]), R["neighbors"]
NEW = DATA[:41].assign(area=[*DATA["area"][:40], "20"])  # That area has no rows.
FIELD = 'y ~ w + s(area, bs="mrf")'


def fit(formula=FIELD, data=DATA, neighbors=MAP, kind="poisson", **settings):
    neighbors = neighbors if "mrf" in formula else None
    model = KINDS[kind](formula=formula, neighbors=neighbors, cov_type="asymptotic", **settings)
    return model.fit(data)


@pytest.mark.parametrize("case", R["fits"], ids=lambda case: case["formula"])
def test_matches_mgcv(case):
    model = fit(case["formula"], kind=case["family"], quadrature=1)
    new = NEW[:40] if '"re"' in case["formula"] else NEW
    want, error = (np.array(case[each][: len(new)]) for each in ("fit", "error"))
    gaps = (np.log(model.predict(new)) - want) / error
    low, high = np.log(model.predict_interval(new)).T
    ratios = (high - low) / 2 / 1.96 / error
    is_exact = "mrf" in case["formula"]  # The other bases differ a little from mgcv's.
    assert abs(gaps).max() < (0.01 if is_exact else 0.3)
    assert_allclose(ratios, 1, 0.03 if is_exact else 0.08)
    assert len(DATA) - model.df_resid_ == pytest.approx(case["edf"], 0.02)


def test_a_saved_surface_holds_no_rows_place():
    saved = pickle.dumps(fit("y ~ s(x, z)"))
    inner = DATA[["x", "z"]][lambda d: (d > d.min()) & (d < d.max())].stack().dropna()
    assert np.mean([np.float64(each).tobytes() in saved for each in inner]) < 0.01


def test_a_surface_does_not_depend_on_the_unit_or_the_origin():
    metres = DATA.assign(x=DATA["x"] * 1e5 + 4e6, z=DATA["z"] * 1e5 - 3e5)
    want = fit("y ~ s(x, z)").predict_interval(DATA)
    assert_allclose(fit("y ~ s(x, z)", metres).predict_interval(metres), want, 1e-3)
    with pytest.warns(DataWarning, match=r"use te\(\)"):
        fit("y ~ s(x, z)", DATA.assign(x=metres["x"]))


def test_a_map_may_be_one_sided_and_spelt_in_numbers():
    one_sided = {int(area): [k for k in own if k > int(area)] for area, own in MAP.items()}
    assert_allclose(fit(neighbors=one_sided).predict(NEW), fit().predict(NEW), 1e-5)


def test_islands_and_separate_pieces_have_their_own_levels():
    def piece(area):
        return 0 if int(area) == 12 else 1 + (int(area) > 24)

    cut = {area: [k for k in own if piece(k) == piece(area)] for area, own in MAP.items()}
    rng, rates = np.random.default_rng(0), np.array([20.0, 3.0, 8.0])[DATA["area"].map(piece)]
    data = DATA.assign(y=rng.poisson(rates))
    assert_allclose(fit(data=data, neighbors=cut).predict(data.assign(w=0)), rates, 0.3)


def test_a_large_map_keeps_its_smoothest_patterns():
    chain = {k: [k + 1] for k in range(599)}
    rates = np.exp(3 + np.sin(np.arange(600) / 50))
    data = pd.DataFrame({"area": range(600), "y": np.random.default_rng(0).poisson(rates)})
    for k, terms in ((499, 's(area, bs="mrf")'), (39, 's(area, bs="mrf", k=40)')):
        model = fit(f"y ~ {terms}", data, chain)
        assert f"keeps the {k} smoothest patterns of its 600" in " ".join(
            str(model.summary()).split()
        )
        assert np.log(model.predict(data) / rates).std() < 0.09


@pytest.mark.parametrize(
    ("neighbors", "words"),
    [
        (None, "needs neighbors="),
        ({"1": "2"}, "a list of its neighbours"),
        ({k: [] for k in range(1, 48)}, "lacks the area '48'"),
    ],
)
def test_a_wrong_map_is_named(neighbors, words):
    with pytest.raises(ValueError, match=words):
        fit(neighbors=neighbors)


def test_a_held_out_area_is_predicted_from_its_neighbours():
    rng = np.random.default_rng(0)
    rates = np.exp(3 + np.sin(np.arange(48) % 8 / 2))
    data = pd.DataFrame({"area": range(1, 49), "y": rng.poisson(rates)}).sample(48, random_state=0)
    model = PoissonCountRegressor(formula='y ~ s(area, bs="mrf") + (1 | area)', neighbors=MAP)
    errors = np.log(cross_val_predict(model, data, data["y"]) / rates[data.index])
    assert errors.std() < np.log(rates).std() / 2


def test_a_new_group_gets_the_populations_curve():
    model = fit('y_curves ~ s(x) + s(x, g, bs="fs", k=6)')
    known = np.reshape([model.predict(DATA[:9].assign(g=g)) for g in DATA["g"].unique()], (15, 9))
    assert_allclose(model.predict(DATA[:9].assign(g="new")), known.mean(axis=0), 0.1)
    assert len(model.variance_components()) == 3
    assert model.aic_ < fit("y_curves ~ s(x) + (1 | g)").aic_ - 20
    assert np.isfinite(analyze(model, DATA).marginal_effects("x")).all(axis=None)


def test_a_far_point_leaves_a_surface_its_knots():
    far = pd.concat([DATA, DATA[:1].assign(x=-900.0, z=400.0)])
    near, found = (fit("y_smooth ~ s(x, z)", each).predict(DATA) for each in (DATA, far))
    assert np.log(found / near).std() < 0.03


def test_a_crowded_village_does_not_give_lone_homes_away():
    rng = np.random.default_rng(0)
    homes = np.vstack([rng.uniform(0, 20_000, (30, 2)), rng.normal(9_000, 60, (70, 2))])
    learnt = learn_plate(homes, None)
    knots = learnt["knots"] * learnt["extent"] + learnt["origin"]
    assert np.median(cdist(homes[:30], knots).min(axis=1)) > 300


def test_blanks_are_no_neighbours_and_strays_are_named():
    padded = {area: [*own, np.nan, None, ""] for area, own in MAP.items()}
    assert_allclose(fit(neighbors=padded).predict(NEW), fit().predict(NEW))
    with pytest.warns(DataWarning, match="'3l' only as a neighbour"):
        model = fit(neighbors=MAP | {"30": ["3l"]})
    with pytest.raises(ValueError, match="lacks the area '99'"):
        model.predict(NEW.assign(area="99"))


def test_each_term_of_curves_counts_its_own_effects():
    model = fit('y_curves ~ x + s(x, g, bs="fs", k=5) + (0 + w | g)')
    assert model.smooth_table()["max_edf"].item() == 15 * 5
    with pytest.raises(ValueError, match="use predict"):
        analyze(model, DATA).adjusted_predictions("x", by="g")
    with pytest.raises(ValueError, match="the groups come second"):
        fit('y_curves ~ s(g, x, bs="fs")', DATA.astype({"g": int}))


def test_groups_with_fixed_levels_get_no_random_ones():
    model = fit('y_curves ~ C(g) + s(x, g, bs="fs", k=5)')
    assert len(model.variance_components()) == 2


def coast(seed, spread, n_areas=80):
    """Return one row for each of some areas in a line, whose log risks are a random walk."""
    rng = np.random.default_rng(seed)
    risks = np.exp(rng.normal(0, spread, n_areas).cumsum())
    data = pd.DataFrame({"area": np.arange(n_areas), "y": rng.poisson(6 * risks / risks.mean())})
    return data, {k: [k + 1] for k in range(n_areas - 1)}


@pytest.mark.parametrize("seed", range(5))
def test_a_fields_test_is_the_same_with_as_many_columns_as_rows(seed):
    data, neighbors = coast(seed, 0.2)
    default, textbook = (
        PoissonCountRegressor(formula='y ~ s(area, bs="mrf")', neighbors=neighbors, cov_type=each)
        .fit(data)
        .smooth_table()["p_value"]
        for each in ("model", "asymptotic")
    )
    assert_allclose(default, textbook)
    assert default.iloc[0] < 0.01


@pytest.mark.parametrize("effects", ["(1 | area)", "absorb(area)"])
def test_a_field_has_no_test_beside_its_areas_own_effects(effects):
    model = PoissonCountRegressor(formula=f"{FIELD} + {effects}", neighbors=MAP).fit(DATA)
    table = model.smooth_table()
    assert table["p_value"].isna().all()
    assert "effects of their own" in table.attrs["note"]


def test_an_effect_for_each_row_leaves_no_test_of_dispersion():
    data, neighbors = coast(0, 0.2)
    formula = 'y ~ s(area, bs="mrf") + (1 | area)'
    model = PoissonCountRegressor(formula=formula, neighbors=neighbors).fit(data)
    test = analyze(model, data).dispersion_test()
    assert np.isnan(test.p_value)
    assert "Each row has a random effect" in test.note


@pytest.mark.slow
def test_the_size_of_the_test_of_a_surface_that_is_constant_within_groups():
    rejected, site = [], np.arange(300) // 15
    for rng in map(np.random.default_rng, range(200)):
        data = pd.DataFrame(rng.uniform(size=(20, 2))[site], columns=["x", "z"])
        data = data.assign(site=site, y=rng.poisson(np.exp(rng.normal(0.5, 0.5, 20)[site])))
        model = PoissonCountRegressor(formula="y ~ s(x, z, k=10) + (1 | site)").fit(data)
        rejected.append(model.smooth_table()["p_value"].iloc[0] < 0.05)
    assert 0.005 < np.mean(rejected) < 0.085


def test_a_flexible_curve_beside_groups_does_not_look_underdispersed():
    estimates, g = [], np.arange(120) % 10
    for rng in map(np.random.default_rng, range(12)):
        x = rng.uniform(size=120)
        y = rng.poisson(np.exp(2 + 0.6 * np.sin(25 * x) + rng.normal(0, 0.3, 10)[g]))
        data = pd.DataFrame({"x": x, "g": g, "y": y})
        model = PoissonCountRegressor(formula="y ~ s(x, k=30) + (1 | g)").fit(data)
        estimates.append(analyze(model, data).dispersion_test().estimate)
    assert np.mean(estimates) == pytest.approx(1, abs=0.12)
