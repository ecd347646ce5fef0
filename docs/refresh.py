"""Run the manual's examples, and rewrite their output and figures: python docs/refresh.py [PAGE]...

A ``text`` block holds what the Python block before it prints. An image from ``figures`` that
follows a Python block is the figure that the block drew.
"""

import contextlib
import io
import re
import sys
import tempfile
import textwrap
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parent
PIECE = re.compile(r"```(python|text)\n(.*?)```|\]\(figures/([\w-]+\.png)\)", re.DOTALL)


def wrapped(line):
    """Wrap a line of prose. A table's lines have runs of spaces, and stay as they are."""
    return line.rstrip() if "  " in line else textwrap.fill(line, 84, break_on_hyphens=False)


def refresh(page):
    """Rewrite one page."""
    names, printed = {}, io.StringIO()

    def rewritten(match):
        language, block, figure = match.groups()
        if language == "python":
            plt.close("all")
            printed.seek(0)
            printed.truncate()
            with contextlib.redirect_stdout(printed):
                exec(block, names)
        elif language == "text":
            lines = map(wrapped, printed.getvalue().splitlines())
            return "```text\n" + "\n".join(lines) + "\n```"
        elif plt.get_fignums():
            plt.savefig(DOCS / "figures" / figure, dpi=90, metadata={"Software": None})
        return match[0]

    page.write_text(PIECE.sub(rewritten, page.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    plt.switch_backend("Agg")
    pages = [Path(name).resolve() for name in sys.argv[1:]] or [
        DOCS.parent / "README.md",
        *sorted(DOCS.glob("*.md")),
    ]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for page in pages:
            if "```python" in page.read_text("utf-8"):
                refresh(page)
