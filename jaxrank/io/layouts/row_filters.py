"""Rows that the source itself marks as not counting."""

import numpy as np

from jaxrank.data.labels import format_labels
from jaxrank.errors import DataError
from jaxrank.io.cells import find_false_cells, parse_flags
from jaxrank.io.headers import find_named_columns, format_names
from jaxrank.io.layouts.long_table import ITEM_ROLES, LongTable
from jaxrank.io.layouts.shapes import SHAPES


def drop_uncounted_rows(long: LongTable) -> LongTable:
    """Drop, and count in notes, the rows that are excluded or that have no item."""
    if not len(long.table):
        raise DataError(" ".join(["there are no judgements under the header.", *long.table.notes]))
    noun = "cell" if long.is_stacked or long.series else "row"
    for name, values in long.layout.where.items():
        values = [values] if isinstance(values, str) else list(values)
        for column in find_named_columns(long.get_free_names(), name):
            if column not in long.selecting_columns:
                reason = f"whose {name} is not {format_names(values)}"
                long = long.drop_rows(~long.table.match_words(column, values), noun, reason)
    for role, is_excluded in (("exclude", True), ("include", False)):
        if role in long.roles and (column := long.roles[role]) not in long.selecting_columns:
            if is_excluded:  # A reason or a date excludes a row too.
                mask = ~find_false_cells(long.table, column)
            else:
                mask = ~parse_flags(long.table, column) & bool(long.table.list_values(column))
            long = long.drop_rows(mask, noun, f"that {long.table.names[column]!r} excludes")
    parser = SHAPES[long.shape].parser
    roles = [role for role in SHAPES[long.shape].required if role in ITEM_ROLES] or ["item"]
    if parser == "sides":
        roles.remove("winner")
    for role in roles:
        long = _drop_placeholders(long, role, noun, "an item")
    # Without its grader, a row cannot be joined to the other rows of its ranking.
    is_joined_by_grader = parser in ("rankings", "choices") and not long.is_stacked
    if is_joined_by_grader and long.graders[1] is not None:
        long = _drop_placeholders(long, "grader", noun, "a grader")
    if parser == "marks" and "weight" in long.roles:
        is_marked = ~np.isnan(long.parse_numbers("score"))
        long.take(is_marked).parse_weights()
        long = long.drop_rows(long.parse_numbers("weight") == 0, "mark", "with weight 0")
    return long


def _drop_placeholders(long: LongTable, role: str, noun: str, subject: str) -> LongTable:
    if not (mask := long.find_placeholders(role)).any():
        return long
    texts = np.unique(long.table.take(mask).map_cells(long.roles[role]))
    return long.drop_rows(mask, noun, f"with {format_labels(texts)} in place of {subject}")
