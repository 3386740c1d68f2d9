"""Rewiring of the bipartite graph whose nodes are items and rows, and whose edges are cells.

Swapping the item of a non-tree edge with that of any cell of another component merges the two.
"""

from typing import NamedTuple

from jaxrank.core.allocation.backend import Backend, Values, choose_per_group
from jaxrank.core.allocation.constraints import Constraints

_MAX_FAILURE_COUNT = 32
_LAST_LOCAL_MOVE = 21


class _State(NamedTuple):
    item: Values
    component: Values
    iteration: Values
    failure_count: Values


def connect_components(
    constraints: Constraints, item: Values, is_movable: Values, component: Values
) -> tuple[Values, Values]:
    """Rewire towards a connected graph, without making the review counts less balanced.

    `component`, (n_items,), labels the components of the earlier bundles, from 0 and below
    `n_items`. Returns the matrix, and the labels that include its rows.
    """
    backend, xp = constraints.backend, constraints.backend.xp

    def is_running(state: _State) -> Values:
        return state.failure_count < _MAX_FAILURE_COUNT

    def rewire_graph(state: _State) -> _State:
        item, _, iteration, failure_count = state
        label, is_tree = _find_spanning_forest(backend, item, component, iteration)
        is_non_tree = is_movable & ~is_tree
        can_merge = label.any() & is_non_tree.any()
        # If a cycle's graders cannot take another component's items, a local swap moves the cycle.
        is_local = (failure_count % 2 == 1) & (failure_count <= _LAST_LOCAL_MOVE)

        def rewire_donors() -> Values:
            donor = _choose_donors(constraints, item, is_non_tree, label, is_local, iteration)
            return _rewire_donors(constraints, item, is_movable, donor, label, iteration)

        rewired = backend.run_if(can_merge, rewire_donors, item)
        failure_count = failure_count + (is_local | (rewired == item).all())
        failure_count = xp.where(can_merge, failure_count, _MAX_FAILURE_COUNT)
        return _State(rewired, label, iteration + 1, failure_count)

    def rewire_cells() -> tuple[Values, Values]:
        state = _State(item, label, xp.asarray(0), xp.where(is_due, 0, _MAX_FAILURE_COUNT))
        return backend.while_loop(is_running, rewire_graph, state)[:2]

    def count_components(label: Values) -> Values:
        return (backend.count_by_index(label, len(label)) > 0).sum()

    def count_cycles() -> Values:
        edge_count = (item[:, 1:] < len(label)).sum()
        return edge_count - (count_components(component) - count_components(label))

    label = backend.run_if(
        component.any(), lambda: backend.find_components(component, item), component
    )
    is_due = label.any() & is_movable.any() & (count_cycles() > 0)
    return backend.repair_if(is_due, rewire_cells, (item, label))


def _find_spanning_forest(
    backend: Backend, item: Values, component: Values, iteration: Values
) -> tuple[Values, Values]:
    """Return each item's lowest connected label, and a mask of the cells of a spanning forest."""
    xp, n_items = backend.xp, len(component)
    node, cell = xp.append(component, 0)[item], xp.arange(item.size).reshape(item.shape)

    def compress_paths(carry: tuple[Values, Values]) -> tuple[Values, Values]:
        grandparent = carry[0][carry[0]]
        return grandparent, (grandparent != carry[0]).any()

    def attach_roots(carry: tuple[Values, Values, Values]) -> tuple[Values, Values, Values]:
        root, is_tree, _ = carry
        item_root, row_root = root[node], root[n_items:, None]
        lower, higher = xp.minimum(item_root, row_root), xp.maximum(item_root, row_root)
        is_crossing = (lower != higher) & (item < n_items)
        edge = choose_per_group(backend, higher, is_crossing, len(root), iteration)
        parent = xp.where(edge >= 0, lower.ravel()[edge], root)
        root = backend.while_loop(lambda x: x[1], compress_paths, (parent, is_crossing.any()))[0]
        return root, is_tree | (edge[higher] == cell), is_crossing.any()

    carry = xp.arange(n_items + len(item)), xp.zeros(item.shape, bool), xp.asarray(True)
    root, is_tree, _ = backend.while_loop(lambda carry: carry[2], attach_roots, carry)
    return root[component], is_tree


def _rewire_donors(
    constraints: Constraints,
    item: Values,
    is_movable: Values,
    donor: Values,
    label: Values,
    iteration: Values,
) -> Values:
    """Give each component's donor cell one of its items: by a swap, or else a less reviewed one."""
    backend, xp, n_items = constraints.backend, constraints.backend.xp, constraints.n_items
    donated_item = item.ravel()[donor]
    # No item moves twice, so the merges are independent.
    is_donated = backend.count_by_index(donated_item, n_items + 1, donor >= 0)[:-1] > 0
    donor_row = donor[label].clip(0) // item.shape[1]
    is_accepted = constraints.can_take(item, donor_row, xp.arange(n_items)[:, None])[:, 0]
    is_accepted &= (donor[label] >= 0) & ~is_donated

    cell_label = xp.append(label, 0)[item]
    can_swap = is_movable & xp.append(is_accepted, False)[item]
    can_swap &= constraints.can_take(item, slice(None), donated_item[cell_label])
    partner = choose_per_group(backend, cell_label, can_swap, n_items, iteration)
    cell_counts = constraints.count_cells(item)
    donated_level = constraints.get_next_level(cell_counts - 1)[donated_item]
    can_replace = is_accepted & (
        constraints.get_next_level(cell_counts)[:-1] <= donated_level[label]
    )
    substitute = choose_per_group(backend, label, can_replace, n_items, iteration)

    new_item = xp.where(partner >= 0, item.ravel()[partner], substitute)
    cells = xp.concatenate([xp.where(new_item >= 0, donor, -1), partner])
    items = xp.concatenate([new_item, donated_item])
    # The index -1 writes to the appended entry.
    return backend.set_at(xp.append(item.ravel(), 0), cells, items)[:-1].reshape(item.shape)


def _choose_donors(
    constraints: Constraints,
    item: Values,
    is_non_tree: Values,
    label: Values,
    is_local: Values,
    iteration: Values,
) -> Values:
    """Return a non-tree cell of another component for each label, or -1.

    Components with cycles come first in a random order, and each takes a cell of an earlier one.
    If `is_local`, only the first takes one, of its own.
    """
    backend, xp, n_items = constraints.backend, constraints.backend.xp, constraints.n_items
    cell = choose_per_group(backend, item, is_non_tree, n_items + 1, iteration)[:-1]
    is_label = backend.count_by_index(label, n_items) > 0
    has_cycle = backend.count_by_index(label, n_items, cell >= 0) > 0
    tie_breaker = backend.sample_uniform(n_items, iteration) / 2
    order = xp.argsort(tie_breaker - is_label - has_cycle)
    rank = backend.set_at(xp.arange(n_items), order, xp.arange(n_items))
    donors = cell[xp.argsort(xp.where(cell >= 0, rank[label], n_items) + tie_breaker)]
    return xp.where(is_label & ((rank == 0) == is_local), donors[(rank - 1).clip(0)], -1)
