"""Dictionary encoding and sorting of short text, as rows of 64-bit words.

With a million distinct ids, Arrow waits for one cache miss per row. NumPy's gathers overlap them.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxrank.data.chunks import CHUNK_SIZE
from jaxrank.data.ordering import hash_rows

_MIN_ROW_COUNT = 50_000
_MAX_BYTE_COUNT = 40
_ROWS_PER_SLOT = 4
_SEED_STEP = 0x9E3779B9


def pack_words(column: pa.ChunkedArray, padding: str) -> np.ndarray | None:
    """Return (rows, width) words of padded text. None if the column is small or its text long."""
    if len(column) < _MIN_ROW_COUNT:
        return None
    if not 0 < (byte_count := pc.max(pc.binary_length(column)).as_py()) <= _MAX_BYTE_COUNT:
        return None
    width = -(-byte_count // 8)
    words, start = np.empty(len(column) * width, np.uint64), 0
    for chunk in filter(len, column.chunks):
        padded, size = pc.ascii_rpad(chunk, 8 * width, padding), len(chunk) * width
        words[start : start + size] = np.frombuffer(padded.buffers()[2], np.uint64, size)
        start += size
    return words.reshape(-1, width)


def encode_words(words: np.ndarray, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each row among the distinct rows, and those. No row may start with 0.

    Every row is written to the slot of its hash. The rows whose slot ends up with another value
    are then encoded in the same way, with another seed.
    """
    row_count, width = words.shape
    bit_count = (row_count // _ROWS_PER_SLOT + 1).bit_length()
    table, row_type = np.zeros((2**bit_count, width), np.uint64), f"V{8 * width}"
    chunks = [slice(start, start + CHUNK_SIZE) for start in range(0, row_count, CHUNK_SIZE)]
    codes, is_displaced = np.empty(row_count, np.int32), np.empty(row_count, bool)
    for rows in chunks:
        row_hash = hash_rows(*words[rows].T) * np.uint64(2 * seed + 1)
        codes[rows] = slots = (row_hash >> np.uint64(64 - bit_count)).view(np.int64)
        table.view(row_type).put(slots, words[rows].view(row_type))
    is_used = table[:, 0] != 0
    slot_code, distinct = np.cumsum(is_used, dtype=np.int32) - 1, table.compress(is_used, axis=0)
    for rows in chunks:
        codes[rows] = slot_code.take(codes[rows])
        is_displaced[rows] = (distinct.take(codes[rows], axis=0) != words[rows]).any(axis=1)
    if not len(displaced := np.flatnonzero(is_displaced)):
        return codes, distinct
    other_codes, others = encode_words(words.take(displaced, axis=0), seed + _SEED_STEP)
    codes[displaced] = other_codes + len(distinct)
    return codes, np.concatenate([distinct, others])


def unpack_words(words: np.ndarray) -> pa.Array:
    """Return the text of each row, with its padding."""
    text_type = pa.binary(8 * words.shape[1])
    texts = pa.Array.from_buffers(text_type, len(words), [None, pa.py_buffer(words)])
    return texts.cast(pa.large_string())


def rank_texts(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return each text's index among the sorted distinct ones, and a row that has each of those."""
    words = pack_words(pa.chunked_array([texts]), "\0")
    if words is None or pc.ends_with(texts, "\0").true_count:
        index = np.from_dlpack(pc.rank(texts, tiebreaker="dense")).astype(np.int32) - 1
    else:
        keys = words.view(">u8").astype(np.uint64)
        order = np.argsort(keys[:, 0]) if keys.shape[1] == 1 else np.lexsort(keys.T[::-1])
        keys = keys.take(order, axis=0)
        index = np.empty(len(texts), np.int32)
        index[order] = np.cumsum(np.append(False, (keys[1:] != keys[:-1]).any(axis=1)))
    rows = np.empty(index.max(initial=-1) + 1, np.intp)
    rows[index] = np.arange(len(index))
    return index, rows
