"""Keep ``coef_`` from tools that would match it with the wrong columns.

Selectors and SHAP take the k-th coefficient for that of the k-th column, and no estimator tag can
tell them otherwise. So this is the one place that looks at who is calling.
"""

import inspect
from collections.abc import Callable
from itertools import dropwhile
from types import FrameType

from .._terms.schema import Schema
from .._terms.term import Term

_PACKAGE = __name__.partition(".")[0]
_SELECTORS = "sklearn.feature_selection."
_SHAP = "shap."


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _positional_reader() -> str | None:
    """Return the prefix of the module that asks, if it is one that reads by position."""
    frames = []
    frame = inspect.currentframe()
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    callers = list(dropwhile(lambda each: _module(each).partition(".")[0] == _PACKAGE, frames))
    # SHAP hides every error while it chooses an explainer. That explainer then asks again.
    if not callers or any(e.f_code.co_name == "supports_model_with_masker" for e in callers):
        return None
    return next(
        (name for name in (_SELECTORS, _SHAP) if _module(callers[0]).startswith(name)), None
    )


def _is_line(term: Term) -> bool:
    """Tell whether a term is its coefficient times its column, as SHAP assumes."""
    if term.factors:
        factor = term.factors[0]
        return factor.column is not None and factor.levels == [0, 1] and not factor.reference
    return term.is_proportional_to(term.sources[0])


def lines_up(schema: Schema, reader: str) -> bool:
    """Tell whether each column of X has one coefficient, in the order of the columns."""
    terms = schema.terms()
    if schema.grouped or [term.sources for term in terms] != [[n] for n in schema.header.names]:
        return False
    if any(term.is_smooth or len(term.slots) != 1 for term in terms):
        return False
    return reader == _SELECTORS or all(map(_is_line, terms))


def refuse_misreading(is_lined_up: Callable[[str], bool] = lambda reader: False) -> None:
    """Raise if ``coef_`` is being read by position, unless it is lined up for that reader."""
    reader = _positional_reader()
    if reader is None or is_lined_up(reader):
        return
    remedy = (
        "Put the selector inside ExposureRegressor, which takes the exposure out of X first, and "
        "give it plain numbers, with no formula. SequentialFeatureSelector does not read coef_."
    )
    if reader == _SHAP:
        remedy = (
            "Give SHAP a function, such as the log of predict_rate, in place of the model or its "
            "ExposureRegressor."
        )
    raise ValueError(
        f"{'SHAP' if reader == _SHAP else 'A selector such as RFE'} matches coef_ with the columns "
        "of X by position. Here they do not line up, because of an exposure, a cluster column, a "
        f"factor or a formula. {remedy}"
    )
