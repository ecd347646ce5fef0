"""A frame of text that stays text in LaTeX, Markdown and Excel."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from .._inference.tests.results import NotedFrame

_LATEX = str.maketrans(
    {sign: "\\" + sign for sign in "&%$#_{}"}
    | {sign: f"{{{sign}}}" for sign in "[]"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "\u221e": r"$\infty$",
        "\n": " ",
    }
)
_MARKDOWN = str.maketrans({sign: "\\" + sign for sign in "\\`*_[]<|$&~"} | {"\n": " "})


class TextFrame(NotedFrame):
    """pandas' own writers, which here escape the text unless they are told otherwise."""

    @property
    def _constructor(self) -> type["TextFrame"]:
        return TextFrame

    def __repr__(self) -> str:
        return f"{self.to_string()}\n{self.attrs.get('note', '')}".rstrip()

    def _rewritten(self, rewrite: Callable[[str], str]) -> pd.DataFrame:
        def of_text(value: Any) -> Any:
            return rewrite(value) if isinstance(value, str) else value

        return pd.DataFrame(self).map(of_text).rename(index=of_text, columns=of_text)

    def to_latex(self, *args: Any, **kwargs: Any) -> Any:
        """Write LaTeX, with its special characters escaped."""
        if kwargs.get("escape") is not None:
            return super().to_latex(*args, **kwargs)
        escaped = self._rewritten(lambda text: text.translate(_LATEX))
        kwargs.setdefault("multirow", False)  # It would need a package.
        return escaped.to_latex(*args, **kwargs)

    def to_markdown(self, *args: Any, **kwargs: Any) -> Any:
        """Write Markdown, with a column for each level of the index."""
        escaped = self._rewritten(lambda text: text.translate(_MARKDOWN))
        if kwargs.pop("index", True):
            escaped = escaped.reset_index(allow_duplicates=True)
        kwargs.setdefault("disable_numparse", True)
        return escaped.to_markdown(*args, index=False, **kwargs)

    def to_excel(self, *args: Any, **kwargs: Any) -> None:  # type: ignore[misc]
        """Write a sheet. Text that begins with = gets a space before it, to be no formula."""
        self._rewritten(lambda text: " " * text.startswith("=") + text).to_excel(*args, **kwargs)
