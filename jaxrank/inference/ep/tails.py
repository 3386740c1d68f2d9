"""The heavy-tailed prior of a fit with marks, as one normal site on each score."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrank.inference.ep.factors import Derivatives
from jaxrank.models.marks import TAIL_PRIOR, TAIL_VARIANCES, TAIL_WEIGHTS
from jaxrank.numerics.mixture import compute_membership
from jaxrank.numerics.normal_moments import compute_log_tail_probability

# The probit that matches one side of a normal likelihood, in units of that likelihood's sd.
_STEP_DISTANCE, _STEP_WIDTH = 1.18, 0.6


def compute_prior_precision(deviation: Array, likelihood: Derivatives, open_side: Array) -> Array:
    """Return the precision of the centered normal prior that gives each score its posterior mean.

    Args:
        deviation: (nodes,), each node's mean minus the center of its prior.
        likelihood: (nodes,), the derivatives of the sum of each node's sites at that mean.
        open_side: `MarkSummary.open_side`. The nodes after the items get a precision of 1.
    """
    n_items = len(open_side)
    gradient, curvature = (x[:n_items] for x in likelihood)
    is_judged, precision = curvature > 0, jnp.maximum(curvature, 1e-12)
    z = (gradient + precision * deviation[:n_items]) * jax.lax.rsqrt(precision)
    variances = np.float32([1, *TAIL_VARIANCES])[:, None]
    variance_ratio = variances * precision
    log_evidence = -0.5 * (jnp.log1p(variance_ratio) + z**2 / (1 + variance_ratio))
    # Marks that are all at one end of the scale fit any score beyond it, so their likelihood is a
    # step. Its normal approximation would count against the wide components.
    step_z = (open_side * z - _STEP_DISTANCE) * jax.lax.rsqrt(_STEP_WIDTH**2 + variance_ratio)
    log_evidence = jnp.where(open_side == 0, log_evidence, compute_log_tail_probability(step_z))

    log_tail_evidence = np.log(np.float32(TAIL_WEIGHTS))[:, None] + log_evidence[1:]
    log_ratio = jax.nn.logsumexp(log_tail_evidence, axis=0) - log_evidence[0]
    in_tail = compute_membership(log_ratio, is_judged, TAIL_PRIOR)
    probability = jnp.vstack([1 - in_tail, in_tail * jax.nn.softmax(log_tail_evidence, axis=0)])
    # Under each component, the posterior mean is proportional to the posterior variance.
    weight = probability * variances / (1 + variance_ratio)
    prior_precision = (weight / variances).sum(0) / weight.sum(0)
    return jnp.pad(prior_precision, (0, len(deviation) - n_items), constant_values=1)
