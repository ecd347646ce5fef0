"""The fitted random effects, and what they add to new rows."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from .._backends.design import Design
from .._backends.rows import MemoryRows, Rows
from .._data.schema import INTERCEPT, Schema
from .._fitting.rank import column_moments
from .._records import record
from .._typing import Array, Indices, Mask


@record
class GroupEffects:
    """The groups' effects, as a factor times a standard normal u that has a mode in each group.

    An *effect* is one entry of a term's u. Lists by effect run through each term's in turn.
    """

    whitenings: list[Array]
    factors: list[Array]
    """For each term, the triangular Λ of its covariates times their whitening."""
    modes: list[Array]
    follow: list[Array]
    """For each effect, how far each group's mode falls as each of the mean's parameters rises."""
    covariances: list[list[Any]]
    """Pairs of effects, each with their covariance given the data, by the first one's group."""

    def loadings(self, k: int) -> Array:
        """Return the matrix that turns a term's u into its coefficients."""
        return self.whitenings[k] @ self.factors[k]

    def effects_of(self, k: int) -> range:
        """Return the effects of one term."""
        start = sum(map(len, self.factors[:k]))
        return range(start, start + len(self.factors[k]))

    def _rows(self, design: Design) -> tuple[list[Indices], list[Array]]:
        """Return each effect's group, which is negative if it is new, and its value, by row."""
        codes, values = [], []
        for k, factor in enumerate(self.factors):
            codes += [design.beside["group", k]] * len(factor)
            values += list((design.beside["covariates", k] @ self.loadings(k)).T)
        return codes, values

    def known(self, design: Design) -> Array:
        """Return what the groups that the fit saw add to the log mean."""
        rows = zip(*self._rows(design), self.modes, strict=True)
        return np.sum(
            [
                (codes >= 0) * values * modes.take(codes, mode="clip")
                for codes, values, modes in rows
            ],
            axis=0,
        )

    def variance(self, design: Design) -> Array:
        """Return the variance that new groups add to the log mean."""
        return np.sum(
            [(codes < 0) * values**2 for codes, values in zip(*self._rows(design), strict=True)],
            axis=0,
        )

    def variance_gradient(self, design: Design, weights: Array) -> Array:
        """Return the gradient of a weighted sum of `variance`, in the entries of every Λ."""
        pieces = []
        for k, factor in enumerate(self.factors):
            covariates = design.beside["covariates", k] @ self.whitenings[k]
            moments = (covariates.T * weights * (design.beside["group", k] < 0)) @ covariates
            pieces.append((2 * moments @ factor)[np.tril_indices(len(factor))])
        return np.concatenate(pieces)

    def error_variance(self, design: Design, columns: Any, covariance: Array) -> Array:
        """Return what not knowing the known groups' effects adds to the log mean's variance.

        ``columns`` are the rows of X, for the mean's parameters, which have ``covariance``. The
        covariance of crossed groups is left out: it is small and negative.
        """
        codes, values = self._rows(design)
        values = [own * (groups >= 0) for groups, own in zip(codes, values, strict=True)]
        total = sum(
            (1 + (e != f)) * values[e] * values[f] * each.take(codes[e], mode="clip")
            for e, f, each in self.covariances
        )
        falls = sum(
            own[:, None] * each.take(groups, 0, mode="clip")
            for groups, own, each in zip(codes, values, self.follow, strict=True)
        )
        X = columns.toarray() if sparse.issparse(columns) else columns
        return np.asarray(total + np.einsum("ij,ij->i", falls @ covariance, falls - 2 * X))


def in_new_groups(design: Design) -> Design:
    """Return rows as members of groups that the fit did not see, which stand for the population."""
    beside = {
        key: np.full(len(v), -1) if key[0] == "group" else v for key, v in design.beside.items()
    }
    return replace(design, beside=beside)


def _between(rows: MemoryRows, codes: Indices, covariate: Array, lengths: Array) -> Mask:
    """Mark the columns that are a multiple of a covariate within every group.

    They alone are orthogonal to a random vector that is orthogonal to the covariate in each group.
    """
    probe = np.random.default_rng(0).uniform(1, 2, len(codes))
    slopes = np.bincount(codes, probe * covariate) / np.maximum(
        np.bincount(codes, covariate**2), 1e-300
    )
    probe -= slopes[codes] * covariate
    pairs = zip(rows.blocks, rows.spans, strict=True)
    sums = sum(block.design.load().tdot(probe[span]) for block, span in pairs)
    return np.asarray(np.abs(sums) <= 1e-11 * lengths)


def between_df(rows: Rows, schema: Schema, slots: Indices, edf: Array) -> Array:
    """Return the degrees of freedom for each slot's test, which is t if only groups inform it.

    Terms that are constant within groups have the groups' number, less their own ``edf``. So do a
    term with a random slope and its products with those, which compare the groups' slopes.
    """
    assert isinstance(rows, MemoryRows)
    df, lengths = np.full(rows.layout.n_slots, np.inf), np.sqrt(rows.sum(column_moments)[1])
    for k, (_, names) in enumerate(schema.random_terms()):
        codes, covariates = rows.beside("group", k), rows.beside("covariates", k)
        n_groups, columns = int(np.count_nonzero(np.bincount(codes))), list(covariates.T)
        if INTERCEPT not in names and len(names) > 1:  # A factor's levels add up to an intercept.
            columns.append(np.ones(len(codes)))
        for covariate in columns:
            own = _between(rows, codes, covariate, lengths)[slots]
            df[slots[own]] = np.minimum(df[slots[own]], max(n_groups - edf[own].sum(), 1))
        sloped = [slot for slot in slots if slot and schema.slot_names[slot] in names]
        df[sloped] = np.minimum(df[sloped], max(n_groups - 1, 1))
    return df
