"""Arrow columns, converted through buffers: Arrow's own conversions import pandas."""

import json
import re
from collections.abc import Iterable, Set
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxrank.io.escaping import unescape_label
from jaxrank.io.short_text import encode_words, pack_words, unpack_words

_WHITESPACE = " \t\r\n\u00a0\u2007\u202f\u3000\u200b\ufeff"
_SURROGATE = re.compile("[\ud800-\udfff]")


class EncodedColumn(NamedTuple):
    """Row i holds `values[codes[i]]`. The values are normalized, and may repeat."""

    codes: np.ndarray
    values: pa.Array


def create_number_array(values: np.ndarray) -> pa.Array:
    """Convert to Arrow, with null for NaN."""
    validity = None
    if values.dtype.kind == "f":
        validity = pa.py_buffer(np.packbits(~np.isnan(values), bitorder="little"))
    data = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [validity, data])


def create_text_array(texts: Iterable[str]) -> pa.Array:
    cells = [b"", *map(str.encode, texts)]
    offsets = pa.py_buffer(np.fromiter(map(len, cells), np.int64, len(cells)).cumsum())
    return pa.LargeStringArray.from_buffers(len(cells) - 1, offsets, pa.py_buffer(b"".join(cells)))


def format_cell(value: object, max_exact: float = 2.0**53) -> str:
    """Return a typed cell as text. A missing value is empty, 12.0 is 12, and a list is JSON.

    A float of `max_exact` or more has lost digits, so it is written as a spreadsheet shows it.
    """
    if isinstance(value, str):
        return value if value.isascii() else _SURROGATE.sub("\ufffd", value)
    if isinstance(value, float | np.floating):
        if np.isfinite(value) and abs(float(value)) >= max_exact:
            return f"{value:.16E}"
        return str(int(value)) if float(value).is_integer() else str(value).replace("nan", "")
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, list | Set) or (isinstance(value, np.ndarray) and value.ndim):
        return json.dumps(_format_entries(value), ensure_ascii=False)
    return "" if type(value).__name__ in ("NoneType", "NAType", "NaTType") else str(value)


def _format_entries(values: Iterable[object]) -> list[object]:
    return [
        _format_entries(value) if isinstance(value, list | Set | np.ndarray) else format_cell(value)
        for value in values
    ]


def encode_column(column: pa.ChunkedArray) -> EncodedColumn:
    """Dictionary-encode a column of any type as text."""
    is_extension = isinstance(column.type, pa.BaseExtensionType)
    if is_extension or pa.types.is_nested(column.type) or pa.types.is_null(column.type):
        column = pa.chunked_array([create_text_array(map(format_cell, column.to_pylist()))])
    if pa.types.is_dictionary(column.type):
        column = column.cast(pa.dictionary(pa.int32(), pa.large_string()))
    if pa.types.is_dictionary(column.type) or pa.types.is_string_view(column.type):
        column = column.cast(pa.large_string())
    if not len(column):
        return EncodedColumn(np.zeros(0, np.int32), create_text_array([]))
    codes, values = _encode_short_text(column) or _encode_by_value(column)
    if not _is_text(values):
        max_exact = 2.0**24 if values.type == pa.float32() else 2.0**53
        values = create_text_array(format_cell(value, max_exact) for value in values.to_pylist())
    return EncodedColumn(codes, normalize_text(values.cast(pa.large_string())))


def normalize_text(texts: pa.Array) -> pa.Array:
    """Trim whitespace, replace no-break spaces, apply Unicode NFC, and remove escapes."""
    texts = pc.utf8_trim(texts, _WHITESPACE)
    if not (content := get_text_bytes(texts)).isascii():
        texts = pc.utf8_normalize(pc.replace_substring(texts, "\u00a0", " "), "NFC")
    if b"'" in content or b"\\" in content:
        is_escaped = pc.or_(pc.starts_with(texts, "'"), pc.match_substring(texts, "\\"))
        labels = create_text_array(map(unescape_label, texts.filter(is_escaped).to_pylist()))
        texts = pc.replace_with_mask(texts, is_escaped, labels)
    return texts


def get_text_bytes(texts: pa.Array) -> bytes:
    """Return the concatenated text, in which a search is far faster than in each value."""
    return bytes(texts.buffers()[2] or b"")


def _is_text(column: pa.Array | pa.ChunkedArray) -> bool:
    return not column.null_count and column.type in (pa.string(), pa.large_string())


def _encode_by_value(column: pa.ChunkedArray) -> EncodedColumn:
    chunks = column.dictionary_encode(null_encoding="encode").chunks
    codes = np.concatenate([np.from_dlpack(chunk.indices) for chunk in chunks])
    return EncodedColumn(codes, chunks[-1].dictionary)


def _encode_short_text(column: pa.ChunkedArray) -> EncodedColumn | None:
    """The padding is spaces, which `normalize_text` trims."""
    if not _is_text(column) or (words := pack_words(column, " ")) is None or not words[:, 0].all():
        return None
    codes, distinct = encode_words(words)
    return EncodedColumn(codes, unpack_words(distinct))
