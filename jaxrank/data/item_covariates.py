"""Covariates of items and fixed scores, aligned with a fit's items."""

__lazy_modules__ = ["pandas"]

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxrank.data.checks import convert_numbers
from jaxrank.data.covariates import MAX_COVARIATE, Columns, get_named_columns
from jaxrank.data.labels import (
    align_labels,
    convert_labels,
    encode_labels,
    find_indices,
    format_labels,
)
from jaxrank.errors import DataError

MAX_ITEM_COEFFICIENT_COUNT = 256
_MAX_ANCHOR_SCORE = 100

type Anchors = Mapping[Any, float] | pd.Series


def encode_item_covariates(table: Columns, items: np.ndarray) -> dict[str, np.ndarray]:
    """Return centered (n_items,) columns by coefficient name.

    A column that is not numeric gives an indicator, "name=value", for each value but the first.

    Raises:
        DataError: if an item has no value or several, or there are too many coefficients.
    """
    columns: dict[str, np.ndarray] = {}
    for name, column in _get_item_columns(table).items():
        index = _find_rows(column.index, items, "item_covariates")
        is_missing = np.append(column.isna(), True)[index]
        if is_missing.any():
            problem = f"item_covariates has no value for {format_labels(items[is_missing])}"
            raise DataError(problem, column=name)
        columns |= _encode_column(name, column.iloc[index].infer_objects())
    _validate_coefficient_count(len(columns), None)
    # In float64, so that a large offset such as a year costs no digits.
    return {name: (values - values.mean()).astype(np.float32) for name, values in columns.items()}


def encode_anchors(anchors: Anchors, items: np.ndarray) -> np.ndarray:
    """Return each item's fixed score, or NaN. Labels that are not among `items` are ignored."""
    if not isinstance(anchors, Mapping | pd.Series):
        raise DataError(f"anchors must map items to their fixed scores, not {anchors!r}")
    column = _create_series(anchors)
    score = convert_numbers(column, "anchors")
    if (is_invalid := ~(np.abs(score) <= _MAX_ANCHOR_SCORE)).any():
        labels = format_labels(convert_labels(column.index, "anchors")[is_invalid])
        raise DataError(
            f"the anchor score of {labels} must be on the scale of fit.score, from "
            f"-{_MAX_ANCHOR_SCORE} to {_MAX_ANCHOR_SCORE}"
        )
    return np.append(score, np.nan)[_find_rows(column.index, items, "anchors")].astype(np.float32)


def _get_item_columns(table: Columns) -> dict[str, pd.Series]:
    """Return each column as a series indexed by item."""
    if isinstance(table, pd.Series):
        table = {"covariate" if table.name is None else table.name: table}
    columns = get_named_columns(table, "item_covariates")
    if "item" in columns:
        labels = pd.Index(convert_labels(columns.pop("item"), "item"), tupleize_cols=False)
        if any(len(values) != len(labels) for values in columns.values()):
            raise DataError("the columns of item_covariates must have equal lengths")
        return {name: pd.Series(values).set_axis(labels) for name, values in columns.items()}
    if not all(isinstance(values, Mapping | pd.Series) for values in columns.values()):
        raise DataError(
            'item_covariates must be a data frame that is indexed by item or has an "item" column, '
            "or map each name to a mapping from items to values"
        )
    return {name: _create_series(values) for name, values in columns.items()}


def _create_series(values: Mapping[Hashable, object] | pd.Series) -> pd.Series:
    if isinstance(values, pd.Series):
        return values
    return pd.Series(list(values.values()), pd.Index(list(values), object, tupleize_cols=False))


def _find_rows(index: pd.Index, items: np.ndarray, argument: str) -> np.ndarray:
    """Return the position in `index` of each item, or -1."""
    labels = align_labels(convert_labels(index, argument), items)
    if (is_repeated := pd.Series(labels).duplicated().to_numpy()).any():
        raise DataError(f"{argument} lists {format_labels(labels[is_repeated])} more than once")
    return find_indices(labels, items)


def _encode_column(name: str, column: pd.Series) -> dict[str, np.ndarray]:
    if pd.api.types.is_numeric_dtype(column):
        values = column.to_numpy(np.float64)
        if not (np.abs(values) <= MAX_COVARIATE).all():
            raise DataError(f"a covariate must be at most {MAX_COVARIATE:g} in size", column=name)
        return {name: values}
    if isinstance(column.dtype, pd.CategoricalDtype):
        used = column.cat.remove_unused_categories().cat
        categories, codes = used.categories, used.codes.to_numpy()
    else:
        categories, (codes,) = encode_labels(**{name: column.to_numpy(object)})
    _validate_coefficient_count(len(categories) - 1, name)
    return {f"{name}={x}": 1.0 * (codes == code) for code, x in enumerate(categories) if code}


def _validate_coefficient_count(count: int, column: str | None) -> None:
    if count > MAX_ITEM_COEFFICIENT_COUNT:
        raise DataError(
            f"item_covariates needs {count:,} coefficients and the limit is "
            f"{MAX_ITEM_COEFFICIENT_COUNT}: merge categories, or convert text to numbers",
            column=column,
        )
