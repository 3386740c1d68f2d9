"""The exception and the warning that jaxrank raises."""

import math
from numbers import Real


class DataError(ValueError):
    """Input that cannot be used.

    Args:
        problem: what is wrong, and the suggested fix.
        row: the one-based row of the input, if one row is at fault.
        column: the name of the column at fault.
        unit: the source's term for a row, such as "line".
    """

    def __init__(
        self, problem: str, row: int | None = None, column: str | None = None, unit: str = "row"
    ) -> None:
        location = [] if row is None else [f"{unit} {row}"]
        if column is not None:
            location.append(f"column {column!r}")
        super().__init__(f"{', '.join(location)}: {problem}" if location else problem)
        self.problem, self.row, self.column = problem, row, column


class ConvergenceWarning(UserWarning):
    """A fit stopped before it converged. `fit.converged` and `fit.notes` also report it."""


def validate_option(name: str, value: object, minimum: float, maximum: float = math.inf) -> None:
    """Raise DataError if a number or string is not within the bounds. Arrays may be traced."""
    if isinstance(value, str) or (
        isinstance(value, Real) and not minimum <= float(value) <= maximum
    ):
        raise DataError(f"{name} must lie between {minimum:g} and {maximum:g}, not {value!r}")
