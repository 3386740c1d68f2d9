"""Connectivity of the bipartite graph whose nodes are items and bundles."""

import numpy as np

from jaxrank.assignment.history import AssignmentHistory
from jaxrank.data.packing import bucket, pad_rows
from jaxrank.numerics.graph import find_connected_components
from jaxrank.types import Edges

_MIN_GRAPH_SIZE = 8192


def find_item_components(history: AssignmentHistory) -> np.ndarray:
    """Return each item's component, numbered consecutively from 0 in order of lowest item."""
    # One padded size for nodes and edges, and one for all small classes, so few programs compile.
    size = bucket(max(len(history.item), history.n_items + len(history.grader), _MIN_GRAPH_SIZE))
    columns = history.item, history.n_items + history.bundle, np.ones(len(history.item))
    edges = Edges(*(pad_rows(column.astype(np.int32), size) for column in columns))
    root = np.asarray(find_connected_components([edges], size))
    is_root = root[: history.n_items] == np.arange(history.n_items)
    return (np.cumsum(is_root) - 1)[root[: history.n_items]]
