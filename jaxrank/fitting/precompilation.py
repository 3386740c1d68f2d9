"""`precompile`: compile a service's programs before its first request."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from jaxrank.core.ties import MAX_MERGED_ROW_COUNT
from jaxrank.data import Comparisons, Judgements, Rankings, Scores
from jaxrank.data.checks import validate_integer
from jaxrank.data.packing import MIN_BUCKET_SIZE, bucket
from jaxrank.data.rankings import MAX_RANKING_LENGTH
from jaxrank.errors import DataError
from jaxrank.fitting.api import create_job, fit_without_warning
from jaxrank.fitting.capacities import register_capacity
from jaxrank.models import Model

_GRADERS_PER_ITEM = 2


def precompile(
    n_items: int | Sequence[int],
    bundle_sizes: int | Sequence[int] = (2, 5),
    model: Model | None = None,
    *,
    reviews: int = 20,
    ties: bool = False,
    sides: bool = False,
    marks: bool = False,
) -> None:
    """Compile `fit`, `update` and their tables for every class up to the largest of these sizes.

    From then on, this process pads each such class to the smallest precompiled shape that holds it,
    which changes results only by rounding. A class has one kind of judgement, a grader column, up
    to two graders per item, and no covariates or anchors. Any other class compiles as usual.

    Args:
        n_items: class sizes. Each adds programs, and saves smaller classes some padding.
        bundle_sizes: likewise, the lengths of the rankings. 2 also stands for comparisons.
        model: `BayesRank()` by default. Its numbers may change later.
        reviews: the largest mean number of judgements per item.
        ties: also compile for declared draws and tie groups.
        sides: also compile for comparisons with `winner_first`, which get a position effect.
        marks: also compile for `Scores`.

    Raises:
        DataError: if a size is invalid, or the model cannot use that kind of judgement.
    """
    widths = _validate_sizes("bundle_sizes", bundle_sizes, MAX_RANKING_LENGTH)
    item_counts = _validate_sizes("n_items", n_items, 2**31 - 1)
    validate_integer("reviews", reviews, 1)
    kinds = {"ties": ties, "sides": sides, "marks": marks}
    for item_count in item_counts:
        for data in _create_classes(max(item_count, widths[-1]), widths, reviews, **kinds):
            # Tied scores are merged only in small datasets, so padding must keep a small one small.
            for subset in (data, data.take(np.arange(min(len(data), MAX_MERGED_ROW_COUNT)))):
                job = create_job(subset, model, "auto")
                register_capacity(job, job.build_dataset(job.pool))

    # The programs that rank and tabulate follow the class's own bucket.
    for size in {*item_counts, *_list_buckets(item_counts[-1])[:-1]}:
        for review_count in {1, reviews}:
            for data in _create_classes(max(size, widths[-1]), widths, review_count, **kinds):
                fit = fit_without_warning(data, model)
                _ = fit.table(), fit.notes, fit.spread, fit.coefficients


def _validate_sizes(name: str, sizes: int | Sequence[int], maximum: int) -> list[int]:
    if not (values := np.ravel(sizes).tolist()):
        raise DataError(f"{name} must have at least one size")
    return sorted({validate_integer(name, value, 2, maximum) for value in values})


def _list_buckets(max_size: int) -> list[int]:
    sizes = [MIN_BUCKET_SIZE]
    while sizes[-1] < max_size:
        sizes.append(bucket(sizes[-1] + 1))
    return sizes


def _create_classes(
    item_count: int, widths: list[int], reviews: int, ties: bool, sides: bool, marks: bool
) -> Iterator[Judgements]:
    """Yield a class of each kind, with as many rows as the shortest bundles that it stands for."""
    generator, grader_count = np.random.default_rng(0), _GRADERS_PER_ITEM * item_count

    def sample_rows(width: int, min_width: int) -> tuple[np.ndarray, np.ndarray]:
        row_count = -(-item_count * reviews // min_width)
        steps = generator.integers(1, item_count // width + 1, (row_count, width))
        bundles = (
            generator.integers(item_count, size=(row_count, 1)) + steps.cumsum(1)
        ) % item_count
        return bundles, np.arange(row_count) % grader_count

    sizes: dict[str, Any] = {"n_items": item_count, "n_graders": grader_count}
    if widths[0] == 2:
        pairs, grader = sample_rows(2, 2)
        tie_columns = (None, grader % 3 == 0)[: 1 + ties]
        for tie, side in product(tie_columns, (None, grader % 2 == 0)[: 1 + sides]):
            yield Comparisons.from_indices(
                pairs[:, 0], pairs[:, 1], grader, tie=tie, winner_first=side, **sizes
            )
    min_width = 2
    for width in widths[1:] if widths[0] == 2 and len(widths) > 1 else widths:
        orders, grader = sample_rows(width, min_width)
        length, min_width = np.full(len(orders), width), width + 1
        top_choice = np.tile(np.arange(width) > 0, len(orders))
        for level in (None, top_choice)[: 1 + ties]:
            options: dict[str, Any] = {"level": level, "weight": np.ones(len(orders)), **sizes}
            yield Rankings.from_flat(orders.ravel(), length, grader, **options)
    if marks:
        item = np.arange(item_count * reviews) % item_count
        grader = (item + np.arange(len(item)) // item_count + 1) % grader_count
        yield Scores.from_indices(
            item, item % 7 + generator.integers(4, size=len(item)), grader, **sizes
        )
