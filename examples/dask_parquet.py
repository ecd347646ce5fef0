"""
Parquet files on Dask
=====================

Fit a negative binomial model to Parquet files, on a local cluster. It needs the dask and plot
extras.
"""

import tempfile
from pathlib import Path

import dask.dataframe as dd
import matplotlib.pyplot as plt
from distributed import Client, LocalCluster

from sklearn_overdisp import NegBinRegressor, plots
from sklearn_overdisp.datasets import make_count_data


def main():
    """Write eight files, fit them without collecting their rows, and predict."""
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalCluster(n_workers=2, **settings) as cluster,
        Client(cluster),
    ):
        for k in range(8):
            X, y = make_count_data(50_000, random_state=k)
            X.assign(visits=y).to_parquet(Path(folder, f"part-{k}.parquet"))

        data = dd.read_parquet(folder)
        model = NegBinRegressor(exposure="exposure", verbose=1).fit(data, "visits")
        print(model.summary())
        print(f"Predicted visits in all: {model.predict(data).sum().compute():,.0f}")

    # The model is an ordinary one, and no longer needs Dask.
    print(f"For three new rows: {model.predict(X.head(3)).round(2)}")
    plots.irr_forest(model, per={"age": 10, "income": 10})
    plt.show()


if __name__ == "__main__":
    main()
