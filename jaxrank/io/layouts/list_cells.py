"""Cells that hold a list: a whole ranking, or parallel lists of items and values."""

import ast
import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from jaxrank.data.rankings import compute_segment_indices
from jaxrank.io.columns import EncodedColumn, create_text_array, encode_column, format_cell
from jaxrank.io.layouts.long_table import LongTable
from jaxrank.io.table import TextTable

_SEPARATORS = ">;|,"
_BRACKETED = re.compile(r"\[.*\]|\(.*,.*\)", re.DOTALL)


class _Entries(NamedTuple):
    """The entries of every row's list. `rank` counts tie groups from 1."""

    length: np.ndarray
    text: EncodedColumn
    rank: EncodedColumn


def split_rankings(long: LongTable) -> LongTable:
    """Each cell is a ranking, best first, such as `["b", "a"]`, `b;a` or `b > a = c`."""
    table, column = long.table, long.roles["ranking"]
    entries = _split_column(table, column)
    if len(table) and entries.length.max() < 2:
        table.raise_error(0, column, "no cell of this column is a list such as b;a;c or [2, 1, 3]")
    rows = np.repeat(np.arange(len(table)), entries.length)
    added = {"item": entries.text, "rank": entries.rank}
    expanded = table.expand_rows(rows, added, np.full(len(rows), column))
    expanded.notes = table.drop_rows(entries.length == 0, "row", "in which nothing is ranked").notes
    roles = {**long.roles, "item": len(table.names), "rank": len(table.names) + 1}
    return replace(long, table=expanded, roles=roles, is_stacked=True)


def zip_lists(long: LongTable) -> LongTable:
    """If a row has a list of items and a list of ranks or marks, give each pair a row."""
    table, role = long.table, "rank" if "rank" in long.roles else "score"
    item_column, column = long.roles["item"], long.roles[role]
    if not holds_lists(table, column):
        return long
    items, values = _split_column(table, item_column), _split_column(table, column)
    problem = f"{{}} must have one {role} for each item of this row"
    table.validate_rows(items.length != values.length, column, problem)
    rows = np.repeat(np.arange(len(table)), items.length)
    added = {"item": items.text, role: values.text}
    return replace(
        long,
        table=table.expand_rows(rows, added, np.full(len(rows), column)),
        roles={**long.roles, "item": len(table.names), role: len(table.names) + 1},
        series={"items": [item_column], f"{role}s": [column]},
        is_stacked=True,
    )


def holds_lists(table: TextTable, column: int) -> bool:
    """Return whether a column's first cells are lists in brackets."""
    cells = table.take_head().list_values(column)
    return bool(cells) and all(map(_BRACKETED.fullmatch, cells))


def _split_column(table: TextTable, column: int) -> _Entries:
    codes, values = table.encode(column)
    cells = values.to_pylist()
    content = "".join(cell for cell in cells if not _BRACKETED.fullmatch(cell))
    separator = next((x for x in _SEPARATORS if x in content), ",")
    orders = [_parse_order(cell, separator) for cell in cells]
    problem = '{} is not a list: write it as JSON, such as ["b", ["a", "c"]], or as b > a = c'
    table.validate_rows(np.array([x is None for x in orders], bool)[codes], column, problem)
    groups = [list(enumerate(order or [], start=1)) for order in orders]
    texts = [text for order in groups for _, group in order for text in group]
    ranks = [str(rank) for order in groups for rank, group in order for _ in group]
    cell_length = np.array([sum(len(group) for _, group in order) for order in groups], np.intp)
    length, start = cell_length[codes], (np.cumsum(cell_length) - cell_length)[codes]
    entries = np.repeat(start, length) + compute_segment_indices(length)
    encoded = (encode_column(pa.chunked_array([create_text_array(x)])) for x in (texts, ranks))
    text, rank = (EncodedColumn(x.codes[entries], x.values) for x in encoded)
    return _Entries(length, text, rank)


def _parse_order(cell: str, separator: str) -> list[list[str]] | None:
    """Return the tie groups of a cell, or None if it is malformed."""
    if _BRACKETED.fullmatch(cell):
        return _parse_bracketed(cell)
    if cell.startswith("[") and "]" not in cell:
        return None
    parts = cell.removesuffix(separator).split(separator) if cell else []
    return [part.split("=") if separator == ">" else [part] for part in parts]


def _parse_bracketed(cell: str) -> list[list[str]] | None:
    """Parse JSON, a Python literal, or unquoted entries such as `[a, b]` and NumPy's `[2 1]`."""
    body = cell[1:-1].strip()
    if not re.search(r"""['"\[\]{}]""", body):
        return [[entry] for entry in (body.split(",") if "," in body else body.split())]
    if re.fullmatch(r"('[^']*'\s*)+", body):  # NumPy's ['a' 'b'], which Python would join.
        return [[entry] for entry in re.findall("'([^']*)'", body)]
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            groups = [x if isinstance(x, list | set) else [x] for x in parse(cell)]
            if not any(isinstance(x, list | set | dict) for group in groups for x in group):
                return [list(map(format_cell, group)) for group in groups]
    return None
