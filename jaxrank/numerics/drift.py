"""Extrapolate a slow, steady drift of an iteration over windows of many steps.

Anderson acceleration sees only the last few steps, in which noise or an oscillation hides a drift.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

_MIN_COSINE = 0.7
_MAX_GAIN = 15.0


class Drift(NamedTuple):
    """The iterate (any pytree) at the start of a window, and the last window's motion and gain."""

    start: Any
    direction: Array
    gain: Array


def create_drift(iterate: object, direction: Array) -> Drift:
    """Return the state before the first window. Only the shape of `direction` is used."""
    return Drift(iterate, jnp.zeros_like(direction), jnp.zeros((), direction.dtype))


def extrapolate_drift(drift: Drift, iterate: object, direction: Array, max_gain: Array) -> Drift:
    """Return the next window's state, whose `start` continues the motion that ended at `iterate`.

    The gain doubles while the monitored motion `direction` repeats, and is 0 after it turns.
    """
    norms = jnp.sqrt(jnp.sum(direction**2) * jnp.sum(drift.direction**2))
    is_steady = jnp.sum(direction * drift.direction) > _MIN_COSINE * norms
    gain = jnp.where(is_steady, jnp.minimum(2 * drift.gain + 1, max_gain.clip(max=_MAX_GAIN)), 0)
    start = jax.tree.map(lambda old, new: new + gain * (new - old), drift.start, iterate)
    return Drift(start, direction, gain)
