"""Covariates and anchors, in the form that every inference method uses.

A grader perceives score + covariates · coefficients. A free item's prior mean is its covariates
times their coefficients. With anchors, the level of the free items is one more unknown.
"""

import jax.numpy as jnp
from jax import Array

from jaxrank.blocks import get_entry_mask, get_weights
from jaxrank.models.base import Model
from jaxrank.numerics.products import sum_weighted_rows
from jaxrank.numerics.reductions import fold_rows, sum_over_shards, sum_rows
from jaxrank.types import Block, Dataset, Design, Orders

COEFFICIENT_PRIOR_SD = 2.5
"""The prior sd of the effect of one `Design.scale` of a covariate, and of the free items' level."""

_MAX_UNROLLED_COUNT = 8  # a CPU adds a few columns faster than it reduces a short axis
_FLAT_PRIOR_SD = 100.0  # keeps a separating or collinear covariate finite


def count_covariates(model: Model, dataset: Dataset) -> int:
    """Return the number of judgement covariates that get a coefficient."""
    if "covariates" in model.optional_columns:
        return 0
    return max(
        (x.covariates.shape[-1] for x in dataset.blocks if x.covariates is not None), default=0
    )


def has_regression(model: Model, dataset: Dataset) -> bool:
    """Return whether the dataset has covariates that get coefficients, or anchors."""
    return dataset.has_item_terms or count_covariates(model, dataset) > 0


def can_fit_regression(model: Model, method: object) -> bool:
    """Return whether both the model and the method take covariates and anchors."""
    return model.fits_regression and getattr(method, "fits_regression", False)


def center_covariates(block: Orders) -> Orders:
    """Subtract each ranking's mean from its covariates, and give unused entries zeros."""
    assert block.covariates is not None
    is_entry = get_entry_mask(block).T[..., None]
    values = jnp.where(is_entry, block.covariates, 0)
    mean = values.sum(1, keepdims=True) / jnp.maximum(is_entry.sum(1, keepdims=True), 1)
    return block._replace(covariates=is_entry * (values - mean))


def build_design(model: Model, dataset: Dataset, is_judged: Array) -> Design | None:
    """Return the constants of a prepared dataset's regression, or None if it has none."""
    if not has_regression(model, dataset):
        return None
    anchor, is_free = dataset.anchor, is_judged
    if anchor is not None:
        is_free &= jnp.isnan(anchor)
    matrix = jnp.zeros((dataset.n_items, 0))
    if dataset.item_covariates is not None:
        matrix = jnp.asarray(dataset.item_covariates) * 1.0
    share = (is_free / jnp.maximum(is_free.sum(), 1))[:, None]
    matrix -= jnp.sum(share * matrix, axis=0)
    mean_square = jnp.sum(share * jnp.square(matrix), axis=0)
    if covariate_count := count_covariates(model, dataset):
        total = jnp.zeros(covariate_count), jnp.zeros(())
        for block in dataset.blocks:
            total = total if block.covariates is None else fold_rows(_add_squares, total, block)
        squares, weight = sum_over_shards(total)
        mean_square = jnp.concatenate([squares / jnp.maximum(weight, 1e-30), mean_square])
    scale = jnp.sqrt(jnp.where(mean_square > 0, mean_square, 1))
    prior_sd = _FLAT_PRIOR_SD if model.has_flat_prior else COEFFICIENT_PRIOR_SD
    return Design(scale, jnp.asarray(prior_sd**-2), matrix, is_free, anchor)


def compute_anchor_mean(design: Design, is_judged: Array) -> Array:
    """Return the mean of the judged anchors, on which the free items' level has its prior."""
    assert design.anchor is not None
    is_used = is_judged & ~design.is_free
    return jnp.where(is_used, design.anchor, 0).sum() / jnp.maximum(is_used.sum(), 1)


def compute_item_means(design: Design, coefficients: Array) -> Array:
    """Return each item's prior mean, relative to that of the free items, given all coefficients."""
    first = len(design.scale) - design.item_matrix.shape[1]
    return jnp.sum(design.item_matrix * coefficients[first:], axis=1)


def compute_offsets(block: Block, coefficients: Array) -> Array:
    """Return what the covariates add: (rows,) to a pair's winner, or (K, rows) to a ranking."""
    assert block.covariates is not None
    covariates = jnp.asarray(block.covariates)
    if (count := covariates.shape[-1]) > _MAX_UNROLLED_COUNT:
        return jnp.matmul(covariates, coefficients[:count], precision="highest").T
    return jnp.asarray(sum(covariates[..., k] * coefficients[k] for k in range(count))).T


def _add_squares(total: tuple[Array, Array], block: Block) -> tuple[Array, Array]:
    """Add each row's weighted mean squared difference, and its weight."""
    weight, squares = get_weights(block), jnp.square(jnp.asarray(block.covariates) * 1.0)
    if isinstance(block, Orders):
        length = get_entry_mask(block).sum(0)[:, None]
        squares = 2 * squares.sum(1) / jnp.maximum(length - 1, 1)
    return total[0] + sum_weighted_rows(weight, squares), total[1] + sum_rows(weight)
