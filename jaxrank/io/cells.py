"""Parsers for numbers and booleans in text cells."""

import re
from collections.abc import Callable, Iterable

import numpy as np

from jaxrank.io.headers import ORDINAL_WORDS
from jaxrank.io.table import FORMULA_ERROR, UNDECODED_TEXT, TextTable

FULL_WIDTH_TO_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | {0x3000: 0x20}

DRAW_WORDS = ("tie", "tied", "draw", "tie (bothbad)", "both_bad")
_MISSING = frozenset({"", "-", "–", "—", "na", "n/a", "nan", "null", "none"})
_TRUE = frozenset({"true", "t", "yes", "y", "tie", "draw", "x", "1", "1.0", "1,0", "1.00", "1,00"})
_FALSE = _MISSING | {"false", "f", "no", "n", "win", "0", "0.0", "0,0", "0.00", "0,00"}
_AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_ORDINAL = re.compile(
    r"#?(\d+)\s*(?:st|nd|rd|th)?(?:\s+(?:place|choice))?(?:\s*(?:\(.*\)|[-=:]\s*[^\d\s].*))?", re.I
)
_ORDINAL_WORD = re.compile(rf"^({'|'.join(ORDINAL_WORDS)})\b")
_ORDINAL_SUFFIX = re.compile(r"\d+\s*(st|nd|rd|th)\b")
_NUMBER_PATTERNS = {
    decimal: re.compile(
        rf"[+-]?(?:\d*|[1-9]\d{{0,2}}(?:[{thousands} '’\u00a0\u202f]\d{{3}})+)"
        rf"(?:[{decimal}]\d*)?(?:e[+-]?\d+)?"
    )
    for decimal, thousands in (".,", ",.")
}


def parse_numbers(
    table: TextTable,
    column: int,
    decimal: str | None,
    missing: Iterable[str] = (),
    *,
    ordinal: bool = False,
) -> np.ndarray:
    """Return a column as floats, with NaN for a missing value. `ordinal` also accepts `2nd`."""
    codes, values = table.encode(column)
    table.validate_patterns(column, FORMULA_ERROR, UNDECODED_TEXT)
    missing_texts = set(map(_normalize_cell, missing))
    texts = ["" if x in missing_texts else x for x in map(_normalize_cell, values.to_pylist())]
    if ordinal:
        texts = [match[1] if (match := _ORDINAL.fullmatch(text)) else text for text in texts]
    if all(text.endswith("%") or text in _MISSING for text in texts):
        texts = [text.removesuffix("%").rstrip() for text in texts]
    decimal = decimal or _infer_decimal_mark(texts)
    if decimal is None:
        problem = "{} could be a decimal or a number in the thousands: pass decimal= (--decimal)"
        table.validate_rows(np.array(["," in text for text in texts])[codes], column, problem)
    if decimal == "," and table.unit != "line":
        # Workbooks and frames hold typed numbers, which are formatted with a point.
        has_point = np.array(["." in text and "," not in text for text in texts])
        problem = "{} has a point, but decimal=',': store the column as numbers, and omit decimal"
        table.validate_rows(has_point[codes], column, problem)
    numbers = np.array([_parse_number(text, decimal or ".") for text in texts], np.float64)[codes]
    problem = f"{{}} is not a number with the decimal mark {decimal!r}: correct it, or clear it"
    table.validate_rows(np.isinf(numbers), column, problem)
    return numbers


def parse_flags(table: TextTable, column: int) -> np.ndarray:
    """Return a column as booleans. A missing value is false."""
    values = dict.fromkeys(_TRUE, 1) | dict.fromkeys(_FALSE, 0)
    flag = table.map_cells(column, lambda text: values.get(_normalize_cell(text), -1), np.int8)
    table.validate_rows(flag < 0, column, "{} is neither true nor false: use 1 or 0, yes or no")
    return flag == 1


def parse_counts(table: TextTable, column: int, decimal: str | None) -> np.ndarray:
    """Return a column of numbers or of booleans as floats, with NaN for a missing value."""
    if holds_numbers(table, column):
        return parse_numbers(table, column, decimal)
    return np.where(table.match_words(column, _MISSING), np.nan, parse_flags(table, column))


def holds_numbers(table: TextTable, column: int) -> bool:
    """Return whether a column has a value, and every value is a number."""
    texts = _list_present_values(table, column)
    return bool(texts) and all(
        min(_parse_number(x, ","), _parse_number(x, ".")) < np.inf for x in texts
    )


def holds_ordinals(
    table: TextTable, column: int, quantifier: Callable[[Iterable[object]], bool] = all
) -> bool:
    """Return whether a column has values, of which all or any are like `2nd` or `Second choice`."""
    texts = _list_present_values(table, column)
    return bool(texts) and quantifier(
        _ORDINAL_SUFFIX.match(x) and _ORDINAL.fullmatch(x) for x in texts
    )


def holds_flags(table: TextTable, column: int) -> bool:
    """Return whether a column has true cells, false cells and no others."""
    texts = set(_list_present_values(table, column))
    return (
        texts <= _TRUE | _FALSE
        and bool(texts & _TRUE)
        and bool(find_false_cells(table, column).any())
    )


def find_false_cells(table: TextTable, column: int) -> np.ndarray:
    """Mask the cells that are false or missing."""
    return table.map_cells(column, lambda text: _normalize_cell(text) in _FALSE, bool)


def _list_present_values(table: TextTable, column: int) -> list[str]:
    return [x for x in map(_normalize_cell, table.list_values(column)) if x not in _MISSING]


def _normalize_cell(text: str) -> str:
    """Return lowercase text, with ASCII for full-width characters and `2th` for `second`."""
    text = text.translate(FULL_WIDTH_TO_ASCII).lower().replace("−", "-")
    return _ORDINAL_WORD.sub(lambda match: f"{ORDINAL_WORDS.index(match[1]) + 1}th", text)


def _infer_decimal_mark(texts: list[str]) -> str | None:
    """Return the mark that the unambiguous cells use, or None if the commas stay ambiguous."""
    unambiguous = [text for text in texts if not _AMBIGUOUS_NUMBER.fullmatch(text)]
    if any(text.count(",") == 1 and text.rfind(",") > text.rfind(".") for text in unambiguous):
        return ","
    if any("." in text or "," in text for text in unambiguous):
        return "."
    return None if any("," in text for text in texts) else "."


def _parse_number(text: str, decimal: str) -> float:
    """Return NaN for a missing value, and infinity for text that is not a number."""
    if text in _MISSING:
        return np.nan
    if not _NUMBER_PATTERNS[decimal].fullmatch(text):
        return np.inf
    try:
        return float(re.sub(rf"[^\de{decimal}+-]", "", text).replace(",", "."))
    except ValueError:
        return np.inf
