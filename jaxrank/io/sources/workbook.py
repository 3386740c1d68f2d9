"""Workbooks: xlsx, xls and ods."""

import io
from collections.abc import Sequence

from jaxrank.errors import DataError
from jaxrank.io.columns import format_cell
from jaxrank.io.sources.header_row import HEAD_ROWS, Evidence, HeaderPredicate, find_header_row
from jaxrank.io.sources.sheet_extent import validate_sheet_extent
from jaxrank.io.table import TextTable

MAX_WORKBOOK_BYTES = 256 * 2**20
_MAX_EXACT_NUMBER = 1e15  # Spreadsheets keep 15 significant digits.


def parse_workbook(data: bytes, is_header: HeaderPredicate, sheet: str | None) -> TextTable:
    if len(data) > MAX_WORKBOOK_BYTES:
        limit = f"{MAX_WORKBOOK_BYTES / 2**20:g} MiB"
        raise DataError(f"the workbook exceeds the limit of {limit}: save it as CSV")
    sheets = _read_sheets(data, sheet)
    heads = {name: rows[:HEAD_ROWS] for name, rows in sheets.items() if rows}
    matches = {name: find_header_row(head, is_header) for name, head in heads.items()}
    known = [name for name in matches if matches[name].evidence == Evidence.KNOWN_NAMES] or [
        name for name in matches if matches[name].evidence == Evidence.ONE_KNOWN_NAME
    ]
    if len(known) > 1:
        names = ", ".join(map(repr, known))
        raise DataError(f"the sheets {names} each hold a table: choose with sheet= (--sheet)")
    if not matches:
        raise DataError("the workbook is empty: it needs a header and at least one row")
    name = known[0] if known else max(matches, key=matches.__getitem__)
    rows, index = sheets[name], matches[name].row
    table = TextTable.from_rows(rows[index], enumerate(rows[index + 1 :], start=index + 2), "row")
    table.title_count = matches[name].title_count
    return table


def _read_sheets(data: bytes, sheet_name: str | None) -> dict[str, list[list[str]]]:
    """Return the rows of the named sheet, or else of every visible sheet."""
    # Local, so that a fit also runs where it is not installed.
    from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetVisibleEnum

    def format_row(row: Sequence[object]) -> list[str]:
        return [
            cell.value if isinstance(cell, CellError) else format_cell(cell, _MAX_EXACT_NUMBER)
            for cell in row
        ]

    sheets = {}
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        if sheet_name is not None and sheet_name not in book.sheet_names:
            names = ", ".join(map(repr, book.sheet_names))
            raise DataError(f"there is no sheet {sheet_name!r}; the sheets are {names}")
        visible = [
            info.name for info in book.sheets_metadata if info.visible == SheetVisibleEnum.Visible
        ]
        for name in visible if sheet_name is None else [sheet_name]:
            validate_sheet_extent(data, name)
            sheet = book.get_sheet_by_name(
                name, load_merged_cells=b"opendocument" not in data[:100]
            )
            cells = sheet.to_python(skip_empty_area=False, preserve_errors=True)
            sheets[name] = rows = list(map(format_row, cells))
            # A cell merged over several rows, such as a grader's name, belongs to each of them.
            for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
                for row in rows[top + 1 : bottom + 1]:
                    row[left : left + 1] = rows[top][left : left + 1]
    except CalamineError as error:
        raise DataError(f"the workbook cannot be opened ({error}): save the table as CSV") from None
    return sheets
