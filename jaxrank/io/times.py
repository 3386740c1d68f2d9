"""Submission times. They only order resubmissions, so a column that cannot is not an error."""

__lazy_modules__ = ["pandas"]

import re
import warnings

import numpy as np
import pandas as pd

from jaxrank.io.table import TextTable

_NUMERIC_DATE = re.compile(r"\b(?<![:./-])(\d{1,2})[./-](\d{1,2})[./-]\d{2,4}\b")
_NUMBER = re.compile(r"\d+([.,]\d+)?")
_GMT_OFFSET = re.compile(r"(?:GMT|UTC)(?=[+-]\d)|\b[A-Z]{2,3}T$")
_MONTH_COUNT = 12


def parse_times(table: TextTable, column: int, rows: np.ndarray) -> list[np.ndarray]:
    """Return the times of `rows` under each possible reading of the column.

    There are two if no cell shows whether 1/4/2027 is in January or April, and none if a cell is
    not a time. An empty cell is earlier than any other.
    """
    codes, values = table.encode(column)
    used, index = np.unique(codes[rows], return_inverse=True)
    all_texts = values.to_pylist()
    texts = [all_texts[code] for code in used]
    if all(not text or _NUMBER.fullmatch(text) for text in texts):
        return [np.array([float(text.replace(",", ".") or "-inf") for text in texts])[index]]
    dates = [match.groups() for match in map(_NUMERIC_DATE.search, all_texts) if match]
    is_day_first = [False]
    if dates:
        can_be_month = np.array(dates, int).max(0) <= _MONTH_COUNT
        is_day_first = np.flatnonzero(can_be_month).astype(bool).tolist()
    readings = (_parse_dates(texts, day_first) for day_first in is_day_first)
    return [times[index] for times in readings if times is not None]


def _parse_dates(texts: list[str], day_first: bool) -> np.ndarray | None:
    # dateutil reverses the sign of GMT+1, and does not know zone names such as EST.
    texts = [_GMT_OFFSET.sub("", text) for text in texts]
    try:
        with warnings.catch_warnings(action="ignore"):
            times = pd.to_datetime(texts, format="mixed", dayfirst=day_first, utc=True)
    except (ValueError, OverflowError):
        return None
    return times.asi8
