"""Conversion of a long table to marks."""

import numpy as np

from jaxrank.data import Scores
from jaxrank.io.layouts.long_table import LongTable
from jaxrank.io.layouts.repeats import ParsedTable


def parse_marks(long: LongTable) -> ParsedTable:
    items, (item,) = long.table.encode_ids(long.roles["item"])
    score = long.parse_numbers("score")
    is_filled = ~np.isnan(score)
    long = long.drop_rows(~is_filled, "review", "with no mark")
    notes = long.table.notes + _validate_equal_weights(long)
    graders, grader = long.graders
    data = Scores.from_indices(
        item[is_filled], score[is_filled], grader, len(items), n_graders=len(graders)
    )
    return ParsedTable(data.with_labels(items, graders, notes), long)


def _validate_equal_weights(long: LongTable) -> tuple[str, ...]:
    """Marks take no weights, so unequal ones need the caller's consent. Return a note."""
    if (weight := long.parse_weights()) is None or (weight == 1).all():
        return ()
    column = long.roles["weight"]
    if "weight" not in long.named_roles:
        name = long.table.names[column]
        problem = (
            f"{{}} differs from other weights, but marks take none: to leave out weight 0 and "
            f"count every other row once, pass weight={name!r} (--column {f'weight={name}'!r})"
        )
        long.table.validate_rows(weight != weight[0], column, problem)
    return ("The weight column was not used, except for weight 0: marks take no weights.",)
