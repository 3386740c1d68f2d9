"""EP's factor for marks: each mark locates a normal latent mark in one interval of the scale."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

from jaxrank.inference.ep.factors import Derivatives, Tilt
from jaxrank.inference.ep.mark_summary import MarkScale
from jaxrank.models.marks import ASSUMED_SIGNAL_RATIO
from jaxrank.numerics.normal_moments import compute_interval_moments
from jaxrank.numerics.reductions import sum_first_axis
from jaxrank.types import Scalar

_MIN_NOISE_VARIANCE = 1e-4


def tilt_marks(
    mean: Array,
    variance: Array,
    noise: Array,
    log_precision_variance: Array | None,
    value: Array,
    shared: Mapping[str, Array],
    scale: MarkScale,
) -> Tilt:
    """offset + loading · (score, bias) + noise lies in the interval that rounds to `value`."""
    loading = jnp.exp(jnp.stack([shared[name] for name in ("scale", "bias")[: len(mean)]]))[:, None]
    term_means, term_variances = loading * mean, loading**2 * variance
    latent_mean = shared["offset"] + sum_first_axis(term_means)
    cavity_variance = sum_first_axis(term_variances) + _MIN_NOISE_VARIANCE
    low, high = (bound - latent_mean for bound in scale.compute_bounds(value, scale.step))
    gradient, curvature = _tilt_interval(low, high, cavity_variance + noise)
    in_noise = Derivatives(0.5 * noise * (curvature - gradient**2), 0.5 * noise * curvature)
    if log_precision_variance is not None:
        # The cavity of the grader's precision, to first order: their other judgements set a mark's
        # weight. On a bounded scale a lone low mark is often the informative one.
        error_term = 0.5 * noise * gradient**2
        noise *= 1 + log_precision_variance * in_noise.curvature
        noise /= 1 + log_precision_variance * error_term
        gradient, curvature = _tilt_interval(low, high, cavity_variance + noise)
    # Twice the gradient in the variance of the latent mark.
    variance_gradient = gradient**2 - curvature

    in_shared = {"offset": Derivatives(gradient, curvature)}
    terms = zip(("scale", "bias"), term_means, term_variances, strict=False)
    for name, term, term_variance in terms:
        # The curvature exceeds the Fisher information, because three variances step at once.
        term_gradient = term * gradient + term_variance * variance_gradient
        in_variance = term_variance * jnp.maximum(2 * curvature, gradient**2)
        in_shared[name] = Derivatives(term_gradient, curvature * term**2 + in_variance)
    return Tilt(loading * gradient, loading**2 * curvature, in_noise, in_shared)


def fix_signal_ratio(
    steps: Mapping[str, Array], shared: Mapping[str, Array], is_fixed: Array
) -> dict[str, Array]:
    """Return `steps`, changed if `is_fixed` to hold scale / noise sd at `ASSUMED_SIGNAL_RATIO`.

    With one mark per item, the likelihood determines only the sum of the two variances.
    """
    common_step = 0.5 * steps["scale"] - 0.25 * steps["mark_precision"]
    log_ratio = shared["scale"] + 0.5 * shared["mark_precision"]
    ratio_step = math.log(ASSUMED_SIGNAL_RATIO) - log_ratio
    fixed = {
        "scale": common_step + 0.5 * ratio_step,
        "mark_precision": ratio_step - 2 * common_step,
    }
    return {**steps} | {name: jnp.where(is_fixed, x, steps[name]) for name, x in fixed.items()}


def correct_bias_step(
    step: Array,
    mean: Array,
    precision: Array,
    is_bias: Array,
    shared: Mapping[str, Array],
    shared_steps: Mapping[str, Array],
) -> Array:
    """Return the nodes' `step`, with the biases' adjusted to the steps in the shared parameters.

    A grader with many marks fixes the sum of the offset and their bias. Both would step to fit
    those marks, and overshoot. `is_bias` is true for the biases of graders who gave marks.
    """
    displacement = shared_steps["offset"] * jnp.exp(-shared["bias"]) + shared_steps["bias"] * mean
    step -= is_bias * (1 - 1 / precision) * displacement
    # The biases sum to 0 at the fixed point. The least certain ones absorb any excess.
    variance = is_bias / precision
    excess = jnp.sum(mean + step, where=is_bias)
    return step - variance * excess / jnp.maximum(variance.sum(), 1e-30)


def rescale_mark_params(
    params: Mapping[str, Scalar], center: Scalar, unit: Scalar
) -> dict[str, Scalar]:
    """Convert the scalars fitted to (mark - center) / unit to the units of the marks."""
    scaled = {
        name: unit * value for name, value in params.items() if name.startswith(("mark", "bias"))
    }
    if "mark_offset" in scaled:
        scaled["mark_offset"] += center
    return {**params, **scaled}


def _tilt_interval(low: Array, high: Array, variance: Array) -> Derivatives:
    """Return the derivatives in its mean of the log probability of a centered normal's interval."""
    inverse_sd = jax.lax.rsqrt(variance)
    mean, variance_ratio = compute_interval_moments(low * inverse_sd, high * inverse_sd)
    return Derivatives(mean * inverse_sd, jnp.maximum(1 - variance_ratio, 1e-6) / variance)
