"""Removal of conflicts: cells whose item is forbidden, or is in another cell of their grader."""

from typing import NamedTuple

from jaxrank.core.allocation.backend import Rows, Values
from jaxrank.core.allocation.constraints import MAX_LEVEL, Constraints

_MAX_ROUND_COUNT = 32
_MAX_FAILURE_COUNT = 6
_NEARBY_ROUND_COUNT = 4
_FORBIDDEN, _DUPLICATE = 1, 2


class _SwapState(NamedTuple):
    item: Values
    conflict: Values
    round_index: Values
    failure_count: Values


def remove_conflicts(constraints: Constraints, item: Values, is_movable: Values) -> Values:
    """Swap conflicts away, which keeps the review counts, and refill the rest and empty cells."""
    backend, xp = constraints.backend, constraints.backend.xp
    is_empty = is_movable & (item == constraints.n_items)
    is_movable = is_movable & ~is_empty

    def is_running(state: _SwapState) -> Values:
        return state.conflict.any() & (state.failure_count < _MAX_FAILURE_COUNT)

    def should_continue(state: _SwapState) -> Values:
        # One round index for the whole batch makes its pairs of rows the same in every trial.
        return backend.is_any_in_batch(is_running(state)) & (state.round_index < _MAX_ROUND_COUNT)

    def swap_cells(state: _SwapState) -> _SwapState:
        return _swap_cells(constraints, state, is_movable & is_running(state))

    conflict = _find_conflicts(constraints, item, is_movable, slice(None))
    state = _SwapState(item, conflict, xp.asarray(0), xp.asarray(0))
    state = backend.while_loop(should_continue, swap_cells, state)
    return _refill_cells(constraints, state.item, (state.conflict > 0) | is_empty)


def _find_conflicts(
    constraints: Constraints, item: Values, is_movable: Values, rows: Rows
) -> Values:
    xp, items = constraints.backend.xp, item[rows]
    cells = constraints.backend.index_cells(item, constraints.grader, rows)
    is_duplicate = cells.contains(rows, items, min_count=2)
    kind = xp.where(is_duplicate, xp.int8(_DUPLICATE), constraints.is_forbidden(rows, items))
    return kind * is_movable[rows]


def _swap_cells(constraints: Constraints, state: _SwapState, is_movable: Values) -> _SwapState:
    """Pair the rows, and swap each column of a pair where that removes a conflict."""
    backend, xp = constraints.backend, constraints.backend.xp
    item, conflict, round_index, failure_count = state
    has_conflict = conflict.any(1)
    partner = _pair_rows(constraints, has_conflict, round_index)
    rows = backend.select_rows(has_conflict | has_conflict[partner])
    partners = partner[rows]

    offered = item[partners]
    accepts = is_movable[rows] & constraints.can_take(item, rows, offered)
    partner_accepts = backend.set_at(xp.zeros(item.shape, bool), rows, accepts)[partners]
    kind = xp.maximum(conflict[rows], conflict[partners])
    is_possible = accepts & partner_accepts
    # Both copies of a duplicate must not move to the partner.
    is_duplicate = is_possible & (kind == _DUPLICATE)
    is_first = xp.arange(item.shape[1]) == is_duplicate.argmax(1)[:, None]
    is_swapped = (is_possible & (kind == _FORBIDDEN)) | (is_duplicate & is_first)

    item = backend.set_at(item, rows, xp.where(is_swapped, offered, item[rows]))
    remaining = _find_conflicts(constraints, item, is_movable | (conflict > 0), rows)
    failure_count = xp.where(is_swapped.any(), 0, failure_count + 1)
    conflict = backend.set_at(conflict, rows, remaining)
    return _SwapState(item, conflict, round_index + 1, failure_count)


def _pair_rows(constraints: Constraints, has_conflict: Values, round_index: Values) -> Values:
    """Return each row's partner, or itself. Nearby rows, with similar bundles, are tried first."""
    backend, xp = constraints.backend, constraints.backend.xp
    # Where graders have few choices, a conflict can be swapped only with another conflict.
    uses_all_rows = (round_index < _NEARBY_ROUND_COUNT) | (round_index % 4 < 2)
    selection = backend.select_rows(has_conflict | uses_all_rows)
    rows = xp.arange(len(has_conflict))[selection]
    position = xp.arange(len(rows))
    distance = 1 + (round_index // 2) ** 2 % max(len(rows) // 2, 1)
    is_forward = (position // distance + round_index) % 2 == 0
    target = position + xp.where(is_forward, distance, -distance)
    target = xp.where((target >= 0) & (target < len(rows)), target, position)
    return backend.set_at(xp.arange(len(has_conflict)), selection, rows[target])


def _refill_cells(constraints: Constraints, item: Values, is_conflict: Values) -> Values:
    """Give each grader's conflicting cells the least reviewed items that they can take."""
    backend, xp = constraints.backend, constraints.backend.xp
    row_index = xp.arange(len(item))
    grader = row_index if constraints.grader is None else constraints.grader

    def refill_grader(carry: tuple[Values, Values, Values]) -> tuple[Values, Values, Values]:
        item, cell_counts, is_waiting = carry
        row = is_waiting.argmax()
        is_selected = grader == grader[row]
        rows = backend.select_rows(is_selected)
        is_refilled = is_conflict[rows] & is_selected[rows, None]
        is_kept = ~is_conflict[rows] & is_selected[rows, None]
        is_held = constraints.count_cells(item[rows], is_kept) > 0
        is_allowed = constraints.find_allowed_items(row) & ~is_held
        level = xp.where(is_allowed, constraints.get_next_level(cell_counts), MAX_LEVEL)
        order = backend.argsort_lowest(level, is_refilled.sum(), row)
        position = (is_refilled.ravel().cumsum() - 1).clip(0).reshape(is_refilled.shape)
        items = xp.where(is_refilled, order[position], item[rows])
        cell_counts = cell_counts + constraints.count_cells(items, is_refilled)
        return backend.set_at(item, rows, items), cell_counts, is_waiting & ~is_selected

    def refill_graders() -> Values:
        carry = item, constraints.count_cells(item, ~is_conflict), is_conflict.any(1)
        return backend.while_loop(lambda carry: carry[2].any(), refill_grader, carry)[0]

    return backend.repair_if(is_conflict.any(), refill_graders, item)
