"""The dense, local and Monte Carlo variances, compared with a dense inverse in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrank.numerics import variance
from jaxrank.numerics.covariance import MAX_DENSE_NODE_COUNT, SparsePrecision, compute_covariance
from jaxrank.numerics.graph import Edges
from tests.reference import graphs

MAX_RMS_ERROR = 0.02
DENSE_NODE_COUNT, SPARSE_NODE_COUNT, SAMPLED_NODE_COUNT = 120, 1000, 4200

parametrize_graphs = pytest.mark.parametrize("graph_name", graphs.GRAPH_NAMES)
parametrize_slopes = pytest.mark.parametrize("slope", [0.0, 0.5], ids=["btl", "rbtl"])
parametrize_priors = pytest.mark.parametrize("prior_sd", [1.0, 3.0])


@jax.jit
def compute_dense_sd(precision):
    return jnp.sqrt(compute_covariance(precision).diagonal())


@jax.jit
def estimate_sd(precision):
    return jnp.sqrt(variance.estimate_variance(precision, jnp.zeros_like(precision.prior)))


def create_problem(graph_name, node_count, slope, prior_sd, max_weight=1.0):
    """Return a precision, padded to one shape per `node_count`, and its exact sds."""
    rng, columns = np.random.default_rng(1), graphs.create_graph(graph_name, node_count)
    node, hessian = graphs.compute_row_hessians(rng.normal(size=node_count), *columns, slope)
    hessian *= np.where(rng.random(len(node)) < 0.5, max_weight, 1)[:, None, None]

    upper, lower = np.triu_indices(3, 1)
    first, second = node[:, upper].ravel(), node[:, lower].ravel()
    weight = np.float32(-hessian[:, upper, lower].ravel() * (first != second))
    assert (weight.min() < 0) == (slope != 0)
    padding = 0, 3 * graphs.MAX_ROWS_PER_ITEM * node_count - len(weight)
    edges = Edges(*(np.pad(column, padding) for column in (first, second, weight)))
    prior = np.full(node_count, prior_sd**-2, np.float32)
    row_sum = prior + np.bincount(node.ravel(), hessian.sum(2).ravel(), node_count)
    precision = SparsePrecision((edges,), np.float32(row_sum), prior, np.ones(node_count, bool))
    return precision, graphs.compute_centered_sd(node, hessian, node_count, prior_sd)


@parametrize_graphs
@parametrize_slopes
@parametrize_priors
def test_dense_sd_is_exact(graph_name, slope, prior_sd):
    precision, expected = create_problem(graph_name, DENSE_NODE_COUNT, slope, prior_sd)
    np.testing.assert_allclose(compute_dense_sd(precision), expected, rtol=1e-3)


@parametrize_graphs
def test_dense_sd_is_accurate_with_weights_1e6_apart(graph_name):
    precision, expected = create_problem(graph_name, DENSE_NODE_COUNT, 0.0, 3.0, max_weight=1e6)
    assert graphs.compute_rms_error(compute_dense_sd(precision), expected) < MAX_RMS_ERROR


@parametrize_graphs
@parametrize_slopes
@parametrize_priors
def test_estimated_sd_is_accurate(graph_name, slope, prior_sd):
    precision, expected = create_problem(graph_name, SPARSE_NODE_COUNT, slope, prior_sd)
    assert graphs.compute_rms_error(estimate_sd(precision), expected) < MAX_RMS_ERROR


@pytest.mark.parametrize("graph_name", ["random", "chain"])
def test_graph_with_few_short_cycles_needs_no_fallback(graph_name, monkeypatch):
    def skip_fallback(is_accurate, local_variance, *_):
        return jnp.where(is_accurate, local_variance, jnp.nan)

    monkeypatch.setattr(variance, "_replace_unless", skip_fallback)
    precision, expected = create_problem(graph_name, SPARSE_NODE_COUNT, 0.0, 1.0)
    # A new function is traced again, and so sees the patch.
    sd = jax.jit(lambda precision: estimate_sd.__wrapped__(precision))(precision)
    assert graphs.compute_rms_error(sd, expected) < MAX_RMS_ERROR


@pytest.mark.slow
@parametrize_graphs
@parametrize_slopes
def test_sd_is_accurate_where_the_fallback_is_monte_carlo(graph_name, slope):
    assert SAMPLED_NODE_COUNT > 2 * MAX_DENSE_NODE_COUNT
    precision, expected = create_problem(graph_name, SAMPLED_NODE_COUNT, slope, 3.0)
    assert graphs.compute_rms_error(estimate_sd(precision), expected) < MAX_RMS_ERROR
