"""scikit-learn estimators for overdispersed counts."""

from ._estimators import NegBinRegressor, PoissonCountRegressor, QuasiPoissonRegressor
from ._exposure import ExposureRegressor
from ._path import RegularizationPath, regularization_path
from ._results import HypothesisTest
from ._warnings import DataWarning, RankWarning, SeparationWarning
from ._zero_estimators import HurdleRegressor, ZeroInflatedRegressor

__version__ = "0.1.0"

__all__ = [
    "DataWarning",
    "ExposureRegressor",
    "HypothesisTest",
    "NegBinRegressor",
    "PoissonCountRegressor",
    "QuasiPoissonRegressor",
    "RankWarning",
    "SeparationWarning",
    "HurdleRegressor",
    "ZeroInflatedRegressor",
    "RegularizationPath",
    "regularization_path",
]
