"""Operations on the columns of a block of judgements."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxrank.errors import DataError
from jaxrank.types import Array, Block, Orders, Pairs


def get_weights(block: Block) -> jax.Array:
    """Return each row's weight, (rows,): 1 if the block has no weight column."""
    return (
        jnp.ones(len(block[0]), jnp.float32)
        if block.weight is None
        else jnp.asarray(block.weight) * np.float32(1)
    )


def get_items(block: Block) -> jax.Array:
    """Return the item of each entry, (K, rows), best first. K is 2 for pairs and 1 for marks."""
    if isinstance(block, Pairs):
        return jnp.stack([block.winner, block.loser])
    return jnp.atleast_2d(block.item.T)


def get_entry_mask(block: Block) -> jax.Array:
    """Return which entries count, (K, rows): those within `length`, in rows of nonzero weight."""
    width = len(get_items(block))
    length = block.length if isinstance(block, Orders) and block.length is not None else width
    return (jnp.arange(width)[:, None] < length) & (get_weights(block) > 0)


def resolve_grader_count(blocks: Sequence[Block], n_graders: int | None) -> int:
    """Return `n_graders` or, if it is None, one more than the largest grader index.

    Raises:
        DataError: if `n_graders` is too small, or is None while the grader indices are traced.
    """
    columns = [block.grader for block in blocks if block.grader is not None]
    if any(isinstance(column, jax.core.Tracer) for column in columns):
        if not n_graders:
            raise DataError(
                "the judgements have a traced grader column, so n_graders cannot be inferred: "
                "pass n_graders, or set the column to None"
            )
        return n_graders
    required_count = max((int(np.max(np.asarray(column))) + 1 for column in columns), default=0)
    if n_graders is not None and n_graders < required_count:
        raise DataError(f"grader index {required_count - 1} is out of range for {n_graders=}")
    return required_count if n_graders is None else n_graders


def expand_pairs(orders: Orders, *, discount: bool) -> Pairs:
    """Return the pairs that rankings put in order. NumPy columns give NumPy columns.

    Each ranking gives the same number of rows; a pair that it leaves unordered has weight 0.

    Args:
        orders: the rankings, of width K.
        discount: weight the pairs of a ranking of length L by 3 / (L + 1). They are not
            independent, and at that weight their curvature equals the variance of their gradient
            for items of equal score.
    """
    row_count, width = orders.item.shape
    index = np.arange(width, dtype=np.int32)
    length: Array = np.full((1, 1), width) if orders.length is None else orders.length[:, None]
    first_lower = index + 1
    if isinstance(orders.level, np.ndarray) and isinstance(length, np.ndarray):
        # Skip the positions that every row leaves unordered, such as the rest of a top k.
        is_group_end = (np.diff(orders.level, append=0) > 0) & (first_lower < length)
        first_lower = np.where(is_group_end.any(0), first_lower, width)
        first_lower = np.minimum.accumulate(first_lower[::-1])[::-1]
    pair_counts = width - first_lower
    upper = index.repeat(pair_counts)
    lower = (
        np.arange(len(upper), dtype=np.int32)
        + (width - np.cumsum(pair_counts, dtype=np.int32))[upper]
    )
    factor: Array = (lower < length).astype(np.float32)
    if orders.level is not None:
        factor = factor * (orders.level.take(upper, 1) < orders.level.take(lower, 1))
    if discount:
        factor = factor * (3 / (length + 1)).astype(np.float32)
    row_weight = np.ones(row_count, np.float32) if orders.weight is None else orders.weight

    def repeat_column(column: Array | None) -> Array | None:
        return None if column is None else column.repeat(len(upper), axis=0)

    differences = None
    if (covariates := orders.covariates) is not None:
        differences = (covariates[:, upper] - covariates[:, lower]).reshape(-1, covariates.shape[2])
    return Pairs(
        orders.item[:, upper].ravel(),
        orders.item[:, lower].ravel(),
        repeat_column(orders.grader),
        (factor * row_weight[:, None]).ravel(),
        row=repeat_column(orders.row),
        covariates=differences,
        criterion=repeat_column(orders.criterion),
    )
