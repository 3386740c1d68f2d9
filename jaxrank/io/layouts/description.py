"""The notes that state how a table was read."""

from collections.abc import Sequence

import numpy as np

from jaxrank.data.labels import format_count, format_labels
from jaxrank.io import headers
from jaxrank.io.headers import match_columns
from jaxrank.io.layouts.long_table import LongTable

_MAX_LISTED_COLUMNS = 40


def describe_layout(long: LongTable) -> list[str]:
    """Return the notes that state the layout, each column's role and the ignored columns."""
    names, width = long.table.names, long.source_width
    roles = [f"{role} from {names[x]!r}" for role, x in long.roles.items() if x < width]
    roles += [f"{role} from {_format_columns(long, x)}" for role, x in long.series.items()]
    roles += [
        f"covariate {y!r} from {_format_columns(long, x)}" for y, x in long.covariates.items()
    ]
    note = f"Read as the {long.layout_name} layout: {', '.join(roles)}."
    if selecting := [x for x in long.find_selecting_columns() if x < width]:
        note += f" Selected rows by {_format_columns(long, selecting)}."
    if ignored := [x for x in long.find_unused_columns() if names[x]]:
        note += f" Ignored {_format_columns(long, ignored)}."
    if long.table.title_count:
        note += f" Skipped {format_count(long.table.title_count, 'row')} above the header."
    return [*_suggest_grader_column(long), note]


def _suggest_grader_column(long: LongTable) -> list[str]:
    """Return a note for a column such as `student`, which could hold graders or authors."""
    if "grader" in long.roles:
        return []
    names = long.get_free_names()
    return [
        f"Graders are not distinguished. If the column {names[column]!r} holds them, "
        f"say so with grader= (--column {'grader=' + names[column]!r})."
        for column in match_columns(names, f".*{headers.GRADER_WORD}.*", headers.PERSON)[:1]
    ]


def _format_columns(long: LongTable, columns: Sequence[int]) -> str:
    names = np.array(long.table.names, object)[list(columns)]
    return format_labels(names, _MAX_LISTED_COLUMNS)
