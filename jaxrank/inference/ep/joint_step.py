"""A Newton step in all the means at once, by conjugate gradients on the joint normal.

Steps node by node barely move a cluster that is tied together far more strongly than it is tied to
the rest: a section, the cells of a consistent grader, or items with very heavy rows.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrank.blocks import get_entry_mask, get_weights
from jaxrank.inference.ep.edges import (
    MAX_COMPLETE_WIDTH,
    build_ordinal_edges,
    compute_entry_precisions,
)
from jaxrank.inference.ep.effects import CellSums, append_cells, get_precision_floor
from jaxrank.inference.ep.factors import Derivatives
from jaxrank.inference.ep.hidden_variance import solve_with_trace
from jaxrank.inference.ep.levels import compute_level_derivatives
from jaxrank.inference.ep.score_prior import ScorePrior
from jaxrank.inference.ep.state import Graph, Sites, compute_cavity_variance
from jaxrank.numerics import loops
from jaxrank.numerics.graph import sum_over_edges
from jaxrank.numerics.reductions import (
    gather,
    max_over_shards,
    scatter_add,
    sum_by_index,
    sum_first_axis,
    sum_over_shards,
)
from jaxrank.types import Block, Edges, Marks, Scalar

_MAX_ITERATION_COUNT = 64
_RELATIVE_TOLERANCE = 0.01
_COARSE_BIT_COUNT = 12
_MAX_APPROACH = 8.0  # in noise sds, times the log of a row's weight

type _Operator = Callable[[Array], Array]
type _Carry = tuple[Array, Array, Array, Array, Array]


class JointStep(NamedTuple):
    """The result of `compute_joint_step`.

    Attributes:
        step: in the nodes and the effects.
        in_level: the derivatives in the levels' log sd. None without levels.
        trace: of the prior precision times the covariance, over the probed nodes.
    """

    step: Array
    in_level: Derivatives | None
    trace: Array


def compute_joint_step(
    graph: Graph,
    sites: Sequence[Sites],
    prior: ScorePrior,
    sums: CellSums | None,
    mean: Array,
    prior_gradient: Array,
    precision: Array,
    diagonal: Array,
    is_probed: Array,
) -> JointStep:
    """Solve the joint normal of the sites.

    Args:
        graph: the rows, and the nodes that they observe.
        sites: the new sites.
        prior: the prior of the nodes.
        sums: the cells' sums.
        mean: (nodes,).
        prior_gradient: (nodes,).
        precision: (nodes + cells,), the marginal precisions.
        diagonal: (nodes,), the precision of the prior, and any damping.
        is_probed: (nodes,), the nodes whose variances are summed. It is usually all false.
    """
    cells, node_count = graph.cells, len(mean)
    _, products, row_sum = _build_edges(graph, sites, precision, get_precision_floor(sums))
    row_sum += jnp.finfo(precision.dtype).eps * precision  # so that rounding is not amplified

    def multiply(values: Array) -> Array:
        own, effect = values[:node_count], values[node_count:]
        observed = append_cells(cells, own, effect)
        rows = row_sum * observed + sum(product(observed) for product in products)
        nodes = _collect_cells(graph, rows) + diagonal * own
        nodes -= prior.precision * prior.fit_means(own)
        if sums is None:
            return nodes
        return jnp.concatenate([nodes, rows[node_count:] + effect / sums.variance])

    def precondition(residual: Array) -> Array:
        """Solve exactly for each item and its effects."""
        if cells is None or sums is None:
            return residual / precision
        effect = residual[node_count:] * sums.variance * sums.variance_ratio
        own = scatter_add(residual[:node_count], cells.item, -sums.curvature * effect)
        own /= precision[:node_count]
        effect -= (1 - sums.variance_ratio) * gather(own, cells.item)
        return jnp.concatenate([own, effect])

    in_rows = _sum_gradients(graph, sites, len(precision))
    gradient = _collect_cells(graph, in_rows) + prior_gradient
    if sums is not None:
        gradient = jnp.append(gradient, in_rows[node_count:] - sums.effect / sums.variance)

    def apply_prior(values: Array) -> Array:
        return values.at[:node_count].set(prior.multiply(values[:node_count]))

    solve = partial(_solve_newton_system, multiply, precondition)
    is_probed = jnp.pad(is_probed, (0, len(gradient) - node_count))
    step, trace = solve_with_trace(solve, apply_prior, gradient, is_probed)
    if prior.levels is None:
        return JointStep(step, None, trace)
    in_level = compute_level_terms(graph, sites, prior, sums, mean + step[:node_count], precision)
    return JointStep(step, in_level, trace)


def compute_level_terms(
    graph: Graph,
    sites: Sequence[Sites],
    prior: ScorePrior,
    sums: CellSums | None,
    mean: Array,
    precision: Array,
) -> Derivatives:
    """Return the derivatives in the levels' log sd. See `compute_joint_step` for the arguments."""
    assert prior.levels is not None
    cells, node_count = graph.cells, len(mean)
    edge_lists, _, row_sum = _build_edges(graph, sites, precision, get_precision_floor(sums))
    if cells is not None and sums is not None:
        ratio = jnp.pad(sums.variance_ratio, (node_count, 0), constant_values=1)
        parent = jnp.concatenate([jnp.arange(node_count), cells.item])
        edge_lists = [
            Edges(parent[x], parent[y], w * jnp.minimum(ratio[x], ratio[y]))
            for x, y, w in edge_lists
        ]
    arguments = mean, edge_lists, precision[:node_count], _collect_cells(graph, row_sum)
    return compute_level_derivatives(prior.levels, *arguments, prior.precision)


def move_sites(
    graph: Graph,
    sites: Sequence[Sites],
    precision: Array,
    floor: Scalar,
    change: Array,
    is_joint: Array,
) -> tuple[Sites, ...]:
    """Return `sites` with their gradients at the means after `change`, if it is a joint step."""
    predict = partial(_predict_gradients, graph, sites, precision, floor, change)
    gradients = loops.run_if(is_joint, predict, [x.gradient for x in sites])
    return tuple(x._replace(gradient=y) for x, y in zip(sites, gradients, strict=True))


def _predict_gradients(
    graph: Graph, sites: Sequence[Sites], precision: Array, floor: Scalar, change: Array
) -> list[Array]:
    """Stale gradients would misplace the cavities where a row is far more precise than they are."""
    gradients = []
    for block, index, own in zip(graph.blocks, graph.indices, sites, strict=True):
        site, gradient = own.precision, own.gradient
        if not isinstance(block, Marks):
            gradient = _center_gradient(block, own)
            cavity_variance = compute_cavity_variance(gather(precision, index), site, floor)
            entries = gather(change, index)
            if len(index) == 2:
                weight = build_ordinal_edges(block, index, site, cavity_variance).weight
                deviation = entries - entries[::-1]
            else:
                weight, share = compute_entry_precisions(block, site, cavity_variance)
                deviation = entries - sum_first_axis(share * entries)
            gradient -= weight / jnp.maximum(get_weights(block), 1e-30) * deviation
        gradients.append(gradient)
    return gradients


def find_safe_fraction(graph: Graph, step: Array, noise: Array) -> Array:
    """Return the fraction of a joint step that the heavy rows allow.

    A heavy row has no curvature until it is nearly contradicted, and then a great deal. `noise` is
    the typical noise variance of a view of each node and cell.
    """
    own, effect = jnp.split(
        step, [len(step) - (0 if graph.cells is None else len(graph.cells.item))]
    )
    change, excess = (
        append_cells(graph.cells, own, effect) * jax.lax.rsqrt(noise),
        jnp.array(1, float),
    )
    for block, index in zip(graph.blocks, graph.indices, strict=True):
        if not isinstance(block, Marks):
            approach = get_entry_mask(block)[1:] * jnp.diff(gather(change, index), axis=0)
            limit = _MAX_APPROACH / jnp.log(jnp.maximum(get_weights(block), 1.001))
            excess = jnp.maximum(excess, (approach / limit).max())
    return 1 / max_over_shards(excess)


def _collect_cells(graph: Graph, values: Array) -> Array:
    """Return the nodes' `values`, with those of their cells added."""
    if graph.cells is None:
        return values
    own, in_cells = jnp.split(values, [len(values) - len(graph.cells.item)])
    return scatter_add(own, graph.cells.item, in_cells)


def _build_edges(
    graph: Graph, sites: Sequence[Sites], precision: Array, floor: Scalar
) -> tuple[list[Edges], list[_Operator], Array]:
    """Return the ordinal blocks' edges, the product with each one's precision, and the row sums.

    Marks have a prior on both of their nodes, so their diagonal is enough.
    """
    edge_lists, row_sum = [], jnp.zeros_like(precision)
    products: list[_Operator] = []
    for block, index, (site, *_) in zip(graph.blocks, graph.indices, sites, strict=True):
        if isinstance(block, Marks):
            row_sum = scatter_add(row_sum, index, get_weights(block) * site.clip(0))
        else:
            cavity_variance = compute_cavity_variance(gather(precision, index), site, floor)
            edge_lists.append(build_ordinal_edges(block, index, site, cavity_variance))
            if len(index) <= MAX_COMPLETE_WIDTH:
                products.append(partial(_multiply_laplacian, edge_lists[-1:]))
            else:
                entries = compute_entry_precisions(block, site, cavity_variance)
                products.append(partial(_multiply_rankings, index, *entries))
    return edge_lists, products, sum_over_shards(row_sum)


def _sum_gradients(graph: Graph, sites: Sequence[Sites], node_count: int) -> Array:
    """Sum the sites' gradients by node, so that an ordinal row's cancel exactly in any cluster.

    Each is a difference of flows between adjacent entries. A flow is split into a multiple of a
    coarse unit, whose sums are exact, and a small remainder.
    """
    totals = []
    for block, index, own in zip(graph.blocks, graph.indices, sites, strict=True):
        if isinstance(block, Marks):
            total = sum_by_index(index, get_weights(block) * own.gradient, node_count)
            totals.append(jnp.stack([jnp.zeros_like(total), total], axis=1))
            continue
        flow = jnp.cumsum(_center_gradient(block, own), axis=0)[:-1]
        flow *= get_entry_mask(block)[1:] * get_weights(block)
        largest = max_over_shards(jnp.abs(flow).max())
        unit = jnp.ldexp(jnp.array(1, float), jnp.frexp(largest + 1e-20)[1] - _COARSE_BIT_COUNT)
        coarse = jnp.rint(flow / unit) * unit
        parts = jnp.stack([coarse, flow - coarse], axis=-1)
        totals.append(scatter_add(sum_by_index(index[:-1], parts, node_count), index[1:], -parts))
    return sum_over_shards(jnp.stack(totals)).sum(2).sum(0)


def _center_gradient(block: Block, sites: Sites) -> Array:
    """Return an ordinal row's gradients with a sum of 0, as if its nodes had moved together.

    A site's gradient includes its precision times its node's error, which is no error if all the
    row's nodes share it.
    """
    share = get_entry_mask(block) * (
        1 if len(sites.precision) == 2 else sites.precision.clip(1e-12)
    )
    share /= jnp.maximum(sum_first_axis(share), 1e-30)
    return sites.gradient - share * sum_first_axis(sites.gradient)


def _multiply_laplacian(edge_lists: Sequence[Edges], values: Array) -> Array:
    return sum_over_edges(edge_lists, values, lambda w, x, y: (w * (x - y), w * (y - x)))


def _multiply_rankings(index: Array, precision: Array, share: Array, values: Array) -> Array:
    """Use every edge: a subset leaves some directions nearly free, and a step in them diverges."""
    entries = gather(values, index)
    deviation = entries - (share * entries).sum(0)
    return sum_over_shards(sum_by_index(index, precision * deviation, len(values)))


def _solve_newton_system(multiply: _Operator, precondition: _Operator, gradient: Array) -> Array:
    """Return the step. The residual is not preconditioned, so that it bounds a cluster's error."""
    threshold = _RELATIVE_TOLERANCE**2 * jnp.sum(gradient**2)

    def improve_step(carry: _Carry) -> _Carry:
        step, residual, direction, last_product, iteration = carry
        preconditioned = precondition(residual)
        product = jnp.sum(residual * preconditioned)
        direction = preconditioned + product / last_product * direction
        image = multiply(direction)
        length = product / jnp.maximum(jnp.sum(direction * image), 1e-30)
        return (
            step + length * direction,
            residual - length * image,
            direction,
            product,
            iteration + 1,
        )

    def is_unfinished(carry: _Carry) -> Array:
        is_resolved = carry[3] > 1e-30
        return (
            (jnp.sum(carry[1] ** 2) > threshold) & is_resolved & (carry[4] < _MAX_ITERATION_COUNT)
        )

    zeros = jnp.zeros_like(gradient)
    start = zeros, gradient, zeros, jnp.array(1, float), jnp.int32(0)
    return loops.while_loop(is_unfinished, improve_step, start)[0]
