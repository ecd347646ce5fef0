"""The table of a formula's functions that learn from the training rows."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from .._backends.factored import Tensor
from .._typing import Array
from . import bases, lags, smoothers, thin_plate
from .bases import Learnt


def _numbers(n_columns: int) -> list[str]:
    return [f"[{n + 1}]" for n in range(n_columns)]


def _numbered(key: str) -> Callable[[Learnt], list[str]]:
    """Give a basis's columns numbers: as many as the last axis of something that it learnt."""
    return lambda learnt: _numbers(learnt[key].shape[-1])


def _as_argument(learnt: Learnt) -> list[str]:
    return _numbered("centre")(learnt) if np.ndim(learnt["centre"]) else [""]


def _waves(learnt: Learnt) -> list[str]:
    return [f"[{wave}{n + 1}]" for n in range(learnt["k"]) for wave in ("sin", "cos")]


class Transform(NamedTuple):
    """The two halves of a function, and what its columns are."""

    learn: Callable[..., Learnt]
    apply: Callable[..., Array]
    suffixes: Callable[[Learnt], list[str]] = lambda learnt: [""]
    penalties: Any = None
    """For a smooth's basis, a function that gives `Curve.penalties`."""
    has_margins: bool = False
    """Whether it takes several columns."""
    factored: Callable[[Array, Learnt], Tensor | None] | None = None
    """Gives the columns in a form that takes less memory, if they have one."""


def _spline(learn: Any, penalties: Any, has_margins: bool = False) -> Transform:
    def suffixes(learnt: Learnt) -> list[str]:
        return _numbers(penalties(learnt).shape[1])

    return Transform(learn, smoothers.written, suffixes, penalties, has_margins, smoothers.factored)


TRANSFORMS = {
    "center": Transform(bases.learn_center, bases.standardise, _as_argument),
    "scale": Transform(bases.learn_scale, bases.standardise, _as_argument),
    "clip": Transform(bases.learn_clip, bases.clip),
    "rank": Transform(bases.learn_rank, bases.rank),
    "cut": Transform(bases.learn_cut, bases.cut),
    "poly": Transform(bases.learn_poly, bases.poly, _numbered("centres")),
    "bs": Transform(bases.learn_bs, bases.bs, _numbered("coef")),
    "ns": Transform(bases.learn_ns, bases.ns, _numbered("coef")),
    "harmonic": Transform(bases.learn_harmonic, bases.harmonic, _waves),
    "s": _spline(smoothers.learn_curve, smoothers.curve_penalties),
    "te": _spline(smoothers.learn_surface, itemgetter("penalties"), has_margins=True),
    "ti": _spline(smoothers.learn_interaction, itemgetter("penalties"), has_margins=True),
    "lagged": Transform(lags.learn_lags, lags.crossed, lags.suffixes, has_margins=True),
    # These are what s() stands for under other bases.
    "s.tp": _spline(thin_plate.learn_plate, thin_plate.penalties, has_margins=True)._replace(
        apply=thin_plate.written, factored=thin_plate.factored
    ),
    "s.fs": Transform(smoothers.learn_bends, smoothers.written, _numbered("values")),
}
FIELD = "s.mrf"
"""The smooth over areas, which is of labels and so is no transform."""


def is_smooth(name: str) -> bool:
    """Tell whether a function is a smooth's basis, which is so if it has penalties."""
    return name == FIELD or (name in TRANSFORMS and TRANSFORMS[name].penalties is not None)
