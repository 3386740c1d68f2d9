"""The inputs of the calibration."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxrank.numerics.reductions import sum_by_index
from jaxrank.types import Array, Scalar

_MAX_SECTION_VARIANCE_FRACTION = 0.98


class PeerEstimates(NamedTuple):
    """A normal posterior of each item's value to peers: a score or a mark.

    Attributes:
        value: (items,), the mean.
        variance: (items,).
        covariance: (items, items), or None if only the items of one section are correlated.
        is_judged: (items,), whether the item is in the class whose mean and sd are calibrated.
        section: (items,), an index below `items`, or -1 for an item in no section.
        section_variance: (items,), the variance of each section's level, by its index. It is not
            used if there is a `covariance`.
        latent_sd: a typical item's sd, before the ends of the peers' scale compress it.
    """

    value: Array
    variance: Array
    covariance: Array | None
    is_judged: Array
    section: Array
    section_variance: Array
    latent_sd: Scalar

    def standardize(self, mean: Scalar, sd: Scalar) -> Self:
        return self._replace(
            value=(self.value - mean) / sd,
            variance=self.variance / sd**2,
            covariance=None if self.covariance is None else self.covariance / sd**2,
            section_variance=self.section_variance / sd**2,
            latent_sd=self.latent_sd / sd,
        )

    def compute_shared_variance(self) -> jax.Array:
        """Return the part of each item's variance that is common to its section."""
        item_count, has_section = len(self.value), self.section >= 0
        index = jnp.maximum(self.section, 0)
        variance = jnp.where(has_section, self.variance, jnp.inf)
        smallest = jnp.full(item_count, jnp.inf).at[index].min(variance)
        shared = self.section_variance
        if self.covariance is not None:
            size = sum_by_index(index, has_section.astype(variance.dtype), item_count)
            is_same_section = has_section[:, None] & (self.section[:, None] == self.section)
            row_sum = jnp.sum(self.covariance, axis=1, where=is_same_section)
            row_sum -= has_section * self.covariance.diagonal()
            shared = sum_by_index(index, row_sum, item_count) / jnp.maximum(size * (size - 1), 1)
        shared = jnp.clip(shared, 0, _MAX_SECTION_VARIANCE_FRACTION * smallest)
        return jnp.where(has_section, shared[index], 0)


class StaffMarks(NamedTuple):
    """One row per mark. Each array is padded, and a padded index is valid.

    Attributes:
        value: (rows,).
        is_given: (rows,), false for padding.
        marked_index: (rows,), an index into `marked_item`.
        grader: (rows,), an index below `rows`.
        marked_item: (marked items,), the index of each distinct item.
        resolution: the step to which the marks are rounded. It must be positive if marks repeat.
    """

    value: Array
    is_given: Array
    marked_index: Array
    grader: Array
    marked_item: Array
    resolution: Scalar

    def sum_by_item(self, values: Array) -> jax.Array:
        """Sum one value per row over the marks of each entry of `marked_item`."""
        values = jnp.where(self.is_given, values, 0)
        return sum_by_index(self.marked_index, values, len(self.marked_item))
