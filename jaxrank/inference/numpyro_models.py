"""The models in NumPyro, on arrays: the prior of the scores, and the likelihood of the judgements.

`jaxrank.numpyro_model` binds both to labelled data.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import chex
import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import log_ndtr

from jaxrank.blocks import get_entry_mask, get_items, get_weights, resolve_grader_count
from jaxrank.errors import DataError
from jaxrank.inference.objective import Parameters, compute_row_log_likelihoods
from jaxrank.models.base import SCALE_PRIOR_SD
from jaxrank.models.bayesrank import TYPICAL_TIE, BayesRank
from jaxrank.models.smooth import RELIABILITY_SHAPE, SmoothModel
from jaxrank.numerics.loops import scan
from jaxrank.numerics.reductions import gather, sum_by_index, sum_rows
from jaxrank.types import Array, Block, Dataset, Marks, Orders, Pairs, Scalar

type SampledModel = SmoothModel | BayesRank

_NO_UPPER_BOUND = 1e30
_INFORMATION_PER_JUDGEMENT = 0.25


class _Overrides(NamedTuple):
    """The optional arguments of `observe`."""

    noise_prior: tuple[Array, Array] | None
    reliability: Array | None
    tie: Scalar | None
    a: Scalar | None


def sample_scores(
    n_items: int, mean: Scalar = 0.0, prior_sd: Scalar | None = None, information: Scalar = 0.0
) -> jax.Array:
    """Declare the site "score" ~ N(mean, prior_sd²), and return it, (n_items,).

    Args:
        n_items: the number of scores.
        mean: a scalar or (n_items,).
        prior_sd: a scalar. None declares the site "prior_sd".
        information: a scalar or (n_items,), the approximate precision that the judgements give
            each score. It does not change the model. It keeps the sampler's coordinates near unit
            scale, whether the prior or the data dominates.
    """
    if prior_sd is None:
        prior_sd = numpyro.sample("prior_sd", dist.LogNormal(0.0, SCALE_PRIOR_SD))
    scale = jnp.broadcast_to(jnp.sqrt(1 + information * prior_sd**2), n_items)
    scaled_score = numpyro.sample("scaled_score", dist.Normal(0.0, scale).to_event(1))
    return numpyro.deterministic("score", mean + prior_sd * scaled_score / scale)


def observe(
    model: SampledModel,
    score: Array,
    blocks: Sequence[Block],
    n_graders: int | None = None,
    *,
    noise_prior: tuple[Array, Array] | None = None,
    reliability: Array | None = None,
    tie: Scalar | None = None,
    a: Scalar | None = None,
) -> None:
    """Add the likelihood of the judgements as the factor "judgements".

    Args:
        model: BayesRank or a smooth model.
        score: (n_items,).
        blocks: the judgements. For BayesRank, a ranking's weight other than 0 or 1 gives NaN.
        n_graders: the number of graders. By default, one more than the largest grader index.
        noise_prior: BayesRank's alpha and beta per grader, each (n_graders,).
        reliability: (n_graders,). Like `tie` and `a`, it is sampled if it is needed and None.
        tie: the tie parameter, a scalar.
        a: RBTL's slope, a scalar.

    Raises:
        DataError: if a block is `Marks`, or if `n_graders` is needed and cannot be inferred.
    """
    chex.assert_rank(score, 1)
    if any(isinstance(block, Marks) for block in blocks):
        raise DataError(
            'in NumPyro, models take comparisons and rankings, not marks: use method="ep"'
        )
    overrides = _Overrides(noise_prior, reliability, tie, a)
    values = LIKELIHOODS[model.family](model, jnp.asarray(score), blocks, n_graders, overrides)
    totals = (sum_rows(get_weights(block) * x) for block, x in zip(blocks, values, strict=True))
    numpyro.factor("judgements", sum(totals))


def estimate_information(dataset: Dataset) -> jax.Array:
    """Return the `information` of `sample_scores`, from the weight of each item's judgements."""
    total_weight = sum(
        sum_by_index(get_items(block), get_entry_mask(block) * get_weights(block), dataset.n_items)
        for block in dataset.blocks
    )
    return jnp.asarray(_INFORMATION_PER_JUDGEMENT * total_weight)


def observe_dataset(model: SampledModel, dataset: Dataset, score: Array, **values: Any) -> None:
    """Call `observe` on a prepared dataset, with the noise prior of its staff."""
    noise_prior = None
    if model.trusts_staff and dataset.is_staff is not None:
        noise_prior = cast(BayesRank, model).compute_noise_prior(dataset.is_staff)
    n_graders = dataset.n_graders or None
    observe(model, score, dataset.blocks, n_graders, noise_prior=noise_prior, **values)


def declare_model(model: SampledModel, dataset: Dataset, information: Array) -> None:
    """Declare the prior and the likelihood."""
    score = sample_scores(dataset.n_items, model.mean_score, model.prior_sd, information)
    observe_dataset(model, dataset, score)


def _compute_smooth_likelihoods(
    model: SmoothModel,
    score: jax.Array,
    blocks: Sequence[Block],
    n_graders: int | None,
    overrides: _Overrides,
) -> list[Array]:
    given = {"log_tie": None if overrides.tie is None else jnp.log(overrides.tie), "a": overrides.a}
    names = model.get_shared_names(blocks)
    sampled = {name: _sample_flat(name, ()) for name in names if given.get(name) is None}
    numpyro.factor("shared_prior", model.log_shared_prior(sampled))
    if "log_tie" in sampled:
        numpyro.deterministic("tie", jnp.exp(sampled["log_tie"]))
    latent_values, reliability = score, overrides.reliability
    if model.grader_latent == "log_reliability":
        if reliability is None:
            reliability = _sample_reliability(
                RELIABILITY_SHAPE, RELIABILITY_SHAPE, blocks, n_graders
            )
        latent_values = jnp.concatenate([score, jnp.log(reliability)])
    shared = {name: x for name in names if (x := given.get(name)) is not None} | sampled
    parameters = Parameters(latent_values, None, shared)
    return [compute_row_log_likelihoods(model, parameters, block, len(score)) for block in blocks]


def _compute_bayesrank_likelihoods(
    model: BayesRank,
    score: jax.Array,
    blocks: Sequence[Block],
    n_graders: int | None,
    overrides: _Overrides,
) -> list[Array]:
    """A pair's noise is integrated out. A ranking's noise is sampled."""
    noise_prior, reliability, tie, _ = overrides
    if reliability is None and any(block.grader is not None for block in blocks):
        alpha, beta = noise_prior or model.noise_prior
        reliability = _sample_reliability(alpha, beta, blocks, n_graders)
    if tie is None and any(isinstance(block, Pairs) and block.tie is not None for block in blocks):
        tie = numpyro.sample("tie", dist.LogNormal(math.log(TYPICAL_TIE), SCALE_PRIOR_SD))
    values: list[Array] = []
    for index, block in enumerate(blocks):
        precision: Scalar = model.anonymous_reliability
        if block.grader is not None and reliability is not None:
            precision = gather(reliability, block.grader)
        inverse_noise_sd = jnp.sqrt(precision)
        standardized = inverse_noise_sd * gather(score, get_items(block))
        if isinstance(block, Orders):
            values.append(_observe_orders(standardized, block, f"utility_noise_{index}"))
        elif isinstance(block, Pairs):
            threshold = 0.0 if tie is None else inverse_noise_sd * tie
            values.append(_compute_pair_likelihoods(standardized, block.tie, threshold))
    return values


def _compute_pair_likelihoods(score: Array, is_tie: Array | None, threshold: Scalar) -> jax.Array:
    """`score`, (2, rows), and `threshold` are in units of the grader's noise sd."""
    difference, margin = (score[0] - score[1]) / math.sqrt(2), threshold / math.sqrt(2)
    if is_tie is None:
        return log_ndtr(difference)
    near, far = log_ndtr(margin - jnp.abs(difference)), log_ndtr(-margin - jnp.abs(difference))
    log_tie = near + jnp.log(-jnp.expm1(jnp.minimum(far - near, -1e-7)))
    return jnp.where(is_tie, log_tie, log_ndtr(difference - margin))


def _observe_orders(score: jax.Array, block: Orders, site_name: str) -> jax.Array:
    """Declare the noise of `score`, (K, rows), and return each row's log density in terms of it.

    A softplus maps each `score + noise` below the previous tie group, so the order always holds.
    """
    noise = _sample_flat(site_name, score.shape)
    level = jnp.indices(score.shape)[0] if block.level is None else jnp.asarray(block.level).T
    starts_group = jnp.diff(level, axis=0, prepend=-1) > 0

    def add_entry(bounds: tuple, entry: tuple) -> tuple[tuple, jax.Array]:
        (upper_bound, minimum), (score, noise, starts_group) = bounds, entry
        upper_bound = jnp.where(starts_group, minimum, upper_bound)
        shift = jax.nn.softplus(score + noise - upper_bound)  # the Jacobian is exp(-shift)
        minimum = jnp.minimum(minimum, score + noise - shift)
        return (upper_bound, minimum), -0.5 * jnp.square(noise - shift) - shift

    bounds = (jnp.full_like(score[0], _NO_UPPER_BOUND),) * 2
    _, log_density = scan(add_entry, bounds, (score, noise, starts_group), unroll=len(score) <= 8)
    is_used, weight = get_entry_mask(block), get_weights(block)
    numpyro.factor(f"{site_name}_padding", jnp.sum(-0.5 * jnp.square(noise), where=~is_used))
    # A power of the joint density is not a power of the likelihood, so other weights are invalid.
    invalid = jnp.where((weight == 0) | (weight == 1), 0, jnp.nan)
    return jnp.sum(log_density, axis=0, where=is_used) + invalid


def _sample_reliability(
    shape: Scalar, rate: Scalar, blocks: Sequence[Block], n_graders: int | None
) -> jax.Array:
    prior = dist.Gamma(shape, rate).expand([resolve_grader_count(blocks, n_graders)])
    return numpyro.sample("reliability", prior.to_event(1))


def _sample_flat(name: str, shape: tuple[int, ...]) -> jax.Array:
    """Declare a site whose density is added as a factor."""
    return numpyro.sample(name, dist.ImproperUniform(dist.constraints.real, (), shape))


LIKELIHOODS: dict[str, Callable[..., list[Array]]] = {
    "smooth": _compute_smooth_likelihoods,
    "bayesrank": _compute_bayesrank_likelihoods,
}
