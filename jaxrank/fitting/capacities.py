"""The shapes that `precompile` compiled, to which the datasets of later fits are padded."""

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from jaxrank.data.packing import pad_rows
from jaxrank.fitting.job import FitJob
from jaxrank.inference.repeats import count_entries
from jaxrank.types import Block, Dataset, Orders


class _Capacity(NamedTuple):
    row_count: int
    width: int
    n_items: int
    n_graders: int


_CAPACITIES: dict[Hashable, frozenset[_Capacity]] = {}


def register_capacity(job: FitJob, dataset: Dataset) -> None:
    """Let later fits of this model, method and kind of block be padded to `dataset`."""
    if (key := _create_key(job, dataset)) is not None:
        _CAPACITIES[key] = _CAPACITIES.get(key, frozenset()) | {_measure_dataset(dataset)}


def pad_to_capacity(job: FitJob, dataset: Dataset) -> Dataset | None:
    """Return `dataset` in the smallest registered shape that holds it, or None if there is none."""
    if not _CAPACITIES:
        return None
    required, capacities = _measure_dataset(dataset), _CAPACITIES.get(_create_key(job, dataset), ())
    if not (sufficient := [x for x in capacities if np.greater_equal(x, required).all()]):
        return None
    row_count, width, n_items, n_graders = min(sufficient)
    blocks = [_widen_block(block, width) for block in dataset.blocks]
    block = jax.tree.map(lambda *columns: pad_rows(np.concatenate(columns), row_count), *blocks)
    if isinstance(block, Orders):  # a padding row must be a valid ranking
        is_padding = np.arange(row_count) >= required.row_count
        block.length[is_padding] = width  # type: ignore[index]
        if block.level is not None:
            block.level[is_padding] = np.arange(width)
    tables = dataset.is_staff, dataset.grader_item, dataset.may_repeat
    is_staff, grader_item, may_repeat = jax.tree.map(lambda x: pad_rows(x, n_graders), tables)
    dataset = replace(dataset, n_items=n_items, n_graders=n_graders)
    dataset = replace(dataset, blocks=(block,), is_staff=is_staff, grader_item=grader_item)
    if not (job.model.uses_repeats and (entry_count := count_entries(dataset))):
        return dataset
    may_repeat = np.zeros(n_graders, bool) if may_repeat is None else may_repeat
    return replace(dataset, may_repeat=may_repeat, cell_capacity=entry_count)


def _create_key(job: FitJob, dataset: Dataset) -> Hashable | None:
    """Return what selects a program besides the sizes, or None if it cannot be precompiled."""
    blocks = [x._replace(length=None) if isinstance(x, Orders) else x for x in dataset.blocks]
    structures = set(map(jax.tree.structure, blocks))
    covariate_shapes = {None if x.covariates is None else x.covariates.shape[1:] for x in blocks}
    # Only comparisons have a covariate that is precompiled: the side shown.
    if len(structures) > 1 or dataset.has_item_terms or not covariate_shapes <= {None, (1,)}:
        return None
    return jax.tree.structure((job.model, job.method, dataset.has_mark_ends)), *structures


def _measure_dataset(dataset: Dataset) -> _Capacity:
    width = max(block[0][0].size for block in dataset.blocks)
    row_count = sum(len(block[0]) for block in dataset.blocks)
    return _Capacity(row_count, width, dataset.n_items, dataset.n_graders)


def _widen_block(block: Block, width: int) -> Block:
    """Return `block` with float weights and, for rankings, `width` entries and their lengths."""
    block = block._replace(weight=np.asarray(block.weight, np.float32))
    if not isinstance(block, Orders):
        return block
    row_count, old_width = block.item.shape
    index = np.arange(width, dtype=np.int32)
    source = index.clip(max=old_width - 1)
    return block._replace(
        item=block.item[:, source],
        length=np.full(row_count, old_width, np.int32) if block.length is None else block.length,
        level=None if block.level is None else block.level[:, source] + (index - source),
    )
