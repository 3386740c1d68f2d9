"""The derivatives of a ranking's log probability. The arguments are those of `factors`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxrank.inference.ep.factors import Derivatives, Tilt
from jaxrank.inference.ep.groups import MAX_SHORT_WIDTH, LatentFit, update_tie_groups
from jaxrank.inference.ep.state import Sites
from jaxrank.numerics import loops
from jaxrank.numerics.division import divide
from jaxrank.numerics.normal_moments import compute_tail_excess, compute_tail_moments
from jaxrank.numerics.reductions import sum_first_axis
from jaxrank.types import Orders, Scalar

_MAX_SINGLE_ROUND_WIDTH = 8


def tilt_orders(
    mean: Array,
    variance: Array,
    noise: Array,
    block: Orders,
    messages: Array,
    has_fixed_rounds: bool = False,
) -> Tilt:
    """A ranking is a chain of factors, each requiring one latent utility to exceed the next."""
    length = len(mean) if block.length is None else block.length
    is_used = jnp.arange(len(mean))[:, None] < length
    # Centering keeps the stored messages valid when a whole row shifts.
    mean = mean - sum_first_axis(is_used * mean) / jnp.maximum(length, 1).astype(mean.dtype)
    variance = variance + noise
    if block.level is None:
        latent = _update_chain(mean, variance, is_used, messages)
    else:
        level = jnp.transpose(block.level)
        latent = update_tie_groups(mean, variance, is_used, level, messages, has_fixed_rounds)
    in_noise = _compute_noise_derivatives(mean, variance, noise, length, latent)
    return Tilt(latent.gradient, latent.curvature, in_noise, {}, latent.messages)


def split_long_messages(sites: Sequence[Sites]) -> tuple[tuple[Sites, ...], list[Array | None]]:
    """Return `sites` without the messages of long rankings, and those messages.

    They vary over many orders of magnitude, so a linear extrapolation of them is meaningless.
    """
    messages = [x.messages if len(x.precision) > MAX_SHORT_WIDTH else None for x in sites]
    pairs = zip(sites, messages, strict=True)
    return tuple(x if long is None else x._replace(messages=None) for x, long in pairs), messages


def restore_long_messages(
    sites: Sequence[Sites], messages: Sequence[Array | None]
) -> tuple[Sites, ...]:
    """Invert `split_long_messages`."""
    pairs = zip(sites, messages, strict=True)
    return tuple(x if long is None else x._replace(messages=long) for x, long in pairs)


def _compute_noise_derivatives(
    mean: Array, variance: Array, noise: Array, length: Scalar, latent: LatentFit
) -> Derivatives:
    """The curvature bounds the change in log probability when all scores are rescaled.

    In a short ranking, the bound keeps the latent utilities in place. In a long one they are close
    enough to follow the scores, and that bound would be too large by (score sd / noise sd)**2.
    """
    gradient, curvature = latent.gradient, latent.curvature
    noise_gradient = 0.5 * sum_first_axis(noise * (curvature - gradient**2))
    if len(mean) <= MAX_SHORT_WIDTH:
        center = divide(sum_first_axis(curvature * mean), sum_first_axis(curvature) + 1e-30)
        spread = (mean - center) ** 2 * length / jnp.maximum(length - 1, 1)
        information, excess = curvature * (spread + 0.05 * variance), jnp.array(0, float)
    else:
        information = variance * gradient**2 + latent.order_information
        # As the noise vanishes, the log probability is linear in it, and exponential in its log.
        excess = jnp.abs(noise_gradient)
    total = sum_first_axis((noise / variance) ** 2 * information)
    return Derivatives(noise_gradient, 0.25 * total + excess)


def _update_chain(mean: Array, variance: Array, is_used: Array, upward: Array) -> LatentFit:
    """Pass messages (precision, and precision times mean) down the chain and up again."""
    precision = 1 / variance

    def run_round(_: object, messages: tuple[Array, ...]) -> tuple[Array, ...]:
        downward, _ = _pass_messages(mean, precision, is_used, messages[1], upward=False)
        return downward, *_pass_messages(mean, precision, is_used, downward, upward=True)

    initial: tuple[Array, ...] = upward, upward, jnp.zeros_like(mean)
    if len(mean) <= _MAX_SINGLE_ROUND_WIDTH:
        downward, upward, order_information = run_round(0, initial)
    else:
        downward, upward, order_information = loops.fori_loop(0, 3, run_round, initial)
    added_precision, shift = downward[0] + upward[0], downward[1] + upward[1]
    variance_ratio = precision / (precision + added_precision)
    gradient = variance_ratio * (shift - added_precision * mean)
    return LatentFit(gradient, variance_ratio * added_precision, order_information, upward)


def _pass_messages(
    mean: Array, precision: Array, is_used: Array, opposite: Array, *, upward: bool
) -> tuple[Array, Array]:
    """Return the messages, and `LatentFit.order_information`."""
    sign = 1.0 if upward else -1.0
    has_source = jnp.pad(is_used[1:], ((0, 1) if upward else (1, 0), (0, 0)))

    def send_message(source: tuple[Array, Array], entry: tuple[Array, ...]) -> tuple[tuple, tuple]:
        source_mean, source_variance = source
        own_mean, own_precision, other_precision, other_shift, is_linked = entry
        own_shift = own_mean * own_precision
        target_variance = 1 / (own_precision + jnp.maximum(other_precision, 0))
        target_mean = (own_shift + other_shift) * target_variance
        scale = jax.lax.rsqrt(source_variance + target_variance)
        low = sign * (source_mean - target_mean) * scale
        truncated_mean, truncated_variance, variance_reduction = compute_tail_moments(low)
        gain = jnp.where(is_linked, 1 / (source_variance + truncated_variance * target_variance), 0)
        sent_precision = variance_reduction * gain
        sent_shift = sent_precision * target_mean + sign * truncated_mean / scale * gain
        next_variance = 1 / (own_precision + sent_precision)
        next_mean = (own_shift + sent_shift) * next_variance
        distance = compute_tail_excess(low, truncated_mean, variance_reduction)
        information = variance_reduction / truncated_variance * distance**2
        sent = sent_precision, sent_shift, jnp.where(is_linked, information, 0)
        return (next_mean, next_variance), sent

    initial = jnp.zeros_like(mean[0]), jnp.ones_like(mean[0])
    entries = mean, precision, *opposite, has_source
    *messages, information = loops.scan(send_message, initial, entries, reverse=upward)[1]
    return jnp.stack(messages), information
