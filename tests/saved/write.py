"""Fit every kind of model, and save each with its answers: python -m tests.saved.write FILE."""

import pickle
import sys

from .every_kind import answers, current_kinds

if __name__ == "__main__":
    saved = {
        name: (model.fit(X, y, **given), answers(model, X))
        for name, (model, X, y, given) in current_kinds().items()
    }
    with open(sys.argv[1], "xb") as file:
        pickle.dump(saved, file, protocol=4)
