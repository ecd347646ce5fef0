"""Choose the terms for a formula's ``auto()``, from the training rows alone."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from scipy.special import kl_div

from .._backends.rows import MemoryRows
from .._families.poisson import QuasiPoisson
from .._fitting.driver import fit_model
from .._fitting.specification import EffectTerms, Specification
from .._formula.expressions import Expression
from .._formula.formula import with_terms
from .._inference.conclude import conclude
from .._inference.fitted import Fitted, NewRows
from .._optimize.convergence import Control
from .._terms.term import Term
from .._terms.training import Training
from .._terms.variables import Values
from .._typing import Array
from .candidates import LEAST_ROWS_A_CELL, Candidate
from .refinements import STIFF, Refinement, add_knots, n_crossed, refine
from .screening import Cells, Cut, Screen

# The time of a fit grows with the cube of its columns, and of the effects that cross.
_MOST_COLUMNS = 20
_MOST_CROSSED = 2_000
# A factor of many levels needs only this much of a sign, which is a z-score of 2, to be shrunk.
_SOME_SIGN = 0.025
# The chance that a column which does nothing is taken to have an effect.
_COLUMN_LEVEL = 0.01
# A difference in quasi-AIC that outweighs the safety of a restated number.
_CLEARLY_WORSE = 15.0
# A factor with more levels than this, unlike the states of a country, is likely to meet new ones.
_OPEN_ENDED = 200
# It may raise their deviance by no more than this factor, unless known ones gain twice as much.
_POOR = 1.1
# Values that account for this share of a treatment may be what it was assigned to.
_BY_CLUSTER = 0.75
# A needless cycle costs only four coefficients, and a missed one biases the user's terms.
_CYCLE_LEVEL = 0.2
# Two bands show a number's trend, eight its bends, and more a clock's seasons.
_BANDS = (2, 8, 64)
# With fewer rows that have events for each column, the curves could pass through them all.
_EVENTS_A_COLUMN = 4


def _clearest(screen: Screen, cuts: dict[Candidate, list[Cut]], most: int) -> list[Candidate]:
    chosen = []
    for column, found in islice(screen.choose(cuts, _COLUMN_LEVEL), most):
        screen.take_up(found)
        chosen.append(column)
    return chosen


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
        rough = replace(self._control, tol=1e-3, report=None, is_rough=True)
        return conclude(
            training, fit_model(specification, training.rows, rough), "asymptotic", None
        )

    def _means(self, fitted: Fitted, in_new_groups: bool = False) -> Array:
        """Return the rows' means, perhaps as if each group of the finest grouping were new."""
        head = self._own.head
        design = fitted.schema.encode(head.table, head.kept)
        if in_new_groups:
            sizes = [len(term.grouping) for term in fitted.schema.random]
            groups, k = list(design.groups), int(np.argmax(sizes))
            groups[k] = groups[k]._replace(codes=np.full_like(groups[k].codes, -1))
            design = replace(design, groups=tuple(groups))
        log_mean = head.of_kept(fitted.log_mean(NewRows(design, None)))
        return np.asarray(np.exp(log_mean + self._offset))

    def _screen(self, fitted: Fitted) -> Screen:
        return Screen(self._y, self._means(fitted), self._weight, self._repeats)

    def _candidate(self, expression: Expression) -> Candidate:
        is_monotone = expression.columns[0] in self._own.directions
        return Candidate(expression, self._own.head, self._y, self._repeats, is_monotone)

    def _gaps_of(self, column: Candidate) -> Candidate:
        source = Expression.of_column(column.name)
        return self._candidate(Expression("is.na", f"is.na({column.text})", args=(source,)))

    def _candidates(self) -> list[Candidate]:
        found: list[Candidate] = []
        for name in (names := self._own.formula.parts["mean"].auto or ()):
            column = self._candidate(Expression.of_column(name))
            if column.n_values < 2:
                self.left_out[name] = "constant"
            elif column.is_nearly_constant and not self._adjusts:
                self.left_out[name] = "nearly constant"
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
        cuts: Any = {
            c: [Cut((c.cells(n),)) for n in _BANDS[: 1 + c.is_number + c.is_clock]] for c in columns
        }
        for clock in (c for c in columns if c.is_clock and not (c.is_monotone or self._adjusts)):
            if self._may_group:
                clock.is_stiff, clock.n_knots = True, STIFF
        n_events = int(self._repeats @ (self._y > 0))
        most = min(max(n_events // _EVENTS_A_COLUMN, 1), _MOST_COLUMNS)
        screen = self._screen(self._rough_fit(self._own))
        clear = _clearest(screen, cuts, most)
        # A column that the first round hid, or that matters only in a pair, still has a chance.
        rest = [column for column in columns if column not in clear]
        if not self._adjusts:
            self.left_out |= {column.name: "an identifier" for column in rest if column.is_unique}
            rest = [column for column in rest if not column.is_unique]
        if len(clear) + len(rest) > most:
            clear += _clearest(screen, {c: cuts[c] for c in rest}, most - len(clear))
            self._is_screened = True
            reason = f"not among the {len(clear)} clearest"
            self.left_out |= {column.name: reason for column in rest if column not in clear}
        self._limit_crossing([each for each in clear + rest if each.name not in self.left_out])
        return {column: column in clear for column in columns if column.name not in self.left_out}

    def _groupings(self, columns: Iterable[Candidate]) -> list[Refinement]:
        """Return those of the user's random terms, and of some columns that have many levels."""
        head, schema = self._own.head, self._own.schema
        values = Values(head.table, head.kept)
        own = [
            Refinement(
                "", Cells(head.of_kept(t.grouping.codes(values)), len(t.grouping)), len(t.names())
            )
            for t in schema.random
        ]
        return own + [Refinement("", each.cells(0)) for each in columns if each.has_many_levels]

    def _limit_crossing(self, columns: list[Candidate]) -> None:
        """Take factors from the clearest on, and leave out any that would cross too many."""
        kept: list[Candidate] = []
        for column in (each for each in columns if each.has_many_levels):
            before, after = (n_crossed(self._groupings(e)) for e in (kept, [*kept, column]))
            if after <= max(before, _MOST_CROSSED):
                kept.append(column)
            else:
                self.left_out[column.name] = "too many levels that cross another factor's"
                self._is_screened = True

    def _spare_knots(self, columns: list[Candidate], fitted: Fitted) -> None:
        """Leave each curve about twice the degrees of freedom that it used, which saves time."""
        edf = {
            c.term.sources[0]: s["edf"]
            for c, s in zip(fitted.schema.curves, fitted.smooths, strict=True)
        }
        for column in (each for each in columns if each.name in edf and not self._adjusts):
            used = max(edf[column.name], 0.0)  # A redundant curve's is only rounding error.
            column.n_knots = min(column.n_knots, STIFF + math.ceil(2 * used))

    def _chosen(self, fitted: Fitted) -> list[Term]:
        own = {term.identity for term in self._own.schema.terms()}
        return [term for term in fitted.schema.terms() if term.identity not in own]

    def _resolve_redundancy(self, columns: Iterable[Candidate], fitted: Fitted) -> None:
        """Leave out a column that others determine, and shrink one of which they determine a part.

        The user's own terms stay as they are.
        """
        chosen = [term for term in self._chosen(fitted) if not term.is_for_gaps]
        by_name = {each.name: each for each in columns}
        resolved: list[str] = []
        for direction in fitted.parts[0].alias_directions.T:
            involved = [term for term in reversed(chosen) if direction[term.slots].any()]
            if involved and not any(term.sources[0] in resolved for term in involved):
                term = min(involved, key=lambda each: len(each.slots))
                resolved.append(name := term.sources[0])
                by_name[name].is_shrunk = True
                if np.isin(term.slots, fitted.parts[0].terms).sum() == 1:
                    self.left_out[name] = "determined by other columns"

    def _own_terms(self, columns: dict[Candidate, bool]) -> list[str]:
        return [column.term(is_clear, self._adjusts) for column, is_clear in columns.items()]

    def _grouping_columns(self, waiting: list[Candidate], screen: Screen) -> list[Candidate]:
        """Return those factors with many levels whose rows' residuals are alike.

        One that does nothing would shrink away in the fit, but at the cost of its time.
        """
        kept = [
            e
            for e in waiting
            if screen.evidence(Cut((e.cells(0),), is_random=True)).p_value < _SOME_SIGN
        ]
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
        self._resolve_redundancy(columns, fitted)
        return fitted

    def _for_new_groups(self, columns: dict[Candidate, bool], fitted: Fitted) -> Fitted:
        """Leave out the factor of most levels, if it would leave new ones a poor model.

        Beside it the other terms describe changes within a level. Those can differ from the
        differences between levels, which are all that a new level is predicted by.
        """
        factors = [c for c in columns if c.has_many_levels and c.n_values > _OPEN_ENDED]
        if self._adjusts or not factors:
            return fitted
        finest = max(factors, key=lambda each: each.n_values)
        means = self._means(fitted, in_new_groups=True)
        as_new = 2 * self._weight @ kl_div(self._y, means)
        as_known = fitted.deviance + 2 * fitted.dispersion * (fitted.n_obs - fitted.df_resid)
        if as_new < _POOR * as_known:
            return fitted
        without = self._fit_own_terms({c: each for c, each in columns.items() if c is not finest})
        loss, gain = as_new / without.deviance, without.deviance / as_known
        if loss < _POOR or loss**2 < gain:
            return fitted
        self.left_out[finest.name] = "its effects would leave new levels a poor model"
        del columns[finest]
        return without

    def _clusters(self, columns: list[Candidate]) -> list[str]:
        """Give a random effect to the values of a number that may label the clusters of a trial.

        One of the user's columns then hardly varies within them, and they are its observations.
        """
        sources = {name for term in self._own.schema.terms() for name in term.sources}
        own = [self._candidate(Expression.of_column(name)) for name in sources]
        terms = []
        for column in (each for each in columns if each.is_number and self._may_group):
            is_repeated = LEAST_ROWS_A_CELL * column.n_values <= column.sizes.sum()
            shares = (column.explains(each) for each in own if each.n_values > 1)
            if is_repeated and max(shares, default=0.0) > _BY_CLUSTER:
                column.n_knots = min(column.n_knots, max(column.n_values // 3, STIFF))
                terms.append(f"(1 | {column.labels[0]})")
        return terms

    def _cycles(self, columns: list[Candidate], screen: Screen) -> list[str]:
        """Take out a clock's strongest cycle, which no curve can follow if there are many."""
        clocks = (c for c in columns if c.is_clock and self._adjusts)
        clocks = (c for c in clocks if not (c.is_monotone or c.has_gaps))
        periods = {c.text: screen.period(c.distinct[c.codes], _CYCLE_LEVEL) for c in clocks}
        # A cycle of up to five steps has no room for a second harmonic.
        found = {text: each for text, each in periods.items() if each is not None}
        return [f"harmonic({x}, {p * step:.6g}, {1 + (p > 5)})" for x, (p, step) in found.items()]

    def choose(self) -> Training:
        """Return the data under the formula that has the chosen terms."""
        say = self._control.say
        offered = self._main_effects() if self._own.has_events else {}
        if not offered:
            return self._prepare(self._formula([]))
        say(f"auto: fitting {len(offered)} main effects")
        fitted = self._fit_main_effects(offered)
        columns = {c: is_clear for c, is_clear in offered.items() if c.name not in self.left_out}
        fitted = self._restate_collinear(columns, self._for_new_groups(columns, fitted))
        screen = self._screen(fitted)
        self._spare_knots(list(columns), fitted)
        cycles = self._cycles(list(columns), screen)
        add_knots(list(columns), screen, self._adjusts)
        free = [each for each in columns if not each.is_monotone]
        free += [self._gaps_of(each) for each in free if each.has_gaps and not each.has_rare_gaps]
        further = refine(free, self._groupings(columns), screen, self._may_group)
        further = list(dict.fromkeys(cycles + self._clusters(free) + further))
        formula = self._formula(self._own_terms(columns) + further)
        say(f"auto: adding {len(further)} further terms, and fitting {formula}")
        return self._prepare(formula)

    def marked(self, fitted: Fitted) -> Fitted:
        """Record in the final fit what was chosen."""
        slots = [slot for term in self._chosen(fitted) for slot in term.slots]
        own = np.setdiff1d(fitted.parts[0].terms, [0, *slots])
        # A confounder may be among the columns that were screened out.
        withheld = own.tolist() if self._is_screened else []
        selected = {"slots": slots + withheld, "left_out": self.left_out, "withheld": withheld}
        return replace(fitted, selected=selected)
