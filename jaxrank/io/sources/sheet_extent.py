"""A limit on the empty area of an xlsx sheet, which the parser would allocate in full."""

import io
import re
from xml.etree import ElementTree
from zipfile import BadZipFile, ZipFile

from jaxrank.data.labels import format_count
from jaxrank.errors import DataError

MAX_SHEET_BYTES = 2**32
_MAX_SPARSE_AREA = 500_000
_MAX_AREA_PER_CELL = 100
# The column and the row of a cell that has content: a cell with only a style closes itself.
_CELL = re.compile(rb"""<(?:\w+:)?c\s[^>]*?\br=["']([A-Z]+)(\d+)["'][^>]*(?<!/)>""")


def validate_sheet_extent(data: bytes, sheet_name: str) -> None:
    """Raise `DataError` if a distant cell makes the sheet's rectangle large and nearly empty."""
    cell_count, last_row, last_column = 0, (0, b""), (0, b"", 0)
    for match in _CELL.finditer(_read_sheet_xml(data, sheet_name)):
        letters, row = match[1], int(match[2])
        cell_count += 1
        last_row = max(last_row, (row, letters))
        last_column = max(last_column, (len(letters), letters, row))
    column_count = sum(26**i * (code - 64) for i, code in enumerate(reversed(last_column[1])))
    if last_row[0] * column_count > max(_MAX_SPARSE_AREA, _MAX_AREA_PER_CELL * cell_count):
        cells = {
            f"{last_row[1].decode()}{last_row[0]}",
            f"{last_column[1].decode()}{last_column[2]}",
        }
        raise DataError(
            f"sheet {sheet_name!r} has only {format_count(cell_count, 'cell')} but extends to "
            f"{' and '.join(sorted(cells))}: clear the cells outside the table"
        )


def _read_sheet_xml(data: bytes, sheet_name: str) -> bytes:
    """Return nothing for a workbook that is not xlsx, or that the parser will reject."""
    try:
        archive = ZipFile(io.BytesIO(data))
        workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        sheets = {sheet.get("name"): sheet.attrib for sheet in workbook.iterfind(".//{*}sheet")}
        (key,) = (value for name, value in sheets[sheet_name].items() if name.endswith("}id"))
        target = {entry.get("Id"): entry.get("Target", "") for entry in relationships}[key]
        member = archive.getinfo(target[1:] if target.startswith("/") else f"xl/{target}")
        if member.file_size > MAX_SHEET_BYTES:
            limit = f"{MAX_SHEET_BYTES / 2**30:g} GiB"
            raise DataError(f"sheet {sheet_name!r} exceeds the limit of {limit}: save it as CSV")
        return archive.read(member)
    except (BadZipFile, KeyError, ElementTree.ParseError):
        return b""
