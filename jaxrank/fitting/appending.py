"""Append a few judgements to a large job, without screening, sorting or packing it again."""

import copy
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from jaxrank.data import Comparisons, Judgements, Pool, Rankings
from jaxrank.data.packing import pack_pairs
from jaxrank.data.screening import screen_judgements
from jaxrank.errors import DataError
from jaxrank.fitting.job import FitJob
from jaxrank.types import Block, Dataset, Orders, Pairs


class Appended(NamedTuple):
    """A job and its dataset, with the new rows in what was padding.

    Attributes:
        is_new: for each block, (rows,).
        grader_source: (padded graders,), each grader's earlier index, or the last one if it is new.
    """

    job: FitJob
    dataset: Dataset
    is_new: list[np.ndarray]
    grader_source: np.ndarray


def append_rows(job: FitJob, dataset: Dataset, new: Judgements) -> Appended | None:
    """Return None unless `new` adds no item, and every row counts once as a plain first view."""
    pool = job.data
    if not _is_plain(new, pool) or (item_index := _find_labels(pool.items, new.items)) is None:
        return None
    if (merged := _merge_graders(pool.graders, new.graders, dataset.n_graders)) is None:
        return None
    graders, grader_index, old_index = merged
    columns = {name: item_index[getattr(new, name)] for name in _get_item_columns(new)}
    if new.grader is not None:
        columns["grader"] = grader_index[new.grader]
    new = new._replace(items=pool.items, graders=graders, source_row=None, **columns)

    def renumber[Rows: (Block, Judgements)](rows: Rows) -> Rows:
        is_unchanged = rows.grader is None or graders is pool.graders
        return rows if is_unchanged else rows._replace(grader=old_index[rows.grader])

    blocks = list(map(renumber, jax.device_get(dataset.blocks)))
    if _has_repeats(blocks, new) or (is_new := _fill_padding(blocks, new)) is None:
        return None
    parts = [renumber(part)._replace(graders=graders) for part in pool.parts]
    job = copy.copy(job)
    job.data = job.prepared = job.pool = replace(Pool.of([*parts, new]), screening=pool.screening)
    job.is_staff = np.zeros(len(graders), bool)
    for name in ("grader_count", "start"):
        vars(job).pop(name, None)
    source = np.full(dataset.n_graders, dataset.n_graders - 1)
    source[old_index[: dataset.n_graders]] = np.arange(len(old_index))[: dataset.n_graders]
    return Appended(job, replace(dataset, blocks=tuple(blocks)), is_new, source)


def get_item_matrix(block: Block) -> np.ndarray:
    """Return the items of an ordinal block on the host, (K, rows)."""
    return np.asarray(block[:2] if isinstance(block, Pairs) else block.item.T)


def _is_plain(new: Judgements, pool: Pool) -> bool:
    old = pool.comparisons if isinstance(new, Comparisons) else pool.rankings
    columns = new.weight, new.covariates, new.criterion, getattr(new, "side", None)
    if type(old) is not type(new) or old is None or any(x is not None for x in columns):
        return False
    assert pool.screening is not None
    authors = "same" if pool.screening.authors is None else pool.screening.authors
    try:
        entry_count = screen_judgements(new, authors).item_counts.sum()
    except DataError:
        return False
    return (old.grader is None) == (new.grader is None) and entry_count == len(new.get_entries()[1])


def _get_item_columns(part: Judgements) -> tuple[str, ...]:
    return ("winner", "loser") if isinstance(part, Comparisons) else ("item",)


def _search_labels(labels: np.ndarray, query: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Return where each of `query` is or belongs in sorted `labels`, and whether it is there."""
    if labels is query:
        return np.arange(len(labels), dtype=np.int32), np.ones(len(labels), bool)
    if labels.dtype != query.dtype or not len(labels):
        return None
    try:
        index = np.searchsorted(labels, query).astype(np.int32)
    except TypeError:  # labels of several types
        return None
    return index, labels.take(index, mode="clip") == query


def _find_labels(labels: np.ndarray, query: np.ndarray) -> np.ndarray | None:
    found = _search_labels(labels, query)
    return found[0] if found is not None and found[1].all() else None


def _merge_graders(
    labels: np.ndarray, query: np.ndarray, capacity: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Return all the labels, and the index among them of each of `query` and of `labels`."""
    old_index = np.arange(len(labels), dtype=np.int32)
    if not len(query):
        return labels, old_index[:0], old_index
    if (found := _search_labels(labels, query)) is None:
        return None
    index, is_known = found
    if is_known.all():
        return labels, index, old_index
    added = np.sort(query[~is_known])
    if len(labels) + len(added) >= capacity or not (labels[1:] > labels[:-1]).all():
        return None
    positions = np.searchsorted(labels, added)
    old_index += np.searchsorted(positions, old_index, side="right").astype(np.int32)
    merged = np.insert(labels, positions, added)
    return merged, np.searchsorted(merged, query).astype(np.int32), old_index


def _has_repeats(blocks: list[Block], new: Judgements) -> bool:
    """Return whether a grader of `new` sees an item twice, counting their earlier rows."""
    if new.grader is None:
        return False
    row, item = new.get_entries()
    keys = new.grader[row].astype(np.int64) * new.n_items + item
    for block in blocks:
        if block.grader is not None:
            rows = np.flatnonzero(np.isin(block.grader, new.grader) & (block.weight > 0))  # type: ignore[operator]
            own = jax.tree.map(lambda column, rows=rows: column[rows], block)
            if np.isin(
                keys, own.grader.astype(np.int64) * new.n_items + get_item_matrix(own)
            ).any():
                return True
    return len(np.unique(keys)) < len(keys)


def _fill_padding(blocks: list[Block], new: Judgements) -> list[np.ndarray] | None:
    """Replace the block that can hold `new` with a copy that does, and return the rows' masks."""
    for index, block in reversed(list(enumerate(blocks))):
        rows = np.flatnonzero(block.weight == 0)[: len(new)]
        if len(rows) == len(new) and (packed := _pack_like(block, new)) is not None:
            blocks[index] = jax.tree.map(np.array, block)
            for column, values in zip(blocks[index], packed, strict=True):
                if column is not None and values is not None:
                    column[rows] = values[: len(new)]
            is_new = [np.zeros(len(x[0]), bool) for x in blocks]
            is_new[index][rows] = True
            return is_new
    return None


def _pack_like(block: Block, new: Judgements) -> Block | None:
    """Return `new` with at least the columns of `block`, or None if it needs others."""
    if isinstance(new, Comparisons) and isinstance(block, Pairs):
        pairs = pack_pairs(new, compact=True)
        if pairs.tie is None:
            return pairs._replace(tie=np.zeros(len(new), bool))
        return None if block.tie is None else pairs
    if not (isinstance(new, Rankings) and isinstance(block, Orders)):
        return None
    width = block.item.shape[1]
    has_room = new.length.max() <= width and (new.width == width or block.length is not None)
    if not has_room or (new.level is not None and block.level is None):
        return None
    item, level = new.get_matrices(width)
    level = np.broadcast_to(np.arange(width), item.shape) if level is None else level
    return Orders(item, new.grader, np.ones(len(new)), new.length, level)
