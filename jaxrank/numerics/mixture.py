"""The unknown weight of one component of a two-component mixture."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrank.numerics import loops

_BISECTION_COUNT = 22
_MAX_LOG_RATIO = 30.0


def compute_membership(log_ratio: Array, is_used: Array, prior: tuple[float, float]) -> Array:
    """Return each observation's probability of the first component, at the fitted weight.

    The weight is the mode of the posterior of its log odds.

    Args:
        log_ratio: (observations,), the log likelihood of the first component over the second.
        is_used: (observations,), false for padding, which gets the probability 0.
        prior: the parameters of the weight's beta prior.
    """
    ratio = is_used * jnp.exp(jnp.minimum(log_ratio, _MAX_LOG_RATIO))
    total_count = is_used.sum() + prior[0] + prior[1]

    def compute_probability(log_odds: Array) -> Array:
        odds = jnp.exp(log_odds) * ratio
        return odds / (1 + odds)

    def halve_interval(index: Array, log_odds: Array) -> Array:
        member_count = compute_probability(log_odds).sum() + prior[0]
        is_too_low = member_count > total_count * jax.nn.sigmoid(log_odds)
        return log_odds + jnp.where(is_too_low, 8.0, -8.0) * jnp.exp2(-jnp.float32(index))

    log_odds = loops.fori_loop(0, _BISECTION_COUNT, halve_interval, jnp.float32(0))
    # Bisection has no derivative, so the root gets that of the implicit function.
    probability, weight = compute_probability(log_odds), jax.nn.sigmoid(log_odds)
    slope = total_count * weight * (1 - weight) - jnp.sum(probability * (1 - probability))
    shift = probability.sum() / jax.lax.stop_gradient(slope.clip(1e-3))
    return compute_probability(log_odds + (shift - jax.lax.stop_gradient(shift)))
