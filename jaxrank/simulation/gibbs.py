"""The Gibbs sampler as a sweep runs it, with diagnostics that cost less than the sampling."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxrank.inference.gibbs.loop import pool_moments
from jaxrank.inference.gibbs.method import Gibbs, GibbsState, drop_fixed_variables, summarize_run
from jaxrank.models import BayesRank
from jaxrank.numerics.chains import assess_convergence
from jaxrank.types import Dataset, Summary

_SEGMENT_COUNT = 20


@jax.tree_util.register_static
@dataclass(frozen=True)
class ScreenedGibbs(Gibbs):
    """`Gibbs`, with R-hat and the effective sample sizes of only the slowest variables.

    Those diagnostics sort the draws of each variable, which on a CPU takes three times as long as
    sampling a class of 50.
    """

    def build_estimate(self, model: BayesRank, dataset: Dataset, state: GibbsState) -> Summary:
        assert state.moments is not None and state.trace is not None, "call update_state first"
        posterior = state.posterior
        series = jnp.dstack(jax.tree.leaves(drop_fixed_variables(posterior, state.trace)))
        slowest = series[..., find_slowest_variables(series)]
        diagnostics = assess_convergence(slowest, self.get_draw_count(posterior))
        moments = pool_moments(state.moments)
        return summarize_run(model, posterior, moments, diagnostics, state.score_draws)


def find_slowest_variables(series: jax.Array) -> jax.Array:
    """Return the variables of (chain, draw, variable) whose mean and whose variance mix worst.

    The measure is the share of the variance that lies between segments of the chains.
    """
    _, draw_count, variable_count = series.shape
    length = max(draw_count // _SEGMENT_COUNT, 1)
    segments = series[:, draw_count % length :].reshape(-1, length, variable_count)

    def find_slowest(values: jax.Array) -> jax.Array:
        between = values.mean(1).var(0)
        return jnp.argmax(between / (between + values.var(1).mean(0)))  # NaN counts as the largest

    deviation = segments - segments.mean((0, 1))
    return jnp.stack([find_slowest(deviation), find_slowest(deviation**2)])
