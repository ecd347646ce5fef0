"""Sphinx's settings. Nothing here uses the network."""

import os

from sklearn_overdisp import __version__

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
    "within_subsection_order": "NumberOfCodeLinesSortKey",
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
