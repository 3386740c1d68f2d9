"""The normal prior of the nodes in one sweep, with levels or item coefficients integrated out."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrank.inference.ep.factors import Derivatives
from jaxrank.inference.ep.levels import compute_levels
from jaxrank.inference.ep.regression import ItemRegression, create_item_regression
from jaxrank.inference.ep.state import Graph, State, get_prior_precision
from jaxrank.inference.ep.tails import compute_prior_precision
from jaxrank.types import Levels, Scalar


class ScorePrior(NamedTuple):
    """Each node is normal about a mean that `levels` or `items` infers from all the nodes.

    Attributes:
        precision: a scalar or (nodes,).
        levels: the sections, with one entry per node.
        items: the regression on item covariates.
        is_anchor: (nodes,), the nodes that are fixed instead.
    """

    precision: Scalar
    levels: Levels | None
    items: ItemRegression | None
    is_anchor: Array | None

    def fit_means(self, values: Array) -> Array:
        """Return the prior mean of each node, given that the nodes are `values`."""
        if self.items is not None:
            return self.items.fit_means(values)
        if self.levels is not None:
            return compute_levels(self.levels, values, self.precision)
        return jnp.zeros_like(values)

    def multiply(self, values: Array) -> Array:
        """Return the prior's precision matrix times `values`."""
        product = (values - self.fit_means(values)) * self.precision
        return product if self.is_anchor is None else jnp.where(self.is_anchor, 0, product)


def create_score_prior(
    graph: Graph, state: State, likelihood: Derivatives, sd: Array
) -> ScorePrior:
    """Return the prior, given the sums of each node's sites and the prior sd."""
    node_count, regression = len(likelihood.gradient), graph.regression
    levels = is_anchor = None
    if graph.section is not None:
        section = jnp.pad(graph.section, (0, node_count - len(graph.section)), constant_values=-1)
        levels = Levels(section, jnp.exp(2 * state.point.shared["level"]))
    if regression is not None and regression.anchor is not None:
        is_anchor = ~jnp.isnan(regression.anchor)

    def create_prior(precision: Scalar) -> ScorePrior:
        items = None
        if regression is not None and regression.matrix is not None:
            items = create_item_regression(regression, precision, sd)
        return ScorePrior(precision, levels, items, is_anchor)

    prior = create_prior(get_prior_precision(state, jnp.arange(node_count)))
    if graph.marks is None:
        return prior
    mean = state.point.mean[:node_count]
    deviation = mean - prior.fit_means(mean)
    return create_prior(compute_prior_precision(deviation, likelihood, graph.marks.open_side))
