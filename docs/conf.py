"""Sphinx's settings. Nothing here uses the network."""

import inspect
import os
import re

from docutils import nodes
from sphinx.addnodes import pending_xref
from sphinx_gallery.sorting import ExplicitOrder

import sklearn_overdisp
from sklearn_overdisp import __version__, datasets, metrics, plots

os.environ["MPLBACKEND"] = "Agg"

project, release = "sklearn-overdisp", __version__
extensions = [
    "myst_parser",
    "numpydoc",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx_gallery.gen_gallery",
]
templates_path = ["templates"]
exclude_patterns = ["templates"]
suppress_warnings = ["myst.header"]  # A gallery page includes the sections of a page of the manual.
default_role = "py:obj"
myst_heading_anchors = 3
smartquotes = False  # The docstrings quote values that users type.

autodoc_typehints = "none"
numpydoc_show_class_members = False
toc_object_entries_show_parents = "hide"

sphinx_gallery_conf = {
    "examples_dirs": "../examples",
    "gallery_dirs": "gallery",
    "filename_pattern": r"^(?!.*diabetes\.py$)",  # That one downloads its data, so it is not run.
    "within_subsection_order": ExplicitOrder(["quickstart.py", "analysis.py", "*"]),
    "download_all_examples": False,
    "write_computation_times": False,
    "remove_config_comments": True,
    "abort_on_example_error": True,
}

html_theme = "pydata_sphinx_theme"
html_static_path = ["static"]
html_css_files = ["manual.css"]
html_title = f"{project} {release}"
html_show_copyright = html_show_sourcelink = False
html_sidebars = {"index": [], "changelog": []}


def api_targets():
    """Map each public name to its place in the API. A method goes to the first class with it."""
    targets = {name: name for name in sklearn_overdisp.__all__}
    for owner in ("NegBinRegressor", "ZeroInflatedRegressor", "Analysis", "Evaluation"):
        for name, _ in inspect.getmembers(getattr(sklearn_overdisp, owner), inspect.isfunction):
            targets.setdefault(name, f"{owner}.{name}")
            targets[f"{owner}.{name}"] = f"{owner}.{name}"
    for module in (datasets, metrics, plots):
        for name in module.__all__:
            full = f"{module.__name__.split('.')[-1]}.{name}"
            targets.setdefault(name, full)
            targets[full] = full
    return targets


def is_linked(code):
    """Tell whether some code is within a link already."""
    return isinstance(code.parent, nodes.reference | pending_xref)


def is_foreign(code):
    """Tell whether a name is another program's, as in ``predict(m)`` or after "R's"."""
    before = code.previous_sibling()
    is_owned = before is not None and re.search(r"\b(R|mgcv)'s\s$", before.astext())
    return bool(is_owned or re.match(r"(predict|summary|drop1|residuals)\(m\b", code.astext()))


def link_names(app, doctree):
    """Link the names that the manual writes as code, which leaves its Markdown plain."""
    if app.env.docname.startswith(("api/", "reference")):
        return
    targets = api_targets()
    for code in list(doctree.findall(nodes.literal)):
        text = re.sub(r"^(a|analysis|analyze\(.*?\))\.", "Analysis.", code.astext())
        name = re.sub(r"^(m|model)\.", "", text).partition("(")[0]
        if name in targets and not (is_linked(code) or is_foreign(code)):
            target = f"sklearn_overdisp.{targets[name]}"
            link = pending_xref("", refdomain="py", reftype="obj", reftarget=target)
            code.replace_self(link)
            link += code


def setup(app):
    """Connect to Sphinx."""
    app.connect("doctree-read", link_names)
