"""The plain layouts, which are the shapes that a table of judgements can have."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxrank.io import headers
from jaxrank.io.layouts import list_cells, stacking
from jaxrank.io.layouts.long_table import LongTable


class Shape(NamedTuple):
    """The roles of a shape's columns, and how its table becomes a long one.

    Attributes:
        parser: the key in `parsing.PARSERS` of the function that reads the long table.
        find_series: returns the columns that hold a rank, an item or a criterion each.
        lengthen: returns a table with one judgement, or one ranking entry, per row.
    """

    parser: str
    required: tuple[str, ...]
    optional: tuple[str, ...]
    find_series: Callable[[Sequence[str]], list[int]] | None = None
    lengthen: Callable[[LongTable], LongTable] | None = None

    @property
    def roles(self) -> tuple[str, ...]:
        return self.required + self.optional


_COMMON = ("grader", "weight", "round", "exclude", "include")
_TIMED = (*_COMMON, "time")

SHAPES = {
    "pairs": Shape(
        "pairs", ("winner", "loser"), (*_COMMON, "tie", "left", "right", "winner_first")
    ),
    "sides": Shape("sides", ("left", "right", "winner"), (*_COMMON, "tie")),
    "wins": Shape("wins", ("left", "right", "left_wins"), ("right_wins", "tie", *_COMMON)),
    "rankings": Shape(
        "rankings", ("item", "rank"), (*_TIMED, "bundle"), None, list_cells.zip_lists
    ),
    "choices": Shape("choices", ("item", "selected"), (*_TIMED, "bundle")),
    "marks": Shape("marks", ("item", "score"), _TIMED, None, list_cells.zip_lists),
    "wide": Shape("rankings", (), _TIMED, headers.find_wide_columns, stacking.stack_wide),
    "grid": Shape("rankings", (), _TIMED, headers.find_grid_columns, stacking.stack_grid),
    "ratings": Shape("marks", (), _TIMED, None, stacking.stack_ratings),
    "rubric": Shape(
        "marks", ("item",), _TIMED, stacking.find_criterion_columns, stacking.stack_criteria
    ),
    "lists": Shape("rankings", ("ranking",), _TIMED, None, list_cells.split_rankings),
}

INFERENCE_ORDER = (
    ("pairs",),
    ("sides", "wins"),
    ("rankings", "choices", "marks"),
    ("rubric",),
    ("wide", "grid"),
    ("lists",),
)
"""A shape is inferred only if none of an earlier group matches."""
