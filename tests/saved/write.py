"""Fit every case and save the models: python -m tests.saved.write tests/saved/format-N.pickle."""

import pickle
import sys

from .cases import cases, format_2_cases

if __name__ == "__main__":
    every = cases() | format_2_cases()
    models = {name: model.fit(X, y, **given) for name, (model, X, y, given) in every.items()}
    with open(sys.argv[1], "xb") as file:
        pickle.dump(models, file, protocol=4)
