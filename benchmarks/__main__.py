"""Run the benchmarks, and print their tables as Markdown."""

import argparse
import platform
import warnings
from importlib.metadata import version

import joblib
import numpy as np
import pandas as pd
from threadpoolctl import threadpool_info

from .absorbed import absorbed
from .calls import calls
from .cliffs import cliffs, sweep
from .in_memory import default_solver, fits, growth, tasks
from .latent import latent
from .on_dask import dask
from .real import real

SECTIONS = {
    f.__name__: f
    for f in (
        fits,
        real,
        latent,
        absorbed,
        default_solver,
        growth,
        tasks,
        calls,
        sweep,
        cliffs,
        dask,
    )
}
PACKAGES = "numpy scipy pandas scikit-learn statsmodels glum rustystats gpboost glmm fereg dask"


def markdown(table):
    """Format a table, with three significant digits."""

    def cell(value):
        if isinstance(value, str) or pd.isna(value):
            return value if isinstance(value, str) else ""
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"

    lines = [table.columns, ["---"] * table.shape[1], *table.map(cell).to_numpy()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def chart(table, path):
    """Draw the ratios of the section ``fits``."""
    from matplotlib.figure import Figure

    figure = Figure((8, 4.2), layout="constrained")
    ax, y = figure.subplots(), np.arange(len(table))
    colours = np.where(table["model"] == "quasi-Poisson", "#0072B2", "#D55E00")
    ax.barh(y, table["ratio"], color=colours)
    ax.bar_label(ax.containers[0], fmt="%.1f", padding=3)
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set_yticks(y, table["workload"] + ": " + table["model"] + " against " + table["peer"])
    ax.set_xlabel("The peer's time over ours")
    ax.invert_yaxis()
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    """Run the sections that the command line names, by default all."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}")
    parser.add_argument("--rounds", type=int, default=3, help="how often each contender runs")
    parser.add_argument("--chart", help="where to save a chart of the section 'fits'")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"unknown section: {', '.join(unknown)}")
    warnings.simplefilter("ignore")
    kernels = {
        f"{i['internal_api']} {i['version']} ({i.get('architecture')})"
        for i in threadpool_info()
        if i["user_api"] == "blas"
    }
    print(f"{joblib.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    print(", ".join([*(f"{name} {version(name)}" for name in PACKAGES.split()), *sorted(kernels)]))
    for name in options.sections or SECTIONS:
        table = SECTIONS[name](options.rounds)
        print(f"\n## {name}\n\n{markdown(table)}", flush=True)
        if name == "fits" and options.chart:
            chart(table, options.chart)


if __name__ == "__main__":
    main()
