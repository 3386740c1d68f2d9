"""Column names: their normal form, and the roles that they indicate."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np

from jaxrank.data.labels import format_labels
from jaxrank.errors import DataError

MAX_COLUMNS = 16_384
ORDINAL_WORDS = (
    *("first", "second", "third", "fourth", "fifth"),
    *("sixth", "seventh", "eighth", "ninth", "tenth"),
)

GRADER_WORD = (
    "(grader|judge|worker|assessor|reviewer|rater|voter|annotator|marker|scorer|evaluator|observer)"
)
ALTERNATIVE = (
    "(answer|model|item|choice|option|condition|player|team|stimulus|candidate|script|submission)"
)
_GRADER = f"(anonymous|anon|peer)?{GRADER_WORD}"
_SIDE_NOUN = f"({ALTERNATIVE}|side)?"
_WON = "(wins?|won|winner|selected|chosen|preferred|better)"


def _create_side_patterns(side: str, suffixes: str, synonyms: str) -> tuple[str, ...]:
    return (
        side,
        f"{ALTERNATIVE}[{suffixes}](id)?|{side}{_SIDE_NOUN}(id)?|{ALTERNATIVE}{side}",
        synonyms,
    )


def _create_wins_patterns(sides: str) -> tuple[str, ...]:
    return (f"{_WON}{_SIDE_NOUN}({sides})|(is)?{_SIDE_NOUN}({sides})(is)?{_WON}",)


# Patterns of each role's normalized name. A pattern applies only if no earlier one matches.
ROLES = {
    "grader": (
        "grader",
        f"{_GRADER}((user|student)?id)?",
        f"{_GRADER}(user|student|full)?(name|email|number|no|code|uuid)|userid",
        "email(address)?|username|respondent(id)?",
    ),
    "winner": (
        "winner",
        "(winner|chosen|candidatechosen)(id)?",
        "label",
        "selected|preferred|choice|outcome|result",
    ),
    "loser": ("loser", "(loser|notchosen|candidatenotchosen)(id)?"),
    "left": _create_side_patterns("left", "a1", "a|first|home(team)?"),
    "right": _create_side_patterns("right", "b2", "b|second|away(team)?"),
    "left_wins": _create_wins_patterns("[a1]|left|first|home"),
    "right_wins": _create_wins_patterns("[b2]|right|second|away"),
    "winner_first": ("winnerfirst|isleft|(winner|chosen)(is|was|on)left",),
    "item": (
        "item",
        "(item|assessee|reviewee|gradee|submission|candidate|script)((user)?id)?",
        "(item|assessee|reviewee|gradee)name",
    ),
    "rank": ("rank", "place|position", "ranking"),
    "ranking": ("ranking", "order(ing)?|ranked(list|items)|preferences|ballot"),
    "selected": ("(is|was)?(selected|chosen|picked|winner|won|best)",),
    "score": (
        "score",
        r"(totalscore|score|mark|grade|points|rating)(outof)?\d*",
        r"peer(score|mark|grade|rating)|total(marks?|points)?(outof)?\d*",
    ),
    "tie": ("tie", "(is|winner)?(tie[ds]?|draws?)"),
    "weight": ("weight", "counts?|freq(uency)?|weights"),
    "exclude": ("(is)?(excluded?|deleted|removed|invalid|discard(ed)?|void(ed)?|withdrawn)",),
    "include": ("(is)?(included?|valid|keep)",),
    "bundle": ("bundle", "(bundle|ranking|ballot)(id|number)?"),
    "round": tuple(
        f"{word}(id|number|no)?" for word in ("round", "wave", "phase", "session", "batch", "week")
    ),
    "time": (
        "(last)?(updated|modified)(at|on|date|time)?|(time|date)(modified|updated)",
        "(submitted|submission|completed|completion|graded|finished|end)(at|on|date|time)"
        "|(time|date)(submitted|completed|graded)|recordeddate",
        "timestamp|datetime|submitted|created(at|on)?|(time|date)created",
        "attempt(number|no)?",
        "date",
        "time",
    ),
}
METADATA = (
    r"|id|index|row|no|unnamed\d+|.*(comments?|notes?|feedback)|(start|completion)(time|date)"
    r"|timetaken|duration.*|seconds|status|state|" + "|".join(ROLES["time"])
)
"""Columns that are never an item, a rank or a criterion, unless the caller names them."""

_GROUP = re.compile(
    "(assignment|criterion|criteria|task|homework|hw|exercise|activity|course)"
    "(id|name|title|number|num|no)?|(question|assessment|rubric|dimension|aspect)(name|title)?"
)
PERSON = "(your|student|peer|participant)(name|id|number|email)?|user|(full|first|last)?name"
_RANK_WORD = "(?:rank|place|choice|position)"
_RANK = re.compile(
    rf"(?:(\d+)(?:st|nd|rd|th)|({'|'.join(ORDINAL_WORDS)})){_RANK_WORD}?(?:best|worst)?|{_RANK_WORD}(\d+)"
)
_BEST_OR_WORST = re.compile(rf"(?:(best|top)|worst|last|bottom){_RANK_WORD}?")
_GRID = re.compile(r"([^\[]*)\[(.+)\]\s*", re.DOTALL)


@lru_cache(maxsize=1024)
def normalize_header(name: str) -> str:
    """Remove letter case, character width, whitespace and punctuation."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold()))


def format_names(names: Sequence[str]) -> str:
    return format_labels(np.array(names, dtype=object), 12)


def find_named_columns(names: Sequence[str], name: str) -> list[int]:
    """Return the columns named exactly `name`, or else those with the same normalized name."""
    exact = [column for column, other in enumerate(names) if other.strip() == name.strip()]
    key = normalize_header(name)
    return exact or [
        column for column, other in enumerate(names) if key and normalize_header(other) == key
    ]


def require_column(names: Sequence[str], name: str) -> int:
    if not (columns := find_named_columns(names, name)):
        raise DataError(f"there is no column {name!r}; the columns are {format_names(names)}")
    if len(columns) > 1:
        raise DataError(f"{len(columns)} columns are named {name!r}: rename all but one")
    return columns[0]


def match_columns(names: Sequence[str], *patterns: str | re.Pattern[str]) -> list[int]:
    """Return the columns that match the first pattern that matches any column."""
    keys = [normalize_header(name) for name in names]
    for pattern in patterns if keys else ():
        match_key = re.compile(pattern).fullmatch
        if columns := [column for column, key in enumerate(keys) if match_key(key)]:
            return columns
    return []


def find_group_columns(names: Sequence[str]) -> list[int]:
    """Return the columns that identify an assignment or a criterion."""
    return match_columns(names, _GROUP)


def hide_columns(names: Sequence[str], columns: Iterable[int]) -> list[str]:
    """Return `names` with "" at `columns`, so that these match no role."""
    hidden = set(columns)
    return ["" if column in hidden else name for column, name in enumerate(names)]


def find_wide_columns(names: Sequence[str]) -> list[int]:
    """Return the columns that are named for a rank, such as `2nd` or `Question [Rank 2]`."""
    keys = [_normalize_item_name(name) for name in names]
    columns = match_columns(keys, _RANK)
    return columns and columns + match_columns(keys, _BEST_OR_WORST)


def find_grid_columns(names: Sequence[str]) -> list[int]:
    """Return the columns that are named `Question [Item]`."""
    columns = {column for column, name in enumerate(names) if _GRID.fullmatch(name)}
    return sorted(columns.difference(find_wide_columns(names)))


def find_numbered_columns(names: Sequence[str]) -> list[int]:
    """Return the longest series of columns such as `V1`, `V2`, `V3`, in numerical order."""
    series = defaultdict(list)
    for column, name in enumerate(names):
        if match := re.fullmatch(r"(\D+)(\d+)", normalize_header(name)):
            series[match[1]].append((int(match[2]), column))
    longest = max(series.values(), key=len, default=[])
    return [column for _, column in sorted(longest)] if len(longest) > 1 else []


def split_grid_name(name: str) -> tuple[str, str]:
    """Split `Question [Item]`. Any other name is an item with an empty question."""
    match = _GRID.fullmatch(name)
    return (match[1].strip(), match[2].strip()) if match else ("", name)


def parse_wide_ranks(names: Sequence[str]) -> list[int]:
    """Return the rank of each column of a wide layout: 1, 2, ... unless every name has one."""
    keys = [_normalize_item_name(name) for name in names]
    last_rank = 2 * max(_parse_rank(key) or 1 for key in keys) + 1
    ranks = []
    for key in keys:
        if match := _BEST_OR_WORST.fullmatch(key):
            ranks.append(1 if match[1] else last_rank)
        elif (rank := _parse_rank(key)) is not None:
            # Next to `Worst`, `2nd worst` counts from the end.
            ranks.append(last_rank + 1 - rank if "worst" in keys and "worst" in key else rank)
        else:
            return list(range(1, len(names) + 1))
    return ranks


def _normalize_item_name(name: str) -> str:
    return normalize_header(split_grid_name(name)[1])


def _parse_rank(key: str) -> int | None:
    """Parse a normalized name such as `2nd`, `rank2` or `secondchoice`."""
    if not (match := _RANK.fullmatch(key)):
        return None
    return ORDINAL_WORDS.index(match[2]) + 1 if match[2] else int(match[1] or match[3])
