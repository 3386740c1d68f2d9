"""Sources whose columns are already named: data frames, Parquet and JSON."""

__lazy_modules__ = ["pandas", "pyarrow.parquet"]

import json
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, Protocol

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow.parquet import ParquetFile

from jaxrank.data.checks import Column
from jaxrank.errors import DataError
from jaxrank.io.columns import create_text_array, format_cell
from jaxrank.io.headers import MAX_COLUMNS
from jaxrank.io.table import TextTable


class ArrowStream(Protocol):
    def __arrow_c_stream__(self) -> object: ...


class LazyFrame(Protocol):
    def collect(self) -> Any: ...


type Frame = pd.DataFrame | ArrowStream | LazyFrame | Mapping[str, Column] | Iterable[Any]

_MATERIALIZERS = ("collect", "compute", "to_table")  # polars, Dask and an Arrow dataset.
_NOT_A_RECORD_MESSAGE = (
    'each record must be an object that holds one row, such as {"winner": "a", "loser": "b"}'
)


def convert_frame(frame: Any) -> TextTable:
    """Convert an eager or lazy frame, a mapping of columns, or an iterable of records."""
    if not hasattr(type(frame), "__arrow_c_stream__"):
        method = next((name for name in _MATERIALIZERS if hasattr(type(frame), name)), None)
        frame = getattr(frame, method)() if method else frame
    # The module is tested first, so that other frames do not import pandas.
    if type(frame).__module__.partition(".")[0] == "pandas" and isinstance(frame, pd.DataFrame):
        frame = _convert_pandas_frame(frame)
    if isinstance(frame, Mapping):
        frame = {format_cell(name): _convert_python_column(frame[name]) for name in frame}
    elif not hasattr(frame, "__arrow_c_stream__"):
        if not isinstance(frame, Iterable):
            expected = "a path, a buffer, a data frame or a list of records"
            raise DataError(f"source must be {expected}, not {type(frame).__name__}")
        return _convert_records(enumerate(frame, start=1), "record")
    try:
        table = pa.table(frame)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise DataError(f"this is not a table of columns of one length ({error})") from None
    return TextTable(table.column_names, table.columns, np.arange(1, len(table) + 1))


def _convert_python_column(values: Any) -> Any:
    """Arrow raises for a column that mixes numbers and text."""
    is_object_array = isinstance(values, np.ndarray) and (values.dtype == object or values.ndim > 1)
    if is_object_array or isinstance(values, list | tuple):
        return create_text_array(map(format_cell, values))
    if isinstance(values, str):
        raise DataError(f"this is not a table: expected a column, not the value {values!r}")
    return values


def _convert_pandas_frame(frame: "pd.DataFrame") -> pa.Table:
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame
    columns = []
    for _, series in frame.items():
        # Arrow raises for a column that mixes numbers and text.
        if getattr(series.dtype, "categories", series).dtype == object:
            columns.append(create_text_array(map(format_cell, series.astype(object))))
        else:
            columns.append(pa.array(series, from_pandas=True))
    return pa.table(columns, list(map(format_cell, frame.columns)))


def parse_parquet(data: bytes) -> TextTable:
    try:
        return convert_frame(ParquetFile(pa.BufferReader(data)).read())
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"the Parquet file cannot be read ({error}): export it again") from None


def parse_json(data: bytes) -> TextTable:
    """Parse JSON Lines, or one array of objects."""
    if data.lstrip().startswith(b"["):
        return _convert_records(enumerate(_load_json(data, 1), start=1), "record")
    lines = [(line, text) for line, text in enumerate(data.splitlines(), start=1) if text.strip()]
    table = _convert_records(((line, _load_json(text, line)) for line, text in lines), "line")
    if len(lines) == 1 and len(table.names) > 1:
        values = _load_json(lines[0][1], 1).values()
        if all(isinstance(value, dict | list) for value in values):
            raise DataError(_NOT_A_RECORD_MESSAGE, lines[0][0], unit="line")
    return table


def _load_json(text: bytes, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        problem = f"this is not valid JSON ({error.msg}): write one object per line"
        raise DataError(problem, first_line + error.lineno - 1, unit="line") from None


def _convert_records(records: Iterable[tuple[int, Any]], unit: str) -> TextTable:
    """Convert numbered mappings, named tuples or dataclasses. A missing key is an empty cell."""
    names: dict[object, None] = {}
    rows = []
    for number, record in records:
        if hasattr(record, "_asdict"):
            record = record._asdict()
        elif is_dataclass(record):
            record = {field.name: getattr(record, field.name) for field in fields(record)}
        if not isinstance(record, Mapping):
            raise DataError(_NOT_A_RECORD_MESSAGE, number, unit=unit)
        names.update(dict.fromkeys(record))
        if len(names) > MAX_COLUMNS:
            problem = f"the records exceed the limit of {MAX_COLUMNS:,} distinct keys"
            raise DataError(problem, number, unit=unit)
        rows.append((number, [format_cell(record.get(name)) for name in names]))
    if not names:
        raise DataError("there are no records: pass at least one")
    return TextTable.from_rows(list(map(format_cell, names)), rows, unit)
