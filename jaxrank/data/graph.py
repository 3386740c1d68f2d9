"""Connectivity of the comparison graph."""

__lazy_modules__ = ["scipy.sparse", "scipy.sparse.csgraph"]

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import NegativeCycleError, bellman_ford, connected_components

from jaxrank.data.comparisons import Comparisons
from jaxrank.data.labels import format_labels
from jaxrank.data.pool import Pool
from jaxrank.errors import DataError

_SUGGESTED_FIX = "Use a finite prior_sd, or leave it to be learned"


def require_maximum(
    pool: Pool, anchors: np.ndarray, has_tie_parameter: bool, can_adjust: bool
) -> None:
    """Raise `DataError` unless the likelihood has a maximum: a strongly connected win graph.

    `anchors` holds the indices of the items whose scores are fixed.
    """
    better, worse, node_count = _build_win_edges(pool, anchors)
    graph = _build_adjacency(better, worse, node_count)
    _, component = connected_components(graph, connection="strong")
    judged = np.flatnonzero(pool.item_counts)
    size = np.bincount(component[judged], minlength=component.max() + 1)
    if np.count_nonzero(size) == 1:
        if has_tie_parameter and pool.comparisons and pool.comparisons.tie is not None:
            _validate_tie_maximum(pool.comparisons, pool.comparisons.tie)
        return
    is_crossing = component[better] != component[worse]
    outside = judged[component[judged] != size.argmax()] if size.max() > 1 else judged
    has_won = np.isin(component[outside], component[better[is_crossing]])
    has_lost = np.isin(component[outside], component[worse[is_crossing]])
    masks = {
        "never lost to the rest": has_won & ~has_lost,
        "never beat the rest": has_lost & ~has_won,
        "never met the rest": ~has_won & ~has_lost,
    }
    causes = "; ".join(
        f"{format_labels(pool.items[outside[mask]])} {cause}"
        for cause, mask in masks.items()
        if mask.any()
    )
    fix = _SUGGESTED_FIX + ", or pass adjustment=0.3 to the model" * can_adjust
    raise DataError(f"with no prior the scores have no finite maximum: {causes}. {fix}")


def require_connected(pool: Pool, anchors: np.ndarray) -> None:
    """Raise `DataError` unless a chain of judgements joins any two judged items."""
    _, component = connected_components(_build_adjacency(*_build_win_edges(pool, anchors)))
    judged = np.flatnonzero(pool.item_counts)
    if len(outside := judged[component[judged] != np.bincount(component[judged]).argmax()]):
        raise DataError(
            f"with no prior the scores have no common scale: {format_labels(pool.items[outside])} "
            f"never met the rest. {_SUGGESTED_FIX}"
        )


def _validate_tie_maximum(pairs: Comparisons, is_tie: np.ndarray) -> None:
    """The tie parameter is finite only if some cycle of results has more wins than draws."""
    wins, draws = (
        _build_adjacency(pairs.winner[rows], pairs.loser[rows], pairs.n_items)
        for rows in (~is_tie, is_tie)
    )
    if connected_components(wins, connection="strong")[0] < pairs.n_items:
        return
    try:
        bellman_ford(((draws + draws.T) > wins).astype(float) - wins, indices=pairs.winner[0])
    except NegativeCycleError:
        return
    raise DataError(
        "with no prior the tie parameter has no maximum: no cycle has more wins than draws. "
        + _SUGGESTED_FIX
    )


def _build_win_edges(pool: Pool, anchors: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the edges from better to worse nodes, and the number of nodes."""
    edges, node_count = [(anchors, np.roll(anchors, 1))], pool.n_items
    if (pairs := pool.comparisons) is not None:
        edges.append((pairs.winner, pairs.loser))
        if pairs.tie is not None:
            edges.append((pairs.loser[pairs.tie], pairs.winner[pairs.tie]))
    if (rankings := pool.rankings) is not None:
        # An extra node below each tie group keeps the number of edges linear.
        row, item = rankings.get_entries()
        level = rankings.get_tie_group_indices()
        node_below = node_count + rankings.start[row] + level
        has_worse = level < level[rankings.start + rankings.length - 1][row]
        edges.append((item[has_worse], node_below[has_worse]))
        edges.append((node_below[level > 0] - 1, item[level > 0]))
        node_count += len(item)
    better, worse = (np.concatenate(nodes) for nodes in zip(*edges, strict=True))
    return better, worse, node_count


def _build_adjacency(first: np.ndarray, second: np.ndarray, node_count: int) -> csr_array:
    if node_count**2 < len(first):  # a dense matrix merges repeated edges without a sort
        is_edge = np.zeros(node_count**2, bool)
        is_edge[first * node_count + second] = True
        return csr_array(is_edge.reshape(node_count, node_count))
    return csr_array((np.ones(len(first), bool), (first, second)), shape=(node_count, node_count))
