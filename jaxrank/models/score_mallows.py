"""Score-weighted Mallows (MALS; Raman and Joachims 2014)."""

import itertools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from jaxrank.errors import DataError
from jaxrank.models.listwise import EntryValues, OrderModel
from jaxrank.numerics import loops
from jaxrank.types import Array, Orders

if TYPE_CHECKING:
    from jaxrank.data import Pool

MAX_LENGTH = 10
_MAX_ENUMERATED_LENGTH = 5


@dataclass(frozen=True)
class ScoreMallows(OrderModel):
    """P(order) ∝ exp(-Σ index × score): each inverted pair costs its score difference.

    A tie group is summed over its orders. The cost doubles with each item, so a ranking may have
    at most 10. See `OrderModel` for the settings.
    """

    name = "score-mallows"
    has_traceable_sample = True

    def prepare(self, pool: "Pool") -> "Pool":
        pool = super().prepare(pool)
        if pool.rankings is not None:
            _validate_length(int(pool.rankings.length.max()))
        return pool

    def log_order(self, score: EntryValues, row: Orders) -> Array:
        return log_likelihood(jnp.asarray(score), row.length, row.level)

    def sample_orders(self, key: Array, score: Array) -> Array:
        keys = jax.random.split(key, len(score))
        return jax.lax.map(lambda row: _sample_order(*row), (keys, score), batch_size=256)


def log_likelihood(score: Array, length: Array | None = None, level: Array | None = None) -> Array:
    """Return the log probability of one ranking with scores (K,), best first. See `Orders`."""
    index = jnp.arange(len(score))
    is_used = index < (len(score) if length is None else length)
    score = jnp.where(is_used, score - jnp.mean(score, where=is_used), 0)
    log_weight = -jnp.sum(index * score) if level is None else _log_partition(score, level)
    return log_weight - _log_partition(score, jnp.where(is_used, 0, index))


def _log_partition(score: Array, level: Array) -> Array:
    """Return log Σ exp(-Σ index × score) over the orders in which `level` does not decrease."""
    _validate_length(len(score))
    index = np.arange(len(score))
    start, stop = jnp.sum(level < level[:, None], axis=1), jnp.sum(level <= level[:, None], axis=1)
    is_allowed = (index >= start[:, None]) & (index < stop[:, None])
    if len(score) > _MAX_ENUMERATED_LENGTH:
        return _log_permanent(score, start, is_allowed)
    permutations = np.array(list(itertools.permutations(index)))
    one_hot = (permutations[..., None] == index).astype(np.float32).reshape(len(permutations), -1)
    violation_count = jnp.matmul(jnp.float32(~is_allowed).ravel(), one_hot.T)
    log_weights = -jnp.matmul(score, permutations.T.astype(np.float32), precision="highest")
    return jax.nn.logsumexp(jnp.where(violation_count, -jnp.inf, log_weights))


def _log_permanent(score: Array, start: Array, is_allowed: Array) -> Array:
    """Return `_log_partition` as the log permanent of exp(-index × score), masked by `is_allowed`.

    Rows and columns are scaled so that the best order's entries are 1 and none is larger. Then
    nothing overflows, and Glynn's alternating sum over 2^(K-1) sign patterns barely cancels.
    """
    index, fixed = np.arange(len(score)), jax.lax.stop_gradient(score)
    precedes = (fixed > fixed[:, None]) | ((fixed == fixed[:, None]) & (index < index[:, None]))
    best_index = start + jnp.sum((start == start[:, None]) & precedes, axis=1)
    # Adjacent columns' log scales differ by the midpoint of the best order's scores there.
    column = jnp.sum(fixed[:, None] * (1 + jnp.sign(index - best_index[:, None])) / 2, axis=0)
    row = best_index * fixed - column[best_index]
    log_matrix = jnp.where(is_allowed, row[:, None] + column - index * score[:, None], -jnp.inf)
    patterns = itertools.product((1, -1), repeat=len(score) - 1)
    signs = np.array([(1, *pattern) for pattern in patterns], np.float32)
    sums = jnp.matmul(jnp.exp(log_matrix).T, signs.T, precision="highest")
    return jnp.log(jnp.mean(signs.prod(1) * math.prod(sums))) - jnp.sum(best_index * fixed)


def _sample_order(key: Array, score: Array) -> Array:
    """Sample the entries in turn, each with the total probability of the orders that remain."""
    length, indices = len(score), jnp.arange(len(score))

    def sample_entry(level: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = jax.vmap(lambda item: _log_partition(score, level.at[item].set(index)))(indices)
        logits = jnp.where(level == length, logits, -jnp.inf)
        item = jax.random.categorical(jax.random.fold_in(key, index), logits)
        return level.at[item].set(index), item

    return loops.scan(sample_entry, jnp.full(length, length), indices)[1]


def _validate_length(length: int) -> None:
    if length > MAX_LENGTH:
        raise DataError(
            f"ScoreMallows takes rankings of up to {MAX_LENGTH} items, and one has {length:,}: "
            "use PlackettLuce"
        )
