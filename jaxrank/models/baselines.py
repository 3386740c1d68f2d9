"""Baselines with no probability model: the average rank and the median.

A score is a function of exact fractions, so it is computed to about 48 bits and rounded to float32
once. Equal fractions then give equal scores, in any row order.
"""

from abc import abstractmethod
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrank.blocks import get_entry_mask, get_items, get_weights
from jaxrank.errors import DataError
from jaxrank.models.base import Model, Params, validate_ordinal
from jaxrank.numerics.reductions import sum_by_index, use_exact_sums
from jaxrank.types import Block, Dataset, Marks, Orders, Pairs

if TYPE_CHECKING:
    from jaxrank.data import Pool

_EVEN_SPLIT_TOLERANCE = 2e-8


class _Entries(NamedTuple):
    """One element per appearance of an item. Its mark or win fraction is `value + residual`."""

    item: jax.Array
    weight: jax.Array
    value: jax.Array
    residual: jax.Array


class BaselineModel(Model):
    """A formula for the scores. It defines no uncertainty and no reliability."""

    family = "baseline"
    methods = ("rule",)
    gives_probabilities = False

    @abstractmethod
    def compute_scores(self, dataset: Dataset) -> jax.Array:
        """Return the scores, (n_items,). An unjudged item has a central score."""

    def compute_bounds(self, dataset: Dataset) -> tuple[jax.Array, jax.Array] | None:
        """Return the two values whose midpoint is each score, if the formula has such values."""
        return None

    def win_probability(self, gap: np.ndarray, variance: np.ndarray, params: Params) -> np.ndarray:
        name = type(self).__name__
        raise DataError(f"{name} gives no probabilities: fit BayesRank or PlackettLuce")


@dataclass(frozen=True)
class RankAverage(BaselineModel):
    """An item's score is the weighted mean fraction of a bundle's other items that it beat.

    A declared draw or a shared tie group counts as half a win.
    """

    name = "rank-average"
    has_traceable_sample = True

    def prepare(self, pool: "Pool") -> "Pool":
        return pool.without_marks()

    def convert_block(self, block: Block) -> Block:
        validate_ordinal(self, block)
        return block

    def compute_scores(self, dataset: Dataset) -> jax.Array:
        item, weight, value, residual = _collect_entries(self, dataset)

        def sum_by_item(values: jax.Array) -> jax.Array:
            with use_exact_sums():
                return sum_by_index(item, values, dataset.n_items)

        total_weight = sum_by_item(weight)
        divisor = jnp.where(total_weight > 0, total_weight, 1)
        estimate = sum_by_item(weight * value) / divisor
        # One step of iterative refinement. The large terms cancel in integer arithmetic.
        terms = _multiply_exactly(weight, value) + _multiply_exactly(weight, -estimate[item])
        integer_part = sum_by_item(reduce(jnp.add, [jnp.int32(jnp.rint(x)) for x in terms]))
        fractional_part = sum_by_item(reduce(jnp.add, [x - jnp.rint(x) for x in terms]))
        error = integer_part + fractional_part + sum_by_item(weight * residual)
        return jnp.where(total_weight > 0, estimate + error / divisor, 0.5)


@dataclass(frozen=True)
class Median(BaselineModel):
    """An item's score is its median mark, or the median fraction of a bundle that it beat.

    Where the weight splits evenly between two values, the median is their midpoint.
    """

    name = "median"
    uses_only_mark_order = True
    has_traceable_sample = True

    def prepare(self, pool: "Pool") -> "Pool":
        _validate_median_input(pool.comparisons is not None, len(pool.parts))
        return pool

    def convert_block(self, block: Block) -> Block:
        _validate_median_input(isinstance(block, Pairs), kind_count=1)
        return block

    def compute_scores(self, dataset: Dataset) -> jax.Array:
        (low, high), (low_residual, high_residual) = self._find_middle_values(dataset)
        return (low / 2 + high / 2) + (low_residual + high_residual) / 2

    def compute_bounds(self, dataset: Dataset) -> tuple[jax.Array, jax.Array]:
        """Return each item's lower and upper middle value, (n_items,) each.

        An unjudged item has the unweighted middle values of all the judgements.
        """
        low, high = jnp.add(*self._find_middle_values(dataset))
        return low, high

    def _find_middle_values(self, dataset: Dataset) -> tuple[jax.Array, jax.Array]:
        """Return the `value` and the `residual` of the middle entries, (2, n_items) each."""
        kind_count = len({isinstance(block, Marks) for block in dataset.blocks})
        _validate_median_input(has_pairs=False, kind_count=kind_count)
        item, weight, value, residual = _collect_entries(self, dataset)
        key = _flip_negative((value + residual).view(jnp.int32))
        item, _, order = jax.lax.sort((item, key, jnp.arange(len(item))), num_keys=2)
        integer_weight = jnp.rint(weight[order]).astype(jnp.int32)
        total = sum_by_index(item, integer_weight, dataset.n_items)
        # Both cumulative sums may wrap around; their difference is still exact.
        cumulative = jnp.cumsum(integer_weight) - (jnp.cumsum(total) - total)[item]
        excess = 2 * cumulative - total[item]
        tolerance = _EVEN_SPLIT_TOLERANCE * total[item]
        flags = jnp.stack([excess < -tolerance, excess <= tolerance, jnp.ones_like(item)], axis=1)
        *offsets, count = sum_by_index(item, flags, dataset.n_items).T
        middle = order[jnp.cumsum(count) - count + jnp.stack(offsets)]

        entry_count = jnp.sum(weight > 0)
        all_keys = jnp.sort(jnp.where(weight > 0, key, np.iinfo(np.int32).max))
        default_keys = all_keys[jnp.stack([entry_count - 1, entry_count]) // 2]
        default = jnp.where(entry_count > 0, _flip_negative(default_keys).view(jnp.float32), 0.5)
        is_judged = total > 0
        return jnp.where(is_judged, value[middle], default[:, None]), is_judged * residual[middle]


def _validate_median_input(has_pairs: bool, kind_count: int) -> None:
    if has_pairs:
        raise DataError("Median cannot take comparisons: use RankAverage or BTL")
    if kind_count > 1:
        raise DataError("Median cannot mix marks and rankings: pass one kind, or use BayesRank")


def _collect_entries(model: Model, dataset: Dataset) -> _Entries:
    """Return all entries. A power of two scales each item's total weight to [2**28, 2**29)."""
    per_block = [_get_entries(model.convert_block(block)) for block in dataset.blocks]
    entries = _Entries(*map(jnp.concatenate, zip(*per_block, strict=True)))
    with use_exact_sums():
        total_weight = sum_by_index(entries.item, entries.weight, dataset.n_items)
    exponent = jnp.minimum(29 - jnp.frexp(total_weight)[1], 127)
    scale = ((exponent + 127) << 23).view(jnp.float32)
    return entries._replace(weight=entries.weight * scale[entries.item])


def _get_entries(block: Block) -> _Entries:
    weight = (get_entry_mask(block) * get_weights(block)).astype(jnp.float32)
    if isinstance(block, Marks):
        value, residual = jnp.where(weight > 0, block.value, 0).astype(jnp.float32), jnp.float32(0)
    elif isinstance(block, Pairs):
        is_draw = jnp.zeros(1, bool) if block.tie is None else block.tie
        value, residual = _divide_integers(jnp.stack([2 - is_draw, 0 + is_draw]), jnp.int32(2))
    else:
        value, residual = _compute_win_fractions(block)
    return _Entries(
        *map(jnp.ravel, jnp.broadcast_arrays(get_items(block), weight, value, residual))
    )


def _compute_win_fractions(block: Orders) -> tuple[jax.Array, jax.Array]:
    width = block.item.shape[1]
    first = last = index = jnp.arange(width)[:, None]
    if block.level is not None:
        is_boundary = jnp.diff(block.level.T, axis=0, prepend=-1, append=-1) != 0
        first = jax.lax.cummax(jnp.where(is_boundary[:-1], index, 0))
        last = jax.lax.cummin(jnp.where(is_boundary[1:], index, width), reverse=True)
    denominator = jnp.maximum(2 * ((width if block.length is None else block.length) - 1), 1)
    return _divide_integers(denominator - first - last, denominator)


def _divide_integers(numerator: jax.Array, denominator: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the first 23 and the next 24 bits of a fraction in [0, 1], by long division."""
    digits = []
    for exponent in (11, 23, 35, 47):
        digit, numerator = jnp.divmod(numerator << min(exponent, 12), denominator)
        digits.append(digit.astype(jnp.float32) * 2.0**-exponent)
    return digits[0] + digits[1], digits[2] + digits[3]


def _multiply_exactly(first: jax.Array, second: jax.Array) -> list[jax.Array]:
    """Return four products of 12-bit halves, each exact in float32, that sum to the product."""
    first_high, second_high = ((x.view(jnp.int32) & -4096).view(x.dtype) for x in (first, second))
    first_halves = first_high, first - first_high
    return [x * y for x in first_halves for y in (second_high, second - second_high)]


def _flip_negative(bits: jax.Array) -> jax.Array:
    """Map float32 bit patterns to integers of the same order, or back. Integers sort faster."""
    return jnp.where(bits < 0, bits ^ np.iinfo(np.int32).max, bits)
