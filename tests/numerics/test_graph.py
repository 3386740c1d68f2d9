import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from jaxrank.numerics.graph import Edges, find_connected_components

NODE_COUNT, MAX_EDGE_COUNT = 24, 40
NODES = st.integers(0, NODE_COUNT - 1)
EDGES = st.tuples(NODES, NODES, st.sampled_from([1.0, -0.5, 0.0]))

find_components = jax.jit(find_connected_components, static_argnums=1)


def assert_components_match_scipy(first, second, weight, node_count):
    columns = np.int32(first), np.int32(second), np.float32(weight)
    edge_lists = [Edges(*(column[start::2] for column in columns)) for start in (0, 1)]
    first, second = (column[columns[2] != 0] for column in columns[:2])
    graph = coo_array((np.ones(len(first)), (first, second)), shape=(node_count, node_count))
    _, component = connected_components(graph, directed=False)
    lowest_node = np.unique(component, return_index=True)[1]
    np.testing.assert_array_equal(find_components(edge_lists, node_count), lowest_node[component])


@given(st.lists(EDGES, max_size=MAX_EDGE_COUNT))
def test_components_match_scipy(edges):
    padding = [(0, 0, 0.0)] * (MAX_EDGE_COUNT - len(edges))
    assert_components_match_scipy(*zip(*edges, *padding, strict=True), NODE_COUNT)


@pytest.mark.parametrize("repeat_count", [1, 20], ids=["all edges", "subsampled edges"])
def test_components_of_long_shuffled_chains(repeat_count):
    rng, node_count = np.random.default_rng(0), 5000
    node = rng.permutation(node_count)
    position = rng.permutation(np.arange(node_count - 1).repeat(repeat_count))
    is_present = position % 1000 != 0
    assert_components_match_scipy(node[position], node[position + 1], is_present, node_count)
