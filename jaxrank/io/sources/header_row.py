"""Finding the header among the first rows of a sheet or a text file."""

import re
from collections.abc import Callable
from enum import IntEnum
from statistics import median_high
from typing import NamedTuple

from jaxrank.errors import DataError
from jaxrank.io.headers import MAX_COLUMNS, format_names

MAX_TITLE_ROWS = 50
HEAD_ROWS = MAX_TITLE_ROWS + 10

_VALUE = re.compile(r"[-+]?\d[\d\s.,:/T+-]*|\S+@\S+\.\w+|\[.*,.*\]")

type HeaderPredicate = Callable[[list[str]], bool]


class Evidence(IntEnum):
    """One known name, such as `Ranking`, can also be the title of a table of unknown names."""

    NONE = 0
    ONE_KNOWN_NAME = 1
    UNKNOWN_NAMES = 2
    KNOWN_NAMES = 3


class HeaderMatch(NamedTuple):
    """A candidate header. Of several separators or sheets, the greatest match is the best.

    Attributes:
        evidence: how surely the row is a header.
        aligned_count: the number of rows with as many cells as the header, or 0 for one column.
        width: the number of non-empty cells.
        row: the index of the row.
        title_count: the number of non-empty rows above it.
    """

    evidence: Evidence
    aligned_count: int
    width: int
    row: int
    title_count: int


def find_header_row(rows: list[list[str]], is_header: HeaderPredicate) -> HeaderMatch:
    """Return the first row that fits a layout, or else the first that spans the table.

    A row that fits a layout is not the header if it is a data row under a row that spans the table.
    """
    if max(map(len, rows), default=0) > MAX_COLUMNS:
        raise DataError(
            f"the table exceeds the limit of {MAX_COLUMNS:,} columns: use one row per judgement"
        )
    indices = [index for index, row in enumerate(rows) if "".join(row).strip()]
    if not indices:
        return HeaderMatch(Evidence.NONE, 0, 0, 0, 0)
    filled = [[cell.strip() for cell in rows[index]] for index in indices]
    widths = [sum(map(bool, row)) for row in filled]
    extents = [max(column for column, cell in enumerate(row, 1) if cell) for row in filled]
    spans = [
        extent >= median_high(extents[index:]) and 2 * widths[index] >= extent
        for index, extent in enumerate(extents)
    ]
    first_spanning = spans.index(True) if any(spans) else 0
    candidates = range(min(len(filled), MAX_TITLE_ROWS + 1))
    wide_rows = [index for index in candidates if widths[index] > 1]
    narrow_rows = [index for index in candidates if widths[index] == 1 and spans[index]]
    index = next((x for x in wide_rows + narrow_rows if is_header(filled[x])), None)
    if index is not None and index > first_spanning and _is_data_row(filled[index:], is_header):
        index = None
    if index is not None and widths[index] > 1:
        _validate_titles(filled[:index], filled[index:])
    is_known, index = index is not None, first_spanning if index is None else index
    aligned_count = sum(len(row) == len(filled[index]) for row in filled) * (widths[index] > 1)
    if is_known:
        evidence = Evidence.KNOWN_NAMES if widths[index] > 1 else Evidence.ONE_KNOWN_NAME
    else:
        follows_gap = 0 < index < indices[index]
        has_names = follows_gap or not _is_data_row(filled[index:], is_header)
        evidence = Evidence.UNKNOWN_NAMES if has_names and aligned_count > 1 else Evidence.NONE
    return HeaderMatch(evidence, aligned_count, widths[index], indices[index], index)


def _is_data_row(rows: list[list[str]], is_header: HeaderPredicate) -> bool:
    """Return whether the first of `rows` has values, or resembles the rows under it."""
    row, *later_rows = rows
    if not later_rows or is_header(later_rows[0]) or any(map(_VALUE.fullmatch, row)):
        return True
    return _has_recurring_cells(row, [other for other in later_rows if other != row])


def _validate_titles(titles: list[list[str]], table: list[list[str]]) -> None:
    """Raise if a row above the header of `table` is one of its data rows, and would be skipped."""
    header, *rows = table
    for title in titles:
        if sum(map(bool, title)) >= len(header) and _has_recurring_cells(title, rows):
            raise DataError(
                f"the row {format_names(title)} looks like data, but is above the header "
                f"{format_names(header)}: move the header to the top"
            )


def _has_recurring_cells(row: list[str], others: list[list[str]]) -> bool:
    cells = set(row) - {""}
    return 2 * len(cells.intersection(cell for other in others for cell in other)) > len(cells)
