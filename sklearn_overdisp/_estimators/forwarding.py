"""Offer a regressor's methods and fitted attributes on the estimators that wrap it."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import wraps
from typing import Any

from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from .._typing import Data
from .base import CountModel
from .counts import NegBinRegressor
from .two_part import TwoPartModel


def offers(name: str) -> Callable[["ForwardingMixin"], bool]:
    """Return a test of whether a wrapper's regressor is one of ours, and has a method."""

    def is_offered(wrapper: "ForwardingMixin") -> bool:
        wrapped = wrapper._wrapped()
        return isinstance(wrapped, CountModel | ForwardingMixin) and hasattr(wrapped, name)

    return is_offered


def forwarded(method: Callable[..., Any], through_steps: bool = False) -> Any:
    """Offer a method of the wrapped regressor, where that is one of ours and has it.

    With ``through_steps``, X passes through the wrapper's steps, and the exposure comes from it.
    """
    name = method.__name__

    def directly(self: Any, *args: Any, **kwargs: Any) -> Any:
        check_is_fitted(self)
        return getattr(self._wrapped(), name)(*args, **kwargs)

    def after_steps(self: Any, X: Data, *args: Any, **kwargs: Any) -> Any:
        last, inner, vectors = self._inner(X)
        return getattr(last, name)(inner, *args, **kwargs, **vectors)

    forward: Any = wraps(method)(after_steps if through_steps else directly)
    if through_steps:
        forward.__doc__ = f"Call the last step's ``{name}``, with the exposure from X."
        own = inspect.signature(method)
        positional = [each for each in own.parameters.values() if each.kind != each.KEYWORD_ONLY]
        forward.__signature__ = own.replace(parameters=positional)
    return available_if(offers(name))(forward)


class ForwardingMixin(ABC):
    """The tables and the fitted attributes, which are the same through any wrapper."""

    _own_attributes: tuple[str, ...] = ()
    """Fitted attributes that say something else of the wrapper than of its regressor."""

    @abstractmethod
    def _wrapped(self) -> Any:
        """Return the regressor: the fitted copy, once there is one."""

    @abstractmethod
    def __sklearn_is_fitted__(self) -> bool: ...

    def __getattr__(self, name: str) -> Any:
        is_public = name.endswith("_") and not name.startswith("_")
        if is_public and name not in self._own_attributes and self.__sklearn_is_fitted__():
            return getattr(self._wrapped(), name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    irr_table = forwarded(CountModel.irr_table)
    odds_ratio_table = forwarded(TwoPartModel.odds_ratio_table)
    theta_table = forwarded(NegBinRegressor.theta_table)
    rating_table = forwarded(CountModel.rating_table)
    summary = forwarded(CountModel.summary)
    contrast = forwarded(CountModel.contrast)
    pairwise = forwarded(CountModel.pairwise)
    wald_test = forwarded(CountModel.wald_test)
