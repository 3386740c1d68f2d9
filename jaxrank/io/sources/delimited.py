"""CSV, with any common separator."""

import csv
import io
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.csv

from jaxrank.errors import DataError
from jaxrank.io.sources.header_row import HEAD_ROWS, HeaderPredicate, find_header_row
from jaxrank.io.table import TextTable

HEAD_BYTES = 2**20
_SEPARATORS = ",;\t|"
_MAX_CELL_CHARACTERS = 2**28
_LIMIT_LOCK = threading.Lock()


def parse_delimited(data: bytes, is_header: HeaderPredicate) -> TextTable:
    """Choose the separator by the header, which a title or a decimal comma cannot affect."""
    heads, matches = {}, {}
    for separator in _SEPARATORS:
        with _allow_long_cells():
            records = _iterate_records(data[:HEAD_BYTES], separator, strict=False)
            heads[separator] = list(islice(records, HEAD_ROWS))
        matches[separator] = find_header_row([row for _, row in heads[separator]], is_header)
    separator = max(matches, key=lambda key: matches[key][:3])
    if not (header := matches[separator]).width:
        raise DataError("the file is empty: it needs a header and at least one row")
    line, names = heads[separator][header.row]
    if (columns := _parse_with_arrow(data, separator, line, names)) is not None:
        table = TextTable(names, columns, np.arange(line + 1, line + 1 + len(columns[0])), "line")
    else:
        with _allow_long_cells():
            rows = islice(_iterate_records(data, separator), header.row + 1, None)
            table = TextTable.from_rows(names, rows, "line")
    table.title_count = header.title_count
    return table


@contextmanager
def _allow_long_cells() -> Iterator[None]:
    """The `csv` module's limit on a cell belongs to the whole process, so it is restored."""
    with _LIMIT_LOCK:
        previous_limit = csv.field_size_limit(_MAX_CELL_CHARACTERS)
        try:
            yield
        finally:
            csv.field_size_limit(previous_limit)


def _parse_with_arrow(
    data: bytes, separator: str, header_line: int, header: list[str]
) -> list[pa.ChunkedArray] | None:
    """Parse on every core. Return None unless each line is one complete record."""
    has_quotes = b'"' in data
    if has_quotes and (f'{separator} "'.encode() in data or data.count(b'"') % 2):
        return None
    if re.search("[\r\n]", "".join(header)):  # Arrow skips lines, not records.
        return None
    names = [str(column) for column in range(len(header))]
    column_types = dict.fromkeys(names, pa.string())
    with suppress(pa.ArrowInvalid):
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(skip_rows=header_line, column_names=names),
            pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(check_utf8=False, column_types=column_types),
        )
        line_count = header_line + len(table)
        if not has_quotes or line_count == data.count(b"\n") + (not data.endswith(b"\n")):
            return table.columns
    return None


def _iterate_records(
    data: bytes, separator: str, *, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """Yield each record with the line on which it starts."""
    text = io.TextIOWrapper(io.BytesIO(data), "utf-8", errors="replace", newline="")
    reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            problem = f"a quoted value does not end where its cell does ({error})"
            fix = 'close it, and write "" for a quote'
            raise DataError(f"{problem}: {fix}", line, unit="line") from None
