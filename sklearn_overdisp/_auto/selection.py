"""Choose the terms for a formula's ``auto()``, from the training rows alone."""

from collections.abc import Callable
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from .._backends.rows import MemoryRows
from .._families.poisson import QuasiPoisson
from .._fitting.driver import fit_model
from .._fitting.specification import EffectTerms, Specification
from .._formula.formula import with_terms
from .._inference.conclude import conclude
from .._inference.fitted import Fitted, NewRows
from .._optimize.convergence import Control
from .._terms.term import Term
from .._terms.training import Training
from .._typing import Array
from .candidates import FEW_VALUES, Candidate, interaction
from .screening import Screen

# The time of a fit grows with the cube of its terms, so these are the most of each kind.
_MOST_COLUMNS = 20
_MOST_PAIRS = 10
_MOST_REFINED = 4
_MORE_KNOTS = (24, 60, 160)
_ROWS_A_KNOT = 15
_KNOT_LEVEL = 0.001
# The chance that any pair enters where none matters, and that a column does where there are many.
_PAIR_LEVEL = 0.05
_COLUMN_LEVEL = 0.01
# A difference in quasi-AIC that outweighs the safety of a restated number.
_CLEARLY_WORSE = 15.0
# Narrow bands of a number get an effect if their residuals are this alike, and this clearly.
_LEAST_CORRELATION = 0.02
_CLEAR_Z = 4.0
# A factor with many levels needs this z-score to enter.
_SOME_Z = 2.0
# The numbers of bands in which a number is screened, alone and in a pair.
_BANDS = (2, 8)
_PAIR_BANDS = (2, 3, 8)


class Selection:
    """The state of a choice. ``prepare`` reads the same data under another formula."""

    def __init__(self, own: Training, prepare: Callable[[str], Training], control: Control) -> None:
        self._prepare = prepare
        self._control = control
        self.left_out: dict[str, str] = {}
        """The reason, for each column that gets no term."""
        self._is_screened = False
        self._read(own)

    def _read(self, own: Training) -> None:
        """Take the rows from the data under the user's own terms."""
        assert isinstance(own.rows, MemoryRows)
        self._own = own
        by_row = own.rows.each(
            lambda b: [b.counts.y, b.offset, b.counts.weigh(np.ones(len(b.offset)))]
        )
        self._y, self._offset, self._weight = np.hstack(by_row)
        self._repeats = self._weight if own.weight_kind == "frequency" else np.ones(len(self._y))

    @property
    def _adjusts(self) -> bool:
        """Whether the user has terms, to whose estimates even a faint confounder matters."""
        return bool(self._own.schema.terms())

    @property
    def _may_group(self) -> bool:
        """Whether a number may be grouped. If new groups are refused, new values would be."""
        return self._own.schema.handle_unknown != "error"

    def _formula(self, terms: list[str]) -> str:
        return with_terms(self._own.formula.text or "", terms)

    def _rough_fit(self, training: Training) -> Fitted:
        """Fit quasi-Poisson, so that the terms do not depend on the family."""
        schema = training.schema
        specification = Specification.of(
            QuasiPoisson(), schema.slots(), effects=EffectTerms.of(schema, 1)
        )
        rough = replace(self._control, tol=1e-3, report=None)
        return conclude(
            training, fit_model(specification, training.rows, rough), "asymptotic", None
        )

    def _screen(self, fitted: Fitted) -> Screen:
        head = self._own.head
        rows = NewRows(fitted.schema.encode(head.table, head.kept), None)
        mean: Array = np.exp(head.of_kept(fitted.log_mean(rows)) + self._offset)
        return Screen(self._y, mean, self._weight, self._repeats)

    def _candidates(self) -> list[Candidate]:
        found: list[Candidate] = []
        for name in (names := self._own.formula.parts["mean"].auto or ()):
            column = Candidate(
                name, self._own.head, self._y, self._repeats, name in self._own.directions
            )
            if column.n_values < 2:
                self.left_out[name] = "constant"
            elif column.is_response:
                self.left_out[name] = "the same as y"
            elif (column.is_unique and column.sorts(self._y)) or (
                column.is_text and column.n_values > max(0.9 * len(self._y), 2)
            ):
                self.left_out[name] = "an identifier"
            elif column.is_mostly_single and not self._adjusts:
                self.left_out[name] = "under two rows a level"
            elif twin := next(filter(column.duplicates, found), None):
                self.left_out[name] = f"a duplicate of {twin.name}"
            else:
                found.append(column)
        if found and self.left_out.keys() & self._own.left_out[1].keys() & set(names):
            # A column that gets no term must not cost the others their rows.
            self._read(self._prepare(self._formula([f"auto({', '.join(c.text for c in found)})"])))
            return self._candidates()
        return found

    def _main_effects(self) -> dict[Candidate, bool]:
        """Return the columns that get a term, and whether the effect of each is clear."""
        columns = self._candidates()
        cuts: Any = {c: [(c.cells(n),) for n in _BANDS[: 1 + c.is_number]] for c in columns}
        screen = self._screen(self._rough_fit(self._own))
        clear = screen.choose(cuts, _COLUMN_LEVEL, _MOST_COLUMNS)
        # A column that the first round hid, or that matters only in a pair, still has a chance.
        rest = [column for column in columns if column not in clear]
        self.left_out |= {column.name: "an identifier" for column in rest if column.is_unique}
        rest = [column for column in rest if not column.is_unique]
        if len(clear) + len(rest) > _MOST_COLUMNS:
            clear |= screen.choose(
                {c: cuts[c] for c in rest}, _COLUMN_LEVEL, _MOST_COLUMNS - len(clear)
            )
            self._is_screened = True
            reason = f"not among the {len(clear)} clearest"
            self.left_out |= {column.name: reason for column in rest if column not in clear}
        return {column: column in clear for column in columns if column.name not in self.left_out}

    def _add_knots(self, columns: list[Candidate], screen: Screen) -> list[str]:
        """Give a curve as many knots as the bands in which its residuals show the most.

        If each of many values needs its own, as with a shop's number, return a random effect.
        """
        numbers = (each for each in columns if each.is_number and each.n_values > each.n_knots)
        counts = [n for n in _MORE_KNOTS if n * _ROWS_A_KNOT <= self._repeats.sum()]
        cuts: Any = {column: [(column.cells(n),) for n in counts] for column in numbers}
        terms = []
        for column, found in screen.choose(cuts, _KNOT_LEVEL, _MOST_REFINED).items():
            column.n_knots = found.cells[0].size
            if (
                self._may_group
                and not column.is_monotone
                and column.n_knots == column.n_values > FEW_VALUES
            ):
                column.n_knots = _MORE_KNOTS[0]
                terms.append(f"(1 | {column.narrow_bands()[0]})")
        return terms

    def _pairs(self, columns: list[Candidate], screen: Screen) -> list[str]:
        columns = [each for each in columns if each.is_number or each.n_values <= FEW_VALUES]
        cells = {column: [column.cells(n) for n in _PAIR_BANDS] for column in columns}
        cuts: Any = {
            (a, b): list(zip(cells[a], cells[b], strict=True)) for a, b in combinations(columns, 2)
        }
        found = screen.choose(cuts, _PAIR_LEVEL / max(len(_PAIR_BANDS) * len(cuts), 1), _MOST_PAIRS)
        terms = (interaction(a, b, max(c.size for c in e.cells)) for (a, b), e in found.items())
        return list(filter(None, terms))

    def _roughness(self, columns: list[Candidate], screen: Screen) -> list[str]:
        """Give a random effect to what is left in narrow bands of one number, such as days."""
        if not self._may_group:
            return []
        numbers = [each for each in columns if each.is_number and each.n_values > FEW_VALUES]
        found = []
        for column in numbers:
            text, cells = column.narrow_bands()
            correlation, z = screen.likeness(cells)
            if correlation > _LEAST_CORRELATION and z > _CLEAR_Z:
                found.append((z, text, column))
        if not found:
            return []
        _, text, column = max(found, key=lambda each: each[0])
        column.n_knots = min(column.n_knots, _MORE_KNOTS[0])  # The effects do the work of more.
        return [f"(1 | {text})"]

    def _chosen(self, fitted: Fitted) -> list[Term]:
        own = {term.identity for term in self._own.schema.terms()}
        return [term for term in fitted.schema.terms() if term.identity not in own]

    def _determined(self, fitted: Fitted) -> list[str]:
        """Return the columns to do without, so that no term is redundant. The user's own stay."""
        chosen = [term for term in self._chosen(fitted) if not term.is_for_gaps]
        names: list[str] = []
        for direction in fitted.parts[0].alias_directions.T:
            involved = [term for term in reversed(chosen) if direction[term.slots].any()]
            if involved and not any(term.sources[0] in names for term in involved):
                names.append(min(involved, key=lambda term: len(term.slots)).sources[0])
        return names

    def _own_terms(self, columns: dict[Candidate, bool]) -> list[str]:
        return [column.term(is_clear, self._adjusts) for column, is_clear in columns.items()]

    def _grouping_columns(self, waiting: list[Candidate], screen: Screen) -> list[Candidate]:
        """Return those factors with many levels whose rows' residuals are alike.

        One that does nothing would shrink away in the fit, but at the cost of its time.
        """
        kept = [each for each in waiting if screen.likeness(each.cells(0))[1] > _SOME_Z]
        self.left_out |= {e.name: "no sign of an effect" for e in waiting if e not in kept}
        return kept

    def _fit_own_terms(self, columns: dict[Candidate, bool]) -> Fitted:
        return self._rough_fit(self._prepare(self._formula(self._own_terms(columns))))

    def _restate_collinear(self, columns: dict[Candidate, bool], plain: Fitted) -> Fitted:
        """Replace a number that follows another by its departure, unless that fits clearly worse.

        Curves of two such numbers can be large and opposite. A new row in which they part would
        then get an absurd rate, although each is within its range.
        """
        leaders: list[Candidate] = []
        for column in sorted(columns, key=lambda each: not columns[each]):
            column.departure = next(filter(None, map(column.departure_from, leaders)), None)
            if column.departure is None:
                leaders.append(column)
        if len(leaders) == len(columns):
            return plain
        restated = self._fit_own_terms(columns)
        loss = (restated.deviance - plain.deviance) / plain.dispersion
        if loss + 2 * (plain.df_resid - restated.df_resid) < _CLEARLY_WORSE:
            return restated
        for column in columns:
            column.departure = None
        return plain

    def _fit_main_effects(self, columns: dict[Candidate, bool]) -> Fitted:
        """Fit the columns' own terms, and note those columns that turn out to need none."""
        waiting = [c for c in columns if c.has_many_levels and not (columns[c] or self._adjusts)]
        first = {each: is_clear for each, is_clear in columns.items() if each not in waiting}
        fitted = self._fit_own_terms(first)
        if waiting and (late := self._grouping_columns(waiting, self._screen(fitted))):
            fitted = self._fit_own_terms(first | dict.fromkeys(late, False))
        self.left_out |= dict.fromkeys(self._determined(fitted), "determined by other columns")
        return fitted

    def choose(self) -> Training:
        """Return the data under the formula that has the chosen terms."""
        say = self._control.say
        offered = self._main_effects() if self._own.has_events else {}
        if not offered:
            return self._prepare(self._formula([]))
        say(f"auto: fitting {len(offered)} main effects")
        fitted = self._fit_main_effects(offered)
        columns = {c: is_clear for c, is_clear in offered.items() if c.name not in self.left_out}
        screen = self._screen(self._restate_collinear(columns, fitted))
        by_value = self._add_knots([each for each in columns if not each.departure], screen)
        free = [each for each in columns if not each.is_monotone]
        pairs = self._pairs(free, screen)
        rough = list(dict.fromkeys(by_value + self._roughness(free, screen)))
        formula = self._formula(self._own_terms(columns) + rough + pairs)
        say(f"auto: adding {len(pairs)} interactions, and fitting {formula}")
        return self._prepare(formula)

    def marked(self, fitted: Fitted) -> Fitted:
        """Record in the final fit what was chosen."""
        slots = [slot for term in self._chosen(fitted) for slot in term.slots]
        own = np.setdiff1d(fitted.parts[0].terms, [0, *slots])
        # A confounder may be among the columns that were screened out.
        withheld = own.tolist() if self._is_screened else []
        selected = {"slots": slots + withheld, "left_out": self.left_out, "withheld": withheld}
        return replace(fitted, selected=selected)
