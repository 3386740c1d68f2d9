"""Covariates of judgements, as a float32 matrix with a name per column."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxrank.data.checks import Column, convert_numbers, validate_lengths, validate_rows
from jaxrank.errors import DataError

POSITION = "position"
"""The name of the coefficient of being shown first."""

MAX_COVARIATE = 1e12  # sums of squares must fit in float32

type Columns = Any
"""A mapping from names to columns, or a pandas or Polars data frame."""


def get_named_columns(table: Columns, argument: str) -> dict[str, Any]:
    """Return the columns of `table` by name. `argument` is the name for error messages."""
    if not hasattr(table, "columns") and not hasattr(table, "keys"):
        raise DataError(
            f"{argument} must be a data frame or a mapping from names to columns, "
            f"not {type(table).__name__}"
        )
    names = list(table.columns if hasattr(table, "columns") else table.keys())
    if len(set(map(str, names))) < len(names):
        raise DataError(f"the names of {argument} must be distinct, not {names}")
    return {str(name): table[name] for name in names}


def convert_covariate(values: Column, name: str) -> np.ndarray:
    """Return a float64 column, or raise DataError for a missing or infinite value."""
    column = convert_numbers(values, name)
    problem = f"a covariate must be a number of magnitude up to {MAX_COVARIATE:g}, not {{}}"
    validate_rows(~(np.abs(column) <= MAX_COVARIATE), column, name, problem)
    return column


def convert_covariates(
    table: Columns | None, convert: Callable[[Any, str], np.ndarray] = convert_covariate
) -> tuple[np.ndarray | None, tuple[str, ...]]:
    """Return the matrix of the columns that `convert(values, name)` gives, and their names."""
    if table is None or not (named := get_named_columns(table, "covariates")):
        return None, ()
    columns = {name: convert(values, name) for name, values in named.items()}
    validate_lengths(True, **columns)
    return np.stack(list(columns.values()), axis=1, dtype=np.float32), tuple(columns)


def select_covariates(
    matrix: np.ndarray | None, names: Sequence[str], selected: Sequence[str], row_count: int
) -> np.ndarray | None:
    """Return the columns `selected` of a matrix, with zeros for those that it lacks."""
    if tuple(names) == tuple(selected):
        return matrix
    result = np.zeros((row_count, len(selected)), np.float32)
    for index, name in enumerate(selected):
        if matrix is not None and name in names:
            result[:, index] = matrix[:, names.index(name)]
    return result if selected else None
