"""The probability that a grader's marks depend on the items, if those marks are all equal.

An unknown fraction of the graders give one mark whatever the item, most often the highest. Equal
marks are also what other graders give to equally good items, so the two are weighed per grader.
"""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrank.blocks import get_weights
from jaxrank.inference.ep.mark_summary import MarkSummary
from jaxrank.models.marks import CONSTANT_GRADER_PRIOR
from jaxrank.numerics.mixture import compute_membership
from jaxrank.numerics.quadrature import compute_hermite_rule
from jaxrank.numerics.reductions import gather, sum_by_index, sum_over_shards
from jaxrank.types import Block, Marks

_BIAS_NODE_COUNT = 5
_LOGISTIC_SLOPE = 1.7  # sigmoid(1.7 x) is within 0.01 of the normal CDF
_TYPICAL_SHARE = 0.15
MIN_ATTENTION = 1e-3


def compute_attention(
    blocks: Sequence[Block],
    cavities: Sequence[tuple[Array, Array]],
    shared: Mapping[str, Array],
    grader_noise: Array,
    summary: MarkSummary,
) -> Array:
    """Return the posterior probability that each grader's marks depend on the items.

    Args:
        blocks: the judgements. Only marks that have a grader column are read.
        cavities: for each block, the means and the variances of its cavities, each (K, rows).
        shared: `Point.shared`.
        grader_noise: (n_graders,), each grader's noise variance before the marks' shared factor.
        summary: the result of `summarize_marks`.
    """
    if "bias" not in shared:
        return jnp.ones_like(grader_noise)
    # The rows of one grader share a bias, which is integrated out by quadrature.
    nodes, weights = np.float32(compute_hermite_rule(_BIAS_NODE_COUNT))
    loading, bias_sd = jnp.exp(shared["scale"]), jnp.exp(shared["bias"])
    log_likelihood = jnp.zeros((len(grader_noise), len(nodes)), float)
    for block, (mean, variance) in zip(blocks, cavities, strict=True):
        if not isinstance(block, Marks) or block.grader is None:
            continue
        value, scale = jnp.asarray(block.value), summary.scale
        noise = jnp.exp(-shared["mark_precision"]) * gather(grader_noise, block.grader)
        latent_mean = (shared["offset"] + loading * mean[0])[:, None] + bias_sd * nodes
        latent_sd = jnp.sqrt(loading**2 * variance[0] + noise)
        # Graders favor round marks, so a frequent mark has a wider interval than one step.
        frequency = scale.get_frequency(value)
        heap_width = math.sqrt(2 * math.pi) * frequency
        bounds = scale.compute_bounds(value, jnp.maximum(scale.step, heap_width))
        slope = _LOGISTIC_SLOPE / latent_sd[:, None]
        low, high = (jax.nn.sigmoid(slope * (x[:, None] - latent_mean)) for x in bounds)
        # A normal cavity hides a second mode, in which the item is typical and another mark is the
        # wrong one. Without that mode, one mark could discredit all the graders who disagree.
        likelihood = (1 - _TYPICAL_SHARE) * (high - low) + _TYPICAL_SHARE * frequency[:, None]
        row_terms = get_weights(block)[:, None] * jnp.log(jnp.maximum(likelihood, 1e-10))
        log_likelihood += sum_by_index(block.grader, row_terms, len(grader_noise))
    log_evidence = jax.nn.logsumexp(sum_over_shards(log_likelihood) + np.log(weights), axis=1)
    log_ratio = summary.constant_log_probability - log_evidence
    probability = compute_membership(log_ratio, summary.is_eligible, CONSTANT_GRADER_PRIOR)
    return jnp.maximum(1 - probability, MIN_ATTENTION)
