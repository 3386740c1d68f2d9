"""A layout must account for the table: each column is used, harmless, or named in an error."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxrank.data.labels import format_labels
from jaxrank.errors import DataError
from jaxrank.io import headers
from jaxrank.io.cells import DRAW_WORDS, find_false_cells, holds_flags, holds_numbers
from jaxrank.io.headers import ALTERNATIVE, ROLES, match_columns, normalize_header
from jaxrank.io.layouts.list_cells import holds_lists
from jaxrank.io.layouts.long_table import LongTable
from jaxrank.io.layouts.shapes import SHAPES

_OUTCOME_ROLES = ("winner", "left_wins", "rank", "ranking", "selected", "score")
_SIDE = f"{ALTERNATIVE}?([ab12]|left|right|first|second)?"
_OUTCOME = (
    f"(is|was|has|final|human|user|overall|actual|true|corrected)?{_SIDE}(is|was)?"
    "(winner|winning|won|wins?|loser|lost|loss(es)?|(not)?chosen|selected|selection|choice|picked"
    f"|pick|preferred|preference|outcome|result|decision|verdict|vote|better|best|worse|worst)"
    f"{_SIDE}(id|side|name)?"
)
_REVISED_VALUE = (
    "(final|adjusted|corrected|moderated|revised|new|overrid(d?en?))(score|mark|grade|rank)"
    "|(score|mark|grade|rank)(override|adjusted|corrected|final)|override"
)
_TIE = "(is|was|winner)?(tie[ds]?|draw[ns]?|equal|same|undecided|nopreference|skip(ped)?)"
_COUNTED = "(vote|voter|win|time|obs|observation|respondent|response|judge|comparison|game|ballot)"
_COUNT = (
    f"n|num|cnt|wt|counts?|freq(uency)?|votes|voters|wins|times|repeats|multiplicity|tally"
    f"|(n|num|number|no|total)(of)?{_COUNTED}s?|{_COUNTED}s?count"
    f"|(sample|sampling|case|row|survey|vote|{headers.GRADER_WORD})?weights?"
)
_EXCLUSION = "(is|to|auto)?(exclu|omit|ignore|drop|delete|remove|spam|invalid|reject|disqualif).*"
_STATUS = (
    "(review|assessment|response|submission|workflow)?(status|state)"
    f"|(assessment|review|{headers.GRADER_WORD})type|(is)?self(assessment|review|evaluation)?"
    "|(is)?(completed?|finished|draft|practice|test|flag(ged)?|active|approved|accepted|valid"
    "|included?|calibration|training|gold|cancell?ed|superseded)"
)
_MAXIMUM = "outof|max(imum)?(score|marks?|points|grade)?|(score|marks?|points)(possible|max)"
_OUTCOME_CODES = (*"01234abcd", "left", "right", "first", "second", "tie", "true", "false", "")
_STATUS_WORDS = ("excluded", "deleted", "invalid", "withdrawn", "spam", "practice", "draft", "self")
_TIME = re.compile(r"\d[-/:.]\d+[-/:.]\d|\d{9}")


class _Suspicion(NamedTuple):
    """A kind of unused column that could change the result.

    Attributes:
        meaning: what the column could hold.
        role: the role that would use it. None if rows are to be selected by it.
        test: whether a column is of this kind, given its index and its normalized name.
    """

    meaning: str
    role: str | None
    test: Callable[[LongTable, int, str], bool]


def validate_unused_columns(long: LongTable) -> None:
    """Raise `DataError` for an unused column that could change the result."""
    names = long.get_free_names()
    for column in long.find_unused_columns():
        name, key = names[column], normalize_header(names[column])
        if not key or _is_companion(long, key):
            continue
        for meaning, role, test in _SUSPICIONS:
            if test(long, column, key):
                raise DataError(
                    f"this column is unused in the {long.shape} layout, but could hold {meaning}: "
                    f"{_describe_fix(long, column, role)}, or leave it out with "
                    f"ignore={name!r} (--ignore {name!r})",
                    column=name,
                )


def _describe_fix(long: LongTable, column: int, role: str | None) -> str:
    name = long.table.names[column]
    if role is None:
        values = np.array(long.table.list_values(column), object)
        choice = f"{name}={values[0]}"
        return f"choose among {format_labels(values)} with where= (--where {choice!r})"
    if role == "winner":
        role = _get_outcome_role(long)
    if role == "rank" and not long.is_stacked and holds_flags(long.table.take_head(), column):
        role = "selected"
    elif role not in SHAPES[long.shape].roles or (role == "winner" and long.shape == "pairs"):
        return "name the columns of another layout with ROLE=NAME (--column ROLE=NAME)"
    return f"use it with {role}={name!r} (--column {f'{role}={name}'!r})"


def _is_companion(long: LongTable, key: str) -> bool:
    """Return whether a name is that of a used column's ids or names, as `chosenId` is."""
    used_keys = (normalize_header(long.table.names[column]) for column in long.roles.values())
    stem = re.sub("(id|name|email)$", "", key)
    return any(key != used and stem == re.sub("(id|name)$", "", used) for used in used_keys)


def _get_outcome_role(long: LongTable) -> str:
    roles = SHAPES[long.shape].required
    return next((role for role in roles if role in _OUTCOME_ROLES), "winner")


def _is_outcome(long: LongTable, column: int, key: str) -> bool:
    table, role = long.table, _get_outcome_role(long)
    if role in long.named_roles or long.shape == "rubric":
        return False
    is_chosen = long.options.layout is not None and long.shape in ("rankings", "marks", "choices")
    if re.fullmatch(_OUTCOME, key) and not (long.shape == "sides" and key == "loser"):
        is_alternative = is_chosen and re.fullmatch(ROLES["selected"][0], key)
        return not is_alternative and _differs_from(long, column, role)
    if role in ("score", "rank") and key not in ("position", "total"):
        is_same_kind = re.fullmatch("|".join([*ROLES[role], _REVISED_VALUE]), key)
        if is_same_kind and not key[-1].isdigit() and holds_numbers(table, column):
            return _differs_from(long, column, role)
    if re.fullmatch(headers.METADATA, key):
        return False
    if long.shape == "lists":
        return holds_lists(table, column)
    if long.shape == "wide":
        return _names_ranked_item(long, column) or _codes_choice(long, column)
    # `position` can be a position on the screen, and then a flag marks the item that was chosen.
    is_position = role == "rank" and normalize_header(table.names[long.roles[role]]) == "position"
    return is_position and holds_flags(table.take_head(), column)


def _differs_from(long: LongTable, column: int, role: str) -> bool:
    """Return whether a column has a value that the role's column lacks."""
    cells = long.table.map_cells(column)
    is_filled = ~long.table.match_words(column, ["", "NA", "NULL"])
    if role not in long.roles:
        return bool(is_filled.any())
    return bool((is_filled & (cells != long.table.map_cells(long.roles[role]))).any())


def _names_ranked_item(long: LongTable, column: int) -> bool:
    """Return whether a column picks one of the row's items, and not always the first."""
    head = long.table.take_head()
    cells = head.map_cells(column)
    is_picked = cells == head.map_cells(long.roles["item"])
    picks_first = head.match_value(long.roles["rank"], "1")[is_picked].all()
    return not picks_first and 2 * is_picked.sum() > len(np.unique(head.lines[cells != ""]))


def _codes_choice(long: LongTable, column: int) -> bool:
    """Return whether a column could say which of `Choice 1`, `Choice 2` and so on was chosen."""
    names = [long.table.names[index] for index in long.series["items"]]
    head = long.table.take_head()
    are_options = len(match_columns(names, r"choice\d")) == len(names) and not long.options.layout
    has_codes = head.list_values(column) and head.match_words(column, _OUTCOME_CODES).all()
    return bool(are_options and has_codes)


def _is_third_item(long: LongTable, column: int, key: str) -> bool:
    is_third = long.shape in ("sides", "wins") and re.fullmatch(f"{ALTERNATIVE}[c3]|third", key)
    return bool(is_third and long.table.list_values(column))


def _is_tie(long: LongTable, column: int, key: str) -> bool:
    if re.fullmatch(_TIE, key):
        return not find_false_cells(long.table, column).all()
    is_candidate = long.shape == "pairs" and not re.fullmatch(headers.METADATA, key)
    return is_candidate and bool(long.table.take_head().match_words(column, DRAW_WORDS).any())


def _is_count(long: LongTable, column: int, key: str) -> bool:
    if "weight" in long.named_roles:
        return False
    if not (re.fullmatch(_COUNT, key) or _counts_distinct_pairs(long, column, key)):
        return False
    return not long.table.match_words(column, ["", "1", "1.0"]).all()


def _counts_distinct_pairs(long: LongTable, column: int, key: str) -> bool:
    """Return whether integers accompany a table that lists pairs once in each direction."""
    if long.shape != "pairs" or {"grader", "weight"} & long.roles.keys():
        return False
    head = long.table.take_head()
    if re.fullmatch(f"{headers.METADATA}|.*id", key) or not all(
        head.map_cells(column, str.isdigit)
    ):
        return False
    winners, losers = (head.map_cells(long.roles[role]) for role in ("winner", "loser"))
    pairs = set(zip(winners, losers, strict=True))
    return len(pairs) == len(head) < 2 * sum(pair[::-1] in pairs for pair in pairs)


def _is_exclusion(long: LongTable, column: int, key: str) -> bool:
    return bool(re.fullmatch(_EXCLUSION, key)) and not find_false_cells(long.table, column).all()


def _is_status(long: LongTable, column: int, key: str) -> bool:
    table = long.table
    if not re.fullmatch(_STATUS, key):
        is_text = re.fullmatch(headers.METADATA, key)
        if is_text or not table.take_head().match_words(column, _STATUS_WORDS).any():
            return False
    values = {text.casefold() for text in table.encode(column).values.to_pylist()}
    is_unset = find_false_cells(table, column).all()
    return len(values) > 1 and not is_unset and not any(map(_TIME.search, values))


def _is_maximum(long: LongTable, column: int, key: str) -> bool:
    is_maximum = long.shape == "marks" and re.fullmatch(_MAXIMUM, key)
    return bool(is_maximum) and len(long.table.list_values(column)) > 1


_SUSPICIONS = (
    _Suspicion("counts", "weight", _is_count),
    _Suspicion("the outcome", "winner", _is_outcome),
    _Suspicion("a third item", "item", _is_third_item),
    _Suspicion("ties", "tie", _is_tie),
    _Suspicion("exclusions", "exclude", _is_exclusion),
    _Suspicion("a status that excludes rows", None, _is_status),
    _Suspicion("different scales of marks", None, _is_maximum),
)
