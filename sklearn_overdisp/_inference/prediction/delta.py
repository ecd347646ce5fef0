"""The delta method for means and their averages, and which of them the data determine."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ..._backends.design import Design, indicator
from ..._backends.rows import cut
from ..._typing import Array, Indices, Mask, Sparse
from ..covariance.covariance import known_errors
from ..fitted import Fitted, NewRows

# A part that moves the log of a row's mean by less than this has no bearing on it.
_NO_SLOPE = 1e-3
# A total keeps its robust error if less than this share of its variance is unknown.
_NEGLIGIBLE = 0.01


def _with_unseen(fitted: Fitted, k: int, by_slot: Array) -> Array:
    """Fill in the rows for unseen levels, from the levels that they are the average of."""
    shares = fitted.parts[k].level_shares
    for span in fitted.schema.layout.factors if len(shares) else []:
        by_slot[span.stop - 1] = shares[span] @ by_slot[span]
    return by_slot


def _by_column(fitted: Fitted, k: int, matrix: Array) -> Array:
    """Restate rows that belong to a part's parameters for the columns of a loaded design."""
    model = fitted.model
    result = np.zeros((sum(model.recipes.shape), *matrix.shape[1:]))
    result[model.indices[k]] = matrix[model.spans[k]]
    return _with_unseen(fitted, k, result)


def _load(fitted: Fitted, design: Design) -> Design:
    recipes = [_with_unseen(fitted, k, part.recipes.copy()) for k, part in enumerate(fitted.parts)]
    return design.load(np.hstack(recipes))


def _open_directions(fitted: Fitted, k: int, aliases: bool = True) -> Sparse:
    """Return columns of a part's coefficients along which the data fix nothing."""
    part = fitted.parts[k]
    directions = np.hstack(
        [part.separating_directions, part.alias_directions[:, : None if aliases else 0]]
    )
    return sparse.csr_array(_with_unseen(fitted, k, directions))


def _along(fitted: Fitted, rows: Sparse, directions: Sparse) -> Sparse:
    """Return how far each row lies along each direction, with no entry for mere rounding."""
    product = abs(rows @ directions)
    noise = 1e-5 if fitted.schema.single else 1e-8
    return product.multiply(product > noise * (abs(rows) @ abs(directions)))


def diverging_rows(fitted: Fitted, design: Design, k: int, aliases: bool = False) -> Mask:
    """Mark the rows for which a part depends on a term that is separated, or else dropped."""
    if not fitted.parts[k].separating_directions.size and not (
        aliases and fitted.parts[k].alias_directions.size
    ):
        return np.zeros(design.n_rows, bool)
    along = _along(fitted, design.to_sparse(), _open_directions(fitted, k, aliases))
    return np.asarray(along.sum(axis=1) > 0)


def along_aliases(fitted: Fitted, design: Design, k: int) -> tuple[Indices, Sparse]:
    """Return the rows that a part's dropped terms bear on, and how far each lies along each."""
    aliases = _with_unseen(fitted, k, fitted.parts[k].alias_directions.copy())
    # One product with a random mixture clears most rows, without making the design sparse.
    probe = aliases @ np.random.default_rng(0).uniform(1, 2, aliases.shape[1])
    moves = np.concatenate([design.take(span).load().dot(probe) for span in cut(design)])
    rows = np.flatnonzero(np.abs(moves) > 1e-12 * np.abs(probe).sum())
    if not len(rows):
        return rows, None
    along = _along(fitted, design.take(rows).load().to_sparse(), sparse.csr_array(aliases))
    moved = along.sum(axis=1) > 0
    along = sparse.csr_array(along)[moved]
    along.eliminate_zeros()
    return rows[moved], along


def _undetermined(fitted: Fitted, design: Design, slopes: Sequence[Array]) -> Mask:
    """Mark the rows whose mean moves with a term that is separated or dropped."""
    if fitted.absorbed:  # Its slopes alone do not show that. See `FixedEffects.undetermined`.
        return np.zeros(design.n_rows, bool)
    marks = [
        diverging_rows(fitted, design, k, True) & (abs(slopes[k]) > _NO_SLOPE)
        for k in range(len(fitted.parts))
    ]
    is_truncated = fitted.specified.parts[0].events_only and not fitted.is_binary
    if is_truncated and "theta zero" not in fitted.boundaries:
        # A truncated mean that has sunk to 1 no longer moves with its terms, yet is far from sure.
        marks.append(diverging_rows(fitted, design, 0))
    return np.any(marks, axis=0)


def is_determined(fitted: Fitted, design: Design) -> bool:
    """Tell whether every row that rests on a separated term surely has a mean of 0."""
    rows = design.to_sparse()
    parts = zip(fitted.parts, fitted.specified.parts, strict=False)
    vanishes = np.zeros(design.n_rows, bool)
    rows.eliminate_zeros()
    for part, role in parts:
        vanishes |= role.zeros_go * (rows @ part.limits) == np.inf if role.zeros_go else False
    is_open = np.any([diverging_rows(fitted, design, k, True) for k in range(len(fitted.parts))], 0)
    return not (is_open & ~vanishes).any()


def differ_along_open(fitted: Fitted, first: Design, second: Design) -> Mask:
    """Mark the pairs of rows whose ratio of means rests on a term that is separated or dropped."""
    after = second.load().to_sparse()
    change = after - first.load().to_sparse()
    change = change.multiply(abs(change) > 1e-12 * abs(after))
    return np.asarray(_along(fitted, change, _open_directions(fitted, 0)).sum(axis=1) > 0)


def moved_beyond_the_data(fitted: Fitted, before: Design, after: NewRows) -> Mask:
    """Mark the rows whose change of mean rests on a term that is separated or dropped."""
    marked = np.zeros(before.n_rows, bool)
    if not any(
        part.separating_directions.size or part.alias_directions.size for part in fitted.parts
    ):
        return marked
    old, new = before.load().to_sparse(), after.design.load().to_sparse()
    slopes = fitted.outcome.log_mean_slopes(fitted.etas(after))
    for k in range(len(fitted.parts)):
        directions = _open_directions(fitted, k)
        move = _along(fitted, new - old, directions)
        # A row that is moved back among those with finite estimates is known again.
        away = (abs(new @ directions).multiply(move > 0) > 1e-3 * move).sum(axis=1) > 0
        away |= bool(fitted.absorbed) & (move.sum(axis=1) > 0)
        marked |= away & (abs(slopes[k]) > _NO_SLOPE)
    return marked


def log_mean_error(fitted: Fitted, rows: NewRows) -> Array:
    """Return the standard error of the log of each row's expected count."""
    if not fitted.has_events:
        return np.full(rows.design.n_rows, np.nan)
    covariance = fitted.covariance
    parts = range(len(fitted.parts))
    halves = [_by_column(fitted, a, covariance.matrix).T for a in parts]
    # A row moves with some unknown direction if it moves with a few random mixtures of them.
    mixtures = np.random.default_rng(0).normal(size=(covariance.open_directions.shape[1], 3))
    probes = covariance.open_directions @ mixtures[:, : len(mixtures)]

    def errors(design: Design, etas: list[Any]) -> Array:
        slopes = fitted.outcome.log_mean_slopes(etas)
        wide = _load(fitted, design)
        total = np.zeros(design.n_rows)
        for a, b in combinations_with_replacement(parts, 2):
            if slopes[a].any() and slopes[b].any():
                form = _by_column(fitted, b, halves[a])
                total += slopes[a] * slopes[b] * wide.quadratic(form if a == b else form + form.T)
        if groups := fitted.groups:
            first = groups.mode_sensitivity[0].shape[1]
            across = np.zeros((design.n_rows, first))
            for a in (a for a in parts if slopes[a].any()):
                across += slopes[a][:, None] * wide.dot(halves[a][:first].T)
            own = covariance.matrix[:first, :first]
            total += groups.error_variance(groups.scaled(design, slopes), across, own)
        moves = sum(slopes[a] * wide.dot(_by_column(fitted, a, probes)).T for a in parts)
        known = known_errors(total, np.transpose(moves))
        return np.where(_undetermined(fitted, design, slopes), np.nan, known)

    return np.concatenate(fitted.by_block(rows, errors))


class Totals(NamedTuple):
    """Weighted sums of the expected counts of some rows."""

    results: Array
    """A row for each total: its value, and then its gradient."""
    by_effect: Sparse
    """Its slope in each fitted effect."""
    members: Sparse
    """What each row adds to it."""
    design: Design
    """The rows, with each effect's value `scaled` by its slope in the log mean."""
    etas: list[Any]
    is_undetermined: Mask
    """The rows whose mean moves with a term that is separated or dropped."""

    @property
    def is_open(self) -> Mask:
        """Which totals owe more than rounding to such rows."""
        sizes = abs(self.members)
        return np.asarray(sizes @ self.is_undetermined > 1e-6 * sizes.sum(axis=1))

    def known(self) -> Array:
        """Return the results, with NaN for the totals that are open."""
        is_known = not self.is_undetermined.any()
        return self.results if is_known else np.where(self.is_open[:, None], np.nan, self.results)


def sums_by(design: Design, codes: Indices, size: int, values: Array) -> Array:
    """Return the sum of values times new rows within each code."""
    if size == 1:
        return design.tdot(values)[None]
    sums = design.sums_by(codes, size, values)
    if design.mixture is not None:
        sums[:, : design.layout.n_slots] += (
            indicator(codes, size, values).T @ design.mixture
        ).toarray()
    return sums


def weighted_totals(
    fitted: Fitted, rows: NewRows, weights: Array, codes: Indices, size: int
) -> Totals:
    """Sum the weighted expected counts within each code. The effects move with the parameters."""
    etas, effects = fitted.etas(rows), fitted.effects
    design = _load(fitted, rows.design)
    mean = weights * np.exp(fitted.outcome.log_mean(etas))
    slopes = fitted.outcome.log_mean_slopes(etas)
    members = indicator(codes, size, mean).T
    pieces: list[Any] = [np.bincount(codes, mean, size)[:, None]]
    for part, index, slope in zip(fitted.parts, fitted.model.indices, slopes, strict=False):
        products = sums_by(design, codes, size, mean * slope)
        for span in fitted.schema.layout.factors if len(part.level_shares) else []:
            products[:, span] += np.outer(products[:, span.stop - 1], part.level_shares[span])
        pieces.append(products[:, index])
    pieces += effects.spread_gradients(design, slopes[len(fitted.family.parts) :], members)
    results = np.hstack(pieces)
    scaled = effects.scaled(design, slopes)
    by_effect = sparse.csr_array(members @ effects.columns(scaled) if effects else (size, 0))
    falls = effects.falls(by_effect)
    results[:, 1 : 1 + falls.shape[1]] -= falls
    undetermined = _undetermined(fitted, replace(design, extra=None), slopes)
    return Totals(results, by_effect, members, scaled, etas, undetermined)


def compared(new: Array, base: Array, ratio: bool) -> Array:
    """Return the differences of two sets of results, or the logs of their ratios."""
    if not ratio:
        return new - base
    with np.errstate(divide="ignore", invalid="ignore"):
        result = new / new[:, :1] - base / base[:, :1]
        result[:, 0] = np.log(new[:, 0] / base[:, 0])
    return np.asarray(result)


def errors_of(fitted: Fitted, results: Array) -> list[Array]:
    """Return the errors that intervals use, and the textbook's."""
    fits = fitted, fitted.textbook
    return [each.covariance.errors(results[:, 1:], _NEGLIGIBLE) for each in fits]
