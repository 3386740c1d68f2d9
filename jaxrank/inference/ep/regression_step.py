"""What a regression adds to EP's Newton step. The units are those of `regression`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxrank.blocks import get_entry_mask, get_weights
from jaxrank.inference.ep.node_step import DAMPING
from jaxrank.inference.ep.regression import Regression
from jaxrank.inference.ep.score_prior import ScorePrior
from jaxrank.inference.ep.state import Graph, Point, Sites
from jaxrank.numerics.products import sum_outer_products, sum_weighted_rows
from jaxrank.numerics.reductions import sum_over_shards


def compute_coefficient_step(
    graph: Graph, sites: Sequence[Sites], prior: ScorePrior, point: Point, sd: Array
) -> tuple[Array, Array, Array]:
    """Return the step in the judgements' coefficients, its part in the nodes, and its curvatures.

    The scores give back what they can imitate of a covariate. Otherwise one that belongs to the
    items, such as their length, would barely move.
    """
    regression, terms = graph.regression, []
    assert regression is not None and regression.response is not None
    assert point.coefficients is not None
    for block, entries, own in zip(graph.blocks, regression.residuals, sites, strict=True):
        if entries is not None:
            weight, length = get_weights(block), get_entry_mask(block).sum(0).clip(2)
            # A row's sites understate its precision, which couples its entries.
            precision = weight * own.precision.clip(0) * length / (length - 1)
            entries = entries.reshape(-1, entries.shape[-1])
            in_rows = sum_weighted_rows(jnp.ravel(weight * own.gradient), entries)
            terms.append((in_rows, sum_outer_products(precision.ravel(), entries)))
    gradient, curvature = sum_over_shards(jax.tree.map(lambda *x: sum(x), *terms))
    response, ridge = regression.response, regression.design.precision * sd**2
    force = jax.vmap(prior.multiply, 1)(response)
    gradient += jnp.sum(force * point.mean[: len(response)], axis=1) - ridge * point.coefficients
    curvature += jnp.matmul(force, response, precision="highest") + ridge * jnp.eye(len(gradient))
    step = DAMPING * jnp.linalg.solve(curvature, gradient)
    return step, -jnp.sum(response * step, axis=1), curvature.diagonal()


def compute_scale_terms(
    regression: Regression,
    prior: ScorePrior,
    point: Point,
    force: Array,
    precision: Array,
    sd: Array,
) -> tuple[Array, Array]:
    """Return two corrections to the gradient in log(sd), for terms that do not scale with it.

    The first is added, for the items' coefficients. The second is subtracted, for the judgements'
    coefficients and the anchors. `force` is the likelihood's gradient in each node.
    """
    mean, ridge = point.mean[: len(force)], regression.design.precision * sd**2
    in_items = fixed_work = jnp.array(0, float)
    if prior.items is not None:
        coefficients = prior.items.fit_coefficients(mean)
        in_items = prior.items.compute_leverage(precision) - ridge * jnp.sum(coefficients**2)
    if point.coefficients is not None:
        fixed_work += ridge * jnp.sum(point.coefficients**2)
    if prior.is_anchor is not None:
        fixed_work += jnp.sum(mean * force, where=prior.is_anchor)
    return in_items, fixed_work
