"""Judgements of the grader's own item."""

from collections.abc import Callable
from numbers import Real

import numpy as np

from jaxrank.data.authors import Authors, find_author_links
from jaxrank.data.chunks import map_chunks
from jaxrank.data.comparisons import Comparisons
from jaxrank.data.judgements import Judgements
from jaxrank.data.labels import find_indices
from jaxrank.data.rankings import Rankings

_MIN_STUDENT_NUMBER = 10_000

type AuthorPredicate = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps grader and item indices, which broadcast, to whether that grader wrote that item."""


def create_author_predicate(
    authors: Authors, items: np.ndarray, graders: np.ndarray
) -> AuthorPredicate | None:
    """Return None if no grader wrote an item."""
    if isinstance(authors, str) and authors == "same":
        shared_count = min(len(items), len(graders))
        if shared_count and np.array_equal(items[:shared_count], graders[:shared_count]):
            return np.equal
        if (own_item := find_indices(items, graders)).max(initial=-1) < 0:
            return None
    else:
        author, work = find_author_links(authors, items, graders)
        if not len(author):
            return None
        if (np.diff(author) == 0).any():
            keys = author * len(items) + work

            def is_linked(grader: np.ndarray, item: np.ndarray) -> np.ndarray:
                query = grader.astype(np.int64) * len(items) + item
                return keys.take(np.searchsorted(keys, query), mode="clip") == query

            return is_linked
        own_item = np.full(len(graders), -1, np.int32)
        own_item[author] = work
    return lambda grader, item: own_item.take(grader) == item


def find_self_assessments(part: Judgements, is_author: AuthorPredicate) -> np.ndarray:
    """Return the indices of the rows that contain an item of their grader."""
    if (grader := part.grader) is None:
        return np.arange(0)
    if isinstance(part, Comparisons):
        columns = [part.winner, part.loser]
    elif isinstance(part, Rankings) and (width := part.width):
        columns = [part.item.reshape(-1, width)]
    else:
        row, item = part.get_entries()
        return np.unique(row[is_author(grader[row], item)])

    def find_rows(rows: slice) -> np.ndarray:
        masks = [is_author(grader[rows], column[rows].T) for column in columns]
        is_own = masks[0].any(0) if len(masks) == 1 else masks[0] | masks[1]
        return is_own.nonzero()[0] + rows.start

    return np.concatenate(map_chunks(find_rows, len(part)))


def find_own_entries(
    authors: Authors | None,
    items: np.ndarray,
    graders: np.ndarray,
    item: np.ndarray,
    grader: np.ndarray,
) -> np.ndarray:
    """Mask the rows of the index columns `item` and `grader` that are self-assessments."""
    is_author = create_author_predicate("same" if authors is None else authors, items, graders)
    is_own = np.zeros(len(item), bool) if is_author is None else is_author(grader, item)
    if authors is None:
        is_own[is_own] = find_personal_ids(graders[grader[is_own]], items, graders)
    return is_own


def find_personal_ids(ids: np.ndarray, items: np.ndarray, graders: np.ndarray) -> np.ndarray:
    """Mask those of `ids` that, as both a grader and an item, must be one person.

    Serial numbers and single letters label unrelated graders and items. So do the keys of two
    database tables, but few of those coincide. Only labels count, so that any subset of the rows,
    such as a fold or one process's part, gets the same answer.
    """
    minimum = max(_MIN_STUDENT_NUMBER, 2 * len(items), 2 * len(graders))
    number = ids if ids.dtype != object else np.fromiter(map(_parse_serial_number, ids), float)
    if (is_student_number := number >= minimum).any():
        shared_count = np.count_nonzero(find_indices(items, graders) >= 0)
        is_student_number &= 2 * shared_count >= min(len(items), len(graders))
    return is_student_number | np.isnan(number)


def _parse_serial_number(label: object) -> float:
    """Return the value of a number, 0 for a single letter, and NaN for any other label."""
    if isinstance(label, str):
        return float(label) if label.isdecimal() else 0.0 if len(label) == 1 else np.nan
    return float(label) if isinstance(label, Real) else np.nan
