"""The families by name, as parameters and saved models call them."""

from .family import CountFamily, Family
from .negbin import NegativeBinomial
from .negbin1 import LinearNegativeBinomial
from .poisson import Poisson, QuasiPoisson
from .zero_modified import Hurdle, ZeroInflated

COUNT_FAMILIES: dict[str, CountFamily] = {
    "negbin": NegativeBinomial(),
    "negbin1": LinearNegativeBinomial(),
    "poisson": Poisson(),
}
# Those that have a likelihood.
FAMILIES: dict[str, Family] = {
    **COUNT_FAMILIES,
    **{f"zero_inflated {name}": ZeroInflated(each) for name, each in COUNT_FAMILIES.items()},
    **{f"hurdle {name}": Hurdle(each) for name, each in COUNT_FAMILIES.items()},
}
SAVED_FAMILIES = FAMILIES | {"quasi_poisson": QuasiPoisson()}
