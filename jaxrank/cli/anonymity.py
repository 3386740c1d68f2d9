"""The check that the section headings of students' pages identify no grader."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import chain

from jaxrank.data import Pool
from jaxrank.errors import DataError
from jaxrank.io.headers import find_group_columns

_WORD = re.compile(r"[^\W_]+")
_EMAIL_ADDRESS = re.compile(r"\w@\w")
_MIN_PERSONAL_NUMBER_LENGTH = 5
_MAX_NAMED_GRADER_COUNT = 5  # In a larger group, "Free will" is a title and not the grader Will.


def validate_headings(by: str, pools: Mapping[str, Pool], is_personal: bool) -> None:
    """Raise `DataError` if the values of the column `by`, the keys of `pools`, identify graders.

    `is_personal` is `Export.identifies_graders(by)`.
    """
    graders = {label: set(pool.graders[pool.grader_counts > 0]) for label, pool in pools.items()}
    if any(
        _names_person(label, graders[label] or set(pool.items))
        for label, pool in pools.items()
        if len(graders[label]) <= _MAX_NAMED_GRADER_COUNT
    ):
        reason = "its values contain ids"
    elif not find_group_columns([by]) and (is_personal or _describes_graders(graders, pools)):
        reason = "its values follow the grader, not the item"
    else:
        return
    raise DataError(
        f"with --by {by}, pages would name their graders, because {reason}: omit --feedback, or "
        "use a column named 'assignment' whose values identify nobody"
    )


def _names_person(label: str, ids: set[str]) -> bool:
    """Return whether `label` contains an email address, or one of `ids` as whole words."""
    if _EMAIL_ADDRESS.search(label):
        return True
    label_words = _normalize_words(label)
    # Serial numbers and single letters label graders and assignments alike.
    return any(
        len(words) >= (_MIN_PERSONAL_NUMBER_LENGTH if words.isdecimal() else 2)
        and f" {words} " in f" {label_words} "
        for words in map(_normalize_words, ids)
    )


def _describes_graders(graders: Mapping[str, set[str]], pools: Mapping[str, Pool]) -> bool:
    """Return whether a group has one grader, or the groups divide the graders but not the items."""
    if any(len(group) == 1 for group in graders.values()):
        return True
    if not all(graders.values()):
        return False
    items = (pool.items[pool.item_counts > 0] for pool in pools.values())
    # Most ids, not all: one mistyped cell must not hide what the column holds.
    return _compute_shared_fraction(graders.values()) <= 0.5 < _compute_shared_fraction(items)


def _compute_shared_fraction(groups: Iterable[Iterable[str]]) -> float:
    """Return the fraction of the ids that are in more than one of `groups`."""
    group_counts = Counter(chain.from_iterable(groups))
    return sum(count > 1 for count in group_counts.values()) / len(group_counts)


def _normalize_words(text: str) -> str:
    return " ".join(_WORD.findall(text.casefold()))
