"""A table of text. Columns are dictionary-encoded on first use, so each value is parsed once."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice, zip_longest
from typing import NamedTuple, NoReturn, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike

from jaxrank.data.chunks import map_tasks, take_rows
from jaxrank.data.labels import format_count, format_labels
from jaxrank.errors import DataError
from jaxrank.io.columns import (
    EncodedColumn,
    create_number_array,
    create_text_array,
    encode_column,
    get_text_bytes,
    normalize_text,
)
from jaxrank.io.short_text import rank_texts

_BATCH_ROWS = 50_000
_HEAD_ROWS = 2_000
PLACEHOLDERS = (
    *("-", "--", "---", "–", "—", "n/a", "<na>", "(blank)", "unknown", "not found"),
    *("user not found", "unknown user", "deleted user", "[deleted]"),
)
"""Cells that stand for a missing id, in any letter case."""
_BLANK_CELLS = ("", "```", "```csv", "```tsv", "```text", "~~~")  # Markdown's fences hold no data.


class InvalidCellPattern(NamedTuple):
    """Text that a spreadsheet writes instead of a value. `substring` is a fast filter."""

    substring: str
    pattern: str
    problem: str


FORMULA_ERROR = InvalidCellPattern(
    "#",
    r"#(N/A|GETTING_DATA|[A-Z/0]{3,}[!?])",
    "{} is a formula's error: correct the formula, or clear the cell if it has no value",
)
UNDECODED_TEXT = InvalidCellPattern(
    "\ufffd",
    "(?s).*\ufffd.*",
    "{} has bytes that are invalid in the encoding: save the file as UTF-8, or name its encoding, "
    "as in encoding='cp1252' (--encoding cp1252) for Western European Windows",
)
_ROUNDED_ID = InvalidCellPattern(
    "+",
    r"-?\d([.,]\d+)?[Ee]\+\d\d",
    "{} is a long number that a spreadsheet has rounded, so ids may have merged: "
    "save the column as text",
)


class _RepeatedColumn(NamedTuple):
    """These rows of another table's column, which is encoded only if it is read."""

    table: "TextTable"
    column: int
    rows: np.ndarray


class TextTable:
    """Columns are identified by index, as names can repeat.

    Attributes:
        lines: each row's line in the source.
        title_count: the number of non-empty rows above the header.
    """

    title_count = 0

    def __init__(
        self,
        names: Sequence[str],
        columns: Sequence[pa.ChunkedArray | EncodedColumn | _RepeatedColumn],
        lines: np.ndarray,
        unit: str = "row",
    ) -> None:
        self.names: list[str] = normalize_text(create_text_array(names)).to_pylist()
        self.lines, self.unit = lines, unit
        self.notes: tuple[str, ...] = ()
        self._columns = list(columns)
        self._rows: np.ndarray | None = None
        self._selected_columns: dict[int, EncodedColumn] = {}
        # For each column that `expand_rows` added: the name of every row's source column.
        self._source_names: dict[int, EncodedColumn] = {}

    @classmethod
    def from_rows(
        cls, names: Sequence[str], rows: Iterable[tuple[int, list[str]]], unit: str
    ) -> Self:
        """Build from (line, cells) pairs. A row may be shorter than the header."""
        column_chunks: list[list[pa.Array]] = [[] for _ in names]
        lines, rows = [np.arange(0)], iter(rows)
        while batch := list(islice(rows, _BATCH_ROWS)):
            for line, row in batch:
                if len(row) > len(names) and "".join(row[len(names) :]).strip():
                    problem = f"there are {len(row)} cells under a header of {len(names)}"
                    fix = "quote any value that contains the separator"
                    raise DataError(f"{problem}: {fix}", line, unit=unit)
            lines.append(np.array([line for line, _ in batch]))
            transposed = zip_longest(names, *(row for _, row in batch), fillvalue="")
            for chunks, cells in zip(column_chunks, transposed, strict=False):
                chunks.append(pa.array(cells[1:], pa.string()))
        columns = [pa.chunked_array(chunks, pa.string()) for chunks in column_chunks]
        return cls(names, columns, np.concatenate(lines), unit)

    def __len__(self) -> int:
        return len(self.lines)

    def take(self, rows: np.ndarray) -> Self:
        """Return the rows that a boolean mask or an array of indices selects."""
        result = copy.copy(self)
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        result._rows = rows if self._rows is None else self._rows[rows]
        result.lines, result._selected_columns = self.lines[rows], {}
        return result

    def take_head(self) -> Self:
        """Return the first rows, whose cells can be inspected without encoding whole columns."""
        if len(self) <= _HEAD_ROWS:
            return self
        head = self.take(np.arange(_HEAD_ROWS))
        assert head._rows is not None
        stop = int(head._rows.max()) + 1
        head._columns = [x[:stop] if isinstance(x, pa.ChunkedArray) else x for x in self._columns]
        return head

    def rename_columns(self, names: Sequence[str]) -> Self:
        result = copy.copy(self)
        result.names = list(names)
        return result

    def drop_rows(self, mask: np.ndarray, noun: str = "", reason: str = "") -> Self:
        """Drop the masked rows. If `noun` is given, count them in a note."""
        if not mask.any():
            return self
        result = self.take(~mask)
        if noun:
            result.notes += (f"Left out {format_count(int(mask.sum()), noun)} {reason}.",)
        return result

    def preload_columns(self, columns: Iterable[int]) -> None:
        """Encode columns in parallel. Arrow releases the GIL."""
        map_tasks(self.encode, list(set(columns)))
        pa.default_memory_pool().release_unused()

    def encode(self, column: int) -> EncodedColumn:
        """Return a column, with only the values that this table's rows use."""
        if column in self._selected_columns:
            return self._selected_columns[column]
        source = self._columns[column]
        if isinstance(source, _RepeatedColumn):
            codes, values = source.table.encode(source.column)
            source = EncodedColumn(codes[source.rows], values)
        elif not isinstance(source, EncodedColumn):
            source = encode_column(source)
        self._columns[column] = source
        if self._rows is None:
            return source
        codes, values = source.codes[self._rows], source.values
        if len(codes) > len(values):
            is_used = np.bincount(codes, minlength=len(values)) > 0
            used, codes = np.flatnonzero(is_used), (np.cumsum(is_used, dtype=np.int32) - 1)[codes]
        else:
            used, codes = np.unique(codes, return_inverse=True)
        self._selected_columns[column] = EncodedColumn(
            codes, values.take(create_number_array(used))
        )
        return self._selected_columns[column]

    def encode_labels(self, *columns: int) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the columns' sorted labels, and each column as indices. An empty cell is -1."""
        parts = [self.encode(column) for column in columns]
        values = pa.concat_arrays([part.values for part in parts])
        label_index, rows = rank_texts(values)
        labels = np.fromiter(values.take(create_number_array(rows)).to_pylist(), object, len(rows))
        empty_count = int(len(labels) > 0 and labels[0] == "")
        maps = np.split(label_index - empty_count, np.cumsum([len(x.values) for x in parts])[:-1])
        indices = [take_rows(index_map, x.codes) for index_map, x in zip(maps, parts, strict=True)]
        return labels[empty_count:], indices

    def encode_ids(self, *columns: int) -> tuple[np.ndarray, list[np.ndarray]]:
        """Like `encode_labels`, but raise `DataError` for an empty or corrupted cell."""
        labels, indices = self.encode_labels(*columns)
        for column, index in zip(columns, indices, strict=True):
            if index.min(initial=0) < 0:
                row = int(index.argmin())
                problem = f"the cell is empty in the row {self._format_row(row)}: fill it in, or "
                self.raise_error(row, column, problem + "remove a row of headings, units or totals")
            self.validate_patterns(column, FORMULA_ERROR, _ROUNDED_ID, UNDECODED_TEXT)
        return labels, indices

    def _format_row(self, row: int) -> str:
        table = self.take(np.array([row]))
        columns = [index for index in range(len(self.names)) if index not in self._source_names]
        return format_labels(np.array([table.map_cells(x)[0][:30] for x in columns], object), 8)

    def map_cells(
        self, column: int, function: Callable[[str], object] = str, dtype: DTypeLike = object
    ) -> np.ndarray:
        """Apply `function` to every cell, calling it once per distinct value."""
        codes, values = self.encode(column)
        return np.fromiter(map(function, values.to_pylist()), dtype, len(values))[codes]

    def list_values(self, column: int) -> list[str]:
        """Return the distinct non-empty cells."""
        return list(dict.fromkeys(filter(None, self.encode(column).values.to_pylist())))

    def match_value(self, column: int, text: str) -> np.ndarray:
        """Return a mask of the rows whose cell equals `text`."""
        codes, values = self.encode(column)
        return _expand_mask(pc.equal(values, create_text_array([text])[0]), codes)

    def match_words(self, column: int, words: Iterable[str]) -> np.ndarray:
        """Return a mask of the rows whose cell is one of `words`, in any ASCII letter case."""
        codes, values = self.encode(column)
        lowercase_words = pc.ascii_lower(create_text_array(words))
        return _expand_mask(pc.is_in(pc.ascii_lower(values), lowercase_words), codes)

    def group_rows(self, column: int) -> dict[str, np.ndarray]:
        """Return the row indices of each label."""
        labels, (index,) = self.encode_ids(column)
        rows = np.split(np.argsort(index, kind="stable"), np.cumsum(np.bincount(index))[:-1])
        return dict(zip(labels.tolist(), rows, strict=False))

    def drop_blank_and_header_rows(self, key_column: int) -> Self:
        """Other columns are encoded only if a row matches in `key_column`.

        Raises:
            DataError: if a row has the header's names in another order.
        """
        # A header of numbers, as in a grid of numbered items, cannot be told from a data row.
        names = [] if "".join(self.names).isdigit() else self.names
        rows = np.flatnonzero(self.match_words(key_column, [*_BLANK_CELLS, *names]))
        if not len(rows):
            return self
        candidates, column_count = self.take(rows), len(self.names)
        is_blank = candidates._match_rows([_BLANK_CELLS] * column_count)
        is_header = candidates._match_rows([names] * column_count) & ~is_blank
        is_repeat = candidates._match_rows([[name] for name in self.names]) & is_header
        if len(set(names)) == column_count:
            has_all_names = np.ones(len(rows), bool)
            for name in names if (is_header & ~is_repeat).any() else ():
                matches = [candidates.match_words(x, [name]) for x in range(column_count)]
                has_all_names &= np.any(matches, axis=0)
            problem = (
                "this row has the header's names in another order: stack only tables with the "
                "same columns, and start the file with a header"
            )
            candidates.validate_rows(is_header & ~is_repeat & has_all_names, key_column, problem)
        status = np.zeros(len(self), np.int8)
        status[rows] = is_blank + 2 * is_repeat
        table = self.drop_rows(status == 1)
        return table.drop_rows(status[status != 1] == 2, "repeat", "of the header")

    def _match_rows(self, words: Sequence[Sequence[str]]) -> np.ndarray:
        """Mask the rows in which every cell is one of its column's `words`."""
        mask = np.ones(len(self), bool)
        for column, column_words in enumerate(words):
            if mask.any():
                mask &= self.match_words(column, column_words)
        return mask

    def stack_columns(
        self,
        columns: Sequence[int],
        name: str,
        attributes: Mapping[str, list[str]],
        keep_blank: bool = False,
    ) -> Self:
        """Return one row per non-empty cell of `columns`, with all the columns of its source row.

        The cell is appended as the column `name`. Each of `attributes`, which has one text for
        each of `columns`, is appended after it.
        """
        parts = [self.encode(column) for column in columns]
        filled_rows = [np.flatnonzero(~self.match_value(x, "") | keep_blank) for x in columns]
        source = np.repeat(np.arange(len(columns)), [len(rows) for rows in filled_rows])
        codes = np.concatenate(
            [part.codes[rows] for part, rows in zip(parts, filled_rows, strict=True)]
        )
        offsets = np.cumsum([0] + [len(part.values) for part in parts])
        values = pa.concat_arrays([part.values for part in parts])
        added = {name: EncodedColumn(codes + offsets[source], values)}
        added |= {key: EncodedColumn(source, create_text_array(x)) for key, x in attributes.items()}
        return self.expand_rows(np.concatenate(filled_rows), added, np.array(columns)[source])

    def expand_rows(
        self, rows: np.ndarray, added: Mapping[str, EncodedColumn], source_columns: np.ndarray
    ) -> Self:
        """Return `rows`, which may repeat, in the table's order and with the columns `added`.

        An error in an added cell names that row's entry in `source_columns`.
        """
        repeated = [_RepeatedColumn(self, column, rows) for column in range(len(self.names))]
        names = [*self.names, *added]
        result = type(self)(names, [*repeated, *added.values()], self.lines[rows], self.unit)
        result.notes, result.title_count = self.notes, self.title_count
        source_names = EncodedColumn(source_columns, create_text_array(self.names))
        result._source_names = dict.fromkeys(range(len(repeated), len(names)), source_names)
        return result.take(np.argsort(rows, kind="stable"))

    def validate_patterns(self, column: int, *patterns: InvalidCellPattern) -> None:
        values = self.encode(column).values
        content = get_text_bytes(values)
        for substring, pattern, problem in patterns:
            if substring.encode() not in content:
                continue
            for text in values.filter(pc.match_substring(values, substring)).to_pylist():
                if re.fullmatch(pattern, text):
                    self.validate_rows(self.match_value(column, text), column, problem)

    def validate_dependence(
        self, key: np.ndarray, column: int, reported: int, problem: str
    ) -> None:
        """Raise `DataError` at the column `reported` if rows with one `key` differ in `column`."""
        (value,) = self.encode_labels(column)[1]
        _, first_row, key_index = np.unique(key, return_index=True, return_inverse=True)
        self.validate_rows(value != value[first_row][key_index], reported, problem)

    def validate_rows(self, is_invalid: np.ndarray, column: int, problem: str) -> None:
        """Raise `DataError` for the first invalid row, whose cell replaces `{}` in `problem`."""
        if is_invalid.any():
            row = int(is_invalid.argmax())
            codes, values = self.encode(column)
            cell = values[int(codes[row])].as_py()[:80]
            self.raise_error(row, column, problem.replace("{}", repr(cell), 1))

    def raise_error(self, row: int, column: int, problem: str) -> NoReturn:
        name = self.names[column]
        if column in self._source_names and self._rows is not None:
            codes, names = self._source_names[column]
            name = names[int(codes[self._rows[row]])].as_py()
        raise DataError(problem, int(self.lines[row]), name, self.unit)


def _expand_mask(is_match: pa.Array, codes: np.ndarray) -> np.ndarray:
    """Convert a mask of a column's values to a mask of its rows."""
    if not is_match.true_count:
        return np.zeros(len(codes), bool)
    return np.from_dlpack(is_match.cast(pa.uint8())).view(bool)[codes]
