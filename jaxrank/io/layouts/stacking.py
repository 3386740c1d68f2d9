"""Shapes with one column per rank, item or criterion, stacked to one cell per row."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxrank.errors import DataError
from jaxrank.io import headers
from jaxrank.io.cells import holds_numbers, holds_ordinals
from jaxrank.io.headers import format_names, match_columns
from jaxrank.io.layouts.long_table import LongTable
from jaxrank.io.options import ReadOptions
from jaxrank.io.spellings import validate_number_formats
from jaxrank.io.table import TextTable

TOTAL = (
    r"(grand)?(total|overall|sum)(score|marks?|points|grade)?(outof)?\d*|(final)?(score|mark|grade)"
)
CRITERION_MAXIMUM = re.compile(
    r".*\S\s*(?:[(（](?:out of |max\.? |/)?|/ ?)(\d+(?:\.\d+)?)[)）]?", re.IGNORECASE
)
_NUMBERED_CRITERION = r"(criterion|criteria|points)\d+"
_MIN_ROWS_TO_COMPARE_COLUMNS = 3


def stack_wide(long: LongTable) -> LongTable:
    """Each column is a rank, and each cell an item."""
    names = long.get_free_names()
    if not (columns := headers.find_wide_columns(names)):
        columns = _find_plain_wide_columns(long)
    _validate_wide_cells(long, columns)
    validate_number_formats(long.table, columns)
    ranks = headers.parse_wide_ranks([names[column] for column in columns])
    return _stack_items(long, columns, "item", {"rank": list(map(str, ranks))})


def stack_grid(long: LongTable) -> LongTable:
    """Each column is an item, and each cell a rank."""
    return _stack_item_columns(long, "rank")


def stack_ratings(long: LongTable) -> LongTable:
    """Each column is an item, and each cell a mark."""
    return _stack_item_columns(long, "score")


def stack_criteria(long: LongTable) -> LongTable:
    """Each column is a criterion, and each cell a mark."""
    long = replace(long, roles={role: x for role, x in long.roles.items() if role != "score"})
    table, names = long.table, long.get_free_names()
    has_labels = long.options.criteria is True or long.options.criterion is not None
    if has_labels and find_criterion_label_columns(names, long.options):
        score_columns = match_columns(names, *headers.ROLES["score"])
        if len(score_columns) == 1:  # The table is already long.
            return replace(long, shape="marks", roles={**long.roles, "score": score_columns[0]})
    if isinstance(long.options.criteria, tuple):
        columns = [headers.require_column(names, name) for name in long.options.criteria]
    elif not (columns := find_criterion_columns(names)):
        others = match_columns(names, f"{TOTAL}|.*id")
        candidates = [column for column in _find_plain_columns(long) if column not in others]
        columns = [column for column in candidates if holds_numbers(table, column)]
    if not columns:
        raise DataError(
            f"none of the columns {format_names(table.names)} is a criterion: "
            "name them with criteria=[NAME, ...]"
        )
    criteria = {"criterion": [table.names[column] for column in columns]}
    return replace(
        long,
        table=table.stack_columns(columns, "score", criteria, keep_blank=True),
        shape="rubric",
        roles={**long.roles, "score": len(names)},
        series={"criteria": columns},
    )


def find_criterion_columns(names: Sequence[str]) -> list[int]:
    """Return the columns such as `Criterion 1`, `Points 1` or `Clarity (10)`, without a total."""
    names = headers.hide_columns(names, match_columns(names, TOTAL))
    with_maximum = [x for x, name in enumerate(names) if CRITERION_MAXIMUM.fullmatch(name)]
    return sorted({*match_columns(names, _NUMBERED_CRITERION), *with_maximum})


def find_criterion_label_columns(names: Sequence[str], options: ReadOptions) -> list[int]:
    """Return the columns whose cells name a criterion."""
    if options.criterion is not None:
        return [headers.require_column(names, options.criterion)]
    patterns = ("criteri(on|a)(name|title)?", "(dimension|aspect|question)(name|title)?")
    return match_columns(names, *patterns, "criteri(on|a)(id|number|no)")


def find_ordinal_columns(table: TextTable, names: Sequence[str]) -> list[int]:
    """Return the columns with a name whose first cells are like `2nd`."""
    head = table.take_head().drop_blank_and_header_rows(0)
    return [column for column, name in enumerate(names) if name and holds_ordinals(head, column)]


def _stack_item_columns(long: LongTable, cell_role: str) -> LongTable:
    table, names = long.table, long.get_free_names()
    if not (columns := headers.find_grid_columns(names)):
        columns = _find_plain_columns(long)
        if any(holds_ordinals(table, column) for column in columns):
            # A column of other text is a question of another kind, unless it has a rank too.
            columns = [x for x in columns if holds_ordinals(table, x, quantifier=any)]
    items = [headers.split_grid_name(names[column])[1] for column in columns]
    return _stack_items(long, columns, cell_role, {"item": items})


def _stack_items(
    long: LongTable, columns: list[int], cell_role: str, attributes: dict[str, list[str]]
) -> LongTable:
    """`attributes` has one role, and the text that each of `columns` gives it."""
    table, width = long.table, len(long.table.names)
    if len(columns) < 2:
        raise DataError(f"the {long.shape} layout needs two or more columns besides the grader's")
    is_blank = np.all([table.match_value(column, "") for column in columns], axis=0)
    verb = "rated" if cell_role == "score" else "ranked"
    table = table.drop_rows(is_blank, "row", f"in which nothing is {verb}")
    roles = {**long.roles, cell_role: width, next(iter(attributes)): width + 1}
    questions = [headers.split_grid_name(table.names[column])[0] for column in columns]
    attributes = attributes | ({"question": questions} if any(questions) else {})
    table = table.stack_columns(columns, cell_role, attributes)
    return replace(
        long, table=table, roles=roles, series={f"{cell_role}s": columns}, is_stacked=True
    )


def _find_plain_columns(long: LongTable) -> list[int]:
    names = long.get_free_names()
    others = {
        *long.find_group_columns(),
        *match_columns(names, f"{headers.METADATA}|{headers.PERSON}"),
    }
    return [column for column in range(long.source_width) if column not in others]


def _find_plain_wide_columns(long: LongTable) -> list[int]:
    """Return the columns of a wide table whose names state no rank. All must hold items."""
    table, columns = long.table, _find_plain_columns(long)
    other_columns = set(range(len(table.names))) - set(columns)
    numbered = headers.find_numbered_columns(headers.hide_columns(table.names, other_columns))
    item_sets = {column: set(table.list_values(column)) for column in columns}
    items = {item.casefold() for ids in item_sets.values() for item in ids}
    if sum(table.names[column].casefold() in items for column in columns) > len(columns) / 2:
        raise DataError(
            f"the first row, {format_names(table.names)}, holds items: add a header such as 1st,2nd"
        )
    if numbered:
        unrelated = [column for column in columns if column not in numbered]
    else:
        unrelated = [
            column
            for column, ids in item_sets.items()
            if ids and all(ids.isdisjoint(item_sets[x]) for x in columns if x != column)
        ]
        if len(table) < _MIN_ROWS_TO_COMPARE_COLUMNS or len(unrelated) == len(columns):
            unrelated = []
    for name in (table.names[column] for column in unrelated):
        raise DataError(
            f"this column is unlike the others, so it may not hold items: name it with grader= "
            f"(--column {f'grader={name}'!r}), leave it out with ignore= (--ignore {name!r}), "
            "or name the columns 1st, 2nd and so on",
            column=name,
        )
    return numbered or columns


def _validate_wide_cells(long: LongTable, columns: list[int]) -> None:
    """Raise if the cells could be the ranks of items such as `Choice 1`."""
    head = long.table.take_head()
    names = [headers.split_grid_name(head.names[column])[1] for column in columns]
    are_ranks = all(holds_ordinals(head, column) for column in columns)
    if long.options.layout is None and len(match_columns(names, r"choice\d+")) == len(names):
        cells = {cell for column in columns for cell in head.list_values(column)}
        are_ranks |= cells == {str(rank + 1) for rank in range(len(columns))}
    if are_ranks:
        raise DataError(
            f"the cells of {format_names(names)} could be ranks or items: for ranks choose "
            "layout='grid' (--layout grid), and for numbered items layout='wide' (--layout wide)"
        )
