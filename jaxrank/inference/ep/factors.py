"""The derivatives of each judgement's log probability, given normal cavity distributions.

`mean` and `variance` are the cavities', (K, rows), in units of the prior sd. `noise` is the
grader's noise variance.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrank.numerics.normal_moments import compute_interval_moments, compute_tail_moments
from jaxrank.types import Scalar


class Derivatives(NamedTuple):
    """A log probability's gradient in a parameter, and the curvature for its Newton step."""

    gradient: Array
    curvature: Array


class Tilt(NamedTuple):
    """The derivatives of each row's log probability.

    Attributes:
        gradient: (K, rows), in each cavity's mean; `curvature` is minus the second derivative.
        noise: (rows,), in the grader's log precision.
        shared: (rows,), in each parameter that all rows share.
        messages: the value of `Sites.messages` for the next sweep.
    """

    gradient: Array
    curvature: Array
    noise: Derivatives
    shared: dict[str, Derivatives]
    messages: Array | None = None


def tilt_pairs(
    mean: Array, variance: Array, noise: Array, is_draw: Scalar | None, tie: Array | None
) -> Tilt:
    """The winner's latent utility leads by more than `tie`; in a draw, neither item's does."""
    scale = (variance[0] + variance[1] + 2 * noise) ** -0.5
    difference, noise_fraction = (mean[0] - mean[1]) * scale, noise * scale**2
    margin = 0.0 if tie is None else tie * scale
    truncated_mean, _, variance_reduction = compute_tail_moments(margin - difference)
    # The gradient in the log of a common factor on the difference and the margin.
    scale_gradient = truncated_mean * (difference - margin)
    shared, information = {}, variance_reduction * (difference**2 + 0.05)
    if tie is not None:
        tie_gradient = -truncated_mean * margin
        if is_draw is not None:
            bounds = -margin - difference, margin - difference
            draw_mean, draw_variance = compute_interval_moments(*bounds)
            truncated_mean = jnp.where(is_draw, draw_mean, truncated_mean)
            variance_reduction = jnp.where(is_draw, 1 - draw_variance, variance_reduction)
            scale_gradient = jnp.where(is_draw, 1 - draw_variance - draw_mean**2, scale_gradient)
            tie_gradient = jnp.where(is_draw, scale_gradient - draw_mean * difference, tie_gradient)
        shared["tie"] = Derivatives(tie_gradient, tie_gradient**2)
        information = scale_gradient**2 + 0.05 * variance_reduction
    gradient, curvature = truncated_mean * scale, variance_reduction * scale**2
    in_noise = Derivatives(noise_fraction * scale_gradient, noise_fraction**2 * information)
    return Tilt(jnp.stack([gradient, -gradient]), jnp.stack([curvature] * 2), in_noise, shared)
