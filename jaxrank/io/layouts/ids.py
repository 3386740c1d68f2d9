"""Checks that one id is one person, and that one person has one id."""

from collections import Counter

import numpy as np

from jaxrank.data import Judgements
from jaxrank.data.labels import format_labels
from jaxrank.io.headers import find_named_columns, normalize_header
from jaxrank.io.layouts.long_table import ITEM_ROLES, LongTable
from jaxrank.io.spellings import validate_number_formats, validate_spellings

_MAX_CASE_CHECKED_IDS = 100_000
_NULL_WORDS = np.array(["NA", "NULL", "NaN", "None", "nan", "null"], object)


def validate_ids(long: LongTable) -> None:
    """Raise `DataError` if an id has two spellings, or if two people share a name."""
    roles = [role for role in (*ITEM_ROLES, "grader") if role in long.roles]
    if long.shape == "sides":
        roles.remove("winner")
    columns = [long.roles[role] for role in roles]
    validate_spellings(long.table, columns)
    for column in (long.roles[role] for role in ("bundle", "round") if role in long.roles):
        validate_spellings(long.table, [column])
    validate_number_formats(long.table, [long.roles[x] for x in roles if x != "grader"])
    for role in roles:
        _validate_unique_names(long, role)


def describe_ids(data: Judgements) -> list[str]:
    """Return notes on ids that are valid, but may not be what their author meant."""
    notes = []
    for ids, noun in ((data.items, "work"), (data.graders, "graders")):
        if not 0 < len(ids) <= _MAX_CASE_CHECKED_IDS:
            continue
        if len(counts := Counter(map(str.casefold, ids))) < len(ids):
            ambiguous_ids = format_labels(ids[[counts[name.casefold()] > 1 for name in ids]])
            note = f"Ids that differ only in letter case are taken as different {noun}"
            notes.append(f"{note}: {ambiguous_ids}.")
    null_ids = [
        word
        for word in _NULL_WORDS
        for ids in (data.items, data.graders)
        if len(ids) and ids.take(ids.searchsorted(word), mode="clip") == word
    ]
    return notes + [
        f"Read {word!r} as an id. If it means a missing id, pass missing= (--missing {word})."
        for word in dict.fromkeys(null_ids)
    ]


def _validate_unique_names(long: LongTable, role: str) -> None:
    """Raise if a column such as `judgeId` shows that one name under `judge` is several people."""
    table, column = long.table, long.roles[role]
    stem = normalize_header(table.names[column]).removesuffix("name")
    id_name = long.layout.ids.get(role, f"{stem}id")
    if role in long.options.columns or column >= long.source_width:
        return
    for id_column in find_named_columns(long.get_free_names(), id_name):
        is_blank = table.match_value(column, "") | table.match_value(id_column, "")
        rows = table.take(~(is_blank | long.find_placeholders(role)))
        id_name = table.names[id_column]
        problem = (
            f"{{}} has several values of {id_name!r}, so it may be several people: use those with "
            f"{role}={id_name!r} (--column {f'{role}={id_name}'!r}), or pass ignore= "
            f"(--ignore {id_name!r})"
        )
        rows.validate_dependence(rows.encode_labels(column)[1][0], id_column, column, problem)
