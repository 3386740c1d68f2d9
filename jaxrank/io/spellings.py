"""Ids that differ only in how they were typed or saved, and would split one person in two."""

from collections.abc import Sequence

import pyarrow.compute as pc

from jaxrank.io.cells import FULL_WIDTH_TO_ASCII
from jaxrank.io.columns import create_text_array
from jaxrank.io.table import TextTable

_PLAIN_SPELLING = FULL_WIDTH_TO_ASCII | dict.fromkeys(map(ord, "\u00ad\u200b\u2060\ufeff"))


def validate_spellings(table: TextTable, columns: Sequence[int]) -> None:
    """Raise if an id is another but for full-width or invisible characters, or a final period."""
    column_values = [table.encode(column).values for column in columns]
    for column, values in zip(columns, column_values, strict=True):
        is_unusual = pc.or_(pc.invert(pc.string_is_ascii(values)), pc.ends_with(values, "."))
        texts = values.filter(is_unusual).to_pylist()
        spellings = {text.translate(_PLAIN_SPELLING).rstrip(".。"): text for text in texts}
        spellings = {plain: text for plain, text in spellings.items() if plain not in ("", text)}
        for other_values in column_values if spellings else ():
            is_plain = pc.is_in(other_values, create_text_array(spellings))
            for plain in other_values.filter(is_plain).to_pylist():
                problem = f"{{}} and {plain!r} would be different ids: use one spelling"
                table.validate_rows(table.match_value(column, spellings[plain]), column, problem)


def validate_number_formats(table: TextTable, columns: Sequence[int]) -> None:
    """pandas writes an integer column with missing values as floats, so that 14 becomes 14.0."""
    if not any(pc.ends_with(table.encode(x).values, ".0").true_count for x in columns):
        return
    problem = "{} has a decimal point, but other columns have these ids without: use one format"
    column_ids = [set(table.list_values(column)) for column in columns]
    for column, ids in zip(columns, column_ids, strict=True):
        integer_ids = {text.removesuffix(".0") for text in ids}
        if integer_ids.isdisjoint(ids) and not all(map(integer_ids.isdisjoint, column_ids)):
            table.validate_rows(~table.match_value(column, ""), column, problem)
