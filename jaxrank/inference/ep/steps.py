"""The Newton step in every parameter, from the totals of a sweep."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrank.inference.ep.dispersion import compute_alpha_derivatives
from jaxrank.inference.ep.effects import append_cells, follow_noise
from jaxrank.inference.ep.factors import Derivatives
from jaxrank.inference.ep.hidden_variance import HiddenVariance, compute_stiffness_weight
from jaxrank.inference.ep.marks import correct_bias_step, fix_signal_ratio
from jaxrank.inference.ep.node_step import compute_node_step
from jaxrank.inference.ep.regression_step import compute_coefficient_step, compute_scale_terms
from jaxrank.inference.ep.score_prior import create_score_prior
from jaxrank.inference.ep.state import (
    Graph,
    MarkState,
    Point,
    Prior,
    Sites,
    State,
    compute_prior_sd,
)
from jaxrank.inference.ep.step_sizes import StepSizes, update_step_sizes
from jaxrank.inference.ep.sweep import Totals, add_derivatives
from jaxrank.inference.repeats import MAX_SINGLE_VIEW
from jaxrank.models.base import log_scale_prior
from jaxrank.models.bayesrank import (
    LEVEL_PRIOR_SD,
    log_alpha_prior,
    log_effect_prior,
    log_level_prior,
    log_tie_prior,
)
from jaxrank.models.marks import MARK_PRIOR_CURVATURES, MIN_MARK_ALPHA, log_mark_prior
from jaxrank.numerics.reductions import gather
from jaxrank.types import Scalar

_MAX_STEP = 0.7

# The change in each shared parameter that keeps the likelihood fixed if all scores grow by e.
_RESCALING_RATES = {"precision": -2, "tie": 1, "scale": -1}

# Below this alpha, one value no longer summarizes a grader's noise. Above this share for the
# effects, a grader's rows are nearly hard constraints, on which parallel updates oscillate.
_BOUNDS = {"alpha": (math.log(1), math.inf), "effect": (-math.inf, math.log(0.95 / 0.05))}
_PRIOR_CURVATURES = {"level": LEVEL_PRIOR_SD**-2, **MARK_PRIOR_CURVATURES}

type _Scalars = dict[str, Array]


class NewtonStep(NamedTuple):
    """The result of `compute_newton_step`.

    Attributes:
        step: the change in each parameter.
        curvature: the curvature in each parameter.
        shift: the part of the step in each node and cell that the sites must follow.
        is_joint: whether `shift` is a joint step.
        marks: the next state of the marks.
        sizes: the updated step sizes.
        hidden_variance: the updated value of that argument.
    """

    step: Point
    curvature: Point
    shift: Array
    is_joint: Array
    marks: MarkState | None
    sizes: StepSizes
    hidden_variance: HiddenVariance


def compute_newton_step(
    graph: Graph,
    state: State,
    totals: Totals,
    sites: tuple[Sites, ...],
    prior: Prior,
    n_items: int,
    is_slow: Array | None,
    sizes: StepSizes,
    hidden_variance: HiddenVariance,
) -> NewtonStep:
    """Return the step in every parameter.

    Coordinate-wise steps converge slowly in the two directions that only the priors constrain: a
    shift of all scores, and a joint rescaling of scores and noise. Those get their own steps, and
    a joint step covers any other slow direction. `is_slow` requests it, and None omits it.
    """
    point, cells, sums, regression = state.point, graph.cells, totals.cells, graph.regression
    node_count, sd = len(totals.nodes.gradient), compute_prior_sd(point.shared, prior)
    mean, score_prior = point.mean[:node_count], create_score_prior(graph, state, totals.nodes, sd)
    is_judged, is_item = totals.nodes.curvature > 0, jnp.arange(node_count) < n_items
    is_free = is_item & is_judged if regression is None else regression.is_free & is_judged
    nodes = compute_node_step(
        graph, state, totals, sites, score_prior, is_free, is_slow, hidden_variance
    )
    precision, prior_precision = nodes.precision[:node_count], score_prior.precision
    step, effect_step = jnp.split(nodes.step, [node_count])
    mark_state = None
    if totals.attention is not None:
        padded_precision = jnp.pad(prior_precision, (0, len(effect_step)), constant_values=1)
        mark_shift = append_cells(cells, step, effect_step)
        mark_state = MarkState(padded_precision, totals.attention, mark_shift)
    if score_prior.is_anchor is None:
        ones = jnp.ones_like(step)
        total, size = (jnp.sum(score_prior.multiply(is_free * x)) for x in (mean + step, ones))
        step -= is_free * total / jnp.maximum(size, 1e-30)

    # What the sites and the priors of the shared parameters miss of the gradient in log(sd).
    in_log_sd = fixed_work = jnp.array(0, float)
    if "precision" in point.shared:
        in_log_sd += compute_stiffness_weight(state, n_items) * nodes.hidden_variance.total
    if regression is not None:
        terms = regression, score_prior, point, totals.nodes.gradient, precision, sd
        in_items, fixed_work = compute_scale_terms(*terms)
        in_log_sd += in_items - fixed_work
    prior_gradient = jax.grad(_log_prior)(point.shared, prior, in_log_sd)

    alpha = prior.alpha
    if prior.learn_alpha is not None:
        alpha = jnp.where(prior.learn_alpha, jnp.exp(point.shared["alpha"]), alpha)
    alpha *= prior.grader_weight
    grader_step, grader_curvature, steps, curvatures = _compute_noise_steps(
        point.log_relative_precision, totals, prior._replace(alpha=alpha), prior_gradient
    )
    shared = totals.shared | ({} if nodes.in_level is None else {"level": nodes.in_level})
    if totals.squares is not None and prior.learn_alpha is not None:
        log_precision = point.log_relative_precision + grader_step
        information = add_derivatives(totals.graders.values()).curvature[:-1]
        # The estimating equation assumes that a grader's rows are distinct.
        is_informative = prior.learn_alpha & (prior.grader_weight < MAX_SINGLE_VIEW)
        squares = Derivatives(*(x[:-1] * is_informative for x in totals.squares))
        arguments = point.shared["alpha"], log_precision, information, squares
        shared["alpha"] = compute_alpha_derivatives(*arguments)
    for name, own in shared.items():
        curvatures[name] = own.curvature + _PRIOR_CURVATURES.get(name, 1)
        steps[name] = _clip_step((own.gradient + prior_gradient[name]) / curvatures[name])

    min_alpha = {} if graph.marks is None else {"alpha": (math.log(MIN_MARK_ALPHA), math.inf)}
    bounds = _BOUNDS | min_alpha
    for name, (low, high) in bounds.items():
        if name in steps:
            steps[name] = jnp.clip(steps[name], low - point.shared[name], high - point.shared[name])

    sizes = update_step_sizes(sizes, (grader_step, steps))
    grader_step, steps = jax.tree.map(jnp.multiply, sizes.factor, sizes.last_step)

    rates = {name: _RESCALING_RATES.get(name, 0) for name in steps}
    moment_deficit = 1 - (mean + step) * score_prior.multiply(mean + step)
    moment_deficit -= prior_precision / precision
    scale_gradient = jnp.sum(jnp.where(is_free, moment_deficit, 0)) - fixed_work
    scale_gradient += sum(rate * prior_gradient[name] for name, rate in rates.items() if rate)
    scale_step = jnp.clip(scale_gradient / (2 * jnp.sum(is_free) + 1), -0.2, 0.2)
    if "precision" in steps:
        scale_step = jnp.where(prior.learn_sd, scale_step, 0)
    elif graph.marks is not None:
        scale_step *= graph.marks.has_repeats
        steps = fix_signal_ratio(steps, point.shared, ~graph.marks.has_repeats)
    step = jnp.where(is_judged, step + is_item * scale_step * mean, -mean)
    if cells is not None and sums is not None:
        own_step = gather(grader_step, cells.grader)
        share_step = jax.nn.sigmoid(point.shared["effect"]) * steps["effect"]
        effect_step += follow_noise(cells, sums, mean, steps["precision"], own_step, share_step)
    if graph.marks is not None:
        # The marks fix an outlier's latent mark, so its score must follow a change of scale.
        step += (1 - prior_precision) * mean * jnp.expm1(-steps["scale"])
    if "bias" in steps:
        step = correct_bias_step(step, mean, precision, is_judged & ~is_item, point.shared, steps)
    steps = {name: step + rates[name] * scale_step for name, step in steps.items()}
    coefficient_step = coefficient_curvature = None
    if regression is not None and point.coefficients is not None:
        coefficient_step, in_nodes, coefficient_curvature = compute_coefficient_step(
            graph, sites, score_prior, point, sd
        )
        coefficient_step, step = coefficient_step + scale_step * point.coefficients, step + in_nodes
    if regression is not None and regression.anchor is not None:
        next_sd = sd * jnp.exp(0.5 * steps["precision"])
        step = jnp.where(
            regression.is_free, step, jnp.nan_to_num(regression.anchor) / next_sd - mean
        )
    step = jnp.concatenate([step, effect_step + scale_step * point.mean[node_count:]])
    return NewtonStep(
        Point(step, grader_step, steps, coefficient_step),
        Point(nodes.precision, grader_curvature, curvatures, coefficient_curvature),
        nodes.shift,
        nodes.is_joint,
        mark_state,
        sizes,
        nodes.hidden_variance,
    )


def compute_grader_prior_terms(log_precision: Array, alpha: Scalar) -> Derivatives:
    """Return the derivatives of the gamma prior in each grader's log relative precision."""
    curvature = jnp.exp(jnp.maximum(log_precision, 0.5 * log_precision)) * alpha
    return Derivatives((1 - jnp.exp(log_precision)) * alpha, curvature)


def _compute_noise_steps(
    log_precision: Array, totals: Totals, prior: Prior, shared_prior_gradient: _Scalars
) -> tuple[Array, Array, _Scalars, _Scalars]:
    """Take a joint Newton step in the graders' and the shared precisions, by Schur complement."""
    # The last element is for judgements that have no grader, whose precision is fixed.
    in_prior = compute_grader_prior_terms(log_precision, prior.alpha)
    prior_gradient = jnp.pad(in_prior.gradient, (0, 1))
    prior_curvature = jnp.pad(in_prior.curvature, (0, 1), constant_values=1e15)
    total = add_derivatives(totals.graders.values())
    curvature = total.curvature + prior_curvature
    steps, curvatures, remaining_gradient = {}, {}, total.gradient + prior_gradient
    for name, own in totals.graders.items():
        other_gradient = total.gradient - own.gradient + prior_gradient
        other_curvature = total.curvature - own.curvature + prior_curvature
        gradients = (own.gradient * other_curvature - own.curvature * other_gradient) / curvature
        curvatures[name] = jnp.sum(own.curvature * other_curvature / curvature)
        curvatures[name] += _PRIOR_CURVATURES.get(name, 0.25)
        step = _clip_step((gradients.sum() + shared_prior_gradient[name]) / curvatures[name])
        steps[name] = jnp.where(prior.learn_sd, step, 0) if name == "precision" else step
        remaining_gradient -= own.curvature * steps[name]
    return _clip_step(remaining_gradient / curvature)[:-1], curvature[:-1], steps, curvatures


def _clip_step(step: Array) -> Array:
    return jnp.clip(step, -_MAX_STEP, _MAX_STEP)


def _log_prior(shared: _Scalars, prior: Prior, in_log_sd: Array) -> Array:
    log_sd = 0.5 * shared.get("precision", 0.0)
    total = log_scale_prior(log_sd) + in_log_sd * jnp.log(compute_prior_sd(shared, prior))
    if "tie" in shared:
        total += log_tie_prior(shared["tie"] + log_sd)
    if "alpha" in shared:
        total += log_alpha_prior(shared["alpha"])
    if "level" in shared:
        total += log_level_prior(shared["level"])
    if "effect" in shared:
        total += log_effect_prior(shared["effect"])
    if "scale" in shared:
        log_noise = -0.5 * shared["mark_precision"]
        total += log_mark_prior(shared["scale"], log_noise, shared.get("bias"))
    return total
