"""Bundles of items that are close on a line, among the least reviewed. For NumPy or JAX arrays."""

from jaxrank.types import Array

_MIN_SORT_KEY_BITS = 20


def create_bundles(
    position: Array, review_counts: Array, bundle_count: int, bundle_size: int
) -> Array:
    """Return (bundle_count, bundle_size) indices of the least reviewed, grouped by `position`."""
    if bundle_count == 1:
        return _find_nearest_neighbours(position, review_counts, bundle_size)[None]
    xp = position.__array_namespace__()
    # The direction alternates, so a bundle that spans two review counts has close positions too.
    order = argsort_by_count(review_counts, xp.where(review_counts % 2 == 0, position, -position))
    windows = order[: len(order) // bundle_size * bundle_size].reshape(-1, bundle_size)
    if len(windows) == bundle_count:
        return windows
    first, last = windows[:, 0], windows[:, -1]
    width = xp.abs(position[last] - position[first])
    priority = argsort_by_count(review_counts[first] + review_counts[last], width)
    return windows[priority[:bundle_count]]


def _find_nearest_neighbours(position: Array, review_counts: Array, size: int) -> Array:
    """Run BayesRank's Algorithm 1: return the candidate with the nearest neighbours, and those."""
    xp = position.__array_namespace__()
    order = argsort_by_count(review_counts, position)
    sorted_position, counts = position[order], review_counts[order]
    # The neighbours are a window of the sorted positions, so no distance matrix is needed.
    window_count = len(order) - size + 1
    windows = xp.stack([sorted_position[start : start + window_count] for start in range(size)])
    squares = (windows - windows.mean(0)) ** 2
    cost = squares.sum(0) + size * squares.min(0)
    best_window = xp.where(counts[size - 1 :] == counts[0], cost, xp.inf).argmin()
    window_centre = windows[squares[:, best_window].argmin(), best_window]
    # If fewer than `size` have the lowest count, they are all taken, with the items nearest them.
    is_required = counts[:size] < counts[size - 1]
    required_sum = (sorted_position[:size] * is_required).sum()
    required_centre = required_sum / xp.maximum(is_required.sum(), 1)
    centre = xp.where(is_required[0], required_centre, window_centre)
    return argsort_by_count(review_counts, xp.abs(position - centre))[:size]


def argsort_by_count(count: Array, value: Array) -> Array:
    """Return the indices that sort by the integer `count`, then by `value`."""
    xp = value.__array_namespace__()
    count, value = count - count.min(), value - value.min()
    key = count + value / (2 * value.max() + 1e-30)
    index_bits = (len(key) - 1).bit_length()
    if (key_bits := 8 * key.itemsize - 1 - index_bits) < _MIN_SORT_KEY_BITS:
        return key.argsort()
    # One integer that holds both the key and the index sorts five times faster than `argsort`.
    integer_key = (key * (2.0**key_bits / (count.max() + 1))).astype(f"int{8 * key.itemsize}")
    packed = integer_key << index_bits | xp.arange(len(key), dtype=integer_key.dtype)
    return xp.sort(packed) & (2**index_bits - 1)
