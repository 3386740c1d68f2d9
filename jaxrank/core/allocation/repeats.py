"""Graders who lack unseen items: they get all that remain, then seen ones in a new bundle."""

from collections.abc import Callable
from dataclasses import replace

from jaxrank.core.allocation.backend import PairSet, Rows, Values
from jaxrank.core.allocation.balancing import balance_reviews
from jaxrank.core.allocation.constraints import MAX_LEVEL, Constraints

type FindRepeated = Callable[[Rows, Values], Values]
"""Given `rows` and their items, masks the bundles that the row's grader had before."""


def assign_last_unseen(
    constraints: Constraints, item: Values, is_open: Values, own: PairSet
) -> tuple[Constraints, Values, Values]:
    """Fill the first open cells of graders who lack unseen items, and forbid only `own` to them.

    Such a grader has one row. Returns the constraints, the matrix and a mask of those rows.
    """
    backend, xp, n_items = constraints.backend, constraints.backend.xp, constraints.n_items
    is_eligible = constraints.is_eligible
    unseen_counts = is_eligible.sum() - constraints.forbidden.count_by_row(is_eligible)
    lacks_unseen = unseen_counts < is_open.sum(1)
    has_last_unseen = lacks_unseen & (unseen_counts > 0)

    def fill_cells() -> Values:
        rows = backend.select_rows(has_last_unseen)
        position = is_open[rows].cumsum(1) - 1
        all_items = xp.broadcast_to(xp.arange(n_items), (len(position), n_items))
        unseen = xp.argsort(constraints.is_forbidden(rows, all_items), axis=1, stable=True)
        is_filled = is_open[rows] & (position < (unseen_counts * has_last_unseen)[rows, None])
        items = xp.where(is_filled, xp.take_along_axis(unseen, position.clip(0), 1), item[rows])
        return backend.set_at(item, rows, items)

    item = backend.repair_if(has_last_unseen.any(), fill_cells, item)
    forbidden = constraints.forbidden.replace_rows(lacks_unseen, own)
    return replace(constraints, forbidden=forbidden), item, lacks_unseen


def replace_repeated_bundles(
    constraints: Constraints,
    item: Values,
    is_movable: Values,
    is_checked: Values,
    find_repeated: FindRepeated,
) -> tuple[Values, Values]:
    """Replace each checked row that its grader had before, one at a time, and rebalance the rest.

    Returns the matrix, and a mask of the rows whose grader has had every possible bundle.
    """
    backend, xp = constraints.backend, constraints.backend.xp

    def find_rows(item: Values) -> Values:
        rows = backend.select_rows(is_checked)
        is_repeated = is_checked[rows] & find_repeated(rows, item[rows])
        return backend.set_at(xp.zeros(len(item), bool), rows, is_repeated)

    def replace_row(carry: tuple[Values, Values, Values]) -> tuple[Values, Values, Values]:
        item, is_repeated, is_final = carry
        row = (is_repeated & ~is_final).argmax()
        bundle = _find_new_bundle(constraints, item, row, is_movable[row], find_repeated)
        is_final = backend.set_at(is_final, row, True)
        item = backend.set_at(item, row, bundle)
        item = balance_reviews(constraints, item, is_movable & ~is_final[:, None])
        return item, find_rows(item), is_final

    def replace_rows() -> tuple[Values, Values]:
        carry = item, find_rows(item), xp.zeros(len(item), bool)
        return backend.while_loop(lambda x: (x[1] & ~x[2]).any(), replace_row, carry)[:2]

    return backend.repair_if(is_checked.any(), replace_rows, (item, xp.zeros(len(item), bool)))


def _find_new_bundle(
    constraints: Constraints,
    item: Values,
    row: Values,
    is_movable: Values,
    find_repeated: FindRepeated,
) -> Values:
    """Enumerate combinations from the least reviewed items. Keep the row if none is new."""
    backend, xp = constraints.backend, constraints.backend.xp
    bundle, column = item[row], xp.arange(item.shape[1])
    is_allowed = constraints.find_allowed_items(row)
    other_counts = constraints.count_cells(item) - constraints.count_cells(bundle)
    level = xp.where(is_allowed, constraints.get_next_level(other_counts), MAX_LEVEL)
    order = backend.argsort_lowest(level, len(level), row)
    last_position = is_allowed.sum() - len(column) + column

    def get_bundle(position: Values) -> Values:
        return xp.where(is_movable, order[position.clip(0)], bundle)

    def is_repeated(position: Values) -> Values:
        return find_repeated(row[None], get_bundle(position)[None])[0]

    def can_advance(position: Values) -> Values:
        return is_movable & (position < last_position)

    def advance_combination(position: Values) -> Values:
        pivot = xp.where(can_advance(position), column, 0).max()
        return xp.where(column >= pivot, position[pivot] + 1 + column - pivot, position)

    # The fixed columns come first.
    position = backend.while_loop(
        lambda position: is_repeated(position) & can_advance(position).any(),
        advance_combination,
        column - (~is_movable).sum(),
    )
    return xp.where(is_repeated(position), bundle, get_bundle(position))
