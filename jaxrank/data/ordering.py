"""Hashing and parallel sorting of rows, for an order that does not depend on the input's."""

import numpy as np

from jaxrank.data.chunks import CHUNK_SIZE, THREAD_COUNT, map_chunks, map_rows, map_tasks

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def split_columns(*columns: np.ndarray | None) -> list[np.ndarray]:
    """Return the columns that are not None, with each matrix split into its columns."""
    return [part for column in columns if column is not None for part in np.atleast_2d(column.T)]


def hash_rows(*columns: np.ndarray | None) -> np.ndarray:
    """Hash each row of the columns or matrices to 64 bits. At least one must not be None."""
    present = split_columns(*columns)
    state = np.ones(len(present[0]), np.uint64)
    for column in present:
        state += column.view(f"u{column.itemsize}")
        state *= _HASH_MULTIPLIER
        state ^= state >> np.uint64(32)
        state *= _HASH_MULTIPLIER
    return state


def sort_keys(keys: np.ndarray) -> None:
    """Sort in place: partition at medians until each thread has a part, then sort the parts."""
    if len(keys) <= CHUNK_SIZE:
        keys.sort()
        return
    parts = [keys]
    while len(parts) < THREAD_COUNT and len(parts[0]) > CHUNK_SIZE:
        map_tasks(lambda part: part.partition(len(part) // 2), parts)
        parts = [half for part in parts for half in np.split(part, [len(part) // 2])]
    map_tasks(np.ndarray.sort, parts)


def argsort_rows(primary: np.ndarray, primary_bits: int, *columns: np.ndarray | None) -> np.ndarray:
    """Return the permutation that sorts rows by `primary`, then by a hash of `columns`.

    A key holds the leading bits of both and the row index, because sorting values is several
    times faster than an argsort. `primary` must be less than `2**primary_bits`.
    """
    row_count = len(primary)
    row_mask = np.uint64(2 ** row_count.bit_length() - 1)
    row_hash = map_rows(hash_rows, *(column for column in columns if column is not None))
    keys = np.empty(row_count, np.uint64)

    def build_keys(rows: slice) -> None:
        key = primary[rows].astype(np.uint64) << (64 - primary_bits)
        key |= row_hash[rows] >> primary_bits
        keys[rows] = key & ~row_mask | np.arange(rows.start, rows.stop, dtype=np.uint64)

    map_chunks(build_keys, row_count)
    sort_keys(keys)
    order = map_rows(lambda key: (key & row_mask).view(np.int64), keys)

    # Different rows whose leading bits collide are still in input order, so sort those exactly.
    is_tied = map_rows(lambda left, right: (left ^ right) <= row_mask, keys[:-1], keys[1:])
    tied = np.flatnonzero(is_tied)
    left, right = order[tied], order[tied + 1]
    if ((primary[left] != primary[right]) | (row_hash[left] != row_hash[right])).any():
        indices = np.flatnonzero(np.append(is_tied, False) | np.append(False, is_tied))
        rows = order[indices]
        order[indices] = rows[np.lexsort((row_hash[rows], primary[rows]))]
    return order
