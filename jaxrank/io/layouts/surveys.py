"""The exports of survey tools, in which the cells decide which columns hold a ranking."""

import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import takewhile

import numpy as np

from jaxrank.errors import DataError
from jaxrank.io.cells import holds_numbers
from jaxrank.io.headers import format_names, match_columns, normalize_header
from jaxrank.io.layouts.layout import Layout
from jaxrank.io.layouts.shapes import SHAPES
from jaxrank.io.table import TextTable

# Qualtrics' codes and labels for previews, tests and spam.
_TEST_STATUSES = ("1", "2", "8", "9", "12", "17")
_TEST_STATUS = re.compile("preview|test|spam", re.IGNORECASE)
# A tag with `_DO_` holds the display order.
_CHOICE_TAG = re.compile(r"(?!.*[_ ]DO[_ ])(.+)[_ ](\d+)", re.IGNORECASE)


class QualtricsLayout(Layout):
    """The header has tags such as `Q1_2`. Under it are `Question - Item`, and a row of JSON."""

    def prepare_table(self, table: TextTable) -> TextTable:
        (date_column, *_) = match_columns(table.names, "startdate") or [0]
        table = table.drop_blank_and_header_rows(date_column)
        is_label = table.map_cells(date_column, _is_qualtrics_label, bool)
        label_row = table.take(np.flatnonzero(is_label)[:1])
        table = table.drop_rows(is_label)
        for column in match_columns(table.names, "status"):
            is_test = table.map_cells(column, _is_test_status, bool)
            table = table.drop_rows(is_test, "response", "whose status is preview, test or spam")
        questions = defaultdict(list)
        for column, name in enumerate(table.names):
            if (match := _CHOICE_TAG.fullmatch(name)) and (
                holds_numbers(table, column) or not table.list_values(column)
            ):
                questions[match[1]].append(column)
        names = list(table.names)
        for tag, columns in questions.items():
            labels = ["".join(label_row.map_cells(column)) for column in columns]
            question, items = _split_labels(labels) or (tag, [names[x] for x in columns])
            for column, item in zip(columns, items, strict=True) if len(columns) > 1 else ():
                names[column] = f"{question.replace('[', '(')} [{item}]"
        return table.rename_columns(names)

    def find_columns(self, table: TextTable, named_roles: Mapping[str, str]) -> dict[str, str]:
        emails = [x for x in match_columns(table.names, "recipientemail") if table.list_values(x)]
        return {"grader": table.names[emails[0]]} if emails else {}


class MicrosoftFormsLayout(Layout):
    """A ranking is one cell such as `b;a;c;`, and so is a multiple-choice answer."""

    def find_columns(self, table: TextTable, named_roles: Mapping[str, str]) -> dict[str, str]:
        if not named_roles.keys() <= set(SHAPES["lists"].optional):
            return {}
        names = [name for column, name in enumerate(table.names) if _holds_orders(table, column)]
        if len(names) > 1:
            raise DataError(
                f"the columns {format_names(names)} each hold a ranking: "
                "choose one with ranking=NAME (--column ranking=NAME)"
            )
        return {"ranking": names[0]} if names else {}


def _split_labels(labels: list[str]) -> tuple[str, list[str]] | None:
    """Split each `Question - Item`. Both can hold the separator, but the question is common."""
    parts = [re.split(" [-–—] ", label) for label in labels]
    prefixes = zip(*(part[:-1] for part in parts), strict=False)
    if not (length := len(list(takewhile(lambda texts: len(set(texts)) == 1, prefixes)))):
        return None
    return " - ".join(parts[0][:length]), [" - ".join(part[length:]) for part in parts]


def _is_qualtrics_label(text: str) -> bool:
    return normalize_header(text).startswith(("startdate", "importid"))


def _is_test_status(text: str) -> bool:
    return text in _TEST_STATUSES or bool(_TEST_STATUS.search(text))


def _holds_orders(table: TextTable, column: int) -> bool:
    """Every answer to a ranking question lists the same items, each followed by a semicolon."""
    cells = [x for x in table.list_values(column) if x.lower() != table.names[column].lower()]
    item_sets = {frozenset(map(str.strip, cell.split(";"))) - {""} for cell in cells}
    return len(item_sets) == 1 and len(item_sets.pop()) > 1 and all(x[-1] == ";" for x in cells)
