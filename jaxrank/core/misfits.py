"""Graders who do not follow the generator, and what they do to its judgements."""

from dataclasses import astuple, dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxrank.core.generators import GRADER_KINDS
from jaxrank.errors import DataError
from jaxrank.types import Array, Block, Marks, Orders, Pairs

RANDOM, REVERSED, BIASED, ABSENT, MODEL, COLLUDING = range(len(GRADER_KINDS))
_FAVOURED_ITEM_FRACTION = 0.25


@dataclass(frozen=True)
class Misfits:
    """The fraction of graders of each kind. The rest follow the generator.

    Args:
        random: they shuffle their bundle.
        reversed: they put the worst item first.
        biased: they all move the same quarter of the items to the top, whatever their scores.
        absent: they return no judgements.

    Raises:
        DataError: if a fraction is negative, their sum exceeds 1, or `absent` is 1.
    """

    random: float = 0.0
    reversed: float = 0.0
    biased: float = 0.0
    absent: float = 0.0

    def __post_init__(self) -> None:
        fractions = np.array(astuple(self))
        if not (fractions.min() >= 0 and fractions.sum() <= 1 + 1e-9 and self.absent < 1):
            raise DataError(f"fractions must be >= 0 and sum to at most 1, with absent < 1: {self}")

    @property
    def changes_orders(self) -> bool:
        """Whether any grader returns a judgement that differs from the generator's."""
        return bool(self.random or self.reversed or self.biased)


def sample_kinds(key: jax.Array, misfits: Misfits, grader_count: int) -> jax.Array:
    """Return each grader's index into `GRADER_KINDS`, with the rounded count of each kind."""
    if misfits == Misfits():
        return jnp.full(grader_count, MODEL, jnp.int32)
    bounds = np.round(np.cumsum(astuple(misfits)) * grader_count)
    sorted_kinds = np.searchsorted(bounds, np.arange(grader_count), side="right")
    return jax.random.permutation(key, sorted_kinds.astype(np.int32))


def reorder_judgements(keys: jax.Array, block: Block, bundle_kind: Array, item_count: int) -> Block:
    """Return `block` as reported by graders of the kinds `bundle_kind`, (bundles,).

    Marks must be sorted from the highest within each bundle and criterion. `keys` is (2,).
    """
    is_favoured = jax.random.bernoulli(keys[0], _FAVOURED_ITEM_FRACTION, (item_count,))

    def sample_permutation(item: Array, group: Array | None = None) -> jax.Array:
        """Return indices into each row of `item`. Entries stay within their sorted `group`."""
        kind, size = bundle_kind.repeat(len(item) // len(bundle_kind))[:, None], item.shape[1]
        position = jnp.arange(size) - size * ((kind == BIASED) & is_favoured[item])
        position = jnp.where(kind == REVERSED, -position, position)
        position = jnp.where(kind == RANDOM, jax.random.uniform(keys[1], item.shape), position)
        return jnp.lexsort([position] if group is None else [position, group], axis=1)

    if isinstance(block, Pairs):
        is_swapped = sample_permutation(jnp.stack([block.winner, block.loser], 1))[:, 0] == 1
        sign = jnp.where(is_swapped, -1, 1)[:, None]
        return block._replace(
            winner=jnp.where(is_swapped, block.loser, block.winner),
            loser=jnp.where(is_swapped, block.winner, block.loser),
            covariates=None if block.covariates is None else sign * block.covariates,
        )
    if isinstance(block, Orders):
        index = jnp.arange(block.item.shape[1])
        is_unused = None if block.length is None else index >= block.length[:, None]
        permutation = sample_permutation(block.item, is_unused)
        item, covariates = permute_entries((block.item, block.covariates), permutation)
        return block._replace(item=item, covariates=covariates)
    # Only the items move, so a misfit gives the same marks to other items.
    marks: Marks = jax.tree.map(lambda x: x.reshape(len(bundle_kind), -1, *x.shape[1:]), block)
    permutation = sample_permutation(marks.item, marks.criterion)
    moved = permute_entries(marks, permutation)._replace(value=marks.value)
    return jax.tree.map(lambda column: jax.lax.collapse(column, 0, 2), moved)


def permute_entries[Columns](columns: Columns, permutation: Array) -> Columns:
    """Reorder the second axis of each array of `columns` by `permutation`, (rows, entries)."""
    return jax.tree.map(lambda x: jax.vmap(lambda row, index: row[index])(x, permutation), columns)
