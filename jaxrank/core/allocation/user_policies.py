"""Calls of a user's policy, which gets the same JAX arguments from every backend."""

import jax
import jax.numpy as jnp

from jaxrank.core.allocation.backend import Backend, Values
from jaxrank.core.policies import BundlePolicy, PolicyEstimate, WeightedPolicy
from jaxrank.errors import DataError


def request_bundles(
    backend: Backend,
    policy: BundlePolicy,
    estimate: PolicyEstimate,
    review_counts: Values,
    shape: tuple[int, int],
) -> Values:
    """Return the candidate indices that `policy` proposes."""
    message = f"propose_bundles must return {shape} integer indices below {len(review_counts)}"

    def propose_bundles(
        policy: BundlePolicy, key_data: jax.Array, estimate: PolicyEstimate, counts: jax.Array
    ) -> jax.Array:
        key = jax.random.wrap_key_data(key_data, impl="threefry2x32")
        index = jnp.asarray(policy.propose_bundles(key, estimate, counts, *shape))
        if index.shape != shape or index.dtype.kind not in "iu":
            raise DataError(f"{message}, not {index.dtype} values of shape {index.shape}")
        return index.astype(jnp.int32)

    arguments = policy, backend.sample_key_data(), estimate, review_counts
    result = jax.ShapeDtypeStruct(shape, jnp.int32)
    index = backend.call_user_function(propose_bundles, result, *arguments)
    backend.validate((index.min() >= 0) & (index.max() < len(review_counts)), message)
    return index


def request_weights(backend: Backend, policy: WeightedPolicy, estimate: PolicyEstimate) -> Values:
    """Return the weight that `policy` gives each item."""
    shape = estimate.score.shape
    message = f"weigh_items must return {shape} finite, non-negative weights"

    def weigh_items(policy: WeightedPolicy, estimate: PolicyEstimate) -> jax.Array:
        weight = jnp.asarray(policy.weigh_items(estimate), jnp.float32)
        if weight.shape != shape:
            raise DataError(f"{message}, not values of shape {weight.shape}")
        return weight

    result = jax.ShapeDtypeStruct(shape, jnp.float32)
    weight = backend.call_user_function(weigh_items, result, policy, estimate)
    backend.validate((backend.xp.isfinite(weight) & (weight >= 0)).all(), message)
    return weight
