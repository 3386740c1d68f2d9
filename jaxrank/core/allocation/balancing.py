"""Optimal review counts, by alternating paths between graders and items."""

from typing import NamedTuple

from jaxrank.core.allocation.backend import Values, choose_index
from jaxrank.core.allocation.constraints import MAX_LEVEL, Constraints

_UNVISITED = -1


class _Levels(NamedTuple):
    """The level of each item's last movable review, and of its next one, (n_items + 1,) each."""

    last: Values
    next: Values


class _Search(NamedTuple):
    frontier: Values
    source_level: Values
    depth: Values
    item_depth: Values
    row_depth: Values


class _Carry(NamedTuple):
    item: Values
    levels: _Levels
    iteration: Values
    has_improved: Values


def balance_reviews(constraints: Constraints, item: Values, is_movable: Values) -> Values:
    """Apply alternating paths until no review can move to a lower level.

    The result is an optimal semi-matching: no matrix under these constraints is more balanced.
    """
    backend, xp = constraints.backend, constraints.backend.xp

    def improve_matrix(carry: _Carry) -> _Carry:
        item, levels, iteration, _ = carry
        search = _search_paths(constraints, item, is_movable, levels)
        is_target = search.frontier & (levels.next < search.source_level)
        lowest_level = xp.where(is_target, levels.next, MAX_LEVEL).min()
        target = choose_index(backend, is_target & (levels.next == lowest_level), iteration)
        search = search._replace(depth=search.depth * is_target.any())  # 0 applies no path.
        item = _apply_path(constraints, item, is_movable, levels, search, target, iteration)
        levels = _compute_levels(constraints, item, is_movable)
        return _Carry(item, levels, iteration + 1, is_target.any())

    def apply_paths() -> Values:
        carry = _Carry(item, levels, xp.asarray(0), is_uneven)
        return backend.while_loop(lambda carry: carry.has_improved, improve_matrix, carry).item

    levels = _compute_levels(constraints, item, is_movable)
    is_uneven = levels.last.max() > levels.next.min()
    return backend.repair_if(is_uneven, apply_paths, item)


def _compute_levels(constraints: Constraints, item: Values, is_movable: Values) -> _Levels:
    xp, cell_counts = constraints.backend.xp, constraints.count_cells(item)
    has_movable = constraints.count_cells(item, is_movable) > 0
    return _Levels(
        xp.where(has_movable, constraints.get_next_level(cell_counts - 1), -MAX_LEVEL),
        xp.where(constraints.is_eligible, constraints.get_next_level(cell_counts), MAX_LEVEL),
    )


def _search_paths(
    constraints: Constraints, item: Values, is_movable: Values, levels: _Levels
) -> _Search:
    """Search breadth first from the highest level down, along graders who can exchange an item."""
    backend, xp = constraints.backend, constraints.backend.xp

    def should_continue(search: _Search) -> Values:
        has_target = (search.frontier & (levels.next < search.source_level)).any()
        return ~has_target & (search.source_level > levels.next.min())

    def expand_frontier(search: _Search) -> _Search:
        frontier, source_level, depth, item_depth, row_depth = search
        unvisited_level = xp.where(item_depth == _UNVISITED, levels.last, -MAX_LEVEL)
        source_level = xp.where(frontier.any(), source_level, unvisited_level.max())
        frontier = xp.where(frontier.any(), frontier, unvisited_level == source_level)
        item_depth = xp.where(frontier, depth, item_depth)
        is_reached = constraints.expand_to_graders((frontier[item] & is_movable).any(1))
        is_reached &= row_depth == _UNVISITED
        row_depth = xp.where(is_reached, depth, row_depth)
        frontier = constraints.count_available_graders(item, is_reached) > 0
        frontier &= item_depth == _UNVISITED
        return _Search(frontier, source_level, depth + 1, item_depth, row_depth)

    depths = (xp.full(len(values), _UNVISITED) for values in (levels.last, item))
    search = _Search(xp.zeros(len(levels.last), bool), levels.last.max(), xp.asarray(0), *depths)
    return backend.while_loop(should_continue, expand_frontier, search)


def _apply_path(
    constraints: Constraints,
    item: Values,
    is_movable: Values,
    levels: _Levels,
    search: _Search,
    target: Values,
    iteration: Values,
) -> Values:
    """Move one cell per layer, from `target` back to an item that can give up a review."""
    backend, xp = constraints.backend, constraints.backend.xp

    def should_continue(carry: tuple[Values, Values, Values]) -> Values:
        _, released_item, depth = carry
        return (levels.last[released_item] <= levels.next[target]) & (depth >= 0)

    def move_cell(carry: tuple[Values, Values, Values]) -> tuple[Values, Values, Values]:
        item, new_item, depth = carry
        is_forbidden = constraints.is_forbidden(slice(None), xp.full((len(item), 1), new_item))
        has_item = constraints.expand_to_graders((item == new_item).any(1))
        can_take = (search.row_depth == depth) & ~has_item & ~is_forbidden[:, 0]
        is_candidate = can_take[:, None] & is_movable & (search.item_depth[item] == depth)
        cell = choose_index(backend, is_candidate.ravel(), iteration)
        released_item = item.ravel()[cell]
        item = backend.set_at(item.ravel(), cell, new_item).reshape(item.shape)
        return item, released_item, depth - 1

    return backend.while_loop(should_continue, move_cell, (item, target, search.depth - 1))[0]
