"""A number on its own: a column, a function of columns, or a basis such as a spline."""

from .._records import cached_property
from .term import Encoded, Shape, Term
from .variables import Values


class NumericTerm(Term):
    """It has a numeric column of the design for each of its variable's."""

    kind = "numeric"

    @property
    def column(self) -> str | None:
        """The column of X that it is as it stands, which a design then need not copy."""
        expression = self.variables[0].expression
        return expression.value if expression.op == "column" else None

    @cached_property
    def shape(self) -> Shape:
        """The room that it takes."""
        return Shape(len(self.suffixes(0)))

    @property
    def slots(self) -> list[int]:
        """The slots of its coefficients."""
        return list(range(self.start, self.start + self.shape.n_columns))

    def names(self) -> list[str]:
        """Return the names of its coefficients."""
        return [self.variables[0].expression.text + suffix for suffix in self.suffixes(0)]

    def encode(self, values: Values) -> Encoded:
        """Return its columns."""
        return Encoded(list(values.numbers(self.numbers[0]).T))
