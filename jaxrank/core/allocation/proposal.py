"""Which items get the next reviews, and how the policy groups them."""

from dataclasses import replace
from typing import NamedTuple

from jaxrank.core.allocation.backend import Backend, Values, find_first_true
from jaxrank.core.allocation.constraints import MAX_LEVEL, Constraints
from jaxrank.core.allocation.user_policies import request_bundles, request_weights
from jaxrank.core.policies import (
    BundlePolicy,
    CutoffPolicy,
    PolicyEstimate,
    WeightedPolicy,
    is_built_in,
)

_MIN_RELATIVE_WEIGHT = 1e-20
_LOG_SCALE_RANGE = -25.0, 70.0  # From no extra review, to every item at its capacity.
_SCALE_STEP_COUNT = 2**22


class _Candidates(NamedTuple):
    """An item is listed once per review that it can get. `item` and `level` are (candidates,).

    Those below `last_level` must be assigned, those at it may be, and those above it are padding.
    """

    item: Values
    level: Values
    last_level: Values


def apply_item_weights(
    constraints: Constraints,
    item: Values,
    is_open: Values,
    policy: WeightedPolicy,
    estimate: PolicyEstimate,
    has_estimate: Values,
) -> tuple[Constraints, Values]:
    """Set target counts for the open cells: the minimum for all, and the rest by weight.

    Also returns whether any cell remains after the minimum. If none does, the counts are balanced.
    """
    backend, xp = constraints.backend, constraints.backend.xp
    capacity = constraints.count_available_graders(item, is_open.any(1))
    fixed_counts = constraints.count_cells(item)
    shortfall = policy.min_reviews - constraints.base_level
    required_counts = xp.clip(shortfall - fixed_counts, 0, capacity)
    extra_count = (is_open.sum() - required_counts.sum()) * has_estimate

    if type(policy) is CutoffPolicy:
        weight = policy.weigh_items(estimate)
    else:
        weight = request_weights(backend, policy, estimate)
    weight = xp.pad(xp.nan_to_num(weight).clip(0), (0, 1))
    weight = xp.maximum(weight / xp.where(weight.any(), weight.max(), 1), _MIN_RELATIVE_WEIGHT)
    extra_counts = _apportion_reviews(backend, weight, capacity - required_counts, extra_count)
    target_counts = fixed_counts + required_counts + extra_counts
    base_level = xp.where(extra_count > 0, -target_counts, constraints.base_level)
    return replace(constraints, base_level=base_level, shortfall=shortfall), extra_count > 0


def _apportion_reviews(backend: Backend, weight: Values, capacity: Values, total: Values) -> Values:
    """Return counts up to `capacity`, proportional to `weight` before random rounding."""
    xp, (low, high) = backend.xp, _LOG_SCALE_RANGE
    rounding = backend.sample_uniform(len(weight))

    def compute_counts(step: Values) -> Values:
        scale = xp.exp(low + (high - low) / _SCALE_STEP_COUNT * step)
        return xp.minimum(scale * weight + rounding, capacity).astype(int)

    bounds = xp.asarray(0), xp.asarray(_SCALE_STEP_COUNT)
    # A float sum cannot overflow at a large scale.
    step = find_first_true(backend, lambda x: compute_counts(x).sum(dtype=float) >= total, *bounds)
    return compute_counts(step)


def propose_items(
    constraints: Constraints,
    item: Values,
    is_open: Values,
    shape: tuple[int, int],
    policy: BundlePolicy,
    estimate: PolicyEstimate,
) -> Values:
    """Fill the open cells, row by row, from the `shape` bundles that `policy` proposes."""
    backend, xp, n_items = constraints.backend, constraints.backend.xp, constraints.n_items
    cell_count = shape[0] * shape[1]
    # A user's policy gets the same padded candidates from every backend.
    max_count = -(-cell_count // n_items) * n_items
    min_count = max_count if backend.is_traced or not is_built_in(policy) else cell_count
    candidates = _list_candidates(constraints, item, is_open, min_count, max_count)
    if policy.is_adaptive:
        estimate = PolicyEstimate(*(values[candidates.item] for values in estimate))
    else:
        estimate = PolicyEstimate(
            *(xp.broadcast_to(x, candidates.item.shape) for x in (0.0, 1.0, 1.0))
        )
    if is_built_in(policy):
        key = backend.create_key()
        index = policy.propose_bundles(key, estimate, candidates.level, *shape).ravel()
    else:
        index = request_bundles(backend, policy, estimate, candidates.level, shape).ravel()
        index = _replace_invalid_indices(backend, index, candidates, is_open.sum())
    position = (is_open.ravel().cumsum() - 1).clip(0).reshape(item.shape)
    return xp.where(is_open, candidates.item[index[position]], item)


def _list_candidates(
    constraints: Constraints, item: Values, is_open: Values, min_count: int, max_count: int
) -> _Candidates:
    """Raise a common level until the reviews below it can fill the open cells."""
    backend, xp, n_items = constraints.backend, constraints.backend.xp, constraints.n_items
    required_count = is_open.sum()
    capacity = constraints.count_available_graders(item, is_open.any(1))[:-1]
    first_level = (constraints.base_level + constraints.count_cells(item))[:-1]

    def count_copies(level: Values) -> Values:
        return xp.clip(level + 1 - first_level, 0, capacity)

    def is_sufficient(level: Values) -> Values:
        return count_copies(level).sum() >= required_count

    # This lower bound is nearly always sufficient.
    low = xp.where(capacity > 0, first_level, MAX_LEVEL).min() + (required_count - 1) // n_items
    high = xp.where(is_sufficient(low), low, first_level.max() + capacity.max())
    last_level = find_first_true(backend, is_sufficient, low, high)

    # In random order, so that neither the truncation nor a policy's ties follow the roster.
    order = backend.sample_permutation(n_items)
    copies = count_copies(last_level - 1)[order]
    is_optional = count_copies(last_level)[order] > copies
    copies = copies + (is_optional & (is_optional.cumsum() <= max_count - copies.sum()))
    candidate_count = max_count if min_count == max_count else max(min_count, copies.sum())
    copies = xp.append(copies, candidate_count - copies.sum())
    index = backend.repeat_indices(copies, candidate_count)
    copy_number = xp.arange(candidate_count) - (copies.cumsum() - copies)[index]
    is_padding = index == n_items
    index = xp.where(is_padding, copy_number % n_items, index)
    level = xp.where(is_padding, last_level + 1, first_level[order][index] + copy_number)
    return _Candidates(order[index], level, last_level)


def _replace_invalid_indices(
    backend: Backend, index: Values, candidates: _Candidates, used_count: Values
) -> Values:
    """Make the first `used_count` indices distinct, and a choice of the least reviewed."""
    xp, (_, level, last_level) = backend.xp, candidates
    position, count = xp.arange(len(index)), len(level)
    is_used, index = position < used_count, index.clip(0, count - 1)
    use_counts = backend.count_by_index(index, count, is_used)
    is_valid = (use_counts >= (level < last_level)) & (use_counts <= (level <= last_level))

    def replace_indices() -> Values:
        priority = len(index) - position
        is_first = backend.max_by_index(index, priority, count)[index] == priority
        is_optional = is_used & is_first & (level[index] == last_level)
        is_kept = is_optional & (is_optional.cumsum() <= used_count - (level < last_level).sum())
        is_kept |= is_used & is_first & (level[index] < last_level)
        is_taken = backend.count_by_index(index, count, is_kept) > 0
        substitutes = xp.argsort(xp.where(is_taken, MAX_LEVEL, level), stable=True)
        return xp.where(is_kept, index, substitutes[((~is_kept).cumsum() - 1).clip(0)])

    return backend.run_if(~is_valid.all(), replace_indices, index)
