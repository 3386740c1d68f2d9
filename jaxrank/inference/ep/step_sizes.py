"""A step size for each noise parameter, which shrinks while its steps overshoot.

Their curvatures are approximate, and far too small where a few rows determine the scores that they
are measured against. Extrapolation corrects small oscillations, but not those of clipped steps.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrank.inference.ep.state import Point

_LARGE_STEP = 0.05
_SHRINKAGE, _GROWTH = 0.5, 1.2
_MIN_STEP_SIZE = 1e-3

type NoiseValues = tuple[Array, dict[str, Array]]
"""One value for each of `Point.log_relative_precision` and `Point.shared`."""


class StepSizes(NamedTuple):
    """The factor on each parameter's Newton step, and its last step before that factor."""

    factor: NoiseValues
    last_step: NoiseValues


def create_step_sizes(point: Point) -> StepSizes:
    """Return factors of 1."""
    values = point.log_relative_precision, point.shared
    return StepSizes(jax.tree.map(jnp.ones_like, values), jax.tree.map(jnp.zeros_like, values))


def update_step_sizes(sizes: StepSizes, step: NoiseValues) -> StepSizes:
    """Adapt to large steps only, so that the iteration is fixed near its solution."""

    def update_factor(factor: Array, last: Array, new: Array) -> Array:
        is_large = jnp.abs(new) > _LARGE_STEP
        has_overshot = (new * last < 0) & (jnp.abs(new) > 0.7 * jnp.abs(last))
        ratio = jnp.where(has_overshot, _SHRINKAGE, jnp.where(new * last > 0, _GROWTH, 1))
        is_large &= jnp.abs(last) > _LARGE_STEP
        return jnp.clip(jnp.where(is_large, ratio * factor, factor), _MIN_STEP_SIZE, 1)

    return StepSizes(jax.tree.map(update_factor, *sizes, step), step)
