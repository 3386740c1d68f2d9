"""Make EP's fixed point differentiable in the weights, the marks, the covariates and the prior."""

from functools import partial

import jax
import jax.numpy as jnp

from jaxrank.inference.ep.effects import CellSums
from jaxrank.inference.ep.hidden_variance import HiddenVariance
from jaxrank.inference.ep.state import Graph, Prior, State, apply_fixed_sd
from jaxrank.inference.ep.step_sizes import create_step_sizes
from jaxrank.inference.ep.steps import compute_newton_step
from jaxrank.inference.ep.sweep import run_sweep
from jaxrank.numerics.implicit import attach_derivatives

type _Inputs = tuple[Graph, Prior, HiddenVariance]
type _Iterate = tuple[State, CellSums | None]


def differentiate_state(
    iterate: _Iterate, graph: Graph, prior: Prior, hidden_variance: HiddenVariance, n_items: int
) -> _Iterate:
    """Return the converged state and cells' sums as a function of `graph` and `prior`."""
    advance = partial(_advance_state, n_items)
    return attach_derivatives(advance, iterate, (graph, prior, hidden_variance))


def _advance_state(n_items: int, iterate: _Iterate, inputs: _Inputs) -> _Iterate:
    """The plain iteration. It has the fixed point of the accelerated one, and no inner solver."""
    graph, prior, hidden_variance = inputs
    state = apply_fixed_sd(iterate[0], prior)
    totals, sites = run_sweep(graph, state, prior, 1.0, has_fixed_rounds=True)
    sizes = create_step_sizes(state.point)
    result = compute_newton_step(
        graph, state, totals, sites, prior, n_items, None, sizes, hidden_variance
    )
    point = jax.tree.map(jnp.add, state.point, result.step)
    grader_variance = jnp.minimum(1 / result.curvature.log_relative_precision, 1)
    state = State(point, result.curvature.mean, result.shift, grader_variance, sites, result.marks)
    return state, totals.cells
