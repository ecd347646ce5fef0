"""R's results on public data sets, and the figures published from them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import root_mean_squared_error

from sklearn_overdisp import (
    DataWarning,
    HurdleRegressor,
    NegBinRegressor,
    PoissonCountRegressor,
    QuasiPoissonRegressor,
    ZeroInflatedRegressor,
    analyze,
    lr_test,
)

from .support import KINDS, MAIN, errors, params

NAMES = (
    "simulated diabetes cyclists lung_cancer biochemists galapagos absences trout children_books"
)
CASES = [(n, k) for n in NAMES.split() for k in KINDS if (n, k) != ("lung_cancer", "negbin")]


@pytest.fixture
def fit(load_case):
    def fit(name, estimator, **settings):
        X, y, roles = load_case(name)
        model = estimator(**roles, **{"cov_type": "asymptotic"} | settings).fit(X, y)
        return model, analyze(model, X, y)

    return fit


def printed(text):
    """Match a figure to the digits that were printed."""
    return pytest.approx(float(text), abs=0.51 * 10.0 ** -len(text.partition(".")[2]))


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_estimates(fit, expected, name, kind):
    model, want = fit(name, KINDS[kind])[0], expected["cases"][name][kind]
    table = model.irr_table()
    assert [t.replace("[", "").replace("]", "") for t in model.coef_names_] == want["terms"][1:]
    assert_allclose(params(model), want["coef"], 1e-6)
    assert_allclose(errors(model), want["bse"], 1e-6)
    assert_allclose(table["statistic"], want["statistic"], 1e-6)
    assert_allclose(table["p_value"], want["p_value"], 1e-3, 1e-300)
    for field in ("pearson_chi2", "df_resid", "deviance", "null_deviance", "loglike", "aic", "bic"):
        assert_allclose(getattr(model, field + "_"), want.get(field, np.nan), 1e-6, err_msg=field)
    assert_allclose(model.theta_, want.get("theta", np.inf), 1e-5)
    assert_allclose(model.theta_bse_, want.get("theta_se", np.nan), 1e-3)
    for cov_type, bse in want["bse_robust"].items():
        assert_allclose(errors(fit(name, KINDS[kind], cov_type=cov_type)[0]), bse, 1e-6)


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_analysis(fit, load_case, expected, name, kind):
    (model, analysis), want = fit(name, KINDS[kind]), expected["cases"][name][kind]
    table = analysis.irr_table()
    assert_allclose(np.log(table["ci_lower"]), want["profile_lower"], 1e-5)
    assert_allclose(np.log(table["ci_upper"]), want["profile_upper"], 1e-5)

    rows, X = want["first_rows"], load_case(name)[0][:5]
    assert_allclose(model.predict(X), rows["fitted"], 1e-6)
    critical = np.log(model.irr_table()["ci_upper"].iloc[0]) - model.intercept_
    reach = np.log(model.predict_interval(X)[:, 1] / model.predict(X))
    assert_allclose(reach / (critical / model.intercept_bse_), rows["link_se"], 1e-6)
    for residual in ("pearson", "deviance"):
        assert_allclose(analysis.residuals(residual)[:5], rows[residual], 1e-6)
    for column in ("leverage", "cooks_distance"):
        assert_allclose(analysis.influence()[column][:5], rows[column], 1e-6)

    drops = analysis.drop1()
    assert list(drops.index) == want["drop1"]["terms"]
    assert list(drops["df"]) == want["drop1"]["df"]
    assert_allclose(drops["deviance"], want["drop1"]["deviance"], 1e-6)

    for form, test in expected["cases"][name]["cameron_trivedi"].items():
        got = analysis.dispersion_test(form)
        assert_allclose([got.statistic, got.estimate], [test["statistic"], test["estimate"]], 1e-6)
        assert_allclose(got.p_value, test["p_value"], 1e-3)


@pytest.mark.parametrize("family", ["poisson", "negbin"])
@pytest.mark.parametrize(
    ("name", "estimator"), [("zero_inflated", ZeroInflatedRegressor), ("hurdle", HurdleRegressor)]
)
def test_excess_zeros(fit, load_case, expected, name, estimator, family):
    model = fit("biochemists", estimator, family=family)[0]
    want = expected["biochemists_excess_zeros"][f"{name}_{family}"]
    assert_allclose([*params(model), model.zero_intercept_, *model.zero_coef_], want["coef"], 1e-3)
    assert_allclose(
        [*errors(model), model.zero_intercept_bse_, *model.zero_bse_], want["bse"], 1e-3
    )
    assert_allclose(model.theta_, want["theta"] or np.inf, 1e-3)
    assert_allclose([model.loglike_, model.aic_], [want["loglike"], want["aic"]], 1e-6)
    assert_allclose(model.predict(load_case("biochemists")[0][:5]), want["fitted"], 1e-3)


def test_published_diabetes(fit, load_case, county):
    (poisson, checks), (quasi, _), (negbin, analysis) = (fit("diabetes", each) for each in MAIN)
    test = county[county["train"] == 0]
    X = test[load_case("diabetes")[0].columns]
    for model, rmse in ((poisson, "13.34734"), (quasi, "13.34734"), (negbin, "23.25059")):
        assert root_mean_squared_error(test["Diabetes_int"], model.predict(X)) == printed(rmse)
    statistics = analysis.fit_statistics()
    for value, figure in [
        (quasi.dispersion_, "9.842205"),
        (negbin.theta_, "2.0339"),
        (negbin.theta_bse_, "0.0691"),
        (poisson.aic_, "21756.41"),
        (negbin.aic_, "14582.49"),
        (poisson.bic_, "21796.20"),
        (negbin.bic_, "14627.96"),
        (lr_test(poisson, negbin).statistic, "7175.922"),
        (checks.dispersion_test().statistic, "20.558"),
        (checks.dispersion_test().estimate, "8.519496"),
        (statistics["aicc"], "14582.554"),
        (statistics["nagelkerke_r2"], "0.833"),
        (statistics["rmse"], "25.062"),
        (statistics["log_score"], "-3.3517"),
    ]:
        assert value == printed(figure)


@pytest.mark.parametrize(
    ("name", "estimator", "attribute", "figure"),
    [
        ("simulated", QuasiPoissonRegressor, "dispersion_", "8.62"),
        ("simulated", NegBinRegressor, "theta_", "0.4157"),
        ("cyclists", QuasiPoissonRegressor, "dispersion_", "5.4203"),
        ("lung_cancer", QuasiPoissonRegressor, "dispersion_", "1.504109"),
        ("biochemists", QuasiPoissonRegressor, "dispersion_", "1.8415"),
        ("galapagos", PoissonCountRegressor, "pearson_chi2_", "761.98"),
        ("trout", QuasiPoissonRegressor, "dispersion_", "2.10"),
        ("trout", NegBinRegressor, "theta_", "3.32"),
        ("trout", PoissonCountRegressor, "aic_", "145.0"),
        ("trout", NegBinRegressor, "aic_", "132.53"),
    ],
)
def test_published_attributes(fit, name, estimator, attribute, figure):
    assert getattr(fit(name, estimator)[0], attribute) == printed(figure)


def test_published_ratios(fit):
    table = fit("lung_cancer", PoissonCountRegressor)[0].irr_table()
    assert table.loc["city[Horsens]", "irr"] == printed("0.7189")

    row = fit("galapagos", QuasiPoissonRegressor)[1].irr_table().loc["Elevation"]
    percents = 100 * (row[["irr", "ci_lower", "ci_upper"]] - 1)
    assert list(percents) == [printed("0.35"), printed("0.26"), printed("0.45")]

    row = fit("absences", NegBinRegressor)[1].irr_table().loc["prog[General]"]
    figures = [printed(text) for text in ("1.554", "1.0971", "2.248", "0.0158")]
    assert list(row[["irr", "ci_lower", "ci_upper", "p_value"]]) == figures

    model = fit("children_books", QuasiPoissonRegressor)[0]
    levels = "$100,001 to $150,000", "$50,001 to $60,000"
    row = model.contrast(*(f"household_income[{level}]" for level in levels)).iloc[0]
    assert [row["irr"], row["statistic"]] == [printed("1.350932"), printed("4.4295")]


def test_lung_cancer_has_infinite_theta(fit, expected):
    model = fit("lung_cancer", NegBinRegressor)[0]
    assert model.theta_ == np.inf
    assert_allclose(params(model), expected["cases"]["lung_cancer"]["poisson"]["coef"], 1e-6)
    assert "no overdispersion" in model.summary()


def test_loving_county_is_the_most_influential(county, load_case):
    data = county.set_index("County")
    X, y = data[load_case("diabetes")[0].columns], data["Diabetes_count"]
    model = NegBinRegressor(exposure="POP_Total").fit(X, y)
    assert analyze(model, X, y).influence(top=3).index[0] == "Loving County"
    assert model.theta_ == printed("8.12")
    rest = data.index != "Loving County"
    assert model.fit(X[rest], y[rest]).theta_ == printed("52.2")


@pytest.mark.parametrize("kind", ["auto", "exposure"])
@pytest.mark.parametrize("estimator", MAIN)
def test_mistaken_exposures_on_the_county_data(county, load_case, estimator, kind):
    X, counts = county[load_case("diabetes")[0].columns], county["Diabetes_count"]
    rest, people = X.drop(columns="POP_Total"), X["POP_Total"]
    with pytest.raises(ValueError, match="in step with sample_weight"):
        estimator(weight_kind=kind).fit(rest, counts, people)
    for rates in (county["Diabetes_per"], 1e5 * counts / people):
        for columns in (X, X[["Obesity", "SVI", "POP_Total"]]):
            with pytest.raises(ValueError, match="a rate already"):
                estimator(exposure="POP_Total").fit(columns, rates)
    with pytest.warns(DataWarning, match="faster than the exposure column 'POP_Total'"):
        estimator(exposure="POP_Total").fit(X.assign(POP_Total=np.log(people)), counts)
