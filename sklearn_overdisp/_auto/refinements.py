"""The terms that may follow the main effects, each with the cells that would show its need."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import pandas as pd

from .candidates import FEW_VALUES, LEAST_ROWS_A_CELL, Candidate
from .screening import Cells, Cut, Screen

# A number with more values than this is no label in a pair, whose cells would be nearly all new.
_MOST_LABELS = 128
# Up to this many levels, each curve can afford a smoothness of its own.
_MOST_CURVES_BY_LEVEL = 4
# Cells of labels, such as regions, can hide a surface that would also serve between them.
_SURFACES_FIRST = 2.0
# With only so many knots, a curve cannot follow the last season before a forecast.
STIFF = 3
# A curve that needs more than ten knots gets this many, which is one for each hour of a day.
_MORE_KNOTS = 24
# A confounder's may get these too, since what bands leave of it would bias the user's terms.
_CONFOUNDER_KNOTS = (60, 160)
# Each needs so many rows to be told from noise.
_ROWS_A_KNOT = 15
# A curve gets needless knots with this chance, which is 2% among 20 curves.
_KNOT_LEVEL = 0.001
# Any further term enters with this chance, where none matters.
_LEVEL = 0.05
# A term is worth its time if it explains this share of the residuals' variance.
_WORTH = 0.002
# It needs that share again for each so many coefficients or crossed effects, or so many groups.
_DEAR, _DEAR_GROUPS = 20, 200
# The time of a fit grows with the cube of its terms, and of their crossed effects.
_MOST_TERMS, _MOST_CROSSED, _MOST_GROUP_CURVES = 10, 700, 2


class Refinement(NamedTuple):
    """A term, and the random effects that it adds."""

    text: str
    groups: Cells | None = None
    n_effects: int = 1
    """In each group."""
    n_coef: int = 0
    """Those of its curves."""


def n_crossed(terms: Sequence[Refinement]) -> int:
    """Count the effects that cross the finest grouping. A fit's time grows with their cube."""
    groupings = [(each.groups, each.n_effects) for each in terms if each.groups]
    if not groupings:
        return 0
    finest = max((groups for groups, _ in groupings), key=lambda each: each.size)
    nested = (len(pd.unique(Cut((finest, groups)).codes)) <= finest.size for groups, _ in groupings)
    return sum(g.size * n for (g, n), is_in in zip(groupings, nested, strict=True) if not is_in)


def _as_groups(text: str, cells: tuple[Cells, ...], n_rows: float) -> Iterator[Cut]:
    """Yield a random effect for some cells, if they have enough rows on average."""
    codes, distinct = pd.factorize(Cut(cells).codes)
    if LEAST_ROWS_A_CELL * len(distinct) <= n_rows:
        groups = Cells(codes, len(distinct))
        yield Cut((groups,), Refinement(f"(1 | {text})", groups), is_random=True)


def _wiggles(column: Candidate) -> list[Cut]:
    """Return random effects for a number's bands and values. New values get none."""
    # Even bands would put most of a skewed number's rows in the first.
    ways = [column.labels, *([] if column.is_skewed else column.bands())]
    n_rows = column.sizes.sum()
    return [cut for t, c in ways for cut in _as_groups(t, (c,), n_rows)]


def _knots(column: Candidate, most: int) -> int:
    return min(column.n_values, STIFF if column.is_stiff else most)


def _surfaces(first: Candidate, second: Candidate) -> Iterator[Cut]:
    for n_bands, n_knots in ((2, 4), (4, 5), (8, 7)):
        a, b = _knots(first, n_knots), _knots(second, n_knots)
        text = f"ti({first.held}, {second.held}, k=c({a}, {b}))"
        term = Refinement(text, n_coef=(a - 1) * (b - 1))
        yield Cut((first.cells(n_bands), second.cells(n_bands)), term, priority=_SURFACES_FIRST)


def _curves(number: Candidate, factor: Candidate) -> Iterator[Cut]:
    """Yield a slope for each level, and a curve."""
    x, levels = number.held, factor.cells(0)
    for n_bands, n_knots in ((2, 3), (8, 6), (FEW_VALUES, _MORE_KNOTS)):
        k = _knots(number, n_knots)
        if factor.is_indicator and factor.has_events:
            term = Refinement(f"s({x}, by={factor.text}, k={k})", n_coef=k)
        elif factor.n_values == 2 or (n_bands <= 8 and factor.n_values <= _MOST_CURVES_BY_LEVEL):
            term = Refinement(
                f"s({x}, by=C({factor.text}), k={k}, select=TRUE)", n_coef=k * levels.size
            )
        elif n_bands == 2:
            term = Refinement(f"(0 + scale({x}) | {factor.text})", levels)
        elif n_bands == 8:
            k = min(number.n_values, n_knots)
            term = Refinement(f's({x}, {factor.text}, bs="fs", k={k})', levels, k, levels.size * k)
        else:
            continue
        if LEAST_ROWS_A_CELL * min(n_bands, number.n_values) * levels.size <= number.sizes.sum():
            yield Cut((number.cells(n_bands), levels), term)


def _interactions(first: Candidate, second: Candidate, may_group: bool) -> list[list[Cut]]:
    """Return the ways to a smooth term for a pair of columns, and to effects for its cells."""
    first, second = sorted((first, second), key=lambda each: not each.is_number)
    smooth: list[Cut] = []
    if first.is_number:
        smooth += _surfaces(first, second) if second.is_number else _curves(first, second)
    numbers = [each for each in (first, second) if each.is_number]
    has_curves = len(numbers) == 1 and second.n_values <= _MOST_CURVES_BY_LEVEL
    if has_curves or any(each.n_values > _MOST_LABELS or not may_group for each in numbers):
        return [smooth]
    (a, own), (b, others) = first.labels, second.labels
    return [
        smooth,
        list(_as_groups(f"{a}:{b}", (own, others), first.sizes.sum())),
    ]


def add_knots(columns: list[Candidate], screen: Screen, adjusts: bool) -> None:
    """Give a curve as many knots as the finest bands in which its residuals show a pattern."""
    cuts = {}
    for column in columns:
        more = [n for n in _CONFOUNDER_KNOTS if adjusts and n * _ROWS_A_KNOT <= column.sizes.sum()]
        if column.is_number and not (column.departure or column.is_stiff):
            counts = [_MORE_KNOTS, *more] * (column.n_values > column.n_knots)
            cuts[column] = [Cut((column.cells(n),), n) for n in counts]
    for column, found in screen.choose(cuts, _KNOT_LEVEL, _WORTH):
        # Too few would leave a part of the pattern, which the user's terms may have taken up.
        clear = [each for each in cuts[column] if screen.evidence(each).p_value < _KNOT_LEVEL]
        column.n_knots = min(column.n_values, (cuts[column] if column.is_clock else clear)[-1].term)
        screen.take_up(found)


def refine(
    columns: list[Candidate], given: list[Refinement], screen: Screen, may_group: bool
) -> list[str]:
    """Choose interactions, and effects for what is too fine for a curve, beside some groupings."""
    cuts: dict[Any, list[Cut]] = {}
    for a, b in combinations(columns, 2):
        ways = _interactions(a, b, may_group) if a.name != b.name else []
        cuts |= {(a, b, k): own for k, own in enumerate(ways)}
    cuts |= {each: _wiggles(each) for each in columns if each.is_number and may_group}
    level = _LEVEL / max(sum(map(len, cuts.values())), 1)
    most = n_crossed(given) + _MOST_CROSSED
    chosen: list[Refinement] = []
    for _, found in screen.choose(cuts, level, _WORTH):
        term = found.cut.term
        before, after = n_crossed(given + chosen), n_crossed([*given, *chosen, term])
        n_groups = term.groups.size if term.groups else 0
        cost = max((after - before) / _DEAR, term.n_coef / _DEAR, n_groups / _DEAR_GROUPS)
        n_curves = sum(each.n_effects > 1 for each in (*chosen, term))
        if after > most or n_curves > _MOST_GROUP_CURVES or found.share < _WORTH * cost:
            continue
        screen.take_up(found)
        chosen.append(term)
        if len(chosen) == _MOST_TERMS:
            break
    return [each.text for each in chosen]
