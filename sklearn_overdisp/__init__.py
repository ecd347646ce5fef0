"""scikit-learn estimators for overdispersed counts."""

from ._analysis.analysis import Analysis, analyze
from ._analysis.diagnostics import GoodnessOfFit, ZeroTest
from ._comparison.cross import cross_compare
from ._comparison.evaluation import Evaluation, evaluate
from ._comparison.likelihood import compare_models, lr_test, qaic
from ._comparison.regression_table import regression_table
from ._data.lags import add_lags
from ._estimators.counts import NegBinRegressor, PoissonCountRegressor, QuasiPoissonRegressor
from ._estimators.exposure import ExposureRegressor
from ._estimators.path import RegularizationPath, regularization_path
from ._estimators.search import PenaltySearchCV
from ._estimators.two_part import HurdleRegressor, ZeroInflatedRegressor
from ._inference.tests.results import HypothesisTest
from ._warnings import DataWarning, RankWarning, SeparationWarning

__version__ = "0.4.0"

__all__ = [
    "Analysis",
    "DataWarning",
    "Evaluation",
    "ExposureRegressor",
    "GoodnessOfFit",
    "HurdleRegressor",
    "HypothesisTest",
    "NegBinRegressor",
    "PenaltySearchCV",
    "PoissonCountRegressor",
    "QuasiPoissonRegressor",
    "RankWarning",
    "RegularizationPath",
    "SeparationWarning",
    "ZeroInflatedRegressor",
    "ZeroTest",
    "add_lags",
    "analyze",
    "compare_models",
    "cross_compare",
    "evaluate",
    "lr_test",
    "qaic",
    "regression_table",
    "regularization_path",
]
