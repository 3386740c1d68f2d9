"""Judgements and pending bundles to one `AssignmentHistory`, in which each review counts once."""

__lazy_modules__ = ["scipy.sparse"]

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from jaxrank.assignment.history import AssignmentHistory
from jaxrank.assignment.linking import find_item_components
from jaxrank.data import Comparisons, Judgements, Pool
from jaxrank.data.labels import convert_labels, encode_labels, find_indices, require_indices
from jaxrank.errors import DataError

type _PendingPart = np.ndarray | Mapping[Any, Iterable[object]] | Judgements
type PendingBundles = _PendingPart | Sequence[_PendingPart | Sequence[Hashable]]


def encode_history(
    items: np.ndarray, history: Pool | None, pending: PendingBundles | None, size: int
) -> tuple[AssignmentHistory, np.ndarray]:
    """Return all previous bundles, restricted to `items`, and the labels of their graders."""
    graders = np.arange(0) if history is None else history.graders
    grader_map = np.arange(len(graders))
    result = outstanding = AssignmentHistory.create_empty(len(items))
    if pending_bundles := [] if pending is None else list(_iterate_pending(pending)):
        names, bundles = zip(*pending_bundles, strict=True)
        labels = convert_labels([name for name in names if name is not None], "pending")
        grader, is_named = np.full(len(names), -1), np.array([name is not None for name in names])
        graders, (grader_map, grader[is_named]) = encode_labels(graders=graders, pending=labels)
        outstanding = _encode_bundles(items, bundles, grader)

    for part in () if history is None else history.parts:
        bundle, item = part.get_entries()
        item = find_indices(items, part.items).take(item)
        grader = np.full(len(part), -1) if part.grader is None else grader_map[part.grader]
        returned = AssignmentHistory(len(items), bundle, item, grader)
        if (item < 0).any():
            returned = returned.filter_entries(item >= 0)
        if len(outstanding.item) and part.grader is not None:
            outstanding = outstanding.filter_entries(~_find_returned(outstanding, returned))
        if size > 2 and isinstance(part, Comparisons) and part.grader is not None:
            returned = _merge_pairs(returned)
        result = result.append_bundles(returned)
    return (result.append_bundles(outstanding) if pending_bundles else result), graders


def _encode_bundles(
    items: np.ndarray, bundles: Sequence[list[Hashable]], grader: np.ndarray
) -> AssignmentHistory:
    bundle = np.repeat(np.arange(len(bundles)), list(map(len, bundles)))
    labels = convert_labels([label for labels in bundles for label in labels], "pending")
    item = find_indices(items, labels)
    if (item < 0).all():
        require_indices(items, labels, "item")
    return AssignmentHistory(len(items), bundle, item, grader).filter_entries(item >= 0)


def _find_returned(pending: AssignmentHistory, returned: AssignmentHistory) -> np.ndarray:
    """Mask the pending entries that occur in a judgement that is a subset of their bundle."""
    pairs, pending_column = np.unique(pending.encode_pairs(), return_inverse=True)

    def create_incidence(history: AssignmentHistory, column: np.ndarray) -> csr_array:
        indices = history.bundle[column >= 0], column[column >= 0]
        return csr_array((np.ones(len(indices[0])), indices), (len(history.grader), len(pairs)))

    judged = create_incidence(returned, find_indices(pairs, returned.encode_pairs()))
    overlap = (create_incidence(pending, pending_column) @ judged.T).tocoo()
    overlap.data = 1.0 * (overlap.data == np.bincount(returned.bundle)[overlap.col])
    return (overlap @ judged)[pending.bundle, pending_column] > 0


def _merge_pairs(comparisons: AssignmentHistory) -> AssignmentHistory:
    """Merge each grader's connected comparisons: five items in ten pairs are five reviews."""
    pairs, node = np.unique(comparisons.encode_pairs(), return_inverse=True)
    bundle = find_item_components(replace(comparisons, n_items=len(pairs), item=node))
    grader = np.empty(bundle.max(initial=-1) + 1, np.intp)
    grader[bundle], item = np.divmod(pairs, comparisons.n_items)
    return AssignmentHistory(comparisons.n_items, bundle, item, grader)


def _iterate_pending(pending: object) -> Iterator[tuple[Hashable, list[Any]]]:
    """Yield each bundle's grader label, or None, and its item labels."""
    if isinstance(pending, Mapping):
        for grader, value in pending.items():
            is_array = isinstance(value, np.ndarray)
            values = list(value) if is_array else convert_labels(value, "pending").tolist()
            is_nested = values and all(isinstance(entry, list | np.ndarray) for entry in values)
            yield from ((grader, list(bundle)) for bundle in (values if is_nested else [values]))
    elif isinstance(pending, np.ndarray) and pending.ndim == 2:
        graders = getattr(pending, "graders", None)
        names = [None] * len(pending) if graders is None else graders.tolist()
        yield from zip(names, pending.tolist(), strict=True)
    elif isinstance(pending, Judgements):
        row, item = pending.get_entries()
        bundles = np.split(pending.items[item[np.argsort(row)]], np.cumsum(np.bincount(row))[:-1])
        grader = pending.grader
        names = [None] * len(pending) if grader is None else pending.graders[grader].tolist()
        yield from zip(names, (bundle.tolist() for bundle in bundles), strict=True)
    elif isinstance(pending, list | tuple):
        for part in pending:
            if isinstance(part, list | tuple) or (isinstance(part, np.ndarray) and part.ndim == 1):
                yield None, list(part)
            else:
                yield from _iterate_pending(part)
    else:
        raise DataError(
            "pending must be a result of assign, a mapping from grader to bundle, "
            f"or a list of those, not {type(pending).__name__}"
        )
