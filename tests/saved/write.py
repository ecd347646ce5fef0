"""Fit every kind of model, and save each with its answers: python -m tests.saved.write FILE."""

import pickle
import sys

from .cases import cases, format_2_cases
from .every_kind import answers, every_kind, format_3_kinds, more_format_3_kinds

if __name__ == "__main__":
    saved = {}
    kinds = cases() | format_2_cases() | every_kind() | format_3_kinds() | more_format_3_kinds()
    for name, (model, X, y, given) in kinds.items():
        model.fit(X, y, **given)
        if not {"exposure", "offset"} & given.keys():
            saved[name] = model, answers(model, X)
    with open(sys.argv[1], "xb") as file:
        pickle.dump(saved, file, protocol=4)
