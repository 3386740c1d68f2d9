"""The operations that differ between NumPy and traced arrays."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol, Self

import jax

from jaxrank.core.policies import RandomKey

type Values = Any
"""An array or a scalar of the backend's namespace."""
type Rows = Any
"""Indexes the first axis of a matrix: an integer array or a slice."""


class PairSet(Protocol):
    """Pairs of a grader and an item. A grader is addressed by any of their rows."""

    def contains(self, rows: Rows, items: Values, min_count: int = 1) -> Values:
        """Mask the `items`, (rows, k), that occur `min_count` times with their row's grader."""

    def count_by_item(self, row_mask: Values) -> Values:
        """Count the pairs of the masked graders, (n_items + 1,)."""

    def count_by_row(self, item_mask: Values) -> Values:
        """Count each row's pairs with the masked items, (rows,)."""

    def replace_rows(self, row_mask: Values, other: Self) -> Self:
        """Take the pairs of the masked graders from `other`."""


class Backend(Protocol):
    """Control flow, indexing and random numbers for the arrays of the namespace `xp`."""

    @property
    def xp(self) -> ModuleType:
        """`numpy` or `jax.numpy`."""

    @property
    def is_traced(self) -> bool:
        """Whether shapes are fixed, and each step costs compile time."""

    def while_loop[Carry](
        self, condition: Callable[[Carry], Values], body: Callable[[Carry], Carry], carry: Carry
    ) -> Carry:
        """Apply `body` while `condition` holds."""

    def run_if[Result](
        self, condition: Values, compute: Callable[[], Result], default: Result
    ) -> Result:
        """Return `compute()` if `condition` holds, and else `default`."""

    def repair_if[Result](
        self, condition: Values, compute: Callable[[], Result], default: Result
    ) -> Result:
        """`run_if` for a rare step, which a provisional program omits."""

    def is_any_in_batch(self, condition: Values) -> Values:
        """Return whether `condition` holds in any trial that runs alongside this one."""

    def select_rows(self, mask: Values) -> Rows:
        """Return at least the masked rows, in order. Fixed shapes require all the rows."""

    def set_at(self, array: Values, index: Rows, values: Values) -> Values:
        """Return `array` with `values` at `index`. The argument may be overwritten."""

    def count_by_index(self, index: Values, length: int, mask: Values = None) -> Values:
        """Count the masked occurrences of each index. `mask` is broadcast to `index`."""

    def max_by_index(self, index: Values, values: Values, length: int) -> Values:
        """Return the largest of each index's integer `values`, and at least -1."""

    def repeat_indices(self, counts: Values, total: int) -> Values:
        """Repeat each index by its count. The counts sum to `total`."""

    def index_cells(self, item: Values, grader: Values, rows: Rows) -> PairSet:
        """Return the pairs in the matrix `item`, for at least the graders of `rows`."""

    def find_components(self, component: Values, item: Values) -> Values:
        """Merge the labels `component`, (n_items,), along the rows of `item`. The lowest is 0."""

    def argsort_lowest(self, level: Values, count: Values, iteration: Values) -> Values:
        """Return the indices of at least the `count` lowest levels, in order, with random ties."""

    def sample_uniform(self, count: int, iteration: Values = 0) -> Values:
        """Return new values in [0, 1). A call inside a loop must pass its `iteration`."""

    def sample_permutation(self, count: int) -> Values:
        """Return a random permutation of `range(count)`. Not for use inside a loop."""

    def create_key(self) -> RandomKey:
        """Return a new source of randomness for a built-in policy."""

    def sample_key_data(self) -> Values:
        """Return the two uint32 words of a new key for a user's policy."""

    def call_user_function(
        self, function: Callable[..., Values], result: jax.ShapeDtypeStruct, *arguments: object
    ) -> Values:
        """Call `function` on a policy and pytrees of JAX arrays, for an array like `result`."""

    def validate(self, condition: Values, message: str) -> None:
        """Raise `DataError` unless `condition` holds. A traced condition is not checked."""


def choose_index(backend: Backend, mask: Values, iteration: Values) -> Values:
    """Return a random index at which the one-dimensional `mask` holds."""
    return backend.xp.where(mask, backend.sample_uniform(len(mask), iteration), -1).argmax()


def choose_per_group(
    backend: Backend, group: Values, mask: Values, group_count: int, iteration: Values
) -> Values:
    """Return one masked flat index for each group, or -1. The choice varies with `iteration`."""
    xp, count = backend.xp, group.size
    offset = (backend.sample_uniform(1, iteration)[0] * count).astype(int)
    priority = xp.where(mask.ravel(), (xp.arange(count) + offset) % count, -1)
    best = backend.max_by_index(group.ravel(), priority, group_count)
    return xp.where(best >= 0, (best - offset) % count, -1)


def find_first_true(
    backend: Backend, predicate: Callable[[Values], Values], low: Values, high: Values
) -> Values:
    """Return the lowest integer from `low` at which the monotonic `predicate` holds, or `high`."""
    xp = backend.xp

    def bisect(bounds: tuple[Values, Values]) -> tuple[Values, Values]:
        low, high = bounds
        middle = (low + high) // 2
        holds = predicate(middle)
        return xp.where(holds, low, middle + 1), xp.where(holds, middle, high)

    return backend.while_loop(lambda bounds: bounds[0] < bounds[1], bisect, (low, high))[0]
