"""Repeats that only the source shows: a table pasted twice, and the times of resubmissions."""

import math
import zlib
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxrank.data import Comparisons, Judgements, duplicates
from jaxrank.data.labels import format_count
from jaxrank.data.ordering import hash_rows
from jaxrank.io.layouts.long_table import ITEM_ROLES, LongTable
from jaxrank.io.table import TextTable
from jaxrank.io.times import parse_times


class ParsedTable(NamedTuple):
    """Judgements, and the rows from which they were parsed.

    Attributes:
        source_row: for each row of `long`, the `source_row` of its judgement. None if equal.
    """

    data: Judgements
    long: LongTable
    source_row: np.ndarray | None = None

    def find_table_rows(self) -> np.ndarray:
        """Return the first row of `long` of each judgement."""
        rows = self.data.get_source_rows()
        if self.source_row is None:
            return rows
        return np.unique(self.source_row, return_index=True)[1][rows]


def drop_pasted_copies(long: LongTable) -> LongTable:
    """Keep one copy of a table that is the same rows several times over, in every named column."""
    table = long.table
    if "weight" in long.roles or not len(table):
        return long
    required = [long.roles[role] for role in ITEM_ROLES if role in long.roles]
    # Comparing the first rows of two copies usually makes a pass over the table unnecessary.
    periods = np.array(_list_proper_divisors(len(table)), np.intp)
    first_rows = _hash_cells(table.take(np.append(0, periods)), required)
    columns = _find_named_columns(table)
    for period in periods[first_rows[1:] == first_rows[0]].tolist():
        if not _has_period(table, [*required, *columns], period):
            continue
        block = long.take(np.arange(period))
        distinct_count = len(np.unique(_hash_cells(block.table, columns)))
        if not duplicates.is_distinctive(distinct_count, len(block.graders[0])):
            break
        count = format_count(len(np.unique(table.lines[period:])), "row")
        note = f"Left out {count} as duplicates: the table is {len(table) // period:,} identical "
        block.table.notes += (note + "copies.",)
        return replace(long, table=block.table)
    return long


def resolve_repeats(parsed: ParsedTable) -> tuple[Judgements, np.ndarray]:
    """Return the judgements without superseded submissions, and the source lines of those."""
    data, long, source_row = parsed
    table, superseded_lines = long.table, np.arange(0)
    groups = long.find_group_columns()
    counts_each_round = long.options.pool or "round" in long.named_roles
    if "round" in long.roles and counts_each_round:
        groups.append(long.roles["round"])
    if groups and not isinstance(data, Comparisons):
        data = data._replace(occasion=_hash_cells(table, groups)[parsed.find_table_rows()])
    rows, key = duplicates.find_resubmissions(data)
    if len(rows):
        # Rankings are numbered by their bundles' labels, which need not follow the table.
        table_rows = parsed.find_table_rows()[rows]
        order = np.argsort(table_rows)
        rows = rows[order]
        if "round" in long.roles:
            _validate_one_round(long.take(table_rows[order]), key[order])
        is_superseded, kept = _find_superseded(long, table_rows[order], key[order])
        dropped = data.get_source_rows()[rows[is_superseded]]
        lines = dropped if source_row is None else np.isin(source_row, dropped)
        superseded_lines = table.lines[lines]
        data = data.take(np.delete(np.arange(len(data)), rows[is_superseded]))
        data.notes += (duplicates.describe_resubmissions(len(dropped), data.noun, kept),)
    if duplicates.count_copies(data) > 1:
        # Rows that differ in any column, such as a time, are not copies.
        table_rows = parsed._replace(data=data).find_table_rows()
        data = data._replace(occasion=_hash_cells(table, _find_named_columns(table))[table_rows])
    return data, superseded_lines


def _validate_one_round(long: LongTable, key: np.ndarray) -> None:
    """Raise if rows with one `key`, which are resubmissions, are from different rounds."""
    column = long.roles["round"]
    name = long.table.names[column]
    problem = (
        "a grader judged the same items in {} and in another round: to count each round, pass "
        f"round={name!r} (--column {f'round={name}'!r}); to count only the latest, pass "
        f"time={name!r} (--column {f'time={name}'!r})"
    )
    long.table.validate_dependence(key, column, column, problem)


def _find_superseded(long: LongTable, rows: np.ndarray, key: np.ndarray) -> tuple[np.ndarray, str]:
    """Mask the superseded ones of `rows`, and describe the one that is kept."""
    by_row, kept = duplicates.find_superseded(key), "the last one in the table"
    if (column := long.roles.get("time")) is None:
        return by_row, kept
    name, readings = long.table.names[column], parse_times(long.table, column, rows)
    masks = [duplicates.find_superseded(key, time) for time in readings]
    if masks and np.array_equal(masks[0], masks[-1]):
        return masks[0], f"the latest by {name!r}"
    return by_row, f"the order of the times in {name!r} is unclear, so {kept}"


def _list_proper_divisors(count: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(count) + 1) if count % divisor == 0]
    return sorted({*small, *(count // divisor for divisor in small)} - {count})


def _has_period(table: TextTable, columns: Iterable[int], period: int) -> bool:
    for column in columns:
        codes, values = table.encode(column)
        # Cells that differ only before normalization have different codes.
        codes = np.from_dlpack(values.dictionary_encode().indices)[codes]
        if not np.array_equal(codes[period:], codes[:-period]):
            return False
    return True


def _find_named_columns(table: TextTable) -> list[int]:
    """Return every column but a data frame's index, which has no name."""
    names = enumerate(table.names)
    return [column for column, name in names if name and not name.startswith("Unnamed: ")]


def _hash_cells(table: TextTable, columns: Iterable[int]) -> np.ndarray:
    """Return a non-negative hash of each row's text, which is the same in any table."""
    checksums = (table.map_cells(x, lambda text: zlib.crc32(text.encode()), "u4") for x in columns)
    return (hash_rows(*checksums) >> np.uint64(2)).view(np.int64)
