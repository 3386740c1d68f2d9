"""The steps of the assignment algorithm, in order."""

from typing import NamedTuple

from jaxrank.core.allocation.backend import Backend, PairSet, Values
from jaxrank.core.allocation.balancing import balance_reviews
from jaxrank.core.allocation.conflicts import remove_conflicts
from jaxrank.core.allocation.constraints import Constraints
from jaxrank.core.allocation.linking import connect_components
from jaxrank.core.allocation.proposal import apply_item_weights, propose_items
from jaxrank.core.allocation.repeats import (
    FindRepeated,
    assign_last_unseen,
    replace_repeated_bundles,
)
from jaxrank.core.policies import (
    POLICIES,
    BundlePolicy,
    PolicyEstimate,
    has_item_weights,
    is_built_in,
)

_REQUESTED, _FUTURE, _ALL = range(3)
_RANDOM = POLICIES["random"]


class Request(NamedTuple):
    """The bundles to allocate, one per row. The caller puts the requested rows in random order.

    Attributes:
        initial: (rows, size), fixed items in the first columns, and `n_items` in empty cells.
        is_open: (rows, size), the empty cells to fill.
        shape: the number of requested rows, and the most open cells in a row. Later rows are for
            future graders, who must be left a balanced assignment.
        grader: (rows,), one row that represents each row's grader. None if all are distinct.
        forbidden: the pairs of a grader and an item that they wrote or have seen.
        is_eligible: (n_items,), the items that may fill the open cells.
        review_counts: (n_items,), the reviews assigned earlier.
        own: the pairs of a grader and an item that they wrote. None if no grader can lack unseen
            items, which omits the code for them.
        find_repeated: masks the bundles that their grader had before. None allows them.
        component: (n_items,), the components of the earlier bundles. None skips the rewiring.
        rewires: false only updates `component`.
    """

    initial: Values
    is_open: Values
    shape: tuple[int, int]
    grader: Values
    forbidden: PairSet
    is_eligible: Values
    review_counts: Values
    own: PairSet | None = None
    find_repeated: FindRepeated | None = None
    component: Values = None
    rewires: Values = True


class Allocation(NamedTuple):
    """The result for the requested rows.

    Attributes:
        item: (rows, size). Each row starts with its fixed items, then any last unseen ones.
        is_repeated: (rows,), where the grader has had every possible bundle.
        component: `Request.component`, after all the rows.
    """

    item: Values
    is_repeated: Values
    component: Values


def allocate_bundles(
    backend: Backend,
    request: Request,
    policy: BundlePolicy,
    estimate: PolicyEstimate,
    has_estimate: Values = True,
) -> Allocation:
    """Fill the open cells under the assignment rules. Without an estimate, bundle at random."""
    xp, n_items = backend.xp, len(request.is_eligible)
    item, is_open, row_count = xp.array(request.initial), request.is_open, request.shape[0]
    is_requested = xp.arange(len(item))[:, None] < row_count
    by_item = xp.append(request.is_eligible, False), xp.append(request.review_counts, 0)
    constraints = Constraints(backend, request.grader, request.forbidden, *by_item)
    if request.own is not None:
        constraints, item, lacks_unseen = assign_last_unseen(
            constraints, item, is_open, request.own
        )
        is_open = is_open & (item == n_items)
    if has_item_weights(policy):
        arguments = item, is_open & is_requested, policy, estimate, has_estimate
        constraints, has_targets = apply_item_weights(constraints, *arguments)
        is_open = is_open & (is_requested | ~has_targets)

    def propose(policy: BundlePolicy) -> Values:
        cells = is_open & is_requested
        return propose_items(constraints, item, cells, request.shape, policy, estimate)

    if has_estimate is True or is_built_in(policy):  # Equal scores give random bundles.
        item = propose(policy)
    else:
        item = backend.run_if(has_estimate, lambda: propose(policy), propose(_RANDOM))

    def run_phase(carry: tuple[Values, Values, Values]) -> tuple[Values, Values, Values]:
        """Repair the requested rows, fill the future ones, then change any that must change."""
        item, component, phase = carry
        is_movable = is_open & ((phase == _ALL) | (is_requested == (phase == _REQUESTED)))
        if not backend.is_traced and phase == _FUTURE:  # Else they are refilled one by one.
            shape = len(item) - row_count, request.shape[1]
            item = propose_items(constraints, item, is_movable, shape, _RANDOM, estimate)
        item = remove_conflicts(constraints, item, is_movable)
        item = balance_reviews(constraints, item, is_movable)
        if request.component is not None:
            is_movable &= request.rewires
            item, component = connect_components(constraints, item, is_movable, request.component)
        return item, component, phase + 1

    carry = item, request.component, _REQUESTED
    if len(item) == row_count:
        item, component, _ = run_phase(carry)
    else:
        last_phase = xp.where((is_open & ~is_requested).any(), _ALL, _REQUESTED)
        item, component, _ = backend.while_loop(lambda x: x[2] <= last_phase, run_phase, carry)
    is_repeated = xp.zeros(len(item), bool)
    if request.own is not None and request.find_repeated is not None:
        is_checked = lacks_unseen & is_requested[:, 0]
        item, is_repeated = replace_repeated_bundles(
            constraints, item, is_open, is_checked, request.find_repeated
        )
    return Allocation(item[:row_count], is_repeated[:row_count], component)
