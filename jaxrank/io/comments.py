"""Text for students: the comments on each item, and the columns that would reveal a grader."""

import re
from collections.abc import Mapping

import numpy as np

from jaxrank.data import DataError
from jaxrank.data.authors import Authors
from jaxrank.data.self_assessments import find_own_entries
from jaxrank.io.headers import PERSON, ROLES, normalize_header, require_column
from jaxrank.io.layouts.long_table import LongTable
from jaxrank.io.table import UNDECODED_TEXT

_IDENTITY = re.compile("|".join([*ROLES["grader"], PERSON, "ipaddress"]))
_EMAIL = re.compile(r"\S+@\S+")


def identifies_graders(long: LongTable, column: int) -> bool:
    """Return whether a column is named for people, or most of its values belong to one grader."""
    if _is_identity_column(long, column):
        return True
    graders, grader = long.graders
    if grader is None or len(graders) < 2:
        return False
    (value,) = long.table.encode_labels(column)[1]
    pairs = np.unique(np.stack([value, grader])[:, value >= 0], axis=1)
    return bool(pairs.size) and bool((np.bincount(pairs[0]) == 1).mean() > 0.5)


def _is_identity_column(long: LongTable, column: int) -> bool:
    table = long.table
    if column == long.roles.get("grader") or _IDENTITY.fullmatch(
        normalize_header(table.names[column])
    ):
        return True
    cells = table.take_head().list_values(column)
    return bool(cells) and all(map(_EMAIL.fullmatch, cells))


def _is_constant_per_grader(long: LongTable, column: int) -> bool:
    """Return whether each grader has one value of their own, in all of several rows."""
    (graders, grader), (values, (value,)) = long.graders, long.table.encode_labels(column)
    if grader is None or len(graders) < 2 or value.min() < 0 or len(value) < 2 * len(graders):
        return False
    return len(values) == len(graders) == np.unique(np.stack([value, grader]), axis=1).shape[1]


def collect_comments(
    long: LongTable, columns: Mapping[str, str | None], authors: Authors | None
) -> dict[str, list[str]]:
    """Return the comments on each item. The arguments are those of `Export.comments`."""
    long = long.take(np.unique(long.table.lines, return_index=True)[1])
    table = long.table
    comments: dict[str, list[str]] = {}
    for name, item_name in columns.items():
        column = require_column(table.names, name)
        if column in long.roles.values():
            raise DataError("this column holds ids or judgements, not comments", column=name)
        if _is_identity_column(long, column) or _is_constant_per_grader(long, column):
            raise DataError(
                "this column identifies the graders, so it is not comments", column=name
            )
        table.validate_patterns(column, UNDECODED_TEXT)
        if item_name is None and (long.is_stacked or "item" not in long.roles):
            raise DataError(
                "a row has several items, so specify whose these comments are, as in "
                f"--comments {f'{name}=COLUMN'!r}, where COLUMN holds that item's id",
                column=name,
            )
        item_column = (
            long.roles["item"] if item_name is None else require_column(table.names, item_name)
        )
        if item_column == long.roles.get("grader"):
            problem = "this column holds graders, not items: name the column of the item"
            raise DataError(problem, column=item_name)
        rows = table.take(~_find_self_assessments(long, item_column, authors))
        for item, text in zip(rows.map_cells(item_column), rows.map_cells(column), strict=True):
            if text:
                comments.setdefault(item, []).append(text)
    return comments


def _find_self_assessments(
    long: LongTable, item_column: int, authors: Authors | None
) -> np.ndarray:
    """Mask the rows whose grader wrote the item in `item_column`, or either item of a pair."""
    graders, grader = long.graders
    if grader is None:
        return np.zeros(len(long.table), bool)
    pair_roles = ("winner", "loser") if long.shape == "pairs" else ("left", "right")
    pair_columns = [long.roles[role] for role in pair_roles if role in long.roles]
    items, columns = long.table.encode_labels(item_column, *pair_columns)
    masks = [find_own_entries(authors, items, graders, x, grader) & (x >= 0) for x in columns]
    return np.any(masks, axis=0)
