"""Validation of input columns. JAX clamps an invalid index silently, so this runs on the host."""

__lazy_modules__ = ["pandas"]

from collections.abc import Iterable, Sized
from numbers import Integral

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxrank.data.chunks import map_chunks, map_rows
from jaxrank.errors import DataError

type Column = ArrayLike | Iterable[object]
"""One value per row: a list, an array, or a column of a data frame."""

MAX_INDEX = 2**31 - 1
MAX_ENTRY_COUNT = 2**31 - 2**27
"""Occurrences of items in judgements. Padded to a bucket, they still have int32 indices."""
MAX_WEIGHT = np.float64(1e9)
INVALID_WEIGHT_MESSAGE = f"a weight must be a number from 0 to {MAX_WEIGHT:g}, not {{}}"


def validate_rows(is_invalid: np.ndarray, values: np.ndarray, column: str, problem: str) -> None:
    """Raise `DataError` for the first invalid cell, whose value replaces `{}` in `problem`."""
    if is_invalid.any():
        cell = np.unravel_index(is_invalid.argmax(), is_invalid.shape)
        raise DataError(problem.format(repr(values.item(cell))), int(cell[0]) + 1, column)


def validate_integer(name: str, value: object, minimum: int, maximum: float = MAX_INDEX) -> int:
    if not isinstance(value, Integral) or int(value) < minimum:
        raise DataError(f"{name} must be a whole number from {minimum} up, not {value!r}")
    if int(value) > maximum:
        raise DataError(f"{name} must be at most {maximum:,}, not {value!r}")
    return int(value)


def validate_entry_count(entry_count: int, column: str | None = None) -> None:
    if entry_count > MAX_ENTRY_COUNT:
        raise DataError(
            f"the judgements have {entry_count:,} entries and the limit is {MAX_ENTRY_COUNT:,}: "
            "merge repeats into weights, or give each of several processes a part",
            column=column,
        )


def validate_lengths(may_be_empty: bool = False, /, **columns: Sized | None) -> None:
    lengths = {name: len(values) for name, values in columns.items() if values is not None}
    if len(set(lengths.values())) > 1:
        actual = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise DataError(f"the columns must have equal lengths, but {actual}")
    if not (may_be_empty or any(lengths.values())):
        raise DataError("there are no judgements: pass at least one row")


def convert_indices(
    values: ArrayLike, column: str, size: int | None, *, ndim: int = 1, minimum: int = 0
) -> tuple[np.ndarray, int]:
    """Return an int32 copy of indices below `size`, and `size`, which is inferred if None."""
    array = np.asarray(values)
    if array.ndim != ndim or (array.size and array.dtype.kind not in "iu"):
        actual = f"{array.dtype} with shape {array.shape}"
        problem = f"indices must be a {ndim}-dimensional array of integers, not {actual}"
        raise DataError(problem, column=column)
    validate_entry_count(array.size, column)
    indices = np.empty(array.shape, np.int32)

    def copy_chunk(rows: slice) -> tuple[int, int]:
        indices[rows] = chunk = array[rows]
        return (int(chunk.min()), int(chunk.max())) if chunk.size else (0, 0)

    minima, maxima = zip(*map_chunks(copy_chunk, len(array), array[:1].size), strict=True)
    largest = max(0, *maxima)
    size = min(largest + 1 if size is None else int(size), MAX_INDEX)
    if largest >= size or min(minima) < minimum:
        is_invalid = (array < minimum) | (array >= size)
        validate_rows(is_invalid, array, column, f"index {{}} is outside 0..{size - 1}")
    return indices, size


def convert_numbers(values: Column, column: str) -> np.ndarray:
    """Return a float64 copy, with NaN for every missing value and 0.0 for -0.0."""
    return map_rows(lambda chunk: chunk.astype(np.float64) + 0.0, _convert_numeric(values, column))


def convert_weights(values: Column | None) -> np.ndarray | None:
    if values is None:
        return None
    weight = _convert_numeric(values, "weight")
    validate_rows(map_rows(find_invalid_weights, weight), weight, "weight", INVALID_WEIGHT_MESSAGE)
    return map_rows(lambda chunk: chunk.astype(np.float32), weight)


def find_invalid_weights(weight: np.ndarray) -> np.ndarray:
    return ~((weight >= 0) & (weight <= MAX_WEIGHT))


def convert_flags(values: Column | None, column: str) -> np.ndarray | None:
    if values is None:
        return None
    flag = _convert_numeric(values, column)
    is_invalid = map_rows(lambda chunk: (chunk != 0) & (chunk != 1), flag)
    validate_rows(is_invalid, flag, column, "use true or false (1 or 0), not {}")
    return map_rows(lambda chunk: chunk.astype(bool), flag)


def _convert_numeric(values: Column, column: str) -> np.ndarray:
    """Return a one-dimensional numeric array, which may share memory with `values`."""
    try:
        array = np.asarray(values)
        if array.dtype == object:
            array = np.where(pd.isna(array), np.nan, array)
        if array.dtype.kind not in "biuf":
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(f"every value must be a number ({error})", column=column) from None
    if array.ndim != 1:
        raise DataError(f"expected one number per row, not shape {array.shape}", column=column)
    return array
