"""Validation and encoding of item labels, grader labels and authorship."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Literal

import numpy as np

from jaxrank.assignment.history import AssignmentHistory
from jaxrank.data.authors import AuthorTable, get_author_columns, link_authors
from jaxrank.data.labels import convert_labels, encode_labels, find_indices, format_labels
from jaxrank.errors import DataError

_MAX_FUTURE_GRADER_COUNT = 32

type Labels = Iterable[Hashable]
type Authors = Literal["same", "none"] | Mapping[Any, object] | AuthorTable


def encode_column(labels: np.ndarray, column: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct labels, and each label's index among them."""
    if labels.dtype.kind == "i" and (labels[1:] > labels[:-1]).all():
        return labels, np.arange(len(labels))
    distinct, (index,) = encode_labels(**{column: labels})
    return distinct, index.astype(np.intp)


def encode_items(items: Labels, anchors: Labels | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the union of `items` and `anchors`, and a mask of the anchors."""
    labels, index = encode_column(convert_labels(items, "items"), "items")
    if len(labels) < len(index):
        duplicates = format_labels(labels[np.bincount(index) > 1])
        raise DataError(f"items has {duplicates} more than once: remove the duplicates")
    if anchors is None or not len(anchor_labels := convert_labels(anchors, "anchors")):
        return labels, np.zeros(len(labels), bool)
    labels, (_, index) = encode_labels(items=labels, anchors=anchor_labels)
    return labels, np.bincount(index, minlength=len(labels)) > 0


def validate_grader_types(requested: np.ndarray, previous: np.ndarray) -> None:
    """`read` returns string ids, and grader 7 must not count as new beside a previous "7"."""
    if len(previous) and isinstance(requested[0], str) != isinstance(previous[0], str):
        strings = (np.array(list(map(str, labels))) for labels in (previous, requested))
        is_ambiguous = (find_indices(*strings) >= 0) & (find_indices(previous, requested) < 0)
        if is_ambiguous.any():
            raise DataError(
                f"graders has {format_labels(requested[is_ambiguous], 3)}, and history or pending "
                f"has {format_labels(previous, 3)}: pass both as strings, or both as numbers"
            )


def encode_authorship(
    authors: Authors,
    items: np.ndarray,
    requested: np.ndarray,
    previous: np.ndarray,
    history: AssignmentHistory | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the grader labels, and `grader * n_items + item` for each grader's own items.

    The labels are `requested`, followed by the future graders to plan for if `history` is given.
    """
    try:
        grader, item = link_authors(authors, items, requested)
    except DataError:
        # Graders without an item are valid if `authors` matches other labels of the same type.
        if not isinstance(authors, str):
            author_labels = get_author_columns(authors)[1]
            if (find_indices(author_labels, requested) >= 0).all():
                previous = author_labels
        if not len(previous) or isinstance(requested[0], str) != isinstance(previous[0], str):
            raise
        link_authors(authors, items, previous)
        return requested, np.arange(0)
    if history is not None and len(grader):
        future = _find_future_graders(authors, items, requested, previous, history)
        if len(future):
            dtype = None if requested.dtype == future.dtype else object
            requested = np.concatenate([requested, future], dtype=dtype)
            grader, item = link_authors(authors, items, requested)
    return requested, grader * len(items) + item


def _find_future_graders(
    authors: Authors,
    items: np.ndarray,
    requested: np.ndarray,
    previous: np.ndarray,
    history: AssignmentHistory,
) -> np.ndarray:
    """Return the round's remaining authors, once so few that only their own items might remain."""
    candidates, max_team_size = items, 1
    if not isinstance(authors, str):
        candidates = encode_column(get_author_columns(authors)[1], "author")[0]
        author, item = link_authors(authors, items, candidates)
        candidates, max_team_size = candidates[np.unique(author)], int(np.bincount(item).max())
    # The last count, at index -1, is for graders who have no bundle yet.
    bundle_counts = np.bincount(history.grader[history.grader >= 0], minlength=len(previous) + 1)
    current_round = bundle_counts[find_indices(previous, requested)].min()
    future = candidates[bundle_counts[find_indices(previous, candidates)] == current_round]
    max_count = _MAX_FUTURE_GRADER_COUNT + 4 * max_team_size
    if len(future) <= len(requested) + max_count:
        future = future[find_indices(requested, future) < 0]
    return future if len(future) <= max_count else future[:0]


def describe_authorship(
    authors: Authors, non_anchors: np.ndarray, items: np.ndarray, graders: np.ndarray
) -> list[str]:
    """Return notes that list the `non_anchors` without an author and the graders without items."""
    no_item = "Taken to have written none of the work: {}."
    if isinstance(authors, str):
        return [] if authors == "none" else describe_unknown_ids(no_item, graders, items)
    item_labels, author_labels = get_author_columns(authors)
    no_author = "No author is listed for {}, so anyone may get that work."
    notes = describe_unknown_ids(no_author, non_anchors, item_labels)
    return notes + describe_unknown_ids(no_item, graders, author_labels)


def describe_unknown_ids(template: str, ids: np.ndarray, known_ids: np.ndarray) -> list[str]:
    """Return a note that lists the `ids` outside `known_ids`, if any. Raise on a near match."""
    if not len(unknown_ids := ids[find_indices(known_ids, ids) < 0]):
        return []
    unknown_ids = encode_column(unknown_ids, "ids")[0]
    if object in (ids.dtype, known_ids.dtype):
        # Two spellings of one id would let a grader review their own item.
        unmatched = set(map(_normalize_id, known_ids[find_indices(ids, known_ids) < 0]))
        ambiguous_ids = unknown_ids[[_normalize_id(label) in unmatched for label in unknown_ids]]
        if len(ambiguous_ids):
            raise DataError(
                f"{format_labels(ambiguous_ids)} also occurs with different letter case, "
                "whitespace or type (string or number): spell each id one way"
            )
    return [template.format(format_labels(unknown_ids))]


def _normalize_id(label: Hashable) -> str:
    return str(label).strip().casefold()
