"""Detection of a source's format, and its conversion to a table of text."""

import json
import os
import re
from pathlib import Path
from typing import IO, Any, cast

from jaxrank.errors import DataError
from jaxrank.io.sources.delimited import HEAD_BYTES, parse_delimited
from jaxrank.io.sources.header_row import HeaderPredicate
from jaxrank.io.sources.records import Frame, convert_frame, parse_json, parse_parquet
from jaxrank.io.sources.workbook import parse_workbook
from jaxrank.io.table import TextTable

type Source = str | os.PathLike[str] | bytes | IO[bytes] | IO[str] | Frame

MAX_FILE_BYTES = 8 * 2**30

_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_PREFLIB = re.compile(rb"#\s*NUMBER ALTERNATIVES\s*:", re.IGNORECASE)
# Until 2022: the number of alternatives, their numbered names, and then three totals.
_OLD_PREFLIB = re.compile(rb"\s*\d+[ \t]*[\r\n]+(?:\d+,[^\r\n]*[\r\n]+)+?\d+, *\d+, *\d+ *[\r\n]")


def open_source(
    source: Source,
    is_header: HeaderPredicate,
    sheet: str | None = None,
    encoding: str | None = None,
) -> TextTable | str:
    """Return a table, or the text of a PrefLib file. The content determines the format."""
    data: bytes | str
    if isinstance(source, str | os.PathLike):
        data = _read_bytes(Path(source))
    elif isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
    elif callable(getattr(source, "read", None)):
        data = _read_buffer(cast("IO[Any]", source))
    else:
        return convert_frame(source)
    if isinstance(data, str):
        data, encoding = data.encode(errors="surrogatepass"), "utf-8"
    if data.startswith(_WORKBOOK_SIGNATURES):
        return parse_workbook(data, is_header, sheet)
    if sheet is not None:
        raise DataError(f"{sheet=} was given, but this file is not a workbook")
    if data.startswith(b"PAR1") and data.endswith(b"PAR1"):
        return parse_parquet(data)
    if encoding or not data.isascii() or b"\0" in data:
        data = _convert_to_utf8(data, encoding)
    if re.match(rb'\s*(\[\s*)?\{\s*"', data):
        return parse_json(data)
    if _PREFLIB.search(data, 0, HEAD_BYTES) or _OLD_PREFLIB.match(data, 0, HEAD_BYTES):
        return data.decode()
    return parse_delimited(data, is_header)


def _read_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            limit = f"{MAX_FILE_BYTES / 2**30:g} GiB"
            raise DataError(f"the file exceeds the limit of {limit}: split it by assignment")
        return path.read_bytes()
    except OSError as error:
        raise DataError(f"cannot read {str(path)!r}: {error.strerror}") from None


def _read_buffer(buffer: IO[bytes] | IO[str]) -> bytes | str:
    try:
        return buffer.read()
    except (OSError, ValueError) as error:
        raise DataError(f"cannot read the buffer: {error}") from None


def _convert_to_utf8(data: bytes, encoding: str | None) -> bytes:
    """An invalid byte becomes U+FFFD, which raises `DataError` if its cell is used."""
    try:
        text = data.decode(encoding or json.detect_encoding(data), errors="replace")
        text = text.removeprefix("\ufeff")
    except LookupError:
        raise DataError(f"unknown encoding {encoding!r}: use a name such as 'cp1252'") from None
    if encoding and not text.isascii() and _is_utf8(data) and text != data.decode("utf-8-sig"):
        # One --encoding applies to all of a command's files, and would garble this one's ids.
        raise DataError(f"the file is UTF-8, not {encoding}: save every file as UTF-8")
    if "\0" in text:
        raise DataError(
            "this is not a table in text, a workbook or Parquet: save it as CSV in UTF-8, "
            "or name its encoding with encoding= (--encoding)"
        )
    return text.encode()


def _is_utf8(data: bytes) -> bool:
    return not data.isascii() and data.decode(errors="ignore").encode() == data
