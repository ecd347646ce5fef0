"""The figures of the `plots` module."""

try:
    import matplotlib  # noqa: F401
except ImportError as error:
    raise ImportError(
        "Figures need matplotlib. Install it with 'pip install matplotlib', or install "
        "sklearn-overdisp with its 'plot' extra. to_html(path, figures=False) works without it."
    ) from error
