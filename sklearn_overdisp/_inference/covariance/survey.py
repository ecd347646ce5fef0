"""Design-based covariances, for units that are drawn with replacement within strata."""

import numpy as np
from scipy import sparse

from ..._backends.design import indicator
from ..._data.sample_design import SampleDesign
from ..._optimize.cholesky import square_root
from ..._typing import Array, Indices, Sparse
from .jackknife import SOLE


def _unit_totals(design: SampleDesign, scores: Sparse) -> Sparse:
    return sparse.csr_array(
        indicator(design.units, len(design.strata), np.ones(len(design.units))).T @ scores
    )


def linearised_meat(design: SampleDesign, scores: Sparse) -> Array:
    """Return the variance of the total score, from the spread of the units' within each stratum.

    A stratum's only unit is centred on the mean of all the units, as under R's "adjust".
    """
    totals = _unit_totals(design, scores)
    sizes = np.bincount(design.strata)
    others = np.maximum(sizes - 1, 1)
    by_stratum = indicator(design.strata, len(sizes), np.ones(len(design.strata))).T @ totals
    squares = totals.T @ sparse.diags_array((sizes / others)[design.strata]) @ totals
    centres = by_stratum.T @ sparse.diags_array((sizes > 1) / others) @ by_stratum
    mean, lonely = totals.mean(axis=0), (sizes == 1) @ by_stratum
    shift = np.outer(mean, (sizes == 1).sum() * mean / 2 - lonely)
    return np.asarray((squares - centres).toarray() + shift + shift.T)


def stratified_jackknife(
    design: SampleDesign, scores: Sparse, columns: Sparse, weighted: Sparse, bread: Array
) -> Array:
    """Leave out each unit, give its weight to the rest of its stratum, and take one Newton step.

    Some rows' information is ``columns.T @ weighted``. Those have a row for each predictor.
    """
    root = square_root(bread)  # In these coordinates, the whole information is the identity.
    totals = _unit_totals(design, scores) @ root
    units = np.tile(design.units, columns.shape[0] // len(design.units))
    order = np.argsort(units, kind="stable")
    rows_of = np.split(order, np.searchsorted(units[order], np.arange(1, len(design.strata))))

    def information(rows: Indices) -> Array:
        return np.asarray(root.T @ ((columns[rows].T @ weighted[rows]) @ root))

    n_strata = design.strata.max() + 1
    result = np.zeros((root.shape[1],) * 2)
    for stratum, size in enumerate(np.bincount(design.strata)):
        own = np.flatnonzero(design.strata == stratum)
        whole = information(np.concatenate([rows_of[unit] for unit in own]))
        score = totals[own].sum(axis=0)
        if size == 1:  # The weight of a stratum's only unit goes to all the other strata.
            move = np.linalg.lstsq(np.eye(len(result)) - whole, score, SOLE)[0]
            result += (n_strata - 1) / n_strata * np.outer(move, move)
            continue
        for unit in own:
            left = np.eye(len(result)) + (whole - size * information(rows_of[unit])) / (size - 1)
            move = np.linalg.lstsq(left, (score - size * totals[unit]) / (size - 1), SOLE)[0]
            result += (size - 1) / size * np.outer(move, move)
    return np.asarray(root @ result @ root.T)
