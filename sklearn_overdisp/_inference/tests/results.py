"""The objects in which results are returned."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from html import escape
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

SELECTED = (
    "auto() chose its terms on these same rows, so they have no p-values, and their intervals take "
    "no account of the choice. The p-values from fitting formula_ again would not be valid either."
)
# These classes stop a notebook from reading "$50,001 to $60,000" as mathematics.
AS_TYPED = '<div class="tex2jax_ignore mathjax_ignore">{}</div>'


class NotedFrame(pd.DataFrame):
    """A data frame that prints ``attrs["note"]`` below itself."""

    @property
    def _constructor(self) -> type["NotedFrame"]:
        return NotedFrame

    def __repr__(self) -> str:
        return f"{pd.DataFrame(self)!r}\n{self.attrs.get('note', '')}".rstrip()

    def _repr_html_(self) -> str:
        table = self.to_html(max_rows=pd.get_option("display.max_rows"))
        note = escape(self.attrs.get("note", ""))
        return AS_TYPED.format(table + (f"<p>{note}</p>" if note else ""))


def noted(table: pd.DataFrame, *notes: str) -> pd.DataFrame:
    """Attach notes to a table, each once."""
    result = NotedFrame(table)
    if any(notes):
        lines = (line for note in notes if note for line in note.splitlines())
        result.attrs["note"] = "\n".join(dict.fromkeys(lines))
    return result


def df_text(df: float) -> str:
    """Write degrees of freedom to one decimal, or to none if they are whole or many."""
    return f"{df:,.0f}" if df >= 100 else f"{df:.1f}".removesuffix(".0")


@dataclass(frozen=True, kw_only=True)
class HypothesisTest:
    """The result of a test. It unpacks as ``statistic, p_value``.

    Attributes
    ----------
    statistic : float
        The test statistic.
    p_value : float
        Its p-value.
    method : str
        The name of the test.
    df : float or tuple of float or None
        The degrees of freedom: a pair for an F test, and None for a z test.
    estimate : float or None
        The quantity under test, where there is one.
    note : str
        What a reader needs to know besides.
    """

    statistic: float
    p_value: float
    method: str
    df: float | tuple[float, float] | None = None
    estimate: float | None = None
    note: str = ""

    def __iter__(self) -> Iterator[float]:
        return iter((self.statistic, self.p_value))

    def __str__(self) -> str:
        df = "" if self.df is None else " and ".join(map(df_text, np.ravel(self.df)))
        text = f"{self.method}: statistic {self.statistic:.6g}{df and f' on {df} df'}"
        estimate = "" if self.estimate is None else f", estimate {self.estimate:.6g}"
        p_value = "p < 1e-300" if self.p_value < 1e-300 else f"p = {self.p_value:.3g}"
        return f"{text}, {p_value}{estimate}. {self.note}".strip()


def chi2_or_f(chi2: float, df: float, df_resid: float, method: str) -> HypothesisTest:
    """Refer a scaled statistic to chi-squared or, where the scale was estimated, to F."""
    if np.isinf(df_resid):
        p_value = float(stats.chi2.sf(chi2, df))
        return HypothesisTest(
            statistic=float(chi2), p_value=p_value, df=df, method=f"{method} test"
        )
    statistic = float(chi2 / df)
    p_value = float(stats.f.sf(statistic, df, df_resid))
    return HypothesisTest(
        statistic=statistic, p_value=p_value, df=(df, df_resid), method=f"{method} F test"
    )


def critical_value(confidence: Any, df: float) -> float:
    """Return the two-sided quantile of t, or of the normal distribution if df is infinite."""
    if not isinstance(confidence, Real) or not 0 < float(confidence) < 1:
        raise ValueError(f"confidence must lie between 0 and 1, as 0.95 does, not {confidence!r}.")
    return float(stats.t.isf((1 - float(confidence)) / 2, df))


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    """Raise a ValueError unless a value is one of the choices."""
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_at(at: Any, name: str = "at") -> dict[Any, list[Any]]:
    """Return the values that ``at=`` lists for each column."""
    if at is not None and not isinstance(at, Mapping):
        raise ValueError(
            f"{name} must map columns to values, as {{'age': [40, 60]}} does, not {at!r}."
        )
    found = {key: list(v) if pd.api.types.is_list_like(v) else [v] for key, v in (at or {}).items()}
    if not all(found.values()):
        raise ValueError(f"{name} needs at least one value for each of its columns.")
    return found
