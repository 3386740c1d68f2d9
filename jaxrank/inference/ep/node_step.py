"""The Newton step in the nodes and the effects, with the noise parameters held fixed."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrank.inference.ep.effects import append_cells, compute_cell_precision
from jaxrank.inference.ep.factors import Derivatives
from jaxrank.inference.ep.hidden_variance import HiddenVariance
from jaxrank.inference.ep.joint_step import (
    JointStep,
    compute_joint_step,
    compute_level_terms,
    find_safe_fraction,
)
from jaxrank.inference.ep.score_prior import ScorePrior
from jaxrank.inference.ep.state import Graph, Sites, State
from jaxrank.inference.ep.sweep import Totals
from jaxrank.numerics.loops import run_if
from jaxrank.numerics.reductions import gather

DAMPING = 0.9
_MIN_VARIANCE_RATIO = 0.2
_ANCHOR_STIFFNESS = 1e4  # an anchor's precision over what a free item would have


class NodeStep(NamedTuple):
    """The result of `compute_node_step`. The arrays have the nodes first, and then the cells.

    Attributes:
        step: in the nodes and the effects.
        shift: the resulting change in the nodes and the cells.
        precision: the marginal precisions.
        is_joint: whether `step` is a joint step.
        in_level: the derivatives in the levels' log sd. None without levels.
        hidden_variance: the updated value of that argument.
    """

    step: Array
    shift: Array
    precision: Array
    is_joint: Array
    in_level: Derivatives | None
    hidden_variance: HiddenVariance


def compute_node_step(
    graph: Graph,
    state: State,
    totals: Totals,
    sites: tuple[Sites, ...],
    prior: ScorePrior,
    is_free: Array,
    is_slow: Array | None,
    hidden_variance: HiddenVariance,
) -> NodeStep:
    """Step node by node or, if `is_slow` or the design requires it, jointly. None never does."""
    cells, sums, shared = graph.cells, totals.cells, state.point.shared
    node_count = len(is_free)
    mean = state.point.mean[:node_count]
    prior_gradient = -prior.multiply(mean)
    precision = free_precision = totals.nodes.curvature + prior.precision
    if prior.is_anchor is not None:
        prior_gradient -= prior.is_anchor * totals.nodes.gradient
        precision *= jnp.where(prior.is_anchor, _ANCHOR_STIFFNESS, 1)
    # The lower bound prevents a large step where a precision has just dropped.
    damped_precision = jnp.maximum(precision, 0.7 * state.precision[:node_count])
    step = shift = DAMPING * (totals.nodes.gradient + prior_gradient) / damped_precision
    is_joint, all_precision = jnp.asarray(is_slow is not None and is_slow), precision
    if cells is not None and sums is not None:
        target = sums.variance * sums.compute_messages().gradient
        effect_step = DAMPING * (target - sums.effect)
        effect_step -= (1 - sums.variance_ratio) * gather(step, cells.item)
        step, shift = jnp.concatenate([step, effect_step]), append_cells(cells, step, effect_step)
        cell_precision = compute_cell_precision(cells, sums, precision)
        all_precision = jnp.append(precision, jnp.where(cells.view_count > 0, cell_precision, 1))
        is_joint |= sums.variance_ratio.min() < _MIN_VARIANCE_RATIO
    if is_slow is None:
        in_level = None
        if prior.levels is not None:
            new_mean = mean + step[:node_count]
            in_level = compute_level_terms(graph, sites, prior, sums, new_mean, all_precision)
        return NodeStep(step, shift, all_precision, jnp.array(False), in_level, hidden_variance)

    is_probed = hidden_variance.is_due & is_free

    def take_joint_step() -> tuple[JointStep, Array]:
        diagonal = damped_precision - free_precision + prior.precision
        arguments = mean, prior_gradient, all_precision, diagonal, is_probed
        joint = compute_joint_step(graph, sites, prior, sums, *arguments)
        noise = jnp.full(node_count, jnp.exp(-shared.get("precision", 0.0)))
        if sums is not None:
            noise = jnp.append(noise, sums.variance * jnp.exp(-shared["effect"]))
        step = DAMPING * find_safe_fraction(graph, joint.step, noise) * joint.step
        return joint._replace(step=step), append_cells(cells, step[:node_count], step[node_count:])

    in_level = None
    if prior.levels is not None:
        is_joint |= (prior.levels.section >= 0).any()
        in_level = Derivatives(jnp.array(0, float), jnp.array(0, float))
    default = JointStep(step, in_level, hidden_variance.total), shift
    (step, in_level, trace), shift = run_if(is_joint, take_joint_step, default)
    excess = trace - jnp.sum(prior.precision / precision, where=is_probed)
    hidden_variance = hidden_variance.record_total(excess, is_probed.sum())
    return NodeStep(step, shift, all_precision, is_joint, in_level, hidden_variance)
